import re

import numpy as np
import pandas as pd
import pytest

import dacli
from dacli.esn.network import Network

MARKUP_NAMES = ["=1+1", "[red]", r"$\x$", "<b>"]


def make_study(seeds=range(1, 13)):
    turns = np.arange(10, 401, 10)
    drops = np.random.default_rng(0).uniform(0, 0.1, (len(seeds), len(turns)))
    curves = zip(seeds, 12 - drops.cumsum(axis=1), strict=True)
    return pd.concat(pd.DataFrame({"seed": seed, "turn": turns, "da": da}) for seed, da in curves)


@pytest.fixture
def train(cli, tmp_path):
    (tmp_path / "spec.yaml").write_text("data: {path: da.csv}\nmodel: {kind: modular, units: 20}\n")

    def run_train(*settings, table=None, plots=False, out="run", status=0):
        (make_study() if table is None else table).to_csv(tmp_path / "da.csv", index=False)
        flags = [token for setting in settings for token in ("--set", setting)]
        if not plots:
            flags.append("--no-plots")
        return cli("train", "spec.yaml", *flags, out=out, status=status)

    return run_train


def read_seeds(outcome, role):
    return pd.read_csv(outcome.directory / "scores.csv").query("role == @role")["seed"].unique().tolist()


def test_the_run_directory_is_complete_and_its_files_agree(train):
    outcome = train("split.observe=100")
    expected_files = {"config.yaml", "summary.json", "model.npz", "scores.csv", "forecasts.csv", "curves.csv"}
    assert {file.name for file in outcome.directory.iterdir()} == expected_files
    scores = pd.read_csv(outcome.directory / "scores.csv")
    assert set(scores["model"]) == {"modular", "mean-drop", "scaling-law", "last-value"}
    assert (read_seeds(outcome, "train"), read_seeds(outcome, "test")) == ([1, 2, 3, 4], list(range(5, 13)))
    forecasts = pd.read_csv(outcome.directory / "forecasts.csv")
    assert list(forecasts) == ["seed", "turn", "da", "forecast", "lower", "upper"]
    assert (forecasts["forecast"].isna() == (forecasts["turn"] <= 100)).all()
    mae = (forecasts["forecast"] - forecasts["da"]).abs().groupby(forecasts["seed"]).median().mean()
    assert outcome.summary["test_mae"] == pytest.approx(mae)


def test_the_stored_config_reproduces_the_run_for_any_row_order(train, cli):
    first = train("split.shuffle=true", "random_state=3")
    make_study().sample(frac=1, random_state=0).to_csv("da.csv", index=False)
    second = cli("train", first.directory / "config.yaml", "--no-plots", out="again")
    assert read_seeds(first, "train") != [1, 2, 3, 4]
    assert (first.directory / "scores.csv").read_text() == (second.directory / "scores.csv").read_text()


def test_seed_names_with_markup_are_escaped(train, cli):
    outcome = train("split.train=[a, b]", table=make_study(["a", "b", *MARKUP_NAMES]), plots=True)
    terminal = cli("curves", "da.csv", "--no-plots", out="curves").stdout
    assert all(name in terminal for name in MARKUP_NAMES)
    page = (outcome.directory / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert page.index('class="verdict"') < page.index("<table")
    assert page.count("data:image/png") == len(list((outcome.directory / "plots").iterdir())) == 4
    assert "'=1+1" in read_seeds(outcome, "test")


def test_a_seed_that_stopped_early_is_named_and_not_imputed(train):
    outcome = train(table=make_study().query("seed != 2 or turn <= 200"))
    assert read_seeds(outcome, "train") == [1, 3, 4, 5]
    assert "2 (at 200)" in " ".join(outcome.summary["notes"])
    assert (
        pd.read_csv(outcome.directory / "forecasts.csv").query("seed == 2 and turn > 200")["da"].isna().all()
    )


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        (["split.observe=400"], "split.observe.*400; got 400"),
        (["split.train=13"], "split.train.* 13 .* 12 "),
        (["split.train=12"], "split.train.* 12 "),
        (["split.test=9"], "split.test.* 9 .* 8 .* 4 "),
        (["split.train=[1, 2]", "split.test=[2, 3]"], "overlap.* 2"),
        (["split.test=[99]"], "split.test.* 99"),
        (["data.until=800"], "data.until.* 400"),
    ],
)
def test_an_impossible_split_is_rejected_with_its_key_and_values(train, settings, pattern):
    outcome = train(*settings, status=2)
    assert re.search(pattern, " ".join(outcome.stderr.split()))
    assert not outcome.directory.exists()


def test_compare_shows_the_scores_and_only_the_keys_that_differ(train, cli):
    runs = [train(f"model.ridge={ridge}", out=f"ridge-{ridge}") for ridge in (0.5, 50)]
    output = cli("compare", *(run.directory for run in runs)).stdout
    assert all(f"{run.summary['test_mae']:.3f}"[:4] in output for run in runs)
    assert "model.ridge" in output
    assert "model.units" not in output


def test_the_verdict_and_every_table_name_the_da_its_turn_and_its_unit(train):
    table = make_study().rename(columns={"da": "da [mm]"})
    outcome = train("data.average=minimum", "model={kind: ensemble}", table=table)
    output = " ".join(outcome.stdout.split())
    assert "σ" not in output
    assert output.count("DA (minimum over angles)") == 2
    assert (outcome.summary["definition"], outcome.summary["unit"]) == ("minimum", "mm")


def test_working_points_are_never_mixed(train):
    scan = pd.concat(
        [make_study().assign(qx=0.31), make_study().assign(qx=0.32, da=lambda rows: rows["da"] - 1)]
    )
    assert "data.select, as in {qx: 0.31}" in " ".join(train(table=scan, status=2).stderr.split())
    selected, single = train("data.select={qx: 0.31}", table=scan, out="selected"), train(out="single")
    assert selected.summary["test_mae"] == pytest.approx(single.summary["test_mae"])


@pytest.mark.parametrize(("failure_count", "status"), [(1, 0), (5, 2)])
def test_a_failed_seed_leaves_no_mean_or_minimum(train, monkeypatch, failure_count, status):
    generate = Network.generate

    def generate_diverging(network, observed, length):
        series = generate(network, observed, length)
        series[:failure_count] = np.inf
        return series

    monkeypatch.setattr(Network, "generate", generate_diverging)
    outcome = train(status=status)
    if status:
        assert "failed on 5 of 8 seeds" in outcome.stderr
    else:
        assert outcome.summary["diverged"] == 1
        assert outcome.summary["minimum"]["da"] is outcome.summary["mean"]["da"] is None


def test_a_training_result_serves_as_the_saved_model():
    table = make_study()
    trained = dacli.train({"data": {"path": table}, "split": {"train": 4, "observe": 100}})
    prediction = dacli.predict(table.query("seed > 4 and turn <= 100"), saved_model=trained)
    expected = trained.forecasts.query("turn == 400")["forecast"]
    np.testing.assert_allclose(prediction.seeds["final_da"], expected)
