"""What `check_backends` says of CUDA. `make test-cuda` runs this with the compiler."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import isocline as iso
from benchmarks.problems import PROBLEMS
from isocline.portability import assembler, cuda
from isocline.portability.launches import Schedule
from isocline.portability.report import Loop

from ..support import CUDA_STAGE, decay, needs_cuda_compiler, sliced, solve

X = np.ones(4, np.float32)


def for_cuda(function, *arguments):
    return iso.check_backends(function, *arguments, backends=["cuda"])["cuda"]


@needs_cuda_compiler
@pytest.mark.parametrize(
    "name, solver, spills",
    [
        ("robertson", iso.Rodas5P, False),
        ("hires", iso.Rodas5P, True),
        pytest.param("lorenz", iso.Tsit5, False, marks=pytest.mark.exhaustive),
    ],
)
def test_a_batch_is_one_launch(name, solver, spills):
    problem = PROBLEMS[name]

    def member(args):
        options = dict(args=args, solver=solver(), tol=1e-6, throw=False, native=True)
        return solve(problem.f, problem.y0, problem.t0, problem.t1, **options).ys

    check = for_cuda(jax.vmap(member), jax.ShapeDtypeStruct((4096, len(problem.args)), "float64"))
    assert (check.stage, check.launches, check.loops) == ("compiled", 1, ()), check
    (kernel,) = check.kernels
    # The eight states of hires are too many, which shows that a spill would be seen.
    assert kernel.registers > 32 and (kernel.spilled_bytes > 0) == spills, check


@needs_cuda_compiler
@sliced(
    "name, solver",
    [("robertson", "Rodas5P"), ("hires", "Rodas5P"), ("lorenz", "Tsit5")],
    quick=[("lorenz", "Tsit5")],
)
def test_the_gradients_of_a_batch_are_two_kernels(name, solver):
    problem = PROBLEMS[name]

    def member(args):
        options = dict(args=args, solver=getattr(iso, solver)(), tol=1e-6, throw=False, native=True)
        return solve(problem.f, problem.y0, problem.t0, problem.t1, **options).ys.sum()

    batch = jax.ShapeDtypeStruct((4096, len(problem.args)), "float64")
    check = for_cuda(jax.vmap(jax.grad(member)), batch)
    # The third launch fills the cotangent.
    assert (len(check.kernels), check.launches, check.loops) == (2, 3, ()), check


@needs_cuda_compiler
@sliced(
    "solver, most, batch",
    [(*own, batch) for own in [("Rodas5P", 25), ("Auto", 40)] for batch in (True, False)],
    quick=[("Rodas5P", 25, True), ("Auto", 40, True)],
)
def test_a_small_step_on_xla_waits_once(solver, most, batch):
    problem = PROBLEMS["robertson"]

    def member(args):
        ts, options = np.linspace(0, 40, 10), dict(solver=getattr(iso, solver)(), throw=False)
        return iso.solve(problem.f, problem.y0, ts, args, **options).ys

    with jax.enable_x64(False):
        args = jax.ShapeDtypeStruct((4096,) * batch + (3,), "float32")
        check = for_cuda(jax.vmap(member) if batch else member, args)
    (steps,) = check.loops
    assert steps.most_launches <= most and steps.most_waits == 1, check


@jax.jit
def as_a_kernel(y0):
    return iso.solve(decay, y0, [0, 1], solver=iso.Heun(), native=True, throw=False).ys


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="this machine has a driver")
def test_a_kernel_is_checked_without_a_driver_and_leaves_no_stand_in_behind():
    report = iso.check_backends(as_a_kernel, X)
    assert [own.stage for own in report.checks] == ["compiled", CUDA_STAGE, "traced"], report
    assert [own.passed for own in report.checks] == [True, True, False], report
    assert "isocline_kernel" in report["cuda"].program
    with pytest.raises(ValueError, match="this machine has none"):
        as_a_kernel.trace(X).lower(lowering_platforms=("cuda",))


def test_a_kernel_that_a_gpu_cannot_run_is_refused_at_its_line():
    def model(y0):
        options = dict(solver=iso.Heun(), native=True, throw=False)
        return iso.solve(lambda t, y, args: lax.lgamma(y), y0, [0, 1], **options).ys

    (finding,) = for_cuda(model, X).findings
    assert (finding.kind, finding.file) == ("refused", __file__)
    assert finding.message.startswith("A solve") and "a GPU's library has no" in finding.message


@needs_cuda_compiler
def test_what_ptxas_rejects_is_a_finding(monkeypatch):
    monkeypatch.setattr(assembler, "ptx_of", lambda threads: "nonsense")
    finding = assembler.assembled(None, 60)
    assert finding.kind == "refused" and ".version" in finding.message


def nested(x):
    """A loop of unknown length, around a branch and a loop of five turns."""

    def rarely(x):  # the barrier keeps XLA from computing both branches
        return lax.optimization_barrier(jnp.sin(x)) / jnp.sum(jnp.exp(x))

    def turn(x):
        x = lax.cond(x[0] > 2, rarely, jnp.cos, x)
        return lax.fori_loop(0, 5, lambda i, x: x + jnp.max(jnp.tanh(x)) * i, x)

    return lax.while_loop(lambda x: x[0] < 9, turn, x)


def dumped(monkeypatch, folder, flags=""):
    """The check of `nested`, and what XLA lists for the host to do, before and after grouping."""
    flags += f" --xla_dump_to={folder} --xla_dump_hlo_module_re=jit_"
    monkeypatch.setitem(os.environ, "XLA_FLAGS", flags)
    check = for_cuda(nested, np.ones(2**20, np.float32))
    lists = [path.read_text() for path in sorted(folder.glob("*thunk_sequence*.txt"))]
    return check, lists[0], lists[-1]


@needs_cuda_compiler
def test_the_counts_agree_with_what_xla_lists(monkeypatch, tmp_path):
    check, listed, grouped = dumped(monkeypatch, tmp_path)

    listed = listed.replace("\ncondition:", "")  # XLA does not indent this heading

    def launches_under(heading):
        """For each such heading, those on the lines that follow it and are indented further."""
        blocks = re.findall(rf"^(?=( +){heading}:\n((?:\1 .*\n)+))", listed, re.M)
        return [len(re.findall(r"\d: k(?:\w*Kernel|Copy)\b", text)) for _, text in blocks]

    short, long = sorted(launches_under("(?:true|false)_branch"))
    outer, inner = launches_under("body")
    # The outer loop's test comes in, and the inner one's, which is never run, goes out.
    rest = outer - short - long + 4 * inner
    assert 0 < short < long
    assert check.loops == (
        Loop(rest + short, 2, rest + long, 2, depth=0, turns=None),
        Loop(inner, 0, inner, 0, depth=1, turns=5),
    )
    assert 2 * 4 * 2**20 <= check.memory_bytes < 5 * 4 * 2**20
    assert re.search(r"^\d+: kWhile", grouped, re.M)


@needs_cuda_compiler
def test_the_manuals_flag_makes_one_graph_of_a_loop(monkeypatch, tmp_path):
    flag = "--xla_gpu_enable_command_buffer=+CONDITIONAL,+WHILE"
    _, _, grouped = dumped(monkeypatch, tmp_path, flag)
    assert re.findall(r"^\d+: (k\w+)", grouped, re.M) == ["kCommandBuffer"]


SCHEDULE = """
%test (x: f32[]) -> pred[] {
  %x = f32[] parameter(0)
  ROOT %less = pred[] fusion(%x), kind=kLoop, calls=%one
}
%one (x: f32[]) -> f32[] {
  %start = ((f32[]), f32[]) fusion-start(%x), kind=kLoop, calls=%test
  ROOT %done = f32[] fusion-done(%start)
}
%rare (x: f32[]) -> f32[] {
  %copy = f32[] copy(%x)
  ROOT %search = f32[] while(%copy), condition=%test, body=%one
}
%step (x: f32[]) -> f32[] {
  %a = (f32[], /*index=1*/f32[2]{0}) conditional(%i, %x, %x), branch_computations={%rare, %one}
  %b = f32[] get-tuple-element(%a), index=0
  %c = f32[] while(%b), condition=%test, body=%one, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %d = f32[] call(%c), to_apply=%one
}
ENTRY %main (x: f32[]) -> f32[] {
  %sum = f32[] custom-call(%x), custom_call_target="sum", to_apply=%rare
  ROOT %steps = f32[] while(%sum), condition=%test, body=%step
}
"""


def test_how_branches_and_inner_loops_are_counted():
    schedule = Schedule(SCHEDULE)
    assert schedule.launches() == 2  # the sum, and the test of a loop that takes no turn
    steps, search, counted = schedule.loops()
    # The test, the branch, three turns and the call. `rare` has a copy, two tests and a turn.
    assert steps == Loop(1 + 1 + 3 + 1, 2, 1 + 4 + 3 + 1, 4, depth=0, turns=None)
    assert (search, counted) == (Loop(2, 1, 2, 1, 1, None), Loop(1, 0, 1, 0, 1, 3))
    assert str(steps) == "Loop: 6 to 9 launches and 2 to 4 waits on the host in each turn"
    assert str(counted) == "  Loop of 3 turns: 1 launch and 0 waits on the host in each turn"


@needs_cuda_compiler
def test_libraries_that_are_not_here_cause_no_refusal():
    def model(x):
        x = jax.ffi.ffi_call("my_target", jax.typeof(x))(jnp.linalg.cholesky(x))
        return jnp.linalg.eigvals(x)

    check = for_cuda(model, np.eye(3, dtype=np.float32))
    assert check.passed and check.stage == "compiled", check
    assert "`eig`, `my_target` were not checked" in check.remark and "cusolver" in check.program


@needs_cuda_compiler
def test_cards_that_talk_in_a_loop_are_noted():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("cards",))
    x = jax.ShapeDtypeStruct((64,), "float32", sharding=jax.NamedSharding(mesh, jax.P("cards")))
    check = for_cuda(lambda x: lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), x)
    assert check.stage == "compiled" and [own.kind for own in check.notes] == ["collective"], check


@pytest.mark.parametrize(
    "plugin, has_toolkit, advice",
    [
        ("", True, "For its compiler, install"),
        ("0.12.2", False, "For its compiler, install"),
        ("0.12.1", True, "jax-cuda13-plugin 0.12.1 does not match jaxlib 0.12.2"),
    ],
)
def test_without_a_fit_compiler_it_only_lowers(plugin, has_toolkit, advice, monkeypatch):
    versions = {"jaxlib": "0.12.2", "jax-cuda13-plugin": plugin}
    monkeypatch.setattr(cuda, "_version", lambda name: versions.get(name, ""))
    monkeypatch.setattr(cuda, "toolkit_file", lambda name: has_toolkit)
    check = for_cuda(jnp.sin, X)
    assert (check.passed, check.stage, check.launches) == (True, "lowered", None)
    assert advice in check.remark and "`cuda-compiler`" in check.remark


@needs_cuda_compiler
def test_a_broken_compiler_is_not_blamed_on_the_program(monkeypatch):
    monkeypatch.setattr(cuda, "_H100", "nonsense")
    check = for_cuda(jnp.sin, X)
    assert check.passed and check.stage == "lowered" and "did not start" in check.remark
