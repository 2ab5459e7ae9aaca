"""Measure the error and coverage of `dacli predict` on particles: python -m benchmarks.completion"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import dacli
from benchmarks.harness import get_reference_directory, print_table
from dacli.aperture.planning.rounds import replay_plan
from dacli.aperture.planning.settings import PlanSettings

DATA_SETS = ("ring_11_angles", "ring_beam_beam", "ring_strong_beam_beam", "ring_octupoles")
OPTIONS = {"step": 10_000, "revolution": 1e4, "beam_size": 2.5}
SPLIT_COUNT, LONG_SEED_COUNT = 4, 5


def compute_coverage(table: pd.DataFrame, truth: pd.Series) -> float:
    """Return the fraction of the estimated rows whose interval contains `truth`."""
    return truth.between(table["lower"] * 0.9999, table["upper"] * 1.0001)[table["upper"].notna()].mean()


def score_prediction(study: dacli.Study, truth: dacli.RunResult) -> list[float]:
    prediction = dacli.predict(study, **OPTIONS)
    minimum, true_minimum = prediction.minimum_over_angles, truth.metrics["minimum_over_angles"]["da"]
    is_covered = (
        minimum["lower"] - 1e-6 <= true_minimum <= minimum["upper"] + 1e-6 or minimum["da"] == true_minimum
    )
    errors = (prediction.seeds["final_da"] - truth.seeds["final_da"])[prediction.seeds["lower"].notna()]
    return [
        errors.abs().mean(),
        errors.mean(),
        compute_coverage(prediction.forecasts, truth.curves["da"]),
        compute_coverage(prediction.angles, truth.angles["da"]),
        compute_coverage(prediction.losses, truth.losses["lost"]),
        minimum["da"] - true_minimum,
        is_covered,
    ]


def iter_rows() -> Iterator[list[object]]:
    for name in DATA_SETS:
        full = dacli.read_study(get_reference_directory() / f"da/{name}.parquet")
        truth = dacli.curves(full, **OPTIONS)
        splits = (
            np.random.default_rng(random_state).permutation(len(full))
            for random_state in range(100, 100 + SPLIT_COUNT)
        )
        *_, (planned, _) = replay_plan(full, full.max_turn, PlanSettings(budget=0.1))
        scenarios = {
            "5 long seeds": [
                full.until(full.max_turn // 10).merge(full.take(s[:LONG_SEED_COUNT])) for s in splits
            ],
            "plan, 10%": [planned],
        }
        for scenario, studies in scenarios.items():
            seed_error, seed_bias, *coverages, error, minimum_coverage = np.mean(
                [score_prediction(study, truth) for study in studies], axis=0
            )
            covered_minima = f"{minimum_coverage * len(studies):.0f} of {len(studies)}"
            yield [
                name,
                scenario,
                f"{seed_error:.3f}",
                f"{seed_bias:+.3f}",
                *(f"{coverage:.0%}" for coverage in coverages),
                f"{error:+.2f}",
                covered_minima,
            ]


if __name__ == "__main__":
    header = [
        "Data",
        "Tracked",
        "Error of a seed, σ",
        "Its bias, σ",
        "Curves held",
        "Rays held",
        "Losses held",
        "Bias of the minimum, σ",
        "Minima held",
    ]
    print_table("dacli predict on particles", header, iter_rows())
