"""The causes of failure, which are finer than the result codes.

A code says what a program should branch on; a cause says what a person should do.
"""

from typing import NamedTuple

import numpy as np

from .results import RESULTS


class Cause(NamedTuple):
    result: RESULTS
    advice: str  # holds no numbers, so that a compiled program can raise it
    facts: str  # a template over the fields of a `Diagnosis`


CAUSES: list[Cause] = []


def _cause(result: RESULTS, facts: str, advice: str | None = None) -> np.int32:
    CAUSES.append(Cause(result, RESULTS[result] if advice is None else advice, facts))
    return np.int32(len(CAUSES) - 1)


NONE = _cause(RESULTS.successful, "")

NONFINITE_Y0 = _cause(
    RESULTS.nonfinite_input,
    "y0{component} is {value}.",
    "`y0` is non-finite. Start from a state with no NaN or infinity.",
)
NONFINITE_ARGS = _cause(
    RESULTS.nonfinite_input,
    "args{component} is {value}.",
    "`args` holds a non-finite value, and so does the vector field at `t0`. Pass finite "
    "parameters; in training, look for an update that diverged.",
)
NONFINITE_MASS = _cause(
    RESULTS.nonfinite_input, "", "`mass_matrix` is non-finite. Give one with no NaN or infinity."
)
NEGATIVE_Y0 = _cause(
    RESULTS.invalid_input,
    "y0{component} is {value}.",
    "`y0` is negative where `nonnegative` forbids it. Clip it, or leave that component out of the "
    "mask.",
)
INCONSISTENT = _cause(RESULTS.inconsistent_start, "")
HIGHER_INDEX = _cause(
    RESULTS.singular,
    "",
    "The algebraic equations do not determine the algebraic variables at `y0`: their Jacobian is "
    "singular. If that is so everywhere, the index is above 1: differentiate the constraints until "
    "those variables appear. If not, start from another guess.",
)
NONFINITE_T0 = _cause(
    RESULTS.nonfinite_input, "t0 is {value}.", "`t0` is non-finite. Start at a finite time."
)
NONFINITE_T1 = _cause(
    RESULTS.nonfinite_input,
    "t1 is {value}.",
    "`t1` is non-finite. Give a finite end, or an infinite one together with `max_steps`.",
)
NONFINITE_DT0 = _cause(
    RESULTS.nonfinite_input, "dt0 is {value}.", "`dt0` is non-finite. Give a finite first step."
)
DT0_MISDIRECTED = _cause(
    RESULTS.invalid_times,
    "dt0 is {value}.",
    "`dt0` must be non-zero and point from `t0` to `t1`: positive if `t1 > t0`, negative if "
    "`t1 < t0`.",
)
SAVE_TIME_OUTSIDE = _cause(
    RESULTS.invalid_times,
    "ts[{index}] is {value}.",
    "A save time in `saveat.ts` lies outside the interval from `t0` to `t1`. Remove it or widen "
    "the interval.",
)
SAVE_TIMES_UNSORTED = _cause(
    RESULTS.invalid_times,
    "ts[{index}] is {value}, which is out of order.",
    "The save times `saveat.ts` must be sorted from `t0` to `t1`: increasing if `t1 > t0`, "
    "decreasing if `t1 < t0`.",
)
STEP_TIMES = _cause(
    RESULTS.invalid_times,
    "ts[{index}] is {value}.",
    "The `ts` of `StepTo` must start at `t0`, end at `t1` and be strictly monotone.",
)
STEP_BOUNDS = _cause(
    RESULTS.invalid_times,
    "The offending bound is {value}.",
    "`dtmin` and `dtmax` are lengths in either direction of time. They must satisfy "
    "0 <= dtmin <= dtmax and 0 < dtmax.",
)
TOLERANCE = _cause(RESULTS.invalid_tolerance, "A tolerance for y{component} is {value}.")
TOO_TIGHT = _cause(RESULTS.tolerance_too_tight, "At t = {time}, y{component} was {value}.")

