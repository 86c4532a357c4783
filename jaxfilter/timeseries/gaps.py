"""Gaps as regressors, with which a series can be differenced and still be treated exactly.

A gap is filled with any number, and an unknown correction with a flat prior is added to
that (Gómez, Maravall and Peña, 1999). Its regressor is the difference of a single spike.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

# The entries are ratios of small integers, so anything below this is rounding.
_ZERO = 1e-9


class Gaps(NamedTuple):
    """Regressors that each begin at a row of their own, or else are zero.

    Attributes:
        places: The step of each gap, or -1 after a series' last.
        mix: Makes the corrections at those steps out of the regressors' coefficients.
        vague: The rows that depend on a gap which no earlier row determines.
    """

    columns: Float[np.ndarray, "series rows k"]
    places: Int[np.ndarray, "series k"]
    first_rows: Int[np.ndarray, "series k"]
    mix: Float[np.ndarray, "series k k"]
    vague: Bool[np.ndarray, "series rows"]

    @property
    def undetermined(self) -> Bool[np.ndarray, "series k"]:
        return np.asarray(((abs(self.mix) > _ZERO) & (self.first_rows < 0)[:, None]).any(-1))


def roughly_filled(values: np.ndarray, missing: Bool[np.ndarray, "series steps"]) -> np.ndarray:
    """With the value before each gap, or the one after it at the start."""
    if not missing.any():
        return values
    source = np.where(missing, missing.argmin(1)[:, None], np.arange(missing.shape[1]))
    filled = values[np.arange(len(values))[:, None], np.maximum.accumulate(source, 1)]
    return np.where(np.isnan(filled), 0, filled)


def find_gaps(
    missing: Bool[np.ndarray, "series steps"], ends: Int[np.ndarray, " series"], delta: np.ndarray
) -> Gaps:
    """For the rows of the series differenced by `delta`, which count only before `ends`."""
    degree, (count, steps) = len(delta) - 1, missing.shape
    series, places = np.nonzero(missing & (np.arange(steps) < ends[:, None]))
    ranks = np.arange(len(series)) - np.searchsorted(series, series)
    size = padded_size(int(ranks.max(initial=-1)) + 1, 2)
    gaps = Gaps(
        np.zeros((count, steps - degree, size)),
        np.full((count, size), -1),
        np.full((count, size), -1),
        np.tile(np.eye(size), (count, 1, 1)),
        np.zeros((count, steps - degree), bool),
    )
    gaps.places[series, ranks] = places
    gaps.first_rows[series, ranks] = np.maximum(places - degree, -1)
    for lag in np.flatnonzero(delta):
        inside = (degree <= places + lag) & (places + lag < ends[series])
        gaps.columns[series[inside], places[inside] + lag - degree, ranks[inside]] = delta[lag]
    for i in np.unique(series[places < degree]):
        _stagger(Gaps(*(x[i] for x in gaps)))
    return gaps


def padded_size(size: int, per_octave: int) -> int:
    """The next of a few sizes, so that similar data share compiled code."""
    unit = max((1 << int(size).bit_length()) // (2 * per_octave), 1)
    return int(-(-size // unit) * unit)


def _stagger(gaps: Gaps) -> None:
    """By elimination, give a first row to each gap among the steps that differencing loses."""
    columns, first_rows = gaps.columns, gaps.first_rows
    for row in range(len(columns)):
        waiting = (gaps.places >= 0) & (first_rows < 0)
        if not waiting.any():
            return
        sizes = np.where(waiting, abs(columns[row]), 0)
        if sizes.max() > _ZERO:
            gaps.vague[row] = True
            pivot = np.argmax(first_rows == row) if row in first_rows else sizes.argmax()
            first_rows[pivot], sizes[pivot] = row, 0
            others = np.flatnonzero(sizes > _ZERO)
            shares = columns[row, others] / columns[row, pivot]
            for array in columns, gaps.mix:
                array[:, others] -= np.outer(array[:, pivot], shares)
        columns[row, waiting & (first_rows < 0)] = 0
