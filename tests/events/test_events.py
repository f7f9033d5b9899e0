"""Finding events, and going on from them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import isocline as iso

from ..support import (
    both_ways,
    bouncing,
    close,
    each_kind_of_solver,
    falling,
    has_callback,
    height,
    linear,
    named,
    sharded,
    sliced,
    solve,
    solve_fixed,
    solve_mirrored,
)

SIGNS = np.array([1.0, -1.0])
DROP = np.array([5.0, 0.0])
# The solutions are polynomials, which BDF alone does not get exactly.
ACCURACY = {"Tsit5": 1e-11, "Rodas5P": 1e-11, "BDF": 2e-6}


def rising(t, y, args):
    return 1.0


def keep(t, y, args):
    return y


def met(solution):
    return np.asarray(solution.event_ts[np.isfinite(solution.event_ts)])


@sliced("method", ["Tsit5", "Rodas5P", "BDF"], quick=["Tsit5"])
def test_the_earliest_of_two_conditions_wins(method):
    event = iso.Event([lambda t, y, args: y - 0.7, lambda t, y, args: y - 0.3])
    solution = both_ways(
        lambda sign: solve_mirrored(rising, 0.0, 2, sign, 1.0, event=event, solver=named(method))
    )
    close((solution.ts[:, 0], solution.ys[:, 0]), (0.3 * SIGNS, 0.3), 1e-12)
    assert np.all(iso.is_event(solution.result))
    assert [mask.tolist() for mask in solution.event_mask] == [[False] * 2, [True] * 2]


@each_kind_of_solver("Rodas5P")
def test_two_crossings_in_one_step(method):
    def run(sign):
        options = dict(event=iso.Event(keep), solver=named(method))
        return solve_mirrored(lambda t, y, _: 2 * (t - 2), 3.99, 5, sign, 5.0, **options)

    solution = both_ways(run)
    close(solution.ts[:, 0], 1.9 * SIGNS, ACCURACY[method])
    assert method == "BDF" or np.all(solution.stats["num_steps"] == 1)


@each_kind_of_solver("BDF")
def test_a_condition_sees_the_true_time(method):
    event = iso.Event(lambda t, y, args: t - 0.5)

    def run(t0, t1):
        return solve(linear, 1.0, t0, t1, args=-1.0, event=event, solver=named(method))

    solution = jax.vmap(run)(jnp.array([2.0, 0.0]), jnp.array([0.0, 2.0]))
    close(solution.ts[:, 0], 0.5, 1e-15)
    close(solution.ys[:, 0], np.exp([1.5, -0.5]))


@sliced("method", ["Tsit5", "Rodas5P", "BDF"], quick=["Tsit5"], thorough=["BDF"])
def test_an_event_far_inside_the_first_step(method):
    def run(sign, dt0):
        options = dict(event=iso.Event(lambda t, y, args: y - 1), solver=named(method))
        return solve_mirrored(lambda t, y, _: 2e30 * t, 0.0, 1, sign, dt0, **options).ts[0]

    close(both_ways(lambda sign: run(sign, None)), 1e-15 * SIGNS, 1e-6)
    if method == "Tsit5":
        close(run(1.0, 1.0), 1e-15, 1e-10)


@sliced("method", ["Tsit5", "Rodas5P", "BDF"], quick=["Tsit5"], thorough=["Rodas5P"])
def test_a_zero_at_the_start_or_after_an_effect_does_not_fire(method):
    """The first hop takes a thousandth of the first step, and the later ones less."""

    def run(sign):
        options = dict(event=bouncing(0.5), solver=named(method), args=10.0, tol=1e-12)
        return solve_mirrored(falling, jnp.array([0.0, 5e-3]), 1.9e-3, sign, 1.0, **options)

    solution = both_ways(run)
    times = 1e-3 * np.array([1, 1.5, 1.75, 1.875])
    close(solution.event_ts[:, :4], SIGNS[:, None] * times, 100 * ACCURACY[method])
    assert np.all(solution.stats["num_events"] == 4) and np.all(iso.is_successful(solution.result))


@sliced("method", ["Tsit5", "Rodas5P", "BDF"], quick=["Tsit5"])
def test_a_zero_at_the_start_with_no_rate(method):
    def run(scale):
        options = dict(dt0=3.0, event=iso.Event(keep), solver=named(method), args=scale)
        return solve(lambda t, y, a: a * (2 * t - 3 * t**2), 0.0, 0.0, 3.0, **options).ts[0]

    close(jax.vmap(run)(jnp.array([1.0, -1.0])), 1.0, ACCURACY[method])


@sliced(
    "method",
    "Tsit5 Rodas5P BDF Auto Radau5 Kvaerno5 KenCarp4 Vern9 Dopri8 Heun TRBDF2".split(),
    quick=["Tsit5"],
    thorough=["BDF", "Auto"],
)
def test_saved_and_dense_values_on_both_sides_of_a_bounce(method):
    ts = np.array([0.5, 1.0, 1.5, 2.0, 2.25])
    right = np.array([[3.75, -5], [0, 5], [1.25, 0], [0, 2.5], [0.3125, 0]])
    saveat = iso.SaveAt(ts=ts, dense=True)
    options = dict(args=10.0, event=bouncing(0.5), saveat=saveat, solver=named(method))
    # Heun's error estimate is of first order.
    most = 2**16 if method == "Heun" else 4096
    solution = solve(falling, DROP, 0.0, 2.25, max_steps=most, **options)
    close(met(solution), [1, 2])
    close(solution.event_ys[:2], np.array([[0, -10], [0, -5]]), atol=1e-6)
    assert np.all(np.isinf(solution.event_ys[2:]))
    assert solution.event_masks.tolist() == [True] * 2 + [False] * 254
    assert not solution.event_mask and iso.is_successful(solution.result)
    close(solution.ys[::2], right[::2], atol=1e-6)
    close(solution.evaluate(ts[::2]), right[::2], atol=1e-6)
    close(solution.evaluate(met(solution))[:, 1], [-10, -5])
    close(solution.evaluate(met(solution), left=False)[:, 1], [5, 2.5])


def test_a_save_at_the_time_of_an_effect_reports_the_state_after_it():
    event = iso.Event(lambda t, y, args: t - 0.3, affect=lambda t, y, args: y + 10)
    saveat = iso.SaveAt(
        subs=(
            iso.SubSaveAt(ts=[0.2, np.nextafter(0.3, 0), 0.3, 0.1 + 0.2]),
            iso.SubSaveAt(steps=True),
        )
    )
    solution = solve_fixed(rising, 0.0, 0.0, 1.0, 0.25, event=event, saveat=saveat)
    close(solution.ys[0], [0.2, 10.3, 10.3, 10.3], 1e-12)
    close(solution.ts[1][:5], [0.25, 0.3, 0.55, 0.8, 1.0], 1e-12)
    close(solution.ys[1][:5], [0.25, 10.3, 10.55, 10.8, 11.0], 1e-12)


@sliced(
    "method, dtype",
    [(m, d) for m in ("Tsit5", "Rodas5P", "BDF") for d in ("float64", "float32")],
    quick=[("Tsit5", "float64")],
    thorough=[("Rodas5P", "float32")],
)
def test_a_ball_that_comes_to_rest_never_falls_through(method, dtype):
    """Bounces end at t = (1 + e) / (1 − e). A raised floor hides the last hops in rounding."""
    restitutions, floors = np.meshgrid([0.0, 0.1, 0.5, 0.8], [0.0, 1.0])
    tol = 1e-8 if dtype == "float64" else 1e-5

    def run(restitution, floor):
        event = iso.Event(
            lambda t, y, args: y[0] - floor, affect=bouncing(restitution).affect, max_events=400
        )
        y0, ts = jnp.stack([floor + 5, 0 * floor]), np.linspace(0, 10, 41, dtype=dtype)
        options = dict(event=event, solver=named(method), tol=tol, throw=False, max_steps=20_000)
        return solve(
            falling, y0, ts[0], ts[-1], args=10.0, saveat=iso.SaveAt(ts=ts, t1=True), **options
        )

    e, floors = restitutions.ravel().astype(dtype), floors.ravel().astype(dtype)
    solution = jax.vmap(run)(e, floors)
    assert np.all(solution.result == iso.RESULTS.too_many_events)
    assert np.all(solution.stats["num_events"] < 400) and "piled up" in solution.explain()
    assert np.all(solution.ys[..., 0] - floors[:, None] > -10 * tol)
    last = np.max(np.where(np.isfinite(solution.ts), solution.ts, 0), axis=1)
    close(last, (1 + e) / (1 - e), 3 * tol**0.5)


def test_one_event_more_than_max_events_is_a_failure():
    def run(t1):
        return solve(
            falling, DROP, 0.0, t1, args=10.0, event=bouncing(1.0, max_events=3), throw=False
        )

    solution = jax.vmap(run)(jnp.array([6.0, 8.0]))
    assert iso.is_successful(solution.result).tolist() == [True, False]
    close(solution.event_ts, np.array([[1, 3, 5]] * 2))
    assert "more events than `max_events`" in solution.explain() and "t = 7" in solution.explain()


@sliced("method", ["Tsit5", "Rodas5P", "BDF", "Radau5"], quick=["Tsit5"])
def test_directions_and_vectors_of_conditions(method):
    conditions = {
        "up": height,
        "down": height,
        "levels": lambda t, y, _: y[0] - jnp.array([0.5, 2]),
    }
    event = iso.Event(
        conditions, direction={"up": True, "down": False, "levels": None}, affect=keep
    )
    options = dict(event=event, solver=named(method), tol=1e-10)
    solution = solve(
        lambda t, y, _: jnp.stack([y[1], -y[0]]), jnp.array([0.0, 1.0]), 0.0, 7.0, **options
    )
    close(met(solution), np.pi * np.array([1 / 6, 5 / 6, 1, 2, 13 / 6]))
    masks = jax.tree.map(lambda mask: mask[:5].astype(int).tolist(), solution.event_masks)
    assert masks == {
        "up": [0, 0, 0, 1, 0],
        "down": [0, 0, 1, 0, 0],
        "levels": [[1, 0], [1, 0], [0, 0], [0, 0], [1, 0]],
    }


def test_each_condition_has_its_own_effect_and_knows_its_entries():
    """Two cells fire and reset, at periods 1 and 0.4, until the clock stops them."""
    event = iso.Event(
        (lambda t, y, args: y - 1, lambda t, y, args: t - 1.3),
        affect=(lambda t, y, args, fired: jnp.where(fired, 0, y), None),
    )
    solution = solve(lambda t, y, _: jnp.array([1, 2.5]), jnp.zeros(2), 0.0, np.inf, event=event)
    close(met(solution), [0.4, 0.8, 1.0, 1.2, 1.3], 1e-12)
    close(solution.ys[0], [0.3, 0.25], 1e-12)
    assert solution.event_mask[1] and "ended the solve at t = 1.3" in solution.explain()


def test_an_effect_sets_off_the_conditions_that_it_carries_across_zero():
    events = {
        "dose": iso.doses([0.0, 1.0], 8.0),
        "halve": iso.Event(lambda t, y, args: y - 10, direction=True, affect=lambda t, y, _: y / 2),
        "stop": iso.Event(lambda t, y, args: (t > 0.5) & (y < 9) & (y > 7.9)),
    }
    saveat = iso.SaveAt(ts=[0.0, 1.0, 1.5])
    solution = solve_fixed(lambda t, y, _: 0.0, 1.5, 0.0, 2.0, 0.5, event=events, saveat=saveat)
    close((met(solution), solution.event_ys[:4]), ([0, 1, 1, 1], [1.5, 9.5, 17.5, 8.75]))
    close(solution.ys, [9.5, 8.75, np.inf])
    assert solution.event_mask["stop"]


@pytest.mark.thorough
def test_a_boolean_fires_at_the_start_or_at_the_end_of_a_step():
    event = iso.Event(lambda t, y, args: y > 0.6)
    saveat = iso.SaveAt(ts=[0.5, 0.8], t1=True)
    solution = jax.vmap(
        lambda y0: solve_fixed(rising, y0, 0.0, 1.0, 0.25, event=event, saveat=saveat)
    )(jnp.array([0.0, 1.0, -5.0]))
    close(solution.ts, np.array([[0.5, 0.75, np.inf], [0, np.inf, np.inf], [0.5, 0.8, 1]]))
    assert solution.stats["num_steps"].tolist() == [3, 0, 4]
    assert solution.event_mask.tolist() == [True, True, False]


@pytest.mark.thorough
def test_awkward_conditions():
    """Each is met at the time `right`, within one step of a straight line."""
    cases = [
        (lambda y: jnp.where(y > 0.3, 1.0, -1.0), 0.3),
        (lambda y: jnp.maximum(0.3 - y, 0), 0.3),
        (lambda y: (y - 0.3) ** 3, 0.3),
        (lambda y: jnp.sin(40 * y) - 0.999, np.arcsin(0.999) / 40),
        (lambda y: jnp.sqrt(0.5 - y) - 0.1, 0.49),
        (lambda y: (y - 0.3) ** 2 - 1e-12, 0.3 - 1e-6),
        (lambda y: (y - 0.3) ** 2 + 1e-12, 1.0),
        (lambda y: y - jnp.inf, 1.0),
        (lambda y: 0 * y, 1.0),
    ]

    def run(which):
        event = iso.Event(lambda t, y, args: jnp.stack([case(y) for case, _ in cases])[which])
        return solve_fixed(rising, 0.0, 0.0, 1.0, 1.0, event=event).ts[0]

    close(jax.vmap(run)(jnp.arange(len(cases))), [right for _, right in cases], 1e-10)


@pytest.mark.thorough
def test_seeded_oscillations_have_all_their_crossings_found():
    rng = np.random.default_rng(0)
    rates, levels = rng.uniform(1, 12, 64), rng.uniform(-0.999, 0.999, 64)

    def run(rate, level):
        event = iso.Event(lambda t, y, args: jnp.sin(rate * y) - level, affect=keep, max_events=48)
        return solve(rising, 0.0, 0.0, 10.0, event=event).event_ts

    for rate, level, found in zip(rates, levels, jax.vmap(run)(rates, levels)):
        phases = np.array([np.arcsin(level), np.pi - np.arcsin(level)])
        times = (2 * np.pi * np.arange(25)[:, None] + phases).ravel() / rate
        close(found[np.isfinite(found)], times[(times > 0) & (times < 10)], 1e-9)


@sliced("method", ["Rodas5P", "BDF", "Radau5", "Kvaerno5"], thorough=["Rodas5P"])
def test_crossings_of_a_stiff_component_are_each_recorded_once(method):
    def field(t, y, args):
        return -1e6 * (y - jnp.sin(t)) + jnp.cos(t)

    event = iso.Event(lambda t, y, args: y - 0.5, affect=keep)
    solution = solve(field, 0.0, 0.0, 20.0, event=event, solver=named(method), tol=1e-6)
    close(met(solution), np.pi / 6 * np.array([1, 5, 13, 17, 25, 29, 37]), 1e-4)


@sliced("method", ["Rodas5P", "BDF", "Radau5"], thorough=["Rodas5P", "BDF"])
def test_a_dae_is_made_consistent_after_an_effect(method):
    """z³ + z = 2y, y' = −z. Whenever z falls to 1/2, y is put back to 1."""
    term = iso.ODETerm(
        lambda t, y, _: jnp.stack([-y[1], y[1] ** 3 + y[1] - 2 * y[0]]), mass_matrix=[1, 0]
    )
    event = iso.Event(lambda t, y, args: y[1] - 0.5, affect=lambda t, y, args: y.at[0].set(1))
    options = dict(event=event, solver=named(method), saveat=iso.SaveAt(dense=True))
    solution = solve(term, jnp.ones(2), 0.0, 3.0, **options)
    period = (3 / 2 * (1 - 1 / 4) + np.log(2)) / 2
    close(met(solution), period * np.array([1, 2, 3]))
    close(solution.evaluate(met(solution), left=False), np.ones((3, 2)))


