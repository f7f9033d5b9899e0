"""The symplectic Euler method, for a state in two parts that drive each other.

Hairer, Lubich & Wanner, Geometric Numerical Integration, section I.1.2.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..system.system import System
from ..terms.base import AbstractTerm
from ..terms.structure import Partitioned
from .base import AbstractSolver
from .stepper import Stats, StepResult, StepSpan, Traits


class SemiImplicitEuler(AbstractSolver):
    """Order 1, with fixed steps only. It keeps the energy of a Hamiltonian system from drifting.

    It takes `terms=(ODETerm(f), ODETerm(g))` and `y0=(q, p)`, for `q' = f(t, p, args)` and
    `p' = g(t, q, args)`. Each step moves `q`, and then `p` by the new `q`.
    """

    splitting = Partitioned()
    term_structure = AbstractTerm, AbstractTerm
    traits = Traits(uses_jacobian=False)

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
        h, (f, g) = span.h.astype(y.dtype), system.terms
        dq = h * f.field(span.start, y)
        increment = dq + h * g.field(span.start, y + dq)
        return StepResult(increment, None, None, None, None, Stats(evaluations=2))

    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> tuple[Array, ArrayLike]:
        return jnp.zeros((0, y.size), y.dtype), 0
