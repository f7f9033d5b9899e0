"""Reactions, rules and formulas, against closed forms and NumPy."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg

import isocline as iso
from isocline.sbml import evaluation

from ..support import close
from .models import DECAY, created, loaded, model, set_math, text

TS = np.linspace(0, 2, 5)
TIGHT = dict(rtol=1e-9, atol=1e-12)
X, Y = 0.4, -2.5
MATHML = {
    "x + y + 2 - -x * y / 3": X + Y + 2 + X * Y / 3,
    "plus() + times() + plus(x) + times(y)": 1 + X + Y,
    "y^3 + x^y + x^-2 + x^100": Y**3 + X**Y + X**-2 + X**100,
    "sqrt(x) + root(3, y) + root(4, x)": X**0.5 + np.cbrt(Y) + X**0.25,
    "exp(x) + ln(x) + log10(x) + log(2, x)": np.exp(X) + np.log(X) + np.log10(X) + np.log2(X),
    "abs(y) + 10 * floor(y) + 100 * ceil(y)": 2.5 - 30 - 200,
    "factorial(10 * x)": 24,
    "floor(log10(-400 * y)) + 10 * floor(log(2, 20 * x)) + rem(x, INF)": 33.4,
    "quotient(y, 2 * x) + 10 * rem(y, 2 * x)": -3 + 10 * math.fmod(Y, 2 * X),
    "min(x, y, 0) + 10 * max(x, y, 0)": Y + 10 * X,
    "pi * exponentiale + avogadro / 1e23 + 3/4 + 2e-1": np.pi * np.e + 6.02214179 + 0.95,
    "piecewise(1, y > x, 2, y < x, 3)": 2,
    "piecewise(1, y > x)": np.nan,
    "(x >= x) + 2 * (x > x) + 4 * (x <= x) + 8 * (x == y) + 16 * (x != y)": 21,
    "lt(y, 0, x) + 2 * lt(y, x, 0) + 4 * eq(x, x, x)": 5,
    "xor(true, x > 0, y < 0) + 2 * and() + 4 * or() + 8 * implies(x < 0, false)": 11,
    "piecewise(1, x && !(y - y), 0)": 1,
    "swap(y, x) + swap(swap(x, y), 1)": (Y - X) + (X - Y - 1),
    "INF * x": np.inf,
}
for pair in ("sin", "csc"), ("cos", "sec"), ("tan", "cot"):
    for own, other in pair, (f"{name}h" for name in pair):
        inside = 1 / X if own == "cosh" else X
        MATHML |= {
            f"{own}(x) + 10 * {other}(x)": getattr(np, own)(X) + 10 / getattr(np, own)(X),
            f"arc{own}({inside / X} * x)": getattr(np, f"arc{own}")(inside),
            f"arc{other}({1 / inside / X} * x)": getattr(np, f"arc{own}")(inside),
        }


@pytest.mark.parametrize("are_constants", [False, True])
def test_all_of_mathml(are_constants):
    """Formulas of plain numbers are computed on loading, and those of parameters by JAX."""
    names = [f"s{i}" for i in range(len(MATHML))]
    own = model(
        species=dict.fromkeys(names, 0),
        parameters={"x": X, "y": Y},
        functions={"swap": "lambda(x, y, x - y)"},
        initial=dict(zip(names, MATHML)) | ({"x": X, "y": Y} if are_constants else {}),
    )
    found = dict(zip(MATHML, map(float, own.species.values())))
    assert found == pytest.approx(MATHML, rel=1e-12, nan_ok=True)


@pytest.fixture(scope="module")
def decay():
    return model(**DECAY)


def test_a_reaction_and_the_ways_to_report_it(decay):
    a = 3 * np.exp(-0.5 * TS)
    solution = decay.solve(TS)
    assert list(solution.ys) == ["A", "B"] and "compiled route" in solution.explain()
    close(solution.ys["B"], 2 * (3 - a), 1e-5)
    ys = decay.solve(TS, outputs=["R", "k", "A", "cell", "B"], amounts=["A"]).ys
    assert list(ys) == ["R", "k", "A", "cell", "B"]
    close(np.array(list(ys.values())), [a, 0.5 + 0 * a, 2 * a, 2 + 0 * a, 2 * (3 - a)], 1e-5)
    close(decay.solve(TS + 1, {"k": 1}).ys["A"], 3 * np.exp(-TS - 1), 1e-5)


def test_derivatives_in_a_parameter_an_initial_value_and_a_size(decay):
    def last(changes):
        return decay.solve(TS, changes, amounts=["A"], **TIGHT).ys["A"][-1]

    rates = np.array([0.5, 1.5])
    changes = {"k": rates, "A": np.full(2, 5.0), "cell": np.full(2, 3.0)}
    found = jax.jit(jax.vmap(jax.grad(last)))(changes)
    close([found[x] for x in changes], np.outer([-30, 3, 5], np.exp(-2 * rates)))


@pytest.mark.thorough
def test_a_model_is_a_pytree(decay):
    found = jax.jit(jax.grad(lambda own: own.solve(TS, **TIGHT).ys["A"][-1]))(decay)
    close(found.parameters["k"], -6 / np.e)


@pytest.mark.thorough
def test_float32(decay):
    with jax.enable_x64(False):
        found = decay.solve(TS).ys["A"]
    assert found.dtype == np.float32
    close(found, 3 * np.exp(-0.5 * TS), 1e-3)


@pytest.mark.parametrize("level", [(3, 2), pytest.param((2, 4), marks=pytest.mark.exhaustive)])
def test_species_of_every_kind_in_a_growing_compartment(level):
    amount = {"InitialAmount": 4, "HasOnlySubstanceUnits": True}
    own = model(
        level=level,
        compartments={"cell": 2, "outside": 5},
        species={
            "decaying": {"InitialAmount": 6},
            "counted": amount,
            "boundary": {"InitialConcentration": 1, "BoundaryCondition": True},
            "constant": {"InitialConcentration": 3, "Constant": True},
            "ruled": 1,
            "exported": {"InitialConcentration": 0, "Compartment": "outside"},
        },
        parameters={"k": 9},
        rates={"cell": 1, "ruled": 2},
        rules={"dilution": "rateOf(constant)" if level[0] == 3 else "-6 / cell^2"},
        reactions={
            "R": ({"decaying": -1, "boundary": -1, "exported": 1}, "k * decaying * cell", {"k": 1}),
            "S": ({"counted": -1}, "k * counted / 9"),
        },
    )
    size, left = 2 + TS, np.exp(-TS)
    expected = {
        "decaying": 6 * left / size,
        "counted": 4 * left / size,
        "boundary": 2 / size,
        "constant": 6 / size,
        "ruled": (1 + 2 * TS) * size,
        "exported": 6 * (1 - left) / 5,
        "dilution": -6 / size**2,
    }
    ys = own.solve(TS, outputs=expected, amounts=["ruled"], concentrations=["counted"], **TIGHT).ys
    close(list(ys.values()), list(expected.values()))
    assert own.parameters == {"k": 9, "R_k": 1} and own.compartments == {"cell": 2, "outside": 5}
    assert own.y0["decaying*cell/cell(0)"] == 3


def slopes(own, t=0.0, args=None):
    return {name: float(x) for name, x in own.term.vf(t, own.y0, args).items()}


def test_conversion_factors_and_stoichiometries_that_are_formulas():
    def in_level_3(own):
        own.setConversionFactor("ten")
        own.getSpecies("B").setConversionFactor("k")
        created(own.getReaction(0).getProduct(0), Id="n", Constant=False)
        set_math(created(own.createAssignmentRule(), Variable="n"), "time + A")

    def in_level_2(own):
        set_math(own.getReaction(0).getProduct(0).createStoichiometryMath(), "time + A")

    parts = DECAY | {"parameters": {"k": 0.5, "ten": 10}}
    assert slopes(model(**parts, edit=in_level_3), 1.0) == {"A": -15, "B": 1.5 * 4 * 0.5}
    assert slopes(model(**parts, edit=in_level_2, level=(2, 4)), 1.0) == {"A": -1.5, "B": 6}
    half = '<cn type="rational">1<sep/>2</cn>'
    rational = text(**parts, edit=in_level_2, level=(2, 4))
    rational = re.sub(r"<apply>\s*<plus/>.*?</apply>", half, rational, flags=re.S)
    assert slopes(loaded(rational)) == {"A": -1.5, "B": 0.75}


def test_a_given_value_replaces_an_initial_assignment_and_reaches_the_others():
    own = model(**DECAY | {"initial": {"A": "8 * k", "B": "A + k"}})
    assert own.species == {"A": 4, "B": 4.5}
    assert own.with_parameters({"k": 1}).species == {"A": 8, "B": 9}
    assert own.with_parameters({"A": 1}).with_parameters({"k": 2}).species == {"A": 1, "B": 3}


def test_a_long_chain_of_rules():
    rules = {f"r{i + 1}": f"r{i} + r{i} - r{i}" for i in range(1500)}  # 3^1500 terms, as a tree
    own = model(parameters={"r0": 2, "x": 0}, rules=rules, rates={"x": "r1500"})
    assert slopes(own) == {"x": 2}


@pytest.mark.parametrize("is_coupled", [False, True])
def test_algebraic_rules(is_coupled):
    """A linear one is solved on loading, so an initial assignment can read it."""
    own = model(
        parameters={"x": 0, "k": 1, "z": 1.5, "offset": 0},
        rates={"x": "-k * half * 2"},
        algebraic=["x - 2 * half", "offset - 8", *["z^3 + w - 2 * x", "w - z^3"] * is_coupled],
        unknowns=["half", "offset", *"zw" * is_coupled],
        initial={"x": "offset"},
    )
    assert set(own.y0) == ({"x", "z", "w"} if is_coupled else {"x"})
    assert "offset" not in own.parameters
    name, power = ("z", 1 / 3) if is_coupled else ("half", 1)

    def last(k):
        return own.solve(TS, {"k": k}, outputs=[name], **TIGHT).ys[name][-1]

    value = (2 if is_coupled else 4) * np.exp(-2 * power)
    close(jax.jvp(last, (1.0,), (1.0,)), [value, -2 * power * value])
    if is_coupled:
        assert own.term.mass_matrix.tolist() == [0, 1, 0]  # in the order of the sorted keys


@pytest.mark.exhaustive
def test_the_species_of_a_dae_start_on_its_rules():
    own = model(species={"A": 8, "Z": 1}, rates={"A": 1}, algebraic=["Z^3 - A"])
    close(list(own.species.values()), [8, 2])


def test_switches_in_time_become_known_jumps():
    pulses = "piecewise(1e3, time / unit > 5 && time - on * unit < 0, 0)"
    own = model(parameters={"x": 0, "unit": 2, "on": 5.001}, rates={"x": pulses})

    def last(changes):
        solution = own.solve([100.0], changes, outputs=["x"])
        assert "num_events" not in solution.stats
        return solution.ys["x"][0]

    value, found = jax.value_and_grad(last)({"unit": 2.0, "on": 5.001})
    close([value, found["unit"], found["on"]], [2, 1, 2000])
    with pytest.warns(UserWarning, match="rates jump"):
        _ = own.term


@pytest.mark.thorough
def test_pulses_that_no_list_of_times_holds():
    rates = {
        "daily": "piecewise(100, rem(time, day) < 0.01, 0)",
        "spike": "max(0, 1 - 100 * abs(time - 50))",
        "tank": "piecewise(-sqrt(tank), tank > 0, 0)",
        "relay": "piecewise(1, relay < level, 0.25)",
    }
    start = dict.fromkeys(rates, 0) | {"tank": 1, "day": 24, "level": 3}
    own = model(parameters=start, rates=rates)
    ys = own.solve([1, 100], outputs=rates, **TIGHT).ys
    close(list(ys.values()), [[1, 5], [0, 0.01], [0.25, 0], [1, 3 + 97 / 4]], atol=1e-8)


@pytest.mark.thorough
def test_formulas_that_end_at_their_switch():
    rates = {
        "x": 1,
        "rising": "piecewise((x - 1)^n, x >= 1, 0)",
        "falling": "piecewise((1 - x)^n, x <= 1, 0)",
        "tooth": "(ceil(time) - time)^n",
        "arch": "sqrt(abs(sin(pi * time)))",
    }
    own = model(parameters=dict.fromkeys(rates, 0) | {"n": 1.5}, rates=rates)
    arch = 2 * math.gamma(0.75) / math.gamma(1.25) / np.sqrt(np.pi)
    ys = own.solve([2.0], outputs=rates, **TIGHT).ys
    close(np.ravel(list(ys.values())), [2, 0.4, 0.4, 0.8, arch])


@pytest.mark.exhaustive
@pytest.mark.parametrize("native", [True, False])
def test_the_derivative_of_a_formula_that_ends_at_its_switch(native):
    rates = {"x": 1, "y": "piecewise((edge - x)^n, x <= edge, 0)"}
    own = model(parameters={"x": 0, "y": 0, "edge": 1, "n": 2.5}, rates=rates)
    last = lambda p: own.solve([2.0], p, outputs=["y"], native=native, **TIGHT).ys["y"][0]  # noqa: E731
    close(list(jax.grad(last)({"edge": 1.0, "n": 2.5}).values()), [1, -1 / 3.5**2], 1e-5)


@pytest.mark.exhaustive
def test_the_derivative_in_a_jump_of_the_history():
    own = model(
        parameters={"x": 0, "y": 0, "h": 0.5, "lag": 1.5},
        initial={"x": "piecewise(1, time > -h, 0)"},
        rates={"x": 0, "y": "delay(x, lag)"},
    )
    last = lambda p: own.solve([5.0], p, outputs=["y"]).ys["y"][0]  # noqa: E731
    close(jax.tree.leaves(jax.value_and_grad(last)({"h": 0.5, "lag": 1.5})), [4, 1, -1])


@pytest.mark.thorough
def test_the_derivative_of_a_jump_that_the_state_sets_off():
    rates = {"x": "piecewise(1, x < level, 0.25) + floor(time / period)"}
    own = model(parameters={"x": 0, "level": 1, "period": 2}, rates=rates)
    found = jax.grad(lambda p: own.solve([5.0], p, outputs=["x"]).ys["x"][0])
    close(list(found({"level": 1.0, "period": 2.0}).values()), [0.75, -3])


def test_a_branch_that_is_not_taken_has_no_derivative():
    own = model(
        species={"A": 0}, parameters={"x": 0}, initial={"A": "piecewise(x * ln(x), x > 0, x)"}
    )
    assert jax.grad(lambda x: own.with_parameters({"x": x}).species["A"])(0.0) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("native", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_derivatives_of_hill_terms_at_zero(native):
    own = model(
        species={"A": 0, "B": 0, "C": 0, "D": 0},
        parameters={"K": 2, "n": 1.5, "m": 0.8, "dose": 0, "b": 3},
        rates={
            "A": 1,
            "B": "1 / (1 + (K / A)^n)",
            "C": "b + (dose / K)^m + b / (1 + (K / dose)^n)",
            "D": "(A / K)^m",
        },
        rules={"root": "sqrt(max(K - b * A, 0))"},
    )
    names, x = ("K", "n", "m", "b"), np.array([2, 1.5, 0.8, 3])

    def ends(x):
        ys = own.solve([2.0], dict(zip(names, x)), outputs=[*"BCD", "root"], native=native).ys
        return jnp.concatenate([ys[name] for name in (*"BCD", "root")])

    def exact(K, n, m, b):
        hill = scipy.integrate.quad(lambda t: t**n / (K**n + t**n), 0, 2, epsabs=1e-13)[0]
        return np.array([hill, 2 * b, 2 * (2 / K) ** m / (m + 1), 0])

    slopes = [(exact(*x + step) - exact(*x - step)) / 2e-4 for step in 1e-4 * np.eye(4)]
    for mode in jax.jacfwd, jax.jacrev:
        close(mode(ends)(x).T, slopes, 1e-4, atol=1e-7)


def test_an_infinite_derivative_is_not_given_as_zero():
    own = model(parameters={"dose": 0, "K": 2}, rules={"y": "sqrt(dose / K) + 1 / (1 + K / dose)"})
    slopes = jax.grad(lambda x: own.solve([0.0], x, outputs=["y"]).ys["y"][0])(own.parameters)
    assert np.isnan(slopes["dose"]) and slopes["K"] == 0


@pytest.mark.thorough
@pytest.mark.parametrize("x64", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_jumps_that_coincide_keep_their_own_derivatives(x64):
    rate = "piecewise(1, time < T, 0) + piecewise(3, time >= U, 0) + piecewise(5, time >= 1, 0)"
    pieces = "piecewise(2, time < T, 4, time >= U)"  # which has no value in a gap
    own = model(parameters={"A": 0, "B": 0, "T": 1, "U": 1}, rates={"A": rate, "B": pieces})

    def ends(times):
        ys = own.solve([3.0], dict(zip("TU", times)), outputs=["A", "B"]).ys
        return jnp.concatenate([ys["A"], ys["B"]])

    with jax.enable_x64(x64):
        close(jax.jacrev(ends)(jnp.ones(2)), [[1, -3], [-2, 0]], 1e-5, atol=1e-5)


def test_a_local_parameter_does_not_take_the_id_of_a_stoichiometry():
    reactions = {"R": ({"A": 1}, "k", {"k": 5}), "Q": ({"B": 2}, "1")}
    own = model(
        species={"A": 0, "B": 0},
        reactions=reactions,
        edit=lambda x: x.getReaction(1).getProduct(0).setId("R_k"),
    )
    assert own.term.vf(0.0, own.y0, None) == {"A": 5, "B": 2}


def test_a_delay_in_a_rate_and_its_derivative():
    own = model(parameters={"y": 1, "a": 1, "lag": 1}, rates={"y": "-delay(a * y, lag)"})

    def last(changes):
        return own.solve([1.5], changes, outputs=["y"], solver=iso.Tsit5(), **TIGHT).ys["y"][0]

    value, found = jax.value_and_grad(last)({"a": 1.0, "lag": 1.0})
    close([value, *found.values()], [-0.375, -1.25, -0.5])
    with pytest.raises(ValueError, match="`delay`.*model.solve"):
        _ = own.term


def test_delays_in_outputs_read_the_initial_assignments_before_the_start():
    own = model(
        parameters={"x": 0},
        initial={"x": "3 * time"},
        rates={"x": 1},
        rules={
            "late": "delay(x + time, 1)",
            "later": "delay(late, x / 2)",
            "early": "delay(x, time - 1)",
        },
    )
    ys = own.solve(TS, outputs=["late", "later", "early"]).ys
    late = lambda t: np.where(t < 1, 4 * (t - 1), 2 * (t - 1))  # noqa: E731
    close(list(ys.values()), [late(TS), late(TS / 2), np.where(TS < 1, np.nan, 1)], atol=1e-12)


@pytest.mark.thorough
@pytest.mark.parametrize("is_large", [False, True])
def test_a_random_network_on_both_sides_of_the_limit_for_a_matrix(is_large, monkeypatch):
    random, n = np.random.default_rng(3), 12
    pairs = [random.choice(n, 2, replace=False) for _ in range(30)]
    rates, start = random.uniform(0.1, 3, len(pairs)), random.uniform(0, 1, n)
    monkeypatch.setattr(evaluation, "_MANY_TERMS", 2 * len(pairs) + (not is_large))
    own = model(
        compartments={"cell": 0.3},
        species={f"S{i}": x for i, x in enumerate(start)},
        parameters={f"k{j}": k for j, k in enumerate(rates)},
        reactions={
            f"R{j}": ({f"S{a}": -1, f"S{b}": 0.5}, f"cell * k{j} * S{a}")
            for j, (a, b) in enumerate(pairs)
        },
    )
    parts = np.zeros((len(pairs), n, n))
    for part, (a, b) in zip(parts, pairs):
        part[[a, b], a] = -1, 0.5
    flow, change = scipy.linalg.expm_frechet(np.tensordot(rates, parts, 1), parts[4])

    def last(k):
        return jnp.concatenate(list(own.solve([1.0], {"k4": k}, **TIGHT).ys.values()))

    close(jax.jvp(last, (rates[4],), (1.0,)), [flow @ start, change @ start], atol=1e-9)
