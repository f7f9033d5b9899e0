"""Rosenbrock methods, for stiff problems.

Hairer & Wanner, Solving Ordinary Differential Equations II, section IV.7.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from ..errors import causes
from ..linalg.dense import factorise
from .base import AbstractAdaptiveSolver, Attempt, Interior, Work
from .interpolant import Interpolant
from .jacobian import linearise
from .system import System
from .tableau import RosenbrockTableau, combine, rosenbrock_tableau


class AbstractRosenbrock(AbstractAdaptiveSolver):
    """The stepper for any `RosenbrockTableau`. Its state is the slope at the current point.

    Each stage solves, with the Jacobian J and the time derivative f_t at the start of the step,

        (I − hγJ) u_i = hγ f(t + c_i h, y + Σ a_ij u_j) + γ Σ C_ij u_j + h²γ d_i f_t.

    That is the textbook's equation times hγ, so that nothing is divided by the step.
    """

    _method: ClassVar[str]

    @property
    def tableau(self) -> RosenbrockTableau:
        return rosenbrock_tableau(self._method)

    def order(self, terms: Any) -> int:
        return self.tableau.order

    def error_order(self, terms: Any) -> int:
        return self.tableau.error_order

    def start(self, system: System, t: Array, y: Array, slope: Array) -> Array:
        return slope

    def attempt(self, system: System, t: Array, h: Array, y: Array, state: Array) -> Attempt:
        tableau = self.tableau
        dt = h.astype(y.dtype)
        h_gamma = dt * tableau.gamma
        jacobian, time_derivative, quotients = linearise(system, t, h, y, state)
        matrix = factorise(jnp.eye(y.size, dtype=y.dtype) - h_gamma * jacobian)

        u: list[Array] = []
        slopes = {(0.0, *[0.0] * len(tableau.b)): state}
        for a, coupling, c, d in zip(tableau.a, tableau.coupling, tableau.c, tableau.d):
            point = (c, *a)  # stages of Rodas3P share their arguments
            if point not in slopes:
                slopes[point] = system.field(t + float(c) * h, y + combine(a, u))
            right = h_gamma * slopes[point]
            if u:
                right += combine(tableau.gamma * coupling, u)
            if time_derivative is not None and d != 0:
                right += h_gamma * (float(d) * dt * time_derivative)
            u.append(matrix.solve(right))

        increment = combine(tableau.b, u)
        end_slope = system.field(t + h, y + increment)
        # A step that ends outside the field's domain must be rejected while it still can be.
        error = jnp.where(jnp.isfinite(end_slope), combine(tableau.e, u), jnp.nan)
        work = Work(len(slopes) + quotients, jacobians=1, factorisations=1)
        trouble = jnp.where(matrix.singular, causes.SINGULAR, causes.NONE)
        return Attempt(increment, error, (u, matrix), end_slope, state, work, trouble)

    def interior(self, system: System, t: Array, h: Array, y: Array, attempt: Attempt) -> Interior:
        u, matrix = attempt.stages
        bends = jnp.stack([combine(weights, u) for weights in self.tableau.bend_weights])
        # A stiff component ends each step on its slow manifold however long the step is, so the
        # step's estimate says nothing of the interior. The defect there does: the solve turns it
        # into the distance from that manifold, and leaves non-stiff components at γh times it.
        curve = Interpolant(y, y + attempt.increment, attempt.increment, bends)
        theta = jnp.asarray(0.5, y.dtype)
        slope = system.field(t + 0.5 * h, curve.value(theta))
        defect = curve.derivative(theta) - h.astype(y.dtype) * slope
        return Interior(bends, matrix.solve(self.tableau.gamma * defect), evaluations=1)

    @property
    def interpolant_degree(self) -> int:
        return len(self.tableau.bend_weights) + 1


class Rodas3P(AbstractRosenbrock):
    """Steinebach (2024): order 3(2), L-stable, interpolant of order 3. For loose tolerances."""

    _method = "rodas3p"


class Rodas4P(AbstractRosenbrock):
    """Steinebach (1995): order 4(3), L-stable, interpolant of order 3."""

    _method = "rodas4p"


class Rodas5P(AbstractRosenbrock):
    """Steinebach (2023): order 5(4), L-stable, interpolant of order 4. The first choice if stiff."""

    _method = "rodas5p"
