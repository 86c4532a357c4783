"""Correlations, averages and spectra, against statsmodels, SciPy and closed forms."""

import jax
import numpy as np
import pytest
from scipy import signal
from statsmodels.stats.diagnostic import acorr_ljungbox
from statsmodels.tsa import stattools

import jaxfilter as jf
from tests.helpers import NAN, airline, close, local_level

pytestmark = pytest.mark.quick_compilation


def test_correlations_in_any_units_and_at_any_level(float32):
    x, y = np.diff(airline()), np.random.default_rng(0).normal(size=143)
    test = acorr_ljungbox(y, [10], model_df=2)
    for level, unit in (0, 1), (1e7, 1), (0, 1e-25), (0, 1e25):
        a, b = level + unit * x, level + unit * y
        close(jf.autocorrelation(a, 20), stattools.acf(x, nlags=20), 1e-5)
        close(jf.partial_autocorrelation(a, 20), stattools.pacf(x, 20, "ywm"), 1e-5)
        later, earlier = (stattools.ccf(*pair, adjusted=False)[:6] for pair in [(x, y), (y, x)])
        close(jf.cross_correlation(a, b, 5), np.r_[earlier[:0:-1], later], 1e-5)
        ours = jf.ljung_box(b, 10, fitted=2)
        close([ours.statistic, ours.p_value], test.iloc[0], 1e-4)


def test_gaps_under_vmap_and_grad():
    x = np.array([[1, 3, NAN, 2, 4], [2, 1, 5, NAN, NAN]])
    # The first has deviations (-1.5, 0.5, -0.5, 1.5), and two pairs at lag 1.
    close(jax.jit(jax.vmap(lambda x: jf.autocorrelation(x, 1)))(x)[0], [1, -1.5 / 3 / 1.25])
    slopes, step = (
        jax.jit(jax.grad(lambda x: jf.autocorrelation(x, 1)[1]))(x[0]),
        np.eye(5)[1] / 1e6,
    )
    change = jf.autocorrelation(x[0] + step, 1) - jf.autocorrelation(x[0] - step, 1)
    assert np.isfinite(slopes).all()
    close(slopes[1], change[1] * 5e5, 1e-7)
    close(np.array(jf.time_average(x)), [[2.5, 8 / 3], [5 / 3, 13 / 3], [4, 3]])
    close(np.array(jf.ensemble_average(x))[:2], [[1.5, 2, 5, 2, 4], [0.5, 2, NAN, NAN, NAN]])


def test_dated_series_are_matched_by_date():
    y = airline().diff()
    assert jf.cross_correlation(y.shift(2)[20:], y[:-9].drop(y.index[50]), 4).argmax() == 4 + 2


def test_spectra():
    x = signal.lfilter([1, 0.4], [1, -0.7], np.random.default_rng(0).normal(size=100_000))
    frequencies, density = jf.power_spectrum(x + 5, segment=64)
    close(density, signal.welch(x - x.mean(), nperseg=64, detrend=False)[1])
    arma = jf.SARIMAX((1, 0, 1)).build({"ar": 0.7, "ma": 0.4, "sigma2": 1})
    (own,) = jf.model_spectrum(arma, frequencies).density
    close(own, 2 * abs(signal.freqz([1, 0.4], [1, -0.7], np.asarray(frequencies), fs=1)[1]) ** 2)
    close((density / own)[1:-1], np.ones(31), 0.04)
    close(jf.model_spectrum(local_level(1, 3), [0, 0.5]).density, [[np.inf, 2 * (1 / 4 + 3)]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.autocorrelation([1, 2, 3], 3), "less than the 3 steps"),
        (lambda: jf.autocorrelation([1, np.inf, 3], 1), "infinite value"),
        (lambda: jf.cross_correlation([1, 2, 3], [1, 2], 1), "must agree"),
        (lambda: jf.ljung_box(range(20), 4, fitted=4), "fitted is 4"),
        (lambda: jf.ensemble_average([1, 2]), r"\[series, steps\]"),
        (lambda: jf.power_spectrum([1, NAN, 3]), "has gaps"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(ValueError, match=message):
        call()
