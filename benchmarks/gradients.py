"""The gradient suite: each library's default adjoint, at equal tolerance."""

import contextlib
import importlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import isocline

from . import plots, timing
from .problems import PROBLEMS, REFERENCES
from .report import MemoryTarget, Results, Target, duration_cell, log, table
from .settings import LARGE_STATE, NEURAL_ODE, Settings
from .solvers import Solver

TITLE = "Gradients"
NEURAL_SOLVE = f"{NEURAL_ODE} (solve only)"
_OURS, _UNCONTROLLED = ("Isocline Rodas5P", "Isocline Tsit5"), "Isocline without error control"
TARGETS = (
    Target(("robertson",), ("Isocline Rodas5P",), ("Diffrax Kvaerno5",), 40),
    Target(("hires",), ("Isocline Rodas5P",), ("Diffrax Kvaerno5",), 40),
    Target(("lorenz",), ("Isocline Tsit5",), ("Diffrax Tsit5",), 3),
    Target((NEURAL_ODE,), ("Isocline Tsit5",), ("Diffrax Tsit5",), 1.5),
    Target((NEURAL_SOLVE,), ("Isocline Tsit5",), ("Diffrax Tsit5",), 1),
    Target(("robertson", "hires", "lorenz", NEURAL_ODE), _OURS, (_UNCONTROLLED,), 1 / 1.3),
    MemoryTarget(LARGE_STATE, "Isocline Tsit5", megabytes=300),
)
# Both libraries' default. Diffrax sizes its checkpoints by it, so a lavish limit would be unfair.
MAX_STEPS = 4096
_RTOLS = {"robertson": 1e-6, "hires": 1e-6, "lorenz": 1e-8}
_STIFF_SOLVERS = (
    Solver("isocline", "Rodas5P", stiff=True),
    Solver("diffrax", "Kvaerno5", stiff=True),
)
_NON_STIFF_SOLVERS = (
    Solver("isocline", "Tsit5", stiff=False),
    Solver("diffrax", "Tsit5", stiff=False),
)


@dataclass(frozen=True)
class Case:
    """`loss(y(t1))` of one solve from time zero, as a function of `args`."""

    name: str
    field: Callable
    y0: np.ndarray
    args: Any
    t1: float
    loss: Callable[[jax.Array], jax.Array]
    tolerances: dict[str, float] | None  # or None for constant steps of `dt0`
    dt0: float | None = None
    stiff: bool = False
    differentiate: bool = True
    timed: bool = True  # or only compiled, for its memory
    reference_gradient: list[float] | None = None


def measure(settings: Settings) -> Results:
    results: Results = {}
    timed_results, calls = [], []
    for case in _cases(settings):
        for solver in _STIFF_SOLVERS if case.stiff else _NON_STIFF_SOLVERS:
            if solver.library not in settings.libraries:
                continue
            variants: dict[str, dict] = {solver.label: {}}
            if solver.library == "isocline" and case.tolerances and case.differentiate:
                adjoint = isocline.RecursiveCheckpointAdjoint(error_control=False)
                variants[_UNCONTROLLED] = {"adjoint": adjoint}
            for label, options in variants.items():
                log(f"compiling {case.name} with {label}")
                result, call = _prepare(case, solver, **options)
                results.setdefault(case.name, {})[label] = result
                if call is not None:
                    timed_results.append(result)
                    calls.append(call)
    log(f"timing {len(calls)} calls in {settings.rounds} rounds")
    for result, seconds in zip(timed_results, timing.best_times(calls, settings.rounds)):
        result["seconds"] = seconds
    return results


def describe(results: Results) -> str:
    def rows() -> Iterator[list[str]]:
        for name, row in results.items():
            ours = next((row[label] for label in row if label.startswith("Isocline")), {})
            for label, result in row.items():
                seconds, base = result["seconds"], None if result is ours else ours.get("seconds")
                untimed = "failed" if "steps" in result else "not run"
                yield [
                    name,
                    label,
                    untimed if seconds is None else duration_cell(seconds, base),
                    f"{result['error']:.1e}" if "error" in result else "",
                    f"{result['steps']} ({result['rejected']})" if "steps" in result else "",
                    f"{result['temporary_bytes'] / 1e6:.2f} MB",
                ]

    note = (
        "The gradient in `args` of a loss on `y(t1)`, solve included, by each library's default "
        f"adjoint: jitted, with `throw=False`, `max_steps={MAX_STEPS}` and default controller "
        "gains. In brackets: each time divided by Isocline's on that problem. "
        "robertson and hires have `rtol=1e-6`, and lorenz 1e-8. The error is the largest relative "
        f"error of any component of the gradient. {NEURAL_ODE} is float32, with 256 x 4 states, "
        "two hidden layers of 64, `rtol=1e-3` and `atol=1e-6`; the others are float64. "
        f"{LARGE_STATE} has 100,000 states and 1,000 constant steps, and is only compiled. "
        "Temporaries are the compiler's `temp_size_in_bytes`."
    )
    header = ["Problem", "Solver", "Time", "Error", "Steps (of them rejected)", "Temporaries"]
    return "\n\n".join([note, table(header, rows())])


