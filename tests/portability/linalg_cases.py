"""A call of each function of `isocline.linalg`, and the programs made of them."""

import functools

import jax
import jax.numpy as jnp

from isocline import linalg


def _pivots(a):
    return jnp.broadcast_to(jnp.arange(a.shape[-1], dtype=jnp.int32), a.shape[:-1])


def _solve_banded(a, **options):
    diagonals = jnp.stack([a.sum(axis=-2), a.sum(axis=-1), (a * a).sum(axis=-2)], axis=-2)
    return linalg.solve_banded((1, 1), diagonals, a.mT, **options)


# Each takes a square matrix or a batch of them, and the options `method` and `throw`.
CALLS = {
    "solve": lambda a, **options: linalg.solve(a, a.mT, **options),
    "inv": linalg.inv,
    "det": linalg.det,
    "slogdet": linalg.slogdet,
    "lu_factor": linalg.lu_factor,
    "lu_solve": lambda a, **options: linalg.lu_solve((a, _pivots(a)), a.mT, **options),
    "solve_triangular": lambda a, **options: linalg.solve_triangular(a, a.mT, **options),
    "solve_banded": _solve_banded,
    "cholesky": linalg.cholesky,
    "cho_factor": lambda a, **options: linalg.cho_factor(a, **options)[0],
    "cho_solve": lambda a, **options: linalg.cho_solve((a, True), a.mT, **options),
    "qr": linalg.qr,
    "svd": linalg.svd,
    "lstsq": lambda a, **options: linalg.lstsq(a, a.mT, **options),
    "polar": linalg.polar,
    "balance": linalg.balance,
    "hessenberg": linalg.hessenberg,
    "schur": linalg.schur,
    "eig": linalg.eig,
    "eigvals": linalg.eigvals,
    "eig_condition": linalg.eig_condition,
    "eigh": linalg.eigh,
    "eigvalsh": linalg.eigvalsh,
    "solve_sylvester": lambda a, **options: linalg.solve_sylvester(a, a * a, a.mT, **options),
    "solve_continuous_lyapunov": lambda a, **options: linalg.solve_continuous_lyapunov(
        a, a.mT, **options
    ),
    "eigh, pencil": lambda a, **options: linalg.eigh(a.mT, a, **options),
    "schur, sorted": lambda a, **options: linalg.schur(a, sort="iuc", **options),
    "expm": linalg.expm,
    "sqrtm": linalg.sqrtm,
}


def _with_gradient(call, shape, is_complex, y, throw):
    def loss(y):
        a = y.reshape(shape)
        results = call(jax.lax.complex(a, a * a) if is_complex else a, throw=throw)
        floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return sum(jnp.sum(x.real**2 + x.imag) for x in floats)

    return jax.value_and_grad(loss)(y)


def _in_float32(call, y, throw):
    """With x64 on, JAX's own float32 routines take other paths."""
    return _with_gradient(call, (5, 5), False, y.astype(jnp.float32), throw)


LINALG_CASES = {
    **{
        name: (functools.partial(_with_gradient, call, (5, 5), False), 25)
        for name, call in CALLS.items()
    },
    **{
        f"{name}, complex batch": (functools.partial(_with_gradient, call, (2, 5, 5), True), 50)
        for name, call in CALLS.items()
    },
    **{
        f"{name}, float32": (functools.partial(_in_float32, call), 25)
        for name, call in CALLS.items()
    },
    "solve, tiny": (functools.partial(_with_gradient, CALLS["solve"], (2, 3, 3), True), 18),
}
