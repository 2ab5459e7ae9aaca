import gzip
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from dacli.errors import InputError
from dacli.readers.aperture.study import read_study
from tests.readers.aperture.layouts import (
    assert_same_particles,
    compute_borders,
    compute_lower_bounds,
    make_parents,
    make_survival,
)

EMIT, GAMMA, MAX_TURN = 3.75, 7460.5, 100_000
TRUTH = make_survival().query("amplitude <= 14")


def iterate_jobs(table=TRUTH, end=MAX_TURN):
    """Yield the seed, first amplitude, angle and 60 columns of each job. Adjacent jobs share an amplitude."""
    for (seed, angle), ray in table.groupby(["seed", "angle"]):
        for first in (6, 10):
            pairs = ray[ray.amplitude.between(first, first + 4)]
            rows = np.zeros((len(pairs), 60))
            emittance = pairs.amplitude**2 * EMIT / GAMMA
            rows[:, [4, 21, 22]] = np.transpose(np.broadcast_arrays(121.8, end, np.minimum(pairs.turns, end)))
            rows[:, [45, 46]] = np.outer(
                emittance, [np.cos(np.radians(angle)) ** 2, np.sin(np.radians(angle)) ** 2]
            )
            rows[pairs.turns < 1000] = 0
            rows[:, 0] = end
            yield seed, first, angle, rows


def write_tree(root, end=MAX_TURN, number_format="%25.16e"):
    for seed, first, angle, rows in iterate_jobs(end=end):
        directory = root / f"lhc/{seed}/simul/62.31_60.32/{first}_{first + 4}/e{np.log10(end):.0f}/{angle:g}"
        np.savetxt(
            make_parents(directory / ("fort.10.gz" if seed == 1 else "fort.10")),
            rows,
            number_format,
            delimiter="",
        )
    return root / "lhc"


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    study = write_tree(tmp_path_factory.mktemp("work") / "track")
    (study / "general_input").write_text(f"{EMIT}  {GAMMA}\n")
    job = study / "1/simul/62.31_60.32/6_10/e5/15"
    (job / "fort.3.gz").write_bytes(gzip.compress(b"GEOME\n1 2 3\n"))
    (job / "job.log").symlink_to("nowhere")
    make_parents(study / "1/simul/62.31_60.32/6-14/e5/15/fort.10").write_text("1 " * 60 + "\n")
    return study


def test_tree_gives_the_borders_of_its_particles(tree):
    study = read_study(tree.parent)
    for turn in (1000, 20_000, MAX_TURN):
        np.testing.assert_allclose(study.rays.bounds(turn), [compute_borders(TRUTH, turn)] * 2)
    assert (study.notes, len(study.files)) == ((), 20)
    for part in (tree.parents[1], tree / "*", tree / "*/simul/*/*/*/*/fort.*"):
        assert_same_particles(read_study(part), study)
    assert_same_particles(read_study(tree / "2/simul/62.31_60.32"), study.select(seed=2))


def test_tree_without_emittance_or_fixed_width_matches_reference(tree, tmp_path):
    write_tree(tmp_path, number_format=" %g")
    write_tree(tmp_path, end=10_000, number_format=" %g")
    assert_same_particles(read_study(tmp_path), read_study(tree))


def test_longer_run_replaces_particles_of_tree(tree, tmp_path):
    write_tree(tmp_path / "track", end=10_000)
    TRUTH[TRUTH.turns >= 10_000].to_csv(tmp_path / "longer.csv")
    assert_same_particles(read_study(tmp_path), read_study(tree))


def test_amplitudes_are_computed_from_emittances(tree, tmp_path):
    study = shutil.copytree(tree, tmp_path / "lhc", symlinks=True)
    (study / "general_input").unlink()
    (study / "sixdeskenv").write_text(f"export emit={EMIT / 1.004**2}\nexport gamma={GAMMA}\n")
    np.testing.assert_allclose(
        read_study(study).rays.bounds(MAX_TURN)[1], 1.004 * compute_borders(TRUTH, MAX_TURN), atol=0.011
    )


