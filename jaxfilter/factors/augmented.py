"""Diffuse states about which the data have said too little to give them a variance.

Observations that are nearly alike, such as a year's harmonics on consecutive days, leave variances
and means so large that no digit of the later ones would survive. De Jong's (1991) augmented filter
avoids them. It runs as if the diffuse part δ were zero, notes how the state depends on δ, and
gathers the evidence about δ as a square root of its information, which stays small.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Flag, Mask, Matrix, Scalar, Vector, identity
from jaxfilter.core.repetition import anywhere
from jaxfilter.core.rounding import drop_noise, epsilon, reciprocal, root
from jaxfilter.factors.factor import Factor, add, covariance, diffuse_factor, variances
from jaxfilter.factors.operations import Gain, condition
from jaxfilter.kernel import modes


class Unknowns(NamedTuple):
    """The state has `directions`·δ added, and `rows`·δ = `values` + standard normal noise.

    `scales` are the lengths that the columns of `rows` would have if nothing had cancelled in
    them. Rounding is relative to those. They are zero while there is no evidence.
    """

    directions: Matrix
    rows: Matrix
    values: Vector
    scales: Vector

    @property
    def are_pending(self) -> Flag:
        return (self.scales > 0).any()

    def strengths(self) -> Vector:
        """Of each row, on a scale from rounding, at ε, to 1."""
        return (abs(self.rows) * reciprocal(self.scales)).max(1)

    def packed(self) -> Matrix:
        """The evidence as one array, with the values and the scales as its last rows."""
        return jnp.concatenate([self.rows, self.values[None], self.scales[None]])


class Solution(NamedTuple):
    """The mean and factor of `directions`·δ, and the log of the evidence's integral over δ."""

    mean: Vector
    factor: Factor
    log_integral: Scalar


def without_evidence(directions: Matrix) -> Unknowns:
    zeros = jnp.zeros_like(directions)
    return Unknowns(directions, zeros, zeros[0], zeros[0])


def unpack(directions: Matrix, evidence: Matrix) -> Unknowns:
    return Unknowns(directions, evidence[:-2], evidence[-2], evidence[-1])


@jax.jit
def solve(unknowns: Unknowns) -> Solution:
    """A row that has lost two thirds of its digits is taken to say nothing."""
    directions, rows, values, _ = unknowns
    known = unknowns.strengths() > epsilon(rows) ** (2 / 3)
    noise = Factor(identity(len(rows), rows.dtype), jnp.ones_like(values))
    image = add(diffuse_factor(jnp.concatenate([rows, directions])).with_basis(rows), noise)
    gain, factor = condition(image, directions, known, householder=True)
    decorrelated = product(gain.decorrelate, jnp.where(known, values, 0))
    terms = jnp.where(known, math.log(2 * math.pi) - gain.precision * decorrelated**2, -(values**2))
    return Solution(
        product(gain.matrix, decorrelated), factor, gain.log_normaliser + terms.sum() / 2
    )


def solve_if_pending(unknowns: Unknowns) -> Solution:
    """Zeros if there is no evidence."""
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), solve.eval_shape(unknowns))
    return lax.cond(anywhere(unknowns.are_pending), solve, lambda _: zeros, unknowns)


@modes.jit
@partial(jnp.vectorize, signature="(n,n),(e,n)->(n),(n,n)")
def moments(directions: Array, evidence: Array) -> tuple[Array, Array]:
    """The mean and covariance of `directions`·δ."""
    found = solve(unpack(directions, evidence))
    return found.mean, covariance(found.factor)


def is_firm(after: Unknowns, before: Unknowns) -> Flag:
    """Whether the evidence can become a variance, at the cost of a quarter of the digits.

    It cannot while each observation still reaches a new direction.
    """
    strengths = after.strengths()
    firm = (strengths > epsilon(strengths) ** 0.25).sum()
    return (firm == (strengths > 0).sum()) & (firm == (before.strengths() > 0).sum())


def is_doubtful(unknowns: Unknowns) -> Flag:
    """Whether some evidence is little more than the rounding of a long series."""
    strengths, eps = unknowns.strengths(), epsilon(unknowns.rows)
    return ((strengths > 0) & (strengths < max(eps**0.5, 1e4 * eps))).any()


