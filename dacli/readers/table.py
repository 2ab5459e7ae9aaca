"""The table reader for delimited text, Excel workbooks, Parquet, Feather and TFS, identified by content."""

import csv
import io
import json
import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pandas as pd

from dacli.errors import InputError, wrap_errors
from dacli.files import open_bytes, open_text, read_signature, read_text, reject_binary_file
from dacli.formatting import format_list
from dacli.limits import MAX_SAMPLE_VALUES
from dacli.readers.cells import normalize_label
from dacli.readers.delimited import check_cell_count, read_delimited
from dacli.readers.layout import COMMENT_PREFIX, SPACED_CELL
from dacli.readers.units import split_unit

PARQUET_MAGIC, FEATHER_MAGIC, ZIP_MAGIC = b"PAR1", b"ARROW1", b"PK\x03\x04"
_BLOCK_BYTES = 1 << 18
_MAX_GZIP_RATIO = 1032
_MAX_SHEET_SPARSITY = 1000
"""Empty cells per filled cell. A sparser sheet has a stray cell far from its table."""
_HEAD_LENGTH = 1 << 16
_TFS_HEADER = re.compile(r"^\s*\*\s.*\n\s*\$\s+%", re.MULTILINE)


class EmptyTableError(InputError):
    """A table has at most a header, like the output of a failed job."""


def read_table(path: Path, max_cells: int = MAX_SAMPLE_VALUES) -> pd.DataFrame:
    """Read a table, with its columns labelled by the header or, if there is none, by position.

    A row of units below the header becomes `attrs["units"]`, keyed by label. A table with more than
    `max_cells` cells is rejected before it is loaded.
    """
    signature = read_signature(path)
    with open_bytes(path) as stream, _prefix_errors(path):
        if signature.startswith((PARQUET_MAGIC, FEATHER_MAGIC)):
            return _validate_table(_read_arrow(stream, signature.startswith(PARQUET_MAGIC), max_cells))
        if signature.startswith(ZIP_MAGIC) and _may_be_workbook(stream):
            return _read_text_table(_convert_workbook(stream, max_cells), max_cells)
    reject_binary_file(path)
    with open_bytes(path) as stream, _prefix_errors(path):
        _check_text_size(stream, max_cells)
    with open_text(path) as text, _prefix_errors(path):
        return _read_text_table(text, max_cells, Path(path))


def load_table(source: Path | str | pd.DataFrame) -> pd.DataFrame:
    """Return a TFS file, any other table file, or a data frame as a table.

    A data frame's index becomes the first columns, unless it only numbers the rows.
    """
    if not isinstance(source, pd.DataFrame):
        path = Path(source)
        if is_tfs(read_text_head(path)):
            return parse_tfs(read_text(path).split("\n"), path)
        return read_table(path)
    table = pd.DataFrame(source)
    if isinstance(table.columns, pd.MultiIndex):
        table = table.set_axis([" ".join(map(str, label)) for label in table.columns], axis=1)
    if table.index.nlevels > 1:  # Unnamed levels may still hold BPMs and planes.
        table = table.rename_axis([name or f"Unnamed: {i}" for i, name in enumerate(table.index.names)])
    elif table.index.name is None and table.index.dtype.kind == "O":
        table = table.rename_axis("Unnamed: 0")
    return normalize_frame(table)


def read_text_head(path: Path) -> str:
    """Return the start of a text file, or "" for a binary table."""
    if read_signature(path).startswith((PARQUET_MAGIC, FEATHER_MAGIC, ZIP_MAGIC)):
        return ""
    with open_text(path) as stream:
        return stream.read(_HEAD_LENGTH)


def normalize_frame(frame: pd.DataFrame, name: str = "the data frame") -> pd.DataFrame:
    """Return `frame` as `read_table` would read its Parquet file: index as columns, and `attrs` kept."""
    with _prefix_errors(name):
        return _validate_table(_move_index_to_columns(frame))


