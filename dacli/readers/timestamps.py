"""Time columns: parsing of timestamps, the time axis of a series, and the samples of an orbit archive."""

import re
import warnings
from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import Floats, Ints
from dacli.errors import InputError
from dacli.readers.cells import normalize_label
from dacli.readers.table import find_column
from dacli.readers.units import SECONDS_PER_UNIT, split_unit
from dacli.series.time_axis import TimeAxis

TIMESTAMP_LABELS = (
    *("time", "times", "timestamp", "timestamps", "t", "datetime"),
    *("secs", "seconds", "epoch", "unixtime", "utc", "nxcalstimestamp"),
)
"""The normalized labels of a column of timestamps in BPM data."""

# A whole label with an optional unit. A capital T may be a temperature.
TIME_AXIS_LABEL = re.compile(
    r"(t|(?i:time|timestamp|date|datetime|turn|step|index|frame|sample)s?)(\s*[\[(].*|[ _][mµun]?s)?"
)
_DAY_FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y")
_DATE_FORMATS = ("ISO8601", *(day + time for day in _DAY_FORMATS for time in ("", " %H:%M", " %H:%M:%S")))
_MAX_DATE_GAP = pd.Timedelta(days=14)
_UNIX_SECONDS_RANGE = (6e8, 5e9)  # The years 1989 to 2128.
_SERIAL_DAY_RANGES = {25_569: (3.2e4, 7.3e4), 719_529: (7.2e5, 7.8e5)}
"""The same years as day numbers of spreadsheets and of MATLAB, keyed by the number of 1 January 1970."""
_MAX_SERIAL_DAY_STEP = 0.05
_MAX_STEP_JITTER = 0.4
"""The relative deviation of a time step from the median step. A missing row makes it 1."""
_MIN_ARCHIVE_STEP = 1e-3
"""In seconds: three revolutions of a 100 km ring."""
MIN_OSCILLATION_TUNE = 0.03
"""A lower frequency, in cycles per row, is orbit motion: no ring works so close to an integer tune."""


def parse_timestamps(column: pd.Series, source: str, notes: list[str]) -> pd.Index | None:
    """Return `column` as dates, else as numbers named with their unit, else None. Append to `notes`."""
    if column.dtype.kind == "M":
        return pd.DatetimeIndex(column)
    if column.dtype.kind == "m":
        return pd.Index(column.dt.total_seconds(), name="time [s]")
    if column.dtype.kind in "iuf":
        return _parse_numeric_times(column.astype(float))
    if isinstance(column.dtype, pd.StringDtype) and not column.hasnans:
        import pyarrow as pa

        with suppress(ValueError):  # Ten times as fast as pandas, but only for ISO 8601 without a time zone.
            return pd.DatetimeIndex(pa.array(column).cast(pa.timestamp("ns")).to_pandas())
    codes, cells = pd.factorize(column, use_na_sentinel=False)
    is_required = normalize_label(split_unit(column.name)[0]) in TIMESTAMP_LABELS
    times = _parse_text_times(pd.Index(cells).astype("string").str.strip(), source, is_required, notes)
    return None if times is None else times[codes]


def find_row_times(
    table: pd.DataFrame, time_label: Hashable, date_label: Hashable, source: str, notes: list[str]
) -> tuple[Hashable, pd.Index | None]:
    """Return the label of the time column and the rows' times, or None for each, and append to `notes`.

    Times come from a time column, a date column with a time of day, or a first column of dates.
    """
    label = next(label for label in (time_label, date_label, table.columns[0]) if label is not None)
    column = table[label]
    if time_label is not None and date_label is not None and column.dtype.kind == "O":
        column = (table[date_label].astype("string") + " " + column.astype("string")).rename(label)
    times = parse_timestamps(column, source, notes)
    if isinstance(times, pd.DatetimeIndex) or (times is not None and column.dtype.kind not in "iuf"):
        return label, times
    # A column with the one-letter name T may be a channel.
    is_time = time_label is not None and (len(str(label)) > 1 or column.is_monotonic_increasing)
    return (label, times) if is_time else (None, None)


