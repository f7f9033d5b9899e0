"""How stiff a problem is along one of its solutions."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from .. import linalg
from .._plumbing import (
    batch_mask,
    if_needed,
    is_tracer,
    require_instance,
    row,
    stop_gradient_unless,
)
from ..errors import causes
from ..errors.diagnosis import labels_of, name_of
from ..integrate.solution import Solution
from ..linalg.core.routes import Method
from ..linalg.core.scalars import magnitude, size, squared, where
from ..solvers.explicit import Tsit5
from ..system.conservation_laws import ConservationLaws
from ..system.jacobian import dense_jacobian
from ..system.system import System
from .model import Model
from .modes import Modes, Reduced, reordered
from .outcome import Outcome, analysed, spoilt, verdict

# A mode makes the problem stiff if it is damped by this share of its rate, and is this many times
# faster than the solution. It matters once it costs an explicit method this many steps.
_DAMPED_SHARE, _SCALES_APART, _MANY_STEPS = 0.01, 50, 100
_ZERO_SHARE = 1e-15  # of the fastest rate
_MOSTLY, _LARGE_SIZE, _NAMED_SHARE = 0.7, 200, 0.1


class Stiffness(Outcome):
    """What `stiffness` returns. Printed, it sums up and recommends a solver.

    The arrays have one entry for each of `ts`, with NaN where that is unused.

    Attributes:
        ts: The times of the solution.
        eigenvalues: As `spectrum` gives them.
        fastest: The shortest time scale, 1 / |λ|.
        slowest: The longest, leaving out conserved sums and other zero eigenvalues.
        ratio: The stiffness ratio, `slowest / fastest`.
        components: A pytree like the state, with each entry's share in the fastest mode. These
            participation factors do not depend on units.
        explicit_steps: About how many steps stability alone would force on `Tsit5`.
        is_stiff: Whether those are many, and far shorter than the solution needs.
        result: A member of `RESULTS`.
    """

    ts: Array
    eigenvalues: Array
    fastest: Array
    slowest: Array
    ratio: Array
    components: PyTree
    explicit_steps: Array
    is_stiff: Array
    _stiff_share: Array = eqx.field(repr=False)  # of the time
    _has_mass: bool = eqx.field(static=True, repr=False)

    @property
    def recommendation(self) -> str:
        """The solver to use, as code. Like `explain`, it needs concrete values."""
        is_stiff = bool(jnp.any(self.is_stiff))
        if not is_stiff and not self._has_mass:
            return "Tsit5()"
        if self.eigenvalues.shape[-1] > _LARGE_SIZE:
            return "BDF()"
        is_always = self._has_mass or bool(jnp.all(self._stiff_share > _MOSTLY))
        return "Rodas5P()" if is_always else "Auto()"

    def __str__(self) -> str:
        if is_tracer(self.ts) or np.ndim(self.is_stiff):
            return repr(self)
        own = jax.device_get(self)
        if own._diagnosis.cause != causes.NONE:
            return own.explain()
        at = int(np.nanargmin(own.fastest))
        shares = np.concatenate([leaf[at].ravel() for leaf in jax.tree.leaves(own.components)])
        named = [
            f"y{name_of(own._diagnosis.labels, int(i))} ({shares[i]:.0%})"
            for place, i in enumerate(np.argsort(-shares)[:3])
            if not place or shares[i] > _NAMED_SHARE
        ]
        stiff = f"stiff for {own._stiff_share:.0%} of the time" if own.is_stiff else "not stiff"
        return (
            f"The problem is {stiff}. Its stiffness ratio reaches {np.nanmax(own.ratio):.2g}.\n"
            f"The fastest time scale is {own.fastest[at]:.2g}, at t = {own.ts[at]:.3g}, and "
            f"belongs to {', '.join(named)}.\n"
            f"Stability alone would cost an explicit method about {own.explicit_steps:.2g} steps.\n"
            f"Use {self.recommendation}{', for the mass matrix' if own._has_mass else ''}."
        )


def stiffness(
    term: Any, solution: Solution, args: Any = None, *, method: Method = "auto", throw: bool = True
) -> Stiffness:
    """The time scales at each saved state of a `solution`, and whether they make it stiff.

    Args:
        term: The one that was solved.
        solution: One that saved the state, at `ts`, at `steps` or densely. It may have failed.
        args: Passed on to the vector field.
        method: As in `isocline.linalg`.
        throw: As in `diffeqsolve`.
    """
    require_instance(solution, "solution", Solution, "solve(...)")
    ts, ys = solution.ts, solution.ys
    if ts is None and solution.interpolation is not None:
        ts = solution.interpolation.ts
        ys = solution.evaluate(jnp.where(jnp.isfinite(ts), ts, solution.t0))
    if not isinstance(ts, Array | np.ndarray) or ts.ndim != 1:
        raise ValueError(
            "`solution` must hold one series of states. Solve with `SaveAt(ts=...)` or "
            "`SaveAt(steps=True)` and no `subs`; for a batch, use `jax.vmap`."
        )
    model = Model(term, ts[0], jax.tree.map(lambda leaf: leaf[0], ys), args, method)
    return analysed(_stiffness, throw, model, solution.t0, ts, ys)


class _Local(NamedTuple):
    eigenvalues: Array
    fastest: Array
    slowest: Array
    shares: Array
    damped_rate: Array  # the greatest of a damped mode
    slope: Array
    cause: Array


def _stiffness(model: Model, t0: Array, ts: Array, ys: PyTree) -> Stiffness:
    system, t, y = model.flat()
    layout, is_used = system.layout, jnp.isfinite(ts)
    states = jnp.where(is_used[:, None], jax.vmap(layout.flatten)(ys), lax.stop_gradient(y)[None])
    times = jnp.where(is_used, ts.astype(t.dtype), lax.stop_gradient(t))
    last = jnp.maximum(jnp.sum(is_used, dtype=jnp.int32) - 1, 0)
    laws = ConservationLaws.of(system, jnp.stack([t, row(times, last // 2), row(times, last)]), y)
    heading = jnp.where(row(times, last) < t0.astype(t.dtype), -1, jnp.ones_like(t))

    def at(point: tuple[Array, Array, Array]) -> _Local:
        def compute() -> _Local:
            return _local(
                model,
                *stop_gradient_unless(batch_mask(point[0]), (system, laws, heading, *point[1:])),
            )

        return if_needed(point[0], compute, y)

    local = lax.map(at, (is_used, times, states))
    lengths = jnp.where(is_used, jnp.abs(jnp.diff(times, prepend=t0.astype(t.dtype)[None])), 0)
    span, peaks = jnp.sum(lengths), jnp.max(jnp.abs(states), axis=0, keepdims=True)
    own_rate = jnp.max(jnp.where(peaks > 0, jnp.abs(local.slope) / peaks, 0), axis=1)
    is_apart = local.damped_rate > _SCALES_APART * jnp.maximum(own_rate, 1 / span)
    steps = lengths * local.damped_rate / Tsit5().stability_limit

    worst = jnp.argmax(local.cause != causes.NONE)
    cause = jnp.where(is_used[0], row(local.cause, worst), causes.NONFINITE_POINT)
    shares = jax.ops.segment_sum(local.shares.T, layout.owners, layout.entries).T
    ratio = local.slowest / jnp.where(is_used & jnp.isfinite(local.fastest), local.fastest, 1)
    ratio = jnp.where(jnp.isfinite(local.fastest), ratio, 1)
    series = local.eigenvalues, local.fastest, local.slowest, ratio, shares
    eigenvalues, fastest, slowest, ratio, shares = jax.vmap(spoilt)(
        series, ~is_used | (local.cause != causes.NONE)
    )
    return Stiffness(
        ts=ts,
        eigenvalues=eigenvalues,
        fastest=fastest,
        slowest=slowest,
        ratio=ratio,
        components=jax.vmap(layout.split)(shares),
        explicit_steps=jnp.sum(steps),
        is_stiff=jnp.sum(jnp.where(is_apart, steps, 0)) > _MANY_STEPS,
        _stiff_share=lax.stop_gradient(jnp.sum(jnp.where(is_apart, lengths, 0)) / span),
        _has_mass=system.has_mass,
        **verdict(cause, row(times, worst), labels=labels_of(model.y)),
    )


def _local(
    model: Model, system: System, laws: ConservationLaws, heading: Array, t: Array, y: Array
) -> _Local:
    jacobian = dense_jacobian(system, t, y)
    laws = laws._replace(replaces=laws.replaces & laws.hold_for(jacobian))
    modes = Modes.of(system, jacobian, laws, model.method)
    is_live = size(modes.values) > _ZERO_SHARE * jnp.max(size(modes.values))
    rates = jnp.where(is_live, magnitude(where(is_live, modes.values, 1)), 0)
    is_damped = heading * modes.values.real < -_DAMPED_SHARE * rates

    # Without the laws, each of which would take a component out.
    whole = Reduced.of(system, jacobian, None, model.method)
    values, *vectors = linalg.eig(whole.matrix, left=True, method=model.method, throw=False)
    place = jnp.argmin(size(values - row(modes.values, jnp.argmax(rates))))
    left, right = (reordered(columns, place) for columns in vectors)
    # The vectors of a defective mode do not overlap, and then its right one has to do.
    overlap = squared(left) * squared(right)
    overlap = jnp.where(jnp.any(overlap > 0), overlap, squared(right) ** 2)
    shares = jnp.where(overlap > 0, jnp.sqrt(jnp.where(overlap > 0, overlap, 1)), 0)

    def time_scale(rate: Array) -> Array:
        return jnp.where(jnp.any(is_live), 1 / jnp.where(jnp.any(is_live), rate, 1), jnp.inf)

    return _Local(
        modes.listed(laws, model.rank),
        time_scale(jnp.max(rates)),
        time_scale(jnp.min(jnp.where(is_live, rates, jnp.inf))),
        shares / jnp.sum(shares),
        jnp.max(jnp.where(is_damped, rates, 0)),
        lax.stop_gradient(system.mass.differential_rows(system.field(t, y))),
        modes.cause,
    )
