"""Moves selected eigenvalues to the top of a Schur form.

Bai & Demmel, On swapping diagonal blocks in real Schur form, 1993. The places where a selected
block follows another kind never overlap, so a round swaps at all of them, and n rounds suffice.
"""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import one_of, standard_promotion, while_loop
from ..core.matrices import (
    adjoint,
    diagonal,
    entry,
    grid,
    identity,
    indices,
    largest,
    on_diagonal,
    product,
    rescaled,
    shifted,
)
from ..core.scalars import by_parts, cast, epsilon, magnitude, scaled, size, where
from ..orthogonal.householder import orthogonalise
from ..systems.substitution import substitute
from .blocks import SchurForm

# A swap is refused if it would change its two blocks by more than this many roundings.
MOST_ROUNDINGS = 20

_REGIONS = {
    "lhp": lambda value: value.real < 0,
    "rhp": lambda value: value.real >= 0,
    "iuc": lambda value: magnitude(value) <= 1,
    "ouc": lambda value: magnitude(value) > 1,
}


@jax.jit
def eigenvalues(t: Array) -> Array:
    """Those of a standardised form, row by row."""
    if jnp.iscomplexobj(t):
        return diagonal(t)
    a, b, c, _ = SchurForm(t, t).blocks()
    imaginary = jnp.sqrt(jnp.abs(b)) * jnp.sqrt(jnp.abs(c))
    return lax.complex(a, imaginary - shifted(imaginary, -1))


def selection(sort: Any, t: Array) -> Array:
    """1 for each row of the forms `t` that `sort` selects, and 0 for the others."""
    is_function = callable(sort) and not isinstance(sort, type)
    test = sort if is_function else _REGIONS[one_of(sort, "sort", tuple(_REGIONS))]
    takes_parts = not jnp.iscomplexobj(t) and _accepts(test, 2)
    if not takes_parts and not _accepts(test, 1):
        raise TypeError(
            "`sort` must take one eigenvalue, or for the real form its real and imaginary parts."
        )

    def is_selected(value: Array) -> Array:
        try:
            answer: Any = test(value.real, value.imag) if takes_parts else test(value)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise TypeError(
                "`sort` is traced by JAX. Write it with `jax.numpy`, and with `&`, `|` and `~` in "
                "place of `and`, `or`, `not` and `if`."
            ) from error
        is_array = bool(eqx.is_array_like(answer))
        if not is_array or jnp.shape(answer) or jnp.result_type(answer) != jnp.bool_:
            raise TypeError("`sort` must return one boolean for each eigenvalue that it is given.")
        return jnp.asarray(answer)

    def of_form(t: Array) -> Array:
        t = cast(t, jnp.promote_types(t.dtype, jnp.float32))
        selected, ends_pair = jax.vmap(is_selected)(eigenvalues(t)), diagonal(t, -1) != 0
        selected |= shifted(selected & ends_pair, 1) | (shifted(selected, -1) & ends_pair)
        return selected.astype(jnp.int32)

    with standard_promotion():
        return jnp.vectorize(of_form, signature="(n,n)->(n)")(t)


