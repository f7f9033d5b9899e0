"""One implicit equation the size of the system: a diagonally implicit stage, or a BDF step."""

from typing import NamedTuple

import jax
from jax import Array

from ...linalg.systems.stepping import Divisor, Matrix, divisor_of, factorise
from ...nonlinear.newton import Convergence, Correction, Newton
from ...system.jacobian import linearise
from ...system.mass import Constraints
from ...system.system import System
from ..base import Work


class Equation(NamedTuple):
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
        divisor: Divisor,
        guess: Array,
        y: Array,
        wanted: Array,
        constraints: Constraints | None = None,
    ) -> tuple[Array, Convergence]:
        """`divisor` is P − h_gamma J, and `y` the start of the step."""

        def correct(k: Array) -> Correction:
            residual, value = self._residual(k)
            matrix = divisor_of(self._matrix(k, value)) if newton.is_persistent else divisor
            change, iterations = matrix.divide_roughly(residual, self.h_gamma)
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
        if newton.is_persistent:
            return newton.solve(correct, (y - self.known) / self.h_gamma, y, wanted)
        return newton.solve(correct, guess, y, wanted, constraints)

    def tangent(self, k: Array, change: "Equation") -> Array:
        """How the solution `k` moves with the equation."""
        _, moved, value = jax.jvp(lambda own: own._residual(k), (self,), (change,), has_aux=True)
        return factorise(self._matrix(k, value)).solve(moved)

    def _residual(self, k: Array) -> tuple[Array, Array]:
        value = self.system.field(self.t, self.stage(k))
        return value - self.system.times_mass(k), value

    def _matrix(self, k: Array, value: Array) -> Matrix:
        jacobian = linearise(self.system, self.t, self.h, self.stage(k), value).jacobian
        return self.system.step_matrix(self.h_gamma, jacobian)


def work_of(newton: Newton, outcome: Convergence) -> Work:
    renewals = outcome.iterations * int(newton.is_persistent)
    return Work(outcome.iterations, renewals, renewals, outcome.linear_iterations)
