"""Progress meters."""

import jax
import jax.numpy as jnp
import pytest

import isocline as iso

from ..support import close, has_callback, linear, sharded, solve_fixed


def final(rate, t1=1.0, meter=iso.TextProgressMeter(0.4)):
    options = dict(args=rate, solver=iso.Euler(), progress_meter=meter, throw=False)
    return solve_fixed(linear, 1.0, 0.0, t1, 0.25, **options).ys[0]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "run, right",
    [
        (lambda: final(1.0), 1.25**4),
        (lambda: jax.vmap(final, (None, 0))(1.0, jnp.array([0.25, 1.0]))[1], 1.25**4),
        (lambda: jax.grad(final)(1.0), 1.25**3),
        pytest.param(lambda: jax.hessian(final)(1.0), 0.75 * 1.25**2, marks=pytest.mark.exhaustive),
    ],
    ids=["alone", "slowest of a batch", "gradient", "hessian"],
)
def test_text_is_printed_once(run, right, capsys):
    close(run(), right)
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["0.00%", "50.00%", "100.00%"]


def test_a_bar_is_filled(capsys):
    close(final(1.0, meter=iso.TqdmProgressMeter(refresh_steps=2)), 1.25**4)
    jax.effects_barrier()
    assert "100%" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_each_device_shows_its_own(capsys):
    close(sharded(jax.vmap(final))(jnp.ones(2)), 1.25**4)
    jax.effects_barrier()
    assert capsys.readouterr().out.count("100.00%") == 2


def test_only_a_visible_meter_calls_the_host():
    assert has_callback(final, 1.0)
    assert not has_callback(lambda rate: final(rate, meter=iso.NoProgressMeter()), 1.0)