def find_column(labels: Iterable[Any], *names: str) -> str | None:
    """Return the label of the first of `names` in `labels`, ignoring case, spacing and a bracketed unit."""
    texts = [label for label in labels if isinstance(label, str)][::-1]  # The first duplicate wins.
    bracketed = (label for label in texts if label.endswith(("]", ")")))
    by_key = {normalize_label(split_unit(label)[0]): label for label in bracketed}
    by_key |= {normalize_label(label): label for label in texts}
    matches = (name if name in texts else by_key.get(normalize_label(name)) for name in names)
    return next((label for label in matches if label is not None), None)


@contextmanager
def _prefix_errors(source: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"Cannot read {source}: {error}") from error


def _read_text_table(text: TextIO, max_cells: int, path: Path | None = None) -> pd.DataFrame:
    try:
        return _validate_table(read_delimited(text, max_cells, path))
    except InputError as error:
        text.seek(0)
        lines = (line for line in text if line.strip() and not COMMENT_PREFIX.match(line))
        if len(list(islice(lines, 2))) < 2:
            raise EmptyTableError(str(error)) from error
        raise


def _validate_table(table: pd.DataFrame) -> pd.DataFrame:
    if table.empty:
        raise EmptyTableError("it has no rows of data.")
    if not table.columns.is_unique:
        duplicates = list(table.columns[table.columns.duplicated(keep=False)].unique())
        raise InputError(f"its header repeats {format_list(duplicates)}. Give each column a unique name.")
    return table


def _check_text_size(stream: BinaryIO, max_cells: int) -> None:
    """Count cells without parsing, until they exceed `max_cells` or extrapolate to under half of it."""
    file_size, cell_count = os.fstat(stream.fileno()).st_size, 0
    while file_size * _MAX_GZIP_RATIO > max_cells and (block := stream.read(_BLOCK_BYTES)):
        delimiter_count = max((block.count(byte) for byte in b",;\t|" if byte in block), default=0)
        cell_count += block.count(b"\n") + delimiter_count if delimiter_count else len(block.split())
        check_cell_count(cell_count, max_cells)
        counted_bytes = os.lseek(stream.fileno(), 0, os.SEEK_CUR) - _BLOCK_BYTES  # Minus the read buffers.
        if cell_count < counted_bytes / file_size * max_cells / 2:
            return


