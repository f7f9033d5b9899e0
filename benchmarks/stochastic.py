"""Stochastic and controlled equations, by the same method and step in both libraries."""

import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from . import plots
from .report import Results, Target, log, ratio_table
from .settings import NEURAL_CDE, SDES, Settings
from .solvers import JAX_LIBRARIES, LIBRARY_NAMES
from .timing import best_times

TITLE = "Stochastic and controlled equations"
PATHS, STEPS, RATE, VOLATILITY = 1024, 1000, 1.0, 0.5
SERIES, SAMPLES, CHANNELS = 32, 100, 3
_LABELS = {name: f"{LIBRARY_NAMES[name]} vmap" for name in JAX_LIBRARIES}
_OURS, _PEER = _LABELS["isocline"], _LABELS["diffrax"]
_PRECISIONS = "float32", "float64"
_STANDARD_ERRORS = 5  # by which a sample's moment may miss its closed form
_GRADIENT_SLACK = 0.1  # about four standard errors


class _Model(NamedTuple):
    """`dy = drift(y, rate) dt + volatility dW`, from ones at t = 0 to t = 1."""

    shape: tuple[int, ...]
    drift: Callable
    observed: Callable  # quantities of the last state
    expected: Callable  # their means, from the rate and the volatility


def _moments(rate: jax.Array, volatility: jax.Array) -> list[jax.Array]:
    """The mean and the mean square of the Ornstein-Uhlenbeck process."""
    mean = jnp.exp(-rate)
    return [mean, mean**2 + volatility**2 * (1 - mean**2) / (2 * rate)]


def _coupled_moments(rate: jax.Array, volatility: jax.Array) -> list[jax.Array]:
    mean, square = _moments(rate, volatility)
    return [mean + (mean - mean**2) / rate, square]


# In the second, the product of two such processes drives a third.
_MODELS = dict(
    zip(
        SDES,
        [
            _Model((), lambda y, rate: -rate * y, lambda y: [y, y**2], _moments),
            _Model(
                (3,),
                lambda y, rate: jnp.stack([0, 0, y[0] * y[1]]) - rate * y,
                lambda y: [y[2], y[0] ** 2],
                _coupled_moments,
            ),
        ],
    )
)


class _Paths(NamedTuple):
    problem: str
    method: str
    precision: str
    is_gradient: bool = False
    is_unsafe: bool = False

    @property
    def title(self) -> str:
        extras = ["gradient"] * self.is_gradient + ["unsafe path"] * self.is_unsafe
        return ", ".join([self.problem, self.method, *extras, self.precision])

    def program(self, library: ModuleType) -> tuple[Callable, tuple]:
        model, dt = _MODELS[self.problem], 1 / STEPS
        area = library.SpaceTimeLevyArea if self.method == "ShARK" else library.BrownianIncrement
        matrix = jnp.eye(*model.shape) if model.shape else 1.0

        def observed(parameters: jax.Array, key: jax.Array) -> jax.Array:
            if self.is_unsafe:  # Diffrax's default adjoint refuses this path
                path = library.UnsafeBrownianPath(model.shape, key, area)
                options = {"adjoint": library.ForwardMode()}
            else:
                path = library.VirtualBrownianTree(0.0, 1.0, dt / 2, model.shape, key, area)
                options = {}
            terms = library.MultiTerm(
                library.ODETerm(lambda t, y, args: model.drift(y, args[0])),
                library.ControlTerm(lambda t, y, args: args[1] * matrix, path),
            )
            solution = library.diffeqsolve(
                *(terms, getattr(library, self.method)(), 0.0, 1.0, dt),
                *(jnp.ones(model.shape), parameters),
                max_steps=STEPS + 1,
                **options,
            )
            return jnp.stack(model.observed(solution.ys[0]))

        sample = jax.vmap(observed, (None, 0))
        gradient = jax.grad(lambda *inputs: sample(*inputs).mean(axis=0).sum())
        inputs = jnp.array([RATE, VOLATILITY]), jax.random.split(jax.random.key(0), PATHS)
        return gradient if self.is_gradient else sample, inputs

    def check(self, outputs: dict[str, Any]) -> None:
        """The libraries draw other samples, so each is compared with the closed form."""
        expected, parameters = _MODELS[self.problem].expected, jnp.array([RATE, VOLATILITY])
        for label, found in outputs.items():
            if self.is_gradient:
                exact, slack = jax.grad(lambda p: sum(expected(*p)))(parameters), _GRADIENT_SLACK
            else:
                exact = np.array(expected(*parameters))
                found, slack = found.mean(0), _STANDARD_ERRORS * found.std(0) / PATHS**0.5
            if found.dtype != self.precision or not np.all(np.abs(found - exact) < slack):
                raise RuntimeError(f"{label} gave {found!r} for {self.title}, and not {exact}.")


