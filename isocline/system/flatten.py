"""From a user's term and pytree state to a `System`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .._plumbing import Traced, fence, vary_like
from ..linalg.core.scalars import cast
from ..terms.base import ODETerm
from ..terms.delay import TermOnPast
from .driven import Driven
from .layout import Layout
from .system import System


class ComplexField(Exception):
    """The field is complex where the state is real."""

    def __init__(self, promoted_dtypes: list[np.dtype]):
        self.promoted_dtypes = promoted_dtypes


def require_no_wider(slopes: list, dtypes: tuple[np.dtype, ...]) -> None:
    """Than the leaves of the state, which have these `dtypes`."""
    promoted = [
        _complex_like(own) if jnp.iscomplexobj(x) else own for own, x in zip(dtypes, slopes)
    ]
    if tuple(promoted) != dtypes:
        raise ComplexField(promoted)


def flatten_system(
    term: ODETerm, t0: Array, y0: PyTree, args: Any, driven: Driven | None = None
) -> tuple[System, Array]:
    """The system and its flat initial state. A real leaf with a complex slope becomes complex."""
    layout = Layout.of(y0)
    y = vary_like(layout.flatten(y0), t0)
    try:
        system = trace_term(term, layout, t0, y, args)
        if driven is not None:
            product = _flat(lambda t, y, dx: driven.product(t, y, args, dx), layout)
            system = dataclasses.replace(system, controls=driven.traced(product, layout, t0, y))
    except ComplexField as found:
        dtypes = jax.tree.unflatten(layout.structure, found.promoted_dtypes)
        return flatten_system(term, t0, jax.tree.map(cast, y0, dtypes), args, driven)
    return system, y


def _flat(function: Callable[..., PyTree], layout: Layout) -> Callable[..., Array]:
    """A function of `(t, y, ...)` whose result is like the state, as one of vectors."""

    def flat(t: Array, y: Array, *others: Any) -> Array:
        slope = function(layout.time(t), layout.unflatten(fence(y)), *others)
        require_no_wider(jax.tree.leaves(slope), layout.dtypes)
        # XLA loops over the shape of a fused result, and a flat one would hide the rows of a grid.
        shaped = jax.tree.map(lambda leaf: fence(leaf) if jnp.ndim(leaf) > 1 else leaf, slope)
        return fence(layout.flatten(shaped))

    return flat


def trace_term(term: ODETerm, layout: Layout, t0: Array, y: Array, args: Any) -> System:
    field = _flat(lambda t, y: term.vf(t, y, args), layout)
    traced_field, jac = Traced(field, t0, y), term.jac
    if not isinstance(term, TermOnPast):
        traced_field = traced_field.hoisted(t0, y)
    if jac is None or layout.entries == 0:
        return System(traced_field, None, layout)

    def jacobian(t: Array, y: Array) -> Array:
        return real_form(_as_matrix(jac(layout.time(t), layout.unflatten(y), args), layout), layout)

    return System(traced_field, Traced(jacobian, t0, y), layout)


def _complex_like(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.complex128 if jnp.finfo(dtype).bits == 64 else np.complex64)


def _as_matrix(jacobian: PyTree, layout: Layout) -> Array:
    n = layout.entries
    blocks = jax.tree.leaves(jacobian)
    shapes = [np.shape(block) for block in blocks]
    if shapes == [(n, n)]:
        return jnp.asarray(blocks[0])
    expected = [row + column for row in layout.shapes for column in layout.shapes]
    if shapes != expected or jax.tree.structure(jacobian) != layout.structure.compose(
        layout.structure
    ):
        raise ValueError(
            f"`jac` returned arrays of shapes {shapes}. Return one matrix of shape {(n, n)}, or "
            f"blocks of shapes {expected} nested as `jax.jacfwd` nests them."
        )
    sizes = [math.prod(shape) for shape in layout.shapes]
    remaining = iter(blocks)
    return jnp.block([[jnp.reshape(next(remaining), (r, c)) for c in sizes] for r in sizes])


def real_form(matrix: Array, layout: Layout) -> Array:
    """The matrix as it acts on real and imaginary parts."""
    pairs = layout.complex_entries
    real, imaginary = matrix.real.astype(layout.dtype), matrix.imag.astype(layout.dtype)
    if not pairs.size:
        return real
    return jnp.block([[real, -imaginary[:, pairs]], [imaginary[pairs], real[pairs][:, pairs]]])
