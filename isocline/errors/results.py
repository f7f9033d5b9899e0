"""The result codes."""

import equinox as eqx
from jax import Array

NAMES: list[str] = []  # of the codes, in their order


class RESULTS(eqx.Enumeration):
    """How a computation ended. Compare with `==`; `RESULTS[result]` is the message.

    The members up to `internal_error` are Diffrax's, in its order, so that a program that names
    one runs. `Solution.explain()` narrows a code down to its cause and adds the numbers.
    """

    successful = ""
    max_steps_reached = (
        "The solve reached `max_steps` before `t1`. If the problem is stiff, use a stiff solver "
        "such as `Rodas5P()`; otherwise raise `max_steps` or loosen the tolerances."
    )
    singular = (
        "A matrix was singular. In a linearly implicit step, the step size matches the growth "
        "time of an unstable mode: take shorter steps, or let a `PIDController` choose them."
    )
    breakdown = "An iterative linear solve broke down. Use a direct solver."
    stagnation = "An iterative linear solve stopped making progress. Precondition it."
    conlim = "A matrix was too ill-conditioned for an iterative solve. Rescale the problem."
    nonfinite_input = "An input was NaN or infinite. Check `y0`, `args`, `t0`, `t1` and `dt0`."
    nonlinear_max_steps_reached = "A nonlinear solve ran out of iterations. Take shorter steps."
    nonlinear_divergence = "A nonlinear solve diverged. Take shorter steps."
    nonfinite = (
        "The vector field or the state became non-finite (NaN or infinite). Look for a root, "
        "logarithm or division that leaves its domain, or for overflow."
    )
    dt_min_reached = (
        "The tolerances need a step shorter than `dtmin`. Lower `dtmin`, loosen the tolerances, "
        "or accept the error with `force_dtmin=True`."
    )
    event_occurred = "An event ended the solve."
    max_steps_rejected = "Too many steps were rejected. Loosen the tolerances."
    internal_error = "Isocline reached a state that should be impossible. Please report it."
    step_vanished = (
        "The step size vanished. The solution probably blows up or has a singularity at this "
        "time: check the model, or end the solve before it. If it should stay bounded, a loose "
        "step may have led it astray, say to a negative concentration: lower `atol`, or use "
        "`Rodas5P()`. If the field jumps here, raise `atol` instead. If the tolerances are near "
        "the precision of the state, use float64."
    )
    invalid_times = (
        "The times do not fit together. `dt0` must point from `t0` to `t1`, and save times must "
        "run in order between the two."
    )
    invalid_tolerance = (
        "`rtol` and `atol` must be non-negative numbers, and not both zero for any component."
    )
    check_failed = "A check made with `errors.error_if` failed."
    not_positive_definite = "A matrix that must be positive definite was not."
    not_converged = "An eigenvalue or singular value iteration reached its limit of sweeps."
    invalid_input = "An argument held a value that it cannot have."
    tolerance_too_tight = (
        "The tolerances ask for more digits than the state's precision holds. Keep `rtol` above "
        "about 1e-6 in float32 and 1e-14 in float64, or raise `atol`. For float64, call "
        '`jax.config.update("jax_enable_x64", True)` and pass a float64 `y0`.'
    )
    wrong_sparsity = (
        "The Jacobian has an entry outside `jac_sparsity`. Add it to the pattern, which runs over "
        "the flattened leaves of `y0`, or get the pattern from `find_sparsity`."
    )
    inconsistent_start = (
        "No state near `y0` satisfies the algebraic equations with `mass_matrix @ y0` held fixed. "
        "Give the algebraic variables a closer guess, and check that a solution exists."
    )
    too_many_events = (
        "The solve met more events than `max_events`, or they piled up at one time. Raise "
        "`max_events` if they are all meant; otherwise end the solve, or switch the model's mode, "
        "before they accumulate."
    )
    no_steady_state = (
        "No steady state was found, by Newton's method or by following the flow. If there is one, "
        "start from a closer guess, such as the end of a solve, or raise `max_steps`."
    )
    orbit_not_closed = (
        "No closed orbit was found near the guess. If there is one, start from a later state of a "
        "solve, and give a `period` within a third of the true one."
    )
    no_boundary_solution = (
        "No solution of the boundary-value problem was found near the guess. It may have none, as "
        "past a fold. If it has one, give a closer `guess`: solve an easier problem first, and "
        "change its parameter in steps, each from the last `ys`."
    )
    max_nodes_reached = (
        "The mesh reached `max_nodes` before the solution met the tolerances. Raise `max_nodes` or "
        "loosen the tolerances. If a layer is very thin, crowd `ts` there."
    )
    NAMES.extend([name for name in locals() if not name.startswith("_")])


def is_successful(result: RESULTS) -> Array:
    """Whether the solve ran to its end."""
    return result == RESULTS.successful


def is_event(result: RESULTS) -> Array:
    """Whether an event ended the solve."""
    return result == RESULTS.event_occurred


def is_okay(result: RESULTS) -> Array:
    """Whether the solve ran to its end or to an event."""
    return is_successful(result) | is_event(result)
