"""Every result on random partial scans agrees with its particles, which are recounted here with pandas."""

import re
from functools import partial

import numpy as np
import pandas as pd
import pytest

import dacli
from dacli.aperture.grid import Grid
from dacli.aperture.study_da import StudyDA

UNTIL, ABOVE, TOLERANCE = 2048, 7.75, 1e-6
ANGLES, AMPLITUDES = [22.5, 45, 67.5], np.arange(4, 12.1, 0.5)
WEIGHTS = np.array([3, 2, 3]) / 8
MODELS = ["ensemble", "scaling-law", "mean-drop", {"kind": "modular", "units": 10}]


def compute_lifetimes(particles, border):
    """Return lifetimes that fall by a decade per σ, with a scatter that is fixed for each particle."""
    phase = 91 * particles["amplitude"] + 7 * particles["angle"] + 13 * particles["seed"].astype(int)
    return (UNTIL * 10 ** (border - particles["amplitude"] + np.sin(phase))).astype(int)


def make_partial_scan(random_state, border=9):
    """Return three long seeds and three short ones, in which random particles stop early."""
    rng = np.random.default_rng(random_state)
    index = pd.MultiIndex.from_product([list("123456"), ANGLES, AMPLITUDES])
    table = index.to_frame(index=False, name=["seed", "angle", "amplitude"])
    turn_max = np.where(table["seed"] <= "3", UNTIL, rng.integers(200, 900))
    turn_max = np.where(rng.random(len(table)) < rng.uniform(0, 0.1), 100, turn_max)
    lifetimes = compute_lifetimes(table, border + rng.uniform(-0.5, 0.5))
    return table.assign(turns=np.minimum(lifetimes, turn_max), turn_max=turn_max, lost=lifetimes < turn_max)


def find_bounds(particles, turn):
    """Return each ray's border by its survivors, and by its losses."""

    def find_borders(outside):
        is_inside = ~outside.groupby([particles["seed"], particles["angle"]]).cummax()
        return (particles["amplitude"] * is_inside).groupby([particles["seed"], particles["angle"]]).max()

    is_short = particles["turns"] < turn
    return pd.DataFrame(
        {"proved": find_borders(is_short), "seen": find_borders(is_short & particles["lost"])}
    )


def average_bounds(bounds):
    return bounds.groupby("seed").agg(lambda borders: borders @ WEIGHTS)


def check_rows(rows):
    """Check `da, lower, upper` against each other, and against the bounds `proved` and `seen`."""
    da, lower, upper = (rows[name].astype(float) for name in ("da", "lower", "upper"))
    assert not ((da < lower) | (da > upper)).any()
    assert not ((da < rows["proved"] - TOLERANCE) | (da > rows["seen"] + TOLERANCE)).any()
    is_bound = lower.notna() & (upper.isna() | da.isna())
    assert (lower <= rows["proved"] + TOLERANCE)[is_bound].all()


def check_result(result, particles):
    rays = find_bounds(particles, UNTIL)
    seeds = (
        result.seeds.rename(columns={"final_da": "da"}).join(average_bounds(rays), "seed").dropna(subset="da")
    )
    angles = result.angles.join(rays, ["seed", "angle"])
    assert result.metrics["final_turn"] == UNTIL
    assert len(result.verdict.splitlines()) <= 3
    check_rows(seeds)
    check_rows(angles)
    summary = [
        {**result.metrics["mean"], **seeds[["proved", "seen"]].mean()},
        {**result.metrics["minimum"], **seeds[["proved", "seen"]].min()},
        {**result.metrics["minimum_over_angles"], **angles[["proved", "seen"]].min()},
    ]
    check_rows(pd.DataFrame(summary))
    for claim in re.findall(r"at least ([\d.]+) σ", result.verdict):
        assert any(abs(float(claim) - row["proved"]) < 0.01 for row in summary)
    assert (result.metrics["specification"] == "proved") == (rays["proved"].min() >= ABOVE)
    assert (result.metrics["specification"] == "fails") == (rays["seen"].min() < ABOVE)

    curves = result.frames.get("forecasts", result.frames.get("curves"))
    if curves is not None:
        curves = curves.reindex(columns=["seed", "turn", "da", "forecast", "lower", "upper"])
        for turn in np.unique(curves["turn"])[[3, -2, -1]]:
            rows = curves[curves["turn"] == turn].join(average_bounds(find_bounds(particles, turn)), "seed")
            check_rows(rows.assign(da=rows["da"].fillna(rows["forecast"])))


