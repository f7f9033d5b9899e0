"""The same programs under Diffrax and under Isocline.

A program takes the library and returns a pytree. The structures, shapes, types and padding must be
equal, and the values close. Output at each step is compared only where the steps are fixed, and
`dt0` divides the interval, since Diffrax evens out the steps otherwise.
"""

import contextlib
import io
import re
import typing
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline
from isocline._absent import ABSENT

from ..support import sliced

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import diffrax
    import optimistix

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

Y0 = {"prey": jnp.array([2.0, 1.5]), "predators": jnp.array(1.0)}
TS = jnp.linspace(0.25, 1.75, 4)
EXPLICIT = "Euler Heun Midpoint Ralston Bosh3 Tsit5 Dopri5 Dopri8".split()
IMPLICIT = "ImplicitEuler Kvaerno3 Kvaerno4 Kvaerno5".split()
IMEX = "Sil3 KenCarp3 KenCarp4 KenCarp5".split()
PROGRAMS = {}


def program(rtol=1e-6):
    def register(function, name=None):
        PROGRAMS[name or function.__name__] = function, rtol
        return function

    return register


def ecology(t, y, rate):
    meetings = y["prey"] * y["predators"]
    return {
        "prey": rate * y["prey"] - meetings,
        "predators": meetings.mean() - y["predators"] + jnp.sin(t),
    }


def run(lib, field=ecology, y0=Y0, t0=0.0, t1=2.0, dt0=None, args=1.5, solver=None, **options):
    if dt0 is None:
        options.setdefault("stepsize_controller", lib.PIDController(rtol=1e-10, atol=1e-10))
    terms = lib.ODETerm(field) if callable(field) else field
    return lib.diffeqsolve(terms, solver or lib.Tsit5(), t0, t1, dt0, y0, args, **options)


def outcome(lib, sol, fixed=False):
    codes = ["successful", "event_occurred", "max_steps_reached", "dt_min_reached"]
    keys = ["num_steps", "num_accepted_steps", "num_rejected_steps", "max_steps"]
    return {
        "times": (sol.t0, sol.t1, sol.ts),
        "ys": sol.ys,
        "mask": sol.event_mask,
        "code": [sol.result == getattr(lib.RESULTS, code) for code in codes],
        "tests": [test(sol.result) for test in (lib.is_okay, lib.is_successful, lib.is_event)],
        "stats": [int(sol.stats[key]) for key in keys] if fixed else None,
        "absent": [x is None for x in (sol.interpolation, sol.controller_state, sol.made_jump)],
    }


def fixed_steps(name):
    def with_solver(lib):
        field, options = ecology, {}
        if name in IMEX:
            damping = lib.ODETerm(lambda t, y, args: jax.tree.map(lambda x: -3 * x, y))
            field = lib.MultiTerm(lib.ODETerm(ecology), damping)
        if name not in EXPLICIT:
            options = dict(root_finder=optimistix.Newton(1e-11, 1e-11), root_find_max_steps=40)
        solver, saveat = getattr(lib, name)(**options), lib.SaveAt(t0=True, steps=True)
        sol = run(lib, field, dt0=0.0625, solver=solver, saveat=saveat, max_steps=40)
        terms = lib.ODETerm(ecology)
        return outcome(lib, sol, fixed=True), solver.order(terms)

    return with_solver


for _name in EXPLICIT + IMPLICIT + IMEX:
    program(1e-12 if _name in EXPLICIT else 1e-8)(fixed_steps(_name), _name)


@program(1e-12)
def saving(lib):
    subs = {
        "thinned": lib.SubSaveAt(steps=3, t1=True),
        "norm": lib.SubSaveAt(t0=True, ts=TS, t1=True, fn=lambda t, y, args: t * y["prey"].sum()),
        "both": [lib.SubSaveAt(t1=True)],
    }
    sol = run(lib, dt0=0.25, saveat=lib.SaveAt(subs=subs, dense=True), max_steps=13)
    kinds = isinstance(sol, lib.Solution), isinstance(sol.interpolation, lib.DenseInterpolation)
    dense = sol.evaluate(0.3), sol.derivative(0.7), sol.evaluate(3.0)
    return outcome(lib, sol, fixed=True), dense, kinds, sol.interpolation.ts