def _parse_numeric_times(numbers: pd.Series) -> pd.Index:
    """Convert Unix times in s, ms, µs or ns, and serial day numbers, to dates. Keep other numbers."""
    low, high = numbers.min(), numbers.max()
    may_be_days = not split_unit(numbers.name)[1] and high - low < _MAX_SERIAL_DAY_STEP * len(numbers)
    for epoch_day, (first_day, last_day) in _SERIAL_DAY_RANGES.items():
        if may_be_days and first_day < low < high < last_day:
            return _convert_milliseconds((numbers - epoch_day) * 86_400_000)
    for scale in (1, 1e3, 1e6, 1e9):
        if _UNIX_SECONDS_RANGE[0] < low / scale <= high / scale < _UNIX_SECONDS_RANGE[1]:
            return _convert_milliseconds(numbers / (scale / 1e3)).tz_localize("UTC")
    return pd.Index(numbers.where(np.isfinite(numbers)), name=str(numbers.name))


def _convert_milliseconds(milliseconds: pd.Series) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(milliseconds.to_numpy().round().astype("M8[ms]"), name=milliseconds.name)


def _parse_text_times(texts: pd.Index, source: str, is_required: bool, notes: list[str]) -> pd.Index | None:
    present = texts.dropna()
    is_timestamp = present.str.contains(r"\d:\d\d|\d[-/.]\d\d?[-/.]\d|\dT\d")
    if 2 * is_timestamp.sum() <= len(present):
        return None
    if present.str.fullmatch(r"\d\d?:\d\d:\d\d(\.\d+)?").all():
        hours = pd.to_timedelta(texts).total_seconds() / 3600
        elapsed_days = np.cumsum(np.diff(hours, prepend=hours[0]) < -12)
        return pd.Index(hours + 24 * elapsed_days, name="time [h]")
    is_iso = present[0][:4].isdecimal()
    day_orders = [{"dayfirst": True}, {"dayfirst": False}]
    candidates = _parse_dates(texts, [{"format": "ISO8601"}] if is_iso else day_orders, present[0])
    if not candidates:
        if not is_required:  # BPM names such as SR1:02 resemble times.
            return None
        raise InputError(
            f"{source} has timestamps that cannot be parsed, such as '{present[is_timestamp.argmin()]}'. "
            "Write them all in one format, such as 2026-03-01 22:00:00."
        )
    is_ambiguous = not candidates[0].equals(candidates[-1])
    return _select_day_order(candidates, texts, source, notes) if is_ambiguous else candidates[0]


def _select_day_order(candidates: list[pd.Index], texts: pd.Index, source: str, notes: list[str]) -> pd.Index:
    """Choose between the readings of `texts` with the day first and with the month first."""
    first, second = (times.dropna() for times in candidates)
    example = texts.dropna()[(first != second).argmax()]
    # With day and month swapped, consecutive days are a month apart.
    is_contiguous = [times.sort_values().diff().max() < _MAX_DATE_GAP for times in (first, second)]
    has_equal_spacing = (first - second).nunique() == 1
    if not has_equal_spacing and sum(is_contiguous) != 1:
        raise InputError(
            f"{source} has dates such as {example}, whose order or spacing depends on whether the day or the "
            "month is first. Write them as year-month-day, such as 2026-03-01 22:00:00."
        )
    index = 0 if has_equal_spacing else is_contiguous.index(True)
    notes.append(f"{source}: dates such as {example} were read with the {('day', 'month')[index]} first.")
    return candidates[index]


def _parse_dates(
    texts: pd.Index | pd.Series, options: Iterable[dict[str, Any]], zone_sample: str | None = None
) -> list[pd.Index]:
    """Return `texts` as dates for each set of `pd.to_datetime` `options` that parses them all.

    The dates have the time zone of the timestamp `zone_sample` if it has one, and are naive UTC otherwise.
    """
    candidates = []
    for keywords in options:
        with warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError, OverflowError):
            dates = pd.DatetimeIndex(pd.to_datetime(texts, utc=True, **keywords))
            candidates.append(dates.tz_convert(pd.Timestamp(zone_sample).tz))
    return candidates


def find_time_column(labels: pd.DataFrame, values: pd.DataFrame, name: str | None) -> pd.Series | None:
    """Return the column `name`, or else the first with a time's label, uniform steps, or unique text."""
    if name:
        if (label := find_column(labels, name)) is None:
            raise InputError(f"data.time must name one column; got '{name}'.")
        return labels[label]
    columns = [column for table in (labels, values) for _, column in table.items()]
    named = (column for column in columns if TIME_AXIS_LABEL.fullmatch(str(column.name)))
    uniform = filter(_increases_uniformly, columns[: labels.shape[1] + 1])
    unique_text = (column for column in columns if column.dtype.kind not in "biuf" and column.is_unique)
    return next(chain(named, uniform, unique_text), None)


