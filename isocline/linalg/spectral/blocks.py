"""The 2 by 2 blocks on the diagonal of a quasi-triangular matrix, all rotated at once.

Bai & Demmel, On swapping diagonal blocks in real Schur form, 1993, give the standard form.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..core.matrices import diagonal, on_diagonal, shifted
from ..core.scalars import (
    as_complex,
    cast,
    divide,
    magnitude,
    over,
    phase,
    scaled,
    size,
    square_root,
    where,
)


class Blocks(NamedTuple):
    """Matrices [[a, b], [c, d]], one for each entry."""

    a: Array
    b: Array
    c: Array
    d: Array

    def discriminant(self) -> tuple[Array, Array]:
        """((a - d)/2)² + b c, divided by the square of the second result."""
        half_gap = scaled(self.a - self.d, 0.5)
        larger = jnp.maximum(size(self.b), size(self.c))
        scale = jnp.maximum(size(half_gap), jnp.sqrt(size(self.b)) * jnp.sqrt(size(self.c)))
        # Each factor is at most 1, however uneven b and c are.
        small, large = (where(size(self.b) < size(self.c), *bc) for bc in (self[1:3], self[2:0:-1]))
        coupling = scaled(over(small, scale) * over(large, larger), over(larger, scale))
        return over(half_gap, scale) * over(half_gap, scale) + coupling, scale

    def eigenvalues(self) -> tuple[Array, Array]:
        """Both, less d: the one farther from d first. A real block must have real ones."""
        discriminant, scale = self.discriminant()
        half_gap, root = scaled(self.a - self.d, 0.5), scaled(square_root(discriminant), scale)
        farther = half_gap + where((phase(half_gap).conj() * root).real < 0, -root, root)
        return farther, -divide(self.b, where(farther == 0, 1, farther)) * self.c

    def shifts(self) -> tuple[Array, Array]:
        """The eigenvalues as centre ± i offset; of two real ones, the one nearer to d twice."""
        discriminant, scale = self.discriminant()
        centre, offset = scaled(self.a + self.d, 0.5), scaled(square_root(-discriminant), scale)
        if jnp.iscomplexobj(centre):
            return centre, offset
        is_real = discriminant >= 0
        return where(is_real, self.d + self.eigenvalues()[1], centre), where(is_real, 0, offset)


class SchurForm(NamedTuple):
    """A = Z T Zᴴ. `zh` is Zᴴ, and has no columns if it is not wanted."""

    t: Array
    zh: Array

    def blocks(self) -> Blocks:
        main = diagonal(self.t)
        return Blocks(main, diagonal(self.t, 1), shifted(diagonal(self.t, -1), 1), shifted(main, 1))

    def standardised(self) -> "SchurForm":
        """Makes T triangular, but for real blocks with complex eigenvalues: those get a = d."""
        return (self if jnp.iscomplexobj(self.t) else self._equalised())._split()

    def as_complex(self) -> "SchurForm":
        """The complex form of a standardised one. A pair has its positive imaginary part first."""
        if jnp.iscomplexobj(self.t):
            return self
        a, b, c, _ = self.blocks()
        root_b, root_c = jnp.sqrt(jnp.abs(b)), jnp.sqrt(jnp.abs(c))
        value, zero = lax.complex(a, root_b * root_c), jnp.zeros_like(a)
        vector = lax.complex(zero, root_b), as_complex(phase(c) * root_c)
        form = SchurForm(as_complex(self.t), as_complex(self.zh))
        return form._rotated(c != 0, vector, value, value.conj(), is_split=True)

    def _equalised(self) -> "SchurForm":
        blocks = a, b, c, d = self.blocks()
        # The angle t has tan 2t = (d - a) / (b + c), and this is a multiple of (cos t, sin t).
        vector = jnp.abs(b + c) + magnitude(lax.complex(b + c, a - d)), (d - a) * phase(b + c)
        chosen = (c != 0) & (a != d) & (blocks.discriminant()[0] < 0)
        return self._rotated(chosen, vector, (a + d) / 2, (a + d) / 2, is_split=False)

    def _split(self) -> "SchurForm":
        blocks = self.blocks()
        chosen = blocks.c != 0
        if not jnp.iscomplexobj(self.t):
            chosen &= blocks.discriminant()[0] >= 0
        # Of a close pair they magnify rounding, so XLA must not compute them anew for each use.
        first, second = lax.optimization_barrier(blocks.eigenvalues())
        return self._rotated(chosen, (first, blocks.c), blocks.d + first, blocks.d + second, True)

    def _rotated(
        self, chosen: Array, vector: tuple[Array, Array], a: Array, d: Array, is_split: bool
    ) -> "SchurForm":
        """Turns the first basis vector of each chosen block to `vector`, and sets its diagonal."""
        length = magnitude(lax.complex(*map(magnitude, vector)))
        cosine, sine = (where(chosen, over(x, length), 0) for x in vector)
        is_second = shifted(chosen, -1)
        own = where(chosen | is_second, cosine.conj() + shifted(cosine, -1), 1)
        weights = jnp.stack([-shifted(sine, -1), own, sine.conj()])[..., None]
        # Without the barriers XLA would recompute each stage inside every use of the next.
        weights = lax.optimization_barrier(weights)

        def mixed(rows: Array, weights: Array) -> Array:
            return (
                weights[0] * shifted(rows, -1) + weights[1] * rows + weights[2] * shifted(rows, 1)
            )

        t = mixed(mixed(self.t, weights).T, weights.conj()).T
        main = where(chosen, a, shifted(d, -1))[:, None]
        t = where(on_diagonal(t) & (chosen | is_second)[:, None], cast(main, t.dtype), t)
        if is_split:
            t = where(on_diagonal(t, -1) & chosen, 0, t)
        return lax.optimization_barrier(SchurForm(t, mixed(self.zh, weights)))
