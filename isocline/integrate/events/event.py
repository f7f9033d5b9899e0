"""What the user asks to have detected."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import as_integer, as_time_array, require_instance
from ..common.time import Time

_DIRECTIONS = {None: 0, True: 1, False: -1}


class Event(eqx.Module):
    """Conditions that end a solve, or change its state and let it go on.

    Args:
        cond_fn: A function `cond_fn(t, y, args)`, or a pytree of them. Each returns a scalar or an
            array. A real entry fires where it crosses zero, a boolean one at the start or at the
            end of any step where it is true. The keywords `terms`, `solver`, `t0`, `t1`, `dt0`,
            `saveat`, `stepsize_controller` and `max_steps` are passed to a function that takes
            them.
        root_finder: Accepted for Diffrax programs. Crossings are always located to rounding.
        direction: True for crossings from below as the solve proceeds, False for those from above,
            None for both; or a pytree of those like `cond_fn`.
        affect: `affect(t, y, args)` returns the state to go on from: `y` itself to only record the
            event. None ends the solve. A pytree like `cond_fn` gives each condition its own. A
            function that takes the keyword `fired` gets a mask of the entries that did.
        max_events: The room in `sol.event_ts`. One event more ends the solve as a failure. With
            None there is no limit, and only the first is listed.
    """

    cond_fn: PyTree
    root_finder: Any
    direction: PyTree
    affect: PyTree
    max_events: int | None = eqx.field(static=True)

    def __init__(
        self,
        cond_fn: PyTree,
        root_finder: Any = None,
        direction: PyTree = None,
        *,
        affect: PyTree = None,
        max_events: int | None = 256,
    ):
        if max_events is not None:
            max_events = as_integer(max_events, "max_events")
        if root_finder is not None and not hasattr(root_finder, "rtol"):
            raise TypeError(
                f"`root_finder` is {root_finder!r}. None is needed: pass `direction` and `affect` "
                "by keyword."
            )
        self.cond_fn, self.root_finder, self.direction = cond_fn, root_finder, direction
        self.affect, self.max_events = affect, max_events
        _entries(self, "")

    @classmethod
    def at(cls, ts: Any, affect: Callable | None = None) -> "Event":
        """An event at each of the known times `ts`, which steps land on.

        The times may come in any order. `t0` and `t1` count, and those outside are ignored. The
        field may jump at them too. `affect` is called once at each distinct time, and its `fired`
        is a mask over `ts`.
        """
        ts = as_time_array(ts, "ts")
        return cls(KnownTimes(ts), affect=affect, max_events=max(len(ts), 1))


class KnownTimes(eqx.Module):
    ts: Any


class Failure(eqx.Module):
    """A boolean condition that ends the solve as a failure, with one of `causes` for each entry."""

    cond_fn: Callable
    causes: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, t: Any, y: PyTree, args: Any) -> Array:
        return self.cond_fn(t, y, args)


class TabulatedEffect(eqx.Module):
    """An effect at known times that can look up what to do, with no pass over all of them."""

    @abc.abstractmethod
    def tabulated(self, y: PyTree, groups: Array) -> Callable[[PyTree, Array], PyTree]:
        """The function of a state like `y` and a group that gives the state after that group.

        `groups` has for each time the index of one that stands for all that coincide, or −1.
        """


class Entry(eqx.Module):
    """One leaf of a `cond_fn`, with what belongs to it."""

    cond_fn: Callable | KnownTimes
    affect: Callable | None
    direction: int = eqx.field(static=True)  # +1, −1, or 0 for both
    name: str = eqx.field(static=True)  # its path in the pytree


class EventSpec(eqx.Module):
    """The argument `event`, checked and flattened."""

    entries: list[Entry]
    saveat: Any  # conditions may ask for it
    structure: Any = eqx.field(static=True)
    capacity: int = eqx.field(static=True)  # of the log
    is_limited: bool = eqx.field(static=True)  # by that

    @classmethod
    def of(cls, event: PyTree, saveat: Any) -> "EventSpec | None":
        def is_event(node: Any) -> bool:
            return isinstance(node, eqx.Module) or callable(node)

        events = jax.tree.leaves_with_path(event, is_leaf=is_event)
        for _, one in events:
            require_instance(one, "event", Event, "Event(cond_fn)")
        entries = [_entries(one, jax.tree_util.keystr(path)) for path, one in events]
        if not any(entries):
            return None
        capacity = sum(
            (one.max_events or 1) if any(entry.affect is not None for entry in own) else 1
            for (_, one), own in zip(events, entries)
        )
        conditions = jax.tree.map(lambda one: one.cond_fn, event, is_leaf=is_event)
        structure = jax.tree.structure(conditions, is_leaf=is_condition)
        is_limited = all(one.max_events is not None for _, one in events)
        flat = [entry for own in entries for entry in own]
        return cls(flat, saveat, structure, capacity, is_limited)

    def known_times(self) -> list:
        return [e.cond_fn.ts for e in self.entries if isinstance(e.cond_fn, KnownTimes)]

    def as_arrays(self, dtype: np.dtype) -> "EventSpec":
        """A copy whose known times are of type `Time`."""

        def convert(node: Any) -> Any:
            if not isinstance(node, KnownTimes):
                return node
            return KnownTimes(Time.of(node.ts if len(node.ts) else [np.inf], dtype))

        entries = [Entry(convert(e.cond_fn), e.affect, e.direction, e.name) for e in self.entries]
        return dataclasses.replace(self, entries=entries)


def is_condition(node: Any) -> bool:
    return callable(node) or isinstance(node, KnownTimes)


def _entries(event: Event, prefix: str) -> list[Entry]:
    conditions, structure = jax.tree.flatten_with_path(event.cond_fn, is_leaf=is_condition)
    if not conditions or not all(is_condition(leaf) for _, leaf in conditions):
        raise TypeError(
            "`cond_fn` must be a function `cond_fn(t, y, args)` or a pytree of them, not "
            f"{event.cond_fn!r}. For known times, use `Event.at(ts, affect)`."
        )

    def for_each(given: PyTree, name: str, is_valid: Callable, wanted: str) -> list:
        try:
            leaves = (
                [given] * len(conditions) if is_valid(given) else structure.flatten_up_to(given)
            )
        except ValueError:
            leaves = [given]
        if not all(map(is_valid, leaves)):
            raise ValueError(
                f"`{name}` must be {wanted}, or a pytree of those with the structure of `cond_fn`, "
                f"not {given!r}."
            )
        return leaves

    directions = for_each(
        event.direction,
        "direction",
        lambda x: x is None or isinstance(x, bool | np.bool_),
        "True (upward), False (downward) or None (both)",
    )
    affects = for_each(
        event.affect, "affect", lambda x: x is None or callable(x), "a function or None"
    )
    return [
        Entry(cond_fn, affect, _DIRECTIONS[direction], prefix + jax.tree_util.keystr(path))
        for (path, cond_fn), affect, direction in zip(conditions, affects, directions)
    ]
