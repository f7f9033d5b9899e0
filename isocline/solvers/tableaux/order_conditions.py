"""The order conditions of Runge-Kutta and Rosenbrock methods, one for each rooted tree.

Hairer, Nørsett & Wanner, Solving Ordinary Differential Equations I, sections II.2 and II.6; and
Hairer & Wanner, II, section IV.7.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

MOST_ORDER = 10
_TOLERANCE = 1e-9  # relative to the terms of a condition

Tree = tuple  # of the subtrees at its root


@functools.cache
def trees(order: int) -> list[Tree]:
    """All rooted trees with `order` nodes."""
    return sorted(
        {grown for tree in trees(order - 1) for grown in _grown(tree)} if order > 1 else {()}
    )


def _grown(tree: Tree) -> Iterator[Tree]:
    yield tuple(sorted((*tree, ())))
    for i, branch in enumerate(tree):
        for longer in _grown(branch):
            yield tuple(sorted((*tree[:i], longer, *tree[i + 1 :])))


def _nodes(tree: Tree) -> int:
    return 1 + sum(map(_nodes, tree))


def _density(tree: Tree) -> int:
    return _nodes(tree) * math.prod(map(_density, tree))


def _stage_weights(tree: Tree, a: np.ndarray, gammas: np.ndarray | float) -> np.ndarray:
    matrix = a + gammas if len(tree) == 1 else a  # the Jacobian stands for f' alone
    factors = (matrix @ _stage_weights(branch, a, gammas) for branch in tree)
    return math.prod(factors, start=np.ones(len(a)))


def _conditions(a: np.ndarray, order: int, gammas: np.ndarray | float = 0) -> np.ndarray:
    """Weights meet those of this order if their product with each row is 1."""
    return np.array([_density(tree) * _stage_weights(tree, a, gammas) for tree in trees(order)])


def _hold(matrix: np.ndarray, b: np.ndarray, right: np.ndarray | float) -> bool:
    size = 1 + np.abs(matrix) @ np.abs(b)
    return bool(np.all(np.abs(matrix @ b - right) <= _TOLERANCE * size))


def order_of(a: np.ndarray, b: np.ndarray, gammas: np.ndarray | float = 0, theta: float = 1) -> int:
    """The order, up to `MOST_ORDER`, of the weights `b` for the share `theta` of a step.

    `gammas` is the matrix γ_ij of a Rosenbrock method, with its diagonal.
    """
    for order in range(1, MOST_ORDER + 1):
        if not _hold(_conditions(a, order, gammas), b, theta**order):
            return order - 1
    return MOST_ORDER


def continuous_weights(a: np.ndarray, b: np.ndarray, order: int) -> np.ndarray | None:
    """B with b_i(θ) = Σ_l B[i, l] θ^(l+1) of that order, if the stages allow it."""
    orders = range(1, order + 1)
    matrix, columns = np.vstack([_conditions(a, k) for k in orders]), []
    for power in range(1, order):
        right = np.array([float(k == power) for k in orders for _ in trees(k)])
        columns.append(np.linalg.lstsq(matrix, right, rcond=_TOLERANCE)[0])
        if not _hold(matrix, columns[-1], right):
            return None
    return np.stack([*columns, b - sum(columns)], axis=1)


def hermite_weights(b: np.ndarray) -> np.ndarray:
    """The same for the cubic whose slopes at the two ends are the first and the last stage."""
    first, last = np.eye(len(b))[[0, -1]]
    return np.stack([first, 3 * b - 2 * first - last, first + last - 2 * b], axis=1)
