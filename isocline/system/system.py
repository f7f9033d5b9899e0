"""The equation as the steppers see it: a real vector field of a real vector."""

import dataclasses
import math

import equinox as eqx
import jax
from jax import Array

from .._plumbing import Traced
from ..linalg.sparse.bordered import Bordered
from ..linalg.sparse.entries import Entries
from ..linalg.sparse.ordering import Pattern
from ..linalg.sparse.structure import Constant, Structure
from ..linalg.systems.stepping import Matrix, Operator, iteration_matrix
from ..native.jacobians import JacobianEntries
from ..nonlinear.newton import Newton
from ..nonlinear.scaled_atol import ScaledAtol
from .controls import Controls
from .domain import Domain
from .gauge import ErrorGauge
from .layout import Layout
from .mass import IdentityMass, Mass

# Up to these sizes a part of a step is a few kernels of a GPU, with so many passes in all.
_MOST_LIGHT_STATES, _MOST_LIGHT_OPERATIONS, _LEAST_HEAVY_PRODUCT = 8, 200, 2**8
_PASSES_OVER_STATE = 16
_SMALL = 32  # states; a system up to this size takes the same steps on both routes


class SparseForm(eqx.Module):
    """The Jacobian is sparse."""

    structure: Structure = eqx.field(static=True)


class EntryForm(eqx.Module):
    """On the compiled route: `entries` gives those of the `pattern`, then any in time."""

    pattern: Pattern = eqx.field(static=True)
    entries: JacobianEntries = eqx.field(static=True)
    # Whether its products are differentiated, through the field, in place of its entries.
    has_drift: bool = eqx.field(static=True)

    def matrix(self, values: Array, drift: Operator | None = None) -> Entries:
        kind = Bordered if self.pattern.border else Entries
        return kind(values[: len(self.pattern.rows)], self.pattern, drift)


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
    """`P y' = field(t, y)`, where `P` is the `mass` matrix. With `controls` that is the drift."""

    field: Traced
    jacobian: Traced | None  # the user's
    layout: Layout = eqx.field(static=True)
    mass: IdentityMass | Mass = IdentityMass()
    jacobian_form: JacobianForm | None = None  # None for a dense Jacobian
    scaled_atol: ScaledAtol | None = None  # if the user gave no `atol`
    terms: tuple["System", ...] = ()  # the field's summands, if the stepper takes them apart
    controls: Controls | None = None  # the terms that a step takes by their increments
    unseen_change: Traced | None = None  # of `(t0, y, t1)`, where the field has a control's rate
    domain: Domain = Domain()
    gauge: ErrorGauge = ErrorGauge()
    newton: Newton | None = None  # for a solver with `newton_options`
    mass_pattern: Constant | None = eqx.field(default=None, static=True)  # of P, if it is known
    given_field: Traced | None = None  # the user's, if `field` adds its rows to one another
    # What it costs a GPU to do a part of a step that may not be needed. See `waits.py`.
    needless_cost: float = eqx.field(default=math.inf, static=True)

    @property
    def is_autonomous(self) -> bool:
        return not self.field.reads(0)

    @property
    def has_mass(self) -> bool:
        return isinstance(self.mass, Mass)

    @property
    def functions(self) -> list[Traced]:
        """Those that each step evaluates."""
        return [self.field] if self.controls is None else [self.field, self.controls.product]

    @property
    def implicit(self) -> "System":
        """The part of it that a stiff step solves for: its last term."""
        return self.terms[-1] if self.terms else self

    @property
    def keeps_jacobian(self) -> bool:
        """Whether a Jacobian is numbers that are worth keeping from step to step."""
        is_unformed = isinstance(self.implicit.jacobian_form, MatrixFreeForm | BlockTriangularForm)
        return self.newton is not None and self.newton.reuses_matrix and not is_unformed

    @property
    def jacobian_cost(self) -> int:
        """The size of a dense system whose Jacobian would cost as much, over an evaluation."""
        form = self.implicit.jacobian_form
        if isinstance(form, BlockTriangularForm):
            return form.outer.jacobian_cost
        if isinstance(form, SparseForm):
            band = form.structure.band
            return max(form.structure.width, (band.lower + band.upper) // 4)
        if isinstance(form, EntryForm) and (elimination := form.pattern.elimination):
            return min(max(math.isqrt(len(elimination.places)), _SMALL), self.layout.size)
        return self.layout.size

    def for_xla(self) -> "System":
        """With the scalar operations of its functions grouped, and its `needless_cost`."""
        own = jax.tree.map(
            lambda node: node.grouped() if isinstance(node, Traced) else node,
            self,
            is_leaf=lambda node: isinstance(node, Traced),
        )
        field = self.field
        is_light = (
            self.layout.size <= _MOST_LIGHT_STATES
            and self.jacobian_form is None
            and field.operations <= _MOST_LIGHT_OPERATIONS
            and field.takes_any_state()
            and not field.has_product(_LEAST_HEAVY_PRODUCT)
            and field.can_be_batched()
        )
        cost = _PASSES_OVER_STATE * self.layout.size if is_light else math.inf
        return dataclasses.replace(own, needless_cost=cost)

    def iteration_matrix(self, weight: Array, jacobian: Matrix) -> Matrix:
        """P − w J."""
        return iteration_matrix(self.mass.matrix, weight, jacobian)

    def field_at(self, t: Array, y: Array, slope: Array) -> Array:
        """The field where `y' = slope`, which in an ODE takes no evaluation."""
        return self.field(t, y) if self.has_mass else slope
