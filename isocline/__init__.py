"""Isocline: fast ODE solvers for JAX that explain their failures."""

import typing as _typing

from . import _absent, _moved, analysis, errors, linalg, plot  # noqa: F401
from .errors import RESULTS, SolverError, is_event, is_okay, is_successful
from .errors.tally import Tally, tally
from .integrate.adjoints import (
    AbstractAdjoint,
    BacksolveAdjoint,
    DirectAdjoint,
    ForwardMode,
    ForwardSensitivity,
    ImplicitAdjoint,
    InterpolatingAdjoint,
    RecursiveCheckpointAdjoint,
    adjoint_rms_seminorm,
)
from .integrate.controllers import (
    AbstractAdaptiveStepSizeController,
    AbstractStepSizeController,
    ClipStepSizeController,
    ConstantStepSize,
    PIDController,
    StepTo,
)
from .integrate.diffeqsolve import diffeqsolve
from .integrate.ensembles import ensemble
from .integrate.events import Event, doses, steady_state_event
from .integrate.output.dense import DenseInterpolation
from .integrate.output.progress import (
    AbstractProgressMeter,
    NoProgressMeter,
    TextProgressMeter,
    TqdmProgressMeter,
)
from .integrate.output.saveat import SaveAt, SubSaveAt
from .integrate.solution import Solution
from .integrate.solve import solve
from .linalg.sparse.structure import Banded
from .nonlinear.root_finders import VeryChord, with_stepsize_controller_tols
from .paths import (
    AbstractGlobalInterpolation,
    AbstractPath,
    CubicInterpolation,
    LinearInterpolation,
    backward_hermite_coefficients,
    linear_interpolation,
    rectilinear_interpolation,
)
from .portability import BackendCheck, BackendReport, Finding, check_backends
from .solvers.auto import Auto
from .solvers.base import AbstractAdaptiveSolver, AbstractSolver
from .solvers.custom import ButcherTableau, runge_kutta
from .solvers.explicit import (
    Bosh3,
    Dopri5,
    Dopri8,
    Euler,
    Heun,
    Midpoint,
    Ralston,
    Tsit5,
    Vern7,
    Vern9,
)
from .solvers.implicit.base import AbstractImplicitSolver
from .solvers.implicit.bdf import BDF
from .solvers.implicit.esdirk import (
    TRBDF2,
    AbstractESDIRK,
    ImplicitEuler,
    Kvaerno3,
    Kvaerno4,
    Kvaerno5,
)
from .solvers.implicit.imex import KenCarp3, KenCarp4, KenCarp5, Sil3
from .solvers.implicit.radau import Radau5
from .solvers.rosenbrock import Rodas3P, Rodas4P, Rodas5P
from .solvers.step_doubling import HalfSolver
from .solvers.symplectic import SemiImplicitEuler
from .system.find_sparsity import find_sparsity
from .terms.base import AbstractTerm, ODETerm
from .terms.multi import MultiTerm

__version__ = "0.2.0.dev0"

__all__ = [
    "BDF",
    "RESULTS",
    "TRBDF2",
    "AbstractAdaptiveSolver",
    "AbstractAdaptiveStepSizeController",
    "AbstractAdjoint",
    "AbstractESDIRK",
    "AbstractGlobalInterpolation",
    "AbstractImplicitSolver",
    "AbstractPath",
    "AbstractProgressMeter",
    "AbstractSolver",
    "AbstractStepSizeController",
    "AbstractTerm",
    "Auto",
    "BackendCheck",
    "BackendReport",
    "BacksolveAdjoint",
    "Banded",
    "Bosh3",
    "ButcherTableau",
    "ClipStepSizeController",
    "ConstantStepSize",
    "CubicInterpolation",
    "DenseInterpolation",
    "DirectAdjoint",
    "Dopri5",
    "Dopri8",
    "Euler",
    "Event",
    "Finding",
    "ForwardMode",
    "ForwardSensitivity",
    "HalfSolver",
    "Heun",
    "ImplicitAdjoint",
    "ImplicitEuler",
    "InterpolatingAdjoint",
    "KenCarp3",
    "KenCarp4",
    "KenCarp5",
    "Kvaerno3",
    "Kvaerno4",
    "Kvaerno5",
    "LinearInterpolation",
    "Midpoint",
    "MultiTerm",
    "NoProgressMeter",
    "ODETerm",
    "PIDController",
    "Radau5",
    "Ralston",
    "RecursiveCheckpointAdjoint",
    "Rodas3P",
    "Rodas4P",
    "Rodas5P",
    "SaveAt",
    "SemiImplicitEuler",
    "Sil3",
    "Solution",
    "SolverError",
    "StepTo",
    "SubSaveAt",
    "Tally",
    "TextProgressMeter",
    "TqdmProgressMeter",
    "Tsit5",
    "Vern7",
    "Vern9",
    "VeryChord",
    "adjoint_rms_seminorm",
    "analysis",
    "backward_hermite_coefficients",
    "check_backends",
    "diffeqsolve",
    "doses",
    "ensemble",
    "errors",
    "find_sparsity",
    "is_event",
    "is_okay",
    "is_successful",
    "linalg",
    "linear_interpolation",
    "plot",
    "rectilinear_interpolation",
    "runge_kutta",
    "solve",
    "steady_state_event",
    "tally",
    "with_stepsize_controller_tols",
]

if not _typing.TYPE_CHECKING:  # a type checker would take any name for a good one

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _absent.missing(name)
