"""Only a few files know of JAX's internals, so that a new version means mending only those."""

import ast
import re
from pathlib import Path

import isocline

PACKAGE = Path(isocline.__file__).parent
# They register primitives and their rules.
REGISTERING = {"_plumbing/primitives.py"}
# They ask which version of JAX this is, or serve two forms of its programs.
BY_VERSION = {"_plumbing/primitives.py", "native/jaxprs.py"}
# They read or build jaxprs. So does each file of `native/rules`.
READING = {
    *BY_VERSION,
    "_plumbing/accumulation.py",
    "_plumbing/dependence.py",
    "_plumbing/grouping.py",
    "_plumbing/hoisting.py",
    "_plumbing/lookups.py",
    "_plumbing/native_rules.py",
    "_plumbing/notes.py",
    "_plumbing/precision.py",
    "_plumbing/prelude.py",
    "_plumbing/programs.py",
    "_plumbing/random_bits.py",
    "_plumbing/rewriting.py",
    "_plumbing/scalars.py",
    "_plumbing/snapshot.py",
    "_plumbing/tracing.py",
    "_plumbing/watching.py",
    "native/calls.py",
    "native/translation.py",
    "portability/check.py",
    "portability/child.py",
    "portability/inspection.py",
    "portability/places.py",
}


def names_in(tree):
    """Each dotted name that it imports or reads."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield f"{getattr(node.value, 'id', '')}.{node.attr}"


TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
NAMES = {file: "\n".join(names_in(tree)) for file, tree in TREES.items()}


def files_that_name(pattern):
    return {file for file, names in NAMES.items() if re.search(pattern, names, re.M)}


def test_only_the_listed_files_read_programs():
    modules = r"^jax\.(core|extend|interpreters)\b|^jaxlib\."
    parts = r"\.(jaxpr|eqns|invars|outvars|constvars|consts|module_context)$|(?<!s)\.primitive$"
    found = files_that_name(f"{modules}|{parts}")
    assert {file for file in found if not file.startswith("native/rules/")} == READING


def test_outside_the_plumbing_nothing_walks_a_program():
    found = files_that_name(r"\bjaxprs\b|\.(equations|is_product)$")
    # `native` and `portability` are about programs, and none of the numerical code is.
    assert {file.partition("/")[0] for file in found} <= {"native", "_plumbing", "portability"}


def test_one_file_registers_primitives():
    rules = r"\.(def_impl|register_lowering|\w*primitive_(batchers|jvps|transposes)|dce_rules)$"
    assert files_that_name(rules) == REGISTERING


def test_few_files_differ_by_version():
    assert files_that_name(r"\.(__version_info__|ClosedJaxpr)$") <= BY_VERSION


def test_nothing_matches_on_the_text_of_an_error():
    def reads(node, error):
        return any(isinstance(own, ast.Name) and own.id == error for own in ast.walk(node))

    for file, tree in TREES.items():
        for handler in (own for own in ast.walk(tree) if isinstance(own, ast.ExceptHandler)):
            tests = (own.test for own in ast.walk(handler) if isinstance(own, ast.If | ast.IfExp))
            assert not any(reads(test, handler.name) for test in tests), file
