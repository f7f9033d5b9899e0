"""Coefficients of the stochastic Runge-Kutta methods, which use the space-time Lévy area H."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from .load import require


class Weights(NamedTuple):
    """By stage, of f h, of g W and of g H. Those that are left out are zero."""

    f: dict[int, float] = {}
    w: dict[int, float] = {}
    h: dict[int, float] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class StochasticTableau:
    """Stage i is at the share `c[i]` of the step, and at y plus the sum with weights `a[i]`."""

    order: int
    strong_order: float
    c: list[float]
    a: list[Weights]
    b: Weights
    e: Weights | None = None
    needs_additive_noise: bool = False

    def __post_init__(self) -> None:
        sums = np.array([sum(own.values()) for own in self.b])
        require("its weights do not sum to 1, 1 and 0", sums, np.array([1, 1, 0]))
        is_explicit = all(j < i for i, row in enumerate(self.a) for own in row for j in own)
        require("a stage reads itself or a later one", is_explicit, True)

    def reads(self, stage: int) -> tuple[bool, int]:
        """Whether the drift at a stage is needed, and how many of g W and g H."""
        rows = [*self.a, self.b, self.e or Weights()]
        f, w, h = (any(stage in row[kind] for row in rows) for kind in range(3))
        return f, 2 if h else int(w)


def _additive(
    order: int, strong_order: float, c: list, a: list[Weights], b: dict, e: dict | None = None
) -> StochasticTableau:
    """Stage 0 has g at the start, and a last one at the end: a line in time is then exact."""
    last = len(c) + 1
    whole = Weights(b, {0: 1 / 2, last: 1 / 2}, {0: 1, last: -1})
    rows = [Weights(), *a, Weights()]
    return StochasticTableau(
        order, strong_order, [0, *c, 1], rows, whole, None if e is None else Weights(e), True
    )


# Foster, dos Reis & Strange (2024), High order splitting methods for SDEs satisfying a
# commutativity condition, SIAM J. Numer. Anal. 62, 500-532, has all but SRA1 and SPaRK.
SEA = _additive(1, 1, [0], [Weights({}, {0: 1 / 2}, {0: 1})], {1: 1})
SHARK = _additive(
    2,
    1.5,
    [0, 5 / 6],
    [Weights(h={0: 1}), Weights({1: 5 / 6}, {0: 5 / 6}, {0: 1})],
    {1: 2 / 5, 2: 3 / 5},
    {1: -3 / 5, 2: 3 / 5},
)
GENERAL_SHARK = StochasticTableau(
    2,
    0.5,
    [0, 0, 5 / 6],
    [Weights(), Weights(h={0: 1}), Weights({1: 5 / 6}, {1: 5 / 6}, {0: 1})],
    Weights({1: 2 / 5, 2: 3 / 5}, {1: 2 / 5, 2: 3 / 5}, {1: 6 / 5, 2: -6 / 5}),
)
SLOW_RK = StochasticTableau(
    2,
    1.5,
    [0, 1 / 2, 1 / 2, 1 / 2, 1 / 2, 3 / 4, 1],
    [
        Weights(),
        Weights({0: 1 / 2}),
        Weights({0: 1 / 2}, {1: 1 / 2}),
        Weights({0: 1 / 2}, {2: 1 / 2}),
        Weights({0: 1 / 2}, {3: 1}),
        Weights({0: 3 / 4}, {3: 3 / 4}, {3: 3 / 2}),
        Weights({0: 1}, {2: 1 / 2}),
    ],
    Weights({0: 1 / 3, 5: 2 / 3}, {1: 1 / 6, 2: 1 / 3, 3: 1 / 3, 4: 1 / 6}, {3: 2, 6: -2}),
)

# Rößler (2010), Runge-Kutta methods for the strong approximation of solutions of stochastic
# differential equations, SIAM J. Numer. Anal. 48, 922-952.
SRA1 = _additive(
    2,
    1.5,
    [0, 3 / 4],
    [Weights(), Weights({1: 3 / 4}, {0: 3 / 4}, {0: 3 / 2})],
    {1: 1 / 3, 2: 2 / 3},
    {1: -2 / 3, 2: 2 / 3},
)

# Foster & Jelinčič, On the convergence of adaptive approximations for stochastic differential
# equations, arXiv:2311.14201. Its estimate is against Heun's weights.
_OUTER, _INNER = (3 - math.sqrt(3)) / 6, math.sqrt(3) / 3
_SPARK_B = {0: _OUTER, 1: _INNER, 2: _OUTER}
_SPARK_E = {0: _OUTER - 1 / 2, 1: _INNER, 2: _OUTER - 1 / 2}
SPARK = StochasticTableau(
    2,
    0.5,
    [0, 1 / 2, 1],
    [Weights(), Weights({0: 1 / 2}, {0: 1 / 2}, {0: math.sqrt(3)}), Weights({1: 1}, {1: 1})],
    Weights(_SPARK_B, _SPARK_B, {0: 1, 2: -1}),
    Weights(_SPARK_E, _SPARK_E, {0: 1, 2: -1}),
)
