"""Which engine a run uses, and that it keeps it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xtrack as xt

import dacli
from benchmarks.plain_xsuite import track_full_scan
from dacli.examples import data_path
from dacli.tasks.tracking.report import estimate_seconds_per_turn
from dacli.tracking.state import LineSetup, ParticleGrid, TrackedBatch, TrackingState

FIXTURES = Path(__file__).parents[2] / "fixtures/format-2"
SCAN = {"until": 1000, "angles": 2, "amplitudes": (10, 24, 0.25), "emittance": 2.5e-6, "delta": 3e-4}


def truncate_journal(run, line_count):
    journal = run / "journal.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:line_count]))


def test_each_seed_gets_its_engine_and_neither_jobs_nor_a_resume_changes_a_particle(tmp_path):
    thin, thick = (xt.load(data_path("lattice") / "seed_1.json.gz") for _ in range(2))
    thick.append("mq.7", xt.Quadrupole(length=0.1, k1=1e-3))
    run = tmp_path / "run"
    result = dacli.track([thin, thick], **SCAN, budget=1, batch=24, jobs=2, out=run)
    assert result.metrics["engine"] == "mixed"
    assert [note for note in result.notes if "seed 2" in note and "'mq.7'" in note]
    assert result.survival["turns"].nunique() > 30

    truncate_journal(run, 5)
    resumed = dacli.track([thin, thick], resume=run, batch=7, jobs=1)
    pd.testing.assert_frame_equal(resumed.survival, result.survival)
    assert resumed.notes == result.notes
    with pytest.raises(dacli.InputError, match="keeps its own 'engine'"):
        dacli.track([thin, thick], resume=run, engine="xsuite")


def test_a_planned_run_stops_particles_early_and_resumes_to_the_full_scan(tmp_path):
    line, run = data_path("lattice") / "seed_1.json.gz", tmp_path / "run"
    planned = dacli.track(line, **SCAN | {"amplitudes": "10:24:0.1"}, budget=0.5, jobs=1, out=run).survival
    stopped = planned[planned["turns"] == planned["turn_max"]]
    assert stopped["turns"].nunique() > 2
    resumed = dacli.track(line, resume=run, budget=1, jobs=1).survival
    assert (resumed["turns"] >= planned["turns"]).all()
    assert ((resumed["turns"] < resumed["turn_max"]) | (resumed["turns"] == SCAN["until"])).all()


def test_the_saved_time_counts_each_seed_at_the_speed_of_its_engine():
    state = TrackingState(ParticleGrid(pd.DataFrame({"seed": [1, 2, 3]}), np.ones(1), np.ones(1)))
    for configuration, (engine, seconds) in enumerate([("native", 1), ("native", 1), ("xsuite", 28)]):
        state.apply_event(
            TrackedBatch(np.array([configuration]), 10, np.array([10]), seconds, LineSetup(6, engine))
        )
    assert estimate_seconds_per_turn(state) == pytest.approx(1)


def test_a_run_of_format_2_resumes_with_xsuite(cli, tmp_path):
    run = shutil.copytree(FIXTURES / "track", tmp_path / "run")
    truncate_journal(run, 4)
    recorded_batches = [json.loads(line) for line in (run / "journal.jsonl").read_text().splitlines()[2:]]
    cli("track", FIXTURES / "line.json.gz", "--resume", run, "--jobs", 1, "--no-plots")

    summary = json.loads((run / "summary.json").read_text())
    assert (summary["engine"], summary["dimensions"]) == ("xsuite", [6])
    tracked = pd.read_parquet(run / "survival.parquet")
    expected = track_full_scan(
        FIXTURES / "line.json.gz", 1000, [30, 60], tracked["amplitude"].unique(), 2.5e-6, 3e-4
    )
    for batch in recorded_batches:
        expected.loc[batch["particles"], "turns"] = batch["turns"]
    assert tracked["turns"].tolist() == expected["turns"].tolist()


def test_a_run_of_format_2_does_not_resume_if_its_particles_were_tracked_differently(cli, tmp_path):
    run = shutil.copytree(FIXTURES / "track", tmp_path / "run")
    truncate_journal(run, 4)
    journal = run / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"dimensions":null', '"dimensions":4'))
    outcome = cli("track", FIXTURES / "line.json.gz", "--resume", run, "--jobs", 1, status=2)
    assert "start a new run" in " ".join(outcome.stderr.split())
    assert len(journal.read_text().splitlines()) == 4


def test_the_resume_command_quotes_the_output_directory(tmp_path, monkeypatch):
    def fail_to_write(*arguments):
        raise OSError("The disk is full.")

    monkeypatch.setattr("dacli.tasks.tracking.track.track_rounds", fail_to_write)
    with pytest.raises(OSError, match=r"dacli track --resume '.*my run; x'"):
        dacli.track(FIXTURES / "line.json.gz", **SCAN, out=tmp_path / "my run; x")


def test_a_tracking_function_takes_no_engine():
    with pytest.raises(dacli.InputError, match="only for Xsuite lines"):
        dacli.track(len, until=100, angles=1, amplitudes=(1, 2, 1), engine="native")
