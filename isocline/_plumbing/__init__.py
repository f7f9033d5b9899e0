"""What `vmap`, `shard_map` and tracing ask of a loop, kept out of the numerical code."""

from .batching import any_member, select, this_member, when
from .indexing import row, set_row
from .sharding import vary, vary_like, varying_axes
from .tracing import Traced, equations, full_precision

__all__ = [
    "Traced",
    "any_member",
    "equations",
    "full_precision",
    "row",
    "select",
    "set_row",
    "this_member",
    "vary",
    "vary_like",
    "varying_axes",
    "when",
]
