"""When the implicit Runge-Kutta methods renew their Jacobian and their factorisation.

Hairer & Wanner, Solving Ordinary Differential Equations II, section IV.8.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._plumbing import when
from ..linalg.systems.stepping import LARGEST_INVERTED
from .base import Span, Work
from .jacobian import linearise
from .newton import Convergence
from .system import System

# The Jacobian is renewed after a step that took more iterations than this, at a rate above the
# first of these; or above the second, in a large system whose Jacobian costs many iterations.
_QUICK_ITERATIONS, _QUICK_RATES = 2, (1e-3, 0.05)
# A step that could grow by less than this stays as it is, and with it the factorisation.
_LEAST_GROWTH = 1.2
_AFTER_FAILURE = 0.5

Factorise = Callable[[Array, Array], Any]  # takes the Jacobian and the step


class Kept(NamedTuple):
    jacobian: Array
    factors: Any
    h: Array  # that the factors are for
    is_current: Array  # whether the Jacobian is that of the point where the solve stands
    is_worn: Array  # whether the next attempt should renew it

    @classmethod
    def nothing(cls, y: Array, factorise: Factorise) -> "Kept":
        jacobian, h = jnp.zeros((y.size, y.size), y.dtype), jnp.zeros((), y.dtype)
        shapes = jax.eval_shape(factorise, jacobian, h)
        factors = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return cls(jacobian, factors, h, jnp.array(False), jnp.array(True))

    def prepared(
        self, system: System, span: Span, y: Array, slope: Array, factorise: Factorise
    ) -> tuple["Kept", Work]:
        """Ready for a step from `y`."""

        def linearised() -> tuple[Array, Array]:
            jacobian, _, evaluations = linearise(system, span.start, span.h, y, slope)
            return jacobian, evaluations

        h = span.h.astype(y.dtype)
        renews = self.is_worn & (h != 0)
        refactorises = renews | ((h != self.h) & (h != 0))
        jacobian, evaluations = when(renews, linearised, (self.jacobian, jnp.int32(0)), y)
        factors = when(refactorises, lambda: factorise(jacobian, h), self.factors, y)
        kept = Kept(jacobian, factors, h, self.is_current | renews, jnp.array(False))
        return kept, Work(evaluations, renews.astype(jnp.int32), refactorises.astype(jnp.int32))

    def after_failure(self) -> "Kept":
        return self._replace(is_worn=~self.is_current)

    def after_step(self, newton: Convergence) -> "Kept":
        quick_rate = _QUICK_RATES[len(self.jacobian) > LARGEST_INVERTED]
        is_slow = (newton.iterations > _QUICK_ITERATIONS) & (newton.rate > quick_rate)
        return self._replace(is_current=jnp.array(False), is_worn=is_slow)

    def next_length(self, attempted: Array, proposed: Array, converged: Array) -> Array:
        stays = ~self.is_worn & (proposed >= attempted) & (proposed < _LEAST_GROWTH * attempted)
        shorter = jnp.maximum(proposed, _AFTER_FAILURE * attempted)
        return jnp.where(converged, jnp.where(stays, attempted, proposed), shorter)
