"""Stochastic and controlled programs under Diffrax and under Isocline, on the same controls.

The two libraries draw other samples from a key, so each is given a `Tabulated` path, or both the
same tree.
"""

import contextlib
import functools
import inspect
import io
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline

from ..support import close, sliced
from .test_diffrax import assert_agree, outcome

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import diffrax
    import lineax

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:`LeapfrogMidpoint` is not marked"
)

KEY, DT, Y0 = jax.random.key(1), 0.125, jnp.array([0.6, -0.4])
PROGRAMS = {}


def program(function, name=None):
    PROGRAMS[name or function.__name__] = function
    return function


def solvers(lib):
    """By what they need of the noise."""
    return dict(
        general=[
            *(lib.Euler, lib.Heun, lib.Midpoint, lib.Ralston, lib.EulerHeun, lib.ItoMilstein),
            *(lib.StratonovichMilstein, lib.ReversibleHeun, lib.LeapfrogMidpoint),
            *(lib.GeneralShARK, lib.SlowRK, lib.SPaRK),
        ],
        additive=[lib.SEA, lib.SRA1, lib.ShARK],
        langevin=[lib.ALIGN, lib.ShOULD, lib.QUICSORT],
    )


KINDS = {own.__name__: kind for kind, some in solvers(isocline).items() for own in some}
# Diffrax does not say what this one does with noise.
DECLARED = {name: kind for name, kind in KINDS.items() if name != "LeapfrogMidpoint"}


@functools.cache
def tabulated_class(lib):
    class Tabulated(lib.AbstractBrownianPath):
        """The running sums of W, H and K over steps of `DT`. Only W's add up over several."""

        areas: tuple
        levy_area: type = eqx.field(static=True, default=lib.SpaceTimeTimeLevyArea)
        t0: float = 0.0
        t1: float = 1.0

        def evaluate(self, t0, t1=None, left=True, use_levy=False):
            start, end = (jnp.round(t / DT).astype(int) for t in (t0, t1))
            areas = jax.tree.map(lambda own: own[end] - own[start], self.areas)
            return self.levy_area(jnp.asarray(t1 - t0, float), *areas) if use_levy else areas[0]

    return Tabulated


def tabulated(lib, like=jnp.zeros(3), seed=0):
    rng = np.random.default_rng(seed)

    def drawn(variance):
        steps = jax.tree.map(lambda x: rng.normal(0, variance**0.5, (9, *x.shape)), like)
        return jax.tree.map(lambda own: jnp.array(np.cumsum(own, axis=0)), steps)

    return tabulated_class(lib)(tuple(map(drawn, (DT, DT / 12, DT / 720))))


def drift(t, y, rate):
    return jax.tree.map(lambda x: jnp.sin(t + x.sum()) - rate * x, y)


def general(t, y, rate):
    return 0.4 * jnp.cos(jnp.outer(y[::-1], jnp.arange(3.0)) + rate * t + y[0])


def additive(t, y, rate):
    return 0.4 * jnp.cos(jnp.arange(6.0).reshape(2, 3) + rate * t)


def langevin_terms(lib, x, gamma, u):
    def grad_f(x, rate):
        return jax.tree.map(lambda own: rate * own + jnp.sin(own.sum()), x)

    return lib.MultiTerm(
        lib.UnderdampedLangevinDriftTerm(gamma, u, grad_f),
        lib.UnderdampedLangevinDiffusionTerm(gamma, u, tabulated(lib, x)),
    )


def problem(lib, kind):
    if kind == "langevin":
        return langevin_terms(lib, Y0, jnp.array([2.0, 11.0]), 1.5), (Y0, -Y0)
    field = general if kind == "general" else additive
    return lib.MultiTerm(lib.ODETerm(drift), lib.ControlTerm(field, tabulated(lib))), Y0


def run(lib, terms, y0, solver, rate=0.7, t0=0.0, t1=1.0, dt0=DT, **options):
    options = dict(saveat=lib.SaveAt(t0=True, steps=True), max_steps=10) | options
    return lib.diffeqsolve(terms, solver, t0, t1, dt0, y0, rate, **options)


def made(lib, name):
    # Near its usual threshold, Diffrax's coefficients are off by 1e-9.
    options = dict(taylor_threshold=0.01) if KINDS[name] == "langevin" else {}
    return getattr(lib, name)(**options)


def path_by_path(name):
    return lambda lib: outcome(lib, run(lib, *problem(lib, KINDS[name]), made(lib, name)), True)


def by_hand(name):
    def two_steps(lib):
        (terms, y), solver = problem(lib, KINDS[name]), made(lib, name)
        state = solver.init(terms, 0.0, DT, y, 0.7)
        for t0 in 0.0, DT:
            y, error, _, state, result = solver.step(terms, t0, t0 + DT, y, 0.7, state, False)
        return y, error is None, lib.is_okay(result)

    return two_steps


for _name in KINDS:
    program(path_by_path(_name), _name)
    program(by_hand(_name), f"{_name} by hand")


