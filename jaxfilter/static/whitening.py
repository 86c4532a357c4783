"""Make noisy measurements into rows of unit variance, and solve those by least squares."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from jaxfilter.core.arrays import product
from jaxfilter.core.covariance import SLACK
from jaxfilter.core.rounding import epsilon, reciprocal


class Whitener(NamedTuple):
    """`scales` is a diagonal or a matrix for each measurement. `sound` is False if it has none."""

    scales: Float[Array, "count m"] | Float[Array, "count m m"]
    observed: Bool[Array, "count m"]
    sound: Bool[Array, ""]

    def __call__(self, columns: Float[Array, "count m k"]) -> Float[Array, "count*m k"]:
        columns = jnp.where(self.observed[..., None], columns, 0)
        if self.scales.ndim == 2:
            return (self.scales[..., None] * columns).reshape(-1, columns.shape[-1])
        return product(self.scales, columns).reshape(-1, columns.shape[-1])


class Solution(NamedTuple):
    """The error's covariance is root·rootᵀ. Unless `determined`, column `weakest` is spare."""

    mean: Float[Array, " n"]
    root: Float[Array, "n n"]
    determined: Bool[Array, ""]
    weakest: Int[Array, ""]

    @property
    def cov(self) -> Float[Array, "n n"]:
        return product(self.root, self.root.T)


def whitener(cov: Array, observed: Bool[Array, "count m"]) -> Whitener:
    """`cov` is [#count, m] or [#count, m, m]. A value that is not observed takes no part."""
    if cov.ndim == 2:
        cov = jnp.where(observed, cov, 1)
        return Whitener(lax.rsqrt(cov), observed, ((cov > 0) & jnp.isfinite(cov)).all())
    pairs = observed[:, None] & observed[..., None]
    scales, sound = inverse_root(jnp.where(pairs, cov, jnp.eye(cov.shape[-1], dtype=cov.dtype)))
    return Whitener(scales, observed, sound)


def inverse_root(cov: Float[Array, "... m m"]) -> tuple[Float[Array, "... m m"], Bool[Array, ""]]:
    """The inverse of the Cholesky factor, and whether `cov` is symmetric and positive definite."""
    size, lower = cov.shape[-1], jnp.linalg.cholesky(cov)
    std = jnp.sqrt(jnp.diagonal(cov, 0, -2, -1))
    symmetric = (abs(cov - cov.mT) <= SLACK * std[..., None] * std[..., None, :]).all()
    definite = (jnp.diagonal(lower, 0, -2, -1) > (4 * epsilon(cov)) ** 0.5 * std).all()
    eye = jnp.broadcast_to(jnp.eye(size, dtype=cov.dtype), cov.shape)
    return solve_triangular(lower, eye, lower=True), symmetric & definite


def solve_rows(rows: Float[Array, "count n"], targets: Float[Array, " count"]) -> Solution:
    """A QR factorisation makes the columns orthonormal, and the normal equations do the rest.

    That is as accurate as QR alone, and the factorisation needs no derivative.
    """
    size = rows.shape[1]
    rows, targets = jnp.pad(rows, [(0, size), (0, 0)]), jnp.pad(targets, (0, size))
    fixed, eye = lax.stop_gradient(rows), jnp.eye(size, dtype=rows.dtype)
    units = reciprocal(abs(fixed).max(0))
    triangle = jnp.linalg.qr(fixed * units, mode="r")
    turn = units[:, None] * solve_triangular(triangle, eye)
    columns = product(rows, turn)
    mend = inverse_root(product(columns.T, columns))[0].T
    root = product(turn, mend)

    mean = jnp.zeros(size, rows.dtype)
    for _ in range(2):  # the second round recovers what large targets round away
        mean += product(root, product(product(targets - product(rows, mean), columns), mend))
    lengths = jnp.linalg.norm(triangle, axis=0)
    inflation = jnp.square(root * (lengths / units)[:, None]).sum()
    own = abs(jnp.diagonal(triangle)) * reciprocal(lengths)
    weakest = jnp.argmax(own <= jnp.maximum(own.min(), 8 * epsilon(rows)))
    return Solution(mean, root, inflation < (4 * epsilon(rows)) ** -2, weakest)
