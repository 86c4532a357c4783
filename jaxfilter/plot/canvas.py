"""Where plots are drawn. Only this imports matplotlib, and only when it makes a figure."""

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
