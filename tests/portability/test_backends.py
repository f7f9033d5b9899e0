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

from .cases import CASES, UNPORTABLE
from .findings import findings

# A TPU emulates float64, which makes it about five times slower to compile.
ESSENTIAL = ["first example", "small stiff", "large stiff"]
OTHERS = [name for name in CASES if name not in ESSENTIAL]

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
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
            command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=1200
        )
        for line in child.stdout.splitlines():
            if line.startswith("outcome "):
                outcomes |= json.loads(line.removeprefix("outcome "))
        if unanswered := [name for name in remaining if name not in outcomes]:
            outcomes[unanswered[0]] = [f"aborted: {child.stderr[-1500:]}"]
    return outcomes


@needs_libtpu
@pytest.mark.parametrize(
    "dtype, names",
    [
        pytest.param("float32", list(CASES), id="float32"),
        pytest.param("float64", ESSENTIAL, id="float64"),
        pytest.param("float64", OTHERS[::2], id="float64-a", marks=pytest.mark.thorough),
        pytest.param("float64", OTHERS[1::2], id="float64-b", marks=pytest.mark.thorough),
    ],
)
def test_compiles_for_tpu(dtype, names):
    outcomes = compile_for_tpu(dtype, names)
    assert {name: found for name, found in outcomes.items() if found} == {}


@needs_libtpu
def test_the_checks_can_fail():
    outcomes = compile_for_tpu("float32", list(UNPORTABLE))
    assert "callback" in outcomes["callback"][0]
    assert outcomes["default precision"][0].startswith("reduced precision")
    assert outcomes["eig"][0].startswith("refused")


@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_lowers_for_cuda(name, dtype):
    function, size = CASES[name]
    with jax.enable_x64(dtype == "float64"):
        export = jax.export.export(
            jax.jit(functools.partial(function, throw=False)), platforms=["cuda"]
        )
        assert findings(export(jax.ShapeDtypeStruct((size,), dtype)).mlir_module()) == []


def test_a_training_step_exports_for_all_backends_at_once():
    function, size = CASES["training step"]
    export = jax.export.export(
        jax.jit(functools.partial(function, throw=False)), platforms=["cpu", "cuda", "tpu"]
    )
    x = jax.numpy.linspace(0.1, 1, size)
    weights, _ = export(x).call(x)
    # Adam's first update moves every weight by its learning rate, here downwards.
    np.testing.assert_allclose(weights, np.outer(x, x) - 1e-3, atol=1e-6)
