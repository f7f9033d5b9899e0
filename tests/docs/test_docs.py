"""The manual's code and the examples run."""

import re
from pathlib import Path

import numpy as np
import pytest

import isocline as iso
from tools import public_api

from ..support import COMPILES_FOR_TPU, on_two_hosts, outputs_of

ROOT = Path(__file__).parents[2]
PASSED_FOR_TPU = f"TPU: passed, {'compiled' if COMPILES_FOR_TPU else 'only lowered'}."


def run(*arguments):
    return outputs_of(arguments)[0]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S))


PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
# What each page must print: texts, and numbers to three digits, from closed forms or from SciPy.
# A sample's statistic is a pattern that captures it, its true value, and how far it may miss that.
PRINTS = {
    "README.md": [0.017866, -0.79305, -5.2818e-10, 3.1691e-6],
    "docs/analysis.md": [0.093956, 0.027451],
    "docs/architecture.md": ["2.000"],
    "docs/backends.md": ["CPU: passed, compiled.", "eigvals", "True False"],
    "docs/bayesian.md": [-36.890, 751.66, "-inf", -(1 + np.log(2)) / 2],
    "docs/boundary.md": [0.14054, 4.0915, 17.097, 0.51938, "True"],
    "docs/choosing.md": [np.exp(-1)],
    "docs/compiled.md": ["It ran on the compiled route."],
    "docs/delays.md": [
        -1 / 6,
        4 + 2 * np.log(1.5),
        2 * np.exp(0.25),
        -1.25,
        (r"-1\.2\d* +([-.\d]+)", -0.5, 1e-4),
    ],
    "docs/ensembles.md": ["143 of 1,000"],
    "docs/errors.md": ["Batch member 1: The step size vanished"],
    "docs/events.md": [2.6, 3.88, 49.617],
    "docs/gradients.md": [-np.exp(-1), np.exp(-1)],
    "docs/large.md": [0.17546],
    "docs/linalg.md": [-0.5],
    "docs/sbml.md": [
        (r"k_on = (\S+)", 0.4, 0.03),
        (r"k_cat = (\S+)", 1.5, 0.2),
        (r"(\S+) True", 0.8, 0.02),
    ],
    "docs/scipy.md": ["True"],
    "docs/solving.md": [0.34599, 1.6573, 0.28357, np.exp(-0.75)],
    "docs/stochastic.md": [
        (r"mean (\S+),", np.exp(-1), 0.02),
        (r"variance (\S+)", (1 - np.exp(-2)) / 8, 0.01),
        "0.61 of exp(W)\n1.00 of exp(W)",
        "(5, 3)",
        "1.00 of the exact value",
        (r"(\S+) molecules", 100 * np.exp(-0.5), 1),
        (r"deviation (\S+)", 0.5, 0.02),
        (r"arrives at (\S+)", 0.5, 0.02),
        (r"slope (\S+)", (1 - np.exp(-2)) / 2, 0.03),
        np.exp(2),
    ],
}


def is_printed(expected, output):
    if isinstance(expected, str):
        return expected in output
    if isinstance(expected, tuple):
        pattern, value, slack = expected
        return any(abs(float(own) - value) < slack for own in re.findall(pattern, output))
    numbers = np.array(re.findall(r"-?\d+\.\d*(?:e[-+]\d+)?", output), float)
    return np.isclose(numbers, expected, rtol=1e-3, atol=0).any()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and "tutorial" not in page]
)
def test_the_code_of_a_page_runs_by_itself(page, tmp_path):
    script = tmp_path / "page.py"  # since a report quotes the lines of its file
    script.write_text(code_of(page))
    output = run(str(script))
    assert [own for own in PRINTS[page] if not is_printed(own, output)] == [], output


def test_every_result_code_is_explained():
    text = (ROOT / "docs" / "errors.md").read_text("utf-8")
    assert [name for name in public_api.members(iso.RESULTS) if f"`{name}`" not in text] == []


def test_every_example_is_run_here():
    source = Path(__file__).read_text("utf-8")
    names = [path.name for path in (ROOT / "examples").glob("*.py")]
    assert [name for name in names if f'"{name}"' not in source] == []


