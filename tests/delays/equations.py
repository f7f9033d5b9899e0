"""Delay equations with closed forms."""

import math

import jax.numpy as jnp


def negative_feedback(t, y, past, rate):
    return -rate * past[0]


def by_series(t, delay, rate, history, y0):
    """Its solution for a constant history, by the method of steps."""
    total = y0
    for k in range(1, 12):
        since, before = jnp.maximum(t - k * delay, 0), jnp.maximum(t - (k - 1) * delay, 0)
        total += (
            (-rate) ** k * (history * before**k + (y0 - history) * since**k) / math.factorial(k)
        )
    return total


def decaying(t, y, past, delays):
    """Its solution is exp(-t), if its history is."""
    return -jnp.mean(jnp.exp(-delays) * past)


def exponential(t, args):
    return jnp.exp(-t)


def steps_of(solution):
    return int(solution.stats["num_steps"])
