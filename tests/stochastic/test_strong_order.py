"""Each solver's strong order, as the slope of its root-mean-square error over many paths.

The reference is the classical Runge-Kutta method in NumPy, along the polynomials that share the
path's moments on a fine grid. It tends to Stratonovich's solution (Wong & Zakai, 1965).
"""

import decimal
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline.solvers.stochastic.langevin import phi_functions

from ..support import close, named, sliced

PATHS, START = 200, 0.25
Y0, MIXING = np.array([0.6, -0.4]), np.array([[1.0, 0.5], [-0.5, 1.0]])
GAMMA, U = np.array([0.7, 2.0]), np.array([1.3, 0.6])
W, WH, WHK = iso.BrownianIncrement, iso.SpaceTimeLevyArea, iso.SpaceTimeTimeLevyArea
FINE = {W: 2**10, WH: 2**9, WHK: 2**8}  # the number of the reference's steps


# Each takes NumPy or its like as `xp`. A further axis of `y` holds the paths.
def drift(xp, t, y):
    return xp.stack([xp.sin(y[1] + t) - y[0] / 2, xp.cos(y[0]) * (1 - t / 2) - y[1] / 4]) / 2


def additive(xp, t, y):
    return [[0.8 + t / 2, 0.3], [-0.4 * xp.cos(2 * t), 0.9 - t * t / 4]]


def diagonal(xp, t, y):
    return [[0.5 + 0.4 * xp.sin(y[0] + t), 0.0], [0.0, (0.3 + t / 3) * xp.cos(y[1])]]


def commutative(xp, t, y):
    """Diagonal noise in other coordinates."""
    own = diagonal(xp, t, [row[0] * y[0] + row[1] * y[1] for row in np.linalg.inv(MIXING)])
    return [[row[j] * own[j][j] for j in range(2)] for row in MIXING]


def general(xp, t, y):
    return [
        [0.6 * xp.cos(y[1]), 0.4 * xp.sin(y[0] + t)],
        [(0.2 + t / 4) * xp.sin(y[1]), 0.7 * xp.cos(y[0] - t)],
    ]


def coupled(xp, t, y):
    """A diagonal matrix whose columns do not commute."""
    return [[0.7 * xp.sin(y[0] + y[1]), 0.0], [0.0, 0.7 * xp.cos(y[0] - y[1] + t)]]


def force(xp, x):
    return xp.stack([x[0] + xp.sin(x[0] + x[1]), x[1] / 2 + xp.sin(x[0] + x[1])])


NOISES = {own.__name__: own for own in (additive, diagonal, commutative, general, coupled)}
ITO = "Euler ItoMilstein DriftImplicitEuler DriftImplicitMilstein".split()
# What the docstrings claim.
ORDERS = {
    "Euler": dict(general=0.5, additive=1),
    "Heun": dict(general=0.5, commutative=1),
    "Midpoint": dict(general=0.5, commutative=1),
    "Ralston": dict(general=0.5, commutative=1),
    "EulerHeun": dict(general=0.5, commutative=1),
    "ItoMilstein": dict(general=0.5, commutative=1, diagonal=1, coupled=0.5),
    "StratonovichMilstein": dict(general=0.5, commutative=1),
    "ReversibleHeun": dict(general=0.5, additive=1),
    "LeapfrogMidpoint": dict(general=0.5),
    "DriftImplicitEuler": dict(general=0.5, additive=1),
    "DriftImplicitMilstein": dict(general=0.5, commutative=1),
    "SEA": dict(additive=1),
    "SRA1": dict(additive=1.5),
    "ShARK": dict(additive=1.5),
    "GeneralShARK": dict(general=0.5, commutative=1, additive=1.5),
    "SlowRK": dict(general=0.5, commutative=1.5),
    "SPaRK": dict(general=0.5, commutative=1, additive=1.5),
}
WITH_AREAS = "SEA SRA1 ShARK GeneralShARK SlowRK SPaRK".split()
CLAIMED = [(name, noise, order) for name, own in ORDERS.items() for noise, order in own.items()]
# Noise of each of these kinds is also of the wider kinds listed, and gets their order.
WIDER = dict(additive="commutative general", diagonal="commutative general", commutative="general")
IMPLIED = [
    (name, noise, max(own.get(kind, 0) for kind in wider.split()))
    for name, own in ORDERS.items()
    for noise, wider in WIDER.items()
    if noise not in own and "general" in own
]


