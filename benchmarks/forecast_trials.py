"""Forecast errors and interval coverage for many data sets and splits."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from benchmarks import forecast_rings
from benchmarks.cases import HENON, LHC, Case, make_ring_cases
from dacli.aperture.backtest import compute_seed_errors
from dacli.aperture.curves import Curve, sample_curves
from dacli.aperture.definitions import Average
from dacli.aperture.forecasters.base import fit_model
from dacli.aperture.forecasters.settings import BaselineSettings, ModelSettings

COVERAGE = 0.9
AVERAGES: tuple[Average, ...] = ("mean", "minimum")
_MEAN_DROP = BaselineSettings(kind="mean-drop")
_TOLERANCE = 1e-9

type Split = tuple[Sequence[Curve], Sequence[Curve]]
"""Training and test curves."""
type Splitter = Callable[[Case], Iterable[Split]]


def _list_ring_cases(files: Sequence[str], simulated: Mapping[str, forecast_rings.Ring]) -> list[Case]:
    turns = {f"ring_{name}.parquet": 10**5 for name in files} | {n: r.turns for n, r in simulated.items()}
    return [
        case
        for name, average in product(turns, AVERAGES)
        for case in make_ring_cases(name, turns[name], average)
    ]


DEVELOPMENT = [
    *LHC,
    *(
        replace(case, training_count=count, average=average)
        for average, case, count in product(AVERAGES, HENON, (5, 20))
    ),
    *_list_ring_cases(["11_angles", "59_angles", "beam_beam"], forecast_rings.DEVELOPMENT),
]
BLIND = _list_ring_cases(["strong_beam_beam", "octupoles"], forecast_rings.BLIND)


def get_family(case: Case) -> str:
    names = {"lhc": "LHC", "hen": "Hénon"}
    return names.get(case.source[:3], f"rings, {case.average}")


def split_reference(case: Case) -> Iterator[Split]:
    yield case.split


def split_randomly(case: Case, count: int = 20) -> Iterator[Split]:
    rng = np.random.default_rng([case.observe, case.grid.until, case.training_count])
    for _ in range(count):
        shuffled = [case.curves[index] for index in rng.permutation(len(case.curves))]
        yield shuffled[: case.training_count], shuffled[case.training_count :]


def split_lowest(case: Case) -> Iterator[Split]:
    """Train on the seeds with the lowest DA at the observed turn."""
    curves = sorted(case.curves, key=lambda curve: float(curve.get_da(case.observe)))
    yield curves[: case.training_count], curves[case.training_count :]


def split_without_long_seeds(case: Case) -> Iterator[Split]:
    """Train on all seeds truncated at the observed turn, as `dacli predict` would."""
    yield [curve.until(case.observe) for curve in case.curves], case.curves


def run_trials(settings: ModelSettings, cases: Iterable[Case], split_case: Splitter) -> pd.DataFrame:
    """Return one row per case, of means over its splits. Mean-drop's columns end in `_baseline`."""
    rows = []
    for case in cases:
        scores, baseline = (
            pd.DataFrame(_score_split(model, case, split) for split in split_case(case)).astype(float).mean()
            for model in (settings, _MEAN_DROP)
        )
        labels = dict(zip(("data", "turns", "train"), case.cells, strict=True))
        labels |= {
            "average": case.average,
            "family": get_family(case),
            "ratio": scores["mae"] / baseline["mae"],
        }
        rows.append(labels | scores.to_dict() | baseline.add_suffix("_baseline").to_dict())
    return pd.DataFrame(rows)


def compute_geometric_mean(values: pd.Series) -> float:
    return float(np.exp(np.log(values).mean()))


def _score_split(settings: ModelSettings, case: Case, split: Split) -> dict[str, float]:
    """Return the errors over the test seeds. A positive bias is a forecast that is too high."""
    (training, test), grid = split, case.grid
    observed, truth = [curve.until(case.observe) for curve in test], sample_curves(test, grid.turns)
    forecast = fit_model(settings, training, grid).forecaster.forecast(observed, grid)
    final, tracked = forecast.da[:, -1], truth[:, -1]
    summary = forecast.final.summarize(COVERAGE)
    minimum_bias = summary["da"]["minimum"] - tracked.min()
    metrics = {
        "mae": compute_seed_errors(truth, forecast.da)["mae"].mean(),
        "bias": np.mean(final - tracked),
        "minimum_bias": minimum_bias,
        "minimum_error": abs(minimum_bias),
    }
    if forecast.draw_da:
        lower, upper = forecast.compute_intervals(COVERAGE)
        below, above = truth < lower - _TOLERANCE, truth > upper + _TOLERANCE
        metrics["point_coverage"] = 1 - np.mean((below | above)[:, grid.turns > case.observe])
        metrics["final_below_count"] = below[:, -1].sum()
        metrics["width"] = np.nanmean(upper - lower)
        for name, value in (("mean", tracked.mean()), ("minimum", tracked.min())):
            outside = max(summary["lower"][name] - value, value - summary["upper"][name], 0)
            metrics[f"{name}_coverage"] = outside < _TOLERANCE
            # The interval score: its expectation is minimal for a calibrated interval.
            metrics[f"{name}_score"] = (
                summary["upper"][name] - summary["lower"][name] + 2 / (1 - COVERAGE) * outside
            )
    return metrics
