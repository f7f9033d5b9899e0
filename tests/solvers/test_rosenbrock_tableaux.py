"""A new Rosenbrock method is served if its coefficients are right, and refused by name if not."""

import numpy as np
import pytest

import isocline as iso
from isocline.solvers.rosenbrock import AbstractRosenbrock
from isocline.solvers.tableaux import rosenbrock

from ..support import close

# Sandu et al. (1997), Atmos. Environ. 31, 3459-3472, with a quadratic interpolant.
RODAS3 = {
    **dict(stages=4, order=3, embedded_order=2, dense_order=2, gamma=0.5),
    "a": [[0, 0, 0, 0], [0, 0, 0, 0], [2, 0, 0, 0], [2, 0, 1, 0]],
    "C": [[0, 0, 0, 0], [4, 0, 0, 0], [1, -1, 0, 0], [1, -1, -8 / 3, 0]],
    **dict(c=[0, 0, 1, 1], d=[0.5, 1.5, 0, 0], b=[2, 0, 1, 1], e=[0, 0, 0, 1], H=[[3, -1, 0, 0]]),
}
# The implicit midpoint rule, linearised. Its embedded method is of order 0.
MIDPOINT = {
    **dict(stages=1, order=2, embedded_order=0, dense_order=1, gamma=0.5),
    **dict(a=[[0]], C=[[0]], c=[0], d=[0.5], b=[2], e=[1], H=[[0]]),
}


def test_a_method_with_a_quadratic_interpolant(monkeypatch):
    class Rodas3(AbstractRosenbrock):
        _method = "a method of the tests"

    monkeypatch.setattr(rosenbrock, "read_method", lambda name: RODAS3)
    ts = np.linspace(0, 2, 9)
    solution = iso.solve(lambda t, y, _: -y * y, 1.0, ts, solver=Rodas3(), rtol=1e-6)
    close(solution.ys, 1 / (1 + ts), 1e-5)


@pytest.mark.parametrize(
    "change, fault",
    [
        ({"C": [*RODAS3["C"][:3], [1, -1, 8 / 3, 0]]}, "`order` is 3, but its coefficients give 2"),
        ({"C": [[0] * 4, [-4, 0, 0, 0], *RODAS3["C"][2:]]}, "`d` does not follow"),
        ({"a": [*RODAS3["a"][:3], [2, 0, 0, 0]]}, "not stiffly accurate"),
        ({"b": [2, 0, -1, 1]}, "`order` is 3"),
        ({"e": [0.1, 0, 0, 1]}, "`embedded_order` is 2"),
        ({"e": [0, 0, 0, 0]}, "`embedded_order` is 2, but its coefficients give 3"),
        ({"e": [0, 0, 0]}, "`e` does not have the shape"),
        ({"H": [[3, 1, 0, 0]]}, "`dense_order` is 2"),
        (MIDPOINT, "not stiffly accurate"),
    ],
)
def test_a_wrong_file_is_refused(change, fault):
    with pytest.raises(ValueError, match=fault):
        rosenbrock.check_rosenbrock(RODAS3 | change)
