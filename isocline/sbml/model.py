"""The model that users hold."""

import dataclasses
import difflib
import functools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._plumbing import as_any_array, as_integer, require_real
from .._plumbing.arguments import warn_user
from ..integrate.solution import Solution
from ..terms.base import ODETerm
from .by_id import state_by_id, state_from_ids
from .dynamics import Dynamics
from .equations import require_values
from .formulas import number
from .guards import guarding
from .network import Network
from .outputs import Outputs
from .simulation import simulate
from .state import by_name

_MAX_PENDING = 8
_MOST_CACHED = 32


def load(path: str | os.PathLike) -> "Model":
    """Reads an SBML file of Level 2 or 3, which may be compressed as `.gz`.

    Raises:
        InvalidSBML: With libSBML's messages and their lines.
        UnsupportedSBML: With the name of the feature.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be the path of an SBML file, not {type(path).__name__}.")
    path = Path(path)
    source = _parsed(_reader()[0].text_of(path), path)
    network = source.network
    model = Model(source, np.array([network.values[x] for x in network.free_parameters], float), {})
    model._dynamics()  # which refuses what only the equations show
    return model


def _reader() -> tuple:
    try:
        from . import document, reading
    except ModuleNotFoundError as error:
        raise ImportError(
            'SBML files need python-libsbml. In a clone of Isocline: `pip install ".[sbml]"`.'
        ) from error
    return document, reading


class _Source:
    """A network less its `dropped` parts, and what has been derived from it."""

    def __init__(self, network: Network, path: Path, dropped: frozenset[str]):
        self.path, self.dropped = path, dropped
        self.network = dataclasses.replace(network, **{name: [] for name in dropped})
        cached = functools.lru_cache(_MOST_CACHED)
        self.dynamics = cached(functools.partial(Dynamics, self.network))
        self.outputs, self.without = cached(Outputs), cached(self._without)

    def _without(self, part: str) -> "_Source":
        has_any = bool(getattr(self.network, part))
        return _Source(self.network, self.path, self.dropped | {part}) if has_any else self

    def __reduce__(self) -> tuple:
        """A pickle holds only the text, which later releases can read too."""
        return _parsed, (self.network.text, str(self.path), self.dropped)


def _parsed(text: str, path: str | Path, dropped: frozenset[str] = frozenset()) -> _Source:
    """Pickles name this function."""
    (document, reading), path = _reader(), Path(path)
    prepared, text = document.prepared(text, path)
    return _Source(reading.network_of(prepared.getModel(), text), path, dropped)


class Model(eqx.Module):
    """An SBML model, from `load`. It is a pytree, whose leaves are the values of its parameters."""

    _source: _Source = eqx.field(static=True)
    _defaults: Any  # of the free parameters
    _changes: dict[str, Any]

    @property
    def parameters(self) -> dict[str, Any]:
        """The values of the parameters that no formula sets, by id.

        A local parameter `k` of the reaction `R` has the id `R_k`.
        """
        network = self._source.network
        changed = {x: self._changes[x] for x in network.parameters if x in self._changes}
        values = dict(zip(network.free_parameters, self._defaults)) | changed
        assigned = self._dynamics().derived.assigned
        return {name: value for name, value in values.items() if name not in assigned}

    @property
    def species(self) -> dict[str, Array]:
        """The value of each species at time 0, before any event, as formulas read it."""
        return self._initial(self._source.network.species)

    @property
    def compartments(self) -> dict[str, Array]:
        """The size of each compartment at time 0."""
        return self._initial(self._source.network.compartments)

    @property
    def y0(self) -> dict[str, Array]:
        """The initial state: each quantity that a reaction, a rate rule or an event changes.

        It includes a guess for each unknown of a DAE. A concentration `S` in a changing compartment
        `C` is replaced by its amount over the first size, under the key `S*C/C(0)`.
        """
        dynamics = self._dynamics()
        return state_by_id(dynamics, dynamics.start(*self._values(dynamics))[0].values)

    @property
    def term(self) -> ODETerm:
        """The equations for a state like `y0`. Its `args` are None, or a dict of changes by id."""
        dynamics = self.without_constraints()._dynamics()
        if dynamics.lags:
            raise ValueError(
                "The model has a `delay`, so no `ODETerm` holds it. Use `model.solve`."
            )
        if dynamics.derived.firings:
            raise ValueError(
                "The model has events, which a term cannot hold. Use `model.solve`, or for the "
                "equations between its events, `model.without_events().term`."
            )
        if dynamics.switches.members or dynamics.switches.jumps:
            warn_user(
                "The model's rates jump, and a term does not say where. A solve of it could pass "
                "over a pulse, and its derivative miss a jump. `model.solve` locates them."
            )
        if (mass := dynamics.mass) is not None:  # a dict is flattened in the order of its keys
            mass = mass[np.argsort(list(dynamics.derived.labels.values()))]
        return ODETerm(_Field(self), mass_matrix=mass)

    def with_parameters(self, parameters: Mapping[str, ArrayLike]) -> "Model":
        """A copy with other values, as `solve` takes them."""
        if not isinstance(parameters, Mapping):
            raise TypeError(
                f"`parameters` must be a dict of values by id, not {type(parameters).__name__}."
            )
        _require_ids(parameters, self._source.network.values, "parameters", "a quantity")
        changes, assigned = dict(self._changes), self._dynamics().derived.assigned
        for name, value in parameters.items():
            if name in assigned:
                raise ValueError(
                    f"`parameters` sets {name!r}, which a rule determines at all times. Change "
                    "what that rule reads."
                )
            changes[name] = as_any_array(value, f"parameters[{name!r}]")
            require_real(changes[name], f"parameters[{name!r}]")
            if changes[name].ndim:
                raise ValueError(
                    f"`parameters[{name!r}]` has shape {changes[name].shape}. Give one number; for "
                    "a batch, use `jax.vmap` or `ensemble`."
                )
            changes[name] = changes[name].astype(float)
        return Model(self._source, self._defaults, changes)

    def without_events(self) -> "Model":
        """A copy in which no event fires."""
        return Model(self._source.without("events"), self._defaults, self._changes)

    def without_constraints(self) -> "Model":
        """A copy whose solves do not check the model's `constraint` elements."""
        return Model(self._source.without("constraints"), self._defaults, self._changes)

    def solve(
        self,
        ts: Any,
        parameters: Mapping[str, ArrayLike] | None = None,
        *,
        outputs: Iterable[str] | None = None,
        amounts: Iterable[str] = (),
        concentrations: Iterable[str] = (),
        max_pending: int = _MAX_PENDING,
        **options: Any,
    ) -> Solution:
        """Solves from time 0, and saves at each of `ts`. The solution's `ys` is a dict by id.

        Args:
            ts: The times to save at, increasing and not negative.
            parameters: New values by id: of parameters, of the sizes of compartments, and the
                initial values of species, as formulas read them. Each replaces any initial
                assignment, and can be differentiated.
            outputs: The ids to report: of species, parameters, compartments and stoichiometries,
                and of reactions for their rates. By default, all species.
            amounts: The species to report as amounts. Any that is listed in neither this nor
                `concentrations` is reported as formulas read it.
            concentrations: Those to report as concentrations.
            max_pending: How many firings of one event may wait to be executed.
            **options: As in `isocline.solve`. A tolerance may be a dict like `y0`. `nonnegative`
                is True for all species, or a list of ids. The functions of an `event` see the
                state and the parameters as dicts.
        """
        model = self if parameters is None else self.with_parameters(parameters)
        dynamics, network = (
            model._dynamics(as_integer(max_pending, "max_pending")),
            self._source.network,
        )
        names = network.species if outputs is None else outputs
        known = network.values.keys() | network.reactions.keys()
        names = _require_ids(names, known, "outputs", "a quantity or a reaction")
        amounts = _require_ids(amounts, network.species, "amounts", "a species")
        concentrations = _require_ids(
            concentrations, network.species, "concentrations", "a species"
        )
        if both := sorted({*amounts} & {*concentrations}):
            raise ValueError(f"{both} are in both `amounts` and `concentrations`. Choose one.")
        own = self._source.outputs(dynamics, names, frozenset(amounts), frozenset(concentrations))
        start = dynamics.start(*model._values(dynamics))
        return simulate(dynamics, own, names, start, ts, options)

    def __repr__(self) -> str:
        network = self._source.network
        parts = "species", "reactions", "parameters", "events"
        counts = ", ".join(f"{part}: {len(getattr(network, part))}" for part in parts)
        return f"Model({self._source.path.name}, {counts})"

    def _dynamics(self, max_pending: int = _MAX_PENDING) -> Dynamics:
        """Sizes and initial values that were not changed are constants of its program."""
        free = self._source.network.free_parameters
        return self._source.dynamics((*free, *sorted(self._changes.keys() - free)), max_pending)

    def _values(self, dynamics: Dynamics) -> tuple[Any, list]:
        return self._defaults, list(map(self._changes.get, dynamics.given))

    def _initial(self, names: Collection[str]) -> dict[str, Array]:
        dynamics = self._dynamics()
        values = dynamics.values(*self._values(dynamics))
        formulas, missing = map(dynamics.derived.initial, names), number(np.nan)
        known = [missing if "unset" in x.kinds else x for x in formulas]
        found = by_name(names, dynamics.constants(known, values))
        if dynamics.derived.unknowns:  # of a DAE, for which the file has only guesses
            own = [name for name, x in zip(names, known) if x is not missing]
            ys = self.without_events().without_constraints().solve([0.0], outputs=own).ys
            found |= {name: x[0] for name, x in ys.items()}
        return found


class _Field(eqx.Module):
    model: Model

    def __call__(self, t: Any, y: Any, args: Any) -> dict[str, Array]:
        model = self.model if args is None else self.model.with_parameters(args)
        dynamics = model._dynamics()
        values, slopes = dynamics.values(*model._values(dynamics)), dynamics.derived.slopes
        require_values(slopes.values())
        state = state_from_ids(dynamics, y, "y", values.dtype)
        at, guard = dynamics.at(t, state, values), guarding()
        own = {dynamics.derived.labels[x]: at(guard(slope)) for x, slope in slopes.items()}
        return {x: jnp.asarray(own.get(x, 0), jnp.result_type(y[x], 0.0)) for x in y}


def _require_ids(given: Any, known: Collection[str], name: str, kind: str) -> tuple[str, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"`{name}` must be a list of ids, such as `[{given!r}]`.")
    given = tuple(given)
    for own in given:
        if not isinstance(own, str) or own not in known:
            near = difflib.get_close_matches(str(own), list(known), cutoff=0.3)
            raise ValueError(
                f"`{name}` has {own!r}, which is not the id of {kind} in the model."
                + (f" The nearest are {near}." if near else "")
            )
    return given
