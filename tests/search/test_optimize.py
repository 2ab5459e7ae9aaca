import json
import math

import pytest

import dacli
from dacli.config.fields import split_key
from dacli.config.raw import RawConfig
from dacli.search import tuning
from dacli.search.sampler import build_space, sample_batches

pytestmark = pytest.mark.usefixtures("skip_references")

SPACE = {"model.leak": {"from": 0.1, "to": 1}, "model.ridge": {"from": 0.01, "to": 100, "log": True}}


def sample_trials(axes, trial_count, compute_loss):
    space = build_space(RawConfig({"data": {"example": "ring-10k"}, "search": {"space": axes}}).validate())
    trials = []
    for batch in sample_batches(space, trial_count, 0, lambda number: compute_loss(*trials[number])):
        trials.extend(batch)
    return trials


def test_the_sampler_finds_a_minimum_on_the_boundary_beside_diverged_trials():
    def compute_loss(leak, ridge):
        return math.inf if ridge > 20 else leak + math.log10(ridge) ** 2

    leak, ridge = min(sample_trials(SPACE, 28, compute_loss), key=lambda trial: compute_loss(*trial))
    assert (leak, ridge) == (0.1, pytest.approx(1, rel=0.5))


@pytest.mark.parametrize("compute_loss", [lambda units, _: units, lambda *_: math.inf])
def test_a_finite_space_gives_each_trial_once(compute_loss):
    trials = sample_trials(
        {"model.units": {"from": 1, "to": 6}, "model.scaler": ["none", None]}, 50, compute_loss
    )
    assert sorted(map(repr, trials)) == sorted(
        repr((units, name)) for units in range(1, 7) for name in ("none", None)
    )


def test_a_long_search_continues_with_optunas_sampler(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_GAUSSIAN_PROCESS_TRIALS", 0)
    assert len(set(sample_trials(SPACE, 14, lambda leak, _: leak))) == 14


def test_a_resumed_optimization_scores_only_the_trials_that_its_journal_lacks(study, cli, tmp_path):
    overrides = {"search": {"space": SPACE, "trials": 12, "holdout": 3}}
    result = dacli.run("spec.yaml", overrides, out="run", jobs=1, plot_format=None)
    journal, table = tmp_path / "run/journal.jsonl", (tmp_path / "run/trials.csv").read_text()
    lines = journal.read_text().splitlines()
    [foreign] = json.loads(lines[-2])  # As if another version had drawn other values for this trial.
    foreign |= {"values": "(1, 1)", "scores": {"mae": 0}}
    journal.write_text("\n".join([*lines[:-2], json.dumps([foreign]), ""]))
    assert "dacli optimize" in cli("gridsearch", "--resume", "run", status=2).stderr
    cli("optimize", "--resume", "run", "--no-plots", "--jobs", 1)
    assert (tmp_path / "run/trials.csv").read_text() == table
    assert journal.read_text().splitlines()[-3:] == [
        json.dumps([foreign], separators=(",", ":")),
        *lines[-2:],
    ]
    assert len(result.trials) == 12
    assert [plot.draw() for plot in result.report.plots if plot.name == "search_progress"]


def test_runs_with_one_and_two_jobs_have_the_same_table_and_can_be_compared(study, cli):
    overrides = {"search": {"space": SPACE, "trials": 12, "holdout": 3}}
    runs = [dacli.optimize("spec.yaml", overrides, out=f"jobs{n}", jobs=n, plot_format=None) for n in (1, 2)]
    assert len({(run.directory / "trials.csv").read_text() for run in runs}) == 1
    scores, *_ = dacli.compare(*runs).values()
    assert list(scores["test_mae"]) == [runs[0].metrics["test_mae"]] * 2


def test_a_grid_serves_as_the_choices_of_optimize(study, tmp_path):
    assert dacli.optimize(tmp_path / "spec.yaml", dry_run=True, jobs=1).metrics == {"trials": 12}


@pytest.mark.parametrize(
    ("function", "axes", "message"),
    [
        (dacli.gridsearch, SPACE, "run it with `dacli optimize`"),
        (dacli.optimize, {}, "under `space`"),
        (dacli.optimize, {"model.leak": {"from": 1, "to": 0.1}}, "`from` must be below `to`"),
        (dacli.optimize, {"model.leak": {"from": 0.1, "to": 2}}, "past the limit of 1"),
        (dacli.optimize, {"model.units": {"from": 1.5, "to": 9}}, "valid integer"),
        (dacli.optimize, {"model.rigde": [1]}, "Did you mean 'ridge'"),
        (dacli.optimize, {"split.test": [1, 2]}, "same data"),
    ],
)
def test_an_invalid_space_is_rejected_before_any_trial(study, tmp_path, function, axes, message):
    with pytest.raises(dacli.InputError, match=message):
        function(tmp_path / "spec.yaml", {"search": {"space": axes}}, dry_run=True, jobs=1)


def test_the_name_of_a_knob_keeps_its_dots():
    assert split_key("knobs.kqtf.b1") == ("knobs", "kqtf.b1")
    assert split_key("search.space.knobs.kqtf.b1") == ("search", "space", "knobs.kqtf.b1")
