"""The heading of figures, and the order of a report."""

import numpy as np
import pandas as pd
import pytest

from dacli.config.raw import RawConfig
from dacli.report.builder import Report
from dacli.report.figures import draw_plot
from dacli.report.style import create_figure
from dacli.report.terminal import print_report


def draw_decorated_figure(layout):
    figure = create_figure(6, 3, layout)
    axes = figure.subplots()
    axes.plot([0, 1], label="line")
    axes.twinx()
    figure.suptitle("title")
    figure.legend(loc="upper right")
    return figure


@pytest.mark.parametrize("layout", [None, "tight"])
def test_heading_is_literal_text_above_unchanged_content(layout):
    report = Report()
    report.add_plot("plot", "", draw_decorated_figure, layout)
    plain = draw_plot(report.plots[0])
    report.set_heading("$\\bad{$\nring")
    headed = draw_plot(report.plots[0])
    *texts, heading = headed.texts
    assert heading.get_text() == "$\\bad{$ ring"
    assert plain.bbox.y1 < heading.get_window_extent().y0 < heading.get_window_extent().y1 < headed.bbox.y1
    expected = [artist.get_window_extent() for artist in (*plain.axes, *plain.legends, *plain.texts)]
    actual = [artist.get_window_extent() for artist in (*headed.axes, *headed.legends, *texts)]
    np.testing.assert_allclose(actual, expected, atol=0.5)


@pytest.mark.parametrize(
    ("path", "name", "expected"),
    [
        ("ring/a.csv", "Run 3 optics", "Run 3 optics"),
        ("ring/a.csv", None, "a.csv"),
        ("ring", None, "ring"),
        ("ring/*/*.csv", None, "ring"),
        (["ring/a.csv", "ring/b.csv"], None, "ring"),
        (np.zeros(3), None, ""),
    ],
)
def test_study_name_defaults_to_the_input(tmp_path, monkeypatch, path, name, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ring").mkdir()
    (tmp_path / "ring/a.csv").touch()
    config = RawConfig.from_spec({"task": "series", "name": name, "data": {"path": path}}).validate()
    assert config.study_name == expected


def test_terminal_shows_the_verdict_then_unique_notes_then_tables(capsys):
    report = Report("answer", notes=["first", "second", "first"])
    report.add_notes(["third", "second"])
    report.add_table("Title", pd.DataFrame({"x": [1]}))
    print_report(report)
    expected = ["answer", "Note: first", "Note: second", "Note: third", "", "Title"]
    assert capsys.readouterr().out.splitlines()[:6] == expected