@pytest.mark.exhaustive
def test_a_ball_with_drag_against_scipy():
    def field(t, y, args=None):
        return jnp.stack([y[1], -10 - 0.3 * y[1] * jnp.abs(y[1])])

    def floor(t, y):
        return y[0]

    floor.terminal, floor.direction = True, -1
    t, y, times = 0.0, DROP, []
    for _ in range(5):
        step = solve_ivp(field, (t, 10), y, events=floor, rtol=1e-12, atol=1e-12, first_step=1e-6)
        t, y = step.t[-1], step.y[:, -1] * [0, -0.8]
        times.append(t)
    solution = solve(field, DROP, 0.0, t + 0.01, event=bouncing(0.8), tol=1e-11)
    close(met(solution), times, 1e-8)


@pytest.mark.parametrize(
    "event, words",
    [
        (iso.Event(lambda t, y, args: jnp.log(0.5 - y) - 1), "`cond_fn` returned NaN"),
        (
            iso.Event(lambda t, y, args: y - 0.5, affect=lambda t, y, _: y / 0),
            "inf for y, at t = 0.5",
        ),
        (iso.doses([0.2, np.nan], 1.0), "Entry 1 is NaN"),
    ],
    ids=["condition", "effect", "times"],
)
def test_non_finite_events_are_named_failures(event, words):
    with pytest.raises(iso.SolverError, match=words):
        solve_fixed(rising, 0.0, 0.0, 1.0, 0.1, event=event, solver=iso.Euler())


