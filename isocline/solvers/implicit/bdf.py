"""Backward differentiation formulas, in the variant (NDF) of Shampine & Reichelt (1997), The MATLAB
ODE suite, SIAM J. Sci. Comput. 18, 1-22.

With p the polynomial through the last k + 1 points, the step of order k solves

    P (p'(t) + α_k (y − p(t)) / h) = f(t, y).

That is the fixed-leading-coefficient form: it keeps the points that were computed, whatever their
spacing, and its matrix depends on the step and the order alone.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import cond_any, implicit_in, integer_field, row, select, vary_like
from ...errors import causes
from ...linalg.sparse.gmres import GMRES
from ...linalg.systems.stepping import LinearSolver, Matrix
from ...nonlinear.root_finders import VeryChord
from ...system.projection import Projection
from ...system.system import System
from ..base import direct_or_gmres
from ..stages import combined, entry
from ..stepper import NextOrder, StepResult, StepSpan, Traits, unless_outside
from ..warm_start import History
from .base import AbstractImplicitSolver, most_iterations_field, root_finder_field, solve_step
from .divided_differences import DividedDifferences, running_product
from .jacobian_reuse import JacobianCache, Reuse, SolvedStages, factors_to_keep
from .stage_equation import StageEquation, stats_of

_ORDERS = np.arange(1, 6, dtype=np.int32)
_KAPPA = np.array([-0.1850, -1 / 9, -0.0823, -0.0415, 0])
_HARMONIC = np.cumsum(1 / _ORDERS)
_ALPHA = (1 - _KAPPA) * _HARMONIC
_ERROR_CONSTANTS = _KAPPA * _HARMONIC + 1 / (_ORDERS + 1)

# Steps are sized for this share of the tolerance, so that one size serves for several.
_AIM = 0.4
# An accepted step is kept unless it should shrink below this share.
_SHRINKS_BELOW = 0.85
_FALL_OFF = 0.7
# How much a longer step may magnify the last difference of each order. Steps that keep growing
# faster are not zero-stable: Hairer, Nørsett & Wanner, Solving ODEs I, section III.5.
_MOST_GROWTH = np.array([np.inf, 4, 2.5, 2, 1.7])
_LEAST_LEFT = 0.1  # of the highest difference, for the past to outlive a projection
_SAME_STEP = 1e-3


class _State(NamedTuple):
    past: DividedDifferences
    order: Array
    n_equal_steps: Array  # in a row, with the last one's size and this order; -1 at first
    cache: JacobianCache


class _Stages(NamedTuple):
    past: DividedDifferences
    order: Array
    may_grow: Array


class BDF(AbstractImplicitSolver):
    """Variable order 1 to 5. It solves one equation a step, which suits large systems.

    Args:
        max_order: The highest order to use. Only 1 and 2 are A-stable, so lower it if fast,
            weakly damped oscillations keep the steps short.
    """

    max_order: int = integer_field("max_order", 5, 1, len(_ORDERS))
    root_finder: VeryChord | None = root_finder_field()
    root_find_max_steps: int | None = most_iterations_field()
    linear_solver: GMRES | None = eqx.field(default=None, converter=direct_or_gmres, kw_only=True)
    traits = Traits(takes_mass_matrix=True)

    def order(self, terms: Any) -> int:
        return self.max_order

    def error_order(self, terms: Any) -> int:
        return 2  # of the first step; each step forecasts that of the next

    @property
    def interpolant_degree(self) -> int:
        return len(_ORDERS)

    @property
    def history(self) -> History:
        return _Differences(self.max_order)

    def start(self, system: System, t: Array, y: Array, slope: Array) -> _State:
        cache = JacobianCache.nothing(system, functools.partial(_factorise, system))
        return _State(
            DividedDifferences.along(slope, len(_ORDERS)), jnp.int32(1), jnp.int32(-1), cache
        )

    def attempt(self, system: System, span: StepSpan, y: Array, state: _State) -> StepResult:
        h, order, newton = span.h.astype(y.dtype), state.order, system.newton
        assert newton is not None
        steps = _AdaptiveSteps() if newton.reuses_matrix else _FixedSteps()
        past = state.past.stretched(jnp.where(state.n_equal_steps < 0, h, 1))
        ratios = h / past.psi_after(h)
        order = steps.order(past, h, order)
        terms = jnp.where((_ORDERS <= order)[:, None], past.terms_after(h), 0)
        # The prediction p(t) − y, and h p'(t).
        predicted = jnp.sum(terms, axis=0)
        rise = combined(combined(np.tri(len(_ORDERS)), ratios[:-1, None])[:, 0], terms)

        alpha = steps.alpha(order, ratios)
        offset = predicted - rise / alpha
        equation = StageEquation(system, span.at(1.0), span.h, y + offset, h / alpha)
        solved, cache = _solve(*lax.stop_gradient((equation, span, y, rise / h, state)))
        slope = implicit_in(StageEquation.tangent, equation, solved.slopes)
        increment = offset + equation.h_gamma * slope
        past = past.extended(h, increment)

        is_equal_step = steps.is_equal(h, state.past.psi[0])
        n_equal_steps = jnp.where(is_equal_step, jnp.maximum(state.n_equal_steps, 0), 0) + 1
        roundoff = system.mass.roundoff(cache.h, cache.jacobian, cache.factors, y)
        errors = _Errors.of(*system.gauge.tracked((past, ratios, order)))
        errors = _Errors(*(system.gauge.error(x, y, increment) for x in errors))
        magnitude = lax.stop_gradient(jnp.maximum(jnp.abs(y), jnp.abs(y + increment)))
        scale = newton.excused(roundoff).added_to(newton.scale(magnitude))
        following = self._next_order(steps, errors, scale, order, n_equal_steps > order)
        # Newton's last correction may have left the field's domain, which most often ends at zero.
        is_checked = jnp.any((y + increment < 0) != (y < 0))
        end = lax.stop_gradient((system, span.end, y + increment))
        value = cond_any(is_checked, lambda: end[0].field(*end[1:]), jnp.zeros_like(y), y)
        accepted = _State(
            past.shortened(),
            following,
            jnp.where(following == state.order, n_equal_steps, 0),
            cache.after_step(system, _reuse(system), solved.newton, stages=1),
        )
        return StepResult(
            increment,
            unless_outside(errors.own, value),
            _Stages(past.shortened(), order, n_equal_steps > order),
            accepted,
            state._replace(order=jnp.minimum(order, following), cache=cache.for_later(system)),
            solved.stats.with_evaluations(is_checked.astype(jnp.int32)),
            solved.failure,
            NextOrder(row(errors.by_order, following - 1) / _AIM, (following + 1).astype(y.dtype)),
            roundoff,
        )

    def _next_order(
        self,
        steps: "_AdaptiveSteps",
        errors: "_Errors",
        scale: Array,
        order: Array,
        is_settled: Array,
    ) -> Array:
        """The neighbouring order that allows the longest step, once the last change has settled."""
        sizes = jnp.mean((errors.by_order / scale[None]) ** 2, axis=1)
        has_failed = ~(jnp.mean((errors.own / scale) ** 2) < 1)
        cost, may_fall = steps.costs(sizes, has_failed)
        is_open = is_settled | ((order > _ORDERS) & may_fall)
        # Where the differences do not fall off, an order that is not A-stable oscillates.
        differences = sizes / jnp.asarray(_ERROR_CONSTANTS**2, sizes.dtype)
        is_unstable = (differences > _FALL_OFF**2 * jnp.roll(differences, 1)) & (_ORDERS > 2)
        is_open &= (jnp.abs(_ORDERS - order) == 1) & (_ORDERS <= self.max_order)
        is_better = is_open & jnp.where(
            row(is_unstable, order - 1),
            _ORDERS < order,
            (cost < row(cost, order - 1)) & ((_ORDERS < order) | ~is_unstable),
        )
        best = jnp.argmin(jnp.where(is_better, cost, jnp.inf)).astype(jnp.int32) + 1
        return jnp.where(jnp.any(is_better), best, order)

    def dense_output(
        self, system: System, span: StepSpan, y: Array, result: StepResult
    ) -> tuple[Array, ArrayLike]:
        return result.stages.past.dense_coeffs(result.stages.order), 0

    def next_step_size(
        self, result: StepResult, accepted: Array, attempted: Array, proposed: Array
    ) -> Array:
        # Frequent changes of step would cost factorisations, and unsettle the high orders.
        may_change = jnp.where(
            proposed > attempted, result.stages.may_grow, proposed < _SHRINKS_BELOW * attempted
        )
        stays = accepted & ~may_change & (result.failure == causes.NONE)
        proposed = jnp.where(stays, attempted, proposed)
        return super().next_step_size(result, accepted, attempted, proposed)

    def after_projection(self, projection: Projection, state: _State) -> tuple[_State, Array]:
        past = state.past._replace(differences=projection.project_tangent(state.past.differences))
        assert projection.system.newton is not None
        scale = projection.system.newton.scale(jnp.abs(projection.y))
        before, after = (
            jnp.max(jnp.abs(row(own.differences, state.order - 1)) / scale)
            for own in lax.stop_gradient((state.past, past))
        )
        # No error test would see a kink that is only in the derivatives of the past. Nor would it
        # see them grow, if nothing is left to keep the steps of a high order from leaping.
        is_emptied = jnp.any(projection.is_depleted) & (after < _LEAST_LEFT * before)
        is_smooth = ~(projection.is_abrupt | is_emptied)
        afresh = self.start(projection.system, projection.t, projection.y, projection.slope)
        history = past, state.order, state.n_equal_steps
        state = self.history.restored(afresh._replace(cache=state.cache), history, is_smooth)
        return state, 3 + projection.tangent_cost


class _Errors(NamedTuple):
    own: Array  # of the step that was taken
    by_order: Array  # that each order would make in equal steps of that size

    @classmethod
    def of(cls, past: DividedDifferences, ratios: Array, order: Array) -> "_Errors":
        """`past` includes the step, and `ratios` is the step over each of its ψ."""
        constants = jnp.asarray(_ERROR_CONSTANTS, ratios.dtype)
        counts = jnp.arange(1, len(ratios) + 1, dtype=ratios.dtype)
        evened = constants * running_product(counts * ratios)[1:]
        # In unequal steps the formula's α is not that of the polynomial, which adds an error.
        mismatch = jnp.sum(jnp.where(counts <= (order + 1).astype(ratios.dtype), ratios, 0))
        mismatch -= entry(_ALPHA, order - 1, ratios.dtype)
        constant = row(constants * (counts * ratios)[1:], order - 1)
        own = jnp.maximum(jnp.abs(mismatch), constant) * row(past.differences, order)
        return cls(own, evened[:, None] * past.differences[1:])


class _AdaptiveSteps:
    """The choices that depend on whether the controller picks the steps."""

    def order(self, past: DividedDifferences, h: Array, order: Array) -> Array:
        return order

    def alpha(self, order: Array, ratios: Array) -> Array:
        return entry(_ALPHA, order - 1, ratios.dtype)

    def is_equal(self, h: Array, last_h: Array) -> ArrayLike:
        return jnp.abs(h - last_h) <= _SAME_STEP * jnp.abs(h)

    def costs(self, sizes: Array, has_failed: Array) -> tuple[Array, Array | bool]:
        """Of each order, from its squared error; and whether the order may fall at once."""
        return jnp.log(sizes / _AIM**2) / (_ORDERS + 1).astype(sizes.dtype), has_failed


class _FixedSteps(_AdaptiveSteps):
    def order(self, past: DividedDifferences, h: Array, order: Array) -> Array:
        # No error test guards the step, so a long one takes a lower order.
        growth = running_product(past.psi_after(h)[:-1] / past.psi)
        is_stable = (_ORDERS <= order) & (growth <= _MOST_GROWTH.astype(h.dtype))
        return jnp.max(jnp.where(is_stable, _ORDERS, 1))

    def alpha(self, order: Array, ratios: Array) -> Array:
        # With no matrix to keep, α can follow the spacing.
        harmonic = jnp.sum(jnp.where(_ORDERS <= order, ratios[:-1], 0))
        return super().alpha(order, ratios) * (harmonic / entry(_HARMONIC, order - 1, ratios.dtype))

    def is_equal(self, h: Array, last_h: Array) -> ArrayLike:
        return True  # steps that are given need never repeat

    def costs(self, sizes: Array, has_failed: Array) -> tuple[Array, Array | bool]:
        return sizes, True  # the least error wins


class _Differences(History):
    is_multistep = True

    def __init__(self, max_order: int):
        self.max_order = max_order

    def of(self, state: _State) -> tuple[DividedDifferences, Array, Array]:
        return state.past, state.order, state.n_equal_steps

    def restored(self, state: _State, history: Any, is_smooth: ArrayLike) -> _State:
        past, order, n_equal_steps = select(jnp.asarray(is_smooth), history, self.of(state))
        return _State(past, jnp.minimum(order, self.max_order), n_equal_steps, state.cache)

    def is_usable(self, state: _State) -> Array:
        return state.n_equal_steps >= 0

    def order(self, state: _State) -> Array:
        return state.order

    def with_order(self, state: _State, order: Array) -> _State:
        return state._replace(order=order)

    def grid(self, state: _State) -> Array:
        return state.past.psi

    def reinterpolated(self, state: _State, grid: Array) -> _State:
        return state._replace(past=state.past.at_psi(grid))


def _factorise(system: System, jacobian: Matrix, h_gamma: Array) -> LinearSolver:
    return factors_to_keep(system, system.iteration_matrix(h_gamma, jacobian))


def _has_corrector(system: System) -> bool:
    return system.keeps_jacobian and not system.has_mass


def _reuse(system: System) -> Reuse:
    return Reuse.of_corrector(system) if _has_corrector(system) else Reuse.of(system)


def _solve(
    equation: StageEquation, span: StepSpan, y: Array, guess: Array, state: _State
) -> tuple[SolvedStages, JacobianCache]:
    system, newton = equation.system, equation.system.newton
    assert newton is not None

    def solve(cache: JacobianCache, wanted: Array) -> SolvedStages:
        if _has_corrector(system):
            return equation.correct(cache, guess, y, wanted)
        roundoff = system.mass.roundoff(cache.h, cache.jacobian, cache.factors, y)
        slope, outcome = equation.solve(newton, cache.factors, guess, y, wanted, roundoff)
        return SolvedStages(slope, outcome, stats_of(newton, outcome))

    def field_value() -> tuple[Array, int]:
        return system.field(span.start, y), 1

    factorise, blank = functools.partial(_factorise, system), vary_like(jnp.zeros_like(y), y)
    h, reuse = equation.h_gamma, _reuse(system)
    return solve_step(system, span, y, field_value, state.cache, reuse, solve, factorise, h, blank)
