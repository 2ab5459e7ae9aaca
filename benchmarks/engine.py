"""Build, fit and generate on one core, against reservoirpy and rclib: `python -m benchmarks.engine`."""

import os
from functools import cache, partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import measure_call, print_table
from benchmarks.peers import Trial, compute_mae, run_rclib, run_reservoirpy
from dacli.aperture.curves import sample_curves
from dacli.aperture.estimation import estimate_curves
from dacli.aperture.grid import Grid
from dacli.esn.network import fit_network
from dacli.esn.settings import ModularSettings
from dacli.examples import data_path
from dacli.readers.aperture.study import read_study

GRID = Grid(step=100, until=100_000)


@cache
def load_example_curves() -> np.ndarray:
    """Return 60 seeds of 1000 points."""
    return sample_curves(estimate_curves(read_study(data_path("ring-100k")), "mean"), GRID.turns)


def run_dacli(
    trial: Trial, training: np.ndarray, observed: np.ndarray, step_count: int, **overrides: str
) -> np.ndarray:
    network = fit_network(ModularSettings(**overrides), list(training), trial.random_state)
    return network.generate(list(observed), observed.shape[1] + step_count)[:, -step_count:]


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    curves = load_example_curves()[:50]
    libraries = {
        "dacli": run_dacli,
        "dacli, `precision: double`": partial(run_dacli, precision="double"),
        "reservoirpy, dense matrix": run_reservoirpy,
        "rclib": run_rclib,
    }
    seconds = {}
    for name, library in libraries.items():
        compute_mae(library, Trial(units=10), curves[:21])  # Excludes imports from the timing.
        with threadpool_limits(1):
            seconds[name] = measure_call(partial(compute_mae, library, Trial(), curves), repeats=5)
    print_table(
        "250 units, 20 training and 30 test seeds of 1000 points",
        ["Library", "Seconds", "Over dacli's"],
        [(name, time, time / seconds["dacli"]) for name, time in seconds.items()],
    )


if __name__ == "__main__":
    main()
