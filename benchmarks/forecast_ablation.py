"""The contribution of each component of the ensemble: python -m benchmarks.forecast_ablation"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

from benchmarks.cases import LHC, RINGS
from benchmarks.forecast_trials import (
    DEVELOPMENT,
    compute_geometric_mean,
    run_trials,
    split_lowest,
    split_randomly,
    split_reference,
)
from benchmarks.harness import print_table
from dacli.aperture.forecasters import ensemble_tuning
from dacli.aperture.forecasters.settings import EnsembleSettings

SPLIT_COUNT = 3
# Upper-case keys override constants of `ensemble_tuning`; the others are settings.
VARIANTS: dict[str, dict[str, Any]] = {
    "Nothing": {},
    "Reservoir": {"units": 0},
    "Gaussian processes": {"kernels": 1},
    "Their trend": {"TREND_VARIANCES": (1e-12, 1e-12)},
    "Their level's growth": {"LEVEL_GROWTH": 0},
    "Their time by losses": {"TIME_PER_LOSS": 0, "TIME_PER_E_FOLD": 0.6},
    "Angles": {"SOFT_MINIMUM_WEIGHT": 0},
    "Scatter that grows with the DA": {"SCATTER_EXPONENT": 0},
    "Skewness": {"SKEWNESS": 0},
    "Error of the slope": {"SLOPE_VARIANCE": 0},
    "Selection effect": {"SELECTION_SLOPE": 0, "SELECTION_Z_SCORE": 1e9},
}
FAMILIES = ["LHC", "Hénon", "rings, mean", "rings, minimum"]


def iter_cells(overrides: dict[str, Any]) -> Iterator[str]:
    constants = {key: value for key, value in overrides.items() if key.isupper()}
    settings = EnsembleSettings(**{key: value for key, value in overrides.items() if key.islower()})
    with patch.dict(vars(ensemble_tuning), constants):
        random = run_trials(settings, DEVELOPMENT, partial(split_randomly, count=SPLIT_COUNT))
        lowest = run_trials(
            settings, [case for case in DEVELOPMENT if case.training_count == 5], split_lowest
        )
        reference = run_trials(settings, LHC + RINGS, split_reference)
    ratios = random.groupby("family")["ratio"].agg(compute_geometric_mean)
    yield from (f"{ratios[name]:.3f}" for name in FAMILIES)
    yield f"{reference['ratio'].max():.2f}"
    yield f"{random['minimum_coverage'].mean():.0%}"
    yield f"{(random['minimum_score'] / random['mae_baseline']).median():.2f}"
    yield f"{lowest['final_below_count'][lowest['family'] == 'LHC'].max():.0f}"


def iter_rows() -> Iterator[Sequence[object]]:
    for name, overrides in VARIANTS.items():
        yield name, *iter_cells(overrides)


def main() -> None:
    header = [
        "Left out",
        *FAMILIES,
        "Worst reference case",
        "Minima held",
        "Their interval score",
        "Most below",
    ]
    print_table("MAE over mean-drop's on random splits, and the bands", header, iter_rows())


if __name__ == "__main__":
    main()
