"""The everyday suite: non-stiff models of whole arrays, by the same method in both libraries."""

import functools
import importlib
from pathlib import Path

import jax
import numpy as np

from . import plots
from .problems.everyday import Model, make_models
from .report import EveryProblem, Results, Target, log, ratio_table
from .settings import EVERYDAY, Settings
from .solvers import JAX_LIBRARIES, LIBRARY_NAMES, Run, Runner, configured
from .sweeps import Entrant, race
from .timing import best_times

TITLE = "Everyday non-stiff models"
_MODELS = make_models()
_OURS, _PEER = (LIBRARY_NAMES[name] for name in ("isocline", "diffrax"))
TARGETS = (
    Target(tuple(_MODELS), (_OURS,), (_PEER,), 1.5),
    EveryProblem(tuple(_MODELS), (_OURS,), (_PEER,), 1),
)


def measure(settings: Settings) -> Results:
    if EVERYDAY not in settings.problems:
        return {}
    libraries = {name: LIBRARY_NAMES[name] for name in JAX_LIBRARIES if name in settings.libraries}
    results: Results = {}
    for title, model in _MODELS.items():
        runners = {
            label: functools.partial(_runner, model, library)
            for library, label in libraries.items()
        }
        if model.euler_steps:  # the same steps give the same error
            log(f"timing {title}")
            times = best_times([make()(0.0).call for make in runners.values()], 4 * settings.rounds)
            results[title] = {label: {"seconds": time} for label, time in zip(runners, times)}
        else:
            error = functools.partial(_error, model)
            results |= race(
                [Entrant(title, *runner, error) for runner in runners.items()], settings
            )
    return results


def describe(results: Results) -> str:
    note = (
        "In float64: Tsit5 to an error of 1e-6 of the largest value, against SciPy's DOP853, or "
        "2,000 steps of Euler's method."
    )
    return "\n\n".join([note, ratio_table(results, _OURS)])


def plot(results: Results, folder: Path) -> None:
    plots.bars(results, "Time (s)", folder / "everyday.png")


def _error(model: Model, ys: np.ndarray) -> float:
    return np.max(np.abs(ys - model.reference)) / np.max(np.abs(model.reference))


def _runner(model: Model, name: str) -> Runner:
    library = importlib.import_module(name)

    def states(y0: jax.Array, rtol: jax.Array) -> tuple[jax.Array, jax.Array]:
        if model.euler_steps:
            method = {"solver": library.Euler(), "dt0": model.t1 / model.euler_steps}
        else:
            method = {"dt0": None, **configured(library, "Tsit5", rtol, rtol)}
        solution = library.diffeqsolve(
            library.ODETerm(model.f),
            t0=0.0,
            t1=model.t1,
            y0=y0,
            saveat=library.SaveAt(ts=model.ts),
            throw=False,
            **method,
        )
        return solution.ys, solution.result == library.RESULTS.successful

    return Run.of_jitted(jax.jit(states), lambda rtol: (model.y0, np.float64(rtol)))
