"""The ignition of methane by GRI-Mech 3.0, against Cantera, whose package holds the mechanism."""

import functools
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import isocline

from . import timing
from .report import Results, Target, duration_cell, log, ratio_table, table
from .settings import METHANE, Settings
from .solvers import Run, Runner
from .sweeps import TARGET_ERROR, Entrant, race

TITLE = "Methane ignition"
_SOLVERS = {"Isocline Auto": isocline.Auto, "Isocline BDF": isocline.BDF}
TARGETS = tuple(Target((METHANE,), (label,), ("Cantera",), 1.5) for label in _SOLVERS)
_ATOL_SHARE = 1e-6  # of rtol, as in Cantera's defaults
_GRADIENTS, _GRADIENT_RTOL = "gradients", 1e-6


def measure(settings: Settings) -> Results:
    if METHANE not in settings.problems:
        return {}
    if importlib.util.find_spec("cantera") is None:
        log("cantera is not installed, so methane is left out")
        return {}
    from examples import methane_ignition as model

    gas = model.mixture()
    delay, ones = model.ignition_delay(gas), np.ones(gas.n_reactions)
    exact = model.by_cantera(float(delay(ones)), rtol=1e-12)[0]

    def ours(solver: type, multipliers: jax.Array, rtol: jax.Array) -> jax.Array:
        options = dict(solver=solver(), rtol=rtol, atol=_ATOL_SHARE * rtol, throw=False)
        return delay(multipliers, **options)

    delays = {label: functools.partial(ours, solver) for label, solver in _SOLVERS.items()}
    runners = {label: functools.partial(_runner, own, ones) for label, own in delays.items()}
    runners["Cantera"] = functools.partial(_cantera_runner, model, exact)
    entrants = [
        Entrant(METHANE, label, prepare, lambda found: abs(found / exact - 1))
        for label, prepare in runners.items()
    ]
    results = race(entrants, settings)
    if settings.only_for is None:
        results[_GRADIENTS] = _gradients(model, delays, ones, exact, settings.rounds)
    return results


def describe(results: Results) -> str:
    note = (
        f"The time to find the delay to {TARGET_ERROR:g}. Isocline finds it by an event. Cantera "
        "is told the answer, and only integrates up to it."
    )
    parts = [note, ratio_table({METHANE: results[METHANE]}, "Isocline Auto")]
    if _GRADIENTS in results:
        rows = (
            [
                label,
                duration_cell(own["seconds"]),
                duration_cell(own["first_call_seconds"]),
                f"{own['error']:.0e}",
            ]
            for label, own in results[_GRADIENTS].items()
        )
        parts.append(
            f"The gradient in all rates, at rtol={_GRADIENT_RTOL:g}. Its error is relative to its "
            "largest entry, against Cantera's forward sensitivities at rtol=1e-10."
        )
        parts.append(table(["Solver", "Gradient", "First call", "Error"], rows))
    return "\n\n".join(parts)


def plot(results: Results, folder: Path) -> None:
    """One row needs no picture."""


def _runner(delay: Any, ones: np.ndarray) -> Runner:
    def program(*inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (found := delay(*inputs)), jnp.isfinite(found)

    return Run.of_jitted(jax.jit(program), lambda rtol: (ones, np.float64(rtol)))


def _cantera_runner(model: ModuleType, exact: float) -> Runner:
    import cantera

    def at(rtol: float) -> Run:
        reactor = cantera.IdealGasConstPressureReactor(model.mixture(), clone=False)
        network, start = cantera.ReactorNet([reactor]), reactor.phase.state
        network.rtol, network.atol = rtol, _ATOL_SHARE * rtol

        def call() -> None:
            reactor.phase.state = start
            reactor.syncState()
            network.initial_time = 0
            network.advance(exact)

        def found() -> np.ndarray | None:
            try:
                return model.by_cantera(exact, rtol)[0]
            except cantera.CanteraError:
                return None

        return Run(call, found)

    return at


def _gradients(
    model: ModuleType, delays: dict[str, Any], ones: np.ndarray, exact: float, rounds: int
) -> dict[str, dict[str, Any]]:
    reference = model.by_cantera(exact, with_gradient=True)[1]

    def measured(call: Any, seconds_to_compile: float) -> dict[str, Any]:
        first_call_seconds = seconds_to_compile + timing.seconds_for(call)
        return {
            "seconds": timing.best_times([call], rounds)[0],
            "first_call_seconds": first_call_seconds,
            "error": float(abs(call() - reference).max() / abs(reference).max()),
        }

    cases = {}
    for label, delay in delays.items():
        log(f"differentiating {METHANE} with {label}")
        program, seconds = timing.compiled_afresh(jax.grad(delay), ones, _GRADIENT_RTOL)
        cases[label] = measured(lambda own=program: np.asarray(own(ones, _GRADIENT_RTOL)), seconds)
    cases["Cantera"] = measured(lambda: model.by_cantera(exact, _GRADIENT_RTOL, True)[1], 0)
    return cases
