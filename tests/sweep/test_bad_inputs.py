"""Every argument of every call, given every kind of wrong value.

The call must refuse it by name, unless the value is listed as one it takes: then it must work.
"""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline import analysis, linalg

from ..support import decay

JUNK = {
    "none": None,
    "text": "1",
    "function": decay,
    "class": iso.Tsit5,
    "module": iso.Tsit5(),
    "ragged": [[1.0], [1.0, 2.0]],
    "empty": np.zeros(0),
    "tensor": np.ones((5, 1, 4)),
    "complex": 1j,
    "true": True,
    "fraction": 0.5,
    "zero": 0,
    "negative": -1,
    "nan": np.nan,
    "inf": np.inf,
}
TERM, Y, TS, A = iso.ODETerm(decay), np.ones(2), np.array([0.0, 0.5, 1.0]), np.eye(2) + 0.25
PID = iso.PIDController(1e-3, 1e-3)
KEY = jax.random.key(0)
TREE = iso.VirtualBrownianTree(-2.0, 2.0, 0.1, (2,), KEY)
CALL = dict(terms=TERM, solver=iso.Heun(), t0=0.0, t1=1.0, dt0=0.1, y0=Y)

# The wrong values that an argument takes, since for it they are right.
NUMBERS = "fraction zero negative"
STATES = f"{NUMBERS} none module ragged empty tensor complex true"
FLAG = "true zero"


def solving(**change):
    return iso.diffeqsolve(**CALL | change)


def with_a(name, kind, **fixed):
    """A solve that is given `kind(**arguments)` as `name`."""
    return lambda **arguments: solving(**fixed, **{name: kind(**arguments)})


def traced(function):
    """For calls that are slow to compile. It finds wrong forms, but not wrong values."""
    return lambda **arguments: jax.eval_shape(lambda: jax.tree.leaves(function(**arguments)))


def path(kind):
    return lambda **arguments: kind(**arguments).evaluate(0.25)


def langevin(gamma=1.0, u=1.0, grad_f=lambda x, args: x, bm=TREE, of_noise=False):
    """Only one of the two terms gets the given `gamma` and `u`."""
    given, usual = (gamma, u), (1.0, 1.0)
    terms = iso.MultiTerm(
        iso.UnderdampedLangevinDriftTerm(*(usual if of_noise else given), grad_f),
        iso.UnderdampedLangevinDiffusionTerm(*(given if of_noise else usual), bm),
    )
    return solving(terms=terms, y0=(Y, Y))


SCALAR = f"{NUMBERS} nan inf"  # for a traced call
ANALYSIS = dict(term=(decay, "function"), method=("auto", ""), throw=(True, FLAG))
BROWNIAN = dict(shape=((2,), "empty tensor"), key=(KEY, ""), levy_area=(iso.BrownianIncrement, ""))
FRICTION = dict(gamma=(1.0, f"{SCALAR} true"), u=(1.0, f"{SCALAR} true"))

