"""The user's conditions and effects, traced as functions of the flat state."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import (
    Traced,
    accepted_keywords,
    batch_mask,
    cond_any,
    reduce_last,
    require_arguments,
    row,
    stop_gradient_unless,
    vary_like,
)
from ...errors import causes
from ...system.autodiff import all_derivatives
from ...system.layout import Layout
from ...system.system import System
from .event import Entry, EventSpec, Failure, KnownTimes, TabulatedEffect

_REAL, _BOOLEAN, _TIMED = range(3)


class Fired(NamedTuple):
    """A flag for each entry of the real and the boolean conditions, and each set of times."""

    real: Array
    boolean: Array
    timed: Array

    def any(self) -> Array:
        return any_of(jnp.concatenate(self))


def any_of(flags: Array) -> Array:
    return ~reduce_last(jax.lax.bitwise_and, ~flags)


class _Condition(eqx.Module):
    test: Traced | None  # gives a vector; None for known times
    tstops: Array | None  # the index of each known time's tstop
    groups: Array | None  # for each tstop, the index of one known time on it, or −1
    effect: Traced | None  # of the time, the state and `what_fired`
    is_tabulated: bool = eqx.field(static=True)
    kind: int = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    first: int = eqx.field(static=True)  # its place among those of its kind
    direction: int = eqx.field(static=True)
    causes: tuple[int, ...] = eqx.field(static=True)  # of a `Failure`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def own(self, fired: Fired) -> Array:
        return fired[self.kind][self.first : self.first + self.size]

    def group_at(self, tstop: Array | None) -> Array:
        assert self.groups is not None and tstop is not None
        return row(self.groups, tstop)

    def what_fired(self, fired: Fired, tstop: Array | None) -> Array:
        """A mask of the entries or the known times; or for a `TabulatedEffect`, their group."""
        if self.tstops is None:
            return self.own(fired)
        return jnp.maximum(self.group_at(tstop), 0) if self.is_tabulated else self.tstops == tstop


class Conditions(eqx.Module):
    members: list[_Condition]
    structure: Any = eqx.field(static=True)
    capacity: int = eqx.field(static=True)
    is_limited: bool = eqx.field(static=True)

    def _of_kind(self, kind: int) -> list[_Condition]:
        return [member for member in self.members if member.kind == kind and member.size]

    @property
    def has_real(self) -> bool:
        return bool(self._of_kind(_REAL))

    @property
    def operations(self) -> int:
        """The size of the real conditions' programs."""
        return sum(member.test.operations for member in self._of_kind(_REAL) if member.test)

    @property
    def has_effects(self) -> bool:
        return any(member.effect is not None for member in self.members)

    @property
    def can_act_at_start(self) -> bool:
        return any(member.effect is not None and member.kind != _REAL for member in self.members)

    @property
    def directions(self) -> np.ndarray:
        """For each real entry."""
        members = self._of_kind(_REAL)
        return np.repeat([m.direction for m in members], [m.size for m in members] or 0)

    def real(self, t: Array, y: Array) -> Array:
        return _joined([m.test(t, y) for m in self._of_kind(_REAL) if m.test], t.dtype)

    def boolean(self, t: Array, y: Array) -> Array:
        return _joined([m.test(t, y) for m in self._of_kind(_BOOLEAN) if m.test], bool)

    def timed(self, tstop: Array | None) -> Array:
        return _joined([(m.group_at(tstop) >= 0)[None] for m in self._of_kind(_TIMED)], bool)

    def nothing(self) -> Fired:
        sizes = (sum(member.size for member in self._of_kind(kind)) for kind in range(3))
        return Fired(*(jnp.zeros(size, bool) for size in sizes))

    def real_entry(self, index: Array, t: Array, y: Array) -> Array:
        """`real(t, y)[index]`, whose derivative the other conditions cannot spoil."""
        value = jnp.zeros_like(t)
        for member in self._of_kind(_REAL):
            is_own = (index >= member.first) & (index < member.first + member.size)
            test, *point = stop_gradient_unless(is_own, (member.test, t, y))
            assert test is not None
            value = jnp.where(is_own, row(test(*point), jnp.abs(index - member.first)), value)
        return value

    def acts(self, fired: Fired) -> Array:
        return any_of(_joined([m.own(fired) for m in self.members if m.effect], bool))

    def ends(self, fired: Fired) -> Array:
        return any_of(_joined([m.own(fired) for m in self.members if not m.effect], bool))

    def failure(self, fired: Fired, cause: Array) -> Array:
        """`cause`, or if there is none yet, that of the first `Failure` which `fired`."""
        for member in self.members:
            for i, own in enumerate(member.causes):
                is_first = member.own(fired)[i] & (cause == causes.NONE)
                cause = jnp.where(is_first, np.int32(own), cause)
        return cause

    def affected(self, t: Array, y: Array, fired: Fired, tstop: Array | None) -> Array:
        """The state after the effects of all that `fired`, in the order of the pytree.

        `tstop` says which known times did. Without it they are left out.
        """

        def apply(member: _Condition, is_due: Array, y: Array) -> Array:
            effect, *point = stop_gradient_unless(batch_mask(is_due), (member.effect, t, y))
            assert effect is not None
            return effect(*point, member.what_fired(fired, tstop))

        for member in self.members:
            if member.effect is not None and (member.tstops is None or tstop is not None):
                is_due = any_of(member.own(fired))
                y = cond_any(is_due, functools.partial(apply, member, is_due, y), y, y)
        return y

    def masks(self, fired: Fired) -> PyTree:
        """`fired` in the structure of the user's conditions."""
        return self.structure.unflatten([m.own(fired).reshape(m.shape) for m in self.members])

    def ending(self, fired: Fired) -> PyTree:
        """`masks`, for the first condition that ends the solve alone."""
        masks, is_taken = [], jnp.array(False)
        for member in self.members:
            own = member.own(fired) & ~is_taken & (member.effect is None)
            masks.append(own.reshape(member.shape))
            is_taken |= any_of(own)
        return self.structure.unflatten(masks)


