import csv
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.readers.table import read_table
from dacli.runs.csv_writer import write_csv
from dacli.runs.directory import RunDirectory


def write_and_parse(table):
    stream = io.BytesIO()
    write_csv(table, stream)
    return list(csv.reader(io.StringIO(stream.getvalue().decode(), newline="")))


def test_runs_of_the_same_second_get_their_own_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        directories = list(pool.map(lambda _: RunDirectory.create_timestamped("a/b"), range(8)))
    assert len({directory.path for directory in directories}) == 8
    assert {directory.path.parent.name for directory in directories} == {"runs"}


def test_an_interrupted_write_leaves_the_previous_file_intact(tmp_path):
    def write_half():
        with directory.open_atomic("a.txt") as stream:
            stream.write(b"half")
            raise KeyboardInterrupt

    directory = RunDirectory(tmp_path)
    directory.write_file("a.txt", "intact")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.txt": "intact"}


def test_formulas_stay_text_and_numbers_stay_numbers():
    table = pd.DataFrame({"@name": ["=1+1", "-1.5", None], "x": [-0.1, np.nan, 1], "ok": [True, False, True]})
    assert write_and_parse(table) == [
        ["'@name", "x", "ok"],
        ["'=1+1", "-0.1", "true"],
        ["-1.5", "", "false"],
        ["", "1", "true"],
    ]


def test_names_that_look_like_comments_are_read_back(tmp_path):
    table = pd.DataFrame({"seed": ["#1", "%2", "=3"], "da": [1.5, 2.5, 3.5]})
    RunDirectory(tmp_path).write_file("a.csv", table)
    assert read_table(tmp_path / "a.csv").to_dict() == table.to_dict()


@given(st.lists(st.tuples(st.text('aσ ,;"\n'), st.floats(allow_nan=False)), min_size=1))
def test_text_and_every_digit_survive(rows):
    written = write_and_parse(pd.DataFrame(rows, columns=["name", "value"]))[1:]
    assert [(name, float(value)) for name, value in written] == rows
