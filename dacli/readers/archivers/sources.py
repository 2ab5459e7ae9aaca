"""Signals from files of any supported format, or from a data frame."""

import io
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd

from dacli.errors import InputError, wrap_errors
from dacli.files import find_data_files, open_bytes, read_signature, read_text
from dacli.formatting import format_list
from dacli.limits import MAX_EXPORT_BYTES
from dacli.readers.archivers.alignment import Signals, align_histories, describe_times
from dacli.readers.archivers.exports import FORMATS
from dacli.readers.archivers.history import VALUE_LABELS, History, parse_table
from dacli.readers.sdds_pages import read_sdds_pages
from dacli.readers.table import EmptyTableError, normalize_frame, read_table

type SignalSource = Path | str | Sequence[Path | str] | pd.DataFrame

_SINGLE_CHANNEL_HEADER = re.compile(
    r"(?i)\A(?=.*(time|secs))(?=.*val)(\W*(time(stamp)?|secs|nanos|val(ue)?|severity|status)\b)+[^\w\n]*\n"
)
_BOOKKEEPING_COLUMNS = ["Step", "CAerrors", "TimeOfDay", "DayOfMonth"]


def read_signals(source: SignalSource) -> Signals:
    """Return the channels of a data frame, or of files, directories and globs, on a common time base.

    Files are joined by channel name. A table with one column per signal keeps its rows, in time order.
    """
    notes: list[str] = []
    if isinstance(source, pd.DataFrame):
        name = "the data frame"
        return align_histories(parse_table(normalize_frame(source), name, notes), name, notes)
    paths = find_files([Path(source)] if isinstance(source, Path | str) else list(map(Path, source)))
    return align_histories(read_histories(paths, notes), get_export_name(paths), notes)


def find_files(requested: Sequence[Path]) -> list[Path]:
    """Return the data files in `requested`, with those JSON files that are archiver exports."""
    files = find_data_files(requested, [".json"])
    if not (paths := [f for f in files if f.suffix != ".json" or f in requested or is_export(f)]):
        raise InputError(
            f"{format_list(requested, 3)} has no data files: documents, scripts, logs, images and settings "
            "such as JSON are skipped. See docs/inputs.md for the formats."
        )
    return paths


def get_export_name(paths: Sequence[Path]) -> str:
    return paths[0].name if len(paths) == 1 else paths[0].absolute().parent.name


def is_export(path: Path) -> bool:
    """Return whether `path` is an archiver's text export, or a table of one channel's times and values."""
    head = _read_head(path)
    return any(pattern.search(head) for pattern in (*FORMATS, _SINGLE_CHANNEL_HEADER))


def _read_head(path: Path) -> str:
    with open_bytes(path) as stream:  # The patterns are ASCII, so this serves every encoding.
        return stream.read(1 << 13).replace(b"\0", b"").decode("ascii", "ignore").replace("\r", "\n")


def read_histories(paths: Sequence[Path], notes: list[str]) -> list[History]:
    """Return the channels of all `paths`. One that is in several files is joined in time order."""
    _check_size(sum(path.stat().st_size for path in paths), get_export_name(paths))
    parts, empty_files, total_size = defaultdict(list), [], 0
    for path in paths:
        try:
            histories, total_size = _read_file(path, total_size, notes)
        except EmptyTableError:
            empty_files.append(path.name)
            continue
        if len(histories) == 1 and histories[0].name.lower() in VALUE_LABELS:
            name = unquote(re.sub(r"(?i)(\.(csv|tsv|txt|dat|xlsx|parquet|feather|gz))+$", "", path.name))
            histories = [replace(histories[0], name=name)]
        for history in histories:
            parts[history.name].append(history)
    if not parts:
        raise InputError(f"{format_list(paths, 3)} has no readings.")
    if empty_files:
        notes.append(f"Passed over, as they hold no readings: {format_list(empty_files, 3)}.")
    return [_join_parts(histories) for histories in parts.values()]


def _check_size(total_size: int, source: object) -> None:
    if total_size > MAX_EXPORT_BYTES:
        limit = f"{MAX_EXPORT_BYTES / 1e9:g} GB uncompressed"
        raise InputError(f"With {source}, the export exceeds the limit of {limit}. Use a shorter period.")


def _read_file(path: Path, total_size: int, notes: list[str]) -> tuple[list[History], int]:
    """Return the channels of `path`, and `total_size` plus its uncompressed bytes, or those of its table."""
    head = _read_head(path)
    if parse := next((parse for pattern, parse in FORMATS.items() if pattern.search(head)), None):
        content = io.BytesIO()
        with open_bytes(path) as stream:
            while block := stream.read(1 << 20):
                total_size += content.write(block)
                _check_size(total_size, path)
        content.seek(0)  # `read_text` would decompress the file twice more, to detect its encoding.
        text = io.TextIOWrapper(content, "ascii").read() if content.getvalue().isascii() else read_text(path)
        return parse(text, path.name, notes), total_size
    if re.match(r'[\s\[]*\{\s*"', head):
        raise InputError(f"{path} is JSON, but no export of the EPICS archiver. Save it as a CSV table.")
    table = read_sdds_table(path) if read_signature(path).startswith(b"SDDS") else read_table(path)
    total_size += 8 * table.size
    _check_size(total_size, path)
    return parse_table(table, path.name, notes), total_size


def _join_parts(all_parts: Sequence[History]) -> History:
    """Concatenate the histories of one channel. Where they overlap, they must agree."""
    parts = [part for part in all_parts if len(part.times)]
    if len(parts) < 2:
        return (parts or all_parts)[0]
    if len({(part.unit, describe_times(part.times)) for part in parts}) > 1:
        raise InputError(f"'{parts[0].name}' has different units or kinds of time. Pass one file at a time.")
    parts.sort(key=lambda part: part.times.min())
    times, values, end = [], [parts[0].values], parts[0].times.max()
    for previous, part in pairwise(parts):
        is_new, end = part.times > end, max(end, part.times.max())
        if not pd.Series(part.values[~is_new]).isin(previous.values).all():
            raise InputError(f"'{part.name}' has different histories of one period. Pass them separately.")
        times.append(part.times[is_new])
        values.append(part.values[is_new])
    disconnect_times = tuple(time for part in parts for time in part.disconnect_times)
    joined = {"times": parts[0].times.append(times), "values": np.concatenate(values)}
    return replace(parts[0], disconnect_times=disconnect_times, **joined)


def read_sdds_table(path: Path) -> pd.DataFrame:
    """Return the pages of `sddsmonitor` or `sddslogger` as one table, with `attrs["units"]`."""
    problem = f"{path} is damaged, or is not an SDDS file of columns"
    with wrap_errors(problem, "Copy it again.", (ValueError, LookupError)):
        pages = [rows for _, rows in read_sdds_pages(path)]
        table = pd.concat(pages, ignore_index=True)
    if len(pages) > 1 and not ("Time" in table and table["Time"].is_monotonic_increasing):
        raise InputError(f"{path} has {len(pages)} pages, but no column Time that continues. Use sddssplit.")
    return table.drop(columns=_BOOKKEEPING_COLUMNS, errors="ignore") if "Time" in table else table
