"""Implicit-explicit methods, for a field in two parts of which only the second is stiff.

Kennedy & Carpenter (2003), Additive Runge-Kutta schemes for convection-diffusion-reaction
equations, Appl. Numer. Math. 44, 139-181.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..._plumbing import set_row
from ...system.system import System
from ...terms.base import AbstractTerm
from ...terms.multi import MultiTerm
from ...terms.structure import ExplicitAndImplicit
from ..stages import combined, entry
from ..stepper import StepResult, StepSpan
from ..tableaux.implicit import ImplicitTableau, additive_tableau
from .esdirk import AbstractESDIRK
from .runge_kutta import ImplicitState, StepInputs


class AbstractIMEX(AbstractESDIRK):
    """It takes `MultiTerm(explicit, implicit)`. A single term is all implicit.

    With two, a step does not end at its last stage, so each starts from the two fields themselves.
    """

    splitting = ExplicitAndImplicit()
    term_structure = MultiTerm[tuple[AbstractTerm, AbstractTerm]]

    @property
    def tableau(self) -> ImplicitTableau:
        return additive_tableau(self._method)

    def attempt(self, system: System, span: StepSpan, y: Array, state: ImplicitState) -> StepResult:
        if not system.terms:  # a stiff field would magnify the rounding of y; a stage's slope not
            return super().attempt(system, span, y, state)
        value = system.implicit.field(span.start, y)
        start = state._replace(slope=value, field_value=lax.stop_gradient(value))
        result = super().attempt(system, span, y, start)
        evaluations = 1 + len(self.tableau.c)
        return result._replace(stats=result.stats.with_evaluations(evaluations))

    def _first_slopes(self, inputs: StepInputs) -> Array:
        return self._completed(inputs, jnp.int32(0), super()._first_slopes(inputs))

    def _completed(self, inputs: StepInputs, i: Array, slopes: Array) -> Array:
        (system, span, y, _), tableau = inputs, self.tableau
        if not system.terms:
            return slopes
        t = span.at(entry(tableau.c, i, span.h.dtype))
        stage = y + inputs.h * combined(entry(tableau.a, i, y.dtype), slopes)
        return set_row(slopes, len(tableau.c) + i, system.terms[0].field(t, stage))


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
