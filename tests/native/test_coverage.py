"""Every rule is reached by a program that another test compares with XLA."""

import functools

import jax
import numpy as np

from isocline.native import calls
from isocline.native.engine import Target
from isocline.native.translation import RULES

from ..support import sharded
from . import fields, test_arrays, test_calls, test_elementwise, test_indexing
from .support import on_compiled_route, sample, together

OF_NEWER_JAX = set("cospi eval_jaxpr fmuladd log2 one_minus_square polynomial sinpi".split())
OF_OLDER_JAX = {"closed_call"}


def programs():
    x, i = sample((2, 2), "float64"), np.arange(2)
    yield test_elementwise.exact_cases("float64") | test_elementwise.ROUNDED, x, x
    yield test_elementwise.exact_cases("int64"), i, i
    yield test_elementwise.COMPLEX, x + 1j, x + 1j
    yield test_elementwise.RANDOM, i.astype("uint32"), i.astype("uint32")
    yield test_arrays.MOVES | test_arrays.PRODUCTS, x, x
    yield test_arrays.reductions("int64"), x.astype(int)
    yield {"windows": test_indexing.windows, "scatters": test_indexing.scatters}, x, i
    yield test_calls.CALLS, sample((13, 14), "float64"), i[1]
    names = "custom_vjp while cond scan checkpoint potential solve smoothing device_put argsort"
    every = fields.DIFFERENTIABLE | fields.NOT_DIFFERENTIABLE
    yield {name: every[name] for name in [*names.split(), "custom_jvp"]}, 1.0, np.ones(6)


def test_every_rule_is_reached(monkeypatch):
    unreached = set(RULES) - (OF_OLDER_JAX if jax.__version_info__ >= (0, 12) else OF_NEWER_JAX)

    def noting(name, rule, *arguments):
        unreached.discard(name)
        return rule(*arguments)

    for name, rule in RULES.items():
        monkeypatch.setitem(RULES, name, functools.partial(noting, name, rule))
    monkeypatch.setattr(calls, "target_for", lambda _: Target("never_run", 0))
    for cases, *arguments in programs():
        on_compiled_route(together(cases)).lower(*arguments)
    sharded(on_compiled_route(test_calls.varying)).lower(np.ones((2, 3)))
    assert not unreached
