"""Writing a data frame as CSV, with text escaped so that no spreadsheet evaluates it."""

import csv
import io
import re
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv

# A spreadsheet runs a cell with this prefix as a formula, unless it is a plain number.
_FORMULA = re.compile(r"(?![-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)[-=+@\t\r]")
# Unquoted, a row that starts with a comment sign would be skipped when it is read again.
_NEEDS_QUOTES = re.compile(r'[",\r\n]|^[#%/`]')


def write_csv(table: pd.DataFrame, stream: BinaryIO) -> None:
    """Write `table` without its index. Arrow formats numbers ten times as fast as pandas."""
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(map(_escape_cell, table.columns))
    stream.write(header.getvalue().encode())
    columns, needs_quotes = [], False
    for _, column in table.items():
        if column.dtype.kind in "biuf":
            columns.append(pyarrow.array(column, from_pandas=True))
            continue
        codes, values = column.factorize()
        cells = [_escape_cell(value) for value in values]
        needs_quotes |= any(map(_NEEDS_QUOTES.search, cells))
        columns.append(pyarrow.array(cells, pyarrow.string()).take(pyarrow.array(codes, mask=codes < 0)))
    options = pyarrow.csv.WriteOptions(
        include_header=False, quoting_style="needed" if needs_quotes else "none"
    )
    pyarrow.csv.write_csv(pyarrow.table(columns, names=list(map(str, table.columns))), stream, options)


def _escape_cell(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    text = str(value).encode(errors="replace").decode()
    return f"'{text}" if _FORMULA.match(text) else text
