"""The whole `dacli track` process on seeds of the HL-LHC, against Xsuite's full scan on the same cores.

python -m benchmarks.collider CACHE_DIRECTORY [--seeds 6] [--until 100000]

The reference is a full scan on the native engine, which takes over a core-hour and is cached. The time of
Xsuite's full scan is not measured: it is that scan's particle-turns at the speed that Xsuite has in this run.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from multiprocessing import Barrier, Pool
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import cpu_count

from benchmarks.harness import DACLI, get_reference_directory, measure_process, print_table
from dacli.tracking.native.cpu import track_particles
from dacli.tracking.native.program import Program

EMITTANCE, DELTA = 2.5e-6, 2.7e-4
SCAN_FLAGS = "--angles=5", "--amplitudes=9:18:0.1", f"--emittance={EMITTANCE}", f"--delta={DELTA}"
SPEED_PARTICLE_COUNT, SPEED_TURN_COUNT = 32, 500


def write_seeds(directory: Path, seed_count: int) -> None:
    """Write `hllhc_errors` without crab cavities. From seed 2, orders 3 and up vary by a random 25%."""
    text = gzip.decompress((get_reference_directory() / "lattices/hllhc_errors.json.gz").read_bytes())
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(1, seed_count + 1):
        content, generator = json.loads(text), np.random.default_rng(seed)
        for element in content["elements"].values():
            element.pop("crab_voltage", None)
            for name in ("knl", "ksl"):
                if seed > 1 and name in element:
                    errors = element[name][3:]
                    element[name][3:] = (errors * generator.normal(1, 0.25, len(errors))).tolist()
        (directory / f"seed_{seed}.json").write_text(json.dumps(content))


def read_summary(run_directory: Path) -> dict:
    file = run_directory / "summary.json"
    return json.loads(file.read_text()) if file.exists() else {}


def read_seed_da(run_directory: Path) -> pd.Series:
    return pd.read_csv(run_directory / "seeds.csv", index_col="seed")["final_da"]


def complete_full_scan(command: list[str], run_directory: Path) -> None:
    """Run the reference scan, or resume it, unless it is finished."""
    if read_summary(run_directory).get("status") != "finished":
        flag = "--resume" if run_directory.exists() else "--out"
        subprocess.run([*command, "--budget=1", "--no-plots", flag, run_directory], check=True)


def set_barrier(barrier) -> None:
    global _barrier
    _barrier = barrier


def measure_xsuite_rates(file: Path) -> list[float]:
    """Return particle-turns per second on the plain and the optimised line, while all cores track."""
    import xtrack as xt

    xt.settings.print_mode = "suppress"
    line, rates = xt.load(file), []
    amplitudes = np.linspace(5, 7, SPEED_PARTICLE_COUNT)  # Inside the aperture.
    start = line.build_particles(
        x_norm=amplitudes, y_norm=amplitudes, delta=DELTA, nemitt_x=EMITTANCE, nemitt_y=EMITTANCE
    )
    for is_optimized in False, True:
        if is_optimized:
            line.optimize_for_tracking(verbose=False)
        line.track(start.copy())  # Loads the kernel.
        particles = start.copy()
        _barrier.wait()
        start_time = time.perf_counter()
        line.track(particles, num_turns=SPEED_TURN_COUNT)
        rates.append(particles.at_turn.sum() / (time.perf_counter() - start_time))
        _barrier.wait()
    return rates


def compare_with_full_scan(cache_directory: Path, seed_count: int, until: int) -> None:
    line_directory, full_directory = cache_directory / "lines", cache_directory / "full"
    if not line_directory.exists():
        write_seeds(line_directory, seed_count)
    command = [*DACLI, "track", str(line_directory), f"--until={until}", *SCAN_FLAGS]
    complete_full_scan(command, full_directory)
    full, full_da = read_summary(full_directory), read_seed_da(full_directory)
    if (len(full_da), full["final_turn"]) != (seed_count, until):
        sys.exit(f"{cache_directory} holds a scan with other --seeds or --until. Use a new directory.")

    # numba compiles the kernel once per installation, which is not part of a run.
    track_particles(Program(np.empty(0), 1.0, 1.0), np.empty((0, 6)), 1)
    with tempfile.TemporaryDirectory() as directory:
        seconds = measure_process([*command, "--out", directory], repeats=1).seconds
        planned, errors = read_summary(Path(directory)), abs(read_seed_da(Path(directory)) - full_da)
    core_count = cpu_count()
    with Pool(core_count, set_barrier, [Barrier(core_count)]) as pool:
        rates = pool.map(measure_xsuite_rates, [line_directory / "seed_1.json"] * core_count, chunksize=1)
    plain_seconds, optimized_seconds = full["particle_turns"] / np.sum(rates, axis=0)

    def compute_error(key: str) -> float:
        return float(abs(planned[key]["da"] - full[key]["da"]))

    rows = {
        "dacli track, whole process, s": round(seconds),
        "Of that, tracking time per core, s": round(planned["tracking_seconds"] / core_count),
        "Share of the full scan": f"{planned['particle_turns'] / full['particle_turns']:.1%}",
        "Xsuite's full scan, from its speed, s": round(plain_seconds),
        "Times as fast": plain_seconds / seconds,
        "Times as fast, after optimize_for_tracking": optimized_seconds / seconds,
        "Mean error of a seed's DA, σ": errors.mean(),
        "Worst error of a seed's DA, σ": errors.max(),
        "Error of the lowest seed's DA, σ": compute_error("minimum"),
        "Error of the minimum over seeds and angles, σ": compute_error("minimum_over_angles"),
    }
    title = f"{seed_count} seeds of `hllhc_errors` to turn {until:,}, on {core_count} cores"
    print_table(title, ["Figure", "Value"], rows.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--until", type=int, default=100_000)
    arguments = parser.parse_args()
    compare_with_full_scan(arguments.cache_directory.resolve(), arguments.seeds, arguments.until)
