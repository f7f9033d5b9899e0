"""A vector whose entries have names: as cheap as one array, and as readable as a dictionary."""

from collections.abc import Sequence
from typing import Any

import jax


@jax.tree_util.register_pytree_node_class
class Named:
    """A pytree with one leaf. Failures call its entries by their `names`.

    In a state, the last `discrete` entries change only at events, and tolerances leave them out.
    The entries at `aside` have other units, and do not count towards the size of the state.
    """

    def __init__(self, values: Any, names: tuple[str, ...], discrete: int = 0, aside: tuple = ()):
        self.values, self.names, self.discrete, self.aside = values, names, discrete, aside

    def like(self, values: Any) -> "Named":
        return Named(values, self.names, self.discrete, self.aside)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.values,), (self.names, self.discrete, self.aside)

    @classmethod
    def tree_unflatten(cls, form: tuple, leaves: Sequence) -> "Named":
        return cls(leaves[0], *form)
