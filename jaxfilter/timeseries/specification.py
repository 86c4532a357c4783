"""What every model of a series can do: a regression, with errors from a state-space model."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxfilter.core.arrays import as_float_array, as_host_floats, check_count, check_shape
from jaxfilter.core.labels import check_order, names_of, with_names
from jaxfilter.inference.filtering import log_likelihood
from jaxfilter.kernel.modes import unchecked
from jaxfilter.learning.marks import Mark
from jaxfilter.models.labelled import Labels
from jaxfilter.models.linear import Linear
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.timeseries.calendars import is_pandas
from jaxfilter.timeseries.collinearity import Pattern
from jaxfilter.timeseries.estimation import MAX_STEPS, TOL, estimate
from jaxfilter.timeseries.forecasting import Forecaster, in_float64
from jaxfilter.timeseries.observed import (
    Observed,
    by_name,
    check_no_infinity,
    read_observed,
    regressor_names,
)
from jaxfilter.timeseries.regression import LeastSquares
from jaxfilter.timeseries.results import SeriesFit
from jaxfilter.timeseries.routes import Route, draw_from_rest


class Specification(eqx.Module):
    """The form of a model, without its parameters. Those are a dict, as in `fit.params`."""

    def fit(
        self,
        y: Any,
        exog: Any = None,
        *,
        max_steps: int = MAX_STEPS,
        tol: float = TOL,
        progress: bool = True,
    ) -> SeriesFit:
        """Maximise the exact likelihood, in float64 whatever JAX's setting.

        Args:
            y: [steps], with NaN at gaps. The skipped dates of a pandas Series are gaps too.
            exog: [steps, regressors], or [steps] for one.
            max_steps: As for `jaxfilter.fit`, and so are `tol` and `progress`.
        """
        return estimate(self, read_observed(y, exog), max_steps, tol, progress)

    def fit_each(
        self,
        y: Any,
        exog: Any = None,
        *,
        max_steps: int = MAX_STEPS,
        tol: float = TOL,
        progress: bool = True,
    ) -> SeriesFit:
        """A separate `fit` for each series. One that fails gives a warning, and NaN.

        Args:
            y: [series, steps], or a DataFrame with dates for rows and series for columns.
            exog: [steps, regressors] for all, or [series, steps, regressors].
        """
        return estimate(self, read_observed(y, exog, batch=True), max_steps, tol, progress)

    @in_float64
    def filter(self, params: dict, y: Any, exog: Any = None) -> Forecaster:
        """Apply given parameters to a series, to forecast it without a fit."""
        observed = read_observed(y, exog)
        check_no_infinity(observed.y, "y")
        return Forecaster(self, self._read_values(params, observed), observed)

    @unchecked
    def log_likelihood(self, params: dict, y: Any, exog: Any = None) -> Float[Array, "*batch"]:
        """Of `y` [..., steps] through the core, so it works under `jit`, `vmap` and `grad`."""
        params = _in_order(params, regressor_names(exog))
        if is_pandas(y):
            observed = read_observed(y, exog, batch=y.ndim == 2 and y.shape[1] > 1)
            y, exog = observed.y, np.where(np.isnan(observed.y)[..., None], 0, observed.exog)
        check_order(exog, "exog")
        y, inputs = as_float_array(y, "y"), None
        exog = as_float_array(np.zeros((y.shape[-1], 0)) if exog is None else exog, "exog")
        exog = exog.reshape(-1, 1) if exog.ndim < 2 else exog
        check_shape("exog", exog.shape[-2:], (y.shape[-1], "regressors"))
        params = self._read(params, exog.shape[-1], as_float_array)
        if (trend := self.trend_columns(y.shape[-1])).size or exog.size:
            trend = np.broadcast_to(trend, (*exog.shape[:-1], trend.shape[-1]))
            inputs = jnp.concatenate([trend, exog], -1, dtype=y.dtype)
        return log_likelihood(self.build(params), y[..., None], inputs)

    @in_float64
    def simulate(self, params: dict, key: PRNGKeyArray, steps: int, exog: Any = None) -> np.ndarray:
        """Draw one series. States that have no stationary distribution start at zero."""
        observed = read_observed(np.zeros(check_count("steps", steps)), exog)
        known = Forecaster(self, self._read_values(params, observed), observed)
        return known.regression(observed)[0] + draw_from_rest(self, known.values, key, steps)

    @unchecked
    def build(self, params: dict) -> StateSpaceModel:
        """The state-space model. Its inputs are the `trend_columns` and then the regressors."""
        names, params = names_of(params.get("exog")), self._read(params, None, as_float_array)
        prior, transition, row, noise = self.errors(params)
        slopes = jnp.concatenate([params[x] for x in ("trend", "exog") if x in params])[None]
        sensor = Linear(row[None], noise, control=slopes if slopes.size else None)
        labels = Labels(inputs=names if slopes.size == len(names or ()) else None)
        return StateSpaceModel(prior, transition, with_names(sensor, labels, "labels"))

    def without_level(self, y: np.ndarray) -> np.ndarray:
        """Each series less its first value, if that leaves the likelihood as it is."""
        if not np.isclose(self.differencing.sum(), 0):
            return y
        return y - np.take_along_axis(y, np.isnan(y).argmin(-1, keepdims=True), -1)

    def trend_columns(self, steps: int) -> Float[np.ndarray, "steps k"]:
        """The regressors of `params["trend"]`."""
        return np.zeros((steps, 0))

    @property
    @abc.abstractmethod
    def differencing(self) -> Float[np.ndarray, " lags"]:
        """A lag polynomial that takes the level out of the errors."""

    @property
    @abc.abstractmethod
    def diffuse_count(self) -> int: ...

    @abc.abstractmethod
    def absorbed(self, steps: int) -> list[Pattern]:
        """What the diffuse start can add to a series at no cost. Those with a period come first."""

    @abc.abstractmethod
    def errors(self, params: dict) -> tuple[Any, Linear, Any, Any]:
        """The prior, the transition, the observation's row and its variance."""

    @abc.abstractmethod
    def marks(self) -> dict[str, Mark]:
        """For all but the regression, in the coordinates that `guesses` uses."""

    @abc.abstractmethod
    def guesses(self, rough: LeastSquares) -> list[dict[str, np.ndarray]]:
        """For each start, the coordinates [series, count] or [count] of marks not at zero."""

    @abc.abstractmethod
    def route(self, missing: np.ndarray, passes: int) -> Route:
        """The quickest way to run that many times over series with these gaps."""

    def least_observations(self, regressors: int) -> int:
        """Raises if the model cannot take that many regressors."""
        count = sum(mark.value.size for mark in self.marks().values())
        return self.diffuse_count + self.trend_columns(0).shape[1] + regressors + count

    def check_values(self, params: dict[str, np.ndarray]) -> None:
        for name, mark in self.marks().items():
            low, high = mark.limits()
            if not ((low <= params[name]) & (params[name] <= high)).all():
                raise ValueError(f"{name} is {params[name]}, but must lie from {low} to {high}.")

    def _read_values(self, params: dict, observed: Observed) -> dict[str, np.ndarray]:
        regressors = observed.exog.shape[-1]
        self.least_observations(regressors)
        values = self._read(_in_order(params, observed.exog_names), regressors, as_host_floats)
        if wrong := [name for name, value in values.items() if not np.isfinite(value).all()]:
            raise ValueError(f"{wrong[0]} is {values[wrong[0]]}, but must be finite.")
        self.check_values(values)
        return values

    def _read(self, params: dict, regressors: int | None, convert: Any) -> dict:
        """With an empty array for each that is left out. If `regressors` is None, any number."""
        shapes = {name: mark.value.shape for name, mark in self.marks().items()} | {"exog": (0,)}
        if unknown := params.keys() - shapes.keys() - {"trend"}:
            raise ValueError(f"{self!r} has no {sorted(unknown)}. Its parameters are {[*shapes]}.")
        shapes["exog"] = (np.size(params.get("exog", ())) if regressors is None else regressors,)
        if regressors is not None or np.size(params.get("trend", ())):
            shapes["trend"] = self.trend_columns(0).shape[1:]
        values = {}
        for name, shape in shapes.items():
            value = convert(params.get(name, ()), name)
            values[name] = value.reshape(shape) if value.size == 1 == np.prod(shape) else value
            check_shape(f'params["{name}"]', values[name].shape, shape)
        return values

    def __repr__(self) -> str:
        settings = (f"{x.name}={getattr(self, x.name)!r}" for x in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(settings)})"


def _in_order(params: dict, names: tuple | None) -> dict:
    """With named coefficients in the order of the regressors."""
    if not (names and is_pandas(params.get("exog")) and len(params["exog"]) == len(names)):
        return params
    return params | {"exog": by_name(params["exog"], names, 'params["exog"]')}
