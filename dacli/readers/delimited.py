"""Parsing of the rows of delimited text.

pandas' C parser reads the rows. Only the columns that it leaves as text are parsed again in Python.
"""

import csv
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from dacli.errors import InputError
from dacli.readers.cells import MISSING_VALUES, is_number, parse_number, unescape_cell
from dacli.readers.layout import (
    COMMENT_PREFIX,
    TRAILING_COMMENT,
    WHITESPACE,
    TextLayout,
    detect_decimal_mark,
    detect_layout,
    is_name_column,
    read_head,
    split_line,
)

_COMMENT_LINE = re.compile(rf"^{COMMENT_PREFIX.pattern}.*", re.MULTILINE)
_BLOCK_CHARACTERS = 1 << 16
_MIN_CHUNKED_BYTES, _MAX_CHUNKED_COLUMNS, _CHUNK_ROWS = 100_000_000, 20, 500_000


def read_delimited(stream: TextIO, max_cells: int, path: Path | None = None) -> pd.DataFrame:
    """Read the table in a seekable `stream`, opened from `path`. Error messages omit the file's name."""
    try:
        layout = detect_layout(read_head(stream))
        source = path if path and _is_directly_parsable(path, layout, max_cells) else stream
        table = _parse_rows(source, layout, max_cells=max_cells)
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(_describe_parser_error(error)) from error
    if layout.delimiter == WHITESPACE and table[layout.column_count - 1].hasnans:
        _reject_short_rows(stream, layout)
    header = dict(enumerate(layout.header or ()))
    table = _drop_margins(_drop_empty_rows(table, stream, layout), header)
    # These may hold numbers in an unusual notation, or names that pandas took for missing values.
    columns = [
        column
        for column, dtype in zip(table.columns, table.dtypes, strict=True)
        if dtype.kind not in "iufb" or (is_name_column(header.get(column)) and table[column].hasnans)
    ]
    if columns:
        is_verbatim = all(pd.api.types.is_string_dtype(table[c]) and not table[c].hasnans for c in columns)
        texts = (table if is_verbatim else _parse_rows(stream, layout, text_columns=columns))[columns]
        table[columns] = _convert_text_columns(texts.reindex(table.index).fillna(""), header, layout)
    table = _label_columns(table, header).reset_index(drop=True)
    unit_pairs = zip(header.values(), layout.units, strict=False)
    if units := {label: unit for label, unit in unit_pairs if unit.strip("-")}:
        table.attrs["units"] = units
    return table


def check_cell_count(cell_count: int, max_cells: int) -> None:
    if cell_count > max_cells:
        raise InputError(f"its size exceeds the limit of {max_cells:,} values. Use a subset of it.")


class _DataLineFilter(io.TextIOBase):
    """A stream in which all but the data rows are blank, so that the parser's line numbers stay correct."""

    def __init__(self, stream: TextIO, layout: TextLayout, max_cells: int) -> None:
        stream.seek(0)
        self._stream, self._layout, self._max_cells, self._line_count = stream, layout, max_cells, 0
        preamble = [stream.readline() for _ in range(layout.skipped_lines)]
        self._pending_blanks, self._previous_block = "\n" * len(preamble), ""
        # Concatenated files repeat their header.
        self._header_lines = [line for line in preamble if re.search("[a-zA-Z]", line) and layout.header][-2:]

    def read(self, size: int | None = -1) -> str:
        block = self._stream.read(_BLOCK_CHARACTERS) + self._stream.readline()
        if "\0" in block:
            raise InputError("it contains null bytes, so it is damaged. Copy it again.")
        if self._max_cells and block.strip():
            self._line_count += block.count("\n")
            check_cell_count(self._line_count * self._layout.column_count, self._max_cells)
        if any(character in block for character in "#%/`"):
            block = _COMMENT_LINE.sub("", block)
        if "#" in block:
            block = "\n".join(map(self._strip_trailing_comment, block.split("\n")))
        for line in self._header_lines:
            if line in block:
                block = re.sub(f"^{re.escape(line)}", "\n", block, flags=re.MULTILINE)
        if not block.endswith("\n"):
            self._check_last_line(self._previous_block + block)
        blanks, self._pending_blanks, self._previous_block = self._pending_blanks, "", block
        return blanks + block

    def _strip_trailing_comment(self, line: str) -> str:
        """Remove a comment after the last cell. A # in an earlier cell is text."""
        if "#" not in line or not (comment := TRAILING_COMMENT.search(line)):
            return line
        row = line[: comment.end(1)]
        return row if len(split_line(row, self._layout.delimiter)) >= self._layout.column_count else line

    def _check_last_line(self, block: str) -> None:
        lines = block.rsplit("\n", 2)[-2:]
        widths = [len(split_line(line, self._layout.delimiter)) for line in lines]
        if lines[-1].strip(' \t,;"') and widths[-1] < widths[0]:
            fix = "Copy it again, or delete that line."
            raise InputError(f"it seems truncated: its last line has {widths[1]} of {widths[0]} cells. {fix}")


