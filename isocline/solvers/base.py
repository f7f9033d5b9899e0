"""What the loop asks of a stepper."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .._plumbing import straight_through
from ..errors import RESULTS, causes
from ..linalg.sparse.gmres import GMRES
from ..system.mass import RoundoffFloor
from ..system.projection import Projection
from ..system.system import System
from .interpolant import LocalInterpolation
from .warm_start import SolverState


class Stats(NamedTuple):
    """The operations that `Solution.stats` counts."""

    evaluations: ArrayLike = 0
    jacobians: ArrayLike = 0
    factorisations: ArrayLike = 0
    linear_iterations: ArrayLike = 0

    @classmethod
    def none_like(cls, count: Array) -> "Stats":
        return cls(*[jnp.zeros_like(count)] * len(cls._fields))


class StepSpan(NamedTuple):
    """The times of one step."""

    start: Array
    offset: Array  # what rounding dropped from `start`
    h: Array  # signed; zero for a batch member that has finished
    end: Array
    is_last: Array  # whether the solve ends with it
    limits: Array | None = None  # the least and greatest time on this side of the field's jumps

    def at(self, c: Any) -> Array:
        """The time a share `c` of the way. It is never rounded past the end."""
        if isinstance(c, float) and c == 1:
            return self.end
        inside = self.start + (self.offset + c * self.h)
        inside = inside if isinstance(c, float) else jnp.where(c == 1, self.end, inside)
        return within(self.limits, inside)


def within(limits: Array | None, t: Array) -> Array:
    """The time `t` as the field is to see it: on one side of a jump, whatever the rounding."""
    return t if limits is None else straight_through(t, jnp.clip(t, limits[0], limits[1]))


class NextOrder(NamedTuple):
    """What sizes the next step, if that may be taken with another formula."""

    error: Array  # that the formula would have made in this step
    order: Array  # the power of `h` in it


class StepResult(NamedTuple):
    """One step from `(t, y)` to `t + h`, before it is accepted or rejected."""

    increment: Array  # the new state less `y`
    error: Array | None  # the local error estimate; non-finite asks for a shorter step
    stages: Any  # what `dense_output` needs
    state_if_accepted: Any
    state_if_rejected: Any
    stats: Stats
    failure: ArrayLike = causes.NONE  # why the step is unusable, if the stepper knows
    next_order: NextOrder | None = None  # from a stepper that changes its order
    floor: RoundoffFloor | None = None


class DenseCoefficients(NamedTuple):
    """What it takes to interpolate within a step."""

    dense_coeffs: Array  # as in `Interpolant`
    evaluations: ArrayLike


def unless_outside(error: Array | None, end_slope: Array) -> Array | None:
    """Spoils the estimate of a step that ends outside the field's domain, to have it rejected."""
    return None if error is None else error + 0 * end_slope


