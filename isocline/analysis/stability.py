"""What one step does to y' = λy: Hairer & Wanner, Solving ODEs II, sections IV.2, IV.3 and IV.7."""

from fractions import Fraction

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._plumbing import require_instance
from ..linalg.core.scalars import divide, size, where
from ..solvers.base import AbstractSolver
from ..solvers.step_doubling import HalfSolver
from ..solvers.tableaux.rosenbrock import RosenbrockTableau

# In a rational function, a coefficient of the numerator this small beside the denominator's last
# one is the rounding of the tableau.
_ROUNDING = 1e-11


class StabilityFunction(eqx.Module):
    """The factor R(z) by which a step of size h multiplies the solution of y' = λy, for z = hλ.

    Call it on a number or an array. The method is stable where `abs(R(z)) <= 1`.

    Attributes:
        numerator: Its coefficients, from the constant up.
        denominator: Likewise.
    """

    numerator: tuple[float, ...] = eqx.field(static=True)
    denominator: tuple[float, ...] = eqx.field(static=True)

    def __call__(self, z: ArrayLike) -> Array:
        z = jnp.asarray(z)
        z = z if eqx.is_inexact_array(z) else z.astype(float)
        if len(self.denominator) == 1:
            return _polynomial(self.numerator, z)
        # Far out it is evaluated in 1/z, so that no power overflows.
        count, is_far = max(len(self.numerator), len(self.denominator)), size(z) > 1
        x = where(is_far, divide(jnp.ones_like(z), where(is_far, z, 1)), z)
        above, below = (
            where(
                is_far,
                _polynomial((*own, *[0.0] * (count - len(own)))[::-1], x),
                _polynomial(own, x),
            )
            for own in (self.numerator, self.denominator)
        )
        return divide(above, below)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    value = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        value = value * x + np.asarray(coefficient, x.dtype)
    return value


def stability_function(solver: AbstractSolver) -> StabilityFunction:
    """That of a one-step method. For an implicit-explicit one, it is that of the implicit part."""
    require_instance(solver, "solver", AbstractSolver, "Tsit5()")
    if isinstance(solver, HalfSolver):
        inner = stability_function(solver.solver)
        halves = (
            np.array(x) / 2.0 ** np.arange(len(x)) for x in (inner.numerator, inner.denominator)
        )
        return StabilityFunction(*(tuple(np.convolve(x, x).tolist()) for x in halves))
    tableau = getattr(solver, "tableau", None)
    if tableau is None:
        raise ValueError(
            f"`solver={type(solver).__name__}()` is not one method of one step, so it has no "
            "stability function. For `Auto`, ask for that of its `explicit` or `stiff` method."
        )
    stages = min(len(tableau.b), len(tableau.c))
    a, b = tableau.a[:stages, :stages], tableau.b[:stages]
    if isinstance(tableau, RosenbrockTableau):  # on a linear problem it is a Runge-Kutta method
        identity = np.eye(stages)
        gammas = np.tril(
            np.linalg.inv(identity / tableau.gamma - tableau.coupling[:stages, :stages])
        )
        a, b = (a + identity) @ gammas, b @ gammas
    a, b = (np.vectorize(Fraction, otypes=[object])(x) for x in (a, b))
    above, below = _determinant(a - b[None]), _determinant(a)
    while len(above) >= len(below) > 1 and abs(above[-1]) < _ROUNDING * abs(below[-1]):
        above = above[:-1]
    return StabilityFunction(above, below)


def _determinant(a: np.ndarray) -> tuple[float, ...]:
    """The coefficients of det(I − z a), by the Faddeev-LeVerrier recursion in exact arithmetic."""
    coefficients, power = [Fraction(1)], np.zeros_like(a)
    for k in range(1, len(a) + 1):
        power = a @ (power + coefficients[-1] * np.eye(len(a), dtype=object))
        coefficients.append(-np.trace(power) / Fraction(k))
    return tuple(np.trim_zeros(np.array(coefficients, float), "b").tolist())
