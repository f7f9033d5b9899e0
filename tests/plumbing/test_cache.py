"""Which calls share a compiled program: never a stale one, and none kept longer than it is of use.

Most of these call the cache with a function that is quick to compile.
"""

import dataclasses
import functools
import gc
import math
import threading
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import isocline as iso
from isocline._plumbing import Traced, cache, call_compiled

from ..support import close

COMPILED = []


def traced(field, y, args):
    return Traced(lambda y: field(0.0, y, args), y)


def evaluated(field, y, args):
    function = traced(field, y, args)
    COMPILED.append(weakref.ref(function.jaxpr))
    return function(y)


def slope(field, args=None, y=np.float32(1)):
    return call_compiled(evaluated, field, y, args, trace=traced)


@pytest.fixture(autouse=True)
def count_afresh():
    COMPILED.clear()


class Model:
    rate = 1.0

    def field(self, t, y, args):
        return -self.rate * y

    __call__ = field


class Slotted:
    __slots__ = ("rate",)


@dataclasses.dataclass
class Rates:
    rate: float = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rate: float


class Series:
    """As that of pandas: it has labels and no hash, and NumPy takes it for an array."""

    __hash__ = None

    def __init__(self, **entries):
        vars(self).update(entries)

    def __array__(self, dtype=None, copy=None):
        return np.array(list(vars(self).values()), dtype)


def by_attribute(t, y, args):
    return -args.rate * y


def final(field, args=None, **options):
    return iso.solve(field, 1.0, [0.0, 1.0], args, solver=iso.Bosh3(), **options).ys[-1]


HOLDERS = [Model, Slotted, Rates, Series, types.SimpleNamespace, lambda: type("Class", (), {})]


@pytest.mark.parametrize("make", HOLDERS)
def test_a_changed_object_gives_the_new_answer(make):
    args = make()
    for rate in 1.0, 2.0, 3.0, 2.0, np.float32(4), jnp.float32(5), jnp.float32(6):
        args.rate = rate
        assert slope(by_attribute, args) == -rate


@pytest.mark.parametrize(
    "field_of",
    [lambda m: m, lambda m: m.field, lambda m: functools.partial(Model.field, m)],
    ids=["object", "method", "partial"],
)
@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.grad], ids=["plain", "jit", "grad"]
)
def test_so_does_a_changed_field(field_of, transform):
    model = Model()
    field = field_of(model)
    for model.rate in 1.0, 2.0, 3.0:
        assert transform(lambda y: slope(field, y=y))(1.0) == -model.rate


def test_so_does_a_change_deep_inside():
    args = Model()
    args.lock, args.itself, args.parts = threading.Lock(), args, {"a": [Model(), np.ones(2)]}

    def field(t, y, args):
        return args.parts["a"][0].rate * args.parts["a"][1][1] * y

    assert slope(field, args) == slope(field, args) == 1 and len(COMPILED) == 1
    args.parts["a"][1][1] = 2
    assert slope(field, args) == 2
    args.parts["a"][0].rate = 3
    assert slope(field, args) == 6


def test_a_solve_a_step_and_an_analysis_see_the_change():
    model, euler = Model(), iso.Euler()
    for model.rate in 1.0, 2.0:
        close(final(model.field), np.exp(-model.rate), 1e-4)
        stepped = euler.step(iso.ODETerm(by_attribute), 0.0, 0.25, 1.0, model, None, False)[0]
        close(stepped, 1 - model.rate / 4)
        close(iso.analysis.spectrum(model, 0.0, 1.0).eigenvalues, [-model.rate])


def test_a_change_that_the_field_does_not_read_compiles_only_once():
    model = Model()
    for model.latest in range(6):
        assert slope(model.field) == -1
    assert len(COMPILED) == 2


@pytest.mark.parametrize("pack", [Rates, Frozen, lambda x: Rates(np.array(x))])
def test_new_numbers_in_a_dataclass_do_not_compile(pack):
    assert [slope(by_attribute, pack(x)) for x in (1.0, 2.0, 3.0)] == [-1, -2, -3]
    assert len(COMPILED) <= 1
    assert jax.grad(lambda x: slope(by_attribute, Frozen(x)))(2.0) == -1


@pytest.mark.exhaustive
def test_a_solve_is_differentiated_through_a_dataclass():
    close(jax.grad(lambda rate: final(by_attribute, Rates(rate)))(2.0), -np.exp(-2), 1e-4)


def test_a_series_that_is_used_as_an_array_says_what_to_pass():
    with pytest.raises(TypeError, match=r"`args\['k'\]` is a `Series`.*np.asarray"):
        final(lambda t, y, args: -args["k"].rate * y * args["k"], {"k": Series(rate=1.0)})


def test_a_series_gives_the_amounts_of_doses():
    event = iso.doses(Series(a=0.25, b=0.5), Series(a=1.0, b=2.0))
    close(final(lambda t, y, args: 0 * y, event=event), 4)


def test_a_solve_with_new_floats_is_traced_once():
    traces = []

    def field(t, y, args):
        traces.append(None)
        return -args[0] * args[1]["share"] * y

    for rate in np.linspace(1, 2, 200).tolist():
        close(final(field, (rate, {"share": 0.5})), np.exp(-rate / 2), 1e-4)
    assert len(traces) == 1


