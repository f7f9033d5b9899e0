"""`solve_bvp`: its arguments, and its result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._plumbing import as_integer, as_time_array, call_compiled, full_precision, require_arguments
from ..errors.diagnosis import Diagnosis, result_of, thrown
from ..errors.raising import throws
from ..integrate.route import RouteChoice
from ..system.dtypes import as_state
from .piecewise import Piecewise
from .problem import Arguments, Problem, problem_of
from .program import solved
from .solution import BVPSolution

_MAX_NODES, _NODES_PER_TIME = 1000, 4
_MOST_NODES = 2**24  # up to which float32 counts them


def solve_bvp(
    f: Callable[..., PyTree],
    boundary: Callable[..., PyTree],
    ts: Any,
    guess: PyTree,
    args: Any = None,
    *,
    unknowns: PyTree = None,
    rtol: PyTree = None,
    atol: PyTree = None,
    max_nodes: int | None = None,
    throw: bool = True,
    native: bool | str = "auto",
) -> BVPSolution:
    """Solves `y' = f(t, y, args)` between the ends of `ts`, where `boundary(ya, yb, args)` is zero.

    It finds the solution near the guess, by collocation on a mesh that adapts. Derivatives in
    `args`, in `ts` and in what the functions close over come from the implicit function theorem.

    Args:
        f: The vector field. It may be singular at the two ends.
        boundary: Gives one number for each entry of the state and of `unknowns`, in any pytree.
        ts: The times, strictly increasing or decreasing. They are also the first mesh.
        guess: A state for each of `ts`: any pytree of real or complex arrays, with the time first.
        args: Passed on to both functions.
        unknowns: A guess at parameters to be found too, as any pytree. With it, both functions
            take them as a last argument: `f(t, y, args, unknowns)`.
        rtol: The relative tolerance: by default 1e-6 in float64 and 1e-4 in float32.
        atol: The absolute tolerance: by default a hundredth of `rtol`, times the largest value of
            each component.
        max_nodes: The capacity of the mesh: by default 1000, or four for each of `ts` if more.
        throw: As in `diffeqsolve`. If false, the results are NaN where no solution was found.
        native: As in `diffeqsolve`.
    """
    last = () if unknowns is None else ("unknowns",)
    require_arguments(f, "f", "t", "y", "args", *last)
    require_arguments(boundary, "boundary", "ya", "yb", "args", *last)
    ts = as_time_array(ts, "ts")
    if len(ts) < 2:
        raise ValueError("`ts` needs at least two times: the two ends, and any between them.")
    guess = as_state(guess, [ts], "guess")
    _require_a_state_each(guess, len(ts))
    if unknowns is not None:
        unknowns = as_state(unknowns, jax.tree.leaves(guess), "unknowns")
    if max_nodes is None:
        max_nodes = max(_MAX_NODES, _NODES_PER_TIME * len(ts))
    # The first mesh is checked against one twice as fine.
    max_nodes = as_integer(max_nodes, "max_nodes", 2 * len(ts) - 1, _MOST_NODES)
    throw, given = throws(throw), Arguments(f, boundary, ts, guess, args, unknowns, rtol, atol)
    solution = call_compiled(_solve_bvp, given, max_nodes, RouteChoice(native), trace=_traced)
    return thrown(solution, solution._diagnosis, _outputs) if throw else solution


def _require_a_state_each(guess: PyTree, count: int) -> None:
    leaves = jax.tree.leaves_with_path(guess)
    for path, leaf in leaves:
        if np.shape(leaf)[:1] == (count,):
            continue
        fix = f"Stack {count} states along a first axis, in arrays and not in lists."
        if np.shape(leaf)[-1:] == (count,):
            fix = "Transpose it, so that the time comes first."
        raise ValueError(
            f"`guess{jax.tree_util.keystr(path)}` has shape {np.shape(leaf)}, but must hold a "
            f"value for each of the {count} times in `ts`. {fix}"
        )
    if not any(leaf.size for _, leaf in leaves):
        raise ValueError("`guess` is empty. Give a state for each of `ts`.")


def _traced(given: Arguments, *_: Any) -> Problem:
    with full_precision():
        return problem_of(given)


def _solve_bvp(given: Arguments, max_nodes: int, choice: RouteChoice) -> BVPSolution:
    problem = _traced(given)
    found, route = solved(problem, max_nodes, choice)
    ys, unknowns = jax.vmap(problem.layout.unflatten)(found.ys)
    result, nodes = result_of(found.cause), found.stats["num_nodes"]
    return BVPSolution(
        ts=problem.ts,
        ys=ys,
        unknowns=jax.tree.map(lambda leaf: leaf[0], unknowns),
        stats=found.stats,
        result=result,
        _pieces=Piecewise(found.mesh, found.values),
        _diagnosis=Diagnosis(
            result, found.cause, found.time, jnp.zeros_like(found.time), nodes, found.error
        ),
        _route=route,
        _layout=problem.layout,
    )


def _outputs(solution: BVPSolution) -> tuple:
    return solution.ys, solution.unknowns, solution.stats, solution.result, solution._pieces.values
