import gzip
from contextlib import suppress
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import sdds
import turn_by_turn as tbt
from hypothesis import given
from hypothesis import strategies as st

from dacli.bpm.diagnosis import diagnose
from dacli.bpm.kick import Kick
from dacli.errors import InputError
from dacli.readers.bpm.content import ReadOptions
from dacli.readers.bpm.kicks import read_kicks, read_recording, rewrite_recording

NAMES = ["A1", "B2", "C3"]
TURN_COUNT = 20
READINGS = np.random.default_rng(0).normal(size=(2, 2, 3, TURN_COUNT)).round(4)
"""(bunch, plane, monitor, turn)"""


def make_package_writer(kind, bunches=1):
    def write_file(path):
        planes = [
            tbt.TransverseData(*(pd.DataFrame(plane, NAMES) for plane in b)) for b in READINGS[:bunches]
        ]
        data = tbt.TbtData(planes, TURN_COUNT, list(range(bunches)))
        if kind == "ascii":  # The writer drops the suffix.
            tbt.write(path, data, datatype=kind)
            path.with_suffix("").rename(path)
        else:
            tbt.write(path, data, datatype=kind)

    return write_file


def write_psb(path):
    make_package_writer("lhc", 2)(path)
    path.write_bytes(path.read_bytes().replace(b"acqStamp", b"acqStampMilli"))
    content = sdds.read(path)
    content.values["acqStampMilli"] = 0
    sdds.write(content, path)


def make_iota_writer(version):
    def write_file(path):
        with h5py.File(path, "w") as content:
            for name, x, y in zip(NAMES, *READINGS[0], strict=True):
                keys = (
                    [f"N:IB{name}{p}" for p in "HV"]
                    if version == 1
                    else [f"{name}/Horizontal", f"{name}/Vertical"]
                )
                content[keys[0]], content[keys[1]] = x, y

    return write_file


def write_trackone(path, title="TRACKONE"):
    lines = [f'@ NAME %08s "{title}"', "* NUMBER TURN X PX Y PY T PT S E", "$ %d %d" + " %le" * 8]

    def add_segment(name, turn, positions):
        lines.append(f"#segment {turn + 1} {TURN_COUNT + 1} 2 0 {name.lower()}")
        lines.extend(f" {number} {turn} {x} 0 {y} 0 0 0 0 0" for number, (x, y) in enumerate(positions, 1))

    add_segment("start", 0, np.zeros((2, 2)))
    for turn in range(TURN_COUNT):
        for row, name in enumerate(NAMES):
            add_segment(name, turn + 1, READINGS[:, :, row, turn])
        add_segment("end", turn + 1, np.zeros((2, 2)))
    path.write_text("\n".join(lines) + "\n")


def write_superkekb(path):
    entries = [
        f'("{name}"->{{{{{",".join(map(str, x))}}},\\\n{{{",".join(map(str, y))}}},{{1,1}}}})'
        for name, x, y in zip(NAMES, *READINGS[0], strict=True)
    ]
    path.write_text('{"06/17/2024 17:53:54",\n' + ",\n".join(entries) + "}\n")


