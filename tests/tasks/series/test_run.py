import numpy as np
import pandas as pd
import pytest
import yaml

import dacli

TIMES = np.arange(300) / 2
MODEL = {"units": 30, "leak": 0.5, "spectral_radius": 1.0, "input_scaling": 0.03}
"""Tuning is left with one reservoir of its six."""


def make_waves(times):
    return pd.DataFrame({"time": times, "x": np.sin(0.6 * times), "=y": 50 + 9 * np.cos(0.6 * times)})


@pytest.fixture
def write_spec(tmp_path):
    make_waves(TIMES).to_csv(tmp_path / "waves.csv", index=False)

    def write_yaml(model=None, **keys):
        values = {"task": "series", "data": {"path": "waves.csv"}, "model": MODEL | (model or {})}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump(values | keys))
        return "spec.yaml"

    return write_yaml


def read_output(outcome, name="forecasts.csv"):
    return pd.read_csv(outcome.directory / name)


def test_a_table_is_continued_and_config_repeats_the_run(cli, write_spec):
    first = cli("train", write_spec(), "--set=model={units: 30}", out="first")
    forecasts = read_output(first)
    assert list(forecasts) == ["time", "x", "x_forecast", "'=y", "'=y_forecast"]
    assert forecasts["x_forecast"][:240].isna().all()
    np.testing.assert_allclose(forecasts["x_forecast"][240:], np.sin(0.6 * TIMES[240:]), atol=1e-4)
    assert set(read_output(first, "scores.csv")["model"]) == {
        "modular",
        "autoregression",
        "last-value",
        "mean",
    }
    assert (first.directory / "plots" / "forecast.png").exists()
    repeated = cli("train", first.directory / "config.yaml", "--no-plots", out="repeated")
    pd.testing.assert_frame_equal(read_output(repeated), forecasts)


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "minimal"},
        {"kind": "long-short", "memory": 3, "weights": {"long": 1}},
        {"readout": "elastic-net"},
        {"readout": "mlp", "epochs": 3},
        {"decompose": True},
    ],
    ids=lambda model: str(next(iter(model.items()))),
)
def test_every_network_is_saved_and_continues_past_the_data(cli, write_spec, model):
    cli("train", write_spec(model), "--no-plots", out="run")
    forecast = read_output(
        cli("predict", "waves.csv", "--model", "run", "--until", 170, "--no-plots", out="forecast")
    )[300:]
    np.testing.assert_array_equal(forecast["time"], np.arange(300, 341) / 2)
    np.testing.assert_allclose(forecast["x_forecast"], np.sin(0.6 * forecast["time"]), atol=0.02)


def test_a_saved_model_matches_columns_by_name_and_rejects_other_data(cli, write_spec, tmp_path):
    cli("train", write_spec(), "--no-plots", out="run")

    def run_predict(table, *flags, **options):
        table.to_csv(tmp_path / "other.csv", index=False)
        return cli("predict", "other.csv", "--model", "run", *flags, **options)

    forecast = read_output(run_predict(make_waves(TIMES + 1000)[["time", "=y", "x"]], out="forecast"))[300:]
    np.testing.assert_allclose(forecast["x_forecast"], np.sin(0.6 * forecast["time"]), atol=1e-4)
    assert "step of 0.5" in run_predict(make_waves(2 * TIMES), status=2).stderr
    assert "lacks columns" in run_predict(make_waves(TIMES).drop(columns="x"), status=2).stderr
    assert "past the series' end" in run_predict(make_waves(TIMES), "--until", 100, status=2).stderr


def test_divergence_is_reported_and_never_scored_as_a_number(cli, write_spec, tmp_path):
    pd.DataFrame({"x": np.minimum(1.3 ** np.arange(100.0), 1.3**39)}).to_csv(
        tmp_path / "waves.csv", index=False
    )
    run = cli(
        "train",
        write_spec(split={"train": 40}, tune=False),
        "--set=model={units: 30, ridge: 1e-3, input_scaling: 1e-6}",
        out="run",
    )
    assert run.summary["rest_diverged"]
    assert "diverged after" in run.summary["verdict"]
    assert run.summary["test_nrmse"] is None
    assert read_output(run)["x_forecast"][-30:].isna().all()


