"""One implicit equation the size of the system: a diagonally implicit stage, or a BDF step."""

from typing import NamedTuple

import jax
from jax import Array

from ...linalg.systems.stepping import LinearSolver, Matrix, factorise, linear_solver_of
from ...nonlinear.newton import Convergence, Correction, Newton
from ...system.jacobian import linearise
from ...system.mass import ConstraintRoundoff
from ...system.system import System
from ..base import Stats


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
        linear_solver: LinearSolver,
        guess: Array,
        y: Array,
        wanted: Array,
        constraints: ConstraintRoundoff | None = None,
    ) -> tuple[Array, Convergence]:
        """`linear_solver` is P − h_gamma J, and `y` the start of the step."""

        def correct(k: Array) -> Correction:
            residual, value = self._residual(k)
            matrix = (
                linear_solver_of(self._matrix(k, value)) if newton.full_newton else linear_solver
            )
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

        # A stiff slope over a long fixed step would carry a guess far off, so that starts at y.
        if newton.full_newton:
            return newton.solve(correct, (y - self.known) / self.h_gamma, y, wanted)
        return newton.solve(correct, guess, y, wanted, constraints)

    def tangent(self, k: Array, change: "StageEquation") -> Array:
        """How the solution `k` moves with the equation."""
        _, moved, value = jax.jvp(lambda own: own._residual(k), (self,), (change,), has_aux=True)
        return factorise(self._matrix(k, value)).solve(moved)

    def _residual(self, k: Array) -> tuple[Array, Array]:
        value = self.system.field(self.t, self.stage(k))
        return value - self.system.mass_matvec(k), value

    def _matrix(self, k: Array, value: Array) -> Matrix:
        jacobian = linearise(self.system, self.t, self.h, self.stage(k), value).jacobian
        return self.system.iteration_matrix(self.h_gamma, jacobian)


def stats_of(newton: Newton, outcome: Convergence) -> Stats:
    renewals = outcome.iterations * int(newton.full_newton)
    return Stats(outcome.iterations, renewals, renewals, outcome.linear_iterations)
