"""Incomplete studies: an untracked particle is never a loss, and a longer run replaces a shorter one."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dacli.errors import InputError
from dacli.readers.aperture.study import read_study
from tests.readers.aperture.layouts import assert_same_particles, compute_borders, make_parents, make_survival

MAX_TURN = 100_000
FULL = make_survival()
STUDY = read_study(FULL)
JOB = np.arange(len(FULL)) // 30
TRUE_BORDERS = {turn: compute_borders(FULL, turn) for turn in (500, 5000, MAX_TURN)}
RANDOM_STATES = st.integers(0, 999)


def truncate_turns(table, turn):
    return table.assign(turns=np.minimum(table.turns, turn))


def assert_bounds_hold(study):
    for turn, truth in TRUE_BORDERS.items():
        lower, upper = study.rays.bounds(turn)
        assert (lower <= truth + 1e-9).all()
        assert (truth <= upper + 1e-9).all()


def test_complete_study_has_exact_borders_and_no_notes():
    for turn in (1, 777, MAX_TURN):
        np.testing.assert_allclose(STUDY.rays.bounds(turn), [compute_borders(FULL, turn)] * 2)
    assert STUDY.notes == ()


@settings(max_examples=10)
@given(RANDOM_STATES, st.integers(1, 4))
def test_splitting_and_reordering_change_nothing(tmp_path_factory, random_state, parts):
    table = truncate_turns(FULL, np.where(random_state % 30 == JOB, 3000, MAX_TURN))
    directory, shuffled = tmp_path_factory.mktemp("split"), table.sample(frac=1, random_state=random_state)
    for part in range(parts):
        save = pd.DataFrame.to_csv if part % 2 else pd.DataFrame.to_parquet
        save(shuffled[part::parts], directory / f"part{part}")
    assert_same_particles(read_study(directory), read_study(table))


@given(RANDOM_STATES, st.sampled_from([1, 5, 300, 900]), st.integers(0, MAX_TURN), st.booleans())
def test_shorter_run_changes_nothing(random_state, count, turn, has_turn_max):
    repeats = truncate_turns(FULL.sample(count, random_state=random_state), turn)
    parts = (
        [repeats.assign(turn_max=turn), FULL.assign(turn_max=MAX_TURN)] if has_turn_max else [repeats, FULL]
    )
    study = read_study(pd.concat(parts))
    assert_same_particles(study, STUDY)
    assert study.rays.cost == pd.concat(parts).drop_duplicates().turns.sum()


@given(st.sets(st.integers(0, JOB[-1]), max_size=6))
def test_bounds_hold_with_missing_jobs(jobs):
    assert_bounds_hold(read_study(FULL[~np.isin(JOB, list(jobs))]))


@given(st.dictionaries(st.integers(0, JOB[-1]), st.integers(1, MAX_TURN), max_size=8), st.booleans())
def test_bounds_hold_with_explicitly_stopped_jobs(job_ends, has_state):
    end = np.array([job_ends.get(job, MAX_TURN) for job in JOB])
    end_columns = {"state": (FULL.turns >= end).astype(int)} if has_state else {"turn_max": end}
    assert_bounds_hold(read_study(truncate_turns(FULL, end).assign(**end_columns)))


@given(st.integers(0, JOB[-1]), st.integers(50, MAX_TURN))
def test_stopped_job_is_inferred_from_ties(job, turn):
    stopped = np.equal(JOB, job) & (FULL.turns > turn)
    study = read_study(
        truncate_turns(FULL, np.where(stopped.sum() >= 15, np.where(stopped, turn, MAX_TURN), MAX_TURN))
    )
    assert_bounds_hold(study)


@pytest.mark.parametrize("is_rerun", [False, True])
def test_stopped_job_over_many_rays_is_not_lost_despite_its_turn_max(is_rerun):
    table = FULL.assign(turn_max=MAX_TURN)
    in_job = (table.amplitude == 6.5) & (table.turns == MAX_TURN)
    stopped = truncate_turns(table, np.where(in_job, 62_410, MAX_TURN))
    rays = read_study([stopped, table[in_job]] if is_rerun else stopped).rays
    np.testing.assert_array_equal(rays.lost, STUDY.rays.lost)
    assert (rays.turns == 62_410).sum() == (0 if is_rerun else in_job.sum())


def test_loss_on_the_last_turn_of_a_shorter_pass_counts_with_turn_max():
    table = FULL.assign(turn_max=MAX_TURN, turns=FULL.turns.mask(FULL.index == 10, 1000))
    assert read_study([truncate_turns(table, 1000).assign(turn_max=1000), table]).rays.lost[0, 10]


def test_two_tied_losses_are_not_a_stopped_job():
    table = FULL.assign(turns=FULL.turns.mask((FULL.amplitude == 11) & (FULL.angle == 45), 32_000))
    assert read_study(table).notes == ()


def test_notes_list_stopped_and_missing_data():
    table = truncate_turns(
        make_survival(seeds=4), np.where(np.arange(1800) // 30 == 1, 3000, MAX_TURN)
    ).query("seed != 3")
    table = table.query(
        "not (seed == 2 and angle == 30) and not (seed == 4 and angle == 75 and amplitude < 9)"
    )
    notes = " ".join(read_study(table).notes)
    for fragment in (
        "1 to 4: 3.",
        "seed 2 at 30°, 6 to 14.9 σ",
        "seed 4 at 75°, 6 to 8.9 σ.",
        "seed 1 at 15°, 9 to 11.9 σ",
    ):
        assert fragment in notes


@pytest.mark.parametrize("has_turn_max", [False, True])
def test_results_of_a_plan_add_to_a_short_first_pass(tmp_path, has_turn_max):
    truncate_turns(FULL, 1000).to_csv(tmp_path / "first.csv")
    for random_state, turn in enumerate([10_000, 30_000, MAX_TURN]):
        rows = FULL[FULL.turns > 1000].sample(12, random_state=random_state).assign(turn_max=turn)
        truncate_turns(rows, turn).drop(columns=[] if has_turn_max else "turn_max").to_csv(
            tmp_path / f"round_{random_state}.csv"
        )
    rows.drop(columns="turns").to_csv(tmp_path / "plan.csv")
    pd.DataFrame({"seed": [1], "angle": 15, "first": 6, "last": 8, "turn_max": MAX_TURN}).to_csv(
        tmp_path / "jobs.csv"
    )
    for name in ("summary.json", "config.yaml"):
        make_parents(tmp_path / "run" / name).write_text("{}")
    make_survival(random_state=5).to_parquet(tmp_path / "run/survival.parquet")
    study = read_study(tmp_path)
    assert len(study.files) == 4
    rays = study.rays
    np.testing.assert_array_equal(rays.lost, STUDY.rays.lost & (rays.turns == STUDY.rays.turns))
    assert_same_particles(read_study(tmp_path / "run"), read_study(make_survival(random_state=5)))


def test_longer_run_replaces_a_shorter_across_formats_with_no_seed_column(tmp_path):
    one = FULL.query("seed == 1").drop(columns="seed")
    truncate_turns(one, 5000).to_csv(tmp_path / "short.csv")
    one.rename(columns={"angle": "ang_xy", "amplitude": "r_xy", "turns": "nturns"}).to_parquet(
        tmp_path / "long"
    )
    assert_same_particles(read_study(tmp_path), read_study(one))


def test_longer_run_that_disagrees_replaces_a_shorter_with_a_note():
    short = truncate_turns(make_survival(random_state=1), 10_000).assign(turn_max=10_000)
    study = read_study([short, FULL.assign(turn_max=MAX_TURN)])
    assert_same_particles(study, STUDY)
    assert "Check that both are of one machine" in study.notes[0]


@pytest.mark.parametrize("second", [MAX_TURN, 10_000])
def test_two_seeds_without_seed_column_are_rejected(second):
    with pytest.raises(InputError, match="same particles twice"):
        read_study(truncate_turns(FULL, np.where(FULL.seed == 1, MAX_TURN, second)).drop(columns="seed"))


def test_first_loss_counts_where_equal_length_jobs_overlap():
    repeats = FULL.query("seed == 1 and angle == 15 and amplitude == 9").assign(turns=4321)
    study = read_study(pd.concat([FULL, repeats]).assign(turn_max=MAX_TURN))
    assert study.rays.bounds(MAX_TURN)[1][0] == 8.9


@pytest.mark.parametrize("turns", [0, 1, [3, 2, 1] * 150])
def test_seed_without_survivors_has_zero_da(turns):
    study = read_study(pd.concat([FULL, FULL.query("seed == 1").assign(seed=3, turns=turns)]))
    np.testing.assert_array_equal(study.scans[2].bounds(MAX_TURN), 0)
    assert "seed 3, there is no survivor" in study.notes[0]


@pytest.mark.parametrize(
    "quantize", [lambda n: n // 1000 * 1000, lambda n: np.where(n < MAX_TURN, 500, MAX_TURN)]
)
def test_coarsely_recorded_losses_are_not_stopped_jobs(quantize):
    study = read_study(FULL.assign(turns=quantize(FULL.turns)))
    np.testing.assert_array_equal(study.rays.lost, STUDY.rays.lost)


@pytest.mark.parametrize(
    ("header", "factor"), [("angle", np.pi / 180), ("angle [rad]", np.pi / 180), ("theta_deg", 1)]
)
def test_radians_over_a_half_plane(header, factor):
    half = pd.concat([FULL, FULL.assign(angle=180 - FULL.angle)])
    study = read_study(half.assign(angle=(half.angle * factor).round(6)).rename(columns={"angle": header}))
    np.testing.assert_allclose(study.scans[0].angle, np.unique(half.angle), atol=1e-4)


def test_angle_indices_are_rejected_unless_labelled_as_degrees():
    numbered = FULL.assign(angle=FULL.angle / 15)
    with pytest.raises(InputError, match=r"angles 1 to 5 .* almost none"):
        read_study(numbered)
    assert read_study(numbered.rename(columns={"angle": "angle [deg]"})).scans[0].angle.tolist() == [
        1,
        2,
        3,
        4,
        5,
    ]


@pytest.mark.parametrize("decimals", [3, 15])
def test_polar_grid_in_x_and_y_keeps_its_rays(decimals):
    start = FULL.amplitude * np.exp(1j * np.radians(FULL.angle))
    table = FULL[["seed", "turns"]].assign(x_norm=np.real(start), y_norm=np.imag(start)).round(decimals)
    study = read_study(table)
    np.testing.assert_allclose(study.rays.angle, STUDY.rays.angle, atol=0.01)
    np.testing.assert_allclose(study.rays.bounds(MAX_TURN), STUDY.rays.bounds(MAX_TURN), atol=0.002)


@pytest.mark.parametrize("side", [20, 60, 150])
@pytest.mark.parametrize("is_random", [False, True])
def test_sectors_of_non_polar_grid_underestimate_an_ellipse(side, is_random):
    x, y = np.reshape(np.meshgrid(*[np.linspace(0, 14, side)] * 2), (2, -1))
    x, y = np.random.default_rng(0).uniform(0, 14, (2, side**2)) if is_random else (x, y)
    turns = np.where(np.hypot(x / 12, y / 9) < 1, MAX_TURN, 100)
    study = read_study(pd.DataFrame({"x_norm": x, "y_norm": y, "turns": turns}))
    angle, (lower, upper) = np.radians(study.rays.angle), study.rays.bounds(MAX_TURN)
    error = lower - 1 / np.hypot(np.cos(angle) / 12, np.sin(angle) / 9)
    np.testing.assert_array_equal(lower, upper)
    assert -14 / side < error.mean() < 0
    assert "sectors" in study.notes[0]


@pytest.mark.parametrize("key", ["crossing", "delta"])
def test_working_points_with_disjoint_amplitudes_are_separated(key):
    low, high = make_survival(), make_survival(random_state=1)
    high["amplitude"] *= 1.43
    study = read_study(pd.concat([low.assign(**{key: 0}), high.assign(**{key: 1})]))
    assert study.keys == [key]
    assert np.allclose(
        study.rays.bounds(100_000)[1], [*compute_borders(low, 100_000), *compute_borders(high, 100_000)]
    )


def test_interleaved_chunks_are_not_a_scan_key():
    table = make_survival()
    assert read_study(table.assign(chunk=table.index % 2)).keys == []


@pytest.mark.parametrize("extra_columns", [{}, {"turn_max": 2000}])
def test_twins_are_merged_but_two_machines_are_rejected(extra_columns):
    def track_henon_map(shift, tune):
        angle, r = map(np.ravel, np.meshgrid(np.radians([20, 45, 70]), np.linspace(0.2, 0.8, 150)))
        x, y, turns = r * np.cos(angle) + shift + 0j, r * np.sin(angle) + 0j, np.zeros(len(r), int)
        with np.errstate(all="ignore"):
            for _ in range(2000):
                x, y = x - 1j * (x.real**2 - y.real**2), y + 2j * x.real * y.real
                x, y = x * np.exp(2j * np.pi * tune), y * np.exp(2j * np.pi * 0.201)
                turns += np.abs(x) + np.abs(y) < 10
        return pd.DataFrame(
            {"seed": 1, "angle": np.degrees(angle), "amplitude": r, "turns": turns, **extra_columns}
        )

    one, twin = track_henon_map(0, 0.168), track_henon_map(1e-7, 0.168)
    study = read_study(pd.concat([one, twin]))
    assert "twins" in " ".join(study.notes)
    first_loss = one.assign(turns=np.minimum(one.turns, twin.turns))
    assert all(np.allclose(study.rays.bounds(n), compute_borders(first_loss, n)) for n in (300, 1000, 2000))
    with pytest.raises(InputError, match="same particles twice"):
        read_study(pd.concat([one, track_henon_map(0, 0.17)]))
