"""Extrapolation with no long seed, by each law and the ensemble: python -m benchmarks.forecast_laws"""

from collections.abc import Iterator, Sequence
from typing import get_args

from benchmarks.cases import Case
from benchmarks.forecast_trials import (
    BLIND,
    DEVELOPMENT,
    compute_geometric_mean,
    run_trials,
    split_without_long_seeds,
)
from benchmarks.harness import print_table
from dacli.aperture.forecasters.settings import EnsembleSettings, LawForm, ScalingLawSettings

MODELS = {"ensemble": EnsembleSettings()} | {
    form: ScalingLawSettings(form=form) for form in get_args(LawForm)
}


def iter_rows(cases: Sequence[Case]) -> Iterator[Sequence[object]]:
    cases = [case for case in cases if case.training_count == 5]
    results = [
        run_trials(model, cases, split_without_long_seeds).groupby("family", sort=False)
        for model in MODELS.values()
    ]
    for groups in zip(*results, strict=True):
        cells = (
            f"{compute_geometric_mean(group['mae']):.3f}, {group['point_coverage'].mean():.0%}, "
            f"{group['minimum_coverage'].mean():.0%}"
            for _, group in groups
        )
        yield groups[0][0], *cells


def main() -> None:
    for title, cases in (("Development sets", DEVELOPMENT), ("Blind sets", BLIND)):
        print_table(f"{title}: MAE in σ, points held, minima held", ["Data", *MODELS], iter_rows(cases))


if __name__ == "__main__":
    main()
