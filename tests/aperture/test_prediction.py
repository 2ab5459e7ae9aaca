from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dacli.aperture.backtest import run_backtest, select_long_curves
from dacli.aperture.curves import Curve
from dacli.aperture.forecasters.settings import BaselineSettings, EnsembleSettings
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import CheckStatus, Posterior
from dacli.aperture.prediction import complete_study
from dacli.aperture.study import Study
from dacli.aperture.study_da import StudyDA
from tests.aperture.planning.synthetic_losses import UNTIL, make_complete_study

MEAN_DROP = BaselineSettings(kind="mean-drop")


def make_flat_curves(lengths):
    return [Curve(str(seed), np.array([1]), np.array([10.0]), length) for seed, length in enumerate(lengths)]


@pytest.mark.parametrize(
    ("lengths", "count"),
    [
        ([1000] * 3 + [100] * 9, 3),
        ([1000, 990, 950, 900, 600, 100], 4),
        ([1000, 10, 10, 10], 1),
        ([1000, 800, 600, 400, 300, 200, 100], 5),
        ([1000, 1000, 1000, 999], 3),
        ([100] * 4, 4),
    ],
)
def test_the_longest_seeds_are_selected_for_training(lengths, count):
    assert [curve.max_turn for curve in select_long_curves(make_flat_curves(lengths))] == lengths[:count]


def test_the_backtest_leaves_each_long_seed_out():
    long = [Curve(str(end), np.array([1, 101]), np.array([10.0, end]), 1000) for end in (9, 8, 4)]
    scores = run_backtest(MEAN_DROP, [*long, *make_flat_curves([100])], Grid(100, 1000), 0.9, 0).scores
    assert scores[scores["model"] == "mean-drop"]["mae"].tolist() == pytest.approx([9 - 6, 8 - 6.5, 8.5 - 4])


def test_one_long_seed_allows_no_backtest():
    assert run_backtest(MEAN_DROP, make_flat_curves([1000, 100]), Grid(100, 1000), 0.9, 0) is None


def test_a_forecast_inherits_the_uncertainty_of_a_missing_job():
    study = make_complete_study(6, 3)
    short, is_tracked = study.scans[-1].until(UNTIL // 2), np.array([[True], [False], [True]])
    short = replace(short, turns=short.turns * is_tracked, lost=short.lost & is_tracked)
    study, grid = replace(study, scans=(*study.scans[:-1], short)), Grid(UNTIL // 10, UNTIL)
    lower, upper = complete_study(study, EnsembleSettings(), grid, 0.9, "mean", 0).intervals
    last_tracked_width, *forecast_widths = (upper - lower)[-1, 4:]
    assert min(forecast_widths) > 0.95 * last_tracked_width > 0


def test_statistics_over_seeds_come_from_the_joint_draws():
    grid, first = Grid(1000, 1000), np.linspace(8, 10, 2001)
    draws = np.column_stack([first, np.full(2001, 9.5), np.full(2001, 10.0)])
    estimate, known = np.array([[9], [9.5], [np.nan]]), np.array([[np.nan], [np.nan], [10]])
    study = Study(pd.DataFrame({"seed": list("012")}), curves=tuple(make_flat_curves([100, 100, 1000])))
    da = StudyDA(study, "mean", grid, 0.8, Posterior(grid.turns, estimate, lambda index: draws, known=known))
    assert da.summarize_configurations().loc["mean"].tolist() == pytest.approx(
        [9.5, 27.7 / 3, 29.3 / 3], abs=1e-3
    )
    assert da.summarize_configurations().loc["minimum"].tolist() == pytest.approx([9, 8.2, 9.5], abs=2e-3)
    assert da.seeds["chance_of_minimum"].tolist() == pytest.approx([0.75, 0.25, 0], abs=1e-3)
    assert da.check_specification(8.5).probability == pytest.approx(0.75, abs=1e-3)
    assert da.check_specification(10.5).status is CheckStatus.FAILED


def test_an_interval_contains_an_estimate_that_the_draws_miss():
    draws = np.linspace(8, 9, 101)[:, None].repeat(2, axis=1)
    posterior = Posterior(np.array([10, 20]), np.full((2, 2), 9.5), lambda index: draws)
    assert posterior.final.summarize(0.8).loc["mean"].tolist() == pytest.approx([9.5, 8.1, 9.5], abs=0.011)
    assert (posterior.compute_intervals(0.8)[1] == 9.5).all()


def test_intervals_between_knots_follow_a_random_walk_in_log_turns():
    turns = np.arange(100, 10_001, 100)
    std, noise = 0.1 * np.sqrt(np.log(turns / 100)), np.linspace(-1, 1, 201)[:, None]
    posterior = Posterior(turns, 20 - np.log(turns)[None], lambda i: 20 - np.log(turns[i]) + std[i] * noise)
    lower, upper = posterior.compute_intervals(0.5)
    np.testing.assert_allclose((upper - lower)[0], std, atol=1e-6)
