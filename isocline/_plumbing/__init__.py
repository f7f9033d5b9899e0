"""What `vmap`, `shard_map` and tracing ask of a loop, kept out of the numerical code."""

from .analytic import frechet
from .arrays import all_finite, irregular, reduce_last, row, set_row
from .batching import any_member, repeat, select, this_member, when
from .implicit import (
    differentiated_as,
    implicit,
    implicit_in,
    linear_solve,
    standard_promotion,
    transpose_of,
)
from .lanes import in_lanes
from .sharding import vary, vary_like, varying_axes
from .tracing import Traced, equations, full_precision, require_arguments

__all__ = [
    "Traced",
    "all_finite",
    "any_member",
    "differentiated_as",
    "equations",
    "frechet",
    "full_precision",
    "implicit",
    "implicit_in",
    "in_lanes",
    "irregular",
    "linear_solve",
    "reduce_last",
    "repeat",
    "require_arguments",
    "row",
    "select",
    "set_row",
    "standard_promotion",
    "this_member",
    "transpose_of",
    "vary",
    "vary_like",
    "varying_axes",
    "when",
]