def _joined(vectors: list[Array], dtype: Any) -> Array:
    return jnp.concatenate(vectors) if vectors else jnp.zeros(0, dtype)


def rates(function: Callable, t: Array, y: Array, changes: list[tuple[Any, Array]]) -> Array:
    """The derivatives of `function(t, y)` along each `(dt, dy)`; NaN where it has none."""

    def moved(amounts: Array) -> Array:
        dt = sum(x * dt for x, (dt, _) in zip(amounts, changes))
        dy = sum(x.astype(y.dtype) * dy for x, (_, dy) in zip(amounts, changes))
        return function(t + dt, y + dy)

    zeros = vary_like(jnp.zeros(len(changes), t.dtype), y)
    return all_derivatives(moved, zeros, jax.eval_shape(moved, zeros))


def trace_conditions(
    event_spec: EventSpec,
    tstops: list[Array],
    tstop_count: int,
    system: System,
    t0: Array,
    y0: Array,
    args: Any,
    context: dict[str, Any],
) -> Conditions:
    """`tstops` has an array for each set of known times, and `context` the keywords on offer."""
    members, counts, remaining = [], [0, 0, 0], iter(tstops)
    for entry in event_spec.entries:
        if isinstance(entry.cond_fn, KnownTimes):
            test, own_tstops, kind, shape = None, next(remaining), _TIMED, ()
            fired_shape, places = own_tstops.shape, jnp.arange(len(own_tstops), dtype=jnp.int32)
            groups = jnp.maximum(jax.ops.segment_max(places, own_tstops, tstop_count), -1)
        else:
            test, kind, shape = _traced_test(entry, system, t0, y0, args, context)
            own_tstops, groups, fired_shape = None, None, shape
        effect, is_tabulated = None, kind == _TIMED and isinstance(entry.affect, TabulatedEffect)
        if is_tabulated:
            assert own_tstops is not None and groups is not None
            own_groups = jnp.where(own_tstops < 0, -1, groups[own_tstops])
            flat = _tabulated_effect(entry, system, y0, own_groups)
            effect = Traced(flat, t0, y0, vary_like(jnp.int32(0), y0))
        elif entry.affect is not None:
            fired = vary_like(jnp.zeros(math.prod(fired_shape), bool), y0)
            effect = Traced(_flat_effect(entry, system, args, fired_shape), t0, y0, fired)
        failures = entry.cond_fn.causes if isinstance(entry.cond_fn, Failure) else ()
        form = is_tabulated, kind, shape, counts[kind], entry.direction, failures
        members.append(_Condition(test, own_tstops, groups, effect, *form))
        counts[kind] += math.prod(shape)
    return Conditions(members, event_spec.structure, event_spec.capacity, event_spec.is_limited)


