"""When the methods that iterate renew their Jacobian and their factorisation.

Hairer & Wanner, Solving Ordinary Differential Equations II, section IV.8.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import any_member, select, this_member, vary_like, when
from ...errors import causes
from ...linalg.systems.stepping import Matrix
from ...nonlinear.newton import Convergence
from ...system.jacobian import blank_jacobian
from ...system.system import System
from ..base import Work

# Iterations beyond the second, at a rate above this, are put down to an old Jacobian. It is renewed
# once they have cost as many evaluations as a new one would: the first figure, and the second for
# each state.
_QUICK_ITERATIONS, _QUICK_RATE = 2, 1e-3
_RENEWAL_COST = 2, 0.5
# A step that could grow by less than this stays as it is, and with it the factorisation.
_LEAST_GROWTH = 1.2
# Where a factorisation costs many iterations, it also serves steps that differ by this share.
# Not so in a DAE, whose algebraic equations would converge at that rate.
_CHEAP_BREADTH, _SLACK = 32, 0.35
_AFTER_FAILURE = 0.5
# A failure of GMRES is dear, so the step only creeps back, by this factor in each.
_RECOVERY = 1.03

Linearise = Callable[[], tuple[Matrix, Array]]  # gives the Jacobian, and the evaluations it took
Factorise = Callable[[Matrix, Array], Any]  # takes the Jacobian and the step


class Solved(NamedTuple):
    slopes: Array  # by stage
    newton: Convergence  # the worst of the stages
    work: Work

    @property
    def trouble(self) -> Array:
        is_finite = jnp.all(jnp.isfinite(self.slopes))
        cause = jnp.where(is_finite, causes.NEWTON_FAILED, causes.NONFINITE_STEP)
        cause = jnp.where(self.newton.failure == causes.NONE, cause, self.newton.failure)
        return jnp.where(self.newton.converged, causes.NONE, cause)


class Kept(NamedTuple):
    jacobian: Any  # None between steps, like the factors, if the system keeps none
    factors: Any
    h: Array  # that the factors are for
    is_current: Array  # whether the Jacobian is that of the point where the solve stands
    is_worn: Array  # whether the next attempt should renew it
    wasted: Array  # evaluations, since it was new
    ceiling: Array  # on `h`, since GMRES last failed
    fits: Array  # whether the factors are for the very step attempted

    @classmethod
    def nothing(cls, system: System, factorise: Factorise) -> "Kept":
        jacobian, factors, h = None, None, jnp.zeros((), system.layout.dtype)
        if system.keeps_jacobian:
            jacobian = blank_jacobian(system.implicit)
            shapes = jax.eval_shape(factorise, jacobian, h)
            factors = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return cls(
            jacobian,
            factors,
            h,
            jnp.array(False),
            jnp.array(True),
            jnp.int32(0),
            h + jnp.inf,
            jnp.array(True),
        )

    def tried_afresh(
        self,
        solve: Callable[["Kept", Array], Solved],
        jacobian: Matrix,
        factorise: Factorise,
        h: Array,
    ) -> tuple[Solved, "Kept"]:
        """For a system that keeps no Jacobian."""
        kept = self._replace(jacobian=jacobian, factors=factorise(jacobian, h), h=h)
        solved = solve(kept, h != 0)
        has_stalled = solved.trouble == causes.GMRES_STALLED
        ceiling = jnp.where(has_stalled, _AFTER_FAILURE * jnp.abs(h), _RECOVERY * self.ceiling)
        return solved, kept._replace(ceiling=ceiling)

    def for_later(self, system: System) -> "Kept":
        return self if system.keeps_jacobian else self._replace(jacobian=None, factors=None)

    def tried(
        self,
        system: System,
        solve: Callable[["Kept", Array], Solved],
        linearise: Linearise,
        factorise: Factorise,
        h: Array,
        blank: Array,
    ) -> tuple[Solved, "Kept"]:
        """`solve(kept, wanted)` with the Jacobian that was kept, and if that fails, a new one.

        `blank` has the shape of its slopes.
        """
        slack = _SLACK if system.breadth > _CHEAP_BREADTH and system.mass is None else 0

        def try_once(carry: tuple[Solved, Kept, Array]) -> tuple[Solved, Kept, Array]:
            before, kept, wanted = carry
            wanted = this_member(wanted)
            kept, preparation = kept._prepared(linearise, factorise, h, slack, blank)
            solved = solve(kept, wanted)
            work = jax.tree.map(lambda *counts: sum(counts), before.work, preparation, solved.work)
            kept = kept._replace(is_worn=~solved.newton.converged & ~kept.is_current)
            return select(wanted, (solved._replace(work=work), kept, kept.is_worn), carry)

        nothing = Solved(blank, Convergence.untried(h.dtype), Work.none_like(jnp.int32(0)))
        start = vary_like((nothing, self, h != 0), (blank, h))
        return lax.while_loop(lambda carry: any_member(carry[2]), try_once, start)[:2]

    def _prepared(
        self, linearise: Linearise, factorise: Factorise, h: Array, slack: float, model: Array
    ) -> tuple["Kept", Work]:
        renews = self.is_worn & (h != 0)
        refactorises = renews | (~(jnp.abs(h - self.h) <= slack * jnp.abs(self.h)) & (h != 0))
        jacobian, evaluations = when(renews, linearise, (self.jacobian, jnp.int32(0)), (model, h))
        factors = when(refactorises, lambda: factorise(jacobian, h), self.factors, (model, h))
        fits = refactorises | (h == self.h)
        wasted, h = jnp.where(renews, 0, self.wasted), jnp.where(refactorises, h, self.h)
        kept = Kept(
            jacobian,
            factors,
            h,
            self.is_current | renews,
            jnp.array(False),
            wasted,
            self.ceiling,
            fits,
        )
        return kept, Work(evaluations, renews.astype(jnp.int32), refactorises.astype(jnp.int32))

    def after_step(self, system: System, newton: Convergence, stages: int) -> "Kept":
        if not system.keeps_jacobian:
            return self.for_later(system)
        extra = jnp.maximum(newton.iterations - _QUICK_ITERATIONS, 0)
        wasted = self.wasted + jnp.where(self.fits & (newton.rate > _QUICK_RATE), stages * extra, 0)
        cost = int(_RENEWAL_COST[0] + _RENEWAL_COST[1] * system.breadth)
        return self._replace(is_current=jnp.array(False), is_worn=wasted >= cost, wasted=wasted)

    def next_length(self, attempted: Array, proposed: Array, converged: Array) -> Array:
        stays = ~self.is_worn & (proposed >= attempted) & (proposed < _LEAST_GROWTH * attempted)
        headroom = jnp.maximum(self.ceiling / jnp.abs(self.h), 1).astype(proposed.dtype)
        proposed = jnp.where(headroom * attempted < proposed, headroom * attempted, proposed)
        shorter = jnp.maximum(proposed, _AFTER_FAILURE * attempted)
        return jnp.where(converged, jnp.where(stays, attempted, proposed), shorter)
