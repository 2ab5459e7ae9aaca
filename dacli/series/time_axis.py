"""The time axis of a series, which is extrapolated at its step instead of being forecast."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from dacli.errors import InputError
from dacli.limits import MAX_POINTS

_INDEX_NAME = "point"


@dataclass(frozen=True, eq=False)
class TimeAxis:
    name: str
    times: pd.Index
    """Evenly spaced numbers or dates, or any text."""

    @classmethod
    def from_point_count(cls, point_count: int) -> Self:
        return cls(_INDEX_NAME, pd.RangeIndex(1, point_count + 1))

    @property
    def is_numeric(self) -> bool:
        return bool(self.times.dtype.kind in "iuf")

    @property
    def numbers(self) -> pd.Index:
        """The scale of `until`: the times if they are numeric, or else the row numbers."""
        return self.times if self.is_numeric else TimeAxis.from_point_count(len(self.times)).times

    @property
    def unit(self) -> str:
        return self.name if self.is_numeric else _INDEX_NAME

    @property
    def step(self) -> float:
        return float(self.numbers[-1] - self.numbers[0]) / (len(self.times) - 1)

    @property
    def native_step(self) -> float | None:
        """The step of the data's numeric time column, or None without one."""
        return self.step if self.is_numeric and self.name != _INDEX_NAME else None

    def format_time(self, index: int) -> str:
        return f"{self.unit} {self.numbers[index]:,.10g}"

    def count_points_until(self, until: float) -> int:
        """Return the number of points at or before `until`, extrapolating the axis if necessary."""
        if until <= self.numbers[-1]:
            return int(np.searchsorted(self.numbers, until + 1e-6 * self.step, side="right"))
        return len(self.times) + math.floor(min((until - self.numbers[-1]) / self.step + 1e-3, 1e18))

    def resize(self, point_count: int) -> TimeAxis:
        """Return the axis truncated or extrapolated to `point_count` points."""
        times, new_count = self.times, point_count - len(self.times)
        if new_count <= 0:
            return TimeAxis(self.name, times[:point_count])
        if isinstance(times, pd.DatetimeIndex):
            new_times = pd.date_range(times[-1], periods=new_count + 1, freq=_infer_calendar_step(times))[1:]
        elif self.is_numeric:
            step = int(self.step) if self.step.is_integer() else self.step
            new_times = times[-1] + np.arange(1, new_count + 1) * step
        else:
            new_times = [""] * new_count
        return TimeAxis(self.name, times.append(pd.Index(new_times)))

    def resample_rows(self, table: pd.DataFrame, step: float | None) -> tuple[TimeAxis, pd.DataFrame]:
        """Return a uniform axis, and the mean of the rows within half a step of each time, or NaN for none.

        `step` is in seconds for dates. It defaults to the median step of these times, which may be irregular.
        """
        has_dates = isinstance(self.times, pd.DatetimeIndex)
        times, unit = (self.times, pd.Timedelta(seconds=1)) if has_dates else (self.numbers, 1)
        offsets = (times - times[0]) / unit
        step = step or float(f"{pd.Series(offsets.unique()).diff().median():.12g}")
        if not 1 <= offsets[-1] / step < MAX_POINTS:
            span = f"a time span of {offsets[-1]:g}"
            raise InputError(f"data.resample must give 2 to {MAX_POINTS:,} points in {span}; got {step:g}.")
        bins = np.floor(offsets.to_numpy() / step + 0.5).astype(int)
        grid = pd.RangeIndex(bins[-1] + 1)
        return TimeAxis(self.name, times[0] + grid * step * unit), table.groupby(bins).mean().reindex(grid)


def _infer_calendar_step(dates: pd.DatetimeIndex) -> pd.DateOffset | pd.Timedelta:
    """Return a calendar offset for monthly and yearly dates, as months have no fixed length."""
    months = 12 * (dates[1].year - dates[0].year) + dates[1].month - dates[0].month
    if months and dates.is_month_end.all():
        return pd.offsets.MonthEnd(months)
    if months and dates.day.nunique() == 1:
        return pd.DateOffset(months=months)
    return (dates[-1] - dates[0]) / (len(dates) - 1)
