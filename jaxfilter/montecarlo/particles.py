"""The bootstrap particle filter of one series."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from jaxfilter.core.matrices import (
    Points,
    Scalar,
    Vector,
)
from jaxfilter.core.rounding import compensated_add
from jaxfilter.core.status import Status, first_of, flag
from jaxfilter.factors.operations import condition
from jaxfilter.kalman import loops
from jaxfilter.kalman.halves import Correction, correct
from jaxfilter.kalman.recursion import Schedule, means_only
from jaxfilter.kalman.system import Curve, Local, Rows, Stage, System
from jaxfilter.kernel.cotangents import tangent_only
from jaxfilter.montecarlo.drawing import at_each, drawn, image, moments, move


class _Cloud(NamedTuple):
    """The weights sum to 1."""

    states: Points
    log_weights: Vector


class _Carry(NamedTuple):
    predicted: _Cloud
    filtered: _Cloud
    total: tuple[Array, Array]
    stalled: Scalar
    key: PRNGKeyArray


def run_particles(
    system: System, key: PRNGKeyArray, count: int, threshold: float
) -> dict[str, Array]:
    """The fields of a `Particles`."""
    start, rows = system.start, system.rows

    def step(at: _Carry, _: None, row: Rows) -> tuple[_Carry, tuple]:
        key, choice_key, move_key = jax.random.split(at.key, 3)
        filtered, gain = _weigh(at.predicted, row)
        weights = jnp.exp(filtered.log_weights)
        effective = 1 / (weights * weights).sum()
        cloud = _resample(filtered, effective < threshold * count, choice_key)
        noises = drawn(row.transition.noise, move_key, count)
        states, stalled = move(row.transition, cloud.states, noises, move_key)
        following = _Carry(
            cloud._replace(states=states),
            filtered,
            compensated_add(at.total, gain),
            jnp.maximum(at.stalled, stalled),
            key,
        )
        return following, (*moments(filtered.states, weights, row.transition.angles), effective)

    key, first_key = jax.random.split(key)
    noise = drawn(start.noise, first_key, count)
    first = _Cloud(start.mean + noise, jnp.full(count, -math.log(count), noise.dtype))
    zero = jnp.zeros((), noise.dtype)
    carry = _Carry(first, first, (zero, zero), zero, key)
    _, end, outputs, _ = loops.run(means_only(step), None, carry, rows, Schedule())
    failed = ~jnp.isfinite(end.total[0])
    return {
        "mean": outputs[0],
        "cov": outputs[1],
        "log_likelihood": jnp.where(failed, jnp.nan, end.total[0]),
        "effective_sample_size": outputs[2],
        "particles": end.filtered.states,
        "weights": jnp.exp(end.filtered.log_weights),
        "status": first_of(
            flag(Status.TOO_MANY_STEPS, end.stalled > 0), flag(Status.COLLAPSED, failed)
        ),
    }


def _weigh(cloud: _Cloud, row: Rows) -> tuple[_Cloud, Array]:
    """The cloud given an observation, and what that adds to the log-likelihood."""
    # A particle that has left the domain of a function is lost, but the others go on.
    sound = jnp.isfinite(cloud.states).all(1)
    cloud = cloud._replace(states=jnp.where(sound[:, None], cloud.states, 0))
    density = _log_density(row.observation, cloud.states, row.y)
    log_weights = jnp.where(sound & ~jnp.isnan(density), cloud.log_weights + density, -jnp.inf)
    largest = lax.stop_gradient(log_weights.max())
    # In two steps, so that the weights sum to 1 however unlikely the observation was.
    rest = jax.nn.logsumexp(log_weights - largest)
    return cloud._replace(log_weights=log_weights - largest - rest), largest + rest


def _log_density(part: Stage | Curve, states: Points, y: Vector) -> Vector:
    def density() -> Vector:
        if part.noise is None:
            return at_each(image, part, states, jnp.tile(y, (len(states), 1)))[:, 0]
        slope, observed = jnp.zeros((len(y), states.shape[1]), y.dtype), ~jnp.isnan(y)

        def one(state: Vector, value: Vector) -> Correction:
            noise = part.noise if isinstance(part, Stage) else part.noise_at(state)
            gain, _ = condition(noise.factor(dense=True), slope.T, observed)
            local = Local(jnp.where(jnp.isfinite(value), value, 0), slope, noise)
            found = correct(state, gain, local, y, part.angles)
            is_lost = (observed & ~jnp.isfinite(value)).any()
            return found._replace(log_likelihood=jnp.where(is_lost, jnp.nan, found.log_likelihood))

        found = jax.vmap(one)(states, at_each(image, part, states))
        # An exact sensor has no density: a particle could meet it only by rounding.
        return jnp.where(found.impossible.any(), -jnp.inf, found.log_likelihood)

    # Under vmap both branches run, but the one not taken sends no NaN to a gradient.
    return lax.cond(jnp.isnan(y).all(), lambda: jnp.zeros_like(states[:, 0]), density)


def _resample(cloud: _Cloud, wanted: Array, key: PRNGKeyArray) -> _Cloud:
    def resampled() -> _Cloud:
        parents = _systematic(lax.stop_gradient(jnp.exp(cloud.log_weights)), key)
        log_weights = tangent_only(cloud.log_weights[parents]) - math.log(len(parents))
        return _Cloud(cloud.states[parents], log_weights)

    return lax.cond(wanted, resampled, lambda: cloud)


def _systematic(weights: Vector, key: PRNGKeyArray) -> Int[Array, " particles"]:
    """The parents of evenly spaced points with one random shift, in linear time."""
    count = len(weights)
    # The running maximum keeps a rounded sum from handing a child to a weight of zero.
    edges = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    shift = jax.random.uniform(key, (), weights.dtype)
    ends = jnp.floor(edges / edges[-1] * count + shift).astype(jnp.int32)
    ends = jnp.where(edges < edges[-1], ends, count)
    return jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop"))
