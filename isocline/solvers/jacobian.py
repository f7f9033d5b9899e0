"""The field's derivatives in state and time, by the best route that the field allows."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import all_finite, any_member, equations, row, set_row, vary_like
from .system import System


class Linearisation(NamedTuple):
    jacobian: Array
    time_derivative: Array | None  # None if the field does not read the time
    evaluations: Array  # of the field, spent on difference quotients


def linearise(system: System, t: Array, h: Array, y: Array, slope: Array) -> Linearisation:
    """The derivatives at `(t, y)`, where the field is `slope`, for a step of size `h`.

    Entries that automatic differentiation cannot give, such as those of a norm or a root at zero,
    are difference quotients.
    """
    rows, broken = _rows((system, t, h, y, slope))
    evaluations = jnp.where(broken, jnp.int32(len(rows)), jnp.int32(0))
    return Linearisation(
        rows[: y.size].T, rows[y.size] if len(rows) > y.size else None, evaluations
    )


@eqx.filter_custom_jvp
def _rows(point: tuple[System, Array, Array, Array, Array]) -> tuple[Array, Array]:
    """One row for each direction, so that one loop can repair them all, and whether it had to."""
    system, t, h, y, slope = point
    rows = _automatic_rows(system, t, y)
    # No quotient can mend a field that is itself non-finite, and a zero step needs none.
    broken = ~jnp.all(jnp.isfinite(rows)) & all_finite(slope) & (h != 0)
    return _repair(system, t, h, y, slope, rows, broken), broken


@_rows.def_jvp
def _rows_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """A repaired Jacobian counts as constant. Masking both sides keeps NaN out of both modes."""
    ((system, t, h, y, slope),), ((d_system, d_t, _, d_y, _),) = primals, tangents
    rows, broken = _rows(*primals)
    # A term such as y**1.5 has an infinite second derivative at zero, which spoils all the others.
    # There the Jacobian is differentiated just beside zero, and counts as constant in that y.
    is_rough = (y == 0) & _has_infinite_curvature(system, t, y)
    beside = float(jnp.finfo(y.dtype).tiny) ** 0.5 * jnp.where(h.astype(y.dtype) * slope < 0, -1, 1)
    y = jnp.where(is_rough, lax.stop_gradient(beside.astype(y.dtype)), y)
    d_y = None if d_y is None else jnp.where(is_rough, 0, d_y)

    changes = jax.tree.map(lambda change: jnp.where(broken, 0, change), (d_system, d_t, d_y))
    _, d_rows = eqx.filter_jvp(_automatic_rows, (system, t, y), changes)
    return (rows, broken), (None if d_rows is None else jnp.where(broken, 0, d_rows), None)


def _has_infinite_curvature(system: System, t: Array, y: Array) -> Array:
    system, t, y = lax.stop_gradient((system, t, y))

    def along_ones(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda y: jax.jvp(function, (y,), (jnp.ones_like(y),))[1]

    curvature = _if_possible(along_ones(along_ones(lambda y: system.field(t, y))), y)
    return jnp.array(False) if curvature is None else ~jnp.all(jnp.isfinite(curvature))


def _automatic_rows(system: System, t: Array, y: Array) -> Array:
    """The transposed Jacobian, then any time derivative; NaN where there is no rule."""
    if system.jacobian is None:
        rows = _derivative(lambda y: system.field(t, y), y, y)
    else:
        rows = system.jacobian(t, y).T
    if system.is_autonomous:
        return rows
    return jnp.concatenate([rows, _derivative(lambda t: system.field(t[0], y), t[None], y)])


def _derivative(function: Callable[[Array], Array], x: Array, y: Array) -> Array:
    """Row `i` is the derivative of `function`, which is shaped like `y`, in `x[i]`."""

    def forward(x: Array) -> Array:
        directions = vary_like(jnp.eye(x.size, dtype=x.dtype), x)
        return jax.vmap(lambda v: jax.jvp(function, (x,), (v,))[1])(directions)

    def reverse(x: Array) -> Array:
        value, pullback = jax.vjp(function, x)
        directions = vary_like(jnp.eye(y.size, dtype=y.dtype), value)
        return jax.vmap(pullback)(directions)[0].T.astype(y.dtype)

    for mode in (forward, reverse):
        if (rows := _if_possible(mode, x)) is not None:
            return rows
    return jnp.full((x.size, y.size), jnp.nan, y.dtype)


def _if_possible(derivative: Callable[[Array], Array], x: Array) -> Array | None:
    """A `custom_vjp` has no forward mode, a `while_loop` no reverse mode, a callback neither."""
    try:
        traced = jax.make_jaxpr(derivative)(x)
    except (TypeError, ValueError, NotImplementedError):
        return None
    # The forward mode of a `custom_vjp` traces, and fails only when it is compiled.
    if any(equation.primitive.name == "custom_lin" for equation in equations(traced.jaxpr)):
        return None
    return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, x)[0]


def _repair(
    system: System, t: Array, h: Array, y: Array, slope: Array, rows: Array, broken: Array
) -> Array:
    """Replaces the non-finite entries of `rows` by one-sided difference quotients."""
    root_eps = float(jnp.finfo(y.dtype).eps) ** 0.5

    def mend(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        i, rows = carry
        motion = h.astype(y.dtype) * slope
        size = jnp.maximum(jnp.abs(y), jnp.abs(motion))
        size = jnp.where(size > 0, size, jnp.where(jnp.any(size > 0), jnp.max(size), 1))
        # Probe the side that the solution is heading for: the other may be outside the domain.
        nudge = root_eps * jnp.where(motion < 0, -size, size)
        y_probe = jnp.where(jnp.arange(y.size, dtype=i.dtype) == i, y + nudge, y)
        t_nudge = jnp.maximum(root_eps * jnp.abs(h), 2 * jnp.finfo(t.dtype).eps * jnp.abs(t))
        t_probe = jnp.where(i == y.size, t + jnp.sign(h) * t_nudge, t)
        distance = jnp.sum(y_probe - y) + (t_probe - t).astype(y.dtype)
        quotient = (system.field(t_probe, y_probe) - slope) / distance
        return i + 1, set_row(
            rows, i, jnp.where(jnp.isfinite(row(rows, i)), row(rows, i), quotient)
        )

    needed = any_member(broken)
    start = vary_like((jnp.int32(0), rows), y)
    return lax.while_loop(lambda carry: needed & (carry[0] < len(rows)), mend, start)[1]
