"""Every case compiles for TPU and lowers for CUDA, with no callback and at full precision."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from .cases import CASES, SHARDED, UNPORTABLE, VARIANTS
from .findings import complex128_aborts, findings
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
]
LINALG = [name for name in CALLS if name not in REPEATS]

# A TPU emulates float64, which makes it five to twenty times slower to compile.
GROUPS = [
    ("float32", list(CASES), []),
    ("float32", LINALG, []),
    ("float64", ["first example", "large stiff", "svd, float32", "solve, complex batch"], []),
    ("float64", ["solve, spectrum, gradient", "training step"], [pytest.mark.thorough]),
    (
        "float64",
        ["eigvals", "qr, complex batch", "cholesky, complex batch"],
        [pytest.mark.thorough],
    ),
]


def groups():
    """Each group has a process of its own."""
    for dtype, names, marks in GROUPS:
        yield pytest.param(dtype, names, marks=marks, id=f"{dtype}-{names[0]}")
    for dtype in ("float32", "float64"):
        taken = [name for other, names, _ in GROUPS if other == dtype for name in names]
        rest = [name for name in CASES | VARIANTS | LINALG_CASES if name not in taken]
        for part in range(8):
            yield pytest.param(
                dtype, rest[part::8], marks=pytest.mark.exhaustive, id=f"{dtype}-{part}"
            )


each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
on_the_oldest_jax = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12), reason="this version compiles complex128 for TPU in full"
)
needs_libtpu = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None and "ISOCLINE_REQUIRE_LIBTPU" not in os.environ,
    reason="libtpu is not installed, so nothing was compiled for TPU (Linux x86-64: `jax[tpu]`)",
)


def compile_for_tpu(dtype, names):
    """The findings for each case. After an abort, a new process takes the rest."""
    outcomes = {}
    while remaining := [name for name in names if name not in outcomes]:
        command = [sys.executable, "-m", "tests.portability.compile_for_tpu", dtype, *remaining]
        child = subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=3600
        )
        for line in child.stdout.splitlines():
            if line.startswith("outcome "):
                outcomes |= json.loads(line.removeprefix("outcome "))
        if unanswered := [name for name in remaining if name not in outcomes]:
            outcomes[unanswered[0]] = [f"aborted: {child.stderr[-1500:]}"]
    return outcomes


@needs_libtpu
@pytest.mark.parametrize("dtype, names", list(groups()))
def test_compiles_for_tpu(dtype, names):
    outcomes = compile_for_tpu(dtype, names)
    assert {name: found for name, found in outcomes.items() if found} == {}


@needs_libtpu
def test_the_checks_can_fail():
    outcomes = compile_for_tpu("float32", list(UNPORTABLE))
    assert "callback" in outcomes["callback"][0]
    assert outcomes["default precision"][0].startswith("reduced precision")
    assert outcomes["JAX's eig"][0].startswith("refused")


@needs_libtpu
@pytest.mark.thorough
def test_the_chips_of_an_ensemble_do_not_talk_while_they_step():
    outcomes = compile_for_tpu("float32", list(SHARDED))
    assert outcomes["sharded ensemble"] == []
    # Under a plain `vmap` they must, to agree that all members have finished.
    assert outcomes["sharded vmap"][0].startswith("collective in a loop")


def lowered(case, dtype, platform):
    function, size = case
    with jax.enable_x64(dtype == "float64"):
        export = jax.export.export(
            jax.jit(functools.partial(function, throw=False)), platforms=[platform]
        )
        return export(jax.ShapeDtypeStruct((size,), dtype)).mlir_module()


@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_lowers_for_cuda(name, dtype):
    assert findings(lowered(CASES[name], dtype, "cuda")) == []


@each_dtype
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in LINALG else pytest.mark.exhaustive)
        for name in LINALG_CASES
    ],
)
def test_linalg_lowers_for_cuda(name, dtype):
    assert findings(lowered(LINALG_CASES[name], dtype, "cuda")) == []


@on_the_oldest_jax
@pytest.mark.parametrize("name", LINALG)
def test_linalg_avoids_what_aborts_in_complex128(name):
    assert (
        complex128_aborts(lowered(LINALG_CASES[f"{name}, complex batch"], "float64", "tpu")) == []
    )


@on_the_oldest_jax
@pytest.mark.parametrize(
    "function",
    [lambda z: z / z[0], lambda z: z * z.real, lambda z: z.at[z.real.astype(int)].add(z)],
    ids=["divide", "convert", "scatter"],
)
def test_the_search_for_those_can_fail(function):
    assert complex128_aborts(
        lowered((lambda y, throw: function(jax.lax.complex(y, y)), 3), "float64", "tpu")
    )


def test_a_training_step_exports_for_all_backends_at_once():
    function, size = CASES["training step"]
    export = jax.export.export(
        jax.jit(functools.partial(function, throw=False)), platforms=["cpu", "cuda", "tpu"]
    )
    x = jax.numpy.linspace(0.1, 1, size)
    weights, _ = export(x).call(x)
    # Adam's first update moves every weight by its learning rate, here downwards.
    np.testing.assert_allclose(weights, np.outer(x, x) - 1e-3, atol=1e-6)
