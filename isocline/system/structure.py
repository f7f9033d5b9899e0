"""Gives a system its mass matrix, and the form of Jacobian that the term and the solver ask for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from .._plumbing import Traced, pseudo_random_like, vary_like
from ..linalg.core.matrices import product
from ..linalg.sparse.gmres import GMRES
from ..linalg.sparse.matrix import Sparse, stored_entries
from ..linalg.sparse.structure import Banded, Constant, structure_of
from ..linalg.systems.stepping import matvec
from ..terms.base import ODETerm
from .autodiff import linear_map
from .flatten import real_form
from .layout import Layout
from .mass import Mass
from .row_reduction import reduce_rows
from .sparse_mass import on_flat_state, reduce_sparse_rows, scaled_mass
from .system import MatrixFreeForm, SparseForm, System

# A step holds several matrices of this size at once, and a gradient some more.
_MOST_BYTES = 2**30
_SINGLE_EPS = float(np.finfo(np.float32).eps)
_OPTIONS = (
    "Give `ODETerm` a `jac_sparsity` (a pattern, which `find_sparsity` can find, or `Banded`), or "
    "use `BDF(linear_solver=isocline.linalg.GMRES())`, which forms no matrix."
)


def structured(
    system: System,
    term: ODETerm,
    gmres: GMRES | None,
    t0: Array,
    y: Array,
    args: Any,
    mass_pattern: Constant | None = None,
) -> System:
    layout, given = system.layout, term.mass_matrix
    if not layout.entries:
        return system
    if gmres is not None and term.jac is not None:
        raise ValueError("GMRES does not use `jac`. Leave one of the two out.")
    pattern = term.pattern(layout.entries)
    if pattern is not None and layout.complex_entries.size:
        pattern = pattern[layout.owners][:, layout.owners]  # either part may depend on either
    if given is not None:
        _require_fitting_mass(given, layout, is_dense=gmres is None and pattern is None)

    if gmres is not None:
        scales = jnp.ones_like(y)
        if given is not None:
            scales, mass = scaled_mass(given, layout, y)
            system = _with_mass(system, lambda x: scales * x, mass, t0, y)
        own = _preconditioner(gmres.preconditioner, layout, scales, t0, y, args)
        return dataclasses.replace(
            system, jacobian_form=MatrixFreeForm(own, gmres.restart, gmres.max_iterations)
        )
    if pattern is not None:
        return _coloured(system, pattern, given, mass_pattern, t0, y)
    if given is None:
        return system
    require_room(system)
    if _is_diagonal(given, mass_pattern):
        return _with_diagonal_mass(system, given, mass_pattern, t0, y)
    matrix, stiffness = _dense(given, layout), _row_sizes(*lax.stop_gradient((system, t0, y)))
    eps = float(jnp.finfo(matrix.dtype).eps) if jnp.issubdtype(matrix.dtype, jnp.inexact) else 0
    rows, mass = reduce_rows(
        vary_like(real_form(matrix, layout), y), stiffness, min(eps, _SINGLE_EPS)
    )
    system = dataclasses.replace(system, given_field=system.field)
    system = _with_mass(system, lambda x: matvec(rows, x), mass, t0, y)
    return _with_given_jacobian(system, lambda jacobian: product(rows, jacobian), t0, y)


def _is_diagonal(given: Any, pattern: Constant | None) -> bool:
    """And real. Then the field keeps its sparsity, since no row has to be added to another."""
    matrix = given.matrix if isinstance(given, Constant) else given
    if matrix.dtype.kind == "c" or (matrix.ndim == 2 and pattern is None):
        return False
    return pattern is None or np.array_equal(*pattern.matrix.nonzero())


def _with_diagonal_mass(
    system: System, given: Any, pattern: Constant | None, t0: Array, y: Array
) -> System:
    matrix = given.matrix if isinstance(given, Constant) else given
    scales, mass = scaled_mass(matrix.diagonal() if matrix.ndim == 2 else matrix, system.layout, y)
    assert isinstance(mass.matrix, Sparse)
    mass = mass._replace(matrix=jnp.diag(mass.matrix.values[0]))
    system = _with_mass(system, lambda x: scales * x, mass, t0, y)
    system = dataclasses.replace(system, mass_pattern=_diagonal_pattern(pattern, system.layout))
    return _with_given_jacobian(system, lambda jacobian: scales[:, None] * jacobian, t0, y)


def _diagonal_pattern(known: Constant | None, layout: Layout) -> Constant:
    if known is None:
        return Constant(Banded(0, 0).pattern(layout.size))
    return Constant(on_flat_state(known.matrix, layout) != 0)


def _with_given_jacobian(system: System, combine: Callable, t0: Array, y: Array) -> System:
    given = system.jacobian
    jacobian = given and Traced(lambda t, y: combine(given(t, y)), t0, y)
    return dataclasses.replace(system, jacobian=jacobian)


def require_room(system: System) -> None:
    """Refuses a Jacobian, or its factors, that would not fit in memory."""
    n = system.layout.size
    itemsize = system.layout.dtype.itemsize
    jacobian_form = system.jacobian_form
    if jacobian_form is None and n * n * itemsize > _MOST_BYTES:
        raise ValueError(
            f"A dense Jacobian of {n} unknowns takes {n * n * itemsize / 2**30:.1f} GiB, and the "
            f"limit is 1 GiB, or {int((_MOST_BYTES / itemsize) ** 0.5)} unknowns. {_OPTIONS}"
        )
    if (
        isinstance(jacobian_form, SparseForm)
        and stored_entries(jacobian_form.structure) * itemsize > _MOST_BYTES
    ):
        band = jacobian_form.structure.band
        raise ValueError(
            f"Even reordered, `jac_sparsity` has {band.lower} diagonals below the main one and "
            f"{band.upper} above, so its factors would pass the limit of 1 GiB. Use "
            "`BDF(linear_solver=isocline.linalg.GMRES())`, which forms no matrix."
        )


def _row_sizes(system: System, t: Array, y: Array) -> Array:
    """Roughly, those of the Jacobian."""
    probes = jnp.stack([pseudo_random_like(y), jnp.abs(pseudo_random_like(y))])
    return jnp.sum(jnp.abs(jax.vmap(linear_map(lambda y: system.field(t, y), y))(probes)), axis=0)


def _with_mass(system: System, combine: Callable, mass: Mass, t0: Array, y: Array) -> System:
    field = Traced(lambda t, y: combine(system.field(t, y)), t0, y)
    return dataclasses.replace(system, field=field, mass=vary_like(mass, y))


def _coloured(
    system: System,
    pattern: scipy.sparse.csr_array,
    given: Any,
    mass_pattern: Constant | None,
    t0: Array,
    y: Array,
) -> System:
    if isinstance(given, Constant):
        reduced = reduce_sparse_rows(on_flat_state(given.matrix, system.layout))
        structure = structure_of(abs(reduced.rows) @ pattern + abs(reduced.reduced_mass))
        rows = Sparse.of(reduced.rows, structure_of(reduced.rows), y.dtype)
        if reduced.rows.count_nonzero() > len(y):
            system = dataclasses.replace(system, given_field=system.field)
        system = _with_mass(system, rows.matvec, reduced.mass(structure, y.dtype), t0, y)
        mass_pattern = Constant(reduced.reduced_mass != 0)
    else:
        structure = structure_of(pattern)
        if given is not None:
            scales, mass = scaled_mass(given, system.layout, y)
            assert isinstance(mass.matrix, Sparse)
            mass = mass._replace(matrix=Sparse.diagonal(mass.matrix.values[0], structure))
            system = _with_mass(system, lambda x: scales * x, mass, t0, y)
            mass_pattern = _diagonal_pattern(mass_pattern, system.layout)
    return dataclasses.replace(
        system, jacobian_form=SparseForm(structure), mass_pattern=mass_pattern
    )


def _require_fitting_mass(given: Any, layout: Layout, is_dense: bool) -> None:
    n, matrix = layout.entries, given.matrix if isinstance(given, Constant) else given
    if matrix.shape not in ((), (n,), (n, n)):
        raise ValueError(
            f"`mass_matrix` has shape {matrix.shape}, but the state has {n} entries. Give a matrix "
            f"of shape {(n, n)} over the flattened leaves, or its diagonal."
        )
    if matrix.dtype.kind == "c" and not is_dense:
        raise ValueError("With `jac_sparsity` or GMRES, `mass_matrix` must be real.")
    if matrix.dtype.kind == "c" and layout.complex_entries.size < n:
        raise ValueError("`mass_matrix` is complex, but `y0` is not. Make all of `y0` complex.")


def _dense(given: Any, layout: Layout) -> Array:
    matrix = jnp.asarray(given.matrix.toarray() if isinstance(given, Constant) else given)
    return matrix if matrix.ndim == 2 else jnp.diag(jnp.broadcast_to(matrix, layout.entries))


def _preconditioner(
    given: Callable | None, layout: Layout, scales: Array, t0: Array, y: Array, args: Any
) -> Traced | None:
    if given is None:
        return None

    def flat(v: Array, t: Array, y: Array, h_gamma: Array) -> Array:
        vector = layout.unflatten(v / scales)
        x = given(vector, layout.time(t), layout.unflatten(y), args, h_gamma)
        wanted, found = (
            jax.tree.map(lambda a: (np.shape(a), jnp.iscomplexobj(a)), z) for z in (vector, x)
        )
        if wanted != found:
            raise ValueError(
                "`preconditioner` must return a pytree like its first argument, with the same "
                f"shapes, and real where that is. It returned {jax.tree.map(jax.typeof, x)}."
            )
        return layout.flatten(x)

    return Traced(flat, y, t0, y, y[0])
