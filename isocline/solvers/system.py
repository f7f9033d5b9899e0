"""The equation as the steppers see it: a real vector field of a real vector."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from .._plumbing import Traced, equations
from ..linalg.systems.stepping import Divisor, times
from .layout import Layout
from .mass import Constraints, Mass
from .newton import Newton

_FREE_OPERATIONS = {"broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze"}


class Parts(NamedTuple):
    """The two summands of a field, for an implicit-explicit method."""

    explicit: Traced
    implicit: "System"


class System(eqx.Module):
    """`P y' = field(t, y)`, where `P` is the identity unless there is a `mass`."""

    field: Traced
    jacobian: Traced | None  # the user's
    layout: Layout = eqx.field(static=True)
    mass: Mass | None = None
    parts: Parts | None = None
    nonnegative: Array | None = None  # which components must stay so
    newton: Newton | None = None  # for the solvers that read the tolerances

    @property
    def is_autonomous(self) -> bool:
        return not self.field.reads(0)

    @property
    def operations(self) -> int:
        """The size of the field's program, which says what a copy of it costs to compile."""
        names = (equation.primitive.name for equation in equations(self.field.jaxpr))
        return sum(name not in _FREE_OPERATIONS for name in names)

    @property
    def implicit(self) -> "System":
        """The part of it that a stiff step solves for."""
        return self if self.parts is None else self.parts.implicit

    @property
    def mass_matrix(self) -> Array:
        """`P`."""
        if self.mass is None:
            return jnp.eye(self.layout.size, dtype=self.layout.dtype)
        return self.mass.projector

    def times_mass(self, vector: Array) -> Array:
        return vector if self.mass is None else times(self.mass.projector, vector)

    def differential_rows(self, vector: Array) -> Array:
        """A value of the field, with zero for the algebraic equations."""
        return vector if self.mass is None else jnp.where(self.mass.is_algebraic, 0, vector)

    def constraints(self, step_jacobian: Array, divisor: Divisor, y: Array) -> Constraints | None:
        return None if self.mass is None else self.mass.constraints(step_jacobian, divisor, y)
