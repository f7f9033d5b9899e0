"""What the loop asks of a method, and what one step gives back."""

import abc
import functools
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._plumbing import cond_any, straight_through, unbranched_on_gpu
from ..errors import causes
from ..linalg.sparse.gmres import GMRES
from ..nonlinear.newton import Roundoff
from ..nonlinear.root_finders import VeryChord
from ..system.controls import Controls
from ..system.projection import Projection
from ..system.system import System
from ..terms.structure import TermStructure
from .warm_start import History

Calculus = Literal["ito", "stratonovich"] | None


class Stats(NamedTuple):
    """The operations that `Solution.stats` counts."""

    evaluations: ArrayLike = 0
    jacobians: ArrayLike = 0
    factorisations: ArrayLike = 0
    linear_iterations: ArrayLike = 0
    repairs: ArrayLike = 0  # Jacobians that needed difference quotients

    @classmethod
    def none_like(cls, count: Array) -> "Stats":
        return cls(*[jnp.zeros_like(count)] * len(cls._fields))

    def plus(self, other: "Stats") -> "Stats":
        return Stats(*(mine + theirs for mine, theirs in zip(self, other)))

    def with_evaluations(self, more: ArrayLike) -> "Stats":
        return self._replace(evaluations=self.evaluations + more)


class StepSpan(NamedTuple):
    """The times of one step."""

    start: Array
    offset: Array  # what rounding dropped from `start`
    h: Array  # signed; zero for a batch member that has finished
    end: Array
    is_last: Array  # whether the solve ends with it
    limits: Array | None = None  # the least and greatest time on this side of the field's jumps
    is_read: Any = True  # whether anything reads its dense output
    # Those of the system's controls, for each of the solver's `pieces`. See `paths/moments.py`.
    moments: Array | None = None

    def at(self, c: Any) -> Array:
        """The time of a stage a share `c` of the way. It is never rounded past the end."""
        if isinstance(c, float) and c == 1:
            return within(self.limits, self.end)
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
    roundoff: Roundoff = Roundoff()


def unless_outside(error: Array | None, end_slope: Array) -> Array | None:
    """Spoils the estimate of a step that ends outside the field's domain, to have it rejected."""
    return None if error is None else error + 0 * end_slope


class Traits(NamedTuple):
    uses_jacobian: bool = True
    takes_mass_matrix: bool = False
    # The least relative tolerance that rounding lets it meet, in units of the machine epsilon.
    finest_tolerance: float = 4
    # Whether `attempt` works out the dense output, if the span `is_read`.
    interpolates_early: bool = False
    # What it needs of a control: so many moments, for so many equal pieces of the step.
    moments: int = 1
    pieces: int = 1
    # Whether it treats the drift, the noise and a smooth control alike.
    sums_controls: bool = False


class NewtonOptions(NamedTuple):
    """What the user asked of `System.newton` and its linear solves."""

    root_finder: VeryChord | None = None
    most_iterations: int | None = None
    gmres: GMRES | None = None


class Stepper(eqx.Module):
    """A method as the loop sees it: it takes one step of a `System`, and interpolates within it.

    Under `vmap` a member that has finished is stepped with `h = 0`, and the result is discarded.
    """

    splitting: ClassVar[TermStructure] = TermStructure()
    traits: ClassVar[Traits] = Traits()

    @abc.abstractmethod
    def order(self, terms: Any) -> int:
        """The order of convergence."""

    @abc.abstractmethod
    def error_order(self, terms: Any) -> float:
        """The power of `h` in the local error estimate; without one, the order."""

    @property
    @abc.abstractmethod
    def interpolant_degree(self) -> int:
        """The degree in θ of the interpolant, which has one dense coefficient fewer."""

    @abc.abstractmethod
    def start(self, system: System, t: Array, y: Array, slope: Array) -> Any:
        """The stepper's own state at a point where `y' = slope`."""

    def restart(self, system: System, t: Array, y: Array, slope: Array, state: Any) -> Any:
        """As `start`, after a discontinuity. It keeps what of its history that does not spoil."""
        fresh = self.start(system, t, y, slope)
        return self.history.restored(fresh, self.history.of(state), is_smooth=False)

    @abc.abstractmethod
    def attempt(self, system: System, span: StepSpan, y: Array, state: Any) -> StepResult:
        """Tries one step."""

    @abc.abstractmethod
    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> tuple[Array, ArrayLike]:
        """The `dense_coeffs` of the step's `Interpolant`, and the evaluations that they took.

        The loop asks only if they would be used.
        """

    # The rest has defaults that suit a one-step method with no iteration.

    @property
    def has_error_estimate(self) -> bool:
        return False

    @property
    def calculus(self) -> Calculus:
        """The solution that it converges to with noise. None if it cannot step by increments."""
        return None

    def strong_order(self, terms: Any) -> float | None:
        """The order of convergence path by path, on the noise that it is meant for."""
        return None

    def takes(self, controls: Controls) -> bool:
        """Whether it is valid for their kind of noise. If not, `fitted` says why."""
        return self.calculus is not None

    def estimates_error_of(self, controls: Controls) -> bool:
        """Whether its own estimate sees the error that their noise makes."""
        return False

    @property
    def stability_limit(self) -> float | None:
        """The largest stable `h |λ|` for a real λ < 0, or None if there is no limit."""
        return None

    @property
    def history(self) -> History:
        return History()

    @property
    def newton_options(self) -> NewtonOptions | None:
        """None if it never reads `System.newton`."""
        return None

    def fitted(self, system: System, is_adaptive: bool) -> "Stepper":
        """The stepper that serves this solve."""
        return self

    def next_step_size(
        self, result: StepResult, accepted: Array, attempted: Array, proposed: Array
    ) -> Array:
        """The next adaptive step: between the size `attempted` and the one `proposed`."""
        return proposed

    def after_projection(self, projection: Projection, state: Any) -> tuple[Any, ArrayLike]:
        """The state after a step whose end was projected, and the evaluations that it took."""
        return self.start(projection.system, projection.t, projection.y, projection.slope), 1

    def cause_at_step_limit(self, state: Any) -> ArrayLike:
        """What kept the steps short, if the stepper knows."""
        return causes.STEP_LIMIT


def zero_dense_coeffs(solver: Stepper, y: Array) -> Array:
    """Those of a straight line."""
    return jnp.zeros((solver.interpolant_degree - 1, y.size), y.dtype)


def dense_output_if_read(
    solver: Stepper, system: System, span: StepSpan, y: Array, result: StepResult
) -> tuple[Array, ArrayLike]:
    """Its `dense_output`, or that of a straight line where nothing would read it."""
    dense_output = functools.partial(solver.dense_output, system, span, y, result)
    if span.is_read is True or solver.traits.interpolates_early:
        return dense_output()
    straight = zero_dense_coeffs(solver, y), jnp.int32(0)
    if span.is_read is False:
        return straight
    if_read = functools.partial(cond_any, span.is_read, dense_output, straight, y)

    def always() -> tuple[Array, Array]:
        coeffs, evaluations = dense_output()
        return coeffs, jnp.where(span.is_read, jnp.int32(evaluations), 0)

    return unbranched_on_gpu(system.needless_cost, y, always, if_read, y)
