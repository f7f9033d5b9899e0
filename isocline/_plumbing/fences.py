"""Keeping a CPU from computing the same array again for each of its uses.

XLA fuses cheap arithmetic into every operation that uses the result. Each stage of a step uses all
earlier ones, so a field of plain array operations would be evaluated many times over, and in
reverse mode so would its cotangents. Accelerators gain from fusion, and get no fence.
"""

from jax import Array, lax

from .primitives import diagonal_primitive


def fence(x: Array) -> Array:
    """`x`, computed once. So are its tangent and its cotangent."""
    return _fence_p.bind(x)


_fence_p = diagonal_primitive("fence", lambda x: x, on_cpu=lax.optimization_barrier)
