"""The leaves of a call's arguments, sorted by what a compiled program must know of each."""

import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Sequence
from typing import Any

import equinox as eqx
import jax

from .contents import is_fixed, package_of


class _Role(enum.Enum):
    CONSTANT = enum.auto()  # known by its value
    FLOAT = enum.auto()  # traced if it can be
    FUNCTION = enum.auto()  # known by its identity
    OBJECT = enum.auto()  # known by what it holds


@functools.lru_cache(maxsize=1024)
def _role_of(kind: type) -> _Role:
    if kind is float:
        return _Role.FLOAT
    if package_of(kind) == "isocline":
        return _Role.CONSTANT
    if not is_fixed(kind):
        return _Role.OBJECT
    is_function = kind is types.FunctionType or kind in (jax.custom_jvp, jax.custom_vjp)
    return _Role.FUNCTION if is_function or kind is _JITTED else _Role.CONSTANT


_JITTED = type(jax.jit(abs))


class SortedLeaves:
    """Arguments, taken apart.

    Attributes:
        arrays, floats: The leaves that are arrays, and those that are Python floats.
        objects: Those that can change in place.
        owners: The functions and objects without which this call cannot be made again.
        signature: Equal for calls that differ only in the values of all those.
    """

    def __init__(self, arguments: tuple):
        leaves, structure = jax.tree.flatten(arguments)
        if any(map(_is_record_type, set(map(type, leaves)))):
            leaves, structure = jax.tree.flatten(_with_records_opened(arguments))
        self._leaves, self._structure = leaves, structure
        self.arrays, self.floats, self.objects, self.owners = [], [], [], []
        self.signature = structure, tuple(map(self._sort, leaves))

    def _sort(self, leaf: Any) -> Hashable:
        kind = type(leaf)
        if eqx.is_array(leaf):
            self.arrays.append(leaf)
            return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
        role = _role_of(kind)
        if role is _Role.CONSTANT:
            return kind, leaf
        if role is _Role.FLOAT:
            self.floats.append(leaf)
            return kind
        if role is _Role.FUNCTION:
            self.owners.append(leaf)
            return leaf.__code__ if kind is types.FunctionType else kind
        self.objects.append(leaf)
        if kind is types.MethodType:  # a new object each time that it is named
            self.owners += leaf.__self__, leaf.__func__
        elif kind.__hash__ is not object.__hash__ and _is_hashable(leaf):
            return kind, leaf
        else:
            self.owners.append(leaf)
        return kind

    def joined(self, arrays: Sequence, floats: Sequence) -> tuple:
        """The arguments, with these in place of their own. With no `floats`, those stay."""
        array, number = iter(arrays), iter(floats or self.floats)
        return self._structure.unflatten(
            next(array) if eqx.is_array(x) else next(number) if type(x) is float else x
            for x in self._leaves
        )

    def foreign_array(self) -> tuple[str, type] | None:
        """The name and type of a leaf that NumPy takes for an array and JAX does not."""
        for path, leaf in jax.tree.leaves_with_path(self._structure.unflatten(self._leaves)):
            if hasattr(leaf, "__array__") and not eqx.is_array(leaf):
                return jax.tree_util.keystr(path).partition(".")[2], type(leaf)
        return None


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except Exception:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _is_record_type(kind: type) -> bool:
    """Whether it is a user's dataclass that compares by value, so that a copy can stand in."""
    if not dataclasses.is_dataclass(kind) or _role_of(kind) is not _Role.OBJECT:
        return False
    return kind.__eq__ is not object.__eq__ and kind.__new__ is object.__new__


def _with_records_opened(tree: Any) -> Any:
    def opened(leaf: Any) -> Any:
        if not _is_record_type(type(leaf)):
            return leaf
        fields = {own.name: getattr(leaf, own.name, None) for own in dataclasses.fields(leaf)}
        held = fields | getattr(leaf, "__dict__", {})
        record = _Record(type(leaf), tuple(held), _with_records_opened(list(held.values())))
        # It was given a hash to keep its arrays from being traced.
        is_static = _is_hashable(leaf) and any(map(eqx.is_array, jax.tree.leaves(record)))
        return leaf if is_static else record

    return jax.tree.map(opened, tree)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class _Record:
    """A dataclass as a pytree, which is put together again as the dataclass itself."""

    kind: type
    names: tuple[str, ...]
    values: list

    def tree_flatten(self) -> tuple[list, Hashable]:
        return self.values, (self.kind, self.names)

    @classmethod
    def tree_unflatten(cls, form: tuple, values: Sequence) -> Any:
        copy = object.__new__(form[0])
        for name, value in zip(form[1], values):
            object.__setattr__(copy, name, value)
        return copy
