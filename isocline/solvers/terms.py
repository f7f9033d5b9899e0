"""Terms: the right-hand side of an equation, as a field times a control."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .._plumbing import standard_promotion


class AbstractTerm(eqx.Module):
    """One term `f(t, y) dx(t)` of a differential equation: a field `f` and a control `x`."""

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


def _as_mass_matrix(given: Any) -> Any:
    if given is None or isinstance(given, jax.Array):
        return given
    is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given))
    matrix = jnp.asarray(given) if is_traced else np.asarray(given)
    if matrix.dtype.kind not in "biufc":
        raise TypeError(
            f"`mass_matrix` must be a constant, dense array of numbers, not {given!r}. If it "
            "depends on the time or the state, add `v = y'` to the state, with the algebraic "
            "equation `0 = f - M v`."
        )
    return matrix


class ODETerm(AbstractTerm):
    """The equation `y' = vector_field(t, y, args)`, or `M y' = vector_field(t, y, args)`.

    Args:
        vector_field: Returns a pytree with the structure of `y`. Its leaves are broadcast to the
            shapes of `y`.
        mass_matrix: The constant `M`, as an `(n, n)` matrix over the flattened leaves or as its
            diagonal. If it is singular, the equation must have index 1, and `y0` is moved onto
            the constraints with `M y0` held fixed.
        jac: `jac(t, y, args)` replaces the automatic Jacobian in the stiff solvers. It returns
            what `jax.jacfwd(vector_field, 1)` would, or an `(n, n)` matrix over the flattened
            leaves. For a complex state it is the derivative of a holomorphic field. It must be
            exact: a Rosenbrock method loses its order with an approximation.
    """

    vector_field: Callable[[Any, Any, Any], PyTree]
    mass_matrix: Any = eqx.field(default=None, kw_only=True, converter=_as_mass_matrix)
    jac: Callable[[Any, Any, Any], PyTree] | None = eqx.field(default=None, kw_only=True)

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


class MultiTerm(AbstractTerm):
    """The sum of several terms.

    An implicit-explicit solver takes `MultiTerm(explicit, implicit)`: first the term that is not
    stiff, then the one that is. Any other solver adds the terms up.
    """

    terms: tuple[AbstractTerm, ...]

    def __init__(self, *terms: AbstractTerm):
        if not terms or not all(isinstance(term, ODETerm | MultiTerm) for term in terms):
            raise TypeError(
                "`MultiTerm` takes its terms as separate arguments, as in "
                f"`MultiTerm(ODETerm(f), ODETerm(g))`, but was given {terms!r}."
            )
        if any(isinstance(term, ODETerm) and term.mass_matrix is not None for term in terms):
            raise ValueError(
                "A term of a `MultiTerm` cannot have a `mass_matrix`. Add the fields up in one "
                "`ODETerm`, and give the matrix to that."
            )
        self.terms = terms

    def vf(self, t: ArrayLike, y: PyTree, args: Any) -> tuple:
        return tuple(term.vf(t, y, args) for term in self.terms)

    def contr(self, t0: ArrayLike, t1: ArrayLike, **kwargs: Any) -> tuple:
        return tuple(term.contr(t0, t1, **kwargs) for term in self.terms)

    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        return _total([term.prod(*pair) for term, *pair in zip(self.terms, vf, control)])


def summed(term: AbstractTerm) -> ODETerm:
    """One term with the same field."""
    if isinstance(term, ODETerm):
        return term
    assert isinstance(term, MultiTerm)
    parts = list(map(summed, term.terms))
    return ODETerm(lambda t, y, args: _total([part.vf(t, y, args) for part in parts]))


def _total(trees: list[PyTree]) -> PyTree:
    def add(*leaves: jax.Array) -> jax.Array:
        with standard_promotion():  # one term may be real and another complex
            return functools.reduce(jnp.add, leaves)

    return jax.tree.map(add, *trees)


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
