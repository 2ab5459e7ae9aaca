"""The history of a channel, from a table with a column per channel (wide) or a row per reading (long)."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dacli.arrays import Bools, Floats
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.limits import MAX_CHANNELS
from dacli.readers.cells import MISSING_VALUES, is_number, parse_number
from dacli.readers.layout import detect_decimal_mark
from dacli.readers.table import find_column
from dacli.readers.timestamps import TIME_AXIS_LABEL, TIMESTAMP_LABELS, find_row_times
from dacli.readers.units import split_unit

_NUMBER_OR_ARRAY_START = re.compile(r"[\[({]|[-+.]*\d")
_INVALID_SEVERITY = re.compile(r"3|(?i:invalid|undef|disconn|archive|disabled)")
"""EPICS numbers its severities from NO_ALARM (0) to INVALID (3). Archivers mark outages with higher ones."""
NAME_LABELS = (
    *("pv", "pvname", "nxcalsvariablename", "variable", "variablename", "channel", "signal"),
    *("bpm", "monitor", "device", "name"),
)
VALUE_LABELS = ("value", "val", "nxcalsvalue", "reading")
"""The normalized labels of a long table's columns."""
_METADATA_LABELS = ("severity", "status", "nanos", "nxcalsentityid", "usertag")


@dataclass(frozen=True, eq=False)
class History:
    """The recorded values of one channel, in the order of the source. Each holds until the next."""

    name: str
    times: pd.Index
    """Dates, or numbers under a name such as `time [s]`."""
    values: Floats
    """NaN where the channel is invalid or disconnected."""
    unit: str = ""
    disconnect_times: tuple[int, ...] = ()
    """When the connection was lost, in Unix nanoseconds."""
    is_table_column: bool = False
    """Whether `times` are the rows of a table, which are samples already."""

    def __post_init__(self) -> None:
        if not self.name.strip() or self.values.shape != self.times.shape:
            raise InputError(f"The channel '{self.name}' needs a name, and one value for each time.")
        if self.times.hasnans:
            raise InputError(f"A row of the channel '{self.name}' has no time. Fix or delete it.")


def parse_values(cells: pd.Series, severities: pd.Series | None, source: str, notes: list[str]) -> Floats:
    """Return `cells` as numbers, with NaN for a status such as "Disconnected" or an invalid severity."""
    is_numeric = cells.dtype.kind in "biuf"
    numbers = cells if is_numeric else pd.to_numeric(cells.astype("string"), errors="coerce")
    values = numbers.to_numpy(float, na_value=np.nan, copy=True)
    if not is_numeric:
        codes, distinct = pd.factorize(cells[np.isnan(values)].astype("string").fillna("").str.strip())
        mark = detect_decimal_mark(texts := distinct.tolist(), "\t") or "."
        statuses = [text for text in texts if text not in MISSING_VALUES and not is_number(text, mark)]
        if malformed := next(filter(_NUMBER_OR_ARRAY_START.match, statuses), None):
            fix = "Fix that cell, or export only scalar channels."
            raise InputError(f"{source}: '{cells.name}' has the non-numeric value '{malformed:.40}'. {fix}")
        if statuses:
            notes.append(f"{source}: read as missing values: {format_list(statuses, 3)}.")
        parsed = [parse_number(text, mark) if is_number(text, mark) else np.nan for text in texts]
        values[np.isnan(values)] = np.array(parsed)[codes]
    if severities is not None and severities.dtype.kind not in "iuf":
        codes, distinct = pd.factorize(severities, use_na_sentinel=False)
        is_invalid = np.array([bool(_INVALID_SEVERITY.match(str(name))) for name in distinct], bool)[codes]
    else:
        is_invalid = np.asarray(severities is not None and severities.to_numpy(float, na_value=0) >= 3)
    return np.where(is_invalid | np.isinf(values), np.nan, values)


