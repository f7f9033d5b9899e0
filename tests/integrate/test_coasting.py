"""Fixed steps of a low order go in runs, which only their end tests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline.integrate.loop import coasting

from ..support import close, linear, named, sharded, sliced, solve_fixed

RUN = coasting._LONGEST_RUN
# What a step of y' = λ y multiplies the state by, for z = h λ.
FACTORS = {
    "Euler": lambda z: 1 + z,
    "Heun": lambda z: 1 + z + z**2 / 2,
    "Bosh3": lambda z: 1 + z + z**2 / 2 + z**3 / 6,
}


@sliced(
    "method, dtype, native",
    [(m, d, n) for m in FACTORS for d in ("float64", "float32") for n in ("auto", False)],
    quick=[("Euler", "float64", "auto")],
    thorough=[("Heun", "float32", False)],
)
def test_saves_before_at_and_after_the_end_of_a_run(method, dtype, native):
    counts = np.cumsum([0, 1, 1, 0, 2, 3, RUN - 1, RUN, RUN + 1, RUN + 2, 3 * RUN])
    h, total = 2.0**-10, counts[-1] + 7

    @jax.jit
    def solved(h):
        options = dict(
            solver=named(method), saveat=iso.SaveAt(ts=h * counts.astype(dtype), t1=True)
        )
        y0 = jnp.ones((), dtype)
        return solve_fixed(linear, y0, 0 * h, total * h, h, args=-y0, native=native, **options)

    for signed in h, -h:
        solution = solved(np.array(signed, dtype))
        expected = FACTORS[method](-signed) ** np.append(counts, total)
        close(solution.ys, expected, 1e-12 if dtype == "float64" else 1e-6)
        assert solution.stats["num_steps"] == solution.stats["num_accepted_steps"] == total
        assert solution.stats["num_field_evaluations"] == 1 + total * named(method).order(None)


@sliced("where", ["vmap", "mesh", "compiled"], quick=["vmap"], thorough=["compiled"])
def test_each_member_ends_at_its_own_step_and_for_its_own_reason(where):
    def solved(row):
        h, poisoned, saved = row

        def field(t, y, _):
            return jnp.stack([1 + 0 * y[0], jnp.where(t > poisoned, jnp.nan, 1.0)])

        options = dict(solver=iso.Euler(), max_steps=1024, throw=False)
        saveat = iso.SaveAt(ts=saved[None], t1=True)
        return solve_fixed(field, 0 * row[:2], 0.0, 1.0, h, saveat=saveat, **options)

    # A success, a failure within a run, one within the same run as it, and too many steps.
    rows = np.array([[2**-10, 9, 0.7], [2**-9, 0.6, 0.1], [2**-9, 0.65, 0.3], [2**-11, 9, 0.2]])
    batched = {"vmap": jax.jit(jax.vmap(solved)), "mesh": sharded(jax.vmap(solved))}
    solution = batched.get(where, lambda rows: jax.lax.map(solved, rows))(rows)
    accepted = np.array([1024, 308, 333, 1024])
    close(solution.stats["num_accepted_steps"], accepted, 0)
    close(solution.stats["num_rejected_steps"], np.array([0, 1, 1, 0]), 0)
    close(solution.ys[:, :, 1], np.stack([rows[:, 2], accepted * rows[:, 0]], 1), 1e-14)
    words = solution.explain()
    assert words.startswith("3 of 4") and words.count("[1]") >= 2 and "max_steps" in words


@pytest.mark.exhaustive
@pytest.mark.parametrize("operations", [0, coasting._MOST_OPERATIONS])
@pytest.mark.parametrize("method", list(FACTORS))
def test_derivatives_on_both_sides_of_the_limits(method, operations):
    def field(t, y, rate):
        for _ in range(operations):
            y = -y
        return rate * y

    def end(rate):
        return solve_fixed(field, 1.0, 0.0, 1.0, 1 / 600, args=rate, solver=named(method)).ys[0]

    def exact(rate):
        return FACTORS[method](rate / 600) ** 600

    for mode in (lambda f: f), jax.jacfwd, jax.grad:
        close(mode(end)(-2.0), mode(exact)(-2.0), 1e-11)


@pytest.mark.exhaustive
def test_a_callback_sees_no_step_after_a_failure():
    times = []

    def field(t, y, _):
        jax.debug.callback(times.append, t)
        return jnp.where(t > 0.1, jnp.nan, 1.0)

    solve_fixed(field, 0.0, 0.0, 1.0, 0.01, solver=iso.Euler(), throw=False)
    jax.effects_barrier()
    assert max(times) < 0.25  # the diagnosis looks ten steps ahead


@pytest.mark.exhaustive
def test_float32_still_adds_up_increments_below_its_spacing():
    y0, rate = np.float32(1), np.float32(1e-8)
    solution = solve_fixed(lambda t, y, _: rate, y0, 0.0, 4000.0, 1.0, solver=iso.Euler())
    close(solution.ys[0], 1 + 4e-5, 2e-7)
