"""Where plots are drawn. Only this imports matplotlib, and only when it makes a figure."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def one_axes(axes: Any) -> Any:
    return several_axes(None, 1, 1, height=4)[0] if axes is None else axes


def several_axes(axes: Any, rows: int, columns: int, height: float, **options: Any) -> np.ndarray:
    if axes is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(8, height), layout="constrained")
        axes = figure.subplots(rows, columns, squeeze=False, **options)
    if np.size(axes) != rows * columns:
        raise ValueError(f"This plot needs {rows * columns} axes, but was given {np.size(axes)}.")
    return np.ravel(axes)


def as_text(label: Any) -> str:
    """Dollar signs in a user's name would start a formula."""
    return str(label).replace("$", r"\$")


def places(series: Any, first: int = 0) -> Any:
    """Where the steps lie on the horizontal axis."""
    if not hasattr(series, "iloc"):
        return first + np.arange(len(series))
    return series.index.to_timestamp() if hasattr(series.index, "to_timestamp") else series.index


def band(axes: Any, places: Any, mean: Any, intervals: Iterable, label: str | None) -> None:
    """A line inside a shade for each interval."""
    (line,) = axes.plot(places, np.asarray(mean), linewidth=1.2, label=label)
    line.set_marker("o" if len(places) == 1 else "")
    shade, width = (axes.vlines, 8) if len(places) == 1 else (axes.fill_between, 0)
    for ends in intervals:
        shade(places, *map(np.asarray, ends), color=line.get_color(), alpha=0.2, linewidth=width)