@pytest.mark.parametrize(
    "make, error, words",
    [
        (lambda: height, TypeError, "isocline.Event"),
        (lambda: iso.Event([0.5]), TypeError, "Event.at"),
        (lambda: iso.Event(height, keep), TypeError, "by keyword"),
        (lambda: iso.Event(height, direction=-1), ValueError, "`direction`"),
        (lambda: iso.Event([height] * 2, affect=[keep]), ValueError, "`affect`"),
        (lambda: iso.Event(height, max_events=0), ValueError, "`max_events`"),
        (lambda: iso.Event(lambda t, y: y), TypeError, "`cond_fn` has the signature"),
        (lambda: iso.Event({"a": lambda t, y, args: 1}), ValueError, r"cond_fn\['a'\]"),
        (lambda: iso.Event(height, affect=lambda t, y, args: None), ValueError, "return `y`"),
        (lambda: iso.Event(height, affect=height), ValueError, "shape"),
        (lambda: iso.Event(iso.steady_state_event()), ValueError, "`rtol` and `atol`"),
        (lambda: iso.doses([1.0, 2.0, 3.0], jnp.ones(3)), ValueError, r"\(3, 2\)"),
        (lambda: iso.doses([1.0], {"gut": 1.0}), ValueError, "structure of `y0`"),
    ],
)
def test_mistakes_are_explained(make, error, words):
    with pytest.raises(error, match=words):
        solve_fixed(falling, DROP, 0.0, 1.0, 0.1, args=10.0, event=make())


