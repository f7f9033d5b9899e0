"""A field as a sum of terms."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .._plumbing import require_arguments, require_instance, standard_promotion
from .base import AbstractTerm, ODETerm


class MultiTerm(AbstractTerm):
    """The sum of several terms.

    A stochastic equation is `MultiTerm(ODETerm(drift), ControlTerm(diffusion, path))`. An
    implicit-explicit solver takes `MultiTerm(explicit, implicit)`: first the term that is not
    stiff, then the one that is. Any other solver adds the terms up.
    """

    terms: tuple[AbstractTerm, ...]

    def __init__(self, *terms: AbstractTerm):
        if not terms or not all(isinstance(term, AbstractTerm) for term in terms):
            raise TypeError(
                "`MultiTerm` takes its terms as separate arguments, as in "
                f"`MultiTerm(ODETerm(f), ODETerm(g))`, but was given {terms!r}."
            )
        if any(isinstance(term, ODETerm) and term.mass_matrix is not None for term in terms):
            raise ValueError(
                "A term of a `MultiTerm` cannot have a `mass_matrix`. Add the fields up in one "
                "`ODETerm`, and give the matrix to that. With noise, multiply each field by the "
                "matrix's inverse."
            )
        self.terms = terms

    def vf(self, t: ArrayLike, y: PyTree, args: Any) -> tuple:
        return tuple(term.vf(t, y, args) for term in self.terms)

    def contr(self, t0: ArrayLike, t1: ArrayLike, **kwargs: Any) -> tuple:
        return tuple(term.contr(t0, t1, **kwargs) for term in self.terms)

    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        return _total([term.prod(*pair) for term, *pair in zip(self.terms, vf, control)])

    def vf_prod(self, t: ArrayLike, y: PyTree, args: Any, control: PyTree) -> PyTree:
        return _total([term.vf_prod(t, y, args, own) for term, own in zip(self.terms, control)])


def summed(term: AbstractTerm, entries: int) -> ODETerm:
    """One term with the same field, for a state of that many `entries`."""
    if isinstance(term, ODETerm):
        return term
    assert isinstance(term, MultiTerm)
    parts = [summed(part, entries) for part in term.terms]
    patterns = [pattern for part in parts if (pattern := part.pattern(entries)) is not None]
    return ODETerm(
        lambda t, y, args: _total([part.vf(t, y, args) for part in parts]),
        jac_sparsity=sum(patterns[1:], patterns[0]) if len(patterns) == len(parts) else None,
    )


def _total(trees: list[PyTree]) -> PyTree:
    def add(*leaves: jax.Array) -> jax.Array:
        with standard_promotion():  # one term may be real and another complex
            return functools.reduce(jnp.add, leaves)

    return jax.tree.map(add, *trees)


def require_terms(term: Any, may_be_driven: bool = False) -> None:
    if isinstance(term, MultiTerm):
        for part in term.terms:
            require_terms(part, may_be_driven)
    elif isinstance(term, ODETerm) or not isinstance(term, AbstractTerm):
        require_instance(term, "terms", ODETerm, "ODETerm(f)")
        require_arguments(term.vector_field, "vector_field", "t", "y", "args")
    elif not may_be_driven:
        raise TypeError(
            f"A `{type(term).__name__}` is given where only an ordinary differential equation "
            "will do. Pass an `ODETerm`, which `to_ode()` gives for a smooth control."
        )


def term_from(given: Any, name: str, may_be_driven: bool = False) -> Any:
    """For an argument that is a term or a plain function `f(t, y, args)`."""
    if not isinstance(given, AbstractTerm):
        if not callable(given):
            raise TypeError(
                f"`{name}` must be a function of `(t, y, args)` or an `ODETerm`, not {given!r}."
            )
        require_arguments(given, name, "t", "y", "args")
        return ODETerm(given)
    require_terms(given, may_be_driven)
    return given
