"""Batch jobs on Slurm or HTCondor as the workers of a Dask scheduler in this process.

dask-jobqueue's `Job` classes write and submit the scripts. Its cluster classes are not used: they never read
the queue, and so neither replace a job that has ended nor notice one that cannot start.
"""

import asyncio
import inspect
import logging
import os
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from dacli.errors import InputError, import_extra, wrap_errors
from dacli.formatting import format_count
from dacli.parallel.settings import ClusterSettings, check_word
from dacli.progress import show_message

_CERTIFICATE_FILE, _KEY_FILE = "certificate.pem", "key.pem"
_JOB_CLASS_NAMES = {"slurm": "SLURMJob", "htcondor": "HTCondorJob"}
_DACLI_KEYS = {"jobs", "scheduler_options", "security", "shared_temp_directory"}
_GIGABYTES_PER_CORE = 4
# Dask always starts an HTTP server, which has no authentication. These leave it on loopback, with no pages.
_HTTP_ADDRESS = "127.0.0.1:0"
_WORKER_PROLOGUE = ["export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'"]
_HTTP_ARGUMENTS = ["--no-dashboard", "--dashboard-address", _HTTP_ADDRESS]
_WORKER_ARGUMENTS = [*_HTTP_ARGUMENTS, "--preload", "dacli.parallel.tls"]
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 1.0, 30.0
_MAX_ATTEMPTS = 3
_LOG_LINE_COUNT = 15
_CLEANUP_SCRIPT = 'ids=$(tail -n 1); [ -z "$ids" ] || "$@" $ids; rm -rf "$0"'
"""Cancels the jobs on the last line of its stdin once that closes, as it does even if dacli is killed."""
_QUERY_TIMEOUT_SECONDS = 60
_SLURM_END_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)
_SLURM_PERMANENT_REASONS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|DependencyNeverSatisfied"
    r"|(Assoc|QOS)Max\w+PerJob\w*"
)
"""The reasons for which a pending job stays pending until someone changes it or the limits."""


class JobState(NamedTuple):
    phase: Literal["queued", "running", "ended", "rejected"]
    description: str
    """In the batch system's terms."""


class JobFactory:
    def __init__(self, system: str, settings: ClusterSettings) -> None:
        self.system, self.settings = system, settings
        self._module = import_extra(f"dask_jobqueue.{system}", "dask")
        self._job_class = getattr(self._module, _JOB_CLASS_NAMES[system])
        self._arguments = settings.model_dump(exclude=_DACLI_KEYS)
        self._check_arguments()
        self.example_script = self._format_script()

    def get_option(self, key: str, default: Any = None) -> Any:
        """Return `key` from the spec, or else from Dask's configuration, in which a site may set it."""
        import dask

        section = self.settings.config_name or self.system
        values = getattr(self.settings, key), dask.config.get(f"jobqueue.{section}.{key}", None)
        return next((value for value in values if value is not None), default)

    def get_directory(self, key: str, default: Path) -> Path:
        """Return the option `key` as an absolute path that can stand in a job script."""
        directory = Path(os.path.expandvars(self.get_option(key, default))).expanduser().absolute()
        with wrap_errors(f"Invalid cluster.{key}", "Give another directory.", ValueError):
            return Path(check_word(str(directory)))

    def create_job(self, address: str, name: str, private_directory: Path, log_directory: Path) -> Any:
        """Return a job whose worker `name` joins `address`, with the credentials in `private_directory`."""
        from distributed import Security

        cores = self.get_option("cores", 1)
        arguments = self._arguments | {
            "cores": cores,
            "processes": self.get_option("processes", 1),
            "memory": self.get_option("memory", f"{_GIGABYTES_PER_CORE * cores}GB"),
            "python": self.get_option("python", shlex.quote(sys.executable)),
            "job_name": self.settings.job_name or "dacli",
            "job_script_prologue": [*self.get_option("job_script_prologue", []), *_WORKER_PROLOGUE],
            "worker_extra_args": [*_WORKER_ARGUMENTS, *self.get_option("worker_extra_args", [])],
            "log_directory": str(log_directory),
        }
        if self.system == "htcondor":
            arguments["disk"] = self.get_option("disk", "1GB")
        if self.settings.security:
            certificate, key = (str(private_directory / file) for file in (_CERTIFICATE_FILE, _KEY_FILE))
            arguments["security"] = Security(
                tls_ca_file=certificate, tls_worker_cert=certificate, tls_worker_key=key
            )
        with wrap_errors("dask-jobqueue rejects the section `cluster`", "Correct that key."):
            return self._job_class(address, name=name, **arguments)

    def _format_script(self) -> str:
        """Return the job script, with placeholders for the address and the directories of a run."""
        address = f"{'tls' if self.settings.security else 'tcp'}://HOST:PORT"
        private_directory = self.get_directory("shared_temp_directory", Path.home()) / ".dacli-XXXXXXXX"
        log_directory = self.get_directory("log_directory", private_directory)
        with TemporaryDirectory() as placeholder:  # dask-jobqueue would create the real log directory.
            job = self.create_job(address, "dacli-N", private_directory, Path(placeholder))
        return str(job.job_script()).replace(placeholder, str(log_directory))

    def _check_arguments(self) -> None:
        classes = self._job_class, self._module.Job
        names = {name for job_class in classes for name in inspect.signature(job_class).parameters}
        if foreign_keys := sorted(self._arguments.keys() - names):
            raise InputError(
                f"cluster.{foreign_keys[0]} does not apply to {self.system}. "
                "Remove it, or give the equivalent in cluster.job_extra_directives."
            )
        directives = self.settings.job_extra_directives
        if directives and isinstance(directives, list) != (self.system == "slurm"):
            raise InputError(
                "cluster.job_extra_directives must be a list for slurm, and a mapping for htcondor; "
                f"got {directives} for {self.system}."
            )
        cores, processes = self.get_option("cores", 1), self.get_option("processes", 1)
        if cores % processes:
            raise InputError(f"cluster.processes must divide cluster.cores; got {processes} and {cores}.")


