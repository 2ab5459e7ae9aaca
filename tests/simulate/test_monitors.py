import numpy as np
import pytest

from dacli.bpm.diagnosis import diagnose_planes
from dacli.simulate.monitors import CHANNEL_FAULTS, simulate_kick
from dacli.simulate.settings import KickSettings


def test_a_healthy_kick_has_the_tunes_and_phases_of_its_model():
    simulation = simulate_kick(KickSettings(faults=0, turns=1000, noise=0, synchrotron=0))
    for kick, tune in zip(simulation.kicks, (0.28, 0.31), strict=True):
        spectrum = np.fft.rfft(kick.readings)
        assert set(np.abs(spectrum[:, 1:]).argmax(axis=1) + 1) == {round(1000 * tune)}
        lines = spectrum[:, round(1000 * tune)] * np.exp(-2j * np.pi * simulation.optics.phases[kick.plane])
        assert np.angle(lines / lines.mean()).std() < 0.06


def test_faults_change_only_the_labelled_channels():
    healthy, faulty = (simulate_kick(KickSettings(faults=fraction, turns=200), 3) for fraction in (0, 0.12))
    for before, after, labels in zip(healthy.kicks, faulty.kicks, faulty.faults, strict=True):
        assert (before.readings != after.readings).any(axis=1).tolist() == [bool(label) for label in labels]
        assert set(labels) == {"", *CHANNEL_FAULTS}


@pytest.mark.parametrize(
    "options",
    [
        {"turns": 6600, "faults": 0.12, "tune_error": 1e-4},
        {"decay": 300, "coupling": 0.3, "synchrotron": 1},
        {"faults": 0.3, "tune_x": 0.57},
        {"misinstalled": 0.07},
    ],
    ids=["full length", "free kick", "many faults", "misinstalled"],
)
def test_every_fault_is_detected_without_false_alarms(options):
    simulation = simulate_kick(KickSettings(**options), 7)
    for diagnosis, labels in zip(
        diagnose_planes(simulation.kicks, simulation.optics), simulation.faults, strict=True
    ):
        assert diagnosis.faulty.tolist() == [bool(label) for label in labels]
