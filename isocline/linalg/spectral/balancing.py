"""`balance`: an exact similarity that evens out the norms of rows and columns.

Parlett & Reinsch, Balancing a matrix for calculation of eigenvalues and eigenvectors, 1969, with
the norms of James, Langou & Lowery, On matrix balancing and eigenvector computation, 2014.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import as_flag, masked_loop, repeat, row
from ..core.arguments import as_square
from ..core.matrices import column, grid, indices, inverse_order, permuted, unit_of
from ..core.routes import Method
from ..core.routine import Outcome, Routine, call
from ..core.scalars import cast, epsilon, magnitude, power_of_two, scaled, tiny

# A row and column are rescaled only if the sum of their norms falls below this share.
_WORTHWHILE = 0.95
_MOST_SWEEPS = 1000


def balance(
    a: ArrayLike,
    permute: bool = True,
    scale: bool = True,
    separate: bool = False,
    overwrite_a: bool = False,
    *,
    method: Method = "auto",
    throw: bool = True,
) -> tuple[Array, Any]:
    """`(B, T)` with `B = inv(T) @ a @ T`, as SciPy's `matrix_balance`.

    `T` is a permutation times powers of two; with `separate` it comes as `(scales, order)`.
    """
    flags = map(as_flag, (permute, scale, separate), ("permute", "scale", "separate"))
    return call("balance", _Balance(method, *flags), throw, a=as_square("a", a))


class Balancing(NamedTuple):
    """The matrix T = P D, with P = I[:, order] and D = diag(scales)."""

    order: Array
    scales: Array

    def similar(self, a: Array) -> Array:
        """T⁻¹ a T."""
        return scaled(_reordered(a, self.order), self.scales / self.scales[:, None])

    def times(self, x: Array) -> Array:
        """T x."""
        return permuted(scaled(x, self.scales[:, None]), inverse_order(self.order))

    def dual(self) -> "Balancing":
        """T⁻ᴴ."""
        return Balancing(self.order, 1 / self.scales)


def find_balancing(a: Array, permute: bool = True, scale: bool = True) -> Balancing:
    n = len(a)
    order, is_core = _isolate(a) if permute else (indices(n), jnp.ones(n, bool))
    if not scale:
        return Balancing(order, jnp.ones(n, a.real.dtype))
    return Balancing(order, _scales(_reordered(magnitude(scaled(a, 0.5)), order), is_core))


def _reordered(a: Array, order: Array) -> Array:
    return permuted(permuted(a, order, axis=0), order, axis=1)


def _isolate(a: Array) -> tuple[Array, Array]:
    """An order with a triangle at each end of the diagonal, and which places lie between them."""
    n = len(a)
    rows, columns = grid(a)
    links = (a != 0) & (rows != columns)

    def peel(carry: tuple[Array, Array, Array], going: Array) -> tuple[Array, Array, Array]:
        keys, distance, _ = carry
        is_core = keys == 0
        is_last = is_core & ~jnp.any(links & is_core, axis=1)
        is_first = is_core & ~jnp.any(links & is_core[:, None], axis=0)
        keys = jnp.where(is_last, distance, jnp.where(is_first, -distance, keys))
        return keys, distance - 1, jnp.any(is_last | is_first)

    is_triangular = ~jnp.any(links & (rows > columns))
    start = (jnp.broadcast_to(is_triangular, n).astype(jnp.int32), jnp.int32(n), ~is_triangular)
    keys, _, _ = masked_loop(lambda c: c[2], peel, start, a)
    keys, order = lax.sort_key_val(keys, indices(n))
    return order, keys == 0


def _scales(magnitudes: Array, is_core: Array) -> Array:
    n = len(magnitudes)
    # The ratio of any two scales must be a normal number, and no entry may near either end.
    widest, lowest = (
        power_of_two(lax.rsqrt(tiny(magnitudes))),
        tiny(magnitudes) / epsilon(magnitudes),
    )

    def root_norm_and_headroom(line: Array) -> tuple[Array, Array]:
        core = jnp.where(is_core, line, 0)
        unit = unit_of(core)
        root_norm = jnp.sqrt(unit) * jnp.sqrt(jnp.sqrt(jnp.sum((core * (1 / unit)) ** 2)))
        return root_norm, jnp.maximum(1, 0.25 / tiny(line) * (1 / unit_of(line)))

    def rescale(i: Array, scales: Array) -> Array:
        own = row(scales, i)
        down, up_to = root_norm_and_headroom(column(magnitudes, i) * (own / scales))
        across, down_to = root_norm_and_headroom(row(magnitudes, i) * (scales / own))
        ideal = across / down
        bounds = jnp.maximum(1 / down_to, 1 / (widest * own)), jnp.minimum(up_to, widest / own)
        factor = power_of_two(jnp.clip(2**0.5 * ideal, *bounds))
        helps = factor / ideal + ideal / factor < _WORTHWHILE * (1 / ideal + ideal)
        return jnp.where(
            (indices(n) == i) & is_core & helps & (across * down > lowest), own * factor, scales
        )

    def sweep(carry: tuple[Array, Array, Array], going: Array) -> tuple[Array, Array, Array]:
        before, sweeps, _ = carry
        scales = repeat(0, n, rescale, before, magnitudes)
        return scales, sweeps + 1, jnp.any(scales != before) & (sweeps < _MOST_SWEEPS)

    start = (jnp.ones(n, magnitudes.dtype), jnp.int32(0), jnp.any(is_core))
    return masked_loop(lambda c: c[2], sweep, start, magnitudes)[0]


@dataclasses.dataclass(frozen=True)
class _Balance(Routine):
    permute: bool
    scale: bool
    separate: bool

    def compute(self, *arrays: Array) -> Outcome:
        (a,) = arrays
        balancing = find_balancing(a, self.permute, self.scale)
        if self.separate:
            transform = balancing.scales, balancing.order
        else:
            transform = cast(balancing.times(jnp.eye(len(a), dtype=a.real.dtype)), a.real.dtype)
        return Outcome((balancing.similar(a), transform), balancing)

    def tangent(self, inputs: tuple, outputs: tuple, frozen: Balancing, tangents: tuple) -> tuple:
        fixed = (
            (jnp.zeros_like(frozen.scales), None) if self.separate else jnp.zeros_like(outputs[1])
        )
        return frozen.similar(tangents[0]), fixed
