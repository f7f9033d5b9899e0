"""A step of a controlled equation as one of an ordinary equation: Wong & Zakai (1965)."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from .._plumbing import Traced
from ..system.system import System
from .stepper import StepSpan


class _ChordField(eqx.Module):
    drift: Traced
    product: Traced
    rate: Array

    def __call__(self, t: Array, y: Array) -> Array:
        return self.drift(t, y) + self.product(t, y, self.rate)

    @property
    def operations(self) -> int:
        return self.drift.operations + self.product.operations


def along_chord(system: System, span: StepSpan) -> System:
    """The system in which the controls move at a steady rate over the step."""
    assert system.controls is not None and span.moments is not None
    rate = rate_of(span.moments[0, 0], span.h)
    field = _ChordField(system.field, system.controls.product, rate)
    return dataclasses.replace(system, field=field, controls=None)


def rate_of(increment: Array, h: Array) -> Array:
    return increment * (1 / jnp.where(h == 0, 1, h)).astype(increment.dtype)
