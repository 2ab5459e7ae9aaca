"""The text exports of the EPICS Archiver Appliance, the Phoebus Data Browser and CERN's Timber."""

import json
import re
from collections.abc import Callable
from datetime import UTC
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import find_changes
from dacli.errors import InputError, wrap_errors
from dacli.readers.archivers.history import History, parse_values
from dacli.readers.cells import MISSING_VALUES
from dacli.readers.layout import split_line
from dacli.readers.timestamps import parse_timestamps

_EPICS_CSV_START = re.compile(
    r"\A(?:(?:[^\n,;\t]*+[,;\t]?){0,2}+[,;\t]*+\n)*+"  # A title is not skipped, but must not hide the format.
    r'[ "]*1(?:\D?\d{3}){3}(?:\.0)?"?([,;\t])(?:\[.*\]|"[^"\n]*"|(?:(?!\1).)*)'
    r'(?:\1[ "]*\d{1,4}(?:\.0)?"?){2}\1(?:"[^"\n]*"|[ \d.]*)\1?\n'
)
"""A row of seconds, value, severity, status and nanoseconds. The file has no header and no PV name."""
_EPICS_JSON_START = re.compile(r'"secs"\s*:|"meta"\s*:\s*\{[^{}]*\}\s*,\s*"data"\s*:\s*\[')
_PHOEBUS_START = re.compile(r'^"?# (Created by CS.*Data Browser|Time"?[\t,;].*Value\b)', re.MULTILINE)
_PHOEBUS_HEADER = re.compile(r'# Time"?([\t,;])(.*)')
_PHOEBUS_CHANNEL = re.compile(r'# Channel: (.*?)[\t,;" ]*\n')
_PHOEBUS_COMMENT = re.compile(r'\n(?:"?#.*|"\Z)')
_TIMBER_START = re.compile(r'^"?VARIABLE: .*\n[\s,;"]*Timestamp', re.MULTILINE)
_TIMBER_BLOCK = re.compile(r'(.*?)[\t,;" ]*\n[\s,;"]*(Timestamp[^\t,;"\n]*)"?([\t,;])(.*)')


def _parse_epics_csv(text: str, source: str, notes: list[str]) -> list[History]:
    """Return the one PV of `getData.csv`, under the placeholder name that `read_histories` replaces."""
    delimiter = next(character for character in text.lstrip() if character in ",;\t")
    labels = ["secs", "value", "severity", "status", "nanos"]
    seconds, cells, severities, _, nanoseconds = _parse_columns(text, delimiter, labels, source)
    with wrap_errors(f"{source} has a row without a time", "Fix or delete it.", (ValueError, TypeError)):
        times = _join_time(seconds.astype(np.int64), nanoseconds.astype(np.int64))
    return [History("value", times, parse_values(cells, severities, source, notes))]


def _parse_epics_json(text: str, source: str, notes: list[str]) -> list[History]:
    """Return the PVs of `getData.json` or `getDataForPVs.json`."""
    errors = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

    def convert_object(item: dict[str, Any]) -> Any:
        """Convert each PV as soon as it is parsed, so that only one is in memory as Python objects."""
        return _convert_pv(item, source, notes) if "meta" in item and "data" in item else item

    with wrap_errors(f"{source} is a damaged or truncated archiver export", "Export it again.", errors):
        parsed = json.loads(text, object_hook=convert_object)
        histories = parsed if isinstance(parsed, list) else [parsed]
        if not all(isinstance(history, History) for history in histories):
            raise ValueError('a PV has no "meta" or no "data"')
    return histories


def _convert_pv(item: dict[str, Any], source: str, notes: list[str]) -> History:
    meta, records = item["meta"], item["data"]
    times = _join_time([record["secs"] for record in records], [record.get("nanos", 0) for record in records])
    cells = pd.Series([record["val"] for record in records], name=meta["name"])
    severities = pd.Series(np.array([record.get("severity", 0) for record in records], int))
    # The first record after an outage says when it began, or 0 after a restart of the archiver.
    # An outage that lasts is in the metadata.
    fields = {row: record["fields"] for row, record in enumerate(records) if "fields" in record}
    disconnect_times = tuple(
        max(int(field["cnxlostepsecs"]) * 10**9, times[row - 1].value)
        for row, field in (fields | {len(records): meta}).items()
        if row and "cnxlostepsecs" in field
    )
    values = parse_values(cells, severities, source, notes)
    return History(meta["name"], times, values, meta.get("EGU", ""), disconnect_times)


