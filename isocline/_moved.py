"""Where the classes that pickles name have gone since they were released.

A pickle holds each class's module and name. These stand-ins for the old modules let it open.
"""

import importlib
import sys
import types
from typing import Any

_MODULES = {
    "errors.backends.report": "portability.report",
    "integrate.adjoints.at_rest": "integrate.adjoints.implicit",
    "integrate.attempts": "integrate.output.step_log",
    "integrate.dense": "integrate.output.dense",
    "integrate.events.ready_made": "integrate.events.builtin",
    "integrate.meters": "integrate.output.progress",
    "integrate.paths.cubic": "paths.cubic",
    "integrate.paths.linear": "paths.linear",
    "integrate.recorders": "integrate.output.recorders",
    "integrate.saveat": "integrate.output.saveat",
    "integrate.time": "integrate.common.time",
    "solvers.bdf": "solvers.implicit.bdf",
    "solvers.butcher": "solvers.custom",
    "solvers.differences": "solvers.implicit.divided_differences",
    "solvers.esdirk": "solvers.implicit.esdirk",
    "solvers.half": "solvers.step_doubling",
    "solvers.imex": "solvers.implicit.imex",
    "solvers.layout": "system.layout",
    "solvers.multi_term": "terms.multi",
    "solvers.radau": "solvers.implicit.radau",
    "solvers.resuming": "solvers.warm_start",
    "solvers.root_finders": "nonlinear.root_finders",
    "solvers.switching": "solvers.stiffness_detection",
    "solvers.terms": "terms.base",
    # Python imports a module's package first.
    "errors.backends": "portability",
    "integrate.paths": "paths",
}
_NAMES = {
    "Choice": "StiffnessState",
    "Fastest": "DominantEigenpair",
    "Past": "DividedDifferences",
    "Piece": "Segment",
    "_Breaks": "_Jumps",
}


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        new = importlib.import_module(f"isocline.{_MODULES[self.__name__.partition('.')[2]]}")
        return getattr(new, _NAMES.get(name, name))


sys.modules.update({f"isocline.{old}": _StandIn(f"isocline.{old}") for old in _MODULES})
