"""The controls of an equation as the steppers see them: one real vector, and its field."""

import abc
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import Traced, all_finite
from ..errors import causes
from ..paths.brownian import ExactTime, GeneratedPath, UnsafeBrownianPath
from ..paths.tree import VirtualBrownianTree
from .layout import Layout


class Source(eqx.Module):
    """The control of one term."""

    layout: Layout = eqx.field(static=True)  # of its values
    count: int = eqx.field(static=True)  # of the moments that it gives
    is_brownian: bool = eqx.field(static=True)

    def cursor(self, t: ExactTime) -> Any:
        return None

    @abc.abstractmethod
    def moments(self, cursor: Any, start: ExactTime, end: ExactTime) -> tuple[Array, Any, Array]:
        """Those from the `cursor` at `start` to `end`, the cursor there, and any failure."""


class Generated(Source):
    path: GeneratedPath

    def cursor(self, t: ExactTime) -> Any:
        path, t = lax.stop_gradient((self.path, t))
        return path._cursor(t)

    def moments(self, cursor: Any, start: ExactTime, end: ExactTime) -> tuple[Array, Any, Array]:
        path, cursor, start, end = lax.stop_gradient((self.path, cursor, start, end))
        moments, cursor = path._moments(cursor, start, end)
        rows = [self.layout.flatten(path._unflatten(own)) for own in moments[: self.count]]
        cause = jnp.where(path._covers(start) & path._covers(end), causes.NONE, causes.OUTSIDE_TREE)
        return jnp.stack(rows), cursor, cause


class Evaluated(Source):
    function: Traced  # of the two times

    @property
    def wrapped(self) -> list[str]:
        """The kinds of path that it evaluates."""
        return wrapped_in(self.function)

    def moments(self, cursor: None, start: ExactTime, end: ExactTime) -> tuple[Array, None, Array]:
        times = start[0], end[0]
        moments = self.function(*(lax.stop_gradient(times) if self.is_brownian else times))
        is_finite = all_finite(moments.ravel())
        return moments, None, jnp.where(is_finite, causes.NONE, causes.NONFINITE_CONTROL)


def wrapped_in(function: Traced) -> list[str]:
    names = VirtualBrownianTree._NAME, UnsafeBrownianPath._NAME
    return [name for name in names if function.calls(name)]


class Walk(NamedTuple):
    """Where a solve stands on each source. With no `cursors`, its next step is the one `drawn`."""

    cursors: list | None
    drawn: list[Array | None]  # the moments of the last step, if they were generated


class Controls(eqx.Module):
    """The part `g(t, y) dx` of an equation. Its `product` is a function of `(t, y, dx)`."""

    product: Traced
    sources: tuple[Source, ...]
    # For pairs of sources that may be one and the same path, whether they are.
    twins: dict[tuple[int, int], Any]
    friction: Array | None  # of each velocity, if the equation is Langevin's
    is_additive: bool = eqx.field(static=True)  # whether g is the same for all y
    is_diagonal: bool = eqx.field(static=True)  # whether g is, and entry i reads y[i] alone

    @property
    def size(self) -> int:
        return sum(own.layout.size for own in self.sources)

    @property
    def is_stochastic(self) -> bool:
        return any(own.is_brownian for own in self.sources)

    @property
    def is_commutative(self) -> bool:
        """Whether the solution is sure not to depend on the areas that the controls enclose."""
        return self.is_additive or self.is_diagonal or self.size == 1

    @property
    def paths(self) -> list[GeneratedPath]:
        return [own.path for own in self.sources if isinstance(own, Generated)]

    @property
    def is_repeatable(self) -> bool:
        """Whether other steps would meet the same noise."""
        kinds = [path._NAME for path in self.paths]
        kinds += [x for own in self.sources if isinstance(own, Evaluated) for x in own.wrapped]
        return UnsafeBrownianPath._NAME not in kinds

    @property
    def has_known_covariance(self) -> bool:
        """A function around a path may scale it, mix its entries, or share it with another term."""
        noises = [own for own in self.sources if own.is_brownian]
        return all(
            len(noises) == 1 and own.function.only_passes_on(name)
            for own in noises
            if isinstance(own, Evaluated)
            for name in own.wrapped
        )

    def noise_in(self, dx: Array) -> Array:
        """Its Brownian entries. If none is known to be, all stand for Brownian motion."""
        is_noise = np.concatenate(
            [np.full(own.layout.size, own.is_brownian) for own in self.sources]
        )
        return dx if is_noise.all() or not is_noise.any() else jnp.where(is_noise, dx, 0)

    @property
    def resolution(self) -> Array | None:
        """The shortest step for which all its trees have the right law."""
        own = [path._resolution for path in self.paths if isinstance(path, VirtualBrownianTree)]
        return functools.reduce(jnp.maximum, own) if own else None

    def at_rest(self, y: Array) -> Array:
        """No increment."""
        return jnp.zeros_like(y, shape=self.size)

    def walk_from(self, t: ExactTime, pieces: int, dtype: np.dtype) -> Walk:
        def blank(own: Source) -> Array | None:
            shape = pieces, self._count, own.layout.size
            return jnp.zeros(shape, dtype) if isinstance(own, Generated) else None

        return Walk([own.cursor(t) for own in self.sources], list(map(blank, self.sources)))

    @property
    def _count(self) -> int:
        return min(own.count for own in self.sources)

    def moments(
        self, walk: Walk, times: Sequence[ExactTime], dtype: np.dtype
    ) -> tuple[Array, Walk, Array]:
        """For each piece between the `times`; the walk up to the last; and any failure."""
        cursors, parts, cause = [], [], jnp.asarray(causes.NONE)
        for i, (source, drawn) in enumerate(zip(self.sources, walk.drawn)):
            cursor, pieces = walk.cursors and walk.cursors[i], []
            if walk.cursors is None and drawn is not None:
                parts.append(lax.stop_gradient(drawn))
                continue
            for ends in itertools.pairwise(times):
                own, cursor, failure = source.moments(cursor, *ends)
                pieces.append(own[: self._count].astype(dtype))
                cause = jnp.maximum(cause, failure)
            cursors.append(cursor)
            parts.append(jnp.stack(pieces))
        drawn = [None if old is None else new for old, new in zip(walk.drawn, parts)]
        return jnp.concatenate(parts, axis=2), Walk(walk.cursors and cursors, drawn), cause

    def moments_between(self, times: Sequence[Array], dtype: np.dtype) -> tuple[Array, Array]:
        """The same for one step by itself, and any failure."""
        exact = [(t, jnp.zeros_like(t)) for t in times]
        moments, _, cause = self.moments(
            self.walk_from(exact[0], len(times) - 1, dtype), exact, dtype
        )
        return moments, cause

    def covariance(self, direction: Array) -> Array:
        """That of the increments over a unit of time, times a vector."""
        layouts = [own.layout for own in self.sources]
        parts = jnp.split(direction, np.cumsum([own.size for own in layouts])[:-1])
        results = list(parts)
        for (i, j), is_same in self.twins.items():
            results[i] += jnp.where(is_same, parts[j], 0)
            results[j] += jnp.where(is_same, parts[i], 0)
        # The parts of a complex entry share its variance.
        halved = [np.isin(own.owners, own.complex_entries) for own in layouts]
        return jnp.concatenate(
            [jnp.where(own, x / 2, x) if own.any() else x for own, x in zip(halved, results)]
        )
