"""Every case suits TPU and CUDA, with no callback and at full precision."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest

import isocline as iso
from isocline.portability.inspection import collectives_in_loops

from ..support import CUDA_STAGE, TPU_STAGE, needs_cuda_compiler, needs_libtpu, sliced
from .cases import CASES, SHARDED, VARIANTS
from .linalg_cases import CALLS, LINALG_CASES

# These repeat the code of others, so CI leaves them out.
REPEATS = [
    "cho_factor",
    "eigvals",
    "eig_condition",
    "inv",
    "slogdet",
    "schur",
    "hessenberg",
    "balance",
    "eigvalsh",
    "eigh",
    "solve_continuous_lyapunov",
]
LINALG = [name for name in CALLS if name not in REPEATS]

# Others hold their code: "banded gradient" the first and "IMEX gradient" the second.
# `test_a_training_step_passes` checks the third.
HELD_BY_OTHERS = ["stiff gradient", "ESDIRK gradient", "training step"]

EVERY_CASE = CASES | VARIANTS | LINALG_CASES

# A TPU emulates float64, which makes it five to twenty times slower to compile.
IN_DOUBLE = ["first example", "large stiff", "svd, float32", "solve, complex batch"]
SLOW_IN_DOUBLE = ["eigvals", "qr, complex batch", "cholesky, complex batch"]

# One of each kind of check that `throw=False` must leave out.
UNCHECKED = ["first example", "BacksolveAdjoint", "by hand, ImplicitAdjoint", "solve", "eig"]

# As many as `make test-cuda` has time for.
FOR_CUDA = [("float32", "stiff gradient"), ("float64", "first example"), ("float64", "eig")]

on_the_oldest_jax = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12), reason="this version compiles complex128 for TPU in full"
)


def checked(name, dtype, backends, throw):
    function, size = EVERY_CASE[name]
    with jax.enable_x64(dtype == "float64"):
        example = jax.ShapeDtypeStruct((size,), dtype)
        return iso.check_backends(function, example, throw, backends=backends, timeout=3600)


EACH_DTYPE_AND_CASE = list(itertools.product(["float32", "float64"], EVERY_CASE))


@sliced(
    "dtype, name",
    EACH_DTYPE_AND_CASE,
    quick=[("float32", name) for name in ["first example", "small stiff", "solve", "svd"]],
    thorough=[
        *(("float32", name) for name in [*CASES, *LINALG] if name not in HELD_BY_OTHERS),
        *(("float64", name) for name in IN_DOUBLE + SLOW_IN_DOUBLE),
    ],
)
def test_one_trace_serves_tpu_and_cuda(dtype, name):
    tpu, cuda = checked(name, dtype, ["tpu", "cuda"], throw=True).checks
    assert (tpu.stage, tpu.findings, tpu.notes) == (TPU_STAGE, (), ()), tpu
    assert (cuda.stage, cuda.findings) == (CUDA_STAGE, ()), cuda
    assert {note.kind for note in cuda.notes} <= {"check"}, cuda


@sliced("dtype, name", EACH_DTYPE_AND_CASE, thorough=[("float64", name) for name in UNCHECKED])
def test_without_throw_cuda_has_no_callback_at_all(dtype, name):
    (check,) = checked(name, dtype, ["cuda"], throw=False).checks
    assert (check.stage, check.findings, check.notes) == (CUDA_STAGE, (), ()), check


@needs_cuda_compiler
@sliced("dtype, name", EACH_DTYPE_AND_CASE, thorough=FOR_CUDA)
def test_the_cuda_compiler_accepts(dtype, name):
    (check,) = checked(name, dtype, ["cuda"], throw=True).checks
    assert (check.stage, check.findings) == ("compiled", ()), check


@needs_libtpu
@pytest.mark.thorough
def test_the_chips_of_an_ensemble_do_not_talk_while_they_step():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("chips",))

    def notes(name):
        function, size = SHARDED[name]
        ys = jax.ShapeDtypeStruct(
            (size,), "float32", sharding=jax.NamedSharding(mesh, jax.P("chips"))
        )
        with jax.enable_x64(False):
            check = iso.check_backends(function, ys, True, mesh, backends=["tpu"])["tpu"]
        assert check.stage == "compiled" and check.passed, check
        assert "num_partitions=4" in check.program
        return {note.kind for note in check.notes}

    assert notes("sharded ensemble") == set()
    # Under a plain `vmap` they must, to agree that all members have finished.
    assert notes("sharded vmap") == {"collective"}


@pytest.mark.thorough
def test_nor_do_four_cpu_devices():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("chips",))

    def collectives(name):
        function, size = SHARDED[name]
        ys = jax.ShapeDtypeStruct(
            (size,), "float32", sharding=jax.NamedSharding(mesh, jax.P("chips"))
        )
        with jax.enable_x64(False):
            program = jax.jit(lambda ys: function(ys, False, mesh)).lower(ys).compile().as_text()
        assert "num_partitions=4" in program
        return collectives_in_loops(program)

    assert collectives("sharded vmap") and not collectives("sharded ensemble")


def complex128_aborts(case):
    """The operations on which the TPU compiler of jax 0.10.2 aborts, found without compiling."""
    function, size = case
    export = jax.export.export(jax.jit(functools.partial(function, throw=False)), platforms=["tpu"])
    named = r"stablehlo\.(?:convert|abs|divide|sign) .*complex<f64>"
    scatter = r"\}\) : \(tensor<[\dx]*complex<f64>>, tensor<[\dx]*i\d\d>"
    text = export(jax.ShapeDtypeStruct((size,), "float64")).mlir_module()
    return re.findall(f"{named}|{scatter}", text)


@on_the_oldest_jax
@pytest.mark.parametrize("name", LINALG)
def test_linalg_avoids_what_aborts_in_complex128(name):
    assert complex128_aborts(LINALG_CASES[f"{name}, complex batch"]) == []


@on_the_oldest_jax
@pytest.mark.parametrize(
    "function",
    [lambda z: z / z[0], lambda z: z * z.real, lambda z: z.at[z.real.astype(int)].add(z)],
    ids=["divide", "convert", "scatter"],
)
def test_the_search_for_those_can_fail(function):
    assert complex128_aborts((lambda y, throw: function(jax.lax.complex(y, y)), 3))


@pytest.mark.thorough
def test_a_training_step_exports_for_all_backends_at_once():
    function, size = CASES["training step"]
    export = jax.export.export(
        jax.jit(functools.partial(function, throw=False)), platforms=["cpu", "cuda", "tpu"]
    )
    x = jax.numpy.linspace(0.1, 1, size)
    weights, _ = export(x).call(x)
    # Adam's first update moves every weight by its learning rate, here downwards.
    np.testing.assert_allclose(weights, np.outer(x, x) - 1e-3, atol=1e-6)
