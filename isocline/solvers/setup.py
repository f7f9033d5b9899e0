"""From terms and a solver to the system and the stepper that serve them."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from .._plumbing import limit
from ..linalg.sparse.structure import Constant
from ..nonlinear.newton import DampedNewton, SimplifiedNewton
from ..nonlinear.root_finders import given_tolerance
from ..paths.piecewise import Piecewise
from ..system.driven import Driven
from ..system.dtypes import spread_over_state
from ..system.flatten import flatten_system, trace_term
from ..system.layout import Layout
from ..system.structure import require_room, structured
from ..system.system import BlockTriangularForm, System
from ..terms.base import AbstractTerm
from ..terms.drivers import drift_of, driven_terms, is_stochastic, smoothed
from ..terms.multi import summed
from .stepper import NewtonOptions, Stepper

_ADAPTIVE_ITERATIONS, _FIXED_ITERATIONS = 7, 50


def prepared_term(
    terms: Any, solver: Stepper, t0: Array, is_adaptive: bool
) -> tuple[AbstractTerm, list[Piecewise]]:
    """The argument `terms` as the solver is to take it, and the paths whose knots it must step to.

    A smooth control enters by its derivative wherever a step's increment would not do: error
    control would not see it bend, and a stochastic method would take it for noise.
    """
    term = solver.splitting.checked(terms)
    is_taken_for_noise = is_stochastic(term) and not solver.traits.sums_controls
    if driven_terms(term) and (is_adaptive or solver.calculus is None or is_taken_for_noise):
        return smoothed(term, t0)
    return term, []


def assemble(
    term: AbstractTerm,
    solver: Stepper,
    t0: Array,
    state: PyTree,
    args: Any,
    is_adaptive: bool,
    block_form: BlockTriangularForm | None = None,
    mass_pattern: Constant | None = None,
) -> tuple[System, Stepper, Array]:
    """The system of a `prepared_term`, the solver fitted to it, and the flat state."""
    entries, gmres = Layout.of(state).entries, (solver.newton_options or NewtonOptions()).gmres
    name, driven = _name_of(solver), None
    if driven_terms(term):
        if solver.calculus is None:
            raise ValueError(_refusal(name, is_stochastic(term)))
        driven = Driven.of(term, solver.traits.moments, t0, name)
    term = drift_of(term)
    whole = summed(term, entries)
    system, y0 = flatten_system(whole, t0, state, args, driven)
    if block_form is None:
        system = structured(system, whole, gmres, t0, y0, args, mass_pattern)
    else:
        system = dataclasses.replace(system, jacobian_form=block_form)
    if system.has_mass and not solver.traits.takes_mass_matrix:
        raise ValueError(
            f"`solver={name}()` cannot take a `mass_matrix`. Use `Rodas5P()` or another "
            "Rodas method, `Radau5()`, `BDF()` or `Auto()`."
        )
    solver = solver.fitted(system, is_adaptive)

    if parts := [summed(part, entries) for part in solver.splitting.split(term, name)]:
        *explicit, last = (trace_term(part, system.layout, t0, y0, args) for part in parts)
        last = structured(last, parts[-1], gmres, t0, y0, args)
        system = dataclasses.replace(system, terms=(*explicit, last))
    if solver.traits.uses_jacobian:
        require_room(system.implicit)
    # The system has any preconditioner now, traced.
    solver = eqx.filter(solver, lambda node: node is not gmres, is_leaf=lambda node: node is gmres)
    return system, solver, y0


def _refusal(name: str, has_noise: bool) -> str:
    if has_noise:
        return (
            f"`solver={name}()` cannot take noise. For an Itô equation use `Euler()` or "
            "`ItoMilstein()`, or if the drift is stiff `DriftImplicitEuler()`. For a Stratonovich "
            "one use `Heun()`, and for additive noise `ShARK()`."
        )
    return (
        f"`solver={name}()` needs the derivative of each control, and one may not be smooth: it "
        "compares, rounds or looks up the time. If it has no jump, pass `term.to_ode()`, with its "
        "kinks as `jump_ts`. Otherwise use an explicit solver, such as `Heun()`."
    )


def _name_of(solver: Stepper) -> str:
    """That of the method inside any wrappers."""
    inner = getattr(solver, "solver", None)
    return type(solver).__name__ if inner is None else _name_of(inner)


def with_newton(system: System, solver: Stepper, controller: Any, y0: Array) -> System:
    """Each tolerance is the tighter of the root finder's and the controller's, or near rounding.

    With fixed steps, `controller` is None.
    """
    if (options := solver.newton_options) is None:
        return system

    def tolerance(name: str) -> Array | None:
        given = (given_tolerance(source, name) for source in (options.root_finder, controller))
        flat = [spread_over_state(x, name, system.layout, y0) for x in given if x is not None]
        return functools.reduce(jnp.minimum, flat) if flat else None

    rtol, atol, most = tolerance("rtol"), tolerance("atol"), options.most_iterations
    if rtol is None:
        rtol = jnp.asarray(limit(y0, lambda limits: limits.eps**0.6), y0.dtype)
    if controller is None:
        newton = DampedNewton(rtol, atol, most or _FIXED_ITERATIONS, jnp.max(jnp.abs(y0)))
    else:
        newton = SimplifiedNewton(rtol, atol, most or _ADAPTIVE_ITERATIONS)
    newton = lax.stop_gradient(newton)
    terms = tuple(dataclasses.replace(term, newton=newton) for term in system.terms)
    return dataclasses.replace(system, newton=newton, terms=terms)
