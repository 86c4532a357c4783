"""Plots, as `jaxfilter.plot`. They need matplotlib, and each takes and returns its axes."""

from jaxfilter.plot.distributions import clusters, contours, ellipses, explained_variance
from jaxfilter.plot.estimates import history, states
from jaxfilter.plot.series import decomposition, forecast, residuals

__all__ = [
    "clusters",
    "contours",
    "decomposition",
    "ellipses",
    "explained_variance",
    "forecast",
    "history",
    "residuals",
    "states",
]
