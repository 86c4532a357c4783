"""The result of fitting a model of a series."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxfilter.learning import tables
from jaxfilter.learning.results import Fit
from jaxfilter.models.parameters import without_marks
from jaxfilter.timeseries.forecasting import Forecasting, in_float64
from jaxfilter.timeseries.observed import Observed

if TYPE_CHECKING:
    from jaxfilter.timeseries.specification import Specification


class SeriesFit(Forecasting, Fit):
    """A `Fit` that can forecast. Its arrays are NumPy's, which keep float64 in any setting.

    `observations` leaves out those that fix a diffuse start, as R's `arima` does.
    """

    spec: "Specification"
    observed: Observed

    @property
    def values(self) -> dict[str, np.ndarray]:
        return without_marks(self.marked)

    @property
    @in_float64
    def standard_errors(self) -> dict[str, Any]:
        return self._with_names(super().standard_errors)

    @property
    @in_float64
    def caveats(self) -> dict[str, Any]:
        return self._with_names(super().caveats)

    @property
    @in_float64
    def history(self) -> Any:
        return np.asarray(super().history)

    @property
    @in_float64
    def bic(self) -> Any:
        return np.asarray(super().bic)[()]

    @property
    def aicc(self) -> Float[np.ndarray, "*batch"]:
        """The AIC with Hurvich and Tsai's correction for short series."""
        return corrected_aic(self.log_likelihood, self.parameter_count, self.observations)

    @in_float64
    def interval(self, level: float = 0.95) -> tuple[dict, dict]:
        lower, upper = map(self._with_names, super().interval(level))
        return lower, upper

    @in_float64
    def summary(self, level: float = 0.95) -> str:
        return f"{self.spec!r}\n\n{super().summary(level)}"

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"AICc": f"{self.aicc:.8g}"}

    def _estimates(self, level: float) -> list[tables.Estimate]:
        names = self.observed.exog_names
        return [
            x._replace(labels=names) if x.name == "exog" else x for x in super()._estimates(level)
        ]


def corrected_aic(log_likelihood: Any, count: int, observations: Any) -> Any:
    spare = np.asarray(observations) - count - 1
    penalty = np.where(spare > 0, count * observations / np.maximum(spare, 1), np.inf)
    return 2 * (penalty - np.asarray(log_likelihood))
