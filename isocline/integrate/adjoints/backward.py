"""Gradients from the adjoint equation, solved backwards under error control.

The cotangents λ of the state and μ of the parameters obey λ' = −λ f_y and μ' = −λ f_p, and λ jumps
at each save time: Cao, Li, Petzold & Serban (2003), SIAM J. Sci. Comput. 24, 1076-1089.

A DAE is taken as the ODE for its differential part P y, on which the rest depends.
"""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import Traced, select, vary_like
from ..._plumbing.derivatives import Leaves, as_function_of
from ...errors import causes
from ...solvers.base import AbstractSolver
from ..controllers import AbstractStepSizeController, ConstantStepSize, StepTo
from ..controllers.tolerance import rms_norm
from ..dense import piece_at
from ..equation import fibre
from ..loop import Progress, integrate
from ..plan import Outputs, Plan
from ..recorders import AtTimes, Pieces, Recorder, Recording
from ..request import NO_STEP_LIMIT, require_instance, step_limit
from ..time import Time
from .base import PlanOf
from .continuous import (
    DRIFTED,
    Method,
    cascade_of,
    last_time,
    outputs_from,
    save_times,
    start_of,
    times_reached,
    typical_size,
    unless_failed,
)
from .sensitivity import AbstractContinuousAdjoint
from .trail import Trail, TrailRecorder

# A backward solve has lost the solution if it misses by this many tolerances, and half its digits.
_MOST_DRIFT = 100
# The absolute tolerance of λ and μ, as a share of their typical size times the relative one.
_ABSOLUTE_SHARE = 1e-2


class _Tape(NamedTuple):
    counts: list[Array]  # of the save times reached
    own: list[Recording]  # from the adjoint's own recorders
    trail: Trail


class _Stops(NamedTuple):
    """The times at which the backward solve halts, with what it finds there."""

    t: Time
    y: Array
    jump: Array  # of λ


