"""From the terms that a step takes by their increments, to the `Controls` of a system."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .._plumbing import Traced
from ..paths.brownian import GeneratedPath
from ..paths.levy import LEVY_AREAS
from ..paths.moments import PER_AREA
from ..terms.base import AbstractTerm
from ..terms.control import AbstractControlTerm, require_like
from ..terms.drivers import driven_terms, is_brownian, summands
from ..terms.langevin import UnderdampedLangevinDiffusionTerm, UnderdampedLangevinDriftTerm, spread
from ..terms.multi import MultiTerm
from .controls import Controls, Evaluated, Generated, Source, wrapped_in
from .dtypes import as_state
from .layout import Layout


class FlatTerm(AbstractTerm):
    """A term on the controls of another system. Its `product` is a function of `(t, y, dx)`."""

    controls: Controls
    product: Callable[[Any, PyTree, Array], PyTree]

    def vf(self, t: Any, y: PyTree, args: Any) -> Callable[[Array], PyTree]:
        return lambda dx: self.product(t, y, dx)

    def contr(self, t0: Any, t1: Any, **kwargs: Any) -> Array:
        return self.controls.moments_between([t0, t1], t0.dtype)[0][0, 0]

    def prod(self, vf: Callable[[Array], PyTree], control: Array) -> PyTree:
        return vf(control)


class Driven(NamedTuple):
    """Those terms, before the state has a layout."""

    terms: list[AbstractTerm]
    sources: tuple[Source, ...]
    twins: dict[tuple[int, int], Any]
    langevin: UnderdampedLangevinDriftTerm | None

    @classmethod
    def of(cls, term: AbstractTerm, count: int, t0: Array, solver: str) -> "Driven":
        """For a solver that needs this `count` of moments."""
        terms = driven_terms(term)
        if isinstance(first := terms[0], FlatTerm):
            sources, twins = first.controls.sources, first.controls.twins
        else:
            sources = tuple(_source(own, count, t0) for own in terms)
            twins = {
                (i, j): eqx.tree_equal(*(getattr(terms[k], "control", k) for k in (i, j)))
                for i, j in itertools.combinations(range(len(terms)), 2)
                if sources[i].layout == sources[j].layout
            }
        if any(own.count < count for own in sources):
            raise ValueError(
                f"`solver={solver}()` needs Lévy areas that the control does not give. Use a "
                f"Brownian path with `levy_area=isocline.{LEVY_AREAS[count - 1].__name__}`."
            )
        drifts = [own for own in summands(term) if isinstance(own, UnderdampedLangevinDriftTerm)]
        is_pair = len(summands(term)) == 2 and isinstance(first, UnderdampedLangevinDiffusionTerm)
        twins = {pair: is_same for pair, is_same in twins.items() if is_same is not False}
        return cls(terms, sources, twins, drifts[0] if drifts and is_pair else None)

    def product(self, t: Any, y: PyTree, args: Any, dx: Array) -> PyTree:
        if isinstance(self.terms[0], FlatTerm):
            return self.terms[0].vf_prod(t, y, args, dx)
        layouts = [_in_precision(own.layout, dx.dtype) for own in self.sources]
        parts = jnp.split(dx, np.cumsum([own.size for own in layouts])[:-1])
        increments = [own.unflatten(part) for own, part in zip(layouts, parts)]
        change = MultiTerm(*self.terms).vf_prod(t, y, args, increments)
        return require_like(change, y, "The `prod` of a term")

    def traced(self, product: Callable, layout: Layout, t0: Array, y: Array) -> Controls:
        """With the flat form of its `product`."""
        size = sum(own.layout.size for own in self.sources)
        own, friction = Traced(product, t0, y, jnp.zeros_like(y, shape=size)), None
        if self.langevin is not None:
            x = layout.unflatten(y)[0]
            friction = Layout.of(x).flatten(spread(self.langevin.gamma, "gamma", x)).astype(y.dtype)
        is_diagonal = size == y.size and own.is_entrywise(2)
        return Controls(own, self.sources, self.twins, friction, not own.reads(1), is_diagonal)


def _in_precision(layout: Layout, dtype: np.dtype) -> Layout:
    wide = np.promote_types(dtype, np.complex64)
    return dataclasses.replace(
        layout, dtypes=tuple(wide if own.kind == "c" else dtype for own in layout.dtypes)
    )


def _source(term: AbstractTerm, count: int, t0: Array) -> Source:
    """It has that `count` of moments, if the term's control does."""
    path, is_plain = getattr(term, "control", None), type(term).contr is AbstractControlTerm.contr
    if (
        is_plain
        and isinstance(path, GeneratedPath)
        and type(path).evaluate is GeneratedPath.evaluate
    ):
        return Generated(Layout.of(path.shape), path._moments_shape[0], True, path)
    function = getattr(path, "evaluate", path) if is_plain else term.contr
    options = {"use_levy": True} if count > 1 and _takes(function, "use_levy") else {}
    found = []

    def moments(t0: Array, t1: Array) -> Array:
        given = term.contr(t0, t1, **options)
        has_areas = hasattr(given, "dt") and hasattr(given, "W")
        areas = [getattr(given, x) for x in "WHK" if hasattr(given, x)] if has_areas else [given]
        areas = [as_state(own, [t0], "control") for own in areas[:count]]
        found.extend([Layout.of(areas[0]), len(areas)])
        first, *others = map(found[0].flatten, areas)
        return jnp.stack([first, *(unit * own for unit, own in zip(PER_AREA[1:], others))])

    function = Traced(moments, t0, t0)
    is_noise = is_brownian(term) or found[1] > 1 or bool(wrapped_in(function))
    return Evaluated(found[0], found[1], is_noise, function)


def _takes(function: Any, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(own.name == keyword or own.kind is own.VAR_KEYWORD for own in parameters)
