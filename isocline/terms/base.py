"""Terms: the right-hand side of an equation, as a field times a control."""

import abc
import types
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .._plumbing import as_any_array, is_tracer, require_arguments
from ..linalg.sparse.structure import Banded, Constant


class AbstractTerm(eqx.Module):
    """One term `f(t, y) dx(t)` of a differential equation: a field `f` and a control `x`."""

    def __class_getitem__(cls, parameters: Any) -> Any:
        """For annotations, in which Diffrax's terms name the types of their field and control."""
        return types.GenericAlias(cls, parameters)

    @abc.abstractmethod
    def vf(self, t: ArrayLike, y: PyTree, args: Any) -> PyTree:
        """The field at `(t, y)`."""

    @abc.abstractmethod
    def contr(self, t0: ArrayLike, t1: ArrayLike, **kwargs: Any) -> PyTree:
        """The control's increment from `t0` to `t1`."""

    @abc.abstractmethod
    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        """The change of state that a field value and an increment give."""

    def vf_prod(self, t: ArrayLike, y: PyTree, args: Any, control: PyTree) -> PyTree:
        """`prod(vf(t, y, args), control)`."""
        return self.prod(self.vf(t, y, args), control)

    def is_vf_expensive(self, t0: ArrayLike, t1: ArrayLike, y: PyTree, args: Any) -> bool:
        """Whether `vf_prod` is much cheaper than `vf`."""
        return False


def _as_mass_matrix(given: Any, must_be_sparse: bool) -> Any:
    if given is None or isinstance(given, Constant):
        return given
    if scipy.sparse.issparse(given):
        return Constant(given)
    matrix = as_any_array(given, "mass_matrix")
    if not jnp.issubdtype(matrix.dtype, jnp.number) and matrix.dtype != bool:
        raise TypeError(
            f"`mass_matrix` must be a constant array or SciPy sparse matrix, not {given!r}. If it "
            "depends on the time or the state, add `v = y'` to the state, with the algebraic "
            "equation `0 = f - M v`."
        )
    if not must_be_sparse or matrix.ndim != 2:
        return matrix
    if is_tracer(matrix):
        raise TypeError(
            "With `jac_sparsity`, a `mass_matrix` that is traced must be given as its diagonal. "
            "Pass any other as a NumPy array or a SciPy sparse matrix."
        )
    return Constant(np.asarray(matrix))


def _as_pattern(given: Any) -> Banded | Constant | None:
    if given is None or isinstance(given, Banded | Constant):
        return given
    if is_tracer(given):
        raise TypeError(
            "`jac_sparsity` must be known while tracing. Make it with NumPy or SciPy, and do not "
            "pass it as an argument of a jitted function."
        )
    matrix = given if scipy.sparse.issparse(given) else as_any_array(given, "jac_sparsity")
    if len(matrix.shape) != 2 or matrix.dtype.kind not in "biufc":
        raise TypeError(
            "`jac_sparsity` must be a boolean matrix, a SciPy sparse matrix or "
            f"`Banded(lower, upper)`, not {given!r}."
        )
    return Constant(scipy.sparse.csr_array(matrix) != 0)


class ODETerm(AbstractTerm):
    """The equation `y' = vector_field(t, y, args)`, or `M y' = vector_field(t, y, args)`.

    Args:
        vector_field: Returns a pytree with the structure of `y`. Its leaves are broadcast to the
            shapes of `y`.
        mass_matrix: The constant `M`, as an `(n, n)` matrix over the flattened leaves, dense or
            SciPy sparse, or as its diagonal. If it is singular, the equation must have index 1,
            and `y0` is moved onto the constraints with `M y0` held fixed.
        jac: `jac(t, y, args)` replaces the automatic Jacobian in the stiff solvers. It returns
            what `jax.jacfwd(vector_field, 1)` would, or an `(n, n)` matrix over the flattened
            leaves. For a complex state it is the derivative of a holomorphic field. It must be
            exact: a Rosenbrock method loses its order with an approximation.
        jac_sparsity: Where the Jacobian can have entries, over the flattened leaves: a boolean
            matrix, a SciPy sparse matrix or `Banded(lower, upper)`. The stiff solvers then form and
            factorise only those. An entry that turns up elsewhere ends the solve with a failure.
    """

    vector_field: Callable[[Any, Any, Any], PyTree]
    mass_matrix: Any
    jac: Callable[[Any, Any, Any], PyTree] | None
    jac_sparsity: Banded | Constant | None = eqx.field(static=True)

    def __init__(
        self,
        vector_field: Callable[[Any, Any, Any], PyTree],
        *,
        mass_matrix: Any = None,
        jac: Callable[[Any, Any, Any], PyTree] | None = None,
        jac_sparsity: Any = None,
    ):
        self.vector_field = vector_field
        self.jac = jac
        self.jac_sparsity = _as_pattern(jac_sparsity)
        self.mass_matrix = _as_mass_matrix(mass_matrix, must_be_sparse=jac_sparsity is not None)

    def __check_init__(self) -> None:
        if not callable(self.vector_field):
            raise TypeError(
                "`vector_field` must be a function `f(t, y, args)`, not "
                f"{type(self.vector_field).__name__}."
            )
        if self.jac is not None and not callable(self.jac):
            raise TypeError(
                "`jac` must be a function `jac(t, y, args)`. For a constant matrix `A`, pass "
                "`jac=lambda t, y, args: A`."
            )
        if self.jac is not None:
            require_arguments(self.jac, "jac", "t", "y", "args")
        if self.jac is not None and self.jac_sparsity is not None:
            raise ValueError(
                "`jac` returns a dense matrix, so it cannot be combined with `jac_sparsity`. Leave "
                "`jac` out: the entries of a pattern are found by differentiation."
            )

    def pattern(self, entries: int) -> scipy.sparse.csr_array | None:
        """`jac_sparsity` as a matrix, for a state of that many `entries`."""
        given = self.jac_sparsity
        if given is None or not entries:
            return None
        pattern = given.pattern(entries) if isinstance(given, Banded) else given.matrix
        if pattern.shape != (entries, entries):
            raise ValueError(
                f"`jac_sparsity` has shape {pattern.shape}, but the state has {entries} entries. "
                f"Give a pattern of shape {(entries, entries)} over the flattened leaves."
            )
        return pattern

    def vf(self, t: ArrayLike, y: PyTree, args: Any) -> PyTree:
        slope = self.vector_field(t, y, args)
        if jax.tree.structure(slope) != jax.tree.structure(y):
            raise ValueError(
                f"The vector field returned the structure {jax.tree.structure(slope)}, but `y0` "
                f"has {jax.tree.structure(y)}. Return one derivative for each leaf of `y0`; for "
                "an array state, join the components with `jnp.stack`."
            )
        return jax.tree.map_with_path(_broadcast_to_state, slope, y)

    def contr(self, t0: ArrayLike, t1: ArrayLike, **kwargs: Any) -> PyTree:
        return jnp.subtract(t1, t0)

    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: control * leaf, vf)


def _broadcast_to_state(path: tuple, slope: Any, y: Any) -> jax.Array:
    name = jax.tree_util.keystr(path)
    if not eqx.is_array_like(slope):
        raise TypeError(
            f"The vector field returned a {type(slope).__name__} for `y0{name}`. Return an array."
        )
    try:
        return jnp.broadcast_to(slope, np.shape(y))
    except ValueError:
        raise ValueError(
            f"The vector field returned shape {np.shape(slope)} for `y0{name}`, which has shape "
            f"{np.shape(y)}. Return one derivative for each component of the state."
        ) from None
