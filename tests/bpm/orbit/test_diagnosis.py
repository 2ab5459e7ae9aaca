from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulated_orbits import simulate_archive
from dacli.bpm.orbit.archive import Archive
from dacli.bpm.orbit.diagnosis import diagnose_archive

MONITORS, SAMPLES = 40, 600
TIME = np.arange(SAMPLES)


def compute_kick_response(phase):
    return np.cos(np.abs(1.1 * np.arange(MONITORS) - phase) - 0.9)[:, None]


def make_healthy_readings():
    """Return unit noise on the orbit of three dipole errors that follow random walks."""
    rng = np.random.default_rng(0)
    orbit = sum(
        compute_kick_response(phase) * rng.normal(size=SAMPLES).cumsum() for phase in (3.3, 17.0, 31.5)
    )
    return orbit + rng.normal(0, 100, (MONITORS, 1)) + rng.normal(size=orbit.shape)


def diagnose_readings(readings):
    times = pd.date_range("2026-03-01", periods=len(readings[0]), freq="10s")
    return diagnose_archive(Archive([f"B{row}" for row in range(len(readings))], readings, times))


FAULTS = {
    "step": lambda tail: tail + 12,
    "drift": lambda tail: tail + np.linspace(0, 40, len(tail)),
    "spikes": lambda tail: tail + 20 * (np.arange(len(tail)) % 100 == 0),
    "noisy": lambda tail: tail + np.random.default_rng(1).normal(0, 8, len(tail)),
    "frozen": lambda tail: tail[0],
    "NaN readings": lambda tail: np.nan,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("no_beam", "resolution"), [("noise", 2), (0, 1e-6), (np.nan, 2), ("constant", 1e-6)]
)
def test_fault_is_classified_with_its_start_for_any_no_beam_fill(fault, resolution, no_beam):
    readings = make_healthy_readings()
    readings[7, 250:] = FAULTS[fault](readings[7, 250:])
    fills = {
        "noise": np.random.default_rng(2).normal(0, 1e3, (MONITORS, 60)),
        "constant": readings[:, 99:100],
    }
    readings[:, 100:160] = fills.get(no_beam, no_beam)
    diagnosis = diagnose_readings((readings / resolution).round() * resolution)
    assert diagnosis.reasons == [fault if row == 7 else "" for row in range(MONITORS)]
    assert abs(diagnosis.start_samples[7] - 250) <= (25 if fault == "drift" else 4)
    assert diagnosis.beam_samples.tolist() == [*range(100), *range(160, SAMPLES)]


@pytest.mark.parametrize("samples", [1, 40])
@pytest.mark.parametrize("size", [20, 2000])
@pytest.mark.parametrize(
    "shape", [compute_kick_response(24.1), np.isin(np.arange(MONITORS), (20, 21))[:, None]]
)
def test_corrector_change_or_local_bump_is_not_flagged(shape, size, samples):
    assert not diagnose_readings(
        make_healthy_readings() + size * shape * ((TIME - 300) / samples).clip(0, 1)
    ).faulty.any()


def test_heavy_tailed_noise_is_not_flagged():
    assert not diagnose_readings(
        make_healthy_readings() + 3 * np.random.default_rng(0).standard_t(5, (MONITORS, SAMPLES))
    ).faulty.any()


def test_sizes_are_in_reading_units():
    readings = make_healthy_readings()
    readings[7, 250:] -= 30
    diagnosis = diagnose_readings(1e-6 * readings)
    assert float(diagnosis.details[7].removeprefix("step of ")) == pytest.approx(-30e-6, rel=0.05)
    assert np.median(diagnosis.noise) == pytest.approx(1e-6, rel=0.15)


def test_simulated_faults_are_detected():
    fault_count = true_positives = false_positives = 0
    for seed in range(5):
        simulated = simulate_archive(seed, monitors=60, samples=800)
        flagged = set(np.flatnonzero(diagnose_archive(simulated.archive).faulty))
        fault_count += len(simulated.faults)
        true_positives += len(flagged & set(simulated.faults))
        false_positives += len(flagged - set(simulated.faults))
    assert true_positives >= 0.9 * fault_count
    assert false_positives <= 1


@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (-1, 1e4)])
def test_reasons_are_invariant_to_unit_offset_and_monitor_order(unit, offset):
    archive, order = simulate_archive(3, 30, 300).archive, np.random.default_rng(0).permutation(30)
    names, readings = [archive.names[row] for row in order], unit * archive.readings[order] + offset
    expected = np.array(diagnose_archive(archive).reasons)[order].tolist()
    assert diagnose_archive(replace(archive, names=names, readings=readings)).reasons == expected