def _join_time(seconds: Any, nanoseconds: Any) -> pd.DatetimeIndex:
    ticks = np.asarray(seconds, "i8") * 10**9 + np.asarray(nanoseconds, "i8")
    return pd.DatetimeIndex(ticks.view("M8[ns]"), tz=UTC)


def _parse_phoebus(text: str, source: str, notes: list[str]) -> list[History]:
    """Return the channels of one table, or of one table for each."""
    parts, histories = _PHOEBUS_HEADER.split(text), []
    for preamble, delimiter, header, body in zip(*(parts[start::3] for start in range(4)), strict=False):
        labels = [label.strip() for label in split_line(f"time{delimiter}{header}", delimiter)]
        columns = _parse_columns(_PHOEBUS_COMMENT.sub("", body), delimiter, labels, source)
        times = _parse_times(columns[0], source, notes)
        for index in (index for index, label in enumerate(labels) if label.endswith("Value")):
            name = (
                labels[index].removesuffix("Value").strip() or ["", *_PHOEBUS_CHANNEL.findall(preamble)][-1]
            )
            # Two columns of errors may stand between a value and its severity.
            severities = columns[labels.index("Severity", index)] if "Severity" in labels[index:] else None
            values = parse_values(columns[index].rename(name), severities, source, notes)
            # A table of several channels repeats each value until the channel's next one.
            previous = np.append(np.nan, values)[:-1]
            is_new = find_changes(previous, values) | (labels[index] == "Value")
            histories.append(History(name, times[is_new], values[is_new]))
    if len(histories) < max(text.count("# Channel: "), 1):
        raise InputError(f"{source} lacks the header '# Time', 'Value' of a channel. Export it again.")
    return histories


def _parse_timber(text: str, source: str, notes: list[str]) -> list[History]:
    """Return the block of each variable. Timber's table of many variables is a wide table instead."""
    histories = []
    for block in text.split("VARIABLE: ")[1:]:
        if not (header := _TIMBER_BLOCK.match(block)) or header[4].strip('\t,;" ') != "Value":
            name = block.partition("\n")[0]
            raise InputError(f"{source}: '{name}' has no columns Timestamp and Value. Export only scalars.")
        name, time_label, delimiter, rest = header.groups()
        labels = [time_label, name, *rest.split(delimiter)[1:]]
        stamps, cells, *_ = _parse_columns(
            block[header.end() :].removesuffix('\n"'), delimiter, labels, source
        )
        times = _parse_times(stamps, source, notes)
        if "UTC" in time_label and times.dtype.kind == "M":
            times = times.tz_localize(None).tz_localize(UTC)
        histories.append(History(name, times, parse_values(cells, None, source, notes)))
    return histories


def _parse_columns(text: str, delimiter: str, labels: list[str], source: str) -> list[pd.Series]:
    """Parse one block of an export. There may be thousands, too many for the overhead of `read_table`."""
    from pyarrow import csv, py_buffer

    def skip_blank_row(row: Any) -> str:
        return "error" if row.text.strip() else "skip"

    with wrap_errors(f"{source} has a malformed row", "Export only scalar channels, in full.", ValueError):
        table = csv.read_csv(
            py_buffer(f"{text}\n".encode()),
            csv.ReadOptions(column_names=labels, use_threads=False),
            csv.ParseOptions(delimiter=delimiter, invalid_row_handler=skip_blank_row),
            csv.ConvertOptions(null_values=MISSING_VALUES, strings_can_be_null=True),
        )
    columns = [
        pd.Series(table[index].to_numpy(), name=label, copy=False) for index, label in enumerate(labels)
    ]
    if table[0].null_count:  # A spreadsheet fills blank lines with delimiters.
        columns = [column for _, column in pd.concat(columns, axis=1).dropna(how="all").items()]
    return columns if len(table) else [pd.Series(dtype=float)] * len(labels)


def _parse_times(cells: pd.Series, source: str, notes: list[str]) -> pd.Index:
    if (times := parse_timestamps(cells, source, notes)) is None:
        raise InputError(f"{source}: '{cells.iloc[0]}' is not a time such as 2026-03-01 22:00:00.")
    return times


FORMATS: dict[re.Pattern[str], Callable[[str, str, list[str]], list[History]]] = {
    _EPICS_JSON_START: _parse_epics_json,
    _EPICS_CSV_START: _parse_epics_csv,
    _PHOEBUS_START: _parse_phoebus,
    _TIMBER_START: _parse_timber,
}
"""The parser of each format, by a pattern in the start of the file."""
