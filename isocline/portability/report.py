"""What `check_backends` found, as data and in words."""

import dataclasses
import linecache
import textwrap
from typing import Literal

Kind = Literal["callback", "precision", "refused", "aborted", "timeout", "check", "collective"]

_HEADINGS = {
    "callback": "Host callback",
    "precision": "Reduced-precision product",
    "refused": "Refused",
    "aborted": "The compiler aborted",
    "timeout": "The compiler was stopped",
    "check": "Note: a run-time check",
    "collective": "Note: communication in a loop",
}
_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing in the program that needs attention.

    Attributes:
        kind: The faults are "callback", "precision", "refused", "aborted" and "timeout". The notes
            are "check", for a `throw=True`, and "collective", for devices that talk in a loop.
        message: What it means, and what to do.
        file: The file of your code that led to it, if that is known.
        line: The line in that file.
    """

    kind: Kind
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        lines = [f"{_HEADINGS[self.kind]}{f' at {self.file}:{self.line}' if self.file else ''}"]
        if self.file and self.line and (code := linecache.getline(self.file, self.line).strip()):
            lines.append(f"    {code}")
        return "\n".join([*lines, _paragraph(self.message)])


@dataclasses.dataclass(frozen=True)
class BackendCheck:
    """The outcome for one backend.

    Attributes:
        backend: "cpu", "cuda" or "tpu".
        stage: How far the program got: "compiled", "lowered", or only "traced".
        findings: The faults.
        notes: What is worth knowing, but no fault.
        remark: What it was compiled for, or why it was not.
        memory_bytes: What the compiler sets aside on each device: arguments, results, temporaries
            and code.
        program: The text of the compiled program, or else of the lowered one.
    """

    backend: str
    stage: Literal["traced", "lowered", "compiled"]
    findings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    remark: str = ""
    memory_bytes: int | None = None
    program: str = dataclasses.field(default="", repr=False)

    @property
    def passed(self) -> bool:
        """Whether nothing was found, as far as `stage` says it was checked."""
        return not self.findings

    def __str__(self) -> str:
        stage = {"traced": "not lowered", "lowered": "only lowered"}.get(self.stage, self.stage)
        count = len(self.findings)
        verdict = f"{count} finding{'s' * (count > 1)}" if count else "passed"
        head = f"{self.backend.upper()}: {verdict}, {stage}."
        memory = [] if self.memory_bytes is None else [f"It needs {_size(self.memory_bytes)}."]
        details = [textwrap.indent(str(own), "  ") for own in (*self.findings, *self.notes)]
        summary = " ".join(filter(None, [head, self.remark, *memory]))
        return "\n".join([textwrap.fill(summary, _WIDTH, subsequent_indent="  "), *details])


@dataclasses.dataclass(frozen=True, repr=False)
class BackendReport:
    """What `check_backends` returns. Print it, or look one backend up: `report["tpu"]`.

    It is true if every backend `passed`.

    Attributes:
        checks: One for each backend.
    """

    checks: tuple[BackendCheck, ...]

    @property
    def passed(self) -> bool:
        """Whether no backend has a finding."""
        return all(check.passed for check in self.checks)

    def __getitem__(self, backend: str) -> BackendCheck:
        checks = {check.backend: check for check in self.checks}
        if backend not in checks:
            raise KeyError(f"The report covers {list(checks)}, not {backend!r}.")
        return checks[backend]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join(map(str, self.checks))


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _WIDTH - 2, initial_indent="  ", subsequent_indent="  ")


def _size(count: float) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
