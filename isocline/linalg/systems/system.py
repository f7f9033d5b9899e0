"""What all linear solves share: one derivative rule, from the equation A x = b."""

import abc
from typing import Any

import jax
from jax import Array

from ..._plumbing import linear_solve
from ..core.routine import Outcome, Routine


class System(Routine):
    """Its arguments are a matrix that stands for A, any indices that go with it, and b."""

    iterates = False

    @abc.abstractmethod
    def factorise(self, *arrays: Array) -> tuple[Any, Array]:
        """The factors of A, and the cause of a failure."""

    @abc.abstractmethod
    def apply(self, matrix: Array, factors: Any, x: Array) -> Array:
        """A x, differentiably in `matrix`."""

    @abc.abstractmethod
    def solve(self, factors: Any, b: Array, transposed: bool) -> Array:
        """A⁻¹ b, or A⁻ᵀ b."""

    def compute(self, *arrays: Array) -> Outcome:
        factors, cause = self.factorise(*arrays[:-1])
        return Outcome(self.solve(factors, arrays[-1], False), factors, cause)

    def solution(self, matrix: Array, factors: Any, b: Array) -> Array:
        """A⁻¹ b, differentiably in `matrix` and `b`."""
        return linear_solve(
            lambda x: self.apply(matrix, factors, x),
            b,
            lambda b: self.solve(factors, b, False),
            lambda b: self.solve(factors, b, True),
        )

    def tangent(self, inputs: tuple, outputs: Array, frozen: Any, tangents: tuple) -> Array:
        _, moved = jax.jvp(lambda a: self.apply(a, frozen, outputs), inputs[:1], tangents[:1])
        return self.solution(inputs[0], frozen, tangents[-1] - moved)
