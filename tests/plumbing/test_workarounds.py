"""The faults that the plumbing works around. A failure here may mean that code can be deleted."""

import re
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from isocline._plumbing import Traced, equations, implicit_in, matmul

from ..support import close, sharded

MENDS_CUSTOM_JVP, SLOWS_PRODUCTS = (0, 12), (0, 12)


def oldest_supported_jax():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (version,) = (own[5:] for own in project["dependencies"] if own.startswith("jax>="))
    return tuple(map(int, re.findall(r"\d+", version)))


def keeps_its_rule_in_a_scan(exp):
    def twice(x):
        return lax.scan(lambda carry, _: (exp(carry), None), x, length=2)[0]

    return np.isclose(jax.grad(jax.grad(twice))(0.0), 2 * np.e)


def test_implicit_is_needed_while_a_scan_drops_the_rule_of_a_custom_jvp():
    custom = jax.custom_jvp(lambda x: lax.stop_gradient(jnp.exp(x)))
    custom.defjvp(lambda x, change: (custom(*x), custom(*x) * change[0]))
    assert keeps_its_rule_in_a_scan(lambda x: implicit_in(lambda _, y, dx: y * dx, x, jnp.exp(x)))
    assert keeps_its_rule_in_a_scan(custom) == (jax.__version_info__ >= MENDS_CUSTOM_JVP)
    assert oldest_supported_jax() < MENDS_CUSTOM_JVP, "`implicit` can become a `custom_jvp`"


@pytest.fixture
def uncached():
    """A program that is loaded from the cache dumps nothing."""
    name = "jax_persistent_cache_min_compile_time_secs"
    before = jax.config.values[name]
    jax.config.update(name, 1e9)
    yield
    jax.config.update(name, before)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the fault is the CPU compiler's")
def test_matvec_is_needed_while_the_highest_precision_loses_the_vector_code(tmp_path, uncached):
    def has_vector_code(product, folder):
        options = {"xla_dump_to": str(folder), "xla_embed_ir_in_executable": True}
        shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((61, 64), (64,)))
        jax.jit(product).lower(*shapes).compile(options | {"xla_dump_emitter_re": "llvm"})
        code = "".join(path.read_text() for path in folder.glob("*.ll"))
        assert code
        return bool(re.search(r"<\d+ x float>", code))

    assert has_vector_code(matmul, tmp_path / "ours")
    is_quick = has_vector_code(lambda a, x: jnp.dot(a, x, precision="highest"), tmp_path / "plain")
    assert is_quick == (jax.__version_info__ < SLOWS_PRODUCTS), (
        "If JAX has mended this, `matvec` can go with the last version that had the fault"
    )


def test_inline_call_is_needed_while_jit_hides_the_cast_of_a_parameter():
    def casts(found):
        return [own for own in found if own.primitive.name == "pvary"]

    def share(rate, y):
        def field(y):
            return jax.jit(lambda rate, y: rate * y)(rate, y)

        plain, traced = jax.make_jaxpr(field)(y), Traced(field, y)
        assert casts(equations(plain)) and not casts(plain.eqns), "`inline_call` can go"
        assert not casts(equations(traced.jaxpr))
        return traced(y)

    close(sharded(share, (P(), P("device")))(3.0, np.arange(2.0)), np.array([0.0, 3.0]))
