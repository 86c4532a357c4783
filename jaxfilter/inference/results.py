"""What the calls return. Every result is a pytree, and keeps the leading axes of `ys`."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxfilter.core.arrays import central_interval
from jaxfilter.core.rounding import root
from jaxfilter.inference.deferred import Deferred


class Moments(eqx.Module):
    """The mean and covariance of a vector at each step."""

    mean: Float[Array, "*batch steps size"]
    cov: Float[Array, "*batch steps size size"] | None

    @property
    def variance(self) -> Float[Array, "*batch steps size"]:
        if self.cov is None:
            raise ValueError("std needs the covariances, but the call had covariances=False.")
        return jnp.diagonal(self.cov, axis1=-2, axis2=-1)

    @property
    def std(self) -> Float[Array, "*batch steps size"]:
        return root(self.variance)

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of each component's central interval."""
        return central_interval(self.mean, self.std, level)


class Filtered(Moments):
    """The state at each step, given the observations up to that step.

    Attributes:
        log_likelihood: Of each series.
        predicted_mean: Of the state, before that step's observation.
        predicted_cov: Likewise.
        innovation: The observation less its prediction; NaN where it is missing.
        rejected: Whether the gate left the step's observation out.
        status: Zero, or the bits of `Status` that say what went wrong.
    """

    log_likelihood: Float[Array, "*batch"]
    predicted_mean: Float[Array, "*batch steps states"]
    predicted_cov: Float[Array, "*batch steps states states"] | None
    innovation: Float[Array, "*batch steps sensors"]
    rejected: Bool[Array, "*batch steps"]
    status: Int[Array, "*batch"]
    _variance: Float[Array, "*batch steps states"] | None = eqx.field(repr=False)
    _innovation_cov: Array | None = eqx.field(repr=False)
    _normalised: Array | None = eqx.field(repr=False)
    _deferred: Deferred | None = eqx.field(repr=False)

    @property
    def variance(self) -> Float[Array, "*batch steps states"]:
        return super().variance if self._variance is None else self._variance

    @property
    def innovation_cov(self) -> Float[Array, "*batch steps sensors sensors"] | None:
        """The covariance of the prediction of the observation, for missing components too."""
        return self._innovation_cov if self._deferred is None else self._deferred.cov()

    @property
    def normalised_innovation(self) -> Float[Array, "*batch steps sensors"]:
        """Each component, less what the earlier ones predict of it, in standard deviations.

        NaN where it is missing, or has no finite, positive variance.
        """
        if self._deferred is not None:
            return self._deferred.normalise(self.innovation)
        if self._normalised is None:
            raise ValueError(
                "With this many sensors, normalised_innovation needs covariances=True."
            )
        return self._normalised


class Smoothed(Filtered):
    """As `Filtered`, but `mean` and `cov` are given the whole series.

    Attributes:
        lag_one_cov: Row t is Cov(x[t + 1], x[t]), so there is one row fewer than steps.
    """

    lag_one_cov: Float[Array, "*batch steps-1 states states"] | None


class Forecast(Moments):
    """The observations after the end of a series; `state` holds the states."""

    state: Moments
    status: Int[Array, "*batch"]


class Particles(Moments):
    """A particle filter's estimate of the state at each step.

    Attributes:
        log_likelihood: An estimate.
        effective_sample_size: After each observation, before any resampling.
        particles: At the last step, where they have these `weights`.
    """

    log_likelihood: Float[Array, "*batch"]
    effective_sample_size: Float[Array, "*batch steps"]
    particles: Float[Array, "*batch particles states"]
    weights: Float[Array, "*batch particles"]
    status: Int[Array, "*batch"]


class Transformed(Moments):
    """The moments of y = function(x). `cross_cov` is Cov(x, y)."""

    cross_cov: Float[Array, "inputs size"]


class Simulation(NamedTuple):
    states: Float[Array, "steps states"]
    observations: Float[Array, "steps sensors"]


class UpdateInfo(eqx.Module):
    """What happened in one update. The fields mean what they do in `Filtered`."""

    log_likelihood: Float[Array, ""]
    innovation: Float[Array, " sensors"]
    innovation_cov: Float[Array, "sensors sensors"]
    normalised_innovation: Float[Array, " sensors"]
    rejected: Bool[Array, ""]
    gain: Float[Array, "states sensors"]
    status: Int[Array, ""]


class Covariances(eqx.Module):
    """What a design reaches whatever the data. `gain` maps an innovation to the mean."""

    cov: Float[Array, "*steps states states"]
    predicted_cov: Float[Array, "*steps states states"]
    innovation_cov: Float[Array, "*steps sensors sensors"]
    gain: Float[Array, "*steps states sensors"]
    status: Int[Array, ""]