@program
def orders(lib):
    found = {}
    for name, kind in DECLARED.items():
        solver, (terms, _) = made(lib, name), problem(lib, kind)
        for label, own in (name, solver), (f"halved {name}", lib.HalfSolver(solver)):
            found[label] = [float(own.strong_order(terms)), float(own.error_order(terms))]
            if "Milstein" not in name:  # there Diffrax raises
                found[label].append(own.order(terms))
    return found


@program
def kinds(lib):
    bases = lib.AbstractItoSolver, lib.AbstractStratonovichSolver
    areas = lib.BrownianIncrement, lib.SpaceTimeLevyArea, lib.SpaceTimeTimeLevyArea
    of_areas = [
        *(lib.AbstractBrownianIncrement, lib.AbstractSpaceTimeLevyArea),
        lib.AbstractSpaceTimeTimeLevyArea,
    ]
    paths = lib.VirtualBrownianTree, lib.UnsafeBrownianPath
    return (
        {name: [issubclass(getattr(lib, name), base) for base in bases] for name in DECLARED},
        [[issubclass(area, base) for base in of_areas] for area in areas],
        [issubclass(own, lib.AbstractBrownianPath) for own in paths],
    )


@program
def forms_of_increments(lib):
    shape = {"a": jax.ShapeDtypeStruct((2,), "float32"), "b": jax.ShapeDtypeStruct((), "float64")}
    found = []
    for area in lib.BrownianIncrement, lib.SpaceTimeLevyArea, lib.SpaceTimeTimeLevyArea:
        for path in (
            lib.VirtualBrownianTree(0, 1, 0.1, (2, 3), KEY, area),
            lib.VirtualBrownianTree(t0=0, t1=1, tol=0.1, shape=shape, key=KEY, levy_area=area),
            lib.UnsafeBrownianPath(shape=(), key=KEY, levy_area=area),
        ):
            whole, change = (
                jax.eval_shape(functools.partial(path.evaluate, use_levy=own), 0.25, 0.5)
                for own in (True, False)
            )
            parts = [getattr(whole, name, None) for name in "WHK"], change
            ends = float(path.t0), float(path.t1), path.levy_area is area is type(whole)
            found.append((jax.tree.map(jnp.zeros_like, parts), ends))
    return found


@program
def pytree_controls(lib):
    y0 = {"a": Y0, "b": jnp.array(0.3)}

    def field(t, y, rate):
        return {"a": general(t, y["a"], rate) * y["b"], "b": jnp.cos(y["a"])}

    path = tabulated(lib, {"a": jnp.zeros(3), "b": jnp.zeros(2)})
    terms = lib.MultiTerm(lib.ODETerm(drift), lib.ControlTerm(field, path))
    return [run(lib, terms, y0, solver).ys for solver in (lib.Heun(), lib.SlowRK())]


@program
def operators(lib):
    def diagonal(t, y, rate):
        return lineax.DiagonalLinearOperator(jnp.cos(y + t))

    def function(t, y, rate):
        return lineax.FunctionLinearOperator(lambda dx: y[::-1] * jnp.cumsum(dx), Y0)

    def of_pytrees(t, y, rate):
        blocks = [general(t, y[0], rate), jnp.outer(y[1], jnp.ones(3))]
        return lineax.PyTreeLinearOperator(blocks, jax.eval_shape(lambda: y))

    def solved(field, y0, like, solver):
        terms = lib.MultiTerm(lib.ODETerm(drift), lib.ControlTerm(field, tabulated(lib, like)))
        return run(lib, terms, y0, solver).ys

    return [
        solved(diagonal, Y0, Y0, lib.Euler()),
        solved(function, Y0, Y0, lib.SPaRK()),
        solved(of_pytrees, [Y0, -Y0], jnp.zeros(3), lib.Heun()),
    ]


@program
def nested_terms(lib):
    first, second = (
        lib.ControlTerm(field, tabulated(lib, seed=seed))
        for seed, field in enumerate((general, additive))
    )
    scalar = lib.ControlTerm(lambda t, y, rate: y / 3, tabulated(lib, jnp.zeros(())))
    ode, noise = lib.ODETerm(drift), lib.MultiTerm(first, lib.MultiTerm(second, scalar))
    return [
        run(lib, lib.MultiTerm(ode, noise), Y0, lib.EulerHeun()).ys,
        run(lib, lib.MultiTerm(ode, noise), Y0, lib.StratonovichMilstein()).ys,
        run(lib, lib.MultiTerm(lib.MultiTerm(first, ode), ode, scalar), Y0, lib.Heun()).ys,
    ]


@program
def terms_by_hand(lib):
    def uses(term, y):
        control, vf = term.contr(DT, 2 * DT), term.vf(0.3, y, 0.7)
        return control, term.prod(vf, control), term.vf_prod(0.3, y, 0.7, control)

    (terms, y), (langevin, pair) = problem(lib, "general"), problem(lib, "langevin")
    fields = terms.vf(0.3, y, 0.7), lib.Heun().func(terms, 0.3, y, 0.7)
    return uses(terms, y), uses(terms.terms[1], y), uses(langevin, pair), fields


