"""What JAX has announced: names marked for deletion, and flags that will become the default."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline._plumbing import Traced, equations

from ..support import close, outputs_of, sliced


def test_solves_need_no_name_that_is_marked_for_deletion():
    outputs_of([str(Path(__file__).with_name("without_legacy_names.py"))])


@pytest.fixture
def new_custom_jvp():
    if "jax_custom_jvp3" not in jax.config.values:
        pytest.skip("this JAX has no `jax_custom_jvp3`")
    before = jax.config.values["jax_custom_jvp3"]
    jax.config.update("jax_custom_jvp3", True)
    yield
    jax.config.update("jax_custom_jvp3", before)


def final(rate, native="auto"):
    solution = iso.solve(lambda t, y, k: -k * y, 1.0, [0.0, 1.0], rate, native=native)
    return solution.ys[-1], solution


@pytest.mark.thorough
@pytest.mark.parametrize(
    "native", ["auto", False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=str
)
def test_a_solve_and_its_gradient_under_the_new_custom_jvp(new_custom_jvp, native):
    value, solution = final(0.5, native)
    close(value, np.exp(-0.5), 1e-3)
    assert ("compiled route" in solution.explain()) == bool(native)
    close(jax.jit(jax.grad(lambda rate: final(rate, native)[0]))(0.5), -np.exp(-0.5), 1e-3)


@sliced(
    "what, backend",
    [(what, backend) for what in ("solve", "gradient") for backend in ("cuda", "cpu", "tpu")],
    quick=[("gradient", "cuda")],
    thorough=[("solve", "cpu"), ("solve", "tpu")],
)
def test_check_backends_under_the_new_custom_jvp(new_custom_jvp, what, backend):
    transform = jax.grad if what == "gradient" else lambda f: f
    function = transform(lambda rate: final(rate)[0])
    report = iso.check_backends(function, jnp.float32(0.5), backends=[backend])
    assert report.passed, report


def test_what_is_inside_the_new_custom_jvp_is_seen(new_custom_jvp):
    @jax.custom_jvp
    def noisy(y):
        return jax.pure_callback(np.sin, y, jnp.ones((16, 16)) @ y)

    noisy.defjvp(lambda primals, tangents: (noisy(*primals), tangents[0]))
    y = jnp.ones(16)
    assert equations(jax.make_jaxpr(noisy)(y))[0].primitive.name == "call_hi_primitive"
    assert Traced(noisy, y).has_product(256)
    (finding,) = iso.check_backends(noisy, y, backends=["cuda"])["cuda"].findings
    assert (finding.kind, finding.file) == ("callback", __file__)