def _read_arrow(stream: BinaryIO, is_parquet: bool, max_cells: int) -> pd.DataFrame:
    from pyarrow import Table, ipc, parquet

    format_name = "Parquet" if is_parquet else "Feather"
    with wrap_errors(f"it is a damaged or truncated {format_name} file", "Copy it again."):
        if is_parquet:  # pandas.read_parquet would import pyarrow.dataset, which is slow.
            file = parquet.ParquetFile(stream)
            check_cell_count(file.metadata.num_rows * file.metadata.num_columns, max_cells)
            content = file.read()
        else:
            reader, batches, row_count = ipc.open_file(stream), [], 0
            for batch in map(reader.get_batch, range(reader.num_record_batches)):
                batches.append(batch)
                row_count += len(batch)
                check_cell_count(row_count * batch.num_columns, max_cells)
            content = Table.from_batches(batches, reader.schema)
        attrs = json.loads((content.schema.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
        table = content.to_pandas(self_destruct=True, split_blocks=content.num_columns < 100)
    table.attrs = attrs or table.attrs
    return _move_index_to_columns(table)


def _move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn index levels into columns, unless they are row numbers or duplicate a column."""
    index, table = frame.index, frame.reset_index(drop=True)
    for level in reversed(range(index.nlevels)):
        name = index.names[level]
        is_row_number = name is None and (index.nlevels > 1 or index.dtype.kind in "iuf")
        if not is_row_number and (label := "index" if name is None else name) not in table.columns:
            table.insert(0, label, index.get_level_values(level))
    if list(table.columns) != list(range(table.shape[1])):
        table.columns = [str(label).strip() for label in table.columns]
    return table


def _may_be_workbook(stream: BinaryIO) -> bool:
    try:
        return any(name.startswith("xl/") for name in zipfile.ZipFile(stream).namelist())
    except zipfile.BadZipFile:
        return True


def _convert_workbook(stream: BinaryIO, max_cells: int) -> io.StringIO:
    """Return the visible sheet that holds the table, as CSV. Sheets of notes are skipped."""
    import openpyxl

    with (
        wrap_errors("it is a damaged workbook or zip archive", "Copy it again."),
        warnings.catch_warnings(action="ignore"),  # They concern styles and extensions, not values.
    ):
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        visible_sheets = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
        sheets = {sheet.title: _convert_sheet(sheet, max_cells) for sheet in visible_sheets}
    # A cover sheet may hold a few numbers too.
    max_count = max((number_count for _, number_count in sheets.values()), default=0)
    titles = [title for title, (_, number_count) in sheets.items() if 10 * number_count > max_count]
    if len(titles) > 1:
        raise InputError(f"it has tables on several sheets: {format_list(titles)}. Save one separately.")
    return io.StringIO(max((sheets[title][0] for title in titles or sheets), key=len, default=""))


def _convert_sheet(sheet: Any, max_cells: int) -> tuple[str, int]:
    """Return `sheet` as CSV, and the number of its numeric cells."""
    from openpyxl.utils import get_column_letter

    sheet.reset_dimensions()  # Some programs record wrong dimensions.
    rows: dict[int, tuple[Any, ...]] = {}
    width = filled_count = 0
    for row_number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        if columns := [column for column, cell in enumerate(row, 1) if cell is not None]:
            rows[row_number] = row[: columns[-1]]
            width, filled_count = max(width, columns[-1]), filled_count + len(columns)
            if row_number * width > _MAX_SHEET_SPARSITY * (filled_count + _MAX_SHEET_SPARSITY):
                cell = f"{get_column_letter(columns[-1])}{row_number}"
                raise InputError(f"cell {cell} of sheet '{sheet.title}' is far outside the table. Delete it.")
            check_cell_count(len(rows) * width, max_cells)
    text = io.StringIO()
    lines = (rows.get(row_number, ()) for row_number in range(1, max(rows, default=0) + 1))
    csv.writer(text, lineterminator="\n").writerows([*row, *[None] * (width - len(row))] for row in lines)
    return text.getvalue(), sum(isinstance(cell, int | float) for row in rows.values() for cell in row)


def is_tfs(text: str) -> bool:
    return bool(_TFS_HEADER.search(text))


def parse_tfs(lines: Sequence[str], path: Path) -> pd.DataFrame:
    """Return the table, indexed by each row's zero-based line number.

    tfs-pandas opens only uncompressed UTF-8 files, and fails on comments such as PTC's `#segment` lines,
    so it is given a copy with only the column names, the types and the rows.
    """
    import tfs

    indices = [index for index, line in enumerate(lines) if line.lstrip()[:1] not in ("", "#", "@")]
    body = [lines[index] for index in indices]
    if len(body) < 3 or len(SPACED_CELL.findall(body[-1])) < len(SPACED_CELL.findall(body[0])) - 1:
        raise InputError(f"{path} is truncated: its last row is missing or incomplete. Copy it again.")
    error_types = (tfs.TfsFormatError, ValueError, TypeError, OverflowError)
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        copy = Path(directory, "table.tfs")
        copy.write_text("\n".join(body), "utf-8")
        with wrap_errors(f"{path} is a damaged TFS table", "Fix it or copy it again.", error_types):
            table = pd.DataFrame(tfs.read(copy))
            return table.reset_index(drop=isinstance(table.index, pd.RangeIndex)).set_axis(indices[2:])
