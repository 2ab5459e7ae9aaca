"""Measure the savings of planning by replaying complete studies, and the time that a round takes.

    python -m benchmarks.planning [default] [first] [mean] [minimum] [risk] [scan] [blind] [speed]

The three random states of a score differ only in their estimates and intervals.
"""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import dacli
from benchmarks.harness import DACLI, get_reference_directory, measure_call, measure_process, print_table
from dacli.aperture.estimation import average_by_configuration
from dacli.aperture.planning.model import LossModel
from dacli.aperture.planning.rounds import replay_plan
from dacli.aperture.planning.settings import PlanSettings
from dacli.aperture.posterior import compute_interval
from dacli.aperture.scan import Scan
from dacli.aperture.study import Study

UNTIL = 100_000
SMALL_STUDIES = ["hllhc", "hllhc_errors"]
RINGS = ["ring_11_angles", "ring_beam_beam", "ring_octupoles", "ring_59_angles", "ring_strong_beam_beam"]
BLIND_RINGS = {
    "tunes 1.22, 1.24": {"tunes": (1.22, 1.24), "ripple": 0.001},
    "7 cells, octupoles": {"cells": 7, "tunes": (2.28, 2.31), "systematic": (0.15, -0.02, 0, 0)},
    "slow ripple": {"tunes": (1.285, 1.305), "ripple": 0.0007, "ripple_period": 900},
}
SCORES = ["spent", "error", "bias", "bands hold", "minimum seen", "true", "estimate", "its band", "risk"]


@cache
def read_reference(name: str) -> Study:
    return dacli.read_study(
        get_reference_directory() / "da" / (name if name == "hllhc" else f"{name}.parquet")
    )


def get_first_turns(complete: Study) -> int:
    return 2000 if complete.name == "hllhc" else UNTIL // 100  # HL-LHC's earlier losses are not recorded.


def run_plan(complete: Study, budget: float | None, goal: str = "mean") -> Study:
    first_turns = get_first_turns(complete)
    *_, (study, _) = replay_plan(
        complete, UNTIL, PlanSettings(budget=budget, goal=goal), first_turns=first_turns
    )
    return study


def compute_coverage(draws, truth):
    lower, upper = compute_interval(draws, 0.9, np.median(draws, axis=0))
    return np.mean((lower - 1e-9 <= truth) & (truth <= upper + 1e-9))


def score_study(study: Study, complete: Study) -> list:
    """Return the `SCORES`, averaged over three random states."""
    truth, observed = complete.rays.bounds(UNTIL)[1], study.rays.bounds(UNTIL)[1].min()
    true_da, rows = average_by_configuration(study, truth, "mean"), []
    for random_state in range(3):
        borders = LossModel(study, UNTIL, random_state).estimate_borders(UNTIL)
        errors, minima = (
            average_by_configuration(study, borders.estimate, "mean") - true_da,
            borders.draws.min(axis=1),
        )
        coverage = compute_coverage(average_by_configuration(study, borders.draws, "mean"), true_da)
        median = np.median(minima)
        minimum = [median, *compute_interval(minima, 0.9, median), np.mean(minima < observed)]
        rows.append([np.abs(errors).mean(), errors.mean(), coverage, *minimum])
    error, bias, coverage, median, lower, upper, risk = np.mean(rows, axis=0)
    spent = study.rays.cost / complete.until(UNTIL).rays.cost
    minimum = [
        f"{observed:.2f}",
        f"{truth.min():.2f}",
        f"{median:.2f}",
        f"{lower:.2f} to {upper:.2f}",
        f"{risk:.0%}",
    ]
    return [f"{spent:.1%}", round(error, 4), f"{bias:+.3f}", f"{coverage:.0%}", *minimum]


def print_replays(studies: dict[str, Study], budget: float | None, goal: str = "mean") -> None:
    rows = [[name, *score_study(run_plan(study, budget, goal), study)] for name, study in studies.items()]
    # An error of 0 would make the geometric mean 0, so errors are clipped at 0.005.
    mean = np.exp(np.log(np.maximum([row[2] for row in rows], 0.005)).mean())
    print_table(f"Goal {goal}, budget {budget}; geometric mean error {mean:.3f} σ", ["Study", *SCORES], rows)


def read_references() -> dict[str, Study]:
    return {name: read_reference(name) for name in SMALL_STUDIES + RINGS}


def print_first_passes(studies: dict[str, Study]) -> None:
    rows = ([name, *score_study(s.until(get_first_turns(s)), s)] for name, s in studies.items())
    print_table("After the first pass alone", ["Study", *SCORES], rows)


