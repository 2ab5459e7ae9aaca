import gzip
import io
import pickle
import tarfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.errors import InputError
from dacli.readers.table import find_column, normalize_frame, read_table

CLEAN = "seed,turn,da\n1,1000,10.5\n1,2000,9.25\n2,1000,-11.125\n"
ROWS = [[1, 1000, 10.5], [1, 2000, 9.25], [2, 1000, -11.125]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, **options):
        path = tmp_path / "table.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return write_and_read


def make_workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def write_to_bytes(write, *arguments):
    write(content := io.BytesIO(), *arguments)
    return content.getvalue()


CLEAN_FRAME = pd.read_csv(io.StringIO(CLEAN))
VARIANTS = {
    "semicolons and decimal commas": EUROPEAN,
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "spaces and decimal commas": EUROPEAN.replace(";", " "),
    "quoted decimal commas": 'seed,turn,da\n1,1000,"10,5"\n1,2000,"9,25"\n2,1000,"-11,125"\n',
    "aligned": "  seed  turn \t da\n  1 1000 \t 10.5\n  1 2000 9.25 \n  2 1000 -11.125\n",
    "padded": CLEAN.replace(",", " , "),
    "bars": CLEAN.replace(",", "|"),
    "title": "DA of the ring, 2024\n\n" + CLEAN,
    "title of three words": "DA of LHC\n" + CLEAN.replace(",", " "),
    "padded title": "Study,,\nSeeds,2,\n,,\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "group names": "machine,result,result\n" + CLEAN,
    "units": CLEAN.replace("da\n", "da\n-,turns,σ\n"),
    "no units": CLEAN.replace("da\n", "da\n-,,-\n"),
    "comments": "# by, a, tracker\n" + CLEAN.replace("2,1000", "  # next, seed\n2,1000") + "# end",
    "a comment after a row": CLEAN.replace("9.25", "9.25  # rerun, twice"),
    "comments after all rows": CLEAN.replace("5\n", "5 #ok\n"),
    "comments after spaces": CLEAN.replace(",", " ").replace("\n", "\t# seen by Q1\n"),
    "R's write.table": '"seed" "turn" "da"\n"1" 1 1000 10.5\n"2" 1 2000 9.25\n"3" 2 1000 -11.125\n',
    "printed by pandas": pd.read_csv(io.StringIO(CLEAN)).to_string(),
    "commented header": "# tracked today\n# " + CLEAN.replace(",", " "),
    "empty rows": "\n" + CLEAN.replace("2,1000", "\n,,\n  \n2,1000") + ",,\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "total": CLEAN + "Total,4000,8.625\n",
    "concatenated files": CLEAN.replace("2,1000", "seed,turn,da\n2,1000"),
    "row index": CLEAN_FRAME.to_csv(),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "thousands commas": CLEAN.replace("1000", '"1,000"').replace("2000", '"2,000"'),
    "thousands points": EUROPEAN.replace("000", ".000"),
    "thousands spaces": EUROPEAN.replace("000", "\u202f000"),
    "typeset minus": CLEAN.replace("-", "−"),
    "Fortran exponents": CLEAN.replace("10.5", "1.05D+01"),
    "BOM": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": ("Étude à 45°\n" + CLEAN).encode("cp1252"),
    "gzip": gzip.compress(EUROPEAN.encode("utf-16")),
    "workbook": make_workbook(
        notes=[["Read me"]], da=[["Study"], [], [None, *CLEAN_FRAME], *([None, *r] for r in ROWS)]
    ),
    "Feather": write_to_bytes(CLEAN_FRAME.to_feather),
    "Parquet with an index kept as columns": CLEAN_FRAME.set_index(["seed", "turn"], drop=False).to_parquet(),
    "Parquet": CLEAN_FRAME.to_parquet(),
    "Parquet with an index": CLEAN_FRAME.set_index(["seed", "turn"]).to_parquet(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_all_variants_give_the_same_table(read_content, variant):
    table = read_content(VARIANTS[variant])
    assert list(table) == ["seed", "turn", "da"]
    assert table.to_numpy().tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "labels", "row_count"),
    [
        ("1.5,2.5\n3.5,4.5\n", [0, 1], 2),
        ("1.5 2.5 3.5\n", [0, 1, 2], 1),
        ("A,1.5,2.5\nB,3.5,4.5\n", [0, 1, 2], 2),
        ("A X 1.5 2.5\nB Y 3.5 4.5\n", [0, 1, 2, 3], 2),
        ("A,nan,nan\nB,3.5,4.5\nC,1.5,2.5\n", [0, 1, 2], 3),
        (",1.5,2.5\n0.5,3.5,4.5\n", [0, 1, 2], 2),
        ("0.5,1.5,\n0.5,3.5,4.5\n0.5,3.5,4.5\n", [0, 1, 2], 3),
        ("Turns,3\nA,1.5,2.5,3.5\nB,3.5,4.5,5.5\n", [0, 1, 2, 3], 2),
        ("0,1,2,3\n4,5,6,7\n8,9,10,11\n", [0, 1, 2, 3], 3),
        ("0,1,2\n0.5,1.5,2.5\n", ["0", "1", "2"], 1),
        ("turn,1,2\n100,9,8\n200,7,6\n", ["turn", "1", "2"], 2),
        ("bpm,0.1,0.2\nA,1.5,2.5\nB,3.5,4.5\n", ["bpm", "0.1", "0.2"], 2),
        (",0,1\nA,1.5,2.5\nB,3.5,4.5\n", [0, "0", "1"], 2),
        ("seed,turn,da\na,100,9\n1,100,8\n2,100,7\n3,100,7\n", ["seed", "turn", "da"], 4),
        ("bpm,plane,reason\nA,X,flat line\nB,Y,\nC,Y,\n", ["bpm", "plane", "reason"], 3),
        ("beam size\n1.5\n2.5\n", ["beam size"], 2),
        ('turn,"DA\n[σ]"\n1,2.5\n', ["turn", "DA [σ]"], 1),
        ("turn DA [σ]\n1 2.5\n", ["turn", "DA[σ]"], 1),
        ("a,b\n1,2\nnan,nan\n,\n3,4\n", ["a", "b"], 3),
        ("a,b,c,d\nx,1\nNA,2\n", ["a", "b", "c", "d"], 2),
        ("when;pv;value\n2026-03-01 23:58:00;BPM.1;0,1257\n", ["when", "pv", "value"], 1),
        ("when,pv,value\n1 Mar 2026 23:58:00,BPM.1,0.1257\n", ["when", "pv", "value"], 1),
        ("s,m\n1,2.5\n", ["s", "m"], 1),
    ],
)
def test_header_detection(read_content, text, labels, row_count):
    table = read_content(text)
    assert (list(table), len(table)) == (labels, row_count)


