"""The rules of SBML's events. A solve is slow to compile, so each model tries several."""

import jax
import numpy as np
import pytest

import isocline as iso

from ..support import close
from .models import DECAY, event, model

TIGHT = dict(rtol=1e-9, atol=1e-12)


def counters(*events, **parts):
    """Whatever the events set starts at 0."""
    names = dict.fromkeys((name for own in events for name in own[-1]), 0)
    return model(**parts | {"parameters": names | parts.get("parameters", {})}, events=events)


def saved(own, ts, names, changes=None, **options):
    ys = own.solve(ts, changes, outputs=names.split(), **options).ys
    return {name: np.round(x, 7).tolist() for name, x in ys.items()}


def test_when_triggers_fire():
    own = counters(
        event("time >= 1", at=1),
        event("time > 1", after=1),
        event("time == 1", equal=1),
        event("time > 0", at_once=1),
        event("x > 0", leaves_zero=1),
        event("time >= 0", fires_at_0=True, first=1),
        event("time >= 0", never=1),
        event("time >= 2", last="piecewise(1, time >= 2, 5)"),
        event("x > 1.2 && x < 1.2001", window=1),
        event("sin(10 * time) > 0.99", peaks="peaks + 1"),
        parameters={"x": 0},
        rates={"x": 1},
    )
    expected = {
        "at": [0, 1, 1],
        "after": [0, 0, 1],
        "equal": [0, 1, 1],
        "at_once": [0, 1, 1],
        "leaves_zero": [0, 1, 1],
        "first": [1, 1, 1],
        "never": [0, 0, 0],
        "last": [0, 0, 1],
        "window": [0, 0, 1],
        "peaks": [0, 2, 3],
    }
    assert saved(own, [0.0, 1.0, 2.0], " ".join(expected)) == expected
    assert saved(own, [0.0, 0.0, 0.0], "first")["first"] == [1, 1, 1]


def test_delays_persistence_and_the_time_of_the_values():
    window = "time >= 1 && time < 2"
    own = counters(
        event(window, 2, early="time"),
        event(window, 2, flags="late", late="time"),
        event(window, 2, flags="fleeting", cancelled=1),
        event(window, "time / 2", flags="fleeting", stands="time"),
        event("sin(2 * pi * time) >= 0.5", "lag", queued="10 * time"),
        parameters={"lag": 2.5},
    )
    expected = {"early": [0, 1], "late": [0, 3], "cancelled": [0, 0], "stands": [1, 1]}
    assert saved(own, [2.9, 3.0], " ".join(expected)) == expected
    close(saved(own, [2.6, 5.7], "queued")["queued"], [10 / 12, 30 + 10 / 12])
    with pytest.raises(iso.SolverError, match=r"Raise `max_pending`.*t = 8.08") as caught:
        own.solve([1.0, 12.0], {"lag": 20}, outputs=["early"])
    assert caught.value.solution.ys["early"].tolist() == [0, np.inf]
    with pytest.raises(iso.SolverError, match="negative delay"):
        own.solve([1.0, 12.0], {"lag": -1}, outputs=["early"])


def test_priorities_and_cascades():
    def appends(digit, trigger, priority, flags="late"):
        return event(trigger, priority=priority, flags=flags, log=f"10 * log + {digit}")

    own = counters(
        appends(1, "time >= 1", 1),
        appends(2, "time >= 1", "piecewise(5, log == 0, 0)"),
        appends(3, "time >= 1", "top"),  # then 2 drops to the last place
        appends(4, "log == 3", 2),  # which 3 sets off
        appends(5, "time >= 1 && log < 1", 3, "late fleeting"),  # which 3 cancels
        event("time >= 1", priority=-1, a="b", b="a"),
        parameters={"top": 9, "a": 1, "b": 2},
    )
    assert saved(own, [2.0], "log a b") == {"log": [3412], "a": [2], "b": [1]}
    with pytest.raises(iso.SolverError, match="random event order"):
        own.solve([2.0], {"top": 5}, outputs=["log", "a", "b"])


@pytest.mark.thorough
def test_a_compartment_that_jumps_keeps_its_amounts():
    own = model(
        compartments={"cell": 2},
        species={"A": 3, "B": 1, "C": 0},
        rates={"B": 1},
        events=[event("time >= 1", cell=4, C=5)],
    )
    assert saved(own, [2.0], "A B C") == {"A": [1.5], "B": [2], "C": [2.5]}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "parts",
    [
        dict(events=[event("x > 0", fires_at_0=True, x=0), event("x <= 0", x=1)]),
        pytest.param(dict(rates={"x": "piecewise(-1, x > 0, 1)"}), marks=pytest.mark.exhaustive),
    ],
)
def test_switching_without_end_fails_by_name(parts):
    with pytest.raises(iso.SolverError, match="a thousand times"):
        model(parameters={"x": 1}, **parts).solve([5.0], outputs=["x"])


