import sqlite3
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dacli.aperture.grid import choose_grid
from dacli.errors import InputError
from dacli.readers.aperture import formats
from dacli.readers.aperture.study import read_study
from tests.readers.aperture import layouts
from tests.readers.aperture.layouts import WRITERS, compute_lower_bounds, make_curves

CORRUPTIONS = st.sampled_from([b"", b"\n", b'"', b",", b" x ", b"-", b"e99", b"\0"]) | st.binary(max_size=4)


@pytest.mark.parametrize("write", WRITERS)
@settings(max_examples=3)
@given(st.integers(0, 99), st.integers(2, 4), st.integers(2, 9), st.booleans())
def test_curves_round_trip_in_every_format(tmp_path_factory, write, random_state, seeds, points, stop_early):
    tidy, directory = make_curves(random_state, seeds, points), tmp_path_factory.mktemp("layout")
    tidy = tidy[:-1] if stop_early else tidy
    write(tidy, directory)
    before = {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}
    study = read_study(directory)
    expected = tidy.pivot(index="seed", columns="turn", values="da")
    assert list(study.labels.seed) == list(map(str, expected.index))
    np.testing.assert_allclose(compute_lower_bounds(study, expected.columns), expected)
    assert {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize("write", WRITERS)
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(position=st.integers(0, 1000), deleted_count=st.sampled_from([0, 1, 9, 10**6]), corruption=CORRUPTIONS)
def test_corrupted_file_gives_result_or_input_error(
    cli, tmp_path_factory, write, position, deleted_count, corruption
):
    directory = tmp_path_factory.mktemp("mangled")
    write(make_curves(seeds=2, points=3), directory)
    file = min(file for file in directory.rglob("*") if file.is_file())
    content = file.read_bytes()
    start = len(content) * position // 1000
    file.write_bytes(content[:start] + corruption + content[start + deleted_count :])
    outcome = cli("curves", directory, "--no-plots", "--dry-run", status=None)
    assert outcome.status in (0, 2)
    assert "Traceback" not in outcome.stderr


def test_sixdesk_row_applies_to_turns_after_nturn(tmp_path):
    rows = layouts.make_sixdesk_rows(
        pd.DataFrame({"seed": 1, "turn": [100, 200, 300], "da": [9.5, 8.5, 7.5]})
    )
    layouts.write_headerless(rows.assign(turn_max=1000, tlossmin=[900, 150, 400]), tmp_path / "DA.out")
    (curve,) = read_study(tmp_path).curves
    np.testing.assert_array_equal(
        curve.get_da([1, 100, 101, 201, 1000, 1001]), [9.5, 9.5, 8.5, 7.5, 7.5, np.nan]
    )


@pytest.mark.parametrize(
    ("options", "definition", "shift"),
    [
        ({}, "mean", 0),
        ({"column": "DAwtrap"}, "phase-space", 1),
        ({"average": "phase-space"}, "phase-space", 1),
    ],
)
def test_sixdesk_estimate_sets_definition(tmp_path, options, definition, shift):
    layouts.write_sixdesk_text(tidy := make_curves(), tmp_path)
    study = read_study(tmp_path, **options)
    assert (study.definition, study.curves[0].da[0]) == (definition, tidy.da[0] + shift)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"column": "dassimp"}, "under 7 angles"),
        ({"column": "dastrep"}, "Did you mean 'dastrap'"),
        ({"average": "minimum"}, "cannot be minimum"),
    ],
)
def test_missing_sixdesk_estimate_is_rejected(tmp_path, options, cause):
    layouts.write_sixdesk_text(make_curves(), tmp_path)
    with pytest.raises(InputError, match=cause):
        read_study(tmp_path, **options)


def test_regular_table_keeps_its_step_and_turn_max(tmp_path):
    (tmp_path / "a.csv").write_text("seed,turn,da,turn_max\n1,70,9,700\n1,140,9,700\n1,210,9,700\n")
    study = read_study(tmp_path)
    grid = choose_grid(study.curves)
    assert (grid.step, grid.until, study.definition) == (70, 700, None)


