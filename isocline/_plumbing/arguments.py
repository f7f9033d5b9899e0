"""Checks of the objects, functions and settings that users pass."""

import inspect
import math
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .primitives import is_tracer

_LIBRARIES = {"isocline", "jax", "jaxlib", "equinox", "contextlib"}
_NAMES_OF_TIME, _NAMES_OF_STATE = ("t", "time", "_t", "t_"), ("y", "state")


def require_instance(value: Any, name: str, kind: type, example: str) -> None:
    if isinstance(value, kind):
        return
    if isinstance(value, type) and issubclass(value, kind):
        raise TypeError(
            f"`{name}` is the class `{value.__name__}`, not an instance of it. Call it: "
            f"`{value.__name__}({'' if example.endswith('()') else '...'})`."
        )
    package = type(value).__module__.partition(".")[0]
    origin = " from Diffrax" if package == "diffrax" else ""
    raise TypeError(
        f"`{name}` is a `{type(value).__name__}`{origin}. Pass an Isocline object such as "
        f"`isocline.{example}`."
    )


def require_arguments(function: Callable, name: str, *arguments: str) -> None:
    if not callable(function):
        raise TypeError(
            f"`{name}` must be a function of `({', '.join(arguments)})`, not {function!r}."
        )
    names = _positional_names(function, name, arguments)
    if arguments[:2] == ("t", "y") and _has_time_second(names):
        warn_user(
            f"A function of `({', '.join(names)})` is called with `({', '.join(arguments)})`, so "
            f"its `{names[0]}` gets the time and its `{names[1]}` the state. Put the time first, "
            "or rename the arguments if it already is."
        )


def _has_time_second(names: Sequence[str]) -> bool:
    """As for SciPy's `odeint`."""
    if len(names) < 2 or names[0] in _NAMES_OF_TIME:
        return False
    return names[1] in _NAMES_OF_TIME or (names[0] in _NAMES_OF_STATE and names[1] == "_")


def _positional_names(function: Callable, name: str, arguments: tuple[str, ...]) -> Sequence[str]:
    """Its names for the `arguments`. Raises if it cannot be called with those."""
    if type(function) is types.FunctionType and not vars(function):
        code = function.__code__  # many times quicker than `inspect`, and each solve asks
        if code.co_argcount == len(arguments) and not code.co_kwonlyargcount:
            return code.co_varnames[: len(arguments)]
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return ()  # some callables do not say
    try:
        return tuple(signature.bind(*arguments).arguments)
    except TypeError:
        raise TypeError(
            f"`{name}` has the signature {signature}, but is called with "
            f"`({', '.join(arguments)})`. Give it those arguments, even if it ignores some."
        ) from None


def warn_user(message: str) -> None:
    """At the user's own line, so that Python shows it once however often it is checked."""
    frame, level = inspect.currentframe(), 1
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES:
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def accepted_keywords(function: Callable, keywords: dict[str, Any]) -> dict[str, Any]:
    """Those of `keywords` that `function` takes after its first three arguments."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return {}
    filled = {p.name for p in parameters[:3] if p.kind is p.POSITIONAL_OR_KEYWORD}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    names = (keywords.keys() if takes_any else {p.name for p in parameters}) - filled
    return {name: value for name, value in keywords.items() if name in names}


def as_integer(value: Any, name: str, least: int = 1, most: float = math.inf) -> int:
    """A count that shapes the program."""
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_whole or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"`{name}` must be an integer {bounds}, not {value!r}.")
    return int(value)


def integer_field(name: str, default: int | None, *bounds: int, **options: Any) -> Any:
    """A module's field for such a count. It takes None if that is its `default`."""

    def convert(value: Any) -> int | None:
        return None if value is None and default is None else as_integer(value, name, *bounds)

    return eqx.field(default=default, static=True, converter=convert, **options)


def as_flag(value: Any, name: str, hint: str = "") -> bool:
    """A switch that shapes the program, so that its value must be known while tracing."""
    if is_tracer(value):
        raise TypeError(
            f"`{name}` must be known while tracing. Close over it, or mark it static in `jit`."
        )
    is_whole = eqx.is_array_like(value) and np.asarray(value).dtype.kind in "biu"
    if not is_whole or np.ndim(value) or value not in (0, 1):
        raise TypeError(f"`{name}` must be True or False, not {value!r}. {hint}".rstrip())
    return bool(value)


def one_of(value: Any, name: str, choices: Sequence) -> Any:
    if not isinstance(value, str | int | np.integer) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def as_any_array(value: Any, name: str) -> np.ndarray | Array:
    """Of any dtype. Values on the host stay there, with all their digits."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    try:
        return jnp.asarray(value) if on_device else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` does not form an array. Give numbers, in rows of one length."
        ) from error


def as_time_array(times: Any, name: str) -> np.ndarray | Array:
    """A one-dimensional array of times. Host values stay on the host, with all their digits."""
    array = as_any_array(times, name)
    require_real(array, name)
    if array.ndim != 1:
        raise ValueError(
            f"`{name}` must be one-dimensional, but has shape {array.shape}. Pass a list or "
            "vector of times; for a batch of them, use `jax.vmap`."
        )
    return array


def require_real(array: np.ndarray | Array, name: str) -> None:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError(f"`{name}` must be real, but is complex. Pass its real part.")
    if isinstance(array.dtype, np.dtype) and array.dtype.kind in "mM":  # durations and dates
        raise TypeError(
            f"`{name}` must be a real number or numbers, not {array.dtype}. Divide each duration, "
            "or time since the start, by your model's unit, such as `np.timedelta64(1, 's')`."
        )
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"`{name}` must be a real number or numbers, not {array!r}.")
