"""The detector on simulated signals with known departures."""

import numpy as np
import pytest

from benchmarks.signals import FAULT_ROWS, get_values, inject_fault, simulate_machine
from dacli.signals.detector import SignalDetector
from dacli.signals.regression import apply_relations, fit_filter, fit_relations
from dacli.signals.statistics import compute_trailing_mean, count_repeats

REFERENCE_ROWS, START = 2000, 100


@pytest.fixture(scope="module")
def table():
    return simulate_machine(REFERENCE_ROWS + 500, seed=3)


@pytest.fixture(scope="module")
def detector(table):
    return SignalDetector.fit(get_values(table[:REFERENCE_ROWS]), 0.001)


def score_faults(table, detector, faults):
    rng = np.random.default_rng(0)
    signals = {name: inject_fault(table[name], fault, REFERENCE_ROWS + START, rng) for name, fault in faults}
    return detector.score_rows(get_values(table.assign(**signals)[REFERENCE_ROWS:]))


@pytest.mark.parametrize(
    "faults",
    [
        [],
        [("periodic", "spike")],
        [("temperature", "spike")],
        [("gaps", "step")],
        [("setpoint", "drift")],
        [("forward", "drift")],
        [("quantised", "noise")],
        [("held", "frozen")],
        [("cavity", "decoupled")],
        [("white", "step"), ("bpm1", "step"), ("reflected", "drift")],
    ],
    ids=str,
)
def test_alarms_name_the_faulty_signals_and_end_with_the_fault(table, detector, faults):
    alarms = score_faults(table, detector, faults) >= 1
    for name, fault in faults:
        end, min_count = (START + 1, 1) if fault == "spike" else (START + FAULT_ROWS, FAULT_ROWS / 2)
        signal_alarms = alarms[table.columns.get_loc(name)]
        assert signal_alarms[START:end].sum() >= min_count
        signal_alarms[START : end + 20] = False
    assert alarms.sum() <= 5


def test_a_score_depends_on_no_later_row(table, detector):
    faulty = table.assign(bpm0=inject_fault(table["bpm0"], "drift", REFERENCE_ROWS + START, None))
    values = get_values(faulty[REFERENCE_ROWS:])
    values[np.random.default_rng(0).random(values.shape) < 0.01] = np.nan
    scores = detector.score_rows(values)
    assert np.isfinite(scores).all()
    for row_count in 1, 7, 200, 401:
        np.testing.assert_allclose(detector.score_rows(values[:, :row_count]), scores[:, :row_count], 0, 1e-9)


def test_false_alarms_on_white_noise_stay_below_the_target():
    values = np.random.default_rng(0).normal(size=(5, 21_000))
    scores = SignalDetector.fit(values[:, :1000], 0.01).score_rows(values[:, 1000:])
    assert 0.001 < np.mean(scores.max(axis=0) >= 1) < 0.01


@pytest.mark.parametrize(("name", "row_count"), [("daily", 200), ("valve", 400)])
def test_a_short_reference_of_a_slow_cycle_or_rare_events_gives_few_false_alarms(name, row_count):
    tables = (simulate_machine(3 * row_count, seed)[[name]] for seed in range(19, 22))
    rates = [
        np.mean(SignalDetector.fit(values[:, :row_count], 5e-5).score_rows(values[:, row_count:]) >= 1)
        for values in map(get_values, tables)
    ]
    assert np.mean(rates) < 0.001


def test_an_autoregression_recovers_its_coefficient(table):
    taps = fit_filter(table["correlated"].to_numpy(), is_drifting=False)
    np.testing.assert_allclose(np.trim_zeros(taps), [1, -0.8], atol=0.03)


def test_relations_omit_unrelated_signals_and_replace_missing_ones():
    rng = np.random.default_rng(0)
    levels = np.vstack([rng.normal(size=1000) + rng.normal(0, 0.1, (3, 1000)), np.linspace(-2, 2, 1000)])
    weights, residuals = fit_relations(levels)
    np.testing.assert_allclose(weights[0], [1, -0.5, -0.5, 0], atol=0.07)
    assert np.isnan(residuals[3]).all()
    assert abs(apply_relations(np.array([[3], [3], [np.nan], [0]]), weights)[0, 0]) < 0.05


def test_trailing_statistics_match_values_computed_by_hand():
    values = np.array([[4, 4, np.nan, 8, 8, 8]])
    assert compute_trailing_mean(values, 4).tolist() == [[1, 2, 2, 4, 5, 6]]
    assert count_repeats(values).tolist() == [[1, 2, 1, 1, 2, 3]]