def _is_directly_parsable(path: Path, layout: TextLayout, max_cells: int) -> bool:
    """Return whether `_DataLineFilter` would change no data row. Given a path, pandas uses several cores."""
    if layout.skipped_lines > 1:
        return False
    with path.open("rb") as stream:
        header = stream.readline() if layout.skipped_lines else b""
        if b"\r" in header.rstrip() or header.count(b'"') % 2 or _needs_filter(header):
            return False
        line_count, last_block = 0, b""
        while block := stream.read(_BLOCK_CHARACTERS) + stream.readline():
            if _needs_filter(block) or (header and header.rstrip() in block):
                return False
            line_count, last_block = line_count + block.count(b"\n"), block
    return line_count * layout.column_count <= max_cells and last_block.endswith(b"\n")


def _needs_filter(block: bytes) -> bool:
    return not block.isascii() or any(character in block for character in b"#%/`\0")


def _parse_rows(
    source: TextIO | Path, layout: TextLayout, text_columns: Collection[int] = (), max_cells: int = 0
) -> pd.DataFrame:
    """Parse the data rows with pandas. The cells of `text_columns` stay text, even missing values."""
    columns = range(layout.column_count)
    na_values = dict.fromkeys(columns, MISSING_VALUES) | dict.fromkeys(text_columns, ())
    is_small = isinstance(source, Path) and source.stat().st_size < _MIN_CHUNKED_BYTES
    is_chunked = layout.column_count <= _MAX_CHUNKED_COLUMNS and not is_small
    # A column of mixed types is parsed again as text.
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        parsed = pd.read_csv(
            source if isinstance(source, Path) else _DataLineFilter(source, layout, max_cells),
            skiprows=layout.skipped_lines if isinstance(source, Path) else None,
            compression=None,
            sep=r"\s+" if layout.delimiter == WHITESPACE else layout.delimiter,
            decimal="," if layout.decimal_mark == "," != layout.delimiter else ".",
            header=None,
            names=columns,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=na_values if text_columns else MISSING_VALUES,
            dtype=dict.fromkeys(text_columns, str) or None,
            chunksize=_CHUNK_ROWS if is_chunked else None,
        )
        return _concatenate_chunks(parsed) if is_chunked else parsed


