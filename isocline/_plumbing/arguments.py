"""Checks of the objects and functions that users pass."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np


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
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # some callables do not say
    try:
        signature.bind(*arguments)
    except TypeError:
        raise TypeError(
            f"`{name}` has the signature {signature}, but is called with "
            f"`({', '.join(arguments)})`. Give it those arguments, even if it ignores some."
        ) from None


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


def positive_integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"`{name}` must be a positive Python integer, not {value!r}.")
    return int(value)
