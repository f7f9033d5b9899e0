"""The equation as the steppers see it: a real vector field of a real vector."""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from .._plumbing import Traced
from ..linalg.sparse.ordering import Pattern
from ..linalg.sparse.structure import Constant, Structure
from ..linalg.systems.stepping import LinearSolver, Matrix, iteration_matrix, matvec
from ..native.jacobians import JacobianEntries
from ..nonlinear.newton import Newton
from .layout import Layout
from .mass import ConstraintRoundoff, Mass

_SMALL = 32  # states; a system up to this size takes the same steps on both routes


class ImexSplit(NamedTuple):
    """The two summands of a field, for an implicit-explicit method."""

    explicit: Traced
    implicit: "System"


class SparseForm(eqx.Module):
    """The Jacobian is sparse."""

    structure: Structure = eqx.field(static=True)


class EntryForm(eqx.Module):
    """On the compiled route: `entries` gives those of the `pattern`, then any in time."""

    pattern: Pattern = eqx.field(static=True)
    entries: JacobianEntries = eqx.field(static=True)


class MatrixFreeForm(eqx.Module):
    """The Jacobian is known by its products, and GMRES solves with it."""

    preconditioner: Traced | None  # of the flat `(v, t, y, h_gamma)`
    restart: int = eqx.field(static=True)
    most_iterations: int = eqx.field(static=True)


class BlockTriangularForm(eqx.Module):
    """The system is that for a derivative of `outer`, so its Jacobian is block triangular.

    The first diagonal blocks are the Jacobian J of `outer`, or −Jᵀ where `is_adjoint`. The others
    are zero.
    """

    outer: "System"
    state: Traced | None  # of `outer` at a given time, unless that is the first block
    is_adjoint: tuple[bool, ...] = eqx.field(static=True)


JacobianForm = SparseForm | EntryForm | MatrixFreeForm | BlockTriangularForm


class System(eqx.Module):
    """`P y' = field(t, y)`, where `P` is the identity unless there is a `mass`."""

    field: Traced
    jacobian: Traced | None  # the user's
    layout: Layout = eqx.field(static=True)
    mass: Mass | None = None
    jacobian_form: JacobianForm | None = None  # None for a dense Jacobian
    parts: ImexSplit | None = None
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
        full_newton = self.newton is not None and self.newton.full_newton
        return not full_newton and not isinstance(
            self.implicit.jacobian_form, MatrixFreeForm | BlockTriangularForm
        )

    @property
    def jacobian_cost(self) -> int:
        """The size of a dense system whose Jacobian would cost as much, over an evaluation."""
        jacobian_form = self.implicit.jacobian_form
        if isinstance(jacobian_form, BlockTriangularForm):
            return jacobian_form.outer.jacobian_cost
        if isinstance(jacobian_form, SparseForm):
            band = jacobian_form.structure.band
            return max(jacobian_form.structure.width, (band.lower + band.upper) // 4)
        if isinstance(jacobian_form, EntryForm) and (
            elimination := jacobian_form.pattern.elimination
        ):
            return min(max(math.isqrt(len(elimination.places)), _SMALL), self.layout.size)
        return self.layout.size

    @property
    def reduced_mass(self) -> Matrix | None:
        """`P`, or None for the identity."""
        return None if self.mass is None else self.mass.reduced_mass

    def iteration_matrix(self, weight: Array, jacobian: Matrix) -> Matrix:
        """P − w J."""
        return iteration_matrix(self.reduced_mass, weight, jacobian)

    def mass_matvec(self, vector: Array) -> Array:
        return vector if self.mass is None else matvec(self.mass.reduced_mass, vector)

    def differential_rows(self, vector: Array) -> Array:
        """A value of the field, with zero for the algebraic equations."""
        return vector if self.mass is None else jnp.where(self.mass.is_algebraic, 0, vector)

    def constraints(
        self, h_gamma: Array, jacobian: Matrix, linear_solver: LinearSolver, y: Array
    ) -> ConstraintRoundoff | None:
        return (
            None
            if self.mass is None
            else self.mass.constraints(h_gamma, jacobian, linear_solver, y)
        )