@program
def langevin_pytrees(lib):
    x = {"a": Y0, "b": (jnp.array(0.3), jnp.ones((1, 2)))}
    terms = langevin_terms(lib, x, {"a": jnp.array([0.01, 3.0]), "b": 0.5}, {"a": 2.0, "b": (1, 3)})
    y0 = x, jax.tree.map(jnp.cos, x)
    return [run(lib, terms, y0, solver).ys for solver in (lib.QUICSORT(0.01), lib.Heun())]


def signal(lib, is_cubic=True):
    ts = jnp.array([0.0, 0.2, 0.55, 0.7, 1.0])
    xs = jnp.sin(jnp.outer(ts, jnp.array([1.0, 3.0, -2.0])))
    if is_cubic:
        return lib.CubicInterpolation(ts, lib.backward_hermite_coefficients(ts, xs))
    return lib.LinearInterpolation(ts, xs)


@program
def controlled(lib):
    line, cubic = (lib.ControlTerm(general, signal(lib, own)) for own in (False, True))
    function = lib.ControlTerm(general, lambda t0, t1: jnp.arange(3.0) * (t1**2 - t0**2))
    return [
        run(lib, line, Y0, lib.Euler()).ys,
        run(lib, cubic, Y0, lib.Tsit5()).ys,
        run(lib, cubic.to_ode(), Y0, lib.Tsit5()).ys,
        run(lib, function, Y0, lib.Midpoint(), t0=1.0, t1=0.0, dt0=-DT).ys,
    ]


def shared_tree(lib):
    return diffrax.VirtualBrownianTree(0, 1, 2**-6, (3,), KEY, diffrax.SpaceTimeLevyArea)


@program
def on_a_tree_of_diffrax(lib):
    terms = lib.MultiTerm(lib.ODETerm(drift), lib.ControlTerm(general, shared_tree(lib)))
    saveat = lib.SaveAt(ts=jnp.array([0.1, 0.5, 0.93]))
    return [
        run(lib, terms, Y0, lib.GeneralShARK(), saveat=saveat).ys,
        run(lib, terms, Y0, lib.HalfSolver(lib.Heun())).ys,
        run(lib, terms, Y0, lib.Heun(), t0=1.0, t1=0.0, dt0=-DT).ys,
    ]


@program
def gradients(lib):
    def loss(rate, y0, name):
        terms, saveat = problem(lib, KINDS[name])[0], lib.SaveAt(t1=True)
        ys = run(lib, terms, y0, made(lib, name), rate, saveat=saveat).ys
        return jnp.sum(jax.tree.leaves(ys)[0] ** 2)

    starts = dict(ItoMilstein=Y0, ShOULD=(Y0, -Y0))
    return [jax.grad(loss, (0, 1))(jnp.array(0.7), y0, name) for name, y0 in starts.items()]


QUICK = ["orders", "kinds", "terms_by_hand"]
THOROUGH = ["SlowRK", "QUICSORT", "ItoMilstein by hand", "operators"]


@sliced("name", PROGRAMS, quick=QUICK, thorough=THOROUGH)
def test_both_libraries_agree(name):
    assert_agree(PROGRAMS[name], 1e-9)


@pytest.mark.exhaustive
def test_diffrax_takes_a_tree_of_ours():
    path = isocline.VirtualBrownianTree(0, 1, DT, (3,), KEY)
    ours = run(isocline, isocline.ControlTerm(general, path), Y0, isocline.Heun())
    term = diffrax.ControlTerm(general, lambda t0, t1: path.evaluate(t0, t1))
    close(ours.ys, run(diffrax, term, Y0, diffrax.Heun()).ys, 1e-12)


@pytest.mark.parametrize(
    "name",
    """ControlTerm VirtualBrownianTree UnsafeBrownianPath BrownianIncrement SpaceTimeLevyArea
    SpaceTimeTimeLevyArea UnderdampedLangevinDriftTerm UnderdampedLangevinDiffusionTerm
    VirtualBrownianTree.evaluate UnsafeBrownianPath.evaluate ControlTerm.to_ode""".split()
    + list(KINDS),
)
def test_the_signatures_agree(name):
    def parameters(lib):
        own = functools.reduce(getattr, name.split("."), lib)
        found = inspect.signature(own.__init__ if isinstance(own, type) else own).parameters
        return [
            (own.name, own.kind, getattr(own.default, "__name__", own.default))
            for own in found.values()
            if not own.name.startswith("_") and (name, own.name) != ("Euler", "scan_kind")
        ]

    assert parameters(isocline) == parameters(diffrax)


@pytest.mark.exhaustive
def test_both_cite_the_source_of_a_method():
    for lib in isocline, diffrax:
        with contextlib.redirect_stdout(io.StringIO()) as text:
            lib.citation(lib.ODETerm(drift), lib.ReversibleHeun(), 0.0, 1.0, DT, Y0)
        assert "Kidger" in text.getvalue() and lib.citation_rules
