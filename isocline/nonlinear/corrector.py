"""Newton's iteration from a prediction that is already about as near as the tolerance.

One correction is enough if the rate of convergence of earlier steps says so: Hindmarsh et al.
(2005), SUNDIALS, ACM TOMS 31, 363-396. That rate cannot know of a component that has just
stopped being stiff, so a large residual must still be seen to fall. That takes no solve.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from .._plumbing import cond_any, standard_promotion, while_loop
from .newton import (
    Bounds,
    Convergence,
    Correction,
    Iterate,
    Newton,
    Roundoff,
    SimplifiedNewton,
    still_suspect,
)

_NEWTON_TOL = 0.1
# What one correction leaves, the next prediction magnifies. At order 5 that grows from step to step
# from about this rate on, and shortens the steps.
_STABLE_RATE = 0.03


class Corrector(SimplifiedNewton):
    """For one step of an ODE. Its residuals are hγ (f − k), which bounds the error that is left."""

    expected_rate: Array

    @classmethod
    def like(cls, newton: Newton, expected_rate: Array) -> "Corrector":
        fields = newton.rtol, newton.atol, newton.most_iterations, expected_rate
        return cls(*fields, scaled_atol=newton.scaled_atol)

    @property
    def newton_tol(self) -> Array:
        return jnp.asarray(_NEWTON_TOL, self.rtol.dtype)

    def corrected(
        self,
        residual_at: Callable[[Array], Array],
        correction: Callable[[Iterate, Array], Correction],
        guess: Array,
        y: Array,
        wanted: Array,
    ) -> tuple[Array, Convergence, Array]:
        """As `solve`, in two parts for each iteration. It gives the number of residuals too."""
        tolerance = self.scale(jnp.abs(y))

        def iterate(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
            last, evaluations = carry
            residual = residual_at(last.slopes)
            is_suspect = still_suspect(last, residual, tolerance) | ~jnp.isfinite(residual)
            outcome = last.outcome._replace(converged=jnp.array(True))
            new = cond_any(
                ~self._is_near(last) | jnp.any(is_suspect),
                lambda: self._after(last, correction(last, residual), y, Roundoff()),
                last._replace(is_going=jnp.array(False), outcome=outcome),
                y,
            )
            return new, evaluations + 1

        start = Iterate.first(guess, wanted), jnp.int32(0)
        with standard_promotion():
            end, evaluations = while_loop(lambda carry: carry[0].is_going, iterate, start, y)
        return end.slopes, end.outcome, evaluations

    def _is_near(self, own: Iterate) -> Array:
        count = own.outcome.iterations
        rate = jnp.where(count > 1, own.outcome.rate, self.expected_rate)
        is_trusted = jnp.where(count > 1, own.size < 1, (count == 1) & (rate < _STABLE_RATE))
        return is_trusted & (rate * own.size < _NEWTON_TOL * (1 - rate))

    def _judged(self, last: Iterate, new: Iterate, step: Correction, bounds: Bounds) -> Iterate:
        outcome = new.outcome._replace(converged=new.outcome.converged | self._is_near(new))
        # Only the part of the first residual that the matrix damped has to be taken on trust.
        moved = jnp.where(outcome.iterations == 1, jnp.abs(step.move), 0)
        bounds = bounds._replace(residual_tol=bounds.residual_tol + moved)
        return super()._judged(last, new._replace(outcome=outcome), step, bounds)
