"""The published sources of the methods in a solve."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from .integrate.diffeqsolve import diffeqsolve

_NAMES_A_SOURCE = re.compile(r"\b(1[789]|20)\d\d\b|arXiv|\bsections? [IVX\d]")


def _sources_of_methods(**arguments: Any) -> str:
    """The paragraphs that name one, in the docstrings of Isocline's objects and their modules."""
    kinds = dict.fromkeys(type(own) for own in _modules_in(arguments))
    paragraphs = []
    for kind in (own for own in kinds if own.__module__.startswith("isocline.")):
        texts = (inspect.getdoc(own) or "" for own in (kind, sys.modules[kind.__module__]))
        parts = (" ".join(part.split()) for text in texts for part in text.split("\n\n"))
        if cited := [part for part in parts if _NAMES_A_SOURCE.search(part)]:
            paragraphs.append("\n  ".join([f"{kind.__name__}:", *cited]))
    return "\n\n".join(paragraphs)


def _modules_in(tree: Any) -> list[eqx.Module]:
    parts = jax.tree.leaves(tree, lambda own: own is not tree and isinstance(own, eqx.Module))
    inner = [own for part in parts if isinstance(part, eqx.Module) for own in _modules_in(part)]
    return [tree, *inner] if isinstance(tree, eqx.Module) else inner


class _Rules(list[Callable[..., str | None]]):
    """The functions that `citation` prints the results of. Append to it to add your own sources.

    Each is called with the arguments of the solve as keywords, and returns text or None.
    """


citation_rules = _Rules([_sources_of_methods])


def citation(*args: Any, **kwargs: Any) -> None:
    """Prints the sources of the methods that `diffeqsolve` would use for the same arguments.

    Any of those may be left out. The result is plain text.
    """
    arguments = inspect.signature(diffeqsolve).bind_partial(*args, **kwargs).arguments
    texts = []
    for rule in citation_rules:
        parameters = inspect.signature(rule).parameters.values()
        takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters)
        named = [own for own in parameters if own.kind is not own.VAR_KEYWORD]
        if all(own.name in arguments or own.default is not own.empty for own in named):
            names = arguments if takes_any else {own.name for own in named} & arguments.keys()
            texts.append(rule(**{name: arguments[name] for name in names}))
    print("\n\n".join(filter(None, texts)))
