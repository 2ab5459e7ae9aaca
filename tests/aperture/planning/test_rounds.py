from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dacli
from dacli.aperture.planning import tuning
from dacli.aperture.planning.rounds import plan_next_round, plan_round_from_model, replay_plan, replay_round
from dacli.aperture.planning.settings import PlanSettings
from tests.aperture.planning.synthetic_losses import UNTIL, find_true_borders, make_complete_study

COMPLETE = make_complete_study()
TRUTH = find_true_borders(COMPLETE)


def replay_to_end(complete=COMPLETE, **options):
    """Return the study at the end of its plan, the empty last round, and the number of rounds before it."""
    passes = list(replay_plan(complete, UNTIL, PlanSettings(**options)))
    assert passes[-1][1].done
    return *passes[-1], len(passes) - 1


def test_a_tenth_of_the_tracking_finds_the_borders():
    study, last_round, round_count = replay_to_end(budget=0.1)
    assert round_count == 6
    assert 0.09 < study.rays.cost / COMPLETE.rays.cost <= 0.1
    assert last_round.spent_fraction == pytest.approx(study.rays.cost / COMPLETE.rays.cost, rel=0.03)
    assert np.abs(last_round.model.estimate_borders(UNTIL).estimate - TRUTH).mean() < 0.02
    earlier = last_round.model.estimate_borders(10_000).estimate - find_true_borders(COMPLETE, 10_000)
    assert abs(earlier.mean()) < 0.15


def test_without_a_budget_a_large_study_ends_once_it_is_accurate():
    study, last_round, _ = replay_to_end()
    errors = (last_round.model.estimate_borders(UNTIL).estimate - TRUTH).reshape(12, 5).mean(axis=1)
    assert np.abs(errors).max() < 0.01 * TRUTH.mean()
    assert study.rays.cost < 0.2 * COMPLETE.rays.cost
    assert (study.tracked_turns == UNTIL).all()


@settings(max_examples=4)
@given(st.integers(0, 10**6), st.integers(1, 5), st.floats(0.65, 0.95))
def test_one_lattice_finds_an_isolated_loss_that_no_model_predicts(random_state, angle_count, fraction):
    complete = make_complete_study(1, angle_count, random_state)
    scan = complete.scans[0]
    step = np.searchsorted(scan.amplitude[0], fraction * find_true_borders(replace(complete))[-1])
    scan.turns[-1, step], scan.lost[-1, step] = UNTIL - 1, True
    study, *_ = replay_to_end(complete)
    assert np.array_equal(study.rays.bounds(UNTIL)[1], find_true_borders(complete))
    assert study.rays.cost < 0.8 * complete.rays.cost


def test_a_short_study_is_tracked_exactly():
    *_, (study, _) = replay_plan(COMPLETE, 100, PlanSettings())
    assert np.array_equal(study.rays.bounds(100)[0], find_true_borders(COMPLETE, 100))


def test_a_round_fills_the_lanes_of_each_configuration_with_its_best_particles():
    _, plain = next(replay_plan(COMPLETE, UNTIL, PlanSettings()))
    filled = plan_round_from_model(plain.model, PlanSettings(), size_multiple=8)
    rows = zip(*(plan.turn_max.reshape(12, -1) > 0 for plan in (plain, filled)), strict=True)
    for chosen, rounded in rows:
        assert rounded.sum() == 8 * np.ceil(chosen.sum() / 8)
        assert rounded[chosen].all()


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([0.05, 0.1, 0.3]), st.sampled_from([0, 0.3]), st.booleans())
def test_failed_jobs_and_extra_tracking_need_at_most_six_rounds(
    random_state, budget, failure_rate, has_extra
):
    complete, generator = (
        make_complete_study(4, random_state=random_state),
        np.random.default_rng(random_state),
    )
    shape = complete.rays.turns.shape
    study = replay_round(complete.until(0), complete, 1000 * (generator.random(shape) >= failure_rate / 10))
    for _ in range(7):
        current_round = plan_next_round(study, UNTIL, PlanSettings(budget=budget))
        if current_round.done:
            break
        assert not (current_round.turn_max * study.rays.lost).any()
        turn_max = current_round.turn_max * (generator.random(shape) >= failure_rate)
        study = replay_round(
            study, complete, np.where(has_extra & (generator.random(shape) < 0.003), UNTIL, turn_max)
        )
    assert current_round.done
    assert has_extra or study.rays.cost <= budget * complete.rays.cost


