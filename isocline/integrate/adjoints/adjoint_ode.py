"""Gradients from the adjoint equation, solved backwards under error control.

The cotangents λ of the state and μ of the parameters obey λ' = −λ f_y and μ' = −λ f_p, and λ jumps
at each save time: Cao, Li, Petzold & Serban (2003), SIAM J. Sci. Comput. 24, 1076-1089.

With noise in the sense of Stratonovich the same holds for each term, on the same path: Li, Wong,
Chen & Duvenaud (2020), Scalable gradients for stochastic differential equations, AISTATS.

A DAE is taken as the ODE for its differential part P y, on which the rest depends.
"""

import abc
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import Traced, epsilon, scan, select, vary_like
from ..._plumbing.derivatives import Leaves, as_function_of
from ...errors import causes
from ...system.consistent_init import ConsistencyEquations
from ...system.controls import Controls, Evaluated
from ...system.driven import FlatTerm
from ..common.time import Time
from ..controllers import StepTo
from ..loop.state import LoopState
from ..output.recorders import Recorder, Recording
from ..setup.integrator import Integrator, Outputs
from .base import Primal
from .continuous import (
    DRIFTED,
    Method,
    block_form_of,
    last_time,
    outputs_from,
    require_fixed_jumps,
    start_of,
    times_reached,
    typical_size,
    unless_failed,
)
from .sensitivity import AbstractContinuousAdjoint
from .step_hints import HintRecorder, StepHints

# A backward solve has lost the solution if it misses by this many tolerances, and half its digits.
_MOST_DRIFT = 100
# The absolute tolerance of λ and μ, as a share of their typical size times the relative one.
_ABSOLUTE_SHARE = 1e-2


class _Tape(NamedTuple):
    counts: list[Array]  # of the save times reached
    own: list[Recording]  # from the adjoint's own recorders
    hints: StepHints


class _SavePoints(NamedTuple):
    """The times at which the backward solve halts, with what it finds there."""

    t: Time
    y: Array
    jump: Array  # of λ


