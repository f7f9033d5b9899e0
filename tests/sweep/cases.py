"""A seed picks a solver, dtype, direction, saving, adjoint and transformation, and a problem."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import isocline as iso
from isocline.integrate.route import COMPILED

from ..support import EXPLICIT, IMEX, IMPLICIT, ROSENBROCK, named, sharded
from .families import FAMILIES, as_vector, from_vector

SOLVERS = {
    **{name: lambda name=name: named(name) for name in EXPLICIT + ROSENBROCK + IMPLICIT + IMEX},
    "BDF": iso.BDF,
    "Auto": iso.Auto,
    "Half Heun": lambda: iso.HalfSolver(iso.Heun()),
    "Half Rodas3P": lambda: iso.HalfSolver(iso.Rodas3P()),
    "GMRES BDF": lambda: iso.BDF(linear_solver=iso.linalg.GMRES()),
}
FOR_MASS = [*ROSENBROCK, "Radau5", "BDF", "Auto", "Half Rodas3P"]
ADJOINTS = {
    "default": iso.RecursiveCheckpointAdjoint,
    "few checkpoints": lambda: iso.RecursiveCheckpointAdjoint(3),
    "ForwardSensitivity": iso.ForwardSensitivity,
    "InterpolatingAdjoint": iso.InterpolatingAdjoint,
    "BacksolveAdjoint": iso.BacksolveAdjoint,
}
SAVINGS = ["t1", "ts", "both ends", "fn", "subs", "dense", "steps"]
MEMBERS = 4  # each is two rates, three states, a start and a duration


def summed(f):
    def total(x):
        values = f(x)
        return jnp.sum(values * np.cos(np.arange(values.size)).astype(x.dtype))

    return total


def along_ones(f):
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def one_by_one(f):
    return lambda xs: jnp.stack(list(map(f, xs)))


def grad_of_batch(batched):
    return jax.jit(jax.grad(lambda xs: jnp.sum(batched(xs))))


def exported(f):
    return lambda xs: jax.export.export(jax.jit(jax.vmap(f)))(xs).call(xs)


# Each turns the function of one member into that of a batch.
VALUES = {
    "eager": one_by_one,
    "jit": lambda f: one_by_one(jax.jit(f)),
    "vmap": lambda f: jax.jit(jax.vmap(f)),
    "vmap of vmap": lambda f: lambda xs: jax.vmap(jax.vmap(f))(xs.reshape(2, 2, -1)),
    "scan": lambda f: lambda xs: jax.lax.map(f, xs),
    "shard_map": lambda f: sharded(jax.vmap(f)),
    "ensemble": lambda f: lambda xs: iso.ensemble(f, xs[:3]),
    "export": exported,
}
DERIVATIVES = {
    "grad": lambda f: one_by_one(jax.jit(jax.grad(summed(f)))),
    "jvp": lambda f: one_by_one(jax.jit(along_ones(f))),
    "vmap of jacfwd": lambda f: jax.jit(jax.vmap(jax.jacfwd(f))),
    "jacrev": lambda f: one_by_one(jax.jit(jax.jacrev(f))),
    "vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(summed(f)))),
    "grad of vmap": lambda f: grad_of_batch(jax.vmap(summed(f))),
    "grad of scan": lambda f: grad_of_batch(lambda xs: jax.lax.map(summed(f), xs)),
    "grad of remat": lambda f: one_by_one(jax.jit(jax.grad(jax.checkpoint(summed(f))))),
    "grad of shard_map": lambda f: grad_of_batch(sharded(jax.vmap(summed(f)))),
    "shard_map of grad": lambda f: sharded(jax.vmap(jax.grad(summed(f)))),
    "grad of ensemble": lambda f: grad_of_batch(lambda xs: iso.ensemble(summed(f), xs)),
    "jvp of grad": lambda f: one_by_one(jax.jit(along_ones(jax.grad(summed(f))))),
}


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    family: str
    solver: str
    dtype: str  # "float32, x64" is a float32 state among float64 defaults
    sign: int
    saving: str
    adjoint: str
    transformation: str
    steps: str
    is_stiff: bool
    is_pytree: bool

    @classmethod
    def of(cls, seed):
        """Combinations that the manual rules out are drawn again."""
        rng = np.random.default_rng(seed)

        def pick(options):
            return list(options)[rng.integers(len(options))]

        while True:
            case = cls(
                seed,
                pick(FAMILIES),
                pick([*SOLVERS, "Tsit5", "Rodas5P", "BDF", "Auto"]),
                pick(["float64", "float64", "float32", "float32, x64"]),
                pick([1, -1]),
                pick(SAVINGS),
                pick(ADJOINTS),
                pick(VALUES | DERIVATIVES),
                pick(["adaptive"] * 4 + ["fixed", "StepTo"]),
                pick([False, True]),
                pick([False, True]),
            )
            if case._is_offered():
                return case

    def _is_offered(self):
        is_continuous = self.adjoint.endswith(("Adjoint", "Sensitivity"))
        is_backward, has_mass = self.adjoint.endswith("Adjoint"), self.family == "constrained"
        is_fixed, is_explicit = self.steps != "adaptive", self.solver in [*EXPLICIT, "Half Heun"]
        is_lost = self.adjoint == "BacksolveAdjoint" and self.solver == "ImplicitEuler"
        is_rounded = is_continuous and has_mass and self.is_stiff and self.dtype != "float64"
        return not (
            (has_mass and (self.solver not in FOR_MASS or self.adjoint == "BacksolveAdjoint"))
            or (self.solver == "Euler" and not is_fixed)
            or (self.is_stiff and (is_explicit or is_fixed or self.adjoint == "BacksolveAdjoint"))
            or (is_continuous and self.family in ("dosed", "switched", "resetting"))
            or (is_continuous and self.saving in ("dense", "steps"))
            or (is_backward and self.steps == "StepTo")
            or (self.transformation in DERIVATIVES and (is_lost or is_rounded))
        )

    @property
    def tolerance(self):
        order = SOLVERS[self.solver]().order(None)
        return 1e-5 if self.dtype != "float64" or order <= 2 else 1e-8

    @property
    def allowed_error(self):
        """As a share of the largest result. Derivatives in times lose an order each."""
        order = SOLVERS[self.solver]().order(None)
        lost = (self.transformation in DERIVATIVES) + (self.transformation == "jvp of grad")
        if self.steps == "adaptive":
            return min(200 * 10**lost * self.tolerance ** (1 - 1 / (order + 1) / 2), 0.2)
        order = min(order, 2 if "BDF" in self.solver else 3)
        # BDF takes a step of order 1 at the start, and again after each of up to four resets.
        starts = 5 if "BDF" in self.solver and self.family == "resetting" else 1
        return min(max(3 * starts * 10**lost * (3 / _STEPS) ** order, 1e-4 * 10**lost), 0.2)


_STEPS = 200
_SHARES = np.array([0, 0.1237, 0.5413, 0.9179])  # of the duration, at which to save


def functions_of(case, finish=None, **options):
    """The function of one member by Isocline, the same in closed form, and a batch of members.

    With `finish`, the first returns `finish(values, solution)`. The `options` go to the solve.
    """
    rng = np.random.default_rng([case.seed, 1])
    family, sign = FAMILIES[case.family](rng, 1e3 if case.is_stiff else 2.0), case.sign
    ranges = [(0.8, 1.6), (1.7, 2.5), *[(0.3, 1.0)] * 3, (-2, 2), (1, 2)]
    batch = np.stack([rng.uniform(*own, MEMBERS) for own in ranges], axis=1)
    shares = {"t1": [1.0], "both ends": [0, 1.0], "subs": [1.0, *_SHARES], "steps": [0, 1.0]}
    shares = np.array(shares.get(case.saving, _SHARES))

    def reals(ys):
        return jnp.ravel(jnp.stack([ys.real, ys.imag]) if family.is_complex else ys)

    def exact(x):
        ys = jax.vmap(lambda s: family.exact(s, x[2:5], x[:2]))(shares * x[6])
        return reals(x[0] * ys**2 if case.saving == "fn" else ys)

    def solved(x):
        p, y0, t0, duration = x[:2], x[2:5] + 0j if family.is_complex else x[2:5], x[5], x[6]

        def time_of(s):
            return t0 + sign * s

        jumps = family.jumps(time_of, p)

        def field(t, y, p):
            # From `t` itself: the elapsed time is rounded more coarsely than a jump is cleared.
            side = [] if jumps is None else [sign * t > sign * jumps[0]]
            slope = family.field(sign * (t - t0), as_vector(y), p, *side)
            return from_vector(sign * slope, y)

        t1, ts = time_of(duration), time_of(jnp.asarray(_SHARES, x.dtype) * duration)
        term = iso.ODETerm(field, mass_matrix=family.mass, jac_sparsity=family.pattern)
        if case.solver in IMEX and case.seed % 2:
            term = _split(term)
        controller, dt0 = _steps(case, t0, t1)
        if jumps is not None:
            controller = iso.ClipStepSizeController(controller, jump_ts=jumps)
        solution = iso.diffeqsolve(
            *(term, SOLVERS[case.solver](), t0, t1, dt0),
            *(from_vector(y0, {} if case.is_pytree else None), p),
            saveat=_saveat(case.saving, ts),
            stepsize_controller=controller,
            adjoint=ADJOINTS[case.adjoint](),
            event=family.event(time_of, p),
            **dict(max_steps=8192, throw=case.transformation != "export" and case.seed % 3 > 0)
            | options,
        )
        ys = _saved(case.saving, solution, ts)
        assert ys.dtype == y0.dtype, ys.dtype
        return reals(ys) if finish is None else finish(reals(ys), solution)

    return solved, exact, batch


def _split(term):
    def drift(t, y, args):
        return jax.tree.map(lambda leaf: 0.3 * leaf, y)

    def rest(t, y, args):
        return jax.tree.map(jnp.subtract, term.vector_field(t, y, args), drift(t, y, args))

    return iso.MultiTerm(iso.ODETerm(drift), iso.ODETerm(rest, jac_sparsity=term.jac_sparsity))


def _steps(case, t0, t1):
    if case.steps == "adaptive":
        return iso.PIDController(case.tolerance, case.tolerance / 10), None
    if case.steps == "fixed":
        return iso.ConstantStepSize(), case.sign * 1.5 / _STEPS
    inner = t0 + (t1 - t0) * jnp.linspace(0, 1, _STEPS, dtype=t0.dtype)[1:-1] ** 1.2
    return iso.StepTo(jnp.concatenate([t0[None], inner, t1[None]])), None


def _saveat(saving, ts):
    options = {
        "t1": dict(t1=True),
        "ts": dict(ts=ts),
        "both ends": dict(t0=True, t1=True),
        "fn": dict(ts=ts, fn=lambda t, y, p: p[0] * as_vector(y) ** 2),
        "subs": dict(subs={"end": iso.SubSaveAt(t1=True), "inside": iso.SubSaveAt(ts=ts)}),
        "dense": dict(dense=True),
        "steps": dict(t0=True, steps=True),
    }
    return iso.SaveAt(**options[saving])


def _saved(saving, solution, ts):
    if saving == "dense":
        return as_vector(solution.evaluate(ts))
    if saving == "subs":
        return jnp.concatenate([as_vector(solution.ys[key]) for key in ("end", "inside")])
    ys = as_vector(solution.ys)
    return jnp.stack([ys[0], ys[solution.stats["num_accepted_steps"]]]) if saving == "steps" else ys


def error_of(case):
    """The largest error, as a share of the largest result."""
    solved, exact, batch = functions_of(case)
    transform = (VALUES | DERIVATIVES)[case.transformation]
    batch = batch.astype(case.dtype[:7])
    with jax.enable_x64(case.dtype != "float32"):
        found = np.asarray(transform(solved)(jnp.asarray(batch)))
    expected = np.asarray(transform(exact)(jnp.asarray(batch, np.float64)))
    assert found.dtype == batch.dtype and found.shape == expected.shape
    return np.abs(found - expected).max() / np.abs(expected).max()


def outcomes_of(case, native):
    """The values, result codes and routes of a batch, whose second member starts from NaN."""

    def finish(values, solution):
        (code,), (route,) = jax.tree.leaves(solution.result), jax.tree.leaves(solution._route)
        return jnp.append(values, jnp.array([code, route == COMPILED], values.dtype))

    # Every fourth case runs out of steps.
    options = dict(native=native, throw=False, max_steps=8192 if case.seed % 4 else 3)
    solved, _, batch = functions_of(case, finish, **options)
    batch[1, 2] = np.nan
    transform = VALUES.get(case.transformation, VALUES["jit"])
    transform = VALUES["vmap"] if transform is exported else transform
    with jax.enable_x64(case.dtype != "float32"):
        found = np.asarray(transform(solved)(jnp.asarray(batch.astype(case.dtype[:7]))))
    found = found.reshape(-1, found.shape[-1])
    return found[:, :-2], found[:, -2], found[:, -1]