FORMATS = {
    "lhc": make_package_writer("lhc", 2),
    "psb": write_psb,
    "sps": make_package_writer("sps"),
    "ascii": make_package_writer("ascii"),
    "doros_oscillations": make_package_writer("doros_oscillations"),
    "doros_positions": make_package_writer("doros_positions"),
    "iota": make_iota_writer(2),
    "iota 1": make_iota_writer(1),
    "madng": make_package_writer("madng", 2),
    "ptc": lambda path: write_trackone(path, "PTC"),
    "trackone": write_trackone,
    "superkekb": write_superkekb,
}
ROWS = pd.DataFrame(READINGS[0].reshape(6, TURN_COUNT)).assign(bpm=NAMES * 2, plane=list("XXXYYY"))
ROWS = ROWS[["bpm", "plane", *range(TURN_COUNT)]]
WIDE = pd.DataFrame(READINGS[0, 0].T, columns=NAMES).rename_axis("turn").reset_index()
MELTED = ROWS.melt(["bpm", "plane"], var_name="turn")
LONG = MELTED.pivot(index=["bpm", "turn"], columns="plane", values="value").reset_index()
TABLES = {
    "rows": ROWS.to_csv(index=False),
    "rows, no header": ROWS.to_csv(index=False, header=False, sep=" "),
    "rows, plane first": ROWS.set_index(["plane", "bpm"]).rename({"X": "H", "Y": "V"}).to_csv(header=False),
    "rows, any header": ROWS.rename(columns={"bpm": "Pick-up"}).to_csv(index=False),
    "rows, turns sorted lexically": ROWS.set_index(["bpm", "plane"])
    .add_prefix("t")
    .sort_index(axis=1)
    .to_csv(),
    "rows of one plane": ROWS[:3].drop(columns="plane").set_index("bpm").rename_axis(None).to_csv(),
    "wide": WIDE.to_csv(index=False),
    "wide, no turn": WIDE[NAMES].to_csv(index=False),
    "wide, pandas' index": WIDE[NAMES].to_csv(),
    "wide, shuffled, remarks": WIDE.sample(frac=1, random_state=0).assign(remarks="ok").to_csv(index=False),
    "wide, planes in names": pd.DataFrame(
        READINGS[0].reshape(6, TURN_COUNT).T, columns=[f"{name}_{plane}" for plane in "xy" for name in NAMES]
    ).to_csv(index=False),
    "long": LONG.to_csv(index=False),
    "long, units, shuffled": LONG.sample(frac=1, random_state=0)
    .set_axis(["Monitor", "Turn", "x [mm]", "y [mm]"], axis=1)
    .to_csv(index=False),
    "long, plane and value": MELTED.to_csv(index=False),
    "long, from a spreadsheet": "Kick 3\n\n" + LONG.to_csv(index=False, sep=";", decimal=","),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = {}
    for kind, write in FORMATS.items():
        paths[kind] = tmp_path_factory.mktemp("kick") / "kick.sdds"
        write(paths[kind])
    for kind, text in TABLES.items():
        paths[kind] = tmp_path_factory.mktemp("kick") / "kick.csv"
        paths[kind].write_text(text)
    return paths


def read_csv_text(tmp_path, text, **options):
    (tmp_path / "kick.csv").write_text(text)
    return read_kicks(tmp_path / "kick.csv", ReadOptions(**options))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("is_compressed", [False, True])
def test_format_matches_turn_by_turn_package(files, tmp_path, kind, is_compressed):
    path = files[kind]
    expected = tbt.iota.read_tbt(path, 1) if kind == "iota 1" else tbt.read(path, kind)
    if is_compressed:
        (path := tmp_path / "kick.gz").write_bytes(gzip.compress(files[kind].read_bytes()))
    frames = [bunch[plane] for bunch in expected.matrices for plane in "XY"]
    kicks = read_kicks(path)
    assert [kick.plane for kick in kicks] == list("XY" * expected.nbunches)
    assert [kick.bunch for kick in kicks[::2]] == list(expected.bunch_ids)
    for kick, frame in zip(kicks, frames, strict=True):
        assert kick.names == list(frame.index)
        assert kick.readings == pytest.approx(frame.to_numpy())
    assert kicks[1].readings == pytest.approx(READINGS[0, 1], abs=1e-6)


@pytest.mark.parametrize("layout", TABLES)
def test_table_layouts_give_equal_readings(files, layout):
    kicks = read_kicks(files[layout])
    assert "".join(kick.plane for kick in kicks) == ("XY" if TABLES[layout].count("C3") > 1 else "X")
    for kick, readings in zip(kicks, READINGS[0], strict=False):
        assert sorted(kick.names) == NAMES
        assert kick.readings[np.argsort(kick.names)] == pytest.approx(readings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["ascii", "madng", "ptc", "long"])
def test_text_format_accepts_windows_encoding_and_newlines(files, tmp_path, kind, encoding):
    (tmp_path / "kick").write_text(files[kind].read_text(), encoding, newline="\r\n")
    assert read_kicks(tmp_path / "kick")[1].readings == pytest.approx(READINGS[0, 1])


def test_table_without_names_requires_monitors_option(tmp_path):
    text = WIDE[NAMES].to_csv(index=False, header=False)
    with pytest.raises(InputError, match=r"data\.monitors=columns"):
        read_csv_text(tmp_path, text)
    assert read_csv_text(tmp_path, text, monitors="columns")[0].readings == pytest.approx(READINGS[0, 0])
    text = WIDE[NAMES].T.to_csv(index=False, header=False)
    assert read_csv_text(tmp_path, text, monitors="rows")[0].readings == pytest.approx(READINGS[0, 0])


def test_columns_and_turns_options(tmp_path):
    text = LONG.set_axis(["pu", "rev", "a", "b"], axis=1).to_csv(index=False)
    (kick,) = read_csv_text(
        tmp_path, text, columns={"bpm": "PU", "turn": "rev", "y": "b"}, turns=slice(2, 19)
    )
    assert (kick.plane, kick.first_turn) == ("Y", 2)
    assert kick.readings == pytest.approx(READINGS[0, 1, :, 2:19])


def test_single_plane_bpm_is_omitted_and_missing_cell_is_nan(tmp_path):
    table = LONG.assign(Y=LONG["Y"].where(LONG["bpm"] != "B2"), X=LONG["X"].drop(3))
    horizontal, vertical = read_csv_text(tmp_path, table.to_csv(index=False))
    assert (horizontal.names, vertical.names) == (NAMES, ["A1", "C3"])
    assert np.argwhere(np.isnan(horizontal.readings)).tolist() == [[0, 3]]


def test_missing_turn_preserves_turn_indices(tmp_path):
    (kick,) = read_csv_text(tmp_path, WIDE.drop(5).to_csv(index=False))
    assert np.isnan(kick.readings[:, 5]).all()
    assert kick.readings[:, 6] == pytest.approx(READINGS[0, 0, :, 6])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        (TABLES["wide"].replace("B2", "A1"), "A1"),
        (TABLES["rows"].replace("B2", "A1"), "A1"),
        (TABLES["long"].replace("B2", "A1"), "repeated monitor names"),
        (TABLES["rows"].replace(",Y,", ",Z,"), "plane 'Z'"),
        (WIDE.assign(B2="broken").to_csv(index=False), "'B2'.*'broken'"),
        (TABLES["wide"][:-12], "truncated"),
        (TABLES["rows"][:-40], "truncated"),
        (LONG[:-5].to_csv(index=False), "truncated"),
        (WIDE[:9].to_csv(index=False), "9 turns"),
        (pd.concat([WIDE, WIDE]).to_csv(index=False), "repeated turn"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_table_raises_with_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_csv_text(tmp_path, text)


@pytest.mark.parametrize("kind", FORMATS)
def test_truncated_file_raises(files, tmp_path, kind):
    content = files[kind].read_bytes().rstrip()
    (tmp_path / "kick").write_bytes(content[:-12])
    with pytest.raises(InputError, match="truncated"):
        read_kicks(tmp_path / "kick")


def test_oversized_hdf5_dataset_raises(tmp_path):
    with h5py.File(tmp_path / "kick", "w") as content:
        content.create_dataset("A/Horizontal", (10**11,), float, chunks=(10,))
    with pytest.raises(InputError, match="limit"):
        read_kicks(tmp_path / "kick")


@pytest.fixture(scope="module")
def diagnosed_readings():
    """A corruption leaves most planes as they are, and these need to be diagnosed only once."""
    return set()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind", [*sorted(FORMATS.keys() - {"trackone", "doros_positions"}), "rows", "wide", "long"]
)
@given(
    position=st.floats(0, 1),
    deleted_count=st.integers(0, 30),
    inserted=st.binary(max_size=4) | st.sampled_from([b"\n", b"9e99"]),
)
def test_corrupted_file_is_diagnosed_or_raises_input_error(
    files, diagnosed_readings, kind, position, deleted_count, inserted
):
    content, path = files[kind].read_bytes(), files[kind].with_name("corrupted")
    start = int(position * len(content))
    path.write_bytes(content[:start] + inserted + content[start + deleted_count :])
    with suppress(InputError):
        for kick in read_kicks(path):
            if (key := (*kick.names, kick.readings.tobytes())) not in diagnosed_readings:
                assert len(diagnose(kick).reasons) == len(kick.names)
                diagnosed_readings.add(key)


def test_row_layout_with_unnamed_multi_index(tmp_path):
    index = pd.MultiIndex.from_product([["X", "Y"], NAMES]).swaplevel()
    pd.DataFrame(READINGS[0].reshape(6, TURN_COUNT), index).to_csv(tmp_path / "kick.csv")
    kicks = read_kicks(tmp_path / "kick.csv")
    assert [(kick.plane, kick.names) for kick in kicks] == [("X", NAMES), ("Y", NAMES)]
    assert np.array([kick.readings for kick in kicks]) == pytest.approx(READINGS[0])


def modify_readings(kicks):
    """Negate the first channel of each kick, and set the second to NaN."""
    return [replace(kick, readings=kick.readings * np.array([[-1], [np.nan], [1]], "f4")) for kick in kicks]


def assert_kicks_equal(kicks, expected):
    assert [(k.plane, k.bunch, k.names, k.unit) for k in kicks] == [
        (k.plane, k.bunch, k.names, k.unit) for k in expected
    ]
    for kick, other in zip(kicks, expected, strict=True):
        np.testing.assert_allclose(kick.readings, other.readings, rtol=1e-6)


@pytest.mark.parametrize("kind", [*FORMATS, *TABLES])
def test_rewrite_round_trips_modified_readings(files, tmp_path, kind):
    recording, path = read_recording(files[kind]), tmp_path / "kick.sdds"
    path.write_bytes(rewrite_recording(recording, modify_readings))
    assert_kicks_equal(read_kicks(path), modify_readings(recording.kicks))
    if recording.omc3_type:  # omc3 reads it through this package.
        for bunch in tbt.read(path, recording.omc3_type).matrices:
            assert bunch.X.isna().all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("kind", ["psb", "ascii", "superkekb", "ptc", "long, from a spreadsheet"])
def test_rewrite_without_changes_preserves_bytes(files, kind):
    assert rewrite_recording(read_recording(files[kind]), list) == files[kind].read_bytes().replace(
        b"\\\n", b""
    )


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "feather", "csv.gz"])
def test_rewrite_of_binary_table_ignores_turn_range(tmp_path, suffix):
    path, table = tmp_path / f"kick.{suffix}", WIDE.set_index("turn")
    write = {"parquet": table.to_parquet, "xlsx": table.to_excel, "feather": WIDE.to_feather}
    write.get(suffix, table.to_csv)(path)
    expected, start = modify_readings(read_kicks(path)), path.read_bytes()[:2]
    path.write_bytes(
        rewrite_recording(read_recording(path, ReadOptions(turns=slice(2, 19))), modify_readings)
    )
    assert path.read_bytes()[:2] == start
    assert_kicks_equal(read_kicks(path), expected)


