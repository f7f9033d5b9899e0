"""Run the benchmarks, print their tables, and write tables, plots and raw results to a folder."""

import argparse
import importlib.util
import json
import os
from pathlib import Path

import jax

from . import (
    boundary,
    combustion,
    compile_time,
    delays,
    ensembles,
    events,
    everyday,
    gradients,
    large,
    linear_algebra,
    mid_sized,
    networks,
    published,
    report,
    scaling,
    stochastic,
    tpu_costs,
    work_precision,
)
from .problems.reactions import MIN_SPECIES
from .settings import PROBLEM_NAMES, Settings
from .solvers import LIBRARY_NAMES

# A suite is a module with TITLE, TARGETS, measure(settings), describe(results) and
# plot(results, folder).
SUITES = {
    "work-precision": work_precision,
    "mid-sized": mid_sized,
    "published": published,
    "networks": networks,
    "combustion": combustion,
    "everyday": everyday,
    "large": large,
    "scaling": scaling,
    "compile": compile_time,
    "gradients": gradients,
    "events": events,
    "boundary": boundary,
    "ensembles": ensembles,
    "stochastic": stochastic,
    "delays": delays,
    "tpu": tpu_costs,
    "linalg": linear_algebra,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for option, choices in (
        ("--suites", list(SUITES)),
        ("--problems", list(PROBLEM_NAMES)),
        ("--libraries", list(LIBRARY_NAMES)),
    ):
        parser.add_argument(
            option,
            nargs="+",
            choices=choices,
            default=choices,
            metavar="NAME",
            help=f"any of {', '.join(choices)} (default: all)",
        )
    parser.add_argument("--targets", action="store_true", help="measure only the targets")
    parser.add_argument("--quick", action="store_true", help="a rough look: few repeats")
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="default: build/bench"
    )
    add_suite_options(parser)
    arguments = parser.parse_args()
    for library in arguments.libraries:
        if importlib.util.find_spec(library) is None:
            parser.error(f"{library} is not installed: install it, or leave it out of --libraries")
    if min(arguments.species) < MIN_SPECIES:
        parser.error(f"--species must be at least {MIN_SPECIES}")
    if arguments.models is not None:
        try:
            arguments.models = published.select(arguments.models, arguments.model_names)
        except ValueError as error:
            parser.error(str(error))
    return arguments


def add_suite_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the published suite")
    group.add_argument(
        "--models",
        type=Path,
        metavar="FOLDER",
        help="a clone of Benchmark-Models-PEtab, or a folder of NAME.xml; "
        'a model of your own needs a NAME.json such as {"end": 100}',
    )
    group.add_argument(
        "--model-names", nargs="+", metavar="NAME", help="only models whose names start so"
    )
    group.add_argument("--grad", action="store_true", help="also the gradient and its error")
    parser.add_argument_group("the networks suite").add_argument(
        "--species",
        nargs="+",
        type=int,
        default=networks.SPECIES,
        metavar="N",
        help=f"default: {' '.join(map(str, networks.SPECIES))}",
    )


def configure_jax() -> None:
    # With libtpu installed, JAX would otherwise wait for a cloud metadata server.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    # The peers run on the CPU, and the report names it.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)


def main() -> None:
    arguments = parse_arguments()
    configure_jax()
    arguments.out.mkdir(parents=True, exist_ok=True)
    environment = report.environment(arguments.libraries)
    measured, sections, targets = {}, [], []
    for name in dict.fromkeys(arguments.suites):
        suite = SUITES[name]
        settings = Settings(
            problems=arguments.problems,
            libraries=arguments.libraries,
            rounds=3 if arguments.quick else 8,
            compile_rounds=1 if arguments.quick else 2,
            whole_curves=not (arguments.quick or arguments.targets),
            only_for=suite.TARGETS if arguments.targets else None,
            models=arguments.models,
            model_gradients=arguments.grad,
            species=arguments.species,
        )
        results = measured[name] = suite.measure(settings)
        # Written after each suite, so that an interrupted run keeps what it has measured.
        raw = {"environment": environment, "suites": measured}
        (arguments.out / "results.json").write_text(json.dumps(raw, indent=1) + "\n")
        targets += [(suite.TITLE, target, results) for target in suite.TARGETS]
        if results:
            sections += [f"## {suite.TITLE}", suite.describe(results)]
            suite.plot(results, arguments.out)

    text = "\n\n".join(
        [
            "# Benchmarks",
            "; ".join(f"{name}: {value}" for name, value in environment.items()) + ".",
            "In brackets: each time divided by Isocline's first in its row.",
            *sections,
            "## Targets",
            "A speed-up is the geometric mean, over the problems, against the fastest listed peer.",
            report.target_table(targets),
        ]
    )
    (arguments.out / "results.md").write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
