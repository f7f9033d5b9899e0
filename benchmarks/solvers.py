"""Isocline and its peers behind one interface, with all set-up outside the timed call."""

import functools
import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

from . import symbolic
from .problems import REFERENCES, Problem

MAX_STEPS = 200_000
JAX_LIBRARIES = ("isocline", "diffrax")
# For methods named "...+PI". They about halve Kvaerno5's time against Diffrax's default gains.
PI_GAINS = {"pcoeff": 0.4, "icoeff": 0.3}
# Left to choose its first step here, Kvaerno5 rejects every attempt at t0.
FIRST_STEPS = {("diffrax", "vanderpol"): 1e-8}


class Run(NamedTuple):
    """One solve at one tolerance."""

    call: Callable[[], Any]  # what is timed; it returns once the answer is ready
    states: Callable[[], np.ndarray | None]  # at the reference times, or None after a failure

    @classmethod
    def of_jitted(cls, program: Callable, inputs_at: Callable[[float], tuple]) -> "Runner":
        """`program` returns its answer and whether it succeeded. It is compiled here."""
        jax.block_until_ready(program(*jax.device_put(inputs_at(1e-4))))

        def at_tolerance(rtol: float) -> Run:
            inputs = jax.device_put(inputs_at(rtol))

            def states() -> np.ndarray | None:
                answer, succeeded = program(*inputs)
                return np.asarray(answer) if succeeded else None

            return cls(lambda: program(*inputs)[0].block_until_ready(), states)

        return at_tolerance


Runner = Callable[[float], Run]  # takes rtol


@dataclass(frozen=True)
class Solver:
    library: str
    method: str
    stiff: bool | None  # the problems that it is run on; None for both kinds

    @property
    def label(self) -> str:
        return f"{LIBRARY_NAMES[self.library]} {self.method}"

    def suits(self, problem: Problem) -> bool:
        if problem.mass is not None:
            return self.label in ("Isocline Rodas5P", "Isocline Radau5", "Isocline BDF")
        return self.stiff in (None, problem.stiff)

    def prepare(self, problem: Problem) -> Runner:
        if self.library in JAX_LIBRARIES:
            return _jax_runner(importlib.import_module(self.library), self.method, problem)
        runner = {"scipy": _scipy_runner, "pydiffsol": _pydiffsol_runner}[self.library]
        return runner(self.method, problem)


LIBRARY_NAMES = {
    "isocline": "Isocline",
    "diffrax": "Diffrax",
    "pydiffsol": "pydiffsol",
    "scipy": "SciPy",
}

SOLVERS = (
    Solver("isocline", "Rodas5P", stiff=None),
    Solver("isocline", "Rodas4P", stiff=True),
    Solver("isocline", "Radau5", stiff=True),
    Solver("isocline", "BDF", stiff=True),
    Solver("isocline", "Kvaerno5", stiff=True),
    Solver("isocline", "Auto", stiff=None),
    Solver("diffrax", "Kvaerno5", stiff=True),
    Solver("diffrax", "Kvaerno5+PI", stiff=True),
    Solver("pydiffsol", "BDF", stiff=True),
    Solver("pydiffsol", "ESDIRK34", stiff=True),  # level with BDF on pollution
    Solver("scipy", "LSODA", stiff=True),
    Solver("isocline", "Tsit5", stiff=None),
    Solver("isocline", "Vern9", stiff=False),
    Solver("diffrax", "Tsit5", stiff=False),
    Solver("diffrax", "Dopri8", stiff=False),
    Solver("pydiffsol", "Tsit45", stiff=False),
    Solver("scipy", "DOP853", stiff=False),
)


def configured(library: ModuleType, method: str, rtol: jax.Array, atol: jax.Array) -> dict:
    """The `solver` and the `stepsize_controller`."""
    gains = PI_GAINS if method.endswith("+PI") else {}
    return {
        "solver": getattr(library, method.removesuffix("+PI"))(),
        "stepsize_controller": library.PIDController(rtol=rtol, atol=atol, **gains),
    }


def jax_solve(library: ModuleType, method: str, problem: Problem) -> Callable:
    """A new function `(y0, args, rtol) -> (ys, succeeded)`, for Isocline or Diffrax."""
    mass = {} if problem.mass is None else {"mass_matrix": problem.mass}

    def solve(y0: jax.Array, args: jax.Array, rtol: jax.Array) -> tuple[jax.Array, jax.Array]:
        solution = library.diffeqsolve(
            library.ODETerm(problem.f, **mass),
            t0=problem.t0,
            t1=problem.t1,
            dt0=FIRST_STEPS.get((library.__name__, problem.name)),
            y0=y0,
            args=args,
            saveat=library.SaveAt(ts=_save_times(problem)),
            max_steps=MAX_STEPS,
            throw=False,
            **configured(library, method, rtol, problem.atol_scale * rtol),
        )
        return solution.ys, solution.result == library.RESULTS.successful

    return solve


