"""Reading a method's file, and what all kinds of tableau work out from one."""

import json
import math
from fractions import Fraction
from importlib import resources

import numpy as np

_CONSISTENCY_TOLERANCE = 1e-10


def read_method(name: str) -> dict:
    return json.loads((resources.files("isocline.solvers.tableaux") / f"{name}.json").read_text())


def error_order_of(data: dict) -> int | None:
    embedded = data["embedded_order"]
    return None if embedded is None else min(data["order"], embedded) + 1


def dense_weights_of(weights: list[list]) -> np.ndarray:
    """The `dense_weights` for b_i(θ) = Σ_l weights[i][l] θ^(l+1)."""
    # b_i(θ) − θ b_i = θ(1 − θ) Σ_l θ^l q_il, where q_il is minus the sum of weights[i][l + 1:].
    degree = len(weights[0])
    q = [[-sum(map(Fraction, row[k:])) for row in weights] for k in range(1, degree)]
    return centred(q, len(weights))


def centred(rows: list[list], stages: int) -> np.ndarray:
    """Rewrites coefficients of θ^l as those of (2θ − 1)^l, in exact arithmetic."""
    result = np.zeros((len(rows), stages))
    for power, stage in np.ndindex(result.shape):
        result[power, stage] = sum(
            Fraction(row[stage]) * math.comb(k, power) / 2**k for k, row in enumerate(rows)
        )
    return result


def require(fault: str, actual: np.ndarray | float, expected: np.ndarray | float) -> None:
    if not np.allclose(actual, expected, rtol=0, atol=_CONSISTENCY_TOLERANCE):
        raise ValueError(f"The tableau is inconsistent: {fault}.")
