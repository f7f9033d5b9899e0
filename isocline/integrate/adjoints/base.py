"""What all adjoints share: the link to JAX's derivatives, and failed batch members."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..._plumbing import varying_axes
from ..._plumbing.derivatives import Indices, Leaves, Sweeps, as_function_of, differentiable
from ..._plumbing.kernels import distinct_leaves
from ..._plumbing.schedules import Schedule
from ...errors import causes
from ..loop.state import LoopState
from ..setup.integrator import Integrator, Outputs


class Primal(NamedTuple):
    """A solve that has been recorded, as a function of the arrays that are being differentiated."""

    integrator_of: Callable[[Leaves], Integrator]
    parameters: Leaves
    end: LoopState
    tape: Any  # as `record` gave it

    @property
    def integrator(self) -> Integrator:
        return self.integrator_of(self.parameters)


class AbstractAdjoint(eqx.Module):
    """A way to differentiate a solve. It has no effect on a solve that is not differentiated."""

    def check(self, integrator: Integrator) -> None:
        """Raises if it cannot serve this solve."""

    @abc.abstractmethod
    def execute(self, integrator: Integrator) -> tuple[Outputs, LoopState]:
        """`integrator.execute()`, with derivatives."""


class AbstractSweepingAdjoint(AbstractAdjoint):
    """One that has a forward and a reverse sweep over the solve."""

    @abc.abstractmethod
    def record(self, integrator: Integrator) -> tuple[Outputs, LoopState, Any]:
        """Solves, and keeps what `vjp` needs."""

    def record_again(
        self, integrator: Integrator, end: LoopState, tape: Any
    ) -> tuple[LoopState, Any]:
        """The end and the `tape` of the same solve, in a form that can be differentiated."""
        return self.record(integrator)[1:]

    @abc.abstractmethod
    def jvp(self, primal: Primal, tangents: Leaves) -> Outputs:
        """The tangents of the floating outputs."""

    @abc.abstractmethod
    def vjp(self, primal: Primal, cotangents: Outputs, needed: Array) -> Leaves:
        """The parameters' cotangents. If they are not `needed`, it may skip the work."""

    def execute(self, integrator: Integrator) -> tuple[Outputs, LoopState]:
        self.check(integrator)
        sweeps, x = _IntegratorSweeps.of(self, integrator)
        floats, (rest, end) = differentiable(sweeps, x)
        return eqx.combine(sweeps.unflatten_outputs(floats), rest), end


def require_no_delays(integrator: Integrator, adjoint: AbstractAdjoint) -> None:
    if integrator.problem.delays is not None:
        raise ValueError(
            f"`adjoint={type(adjoint).__name__}()` cannot take delays. Use the default adjoint."
        )


def require_no_controls(integrator: Integrator, what: str) -> None:
    if integrator.system.controls is not None:
        raise ValueError(
            f"{what} cannot follow noise, or a control that is taken by its increments. Use the "
            "default adjoint, or for a smooth control `term.to_ode()`."
        )


def floating(tree: Any) -> Any:
    return eqx.filter(tree, eqx.is_inexact_array)


class _IntegratorSweeps(Sweeps):
    """An adjoint and an integrator, as a function of the integrator's arrays."""

    def __init__(
        self,
        rebuild: Callable[[Leaves], tuple[AbstractSweepingAdjoint, Integrator]],
        schedule: Schedule,
    ):
        self.rebuild, self.schedule = rebuild, schedule
        self.output_structure: Any = None  # known once it has been traced

    @classmethod
    def of(
        cls, adjoint: AbstractSweepingAdjoint, integrator: Integrator
    ) -> tuple["_IntegratorSweeps", Leaves]:
        # The parts of an integrator share their arrays, and each must be differentiated once.
        arrays, rebuild = distinct_leaves((adjoint, integrator), lambda x: isinstance(x, Array))
        return cls(rebuild, integrator.schedule), arrays

    def unflatten_outputs(self, floats: Leaves) -> Outputs:
        return self.output_structure.unflatten(floats)

    def _flatten(self, outputs: Outputs, end: LoopState) -> tuple[Leaves, Any]:
        floats, rest = eqx.partition(outputs, eqx.is_inexact_array)
        leaves, self.output_structure = jax.tree.flatten(floats)
        return leaves, (rest, end)

    def _integrator(self, x: Leaves) -> Integrator:
        """For the sweeps, which show no progress."""
        return self.rebuild(x)[1].without_meter()

    def run(self, x: Leaves) -> tuple[Leaves, Any]:
        return self._flatten(*self.rebuild(x)[1].execute())

    def record(self, x: Leaves) -> tuple[Leaves, Any, Any]:
        adjoint, integrator = self.rebuild(x)
        outputs, end, tape = adjoint.record(integrator)
        return *self._flatten(outputs, end), (end, tape)

    def tape(self, x: Leaves, earlier: Any) -> Any:
        return self.rebuild(x)[0].record_again(self._integrator(x), *earlier)

    def _primal(self, x: Leaves, tape: Any, chosen: Indices) -> Primal:
        return Primal(as_function_of(self._integrator, x, chosen), [x[i] for i in chosen], *tape)

    def jvp(self, x: Leaves, tape: Any, moved: Indices, tangents: Leaves) -> Leaves:
        return jax.tree.leaves(self.rebuild(x)[0].jvp(self._primal(x, tape, moved), tangents))

    def vjp(self, x: Leaves, tape: Any, cotangents: Leaves, wanted: Indices) -> Leaves:
        primal = self._primal(x, tape, wanted)
        if any(varying_axes(parameter) != varying_axes(x) for parameter in primal.parameters):
            raise ValueError(
                "Under `shard_map`, the vector field closes over a replicated parameter and uses "
                "it inside a loop, a branch or a custom derivative. To differentiate in it, pass "
                "it through `args`, or cast it first with `jax.lax.pcast(..., to='varying')`."
            )
        # A loss that masks out a failed member sends it zeros, or NaN where its values were not
        # finite. Its own derivatives may be infinite, and must not reach shared parameters.
        failed = primal.end.status != causes.NONE
        cotangents = [jnp.where(failed & jnp.isnan(c), 0, c) for c in cotangents]
        needed = ~failed | jnp.any(jnp.array([jnp.any(c != 0) for c in cotangents], bool))
        adjoint, integrator = self.rebuild(x)
        results = adjoint.vjp(primal, self.unflatten_outputs(cotangents), needed)
        results = [jnp.where(needed, result, 0) for result in results]
        # Where `throw` cannot raise, it promises NaN.
        return (
            [jnp.where(failed, jnp.nan, r) for r in results]
            if integrator.options.throw
            else results
        )
