"""The terms of underdamped Langevin dynamics, for a state `(x, v)`.

dx = v dt,  dv = −γ v dt − u ∇f(x) dt + √(2γu) dW
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .._plumbing import require_arguments, standard_promotion
from .base import AbstractTerm
from .control import AbstractControlTerm, as_control, require_like, shapes


class UnderdampedLangevinDriftTerm(AbstractTerm):
    """The drift of `dx = v dt`, `dv = -gamma v dt - u grad_f(x, args) dt + sqrt(2 gamma u) dW`.

    The state is `(x, v)`. Its law tends to that with density `exp(-f(x) - v² / 2u)`.

    Args:
        gamma: The friction: a scalar, or a pytree that broadcasts to `x`.
        u: The inverse of the mass, in the same forms.
        grad_f: The gradient of the potential, as a function of `(x, args)`.
    """

    gamma: PyTree
    u: PyTree
    grad_f: Callable[[PyTree, Any], PyTree]

    def __check_init__(self) -> None:
        require_arguments(self.grad_f, "grad_f", "x", "args")

    def vf(self, t: ArrayLike, y: PyTree, args: Any) -> PyTree:
        x, v = _parts(y)
        gradient = require_like(self.grad_f(x, args), x, "`grad_f`")
        gamma, u = spread(self.gamma, "gamma", x), spread(self.u, "u", x)
        with standard_promotion():
            pull = jax.tree.map(lambda gamma, v, u, f: -gamma * v - u * f, gamma, v, u, gradient)
        return _joined(y, v, pull)

    def contr(self, t0: ArrayLike, t1: ArrayLike, **kwargs: Any) -> PyTree:
        return jnp.subtract(t1, t0)

    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: control * leaf, vf)


class UnderdampedLangevinDiffusionTerm(AbstractControlTerm):
    """The noise `sqrt(2 gamma u) dW` that goes with an `UnderdampedLangevinDriftTerm`.

    Args:
        gamma: The friction: a scalar, or a pytree that broadcasts to `x`.
        u: The inverse of the mass, in the same forms.
        bm: A Brownian path that is shaped like `x`.
    """

    gamma: PyTree
    u: PyTree

    def __init__(self, gamma: PyTree, u: PyTree, bm: Any):
        self.gamma, self.u, self.control = gamma, u, as_control(bm, "bm")

    def vf(self, t: ArrayLike, y: PyTree, args: Any) -> PyTree:
        x, _ = _parts(y)
        gamma, u = spread(self.gamma, "gamma", x), spread(self.u, "u", x)
        return jax.tree.map(lambda gamma, u: jnp.sqrt(2 * gamma * u), gamma, u)

    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        with standard_promotion():
            kick = jax.tree.map(jnp.multiply, vf, control)
        return jax.tree.map(jnp.zeros_like, kick), kick

    def vf_prod(self, t: ArrayLike, y: PyTree, args: Any, control: PyTree) -> PyTree:
        require_like(control, _parts(y)[0], "The path `bm` of a Langevin term")
        return _joined(y, *self.prod(self.vf(t, y, args), control))


def _parts(y: PyTree) -> tuple[PyTree, PyTree]:
    if not isinstance(y, tuple | list) or len(y) != 2 or shapes(y[0]) != shapes(y[1]):
        raise ValueError(
            "The Langevin terms need `y0=(x, v)`, with a position and a velocity of the same "
            f"shapes, but `y0` has shapes {shapes(y)}."
        )
    if any(map(jnp.iscomplexobj, jax.tree.leaves(y))):
        raise ValueError("The Langevin terms need a real `y0`. Split complex leaves in two.")
    return y[0], y[1]


def _joined(y: PyTree, x: PyTree, v: PyTree) -> PyTree:
    return jax.tree.structure(y, is_leaf=lambda node: node is not y).unflatten([x, v])


def spread(given: PyTree, name: str, x: PyTree) -> PyTree:
    """One value for each entry of `x`."""

    def cover(value: Any, part: PyTree) -> PyTree:
        if not eqx.is_array_like(value) or np.iscomplexobj(value):
            raise ValueError
        return jax.tree.map(
            lambda leaf: jnp.full(jnp.shape(leaf), value, jnp.result_type(leaf)), part
        )

    try:
        return jax.tree.map(cover, given, x, is_leaf=lambda node: node is None)
    except (ValueError, TypeError):
        raise ValueError(
            f"`{name}` must be a real scalar, or a pytree of arrays that broadcasts to the "
            f"position, whose shapes are {shapes(x)}. It is {given!r}."
        ) from None
