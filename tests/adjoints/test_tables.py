"""Gradients in long arrays of which each step reads a few entries."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline._plumbing.accumulation import accumulated

from ..support import close, named, sharded, sliced

TIGHT = dict(rtol=1e-9, atol=1e-12)


def weights_of_samples(ts):
    """Of y' = u − y at the last time, where u joins the samples by straight lines."""
    h, decay = np.diff(ts), np.exp(ts - ts[-1])
    mean = np.diff(decay) / h
    return np.append(mean - decay[:-1], 0) + np.append(0, decay[1:] - mean)


INPUTS = {
    "path": lambda path, t: path.evaluate(t),
    "interp": lambda path, t: jnp.interp(t, path.ts, path.ys),
    "in a branch": lambda path, t: jax.lax.cond(t >= 0, lambda: path.evaluate(t), lambda: 0 * t),
}


def forced(kind, ts, us, **options):
    path = iso.LinearInterpolation(ts, us)

    def field(t, y, _):
        return INPUTS[kind](path, t) - y

    return iso.solve(field, 0.0, ts[[0, -1]], step_ts=ts, **TIGHT, **options).ys[-1]


def lowered(function, *arguments):
    return jax.jit(function).lower(*arguments)


# An array is a table from 65 entries on.
@sliced(
    "kind, method, n, native",
    [
        (kind, method, n, native)
        for kind in INPUTS
        for method in ("Tsit5", "Auto", "BDF")
        for n in (64, 65)
        for native in ("auto", False)
    ],
    quick=[("path", "Tsit5", 65, "auto")],
    thorough=[("interp", "Auto", 65, "auto"), ("path", "Tsit5", 64, "auto")],
)
def test_the_gradient_in_the_samples_of_an_input(kind, method, n, native):
    ts = np.linspace(0, 2, n) ** 2
    program = lowered(
        jax.grad(lambda us: forced(kind, ts, us, solver=named(method), native=native)), ts
    )
    close(program.compile()(np.sin(ts)), weights_of_samples(ts), 0, 1e-7)
    is_compiled = native and (kind != "in a branch" or n <= 64)
    assert ("stablehlo.while" not in program.as_text()) == bool(is_compiled)


@pytest.mark.thorough
def test_forward_mode_and_batches_of_samples():
    ts = np.linspace(0, 3, 200)
    weights, samples = weights_of_samples(ts), np.sin(np.outer([1, 2, 3, 4], ts))

    def squared(us):
        return forced("path", ts, us, solver=iso.Tsit5()) ** 2 / 2

    expected = np.outer(samples @ weights, weights)
    close(sharded(jax.vmap(jax.grad(squared)))(samples), expected, 0, 1e-8)
    close(jax.jvp(squared, (samples[0],), (samples[1],))[1], expected[0] @ samples[1])


def dosed(ts, amounts, **options):
    event = iso.doses(ts, amounts)
    return iso.solve(lambda t, y, _: -y, 0.0, [-1, 4], event=event, **TIGHT, **options).ys[-1]


def saved(ts, times, **options):
    return iso.solve(lambda t, y, _: -y, 1.0, jnp.append(-1.0, times), **TIGHT, **options).ys.sum()


TABLES = {
    "samples": (lambda *own, **options: forced("path", *own, **options), weights_of_samples),
    "doses": (dosed, lambda ts: np.exp(ts - 4)),
    "save times": (saved, lambda ts: -np.exp(-1 - ts)),
}


@sliced("kind", list(TABLES), thorough=["doses"])
def test_no_step_adds_up_a_whole_table(kind):
    (function, exact), ts = TABLES[kind], np.linspace(0, 3, 333)
    gradient = jax.grad(lambda x: function(ts, x, solver=iso.Tsit5(), native=False))
    program = lowered(gradient, ts).compile()
    close(program(ts), exact(ts), 0, 1e-6)
    additions = re.findall(r'= f64\[33[34]\]\S* add\(.*op_name="(.*?)"', program.as_text())
    # The outermost loop only repeats the sweep if it fails.
    assert not [place for place in additions if place.count("while/body") > 1]


def looked_up(x, i):
    def late():
        return x[i + 1] * x[-1] + jnp.sum(x[jnp.array([i, 3, 3])] ** 2)

    return jax.lax.cond(i > 4, late, lambda: jax.jit(lambda x: x[i] ** 3)(x)) + x[0]


@pytest.mark.parametrize("function", [looked_up, lambda x, i: looked_up(x, i) * jnp.sum(x)])
def test_updates_add_up_to_what_jax_gives(function):
    x, total, places = np.linspace(1, 2, 100), np.arange(100.0), np.array([2, 7, 98])

    def summed(i):
        pullback = jax.vjp(lambda x: function(x, i), x)[1]
        return accumulated([total], lambda: (list(pullback(1.0)), None))[0][0]

    expected = total + jax.vmap(jax.grad(function), (None, 0))(x, places)
    close(jax.jit(jax.vmap(summed))(places), expected)
    close(jax.lax.map(summed, places), expected)
