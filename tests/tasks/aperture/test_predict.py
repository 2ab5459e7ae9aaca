import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dacli
from dacli import examples
from dacli.errors import InputError
from dacli.tasks.aperture.predict import PredictionOutcome, build_prediction_report

PARTIAL = examples.data_path("ring-partial")


@pytest.fixture(scope="module")
def full_curves():
    table = dacli.read_curves(examples.data_path("ring-100k"), step=1000).astype({"seed": int})
    return table[table["seed"] <= 16]


@pytest.fixture
def partial_curves(full_curves, tmp_path):
    table = full_curves[(full_curves["seed"] <= 5) | (full_curves["turn"] <= 10_000)]
    table.to_csv(tmp_path / "partial.csv", index=False)
    return table


def read_forecasts(outcome):
    return pd.read_csv(outcome.directory / "forecasts.csv")


def train_model(cli, tmp_path, table, out, model="ensemble"):
    table.to_csv(tmp_path / f"{out}.csv", index=False)
    spec = f"data: {{path: {out}.csv}}\nsplit: {{train: 5, observe: 10000}}\nmodel: {{kind: {model}}}"
    (tmp_path / "spec.yaml").write_text(spec)
    return cli("train", "spec.yaml", "--no-plots", out=out)


def test_five_long_seeds_predict_the_statistics_of_sixty(cli):
    outcome = cli("predict", PARTIAL, "--above", 10, out="run")
    summary, table = outcome.summary, read_forecasts(outcome)
    truth = dacli.read_curves(examples.data_path("ring-100k")).query("turn == 100000")["da"]
    for name, value in (("mean", truth.mean()), ("minimum", truth.min())):
        assert summary[name]["lower"] < value < summary[name]["upper"]
    assert summary["long_seeds"] == ["1", "2", "3", "4", "5"]
    assert summary["tracking_saved"] == pytest.approx(60 / 10.5)
    assert summary["probability_above"] > 0.95
    assert set(summary["backtest"]) == {"ensemble", "mean-drop", "scaling-law", "last-value"}
    assert (table["forecast"].notna() == ((table["seed"] > 5) & (table["turn"] > 10_000))).all()
    assert (table["da"].isna() == table["forecast"].notna()).all()
    assert {plot.stem for plot in outcome.directory.glob("plots/*")} == {"final_da", "all_seeds", "backtest"}
    (row,) = json.loads(cli("compare", "run", "--json").stdout)["Scores of predict runs"]
    assert (row["mean"], row["minimum"]) == (summary["mean"]["da"], summary["minimum"]["da"])
    assert row["backtest_mae"] == summary["backtest"]["ensemble"]["mae"]


def test_changing_a_test_seeds_future_changes_no_forecast(cli, tmp_path, full_curves):
    future = (full_curves["seed"] > 5) & (full_curves["turn"] > 10_000)
    changed = full_curves.assign(da=full_curves["da"].mask(future, full_curves["da"] / 3))
    first, second = (
        read_forecasts(train_model(cli, tmp_path, *run)) for run in ((full_curves, "a"), (changed, "b"))
    )
    pd.testing.assert_frame_equal(first.drop(columns="da"), second.drop(columns="da"), check_exact=True)
    assert not first["da"].equals(second["da"])


@pytest.mark.parametrize("kind", ["ensemble", "modular", "mean-drop", "scaling-law"])
def test_a_saved_model_reproduces_the_forecasts_of_its_run(cli, tmp_path, full_curves, kind):
    trained = train_model(cli, tmp_path, full_curves, "trained", kind)
    full_curves.query("seed > 5 and turn <= 10000").to_csv(tmp_path / "short.csv", index=False)
    applied = cli("predict", "short.csv", "--model", "trained", "--above", 9, "--no-plots", out="applied")
    rerun = cli("train", "applied/config.yaml", "--no-plots", out="again")
    for outcome in (applied, rerun):
        pd.testing.assert_frame_equal(*(read_forecasts(run).drop(columns="da") for run in (trained, outcome)))
    assert (applied.summary["probability_above"] is None) == (kind in ("modular", "mean-drop"))


