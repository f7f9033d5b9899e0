"""Roots at the edge of the field's domain, as that of h = 0 is for √h. Nothing is differentiated.

No step can cross such a root, so the steps close in on it until they vanish. Just before that, it
counts as met: what is left of the way is lost in the rounding of the time or of the condition.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import all_finite, cond_any
from ..loop.acceptance import shortest_step
from ..loop.problem import Problem
from ..loop.state import StepState
from ..output.recorders import Step
from .conditions import Conditions, any_of, rates
from .root_finding import Crossing
from .state import CLEAR, Margins, is_wanted

# In units of the shortest step: one that is about to vanish, and how far ahead a root may lie.
_VANISHING, _REACH = 2**16, 2**10
_OVERSHOOT = 4  # where the field is tried, as a multiple of the way to the root


def is_vanishing(problem: Problem, state: StepState, h: Array) -> Array:
    return lax.stop_gradient(jnp.abs(h) <= _VANISHING * shortest_step(problem, state))


def with_roots_at_edge(
    problem: Problem,
    conditions: Conditions,
    current: StepState,
    step: Step,
    found: Crossing,
    margins: Margins,
    wanted: Array,
) -> Crossing:
    """What the search has `found`; or if nothing, any such roots just past the end of the step."""
    (_, h, interpolant), t, roots = step.segment, step.end.value, found.roots

    def at_edge() -> Array:
        (rate,) = rates(conditions.real, t, interpolant.y1, [(h, interpolant.increment)])
        sign, gap = jnp.sign(roots.values), jnp.abs(roots.values)
        reach = _REACH * shortest_step(problem, current) * jnp.abs(rate / h)
        is_near = (roots.state == CLEAR) & (sign * rate < 0) & (gap <= margins.noise + reach)
        is_near &= is_wanted(conditions, sign)
        steps = _OVERSHOOT * jnp.max(jnp.where(is_near, (gap + margins.noise) / jnp.abs(rate), 0))
        beyond = interpolant.y1 + steps.astype(interpolant.y1.dtype) * interpolant.increment
        return is_near & ~all_finite(problem.system.field(t + steps * h, beyond))

    is_due = wanted & is_vanishing(problem, current, h) & (found.theta == 1) & ~any_of(found.fired)
    met = cond_any(is_due, at_edge, jnp.zeros_like(found.fired), interpolant.y1)
    roots = roots._replace(side=jnp.where(met, -jnp.sign(roots.values), roots.side))
    return found._replace(roots=roots, touched=found.touched | met, fired=found.fired | met)
