"""The quick route for SARIMAX: the ARMA filter on the differenced series and its gaps."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxfilter import kernel
from jaxfilter.core.arrays import product
from jaxfilter.inference.data import Data
from jaxfilter.kalman.methods import read_rule
from jaxfilter.kernel import modes
from jaxfilter.learning.coordinates import replace_marks
from jaxfilter.learning.objective import Objective
from jaxfilter.timeseries import lags
from jaxfilter.timeseries.arma import innovations
from jaxfilter.timeseries.gaps import find_gaps, padded_size, roughly_filled
from jaxfilter.timeseries.routes import Estimates, Route

_LENGTHS_PER_OCTAVE = 8
_SERIES_AT_ONCE = 16


class Differenced(Route):
    delta: tuple[float, ...] = eqx.field(static=True)
    period: int = eqx.field(static=True)

    def objective(self, marked: PyTree, y: np.ndarray, regressors: np.ndarray) -> Objective:
        # Missing steps at either end tell nothing, and so need no regressors.
        steps = np.arange(y.shape[1]) + np.isnan(y).argmin(1)[:, None]
        series = np.arange(len(y))[:, None]
        y, regressors = (x[series, steps % y.shape[1]] for x in (y, regressors))
        missing, delta = np.isnan(y), np.array(self.delta)
        ends = np.where(missing.all(1), 0, y.shape[1] - missing[:, ::-1].argmin(1))
        y, regressors = (lags.apply(delta, roughly_filled(x, missing)) for x in (y, regressors))
        y[np.arange(y.shape[1]) + len(delta) > ends[:, None]] = np.nan
        columns = np.concatenate([regressors, find_gaps(missing, ends, delta).columns], -1)
        data = Data(*jax.device_put((_pad(y[..., None], np.nan), _pad(columns))))
        return _Objective(marked, data, read_rule(None), None, None, period=self.period)

    def log_likelihood(self, params: dict, y: np.ndarray) -> np.ndarray:
        data = self.objective(None, y, np.zeros((*y.shape, 0))).data
        return np.asarray(_for_each(_log_likelihood, self.period, params, data))

    def predict(self, params: dict, y: np.ndarray) -> Estimates:
        return self._run(params, y)[0]

    def smooth(self, params: dict, y: np.ndarray) -> Estimates:
        return self._run(params, y)[1]

    def draw(self, params: dict, y: np.ndarray, steps: int, keys: PRNGKeyArray) -> np.ndarray:
        future = np.s_[np.isnan(y).sum() - steps : np.isnan(y).sum()]
        variances, axes = np.linalg.eigh(self._run(params, y)[2][0, future, future])
        normals = jax.vmap(partial(jax.random.normal, shape=(steps,)))(keys)
        return np.asarray(normals) * np.sqrt(np.maximum(variances, 0)) @ axes.T

    def _run(self, params: dict, y: np.ndarray) -> tuple[Estimates, Estimates, np.ndarray]:
        """The predictions, the smoothed values and the covariance of the gaps."""
        missing, delta, lost = np.isnan(y), np.array(self.delta), len(self.delta) - 1
        filled, gaps = (
            roughly_filled(y, missing),
            find_gaps(missing, np.full(len(y), y.shape[1]), delta),
        )
        columns = _pad(np.concatenate([lags.apply(delta, filled)[..., None], gaps.columns], -1))
        rows = np.full(len(y), y.shape[1] - lost)
        found = _for_each(_predict, self.period, params, columns, gaps.first_rows, gaps.mix, rows)
        (errors, variances), (shifts, cov) = jax.device_get(found)
        scale = params["sigma2"][:, None]

        predicted = Estimates(filled.copy(), np.full_like(y, np.inf))
        predicted.mean[:, lost:] -= errors[:, : rows[0]]
        predicted.variance[:, lost:] = np.where(gaps.vague, np.inf, scale * variances[:, : rows[0]])
        smoothed, is_gap = Estimates(filled.copy(), np.zeros_like(y)), gaps.places >= 0
        spreads = cov.diagonal(0, 1, 2)
        smoothed.mean[missing] += shifts[is_gap]
        smoothed.variance[missing] = np.where(gaps.undetermined, np.inf, scale * spreads)[is_gap]
        return predicted, smoothed, scale[..., None] * cov


class _Objective(Objective):
    period: int = eqx.field(static=True, kw_only=True)
    has_lanes: ClassVar[bool] = False

    def score(self, values: Sequence[Array]) -> tuple[Array, Array, Array]:
        likelihood = _log_likelihood(self.period, replace_marks(self.marked, values), self.data)
        return likelihood, jnp.zeros_like(likelihood), jnp.int32(0)


def _log_likelihood(period: int, params: dict, data: Data) -> Float[Array, ""]:
    """`data.inputs` holds the regressors of `params["exog"]`, and then those of the gaps."""
    assert data.inputs is not None
    inside, count = ~jnp.isnan(data.ys), len(params["exog"])
    y = data.ys - (data.inputs[:, :count] * params["exog"]).sum(1, keepdims=True)
    spikes = data.inputs[:, count:]
    errors, variances = innovations(params, period, jnp.hstack([jnp.where(inside, y, 0), spikes]))
    variances = jnp.where(inside[:, 0], variances, 1)
    errors = jnp.where(inside, errors, 0)
    residuals, size, log_determinant = errors[:, 0], inside.sum(), jnp.log(variances).sum()
    if spikes.size:
        idle, weighted = ~spikes.any(0), errors[:, 1:].T / variances
        factor = jnp.linalg.cholesky(product(weighted, errors[:, 1:]) + jnp.diag(idle))
        # At their best values the corrections do not enter the gradient.
        corrections = lax.stop_gradient(cho_solve((factor, True), product(weighted, residuals)))
        residuals -= product(errors[:, 1:], corrections)
        size -= (~idle).sum()
        log_determinant += 2 * jnp.log(jnp.diagonal(factor)).sum()
    squares, scale = (residuals**2 / variances).sum(), params["sigma2"]
    return -(size * jnp.log(2 * math.pi * scale) + log_determinant + squares / scale) / 2


def _predict(
    period: int, params: dict, columns: Array, first_rows: Array, mix: Array, count: Array
) -> tuple:
    """Each row's error, and each gap's estimate."""
    numbers, (errors, variances) = jnp.arange(len(columns)), innovations(params, period, columns)
    belief = jnp.zeros(len(mix)), jnp.zeros_like(mix)
    if not len(mix):
        return (errors[:, 0], variances), belief
    rows = numbers, numbers >= count, errors, variances
    (mean, cov), each_row = learn_corrections(rows, first_rows, belief)
    return each_row, (product(mix, mean), product(product(mix, cov), mix.T))


@partial(kernel.fuse, steps=0)
def learn_corrections(rows: tuple, first_rows: Array, belief: tuple) -> tuple:
    def step(belief: tuple, row: tuple) -> tuple[tuple, tuple]:
        (mean, cov), (number, is_padding, errors, variance) = belief, row
        slopes, is_new = errors[1:], first_rows == number
        error, pull = errors[0] + (slopes * mean).sum(), (cov * slopes).sum(1)
        variance += (slopes * pull).sum()
        # A row that brings a new unknown fixes it, and says nothing of the others.
        new = jnp.where(is_new, 1 / jnp.where(is_new, slopes, 1), 0)
        gain = jnp.where(is_new.any(), new, jnp.where(is_padding, 0, pull / variance))
        cov += gain[:, None] * (variance * gain - pull) - pull[:, None] * gain
        return (mean - gain * error, cov), (error, variance)

    return lax.scan(step, belief, rows)


@partial(modes.jit, static_argnums=(0, 1))
def _for_each(function: partial, period: int, *arguments: PyTree) -> PyTree:
    count = len(jax.tree.leaves(arguments)[0])
    at_once = None if count < _SERIES_AT_ONCE else math.gcd(count, _SERIES_AT_ONCE)
    return lax.map(lambda own: function(period, *own), arguments, batch_size=at_once)


def _pad(array: np.ndarray, value: float = 0) -> np.ndarray:
    extra = padded_size(array.shape[1], _LENGTHS_PER_OCTAVE) - array.shape[1]
    return np.pad(array, [(0, 0), (0, extra), (0, 0)], constant_values=value)