@pytest.mark.thorough
def test_events_under_shard_map_and_strict_promotion():
    def last_bounce(gravity):
        events = [bouncing(0.5), iso.doses([0.0], jnp.array([1.0, 0.0], gravity.dtype))]
        y0 = jnp.array([4.0, 0.0], gravity.dtype)
        return solve(
            falling, y0, 0.0, 2.2, args=gravity, event=events, tol=1e-5, throw=False
        ).event_ts[2]

    gravity = jnp.array([10.0, 9.0], jnp.float32)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        times, rates = sharded(jax.vmap(jax.value_and_grad(last_bounce)))(gravity)
    close((times, rates), (2 * np.sqrt(10 / gravity), -np.sqrt(10 / gravity**3)), 1e-4)
    assert not has_callback(last_bounce, gravity[0])


def test_a_ball_goes_on_when_one_step_spans_its_whole_hop():
    bounce = iso.Event(lambda t, y, _: y[0], affect=lambda t, y, _: y * np.float32([1, -0.8]))

    def times(height):
        options = dict(event=bounce, solver=iso.Tsit5(), atol=1e-12, throw=False)
        ts = jnp.sqrt(height / 5) * np.float32([0, 6])
        return iso.solve(falling, height * np.float32([1, 0]), ts, 10.0, **options).event_ts[:6]

    heights = np.linspace(1, 50, 200, dtype=np.float32)
    in_falls = np.r_[1 + 8 * (1 - 0.8 ** np.arange(5)), np.inf]
    close(jax.vmap(times)(heights), np.sqrt(heights / 5)[:, None] * in_falls, 1e-4)


