from math import tau

import pandas as pd
import pytest
import tfs

from dacli.errors import InputError
from dacli.readers.bpm.twiss import read_optics


def test_optics_are_sorted_by_position(tmp_path):
    model = pd.DataFrame(
        {"NAME": ["B", "C", "A:1"], "S": [2.0, 3, 1], "MUX": [0.2, 0.3, 0.1], "MUY": [5.0, 6, 4]}
    )
    tfs.write(tmp_path / "twiss.dat", model, {"Q1": 0.3})
    model.rename(columns=str.lower).to_csv(tmp_path / "twiss.csv", index=False)
    for name in ("twiss.dat", "twiss.csv"):
        optics = read_optics(tmp_path / name)
        assert (optics.names, optics.phases["Y"].tolist()) == (["A", "B", "C"], [4, 5, 6])
    tfs.write(tmp_path / "twiss.dat", model.drop(columns="MUY"), {"Q1": 0.3})
    with pytest.raises(InputError, match="column MUY"):
        read_optics(tmp_path / "twiss.dat")


@pytest.mark.parametrize(
    ("header", "length", "angle"),
    [
        ("name,s [m],mux [rad],muy (rad),betx [m],bety", 1, tau),
        ("name,s_cm,mux_deg,MUY in degrees,beta_x_cm,beta_y/cm", 100, 360),
        ("name,s,mux [2π],muy [2*pi],betx,bety", 1, 1),
        ("name,s,mux,muy,betx,bety\n-,mm,rad,rad,mm,mm", 1000, tau),
    ],
)
def test_stated_units_are_converted(header, length, angle, tmp_path):
    rows = [f"B{i},{i * length},{i * angle / 4},{i * angle / 8},{9 * length},{5 * length}" for i in (1, 2)]
    (path := tmp_path / "twiss.csv").write_text("\n".join([header, *rows, ""]), "utf-8")
    optics = read_optics(path)
    actual = optics.positions, *optics.phases.values(), *optics.betas.values()
    assert [values[1] for values in actual] == pytest.approx([2, 0.5, 0.25, 9, 5])


def test_unknown_unit_is_rejected():
    with pytest.raises(InputError, match=r"'mux \[m\]' has an unknown unit"):
        read_optics(pd.DataFrame({"name": ["A"], "s": [0], "mux [m]": [0], "muy": [0]}))


def test_betas_are_read_from_utf16_tfs_with_quoted_cells(tmp_path):
    rows = '"A" 0 0 0 9 4 1 "#x" 1\n"B" 1 0.1 0.2 8 5 2 "" nan\n'
    text = f'@ TITLE %s "Bob\'s"\n* NAME S MUX MUY BETX BETY s NOTE K1L\n$ %s{" %le" * 6} %s %le\n{rows}'
    (tmp_path / "twiss").write_text(text, "utf-16")
    optics = read_optics(tmp_path / "twiss")
    assert (optics.positions.tolist(), optics.betas["Y"].tolist()) == ([0, 1], [4, 5])
