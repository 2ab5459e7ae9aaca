"""Timing and reporting that the benchmarks share."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

DACLI = [sys.executable, "-m", "dacli"]
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

# A child inherits its parent's peak memory, so a small process starts the command and reports for it.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def measure_process(
    command: Sequence[object],
    repeats: int = 3,
    cores: int | None = None,
    variables: Mapping[str, str] | None = None,
) -> Cost:
    """Return the best wall time and peak memory of a process, run each time in a new empty directory."""
    environment = os.environ | (ONE_THREAD if cores == 1 else {}) | dict(variables or {})
    allowed_cores = sorted(os.sched_getaffinity(0))[:cores]
    costs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as directory:
            process = subprocess.run(
                [sys.executable, "-c", _LAUNCHER, *map(str, command)],
                cwd=directory,
                env=environment,
                capture_output=True,
                text=True,
                preexec_fn=lambda: os.sched_setaffinity(0, allowed_cores),
            )
        if process.returncode:
            sys.exit(f"{command} failed:\n{process.stderr}")
        seconds, kilobytes = process.stdout.split()
        costs.append(Cost(float(seconds), int(kilobytes) / 1024))
    return min(costs, key=lambda cost: cost.seconds)


def measure_call(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the best wall time of a call in this process."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def get_reference_directory() -> Path:
    """Return the directory of the public data sets that docs/benchmarks.md lists."""
    if "DACLI_REFERENCE_DATA" not in os.environ:
        print(
            "Skipped: set DACLI_REFERENCE_DATA to the directory of reference data (see docs/benchmarks.md)."
        )
        sys.exit(0)
    return Path(os.environ["DACLI_REFERENCE_DATA"]).resolve()


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it is measured."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
