"""What `vmap`, `shard_map` and tracing ask of a loop, kept out of the numerical code."""

from ..native.jaxprs import equations
from . import native_rules
from .analytic import frechet
from .arguments import (
    accepted_keywords,
    as_any_array,
    as_flag,
    as_integer,
    as_time_array,
    integer_field,
    one_of,
    require_arguments,
    require_instance,
    require_real,
)
from .arrays import all_finite, pseudo_random_like, reduce_last, spread_share
from .batching import (
    batch_any,
    batch_mask,
    batch_min,
    select,
    stop_gradient_unless,
)
from .cache import call_compiled
from .fences import fence, fence_if_long
from .implicit import (
    differentiated_as,
    implicit,
    implicit_in,
    linear_solve,
    standard_promotion,
    straight_through,
    tainted,
    transpose_of,
)
from .lanes import in_lanes
from .layouts import by_columns
from .limits import Limit, attainable, epsilon, limit, nan_to_num, tiny
from .loops import cond_any, if_needed, masked_loop, repeat, scan, shortcut, while_loop
from .named import Named
from .precision import full_precision, is_product, matmul
from .primitives import FUSES_LOOPS, is_outside_transformations, is_tracer
from .programs import has_io_callback, if_possible
from .rows import row, set_row
from .sharding import axes_in, vary, vary_like, varying_axes
from .tracing import Traced
from .waits import masked_cond, unbranched_on_gpu

__all__ = [
    "FUSES_LOOPS",
    "Limit",
    "Named",
    "Traced",
    "accepted_keywords",
    "all_finite",
    "axes_in",
    "batch_any",
    "as_any_array",
    "as_flag",
    "as_integer",
    "as_time_array",
    "attainable",
    "by_columns",
    "call_compiled",
    "differentiated_as",
    "epsilon",
    "equations",
    "fence",
    "fence_if_long",
    "frechet",
    "shortcut",
    "spread_share",
    "stop_gradient_unless",
    "full_precision",
    "has_io_callback",
    "if_possible",
    "if_needed",
    "implicit",
    "implicit_in",
    "in_lanes",
    "integer_field",
    "pseudo_random_like",
    "is_outside_transformations",
    "is_product",
    "is_tracer",
    "batch_min",
    "limit",
    "linear_solve",
    "masked_cond",
    "masked_loop",
    "matmul",
    "nan_to_num",
    "native_rules",
    "one_of",
    "reduce_last",
    "repeat",
    "require_arguments",
    "require_instance",
    "require_real",
    "row",
    "scan",
    "select",
    "set_row",
    "standard_promotion",
    "batch_mask",
    "tiny",
    "transpose_of",
    "straight_through",
    "tainted",
    "unbranched_on_gpu",
    "vary",
    "vary_like",
    "varying_axes",
    "while_loop",
    "cond_any",
]
