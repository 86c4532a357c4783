"""The regular grid behind a pandas index, so that skipped dates are gaps and forecasts dated.

pandas is imported only once a user has passed one of its objects.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Int

_MOST_STEPS_PER_ROW = 10
_LEAST_WORKING_DAYS = 10


class Calendar(eqx.Module):
    """Plain values only, so that it can be saved.

    Attributes:
        kind: "periods", "numbers", or the dtype of dates or durations.
        step: A pandas frequency, or for numbers an integer.
        delay: The days from the start of a month to its date.
    """

    kind: str = eqx.field(static=True, default="numbers")
    start: Any = eqx.field(static=True, default=0)
    step: Any = eqx.field(static=True, default=1)
    delay: int = eqx.field(static=True, default=0)
    name: Any = eqx.field(static=True, default=None)

    @property
    def is_dated(self) -> bool:
        return self.kind != "numbers"

    def can_locate(self, other: Any) -> bool:
        """Labels that merely count the rows from 0 say nothing, on either side."""
        if not is_pandas(other):
            return False
        index = _parsed(other.index)
        if self.is_dated:
            return _is_dated(index)
        return (
            index.dtype.kind in "iu" and not is_default(index) and (self.start, self.step) != (0, 1)
        )

    def labels(self, first: int, count: int) -> Any:
        return self._grid(periods=first + count)[first:].rename(self.name)

    def locate(self, index: Any, name: str) -> Int[np.ndarray, " rows"]:
        """The step of each row. Those off the grid, or before its start, get -1."""
        index = read_index(index, name)
        if index.has_duplicates:
            raise ValueError(f"{name} has several rows for {index[index.duplicated()][0]}.")
        if index.empty:
            return np.zeros(0, int)
        if self.is_dated and str(index.dtype)[:6] != self.kind[:6]:
            raise ValueError(f"{name} is indexed by {index.dtype}, but y by {self.kind}.")
        return self._grid(end=index.max()).get_indexer(index)

    def _grid(self, periods: int | None = None, end: Any = None) -> Any:
        import pandas as pd

        if self.kind == "numbers":
            stop = end + 1 if periods is None else self.start + periods * self.step
            return pd.RangeIndex(self.start, stop, self.step)
        if self.kind == "periods":
            return pd.period_range(pd.Period(ordinal=self.start, freq=self.step), end, periods)
        start = pd.Index([self.start]).astype(self.kind)[0]
        if isinstance(start, pd.Timedelta):
            return pd.timedelta_range(start, end, periods, self.step).astype(self.kind)
        end = end if end is None or end.tz is None else end.tz_convert(start.tz)
        if not self.delay:
            return pd.date_range(start, end, periods, self.step).astype(self.kind)
        delay = pd.DateOffset(days=self.delay)
        return (pd.date_range(start - delay, end, periods, self.step) + delay).astype(self.kind)


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def holds_dates(index: Any) -> bool:
    return _is_dated(_parsed(index))


def is_default(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def read_index(index: Any, name: str) -> Any:
    index = _parsed(index)
    if "tzfile" in str(index.dtype):
        raise ValueError(f"The time zone of {name} has no name. Give it one with tz_convert.")
    if _is_dated(index) and index.hasnans:
        raise ValueError(f"{name} has a row with no date.")
    return index


def read_calendar(index: Any, name: str) -> tuple[Calendar, Int[np.ndarray, " rows"]]:
    """The calendar, and the step of each row."""
    index, label = read_index(index, name), plain_label(index.name)
    if not _is_dated(index):
        return _count(index, name, label), np.arange(len(index))
    ordered = index.sort_values()
    start, kind = int(ordered.asi8[0]), "periods" if _has_periods(index) else str(index.dtype)
    for step, delay in _likely_steps(ordered):
        calendar = Calendar(kind, start, step, delay, label)
        steps = calendar.locate(index, name)
        if steps.min() == 0 and steps.max() < _MOST_STEPS_PER_ROW * len(index):
            return calendar, steps
    raise ValueError(
        f"The dates of {name} do not lie on a regular grid, or fill under 1 in "
        f"{_MOST_STEPS_PER_ROW} of its steps. Resample them, or use a Continuous model with times."
    )


def plain_label(label: Any) -> Any:
    return label if label is None or type(label) in (int, float, str) else str(label)


def _parsed(index: Any) -> Any:
    import pandas as pd

    if index.inferred_type == "categorical":
        index = pd.Index(np.asarray(index), name=index.name)
    if index.dtype.kind == "f" and not (index.to_numpy(float) % 1).any():
        return index.astype("int64")
    if index.inferred_type in ("string", "date", "datetime"):
        for utc in False, True:  # offsets that change with the clocks have only UTC in common
            with contextlib.suppress(ValueError):
                return pd.to_datetime(index, format="ISO8601", utc=utc)
    return index


def _has_periods(index: Any) -> bool:
    return index.inferred_type == "period"


def _is_dated(index: Any) -> bool:
    return index.dtype.kind in "mM" or _has_periods(index)


def _count(index: Any, name: str, label: Any) -> Calendar:
    if index.dtype.kind not in "iu" or is_default(index[::-1]):
        return Calendar()
    moves = np.diff(index.astype("int64"))
    if moves.max(initial=-1) < 0 < len(moves):
        raise ValueError(
            f"The integer labels of {name} fall. Use sort_index if they are times; if the rows are "
            f"in order, pass {name}.to_numpy()."
        )
    if moves.min(initial=1) < 1:
        return Calendar()
    if len(set(moves)) > 1:
        raise ValueError(
            f"The integer labels of {name} are unevenly spaced. If rows were skipped, put them "
            f"back with reindex; if they follow one another, pass {name}.to_numpy()."
        )
    return Calendar("numbers", int(index[0]), int(moves[0]) if len(moves) else 1, 0, label)


def _likely_steps(index: Any) -> Iterator[tuple[str, int]]:
    """Frequencies and delays: the index's own, and then the longest that may hold every date."""
    import pandas as pd

    def common(numbers: Any) -> int:
        return int(np.gcd.reduce(np.diff(numbers), initial=0)) or 1

    if _has_periods(index):
        yield index.freqstr, 0
        return
    if index.freqstr and not index.freqstr.startswith("<"):  # as an offset with no name does
        yield index.freqstr, 0
    if index.dtype.kind == "M" and len(set(index.time)) == 1:
        months = common(12 * index.year + index.month)
        if (index.day == index.days_in_month).all():
            yield f"{months}ME", 0
        if len(set(index.day)) == 1:
            yield f"{months}MS", int(index.day[0]) - 1
        days = common([date.toordinal() for date in index.date])
        if len(index) >= _LEAST_WORKING_DAYS and index.day_of_week.max() < 5:
            yield from [(f"{months}BMS", 0), (f"{months}BME", 0)] + [("B", 0)] * (days == 1)
        yield f"{days}D", 0
    step = pd.Timedelta(common(index.asi8), index.unit)
    if index[-1] - index[0] < step * _MOST_STEPS_PER_ROW * len(index):
        yield pd.tseries.frequencies.to_offset(step).freqstr, 0