def test_overwritten_short_runs_count_as_spent():
    study, current_round = list(replay_plan(COMPLETE, UNTIL, PlanSettings()))[3]
    overwritten = replace(study, scans=tuple(scan.until(UNTIL) for scan in study.scans))
    assert overwritten.rays.cost < study.rays.cost
    assert np.array_equal(
        plan_next_round(overwritten, UNTIL, PlanSettings(), random_state=1).turn_max, current_round.turn_max
    )


def test_the_goal_minimum_finds_the_minimum_of_each_working_point():
    complete = make_complete_study(qx_count=4)
    study, *_ = replay_to_end(complete, goal="minimum", budget=0.06)
    observed, truth = (borders.reshape(12, 5).min(axis=1) for borders in (study.rays.bounds(UNTIL)[1], TRUTH))
    assert np.array_equal(observed, truth)


def test_a_proof_tracks_every_particle_up_to_the_level_and_no_other():
    above = TRUTH.min() - 0.05
    study, last_round, round_count = replay_to_end(goal="proof", above=above)
    assert round_count <= 6
    assert not last_round.is_open
    assert np.array_equal(study.rays.turns == UNTIL, study.rays.amplitude <= TRUTH.min())


def test_one_loss_ends_a_proof_early():
    study, *_ = replay_to_end(goal="proof", above=TRUTH.min() + 0.05)
    assert study.rays.bounds(UNTIL)[1].min() == TRUTH.min()
    assert study.rays.cost < 0.05 * COMPLETE.rays.cost


def test_jobs_are_complete_and_within_the_budget():
    for study, current_round in replay_plan(COMPLETE, UNTIL, PlanSettings(budget=0.2, job_width=0.5)):
        assert np.allclose(current_round.jobs["last"] - current_round.jobs["first"], 0.4)
        assert np.allclose(current_round.jobs["first"] % 0.5, 0)
        assert len(current_round.particles) == 5 * len(current_round.jobs)
        assert study.rays.cost <= 0.2 * COMPLETE.rays.cost
    assert np.abs(study.rays.bounds(UNTIL)[1] - TRUTH).mean() < 0.05


def test_a_budget_of_one_is_the_full_scan_with_no_wasted_pass():
    study, _, round_count = replay_to_end(budget=1)
    assert (round_count, study.rays.cost) == (0, COMPLETE.rays.cost)
    remainder = plan_next_round(COMPLETE.until(1000), UNTIL, PlanSettings(budget=1))
    assert np.array_equal(remainder.turn_max == UNTIL, COMPLETE.rays.turns >= 1000)


def test_a_layer_of_losses_is_followed_from_ray_to_ray(monkeypatch):
    """The layer bounds the first ray, lies 3 σ inside the last, and outlasts the first pass."""
    complete = make_complete_study(1, 7)
    scan = complete.scans[0]
    is_stable = (scan.amplitude > 8.6) & (scan.amplitude < 8.6 + 0.6 * np.arange(7)[:, None])
    outside = np.clip(10 ** (4.5 - 3 * (scan.amplitude - 8.6 - 0.6 * np.arange(7)[:, None])), 1, 30_000)
    turns = np.where(is_stable | (scan.amplitude < 8), UNTIL, outside).astype(int)
    complete = replace(complete, scans=(replace(scan, turns=turns, lost=turns < UNTIL),))

    def count_layer_rays(**options):
        return (replay_to_end(complete, **options)[0].rays.bounds(UNTIL)[1] < 8.6).sum()

    assert count_layer_rays() == 7
    followed_count = count_layer_rays(budget=0.2)
    monkeypatch.setattr(tuning, "LAYER_STEPS", 0)
    assert followed_count > count_layer_rays(budget=0.2)


def test_real_hllhc_data_for_a_tenth_of_the_tracking(reference_data):
    complete = dacli.read_study(reference_data / "da/hllhc")
    *_, (_, last_round) = replay_plan(complete, UNTIL, PlanSettings(budget=0.1), first_turns=2000)
    errors = last_round.model.estimate_borders(UNTIL).estimate - complete.rays.bounds(UNTIL)[1]
    assert np.abs(errors.reshape(9, -1).mean(axis=1)).mean() < 0.03
