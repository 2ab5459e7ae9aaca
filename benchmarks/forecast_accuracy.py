"""The ensemble's errors and intervals against mean-drop: python -m benchmarks.forecast_accuracy"""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from benchmarks.cases import HENON, LHC, RINGS
from benchmarks.forecast_trials import (
    BLIND,
    DEVELOPMENT,
    compute_geometric_mean,
    run_trials,
    split_lowest,
    split_randomly,
    split_reference,
)
from benchmarks.harness import print_table
from dacli.aperture.forecasters.settings import EnsembleSettings

ENSEMBLE = EnsembleSettings()
SPLIT_COUNT = 5
type Rows = Iterator[Sequence[object]]


def iter_reference_rows() -> Rows:
    for name, cases in run_trials(ENSEMBLE, LHC + RINGS + HENON, split_reference).groupby(
        "family", sort=False
    ):
        ratios = cases["ratio"]
        yield (
            name,
            f"{compute_geometric_mean(cases['mae']):.4f}",
            f"{compute_geometric_mean(ratios):.3f}",
            f"{ratios.max():.2f}",
        )


def iter_interval_rows(results: pd.DataFrame) -> Rows:
    for names, cases in results.groupby(["family", "train"], sort=False):
        mean = cases.mean(numeric_only=True)
        yield (
            *names,
            f"{compute_geometric_mean(cases['ratio']):.3f}",
            f"{cases.groupby('data')['ratio'].agg(compute_geometric_mean).max():.2f}",
            *(f"{mean[f'{name}_coverage']:.0%}" for name in ("point", "mean", "minimum")),
            f"{(cases['width'] / cases['mae']).mean():.1f}",
            *(
                f"{mean[f'minimum_error{suffix}']:.3f} ({mean[f'minimum_bias{suffix}']:+.3f})"
                for suffix in ("", "_baseline")
            ),
        )


def iter_lowest_seed_rows(results: pd.DataFrame) -> Rows:
    for name, cases in results.groupby("family", sort=False):
        yield (
            name,
            f"{compute_geometric_mean(cases['ratio']):.2f}",
            *(f"{cases[bias].mean():+.3f}" for bias in ("bias", "bias_baseline")),
            *(f"{cases[column].mean():.0%}" for column in ("point_coverage", "minimum_coverage")),
            int(cases["final_below_count"].max()),
        )


def main() -> None:
    print_table(
        "Reference split", ["Data", "MAE in σ", "Over mean-drop", "Worst case"], iter_reference_rows()
    )
    for title, cases in (("Development sets", DEVELOPMENT), ("Held-out sets", BLIND)):
        results = run_trials(ENSEMBLE, cases, partial(split_randomly, count=SPLIT_COUNT))
        header = ["Data", "Train", "Over mean-drop", "Worst set", "Points", "Means", "Minima", "Width / MAE"]
        header += ["Error of the minimum (bias)", "mean-drop's"]
        print_table(f"{title}: 90% bands", header, iter_interval_rows(results))
        results = run_trials(ENSEMBLE, [case for case in cases if case.training_count == 5], split_lowest)
        header = ["Data", "Over mean-drop", "Bias", "mean-drop's", "Points", "Minima", "Most below"]
        print_table(
            f"{title}: the five lowest seeds as the long ones", header, iter_lowest_seed_rows(results)
        )


if __name__ == "__main__":
    main()