@pytest.mark.parametrize(
    ("pattern", "tokens"),
    [
        ("{name}:{plane}", ("HOR", "VER", "SUM")),
        ("{plane}_{name}", ("X", "Y", "SUM")),
        ("{name}:{plane}", ("XPOS", "YPOS", "TMIT")),
        ("{name}Pos:{plane}-I", ("X", "Y", "Sum")),
        ("{name} ({plane})", ("H", "V", "sum")),
        ("{name} {plane} [mm]", ("x", "y", "sum")),
        ("{name}.{plane}", ("x", "z", "sum")),
        ("{name}{plane}", ("H", "V", "S")),
    ],
)
def test_planes_are_parsed_from_names_and_sum_signals_ignored(pattern, tokens):
    labels = [pattern.format(name=name, plane=token) for token in tokens for name in NAMES]
    recording = read_recording(pd.DataFrame(READINGS.reshape(12, TURN_COUNT)[:9].T, columns=labels))
    unit = "mm" if "mm" in pattern else ""
    assert_kicks_equal(
        recording.kicks,
        [Kick(NAMES, readings, plane, unit=unit) for plane, readings in zip("XY", READINGS[0], strict=True)],
    )
    assert labels[-1] in recording.notes[0]


def test_planes_in_one_array_are_inferred_from_name_prefixes(tmp_path):
    names = ["UEH1", "UEV2", "UEH3"]
    planes = tbt.TransverseData(
        pd.DataFrame(READINGS[0, 0], names), pd.DataFrame(0.0, names, range(TURN_COUNT))
    )
    tbt.write(tmp_path / "kick.sdds", tbt.TbtData([planes], TURN_COUNT))
    kicks = read_kicks(tmp_path / "kick.sdds")
    assert [(kick.plane, kick.names) for kick in kicks] == [("X", ["UEH1", "UEH3"]), ("Y", ["UEV2"])]


