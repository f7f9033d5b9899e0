"""What all functions share: dtypes, batches, transformations, failures and bad arguments."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import isocline as iso
from isocline import linalg
from isocline._plumbing import equations
from isocline.linalg.orthogonal import jacobi
from isocline.linalg.spectral import francis

from ..portability.linalg_cases import CALLS
from .support import each_route, gaussian

GOOD = np.array([[2.0, 1], [1, 3]])
SINGULAR = np.array([[1.0, 2], [2, 4]])


def test_every_function_has_a_portability_case():
    assert {name.split(",")[0] for name in CALLS} == set(linalg.__all__) - {"LinAlgError", "GMRES"}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CALLS)
def test_result_types(name):
    def results(shape, dtype):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            return jax.tree.leaves(jax.eval_shape(CALLS[name], jax.ShapeDtypeStruct(shape, dtype)))

    single = results((2, 2), np.float32)
    for given, real, complex_ in [("bfloat16", "bfloat16", "complex64"), ("int8", float, complex)]:
        expected = {"f": np.dtype(real), "c": np.dtype(complex_), "i": np.dtype("int32")}
        found = results((3, 2, 2), given)
        assert [x.dtype for x in found] == [expected[x.dtype.kind] for x in single]
        assert [x.shape for x in found] == [(3, *x.shape) for x in single]


@pytest.mark.thorough
def test_empty_matrices_and_batches():
    def run(a):
        return {name: call(a) for name, call in CALLS.items()}

    results = jax.jit(run)(np.zeros((0, 0)))
    assert results.pop("det") == 1 and tuple(results.pop("slogdet")) == (1, 0)
    assert results.pop("lstsq")[2] == 0 and results.pop("schur, sorted")[2] == 0
    assert all(x.size == 0 for x in jax.tree.leaves(results))
    assert linalg.eigvals(np.zeros((0, 3, 3)), method="portable").shape == (0, 3)


def test_narrow_types_are_computed_in_float32():
    a = (gaussian(np.random.default_rng(0), (40, 40)) + 9 * np.eye(40)).astype(np.float16)
    expected = np.linalg.inv(a.astype(float))
    assert_allclose(np.asarray(linalg.inv(a), float), expected, rtol=2.0**-10, atol=1e-7)


@pytest.mark.thorough
@each_route
def test_batch_axes_broadcast_as_in_numpy(method):
    random = np.random.default_rng(0)
    a, b = gaussian(random, (2, 1, 5, 5)), gaussian(random, (3, 5, 2), complex)
    assert_allclose(linalg.solve(a, b, method=method), np.linalg.solve(a, b), atol=1e-11)
    vector = b[0, :, 0].real
    assert_allclose(linalg.solve(a, vector, method=method), np.linalg.solve(a, vector), atol=1e-11)


def test_a_shared_matrix_is_not_copied_for_each_right_hand_side():
    def loss(a, b):
        return jnp.sum(jax.vmap(lambda b: linalg.solve(a, b))(b))

    assert "77,30,30" not in str(jax.make_jaxpr(jax.grad(loss))(np.eye(30), np.ones((77, 30))))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "solve" else [pytest.mark.exhaustive])
        for name in CALLS
        if name != "eig"
    ]
    + [pytest.param("eig", marks=pytest.mark.thorough)],
)
def test_under_shard_map(name):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    a = gaussian(np.random.default_rng(0), (4, 5, 5)) + 6 * np.eye(5)

    def loss(shared, a):
        results = jax.tree.leaves(CALLS[name](a + shared, method="portable"))
        return sum(jnp.sum(jnp.abs(x) ** 2) for x in results)[None]

    sharded = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    found, expected = (
        jax.jit(jax.value_and_grad(lambda s, f=f: f(s, a).sum()))(np.eye(5))
        for f in (sharded, loss)
    )
    assert_allclose(found[0], expected[0], rtol=1e-12)
    assert_allclose(found[1], expected[1], atol=1e-9)


FAILURES = [
    (lambda a, **o: linalg.solve(a, np.ones(2), **o), SINGULAR, "singular", "`a` is singular"),
    (lambda a, **o: linalg.solve(GOOD, a, **o), GOOD * np.inf, "nonfinite_input", "`b` is not fin"),
    (linalg.cholesky, -GOOD, "not_positive_definite", "not positive definite"),
    (linalg.eigvals, GOOD * np.nan, "nonfinite_input", "`a` is not finite"),
    (linalg.expm, 1e3 * GOOD, "nonfinite", "overflowed"),
    (
        lambda b, **o: linalg.eigvalsh(GOOD, b, **o),
        -GOOD,
        "not_positive_definite",
        "`b` is not pos",
    ),
    (lambda b, **o: linalg.eigvalsh(GOOD, b, **o), GOOD * np.nan, "nonfinite_input", "`b` is not"),
    (lambda b, **o: linalg.solve_sylvester(GOOD, b, GOOD, **o), -GOOD, "singular", "`a` and `-b`"),
    (
        lambda b, **o: linalg.solve_sylvester(GOOD, b, GOOD, **o),
        GOOD * np.inf,
        "nonfinite_input",
        "`b` is not",
    ),
    (linalg.sqrtm, np.eye(2, k=1), "singular", "no accurate square root"),
    (lambda a, **o: linalg.solve_triangular(a, a, **o), np.eye(2, k=1), "singular", "singular"),
]


@pytest.mark.thorough
@pytest.mark.parametrize("function, bad, code, words", FAILURES)
def test_a_failure_raises_or_is_nan_in_its_member(function, bad, code, words):
    batch = np.stack([GOOD, bad, GOOD])
    with pytest.raises(iso.SolverError, match=f"{words}.*member 1; 1 of 3") as caught:
        function(batch)
    assert (caught.value.result == getattr(iso.RESULTS, code)).tolist() == [False, True, False]
    found = np.asarray(function(batch, throw=False))
    assert np.isnan(found[1]).all() and np.isfinite(found[::2]).all()


def test_the_exception_is_numpys_too():
    with pytest.raises(np.linalg.LinAlgError) as caught:
        linalg.inv(SINGULAR)
    assert pickle.loads(pickle.dumps(caught.value)).result == iso.RESULTS.singular


@pytest.mark.parametrize("method", ["portable", "native"])
def test_a_pivot_that_is_only_rounding_is_singular(method):
    with pytest.raises(linalg.LinAlgError, match="singular to working precision"):
        linalg.inv(np.arange(1, 10).reshape(3, 3) / 10, method=method)


def test_factors_pass_through_jit():
    assert_allclose(jax.jit(linalg.cho_solve)(linalg.cho_factor(GOOD), GOOD), np.eye(2), atol=1e-15)


def test_an_overflowing_residual_is_no_failure():
    x, residuals, _, _ = linalg.lstsq(np.ones((3, 1), np.float16), np.float16([0, 200, 400]))
    assert x == 200 and residuals == np.inf


def test_pivots_out_of_range_are_named():
    with pytest.raises(linalg.LinAlgError, match="`piv` holds an index outside"):
        linalg.lu_solve((GOOD, [1, 2]), np.ones(2))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "module, limit, function",
    [(francis, "SWEEPS_PER_ROW", linalg.eigvals), (jacobi, "MOST_SWEEPS", linalg.svd)],
)
def test_the_cap_on_sweeps(monkeypatch, module, limit, function):
    monkeypatch.setattr(module, limit, 0)
    a = gaussian(np.random.default_rng(0), (23, 23))  # no other test compiles this size
    with pytest.raises(linalg.LinAlgError, match="not converged") as caught:
        function(a, method="portable")
    assert caught.value.result == iso.RESULTS.not_converged


@pytest.mark.thorough
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["jit", "grad"])
def test_a_failure_raises_inside_a_transformation(transform):
    run = eqx.filter_jit(transform(lambda a: linalg.inv(a).sum()))
    with pytest.raises(eqx.EquinoxRuntimeError, match="`linalg.inv`: `a` is singular"):
        jax.block_until_ready(run(jnp.asarray(SINGULAR)))


def test_on_a_tpu_the_failed_member_and_its_gradient_are_nan(as_on_tpu):
    values, pull = jax.vjp(jax.jit(linalg.inv), np.stack([GOOD, SINGULAR]))
    (gradients,) = pull(jnp.ones_like(values))
    assert np.isnan(values[1]).all() and np.isnan(gradients[1]).all()
    assert_allclose(values[0], np.linalg.inv(GOOD))
    assert np.isfinite(gradients[0]).all()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "function",
    [
        lambda a, **o: linalg.lu_solve(linalg.lu_factor(a, **o), jnp.ones(2), **o),
        linalg.cholesky,
        linalg.expm,
        pytest.param(lambda a, **o: linalg.eigh(GOOD * a, a, **o)[1], marks=pytest.mark.exhaustive),
        pytest.param(
            lambda a, **o: linalg.solve_sylvester(a, a, a, **o), marks=pytest.mark.exhaustive
        ),
    ],
    ids=["lu_solve", "cholesky", "expm", "pencil", "solve_sylvester"],
)
def test_a_failed_member_spoils_a_shared_gradient_only_if_it_is_used(function):
    def loss(shift, a, used):
        results = function(a + shift * np.eye(2), throw=False).reshape(len(a), -1)
        return jnp.sum(jnp.where(used[:, None], results, 0) ** 2)

    derivatives = jax.jit(lambda *rest: [d(loss)(0.0, *rest) for d in (jax.grad, jax.hessian)])
    mixed = np.stack([GOOD, 1e3 * SINGULAR, GOOD * np.nan])
    first = np.array([True, False, False])
    assert_allclose(derivatives(mixed, first), derivatives(np.stack([GOOD] * 3), first))
    assert np.isnan(derivatives(mixed, ~first)).all()


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: linalg.eig(np.ones(3)), ValueError, r"`a` must be a matrix.*\(3,\)"),
        (lambda: linalg.eig(np.ones((2, 3))), ValueError, "`a` must be square"),
        (lambda: linalg.eig("matrix"), TypeError, "`a` must be a dense array"),
        (lambda: linalg.eig(GOOD, method="lapack"), ValueError, "`method` must be one of 'auto'"),
        (lambda: linalg.eig(GOOD, throw="no"), TypeError, "`throw` must be True or False"),
        (lambda: linalg.eig(GOOD, broadening=-1), ValueError, "`broadening` is a width"),
        (lambda: linalg.solve(GOOD, np.ones((5, 2))), ValueError, r"pass `b\[..., None\]`"),
        (lambda: linalg.solve([GOOD] * 2, [GOOD] * 3), ValueError, "batch axes of `a`"),
        (lambda: linalg.lu_solve(GOOD, GOOD), TypeError, "the pair that `lu_factor` returns"),
        (lambda: linalg.lu_solve((GOOD, GOOD[0]), GOOD), ValueError, "`piv` must hold an integer"),
        (lambda: linalg.qr(GOOD, "economic"), ValueError, "`mode` must be one of"),
        (lambda: linalg.schur(GOOD, sort="left"), ValueError, "`sort` must be one of 'lhp'"),
        (lambda: jax.jit(linalg.svd)(GOOD, True), TypeError, "`full_matrices` must be known"),
        (lambda: jax.jacfwd(linalg.qr)(GOOD, "raw"), NotImplementedError, 'mode="raw"'),
    ],
)
def test_a_bad_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["solve", "cholesky", "svd", "eig", "expm", "sqrtm"])
def test_the_program_does_not_grow_with_the_size(name):
    def operations(n):
        jaxpr = jax.make_jaxpr(lambda a: CALLS[name](a, method="portable"))(np.eye(n)).jaxpr
        return len(list(equations(jaxpr)))

    assert operations(256) == operations(18)
