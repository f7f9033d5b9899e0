"""Batches: their schedule, and ensembles over cores, devices and hosts."""

import dataclasses
import json
import re

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import isocline as iso
from isocline._plumbing import row, set_row

from ..support import close, named, on_two_hosts, outputs_of, sliced, solve, square
from .ensemble_child import STARTS

YS = np.linspace(0.1, 0.7, 7)


def member(y0, rate=1.0, solver=iso.Tsit5(), **options):
    return solve(square, y0, args=rate, solver=solver, **{"throw": False, **options})


def exact(y0, rate=1.0):
    return y0 / (1 - rate * y0)


def mesh_of(shape, kind=AxisType.Auto):
    names = ("rows", "columns")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


@sliced("lockstep", [("auto",), ("all",), (1,), (3,)], quick=[(3,)])
def test_every_schedule_gives_the_values_and_derivatives_of_single_solves(lockstep):
    def final(y0, rate):
        return member(y0, rate, lockstep=lockstep).ys[0]

    def table(function, rates):
        return jax.vmap(jax.vmap(function, (0, None)), (None, 0))(YS, rates)

    rates = np.array([0.5, 1.0])
    close(table(jax.value_and_grad(final, 1), rates), table(jax.value_and_grad(exact, 1), rates))
    close(
        jax.jacfwd(lambda r: table(final, r))(rates), jax.jacfwd(lambda r: table(exact, r))(rates)
    )


def test_a_cpu_takes_few_members_at_a_time_and_an_accelerator_all():
    def widest(platform, field=square, **options):
        def run(y0):
            return solve(field, y0, args=1.0, throw=False, **options).ys

        export = jax.export.export(jax.jit(jax.vmap(run)), platforms=[platform])
        text = export(jax.ShapeDtypeStruct((1000, 17), float)).mlir_module()
        # Only the step controller reads the bits of a float.
        return int(re.search(r"bitcast_convert \S+ : \(tensor<(?:(\d+)x)?f32>", text)[1] or 1)

    network = lambda t, y, args: np.ones((17, 17)) @ y  # noqa: E731
    assert widest("cpu") <= 64 and widest("tpu") == 1000
    assert widest("cpu", network) == 1000 and widest("tpu", lockstep=10) == 10


def saving_gradient(solver, **options):
    def total(y0):
        return member(y0, solver=solver, saveat=iso.SaveAt(ts=[0.3, 0.6, 1.0]), **options).ys.sum()

    return jax.jit(jax.vmap(jax.value_and_grad(total)))


@sliced("method", ["Rodas5P", "Tsit5", "BDF", "Radau5"], thorough=["Rodas5P"])
def test_a_batch_on_a_tpu_has_no_gather_or_scatter(method):
    def operations(platform):
        # As where a TPU is the default backend, no derivative waits for the choice of route.
        gradient = saving_gradient(named(method), native=False)
        export = jax.export.export(gradient, platforms=[platform])
        text = export(jax.ShapeDtypeStruct((8, 3), np.float32)).mlir_module()
        return set(re.findall(r"stablehlo\.(gather|scatter)", text))

    assert operations("tpu") == set() and operations("cuda") == {"gather", "scatter"}


def test_complex_rows_are_read_and_written_through_masks(as_on_tpu):
    def moved(array, source, target):
        return set_row(array, target, row(array, source))

    arrays = (np.arange(24).reshape(2, 4, 3) * (1 + 2j)).astype(np.complex64)
    expected = arrays.copy()
    expected[0, 3], expected[1, 0] = arrays[0, 1], arrays[1, 2]
    close(jax.vmap(moved)(arrays, np.array([1, 2]), np.array([3, 0])), expected, 0)


@pytest.mark.thorough
def test_the_masks_that_replace_them_give_the_same_numbers(as_on_tpu):
    ys, ts = YS[:6].reshape(3, 2), np.array([0.3, 0.6, 1.0])[:, None, None]
    adjoint = iso.RecursiveCheckpointAdjoint(checkpoints=9)
    found = saving_gradient(iso.BDF(), adjoint=adjoint, lockstep="all")(ys)
    close(found, (exact(ys, ts).sum((0, 2)), np.sum(1 / (1 - ts * ys) ** 2, 0)), 1e-5)


def test_a_field_that_sums_over_the_batch_keeps_it_in_step():
    def run(y0):
        field = lambda t, y, args: jax.lax.pmean(y, "batch") - y  # noqa: E731
        return solve(field, y0, stepsize_controller=iso.ConstantStepSize(), dt0=0.1, lockstep=1).ys[
            0
        ]

    close(jax.vmap(run, axis_name="batch")(YS), 0.4 + (YS - 0.4) / np.e)


