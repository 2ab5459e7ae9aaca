import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dacli.config.base import TaskConfig
from dacli.report.builder import Report
from dacli.search.ranking import TrialRanking, compute_variance_fraction
from dacli.search.report import add_warning
from dacli.search.trials import Evaluation, TrialResult
from dacli.tasks.aperture import forecast


def read_trials(outcome):
    return pd.read_csv(outcome.directory / "trials.csv")


def test_the_best_trial_is_a_complete_run_that_best_yaml_repeats(run_search, cli):
    outcome = run_search(flags=("--jobs", 1))
    table = read_trials(outcome)
    assert sorted(set(table["model.ridge"])) == [0.1, 1, 10, 100]
    assert len(table) == 12
    assert table["mae"].is_monotonic_increasing
    assert outcome.summary["best"] == table.iloc[0][["model.spectral_radius", "model.ridge"]].to_dict()
    assert len(list(outcome.directory.glob("plots/search_*"))) == 4
    repeated = cli("train", outcome.directory / "best.yaml", "--no-plots", out="repeated")
    assert repeated.summary["test_mae"] == outcome.summary["test_mae"]


@pytest.mark.usefixtures("skip_references")
def test_a_trials_score_is_that_of_a_plain_run_on_its_fold(run_search, cli):
    best = read_trials(run_search("search.holdout=3", "model.scaler=none")).iloc[0]
    settings = ["split.train=5", "split.test=[6, 7, 8]", "model.scaler=none"]
    settings += [f"{key}={best[key]}" for key in ("model.spectral_radius", "model.ridge")]
    plain = cli(
        "train", "spec.yaml", "--no-plots", *(f"--set={setting}" for setting in settings), out="plain"
    )
    assert best["mae"] == pytest.approx(plain.summary["test_mae"], rel=1e-3)


@pytest.mark.usefixtures("skip_references")
def test_test_seeds_do_not_affect_the_scores(run_search, study):
    before = read_trials(run_search())
    study.assign(da=study["da"].where(study["seed"] <= 8, study["da"] - 0.2)).to_csv("da.csv", index=False)
    pd.testing.assert_frame_equal(read_trials(run_search(out="other")), before)


@pytest.mark.usefixtures("skip_references")
def test_any_number_of_jobs_gives_the_same_table(run_search):
    two = run_search(out="two", flags=("--no-plots", "--jobs", 2))
    assert (two.directory / "trials.csv").read_text() == (run_search().directory / "trials.csv").read_text()


@pytest.mark.usefixtures("skip_references")
def test_pairs_and_scans_fix_the_other_keys(run_search):
    pairs = "search.pairs=[[model.spectral_radius, model.ridge], [model.units]]"
    table = read_trials(run_search("search.grid.model.units={from: 10, to: 15, points: 3}", pairs))
    scan = table[table["model.units"] != 20]
    assert len(table) == 12 + 3
    assert sorted(scan["model.units"]) == [10, 12, 15]
    assert set(zip(scan["model.spectral_radius"], scan["model.ridge"], strict=True)) == {(0.35, 5)}


@pytest.mark.usefixtures("skip_references")
def test_kinds_sizes_and_random_states_are_axes_with_one_test_set(run_search):
    kinds = "model.kind: [minimal, mean-drop, last-value]"
    grid = f"search.grid={{{kinds}, split.train: [2, 4], random_state: [0, 1]}}"
    outcome = run_search(grid, "split.shuffle=true")
    scores = read_trials(outcome).groupby("model.kind")["mae"].nunique()
    assert scores.to_dict() == {"minimal": 4, "mean-drop": 2, "last-value": 1}
    assert pd.read_csv(outcome.directory / "forecasts.csv")["seed"].nunique() == 4


@pytest.mark.usefixtures("skip_references")
def test_a_failing_trial_is_recorded_and_the_others_continue(run_search, monkeypatch):
    score_trials = forecast.TASK.scoring.score_trials

    def score_or_fail(configs, data):
        if any(config.model.ridge == 10 for config in configs):
            raise np.linalg.LinAlgError("singular")
        return score_trials(configs, data)

    scoring = replace(forecast.TASK.scoring, score_trials=score_or_fail)
    monkeypatch.setattr(forecast, "TASK", replace(forecast.TASK, scoring=scoring))
    failed = read_trials(run_search()).query("status == 'failed'")
    assert failed["rank"].tolist() == [10, 11, 12]
    assert set(zip(failed["model.ridge"], failed["cause"], strict=True)) == {(10, "LinAlgError: singular")}


