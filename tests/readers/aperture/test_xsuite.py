import json
import pickle
import re
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xtrack as xt
import yaml

from dacli.errors import InputError
from dacli.readers.aperture.study import read_study
from tests.readers.aperture.layouts import assert_same_particles, compute_borders, make_parents, make_survival

MAX_TURN = 100_000
NAMES = {"angle": "angle in xy-plane [deg]", "amplitude": "normalized amplitude in xy-plane"}


def add_states(table):
    """Return `table` as Xsuite leaves it after tracking, with the lost particles moved to the end."""
    table = table.assign(
        particle_id=np.arange(len(table)), state=np.where(table.turns < MAX_TURN, -1, 1), x=1e-3
    )
    return table.rename(columns={"turns": "at_turn"}).sort_values("state", ascending=False, kind="stable")


ONE_SEED = make_survival(seeds=1)
FINAL = add_states(ONE_SEED).drop(columns="seed")


@pytest.fixture(scope="module")
def particles():
    """`FINAL` as `xt.Particles`, with unused slots."""
    columns = {name: FINAL[name].to_numpy() for name in ("x", "particle_id", "at_turn", "state")}
    return xt.Particles(p0c=7e12, _capacity=len(FINAL) + 9, **columns)


def save_with_h5py(particles, path):
    with h5py.File(path, "w") as file:
        for name, value in particles.to_dict().items():
            file[f"particles/{name}"] = value


def save_with_pandas(particles, path):
    particles.to_pandas().to_hdf(path, key="particles")


SAVERS = {
    "a.parquet": lambda particles, path: particles.to_pandas().to_parquet(path),
    "a.feather": lambda particles, path: particles.to_pandas().to_feather(path),
    "a.csv": lambda particles, path: particles.to_pandas().to_csv(path),
    "a.json": lambda particles, path: particles.to_json(path, indent=1),
    "compact.json": lambda particles, path: particles.to_json(path, compact=True),
    "lines.json": lambda particles, path: particles.to_pandas().to_json(path, orient="records", lines=True),
    "a.npz": lambda particles, path: np.savez(path, **particles.to_dict()),
    "a.h5": save_with_h5py,
    "pandas.h5": save_with_pandas,
} | {
    f"{orient}.json": lambda particles, path, orient=orient: particles.to_pandas().to_json(
        path, orient=orient
    )
    for orient in ("columns", "records", "split", "table", "index")
}


@pytest.mark.parametrize("name", SAVERS)
def test_particles_in_any_container_join_initial_conditions(particles, tmp_path, name):
    SAVERS[name](particles, tmp_path / name)
    with pytest.raises(InputError, match="only the final coordinates"):
        read_study(tmp_path / name)
    np.savez(tmp_path / "start.npz", r=ONE_SEED.amplitude, theta=np.radians(ONE_SEED.angle))
    assert_same_particles(read_study(tmp_path), read_study(ONE_SEED))


def test_manual_example_preserves_initial_conditions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A thin FODO cell, with a pipe at 10.1 σ in its first lens: β = L·(1 ± sin(μ/2)) / sin μ, at μ = 60°.
    a, b = 10.1 * np.sqrt(2.5e-6 / 7460.5 * np.array([3, 1]) / np.sin(np.pi / 3))
    half = [xt.Drift(length=1), xt.Multipole(knl=[0, -1]), xt.Drift(length=1)]
    line = xt.Line([xt.LimitEllipse(a=a, b=b), xt.Multipole(knl=[0, 0.5]), *half, xt.Multipole(knl=[0, 0.5])])
    line.particle_ref = xt.Particles(p0c=7e12)
    line.to_json("line.json")
    manual = (Path(__file__).parents[3] / "docs/inputs.md").read_text(encoding="utf-8")
    exec(re.search("```py\n(.*?)```", manual, re.DOTALL)[1], {})
    np.testing.assert_allclose(read_study("particles.parquet").rays.bounds(1000), np.full((2, 5), 10))


def test_pickle_is_rejected(tmp_path):
    (tmp_path / "particles.pkl").write_bytes(pickle.dumps(FINAL))
    (tmp_path / "output.txt").write_text("Tracking\n" * 99_999)
    for source in (tmp_path, tmp_path / "particles.pkl"):
        with pytest.raises(InputError, match=r"pickle.*Parquet"):
            read_study(source)


