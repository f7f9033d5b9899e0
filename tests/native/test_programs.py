"""Random programs with nested control flow, which test how buffers come to share their memory.

They work on integers, so that any difference from XLA is a fault, and no error fades.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from isocline._plumbing import row, set_row
from isocline._plumbing.kernels import subroutine
from isocline.native import Unsupported, assembly
from isocline.native.rules import control

from ..support import sliced
from .support import assert_agrees, compiled, sample

SHAPES = [(), (3,), (9,), (9,), (9, 9), (9, 9), (9, 9), (3, 9)]


def fitted(x, shape):
    if x.shape == shape:
        return x
    return x.sum(dtype=x.dtype) if not shape else jnp.resize(x, shape)


class Writer:
    """Adds random values to a pool. Tracing it again with the same seed gives the same program."""

    def __init__(self, seed, pool, depth):
        self.rng, self.pool, self.depth = random.Random(seed), list(pool), depth

    def pick(self, shape=None):
        fitting = [x for x in self.pool if shape in (None, x.shape)] or self.pool
        x = self.rng.choice(fitting if self.rng.random() < 0.5 else fitting[-2:])
        return x if shape is None else fitted(x, shape)

    def index(self, count):
        return self.pick().ravel()[-1] % count

    def results(self, shapes):
        plain = [self.arithmetic, self.moved, self.updated, self.updated, self.selected]
        nested = [self.loop, self.scan, self.branch, self.call] * (self.depth > 0)
        for _ in range(self.rng.randint(1, 5)):
            self.pool += self.rng.choice(plain + nested)()
        return [self.pick(shape) for shape in shapes]

    def block(self, shapes, is_closed=False):
        seed, outer = self.rng.random(), [] if is_closed else self.rng.choices(self.pool, k=2)
        return lambda *xs: Writer(seed, [*outer, *xs], self.depth - 1).results(shapes)

    def some(self):
        xs = [self.pick() for _ in range(self.rng.randint(1, 4))]
        return xs, [x.shape for x in xs]

    def arithmetic(self):
        x = self.pick()
        y, z = self.pick(x.shape), self.pick(())
        options = [
            lambda: x * 3 + y,
            lambda: (x ^ y) - z,
            lambda: x + (x >> 3) * y + 1,
            lambda: jnp.full_like(x, 7),
            lambda: self.pick((9, 9)) @ self.pick((9,)),
            lambda: jnp.cumsum(x.ravel(), dtype=x.dtype).reshape(x.shape),
        ]
        return [self.rng.choice(options)()]

    def moved(self):
        x = self.pick((9, 9))
        options = [
            lambda: x.T,
            lambda: x[::-1],
            lambda: x[2:5],
            lambda: row(x, self.index(9)),
            lambda: x[self.pick((3,)) % 9],
            lambda: jnp.concatenate([x[3:], self.pick((3, 9))]),
            lambda: jnp.sort(x[0]),
        ]
        return [self.rng.choice(options)()]

    def updated(self):
        x, i = self.pick((9, 9)), self.index(9)
        options = [
            lambda: set_row(x, i, self.pick((9,))),
            lambda: x.at[i].set(x[8 - i]),
            lambda: x.at[:, 2].set(x[i]),
            lambda: x.at[self.pick((3,)) % 9].add(x[:3]),
            lambda: self.pick((9,)).at[i].add(5),
            lambda: self.pick((3,)).at[i % 3].set(i),
        ]
        return [self.rng.choice(options)()]

    def selected(self):
        x = self.pick()
        return [lax.select(self.index(2) == 0, x, self.pick(x.shape))]

    def loop(self):
        (xs, shapes), turns = self.some(), self.index(4)
        body, test = self.block(shapes), self.block([()])

        def goes_on(carry):
            return (carry[0] < turns) & (test(*carry[1])[0] % 7 != 3)

        return lax.while_loop(goes_on, lambda own: (own[0] + 1, body(*own[1])), (0, xs))[1]

    def scan(self):
        (xs, shapes), length = self.some(), self.rng.choice([0, 1, 3, 3, 9])
        body = self.block([*shapes, self.rng.choice([(), (9,)])])

        def step(carry, own):
            *carry, y = body(*carry, own)
            return carry, y

        rows, reverse = self.pick((9, 9))[:length], self.rng.random() < 0.5
        carry, ys = lax.scan(step, xs, rows, reverse=reverse)
        return [*carry, ys] if length else carry

    def branch(self):
        xs, shapes = self.some()
        branches = [self.block(shapes) for _ in range(self.rng.randint(2, 3))]
        return lax.switch(self.index(4) - 1, branches, *xs)

    def call(self):
        xs, shapes = self.some()
        function = self.rng.choice([jax.jit, subroutine])(self.block(shapes, is_closed=True))
        return function(*function(*xs))


def random_program(seed):
    def program(*xs):
        writer = Writer(seed, xs, depth=3)
        return [writer.results([(9, 9), (9,), ()]) for _ in range(2)], writer.pool[-3:]

    return program


@sliced("seed", [(seed,) for seed in range(60)], thorough=[(seed,) for seed in range(6)])
def test_random_programs(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(assembly, "_LONGEST_PIECE", 15)
        monkeypatch.setattr(control, "MOST_INLINED", 5)
    rng, dtype = np.random.default_rng(seed), "int64" if seed % 3 else "int32"
    arguments = [rng.integers(-999, 999, shape, dtype) for shape in SHAPES]
    assert_agrees(random_program(seed), *arguments, forms=["arguments"])


def test_a_long_function_is_called_twice_and_cut_into_pieces():
    def long(x, stack):
        values = list(x)
        for k in range(assembly._LONGEST_PIECE):
            values.append(values[-1] * values[k // 2] + k)
        return stack(values[-9:])

    # NumPy is the reference, since XLA takes a minute over this.
    x, function = sample((9,), "int64"), jax.jit(lambda x: long(x, jnp.stack))
    with np.errstate(over="ignore"):
        expected = long(long(x, np.stack), np.stack)
    np.testing.assert_array_equal(compiled(lambda x: function(function(x)), x), expected)


@pytest.mark.parametrize("n", [2, 40])
def test_carries_that_change_places(n):
    def rotated(x, y):
        def step(i, carry):
            p, q, z, _ = carry
            return q, p.at[i].add(q[0]), z * 1j + p, p

        return lax.fori_loop(0, y[0].astype(int) % 2 + 4, step, (x, y, x + 1j * y, x))

    assert_agrees(rotated, sample((n,), "float64"), sample((n,), "float64", 1))


def test_what_only_the_test_of_a_loop_reads_outlives_a_turn():
    def count(x):
        limits = jnp.cumsum(abs(x))
        return lax.while_loop(
            lambda i: i < jnp.cumsum(jnp.cumsum(limits) % 3)[-1], lambda i: i + 1, 0
        )

    assert_agrees(count, sample((40,), "int64"))


def test_a_switch_with_very_many_branches_is_refused():
    branches = [lambda x, k=k: x * k for k in range(400)]
    with pytest.raises(Unsupported, match="nested too deeply"):
        compiled(lambda i: lax.switch(i, branches, i), 7)


def test_a_batch_of_loops_and_branches():
    def member(x, n):
        x = lax.while_loop(lambda own: own[0] < n, lambda own: (own[0] + 1, own[1] * 3), (0, x))[1]
        return lax.switch(n, [jnp.negative, jnp.flip, jnp.cumsum], x)

    for size in (2, 11):
        assert_agrees(jax.vmap(member), sample((size, 7), "int64"), sample((size,), "int64", 1))