def is_firm_update(directions: Matrix, matrix: Matrix, sizes: Matrix, gain: Gain) -> Flag:
    """Likewise for an update that absorbs the `directions` as it sees them.

    `sizes` are what the entries of its `matrix` would be with no cancellation.
    """
    seen = product(matrix, directions)
    left, gross = product(gain.decorrelate, seen), product(sizes, abs(directions))
    absorbed = (gain.precision == 0) & ~gain.certain & (seen != 0).any(1)
    least = jnp.maximum(epsilon(left) ** 0.25 * gross.max(1), _least_scale(left))
    return ~(absorbed & (abs(left).max(1) < least)).any()


def observe(
    unknowns: Unknowns, matrix: Matrix, sizes: Matrix, gain: Gain, decorrelated: Vector
) -> tuple[Unknowns, Vector, Scalar]:
    """Follow an update that took δ for zero.

    Returns the unknowns after it, a change in the mean, and the log of the density that the
    observation has apart from the evidence that is kept.
    """
    directions, rows, values, scales = unknowns
    slopes = product(gain.decorrelate, product(matrix, directions))
    gross = product(abs(gain.decorrelate), product(sizes, abs(directions)))
    eps, weights = epsilon(slopes), root(gain.precision)
    directions = drop_noise(directions - product(gain.matrix, slopes), 4 * eps * abs(directions))
    scales = _lengths(jnp.concatenate([scales[None], weights[:, None] * gross]))
    stacked = Unknowns(
        directions,
        jnp.concatenate([rows, weights[:, None] * slopes]),
        jnp.concatenate([values, weights * decorrelated]),
        scales,
    )
    exact = drop_noise(slopes, eps ** (2 / 3) * gross)
    stacked, shift, log_normaliser = _constrain(stacked, exact, decorrelated, gain.certain)
    unknowns, misfit = _triangularise(stacked)
    return unknowns, shift, gain.log_normaliser + log_normaliser - misfit / 2


def _constrain(
    unknowns: Unknowns, slopes: Matrix, decorrelated: Vector, certain: Mask
) -> tuple[Unknowns, Vector, Scalar]:
    """A sensor with no noise has infinite information, and removes an unknown instead."""
    directions, rows, values, scales = unknowns
    affected = jnp.concatenate([directions, rows, identity(len(scales), bool) * scales])
    image = diffuse_factor(jnp.concatenate([slopes, affected])).with_basis(slopes)
    gain, left = condition(image, affected, certain, householder=True)
    shift = product(gain.matrix, product(gain.decorrelate, jnp.where(certain, decorrelated, 0)))
    ends = [len(directions), len(directions) + len(rows)]
    (directions, rows, scales), shifts = jnp.split(left.basis, ends), jnp.split(shift, ends)
    return (
        Unknowns(directions, rows, values - shifts[1], _lengths(scales)),
        shifts[0],
        gain.log_normaliser,
    )


def _triangularise(unknowns: Unknowns) -> tuple[Unknowns, Scalar]:
    """One row for each unknown, by Gram-Schmidt with pivoting, and the squares left over."""
    directions, rows, values, scales = unknowns
    scales = jnp.maximum(scales, _least_scale(scales))
    size, index = len(scales), jnp.arange(len(scales) + 1)

    def step(left: Matrix, _: None) -> tuple[Matrix, Vector]:
        shares = variances(Factor(left[:, :size].T, jnp.ones_like(values)))
        is_pivot = (index == shares.argmax()) & (shares.max() > (16 * epsilon(left)) ** 2)
        pivot = jnp.where(is_pivot, left, 0).sum(1)
        pivot *= reciprocal(root((pivot * pivot).sum()))
        row = product(pivot, left)
        return jnp.where(is_pivot, 0, left - jnp.outer(pivot, row)), row

    left, found = lax.scan(step, jnp.concatenate([rows / scales, values[:, None]], 1), length=size)
    unknowns = Unknowns(directions, found[:, :size] * scales, found[:, size], scales)
    return unknowns, (left[:, size] ** 2).sum()


def _lengths(columns: Matrix) -> Vector:
    """With no square that could overflow, and no derivative."""
    columns = lax.stop_gradient(columns)
    largest = abs(columns).max(0)
    return largest * jnp.sqrt(((columns * reciprocal(largest)) ** 2).sum(0))


def _least_scale(like: Matrix) -> float:
    """Weaker evidence must not be solved, since its variance would overflow."""
    return 16 * float(jnp.finfo(like.dtype).max) ** -0.5 / epsilon(like) ** (2 / 3)
