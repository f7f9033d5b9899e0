"""What it costs to watch a cheap condition that never fires."""

import functools
from pathlib import Path

import jax
import numpy as np

import isocline

from . import plots
from .problems import PROBLEMS, Problem
from .report import Results, Target, log, ratio_table
from .settings import Settings
from .timing import best_times

TITLE = "A condition that never fires"
# Each problem, the multiple of its interval to solve over, and the solves in each call.
_CASES = {
    "lotka_volterra": ("lotka_volterra", 1, 1),
    "lotka_volterra, 100 solves in one call": ("lotka_volterra", 1, 100),
    "lorenz": ("lorenz", 1, 1),
    "lorenz, ten times as long": ("lorenz", 10, 1),
    "robertson": ("robertson", 1, 1),
    "hires": ("hires", 1, 1),
}
_EVENTS = {
    "Isocline alone": None,
    "Isocline real": isocline.Event(lambda t, y, args: y[0] - 1e3),
    "Isocline real, with an effect": isocline.Event(
        lambda t, y, args: y[0] - 1e3, affect=lambda t, y, _: -y
    ),
    "Isocline boolean": isocline.Event(lambda t, y, args: y[0] > 1e3),
}
TARGETS = tuple(
    Target((name,), ("Isocline real",), ("Isocline alone",), 1 / 1.5) for name in _CASES
)


def measure(settings: Settings) -> Results:
    results: Results = {}
    for title, (name, multiple, solves) in _CASES.items():
        if name in settings.problems:
            log(f"watching {title}")
            calls = [_call(PROBLEMS[name], multiple, solves, event) for event in _EVENTS.values()]
            times = best_times(calls, 4 * settings.rounds)
            results[title] = {label: {"seconds": time} for label, time in zip(_EVENTS, times)}
    return results


def describe(results: Results) -> str:
    return "Tsit5 at 1e-8, or Rodas5P at 1e-6 if stiff.\n\n" + ratio_table(
        results, "Isocline alone"
    )


def plot(results: Results, folder: Path) -> None:
    plots.bars(results, "Time (s)", folder / "events.png")


def _call(problem: Problem, multiple: int, solves: int, event: isocline.Event | None):
    solver, rtol = (isocline.Rodas5P(), 1e-6) if problem.stiff else (isocline.Tsit5(), 1e-8)
    solve = functools.partial(
        isocline.diffeqsolve,
        *(isocline.ODETerm(problem.f), solver, problem.t0, multiple * problem.t1, None),
        stepsize_controller=isocline.PIDController(rtol, rtol * problem.atol_scale),
        event=event,
        max_steps=20_000,
        throw=False,
    )
    inputs = jax.device_put((problem.y0, problem.args))
    if not isocline.is_successful(solve(*inputs).result):
        raise RuntimeError(f"The solve of {problem.name} did not reach its end.")

    def states(y0: jax.Array, args: jax.Array) -> jax.Array:
        if solves == 1:
            return solve(y0, args).ys
        return jax.lax.map(lambda scale: solve(scale * y0, args).ys, np.linspace(1, 1.01, solves))

    compiled = jax.jit(states)
    compiled(*inputs).block_until_ready()
    return lambda: compiled(*inputs).block_until_ready()
