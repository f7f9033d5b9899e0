"""Diffrax's names that Isocline does not have, and what to use in their place."""

import sys

_ADVICE = {
    "Use `GeneralShARK` for any Stratonovich noise, or `QUICSORT` for the Langevin terms.": """
        AbstractFosterLangevinSRK AbstractSRK StochasticButcherTableau""",
    "Use `DiagonalControlTerm`, which takes the same arguments.": "WeaklyDiagonalControlTerm",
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