class _BackwardAdjoint(AbstractContinuousAdjoint):
    _retraces: ClassVar[bool]  # whether the state is solved for again, backwards

    @abc.abstractmethod
    def _recorders(self, plan: Plan) -> list[Recorder]:
        """What it keeps of the solve."""

    @abc.abstractmethod
    def _saved(
        self, plan: Plan, own: list[Recording], which: int, times: Time
    ) -> tuple[Array, Array]:
        """The states at the times of the user's recorder `which`, and their rates."""

    @abc.abstractmethod
    def _at_end(self, plan: Plan, own: list[Recording], t: Time, y: Array) -> tuple[Array, Array]:
        """The same for the last state."""

    @abc.abstractmethod
    def _recall(self, plan: Plan, own: list[Recording], t: Array, retraced: Array) -> Array:
        """The state at any time. `retraced` is empty unless the adjoint `_retraces`."""

    def _throws(self, plan: Plan) -> bool:
        return plan.throw

    def _method(self, plan: Plan) -> Method:
        return Method.like(plan)

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if isinstance(self._method(plan).controller, StepTo):
            raise ValueError(
                f"`adjoint={type(self).__name__}()` cannot follow `StepTo` backwards. Use the "
                "default adjoint, which is exact for fixed steps."
            )

    def record(self, plan: Plan) -> tuple[Outputs, Progress, _Tape]:
        users = plan.problem.recorders
        problem = dataclasses.replace(
            plan.problem, recorders=[*users, *self._recorders(plan), TrailRecorder()]
        )
        slope = plan.first_slope()
        end, recordings = integrate(
            problem, *dataclasses.replace(plan, problem=problem).begin(slope)
        )
        outputs = plan.finish(slope, end.position.t, end.position.y, end.accepted, recordings)
        counts = [recording.filled for recording in recordings[: len(users)]]
        return outputs, end, _Tape(counts, recordings[len(users) : -1], recordings[-1].entries)

    def pull(
        self,
        plan_of: PlanOf,
        parameters: Leaves,
        end: Progress,
        tape: _Tape,
        cotangents: Outputs,
        needed: Array,
    ) -> Leaves:
        plan = plan_of(parameters)
        direct, stops = self._stops(plan_of, parameters, end, tape, cotangents)
        # A member whose gradient is not needed has nowhere to go.
        stops = stops._replace(t=select(needed, stops.t, end.position.t))
        system = plan.setting.system
        constants = [*system.field.constants, *jax.tree.leaves(system.mass)]
        in_field = tuple(i for i, p in enumerate(parameters) if any(p is c for c in constants))

        def field_of(chosen: Leaves, t: Array, y: Array, differential: Array) -> Array:
            moved = as_function_of(plan_of, parameters, in_field)(chosen)
            value = moved.setting.system.field(t, _state(moved, t, y, differential))
            return system.differential_rows(value)

        def start(parameters: Leaves) -> tuple[Array, Array]:
            moved = plan_of(parameters)
            y0, t0 = start_of(moved)
            return moved.setting.system.times_mass(y0), t0

        chosen = [parameters[i] for i in in_field]
        costate, gradients, status = self._sweep(plan, tape, field_of, chosen, stops)
        _, through_start = jax.vjp(start, parameters)
        by_t0 = -jnp.sum(costate * system.times_mass(plan.first_slope()))
        results = list(map(jnp.add, direct, *through_start((costate, by_t0))))
        for i, gradient in zip(in_field, gradients):
            results[i] += gradient
        return unless_failed(results, jnp.where(needed, status, causes.NONE), self._throws(plan))

    def _stops(
        self, plan_of: PlanOf, parameters: Leaves, end: Progress, tape: _Tape, cotangents: Outputs
    ) -> tuple[Leaves, _Stops]:
        """The cotangents that bypass the state, and the stops from the last to the first."""
        plan = plan_of(parameters)
        interval, reached, y0 = plan.setting.interval, end.position, plan.setting.y0

        def times_of(plan: Plan) -> list[Time]:
            return [*times_reached(plan, end, tape.counts), last_time(plan, end).at(None)]

        times = times_of(plan)
        saved = [self._saved(plan, tape.own, which, ts) for which, ts in enumerate(times[:-1])]
        saved.append(self._at_end(plan, tape.own, reached.t, reached.y))
        states = [jnp.where(jnp.isfinite(ys), ys, reached.y[None]) for ys, _ in saved]

        def outputs(parameters: Leaves, differentials: list[Array]) -> Outputs:
            moved = plan_of(parameters)
            at = jax.vmap(functools.partial(_state, moved))
            varied = map(at, [ts.value for ts in times], states, differentials)
            *ys, last = (
                ys
                + now.since(then).astype(ys.dtype)[:, None]
                * jnp.nan_to_num(rates, posinf=0, neginf=0)
                for ys, (_, rates), now, then in zip(varied, saved, times_of(moved), times)
            )
            return outputs_from(moved, end, tape.counts, ys, last[0])

        differentials = list(map(jax.vmap(plan.setting.system.times_mass), states))
        direct, jumps = jax.vjp(outputs, parameters, differentials)[1](cotangents)
        counts = [*tape.counts, 1]
        jumps = [jnp.where((jnp.arange(len(j)) < n)[:, None], j, 0) for j, n in zip(jumps, counts)]
        start = _Stops(interval.start.at(None), y0[None], jnp.zeros_like(y0)[None])
        stops = jax.tree.map(
            lambda *parts: jnp.concatenate(parts), start, *map(_Stops, times, states, jumps)
        )
        order = jnp.argsort(interval.distance(interval.start, stops.t), stable=True)[::-1]
        return direct, jax.tree.map(lambda leaf: leaf[order], stops)

    def _sweep(
        self, plan: Plan, tape: _Tape, field_of: Any, parameters: Leaves, stops: _Stops
    ) -> tuple[Array, Leaves, Array]:
        """λ and μ at the start, and the status."""
        method, interval, trail = (
            self._method(plan),
            plan.setting.interval,
            lax.stop_gradient(tape.trail),
        )
        retraced = slice(None if self._retraces else 0)
        # λ and μ are measured in units that make the loss, the state and the parameters of size 1.
        state_units, most_drift = jnp.ones_like(trail.peak), None
        if (tolerances := lax.stop_gradient(method.tolerances(plan))) is not None:
            rtol, atol = tolerances
            accuracy = _relative_accuracy(rtol, atol, trail.peak)
            state_units = jnp.maximum(trail.peak, atol / accuracy)
            state_units = jnp.where(state_units > 0, state_units, 1)
            least, count = _ABSOLUTE_SHARE * accuracy, len(parameters)
            method = method.with_tolerances(
                (rtol[retraced], accuracy, [accuracy] * count),
                (atol[retraced], least / state_units, [least] * count),
            )
            if self._retraces and (forward := Method.like(plan).tolerances(plan)) is not None:
                rtol, atol = map(jnp.maximum, tolerances, forward)
                share = jnp.maximum(_MOST_DRIFT * rtol, jnp.sqrt(rtol))
                most_drift = _MOST_DRIFT * atol + share * trail.peak
        size = lax.stop_gradient(jnp.max(jnp.abs(stops.jump) * state_units[None]))
        size = jnp.where((size > 0) & jnp.isfinite(size), size, 1)
        units = lax.stop_gradient([typical_size(p) for p in parameters])

        def field(t: Array, y: Array, costate: Array, _: Leaves) -> tuple[Array, Array, Leaves]:
            state = self._recall(plan, tape.own, t, y)
            slope, pullback = jax.vjp(
                lambda p, x: field_of(p, t, state, x),
                parameters,
                plan.setting.system.times_mass(state),
            )
            by_parameters, by_state = pullback(vary_like(-costate, slope))
            return slope[: y.size], by_state, list(map(jnp.multiply, by_parameters, units))

        if self._retraces:
            cascade = cascade_of(plan, (False, True))
        else:
            recalled = Traced(
                lambda t: self._recall(plan, tape.own, t, stops.y[0]), interval.start.value
            )
            cascade = cascade_of(plan, (True,), recalled)

        def to_stop(carry: tuple, stop: _Stops) -> tuple[tuple, None]:
            t, state, status = carry
            aim, marks = select(status == causes.NONE, stop.t, t), trail.ahead_of(t, interval)
            _, (y, costate, gradients), outcome = method.solve(
                field, state, t, aim, [], interval.eps, marks, cascade=cascade
            )
            if most_drift is not None:
                is_lost = jnp.any(jnp.abs(y - stop.y) > most_drift)
                outcome = jnp.where(is_lost & (outcome == causes.NONE), DRIFTED, outcome)
            state = (stop.y[: y.size], costate + stop.jump / size, gradients)
            return (aim, state, jnp.where(status == causes.NONE, outcome, status)), None

        y = stops.y[0]
        state = (
            y[retraced],
            jnp.zeros_like(y),
            list(map(jnp.zeros_like, parameters)),
        )
        start = vary_like((stops.t.at(0), state, jnp.asarray(causes.NONE)), y)
        (_, (_, costate, gradients), status), _ = lax.scan(to_stop, start, stops)
        gradients = [g * (size / unit).astype(g.dtype) for g, unit in zip(gradients, units)]
        return costate * size, gradients, status


