"""How good an estimator is: by simulation, and beside the best that any could be."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfilter.core.arrays import check_count, check_shape, product
from jaxfilter.core.fingerprint import fingerprint
from jaxfilter.core.rounding import root
from jaxfilter.core.status import Status, first_of, flag, reported, spoil
from jaxfilter.inference.assembly import cast
from jaxfilter.kernel import modes
from jaxfilter.kernel.modes import unchecked
from jaxfilter.models.functions import as_function
from jaxfilter.models.priors import Gaussian
from jaxfilter.static import gaussian
from jaxfilter.static.estimators import WORDING
from jaxfilter.static.sensor import (
    Observation,
    Sensor,
    check_observation,
    read_inputs,
    read_sensor,
    read_unknown,
    unknown_names,
)
from jaxfilter.static.whitening import solve_rows, whitener

_WORDING = WORDING | {
    Status.DIVERGED: "The estimator failed in some trials. The moments leave those out."
}


class Assessment(eqx.Module):
    """An estimator's errors over many trials.

    Attributes:
        errors: The estimate less the truth, in each trial.
        bias: Their mean.
        cov: Their covariance.
        bound: For a fixed truth, the Cramér-Rao bound on an unbiased estimator's `cov`. For a
            random one, Van Trees' bound on any estimator's `mean_square`. NaN if there is none.
        claimed_cov: The mean of the covariances that the estimator gave, if it gave any.
        failures: How many trials gave no finite estimate. The moments leave those out.
    """

    errors: Float[Array, "trials n"]
    bias: Float[Array, " n"]
    cov: Float[Array, "n n"]
    bound: Float[Array, "n n"]
    claimed_cov: Float[Array, "n n"] | None
    failures: Int[Array, ""]
    status: Int[Array, ""]

    @property
    @unchecked
    def mean_square(self) -> Float[Array, "n n"]:
        return self.cov + self.bias[..., None] * self.bias[..., None, :]

    @property
    @unchecked
    def bias_error(self) -> Float[Array, " n"]:
        """The standard error of `bias`."""
        trials = self.errors.shape[-2] - self.failures[..., None]
        return root(jnp.diagonal(self.cov, 0, -2, -1) / trials)


def cramer_rao(
    observation: Observation, truth: Any, inputs: Any = None, *, measurements: int = 1
) -> Float[Array, "n n"]:
    """The least covariance that an unbiased estimate from this many measurements can have.

    Examples:
        >>> import jaxfilter as jf
        >>> print(f"{jf.cramer_rao(jf.Linear(1, 8), [0], measurements=4)[0, 0]:.2f}")
        2.00
    """
    check_observation(observation, inputs)
    truth = read_unknown(truth, unknown_names(observation, truth), "truth")
    arrays = truth, read_inputs(observation, inputs)
    return reported(
        *_cramer_rao(observation, *arrays, check_count("measurements", measurements)),
        wording=_WORDING,
    )


def assess(
    estimator: Callable[[Array], Any],
    observation: Observation,
    truth: Any,
    inputs: Any = None,
    *,
    key: PRNGKeyArray,
    trials: int = 1000,
    measurements: int = 1,
) -> Assessment:
    """Run an estimator on simulated measurements.

    Args:
        estimator: From [measurements, m] to a vector, or to anything with `mean` and `cov`.
            It runs under `jax.vmap`.
        observation: How the measurements arise, with `inputs` as for the estimators.
        truth: A vector, or a `Gaussian` from which each trial draws one.

    Examples:
        >>> import jax, jaxfilter as jf
        >>> average = lambda ys: ys.mean(0)
        >>> found = jf.assess(average, jf.Linear(1, 8), [0], key=jax.random.key(0), measurements=4)
        >>> print(f"{found.cov[0, 0]:.0f} {found.bound[0, 0]:.0f}")
        2 2
    """
    check_observation(observation, inputs)
    names, inputs = unknown_names(observation, truth), read_inputs(observation, inputs)
    truth = truth if isinstance(truth, Gaussian) else read_unknown(truth, names, "truth")
    measurements = check_count("measurements", measurements)
    counts = check_count("trials", trials, 8 + 4 * measurements), measurements
    ys = jax.eval_shape(
        partial(_one_trial, measurements=measurements), observation, truth, inputs, key
    )
    estimator = as_function(estimator, "estimator", fingerprint(estimator, ys))
    found = _assess(estimator, observation, truth, inputs, key, *counts)
    return reported(found, found.status, wording=_WORDING)


def _bound(
    sensor: Sensor, truths: Float[Array, "trials n"], basis: Array | None
) -> tuple[Array, Array]:
    """The inverse of the mean information. With a `basis`, that of a prior is added."""
    whiten = whitener(sensor.cov, jnp.ones(sensor.cov.shape[:2], bool))
    slopes = jax.vmap(lambda x: whiten(sensor.tangent(x)[1]))(truths) / len(truths) ** 0.5
    rows, eye = slopes.reshape(-1, truths.shape[1]), jnp.eye(truths.shape[1], dtype=truths.dtype)
    rows = rows if basis is None else jnp.vstack([product(rows, basis), eye])
    found = solve_rows(rows, jnp.zeros_like(rows[:, 0]))
    status = first_of(
        sensor.status,
        flag(Status.SINGULAR, ~whiten.sound),
        flag(Status.NONFINITE_OBSERVATION, ~jnp.isfinite(rows).all()),
        flag(Status.UNIDENTIFIABLE, ~found.determined),
    )
    factor = found.root if basis is None else product(basis, found.root)
    return spoil(product(factor, factor.T), status), status


@partial(modes.jit, static_argnames="measurements")
def _cramer_rao(
    observation: Observation, truth: Array, inputs: Array | None, measurements: int
) -> tuple[Array, Array]:
    observation, truth, inputs = cast(observation, truth, inputs)
    check_shape("truth", truth.shape, ("unknowns",), ())
    return _bound(
        read_sensor(observation, truth.ravel(), inputs, measurements), truth.reshape(1, -1), None
    )


@partial(modes.jit, static_argnames="measurements")
def _one_trial(
    observation: Observation, truth: Any, inputs: Array | None, key: PRNGKeyArray, measurements: int
) -> Float[Array, "measurements m"]:
    observation, truth, inputs = cast(observation, truth, inputs)
    truth = gaussian.read(truth)[0] if isinstance(truth, Gaussian) else truth.ravel()
    return read_sensor(observation, truth, inputs, measurements).draw(truth, key)


@partial(modes.jit, static_argnames=("trials", "measurements"))
def _assess(
    estimator: Callable,
    observation: Observation,
    truth: Gaussian | Array,
    inputs: Array | None,
    key: PRNGKeyArray,
    trials: int,
    measurements: int,
) -> Assessment:
    observation, truth, inputs = cast(observation, truth, inputs)
    truth_key, noise_key = jax.random.split(key)
    if isinstance(truth, Gaussian):
        (_, noise, status), truths = gaussian.read(truth), gaussian.sample(truth, truth_key, trials)
        sensor = read_sensor(observation, truths[0], inputs, measurements)
        bound, unbounded = _bound(sensor, truths, noise.basis * root(noise.weights))
        status = first_of(status, unbounded)
    else:
        bound, status = _cramer_rao(observation, truth, inputs, measurements)
        truths = jnp.broadcast_to(truth.ravel(), (trials, truth.size))
        sensor = read_sensor(observation, truths[0], inputs, measurements)

    def trial(truth: Array, key: PRNGKeyArray) -> tuple[Array, Array | None]:
        found = estimator(sensor.draw(truth, key))
        mean, cov = (found.mean, found.cov) if hasattr(found, "cov") else (jnp.asarray(found), None)
        check_shape("The estimator's result", mean.shape, truth.shape, *[()] * (truth.size == 1))
        return mean - truth, cov

    errors, claims = jax.vmap(trial)(truths, jax.random.split(noise_key, trials))
    sound = jnp.isfinite(errors).all(1)
    spread = gaussian.fit(errors, sound)
    claimed = None if claims is None else jnp.where(sound, claims.T, 0).T.sum(0) / sound.sum()
    status &= ~Status.UNIDENTIFIABLE.value
    status = first_of(status, flag(Status.DIVERGED, ~sound.all()))
    return Assessment(errors, spread.mean, spread.cov, bound, claimed, (~sound).sum(), status)
