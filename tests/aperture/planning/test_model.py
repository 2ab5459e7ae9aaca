from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dacli
from dacli.aperture.planning.model import LossModel
from dacli.aperture.planning.rounds import replay_round, truncate_for_forecast
from dacli.aperture.scan import Scan
from dacli.aperture.study import Study
from tests.aperture.planning.synthetic_losses import UNTIL, find_true_borders, make_complete_study


def compute_coverage(draws, truth):
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=0)
    return np.mean((lower - 1e-9 <= truth) & (truth <= upper + 1e-9))


@settings(max_examples=12)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 10**6), st.sampled_from([0, 0.1, 0.6]))
def test_borders_are_bounded_and_nonincreasing(seed_count, angle_count, random_state, missing_fraction):
    complete = make_complete_study(seed_count, angle_count, random_state)
    generator = np.random.default_rng(random_state)
    shape = complete.rays.turns.shape
    turn_max = generator.choice([300, 1000, 20_000, UNTIL], shape, p=[0.05, 0.65, 0.1, 0.2])
    turn_max[generator.random(shape[0]) < missing_fraction] = 0
    study = replay_round(complete.until(0), complete, turn_max)
    model, previous = LossModel(study, UNTIL), None
    for turn in (100, 1000, 5000, 40_000, UNTIL):
        borders, (lower, upper) = model.estimate_borders(turn), study.rays.bounds(turn)
        values = np.vstack([borders.estimate, borders.draws])
        assert ((lower <= values) & (values <= upper)).all()
        assert previous is None or (values <= previous + 1e-6).all()
        previous = values
    assert borders.estimate.min() >= np.median(borders.draws.min(axis=1)) - 1e-9
    probabilities = model.compute_loss_probabilities(UNTIL)
    assert (probabilities[study.rays.lost] == 1).all()
    assert (probabilities[study.rays.turns == UNTIL] == 0).all()
    assert (model.compute_loss_probabilities(5000) <= probabilities + 1e-6).all()


@pytest.mark.parametrize("qx_count", [0, 6])
def test_long_configurations_predict_the_short_ones(qx_count):
    complete = make_complete_study(48, qx_count=qx_count)
    study, truth = truncate_for_forecast(complete, UNTIL), find_true_borders(complete)
    model = LossModel(study, UNTIL)
    borders, is_short = (
        model.estimate_borders(UNTIL),
        (study.tracked_turns < UNTIL)[study.configuration_of_ray],
    )
    assert (borders.draws[:, ~is_short] == truth[~is_short]).all()
    assert abs((borders.estimate - truth)[is_short].mean()) < 0.1  # The border moves by 0.7 σ.
    assert compute_coverage(borders.draws[:, is_short], truth[is_short]) > 0.85
    undecided = study.rays.find_undecided(UNTIL)
    assert model.compute_loss_probabilities(UNTIL)[undecided].sum() == pytest.approx(
        complete.rays.lost[undecided].sum(), rel=0.15
    )


def test_the_first_pass_alone_gives_wide_intervals_that_cover_the_truth():
    complete = make_complete_study()
    draws, truth = (
        LossModel(complete.until(1000), UNTIL).estimate_borders(UNTIL).draws,
        find_true_borders(complete),
    )
    assert compute_coverage(draws, truth) > 0.9
    assert compute_coverage(draws.mean(axis=1), truth.mean()) == 1
    assert draws.mean(axis=1).std() > 0.3


@pytest.mark.parametrize("slope", [0.3, 1.5])
def test_the_first_pass_continues_the_drop_that_it_has_seen(slope):
    amplitude, labels = np.broadcast_to(np.arange(2, 30, 0.05), (5, 560)), pd.DataFrame({"seed": ["1"]})
    turns = np.clip(10 ** np.minimum(3 + (14 - amplitude) / slope, 6), 1, UNTIL).astype(int)
    complete = Study(labels, (Scan(np.arange(15.0, 90, 15), amplitude, turns, turns < UNTIL),))
    borders = LossModel(complete.until(1000), UNTIL).estimate_borders(UNTIL)
    assert compute_coverage(borders.draws.mean(axis=1), 14 - 2 * slope) == 1
    assert 14 - borders.estimate.mean() == pytest.approx(2 * slope, rel=0.6)


def test_the_first_pass_allows_for_a_border_that_has_stopped_moving():
    complete = make_complete_study()
    draws = LossModel(complete.until(1000), UNTIL).estimate_borders(UNTIL).draws
    assert compute_coverage(draws, find_true_borders(complete, 1000)) == 1


def test_a_resonance_at_one_amplitude_is_a_residual_there():
    complete = make_complete_study()
    inner, resonant = np.searchsorted(complete.scans[0].amplitude[0], [6, 8])
    for scan in complete.scans:
        scan.turns[:, resonant], scan.lost[:, resonant] = UNTIL // 2, True
    model = LossModel(complete, UNTIL, borders_only=False)
    factors = model.posterior.compute_residual_factors()
    assert (factors[:, resonant] > 1.5).all()
    assert (factors[:, inner] < 1).all()
    model = LossModel(complete.until(1000), UNTIL)
    assert (model.posterior.compute_residual_factors() == 1).all()


def test_an_untracked_ray_is_imputed_from_the_others():
    complete = make_complete_study()
    turn_max = np.full(complete.rays.turns.shape, UNTIL)
    turn_max[::7] = 0
    borders = LossModel(replay_round(complete.until(0), complete, turn_max), UNTIL).estimate_borders(UNTIL)
    truth = find_true_borders(complete)[::7]
    assert abs((borders.estimate[::7] - truth).mean()) < 0.5
    assert compute_coverage(borders.draws[:, ::7], truth) > 0.75


def test_a_gap_common_to_all_rays_may_contain_their_borders():
    complete = make_complete_study(3)
    amplitude = complete.rays.amplitude
    study = replay_round(complete.until(0), complete, UNTIL * ((amplitude < 8) | (amplitude > 13)))
    assert (
        compute_coverage(LossModel(study, UNTIL).estimate_borders(UNTIL).draws, find_true_borders(complete))
        > 0.85
    )


def test_borders_of_ragged_rays_scale_with_the_unit():
    complete = make_complete_study(4)
    scans = [
        Scan.from_particles(**pd.DataFrame(scan.until(1000).particles()).query("amplitude > angle / 20"))
        for scan in complete.scans[:3]
    ]
    study = Study(complete.labels, (*scans, complete.scans[3]))
    in_metres = replace(study, scans=tuple(replace(s, amplitude=s.amplitude / 1024) for s in study.scans))
    unscaled, scaled = (LossModel(s, UNTIL).estimate_borders(UNTIL).estimate for s in (study, in_metres))
    assert scaled * 1024 == pytest.approx(unscaled, abs=1e-3)
    assert np.abs(unscaled - find_true_borders(complete)).mean() < 0.3


@pytest.mark.parametrize(
    ("name", "complete_name", "tolerance"),
    [("border_only", "full", 0.005), ("jobs_cut", "base", 0.05), ("jobs_missing", "base", 0.05)],
)
def test_partial_reference_studies_match_the_complete_ones(reference_data, name, complete_name, tolerance):
    estimate, expected = (
        LossModel(dacli.read_study(reference_data / f"awkward/da/{stem}.csv.gz"), UNTIL)
        .estimate_borders(UNTIL)
        .estimate
        for stem in (name, complete_name)
    )
    assert np.abs(estimate - expected).mean() < tolerance
