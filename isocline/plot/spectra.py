"""Eigenvalues over a region of stability."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..analysis import stability_function
from ..solvers.base import AbstractSolver
from .figures import Axes, axes_or_new

_GRID = 400
_NOISE_SHARE = 1e-14  # of the largest eigenvalue
_LOG_SPREAD = 30  # values this far apart get a logarithmic axis


def eigenvalues(
    values: Any, solver: AbstractSolver | None = None, step: ArrayLike = 1.0, ax: Axes = None
) -> Axes:
    """Eigenvalues times a `step`, over the region in which `solver` is stable.

    Args:
        values: An array, or a result of `isocline.analysis` that has `.eigenvalues`.
        solver: A one-step method. Without one, the left half-plane is shaded.
        step: The size of the step; or for a series of spectra, one size for each.
        ax: Where to draw.
    """
    values, step = np.asarray(getattr(values, "eigenvalues", values), complex), np.asarray(step)
    with np.errstate(invalid="ignore"):
        z = (values * step.reshape(step.shape + (1,) * (values.ndim - step.ndim))).ravel()
    z = z[np.isfinite(z)]
    noise = _NOISE_SHARE * np.abs(z).max(initial=0)
    growth = jnp.exp if solver is None else stability_function(solver)
    # Room for an explicit method's whole region.
    reach = 0 if solver is None else 1.15 * (solver.stability_limit or 6)
    height = max(reach, 1.15 * np.abs(z.imag).max(initial=0))
    left, right = (
        min(-reach, 1.15 * z.real.min(initial=0)),
        max(reach / 2, 1.15 * z.real.max(initial=0)),
    )
    unit = reach or np.abs(z[np.abs(z) > noise]).min(initial=max(-left, right, height) or 1)
    right, left, height = max(right, unit / 2), min(left, -unit), max(height, unit)

    ax, axes = axes_or_new(ax), []
    for set_scale, low, high in ((ax.set_xscale, left, right), (ax.set_yscale, -height, height)):
        if max(-low, high) > _LOG_SPREAD * unit:
            low, high = 2 * low, 2 * high
            set_scale("symlog", linthresh=10 ** np.ceil(np.log10(unit)), linscale=2)
        axes.append(
            unit * np.sinh(np.linspace(np.arcsinh(low / unit), np.arcsinh(high / unit), _GRID))
        )
    x, y = np.meshgrid(*axes)
    excess = (
        x
        if solver is None
        else np.nan_to_num(np.minimum(np.abs(np.asarray(growth(x + 1j * y))), 2), nan=2) - 1
    )
    ax.contourf(x, y, excess, [min(excess.min(), -1) - 1, 0], colors="C0", alpha=0.2)
    ax.contour(x, y, excess, [0], colors="C0", linewidths=1)
    ax.fill(
        [],
        [],
        "C0",
        alpha=0.2,
        label="decaying" if solver is None else f"{_name(solver)} is stable",
    )
    is_outside = z.real > noise if solver is None else np.abs(np.asarray(growth(z))) > 1 + 1e-6
    for own, style, name in (
        (~is_outside, "k.", "damped or neutral"),
        (is_outside, "C3x", "amplified"),
    ):
        if own.any():
            ax.plot(z[own].real, z[own].imag, style, label=name)
    if ax.get_xscale() == "symlog":
        ax.xaxis.get_major_locator().set_params(numticks=6)
    ax.axhline(0, color="0.6", linewidth=0.5)
    ax.axvline(0, color="0.6", linewidth=0.5)
    symbol = "λ" if solver is None and np.all(step == 1) else "hλ"
    ax.set(
        xlim=axes[0][[0, -1]], ylim=axes[1][[0, -1]], xlabel=f"Re {symbol}", ylabel=f"Im {symbol}"
    )
    ax.legend(loc="upper left")
    return ax


def _name(solver: AbstractSolver) -> str:
    name = type(solver).__name__
    return "The method" if name.startswith("_") else name
