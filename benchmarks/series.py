"""Time SARIMAX and structural fits beside rustima and statsmodels."""

from functools import partial

import numpy as np
import rustima
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jaxfilter as jf
from benchmarks.fresh import simulate
from benchmarks.races import Contenders, Race, run_races


def sarimax(dtype: str, order: tuple, seasonal: tuple, series: int, steps: int) -> Contenders:
    """The peers difference the data first, which is their quickest exact way without gaps."""
    ys, spec = simulate(order, seasonal, series, steps), jf.SARIMAX(order, seasonal)

    def with_rustima() -> float:
        options = {"simple_differencing": True, "concentrate_scale": True}
        fits = rustima.sarimax_batch_fit(list(ys), order, seasonal, **options)
        return sum(fit["loglike"] for fit in fits)

    def with_statsmodels() -> float:
        models = (SARIMAX(y, None, order, seasonal, simple_differencing=True) for y in ys)
        return sum(model.fit(disp=False).llf for model in models)

    return {
        "jaxfilter": lambda: spec.fit_each(ys, progress=False).log_likelihood.sum(),
        "rustima": with_rustima,
        "statsmodels": with_statsmodels,
    }


def structural(dtype: str) -> Contenders:
    ys = simulate((0, 1, 1), (0, 1, 1, 12), 20, 144)
    spec = jf.Level() + jf.Trend() + jf.Season(12)

    def with_statsmodels() -> float:
        models = (
            UnobservedComponents(y, "lltrend", seasonal=12, use_exact_diffuse=True) for y in ys
        )
        # It counts 2π for the 13 diffuse steps too.
        return sum(model.fit(disp=False).llf + 6.5 * np.log(2 * np.pi) for model in models)

    return {
        "jaxfilter": lambda: spec.fit_each(ys, progress=False).log_likelihood.sum(),
        "statsmodels": with_statsmodels,
    }


airline = partial(sarimax, order=(0, 1, 1), seasonal=(0, 1, 1, 12), steps=144)
arma = partial(sarimax, seasonal=(0, 0, 0, 0))
RACES = {
    "airline": Race(partial(airline, series=200), {"rustima": 2, "statsmodels": 20}),
    "airline-one": Race(partial(airline, series=1), {}),
    "seasonal-ar": Race(partial(airline, order=(2, 1, 0), seasonal=(1, 0, 1, 7), series=50), {}),
    "arma": Race(partial(arma, order=(2, 0, 1), series=100, steps=300), {}),
    "arma-long": Race(partial(arma, order=(1, 1, 1), series=1, steps=50_000), {}),
    "structural": Race(structural, {}),
}

if __name__ == "__main__":
    run_races(RACES, ["rustima", "statsmodels"])
