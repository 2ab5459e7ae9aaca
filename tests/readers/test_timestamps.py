import pandas as pd
import pytest

from dacli.errors import InputError
from dacli.readers.timestamps import build_time_axis, parse_timestamps


@pytest.mark.parametrize("dtype", ["category", "str", object])
def test_text_column_with_a_missing_cell_keeps_the_row_order(dtype):
    times = pd.Series(["ramp", None, "flat top"], dtype=dtype, name="step")
    axis, order = build_time_axis(times, "fill.csv")
    assert list(axis.times) == ["ramp", "", "flat top"]
    assert list(order) == [0, 1, 2]


@pytest.mark.parametrize(
    ("texts", "expected_last", "order"),
    [
        (["3/2/2026 22:00", "3/2/2026 23:00"], "2026-02-03 23:00", "day first"),
        (["3/2/2026 23:00", "4/2/2026 01:00"], "2026-02-04 01:00", "day first"),
        (["3/2/2026 23:00", "3/3/2026 01:00"], "2026-03-03 01:00", "month first"),
    ],
)
def test_ambiguous_dates_are_read_as_one_period_with_a_note(texts, expected_last, order):
    times = parse_timestamps(pd.Series(texts, name="time"), "log.csv", notes := [])
    [note] = notes
    assert times[-1] == pd.Timestamp(expected_last)
    assert order in note


def test_dates_whose_order_depends_on_the_reading_are_rejected():
    with pytest.raises(InputError, match=r"such as 1/2/2026 10:00, .* year-month-day"):
        parse_timestamps(pd.Series(["1/2/2026 10:00", "2/1/2026 10:00"], name="time"), "log.csv", [])
