"""The events that most models need."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from ..._plumbing import as_any_array, as_time_array, row, standard_promotion
from ...system.dtypes import spread_over_state
from ...system.layout import Layout
from ..controllers.tolerance import rms_norm
from .event import Event, TabulatedEffect


def doses(ts: Any, amounts: PyTree) -> Event:
    """The event that adds `amounts` to the state at each of the times `ts`.

    Args:
        ts: As in `Event.at`. Doses at one time add up.
        amounts: A pytree like `y0`, with None for a leaf that gets nothing; a dictionary may leave
            those out. Each array has the shape of its leaf, or a leading axis for the doses too.
    """

    def as_array(x: Any) -> Any:
        is_foreign = hasattr(x, "__array__") and not eqx.is_array(x)  # as a pandas Series is
        return np.asarray(x) if is_foreign or isinstance(x, int | float) else x

    arrays = jax.tree.map(as_array, amounts)
    return Event.at(ts, _Dosing(arrays, len(as_time_array(ts, "ts"))))


class _Dosing(TabulatedEffect):
    amounts: PyTree
    count: int = eqx.field(static=True)

    def __call__(self, t: Any, y: PyTree, args: Any, fired: Array) -> PyTree:
        return self.tabulated(y, jnp.where(fired, 0, -1))(y, jnp.int32(0))

    def tabulated(self, y: PyTree, groups: Array) -> Callable[[PyTree, Array], PyTree]:
        def summed(values: Array) -> Array:
            return jax.ops.segment_sum(values, groups, len(groups))

        def dose_for(path: tuple, leaf: Array, amount: Any) -> Callable[[Array], Any]:
            if amount is None or not self.count:
                return lambda group: 0
            amount, each = as_any_array(amount, "amounts"), (len(groups), *leaf.shape)
            if amount.shape not in (leaf.shape, each):
                raise ValueError(
                    f"`amounts{jax.tree_util.keystr(path)}` has shape {amount.shape}. Give the "
                    f"shape {leaf.shape} of that leaf of `y0`, or {each} for one to each time."
                )
            if amount.shape == leaf.shape:
                counts = summed(jnp.ones_like(groups))
                return lambda group: row(counts, group) * amount
            dtype = jnp.promote_types(jnp.result_type(amount), leaf.dtype)
            return functools.partial(row, summed(jnp.asarray(amount, dtype)))

        def dosed(y: PyTree, group: Array) -> PyTree:
            with standard_promotion():
                return jax.tree.map(lambda leaf, dose: leaf + dose(group), y, by_leaf)

        amounts = self.amounts
        if isinstance(amounts, dict) and isinstance(y, dict):
            amounts = dict.fromkeys(y) | amounts
        try:
            leaves = jax.tree.structure(y).flatten_up_to(amounts)
            fits = all(isinstance(x, list | tuple | None) or eqx.is_array_like(x) for x in leaves)
        except ValueError:
            fits = False
        if not fits:
            raise ValueError(
                f"`amounts` must have the structure of `y0`, {jax.tree.structure(y)}, with None "
                "for a leaf that gets no dose."
            )
        with standard_promotion():
            by_leaf = jax.tree.map_with_path(dose_for, y, amounts)
        return dosed


def steady_state_event(
    rtol: PyTree = None, atol: PyTree = None, norm: Callable | None = None
) -> Callable:
    """A `cond_fn` that is true once `norm(f) < atol + rtol * norm(y)`.

    What is not given comes from the `PIDController`. With tolerances for each component, the test
    is `norm(f / (atol + rtol * abs(y))) < 1`.
    """
    rtol, atol = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, float) else x, (rtol, atol))
    return _IsSteady(rtol, atol, norm)


class _IsSteady(eqx.Module):
    rtol: PyTree
    atol: PyTree
    norm: Callable | None

    def __call__(
        self, t: Any, y: PyTree, args: Any, *, terms: Any, solver: Any, **context: Any
    ) -> Array:
        controller = context["stepsize_controller"]
        layout, norm = Layout.of(y), self.norm or getattr(controller, "norm", rms_norm)
        flat, slope = layout.flatten(y), layout.flatten(solver.func(terms, t, y, args))

        def tolerance(name: str) -> Array:
            given = getattr(self, name)
            given = getattr(controller, name, None) if given is None else given
            if given is None:
                raise ValueError(
                    f"With fixed steps there is no `{name}` for `steady_state_event` to take. Give "
                    "it `rtol` and `atol`."
                )
            return spread_over_state(given, name, layout, flat)

        def size(vector: Array) -> Array:
            return jnp.asarray(norm(layout.unflatten(vector))).astype(layout.dtype)

        rtol, atol = tolerance("rtol"), tolerance("atol")
        if rtol.ndim or atol.ndim:
            return size(slope / (atol + rtol * layout.magnitude(flat))) < 1
        return size(slope) < atol + rtol * size(flat)
