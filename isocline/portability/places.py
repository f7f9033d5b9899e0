"""The line of the user's code that an operation came from."""

import os
import sysconfig
from pathlib import Path

import equinox as eqx
import jax

from .._plumbing.watching import Path as Nesting
from ..native import Unsupported
from ..native.jaxprs import opened

Place = tuple[str, int] | tuple[None, None]

_HERE = f"{Path(__file__).parent}{os.sep}"
_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_CORE = (_JAX, f"{Path(eqx.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_LAYERS = f"{Path(eqx.nn.__file__).parent}{os.sep}"
_INSTALLED = ("site-packages", "dist-packages")


def place_of(nesting: Nesting) -> Place:
    """The innermost line outside any library; failing that, one in a library that they call."""
    lines = []
    for equation in nesting:
        own = []
        for frame in getattr(equation.source_info.traceback, "frames", ()):
            if frame.file_name.startswith(_HERE):
                break  # the rest led to the check itself
            own.append((frame.file_name, frame.line_num))
        lines = own + lines
        # A function of JAX's is traced once, and keeps the lines of whoever called it first.
        if equation.primitive.name == "jit" and _JAX in _source_of(equation.params["jaxpr"]):
            break
    outside = [line for line in lines if not _is_core(line[0])]
    theirs = [line for line in outside if not _is_installed(line[0])]
    layers = [line for line in lines if line[0].startswith(_LAYERS)]
    return next(iter(theirs + outside + layers), (None, None))


def in_words(obstacle: Unsupported) -> str:
    """What keeps a program off the compiled route, to follow "because"."""
    if not obstacle.path:
        return obstacle.reason
    file, line = place_of(obstacle.path)
    place = "" if file is None else f" at {file}:{line}"
    return f"of `{obstacle.path[-1].primitive.name}`{place}: {obstacle.reason}"


def _source_of(program: object) -> str:
    return opened(program)[0].debug_info.func_src_info or ""


def _is_installed(file: str) -> bool:
    return any(part in _INSTALLED for part in Path(file).parts)


def _is_core(file: str) -> bool:
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return file.startswith(_CORE) or (is_standard and not _is_installed(file))
