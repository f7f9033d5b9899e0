"""Delay equations against JiTCDDE, which compiles the vector field and each step to C."""

import contextlib
import functools
import importlib.util
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

import isocline

from . import plots
from .report import Results, Target, log, ratio_table
from .settings import DDES, Settings
from .solvers import MAX_STEPS, Run, Runner
from .sweeps import TARGET_ERROR, Entrant, race

TITLE = "Delay equations"
_OURS, _PEER = "Isocline Auto", "JiTCDDE"
TARGETS = tuple(Target((name,), (_OURS,), (_PEER,), 2) for name in DDES)
_SAVES, _REFERENCE_RTOL = 300, 1e-13


class Model(NamedTuple):
    field: Callable[[Any, Any], Sequence]  # of the state and the delayed state, numbers or symbols
    history: tuple[float, ...]
    delay: float
    end: float
    atol_share: float  # of rtol
    reference_method: str

    @property
    def ts(self) -> np.ndarray:
        """None is within the first delay, over which `step_on_discontinuities` gives no output."""
        return np.linspace(self.delay, self.end, _SAVES + 1)[1:]


def mackey_glass(y: Any, past: Any) -> Sequence:
    """Mackey & Glass (1977), Science 197, 287-289. It is chaotic at a delay of 17."""
    return [0.2 * past[0] / (1 + past[0] ** 10) - 0.1 * y[0]]


def oregonator(y: Any, past: Any) -> Sequence:
    """Epstein & Luo (1991), J. Chem. Phys. 95, 244-254, as in the examples of RADAR5."""
    made, quenched, grown = 1.34 * 0.06 * y[1], 1.6e9 * y[0] * past[1], 8e3 * 0.06 * y[0]
    return [made - quenched + grown - 2 * 4e7 * y[0] ** 2, grown - made - quenched]


MODELS = {
    "mackey_glass": Model(mackey_glass, (1.2,), 17.0, 500.0, 1.0, "DOP853"),
    "delayed_oregonator": Model(oregonator, (1e-10, 1e-5), 0.15, 100.5, 1e-9, "LSODA"),
}


def measure(settings: Settings) -> Results:
    names = [name for name in DDES if name in settings.problems]
    if names and importlib.util.find_spec("jitcdde") is None:
        log("jitcdde is not installed, so the delay equations are left out")
        return {}
    entrants = []
    for name in names:
        model = MODELS[name]
        error = functools.partial(_error, by_steps(model))
        entrants += [
            Entrant(name, label, functools.partial(prepare, model), error)
            for label, prepare in ((_OURS, _runner), (_PEER, _jitcdde_runner))
        ]
    return race(entrants, settings) if entrants else {}


def describe(results: Results) -> str:
    note = (
        f"The time to an error of {TARGET_ERROR:g} of each component's peak, at {_SAVES} times, "
        "without compilation. JiTCDDE's method is explicit, and it chooses its steps in Python."
    )
    return f"{note}\n\n{ratio_table(results, _OURS)}"


def plot(results: Results, folder: Path) -> None:
    plots.methods(results, TARGET_ERROR, folder / "delays.png")


def by_steps(model: Model) -> np.ndarray:
    """The reference: an ODE over each length of the delay, which reads the one before."""
    y, states, ts = np.array(model.history), [], model.ts
    curves: list[Callable[[float], Any]] = [lambda t: model.history]
    for k in range(math.ceil(model.end / model.delay) + 1):
        start, end = k * model.delay, (k + 1) * model.delay
        piece = scipy.integrate.solve_ivp(
            lambda t, y: model.field(y, curves[-1](t - model.delay)),
            *((start, end), y, model.reference_method),
            dense_output=True,
            rtol=_REFERENCE_RTOL,
            atol=_REFERENCE_RTOL * model.atol_share / 100,
        )
        if not piece.success:
            raise RuntimeError(f"The reference failed: {piece.message}")
        y = piece.y[:, -1]
        curves.append(piece.sol)
        states += map(piece.sol, ts[(start < ts) & (ts <= end)])
    return np.array(states)


def _error(reference: np.ndarray, ys: np.ndarray) -> float:
    return np.max(abs(ys - reference) / abs(reference).max(axis=0))


def _runner(model: Model) -> Runner:
    def field(t: jax.Array, y: jax.Array, past: jax.Array, args: None) -> jax.Array:
        return jnp.stack(model.field(y, past[0]))

    def program(history: jax.Array, ts: jax.Array, rtol: jax.Array) -> tuple[jax.Array, jax.Array]:
        options = dict(rtol=rtol, atol=model.atol_share * rtol, max_steps=MAX_STEPS, throw=False)
        solution = isocline.solve_dde(field, history, ts, delays=[model.delay], **options)
        return solution.ys[1:], isocline.is_successful(solution.result)

    inputs = np.array(model.history), np.append(0, model.ts)
    return Run.of_jitted(jax.jit(program), lambda rtol: (*inputs, np.float64(rtol)))


def _jitcdde_runner(model: Model) -> Runner:
    import jitcdde

    now, before = (
        [jitcdde.y(i, time) for i in range(len(model.history))]
        for time in (jitcdde.t, jitcdde.t - model.delay)
    )
    dde = jitcdde.jitcdde(model.field(now, before), delays=[model.delay], verbose=False)
    with contextlib.redirect_stdout(sys.stderr):
        dde.compile_C()
    ts = model.ts.tolist()

    def at(rtol: float) -> Run:
        def call() -> np.ndarray:
            dde.purge_past()
            dde.constant_past(model.history)
            # With its default `min_step`, it fails at the start under a tight tolerance.
            dde.set_integration_parameters(model.atol_share * rtol, rtol, min_step=1e-20)
            dde.step_on_discontinuities()
            with warnings.catch_warnings():  # that a step has passed several saves
                warnings.simplefilter("ignore")
                return np.array([dde.integrate(t) for t in ts])

        def states() -> np.ndarray | None:
            try:
                return call()
            except jitcdde.UnsuccessfulIntegration:
                return None

        return Run(call, states)

    return at
