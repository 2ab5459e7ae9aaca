import re

import numpy as np
import pandas as pd
import pytest
import yaml

from dacli.errors import InputError
from dacli.readers.aperture.study import read_study
from tests.readers.aperture import layouts
from tests.readers.aperture.layouts import (
    compute_lower_bounds,
    make_curves,
    make_parents,
    make_particles,
    make_sixdesk_rows,
    make_survival,
)

FIRST, SECOND = make_curves(1), make_curves(2).eval("da = da - 0.25")


def get_da_values(study):
    return compute_lower_bounds(study, FIRST.turn.unique()).ravel()


def write_tunes_in_one_file(directory):
    noisy = make_sixdesk_rows(SECOND, (62.32, 60.325))
    noisy.loc[::2, "tuney"] = 60.324999999999996
    pd.concat([make_sixdesk_rows(FIRST), noisy]).to_csv(directory / "export.csv", index=False)


def write_tunes_in_directories(directory):
    for tunes, tidy in (("62.31_60.32", FIRST), ("62.32_60.32", SECOND)):
        for seed, rows in make_particles(tidy).groupby("seed"):
            layouts.write_headerless(rows.drop(columns="seed"), directory / f"{seed}/{tunes}/DAsurv.out")


def write_tunes_in_attrs(directory):
    layouts.write_xsuite(FIRST, directory, qx=62.31)
    layouts.write_xsuite(SECOND, directory, qx=62.32)


def write_curves_with_key_column(directory):
    both = pd.concat([FIRST.assign(optics="flat, new"), SECOND.assign(optics="round")])
    both.assign(error=np.arange(len(both)) % 5).to_csv(directory / "da.csv", index=False)


def write_particles_with_key_column(directory):
    pd.concat([make_particles(FIRST).assign(chroma=2), make_particles(SECOND).assign(chroma=15)]).to_csv(
        directory / "s.csv"
    )


def write_beams_in_directories(directory):
    for name, tidy in (("01", FIRST), ("b2", SECOND)):
        (directory / name).mkdir()
        layouts.write_sixdesk_text(tidy, directory / name)


def write_beams_in_file_names(directory):
    for name, tidy in (("B1", FIRST), ("B2", SECOND)):
        for seed, rows in make_sixdesk_rows(tidy).groupby("seed"):
            layouts.write_headerless(rows, directory / f"DA.{name}.seed{seed}.out")


def write_tunes_in_paths(directory):
    for tune, tidy in ((62.31, FIRST), (62.32, SECOND)):
        for seed, rows in make_particles(tidy).groupby("seed"):
            rows.drop(columns="seed").to_csv(make_parents(directory / f"qx_{tune}/machine_{seed}.csv"))


@pytest.mark.parametrize(
    ("write", "key", "values"),
    [
        (write_tunes_in_one_file, "tunex", [62.31, 62.32]),
        (write_tunes_in_directories, "tunex", [62.31, 62.32]),
        (write_tunes_in_attrs, "qx_lhcb1", [62.31, 62.32]),
        (write_tunes_in_paths, "qx", [62.31, 62.32]),
        (write_curves_with_key_column, "optics", ["flat, new", "round"]),
        (write_particles_with_key_column, "chroma", [2, 15]),
    ],
)
def test_working_points_are_detected_and_selectable(tmp_path, write, key, values):
    write(tmp_path)
    study = read_study(tmp_path)
    assert study.labels.to_dict("list") == {key: list(np.repeat(values, 3)), "seed": ["1", "2", "3"] * 2}
    np.testing.assert_allclose(get_da_values(study), [*FIRST.da, *SECOND.da])
    for source in (tmp_path, study):
        one = read_study(source, select={key: values[1]})
        assert one.keys == []
        np.testing.assert_allclose(get_da_values(one), SECOND.da)
        assert read_study(source, select={key: list(values)}).keys == [key]


def make_knob_scan():
    """Return a scan over two knobs with unknown names, with a dependent knob, a result and a job number."""
    points = [(a, b) for a in (1e-6, 1.2e-6) for b in (-5, 0, 5)]
    return pd.concat(
        make_survival(random_state=n).assign(gain=np.sqrt(n), knob_a=a, knob_b=b, knob_c=2 * b, job=n)
        for n, (a, b) in enumerate(points)
    )


def test_keys_are_the_lowest_cardinality_labels_that_separate_points():
    study = read_study(make_knob_scan())
    assert study.keys == ["knob_a", "knob_b"]
    assert study.labels.knob_a.tolist() == [1e-6] * 6 + [1.2e-6] * 6