def measure_risk() -> None:
    """Plan each group of six seeds as a separate study."""
    rows = []
    for name in RINGS:
        for group in np.arange(60).reshape(-1, 6):
            complete = read_reference(name).take(group)
            study = run_plan(complete, 0.1)
            observed, truth = (s.rays.bounds(UNTIL)[1].min() for s in (study, complete))
            minima = LossModel(study, UNTIL).estimate_borders(UNTIL).draws.min(axis=1)
            rows.append((np.mean(minima < observed), truth < observed, compute_coverage(minima, truth)))
    table = pd.DataFrame(rows, columns=["risk", "wrong", "covered"])
    groups = table.groupby(pd.cut(table["risk"], [0, 0.15, 0.3, 0.5, 1], include_lowest=True), observed=True)
    lines = [[len(part), *part.mean()] for part in (*(part for _, part in groups), table)]
    print_table(
        "The risk that the minimum seen is too high", ["studies", "reported", "wrong", "band holds"], lines
    )


def measure_scan() -> None:
    complete = read_reference("ring_tune_scan")
    truth = average_by_configuration(complete, complete.rays.bounds(UNTIL)[1], "minimum")

    def score_method(name: str, study: Study, scored=slice(None)) -> list:
        draws = average_by_configuration(
            study, LossModel(study, UNTIL).estimate_borders(UNTIL).draws, "minimum"
        )[:, scored]
        errors = np.median(draws, axis=0) - truth[scored]
        spent = study.rays.cost / complete.rays.cost
        return [name, spent, np.abs(errors).mean(), errors.mean(), compute_coverage(draws, truth[scored])]

    def iter_rows() -> Iterator[list]:
        for goal in ("mean", "minimum"):
            yield score_method(f"plan, goal {goal}", run_plan(complete, 0.1, goal))
        splits, indices = [], np.arange(len(complete))
        random_masks = [
            np.random.default_rng(random_state).permutation(indices) < 27 for random_state in range(100, 106)
        ]
        for is_long in [indices % 12 == first for first in range(0, 12, 2)] + random_masks:
            pairs = zip(complete.scans, is_long, strict=True)
            scans = tuple(scan if is_kept else scan.until(UNTIL // 10) for scan, is_kept in pairs)
            splits.append(score_method("", replace(complete, scans=scans), ~is_long)[1:])
        yield ["every twelfth point long, six choices", *np.mean(splits[:6], axis=0)]
        yield ["27 random points long, six choices", *np.mean(splits[6:], axis=0)]

    print_table(
        "Each working point's minimum", ["Method", "spent", "error", "bias", "bands hold"], iter_rows()
    )


def measure_blind() -> None:
    from dacli.simulate.ring import track_study
    from dacli.simulate.settings import TrackingSettings

    studies = {}
    for random_state, (name, ring) in enumerate(BLIND_RINGS.items(), 100):
        settings = TrackingSettings(seeds=30, turns=UNTIL, angles=7, amplitudes="2:28:0.0667", ring=ring)
        tracked = track_study(settings, random_state)
        amplitude = np.broadcast_to(tracked.amplitudes, tracked.turns.shape[1:])
        scans = tuple(Scan(tracked.angles, amplitude, turns, turns < UNTIL) for turns in tracked.turns)
        studies[name] = Study(pd.DataFrame({"seed": [str(seed) for seed in range(len(scans))]}), scans)
    print_first_passes(studies)
    for budget in (None, 0.1):
        print_replays(studies, budget)


def measure_speed() -> None:
    """Time the third round of `ring_11_angles`, and of ten copies of it."""
    study = list(replay_plan(read_reference("ring_11_angles"), UNTIL, PlanSettings(budget=0.1)))[2][0]
    particles = study.particles().astype({"seed": int})
    particles["turn_max"] = np.where(particles.pop("lost"), UNTIL, particles["turns"])

    def measure_round(copies: int) -> list:
        table = pd.concat(particles.assign(seed=particles["seed"] + 100 * copy) for copy in range(copies))
        with tempfile.TemporaryDirectory() as directory:
            table.to_parquet(file := Path(directory) / "study.parquet", index=False)
            command = [*DACLI, "plan", file, "--until", UNTIL]
            with_plots, without_plots = (
                measure_process(command, 1),
                measure_process([*command, "--no-plots"], 1),
            )
        call = measure_call(lambda: dacli.plan(table, until=UNTIL), 1)
        return [
            f"{len(table):,}",
            with_plots.seconds,
            without_plots.seconds,
            call,
            round(with_plots.megabytes),
        ]

    print_table(
        "One round",
        ["Particles", "command, s", "no plots", "`dacli.plan`", "MB"],
        map(measure_round, (1, 10)),
    )


if __name__ == "__main__":
    benchmarks = {
        "default": lambda: print_replays(read_references(), None),
        "first": lambda: print_first_passes(read_references()),
        "mean": lambda: print_replays(read_references(), 0.1),
        "minimum": lambda: print_replays(read_references(), 0.1, "minimum"),
        "risk": measure_risk,
        "scan": measure_scan,
        "blind": measure_blind,
        "speed": measure_speed,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
