"""Singly diagonally implicit methods with an explicit first stage: one matrix, stage after stage.

Kennedy & Carpenter, Diagonally implicit Runge-Kutta methods for ordinary differential equations,
2016.
"""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._plumbing import repeat, row, scan, set_row
from ...linalg.sparse.gmres import GMRES
from ...linalg.systems.stepping import LinearSolver, Matrix
from ...nonlinear.newton import Convergence
from ...nonlinear.root_finders import VeryChord
from ...system.system import System
from ..base import direct_or_gmres
from ..stages import combined, entry
from ..stepper import Stats
from ..tableaux.implicit import ImplicitTableau, esdirk_tableau
from .base import most_iterations_field, root_finder_field
from .jacobian_reuse import JacobianCache, SolvedStages, factors_to_keep
from .runge_kutta import AbstractImplicitRungeKutta, StepInputs
from .stage_equation import StageEquation, stats_of


class _DiagonallyImplicit(AbstractImplicitRungeKutta):
    linear_solver: GMRES | None = eqx.field(default=None, converter=direct_or_gmres, kw_only=True)
    _method: ClassVar[str]

    @property
    def tableau(self) -> ImplicitTableau:
        return esdirk_tableau(self._method)

    def _factorise(self, system: System, jacobian: Matrix, h: Array) -> tuple[LinearSolver, ...]:
        return tuple(
            factors_to_keep(system, system.iteration_matrix(h * gamma, jacobian))
            for gamma in self._diagonals
        )

    @property
    def _diagonals(self) -> list[float]:
        """The distinct ones, starting with γ."""
        return list(dict.fromkeys([self.tableau.gamma, *map(float, np.diag(self.tableau.a)[1:])]))

    def _first_slopes(self, inputs: StepInputs) -> Array:
        """The slopes, with only those of the first stage filled in."""
        return set_row(self._blank(inputs.y), 0, inputs.slope)

    def _completed(self, inputs: StepInputs, i: Array, slopes: Array) -> Array:
        """The slopes, with whatever else follows from stage `i`."""
        return slopes

    def _equation(self, inputs: StepInputs, i: Array, slopes: Array) -> StageEquation:
        (system, span, y, _), h, tableau = inputs, inputs.h, self.tableau
        t = span.at(entry(tableau.c, i, span.h.dtype))
        known = y + h * combined(entry(tableau.earlier, i, y.dtype), slopes)
        return StageEquation(
            system.implicit, t, span.h, known, h * entry(np.diag(tableau.a), i, y.dtype)
        )

    def _solve_stages(
        self, inputs: StepInputs, predictor: None, cache: JacobianCache, wanted: Array
    ) -> SolvedStages:
        newton, y, tableau = inputs.system.newton, inputs.y, self.tableau
        assert newton is not None
        which = np.array([0, *map(self._diagonals.index, np.diag(tableau.a)[1:])])

        def stage(i: Array, carry: SolvedStages) -> SolvedStages:
            slopes, worst, total = carry
            linear_solver = jax.tree.map(
                lambda *each: lax.select_n(entry(which, i, np.dtype(np.int32)), *each),
                *cache.factors,
            )
            guess = combined(entry(tableau.predictors, i, y.dtype), slopes)
            k, own = self._equation(inputs, i, slopes).solve(
                newton, linear_solver, guess, y, wanted & worst.converged
            )
            slopes = self._completed(
                inputs, i, set_row(slopes, i, jnp.where(worst.converged, k, 0))
            )
            worst = Convergence(own.converged, *map(jnp.maximum, own[1:], worst[1:]))
            return SolvedStages(slopes, worst, total.plus(stats_of(newton, own)))

        none = Stats.none_like(jnp.int32(0))
        start = SolvedStages(self._first_slopes(inputs), Convergence.untried(y.dtype), none)
        return repeat(1, len(tableau.c), stage, start, y)

    def _stage_tangents(self, inputs: StepInputs, slopes: Array, change: StepInputs) -> Array:
        def stage(changes: Array, i: Array) -> tuple[Array, None]:
            def along(function: Callable, changes: Array) -> tuple:
                return jax.jvp(lambda p, k: function(p, i, k), (inputs, slopes), (change, changes))

            equation, moved = along(self._equation, changes)
            changes = set_row(changes, i, equation.tangent(row(slopes, i), moved))
            return along(self._completed, changes)[1], None

        first = jax.jvp(self._first_slopes, (inputs,), (change,))[1]
        stages = jnp.arange(1, len(self.tableau.c), dtype=jnp.int32)
        return scan(stage, first, stages, slopes)[0]


class ImplicitEuler(_DiagonallyImplicit):
    """Order 1, L-stable, with a linear interpolant."""

    root_finder: VeryChord | None = root_finder_field()
    root_find_max_steps: int | None = most_iterations_field()
    _method = "implicit_euler"


class AbstractESDIRK(_DiagonallyImplicit):
    """A diagonally implicit method. `scan_kind` is accepted and changes nothing."""

    scan_kind: str | None = eqx.field(default=None, static=True)
    root_finder: VeryChord | None = root_finder_field()
    root_find_max_steps: int | None = most_iterations_field()


class TRBDF2(AbstractESDIRK):
    """Bank et al. (1985): order 2, L-stable, with the estimate of Hosea & Shampine (1996)."""

    _method = "trbdf2"


class Kvaerno3(AbstractESDIRK):
    """Kværnø (2004): order 3(2), L-stable."""

    _method = "kvaerno3"


class Kvaerno4(AbstractESDIRK):
    """Kværnø (2004): order 4(3), L-stable. It evaluates the field 15% beyond the end of a step."""

    _method = "kvaerno4"


class Kvaerno5(AbstractESDIRK):
    """Kværnø (2004): order 5(4), L-stable. It evaluates the field 23% beyond the end of a step."""

    _method = "kvaerno5"
