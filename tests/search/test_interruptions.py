"""Searches in real processes, which are stopped or lose a worker."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import distributed
import pytest

import dacli
from dacli.runs.directory import RunDirectory
from dacli.runs.journal import append_entry, read_entries
from dacli.tasks.aperture import forecast
from tests import polling

pytestmark = pytest.mark.usefixtures("skip_references")

LONG_GRID = "search.grid={random_state: {from: 0, to: 39, points: 40}, model.ridge: [1, 10]}"


@contextmanager
def start_module(*arguments, directory):
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=directory, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


wait_until = partial(polling.wait_until, timeout=120)


def count_finished_trials(run):
    return sum(map(len, read_entries(RunDirectory(run))))


def make_append_hook(action):
    def append_and_act(directory, entry):
        append_entry(directory, entry)
        action()

    return append_and_act


def start_long_search(directory, *flags):
    arguments = ("gridsearch", "spec.yaml", "--set", LONG_GRID, "--no-plots", "--quiet", "--out", "run")
    return start_module("dacli", *arguments, *flags, directory=directory)


@pytest.mark.parametrize(("stop", "jobs"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_a_stopped_search_resumes_to_the_same_table(run_search, cli, study, tmp_path, stop, jobs):
    run = tmp_path / "run"
    with start_long_search(tmp_path, "--jobs", jobs) as process:
        wait_until((run / "trials.csv").exists)
        os.killpg(process.pid, signal.SIGSTOP)
        assert "is locked" in cli("gridsearch", "--resume", run, status=2).stderr
        assert json.loads((run / "summary.json").read_text())["status"] == "running"
        os.killpg(process.pid, stop)
        os.killpg(process.pid, signal.SIGCONT)
        stderr = process.communicate(timeout=60)[1]
    if stop == signal.SIGINT:
        assert (process.returncode, "Traceback" in stderr, "--resume" in stderr) == (130, False, True), stderr
        assert json.loads((run / "summary.json").read_text())["status"] == "interrupted"
    with (run / "journal.jsonl").open("a") as journal:
        journal.write('[{"number": 7')
    assert 0 < count_finished_trials(run) < 80

    study.head(-1).to_csv("da.csv", index=False)
    assert "data has changed" in cli("gridsearch", "--resume", run, status=2).stderr
    study.to_csv("da.csv", index=False)
    cli("gridsearch", "--resume", run, "--no-plots", "--jobs", 1)
    assert count_finished_trials(run) == 80
    assert (run / "trials.csv").read_text() == (
        run_search(LONG_GRID, out="uninterrupted").directory / "trials.csv"
    ).read_text()


def test_the_resume_command_quotes_the_output_directory(cli, study, monkeypatch):
    def fail_to_write(*arguments):
        raise OSError("The disk is full.")

    monkeypatch.setattr("dacli.search.run._Search._score_trials", fail_to_write)
    with pytest.raises(OSError, match=r"dacli gridsearch --resume '.*my run; x'"):
        dacli.gridsearch("spec.yaml", out="my run; x", jobs=1)


def test_a_cluster_that_loses_workers_gives_the_same_table(run_search, cli, tmp_path, monkeypatch):
    worker_directory = tmp_path / "worker_directory"
    worker_directory.mkdir()
    with (
        distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address=None, silence_logs=50
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        address = cluster.scheduler_address
        worker = (
            "distributed.cli.dask_worker",
            address,
            "--host=127.0.0.1",
            "--nthreads=1",
            "--no-nanny",
            "--no-dashboard",
        )
        with (
            start_module(*worker, directory=worker_directory) as first_worker,
            start_module(*worker, directory=worker_directory) as last_worker,
        ):
            client.wait_for_workers(2, timeout=120)
            monkeypatch.setattr("dacli.runs.task.append_entry", make_append_hook(first_worker.kill))
            run_search(LONG_GRID, flags=("--scheduler", address, "--no-plots"))
            assert first_worker.poll() is not None
            assert all(client.run(lambda dask_worker: dask_worker.state.executed_count > 2).values())
            options = {"overrides": {"search.trials": 10}, "jobs": 1}
            remote, local = (dacli.optimize("spec.yaml", scheduler=s, **options) for s in (address, None))
            assert remote.trials.equals(local.trials)
            monkeypatch.setattr("dacli.parallel.cluster.__version__", "9.9")
            refused = run_search(out="other", flags=("--scheduler", address), status=2)
            assert "Install dacli 9.9 on every worker" in refused.stderr
            monkeypatch.setattr("dacli.parallel.cluster.__version__", dacli.__version__)

            monkeypatch.setattr("dacli.runs.task.append_entry", make_append_hook(last_worker.kill))
            flags = ("--scheduler", address, "--worker-timeout", 0.1, "--no-plots")
            abandoned = run_search(LONG_GRID, out="abandoned", flags=flags, status=1)
            assert "All workers have left" in abandoned.stderr
            assert "dacli gridsearch --resume" in abandoned.stderr
    assert 0 < count_finished_trials(abandoned.directory) < 80
    cli("gridsearch", "--resume", abandoned.directory, "--no-plots", "--jobs", 1)
    assert (tmp_path / "run/trials.csv").read_text() == (abandoned.directory / "trials.csv").read_text()


def test_resuming_a_finished_search_keeps_an_edited_best_spec(run_search, cli):
    run = run_search().directory
    cli("gridsearch", "--resume", run, "--no-plots", "--jobs", 1)
    assert "edited" not in (run / "summary.json").read_text()
    edited = (run / "best.yaml").read_text() + "# mine\n"
    (run / "best.yaml").write_text(edited)
    assert "has been edited" in cli("gridsearch", "--resume", run, "--no-plots", "--jobs", 1).stdout
    assert (run / "best.yaml").read_text() == edited


def test_a_rejected_resume_leaves_a_finished_run_unchanged(run_search, cli, monkeypatch):
    def reject_run(*_):
        raise dacli.InputError("rejected")

    run = run_search().directory
    files = [file for file in run.iterdir() if file.name not in (".lock", "journal.jsonl")]
    before = {file.name: file.read_bytes() for file in files}
    monkeypatch.setattr(forecast, "TASK", replace(forecast.TASK, run=reject_run))
    cli("gridsearch", "--resume", run, "--no-plots", "--jobs", 1, status=2)
    assert {name: (run / name).read_bytes() for name in before} == before