class AbstractSolver(eqx.Module):
    """A method that takes one step and interpolates within it.

    Steppers see a `System` over one real vector. Under `vmap` a member that has finished is
    stepped with `h = 0`, and the outcome is discarded.

    `init`, `step`, `func`, `interpolation_cls` and the orders are public. The rest is internal.
    """

    uses_jacobian: ClassVar[bool] = True
    takes_mass_matrix: ClassVar[bool] = False
    reads_tolerances: ClassVar[bool] = False  # from `System.newton`
    # The least relative tolerance that rounding lets it meet, in units of the machine epsilon.
    finest_tolerance: ClassVar[float] = 4
    # After a cut: always, and for each component that ran out.
    evaluations_after_projection: ClassVar[tuple[int, int]] = (1, 0)
    is_multistep: ClassVar[bool] = False
    takes_pair_of_terms: ClassVar[bool] = False
    interpolation_cls: ClassVar[type] = LocalInterpolation

    def init(self, terms: Any, t0: ArrayLike, t1: ArrayLike, y0: PyTree, args: Any) -> SolverState:
        """The `solver_state` for a first `step` from `y0`."""
        from . import manual_step as by_hand

        return by_hand.init(self, terms, t0, t1, y0, args)

    def step(
        self,
        terms: Any,
        t0: ArrayLike,
        t1: ArrayLike,
        y0: PyTree,
        args: Any,
        solver_state: SolverState | None,
        made_jump: ArrayLike,
    ) -> tuple[PyTree, PyTree | None, dict[str, Any], SolverState, RESULTS]:
        """One step from `t0` to `t1`. `made_jump` says that the field jumps at `t0`.

        Returns:
            The new state; its error estimate, or None; the keywords that `interpolation_cls`
            takes beside `t0` and `t1`; the next `solver_state`; and a member of `RESULTS`.
        """
        from . import manual_step as by_hand

        return by_hand.step(self, terms, t0, t1, y0, args, solver_state, made_jump)

    def func(self, terms: Any, t0: ArrayLike, y0: PyTree, args: Any) -> PyTree:
        """The vector field, with all its terms added up."""
        from . import manual_step as by_hand

        return by_hand.func(self, terms, t0, y0, args)

    def strong_order(self, terms: Any) -> None:
        """None: no method here is for stochastic equations."""

    @property
    def innermost(self) -> "AbstractSolver":
        """The method itself, inside any wrappers."""
        return self

    @property
    def has_error_estimate(self) -> bool:
        return isinstance(self, AbstractAdaptiveSolver)

    def fitted(self, system: System, is_adaptive: bool) -> "AbstractSolver":
        """The stepper that serves this solve. Raises if there is none."""
        if system.mass is not None and not self.takes_mass_matrix:
            raise ValueError(
                f"`solver={type(self).__name__}()` cannot take a `mass_matrix`. Use `Rodas5P()`, "
                "`Rodas4P()`, `Rodas3P()`, `Radau5()`, `BDF()` or `Auto()`."
            )
        return self

    @abc.abstractmethod
    def order(self, terms: Any) -> int:
        """The order of convergence."""

    @abc.abstractmethod
    def error_order(self, terms: Any) -> int:
        """The power of `h` in the local error estimate; without one, the order."""

    @abc.abstractmethod
    def start(self, system: System, t: Array, y: Array, slope: Array) -> Any:
        """The stepper's own state at a point where `y' = slope`."""

    @abc.abstractmethod
    def attempt(self, system: System, span: StepSpan, y: Array, state: Any) -> StepResult:
        """Tries one step."""

    @abc.abstractmethod
    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> DenseCoefficients:
        """The solution inside an attempted step. The loop asks only if it would be used."""

    @property
    @abc.abstractmethod
    def interpolant_degree(self) -> int:
        """The degree in θ of the interpolant, which has one bend fewer."""

    def next_step_size(
        self, result: StepResult, accepted: Array, attempted: Array, proposed: Array
    ) -> Array:
        """The next adaptive step: between the length `attempted` and the one `proposed`."""
        return proposed

    def cause_at_step_limit(self, state: Any) -> ArrayLike:
        """What kept the steps short, if the stepper knows."""
        return causes.STEP_LIMIT

    def after_projection(self, projection: Projection, state: Any) -> Any:
        """The state after a step that ended in a `projection`."""
        return self.start(projection.system, projection.t, projection.y, projection.slope)

    def history(self, state: Any) -> Any:
        """What of the state is worth taking to a new start."""
        return None

    def with_history(self, state: Any, history: Any, is_smooth: ArrayLike) -> Any:
        """A starting `state` that uses `history`. Only a smooth solution may build on its past."""
        return state

    def has_history(self, state: Any) -> ArrayLike:
        """Whether it can go on with a step as long as those before."""
        return True

    def grid(self, state: Any) -> Any:
        """The past times that a multistep method's state refers to."""
        return None

    def reinterpolated(self, state: Any, grid: Any) -> Any:
        """The same past on another `grid`, for a replay that came by other steps."""
        return state

    @property
    def stability_limit(self) -> float | None:
        """The largest stable `h |λ|` for a real λ < 0, or None if there is no limit."""
        return None


class AbstractTableauSolver(AbstractSolver):
    """A one-step method whose orders and interpolant stand in its coefficients."""

    @property
    @abc.abstractmethod
    def tableau(self) -> Any: ...

    def order(self, terms: Any) -> int:
        return self.tableau.order

    def error_order(self, terms: Any) -> int:
        return self.tableau.error_order or self.tableau.order

    @property
    def interpolant_degree(self) -> int:
        return len(self.tableau.dense_weights) + 1


class AbstractAdaptiveSolver(AbstractSolver):
    """A solver with an error estimate, which a `PIDController` needs."""


def direct_only(linear_solver: Any) -> None:
    """The `linear_solver` of a method that needs a factorisation."""
    if linear_solver is not None:
        raise ValueError(
            f"This solver factorises its matrix, so `linear_solver` must be None, not "
            f"{linear_solver!r}. `BDF`, `TRBDF2`, `ImplicitEuler` and the Kvaerno and KenCarp "
            "methods take GMRES. For a sparse factorisation, give `ODETerm` a `jac_sparsity`."
        )


def direct_or_gmres(linear_solver: Any) -> GMRES | None:
    if linear_solver is not None and not isinstance(linear_solver, GMRES):
        raise TypeError(
            f"`linear_solver` must be None or `isocline.linalg.GMRES(...)`, not {linear_solver!r}."
        )
    return linear_solver
