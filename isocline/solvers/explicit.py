"""Explicit Runge-Kutta methods, for non-stiff problems.

Hairer, Nørsett & Wanner, Solving Ordinary Differential Equations I, sections II.1 to II.6.
"""

import math
from typing import Any, ClassVar, Literal

import equinox as eqx
from jax import Array
from jax.typing import ArrayLike

from .._plumbing import fence_if_long, select
from ..system.controls import Controls
from ..system.system import System
from .base import (
    AbstractAdaptiveSolver,
    AbstractItoSolver,
    AbstractStratonovichSolver,
    AbstractTableauSolver,
)
from .chord import along_chord
from .stages import Index, Stages, entry, extend
from .stepper import (
    Calculus,
    Stats,
    StepResult,
    StepSpan,
    Traits,
    unless_outside,
    zero_dense_coeffs,
)
from .tableaux.explicit import ExplicitTableau, explicit_tableau


class AbstractExplicitRungeKutta(AbstractTableauSolver):
    """The stepper for any `ExplicitTableau`. Its state is the slope at the current point.

    With controls it solves the ordinary equation in which they follow their chords over the step.

    Args:
        scan_kind: Accepted for Diffrax programs. It has no effect.
    """

    scan_kind: Literal["lax", "checkpointed", "bounded"] | None = eqx.field(
        default=None, static=True
    )
    _method: ClassVar[str]
    # Its estimate carries the rounding of the increment only, and the state's is compensated.
    traits = Traits(uses_jacobian=False, finest_tolerance=1 / 16, sums_controls=True)

    @property
    def tableau(self) -> ExplicitTableau:
        return explicit_tableau(self._method)

    @property
    def calculus(self) -> Calculus:
        # The share of g'g dt that it adds to the drift: Rümelin (1982), SIAM J. Numer. Anal. 19.
        share = float(self.tableau.b @ self.tableau.c[: len(self.tableau.b)])
        return "ito" if share == 0 else "stratonovich" if math.isclose(share, 0.5) else None

    def strong_order(self, terms: Any) -> float | None:
        return self.calculus and 0.5

    def estimates_error_of(self, controls: Controls) -> bool:
        # Against Euler's step. Formulas of higher order agree along the chords, and miss the rest.
        return controls.is_commutative and self.tableau.order == 2

    def start(self, system: System, t: Array, y: Array, slope: Array) -> Array | None:
        return slope if system.controls is None else None

    def attempt(self, system: System, span: StepSpan, y: Array, state: Any) -> StepResult:
        if system.controls is not None:
            system = along_chord(system, span)
            result = self.attempt(system, span, y, system.field(span.start, y))
            return result._replace(state_if_accepted=None, state_if_rejected=None)
        tableau = self.tableau
        dt = span.h.astype(y.dtype)
        k = self._extend(Stages([state]), len(tableau.b), system, span, y)
        increment = dt * k.combine(tableau.b)
        if len(tableau.b) > 2:  # or each of its readers would sum the stages again
            increment = fence_if_long(increment)
        end = (span.end, y + increment)
        if not tableau.uses_end_slope:
            # Only a next step would need it, and the field may be singular at the very end.
            end = select(span.is_last, (span.start, y), end)
        end_slope = system.field(*end)
        k = k.followed_by(len(tableau.b), end_slope)
        error = None
        if tableau.e is not None:
            error = system.gauge.error(dt * k.combine(tableau.e), y, increment)
            if not any(tableau.e[len(tableau.b) : len(tableau.b) + 1]):
                error = unless_outside(error, end_slope)
        return StepResult(increment, error, k, end_slope, state, Stats(evaluations=len(tableau.b)))

    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> tuple[Array, ArrayLike]:
        if system.controls is not None:
            if system.controls.is_stochastic:  # a curve through rough stages is no better
                return zero_dense_coeffs(self, y), 0
            system = along_chord(system, span)
        k = self._extend(result.stages, len(self.tableau.c), system, span, y)
        dense_coeffs = span.h.astype(y.dtype) * k.combine_each(self.tableau.dense_weights)
        return dense_coeffs, len(k.vectors) - len(result.stages.vectors)

    def _extend(self, k: Stages, count: int, system: System, span: StepSpan, y: Array) -> Stages:
        """The slopes `k`, continued until there are `count`."""
        tableau = self.tableau

        def stage(i: Index, k: Stages, _: None) -> tuple[Stages, None]:
            point = y + span.h.astype(y.dtype) * k.combine(tableau.a, i)
            t = span.at(entry(tableau.c, i, span.h.dtype))
            return k.followed_by(i, system.field(t, point)), None

        return extend(k, count, stage, None, system)[0]

    @property
    def stability_limit(self) -> float:
        return self.tableau.stability_limit


class Euler(AbstractExplicitRungeKutta, AbstractItoSolver):
    """Euler's method: order 1, a linear interpolant, and fixed steps only.

    With noise it is that of Maruyama (1955), for Itô equations: strong order 0.5 on any noise, and
    1 on additive noise.
    """

    _method = "euler"


class Heun(AbstractExplicitRungeKutta, AbstractAdaptiveSolver, AbstractStratonovichSolver):
    """Heun's method, the explicit trapezoidal rule: order 2(1), interpolant of order 2.

    With noise it is for Stratonovich equations: strong order 0.5 on any noise, and 1 on commutative
    noise.
    """

    _method = "heun"


class Midpoint(AbstractExplicitRungeKutta, AbstractAdaptiveSolver, AbstractStratonovichSolver):
    """The explicit midpoint rule: order 2(1), interpolant of order 2.

    With noise it is for Stratonovich equations: strong order 0.5 on any noise, and 1 on commutative
    noise.
    """

    _method = "midpoint"


class Ralston(AbstractExplicitRungeKutta, AbstractAdaptiveSolver, AbstractStratonovichSolver):
    """Ralston (1962): order 2(1), interpolant of order 2.

    With noise it is for Stratonovich equations: strong order 0.5 on any noise, and 1 on commutative
    noise.
    """

    _method = "ralston"


class Bosh3(AbstractExplicitRungeKutta, AbstractAdaptiveSolver):
    """Bogacki & Shampine (1989): order 3(2), interpolant of order 3. For loose tolerances."""

    _method = "bosh3"


class Tsit5(AbstractExplicitRungeKutta, AbstractAdaptiveSolver):
    """Tsitouras (2011): order 5(4), interpolant of order 4. The first choice if not stiff."""

    _method = "tsit5"


class Dopri5(AbstractExplicitRungeKutta, AbstractAdaptiveSolver):
    """Dormand & Prince (1980): order 5(4), with Shampine's interpolant of order 4."""

    _method = "dopri5"


class Dopri8(AbstractExplicitRungeKutta, AbstractAdaptiveSolver):
    """Prince & Dormand (1981): order 8(7).

    Its interpolant has order 5 only, so at tight tolerances values between steps are less
    accurate than the steps. `Vern7` and `Vern9` do not have that gap.
    """

    _method = "dopri8"


class Vern7(AbstractExplicitRungeKutta, AbstractAdaptiveSolver):
    """Verner (2010): order 7(6). Its interpolant, of order 6, takes 5 more evaluations."""

    _method = "vern7"


class Vern9(AbstractExplicitRungeKutta, AbstractAdaptiveSolver):
    """Verner (2010): order 9(8). Its interpolant, of order 9, takes 9 more evaluations."""

    _method = "vern9"
