import numpy as np
import pandas as pd
import pytest

from dacli.errors import InputError
from dacli.tasks.series.config import SeriesData
from dacli.tasks.series.inputs import read_series

SIGNAL = np.sin(np.arange(12.0)).round(3)
TABLE = pd.DataFrame({"t": np.arange(12) / 4, "x": SIGNAL})


@pytest.fixture
def read_table(tmp_path):
    def write_and_read(table, header=True, **keys):
        table.to_csv(tmp_path / "series.csv", index=False, header=header)
        return read_series(SeriesData(path=tmp_path / "series.csv", **keys), {})

    return write_and_read


@pytest.mark.parametrize("name", ["t", "Time [s]", "time_s", "seconds"])
def test_the_time_column_is_the_axis_and_is_not_forecast(read_table, name):
    series = read_table(TABLE.rename(columns={"t": name}).assign(remark="fine"))
    assert (series.names, series.axis.name, series.axis.step) == (("x",), name, 0.25)
    assert series.axis.resize(14).times[-1] == 3.25


def test_time_is_detected_in_a_table_without_a_header(read_table):
    for first in (TABLE["t"], np.arange(12)):
        series = read_table(TABLE.assign(t=first, x=SIGNAL + 5), header=False)
        np.testing.assert_allclose(series.values[:, 0], SIGNAL + 5)
        assert not series.is_aperture


@pytest.mark.parametrize("name", ["t", "time"])
def test_rows_are_sorted_by_time(read_table, name):
    series = read_table(TABLE.rename(columns={"t": name}).sample(frac=1, random_state=0))
    np.testing.assert_array_equal(series.values, SIGNAL[:, None])


@pytest.mark.parametrize(
    ("format_time", "name"),
    [
        (lambda time: f"{time} s", "time [s]"),
        (lambda time: f"{time:e}days", "time [days]"),
        (lambda time: f"{1000 * time:g} ms" if time < 1 else f"{time} s", "time [s]"),
    ],
)
def test_times_with_units_are_sorted_and_checked(read_table, format_time, name):
    table = pd.DataFrame({"time": TABLE["t"].map(format_time), "x": SIGNAL})
    series = read_table(table[::-1])
    np.testing.assert_array_equal(series.values, SIGNAL[:, None])
    assert (series.axis.name, series.axis.step, series.notes) == (name, 0.25, [])
    with pytest.raises(InputError, match=r"goes from 1\.0 to 1\.5"):
        read_table(table.drop(5))


def test_times_of_other_text_keep_the_row_order_with_a_note(read_table):
    [note] = read_table(TABLE.assign(t=list("abcdefghijkl"))).notes
    assert "the rows keep their order" in note


def test_dates_are_extrapolated_by_the_calendar(read_table):
    months = pd.date_range("2024-01-01", periods=12, freq="MS")
    axis = read_table(pd.DataFrame({"date": months, "x": SIGNAL})).axis
    assert axis.resize(axis.count_points_until(15)).times[-1] == pd.Timestamp("2025-03-01")


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%d.%m.%Y", "%d %b %Y"])
def test_a_log_with_the_newest_date_first_is_reversed(read_table, date_format):
    days = pd.date_range("2024-03-05", periods=12)
    series = read_table(pd.DataFrame({"day": days.strftime(date_format), "x": SIGNAL, "spare": np.nan})[::-1])
    np.testing.assert_array_equal(series.values, SIGNAL[:, None])
    assert series.axis.times.equals(days)


def test_missing_values_at_the_ends_are_dropped_with_a_note(read_table):
    series = read_table(TABLE.assign(x=TABLE["x"].mask(TABLE.index > 9)))
    assert len(series.values) == len(series.axis.times) == 10
    assert "2 rows" in series.notes[0]


def test_time_false_accepts_unevenly_spaced_rows(read_table):
    series = read_table(TABLE.drop(5), time=False)
    assert (series.names, list(series.axis.times)) == (("x",), list(range(1, 12)))


def test_a_da_curve_is_sampled_as_a_step_function(read_table):
    series = read_table(pd.DataFrame({"turn": [1, 130, 400], "da": [12.0, 11.0, 10.5]}), step=100)
    assert series.is_aperture
    assert series.values[:, 0].tolist() == [12, 11, 11, 10.5]


@pytest.mark.parametrize(
    ("table", "keys", "cause"),
    [
        (TABLE.drop(5), {}, "goes from 1.0 to 1.5.*data.resample"),
        (TABLE, {"resample": 1e-9}, "data.resample must give"),
        (TABLE, {"inputs": ["y"]}, "no column 'y'"),
        (pd.concat([TABLE, TABLE]), {}, "several rows at t 0.0"),
        (TABLE.assign(x=TABLE["x"].mask(TABLE.index == 4)), {}, "'x' has no value in data row 5"),
        (TABLE.assign(x=TABLE["x"].astype(str).mask(TABLE.index == 4, "oops")), {}, "oops"),
        (TABLE, {"columns": ["y"]}, "no column 'y'"),
        (TABLE, {"time": "axis"}, "no column 'axis'"),
        (TABLE.assign(t=TABLE["t"].astype(str).mask(TABLE.index == 4, "ca. 1")), {"time": "t"}, "data row 5"),
        (TABLE, {"step": 5}, "plain table"),
        (TABLE[:1], {}, "got 1"),
        (pd.DataFrame(np.ones((3, 101))).add_prefix("x"), {}, "the limit is 100"),
        (pd.DataFrame({"seed": [1, 2], "turn": 100, "da": 9.0}), {}, "data.seed"),
        (pd.DataFrame({"seed": [1, 2], "turn": 100, "da": 9.0}), {"seed": 3}, "seeds are 1, 2"),
    ],
)
def test_an_invalid_series_is_rejected_with_the_cause(read_table, table, keys, cause):
    with pytest.raises(InputError, match=cause):
        read_table(table, **keys)


def test_numeric_label_columns_are_listed_in_a_note(read_table):
    assert read_table(TABLE.assign(remark="fine")).notes == []
    [note] = read_table(TABLE.assign(fill=SIGNAL)).notes
    assert "labels: fill" in note


@pytest.mark.parametrize("origin", [0, pd.Timestamp("2026-03-01")])
def test_resampling_averages_each_step_and_interpolates_the_gaps(read_table, origin):
    unit = pd.Timedelta(seconds=1) if origin else 1
    table = pd.DataFrame({"t": origin + pd.Index([0, 2, 2, 8, 10, 11]) * unit, "x": [0, 1, 3, 8, 9, 7]})
    series = read_table(table, resample=True)
    assert series.axis.times.tolist() == [origin + time * unit for time in range(0, 13, 2)]
    assert series.values[:, 0].tolist() == [0, 2, 4, 6, 8, 9, 7]
    assert np.flatnonzero(series.is_interpolated).tolist() == [2, 3]
    assert len(read_table(table, resample=1).values) == 12


def test_a_ramped_input_is_not_taken_for_the_time(read_table):
    series = read_table(TABLE.rename(columns={"t": "current"}), inputs=["cur*"])
    assert (series.names, series.input_names, series.axis.name) == (("x",), ("current",), "point")
