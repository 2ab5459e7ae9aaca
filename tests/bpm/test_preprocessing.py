import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dacli.bpm.diagnosis import diagnose
from dacli.bpm.kick import Kick
from dacli.bpm.preprocessing import resolve_planes

pytestmark = pytest.mark.filterwarnings("error")

NAMES = [f"M{row}" for row in range(48)]


@pytest.fixture
def readings(make_readings):
    readings = make_readings(48)
    readings[7] += np.random.default_rng(5).normal(0, 0.4, 400)
    return readings


def diagnose_readings(readings):
    diagnosis = diagnose(Kick(NAMES, readings))
    return diagnosis, {row: reason for row, reason in enumerate(diagnosis.reasons) if reason}


@settings(max_examples=15)
@given(st.integers(0, 100), st.integers(200, 400), st.sampled_from([1, 3, 100]))
def test_noise_before_and_after_beam_is_excluded(make_readings, start, stop, noise):
    readings = np.random.default_rng(1).normal(0, noise, (48, 400))
    readings[:, start:stop] = make_readings(48, noise=0.01)[:, start:stop]
    diagnosis, flags = diagnose_readings(readings)
    assert flags == {}
    assert diagnosis.tune == pytest.approx(0.31, abs=1e-4)
    assert start <= diagnosis.beam_turns[0] <= start + 1
    assert stop - 1 <= diagnosis.beam_turns[-1] + 1 <= stop


@pytest.mark.parametrize("no_beam", ["noise", "constant", "low noise"])
def test_fault_is_detected_before_beam_loss(readings, no_beam):
    noise = np.random.default_rng(1).normal(size=(48, 150))
    readings[:, 250:] = {"noise": 3 * noise, "constant": readings[:, 249:250], "low noise": noise / 20}[
        no_beam
    ]
    diagnosis, flags = diagnose_readings(readings)
    assert (diagnosis.beam_loss_turn, flags) == (250, {7: "noisy"})


def test_late_decaying_kick_keeps_all_turns(make_readings):
    diagnosis, _ = diagnose_readings(make_readings(48, start=100, decay=30))
    assert (len(diagnosis.beam_turns), diagnosis.beam_loss_turn) == (400, None)


def test_padding_is_accepted_but_long_dropout_is_flagged(readings):
    readings[:5, 0] = readings[10, -2:] = readings[30, 250:] = 0
    readings[20:23, 300:] = np.nan
    diagnosis, flags = diagnose_readings(readings)
    assert flags == {7: "noisy", 30: "dropouts"}
    assert np.flatnonzero(diagnosis.is_padded).tolist() == [0, 1, 2, 3, 4, 10, 20, 21, 22]
    assert len(diagnosis.beam_turns) == 400


def test_different_missing_turns_are_not_shared_padding(readings):
    readings[20, :150] = readings[30, -150:] = 0
    assert diagnose_readings(readings)[1] == {7: "noisy", 20: "dropouts", 30: "dropouts"}


def test_line_below_noise_gives_tune(make_readings):
    diagnosis, flags = diagnose_readings(make_readings(48, turns=2000, amplitude=0.02))
    assert (diagnosis.tune, flags) == (pytest.approx(0.31, abs=1e-4), {})


@pytest.mark.parametrize("filler", [0, np.nan])
def test_filler_channels_of_single_plane_monitors_are_dropped(make_readings, filler):
    x, y = make_readings(48), make_readings(48, tune=0.2)
    x[1::2] = y[::2] = filler
    kicks, notes = resolve_planes([Kick(NAMES, x), Kick(NAMES, y, "Y")])
    assert [kick.names for kick in kicks] == [NAMES[::2], NAMES[1::2]]
    assert notes[0].startswith("24 monitors have no plane X")


def test_isolated_empty_channel_is_kept_but_empty_type_is_dropped(make_readings):
    names, x, y = [*NAMES[:45], "V1", "V2", "V3"], make_readings(48), make_readings(48, tune=0.2)
    x[[3, 45, 46, 47]] = 0
    kicks, _ = resolve_planes([Kick(names, x), Kick(names, y, "Y")])
    assert [kick.names for kick in kicks] == [names[:45], names]


def test_array_with_two_tunes_is_split(make_readings):
    readings = np.where(np.arange(48)[:, None] % 3, make_readings(48, tune=0.2), make_readings(48))
    kicks, _ = resolve_planes([Kick(NAMES, readings), Kick(NAMES, 0 * readings, "Y")])
    assert [(kick.plane, kick.stored_plane, len(kick.names)) for kick in kicks] == [
        ("X", None, 16),
        ("Y", "X", 32),
    ]
    assert [diagnose(kick).tune for kick in kicks] == pytest.approx([0.31, 0.2], abs=1e-4)


def test_few_monitors_at_another_tune_are_not_split(make_readings):
    readings = np.vstack([make_readings(44), make_readings(4, tune=0.2)])
    assert len(resolve_planes([Kick(NAMES, readings)])[0]) == 1
