"""The equations of a steady state, and its derivatives by the implicit function theorem.

A conserved sum ℓ·P y makes the Jacobian singular, and leaves a whole family of steady states. So
for each such law, one of the equations f = 0 gives way to ℓ·P (y − origin) = 0.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import implicit_in, irregular
from ..linalg.core.matrices import product
from ..linalg.sparse.matrix import Sparse
from ..linalg.systems.stepping import Factorisation, UnevenRows, factorise, times
from .jacobian import linearise
from .mass import reduce_rows
from .structuring import require_room
from .system import System

# The entries of a Jacobian carry the rounding of their own sums.
_LAW_ULPS = 8
# Over a Newton correction, the Jacobian of a regular root changes by less than this share. At a
# double root it changes by half.
_MOST_CHANGE = 0.1


def dense(system: System) -> System:
    """The same equation, with a dense Jacobian and mass matrix."""
    mass = system.mass
    if mass is not None and isinstance(mass.projector, Sparse):
        columns = jnp.eye(system.layout.size, dtype=system.layout.dtype)
        mass = mass._replace(projector=jax.vmap(mass.projector.times, out_axes=1)(columns))
    system = dataclasses.replace(system, algebra=None, mass=mass, parts=None, newton=None)
    require_room(system)
    return system


def jacobian_at(system: System, t: Array, y: Array) -> Array:
    """Of a `dense` system."""
    jacobian = linearise(system, t, jnp.ones_like(t), y, system.field(t, y)).jacobian
    assert isinstance(jacobian, Array)
    return jacobian


class Laws(NamedTuple):
    rows: Array  # each ℓ, in the row of the equation that it replaces; zero elsewhere
    replaces: Array

    @classmethod
    def of(cls, system: System, t: Array, states: Array) -> "Laws":
        """The ℓ with ℓ·f = 0 near all of `states`. They have no derivative."""
        system, t, states = lax.stop_gradient((system, t, states))
        weights = irregular(states).reshape(states.shape)

        def columns(both: tuple[Array, Array]) -> Array:
            """What the field can be near a state, mixed so that no two states cancel."""
            y, weight = both
            size = jnp.max(jnp.abs(states))
            moved = system.field(t, y)[:, None] * jnp.roll(weight, 1)[None] / size
            parts = jacobian_at(system, t, y) * weight[None], moved
            return sum(jnp.where(jnp.isfinite(part), part, 0) for part in parts)  # pyright: ignore[reportReturnType]

        mixed = jnp.sum(lax.map(columns, (states, weights)), axis=0)
        combinations, mass = reduce_rows(mixed, eps=_LAW_ULPS * float(jnp.finfo(mixed.dtype).eps))
        is_law = mass.is_algebraic
        # The equations that no independent row was built from are the redundant ones.
        replaces = jnp.all(is_law[:, None] | (combinations == 0), axis=0)
        pairs = jnp.cumsum(replaces)[:, None] == jnp.cumsum(is_law)[None]
        placing = (pairs & replaces[:, None] & is_law[None]).astype(mixed.dtype)
        return cls(product(placing, combinations), replaces)


class Rest(NamedTuple):
    """The equations of the steady state that has the conserved sums of `origin`."""

    system: System  # a `dense` one
    t: Array
    origin: Array
    laws: Laws

    def _times_mass(self, rows: Array) -> Array:
        projector = self.system.projector
        return product(rows, projector) if isinstance(projector, Array) else rows

    def bordered(self, matrix: Array, rows: Array | None = None) -> Factorisation:
        """`matrix` with the laws in place of its redundant rows."""
        rows = self._times_mass(self.laws.rows if rows is None else rows)
        return factorise(UnevenRows(jnp.where(self.laws.replaces[:, None], rows, matrix)))

    def residual(self, y: Array, rows: Array | None = None) -> Array:
        rows = self._times_mass(self.laws.rows if rows is None else rows)
        value = self.system.field(self.t, y)
        return jnp.where(self.laws.replaces, times(rows, y - self.origin), value)

    def correction(self, y: Array) -> tuple[Array, Array]:
        """Newton's, and whether it leads to a root that is isolated and regular."""
        jacobian = jacobian_at(self.system, self.t, y)
        matrix = self.bordered(jacobian)
        change = -matrix.solve(self.residual(y))
        moved = jacobian_at(self.system, self.t, y + change) - jacobian
        shares = jax.vmap(matrix.solve, 1, 1)(jnp.where(self.laws.replaces[:, None], 0, moved))
        # Products of opposite entries do not depend on the units of the components.
        is_regular = jnp.all(jnp.abs(shares * shares.T) < _MOST_CHANGE**2)
        return change, is_regular & jnp.all(jnp.isfinite(change))

    def known_to_be(self, y: Array, failed: Array) -> Array:
        """The solution `y`, with its derivatives."""
        return implicit_in(Rest._tangent, self, y, failed)

    def _moving_laws(self, jacobian: Array) -> Array:
        """The laws, with their derivatives: they may weigh the components by parameters."""
        rows, replaces = self.laws
        kept = jnp.diag((~replaces).astype(rows.dtype))
        inverse = jax.vmap(self.bordered(jacobian).solve, 1, 1)(kept)
        return rows - product(product(rows, jacobian), inverse)

    def _tangent(self, y: Array, change: "Rest") -> Array:
        def equations(rest: Rest) -> tuple[Array, tuple[Array, Array]]:
            jacobian = jacobian_at(rest.system, rest.t, y)
            rows = rest._moving_laws(jacobian)
            return rest.residual(y, rows), (jacobian, rows)

        _, moved, linear = jax.jvp(equations, (self,), (change,), has_aux=True)
        return -self.bordered(*linear).solve(moved)
