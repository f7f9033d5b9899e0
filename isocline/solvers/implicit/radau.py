"""Radau IIA of order 5. Hairer & Wanner, Solving Ordinary Differential Equations II, section IV.8.

The unknowns are the slopes k_i at the three stages, where the book has z_i = h Σ a_ij k_j. So
nothing is divided by the step:

    stage equations    P k_i = f(t + c_i h, y + h Σ a_ij k_j)    `Radau5._residuals`
    simplified Newton  (I ⊗ P − hA ⊗ J) Δk = f − P k             `Radau5._solve_stages`
    transformation     T⁻¹ A T has blocks for γ and for λ, λ̄    `_Decoupled`
    starting values    the last step's collocation polynomial    `Radau5._extrapolated`
    error estimate     (P − hγJ)⁻¹ P h Σ e_i k_i                 `radau_tableau`, for the weights

The book transforms A⁻¹, whose eigenvalues are the reciprocals of γ and λ. The parts that all
implicit Runge-Kutta methods share are in `runge_kutta.py` (the step and its estimate),
`jacobian_reuse.py` (when J and the factors are renewed, and when the step size is kept or halved)
and `nonlinear/newton.py` (the stopping test). `docs/mathematics.md` compares it with RADAU5.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ...errors import causes
from ...linalg.systems.stepping import (
    LinearSolver,
    Matrix,
    Operator,
    factorise,
    iteration_matrix,
    linear_solver_of,
    matvec,
)
from ...nonlinear.krylov import Iterative
from ...nonlinear.newton import Correction, Newton
from ...nonlinear.root_finders import VeryChord
from ...system.jacobian import linearise
from ...system.mass import IdentityMass, Mass
from ...system.projection import Projection
from ...system.system import System
from ..base import direct_only
from ..stages import combined, slopes_at
from ..stepper import Stats, Traits
from ..tableaux.implicit import ImplicitTableau, lagrange_basis
from ..tableaux.load import dense_weights_of
from .base import most_iterations_field, root_finder_field
from .jacobian_reuse import JacobianCache, SolvedStages, factors_to_keep
from .runge_kutta import AbstractImplicitRungeKutta, ImplicitState, StepInputs

# Near the peak of the interpolant's error, and the peak over the value there.
_PROBES = ((0.86, 1.0),)
_GMRES_ITERATIONS = 10  # the preconditioner is nearly exact


@functools.cache
def radau_tableau() -> ImplicitTableau:
    """Radau IIA of order 5: collocation at the nodes below. Hairer & Wanner, section IV.5."""
    nodes = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1])
    basis = lagrange_basis(nodes)
    a = np.array([[polynomial.integ()(node) for polynomial in basis] for node in nodes])
    gamma = float(min(np.linalg.eigvals(a), key=lambda value: abs(value.imag)).real)
    # The estimate (IV.8.19) is γ h times the jump in slope at the start of the step.
    e = gamma * np.array([1, *(-polynomial(0) for polynomial in basis)])
    dense_coeffs = dense_weights_of(
        [[0.0] * 3, *(list(polynomial.integ().coef[1:]) for polynomial in basis)]
    )
    c, a = np.array([0, *nodes]), np.pad(a, ((1, 0), (1, 0)))
    return ImplicitTableau(5, 4, gamma, c, a, a[-1], e, dense_coeffs, _PROBES)


class _AtStages(NamedTuple):
    t: Array
    y: Array
    field: Array


class Radau5(AbstractImplicitRungeKutta):
    """Radau IIA: order 5(3), L-stable, with a cubic interpolant. For tight tolerances."""

    root_finder: VeryChord | None = root_finder_field()
    root_find_max_steps: int | None = most_iterations_field()
    linear_solver: None = eqx.field(default=None, converter=direct_only, kw_only=True)
    traits = Traits(takes_mass_matrix=True)

    @property
    def tableau(self) -> ImplicitTableau:
        return radau_tableau()

    def _factorise(self, system: System, jacobian: Matrix, h: Array) -> tuple[LinearSolver, ...]:
        matrices = _matrices(system.mass.matrix, jacobian, h)
        return tuple(factors_to_keep(system, matrix) for matrix in matrices)

    def _solve_stages(
        self, inputs: StepInputs, predictor: tuple, cache: JacobianCache, wanted: Array
    ) -> SolvedStages:
        newton, a, h = inputs.system.newton, self.tableau.a[1:, 1:], inputs.h
        assert newton is not None

        def correct(k: Array) -> Correction:
            residuals, stages = self._residuals(inputs, k)
            solver: LinearSolver = newton.linear_solver(
                _Decoupled(*cache.factors),
                lambda: _ByStage(linear_solver_of(self._exact_matrix(inputs, stages))),
            )
            change = solver.solve(residuals)
            move = h * combined(a, change)
            return Correction(
                residual=h * residuals,
                change=change,
                move=move,
                stages=stages.y + move,
                known=inputs.y,
                for_move=lambda move: combined(np.linalg.inv(a), move) / h,
                failure=solver.failure,
            )

        slopes, last_h = predictor
        guess = newton.guess(
            lambda: self._extrapolated(slopes, last_h, h), lambda: jnp.zeros_like(slopes)
        )
        k, outcome = newton.solve(correct, guess, inputs.y, wanted, self._roundoff(inputs, cache))
        renewals = newton.factorisations(outcome)
        stats = Stats(3 * outcome.iterations, 3 * renewals, renewals, outcome.linear_iterations)
        return SolvedStages(jnp.concatenate([inputs.slope[None], k]), outcome, stats)

    def _residuals(self, inputs: StepInputs, k: Array) -> tuple[Array, _AtStages]:
        """f − P k at the three stages."""
        ts = [inputs.span.at(float(c)) for c in self.tableau.c[1:]]
        stages = inputs.y[None] + inputs.h * combined(self.tableau.a[1:, 1:], k)
        values = jnp.stack(slopes_at(inputs.system, ts, list(stages)))
        residuals = values - jax.vmap(inputs.system.mass.matvec)(k)
        return residuals, _AtStages(jnp.stack(ts), stages, values)

    def _predictor(self, slopes: Array, h: Array) -> tuple[Array, Array]:
        return slopes[1:], h

    def _extrapolated(self, slopes: Array, last_h: Array, h: Array) -> Array:
        """The slopes of the last step's collocation polynomial at this step's nodes."""
        nodes = self.tableau.c[1:]
        constant, linear, square = combined(
            np.array([p.coef for p in lagrange_basis(nodes)]).T, slopes
        )
        theta = 1 + jnp.asarray(nodes, h.dtype)[:, None] * (h / last_h)
        return constant[None] + theta * (linear[None] + theta * square[None])

    def after_projection(
        self, projection: Projection, state: ImplicitState
    ) -> tuple[ImplicitState, Array]:
        slopes, h = state.predictor  # they would lead a component that has come to rest off again
        state = state._replace(predictor=(projection.project_tangent(slopes), h))
        state, evaluations = super().after_projection(projection, state)
        return state, evaluations + projection.tangent_cost

    def _stage_tangents(self, inputs: StepInputs, slopes: Array, change: StepInputs) -> Array:
        _, moved, stages = jax.jvp(
            lambda inputs: self._residuals(inputs, slopes[1:]), (inputs,), (change,), has_aux=True
        )
        changes = factorise(self._exact_matrix(inputs, stages)).solve(moved.ravel())
        return jnp.concatenate([change.slope[None], changes.reshape(moved.shape)])

    def _exact_matrix(self, inputs: StepInputs, stages: _AtStages) -> Matrix:
        """δ_ij P − h a_ij J_i, with each stage's own Jacobian: for fixed steps and derivatives."""
        system, mass, h = inputs.system, inputs.system.mass.matrix, inputs.h

        def jacobian(at: _AtStages) -> Matrix:
            return linearise(system, at.t, inputs.span.h, at.y, at.field).jacobian

        if system.jacobian_form is not None:
            assert system.newton is not None
            jacobians = [jacobian(_AtStages(*at)) for at in zip(*stages)]
            return _Coupled(system.mass, jacobians, h, stages.y, system.newton)
        assert not isinstance(mass, Operator)
        a, size = jnp.asarray(self.tableau.a[1:, 1:], h.dtype), stages.y.size
        blocks = a[:, None, :, None] * lax.map(jacobian, stages)[:, :, None, :]
        masses = None if mass is None else jnp.kron(jnp.eye(3, dtype=h.dtype), mass)
        return iteration_matrix(masses, h, blocks.reshape(size, size))


