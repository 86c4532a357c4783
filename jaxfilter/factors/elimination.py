"""Weighted Gram-Schmidt: the one factorisation behind every step.

Each of the first rows of a factor in turn is the *pivot*, and is regressed out of the
rows below it. That leaves the pivots independent of each other and of the other rows.
No variance is ever subtracted from another, so none can turn negative.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxfilter.core import xla
from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Flag, Mask, Matrix, Vector
from jaxfilter.core.repetition import anywhere
from jaxfilter.core.rounding import drop_noise, reciprocal, root, vanishes
from jaxfilter.factors.cholesky import eliminate_by_products
from jaxfilter.factors.factor import Factor, rounding, weigh
from jaxfilter.kernel.modes import unchecked

Householder: TypeAlias = bool | Flag


class Elimination(NamedTuple):
    """What `eliminate` found.

    Attributes:
        pivots: Their rows afterwards. Only the weightless columns mean anything.
        residuals: What is left of the other rows.
        coefficients: Of every row on every pivot; zero for a pivot on itself.
        variances: Of the pivots; zero for those that are diffuse or unused.
        diffuse: The infinite part of the pivots' variances, if the factor has one.
    """

    pivots: Matrix
    residuals: Matrix
    coefficients: Matrix
    variances: Vector
    diffuse: Vector | None = None


def eliminate(
    joint: Factor, count: int, usable: Mask | None = None, householder: Householder = False
) -> Elimination:
    """Regress the first `count` rows of `joint` out of the rows below them.

    Args:
        joint: The rows, and the weights of their sources.
        count: How many rows are pivots.
        usable: Rows marked False take no part, which marginalises them exactly.
        householder: Whether to reflect rather than project, at twice the cost.
    """
    usable = jnp.ones(len(joint.basis), bool) if usable is None else usable
    if (diffuse := joint.diffuse) is None:
        return _eliminate_finite(joint, count, usable, householder)

    # The rows above a diffuse pivot have no diffuse part left, but their derivatives may.
    zeros = jnp.zeros((len(usable), count), diffuse.dtype)
    rows, coefficients, taken = xla.shortcut(
        (diffuse > 0).any(),
        lambda: _reflect(joint, diffuse, count, usable, jnp.not_equal),
        lambda: (joint.basis, zeros, zeros[0]),
    )
    usable &= jnp.pad(taken, (0, len(rows) - count)) == 0
    finite = _eliminate_finite(Factor(rows, joint.weights), count, usable, householder)
    return finite._replace(coefficients=finite.coefficients + coefficients, diffuse=taken)


def _eliminate_finite(
    joint: Factor, count: int, usable: Mask, householder: Householder
) -> Elimination:
    # A small model has rows for its sensors, its states and their sources.
    is_small = count <= 2 or xla.is_small(max(count, -(-len(joint.basis) // 3)))
    if joint.dense or householder is True or is_small:
        return _eliminate_in_turn(joint, count, usable, householder)
    return _eliminate_at_once(joint, count, usable, jnp.asarray(householder))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _eliminate_at_once(joint: Factor, count: int, usable: Mask, householder: Array) -> Elimination:
    found, accurate = eliminate_by_products(joint, count, usable)
    return lax.cond(
        anywhere(householder | ~accurate),
        lambda: _eliminate_in_turn(joint, count, usable, householder),
        lambda: Elimination(*found),
    )


@_eliminate_at_once.defjvp
@unchecked
def _turn_by_turn(count: int, primals: tuple, tangents: tuple) -> tuple[Elimination, Elimination]:
    # A Cholesky factor that failed would spoil the derivative, even where it is not chosen.
    joint, *masks = primals
    return jax.jvp(lambda x: _eliminate_in_turn(x, count, *masks), (joint,), tangents[:1])


def _eliminate_in_turn(
    joint: Factor, count: int, usable: Mask, householder: Householder
) -> Elimination:
    def reflect() -> Elimination:
        rows, coefficients, variances = _reflect(joint, joint.weights, count, usable, jnp.greater)
        return Elimination(rows[:count], rows[count:], coefficients, variances)

    if householder is False or joint.dense:
        return _project(joint, count, usable)
    if householder is True:
        return reflect()
    return xla.shortcut(householder, reflect, lambda: _project(joint, count, usable))


def _project(joint: Factor, count: int, usable: Mask) -> Elimination:
    def step(rows: Matrix, j: Int[Array, ""]) -> tuple[Matrix, Any]:
        pivot, is_used = _row(rows, j), _row(usable, j)
        products = product(rows, weigh(joint, pivot))
        variance = jnp.where(is_used, _row(products, j), 0)
        below = is_used & usable & (jnp.arange(len(rows)) > j)
        coefficient = jnp.where(below, products * reciprocal(variance), 0)
        rows = drop_noise(rows - jnp.outer(coefficient, pivot), rounding(joint) * abs(rows))
        return rows, (coefficient, variance)

    rows, (coefficients, variances) = lax.scan(step, joint.basis, jnp.arange(count))
    return Elimination(rows[:count], rows[count:], coefficients.T, variances)


def _reflect(
    joint: Factor,
    weights: Vector,
    count: int,
    usable: Mask,
    affects: Callable[[Array, Array], Array],
) -> tuple[Matrix, Matrix, Vector]:
    """Eliminate, leaving nothing at all in the direction that each pivot takes up.

    A projection leaves rounding errors there, which an infinite or a huge weight turns
    into variance. A Householder reflection makes that direction one source, to be dropped.
    `affects` says which rows change, from their index and the pivot's.
    """
    position = jnp.arange(len(joint.basis))
    source = jnp.arange(len(weights))

    def step(rows: Matrix, j: Int[Array, ""]) -> tuple[Matrix, Any]:
        pivot = _row(rows, j)
        weighted = weights * pivot
        products = jnp.where(usable & _row(usable, j), product(rows, weighted), 0)
        variance = jnp.where(vanishes(_row(products, j)), 0, _row(products, j))
        coefficient = jnp.where(affects(position, j), products * reciprocal(variance), 0)

        shares = weighted * pivot
        largest = jnp.where(shares == shares.max(), source, len(weights)).min()
        dropped = (source == largest) & (variance > 0)
        axis = jnp.where(dropped, jnp.sign(pivot) * root(weights) * root(variance), 0)
        mirror = products + product(rows, axis)
        mirror *= reciprocal(_row(mirror, j))

        removed = jnp.where(weights > 0, mirror[:, None], coefficient[:, None]) * pivot
        rows = drop_noise(rows - removed, rounding(joint) * abs(rows))
        return jnp.where(dropped, 0, rows), (coefficient, variance)

    rows, (coefficients, variances) = lax.scan(step, joint.basis, jnp.arange(count))
    return rows, coefficients.T, variances


def _row(array: Array, j: Int[Array, ""]) -> Array:
    return lax.dynamic_index_in_dim(array, j, keepdims=False, allow_negative_indices=False)
