"""The values of formulas, in JAX."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import Array, lax

from .._plumbing import epsilon, stop_gradient_unless, tainted, tiny
from .formulas import Formula, leaf, ordered

EPSILON, TINY = leaf("epsilon"), leaf("tiny")

_LARGEST_PRODUCT = 64  # a whole power up to this is multiplied out
# From here on, sums are one product with a constant matrix, which both routes treat as sparse.
_MANY_TERMS = 512
_BASES = {"log2": 2.0, "log10": 10.0}


class Values:
    """Evaluates each node once. `leaf_value` gives those of the leaves, as arrays of one shape."""

    def __init__(self, leaf_value: Callable[[Formula], Any], dtype: np.dtype):
        self._leaf_value, self._dtype = leaf_value, dtype
        self._known: dict[Formula, Any] = {}

    def __call__(self, formula: Formula) -> Any:
        known = self._known
        for node in ordered([formula], lambda x: () if x in known else x.args):
            if node not in known:
                known[node] = self._of(node, [known[arg] for arg in node.args])
        return known[formula]

    def stacked(self, formulas: Sequence[Formula], dtype: Any = None) -> Array:
        """A vector. Each run of plain numbers in it is one constant."""
        dtype, parts = dtype or self._dtype, []
        if sum(len(x.args) for x in formulas if x.op == "sum") >= _MANY_TERMS:
            return self._by_matrix(formulas)
        for formula in formulas:
            if not formula.is_number:
                parts.append(lax.expand_dims(jnp.asarray(self(formula), dtype), [0]))
            elif parts and isinstance(parts[-1], list):
                parts[-1].append(formula.value)
            else:
                parts.append([formula.value])
        parts = [jnp.asarray(np.array(x, dtype)) if isinstance(x, list) else x for x in parts]
        return lax.concatenate(parts, 0) if parts else jnp.zeros(0, dtype)

    def _by_matrix(self, formulas: Sequence[Formula]) -> Array:
        rows = [zip(x.args, x.value) if x.op == "sum" else [(x, 1)] for x in formulas]
        places: dict[Formula, int] = {}
        entries = [
            (i, places.setdefault(term, len(places)), weight)
            for i, row in enumerate(rows)
            for term, weight in row
        ]
        row, column, weight = zip(*entries)
        matrix = np.zeros((len(formulas), len(places)), self._dtype)
        np.add.at(matrix, (row, column), weight)
        return jnp.matmul(matrix, self.stacked(list(places)), precision="highest")

    def _of(self, node: Formula, operands: list) -> Any:
        if node.is_number:
            return node.value
        if node is EPSILON or node is TINY:
            return (epsilon if node is EPSILON else tiny)(self._dtype)
        if not operands:
            return self._leaf_value(node)
        if node.op == "slope":
            return _slope(node.value[0], node.value[1], operands, self._dtype)
        if node.op == "sum":
            terms = (x if weight == 1 else weight * x for x, weight in zip(operands, node.value))
            return functools.reduce(operator.add, terms)
        return _computed(node.op, operands)


def _computed(op: str, operands: list) -> Any:
    first, last = operands[0], operands[-1]
    if op == "power" and isinstance(last, float) and last.is_integer():
        return first ** (int(last) if abs(last) <= _LARGEST_PRODUCT else last)
    if op == "frozen":  # unless a second operand is nonzero
        is_free = jnp.not_equal(last, 0) if operands[1:] else None
        return lax.stop_gradient(first) if is_free is None else stop_gradient_unless(is_free, first)
    if op == "tainted":
        return tainted(first)
    if op in _BASES:  # JAX's is not exact at whole powers, which `floor` would show
        whole = jnp.round(value := getattr(jnp, op)(first))
        return value + lax.stop_gradient(jnp.where(_BASES[op] ** whole == first, whole - value, 0))
    return jax.scipy.special.gamma(first) if op == "gamma" else getattr(jnp, op)(*operands)


def _slope(op: str, place: int, operands: list, dtype: np.dtype) -> Array:
    """The derivative of an operation in one of its operands."""
    operands = [lax.stop_gradient(x) if isinstance(x, Array) else x for x in operands]
    x = jnp.asarray(operands[place], dtype)

    def varied(x: Array) -> Array:
        return _computed(op, [*operands[:place], x, *operands[place + 1 :]])

    return jax.jvp(varied, (x,), (jnp.ones_like(x),))[1]