def _concatenate_chunks(chunks: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Grow each numeric column in place. `pd.concat` alone needs 2.6 times the table's memory."""
    columns: dict[int, list[Any]] = defaultdict(list)
    for chunk in chunks:
        for label, cells in chunk.items():
            parts = columns[label]
            if cells.dtype.kind not in "iuf":
                parts.append(cells.array)
            elif parts and parts[-1].dtype == cells.dtype:
                parts[-1].resize(len(parts[-1]) + len(cells), refcheck=False)
                parts[-1][-len(cells) :] = cells.to_numpy()
            else:
                parts.append(cells.to_numpy().copy())

    def join_parts(parts: list[Any]) -> pd.Series:
        series = [pd.Series(part, dtype=part.dtype, copy=False) for part in parts]
        return series[0] if len(series) == 1 else pd.concat(series, ignore_index=True)

    return pd.DataFrame({label: join_parts(columns.pop(label)) for label in list(columns)}, copy=False)


def _reject_short_rows(stream: TextIO, layout: TextLayout) -> None:
    """Reject rows with too few cells: whitespace cannot delimit an empty cell, so later ones would shift."""
    stream.seek(0)
    for number, line in enumerate(islice(stream, layout.skipped_lines, None), layout.skipped_lines + 1):
        if 0 < (cell_count := len(line.split())) < layout.column_count and not COMMENT_PREFIX.match(line):
            fix = "Fix or delete that line. In a space-delimited file, write nan for an empty cell."
            raise InputError(f"line {number} has {cell_count} cells; expected {layout.column_count}. {fix}")


def _describe_parser_error(error: Exception) -> str:
    # pandas raises one exception type, so only its message identifies the cause.
    if match := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
        return f"line {match[2]} has {match[3]} cells; expected {match[1]}. Fix or delete that line."
    if "EOF inside string" in str(error):
        return "a quotation mark is never closed. The file may be truncated."
    return f"it is not a table ({str(error).strip()})."


def _drop_empty_rows(table: pd.DataFrame, stream: TextIO, layout: TextLayout) -> pd.DataFrame:
    """Drop rows that consist of delimiters. A row of explicit missing values, such as nan, is kept."""
    is_empty = table[0].isna().to_numpy(copy=True)
    if is_empty.any():
        is_empty[is_empty] = table[is_empty].isna().all(axis=1)
    if is_empty.any():
        is_empty &= (_parse_rows(stream, layout, text_columns={0})[0].fillna("") == "").to_numpy()
    return table.drop(index=table.index[is_empty]) if is_empty.any() else table


def _drop_margins(table: pd.DataFrame, header: dict[int, str]) -> pd.DataFrame:
    """Drop what spreadsheets add around a table: empty outer columns, and a last row of totals."""
    for edge in (-1, 0):
        while len(table) and table.shape[1] > 1 and not header.get(table.columns[edge]):
            if not pd.isna(table.iat[0, edge]) or table.iloc[:, edge].notna().any():
                break
            table = table.drop(columns=table.columns[edge])
    has_total = len(table) and str(table.iat[-1, 0]).strip(": ").lower() in ("total", "grand total", "sum")
    return table.drop(index=table.index[-1]) if has_total else table


def _convert_text_columns(texts: pd.DataFrame, header: dict[int, str], layout: TextLayout) -> pd.DataFrame:
    """Convert columns in which every cell is a number, and unescape the rest. Parse distinct cells once."""
    codes, cells, numbers, converted = {}, {}, {}, {}
    for column, text in texts.items():
        first, stripped = "".join(text[:1]).strip(), text.str.strip()
        if first not in MISSING_VALUES and not is_number(first) and not stripped.str.startswith("'").any():
            converted[column] = stripped.mask(stripped == "")  # Timestamps are too many to parse in Python.
            continue
        codes[column], distinct = pd.factorize(text)
        cells[column] = [unescape_cell(cell) for cell in distinct.tolist()]
        missing = {""} if is_name_column(header.get(column)) else MISSING_VALUES
        present = [cell for cell in cells[column] if cell not in missing]
        if all(map(is_number, present)):
            numbers[column] = present
    mark = layout.decimal_mark or detect_decimal_mark(chain(*numbers.values()), layout.delimiter) or "."
    for column in cells:
        values: list[Any] = [cell or None for cell in cells[column]]
        if column in numbers and all(is_number(cell, mark) for cell in numbers[column]):
            values = [np.nan if c in MISSING_VALUES else parse_number(c, mark) for c in cells[column]]
        converted[column] = pd.Series(values).array.take(codes[column])
    return pd.DataFrame(converted, index=texts.index)[texts.columns]


def _label_columns(table: pd.DataFrame, header: dict[int, str]) -> pd.DataFrame:
    if not header:
        return table.set_axis(pd.RangeIndex(table.shape[1]), axis="columns")
    if table.columns[-1] not in header:
        row = int(table.iloc[:, -1].notna().argmax()) + 1
        raise InputError(f"row {row} has more cells than the header has names. Fix or delete that row.")
    first = table.columns[0]
    if not header.get(first) and table.shape[1] > 1 and table[first].dtype.kind in "iu":
        del table[first]  # The row index that pandas and R write.
    return table.set_axis([header.get(column) or i for i, column in enumerate(table.columns)], axis="columns")