def test_other_column_names_are_mapped(tmp_path):
    (tmp_path / "a.csv").write_text("Machine,Rev,Aperture\na,10,9\na,20,8\nb,10,7\nb,20,6\n")
    with pytest.raises(InputError, match=r"Machine, Rev, Aperture.*data\.columns"):
        read_study(tmp_path)
    study = read_study(tmp_path, columns={"seed": "machine", "turn": "rev", "da": "aperture"})
    assert [(curve.seed, curve.da.tolist()) for curve in study.curves] == [("a", [9, 8]), ("b", [7, 6])]


def test_unrecognized_seed_column_gets_a_note(tmp_path):
    make_curves().rename(columns={"seed": "machine"}).to_csv(tmp_path / "a.csv", index=False)
    study = read_study(tmp_path)
    assert study.keys == ["machine"]
    assert "data.columns.seed=machine" in study.notes[0]


def test_seeds_are_named_as_text_in_natural_order(tmp_path):
    names = ["10", "NA", "1.0", "s10", "01", "s9", "2"]
    (tmp_path / "a.csv").write_text(
        "seed,turn,da\n" + "".join(f"{n},{i + 1},9\n" for i, n in enumerate(names))
    )
    assert [curve.seed for curve in read_study(tmp_path).curves] == ["1", "2", "10", "NA", "s9", "s10"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,30,about 7", "row 3, column da: 'about 7' is not a number"),
        ("1,30,-1", "is negative"),
        ("1,30,inf", "too large"),
        ("1,1.5,7", "not a whole number"),
        ("1,20,7", "two values at turn 20"),
        (",30,7", "no seed"),
        ("1,,7", "no turn"),
    ],
)
def test_invalid_row_is_rejected(tmp_path, row, cause):
    (tmp_path / "a.csv").write_text(f"seed,turn,da\n1,10,9\n1,20,8\n{row}\n1,40,6\n1,50,6\n")
    with pytest.raises(InputError, match=cause):
        read_study(tmp_path)


def test_xdyna_merges_twins_and_ignores_untracked_particles(tmp_path):
    first = pd.DataFrame({"ang_xy": 45.0, "r_xy": [1.0, 2, 3, 4, 5], "nturns": [90, 90, 90, -1, 90]})
    twins = first.assign(ang_xy=45.01, nturns=[90, 90, 40, -1, 90])
    pd.concat([first, twins]).assign(paired_to=[*range(5)] * 2).to_parquet(tmp_path / "a.surv.parquet")
    assert compute_lower_bounds(read_study(tmp_path), [40, 41, 90]).tolist() == [[3, 2, 2]]


def test_xsuite_jobs_each_keep_their_length(tmp_path):
    for job, (angle, alive) in enumerate([(30, 900), (60, 500)]):
        columns = {"angle in xy-plane [deg]": angle, "normalized amplitude in xy-plane": [1, 2, 3, 0]}
        states = {"at_turn": [alive, alive, 20, -999999999], "state": [1, 1, -1, -999999999]}
        pd.DataFrame(columns | states).to_parquet(tmp_path / f"{job}.parquet")
    (scan,) = read_study(tmp_path).scans
    assert scan.turns.tolist() == [[900, 900, 20], [500, 500, 20]]
    assert scan.lost.tolist() == [[False, False, True]] * 2


@pytest.mark.parametrize(
    ("path", "options", "turns", "values"),
    [
        ("lhc_b1", {}, [100, 10**4, 10**6], [10.549436, 8.292453, 7.416111]),
        ("hllhc", {}, [10**3, 10**4, 10**5], [14.392716, 13.722217, 13.231794]),
        ("hllhc", {"column": "dastrap"}, [1100, 1200, 10**5], [13.969344, 13.747122, 12.517235]),
        ("xsuite", {}, [100], [7.984375]),
    ],
)
def test_reference_files_give_known_values(reference_data, path, options, turns, values):
    study = read_study(reference_data / "da" / path, select={"seed": 1}, **options)
    np.testing.assert_allclose(compute_lower_bounds(study, turns)[0], values, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("header", "unit"), [("DA [mm]", "mm"), ("da_mm", "mm"), ("DA (σ)", "σ"), ("da", "σ")]
)
def test_stated_unit_is_kept(header, unit):
    assert read_study(make_curves().rename(columns={"da": header})).unit == unit