@functools.cache
def _transformation() -> tuple[np.ndarray, np.ndarray, complex]:
    """The real T that makes A block diagonal, its inverse, and the eigenvalue λ."""
    values, vectors = np.linalg.eig(radau_tableau().a[1:, 1:])
    real, pair = np.argmin(np.abs(np.imag(values))), np.argmax(np.imag(values))
    columns = np.real(vectors[:, real]), np.real(vectors[:, pair]), -np.imag(vectors[:, pair])
    basis = np.stack(columns, axis=1)
    return basis, np.linalg.inv(basis), complex(values[pair])


def _matrices(mass: Matrix | None, jacobian: Matrix, h: Array) -> list[Matrix]:
    """P − hγJ and P − hλJ."""
    value = _transformation()[2]
    weights = h * radau_tableau().gamma, lax.complex(h * value.real, h * value.imag)
    return [iteration_matrix(mass, weight, jacobian) for weight in weights]


class _Decoupled(LinearSolver):
    """I ⊗ P − hA ⊗ J as one real and one complex system. Its vectors have a row for each stage."""

    real: LinearSolver
    pair: LinearSolver

    def solve(self, right: Array, transposed: bool = False) -> Array:
        assert not transposed
        basis, inverse, _ = _transformation()
        real, *parts = combined(inverse, right)
        pair = self.pair.solve(lax.complex(*parts))
        return combined(basis, jnp.stack([self.real.solve(real), pair.real, pair.imag]))

    @property
    def failure(self) -> ArrayLike:
        return jnp.maximum(self.real.failure, self.pair.failure)


