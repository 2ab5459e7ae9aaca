import numpy as np
import pytest

from dacli.bpm.diagnosis import diagnose
from dacli.bpm.groups import find_lower_group
from dacli.bpm.kick import Kick

pytestmark = pytest.mark.filterwarnings("error")

NAMES = [f"M{row}" for row in range(50)]
TURNS = np.arange(200)
NOISE = np.random.default_rng(3).normal(0, 0.02, (50, 200))


@pytest.mark.parametrize("count", [10, 30, 40])
@pytest.mark.parametrize(
    ("fault", "inject_fault"),
    [
        ("no beam signal", lambda x: NOISE[: len(x)]),
        ("dropouts", lambda x: x * (TURNS != 100)),
        ("spikes or jumps", lambda x: x + 0.6 * (TURNS > 100)),
        ("own line", lambda x: x + 3 * np.cos(0.7 * TURNS)),
    ],
)
def test_shared_fault_is_flagged_in_a_minority_or_a_majority(make_readings, count, fault, inject_fault):
    readings = make_readings(50, 200, noise=0.02)
    readings[:count] = inject_fault(readings[:count])
    diagnosis = diagnose(Kick(NAMES, readings))
    assert diagnosis.faults == [fault] * count + [None] * (50 - count)
    assert diagnosis.tune == pytest.approx(0.31, abs=1e-3)


@pytest.mark.parametrize("signal", [15 * NOISE[:35], np.cos(0.1 * TURNS)], ids=["noise", "slow line"])
def test_ambiguous_groups_are_both_named(make_readings, signal):
    readings = make_readings(50, 200, noise=0.02)
    readings[:35] += signal
    diagnosis = diagnose(Kick(NAMES, readings))
    ((_, group, others),) = diagnosis.disagreements
    assert not diagnosis.faulty.any()
    assert group.tolist() == (~others).tolist() == [True] * 35 + [False] * 15


def test_weak_majority_does_not_make_the_others_faulty(make_readings):
    readings = make_readings(50, 200, noise=0)
    readings[:40] *= 0.02
    diagnosis = diagnose(Kick(NAMES, readings + NOISE))
    ((_, group, others),) = diagnosis.disagreements
    assert not diagnosis.faulty.any()
    assert others.tolist() == (~group).tolist() == [True] * 40 + [False] * 10


def test_standing_wave_is_one_group():
    for sizes in np.abs(np.random.default_rng(0).normal(size=(200, 50))):
        assert not find_lower_group(sizes, np.ones(50, bool)).any()