def test_with_adaptive_steps_only_what_stays_fixed_may_be_summed():
    def ends(field):
        return jax.vmap(lambda y0: solve(field, y0, args=y0).ys[0], axis_name="batch")(YS)

    with pytest.raises(ValueError, match="each member is at a time of its own"):
        ends(lambda t, y, y0: jax.jit(lambda y: jax.lax.pmean(y, "batch"))(y) - y)
    close(ends(lambda t, y, y0: jax.lax.pmean(y0, "batch") - y), 0.4 + (YS - 0.4) / np.e)


@pytest.mark.parametrize("shape", [None, (4,)], ids=["cores", "devices"])
def test_each_call_reads_what_the_function_reads_now(shape):
    @dataclasses.dataclass
    class Scaled:
        factor: object
        traces: int = 0

        def __call__(self, y):
            self.traces += 1
            return self.factor * y

    fn, mesh = Scaled(1.0), shape and mesh_of(shape)

    def total(factor):
        fn.factor = factor
        return iso.ensemble(fn, YS, mesh=mesh).sum()

    for factor in 1.0, -2.0, np.array([3.0]), np.array([4.0]):
        close(total(factor), np.sum(factor * YS))
    for factor in 5.0, 6.0:
        close(jax.value_and_grad(total)(factor), (factor * YS.sum(), YS.sum()))
    fn.traces = 0
    total(np.array([4.0]))
    assert fn.traces == 1  # to see that nothing has changed, and not to compile


@sliced(
    "kind, how",
    [(kind, how) for kind in (AxisType.Auto, AxisType.Explicit) for how in ("set_mesh", "sharded")],
    thorough=[(AxisType.Auto, "set_mesh"), (AxisType.Explicit, "sharded")],
)
def test_the_mesh_around_the_call_is_the_default(kind, how):
    mesh, ys = jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu")[2:]), YS[:6]

    def gradient(weight, ys):
        fn = lambda w: jax.tree_util.Partial(jnp.multiply, w)  # noqa: E731
        return jax.grad(lambda w: iso.ensemble(fn(w), ys).sum())(weight)

    if how == "sharded":
        found = jax.jit(gradient)(1.0, jax.device_put(ys, jax.NamedSharding(mesh, P("rows"))))
    else:
        with jax.set_mesh(mesh):
            found = jax.jit(gradient)(jnp.ones(()), ys)
    assert found.sharding.device_set == set(mesh.devices.flat)
    close(found, ys.sum())


def test_padding_and_callbacks_leave_a_gradient_alone():
    def root(y):
        jax.experimental.io_callback(lambda: None, None)
        return jnp.sqrt(y)

    for fn in jnp.sqrt, root:
        loss = lambda ys, fn=fn: iso.ensemble(fn, ys, chunk_size=1).sum()  # noqa: E731
        found = jax.grad(loss)(np.array([1.0, 4, 4, 1, 0]))
        np.testing.assert_array_equal(found, [0.5, 0.25, 0.25, 0.5, np.inf])


# In a child, since a device that raised alone would end the process.
_FAILING_MEMBER = """
import jax, numpy as np, pytest
jax.config.update("jax_num_cpu_devices", 4)
import isocline as iso

def loss(rate, ys):
    def final(y0):
        field = lambda t, y, _: rate * y**2
        return iso.solve(field, y0, [0, 1], solver=iso.Heun(), max_steps=999).ys[1]
    return iso.ensemble(final, ys, chunk_size=2).sum()

good = np.linspace(0.1, 0.5, 11)
for run, right in (loss, good / (1 - good)), (jax.grad(loss), (good / (1 - good)) ** 2):
    run = jax.jit(run)
    with pytest.raises(Exception, match="max_steps|blow"):
        run(1.0, np.where(np.arange(11) == 4, 2, good)).block_until_ready()
    np.testing.assert_allclose(run(1.0, good), right.sum(), 1e-3)
print("survived")
"""


@pytest.mark.thorough
def test_a_failure_on_one_device_raises_on_all_and_is_then_forgotten():
    assert outputs_of(["-c", _FAILING_MEMBER]) == ["survived\n"]


@sliced("kind", ["local", "Auto", "Explicit"], thorough=["local", "Explicit"])
def test_an_ensemble_on_four_devices(kind):
    mesh = None if kind == "local" else mesh_of((2, 2), getattr(AxisType, kind))

    def loss(rate, ys):
        options = dict(mesh=mesh, chunk_size=1)
        finals = iso.ensemble(lambda one: member(one["y0"], rate).ys[0], {"y0": ys}, **options)
        return jnp.sum(finals), finals

    gradients, finals = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(1.0, YS)
    close((finals, *gradients), (exact(YS), np.sum(exact(YS) ** 2), 1 / (1 - YS) ** 2))


