"""Batch jobs without a batch system: job scripts, and shell scripts in place of its commands."""

import inspect
import json
import os
import shlex
import socket
import ssl
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from dask_jobqueue.core import Job, JobQueueCluster
from dask_jobqueue.htcondor import HTCondorJob
from dask_jobqueue.slurm import SLURMJob
from distributed import Client, Security

import dacli
from dacli.parallel import batch, tls
from dacli.parallel.batch import BatchJobs, JobFactory, query_job_states
from dacli.parallel.pool import make_cluster, open_workers
from dacli.parallel.settings import ClusterSettings
from dacli.progress import use_listener

SCAN = {"until": 100, "angles": 2, "amplitudes": (1, 8, 1), "jobs": 1, "plot_format": None}


def track_toy_model(particles):
    return (10_000 / particles["amplitude"] ** 3).astype(int)


@pytest.fixture
def install_command(tmp_path, monkeypatch):
    """Return a function that puts a shell script first on PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batch, "_MIN_POLL_SECONDS", 0)

    def write_script(name, text):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o700)

    write_script("sbatch", 'echo >> submitted; echo "Submitted batch job $(wc -l < submitted)"')
    write_script("scancel", 'echo "$@" >> cancelled')
    return write_script


@pytest.fixture
def cluster(tmp_path):
    return {"jobs": 2, "interface": socket.if_indextoname(1), "shared_temp_directory": str(tmp_path)}


def test_the_keys_are_arguments_of_dask_jobqueue():
    classes = Job, JobQueueCluster, SLURMJob, HTCondorJob
    names = {name for library_class in classes for name in inspect.signature(library_class).parameters}
    assert ClusterSettings.model_fields.keys() - names == {"jobs"}


def test_a_dry_run_shows_the_job_script_and_creates_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("dacli.parallel.batch.sys", SimpleNamespace(executable="/my env/$x/python"))
    keys = "{cores: 4, queue: long, walltime: 2:00:00, log_directory: logs, job_script_prologue: [ml gcc]}"
    output = cli("track", "--scheduler", "slurm", "--set", f"cluster={keys}", "--dry-run").stdout
    lines = [line.removeprefix("#   ") for line in output.splitlines()]
    directives = "-p long", "-t 2:00:00", "--cpus-per-task=4", "--mem=15G", f"-e {tmp_path}/logs/dacli-%J.err"
    assert {"ml gcc", *(f"#SBATCH {directive}" for directive in directives)} <= set(lines)
    assert shlex.split(lines[-1])[0] == "/my env/$x/python"
    assert "--nthreads 4" in lines[-1]
    assert not any(tmp_path.iterdir())


def test_the_submit_file_of_htcondor_has_the_requests():
    settings = ClusterSettings(memory="2GiB", job_extra_directives={"+JobFlavour": '"workday"'})
    lines = JobFactory("htcondor", settings).example_script.splitlines()
    assert {'+JobFlavour = "workday"', f"MY.DaskWorkerMemory = {2**31}", "Queue"} <= set(lines)


@pytest.mark.parametrize(
    ("scheduler", "keys", "message"),
    [
        ("slrum", {}, "Did you mean 'slurm'"),
        ("slurm", {"wall_time": 5}, "Did you mean 'walltime'"),
        ("slurm", {"queue": "a\nrm x"}, r"cluster.queue: .* cannot contain '\\n'"),
        ("slurm", {"job_name": "$(id)"}, "cannot contain"),
        ("slurm", {"log_directory": "a; b"}, "cluster.log_directory .* cannot contain ';'"),
        ("slurm", {"job_extra_directives": ["--qos=a\nrm x"]}, "one line"),
        ("slurm", {"job_script_prologue": "ml gcc"}, "valid list"),
        ("slurm", {"memory": "much"}, "much"),
        ("slurm", {"cores": 3, "processes": 2}, "must divide"),
        ("htcondor", {"walltime": 5}, "cluster.walltime does not apply to htcondor"),
        ("htcondor", {"job_extra_directives": ["a"]}, "a mapping for htcondor"),
    ],
)
def test_invalid_settings_are_rejected(scheduler, keys, message):
    with pytest.raises(dacli.InputError, match=message):
        dacli.track(track_toy_model, **SCAN, scheduler=scheduler, cluster=keys, dry_run=True)


def test_a_refused_job_gives_the_message_of_sbatch_and_the_run_resumes_locally(install_command, cluster):
    install_command("sbatch", "echo 'sbatch: error: invalid partition' >&2; exit 1")
    with pytest.raises(ChildProcessError, match="Cannot submit a job: sbatch: error: invalid partition"):
        dacli.track(track_toy_model, **SCAN, scheduler="slurm", cluster=cluster, out="run")
    with patch.dict(os.environ, PATH=""), pytest.raises(dacli.InputError, match="needs sbatch"):
        dacli.track(track_toy_model, resume="run")
    result = dacli.track(track_toy_model, resume="run", scheduler="local", jobs=1, plot_format=None)
    assert json.loads((result.directory / "summary.json").read_text())["status"] == "finished"


def test_jobs_that_end_are_replaced_until_the_limit_and_the_rest_cancelled(
    install_command, cluster, tmp_path
):
    messages = []
    install_command(
        "squeue",
        "echo '1 PENDING Priority'; [ -e polled ] || echo '2 PENDING Priority'; touch polled\n"
        "echo '4 FAILED NonZeroExitCode'; echo 'No module named x' > $(echo .dacli-*)/dacli-4.err",
    )
    with (
        use_listener(SimpleNamespace(show_message=messages.append)),
        pytest.raises(ConnectionError, match=r"(?s)3 jobs .*FAILED, NonZeroExitCode.*No module named x"),
        open_workers(1, make_cluster("slurm", settings=ClusterSettings(**cluster))),
    ):
        pass
    assert messages[0] == "Waiting in the queue: 2 jobs (PENDING, Priority)."
    assert set((tmp_path / "cancelled").read_text().split()) == {"1", "2", "3", "4"}
    assert not list(tmp_path.glob(".dacli-*"))


def test_the_scheduler_needs_private_credentials_and_serves_no_pages(install_command, cluster, tmp_path):
    with ExitStack() as stack:
        jobs = BatchJobs(JobFactory("slurm", ClusterSettings(**cluster)), stack)
        assert ssl.SSLContext.sslsocket_class is ssl.SSLSocket
        [directory] = tmp_path.glob(".dacli-*")
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        with Client(jobs.address, security=jobs.security, set_as_default=False) as client:
            http_port = client.scheduler_info()["services"]["dashboard"]
        with pytest.raises(HTTPError, match="404"):
            build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{http_port}/json/identity.json")
        context = ssl.create_default_context(cafile=directory / "certificate.pem")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        connection = socket.create_connection(("127.0.0.1", int(jobs.address.rpartition(":")[2])), timeout=30)
        stream = context.wrap_socket(connection, server_hostname="dask-internal")
        with stream, pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
            stream.recv(1)


@pytest.mark.parametrize("role", ["scheduler", "worker"])
def test_a_broken_tls_connection_leaves_the_others_intact(monkeypatch, role):
    monkeypatch.setattr(ssl.SSLContext, "sslsocket_class", ssl.SSLSocket)
    if role == "worker":
        tls.dask_setup(None)
    security = (Security if role == "worker" else tls.ErrorClearingSecurity).temporary()

    def connect_pair():
        first, second = socket.socketpair()
        with ThreadPoolExecutor(1) as executor:
            context = security.get_listen_args("scheduler")["ssl_context"]
            server = executor.submit(context.wrap_socket, first, server_side=True)
            client = security.get_connection_args("worker")["ssl_context"].wrap_socket(second)
        return server.result(), client

    (broken, lost_peer), (healthy, peer) = connect_pair(), connect_pair()
    lost_peer.close()
    with broken, pytest.raises(BrokenPipeError):
        broken.send(b"x")
    healthy.setblocking(False)
    with healthy, peer, pytest.raises(ssl.SSLWantReadError):
        healthy.recv(1)


def test_the_queues_are_parsed(install_command):
    install_command(
        "squeue", "echo '1 PENDING PartitionTimeLimit\n2 PENDING Nodes are DOWN\n3 TIMEOUT TimeLimit'"
    )
    install_command(
        "condor_q", "echo '1.0 1 undefined\n2.0 2 undefined\n3.0 5 Out of memory\n4.0 4 undefined'"
    )
    states = query_job_states("slurm", ["1", "2", "3", "4"], [])
    assert [state.phase for state in states.values()] == ["rejected", "queued", "ended", "ended"]
    states = query_job_states("htcondor", ["1.0", "2.0", "3.0", "4.0"], [])
    assert [state.phase for state in states.values()] == ["queued", "running", "ended", "ended"]
    assert states["3.0"].description == "held: Out of memory"