def keys():
    return jax.random.split(jax.random.key(0), PATHS)


def tree(key, area):
    return iso.VirtualBrownianTree(START, START + 1, 1 / FINE[area], (2,), key, area)


@functools.cache
def fine_areas(area):
    """W, H and K, by step, entry and path. Those that the tree lacks are zero."""
    ts = START + np.linspace(0, 1, FINE[area] + 1)

    def of_path(key):
        return jax.vmap(lambda *ends: tree(key, area).evaluate(*ends, use_levy=True))(
            ts[:-1], ts[1:]
        )

    found = jax.jit(jax.vmap(of_path, out_axes=-1))(keys())
    return [np.asarray(getattr(found, name, 0 * found.W)) for name in "WHK"]


def along_the_path(field, y0, area):
    """The end of y' = field(t, y, x'), where x is the path's polynomial on each fine step."""
    count, parts = FINE[area], 1 if area is W else 3
    y, h = np.outer(y0, np.ones(PATHS)), 1 / count / parts
    for i in range(count * parts):
        w, area_h, area_k = (own[i // parts] for own in fine_areas(area))
        xs = (2 * (i % parts) + np.arange(3)) / parts - 1
        early, middle, late = (
            count * (w - 6 * area_h * x + 30 * area_k * (3 * x * x - 1)) for x in xs
        )
        t = START + i * h
        k1 = field(t, y, early)
        k2 = field(t + h / 2, y + h / 2 * k1, middle)
        k3 = field(t + h / 2, y + h / 2 * k2, middle)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + field(t + h, y + h * k3, late))
    return y.T


@functools.cache
def reference(noise, area, is_ito):
    def times(t, y, dx):
        return np.stack([row[0] * dx[0] + row[1] * dx[1] for row in NOISES[noise](np, t, y)])

    def field(t, y, rate):
        total = drift(np, t, y) + times(t, y, rate)
        for unit in np.eye(2)[:, :, None] * np.ones(PATHS) if is_ito else ():
            total -= times(t, y + 1e-20j * times(t, y, unit), unit).imag / 2e-20  # g'g / 2
        return total

    return along_the_path(field, Y0, area)


@functools.cache
def langevin_reference(area):
    gamma, u = GAMMA[:, None], U[:, None]

    def field(t, y, rate):
        x, v = y[:2], y[2:]
        return np.concatenate([v, -gamma * v - u * force(np, x) + np.sqrt(2 * gamma * u) * rate])

    return along_the_path(field, np.concatenate([Y0, -Y0]), area)


def terms_of(noise, key, area):
    def matrix(t, y, args):
        return jnp.array(NOISES[noise](jnp, t, y))

    def entries(t, y, args):
        rows = NOISES[noise](jnp, t, y)
        return jnp.stack([rows[0][0], rows[1][1]])

    is_diagonal = noise in ("diagonal", "coupled")
    kind, field = (iso.DiagonalControlTerm, entries) if is_diagonal else (iso.ControlTerm, matrix)
    return iso.MultiTerm(
        iso.ODETerm(lambda t, y, args: drift(jnp, t, y)), kind(field, tree(key, area))
    )


def observed_order(terms, solver, y0, exact, halvings):
    def end(key, dt0):
        ys = iso.diffeqsolve(terms(key), solver, START, START + 1, dt0, y0).ys
        return jnp.concatenate(jax.tree.leaves(ys), axis=1)[0]

    ends, steps = jax.jit(jax.vmap(end, (0, None))), 0.5 ** np.array(halvings)
    errors = [np.sqrt(np.mean((np.asarray(ends(keys(), h)) - exact) ** 2)) for h in steps]
    return np.polyfit(np.log(steps), np.log(errors), 1)[0]


def order_on(noise, solver, area, is_ito):
    terms = functools.partial(terms_of, noise, area=area)
    halvings = np.arange(3, 8) - isinstance(solver, iso.HalfSolver)  # its steps count twice
    return observed_order(terms, solver, Y0, reference(noise, area, is_ito), halvings)


@sliced("name, noise, order", CLAIMED + IMPLIED, thorough=CLAIMED)
def test_strong_order(name, noise, order):
    area = WH if name in WITH_AREAS else W
    assert order_on(noise, named(name), area, name in ITO) > order - 0.1


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "solver, noise, area, order",
    [
        (iso.DriftImplicitEuler(0.5), "additive", W, 1),
        (iso.DriftImplicitMilstein(0.6), "diagonal", W, 1),
        (iso.ImplicitEuler(), "general", W, 0.5),
        (iso.HalfSolver(iso.ItoMilstein()), "commutative", W, 1),
        (iso.HalfSolver(iso.SlowRK()), "commutative", WH, 1.5),
        (iso.ShARK(), "additive", WHK, 1.5),
        (iso.Tsit5(), "commutative", W, 1),
        (iso.Bosh3(), "general", W, 0.5),
    ],
)
def test_strong_order_with_other_options(solver, noise, area, order):
    is_ito = "Implicit" in repr(solver) or "Ito" in repr(solver)
    assert order_on(noise, solver, area, is_ito) > order - 0.1


