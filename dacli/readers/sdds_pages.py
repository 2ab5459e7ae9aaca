"""The pages of an SDDS file with numeric columns. The `sdds` package reads only arrays, on one page."""

import re
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike, NDArray

from dacli.files import open_bytes

type Page = tuple[dict[str, Any], pd.DataFrame]
"""The parameters that have no fixed value, and the rows."""
type Fields = dict[str, str]
"""The SDDS type of each parameter or column, or the options of `&data`."""

_HEADER_END = re.compile(rb"&data\b[^&]*&end[^\n]*\n")
_COMMAND = re.compile(r"""&(\w+)((?:"[^"]*"|[^&"])*)&end""")
_FIELD = re.compile(r"""(\w+)\s*=\s*("[^"]*"|[^,\s]*)""")
_DTYPES = {"double": "f8", "float": "f4", "character": "S1"}
_DTYPES |= {"short": "i2", "ushort": "u2", "long": "i4", "ulong": "u4", "long64": "i8", "ulong64": "u8"}


def read_sdds_pages(path: Path) -> list[Page]:
    """Return the pages of a binary or ASCII file. A damaged one raises `ValueError` or `LookupError`."""
    with open_bytes(path) as stream:
        content = stream.read()
    if not (end := _HEADER_END.search(content)):
        raise ValueError("the header has no &data command")
    header, body = content[: end.end()].decode("latin-1"), content[end.end() :]
    commands = [(kind, dict(_FIELD.findall(fields))) for kind, fields in _COMMAND.findall(header)]
    if unsupported := {kind for kind, _ in commands} & {"array", "include"}:
        raise ValueError(f"&{min(unsupported)} is not supported")
    columns = {fields["name"]: fields for kind, fields in commands if kind == "column"}
    if texts := [name for name, fields in columns.items() if fields["type"] == "string"]:
        raise ValueError(f"the string column {texts[0]} is not supported; sddsconvert can delete it")
    parameters = {f["name"]: f["type"] for k, f in commands if k == "parameter" and "fixed_value" not in f}
    options = commands[-1][1] | ({"fixed_row_count": "1"} if "!# fixed-rowcount" in header else {})
    options |= {"endian": "big"} if "!# big-endian" in header else {}
    iter_pages = _iter_ascii_pages if options.get("mode") == "ascii" else _iter_binary_pages
    pages = list(iter_pages(body, parameters, {name: f["type"] for name, f in columns.items()}, options))
    for _, rows in pages:
        rows.attrs["units"] = {name: f["units"].strip('"') for name, f in columns.items() if "units" in f}
    return pages


def _iter_binary_pages(body: bytes, parameters: Fields, columns: Fields, options: Fields) -> Iterator[Page]:
    stream, byte_order = BytesIO(body), ">" if options.get("endian") == "big" else "<"
    row_dtype = np.dtype([(name, byte_order + _DTYPES[sdds_type]) for name, sdds_type in columns.items()])

    def read_array(dtype: DTypeLike, count: int) -> NDArray[Any]:
        if count < 0:
            raise ValueError(f"a length is {count}")
        return np.frombuffer(stream.read(count * np.dtype(dtype).itemsize), dtype, count)

    def read_scalar(sdds_type: str) -> Any:
        if sdds_type == "string":
            return read_array("S1", read_scalar("long")).tobytes().decode("latin-1")
        return read_array(byte_order + _DTYPES[sdds_type], 1).item()

    while stream.tell() < len(body):
        row_count = read_scalar("long")
        values = {name: read_scalar(sdds_type) for name, sdds_type in parameters.items()}
        if options.get("column_major_order", "0") != "0":
            rows: Any = {name: read_array(row_dtype[name], row_count) for name in columns}
        elif options.get("fixed_row_count", "0") != "0":  # A logger states more rows than it has written.
            rows = read_array(row_dtype, min(row_count, (len(body) - stream.tell()) // row_dtype.itemsize))
        else:
            rows = read_array(row_dtype, row_count)
        yield values, pd.DataFrame({name: rows[name].astype(float) for name in columns})


def _iter_ascii_pages(body: bytes, parameters: Fields, columns: Fields, options: Fields) -> Iterator[Page]:
    if options.get("no_row_counts", "0") != "0":
        raise ValueError("no_row_counts is not supported")
    lines = [line for line in map(str.strip, body.decode("latin-1").splitlines()) if line and line[0] != "!"]
    while lines:
        start, row_count = len(parameters) + 1, int(lines[len(parameters)])
        cells = [line.split() for line in lines[start : start + row_count]]
        if len(cells) != row_count or any(len(row) != len(columns) for row in cells):
            raise ValueError(f"a page does not have its {row_count} rows of {len(columns)} values")
        yield dict(zip(parameters, lines, strict=False)), pd.DataFrame(cells, columns=[*columns], dtype=float)
        lines = lines[start + row_count :]