@program()
def backwards_and_batched(lib):
    def one(t1):
        return outcome(lib, run(lib, t0=2.0, t1=t1, saveat=lib.SaveAt(ts=TS[::-1], t1=True)))

    return jax.vmap(one)(jnp.array([0.0, 0.1]))


@program(1e-12)
def step_to_and_limits(lib):
    saveat = lib.SaveAt(steps=True)
    grid = run(
        lib, stepsize_controller=lib.StepTo(jnp.array([0, 0.3, 1.1, 2])), saveat=saveat, max_steps=5
    )
    options = dict(stepsize_controller=lib.ConstantStepSize(), max_steps=3, throw=False)
    short = run(lib, dt0=0.25, saveat=lib.SaveAt(ts=TS, t1=True), **options)
    return outcome(lib, grid, fixed=True), outcome(lib, short, fixed=True)


@program()
def stiff_and_adaptive(lib):
    solver = lib.Kvaerno5(root_finder=lib.with_stepsize_controller_tols(lib.VeryChord)())
    controller = lib.PIDController(1e-9, 1e-9, pcoeff=0.3, icoeff=0.4, dtmax=0.5)
    return outcome(lib, run(lib, solver=solver, stepsize_controller=controller))


@program()
def jumps(lib):
    def field(t, y, args):
        return jnp.where(t < 0.7, 1.0, -2.0) - y

    inner = lib.PIDController(1e-10, 1e-10, jump_ts=jnp.array([0.7]))
    controller = lib.ClipStepSizeController(inner, step_ts=jnp.array([1.3, 0.2]))
    subs = lib.SubSaveAt(ts=TS), lib.SubSaveAt(steps=True)
    sol = run(lib, field, 1.0, stepsize_controller=controller, saveat=lib.SaveAt(subs=subs))
    return sol.ys[0], [jnp.any(sol.ts[1] == t) for t in (0.2, 1.3)], controller.rtol


def with_adjoint(name):
    def gradient(lib):
        options = {}
        if name == "BacksolveAdjoint":
            controller = lib.PIDController(1e-10, 1e-10, norm=lib.adjoint_rms_seminorm)
            options = dict(stepsize_controller=controller)

        def loss(y0, rate):
            adjoint, saveat = getattr(lib, name)(**options), lib.SaveAt(ts=TS)
            return run(lib, y0=y0, args=rate, adjoint=adjoint, saveat=saveat).ys["prey"].sum()

        mode = jax.jacfwd if name == "ForwardMode" else jax.grad
        return mode(loss, (0, 1))(Y0, jnp.array(1.5))

    return gradient


for _name in ["RecursiveCheckpointAdjoint", "ForwardMode", "DirectAdjoint", "BacksolveAdjoint"]:
    program()(with_adjoint(_name), _name)


@program()
def real_events(lib):
    def stopped(level):
        conditions = {
            "rises": lambda t, y, args, **kwargs: y["predators"] - level,
            "falls": lambda t, y, args, **kwargs: y["predators"] - 1.1,
            "late": lambda t, y, args, t1, **kwargs: t - 2 * t1,
        }
        directions = {"rises": True, "falls": False, "late": None}
        event = lib.Event(conditions, optimistix.Newton(1e-11, 1e-11), directions)
        sol = run(lib, event=event, saveat=lib.SaveAt(ts=TS, t1=True))
        return jnp.sum(jnp.where(jnp.isfinite(sol.ts), sol.ts, 0)), outcome(lib, sol)

    return jax.vmap(jax.grad(stopped, has_aux=True))(jnp.array([2.0, 2.5]))


@program(1e-12)
def boolean_events(lib):
    def stopped(level):
        conditions = [lambda t, y, args, **kwargs: y["predators"] > level] * 2
        saveat = lib.SaveAt(subs=[lib.SubSaveAt(t1=True), lib.SubSaveAt(t0=True, steps=True)])
        return outcome(
            lib, run(lib, dt0=0.25, event=lib.Event(conditions), saveat=saveat, max_steps=10)
        )

    return jax.vmap(stopped)(jnp.array([0.0, 2.0, 99.0]))


@program(1e-5)
def steady_state(lib):
    def at_rest(source):
        options = dict(adjoint=lib.ImplicitAdjoint(), max_steps=None, t1=jnp.inf, args=source)
        event = lib.Event(lib.steady_state_event(rtol=1e-8, atol=1e-8))
        sol = run(lib, lambda t, y, source: source - y**3, 1.0, event=event, **options)
        return sol.ys[0], lib.is_event(sol.result)

    return jax.value_and_grad(at_rest, has_aux=True)(jnp.array(8.0))


