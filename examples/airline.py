"""Forecast airline passengers with SARIMAX, check it, and decompose the series."""

from pathlib import Path

import numpy as np
import pandas as pd
from figures import save
from matplotlib.figure import Figure

import jaxfilter as jf

table = pd.read_csv(Path(__file__).parent / "data/airline.csv", index_col=0, parse_dates=True)
y = np.log(table["passengers"]).rename("log passengers")

fit = jf.SARIMAX((0, 1, 1), (0, 1, 1, 12)).fit(y)
print(fit.summary())
print(f"\nLjung-Box p-value {jf.ljung_box(fit.residuals, lags=24, fitted=2).p_value:.2f}\n")
ahead = fit.forecast(12)
lower, upper = ahead.interval(0.95)
print(np.exp(pd.DataFrame({"median": ahead.mean, "2.5%": lower, "97.5%": upper})).round())

parts = (jf.Level() + jf.Trend() + jf.Season(12, harmonics=3)).fit(y)

figure = Figure(figsize=(13, 8), layout="constrained")
top, bottom = figure.subfigures(2, height_ratios=[1, 2])
left, right = bottom.subfigures(1, 2)
jf.plot.forecast(fit, 36, axes=top.subplots())
jf.plot.residuals(fit, axes=left.subplots(2, 2))
jf.plot.decomposition(parts, axes=right.subplots(4, sharex=True))
save(figure, "airline.png")
