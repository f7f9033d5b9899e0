"""From terms and a solver to the system and the stepper that serve them."""

import dataclasses
from typing import Any

import equinox as eqx
from jax import Array
from jaxtyping import PyTree

from ..linalg.sparse.structure import Constant
from ..system.flatten import flatten_system, trace_term
from ..system.layout import Layout
from ..system.structure import require_room, structured
from ..system.system import BlockTriangularForm, ImexSplit, System
from ..terms.base import ODETerm
from ..terms.multi import MultiTerm, require_terms, summed
from .base import AbstractSolver
from .implicit.imex import AbstractIMEX
from .symplectic import joined


def as_term(terms: Any, solver: AbstractSolver) -> ODETerm | MultiTerm:
    """The argument `terms`, checked. A pair becomes one term."""
    if solver.innermost.takes_pair_of_terms:
        return joined(terms)
    require_terms(terms)
    return terms


def assemble(
    terms: ODETerm | MultiTerm,
    solver: AbstractSolver,
    t0: Array,
    state: PyTree,
    args: Any,
    is_adaptive: bool,
    block_form: BlockTriangularForm | None = None,
    mass_pattern: Constant | None = None,
) -> tuple[System, AbstractSolver, Array]:
    """The system, the solver fitted to it, and the flat state."""
    entries, gmres = Layout.of(state).entries, getattr(solver.innermost, "linear_solver", None)
    term = summed(terms, entries)
    system, y0 = flatten_system(term, t0, state, args)
    if block_form is None:
        system = structured(system, term, gmres, t0, y0, args, mass_pattern)
    else:
        system = dataclasses.replace(system, jacobian_form=block_form)
    solver = solver.fitted(system, is_adaptive)

    if isinstance(solver.innermost, AbstractIMEX) and isinstance(terms, MultiTerm):
        if len(terms.terms) != 2:
            raise ValueError(
                f"`solver={type(solver.innermost).__name__}()` takes `MultiTerm(explicit, "
                f"implicit)`, but `terms` has {len(terms.terms)}. Group them in two, with an inner "
                "`MultiTerm`."
            )
        parts = [summed(part, entries) for part in terms.terms]
        explicit, implicit = (trace_term(part, system.layout, t0, y0, args) for part in parts)
        implicit = structured(implicit, parts[1], gmres, t0, y0, args)
        system = dataclasses.replace(system, parts=ImexSplit(explicit.field, implicit))
    if gmres is not None:  # the system has it now, traced
        solver = eqx.tree_at(lambda own: own.innermost.linear_solver, solver, None)
    if solver.innermost.uses_jacobian:
        require_room(system.implicit)
    return system, solver, y0
