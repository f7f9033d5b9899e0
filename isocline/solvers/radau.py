"""Radau IIA of order 5. Hairer & Wanner, Solving ODEs II, section IV.8."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg.systems.stepping import Divisor, divisor_of, factorise
from .base import Work
from .implicit import AbstractImplicitSolver, Point, Solved, combined
from .implicit_tableau import ImplicitTableau, lagrange_basis, radau_tableau
from .jacobian import linearise
from .newton import Correction
from .root_finders import VeryChord, tolerances_of
from .stages import slopes_at


class _Modes(NamedTuple):
    """The basis in which the three stages decouple, into one real system and one complex."""

    basis: np.ndarray
    inverse: np.ndarray
    value: complex  # the eigenvalue of the complex one


@functools.cache
def _modes() -> _Modes:
    values, vectors = np.linalg.eig(radau_tableau().a[1:, 1:])
    real, pair = np.argmin(np.abs(np.imag(values))), np.argmax(np.imag(values))
    basis = np.stack(
        [np.real(vectors[:, real]), np.real(vectors[:, pair]), -np.imag(vectors[:, pair])], axis=1
    )
    return _Modes(basis, np.linalg.inv(basis), complex(values[pair]))


class Radau5(AbstractImplicitSolver):
    """Radau IIA: order 5(3), L-stable, with a cubic interpolant. For tight tolerances."""

    root_finder: VeryChord | None = eqx.field(default=None, converter=tolerances_of)
    root_find_max_steps: int | None = eqx.field(default=None, static=True)

    @property
    def tableau(self) -> ImplicitTableau:
        return radau_tableau()

    def _factorise(self, jacobian: Array, h: Array) -> tuple[Divisor, Divisor]:
        eye, step, value = jnp.eye(len(jacobian), dtype=h.dtype), h * jacobian, _modes().value
        paired = lax.complex(eye - value.real * step, -value.imag * step)
        return divisor_of(eye - self.tableau.gamma * step), divisor_of(paired)

    def _history(self, slopes: Array, h: Array) -> tuple[Array, Array]:
        return slopes[1:], h

    def _solve_stages(self, point: Point, history: tuple, factors: tuple, wanted: Array) -> Solved:
        newton, a, h = point.system.newton, self.tableau.a[1:, 1:], point.h
        assert newton is not None

        def correct(k: Array) -> Correction:
            values, (ts, stages) = self._evaluated(point, k)
            if newton.is_persistent:
                matrix = self._coupled_matrix(point, ts, stages, values)
                change = divisor_of(matrix).divide((values - k).ravel()).reshape(k.shape)
            else:
                real, *parts = combined(_modes().inverse, values - k)
                pair = factors[1].divide(lax.complex(*parts))
                change = combined(
                    _modes().basis, jnp.stack([factors[0].divide(real), pair.real, pair.imag])
                )
            move = h * combined(a, change)
            return Correction(
                h * (values - k),
                change,
                move,
                stages + move,
                point.y,
                lambda move: combined(np.linalg.inv(a), move) / h,
            )

        # Over a fixed step, which may be far too long for it, extrapolation could land anywhere.
        guess = (
            jnp.zeros_like(history[0])
            if newton.is_persistent
            else self._extrapolated(history[0], history[1], h)
        )
        k, outcome = newton.solve(correct, guess, point.y, wanted)
        renewals = outcome.iterations * int(newton.is_persistent)
        work = Work(3 * outcome.iterations, 3 * renewals, renewals)
        return Solved(jnp.concatenate([point.slope[None], k]), outcome, work)

    def _stage_tangents(self, point: Point, slopes: Array, change: Point) -> Array:
        values, moved, (ts, stages) = jax.jvp(
            lambda point: self._evaluated(point, slopes[1:]), (point,), (change,), has_aux=True
        )
        changes = factorise(self._coupled_matrix(point, ts, stages, values)).solve(moved.ravel())
        return jnp.concatenate([change.slope[None], changes.reshape(moved.shape)])

    def _evaluated(self, point: Point, k: Array) -> tuple[Array, tuple[Array, Array]]:
        """The field at the three stages, and their times and values."""
        ts = [point.span.at(float(c)) for c in self.tableau.c[1:]]
        stages = point.y + point.h * combined(self.tableau.a[1:, 1:], k)
        return jnp.stack(slopes_at(point.system, ts, list(stages))), (jnp.stack(ts), stages)

    def _coupled_matrix(self, point: Point, ts: Array, stages: Array, values: Array) -> Array:
        """I − h a_ij J_i, with the Jacobian at each stage."""

        def jacobian(at: tuple[Array, Array, Array]) -> Array:
            return linearise(point.system, at[0], point.span.h, *at[1:]).jacobian

        a = jnp.asarray(self.tableau.a[1:, 1:], stages.dtype)
        blocks = a[:, None, :, None] * lax.map(jacobian, (ts, stages, values))[:, :, None, :]
        return jnp.eye(stages.size, dtype=a.dtype) - point.h * blocks.reshape(stages.size, -1)

    def _extrapolated(self, slopes: Array, last_h: Array, h: Array) -> Array:
        """The slopes of the last step's collocation polynomial at this step's nodes."""
        nodes = self.tableau.c[1:]
        constant, linear, square = combined(
            np.array([p.coef for p in lagrange_basis(nodes)]).T, slopes
        )
        theta = 1 + jnp.asarray(nodes, h.dtype)[:, None] * (h / last_h)
        return constant + theta * (linear + theta * square)
