"""omc3's optics analysis of faulty kicks, with and without dacli before it: python -m benchmarks.handover

Faults are injected into three measured LHC kicks. The reference is omc3's analysis of the unmodified kicks.
"""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import tfs

from benchmarks.harness import DACLI, get_reference_directory, print_table
from dacli.bpm.kick import Kick
from dacli.readers.bpm.kicks import read_recording, rewrite_recording

# A coarser spectrum than omc3's default is sufficient for 250 turns, and much faster.
OPTICS_FLAGS = (
    "--optics --accel generic --compensation none --three_bpm_method --coupling_method 0 --turn_bits 14"
)
COUNT_PER_FAULT = 4
LARGE_ERROR_DEGREES = 10


def inject_faults(kicks: list[Kick], ring_order: list[str], seed: int) -> list[Kick]:
    """Add to each plane BPMs with reversed polarity, a turn early, a turn late, and swapped in pairs."""
    rng, faulty = np.random.default_rng(seed), []
    for kick in kicks:
        rows = np.array([kick.names.index(name) for name in ring_order if name in kick.names])
        indices = 2 * rng.choice(len(rows) // 2, (4, COUNT_PER_FAULT), replace=False)
        (reversed_, early, late, swapped), partners = rows[indices], rows[indices[-1] + 1]
        readings = kick.readings.copy()
        readings[reversed_] *= -1
        readings[early, :-1], readings[late, 1:] = kick.readings[early, 1:], kick.readings[late, :-1]
        readings[swapped], readings[partners] = kick.readings[partners], kick.readings[swapped]
        faulty.append(replace(kick, readings=readings))
    return faulty


def run_omc3(command: list[str], output: Path) -> dict[str, tfs.TfsDataFrame]:
    arguments = [
        *command[1 : command.index("--outputdir")],
        "--outputdir",
        str(output),
        *OPTICS_FLAGS.split(),
    ]
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    tables = ("phase_x", "phase_y", "total_phase_x", "total_phase_y", "beta_phase_x", "beta_phase_y")
    return {name: tfs.read(output / f"{name}.tfs", index="NAME") for name in tables}


def compute_phase_errors(
    measured: dict[str, tfs.TfsDataFrame], reference: dict[str, tfs.TfsDataFrame]
) -> pd.Series:
    """Return the error of the phase advance from each BPM to the next, in degrees."""
    errors = []
    for plane in "XY":
        advances, total = (
            measured[f"phase_{plane.lower()}"],
            reference[f"total_phase_{plane.lower()}"][f"PHASE{plane}"],
        )
        expected = total.reindex(advances["NAME2"]).to_numpy() - total.reindex(advances.index).to_numpy()
        # The last advance closes the ring, so it includes the tune.
        errors.append(360 * ((advances[f"PHASE{plane}"] - expected + 0.5) % 1 - 0.5).iloc[:-1].dropna())
    return pd.concat(errors)


def measure_kick(kick: Path, seed: int, model: Path, directory: Path) -> list[list[object]]:
    ring_order = list(tfs.read(model)["NAME"])
    faulty = directory / kick.name
    faulty.write_bytes(
        rewrite_recording(read_recording(kick), lambda kicks: inject_faults(kicks, ring_order, seed))
    )
    options: list[str | Path] = ["--optics", model, "--write-clean", "--no-plots", "--out", directory / "run"]
    subprocess.run([*DACLI, "anomalies", faulty, *options], check=True, capture_output=True)
    summary = json.loads((directory / "run/summary.json").read_text())
    dacli_command = shlex.split(summary["omc3_commands"][0])
    baseline = (
        f"python -m omc3.hole_in_one --harpy --clean --unit mm --autotunes transverse --model {model}".split()
    )
    reference = run_omc3([*baseline, "--files", str(kick), "--outputdir"], directory / "truth")
    results = {
        "omc3 alone": run_omc3([*baseline, "--files", str(faulty), "--outputdir"], directory / "alone"),
        f"after dacli ({summary['repaired']} repaired)": run_omc3(dacli_command, directory / "after"),
    }
    errors = {name: compute_phase_errors(measured, reference).abs() for name, measured in results.items()}
    return [
        [
            seed + 1,
            name,
            len(values),
            float(np.sqrt(np.mean(values**2))),
            int((values > LARGE_ERROR_DEGREES).sum()),
        ]
        for name, values in errors.items()
    ]


def main() -> None:
    data, rows = get_reference_directory() / "bpm", []
    for seed, kick in enumerate(sorted((data / "lhc_2024").iterdir())):
        with tempfile.TemporaryDirectory() as directory:
            for name in ("twiss.dat", "twiss_elements.dat"):  # The files of an omc3 model directory.
                shutil.copyfile(data / "lhc_b1_injection.twiss.dat", Path(directory, name))
            rows += measure_kick(kick, seed, Path(directory, "twiss.dat"), Path(directory))
    header = ["Kick", "Analysis", "Phase advances", "Rms error [°]", f"Off by over {LARGE_ERROR_DEGREES}°"]
    print_table(f"{5 * COUNT_PER_FAULT} faulty channels in each plane", header, rows)


if __name__ == "__main__":
    main()
