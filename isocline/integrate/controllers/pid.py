"""Adaptive steps.

Söderlind (2003), Digital filters in adaptive time-stepping, ACM TOMS 29, 1-26; Hairer & Wanner,
Solving Ordinary Differential Equations II, sections IV.2 and IV.8.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..._plumbing import as_flag, as_time_array, limit, require_arguments, require_real, select
from ...errors import causes
from ...solvers.stepper import Stepper
from ...system.system import System
from ..common.input_checks import Fault, fault_where
from ..common.time import Interval
from .base import AbstractAdaptiveStepSizeController, BoundController, ErrorEstimate, StepDecision
from .by_hand import UsableByHand
from .fast_math import at_least, at_most, fast_exp, fast_log
from .first_step import estimate_first_step
from .tolerance import Tolerance, rms_norm

# An error ratio below this says nothing more about the trend of the errors.
_LEAST_REMEMBERED_RATIO = 1e-2
# A rejected step shrinks by at least this, even with `safety=1`.
_LEAST_RETREAT = 0.95


def _times(name: str) -> Callable:
    return lambda times: None if times is None else as_time_array(times, name)


class PIDController(UsableByHand, AbstractAdaptiveStepSizeController):
    """Chooses steps so that the error of each stays within the tolerances.

    A step is accepted if `norm(error / (atol + rtol * max(|y_old|, |y_new|)))` is below 1.

    Args:
        rtol: The relative tolerance: a scalar, an array that broadcasts to each leaf of the state,
            or a pytree of those that is shaped like the state.
        atol: The absolute tolerance, in the same forms.
        norm: Maps a pytree like the state to a scalar. The default is the root mean square.
        pcoeff: The proportional gain. With `icoeff=0.3`, a value of 0.4 smooths the steps of an
            explicit method on a mildly stiff problem.
        icoeff: The integral gain.
        dcoeff: The derivative gain.
        dtmin: The shortest step, as a positive length.
        dtmax: The longest step, as a positive length.
        force_dtmin: Whether to accept a step of `dtmin` whatever its error. If not, the solve
            fails with `RESULTS.dt_min_reached`.
        factormin: The least ratio of one step to the one before.
        factormax: The greatest such ratio.
        safety: The share of the longest acceptable step to aim for.
        error_order: The power of the step in the error estimate; by default the solver's.
        step_ts: Times to step to, as in `ClipStepSizeController`.
        jump_ts: Times at which the field jumps, likewise.
    """

    rtol: PyTree
    atol: PyTree
    norm: Callable[[PyTree], ArrayLike] = rms_norm
    pcoeff: ArrayLike = 0
    icoeff: ArrayLike = 1
    dcoeff: ArrayLike = 0
    dtmin: ArrayLike | None = None
    dtmax: ArrayLike | None = None
    force_dtmin: bool = eqx.field(default=True, converter=lambda x: as_flag(x, "force_dtmin"))
    factormin: ArrayLike = 0.2
    factormax: ArrayLike = 10.0
    safety: ArrayLike = 0.9
    error_order: ArrayLike | None = None
    step_ts: Any = eqx.field(default=None, kw_only=True, converter=_times("step_ts"))
    jump_ts: Any = eqx.field(default=None, kw_only=True, converter=_times("jump_ts"))

    def __check_init__(self) -> None:
        require_arguments(self.norm, "norm", "error")
        for name, (holds, wanted) in _SETTINGS.items():
            value = getattr(self, name)
            if value is None and name in ("dtmin", "dtmax", "error_order"):
                continue
            if not eqx.is_array_like(value) or np.ndim(value) != 0 or np.iscomplexobj(value):
                raise TypeError(f"`{name}` must be a real scalar, not {value!r}.")
            if isinstance(value, np.generic | np.ndarray) and value.dtype != bool:
                require_real(np.asarray(value), name)
            if isinstance(value, int | float | np.generic | np.ndarray) and not holds(value):
                raise ValueError(f"`{name}` must be {wanted}, but is {value}.")

    def bind(
        self, system: System, solver: Stepper, interval: Interval, y0: Array, dt0: Array | None
    ) -> BoundController:
        if not solver.has_error_estimate:
            raise ValueError(
                f"`solver={type(solver).__name__}()` has no error estimate, which a "
                "`PIDController` needs. Use `Heun()` or `Tsit5()`, wrap it in `HalfSolver`, or "
                "take fixed steps."
            )

        def real(value: ArrayLike) -> Array:
            return jnp.asarray(value).astype(y0.dtype)

        def step_size(value: ArrayLike | None) -> Array | None:
            dtype = interval.direction.dtype
            return None if value is None else jnp.asarray(value).astype(dtype)

        order = solver.error_order(None)
        if system.controls is not None:  # the errors of the steps add up as a random walk does
            order = (solver.strong_order(None) or 0) + 0.5
        order = real(order if self.error_order is None else self.error_order)
        p, i, d = real(self.pcoeff), real(self.icoeff), real(self.dcoeff)
        return _BoundPID(
            tolerance=Tolerance(
                self.rtol, self.atol, self.norm, system.layout, y0, system.scaled_atol
            ),
            order=order,
            gains=(p + i + d, -(p + 2 * d), None if _is_zero(self.dcoeff) else d),
            log_safety=jnp.log(real(self.safety)),
            factormin=real(self.factormin),
            factormax=real(self.factormax),
            dt0=dt0,
            dtmin=step_size(self.dtmin),
            dtmax=step_size(self.dtmax),
            force_dtmin=self.force_dtmin,
            follows_solver=self.error_order is None,
            finest=solver.traits.finest_tolerance,
        )


class ScaledPIDController(PIDController):
    """That of `solve` with no `atol`. Its own is for a state of size 1, and is scaled down."""


def _is_zero(gain: ArrayLike) -> bool:
    return isinstance(gain, int) and gain == 0


# `dtmin` and `dtmax` may be computed from the times, so their values are checked at run time.
_SETTINGS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "pcoeff": (np.isfinite, "finite"),
    "icoeff": (np.isfinite, "finite"),
    "dcoeff": (np.isfinite, "finite"),
    "dtmin": (lambda _: True, ""),
    "dtmax": (lambda _: True, ""),
    "factormin": (lambda x: 0 < x < 1, "between 0 and 1"),
    "factormax": (lambda x: x >= 1, "at least 1"),
    "safety": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "error_order": (lambda x: 0 < x < np.inf, "positive"),
}


class _History(NamedTuple):
    """Room is the logarithm of the factor by which a step could have been longer."""

    room: Array  # of the last accepted step
    earlier_room: Array | None  # of the one before, if there is a derivative gain
    h_abs: Array  # of the last accepted step; 0 if there is none


class _BoundPID(BoundController):
    tolerance: Tolerance
    order: Array
    gains: tuple[Array, Array, Array | None]
    log_safety: Array
    factormin: Array
    factormax: Array
    dt0: Array | None
    dtmin: Array | None
    dtmax: Array | None
    force_dtmin: bool = eqx.field(static=True)
    follows_solver: bool = eqx.field(static=True)  # in its changes of order
    finest: float = eqx.field(static=True)

    @property
    def is_adaptive(self) -> bool:
        return True

    def start(
        self, system: System, interval: Interval, y: Array, slope: Array
    ) -> tuple[Array, _History, int]:
        if self.dt0 is None:
            h_abs = self.restart_step_size(system, interval, y, slope)
        else:
            h_abs = self.bounded(jnp.abs(self.dt0))
        zero = jnp.zeros_like(self.order)
        history = _History(zero, None if self.gains[2] is None else zero, jnp.zeros_like(h_abs))
        return h_abs, history, int(self.dt0 is None)

    def restart_step_size(self, system: System, rest: Interval, y: Array, slope: Array) -> Array:
        h_abs = estimate_first_step(system, rest, y, slope, self.tolerance, self.order)
        return self.bounded(h_abs)

    def tolerances(self) -> Tolerance:
        return self.tolerance

    def scale(self, y0: Array, y1: Array) -> Array:
        return self.tolerance.scale(y0, y1)

    def adapt_step_size(self, estimate: ErrorEstimate, state: _History) -> StepDecision:
        assert estimate.error is not None
        ratios, is_usable, is_too_tight = self.tolerance.measure(estimate, self.finest)
        squared_ratio = ratios[0]
        accept = is_usable & (squared_ratio < 1)
        cause = causes.NONE
        if self.dtmin is not None:
            at_floor = estimate.h_abs <= self.dtmin
            if self.force_dtmin:
                accept |= at_floor & is_usable
            cause = jnp.where(at_floor & ~accept, causes.DT_MIN, causes.NONE)
        cause = jnp.where(is_too_tight, causes.TOO_TIGHT, cause)

        order = self.order
        if estimate.next_order is not None:
            expected = ratios[1]
            squared_ratio = jnp.where(accept, expected, at_least(expected, squared_ratio))
            order = estimate.next_order.order if self.follows_solver else order
        room = self.log_safety - fast_log(squared_ratio) * (0.5 / order)
        memory, earlier_room = self.gains[1] * state.room, None
        if self.gains[2] is not None and state.earlier_room is not None:
            memory, earlier_room = memory + self.gains[2] * state.earlier_room, state.room
        growth = jnp.where(accept, self.gains[0], 1) * room + jnp.where(accept, memory, 0)
        # Gustafsson (1994): if the acceptable step is falling, expect it to fall again.
        last_growth = fast_log((estimate.h_abs / state.h_abs).astype(room.dtype))
        growth = at_most(growth, 2 * room + jnp.where(accept, last_growth - state.room, jnp.inf))

        most = jnp.where(accept, self.factormax, _LEAST_RETREAT)
        most = jnp.where(is_usable, most, self.factormin)
        shortest, longest = (
            self.bounded(estimate.h_abs, factor) for factor in (self.factormin, most)
        )
        h_abs = estimate.h_abs * fast_exp(growth).astype(estimate.h_abs.dtype)
        h_abs = at_most(at_least(h_abs, shortest), longest)

        most_room = self.log_safety - math.log(_LEAST_REMEMBERED_RATIO) / order
        history = _History(at_most(room, most_room), earlier_room, estimate.h_abs)
        return StepDecision(accept, h_abs, select(accept, history, state), cause, is_usable)

    def too_tight(self, y: Array) -> Array:
        return self.tolerance.is_below(self.finest, y)

    def bounded(self, h_abs: Array, factor: ArrayLike = 1) -> Array:
        h_abs = h_abs * jnp.asarray(factor, h_abs.dtype)
        # The cap keeps the time finite when the end is not.
        h_abs = at_most(h_abs, limit(self.order, lambda limits: limits.max / 2**32))
        if self.dtmax is not None:
            h_abs = jnp.minimum(h_abs, self.dtmax)
        return h_abs if self.dtmin is None else jnp.maximum(h_abs, self.dtmin)

    def faults(self, interval: Interval) -> list[Fault]:
        tolerance = self.tolerance.fault()
        faults = [tolerance._replace(entry=self.tolerance.layout.entry(tolerance.entry))]
        if self.dtmax is not None:
            faults.append(fault_where(causes.STEP_BOUNDS, ~(self.dtmax > 0), self.dtmax))
        if self.dtmin is not None:
            most = jnp.inf if self.dtmax is None else self.dtmax
            good = (self.dtmin >= 0) & (self.dtmin <= most)
            faults.append(fault_where(causes.STEP_BOUNDS, ~good, self.dtmin))
        return faults