NONFINITE_FIELD = _cause(
    RESULTS.nonfinite,
    "It gave {value} for y{component}, in the step from t = {time}.",
    "The vector field returned a non-finite value (NaN or infinity). Look for a root, logarithm "
    "or division that leaves its domain, or for overflow. With fixed steps, try shorter ones.",
)
NONFINITE_STEP = _cause(
    RESULTS.nonfinite,
    "The step began at t = {time}, where y{component} = {value} was changing fastest.",
    "A step gave a non-finite state (NaN or infinity). It overflowed, or left the domain of the "
    "vector field. Take shorter steps, or use a stiff solver such as `Rodas5P()`.",
)
SINGULAR = _cause(RESULTS.singular, "The step began at t = {time} and had size {step}.")
NEWTON_FAILED = _cause(
    RESULTS.nonlinear_divergence,
    "The step began at t = {time} and had size {step}.",
    "The Newton iteration of an implicit step did not converge, and no shorter step was possible. "
    "Shorten fixed steps, or let a `PIDController` choose them. If one did, lower any `dtmin`, and "
    "look for a blow-up or a jump in the field at this time.",
)
WRONG_PATTERN = _cause(RESULTS.wrong_sparsity, "It showed near t = {time}.")
WRONG_ROW = _cause(RESULTS.wrong_sparsity, "It showed near t = {time}, in the row of y{component}.")
NEEDS_PIVOTING = _cause(
    RESULTS.singular,
    "The step began at t = {time} and had size {step}.",
    "A sparse step's matrix was singular, or needed rows exchanged between the blocks of its band, "
    "and no shorter step was possible. Shorten fixed steps. In a DAE, put each algebraic equation "
    "in the row of a variable that it determines.",
)
GMRES_STALLED = _cause(
    RESULTS.stagnation,
    "The step began at t = {time} and had size {step}.",
    "GMRES did not converge, and no shorter step was possible. Give it a `preconditioner`, or "
    "check that yours is linear, finite and not singular; or raise its `max_iterations`.",
)
_SHORT_STEP = (
    "At t = {time} the step had shrunk to {step}, and y{component} = {value} was changing fastest."
)
STEP_VANISHED = _cause(RESULTS.step_vanished, _SHORT_STEP)
DT_MIN = _cause(RESULTS.dt_min_reached, _SHORT_STEP)

_PROGRESS = "It got to t = {time}, with steps of {step}."
STEP_LIMIT = _cause(
    RESULTS.max_steps_reached,
    _PROGRESS,
    "The solve reached `max_steps` before `t1`. If it was making steady progress, raise "
    "`max_steps`, loosen the tolerances or use a method of higher order. If not, look for a field "
    "that jumps back and forth, as `sign(y)` does at zero.",
)
STEP_LIMIT_FIXED = _cause(
    RESULTS.max_steps_reached,
    _PROGRESS,
    "The solve reached `max_steps` before `t1`: there are more fixed steps than it allows. Raise "
    "`max_steps` or take longer steps.",
)
STEP_LIMIT_COLLAPSING = _cause(
    RESULTS.max_steps_reached,
    _SHORT_STEP,
    "The solve reached `max_steps` with a step size that had nearly vanished. The solution may "
    "blow up or the field may be singular at this time, and then more steps will not help.",
)
STEP_LIMIT_GMRES = _cause(
    RESULTS.max_steps_reached,
    _PROGRESS,
    "The solve reached `max_steps` before `t1`, because GMRES did not converge in longer steps. "
    "Give it a `preconditioner` or a better one, or raise its `restart` and `max_iterations`.",
)
STEP_LIMIT_STIFF = _cause(
    RESULTS.max_steps_reached,
    _PROGRESS + " The fastest mode there has a rate of about {rough_value} and is largest in "
    "y{component}.",
    "The solve reached `max_steps` before `t1`, and the problem looks stiff: stability, not "
    "accuracy, keeps the steps short. Use a stiff solver such as `Rodas5P()`.",
)

BREAK_TIMES = _cause(
    RESULTS.invalid_times,
    "Entry {index} is {value}.",
    "A time in `step_ts`, `jump_ts` or those of an event is NaN. To leave a slot unused, put "
    "infinity in it.",
)
EVENT_LIMIT = _cause(
    RESULTS.too_many_events,
    "The one too many came at t = {time}.",
    "The solve met more events than `max_events`. If `sol.event_ts` shows steady progress, raise "
    "it. If they crowd together, as the bounces of a ball do, end the solve or switch the model's "
    "mode before that. A boolean condition fires in every step until its effect makes it false.",
)
EVENTS_PILE_UP = _cause(
    RESULTS.too_many_events,
    "They accumulate at t = {time}.",
    "Events piled up: a condition came back to zero sooner than the state and the time can "
    "resolve, as a bouncing ball does when it comes to rest. End the solve before that with "
    "another condition, or let the effect switch the model to a resting mode.",
)
NONFINITE_CONDITION = _cause(
    RESULTS.nonfinite,
    "That was in the step from t = {time}, of size {step}.",
    "An event's `cond_fn` returned NaN. Look for a root, logarithm or division that leaves its "
    "domain: the function must be defined on both sides of its zero.",
)
NONFINITE_EFFECT = _cause(
    RESULTS.nonfinite,
    "It gave {value} for y{component}, at t = {time}.",
    "An event's `affect` returned a non-finite state (NaN or infinity). Check it, and any doses.",
)
INCONSISTENT_RESTART = _cause(
    RESULTS.inconsistent_start,
    "That was at t = {time}.",
    "After an event or a jump, no nearby state satisfied the algebraic equations with "
    "`mass_matrix @ y` held fixed. Let `affect` give the algebraic variables a closer guess, and "
    "check that a solution exists.",
)