class _ByStage(LinearSolver):
    """A solver of flat vectors, for those with a row for each stage."""

    flat: LinearSolver

    def solve(self, right: Array, transposed: bool = False) -> Array:
        return self.flat.solve(right.ravel(), transposed).reshape(right.shape)

    @property
    def failure(self) -> ArrayLike:
        return self.flat.failure


class _Coupled(Operator):
    """The exact matrix of a large system. GMRES solves with it, preconditioned at stage 2."""

    mass: IdentityMass | Mass
    jacobians: list[Matrix]
    h: Array
    stages: Array
    newton: Newton

    def matvec(self, vector: Array) -> Array:
        slopes = vector.reshape(self.stages.shape)
        moves = self.h * combined(radau_tableau().a[1:, 1:], slopes)
        rows = zip(slopes, self.jacobians, moves)
        return jnp.concatenate([self.mass.matvec(k) - matvec(j, move) for k, j, move in rows])

    def linear_solver(self) -> LinearSolver:
        matrices = _matrices(self.mass.matrix, self.jacobians[1], self.h)
        decoupled = _Decoupled(*map(linear_solver_of, matrices))
        rows = None if self.mass.is_algebraic is None else jnp.tile(self.mass.is_algebraic, 3)
        cause = decoupled.real.failure
        cause = jnp.where(cause == causes.NONFINITE_STEP, causes.NEWTON_FAILED, cause)
        scale = jax.vmap(self.newton.scale)(jnp.abs(self.stages)).ravel()
        limits = _GMRES_ITERATIONS, _GMRES_ITERATIONS
        return Iterative(self, _Preconditioner(decoupled), scale, self.newton, *limits, rows, cause)


class _Preconditioner(Operator):
    decoupled: _Decoupled

    def matvec(self, vector: Array) -> Array:
        return self.decoupled.solve(vector.reshape(3, -1)).ravel()
