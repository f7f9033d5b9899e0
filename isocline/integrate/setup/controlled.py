"""What an equation with controls adds to the setup: tstops, and a solver that fits its noise."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._plumbing import Traced, epsilon, nan_to_num
from ..._plumbing.arguments import warn_user
from ...errors import causes
from ...paths.piecewise import Piecewise
from ...solvers.implicit.esdirk import ImplicitEuler
from ...solvers.setup import prepared_term
from ...solvers.step_doubling import HalfSolver
from ...solvers.stepper import Stepper
from ...solvers.stochastic.drift_implicit import DriftImplicitEuler
from ...system.controls import Controls
from ...system.layout import Layout
from ...system.system import System
from ...terms.base import AbstractTerm
from ...terms.drivers import checked_rates, driven_terms, unseen_change
from ..common.input_checks import Fault, fault_where
from ..common.time import Interval, Time
from ..controllers import AbstractAdaptiveStepSizeController
from ..events.handler import ConditionHandler
from ..loop.problem import Problem
from ..output.saveat import is_sub
from .arguments import Options, SolveArguments

_ROUNDING_ULPS = 8
_MOST_UNRESOLVED = 0.1  # of the interval, between tstops that happen to lie close together


def with_controls_prepared(
    arguments: SolveArguments, interval: Interval
) -> tuple[SolveArguments, AbstractTerm, list[Fault]]:
    """The arguments with any further tstops, the term for their solver, and faults of its paths."""
    options, solver, t0 = arguments.options, arguments.solver, interval.start.value
    is_adaptive = isinstance(options.controller, AbstractAdaptiveStepSizeController)
    term, paths = prepared_term(arguments.term, solver, t0, is_adaptive)
    if not driven_terms(arguments.term):
        return arguments, term, []
    steps, jumps, are_declared = options.given_tstops
    jumps = [*jumps, *(Time.of(path.ts, t0.dtype) for path in paths)]
    if driven_terms(term):
        solver = _with_explicit_noise(solver, is_adaptive)
        if is_adaptive:  # no estimate says how far the noise strays from the line through a step
            subs = jax.tree.leaves(arguments.subs, is_leaf=is_sub)
            steps = [*steps, *(sub.ts for sub in subs if sub.ts is not None and len(sub.ts.value))]
    given = options.given_tstops._replace(
        steps=steps, jumps=jumps, are_declared=are_declared or bool(paths)
    )
    options = dataclasses.replace(options, given_tstops=given)
    faults = [_jump_of(path, interval) for path in paths]
    return dataclasses.replace(arguments, solver=solver, options=options), term, faults


def _with_explicit_noise(solver: Stepper, is_adaptive: bool) -> Stepper:
    """A step that is implicit in the noise too has no bounded moments."""
    if isinstance(solver, HalfSolver):
        return HalfSolver(_with_explicit_noise(solver.solver, False))  # pyright: ignore[reportArgumentType]
    if type(solver) is not ImplicitEuler:
        return solver
    own = DriftImplicitEuler.like(solver)
    return HalfSolver(own) if is_adaptive else own


def _jump_of(path: Piecewise, interval: Interval) -> Fault:
    def values(left: bool) -> Array:
        own = path.evaluate(path.ts, left=left)
        return jax.vmap(lambda row: Layout.of(row).flatten(row))(own)

    before, after = jax.lax.stop_gradient((values(True), values(False)))
    # The terms of a cubic may be far larger than its change, and are rounded as such.
    size, change = (jnp.nanmax(jnp.abs(x), 0, keepdims=True) for x in (before, before - before[:1]))
    rounding = _ROUNDING_ULPS * epsilon(size) * size + epsilon(size, 0.5) * change
    is_met = interval.contains(Time.of(path.ts, interval.direction.dtype))
    jumps = is_met & jnp.any(jnp.abs(after - before) > rounding, axis=1)
    return fault_where(causes.CONTROL_JUMPS, jumps, path.ts)


def with_check_of_rates(
    system: System, term: AbstractTerm, t0: Array, y0: Array, args: Any
) -> System:
    """For adaptive steps, whose stages could pass over a steep rise of a smooth control."""
    layout = system.layout

    def change(t0: Array, y: Array, t1: Array) -> Array:
        return layout.flatten(unseen_change(term, t0, t1, layout.unflatten(y), args))

    if not checked_rates(term):
        return system
    return dataclasses.replace(system, unseen_change=Traced(change, t0, y0, t0))


def with_error_estimate(solver: Stepper, controls: Controls) -> Stepper:
    """For adaptive steps: a solver whose estimate sees the error that the controls make."""
    if (
        solver.calculus == "ito"
        and (solver.strong_order(None) or 0) < 1
        and not controls.is_additive
    ):
        raise ValueError(
            "With adaptive steps and noise that reads `y`, Euler's method converges to the wrong "
            "solution. Use `HalfSolver(ItoMilstein())`, or for a stiff drift "
            "`HalfSolver(DriftImplicitMilstein())`; or take fixed steps."
        )
    if not solver.has_error_estimate:
        raise ValueError(
            f"`solver={type(solver).__name__}()` has no error estimate, which adaptive steps need. "
            "Wrap it in `HalfSolver`, or take fixed steps."
        )
    is_blind = not (controls.is_stochastic and solver.estimates_error_of(controls))
    if is_blind and not isinstance(solver, HalfSolver):
        return HalfSolver(solver)  # pyright: ignore[reportArgumentType]
    return solver


def faults_of_trees(problem: Problem) -> list[Fault]:
    """Steps that are known to be shorter than a Brownian tree resolves."""
    controls, controller, interval = problem.system.controls, problem.controller, problem.interval
    if controls is None or (resolution := controls.resolution) is None:
        return []
    resolution = resolution.astype(interval.direction.dtype)
    # Times that were summed up or rounded may fall just short.
    slack = jnp.maximum(interval.slack(interval.start.value), interval.slack(interval.end.value))
    slack = jnp.minimum(nan_to_num(slack), resolution / 16)

    def is_short(steps: Array) -> Array:
        return (steps > slack) & (steps < resolution - slack)

    pieces = 1 if controller.is_adaptive else problem.solver.traits.pieces
    steps = controller.longest_steps(interval) / pieces
    faults = [fault_where(causes.COARSE_TREE, is_short(steps), steps)]
    if (tstops := problem.tstops) is not None:
        gaps = interval.distance(tstops.times.at(slice(-1)), tstops.times.at(slice(1, None)))
        is_close = is_short(gaps) & (jnp.arange(len(gaps), dtype=jnp.int32) < tstops.last)
        is_common = jnp.sum(jnp.where(is_close, gaps, 0)) > _MOST_UNRESOLVED * interval.length
        faults.append(fault_where(causes.COARSE_TREE, is_close & is_common, gaps))
    return faults


def warn_of_long_steps(problem: Problem, options: Options) -> None:
    """No error estimate says how far the noise strays from the line through a step."""
    controls, events = problem.system.controls, problem.events
    if controls is None or not (controls.is_stochastic and problem.controller.is_adaptive):
        return
    watches = isinstance(events, ConditionHandler) and (
        events.locates_roots or events.conditions.nothing().boolean.size
    )
    if (watches or options.dense) and getattr(options.controller, "dtmax", None) is None:
        warn_user(
            "With noise, events and dense output see only the straight line through each step, and "
            "no tolerance keeps the steps short enough for that: crossings are missed, and the "
            "variance is too small. Give the `PIDController` a `dtmax`, or take fixed steps."
        )