class _Training(NamedTuple):
    """The loss of a neural CDE on a batch of series, and its gradient in the weights."""

    hidden: int
    width: int
    precision: str
    is_adaptive: bool = False
    problem: str = NEURAL_CDE

    @property
    def title(self) -> str:
        method = "Tsit5 on to_ode()" if self.is_adaptive else "Heun"
        return (
            f"{self.problem}, state {self.hidden}, width {self.width}, {method}, {self.precision}"
        )

    def program(self, library: ModuleType) -> tuple[Callable, tuple]:
        keys = jax.random.split(jax.random.key(0), 3)
        layers = (
            eqx.nn.Linear(CHANNELS, self.hidden, key=keys[0]),
            eqx.nn.MLP(
                *(self.hidden, self.hidden * CHANNELS, self.width, 1, jax.nn.softplus, jnp.tanh),
                key=keys[1],
            ),
            eqx.nn.Linear(self.hidden, "scalar", key=keys[2]),
        )
        weights, rest = eqx.partition(layers, eqx.is_array)

        def predicted(weights: Any, ts: jax.Array, coefficients: tuple) -> jax.Array:
            first, network, last = eqx.combine(weights, rest)
            path = library.CubicInterpolation(ts, coefficients)
            term = library.ControlTerm(lambda t, y, _: network(y).reshape(-1, CHANNELS), path)
            if self.is_adaptive:
                method = term.to_ode(), library.Tsit5(), 0.0, 1.0, None
                options = {"stepsize_controller": library.PIDController(1e-3, 1e-6)}
            else:
                method = term, library.Heun(), 0.0, 1.0, 1 / SAMPLES
                options = {"max_steps": SAMPLES + 1}
            return last(library.diffeqsolve(*method, first(path.evaluate(0.0)), **options).ys[0])

        def loss(weights: Any, ts: jax.Array, coefficients: tuple, turns: jax.Array) -> jax.Array:
            found = jax.vmap(predicted, (None, 0, 0))(weights, ts, coefficients)
            return jnp.mean((found - turns) ** 2)

        ts, values, turns = map(jnp.asarray, _spirals())
        coefficients = jax.vmap(library.backward_hermite_coefficients)(ts, values)
        return jax.value_and_grad(loss), (weights, ts, coefficients, turns)

    def check(self, outputs: dict[str, Any]) -> None:
        """Fixed steps agree but for rounding. Adaptive ones differ, and so do their errors."""
        slack = 0.1 if self.is_adaptive else np.finfo(self.precision).eps ** 0.5
        first, *others = (
            (value, np.concatenate([np.ravel(own) for own in jax.tree.leaves(gradient)]))
            for value, gradient in outputs.values()
        )
        for other in others:
            misses = [np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(first, other)]
            if not np.max(misses) < slack:
                raise RuntimeError(f"The loss and gradient of {self.title} differ by {misses}.")


def _spirals() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Irregular times from 0 to 1, the channels at those, and which way each spiral turns."""
    rng = np.random.default_rng(0)
    ts = np.cumsum(rng.uniform(0.2, 1.8, (SERIES, SAMPLES)), axis=1)
    ts = (ts - ts[:, :1]) / (ts[:, -1:] - ts[:, :1])
    turns, phases = rng.choice([-1.0, 1.0], (SERIES, 1)), rng.uniform(0, 2 * np.pi, (SERIES, 1))
    points = np.exp(-ts + 1j * (phases + 4 * np.pi * turns * ts))
    return ts, np.stack([ts, points.real, points.imag], axis=-1), turns[:, 0]


def _cases() -> Iterator[tuple[_Paths | _Training, float | None]]:
    """Each with the speed-up that is asked of it."""
    for problem in SDES:
        for method in "Euler", "ShARK":
            for is_gradient in False, True:
                yield from ((_Paths(problem, method, own, is_gradient), 10) for own in _PRECISIONS)
    yield from ((_Paths(SDES[0], "Euler", own, is_unsafe=True), None) for own in _PRECISIONS)
    for is_adaptive in False, True:
        for sizes in (8, 32), (32, 128):
            yield from ((_Training(*sizes, own, is_adaptive), 1) for own in _PRECISIONS)


TARGETS = tuple(Target((case.title,), (_OURS,), (_PEER,), gain) for case, gain in _cases() if gain)


def measure(settings: Settings) -> Results:
    libraries = [name for name in JAX_LIBRARIES if name in settings.libraries]
    return {
        case.title: _timed(case, libraries, settings.rounds)
        for case, gain in _cases()
        if libraries and case.problem in settings.problems and (gain or settings.only_for is None)
    }


def describe(results: Results) -> str:
    note = (
        f"{PATHS:,} paths of {STEPS:,} steps under `vmap`, each on a tree whose `tol` is half a "
        f"step. The neural CDE's loss and gradient are for {SERIES} series of {SAMPLES} samples: "
        f"by {SAMPLES} steps of Heun's method, or by Tsit5 at an `rtol` of 1e-3."
    )
    return f"{note}\n\n{ratio_table(results, _OURS)}"


def plot(results: Results, folder: Path) -> None:
    plots.bars(results, "Time (s)", folder / "stochastic.png")


def _timed(case: _Paths | _Training, libraries: list[str], rounds: int) -> dict:
    log(f"timing {case.title}")
    with jax.enable_x64(case.precision == "float64"), warnings.catch_warnings():
        # The usual form of a neural CDE does not step to the knots of its spline.
        warnings.filterwarnings("ignore", "The vector field switches with time")
        calls = {}
        for name in libraries:
            function, inputs = case.program(importlib.import_module(name))
            calls[_LABELS[name]] = functools.partial(_finished, jax.jit(function), inputs)
        case.check({label: call() for label, call in calls.items()})
        times = best_times(list(calls.values()), rounds)
    return {label: {"seconds": time} for label, time in zip(calls, times)}


def _finished(function: Callable, inputs: tuple) -> Any:
    return jax.block_until_ready(function(*inputs))
