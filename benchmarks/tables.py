"""Time and peak memory of `read_table`, compared with plain `pandas.read_csv`."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv

from benchmarks.harness import measure_call, measure_process, print_table
from dacli.readers.table import read_table

# Name, rows, columns, whether there is a header, and whether the first column holds names.
SHAPES = (
    ("6600 × 520, header", 6600, 520, True, False),
    ("6600 × 520, bare", 6600, 520, False, False),
    ("520 × 6600, header and names", 520, 6600, True, True),
    ("520 × 6600, names", 520, 6600, False, True),
    ("520 × 6600, bare", 520, 6600, False, False),
    ("100,000 × 200, header", 100_000, 200, True, False),
)


def write_csv(path: Path, rows: int, columns: int, header: bool, names: bool) -> None:
    values = np.random.default_rng(0).normal(size=(columns, rows)).round(6)
    table = {"name": [f"BPM.{row}" for row in range(rows)]} if names else {}
    table |= {f"c{index}": column for index, column in enumerate(values)}
    pyarrow.csv.write_csv(pyarrow.table(table), path, pyarrow.csv.WriteOptions(include_header=header))


def measure_peak_megabytes(code: str) -> int:
    return round(measure_process([sys.executable, "-c", code], repeats=1, cores=1).megabytes)


def measure_shapes(path: Path) -> Iterator[list[object]]:
    for name, rows, columns, header, names in SHAPES:
        write_csv(path, rows, columns, header, names)
        header_row = 0 if header else None
        assert read_table(path).shape == (rows, columns + names)
        dacli_seconds = measure_call(partial(read_table, path))
        pandas_seconds = measure_call(partial(pd.read_csv, path, header=header_row))
        yield [
            name,
            dacli_seconds,
            pandas_seconds,
            dacli_seconds / pandas_seconds,
            measure_peak_megabytes(f"from dacli.readers.table import read_table; read_table({str(path)!r})"),
            measure_peak_megabytes(f"import pandas; pandas.read_csv({str(path)!r}, header={header_row})"),
        ]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        header = ["Table", "dacli, s", "read_csv, s", "Ratio", "dacli, MB", "read_csv, MB"]
        print_table("Reading a CSV file", header, measure_shapes(Path(directory) / "table.csv"))


if __name__ == "__main__":
    main()
