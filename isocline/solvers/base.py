"""The base classes of all solvers: a `Stepper`, with Diffrax's methods for stepping by hand."""

import abc
from typing import Any, ClassVar

from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..errors import RESULTS
from ..linalg.sparse.gmres import GMRES
from ..terms.base import AbstractTerm
from ..terms.drivers import is_stochastic
from . import manual_step
from .interpolant import LocalInterpolation
from .stepper import Calculus, Stepper
from .warm_start import SolverState


class AbstractSolver(Stepper):
    """A method that takes one step and interpolates within it.

    `init`, `step`, `func`, `interpolation_cls`, `term_structure` and the orders are public. The
    rest is internal. `term_structure` is the type of the `terms` that it is meant for.
    """

    interpolation_cls: ClassVar[type] = LocalInterpolation
    term_structure: ClassVar[Any] = AbstractTerm

    def init(self, terms: Any, t0: ArrayLike, t1: ArrayLike, y0: PyTree, args: Any) -> SolverState:
        """The `solver_state` for a first `step` from `y0`."""
        return manual_step.init(self, terms, t0, t1, y0, args)

    def step(
        self,
        terms: Any,
        t0: ArrayLike,
        t1: ArrayLike,
        y0: PyTree,
        args: Any,
        solver_state: SolverState | None,
        made_jump: ArrayLike,
    ) -> tuple[PyTree, PyTree | None, dict[str, Any], SolverState, RESULTS]:
        """One step from `t0` to `t1`. `made_jump` says that the field jumps at `t0`.

        Returns:
            The new state; its error estimate, or None; the keywords that `interpolation_cls`
            takes beside `t0` and `t1`; the next `solver_state`; and a member of `RESULTS`.
        """
        return manual_step.step(self, terms, t0, t1, y0, args, solver_state, made_jump)

    def func(self, terms: Any, t0: ArrayLike, y0: PyTree, args: Any) -> PyTree:
        """The vector field, with all its terms added up; with controls, that of each term."""
        return manual_step.func(self, terms, t0, y0, args)


class AbstractItoSolver(AbstractSolver):
    """With noise, it converges to the solution in the sense of Itô."""

    @property
    def calculus(self) -> Calculus:
        return "ito"


class AbstractStratonovichSolver(AbstractSolver):
    """With noise, it converges to the solution in the sense of Stratonovich."""

    @property
    def calculus(self) -> Calculus:
        return "stratonovich"


def error_order_on(terms: Any, solver: Stepper, without_noise: float) -> float:
    """With noise, the errors of the steps add up as a random walk does."""
    strong_order = solver.strong_order(terms) if is_stochastic(terms) else None
    return without_noise if strong_order is None else strong_order + 0.5


class AbstractTableauSolver(AbstractSolver):
    """A one-step method whose orders and interpolant stand in its coefficients."""

    @property
    @abc.abstractmethod
    def tableau(self) -> Any: ...

    def order(self, terms: Any) -> int:
        return self.tableau.order

    def error_order(self, terms: Any) -> float:
        return error_order_on(terms, self, self.tableau.error_order or self.tableau.order)

    @property
    def interpolant_degree(self) -> int:
        return len(self.tableau.dense_weights) + 1


class AbstractAdaptiveSolver(AbstractSolver):
    """A solver with an error estimate, which a `PIDController` needs."""

    @property
    def has_error_estimate(self) -> bool:
        return True


def direct_only(linear_solver: Any) -> None:
    """The `linear_solver` of a method that needs a factorisation."""
    if linear_solver is not None:
        raise ValueError(
            f"This solver factorises its matrix, so `linear_solver` must be None, not "
            f"{linear_solver!r}. `BDF`, `TRBDF2`, `ImplicitEuler` and the Kvaerno and KenCarp "
            "methods take GMRES. For a sparse factorisation, give `ODETerm` a `jac_sparsity`."
        )


def direct_or_gmres(linear_solver: Any) -> GMRES | None:
    if linear_solver is not None and not isinstance(linear_solver, GMRES):
        raise TypeError(
            f"`linear_solver` must be None or `isocline.linalg.GMRES(...)`, not {linear_solver!r}."
        )
    return linear_solver
