"""From a user's term and pytree state to a `System`."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import Traced, vary_like
from ..linalg.core.scalars import cast
from ..linalg.systems.stepping import times
from .layout import Layout
from .mass import reduce_rows
from .system import Parts, System
from .terms import ODETerm


class _ComplexField(Exception):
    """The field is complex where the state is real."""

    def __init__(self, promoted_dtypes: list[np.dtype]):
        self.promoted_dtypes = promoted_dtypes


def flatten_system(term: ODETerm, t0: Array, y0: PyTree, args: Any) -> tuple[System, Array]:
    """The system and its flat initial state. A real leaf with a complex slope becomes complex."""
    layout = Layout.of(y0)
    y = vary_like(layout.flatten(y0), t0)
    try:
        system = _traced(term, layout, t0, y, args)
    except _ComplexField as found:
        dtypes = jax.tree.unflatten(layout.structure, found.promoted_dtypes)
        return flatten_system(term, t0, jax.tree.map(cast, y0, dtypes), args)
    if term.mass_matrix is not None and layout.entries:
        system = _with_mass(system, term.mass_matrix, t0, y)
    return system, y


def with_parts(
    system: System, explicit: ODETerm, implicit: ODETerm, t0: Array, y: Array, args: Any
) -> System:
    first, second = (_traced(term, system.layout, t0, y, args) for term in (explicit, implicit))
    return dataclasses.replace(system, parts=Parts(first.field, second))


def _traced(term: ODETerm, layout: Layout, t0: Array, y: Array, args: Any) -> System:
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

    traced_field, jac = Traced(field, t0, y), term.jac
    if jac is None or layout.entries == 0:
        return System(traced_field, None, layout)

    def jacobian(t: Array, y: Array) -> Array:
        return _real_form(
            _as_matrix(jac(layout.time(t), layout.unflatten(y), args), layout), layout
        )

    return System(traced_field, Traced(jacobian, t0, y), layout)


def _with_mass(system: System, given: Any, t0: Array, y: Array) -> System:
    layout, matrix, jacobian = system.layout, jnp.asarray(given), system.jacobian
    n = layout.entries
    if matrix.shape in ((), (n,)):
        matrix = jnp.diag(jnp.broadcast_to(matrix, n))
    if matrix.shape != (n, n):
        raise ValueError(
            f"`mass_matrix` has shape {matrix.shape}, but the state has {n} entries. Give a matrix "
            f"of shape {(n, n)} over the flattened leaves, or its diagonal."
        )
    if jnp.iscomplexobj(matrix) and layout.complex_entries.size < n:
        raise ValueError("`mass_matrix` is complex, but `y0` is not. Make all of `y0` complex.")
    rows, mass = reduce_rows(vary_like(_real_form(matrix, layout), y))

    def reduced_jacobian(t: Array, y: Array) -> Array:
        assert jacobian is not None
        return jnp.matmul(rows, jacobian(t, y), precision=lax.Precision.HIGHEST)

    return System(
        Traced(lambda t, y: times(rows, system.field(t, y)), t0, y),
        None if jacobian is None else Traced(reduced_jacobian, t0, y),
        layout,
        mass,
    )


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
