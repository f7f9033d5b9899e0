"""Objects as a user would store them.

Run from the root with a release's code and the oldest jax, this writes the pickle of the function
that its argument names.
"""

import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np

import isocline as iso

TS = np.array([0.0, 0.5, 1.0])
CONTROLLER = iso.PIDController(1e-6, 1e-9)


def decay(t, y, args):
    return jax.tree.map(jnp.negative, y)


def solved(solver, y0, t0=0.0, t1=1.0, **options):
    term = iso.ODETerm(decay)
    return iso.diffeqsolve(
        term, solver, t0, t1, None, y0, stepsize_controller=CONTROLLER, throw=False, **options
    )


def settings():
    return [
        *(iso.Auto(), iso.BDF(3), iso.Radau5(iso.VeryChord(1e-3, 1e-6)), iso.Kvaerno5()),
        *(iso.KenCarp4(), iso.HalfSolver(iso.Euler()), iso.SemiImplicitEuler()),
        iso.runge_kutta(iso.ButcherTableau.from_matrix([[0, 0], [1, 0]], [0.5, 0.5])),
        *(CONTROLLER, iso.SaveAt(ts=TS), iso.TextProgressMeter(), iso.ImplicitAdjoint()),
        *(iso.MultiTerm(iso.ODETerm(max)), iso.doses([1.0], 2.0)),
        iso.LinearInterpolation(TS, TS),
    ]


def objects():
    handed = iso.SaveAt(t1=True, solver_state=True, controller_state=True, made_jump=True)
    return {
        "dosed": solved(
            iso.Tsit5(),
            {"drug": jnp.ones(2)},
            saveat=iso.SaveAt(ts=TS, dense=True),
            event=iso.doses([0.5], {"drug": jnp.ones(2)}),
            nonnegative=True,
            max_steps=16,
        ),
        "BDF": solved(iso.BDF(), jnp.ones(2), saveat=handed),
        "Auto": solved(iso.Auto(), jnp.ones(2), saveat=handed),
        "failed": solved(iso.Tsit5(), jnp.ones(2), max_steps=1),
        "settings": settings(),
    }


def objects_since_0_2():
    path = iso.VirtualBrownianTree(0, 1, 1e-2, (), jax.random.key(0), iso.SpaceTimeLevyArea)
    noise = iso.MultiTerm(iso.ODETerm(decay), iso.ControlTerm(lambda t, y, args: 0.5, path))
    model = iso.sbml.load("examples/receptor.xml").with_parameters({"k_on": 2.0, "resting": 3.0})
    return objects() | {
        "delayed": iso.solve_dde(
            lambda t, y, past, args: -past[0],
            1.0,
            [0, 2],
            delays=[1.0],
            saveat=iso.SaveAt(dense=True),
            max_steps=32,
        ),
        "boundary": iso.solve_bvp(
            decay, lambda ya, yb, args: yb - 1, TS, jnp.ones((3, 1)), max_nodes=32
        ),
        "path": path,
        "noisy": iso.solve(noise, 1.0, TS, solver=iso.Euler(), dt0=0.5),
        "model": model.without_events(),
        "simulated": model.solve(TS),
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    sys.stdout.buffer.write(pickle.dumps(globals()[sys.argv[1]]()))
