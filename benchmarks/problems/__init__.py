"""Published test problems and their reference solutions, shared by tests and benchmarks."""

import json
from pathlib import Path

import numpy as np

from .definitions import PROBLEMS, Problem

__all__ = ["PROBLEMS", "REFERENCES", "Problem", "reference_error"]

REFERENCES = json.loads((Path(__file__).parent / "references.json").read_text())


def reference_error(problem: Problem, ys: np.ndarray) -> float:
    """The largest scaled error of `ys`, the states at the reference times. NaN counts as inf."""
    reference = np.array(REFERENCES[problem.name]["ys"])
    errors = np.abs(np.asarray(ys) - reference) / (problem.atol_scale + np.abs(reference))
    return float(np.max(np.where(np.isnan(errors), np.inf, errors)))
