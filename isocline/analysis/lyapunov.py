"""Lyapunov exponents, by repeated QR: Benettin, Galgani, Giorgilli & Strelcyn (1980), Meccanica 15.

Tangent vectors are solved for beside the state. An event makes them orthonormal again whenever
they have stretched or shrunk, and adds up the logarithms of the diagonal of R.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .. import linalg
from .._plumbing import as_integer, pseudo_random_like
from ..errors import causes
from ..errors.diagnosis import labels_of
from ..integrate.events import Event
from ..integrate.output.saveat import SaveAt
from ..linalg.core.matrices import diagonal
from ..linalg.core.routes import Method
from ..solvers.auto import Auto
from ..solvers.base import AbstractSolver
from ..system.layout import Layout
from ..system.system import System
from .flow import Stepping, linearised_term, scale_of
from .model import Model, as_scalar, is_finite
from .outcome import Outcome, analysed, first_cause, spoilt, verdict

_DOUBLE_RTOL, _SINGLE_RTOL = 1e-8, 1e-5
_MOST_STRETCH = 8.0
_BLOCKS = 16
_TRANSIENT_SHARE = 0.1
_LARGEST_FUSED = 16  # states; up to here a call of LAPACK would slow the loop more than it saves


class LyapunovExponents(Outcome):
    """What `lyapunov_exponents` returns.

    Attributes:
        exponents: From the largest down.
        errors: Their standard errors, from the scatter over 16 equal parts of the duration.
        y: The state at the end.
        result: A member of `RESULTS`.
    """

    exponents: Array
    errors: Array
    y: PyTree


def lyapunov_exponents(
    term: Any,
    y0: PyTree,
    duration: ArrayLike,
    args: Any = None,
    *,
    count: int | None = None,
    transient: ArrayLike | None = None,
    t0: ArrayLike = 0.0,
    solver: AbstractSolver = Auto(),
    rtol: ArrayLike | None = None,
    max_steps: int = 1_000_000,
    method: Method = "auto",
    throw: bool = True,
) -> LyapunovExponents:
    """The mean rates at which solutions near that from `y0` move apart.

    Args:
        term: An `ODETerm`, a `MultiTerm` or a function `f(t, y, args)`.
        y0: The state at `t0`.
        duration: The time to average over.
        args: Passed on to the vector field.
        count: How many of the largest to find; by default all. The steps must resolve each, so
            leave out the fast modes of a stiff system.
        transient: The time to let pass first: by default a tenth of `duration`.
        t0: The start.
        solver: The method.
        rtol: Its tolerance: by default 1e-8 in float64 and 1e-5 in float32.
        max_steps: The most steps.
        method: As in `isocline.linalg`.
        throw: As in `diffeqsolve`. If false, the results of a failure are NaN.
    """
    model = Model(term, t0, y0, args, method, ("t0", "y0"))
    layout = Layout.of(model.y)
    duration = as_scalar(duration, "duration", layout)
    transient = as_scalar(
        _TRANSIENT_SHARE * duration if transient is None else transient, "transient", layout
    )
    if count is not None and as_integer(count, "count") > (most := model.rank or layout.size):
        raise ValueError(f"`count` is {count}, but there are {most} exponents.")
    stepping = Stepping.of(solver, rtol, (_DOUBLE_RTOL, _SINGLE_RTOL), max_steps, layout)
    return analysed(_exponents, throw, model, duration, transient, count, stepping)


def _exponents(
    model: Model, duration: Array, transient: Array, count: int | None, stepping: Stepping
) -> LyapunovExponents:
    system, t0, y0 = model.flat()
    count = count or model.rank or y0.size
    method = "portable" if model.method == "auto" and y0.size <= _LARGEST_FUSED else model.method

    def triangle(vectors: Array, system: System) -> Array:
        """R, for the differential part of the vectors."""
        return linalg.qr(jax.vmap(system.mass.matvec)(vectors).T, "r", method=method, throw=False)

    def is_stretched(t: Array, state: tuple, system: System) -> Array:
        r = jnp.abs(triangle(state[1], system))
        return jnp.any(r > _MOST_STRETCH) | jnp.any(diagonal(r) < 1 / _MOST_STRETCH)

    def renewed(t: Array, state: tuple, system: System) -> tuple:
        y, vectors, logs = state
        r = triangle(vectors, system)
        vectors = linalg.solve_triangular(r.T, vectors, lower=True, method=method, throw=False)
        return y, vectors, logs + jnp.log(jnp.abs(diagonal(r)))

    # In general position, so that none starts in an invariant subspace.
    vectors = jnp.zeros((count, y0.size), y0.dtype)
    vectors = pseudo_random_like(vectors).reshape(vectors.shape) + jnp.eye(
        count, y0.size, dtype=y0.dtype
    )
    state = renewed(t0, (y0, vectors, jnp.zeros(count, y0.dtype)), system)
    ts = t0 + transient + duration * np.linspace(0, 1, _BLOCKS + 1, dtype=y0.dtype)
    solution = stepping.solve(
        linearised_term(system, count, count),
        t0,
        ts[-1],
        state,
        system,
        (lax.stop_gradient(scale_of(y0[None])), 1.0, 1.0),
        saveat=SaveAt(ts=ts, fn=lambda *point: renewed(*point)[::2]),
        event=Event(is_stretched, affect=renewed, max_events=None),
    )
    own = solution._diagnosis
    cause = first_cause(
        (~is_finite(t0, y0, duration, transient), causes.NONFINITE_POINT),
        ((duration <= 0) | (transient < 0), causes.EMPTY_RANGE),
        (own.cause != causes.NONE, own.cause),
    )
    failed = cause != causes.NONE
    ys, logs = jax.tree.map(lambda leaf: jnp.where(failed, 0, leaf), solution.ys)
    rates = jnp.diff(logs, axis=0) * (_BLOCKS / jnp.where(failed, 1, duration))
    exponents = jnp.mean(rates, axis=0)
    errors = lax.stop_gradient(jnp.std(rates, axis=0, ddof=1) / _BLOCKS**0.5)
    order = jnp.argsort(-lax.stop_gradient(exponents))
    exponents, errors, y = spoilt((exponents[order], errors[order], ys[-1]), failed)
    value = jnp.where(
        cause == causes.EMPTY_RANGE, jnp.where(duration <= 0, duration, transient), own.value
    )
    return LyapunovExponents(
        exponents=exponents,
        errors=errors,
        y=system.layout.unflatten(y),
        **verdict(cause, own.time, value, own.index, labels_of(model.y), own.step),
    )