@pytest.mark.parametrize(("fault", "signal"), [("step", 500 * (TIME > 300)), ("drift", TIME / 20)])
def test_equal_faults_of_distant_monitors_are_all_flagged(fault, signal):
    readings, rows = make_healthy_readings(), [3, 14, 25]
    readings[rows] += signal
    assert diagnose_readings(readings).reasons == [fault if row in rows else "" for row in range(MONITORS)]


@pytest.mark.parametrize("signal", [TIME > 300, TIME / SAMPLES, np.sin(TIME / [[20], [35], [50], [80]]) / 2])
def test_simultaneous_faults_of_ten_times_the_noise_are_flagged(signal):
    readings, rows = make_healthy_readings(), [3, 14, 25, 34]
    readings[rows] += 10 * signal
    diagnosis = diagnose_readings(readings)
    assert np.flatnonzero(diagnosis.faulty).tolist() == rows
    assert diagnosis.collective.min_drift < 10


def test_step_that_a_feedback_spreads_to_the_neighbours_is_flagged():
    readings = make_healthy_readings()
    readings[16:19, 300:] += np.array([-4, 14, -4])[:, None]
    assert diagnose_readings(readings).reasons == ["step" if row == 17 else "" for row in range(MONITORS)]


def test_local_bump_is_reported():
    readings = make_healthy_readings()
    readings[20:22, 300:] += 100
    assert diagnose_readings(readings).collective.bump_rows.tolist() == [20, 21]


def test_drift_is_found_beside_a_larger_drift_of_a_moving_magnet():
    readings = make_healthy_readings() + 60 * compute_kick_response(17.0) * TIME / SAMPLES
    readings[25] += 12 * TIME / SAMPLES
    assert np.flatnonzero(diagnose_readings(readings).faulty).tolist() == [25]


def test_wander_is_flagged_and_top_up_transients_have_beam():
    readings = make_healthy_readings() + 30 * compute_kick_response(9.0) * np.exp(-(TIME % 25))
    readings[17] += 14 * np.sin(TIME / 15)
    diagnosis = diagnose_readings(readings)
    assert np.flatnonzero(diagnosis.faulty).tolist() == [17]
    assert len(diagnosis.beam_samples) == SAMPLES


def test_held_values_are_neither_frozen_nor_quiet():
    readings, is_held = make_healthy_readings(), np.zeros((MONITORS, SAMPLES), bool)
    readings[7, 250:] += 30
    readings[:20], is_held[:20] = readings[:20, TIME // 5 * 5], TIME % 5 > 0
    archive = Archive([f"B{row}" for row in range(MONITORS)], readings, pd.Index(TIME), is_held=is_held)
    assert np.flatnonzero(diagnose_archive(archive).faulty).tolist() == [7]


@pytest.mark.parametrize("fill", [3.0, np.nan])
def test_dead_majority_is_flagged(fill):
    readings = make_healthy_readings()
    readings[:24, 200:] = fill
    assert np.flatnonzero(diagnose_readings(readings).faulty).tolist() == list(range(24))


def test_jump_of_a_majority_names_both_groups():
    readings = make_healthy_readings()
    readings[:24, 300:] += 500
    high_rows, low_rows, sample = diagnose_readings(readings).collective.disagreement
    assert (high_rows.tolist(), low_rows.tolist(), sample) == (list(range(24)), list(range(24, 40)), 300)


def test_drift_of_all_monitors_is_collective():
    diagnosis = diagnose_readings(
        make_healthy_readings() + np.outer(np.sin(np.arange(MONITORS) ** 2), TIME / 10)
    )
    assert diagnosis.collective.is_drifting
    assert diagnosis.collective.min_drift > 60
    assert not diagnosis.faulty.any()


@pytest.mark.filterwarnings("error")
@settings(max_examples=25, deadline=None)
@given(
    monitors=st.integers(1, 9),
    samples=st.integers(16, 70),
    fill=st.sampled_from([0, np.nan, np.inf, 1e30, 1e12, 7.0]),
    rows=st.integers(0, 9),
    start=st.integers(0, 60),
)
def test_small_or_corrupt_archive_gives_finite_scores(monitors, samples, fill, rows, start):
    readings = make_healthy_readings()[:monitors, :samples]
    readings[:rows, start:] = fill
    assert np.isfinite(diagnose_readings(readings).scores).all()


def test_nested_lists_give_the_same_scores_as_an_array():
    readings = make_healthy_readings()
    scores = diagnose_readings(readings.tolist()).scores
    np.testing.assert_array_equal(scores, diagnose_readings(readings).scores)