def test_a_result_serves_as_a_saved_model(partial_curves, tmp_path):
    trained = dacli.predict(partial_curves)
    directory = trained.save(tmp_path / "run", plot_format=None)
    short_curves = partial_curves.query("seed > 5")
    from_result, from_file = (dacli.predict(short_curves, saved_model=s) for s in (trained, directory))
    pd.testing.assert_frame_equal(from_result.forecasts, from_file.forecasts, check_exact=True)
    assert from_result.final_turn == 100_000
    assert not from_result.long_seeds


@pytest.fixture
def survival(cli):
    """Return the arguments for three seeds of a survival table, whose model is saved in `run`."""
    arguments = examples.data_path("ring-10k"), "--set", "data.select={seed: [1, 2, 3]}", "--no-plots"
    assert cli("predict", *arguments, "--step", 10_000, out="run").summary["final_turn"] == 100_000
    return arguments


def test_a_saved_model_rejects_another_definition_and_other_settings(cli, survival):
    rejected = cli("predict", *survival, "--model", "run", "--set", "data.average=minimum", status=2)
    assert "'mean'" in rejected.stderr
    rejected = cli("predict", PARTIAL, "--model", "run", "--set", "model.units=5", status=2)
    assert "`saved_model`" in rejected.stderr


def test_a_runs_curves_keep_their_definition(cli, survival):
    cli("curves", *survival, "--set", "data.average=minimum", out="lowest")
    assert "'minimum'" in cli("predict", "lowest/curves.csv", "--model", "run", status=2).stderr
    rejected = cli("predict", "lowest/curves.csv", "--set", "data.average=phase-space", status=2)
    assert "cannot be" in rejected.stderr
    rejected = cli("predict", PARTIAL, "--model", "run", "--set", "data.average=minimum", status=2)
    assert "'mean'" in rejected.stderr


@pytest.mark.parametrize("kind", ["ensemble", "mean-drop"])
@pytest.mark.parametrize("seed", [3, 9], ids=["long", "short"])
def test_the_verdict_gives_the_da_with_and_without_an_outlier_seed(cli, tmp_path, partial_curves, seed, kind):
    partial_curves.assign(
        da=partial_curves["da"].mask(partial_curves["seed"] == seed, partial_curves["da"] / 4)
    ).to_csv("outlier.csv", index=False)
    outcome = cli("predict", "outlier.csv", "--set", f"model.kind={kind}", "--no-plots", out="run")
    summary, final = outcome.summary, pd.read_csv(outcome.directory / "seeds.csv", index_col=0)["final_da"]
    inliers = summary["without_unlike_seeds"]
    assert summary["unlike_seeds"] == [str(seed)]
    assert summary["minimum"]["da"] < 4 < 10 < inliers["minimum"]["da"]
    assert inliers["mean"]["da"] == pytest.approx(final.drop(seed).mean())
    assert f"count seed {seed}, unlike" in summary["verdict"]
    assert f"{inliers['minimum']['da']:#.4g}" in summary["verdict"]


@pytest.mark.parametrize(("kind", "status"), [("ensemble", 0), ("mean-drop", 2), ("modular", 2)])
def test_a_model_of_another_machine_warns_or_fails(cli, tmp_path, full_curves, kind, status):
    train_model(cli, tmp_path, full_curves, "trained", kind)
    full_curves.query("turn <= 10000").eval("da = 0.7 * da").to_csv("other.csv", index=False)
    summary = cli(
        "predict", "other.csv", "--model", "trained", "--no-plots", out="run", status=status
    ).summary
    if status:
        assert ("15 of 16" if kind == "modular" else "This data is unlike") in summary["error"]
    else:
        assert len(summary["unlike_seeds"]) == 16
        assert summary["verdict"].startswith("This data is unlike")


def test_a_seed_with_no_forecast_leaves_no_mean_and_no_saving(partial_curves):
    prediction = dacli.predict(partial_curves, model="mean-drop")
    completed = prediction.details
    da = completed.posterior.da.copy()
    da[-1] = np.nan
    failed = replace(
        completed, posterior=replace(completed.posterior, estimate=da, failures={"16": "diverged"})
    )
    result = build_prediction_report(prediction.spec, PredictionOutcome(failed))
    assert result.verdict.startswith("There is no mean or minimum: the model gives no forecast for seed 16")
    assert "less tracking" not in result.verdict
    assert np.isnan([result.metrics[name]["da"] for name in ("mean", "minimum")]).all()


