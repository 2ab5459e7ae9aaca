"""Process time and memory of `dacli anomalies` and omc3 on one kick: python -m benchmarks.monitors_speed"""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import DACLI, measure_process, print_table
from benchmarks.monitors import FIRST_STATE, FULL_SIZE
from dacli.bpm.faults import PHASE_FAULTS
from dacli.bpm.kick import PLANES
from dacli.readers.bpm.acquisitions import encode_lhc_sdds
from dacli.readers.bpm.tables import build_kick_table
from dacli.simulate.monitors import SimulatedKick, simulate_kick
from dacli.simulate.settings import KickSettings

GIVEN_TUNES, AUTO_TUNES = "--tunes 0.28 0.31 0", "--autotunes transverse"


def build_omc3_command(kick: Path, output: object, tunes: str = GIVEN_TUNES) -> list[object]:
    """Return the command for omc3's cleaning, and the frequency analysis that its tune test needs."""
    options = f"--harpy --unit mm --clean --to_write bpm_summary {tunes}".split()
    return [sys.executable, "-m", "omc3.hole_in_one", "--files", kick, "--outputdir", output, *options]


def count_errors(command: list[object], directory: Path, simulation: SimulatedKick) -> tuple[int, int]:
    """Run `command`, and return the false negatives and false positives of its bad-BPM lists."""
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    missed = removed = 0
    for plane, kick, faults in zip(PLANES, simulation.kicks, simulation.faults, strict=True):
        lines = (directory / f"kick.sdds.bad_bpms_{plane.lower()}").read_text(encoding="utf-8").splitlines()
        flagged = {line.split()[0] for line in lines}
        faulty = {name for name, fault in zip(kick.names, faults, strict=True) if fault}
        missed, removed = missed + len(faulty - flagged), removed + len(flagged - faulty)
    return missed, removed


def compare_programs(directory: Path) -> None:
    simulation = simulate_kick(KickSettings(**FULL_SIZE), FIRST_STATE)
    kick, table = directory / "kick.sdds", directory / "kick.csv"
    kick.write_bytes(encode_lhc_sdds(*simulation.kicks))
    build_kick_table(simulation.kicks).round(4).to_csv(table, index=False)
    dacli_command = [*DACLI, "anomalies", kick]
    # These first runs also compile both programs' bytecode.
    error_counts = [
        (
            f"omc3 {version('omc3')}",
            *count_errors(build_omc3_command(kick, directory / "omc3"), directory / "omc3", simulation),
        ),
        (
            "dacli",
            *count_errors([*dacli_command, "--out", directory / "dacli"], directory / "dacli", simulation),
        ),
    ]
    omc3_cost = measure_process(build_omc3_command(kick, "out"))
    costs = {
        "omc3, given the tunes": omc3_cost,
        "omc3 --autotunes": measure_process(build_omc3_command(kick, "out", AUTO_TUNES)),
        "dacli": measure_process(dacli_command),
        "dacli --no-plots": measure_process([*dacli_command, "--no-plots"]),
        "dacli --no-plots, from CSV": measure_process([*DACLI, "anomalies", table, "--no-plots"]),
    }
    print_table(
        "520 monitors × 6600 turns × 2 planes",
        ["program", "seconds", "times as fast", "MB", "times less memory"],
        (
            (
                name,
                cost.seconds,
                omc3_cost.seconds / cost.seconds,
                round(cost.megabytes),
                omc3_cost.megabytes / cost.megabytes,
            )
            for name, cost in costs.items()
        ),
    )
    faults = [fault for plane in simulation.faults for fault in plane if fault]
    phase_fault_count = sum(fault in PHASE_FAULTS for fault in faults)
    print_table(
        f"{len(faults)} faults, of which {phase_fault_count} need an optics model; neither program had one",
        ["program", "missed", "removed"],
        error_counts,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        compare_programs(Path(scratch))
