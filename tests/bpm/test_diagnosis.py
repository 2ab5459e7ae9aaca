import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dacli.bpm.diagnosis import diagnose, diagnose_planes
from dacli.bpm.kick import Kick
from dacli.readers.bpm.kicks import read_kicks

pytestmark = pytest.mark.filterwarnings("error")

TURNS = np.arange(400)
NOISE = np.random.default_rng(9).normal(size=400)
FAULTS = [
    ("NaN readings", lambda x: np.where(TURNS == 7, np.nan, x)),
    ("NaN readings", lambda x: np.where(TURNS == 7, np.inf, x)),
    ("flat", lambda x: 0 * x + 1.5),
    ("dropouts", lambda x: np.where(TURNS % 150 == 20, 0, x + 1)),
    ("frozen", lambda x: np.where((TURNS > 200) & (TURNS < 230), x[200], x)),
    ("clipped", lambda x: x.clip(*np.quantile(x, [0.15, 0.85]))),
    ("spikes or jumps", lambda x: x + 1.0 * (TURNS == 123)),
    ("spikes or jumps", lambda x: x + 0.6 * (TURNS > 250)),
    ("noisy", lambda x: x + 0.4 * NOISE),
    ("no beam signal", lambda x: 0.05 * NOISE),
    ("no beam signal", lambda x: 0.02 * x),
    ("wrong tune", lambda x: np.cos(2 * np.pi * 0.3103 * TURNS) + 0.05 * NOISE),
    ("wrong tune", lambda x: np.cos(2 * np.pi * 0.2 * TURNS) + 0.05 * NOISE),
]


def diagnose_readings(readings, **options):
    return diagnose(Kick([f"M{row}" for row in range(len(readings))], readings), **options)


def get_flags(readings):
    return {row: reason for row, reason in enumerate(diagnose_readings(readings).reasons) if reason}


def inject_all_faults(readings):
    for row, (_, inject_fault) in enumerate(FAULTS):
        readings[3 * row] = inject_fault(readings[3 * row])
    return readings


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decay": 40},
        {"decay": 100, "start": 80},
        {"noise": 0},
        {"noise": 0, "tune": 0.25},
        {"noise": 0.001, "decay": 100},
        {"tune": 0.58},
        {"amplitude": 0},
        {"turns": 16},
        {"monitors": 8},
        {"monitors": 3, "decay": 150},
        {"monitors": 1},
    ],
    ids=str,
)
def test_healthy_kick_has_no_flags_even_when_rounded(make_readings, options):
    for seed in range(3):
        readings = make_readings(seed=seed, **options)
        assert get_flags(readings) == get_flags(readings.round(2)) == {}


@pytest.mark.parametrize("monitors", [12, 60])
@pytest.mark.parametrize(("reason", "inject_fault"), FAULTS)
def test_fault_is_classified_in_one_monitor_and_detected_in_two(
    make_readings, monitors, reason, inject_fault
):
    readings = make_readings(monitors)
    readings[2] = inject_fault(readings[2])
    assert get_flags(readings) == {2: reason}
    readings[7] = readings[2]
    assert get_flags(readings).keys() == {2, 7}


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x,
        lambda x: x / 1000,
        lambda x: x * 1000,
        lambda x: x.round(2),
        lambda x: x + 50,
        lambda x: np.float32(x + 50),
    ],
    ids=["mm", "m", "µm", "rounded", "offset", "offset in single precision"],
)
def test_flags_are_invariant_to_unit_rounding_and_offset(make_readings, transform):
    readings = inject_all_faults(make_readings())
    assert get_flags(transform(readings)).keys() == set(range(0, 3 * len(FAULTS), 3))


def test_measured_flags_are_invariant_to_unit_rounding_and_offset(reference_data):
    for file in (reference_data / "bpm/lhc_2024").iterdir():
        readings = read_kicks(file)[0].readings.astype(float)
        flags = get_flags(readings)
        assert get_flags(readings / 1000) == get_flags(readings + 50) == flags
        # These two have 4 and 2 dropouts where the beam is near zero. Rounding alone gives 2 zeros there.
        undecidable_row = {"17_57_41": 526, "18_26_41": 467}.get(file.name[27:35])
        assert get_flags(readings.round(2)).keys() == flags.keys() - {undecidable_row}


def test_reasons_are_invariant_to_monitor_order(make_readings):
    readings, order = inject_all_faults(make_readings()), np.random.default_rng(1).permutation(60)
    reasons = diagnose_readings(readings).reasons
    assert diagnose_readings(readings[order]).reasons == [reasons[row] for row in order]


def test_features_match_analytic_signal():
    amplitudes, phases = np.linspace(0.5, 2, 50), np.arange(50) * 0.9
    tunes = np.where(np.arange(50) == 5, 0.28133, 0.28123)
    beam = amplitudes[:, None] * np.cos(2 * np.pi * tunes[:, None] * np.arange(1000) + phases[:, None])
    diagnosis = diagnose_readings(beam + 3 + np.random.default_rng(0).normal(0, 0.05, beam.shape))
    assert diagnosis.tunes == pytest.approx(tunes, abs=1e-5)  # A hundredth of an FFT bin.
    healthy = ~diagnosis.faulty
    assert np.flatnonzero(~healthy).tolist() == [5]
    assert diagnosis.amplitudes[healthy] == pytest.approx(amplitudes[healthy], abs=0.01)
    assert diagnosis.noise[healthy] == pytest.approx(0.05, rel=0.1)
    assert (diagnosis.cleaned() - 3 - beam)[healthy].std() < 0.015


