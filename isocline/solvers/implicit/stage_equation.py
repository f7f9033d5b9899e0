"""One implicit equation the size of the system: a diagonally implicit stage, or a BDF step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...linalg.systems.stepping import LinearSolver, Matrix, factorise, linear_solver_of
from ...nonlinear.corrector import Corrector
from ...nonlinear.newton import Convergence, Correction, Iterate, Newton, Roundoff
from ...system.jacobian import linearise
from ...system.system import System
from ..stepper import Stats
from .jacobian_reuse import JacobianCache, SolvedStages


class StageEquation(NamedTuple):
    """P k = f(t, known + h_gamma k), for the slope k, in a step of size `h`."""

    system: System
    t: Array
    h: Array
    known: Array
    h_gamma: Array

    def stage(self, k: Array) -> Array:
        return self.known + self.h_gamma * k

    def solve(
        self,
        newton: Newton,
        cached: LinearSolver,
        guess: Array,
        y: Array,
        wanted: Array,
        roundoff: Roundoff = Roundoff(),
    ) -> tuple[Array, Convergence]:
        """`cached` solves with P − h_gamma J, and `y` the start of the step."""

        def correct(k: Array) -> Correction:
            residual, value = self._residual(k)
            matrix = newton.linear_solver(cached, lambda: linear_solver_of(self._matrix(k, value)))
            change, iterations = matrix.solve_inexact(residual, self.h_gamma)
            return Correction(
                self.h.astype(y.dtype) * residual,
                change,
                self.h_gamma * change,
                self.stage(k + change),
                self.known,
                lambda move: move / self.h_gamma,
                matrix.failure,
                iterations,
            )

        first = newton.guess(lambda: guess, lambda: (y - self.known) / self.h_gamma)
        return newton.solve(correct, first, y, wanted, roundoff)

    def correct(self, cache: JacobianCache, guess: Array, y: Array, wanted: Array) -> SolvedStages:
        """`solve`, from the prediction of a multistep method."""

        def correction(last: Iterate, residual: Array) -> Correction:
            # Factors for another step are right for slow modes, and off by the ratio of the steps
            # for fast ones. Every other correction suits each.
            factor = jnp.where(last.outcome.iterations % 2 == 0, 1, cache.h / self.h_gamma)
            move = factor * cache.factors.solve(residual)
            change = slope_for(move)
            stage = self.stage(last.slopes + change)
            failure = cache.factors.failure
            return Correction(residual, change, move, stage, self.known, slope_for, failure)

        def slope_for(move: Array) -> Array:
            return move / self.h_gamma

        assert self.system.newton is not None
        slope, outcome, evaluations = Corrector.like(self.system.newton, cache.rate).corrected(
            lambda k: self.h_gamma * self._residual(k)[0], correction, guess, y, wanted
        )
        return SolvedStages(slope, outcome, Stats(evaluations))

    def tangent(self, k: Array, change: "StageEquation") -> Array:
        """How the solution `k` moves with the equation."""
        _, moved, value = jax.jvp(lambda own: own._residual(k), (self,), (change,), has_aux=True)
        return factorise(self._matrix(k, value)).solve(moved)

    def _residual(self, k: Array) -> tuple[Array, Array]:
        value = self.system.field(self.t, self.stage(k))
        return value - self.system.mass.matvec(k), value

    def _matrix(self, k: Array, value: Array) -> Matrix:
        jacobian = linearise(self.system, self.t, self.h, self.stage(k), value).jacobian
        return self.system.iteration_matrix(self.h_gamma, jacobian)


def stats_of(newton: Newton, outcome: Convergence) -> Stats:
    renewals = newton.factorisations(outcome)
    return Stats(outcome.iterations, renewals, renewals, outcome.linear_iterations)
