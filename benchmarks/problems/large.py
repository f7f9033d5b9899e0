"""The Brusselators at other sizes, and a preconditioner for the periodic one."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from .definitions import PROBLEMS, Problem, brusselator_1d_start, brusselator_2d_start


def resized(name: str, points: int) -> Problem:
    """With that many points along each side. It has no reference solution."""
    start = {"brusselator_1d": brusselator_1d_start, "brusselator_2d": brusselator_2d_start}[name]
    return dataclasses.replace(PROBLEMS[name], y0=start(points))


def diffusion_preconditioner(v, t, y, args, h_gamma):
    """Solves with the diffusion of `brusselator_2d` alone, which the Fourier modes diagonalise."""
    n = round((v.size / 2) ** 0.5)
    along = n**2 * (2 * np.cos(2 * np.pi * np.arange(n) / n) - 2)
    rates = args[2] * (along[None, :, None] + along[None, None, : n // 2 + 1])
    return jnp.fft.irfft2(jnp.fft.rfft2(v.reshape(2, n, n)) / (1 - h_gamma * rates), (n, n)).ravel()