def test_unkicked_beam_has_no_tune_but_faults_are_detected(make_readings):
    readings = make_readings(amplitude=0) + np.linspace(0, 1, 400) * np.linspace(-1, 1, 60)[:, None]
    readings[1] += 0.4 * NOISE
    readings[2, 50:60] = 0
    diagnosis = diagnose_readings(readings)
    assert diagnosis.tune is None
    assert np.isnan(diagnosis.tunes).all()
    assert get_flags(readings) == {1: "noisy", 2: "dropouts"}


def test_synchrotron_motion_is_neither_tune_nor_fault(make_readings):
    dispersion = np.where(np.arange(60) % 10 == 0, 5.0, 0)[:, None]
    readings = make_readings(noise=0.01) + dispersion * np.cos(2 * np.pi * 0.023 * TURNS)
    assert diagnose_readings(readings).tune == pytest.approx(0.31, abs=1e-5)
    assert get_flags(readings) == {}


def test_delayed_kick_is_not_flagged_near_the_kicker(make_readings):
    readings = make_readings(start=100, decay=200, noise=0.01)
    readings[:3, 100] = readings[:3, 99]
    readings[3:5, 100] += 10  # The kicker's pulse.
    assert get_flags(readings) == {}


def test_turns_without_beam_are_excluded(make_readings):
    readings = make_readings()
    readings[:, :30], readings[:, 200], readings[:, -20:] = 0, np.nan, np.nan
    readings[:9, 30], readings[40:, -21] = 0, np.nan
    diagnosis = diagnose_readings(readings)
    assert not diagnosis.faulty.any()
    assert len(diagnosis.beam_turns) == 348
    assert diagnosis.tune == pytest.approx(0.31, abs=1e-5)


def test_known_bad_names_match_case_insensitively(make_readings):
    assert diagnose_readings(make_readings(), known_bad=["m4"]).reasons == [
        "known bad" if row == 4 else "" for row in range(60)
    ]


@given(
    arrays(
        float,
        st.tuples(st.integers(1, 9), st.integers(16, 40)),
        elements=st.floats() | st.sampled_from([0, 1]),
    )
)
def test_arbitrary_readings_give_finite_scores(readings):
    diagnosis = diagnose_readings(readings)
    assert np.isfinite(diagnosis.scores).all()
    assert (diagnosis.faulty == (diagnosis.scores > 1)).all()


def test_five_exact_zeros_are_dropouts_even_near_beam_position(make_readings):
    readings = make_readings()
    readings[2] -= readings[2].mean()
    readings[2, np.argsort(np.abs(readings[2]))[:5]] = 0
    assert get_flags(readings) == {2: "dropouts"}


@pytest.mark.parametrize("quantize", [np.round, np.trunc])
def test_quantized_readings_that_cross_zero_are_no_dropouts(make_readings, quantize):
    # An integer difference over a fluctuating sum repeats no value but zero.
    differences = quantize(make_readings(16, turns=3000, decay=200) * 250)
    assert get_flags(differences / np.random.default_rng(0).normal(250, 1, differences.shape)) == {}


@settings(max_examples=6)
@given(st.floats(-100, 100), st.sampled_from([2, 12]))
def test_reasons_are_invariant_to_a_constant_offset(make_readings, offset, decimals):
    readings = inject_all_faults(make_readings(40)).round(decimals)
    readings[[1, 4], 20::50] = 0
    assert get_flags(readings + offset) == get_flags(readings)


def test_stated_tune_selects_the_weaker_line(make_readings):
    kick = Kick(
        [f"M{row}" for row in range(60)], make_readings() + make_readings(tune=0.2, amplitude=0.4, seed=1)
    )
    assert diagnose_planes([kick], tunes=(62.79, 60.31))[0].tune == pytest.approx(0.2, abs=1e-4)


def test_stronger_slow_line_is_not_the_tune(make_readings):
    readings = make_readings() + make_readings(tune=0.012, amplitude=2, seed=1)
    assert diagnose_readings(readings).tune == pytest.approx(0.31, abs=1e-4)


@pytest.mark.parametrize(
    ("reason", "response"),
    [("gain drift", lambda x: x * np.linspace(1, 1.6, 400)), ("clipped", lambda x: 0.8 * np.tanh(x / 0.8))],
)
def test_gain_drift_and_saturation_are_detected_below_noise_limit(make_readings, reason, response):
    readings = make_readings()
    readings[2] = response(np.cos(2 * np.pi * 0.31 * TURNS)) + 0.05 * NOISE
    assert get_flags(readings) == {2: reason}


def test_half_integer_tune_flags_only_a_dead_monitor(make_readings):
    readings = make_readings(tune=0.4993)
    readings[3] = 0.05 * NOISE
    assert get_flags(readings) == {3: "no beam signal"}
    assert get_flags(make_readings(tune=0.5)) == {}


def test_thread_count_changes_no_score(make_readings):
    names = [f"M{row}" for row in range(60)]
    kicks = [Kick(names, inject_all_faults(make_readings())), Kick(names, make_readings(tune=0.2), "Y")]
    serial, threaded = ([d.scores for d in diagnose_planes(kicks, jobs=jobs)] for jobs in (1, 2))
    assert np.array_equal(serial, threaded)


def test_nested_lists_give_the_same_scores_as_an_array(make_readings):
    readings, names = make_readings(monitors=8), list("ABCDEFGH")
    scores = diagnose(Kick(names, readings.tolist())).scores
    np.testing.assert_array_equal(scores, diagnose(Kick(names, readings)).scores)