def _state(plan: Plan, t: Array, y: Array, differential: Array) -> Array:
    """The state `y`, as a function of the plan and of its `differential` part."""
    system, interval = plan.setting.system, plan.setting.interval
    if system.mass is None:
        return differential
    return fibre(system, interval, t, differential).known_to_be(y)


def _relative_accuracy(rtol: Array, atol: Array, peak: Array) -> Array:
    """The tightest tolerance asked of any component, relative to its size."""
    loosest = jnp.where(jnp.any(rtol > 0), jnp.max(rtol), 1e-6)
    tightest = jnp.nanmin(rtol + atol / peak, initial=jnp.inf)
    return jnp.maximum(jnp.minimum(tightest, loosest), 10 * jnp.finfo(rtol.dtype).eps)


class InterpolatingAdjoint(_BackwardAdjoint):
    """Gradients under error control, for many parameters. Stiff problems are served.

    It keeps the solve's dense output, in memory that grows with `max_steps`, and solves the adjoint
    equation backwards along it with the same method and tolerances. Its forward mode is that of
    `ForwardSensitivity`.
    """

    _retraces = False

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if plan.problem.max_steps == NO_STEP_LIMIT:
            raise ValueError("`InterpolatingAdjoint` keeps every step, so give it a `max_steps`.")

    def _recorders(self, plan: Plan) -> list[Recorder]:
        return [Pieces(plan.problem.max_steps, 1)]

    def _saved(
        self, plan: Plan, own: list[Recording], which: int, times: Time
    ) -> tuple[Array, Array]:
        (count, pieces), interval = own[0], plan.setting.interval

        def at(time: Time) -> tuple[Array, Array]:
            piece = piece_at(pieces, count, interval, time)
            return piece.value(time), piece.rate(time)

        return jax.vmap(at)(times)

    def _at_end(self, plan: Plan, own: list[Recording], t: Time, y: Array) -> tuple[Array, Array]:
        return y[None], self._saved(plan, own, 0, t.at(None))[1]

    def _recall(self, plan: Plan, own: list[Recording], t: Array, retraced: Array) -> Array:
        (count, pieces), time = own[0], Time(t, jnp.zeros_like(t))
        y = piece_at(pieces, count, plan.setting.interval, time).value(time)
        return jnp.where(count > 0, y, plan.setting.y0)


