"""Switching between an explicit and a stiff method as the solve goes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._plumbing import masked_cond, stop_gradient_unless
from ..linalg.systems.stepping import matvec
from ..system.jacobian import linearise
from ..system.projection import Projection
from ..system.system import System
from .base import AbstractAdaptiveSolver, AbstractSolver
from .explicit import AbstractExplicitRungeKutta, Tsit5
from .leaps import Crossings, over_pole, over_zero
from .rosenbrock import AbstractRosenbrock, Rodas5P
from .stepper import (
    NewtonOptions,
    NextOrder,
    Stats,
    StepResult,
    StepSpan,
    Traits,
    dense_output_if_read,
)
from .stiffness_detection import DominantEigenpair, StiffnessState, ratio
from .warm_start import History

_LARGEST_SWITCHED = 2000  # states; beyond it a dense Jacobian is out of the question


class _State(NamedTuple):
    slope: Array
    detection: StiffnessState
    has_crossed: Array  # zero, for each component


class _Detection(History):
    def of(self, state: _State) -> StiffnessState:
        return state.detection

    def restored(self, state: _State, history: StiffnessState, is_smooth: ArrayLike) -> _State:
        return state._replace(detection=history)


class _Outcome(NamedTuple):
    """What an attempt of either method gives."""

    increment: Array
    error: Array
    end_slope: Array
    dense_coeffs: Array
    stats: Stats
    failure: Array
    dominant: DominantEigenpair


class Auto(AbstractAdaptiveSolver):
    """An explicit method while the problem allows it, and a stiff one while it does not.

    With a mass matrix or fixed steps it is the stiff method throughout. Beyond 2,000 states with no
    `jac_sparsity`, it is the explicit one.

    Args:
        explicit: `Tsit5()`, `Dopri5()`, `Dopri8()`, `Vern7()`, `Vern9()` or `Heun()`.
        stiff: A Rodas method.
    """

    explicit: AbstractExplicitRungeKutta = Tsit5()
    stiff: AbstractRosenbrock = Rodas5P()
    traits = Traits(takes_mass_matrix=True, interpolates_early=True)

    def __check_init__(self) -> None:
        explicit = self.explicit
        is_explicit = isinstance(explicit, AbstractExplicitRungeKutta)
        # Two slopes at the same time tell how the field changes with the state alone.
        if not is_explicit or explicit.tableau.c[len(explicit.tableau.b) - 1] != 1:
            raise TypeError(
                "`explicit` must be `Tsit5()`, `Dopri5()`, `Dopri8()`, `Vern7()`, `Vern9()` or "
                f"`Heun()`, not {explicit!r}."
            )
        if not isinstance(self.stiff, AbstractRosenbrock):
            raise TypeError(
                f"`stiff` must be `Rodas5P()` or another Rodas method, not {self.stiff!r}."
            )

    def fitted(self, system: System, is_adaptive: bool) -> AbstractSolver:
        if not system.has_mass and system.jacobian_cost > _LARGEST_SWITCHED:
            return self.explicit
        return self if is_adaptive and not system.has_mass else self.stiff

    def order(self, terms: Any) -> int:
        return min(self.explicit.order(terms), self.stiff.order(terms))

    def error_order(self, terms: Any) -> float:
        return self.explicit.error_order(terms)

    @property
    def interpolant_degree(self) -> int:
        return max(self.explicit.interpolant_degree, self.stiff.interpolant_degree)

    def start(self, system: System, t: Array, y: Array, slope: Array) -> _State:
        return _State(slope, StiffnessState.first(system, y), jnp.zeros(y.shape, bool))

    @property
    def history(self) -> History:
        return _Detection()

    @property
    def newton_options(self) -> NewtonOptions:
        return NewtonOptions()  # stiffness is measured in units of the tolerance

    def after_projection(self, projection: Projection, state: _State) -> tuple[_State, int]:
        return state._replace(slope=projection.slope), 1

    def attempt(self, system: System, span: StepSpan, y: Array, state: _State) -> StepResult:
        assert system.newton is not None
        frozen, t, h, start, detection = lax.stop_gradient(
            (system, span.start, span.h, y, state.detection)
        )
        scale, h_abs = system.newton.scale(jnp.abs(start)), jnp.abs(h).astype(y.dtype)
        limit = self.explicit.stability_limit
        detection = detection.before_step(frozen, t, h_abs, start, scale, limit)
        state, zeros, count = state._replace(detection=detection), jnp.zeros_like(y), jnp.int32(0)
        dense_coeffs = jnp.zeros((self.interpolant_degree - 1, y.size), y.dtype)
        outcome = _Outcome(
            zeros, zeros, zeros, dense_coeffs, Stats.none_like(count), count, detection.dominant
        )
        for method, chosen in (
            (self._explicit, ~detection.is_stiff),
            (self._stiff, detection.is_stiff),
        ):

            def step(mask: Array, method: Any = method) -> _Outcome:
                # The members that take the other method stand still here.
                own = span._replace(h=jnp.where(mask, span.h, 0))
                return method(system, own, y, state, scale, mask)

            outcome = masked_cond(system.needless_cost, y, chosen, step, outcome)

        t, end = lax.stop_gradient((span.at(1.0), y + outcome.increment))
        crossed = Crossings(outcome.error, state.has_crossed, count)
        crossed = over_zero(frozen, t, h, start, end, scale, crossed)
        slopes = lax.stop_gradient((state.slope, outcome.end_slope))
        crossed = over_pole(frozen, t, h, start, end, scale, slopes, crossed)
        error = crossed.error

        turn = lax.stop_gradient(ratio(outcome.end_slope - state.slope, state.slope, scale))
        after = lax.stop_gradient(
            detection.after_step(system, h_abs, outcome.dominant, turn, limit)
        )
        orders = [method.error_order(None) for method in (self.explicit, self.stiff)]
        order = jnp.where(detection.is_stiff, *orders[::-1]).astype(y.dtype)  # type: ignore
        return StepResult(
            outcome.increment,
            error,
            outcome.dense_coeffs,
            _State(outcome.end_slope, after, crossed.has_crossed),
            state._replace(detection=after),
            outcome.stats.with_evaluations(crossed.evaluations),
            outcome.failure,
            None if orders[0] == orders[1] else NextOrder(error, order),
        )

    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> tuple[Array, ArrayLike]:
        return result.stages, 0

    def _explicit(
        self, system: System, span: StepSpan, y: Array, state: _State, scale: Array, mask: Array
    ) -> _Outcome:
        system = dataclasses.replace(system, field=system.domain.explicit_field or system.field)
        result = self.explicit.attempt(system, span, y, state.slope)
        k, tableau = lax.stop_gradient(result.stages), self.explicit.tableau
        last = len(tableau.b) - 1
        apart = span.h.astype(y.dtype) * k.combine(tableau.b - tableau.a[last, : last + 1])
        mode, rate = state.detection.dominant
        change = k.vectors[last + 1] - k.vectors[last]
        if span.limits is not None:  # at one of `step_ts`, the two are not at the same time
            change = jnp.where(span.at(1.0) == span.end, change, 0)
        rate = jnp.maximum(ratio(change, apart, scale), rate)
        return self._outcome(self.explicit, system, span, y, result, DominantEigenpair(mode, rate))

    def _stiff(
        self, system: System, span: StepSpan, y: Array, state: _State, scale: Array, mask: Array
    ) -> _Outcome:
        # A Jacobian that is not finite must not reach the gradients of the other members.
        given = system, span, y, state.slope
        system, span, y, slope = stop_gradient_unless(mask, given)
        derivatives = linearise(system, span.start, span.h, y, slope)
        result = self.stiff.linearised_attempt(system, span, y, slope, derivatives)
        jacobian = lax.stop_gradient(derivatives.jacobian)
        dominant = state.detection.dominant.iterated(lambda vector: matvec(jacobian, vector), scale)
        return self._outcome(self.stiff, system, span, y, result, dominant)

    def _outcome(
        self,
        method: AbstractSolver,
        system: System,
        span: StepSpan,
        y: Array,
        result: StepResult,
        dominant: DominantEigenpair,
    ) -> _Outcome:
        assert result.error is not None
        dense_coeffs, evaluations = dense_output_if_read(method, system, span, y, result)
        dense_coeffs = jnp.pad(
            dense_coeffs, ((0, self.interpolant_degree - method.interpolant_degree), (0, 0))
        )
        stats = result.stats.with_evaluations(evaluations)
        stats, failure = jax.tree.map(jnp.int32, (stats, result.failure))
        error, dominant = lax.stop_gradient((result.error, dominant))
        return _Outcome(
            result.increment,
            error,
            result.state_if_accepted,
            dense_coeffs,
            stats,
            failure,
            dominant,
        )
