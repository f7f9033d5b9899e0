"""When the methods that iterate renew their Jacobian and their factorisation.

Hairer & Wanner, Solving Ordinary Differential Equations II, section IV.8.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import any_member, select, this_member, vary_like, when
from ..errors import causes
from ..linalg.systems.stepping import LARGEST_INVERTED
from .base import Work
from .newton import Convergence

# The Jacobian is renewed after a step that took more iterations than this, at a rate above the
# first of these; or above the second, in a large system whose Jacobian costs many iterations.
_QUICK_ITERATIONS, _QUICK_RATES = 2, (1e-3, 0.05)
# A step that could grow by less than this stays as it is, and with it the factorisation.
_LEAST_GROWTH = 1.2
_AFTER_FAILURE = 0.5

Linearise = Callable[[], tuple[Array, Array]]  # gives the Jacobian, and the evaluations it took
Factorise = Callable[[Array, Array], Any]  # takes the Jacobian and the step


class Solved(NamedTuple):
    slopes: Array  # by stage
    newton: Convergence  # the worst of the stages
    work: Work

    @property
    def trouble(self) -> Array:
        is_finite = jnp.all(jnp.isfinite(self.slopes))
        cause = jnp.where(is_finite, causes.NEWTON_FAILED, causes.NONFINITE_STEP)
        return jnp.where(self.newton.converged, causes.NONE, cause)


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

    def tried(
        self,
        solve: Callable[["Kept", Array], Solved],
        linearise: Linearise,
        factorise: Factorise,
        h: Array,
        blank: Array,
    ) -> tuple[Solved, "Kept"]:
        """`solve(kept, wanted)` with the Jacobian that was kept, and if that fails, a new one.

        `blank` has the shape of its slopes.
        """

        def try_once(carry: tuple[Solved, Kept, Array]) -> tuple[Solved, Kept, Array]:
            before, kept, wanted = carry
            wanted = this_member(wanted)
            kept, preparation = kept._prepared(linearise, factorise, h, blank)
            solved = solve(kept, wanted)
            work = jax.tree.map(lambda *counts: sum(counts), before.work, preparation, solved.work)
            kept = kept._replace(is_worn=~solved.newton.converged & ~kept.is_current)
            return select(wanted, (solved._replace(work=work), kept, kept.is_worn), carry)

        nothing = Solved(blank, Convergence.untried(h.dtype), Work(*[jnp.int32(0)] * 3))
        start = vary_like((nothing, self, h != 0), (blank, h))
        return lax.while_loop(lambda carry: any_member(carry[2]), try_once, start)[:2]

    def _prepared(
        self, linearise: Linearise, factorise: Factorise, h: Array, model: Array
    ) -> tuple["Kept", Work]:
        renews = self.is_worn & (h != 0)
        refactorises = renews | ((h != self.h) & (h != 0))
        jacobian, evaluations = when(renews, linearise, (self.jacobian, jnp.int32(0)), (model, h))
        factors = when(refactorises, lambda: factorise(jacobian, h), self.factors, (model, h))
        kept = Kept(jacobian, factors, h, self.is_current | renews, jnp.array(False))
        return kept, Work(evaluations, renews.astype(jnp.int32), refactorises.astype(jnp.int32))

    def after_step(self, newton: Convergence) -> "Kept":
        quick_rate = _QUICK_RATES[len(self.jacobian) > LARGEST_INVERTED]
        is_slow = (newton.iterations > _QUICK_ITERATIONS) & (newton.rate > quick_rate)
        return self._replace(is_current=jnp.array(False), is_worn=is_slow)

    def next_length(self, attempted: Array, proposed: Array, converged: Array) -> Array:
        stays = ~self.is_worn & (proposed >= attempted) & (proposed < _LEAST_GROWTH * attempted)
        shorter = jnp.maximum(proposed, _AFTER_FAILURE * attempted)
        return jnp.where(converged, jnp.where(stays, attempted, proposed), shorter)