@pytest.mark.thorough
def test_the_tutorial_recovers_its_rates():
    output = run("-c", code_of("docs/tutorial.md"))
    assert "looks stiff" in output and "CUDA: passed" in output
    found, spread, true = np.array(re.findall(r"= (\S+) ± (\S+), truly (\S+)", output), float).T
    assert len(found) == 2 and all(abs(found - true) < 3 * spread) and all(spread < 0.1 * true)


def test_the_demo():
    output = run(ROOT / "examples" / "robertson.py")
    assert float(re.search(r"Relative error at the end: (\S+)", output)[1]) < 1e-6
    assert "looks stiff" in output


@pytest.mark.thorough
def test_the_dampers_are_tuned():
    output = run(ROOT / "examples" / "non_hermitian.py")
    before, after = map(float, re.search(r"mode: (\S+), then (\S+)", output).groups())
    assert after > 5 * before
    assert PASSED_FOR_TPU in output


@pytest.mark.thorough
def test_the_neural_ode_learns():
    output = run(ROOT / "examples" / "neural_ode.py", "--steps", "100")
    before, after, _ = map(float, re.findall(r"\d+\.\d+", output))
    assert after < before / 10


@pytest.mark.thorough
def test_the_neural_cde_learns():
    output = run(ROOT / "examples" / "neural_cde.py")
    before, *_, after = np.array(re.findall(r"loss (\S+), accuracy (\S+)", output), float)
    assert after[0] < before[0] / 20 and after[1] > 0.95


@pytest.mark.exhaustive
def test_the_parameters_of_the_sde_are_recovered():
    rows = run(ROOT / "examples" / "fit_sde.py").splitlines()[1:]
    true, found = np.array([row.split()[-2:] for row in rows], float).T
    assert len(found) == 3
    np.testing.assert_allclose(found, true, rtol=0.1)


@pytest.mark.exhaustive  # `make wheel` runs it in CI
def test_the_sbml_model_is_fitted_within_its_error_bars():
    output = run(ROOT / "examples" / "fit_sbml.py")
    found, spread = np.array(re.findall(r"= (\S+) ± (\S+)", output), float).T
    assert all(abs(found - [0.4, 0.1, 1.5, 0.3]) < 3 * spread) and all(spread < 0.1 * found)


@pytest.mark.thorough
def test_the_delay_is_recovered():
    rows = run(ROOT / "examples" / "fit_delay.py").splitlines()[1:]
    true, found = np.array([row.split()[-2:] for row in rows], float).T
    assert len(found) == 2
    np.testing.assert_allclose(found, true, rtol=0.02)


@pytest.mark.exhaustive
def test_the_fit_recovers_the_rates_within_its_error_bars():
    output = run(ROOT / "examples" / "fit_robertson.py")
    errors_off = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("k")]
    assert len(errors_off) == 3 and max(map(abs, errors_off)) < 3


@pytest.mark.thorough
def test_the_sweep_meets_the_reduced_law_where_that_holds():
    output = run(ROOT / "examples" / "kinetics_sweep.py")
    rows = [list(map(float, line.split())) for line in output.splitlines() if line.startswith("1e")]
    assert "1001 solves in float32" in output
    assert abs(rows[0][1] - rows[0][2]) < 1e-3 and rows[-1][2] > 5 * rows[-1][1]
    assert PASSED_FOR_TPU in output


@pytest.mark.thorough
def test_the_amplifier_meets_its_published_output():
    output = run(ROOT / "examples" / "transistor.py")
    found, published = map(float, re.search(r"output: (\S+) V, published: (\S+)", output).groups())
    assert abs(found - published) < 1e-5


@pytest.mark.exhaustive
def test_the_feed_of_the_reaction_diffusion_system_is_fitted(tmp_path):
    picture = tmp_path / "spots.png"
    output = run(
        ROOT / "examples" / "reaction_diffusion.py", "--points", "12", "--picture", picture
    )
    assert abs(float(re.search(r"Fitted feed: (\S+),", output)[1]) - 0.9) < 0.01
    assert picture.stat().st_size > 10_000


