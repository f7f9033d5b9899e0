"""Installs the wheel as a stranger would, away from the checkout, and runs two examples."""

import os
import re
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
_PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
# Robertson's first species at t = 1e5 is 0.01787, by SciPy's Radau at a tolerance of 1e-12.
_CHECKS = """
assert "site-packages" in isocline.__file__, isocline.__file__
assert abs(sol.ys[-1, 0] / 0.017866 - 1) < 1e-2, sol.ys
assert "compiled route" in sol.explain(), sol.explain()
"""
# The table of the SBML example was simulated with these rates.
_SBML_EXAMPLE = """
import runpy, sys, numpy
fit = runpy.run_path(sys.argv[1])
assert "site-packages" in fit["isocline"].__file__
assert numpy.allclose(numpy.exp(fit["best"]["x"]), [0.4, 0.1, 1.5, 0.3], rtol=0.1)
"""


def _run(python: Path | str, *arguments: Path | str, folder: Path, **settings: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([python, *arguments], cwd=folder, env=environment | settings, check=True)


def _require_every_file(wheel: Path) -> None:
    wanted = [path for end in ("py", "json") for path in ROOT.glob(f"isocline/**/*.{end}")]
    names = {"isocline/py.typed", *(path.relative_to(ROOT).as_posix() for path in wanted)}
    with zipfile.ZipFile(wheel) as archive:
        if missing := names - set(archive.namelist()):
            sys.exit(f"The wheel lacks {sorted(missing)}.")


def main() -> None:
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder / "env", with_pip=True)
        python = folder / "env" / "bin" / "python"
        _run(python, *_PIP, "wheel", "--no-deps", ROOT, folder=folder)
        (wheel,) = folder.glob("isocline-*.whl")
        _require_every_file(wheel)
        _run(python, *_PIP, "install", "--no-compile", wheel, folder=folder)
        # With nothing on the path, no compiler or linker can be found.
        _run(python, "-c", example + _CHECKS, folder=folder, PATH="")
        _run(python, *_PIP, "install", "--no-compile", f"{wheel}[sbml]", folder=folder)
        _run(python, "-c", _SBML_EXAMPLE, ROOT / "examples" / "fit_sbml.py", folder=folder, PATH="")
    print(f"{wheel.name} holds every file, and runs the README's example and the SBML example.")


if __name__ == "__main__":
    main()