def test_mixed_units_are_rejected():
    tidy = make_curves()
    with pytest.raises(InputError, match="more than one unit: mm in data frame 1, σ in"):
        read_study([tidy.rename(columns={"da": name}) for name in ("da [mm]", "da [sigma]")])


def test_sixdesk_database_with_unequal_emittances(tmp_path):
    rows = layouts.make_sixdesk_rows(tidy := make_curves()).rename(columns={"dastrap": "da"})
    rows = rows[["seed", "tunex", "tuney", "turn_max", "da", "nturn", "tlossmin"]].assign(emitx=2.5, emity=2)
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        rows.to_sql("da_vst", database, index=False)
    np.testing.assert_allclose(
        compute_lower_bounds(read_study(tmp_path), tidy.turn.unique()).ravel(), tidy.da
    )


@pytest.mark.parametrize(
    ("turns", "max_turn"),
    [
        (range(100, 1001, 100), 1000),
        (np.geomspace(10, 1000, 9).round(), 1000),
        ([1, 37, 85, 410, 977], 10**6),
    ],
)
def test_regular_rows_that_stop_far_before_turn_max_end_the_curve(turns, max_turn):
    study = read_study(pd.DataFrame({"turn": turns, "da": 9.0, "turn_max": 10**6}))
    assert study.max_turn == max_turn
    assert any("in doubt" in note for note in study.notes) == (max_turn == 1000)


def test_missing_dasurv_job_is_not_an_early_loss(tmp_path):
    table = layouts.make_survival(seeds=1).query("angle != 45 or not 7 <= amplitude < 9")
    rows = table.drop(columns="seed")
    rows.loc[rows.turns < 1000, ["amplitude", "turns"]] = 0
    layouts.write_headerless(rows, tmp_path / "DAsurv.out")
    study = read_study(tmp_path)
    lower, upper = study.rays.bounds(2000)
    np.testing.assert_allclose(upper, layouts.compute_borders(layouts.make_survival(seeds=1), 2000))
    assert (lower == upper).tolist() == [True, True, False, True, True]
    assert "45°, 7 to 8.9 σ" in study.notes[0]


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", "xlsx"])
def test_table_without_rows_is_a_failed_job(tmp_path, suffix):
    table = layouts.make_survival(seeds=1).query("amplitude < 7")
    write = {"parquet": pd.DataFrame.to_parquet, "xlsx": pd.DataFrame.to_excel}.get(
        suffix, pd.DataFrame.to_csv
    )
    results, empty = tmp_path / f"round0.{suffix}", tmp_path / f"round1.{suffix}"
    write(table, results, index=False)
    write(table[:0], empty, index=False)
    for source in (tmp_path, [results, empty], [table, table[:0]]):
        study = read_study(source)
        layouts.assert_same_particles(study, read_study(table))
        assert "are empty" in study.notes[0]
    with pytest.raises(InputError, match="no rows"):
        read_study(empty)


@pytest.mark.parametrize("names", ["DYNAPFRAC DKTRTURNS XEND PXEND YEND", "X Y TUNX TUNY DTUNE"])
def test_madx_dynap_output_is_rejected_with_its_cause(tmp_path, names):
    (tmp_path / "out.tfs").write_text(
        f'@ NAME %05s "DYNAP"\n*  {names}\n$ {"%le " * 5}\n' + "1 64 0 0 0\n" * 3
    )
    with pytest.raises(InputError, match=r"DYNAP.* no initial amplitudes"):
        read_study(tmp_path)


def test_parquet_row_limit_is_checked_from_metadata(tmp_path, monkeypatch):
    table = layouts.make_survival(seeds=3)
    for seed, rows in table.groupby("seed"):
        rows.to_parquet(tmp_path / f"seed{seed}.parquet")
    table.drop(columns="turns").to_parquet(tmp_path / "plan.parquet")
    monkeypatch.setattr(formats, "MAX_READ_PARTICLES", len(table))
    assert len(read_study(tmp_path)) == 3
    monkeypatch.setattr(formats, "MAX_READ_PARTICLES", len(table) - 1)
    monkeypatch.setattr(formats, "read_table", read_table := Mock(wraps=formats.read_table))
    with pytest.raises(InputError, match="exceeds the limit"):
        read_study(tmp_path)
    assert read_table.call_count == 1