def test_missing_and_damaged_jobs_are_listed_and_not_lost(tree, tmp_path):
    tunes = shutil.copytree(tree, tmp_path / "lhc", symlinks=True) / "1/simul/62.31_60.32"
    (tunes / "6_10/e5/30/fort.10.gz").unlink()
    (tunes / "6_10/e5/45/fort.10.gz").write_bytes((tunes / "6_10/e5/45/fort.10.gz").read_bytes()[:-99])
    shutil.rmtree(tunes / "6_10/e5/60")
    study = read_study(tmp_path)
    assert study.name == tunes.parents[2].name
    assert "seed 1 at 30°, 45°, 60°, 6 to 9.9 σ" in " ".join(study.notes)
    lower, upper = study.rays.bounds(MAX_TURN)
    assert (lower[1:4] == 0).all()
    assert (upper >= compute_borders(TRUTH, MAX_TURN)).all()


def test_non_numeric_cell_names_its_file(tree, tmp_path):
    file = shutil.copytree(tree, tmp_path / "lhc", symlinks=True) / "2/simul/62.31_60.32/6_10/e5/45/fort.10"
    file.write_text(file.read_text().replace("e+05", "x+05", 1))
    with pytest.raises(InputError, match=r"6_10.e5.45.fort\.10 is damaged"):
        read_study(tmp_path)


def test_threads_give_the_serial_result(tree, monkeypatch):
    expected = read_study(tree)
    monkeypatch.setattr("dacli.readers.aperture.sixtrack._BATCH_SIZE", 2)
    study = read_study(tree)
    assert_same_particles(study, expected)
    assert study.files == expected.files


def write_database(path, run_types=None):
    """Write the jobs of `TRUTH`. `run_types` has the column `simul` of each seed."""
    names = {0: "turn_max", 4: "betx", 21: "sturns1", 22: "sturns2", 45: "emitx", 46: "emity"}
    inputs, results = [], []
    for number, (seed, first, angle, rows) in enumerate(iterate_jobs()):
        inputs.append((number, seed, 62.31, 60.32, first, first + 4, "e5", angle))
        result = pd.DataFrame(rows[:, list(names)], columns=list(names.values()))
        results.append(result.assign(six_input_id=number, row_num=result.index + 1))
    columns = ["id", "seed", "tunex", "tuney", "amp1", "amp2", "turns", "angle"]
    jobs = pd.DataFrame(inputs, columns=columns)
    with closing(sqlite3.connect(path)) as database:
        (jobs.assign(simul=jobs.seed.map(run_types)) if run_types else jobs).to_sql("six_input", database)
        pd.concat(results)[::-1].to_sql("six_results", database)
        pd.DataFrame({"emitn": [EMIT], "gamma": GAMMA}).to_sql("six_beta", database)


def test_database_matches_tree(tree, tmp_path):
    write_database(tmp_path / "lhc.db")
    assert_same_particles(read_study(tmp_path), read_study(tree))
    assert_same_particles(read_study([tmp_path, tree]), read_study(tree))


@pytest.mark.parametrize(("second_type", "seeds"), [("simul", [2]), ("trans", [1, 2])])
def test_short_runs_are_read_only_without_long_runs(tree, tmp_path, second_type, seeds):
    write_database(tmp_path / "lhc.db", {1: "trans", 2: second_type})
    assert_same_particles(read_study(tmp_path), read_study(tree).select(seed=seeds))


def test_reference_tree_gives_known_values(reference_data, tmp_path):
    shutil.unpack_archive(reference_data / "da/hllhc_track.tar.gz", tmp_path, filter="data")
    study = read_study(tmp_path)
    border = study.scans[0].bounds(MAX_TURN)[0]
    assert (border[0].round(3), border.min().round(3), study.scans[0].angle[border.argmin()]) == (
        14.966,
        10.69,
        80,
    )
    turns = [1000, 10_000, MAX_TURN]
    np.testing.assert_allclose(
        compute_lower_bounds(study, turns),
        compute_lower_bounds(read_study(reference_data / "da/hllhc"), turns)[:2],
        atol=1e-3,
    )


