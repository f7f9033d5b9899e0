"""The Jacobian of a scalar graph, by eliminating its inner nodes, the cheapest first.

Where one number depends on many variables and many others depend on it, as with the density of a
gas, forward mode carries its whole gradient through all that follows. Here that node goes last.
Griewank & Walther, Evaluating Derivatives, 2nd edition, chapters 9 and 10.
"""

import functools
import heapq
import operator
from collections.abc import Sequence
from typing import NamedTuple

from .builder import Builder
from .derivatives import STEPS, Gradient, gradients, in_order, partial_of, sources_of
from .program import Node

# Forward mode, which is quicker to write, serves up to this many operations for each node.
_WIDEST_FORWARD = 4


class _Edge(NamedTuple):
    """A derivative that counts only if `taken`, so that a NaN in the other branch is lost."""

    slope: Node
    taken: Node | None = None

    def value(self, b: Builder) -> Node:
        return self.slope if self.taken is None else b.select(self.taken, self.slope, 0)

    def after(self, b: Builder, inner: "_Edge") -> "_Edge":
        slope = b.mul(b.convert(inner.slope, self.slope.dtype), self.slope)
        if self.taken is None or inner.taken is None or self.taken is inner.taken:
            return _Edge(slope, self.taken or inner.taken)
        return _Edge(slope, b.op("and", self.taken, inner.taken))

    def plus(self, b: Builder, other: "_Edge | None") -> "_Edge":
        if other is None:
            return self
        if self.taken is other.taken:
            return _Edge(b.add(other.slope, self.slope), self.taken)
        taken = self.taken and other.taken and b.op("or", self.taken, other.taken)
        return _Edge(b.add(other.value(b), self.value(b)), taken)


def jacobian_rows(
    b: Builder, results: Sequence[Node], columns: Sequence[Node], fixed: Sequence[Node]
) -> list[Gradient]:
    """The gradient of each result in the variables `columns`. The other variables are `fixed`."""
    nodes = list(in_order(results, {*columns, *fixed}))
    reached = {x: 1 << i for i, x in enumerate(columns)}  # sets of columns, as bits
    forward_work = 0
    for node in nodes:
        inner = [reached.get(source, 0) for source in sources_of(node)]
        reached[node] = functools.reduce(operator.or_, inner)
        forward_work += (inner[0] & inner[1] if node.op == "add" else reached[node]).bit_count()
    if forward_work > _WIDEST_FORWARD * len(nodes):
        return _by_elimination(b, results, columns, [node for node in nodes if reached[node]])
    ones = {x: {i: b.constant(1, x.dtype)} for i, x in enumerate(columns)}
    return gradients(b, results, {x: {} for x in fixed} | ones)


def _local_edges(b: Builder, node: Node, numbers: dict[Node, int]) -> dict[int, _Edge]:
    edges: dict[int, _Edge] = {}
    for i, source in enumerate(() if node.op in STEPS else sources_of(node)):
        if source not in numbers:
            continue
        edge = _Edge(b.constant(1, node.dtype))
        if node.op == "select":
            edge = edge._replace(taken=b.op("xor", node.args[0], i == 2))
        elif node.op not in ("same", "convert"):
            edge = _Edge(partial_of(b, node, i))
        if edge.slope.op != "constant" or edge.slope.value:
            edges[numbers[source]] = edge.plus(b, edges.get(numbers[source]))
    return edges


def _by_elimination(
    b: Builder, results: Sequence[Node], columns: Sequence[Node], nodes: list[Node]
) -> list[Gradient]:
    # The vertices are numbered: the variables, the inner nodes, and then one for each result.
    numbers = {node: i for i, node in enumerate([*columns, *nodes])}
    inner = range(len(columns), len(numbers))
    into: list[dict[int, _Edge]] = [{} for _ in columns]
    into += (_local_edges(b, node, numbers) for node in nodes)
    into += ({numbers[x]: _Edge(b.constant(1, x.dtype))} if x in numbers else {} for x in results)
    readers: list[set[int]] = [set() for _ in into]
    for j, edges in enumerate(into):
        for i in edges:
            readers[i].add(j)

    def cost(k: int) -> int:
        """The most edges that it can add, less those that it removes."""
        return len(into[k]) * len(readers[k]) - len(into[k]) - len(readers[k])

    waiting, left = sorted((cost(k), k) for k in inner), set(inner)
    while left:
        own, k = heapq.heappop(waiting)
        if k not in left or own != cost(k):
            continue
        left.remove(k)
        for j in sorted(readers[k]):
            edges = into[j]
            outer = edges.pop(k)
            for i, edge in into[k].items():
                edges[i] = outer.after(b, edge).plus(b, edges.get(i))
        for i in into[k]:
            readers[i].remove(k)
            readers[i] |= readers[k]
        for other in left.intersection([*into[k], *readers[k]]):
            heapq.heappush(waiting, (cost(other), other))
        into[k], readers[k] = {}, set()
    return [{i: edge.value(b) for i, edge in edges.items()} for edges in into[inner.stop :]]
