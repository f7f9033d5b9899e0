"""Dense linear systems: factorise once, solve often."""

import jax
import jax.numpy as jnp
import equinox as eqx
from jax import Array, lax

from .._plumbing import vary_like


class Factorisation(eqx.Module):
    matrix: Array
    inverse: Array
    singular: Array

    def solve(self, b):
        return _solve(self, b)

@jax.jit
def _solve(self, b):
    return lax.custom_linear_solve(lambda x: self.matrix @ x, b, lambda _, b: self.inverse @ b, lambda _, b: b @ self.inverse)

def factorise(A):
    n=A.shape[0]; i=jnp.arange(n,dtype=jnp.int32)
    def body(k,c):
        M,s=c
        col=lax.dynamic_index_in_dim(M,k,1,False)
        p=lax.argmax(jnp.where(i>=k,jnp.abs(col),-1),0,jnp.int32)
        rp=lax.dynamic_index_in_dim(M,p,0,False); rk=lax.dynamic_index_in_dim(M,k,0,False)
        rp=rp/col[p]
        return jnp.where((i==k)[:,None],rp[None],jnp.where((i==p)[:,None],(rk-col[k]*rp)[None],M-col[:,None]*rp[None])), s|(col[p]==0)
    M,s=lax.fori_loop(jnp.int32(0),jnp.int32(n),body,vary_like((jnp.concatenate([lax.stop_gradient(A),jnp.eye(n,dtype=A.dtype)],1),jnp.array(False)),A))
    return Factorisation(A,M[:,n:],s)
