"""Whether a solve runs as machine code or on XLA, and saying which it did."""

import os
import zlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._plumbing import Traced, as_flag
from .._plumbing.programs import Workload
from .._plumbing.routes import Reporter
from ..native import Unsupported
from ..native.rules.matrices import is_sparse
from ..portability.places import in_words
from ..system.singularities import may_be_singular
from ..system.system import System
from .adjoints import AbstractAdjoint
from .adjoints.discrete import DiscreteAdjoint
from .output.step_log import AttemptLog
from .setup.integrator import Integrator

# XLA shares large arrays and products between cores, and has vector code for `erf` and its like. It
# wins from about these many in one evaluation of a field with no scalar arithmetic.
_MOST_EXPLICIT_STATES, _MOST_SPECIAL, _MOST_MULTIPLICATIONS, _MOST_CALLED = 2**16, 2**16, 2**21, 48
# A Jacobian is written out in scalars, and takes a millisecond to compile for each special value.
_MOST_SPECIAL_IF_STIFF, _MOST_MULTIPLICATIONS_IF_STIFF = 2**10, 2**12
# A sparse Jacobian and its factors make up for this many more values of either kind for each state.
_SPECIAL_VALUES_PER_STATE = 32
# XLA joins the products of a batch, and so reads a matrix once for all its members.
_MOST_MULTIPLICATIONS_IN_BATCH = 2**13
# Derivatives by entry are as fast up to this much work on arrays, and so much for each scalar.
_MOST_WRITTEN_OUT, _WRITTEN_OUT_PER_SCALAR = 32, 8
# They also keep an infinite slope that nothing reads out of the result, which JAX does not. That is
# worth their compile time up to this many states, and this much work on arrays.
_MOST_SINGULAR_STATES, _MOST_SINGULAR_WORK = 2**8, 2**13
# Operations in the field, with which XLA's time and memory to compile a derivative grow steeply.
# Also states, where XLA would take a dense Jacobian.
_MOST_DIFFERENTIATED_ON_XLA = 24

# A compiled program can only return a number. This process's programs say by it what is here.
_SENTENCES: dict[int, str] = {}


def _number_of(sentence: str) -> int:
    number = zlib.crc32(sentence.encode()) >> 1
    _SENTENCES[number] = sentence
    return number


COMPILED = _number_of("It ran on the compiled route.")


class Route(eqx.Module):
    """The route that a solve took. Solutions that differ in it are still of one type."""

    number: Array

    def explain(self) -> str:
        numbers = np.unique(jax.device_get(self.number)).tolist()
        return " ".join(_SENTENCES.get(number, "It ran on XLA.") for number in numbers)

    def __reduce__(self) -> tuple:
        is_known = isinstance(self.number, Array | np.ndarray)
        numbers = np.unique(np.asarray(self.number)).tolist() if is_known else []
        return _unpickled, (self.number, [_SENTENCES[n] for n in numbers if n in _SENTENCES])


def _unpickled(number: Array, sentences: list[str]) -> Route:
    for sentence in sentences:
        _number_of(sentence)
    return Route(number)


