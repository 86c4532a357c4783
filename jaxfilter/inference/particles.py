"""The particle filter: Bayes' rule for any distribution, on weighted random states."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxfilter.core.arrays import check_count, check_shape
from jaxfilter.core.batching import for_each
from jaxfilter.core.memory import check_room
from jaxfilter.core.status import Status, flag, reported
from jaxfilter.inference.assembly import as_observation_rows, assemble, prepare
from jaxfilter.inference.compiling import jit_for_recent_shapes
from jaxfilter.inference.data import Data, read_data
from jaxfilter.inference.outcome import add_trouble
from jaxfilter.inference.results import Particles
from jaxfilter.models.nonlinear import Density, Nonlinear
from jaxfilter.models.priors import Diffuse
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.montecarlo.particles import run_particles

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

    found = for_each(run_particles, system, jax.random.split(key, series), count, threshold)
    status |= flag(Status.INFINITE_DATA, jnp.isinf(system.rows.y).any((1, 2)))
    found = Particles(**found | {"status": add_trouble(status, found["status"])})
    return jax.tree.map(lambda x: x.reshape((*ys.shape[:-2], *x.shape[1:])), found)
