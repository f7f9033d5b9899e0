"""The equation as the steppers see it: a real vector field of a real vector."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .._plumbing import Traced, equations, vary_like
from .layout import Layout
from .newton import Newton
from .terms import ODETerm

_FREE_OPERATIONS = {"broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze"}


class System(eqx.Module):
    """`y' = field(t, y)`, with the user's Jacobian if there is one."""

    field: Traced
    jacobian: Traced | None
    layout: Layout = eqx.field(static=True)
    newton: Newton | None = None  # for the solvers that iterate

    @property
    def is_autonomous(self) -> bool:
        return not self.field.reads(0)

    @property
    def operations(self) -> int:
        """The size of the field's program, which says what a copy of it costs to compile."""
        names = (equation.primitive.name for equation in equations(self.field.jaxpr))
        return sum(name not in _FREE_OPERATIONS for name in names)


class _ComplexField(Exception):
    """The field is complex where the state is real."""

    def __init__(self, promoted_dtypes: list[np.dtype]):
        self.promoted_dtypes = promoted_dtypes


def flatten_system(term: ODETerm, t0: Array, y0: PyTree, args: Any) -> tuple[System, Array]:
    """The system and its flat initial state. A real leaf with a complex slope becomes complex."""
    layout = Layout.of(y0)

    def field(t: Array, y: Array) -> Array:
        slope = term.vf(layout.time(t), layout.unflatten(y), args)
        promoted = [
            np.promote_types(jnp.promote_types(dtype, np.float32), np.complex64)
            if jnp.iscomplexobj(leaf)
            else dtype
            for dtype, leaf in zip(layout.dtypes, jax.tree.leaves(slope))
        ]
        if tuple(promoted) != layout.dtypes:
            raise _ComplexField(promoted)
        return layout.flatten(slope)

    y = vary_like(layout.flatten(y0), t0)
    try:
        traced_field = Traced(field, t0, y)
    except _ComplexField as found:
        dtypes = jax.tree.unflatten(layout.structure, found.promoted_dtypes)
        return flatten_system(term, t0, jax.tree.map(_promoted, y0, dtypes), args)

    jac = term.jac
    if jac is None or layout.entries == 0:
        return System(traced_field, None, layout), y

    def jacobian(t: Array, y: Array) -> Array:
        return _real_form(
            _as_matrix(jac(layout.time(t), layout.unflatten(y), args), layout), layout
        )

    return System(traced_field, Traced(jacobian, t0, y), layout), y


def _promoted(leaf: Array, dtype: np.dtype) -> Array:
    """Not `astype`: the TPU compiler of jax 0.10.2 aborts on that from float64 to complex128."""
    if leaf.dtype == dtype:
        return leaf
    real = leaf.astype(jnp.finfo(dtype).dtype)
    return jax.lax.complex(real, jnp.zeros_like(real))


def _as_matrix(jacobian: PyTree, layout: Layout) -> Array:
    n = layout.entries
    blocks = jax.tree.leaves(jacobian)
    shapes = [np.shape(block) for block in blocks]
    if shapes == [(n, n)]:
        return jnp.asarray(blocks[0])
    expected = [row + column for row in layout.shapes for column in layout.shapes]
    if shapes != expected or jax.tree.structure(jacobian) != layout.structure.compose(
        layout.structure
    ):
        raise ValueError(
            f"`jac` returned arrays of shapes {shapes}. Return one matrix of shape {(n, n)}, or "
            f"blocks of shapes {expected} nested as `jax.jacfwd` nests them."
        )
    sizes = [math.prod(shape) for shape in layout.shapes]
    remaining = iter(blocks)
    return jnp.block([[jnp.reshape(next(remaining), (r, c)) for c in sizes] for r in sizes])


def _real_form(matrix: Array, layout: Layout) -> Array:
    """The matrix as it acts on real and imaginary parts."""
    pairs = layout.complex_entries
    real, imaginary = matrix.real.astype(layout.dtype), matrix.imag.astype(layout.dtype)
    if not pairs.size:
        return real
    return jnp.block([[real, -imaginary[:, pairs]], [imaginary[pairs], real[pairs][:, pairs]]])
