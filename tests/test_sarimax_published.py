"""R's, Stata's and statsmodels' figures, with JAX in float32. See tests/data/README.md."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.statespace.tests.results.results_sarimax import wpi1_stationary

import jaxfilter as jf
from tests.helpers import NAN, ROOT, airline, close, needs_shared_data, shared_table

pytestmark = [pytest.mark.quick_compilation, pytest.mark.usefixtures("float32")]

AIRLINE = jf.SARIMAX((0, 1, 1), (0, 1, 1, 12))


def flat(params, *names):
    return np.concatenate([np.ravel(params[name]) for name in names])


def near(actual, expected, distance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=distance)


def test_airline_in_any_units_and_at_any_level(tmp_path):
    for unit, level in (1e-9, 0), (1e9, 0), (1, 1e6), (1, 0):
        fit = AIRLINE.fit(unit * airline() + level)
        assert fit.converged and fit.observations == 131
        near(flat(fit.params, "ma", "seasonal_ma"), [-0.401823, -0.556937], 2e-6)
        near(flat(fit.standard_errors, "ma", "seasonal_ma"), [0.089645, 0.073105], 2e-6)
        near(fit.log_likelihood + 131 * np.log(unit), 244.696487, 2e-6)
    near(fit.params["sigma2"], 0.0013481, 1e-7)
    near([fit.aicc - fit.aic, fit.bic - fit.aic], [24 / 127, 3 * np.log(131) - 6], 1e-9)
    near(fit.interval()[1]["ma"], -0.401823 + 1.959964 * 0.089645, 1e-5)
    assert "seasonal_ma  -0.556937" in fit.summary()

    jf.save(tmp_path / "fit.zip", fit)
    loaded = jf.load(tmp_path / "fit.zip")
    assert loaded.summary() == fit.summary() and loaded.forecast(12).std.equals(
        fit.forecast(12).std
    )


@needs_shared_data
def test_the_airline_forecasts_of_r():
    expected, ahead = shared_table("airline_r_forecast"), AIRLINE.fit(airline()).forecast(12)
    assert ahead.mean.index.astype(str).tolist() == expected.index.tolist()
    near(np.c_[ahead.mean, ahead.std], expected, 4e-6)


def test_co2_with_gaps():
    y = pd.read_csv(ROOT / "tests/data/co2_monthly.csv", index_col=0)["co2_ppm"]
    fit = jf.SARIMAX((1, 1, 1), (0, 1, 1, 12)).fit(y.dropna())
    estimates = flat(fit.params, "ar", "ma", "seasonal_ma", "sigma2")
    near(estimates, [0.20130, -0.54709, -0.85425, 0.090281], 1e-5)
    near(fit.log_likelihood, -118.802256, 1e-6)
    filled = fit.fill_gaps().mean[y.isna().to_numpy()]
    near(filled, [317.1521, 312.7392, 319.9121, 320.5804, 321.6287], 1e-4)
    near(fit.forecast(3).mean, [371.9739, 372.7557, 373.6677], 1e-4)


@needs_shared_data
def test_consumption_on_money():
    table, stata = shared_table("consumption_m2"), shared_table("consumption_m2_stata_predictions")
    spec, names = jf.SARIMAX((1, 0, 1), trend="c"), ("trend", "exog", "ar", "ma")
    fit = spec.fit(table.consump, table[["m2"]])
    close(flat(fit.params, *names), [-36.0765, 1.122016, 0.934835, 0.309098], 1e-5)
    near([fit.params["sigma2"] ** 0.5, fit.log_likelihood], [9.65690, -340.50767], 1e-5)
    errors = flat(fit.standard_errors, *names) / [33.95924, 0.0324069, 0.039903, 0.1125186]
    near(errors, 1, 1e-3)
    assert fit.params["exog"].index.tolist() == ["m2"] and "exog['m2']" in fit.summary()

    far = spec.fit(table.consump + 1e8, 1e-6 * (table[["m2"]] + 1e6))
    close([far.log_likelihood, far.params["exog"]["m2"] / 1e6], [-340.50767, 1.122016], 1e-6)

    early = spec.fit(table.consump.where(np.arange(92) < 77), table[["m2"]])
    near(early.log_likelihood, -243.31642, 1e-4)
    published = dict(zip(names, [0.66189, 1.037905, 0.8775207, 0.2770867], strict=True))
    known = spec.filter(published | {"sigma2": 5.630046**2}, table.consump[:77], table.m2[:77])
    near(known.forecast(15, table.m2[77:]).mean, stata.forecast_after_1978Q1[77:], 1e-3)
    near(known.append(table.consump[77:], table.m2[77:]).predict().mean, stata.one_step, 1e-3)


@needs_shared_data
def test_tokyo():
    y, expected = shared_table("tokyo_monthly").temp_c, shared_table("tokyo_monthly_forecast")
    fit = jf.SARIMAX((1, 0, 1), (0, 1, 1, 12)).fit(y["1980-01":"2019-12"])
    names = "ar", "ma", "seasonal_ma"
    near(flat(fit.params, *names, "sigma2"), [0.59760, -0.29123, -0.91276, 1.13175], 1e-5)
    near(flat(fit.standard_errors, *names), [0.1148, 0.1354, 0.0272], 1e-4)
    near(fit.log_likelihood, -703.836175, 1e-6)
    one_step = fit.append(y["2020-01":]).predict().mean[-60:]
    near(np.c_[*fit.forecast(60), one_step], expected[["forecast", "se", "one_step"]], 1e-5)


@needs_shared_data
def test_lake_huron_as_in_r():
    table = shared_table("lake_huron")
    fit = jf.SARIMAX((2, 0, 0), trend="c").fit(table.level_ft, table.year_minus_1920)
    near(flat(fit.params, "ar", "trend", "exog"), [1.00482, -0.291304, 579.09939, -0.021568], 1e-4)
    near(flat(fit.standard_errors, "trend", "exog"), [0.237025, 0.0081], 1e-5)
    near(fit.log_likelihood, -101.198267, 1e-6)
    mean, std = fit.forecast(3, [53, 54, 55])
    near([mean[1973], mean[1975], std[1975]], [579.397254, 578.368095, 1.07391], 1e-4)


@needs_shared_data
def test_seat_belts_as_in_r():
    table = shared_table("seatbelts")
    fit = AIRLINE.fit(table.log_drivers, np.c_[table.law, np.log(table.petrol_price)])
    expected = [-0.775713, -0.848178, -0.24611, -0.298355]
    near(flat(fit.params, "ma", "seasonal_ma", "exog"), expected, 1e-4)
    near(fit.standard_errors["exog"], [0.047787, 0.098373], 1e-4)
    mean, std = fit.forecast(3, np.c_[[1, 1, 1], np.log([0.11, 0.115, 0.12])])
    near(np.r_[mean[::2], std[::2]], [7.24332, 7.169813, 0.075426, 0.079128], 1e-4)


def test_wholesale_prices_as_in_stata():
    """The padding changes nothing, and `trend` is Stata's mean rather than an intercept."""
    fit = jf.SARIMAX((1, 1, 1), trend="c").fit([NAN, *wpi1_stationary["data"], NAN])
    expected = flat(wpi1_stationary, "params_ar", "params_ma", "params_mean", "params_variance")
    near(flat(fit.params, "ar", "ma", "trend", "sigma2"), expected, 1e-3)
    errors = flat(wpi1_stationary, "se_ar_oim", "se_ma_oim", "se_mean_oim")
    near(flat(fit.standard_errors, "ar", "ma", "trend"), errors, 1e-3)
    near(
        [fit.log_likelihood, fit.aic, fit.bic], flat(wpi1_stationary, "loglike", "aic", "bic"), 1e-4
    )
