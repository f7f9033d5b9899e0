"""The programs that must compile everywhere. Give each new public function a line in `CASES`.

A case is a function of one vector, with that vector's length. It takes `throw` so that it can also
be lowered for an absent GPU, which a host callback cannot be.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import isocline as iso

PID = iso.PIDController(1e-4, 1e-6)
FIXED = iso.ConstantStepSize(), 0.1
EVERYTHING = iso.SaveAt(t0=True, ts=[0.2, 0.5], steps=2, t1=True, dense=True)


def field(t, y, args):
    """Holds a product at the default precision, which the solve must raise."""
    return t.astype(y.real.dtype) - jnp.outer(y, y) @ y


SPLIT = iso.MultiTerm(iso.ODETerm(lambda t, y, args: y[::-1]), iso.ODETerm(field))
SINGULAR = iso.ODETerm(field, mass_matrix=[[1, 1], [1, 1]])


BANDED = iso.ODETerm(field, jac_sparsity=iso.Banded(1, 1), mass_matrix=[1, 0, 1])
IN_BLOCKS = iso.ODETerm(field, jac_sparsity=sum(np.roll(np.eye(140), k, 0) for k in (1, 33, 70)))
GMRES = iso.linalg.GMRES(lambda v, t, y, args, h_gamma: v / (1 + h_gamma))


def as_complex64(y):
    """Not complex128, on which the TPU compiler of jax 0.10.2 aborts."""
    return jax.lax.complex(y.astype(jnp.float32), y.astype(jnp.float32))


def solving(
    solver,
    controller=PID,
    dt0=None,
    saveat=iso.SaveAt(ts=[0.5, 1.0]),
    state=lambda y: y,
    term=iso.ODETerm(field),
    **more,
):
    def run(y0, throw):
        options = dict(
            saveat=saveat, stepsize_controller=controller, max_steps=999, throw=throw, **more
        )
        return iso.diffeqsolve(term, solver, 0.0, 1.0, dt0, state(y0), **options)

    return run


def first_example(y0, throw):
    return iso.diffeqsolve(
        iso.ODETerm(lambda t, y, args: -y),
        iso.Dopri5(),
        t0=0,
        t1=3,
        dt0=0.1,
        y0=y0[0],
        saveat=iso.SaveAt(ts=[0.0, 1.0, 2.0, 3.0]),
        stepsize_controller=iso.PIDController(rtol=1e-5, atol=1e-5),
        throw=throw,
    )


def dense_output(y0, throw):
    solution = solving(iso.Vern7(), saveat=EVERYTHING)(y0, throw)
    return solution, solution.evaluate(y0[0]), solution.derivative(y0)


def batched(run):
    return lambda y0, throw: jax.vmap(lambda y0: run(y0, throw))(jnp.outer(y0, y0))


def gradient(run):
    return lambda y0, throw: jax.grad(lambda y0: jnp.sum(run(y0, throw).ys.real))(y0)


def between_ends(y, throw):
    """With joined ends, an unknown, and an end that moves."""
    return iso.solve_bvp(
        lambda t, x, y, rate: rate * field(t, x, None),
        lambda xa, xb, y, rate: (xa + xb - y, xa[0] - 1),
        jnp.stack([0, 0.5, 1 + y[0] ** 2]),
        jnp.ones((3, len(y)), y.dtype),
        y,
        unknowns=1.0,
        throw=throw,
    )


def training_step(x, throw):
    """A batch of solves, their gradient, and an Optax update."""
    weights, optimiser = jnp.outer(x, x), optax.adam(1e-3)

    def loss(weights):
        def member(y0):
            term = iso.ODETerm(lambda t, y, args: jax.nn.relu(weights @ y))
            options = dict(stepsize_controller=PID, saveat=iso.SaveAt(ts=[0.5, 1.0]), throw=throw)
            return iso.diffeqsolve(term, iso.Bosh3(), 0.0, 1.0, None, y0, **options).ys

        return jnp.mean(jax.vmap(member)(weights) ** 2)

    updates, state = optimiser.update(jax.grad(loss)(weights), optimiser.init(weights))
    return optax.apply_updates(weights, updates), state


def with_events(solver, term=iso.ODETerm(field), **more):
    """Every kind of condition, with jumps and doses whose times are differentiated."""

    def run(y0, throw):
        events = [
            iso.Event(lambda t, y, args: y - 0.5, affect=lambda t, y, args, fired: y + fired),
            iso.doses(y0, jnp.outer(y0, y0)),
            iso.Event(iso.steady_state_event()),
        ]
        controller = iso.PIDController(1e-4, 1e-6, step_ts=[0.3], jump_ts=y0 / 2)
        return solving(solver, controller, term=term, event=events, **more)(y0, throw)

    return run


def driven_by_data(y0, throw):
    ts = jnp.cumsum(jnp.abs(y0))
    cubic = iso.CubicInterpolation(ts, iso.backward_hermite_coefficients(ts, y0))
    line = iso.LinearInterpolation(
        *iso.rectilinear_interpolation(ts, iso.linear_interpolation(ts, y0))
    )
    term = iso.ODETerm(lambda t, y, args: cubic.evaluate(t) - line.derivative(t) * y)
    tableau = iso.ButcherTableau.from_matrix([[0, 0], [1, 0]], [0.5, 0.5])
    controller = iso.ClipStepSizeController(PID, jump_ts=[])
    return solving(iso.HalfSolver(iso.runge_kutta(tableau)), controller, term=term)(y0, throw)


def noisy(solver, *steps, area=iso.BrownianIncrement, is_tree=True, **more):
    """The key comes from the input, so that the path is drawn on the device."""

    def run(y0, throw):
        path = brownian(y0, area, is_tree)
        term = iso.MultiTerm(iso.ODETerm(field), iso.DiagonalControlTerm(field, path))
        return solving(solver, *steps, term=term, **more)(y0, throw)

    return run


def brownian(y0, area, is_tree=True):
    key = jax.random.key(y0[0].astype(jnp.int32))
    if is_tree:
        return iso.VirtualBrownianTree(0.0, 1.0, 1e-4, y0.shape, key, area)
    return iso.UnsafeBrownianPath(y0.shape, key, area)


def langevin(solver):
    def run(y0, throw):
        term = iso.MultiTerm(
            iso.UnderdampedLangevinDriftTerm(y0, 1.0, lambda x, args: jnp.outer(x, x) @ x),
            iso.UnderdampedLangevinDiffusionTerm(y0, 1.0, brownian(y0, iso.SpaceTimeTimeLevyArea)),
        )
        saveat = iso.SaveAt(t1=True, fn=lambda t, y, args: y[0])
        return solving(solver, *FIXED, saveat, lambda y: (y, y), term)(y0, throw)

    return run


def controlled(solver, *steps):
    def run(y0, throw):
        ts, xs = jnp.cumsum(jnp.abs(y0)), jnp.outer(y0, y0)
        path = iso.CubicInterpolation(ts, iso.backward_hermite_coefficients(ts, xs))
        term = iso.ControlTerm(lambda t, y, args: jnp.outer(y, y), path)
        return solving(solver, *steps, term=term)(y0, throw)

    return run


def delayed(solver, reads_state=False):
    """The history, the start and the delay all come from the input."""

    def run(y0, throw):
        delay = (lambda t, y, args: y[0] ** 2) if reads_state else y0[0] ** 2
        options = dict(delays=[delay], y0=2 * y0, solver=solver, max_steps=999, throw=throw)
        return iso.solve_dde(
            lambda t, y, past, args: field(t, y, args) - past[0], y0, [0.0, 0.5, 1.0], **options
        )

    return run


def increments(y0, throw):
    paths = [brownian(y0, iso.SpaceTimeTimeLevyArea, is_tree) for is_tree in (True, False)]
    return [path.evaluate(y0[0], y0[1], use_levy=True) for path in paths]


def by_hand_and_resumed(y0, throw):
    terms, solver = (iso.ODETerm(field),) * 2, iso.SemiImplicitEuler()
    state = solver.init(terms, 0.0, 0.1, (y0, y0), None)
    (y, _), _, _, state, _ = solver.step(terms, 0.0, 0.1, (y0, y0), None, state, False)
    saveat = iso.SaveAt(t1=True, solver_state=True, controller_state=True, made_jump=True)
    return solving(iso.Heun(), saveat=saveat, solver_state=state, adjoint=iso.ImplicitAdjoint())(
        y, throw
    )


def rightmost_at_the_end(y0, throw):
    def rightmost(y0):
        end = solving(iso.Rodas5P())(y0, throw).ys[-1]
        return iso.analysis.spectrum(field, 1.0, end, throw=throw).eigenvalues.real[0]

    return jax.value_and_grad(rightmost)(y0)


def analysing(function):
    """The gradient of all that `function(y, throw=...)` returns."""

    def total(y, throw):
        leaves = jax.tree.leaves(function(y, throw=throw))
        return sum(
            jnp.sum(x.real).astype(y.dtype) for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact)
        )

    return lambda y, throw: jax.grad(total)(y, throw)


def turning(t, y, args):
    return args * y[::-1] - jnp.outer(y, y) @ y


def stiffness(y, throw):
    solution = solving(iso.Euler(), iso.ConstantStepSize(), 0.5)(y, throw)
    return iso.analysis.stiffness(SINGULAR, solution, throw=throw)


def from_sbml(**parts):
    @functools.cache
    def model():
        from ..sbml import models  # needs libSBML

        return models.model(**models.DECAY | parts)

    def solve(y0, throw):
        solution = model().solve([0.5, 1.0], {"k": y0[0], "A": y0[1]}, throw=throw)
        return dataclasses.replace(solution, ys=solution.ys["B"])

    return solve


RESET = "A < 1 && rem(time, 2) > 0.5", 0.1, 1, False, "", {"A": "B"}


ANALYSES = {
    "Arnoldi": (lambda y, **o: iso.analysis.spectrum(turning, 0, y, y, count=1, basis=8, **o), 12),
    "steady_state": (lambda y, **o: iso.analysis.steady_state(turning, y, y, **o), 2),
    "stiffness": (stiffness, 2),
    "continuation": (
        lambda y, **o: iso.analysis.continuation(turning, y, 0, 1, lambda p: p + y, **o),
        2,
    ),
    "periodic_orbit": (
        lambda y, **o: iso.analysis.periodic_orbit(turning, y, 1, y, solver=iso.Heun(), **o),
        2,
    ),
    "lyapunov_exponents": (
        lambda y, **o: iso.analysis.lyapunov_exponents(turning, y, 1, y, solver=iso.Heun(), **o),
        2,
    ),
    "stability_function": (
        lambda y, throw: iso.analysis.stability_function(iso.Radau5())(jax.lax.complex(y, y)),
        2,
    ),
}


def checked(y, throw):
    return iso.errors.error_if(y, y < 0, "negative") if throw else y


CASES = {
    "first example": (first_example, 1),
    "SBML events": (from_sbml(events=[RESET]), 2),
    "fixed steps": (solving(iso.Euler(), iso.ConstantStepSize(), 0.1), 3),
    "StepTo": (solving(iso.Heun(), iso.StepTo([0.0, 0.4, 1.0])), 3),
    "dense output": (dense_output, 3),
    "small stiff": (solving(iso.Rodas5P()), 3),
    "large stiff": (solving(iso.Rodas3P()), 40),
    "complex stiff": (solving(iso.Rodas4P(), state=as_complex64), 2),
    "batched stiff": (batched(solving(iso.Rodas5P())), 3),
    "training step": (training_step, 4),
    "stiff gradient": (gradient(solving(iso.Rodas3P())), 2),
    "ESDIRK gradient": (gradient(solving(iso.Kvaerno3())), 2),
    "Radau gradient": (gradient(solving(iso.Radau5())), 2),
    "BDF gradient, DAE": (gradient(solving(iso.BDF(), term=SINGULAR)), 2),
    "IMEX gradient": (gradient(solving(iso.Sil3(), term=SPLIT)), 2),
    "Auto gradient, nonnegative": (gradient(solving(iso.Auto(), nonnegative=True)), 2),
    "banded gradient": (gradient(solving(iso.Rodas3P(), term=BANDED)), 3),
    "blocks": (solving(iso.BDF(), term=IN_BLOCKS), 140),
    "GMRES gradient": (gradient(solving(iso.BDF(linear_solver=GMRES))), 3),
    "ForwardSensitivity": (gradient(solving(iso.Heun(), adjoint=iso.ForwardSensitivity())), 2),
    "InterpolatingAdjoint": (gradient(solving(iso.Heun(), adjoint=iso.InterpolatingAdjoint())), 2),
    "BacksolveAdjoint": (gradient(solving(iso.Heun(), adjoint=iso.BacksolveAdjoint())), 2),
    "events gradient": (gradient(with_events(iso.Heun())), 2),
    "data gradient": (gradient(driven_by_data), 3),
    "adaptive noise gradient": (gradient(noisy(iso.SPaRK(), area=iso.SpaceTimeLevyArea)), 2),
    "unsafe noise gradient": (gradient(noisy(iso.Euler(), *FIXED, is_tree=False)), 2),
    "delay gradient": (gradient(delayed(iso.Bosh3())), 2),
    "by hand, ImplicitAdjoint": (gradient(by_hand_and_resumed), 2),
    "solve, spectrum, gradient": (rightmost_at_the_end, 2),
    "solve_bvp gradient": (gradient(between_ends), 2),
    "error_if": (checked, 3),
}

# These repeat the code of those above with other coefficients or sizes, so CI leaves them out.
_OTHER_SOLVERS = """Rodas4P Rodas5P ImplicitEuler TRBDF2 Kvaerno4 Kvaerno5 KenCarp3 KenCarp4
KenCarp5 Euler Midpoint Ralston Tsit5 Dopri5 Dopri8 Vern7 Vern9""".split()
VARIANTS = {
    **{
        f"{name} gradient": (
            gradient(
                solving(
                    getattr(iso, name)(),
                    *((iso.ConstantStepSize(), 0.1) if "Euler" in name else ()),
                    term=SPLIT,
                )
            ),
            2,
        )
        for name in _OTHER_SOLVERS
    },
    "Rodas gradient, DAE": (gradient(solving(iso.Rodas5P(), term=SINGULAR)), 2),
    "Radau gradient, DAE": (gradient(solving(iso.Radau5(), term=SINGULAR)), 2),
    "batched events, dense": (batched(with_events(iso.Tsit5(), saveat=EVERYTHING)), 2),
    "Rodas events gradient": (gradient(with_events(iso.Rodas3P())), 2),
    "BDF events gradient, DAE": (gradient(with_events(iso.BDF(), SINGULAR)), 2),
    **{f"{name} gradient": (analysing(run), size) for name, (run, size) in ANALYSES.items()},
    "batched solve_bvp": (batched(between_ends), 2),
    "blocks gradient": (gradient(solving(iso.BDF(), term=IN_BLOCKS)), 140),
    "banded Radau gradient": (gradient(solving(iso.Radau5(), term=BANDED)), 3),
    "GMRES ESDIRK gradient": (gradient(solving(iso.TRBDF2(linear_solver=GMRES))), 3),
    "SBML gradient": (gradient(from_sbml(rules={"twice": "2 * B"})), 2),
    "SBML events gradient": (gradient(from_sbml(events=[RESET])), 2),
    "SBML DAE": (from_sbml(algebraic=["z^3 - A"], unknowns="z"), 2),
    "SBML delay": (from_sbml(reactions={"R": ({"A": -1, "B": 1}, "delay(A, k)")}), 2),
    "Brownian increments": (increments, 2),
    "batched noise": (batched(noisy(iso.HalfSolver(iso.ItoMilstein()))), 3),
    "drift-implicit gradient": (gradient(noisy(iso.DriftImplicitMilstein(), *FIXED)), 2),
    "noise, BacksolveAdjoint": (
        gradient(noisy(iso.ReversibleHeun(), *FIXED, adjoint=iso.BacksolveAdjoint())),
        2,
    ),
    "Langevin gradient": (gradient(langevin(iso.QUICSORT())), 2),
    "CDE gradient": (gradient(controlled(iso.Heun(), *FIXED)), 3),
    "stiff CDE gradient": (gradient(controlled(iso.Rodas3P())), 3),
    "stiff, delay of the state": (delayed(iso.Rodas3P(), reads_state=True), 2),
    "large BDF gradient": (gradient(solving(iso.BDF())), 40),
    "large Radau gradient": (gradient(solving(iso.Radau5())), 40),
}


def over_chips(ys, throw, mesh, in_step=False):
    """A stiff ensemble and its gradient, in a parameter that all members share and in their own."""

    def loss(rate, ys):
        def member(y):
            term = iso.ODETerm(lambda t, y, args: rate * field(t, y, args))
            return solving(iso.Rodas3P(), term=term)(jnp.stack([y, 2 * y]), throw).ys

        values = (
            jax.vmap(member)(ys) if in_step else iso.ensemble(member, ys, mesh=mesh, chunk_size=64)
        )
        return jnp.sum(values), values

    return jax.grad(loss, (0, 1), has_aux=True)(1.0, ys)


# These take a mesh of four chips, over which their vector is split.
SHARDED = {
    "sharded ensemble": (over_chips, 1000),
    "sharded vmap": (lambda ys, throw, mesh: over_chips(ys, throw, mesh, in_step=True), 16),
}
