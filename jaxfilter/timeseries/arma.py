"""The Kalman filter of a stationary ARMA, at a cost per step that is linear in its order.

From a stationary start the covariance changes by rank one at each step, so it need never
be formed (Morf, Sidhu and Kailath, 1974). The core's step is cubic in the order, which a
season of 365 cannot afford. All variances here are for shocks of variance 1.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxfilter import kernel
from jaxfilter.timeseries.lags import multiply

# The recursion loses as many digits as the series' variance has beyond the shocks'.
_MOST_VARIANCE = 1e11


class Arma(NamedTuple):
    """Polynomials from lag 0, of one length. `ar` is None if it is 1."""

    ar: Float[Array, " lags"] | None
    ma: Float[Array, " lags"]


def degrees(params: dict, period: int) -> tuple[int, int]:
    ar, ma = (
        params[x].shape[-1] + period * params[f"seasonal_{x}"].shape[-1] for x in ("ar", "ma")
    )
    return ar, ma


def expand(params: dict, period: int, degree: int) -> Arma:
    ar = multiply(-params["ar"], -params["seasonal_ar"], period, degree)
    ma = multiply(params["ma"], params["seasonal_ma"], period, degree)
    return Arma(ar if degrees(params, period)[0] else None, ma)


def innovations(
    params: dict, period: int, columns: Float[Array, "steps k"]
) -> tuple[Float[Array, "steps k"], Float[Array, " steps"]]:
    """Each column's errors of prediction, and their variance."""
    arma = expand(params, period, max(*degrees(params, period), 1))
    return chandrasekhar(columns, arma.ar, *_start(arma))


@partial(kernel.fuse, steps=0)
def chandrasekhar(columns: Array, ar: Array | None, gain: Array, variance: Array) -> tuple:
    states = jnp.zeros((columns.shape[1], len(gain)), gain.dtype)
    return lax.scan(partial(_step, ar), (states, gain, gain, variance), columns)[1]


def _step(ar: Array | None, carry: tuple, row: Float[Array, " k"]) -> tuple[tuple, tuple]:
    """The covariance falls by change·changeᵀ / variance. `gain` is not yet divided by that."""

    def advance(states: Array) -> Array:
        shifted = jnp.pad(states[..., 1:], [(0, 0)] * (states.ndim - 1) + [(0, 1)])
        return shifted if ar is None else shifted - states[..., :1] * ar[1:]

    states, gain, change, variance = carry
    errors, share, moved = row - states[:, 0], change[0] / variance, advance(change)
    states = advance(states) + (errors / variance)[:, None] * gain
    following = gain - share * moved, moved - share * gain, variance * (1 - share**2)
    return (states, *following), (errors, variance)


def _start(arma: Arma) -> tuple[Float[Array, " states"], Float[Array, ""]]:
    """The first gain, times the variance, and that variance.

    The autocovariances from lag 0 on, with the first halved, are the series c / ar, where
    c(z)·ar(1/z) + c(1/z)·ar(z) = ma(z)·ma(1/z) (Wilson, 1979).
    """
    lags = np.arange(len(arma.ma))
    sums, differences = lags[:, None] + lags, (lags - lags[:, None]) % (2 * len(lags))
    moving = (jnp.pad(arma.ma, (0, len(lags)))[sums] * arma.ma).sum(1)
    if arma.ar is None:
        return moving[1:], moving[0]
    padded = jnp.pad(arma.ar, (0, len(lags)))
    c = jnp.linalg.solve(padded[sums] + padded[differences], moving)
    variance = jnp.where((c[0] > 0) & (2 * c[0] < _MOST_VARIANCE), 2 * c[0], jnp.nan)
    return (c - c[0] * arma.ar)[1:], variance