class AbstractBackwardAdjoint(AbstractContinuousAdjoint):
    _retraces: ClassVar[bool]  # whether the state is solved for again, backwards

    @abc.abstractmethod
    def _recorders(self, integrator: Integrator) -> list[Recorder]:
        """What it keeps of the solve."""

    @abc.abstractmethod
    def _saved(
        self, integrator: Integrator, own: list[Recording], which: int, times: Time
    ) -> tuple[Array, Array]:
        """The states at the times of the user's recorder `which`, and their rates."""

    @abc.abstractmethod
    def _at_end(
        self, integrator: Integrator, own: list[Recording], t: Time, y: Array
    ) -> tuple[Array, Array]:
        """The same for the last state."""

    @abc.abstractmethod
    def _recall(
        self, integrator: Integrator, own: list[Recording], t: Array, retraced: Array
    ) -> Array:
        """The state at any time. `retraced` is empty unless the adjoint `_retraces`."""

    def _throws(self, integrator: Integrator) -> bool:
        return integrator.options.throw

    def _method(self, integrator: Integrator) -> Method:
        return Method.like(integrator)

    def check(self, integrator: Integrator) -> None:
        super().check(integrator)
        if isinstance(self._method(integrator).controller, StepTo):
            raise ValueError(
                f"`adjoint={type(self).__name__}()` cannot follow `StepTo` backwards. Use the "
                "default adjoint, which is exact for fixed steps."
            )

    def record(self, integrator: Integrator) -> tuple[Outputs, LoopState, _Tape]:
        users = integrator.problem.recorders
        recorders = [*users, *self._recorders(integrator), HintRecorder("hints")]
        initial = integrator.initial_state()
        end, recordings = integrator.with_problem(recorders=recorders).run(initial)
        outputs = integrator.finish(initial, end.step_state, end.accepted, recordings)
        counts = [recording.filled for recording in recordings[: len(users)]]
        return outputs, end, _Tape(counts, recordings[len(users) : -1], recordings[-1].entries)

    def vjp(self, primal: Primal, cotangents: Outputs, needed: Array) -> Leaves:
        (integrator_of, parameters, end, tape), integrator = primal, primal.integrator
        require_fixed_jumps(integrator, parameters)
        direct, save_points = self._save_points(primal, cotangents)
        # A member whose gradient is not needed has nowhere to go.
        save_points = save_points._replace(t=select(needed, save_points.t, end.step_state.t))
        system = integrator.system
        constants = jax.tree.leaves((system.functions, system.mass))
        if system.controls is not None:
            _require_fixed_controls(system.controls, parameters)
        in_field = tuple(i for i, p in enumerate(parameters) if any(p is c for c in constants))

        def field_of(chosen: Leaves, t: Array, y: Array, differential: Array, *dx: Array) -> Array:
            moved = as_function_of(integrator_of, parameters, in_field)(chosen)
            if dx and moved.system.controls is not None:
                return moved.system.controls.product(t, differential, *dx)
            value = moved.system.field(t, _state(moved, t, y, differential))
            return system.mass.differential_rows(value)

        def start(parameters: Leaves) -> tuple[Array, Array]:
            moved = integrator_of(parameters)
            y0, t0 = start_of(moved)
            return moved.system.mass.matvec(y0), t0

        chosen = [parameters[i] for i in in_field]
        costate, gradients, status = self._sweep(integrator, tape, field_of, chosen, save_points)
        _, through_start = jax.vjp(start, parameters)
        by_t0 = -jnp.sum(costate * system.mass.matvec(integrator.initial_state().slope))
        results = list(map(jnp.add, direct, *through_start((costate, by_t0))))
        for i, gradient in zip(in_field, gradients):
            results[i] += gradient
        return unless_failed(
            results, jnp.where(needed, status, causes.NONE), self._throws(integrator)
        )

    def _save_points(self, primal: Primal, cotangents: Outputs) -> tuple[Leaves, _SavePoints]:
        """The cotangents that bypass the state, and the save points from the last to the first."""
        (integrator_of, parameters, end, tape), integrator = primal, primal.integrator
        interval, reached, y0 = integrator.interval, end.step_state, integrator.y0

        def times_of(integrator: Integrator) -> list[Time]:
            return [
                *times_reached(integrator, end, tape.counts),
                last_time(integrator, end).at(None),
            ]

        times = times_of(integrator)
        saved = [
            self._saved(integrator, tape.own, which, ts) for which, ts in enumerate(times[:-1])
        ]
        saved.append(self._at_end(integrator, tape.own, reached.t, reached.y))
        states = [jnp.where(jnp.isfinite(ys), ys, reached.y[None]) for ys, _ in saved]

        def outputs(parameters: Leaves, differentials: list[Array]) -> Outputs:
            moved = integrator_of(parameters)
            at = jax.vmap(functools.partial(_state, moved))
            varied = map(at, [ts.value for ts in times], states, differentials)
            *ys, last = (
                ys
                + now.since(then).astype(ys.dtype)[:, None]
                * jnp.nan_to_num(rates, posinf=0, neginf=0)
                for ys, (_, rates), now, then in zip(varied, saved, times_of(moved), times)
            )
            return outputs_from(moved, end, tape.counts, ys, last[0])

        differentials = list(map(jax.vmap(integrator.system.mass.matvec), states))
        direct, jumps = jax.vjp(outputs, parameters, differentials)[1](cotangents)
        counts = [*tape.counts, 1]
        jumps = [jnp.where((jnp.arange(len(j)) < n)[:, None], j, 0) for j, n in zip(jumps, counts)]
        start = _SavePoints(interval.start.at(None), y0[None], jnp.zeros_like(y0)[None])
        save_points = jax.tree.map(
            lambda *parts: jnp.concatenate(parts), start, *map(_SavePoints, times, states, jumps)
        )
        order = jnp.argsort(interval.distance(interval.start, save_points.t), stable=True)[::-1]
        return direct, jax.tree.map(lambda leaf: leaf[order], save_points)

    def _sweep(
        self,
        integrator: Integrator,
        tape: _Tape,
        field_of: Any,
        parameters: Leaves,
        save_points: _SavePoints,
    ) -> tuple[Array, Leaves, Array]:
        """λ and μ at the start, and the status."""
        method = self._method(integrator)
        interval = integrator.interval
        hints = lax.stop_gradient(tape.hints)
        retraced = slice(None if self._retraces else 0)
        # λ and μ are measured in units that make the loss, the state and the parameters of size 1.
        state_units, most_drift = jnp.ones_like(hints.peak), None
        if (tolerances := lax.stop_gradient(method.tolerances(integrator))) is not None:
            rtol, atol = tolerances
            accuracy = _relative_accuracy(rtol, atol, hints.peak)
            state_units = jnp.maximum(hints.peak, atol / accuracy)
            state_units = jnp.where(state_units > 0, state_units, 1)
            least, count = _ABSOLUTE_SHARE * accuracy, len(parameters)
            method = method.with_tolerances(
                (rtol[retraced], accuracy, [accuracy] * count),
                (atol[retraced], least / state_units, [least] * count),
            )
            if (
                self._retraces
                and (forward := Method.like(integrator).tolerances(integrator)) is not None
            ):
                rtol, atol = map(jnp.maximum, tolerances, forward)
                share = jnp.maximum(_MOST_DRIFT * rtol, jnp.sqrt(rtol))
                most_drift = _MOST_DRIFT * atol + share * hints.peak
        size = lax.stop_gradient(jnp.max(jnp.abs(save_points.jump) * state_units[None]))
        size = jnp.where((size > 0) & jnp.isfinite(size), size, 1)
        units = lax.stop_gradient([typical_size(p) for p in parameters])

        def field(
            t: Array, y: Array, costate: Array, _: Leaves, *dx: Array
        ) -> tuple[Array, Array, Leaves]:
            """That of the drift, or with an increment `dx` that of the controls."""
            state = self._recall(integrator, tape.own, t, y)
            slope, pullback = jax.vjp(
                lambda p, x: field_of(p, t, state, x, *dx),
                parameters,
                integrator.system.mass.matvec(state),
            )
            by_parameters, by_state = pullback(vary_like(-costate, slope))
            return slope[: y.size], by_state, list(map(jnp.multiply, by_parameters, units))

        driven, dtype = None, interval.direction.dtype
        if (controls := integrator.system.controls) is not None:
            driven = FlatTerm(
                controls, lambda t, own, dx: field(t.astype(dtype), *own, dx.astype(size.dtype))
            )
        if self._retraces:
            block_form = block_form_of(integrator, (False, True))
        else:
            recalled = Traced(
                lambda t: self._recall(integrator, tape.own, t, save_points.y[0]),
                interval.start.value,
            )
            block_form = block_form_of(integrator, (True,), recalled)

        def to_save_point(carry: tuple, save_point: _SavePoints) -> tuple[tuple, None]:
            t, state, status = carry
            aim = select(status == causes.NONE, save_point.t, t)
            hint_times = hints.ahead_of(t, interval)
            _, (y, costate, gradients), outcome = method.solve(
                field, state, t, aim, [], interval.eps, hint_times, None, block_form, driven
            )
            if most_drift is not None:
                is_lost = jnp.any(jnp.abs(y - save_point.y) > most_drift)
                outcome = jnp.where(is_lost & (outcome == causes.NONE), DRIFTED, outcome)
            state = (save_point.y[: y.size], costate + save_point.jump / size, gradients)
            return (aim, state, jnp.where(status == causes.NONE, outcome, status)), None

        y = save_points.y[0]
        state = (y[retraced], jnp.zeros_like(y), list(map(jnp.zeros_like, parameters)))
        start = save_points.t.at(0), state, jnp.asarray(causes.NONE)
        (_, (_, costate, gradients), status), _ = scan(to_save_point, start, save_points, y)
        gradients = [g * (size / unit).astype(g.dtype) for g, unit in zip(gradients, units)]
        return costate * size, gradients, status


def _require_fixed_controls(controls: Controls, parameters: Leaves) -> None:
    evaluated = [own for own in controls.sources if isinstance(own, Evaluated)]
    if any(p is x for p in parameters for x in jax.tree.leaves(evaluated)):
        raise ValueError(
            "`BacksolveAdjoint` cannot differentiate in a control that is taken by its increments. "
            "Use the default adjoint, or for a smooth control `term.to_ode()`."
        )


def _state(integrator: Integrator, t: Array, y: Array, differential: Array) -> Array:
    """The state `y`, as a function of the integrator and of its `differential` part."""
    system, interval = integrator.system, integrator.interval
    if not system.has_mass:
        return differential
    return ConsistencyEquations(system, t, interval.probe, differential).with_implicit_derivative(y)


def _relative_accuracy(rtol: Array, atol: Array, peak: Array) -> Array:
    """The tightest tolerance asked of any component, relative to its size."""
    loosest = jnp.where(jnp.any(rtol > 0), jnp.max(rtol), 1e-6)
    tightest = jnp.nanmin(rtol + atol / peak, initial=jnp.inf)
    return jnp.maximum(jnp.minimum(tightest, loosest), 10 * epsilon(rtol))
