"""The reports of `curves` and `predict` on particles: angles, specifications, scans and beam losses."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dacli
from dacli import examples

MAX_TURN = 100_000
ANGLES = [15, 30, 45, 60, 75]


def make_sharp_scan(borders, **labels):
    """Return particles that survive up to the border of their ray, and are lost at turn 50 outside it."""
    rays = pd.DataFrame(np.broadcast_to(borders, (len(borders), 5)), range(1, len(borders) + 1), ANGLES)
    table = rays.stack().rename_axis(["seed", "angle"]).reset_index(name="border")
    table = table.merge(pd.DataFrame({"amplitude": np.arange(10, 81) / 10}), how="cross")
    turns = np.where(table["amplitude"] <= table.pop("border"), MAX_TURN, 50)
    return table.assign(turns=turns, turn_max=MAX_TURN, **labels)


@pytest.fixture(scope="module")
def full():
    return pd.read_parquet(examples.data_path("ring-100k")).query("seed <= 12").assign(turn_max=MAX_TURN)


@pytest.fixture(scope="module")
def full_mean(full):
    return dacli.curves(full, step=MAX_TURN).metrics["mean"]["da"]


def stop_tracking(table, query, turn):
    stop = np.where(table.eval(query), turn, table["turn_max"])
    return table.assign(turns=np.minimum(table["turns"], stop), turn_max=stop)


def find_true_borders(table, turn=MAX_TURN):
    lost_at = table["amplitude"].where(table["turns"] < turn, np.inf)
    inside = table[table["amplitude"] < lost_at.groupby([table["seed"], table["angle"]]).transform("min")]
    return inside.groupby(["seed", "angle"])["amplitude"].max()


@pytest.mark.parametrize(
    ("above", "status", "expected"),
    [
        (4.5, "fails", "seed 2 at 45° is lost at 4.100 σ after 50 turns"),
        (4, "proved", "is proved"),
    ],
)
def test_a_specification_is_checked_on_the_lowest_ray(above, status, expected):
    result = dacli.curves(make_sharp_scan([[6, 6, 6, 6, 6], [6, 6, 4, 6, 6]]), above=above)
    lowest = result.metrics["minimum_over_angles"]
    assert (lowest["da"], lowest["seed"], lowest["angle"]) == (4, "2", 45)
    assert lowest["probability_above"] == (status == "proved")
    assert result.metrics["probability_above"] == 1
    assert result.metrics["minimum"]["da"] == pytest.approx(6 - 2 / 6)
    assert result.metrics["specification"] == status
    assert expected in result.verdict
    assert result.angles[["lower", "upper"]].isna().all(axis=None)


@pytest.mark.parametrize(("border", "above"), [(9, 8.5), (0.5, 0.7)])
def test_a_border_outside_the_scan_is_only_a_bound(border, above):
    table = make_sharp_scan([[border] * 5, [9] * 5])
    result = dacli.curves(table, above=above)
    assert result.metrics["specification"] == "outside the scan"
    assert result.verdict.count("at least") + result.verdict.count("below the scanned") == 3
    assert (result.angles["lower"] == result.angles["da"]).all()
    assert result.angles["upper"].isna().all()


def test_the_loss_of_the_innermost_particle_fails_a_specification_at_it():
    assert dacli.curves(make_sharp_scan([[0.5] * 5, [6] * 5]), above=1).metrics["specification"] == "fails"


def test_an_amplitude_with_rounding_noise_meets_its_specification():
    table = make_sharp_scan([[4] * 5]).eval("amplitude = amplitude - 2e-5")
    assert dacli.curves(table, above=4).metrics["specification"] == "proved"


def test_a_ray_with_rounding_noise_is_not_counted_among_the_failing():
    table = make_sharp_scan([[4, 4, 3, 4, 4]]).eval("amplitude = amplitude - 2e-5")
    assert "fails on 1 of 5 rays" in dacli.curves(table, above=4).verdict


def test_a_scan_that_lost_nothing_is_not_forecast():
    with pytest.raises(dacli.InputError, match="above 8 σ"):
        dacli.predict(stop_tracking(make_sharp_scan([[9] * 5] * 3), "seed > 1", 1000))


def test_a_short_seed_can_already_fail_the_specification(full):
    above = find_true_borders(full).min() + 0.5
    result = dacli.predict(stop_tracking(full, "seed > 5", 10_000), above=above, step=MAX_TURN)
    assert result.verdict.startswith("The specification")
    assert result.metrics["specification"] == "fails"
    assert (
        result.minimum_over_angles["lower"]
        <= find_true_borders(full).min()
        <= result.minimum_over_angles["upper"]
    )
    angles = dacli.read_study(full).scans[0].angle
    weights = np.diff([0, *(angles[1:] + angles[:-1]) / 2, 90]) / 90
    by_seed = result.angles.groupby("seed", sort=False)["da"].agg(lambda da: da @ weights)
    np.testing.assert_allclose(by_seed, result.seeds["final_da"], atol=0.02)


def test_missing_jobs_of_truncated_seeds_widen_their_intervals(full):
    partial = stop_tracking(full, "seed > 5", 10_000)
    undamaged = dacli.predict(partial, step=10_000)
    missing_jobs = "seed in (2, 7) and angle < 40 and 10 < amplitude < 12"
    damaged = dacli.predict(partial.query(f"not ({missing_jobs})"), step=10_000)
    np.testing.assert_allclose(damaged.seeds["final_da"], undamaged.seeds["final_da"], atol=0.15)
    # Later, the border of the short seed moves through its gap, so compare at each seed's last tracked turn.
    query = f"(seed == '2' and turn == {MAX_TURN}) or (seed == '7' and turn == 10_000)"
    exact, estimated = undamaged.forecasts.query(query), damaged.forecasts.query(query)
    assert exact["da"].between(estimated["lower"], estimated["upper"]).tolist() == [True, True]
    assert np.isnan(damaged.seeds.loc[0, "lower"])


@settings(max_examples=6)
@given(st.integers(1, 12), st.floats(6, 14), st.sampled_from([None, 300, 20_000]), st.floats(-0.5, 0.5))
def test_dropping_or_stopping_a_job_never_makes_a_bound_false(full, full_mean, seed, start, turn, margin):
    truth = find_true_borders(full)
    job = f"seed == {seed} and angle > 40 and {start} <= amplitude < {start + 2}"
    damaged = stop_tracking(full, job, turn) if turn else full.query(f"not ({job})")
    result = dacli.predict(damaged, until=MAX_TURN, step=MAX_TURN, above=truth.min() + margin)
    assert result.metrics["specification"] in ("open", "proved" if margin <= 1e-6 else "fails")
    rays = result.angles.assign(truth=truth.to_numpy())
    settled, bounded = rays[rays["lower"].isna()], rays[rays["lower"].notna() & rays["upper"].isna()]
    np.testing.assert_allclose(settled["da"], settled["truth"])
    assert (bounded["lower"] <= bounded["truth"]).all()
    assert result.over_seeds.loc["mean", "da"] == pytest.approx(full_mean, abs=0.05)


def test_the_curves_of_a_study_with_a_missing_job_have_intervals_and_read_back(cli, full):
    full.query("not (seed == 3 and 10 < amplitude < 12)").to_csv("study.csv", index=False)
    first = cli("curves", "study.csv", "--no-plots", out="first")
    curves = pd.read_csv(first.directory / "curves.csv")
    assert set(curves.dropna()["seed"]) == {3}
    assert (curves.groupby("seed")["da"].diff().dropna() <= 1e-9).all()
    np.testing.assert_allclose(dacli.read_curves("first")["da"], curves["da"])
    assert any("estimated" in note for note in dacli.read_curves("study.csv").attrs["notes"])


def test_working_points_are_never_mixed(cli):
    borders = {(0.31, 0.32): 4, (0.31, 0.33): 7, (0.30, 0.32): 5, (0.30, 0.33): 3}
    points = (make_sharp_scan([[da] * 5, [da + 0.5] * 5], qx=qx, qy=qy) for (qx, qy), da in borders.items())
    pd.concat(points).to_csv("scan.csv", index=False)
    run = cli("curves", "scan.csv", "--above", 4.5, "--revolution", 1e4, "--plot-format", "svg", out="run")
    scan = pd.read_csv(run.directory / "scan.csv", index_col=["qx", "qy"])
    assert scan["minimum"].to_dict() == borders
    np.testing.assert_allclose(scan["mean"], scan["minimum"] + 0.25)
    assert "best of 4 working points is qx = 0.31, qy = 0.33" in run.summary["verdict"]
    assert "proved at 2, failed at 2 of 4 points" in run.summary["verdict"]
    for name in ("seeds", "angles", "curves", "losses"):
        assert list(pd.read_csv(run.directory / f"{name}.csv"))[:3] == ["qx", "qy", "seed"]
    assert {"scan", "angles", "survival", "losses"} < {
        file.stem for file in run.directory.glob("plots/*.svg")
    }


def test_a_scan_over_one_key_is_a_line_with_its_short_points_forecast(full):
    scan = stop_tracking(full, "seed > 6", 10_000).rename(columns={"seed": "current"})
    result = dacli.predict(scan, by="current", step=MAX_TURN)
    truth = find_true_borders(full).groupby("seed").min().to_numpy()
    assert result.scan["minimum_lower"].notna().tolist() == [False] * 6 + [True] * 6
    short = result.scan.assign(truth=truth)[6:]
    last_observed = find_true_borders(full, 10_000).groupby("seed").min().to_numpy()[6:]
    assert (short["minimum"] - short["truth"]).abs().mean() < np.abs(last_observed - truth[6:]).mean()
    assert short["truth"].between(short["minimum_lower"], short["minimum_upper"]).sum() >= 5
    assert not result.unlike
    assert result.plot("scan").axes[0].get_xlabel() == "current"
    with pytest.raises(dacli.InputError, match="several working points"):
        result.probability_above(10)


@pytest.mark.parametrize("dimensions", [2, 4])
@pytest.mark.parametrize("as_curves", [False, True])
def test_a_sharp_round_border_gives_the_closed_form_loss(dimensions, as_curves):
    table = make_sharp_scan([[4.0] * 5])
    data = dacli.read_curves(table) if as_curves else table
    result = dacli.curves(data, revolution=11_245, beam_size=1.25, beam_dimensions=dimensions)
    action = (4 / 1.25) ** 2 / 2
    lost = np.exp(-action) * (1 + action) ** (dimensions == 4)
    np.testing.assert_allclose(result.losses["lost"], lost)
    np.testing.assert_allclose(result.losses["seconds"], result.losses["turn"] / 11_245)
    assert result.metrics["lifetime_seconds"]["value"] == pytest.approx(MAX_TURN / 11_245 / -np.log(1 - lost))


def test_a_stable_island_is_no_loss():
    table = make_sharp_scan([[3.0] * 5])
    table.loc[table["amplitude"].between(3.55, 4.05), "turns"] = MAX_TURN
    lost = dacli.curves(table, revolution=1).losses["lost"].iloc[-1]
    assert lost == pytest.approx(np.exp(-(np.array([3, 3.5, 4]) ** 2) / 2) @ [1, -1, 1])


@pytest.mark.parametrize("query", ["seed > 5", "seed > 5 and amplitude < 11.5"], ids=["seeds", "particles"])
def test_forecast_losses_have_intervals_that_cover_the_truth(full, query):
    options = {"revolution": 1e4, "beam_size": 3, "step": 10_000}
    truth = dacli.curves(full, **options).losses["lost"]
    losses = dacli.predict(stop_tracking(full, query, 10_000), **options).losses
    estimated = losses["lower"].notna()
    np.testing.assert_allclose(losses["lost"][~estimated], truth[~estimated], rtol=1e-5)
    assert estimated.sum() == 7 * 9
    assert truth.between(losses["lower"] * 0.999, losses["upper"] * 1.001)[estimated].mean() > 0.75
    assert (losses.groupby("seed")["lost"].diff().dropna() >= -1e-12).all()


@pytest.fixture(scope="module")
def undamaged_da(reference_data):
    return dacli.predict(reference_data / "awkward/da/base.csv.gz", step=10_000).over_seeds["da"]


@pytest.mark.parametrize(
    "name", ["retracked", "retracked_appended.csv.gz", "jobs_cut.csv.gz", "jobs_missing.csv.gz"]
)
def test_damaged_studies_agree_with_the_undamaged_one(reference_data, undamaged_da, name):
    actual = dacli.predict(reference_data / "awkward/da" / name, above=11, step=10_000)
    # The short seeds of the appended study lack their stable core, which the loss model estimates.
    tolerance = 0.15 if name.startswith("jobs") else 0.01 if "appended" in name else 1e-9
    np.testing.assert_allclose(actual.over_seeds["da"], undamaged_da, atol=tolerance)
    assert actual.metrics["specification"] == "fails"


def test_a_loss_after_the_last_multiple_of_the_step_fails_the_specification():
    table = make_sharp_scan([[6] * 5])
    table.loc[(table["angle"] == 45) & (table["amplitude"] == 5), "turns"] = 2046
    result = dacli.curves(table, until=2048, above=5.5)
    assert (result.metrics["specification"], result.metrics["final_turn"]) == ("fails", 2048)
    assert result.metrics["minimum_over_angles"]["da"] == 4.9
    assert result.curves["turn"].tolist()[-2:] == [2045, 2048]


def test_results_that_do_not_fit_the_verdict_become_notes():
    result = dacli.curves(make_sharp_scan([[4] * 5, [5] * 5]), above=3, revolution=1e4)
    openings = [line.split()[1] for line in result.verdict.splitlines()]
    assert openings == ["specification", "turn", "(mean"]
    assert "lifetime" in result.notes[-1]
    assert sum(table.in_terminal for table in result.report.tables) == 1


def test_one_lattice_is_not_called_a_seed():
    result = dacli.curves(make_sharp_scan([[4, 4, 3, 4, 4]]), above=4)
    tables = [f"{table.title} {table.caption} {list(table.rows)}" for table in result.report.tables]
    assert "seed" not in " ".join([result.verdict, *result.notes, *tables])


@pytest.mark.parametrize("read", [dacli.read_study, pd.DataFrame])
def test_select_takes_a_list(read):
    curves = dacli.read_curves(read(make_sharp_scan([[4] * 5] * 3)), select={"seed": [1, 3]}, step=MAX_TURN)
    assert curves["seed"].tolist() == ["1", "3"]
