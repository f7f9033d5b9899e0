"""The solve and each of its derivatives as one program, which a CPU runs as machine code."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._plumbing import cond_any, full_precision, is_tracer, row, standard_promotion, vary_like
from .._plumbing.derivatives import (
    Derivative,
    Differentiable,
    Indices,
    Leaves,
    as_function_of,
    derivative_along,
    differentiable,
    told_of_derivatives,
)
from .._plumbing.kernels import closure_of, distinct_leaves
from .._plumbing.routes import routed
from ..errors import causes
from ..integrate.route import Route, RouteChoice
from ..native import Unsupported
from .adaptation import search
from .collocation import Collocation
from .elimination import factorise
from .nodes import filled
from .piecewise import Mesh, Piecewise
from .probes import Probes
from .problem import Problem
from .sensitivity import attached, pulled_back


class Found(NamedTuple):
    values: Array
    ys: Array  # at `ts`
    mesh: Mesh
    cause: Array
    time: Array
    error: Array
    stats: dict[str, Array]


def solved(problem: Problem, max_nodes: int, choice: RouteChoice) -> tuple[Found, Route]:
    x, problem_of = distinct_leaves(problem, is_tracer)
    # The times between the ends only say where the solution is read.
    idle = [i for i, leaf in enumerate(x) if leaf is problem.ts or not leaf.size]

    def solve(directions: tuple[Indices, ...], x: Leaves) -> tuple[Found, Route]:
        moved = (tuple(i for i in own if i not in idle) for own in directions)
        function = functools.partial(_solve, problem_of, max_nodes, tuple(filter(None, moved)))
        return _routed(function, choice.lenient() if directions else choice, x)

    found, route = told_of_derivatives(solve, x)
    fixed = [*found.mesh, found.cause, found.values, found.ys]
    (values, ys), _ = differentiable(_OnMesh(problem_of, len(x), choice.lenient()), [*x, *fixed])
    return found._replace(values=values, ys=ys), route


def _routed(function: Callable, choice: RouteChoice, *trees: Any) -> tuple[Any, Route]:
    with full_precision(), standard_promotion():
        program, operands, rebuild = closure_of(lambda: function(*vary_like(trees, trees)))
        if obstacle := Unsupported(choice.ban) if choice.ban else program.side_effect():
            return rebuild(program(*operands)), choice.route_for(obstacle)
        results, number = routed(program, operands, choice, None)
    return rebuild(results), Route(number)


def _solve(
    problem_of: Callable[[Leaves], Problem],
    max_nodes: int,
    directions: tuple[Indices, ...],
    x: Leaves,
) -> Found:
    problem = problem_of(x)
    end = search(problem, max_nodes, Probes(problem_of, x, directions) if directions else None)
    (mesh, values), failed = end.found, end.cause != causes.NONE

    def rows(i):
        return (row(mesh.times, i), jnp.where(failed, jnp.nan, row(values, i)))

    clean = jnp.full_like(mesh.times, jnp.inf), jnp.zeros_like(values)
    times, values = filled(clean, mesh.intervals, rows, first=0)
    mesh = Mesh(times, mesh.intervals)
    stats = {
        "num_nodes": mesh.intervals + 1,
        "num_meshes": end.meshes,
        "num_newton_iterations": end.iterations,
    }
    return Found(values, _saved(problem, mesh, values), mesh, end.cause, end.time, end.error, stats)


def _saved(problem: Problem, mesh: Mesh, values: Array) -> Array:
    def at(t: Array) -> Array:
        return Piecewise(mesh, values).at(t, mesh.locate(lax.stop_gradient(t)))[0]

    inner = problem.span.on_mesh(problem.ts[1:-1])
    start, end = Collocation(problem, mesh).ends(values)
    return jnp.concatenate([start[None], *([jax.vmap(at)(inner)] if len(inner) else []), end[None]])


@dataclasses.dataclass(eq=False)
class _OnMesh(Differentiable):
    """Gives the values and `ys` their derivatives. Its inputs are the problem's, then the rest."""

    problem_of: Callable[[Leaves], Problem]
    count: int
    choice: RouteChoice

    def run(self, x: Leaves) -> tuple[Leaves, None]:
        return x[-2:], None

    def derivative(self, which: Derivative, x: Leaves, tape: None, slots: list[Leaves]) -> Leaves:
        return _routed(functools.partial(self._derivative, which), self.choice, x, slots)[0]

    def _derivative(self, which: Derivative, x: Leaves, slots: list[Leaves]) -> Leaves:
        times, count, cause, values, _ = x[self.count :]
        mesh, order = Mesh(times, count), len(slots)

        def system_of(x):
            return Collocation(self.problem_of(x[: self.count]), mesh)

        factors = factorise(system_of(x), values)

        def outputs(x: Leaves, values: Array) -> Leaves:
            return [values, _saved(system_of(x).problem, mesh, values)]

        def forward(x: Leaves) -> Leaves:
            return outputs(x, attached(system_of(x), factors, values, order))

        def reverse(wanted: Indices, x: Leaves) -> Leaves:
            own, moving = [x[i] for i in wanted], attached(system_of(x), factors, values, order - 1)
            whole = as_function_of(lambda x: x, x, wanted)
            direct, of_values = jax.vjp(lambda own, u: outputs(whole(own), u), own, moving)[1](
                slots[0]
            )
            system = as_function_of(system_of, x, wanted)
            indirect = pulled_back(system, own, factors, moving, of_values, order)
            return list(map(jnp.add, direct, indirect))

        function = forward if which.wanted is None else functools.partial(reverse, which.wanted)
        for moved, v in zip(which.directions[::-1], slots[::-1]):
            function = functools.partial(derivative_along, function, moved, v)
        return _unless_failed(function(x), slots, cause != causes.NONE)


def _unless_failed(derivatives: Leaves, slots: list[Leaves], failed: Array) -> Leaves:
    """NaN if it has, but zero for a zero slot: a member that a loss leaves out spoils nothing."""

    def spoilt() -> Leaves:
        is_asked = [jnp.any(jnp.stack([jnp.any(leaf != 0) for leaf in slot])) for slot in slots]
        stand_in = jnp.where(jnp.all(jnp.stack(is_asked)), jnp.nan, 0)
        return [jnp.full_like(own, stand_in) for own in derivatives]

    return cond_any(failed, spoilt, derivatives, failed)
