"""Archiver exports to aligned channels, against plain pandas scripts. Argument: the number of readings."""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import print_table
from dacli.readers.archivers.sources import read_signals

CHANNEL_COUNT = 200
PERIOD = "1s"


def simulate_readings(reading_count: int) -> dict[str, pd.Series]:
    """Return channels at 1 Hz, each with its own delay of up to 0.2 s and some jitter."""
    rng, count = np.random.default_rng(0), reading_count // CHANNEL_COUNT
    channels = {}
    for index in range(CHANNEL_COUNT):
        milliseconds = 1000 * np.arange(count) + rng.integers(200) + rng.integers(5, size=count)
        times = pd.Timestamp("2026-03-02").as_unit("ns") + pd.to_timedelta(milliseconds, "ms")
        channels[f"BPM{index:03}:X"] = pd.Series(rng.normal(size=count).round(6), times)
    return channels


def write_exports(channels: dict[str, pd.Series], directory: Path) -> None:
    (directory / "pvs").mkdir()
    pvs, blocks = [], []
    for name, values in channels.items():
        seconds, nanoseconds = np.divmod(values.index.asi8, 10**9)
        records = pd.DataFrame(
            {"secs": seconds, "val": values, "severity": 0, "status": 0, "nanos": nanoseconds}
        )
        records.to_csv(directory / "pvs" / f"{name}.csv", header=False, index=False)
        rows = records.reset_index(drop=True).to_json(orient="records")
        pvs.append(f'{{"meta": {{"name": "{name}"}}, "data": {rows}}}')
        blocks.append(
            f"VARIABLE: {name}\n\n{values.to_csv(index_label='Timestamp (UTC_TIME)', header=['Value'])}"
        )
    (directory / "pvs.json").write_text(f"[{','.join(pvs)}]")
    (directory / "timber.csv").write_text("\n".join(blocks))
    table = pd.concat(channels, names=["pv", "time"]).reset_index(name="value")
    table.to_csv(directory / "long.csv", index=False)
    labels = ["nxcals_variable_name", "nxcals_timestamp", "nxcals_value"]
    table.astype({"time": "int64"}).to_csv(directory / "nxcals.csv", header=labels, index=False)


def resample_channels(channels: dict[str, pd.Series]) -> pd.DataFrame:
    return pd.DataFrame({name: values.resample(PERIOD).last() for name, values in channels.items()}).ffill()


def convert_records(records: pd.DataFrame) -> pd.Series:
    times = pd.to_datetime(records["secs"] * 10**9 + records["nanos"])
    return records["val"].where(records["severity"] < 3).set_axis(times)


def load_pv_files(path: Path) -> pd.DataFrame:
    read = partial(pd.read_csv, names=["secs", "val", "severity", "status", "nanos"])
    return resample_channels({file.stem: convert_records(read(file)) for file in sorted(path.iterdir())})


def load_json(path: Path) -> pd.DataFrame:
    pvs = json.loads(path.read_text())
    return resample_channels({pv["meta"]["name"]: convert_records(pd.DataFrame(pv["data"])) for pv in pvs})


def load_timber(path: Path) -> pd.DataFrame:
    blocks = (block.split("\n", 1) for block in path.read_text().split("VARIABLE: ")[1:])
    read = partial(pd.read_csv, index_col=0, parse_dates=True)
    return resample_channels({name: read(StringIO(rows))["Value"] for name, rows in blocks})


def load_long_table(path: Path) -> pd.DataFrame:
    table = pd.read_csv(path, header=0, names=["pv", "time", "value"])
    table["time"] = pd.to_datetime(table["time"]).dt.floor(PERIOD)
    return table.pivot_table("value", "time", "pv", aggfunc="last").ffill()


SCRIPTS: dict[str, Callable[[Path], pd.DataFrame]] = {
    "pvs": load_pv_files,
    "pvs.json": load_json,
    "timber.csv": load_timber,
    "nxcals.csv": load_long_table,
    "long.csv": load_long_table,
}


def measure_cpu_time(function: Callable[[], object]) -> float:
    """Return the best of three, summed over threads."""
    times = []
    for _ in range(3):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def compare_readers(directory: Path) -> Iterator[list[object]]:
    for name, script in SCRIPTS.items():
        path = directory / name
        np.testing.assert_allclose(read_signals(path).values, script(path).T)
        seconds, script_seconds = (measure_cpu_time(partial(read, path)) for read in (read_signals, script))
        yield [name, seconds, script_seconds, script_seconds / seconds]


def main() -> None:
    reading_count = int(sys.argv[1]) if sys.argv[1:] else 4_000_000
    with tempfile.TemporaryDirectory() as directory:
        write_exports(simulate_readings(reading_count), Path(directory))
        header = ["Export", "dacli, CPU s", "pandas, CPU s", "Ratio"]
        print_table(f"{reading_count:,} readings", header, compare_readers(Path(directory)))


if __name__ == "__main__":
    main()
