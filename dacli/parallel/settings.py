"""The spec section `cluster`. Its keys are `jobs` and the arguments of dask-jobqueue."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, SerializerFunctionWrapHandler, model_serializer

from dacli.settings import Settings

BATCH_SYSTEMS = ("slurm", "htcondor")


def check_word(text: str) -> str:
    """Reject text that a shell or a batch system would interpret: dask-jobqueue writes it without quotes."""
    if match := re.search(r"[^\w@+=:,./~-]", text):
        raise ValueError(f"{text!r} goes into the job script unquoted, so it cannot contain {match[0]!r}")
    return text


def _check_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{text!r} must be one line of printable characters")
    return text


type _Word = Annotated[str, AfterValidator(check_word)]
type _Line = Annotated[str, AfterValidator(_check_line)]


class ClusterSettings(Settings):
    jobs: int = Field(10, ge=1)
    """The number of batch jobs to keep queued or running."""
    cores: int | None = Field(None, ge=1)
    """The cores of each job. Default: 1."""
    memory: _Line | None = None
    """The memory of each job, such as 8GB. Default: 4GB for each core."""
    walltime: _Word | int | None = None
    """Slurm: the time limit of each job, as minutes or hours:minutes:seconds. Default: 30 minutes."""
    queue: _Word | None = None
    """Slurm: the partition."""
    account: _Word | None = None
    """Slurm: the account to charge."""
    job_cpu: int | None = Field(None, ge=1)
    """Slurm: the CPUs to request, in place of `cores`."""
    job_mem: _Word | int | None = None
    """Slurm: the memory to request, in place of `memory`."""
    disk: _Line | None = None
    """HTCondor: the disk space of each job. Default: 1GB."""
    submit_command_extra: list[str] | None = None
    """HTCondor: more arguments of condor_submit."""
    cancel_command_extra: list[str] | None = None
    """HTCondor: more arguments of condor_rm and condor_q, such as [-name, SCHEDD]."""
    job_name: _Word | None = None
    """The name of the jobs. Default: dacli."""
    job_extra_directives: list[_Line] | dict[_Word, _Line | int | float | bool] | None = None
    """A list of #SBATCH options, or a mapping of HTCondor's submit commands."""
    job_directives_skip: list[str] | None = None
    """Directives to omit from the job script, such as [--mem]."""
    job_script_prologue: list[_Line] | None = None
    """Shell commands that run before the worker starts."""
    shebang: _Line | None = None
    """The first line of the job script."""
    python: _Line | None = None
    """The shell command for Python on the nodes. Default: the path of this Python."""
    worker_extra_args: list[_Line | int] | None = None
    """More arguments of `dask worker`, which the shell expands."""
    processes: int | None = Field(None, ge=1)
    """The Dask workers of each job. Default: 1, which runs `cores` processes of dacli."""
    nanny: bool | None = None
    """Start each Dask worker under a supervising process. Default: true."""
    death_timeout: float | None = Field(None, gt=0)
    """Seconds after which a worker that cannot reach the scheduler exits. Default: 60."""
    interface: _Word | None = None
    """The network interface of the scheduler and the workers, such as ib0."""
    scheduler_options: dict[str, Any] | None = None
    """Arguments of Dask's `Scheduler`, such as `port`, `host` or `interface`."""
    security: bool = True
    """Require TLS with temporary credentials. Without it, anyone on the network can run code as you."""
    shared_temp_directory: str | None = None
    """A directory that the nodes share, for the credentials. Default: your home directory."""
    log_directory: str | None = None
    """A directory that the nodes share, in which to keep the output of the jobs."""
    local_directory: _Line | None = None
    """The workers' scratch directory, which the shell expands, such as $TMPDIR."""
    config_name: str | None = None
    """The section of Dask's jobqueue.yaml that gives the defaults. Default: `slurm` or `htcondor`."""

    @model_serializer(mode="wrap")
    def _omit_null_values(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value is not None}