def _arguments(system: System, t: Array, y: Array, args: Any) -> tuple:
    y = system.domain.clip_value(y)  # an interpolant can dip between its ends
    return system.layout.time(t), system.layout.unflatten(y), args


def _traced_test(
    entry: Entry, system: System, t0: Array, y0: Array, args: Any, context: dict[str, Any]
) -> tuple[Traced, int, tuple[int, ...]]:
    cond_fn, name, forms = entry.cond_fn, f"cond_fn{entry.name}", []
    assert callable(cond_fn)
    keywords = accepted_keywords(cond_fn, context)
    require_arguments(functools.partial(cond_fn, **keywords), name, "t", "y", "args")

    def test(t: Array, y: Array) -> Array:
        value = cond_fn(*_arguments(system, t, y, args), **keywords)
        dtype = jnp.result_type(value) if eqx.is_array_like(value) else None
        if dtype is None or not (dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.floating)):
            raise ValueError(
                f"`{name}` must return a boolean or floating array, but returned "
                f"{type(value).__name__ if dtype is None else dtype}. Join several values with "
                "`jnp.stack`."
            )
        forms.append((_BOOLEAN if dtype == jnp.bool_ else _REAL, np.shape(value)))
        value = vary_like(jnp.ravel(jnp.asarray(value)), y)
        return value if dtype == jnp.bool_ else value.astype(t.dtype)

    return Traced(test, t0, y0), *forms[0]


def _flat_effect(entry: Entry, system: System, args: Any, shape: tuple[int, ...]) -> Callable:
    affect, name = entry.affect, f"affect{entry.name}"
    assert affect is not None

    def effect(t: Array, y: Array, fired: Array) -> Array:
        keywords = accepted_keywords(affect, {"fired": fired.reshape(shape)})
        require_arguments(functools.partial(affect, **keywords), name, "t", "y", "args")
        state = affect(*_arguments(system, t, y, args), **keywords)
        return vary_like(_flattened(state, system, name), y)

    return effect


def _tabulated_effect(entry: Entry, system: System, y0: Array, groups: Array) -> Callable:
    assert isinstance(entry.affect, TabulatedEffect)
    affect = entry.affect.tabulated(system.layout.unflatten(y0), groups)

    def effect(t: Array, y: Array, group: Array) -> Array:
        state = affect(_arguments(system, t, y, None)[1], group)
        return vary_like(_flattened(state, system, f"affect{entry.name}"), y)

    return effect


def _flattened(state: PyTree, system: System, name: str) -> Array:
    return system.domain.clip(system.layout.flatten(_as_state(state, system.layout, name)))


def _as_state(state: PyTree, layout: Layout, name: str) -> PyTree:
    leaves, structure = jax.tree.flatten(state)
    if structure != layout.structure or not all(map(eqx.is_array_like, leaves)):
        raise ValueError(
            f"`{name}` returned {structure}, but `y0` has {layout.structure}. Return the whole "
            "state; to only record the event, return `y`."
        )
    for leaf, shape, dtype in zip(leaves, layout.shapes, layout.dtypes):
        if np.shape(leaf) != shape:
            raise ValueError(
                f"`{name}` returned shape {np.shape(leaf)} for a leaf of shape {shape}. Return the "
                "whole state, as `y.at[i].set(value)` does."
            )
        if jnp.iscomplexobj(leaf) and not jnp.issubdtype(dtype, jnp.complexfloating):
            raise ValueError(f"`{name}` made a real leaf complex. Start from a complex `y0`.")
    return state