class BatchJobs:
    """Starts a scheduler, and keeps `cluster.jobs` jobs queued or running. `stack` ends both."""

    def __init__(self, factory: JobFactory, stack: ExitStack) -> None:
        parent = factory.get_directory("shared_temp_directory", Path.home())
        cluster = stack.enter_context(_start_scheduler(factory))
        with wrap_errors(f"Cannot write in {parent}", "Set cluster.shared_temp_directory.", OSError):
            private = TemporaryDirectory(prefix=".dacli-", dir=parent, ignore_cleanup_errors=True)
        directory = Path(stack.enter_context(private))  # Only its owner can read it.
        self._factory, self._directory = factory, directory
        self.address, self.security = cluster.scheduler_address, cluster.security
        self._log_directory = factory.get_directory("log_directory", directory)
        self._names = (f"dacli-{number}" for number in count(1))
        self._jobs: dict[str, Any] = {}
        self.thread_count: int = factory.settings.jobs * factory.get_option("cores", 1)
        self.ended_count = 0
        """The jobs that have ended since the last result, at which the caller resets it."""
        self._has_connected, self._connected_count, self._message = False, 0, ""
        self._poll_time, self._poll_interval = 0.0, _MIN_POLL_SECONDS
        cancel_command = shlex.split(self._create_job("dacli-0").cancel_command)
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, directory, *cancel_command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(self._cleaner)
        if factory.settings.security:
            (directory / _CERTIFICATE_FILE).write_text(cluster.security.tls_worker_cert)
            (directory / _KEY_FILE).write_text(cluster.security.tls_worker_key)

    def replace_ended_jobs(self, connected_count: int) -> None:
        """Read the queue and submit the missing jobs, less often the longer `connected_count` is constant."""
        if connected_count != self._connected_count:
            self._connected_count, self._poll_interval = connected_count, _MIN_POLL_SECONDS
            self._has_connected = True
        if time.monotonic() < self._poll_time + self._poll_interval:
            return
        try:
            if self._jobs:
                self._check_jobs()
            while len(self._jobs) < self._factory.settings.jobs:
                job = self._create_job(next(self._names))
                self._call_job(job.start)
                self._jobs[job.job_id] = job
                print(*self._jobs, file=self._cleaner.stdin, flush=True)
        except ChildProcessError as error:
            if not self._jobs:  # With jobs left, a busy controller or a quota is no reason to stop.
                raise
            self._show_status(str(error))
        self._poll_time = time.monotonic()
        self._poll_interval = min(1.25 * self._poll_interval, _MAX_POLL_SECONDS)

    def _create_job(self, name: str) -> Any:
        return self._factory.create_job(self.address, name, self._directory, self._log_directory)

    def _call_job(self, method: Any) -> None:
        # In a thread, because a notebook's own thread already runs an event loop.
        try:
            with ThreadPoolExecutor(1) as executor:
                executor.submit(asyncio.run, method()).result()
        except FileNotFoundError as error:
            raise InputError(
                f"--scheduler {self._factory.system} needs {error.filename}, which is not on PATH. "
                "Run dacli on a submit node, or use --scheduler local."
            ) from error
        except (RuntimeError, ValueError) as error:
            cause = str(error).rpartition("stderr:\n")[2].strip()
            raise ChildProcessError(f"Cannot submit a job: {cause}") from error

    def _check_jobs(self) -> None:
        arguments = self._factory.get_option("cancel_command_extra", [])
        states = query_job_states(self._factory.system, list(self._jobs), arguments)
        for job_id, state in states.items():
            if state.phase == "rejected":
                raise InputError(f"Job {job_id} can never start ({state.description}). Change `cluster`.")
            if state.phase == "ended":
                self._remove_job(job_id, state)
        queued = Counter(state.description for state in states.values() if state.phase == "queued")
        if queued and not self._connected_count:
            counts = (f"{format_count(number, 'job')} ({reason})" for reason, number in queued.items())
            self._show_status(f"Waiting in the queue: {', '.join(counts)}.")

    def _remove_job(self, job_id: str, state: JobState) -> None:
        self._call_job(self._jobs.pop(job_id).close)  # A held job would stay in the queue.
        self.ended_count += 1
        # Jobs that start together reach their time limit together, so each gets its attempts.
        if self.ended_count < _MAX_ATTEMPTS * (self._factory.settings.jobs if self._has_connected else 1):
            return show_message(f"Job {job_id} has ended ({state.description}). Submitting another.")
        problem = (
            "with no result in between. If they reach a limit, raise their time or memory in `cluster`"
            if self._has_connected
            else "before any worker connected"
        )
        logs = [file.read_text(errors="replace") for file in self._log_directory.glob(f"*-{job_id}.err")]
        lines = "".join(logs).splitlines()[-_LOG_LINE_COUNT:] or ["(none; do the nodes share its directory?)"]
        raise ConnectionError(
            f"{self.ended_count} jobs have ended {problem}. The last was job {job_id} ({state.description}), "
            f"with this log in {self._log_directory}:\n" + "\n".join(lines)
        )

    def _show_status(self, message: str) -> None:
        if message != self._message:
            show_message(message)
        self._message = message