# For each call, each argument's good value, and the wrong ones that it takes.
CALLS = {
    "diffeqsolve": (
        solving,
        dict(
            terms=(TERM, ""),
            solver=(iso.Heun(), "module"),
            t0=(0.0, NUMBERS),
            t1=(1.0, "fraction zero"),
            dt0=(0.1, "fraction"),
            y0=(Y, STATES),
            saveat=(iso.SaveAt(t1=True), ""),
            stepsize_controller=(iso.ConstantStepSize(), ""),
            adjoint=(iso.RecursiveCheckpointAdjoint(), ""),
            event=(None, "none"),
            max_steps=(4096, "none"),
            throw=(True, FLAG),
            nonnegative=(False, "none true"),
            lockstep=("auto", ""),
            progress_meter=(iso.NoProgressMeter(), "none"),
            solver_state=(None, "none"),
            controller_state=(None, "none"),
            made_jump=(None, "none true"),
        ),
    ),
    "solve": (
        lambda **arguments: iso.solve(**dict(solver=iso.Heun()) | arguments),
        dict(
            f=(decay, "function"),
            y0=(Y, STATES),
            ts=(TS, ""),
            rtol=(1e-3, "none true fraction zero"),
            atol=(1e-3, "none true fraction zero inf"),
            dtmax=(None, "none true fraction inf"),
            jump_ts=(None, "none empty"),
        ),
    ),
    "solve_dde": (
        traced(lambda **arguments: iso.solve_dde(solver=iso.Heun(), **arguments)),
        dict(
            f=(lambda t, y, past, args: jax.tree.map(jnp.negative, past[0]), ""),
            history=(Y, f"{SCALAR} ragged empty tensor complex true"),
            ts=(TS, ""),
            delays=([1.0], SCALAR),
            y0=(None, "none"),
            history_steps=(None, "none"),
        ),
    ),
    "solve_bvp": (
        traced(iso.solve_bvp),
        dict(
            f=(decay, "function"),
            boundary=(lambda ya, yb, args: ya - 1, "function"),
            ts=(TS, ""),
            guess=(np.ones((3, 2)), ""),
            unknowns=(None, "none"),
            rtol=(1e-3, f"{SCALAR} none true"),
            atol=(1e-3, f"{SCALAR} none true"),
            max_nodes=(20, "none"),
            throw=(True, FLAG),
            native=("auto", FLAG),
        ),
    ),
    "PIDController": (
        with_a("stepsize_controller", iso.PIDController),
        dict(
            rtol=(1e-3, "true fraction zero"),
            atol=(1e-3, "true fraction zero inf"),
            pcoeff=(0.0, f"{NUMBERS} true"),
            icoeff=(1.0, "fraction true zero"),
            dtmin=(None, "none true fraction zero inf"),
            force_dtmin=(True, FLAG),
            factormin=(0.2, "fraction"),
            factormax=(10.0, "true inf"),
            safety=(0.9, "true fraction"),
            error_order=(None, "none true fraction"),
            step_ts=(None, "none empty"),
        ),
    ),
    "SaveAt": (
        with_a("saveat", iso.SaveAt),
        dict(
            t1=(True, FLAG),
            ts=(TS, "none empty"),
            steps=(False, FLAG),
            fn=(decay, "function"),
            subs=(None, "none"),
            dense=(False, FLAG),
        ),
    ),
    "StepTo": (with_a("stepsize_controller", iso.StepTo, dt0=None), dict(ts=(TS, ""))),
    "ODETerm": (
        traced(with_a("terms", iso.ODETerm, solver=iso.Rodas3P())),
        dict(
            vector_field=(decay, "function"),
            mass_matrix=(None, f"{SCALAR} none true"),
            jac=(None, "none"),
            jac_sparsity=(None, "none"),
        ),
    ),
    "Banded": (iso.Banded, dict(lower=(1, "zero"), upper=(1, "zero"))),
    "BDF": (
        iso.BDF,
        dict(
            max_order=(5, ""),
            root_finder=(None, "none"),
            root_find_max_steps=(None, "none"),
            linear_solver=(None, "none"),
        ),
    ),
    "VeryChord": (
        traced(with_a("solver", lambda **tolerances: iso.BDF(2, iso.VeryChord(**tolerances)))),
        dict(rtol=(1e-3, "none true fraction zero"), atol=(1e-3, "none true fraction zero")),
    ),
    "GMRES": (
        traced(with_a("solver", lambda **own: iso.BDF(linear_solver=linalg.GMRES(**own)))),
        dict(preconditioner=(None, "none"), restart=(20, ""), max_iterations=(200, "")),
    ),
    "Auto": (iso.Auto, dict(explicit=(iso.Tsit5(), "module"), stiff=(iso.Rodas5P(), ""))),
    "HalfSolver": (iso.HalfSolver, dict(solver=(iso.Euler(), "module"))),
    "RecursiveCheckpointAdjoint": (iso.RecursiveCheckpointAdjoint, dict(checkpoints=(4, "none"))),
    "TextProgressMeter": (
        iso.TextProgressMeter,
        dict(minimum_increase=(0.1, "fraction zero true")),
    ),
    "Event": (
        traced(with_a("event", iso.Event)),
        dict(
            cond_fn=(decay, "function"),
            root_finder=(None, "none"),
            direction=(None, "none true"),
            affect=(decay, "none function"),
            max_events=(4, "none"),
        ),
    ),
    "doses": (traced(with_a("event", iso.doses)), dict(ts=(TS, "empty"), amounts=(Y, "none"))),
    "LinearInterpolation": (path(iso.LinearInterpolation), dict(ts=(TS, ""), ys=(TS, ""))),
    "CubicInterpolation": (
        path(iso.CubicInterpolation),
        dict(ts=(TS, ""), coeffs=(np.ones((4, 2)), "")),
    ),
    "VirtualBrownianTree": (
        iso.VirtualBrownianTree,
        dict(t0=(0.0, NUMBERS), t1=(1.0, "fraction"), tol=(0.1, "fraction"), **BROWNIAN),
    ),
    "UnsafeBrownianPath": (iso.UnsafeBrownianPath, BROWNIAN),
    "evaluate": (TREE.evaluate, dict(t0=(0.0, NUMBERS), t1=(1.0, f"{NUMBERS} none"))),
    "ControlTerm": (
        traced(with_a("terms", iso.ControlTerm)),
        dict(vector_field=(lambda t, y, args: A, ""), control=(TREE, "")),
    ),
    "DiagonalControlTerm": (
        traced(with_a("terms", iso.DiagonalControlTerm)),
        dict(vector_field=(decay, "function"), control=(TREE, "")),
    ),
    "UnderdampedLangevinDriftTerm": (
        traced(langevin),
        dict(grad_f=(lambda x, args: x, ""), **FRICTION),
    ),
    "UnderdampedLangevinDiffusionTerm": (
        traced(lambda **arguments: langevin(of_noise=True, **arguments)),
        dict(bm=(TREE, ""), **FRICTION),
    ),
    "DriftImplicitEuler": (
        iso.DriftImplicitEuler,
        dict(
            theta=(1.0, "fraction"),
            root_finder=(None, "none"),
            root_find_max_steps=(None, "none"),
            linear_solver=(None, "none"),
        ),
    ),
    "from_matrix": (
        iso.ButcherTableau.from_matrix,
        dict(a=([[0, 0], [1, 0]], ""), b=([0.5, 0.5], ""), b_embedded=([1, 0], "none")),
    ),
    "ensemble": (
        iso.ensemble,
        dict(
            fn=(jnp.sin, ""),
            batch=(Y, "empty tensor"),
            mesh=(None, "none"),
            chunk_size=(None, "none"),
            progress_meter=(iso.NoProgressMeter(), ""),
        ),
    ),
    "tally": (iso.tally, dict(results=(iso.RESULTS.successful, ""))),
    "find_sparsity": (
        iso.find_sparsity,
        dict(
            f=(decay, "function"),
            t=(0.0, NUMBERS),
            y=(Y, STATES),
            samples=(1, "zero"),
            seed=(0, "zero"),
        ),
    ),
    "error_if": (
        iso.errors.error_if,
        dict(x=(Y, "ragged empty tensor fraction nan inf"), pred=(False, ""), message=("", "text")),
    ),
    "spectrum": (
        traced(analysis.spectrum),
        dict(
            t=(0.0, SCALAR),
            y=(Y, f"{SCALAR} ragged tensor complex true"),
            count=(None, "none"),
            which=("rightmost", ""),
            **ANALYSIS,
        ),
    ),
    "steady_state": (
        traced(lambda **arguments: analysis.steady_state(y0=Y, **arguments)),
        dict(nonnegative=(False, "none true"), max_steps=(10, ""), **ANALYSIS),
    ),
    "solve, linear": (linalg.solve, dict(a=(A, ""), b=(Y, ""), throw=(True, FLAG))),
    "eig": (
        linalg.eig,
        dict(
            a=(A, ""),
            left=(False, FLAG),
            broadening=(0.0, "true fraction zero"),
            method=("auto", ""),
        ),
    ),
    "eigh": (
        linalg.eigh,
        dict(a=(A, ""), b=(A, "none"), UPLO=("L", ""), lower=(None, f"none {FLAG}")),
    ),
    "schur": (linalg.schur, dict(a=(A, ""), sort=("lhp", "none"))),
    "solve_sylvester": (linalg.solve_sylvester, dict(a=(A, ""), b=(A, ""), q=(A, ""))),
    "lstsq": (linalg.lstsq, dict(a=(A, ""), b=(Y, ""), rcond=(None, f"{NUMBERS} none true"))),
    "solve_banded": (linalg.solve_banded, dict(l_and_u=((0, 1), ""), ab=(A, ""), b=(Y, ""))),
}
# Values of the right form, which end in a failure that does not name them.
FAILURES = {
    ("PIDController", "icoeff", "negative"): iso.RESULTS.step_vanished,
    ("error_if", "pred", "true"): iso.RESULTS.check_failed,
}


