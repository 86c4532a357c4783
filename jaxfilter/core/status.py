"""What went wrong with a series: a code under transformations, an error otherwise."""

import enum
import functools
import warnings
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxfilter.core.arrays import is_traced
from jaxfilter.core.sharding import on_every_host
from jaxfilter.kernel.cotangents import scaled

Result = TypeVar("Result")


class Status(enum.IntFlag):
    """The bits of a result's `status`. `Status(int(out.status))` names them."""

    OK = 0
    INFINITE_DATA = enum.auto()
    NONFINITE_INPUTS = enum.auto()
    NONFINITE_PRIOR = enum.auto()
    NONFINITE_TRANSITION = enum.auto()
    NONFINITE_OBSERVATION = enum.auto()
    ASYMMETRIC_PRIOR = enum.auto()
    ASYMMETRIC_TRANSITION = enum.auto()
    ASYMMETRIC_OBSERVATION = enum.auto()
    INDEFINITE_PRIOR = enum.auto()
    INDEFINITE_TRANSITION = enum.auto()
    INDEFINITE_OBSERVATION = enum.auto()
    NOT_STATIONARY = enum.auto()
    NO_STEADY_STATE = enum.auto()
    UNDETERMINED_STATE = enum.auto()
    OVERFLOW = enum.auto()
    LOW_PRECISION = enum.auto()
    NONFINITE_TIMES = enum.auto()
    BACKWARD_TIMES = enum.auto()
    COARSE_TIMES = enum.auto()
    TOO_MANY_STEPS = enum.auto()
    DIVERGED = enum.auto()
    COLLAPSED = enum.auto()
    NO_DATA = enum.auto()
    INVALID_SAMPLES = enum.auto()
    INVALID_WEIGHTS = enum.auto()
    SINGULAR = enum.auto()
    UNIDENTIFIABLE = enum.auto()
    UNFINISHED = enum.auto()


class PrecisionWarning(RuntimeWarning):
    """The floating-point type is too coarse for the data, given its noise."""


class DivergenceWarning(RuntimeWarning):
    """A nonlinear filter broke down on a series. The other series are unaffected."""


