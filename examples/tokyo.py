"""Forecast Tokyo's temperature, and compare with the mean of each calendar month."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
from figures import new_figure, parser, save

import jaxfilter as jf

JMA_MEAN = "平均気温(℃)"
JMA_DATES = {"年月日": "%Y/%m/%d", "年月": "%Y/%m"}


def read_tidy(path: Path) -> pd.Series:
    table = pd.read_csv(path, encoding="utf-8-sig", dtype=str, skipinitialspace=True)
    table = table.dropna(how="all").rename(columns=lambda name: name.strip().lower())
    when = table.columns.intersection(["date", "month"])
    if "temp_c" not in table or len(when) != 1:
        raise ValueError("its first line must name date or month, and temp_c, with commas between")
    dates = pd.to_datetime(table[when[0]], format="ISO8601", errors="coerce")
    if dates.hasnans:
        raise ValueError(f"{table[when[0]][dates.isna()].iloc[0]!r} is not a date like 2024-12-31")
    return table["temp_c"].set_axis(dates)


def read_jma(path: Path) -> pd.Series:
    """The title rows vary in number, and the first of the columns with one name is the value."""
    rows = [row for row in csv.reader(path.read_text("cp932").splitlines()) if row and row[0]]
    start = next((i for i, row in enumerate(rows) if row[0] in JMA_DATES and JMA_MEAN in row), None)
    if start is None:
        raise ValueError(f"it has no heading with 年月 or 年月日, and {JMA_MEAN}")
    heading, table = rows[start], pd.DataFrame(rows[start + 1 :], columns=range(len(rows[start])))
    dates = pd.to_datetime(table[0], format=JMA_DATES[heading[0]])
    return table[heading.index(JMA_MEAN)].set_axis(dates)


def waves(dates: pd.DatetimeIndex, count: int) -> pd.DataFrame:
    angles = 2 * np.pi * dates.day_of_year.to_numpy()[:, None] / 365.25 * np.arange(1, count + 1)
    return pd.DataFrame(np.hstack([np.cos(angles), np.sin(angles)]), dates)


def forecast(temperature: pd.Series) -> None:
    monthly = (temperature.index.day == temperature.index[0].day).all()
    year = 12 if monthly else 365
    y = temperature.asfreq(pd.DateOffset(months=1) if monthly else "D")
    # Five years or one are held out, as far as that leaves a whole year to learn from.
    held = max(min(60 if monthly else 365, len(y) // 5, len(y) - year), 1 if monthly else 7)
    past, actual = y.iloc[:-held].iloc[-40 * year :], y.iloc[-held:]
    if monthly and len(past) >= 4 * year:
        fit, exog = jf.SARIMAX((1, 0, 1), (0, 1, 1, 12)).fit(past), None
    else:  # too few years to difference, or a season that is not a whole number of steps
        exog = waves(y.index, 1 if monthly else 3)
        fit = jf.SARIMAX((1, 0, 0 if monthly else 2), trend="c").fit(past, exog)
    ahead, recent = fit.forecast(held, exog), past.iloc[-30 * year :]
    baseline = recent.groupby(recent.index.month).mean().reindex(actual.index.month)
    forecasts = {
        "one step ahead": fit.append(actual, exog).predict().mean.iloc[-held:],
        "all steps at once": ahead.mean,
        "monthly means": baseline.set_axis(actual.index),
    }
    print(fit.summary())
    print(f"\nRMSE from {actual.index[0]:%Y-%m-%d} to {actual.index[-1]:%Y-%m-%d}, in °C")
    for name, values in forecasts.items():
        print(f"{name:20}{np.square(values - actual).mean() ** 0.5:.4f}")

    figure, (axes,) = new_figure()
    axes.plot(actual, "k.", markersize=3, label="held out", zorder=3)
    jf.plot.forecast(fit, held, exog, history=max(held, year), axes=axes)
    axes.set(title="Mean air temperature in Tokyo", ylabel="°C")
    axes.legend(frameon=False, ncols=3, loc="upper left")
    save(figure, "tokyo.png")


parser.add_argument("file", type=Path, help="a CSV file with the columns month or date, and temp_c")
parser.add_argument(
    "--jma", action="store_true", help="it is a Japan Meteorological Agency download"
)
options = parser.parse_args()
try:
    readings = pd.to_numeric((read_jma if options.jma else read_tidy)(options.file)).dropna()
    if readings.empty or readings.index.has_duplicates or readings.index.hasnans:
        raise ValueError("it must have temperatures, each with a date of its own")
    forecast(readings.sort_index().rename(None))
except UnicodeDecodeError:
    parser.error("A tidy file must be in UTF-8. For the agency's Shift-JIS download, pass --jma.")
except (OSError, ValueError) as error:
    parser.error(f"Cannot forecast from {options.file}: {error}")
