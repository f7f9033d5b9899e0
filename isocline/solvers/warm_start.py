"""What one solve, or one step taken by hand, hands to the next."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


class History:
    """The part of a stepper's state that outlives a reinitialisation. By default there is none."""

    is_multistep: bool = False

    def of(self, state: Any) -> Any:
        return None

    def restored(self, state: Any, history: Any, is_smooth: ArrayLike) -> Any:
        """A starting `state` that uses `history`. Only a smooth solution may build on its past."""
        return state

    def is_usable(self, state: Any) -> ArrayLike:
        """Whether the stepper can go on with a step as long as those before."""
        return True

    def order(self, state: Any) -> Any:
        """That of the next step, if the error estimates choose it."""
        return None

    def with_order(self, state: Any, order: Array) -> Any:
        return state

    def grid(self, state: Any) -> Any:
        """The past times that the state refers to."""
        return None

    def reinterpolated(self, state: Any, grid: Any) -> Any:
        """The same past on another `grid`, for a replay that came by other steps."""
        return state


class SolverState(eqx.Module):
    """What a solver has learnt: the past of `BDF`, or the method that `Auto` is using.

    It notes where it was taken, so a past is never used after the state or the time has changed.
    """

    _t: Array
    _y: Array
    _heading: Array  # the direction of time; 0 if the past does not lead smoothly to this point
    _memory: Any

    @classmethod
    def of(cls, history: History, state: Any, t: Array, y: Array, heading: Array) -> "SolverState":
        return cls(*lax.stop_gradient((t, y, heading)), history.of(state))


def resumed(
    history: History,
    fresh: Any,
    given: SolverState,
    t: Array,
    y: Array,
    heading: Array,
    made_jump: ArrayLike,
) -> Any:
    """The stepper's `fresh` state at `(t, y)`, with what it can use of the `given` one."""
    own = history.of(fresh)
    if own is None or given._memory is None:
        return fresh
    if not has_form_of(given._memory, own):
        raise ValueError(
            "`solver_state` is from another kind of solver, or from a state of another size or "
            "precision. Pass the one that this solve goes on from, or leave it out."
        )
    goes_on = (given._t.astype(t.dtype) == t) & jnp.all(given._y == y)
    goes_on &= (given._heading.astype(heading.dtype) == heading) & ~jnp.asarray(made_jump)
    return history.restored(fresh, given._memory, goes_on)


def has_form_of(tree: Any, model: Any) -> bool:
    def form(tree: Any) -> tuple:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]

    return form(tree) == form(model)


def require_resumable(solver_state: Any, made_jump: Any) -> None:
    if solver_state is not None and not isinstance(solver_state, SolverState):
        raise TypeError(
            f"`solver_state` is a `{type(solver_state).__name__}`. Pass what `solver.init` or "
            "`solver.step` gave, or `sol.solver_state` from `SaveAt(solver_state=True)`."
        )
    is_flag = eqx.is_array_like(made_jump) and jax.typeof(made_jump).shape == ()
    if made_jump is not None and not (is_flag and jnp.result_type(made_jump) == jnp.bool_):
        raise TypeError(f"`made_jump` must be True, False or None, not {made_jump!r}.")
