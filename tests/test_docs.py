"""The manual's code and the examples run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    child = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    return child.stdout


def test_code_in_the_manual():
    pages = [*sorted((ROOT / "docs").glob("*.md")), ROOT / "README.md"]
    blocks = [
        b for page in pages for b in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    ]
    assert "Batch member 1: The step size vanished" in run("-c", "\n".join(blocks))


def test_the_demo():
    output = run(ROOT / "examples" / "robertson.py")
    assert float(re.search(r"Relative error at the end: (\S+)", output)[1]) < 1e-6
    assert "looks stiff" in output


@pytest.mark.parametrize("name", ["neural_ode", "fit_robertson"])
def test_training_examples_at_a_small_size(name):
    output = run(ROOT / "examples" / f"{name}.py", "--steps", "3")
    assert re.search(r"\d", output)