def _accepts(function: Callable, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def reordered(form: SchurForm, selected: Array) -> tuple[SchurForm, Array]:
    """The scaled `form` with its `selected` rows first, and whether a swap was refused."""
    if len(selected) < 2:
        return form, jnp.asarray(False)

    def is_going(state: tuple[SchurForm, Array, Array]) -> Array:
        _, selected, is_refused = state
        return jnp.any(~selected & shifted(selected, 1)) & ~is_refused

    start = form, selected, jnp.asarray(False)
    form, _, is_refused = while_loop(is_going, lambda state: _round(*state[:2]), start, start)
    return form if jnp.iscomplexobj(form.t) else form.standardised(), is_refused


def _round(form: SchurForm, selected: Array) -> tuple[SchurForm, Array, Array]:
    """Swaps each selected block that can rise with the one above it."""
    t, places = form.t, indices(len(selected))
    steps = indices(2 if jnp.iscomplexobj(t) else 4)

    def taken(x: Array, *at: Array) -> Array:
        return by_parts(lambda part: part.at[at].get(mode="clip"), x)

    # Each row starts a window of two blocks, of sizes p and q. Only some windows are swapped.
    ends_pair = diagonal(t, -1) != 0
    p = 1 + shifted(ends_pair, 1).astype(jnp.int32)
    q = taken(p, places + p)
    swaps = ~ends_pair & ~selected & taken(selected, places + p)
    spans = places[:, None] + steps
    windows = taken(t, spans[:, :, None], spans[:, None, :])
    turns, windows, is_stable = jax.vmap(_swapped)(windows, p, q)

    # From here on, each row looks up the window that holds it.
    first = lax.cummax(jnp.where(swaps, places, 0))
    width = taken(jnp.where(swaps, p + q, 0), first)
    is_moved = places - first < width
    weights = lax.optimization_barrier(taken(turns, first, places - first))

    def mixed(rows: Array, weights: Array) -> Array:
        terms = [weights[:, k, None] * taken(rows, first + k) for k in range(len(steps))]
        return lax.optimization_barrier(where(is_moved[:, None], sum(terms[1:], terms[0]), rows))

    t = mixed(mixed(t, weights).T, weights.conj()).T
    offsets = places - first[:, None]
    is_inside = is_moved[:, None] & (offsets >= 0) & (offsets < width[:, None])
    t = where(is_inside, entry(taken(windows, first, places - first).T[..., None], offsets), t)
    selected = jnp.where(is_moved, places - first < taken(q, first), selected)
    return SchurForm(t, mixed(form.zh, weights)), selected, jnp.any(swaps & ~is_stable)


def _swapped(window: Array, p: Array, q: Array) -> tuple[Array, Array, Array]:
    """For the blocks [[A, C], [0, B]] that start `window`: Qᴴ, Qᴴ window Q, and if that is stable.

    With A X - X B = C, the columns of [-X; I] span B's invariant subspace, and Q starts with them.
    """
    (rows, columns), half = grid(window), len(window) // 2
    window, unit = rescaled(where((rows < p + q) & (columns < p + q), window, 0))
    second = cast(indices(2 * half)[:, None] == p + indices(half), window.dtype)
    a, c = window[:half, :half], product(window[:half], second)
    b = product(second.T, window, second)

    # A block of size 1 is padded to size 2, with unknowns that are zero.
    eye = identity(half, half, window)
    is_used = ((indices(half)[:, None] < p) & (indices(half) < q)).ravel()
    system = where(is_used[:, None] & is_used, jnp.kron(a, eye) - jnp.kron(eye, b.T), 0)
    system = where(on_diagonal(system) & ~is_used, 1, system)
    basis, r = orthogonalise(system, len(system))
    r = where(on_diagonal(r) & (size(r) < epsilon(r)), cast(jnp.asarray(epsilon(r)), r.dtype), r)
    right = product(adjoint(basis), where(is_used, c.ravel(), 0))
    x = where(is_used, substitute(r, right, "portable", lower=False), 0).reshape(half, half)

    span = where(indices(half) < q, second - jnp.concatenate([x, jnp.zeros_like(x)]), 0)
    turn, _ = orthogonalise(span, len(window))
    found = product(adjoint(turn), window, turn)
    # A block of size 1 keeps its value exactly, however small that is.
    swapped = where((rows >= q) & (columns < q), 0, found)
    swapped = where(on_diagonal(window) & (rows == 0) & (q == 1), b[0, 0], swapped)
    swapped = where(on_diagonal(window) & (rows == q) & (p == 1), a[0, 0], swapped)
    is_stable = largest(swapped - found) <= MOST_ROUNDINGS * epsilon(window) * largest(window)
    return adjoint(turn), scaled(swapped, unit), is_stable
