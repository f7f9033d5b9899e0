"""The symplectic Euler method, for a state in two parts that drive each other.

Hairer, Lubich & Wanner, Geometric Numerical Integration, section I.1.2.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..system.layout import Layout
from ..system.system import System
from ..terms.base import ODETerm
from ..terms.multi import require_terms, summed
from .base import AbstractSolver, DenseCoefficients, Stats, StepResult, StepSpan


class SemiImplicitEuler(AbstractSolver):
    """Order 1, with fixed steps only. It keeps the energy of a Hamiltonian system from drifting.

    It takes `terms=(ODETerm(f), ODETerm(g))` and `y0=(q, p)`, for `q' = f(t, p, args)` and
    `p' = g(t, q, args)`. Each step moves `q`, and then `p` by the new `q`.
    """

    uses_jacobian = False
    takes_pair_of_terms = True

    def order(self, terms: Any) -> int:
        return 1

    def error_order(self, terms: Any) -> int:
        return 1

    @property
    def interpolant_degree(self) -> int:
        return 1

    def start(self, system: System, t: Array, y: Array, slope: Array) -> None:
        return None

    def attempt(self, system: System, span: StepSpan, y: Array, state: None) -> StepResult:
        h, layout = span.h.astype(y.dtype), system.layout
        dq, dp = layout.unflatten(system.field(span.start, y))
        moved = y + h * layout.flatten((dq, jax.tree.map(jnp.zeros_like, dp)))
        _, dp = layout.unflatten(system.field(span.start, moved))
        return StepResult(
            h * layout.flatten((dq, dp)), None, None, None, None, Stats(evaluations=2)
        )

    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> DenseCoefficients:
        return DenseCoefficients(jnp.zeros((0, y.size), y.dtype), evaluations=0)


class _CrossedField(eqx.Module):
    terms: tuple

    def __call__(self, t: Any, y: PyTree, args: Any) -> PyTree:
        if not isinstance(y, tuple | list) or len(y) != 2:
            raise ValueError("`SemiImplicitEuler` needs a state in two parts. Pass `y0=(q, p)`.")

        def slope(term: Any, driver: PyTree) -> PyTree:
            parts = getattr(term, "terms", None)
            if parts is None:  # not through `vf`, which would want the shape of the other part
                return term.vector_field(t, driver, args)
            return summed(term, Layout.of(driver).entries).vf(t, driver, args)

        pair = jax.tree.structure(y, is_leaf=lambda node: node is not y)
        return pair.unflatten([slope(self.terms[0], y[1]), slope(self.terms[1], y[0])])


def joined(terms: Any) -> ODETerm:
    """The pair of terms as one, of the whole state."""
    if not isinstance(terms, tuple | list) or len(terms) != 2:
        raise TypeError(
            "`SemiImplicitEuler` takes `terms=(ODETerm(f), ODETerm(g))`, for `q' = f(t, p, args)` "
            f"and `p' = g(t, q, args)`, but `terms` is a `{type(terms).__name__}`."
        )
    for term in terms:
        require_terms(term)
        if getattr(term, "mass_matrix", None) is not None:
            raise ValueError("`SemiImplicitEuler` cannot take a `mass_matrix`. Divide by it.")
    return ODETerm(_CrossedField(tuple(terms)))
