"""Where the search for an ARMA starts."""

import numpy as np
from jaxtyping import Float

from jaxfilter.timeseries.lags import partials_of

_EXTRA_LAGS = 6
_LARGEST_AR, _LARGEST_MA = 0.995, 0.9


def from_moments(
    changes: Float[np.ndarray, "series rows"], p: int, q: int, lag: int
) -> tuple[Float[np.ndarray, "series p"], Float[np.ndarray, "series q"], np.ndarray]:
    """The AR and MA angles at multiples of `lag`, and the share of the variance that is left.

    A long autoregression gives the response to a shock, whose first p + q terms fix an ARMA
    (Brockwell and Davis, 1991, section 8.4).
    """
    order, rows = p + (q + _EXTRA_LAGS) * (q > 0), changes.shape[1]
    values = np.nan_to_num(changes)
    products = [
        np.vecdot(values[:, : max(rows - k * lag, 0)], values[:, k * lag :])
        for k in range(order + 1)
    ]
    correlations = np.stack(products, 1) / np.where(products[0] > 0, products[0], 1)[:, None]
    correlations[:, 0] = 1
    ar = _solve(correlations[:, abs(_differences(order))], correlations[:, 1:])
    left, ma = 1 - np.vecdot(ar, correlations[:, 1:]), ar[:, :0]
    if q:
        # Its last p entries stay zero, and stand for negative lags.
        response = np.zeros((len(ar), 2 * p + q + 1))
        response[:, 0] = 1
        for k in range(1, p + q + 1):
            response[:, k] = np.vecdot(ar[:, :k], response[:, k - 1 :: -1])
        ar = _solve(response[:, q + _differences(p)], response[:, q + 1 : q + p + 1])
        earlier = response[:, np.arange(q)[:, None] - np.arange(p)]
        ma = response[:, 1 : q + 1] - np.vecdot(earlier, ar[:, None])
    return np.arcsin(partials_of(ar, _LARGEST_AR)), np.arcsin(partials_of(-ma, _LARGEST_MA)), left


def alternatives(p: int, q: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The likelihood often has other peaks, where roots nearly cancel or near the unit circle."""
    firsts = (
        [(0, 0), (1.3, 1.1), (-1.3, -1.1)] if p and q else [(0, 0), (0, 1.3), (0, -1.3)] * (q > 1)
    )
    return [(a * np.eye(1, p)[0], b * np.eye(1, q)[0]) for a, b in firsts]


def _differences(size: int) -> np.ndarray:
    return np.arange(size)[:, None] - np.arange(size)


def _solve(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """With a small ridge, since white noise makes the matrices singular."""
    ridge = 1e-9 * np.eye(vectors.shape[1])
    return np.linalg.solve(matrices + ridge, vectors[..., None])[..., 0]
