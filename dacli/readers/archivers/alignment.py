"""The one step that puts the histories of channels on a common time base."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dacli.arrays import Bools, Floats, Ints
from dacli.errors import InputError, wrap_errors
from dacli.limits import MAX_SAMPLE_VALUES
from dacli.readers.archivers.history import History

type _Ticks = NDArray[Any]
"""Times as numbers: integer nanoseconds for dates."""

_MIN_PERIODIC_COUNT = 16
"""A channel with fewer values, such as a setting, says nothing about the sampling period."""
_MAX_EXPANSION, _MIN_VALUE_LIMIT = 20, 10_000_000
"""Aligned values for each recorded one, which bounds the memory; and the count that is always allowed."""
_HOUR = 3600 * 10**9
# The month and first day of the week on whose Sunday clocks change in Europe, North America and Australia.
_FORWARD_WEEKS = ((3, 25), (3, 8), (10, 1))
_BACKWARD_WEEKS = ((10, 25), (11, 1), (4, 1))


@dataclass(frozen=True, eq=False)
class Signals:
    """Named channels on a common time base."""

    names: Sequence[str]
    units: Sequence[str]
    """Of each channel, or "" if the source states none."""
    times: pd.Index
    """Ascending: dates, or numbers under a name such as `time [s]`, or `row` (from 0) if there are none."""
    values: Floats
    """Shape (channels, samples). NaN where a channel is missing, invalid or disconnected."""
    is_held: Bools
    """Shape (channels, samples). True where the value is an earlier reading and not a new measurement."""
    notes: Sequence[str]


def align_histories(
    histories: Sequence[History], source: str, notes: list[str], primary_rows: Sequence[int] = ()
) -> Signals:
    """Return each channel's last value at the time of each sample. No value comes from a later time.

    The columns of a table keep its rows. Otherwise, samples follow the period of the median channel, among
    the `primary_rows` if there are any.
    """
    template = max((history.times for history in histories), key=len)
    if not len(template):
        raise InputError(f"{source} has no readings. Export a period in which the channels were archived.")
    is_table = all(history.is_table_column and history.times.equals(template) for history in histories)
    channels, orders = _sort_times(histories[:1] if is_table else histories, template, source, notes)
    if is_table:
        samples, values = channels[0], np.array([history.values[orders[0]] for history in histories])
        is_held = np.zeros(values.shape, bool)
    else:
        reading_count = sum(map(len, channels))
        samples, period = _choose_samples([channels[r] for r in primary_rows if len(channels[r])] or channels)
        max_count = min(max(_MAX_EXPANSION * reading_count, _MIN_VALUE_LIMIT), MAX_SAMPLE_VALUES)
        samples = samples[:: -(-len(samples) * len(histories) // max_count)]
        shape = len(histories), len(samples)
        values, is_held = np.full(shape, np.nan), np.zeros(shape, bool)
        for row, history in enumerate(histories):
            if len(channels[row]):
                values[row], is_held[row] = _sample_history(
                    history, orders[row], channels[row], samples, period
                )
        used_count = np.isfinite(values).sum() - is_held.sum()
        unused_fraction = 1 - used_count / max(sum(np.isfinite(h.values).sum() for h in histories), 1)
        if max(is_held.mean(), unused_fraction) >= 0.01:
            fractions = (
                f"{is_held.mean():.0%} of the values held, {unused_fraction:.0%} of the readings unused"
            )
            notes.append(f"{source}: aligned on {len(samples):,} times, with {fractions}.")
    names, units = [history.name for history in histories], [history.unit for history in histories]
    return Signals(names, units, _convert_ticks(samples, template), values, is_held, [*dict.fromkeys(notes)])


def describe_times(times: pd.Index) -> str:
    if isinstance(times, pd.DatetimeIndex):
        return "local time" if times.tz is None else "dates with a time zone"
    return f"numbers ('{times.name}')"


def _convert_ticks(ticks: _Ticks, template: pd.Index) -> pd.Index:
    if not isinstance(template, pd.DatetimeIndex):
        return pd.Index(ticks, name=template.name)
    dates = pd.DatetimeIndex(ticks.view("M8[ns]"), tz="UTC", name=template.name)
    return dates.tz_convert(template.tz).as_unit(template.unit)


def _sort_times(
    histories: Sequence[History], template: pd.Index, source: str, notes: list[str]
) -> tuple[list[_Ticks], list[Any]]:
    """Return the ascending times of each history, and the index that sorts its values."""
    channels, orders, kind = [], [], describe_times(template)
    for history in histories:
        if len(times := history.times) and describe_times(times) != kind:
            mixture = f"{kind} with {describe_times(times)}, in '{history.name}'"
            raise InputError(f"{source} mixes {mixture}. Export all channels with one kind of time.")
        with wrap_errors(f"{source} has an implausible date", "Fix or delete its row.", ValueError):
            ticks = times.as_unit("ns").asi8 if times.dtype.kind == "M" else times.to_numpy()
        is_newest_first = (ticks[1:] < ticks[:-1]).sum() > (ticks[1:] > ticks[:-1]).sum()
        orders.append(np.arange(len(ticks))[::-1] if is_newest_first else slice(None))
        channels.append(ticks[orders[-1]])
    if isinstance(template, pd.DatetimeIndex) and template.tz is None:
        channels = _remove_clock_changes(channels, source, notes)
    for row, ticks in enumerate(channels):
        if (ticks[1:] < ticks[:-1]).any():
            order = ticks.argsort(kind="stable")
            channels[row], orders[row] = ticks[order], np.arange(len(ticks))[orders[row]][order]
            notes.append(f"{source}: the rows are not in time order, and were sorted.")
    return channels, orders


def _estimate_period(times: _Ticks) -> float:
    """Return the shortest common interval: with a deadband, the others are multiples of it."""
    steps = np.diff(times)
    if not len(steps := steps[steps > 0]):
        return np.inf
    steps = np.sort(steps[:: 1 + len(steps) // 1000])
    short_steps = steps[steps < 1.5 * steps[len(steps) // 10]]
    return float(short_steps[len(short_steps) // 2])


def _merge_times(channels: Sequence[_Ticks]) -> _Ticks:
    times = np.sort(np.concatenate([channel for channel in channels if len(channel)]))
    return times.compress(np.append(True, times[1:] > times[:-1]))


def _choose_samples(channels: Sequence[_Ticks]) -> tuple[_Ticks, float]:
    """Return the time of each sample, which is that of its last reading, and the period."""
    periods = [_estimate_period(times) for times in channels]
    pairs = list(zip(channels, periods, strict=True))
    period = median_low([step for times, step in pairs if len(times) >= _MIN_PERIODIC_COUNT] or periods)
    times = _merge_times([times for times, step in pairs if step > 0.75 * period or step == period])
    # Faster channels would fill the gaps between samples, so they count only where the others are silent.
    if faster := [times for times, step in pairs if step <= 0.75 * period and step < period]:
        extra = _merge_times(faster)
        is_alone = times.searchsorted(extra - 0.75 * period) == times.searchsorted(extra + 0.75 * period)
        times = _merge_times([times, extra[is_alone]])
    if len(times) > max(map(len, channels)) or faster:
        times = times[_find_sample_ends(times, period)]
    # An archiver adds each channel's last value from before the requested period, however old it is.
    first_update = min((channel[1] for channel in channels if len(channel) > 1), default=times[0])
    return times[times > first_update - 1.5 * period], period


def _find_sample_ends(times: _Ticks, period: float) -> Bools:
    """Return the mask of the last of each group of `times`: one group for each period that has any."""
    gaps = np.append(np.diff(times), np.inf)
    is_end = gaps > period / 2
    is_end[-1] = True
    ends = np.flatnonzero(is_end)
    starts = np.append(0, ends[:-1] + 1)
    is_long = times[ends] - times[starts] >= period
    # Where readings are spread over the whole period, cut at a wide gap about one period after the last cut.
    for first, end in zip(starts[is_long], ends[is_long], strict=True):
        offsets, start = (times[first : end + 1] - times[first]) / period, 0
        while offsets[-1] - offsets[start] >= 1:
            low, high = offsets.searchsorted((offsets[start] + 0.5, offsets[start] + 1.5))
            distances = np.abs(offsets[low:high] - offsets[start] - 1)
            start = low + (gaps[first + low - 1 : first + high - 1] / period - distances / 2).argmax()
            is_end[first + start - 1] = True
    return np.asarray(is_end)


def _sample_history(
    history: History, order: Any, times: _Ticks, samples: _Ticks, period: float
) -> tuple[Floats, Bools]:
    """Return the channel's last value at each of `samples`, and the mask of those that are not new."""
    rows = times.searchsorted(samples, "right") - 1
    values = np.where(rows < 0, np.nan, history.values[order][rows])
    is_held = np.append(samples[0] - times[rows[0]] >= period, rows[1:] == rows[:-1])
    if history.disconnect_times:
        disconnects = np.sort(history.disconnect_times)
        is_interrupted = disconnects.searchsorted(times[rows]) < disconnects.searchsorted(samples, "right")
        values[is_held & is_interrupted] = np.nan
    return values, is_held & ~np.isnan(values)


