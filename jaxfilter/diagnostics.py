"""Is a filter consistent with its data? Chi-square tests, which also detect faults."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaincc
from jaxtyping import Array, Float, Int

from jaxfilter.core.angles import Angles, wrap
from jaxfilter.core.arrays import as_float_array, check_count, check_level, check_shape, product
from jaxfilter.core.batching import fused_if_small
from jaxfilter.core.matrices import Mask, Matrix, Scalar, Vector, diagonal
from jaxfilter.core.quantiles import chi_square_quantile
from jaxfilter.core.rounding import reciprocal
from jaxfilter.factors.covariance import factored
from jaxfilter.factors.operations import condition
from jaxfilter.inference.results import Filtered, Moments, UpdateInfo
from jaxfilter.kernel import modes
from jaxfilter.kernel.modes import unchecked
from jaxfilter.models.functions import as_angles
from jaxfilter.models.priors import Gaussian


class ChiSquare(eqx.Module):
    """Statistics that are chi-square if the model is right.

    Attributes:
        statistic: NaN where there was nothing to test.
        degrees: Of freedom. That is the mean of the statistic.
    """

    statistic: Float[Array, "..."]
    degrees: Int[Array, "..."]

    @property
    @unchecked
    def p_value(self) -> Float[Array, "..."]:
        """The probability of a larger statistic."""
        return gammaincc(self.degrees.astype(self.statistic.dtype) / 2, self.statistic / 2)

    @unchecked
    def bounds(self, level: float = 0.95) -> tuple[Array, Array]:
        """The central interval. Above it a filter is overconfident, and below it too cautious."""
        check_level("level", level)
        return self._exceeded_with((1 + level) / 2), self._exceeded_with((1 - level) / 2)

    @unchecked
    def limit(self, level: float = 0.99) -> Float[Array, "..."]:
        """What a statistic stays under with this probability: a threshold for an alarm."""
        check_level("level", level)
        return self._exceeded_with(1 - level)

    def sum(self, axis: int | tuple[int, ...] | None = None) -> "ChiSquare":
        """Pool independent statistics, such as those of several series."""
        return _tested(self._or_zero().sum(axis), self.degrees.sum(axis))

    @unchecked
    def window(self, steps: int) -> "ChiSquare":
        """Pool each step with those just before it, which finds a small but lasting fault."""
        steps, ones = check_count("steps", steps), (1,) * (self.degrees.ndim - 1)

        def pool(array: Array) -> Array:
            padding = [(0, 0)] * len(ones) + [(steps - 1, 0)]
            zero = array.dtype.type(0)
            return lax.reduce_window(array, zero, lax.add, (*ones, steps), (*ones, 1), padding)

        return _tested(pool(self._or_zero()), pool(self.degrees))

    def _or_zero(self) -> Float[Array, "..."]:
        return jnp.where(self.degrees > 0, self.statistic, 0)

    def _exceeded_with(self, probability: float) -> Float[Array, "..."]:
        return chi_square_quantile(self.degrees, float(probability), self.statistic.dtype)


def nis(result: Filtered | UpdateInfo) -> ChiSquare:
    """The normalised innovation squared at each step, over the components that were observed.

    Examples:
        >>> import jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> test = jf.nis(jf.filter(walk, [1, 2, 30]))
        >>> print(test.statistic > test.limit(0.99))
        [False False  True]
    """
    normalised = result.normalised_innovation
    seen = ~jnp.isnan(normalised)
    return _tested(jnp.square(jnp.where(seen, normalised, 0)).sum(-1), seen.sum(-1))


def nees(result: Moments | Gaussian, truth: Any, angles: Any = ()) -> ChiSquare:
    """The normalised estimation error squared at each step, against the true states.

    Args:
        result: Of a filter or a smoother, or a belief.
        truth: Shaped like `result.mean`. Components that are NaN are left out.
        angles: The indices of the states that are angles.
    """
    truth, mean, angles = as_float_array(truth, "truth"), result.mean, as_angles(angles)
    if result.cov is None:
        raise ValueError("nees needs the covariances, but the call had covariances=False.")
    check_shape("truth", truth.shape, mean.shape, *[mean.shape[:-1]] * (mean.shape[-1] == 1))
    check_shape("result.cov", result.cov.shape, (*mean.shape, mean.shape[-1]))
    if not all(-mean.shape[-1] <= index < mean.shape[-1] for index in angles):
        raise ValueError(f"angles is {list(angles)}, for {mean.shape[-1]} states.")
    return _nees(mean, result.cov, truth.reshape(mean.shape), angles)


def whiteness(result: Filtered, lags: int = 10) -> ChiSquare:
    """Ljung and Box's test of each sensor's normalised innovations for autocorrelation.

    No mean is removed, so a biased sensor fails it too. Gaps are allowed.
    """
    return portmanteau(result.normalised_innovation, check_count("lags", lags))


def _tested(statistic: Array, degrees: Array) -> ChiSquare:
    return ChiSquare(jnp.where(degrees > 0, statistic, jnp.nan), degrees)


@partial(modes.jit, static_argnames="angles")
def _nees(mean: Array, cov: Array, truth: Array, angles: Angles) -> ChiSquare:
    size = mean.shape[-1]
    errors = wrap((truth - mean).reshape(-1, size), angles, axis=1).astype(cov.dtype)
    known, covs = ~jnp.isnan(truth).reshape(-1, size), cov.reshape(-1, size, size)
    statistic, degrees = jax.vmap(fused_if_small(distance, size))(errors, covs, known)
    return _tested(statistic.reshape(mean.shape[:-1]), degrees.reshape(mean.shape[:-1]))


def distance(error: Vector, cov: Matrix, known: Mask) -> tuple[Scalar, Array]:
    """Mahalanobis's, squared, and its degrees of freedom."""
    known &= ~jnp.isinf(diagonal(cov))  # a state that is still diffuse cannot be wrong
    factor = factored(jnp.where(known[:, None] & known, cov, 0)).factor(dense=False)
    gain, _ = condition(factor, factor.basis[:0], known)
    decorrelated = product(gain.decorrelate, jnp.where(known, error, 0))
    return (decorrelated * gain.precision * decorrelated).sum(), (known & ~gain.certain).sum()


@partial(modes.jit, static_argnames="lags")
def portmanteau(normalised: Float[Array, "*batch steps sensors"], lags: int) -> ChiSquare:
    seen = (~jnp.isnan(normalised)).astype(normalised.dtype)
    values, steps = jnp.where(seen > 0, normalised, 0), normalised.shape[-2]
    if lags >= steps:
        raise ValueError(f"lags is {lags}, but must be less than the {steps} steps.")

    def products(array: Array, lag: Array) -> Array:
        earlier = jnp.where(jnp.arange(steps)[:, None] >= lag, jnp.roll(array, lag, -2), 0)
        return (array * earlier).sum(-2)

    sums, pairs = lax.map(lambda k: (products(values, k), products(seen, k)), jnp.arange(lags + 1))
    correlations, count = sums[1:] * reciprocal(sums[0]), pairs[0]
    statistic = count * (count + 2) * (correlations**2 * reciprocal(pairs[1:])).sum(0)
    return _tested(statistic, (pairs[1:] > 0).sum(0))
