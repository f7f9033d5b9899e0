"""A loop of the user's own, around a solver's `step` and a controller's `adapt_step_size`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso

from ..support import close, each_direction, linear

SOLVER, TERM = iso.Bosh3(), iso.ODETerm(linear)
ORDER = SOLVER.error_order(TERM)


def by_hand(controller, t1, dt0, args, term=TERM):
    """The final state, and the end of each step that was kept."""
    t, y, made_jump, ends = 0.0, np.array(1.0), False, []
    end, state = controller.init(term, t, t1, y, dt0, args, SOLVER.func, ORDER)
    while abs(t) < abs(t1):
        end = min(float(end), t1, key=abs)
        candidate, error, *_ = SOLVER.step(term, t, end, y, args, None, made_jump)
        keep, start, later, made_jump, state, result = controller.adapt_step_size(
            t, end, y, candidate, args, error, ORDER, state
        )
        assert iso.is_successful(result)
        y, ends = (candidate, [*ends, end]) if keep else (y, ends)
        t, end = float(start), later
    return y, np.array(ends)


@each_direction
@pytest.mark.parametrize("dt0", [None, 0.8])
def test_adaptive_steps_meet_the_tolerance(sign, dt0):
    y, ends = by_hand(iso.PIDController(1e-5, 1e-8), 2 * sign, dt0 and sign * dt0, -sign)
    close(y, np.exp(-2), 2e-4)
    assert 10 < len(ends) < 60


@each_direction
def test_fixed_steps_are_those_given_and_leave_no_sliver(sign):
    _, ends = by_hand(iso.ConstantStepSize(), sign, sign / 10, -sign)
    close(ends, sign * np.linspace(0.1, 1, 10), 1e-14)
    grid = sign * np.array([0, 0.3, 0.4, 1])
    close(by_hand(iso.StepTo(grid), sign, None, -sign)[1], grid[1:], 0)


@each_direction
def test_steps_land_on_given_times_and_see_a_jump_from_one_side(sign):
    inner = iso.PIDController(1e-3, 1e-3, jump_ts=[sign * 0.7])
    controller = iso.ClipStepSizeController(inner, step_ts=[sign * 0.2])
    y, ends = by_hand(controller, sign, sign / 2, sign, iso.ODETerm(switched))
    close(y, 1 + 0.7 - 2 * 0.3, 1e-13)
    close(ends, sign * np.array([0.2, 0.7, 1]), 1e-14)


def switched(t, y, sign):
    return sign * jnp.where(sign * t < 0.7, 1.0, -2.0)


def test_each_member_of_a_batch_is_judged_by_its_own_error():
    controller = iso.PIDController(1e-3, 1e-3, dtmin=0.1, force_dtmin=False)

    def judged(dt0, error):
        end, state = controller.init(TERM, 0.0, 9.0, 1.0, dt0, -1.0, SOLVER.func, ORDER)
        return controller.adapt_step_size(0.0, end, 1.0, 1.0, None, error, ORDER, state)

    sizes, errors = jnp.array([1, 1, 1, 0.1]), jnp.array([1e-6, 1, jnp.nan, 1])
    keep, start, end, _, _, result = jax.jit(jax.vmap(judged))(sizes, errors)
    assert keep.tolist() == [True, False, False, False] and start.tolist() == [1, 0, 0, 0]
    assert end[0] > 2 and max(end[1:]) < 1
    assert (result == iso.RESULTS.dt_min_reached).tolist() == [False, False, False, True]


def test_what_is_missing_is_named():
    controller = iso.PIDController(1e-3, 1e-3)
    with pytest.raises(ValueError, match="`error_order` is None"):
        controller.init(TERM, 0.0, 1.0, 1.0, None, -1.0, SOLVER.func, None)
    _, state = controller.init(TERM, 0.0, 1.0, 1.0, 0.1, -1.0, SOLVER.func, None)
    with pytest.raises(ValueError, match="`y_error` is None"):
        controller.adapt_step_size(0.0, 0.1, 1.0, 0.9, None, None, ORDER, state)
    with pytest.raises(TypeError, match="`controller_state`"):
        controller.adapt_step_size(0.0, 0.1, 1.0, 0.9, None, 0.0, ORDER, None)
