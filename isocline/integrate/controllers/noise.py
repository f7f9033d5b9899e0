"""Adaptive steps along a rough control.

Steps are chosen by looking at the noise, and that can bias the solution however tight the
tolerances. It does not if a rejected step is halved, and its end is never passed over: Gaines &
Lyons (1997), SIAM J. Appl. Math. 57, 1455-1484; Foster & Jelinčič, arXiv:2311.14201.

So each step is a power of two. That also keeps the steps the same in a replay: through the noise,
any rounding in one size would grow from step to step.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import causes
from ...system.controls import Controls
from ...system.system import System
from ..common.input_checks import Fault
from ..common.time import Interval
from .base import BoundController, ControllerWrapper, ErrorEstimate, StepDecision

_MANTISSA = 2**23 - 1


def for_controls(controller: BoundController, controls: Controls | None) -> BoundController:
    if controls is None or not controller.is_adaptive:
        return controller
    if not controls.is_repeatable:
        raise ValueError(
            "An `UnsafeBrownianPath` draws new noise for a step that is tried again, so adaptive "
            "steps would bias the solution. Use a `VirtualBrownianTree`, or take fixed steps."
        )
    return _Dyadic(controller, controls.resolution)


class _State(NamedTuple):
    inner: Any
    wanted: Array  # the size that was last rounded down
    remaining: Array  # of the outermost step that was rejected, in single precision


class _Dyadic(ControllerWrapper):
    shortest: Array | None

    def start(
        self, system: System, interval: Interval, y: Array, slope: Array
    ) -> tuple[Array, _State, int]:
        h_abs, inner, evaluations = self.controller.start(system, interval, y, slope)
        state = _State(inner, h_abs, jnp.zeros_like(h_abs, np.float32))
        return self.bounded(h_abs), state, evaluations

    def adapt_step_size(self, estimate: ErrorEstimate, state: _State) -> StepDecision:
        decision, h_abs = self.controller.adapt_step_size(estimate, state.inner), estimate.h_abs
        # Any other step ends at a tstop or finishes one that an event cut, and is never passed.
        whole = jnp.where(_highest_bit(h_abs) == h_abs, h_abs, 0).astype(np.float32)
        if_rejected = jnp.where(state.remaining > 0, state.remaining, whole)
        remaining = jnp.where(decision.accept, jnp.maximum(state.remaining - whole, 0), if_rejected)
        # Without the part that was rounded off, steps that grow slowly would never grow.
        credit = jnp.where(decision.accept, jnp.clip(state.wanted / h_abs, 1, 2), 1)
        wanted = self.controller.bounded(decision.h_abs * credit)
        aligned = jnp.where(remaining > 0, _lowest_bit(remaining), jnp.inf).astype(h_abs.dtype)
        cause = decision.cause
        if self.shortest is not None:
            is_stuck = (
                ~decision.accept
                & (h_abs <= self.shortest.astype(h_abs.dtype))
                & (cause == causes.NONE)
            )
            cause = jnp.where(is_stuck, causes.TREE_RESOLUTION, cause)
        state = _State(decision.state, wanted, remaining)
        return decision._replace(
            h_abs=jnp.minimum(self.bounded(wanted), aligned), state=state, cause=cause
        )

    def bounded(self, h_abs: Array) -> Array:
        h_abs = _highest_bit(self.controller.bounded(h_abs))
        return (
            h_abs
            if self.shortest is None
            else jnp.maximum(h_abs, self.shortest.astype(h_abs.dtype))
        )

    def longest_steps(self, interval: Interval) -> Array:
        return self.controller.longest_steps(interval)

    def tolerances(self) -> Any:
        return self.controller.tolerances()

    def too_tight(self, y: Array) -> Array:
        return self.controller.too_tight(y)

    def faults(self, interval: Interval) -> list[Fault]:
        return self.controller.faults(interval)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x.astype(np.float32), np.int32)


def _highest_bit(x: Array) -> Array:
    """The power of two at or below it."""
    return lax.bitcast_convert_type(_bits(x) & ~_MANTISSA, np.float32).astype(x.dtype)


def _lowest_bit(x: Array) -> Array:
    """The greatest power of two that divides it."""
    bits = _bits(x)
    rest = lax.bitcast_convert_type(bits & (bits - 1), np.float32)
    return jnp.where(bits & _MANTISSA == 0, x, x - rest)