@pytest.mark.parametrize("kind", ["symlink", "dead symlink", "copy"])
def test_angle_index_links_are_not_angles(tree, tmp_path, kind):
    study = shutil.copytree(tree, tmp_path / "lhc", symlinks=True)
    for job in list(study.glob("*/simul/*/*_*/e5/*")):
        link = job.with_name(f".{int(job.name) // 15}")
        if kind == "copy":
            shutil.copytree(job, link, symlinks=True)
        else:
            link.symlink_to(job.name if kind == "symlink" else "missing")
    assert_same_particles(read_study(study), read_study(tree))


@pytest.mark.parametrize(
    ("runtype", "condition", "scale"),
    [
        ("inj", 'test $runtype = "{}"', 1.004),
        ("col", 'test $runtype = "{}"', 1.008),
        ('"inj"', '[ "${{runtype}}" == {} ] ;', 1.004),
        ("inj", "test $mode = {}", 1),
    ],
)
def test_gamma_comes_from_the_runtype_branch_or_is_ignored(tmp_path, runtype, condition, scale):
    study = write_tree(tmp_path)
    (study / "sixdeskenv").write_text(
        f"export runtype={runtype}\nexport emit={EMIT}\n"
        f"if {condition.format('inj')}\nthen\n  export gamma={GAMMA * 1.004**2}\n"
        f"elif {condition.format('col')}\nthen\n  export gamma={GAMMA * 1.008**2}\nfi\n"
    )
    borders = read_study(study).rays.bounds(MAX_TURN)[1]
    np.testing.assert_allclose(borders, scale * compute_borders(TRUTH, MAX_TURN), atol=0.011)


def write_reduced_tree(root, angle_counts, skipped_job=None):
    """Write ranges of 2 σ from 6 σ, with a border of 7 + angle / 18 σ."""
    for first, count in zip(range(6, 14, 2), angle_counts, strict=True):
        for angle in 90 * np.arange(1, count + 1) / (count + 1):
            rows, amplitudes = np.zeros((21, 60)), np.linspace(first, first + 2, 21)
            rows[:, [0, 4, 21]] = MAX_TURN, 121.8, MAX_TURN
            rows[:, 22] = np.where(amplitudes < 7 + angle / 18, MAX_TURN, 9e4 // amplitudes + int(angle))
            job = f"{first}_{first + 2}/e5/{angle:g}"
            if job != skipped_job:
                np.savetxt(make_parents(root / f"lhc/1/simul/62.31_60.32/{job}/fort.10"), rows)


@pytest.mark.parametrize("angle_counts", [(6, 8, 9, 11), (5, 5, 11, 11)])
def test_fewer_angles_at_lower_amplitudes_are_a_complete_study(tmp_path, angle_counts):
    write_reduced_tree(tmp_path, angle_counts)
    study = read_study(tmp_path)
    np.testing.assert_allclose(study.rays.angle, 7.5 * np.arange(1, 12))
    np.testing.assert_allclose(study.rays.bounds(MAX_TURN), [7 + study.rays.angle / 18] * 2, atol=0.55)
    assert study.rays.is_settled(MAX_TURN).all()
    assert len(study.notes) == 1


def test_missing_job_among_reduced_angles_is_not_replaced(tmp_path):
    write_reduced_tree(tmp_path, (6, 8, 9, 11), skipped_job="8_10/e5/70")
    rays = read_study(tmp_path).rays
    assert rays.angle[~rays.is_settled(MAX_TURN)].tolist() == [67.5]


@pytest.mark.parametrize("angle_counts", [(1, 3, 3, 3), (11, 11, 5, 5)])
def test_missing_job_directories_are_not_reduced_angles(tmp_path, angle_counts):
    write_reduced_tree(tmp_path, angle_counts)
    assert not read_study(tmp_path).rays.is_settled(MAX_TURN).all()