@pytest.mark.exhaustive
def test_the_ball_hits_its_mark_and_then_comes_to_rest():
    output = run(ROOT / "examples" / "bouncing_ball.py")
    found, quotient = map(
        float, re.search(r"Derivative: (\S+), by differences: (\S+)", output).groups()
    )
    assert "at 12.000000 m" in output and abs(found - quotient) < 1e-5
    assert "Events piled up" in output


@pytest.mark.thorough
def test_the_doses_give_back_the_parameters_within_their_error_bars():
    rows = run(ROOT / "examples" / "dosing.py").splitlines()[1:]
    assert len(rows) == 5 and max(abs(float(row.split()[-1])) for row in rows) < 3


@pytest.mark.exhaustive
def test_a_chain_outlives_its_failed_solves_and_finds_the_truth():
    failures, _, *rows = run(ROOT / "examples" / "bayesian.py").splitlines()
    assert int(re.search(r"(\d+)%", failures)[1]) > 5
    assert len(rows) == 3 and max(abs(float(row.split()[-1])) for row in rows) < 3


@pytest.mark.exhaustive
def test_methane_ignites_as_in_cantera():
    pytest.importorskip("cantera")  # `make test-all` installs it
    output = run(ROOT / "examples" / "methane_ignition.py")
    ours, theirs = map(float, re.search(r"Delay: (\S+) ms, by Cantera: (\S+) ms", output).groups())
    assert abs(ours / theirs - 1) < 1e-5
    assert float(re.search(r"over 325 reactions: (\S+)", output)[1]) < 2e-4


@pytest.mark.thorough
def test_the_width_of_the_boundary_layer_is_found():
    output = run(ROOT / "examples" / "boundary_layer.py")
    found, true = map(float, re.search(r"diffusivity: (\S+), truly (\S+),", output).groups())
    assert abs(found / true - 1) < 0.02


@pytest.mark.exhaustive
def test_the_pendulum_is_stabilised():
    output = run(ROOT / "examples" / "stabilise.py")
    assert "growth rate +" in output.splitlines()[0] and "Stable: True" in output


@pytest.mark.exhaustive
def test_the_folds_of_the_reactor(tmp_path):
    output = run(ROOT / "examples" / "bifurcations.py", "--picture", tmp_path / "reactor.png")
    # At a fold, 14 x (1 − x) = 3 for the conversion x.
    x = 0.5 + np.array([-1, 1]) * np.sqrt(0.25 - 3 / 14)
    folds = [float(p) for p in re.findall(r"Fold at Da = (\S+)", output)]
    np.testing.assert_allclose(folds, x / (1 - x) * np.exp(-14 * x / 3), atol=1e-8)
    assert "Stable: True" in output and (tmp_path / "reactor.png").stat().st_size > 10_000


@pytest.mark.exhaustive
def test_robertson_is_stiff_in_its_trace_species(tmp_path):
    output = run(ROOT / "examples" / "why_stiff.py", "--picture", tmp_path / "stiff.png")
    assert "belongs to y['B']" in output and "Use Rodas5P()" in output


@pytest.mark.exhaustive
def test_training_on_one_device_learns():
    output = run(ROOT / "examples" / "data_parallel.py", "--steps", "40")
    before, after = map(float, re.findall(r"loss (\S+)", output))
    assert after < before / 3


@pytest.mark.exhaustive
def test_training_is_the_same_on_one_device_and_on_two_hosts():
    command = [ROOT / "examples" / "data_parallel.py", "--steps", "40"]
    alone = run(*command)
    shared, _ = on_two_hosts(
        lambda address, index: [
            *command,
            "--coordinator",
            address,
            "--hosts",
            "2",
            "--index",
            index,
        ]
    )
    (before, after), both = (
        [float(x) for x in re.findall(r"loss (\S+)", text)] for text in (alone, shared)
    )
    np.testing.assert_allclose(both, [before, after], rtol=1e-2)
    assert after < before / 3 and "2 devices on 2 hosts" in shared