def write_tree_maker(root, configurations, shared):
    """Write three jobs per configuration, along with logs, scripts, a collider and a broken symlink."""
    make_parents(root / "config.yaml").write_text(yaml.safe_dump({"children": {"000": {"qx0": 1}}}))
    for number, configuration in enumerate(configurations):
        point, table = root / f"collider_{number:02}", add_states(make_survival(seeds=1, random_state=number))
        make_parents(point / "config.yaml").write_text(yaml.safe_dump(configuration))
        (point / "collider.json").write_text(json.dumps({"lines": {"lhcb1": {"elements": {}}}}))
        for job, rows in table.groupby(table.particle_id // 150):
            starts = rows[["particle_id", *NAMES]].astype(float).rename(columns=NAMES).sort_index()
            starts.to_parquet(make_parents((root if shared else point) / f"particles/{job:02}.parquet"))
            directory = point / f"xtrack_{job:04}"
            rows.drop(columns=["seed", *NAMES]).to_parquet(
                make_parents(directory / "output_particles.parquet")
            )
            (directory / "config.yaml").write_text(
                f"n_turns: {MAX_TURN}\nlog_file: {directory}/tree_maker.log\n"
            )
            (directory / "output.txt").write_text("turn seconds\n1000 0.5\n2000 1.5\n")
            (directory / "timing.txt").write_text("1 0.53 1000\n2 1.07 2000\n")
            (directory / "error.txt").write_text("")
            (directory / "run.sh").write_text("python track.py\n")
            (directory / "optics").symlink_to("nowhere")


def make_seed_config(seed, **settings):
    return {"config_mad": {"enable_imperfections": True, "pars": {"par_myseed": seed}}} | settings


@pytest.mark.parametrize(
    ("configurations", "shared", "labels"),
    [
        ([{}, {}], False, {"seed": ["0", "1"]}),
        ([make_seed_config(11), make_seed_config(12)], True, {"seed": ["11", "12"]}),
        ([{"qx0": 62.31}, {"qx0": 62.32}], True, {"qx0": [62.31, 62.32], "seed": ["1", "1"]}),
        (
            [make_seed_config(4, on_x1=100), make_seed_config(4, on_x1=250)],
            False,
            {"on_x1": [100, 250], "seed": ["4", "4"]},
        ),
        ([{"on_x1": x} for x in (0, 0, 9, 9)], True, {"on_x1": [0, 0, 9, 9], "seed": list("0123")}),
    ],
)
def test_tree_has_the_seeds_and_settings_of_its_configurations(tmp_path, configurations, shared, labels):
    write_tree_maker(tmp_path, configurations, shared)
    study = read_study(tmp_path)
    assert study.labels.to_dict("list") == labels
    for number, scan in enumerate(study.scans):
        np.testing.assert_array_equal(scan.turns.ravel(), make_survival(seeds=1, random_state=number).turns)
    np.testing.assert_array_equal(read_study(tmp_path / "collider_01").rays.turns, study.scans[1].turns)


def test_jobs_with_overlapping_ids_match_by_file_number(tmp_path):
    for job, (_, rows) in enumerate(ONE_SEED.groupby("angle")):
        table = add_states(rows)
        table[["particle_id", *NAMES]].to_csv(tmp_path / f"start_{job}.csv")
        table[["particle_id", "at_turn", "state"]].to_csv(tmp_path / f"end_{job}.csv")
    assert_same_particles(read_study(tmp_path), read_study(ONE_SEED))


def test_particle_without_initial_conditions_is_rejected():
    with pytest.raises(InputError, match="'0' has no initial conditions"):
        read_study([FINAL.drop(columns=[*NAMES]), FINAL[["particle_id", *NAMES]].query("particle_id > 0")])


def test_frame_attrs_provide_seed_and_planned_angles():
    frame = FINAL.query("angle > 15").rename(columns=NAMES)
    frame.attrs = {"configuration_gen_1": make_seed_config(7, config_particles={"n_angles": 5})}
    study = read_study(frame)
    assert (study.names, len(study.rays.angle)) == (["7"], 5)
    assert ": 15°, 6 to 14.9 σ" in study.notes[0]
    assert study.rays.bounds(MAX_TURN)[0][0] == 0


def test_particles_that_were_never_tracked_are_not_lost():
    rays = read_study(FINAL.mask(FINAL.angle == 45, FINAL.assign(state=1, at_turn=0), axis=0)).rays
    assert not rays.lost[2].any()
    assert not rays.turns[2].any()


def test_survivor_with_nan_coordinates_is_lost():
    study = read_study(FINAL.assign(x=np.where(FINAL.particle_id == 10, np.nan, 0)))
    assert study.rays.bounds(MAX_TURN)[1][0] == 6.9
    assert "unknown turn" in study.notes[0]


def assert_exact_borders(study, table=ONE_SEED):
    assert np.allclose(study.rays.bounds(MAX_TURN), compute_borders(table, MAX_TURN))


@pytest.mark.parametrize("order", ["angle", "amplitude", "turns"])
@pytest.mark.parametrize("is_joined", [False, True])
def test_reordered_particles_are_matched_by_id_only_if_needed(order, is_joined):
    table = ONE_SEED.sample(frac=1, random_state=0) if order == "turns" else ONE_SEED
    table = table if order == "turns" else table.sort_values(order, kind="stable")
    final = add_states(table)
    saved = final if is_joined else final.assign(angle=table.angle.values, amplitude=table.amplitude.values)
    study = read_study(pd.concat([saved, saved.assign(seed=2)]))
    assert_exact_borders(study, pd.concat([ONE_SEED, ONE_SEED.assign(seed=2)]))
    assert any("matched by particle_id" in note for note in study.notes) != is_joined


def test_seed_column_may_be_in_either_table_or_both():
    two = make_survival(seeds=2)
    joined, starts = add_states(two), ["angle", "amplitude"]
    assert_exact_borders(read_study([joined.drop(columns=["seed", *starts]), two.drop(columns="turns")]), two)
    joined["particle_id"] %= len(ONE_SEED)
    assert_exact_borders(read_study([joined.drop(columns=starts), ONE_SEED[starts]]), two)
    joined["particle_id"] = (joined.particle_id + 7 * joined.seed) % len(ONE_SEED)
    assert_exact_borders(
        read_study([joined.drop(columns=starts), joined[["seed", "particle_id", *starts]]]), two
    )


def test_initial_conditions_with_no_result_are_not_tracked(tmp_path):
    for angle, job in ONE_SEED.groupby("angle"):
        job[["angle", "amplitude"]].to_csv(tmp_path / f"start_{angle:g}.csv", index=False)
        if angle < 75:
            final = add_states(job).drop(columns=["angle", "amplitude"])
            final.to_csv(tmp_path / f"end_{angle:g}.csv", index=False)
    study = read_study(tmp_path)
    assert study.rays.bounds(MAX_TURN)[0].tolist() == [*compute_borders(ONE_SEED, MAX_TURN)[:4], 0]
    assert ": 75°, 6 to 14.9 σ" in " ".join(study.notes)


@pytest.mark.parametrize(("state", "outcome"), [(1, "surviving"), (-1, "lost")])
def test_particles_filtered_by_state_are_rejected(state, outcome):
    final = FINAL[FINAL.state == state].drop(columns=["angle", "amplitude"])
    with pytest.raises(InputError, match=f"only the {outcome} particles"):
        read_study([final, FINAL[["particle_id", "angle", "amplitude"]]])


@pytest.mark.parametrize("layout", ["separate", "joined", "initial order"])
def test_small_jobs_keep_their_initial_conditions(layout):
    amplitude, angle = map(np.ravel, np.meshgrid(np.arange(4, 7, 0.25), np.arange(3.0, 90, 3), indexing="ij"))
    is_lost = amplitude > np.random.default_rng(0).uniform(4.5, 6.5, len(angle))
    turns = np.where(is_lost, np.random.default_rng(1).integers(100, MAX_TURN, len(angle)), MAX_TURN)
    table = pd.DataFrame({"seed": 1, "angle": angle, "amplitude": amplitude, "turns": turns})
    final, columns = add_states(table), ["angle", "amplitude"]
    jobs = [job for _, job in final.groupby(final.particle_id // 12)]
    if layout == "separate":
        jobs = [job.drop(columns=columns) for job in jobs] + [final[["particle_id", *columns]]]
    elif layout == "initial order":
        jobs = [job.assign(**job.sort_index()[columns].to_dict("list")) for job in jobs]
    assert_same_particles(read_study(jobs), read_study(table))