@pytest.mark.parametrize("names", [["NA", "1", "2"], ["None", "nan", "BPM#1"], ["[red]", "$x$", "<b>"]])
def test_names_are_not_converted(read_content, names):
    table = read_content("seed,da\n" + "".join(f"{name},1.5\n" for name in names))
    assert table["seed"].tolist() == names


@pytest.mark.parametrize("delimiter", ",\t")
def test_hash_inside_a_cell_is_not_a_comment(read_content, delimiter):
    rows = [["shot #", "magnet", "# of bunches"], [1, "Q1 # old", 12], [2, "3 #b", 48], [3, "#4", 72]]
    table = read_content("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    assert [list(table), *table.to_numpy().tolist()] == rows


def test_formula_escape_is_removed(read_content):
    table = read_content("who,'@x\n'=1+1,1\n'-a,2\n'tis,3\n")
    assert table.to_dict("list") == {"who": ["=1+1", "-a", "'tis"], "@x": [1, 2, 3]}


@pytest.mark.parametrize("missing", ["", "NA", "nan", "n/a", "#N/A", "#DIV/0!"])
def test_missing_value_keeps_column_numeric(read_content, missing):
    table = read_content(f"a,b\n1.5,1\n{missing},2\n2.5,3\n")
    np.testing.assert_array_equal(table["a"], [1.5, np.nan, 2.5])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["µ", "Größe", "É1"])
def test_non_ascii_text_after_the_first_block_is_decoded(read_content, encoding, name):
    table = read_content(("bpm,x\n" + "A,1.5\n" * 20_000 + f"{name},2.5\n").encode(encoding))
    assert table["bpm"].iloc[-1] == name


@pytest.mark.parametrize("text", ["a\tb\n1000\t9,125\n", 'a,b\n1000,"9,125"\n', 'a,b\n"1,000",9.125\n'])
def test_other_cells_resolve_an_ambiguous_comma(read_content, text):
    assert read_content(text).to_numpy().tolist() == [[1000, 9.125]]


