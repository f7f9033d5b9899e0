"""From the user's functions and pytrees to a problem in one real vector.

The unknown parameters are further components of that vector, with a slope of zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import Traced, vary_like
from ..linalg.core.scalars import cast
from ..system.dtypes import spread_over_state
from ..system.flatten import ComplexField, require_no_wider
from ..system.layout import Layout
from ..terms.control import shapes
from .span import Span

_DOUBLE_RTOL, _SINGLE_RTOL = 1e-6, 1e-4


class Arguments(NamedTuple):
    """Those of `solve_bvp`, with their form checked."""

    f: Callable
    boundary: Callable
    ts: Any
    guess: PyTree
    args: Any
    unknowns: PyTree
    rtol: PyTree
    atol: PyTree


class Problem(eqx.Module):
    field: Traced  # of the time and the vector
    boundary: Traced  # of the vector at each end
    span: Span
    ts: Array
    guess: Array
    rtol: Array
    atol: Array | None
    layout: Layout = eqx.field(static=True)  # of the pair of the state and the unknowns


def problem_of(given: Arguments) -> Problem:
    """A real leaf of the guess whose slope is complex becomes complex."""
    try:
        return _problem_of(given)
    except ComplexField as found:
        leaves, structure = jax.tree.flatten(given.guess)
        wider = map(cast, map(jnp.asarray, leaves), found.promoted_dtypes)
    return problem_of(given._replace(guess=structure.unflatten(wider)))


def _problem_of(given: Arguments) -> Problem:
    first = jax.tree.map(lambda leaf: jnp.asarray(leaf)[0], given.guess)
    layout = Layout.of((first, jax.tree.map(jnp.asarray, given.unknowns)))
    ts = jnp.asarray(given.ts).astype(layout.dtype)
    guess = jax.vmap(lambda y: layout.flatten((y, given.unknowns)))(given.guess)
    ts, guess = vary_like((ts, guess), given)

    def rest(unknowns: PyTree) -> tuple:
        return (given.args,) if given.unknowns is None else (given.args, unknowns)

    def field(t: Array, vector: Array) -> Array:
        y, unknowns = layout.unflatten(vector)
        slope = _as_slope(given.f(t, y, *rest(unknowns)), y)
        return layout.flatten((slope, jax.tree.map(jnp.zeros_like, unknowns)))

    def boundary(start: Array, end: Array) -> Array:
        (ya, unknowns), (yb, _) = layout.unflatten(start), layout.unflatten(end)
        return _as_conditions(given.boundary(ya, yb, *rest(unknowns)), layout)

    def spread(tolerance: PyTree, name: str) -> Array:
        """The unknowns get the smallest."""
        of_state = Layout.of(first)
        own = spread_over_state(tolerance, name, of_state, of_state.flatten(first))
        if own.ndim:

            def like(leaf):
                return jnp.full(jnp.shape(leaf), jnp.min(own))

            entries = of_state.split(own[: of_state.entries])
            own = layout.spread((entries, jax.tree.map(like, given.unknowns)))
        return lax.stop_gradient(jnp.broadcast_to(own.astype(layout.dtype), (layout.size,)))

    is_double = all(jnp.finfo(dtype).bits == 64 for dtype in layout.dtypes)
    rtol = (_DOUBLE_RTOL if is_double else _SINGLE_RTOL) if given.rtol is None else given.rtol
    return Problem(
        field=Traced(field, ts[0], guess[0]),
        boundary=Traced(boundary, guess[0], guess[0]),
        span=Span(jnp.stack([ts[0], ts[-1]])),
        ts=ts,
        guess=lax.stop_gradient(guess),
        rtol=spread(rtol, "rtol"),
        atol=None if given.atol is None else spread(given.atol, "atol"),
        layout=layout,
    )


def _numbers(value: PyTree, name: str) -> list[Array]:
    leaves = jax.tree.leaves(value)
    if not leaves or not all(map(eqx.is_array_like, leaves)):
        raise TypeError(f"`{name}` returned {value!r}. It must return numbers or arrays.")
    leaves = list(map(jnp.asarray, leaves))
    if any(leaf.dtype == bool for leaf in leaves):
        raise TypeError(
            f"`{name}` returned a boolean. Return numbers: `ya[0] - 1`, and not `ya[0] == 1`."
        )
    return leaves


def _as_slope(slope: PyTree, y: PyTree) -> PyTree:
    if eqx.is_array(y) and y.ndim and isinstance(slope, list | tuple):
        parts = _numbers(slope, "f")
        slope = jnp.stack(parts) if len({part.shape for part in parts}) == 1 else slope
    leaves, (states, structure) = _numbers(slope, "f"), jax.tree.flatten(y)
    if jax.tree.structure(slope) != structure or any(
        own.shape != state.shape for own, state in zip(leaves, states)
    ):
        raise ValueError(
            f"`f` returned shapes {shapes(slope)}, but a state in `guess` has {shapes(y)}. Return "
            "a slope with the state's structure and shapes."
        )
    require_no_wider(leaves, tuple(state.dtype for state in states))
    return [
        cast(own, state.dtype) if jnp.iscomplexobj(state) else own
        for own, state in zip(leaves, states)
    ]


def _as_conditions(value: PyTree, layout: Layout) -> Array:
    leaves = _numbers(value, "boundary")
    parts = [x.real for x in leaves] + [x.imag for x in leaves if jnp.iscomplexobj(x)]
    conditions = jnp.concatenate([part.ravel().astype(layout.dtype) for part in parts])
    if len(conditions) != layout.size:
        has_complex = len(parts) > len(leaves) or layout.size > layout.entries
        note = " A complex number counts as two, and a complex solution needs a complex `guess`."
        raise ValueError(
            f"`boundary` returned {len(conditions)} conditions, but the problem needs "
            f"{layout.size}: one for each entry of the state and of `unknowns`. Return that many."
            + (note if has_complex else "")
        )
    return conditions
