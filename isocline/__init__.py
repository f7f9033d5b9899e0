"""Isocline: fast ODE solvers for JAX that explain their failures."""

from . import errors, linalg
from .errors import RESULTS, SolverError, is_event, is_okay, is_successful
from .integrate.adjoints import (
    AbstractAdjoint,
    BacksolveAdjoint,
    DirectAdjoint,
    ForwardMode,
    ForwardSensitivity,
    InterpolatingAdjoint,
    RecursiveCheckpointAdjoint,
    adjoint_rms_seminorm,
)
from .integrate.controllers import (
    AbstractAdaptiveStepSizeController,
    AbstractStepSizeController,
    ConstantStepSize,
    PIDController,
    StepTo,
)
from .integrate.dense import DenseInterpolation
from .integrate.diffeqsolve import diffeqsolve
from .integrate.saveat import SaveAt, SubSaveAt
from .integrate.solution import Solution
from .integrate.solve import solve
from .integrate.sparsity import find_sparsity
from .linalg.sparse.structure import Banded
from .solvers.auto import Auto
from .solvers.base import AbstractAdaptiveSolver, AbstractSolver
from .solvers.bdf import BDF
from .solvers.esdirk import TRBDF2, AbstractESDIRK, ImplicitEuler, Kvaerno3, Kvaerno4, Kvaerno5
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
from .solvers.imex import KenCarp3, KenCarp4, KenCarp5, Sil3
from .solvers.implicit import AbstractImplicitSolver
from .solvers.multi_term import MultiTerm
from .solvers.radau import Radau5
from .solvers.root_finders import VeryChord, with_stepsize_controller_tols
from .solvers.rosenbrock import Rodas3P, Rodas4P, Rodas5P
from .solvers.terms import AbstractTerm, ODETerm

__all__ = [
    "BDF",
    "RESULTS",
    "AbstractAdaptiveSolver",
    "AbstractAdaptiveStepSizeController",
    "AbstractAdjoint",
    "AbstractESDIRK",
    "AbstractImplicitSolver",
    "AbstractSolver",
    "AbstractStepSizeController",
    "AbstractTerm",
    "Auto",
    "BacksolveAdjoint",
    "Banded",
    "Bosh3",
    "ConstantStepSize",
    "DenseInterpolation",
    "DirectAdjoint",
    "Dopri5",
    "Dopri8",
    "Euler",
    "ForwardMode",
    "ForwardSensitivity",
    "Heun",
    "ImplicitEuler",
    "InterpolatingAdjoint",
    "KenCarp3",
    "KenCarp4",
    "KenCarp5",
    "Kvaerno3",
    "Kvaerno4",
    "Kvaerno5",
    "Midpoint",
    "MultiTerm",
    "ODETerm",
    "PIDController",
    "Radau5",
    "Ralston",
    "RecursiveCheckpointAdjoint",
    "Rodas3P",
    "Rodas4P",
    "Rodas5P",
    "SaveAt",
    "Sil3",
    "Solution",
    "SolverError",
    "StepTo",
    "SubSaveAt",
    "TRBDF2",
    "Tsit5",
    "Vern7",
    "Vern9",
    "VeryChord",
    "adjoint_rms_seminorm",
    "diffeqsolve",
    "errors",
    "find_sparsity",
    "is_event",
    "is_okay",
    "is_successful",
    "linalg",
    "solve",
    "with_stepsize_controller_tols",
]
