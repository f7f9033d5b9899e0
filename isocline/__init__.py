"""Isocline: fast differential equation solvers for JAX that explain their failures."""

import typing as _typing

from . import _absent, _moved, analysis, errors, linalg, plot, sbml  # noqa: F401
from .boundary.solution import BVPSolution
from .boundary.solve import solve_bvp
from .citations import citation, citation_rules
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
from .integrate.solve_dde import solve_dde
from .linalg.sparse.structure import Banded
from .nonlinear.root_finders import VeryChord, with_stepsize_controller_tols
from .paths import (
    AbstractBrownianIncrement,
    AbstractBrownianPath,
    AbstractGlobalInterpolation,
    AbstractPath,
    AbstractSpaceTimeLevyArea,
    AbstractSpaceTimeTimeLevyArea,
    BrownianIncrement,
    CubicInterpolation,
    LinearInterpolation,
    SpaceTimeLevyArea,
    SpaceTimeTimeLevyArea,
    UnsafeBrownianPath,
    VirtualBrownianTree,
    backward_hermite_coefficients,
    linear_interpolation,
    rectilinear_interpolation,
)
from .portability import BackendCheck, BackendReport, Finding, check_backends
from .solvers.auto import Auto
from .solvers.base import (
    AbstractAdaptiveSolver,
    AbstractItoSolver,
    AbstractSolver,
    AbstractStratonovichSolver,
)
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
from .solvers.stochastic.drift_implicit import DriftImplicitEuler, DriftImplicitMilstein
from .solvers.stochastic.langevin import ALIGN, QUICSORT, ShOULD
from .solvers.stochastic.milstein import EulerHeun, ItoMilstein, StratonovichMilstein
from .solvers.stochastic.reversible import LeapfrogMidpoint, ReversibleHeun
from .solvers.stochastic.runge_kutta import SEA, SRA1, GeneralShARK, ShARK, SlowRK, SPaRK
from .solvers.symplectic import SemiImplicitEuler
from .system.find_sparsity import find_sparsity
from .terms.base import AbstractTerm, ODETerm
from .terms.control import ControlTerm, DiagonalControlTerm
from .terms.langevin import UnderdampedLangevinDiffusionTerm, UnderdampedLangevinDriftTerm
from .terms.multi import MultiTerm

__version__ = "0.2.0"

__all__ = [
    "ALIGN",
    "BDF",
    "QUICSORT",
    "RESULTS",
    "SEA",
    "SRA1",
    "TRBDF2",
    "AbstractAdaptiveSolver",
    "AbstractAdaptiveStepSizeController",
    "AbstractAdjoint",
    "AbstractBrownianIncrement",
    "AbstractBrownianPath",
    "AbstractESDIRK",
    "AbstractGlobalInterpolation",
    "AbstractImplicitSolver",
    "AbstractItoSolver",
    "AbstractPath",
    "AbstractProgressMeter",
    "AbstractSolver",
    "AbstractSpaceTimeLevyArea",
    "AbstractSpaceTimeTimeLevyArea",
    "AbstractStepSizeController",
    "AbstractStratonovichSolver",
    "AbstractTerm",
    "Auto",
    "BVPSolution",
    "BackendCheck",
    "BackendReport",
    "BacksolveAdjoint",
    "Banded",
    "Bosh3",
    "BrownianIncrement",
    "ButcherTableau",
    "ClipStepSizeController",
    "ConstantStepSize",
    "ControlTerm",
    "CubicInterpolation",
    "DenseInterpolation",
    "DiagonalControlTerm",
    "DirectAdjoint",
    "Dopri5",
    "Dopri8",
    "DriftImplicitEuler",
    "DriftImplicitMilstein",
    "Euler",
    "EulerHeun",
    "Event",
    "Finding",
    "ForwardMode",
    "ForwardSensitivity",
    "GeneralShARK",
    "HalfSolver",
    "Heun",
    "ImplicitAdjoint",
    "ImplicitEuler",
    "InterpolatingAdjoint",
    "ItoMilstein",
    "KenCarp3",
    "KenCarp4",
    "KenCarp5",
    "Kvaerno3",
    "Kvaerno4",
    "Kvaerno5",
    "LeapfrogMidpoint",
    "LinearInterpolation",
    "Midpoint",
    "MultiTerm",
    "NoProgressMeter",
    "ODETerm",
    "PIDController",
    "Radau5",
    "Ralston",
    "RecursiveCheckpointAdjoint",
    "ReversibleHeun",
    "Rodas3P",
    "Rodas4P",
    "Rodas5P",
    "SPaRK",
    "SaveAt",
    "SemiImplicitEuler",
    "ShARK",
    "ShOULD",
    "Sil3",
    "SlowRK",
    "Solution",
    "SolverError",
    "SpaceTimeLevyArea",
    "SpaceTimeTimeLevyArea",
    "StepTo",
    "StratonovichMilstein",
    "SubSaveAt",
    "Tally",
    "TextProgressMeter",
    "TqdmProgressMeter",
    "Tsit5",
    "UnderdampedLangevinDiffusionTerm",
    "UnderdampedLangevinDriftTerm",
    "UnsafeBrownianPath",
    "Vern7",
    "Vern9",
    "VeryChord",
    "VirtualBrownianTree",
    "adjoint_rms_seminorm",
    "analysis",
    "backward_hermite_coefficients",
    "check_backends",
    "citation",
    "citation_rules",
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
    "sbml",
    "solve",
    "solve_bvp",
    "solve_dde",
    "steady_state_event",
    "tally",
    "with_stepsize_controller_tols",
]

if not _typing.TYPE_CHECKING:  # a type checker would take any name for a good one

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _absent.missing(name)