# Those of `isocline.analysis`.
NONFINITE_POINT = _cause(
    RESULTS.nonfinite_input,
    "",
    "The state, a time or a parameter's range is non-finite. Give values with no NaN or infinity.",
)
NONFINITE_JACOBIAN = _cause(
    RESULTS.nonfinite,
    "That was at t = {time}.",
    "The vector field or its Jacobian is non-finite at the given state. Check `args`, and look for "
    "a root, logarithm or division that leaves its domain.",
)
SINGULAR_PENCIL = _cause(
    RESULTS.singular,
    "That was at t = {time}.",
    "The algebraic equations do not determine the algebraic variables at this state, so the index "
    "is above 1 there. Differentiate the constraints until those variables appear.",
)
EIGENVALUES_FAILED = _cause(RESULTS.not_converged, "")
ARNOLDI_FAILED = _cause(
    RESULTS.not_converged,
    "The largest residual was {rough_value} times that allowed.",
    "The Arnoldi iteration did not converge. Raise `basis` or `max_restarts`: the rightmost "
    "eigenvalues of a stiff system are slow to find. Or leave `count` out, to get all of them.",
)
NO_STEADY_STATE = _cause(
    RESULTS.no_steady_state, "Where the search ended, the field was {rough_value} in y{component}."
)
DEGENERATE_STEADY_STATE = _cause(
    RESULTS.singular,
    "",
    "The Jacobian is singular at the steady state, even with the conserved sums held fixed: it is "
    "a bifurcation point, or one of a family. It has no derivative, and its eigenvalues do not say "
    "whether it is stable. With `throw=False`, `.y` holds it all the same.",
)
BRANCH_LOST = _cause(
    RESULTS.step_vanished,
    "It got to the parameter value {time}.",
    "The branch of steady states could not be followed further. It ends there, has a corner, "
    "leaves the field's domain, or stops conserving a sum. "
    "With `throw=False` you get the part before.",
)
BRANCH_TOO_LONG = _cause(
    RESULTS.max_steps_reached,
    "It got to the parameter value {time}.",
    "The branch did not leave the parameter's range within `max_points`. Raise that or `max_step`, "
    "unless the states grow without bound. With `throw=False` you get the part so far.",
)
TOO_MANY_BIFURCATIONS = _cause(
    RESULTS.too_many_events,
    "It has {rough_value}.",
    "The branch has more bifurcations than `max_bifurcations`. Raise that.",
)
EMPTY_RANGE = _cause(
    RESULTS.invalid_input,
    "The offending value is {value}.",
    "A `period`, `duration` or `max_step` must be positive, a `transient` not negative, and `p1` "
    "must differ from `p0`.",
)
ORBIT_OPEN = _cause(
    RESULTS.orbit_not_closed, "The last try missed its start by {rough_value} of the state's size."
)
ORBIT_COLLAPSED = _cause(
    RESULTS.orbit_not_closed,
    "",
    "The search for a closed orbit ended at a steady state. If there is an orbit, start nearer to "
    "it, and give a `period` within a third of the true one.",
)
ORBIT_UNSOLVED = _cause(
    RESULTS.orbit_not_closed,
    "",
    "The equation could not be solved over one `period` from the guess. Call `isocline.solve` from "
    "`y0` to see why; if that succeeds, raise `max_steps` or `rtol`.",
)
ORBIT_IN_A_FAMILY = _cause(
    RESULTS.singular,
    "",
    "The orbit closes, but has a multiplier of 1 too many. It is at a bifurcation, or one of a "
    "family, as in a system that conserves energy. It has no derivative. With `throw=False`, the "
    "result holds it all the same.",
)

