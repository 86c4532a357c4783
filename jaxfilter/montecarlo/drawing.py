"""Move random points through a model, and take their moments."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxfilter import kernel
from jaxfilter.core.angles import Angles, wrap
from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import (
    Matrix,
    Points,
    Scalar,
    Vector,
)
from jaxfilter.factors.covariance import Noise
from jaxfilter.factors.factor import draw
from jaxfilter.kalman.hybrid import draw_path
from jaxfilter.kalman.system import Curve, Stage


def drawn(noise: Noise | None, key: PRNGKeyArray, count: int) -> Points:
    assert noise is not None
    normals = jax.random.normal(key, (len(noise.weights), count), noise.weights.dtype)
    return jax.vmap(draw, (None, 1))(noise.factor(dense=False), normals)


def at_each(function: Callable, part: Stage | Curve, *points: Points) -> Array:
    """`function(part, *one)`. XLA would leave a user's function to scalar code."""
    fuses = isinstance(part, Curve) and all(x.is_small for x in part.functions)
    return jax.vmap(partial(kernel.fuse(function) if fuses else function, part))(*points)


def image(part: Stage | Curve, state: Vector, second: Vector | None = None) -> Vector:
    return part.at(state).value if isinstance(part, Stage) else part(state, second)


def moved(part: Stage | Curve, state: Vector, noise: Vector) -> Vector:
    """The output of a part that is not a drift."""
    if isinstance(part, Curve):
        part, state = part.if_live((part, state))
    if isinstance(part, Curve) and part.scatter:
        noise = draw(part.noise_at(state).factor(dense=False), noise)
        return wrap(image(part, state) + noise, part.angles)
    found = image(part, state) + noise if part.adds_noise else image(part, state, noise)
    return wrap(found, part.angles)


def move(
    part: Stage | Curve, states: Points, noises: Points, key: PRNGKeyArray
) -> tuple[Points, Scalar]:
    """The output for each state, and whether an integration stalled. A drift draws from `key`."""
    if isinstance(part, Stage) or part.integration is None:
        return at_each(moved, part, states, noises), jnp.zeros((), states.dtype)
    ends, stalled = draw_path(*part.if_live((part, states)), key)
    return wrap(ends, part.angles, axis=1), stalled


def moments(points: Points, weights: Vector, angles: Angles) -> tuple[Vector, Matrix]:
    """The mean and covariance, with weights that sum to 1."""
    points = jnp.where(weights > 0, points.T, 0)
    # Sums are taken around a first mean, which also gives angles a side to be measured from.
    centre = (weights * points).sum(1)
    if angles:
        turns = points[angles, :]
        sums = ((weights * along(turns)).sum(1) for along in (jnp.sin, jnp.cos))
        centre = centre.at[angles, ...].set(jnp.arctan2(*sums))
    centre = jax.lax.stop_gradient(centre)
    offsets = wrap(points - centre[:, None], angles)
    shift = (weights * offsets).sum(1)
    offsets -= shift[:, None]
    cov = product(weights * offsets, offsets.T)
    return wrap(centre + shift, angles), (cov + cov.T) / 2
