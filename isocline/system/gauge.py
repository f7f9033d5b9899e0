"""What a step's error estimate answers for: the state alone, or its derivative too."""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
from jax import Array, lax

Tree = TypeVar("Tree")


def unfiltered(error: Array) -> Array:
    return error


class ErrorGauge(eqx.Module):
    """Steppers pass each linear estimate through it. Here that changes nothing.

    While a solve is replayed for its derivative, a `TangentGauge` takes its place.
    """

    def tracked(self, tree: Tree) -> Tree:
        """`tree`, for use in estimates alone: without derivatives, unless it reads them."""
        return lax.stop_gradient(tree)

    def error(
        self,
        estimate: Array,
        y: Array,
        increment: Array,
        filtered: Callable[[Array], Array] = unfiltered,
    ) -> Array:
        """The error to test, of any sign, from the estimate or rows of them for a step from `y`.

        `filtered` is a linear map that is applied first, and is never differentiated.
        """
        return filtered(estimate)
