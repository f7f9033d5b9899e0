"""The options of a solve that concern the state, which users give by id."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .._plumbing import Named, accepted_keywords
from ..integrate.events.event import Event, is_condition
from ..terms.base import ODETerm
from .dynamics import Dynamics
from .state import by_name


def state_by_id(dynamics: Dynamics, y: Array) -> dict[str, Array]:
    """`y` may have leading axes."""
    labels = dynamics.derived.labels.values()
    return by_name(labels, y[..., : len(labels)])


def state_from_ids(dynamics: Dynamics, given: Any, name: str, dtype: Any) -> Array:
    """The quantities of the state. Any other ids are left out."""
    labels = list(dynamics.derived.labels.values())
    if missing := [x for x in labels if not isinstance(given, Mapping) or x not in given]:
        raise ValueError(
            f"`{name}` must be a dict with each id of `model.y0`, but lacks {missing[:5]}."
        )
    return jnp.array([jnp.asarray(given[x], dtype) for x in labels], dtype)


def tolerance(dynamics: Dynamics, given: Any, name: str) -> Any:
    if given is None or not isinstance(given, Mapping) and np.ndim(given) == 0:
        return given
    blank, own = (
        dynamics.packing.blank,
        state_from_ids(dynamics, given, name, jnp.result_type(float)),
    )
    return blank.like(jnp.pad(own, (0, len(blank.names) - len(own)), constant_values=1))


def nonnegative(dynamics: Dynamics, given: Any) -> Any:
    """True stands for the species."""
    if given is False:
        return False
    blank, species = dynamics.packing.blank, dynamics.derived.network.species
    if isinstance(given, Mapping):
        given = [name for name, is_marked in given.items() if is_marked]
    ids = [x.value for x in dynamics.states]
    if given is not True and (not isinstance(given, Collection) or not set(given) <= set(ids)):
        raise ValueError("`nonnegative` must be True for all species, or list ids of `model.y0`.")
    mask = [x in (species if given is True else given) for x in ids]
    return blank.like(np.pad(np.array(mask, bool), (0, len(blank.names) - len(ids))))


def events(dynamics: Dynamics, given: PyTree) -> PyTree:
    """With functions that see the state and the parameters as dicts."""

    def adapted(kind: type, functions: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x: kind(x, dynamics) if callable(x) else x, functions, is_leaf=is_condition
        )

    def one(event: Any) -> Any:
        if not isinstance(event, Event):
            return event  # which the solve refuses
        functions = adapted(_Condition, event.cond_fn), adapted(_Effect, event.affect)
        return dataclasses.replace(event, cond_fn=functions[0], affect=functions[1])

    return jax.tree.map(one, given, is_leaf=lambda x: isinstance(x, eqx.Module))


class _Adapter(eqx.Module):
    function: Callable
    dynamics: Dynamics = eqx.field(static=True)

    def called(self, t: Any, y: Named, args: Named, keywords: dict[str, Any]) -> Any:
        parameters = by_name(self.dynamics.given, args.values)
        state = state_by_id(self.dynamics, y.values)
        return self.function(t, state, parameters, **accepted_keywords(self.function, keywords))

    def replaced(self, y: Named, state: Any, name: str) -> Named:
        own = state_from_ids(self.dynamics, state, name, y.values.dtype)
        if unknown := sorted(state.keys() - set(y.names[: len(own)])):
            raise ValueError(
                f"`{name}` has {unknown}, which are not in `model.y0` and cannot change."
            )
        return y.like(jnp.concatenate([own, y.values[len(own) :]]))


class _Condition(_Adapter):
    def __call__(self, t: Any, y: Named, args: Named, **context: Any) -> Any:
        def field(t: Any, state: Any, _: Any) -> dict[str, Array]:
            slope = context["terms"].vf(t, self.replaced(y, state, "y"), args)
            return state_by_id(self.dynamics, slope.values)

        return self.called(t, y, args, context | {"terms": ODETerm(field)})


class _Effect(_Adapter):
    def __call__(self, t: Any, y: Named, args: Named, fired: Array) -> Named:
        y = self.replaced(y, self.called(t, y, args, {"fired": fired}), "affect(t, y, args)")
        packing, rounds = self.dynamics.packing, self.dynamics.rounds
        return packing.joined(rounds.disturbed(t, packing.split(y))) if rounds else y
