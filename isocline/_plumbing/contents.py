"""What a Python object holds now, in a form that can be compared with what it held before."""

import enum
import functools
import hashlib
import pickle
import types
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

# As in JAX, a function is taken to do what it did before, and a module to hold the same.
_FIXED = (
    *(np.dtype, np.ufunc, enum.Enum, types.FunctionType, types.ModuleType),
    *(int, float, complex, str, bytes, range),
)
_MOST_OBJECTS = 20_000  # beyond which tracing is the quicker way to see a change
_IS_WRITTEN_IN_PYTHON = 1 << 9  # in the flags of a class


class Same:
    """Equals only another that holds the very same object, which it keeps alive."""

    def __init__(self, value: Any):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value


def package_of(kind: Any) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def is_fixed(kind: type) -> bool:
    """Whether an object of this type goes on acting as it did."""
    is_of_jax = package_of(kind) in ("jax", "jaxlib") and not issubclass(kind, functools.partial)
    return is_of_jax or issubclass(kind, _FIXED)


def contents_of(value: Any) -> Hashable:
    """Equal for equal contents, at any depth. If those cannot be read, it equals nothing."""
    digest = hashlib.sha256()
    reader = _Reader(types.SimpleNamespace(write=digest.update))
    try:
        reader.dump(value)
    except Exception:  # too large or too deep, or it hides what it holds
        return object()
    return digest.digest(), tuple(reader.fixed)


class _Reader(pickle.Pickler):
    """Pickle knows how to walk any object. Its output is only hashed, and is never loaded."""

    def __init__(self, sink: Any):
        self.fixed, self.count = [], 0
        super().__init__(sink, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:  # it stands for the constructor of all others
            return NotImplemented
        self.count += 1
        if self.count > _MOST_OBJECTS:
            raise OverflowError
        return tuple, (), [self._parts(value)]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, weakref.ref):
            return value()
        if isinstance(value, type):
            return self._as_itself(value), _class_attributes(value)
        if is_fixed(type(value)) and not isinstance(value, np.generic):
            return self._as_itself(value)
        try:
            recipe = value.__reduce_ex__(5)
        except Exception:  # a lock, a file or an object of a C library
            hash(value)  # one that has no hash admits that it changes
            recipe = ""
        if isinstance(recipe, str):
            return self._as_itself(value), getattr(value, "__dict__", None)
        omits_some = type(value).__getstate__ is not object.__getstate__
        items = [list(own or ()) for own in recipe[3:5]]
        return recipe[:3], items, getattr(value, "__dict__", None) if omits_some else None

    def _as_itself(self, value: Any) -> int:
        self.fixed.append(Same(value))
        return len(self.fixed)


def _class_attributes(kind: type) -> list[tuple[str, Any]]:
    """Those that are data, as a default rate is."""
    return [
        (name, value)
        for base in kind.__mro__
        if base.__flags__ & _IS_WRITTEN_IN_PYTHON
        for name, value in vars(base).items()
        if not name.startswith("__") and not hasattr(type(value), "__get__")
    ]
