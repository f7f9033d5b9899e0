"""Runs cases of the SBML Test Suite, and prints how many are right, refused and wrong by feature.

    python -m tools.sbml_suite FOLDER [CASE ...]

The folder holds `NNNNN-settings.txt`, `NNNNN-results.csv` and the model, `NNNNN.xml` or the suite's
own `NNNNN-sbml-lXvY.xml`, at any depth. Features come from `tags.tsv` or from `NNNNN-model.m`. The
exit status is 1 if a case is wrong or crashes.
"""

import argparse
import collections
import csv
import multiprocessing
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import isocline

VERDICTS = "right", "refused", "failed", "wrong", "crashed"
_CASES_FOR_EACH_PROCESS = 25  # machine code stays in memory


class Case(NamedTuple):
    name: str
    folder: Path
    tags: list[str]

    def file(self, ending: str) -> Path:
        return self.folder / f"{self.name}{ending}"


def find(folder: Path) -> list[Case]:
    """The time courses. A case for flux balance has no times."""
    tags = {}
    for table in folder.rglob("tags.tsv"):
        tags |= {x["case"]: x["tags"] for x in csv.DictReader(_lines(table), delimiter="\t")}
    cases = []
    for settings in sorted(folder.rglob("*-settings.txt")):
        name = settings.name.removesuffix("-settings.txt")
        notes = [x for path in settings.parent.glob(f"{name}-model.m") for x in _lines(path)]
        own = " ".join(x.partition(":")[2] for x in notes if re.match(r"\w+Tags:", x))
        if _settings(settings)["steps"]:
            cases.append(Case(name, settings.parent, re.findall(r"[\w:-]+", tags.get(name, own))))
    return cases


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig").splitlines()


def _settings(path: Path) -> dict[str, list[str]]:
    fields = (line.partition(":") for line in _lines(path))
    return {key: value.replace(",", " ").split() for key, _, value in fields}


def judge(case: Case, **options: float) -> tuple[str, str]:
    """The verdict, and its reason."""
    settings = _settings(case.file("-settings.txt"))
    start, duration, steps, absolute, relative = (
        float(settings[key][0]) for key in ("start", "duration", "steps", "absolute", "relative")
    )
    ts, names = start + duration * np.arange(steps + 1) / steps, settings["variables"]
    expected = np.loadtxt(_lines(case.file("-results.csv")), delimiter=",", skiprows=1)[:, 1:]
    path = max(
        [*case.folder.glob(f"{case.name}.xml"), *case.folder.glob(f"{case.name}-sbml-*.xml")]
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            model = isocline.sbml.load(path)
        # The suite lists compartments and parameters among these too.
        species = model.species
        units = {f"{x}s": species.keys() & settings[x] for x in ("amount", "concentration")}
        ys = model.solve(ts, outputs=names, **units, **options).ys
    except (isocline.sbml.InvalidSBML, isocline.sbml.UnsupportedSBML) as refusal:
        return "refused", str(refusal)
    except isocline.SolverError as failure:
        return "failed", str(failure)
    except Exception as error:
        return "crashed", repr(error)
    found = np.stack([ys[name] for name in names], axis=1)
    is_right = np.isclose(found, expected, relative, absolute, equal_nan=True)
    for row, column in np.argwhere(~is_right)[:1]:
        values = f"{found[row, column]:.8g}, not {expected[row, column]:.8g}"
        return "wrong", f"{names[column]} at t = {ts[row]:g} is {values}"
    return "right", ""


def table(cases: list[Case], verdicts: list[str]) -> str:
    counts = collections.defaultdict(collections.Counter)
    for case, verdict in zip(cases, verdicts):
        for tag in case.tags:
            counts[tag][verdict] += 1
    rows = [*sorted(counts.items()), ("All cases", collections.Counter(verdicts))]
    lines = [["Feature", *VERDICTS], *([tag, *(own[x] for x in VERDICTS)] for tag, own in rows)]
    return "\n".join(f"{line[0]:32}" + "".join(f"{x:>9}" for x in line[1:]) for line in lines)


def _configure() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.sbml_suite", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="*", help="numbers of cases, or features (default: all)")
    parser.add_argument("--jobs", type=int, help="processes (default: one for each core)")
    given = parser.parse_args()
    cases = [x for x in find(given.folder) if not given.only or {x.name, *x.tags} & {*given.only}]
    if not cases:
        parser.error(f"{given.folder} holds no such case")
    verdicts, processes = [], multiprocessing.get_context("spawn")
    with processes.Pool(given.jobs, _configure, maxtasksperchild=_CASES_FOR_EACH_PROCESS) as pool:
        for case, (verdict, reason) in zip(cases, pool.imap(judge, cases)):
            verdicts.append(verdict)
            if verdict != "right":
                print(f"{case.name} {verdict}: {' '.join(reason.split())}", flush=True)
    print(table(cases, verdicts))
    return int("wrong" in verdicts or "crashed" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
