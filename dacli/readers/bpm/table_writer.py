"""Replacing numeric cells of a table file, with the rest of the file preserved."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from dacli.arrays import Floats, Ints, find_changes
from dacli.errors import InputError
from dacli.files import open_bytes, read_signature, read_text
from dacli.readers.cells import MISSING_VALUES, is_number
from dacli.readers.layout import COMMENT_PREFIX, SPACED_CELL, WHITESPACE, detect_layout, split_line
from dacli.readers.table import FEATHER_MAGIC, PARQUET_MAGIC, ZIP_MAGIC

_HEAD_LINE_COUNT = 60


@dataclass(frozen=True)
class CellUpdates:
    """New values for cells of a table, in row order."""

    rows: Ints
    columns: Ints
    values: Floats

    @classmethod
    def from_changes(cls, old: Floats, new: Floats, rows: Ints, columns: Ints) -> Self:
        """Return the updates from `old` to `new`, two blocks at the table's `rows` and `columns`."""
        row_indices, column_indices = np.nonzero(find_changes(old, new))
        return cls(rows[row_indices], columns[column_indices], new[row_indices, column_indices])

    def apply_to_table(self, table: pd.DataFrame) -> pd.DataFrame:
        table = table.copy()
        for index in np.unique(self.columns):
            column, in_column = table.iloc[:, index], self.columns == index
            values = column.to_numpy(copy=True) if column.dtype.kind in "fO" else column.to_numpy(float)
            values[self.rows[in_column]] = self.values[in_column]
            table.isetitem(index, values)
        return table

    def apply_to_lines(
        self, lines: list[str], row_lines: Sequence[int], delimiter: str = WHITESPACE, decimal_mark: str = "."
    ) -> bytes:
        """Update `lines` in place, and return them as a file. Table row i is line `row_lines[i]`."""
        starts = np.flatnonzero(np.diff(self.rows, prepend=-1))
        for start, stop in zip(starts, [*starts[1:], len(self.rows)], strict=False):
            index = row_lines[self.rows[start]]
            cells = _split_cells(lines[index], delimiter)
            for column, value in zip(self.columns[start:stop], self.values[start:stop].tolist(), strict=True):
                cells += [""] * (column + 1 - len(cells))
                cells[column] = repr(value).replace("nan", "NaN").replace(".", decimal_mark)
            lines[index] = _join_cells(cells, delimiter)
        return "\n".join(lines).encode()


def _split_cells(line: str, delimiter: str) -> list[str]:
    return SPACED_CELL.findall(line) if delimiter == WHITESPACE else split_line(line, delimiter)


def _find_formulas(table: pd.DataFrame) -> dict[str, str]:
    """Map each label or cell that a spreadsheet would evaluate to its escaped form."""
    cells = {*table.columns, *table.select_dtypes(exclude="number").to_numpy().ravel()} - MISSING_VALUES
    texts = (cell for cell in cells if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")))
    return {text: f"'{text}" for text in texts if not is_number(text)}


def _escape_cell(cell: str, escapes: dict[str, str]) -> str:
    text = cell.strip(' "')
    return cell.replace(text, escapes.get(text, text))


def _join_cells(cells: list[str], delimiter: str) -> str:
    if delimiter == WHITESPACE:
        return " ".join(cells)
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="").writerow(cells)
    return text.getvalue()


def encode_csv(table: pd.DataFrame) -> bytes:
    """Return `table` without its index, and with formula-like text escaped."""
    escapes = _find_formulas(table)
    return str(table.rename(columns=escapes).replace(escapes).to_csv(index=False, na_rep="NaN")).encode()


def encode_table_file(path: Path | None, table: pd.DataFrame, updates: CellUpdates) -> bytes:
    """Return `table` with `updates` applied, in the format of the file it was read from, or else as CSV."""
    if path is None:
        return encode_csv(updates.apply_to_table(table))
    stream, signature = io.BytesIO(), read_signature(path)
    if signature.startswith((PARQUET_MAGIC, FEATHER_MAGIC)):
        is_parquet = signature.startswith(PARQUET_MAGIC)
        with open_bytes(path) as source:
            stored = pd.read_parquet(source) if is_parquet else pd.read_feather(source)
        index_levels = table.shape[1] - stored.shape[1]  # `read_table` made them the first columns.
        stored = replace(updates, columns=updates.columns - index_levels).apply_to_table(stored)
        (stored.to_parquet if is_parquet else stored.to_feather)(stream)
    elif signature.startswith(ZIP_MAGIC):
        has_header = table.columns.dtype.kind != "i"
        with pd.ExcelWriter(stream, "openpyxl") as writer:
            updates.apply_to_table(table).to_excel(writer, index=False, header=has_header, na_rep="NaN")
            for cell in chain.from_iterable(writer.book.active):
                if cell.data_type == "f":  # openpyxl takes any text that starts with = for a formula.
                    cell.data_type = "s"
    else:
        return _encode_delimited_file(path, table, updates)
    return stream.getvalue()


def _encode_delimited_file(path: Path, table: pd.DataFrame, updates: CellUpdates) -> bytes:
    lines = read_text(path).split("\n")
    non_empty_lines = [index for index, line in enumerate(lines) if line.strip(' \t,;|"')]
    content_lines = [index for index in non_empty_lines if not COMMENT_PREFIX.match(lines[index])]
    layout = detect_layout([f"{line}\n" for line in lines[: content_lines[:_HEAD_LINE_COUNT][-1] + 1]])
    preamble = set(lines[: layout.skipped_lines])
    row_lines = [i for i in content_lines if i >= layout.skipped_lines and lines[i] not in preamble]
    has_total_line = len(row_lines) == len(table) + 1 and "total" in lines[row_lines[-1]].lower()
    if len(row_lines) != len(table) and not has_total_line:
        raise InputError(f"{path.name} has {len(row_lines)} data lines for {len(table)} table rows.")
    # `read_table` drops empty columns on both sides, and a first column of row numbers.
    rows = [split_line(lines[index], layout.delimiter) for index in row_lines[:_HEAD_LINE_COUNT]]
    rows.append(layout.header or [])
    width = max(number for row in rows for number, cell in enumerate(row, 1) if cell.strip())
    updates = replace(updates, columns=updates.columns + max(width - table.shape[1], 0))
    if escapes := _find_formulas(table):
        for index in non_empty_lines:
            cells = _split_cells(lines[index], layout.delimiter)
            if (escaped := [_escape_cell(cell, escapes) for cell in cells]) != cells:
                lines[index] = _join_cells(escaped, layout.delimiter)
    default_mark = "," if layout.delimiter == ";" and "," in lines[row_lines[0]] else "."
    return updates.apply_to_lines(lines, row_lines, layout.delimiter, layout.decimal_mark or default_mark)