def plot(results: Results, folder: Path) -> None:
    timed = {
        name: row
        for name, row in results.items()
        if all(result["seconds"] is not None for result in row.values())
    }
    if timed:
        plots.bars(timed, "Time for a gradient (s)", folder / "gradients.png", scale="log")


def _cases(settings: Settings) -> Iterator[Case]:
    for name in dict.fromkeys(settings.problems):
        if name in _RTOLS:
            yield _published_case(name)
        elif name == NEURAL_ODE:
            yield _neural_case(NEURAL_ODE, differentiate=True)
            yield _neural_case(NEURAL_SOLVE, differentiate=False)
        elif name == LARGE_STATE:
            yield _large_case()


def _published_case(name: str) -> Case:
    problem, reference = PROBLEMS[name], REFERENCES[name]
    assert problem.t0 == 0
    weights = np.array(reference.get("loss_weights", np.ones_like(problem.y0)))
    return Case(
        name,
        problem.f,
        problem.y0,
        problem.args,
        problem.t1,
        loss=lambda y: weights @ y,
        tolerances={"rtol": _RTOLS[name], "atol": problem.atol_scale * _RTOLS[name]},
        stiff=problem.stiff,
        reference_gradient=reference.get("grad_args"),
    )


def _neural_case(name: str, differentiate: bool) -> Case:
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float) -> np.ndarray:
        return rng.normal(0, scale, shape).astype(np.float32)

    def field(t: jax.Array, y: jax.Array, layers: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
        for weights, bias in layers[:-1]:
            y = jnp.tanh(y @ weights + bias)
        weights, bias = layers[-1]
        return y @ weights + bias

    layers = [
        (normal(fan_in, fan_out, scale=fan_in**-0.5), normal(fan_out, scale=0.1))
        for fan_in, fan_out in itertools.pairwise((4, 64, 64, 4))
    ]
    return Case(
        name,
        field,
        normal(256, 4, scale=1),
        layers,
        t1=10.0,
        loss=_mean_square,
        tolerances={"rtol": 1e-3, "atol": 1e-6},
        differentiate=differentiate,
    )


def _large_case() -> Case:
    def reaction_diffusion(t: jax.Array, y: jax.Array, args: jax.Array) -> jax.Array:
        diffusion, growth = args
        return diffusion * (jnp.roll(y, 1) - 2 * y + jnp.roll(y, -1)) + growth * y * (1 - y)

    # A power of two, so that rounding cannot add a step.
    dt0 = 2.0**-8
    return Case(
        LARGE_STATE,
        reaction_diffusion,
        np.random.default_rng(0).uniform(size=100_000),
        np.array([1.0, 0.5]),
        t1=1000 * dt0,
        loss=_mean_square,
        tolerances=None,
        dt0=dt0,
        timed=False,
    )


def _mean_square(y: jax.Array) -> jax.Array:
    return jnp.mean(y**2)


def _prepare(
    case: Case, solver: Solver, **options: Any
) -> tuple[dict[str, Any], Callable[[], Any] | None]:
    """All of a result but its time, and the call to time if there is one."""
    # With x64 left on, a library could keep times and step sizes in float64, or promote the state.
    with _x64(case.y0.dtype == np.float64):
        inputs = jax.device_put((case.args, case.y0))
        compiled = jax.jit(_program(case, solver, options)).lower(*inputs).compile()
    result = {"seconds": None, "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes}
    if not case.timed:
        return result, None

    answer, (succeeded, steps, rejected) = compiled(*inputs)
    result.update(steps=int(steps), rejected=int(rejected))
    leaves = jax.tree.leaves(answer)
    assert all(leaf.dtype == case.y0.dtype for leaf in leaves)
    if not (succeeded and all(np.isfinite(leaf).all() for leaf in leaves)):
        return result, None
    if case.reference_gradient is not None:
        result["error"] = float(np.max(np.abs(np.asarray(answer) / case.reference_gradient - 1)))
    return result, lambda: jax.block_until_ready(compiled(*inputs)[0])


def _program(case: Case, solver: Solver, options: dict) -> Callable:
    """A new function `(args, y0) -> (gradient or loss, (succeeded, steps, rejected steps))`."""
    library = importlib.import_module(solver.library)

    def loss(args: Any, y0: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        solution = library.diffeqsolve(
            library.ODETerm(case.field),
            getattr(library, solver.method)(),
            t0=0.0,
            t1=case.t1,
            dt0=case.dt0,
            y0=y0,
            args=args,
            stepsize_controller=library.PIDController(**case.tolerances)
            if case.tolerances
            else library.ConstantStepSize(),
            max_steps=MAX_STEPS,
            throw=False,
            **options,
        )
        succeeded = solution.result == library.RESULTS.successful
        steps, rejected = solution.stats["num_steps"], solution.stats["num_rejected_steps"]
        return case.loss(solution.ys[-1]), (succeeded, steps, rejected)

    return jax.grad(loss, has_aux=True) if case.differentiate else loss


@contextlib.contextmanager
def _x64(enabled: bool) -> Iterator[None]:
    # JAX's own context manager has moved between releases.
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", enabled)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)
