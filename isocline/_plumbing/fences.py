"""Keeping a CPU from computing the same array again for each of its uses.

XLA fuses cheap arithmetic into every operation that uses the result. Each stage of a step uses all
earlier ones, so a field of plain array operations would be evaluated many times over, and in
reverse mode so would its cotangents. Accelerators gain from fusion, and get no fence.
"""

from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def fence(x: Array) -> Array:
    """`x`, computed once. So are its tangent and its cotangent."""
    return _fence_p.bind(x)


_fence_p = Primitive("fence")
_fence_p.def_impl(lambda x: x)
_fence_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_fence_p, lambda _, x: [x])
mlir.register_lowering(
    _fence_p, mlir.lower_fun(lax.optimization_barrier, multiple_results=False), platform="cpu"
)
ad.deflinear(_fence_p, lambda cotangent: [fence(cotangent)])
batching.defvectorized(_fence_p)
