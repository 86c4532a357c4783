"""What can be said about a series once a model's parameters are known."""

import dataclasses
import functools
from collections.abc import Callable
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxfilter.core.arrays import check_count, check_level
from jaxfilter.kernel.modes import unchecked
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.timeseries.observed import Observed
from jaxfilter.timeseries.routes import Estimates, General

if TYPE_CHECKING:
    from jaxfilter.timeseries.specification import Specification

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_float64(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    @unchecked
    def wrapped(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.enable_x64(True):
            return function(*arguments, **keywords)

    return wrapped


class Prediction(NamedTuple):
    """NumPy arrays [..., steps], or pandas objects if the series was one.

    Where the data do not determine a value, `mean` is NaN and `std` infinite.
    """

    mean: Any
    std: Any

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of the central interval, with the parameters taken as known."""
        check_level("level", level)
        half_width = -NormalDist().inv_cdf((1 - level) / 2) * self.std
        return self.mean - half_width, self.mean + half_width


class Forecasting:
    """The methods that a fit and a `Forecaster` share."""

    if TYPE_CHECKING:
        spec: "Specification"
        observed: Observed

        @property
        def values(self) -> dict[str, np.ndarray]: ...

    @property
    def params(self) -> dict[str, Any]:
        """A dict of NumPy arrays. Named regressors have their coefficients in pandas."""
        return self._with_names(self.values)

    @property
    def model(self) -> StateSpaceModel:
        """`spec.build(params)`, in JAX's current precision."""
        if self._is_batch:
            return eqx.filter_vmap(self.spec.build)(self.values)
        return self.spec.build(self.params)

    @property
    def y(self) -> Any:
        """The series, with NaN for skipped dates."""
        return self.observed.labelled(np.array(self.observed.y))

    def forecast(self, steps: int, exog: Any = None) -> Prediction:
        """The next `steps` values. A model with regressors needs theirs for those steps."""
        observed = self.observed.with_future(check_count("steps", steps), exog)
        return self._labelled(self._predict(observed), self.observed.steps)

    def predict(self) -> Prediction:
        """Each value of the series, from those before it."""
        return self._labelled(self._predict(self.observed))

    @property
    def residuals(self) -> Any:
        """The errors of `predict`: NaN at gaps, and at the values that fix a diffuse start."""
        return self.y - self.predict().mean

    @property
    def standardised_residuals(self) -> Any:
        mean, std = self.predict()
        return (self.y - mean) / (std + (std == 0))

    @in_float64
    def fill_gaps(self) -> Prediction:
        """The series, with each gap estimated from all the data. Elsewhere `std` is zero."""
        y, errors = np.atleast_2d(self.observed.y), self._noise(self.observed)
        mean, variance = self.spec.route(np.isnan(errors), 1).smooth(self._each, errors)
        mean = np.where(np.isnan(y), mean + self.regression(self.observed), y)
        return self._labelled(Estimates(mean, np.where(np.isnan(y), variance, 0)))

    @in_float64
    def components(self) -> dict[str, Prediction]:
        """A structural model's parts, each given all the data. They add up to the series."""
        if not hasattr(self.spec, "loadings"):
            raise TypeError(f"Only a structural model has components, and this is {self.spec!r}.")
        loadings, errors = self.spec.loadings(), self._noise(self.observed)
        rows = np.stack([*loadings.values(), sum(loadings.values())])
        smoothed = General(self.spec).smooth(self._each, errors, rows)
        *parts, signal = map(Estimates, *(np.moveaxis(x, -1, 0) for x in smoothed))
        named = dict(zip(loadings, parts, strict=True))
        if self.observed.exog.size:
            named["regression"] = Estimates(self.regression(self.observed), np.zeros_like(errors))
        named["irregular"] = Estimates(errors - signal.mean, signal.variance)
        return {name: self._labelled(part) for name, part in named.items()}

    @in_float64
    def simulate(
        self, key: PRNGKeyArray, steps: int, exog: Any = None, paths: int | None = None
    ) -> Any:
        """Draw the next `steps` values: one path, or [paths, steps]."""
        if self._is_batch:
            raise TypeError("simulate draws from one fit. Pick it with fits[i].")
        past, count = self.observed.steps, 1 if paths is None else paths
        observed = self.observed.with_future(check_count("steps", steps), exog)
        count = check_count("paths", count, 2 * observed.steps)
        errors, (mean, variance) = self._noise(observed), self._predict(observed)
        route = self.spec.route(np.isnan(errors), 1)
        drawn = route.draw(self._each, errors, int(steps), jax.random.split(key, count))
        drawn = np.where(np.isinf(variance), np.nan, mean)[:, past:] + drawn
        if paths is not None:
            observed = dataclasses.replace(
                observed, y=drawn, which=np.arange(count), names=(*range(count),)
            )
        return observed.labelled(drawn, past)

    def append(self, y: Any, exog: Any = None) -> "Forecaster":
        """The same parameters, with later observations added to the series."""
        return Forecaster(self.spec, self.values, self.observed.with_more(y, exog))

    def __getitem__(self, index: Any) -> Any:
        """One or some of a batch, by position or by a name that is text."""
        if not self._is_batch:
            raise TypeError("This is a single series, so it cannot be indexed.")
        index = self.observed.position_of(index) if isinstance(index, str) else index
        return jax.tree.map(lambda x: np.asarray(x)[index], self)

    def regression(self, observed: Observed) -> Float[np.ndarray, "series steps"]:
        slopes = np.concatenate([self.values["trend"], self.values["exog"]], -1)
        return np.vecdot(regressors_of(self.spec, observed), np.atleast_2d(slopes)[:, None])

    @property
    def _is_batch(self) -> bool:
        return self.observed.y.ndim == 2

    @property
    def _each(self) -> dict[str, np.ndarray]:
        """The parameters of the errors, with an axis of series."""
        each = {k: np.asarray(x if self._is_batch else x[None]) for k, x in self.values.items()}
        return each | dict.fromkeys(["trend", "exog"], each["exog"][:, :0])

    @property
    def _failed(self) -> np.ndarray:
        return np.isnan(np.column_stack([*self._each.values()])).any(1, keepdims=True)

    def _noise(self, observed: Observed) -> Float[np.ndarray, "series steps"]:
        """The series less its regression."""
        return np.where(self._failed, 0, np.atleast_2d(observed.y) - self.regression(observed))

    @in_float64
    def _predict(self, observed: Observed) -> Estimates:
        errors = self._noise(observed)
        mean, variance = self.spec.route(np.isnan(errors), 1).predict(self._each, errors)
        return Estimates(mean + self.regression(observed), variance)

    def _labelled(self, estimates: Estimates, first: int = 0) -> Prediction:
        variance = np.where(self._failed, np.nan, np.maximum(estimates.variance, 0))
        mean = np.where(np.isfinite(variance), estimates.mean, np.nan)
        return Prediction(
            *(self.observed.labelled(x[:, first:], first) for x in (mean, variance**0.5))
        )

    def _with_names(self, like_params: dict) -> dict[str, Any]:
        arrays = {name: np.array(value)[()] for name, value in like_params.items()}
        return arrays | {"exog": self.observed.labelled_coefficients(arrays["exog"])}


class Forecaster(eqx.Module, Forecasting):
    """A series, and parameters that were not fitted to all of it."""

    spec: "Specification"
    _values: dict[str, np.ndarray]
    observed: Observed

    @property
    def values(self) -> dict[str, np.ndarray]:
        return self._values

    @property
    @in_float64
    def log_likelihood(self) -> Float[np.ndarray, "*batch"]:
        errors = self.spec.without_level(self._noise(self.observed))
        found = self.spec.route(np.isnan(errors), 1).log_likelihood(self._each, errors)
        return found if self._is_batch else found[0]

    def __repr__(self) -> str:
        return f"Forecaster({self.spec!r}, y of shape {self.observed.y.shape})"


def regressors_of(spec: "Specification", observed: Observed) -> Float[np.ndarray, "series steps k"]:
    exog = np.asarray(observed.exog if observed.y.ndim == 2 else observed.exog[None])
    trend = spec.trend_columns(observed.steps)
    return np.concatenate([np.broadcast_to(trend, (len(exog), *trend.shape)), exog], -1)