def test_nor_do_new_floats_compile_under_grad_and_vmap():
    def field(t, y, k):
        return k * y

    for k in 1.0, 2.0, 3.0:
        assert jax.vmap(jax.grad(lambda y, k=k: slope(field, k, y)))(np.ones(1)) == k
    assert len(COMPILED) == 1


def test_a_custom_rule_may_close_over_a_float():
    def field(t, y, k):
        scaled = jax.custom_jvp(lambda y: y)
        scaled.defjvp(lambda ys, changes: (ys[0], k * changes[0]))
        return scaled(y)

    for k in 1.0, 2.0, 3.0:
        assert slope(field, k) == 1
        assert jax.grad(lambda y, k=k: slope(field, k, y))(1.0) == k


@pytest.mark.parametrize(
    "field",
    [
        lambda t, y, k: y * (k if k > 0 else 0),
        lambda t, y, k: y * math.fabs(k),
        lambda t, y, k: y * {1.0: 1, 2.0: 2, 3.0: 3}[k],
        lambda t, y, k: jax.pure_callback(lambda y: y * k, y, y),
    ],
    ids=["branch", "math", "key", "callback"],
)
def test_a_field_that_needs_the_value_of_a_float_gets_it(field):
    assert [slope(field, k) for k in (1.0, 2.0, 3.0, 1.0)] == [1, 2, 3, 1]
    assert len(COMPILED) == 3


@pytest.mark.parametrize(
    "formula, ordinary, delicate",
    [
        (lambda a, b: a**2 / (2 * b), (3.0, 2.0), (1.05e-34, 9.1e-61)),
        (lambda a, b: a * a / b, (3.0, 2.0), (1e-30, 1e-35)),
        (lambda a, b: a - b, (3.0, 2.0), (1e6 + 0.1, 1e6)),
        (lambda a, b: a * (b - 0.9999), (3.0, 2.0), (1.0, 1.0)),
        (lambda a, b: (1 - a) ** b, (0.5, 2.0), (1e-8, 1e8)),
    ],
    ids=["tiny input", "underflow", "cancellation", "cancellation with a literal", "power"],
)
def test_without_x64_floats_keep_the_range_and_digits_of_python(formula, ordinary, delicate):
    def field(t, y, args):
        return formula(*args) * y

    with jax.enable_x64(False):
        for args in ordinary, (5.0, 3.0), delicate, ordinary:
            close(slope(field, args), formula(*args))
    assert len(COMPILED) == 2


def test_without_x64_so_do_the_literals_that_they_meet():
    with jax.enable_x64(False):
        close(slope(lambda t, y, k: k * 1e-60 * 1e30 * y, 2.0), 2e-30)


def test_without_x64_so_do_floats_inside_a_branch():
    def field(t, y, args):
        return jax.lax.cond(t >= 0, lambda: args[0] ** 2 / args[1] * y, lambda: y)

    with jax.enable_x64(False):
        close(slope(field, (1e-25, 1e-30)), 1e-20)


def test_under_grad_too_a_change_that_the_field_does_not_read_compiles_only_once():
    model = Model()
    for model.latest in range(6):
        assert jax.grad(lambda y: slope(model.field, None, y))(1.0) == -1
    assert len(COMPILED) <= 2


def test_a_new_lambda_with_the_same_program_does_not_compile():
    for k in np.linspace(1, 2, 10).tolist():
        close(slope(lambda t, y, k: jnp.where(y > 0, k * jax.nn.relu(y), 0), k), k)
    assert len(COMPILED) == 2


def test_new_lambdas_that_differ_are_not_mistaken_for_each_other():
    args = {"a": np.float32(1), "b": np.float32(2)}
    for name, scale, table in [("a", 1, 1), ("b", 1, 1), ("a", 1, 1), ("a", 3, 1), ("a", 3, 5)]:
        tables = np.full(4, table, np.float32)

        def field(t, y, args):
            return jax.jit(lambda y: scale * y)(args[name]) * jnp.max(tables * y)  # noqa: B023

        assert slope(field, args) == args[name] * scale * table


def test_programs_go_when_their_functions_do():
    def scaling(k):
        return lambda t, y, args: k * y

    kept = scaling(-1)
    assert slope(kept) == -1
    assert [slope(scaling(k)) for k in range(14)] == list(range(14))
    gc.collect()
    assert sum(jaxpr() is not None for jaxpr in COMPILED) <= 1 + cache._MOST_SHARED
    assert slope(kept) == -1 and len(COMPILED) == 15


def test_a_solve_keeps_no_function_alive():
    def field(t, y, args):
        return -y

    final(field)
    alive = weakref.ref(field)
    del field
    assert alive() is None


def test_a_check_in_the_field_raises_the_error_of_equinox():
    def field(t, y, limit):
        return eqx.error_if(y, y > limit, "too large")

    assert slope(field, 2.0) == 1
    for _ in range(2):
        with pytest.raises(eqx.EquinoxRuntimeError, match="too large"):
            slope(field, 0.5)
