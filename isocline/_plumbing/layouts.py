"""Keeping a matrix in the order in which LAPACK reads it.

XLA lays out the result of a branch by rows. Factors that a branch merely keeps would be turned over
on the way in, and back on the way out.
"""

from typing import Any

from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from .primitives import is_exported, is_split, lower_fun, primitive


def by_columns(matrix: Array) -> Array:
    """`matrix`. On a CPU, and outside `vmap`, its columns are contiguous."""
    return _by_columns_p.bind(matrix)


def _lower_for_cpu(context: Any, matrix: Any) -> Any:
    if is_exported(context) or is_split(context):
        return [matrix]
    return lower_fun(lambda x: with_layout_constraint(x, Layout((1, 0))), False)(context, matrix)


_by_columns_p = primitive(
    "by_columns",
    lambda x: x,
    lambda x: x,
    cpu_lowering=_lower_for_cpu,
    batch=lambda matrices, axes: (*matrices, *axes),
    jvp=(lambda tangent, _: tangent,),
)
