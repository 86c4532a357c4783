"""Estimate a fixed vector from measurements: by likelihood, by MAP or by least mean square.

`observation` is a `Linear` or a `Nonlinear`. `ys` is one measurement [m], or independent ones
[count, m], with NaN for a missing value. `inputs` and `PerStep` arrays have a row for each.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfilter.core import xla
from jaxfilter.core.arrays import check_count, check_shape, product
from jaxfilter.core.labels import Names, with_names
from jaxfilter.core.rounding import reciprocal, root
from jaxfilter.core.status import Status, first_of, flag, reported, spoil
from jaxfilter.inference.assembly import cast
from jaxfilter.inference.data import Data
from jaxfilter.inference.fields import or_number
from jaxfilter.inference.outcome import load, solve
from jaxfilter.inference.stages import matrix_shape
from jaxfilter.kalman.methods import Method, Rule, read_rule
from jaxfilter.kernel import modes
from jaxfilter.models.linear import Linear
from jaxfilter.models.parameters import PerStep, varies_in_time, without_marks
from jaxfilter.models.priors import Gaussian
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.montecarlo.drawing import moments
from jaxfilter.static import gaussian
from jaxfilter.static.estimate import Estimate
from jaxfilter.static.gauss_newton import minimise
from jaxfilter.static.peaks import find_peaks
from jaxfilter.static.sensor import (
    Observation,
    Readings,
    as_measurements,
    input_rows,
    read_given,
    read_readings,
    read_unknown,
    unknown_names,
)

WORDING = {
    Status.NONFINITE_OBSERVATION: (
        "The observation, or its slope at the start, holds NaN or an infinite value. If its "
        "arrays are finite, pass another start."
    ),
    Status.SINGULAR: (
        "observation.cov (R) must be positive definite. For measurements that have no noise, use "
        "linear_mmse."
    ),
    Status.UNIDENTIFIABLE: (
        "The measurements do not determine the unknowns: at the estimate, some combination of "
        "them has no effect. Measure more, try another start, or use a narrower prior."
    ),
    Status.COLLAPSED: (
        "Only a few samples carry any weight, or the posterior has more sharp peaks than were "
        "found, so the estimate is poor. Use more samples."
    ),
}
_FEWEST_EFFECTIVE_SAMPLES = 20


class SampledEstimate(Estimate):
    """The error from sampling is about `std` over the root of `effective_sample_size`."""

    effective_sample_size: Float[Array, ""]

    def __init__(
        self, mean: Array, cov: Array, status: Array, effective_sample_size: Array
    ) -> None:
        super().__init__(mean, cov, status)
        self.effective_sample_size = effective_sample_size


def maximum_likelihood(
    observation: Observation, ys: Any, inputs: Any = None, *, start: Any = None
) -> Estimate:
    """The x under which `ys` is most likely, with the inverse of its Fisher information.

    A `Nonlinear` observation needs a `start`, and gives the local maximum that lies uphill.

    Examples:
        >>> import jaxfilter as jf
        >>> square = jf.Nonlinear(lambda x: x**2, 1)
        >>> found = jf.maximum_likelihood(square, [8, 10], start=[1])
        >>> print(f"{found.mean[0]:.2f} ± {found.std[0]:.2f}")
        3.00 ± 0.12
    """
    arrays, names = read_given(observation, ys, inputs), unknown_names(observation, start)
    if start is None and not isinstance(observation, Linear):
        raise ValueError("A Nonlinear observation needs start=, a first guess of the unknowns.")
    return _reported(_maximum_likelihood(observation, *arrays, read_unknown(start, names)), names)


def maximum_a_posteriori(
    prior: Gaussian, observation: Observation, ys: Any, inputs: Any = None, *, start: Any = None
) -> Estimate:
    """The most probable x, with the covariance of the model linearised there.

    The search goes uphill from `start`, or from the prior's mean.
    """
    names = unknown_names(observation, gaussian.checked(prior))
    arrays = *read_given(observation, ys, inputs), read_unknown(start, names)
    return _reported(_maximum_a_posteriori(prior, observation, *arrays), names)


def linear_mmse(
    prior: Gaussian,
    observation: Observation,
    ys: Any,
    inputs: Any = None,
    *,
    method: Method | None = None,
) -> Estimate:
    """The Kalman update. For a `Linear` observation it is the MMSE estimate itself.

    A `Nonlinear` one is linearised by `method` for each measurement in turn, as in `filter`.

    Examples:
        >>> import jaxfilter as jf
        >>> found = jf.linear_mmse(jf.Gaussian(0, 1), jf.Linear(1, 1), [2, 4])
        >>> print(f"{found.mean[0]:.2f} {found.cov[0, 0]:.2f}")
        2.00 0.33
    """
    names = unknown_names(observation, gaussian.checked(prior))
    found = _linear_mmse(
        prior, observation, *read_given(observation, ys, inputs), read_rule(method)
    )
    return with_names(reported(found, found.status), names)


def sampled_mmse(
    prior: Gaussian,
    observation: Observation,
    ys: Any,
    inputs: Any = None,
    *,
    key: PRNGKeyArray,
    samples: int = 10_000,
    start: Any = None,
) -> SampledEstimate:
    """The mean and covariance of the posterior, by importance sampling.

    Half the samples come from the prior, and half from around the posterior's peaks, which serves
    however sharp the measurements are. Those are sought from `start` and from draws of the prior.
    """
    names = unknown_names(observation, gaussian.checked(prior))
    arrays = *read_given(observation, ys, inputs), read_unknown(start, names)
    samples = check_count("samples", samples, 4 * without_marks(prior.mean).size + 2)
    return _reported(_sampled_mmse(prior, observation, *arrays, key, samples), names)


def _reported(estimate: Any, names: Names) -> Any:
    return with_names(reported(estimate, estimate.status, wording=WORDING), names)


def _estimate(mean: Array, factor: Array, status: Int[Array, ""]) -> Estimate:
    fault = status & ~(Status.UNFINISHED | Status.LOW_PRECISION).value
    return Estimate(spoil(mean, fault), spoil(product(factor, factor.T), fault), status)


def _size(readings: Readings) -> Float[Array, ""]:
    return jnp.linalg.norm(readings.whiten(readings.ys[..., None]))


@modes.jit
def _maximum_likelihood(
    observation: Observation, ys: Array, inputs: Array | None, start: Array | None
) -> Estimate:
    observation, ys, inputs, start = cast(observation, ys, inputs, start)
    if start is None:
        start = jnp.zeros(matrix_shape("observation", observation, "sensors")[1], ys.dtype)
    check_shape("start", start.shape, ("unknowns",), ())
    readings = read_readings(observation, start.ravel(), ys, inputs)
    found, status = minimise(readings.rows, start.ravel(), _size(readings))
    return _estimate(found.mean, found.root, first_of(readings.status, status))


class _Posterior:
    """Of the standard normal sources z in x = mean + basis·z, so the prior may be singular."""

    def __init__(
        self, prior: Gaussian, observation: Observation, ys: Array, inputs: Array | None
    ) -> None:
        self.mean, noise, status = gaussian.read(prior)
        self.basis = noise.basis * root(noise.weights)
        self.readings = read_readings(observation, self.mean, ys, inputs)
        self.status = status | self.readings.status

    def rows(self, sources: Array) -> tuple[Array, Array]:
        slopes, residuals = self.readings.rows(self.mean + product(self.basis, sources))
        eye = jnp.eye(len(sources), dtype=sources.dtype)
        return jnp.vstack([product(slopes, self.basis), eye]), jnp.concatenate(
            [residuals, -sources]
        )

    def sources_of(self, start: Array | None) -> Float[Array, " n"]:
        if start is None:
            return jnp.zeros_like(self.mean)
        check_shape("start", start.shape, *or_number(self.mean.shape))
        basis = lax.stop_gradient(self.basis)
        units = reciprocal(jnp.linalg.norm(basis, axis=1))
        return jnp.linalg.lstsq(basis * units[:, None], (start - self.mean) * units)[0]


@modes.jit
def _maximum_a_posteriori(
    prior: Gaussian, observation: Observation, ys: Array, inputs: Array | None, start: Array | None
) -> Estimate:
    *arguments, start = cast(prior, observation, ys, inputs, start)
    posterior = _Posterior(*arguments)
    found, status = minimise(posterior.rows, posterior.sources_of(start), _size(posterior.readings))
    mean, factor = (product(posterior.basis, x) for x in found[:2])
    return _estimate(posterior.mean + mean, factor, first_of(posterior.status, status))


@modes.jit
def _linear_mmse(
    prior: Gaussian, observation: Observation, ys: Array, inputs: Array | None, rule: Rule
) -> Estimate:
    prior, observation, ys, inputs = cast(prior, observation, ys, inputs)
    like = gaussian.read(prior)[0]
    ys = as_measurements(observation, like, ys, inputs)
    if len(ys) == 1 and not xla.is_small(ys.shape[1]) and _has_separate_rows(observation):
        observation, ys = _row_by_row(observation, ys.shape[1]), ys.T
    still = Linear(jnp.eye(len(like), dtype=like.dtype), 0)
    data = Data(ys, input_rows(inputs, len(ys)) if inputs is not None else None)
    found = solve(load(StateSpaceModel(prior, still, observation), data, rule), ["mean", "cov"], 1)
    return Estimate(found["mean"][0], found["cov"][0], found["status"])


def _has_separate_rows(observation: Any) -> bool:
    plain = isinstance(observation, Linear) and not varies_in_time(observation)
    return plain and observation.control is observation.driving is None and observation.cov.ndim < 2


def _row_by_row(observation: Any, size: int) -> Linear:
    """Many values with independent noise cost least as one step each."""
    matrix, cov, offset = observation.matrix, observation.cov, observation.offset
    check_shape("observation.cov (R)", cov.shape, (size,), ())
    offset = None if offset is None else PerStep(offset)
    return Linear(PerStep(matrix[:, None]), PerStep(cov) if cov.ndim else cov, offset)


@partial(modes.jit, static_argnames="samples")
def _sampled_mmse(
    prior: Gaussian,
    observation: Observation,
    ys: Array,
    inputs: Array | None,
    start: Array | None,
    key: PRNGKeyArray,
    samples: int,
) -> SampledEstimate:
    *arguments, start = cast(prior, observation, ys, inputs, start)
    posterior, (search_key, key) = _Posterior(*arguments), jax.random.split(key)
    # Any proposal gives the same limit, so it needs no derivative.
    fixed, is_linear = _Posterior(*lax.stop_gradient(arguments)), isinstance(observation, Linear)
    start = fixed.sources_of(lax.stop_gradient(start))
    peaks = find_peaks(fixed.rows, start, _size(fixed.readings), search_key, is_linear)
    sources, proposal = peaks.propose(jax.random.normal(key, (len(start), samples), start.dtype))
    batch = xla.rows_per_block(posterior.readings.ys.size)
    squares = lax.map(lambda z: jnp.square(posterior.rows(z)[1]).sum(), sources.T, batch_size=batch)
    weights = jax.nn.softmax(jnp.where(jnp.isnan(squares), -math.inf, -squares / 2 - proposal))
    mean, cov = moments(product(posterior.basis, sources).T, weights, ())
    effective = 1 / jnp.square(weights).sum()
    few = flag(Status.COLLAPSED, ~(effective >= min(_FEWEST_EFFECTIVE_SAMPLES, samples / 10)))
    # Peaks that were not found matter unless the prior's half of the samples sees them.
    by_prior = weights[samples // 2 :]
    unseen = jnp.square(by_prior.sum()) <= _FEWEST_EFFECTIVE_SAMPLES * jnp.square(by_prior).sum()
    few |= flag(Status.COLLAPSED, peaks.may_lack_some & unseen)
    mean = spoil(posterior.mean + mean, posterior.status)
    return SampledEstimate(mean, cov, first_of(posterior.status, few), effective)
