"""Turn a covariance as a user gives it into a factor, and say whether it is one."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, identity
from jaxfilter.core.rounding import epsilon, reciprocal, root
from jaxfilter.factors.factor import Factor, add
from jaxfilter.kernel.cotangents import tangent_only

# In units of correlation. Wide enough for a matrix that was computed in float32.
SLACK = 1e-4


class Noise(NamedTuple):
    """A covariance, `cov`, which equals `basis @ diag(weights) @ basis.T`."""

    cov: Float[Array, "..."]
    basis: Float[Array, "..."]
    weights: Float[Array, "..."]

    def factor(self, dense: bool, diffuse: Array | None = None) -> Factor:
        """If `dense`, derivatives come from `cov`."""
        factor = Factor(self.basis, self.weights, diffuse)
        if not dense:
            return factor
        change = Factor(identity(len(self.cov), self.cov.dtype), tangent_only(self.cov))
        return add(lax.stop_gradient(factor), change)

    def through(self, matrix: Matrix) -> "Noise":
        """The noise after a linear map."""
        cov = product(matrix, self.cov, matrix.T)
        return Noise(cov, product(matrix, self.basis), self.weights)

    def plus(self, columns: Matrix) -> "Noise":
        """With columns·columnsᵀ added."""
        factor = add(self.factor(dense=False), Factor(columns, jnp.ones_like(columns[0])))
        return Noise(self.cov + product(columns, columns.T), factor.basis, factor.weights)


class Defects(NamedTuple):
    asymmetric: Bool[Array, ""]
    indefinite: Bool[Array, ""]


def factor_diagonal(variances: Float[Array, " n"]) -> tuple[Noise, Defects]:
    basis = jnp.eye(len(variances), dtype=variances.dtype)
    return Noise(basis * variances, basis, variances), Defects(
        jnp.array(False), (variances < 0).any()
    )


def factor_matrix(cov: Float[Array, "n n"]) -> tuple[Noise, Defects]:
    """L·D·Lᵀ with the columns in pivot order, which is stable for a singular matrix.

    The next pivot is the component with the largest share of its variance left, so the
    order does not depend on units.
    """
    size = len(cov)
    index = jnp.arange(size)
    on_diagonal = jnp.eye(size, dtype=bool)
    symmetric = (cov + cov.T) / 2
    variances = jnp.where(on_diagonal, cov, 0).sum(1)

    def step(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        share = jnp.where(on_diagonal, left, 0).sum(1) * reciprocal(variances)
        # Taking the first good pivot keeps rounding from reordering the usual ties.
        best = share.max()
        pivot = index == jnp.where(share >= best / 2, index, size).min()
        column = jnp.where(pivot, left, 0).sum(1)
        weight = jnp.where(pivot & (best > size * epsilon(cov)), column, 0).sum()
        basis = jnp.where(pivot, 1, column * reciprocal(weight))
        spent = (weight > 0) & (pivot[:, None] | pivot)
        left = jnp.where(spent, 0, left - basis[:, None] * basis * weight)
        return left, (basis, weight)

    left, (columns, weights) = lax.scan(step, symmetric, length=size)
    slack = SLACK * root(variances)[:, None] * root(variances)
    defects = Defects((abs(cov - cov.T) > slack).any(), (abs(left) > slack).any())
    return Noise(symmetric, columns.T, weights), defects


def from_flat(entries: Float[Array, " entries"], size: int) -> Noise:
    """From a number, a diagonal or a whole matrix. The basis is NaN where it is no covariance."""
    if len(entries) > size:
        noise, defects = factor_matrix(entries.reshape(size, size))
        is_sound = jnp.isfinite(entries).all() & ~(defects.asymmetric | defects.indefinite)
    else:
        is_sound = (entries >= 0) & jnp.isfinite(entries)
        noise = factor_diagonal(jnp.broadcast_to(jnp.where(is_sound, entries, 0), size))[0]
    return noise._replace(basis=jnp.where(is_sound.reshape(-1, 1), noise.basis, jnp.nan))


def factored(cov: Matrix) -> Noise:
    """`factor_matrix`, for a covariance that was computed and needs no check."""
    return factor_matrix(cov)[0]