@pytest.mark.parametrize(("random_state", "border"), [(1, 8), (2, 12)])
def test_curves_predict_and_plan_agree_with_the_particles(random_state, border):
    particles, options = make_partial_scan(random_state, border), {"until": UNTIL, "above": ABOVE}
    predicted, planned = dacli.predict(particles, step=100, **options), dacli.plan(particles, **options)
    for result in (dacli.curves(particles, step=100, **options), predicted, planned):
        check_result(result, particles)
    pd.testing.assert_frame_equal(predicted.seeds, planned.seeds)
    pd.testing.assert_frame_equal(predicted.angles, planned.angles)


@pytest.mark.parametrize("index", range(len(MODELS)))
def test_a_model_of_curves_gives_only_bounds_for_unsettled_rays(index):
    particles = make_partial_scan(index + 1)
    result = dacli.predict(particles, model=MODELS[index], until=UNTIL, step=100, above=ABOVE)
    check_result(result, particles)
    rays = result.angles.join(find_bounds(particles, UNTIL), ["seed", "angle"])
    assert (rays["da"].isna() == (rays["proved"] < rays["seen"])).all()


def test_predict_and_plan_agree_after_a_first_pass():
    study = dacli.read_study(make_partial_scan(0)).until(100)
    predicted, planned = dacli.predict(study, until=UNTIL, step=500), dacli.plan(study, until=UNTIL)
    assert predicted.minimum_over_angles == planned.metrics["minimum_over_angles"]
    pd.testing.assert_frame_equal(predicted.seeds, planned.seeds)


def test_the_table_of_a_scan_agrees_with_the_particles():
    particles = make_partial_scan(3)
    scan = dacli.predict(particles.rename(columns={"seed": "qx"}), by="qx", until=UNTIL, step=500).scan
    rays = find_bounds(particles, UNTIL)
    for name, bounds in (("mean", average_bounds(rays)), ("minimum", rays.groupby("seed").min())):
        rows = scan[[name, f"{name}_lower", f"{name}_upper"]].set_axis(["da", "lower", "upper"], axis=1)
        check_rows(rows.join(bounds.reset_index(drop=True)))


@pytest.mark.parametrize(("above", "expected"), [(11.9, "open"), (12.1, "outside the scan")])
def test_a_specification_is_outside_the_scan_only_past_its_last_amplitude(above, expected):
    study = dacli.read_study(make_partial_scan(0, border=15)).select(seed=1).until(100)
    da = StudyDA.from_study(study, "mean", Grid(UNTIL, UNTIL), 0.9, 0, to_end=True)
    assert da.check_specification(above).status == expected


def test_a_model_of_curves_changes_nothing_if_no_seed_stops_early():
    particles = make_partial_scan(0).query("seed <= '3'")
    default, chosen = (dacli.predict(particles, until=UNTIL, step=500, model=m) for m in (None, "mean-drop"))
    pd.testing.assert_frame_equal(default.angles, chosen.angles)


@pytest.mark.parametrize("border", [9, 13])
def test_track_agrees_with_its_particles(border):
    options = {"until": UNTIL, "above": ABOVE, "angles": 3, "amplitudes": (4, 12, 0.5), "seeds": 2}
    result = dacli.track(partial(compute_lifetimes, border=border), **options, budget=0.2, jobs=1, quiet=True)
    particles = result.details.study.particles()
    check_result(result, particles)
    assert "extrapolat" not in result.verdict
    for turn in re.findall(r"lost no particle as late as turn ([\d,]+)", " ".join(result.notes)):
        assert particles.groupby(["seed", "angle"])["turns"].min().max() >= int(turn.replace(",", ""))
