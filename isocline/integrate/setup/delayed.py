"""What a delay equation adds to the setup."""

import jax
import jax.numpy as jnp

from ...errors import causes
from ...system.domain import Domain
from ...system.dtypes import spread_over_state
from ...system.layout import Layout
from ...terms.base import AbstractTerm, ODETerm
from ...terms.delay import DelayedField
from ..common.input_checks import Fault, fault_where
from ..common.time import Interval
from ..delays.equation import Delays, with_past
from .arguments import SolveArguments


def with_delays(
    arguments: SolveArguments, term: AbstractTerm, interval: Interval, max_steps: int
) -> tuple[AbstractTerm, Delays | None, list[Fault]]:
    """The term that the steppers are to see, any delays, and their faults."""
    if not (isinstance(term, ODETerm) and isinstance(term.vector_field, DelayedField)):
        return term, None, []
    layout, spec, domain = Layout.of(arguments.y0), arguments.event_spec, Domain()
    y0, t0 = layout.flatten(arguments.y0), interval.start.value
    if arguments.nonnegative is not None:
        domain = Domain(spread_over_state(arguments.nonnegative, "nonnegative", layout, y0) != 0)
    start = interval.start, arguments.y0, arguments.args
    has_effects = spec is not None and any(own.affect is not None for own in spec.entries)
    term, delays = with_past(term, arguments.solver, *start, domain, max_steps, has_effects)
    lags = delays.lags(t0, y0)
    is_missing = ~jnp.all(jnp.isfinite(jax.vmap(delays.history)(t0 - lags)), axis=1)
    faults = [
        fault_where(causes.DELAYS_BACKWARDS, interval.direction < 0, t0),
        fault_where(
            causes.NEGATIVE_DELAY, (lags < -interval.slack(t0)) | ~jnp.isfinite(lags), lags
        ),
        fault_where(causes.NONFINITE_HISTORY, is_missing & (lags > 0), t0 - lags),
    ]
    return term, delays, faults
