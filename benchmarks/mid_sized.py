"""The mid-sized suite: a reaction network's solve and gradient, each at an error of 1e-6."""

import functools
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from . import plots
from .problems.network import ATOL_SCALE, TS, Network, make_network
from .report import Results, Target, ratio_table
from .settings import NETWORK, Settings
from .solvers import Run, Runner, Solver, configured
from .sweeps import TARGET_ERROR, Entrant, race

TITLE = "A network of 64 species"
GRADIENT = f"{NETWORK} (gradient)"
_OURS = [
    Solver("isocline", name, True) for name in ("Rodas5P", "Auto", "Radau5", "BDF", "KenCarp4")
]
_PEERS = [Solver("diffrax", name, True) for name in ("Kvaerno5", "Kvaerno5+PI")]
TARGETS = tuple(
    Target((name,), tuple(s.label for s in _OURS), tuple(s.label for s in peers), 10)
    for name in (NETWORK, GRADIENT)
    for peers in (_PEERS[:1], _PEERS)
)
# Diffrax sizes its checkpoints by this, so a lavish limit would be unfair.
_MAX_STEPS = 8192
# From its own first step, the gradient ends in an error of its linear solver.
_DIFFRAX_FIRST_STEP = 1e-8


def measure(settings: Settings) -> Results:
    if NETWORK not in settings.problems:
        return {}
    network = make_network()

    def state_error(ys: np.ndarray) -> float:
        return np.max(np.abs(ys - network.reference) / (ATOL_SCALE + np.abs(network.reference)))

    def gradient_error(gradient: np.ndarray) -> float:
        expected = network.reference_gradient
        return np.max(np.abs(gradient - expected)) / np.max(np.abs(expected))

    entrants = [
        Entrant(name, solver.label, functools.partial(_runner, network, solver, name), error)
        for name, error in ((NETWORK, state_error), (GRADIENT, gradient_error))
        for solver in (*_OURS, *_PEERS)
        if solver.library in settings.libraries
    ]
    return race(entrants, settings)


def describe(results: Results) -> str:
    note = (
        "256 mass-action reactions with rates over eight decades, in float64. The gradient is that "
        "of a weighted sum of the last state in the logarithms of all rates, solve included, and "
        "its error is relative to its largest entry. The references come from SciPy's Radau."
    )
    return f"{note}\n\n{ratio_table(results, 'Isocline Rodas5P')}"


def plot(results: Results, folder: Path) -> None:
    plots.methods(results, TARGET_ERROR, folder / "mid_sized.png")


def _runner(network: Network, solver: Solver, name: str) -> Runner:
    library = importlib.import_module(solver.library)

    def states(log_rates: jax.Array, rtol: jax.Array) -> tuple[jax.Array, jax.Array]:
        solution = library.diffeqsolve(
            library.ODETerm(network.f),
            t0=0.0,
            t1=TS[-1],
            dt0=_DIFFRAX_FIRST_STEP if solver.library == "diffrax" else None,
            y0=network.y0,
            args=jnp.exp(log_rates),
            saveat=library.SaveAt(ts=TS),
            max_steps=_MAX_STEPS,
            throw=False,
            **configured(library, solver.method, rtol, ATOL_SCALE * rtol),
        )
        return solution.ys, solution.result == library.RESULTS.successful

    def loss(log_rates: jax.Array, rtol: jax.Array) -> tuple[jax.Array, jax.Array]:
        ys, succeeded = states(log_rates, rtol)
        return network.loss_weights @ ys[-1], succeeded

    program = jax.jit(jax.grad(loss, has_aux=True) if name == GRADIENT else states)
    return Run.of_jitted(program, lambda rtol: (np.log(network.rates), np.float64(rtol)))
