"""Structural models against statsmodels, and their plots."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jaxfilter as jf
from tests.helpers import NAN, airline, close, nile

pytestmark = [pytest.mark.quick_compilation, pytest.mark.usefixtures("float32")]


def test_the_nile_at_any_level():
    for level in 0, 1e9:
        fit = jf.Level().fit(nile() + level)
        close([fit.params["level"], fit.params["irregular"]], [1469.176, 15098.52], 1e-5)
        close(fit.log_likelihood, -632.545625, 1e-8)


def test_every_component_against_statsmodels():
    y, exog = airline().to_numpy(copy=True)[:60], np.random.default_rng(0).normal(size=63)
    y[[2, 30, 31]] = NAN
    spec = jf.Level() + jf.Trend() + jf.Season(3) + jf.Season(7.5, harmonics=1)
    spec += jf.Cycle(8, 40) + jf.Autoregression(2) + jf.Regression()
    variances = ["irregular", "level", "slope", "season_3", "season_7.5", "cycle"]
    params = dict(zip(variances, np.arange(1, 7) / 1000, strict=True))
    params |= {"cycle_period": 20, "cycle_damping": 0.8, "ar": [0.5, -0.2], "ar_variance": 0.01}
    known = spec.filter(params | {"exog": 0.1}, y, exog[:60])

    seasons = {"seasonal": 3, "freq_seasonal": [{"period": 7.5, "harmonics": 1}]}
    cycle = {"cycle": True, "stochastic_cycle": True, "damped_cycle": True, "autoregressive": 2}
    peer = UnobservedComponents(
        y, "lltrend", exog=exog[:60], use_exact_diffuse=True, **seasons, **cycle
    )
    # It would start the cycle as diffuse.
    peer.ssm.initialization.unset((0, 8))
    peer.ssm.initialization.set((0, 6), "diffuse")
    peer.ssm.initialization.set((6, 8), "stationary")
    out = peer.smooth(
        [*np.arange(1, 7) / 1000, 0.01, 2 * np.pi / 20, 0.8, 0.5, -0.2, 0.1], cov_type="none"
    )
    close(known.log_likelihood, out.llf + 3 * np.log(2 * np.pi), 1e-8)
    ahead = out.get_forecast(3, exog=exog[60:])
    close(np.array(known.forecast(3, exog[60:])), [ahead.predicted_mean, ahead.se_mean], 1e-8)

    parts = known.components()
    theirs = out.level, out.seasonal, out.freq_seasonal[0], out.cycle, out.autoregressive
    for name, part in zip(["trend", "season_3", "season_7.5", "cycle", "ar"], theirs, strict=True):
        close(np.array(parts[name]), [part.smoothed, part.smoothed_cov**0.5], 1e-7, name)
    close(sum(part.mean for part in parts.values()), y)


def test_many_slow_waves_are_least_squares():
    """Over the first 21 days, ten yearly waves and a level are alike to within rounding."""
    days = np.arange(1101)
    angles = 2 * np.pi * days[:, None] * np.arange(1, 11) / 365.25
    rows, last = np.split(np.c_[np.ones(1101), np.cos(angles), np.sin(angles)], [1100])
    y = 1e6 + 3 * rows[:, 11] + np.random.default_rng(0).normal(size=1100) / 2
    slopes, (squares,), *_ = np.linalg.lstsq(rows, y - 1e6)
    variance, gram = squares / 1079, rows.T @ rows

    fit = (jf.Level(stochastic=False) + jf.Season(365.25, 10, stochastic=False)).fit(y)
    assert fit.converged and np.isnan(fit.residuals[:21]).all()
    close(fit.params["irregular"], variance, 1e-5)
    expected = -(1079 * np.log(2 * np.pi * np.e * variance) + np.linalg.slogdet(gram)[1]) / 2
    close([fit.log_likelihood, fit.append([]).log_likelihood], [expected] * 2, 1e-8)
    mean, std = fit.forecast(1)
    close(mean - 1e6, last @ slopes, 1e-6)
    close(std**2, variance * (1 + last @ np.linalg.solve(gram, last[0])), 1e-5)


def test_waves_that_regular_gaps_hide():
    """Two days of each week are never seen, so the others' means are all that can be known."""
    y = np.random.default_rng(0).normal(size=(20, 7)) + np.arange(7)
    y[:, 5:] = NAN
    fit = (jf.Level(stochastic=False) + jf.Season(7, 3, stochastic=False)).fit(y.ravel())
    assert fit.converged
    close(fit.params["irregular"], y[:, :5].var(0, ddof=1).mean(), 1e-5)
    close(fit.forecast(7).mean, y.mean(0), 1e-6)


def test_simulated_futures_have_the_moments_of_the_forecast():
    known = jf.Level().filter({"level": 1469.1, "irregular": 15099}, nile())
    paths, (mean, std) = known.simulate(jax.random.key(0), 5, paths=10_000), known.forecast(5)
    close([(paths.mean(0) - mean) / std, paths.std(0) / std], [[0] * 5, [1] * 5], 0.03)


def test_a_cycle_is_found_from_its_range_alone():
    random = np.random.default_rng(0)
    exog, noise = random.normal(size=(2, 200))
    y = 100 + np.cos(2 * np.pi * np.arange(200) / 11) + 2 * exog + noise / 2
    fit = (jf.Level(stochastic=False) + jf.Cycle(3, 60) + jf.Regression()).fit(y, exog)
    estimates = [fit.params["cycle_period"], fit.params["exog"][0], fit.params["irregular"]]
    close(np.array(estimates) / [11, 2, 0.25], np.ones(3), 0.1)


def test_plots_show_the_results_and_keep_names_as_text():
    y = pd.Series(nile(), pd.period_range("1871", periods=100, freq="Y"), name="$ per ^ $")
    known = jf.Level().filter({"level": 1469.1, "irregular": 15099}, y)
    axes = jf.plot.forecast(known, 5, history=20)
    close(axes.lines[0].get_ydata(), nile()[-20:])
    close(axes.lines[1].get_ydata(), np.full(5, 798.3703), 1e-6)
    axes.figure.canvas.draw()  # a formula that is malformed would raise
    parts = jf.plot.decomposition(known)
    assert [x.get_ylabel() for x in parts] == ["observed", "level", "irregular"]
    close(parts[1].lines[0].get_ydata()[0], 1111.6683, 1e-6)
    close(jf.plot.residuals(known)[0].lines[0].get_ydata()[:2], [NAN, 40 / 31667.1**0.5])
    pyplot.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.Level() + jf.Level(), "'level' twice"),
        (lambda: jf.Cycle(4) + jf.Cycle(9), "another name="),
        (lambda: jf.Season(4) + jf.Season(12, 3), "a wave of period 4"),
        (lambda: jf.Season(52.18), "needs harmonics="),
        (lambda: jf.Season(12, harmonics=7), "at most half"),
        (lambda: jf.Cycle(9, 4), "shortest < longest"),
        (lambda: jf.Season(365).fit(np.ones(800)), "the limit is 128"),
        (lambda: jf.Level().fit(nile(), nile()), r"has a Regression\(\)"),
        (lambda: (jf.Trend() + jf.Regression()).fit(nile(), range(100)), "collinear"),
        (lambda: (jf.Trend() + jf.Season(12)).fit(range(12)), "Too few observations"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(ValueError, match=message):
        call()
