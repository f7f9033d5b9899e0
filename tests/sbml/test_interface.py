"""What a model takes and gives: arguments, failures, and the rest of the library."""

import numpy as np
import pytest

import isocline as iso
from tools import sbml_suite

from ..support import close
from .models import DECAY, event, model, text


@pytest.fixture(scope="module")
def decay():
    return model(**DECAY, rules={"total": "2 * A + B"})


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"ts": []}, "`ts` is empty"),
        ({"ts": 1.0}, "`ts` must be one-dimensional"),
        ({"ts": [2.0, 1.0]}, "`ts` must be sorted"),
        ({"ts": [-1.0, 1.0]}, "`ts`.*negative"),
        ({"parameters": [1.0]}, "`parameters` must be a dict"),
        ({"parameters": {"kk": 1}}, r"`parameters` has 'kk'.*\['k'\]"),
        ({"parameters": {"total": 1}}, "'total', which a rule determines"),
        ({"parameters": {"k": [1, 2]}}, r"`parameters\['k'\]` has shape"),
        ({"parameters": {"k": "1"}}, r"`parameters\['k'\]` must be a real"),
        ({"parameters": {"k": 1j}}, r"`parameters\['k'\]` must be real"),
        ({"outputs": "A"}, "`outputs` must be a list"),
        ({"outputs": ["C"]}, "`outputs` has 'C'"),
        ({"amounts": ["k"]}, "`amounts` has 'k'.*a species"),
        ({"concentrations": 1}, "`concentrations` must be a list"),
        ({"amounts": ["A"], "concentrations": ["A"]}, "both"),
        ({"max_pending": 0}, "`max_pending`"),
        ({"atol": {"A": 1e-9}}, r"`atol`.*lacks \['B'\]"),
        ({"nonnegative": ["k"]}, "`nonnegative`"),
        ({"y0": {}}, "takes no `y0`"),
        ({"method": "BDF"}, "Use `solver`"),
        ({"event": len}, "`event"),
        ({"event": iso.Event.at([1.0], lambda t, y, _: y | {"k": 1.0})}, r"\['k'\].*cannot change"),
    ],
)
def test_bad_arguments(decay, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decay.solve(**{"ts": [1.0]} | arguments)


def test_failures_name_ids(decay):
    for arguments, message in [
        (([1.0], {"k": np.nan}), r"args\['k'\] is NaN"),
        (([1.0], {"k": -1e4}), r"y\['[AB]'\]"),
    ]:
        with pytest.raises(iso.SolverError, match=message):
            decay.solve(*arguments)


def test_a_missing_value_is_named_and_can_be_given():
    own = model(**DECAY | {"parameters": {"k": None, "unused": None}})
    with pytest.raises(ValueError, match="no value for 'k'. Pass"):
        own.solve([1.0])
    assert own.parameters == {} and own.with_parameters({"k": 2}).parameters == {"k": 2}
    assert own.term.vf(0.0, {"A": 1.0, "B": 0.0}, {"k": 2}) == {"A": -2, "B": 4}


@pytest.mark.thorough
def test_options_by_id(decay):
    half = iso.Event(lambda t, y, args: y["A"] - 1.5)
    options = dict(rtol=0, atol={"A": 1e-10, "B": 1.0}, nonnegative=["A"], event=half)
    solution = decay.solve([1.0, 5.0], outputs=["total"], **options)
    close([solution.event_ts[0], solution.event_ys["B"][0]], [2 * np.log(2), 3], 1e-8)
    close(solution.ys["total"], [6, np.inf])


@pytest.mark.thorough
def test_analysis_and_plots_take_the_term(decay):
    from matplotlib.figure import Figure

    found = iso.analysis.steady_state(decay.term, decay.y0, {"k": 2.0})
    close([found.y["B"], *found.eigenvalues], [6, 0, -2], atol=1e-9)
    solution = decay.solve([0.0, 1.0])
    axes = iso.plot.trajectories(solution, ax=Figure().subplots())
    assert [line.get_label() for line in axes.lines] == ["A", "B"]
    axes = iso.plot.phase_portrait(decay.term, solution, ax=Figure().subplots())
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("A", "B")


def test_a_term_does_not_drop_events():
    own = model(**DECAY, events=[event("time > 1", A=0)])
    with pytest.raises(ValueError, match="without_events"):
        _ = own.term
    assert own.without_events().term.vf(0.0, own.y0, None) == {"A": -1.5, "B": 3}


@pytest.mark.thorough
def test_the_tool_for_the_test_suite(tmp_path):
    settings = "start: 0\nduration: 2\nsteps: 1\nvariables: A, k\nabsolute: 0\nrelative: 1e-4\n"
    fast = text((3, 1), lambda own: own.getReaction(0).setFast(True), **DECAY)
    for name, content, end in (1, text(**DECAY), 6 / np.e), (2, text(**DECAY), 2.21), (3, fast, 0):
        (tmp_path / f"{name}-sbml-l3v2.xml").write_text(content)
        (tmp_path / f"{name}-settings.txt").write_text(f"{settings}amount: A\nconcentration:\n")
        (tmp_path / f"{name}-results.csv").write_text(f"time,A,k\n0,6,0.5\n2,{end},0.5\n")
        (tmp_path / f"{name}-model.m").write_text("testTags: Amount" + ", Fast" * (name == 3))
    cases = sbml_suite.find(tmp_path)
    verdicts = [sbml_suite.judge(case)[0] for case in cases]
    assert verdicts == ["right", "wrong", "refused"]
    rows = [line.split() for line in sbml_suite.table(cases, verdicts).splitlines()]
    assert rows[1:3] == [["Amount", *"11010"], ["Fast", *"01000"]]
