"""`jit`, for arguments that hold the user's functions and other Python objects.

JAX would compile again for each new float, go on using what an object held at the first call, and
keep the program of every function that it was ever given. Here floats are traced where that changes
nothing, an object is known by what it holds, and a program goes when its functions do.

A new function, or a changed object, often traces to a program that has been seen before: it may be
a `lambda` in a loop, or a model that keeps its latest state. Then that program serves.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .contents import Same, contents_of
from .floats import FloatArithmetic, NeedsDoubles
from .leaves import SortedLeaves
from .primitives import is_outside_transformations, is_tracer
from .snapshot import Keyed, key_of_traced
from .tracing import observing

_MOST_CALLS = 1024  # that differ in their functions, shapes or options
# Of each call: for floats that could not be traced, and for what its objects held.
_MOST_FOR_FLOATS, _MOST_FOR_CONTENTS = 64, 8
_MOST_SHARED = 8  # programs that outlive their functions
_MOST_FLOATS = 256  # more are data, and each would be an argument of its own


def call_compiled(function: Callable, *arguments: Any, trace: Callable | None = None) -> Any:
    """`function(*arguments)`, compiled.

    `trace(*arguments)` makes a `Traced` of each function among them. Without it, floats are
    constants and no program is shared.
    """
    leaves = SortedLeaves(arguments)
    signature = Keyed(None, (function, leaves.signature, jax.config.jax_enable_x64))  # pyright: ignore[reportAttributeAccessIssue]
    versions = _versions_of(signature, leaves)
    is_outside, has_failed = is_outside_transformations(), False
    call = functools.partial(versions.call, function, signature, leaves, trace, is_outside)
    has_floats = trace and versions.traces_floats and 0 < len(leaves.floats) <= _MOST_FLOATS
    if has_floats and (is_outside or not _is_inside_a_program()):
        try:
            return call(leaves.floats)
        except NeedsDoubles:  # which others may not
            pass
        except Exception:  # as when Python branches on one. Any other error comes again below.
            has_failed = True
    try:
        result = call([])
    except TypeError as error:
        if (found := leaves.foreign_array()) is None:
            raise
        raise TypeError(
            f"`{found[0]}` is a `{found[1].__name__}`, whose entries JAX can use, but not the "
            f"whole as an array. For that, pass `np.asarray` of it. The error was: {error}"
        ) from error
    if has_failed:
        versions.traces_floats = False
    return result


def _is_inside_a_program() -> bool:
    """As under `jit`, where a float is a constant of that program in any case."""
    return is_tracer(jax.lax.neg(np.int32(0)))


class _Recent:
    """A table that forgets what was used longest ago. Threads and the collector may interrupt."""

    def __init__(self, most: int):
        self._most, self._entries, self._clock = most, {}, itertools.count()

    def get(self, key: Hashable) -> Any:
        if (entry := self._entries.get(key)) is None:
            return None
        entry[0] = next(self._clock)
        return entry[1]

    def put(self, key: Hashable, value: Any) -> None:
        self._entries[key] = [next(self._clock), value]
        if len(self._entries) > self._most:
            self.drop(min(self._entries.copy().items(), key=lambda item: item[1][0])[0])

    def drop(self, key: Hashable, *_: Any) -> None:
        self._entries.pop(key, None)


_calls, _signatures_seen, _shared = map(_Recent, (_MOST_CALLS, _MOST_CALLS, _MOST_SHARED))


def _versions_of(signature: Keyed, leaves: SortedLeaves) -> "_Versions":
    key = signature, *map(id, leaves.owners)
    if (versions := _calls.get(key)) is None:
        versions = _Versions(leaves, functools.partial(_calls.drop, key))
        _calls.put(key, versions)
    return versions


class _Versions:
    """The programs of calls that differ only in their arrays, floats and objects' contents."""

    def __init__(self, leaves: SortedLeaves, forget: Callable):
        def watched(owner: Any) -> Any:
            try:
                return weakref.ref(owner, forget)
            except TypeError:
                return owner  # so that no other gets its address

        self._owners = list(map(watched, leaves.owners))
        self._programs = _Recent(_MOST_FOR_CONTENTS if leaves.objects else _MOST_FOR_FLOATS)
        self.traces_floats = True

    def call(
        self,
        function: Callable,
        signature: Keyed,
        leaves: SortedLeaves,
        trace: Callable | None,
        is_outside: bool,
        floats: list[float],
    ) -> Any:
        """With these `floats` traced: all or none."""
        constants = () if floats else tuple(x.hex() for x in leaves.floats)

        def version() -> Hashable:
            return is_outside, constants, contents_of(leaves.objects) if leaves.objects else None

        if (program := self._programs.get(version())) is not None:
            return program(leaves, floats)
        key = None
        if trace and _signatures_seen.get(signature):  # a first call is spared the trace
            key = key_of_traced(
                lambda *xs: trace(*leaves.joined(*xs)), not is_outside, leaves.arrays, floats
            )
            key = key and Keyed(None, (signature, is_outside, constants, key))
        program = _shared.get(key) or _Program(function, is_outside)
        try:
            result = program(leaves, floats)
        finally:
            self._programs.put(version(), program)  # tracing may itself have changed an object
        _signatures_seen.put(signature, True)
        if key:
            _shared.put(key, program)
        return result


class _Lent:
    """A static argument that matches any other, and is emptied so that JAX keeps nothing alive."""

    def __init__(self, value: Any):
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Lent)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Form:
    """All of a result but its arrays."""

    structure: Any
    others: tuple


class _Program:
    def __init__(self, function: Callable, is_outside: bool):
        arithmetic = self._arithmetic = FloatArithmetic(may_be_differentiated=not is_outside)

        def flat(lent: _Lent, arrays: list, floats: list) -> tuple[list, _Form]:
            given = lent.value
            note = functools.partial(arithmetic.note, tracers=floats, floats=given.floats)
            with observing(note if any(map(is_tracer, floats)) else None):
                leaves, structure = jax.tree.flatten(function(*given.joined(arrays, floats)))
            others = tuple(None if eqx.is_array(x) else x for x in leaves)
            return list(filter(eqx.is_array, leaves)), _Form(structure, others)

        flat.__name__ = flat.__qualname__ = function.__name__
        self._jitted = jax.jit(flat, static_argnums=0)

    def __call__(self, leaves: SortedLeaves, floats: list[float]) -> Any:
        self._arithmetic.require_accurate(floats)
        lent = _Lent(leaves)
        try:
            arrays, form = self._jitted(lent, leaves.arrays, floats)
            if not any(map(is_tracer, arrays)):
                jax.block_until_ready(arrays)  # so that a callback's error is raised here
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            _raise_as_equinox_does(Same(error))
            raise
        finally:
            lent.value = None
        rest = iter(arrays)
        return form.structure.unflatten([next(rest) if x is None else x for x in form.others])


@eqx.filter_jit
def _raise_as_equinox_does(error: Same) -> None:
    """`filter_jit` turns the failure of an `equinox.error_if` into a readable error."""
    raise error.value
