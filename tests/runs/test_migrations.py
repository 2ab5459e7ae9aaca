"""Run directories of every released format version open, and their models give the stored outputs.

The directories under fixtures/ were made from simulated data, and are never made again.
"""

import json
import shutil
from itertools import permutations
from pathlib import Path

import pandas as pd
import pytest

from dacli.config.raw import RawConfig
from dacli.runs.directory import RunDirectory
from dacli.runs.journal import read_entries

RUNS = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*/runs/*"))
INPUTS = {"forecast": "short.csv", "series": "series.csv"}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parents[1].name}-{run.name}")
def test_a_stored_model_gives_the_same_output(cli, run):
    fixtures, task = run.parents[1], RawConfig.from_spec(run / "config.yaml").validate().task
    input_name = "frames.npy" if run.name == "cleaned-frames" else INPUTS.get(task, "samples.csv")
    outcome = cli("predict", fixtures / input_name, "--model", run, "--no-plots", out="actual")
    expected_files = sorted((fixtures / "expected" / run.name).iterdir())
    assert expected_files
    for file in expected_files:
        assert_same_output(pd.read_csv(outcome.directory / file.name), pd.read_csv(file), run)


def assert_same_output(actual, expected, run):
    if run.name == "ensemble":
        # It keeps its training curves, and forecasts from them by today's method.
        is_forecast = expected["forecast"].notna()
        for first, second in permutations([actual[is_forecast], expected[is_forecast]]):
            assert first["forecast"].between(second["lower"], second["upper"]).all()
        actual, expected = actual[["seed", "turn", "da"]], expected[["seed", "turn", "da"]]
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


def test_stored_runs_and_journals_open(cli):
    tables = json.loads(cli("compare", "--json", *RUNS).stdout)
    statuses = [row["status"] for title, rows in tables.items() if title.startswith("Scores") for row in rows]
    assert statuses == ["finished"] * len(RUNS)
    assert {sum(map(len, read_entries(RunDirectory(run)))) for run in RUNS if run.name == "search"} == {2}


@pytest.mark.parametrize(
    "run", [run for run in RUNS if run.name == "search"], ids=lambda run: run.parents[1].name
)
def test_a_stored_search_resumes_without_repeating_a_trial(cli, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    header, *entries = (copy / "journal.jsonl").read_text().splitlines()
    values = json.loads(header)
    values["spec"]["data"]["path"] = str(run.parents[1] / Path(values["spec"]["data"]["path"]).name)
    (copy / "journal.jsonl").write_text("\n".join([json.dumps(values), *entries, ""]))
    cli("gridsearch", "--resume", copy, "--no-plots", "--jobs", 1)
    assert len(read_entries(RunDirectory(copy))) == len(entries)
    pd.testing.assert_frame_equal(pd.read_csv(copy / "trials.csv"), pd.read_csv(run / "trials.csv"))
