"""Boundary-value problems, beside SciPy's `solve_bvp` at equal achieved error."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.optimize
import scipy.special

import isocline

from . import plots
from .report import Results, Target, log, ratio_table
from .settings import Settings
from .timing import best_times

TITLE = "Boundary-value problems"
ERROR = 1e-6
_TOLERANCES = 10.0 ** -np.arange(1, 11, 0.5)
_OURS, _PLAIN, _SCIPY = "Isocline under jit", "Isocline without jit", "SciPy solve_bvp"


class Case(NamedTuple):
    """The functions take NumPy or `jax.numpy` first, and the unknowns last if there are any."""

    f: Callable
    boundary: Callable
    ts: np.ndarray
    guess: np.ndarray
    parameter: float
    exact: Callable[[np.ndarray], np.ndarray]  # the first component
    unknowns: np.ndarray | None = None


def _bratu(height: float, bracket: tuple[float, float]) -> Case:
    theta = scipy.optimize.brentq(lambda x: x - np.sqrt(2) * np.cosh(x / 4), *bracket, xtol=1e-14)
    ts = np.linspace(0, 1, 5)
    return Case(
        lambda xp, t, y, p: xp.stack([y[1], -p * xp.exp(y[0])]),
        lambda xp, ya, yb, p: xp.stack([ya[0], yb[0]]),
        ts,
        4 * height * np.stack([ts * (1 - ts), 1 - 2 * ts], axis=1),
        1.0,
        lambda t: -2 * np.log(np.cosh((t - 0.5) * theta / 2) / np.cosh(theta / 4)),
    )


def _troesch(mu: float) -> Case:
    def exact(t: Any, slope: float) -> Any:
        sn, cn, *_ = scipy.special.ellipj(mu * t, 1 - slope**2 / 4)
        return 2 / mu * np.arcsinh(slope / 2 * sn / cn)

    def length(slope: float) -> float:
        def rate(y):
            return 1 / np.hypot(slope, 2 * np.sinh(mu * y / 2))

        points = np.logspace(-6, -1, 6)
        return scipy.integrate.quad(rate, 0, 1, points=points, epsabs=1e-13, epsrel=1e-13)[0]

    slope = scipy.optimize.brentq(lambda slope: length(slope) - 1, 1e-6, 1, xtol=1e-18)
    ts = np.linspace(0, 1, 11)
    return Case(
        lambda xp, t, y, p: xp.stack([y[1], p * xp.sinh(p * y[0])]),
        lambda xp, ya, yb, p: xp.stack([ya[0], yb[0] - 1]),
        ts,
        np.zeros((len(ts), 2)),  # from a straight line, SciPy's iteration overflows
        mu,
        lambda t: exact(t, slope),
    )


def _layer(width: float) -> Case:
    ts = np.linspace(0, 1, 11)
    return Case(
        lambda xp, t, y, p: xp.stack([y[1], -y[1] / p]),
        lambda xp, ya, yb, p: xp.stack([ya[0], yb[0] - 1]),
        ts,
        np.stack([ts, np.ones_like(ts)], axis=1),
        width,
        lambda t: np.expm1(-t / width) / np.expm1(-1 / width),
    )


def _mathieu(q: float) -> Case:
    def even(t):
        return scipy.special.mathieu_cem(4, q, np.degrees(t))[0]

    ts = np.linspace(0, np.pi, 11)
    return Case(
        lambda xp, t, y, q, a: xp.stack([y[1], (2 * q * xp.cos(2 * t) - a[0]) * y[0]]),
        lambda xp, ya, yb, q, a: xp.stack([ya[1], yb[1], ya[0] - 1]),
        ts,
        np.stack([np.cos(4 * ts), -4 * np.sin(4 * ts)], axis=1),
        q,
        lambda t: even(t) / even(0),
        np.array([15.0]),
    )


CASES: dict[str, Callable[[], Case]] = {
    "Bratu, lower": lambda: _bratu(0, (0, 4)),
    "Bratu, upper": lambda: _bratu(3, (5, 20)),
    "Troesch": lambda: _troesch(10.0),
    "layer": lambda: _layer(1e-4),
    "Mathieu": lambda: _mathieu(5.0),
}
TARGETS = tuple(Target((name,), (_OURS,), (_SCIPY,), 10) for name in CASES)


def error_of(case: Case, evaluate: Callable[[np.ndarray], Any]) -> float:
    """Relative to the peak, on points that crowd towards both ends."""
    near = np.logspace(-6, -1, 200)
    ts = case.ts[-1] * np.concatenate([near, np.linspace(0, 1, 1001), 1 - near])
    exact = case.exact(ts)
    return float(np.max(np.abs(evaluate(ts) - exact)) / np.max(np.abs(exact)))


def by_isocline(case: Case) -> Callable[..., isocline.BVPSolution]:
    """As a function of the parameter and the options."""
    f, boundary = lambda t, y, p: case.f(jnp, t, y, p), lambda a, b, p: case.boundary(jnp, a, b, p)
    if case.unknowns is not None:
        f, boundary = (
            lambda t, y, p, unknowns: case.f(jnp, t, y, p, unknowns),
            lambda a, b, p, unknowns: case.boundary(jnp, a, b, p, unknowns),
        )
    return functools.partial(
        isocline.solve_bvp, f, boundary, case.ts, case.guess, unknowns=case.unknowns
    )


def by_scipy(case: Case, tol: float) -> Any:
    return scipy.integrate.solve_bvp(
        lambda t, y, *unknowns: case.f(np, t, y, case.parameter, *unknowns),
        lambda ya, yb, *unknowns: case.boundary(np, ya, yb, case.parameter, *unknowns),
        *(case.ts, case.guess.T, case.unknowns),
        tol=tol,
        max_nodes=100_000,
    )


def _calls(case: Case) -> dict[str, tuple[Callable[[], Any], float]]:
    """Each at the loosest tolerance that reaches the error, with the error that it has."""
    solve, calls = by_isocline(case), {}
    for tol in map(float, _TOLERANCES):
        ours = solve(case.parameter, rtol=tol, throw=False)
        if (error := error_of(case, lambda ts, own=ours: own.evaluate(ts)[:, 0])) <= ERROR:
            jitted = jax.jit(functools.partial(solve, rtol=tol, throw=False))
            calls[_OURS] = lambda: jitted(case.parameter).ys.block_until_ready(), error  # noqa: B023
            calls[_PLAIN] = functools.partial(solve, case.parameter, rtol=tol), error
            break
    for tol in _TOLERANCES:
        theirs = by_scipy(case, tol)
        error = error_of(case, lambda ts, own=theirs: own.sol(ts)[0])
        if theirs.success and error <= ERROR:
            calls[_SCIPY] = functools.partial(by_scipy, case, tol), error
            break
    return calls


def measure(settings: Settings) -> Results:
    results: Results = {}
    for name, make in CASES.items():
        log(f"solving {name}")
        with np.errstate(all="ignore"):
            calls = _calls(make())
            times = best_times([call for call, _ in calls.values()], 4 * settings.rounds)
        results[name] = {label: {"seconds": None} for label in (_OURS, _PLAIN, _SCIPY)}
        for (label, (_, error)), seconds in zip(calls.items(), times):
            results[name][label] = {"seconds": seconds, "error": error}
    return results


def describe(results: Results) -> str:
    method = f"At the loosest tolerance that gives an error of {ERROR:g}, from the same guess."
    return f"{method}\n\n{ratio_table(results, _OURS)}"


def plot(results: Results, folder: Path) -> None:
    plots.bars(results, "Time (s)", folder / "boundary.png")
