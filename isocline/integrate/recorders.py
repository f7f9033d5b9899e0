"""The buffers that the loop fills as it accepts steps.

Each has a spare last slot. A write that must not happen goes there, which is cheaper than a branch
and, under `vmap`, than a select over the whole buffer.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .._plumbing import Traced, any_member, set_row, this_member
from ..solvers.interpolant import Interpolant
from .time import Interval, Time


class Piece(NamedTuple):
    """The solution over one step."""

    start: Time
    h: Array
    curve: Interpolant

    def theta(self, time: Time) -> Array:
        return (time.since(self.start) / self.h).astype(self.curve.y0.dtype)


class Step(NamedTuple):
    """An attempted step, as a recorder sees it."""

    piece: Piece
    end: Time
    accepted: Array
    index: Array  # how many steps were accepted before it


class Recorder(eqx.Module):
    @abc.abstractmethod
    def empty(self, first: Piece) -> Any:
        """The buffers before the solve. `first` is the tangent line at the start."""

    @abc.abstractmethod
    def record(self, buffers: Any, step: Step) -> Any:
        """The buffers after the step, which are unchanged unless it was accepted."""

    def interpolates(self, buffers: Any, end: Time) -> ArrayLike | None:
        """Whether it would look inside a step that runs to `end`; None if it never does."""
        return None


class AtTimes(Recorder):
    """`fn` at given times. Its buffers are the number of times done, and the values."""

    times: Time
    fn: Traced
    interval: Interval

    def empty(self, first: Piece) -> tuple[Array, PyTree]:
        like = self.fn(first.start.value, first.curve.y0)
        return jnp.int32(0), unused(like, len(self.times.value) + 1)

    def interpolates(self, buffers: tuple[Array, PyTree], end: Time) -> Array:
        done = buffers[0]
        is_due = self.interval.distance(self.times.at(done), end) >= 0
        return is_due & (done < len(self.times.value))

    def record(self, buffers: tuple[Array, PyTree], step: Step) -> tuple[Array, PyTree]:
        def is_due(buffers: tuple[Array, PyTree]) -> Array:
            return step.accepted & self.interpolates(buffers, step.end)

        def save_one(buffers: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            done, values = buffers
            due = this_member(is_due(buffers))
            time = self.times.at(done)
            y = step.piece.curve.value(step.piece.theta(time))
            value = self.fn(time.value, jnp.where(due, y, step.piece.curve.y0))
            return done + due.astype(done.dtype), _write(values, value, done, due)

        return lax.while_loop(lambda buffers: any_member(is_due(buffers)), save_one, buffers)


class AtSteps(Recorder):
    """The time and `fn` after every n-th accepted step."""

    fn: Traced
    every: int = eqx.field(static=True)
    slots: int = eqx.field(static=True)

    def empty(self, first: Piece) -> tuple[Array, PyTree]:
        t = first.start.value
        return unused((t, self.fn(t, first.curve.y0)), self.slots + 1)

    def record(self, buffers: tuple[Array, PyTree], step: Step) -> tuple[Array, PyTree]:
        curve = step.piece.curve
        t = jnp.where(step.accepted, step.end.value, step.piece.start.value)
        value = self.fn(t, jnp.where(step.accepted, curve.y1, curve.y0))
        due = step.accepted & (step.index % self.every == self.every - 1)
        return _write(buffers, (t, value), step.index // self.every, due)


class EveryPiece(Recorder):
    """Each accepted step's interpolant."""

    slots: int = eqx.field(static=True)

    def empty(self, first: Piece) -> Piece:
        # Until a step replaces it, the tangent line answers for the starting time.
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (self.slots + 1, *x.shape)), first)

    def interpolates(self, buffers: Piece, end: Time) -> bool:
        return True

    def record(self, buffers: Piece, step: Step) -> Piece:
        return _write(buffers, step.piece, step.index, step.accepted)


def unused(like: PyTree, slots: int) -> PyTree:
    """Slots for values like `like`, holding inf or what a cast of it gives."""

    def fill(leaf: Array) -> Array:
        is_integer = jnp.issubdtype(leaf.dtype, jnp.integer)
        padding = jnp.iinfo(leaf.dtype).min if is_integer else jnp.inf
        return jnp.full((slots, *leaf.shape), padding, leaf.dtype)

    return jax.tree.map(fill, like)


def _write(buffers: PyTree, values: PyTree, index: Array, due: Array) -> PyTree:
    def write(buffer: Array, value: Array) -> Array:
        return set_row(buffer, jnp.where(due, index, len(buffer) - 1), value)

    return jax.tree.map(write, buffers, values)
