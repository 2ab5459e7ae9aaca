"""Calls on a Dask worker, which run in its child process."""

import ctypes
import os
import subprocess

import distributed

from dacli.parallel.pool import make_cluster, open_workers
from tests.polling import is_running, wait_until


def test_the_heartbeat_continues_while_a_call_holds_the_gil_and_its_processes_end_with_the_run(tmp_path):
    def hold_gil(directory):
        if directory:
            for pid in os.getpid(), subprocess.Popen(["sleep", "120"]).pid:
                (directory / f"{pid}.pid").touch()
            ctypes.PyDLL(None).sleep(120)

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        [worker] = cluster.scheduler.workers.values()
        with open_workers(1, make_cluster(cluster.scheduler_address)) as workers:
            values = workers.run([(hold_gil, None), (hold_gil, tmp_path)])
            next(values)
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
            start_time = worker.last_seen
            wait_until(lambda: worker.last_seen > start_time + 0.75)
        wait_until(lambda: not any(is_running(int(file.stem)) for file in tmp_path.glob("*.pid")))
        assert list(cluster.scheduler.workers.values()) == [worker]
