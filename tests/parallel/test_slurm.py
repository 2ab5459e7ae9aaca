"""Runs on a real Slurm, which `make test-slurm` starts."""

import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tests import polling

pytestmark = pytest.mark.skipif(
    "DACLI_TEST_SLURM" not in os.environ, reason="needs the Slurm that `make test-slurm` starts"
)

TRACK = "track", "--until", 1000, "--angles", 5, "--amplitudes", "4:28:0.5"
SEARCH = "gridsearch", "--set", "search.grid={random_state: {from: 0, to: 39, points: 40}}"


def list_jobs(states="PENDING,RUNNING"):
    command = ["squeue", "--me", "--noheader", "--format=%i", f"--states={states}"]
    return subprocess.check_output(command, text=True).split()


def list_commands(text):
    commands = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    return [command for command in commands if text in command]


wait_until = partial(polling.wait_until, timeout=180)


def count_entries(directory):
    journal = directory / "journal.jsonl"
    return journal.read_bytes().count(b"\n") - 1 if journal.exists() else 0


@pytest.fixture
def start_run(tmp_path):
    """Return a function that starts a command on Slurm. No job, worker or credential may outlive it."""
    processes = []

    def start_process(arguments, **cluster):
        cluster = {"jobs": 2, "interface": "lo", "shared_temp_directory": tmp_path} | cluster
        flags = [f"--set=cluster.{key}={value}" for key, value in cluster.items()]
        command = [sys.executable, "-m", "dacli", *map(str, arguments), *flags]
        command += ["--scheduler", "slurm", "--no-plots", "--out", "run"]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, cwd=tmp_path, text=True, start_new_session=True, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
    wait_until(lambda: not list(tmp_path.glob(".dacli-*")))
    assert not list_jobs()
    wait_until(lambda: not list_commands(f"{tmp_path}/.dacli-"))
    assert not any(b"-----BEGIN" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(("arguments", "table"), [(TRACK, "survival.parquet"), (SEARCH, "trials.csv")])
def test_cancelled_jobs_are_replaced_and_the_table_is_that_of_a_local_run(
    start_run, cli, tmp_path, arguments, table
):
    process = start_run(arguments)
    wait_until(lambda: count_entries(tmp_path / "run") > 1)
    os.killpg(process.pid, signal.SIGSTOP)  # So that the run cannot finish first.
    job_ids = list_jobs()
    subprocess.run(["scancel", *job_ids], check=True)
    entry_count = count_entries(tmp_path / "run")
    os.killpg(process.pid, signal.SIGCONT)
    stderr = process.communicate(timeout=300)[1]
    assert (process.returncode, "Traceback" in stderr, len(job_ids)) == (0, False, 2), stderr
    assert "(CANCELLED). Submitting another." in stderr
    assert count_entries(tmp_path / "run") > entry_count
    local = cli(*arguments, "--no-plots", "--jobs", 1, out="local")
    assert (tmp_path / "run" / table).read_bytes() == (local.directory / table).read_bytes()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_cancels_running_and_queued_jobs(start_run, cli, tmp_path, stop):
    process = start_run(SEARCH, cores=3)  # The node has 4 CPUs.
    wait_until(lambda: count_entries(tmp_path / "run"))
    assert len(list_jobs("RUNNING")) == len(list_jobs("PENDING")) == 1
    os.killpg(process.pid, stop)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    wait_until(lambda: not list_jobs())
    cli("gridsearch", "--resume", "run", "--no-plots", "--set", "cluster.cores=1", "--set", "cluster.jobs=1")


def test_a_wait_in_the_queue_is_shown(start_run):
    process = start_run(SEARCH, job_extra_directives="[--begin=now+1hour]")
    assert any("Waiting in the queue: 2 jobs (PENDING, BeginTime)" in line for line in process.stderr)


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"queue": "missing"}, "invalid partition specified: missing"),
        ({"walltime": "2:00:00"}, "can never start (PENDING, PartitionTimeLimit)"),
        ({"cores": 64}, "can never start (PENDING, PartitionConfig)"),
        ({"python": "/missing/python"}, "/missing/python: No such file or directory"),
    ],
)
def test_a_job_that_cannot_start_gives_the_cause(start_run, cluster, message):
    process = start_run(SEARCH, **cluster)
    stderr = process.communicate(timeout=120)[1]
    assert (process.returncode > 0, message in stderr, "Traceback" in stderr) == (True, True, False), stderr
