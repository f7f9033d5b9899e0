"""Bad values found in the input, as data."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..._plumbing import reduce_last, select
from ...errors import causes
from ...linalg.core.matrices import entry
from .time import Interval


class Fault(NamedTuple):
    cause: Array  # `causes.NONE` if all is well
    entry: Array  # which of the values checked
    value: Array


def fault_where(cause: ArrayLike, bad: Array, values: Array) -> Fault:
    """The first of `values`, a scalar or a vector, that is `bad`."""
    bad, values = jnp.atleast_1d(bad), jnp.atleast_1d(values)
    # Picked by a mask: two batched gathers like this can hang the TPU compiler's choice of layouts.
    index = jnp.argmax(bad).astype(jnp.int32)
    return Fault(
        jnp.where(reduce_last(lax.bitwise_and, ~bad), causes.NONE, cause),
        index,
        entry(values, index),
    )


def first_fault(faults: Sequence[Fault], dtype: jnp.dtype) -> Fault:
    faults = [fault._replace(value=fault.value.astype(dtype)) for fault in faults]
    first = faults[-1]
    for fault in reversed(faults[:-1]):
        first = select(fault.cause != causes.NONE, fault, first)
    return first


def faults_of_dt0(interval: Interval, dt0: Array | None) -> list[Fault]:
    if dt0 is None:
        return []
    misdirected = (interval.direction * dt0 <= 0) & (interval.length > 0)
    return [
        fault_where(causes.NONFINITE_DT0, ~jnp.isfinite(dt0), dt0),
        fault_where(causes.DT0_MISDIRECTED, misdirected, dt0),
    ]
