import gzip
import json
import os
import signal
import subprocess
import sys
import time

import cloudpickle
import distributed
import numpy as np
import pandas as pd
import pytest

import dacli
from benchmarks.plain_xsuite import track_full_scan
from dacli.examples import data_path
from dacli.tracking.trackers import UntrackableError

SCAN = {"until": 10_000, "angles": 3, "amplitudes": (2, 20, 0.25), "seeds": 3, "jobs": 1}
FLAGS = ("--until", 1000, "--angles", 2, "--amplitudes", "10:24:0.5", "--emittance", 2.5e-6, "--delta", 3e-4)


def track_toy_model(particles):
    """Return survived turns that fall with the amplitude, with deterministic noise per particle."""
    noise = np.sin(1e3 * particles["amplitude"] + 7 * particles["angle"] + particles["seed"])
    border = 10 + particles["seed"] / 2 + particles.get("shift", 0)
    return np.floor(1e4 * np.exp(border - particles["amplitude"] + noise))


def make_counting_tracker(costs):
    def track_and_count(particles):
        turns = np.minimum(track_toy_model(particles), particles["turn_max"])
        costs.append(turns.sum())
        return turns

    return track_and_count


@pytest.fixture(scope="module")
def full_scan():
    return dacli.track(track_toy_model, **SCAN, budget=1)


def test_a_plan_keeps_its_budget_and_finds_the_da_of_the_full_scan(full_scan):
    costs = []
    planned = dacli.track(make_counting_tracker(costs), **SCAN, budget=0.4)
    assert (
        full_scan.survival["turns"].tolist()
        == np.minimum(track_toy_model(full_scan.survival), 10_000).tolist()
    )
    assert sum(costs) == planned.metrics["particle_turns"] <= 0.4 * full_scan.survival["turns"].sum()
    assert planned.survival["turns"].equals(
        np.minimum(full_scan.survival["turns"], planned.survival["turn_max"])
    )
    np.testing.assert_allclose(planned.seeds["final_da"], full_scan.seeds["final_da"], atol=0.25)


def test_a_run_directory_is_read_as_a_study(tmp_path):
    tracked = dacli.track(track_toy_model, **SCAN | {"until": 100}, out=tmp_path / "run")
    assert dacli.curves(tmp_path / "run").verdict.splitlines()[0] == tracked.verdict.splitlines()[0]
    with pytest.raises(dacli.InputError):  # The cells of its table are lists.
        dacli.curves((tmp_path / "run/journal.jsonl").copy(tmp_path / "batches.jsonl"))


def test_without_a_budget_a_cheap_scan_runs_in_full_and_a_costly_one_until_it_is_accurate(full_scan):
    cheap = dacli.track(track_toy_model, **SCAN | {"until": 1000}).survival
    assert ((cheap["turns"] < cheap["turn_max"]) | (cheap["turns"] == 1000)).all()
    planned = dacli.track(track_toy_model, **SCAN)
    assert planned.metrics["share_of_full_scan"] < 0.6
    assert planned.seeds["final_da"].tolist() == pytest.approx(full_scan.seeds["final_da"].tolist(), rel=0.01)