def _start_scheduler(factory: JobFactory) -> Any:
    import dask
    from distributed import Scheduler, Security, SpecCluster

    from dacli.parallel.tls import ErrorClearingSecurity

    is_secure = factory.settings.security
    if is_secure:
        import_extra("cryptography", "dask")
    security = ErrorClearingSecurity.temporary() if is_secure else Security()
    # Dask blames a lost worker on all its queued tasks. `ended_count` limits the attempts instead.
    options = {"protocol": "tls" if is_secure else "tcp", "allowed_failures": sys.maxsize}
    user_options = factory.get_option("scheduler_options", {})
    if "host" not in user_options:
        options["interface"] = factory.get_option("interface")
    http_config: dict[str, Any] = {}
    if not user_options.get("dashboard_address"):
        user_options = user_options | {"dashboard": False, "dashboard_address": _HTTP_ADDRESS}
        http_config["distributed.scheduler.http.routes"] = []
    fix = "Check cluster.interface and .scheduler_options."
    with dask.config.set(http_config), wrap_errors("Cannot start the Dask scheduler", fix):
        scheduler = {"cls": Scheduler, "options": {"security": security} | options | user_options}
        return SpecCluster(scheduler=scheduler, security=security, silence_logs=logging.CRITICAL)


def query_job_states(system: str, job_ids: Sequence[str], arguments: Sequence[str]) -> dict[str, JobState]:
    """Return the state of each job. `arguments` select HTCondor's queue."""
    states = dict(_query_slurm() if system == "slurm" else _query_htcondor(job_ids, arguments))
    return {job_id: states.get(job_id, JobState("ended", "left the queue")) for job_id in job_ids}


def _query_slurm() -> Iterator[tuple[str, JobState]]:
    # Not --jobs, which fails for a job that Slurm has purged.
    for line in _run_query("squeue", "--me", "--all", "--states=all", "--noheader", "--format=%i %T %r"):
        job_id, state, reason = line.split(maxsplit=2)
        description = state if reason == "None" else f"{state}, {reason}"
        if state == "PENDING":
            is_permanent = _SLURM_PERMANENT_REASONS.fullmatch(reason)
            yield job_id, JobState("rejected" if is_permanent else "queued", description)
        else:
            yield job_id, JobState("ended" if state in _SLURM_END_STATES else "running", description)


def _query_htcondor(job_ids: Sequence[str], arguments: Sequence[str]) -> Iterator[tuple[str, JobState]]:
    for line in _run_query("condor_q", *arguments, *job_ids, "-af:j", "JobStatus", "HoldReason"):
        match line.split(maxsplit=2):
            case job_id, "1", _:
                yield job_id, JobState("queued", "idle")
            case job_id, "2" | "6" | "7", _:  # Running, transferring output or suspended.
                yield job_id, JobState("running", "running")
            case job_id, "5", reason:
                yield job_id, JobState("ended", f"held: {reason}")


def _run_query(*command: str) -> list[str]:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise ChildProcessError(f"{command[0]} gave no answer in {error.timeout:g} s.") from error
    if result.returncode:
        raise ChildProcessError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout.splitlines()