LANGEVIN = [("ALIGN", 2), ("ShOULD", 3), ("QUICSORT", 3)]


@sliced("name, order", [*LANGEVIN, ("ShARK", 2), ("Euler", 1)], thorough=LANGEVIN)
def test_strong_order_on_langevin_dynamics(name, order):
    area = WHK if order == 3 else WH

    def terms(key):
        return iso.MultiTerm(
            iso.UnderdampedLangevinDriftTerm(GAMMA, U, lambda x, args: force(jnp, x)),
            iso.UnderdampedLangevinDiffusionTerm(GAMMA, U, tree(key, area)),
        )

    exact = langevin_reference(area)
    assert observed_order(terms, named(name), (Y0, -Y0), exact, range(2, 7)) > order - 0.1


def exact_phi(alpha, k, derivatives):
    """The series, in 60 digits."""
    with decimal.localcontext(prec=60):
        total, power = 0, decimal.Decimal(1)
        for n in range(derivatives, 200):
            total += (-1) ** n * math.perm(n, derivatives) * power / math.factorial(n + k)
            power *= decimal.Decimal(alpha)
        return float(total)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_phi_functions_and_their_slopes_on_both_sides_of_the_switch(dtype):
    eps = np.finfo(dtype).eps
    sizes = np.array([1e-20, 1e-5, 0.1, 0.9, 1 - eps, 1, 1 + eps, 1.1, 2, 7, 30], dtype)
    alphas = np.concatenate([sizes, -sizes[:-1], [0]], dtype=dtype)

    def phi(alpha):
        return jnp.stack(phi_functions(alpha))

    found = jax.jit(jax.vmap(lambda alpha: (phi(alpha), jax.jacrev(phi)(alpha))))(alphas)
    for derivatives, (own, ulps) in enumerate(zip(found, (40, 400))):
        exact = [[exact_phi(float(alpha), k, derivatives) for k in range(5)] for alpha in alphas]
        assert own.dtype == dtype
        close(own, np.array(exact), ulps * eps)


def test_phi_functions_at_a_huge_friction():
    values, slopes = jax.jvp(phi_functions, (jnp.float32(1e15),), (jnp.float32(1),))
    close(np.array(values), np.array([0, 1, 1, 1 / 2, 1 / 6]) * 1e-15)
    close(np.array(slopes), np.array([0, 1, 1, 1 / 2, 1 / 6]) * -1e-30)