@pytest.mark.usefixtures("skip_references")
def test_neither_tuning_nor_a_search_sees_the_test_part(cli, write_spec, tmp_path):
    search = {"grid": {"model.ridge": [1e-8, 10], "model.leak": [0.5, 1]}, "folds": 2}
    flags = ("gridsearch", write_spec(search=search), "--set=model={units: 30}", "--no-plots", "--jobs", 1)
    clean = cli(*flags, out="clean")
    altered = make_waves(TIMES)
    altered.loc[240:, "x"] *= -3
    altered.to_csv(tmp_path / "waves.csv", index=False)
    other = cli(*flags, out="altered")
    pd.testing.assert_frame_equal(read_output(other, "trials.csv"), read_output(clean, "trials.csv"))
    assert clean.summary["best"]["model.ridge"] == 1e-8
    assert clean.summary["test_nrmse"] < 1e-3 < other.summary["test_nrmse"]


def test_one_da_curve_is_forecast_and_its_model_applies_to_another_seed(cli, write_spec, tmp_path):
    turns = np.arange(1, 201) * 100
    curves = pd.concat(
        pd.DataFrame({"seed": seed, "turn": turns, "da": size / np.log(turns)})
        for seed, size in [(1, 90), (2, 120)]
    )
    curves.to_csv(tmp_path / "da.csv", index=False)
    run = cli("train", write_spec(data={"path": "da.csv", "seed": 1}), "--no-plots", out="run")
    assert "scaling-law" in run.summary["test_scores"]
    flags = ("--model", "run", "--set", "data.seed=2", "--until", 50_000, "--no-plots")
    last = read_output(cli("predict", "da.csv", *flags, out="forecast")).iloc[-1]
    assert (last["turn"], last["da_forecast"]) == pytest.approx((50_000, 120 / np.log(50_000)))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("split.train=300", "300 points; got 300"),
        ("split.train=5", "at least 10"),
        ("split.horizon=61", "only 60 points"),
        ("data.until=999", "to time 149.5"),
        ("model.dropped_states=500", "dropped_states"),
    ],
)
def test_impossible_splits_are_rejected_with_their_values(cli, write_spec, setting, cause):
    assert cause in " ".join(cli("train", write_spec(), "--set", setting, status=2).stderr.split())


@pytest.mark.usefixtures("skip_references")
def test_the_training_length_is_searched_against_one_test_part(cli, write_spec):
    search = {"grid": {"split.train": [30, 200]}, "holdout": 40}
    run = cli("gridsearch", write_spec(search=search), "--no-plots", "--jobs", 1, out="run")
    assert read_output(run, "trials.csv")["split.train"].tolist() == [200, 30]
    assert read_output(run)["x_forecast"].first_valid_index() == 240
    np.testing.assert_allclose(read_output(run)["x_forecast"][240:], np.sin(0.6 * TIMES[240:]), atol=1e-3)
    outcome = cli("train", write_spec(split={"train": 250, "test": 60}), status=2)
    assert "split.train (250) and split.test (60)" in " ".join(outcome.stderr.split())


def test_a_result_serves_as_the_saved_model(tmp_path):
    table = make_waves(TIMES)
    spec = {"task": "series", "model": MODEL}
    result = dacli.run(spec, {"data.path": table}, out=tmp_path / "run", plot_format=None)
    from_result = dacli.predict(table, saved_model=result, until=170).forecasts
    pd.testing.assert_frame_equal(
        from_result, dacli.predict(table, saved_model=tmp_path / "run", until=170).forecasts
    )
    np.testing.assert_allclose(
        from_result["x_forecast"][300:], np.sin(0.6 * from_result["time"][300:]), atol=1e-3
    )
    with pytest.raises(dacli.InputError, match="dropped_states"):
        dacli.predict(table.head(5), saved_model=result)
    with pytest.raises(dacli.InputError, match="saved_model"):
        dacli.predict(table, saved_model=result, units=500)


def test_a_series_in_memory_gives_what_its_file_gives(tmp_path):
    table = pd.DataFrame({"time": np.arange(120), "x": np.sin(0.3 * np.arange(120))})
    table.to_parquet(file := tmp_path / "wave.parquet")
    spec = {"task": "series", "tune": False, "model": {"units": 20}}
    forecasts = [
        dacli.run(spec, {"data.path": data}).forecasts.iloc[:, -1]
        for data in (file, table, table[["x"]].to_numpy())
    ]
    np.testing.assert_array_equal(forecasts[1:], [forecasts[0]] * 2)
