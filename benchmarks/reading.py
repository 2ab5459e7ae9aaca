"""Reading of raw tracking output: a SixTrack tree, 20 million particles, and detection of stopped jobs.

Name the parts to run, as in `python -m benchmarks.reading studies tree memory stops`. All run by default.
"""

import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness import DACLI, get_reference_directory, measure_call, measure_process, print_table
from dacli.readers.aperture.study import read_study

SEEDS = 60
READ_STUDY = "import sys; from dacli.readers.aperture.study import read_study; read_study(sys.argv[1])"
LOADTXT = """
import glob, sys, numpy
for file in glob.glob(sys.argv[1] + "/*/*/simul/*/*_*/e*/*/fort.10.gz"):
    numpy.loadtxt(file)
"""
STUDIES = ("ring_59_angles", "ring_octupoles", "ring_beam_beam", "ring_tune_scan")
HELD_OUT_STUDIES = ("ring_11_angles", "ring_strong_beam_beam")
"""Not used to choose the per-ray thresholds."""


def benchmark_tree(directory: Path) -> None:
    with tarfile.open(get_reference_directory() / "da" / "hllhc_track.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    [study] = (directory / "track").iterdir()
    for seed in range(3, SEEDS + 1):
        shutil.copytree(study / str(2 - seed % 2), study / str(seed))
    commands = {
        "read_study": [sys.executable, "-c", READ_STUDY, study.parent],
        "dacli curves --no-plots": [*DACLI, "curves", study.parent, "--no-plots"],
        "A loop of numpy.loadtxt": [sys.executable, "-c", LOADTXT, study.parent],
    }
    rows = ([name, *measure_times(command)] for name, command in commands.items())
    print_table(f"A tree of {SEEDS} seeds", ["Whole process", "s", "CPU s"], rows)


def measure_times(command: list[object], repeats: int = 3) -> tuple[float, float]:
    """Return the best wall time of `command`, and its mean CPU time over all threads."""
    start, seconds, end = os.times(), measure_process(command, repeats).seconds, os.times()
    cpu_seconds = end.children_user + end.children_system - start.children_user - start.children_system
    return seconds, cpu_seconds / repeats


def make_particles(angles: int = 167, amplitudes: int = 2000, seeds: int = SEEDS) -> pyarrow.Table:
    """Return a table in which survival is a noisy power law of the amplitude."""
    seed, angle, amplitude = np.meshgrid(
        np.arange(1, seeds + 1),
        (90 * np.arange(1, angles + 1) / (angles + 1)).round(6),
        (0.01 * np.arange(1, amplitudes + 1)).round(2),
        indexing="ij",
    )
    scatter = np.random.default_rng(0).normal(size=seed.shape)
    turns = np.minimum(1e5 * (12 / amplitude) ** 14 * np.exp(scatter), 1e5).astype(int)
    columns = {"seed": seed, "angle": angle, "amplitude": amplitude, "turns": turns}
    return pyarrow.table({name: values.ravel() for name, values in columns.items()})


def make_tune_scan() -> pyarrow.Table:
    """Return 20 million particles: 100 seeds at each of 5 × 4 working points."""
    table = make_particles(angles=20, amplitudes=500, seeds=2000)
    point, seed = np.divmod(table["seed"].to_numpy() - 1, 100)
    labels = {"seed": seed + 1, "qx": 62.3 + 0.002 * (point % 5), "qy": 60.3 + 0.002 * (point // 5)}
    return pyarrow.table(labels | {name: table[name] for name in ("angle", "amplitude", "turns")})


def benchmark_memory(directory: Path) -> None:
    table = make_particles()
    pyarrow.parquet.write_table(table, directory / "study.parquet")
    pyarrow.csv.write_csv(table, directory / "study.csv")
    shuffled = table.take(np.random.default_rng(0).permutation(len(table)))
    pyarrow.parquet.write_table(shuffled, directory / "shuffled.parquet")
    pyarrow.parquet.write_table(scan := make_tune_scan(), directory / "scan.parquet")
    pyarrow.csv.write_csv(scan, directory / "scan.csv")
    names = ("study.parquet", "study.csv", "shuffled.parquet", "scan.parquet", "scan.csv")
    costs = (measure_process([*DACLI, "curves", directory / name], repeats=1) for name in names)
    rows = (
        [name, cost.seconds, cost.megabytes * 2**20 / 1e9] for name, cost in zip(names, costs, strict=True)
    )
    print_table("20 million particles through dacli curves", ["File", "s", "Peak GB"], rows)


def evaluate_stop_detection(names: tuple[str, ...]) -> Iterator[list[object]]:
    """Stop 2% of the 30-amplitude jobs at random turns from 300 to 100,000, and count the errors."""
    for name in names:
        table = pd.read_parquet(get_reference_directory() / "da" / f"{name}.parquet")
        rays = read_study(table).rays
        false_stops = int((rays.exists & ~rays.lost & (rays.turns < rays.max_turn)).sum())
        rng = np.random.default_rng(0)
        job = np.arange(len(table)) // 30
        ends = np.exp(rng.uniform(np.log(300), np.log(1e5), job[-1] + 1)).astype(int)
        end = np.where(rng.random(len(ends)) < 0.02, ends, 10**9)[job]
        stopped = read_study(table.assign(turns=np.minimum(table["turns"], end))).rays
        is_stopped = stopped.turns < rays.turns
        is_too_low = stopped.bounds(rays.max_turn)[1] < rays.bounds(rays.max_turn)[1]
        stopped_ray_count, miss_rate = (
            int(is_stopped.any(axis=1).sum()),
            float(stopped.lost[is_stopped].mean()),
        )
        yield [
            name,
            int(rays.lost.sum()),
            false_stops,
            f"{miss_rate:.1%}",
            stopped_ray_count,
            int(is_too_low.sum()),
        ]


def benchmark_stops(_: Path) -> None:
    header = ["Study", "Losses", "Taken for stops", "Stops taken for losses", "Rays cut", "Bounds too low"]
    print_table("Stopped jobs in tables with no turn_max", header, evaluate_stop_detection(STUDIES))
    print_table(
        "The same, for studies that were set aside", header, evaluate_stop_detection(HELD_OUT_STUDIES)
    )


def benchmark_studies(_: Path) -> None:
    paths = [
        get_reference_directory() / "da" / name
        for name in ("lhc_b1", "hllhc", "henon.csv.gz", "ring_59_angles.parquet")
    ]
    rows = ([path.name, round(1000 * measure_call(partial(read_study, path), repeats=5))] for path in paths)
    print_table("From files to a Study, imports aside", ["Study", "ms"], rows)


def main() -> None:
    for benchmark in (benchmark_studies, benchmark_tree, benchmark_memory, benchmark_stops):
        if benchmark.__name__.removeprefix("benchmark_") in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as directory:
                benchmark(Path(directory))


if __name__ == "__main__":
    main()