@pytest.mark.thorough
def test_a_constraint():
    own = model(**DECAY, constraints=["A > 1.5"])
    with pytest.raises(iso.SolverError, match=r"constraint.*t = 1.38629") as caught:
        own.solve([1.0, 2.0])
    assert caught.value.result == iso.RESULTS.check_failed
    assert not own.without_constraints()._dynamics().events


@pytest.mark.thorough
@pytest.mark.parametrize("native", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_derivatives_through_a_threshold_a_delay_and_times_that_coincide(native):
    own = model(
        parameters=dict(x=1, y=0, k=1, low=0.5, lag=0.25, first=0.5, second=0.5),
        rates={"x": "-k * x", "y": "-y"},
        events=[
            event("x < low", "lag", x="2 * x"),
            event("time >= first", flags="late", y="y + 1"),
            event("time >= second", flags="late", y="y + 3"),
        ],
    )

    def last(p):
        ys = own.solve([1.2], p, outputs=["x", "y"], solver=iso.Tsit5(), native=native, **TIGHT).ys
        return ys["x"][0] + ys["y"][0]

    def exact(p):
        k, exp = p["k"], jax.numpy.exp
        reset = -jax.numpy.log(p["low"]) / k + p["lag"]
        doses = exp(p["first"] - 1.2) + 3 * exp(p["second"] - 1.2)
        return 2 * p["low"] * exp(-k * (1.2 - reset)) + doses

    p = {name: float(x) for name, x in own.parameters.items() if name not in "xy"}
    found, expected = (jax.tree.leaves(jax.value_and_grad(f)(p)) for f in (last, exact))
    close(found, expected, atol=1e-7)


@pytest.mark.thorough
def test_an_event_on_an_unknown_of_a_dae_fires_once_for_each_crossing():
    own = counters(
        event("z > 1.5", count="count + 1", when="time"),
        event("z > 2", x=1),
        parameters={"x": 1, "z": 1},
        rates={"x": 1},
        algebraic=["z^3 - x"],
        unknowns="z",
    )
    found = saved(own, [70.5], "count when z", rtol=1e-7)
    close(list(found.values()), [[10], [63 + 2.375], [1.5 ** (1 / 3)]], 1e-5)


@pytest.mark.thorough
def test_the_bookkeeping_does_not_loosen_the_tolerances():
    """A tiny state that starts from zero, beside some hundred discrete entries of size 1."""
    idle = [event(f"x > {i + 1}", 1, other="time") for i in range(5)]
    own = counters(*idle, parameters={"x": 0}, rates={"x": "1e-15 * cos(5 * time)"})
    ts = np.linspace(0, 10, 21)
    solutions = [
        x.solve(ts, outputs=["x"], solver=iso.Tsit5()) for x in (own, own.without_events())
    ]
    close(solutions[0].ys["x"], 2e-16 * np.sin(5 * ts), 0, atol=2e-21)
    close(*(x.stats["num_accepted_steps"] for x in solutions), 0.1)


@pytest.mark.thorough
def test_doses_of_the_user_set_off_the_events_of_the_model():
    own = model(
        **DECAY | {"parameters": {"k": 0.5, "count": 0}}, events=[event("A > 4", count="count + 1")]
    )
    stop = iso.Event(lambda t, y, args: y["count"] > 3 * args["k"])
    events = {"doses": iso.doses([1.0, 5.0, 9.0], {"A": 5.0}), "stop": stop}
    solution = own.solve([2.0, 8.0], outputs=["A", "count"], event=events)
    close(solution.ys["A"], [3 / np.e + 5 * np.exp(-0.5), np.inf], 1e-5)
    assert solution.ys["count"][0] == 1 and solution.event_mask["stop"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("solver", [iso.Tsit5(), iso.Rodas5P(), iso.BDF(), iso.Radau5()], ids=type)
def test_a_batch_of_sawtooths(solver, x64):
    own = counters(
        event("x <= 0.5", x=1, n="n + 1"), parameters=dict(x=1, k=1), rates={"x": "-k * x"}
    )
    rates = np.linspace(0.5, 3, 40)
    with jax.enable_x64(x64):
        ys = jax.vmap(lambda k: own.solve([10.0], {"k": k}, outputs=["x", "n"], solver=solver).ys)(
            rates
        )
    counts, rest = np.divmod(10 * rates, np.log(2))
    assert ys["n"][:, 0].tolist() == counts.tolist()
    close(ys["x"][:, 0], np.exp(-rest), 3e-4 if x64 else 3e-2)


@pytest.mark.thorough
def test_one_instant_in_several_spellings():
    own = counters(
        event("time + offset >= 102", priority=1, flags="late", log="10 * log + 1"),
        event("time >= 2", priority=2, flags="late", log="10 * log + 2", stored="time"),
        event("60 * time >= 120", whole="floor(time)"),
        event("time - 2 * floor(time / 2) <= 0", even="even + 1"),
        event("ceil(time / 2) == floor(time / 2)", also="also + 1"),
        event("exp(-(time - 70)^2) > 0.5", crest=1),
        parameters={"offset": 100},
        rules={"has_come": "stored >= 2"},
    )
    expected = {"log": 21, "whole": 2, "has_come": 1, "even": 50, "also": 50, "crest": 1}
    assert saved(own, [101.0], " ".join(expected)) == {x: [y] for x, y in expected.items()}


@pytest.mark.thorough
def test_short_and_late_doses_in_float32():
    own = counters(
        event("time >= 1200", on=1),
        event("time >= 1200", 1 / 64, on=0),
        event("time >= next", next="time + 24"),
        parameters={"once": 0, "daily": 0, "next": 24, "many": 600_000},
        rates={"once": "64 * on", "daily": "piecewise(64, rem(time, 24) < 1 / 64, 0)", "many": 0},
        rules={"whole": "floor(many)"},
    )
    with jax.enable_x64(False):
        found = saved(own, [1212.0], "once daily next whole")
    close(list(found.values())[:2], [[1], [51]], 1e-2)
    close(list(found.values())[2:], [[1224], [600_000]], 1e-6)


@pytest.mark.exhaustive
def test_derivatives_of_a_dose_with_no_delay_that_flips_a_switch_as_another_event_fires():
    own = counters(
        event("time >= first", other=1),
        event("time >= second", "lag", flags="late", c="c + 1"),
        parameters=dict(e=0, first=1, second=1, lag=0),
        rates={"c": "-c", "e": "piecewise(1, c > 0.5, 0) - e"},
    )
    last = lambda p: own.solve([3.0], p, outputs=["e"], **TIGHT).ys["e"][0]  # noqa: E731
    found = jax.jacfwd(last)({"first": 1.0, "lag": 0.0, "second": 1.0})
    close(list(found.values()), [0, np.exp(-2), np.exp(-2)], atol=1e-8)


def test_one_model_in_both_precisions_under_strict_promotion():
    own = model(
        **DECAY,
        events=[event("A < 1 && rem(time, 2) > 0.5", 0.1, 1, A="B"), event("time > 3", k="2 * k")],
        rules={"z": "piecewise(sqrt(A), A > 1, floor(time)) + delay(A, 1)"},
        constraints=["A < 100"],
    )

    def solve(k):
        return own.solve([1, 5], {"k": k}, outputs=["z"], nonnegative=True, jump_ts=[2]).ys["z"]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for x64, dtype in (True, "float64"), (False, "float32"):
            with jax.enable_x64(x64):
                assert jax.eval_shape(solve, 1).dtype == dtype


@pytest.mark.exhaustive
def test_switches_within_rounding_of_another_root_or_of_their_own():
    own = counters(
        event("time >= 3 - 4e-15", early=1),  # which takes the floor below along
        event("rem(time, 3) < 1", thirds="thirds + 1"),
        event("x > high - low", leaves=1),
        event("time > 9", high=0, low=0),
        parameters={"x": 0, "high": 7, "low": 7},
        rates={"x": 1},
    )
    assert saved(own, [0.5, 4.5], "leaves thirds") == {"leaves": [1, 1], "thirds": [0, 1]}


@pytest.mark.thorough
def test_a_delay_after_a_strict_trigger_ends_as_another_strict_trigger_fires():
    own = counters(
        event("time > T", delay="lag", priority=1, x=1),
        event("time > T + lag", priority=10, x=2),
        parameters={"T": 1, "lag": 1},
    )
    times = np.random.default_rng(0).integers(0, 100, (40, 2)) / 10 + [0, 0.1]
    ends = jax.vmap(lambda x: own.solve([21.0], {"T": x[0], "lag": x[1]}, outputs=["x"]).ys["x"])
    assert np.all(ends(times) == 1)


@pytest.mark.thorough
def test_the_unknowns_of_a_dae_are_read_only_once_they_fit_its_switches():
    own = counters(
        event("y > 1.5", fires_at_0=True, wrong=1),  # y is 1, but 2 by the switch of its guess
        event("time >= 1", k=10),
        parameters={"y": 5, "k": 2, "at": 1, "after": 1},
        unknowns=["y", "at", "after"],
        algebraic=[
            "y^3 + y - piecewise(10, y > 4, 2)",
            "at^3 + at - piecewise(k, time >= 2, 2)",
            "after^3 + after - piecewise(k, time > 2, 2)",
        ],
    )
    expected = {"wrong": [0, 0, 0], "at": [1, 2, 2], "after": [1, 1, 2]}
    assert saved(own, [0, 2, 3], "wrong at after") == expected
    assert own.without_events().y0.keys() == {"y", "at", "after"}


@pytest.mark.thorough
def test_tiny_species_are_not_measured_against_a_compartment_or_a_clock():
    own = model(
        species={"A": 0, "B": 0},
        parameters={"clock": 0},
        rates={"A": "B", "B": "-A", "cell": 0.01, "clock": 1},
        events=[event("time >= 0.5", A=1e-12)],
    )
    close(1e12 * own.solve([5.0, 10.0]).ys["A"], np.cos([4.5, 9.5]), 1e-4)
