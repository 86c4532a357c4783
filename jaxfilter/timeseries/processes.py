"""Averages and correlations of a random process, from series that may have gaps.

Each takes [..., steps] or a pandas Series, and works under `jit`, `vmap` and `grad`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxfilter.core.arrays import as_float_array, as_host_floats, check_count, is_traced
from jaxfilter.core.labels import follow_steps, labels_of, like_first
from jaxfilter.diagnostics import ChiSquare, portmanteau
from jaxfilter.kernel import modes
from jaxfilter.kernel.modes import unchecked
from jaxfilter.timeseries.calendars import is_pandas, read_calendar
from jaxfilter.timeseries.gaps import padded_size
from jaxfilter.timeseries.lags import lengthen
from jaxfilter.timeseries.observed import check_no_infinity, read_observed


class Average(NamedTuple):
    """Of the values that are not missing. The variance has the divisor `size` - 1."""

    mean: Float[Array, "..."]
    variance: Float[Array, "..."]
    size: Int[Array, "..."]


def time_average(x: Any) -> Average:
    """Over the steps of each series."""
    return _average(*_centred(_read(x, "x"), -1), axis=-1)


def ensemble_average(x: Any) -> Average:
    """Over the series of `x` [series, steps], at each step."""
    if (values := _read(x, "x")).ndim < 2:
        raise ValueError(f"x has shape {values.shape}, but an ensemble must be [series, steps].")
    return _average(*_centred(values, -2), axis=-2)


def autocorrelation(x: Any, lags: int) -> Float[Array, "*batch lags+1"]:
    """At lags 0 to `lags`, around the series' mean.

    Examples:
        >>> import jaxfilter as jf
        >>> print(*map("{:.2f}".format, jf.autocorrelation([1, 2, 3, 4], lags=2)))
        1.00 0.25 -0.30
    """
    x = read_deviations(x, "x")
    return _correlation(x, x, _check_lags(lags, x))[..., lags:]


def cross_correlation(x: Any, y: Any, lags: int) -> Float[Array, "*batch 2*lags+1"]:
    """Of x[t + k] with y[t], for k from -`lags` to `lags`. pandas labels are matched."""
    if is_pandas(x) and is_pandas(y) and read_calendar(x.index, "x")[0].can_locate(y):
        x, y = x.align(y, axis=0)
    else:
        y = follow_steps(y, labels_of(x), "y", "x")
    y = like_first(y, labels_of(x, 1), 1)
    x, y = read_deviations(x, "x"), read_deviations(y, "y")
    if x.shape != y.shape:
        raise ValueError(f"x has shape {x.shape} and y has shape {y.shape}, but they must agree.")
    return _correlation(x, y, _check_lags(lags, x))


def partial_autocorrelation(x: Any, lags: int) -> Float[Array, "*batch lags+1"]:
    """At lags 0 to `lags`: the last coefficient of each Yule-Walker autoregression."""
    return _partials(autocorrelation(x, lags))


def ljung_box(x: Any, lags: int = 10, fitted: int = 0) -> ChiSquare:
    """Test whether a series is white noise. For residuals, `fitted` counts the ARMA's terms."""
    x = read_deviations(x, "x")
    if not 0 <= fitted < _check_lags(lags, x):
        raise ValueError(f"fitted is {fitted}, but must be from 0 to one less than {lags} lags.")
    test = portmanteau(_scaled(x)[..., None], lags)
    return ChiSquare(test.statistic[..., 0], test.degrees[..., 0] - fitted)


def read_deviations(x: Any, name: str) -> Float[Array, "*batch steps"]:
    """Each series less its mean."""
    return _centred(_read(x, name), -1)[1]


@unchecked
def _read(x: Any, name: str) -> Any:
    if is_traced(x):
        x = as_float_array(x, name)
    elif is_pandas(x):
        x = read_observed(x, batch=x.ndim == 2 and x.shape[1] > 1, name=name).y
    else:
        x = as_host_floats(x, name)
    if not x.ndim or not x.size:
        raise ValueError(f"{name} has shape {x.shape}, but must be [..., steps].")
    if not is_traced(x):
        check_no_infinity(x, name)
    return x


@unchecked
def _centred(x: Any, axis: int) -> tuple[Array, Array]:
    """The mean and the deviations, taken before float32 rounds a high level."""
    xp: Any = jnp if is_traced(x) else np
    seen = ~xp.isnan(x)
    # Measured from its first value, a constant series has no rounding to pass for deviations.
    first = xp.take_along_axis(x, seen.argmax(axis, keepdims=True), axis)
    x, count = x - first, seen.sum(axis, keepdims=True)
    mean = xp.where(seen, x, 0).sum(axis, keepdims=True) / xp.maximum(count, 1)
    x -= mean
    return jnp.asarray((first + mean).squeeze(axis)), jnp.asarray(x)


def _check_lags(lags: int, x: Array) -> int:
    if check_count("lags", lags) >= x.shape[-1]:
        raise ValueError(f"lags is {lags}, but must be less than the {x.shape[-1]} steps.")
    return int(lags)


@partial(modes.jit, static_argnames="axis")
def _average(mean: Array, deviations: Array, axis: int) -> Average:
    seen = ~jnp.isnan(deviations)
    count, squares = seen.sum(axis), jnp.square(jnp.where(seen, deviations, 0)).sum(axis)
    variance = jnp.where(count > 1, squares / jnp.maximum(count - 1, 1), jnp.nan)
    return Average(jnp.where(count > 0, mean, jnp.nan), variance, count)


@modes.jit
def _scaled(x: Array) -> Array:
    """So that squares stay within float32."""
    return x / lax.stop_gradient(jnp.nanmax(abs(x), -1, keepdims=True))


@partial(modes.jit, static_argnames="lags")
def _correlation(x: Array, y: Array, lags: int) -> Array:
    """A sum is divided by its number of pairs plus its lag, which without gaps is the length."""
    size, shifts = padded_size(x.shape[-1] + lags, 2), np.arange(-lags, lags + 1)

    def sums(a: Array, b: Array) -> Array:
        spectrum = jnp.fft.rfft(a, size) * jnp.fft.rfft(b, size).conj()
        return jnp.fft.irfft(spectrum, size)[..., shifts]

    def standardised(a: Array) -> tuple[Array, Array]:
        seen = ~jnp.isnan(a)
        a = _scaled(jnp.where(seen, a, 0))
        spread = jnp.sqrt((a * a).sum(-1, keepdims=True) / seen.sum(-1, keepdims=True))
        return a / spread, seen.astype(a.dtype)

    (x, x_seen), (y, y_seen) = standardised(x), standardised(y)
    pairs = lax.stop_gradient(jnp.round(sums(x_seen, y_seen)))
    found = sums(x, y) / jnp.maximum(pairs + abs(shifts).astype(x.dtype), 1)
    return jnp.where(pairs > 0, jnp.clip(found, -1, 1), jnp.nan)


@modes.jit
@partial(jnp.vectorize, signature="(n)->(n)")
def _partials(correlations: Array) -> Array:
    later = correlations[1:]

    def step(found: Array, order: Array) -> tuple[Array, Array]:
        known = jnp.where(jnp.arange(len(later)) < order, later, 0)
        explained = (found * jnp.roll(known[::-1], order)).sum()
        partial = (later[order] - explained) / (1 - (found * known).sum())
        return lengthen(found, order, partial), partial

    partials = lax.scan(step, jnp.zeros_like(later), jnp.arange(len(later)))[1]
    return jnp.concatenate([correlations[:1], partials])