# A stored solution holds its cause's number, so later causes come last.
NONFINITE_GUESS = _cause(
    RESULTS.nonfinite,
    "It gave {value} for y{component}, at t = {time}.",
    "The vector field returned a non-finite value (NaN or infinity) at `y0`, so the algebraic "
    "equations could not be solved from there. Guess the algebraic variables so that it is finite: "
    "inside the domain of each root or logarithm, and where no exponential overflows.",
)
FIELD_JUMPS = _cause(
    RESULTS.step_vanished,
    "At t = {time} the step had shrunk to {step}, and the field for y{component} jumped by "
    "{rough_value}.",
    "The solve was held up where the vector field jumps. If both sides push the solution back onto "
    "the jump, as dry friction does to a body that sticks, more steps will not help: smooth the "
    "jump, say with `tanh`, or switch the model's mode with an `Event`. If the solution passes "
    "through, list the time in `jump_ts`, or raise `atol` or `max_steps`.",
)
SINGULAR_CONSTRAINT = _cause(
    RESULTS.step_vanished,
    "That was at t = {time}, and showed most in y{component}.",
    "The algebraic equations turned singular: they no longer determine the algebraic variables, "
    "whose slope is infinite there or whose solution ends. End the solve before that, or give "
    "those variables a small entry in `mass_matrix`, so that they can move fast but not at once.",
)

OUTSIDE_TREE = _cause(
    RESULTS.invalid_times,
    "That was in the step from t = {time}.",
    "The solve left the times of its `VirtualBrownianTree`. Build the tree with a `t0 < t1` that "
    "cover the whole solve, and a positive `tol`.",
)
COARSE_TREE = _cause(
    RESULTS.invalid_input,
    "A step is {rough_value} long.",
    "The steps are shorter than the `tol` of the `VirtualBrownianTree`, within which its noise is "
    "too smooth. Make `tol` no longer than the shortest step. A tree resolves at most 2**30 parts "
    "of its interval.",
)
TREE_RESOLUTION = _cause(
    RESULTS.dt_min_reached,
    _SHORT_STEP,
    "The tolerances need a step shorter than the `tol` of the `VirtualBrownianTree`. Lower that, "
    "loosen `rtol` and `atol`, or accept the error with a `dtmin` of at least `tol`.",
)
CONTROL_JUMPS = _cause(
    RESULTS.invalid_input,
    "It does so at t = {value}.",
    "The control of a `ControlTerm` jumps, so its derivative does not give its change. Let the "
    "jump take some time, as `rectilinear_interpolation` does, or use an explicit solver with "
    "fixed steps.",
)
NONFINITE_DIFFUSION = _cause(
    RESULTS.nonfinite,
    "It gave {value} for y{component}, in the step from t = {time}.",
    "The vector field of a control term returned a non-finite value (NaN or infinity). Noise can "
    "carry the state out of the domain of a root or logarithm: pass `nonnegative=True`, or guard "
    "the field with `jnp.maximum`.",
)
NONFINITE_CONTROL = _cause(
    RESULTS.nonfinite_input,
    "That was in the step from t = {time}.",
    "The control of a `ControlTerm` is non-finite (NaN or infinity). Fill in its missing values, "
    "those at the start and the end too.",
)
NONFINITE_NOISY_STEP = _cause(
    RESULTS.nonfinite,
    "The step began at t = {time}, where y{component} = {value} had the fastest drift.",
    "A step gave a non-finite state (NaN or infinity). It overflowed, or left the domain of a "
    "vector field. Take shorter steps, or for a stiff drift use `DriftImplicitEuler()`.",
)

NEGATIVE_DELAY = _cause(
    RESULTS.invalid_input,
    "delays[{index}] is {value} at the start.",
    "A delay is negative or not finite. The field can read only the past.",
)
DELAY_TURNS_NEGATIVE = _cause(
    RESULTS.invalid_input,
    "That was at t = {time}.",
    "A delay turned negative, and the field can read only the past. End the solve before that, or "
    "bound the delay with `jnp.maximum`.",
)
DELAYS_BACKWARDS = _cause(
    RESULTS.invalid_times, "", "A delay equation runs forwards only. Give `ts` in increasing order."
)
PAST_FORGOTTEN = _cause(
    RESULTS.max_steps_reached,
    "That was at t = {time}.",
    "A delay reached back over more steps than are kept. Raise `history_steps`, or take longer "
    "steps with a method of higher order.",
)
NONFINITE_HISTORY = _cause(
    RESULTS.nonfinite_input,
    "delays[{index}] reads it at t = {value}.",
    "`history` is non-finite, or is a path that does not reach back far enough. It must cover the "
    "longest delay before `ts[0]`.",
)

