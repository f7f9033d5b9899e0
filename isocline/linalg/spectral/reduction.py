"""A matrix as S T S⁻¹ with a complex triangular T: scaled, balanced, and brought to Schur form."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..core.matrices import adjoint, diagonal, product, unit_of
from ..core.routes import Method
from ..core.scalars import as_complex, scaled, tiny
from .balancing import Balancing, find_balancing
from .schur import schur_form


class Reduction(NamedTuple):
    """A = unit S T S⁻¹, where S is the balancing times Z."""

    t: Array
    zh: Array
    balancing: Balancing
    unit: Array
    ends_pair: Array  # where the eigenvalue of a real matrix is the conjugate of the one before

    def eigenvalues(self) -> Array:
        return scaled(diagonal(self.t), self.unit)

    def reduced(self, a: Array) -> Array:
        """S⁻¹ a S / unit."""
        balanced = as_complex(scaled(self.balancing.similar(a), 1 / self.unit))
        return product(self.zh, balanced, adjoint(self.zh))

    def right(self, x: Array) -> Array:
        """S x."""
        return self.balancing.times(product(adjoint(self.zh), x))

    def left(self, y: Array) -> Array:
        """S⁻ᴴ y."""
        return self.balancing.dual().times(product(adjoint(self.zh), y))


def reduce_to_triangle(
    a: Array, method: Method, with_basis: bool = True
) -> tuple[Reduction, Array]:
    """The reduction, and the cause of a failure."""
    # A small matrix is scaled before balancing and a large one after it, so that neither loses
    # entries that balancing would have brought into range.
    before = jnp.minimum(unit_of(a), 1)
    a = scaled(a, 1 / before)
    balancing = find_balancing(a)
    a = balancing.similar(a)
    after = jnp.maximum(unit_of(a), tiny(a) / before)
    form, cause = schur_form(scaled(a, 1 / after), method, with_basis)
    ends_pair = diagonal(form.t, -1) != 0
    return Reduction(*form.as_complex(), balancing, before * after, ends_pair), cause
