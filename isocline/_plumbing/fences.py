"""Keeping a CPU from computing the same array again for each of its uses.

XLA fuses cheap arithmetic into every operation that uses the result. Each stage of a step uses all
earlier ones, so a field of plain array operations would be evaluated many times over, and in
reverse mode so would its cotangents. Accelerators gain from fusion, and get no fence.
"""

from jax import Array, lax

from .primitives import diagonal_primitive

_MOST_UNFENCED = 32


def fence(x: Array) -> Array:
    """`x`, computed once. So are its tangent and its cotangent."""
    return _fence_p.bind(x)


def fence_if_long(x: Array) -> Array:
    """For cheap arithmetic, which on a few numbers is quicker done again than stored."""
    return fence(x) if x.size > _MOST_UNFENCED else x


_fence_p = diagonal_primitive("fence", lambda x: x, on_cpu=lax.optimization_barrier)
