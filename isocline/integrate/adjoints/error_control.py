"""Steps that hold the error of a derivative too, and not that of the state alone.

The derivative of a step's error estimate estimates the error of its derivative. So the solve is
taken again with one tangent, and both are tested, as with the sensitivities of CVODES: Serban &
Hindmarsh (2005), Proc. IDETC/CIE, DETC2005-85597. Forward mode has its own tangent. Reverse mode
takes a probe, in a pseudo-random direction in which every input has a like effect.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import (
    Traced,
    cond_any,
    epsilon,
    is_tracer,
    pseudo_random_like,
    select,
    tiny,
    vary_like,
)
from ..._plumbing.derivatives import Leaves, as_function_of
from ..._plumbing.kernels import distinct_leaves
from ..._plumbing.programs import if_possible
from ..._plumbing.tangents import largest_over_directions, tangent_of
from ...errors import causes
from ...solvers.implicit.jacobian_reuse import JacobianCache
from ...system.consistent_init import ConsistencyEquations
from ...system.gauge import ErrorGauge, Tree, unfiltered
from ...system.layout import Layout
from ..controllers.tolerance import Tolerance
from ..loop.acceptance import shortest_step
from ..loop.loop import advance
from ..loop.problem import Problem
from ..loop.state import LoopState, StepState, is_running
from ..loop.step import one_sided_time
from ..output.recorders import Recording
from ..setup.arguments import NO_STEP_LIMIT
from ..setup.integrator import Integrator
from .base import floating
from .survey import Scales, Survey

# The tangent's tolerances are this many times the state's.
_LOOSENING = 3
# A tangent below this share of what its direction would suggest is held to an absolute tolerance.
_LEAST_LEVEL = 1e-4
_ROUNDING_ULPS = 16
# The derivative may take this many attempts, or twice `max_steps` if that is more.
_LEAST_STEP_LIMIT = 2**17
_SHORTEST_STEPS = 16  # it rejects no step within this many of the shortest


def can_control(integrator: Integrator) -> bool:
    problem = integrator.problem
    functions = Traced.all_in((problem.system, problem.events))
    # With noise, shorter steps would give the derivative of another approximation to the path.
    is_refinable = problem.controller.is_adaptive and problem.system.controls is None
    return is_refinable and all(own.has_forward_mode() for own in functions)


def step_limit(problem: Problem) -> int:
    return min(max(2 * problem.max_steps, _LEAST_STEP_LIMIT), NO_STEP_LIMIT)


class TangentGauge(ErrorGauge):
    """Reports a tangent's error as the error of the state that would be as far from its tolerance.

    The tangent is scaled until its largest component is as large as the state's own. Then the
    state's tolerances apply to it.
    """

    tolerance: Tolerance
    size: Array  # of each component of the state
    atol: Array  # for that size
    effect: Array  # the size of tangent that its direction suggests, as a share of that
    is_on: Array

    def tracked(self, tree: Tree) -> Tree:
        return tree

    def error(
        self,
        estimate: Array,
        y: Array,
        increment: Array,
        filtered: Callable[[Array], Array] = unfiltered,
    ) -> Array:
        tolerance = self.tolerance
        ends = y, y + increment
        tangent = jnp.maximum(*(_finite(tolerance.layout.magnitude(tangent_of(x))) for x in ends))
        level = jnp.maximum(jnp.max(tangent / self.size), _LEAST_LEVEL * self.effect)
        # A tangent that dies away keeps the rounding errors of the terms that cancel in it.
        rounding = _ROUNDING_ULPS * epsilon(y) * self.size * jnp.maximum(level, self.effect)
        allowed = _LOOSENING * (tolerance.rtol * tangent + level * self.atol) + rounding
        scale = tolerance.scale(*lax.stop_gradient(ends))
        if estimate.ndim > 1:
            allowed, scale = allowed[None], scale[None]
        ratio = jnp.where(self.is_on, _finite(jnp.abs(filtered(tangent_of(estimate))) / allowed), 0)
        own = jnp.abs(filtered(lax.stop_gradient(estimate)))
        return lax.stop_gradient(jnp.maximum(own, largest_over_directions(ratio, own) * scale))


class _Rejection(NamedTuple):
    """The latest. No longer step is tried before its end, for a kink may lie there.

    The estimate of a long step across a kink can vanish by chance, and each try is one more chance.
    """

    size: Array
    remaining: Array


class ErrorControl(NamedTuple):
    """For one sweep over a solve that has been surveyed."""

    gauge: TangentGauge
    first_step: Array
    end: LoopState  # of that solve
    effect_near: Callable[[Array, Array], Array] | None  # of the direction, if it moves the field

    def begin(self, first: LoopState) -> LoopState:
        zero = jnp.zeros_like(first.h_abs)
        own = first.controller_state, _Rejection(zero, zero), self.gauge.effect
        return first._replace(controller_state=vary_like(own, first))

    def advance(
        self, problem: Problem, loop_state: LoopState, recordings: list[Recording], running: Array
    ) -> tuple[LoopState, list[Recording], Array]:
        """`advance`, which also tests the tangent of the innermost `jax.jvp`."""
        # A derivative with a singularity must not make the steps vanish.
        shortest = jnp.maximum(
            _SHORTEST_STEPS * shortest_step(problem, loop_state.step_state),
            epsilon(self.gauge.size) * self.first_step,
        )
        is_on = self.gauge.is_on & (loop_state.h_abs > problem.controller.bounded(shortest))
        controller_state, rejection, effect = loop_state.controller_state
        gauge = dataclasses.replace(self.gauge, is_on=is_on, effect=effect)
        problem = dataclasses.replace(
            problem,
            system=dataclasses.replace(problem.system, gauge=gauge),
            max_steps=step_limit(problem),
        )
        before = loop_state._replace(controller_state=controller_state)
        after, recordings, h_abs = advance(problem, before, recordings, running)
        is_rejected = is_on & running & (after.accepted == before.accepted)
        passed = rejection._replace(remaining=rejection.remaining - h_abs)
        rejection = select(is_rejected, _Rejection(h_abs, h_abs), passed)
        longest = jnp.where(rejection.remaining > 0, rejection.size, jnp.inf)
        if (effect_near := self.effect_near) is not None:
            # The samples may have missed where a parameter acts, and its rounding errors there.
            t, y = lax.stop_gradient((before.step_state.t.value, before.step_state.y))
            here = cond_any(is_rejected, lambda: effect_near(t, y), jnp.zeros_like(effect), y)
            effect = jnp.maximum(effect, here)
        controller_state = after.controller_state, rejection, lax.stop_gradient(effect)
        after = after._replace(
            h_abs=jnp.minimum(after.h_abs, longest), controller_state=controller_state
        )
        return after, recordings, h_abs

    def stopping_with_failure(self, loop_state: LoopState) -> LoopState:
        """A solve that failed is not refined, and its replay goes no further than it did."""
        is_over = (self.end.status != causes.NONE) & (loop_state.attempts >= self.end.attempts)
        status = jnp.where(is_over & is_running(loop_state), self.end.status, loop_state.status)
        return loop_state._replace(status=status)


class Surveyed:
    """A solve that has been surveyed, as a function of the arrays that are differentiated."""

    def __init__(
        self,
        integrator_of: Callable[[Leaves], Integrator],
        parameters: Leaves,
        end: LoopState,
        survey: Survey,
        is_refined: Array,
    ):
        self.is_refined = is_refined
        self.integrator_of, self.parameters, self.end = integrator_of, parameters, end
        self.integrator = integrator = integrator_of(parameters)
        self.inner = _places(parameters, (integrator.system, integrator.problem.events))
        self.moves_start = len(_places(parameters, integrator)) < len(parameters)
        self.tolerance = integrator.problem.controller.tolerances()
        given = integrator.problem, self.tolerance, survey, end.step_state.t
        self.scales = Scales(*lax.stop_gradient(given))

    @staticmethod
    def inputs_of(integrator: Integrator) -> tuple[Callable[[Leaves], Integrator], Leaves]:
        """As a function of the initial state and of all that its functions close over."""
        functions = Traced.all_in((integrator.system, integrator.problem.events))
        given = [integrator.y0, *(x for own in functions for x in own.constants if is_tracer(x))]
        inputs = {id(x) for x in given if eqx.is_inexact_array(x)}
        if (delays := integrator.problem.delays) is not None:
            inputs -= set(map(id, delays.blank))
        parameters, integrator_of = distinct_leaves(integrator, lambda x: id(x) in inputs)
        return integrator_of, parameters

    def _field(self, constants: Leaves, t: Array, y: Array) -> Array:
        return self._of_constants(constants).system.field(t, y)

    def _of_constants(self, constants: Leaves) -> Integrator:
        return as_function_of(self.integrator_of, self.parameters, self.inner)(constants)

    def _control(self, level: Array, first_step: Array, change: Leaves) -> ErrorControl:
        effect = level.astype(self.scales.size.dtype)
        gauge = TangentGauge(
            self.tolerance, self.scales.size, self.scales.atol, effect, self.is_refined
        )
        constants = lax.stop_gradient([self.parameters[i] for i in self.inner])
        effect_near = functools.partial(self.scales.effect_near, self._field, constants, change)
        fixed = lax.stop_gradient((gauge, first_step, self.end))
        return ErrorControl(*fixed, effect_near if constants else None)

    def control_along(self, tangents: Leaves, first_step: Array) -> ErrorControl:
        tangents, size = lax.stop_gradient(tangents), self.scales.size
        start = jax.jvp(lambda own: self.integrator_of(own).y0, (self.parameters,), (tangents,))[1]
        level = jnp.max(jnp.abs(start) / size)
        frozen = lax.stop_gradient(self.parameters)
        constants, change = ([x[i] for i in self.inner] for x in (frozen, tangents))
        if constants:
            level = jnp.maximum(level, self.scales.effect(self._field, constants, change))
        return self._control(level, first_step, change)

    def probe(self) -> tuple["Probe", LoopState]:
        """With the first state of the loop that carries it."""
        first = vary_like(self.integrator.begin(self.integrator.initial_state())[0], self.end)
        moving, size = [self.parameters[i] for i in self.inner], self.scales.size
        constants = lax.stop_gradient(moving)
        direction, level = [], jnp.array(self.moves_start)
        if constants:
            layout = Layout.of(constants)
            own = layout.flatten(constants)
            effects = if_possible(lambda _: self.scales.effects(self._field, constants), own)
            effects = jnp.zeros_like(own) if effects is None else effects  # with no reverse mode
            has_effect = effects > tiny(effects, 0.5)
            steps = jnp.where(has_effect, 1 / effects, jnp.where(own != 0, jnp.abs(own), 1))
            direction = layout.unflatten(_finite(steps) * pseudo_random_like(steps, 1))
            level |= jnp.any(has_effect)
        seed = size * pseudo_random_like(size) if self.moves_start else jnp.zeros_like(size)

        def start(constants: Leaves, y0: Array) -> Any:
            integrator = self._of_constants(constants)
            if (system := integrator.system).has_mass:
                t = one_sided_time(integrator.problem, lax.stop_gradient(first.step_state))
                point = system, t, integrator.interval.probe, system.mass.matvec(y0)
                y0 = ConsistencyEquations(*point).with_implicit_derivative(y0)
            return _moving(dataclasses.replace(integrator, y0=y0).initial_state().step_state)

        primals = constants, lax.stop_gradient(self.integrator.y0)
        change = jax.tree.map(vary_like, lax.stop_gradient((direction, seed)), primals)
        tangent = _carried(jax.jvp(start, primals, change)[1], first)
        probe = Probe(
            self._control(level, first.h_abs, change[0]), self._of_constants, moving, change[0]
        )
        first = probe.control.begin(first)
        if (past := first.past) is not None:
            first = first._replace(past=past._replace(tangent=floating(past.ring)))  # zeros
        return probe, first._replace(controller_state=(first.controller_state, tangent))


class Probe(NamedTuple):
    """One tangent beside the state. A loop carries it with the controller's state."""

    control: ErrorControl
    integrator_of: Callable[[Leaves], Integrator]
    constants: Leaves
    direction: Leaves

    def advance(
        self, adapted: Callable[[Problem], Problem], loop_state: LoopState, running: Array
    ) -> tuple[LoopState, Array]:
        """One turn of the loop for the `adapted` problem, and the size of the step attempted."""
        controller_state, tangent = loop_state.controller_state

        past = loop_state.past

        def turn(constants: Leaves, moving: StepState, ring: Any) -> tuple[tuple, tuple]:
            step_state = with_matrices(moving, loop_state.step_state)
            own = loop_state._replace(step_state=step_state, controller_state=controller_state)
            own = own._replace(past=past and past._replace(ring=eqx.combine(ring, past.ring)))
            problem = adapted(self.integrator_of(constants).problem)
            after, _, h_abs = self.control.advance(problem, own, [], running)
            return (_moving(after.step_state), after.past and floating(after.past.ring)), (
                after,
                h_abs,
            )

        primals = self.constants, _moving(loop_state.step_state), past and floating(past.ring)
        changes = self.direction, tangent, past and past.tangent
        _, (tangent, of_ring), (after, h_abs) = jax.jvp(turn, primals, changes, has_aux=True)
        return after._replace(
            controller_state=(after.controller_state, _carried(tangent, after)),
            past=after.past and after.past._replace(tangent=lax.stop_gradient(of_ring)),
        ), h_abs


def _is_cache(node: Any) -> bool:
    return isinstance(node, JacobianCache)


def without_matrices(state: StepState) -> StepState:
    """With None for a kept Jacobian and its factors: they have no tangent, and differ by route."""
    return eqx.filter(state, lambda node: not _is_cache(node), is_leaf=_is_cache)


def with_matrices(state: StepState, other: StepState) -> StepState:
    """All that `state` lacks is taken from the `other`."""
    return eqx.combine(state, other, is_leaf=_is_cache)


def _moving(state: StepState) -> StepState:
    """Its parts that have a tangent, with None for the others."""
    state = without_matrices(state._replace(compensation=None, event_state=None))
    return eqx.filter(state, eqx.is_inexact_array)


def _carried(tangent: StepState, like: LoopState) -> StepState:
    """An infinite slope on the way does not put the probe out for good."""
    return vary_like(lax.stop_gradient(jax.tree.map(_finite, tangent)), like.step_state)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _places(parameters: Leaves, tree: Any) -> tuple[int, ...]:
    """Of the parameters that some function in `tree` closes over."""
    constants = {id(x) for own in Traced.all_in(tree) for x in own.constants}
    return tuple(i for i, x in enumerate(parameters) if id(x) in constants)