@pytest.mark.parametrize(("cell", "cause"), [("about 3", "'about 3' among numbers"), (None, "qx is missing")])
def test_partly_numeric_key_is_rejected(cell, cause):
    with pytest.raises(InputError, match=cause):
        read_study([make_survival().assign(qx=qx) for qx in (0.1, 0.2, cell)])


@pytest.mark.parametrize(("step", "keys"), [(0.01, ["qx"]), (1.7e-5, [])])
def test_tune_measured_per_seed_is_not_a_key(step, keys):
    assert read_study(FIRST.assign(qx=62.31 + step * FIRST.seed)).keys == keys


def test_several_values_can_be_selected():
    study = read_study(make_knob_scan(), select={"knob_a": 1e-6, "knob_b": [-5, 5], "seed": [2]})
    assert study.labels.to_dict("list") == {"knob_b": [-5, 5], "seed": ["2", "2"]}


def test_by_chooses_the_axes_but_never_mixes_points():
    assert read_study(make_knob_scan(), by="knob_c,knob_a").keys == ["knob_c", "knob_a"]
    with pytest.raises(InputError, match=r"also varies knob_b.*--by"):
        read_study(make_knob_scan(), by=["knob_a"])


@pytest.mark.parametrize("whole_row", [False, True])
def test_finished_scan_has_one_value_for_each_working_point(cli, tmp_path, whole_row):
    qx, current = (grid.ravel() for grid in np.meshgrid([62.30, 62.31, 62.32], [-100, 0], indexing="ij"))
    lowest = [5.5, 6, 7, 7.25, 4, 4.5]
    table = pd.DataFrame({"normalized amplitude in xy-plane": lowest, "qy": qx - 1.995, "qx": qx})
    table = table.assign(i_oct_b1=current, i_oct_b2=current, luminosity=np.sqrt(lowest), s=np.arange(6))
    if whole_row:
        table = table.assign(state=-1, at_turn=np.arange(6) * 999, **{"angle in xy-plane [deg]": 45.0})
    table.set_index(["qx", "i_oct_b1"], drop=False).to_parquet(tmp_path / "da.parquet")
    study = read_study(tmp_path)
    assert study.points.to_dict("list") == {"qx": list(qx), "i_oct_b1": list(current)}
    assert [curve.da.item() for curve in study.curves] == lowest
    assert (study.definition, study.turns_known) == ("lowest lost amplitude", False)
    assert read_study(tmp_path, select={"i_oct_b1": 0}).keys == ["qx"]
    reread = read_study(cli("curves", "da.parquet", "--no-plots", out="run").directory)
    assert ([curve.da.item() for curve in reread.curves], reread.turns_known, reread.notes) == (
        lowest,
        False,
        (),
    )


def test_best_point_of_a_published_scan(reference_data):
    study = read_study(reference_data / "da/scans/hllhc_tunes.parquet")
    values = [curve.da.item() for curve in study.curves]
    assert (round(max(values), 3), *study.points.iloc[np.argmax(values)]) == (7.906, 62.321, 60.325)


@pytest.mark.parametrize("write", [write_beams_in_directories, write_beams_in_file_names])
def test_each_selection_in_the_error_reads_one_study(tmp_path, write):
    write(tmp_path)
    with pytest.raises(InputError, match="2 studies") as error:
        read_study(tmp_path)
    choices = map(yaml.safe_load, re.findall(r"\{.*?\}", str(error.value))[:2])
    for choice, tidy in zip(choices, (FIRST, SECOND), strict=True):
        np.testing.assert_allclose(get_da_values(read_study(tmp_path, select=choice)), tidy.da)


@pytest.mark.parametrize(
    ("select", "cause"),
    [
        ({"tunex": 62.4}, "Available: 62.31, 62.32"),
        ({"tune": 62.31}, "no 'tune'.*tunex"),
        ({"path": "b3"}, "named b3"),
        ({"format": "tidy"}, "sixdeskdb"),
    ],
)
def test_unmatched_selection_lists_available_values(tmp_path, select, cause):
    write_tunes_in_one_file(tmp_path)
    with pytest.raises(InputError, match=cause):
        read_study(tmp_path, select=select)


def test_tunes_are_not_mixed_even_where_they_share_no_seed(tmp_path):
    rows = make_sixdesk_rows(FIRST)
    rows.assign(tunex=np.where(rows.seed == 1, 62.31, 62.32)).to_csv(tmp_path / "export.csv")
    assert read_study(tmp_path).labels.to_numpy().tolist() == [[62.31, "1"], [62.32, "2"], [62.32, "3"]]