class BacksolveAdjoint(_BackwardAdjoint):
    """Gradients in constant memory, by solving for the state again, backwards, beside the adjoint.

    That is unstable wherever the solution forgets its past, so it is not for stiff or strongly
    damped problems. With adaptive steps, a backward solve that strays from the saved states fails.
    Its forward mode is that of `ForwardSensitivity`.

    Args:
        **kwargs: `solver`, `stepsize_controller`, `dt0`, `max_steps` and `throw` for the backward
            solve, where they should differ from the forward one's. `adjoint` has no effect.
    """

    _retraces = True
    kwargs: dict[str, Any]

    def __init__(self, **kwargs: Any):
        known = {"solver", "stepsize_controller", "dt0", "max_steps", "throw", "adjoint"}
        if unknown := sorted(kwargs.keys() - known):
            raise ValueError(f"`BacksolveAdjoint` takes {sorted(known)}, but was given {unknown}.")
        if "solver" in kwargs:
            require_instance(kwargs["solver"], "solver", AbstractSolver, "Tsit5()")
        controller = kwargs.get("stepsize_controller", ConstantStepSize())
        kind = AbstractStepSizeController
        require_instance(controller, "stepsize_controller", kind, "PIDController(...)")
        step_limit(kwargs.get("max_steps"), saves_each_step=False)
        self.kwargs = kwargs

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if plan.setting.system.mass is not None:
            raise ValueError(
                "`BacksolveAdjoint` cannot take a `mass_matrix`. Use the default adjoint, "
                "`InterpolatingAdjoint` or `ForwardSensitivity`."
            )

    def _method(self, plan: Plan) -> Method:
        same, dt0 = super()._method(plan), self.kwargs.get("dt0", plan.setting.dt0)
        dtype = plan.setting.interval.direction.dtype
        return Method(
            self.kwargs.get("solver", same.solver),
            self.kwargs.get("stepsize_controller", same.controller),
            None if dt0 is None else jnp.abs(jnp.asarray(dt0, dtype)),
            self.kwargs.get("max_steps", same.max_steps),
        )

    def _throws(self, plan: Plan) -> bool:
        return self.kwargs.get("throw", plan.throw)

    def _recorders(self, plan: Plan) -> list[Recorder]:
        state = Traced(lambda t, y: y, plan.setting.interval.start.value, plan.setting.y0)
        return [AtTimes(user.times, state, user.interval) for user in save_times(plan)]

    def _saved(
        self, plan: Plan, own: list[Recording], which: int, times: Time
    ) -> tuple[Array, Array]:
        ys = own[which].entries[:-1]
        return ys, jax.vmap(plan.setting.system.field)(times.value, ys)

    def _at_end(self, plan: Plan, own: list[Recording], t: Time, y: Array) -> tuple[Array, Array]:
        return y[None], plan.setting.system.field(t.value, y)[None]

    def _recall(self, plan: Plan, own: list[Recording], t: Array, retraced: Array) -> Array:
        return retraced


def adjoint_rms_seminorm(parts: tuple) -> Array:
    """A `norm` for the controller of a `BacksolveAdjoint` that ignores the parameters' gradients.

    Their errors do not feed back into the solve, so this saves steps: Kidger, Chen & Lyons (2021),
    ICML, PMLR 139, 5443-5452.
    """
    return rms_norm(parts[:2])
