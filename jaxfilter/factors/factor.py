"""A covariance kept as B·W·Bᵀ, never multiplied out until a user asks for it."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, PyTree

from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, Vector, diagonal, identity
from jaxfilter.core.rounding import drop_noise, epsilon, root
from jaxfilter.kernel.modes import unchecked


class Factor(NamedTuple):
    """The random vector `basis @ sources`, for sources of mean zero.

    Attributes:
        basis: One row per component and one column per source.
        weights: The variances of the sources, which are independent. For derivatives
            it is instead their whole covariance matrix, called *dense*: diagonal in
            value but not in its tangent. A diagonal cannot express a change that
            raises the rank.
        diffuse: Under a diffuse prior, each source's variance as a multiple of infinity.
    """

    basis: Matrix
    weights: Vector | Matrix
    diffuse: Vector | None = None

    @property
    def dense(self) -> bool:
        return self.weights.ndim == 2

    def with_basis(self, basis: Matrix) -> "Factor":
        """Another vector that is made of the same sources."""
        return Factor(basis, self.weights, self.diffuse)


def weigh(factor: Factor, row: Vector) -> Vector:
    """W·row: the covariance of each source with one combination of them."""
    return product(factor.weights, row) if factor.dense else factor.weights * row


def rounding(factor: Factor) -> Array | float:
    """The relative error of the entries in each column of the basis."""
    eps = epsilon(factor.basis)
    if factor.diffuse is None:
        return 4 * eps
    # Any residue in a diffuse column would count as infinite variance, so allow for the
    # error that builds up over the whole diffuse phase.
    return jnp.where(factor.diffuse > 0, eps ** (2 / 3), 4 * eps).astype(factor.basis.dtype)


def transform(matrix: Matrix, factor: Factor) -> Factor:
    """The factor of `matrix @ x`."""
    noise = rounding(factor) * product(abs(matrix), abs(factor.basis))
    return factor.with_basis(drop_noise(product(matrix, factor.basis), noise))


def add(first: Factor, second: Factor) -> Factor:
    """The factor of the sum of two independent vectors: their sources side by side."""
    basis = jnp.concatenate([first.basis, second.basis], 1)
    if first.dense or second.dense:
        weights = block_diag(_dense_weights(first), _dense_weights(second))
    else:
        weights = jnp.concatenate([first.weights, second.weights])
    if first.diffuse is None and second.diffuse is None:
        return Factor(basis, weights)
    return Factor(
        basis, weights, jnp.concatenate([_diffuse_weights(first), _diffuse_weights(second)])
    )


def diffuse_factor(directions: Matrix) -> Factor:
    """Any multiple of each column that is not zero."""
    diffuse = (directions != 0).any(0).astype(directions.dtype)
    return Factor(directions, jnp.zeros_like(diffuse), diffuse)


def variances(factor: Factor) -> Vector:
    """The diagonal of `finite_covariance`, for weights that are not dense."""
    return (factor.basis * factor.weights * factor.basis).sum(1)


def finite_covariance(factor: Factor, other: Matrix | None = None) -> Matrix:
    """The covariance with `other @ sources`, or with itself, without the diffuse sources."""
    weighted = (
        product(factor.basis, factor.weights) if factor.dense else factor.basis * factor.weights
    )
    cov = product(weighted, (factor.basis if other is None else other).T)
    return (cov + cov.T) / 2 if other is None else cov


def covariance(factor: Factor, other: Matrix | None = None) -> Matrix:
    """As `finite_covariance`, but infinite wherever a diffuse source contributes."""
    finite = finite_covariance(factor, other)
    if factor.diffuse is None:
        return finite
    other = factor.basis if other is None else other
    diffuse = finite_covariance(Factor(factor.basis, factor.diffuse), other)
    scale = finite_covariance(Factor(abs(factor.basis), factor.diffuse), abs(other))
    unbounded = abs(diffuse) > epsilon(diffuse) ** (2 / 3) * scale
    return jnp.where(unbounded, jnp.where(diffuse > 0, jnp.inf, -jnp.inf), finite)


def pack(triangle: Factor) -> Matrix:
    """L and D of L·D·Lᵀ in one matrix."""
    # Sources past the first `size` exist only for derivatives, which the covariance carries.
    size = len(triangle.basis)
    basis = triangle.basis[:, :size]
    weights = (diagonal(triangle.weights) if triangle.dense else triangle.weights)[:size]
    return jax.lax.stop_gradient(jnp.where(identity(size, bool), weights, basis))


def diffuse_directions(triangle: Factor) -> Matrix:
    assert triangle.diffuse is not None
    size = len(triangle.basis)
    return triangle.basis[:, :size] * root(triangle.diffuse[:size])


def draw(factor: Factor, normals: Vector) -> Vector:
    """A draw from the factor; NaN for a component whose variance is infinite."""
    value = product(factor.basis, root(factor.weights) * normals)
    if factor.diffuse is None:
        return value
    return jnp.where(product(abs(factor.basis), factor.diffuse) > 0, jnp.nan, value)


def is_close(new: Factor, old: Factor, tolerance: float) -> Bool[Array, ""]:
    """Whether two triangular factors agree, whatever the units.

    NaN counts as agreement, so that one failed series does not slow its neighbours.
    """
    std = jnp.sqrt(new.weights)
    moved = abs(new.basis - old.basis) * std > tolerance * (std[:, None] + abs(new.basis) * std)
    moved |= (abs(new.weights - old.weights) > tolerance * new.weights)[:, None]
    if new.diffuse is not None and old.diffuse is not None:
        moved |= (new.diffuse + old.diffuse > 0)[:, None]
    return ~moved.any()


def differentiate_densely(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments, dense=False)`, with the derivatives of `dense=True`."""
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments, dense=False))

    @unchecked
    def jvp(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        leaves, tree = jax.tree.flatten(primals)
        moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if eqx.is_inexact_array(t)}

        def dense(values: dict[int, Array]) -> PyTree:
            moved = jax.tree.unflatten(tree, [values.get(i, x) for i, x in enumerate(leaves)])
            return function(*moved, dense=True)

        return jax.jvp(dense, ({i: leaves[i] for i in moving},), (moving,))

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped(*arguments)


def _dense_weights(factor: Factor) -> Matrix:
    if factor.dense:
        return factor.weights
    return jnp.where(identity(len(factor.weights), bool), factor.weights, 0)


def _diffuse_weights(factor: Factor) -> Vector:
    if factor.diffuse is None:
        return jnp.zeros(len(factor.weights), factor.weights.dtype)
    return factor.diffuse
