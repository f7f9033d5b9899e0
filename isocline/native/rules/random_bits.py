"""The Threefry-2x32 generator with 20 rounds, which is JAX's own.

Salmon, Moraes, Dror & Shaw (2011), Parallel random numbers: as easy as 1, 2, 3, Proc. SC11.
"""

from jax.extend.core import JaxprEqn

from ..arrays import DEAR, Array, mapped
from ..builder import Builder
from ..program import Node
from ..translation import result_type, rule

_ROTATIONS, _PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def _encrypted(b: Builder, key0: Node, key1: Node, x: Node, y: Node) -> tuple[Node, Node]:
    keys = [key0, key1, b.op("xor", b.op("xor", key0, key1), _PARITY)]
    x, y = b.add(x, key0), b.add(y, key1)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = b.add(x, y)
            y = b.op("xor", x, b.op("or", b.op("shl", y, bits), b.op("lshr", y, 32 - bits)))
        x, y = b.add(x, keys[group % 3]), b.add(y, b.add(keys[(group + 1) % 3], group))
    return x, y


@rule("threefry2x32")
def _threefry(b: Builder, equation: JaxprEqn, *operands: Array) -> list[Array]:
    def word(i: int) -> Array:
        return mapped(lambda *xs: _encrypted(b, *xs)[i], operands, *result_type(equation), DEAR)

    return [word(0), word(1)]
