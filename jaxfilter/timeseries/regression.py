"""Least squares on the differenced series, which finds faults and takes the level out of a fit."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfilter.learning.marks import Mark
from jaxfilter.timeseries import lags
from jaxfilter.timeseries.gaps import roughly_filled

# A regressor is redundant if the others leave no more of it than this share of its size.
_LEAST_SHARE = 1e-12


class Coefficients(Mark):
    """Coefficients whose coordinates are those of orthonormal regressors."""

    basis: Float[Array, "k k"]

    def __init__(self, basis: np.ndarray) -> None:
        self.value, self.basis, self.fixed = np.zeros(basis.shape[:-1]), basis, ()  # type: ignore[assignment]

    @property
    def stride(self) -> float:
        return np.inf

    def _to_grid(self, value: Array) -> Array:
        return jnp.linalg.solve(self.basis, value)

    def _from_grid(self, grid: Array) -> Array:
        return (self.basis * grid).sum(1)


class LeastSquares(NamedTuple):
    """Of each series.

    Attributes:
        changes: The differenced residuals; NaN where they touch a gap, if enough others remain.
        variance: Their mean square, but above zero.
        basis: Moves of the coefficients that each change the residuals by about their size.
        redundant: The first regressor that adds nothing, or -1.
    """

    coefficients: Float[np.ndarray, "series k"]
    changes: Float[np.ndarray, "series rows"]
    variance: Float[np.ndarray, " series"]
    basis: Float[np.ndarray, "series k k"]
    redundant: Int[np.ndarray, " series"]


def least_squares(y: np.ndarray, regressors: np.ndarray, delta: np.ndarray) -> LeastSquares:
    missing, size = np.isnan(y), regressors.shape[-1]
    y, filled = roughly_filled(y, missing), roughly_filled(regressors, missing)
    changes, rows = lags.apply(delta, y), lags.apply(delta, filled)
    count = changes.shape[1]
    coefficients, basis = np.zeros((len(y), size)), np.zeros((len(y), size, size))
    redundant = np.full(len(y), -1)
    if size:
        least = _LEAST_SHARE * np.linalg.norm(filled, axis=1)
        orthonormal, triangle = np.linalg.qr(rows)
        weak = abs(triangle.diagonal(0, 1, 2)) <= least
        if missing.any() and np.isfinite(regressors).all():
            # Filling gaps hides that differencing removes a regressor.
            unfilled = np.asarray(np.linalg.qr(lags.apply(delta, regressors), "r"))
            weak |= abs(unfilled.diagonal(0, 1, 2)) <= least
        redundant = np.where(weak.any(1), weak.argmax(1), -1)
        basis = np.linalg.inv(np.where(weak.any(1)[:, None, None], np.eye(size), triangle))
        coefficients = (basis @ (orthonormal.mT @ changes[..., None]))[..., 0]
        changes = changes - (rows @ coefficients[..., None])[..., 0]

    touched = lags.apply(abs(delta), missing) > 0
    enough = (~touched).sum(1) > np.maximum((~missing).sum(1) // 4, 1)
    changes = np.where(touched & enough[:, None], np.nan, changes)
    rounding = np.square(np.finfo(float).eps * abs(y).max(1))
    variance = np.maximum(np.nanmean(changes**2, 1), np.where(rounding > 0, rounding, 1))
    basis *= np.sqrt(count * variance)[:, None, None]
    return LeastSquares(coefficients, changes, variance, basis, redundant)
