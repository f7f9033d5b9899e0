"""Coefficients of the implicit Runge-Kutta methods. Stage 0 is always the slope at the start."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from .load import dense_weights_of, error_order_of, read_method, require

# Near the peaks of the interpolants' errors, in value and in slope, and the peak over the value.
# Either end slope of a Hermite cubic may be off, and at one point their errors can cancel.
HERMITE_PROBES = (0.3, 1.4), (0.7, 1.4)
# The explicit part can leave a stiff component off its slow manifold at the very end.
_ADDITIVE_PROBES = (*HERMITE_PROBES, (1.0, 1.0))
# A stage is predicted from as many earlier ones as keep the weights' sizes below this sum.
_MOST_AMPLIFICATION = 6


class Probe(NamedTuple):
    """Where the interpolant's defect is measured, and the weights of its value and slope there."""

    theta: float
    gain: float
    value: np.ndarray
    slope: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class ImplicitTableau:
    """A method whose last stage is at the end of the step.

    An implicit-explicit one has twice as many slopes as stages: the implicit ones, then the others.
    """

    order: int
    error_order: int
    gamma: float  # the real eigenvalue of `a`
    c: np.ndarray
    a: np.ndarray  # stages by slopes
    b: np.ndarray
    e: np.ndarray
    dense_weights: np.ndarray  # rows by stages
    probe_places: tuple[tuple[float, float], ...]

    def __post_init__(self) -> None:
        stages = len(self.c)
        require("its rows do not sum to c", self.a.reshape(stages, -1, stages).sum(2).T, self.c)
        require("its weights do not sum to 1", self.b.reshape(-1, stages).sum(1), 1)
        require("its stages do not run from 0 to 1", self.c[[0, -1]], np.array([0, 1]))
        require("its error weights do not sum to 0", self.e.sum(), 0)

    @property
    def earlier(self) -> np.ndarray:
        """`a` without its diagonal."""
        return self.a * (1 - np.eye(*self.a.shape))

    @functools.cached_property
    def predictors(self) -> np.ndarray:
        """For each diagonally implicit stage, the weights that guess its slope."""
        c, weights = self.c, np.zeros((len(self.c),) * 2)
        for i in range(1, len(c)):
            nearest = np.argsort(np.abs(c[:i] - c[i]), kind="stable")
            for chosen in (nearest[:count] for count in range(1, min(i, 3) + 1)):
                if len(set(c[chosen])) == len(chosen):
                    own = [polynomial(c[i]) for polynomial in lagrange_basis(c[chosen])]
                    if np.abs(own).sum() < _MOST_AMPLIFICATION:
                        weights[i, chosen] = own
        if len(self.b) == len(c):
            return weights
        # The explicit part makes stiff slopes swing from stage to stage, so extend the values.
        return (weights @ self.a - self.earlier) / np.r_[1, np.diag(self.a)[1:]][:, None]

    @functools.cached_property
    def probes(self) -> list[Probe]:
        return [self._probe(*place) for place in self.probe_places]

    def _probe(self, at: float, gain: float) -> Probe:
        theta = Polynomial([0, 1])
        bumps = [theta * (1 - theta) * (2 * theta - 1) ** k for k in range(len(self.dense_weights))]
        value = at * self.b + np.array([bump(at) for bump in bumps]) @ self.dense_weights
        slope = self.b + np.array([bump.deriv()(at) for bump in bumps]) @ self.dense_weights
        return Probe(at, gain, value, slope)


def lagrange_basis(nodes: np.ndarray) -> list[Polynomial]:
    others = (np.delete(nodes, i) for i in range(len(nodes)))
    products = [Polynomial.fromroots(roots) if len(roots) else Polynomial([1]) for roots in others]
    return [product / product(node) for product, node in zip(products, nodes)]


@functools.cache
def esdirk_tableau(name: str) -> ImplicitTableau:
    data = read_method(name)
    a, gamma = np.array(data["A"], float), float(data["gamma"])
    require("it is not singly diagonally implicit", np.triu(a)[1:], gamma * np.eye(len(a))[1:])
    require("its last row is not its weights", a[-1], np.array(data["b"]))
    c, e = np.array(data["c"], float), np.array(data["e"])
    order = error_order_of(data)
    assert order is not None
    return ImplicitTableau(
        data["order"], order, gamma, c, a, a[-1], e, dense_weights_of(data["B"]), HERMITE_PROBES
    )


@functools.cache
def additive_tableau(name: str) -> ImplicitTableau:
    data = read_method(name)
    implicit, explicit = np.array(data["A_implicit"], float), np.array(data["A_explicit"], float)
    require("it is not diagonally implicit", np.stack([np.triu(implicit, 1), np.triu(explicit)]), 0)
    b, e, dense = (data[key] + data.get(f"{key}_explicit", data[key]) for key in ("b", "e", "B"))
    order = error_order_of(data)
    assert order is not None
    return ImplicitTableau(
        data["order"],
        order,
        float(implicit[-1, -1]),
        np.array(data["c"], float),
        np.hstack([implicit, explicit]),
        np.array(b, float),
        np.array(e, float),
        dense_weights_of(dense),
        _ADDITIVE_PROBES,
    )
