"""The names and the optics model that `--write-clean` hands to spreadsheets and to omc3."""

import shlex
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import tfs
import turn_by_turn as tbt

import dacli
from dacli.readers.bpm.kicks import read_kicks, read_recording, rewrite_recording
from dacli.simulate.monitors import simulate_kick
from dacli.simulate.settings import KickSettings

NAMES = ["=A1+1", "+B", "-C", "@D"]
WIDE = pd.DataFrame(np.random.default_rng(0).normal(size=(64, 4)).round(3), columns=NAMES)
LONG = WIDE.melt(var_name="bpm", value_name="x", ignore_index=False).reset_index(names="turn")


@pytest.mark.parametrize("table", [WIDE, LONG], ids=["wide", "long"])
@pytest.mark.parametrize("delimiter", [",", "\t", " ", None])
def test_names_like_formulas_are_escaped_and_read_back(table, delimiter, tmp_path):
    table.to_csv(path := tmp_path / "kick.csv", sep=delimiter or ",", index=False)
    path.write_bytes(rewrite_recording(read_recording(path if delimiter else table), list))
    expected = table.rename(columns={name: f"'{name}" for name in NAMES}).replace(
        r"^(?=[-=+@])", "'", regex=True
    )
    pd.testing.assert_frame_equal(pd.read_csv(path, sep=delimiter or ","), expected)
    assert read_kicks(path)[0].names == NAMES


def test_names_of_kicks_in_memory_are_escaped_and_read_back(tmp_path):
    (path := tmp_path / "kick.csv").write_bytes(rewrite_recording(read_recording(read_kicks(WIDE)), list))
    assert list(pd.read_csv(path)["bpm"]) == [f"'{name}" for name in NAMES]
    assert read_kicks(path)[0].names == NAMES


def test_name_like_a_formula_stays_text_in_a_workbook(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "kick.xlsx", "openpyxl") as writer:
        WIDE.to_excel(writer, index=False)
        writer.book.active["A1"].data_type = "s"
    path.write_bytes(rewrite_recording(read_recording(path), list))
    assert list(pd.read_excel(path)) == NAMES


def test_omc3_model_has_the_spelling_of_the_kick(tmp_path):
    simulation = simulate_kick(KickSettings(monitors=24, turns=128, faults=0), 0)
    optics = simulation.optics
    model = pd.DataFrame({"name": [f"{name.lower()}:1" for name in optics.names], "s": optics.positions})
    tfs.write(path := tmp_path / "twiss.tfs", model.assign(mux=optics.phases["X"], muy=optics.phases["Y"]))
    dacli.anomalies(simulation.kicks, optics=path, write_clean=True, out=tmp_path / "run", plot_format=None)
    options = dict(pairwise(shlex.split((tmp_path / "run/omc3.sh").read_text())))
    names = tbt.read(options["--files"], options["--tbt_datatype"]).matrices[0].X.index
    positions = tfs.read(options["--model"], index="NAME").loc[names, "S"]  # As omc3 reads it.
    np.testing.assert_allclose(positions, optics.positions)
