"""Choosing the workers of a run. `--help` imports this module, so it imports each backend on use."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from dacli.errors import InputError
from dacli.parallel import Workers
from dacli.parallel.settings import BATCH_SYSTEMS, ClusterSettings
from dacli.parallel.threads import ThreadWorkers

if TYPE_CHECKING:
    from dacli.parallel.batch import JobFactory

WORKER_TIMEOUT = 600.0


class Cluster(NamedTuple):
    source: str | JobFactory
    """The address of a Dask scheduler, or the batch jobs for one that dacli starts."""
    worker_timeout: float
    """Seconds to wait for a new worker after the last one has left."""


def make_cluster(
    scheduler: str | None, worker_timeout: float | None = None, settings: ClusterSettings | None = None
) -> Cluster | None:
    """Return the cluster of `--scheduler`, or None for a local run."""
    if not scheduler or scheduler == "local":
        if worker_timeout is not None:
            raise InputError(f"--worker-timeout requires --scheduler with a cluster; got {worker_timeout:g}.")
        return None
    if scheduler not in BATCH_SYSTEMS:
        return Cluster(scheduler, WORKER_TIMEOUT if worker_timeout is None else worker_timeout)
    from dacli.parallel.batch import JobFactory

    factory = JobFactory(scheduler, settings or ClusterSettings())
    return Cluster(factory, math.inf if worker_timeout is None else worker_timeout)


@contextmanager
def open_workers(
    jobs: int, cluster: Cluster | None = None, isolated: bool = False, own_groups: bool = False
) -> Iterator[Workers]:
    """Yield the workers of `cluster`, or else `jobs` local processes.

    One job runs in this process unless it is `isolated`, which lets Ctrl-C stop long calls of compiled code.
    With `own_groups`, each local worker has a process group, so that the subprocesses of a call end with it.
    """
    if jobs < 1:
        raise InputError(f"`jobs` must be at least 1; got {jobs}. Omit it to use all cores.")
    if cluster:
        from dacli.parallel.cluster import DaskWorkers

        with ExitStack() as stack:
            yield DaskWorkers(cluster.source, cluster.worker_timeout, stack)
    elif jobs > 1 or isolated:
        from dacli.parallel.local import ProcessWorkers

        with closing(ProcessWorkers(jobs, own_groups)) as process_workers:
            yield process_workers
    else:
        yield ThreadWorkers()
