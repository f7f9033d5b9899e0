"""The step that all implicit Runge-Kutta methods share. A family says how to solve its stages.

The unknowns are the slopes k_i = f(t + c_i h, y + h Σ a_ij k_j), so nothing is divided by the step.
The slope k_0 is the last one of the step before.
"""

import abc
import functools
import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import any_member, implicit, select, this_member, vary_like
from ..errors import causes
from ..linalg.systems.stepping import Divisor
from .base import AbstractAdaptiveSolver, Attempt, Interior, Span, Work, unless_outside
from .implicit_tableau import ImplicitTableau
from .newton import Convergence
from .reuse import Kept
from .stages import Stages, slopes_at
from .system import System


class Point(NamedTuple):
    """All that the stages of a step depend on."""

    system: System
    span: Span
    y: Array
    slope: Array

    @property
    def h(self) -> Array:
        return self.span.h.astype(self.y.dtype)


class Solved(NamedTuple):
    slopes: Array  # by stage
    newton: Convergence  # the worst of the stages
    work: Work


class _State(NamedTuple):
    slope: Array  # from the stage equation: in a stiff component, far smoother than the field
    field_value: Array
    history: Any  # what the family predicts its stages from
    kept: Kept


class AbstractImplicitSolver(AbstractAdaptiveSolver):
    """An implicit Runge-Kutta method.

    Attributes:
        root_finder: A `VeryChord` or an Optimistix root finder, whose `rtol` and `atol` bind the
            Newton iteration where they are tighter than the controller's. The rest is unused.
        root_find_max_steps: The most iterations: by default 7, or 50 with fixed steps.
    """

    root_finder: eqx.AbstractVar[Any]
    root_find_max_steps: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        most = self.root_find_max_steps
        if most is not None and (not hasattr(most, "__index__") or operator.index(most) < 2):
            raise ValueError(
                f"`root_find_max_steps` must be an integer of at least 2, not {most!r}: it takes "
                "two iterations to see that they converge."
            )

    @property
    @abc.abstractmethod
    def tableau(self) -> ImplicitTableau: ...

    @abc.abstractmethod
    def _factorise(self, jacobian: Array, h: Array) -> tuple[Divisor, ...]:
        """What the iteration divides by. The first is I − hγJ."""

    @abc.abstractmethod
    def _solve_stages(self, point: Point, history: Any, factors: tuple, wanted: Array) -> Solved:
        """Never differentiated."""

    @abc.abstractmethod
    def _stage_tangents(self, point: Point, slopes: Array, change: Point) -> Array:
        """The change of the slopes, from their equations and with the Jacobian at each stage."""

    def _history(self, slopes: Array, h: Array) -> Any:
        return None

    def order(self, terms: Any) -> int:
        return self.tableau.order

    def error_order(self, terms: Any) -> int:
        return self.tableau.error_order

    @property
    def interpolant_degree(self) -> int:
        return len(self.tableau.bend_weights) + 1

    def start(self, system: System, t: Array, y: Array, slope: Array) -> _State:
        history = self._history(
            jnp.zeros((len(self.tableau.c), y.size), y.dtype), jnp.ones((), y.dtype)
        )
        return _State(slope, lax.stop_gradient(slope), history, Kept.nothing(y, self._factorise))

    def attempt(self, system: System, span: Span, y: Array, state: _State) -> Attempt:
        point = Point(system, span, y, state.slope)
        frozen, state_value = lax.stop_gradient((point, state))
        solved, kept = self._solve(frozen, state_value)
        error, end_value = self._estimate(frozen, solved.slopes, kept.factors[0])

        k = Stages(list(self._differentiable(point, solved.slopes)))
        history = self._history(solved.slopes, frozen.h)
        accepted = _State(k.vectors[-1], end_value, history, kept.after_step(solved.newton))
        cause = jnp.where(
            jnp.all(jnp.isfinite(solved.slopes)), causes.NEWTON_FAILED, causes.NONFINITE_STEP
        )
        return Attempt(
            increment=point.h * k.combine(self.tableau.b),
            error=error,
            stages=k,
            state_if_accepted=accepted,
            state_if_rejected=state._replace(kept=kept),
            work=solved.work._replace(
                evaluations=solved.work.evaluations + 1 + len(self.tableau.probes)
            ),
            trouble=jnp.where(solved.newton.converged, causes.NONE, cause),
        )

    def interior(self, system: System, span: Span, y: Array, attempt: Attempt) -> Interior:
        bends = span.h.astype(y.dtype) * attempt.stages.combine_each(self.tableau.bend_weights)
        return Interior(bends, evaluations=0)

    def next_length(self, attempt: Attempt, attempted: Array, proposed: Array) -> Array:
        converged = attempt.trouble == causes.NONE
        return attempt.state_if_accepted.kept.next_length(attempted, proposed, converged)

    def _solve(self, point: Point, state: _State) -> tuple[Solved, Kept]:
        """Tries with the Jacobian that was kept, and if that fails, with a new one."""
        system, span, y, _ = point

        def try_once(carry: tuple[Solved, Kept, Array]) -> tuple[Solved, Kept, Array]:
            before, kept, wanted = carry
            wanted = this_member(wanted)
            kept, preparation = kept.prepared(system, span, y, state.field_value, self._factorise)
            solved = self._solve_stages(point, state.history, kept.factors, wanted)
            work = jax.tree.map(lambda *counts: sum(counts), before.work, preparation, solved.work)
            kept = select(solved.newton.converged, kept, kept.after_failure())
            return select(wanted, (solved._replace(work=work), kept, kept.is_worn), carry)

        zero, slopes = jnp.int32(0), jnp.zeros((len(self.tableau.c), y.size), y.dtype)
        newton = Convergence(jnp.array(True), zero, jnp.zeros((), y.dtype))
        start = Solved(slopes, newton, Work(zero, zero, zero)), state.kept, span.h != 0
        solved, kept, _ = lax.while_loop(lambda c: any_member(c[2]), try_once, vary_like(start, y))
        # A step of zero has the slope of its start in every stage.
        return solved._replace(slopes=jnp.where(span.h == 0, point.slope, solved.slopes)), kept

    def _estimate(self, point: Point, slopes: Array, divisor: Divisor) -> tuple[Array, Array]:
        """The error of a step, and the field at its end.

        Dividing by I − hγJ keeps the embedded estimate bounded in stiff components, but hides how
        far the interpolant strays from their slow manifold. Its defect inside the step shows that.
        """
        (system, span, y, _), h, tableau, k = point, point.h, self.tableau, Stages(list(slopes))
        ts = [span.end, *(span.at(probe.theta) for probe in tableau.probes)]
        weights = [tableau.b, *(probe.value for probe in tableau.probes)]
        at_end, *inside = slopes_at(system, ts, [y + h * k.combine(w) for w in weights])
        defects = [
            p.gain * tableau.gamma * (f - k.combine(p.slope))
            for p, f in zip(tableau.probes, inside)
        ]
        errors = (jnp.abs(divisor.divide(h * x)) for x in (k.combine(tableau.e), *defects))
        error = unless_outside(functools.reduce(jnp.maximum, errors), at_end)
        return lax.optimization_barrier(error), at_end

    def _differentiable(self, point: Point, slopes: Array) -> Array:
        leaves, structure = jax.tree.flatten(point)

        def rule(inputs: tuple, slopes: Array, frozen: None, tangents: tuple) -> Array:
            point, change = (jax.tree.unflatten(structure, x) for x in (inputs, tangents))
            return self._stage_tangents(point, slopes, change)

        return implicit(rule, tuple(map(jnp.asarray, leaves)), slopes)


def combined(weights: np.ndarray | Array, slopes: Array) -> Array:
    """Σ_j weights[..., j] slopes[j]."""
    return jnp.sum(jnp.asarray(weights, slopes.dtype)[..., None] * slopes, axis=-2)