_USE_FLOAT64 = 'use float64, with jax.config.update("jax_enable_x64", True)'
_COVARIANCES = {
    "prior": "prior.cov (P0)",
    "transition": "transition.cov (Q)",
    "observation": "observation.cov (R)",
}
_MESSAGES = {
    Status.INFINITE_DATA: "ys holds an infinite value. Mark a missing value with NaN.",
    Status.NONFINITE_INPUTS: "inputs holds NaN or an infinite value. Only ys may have gaps.",
    Status.NOT_STATIONARY: (
        "The prior is Stationary, but the transition is not: its matrix has an eigenvalue on or "
        "outside the unit circle, or a diffuse state drives a stationary one. Use Diffuse for "
        "those states."
    ),
    Status.NO_STEADY_STATE: (
        "The model has no steady state: a part of the state neither decays nor is observed."
    ),
    Status.UNDETERMINED_STATE: (
        "A diffuse state has no distribution to draw from until observations determine it. "
        "Give it a Gaussian prior."
    ),
    Status.OVERFLOW: (
        "A mean or a variance overflowed. Rescale the data, check for an unstable state that is "
        f"not observed (or, in parallel, that has no noise), or {_USE_FLOAT64}."
    ),
    Status.LOW_PRECISION: (
        "The data are too large beside their noise, or the unknowns too alike, for the "
        "floating-point type (by default float32), so rounding shows in the results. Subtract an "
        f"offset from the data, the regressors and any prior mean, or {_USE_FLOAT64}."
    ),
    Status.NONFINITE_TIMES: (
        "A time, or dt, is NaN or infinite. Only the padding at the end of a series, where ys is "
        "NaN too, may have no time."
    ),
    Status.BACKWARD_TIMES: "Time runs backwards: times must not decrease, nor dt be negative.",
    Status.COARSE_TIMES: (
        "times are too large beside their gaps for their floating-point type, so the gaps are "
        f"rounded. Subtract the first time before they become float32, or {_USE_FLOAT64}."
    ),
    Status.TOO_MANY_STEPS: (
        "Integrating the drift over a gap needs more than max_steps steps: the gap is very long "
        "beside the fastest motion. Raise max_steps or tol in Continuous, or give a linear drift "
        "as a matrix."
    ),
    Status.DIVERGED: (
        "The state diverged: it overflowed, or reached a point where a function of the model or "
        "its derivative is not finite, or an OfState no covariance. The results are NaN from there "
        "on."
    ),
    Status.COLLAPSED: (
        "No particle could have given an observation, so the results are NaN from there on. "
        "Use more particles, and give the observation noise in every direction."
    ),
    Status.NO_DATA: "ys holds only missing values, so there is nothing to learn from.",
    Status.INVALID_SAMPLES: "x holds NaN, an infinite value, or one whose square overflows.",
    Status.INVALID_WEIGHTS: "weights must be finite and not negative, and not all zero.",
    Status.SINGULAR: "A matrix that has to be inverted is singular.",
    Status.UNIDENTIFIABLE: "The data do not determine the unknowns.",
    Status.UNFINISHED: "The iteration ended before it converged, so the estimate may be poor.",
}
_WARNINGS = {
    Status.DIVERGED: DivergenceWarning,
    Status.COLLAPSED: DivergenceWarning,
    Status.UNFINISHED: RuntimeWarning,
    Status.LOW_PRECISION: PrecisionWarning,
    Status.COARSE_TIMES: PrecisionWarning,
}
for _part, _cov in _COVARIANCES.items():
    _MESSAGES |= {
        Status[f"NONFINITE_{_part.upper()}"]: (
            f"The {_part} holds NaN or an infinite value: all of its arrays must be finite."
            + (" For an infinite variance, use Diffuse." if _part == "prior" else "")
        ),
        Status[f"ASYMMETRIC_{_part.upper()}"]: f"{_cov} is not symmetric.",
        Status[f"INDEFINITE_{_part.upper()}"]: (
            f"{_cov} is not positive semi-definite: it has a negative variance in some direction."
        ),
    }


def flag(status: Status, where: Bool[Array, "..."]) -> Int[Array, "..."]:
    return jnp.where(where, jnp.int32(status), jnp.int32(0))


def first_of(*statuses: Int[Array, "..."]) -> Int[Array, "..."]:
    """The first that is not zero. Later ones may be mere consequences of it."""
    return functools.reduce(lambda cause, effect: jnp.where(cause, cause, effect), statuses)


def spoil(array: Array, status: Int[Array, "..."]) -> Array:
    """NaN where there is a fault. It reaches the derivatives of whatever gives it weight."""
    nan = jnp.where(status == 0, 0, jnp.nan).astype(array.dtype)
    return scaled(array, 1 + nan) + nan


def reported(
    result: Result,
    status: Int[Array, "..."],
    *,
    separately: bool = False,
    wording: dict[Status, str] | None = None,
) -> Result:
    """Outside transformations, raise for the first fault, or else give the warnings.

    If the series were treated `separately`, a fault is a warning too, unless all have it.
    `wording` replaces the messages that would name the arguments of a filter.
    """
    if is_traced((result, status)) or not (codes := on_every_host(status)).any():
        return result
    for bit in sorted((bit for bit in Status if (codes & bit).any()), key=_WARNINGS.__contains__):
        message, affected = (_MESSAGES | (wording or {}))[bit], np.argwhere(codes & bit)
        if some := len(affected) < codes.size:
            message += f" This affects {len(affected)} series; the first is {affected[0].tolist()}."
        if bit not in _WARNINGS and not (separately and some):
            raise ValueError(message)
        warnings.warn(message, _WARNINGS.get(bit, RuntimeWarning), stacklevel=3)
    return result