# Those of `solve_bvp`.
BOUNDARY_TIMES = _cause(
    RESULTS.invalid_times,
    "The first that is not is {time}.",
    "The `ts` of a boundary-value problem must be finite, and strictly increasing or decreasing in "
    "the precision of the state. Sort them and drop repeats. Cut an infinite interval short.",
)
NONFINITE_BOUNDARY_GUESS = _cause(
    RESULTS.nonfinite_input,
    "It is so at t = {time}.",
    "`guess` or `unknowns` is non-finite. Give values with no NaN or infinity.",
)
BOUNDARY_TOLERANCE = _cause(RESULTS.invalid_tolerance, "")
BOUNDARY_TOO_TIGHT = _cause(
    RESULTS.tolerance_too_tight,
    "",
    "The tolerances ask for more digits than the state's precision holds. Keep `rtol` above about "
    "1e-6 in float32 and 1e-14 in float64, or raise `atol`. For float64, call "
    '`jax.config.update("jax_enable_x64", True)` and pass a float64 `guess`.',
)
NONFINITE_AT_GUESS = _cause(
    RESULTS.nonfinite,
    "The error was largest near t = {time}.",
    "`f`, `boundary` or a derivative of theirs is non-finite (NaN or infinite) along the guess. "
    "Check `args`, look for a pole between the ends, and give a `guess` inside the domain of each "
    "root, logarithm and division.",
)
NO_BOUNDARY_SOLUTION = _cause(RESULTS.no_boundary_solution, "The last mesh had {index} nodes.")
BOUNDARY_SINGULAR = _cause(
    RESULTS.singular,
    "",
    "The boundary-value problem is singular to working precision: near the guess it has no "
    "solution or many. Check that the conditions are independent and fix every free constant, "
    "amplitude and phase. An eigenvalue belongs in `unknowns`, with a condition for the amplitude "
    "and a `guess` that is not zero. If the problem is only ill-conditioned, use float64.",
)
_WORST = "With {index} nodes the error was {rough_value} times that allowed, near t = {time}."
MESH_FULL = _cause(RESULTS.max_nodes_reached, _WORST)
MESH_FULL_FOR_DERIVATIVES = _cause(
    RESULTS.max_nodes_reached,
    _WORST,
    "The solution met the tolerances, but no mesh within `max_nodes` let its derivatives do so. "
    "Raise `max_nodes` or loosen the tolerances, and check that `f` has a finite derivative.",
)
MESHES_DISAGREE = _cause(
    RESULTS.max_nodes_reached,
    "The last mesh had {index} nodes.",
    "The mesh reached `max_nodes` while the solution still changed from one mesh to the next. The "
    "problem is close to singular. Raise `max_nodes`, loosen the tolerances or use float64.",
)
MESH_VANISHED = _cause(
    RESULTS.step_vanished,
    "That was near t = {time}.",
    "The mesh needed nodes closer than the precision of the time allows. The solution or `f` may "
    "be singular there: check the model. For a thin layer, use float64 or shift it to t = 0.",
)

# Those of SBML models.
_AT_TIME = "That was at t = {time}."
TOO_MANY_PENDING = _cause(
    RESULTS.too_many_events,
    _AT_TIME,
    "An event of the model was triggered while `max_pending` earlier firings of it were still "
    "waiting. Raise `max_pending`.",
)
ENDLESS_EVENTS = _cause(
    RESULTS.too_many_events,
    _AT_TIME,
    "The model switched a thousand times while no time passed. Either its events trigger each "
    "other without end, or both sides of a `piecewise` push the state towards its threshold. In "
    "that case smooth the switch, as `S / (K + S)` with a small `K` does for `S > 0`.",
)
RANDOM_EVENT_ORDER = _cause(
    RESULTS.invalid_input,
    _AT_TIME,
    "Two events of the model that affect each other were due at once with equal priorities. SBML "
    "asks for a random event order there, which is not supported. Give them different priorities.",
)
INVALID_EVENT_FORMULA = _cause(
    RESULTS.invalid_input,
    _AT_TIME,
    "An event of the model had a negative delay, or a delay or a priority that was NaN. Check "
    "those formulas and their parameters.",
)
CONSTRAINT_VIOLATED = _cause(
    RESULTS.check_failed,
    _AT_TIME,
    "A constraint of the model became false, so the model is not valid from there on. If a species "
    "only fell below zero by rounding, pass `nonnegative=True`. To solve with no such checks, use "
    "`model.without_constraints()`.",
)
