"""The times that steps must land on: `step_ts`, jumps of the field, and events at known times."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._plumbing import epsilon, row, select
from ...errors import causes
from ...solvers.stepper import within
from ...system.dtypes import time_rounding
from .input_checks import Fault, fault_where
from .time import Interval, Time

# Of times that coincide, the one of highest rank stands for all, and gives its derivative.
_STEP, _JUMP, _START, _EVENT, _END = range(1, 6)
_TO_NEXT_FLOAT = 0.6  # this many epsilons of a number round to one unit in its last place


class GivenTStops(NamedTuple):
    """Arrays of times, in any order and not necessarily inside the interval."""

    steps: list[Time]
    jumps: list[Time]
    are_declared: bool = False  # whether the user gave any such array, even an empty one


def nan_fault(times: Time) -> Fault:
    return fault_where(causes.BREAK_TIMES, jnp.isnan(times.value), times.value)


class TStops(eqx.Module):
    """Distinct times in the order of the solve. Tstop 0 is the start, and `last` the end."""

    times: Time
    last: Array
    # These are None if the field has no jumps.
    is_jump: Array | None
    limits: Array | None  # of the times that the field may see on the way to each tstop
    # Those within a step also stop one float short of `step_ts`. If the field jumps there after
    # all, a step that saw both sides would have a wrong derivative in its size, however short.
    stage_limits: Array | None


def limits_before(tstops: TStops | None, index: Array | None) -> Array | None:
    if tstops is None or tstops.limits is None or index is None:
        return None
    return row(tstops.limits, index)


def one_sided(tstops: TStops | None, index: Array | None, t: Array) -> Array:
    """The time `t` as the field sees it on the way to a tstop."""
    return within(limits_before(tstops, index), t)


def stage_limits_before(tstops: TStops | None, index: Array | None) -> Array | None:
    if tstops is None or tstops.stage_limits is None or index is None:
        return None
    return row(tstops.stage_limits, index)


def make_tstops(
    interval: Interval, grid: list[Time], given: GivenTStops, events: list[Time]
) -> tuple[TStops | None, list[Array]]:
    """The tstops, and for each time of `events` the index of its tstop, or −1 if it is outside.

    `grid` holds the times of a `StepTo`, if there is one.
    """
    ends = [interval.start.at(None), interval.end.at(None)]
    inner = [times.at(slice(1, -1)) for times in grid]
    if not (given.steps or given.jumps or events):
        if not grid:
            return None, []
        times = _joined([ends[0], *inner, ends[1]])
        return TStops(times, jnp.int32(len(times.value) - 1), None, None, None), []

    kinds = {_EVENT: events, _JUMP: given.jumps, _STEP: [*inner, *given.steps]}
    kinds |= {_START: ends[:1], _END: ends[1:]}
    times = _joined([part for parts in kinds.values() for part in parts])
    ranks = np.concatenate([np.full(len(p.value), k, np.int32) for k in kinds for p in kinds[k]])
    interval, frozen = lax.stop_gradient((interval, times))
    is_end = jnp.asarray(ranks == _END)
    is_inside = (jnp.isfinite(frozen.value) & interval.contains(frozen)) | is_end
    placed = select(is_end, frozen, interval.clamp(frozen))
    tstop = _tstop_of_each(select(is_inside, placed, interval.start), interval)

    count = len(ranks)
    bids = jnp.where(is_inside, ranks, 0) * count + np.arange(count, dtype=np.int32)
    chosen = jnp.maximum(jax.ops.segment_max(bids, tstop, count), 0) % count
    is_jump, limits = None, None
    if given.jumps or events:
        jumps = is_inside & np.isin(ranks, [_JUMP, _EVENT])
        is_jump, limits = _jumps(frozen.value, jumps, tstop, interval)
    stage_limits = limits
    if given.steps:
        steps = is_inside & (ranks == _STEP)
        stage_limits = _short_of(frozen.value, steps, tstop, interval, limits)
    distinct = Time(times.value[chosen], times.offset[chosen])
    tstops = TStops(distinct, tstop[-1], is_jump, limits, stage_limits)
    sizes = np.cumsum([len(times.value) for times in events], dtype=int)
    return tstops, jnp.split(jnp.where(is_inside, tstop, -1), sizes)[:-1]


def _joined(parts: list[Time]) -> Time:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def _tstop_of_each(times: Time, interval: Interval) -> Array:
    """The place of each among the distinct times."""
    places = jnp.arange(len(times.value), dtype=jnp.int32)
    *keys, order = lax.sort((*(interval.direction * part for part in times), places), num_keys=2)
    earlier, later = Time(*keys).at(slice(-1)), Time(*keys).at(slice(1, None))
    is_new = later.since(earlier) > interval.slack(earlier.value)
    return places.at[order].set(jnp.pad(jnp.cumsum(is_new, dtype=jnp.int32), (1, 0)))


def _jumps(times: Array, is_jump: Array, tstop: Array, interval: Interval) -> tuple[Array, Array]:
    along = interval.direction * times
    # The field is evaluated at the nearest time that is not the same as the jump's.
    clearance = jnp.maximum(time_rounding(times, interval.eps), float(np.finfo(np.float32).tiny))
    after = jax.ops.segment_max(jnp.where(is_jump, along + clearance, -jnp.inf), tstop, len(tstop))
    before = jax.ops.segment_min(jnp.where(is_jump, along - clearance, jnp.inf), tstop, len(tstop))
    limits = jnp.stack([jnp.roll(after, 1), before], axis=1)
    return jnp.isfinite(before), jnp.where(interval.direction > 0, limits, -limits[:, ::-1])


def _short_of(
    times: Array, is_step: Array, tstop: Array, interval: Interval, limits: Array | None
) -> Array:
    """Any `limits`, narrowed to leave out those of the `times` at which steps end."""
    clearance = _TO_NEXT_FLOAT * epsilon(times) * jnp.abs(times)
    short = interval.direction * times - jnp.maximum(clearance, float(np.finfo(np.float32).tiny))
    short = jax.ops.segment_min(jnp.where(is_step, short, jnp.inf), tstop, len(tstop))
    low = jnp.where(interval.direction > 0, -jnp.inf, -short)
    high = jnp.where(interval.direction > 0, short, jnp.inf)
    if limits is not None:
        low, high = jnp.maximum(low, limits[:, 0]), jnp.minimum(high, limits[:, 1])
    return jnp.stack([low, high], axis=1)
