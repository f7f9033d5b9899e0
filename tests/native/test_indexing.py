"""Computed indices against XLA, most of them out of range."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..support import sliced
from .support import FORMS, assert_agrees, awkward, sample


def indices(count, length, dtype, seed=0):
    rng = np.random.default_rng(seed)
    near = rng.integers(-length - 1, length + 2, count).astype(dtype)
    far = rng.choice(awkward(dtype), count)
    if dtype == "int64":  # JAX's gather may keep only the low 32 bits of a negative index
        far = np.maximum(far, -(2**31))
    return np.where(rng.random(count) < 0.3, far, near)


def windows(x, starts):
    """`lax` gets the indices as they are, with none wrapped around."""
    raw, results = dict(allow_negative_indices=False), []
    for shape in [
        (1, 1),
        (1, x.shape[1]),
        (len(x), 1),
        (0, 1),
        tuple((n + 1) // 2 for n in x.shape),
    ]:
        for corner in starts.reshape(-1, 2)[:3]:
            window = lax.dynamic_slice(x, corner, shape, **raw)
            results += window, lax.dynamic_update_slice(x, window * window, corner[::-1], **raw)
    return results


def gathers(x, i):
    axes = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
    sizes = tuple((n + 1) // 2 for n in x.shape)
    rows = jnp.resize(i, (len(x), 2))
    results = {"slices": jax.vmap(lambda k: lax.dynamic_slice_in_dim(x, k, 1))(i)}
    for mode in ("clip", "fill", "promise_in_bounds"):
        results[mode] = [
            x.at[i].get(mode=mode),
            x.at[:, i].get(mode=mode),
            x.at[i, i[::-1]].get(mode=mode, fill_value=1),
            lax.gather(x, i.reshape(-1, 2), axes, sizes, mode=mode),
            jax.vmap(lambda row, k, mode=mode: row.at[k].get(mode=mode))(x, rows),
        ]
    return results


def scatters(x, i):
    names = {"c": "add subtract", "b": "max min"}  # JAX adds no booleans
    names = names.get(x.dtype.kind, "add subtract multiply min max").split()
    first = names[0]
    axes = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
    blocks = jnp.resize(x, (len(i) // 2, *((n + 1) // 2 for n in x.shape)))
    rows, results = jnp.resize(i, (len(x), 2)), {}
    for mode in ("clip", "drop"):
        results[mode] = [
            # Which of two writes to one place wins is left open, so they write the same.
            x.at[i].set(x[0], mode=mode),
            x.at[i[0], i[1]].set(x[0, 0], mode=mode),
            *(getattr(x.at[:, i], name)(jnp.resize(x, len(i)), mode=mode) for name in names),
            getattr(lax, f"scatter_{first}")(x, i.reshape(-1, 2), blocks, axes, mode=mode),
            jax.vmap(lambda row, k, mode=mode: getattr(row.at[k], first)(row[0], mode=mode))(
                x, rows
            ),
            getattr(x.at[i[:0]], first)(x[0], mode=mode),
        ]
    return results


_SIZES = [
    ((1, 1), 2),
    ((2, 2), 4),
    ((5, 1), 2),
    ((6, 6), 6),
    ((3, 9), 2),
    ((2, 2), 14),
    ((9, 13), 22),
]
_TYPES = [("float64", "int64"), ("float32", "int32"), ("complex128", "uint32"), ("bool", "int8")]
_TYPES += [("int32", "uint64")]


@sliced(
    "shape, count, dtype, index_type",
    [(*size, *types) for size, types in itertools.product(_SIZES, _TYPES)],
    thorough=[
        ((2, 2), 4, "float32", "int32"),
        ((9, 13), 22, "float64", "int64"),
    ],
)
def test_indices_out_of_range(shape, count, dtype, index_type):
    cases = {"windows": windows, "gathers": gathers, "scatters": scatters}
    x, i = sample(shape, dtype), indices(count, max(shape), index_type)
    assert_agrees(cases, x, i, forms=FORMS[:1] + FORMS[2:])


@sliced("shape, count", _SIZES, quick=[((5, 1), 2)])
def test_known_indices_in_range(shape, count):
    i = np.random.default_rng(0).integers(min(shape), size=count)
    cases = {"gathers": gathers, "scatters": scatters}
    assert_agrees(cases, sample(shape, "float64"), i, forms=["constants", "last constant"])


def test_an_empty_operand():
    def cases(x, i):
        taken = x.T.at[i].get(mode="fill"), jnp.take(x, i[:0], axis=0)
        return taken, x.at[i].add(1.0), lax.dynamic_slice(x, i, (0, 2)), jnp.sum(x[:, i], 0)

    assert_agrees(cases, np.zeros((0, 3)), np.array([1, 7]))
