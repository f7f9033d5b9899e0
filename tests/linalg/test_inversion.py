"""The inverse that a small stiff step multiplies by."""

import jax
import numpy as np
import pytest

from isocline.linalg.systems.inversion import gauss_jordan


@pytest.mark.thorough
@pytest.mark.parametrize("n", [1, 2, 5, 12, 13])
def test_it_matches_numpy_whichever_rows_hold_the_pivots(n):
    matrices = np.random.default_rng(n).normal(size=(20, n, n))
    matrices[0] = np.roll(np.eye(n), 1, axis=0)
    inverses, pivots = jax.jit(jax.vmap(gauss_jordan))(matrices)
    np.testing.assert_allclose(inverses, np.linalg.inv(matrices), rtol=1e-8, atol=1e-10)
    np.testing.assert_allclose(abs(np.prod(pivots, axis=1)), abs(np.linalg.det(matrices)), 1e-9)
