"""Start the diffuse states that only rounding would tell apart at first, such as slow waves.

An exactly diffuse filter fixes k states from the first k observations. If those are nearly
alike, the variances pass through sizes at which no digit survives. Such a series starts
instead from a Gaussian so wide that the type cannot tell it from infinity, once the data
have determined the states. De Jong's (1991) augmented filter gives that width, and the
exact difference that it makes to the likelihood.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxfilter.core.arrays import product
from jaxfilter.core.rounding import epsilon, reciprocal, root
from jaxfilter.inference.system import Rows, Start, System

_FEWEST_STATES = 3  # two cannot be alike enough to matter


class _Glimpse(NamedTuple):
    """What the first observations of a series say about its diffuse states.

    Attributes:
        alike: Whether rounding would tell some of them apart.
        scales: The change in each that moves an observation by about its noise; 0 if none does.
    """

    alike: Bool[Array, ""]
    scales: Float[Array, " n"]


class _Width(NamedTuple):
    basis: Float[Array, "n n"]
    weights: Float[Array, " n"]
    shift: Float[Array, ""]


class Widened(NamedTuple):
    """For each series: its start, and what its log-likelihood then lacks of the diffuse one."""

    start: Start
    shift: Float[Array, " series"]


def may_be_alike(system: System) -> bool:
    flat = system.start.flat
    return flat is not None and not system.rows.functions and flat.shape[-1] >= _FEWEST_STATES


def widen(
    system: System, series: int, shared: Any, normalised: Callable[[System], Array]
) -> Widened:
    """`shared` says whether the series have the same covariances, and `normalised` filters them."""
    fixed, (mean, noise, flat) = lax.stop_gradient(system), system.start
    assert flat is not None
    size, dtype = mean.shape[-1], mean.dtype

    def look(index: Array, seen: _Glimpse) -> _Glimpse:
        found = _glimpse(_pick(fixed, index))
        return jax.tree.map(lambda all, new: all.at[index].set(new), seen, found)

    seen = _Glimpse(jnp.zeros(series, bool), jnp.zeros((series, size), dtype))
    seen = lax.fori_loop(0, jnp.where(shared, 1, series), look, seen)
    seen = jax.tree.map(lambda x: jnp.where(shared, x[:1], x), seen)

    def measure(index: Array) -> _Width:
        return lax.cond(
            seen.alike[index],
            lambda: _measure(_pick(fixed, index), seen.scales[index], normalised),
            lambda: _Width(*(jnp.zeros((size,) * axes, dtype) for axes in (2, 1, 0))),
        )

    basis, weights, shift = lax.map(measure, jnp.arange(series))
    wide = seen.alike[:, None] & (seen.scales > 0)
    noise = noise._replace(
        basis=jnp.where(wide[:, None], basis, noise.basis),
        weights=jnp.where(wide, weights, noise.weights),
    )
    return Widened(Start(mean, noise, jnp.where(wide, 0, flat)), shift)


def _pick(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda x: x[index if len(x) > 1 else 0], tree)


def _glimpse(system: System) -> _Glimpse:
    """Of one series. Unobservable states cancel exactly, unless they turn by inexact numbers."""
    flat, stages, observed = system.start.flat, system.rows.stages, ~jnp.isnan(system.rows.y)
    assert flat is not None
    size, eps = len(flat), epsilon(flat)

    def gather(loop: tuple) -> tuple:
        step, count, states, spread, rows, noises = loop
        moves, sees = _pick(stages, step)
        row = jnp.where(observed[step, :, None], product(sees.matrix, states), 0)
        noise = (product(sees.matrix, spread) * sees.matrix).sum(1) + jnp.diagonal(sees.noise.cov)
        spread = product(product(moves.matrix, spread), moves.matrix.T) + moves.noise.cov
        kept = rows.at[count].set(row), noises.at[count].set(noise)
        return step + 1, count + observed[step].any(), product(moves.matrix, states), spread, *kept

    def wants_more(loop: tuple) -> Bool[Array, ""]:
        return (loop[0] < len(observed)) & (loop[1] < flat.sum())

    rows = jnp.zeros((size, observed.shape[1], size), flat.dtype)
    loop = 0, 0, jnp.diag(flat), system.start.noise.cov, rows, rows[..., 0]
    *_, rows, noises = lax.while_loop(wants_more, gather, loop)
    scales = reciprocal((abs(rows) * reciprocal(root(noises.max(0)))[:, None]).max((0, 1)))

    rows = rows.reshape(-1, size)
    for axis in 0, 1, 0:  # so that the units of neither states nor sensors matter
        rows *= reciprocal(abs(rows).max(axis, keepdims=True))
    values = jnp.linalg.svd(jnp.where(jnp.isfinite(rows), rows, 0), compute_uv=False)
    small = (jnp.arange(size) < rows.any(0).sum()) & (values < eps**0.4 * values[0])
    moves = stages[0].matrix[0]
    among = rows.any(0) & rows.any(0)[:, None]
    turning = (among & (moves * moves.T < 0)).any() & (among & (moves % 1 != 0)).any()
    alike = (small & (turning | (values > 16 * eps * values[0]))).any()
    return _Glimpse(alike & jnp.isfinite(scales**2 / eps**1.5).all(), scales)


def _measure(system: System, scales: Array, normalised: Callable[[System], Array]) -> _Width:
    """Regress the innovations of the data on those that each diffuse state would cause."""
    size, eps, seen = len(scales), epsilon(scales), scales > 0
    innovations = normalised(_augmented(system, scales)).reshape(size + 1, -1).T
    innovations = jnp.where(jnp.isnan(innovations), 0, innovations)
    # No state has more information than 1. The unseen get more, which keeps them apart.
    apart = 2 * jnp.eye(size, size + 1, dtype=scales.dtype) * ~seen[:, None]
    innovations = jnp.vstack([innovations, apart])
    triangle = jnp.linalg.qr(innovations, mode="r")[:size]
    left, values, right = jnp.linalg.svd(triangle[:, :size])
    order = jnp.roll(jnp.arange(size), -(~seen).sum())
    left, values, right = left[:, order], values[order], right[order]
    known = (values > eps**0.5) & (jnp.arange(size) < seen.sum())
    information = jnp.where(known, values, 1) ** 2
    extra = 1 / eps + 1 / (eps**0.5 * information)

    growth, estimates = 1 + extra * information, product(triangle[:, size], left)
    terms = jnp.log(2 * math.pi * growth / information) + estimates**2 / growth
    # The diffuse likelihood is the limit of a prior that is equally wide in the user's units.
    hidden = (jnp.arange(size) < seen.sum()) & ~known
    first = jnp.argsort(~hidden)
    lengths = jnp.diagonal(jnp.linalg.qr((right * scales)[first].T, mode="r"))
    volume = jnp.log(jnp.where(seen, scales, 1) / jnp.where(hidden[first], abs(lengths), 1)).sum()
    shift = jnp.where(known, terms, 0).sum() / 2 + volume

    # The directions of the states that were seen take those states' columns.
    place = jnp.cumsum(seen) - 1
    return _Width((right * scales)[place].T, 1 + extra[place], shift)


def _augmented(system: System, scales: Array) -> System:
    """One series for each state, which starts a scale away and sees zeros, and then the data."""
    size, (mean, noise, flat), rows = len(scales), system.start, system.rows
    assert flat is not None

    def last(array: Array, others: Any = 0) -> Array:
        is_last = (jnp.arange(size + 1) == size).reshape(-1, *[1] * array.ndim)
        return jnp.where(is_last, array, others)

    def shared(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[None], tree)

    noise = noise._replace(weights=noise.weights + scales**2)
    means = last(mean, jnp.eye(size + 1, size, dtype=scales.dtype) * scales)
    moves, sees = (shared(x)._replace(offset=jax.tree.map(last, x.offset)) for x in rows.stages)
    return System(
        Start(means, *shared((noise, jnp.where(scales > 0, 0, flat)))),
        Rows(moves, sees, last(rows.y, 0 * rows.y)),
    )
