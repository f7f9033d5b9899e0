"""One model by Isocline and by libroadrunner (CVODE with a compiled field), in CPU time."""

import functools
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import libsbml
import numpy as np
import roadrunner

import isocline

from .. import timing
from ..report import log
from ..sweeps import TARGET_ERROR
from .catalogue import Entry
from .petab import at_nominal_values

_SAVED_TIMES = 21
_TOLERANCES = (10.0 ** -np.arange(4, 12)).tolist()
_REFERENCE_RTOL, _USUAL_RTOL = 1e-12, 1e-6
# Below this share of the largest peak, a species is held to an absolute error.
_FLOOR_SHARE = 1e-6
_REPEAT_SECONDS, _MAX_REPEATS = 0.3, 50
_DIRECTIONS, _DIFFERENCE_STEP = 3, 1e-5

Timed = tuple[Any, float]  # a value, and the seconds that it took


class Comparison:
    """Errors are the largest over the saved times, relative to each species' peak plus a floor."""

    def __init__(self, entry: Entry):
        protocol = entry.protocol()
        document = at_nominal_values(entry, protocol.condition)
        with tempfile.TemporaryDirectory() as folder:
            libsbml.writeSBMLToFile(document, path := str(Path(folder) / "model.xml"))
            self._model, self._load_seconds = _timed(lambda: isocline.sbml.load(path))
            self._runner = roadrunner.RoadRunner(path)
        self._ts, sizes = np.linspace(0, protocol.end, _SAVED_TIMES), self._model.compartments
        self._p = np.array(list(self._model.parameters.values()))
        self._volumes = {  # libroadrunner reports and integrates amounts
            x.getId(): 1 if x.getHasOnlySubstanceUnits() else float(sizes[x.getCompartment()])
            for x in document.getModel().getListOfSpecies()
            if document.getModel().getAssignmentRule(x.getId()) is None
        }
        self._runner.timeCourseSelections = list(self._volumes)
        self._runner.integrator.maximum_num_steps = 10**6
        self._floor = 1e-4  # a guess, for the solve that finds the peaks
        self._floor = _FLOOR_SHARE * np.abs(self._theirs(1e-6)[0]).max()
        self._reference = self._theirs(_REFERENCE_RTOL)[0]
        self._scale = np.abs(self._reference).max(axis=0) + self._floor
        noise = np.random.default_rng(0).normal(1, 0.1, self._reference.shape)
        self._data = self._reference * noise

    def peer(self) -> dict[str, Any]:
        return self._measured(self._theirs)

    def solve(self, **options: Any) -> dict[str, Any]:
        p, ours = jnp.asarray(self._p), functools.partial(self._ours, **options)
        program, first = timing.compiled_afresh(ours, p, _USUAL_RTOL, clock=time.process_time)
        measured = self._measured(lambda rtol: _timed(lambda: program(p, rtol)))
        facts = {"species": len(self._volumes), "load_seconds": self._load_seconds}
        return {**measured, "first_call_seconds": first, **facts}

    def gradient(self) -> dict[str, Any]:
        """Of a sum of squares in the logarithms of all parameters, with its relative error."""
        zero = jnp.zeros(len(self._p))

        def loss(x: jax.Array) -> jax.Array:
            return self._loss(self._ours(self._p * jnp.exp(x), _USUAL_RTOL))

        program, first = timing.compiled_afresh(jax.grad(loss), zero, clock=time.process_time)
        try:
            gradient, seconds = _fastest(lambda: _timed(lambda: program(zero)))
        except RuntimeError as failure:
            log(f"the gradient failed: {failure}")
            return {"seconds": None, "first_call_seconds": first, "error": None}
        directions, slopes = self._differences
        error = np.abs(directions @ gradient - slopes).max() / np.linalg.norm(gradient)
        return {"seconds": seconds, "first_call_seconds": first, "error": float(error)}

    @functools.cached_property
    def _differences(self) -> tuple[np.ndarray, np.ndarray]:
        """Random directions, and the loss's slopes along them by libroadrunner."""

        def loss(x: np.ndarray) -> float:
            return self._loss(self._theirs(_REFERENCE_RTOL, self._p * np.exp(x))[0])

        directions = np.random.default_rng(1).normal(size=(_DIRECTIONS, len(self._p)))
        # Of fourth order: an oscillator's loss bends too sharply for the central difference.
        steps = _DIFFERENCE_STEP * directions
        rises = [8 * (loss(x) - loss(-x)) - (loss(2 * x) - loss(-2 * x)) for x in steps]
        return directions, np.array(rises) / (12 * _DIFFERENCE_STEP)

    def _theirs(self, rtol: float, p: np.ndarray | None = None) -> Timed:
        runner, volumes = self._runner, self._volumes
        runner.resetAll()
        if p is not None:
            values = dict(zip(self._model.parameters, p))
            species = self._model.with_parameters(values).species
            for name, value in (values | {x: species[x] * volumes[x] for x in volumes}).items():
                runner[name] = float(value)
        # It leaves out the boundary species.
        states = [name for name in runner.model.getFloatingSpeciesIds() if name in volumes]
        runner.integrator.relative_tolerance = rtol
        runner.integrator.absolute_tolerance = [
            float(rtol * self._floor * volumes[name]) for name in states
        ]
        ys, seconds = _timed(lambda: runner.simulate(times=list(self._ts)))
        return np.array(ys) / list(volumes.values()), seconds

    def _ours(self, p: jax.Array, rtol: float, **options: Any) -> jax.Array:
        values, atol = dict(zip(self._model.parameters, jnp.unstack(p))), rtol * self._floor
        ys = self._model.solve(
            self._ts, values, outputs=self._volumes, rtol=rtol, atol=atol, **options
        ).ys
        return jnp.stack(list(ys.values()), axis=1)

    def _loss(self, ys: Any) -> Any:
        return (((ys - self._data) / self._scale) ** 2).sum()

    def _error(self, ys: Any) -> float:
        return float(np.max(np.abs(np.asarray(ys) - self._reference) / self._scale))

    def _measured(self, run: Callable[[float], Timed]) -> dict[str, float | None]:
        """The time to the target, and the error at the usual tolerance."""
        try:
            error = self._error(run(_USUAL_RTOL)[0])
        except RuntimeError:  # logged by the sweep
            error = None
        return {"seconds": self._time_to_target(run), "error": error}

    def _time_to_target(self, run: Callable[[float], Timed]) -> float | None:
        """Interpolated between the two tolerances whose errors lie either side of the target."""
        before = None
        for rtol in _TOLERANCES:
            try:
                ys, seconds = _fastest(functools.partial(run, rtol))
            except RuntimeError as failure:
                log(f"failed at rtol {rtol:g}: {failure}")
                continue
            error = self._error(ys)
            here = np.log([max(error, 1e-16), seconds])
            if error <= TARGET_ERROR:
                points = np.array([here, here if before is None else before])
                return math.exp(np.interp(math.log(TARGET_ERROR), *points.T))
            if np.isfinite(error):
                before = here
        return None


def _timed(call: Callable[[], Any]) -> Timed:
    start = time.process_time()
    return jax.block_until_ready(call()), time.process_time() - start


def _fastest(run: Callable[[], Timed]) -> Timed:
    runs = [run()]
    while sum(seconds for _, seconds in runs) < _REPEAT_SECONDS and len(runs) < _MAX_REPEATS:
        runs.append(run())
    return min(runs, key=lambda timed: timed[1])
