"""Plots of a fitted series."""

from typing import Any

import numpy as np
from jax.scipy.special import ndtri

from jaxfilter.plot.canvas import as_text, band, one_axes, places, several_axes
from jaxfilter.timeseries.forecasting import Forecasting
from jaxfilter.timeseries.processes import autocorrelation

_LEVELS = 0.8, 0.95


def forecast(
    fit: Forecasting, steps: int, exog: Any = None, *, history: int | None = None, axes: Any = None
) -> Any:
    """The last `history` values, and the forecast with its 80% and 95% bands."""
    ahead, y = _one(fit).forecast(steps, exog), fit.y
    axes = one_axes(axes)
    shown = np.s_[0 if history is None else max(len(y) - history, 0) :]
    axes.plot(places(y)[shown], np.asarray(y)[shown], color="0.3", linewidth=1, label="observed")
    band(axes, places(ahead.mean, len(y)), ahead.mean, map(ahead.interval, _LEVELS), "forecast")
    axes.set_ylabel(as_text(getattr(y, "name", None) or ""))
    axes.legend(frameon=False)
    return axes


def decomposition(fit: Forecasting, *, axes: Any = None) -> np.ndarray:
    """The series and each of its smoothed components, with 95% bands, on axes of their own."""
    parts, y = _one(fit).components(), fit.y
    count = len(parts) + 1
    axes = several_axes(axes, count, 1, 1.5 * count, sharex=True)
    axes[0].plot(places(y), np.asarray(y), color="0.3", linewidth=1)
    axes[0].set_ylabel("observed")
    for own, (name, part) in zip(axes[1:], parts.items(), strict=True):
        band(own, places(y), part.mean, [part.interval(0.95)], None)
        own.set_ylabel(as_text(name))
    return axes


def residuals(fit: Forecasting, lags: int = 24, *, axes: Any = None) -> np.ndarray:
    """The standardised residuals: in time, their correlations, histogram and normal quantiles."""
    labelled = _one(fit).standardised_residuals
    values = np.asarray(labelled)
    ordered = np.sort(values[~np.isnan(values)])
    axes = several_axes(axes, 2, 2, height=6)
    series, correlations, histogram, quantiles = axes

    series.plot(places(labelled), values, linewidth=1)
    series.set_title("Standardised residuals")
    lags, chance = min(lags, len(ordered) - 1), 1.96 / len(ordered) ** 0.5
    correlations.axhspan(-chance, chance, color="0.9")
    correlations.vlines(np.arange(lags) + 1, 0, autocorrelation(values, lags)[1:])
    correlations.set(title="Autocorrelation", xlabel="lag")
    grid = np.linspace(-4, 4, 101)
    histogram.hist(ordered, bins="sturges", density=True, alpha=0.5)
    histogram.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), "k", linewidth=1)
    histogram.set_title("Beside the normal density")
    quantiles.axline((0, 0), slope=1, color="black", linewidth=1)
    quantiles.plot(ndtri((np.arange(len(ordered)) + 0.5) / len(ordered)), ordered, ".")
    quantiles.set(title="Quantiles", xlabel="normal", ylabel="residual")
    return axes


def _one(fit: Any) -> Forecasting:
    if not isinstance(fit, Forecasting) or fit.observed.y.ndim > 1:
        raise TypeError(
            "This plots one fit of a SARIMAX or a structural model. From a batch, pass fits[i]."
        )
    return fit
