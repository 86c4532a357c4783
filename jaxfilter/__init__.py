"""Differentiable filtering in JAX."""

from jaxfilter.core.status import DivergenceWarning, PrecisionWarning, Status
from jaxfilter.diagnostics import ChiSquare, nees, nis, whiteness
from jaxfilter.inference.analysis import covariance_sequence, steady_state
from jaxfilter.inference.filtering import filter, forecast, log_likelihood, smooth
from jaxfilter.inference.methods import Extended, Unscented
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
from jaxfilter.inference.steps import initial_belief, predict, update
from jaxfilter.inference.transforms import MonteCarlo, transform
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
from jaxfilter.models.nonlinear import Density, Nonlinear
from jaxfilter.models.parameters import PerStep
from jaxfilter.models.priors import Diffuse, DiffuseBelief, Gaussian, Stationary
from jaxfilter.models.state_space import StateSpaceModel

__all__ = [
    "Bounded",
    "Caveat",
    "ChiSquare",
    "Continuous",
    "Covariance",
    "Covariances",
    "Density",
    "Diffuse",
    "DiffuseBelief",
    "DivergenceWarning",
    "Extended",
    "Filtered",
    "Fit",
    "Forecast",
    "Free",
    "Gaussian",
    "Linear",
    "Moments",
    "MonteCarlo",
    "Nonlinear",
    "Particles",
    "PerStep",
    "Positive",
    "PrecisionWarning",
    "Probability",
    "Simplex",
    "Simulation",
    "Smoothed",
    "Stable",
    "StateSpaceModel",
    "Stationary",
    "Status",
    "Stop",
    "Transformed",
    "Unscented",
    "UpdateInfo",
    "constant_acceleration",
    "constant_velocity",
    "coordinated_turn",
    "covariance_sequence",
    "filter",
    "fit",
    "fit_each",
    "fit_em",
    "forecast",
    "initial_belief",
    "load",
    "log_likelihood",
    "nees",
    "nis",
    "particle_filter",
    "predict",
    "range_bearing",
    "sample_posterior",
    "save",
    "simulate",
    "smooth",
    "steady_state",
    "transform",
    "update",
    "whiteness",
]
