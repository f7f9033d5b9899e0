"""Promises about the package as a whole."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import isocline as iso
from tools import public_api

from .support import each_family, solve

ROOT = Path(__file__).parents[1]
LAYERS = """native _plumbing errors portability linalg paths terms nonlinear system solvers
    integrate analysis plot""".split()


def test_importing_changes_no_setting_and_starts_no_backend():
    program = """
import equinox, jax
before = dict(jax.config.values)
import isocline
assert before == {key: jax.config.values[key] for key in before}
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way_and_use_public_api(layer):
    for path in (ROOT / "isocline" / layer).rglob("*.py"):
        source = path.read_text()
        assert not re.search(r"jax\._src|(equinox|eqx)\.internal", source), path
        depth = len(path.relative_to(ROOT / "isocline").parts)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.level == depth:
                assert (node.module or node.names[0].name).partition(".")[0] in LAYERS[
                    : LAYERS.index(layer)
                ], path


@each_family
def test_on_xla_the_loop_of_a_small_system_holds_nothing_that_stops_fusion(solver):
    def run(y0):
        saveat = iso.SaveAt(ts=[0.5])
        options = dict(solver=solver, saveat=saveat, throw=False, native=False)
        return solve(lambda t, y, _: -y * y[::-1], y0, **options).ys

    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(run).lower(jnp.ones(3)).compile().as_text()
    assert not re.search(r" (custom-call|sort|scatter)\(", text)
    if jax.__version_info__ >= (0, 12):
        assert " while(" not in text[text.index("\nENTRY") :]
        assert "xla_cpu_small_call" in text


def test_the_public_names_and_signatures_are_those_released():
    """A released line must keep working. `tools/public_api.py` says how to record an addition."""
    pinned = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
    assert list(public_api.listing()) == pinned


def test_every_public_name_has_a_docstring_of_its_own():
    for module in public_api.MODULES:
        for name, value in public_api.exports(module).items():
            assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name
