import numpy as np
import pytest

from dacli.bpm.diagnosis import diagnose
from dacli.bpm.kick import Kick
from dacli.bpm.optics import Optics

NAMES = [f"M{row}" for row in range(80)]
PHASES = np.cumsum(np.random.default_rng(0).uniform(0.05, 0.2, 80))
MODEL = Optics([name.lower() for name in NAMES], np.arange(80.0), {"X": PHASES})


def diagnose_shuffled(tune, delays=0, signs=1, extra_phase=0, optics=MODEL, wrapped_rows=()):
    """Return the diagnosis and flags of a kick whose rows are not in ring order."""
    rng = np.random.default_rng(1)
    turns = np.arange(300) - np.reshape(delays, (-1, 1))
    phases = 2 * np.pi * PHASES + extra_phase + rng.normal(0, 0.05, 80)
    readings = np.reshape(signs, (-1, 1)) * np.cos(2 * np.pi * tune * turns + phases[:, None])
    for row in wrapped_rows:
        readings[row] = np.roll(readings[row], 1)
    order = rng.permutation(80)
    kick = Kick([NAMES[row] for row in order], readings[order] + rng.normal(0, 0.05, (80, 300)))
    diagnosis = diagnose(kick, optics)
    return diagnosis, {
        name: reason for name, reason in zip(kick.names, diagnosis.reasons, strict=True) if reason
    }


@pytest.mark.parametrize("tune", [0.12, 0.27, 0.69])
def test_polarity_and_turn_offsets_are_classified_across_two_phase_jumps(tune):
    indices = np.arange(80)
    delays = (
        (indices == 10) * 1 - (indices == 30) + (indices >= 60)
    )  # The recorded turn begins at monitor 60.
    diagnosis, flags = diagnose_shuffled(
        tune, delays, np.where(indices == 50, -1, 1), extra_phase=0.8 * (indices >= 40)
    )
    assert diagnosis.fits_optics
    assert flags == {"M10": "a turn late", "M30": "a turn early", "M50": "reversed polarity"}


def test_adjacent_late_monitors_are_detected():
    indices = np.arange(80)
    _, flags = diagnose_shuffled(0.27, ((indices >= 20) & (indices < 24)) * 1)
    assert flags == {f"M{row}": "a turn late" for row in range(20, 24)}


def test_wrapped_record_is_late_without_spikes():
    assert diagnose_shuffled(0.2717, wrapped_rows=(9, 33, 61))[1] == dict.fromkeys(
        ("M9", "M33", "M61"), "a turn late"
    )


def test_unrelated_model_is_rejected_without_flags():
    diagnosis, flags = diagnose_shuffled(
        0.27, optics=Optics(NAMES, np.arange(80.0), {"X": np.random.default_rng(2).random(80)})
    )
    assert diagnosis.fits_optics is False
    assert flags == {}
