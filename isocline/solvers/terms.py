"""Terms: the right-hand side of an equation, as a field times a control."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree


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


class ODETerm(AbstractTerm):
    """The equation `y' = vector_field(t, y, args)`.

    Args:
        vector_field: Returns a pytree with the structure of `y`. Its leaves are broadcast to the
            shapes of `y`.
        jac: `jac(t, y, args)` replaces the automatic Jacobian in the stiff solvers. It returns
            what `jax.jacfwd(vector_field, 1)` would, or an `(n, n)` matrix over the flattened
            leaves. For a complex state it is the derivative of a holomorphic field. It must be
            exact: a Rosenbrock method loses its order with an approximation.
    """

    vector_field: Callable[[Any, Any, Any], PyTree]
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
