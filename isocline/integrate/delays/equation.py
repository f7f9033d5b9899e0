"""The field of a delay equation as an ordinary one, whose constants are a `View` of the past.

So every stepper serves it unchanged, and a Jacobian includes how the delayed values move with the
time and the state. Before each step the loop puts that step's view in place of a blank one.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from ..._plumbing import Traced, straight_through, tiny, vary_like
from ...solvers.stepper import Stepper
from ...system.domain import Domain
from ...system.dtypes import as_state, time_rounding
from ...system.layout import Layout
from ...terms.base import ODETerm
from ...terms.control import shapes
from ...terms.delay import DelayedField, TermOnPast
from ..common.time import Time
from .past import SMOOTH, Rows, View

Tree = TypeVar("Tree")

_USUAL_STEPS, _FEWEST_STEPS, _USUAL_BYTES = 2**12, 2**6, 2**27  # of the past, by default
# Each generation of breaking points multiplies by the delays. Later ones are left to error control.
_MOST_BREAKING_POINTS = 512


class Delays(eqx.Module):
    lags: Traced  # of `(t, y)`
    history: Traced  # of `t`
    undelayed: Traced  # the field with all of them zero
    blank: View  # which shows the history alone
    may_jump: bool = eqx.field(static=True)  # whether the solution itself may
    last_level: int = eqx.field(static=True)  # of the breaking points that a delay passes on
    follows_state: bool = eqx.field(static=True)  # whether a short delay is measured from it

    @property
    def first_level(self) -> int:
        return 0 if self.may_jump else 1

    @property
    def are_constant(self) -> bool:
        return not (self.lags.reads(0) or self.lags.reads(1))

    @property
    def empty_ring(self) -> Rows:
        levels = jnp.full_like(self.blank.counts, SMOOTH, shape=len(self.blank.times))
        return Rows(self.blank.times, self.blank.values, levels)

    def seen_by(self, tree: Tree, view: View) -> Tree:
        """`tree`, whose functions read this `view` in place of the blank one."""
        others = dict(zip(map(id, self.blank), vary_like(view, self.blank)))
        assert any(leaf is self.blank.times for leaf in jax.tree.leaves(tree))
        return jax.tree.map(lambda leaf: others.get(id(leaf), leaf), tree)


def with_past(
    term: ODETerm,
    solver: Stepper,
    start: Time,
    y0: PyTree,
    args: Any,
    domain: Domain,
    max_steps: int,
    has_effects: bool,
) -> tuple[TermOnPast, Delays]:
    """The ordinary equation that stands for a term with a `DelayedField`."""
    field, layout, t0 = term.vector_field, Layout.of(y0), start.value
    assert isinstance(field, DelayedField)
    y = vary_like(layout.flatten(y0), t0)
    lags = Traced(lambda t, y: _lags(field, t, layout.time(t), layout.unflatten(y), args), t0, y)
    history = Traced(lambda t: _flat_history(field, layout.time(t), y0, args), t0)
    undelayed = Traced(lambda t, y: _flat_slope(term, layout, t, y, args), t0, y)

    width = (solver.interpolant_degree + 1) * y.size
    usual = np.clip(_USUAL_BYTES // (width * y.dtype.itemsize), _FEWEST_STEPS, _USUAL_STEPS)
    blank = _blank(
        start, y, field.count, max(min(field.capacity or int(usual), max_steps), 1), width
    )
    follows_state = term.jac_sparsity is None  # which has no entries for it
    before_start = _before(history, t0, is_overshot=lags.reads(1))

    def on_past(t: Any, state: PyTree, args: Any) -> PyTree:
        y, origin = layout.flatten(state), blank.origin
        exact = Time(origin.value, origin.offset + jnp.asarray(t, t0.dtype))
        time = exact.value + exact.offset

        def delayed(lag: Array, piece: Array, is_short: Array, offset: Array) -> Array:
            then, is_history = exact._replace(offset=exact.offset - lag), piece[0] < 0
            own = blank.value(piece, then) + offset
            if follows_state:  # as the delay vanishes, this becomes the ordinary equation
                drift = y - blank.head.value(exact)
                own += jnp.where(is_short, drift, 0)
            return domain.clip_value(
                jnp.where(is_history, before_start(then.value + then.offset, is_history), own)
            )

        given = lags(time, y), blank.pieces, blank.is_short, blank.offsets
        past = (
            delayed(*(x[0] for x in given))[None] if field.count == 1 else jax.vmap(delayed)(*given)
        )
        return field.with_past(layout.time(time), state, jax.vmap(layout.unflatten)(past), args)

    may_jump = field.starts_apart or has_effects or history.has_branches
    last_level = _last_level(field.count, 0 if may_jump else 1, solver.order(None))
    delays = Delays(lags, history, undelayed, blank, may_jump, last_level, follows_state)
    return TermOnPast(on_past, term.jac_sparsity), delays


def _last_level(delays: int, first: int, order: int) -> int:
    level = first
    while (
        level + 1 < order and math.comb(delays + level + 2 - first, delays) <= _MOST_BREAKING_POINTS
    ):
        level += 1
    return level


def _blank(start: Time, y: Array, delays: int, capacity: int, width: int) -> View:
    view = View(
        times=jnp.zeros((capacity + 1, 3), start.value.dtype),
        values=jnp.zeros((capacity + 1, width), y.dtype),
        present=jnp.pad(jnp.stack(start), (0, 2)),
        y=y,
        counts=jnp.zeros(1, np.int32),
        pieces=jnp.tile(jnp.array([[-1, 0]], np.int32), (delays, 1)),
        is_short=jnp.zeros(delays, bool),
        offsets=jnp.zeros((delays, y.size), y.dtype),
    )
    # The barrier makes each an array of its own, whose value the compiler does not know.
    return lax.optimization_barrier(vary_like(lax.stop_gradient(view), y))


def _before(history: Traced, t0: Array, is_overshot: bool) -> Callable[[Array, Array], Array]:
    """The history, which is asked only for times before the start."""
    last = lax.stop_gradient(t0 - jnp.maximum(time_rounding(t0) / 2, tiny(np.dtype(np.float32))))

    def value(t: Array, is_wanted: Array) -> Array:
        t = jnp.where(is_wanted, t, last)
        inside = straight_through(t, jnp.minimum(t, last))
        if not is_overshot:
            return history(inside)
        # The stages of a step are inexact, so a delay that reads them may pass the start a little.
        return jnp.add(*jax.jvp(history, (inside,), (lax.stop_gradient(t - inside),)))

    return value


def _lags(field: DelayedField, t: Array, shown: Array, y: PyTree, args: Any) -> Array:
    def of(own: Any) -> Array:
        if not callable(own):
            return jnp.asarray(own).astype(t.dtype)
        lag: Any = own(shown, y, args)
        if not eqx.is_array_like(lag) or np.size(lag) != 1 or np.iscomplexobj(lag):
            raise ValueError(f"A function in `delays` must return one real number, not {lag!r}.")
        return jnp.ravel(lag).astype(t.dtype)

    return jnp.concatenate(list(map(of, field.delays)))


def _flat_history(field: DelayedField, t: Array, y0: PyTree, args: Any) -> Array:
    own = as_state(field.history(t, args), [t], "history")
    if jax.tree.structure(own) != jax.tree.structure(y0) or any(
        np.shape(x) not in ((), y.shape) for x, y in zip(*map(jax.tree.leaves, (own, y0)))
    ):
        raise ValueError(f"`history` has shapes {shapes(own)}, but `y0` has {shapes(y0)}.")
    _require_as_real(own, y0, "`history`")
    return Layout.of(y0).flatten(jax.tree.map(lambda x, y: jnp.full(y.shape, x, y.dtype), own, y0))


def _flat_slope(term: ODETerm, layout: Layout, t: Array, y: Array, args: Any) -> Array:
    state = layout.unflatten(y)
    slope = term.vf(layout.time(t), state, args)
    _require_as_real(slope, state, "The field")
    return layout.flatten(slope)


def _require_as_real(tree: PyTree, state: PyTree, what: str) -> None:
    pairs = zip(*map(jax.tree.leaves, (tree, state)))
    if any(jnp.iscomplexobj(x) and not jnp.iscomplexobj(y) for x, y in pairs):
        raise ValueError(f"{what} is complex where the state is real. Start from a complex state.")
