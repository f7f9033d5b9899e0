"""The faults that the plumbing works around. A failure here may mean that code can be deleted."""

import re
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from isocline._plumbing import Traced, equations, implicit_in

from ..support import close, outputs_of, sharded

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


_DUMP_PRODUCTS = """
import sys, jax
from isocline._plumbing import matmul
shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((61, 64), (64,))]
plain = lambda a, x: jax.numpy.dot(a, x, precision="highest")
for product, folder in zip((matmul, plain), sys.argv[1:]):
    options = {"xla_embed_ir_in_executable": True, "xla_dump_emitter_re": "llvm"}
    jax.jit(product).lower(*shapes).compile(options | {"xla_dump_to": folder})
"""


def test_matvec_is_needed_while_the_highest_precision_loses_the_vector_code(tmp_path, monkeypatch):
    def has_vector_code(folder):
        code = "".join(path.read_text() for path in folder.glob("*.ll"))
        assert code
        return bool(re.search(r"<\d+ x float>", code))

    # As a user compiles, with XLA's own code generators. A cached program would dump nothing.
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    outputs_of(["-c", _DUMP_PRODUCTS, tmp_path / "ours", tmp_path / "plain"])
    assert has_vector_code(tmp_path / "ours")
    is_quick = has_vector_code(tmp_path / "plain")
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
