"""The published studies of configs/studies/ on the LHC data: summarised in docs/benchmarks.md.

Name some studies as arguments to run only those.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import dacli
from benchmarks.harness import get_reference_directory, print_table
from dacli.aperture.backtest import ERROR_METRICS
from dacli.config.fields import dump_values, flatten_values
from dacli.config.raw import RawConfig
from dacli.search.grid import expand_grid
from dacli.search.ranking import compute_variance_fraction, to_cell

STUDIES = Path(__file__).parent.parent / "configs" / "studies"
BEAMS = ("lhc_b1", "lhc_b2")
RANDOM_STATES = range(3)


def read_axes(study: str) -> tuple[dict[str, list[object]], dict[str, object]]:
    """Return the values of each axis of `study`, and its value in the published settings."""
    config = RawConfig.from_spec(STUDIES / f"{study}.yaml").validate()
    axes, values = expand_grid(config).axes, flatten_values(dump_values(config))
    return axes, {key: tuple(values[key]) if isinstance(values[key], list) else values[key] for key in axes}


def run_study(study: str, beam: str, table: str, overrides: dict[str, object]) -> pd.DataFrame:
    """Return one table of the run of `study` on `beam`."""
    overrides = {"data.path": get_reference_directory() / "da" / beam, **overrides}
    return dacli.run(STUDIES / f"{study}.yaml", overrides, jobs=1).frames[table]


def collect_trials(study: str) -> pd.DataFrame:
    """Return the trials of every run, with its `beam` and random `state`."""
    keys = list(product(BEAMS, RANDOM_STATES))
    runs = Parallel(n_jobs=-1)(
        delayed(run_study)(study, beam, "trials", {"random_state": state}) for beam, state in keys
    )
    return pd.concat(runs, keys=keys, names=["beam", "state", None]).reset_index(["beam", "state"])


def select_trials(trials: pd.DataFrame, values: dict[str, object]) -> pd.DataFrame:
    return trials[np.all([trials[key] == to_cell(value) for key, value in values.items()], axis=0)]


def format_error(trials: pd.DataFrame) -> str:
    """Return the geometric mean of the MAE over runs, unless a seed diverged in one."""
    if diverged_count := (trials["status"] != "ok").sum():
        return f"diverged in {diverged_count} of {len(trials)}"
    return f"{np.exp(np.log(trials['mae']).mean()):.3f}"


def print_scans(study: str) -> None:
    (axes, defaults), trials = read_axes(study), collect_trials(study)
    if "random_state" in axes:
        defaults["random_state"] = trials["state"]

    def format_scan(key: str) -> str:
        errors = {value: format_error(select_trials(trials, defaults | {key: value})) for value in axes[key]}
        return " · ".join(f"{str(to_cell(value)).lower()} → {error}" for value, error in errors.items())

    print_table(study, ["Key", "Value → MAE"], ([f"`{key}`", format_scan(key)] for key in axes))


def print_plane(study: str) -> None:
    """Print a table with a column for each value of the first key, and a row for each of the second."""
    (column_key, columns), (row_key, rows) = read_axes(study)[0].items()
    trials = collect_trials(study)
    cells = {
        row: [select_trials(trials, {row_key: row, column_key: column}) for column in columns] for row in rows
    }
    header = [f"`{row_key}` ↓, `{column_key}` →", *map(str, columns)]
    print_table(study, header, ([str(row), *map(format_error, cells[row])] for row in rows))
    if trials["mae"].notna().all():
        log_errors = np.array([[np.log(cell["mae"]).mean() for cell in cells[row]] for row in rows])
        terms = {column_key: [1], row_key: [0], "interaction": [0, 1]}
        fractions = (
            f"{key} {compute_variance_fraction(log_errors, axes):.0%}" for key, axes in terms.items()
        )
        print("\nFractions of variance:", *fractions)


def print_pairs_against_grid(study: str) -> None:
    defaults = read_axes(study)[1]
    keys = list(defaults)

    def iter_choices(trials: pd.DataFrame) -> Iterator[dict[str, object]]:
        """Yield the settings of each column, from `trials` sorted best first."""
        yield defaults
        pair_optima = {}
        for free_keys, fixed_keys in ((keys[:2], keys[2:]), (keys[2:], keys[:2])):
            plane = select_trials(trials, {key: defaults[key] for key in fixed_keys})
            pair_optima |= plane.iloc[0][free_keys].to_dict()
        yield pair_optima
        yield trials.iloc[0][keys].to_dict()

    runs = [
        [select_trials(run, values) for values in iter_choices(run)]
        for _, run in collect_trials(study).groupby(["beam", "state"])
    ]
    header = ["Published settings", "The pairs' best values together", "The grid's best"]
    print_table(study, header, [[format_error(pd.concat(trials)) for trials in zip(*runs, strict=True)]])


def print_error_metrics(study: str) -> None:
    trials = collect_trials(study).query("status == 'ok'").assign(mse=lambda rows: np.sqrt(rows["mse"]))
    runs = [run[list(ERROR_METRICS)] for _, run in trials.groupby(["beam", "state"])]
    spread = pd.concat([run.quantile(0.9) / run.quantile(0.1) for run in runs], axis=1).median(axis=1)
    agreement = pd.concat([run.corr("spearman")["mae"] for run in runs], axis=1).median(axis=1)
    header = ["Metric", "Bad over good", "Rank correlation with `mae`"]
    print_table(study, header, ([f"`{name}`", spread[name], agreement[name]] for name in ERROR_METRICS))


def print_long_short(study: str) -> None:
    print_scans(study)

    def measure_early_decline(beam: str) -> list[object]:
        forecasts = run_study(study, beam, "forecasts", {"search": None}).dropna(subset="forecast")
        means = forecasts.groupby("turn")[["da", "forecast"]].mean()
        fractions = (means.iloc[0] - means.iloc[len(means) // 2]) / (means.iloc[0] - means.iloc[-1])
        return [f"`{beam}`", *(f"{fraction:.0%}" for fraction in fractions)]

    title = "Fraction of the decline in the first half of the forecast turns (a straight line has 50%)"
    print_table(title, ["Data", "Tracked", "Forecast"], map(measure_early_decline, BEAMS))


def print_training_seeds(study: str) -> None:
    print_plane(study)

    def measure_worst_seed(seed_count: int) -> list[object]:
        overrides = {"search": None, "model.kind": "long-short", "split.train": seed_count, "split.test": 10}
        runs = (run_study(study, beam, "scores", overrides) for beam in BEAMS)
        test_errors = [run.query("model == 'long-short' and role == 'test'")["mae"] for run in runs]
        return [seed_count, *(errors.max() / errors.median() for errors in test_errors)]

    title = "long-short: the worst of 10 test seeds over their median"
    print_table(title, ["Training seeds", *BEAMS], map(measure_worst_seed, (15, 30, 50)))


REPORTS: dict[str, Callable[[str], None]] = {
    "minimal-scans": print_scans,
    "radius-connectivity": print_plane,
    "leak-tanh-leak": print_plane,
    "ridge-l1": print_plane,
    "units-connectivity": print_plane,
    "pairs-against-grid": print_pairs_against_grid,
    "scalers": print_scans,
    "other-options": print_scans,
    "long-short-scans": print_long_short,
    "training-seeds": print_training_seeds,
    "short-against-long": print_plane,
    "error-metrics": print_error_metrics,
}

if __name__ == "__main__":
    get_reference_directory()
    for name in sys.argv[1:] or REPORTS:
        REPORTS[name](name)
