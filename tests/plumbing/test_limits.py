"""A TPU's float64 has the range of float32 and 44 bits, and the program for a TPU must know it."""

import ast
import re
import struct
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline._plumbing import epsilon, tiny
from isocline.linalg.core.scalars import hypot

from ..portability.cases import CASES, VARIANTS
from ..portability.linalg_cases import LINALG_CASES
from ..support import close, falling, sliced, solve

EVERY_CASE = CASES | VARIANTS | LINALG_CASES
SINGLE, DOUBLE = np.finfo(np.float32), np.finfo(np.float64)


def doubles_in(platform, function, *arguments):
    """The sizes of the float64 constants in its program."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    found = []
    for literal in re.findall(r"dense<([^>]*)> : tensor<[\dx]*(?:f64|complex<f64>)>", text):
        if literal.startswith('"'):
            found += list(np.frombuffer(bytes.fromhex(literal[3:-1])))
            continue
        for word in re.findall(r"[^\s,\[\]()]+", literal):
            found += struct.unpack(">d", bytes.fromhex(word[2:])) if "x" in word else [float(word)]
    return np.abs(found)


def beyond_single(sizes):
    is_beyond = (0 < sizes) & (sizes < SINGLE.tiny) | (SINGLE.max < sizes) & (sizes < np.inf)
    return set(sizes[is_beyond])


def test_one_trace_gives_each_platform_its_own_limits():
    function = jax.jit(lambda x: x * epsilon(x) + tiny(x))
    assert set(doubles_in("tpu", function, 1.0)) == {2.0**-44, 2.0**-126}
    assert set(doubles_in("cuda", function, 1.0)) == {DOUBLE.eps, DOUBLE.tiny}
    assert beyond_single(doubles_in("cpu", function, 1.0)) == {DOUBLE.tiny}
    assert epsilon(jnp.ones(())) == DOUBLE.eps and epsilon(jnp.float32(1)) == SINGLE.eps


@sliced("name", EVERY_CASE, quick=["GMRES gradient"], thorough=["batched events, dense"])
def test_a_tpu_gets_no_constant_that_it_cannot_hold(name):
    function, size = EVERY_CASE[name]
    sizes = doubles_in("tpu", lambda y: function(y, True), np.ones(size))
    assert len(sizes) and not beyond_single(sizes)


def test_only_the_listed_files_ask_for_the_limits_of_ieee():
    package = Path(iso.__file__).parent
    asks = re.compile(r"finfo\((?!\w+\.float32\))[^()]*\)(?!\.(bits|dtype))")
    found = {path for path in package.rglob("*.py") if asks.search(path.read_text())}
    assert {path.relative_to(package).as_posix() for path in found} == {
        "_plumbing/limits.py",
        # These serve only a CPU or a GPU, or compute on the host.
        "linalg/core/scalars.py",
        "linalg/spectral/general.py",
        "native/elementary.py",
        "system/sparse_mass.py",
        # These note the type of an input, which is widened to the platform's where it is used.
        "integrate/controllers/by_hand.py",
        "integrate/output/dense.py",
        "integrate/setup/arguments.py",
        "system/structure.py",
    }


def test_no_infinity_becomes_the_largest_number_of_ieee():
    """As `jnp.nan_to_num` makes it, unless it is given both stand-ins."""
    for path in Path(iso.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "jnp.nan_to_num":
                assert {own.arg for own in node.keywords} >= {"posinf", "neginf"}, path


def test_numbers_with_the_limits_of_a_tpu(as_on_tpu):
    def dropped(height, tol=1e-10):
        ground = iso.Event(lambda t, y, args: y[0])
        y0, options = jnp.stack([height, 0.0]), dict(args=2.0, event=ground, throw=False)
        return solve(falling, y0, t1=9.0, solver=iso.Rodas3P(), tol=tol, **options)

    close(dropped(4.0).ts[-1], 2, 1e-9)
    assert dropped(4.0, 1e-14).result == iso.RESULTS.tolerance_too_tight
    sizes = np.array([0, 1e-30, 1, 1e30])
    close(hypot(3 * sizes, -4 * sizes), 5 * sizes, 1e-15)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "solver", [iso.Tsit5(), iso.Auto(), iso.Radau5(), iso.BDF(linear_solver=iso.linalg.GMRES())]
)
def test_gradients_with_the_limits_of_a_tpu(as_on_tpu, solver):
    def landing(height):
        ground = iso.Event(lambda t, y, args: y[0])
        y0 = jnp.stack([height, 0.0])
        return solve(falling, y0, t1=9.0, solver=solver, args=2.0, event=ground).ts[-1]

    close(jax.value_and_grad(landing)(4.0), (2, 0.25), 1e-5)


@pytest.mark.exhaustive
def test_analysis_with_the_limits_of_a_tpu(as_on_tpu):
    def rest(rate):
        return iso.analysis.steady_state(lambda t, y, rate: rate - y**2, jnp.ones(1), rate).y[0]

    close(jax.value_and_grad(rest)(4.0), (2, 0.25), 1e-10)