def _remove_clock_changes(channels: Sequence[Ints], source: str, notes: list[str]) -> list[Ints]:
    """Return each channel's local times, nanoseconds in recorded order, without daylight saving changes."""
    longest = max(channels, key=len)
    tied_hours = (longest[1:][longest[1:] == longest[:-1]] // _HOUR).tolist()
    if len(tied_hours) > len(set(tied_hours)) == 1 and _is_change_hour(tied_hours[0], _BACKWARD_WEEKS):
        raise InputError(
            f"{source} is sorted by local time, which mixes the two hours after "
            f"{pd.Timestamp(tied_hours[0] * _HOUR)}, when the clock was set back. Export it in UTC."
        )
    shifts = {hour: 1 for times in channels for hour in _find_repeated_hours(times)}
    shifts |= dict.fromkeys(_find_skipped_hours(longest, channels), -1)
    for hour, shift in sorted(shifts.items(), reverse=True):
        channels = [times + shift * _HOUR * _find_rows_after_change(times, hour) for times in channels]
        day = f"{pd.Timestamp(hour * _HOUR):%Y-%m-%d}"
        notes.append(f"{source}: the clock changed on {day}, so later times were shifted by {shift:+} h.")
    return list(channels)


def _is_change_hour(hour: int, weeks: Collection[tuple[int, int]]) -> bool:
    time = pd.Timestamp(hour * _HOUR)
    is_in_week = any(time.month == month and day <= time.day < day + 7 for month, day in weeks)
    return is_in_week and time.day_name() == "Sunday" and 1 <= time.hour <= 3


def _find_repeated_hours(times: Ints) -> list[int]:
    """Return the hours in which `times` go back, unless they are unordered elsewhere too."""
    rows = np.flatnonzero(times[1:] < times[:-1])
    hours: list[int] = (times[rows] // _HOUR).tolist()
    is_repeated = len(set(hours)) == len(hours) and hours == (times[rows + 1] // _HOUR).tolist()
    return hours if is_repeated and all(_is_change_hour(hour, _BACKWARD_WEEKS) for hour in hours) else []


def _find_skipped_hours(longest: Ints, channels: Sequence[Ints]) -> list[int]:
    """Return the hours that no channel has, and without which the longest channel has no unusual gap."""
    if not (is_gap := (steps := np.diff(longest)) > _HOUR).any():
        return []
    median_step, long_step = np.quantile(steps, [0.5, 0.9])
    is_gap &= (steps > median_step + _HOUR / 2) & (steps <= _HOUR + 3 * long_step)
    hours = [h for h in (longest[:-1][is_gap] // _HOUR + 1).tolist() if _is_change_hour(h, _FORWARD_WEEKS)]
    return [hour for hour in hours if not any(hour in times // _HOUR for times in channels)]


def _find_rows_after_change(times: Ints, hour: int) -> Ints:
    """Return 1 for those rows. An ambiguous time is the later one, so that no value comes from the future."""
    repeats = np.flatnonzero((times[1:] < times[:-1]) & (times[1:] // _HOUR == hour))
    is_after = np.arange(len(times)) > repeats[0] if len(repeats) else times >= hour * _HOUR
    return is_after.astype(int)