def test_decimal_commas_after_the_head_are_parsed(read_content):
    assert read_content("a;b\n" + "0;0\n" * 200 + "1,5;2\n")["a"].iloc[-1] == 1.5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("# only\n\n", "empty"),
        ("seed,turn,da\n", "no rows"),
        ("A,B,A\n1,2,3\n", "repeats A"),
        (CLEAN[:-12], "truncated"),
        (("1.5," * 20_000 + "1.5\n") * 2 + "1.5,1", "truncated"),
        (gzip.compress(CLEAN.encode())[:-12], "truncated gzip"),
        (VARIANTS["Parquet"][:-12], "truncated Parquet"),
        (VARIANTS["workbook"][:-120], "damaged workbook"),
        (make_workbook(b1=ROWS, b2=ROWS), "several sheets: b1, b2"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as .xlsx"),
        (b"\x89PNG\r\n\x1a\n", "is a PNG picture"),
        (b"\x89HDF\r\n\x1a\n", "is an HDF5 file"),
        (b"MATLAB 5.0 MAT-file", "is a MATLAB"),
        (b"SDDS1\n!# big-endian\n", "is an SDDS file"),
        (write_to_bytes(np.savez, ROWS), "is a NumPy .npz"),
        (pickle.dumps(ROWS), "is a Python pickle"),
        (gzip.compress(tarfile.TarInfo("da.csv").tobuf(), mtime=0), "is a tar archive"),
        (b"\x7fELF\0\0\0", "not a text table"),
        (b"\x81\x8d", "not text in UTF-8"),
        ("a,b\n" + "1,2\n" * 99 + "1,2,3\n", "line 101 has 3 cells"),
        ("a,b\n1,2\n1,2,3\n1,2\n1,2\n1,2\n", "row 2 has more cells"),
        ("turn a b\n1 2 3\n2   3\n3 2 3\n", "line 3 has 2 cells"),
        (CLEAN.replace(".", ","), "decimal commas"),
        ("a\tb\n1,000\t2\n", "comma in 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_invalid_file_is_rejected_with_its_cause(read_content, content, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_content(content)
    assert "table.dat" in str(error.value)


@pytest.mark.parametrize(
    "variant", ["aligned", "tabs and decimal commas", "gzip", "workbook", "Parquet", "Feather"]
)
def test_table_above_max_cells_is_rejected(read_content, variant):
    with pytest.raises(InputError, match="limit of 8 values"):
        read_content(VARIANTS[variant], max_cells=8)
    assert read_content(VARIANTS[variant], max_cells=30).size == 9


def test_chunks_of_different_types_are_joined(read_content, monkeypatch):
    content = gzip.compress(b"a,b,c,d\n" + b"1,1,1,true\n" * 5 + b"2,0.5,x,\n" + b"3,1,1,false\n" * 5)
    expected = read_content(content)
    monkeypatch.setattr("dacli.readers.delimited._CHUNK_ROWS", 2)
    pd.testing.assert_frame_equal(read_content(content), expected)


def test_unit_row_is_stored_in_attrs(read_content):
    assert read_content(VARIANTS["units"]).attrs == {"units": {"turn": "turns", "da": "σ"}}


def test_stray_workbook_cell_is_reported(read_content):
    book = openpyxl.Workbook()
    book.active.append(["a", "b"])
    book.active["XFD9000"] = 1
    with pytest.raises(InputError, match="cell XFD9000"):
        read_content(write_to_bytes(book.save))


def test_normalize_frame_matches_parquet_round_trip(read_content):
    frame = CLEAN_FRAME.set_index("seed")
    frame.attrs = {"turns": 2000}
    pd.testing.assert_frame_equal(normalize_frame(frame), read_content(frame.to_parquet()))
    assert normalize_frame(frame).attrs == read_content(frame.to_parquet()).attrs == frame.attrs


@given(
    shape=st.tuples(st.integers(1, 80), st.integers(2, 50)),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,"]),
    header=st.booleans(),
    names=st.booleans(),
)
def test_matrix_round_trip(tmp_path_factory, shape, marks, header, names):
    values = np.random.default_rng(shape).normal(size=shape)
    frame = pd.DataFrame(values).rename(index="row{}".format, columns="c{}".format)
    path = tmp_path_factory.mktemp("matrix") / "m.csv"
    frame.to_csv(path, sep=marks[0], decimal=marks[1], header=header, index=names, index_label="id")
    np.testing.assert_allclose(read_table(path).iloc[:, int(names) :], values, rtol=1e-12)


def test_find_column_ignores_case_spacing_and_unit():
    table = pd.DataFrame(columns=["Turn Max", 3, "x", "X", "Angle [rad]"])
    assert find_column(table, "angle") == "Angle [rad]"
    assert find_column(table, "absent", "turn_max") == "Turn Max"
    assert find_column(table, "x") == "x"
    assert find_column(table, "3") is None
