"""The rules that move, join and multiply entries against XLA, on each side of each size switch."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ..support import sliced
from .support import FORMS, assert_agrees, compiled, sample, spoiled

SHAPES = [(1, 1), (0, 3), (3, 0), (2, 2), (1, 5), (6, 6), (7, 6), (2, 7), (9, 1), (8, 8), (11, 29)]
DTYPES = ["float64", "float32", "int32", "uint8", "bool", "complex128"]
PERMUTES = jax.__version_info__ >= (0, 12)


def each_shape_and_type(*quick):
    return sliced("shape, dtype", list(itertools.product(SHAPES, DTYPES)), quick=quick)


def padded(*config):
    def pad(x, y):
        own = [c if n > 1 else (1, 0, 1) for c, n in zip(config, x.shape)]
        return lax.pad(x, y.ravel()[0] if y.size else np.ones((), x.dtype), own)

    return pad


MOVES = {
    "transpose": lambda x, y: (x.T, jnp.stack([x, y]).transpose(2, 0, 1)),
    "reshape": lambda x, y: (x.ravel(), x.T.reshape(x.shape), x[:, None].squeeze(1)),
    "reshape in another order": lambda x, y: lax.reshape(x, (x.size,), (1, 0)),
    "reverse": lambda x, y: (x[::-1], jnp.flip(y), jnp.flip(x.ravel())),
    "slice": lambda x, y: (x[1:], x[:, 1::2], y[::3, :-1], x[-1:, -1:], x.ravel()[2:].T),
    "broadcast": lambda x, y: [
        lax.broadcast_in_dim(x, (2, len(x), 3, x.shape[1]), (1, 3)),
        lax.broadcast_in_dim(y, (*y.shape, 5), (0, 1)).reshape(-1)[::2],
        jnp.broadcast_to(x[:1, :1], (9, 9)) if x.size else x,
    ],
    "broadcast and transpose": lambda x, y: [
        lax.broadcast_in_dim(x, (x.shape[1], n, len(x)), (2, 0)) for n in (1, 2) if PERMUTES
    ],
    "concatenate": lambda x, y: (jnp.vstack([x, y[:0], y]), jnp.hstack([x[:, :1], y, x * x])),
    "stack": lambda x, y: [jnp.stack([x, y, jnp.ones_like(x)], axis) for axis in range(3)],
    "split": lambda x, y: jnp.split(x, [0, x.shape[1] // 2], axis=1),
    "unstack": lambda x, y: jnp.unstack(jnp.stack([x, y], 1), axis=1),
    "tile": lambda x, y: (jnp.tile(x, (2, 3)), jnp.repeat(y, 2, axis=1)),
    "pad": padded((1, 2, 0), (0, 3, 0)),
    "pad inside": padded((0, 0, 1), (2, 1, 2)),
    "cut by padding": padded((-1, 1, 1), (1, -2, 0)),
    "iota": lambda x, y: [lax.broadcasted_iota((x + 1).dtype, x.shape, axis) for axis in (0, 1)],
    "triangle": lambda x, y: jnp.tril(x),
    "roll": lambda x, y: jnp.roll(x, 2, 1),
    "unchanged": lambda x, y: (x, x, jnp.copy(y), lax.optimization_barrier((x * y, y))),
    "empty": lambda x, y: lax.empty(x.shape, x.dtype),
}


def reductions(dtype):
    kind = np.dtype(dtype).kind
    names = {"c": "sum", "b": "or and xor max min", "f": "sum prod max min"}
    cases = {}
    for name in names.get(kind, "sum prod max min or and xor").split():
        for axes in [(), (0,), (1,), (0, 1)]:
            cases[f"{name} {axes}"] = lambda x, name=name, axes=axes: (
                getattr(lax, f"reduce_{name}")(x, axes) if x.size or name[0] != "m" else x
            )
    for name in {"c": "sum", "b": ""}.get(kind, "sum prod max min").split():
        for axis, reverse in [(0, True), (1, False)]:
            cases[f"cum{name} {axis}"] = lambda x, name=name, own=(axis, reverse): getattr(
                lax, f"cum{name}"
            )(x, *own)
    cases["three axes"] = lambda x: [jnp.stack([x, x * x], 1).sum(a) for a in [1, (0, 2), (0, 1)]]
    if kind != "c":
        cases["arg"] = lambda x: [
            (x.argmax(axis), x.argmin(axis)) for axis in (0, 1) if x.shape[axis]
        ]
        cases["sort"] = lambda x: (jnp.sort(x, 0), jnp.argsort(x, 1), jnp.argsort(x.ravel()))
        cases["two keys"] = lambda x: lax.sort((x > 0, x, x[::-1] * 1j), num_keys=2)[:2]
    return cases


PRODUCTS = {
    "matrices": lambda x, y: (x @ y.T, x.T @ y),
    "with vectors": lambda x, y: (x @ y.sum(0), y.sum(1) @ x, jnp.einsum("ij,i", x, y.sum(1))),
    "inner": lambda x, y: (jnp.vdot(x, y), jnp.tensordot(x, y.T, ((0, 1), (1, 0)))),
    "outer": lambda x, y: lax.dot_general(x[:2], y[:, :3], (((), ()), ((), ()))),
    "batched": lambda x, y: [
        lax.dot_general(x, y, (((1,), (1,)), ((0,), (0,)))),
        lax.dot_general(x, y, (((0,), (0,)), ((1,), (1,)))),
        jnp.einsum("ibj,jbk->bik", jnp.stack([x, y], 1), jnp.stack([y.T, x.T], 1)),
    ],
    "widened": lambda x, y: jnp.dot(x, y.T, preferred_element_type=(x * np.float64(1)).dtype),
}


@pytest.mark.thorough
@each_shape_and_type(
    ((0, 3), "float64"),
    ((2, 2), "float32"),
    ((7, 6), "complex128"),
    ((11, 29), "float64"),
)
def test_moves(shape, dtype):
    assert_agrees(MOVES, spoiled(sample(shape, dtype)), sample(shape, dtype, 1), forms=FORMS[:4])


@pytest.mark.thorough
@each_shape_and_type(
    ((3, 0), "float64"),
    ((6, 6), "float64"),
    ((2, 7), "bool"),
    ((9, 1), "int32"),
    ((8, 8), "complex128"),
    ((11, 29), "float32"),
)
def test_reductions(shape, dtype):
    assert_agrees(reductions(dtype), spoiled(sample(shape, dtype)))


@each_shape_and_type(
    ((0, 3), "float64"),
    ((2, 2), "float64"),
    ((1, 5), "complex128"),
    ((11, 29), "float32"),
)
def test_products(shape, dtype):
    assert_agrees(PRODUCTS, sample(shape, dtype), sample(shape, dtype, 1), forms=FORMS)


@pytest.mark.parametrize("n", [3, 20])
def test_products_with_a_sparse_constant(n):
    matrix = sample((n + 1, n), "float64") * (sample((n + 1, n), "int32", 1) == 0)

    def products(x):
        return matrix @ x[0], matrix @ x.T, x @ matrix.T, x[1] @ matrix[1:], (0 * matrix) @ x[0]

    assert_agrees(products, sample((2, n), "float64", 2))


def test_a_constant_matrix_spoils_the_rows_that_use_an_entry_or_else_all():
    matrix = np.eye(9)[:8]
    used, unused = (np.where(np.arange(9) == k, np.inf, 1.0) for k in (2, 8))
    first, second = compiled(lambda x, y: (matrix @ x, matrix @ y), used, unused)
    np.testing.assert_array_equal(first, used[:8])
    assert np.isnan(second).all()


def convolutions(x, weights):
    channels_last = x.transpose(0, 2, 3, 1), weights.transpose(2, 3, 1, 0)
    layout = "NHWC", "HWIO", "NHWC"
    return [
        lax.conv(x, weights, (1, 1), "SAME"),
        lax.conv_general_dilated(x, weights, (2, 1), [(1, 0), (-1, 3)], (1, 2), (2, 1)),
        lax.conv_general_dilated(*channels_last, (1, 2), "VALID", dimension_numbers=layout),
        [jnp.convolve(x.ravel(), weights[0, 0, 0], mode) for mode in ("full", "same", "valid")],
    ]


@pytest.mark.parametrize("channels, dtype", [(1, "float64"), (3, "float32")])
def test_convolutions(channels, dtype):
    x, weights = sample((2, channels, 4, 9), dtype), sample((2, channels, 2, 3), dtype, 1)
    assert_agrees(convolutions, x, weights, forms=["arguments", "last constant"])


def test_a_long_range_is_computed():
    assert_agrees(lambda x: (jnp.arange(2**16 + 3) * x)[-9:], np.float64(2))


def systems(a, right):
    n = len(a)
    cases = {"lu": [lax.linalg.lu(own) for own in (a, a[1:], a[:, 1:], a[: n // 3 + 1])]}
    cases["solve"] = jnp.linalg.solve(a, right), jnp.linalg.solve(a, right[:, 0])
    dominant = a + 8 * n * jnp.eye(n, dtype=a.dtype)
    for flags in itertools.product([False, True], repeat=3):
        options = dict(zip(["left_side", "lower", "transpose_a"], flags))
        options |= dict(conjugate_a=flags[0] != flags[1], unit_diagonal=sum(flags) == 2)
        own = right if options["left_side"] else right.T
        cases[str(flags)] = lax.linalg.triangular_solve(dominant / (8 * n), own, **options)
    return cases


@sliced(
    "n, dtype",
    list(itertools.product([1, 2, 5, 8, 9, 19, 24], ["float32", "float64", "complex128"])),
    thorough=[(1, "float64"), (2, "complex128"), (19, "float32")],
)
def test_linear_systems(n, dtype):
    a = sample((n, n), dtype) + np.random.default_rng(0).normal(size=(n, n)).astype(dtype)
    assert_agrees(systems, a, sample((n, 3), dtype), ulps=4096)


def test_a_singular_matrix_is_factorised_as_by_lapack():
    a = np.array([[0.0, 1, 2], [0, 2, 4], [0, 4, 8]])
    assert_agrees(lambda a: (lax.linalg.lu(a), jax.scipy.linalg.det(jnp.kron(a, a))), a)
