"""What the TPU compiler makes of a batch of solves. These are its estimates; nothing is run."""

import importlib.util
import re
from pathlib import Path

import jax
import numpy as np

import isocline
from isocline.portability.inspection import in_loops

from .problems import PROBLEMS
from .report import Results, log, table
from .settings import Settings

TITLE = "Batches by the TPU compiler's estimates"
TARGETS = ()
_MEMBERS, _SAVES = 4096, 20
# The problem, the solver, and the adjoint if it is the gradient that is compiled.
_CASES = {
    "lorenz, Tsit5": ("lorenz", isocline.Tsit5(), None),
    "robertson, Rodas5P": ("robertson", isocline.Rodas5P(), None),
    "robertson, BDF": ("robertson", isocline.BDF(), None),
    "hires, Rodas5P": ("hires", isocline.Rodas5P(), None),
    "robertson, gradient": ("robertson", isocline.Rodas5P(), isocline.RecursiveCheckpointAdjoint()),
    "The same with 64 checkpoints": (
        "robertson",
        isocline.Rodas5P(),
        isocline.RecursiveCheckpointAdjoint(64),
    ),
}


def measure(settings: Settings) -> Results:
    if importlib.util.find_spec("libtpu") is None:
        log('skipping the TPU compiler, which needs `pip install "jax[tpu]"`')
        return {}
    log("compiling for TPU")
    with jax.enable_x64(False):
        return {
            case: {"Isocline": _costs(*own)}
            for case, own in _CASES.items()
            if own[0] in settings.problems
        }


def describe(results: Results) -> str:
    columns = list(next(iter(results.values()))["Isocline"])
    rows = ([case, *(f"{x:,}" for x in row["Isocline"].values())] for case, row in results.items())
    note = f"{_MEMBERS:,} members in float32, saving {_SAVES} times. Each loop is counted once."
    return f"{note}\n\n{table(['Case', *columns], rows)}"


def plot(results: Results, folder: Path) -> None:
    """There are no times to draw."""


def _costs(name: str, solver: isocline.AbstractSolver, adjoint: object) -> dict:
    problem = PROBLEMS[name]

    def saved(args: jax.Array) -> jax.Array:
        ts, options = (
            np.linspace(problem.t0, problem.t1, _SAVES),
            {"adjoint": adjoint} if adjoint else {},
        )
        y0 = problem.y0.astype(np.float32)
        return isocline.solve(problem.f, y0, ts, args, solver=solver, throw=False, **options).ys

    member = jax.grad(lambda args: saved(args).sum()) if adjoint else saved
    batch = jax.ShapeDtypeStruct((_MEMBERS, len(problem.args)), np.float32)
    check = isocline.check_backends(jax.vmap(member), batch, backends=["tpu"])["tpu"]
    if check.stage != "compiled" or not check.passed:
        raise RuntimeError(str(check))
    loops = "\n".join(in_loops(check.program))
    return {
        "Kernels": loops.count(" fusion("),
        "Gathers and scatters": len(re.findall(r" (gather|scatter)\(| while\(.*/scatter", loops)),
        "Thousands of cycles": sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', loops)))
        // 1000,
        "Memory (MB)": round(check.memory_bytes / 1e6),
    }
