"""What `solve_bvp` returns."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import as_any_array, epsilon, is_tracer, require_real, standard_promotion
from ..errors import RESULTS, SolverError, is_okay
from ..errors.diagnosis import Diagnosis
from ..integrate.route import Route
from ..system.layout import Layout
from .piecewise import Piecewise
from .span import Span

_SAME_TIME_ULPS = 2


class BVPSolution(eqx.Module):
    """The solution of a boundary-value problem. After a failure its values are NaN.

    Attributes:
        ts: The times that were given.
        ys: The solution at those, as a pytree like the guess.
        unknowns: The unknown parameters that were found, or None.
        stats: `num_nodes` of the last mesh, and in all `num_meshes` and `num_newton_iterations`.
        result: A member of `RESULTS`.
    """

    ts: Array
    ys: PyTree
    unknowns: PyTree
    stats: dict[str, Array]
    result: RESULTS
    _pieces: Piecewise = eqx.field(repr=False)
    _diagnosis: Diagnosis = eqx.field(repr=False)
    _route: Route = eqx.field(repr=False)
    _layout: Layout = eqx.field(static=True, repr=False)

    @property
    def mesh(self) -> Array:
        """The nodes of the last mesh, from `ts[0]` to `ts[-1]`. Unused slots hold `inf`."""
        times = self._pieces.mesh.times[..., :-1]
        is_reversed = (self.ts[..., -1:] < self.ts[..., :1]) & jnp.isfinite(times)
        return jnp.where(is_reversed, -times, times)

    def evaluate(self, t: Any) -> PyTree:
        """The state at `t`, and NaN outside `ts`. An array of times gives leading axes."""
        return self._look_up(t, 0)

    def derivative(self, t: Any) -> PyTree:
        """The derivative of `evaluate` in time, which is one order less accurate."""
        return self._look_up(t, 1)

    def explain(self) -> str:
        """The outcome in words: the cause, what to do, and the batch member; or else the route."""
        explanation = self._diagnosis.explain()
        has_succeeded = not is_tracer(self._route.number) and jnp.all(is_okay(self.result))
        return f"{explanation} {self._route.explain()}" if has_succeeded else explanation

    def check(self) -> Self:
        """Raises `SolverError` if the solve, or any in a batch, failed. Returns the solution."""
        explanation = self._diagnosis.explain()
        if not jnp.all(is_okay(self.result)):
            raise SolverError(explanation, self.result, self)
        return self

    def _look_up(self, t: Any, order: int) -> PyTree:
        if self.ts.ndim > 1:
            raise ValueError(
                "This solution is a batch. Look inside its members with "
                "`jax.vmap(lambda sol: sol.evaluate(t))(sol)`."
            )
        t = as_any_array(t, "t")
        require_real(t, "t")
        return _look_up(self._pieces, self.ts, t, order, self._layout)


@eqx.filter_jit
def _look_up(pieces: Piecewise, ts: Array, times: Array, order: int, layout: Layout) -> PyTree:
    span = Span(jnp.stack([ts[0], ts[-1]]))
    slack = _SAME_TIME_ULPS * epsilon(ts) * jnp.max(abs(span.ends))

    def at(t: Array) -> PyTree:
        is_inside = (t >= jnp.min(span.ends) - slack) & (t <= jnp.max(span.ends) + slack)
        t = span.on_mesh(jnp.where(is_inside, t, ts[0]))
        value, slope = pieces.at(t, pieces.mesh.locate(lax.stop_gradient(t)))
        own = slope / span.rate if order else value
        return layout.unflatten(jnp.where(is_inside, own, jnp.nan))[0]

    for _ in range(times.ndim):
        at = jax.vmap(at)
    with standard_promotion():
        return at(times.astype(ts.dtype))
