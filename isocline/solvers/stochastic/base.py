"""What the methods share that are written in the increments of a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ...paths.moments import PER_AREA
from ...system.system import System
from ...terms.base import AbstractTerm
from ...terms.multi import MultiTerm
from ..base import AbstractSolver, error_order_on
from ..stepper import StepResult, StepSpan, Traits, zero_dense_coeffs


class Increments(NamedTuple):
    """What each part of the equation adds over one step, from a point a share `c` of the way."""

    system: System
    span: StepSpan
    y: Array

    @property
    def h(self) -> Array:
        return self.span.h.astype(self.y.dtype)

    @property
    def dx(self) -> Array:
        """The increment of the controls. With none, it is empty."""
        return self.y[:0] if self.span.moments is None else self.span.moments[0, 0]

    def time(self, c: float) -> Array:
        return self.span.at(float(c)) if c else self.span.start

    def drift(self, c: float, y: Array) -> Array:
        """f h."""
        return self.h * self.system.field(self.time(c), y)

    def noise(self, c: float, y: Array, dx: Array | None = None) -> Array:
        """g W, or g times another `dx`."""
        if (controls := self.system.controls) is None:
            return jnp.zeros_like(y)
        return controls.product(self.time(c), y, self.dx if dx is None else dx)

    def with_areas(self, c: float, y: Array, count: int) -> list[Array]:
        """The first of g W, g H and g K, from one evaluation of g."""
        if self.span.moments is None:
            return [jnp.zeros_like(y)] * count
        areas = [own / unit for own, unit in zip(self.span.moments[0, :count], PER_AREA)]
        return list(jax.vmap(lambda dx: self.noise(c, y, dx))(jnp.stack(areas)))


class AbstractIncrementSolver(AbstractSolver):
    """Its interpolant is a straight line, for a rough path has no better one."""

    term_structure = MultiTerm[tuple[AbstractTerm, AbstractTerm]]
    traits = Traits(uses_jacobian=False)

    def error_order(self, terms: Any) -> float:
        return error_order_on(terms, self, self.order(terms))

    @property
    def interpolant_degree(self) -> int:
        return 1

    def start(self, system: System, t: Array, y: Array, slope: Array) -> Any:
        return None

    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> tuple[Array, ArrayLike]:
        return zero_dense_coeffs(self, y), 0
