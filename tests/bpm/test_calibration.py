from dataclasses import replace

import numpy as np
import pytest

from dacli.bpm.diagnosis import repair_kicks
from dacli.bpm.faults import Fault, Repair

pytestmark = pytest.mark.filterwarnings("error")

TURNS = np.arange(256)


def apply_roll(readings, row, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    readings[:, row] = np.array([[cos, sin], [-sin, cos]]) @ readings[:, row]


@pytest.mark.parametrize("optics", [True, None])
@pytest.mark.parametrize(
    "options",
    [{}, {"noise": 0.1}, {"noise": 0, "gain_sigma": 0, "roll_sigma": 0}, {"gain_sigma": 0.05}],
    ids=str,
)
def test_scatter_beating_and_coupling_are_not_flagged(ring, options, optics):
    assert ring.get_flags(ring.make_readings(**options), optics) == {}


def test_button_nonlinearity_is_not_flagged_far_off_centre(ring):
    readings = ring.make_readings(noise=0) + np.random.default_rng(1).normal(0, 0.8, (2, 80, 1))
    readings /= 1 + (readings**2).sum(axis=0) / 10**2
    assert ring.get_flags(readings + np.random.default_rng(2).normal(0, 0.002, readings.shape)) == {}


def test_measured_gain_roll_and_offset_match_injected_values(ring):
    rng, readings = np.random.default_rng(2), ring.make_readings(gain_sigma=0, roll_sigma=0)
    gains, rolls = rng.normal(1, 0.02, (2, 80)), rng.normal(0, 0.6, 80)
    for row, degrees in enumerate(rolls):
        apply_roll(readings, row, degrees)
    readings *= gains[..., None]
    for diagnosis, values, true_gains in zip(ring.diagnose_readings(readings), readings, gains, strict=True):
        assert np.std(diagnosis.gains - true_gains) < 0.008
        assert np.std(diagnosis.rolls - rolls) < 0.3
        assert diagnosis.offsets == pytest.approx(values.mean(axis=1), abs=1e-6)


def test_hardware_faults_are_classified(ring):
    readings = ring.make_readings()
    readings[0, 4] *= 1.2
    readings[1, 11] *= 0.5
    readings[0, 17] *= 5
    apply_roll(readings, 23, 6)
    apply_roll(readings, 30, -40)
    readings[:, 37] = readings[::-1, 37].copy()
    readings[:, [43, 44]] = readings[:, [44, 43]]
    readings[1, [50, 71]] = readings[1, [71, 50]]
    readings[0, 57] += 0.03 * np.cos(2 * np.pi * 0.4321 * TURNS)
    readings[1, 64] += 0.1 * TURNS / 256
    flags = ring.get_flags(readings)
    assert float(flags.pop("X57").removeprefix("own line at ")) == pytest.approx(0.4321, abs=3e-4)
    assert flags == {
        **dict.fromkeys(["X4", "Y11", "X17"], "gain"),
        **dict.fromkeys(["X23", "Y23", "X30", "Y30"], "rolled"),
        **dict.fromkeys(["X37", "Y37"], "swapped planes"),
        **dict.fromkeys(["X43", "Y43"], "swapped with M44"),
        **dict.fromkeys(["X44", "Y44"], "swapped with M43"),
        "Y50": "swapped with M71",
        "Y71": "swapped with M50",
        "Y64": "drift",
    }


def test_repairs_locate_and_restore_true_readings(ring):
    readings = ring.make_readings()
    readings[0, [10, 11]] = readings[0, [11, 10]]
    readings[0, [25, 70]] *= -1
    readings[0, 70, 99] += 1
    readings[0, 40] = np.roll(readings[0, 40], 1)
    readings[0, 55] = ring.beam[0, 55, 2:] + np.random.default_rng(0).normal(0, 0.005, 256)
    diagnoses = ring.diagnose_readings(readings)
    assert diagnoses[0].faults[10] is Fault.SWAPPED
    assert diagnoses[0].repairs == {
        10: Repair("M11", "X"),
        11: Repair("M10", "X"),
        25: Repair("M25", "X", sign=-1),
        40: Repair("M40", "X", delay=1),
        55: Repair("M55", "X", delay=-1),
    }
    assert diagnoses[0].findings[70].obstacle == "it also has the fault 'spikes or jumps'"
    repaired = repair_kicks([diagnosis.kick for diagnosis in diagnoses], diagnoses)[0].readings
    assert np.flatnonzero(np.isnan(repaired).any(axis=1)).tolist() == [70]
    rows = [10, 11, 25, 40]
    assert repaired[rows, :-1] == pytest.approx(ring.make_readings()[0, rows, :-1])


def test_unkicked_plane_has_no_tune_but_measures_roll(ring):
    readings = ring.make_readings(roll_sigma=0, noise=0) * np.array([1, 0])[:, None, None]
    rng = np.random.default_rng(3)
    for row, degrees in enumerate(np.where(np.arange(80) == 9, 5, rng.normal(0, 0.5, 80))):
        apply_roll(readings, row, degrees)
    readings += rng.normal(0, 0.002, readings.shape)
    assert ring.diagnose_readings(readings)[1].tune is None
    assert ring.get_flags(readings) == {"X9": "rolled", "Y9": "rolled"}


def test_drift_is_detected_while_orbit_drifts(ring):
    readings = ring.make_readings()
    readings[0] += 0.05 * np.cos(2 * np.pi * ring.optics.phases["X"])[:, None] * TURNS / 256
    assert ring.get_flags(readings) == {}
    readings[0, 8] += 0.5 * TURNS / 256
    readings[0, 28] += 0.5 * (TURNS > 120)
    assert ring.get_flags(readings) == {"X8": "drift", "X28": "spikes or jumps"}


@pytest.mark.parametrize("change", ["other tunes", "other insertions", "other betas"])
def test_mismatched_optics_are_rejected_without_flags(ring, change):
    phases, betas = ring.optics.phases, ring.optics.betas
    phase_errors = np.cumsum(np.random.default_rng(0).normal(0, 0.2, 80) * (np.arange(80) % 20 < 5))
    optics = {
        "other tunes": replace(ring.optics, phases={plane: 1.1 * phases[plane] for plane in phases}),
        "other insertions": replace(
            ring.optics, phases={plane: phases[plane] + phase_errors for plane in phases}
        ),
        "other betas": replace(
            ring.optics, betas={"X": betas["X"] * (1 + (np.arange(80) % 5 == 0)), "Y": betas["Y"]}
        ),
    }[change]
    for diagnosis in ring.diagnose_readings(ring.make_readings(), optics):
        assert diagnosis.fits_optics is False
        assert not diagnosis.faulty.any()
        assert np.isnan(diagnosis.gains).all()
