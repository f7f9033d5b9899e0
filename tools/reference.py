"""The API reference, as Markdown from the docstrings."""

import inspect
import re
import textwrap
from types import ModuleType
from typing import Any

import isocline as iso

from .public_api import exports, own_members, parameters

_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.M)
_WIDTH = 88


def page(module: ModuleType) -> str:
    parts = [f"# `{module.__name__}`", _prose(module)]
    for name, value in exports(module).items():
        parts += _entry("##", name, value)
        if value is iso.RESULTS:
            parts += [_codes()]
        elif inspect.isclass(value):
            for own, member in own_members(value).items():
                if inspect.isroutine(member) or isinstance(member, property):
                    parts += _entry("###", f"{name}.{own}", member)
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(level: str, name: str, value: Any) -> list[str]:
    own, call = parameters(value), ""
    if own is not None:
        call = f"{name}({', '.join(own)})"
        if len(call) > _WIDTH:
            call = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in own), ")"])
        call = f"```python\n{call}\n```"
    return [f"{level} `{name}`", call, _prose(value)]


def _codes() -> str:
    return "\n".join(
        f"- `{name}`: {iso.RESULTS[getattr(iso.RESULTS, name)] or 'No failure.'}"
        for name in own_members(iso.RESULTS)
    )


def _prose(value: Any) -> str:
    return _SECTION.sub(_section, inspect.getdoc(value) or "")


def _section(match: re.Match) -> str:
    heading, body = match[1], textwrap.dedent(match[2])
    if heading != "Returns":
        body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.M)
    return f"**{heading}**\n\n{body}"
