"""The linear algebra suite: `isocline.linalg` beside `jax.numpy.linalg`, jitted, in float64."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from isocline import linalg

from .report import Results, duration_cell, log, ratio_table, table
from .settings import LINEAR_ALGEBRA, Settings
from .timing import best_times

TITLE = "Linear algebra"
JAX, AUTO, PORTABLE = "jnp.linalg", "Isocline auto", "Isocline portable"
FUNCTIONS = "eig eigvals eigh svd qr cholesky solve inv det slogdet lstsq".split()

Size = tuple[int, int]  # the batch, or 1 for none, and n
SINGLE = [(1, n) for n in (2, 8, 32, 128, 256)]
BATCHES = [(1000, n) for n in (2, 4, 8)]
LARGE_BATCHES = [(10_000, n) for n in (2, 3, 4)]


def _name(function: str, size: Size) -> str:
    return f"{function}, {_label(size)}"


def _label(size: Size) -> str:
    batch, n = size
    return f"n = {n}" if batch == 1 else f"{batch} of n = {n}"


def _slowdown(row: dict[str, dict[str, Any]], ours: str) -> float:
    return row[ours]["seconds"] / row[JAX]["seconds"]


@dataclass(frozen=True)
class Limit:
    """A `figure` of the results that should be at most `limit`."""

    problems: tuple[str, ...]
    words: str
    limit: float
    figure: Callable[[Results], float]

    def statement(self) -> tuple[str, str]:
        return self.words, f"at most {self.limit:g}"

    def verdict(self, results: Results) -> tuple[str, str]:
        if not results:
            return "", "not measured"
        measured = self.figure(results)
        return f"{measured:.3g}", "met" if measured <= self.limit else "**missed**"


def _slowest(ours: str, functions: list[str], sizes: list[Size], limit: float) -> Limit:
    def worst(results: Results) -> float:
        return max(_slowdown(results[_name(f, size)], ours) for f in functions for size in sizes)

    words = f"{ours} over {JAX}, worst time ratio"
    return Limit((*functions, *map(_label, sizes)), words, limit, worst)


def _growth(key: str, limit: float) -> Limit:
    def exponent(results: Results) -> float:
        small, large = (results[_name("eig", (1, n))][PORTABLE][key] for n in (32, 256))
        return math.log(large / small, 256 / 32)

    return Limit(("eig", "n = 32 to 256"), f"{PORTABLE}, power of n in {key}", limit, exponent)


TARGETS = (
    *(_slowest(AUTO, [function], SINGLE + BATCHES, 1.3) for function in FUNCTIONS),
    _slowest(PORTABLE, ["eig"], BATCHES, 3),
    _slowest(PORTABLE, ["eig"], [(1, 32)], 10),
    _slowest(PORTABLE, ["eig"], [(1, 128), (1, 256)], 30),
    _slowest(PORTABLE, ["solve"], LARGE_BATCHES, 0.5),
    _growth("seconds", 3),
    _growth("compile_seconds", 0.15),  # a rise of 37%, which is the noise of one compilation
)


def measure(settings: Settings) -> Results:
    if LINEAR_ALGEBRA not in settings.problems:
        return {}
    results: Results = {}
    for function in FUNCTIONS:
        for size in SINGLE + BATCHES + LARGE_BATCHES * (function == "solve"):
            log(f"timing {_name(function, size)}")
            results[_name(function, size)] = _measure_one(function, size, settings)
    return results


def _measure_one(function: str, size: Size, settings: Settings) -> dict[str, dict[str, float]]:
    theirs = getattr(jnp.linalg, function)
    if function == "lstsq" and size[0] > 1:
        theirs = jax.vmap(theirs)
    routes = {JAX: theirs, AUTO: getattr(linalg, function)}
    if function in ("eig", "solve") or settings.only_for is None:
        routes[PORTABLE] = functools.partial(routes[AUTO], method="portable")

    arguments, calls, row = _arguments(function, size), [], {}
    for label, route in routes.items():
        start, run = time.perf_counter(), jax.jit(route)
        run.lower(*arguments).compile()
        row[label] = {"compile_seconds": time.perf_counter() - start}
        calls.append(lambda run=run: jax.block_until_ready(run(*arguments)))
        calls[-1]()
    for label, seconds in zip(routes, best_times(calls, 3 * settings.rounds)):
        row[label]["seconds"] = seconds
    return row


def _arguments(function: str, size: Size) -> list[jax.Array]:
    batch, n = size
    random, leading = np.random.default_rng(n), (batch,) * (batch > 1)
    a = random.normal(size=(*leading, n, n))
    if function in ("eigh", "cholesky"):
        a = a @ np.swapaxes(a, -1, -2) + np.eye(n)
    right = [random.normal(size=(*leading, n, 1))] * (function in ("solve", "lstsq"))
    return [jnp.asarray(x) for x in (a, *right)]


def describe(results: Results) -> str:
    sizes = SINGLE + BATCHES
    auto = table(
        ["auto over jnp.linalg", *map(_label, sizes)],
        (
            [function, *(f"{_slowdown(results[_name(function, s)], AUTO):.2f}" for s in sizes)]
            for function in FUNCTIONS
        ),
    )
    compiles = (results[_name("eig", size)][PORTABLE]["compile_seconds"] for size in sizes)
    compile_times = table(
        ["Compile time", *map(_label, sizes)], [["portable eig", *map(duration_cell, compiles)]]
    )
    note = "Here each ratio is Isocline's time over JAX's, with the default checks (`throw=True`)."
    return "\n\n".join([note, auto, compile_times, ratio_table(results, JAX)])


def plot(results: Results, folder: Path) -> None:
    """The tables say it all."""
