"""A fixed number of checkpoints along a solve whose length is not known beforehand."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._plumbing import row
from ..._plumbing.kernels import unwritten
from ...solvers.stepper import Stats
from ...system.controls import Walk
from ..delays.past import Rows
from ..loop.state import RUNNING, LoopState, StepState
from ..output.buffers import read, write

# By default checkpoints take this much memory, within the two counts, and never more than the most.
_USUAL_BYTES, _USUAL_COUNTS = 2**18, (64, 1024)
# Slots that start unwritten cost no time until they are used, unless they are so large that the C
# library maps them afresh in each call, as it does from 32 MB on. A GPU has no such room.
_UNWRITTEN_BYTES, _UNWRITTEN_COUNTS = 3 * 2**23, (64, 2**14)
_MOST_BYTES, _FEWEST = 2**27, 8
_MOST_WITH_DELAYS, _MOST_BYTES_WITH_DELAYS = 2**15, 2**29
_MOST_FOR_REPLAY = 64
_MOST_REPETITIONS = 24


class Checkpoint(NamedTuple):
    """The solve just before an accepted step."""

    step_state: StepState
    h_abs: Array  # of that step
    controller_state: Any
    number: Array  # how many were accepted before it
    attempts: Array | None  # and attempted, if a replay follows the log of those
    walk: Walk | None  # with the noise of that step, which is smaller than the cursors that gave it
    evicted: Rows | None  # from the past, by that step

    @classmethod
    def of(cls, before: LoopState, after: LoopState, h_abs: Array, is_logged: bool) -> "Checkpoint":
        state, _, controller_state, _, attempts, accepted, *_ = before
        walk = after.walk and after.walk._replace(cursors=None)
        attempts, evicted = attempts if is_logged else None, after.past and after.past.evicted
        return cls(state, h_abs, controller_state, accepted, attempts, walk, evicted)

    def resumed(self) -> LoopState:
        """For its own step. To go further, it needs a new `walk`."""
        zero, status = jnp.zeros_like(self.number), jnp.full_like(self.number, RUNNING)
        attempts, stats = zero if self.attempts is None else self.attempts, Stats.none_like(zero)
        own = self.step_state, self.h_abs, self.controller_state
        return LoopState(*own, status, attempts, self.number, stats, self.walk)


class Room(NamedTuple):
    """How many checkpoints the solve keeps, and how many more its replay may use."""

    on_tape: int
    for_replay: int
    is_unwritten: bool  # as only the compiled route can leave them

    @classmethod
    def of(
        cls,
        budget: int | None,
        example: Checkpoint,
        max_steps: int,
        is_unwritten: bool,
        is_thread: bool,
    ) -> "Room":
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(example))
        if example.evicted is not None:  # a replay would need a copy of the whole past
            most = budget or max(min(_MOST_WITH_DELAYS, _MOST_BYTES_WITH_DELAYS // size), _FEWEST)
            return cls(min(max_steps, most) | 1, 0, is_unwritten)
        if budget is None:
            nbytes, counts = (
                (_UNWRITTEN_BYTES, _UNWRITTEN_COUNTS)
                if is_unwritten and not is_thread
                else (_USUAL_BYTES, _USUAL_COUNTS)
            )
            budget = max(min(int(np.clip(nbytes // size, *counts)), _MOST_BYTES // size), _FEWEST)
        if max_steps <= budget:
            return cls(max_steps | 1, 0, is_unwritten)
        for_replay = min(max(budget // 2, 1), _MOST_FOR_REPLAY)
        return cls(max(budget - for_replay - 1, 0) | 1, for_replay, is_unwritten)

    def tape(self, example: Checkpoint) -> "Tape":
        return Tape(self._slots(example, self.on_tape), jnp.int32(1))

    def stack(self, example: Checkpoint) -> Checkpoint:
        return self._slots(example, self.for_replay)

    def _slots(self, example: Checkpoint, count: int) -> Checkpoint:
        """So many, and a spare."""
        leaves, structure = jax.tree.flatten(example)
        types = [jax.ShapeDtypeStruct((count + 1, *x.shape), x.dtype) for x in leaves]
        if self.is_unwritten:
            return structure.unflatten(unwritten(types, example.number))
        return structure.unflatten([jnp.zeros(own.shape, own.dtype) for own in types])


class Tape(NamedTuple):
    """Checkpoints at every multiple of `spacing`, which doubles whenever they would not fit.

    Step m goes in slot m mod K. For odd K, the first K multiples of any power of two fall in
    different slots, so each new checkpoint overwrites one that the doubling has retired.
    """

    checkpoints: Any  # a `Checkpoint`, or anything else with the `number` of its step
    spacing: Array

    @property
    def _size(self) -> int:
        return len(self.checkpoints.number) - 1

    def offer(self, checkpoint: Any, accepted: Array) -> "Tape":
        index = checkpoint.number
        is_full = accepted & (index // self._size >= self.spacing)
        spacing = jnp.where(is_full, 2 * self.spacing, self.spacing)
        due = accepted & (index & (spacing - 1) == 0)
        return Tape(write(self.checkpoints, index % self._size, checkpoint, due), spacing)

    def before(self, index: Array) -> Array:
        """The last step before number `index` that has a checkpoint; negative if there is none."""
        return (index - 1) & -self.spacing

    def at(self, index: Array) -> Checkpoint:
        return read(self.checkpoints, index % self._size)


def steps_to_next_checkpoint(steps: Array, free: Array, most_free: int) -> Array:
    """How far to replay before using a slot, with `steps` to reverse and `free` slots left.

    With f slots and r replays of each step, C(f + r, r) steps can be reversed, and the first slot
    is best spent a share r / (f + r) of the way: Griewank (1992), Optim. Methods Softw. 1, 35-54.
    """
    reach = [
        [math.comb(f + r, r) for r in range(1, _MOST_REPETITIONS)] for f in range(most_free + 1)
    ]
    steps, slots = steps.astype(jnp.float32), free.astype(jnp.float32)
    repetitions = 1 + jnp.sum(
        row(jnp.asarray(np.array(reach, np.float32)), free) < steps, dtype=jnp.float32
    )
    return jnp.maximum((steps * repetitions / (slots + repetitions)).astype(jnp.int32), 1)
