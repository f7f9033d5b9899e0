"""Which models a folder holds, and over what times each is solved.

A model is `NAME.xml`, with PEtab's tables as `NAME.parameters.tsv` and `NAME.conditions.tsv` if it
has any. Unless it is one of `PUBLISHED`, `NAME.json` beside it gives the fields of its `Protocol`:

    {"end": 100, "condition": 2}

A clone of the collection at `SOURCE` can also be given as it is, for the models of `PUBLISHED`.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

SOURCE = "https://github.com/Benchmarking-Initiative/Benchmark-Models-PEtab"
REVISION = "4d20850"
# The collection has been laid out in both ways.
_CLONE_LAYOUTS = (
    (
        "Benchmark-Models/{0}/model_{0}.xml",
        "Benchmark-Models/{0}/parameters_{0}.tsv",
        "Benchmark-Models/{0}/experimentalCondition_{0}.tsv",
    ),
    (
        "problems/{0}/v1/model.xml",
        "problems/{0}/v1/parameters.tsv",
        "problems/{0}/v1/conditions.tsv",
    ),
)


@dataclass(frozen=True)
class Protocol:
    end: float  # the start is at 0
    condition: int = 0  # the row of the table of conditions

    def __post_init__(self) -> None:
        if not 0 < self.end < math.inf:
            raise ValueError("`end` must be positive and finite")


# Each ends at its last measurement.
PUBLISHED = {
    "Boehm_JProteomeRes2014": Protocol(240.0),
    "Bachmann_MSB2011": Protocol(360.0),
    "Lucarelli_CellSystems2018": Protocol(600.0, condition=2),
    "SalazarCavazos_MBoC2020": Protocol(300.0, condition=3),
    "Lang_PLOSComputBiol2024": Protocol(136471.6),
    "Chen_MSB2009": Protocol(9000.0),
}


class Entry(NamedTuple):
    """The files of a model. The tables need not exist."""

    name: str
    sbml: Path
    parameters: Path
    conditions: Path

    def protocol(self) -> Protocol:
        path = self.sbml.with_suffix(".json")
        if path.exists():
            try:
                return Protocol(**json.loads(path.read_text(encoding="utf-8")))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path.name}: {error}") from error
        if self.name not in PUBLISHED:
            raise ValueError(f'it needs {path.name}, such as {{"end": 100}}')
        # Without its tables it would solve, but as another problem than the targets mean.
        for table in self.parameters, self.conditions:
            if not table.exists():
                raise ValueError(f"it needs {table.name}")
        return PUBLISHED[self.name]


def find(folder: Path) -> list[Entry]:
    """The published models in `folder`, smallest first, and then any others by name."""
    entries = {}
    for name in PUBLISHED:
        layouts = [[folder / file.format(name) for file in files] for files in _CLONE_LAYOUTS]
        entries[name] = Entry(name, *max(layouts, key=lambda paths: paths[0].exists()))
    for path in sorted([*folder.glob("*.xml"), *folder.glob("*.sbml")]):
        tables = path.with_suffix(".parameters.tsv"), path.with_suffix(".conditions.tsv")
        entries[path.stem] = Entry(path.stem, path, *tables)
    return [entry for entry in entries.values() if entry.sbml.exists()]
