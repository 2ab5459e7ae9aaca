"""`dacli optimize` against a grid of networks: `python -m benchmarks.optimize_networks [STUDY...]`.

With studies, it compares the best scores on each. With none, it times a whole process beside
reservoirpy doing the grid.
"""

import math
import sys
import tempfile
from pathlib import Path

import pandas as pd

import dacli
from benchmarks.harness import print_table
from benchmarks.search import measure_reservoirpy_seconds, measure_search_cost, write_curves
from dacli.config.base import SearchSettings, Span, TaskConfig
from dacli.search.sampler import build_space, sample_batches

SPACE = {
    "model.spectral_radius": {"from": 0.1, "to": 0.6},
    "model.leak": {"from": 0.1, "to": 0.6},
    "model.tanh_leak": {"from": 0.2, "to": 1},
    "model.ridge": {"from": 0.01, "to": 100, "log": True},
}
GRID = {key: axis | {"points": 5} for key, axis in SPACE.items()}
SEARCH = {"space": SPACE, "trials": 62}
RANDOM_STATES = range(5)


def compare_scores(study: str) -> list[list[object]]:
    """Return the grid's best scores, and the ratio of each search's best to them."""
    spec = {"data": {"path": study}, "model": {"kind": "modular", "units": 100}}
    grid = dacli.run(spec | {"search": {"grid": GRID}}, jobs=1)
    # The single choice keeps the grid's reservoirs, so that `random_state` changes only the sampler.
    search = SEARCH | {"space": SPACE | {"random_state": [0]}}
    results = [dacli.run(spec | {"search": search, "random_state": state}, jobs=1) for state in RANDOM_STATES]
    rows = [
        [Path(study).name, f"ranges, {key}", best, *(result.metrics[key] / best for result in results)]
        for key, best in ((key, grid.metrics[key]) for key in ("validation_mae", "test_mae"))
    ]
    best = grid.metrics["validation_mae"]
    ratios = (replay_choices(grid.trials, state) / best for state in RANDOM_STATES)
    return [*rows, [Path(study).name, "choices, validation_mae", best, *ratios]]


def replay_choices(table: pd.DataFrame, random_state: int) -> float:
    """Return the best score of a search among the values of a grid, with the scores in its `table`."""
    keys = [key for key in table if key.startswith("model.")]
    scores = table.assign(mae=table["mae"].where(table["status"] == "ok", math.inf)).set_index(keys)["mae"]
    axes = {key: table[key].unique().tolist() for key in keys}
    space = build_space(TaskConfig(task="forecast", search=SearchSettings(space=axes)))
    losses: list[float] = []
    for batch in sample_batches(space, SEARCH["trials"], random_state, losses.__getitem__):
        losses.extend(scores[trial] for trial in batch)
    return min(losses)


def main() -> None:
    if studies := sys.argv[1:]:
        headings = ["Study", "Search", "Grid's MAE", *(f"random_state {state}" for state in RANDOM_STATES)]
        rows = [row for study in studies for row in compare_scores(study)]
        print_table("Best of 62 trials over the best of 625", headings, rows)
        return
    axes = {key.removeprefix("model."): Span.model_validate(axis).values for key, axis in GRID.items()}
    with tempfile.TemporaryDirectory() as name:
        write_curves(directory := Path(name))
        seconds = measure_search_cost(directory, "optimize", SEARCH).seconds
        peer_seconds = measure_reservoirpy_seconds(directory, axes)
    headings = ["dacli optimize, s", "reservoirpy's grid, s", "Times as fast"]
    print_table("Whole process on one core", headings, [(seconds, peer_seconds, peer_seconds / seconds)])


if __name__ == "__main__":
    main()
