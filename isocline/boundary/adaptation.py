"""The outer loop: solve on a mesh, measure the errors, and choose the next mesh.

A solution stands once its defects are small and it agrees with that on the mesh before. The second
test is for problems that are close to singular, where a small defect says nothing of the error.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._plumbing import epsilon, row, vary_like, while_loop
from ..errors import causes
from .collocation import Collocation
from .defects import errors_of
from .elimination import Factors, factorise
from .newton import newton
from .nodes import blank, filled, fold, rows_at
from .piecewise import Mesh, Piecewise, as_node
from .problem import Problem
from .remeshing import parts_for, remeshed
from .scales import ROUNDINGS, Scales

_FEWEST_INTERVALS = 4
_MOST_MESHES = 48
_MOST_MOVED = 10  # meshes; later ones keep their nodes, so that the search cannot go in circles
_MOST_RESTARTS = 4
_MOST_FULL = 4  # meshes that use all the room
_AGREEMENT = 10  # tolerances, with the mesh before, whose error is the larger by far
# A condition number above the first, which grows by the second on a finer mesh, has no limit yet.
_ILL_CONDITIONED, _UNSETTLED = 1e3, 8
_SINGULAR = 0.02  # the condition number times the precision

# Raises each interval's error to that of derivatives. Also says if those are good enough to give.
Gauge = Callable[[Collocation, Array, Factors, Scales, Array], tuple[Array, Array]]


class Search(NamedTuple):
    found: Piecewise
    mesh: Mesh  # the next one
    starts_afresh: Array  # from the guess
    condition: Array
    meshes: Array
    iterations: Array
    restarts: Array
    fillings: Array
    is_going: Array
    cause: Array
    time: Array  # where the error is largest
    error: Array


def search(problem: Problem, max_nodes: int, gauge: Gauge | None) -> Search:
    given, dtype = len(problem.ts) - 1, problem.ts.dtype
    zero, nought = vary_like((jnp.int32(0), jnp.zeros((), dtype)), problem)
    like = jax.ShapeDtypeStruct((max_nodes + 1,), dtype)
    found = Piecewise(
        Mesh(blank(like, (), zero), zero), blank(like, as_node(problem.guess[0]).shape, zero)
    )
    cause, time = _bad_value(problem)
    parts = jnp.asarray(min(-(-_FEWEST_INTERVALS // given), (max_nodes - 1) // (2 * given)), dtype)
    found = _with_guess(problem, found, jnp.array(True))
    mesh = remeshed(found.mesh, lambda _: parts, jnp.array(True))[0]
    is_going = cause == causes.NONE
    start = Search(
        found, mesh, is_going, nought, zero, zero, zero, zero, is_going, cause, time, nought
    )

    def step(last):
        return _advance(problem, last, gauge)

    return while_loop(lambda last: last.is_going, step, start, zero)


def _bad_value(problem: Problem) -> tuple[Array, Array]:
    """The cause, and a time to name."""
    ts, rtol = problem.ts, problem.rtol
    atol = rtol if problem.atol is None else problem.atol
    is_misplaced = ~jnp.isfinite(ts) | jnp.pad(~(problem.span.sign * jnp.diff(ts) > 0), (1, 0))
    is_lost = ~jnp.all(jnp.isfinite(problem.guess), axis=1)
    is_valid = jnp.all((rtol >= 0) & (atol >= 0) & (rtol + atol > 0) & jnp.isfinite(rtol + atol))
    cause = jnp.where(is_valid, causes.NONE, causes.BOUNDARY_TOLERANCE)
    cause = jnp.where(jnp.any(is_lost), causes.NONFINITE_BOUNDARY_GUESS, cause)
    cause = jnp.where(jnp.any(is_misplaced), causes.BOUNDARY_TIMES, cause)
    return cause, row(ts, jnp.argmax(jnp.where(jnp.any(is_misplaced), is_misplaced, is_lost)))


def _with_guess(problem: Problem, found: Piecewise, wanted: Array) -> Piecewise:
    """The straight lines through the guess, if that is `wanted`."""
    given = vary_like(jnp.int32(len(problem.ts) - 1), found.mesh.intervals)

    def rows(i):
        return (problem.span.sign * row(problem.ts, i), as_node(row(problem.guess, i)))

    arrays = found.mesh.times, found.values
    times, values = filled(arrays, jnp.where(wanted, given, -1), rows, first=0)
    return Piecewise(Mesh(times, jnp.where(wanted, given, found.mesh.intervals)), values)


def _advance(problem: Problem, last: Search, gauge: Gauge | None) -> Search:
    mesh, before = last.mesh, _with_guess(problem, last.found, last.starts_afresh)
    system = Collocation(problem, mesh)
    iterate = newton(system, before.resampled(mesh), last.is_going)
    values, has_converged = iterate.values, iterate.cause == causes.NONE

    factors = factorise(system, values)
    # A component that has gone to zero keeps the rounding of the step that took it there.
    scales = factors.scales._replace(natural=jnp.maximum(factors.scales.natural, iterate.last_step))
    errors = errors_of(system, values, factors, scales)
    own_error, time = _largest(mesh, errors)
    error, is_passable = own_error, jnp.array(True)
    if gauge is not None:
        errors, is_passable = gauge(system, values, factors, scales, errors)
        error, time = _largest(mesh, errors)

    allowed = _AGREEMENT * scales.tolerance(problem) + scales.noise
    agrees = jnp.all(iterate.moved <= allowed) & ~last.starts_afresh
    agrees &= factors.condition <= jnp.maximum(_ILL_CONDITIONED, _UNSETTLED * last.condition)
    halves = ~has_converged | (error <= 1)
    only_splits = last.meshes >= _MOST_MOVED

    def parts(i):
        return jnp.where(halves, 2, parts_for(row(errors, i), only_splits))

    following, vanished = remeshed(mesh, parts, only_splits)
    has_vanished = ~jnp.isnan(vanished)

    restarts = last.restarts + (~has_converged).astype(jnp.int32)
    fillings = last.fillings + (mesh.intervals == len(mesh.times) - 2).astype(jnp.int32)
    is_exhausted = (fillings >= _MOST_FULL) | (last.meshes + 1 >= _MOST_MESHES)
    is_last = is_exhausted | has_vanished
    is_solved = has_converged & agrees & (own_error <= 1)
    is_done = is_solved & ((error <= 1) | (is_last & is_passable))
    is_singular = has_converged & (own_error <= 1) & factors.is_finite
    is_singular &= factors.condition * epsilon(values) > _SINGULAR
    asked = problem.rtol * scales.peak + (0 if problem.atol is None else problem.atol)
    is_too_tight = jnp.any(asked < ROUNDINGS * epsilon(values) * scales.peak) & (own_error <= 1)
    is_hopeless = (restarts > _MOST_RESTARTS) | (fillings > 0) | is_last

    ends = [
        (~has_converged & is_hopeless, iterate.cause),
        (is_singular, causes.BOUNDARY_SINGULAR),
        (has_converged & is_too_tight, causes.BOUNDARY_TOO_TIGHT),
        (is_done, causes.NONE),
        (is_last & is_solved, causes.MESH_FULL_FOR_DERIVATIVES),
        (has_vanished, causes.MESH_VANISHED),
        (is_exhausted & (own_error <= 1), causes.MESHES_DISAGREE),
        (is_exhausted, causes.MESH_FULL),
    ]
    cause, is_going = jnp.int32(causes.NONE), jnp.array(True)
    for holds, own in reversed(ends):
        cause, is_going = jnp.where(holds, own, cause), is_going & ~holds

    def copy(target, source, count):
        return filled(target, count, lambda i: rows_at(source, i), 0)

    times, values = copy((before.mesh.times, before.values), (mesh.times, values), mesh.intervals)
    return Search(
        found=Piecewise(Mesh(times, mesh.intervals), values),
        mesh=Mesh(copy(mesh.times, following.times, following.intervals), following.intervals),
        starts_afresh=~has_converged,
        condition=factors.condition,
        meshes=last.meshes + 1,
        iterations=last.iterations + iterate.iterations,
        restarts=restarts,
        fillings=fillings,
        is_going=is_going,
        cause=cause,
        time=problem.span.sign * jnp.where(has_vanished, vanished, time),
        error=error,
    )


def _largest(mesh: Mesh, errors: Array) -> tuple[Array, Array]:
    """The largest error, and the middle of its interval."""

    def compare(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        (start, h), error = mesh.interval(i), row(errors, i)
        return jnp.maximum(error, best[0]), jnp.where(error > best[0], start + h / 2, best[1])

    return fold(mesh.intervals, compare, (jnp.zeros((), errors.dtype), mesh.times[0]))
