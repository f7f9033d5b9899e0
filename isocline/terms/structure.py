"""Which terms a solver takes, and which of them its stepper sees apart."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .base import AbstractTerm, ODETerm
from .multi import MultiTerm, require_terms, summed


class TermStructure:
    """Any term. The stepper sees only the sum of its parts."""

    takes_one_term = True

    def checked(self, terms: Any) -> AbstractTerm:
        """The argument `terms` as one term of the whole state. Raises if it has the wrong form."""
        require_terms(terms, may_be_driven=True)
        return terms

    def split(self, term: ODETerm | MultiTerm, solver: str) -> tuple[AbstractTerm, ...]:
        """The summands of a `checked` term that become `System.terms`."""
        return ()


class ExplicitAndImplicit(TermStructure):
    """`MultiTerm(explicit, implicit)`, or a single term that is all implicit."""

    def split(self, term: ODETerm | MultiTerm, solver: str) -> tuple[AbstractTerm, ...]:
        if not isinstance(term, MultiTerm):
            return ()
        if len(term.terms) != 2:
            raise ValueError(
                f"`solver={solver}()` takes `MultiTerm(explicit, implicit)`, but `terms` has "
                f"{len(term.terms)}. Group them in two, with an inner `MultiTerm`."
            )
        return term.terms


class Partitioned(TermStructure):
    """`(ODETerm(f), ODETerm(g))`, for `q' = f(t, p, args)` and `p' = g(t, q, args)`."""

    takes_one_term = False

    def checked(self, terms: Any) -> MultiTerm:
        if not isinstance(terms, tuple | list) or len(terms) != 2:
            raise TypeError(
                "`SemiImplicitEuler` takes `terms=(ODETerm(f), ODETerm(g))`, for "
                "`q' = f(t, p, args)` and `p' = g(t, q, args)`, but `terms` is a "
                f"`{type(terms).__name__}`."
            )
        for term in terms:
            require_terms(term)
            if getattr(term, "mass_matrix", None) is not None:
                raise ValueError("`SemiImplicitEuler` cannot take a `mass_matrix`. Divide by it.")
        return MultiTerm(*(ODETerm(_OnePart(term, part)) for part, term in enumerate(terms)))

    def split(self, term: ODETerm | MultiTerm, solver: str) -> tuple[AbstractTerm, ...]:
        assert isinstance(term, MultiTerm)
        return term.terms


class _OnePart(eqx.Module):
    """The field that moves one part of the state `(q, p)`, driven by the other."""

    term: ODETerm | MultiTerm
    part: int = eqx.field(static=True)

    def __call__(self, t: Any, y: PyTree, args: Any) -> PyTree:
        if not isinstance(y, tuple | list) or len(y) != 2:
            raise ValueError("`SemiImplicitEuler` needs a state in two parts. Pass `y0=(q, p)`.")
        driver, slopes = y[1 - self.part], list(jax.tree.map(jnp.zeros_like, y))
        # Not through `vf`, which would want the shape of the driver.
        field = summed(self.term, sum(map(jnp.size, jax.tree.leaves(driver)))).vector_field
        slopes[self.part] = field(t, driver, args)
        return jax.tree.structure(y, is_leaf=lambda node: node is not y).unflatten(slopes)