def test_training_shows_the_final_mean_and_minimum_beside_the_truth(cli, tmp_path, full_curves):
    outcome = train_model(cli, tmp_path, full_curves.query("seed < 16 or turn <= 50000"), "run")
    final = read_forecasts(outcome).query("turn == 100000 and seed < 16")
    mean, minimum = outcome.summary["mean"], outcome.summary["minimum"]
    assert (mean["da"], mean["tracked"]) == pytest.approx(final[["forecast", "da"]].mean().tolist())
    assert minimum["tracked"] == pytest.approx(final["da"].min())
    assert minimum["lower"] < minimum["da"] < minimum["upper"] <= final["upper"].min() + 0.02


def test_every_seed_is_forecast_from_its_last_turn(full_curves):
    stops = full_curves["seed"].map(lambda seed: 100_000 if seed <= 4 else 4000 * seed)
    table = dacli.predict(full_curves[full_curves["turn"] <= stops]).forecasts
    assert (table["forecast"].notna() == (full_curves["turn"] > stops)).all()
    assert (table["forecast"] - full_curves["da"]).abs().mean() < 0.1


def test_one_curve_is_extrapolated_ten_times_as_far(cli, tmp_path, full_curves):
    full_curves.query("seed == 1 and turn <= 10000").to_csv(tmp_path / "one.csv", index=False)
    outcome = cli("predict", "one.csv", out="run")
    assert outcome.summary["final_turn"] == 100_000
    assert "Past turn 10,000 this is an extrapolation" in outcome.summary["verdict"]
    assert "seed" not in " ".join([outcome.summary["verdict"], *outcome.summary["notes"]])
    seed = pd.read_csv(outcome.directory / "seeds.csv").iloc[0]
    assert seed["lower"] < full_curves.query("seed == 1")["da"].iloc[-1] < seed["upper"]
    assert seed["final_da"] == pytest.approx(seed["b"] / np.log(1e5 / seed["n_s"]) ** seed["kappa"], rel=1e-4)


def test_another_form_of_the_law_shows_its_parameters(partial_curves):
    prediction = dacli.predict(partial_curves, model={"kind": "scaling-law", "form": "asymptote"})
    assert {"b", "kappa", "d_inf"} < set(prediction.seeds)
    assert {"scaling-law", "scaling-law (asymptote)"} < set(prediction.backtest_scores.index)


@pytest.mark.parametrize(("long_seeds", "has_note"), [([0, 1, 2], True), ([0, 5, 9], False)])
def test_long_seeds_at_one_end_of_a_parameter_scan_are_noted(long_seeds, has_note):
    table = pd.MultiIndex.from_product([range(10), [100, 1000]], names=["seed", "turn"]).to_frame(index=False)
    table = table.eval("da = 10 + seed / 10 - turn / 1000").query("turn == 100 or seed in @long_seeds")
    assert any("at one end" in note for note in dacli.predict(table, model="mean-drop").notes) == has_note


def test_nothing_to_forecast_is_rejected(cli, partial_curves):
    assert "--until" in cli("predict", "partial.csv", "--until", 10_000, status=2).stderr


def test_the_function_matches_the_command(cli, partial_curves):
    outcome = cli("predict", "partial.csv", "--band", 0.8, "--no-plots", out="run")
    prediction = dacli.predict(partial_curves.pivot(index="turn", columns="seed", values="da"), band=0.8)
    pd.testing.assert_frame_equal(
        prediction.forecasts.astype({"seed": int}), read_forecasts(outcome), rtol=1e-5
    )
    assert prediction.over_seeds.loc["minimum"].to_dict() == pytest.approx(outcome.summary["minimum"])


def test_the_function_names_a_misspelt_key(partial_curves):
    with pytest.raises(InputError, match="until"):
        dacli.predict(partial_curves, untill=1e6)