def outcome(call, arguments, name):
    """Either "taken" or "refused", or the error if it does not say what was wrong."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            call(**arguments)
    except Exception as error:
        is_named = re.search(rf"`[^`]*\b{name}\b[^`]*`", str(error))
        is_refusal = isinstance(error, TypeError | ValueError | iso.SolverError)
        return "refused" if is_named and is_refusal else error
    return "taken"


@pytest.mark.parametrize(
    "title", [pytest.param(title, marks=pytest.mark.thorough) for title in CALLS]
)
def test_a_wrong_value_is_refused_by_name(title):
    call, parameters = CALLS[title]
    good, faults = {name: value for name, (value, _) in parameters.items()}, []
    call(**good)
    for name, (_, taken) in parameters.items():
        for kind, value in JUNK.items():
            if (title, name, kind) == ("ensemble", "fn", "class"):
                continue  # a class can be called, and what it does then is its own affair
            found = outcome(call, good | {name: value}, name)
            if (title, name, kind) in FAILURES:
                is_right = (
                    isinstance(found, iso.SolverError)
                    and found.result == FAILURES[title, name, kind]
                )
            else:
                is_right = found == ("taken" if kind in taken.split() else "refused")
            faults += [f"{name}={kind}: {found!r:.150}"] * (not is_right)
    assert not faults, "\n".join(faults)