def _increases_uniformly(column: pd.Series) -> bool:
    """Return whether `column` increases in equal steps apart from a few gaps, as no measured signal does."""
    if column.dtype.kind not in "iuf" or len(column) < 5:
        return False
    steps = np.diff(column.to_numpy(float, na_value=np.nan))
    return bool((steps > 0).all() and np.isclose(steps, np.median(steps), rtol=0.02, atol=0).mean() > 0.8)


def build_time_axis(times: pd.Series, source: str, is_uniform: bool = True) -> tuple[TimeAxis, Ints]:
    """Return the sorted time axis and the row order. Text keeps its order unless one date format fits."""
    name = times.name if isinstance(times.name, str) else "time"
    if times.dtype.kind not in "iufM":
        numbers = pd.to_numeric(times.astype("string"), errors="coerce").astype(float)
        if numbers.count() > len(times) / 2:
            times = numbers
        elif len(dates := _parse_dates(times, ({"format": f} for f in _DATE_FORMATS))) == 1:
            times = pd.Series(dates[0])
        else:
            return TimeAxis(name, pd.Index(times.astype(str).fillna(""))), np.arange(len(times))
    fix = "Fix the table, or use its row order with data.time=false."
    if times.isna().any():
        raise InputError(f"{source}: '{name}' has no time in data row {times.isna().argmax() + 1}. {fix}")
    order = times.argsort(kind="stable").to_numpy()
    axis = pd.Index(times.iloc[order])
    if not is_uniform:
        return TimeAxis(name, axis), order
    fix = "Time steps must be uniform: set data.resample=true, or use the row order with data.time=false."
    if axis.has_duplicates:
        raise InputError(f"{source} has several rows at {name} {axis[axis.duplicated()][0]}. {fix}")
    steps = axis[1:] - axis[:-1]
    median_step = pd.Series(steps).median()
    if len(steps) and (is_irregular := abs(steps - median_step) > _MAX_STEP_JITTER * median_step).any():
        index = is_irregular.argmax()
        jump = f"from {axis[index]} to {axis[index + 1]}"
        step = f"{median_step:.10g}" if isinstance(median_step, float) else median_step
        raise InputError(f"{source}: '{name}' goes {jump}, but its median step is {step}. {fix}")
    return TimeAxis(name, axis), order


def is_orbit_archive(times: pd.Index, readings: Floats | None = None) -> bool:
    """Return whether `times` are too far apart to be turns.

    If they have no unit, a spectral line in `readings` (channels, samples) indicates turn-by-turn data.
    """
    if (step_count := times.nunique() - 1) < 2:
        return False
    step = (times.max() - times.min()) / max(step_count, len(times) - 1 if readings is not None else 0)
    if isinstance(times, pd.DatetimeIndex):
        return bool(step.total_seconds() >= _MIN_ARCHIVE_STEP)
    unit_seconds = SECONDS_PER_UNIT.get(split_unit(times.name)[1])
    if unit_seconds or readings is None or step < _MIN_ARCHIVE_STEP:
        return bool(step * (unit_seconds or 1) >= _MIN_ARCHIVE_STEP)
    power = compute_mean_power(readings - pd.DataFrame(readings.T).median().to_numpy()[:, None])
    is_line = power.max() > (10 + 30 / len(readings)) * np.median(power)  # The highest peak of noise.
    return not is_line or bool(power.argmax() < MIN_OSCILLATION_TUNE * readings.shape[1])


def compute_mean_power(readings: Floats) -> Floats:
    """Return the rows' mean power spectrum in arbitrary units, with gaps zeroed and spikes clipped."""
    finite = np.where(np.isfinite(readings), readings, 0).astype(float)
    scale = np.quantile(np.abs(finite), 0.95) or 1.0
    spectra = np.fft.rfft(finite.clip(-2 * scale, 2 * scale) / scale * np.hanning(finite.shape[1]))
    return np.asarray(np.mean(np.abs(spectra) ** 2, axis=0) + 1e-300)
