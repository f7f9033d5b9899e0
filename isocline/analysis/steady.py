"""Steady states and their stability."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .._plumbing import as_integer, stop_gradient_unless
from ..errors import causes
from ..errors.diagnosis import labels_of
from ..linalg.core.matrices import entry
from ..linalg.core.routes import Method
from ..system.conservation_laws import ConservationLaws
from ..system.dtypes import spread_over_state
from ..system.jacobian import dense_jacobian
from ..system.nonnegative import as_mask
from ..system.steady_state import SteadyStateEquations
from .model import Model, is_finite
from .modes import Modes
from .outcome import Outcome, analysed, first_cause, spoilt, verdict
from .root_search import search


class SteadyState(Outcome):
    """What `steady_state` returns.

    Attributes:
        y: The state, as a pytree like the guess.
        eigenvalues: As `spectrum` gives them there. Each conserved sum gives an exact zero.
        stable: Whether all the others have a negative real part.
        result: A member of `RESULTS`.
    """

    y: PyTree
    eigenvalues: Array
    stable: Array


def steady_state(
    term: Any,
    y0: PyTree,
    args: Any = None,
    *,
    t: ArrayLike = 0.0,
    nonnegative: PyTree = False,
    max_steps: int = 300,
    method: Method = "auto",
    throw: bool = True,
) -> SteadyState:
    """A state at which the field is zero, to rounding.

    From a guess near one it finds that one, stable or not. From a poor guess it follows the flow.
    Sums of components that the field conserves keep their values at `y0`.

    Args:
        term: An `ODETerm`, a `MultiTerm` or a function `f(t, y, args)`.
        y0: The guess.
        args: Passed on to the vector field.
        t: The time at which the field is evaluated.
        nonnegative: True, or a mask shaped like `y0`, for components that cannot be negative.
        max_steps: The most iterations for each of three strategies.
        method: As in `isocline.linalg`.
        throw: As in `diffeqsolve`. If false, the state is NaN where none was found.
    """
    model, most = Model(term, t, y0, args, method), as_integer(max_steps, "max_steps")
    return analysed(_steady_state, throw, model, as_mask(nonnegative), most)


def _steady_state(model: Model, nonnegative: PyTree, most: int) -> SteadyState:
    system, t, guess = model.flat()
    layout, laws = system.layout, ConservationLaws.of(system, t, guess)
    if nonnegative is not None:
        nonnegative = spread_over_state(nonnegative, "nonnegative", layout, guess) != 0
    rest = SteadyStateEquations(system, t, guess, laws)
    y, cause = root_of(lax.stop_gradient(rest), nonnegative, most, model.method)
    value = lax.stop_gradient(system).field(lax.stop_gradient(t), y)
    worst = jnp.argmax(jnp.abs(value)).astype(jnp.int32)

    rest = stop_gradient_unless(cause == causes.NONE, rest)
    y = rest.with_implicit_derivative(y, cause != causes.NONE)
    modes = Modes.of(rest.system, dense_jacobian(rest.system, rest.t, y), rest.laws, model.method)
    cause = jnp.where(cause == causes.NONE, modes.cause, cause)
    results = y, modes.listed(laws, model.rank)
    y, eigenvalues = spoilt(results, cause != causes.NONE, cause == causes.DEGENERATE_STEADY_STATE)
    return SteadyState(
        y=layout.unflatten(y),
        eigenvalues=eigenvalues,
        stable=modes.are_stable & (cause == causes.NONE),
        **verdict(cause, t, entry(value, worst), layout.entry(worst), labels_of(model.y)),
    )


def root_of(
    rest: SteadyStateEquations, nonnegative: Array | None, most: int, method: Method
) -> tuple[Array, Array]:
    """The root from the guess `rest.origin`, and the cause of any failure."""
    system, t, guess, _ = rest
    y, has_converged = search(rest, guess, nonnegative, most, method)
    # Newton's method cannot even start at a singular root.
    is_root = jnp.where(has_converged, rest.keeps_its_laws(y), jnp.all(rest.residual(y) == 0))
    value = system.field(t, y)
    return y, first_cause(
        (~is_finite(t, guess), causes.NONFINITE_POINT),
        (~is_finite(value), causes.NONFINITE_JACOBIAN),
        (~is_root, causes.NO_STEADY_STATE),
        (~rest.correction(y)[1], causes.DEGENERATE_STEADY_STATE),
    )
