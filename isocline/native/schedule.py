"""The order in which a block of arithmetic alone is computed.

Each node comes just before its first use, so that few wait. Calls of `exp` and its like that do not
depend on one another are made together, in a loop over vectors.
"""

import collections
from collections.abc import Sequence

from .arrays import DEAR, Stored, in_memory, mapped
from .builder import Builder
from .elementary import INLINE
from .program import Block, Call, Control, Node, Store, nodes_read

# Fewer calls of the library take less time than the trip of their arguments through memory.
_LEAST_GROUPED = 8


def is_reloadable(node: Node) -> bool:
    return node.op == "load" and not node.args and node.value[0].role in ("input", "constant")


def scheduled(block: Block) -> Block:
    """Any other block stays as it is."""
    if not all(
        (own.op != "load" or is_reloadable(own))
        if isinstance(own, Node)
        else not isinstance(own, Control | Call)
        for own in block
    ):
        return block
    order = _Order()
    for group in _groups(block):
        order.place_together(group)
    for own in block:
        if isinstance(own, Store):
            own = Store(own.buffer, own.offset, own.index and order[own.index], order[own.value])
        if not isinstance(own, Node):
            order.b.emit(own)
    return order.b.body


def _groups(block: Block) -> list[list[Node]]:
    """Of like calls that have equally many calls before them, the earliest first."""
    depths: dict[Node, int] = {}
    groups = collections.defaultdict(list)
    if sum(isinstance(own, Node) and own.op in INLINE for own in block) < _LEAST_GROUPED:
        return []
    for node in block:
        if isinstance(node, Node):
            depths[node] = max((depths.get(x, 0) for x in node.args), default=0)
            if node.op in INLINE and node.lanes == 1:
                depths[node] += 1
                groups[depths[node], node.op, node.dtype.itemsize].append(node)
    return [groups[key] for key in sorted(groups) if len(groups[key]) >= _LEAST_GROUPED]


class _Order:
    """Functions share their nodes, so one whose arguments change is copied."""

    def __init__(self) -> None:
        self.b = Builder()
        self._placed: dict[Node, Node] = {}
        self._grouped: dict[Node, tuple] = {}  # the buffer and the offset of each

    def __getitem__(self, wanted: Node) -> Node:
        """What stands for it, which is now in the block."""
        placed, stack = self._placed, [wanted]
        while stack:
            node = stack[-1]
            if node in placed or node.op == "constant":
                placed.setdefault(stack.pop(), node)
            elif node in self._grouped:
                placed[node] = self.b.load(*self._grouped[node])
            elif missing := [x for x in nodes_read(node) if x not in placed]:
                stack.append(missing[0])
            else:
                args = tuple(placed[x] for x in node.args)
                own = (
                    node
                    if args == node.args
                    else Node(node.op, node.dtype, args, node.value, node.lanes)
                )
                placed[stack.pop()] = own
                self.b.emit(own)
        return placed[wanted]

    def place_together(self, calls: Sequence[Node]) -> None:
        b, shape, dtype = self.b, (len(calls),), calls[0].dtype
        operands = []
        for arguments in zip(*(call.args for call in calls)):
            buffer = b.allocate(dtype, len(calls))
            for i, argument in enumerate(arguments):
                b.store(buffer, i, self[argument])
            operands.append(Stored(b, buffer, shape))
        formula = INLINE[calls[0].op]
        results = in_memory(mapped(lambda *xs: formula(b, *xs), operands, shape, dtype, DEAR))
        self._grouped.update((call, (results, i)) for i, call in enumerate(calls))
