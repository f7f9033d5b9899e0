"""A seeded mass-action network, with reference values from SciPy."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

ATOL_SCALE = 1e-3
TS = np.logspace(-3, 2, 6)
_WEIGHT_CLASSES = 4
_REFERENCE_RTOL = 1e-11


@dataclass(frozen=True, eq=False)
class Network:
    """Reaction r runs at `rates[r] * y[first[r]] * y[second[r]]`; index `len(y)` stands for 1."""

    first: np.ndarray
    second: np.ndarray
    stoichiometry: np.ndarray  # species by reactions
    rates: np.ndarray
    y0: np.ndarray
    loss_weights: np.ndarray

    def f(self, t: jax.Array, y: jax.Array, rates: jax.Array) -> jax.Array:
        padded = jnp.append(y, jnp.ones_like(y[0]))
        return self.stoichiometry.astype(y.dtype) @ (
            rates * padded[self.first] * padded[self.second]
        )

    @functools.cached_property
    def reference(self) -> np.ndarray:
        """The states at `TS`."""
        return self._forward(TS).T

    @functools.cached_property
    def reference_gradient(self) -> np.ndarray:
        """Of `loss_weights @ y(TS[-1])` in the logarithms of the rates, by the adjoint equation."""
        end = TS[-1]

        def matrix(elapsed: float, _: np.ndarray) -> np.ndarray:
            return self._jacobian(self._forward(end - elapsed)).T

        backward = _radau(lambda s, x: matrix(s, x) @ x, matrix, self.loss_weights)
        # Gauss quadrature, on pieces where both solutions are polynomials.
        knots = np.union1d(self._forward.ts, end - backward.ts)
        nodes, weights = np.polynomial.legendre.leggauss(5)
        halves = np.diff(knots)[:, None] / 2
        ts = (knots[:-1, None] + halves * (1 + nodes)).ravel()
        fluxes = np.array([self._fluxes(y) for y in self._forward(ts).T])
        return (halves * weights).ravel() @ (backward(end - ts).T @ self.stoichiometry * fluxes)

    @functools.cached_property
    def _forward(self) -> scipy.integrate.OdeSolution:
        return _radau(
            lambda t, y: self.stoichiometry @ self._fluxes(y),
            lambda t, y: self._jacobian(y),
            self.y0,
        )

    def _fluxes(self, y: np.ndarray) -> np.ndarray:
        padded = np.append(y, 1)
        return self.rates * padded[self.first] * padded[self.second]

    def _jacobian(self, y: np.ndarray) -> np.ndarray:
        padded, picks = np.append(y, 1), np.eye(y.size + 1)[:, :-1]
        by_first = padded[self.second, None] * picks[self.first]
        by_second = padded[self.first, None] * picks[self.second]
        return self.stoichiometry @ (self.rates[:, None] * (by_first + by_second))


def make_network(species: int = 64, reactions: int = 256, seed: int = 0) -> Network:
    """Rates are log-uniform from 1e-3 to 1e5. Each reaction conserves mass, so none runs away."""
    rng = np.random.default_rng(seed)
    masses = np.append(1 + np.arange(species) % _WEIGHT_CLASSES, 0)
    sides = []
    while len(sides) < reactions:
        # Each side has one species or two, with equal odds.
        a, b, c, d = np.where(
            rng.random(4) < [0, 0.5, 0, 0.5], species, rng.choice(species, 4, False)
        )
        if masses[a] + masses[b] == masses[c] + masses[d]:
            sides.append((a, b, c, d))
    first, second, *products = np.transpose(sides)
    picks = np.eye(species + 1)[:-1]
    stoichiometry = sum(picks[:, made] for made in products) - picks[:, first] - picks[:, second]
    rates = 10 ** rng.uniform(-3, 5, reactions)
    return Network(
        first, second, stoichiometry, rates, rng.uniform(size=species), rng.normal(size=species)
    )


def _radau(field, jacobian, start: np.ndarray) -> scipy.integrate.OdeSolution:
    tolerances = dict(rtol=_REFERENCE_RTOL, atol=ATOL_SCALE * _REFERENCE_RTOL)
    result = scipy.integrate.solve_ivp(
        field, (0, TS[-1]), start, "Radau", dense_output=True, jac=jacobian, **tolerances
    )
    assert result.success, result.message
    return result.sol
