"""Which terms of an equation a step takes through their derivatives, and which by increments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._plumbing import Traced, epsilon, standard_promotion
from .._plumbing.contents import package_of
from .._plumbing.tracing import observing
from ..paths import AbstractPath
from ..paths.piecewise import Piecewise
from .base import AbstractTerm, ODETerm
from .control import AlongDerivative, own_derivative
from .langevin import UnderdampedLangevinDriftTerm
from .multi import MultiTerm

_GAUSS_NODES = 5  # of order 10, which is above that of any solver


def summands(term: Any) -> list[AbstractTerm]:
    """Of the argument `terms`, in any of its forms."""
    if isinstance(term, MultiTerm):
        return [own for part in term.terms for own in summands(part)]
    return [term] if isinstance(term, AbstractTerm) else []


def is_drift(term: AbstractTerm) -> bool:
    return isinstance(term, ODETerm | UnderdampedLangevinDriftTerm)


def is_brownian(term: AbstractTerm) -> bool:
    """Diffrax's paths count too."""
    return hasattr(getattr(term, "control", None), "levy_area")


def driven_terms(term: Any) -> list[AbstractTerm]:
    return [own for own in summands(term) if not is_drift(own)]


def is_stochastic(term: Any) -> bool:
    return any(map(is_brownian, summands(term)))


def is_smooth(term: AbstractTerm, t: Array) -> bool:
    """Whether its control's derivative is known to tell all about it, but at its `knots`."""
    control = getattr(term, "control", None)
    if is_brownian(term):
        return False
    if own_derivative(term) is not None and isinstance(control, AbstractPath):
        # A user who writes a derivative vouches for it. A `Solution` may jump at its events.
        if isinstance(control, Piecewise) or package_of(type(control).derivative) != "isocline":
            return True
    with observing(None):
        return Traced(term.contr, t, t).is_smooth()


def knots(term: AbstractTerm) -> Piecewise | None:
    control = getattr(term, "control", None)
    return control if isinstance(control, Piecewise) and own_derivative(term) else None


def replaced(term: AbstractTerm, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to each summand. Those for which it gives None are left out."""
    if not isinstance(term, MultiTerm):
        return change(term)
    parts = [own for part in term.terms if (own := replaced(part, change)) is not None]
    is_single = len(parts) == 1 and len(term.terms) > 1
    return None if not parts else parts[0] if is_single else MultiTerm(*parts)


def drift_of(term: AbstractTerm) -> ODETerm | MultiTerm:
    """The terms whose control is the time."""

    def as_drift(own: AbstractTerm) -> AbstractTerm | None:
        return own if isinstance(own, ODETerm) else ODETerm(own.vf) if is_drift(own) else None

    return replaced(term, as_drift) or ODETerm(_at_rest)


def _at_rest(t: Any, y: Any, args: Any) -> Any:
    return jax.tree.map(lambda _: 0.0, y)


def checked_rates(term: AbstractTerm) -> list[AlongDerivative]:
    """The fields of a `smoothed` term that hold a control whose features no knots mark."""
    fields = [own.vector_field for own in summands(term) if isinstance(own, ODETerm)]
    return [own for own in fields if isinstance(own, AlongDerivative) and own.is_checked]


def unseen_change(term: AbstractTerm, t0: Array, t1: Array, y: Any, args: Any) -> Any:
    """What the `checked_rates` miss of the change of the state over a step, by Gauss's rule."""
    nodes, weights = (x.astype(t0.dtype) for x in np.polynomial.legendre.leggauss(_GAUSS_NODES))

    def missed(own: AlongDerivative) -> Any:
        def beyond(change: Array, rates: Array) -> Array:
            miss = change - (t1 - t0) / 2 * jnp.tensordot(weights, rates, 1)
            # Its values are rounded, and their size is not known. Shorter steps would not help.
            return jnp.where(abs(miss) > epsilon(miss, 0.5) * abs(change), miss, 0)

        rates = jax.vmap(own.rate)(t0 + (t1 - t0) / 2 * (1 + nodes))
        change = own.term.contr(t0, t1)
        with standard_promotion():
            return jax.tree.map(beyond, change, rates)

    fields = checked_rates(term)
    return MultiTerm(*(own.term for own in fields)).vf_prod(t0, y, args, list(map(missed, fields)))


def smoothed(term: AbstractTerm, t: Array) -> tuple[AbstractTerm, list[Piecewise]]:
    """With each smooth control taken through its derivative; and those of them that have knots."""
    smooth = [own for own in driven_terms(term) if is_smooth(own, t)]
    paths = [path for own in smooth if (path := knots(own)) is not None]

    def converted(own: AbstractTerm) -> AbstractTerm:
        is_converted = any(own is x for x in smooth)
        return ODETerm(AlongDerivative(own, knots(own) is None)) if is_converted else own

    return replaced(term, converted), paths
