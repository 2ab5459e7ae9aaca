import numpy as np
import pandas as pd
import pytest

from dacli.errors import InputError
from dacli.readers.archivers import alignment
from dacli.readers.archivers.sources import read_signals

START = pd.Timestamp("2026-03-02 08:00")
SECONDS = np.arange(300) * 10.0
VALUES = np.random.default_rng(0).normal(size=(8, 300))


def read_channels(seconds, values):
    """Read a long table of the channels that have `values` at `seconds`."""
    tables = (
        pd.DataFrame({"time": START + pd.to_timedelta(times, "s"), "pv": f"c{row}", "value": readings})
        for row, (times, readings) in enumerate(zip(seconds, values, strict=True))
    )
    return read_signals(pd.concat(tables))


def test_wide_table_keeps_its_rows():
    times = START + pd.to_timedelta([0, 9000, 9000, 9001, 9020], "s")
    table = pd.DataFrame({"when": times, "p [bar]": [1, np.nan, 1, 1, 2], "T": range(5), "mode": "user"})
    signals = read_signals(table)
    assert (signals.names, signals.units, list(signals.times)) == (["p", "T"], ["bar", ""], list(times))
    np.testing.assert_array_equal(signals.values, table[["p [bar]", "T"]].T)
    assert not signals.is_held.any()
    assert list(read_signals(table.drop(columns="when")).times) == list(range(5))


@pytest.mark.parametrize("spread", [0.05, 4, 7, 8.75])
def test_staggered_channels_form_one_sample_per_period(spread):
    jitter = np.random.default_rng(1).normal(0, 0.01, VALUES.shape)
    seconds = SECONDS + np.linspace(0, spread, 8)[:, None] + jitter
    signals = read_channels(seconds, VALUES)
    np.testing.assert_array_equal(signals.values, VALUES)
    np.testing.assert_allclose((signals.times - START).total_seconds(), seconds.max(axis=0), atol=1e-5)


def test_deadband_values_are_held_from_the_initial_sample():
    is_stored = np.random.default_rng(1).random(VALUES.shape) < 0.4
    is_stored[0, :2] = True
    seconds = [np.append(-86_400.0 * (row + 1), SECONDS[mask]) for row, mask in enumerate(is_stored)]
    signals = read_channels(
        seconds, [np.append(5, row[mask]) for row, mask in zip(VALUES, is_stored, strict=True)]
    )
    has_update = is_stored.any(axis=0)
    expected = pd.DataFrame(VALUES).where(is_stored).ffill(axis=1).fillna(5)
    np.testing.assert_array_equal(signals.values, expected.loc[:, has_update])
    np.testing.assert_array_equal(signals.is_held, ~is_stored[:, has_update])


def test_different_rates_follow_the_median_channel():
    fast = np.arange(3000.0)
    signals = read_channels([SECONDS, SECONDS, SECONDS[::6], fast], [*VALUES[:2], VALUES[2, ::6], fast])
    np.testing.assert_array_equal(signals.values[:, :300], [*VALUES[:2], VALUES[2, ::6].repeat(6), SECONDS])
    assert signals.is_held[:, :300].sum(axis=1).tolist() == [0, 0, 250, 0]


@pytest.mark.parametrize("seed", range(5))
def test_values_are_the_last_ones_at_any_times(seed):
    rng = np.random.default_rng(seed)
    seconds = [np.sort(rng.choice(10**5, count, replace=False)) for count in rng.integers(1, 200, 6)]
    signals = read_channels(seconds, seconds)
    sample_seconds = (signals.times - START).total_seconds()
    expected = [pd.Series(times, times).reindex(sample_seconds, method="ffill") for times in seconds]
    np.testing.assert_array_equal(signals.values, expected)


def test_memory_is_proportional_to_the_readings(monkeypatch):
    monkeypatch.setattr(alignment, "_MIN_VALUE_LIMIT", 0)
    signals = read_channels([SECONDS, *[[0.0]] * 99], [VALUES[0], *[[1.0]] * 99])
    assert signals.values.size <= 20 * 399


@pytest.mark.parametrize("layout", ["wide", "newest first", "long"])
@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("Europe/Zurich", "2026-10-25"),
        ("Europe/Zurich", "2026-03-29"),
        ("Europe/London", "2027-03-28"),
        ("America/Chicago", "2026-11-01"),
        ("America/Chicago", "2026-03-08"),
        ("Australia/Melbourne", "2026-04-05"),
        ("UTC", "2026-03-29"),
    ],
)
def test_clock_changes_leave_time_continuous(zone, day, layout):
    times = pd.date_range(day, periods=300, freq="min", tz=zone).tz_localize(None)
    table = pd.DataFrame({"time": times, "a": VALUES[0], "b": VALUES[1]})
    signals = read_signals({"wide": table, "newest first": table[::-1], "long": table.melt("time")}[layout])
    assert list(signals.times) == list(pd.date_range(day, periods=300, freq="min"))
    np.testing.assert_array_equal(signals.values, VALUES[:2])
    assert len(signals.notes) == (zone != "UTC")


def test_repeated_hour_sorted_by_local_time_raises():
    times = pd.date_range("2026-10-25", periods=300, freq="min", tz="Europe/Zurich").tz_localize(None)
    with pytest.raises(InputError, match="sorted by local time"):
        read_signals(pd.DataFrame({"time": times.sort_values(), "a": 1.0}))


def test_gap_of_an_hour_on_another_day_stays():
    times = pd.date_range("2026-03-22", periods=300, freq="min").delete(slice(120, 180))
    assert list(read_signals(pd.DataFrame({"time": times, "a": 1.0})).times) == list(times)