def test_plane_comes_from_option_or_file_name(tmp_path):
    assert [kick.plane for kick in read_csv_text(tmp_path, TABLES["wide"], plane="Y")] == ["Y"]
    assert [kick.plane for kick in read_csv_text(tmp_path, TABLES["long"], plane="Y")] == ["Y"]
    WIDE.to_csv(tmp_path / "kick_y.csv")
    assert [kick.plane for kick in read_kicks(tmp_path / "kick_y.csv")] == ["Y"]
    with pytest.raises(InputError, match="--plane"):
        read_csv_text(tmp_path, LONG.drop(columns="Y").to_csv(index=False), plane="Y")


@pytest.mark.parametrize(
    ("loss_turn", "turns"), [(5, [TURN_COUNT] * 2), (18, [TURN_COUNT, TURN_COUNT, 17, 17])]
)
def test_lost_particle_is_truncated_or_dropped(files, tmp_path, loss_turn, turns):
    lines = files["trackone"].read_text().splitlines()
    start = lines.index(f"#segment {loss_turn + 1} {TURN_COUNT + 1} 2 0 b2")
    (tmp_path / "trackone").write_text(
        "\n".join([*lines[:start], *(x for x in lines[start:] if x[:3] != " 2 ")])
    )
    assert [kick.turn_count for kick in read_kicks(tmp_path / "trackone")] == turns


@pytest.mark.parametrize(
    "frame",
    [
        LONG,
        LONG.set_index(["bpm", "turn"]),
        ROWS.set_index(["bpm", "plane"]).rename_axis([None, None]),
        ROWS.set_index(["bpm", "plane"]).T,
    ],
)
def test_data_frame_matches_file(files, frame):
    assert_kicks_equal(read_kicks(frame), read_kicks(files["long"]))