def test_a_truncated_journal_resumes_without_repeating_work_and_accepts_a_larger_budget(tmp_path, full_scan):
    run, costs = tmp_path / "run", []
    uninterrupted = dacli.track(make_counting_tracker(costs), **SCAN, budget=0.1, out=run)
    lines = (run / "journal.jsonl").read_text().splitlines(keepends=True)
    for line_count in (3, len(lines) // 2, len(lines)):
        (run / "journal.jsonl").write_text("".join(lines[:line_count]) + '{"particles":[1,')
        journal_cost, resumed_costs = (
            sum(sum(json.loads(line).get("turns", [])) for line in lines[1:line_count]),
            [],
        )
        pd.testing.assert_frame_equal(
            dacli.track(make_counting_tracker(resumed_costs), resume=run, jobs=1).survival,
            uninterrupted.survival,
        )
        assert journal_cost + sum(resumed_costs) == sum(costs)

    with pytest.raises(dacli.InputError, match="keeps its own 'amplitudes'"):
        dacli.track(track_toy_model, resume=run, amplitudes=(2, 20, 0.5))
    assert json.loads((run / "summary.json").read_text())["status"] == "finished"
    extra_costs = []
    dacli.track(make_counting_tracker(extra_costs), **SCAN, resume=run, budget=0.15)
    assert 0 < sum(extra_costs) <= 0.15 * full_scan.survival["turns"].sum() - sum(costs)
    assert (
        dacli.track(track_toy_model, resume=run, budget=1, jobs=1)
        .survival["turns"]
        .equals(full_scan.survival["turns"])
    )


def test_seeds_that_fail_or_miss_the_border_are_reported_and_the_others_continue(full_scan, capsys):
    def track_with_failures(particles):
        seed = particles["seed"].iloc[0]
        if seed == 2:
            raise UntrackableError("it has no orbit.")
        return {3: 0 * particles["turn_max"], 4: particles["turn_max"]}.get(seed, track_toy_model(particles))

    result = dacli.track(track_with_failures, **SCAN | {"seeds": 4})
    assert "inside the aperture of seed 4" in " ".join(capsys.readouterr().err.split())
    assert result.verdict.splitlines()[2:] == ["These figures leave out seed 2: see the note."]
    assert result.notes[0] == "Cannot track seed 2: it has no orbit."
    [outside_note], [inside_note] = ([n for n in result.notes if f"seed {seed}" in n] for seed in (3, 4))
    assert outside_note.endswith("Scan lower amplitudes.")
    assert inside_note.endswith("Scan higher amplitudes.")
    assert result.seeds["final_da"][0] == pytest.approx(full_scan.seeds["final_da"][0], abs=0.5)
    with pytest.raises(dacli.InputError, match="wholly outside"):
        dacli.track(track_toy_model, **SCAN | {"amplitudes": (30, 40, 1)})


def test_knobs_become_working_points_locally_and_on_a_cluster():
    scan = SCAN | {"seeds": 1, "knobs": {"shift": {"from": -2, "to": 2, "points": 3}, "k.b1": [1e-9, 2e-9]}}
    scan |= {"budget": 0.1, "until": 1000, "angles": 1, "amplitudes": (2, 20, 0.5)}
    local = dacli.track(track_toy_model, **scan)
    assert local.scan["shift"].tolist() == [-2, -2, 0, 0, 2, 2]
    assert (
        local.survival["turns"].tolist()
        == np.minimum(track_toy_model(local.survival), local.survival["turn_max"]).tolist()
    )
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Or each worker would import Xsuite.
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50, "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster:
        remote = dacli.track(
            lambda particles: track_toy_model(particles), **scan, scheduler=cluster.scheduler_address
        )
    pd.testing.assert_frame_equal(remote.survival, local.survival)


def test_lines_killed_midway_resume_to_the_turns_of_a_plain_script(cli, tmp_path):
    (tmp_path / "lines").mkdir()
    line = json.loads(gzip.decompress((data_path("lattice") / "seed_1.json.gz").read_bytes()))
    (tmp_path / "lines/seed_7.json").write_text(json.dumps(line), encoding="utf-16")
    line["elements"]["bend0"]["knl"][0] = 100
    (tmp_path / "lines/seed_8.json").write_text(json.dumps(line))
    flags = (*FLAGS, "--engine", "xsuite", "--budget", 1, "--jobs", 1, "--no-plots", "--out", "run")
    command = [sys.executable, "-m", "dacli", "track", "lines", *map(str, flags)]
    journal, deadline = tmp_path / "run/journal.jsonl", time.monotonic() + 120
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, start_new_session=True) as process:
        while not (journal.exists() and "turn_max" in journal.read_text()) and time.monotonic() < deadline:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()  # Waits for all of its processes.
    assert not (tmp_path / "run/survival.parquet").exists()

    resumed = cli("track", "--resume", "run", "--jobs", 1, "--no-plots")
    assert "Cannot track seed 8: the line has no closed orbit" in resumed.stderr
    assert "Resuming: kept" in resumed.stderr
    assert json.loads((tmp_path / "run/summary.json").read_text())["dimensions"] == [6]
    tracked = pd.read_parquet("run/survival.parquet")
    expected = track_full_scan(
        data_path("lattice") / "seed_1.json.gz", 1000, [30, 60], np.arange(10, 24.1, 0.5), 2.5e-6, 3e-4
    )
    pd.testing.assert_frame_equal(
        tracked, expected.assign(seed=7, turn_max=1000)[list(tracked)], check_dtype=False
    )
    assert list(tracked) == ["seed", "angle", "amplitude", "turns", "turn_max"]

    (tmp_path / "lines/seed_8.json").write_text("{}")
    assert "data has changed" in cli("track", "--resume", "run", status=2).stderr
    assert "made by `dacli track`" in cli("gridsearch", "--resume", "run", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ring.madx", *FLAGS), "nor a MAD-X sequence"),
        (("ring.madx", *FLAGS[:6]), "--emittance"),
        (("--amplitudes", "2:20"), "FIRST:LAST:STEP"),
        (("--goal", "proof", "--above", 99), "cannot prove 99"),
        (("--engine", "sixtrack"), "auto, native, xsuite"),
        (("--angles", "90:0:15"), "0 to 360° above"),
        (("--delta", "-2,0"), "between -1 and 1"),
        (("--geometric-emittance", 1e-9), "not both"),
        (("--set", "knobs={delta: [0, 1]}"), "Use --delta"),
        (("--angles", 10**9), "the limit is"),
        (("--set", "knobs={angle: [1]}"), "cannot name a knob"),
    ],
)
def test_bad_input_is_rejected_before_any_tracking(cli, tmp_path, arguments, message):
    (tmp_path / "ring.madx").write_text("qf: quadrupole, l=1;")
    assert message in cli("track", *arguments, status=2).stderr
    assert not (tmp_path / "runs").exists()