@pytest.mark.thorough
def test_a_ball_stays_above_a_moving_table_in_float32_far_from_zero():
    def lowest(phase):
        def table(t):
            return 0.1 * jnp.sin(2 * (t - 1e5) + phase)

        def bounce(t, y, args):
            speed = jax.grad(table)(t)
            return jnp.stack([y[0], speed - 0.9 * (y[1] - speed)])

        ts = np.linspace(1e5, 1e5 + 10, 81, dtype=np.float32)
        event = iso.Event(lambda t, y, args: y[0] - table(t), affect=bounce)
        options = dict(event=event, rtol=1e-5, solver=iso.Tsit5(), throw=False)
        return jnp.min(iso.solve(falling, np.float32([5, 0]), ts, 10.0, **options).ys[:, 0])

    assert np.all(jax.vmap(lowest)(np.linspace(0, 6, 32, dtype=np.float32)) > -0.11)


@pytest.mark.thorough
def test_a_condition_that_an_effect_has_stopped_can_go_on_later():
    """A tank is shut when it is full, and opened again at t = 3."""
    events = [
        iso.Event(lambda t, y, args: y[0] - 1, affect=lambda t, y, args: y.at[1].set(0)),
        iso.Event.at([3.0], lambda t, y, args: y.at[1].set(1)),
    ]
    filling = lambda t, y, args: jnp.stack([y[1], 0.0])  # noqa: E731
    close(solve(filling, jnp.array([0.0, 1.0]), 0.0, 5.0, event=events).ys[0], [3, 1])