def parse_table(table: pd.DataFrame, source: str, notes: list[str]) -> list[History]:
    """Return the channels of a long or wide table. Without times, a wide table numbers its rows."""
    candidates = [label for label in table if label != "T"]  # A capital T may be a temperature.
    time_label = find_column(candidates, *TIMESTAMP_LABELS)
    label, times = find_row_times(table, time_label, find_column(table, "date"), source, notes)
    name_label, value_label = find_column(table, *NAME_LABELS), find_column(table, *VALUE_LABELS)
    if name_label and value_label:
        if times is None:
            raise InputError(f"{source} has the columns '{name_label}' and '{value_label}', but no 'time'.")
        return parse_long_table(table, times, name_label, value_label, source, notes)
    if name_label and times is not None and times.has_duplicates:
        raise InputError(f"{source} has a row for each '{name_label}' and time, but no column 'value'.")
    excluded = {label, *(find_column(table, name) for name in _METADATA_LABELS if value_label)}
    labels = [key for key in table if key not in excluded and not TIME_AXIS_LABEL.fullmatch(str(key))]
    times = pd.RangeIndex(len(table), name="row") if times is None else times
    if text_labels := [key for key in labels if not has_numbers(table[key])]:
        notes.append(f"{source}: omitted, as they hold text and no numbers: {format_list(text_labels)}.")
    return parse_wide_table(table, times, [key for key in labels if key not in text_labels], source, notes)


def has_numbers(cells: pd.Series) -> bool:
    """Return whether the column could be a channel, as opposed to text such as the machine mode."""
    if cells.dtype.kind != "O":
        return cells.dtype.kind in "biuf"
    return bool(pd.to_numeric(cells.drop_duplicates(), errors="coerce").notna().any())


def _add_nanoseconds(table: pd.DataFrame, times: pd.Index) -> pd.Index:
    """Complete the whole seconds of the EPICS archiver's records."""
    if (label := find_column(table, "nanos")) is None or times.dtype.kind != "M":
        return times
    return times + pd.to_timedelta(table[label].to_numpy(), "ns")


def parse_long_table(
    table: pd.DataFrame, times: pd.Index, name_label: Hashable, label: Hashable, source: str, notes: list[str]
) -> list[History]:
    """Return the column `label` as one history for each name, in order of first appearance."""
    codes, names = pd.factorize(table[name_label])
    _reject_incomplete_rows(table, (codes < 0) | times.isna(), source)
    if len(names) > MAX_CHANNELS:
        raise InputError(f"{source} has {len(names):,} channels; the limit is {MAX_CHANNELS:,}.")
    values = parse_values(table[label], table.get(find_column(table, "severity")), source, notes)
    order = codes.astype(np.min_scalar_type(len(names))).argsort(kind="stable")  # A radix sort.
    groups = np.split(order, np.bincount(codes).cumsum()[:-1])
    times, unit = _add_nanoseconds(table, times), split_unit(label)[1]
    pairs = zip(names, groups, strict=True)
    return [History(str(name), times[rows], values[rows], unit) for name, rows in pairs]


def parse_wide_table(
    table: pd.DataFrame, times: pd.Index, labels: Sequence[Hashable], source: str, notes: list[str]
) -> list[History]:
    """Return the columns `labels`. In a mostly empty table, an empty cell means no update, and else NaN."""
    if not labels:
        raise InputError(f"{source} has no column of numbers besides its times.")
    is_filled, has_time = table[labels].notna().to_numpy().T, times.notna()
    _reject_incomplete_rows(table, is_filled.any(axis=0) & ~has_time, source)
    cell_count = is_filled.any(axis=0).sum() * is_filled.any(axis=1).sum()
    is_dense = times.name == "row" or not 0 < 2 * is_filled.sum() <= cell_count
    times, histories = _add_nanoseconds(table, times), []
    severities = table.get(find_column(table, "severity")) if len(labels) == 1 else None
    has_units = len({split_unit(label)[0] for label in labels}) == len(labels)  # Unlike `B1 [H]`, `B1 [V]`.
    for label, is_update in zip(labels, is_filled, strict=True):
        name, unit = split_unit(label) if has_units and str(label).endswith("]") else (str(label), "")
        unit = unit or table.attrs.get("units", {}).get(label, "")
        rows = (slice(None) if has_time.all() else has_time) if is_dense else is_update
        values = parse_values(table[label], severities, source, notes)
        histories.append(History(name, times[rows], values[rows], unit, is_table_column=is_dense))
    return histories


def _reject_incomplete_rows(table: pd.DataFrame, is_incomplete: Bools, source: str) -> None:
    if is_incomplete.any():
        row = table.index[is_incomplete.argmax()] + 1
        raise InputError(f"{source}: data row {row} has no time or no name. Fix or delete it.")
