import numpy as np
import pandas as pd
import pytest

from dacli.readers.bpm.kicks import read_recording


@pytest.mark.parametrize("stride", [1, 4])
def test_skipped_turns_give_a_note_with_the_stride(stride, tmp_path):
    lines = ['@ NAME %08s "TRACKONE"', "* NUMBER TURN X Y", "$ %d %d %le %le"]
    for turn in stride * np.arange(1, 101):
        for bpm in range(3):
            x, y = np.cos(2 * np.pi * np.array([0.28, 0.31]) * turn + bpm)
            lines += [f"#segment 1 101 1 {bpm} bpm{bpm}", f"1 {turn} {x} {y}"]
    (tmp_path / "trackone").write_text("\n".join(lines))
    notes = " ".join(read_recording(tmp_path / "trackone").notes)
    for text in ("aliased", "(integer ± q) / 4"):
        assert (text in notes) == (stride > 1)


def test_a_table_with_skipped_turns_gets_the_note_once():
    turns = 4 * np.arange(100)
    tunes = {"BPM1.X": 0.28, "BPM2.X": 0.28, "BPM1.Y": 0.31, "BPM2.Y": 0.31}
    table = pd.DataFrame({"turn": turns} | {name: np.cos(2 * np.pi * q * turns) for name, q in tunes.items()})
    [note] = read_recording(table).notes
    assert "one turn in 4" in note
