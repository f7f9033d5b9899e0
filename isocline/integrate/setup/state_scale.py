"""The `atol` of a solve that was given none. It is never above that for a state of size 1."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import epsilon, varying_axes
from ...nonlinear.scaled_atol import ScaledAtol, largest
from ...system.dtypes import spread_over_state
from ...system.layout import Layout
from ...system.size_probes import forced_size, resolution
from ...system.system import System
from ..common.time import Interval
from ..controllers.pid import PIDController, ScaledPIDController
from .arguments import SolveArguments

# A state that grows out of zero is followed from this size on. Each decade below it costs steps.
_LEAST_SIZE = 1e-24
# From this size at the start, the `atol` does not rise as the state grows, which spares each step.
_SETTLED_SIZE = 1e-2
# A longer array is taken for samples of one quantity, whose small entries are only its tails.
_MOST_QUANTITIES = 32
_ZERO_ULPS = 2  # of the largest in its array; a smaller entry may be a rounded zero


def scaled_to_state(
    arguments: SolveArguments, system: System, interval: Interval, t0: Array, y0: Array
) -> tuple[SolveArguments, System]:
    """The arguments with the `atol` that fits the start, and the system with that for any state."""
    controller = arguments.options.controller
    if not isinstance(controller, ScaledPIDController):
        return arguments, system
    if varying_axes((controller, system, interval, y0)) != varying_axes(t0):
        return arguments, system  # under `shard_map`, it is about to be built again
    frozen, span, t0, y0 = lax.stop_gradient((system, interval.end.since(interval.start), t0, y0))
    rtol, share = lax.stop_gradient(
        [spread_over_state(getattr(controller, x), x, system.layout, y0) for x in ("rtol", "atol")]
    )
    magnitude, sized = system.layout.magnitude(y0), system.layout.sized
    start = largest(magnitude, sized) + forced_size(frozen, t0, span, y0)
    own = _own_sizes(system.layout, magnitude)
    # No component that starts far below the others is lost in the tolerance from the outset.
    is_trace = (own > _LEAST_SIZE) & (rtol * own < share * jnp.minimum(start, 1))
    most = jnp.where(is_trace, rtol * own, share)
    least = jnp.minimum(share * jnp.where(start > 0, start, _LEAST_SIZE), most)
    least = resolution(frozen, t0, jnp.abs(span), y0, least, share)
    moves = start < _SETTLED_SIZE
    most = jnp.where(moves, jnp.maximum(most, least), least)
    scaled = ScaledAtol(
        share, start, least, most, moves, None if sized is None else jnp.asarray(sized)
    )

    newton = system.newton and dataclasses.replace(system.newton, scaled_atol=scaled)
    terms = tuple(dataclasses.replace(term, newton=newton) for term in system.terms)
    system = dataclasses.replace(system, scaled_atol=scaled, newton=newton, terms=terms)

    # Conditions and the solves for derivatives read the controller's own.
    size = jnp.where(start > 0, jnp.minimum(start, 1), 1)
    atol = jax.tree.map(lambda x: jnp.asarray(x).astype(size.dtype) * size, controller.atol)
    settings = {x.name: getattr(controller, x.name) for x in dataclasses.fields(controller)}
    controller = PIDController(**settings | {"atol": atol})
    options = dataclasses.replace(arguments.options, controller=controller)
    return dataclasses.replace(arguments, options=options), system


def _own_sizes(layout: Layout, magnitude: Array) -> Array:
    """For each component its magnitude, or where that says nothing, the largest in its leaf."""
    parts, first = [], 0
    for size, leaves in itertools.groupby(filter(None, map(math.prod, layout.shapes))):
        end = first + size * len(list(leaves))
        own = magnitude[first:end].reshape(-1, size)
        top = jnp.max(own, axis=1, keepdims=True)
        rounding = _ZERO_ULPS * epsilon(own) * jnp.minimum(top, 1)
        are_quantities = size <= _MOST_QUANTITIES or layout.is_named
        parts.append(jnp.where((own > rounding) & are_quantities, own, top).ravel())
        first = end
    sizes = jnp.concatenate(parts) if parts else magnitude
    return sizes[layout.owners] if layout.complex_entries.size else sizes