def test_a_poor_winner_on_the_edge_is_named_with_the_command_for_the_default(run_search, cli):
    summary = run_search("search.grid={model.ridge: [1e6, 1e7, 1e8]}").summary
    assert (summary["on_edge"], summary["worse_than"]) == (["model.ridge"], "default")
    finding = summary["verdict"].splitlines()[0]
    assert finding == "Keep the default model: the best trial is worse in validation and test."
    command = summary["notes"][0].removeprefix("To train the default model: dacli ")
    default = cli(*command.split(), "--no-plots", out="default").summary
    assert (default["model"], default["test_mae"]) == ("ensemble", summary["default"]["test_mae"])


def test_the_references_are_scored_on_the_folds_of_the_trials(run_search):
    outcome = run_search("search.grid={model.kind: [ensemble, modular]}", "model={kind: modular}")
    scores = read_trials(outcome).set_index("model.kind")["mae"]
    assert outcome.summary["default"]["validation_mae"] == pytest.approx(scores["ensemble"])
    assert outcome.summary["start"]["validation_mae"] == pytest.approx(scores["modular"])
    assert outcome.summary["verdict"].startswith("The best of 2 trials")


@pytest.mark.parametrize(
    ("test_scores", "is_worse"),
    [({"r2": 0.6}, False), ({"r2": 0.5}, False), ({"r2": 0.4}, True), ({"r2": 0.6, "diverged": 1}, True)],
)
def test_a_winner_that_loses_only_the_test_is_worse(test_scores, is_worse):
    def make_evaluation(validation_scores, test_scores):
        results = {"validation": TrialResult(0, validation_scores), "test": TrialResult(0, test_scores)}
        return Evaluation(TaskConfig(task="forecast"), Report(), results)

    best, default = make_evaluation({"r2": 0.9}, test_scores), make_evaluation({"r2": 0.5}, {"r2": 0.5})
    add_warning(
        report := Report(), TrialRanking(None, {"r2": "higher"}, "r2"), best, {"default": default}, None
    )
    assert ("the best trial is worse in test" in report.verdict) == is_worse


def test_a_dry_run_counts_the_trials(run_search):
    assert json.loads(run_search(flags=("--dry-run", "--json")).stdout)["trials"] == 12


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("search.grid.model.rigde=[1]", "Did you mean 'ridge'"),
        ("search.grid.model.units=[10, 130000]", "limit"),
        ("search.grid.split.test=[1, 2]", "same data"),
        ("search.metric=msee", "Did you mean 'mse'"),
        ("search.folds=9", "only 8 training seeds"),
        ("search.pairs=[[model.ridge, model.leak]]", "not in search.grid"),
        ("search=null", "no `search` section"),
    ],
)
def test_invalid_searches_are_rejected_before_any_trial(run_search, setting, message):
    outcome = run_search(setting, status=2)
    assert message in outcome.stderr
    assert not outcome.directory.exists()


def test_no_diverged_trial_outranks_a_stable_one():
    outcomes = [
        TrialResult(0, failure="x"),
        TrialResult(1, {"r2": 0.9, "diverged": 1}),
        TrialResult(2, {"r2": 0.1}),
        TrialResult(3, {"r2": 0.5}),
    ]
    ranking = TrialRanking(None, {"r2": "higher"}, "r2")
    assert [outcome.number for outcome in sorted(outcomes, key=ranking.get_sort_key)] == [3, 2, 1, 0]


@given(arrays(float, (3, 4), elements=st.integers(-9, 9), unique=True))
def test_two_keys_and_their_interaction_explain_all_the_variance(plane):
    assert sum(compute_variance_fraction(plane, axes) for axes in ([0], [1], [0, 1])) == pytest.approx(1)
    assert compute_variance_fraction(plane[:, :1] + plane[:1], [0, 1]) == pytest.approx(0)
