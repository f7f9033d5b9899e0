"""The real TPU compiler, which needs no TPU. It can abort, so it runs in a process of its own."""

import contextlib
import glob
import importlib.util
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

_NO_CLOUD = {"TPU_SKIP_MDS_QUERY": "1"}  # or libtpu asks a metadata server what machine this is
_CHILD_SETTINGS = _NO_CLOUD | {
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no device is opened, so processes may overlap
}
_GOOGLE = "0x1ae0"  # as a PCI vendor
_CHILD = Path(__file__).with_name("tpu_child.py")


class Unavailable(Exception):
    """The compiler cannot be started. The message says what to do."""


class Outcome(NamedTuple):
    fault: Literal["refused", "aborted", "timeout"] | None = None
    reason: str = ""
    chip: str = ""
    memory_bytes: int | None = None
    program: str = ""


@contextlib.contextmanager
def off_the_cloud() -> Iterator[None]:
    """For starting JAX's backends: libtpu is one, and on a real TPU it does need its server."""
    added = {} if _has_tpu() else {key: _NO_CLOUD[key] for key in _NO_CLOUD.keys() - os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for key in added:
            del os.environ[key]


def _has_tpu() -> bool:
    vendors = (Path(name).read_text() for name in glob.glob("/sys/bus/pci/devices/*/vendor"))
    has_device = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
    return bool(has_device) and any(vendor.strip() == _GOOGLE for vendor in vendors)


def compile_each(programs: Sequence[Any], topology: str, timeout: float) -> list[Outcome]:
    """The outcomes for lowered `programs`, within `timeout` seconds for all."""
    if importlib.util.find_spec("libtpu") is None:
        raise Unavailable(
            f'For its compiler, `pip install "jax[tpu]=={jax.__version__}"`. That needs no TPU, '
            "but it is for Linux on x86-64 only: elsewhere, use a container."
        )
    deadline, outcomes = time.monotonic() + timeout, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jobs = [_job(folder, i, program) for i, program in enumerate(programs)]
        while len(outcomes) < len(jobs):  # after an abort, a new process takes the rest
            ending = _run(folder, topology, jobs[len(outcomes) :], deadline - time.monotonic())
            while (answer := folder / f"{len(outcomes)}.json").exists():
                outcomes.append(Outcome(**json.loads(answer.read_text())))
            outcomes += [ending] * (len(jobs) if ending.fault == "timeout" else 1)
    return outcomes[: len(jobs)]


def _job(folder: Path, number: int, lowered: Any) -> str:
    module, code = lowered.compiler_ir().operation, io.BytesIO()
    module.write_bytecode(code)
    (folder / f"{number}.mlir").write_bytes(code.getvalue())
    return f"{number}:{module.attributes['mhlo.num_partitions'].value}"


def _run(folder: Path, topology: str, jobs: list[str], timeout: float) -> Outcome:
    """The outcome of the first job that the process leaves unanswered, if there is one."""
    # It must find the same jax, however this process did.
    settings = _CHILD_SETTINGS | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        child = subprocess.run(
            [sys.executable, "-P", _CHILD, topology, *jobs],
            cwd=folder,
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=max(timeout, 0),
        )
    except subprocess.TimeoutExpired:
        return Outcome(
            "timeout", "It had not finished within `timeout`. float64 is slow to compile."
        )
    fatal = re.search(r"^F\d{4} .*?\] (.*)", child.stderr, re.M)
    reason = fatal[1] if fatal else child.stderr[-300:] or f"Exit status {child.returncode}."
    if (said := folder / "unknown_topology").exists():
        raise ValueError(
            f'libtpu does not know `tpu={topology!r}`. Name a chip and a slice, such as "v5e:2x2" '
            f'or "v4:2x2x1". It said: {said.read_text()}'
        )
    if not (folder / "started").exists():
        raise Unavailable(
            f'Its compiler did not start: try `pip install "jax[tpu]=={jax.__version__}"`. It '
            f"said: {reason}"
        )
    return Outcome("aborted", reason)
