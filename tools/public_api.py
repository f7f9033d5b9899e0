"""What is public: the one list behind the API reference and the test that pins it.

`python -m tools.public_api > tests/public_api.txt` records a deliberate addition.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from types import GenericAlias, ModuleType
from typing import Any

import isocline as iso

MODULES = [iso, iso.errors, iso.linalg, iso.analysis, iso.plot, iso.sbml]

# The library builds these, so their constructors are not public.
_RETURNED = (
    *(iso.Solution, iso.DenseInterpolation, iso.Tally, iso.RESULTS),
    *(iso.BackendReport, iso.BackendCheck, iso.Finding),
    *(iso.SolverError, iso.linalg.LinAlgError),
    *(iso.sbml.Model, iso.sbml.InvalidSBML, iso.sbml.UnsupportedSBML),
    *filter(inspect.isclass, (getattr(iso.analysis, name) for name in iso.analysis.__all__)),
)
# Beside their arguments, these families offer only the members named. The rest serves the loop.
_OFFERED = {
    iso.AbstractSolver: """init step func order error_order strong_order interpolation_cls
        term_structure""",
    iso.AbstractStepSizeController: "rtol atol norm init adapt_step_size",
    iso.AbstractAdjoint: "",
    iso.AbstractTerm: "vf contr prod vf_prod is_vf_expensive",
    iso.ButcherTableau: "from_matrix",
    iso.Banded: "",
}


def exports(module: ModuleType) -> dict[str, Any]:
    """Its public classes and functions, by name."""
    named = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: value for name, value in named.items() if not inspect.ismodule(value)}


def members(cls: type) -> dict[str, Any]:
    """The public methods, properties and fields, inherited ones too. A field's value is None."""
    if cls is iso.RESULTS:
        return dict.fromkeys(iso.errors.results.NAMES)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    found: dict[str, Any] = dict.fromkeys(field.name for field in fields)
    for base in cls.__mro__:
        if base.__module__.startswith("isocline"):
            found = found | {name: getattr(cls, name) for name in vars(base) if name not in found}
    for family, offered in _OFFERED.items():
        if issubclass(cls, family):
            kept = {*offered.split(), *inspect.signature(cls).parameters}
            found = {name: value for name, value in found.items() if name in kept}
    return {name: value for name, value in found.items() if not name.startswith("_")}


def parameters(value: Any) -> list[str] | None:
    """Those of a call, with their defaults; None if a user does not call it."""
    if inspect.isclass(value):
        if value in _RETURNED or value.__name__.startswith("Abstract"):
            return None
    elif not callable(value) or isinstance(value, GenericAlias):
        return None
    own = [
        parameter.replace(annotation=parameter.empty, default=_shown(parameter.default))
        for name, parameter in inspect.signature(value).parameters.items()
        if name != "self"
    ]
    return list(filter(None, str(inspect.Signature(own))[1:-1].replace("\0", "").split(", ")))


class _Verbatim(str):
    def __repr__(self) -> str:
        return self.replace(", ", ",\0 ")  # so that it is not taken for two parameters


def _shown(default: Any) -> Any:
    """A default in a form that does not depend on the versions of JAX and Equinox."""
    if default is inspect.Parameter.empty:
        return default
    if isinstance(default, None | bool | int | float | str | tuple):
        return _Verbatim(repr(default))
    if inspect.isfunction(default):
        return _Verbatim(default.__name__)
    is_at_the_end = isinstance(default, iso.SaveAt) and default.subs.t1
    return _Verbatim(f"{type(default).__name__}({'t1=True' * is_at_the_end})")


def _call(name: str, value: Any) -> str:
    own = parameters(value)
    return name if own is None else f"{name}({', '.join(own)})"


def listing() -> Iterator[str]:
    """A line for each name. A member's signature stands with the class that defines it."""
    for module in MODULES:
        for name, value in exports(module).items():
            path = f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield _call(path, value)
                continue
            bases = [base for base in value.__mro__[1:] if base in exports(iso).values()]
            yield " < ".join([_call(path, value), *(base.__name__ for base in bases)])
            for own, member in own_members(value).items():
                yield "    " + _call(own, None if inspect.isclass(member) else member)


def own_members(cls: type) -> dict[str, Any]:
    """The members that no public base class offers in the same form."""
    bases = [members(base) for base in cls.__mro__[1:] if base in exports(iso).values()]
    return {
        name: value
        for name, value in members(cls).items()
        if not any(name in base and parameters(base[name]) == parameters(value) for base in bases)
    }


if __name__ == "__main__":
    print("\n".join(listing()))