@program(1e-12)
def wrapped_and_paired_solvers(lib):
    saveat = lib.SaveAt(steps=True)
    halved = run(lib, dt0=0.25, solver=lib.HalfSolver(lib.Heun()), saveat=saveat, max_steps=9)
    terms = lib.ODETerm(lambda t, p, args: p + t), lib.ODETerm(lambda t, q, args: t - jnp.sin(q))
    options = dict(dt0=0.25, solver=lib.SemiImplicitEuler(), saveat=saveat, max_steps=9)
    paired = run(lib, terms, (1.0, 0.0), **options)
    return outcome(lib, halved, fixed=True), outcome(lib, paired, fixed=True)


@program(1e-9)
def by_hand(lib):
    def two_steps(solver):
        term, y = lib.ODETerm(ecology), Y0
        state = solver.init(term, 0.0, 0.1, y, 1.5)
        for t0, t1 in (0.0, 0.1), (0.1, 0.3):
            y, error, dense, state, result = solver.step(
                term, t0, t1, y, 1.5, state, made_jump=False
            )
        inside = solver.interpolation_cls(t0=0.1, t1=0.3, **dense).evaluate(0.15)
        # Diffrax's interpolant of a halved step is that of the whole one, and misses its end.
        inside = None if isinstance(solver, lib.HalfSolver) else inside
        orders = solver.order(term), solver.error_order(term)
        sizes = jax.tree.map(jnp.abs, error)
        return y, sizes, inside, orders, solver.func(term, 0.3, y, 1.5), lib.is_okay(result)

    return [two_steps(solver) for solver in (lib.Tsit5(), lib.Euler(), lib.HalfSolver(lib.Euler()))]


@program()
def resuming(lib):
    saveat = lib.SaveAt(t1=True, solver_state=True, controller_state=True, made_jump=True)
    first = run(lib, t1=1.0, saveat=saveat)
    handed = {
        name: getattr(first, name) for name in ("solver_state", "controller_state", "made_jump")
    }
    second = run(lib, y0=jax.tree.map(lambda y: y[0], first.ys), t0=1.0, saveat=saveat, **handed)
    return outcome(lib, second), second.made_jump


@program(1e-12)
def data(lib):
    ts = jnp.array([0.0, 0.5, 0.7, 1.5, 2.0])
    whole = {"u": jnp.sin(ts), "v": jnp.outer(ts**2, jnp.array([1.0, -2.0]))}
    gappy = whole["v"].at[2, 0].set(jnp.nan).at[4, 1].set(jnp.nan)
    paths = [
        lib.LinearInterpolation(ts, whole),
        lib.CubicInterpolation(ts, lib.backward_hermite_coefficients(ts, whole)),
    ]
    reads = [
        (
            p.t0,
            p.t1,
            p.evaluate(0.6),
            p.evaluate(2.2),
            p.derivative(0.5),
            p.derivative(0.5, left=False),
        )
        for p in paths
    ]
    filled = lib.linear_interpolation(ts, gappy, fill_forward_nans_at_end=True)
    filled = filled, lib.LinearInterpolation(ts, filled).evaluate(0.1, 1.7)
    driven = run(lib, lambda t, y, _: paths[1].evaluate(t)["u"] - y, 0.0, dt0=0.25).ys
    return reads, filled, lib.rectilinear_interpolation(ts, gappy), driven


@program(0)
def meters(lib):
    with (
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.redirect_stderr(io.StringIO()) as bar,
    ):
        for meter in lib.NoProgressMeter(), lib.TextProgressMeter(0.3), lib.TqdmProgressMeter(2):
            run(lib, dt0=0.25, solver=lib.Euler(), progress_meter=meter).ts.block_until_ready()
            jax.effects_barrier()
    return [float(line.rstrip("%")) for line in text.getvalue().split()], "100" in bar.getvalue()


