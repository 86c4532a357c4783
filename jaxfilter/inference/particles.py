"""The particle filter: Bayes' rule for any distribution, on weighted random states."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from jaxfilter.core.arrays import check_count, check_shape
from jaxfilter.core.batching import for_each
from jaxfilter.core.matrices import (
    Points,
    Scalar,
    Vector,
)
from jaxfilter.core.memory import check_room
from jaxfilter.core.rounding import compensated_add, tangent_only
from jaxfilter.core.status import Status, first_of, flag, reported
from jaxfilter.factors.operations import condition
from jaxfilter.inference.assembly import as_observation_rows, assemble, prepare
from jaxfilter.inference.compiling import jit_for_recent_shapes
from jaxfilter.inference.data import Data, read_data
from jaxfilter.inference.drawing import at_each, drawn, image, moments, move
from jaxfilter.inference.outcome import add_trouble
from jaxfilter.inference.results import Particles
from jaxfilter.kalman import loops
from jaxfilter.kalman.halves import Correction, correct
from jaxfilter.kalman.recursion import Schedule, means_only
from jaxfilter.kalman.system import Curve, Local, Rows, Stage, System
from jaxfilter.models.nonlinear import Density, Nonlinear
from jaxfilter.models.priors import Diffuse
from jaxfilter.models.state_space import StateSpaceModel

_COPIES = 4  # of the particles and their weights, while a step runs


def particle_filter(
    model: StateSpaceModel,
    ys: Any,
    key: PRNGKeyArray,
    inputs: Any = None,
    times: Any = None,
    *,
    particles: int = 1000,
    resample_below: float = 0.5,
) -> Particles:
    """The bootstrap filter, with systematic resampling.

    The likelihood, not its logarithm, is estimated without bias. Its gradient follows each
    particle with its noise held fixed, and a resampled particle keeps the gradient of the
    weight that it was chosen by (Ścibior and Wood, 2021). That is consistent: it tends to
    the true gradient as particles are added.

    Args:
        model: As for `filter`. Its observation may also be a `Density`.
        ys: As for `filter`, and so are `inputs` and `times`.
        key: From `jax.random.key`. Each series takes its own stream.
        particles: How many for each series.
        resample_below: The share of effective particles under which they are resampled.

    Examples:
        >>> import jax, jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> out = jf.particle_filter(walk, [1, 2, 3], jax.random.key(0), particles=100_000)
        >>> print(f"{out.mean[-1, 0]:.1f} {out.log_likelihood:.1f}")
        2.4 -5.2
    """
    if not 0 <= resample_below <= 1:
        raise ValueError(f"resample_below must lie from 0 to 1, but is {resample_below}.")
    count, data = check_count("particles", particles), read_data(model, ys, inputs, times)
    result = _particle_filter(model, data, key, count, resample_below)
    return reported(result, result.status)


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


@partial(jit_for_recent_shapes, static_argnames=("count", "threshold"))
def _particle_filter(
    model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int, threshold: float
) -> Particles:
    model, data = prepare(model, data)
    if isinstance(model.prior, Diffuse):
        raise ValueError("A Diffuse prior has no distribution to draw from. Use a Gaussian.")
    if isinstance(model.observation, Nonlinear) and not model.observation.additive:
        raise ValueError(
            "A particle filter needs the density of an observation, which noise that is not "
            "additive does not give. Write it as a Density."
        )
    if not isinstance(model.observation, Density):
        ys = as_observation_rows(model, data)
    elif (ys := data.ys).ndim < 2 or not ys.size:
        check_shape("ys", ys.shape, (max(ys.size, 1),), reason=", with at least one row")
        ys = ys[:, None]
    system, status = assemble(model, data._replace(ys=ys))
    series, states = len(system.rows.y), system.start.mean.shape[-1]
    check_room("particles", count, _COPIES * series * (states + ys.shape[-1]))

    found = for_each(_run, system, jax.random.split(key, series), count, threshold)
    status |= flag(Status.INFINITE_DATA, jnp.isinf(system.rows.y).any((1, 2)))
    found = Particles(**vars(found) | {"status": add_trouble(status, found.status)})
    return jax.tree.map(lambda x: x.reshape((*ys.shape[:-2], *x.shape[1:])), found)


def _run(system: System, key: PRNGKeyArray, count: int, threshold: float) -> Particles:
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
    return Particles(
        mean=outputs[0],
        cov=outputs[1],
        log_likelihood=jnp.where(failed, jnp.nan, end.total[0]),
        effective_sample_size=outputs[2],
        particles=end.filtered.states,
        weights=jnp.exp(end.filtered.log_weights),
        status=first_of(
            flag(Status.TOO_MANY_STEPS, end.stalled > 0), flag(Status.COLLAPSED, failed)
        ),
    )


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
