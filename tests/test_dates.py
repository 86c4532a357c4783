"""pandas in, dates out. A skipped date is a gap."""

import numpy as np
import pandas as pd
import pytest

import jaxfilter as jf
from tests.helpers import NAN, airline, close

pytestmark = pytest.mark.quick_compilation

AR, PARAMS = jf.SARIMAX((1, 0, 0)), {"ar": 0.5, "sigma2": 1}


def dates(frequency, zone=None):
    return pd.date_range("2021-03-10", periods=30, freq=frequency, tz=zone)


INDEXES = {name: dates(name) for name in ("MS", "ME", "QE", "YS", "W", "B", "BME", "2D", "15min")}
INDEXES |= {
    "days over a change of the clocks": dates("D", "Europe/London"),
    "hours over a change of the clocks": dates("5h", "America/New_York"),
    "the tenth of each month": dates(pd.DateOffset(months=1)),
    "periods": pd.period_range("2020", periods=30, freq="2M"),
    "durations": pd.timedelta_range(0, periods=30, freq="s"),
}


@pytest.mark.parametrize("name", INDEXES)
def test_forecasts_continue_the_dates(name):
    y = pd.Series(np.arange(30), INDEXES[name], name="sales").rename_axis("when")
    skipped = y.index[[3, 26]]
    for past in y[:28], y[:28].drop(skipped), y[:28].drop(skipped)[::-1]:
        known = AR.filter(PARAMS, past)
        assert known.y.index.equals(y.index[:28]) and known.y.count() == len(past)
        expected = pd.Series([13.5, 6.75], y.index[28:], name="sales")
        pd.testing.assert_series_equal(known.forecast(2).mean, expected, check_freq=False)
    close(known.append(y[29:]).residuals.iloc[-2:], [NAN, 29 - 6.75])


def test_data_as_users_hold_them_give_one_answer():
    clean, text = np.array([3, 1, NAN, 4, 2]), ["2020-01", "2020-02", "2020-04", "2020-05"]
    for y in [
        [3, 1, None, 4, 2],
        clean[:, None],
        np.ma.masked_equal([3, 1, 0, 4, 2], 0),
        pd.Series([3, 1, pd.NA, 4, 2], dtype="Int64"),
        pd.Series([3, 1, 4, 2], pd.CategoricalIndex(text)),
        pd.Series(
            [3, 1, 4, 2], [f"2021-03-28T{x}" for x in ("00:00Z", "02:00+01", "04:00+01", "04:00Z")]
        ),
        pd.DataFrame({"y": [3, 1, 4, 2]}, text),
    ]:
        close(AR.filter(PARAMS, y).residuals, AR.filter(PARAMS, clean).residuals)


def test_regressors_are_matched_by_date_and_name():
    exog = pd.DataFrame({"a": np.arange(30.0), "b": np.arange(30.0) ** 2}, dates("D"))
    y = (2 * exog.a - exog.b)[2:20].drop(exog.index[5])
    known = AR.filter(PARAMS | {"exog": [2, -1]}, y, exog[::-1])
    close(known.forecast(3, exog[["b", "a"]]).mean, (2 * exog.a - exog.b)[20:23])
    close(
        AR.log_likelihood(known.params, y + 1, exog[["b", "a"]]),
        AR.filter(known.params, y + 1, exog).log_likelihood,
    )
    assert known.params["exog"].to_dict() == {"a": 2, "b": -1}
    with pytest.raises(ValueError, match="no finite value of 'a' at 2021-04-09"):
        known.forecast(11, exog)


def test_years_and_named_coefficients_are_matched_too():
    exog = pd.DataFrame({"a": np.arange(30.0), "b": np.arange(30.0) ** 2}, range(1990, 2020))
    y, slopes = 2 * exog.a - exog.b, pd.Series({"b": -1, "a": 2})
    known = AR.filter(PARAMS | {"exog": slopes}, y.loc[1992:2010], exog)
    close(known.forecast(2, exog.assign(note="text")[::-1]).mean, y.loc[2011:2012])
    close(known.forecast(1, exog.loc[2011][::-1]).mean, [y[2011]])
    close(known.append(y.loc[[2012]], exog).y.loc[2011:], [NAN, y[2012]])
    assert known.append(y[:0], exog[:0]).y.equals(known.y)
    for more, message in (y.loc[[2010]], "after the end"), ([np.inf], "infinite value"):
        with pytest.raises(ValueError, match=message):
            known.append(more, exog)


def test_a_table_of_dated_series():
    y = airline()
    table = pd.DataFrame({"all": y, "late": 2 * y["1953":], "early": y[:"1957"]})
    fits = jf.SARIMAX((0, 1, 0), trend="c").fit_each(table)
    close(fits.params["trend"][:, 0], table.diff().mean(), 1e-6)
    close(fits.params["sigma2"], table.diff().var(ddof=0), 1e-6)
    ahead = fits.forecast(2).mean
    assert ahead.columns.tolist() == ["all", "late", "early"] and str(ahead.index[0]) == "1961-01"
    pd.testing.assert_series_equal(fits[1].forecast(2).mean, ahead["late"])
    close(fits.append(ahead.iloc[0][::-1])["late"].forecast(1).mean, ahead["late"][1:])
    with pytest.raises(ValueError, match="unclear which is time"):
        AR.fit_each(table.reset_index(drop=True))
    close(fits.append(ahead[["late", "early", "all"]][:1]).forecast(1).mean, ahead[1:])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (pd.to_datetime(["2020", "2021", "2021"]), "several rows for 2021"),
        (pd.to_datetime(["2020", None, "2022"]), "no date"),
        (pd.to_datetime([0, 1001, 5000], unit="s"), "regular grid"),
        ([1990.0, 1991, 1993], "unevenly spaced"),
        ([1992, 1991, 1990], "Use sort_index"),
    ],
)
def test_unusable_labels(index, message):
    with pytest.raises(ValueError, match=message):
        AR.fit(pd.Series([1, 2, 3], index))


def test_appending_an_earlier_date_is_refused():
    y = pd.Series(1.0, dates("D"))
    with pytest.raises(ValueError, match="not a step after the end"):
        AR.filter(PARAMS, y).append(y[-1:])
