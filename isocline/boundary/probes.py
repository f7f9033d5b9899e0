"""The errors of derivatives, for the mesh to follow too.

A mesh that suits the solution need not suit its derivatives: zero is exact on any. So a solve that
is being differentiated also measures the defects of its derivatives, along fixed directions.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._plumbing import repeat, row
from .._plumbing.derivatives import Indices, Leaves, as_function_of
from .collocation import Collocation
from .defects import defects_of, error_of
from .elimination import Factors
from .jumps import warn_of_moving_jumps
from .nodes import peaks, sweep
from .piecewise import piece_of
from .problem import Problem
from .scales import Scales
from .sensitivity import attached
from .span import Span

# For each order, the most directions in each of its slots. More parameters than that share them.
_MOST_DIRECTIONS = {1: 8, 2: 3, 3: 2}
# A derivative may be zero but for the solution's own error. So below this share of the solution's
# tolerance, for a unit change of the parameter, it counts as resolved.
_NEGLIGIBLE = 0.1


class Probes(NamedTuple):
    """An `adaptation.Gauge`, for the derivative that moves each of `directions` in turn."""

    problem_of: Callable[[Leaves], Problem]
    x: Leaves
    directions: tuple[Indices, ...]

    def __call__(
        self, system: Collocation, values: Array, factors: Factors, scales: Scales, errors: Array
    ) -> tuple[Array, Array]:
        problem, count, order = system.problem, system.mesh.intervals, len(self.directions)
        sizes = [sum(self.x[i].size for i in moved) for moved in self.directions]
        groups = [min(size, _MOST_DIRECTIONS.get(order, 1)) for size in sizes]
        negligible = _NEGLIGIBLE * scales.tolerance(problem)

        warn_of_moving_jumps(
            self.problem_of(self.x), [self.x[i] for x in self.directions for i in x]
        )
        # No derivative exists in a singular end, and none is asked for if only the other moves.
        slopes = jax.vmap(problem.field)(problem.span.ends, jnp.stack(system.ends(values)))
        may_move = jnp.all(jnp.isfinite(slopes), axis=1)

        def measured(x: Leaves) -> list[tuple[Array, Array]]:
            moved = self.problem_of(x)
            span = Span(jnp.where(may_move, moved.span.ends, lax.stop_gradient(moved.span.ends)))
            own = system._replace(problem=dataclasses.replace(moved, span=span))
            moving = attached(own, factors, values, order)
            return [(moving, defects_of(own, moving))]

        def probe(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            function, excess = measured, jnp.ones((), values.dtype)
            for moved, among in zip(self.directions, groups):
                v, own = _direction([self.x[i] for i in moved], number % among, among)
                function = functools.partial(_with_tangents, function, moved, v)
                number, excess = number // among, excess * own.astype(values.dtype)
            for change, defects in function(self.x)[1:]:
                state = raised(*state, change, defects, excess)
            return state

        def raised(
            errors: Array, is_passable: Array, change: Array, defects: Array, excess: Array
        ) -> tuple[Array, Array]:
            peak = problem.layout.magnitude(peaks(change, count))
            # The solution's `atol` is in other units, and may be far above a derivative.
            own, relative = scales._replace(peak=peak, natural=peak), _without_atol(problem, scales)

            def interval(i: Array, is_passable: Array, errors: Array) -> tuple[Array, Array]:
                size = piece_of(change, i).size
                tolerance = own.tolerance(relative, size)
                strict, lenient = (
                    error_of(row(defects, i), size, tolerance + floor, factors, i)
                    for floor in (negligible, excess * negligible / _NEGLIGIBLE)
                )
                return is_passable & (lenient <= 1), jnp.maximum(row(errors, i), strict)

            is_passable, errors = sweep(count, interval, is_passable, errors)
            return errors, is_passable

        return repeat(0, math.prod(groups), probe, (errors, jnp.array(True)), count)


def _without_atol(problem: Problem, scales: Scales) -> Problem:
    """With the relative accuracy that the solution has at its peak, if `rtol` is zero."""
    if problem.atol is None:
        return problem
    rtol = jnp.where(problem.rtol > 0, problem.rtol, problem.atol / scales.natural)
    return dataclasses.replace(problem, rtol=rtol, atol=None)


def _with_tangents(function: Callable, moved: Indices, v: Leaves, x: Leaves) -> list:
    values, changes = jax.jvp(as_function_of(function, x, moved), ([x[i] for i in moved],), (v,))
    return [*values, *changes]


def _direction(leaves: Leaves, group: Array, among: int) -> tuple[Leaves, Array]:
    """One that moves a group of entries, each by about its size but at least 1.

    Also by how much that exceeds their sizes. If the mesh has no room for more, a derivative need
    be no more accurate than the solution is for a change of that size.
    """
    random, v, first, lengths, sizes = np.random.default_rng(0), [], 0, 0, 0
    for leaf in leaves:
        places = np.arange(first, first + leaf.size, dtype=np.int32).reshape(leaf.shape)
        weights = random.uniform(0.7, 1.3, leaf.shape) * random.choice([-1, 1], leaf.shape)
        if jnp.iscomplexobj(leaf):
            weights = weights * np.exp(1j * random.uniform(0.5, 1, leaf.shape))
        is_moved = places % among == group
        length = jnp.where(is_moved, jnp.maximum(abs(leaf), 1), 0)
        v.append(jnp.asarray(weights, leaf.dtype) * length)
        first, lengths = first + leaf.size, lengths + jnp.sum(length)
        sizes += jnp.sum(jnp.where(is_moved, jnp.where(leaf == 0, 1, abs(leaf)), 0))
    return v, jnp.asarray(lengths / sizes)
