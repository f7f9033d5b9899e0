"""Raising when a solve succeeded and its derivative did not."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ...errors import causes
from ...errors.raising import guard

Tree = TypeVar("Tree")

_LOST = (
    "The solve succeeded, but its derivative is NaN. The field's slope may be infinite, as that "
    "of `sqrt` is at zero. That can count even in a branch of `where` that is not taken: give such "
    "a branch a harmless argument, by a second `where`. Or an event's condition may touch zero or "
    "jump across it: set its threshold a little way off. With delays, the steps may outnumber the "
    "`checkpoints` of `RecursiveCheckpointAdjoint`: raise that."
)
_UNSOLVED = (
    "The solve succeeded, but its derivative is NaN. With GMRES, that may not have converged for "
    "it: give it a `preconditioner`, raise its `restart`, or shorten the steps with `dtmax`. With "
    "`jac_sparsity`, the pattern may lack an entry. Or the field's own derivative is not finite."
)


def unless_lost(derivatives: Tree, given: Any, cause: Array) -> Tree:
    """Fails if they hold nothing but NaN and zeros. Any other entry may be all that is wanted."""
    has_value = _anywhere(derivatives, lambda leaf: (leaf != 0) & ~jnp.isnan(leaf))
    return _guarded(derivatives, given, (cause == causes.NONE) & ~has_value, _LOST)


def unless_unsolved(derivatives: Tree, given: Any, cause: Array) -> Tree:
    """A large system's derivative takes linear solves of its own, and has NaN if one fails."""
    return _guarded(derivatives, given, cause == causes.NONE, _UNSOLVED)


def _guarded(derivatives: Tree, given: Any, is_checked: Array, message: str) -> Tree:
    has_failed = is_checked & has_nan(derivatives) & ~has_nan(given)
    return guard(derivatives, has_failed.astype(jnp.int32), ["", message])


def has_nan(tree: Any) -> Array:
    return _anywhere(tree, jnp.isnan)


def _anywhere(tree: Any, test: Any) -> Array:
    return jnp.any(jnp.array([jnp.any(test(leaf)) for leaf in jax.tree.leaves(tree)], bool))