class RouteChoice(Reporter):
    """The argument `native`, checked."""

    def __init__(self, native: Any):
        is_auto = isinstance(native, str) and native == "auto"
        if isinstance(native, str) and not is_auto:
            raise ValueError(f'`native` must be "auto", True or False, not {native!r}.')
        self.insists = not is_auto and as_flag(native, "native")
        self.ban = None if is_auto or self.insists else "`native` is False"
        if os.environ.get("ISOCLINE_NATIVE") == "0":
            self.insists, self.ban = False, "ISOCLINE_NATIVE is 0"
        elif jax.config.jax_disable_jit and is_auto:  # pyright: ignore[reportAttributeAccessIssue]
            self.ban = "`jit` is disabled"
        self.takes_kernel = self.insists

    def __hash__(self) -> int:
        return hash((self.insists, self.takes_kernel, self.ban))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RouteChoice) and vars(self) == vars(other)

    def compiled(self) -> int:
        return COMPILED

    def differentiated(self) -> int:
        return _number_of("It ran on XLA, because it was differentiated.")

    def refused(self, obstacle: Unsupported) -> int:
        reason = in_words(obstacle)
        if self.insists:
            raise ValueError(
                f"`native=True`, but the solve cannot take the compiled route, because {reason}. "
                'With `native="auto"` it runs on XLA.'
            ) from None
        return _number_of(f"It ran on XLA, because {reason}.")

    def lenient(self) -> "RouteChoice":
        own = RouteChoice("auto")
        own.takes_kernel = self.takes_kernel
        return own

    def route_for(self, obstacle: Unsupported) -> Route:
        return Route(jnp.int32(self.refused(obstacle)))

    def require_worthwhile(self, integrator: Integrator) -> None:
        """Raises `Unsupported` for what the compiled route cannot serve, or would not speed up."""
        if integrator.options.meter is not None:
            raise Unsupported("a progress meter calls the host")
        for own in Traced.all_in(integrator):
            own.require_pure()
        if not self.insists:
            _require_light(integrator)

    def compiles_derivatives(
        self, integrator: Integrator, adjoint: AbstractAdjoint, lockstep: int | str
    ) -> bool:
        # A compiled sweep is given no checkpoints, and so may not repeat the steps that were saved.
        is_served = jax.default_backend() == "cpu" or self.takes_kernel
        if not (is_served and isinstance(adjoint, DiscreteAdjoint)):
            return False
        if any(isinstance(recorder, AttemptLog) for recorder in integrator.problem.recorders):
            return False
        system = integrator.problem.system
        is_dense = integrator.problem.solver.traits.uses_jacobian and system.jacobian_form is None
        size = max(system.field.operations, is_dense * system.layout.size)
        takes_batches = self.insists or lockstep == "auto"
        return takes_batches or size > _MOST_DIFFERENTIATED_ON_XLA

    def against_batches(self, integrator: Integrator, lockstep: int | str) -> str | None:
        if self.insists:
            return None
        if lockstep != "auto":
            return "the members of its batch step together"
        work = _explicit_workload(integrator)
        if work is not None and work.products > _MOST_MULTIPLICATIONS_IN_BATCH + 32 * work.scalars:
            return "XLA is faster at a batch of products of matrices as large as the field's"
        return None


def _workload(system: System, uses_jacobian: bool) -> Workload:
    own = Workload(*map(sum, zip(*(function.workload() for function in system.functions))))
    known = [x for function in system.functions for x in function.known_constants()]
    sparse = sum(x.size for x in known if x.ndim == 2 and is_sparse(x))
    leaves = max(len(system.layout.shapes) - 1, 0)  # XLA takes each apart by itself
    # With a Jacobian the field is written out, and then a power to a known zero costs nothing.
    special = own.special - uses_jacobian * min(sparse, own.powers)
    return own._replace(
        scalars=own.scalars + leaves, special=special, products=own.products - sparse
    )


def _explicit_workload(integrator: Integrator) -> Workload | None:
    if integrator.problem.solver.traits.uses_jacobian:
        return None
    try:
        return _workload(integrator.problem.system, uses_jacobian=False)
    except Unsupported:  # then XLA takes it anyway
        return None


def has_whole_derivatives(integrator: Integrator) -> bool:
    """Whether the compiled route has JAX differentiate the field, which keeps its arrays whole."""
    if (work := _explicit_workload(integrator)) is None:
        return False
    system = integrator.problem.system
    on_arrays = system.layout.size + work.special + work.products
    if on_arrays <= _MOST_WRITTEN_OUT + _WRITTEN_OUT_PER_SCALAR * work.scalars:
        return False
    is_large = system.layout.size > _MOST_SINGULAR_STATES or on_arrays > _MOST_SINGULAR_WORK
    return is_large or not may_be_singular(system)


def _require_light(integrator: Integrator) -> None:
    """Raises `Unsupported` if the field's work on whole arrays outweighs that on scalars."""
    system, is_stiff = integrator.problem.system, integrator.problem.solver.traits.uses_jacobian
    n, (scalars, special, called, _, products) = system.layout.size, _workload(system, is_stiff)
    if not is_stiff and n > _MOST_EXPLICIT_STATES + 4 * scalars:
        raise Unsupported("XLA shares a state this large between cores")
    spare = is_stiff * _SPECIAL_VALUES_PER_STATE * n + scalars
    if called > _MOST_CALLED + spare:
        raise Unsupported("XLA is faster at `erf` and its like on arrays as large as the field's")
    if special > (_MOST_SPECIAL_IF_STIFF if is_stiff else _MOST_SPECIAL) + spare:
        how = "compiles sooner with" if is_stiff else "is faster at"
        raise Unsupported(f"XLA {how} `exp` and its like on arrays as large as the field's")
    most = _MOST_MULTIPLICATIONS_IF_STIFF if is_stiff else _MOST_MULTIPLICATIONS
    if products > most + 32 * scalars:
        whose = "the field's or the mass matrix" if system.has_mass else "the field's"
        raise Unsupported(f"XLA is faster at products of matrices as large as {whose}")
