"""Promises about the package as a whole."""

import ast
import graphlib
import importlib.util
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
# The parts of each package, lowest first. A part imports only from those before it.
LAYERS = {
    "isocline": """native _plumbing errors portability linalg paths terms nonlinear system solvers
        integrate boundary analysis plot sbml citations _absent _moved""".split(),
    "isocline.integrate": """common output controllers delays loop events setup adjoints diagnose
        route solution run diffeqsolve solve solve_dde ensembles""".split(),
    "isocline.sbml": """refusals formulas guards evaluation network screening document mathml
        reading algebraic rounding delays equations switches state agenda queue rounds dynamics
        outputs by_id simulation model""".split(),
}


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


def imports_in(source, package, modules):
    """The `modules` that `source` imports, in any form and at any depth."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            parts = (f"{base}.{alias.name}" for alias in node.names)
            found |= {part if part in modules else base for part in parts}
    return found & set(modules)


@pytest.fixture(scope="module")
def graph():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "isocline").rglob("*.py")
    }
    return {
        name: imports_in(path.read_text(), ".".join(path.relative_to(ROOT).parent.parts), paths)
        for name, path in paths.items()
    }


@pytest.mark.parametrize(
    "source",
    [
        "import a.b",
        "from a import b",
        "from a.b import name",
        "from ..b import name",
        "def late():\n    from .. import b",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert imports_in(source, "a.c", ["a", "a.b", "a.c"]) == {"a.b"}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_run_one_way(graph, package):
    def rank(module):
        if module == package:  # its `__init__` stands above all its parts
            return len(LAYERS[package])
        return LAYERS[package].index(module.removeprefix(f"{package}.").partition(".")[0])

    inside = {module for module in graph if f"{module}.".startswith(f"{package}.")}
    upwards = [(a, b) for a in inside for b in graph[a] & inside if rank(b) > rank(a)]
    assert len(inside) > len(LAYERS[package]) and not upwards


def test_no_imports_run_in_a_circle(graph):
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()  # raises with the circle


def test_nothing_private_of_jax_or_equinox_is_used():
    for path in (ROOT / "isocline").rglob("*.py"):
        assert not re.search(r"jax\._src|(equinox|eqx)\.internal", path.read_text()), path


def test_every_loop_goes_through_the_wrapper():
    """That is what makes it right under `vmap` and `shard_map`."""
    for path in (ROOT / "isocline").rglob("*.py"):
        if not {"_plumbing", "native"} & set(path.parts):
            assert not re.search(r"lax\.(while|fori)_loop", path.read_text()), path


def test_the_version_is_that_of_the_release_notes():
    assert iso.__version__.partition(".dev")[0] in (ROOT / "docs" / "compatibility.md").read_text()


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
