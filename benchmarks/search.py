"""Whole searches against reservoirpy doing the same trials: `python -m benchmarks.search`.

`python -m benchmarks.optimize` compares `dacli optimize` with a grid.
"""

import json
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.engine import GRID, load_example_curves
from benchmarks.harness import DACLI, Cost, measure_process, print_table

type Axes = dict[str, list[float]]

FIVE_KEYS: Axes = {
    "spectral_radius": [0.2, 0.3, 0.4],
    "connectivity": [0.3, 0.6, 0.9],
    "leak": [0.15, 0.25, 0.4],
    "tanh_leak": [0.25, 0.5, 1.0],
    "ridge": [0.5, 1.5, 5, 15],
}
GRIDS: dict[str, Axes] = {
    "20 reservoirs": {"random_state": list(range(20))},
    "6 reservoirs × 5 ridge values": {"random_state": list(range(6)), "ridge": [0.5, 1.5, 5, 15, 50]},
    "Five keys": FIVE_KEYS,
}
MAX_PEER_TRIALS = 30
"""reservoirpy shares nothing between trials, so a larger grid's time is scaled up from this many."""


def list_trials(axes: Axes) -> list[dict[str, float]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def write_curves(directory: Path) -> None:
    """Write a table for dacli, and for reservoirpy an array of the 50 seeds that the trials use."""
    curves = load_example_curves()
    np.save(directory / "curves.npy", curves[:50])
    table = pd.DataFrame(curves.T, index=pd.Index(GRID.turns, name="turn"), columns=range(1, len(curves) + 1))
    table.to_csv(directory / "curves.csv")


def measure_dacli_cost(directory: Path, axes: Axes, cores: int = 1) -> Cost:
    grid = {key if key == "random_state" else f"model.{key}": values for key, values in axes.items()}
    return measure_search_cost(directory, "gridsearch", {"grid": grid}, cores)


def measure_search_cost(directory: Path, command: str, search: dict[str, Any], cores: int = 1) -> Cost:
    spec = {
        "data": {"path": "curves.csv"},
        "split": {"train": 50, "observe": peers.OBSERVED_POINT_COUNT * GRID.step},
        "model": {"kind": "modular"},
        "search": {**search, "holdout": 50 - peers.TRAINING_SEED_COUNT},
    }
    (directory / "spec.yaml").write_text(json.dumps(spec), encoding="utf-8")
    return measure_process(
        [*DACLI, command, directory / "spec.yaml", "--no-plots", "--jobs", cores], 2, cores
    )


def measure_reservoirpy_seconds(directory: Path, axes: Axes) -> float:
    def measure_seconds(trials: list[dict[str, float]]) -> float:
        (directory / "trials.json").write_text(json.dumps(trials), encoding="utf-8")
        command = [sys.executable, peers.__file__, directory / "curves.npy", directory / "trials.json"]
        return measure_process(command, repeats=1, cores=1).seconds

    all_trials = list_trials(axes)
    if len(all_trials) <= MAX_PEER_TRIALS:
        return measure_seconds(all_trials)
    first_seconds = measure_seconds(all_trials[:1])
    return first_seconds + (measure_seconds(all_trials[:MAX_PEER_TRIALS]) - first_seconds) * (
        len(all_trials) - 1
    ) / (MAX_PEER_TRIALS - 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_curves(directory)
        dacli_costs = {title: measure_dacli_cost(directory, axes) for title, axes in GRIDS.items()}
        peer_seconds = {title: measure_reservoirpy_seconds(directory, axes) for title, axes in GRIDS.items()}
        print_table(
            "Whole process on one core",
            ["Grid", "Trials", "dacli, s", "reservoirpy, s", "Times as fast", "dacli, MB"],
            [
                (
                    title,
                    len(list_trials(GRIDS[title])),
                    cost.seconds,
                    peer_seconds[title],
                    peer_seconds[title] / cost.seconds,
                    cost.megabytes,
                )
                for title, cost in dacli_costs.items()
            ],
        )
        one_core, two_cores = dacli_costs["Five keys"], measure_dacli_cost(directory, FIVE_KEYS, cores=2)
        print_table(
            "The five-key grid on two cores",
            ["One core, s", "Two cores, s", "Times as fast"],
            [(one_core.seconds, two_cores.seconds, one_core.seconds / two_cores.seconds)],
        )


if __name__ == "__main__":
    main()