def test_each_device_gets_a_share_of_whole_solutions():
    def from_key(key):
        return member(jax.random.uniform(key, maxval=0.5))

    keys = jax.device_put(jax.random.split(jax.random.key(0), 8), jax.devices("cpu")[1])
    solutions = iso.ensemble(from_key, keys, mesh=mesh_of((4,)))
    close(
        solutions.ys[:, 0], exact(jax.vmap(lambda key: jax.random.uniform(key, maxval=0.5))(keys))
    )
    assert [shard.data.shape for shard in solutions.ys.addressable_shards] == [(2, 1)] * 4
    assert iso.ensemble(jnp.sin, np.zeros((0, 3))).shape == (0, 3)


def test_progress_is_shown_once(capsys):
    close(
        iso.ensemble(
            jnp.sin,
            np.arange(16.0),
            mesh=mesh_of((4,)),
            chunk_size=2,
            progress_meter=iso.TextProgressMeter(),
        ),
        np.sin(np.arange(16)),
    )
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["0.00%", "50.00%", "100.00%"]


@pytest.mark.thorough
def test_memory_follows_the_chunk_and_not_the_batch():
    def temporaries(size):
        def loss(rate, ys):
            return iso.ensemble(lambda y0: member(y0, rate, iso.Heun()).ys, ys, chunk_size=8).sum()

        compiled = jax.jit(jax.grad(loss)).lower(1.0, np.zeros(size)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(6400) < 1.5 * temporaries(64)


@sliced(
    "method, how",
    [
        (method, how)
        for method in "Tsit5 Rodas5P Kvaerno3 Radau5 BDF KenCarp3 Auto".split()
        for how in ("shard_map", "jit")
    ],
    thorough=[("Tsit5", "jit"), ("Auto", "shard_map")],
)
def test_every_family_works_on_sharded_inputs(method, how):
    mesh, ys = mesh_of((4,)), np.linspace(0.1, 0.6, 8)

    def finals(rate, ys):
        return jax.vmap(lambda y0: member(y0, rate, named(method), throw=True).ys[0])(ys)

    if how == "shard_map":
        finals = jax.shard_map(finals, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))

    def values_and_gradient(rate, ys):
        values, pullback = jax.vjp(finals, rate, ys)
        return values, pullback(values)[0]

    values, gradient = jax.jit(values_and_gradient)(
        1.0, jax.device_put(ys, jax.NamedSharding(mesh, P("rows")))
    )
    close((values, gradient), (exact(ys), np.sum(exact(ys) ** 3)), 2e-5)
    assert values.addressable_shards[0].data.shape == (2,)


@pytest.mark.thorough
def test_two_hosts_give_the_values_and_gradient_of_one_device():
    command = ["-m", "tests.integrate.ensemble_child"]
    texts = outputs_of(command) + on_two_hosts(lambda *place: [*command, *place])
    alone, *hosts = (json.loads(re.search("outcome (.*)", text)[1]) for text in texts)
    right = exact(STARTS[:-1])
    close((alone["ys"], alone["gradient"]), (right, np.sum(right**2)), 1e-5)
    for host in hosts:
        close((host["ys"], host["gradient"]), (alone["ys"], alone["gradient"]), 1e-9)
    assert [(one["devices"], one["failed"]) for one in (alone, *hosts)] == [(1, 1), (4, 1), (4, 1)]


def test_a_tally_says_how_many_failed_and_why():
    solutions = jax.vmap(member)(np.array([0.5, 2.0, np.nan, 3.0, 0.1]))
    for tally in iso.tally(solutions), jax.jit(iso.tally)(solutions.result):
        assert (tally.total, tally.failed, tally.counts["step_vanished"]) == (5, 3, 2)
        first, *others = str(tally).splitlines()
        assert first == "3 of 5 failed." and others[0].startswith(
            "  2 step_vanished, first member 1"
        )
    assert "1 nonfinite_input, first member 2: `y0` is non-finite" in str(iso.tally(solutions))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: iso.ensemble(YS, member), TypeError, "`fn`"),
        (lambda: iso.ensemble(member, (YS, YS[1:])), ValueError, r"`batch\[1\]` has shape \(6,\)"),
        (lambda: iso.ensemble(member, {"k": 1.0}), ValueError, "close over"),
        (lambda: iso.ensemble(member, YS, mesh=jax.devices()), TypeError, "`mesh`"),
        (lambda: iso.ensemble(member, YS, chunk_size=0), ValueError, "`chunk_size`"),
        (lambda: member(0.5, lockstep="none"), ValueError, "`lockstep`"),
        (lambda: iso.tally(YS), TypeError, "`results`"),
    ],
)
def test_mistakes_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
