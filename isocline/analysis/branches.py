"""Steady states as one parameter varies."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .._plumbing import as_integer, batch_mask, if_needed, row, select, stop_gradient_unless
from ..errors import causes
from ..errors.diagnosis import labels_of
from ..integrate.output.buffers import read, unused
from ..linalg.core.routes import Method
from ..system.conservation_laws import ConservationLaws
from ..system.layout import Layout
from ..system.steady_state import SteadyStateEquations
from ..terms.base import ODETerm
from ..terms.multi import summed
from .crossings import Crossing, locate
from .curve import Curve, Point, Trace, follow
from .model import Model, as_scalar, is_finite
from .outcome import Outcome, analysed, first_cause, verdict
from .steady import root_of

_FIRST_SEARCH_STEPS = 300


class Bifurcations(eqx.Module):
    """Those of one kind, in the order of the branch. Unused slots hold `inf`.

    Attributes:
        ps: The values of the parameter.
        ys: The states.
        frequencies: The angular frequency of the oscillation that is born; zero if there is none.
    """

    ps: Array
    ys: PyTree
    frequencies: Array


class Branch(Outcome):
    """What `continuation` returns. Unused slots hold `inf`.

    Attributes:
        ps: The parameter at each point.
        ys: The steady state there.
        eigenvalues: As in `SteadyState`.
        stable: Likewise.
        folds: Where the branch turns back.
        hopfs: Where a pair of eigenvalues crosses the imaginary axis.
        branch_points: Where another branch, which is not followed, meets this one.
        result: A member of `RESULTS`.
    """

    ps: Array
    ys: PyTree
    eigenvalues: Array
    stable: Array
    folds: Bifurcations
    hopfs: Bifurcations
    branch_points: Bifurcations


def continuation(
    term: Any,
    y0: PyTree,
    p0: ArrayLike,
    p1: ArrayLike,
    args_of: Callable[[Any], Any] | None = None,
    *,
    t: ArrayLike = 0.0,
    max_step: ArrayLike = 0.02,
    max_points: int = 1000,
    max_bifurcations: int = 16,
    method: Method = "auto",
    throw: bool = True,
) -> Branch:
    """Follows a steady state from `p0`, around folds, until `p` leaves the range up to `p1`.

    Args:
        term: An `ODETerm`, a `MultiTerm` or a function `f(t, y, args)`.
        y0: A guess at the steady state for `p0`. Conserved sums keep their values at it.
        p0: The first value of the parameter.
        p1: The other end of its range.
        args_of: Gives the field's `args` for a value of the parameter. By default that is `args`.
        t: The time at which the field is evaluated.
        max_step: The longest step, as a share of the range and of the largest state so far. Two
            bifurcations that undo each other within one step are missed.
        max_points: The room for points.
        max_bifurcations: The room for bifurcations of all kinds together.
        method: As in `isocline.linalg`.
        throw: As in `diffeqsolve`. If false, a branch that fails keeps its points so far.
    """
    if args_of is not None and not callable(args_of):
        raise TypeError(
            f"`args_of` must be a function from the parameter to `args`, not {args_of!r}. For "
            "example: `lambda p: args | {'rate': p}`."
        )
    model = Model(term, t, y0, None, method)
    given = {"p0": p0, "p1": p1, "max_step": max_step}
    numbers = [as_scalar(x, name, Layout.of(model.y)) for name, x in given.items()]
    rooms = (as_integer(max_points, "max_points"), as_integer(max_bifurcations, "max_bifurcations"))
    return analysed(_continuation, throw, model, args_of, *numbers, max(rooms[0], 2), rooms[1])


def _continuation(
    model: Model,
    args_of: Callable | None,
    p0: Array,
    p1: Array,
    longest: Array,
    slots: int,
    most: int,
) -> Branch:
    term = summed(model.term, Layout.of(model.y).entries)
    in_p = ODETerm(
        lambda p, y, _: term.vf(model.t, y, p if args_of is None else args_of(p)),
        mass_matrix=term.mass_matrix,
    )
    system, p0, guess = Model(in_p, p0, model.y, None).flat()
    laws = ConservationLaws.of(system, jnp.stack([p0, (p0 + p1) / 2, p1]), guess)
    curve = Curve(SteadyStateEquations(system, p0, guess, laws))

    frozen, first, last, longest = lax.stop_gradient((curve, p0, p1, longest))
    y, cause = root_of(frozen.rest, None, _FIRST_SEARCH_STEPS, model.method)
    cause = first_cause(
        (~is_finite(last, longest), causes.NONFINITE_POINT),
        ((first == last) | (longest <= 0), causes.EMPTY_RANGE),
        (cause != causes.NONE, cause),
    )
    has_begun = cause == causes.NONE
    trace = follow(frozen, jnp.append(y, first), last, longest, slots, has_begun, model.method)
    us, eigenvalues, stable = _points(model, curve, trace, (p0, p1))
    crossings, count = _crossings(model, curve, trace, most)

    def listed(is_own: Array) -> Bifurcations:
        order = jnp.argsort(~is_own, stable=True)
        rows = crossings.u[order], crossings.frequency[order]
        return Bifurcations(*_padded(system.layout, is_own[order], *rows))

    is_found, is_hopf = jnp.arange(most, dtype=jnp.int32) < count, crossings.frequency > 0
    is_used = jnp.arange(slots, dtype=jnp.int32) < trace.filled
    ps, ys, eigenvalues = _padded(system.layout, is_used, us, eigenvalues)
    value = frozen.rest.residual(y)
    worst = jnp.argmax(jnp.abs(value)).astype(jnp.int32)
    value = jnp.where(longest <= 0, longest, jnp.where(first == last, last, row(value, worst)))
    return Branch(
        ps=ps,
        ys=ys,
        eigenvalues=eigenvalues,
        stable=stable & is_used,
        folds=listed(is_found & crossings.is_fold),
        hopfs=listed(is_found & is_hopf),
        branch_points=listed(is_found & ~is_hopf & ~crossings.is_fold),
        **verdict(
            first_cause(
                (~has_begun, cause),
                (trace.cause != causes.NONE, trace.cause),
                (count > most, causes.TOO_MANY_BIFURCATIONS),
            ),
            row(trace.points.u, jnp.maximum(trace.filled - 1, 0))[-1],
            jnp.where(has_begun, count.astype(value.dtype), value),
            system.layout.entry(worst),
            labels_of(model.y),
        ),
    )


def _points(model: Model, curve: Curve, trace: Trace, ends: tuple[Array, Array]) -> tuple:
    """Each with its derivatives: across the curve, or at an end of the range with that end."""

    def one(slot: Array, curve: Curve, is_used: Array) -> tuple[Array, Array, Array]:
        point: Point = read(trace.points, slot)
        level = jnp.where(point.u[-1] == ends[0], ends[0], ends[1])
        is_end = point.u[-1] == level
        normal = jnp.where(is_end, jnp.zeros_like(point.u).at[-1].set(1), point.normal)
        u = curve.with_implicit_derivative(point.u, normal, jnp.where(is_end, level, 0), ~is_used)
        modes = curve.modes(u, model.method)
        return u, modes.listed(curve.rest.laws, model.rank), modes.are_stable

    return _for_each(one, curve, len(trace.points.u) - 1, trace.filled)


def _crossings(model: Model, curve: Curve, trace: Trace, most: int) -> tuple[Crossing, Array]:
    """The first `most`, and how many there are."""
    unstable, heading = trace.points.unstable[:-1], trace.points.heading[:-1]
    changes = (unstable[1:] != unstable[:-1]) | (heading[1:] != heading[:-1])
    is_inside = jnp.arange(1, len(unstable), dtype=jnp.int32) < trace.filled
    passed = jnp.cumsum(is_inside & changes, dtype=jnp.int32)

    def one(number: Array, curve: Curve, is_used: Array) -> Crossing:
        slot = jnp.sum(passed <= number, dtype=jnp.int32)
        before, after = read(trace.points, slot), read(trace.points, slot + 1)
        return locate(curve, before, after, is_used, model.method)

    return _for_each(one, curve, most, passed[-1]), passed[-1]


def _for_each(function: Callable, curve: Curve, slots: int, filled: Array) -> Any:
    """`function(slot, curve, is_used)`, which is skipped where no batch member uses the slot."""

    def one(slot: Array) -> Any:
        def compute() -> Any:
            is_used = batch_mask(slot < filled)
            return function(slot, stop_gradient_unless(is_used, curve), is_used)

        return if_needed(slot < filled, compute, filled)

    return lax.map(one, jnp.arange(slots, dtype=jnp.int32))


def _padded(layout: Layout, is_used: Array, us: Array, other: Array) -> tuple[Array, PyTree, Array]:
    def one(is_used: Array, u: Array, other: Array) -> tuple:
        values = u[-1], layout.unflatten(u[:-1]), other
        return select(is_used, values, jax.tree.map(lambda x: x[0], unused(values, 1)))

    return jax.vmap(one)(is_used, us, other)
