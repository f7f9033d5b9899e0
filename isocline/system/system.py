"""The equation as the steppers see it: a real vector field of a real vector."""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from .._plumbing import Traced
from ..linalg.sparse.ordering import Pattern
from ..linalg.sparse.structure import Constant, Structure
from ..linalg.systems.stepping import Divisor, Matrix, step_matrix, times
from ..native.jacobians import JacobianEntries
from ..nonlinear.newton import Newton
from .layout import Layout
from .mass import Constraints, Mass

_SMALL = 32  # states; a system up to this size takes the same steps on both routes


class Parts(NamedTuple):
    """The two summands of a field, for an implicit-explicit method."""

    explicit: Traced
    implicit: "System"


class Coloured(eqx.Module):
    """The Jacobian is sparse."""

    structure: Structure = eqx.field(static=True)


class ByEntry(eqx.Module):
    """On the compiled route: `entries` gives those of the `pattern`, then any in time."""

    pattern: Pattern = eqx.field(static=True)
    entries: JacobianEntries = eqx.field(static=True)


class MatrixFree(eqx.Module):
    """The Jacobian is known by its products, and GMRES solves with it."""

    preconditioner: Traced | None  # of the flat `(v, t, y, h_gamma)`
    restart: int = eqx.field(static=True)
    most_iterations: int = eqx.field(static=True)


class Cascade(eqx.Module):
    """The system is that for a derivative of `outer`, so its Jacobian is block triangular.

    The first diagonal blocks are the Jacobian J of `outer`, or −Jᵀ where `is_adjoint`. The others
    are zero.
    """

    outer: "System"
    state: Traced | None  # of `outer` at a given time, unless that is the first block
    is_adjoint: tuple[bool, ...] = eqx.field(static=True)


Algebra = Coloured | ByEntry | MatrixFree | Cascade


class System(eqx.Module):
    """`P y' = field(t, y)`, where `P` is the identity unless there is a `mass`."""

    field: Traced
    jacobian: Traced | None  # the user's
    layout: Layout = eqx.field(static=True)
    mass: Mass | None = None
    algebra: Algebra | None = None  # None for a dense Jacobian
    parts: Parts | None = None
    nonnegative: Array | None = None  # which components must stay so
    for_explicit_steps: Traced | None = None  # the field, if those continue it otherwise below zero
    newton: Newton | None = None  # for the solvers that read the tolerances
    mass_pattern: Constant | None = eqx.field(default=None, static=True)  # of P, if it is known

    @property
    def is_autonomous(self) -> bool:
        return not self.field.reads(0)

    @property
    def implicit(self) -> "System":
        """The part of it that a stiff step solves for."""
        return self if self.parts is None else self.parts.implicit

    @property
    def keeps_jacobian(self) -> bool:
        """Whether a Jacobian is numbers that are worth keeping from step to step."""
        is_persistent = self.newton is not None and self.newton.is_persistent
        return not is_persistent and not isinstance(self.implicit.algebra, MatrixFree | Cascade)

    @property
    def breadth(self) -> int:
        """The size of a dense system whose Jacobian would cost as much, over an evaluation."""
        algebra = self.implicit.algebra
        if isinstance(algebra, Cascade):
            return algebra.outer.breadth
        if isinstance(algebra, Coloured):
            band = algebra.structure.band
            return max(algebra.structure.width, (band.lower + band.upper) // 4)
        if isinstance(algebra, ByEntry) and (elimination := algebra.pattern.elimination):
            return min(max(math.isqrt(len(elimination.places)), _SMALL), self.layout.size)
        return self.layout.size

    @property
    def projector(self) -> Matrix | None:
        """`P`, or None for the identity."""
        return None if self.mass is None else self.mass.projector

    def step_matrix(self, weight: Array, jacobian: Matrix) -> Matrix:
        """P − w J."""
        return step_matrix(self.projector, weight, jacobian)

    def times_mass(self, vector: Array) -> Array:
        return vector if self.mass is None else times(self.mass.projector, vector)

    def differential_rows(self, vector: Array) -> Array:
        """A value of the field, with zero for the algebraic equations."""
        return vector if self.mass is None else jnp.where(self.mass.is_algebraic, 0, vector)

    def constraints(
        self, h_gamma: Array, jacobian: Matrix, divisor: Divisor, y: Array
    ) -> Constraints | None:
        return None if self.mass is None else self.mass.constraints(h_gamma, jacobian, divisor, y)
