"""Implicit-explicit methods, for a field in two parts of which only the second is stiff.

Kennedy & Carpenter (2003), Additive Runge-Kutta schemes for convection-diffusion-reaction
equations, Appl. Numer. Math. 44, 139-181.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import set_row
from ...system.system import System
from ..base import Attempt, Span
from ..stages import combined, entry
from ..tableaux.implicit import ImplicitTableau, additive_tableau
from .esdirk import AbstractESDIRK
from .runge_kutta import Point, State


class AbstractIMEX(AbstractESDIRK):
    """It takes `MultiTerm(explicit, implicit)`. A single term is all implicit.

    A step does not end at its last stage, so each starts from the two fields themselves.
    """

    @property
    def tableau(self) -> ImplicitTableau:
        return additive_tableau(self._method)

    def attempt(self, system: System, span: Span, y: Array, state: State) -> Attempt:
        value = system.implicit.field(span.start, y)
        start = state._replace(slope=value, field_value=lax.stop_gradient(value))
        attempt = super().attempt(system, span, y, start)
        evaluations = (
            attempt.work.evaluations + 1 + len(self.tableau.c) * (system.parts is not None)
        )
        return attempt._replace(work=attempt.work._replace(evaluations=evaluations))

    def _first_slopes(self, point: Point) -> Array:
        return self._completed(point, jnp.int32(0), super()._first_slopes(point))

    def _completed(self, point: Point, i: Array, slopes: Array) -> Array:
        (system, span, y, _), tableau = point, self.tableau
        if system.parts is None:
            return slopes
        t = span.at(entry(tableau.c, i, span.h.dtype))
        stage = y + point.h * combined(entry(tableau.a, i, y.dtype), slopes)
        return set_row(slopes, len(tableau.c) + i, system.parts.explicit(t, stage))


class Sil3(AbstractIMEX):
    """Whitaker & Kar (2013): order 2(2), L-stable, for waves. It factorises three matrices."""

    _method = "sil3"


class KenCarp3(AbstractIMEX):
    """Kennedy & Carpenter (2003): order 3(2), L-stable, interpolant of order 2."""

    _method = "kencarp3"


class KenCarp4(AbstractIMEX):
    """Kennedy & Carpenter (2003): order 4(3), L-stable, interpolant of order 3."""

    _method = "kencarp4"


class KenCarp5(AbstractIMEX):
    """Kennedy & Carpenter (2003): order 5(4), L-stable, interpolant of order 3."""

    _method = "kencarp5"
