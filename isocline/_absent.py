"""Diffrax's names that Isocline does not have, and what to use in their place."""

import sys

_ADVICE = {
    "Isocline solves ordinary differential equations only. For stochastic ones, use Diffrax.": """
        ALIGN AbstractBrownianIncrement AbstractBrownianPath AbstractFosterLangevinSRK
        AbstractItoSolver AbstractSRK AbstractSpaceTimeLevyArea AbstractSpaceTimeTimeLevyArea
        AbstractStratonovichSolver BrownianIncrement EulerHeun GeneralShARK ItoMilstein QUICSORT SEA
        SPaRK SRA1 ShARK ShOULD SlowRK SpaceTimeLevyArea SpaceTimeTimeLevyArea
        StochasticButcherTableau StratonovichMilstein UnderdampedLangevinDiffusionTerm
        UnderdampedLangevinDriftTerm UnsafeBrownianPath VirtualBrownianTree""",
    "For a smooth control, multiply by `control.derivative(t)` in an `ODETerm`. For noise, use "
    "Diffrax.": "ControlTerm WeaklyDiagonalControlTerm",
    "Use `runge_kutta(ButcherTableau(...))`.": """
        AbstractDIRK AbstractERK AbstractRungeKutta AbstractSDIRK CalculateJacobian""",
    "For a split field, use `KenCarp3`, `KenCarp4`, `KenCarp5` or `Sil3`.": "MultiButcherTableau",
    "Step by hand with `solver.init` and `solver.step`.": "AbstractWrappedSolver",
    "Every solver has its own interpolant: use `SaveAt(dense=True)`, or by hand its "
    "`interpolation_cls`.": """
        AbstractLocalInterpolation FourthOrderPolynomialInterpolation LocalLinearInterpolation
        ThirdOrderHermitePolynomialInterpolation""",
    "Use `event=Event(cond_fn)`.": "AbstractDiscreteTerminatingEvent DiscreteTerminatingEvent",
    "Use `event=Event(steady_state_event())`.": "SteadyStateEvent",
    "Use `Midpoint`, or for a Hamiltonian system `SemiImplicitEuler`.": "LeapfrogMidpoint",
    "Use `Heun`. The default adjoint is exact, in bounded memory.": "ReversibleHeun",
    "The docstring of each method names its source.": "citation citation_rules",
}
ABSENT = {name: advice for advice, names in _ADVICE.items() for name in names.split()}


def missing(name: str) -> Exception:
    """The error for a name that the package lacks, to be raised by its `__getattr__`."""
    if name not in ABSENT:
        return AttributeError(f"module 'isocline' has no attribute {name!r}")
    # `from isocline import ...` would replace the message of an AttributeError with its own.
    is_import = sys._getframe(2).f_code.co_name == "_handle_fromlist"
    kind = ImportError if is_import else AttributeError
    return kind(f"Diffrax's `{name}` is not in Isocline. {ABSENT[name]}")
