"""Terms that are driven by a path other than the time: noise, or a measured signal."""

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

from .._plumbing import matmul, require_arguments, standard_promotion
from .base import AbstractTerm, ODETerm


class AbstractControlTerm(AbstractTerm):
    """A term whose increments are those of its `control`."""

    control: Any

    def contr(self, t0: ArrayLike, t1: ArrayLike, **kwargs: Any) -> PyTree:
        return getattr(self.control, "evaluate", self.control)(t0, t1, **kwargs)

    @abc.abstractmethod
    def vf_prod(self, t: ArrayLike, y: PyTree, args: Any, control: PyTree) -> PyTree:
        """`prod(vf(t, y, args), control)`, which raises unless it has the form of `y`."""

    def to_ode(self) -> ODETerm:
        """The term `f(t, y) x'(t) dt`, for a control `x` that has a derivative and no jump."""
        return ODETerm(AlongDerivative(self))


class AlongDerivative(eqx.Module):
    """The field `f(t, y) x'(t)` of a term."""

    term: AbstractTerm
    # Whether adaptive steps compare the derivative with the control's increment.
    is_checked: bool = eqx.field(default=False, static=True)

    def __call__(self, t: Any, y: PyTree, args: Any) -> PyTree:
        return self.term.vf_prod(t, y, args, self.rate(t))

    def rate(self, t: Any) -> PyTree:
        if (derivative := own_derivative(self.term)) is not None:
            return derivative(t)
        t = jnp.asarray(t) + 0.0
        return jax.jvp(functools.partial(self.term.contr, t), (t,), (jnp.ones_like(t),))[1]


def own_derivative(term: AbstractTerm) -> Callable | None:
    is_plain = type(term).contr is AbstractControlTerm.contr
    return getattr(getattr(term, "control", None), "derivative", None) if is_plain else None


def as_control(control: Any, name: str = "control") -> Any:
    if isinstance(control, type) or not (hasattr(control, "evaluate") or callable(control)):
        raise TypeError(
            f"`{name}` must be a path, such as a `VirtualBrownianTree` or a `CubicInterpolation`, "
            f"or a function of `(t0, t1)` that gives its change; not {control!r}."
        )
    if not hasattr(control, "evaluate"):
        require_arguments(control, name, "t0", "t1")
    return control


class _FieldAndControl(AbstractControlTerm):
    vector_field: Callable[[Any, Any, Any], Any]

    def __init__(self, vector_field: Callable[[Any, Any, Any], Any], control: Any):
        require_arguments(vector_field, "vector_field", "t", "y", "args")
        self.vector_field, self.control = vector_field, as_control(control)

    def vf(self, t: ArrayLike, y: PyTree, args: Any) -> Any:
        return self.vector_field(t, y, args)


class ControlTerm(_FieldAndControl):
    """The term `vector_field(t, y, args) dx(t)`, for a Brownian path or a signal `x`.

    Args:
        vector_field: Returns the matrix that multiplies `dx`: for each leaf of `y`, an array with
            the axes of that leaf and then those of `dx`. A control that is a pytree acts leaf by
            leaf if it has the structure of `y`; or each leaf of `y` gets a pytree like the control,
            whose products are added. It may instead return an operator with a method `mv`, such as
            those of Lineax. For a diagonal matrix, use `DiagonalControlTerm`.
        control: A path, or a function of `(t0, t1)` that gives its change.
    """

    def prod(self, vf: Any, control: PyTree) -> PyTree:
        if hasattr(vf, "mv"):
            with standard_promotion():
                return vf.mv(control)
        if jax.tree.structure(vf) == jax.tree.structure(control):
            return jax.tree.map(_contracted, vf, control)

        def is_row(node: Any) -> bool:
            return jax.tree.structure(node) == jax.tree.structure(control)

        return jax.tree.map(lambda own: _row_product(own, control), vf, is_leaf=is_row)

    def vf_prod(self, t: ArrayLike, y: PyTree, args: Any, control: PyTree) -> PyTree:
        vf, of_y = self.vf(t, y, args), jax.tree.structure(y)
        if hasattr(vf, "mv"):
            if hasattr(vf, "in_structure") and shapes(vf.in_structure()) != shapes(control):
                raise ValueError(
                    f"The `vector_field` of a `ControlTerm` returned an operator on shapes "
                    f"{shapes(vf.in_structure())}, but the control has {shapes(control)}."
                )
            return require_like(self.prod(vf, control), y, "The operator of a `ControlTerm`")

        def matrix(leaf: Any, dx: Any) -> str:
            return str(np.shape(leaf) + np.shape(dx))

        whole = jax.tree.map(lambda leaf: jax.tree.map(lambda dx: matrix(leaf, dx), control), y)
        if shapes(vf) == whole:
            return of_y.unflatten([_row_product(own, control) for own in of_y.flatten_up_to(vf)])
        if jax.tree.structure(control) == of_y:
            whole = jax.tree.map(matrix, y, control)
            if shapes(vf) == whole:
                return self.prod(vf, control)
        raise ValueError(
            f"The `vector_field` of a `ControlTerm` returned shapes {shapes(vf)}. A state of "
            f"shapes {shapes(y)} and a control of shapes {shapes(control)} need {whole}: the axes "
            "of the state, and then those of the control. If each component has a control of its "
            "own, use `DiagonalControlTerm`. If all share one, broadcast the field to `y`."
        )


class DiagonalControlTerm(_FieldAndControl):
    """The term `vector_field(t, y, args) * dx(t)`, in which each component has its own control.

    Args:
        vector_field: Returns a pytree with the structure of `y`. Its leaves are broadcast to the
            shapes of `y`.
        control: A path whose values are shaped like `y`, or a function of `(t0, t1)`.
    """

    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        with standard_promotion():
            return jax.tree.map(jnp.multiply, vf, control)

    def vf_prod(self, t: ArrayLike, y: PyTree, args: Any, control: PyTree) -> PyTree:
        require_like(control, y, "The `control` of a `DiagonalControlTerm`")
        return self.prod(ODETerm(self.vector_field).vf(t, y, args), control)


def shapes(tree: PyTree) -> PyTree:
    """In a form to compare and to print."""
    return jax.tree.map(lambda leaf: str(np.shape(leaf)), tree)


def require_like(tree: PyTree, y: PyTree, what: str) -> PyTree:
    if shapes(tree) != shapes(y):
        raise ValueError(f"{what} gave shapes {shapes(tree)}, but must give {shapes(y)}.")
    return tree


def _contracted(matrix: Any, dx: Any) -> jax.Array:
    with standard_promotion():
        if not np.ndim(dx):
            return jnp.multiply(matrix, dx)
        rows = np.shape(matrix)[: np.ndim(matrix) - np.ndim(dx)]
        flat = jnp.reshape(matrix, (int(np.prod(rows)), np.size(dx)))
        return matmul(flat, jnp.ravel(dx)).reshape(rows)


def _row_product(matrices: PyTree, control: PyTree) -> jax.Array:
    with standard_promotion():
        return functools.reduce(
            jnp.add, jax.tree.leaves(jax.tree.map(_contracted, matrices, control))
        )
