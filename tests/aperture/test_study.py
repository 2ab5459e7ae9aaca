from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.aperture.curves import Curve
from dacli.aperture.scan import Scan, fill_scan_gaps
from dacli.aperture.study import Study
from dacli.errors import InputError

MAX_TURN = 100


def make_particles(random_state=0):
    levels = {"qx": [0.31, 0.32], "seed": ["1", "2", "10"], "angle": [15, 30, 45, 60, 75]}
    index = pd.MultiIndex.from_product([*levels.values(), np.arange(2, 8, 0.5)], names=[*levels, "amplitude"])
    table = index.to_frame(index=False)
    lifetime = np.random.default_rng(random_state).exponential(10 ** (8 - table["amplitude"])).astype(int)
    return table.assign(turns=np.minimum(lifetime, MAX_TURN), lost=lifetime < MAX_TURN)


def make_study(table):
    configurations = table.groupby(["qx", "seed"], sort=False)
    scans = [Scan.from_particles(**rows.drop(columns=["qx", "seed"])) for _, rows in configurations]
    return Study(table[["qx", "seed"]].drop_duplicates(ignore_index=True), tuple(fill_scan_gaps(scans)))


def test_a_study_returns_its_particles():
    pd.testing.assert_frame_equal(
        make_study(make_particles()).particles(), make_particles(), check_dtype=False
    )


@given(st.integers(0, 10**6))
def test_merging_parts_and_shorter_runs_gives_the_complete_study(random_state):
    table = make_particles(random_state)
    in_first_part = np.random.default_rng(random_state).random(len(table) // 4).repeat(4) < 0.5
    complete = make_study(table)
    merged = make_study(table[in_first_part]).merge(complete.until(10), make_study(table[~in_first_part]))
    pd.testing.assert_frame_equal(merged.particles(), complete.particles())
    assert merged.rays.cost == table["turns"].sum() + np.minimum(table["turns"], 10).sum()


def test_select_and_group():
    study = make_study(make_particles())
    assert study.select(qx=0.3100000001, seed=[2, 10]).names == ["2 at qx = 0.31", "10 at qx = 0.31"]
    assert [(point, len(part)) for point, part in study.group()] == [({"qx": 0.31}, 3), ({"qx": 0.32}, 3)]
    assert [labels["seed"] for labels, _ in study.group("seed")] == ["1", "2", "10"]
    with pytest.raises(InputError, match="'qy'"):
        study.select(qy=1)
    with pytest.raises(InputError, match="seed = 3"):
        study.select(seed=3)


def test_a_longer_curve_replaces_a_shorter_one():
    curve = Curve("1", np.array([1, 50]), np.array([9.0, 8.0]), MAX_TURN)
    study = Study(pd.DataFrame({"seed": ["1"]}), curves=(curve,))
    assert study.until(10).merge(study).curves == (curve,)
    with pytest.raises(InputError, match="particles"):
        study.merge(make_study(make_particles()))


@pytest.mark.parametrize("query", ["amplitude < 4", "3 < amplitude < 6", "amplitude > 5", "angle == 75"])
def test_a_missing_job_becomes_untracked_particles(query):
    table = make_particles()
    missing = table.eval(f"seed == '2' and angle > 50 and {query}")
    expected = table.assign(turns=table["turns"].mask(missing, 0), lost=table["lost"] & ~missing)
    pd.testing.assert_frame_equal(make_study(table[~missing]).particles(), expected, check_dtype=False)


@pytest.mark.parametrize("offset", [0.1, 0.25])
def test_a_seed_on_a_shifted_grid_has_no_gaps(offset):
    table = make_particles()
    table["amplitude"] += offset * (table["seed"] == "2")
    pd.testing.assert_frame_equal(make_study(table).particles(), table, check_dtype=False)


def test_a_seed_with_a_wider_step_has_no_gaps():
    table = make_particles().query("seed != '2' or amplitude % 1 == 0").reset_index(drop=True)
    pd.testing.assert_frame_equal(make_study(table).particles(), table, check_dtype=False)


def test_merging_different_units_names_both():
    study = make_study(make_particles())
    with pytest.raises(InputError, match=r"`unit`.*'σ' and 'mm'"):
        study.merge(replace(study, unit="mm"))


@pytest.mark.parametrize(("loss_turns", "expected"), [([0, 0, 64, 300, 900], 0), ([0] + [64, 100] * 6, 64)])
def test_only_an_abrupt_onset_of_losses_means_that_earlier_ones_are_untimed(loss_turns, expected):
    count = len(loss_turns)
    scan = Scan.from_particles(np.full(count, 45), np.arange(count, 0, -1), loss_turns, np.ones(count))
    assert Study(pd.DataFrame({"seed": ["1"]}), (scan,)).first_timed_loss == expected
