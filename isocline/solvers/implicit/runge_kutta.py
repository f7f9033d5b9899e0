"""The step that all implicit Runge-Kutta methods share. A family says how to solve its stages.

The unknowns are the slopes in P k_i = f(t + c_i h, y + h Σ a_ij k_j), so nothing is divided by the
step. The slope k_0 is the last one of the step before.
"""

import abc
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import implicit_in, vary_like
from ...linalg.systems.stepping import Divisor, Matrix
from ...system.mass import Constraints, noise_of
from ...system.projection import Cut
from ...system.system import System
from ..base import AbstractTableauSolver, Attempt, Interior, Span, unless_outside
from ..stages import Stages, slopes_at
from ..tableaux.implicit import ImplicitTableau
from .base import AbstractImplicitSolver, solve_step
from .jacobian_reuse import Kept, Solved


class Point(NamedTuple):
    """All that the stages of a step depend on."""

    system: System
    span: Span
    y: Array
    slope: Array

    @property
    def h(self) -> Array:
        return self.span.h.astype(self.y.dtype)


class State(NamedTuple):
    slope: Array  # from the stage equation: in a stiff component, far smoother than the field
    field_value: Array
    history: Any  # what the family predicts its stages from
    kept: Kept


class AbstractImplicitRungeKutta(AbstractTableauSolver, AbstractImplicitSolver):
    @property
    @abc.abstractmethod
    def tableau(self) -> ImplicitTableau: ...

    @abc.abstractmethod
    def _factorise(self, system: System, jacobian: Matrix, h: Array) -> tuple[Divisor, ...]:
        """What the iteration divides by. The first is P − hγJ."""

    @abc.abstractmethod
    def _solve_stages(self, point: Point, history: Any, kept: Kept, wanted: Array) -> Solved:
        """Never differentiated."""

    @abc.abstractmethod
    def _stage_tangents(self, point: Point, slopes: Array, change: Point) -> Array:
        """The change of the slopes, from their equations and with the Jacobian at each stage."""

    def _history(self, slopes: Array, h: Array) -> Any:
        return None

    def start(self, system: System, t: Array, y: Array, slope: Array) -> State:
        value = slope if system.mass is None else system.field(t, y)
        history = self._history(self._blank(y), jnp.ones((), y.dtype))
        kept = Kept.nothing(system, functools.partial(self._factorise, system))
        return State(slope, lax.stop_gradient(value), history, kept)

    def after_cut(self, cut: Cut, state: State) -> State:
        value = cut.slope  # in the other stiff components, the stage's own slope is the better
        slope = value + cut.drained(state.slope - value)
        return state._replace(slope=slope, field_value=lax.stop_gradient(value))

    def attempt(self, system: System, span: Span, y: Array, state: State) -> Attempt:
        point = Point(system, span, y, state.slope)
        frozen, known = lax.stop_gradient((point, state))
        solved, kept = solve_step(
            *frozen[:3],
            lambda: (known.field_value, 0),
            known.kept,
            functools.partial(self._solve_stages, frozen, known.history),
            functools.partial(self._factorise, frozen.system),
            frozen.h,
            self._blank(frozen.y),
        )
        error, end_value = self._estimate(frozen, solved.slopes, kept.factors[0])

        k = Stages(list(implicit_in(self._stage_tangents, point, solved.slopes)))
        history = self._history(solved.slopes, frozen.h)
        evaluations = solved.work.evaluations + 1 + len(self.tableau.probes)
        return Attempt(
            increment=point.h * k.combine(self.tableau.b),
            error=error,
            stages=k,
            state_if_accepted=State(
                k.vectors[-1],
                end_value,
                history,
                kept.after_step(system, solved.newton, len(self.tableau.c) - 1),
            ),
            state_if_rejected=state._replace(kept=kept.for_later(system)),
            work=solved.work._replace(evaluations=evaluations),
            trouble=solved.trouble,
            noise=noise_of(self._constraints(frozen, kept)),
        )

    def interior(self, system: System, span: Span, y: Array, attempt: Attempt) -> Interior:
        bends = span.h.astype(y.dtype) * attempt.stages.combine_each(self.tableau.bend_weights)
        return Interior(bends, evaluations=0)

    def _blank(self, y: Array) -> Array:
        return vary_like(jnp.zeros((len(self.tableau.b), y.size), y.dtype), y)

    def _constraints(self, point: Point, kept: Kept) -> Constraints | None:
        return point.system.constraints(
            point.h * self.tableau.gamma, kept.jacobian, kept.factors[0], point.y
        )

    def _estimate(self, point: Point, slopes: Array, divisor: Divisor) -> tuple[Array, Array]:
        """The error of a step, and the field at its end.

        Dividing by P − hγJ keeps the embedded estimate bounded in stiff components, but hides how
        far the interpolant strays from their slow manifold. Its defect inside the step shows that.
        """
        (system, span, y, _), h, tableau, k = point, point.h, self.tableau, Stages(list(slopes))
        ts = [span.end, *(span.at(probe.theta) for probe in tableau.probes)]
        weights = [tableau.b, *(probe.value for probe in tableau.probes)]
        at_end, *inside = slopes_at(system, ts, [y + h * k.combine(w) for w in weights])
        defects = [
            p.gain * tableau.gamma * (f - system.times_mass(k.combine(p.slope)))
            for p, f in zip(tableau.probes, inside)
        ]
        embedded = system.times_mass(k.combine(tableau.e))
        errors = (jnp.abs(divisor.divide_roughly(h * x)[0]) for x in (embedded, *defects))
        error = functools.reduce(jnp.maximum, errors)
        return lax.optimization_barrier(unless_outside(error, at_end)), at_end