def test_files_without_seed_are_jobs_unless_they_repeat_particles(tmp_path):
    scan = make_particles(FIRST)
    for angle, rows in scan.query("seed == 1").groupby("angle"):
        rows.drop(columns="seed").to_csv(make_parents(tmp_path / f"jobs/part_{angle}.csv"))
    for seed, rows in scan.groupby("seed"):
        rows.drop(columns="seed").to_csv(make_parents(tmp_path / f"whole/part_{seed}.csv"))
    np.testing.assert_allclose(get_da_values(read_study(tmp_path / "jobs")), FIRST.query("seed == 1").da)
    np.testing.assert_allclose(get_da_values(read_study(tmp_path / "whole")), FIRST.da)


def test_copies_of_one_study_are_not_counted_twice(tmp_path):
    layouts.write_tidy_csv(FIRST, tmp_path)
    layouts.write_tidy_workbook(FIRST, tmp_path)
    np.testing.assert_allclose(get_da_values(read_study(tmp_path)), FIRST.da)


def test_survival_data_is_preferred_to_curves(tmp_path):
    layouts.write_sixdesk_survival(FIRST, tmp_path)
    layouts.write_old_sixdesk_text(SECOND, tmp_path)
    study = read_study(tmp_path)
    np.testing.assert_allclose(get_da_values(study), FIRST.da)
    assert "format=sixdeskdb-old" in study.notes[0]
    for options in ({"column": "dastrap"}, {"select": {"format": "sixdeskdb-old"}}):
        np.testing.assert_allclose(get_da_values(read_study(tmp_path, **options)), SECOND.da)


def test_formats_that_share_no_seed_are_different_studies(tmp_path):
    layouts.write_tidy_csv(FIRST.eval("seed = seed + 10"), tmp_path)
    layouts.write_sixdesk_text(SECOND, tmp_path)
    with pytest.raises(InputError, match='format: "sixdeskdb"'):
        read_study(tmp_path)


def test_unrelated_files_run_directories_and_empty_files_are_skipped(tmp_path):
    layouts.write_sixdesk_text(FIRST, tmp_path)
    for name in ("README", "plot.png", "DA.6.seed4.out", "runs/a/summary.json", "runs/a/config.yaml"):
        make_parents(tmp_path / name).write_text("" if "seed" in name else "Tracked in May.\nAsk for more.\n")
    SECOND.to_csv(tmp_path / "runs/a/curves.csv")
    study = read_study(tmp_path)
    np.testing.assert_allclose(get_da_values(study), FIRST.da)
    assert len(study.files) == 3
    assert re.fullmatch(r"Left out.*seed4\.out\. Passed over.*: README\.", " ".join(study.notes))


def test_truncated_file_among_valid_files_is_rejected(tmp_path):
    layouts.write_sixdesk_text(FIRST, tmp_path)
    file = tmp_path / "DA.6.seed2.out"
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"seed2\.out.*truncated"):
        read_study(tmp_path)


def test_longer_curve_in_another_format_replaces_a_shorter(tmp_path):
    layouts.write_tidy_csv(FIRST.query("turn <= 400"), tmp_path)
    layouts.write_wide_table(FIRST, tmp_path)
    np.testing.assert_allclose(get_da_values(read_study(tmp_path)), FIRST.da)


def test_frame_matches_its_file_and_is_not_modified(tmp_path):
    frame = (
        make_survival().set_index(["seed", "angle"]).assign(seed=lambda rows: rows.index.get_level_values(0))
    )
    frame.to_parquet(tmp_path / "a.parquet")
    before = frame.copy()
    layouts.assert_same_particles(read_study(frame), read_study(tmp_path))
    layouts.assert_same_particles(read_study(frame), read_study(make_survival()))
    pd.testing.assert_frame_equal(frame, before)


def test_list_of_a_study_a_frame_and_a_path_is_one_study(tmp_path):
    table = make_survival(seeds=3)
    table.query("seed == 3").to_csv(tmp_path / "a.csv")
    parts = [read_study(table.query("seed == 1")), table.query("seed == 2"), str(tmp_path / "*.csv")]
    layouts.assert_same_particles(read_study(parts), read_study(table))


def test_particle_limit_is_enforced(monkeypatch):
    monkeypatch.setattr("dacli.readers.aperture.formats.MAX_READ_PARTICLES", 899)
    with pytest.raises(InputError, match="limit of 899"):
        read_study(make_survival())
