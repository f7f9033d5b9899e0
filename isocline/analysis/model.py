"""From a user's term and state to a flat system, outside any solve."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .._plumbing import is_tracer, one_of, vary, varying_axes
from ..integrate.setup.arguments import require_scalar_time
from ..linalg.core.routes import Method
from ..linalg.sparse.structure import Constant
from ..system.dtypes import as_state
from ..system.flatten import flatten_system
from ..system.layout import Layout
from ..system.structure import require_room, structured
from ..system.system import System
from ..terms.base import ODETerm
from ..terms.multi import MultiTerm, summed, term_from

_BALANCING_SWEEPS = 8


class Model(eqx.Module):
    """The arguments that every analysis takes, checked. Its numbers are arrays."""

    term: ODETerm | MultiTerm
    t: Any
    y: PyTree
    args: Any
    rank: int | None = eqx.field(static=True)  # of a mass matrix that is known while tracing
    method: Method = eqx.field(static=True)

    def __init__(
        self,
        term: Any,
        t: Any,
        y: PyTree,
        args: Any,
        method: Method = "auto",
        names: tuple[str, str] = ("t", "y0"),
    ):
        """`names` are those of the time and the state in the user's call."""
        term = term_from(term, "term")
        self.y = as_state(y, [], names[1])
        layout = Layout.of(self.y)
        if not layout.entries:
            raise ValueError(f"`{names[1]}` is empty, so there is nothing to analyse.")
        self.term, self.t, self.args = term, as_scalar(t, names[0], layout), args
        self.rank = _known_rank(getattr(term, "mass_matrix", None), layout)
        self.method = one_of(method, "method", ("auto", "portable", "native"))

    def flat(self, is_dense: bool = True) -> tuple[System, Array, Array]:
        """The system, the time and the flat state. It has a mass matrix only if it `is_dense`."""
        term = summed(self.term, Layout.of(self.y).entries)
        t, y, args = vary((self.t, self.y, self.args), varying_axes(self))
        system, flat = flatten_system(term, t, y, args)
        if (axes := varying_axes(system)) - varying_axes(t):  # from what the field closes over
            return vary(self, axes).flat(is_dense)
        if is_dense:
            require_room(system)
            plain = ODETerm(term.vector_field, mass_matrix=term.mass_matrix)
            system = structured(system, plain, None, t, flat, args)
        return system, t, flat


def as_scalar(value: Any, name: str, layout: Layout) -> Any:
    require_scalar_time(value, name)
    is_on_device = isinstance(value, jax.Array)
    return value.astype(layout.dtype) if is_on_device else np.asarray(value, layout.dtype)


def _known_rank(mass: Any, layout: Layout) -> int | None:
    if mass is None or is_tracer(mass) or layout.complex_entries.size:
        return None
    matrix = np.asarray(mass.matrix.toarray() if isinstance(mass, Constant) else mass)
    if matrix.ndim < 2:
        return int(np.count_nonzero(matrix)) * (1 if matrix.ndim else layout.entries)
    if matrix.ndim > 2 or not np.isfinite(matrix).all():
        return None
    matrix = matrix if matrix.dtype == np.float32 else matrix.astype(np.complex128)
    for axis in [0, 1] * _BALANCING_SWEEPS:  # so that units do not count
        peaks = np.abs(matrix).max(axis=axis, keepdims=True)
        matrix = matrix / np.sqrt(np.where(peaks > 0, peaks, 1))
    return int(np.linalg.matrix_rank(matrix))


def is_finite(*arrays: Array) -> Array:
    return jnp.all(jnp.stack([jnp.all(jnp.isfinite(array)) for array in arrays]))
