import numpy as np
import pytest

from dacli.bpm.kick import Kick
from dacli.errors import InputError
from dacli.readers.bpm.lists import read_known_bad, read_labels

KICKS = [Kick(["A", "B", "C"], np.ones((3, 16)), plane, file="one.sdds") for plane in "XY"]


@pytest.mark.parametrize(
    ("name", "text", "horizontal", "vertical"),
    [
        ("bad.txt", "# ours\na\n\nB  # since May\n", "AB", "AB"),
        ("bad.txt", "A, B\n", "AB", "AB"),
        ("bad.txt", "A H\nB V\nC\n", "AC", "BC"),
        ("bad.txt", "", "", ""),
        ("one.sdds.bad_bpms_y", "Z Flat BPM, found in plane\nB Found an exact zero\n", "", "BZ"),
        ("one.sdds.bad_bpms_x", "C Spiky BPM, found a spike\n", "C", ""),
        ("bad.csv", "name\nA\n", "A", "A"),
        ("anomalies.csv", "file,plane,bpm,faulty\nf,X,A,true\nf,X,B,false\nf,Y,C,true\n", "A", "C"),
    ],
)
def test_known_bad_list_formats(tmp_path, name, text, horizontal, vertical):
    (tmp_path / name).write_text(text)
    assert read_known_bad(tmp_path / name, "ABC") == {"X": set(horizontal), "Y": set(vertical)}


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("bpm,plane\nB,Y\n", ["healthy"] * 4 + ["faulty", "healthy"]),
        ("BPM,Faulty\na,1\nb,0\n", ["faulty", "healthy", "unsure"] * 2),
        (
            "file,bpm,label\nx/one.sdds,A,flat\ntwo.sdds,B,flat\none.sdds,C,ok\n",
            ["flat", "unsure", "healthy"] * 2,
        ),
    ],
)
def test_labels_are_matched_to_kicks(tmp_path, text, labels):
    (tmp_path / "labels.csv").write_text(text)
    assert np.ravel(read_labels(tmp_path / "labels.csv", KICKS)).tolist() == labels


def test_labels_without_a_match_raise(tmp_path):
    (tmp_path / "labels.csv").write_text("file,bpm,label\ntwo.sdds,A,flat\n")
    with pytest.raises(InputError, match=r"two\.sdds"):
        read_labels(tmp_path / "labels.csv", KICKS)


@pytest.mark.parametrize("rows", ["", " B 0.1\n"])
def test_isolation_forest_list_takes_plane_from_file_name(tmp_path, rows):
    (tmp_path / "bad_bpms_iforest_y.tfs").write_text(f"* NAME SCORE\n$ %s %le\n{rows}")
    assert read_known_bad(tmp_path / "bad_bpms_iforest_y.tfs", "ABC") == {"X": set(), "Y": set(rows[1:2])}


@pytest.mark.parametrize("line", ["BPM 12 Y", "BPM_12, V", "bpm 12:VER", '"BPM 12" y  # since May'])
def test_entry_may_contain_spaces_or_a_plane(tmp_path, line):
    (tmp_path / "bad.txt").write_text(line)
    for source in (tmp_path / "bad.txt", [line]):
        assert read_known_bad(source, ["BPM 1", "BPM 12"]) == {"X": set(), "Y": {"BPM 12"}}