@program(0)
def terms_and_kinds(lib):
    term = lib.ODETerm(lambda t, y, args: -y)
    both, y = lib.MultiTerm(term, term), jnp.ones(2)
    products = [
        (t.vf(0.0, y, None), t.vf_prod(0.0, y, None, t.contr(0.0, 0.5))) for t in (term, both)
    ]
    path = lib.LinearInterpolation(TS, TS)
    things = [term, lib.Euler(), lib.Tsit5(), lib.Kvaerno3(), lib.HalfSolver(lib.Euler()), path]
    things += [
        lib.ConstantStepSize(),
        lib.PIDController(1, 1),
        lib.ImplicitAdjoint(),
        lib.NoProgressMeter(),
    ]
    kinds = [
        *(lib.AbstractTerm, lib.AbstractSolver, lib.AbstractAdaptiveSolver, lib.AbstractESDIRK),
        *(lib.AbstractImplicitSolver, lib.AbstractAdjoint, lib.AbstractProgressMeter),
        *(lib.AbstractStepSizeController, lib.AbstractAdaptiveStepSizeController),
        *(lib.AbstractPath, lib.AbstractGlobalInterpolation),
    ]
    weights = dict(b_sol=np.array([0.5, 0.5]), b_error=np.array([0.5, -0.5]))
    tableau = lib.ButcherTableau(c=np.ones(1), a_lower=(np.ones(1),), **weights)
    read = tableau.c, tableau.b_sol, tableau.b_error, tableau.a_lower
    return products, [[isinstance(thing, kind) for kind in kinds] for thing in things], read


@program(0)
def term_structures(lib):
    any_term = lib.AbstractTerm
    forms = [any_term, (any_term, any_term), lib.MultiTerm[tuple[any_term, any_term]]]
    paired = lib.SemiImplicitEuler()
    solvers = [lib.Tsit5, lib.Kvaerno5(), lib.KenCarp3(), paired, lib.HalfSolver(paired)]
    annotation = lib.ODETerm[jax.Array]
    is_term = typing.get_origin(annotation) is lib.ODETerm, isinstance(annotation(max), any_term)
    return [forms.index(solver.term_structure) for solver in solvers], is_term


@program(1e-12)
def controllers_by_hand(lib):
    term, solver = lib.ODETerm(ecology), lib.Heun()

    def two_decisions(controller, dt0):
        end, state = controller.init(term, 0.0, 2.0, Y0, dt0, 1.5, solver.func, 2)
        error = jax.tree.map(jnp.zeros_like, Y0)
        keep, t0, t1, *rest = controller.adapt_step_size(0.0, end, Y0, Y0, 1.5, error, 2, state)
        return end, keep, t0, t1, rest[0], lib.is_okay(rest[-1])

    return [
        two_decisions(lib.PIDController(1e-3, 1e-3, dtmax=1.0), 0.25),
        two_decisions(lib.ConstantStepSize(), 0.25),
        two_decisions(lib.StepTo(jnp.array([0, 0.3, 1.1, 2])), None),
    ]


QUICK = ["terms_and_kinds", "term_structures"]
# Diffrax is slow to compile and its version is pinned, so CI compares a few programs.
THOROUGH = (
    "Dopri5 saving backwards_and_batched real_events boolean_events by_hand data meters".split()
)


def assert_agree(function, rtol):
    ours, theirs = function(isocline), function(diffrax)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for (path, own), other in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs)):
        where = jax.tree_util.keystr(path)
        np.testing.assert_allclose(own, other, rtol, rtol * 1e-3, err_msg=where, strict=True)


@sliced("name", PROGRAMS, quick=QUICK, thorough=THOROUGH)
def test_both_libraries_agree(name):
    assert_agree(*PROGRAMS[name])


def test_every_name_of_diffrax_is_compared_or_explained():
    names = {name for name in dir(diffrax) if not name.startswith("_")} - {"importlib"}
    files = Path(__file__).parent.glob("test_diffrax*.py")
    compared = set(re.findall(r"lib\.(\w+)", "".join(map(Path.read_text, files)))) | PROGRAMS.keys()
    assert names & set(isocline.__all__) <= compared
    assert names - set(isocline.__all__) == ABSENT.keys()


def test_an_absent_name_says_what_to_use():
    with pytest.raises(AttributeError, match=r"Event\(steady_state_event"):
        _ = isocline.SteadyStateEvent
    with pytest.raises(ImportError, match="DiagonalControlTerm"):
        from isocline import WeaklyDiagonalControlTerm  # noqa: F401
    assert not hasattr(isocline, "AbstractSRK") and not hasattr(isocline, "anything")