def jax_inputs(problem: Problem, rtol: float) -> tuple[jax.Array, ...]:
    return jax.device_put((problem.y0, problem.args, np.float64(rtol)))


def empty_jax_call(problem: Problem) -> Callable[[], Any]:
    """A jitted call with the arguments and outputs of `jax_solve`, and no solve in it."""
    shape = (len(_save_times(problem)), *problem.y0.shape)
    empty = jax.jit(lambda y0, args, rtol: (jnp.zeros(shape, y0.dtype), True), keep_unused=True)
    inputs = jax_inputs(problem, 1e-6)
    jax.block_until_ready(empty(*inputs))
    return lambda: empty(*inputs)[0].block_until_ready()


def _save_times(problem: Problem) -> np.ndarray:
    return np.array(REFERENCES[problem.name]["ts"])


def _jax_runner(library: ModuleType, method: str, problem: Problem) -> Runner:
    solve = jax.jit(jax_solve(library, method, problem))
    return Run.of_jitted(solve, functools.partial(jax_inputs, problem))


def _scipy_runner(method: str, problem: Problem) -> Runner:
    """Uses `odeint` and `ode`: their loops are compiled, while `solve_ivp` steps in Python."""
    ts = _save_times(problem)

    def translate(function: Callable) -> Callable:
        translated = symbolic.python_function(function, problem)
        symbolic.check_translation(translated, function, problem)
        return translated

    field = translate(problem.f)
    jacobian = translate(jax.jacfwd(problem.f, argnums=1)) if method == "LSODA" else None

    def lsoda(rtol: float, atol: float) -> Callable[[], np.ndarray]:
        times = np.append(problem.t0, ts)
        options = dict(Dfun=jacobian, rtol=rtol, atol=atol, mxstep=MAX_STEPS, tfirst=True)
        return lambda: scipy.integrate.odeint(field, problem.y0, times, **options)[1:]

    def dop853(rtol: float, atol: float) -> Callable[[], np.ndarray]:
        integrator = scipy.integrate.ode(field)
        integrator.set_integrator("dop853", rtol=rtol, atol=atol, nsteps=MAX_STEPS)

        def call() -> np.ndarray:
            integrator.set_initial_value(problem.y0.copy(), problem.t0)
            return np.array([integrator.integrate(t).copy() for t in ts])

        return call

    def states(call: Callable[[], np.ndarray]) -> np.ndarray | None:
        # Both interfaces report a failure as a warning.
        with warnings.catch_warnings(record=True) as failures:
            warnings.simplefilter("always")
            ys = call()
        return None if failures else ys

    def at_tolerance(rtol: float) -> Run:
        call = {"LSODA": lsoda, "DOP853": dop853}[method](rtol, problem.atol_scale * rtol)
        return Run(call, functools.partial(states, call))

    return at_tolerance


def _pydiffsol_runner(method: str, problem: Problem) -> Runner:
    # At these sizes faer's dense and sparse LU take up to three times as long.
    source, order = symbolic.diffsl_source(problem), np.arange(problem.y0.size)
    return pydiffsol_runner(source, method, "nalgebra_dense", problem, problem.args, order)


def pydiffsol_runner(
    source: str,
    method: str,
    matrix_type: str,
    problem: Problem,
    inputs: np.ndarray,
    order: np.ndarray,
) -> Runner:
    """The state of the DiffSL `source` is the problem's, taken in that `order`."""
    import pydiffsol

    ts, back = _save_times(problem), np.argsort(order)
    model = pydiffsol.Ode(
        source,
        jit_backend=pydiffsol.llvm,
        matrix_type=getattr(pydiffsol, matrix_type),
        ode_solver=getattr(pydiffsol, method.lower()),
    )
    model.t0 = problem.t0
    # Like the JAX solvers, it may take steps as small as it needs.
    model.options.min_timestep = 1e-30
    symbolic.check_translation(
        lambda t, y: model.rhs(inputs, t, y[order])[back], problem.f, problem
    )

    def at_tolerance(rtol: float) -> Run:
        def call() -> Any:
            # All tolerances share one compiled model. Setting them costs next to nothing.
            model.rtol, model.atol = rtol, problem.atol_scale * rtol
            return model.solve_dense(inputs, ts)

        def states() -> np.ndarray | None:
            try:
                return call().ys.T[:, back]
            except RuntimeError:
                return None

        return Run(call, states)

    return at_tolerance
