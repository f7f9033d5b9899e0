"""From a model to its stability: spectra, steady states, orbits and exponents.

Each function takes pytree states, works under `jit`, `vmap` and `grad`, and takes `throw` as a
solve does. Its result has a code in `.result`, and `.explain()` and `.check()`.
"""

from .branches import Bifurcations, Branch, continuation
from .lyapunov import LyapunovExponents, lyapunov_exponents
from .orbits import PeriodicOrbit, periodic_orbit
from .spectra import Spectrum, spectrum
from .stability import StabilityFunction, stability_function
from .steady import SteadyState, steady_state
from .time_scales import Stiffness, stiffness

__all__ = [
    "Bifurcations",
    "Branch",
    "LyapunovExponents",
    "PeriodicOrbit",
    "Spectrum",
    "StabilityFunction",
    "SteadyState",
    "Stiffness",
    "continuation",
    "lyapunov_exponents",
    "periodic_orbit",
    "spectrum",
    "stability_function",
    "steady_state",
    "stiffness",
]
