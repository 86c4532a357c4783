"""Differentiable filtering in JAX."""

from jaxfilter import kernel, plot
from jaxfilter.core.status import DivergenceWarning, PrecisionWarning, Status
from jaxfilter.diagnostics import ChiSquare, nees, nis, whiteness
from jaxfilter.inference.analysis import covariance_sequence, steady_state
from jaxfilter.inference.chunks import filter_chunk
from jaxfilter.inference.data import pad
from jaxfilter.inference.filtering import filter, forecast, log_likelihood, smooth
from jaxfilter.inference.online import initial_belief, predict, update
from jaxfilter.inference.particles import particle_filter
from jaxfilter.inference.results import (
    Covariances,
    Filtered,
    Forecast,
    Moments,
    Particles,
    Simulation,
    Smoothed,
    Transformed,
    UpdateInfo,
)
from jaxfilter.inference.sampling import sample_posterior, simulate
from jaxfilter.inference.transforms import MonteCarlo, transform
from jaxfilter.kalman.methods import Extended, Linearised, Method, Spread, Unscented
from jaxfilter.learning.fitting import fit, fit_each, fit_em
from jaxfilter.learning.loop import Stop
from jaxfilter.learning.marks import Bounded, Free, Positive, Probability, Simplex
from jaxfilter.learning.matrix_marks import Covariance, Stable
from jaxfilter.learning.results import Fit
from jaxfilter.learning.saving import load, save
from jaxfilter.learning.survey import Caveat
from jaxfilter.models.continuous import Continuous
from jaxfilter.models.kinematics import (
    constant_acceleration,
    constant_velocity,
    coordinated_turn,
    range_bearing,
)
from jaxfilter.models.linear import Linear
from jaxfilter.models.nonlinear import Density, Nonlinear, OfState
from jaxfilter.models.parameters import PerStep
from jaxfilter.models.priors import Diffuse, DiffuseBelief, Gaussian, Stationary
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.static import gaussian
from jaxfilter.static.assessment import Assessment, assess, cramer_rao
from jaxfilter.static.binomial_mixture import BinomialMixture
from jaxfilter.static.estimate import Estimate
from jaxfilter.static.estimators import (
    linear_mmse,
    maximum_a_posteriori,
    maximum_likelihood,
    sampled_mmse,
)
from jaxfilter.static.gaussian_mixture import GaussianMixture, fit_gaussian_mixture
from jaxfilter.static.least_squares import least_squares, recursive_least_squares
from jaxfilter.static.pca import PCA, pca
from jaxfilter.static.probabilistic_pca import ProbabilisticPCA, probabilistic_pca
from jaxfilter.timeseries.components import Autoregression, Cycle, Level, Regression, Season, Trend
from jaxfilter.timeseries.forecasting import Forecaster, Prediction
from jaxfilter.timeseries.processes import (
    Average,
    autocorrelation,
    cross_correlation,
    ensemble_average,
    ljung_box,
    partial_autocorrelation,
    time_average,
)
from jaxfilter.timeseries.results import SeriesFit
from jaxfilter.timeseries.sarimax import SARIMAX
from jaxfilter.timeseries.selection import auto_sarimax
from jaxfilter.timeseries.spectra import Spectrum, model_spectrum, power_spectrum

__all__ = [
    "PCA",
    "SARIMAX",
    "Assessment",
    "Autoregression",
    "Average",
    "BinomialMixture",
    "Bounded",
    "Caveat",
    "ChiSquare",
    "Continuous",
    "Covariance",
    "Covariances",
    "Cycle",
    "Density",
    "Diffuse",
    "DiffuseBelief",
    "DivergenceWarning",
    "Estimate",
    "Extended",
    "Filtered",
    "Fit",
    "Forecast",
    "Forecaster",
    "Free",
    "Gaussian",
    "GaussianMixture",
    "Level",
    "Linear",
    "Linearised",
    "Method",
    "Moments",
    "MonteCarlo",
    "Nonlinear",
    "OfState",
    "Particles",
    "PerStep",
    "Positive",
    "PrecisionWarning",
    "Prediction",
    "ProbabilisticPCA",
    "Probability",
    "Regression",
    "Season",
    "SeriesFit",
    "Simplex",
    "Simulation",
    "Smoothed",
    "Spectrum",
    "Spread",
    "Stable",
    "StateSpaceModel",
    "Stationary",
    "Status",
    "Stop",
    "Transformed",
    "Trend",
    "Unscented",
    "UpdateInfo",
    "assess",
    "auto_sarimax",
    "autocorrelation",
    "constant_acceleration",
    "constant_velocity",
    "coordinated_turn",
    "covariance_sequence",
    "cramer_rao",
    "cross_correlation",
    "ensemble_average",
    "filter",
    "filter_chunk",
    "fit",
    "fit_each",
    "fit_em",
    "fit_gaussian_mixture",
    "forecast",
    "gaussian",
    "initial_belief",
    "kernel",
    "least_squares",
    "linear_mmse",
    "ljung_box",
    "load",
    "log_likelihood",
    "maximum_a_posteriori",
    "maximum_likelihood",
    "model_spectrum",
    "nees",
    "nis",
    "pad",
    "partial_autocorrelation",
    "particle_filter",
    "pca",
    "plot",
    "power_spectrum",
    "predict",
    "probabilistic_pca",
    "range_bearing",
    "recursive_least_squares",
    "sample_posterior",
    "sampled_mmse",
    "save",
    "simulate",
    "smooth",
    "steady_state",
    "time_average",
    "transform",
    "update",
    "whiteness",
]
