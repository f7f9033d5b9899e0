"""Each elementwise rule against XLA, on every pair of awkward values."""

import functools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry2x32_p

from ..support import sliced
from .support import FORMS, assert_agrees, awkward, compiled, differences, sample, together

INTEGERS = [f"{kind}int{bits}" for kind in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["bool", *INTEGERS, "float32", "float64"]


def unary(names):
    own = [name for name in names.split() if hasattr(lax, name)]
    return {name: lambda x, y, name=name: getattr(lax, name)(x) for name in own}


def binary(names):
    return {name: getattr(lax, name) for name in names.split()}


def powers(*exponents):
    return {f"x**{n}": lambda x, y, n=n: lax.integer_pow(x, n) for n in exponents}


def conversions(*dtypes):
    return {f"to {own}": lambda x, y, own=own: lax.convert_element_type(x, own) for own in dtypes}


def total_order(name):
    return lambda x, y: getattr(lax, f"{name}_to_p").bind(x, y)


def exact_cases(dtype):
    """Those whose results are the same to the last bit."""
    kind, width = np.dtype(dtype).kind, np.dtype(dtype).itemsize
    cases = binary("eq ne lt le gt ge") | conversions(*REALS, "complex64")
    cases["select"] = lambda x, y: lax.select(x < y, x, y)
    cases["select_n"] = lambda x, y: lax.select_n((x < y) + (x <= y).astype("int32"), x, y, x)
    if kind != "f":
        cases |= binary("bitwise_and bitwise_or bitwise_xor max min") | unary("bitwise_not")
    if kind in "iu":
        cases |= binary("shift_left shift_right_logical shift_right_arithmetic") | powers(0, 1, 5)
        cases["clamp"] = lambda x, y: lax.clamp(y, x, y + 9)
    if kind != "b":
        cases |= binary("add sub mul div rem") | unary("neg sign square" + " abs" * (kind != "u"))
        cases["bitcast"] = lambda x, y: lax.bitcast_convert_type(x, f"uint{8 * width}")
    if kind == "f":
        cases |= unary("floor ceil round is_finite sqrt") | binary("complex")
        cases |= {f"{name}_to": total_order(name) for name in ("lt", "le", "eq")}
        cases["round to even"] = lambda x, y: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return cases


ROUNDED = {
    **unary("exp exp2 expm1 log log2 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh"),
    **unary("atanh cbrt rsqrt logistic erf erfc erf_inv lgamma bessel_i0e bessel_i1e"),
    **unary("one_minus_square sinpi cospi"),
    # At its pole, and for `igamma` at an order of zero, versions of XLA differ from SciPy.
    "digamma": lambda x, y: lax.digamma(jnp.where(x == 0, 1, x)),
    "polynomial": lambda x, y: jnp.polyval(jnp.array([2, -1, 3], x.dtype), x),
    "fmuladd": lambda x, y: lax.fmuladd(x, y, x) if hasattr(lax, "fmuladd") else x,
    **binary("pow atan2 max min nextafter"),
    **powers(-3, -1, 0, 2, 7),
    "clamp": lambda x, y: lax.clamp(y, x, y + 2),
    "to an integer power": lambda x, y: lax.pow(x, jnp.clip(y, -3, 3).astype("int32")),
    "igamma": lambda x, y: lax.igamma(jnp.clip(x + (x == 0), max=8), jnp.clip(y, max=300)),
    "igammac": lambda x, y: lax.igammac(jnp.clip(x + (x == 0), max=8), jnp.clip(y, max=300)),
}
COMPLEX = {
    **binary("add sub mul eq ne"),
    **unary("neg square abs exp real imag conj"),
    **powers(0, 1, 3),
    **conversions("complex64", "complex128"),
    "div": lambda x, y: x / (y + 0.1),
    "x**-2": lambda x, y: (x + 0.1) ** -2,
    "to bool": lambda x, y: x.astype(bool),
    "select": lambda x, y: jnp.where(x.real < y.imag, x, y),
}
RANDOM = {
    "threefry": lambda x, y: threefry2x32_p.bind(x, y, x[::-1], ~y),
    "one key": lambda x, y: threefry2x32_p.bind(x[-1], y[-2], x, y),
    "one counter": lambda x, y: threefry2x32_p.bind(x[-1], y[-1], x[0], y[1]),
}


def pairs(dtype):
    return [own.ravel() for own in np.meshgrid(awkward(dtype), awkward(dtype), indexing="ij")]


@sliced("dtype", REALS, quick=["bool", "int8", "int64", "uint32", "float32", "float64"])
def test_exact_operations(dtype):
    assert_agrees(exact_cases(dtype), *pairs(dtype), ulps=0, signed_zeros=True)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounded_operations(dtype):
    assert_agrees(ROUNDED, *pairs(dtype), ulps=256, floor=0.1)


def test_random_bits():
    assert_agrees(RANDOM, *pairs("uint32"))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_operations(dtype):
    assert_agrees(COMPLEX, *pairs(dtype))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_operations_do_not_overflow_on_the_way(dtype):
    x = np.array([3 + 4j, -1j, 1], dtype) * (np.finfo(dtype).max / 16)
    assert_agrees(lambda x, y: (abs(x), x / y, abs(1e-3 / (y / x))), x, x[::-1])


@sliced("dtype", REALS, quick=["bool", "int32", "float64"])
def test_shortcuts_for_one_constant_operand(dtype):
    names = "add sub mul div rem pow max min bitwise_and bitwise_or bitwise_xor shift_left".split()
    cases = {name: case for name, case in (exact_cases(dtype) | ROUNDED).items() if name in names}
    if "float" not in dtype:
        del cases["pow"]

    def with_constants(x, constants):
        both = together(cases)
        return [(both(x, c), both(c, x)) for c in constants]

    x, constants = awkward(dtype), list(np.array([0, 1, -1, 2]).astype(dtype))
    spread = [jnp.full_like(x, c) for c in constants]
    actual = compiled(functools.partial(with_constants, constants=constants), x)
    assert not differences(actual, with_constants(x, spread))


@sliced("dtype", ["float32", "float64", "int8", "bool", "complex64"], quick=["float64"])
def test_every_layout(dtype):
    """Scalars, vectors with and without a remainder, loops, and broadcast axes."""
    shapes = [(), (0,), (1,), (2, 0), (6, 6), (7, 6), (2, 7), (3, 1, 9), (2, 3, 16)]
    shapes += [(n,) for n in (4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 27, 63, 64)]

    def each(xs, ys):
        results = []
        for shape in shapes:
            x, y = (own[: math.prod(shape)].reshape(shape) for own in (xs, ys))
            row = y[..., :1] if y.ndim else y
            results.append((jnp.where(x == y, x, x * row + y), lax.select(xs[0] == ys[0], x, y)))
        return results

    assert_agrees(each, sample((96,), dtype), sample((96,), dtype, 1), forms=FORMS)
