import io

import numpy as np
import pandas as pd
import pytest

from dacli.errors import InputError
from dacli.readers.bpm.content import ReadOptions
from dacli.readers.bpm.kicks import read_archives, read_recording
from dacli.tasks.bpm.config import AnomaliesConfig
from dacli.tasks.bpm.inputs import load_data

TIMES = pd.date_range("2026-03-01 23:58", periods=40, freq="10s")
NAMES = ["A1", "B2", "C3"]
READINGS = np.random.default_rng(0).normal(size=(2, 3, 40)).cumsum(axis=2).round(3)
WIDE = pd.DataFrame(READINGS.reshape(6, 40).T, TIMES, [f"{name}:{p}" for p in "XY" for name in NAMES])
LONG = WIDE.rename_axis(index="timestamp", columns="pv").stack().rename("value").reset_index()
SECONDS = (TIMES - pd.Timestamp(0)).total_seconds()
LAYOUTS = {
    "unnamed": WIDE.to_csv(),
    "newest first, with a mode": WIDE[::-1].assign(mode="user").to_csv(index_label="When"),
    "day first": WIDE.to_csv(date_format="%d.%m.%Y %H:%M:%S", sep=";", decimal=","),
    "month first": WIDE.to_csv(date_format="%m/%d/%Y %H:%M:%S.%f"),
    "date and time": WIDE.set_axis([TIMES.date, TIMES.time]).to_csv(index_label=["Date", "Time"]),
    "with a zone": WIDE.tz_localize("Europe/Paris").to_csv(),
    "unix seconds": WIDE.set_axis(SECONDS).to_csv(index_label="secs"),
    "unix nanoseconds": WIDE.set_axis(SECONDS.astype(int) * 10**9).to_csv(index_label="timestamp"),
    "spreadsheet days": WIDE.set_axis(SECONDS / 86_400 + 25_569).to_csv(index_label="Time"),
    "one row per monitor": WIDE.T.to_csv(index_label="name"),
    "one row per monitor, with days": WIDE.set_axis(SECONDS / 86_400 + 25_569).T.to_csv(index_label="name"),
    "long": LONG.to_csv(index=False),
    "long, with a column per plane": pd.DataFrame(
        {"time": np.tile(TIMES, 3), "bpm": np.repeat(NAMES, 40), "x": READINGS[0].flat, "y": READINGS[1].flat}
    ).to_csv(index=False),
    "wide, with a plane column": pd.concat(
        pd.DataFrame(readings.T, TIMES, NAMES).assign(plane=plane)
        for plane, readings in zip("XY", READINGS, strict=True)
    ).to_csv(index_label="time"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_equal_times_and_readings(tmp_path, layout):
    (tmp_path / "orbit.csv").write_text(LAYOUTS[layout])
    archives = read_archives(tmp_path / "orbit.csv")
    assert [(archive.plane, archive.names) for archive in archives] == [("X", NAMES), ("Y", NAMES)]
    assert list(archives[1].times.tz_localize(None)) == list(TIMES)
    np.testing.assert_array_equal([archive.readings for archive in archives], READINGS)


def test_per_channel_timestamps_are_binned_into_samples():
    staggered = LONG.assign(timestamp=LONG["timestamp"] + pd.to_timedelta(LONG.index % 6 * 300, "ms"))
    for table in (staggered, staggered.pivot(index="timestamp", columns="pv", values="value")):
        np.testing.assert_array_equal([archive.readings for archive in read_archives(table)], READINGS)


def test_files_of_single_channels_form_one_archive(tmp_path):
    for name, column in WIDE.items():
        column.rename("value").to_csv(tmp_path / f"{name}.csv", index_label="time")
    config = AnomaliesConfig.model_validate({"data": {"path": tmp_path, "kind": "kicks"}})
    data = load_data(config, {}, jobs=1)
    np.testing.assert_array_equal([archive.readings for archive in data.archives], READINGS)
    assert len(data.files) == 6


def test_arrays_with_times_are_an_archive():
    horizontal, _ = read_archives({"x": READINGS[0].T, "y": READINGS[1].T, "time": TIMES.to_numpy()})
    np.testing.assert_array_equal(horizontal.readings, READINGS[0])


@pytest.mark.parametrize(
    ("name", "times", "oscillates", "is_archive"),
    [
        ("time [s]", np.arange(200) * 10.0, True, True),
        ("time [us]", np.arange(200) * 89.0, False, False),
        ("time", np.arange(200) * 89e-6, False, False),
        ("time", np.arange(200) * 2.0, True, False),
        ("time", np.arange(200) * 2.0, False, True),
        ("timestamp", pd.date_range("2026", periods=200, freq="89us"), False, False),
        ("timestamp", [TIMES[0]] * 200, False, False),
    ],
)
def test_archive_is_detected_by_time_step_or_else_by_spectrum(name, times, oscillates, is_archive):
    readings = (
        np.random.default_rng(0).normal(size=(200, 12)) + 5 * oscillates * np.cos(2 * np.arange(200))[:, None]
    )
    recording = read_recording(pd.DataFrame(readings, pd.Index(times, name=name)).add_prefix("BPM"))
    (plane,) = recording.archives if is_archive else recording.kicks
    assert plane.readings.shape == (12, 200)


def test_status_text_is_nan_and_invalid_timestamp_raises():
    table = WIDE.astype(object).rename_axis("time")
    table.iloc[3, 1] = "Disconnected"
    recording = read_recording(table)
    assert np.argwhere(np.isnan(recording.archives[0].readings)).tolist() == [[1, 3]]
    assert "Disconnected" in recording.notes[0]
    with pytest.raises(InputError, match="'noon'"):
        read_recording(table.set_axis(pd.Index([*map(str, TIMES[1:]), "noon"], name="time")))


def test_sum_signals_give_the_samples_with_beam():
    intensity = np.r_[np.linspace(100, 98, 25), 80, 30, np.zeros(8), np.full(5, 100)]
    archives = read_archives(WIDE.assign(**{"A1:xsum": intensity, "B2:SUM": 3 * intensity}))
    assert [archive.names for archive in archives] == [NAMES, NAMES]
    assert np.flatnonzero(~archives[0].has_beam).tolist() == list(range(25, 35))
    assert read_archives(WIDE.assign(**{"A1:SUM": READINGS[0, 0] % 1 - 0.5}))[0].has_beam is None


def test_long_table_may_have_sums_and_single_plane_monitors():
    table = pd.read_csv(io.StringIO(LAYOUTS["long, with a column per plane"]))
    table = table.assign(y=table["y"].mask(table["bpm"] == "B2"), sum=np.tile(np.arange(40) < 30, 3) * 9.0)
    horizontal, vertical = read_archives(table)
    assert (horizontal.names, vertical.names) == (NAMES, ["A1", "C3"])
    assert vertical.has_beam.tolist() == [True] * 30 + [False] * 10


def test_held_readings_are_marked_in_their_plane():
    horizontal, vertical = read_archives(LONG.drop(index=6 * 5 + 4), ReadOptions(turns=slice(2, None)))
    assert not horizontal.is_held.any()
    assert np.argwhere(vertical.is_held).tolist() == [[1, 3]]
    assert vertical.readings[1, 3] == READINGS[1, 1, 4]


def test_held_mask_omits_filler_channels():
    table = LONG.assign(value=LONG["value"].mask(LONG["pv"] == "A1:Y", 0.0)).drop(index=6 * 5 + 4)
    _, vertical = read_archives(table)
    assert (vertical.names, np.argwhere(vertical.is_held).tolist()) == (NAMES[1:], [[0, 5]])


def test_other_signals_are_refused_unless_kind_decides():
    table = WIDE.set_axis(["Voltage", "Current", "pump1_speed", "pump2_speed", "Pressure", "rpm"], axis=1)
    with pytest.raises(InputError, match=r"--reference.*--kind orbit"):
        read_recording(table)
    assert read_recording(table, ReadOptions(kind="orbit")).archives
    assert read_recording(WIDE, ReadOptions(kind="kick")).kicks
    assert read_recording(WIDE.reset_index(drop=True), ReadOptions(kind="orbit")).archives


def test_measured_beam_trip(reference_data):
    archives = read_archives(reference_data / "bpm" / "aps_beam_trip.sdds")
    assert [(len(archive.names), archive.unit) for archive in archives] == [(4, "mm"), (3, "mm")]
    assert np.flatnonzero(archives[0].has_beam).tolist() == list(range(1025))