@pytest.mark.thorough
def test_a_dose_that_lands_on_a_threshold_sets_it_off():
    events = [iso.doses([1.0], 0.5), iso.Event(lambda t, y, args: y - 1, direction=True)]
    close(
        solve_fixed(lambda t, y, _: 0.5, 0.0, 0.0, 3.0, 0.25, event=events, solver=iso.Euler()).ts,
        1,
    )


@pytest.mark.thorough
def test_drops_are_located_to_rounding_and_can_be_solved_on_from():
    def two_impacts(drop):
        options = dict(args=10.0, event=iso.Event(height))
        first = solve(falling, jnp.stack([drop, 0.0]), 0.0, 9.0, **options)
        second = solve(falling, first.ys[0] * jnp.array([1, -1]), first.ts[0], 9.0, **options)
        return first.ts[0], second.ts[0]

    drops = np.random.default_rng(0).uniform(1, 9, 5000)
    close(jax.vmap(two_impacts)(drops), (np.sqrt(drops / 5), 3 * np.sqrt(drops / 5)), 1e-12)


@pytest.mark.thorough
def test_a_dose_takes_no_pass_over_the_others():
    count = 3001

    def final(amounts, native):
        event = iso.doses(np.arange(count) // 2, amounts)
        options = dict(args=-1.0, event=event, native=native, throw=False, max_steps=10**5)
        return solve(linear, 0.0, 0.0, count // 2, **options).ys[0]

    amounts = np.random.default_rng(0).uniform(size=count)
    close(final(amounts, "auto"), amounts @ np.exp(np.arange(count) // 2 - count // 2))
    text = jax.jit(final, static_argnums=1).lower(amounts, False).compile().as_text()
    in_loop = [line for line in text.splitlines() if "while/body" in line]
    passes = rf"= \w+\[{count}\]\S* (compare|select|multiply|add)\("
    assert in_loop and not any(re.search(passes, line) for line in in_loop)
