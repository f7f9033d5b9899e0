"""Why a routine failed, in words, and the exception that says so."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import RESULTS, SolverError


class LinAlgError(SolverError, np.linalg.LinAlgError):
    """A failure of `isocline.linalg` raised from Python. NumPy's handlers catch it too."""


class _Failure(NamedTuple):
    result: RESULTS
    message: str  # a template over the names of the first, second and last argument


_FAILURES: list[_Failure] = []


def _failure(result: RESULTS, message: str) -> np.int32:
    _FAILURES.append(_Failure(result, message))
    return np.int32(len(_FAILURES) - 1)


NONE = _failure(RESULTS.successful, "")
_NOT_FINITE = "is not finite: it holds NaN or infinity. Look at what computed it."
MATRIX_NOT_FINITE = _failure(RESULTS.nonfinite_input, "`{first}` " + _NOT_FINITE)
SECOND_NOT_FINITE = _failure(RESULTS.nonfinite_input, "`{second}` " + _NOT_FINITE)
RIGHT_NOT_FINITE = _failure(RESULTS.nonfinite_input, "`{last}` " + _NOT_FINITE)
OVERFLOW = _failure(
    RESULTS.nonfinite,
    "the result is not finite: it overflowed. Rescale `{first}` or use a wider dtype; for a "
    "determinant, use `slogdet`.",
)
SINGULAR = _failure(
    RESULTS.singular,
    "`{first}` is singular to working precision. Remove the dependent equations, or use `lstsq`.",
)
NO_SQUARE_ROOT = _failure(
    RESULTS.singular,
    "`{first}` is singular or nearly so, and no accurate square root was found: a defective zero "
    "eigenvalue has none. Add a small multiple of the identity.",
)
NOT_POSITIVE_DEFINITE = _failure(
    RESULTS.not_positive_definite,
    "`{first}` is not positive definite. If rounding made it so, add a small multiple of the "
    "identity; otherwise use `solve` or `eigh`.",
)
PENCIL_NOT_DEFINITE = _failure(
    RESULTS.not_positive_definite,
    "`{second}` is not positive definite to working precision. If rounding made it so, add a small "
    "multiple of the identity; otherwise use `eig(solve({second}, {first}))`.",
)
SINGULAR_SYLVESTER = _failure(
    RESULTS.singular,
    "the equation is singular to working precision: within rounding, `{first}` and `-{second}` "
    "share an eigenvalue. Shift one by a multiple of the identity, or use a wider dtype.",
)
SINGULAR_LYAPUNOV = _failure(
    RESULTS.singular,
    "the equation is singular to working precision: within rounding, an eigenvalue of `{first}` "
    "lies on the imaginary axis, or mirrors another in it. Shift `{first}` by a multiple of the "
    "identity, or use a wider dtype.",
)
INSEPARABLE = _failure(
    RESULTS.singular,
    "`sort` parts eigenvalues of `{first}` that are too ill-conditioned to be swapped. Select all "
    'of a cluster or none of it, or use `output="complex"`.',
)
NOT_CONVERGED = _failure(
    RESULTS.not_converged,
    "the iteration has not converged within its limit of sweeps. Try another `method` or a wider "
    "dtype, and please report `{first}`.",
)
INVALID_PIVOTS = _failure(
    RESULTS.invalid_input,
    "`piv` holds an index outside the matrix. Pass the pivots that `lu_factor` returned, which "
    "count from zero.",
)


def if_else(failed: Array, cause: Any, otherwise: Any = NONE) -> Array:
    return jnp.where(failed, cause, otherwise)


def messages(function: str, arguments: list[str]) -> list[str]:
    """The message for each cause."""
    names = {"first": arguments[0], "second": arguments[:2][-1], "last": arguments[-1]}
    return [f"`linalg.{function}`: {failure.message.format(**names)}" for failure in _FAILURES]


def raise_if_failed(causes: np.ndarray, function: str, arguments: list[str]) -> None:
    if not causes.any():
        return
    members = np.argwhere(causes)
    cause = causes[tuple(members[0])]
    message = messages(function, arguments)[cause]
    if causes.ndim:
        where = ", ".join(map(str, members[0]))
        message += f" This is batch member {where}; {len(members)} of {causes.size} failed."
    codes = (failure.result for failure in _FAILURES)
    raise LinAlgError(message, jax.tree.map(lambda *values: np.array(values)[causes], *codes))
