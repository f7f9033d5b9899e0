"""What `vmap`, `shard_map` and tracing ask of a loop, kept out of the numerical code."""

from .arrays import all_finite, reduce_last, row, set_row
from .batching import any_member, select, this_member, when
from .sharding import vary, vary_like, varying_axes
from .tracing import Traced, equations, full_precision

__all__ = [
    "Traced",
    "all_finite",
    "any_member",
    "equations",
    "full_precision",
    "reduce_last",
    "row",
    "select",
    "set_row",
    "this_member",
    "vary",
    "vary_like",
    "varying_axes",
    "when",
]
