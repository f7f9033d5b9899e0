"""The large suite: the two Brusselators, each at an error of 1e-5."""

import functools
from pathlib import Path

import jax
import numpy as np
import scipy.integrate
import scipy.sparse

import isocline

from . import plots
from .problems import PROBLEMS, Problem, reference_error
from .problems.large import diffusion_preconditioner
from .report import Results, Target, ratio_table
from .settings import LARGE, Settings
from .solvers import Run, Runner, jax_inputs, pydiffsol_runner
from .sweeps import Entrant, race

TITLE = "Large systems, to an error of 1e-5"
_ERROR = 1e-5
_DIRECT = ("Isocline BDF", "Isocline Rodas5P")
TARGETS = (
    Target(("brusselator_1d",), _DIRECT, ("SciPy BDF",), 2),
    Target(("brusselator_2d",), _DIRECT, ("SciPy BDF",), 1),
    Target(("brusselator_1d",), _DIRECT, ("pydiffsol BDF",), 1),
    Target(("brusselator_2d",), _DIRECT, ("pydiffsol BDF",), 1),
)


def measure(settings: Settings) -> Results:
    entrants = []
    for problem in (PROBLEMS[name] for name in LARGE if name in settings.problems):
        pattern = isocline.find_sparsity(problem.f, problem.t0, problem.y0, problem.args)
        runners = {
            "Isocline BDF": functools.partial(_isocline, isocline.BDF()),
            "Isocline Rodas5P": functools.partial(_isocline, isocline.Rodas5P()),
            "SciPy BDF": _scipy,
            "pydiffsol BDF": _pydiffsol,
        }
        if problem.name == "brusselator_2d":
            gmres = isocline.linalg.GMRES(diffusion_preconditioner)
            runners["Isocline BDF+GMRES"] = functools.partial(
                _isocline, isocline.BDF(linear_solver=gmres)
            )
        error = functools.partial(reference_error, problem)
        entrants += [
            Entrant(problem.name, label, functools.partial(runner, problem, pattern), error)
            for label, runner in runners.items()
            if label.split()[0].lower() in settings.libraries
        ]
    return race(entrants, settings, _ERROR)


def describe(results: Results) -> str:
    note = (
        "Float64. Isocline and SciPy get the same pattern, and SciPy calls the same jitted field. "
        "pydiffsol uses faer's sparse LU. GMRES is preconditioned by the diffusion, with FFTs."
    )
    return f"{note}\n\n{ratio_table(results, 'Isocline BDF')}"


def plot(results: Results, folder: Path) -> None:
    plots.methods(results, _ERROR, folder / "large.png")


def _isocline(
    solver: isocline.AbstractSolver, problem: Problem, pattern: scipy.sparse.sparray
) -> Runner:
    @jax.jit
    def solve(y0: jax.Array, args: jax.Array, rtol: jax.Array) -> tuple[jax.Array, jax.Array]:
        options = dict(solver=solver, jac_sparsity=pattern, rtol=rtol, atol=rtol, throw=False)
        solution = isocline.solve(problem.f, y0, [problem.t0, problem.t1], args, **options)
        return solution.ys[1:], isocline.is_successful(solution.result)

    return Run.of_jitted(solve, functools.partial(jax_inputs, problem))


def _scipy(problem: Problem, pattern: scipy.sparse.sparray) -> Runner:
    args = jax.device_put(problem.args)
    field = jax.jit(lambda y: problem.f(problem.t0, y, args))
    field(problem.y0)

    def at_tolerance(rtol: float) -> Run:
        def call() -> np.ndarray | None:
            result = scipy.integrate.solve_ivp(
                lambda t, y: np.asarray(field(y)),
                (problem.t0, problem.t1),
                problem.y0,
                "BDF",
                [problem.t1],
                rtol=rtol,
                atol=rtol,
                jac_sparsity=pattern,
            )
            return result.y.T if result.success else None

        return Run(call, call)

    return at_tolerance


def _pydiffsol(problem: Problem, pattern: scipy.sparse.sparray) -> Runner:
    """Both fields are A y + c ± u²v, which DiffSL takes as tensors with u and v apart."""
    n = problem.y0.size // 2
    order = np.arange(2 * n) if "2d" in problem.name else np.arange(2 * n).reshape(n, 2).T.ravel()
    field, zeros = functools.partial(problem.f, problem.t0, args=problem.args), np.zeros(2 * n)
    linear = np.asarray(jax.jacfwd(field)(zeros))[order][:, order]
    blocks = {"A": linear[:n, :n], "B": linear[n:, :n], "D": linear[n:, n:]}
    constant, start = np.asarray(field(zeros))[order], problem.y0[order]
    vectors = {"c": constant[:n], "e": constant[n:], "p": start[:n], "q": start[n:]}

    def entries(block: np.ndarray) -> str:
        return ", ".join(f"({i},{j}): {float(block[i, j])!r}" for i, j in np.argwhere(block))

    lines = [
        *(f"{name}_ij {{ {entries(block)} }}" for name, block in blocks.items()),
        *(f"{name}_i {{ {', '.join(map(repr, x.tolist()))} }}" for name, x in vectors.items()),
        "u_i { x = p_i, z = q_i }",
        "Ax_i { A_ij * x_j } Bx_i { B_ij * x_j } Dz_i { D_ij * z_j } r_i { x_i * x_i * z_i }",
        "F_i { Ax_i + c_i + r_i, Bx_i + Dz_i + e_i - r_i }",
    ]
    return pydiffsol_runner("\n".join(lines), "BDF", "faer_sparse", problem, np.zeros(0), order)
