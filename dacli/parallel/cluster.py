"""The workers of a Dask cluster. Each of their threads runs its calls in a child process.

A call that holds the GIL would stop the worker's heartbeat, for which the scheduler removes the worker. The
child also has a process group, so that the subprocesses of a call end with the run.
"""

import logging
import math
import multiprocessing
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from itertools import islice
from pkgutil import resolve_name
from typing import Any

import cloudpickle

from dacli import __version__
from dacli.errors import InputError, import_extra
from dacli.parallel import LOOKAHEAD_CALLS, Call, serialize_function
from dacli.parallel.batch import BatchJobs, JobFactory
from dacli.parallel.local import ProcessWorkers, start_helper_processes
from dacli.progress import show_message

_CONNECT_TIMEOUT_SECONDS = 10
_RESULT_POLL_SECONDS, _WORKER_POLL_SECONDS, _RUN_POLL_SECONDS = 0.01, 0.5, 1.0
_children: dict[tuple[str, int], tuple[ProcessWorkers, dict[bytes, Callable[[bytes], bytes]]]] = {}
"""In a Dask worker, by the key of the run and the ID of the thread: the child, and one object for each
pickled function, so that the child receives it once."""
_start_lock = threading.Lock()
_load_function = cache(pickle.loads)


class DaskWorkers:
    def __init__(self, source: str | JobFactory, timeout: float, stack: ExitStack) -> None:
        """Connect to the scheduler at the address `source` or start one, and wait for a worker.

        `timeout` is the number of seconds to wait for a new worker after the last one has left.
        """
        self._distributed = import_extra("distributed", "dask")
        jobs = self._jobs = None if isinstance(source, str) else BatchJobs(source, stack)
        address = self._address = jobs.address if jobs else str(source)
        self._timeout, self._last_check_time = timeout, time.monotonic()
        self._functions: dict[int, tuple[Callable[..., Any], Any]] = {}
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # It duplicates our errors.
        options = {"timeout": _CONNECT_TIMEOUT_SECONDS, "security": jobs.security if jobs else None}
        try:
            self._client = self._distributed.Client(address, set_as_default=False, **options)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot connect to a Dask scheduler at {address}: {error}") from error
        stack.callback(self._client.close)
        self._run_future = self._client.submit(int, pure=False)
        """Workers end their child processes once this is released."""
        if not (jobs or self._poll_workers()):
            show_message(f"Waiting for a worker to join the cluster at {address}.")
        self._wait_for_worker(math.inf)

    @property
    def count(self) -> int:
        return self._jobs.thread_count if self._jobs else max(self._poll_workers(), 1)

    def run[Value](self, calls: Iterable[Call[Value]]) -> Iterator[Value]:
        futures = (self._submit_call(*call) for call in calls)
        # `with_results`, because `future.result()` would block forever if its worker had just left.
        running = self._distributed.as_completed(loop=self._client.loop, with_results=True)
        running.update(list(islice(futures, max(LOOKAHEAD_CALLS, 4 * self.count))))
        while not running.is_empty():
            self._wait_for_result(running)
            with self._wrap_connection_errors():
                future, value = next(running)
                if future.cancelled():
                    raise value
                running.update(list(islice(futures, 1)))
            if self._jobs:
                self._jobs.ended_count = 0
            yield pickle.loads(value)

    def _submit_call(self, function: Callable[..., Any], argument: Any) -> Any:
        submit = partial(self._client.submit, pure=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # A task instead of `scatter`, so that Dask can recompute the function after losing its workers.
            if id(function) not in self._functions:
                self._functions[id(function)] = function, submit(bytes, serialize_function(function))
            # The key is inside `partial`, because Dask would replace it with its value.
            task = partial(_run_in_child, self._run_future.key)
            return submit(task, self._functions[id(function)][1], cloudpickle.dumps(argument))

    def _wait_for_result(self, running: Any) -> None:
        while True:
            if time.monotonic() - self._last_check_time > _WORKER_POLL_SECONDS:
                if not self._poll_workers():
                    limit = f" {self._timeout:g} s" if self._timeout < math.inf else ""
                    show_message(f"All workers have left the cluster. Waiting{limit} for a new one.")
                    self._wait_for_worker(self._timeout)
                self._last_check_time = time.monotonic()
            if running.has_ready():
                return
            time.sleep(_RESULT_POLL_SECONDS)

    def _poll_workers(self) -> int:
        """Return the number of connected threads, and replace the batch jobs that have ended."""
        with self._wrap_connection_errors():
            if self._client.status != "running":
                raise CancelledError("the connection to its scheduler is closed")
            thread_count: int = sum(self._client.nthreads().values())
        if self._jobs:
            self._jobs.replace_ended_jobs(thread_count)
        return thread_count

    def _wait_for_worker(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not self._poll_workers():
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"The cluster at {self._address} has had no worker for {timeout:g} s. "
                    "Start new workers, or increase --worker-timeout."
                )
            time.sleep(_WORKER_POLL_SECONDS / 5)
        with self._wrap_connection_errors():
            versions = self._client.run(resolve_name, "dacli:__version__", on_error="return")
        for worker, version in versions.items():  # Another version could give different results.
            if version != __version__ and not isinstance(version, OSError):  # That worker has just left.
                is_error = isinstance(version, Exception)
                cause = f"cannot import dacli ({version})" if is_error else f"has dacli {version}"
                raise InputError(f"Worker {worker} {cause}. Install dacli {__version__} on every worker.")

    @contextmanager
    def _wrap_connection_errors(self) -> Iterator[None]:
        error_types = self._distributed.KilledWorker, self._distributed.comm.CommClosedError, CancelledError
        try:
            yield
        except error_types as error:
            raise ConnectionError(f"The cluster at {self._address} failed: {error}") from error


def _run_in_child(run_key: str, function: bytes, argument: bytes) -> bytes:
    """Return `function(argument)`. All three are pickled, so that the worker imports nothing for them.

    The child ends when the scheduler forgets the task `run_key`, as it does when the client disconnects.
    """
    from distributed import get_worker

    if (key := (run_key, threading.get_ident())) not in _children:
        multiprocessing.current_process().daemon = False  # A nanny's worker could otherwise have no child.
        with _start_lock:
            start_helper_processes()
        _children[key] = ProcessWorkers(1, own_groups=True), {}
        threading.Thread(target=_close_child_after_run, args=(get_worker(), key), daemon=True).start()
    child, functions = _children[key]
    [value] = child.run([(functions.setdefault(function, partial(_call_pickled, function)), argument)])
    return value


def _close_child_after_run(worker: Any, key: tuple[str, int]) -> None:
    from distributed.utils import sync

    with closing(_children[key][0]), suppress(OSError, RuntimeError):  # The connection has closed.
        try:
            while all(sync(worker.loop, worker.scheduler.get_task_status, keys=key[:1]).values()):
                time.sleep(_RUN_POLL_SECONDS)
        finally:
            del _children[key]


def _call_pickled(function: bytes, argument: bytes) -> bytes:
    return bytes(cloudpickle.dumps(_load_function(function)(pickle.loads(argument))))
