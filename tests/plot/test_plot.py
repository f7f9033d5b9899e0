"""What the pictures draw, and how a solution prints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import isocline as iso
from isocline import analysis, plot

from ..analysis.models import cubic
from ..support import bouncing, close, decay, falling, solve, square


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.canvas.draw()


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


@pytest.fixture(scope="module")
def decaying():
    y0 = {"prey": jnp.array([1.0, -2.0]), "wave": 1j}
    return solve(decay, y0, 0.0, 9.0, dt0=5.0, saveat=iso.SaveAt(t0=True, steps=True))


def test_trajectories_are_labelled_by_the_pytree(ax, decaying):
    assert plot.trajectories(decaying, ax, logy=True) is ax
    drawn = lines(ax)
    assert list(drawn) == ["prey[0]", "prey[1]", "Re wave", "Im wave"] and ax.get_yscale() == "log"
    close(drawn["Im wave"][:, 1], np.exp(-drawn["Im wave"][:, 0]), 1e-4)
    assert np.isnan(drawn["prey[1]"]).all()


@pytest.mark.thorough
def test_dense_output_is_drawn_on_both_sides_of_an_effect(ax):
    options = dict(args=10.0, event=bouncing(0.5), saveat=iso.SaveAt(dense=True))
    drawn = lines(plot.trajectories(solve(falling, jnp.array([5.0, 0]), 0.0, 1.5, **options), ax))
    ts, speeds = drawn["y[1]"].T
    close((speeds[np.abs(ts - 1) < 1e-12], drawn["events"][:, 0]), ([-10, 5], [1]))


def test_step_sizes_show_each_attempt(ax, decaying):
    accepted, rejected = lines(plot.step_sizes(decaying, ax)).values()
    assert len(rejected) == decaying.stats["num_rejected_steps"] > 0
    close((rejected[0], np.cumsum(accepted[:, 1])), ([0, 5], decaying.ts[1 : len(accepted) + 1]))


def test_nullclines_lie_where_the_field_is_zero(ax):
    def field(t, y, args):
        return {"u": y["v"] - y["u"] ** 2, "v": 1 - y["v"] * y["w"], "w": 0.0}

    options = dict(xlim=(-1, 1), ylim=(-1, 1), y={"u": 0, "v": 0, "w": 2}, components=("u", "v"))
    plot.phase_portrait(field, ax=ax, **options)
    first, second = (contour.get_paths()[0].vertices for contour in ax.collections[-2:])
    close((first[:, 1], second[:, 1]), (first[:, 0] ** 2, 0.5), atol=1e-4)


def test_eigenvalues_are_told_apart_by_the_stability_region(ax):
    drawn = lines(plot.eigenvalues(np.array([-10, -30, -np.inf]), iso.Euler(), 0.1, ax))
    close((drawn["damped or neutral"], drawn["amplified"]), ([[-1, 0]], [[-3, 0]]))
    boundary = ax.collections[1].get_paths()[0].vertices
    close(np.hypot(boundary[:, 0] + 1, boundary[:, 1]), 1, 1e-3)


@pytest.mark.thorough
def test_a_bifurcation_diagram(ax):
    branch = analysis.continuation(cubic, -1.0, -1.0, 1.0)
    drawn = lines(plot.bifurcation_diagram(branch, ax=ax))
    close(np.abs(drawn["fold"]), [[2 / 27**0.5, 3**-0.5]] * 2)
    close(
        (np.nanmax(np.abs(drawn["unstable"][:, 1])), np.nanmin(np.abs(drawn["stable"][:, 1]))),
        [3**-0.5] * 2,
        0.03,
    )
    with pytest.raises(ValueError, match="no component 'x'"):
        plot.bifurcation_diagram(branch, "x", ax)


def test_a_solution_prints_as_a_summary(decaying):
    first, outcome, work, saved, *_ = str(decaying).splitlines()
    assert first == "Solution from t = 0 to 9" and outcome == "  The solve succeeded."
    assert f"{decaying.stats['num_steps']} steps" in work and "ys['prey'] float64[4097, 2]" in saved

    batch = jax.vmap(lambda y0: solve(square, y0, args=1.0, throw=False))(jnp.array([0.5, 2.0]))
    assert str(batch).startswith("Batch of 2 solutions") and "1 of 2 solves failed" in repr(batch)
    with pytest.raises(ValueError, match="is a batch"):
        plot.trajectories(batch)
    assert "Solution(" in str(jax.eval_shape(lambda: solve(decay, 1.0)))
