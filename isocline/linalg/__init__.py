"""Linear algebra that compiles, with its derivatives, for CPU, GPU and TPU.

Names, arguments and results are NumPy's, or SciPy's where NumPy has none. Every function takes
leading batch axes, and two more options:

- `method`: "native" is JAX's routine, "portable" is plain XLA operations, and "auto" takes the
  fastest right one for the platform.
- `throw`: whether a failure raises, where the platform can. If not, the failed member is NaN.

SciPy's `overwrite_a`, `overwrite_b`, `check_finite` and `lwork` are accepted and change nothing.
"""

from .core.failures import LinAlgError
from .functions.exponential import expm
from .functions.matrix_equations import solve_continuous_lyapunov, solve_sylvester
from .functions.square_root import sqrtm
from .orthogonal.least_squares import lstsq
from .orthogonal.polar import polar
from .orthogonal.qr import qr
from .orthogonal.svd import svd
from .sparse.gmres import GMRES
from .spectral.balancing import balance
from .spectral.general import eig, eig_condition, eigvals
from .spectral.hermitian import eigh, eigvalsh
from .spectral.hessenberg import hessenberg
from .spectral.schur import schur
from .systems.banded import solve_banded
from .systems.definite import cho_factor, cho_solve, cholesky
from .systems.determinant import det, slogdet
from .systems.general import inv, lu_factor, lu_solve, solve
from .systems.triangular import solve_triangular

__all__ = [
    "GMRES",
    "LinAlgError",
    "balance",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "det",
    "eig",
    "eig_condition",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "hessenberg",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "polar",
    "qr",
    "schur",
    "slogdet",
    "solve",
    "solve_banded",
    "solve_continuous_lyapunov",
    "solve_sylvester",
    "solve_triangular",
    "sqrtm",
    "svd",
]
