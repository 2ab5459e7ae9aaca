"""Worker processes on this machine, run by loky, joblib's process backend.

Each worker is an executor of one process. `joblib.Parallel` shares one executor, in which any process takes
any call and one crash fails all calls. Here a call goes to a process that already has its function, so that
few processes build each lattice, and a crash costs one call.
"""

import math
import os
import pickle
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from multiprocessing import resource_tracker
from subprocess import PIPE, Popen
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor, process_executor
from joblib.externals.loky.backend import resource_tracker as loky_resource_tracker
from joblib.externals.loky.process_executor import TerminatedWorkerError

from dacli.errors import InputError
from dacli.parallel import LOOKAHEAD_CALLS, Call, serialize_function
from dacli.parallel.threads import map_threads
from dacli.processes import start_worker

_MAX_ATTEMPTS = 3
_BLAS_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
_WORKER_ENVIRONMENT = dict.fromkeys((*_BLAS_VARIABLES, "PYTHONSAFEPATH"), "1")
"""PYTHONSAFEPATH stops a file in the working directory from shadowing a module during start-up."""
_GROUP_LEADER_COMMAND = "/bin/sh", "-c", "read line; kill -s KILL 0"
"""Kills its process group when its stdin closes, which the kernel does even if the parent is killed."""
_received_functions: dict[int, Callable[[Any], Any]] = {}
"""In a worker process, the functions by their `id` in the parent."""


@cache
def start_helper_processes() -> None:
    """Start the resource trackers that loky needs. Called early, their imports overlap with other work."""
    # They inherit the environment, and would warn about the semaphores of a killed process.
    variables = _WORKER_ENVIRONMENT | {"PYTHONWARNINGS": "ignore"}
    saved_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        loky_resource_tracker.ensure_running()
        if os.name == "posix":
            resource_tracker.ensure_running()
    finally:
        for name in variables.keys() - saved_values.keys():
            del os.environ[name]
        os.environ.update(saved_values)


class ProcessWorkers:
    """Up to `count` processes, each started by its first call."""

    def __init__(self, count: int, own_groups: bool = False) -> None:
        self.count = count
        self._workers = [_Worker(own_groups and os.name == "posix") for _ in range(count)]

    def close(self) -> None:
        """Kill all processes concurrently, without waiting for their calls."""
        list(map_threads(_Worker.kill_process, self._workers, self.count))

    def run[Value](self, calls: Iterable[Call[Value]]) -> Iterator[Value]:
        stream = iter(calls)
        pending: list[Call[Value]] = []
        running: dict[_Worker, Call[Value]] = {}
        crash_counts: Counter[int] = Counter()
        values: list[Value] = []
        while True:
            pending += islice(stream, max(max(LOOKAHEAD_CALLS, self.count) - len(pending), 0))
            for worker in self._workers:
                if pending and worker not in running:
                    running[worker] = pending.pop(self._select_call_index(worker, pending))
                    worker.submit_call(*running[worker])
            if values:
                yield values.pop()  # After the dispatch, so that no worker idles while the caller stores it.
            if not running:
                return
            wait([worker.future for worker in running], return_when=FIRST_COMPLETED)
            worker = next(worker for worker in running if worker.future.done())
            call = running.pop(worker)
            try:
                values.append(worker.future.result())
                del crash_counts[id(call)]
            except TerminatedWorkerError as error:
                pending.insert(0, call)
                crash_counts[id(call)] += 1
                if crash_counts[id(call)] == _MAX_ATTEMPTS:
                    status = str(error).partition("{")[2].partition("}")[0] or "unknown"
                    raise ChildProcessError(
                        f"The same call terminated {_MAX_ATTEMPTS} worker processes, the last with status "
                        f"{status}. If memory ran out, use fewer --jobs."
                    ) from error

    def _select_call_index[Value](self, worker: _Worker, pending: list[Call[Value]]) -> int:
        """Prefer a call whose function `worker` has, then one whose function no worker has."""
        sent_keys = {key for other in self._workers for key in other.functions}
        ranks = [(id(function) not in worker.functions, id(function) in sent_keys) for function, _ in pending]
        return ranks.index(min(ranks))


class _Worker:
    future: Future[Any]
    """The future of the latest call."""

    def __init__(self, has_own_group: bool) -> None:
        self.functions: dict[int, Callable[..., Any]] = {}
        """The functions that the process has, by `id`. The references keep those unique."""
        self._executor: Any = None
        self._has_own_group = has_own_group
        self._group_leader: Popen[bytes] | None = None

    def submit_call(self, function: Callable[..., Any], argument: Any) -> None:
        """Submit a call, to a new process if there is none or it has terminated."""
        if self._executor:
            with suppress(TerminatedWorkerError):
                return self._send_call(function, argument)
            self.kill_process()
        start_helper_processes()
        with _block_interrupts():
            group_id = None
            if self._has_own_group:
                self._group_leader = Popen(_GROUP_LEADER_COMMAND, stdin=PIPE, process_group=0)
                group_id = self._group_leader.pid
            initializer = partial(_initialize_process, os.getpid(), group_id)
            executor = ProcessPoolExecutor(1, initializer=initializer, env=_WORKER_ENVIRONMENT)
            # This starts the process. loky collects garbage after the first call, which is cheap only now.
            self.future, self._executor = executor.submit(int), executor
        return self._send_call(function, argument)

    def kill_process(self) -> None:
        if executor := self._executor:
            # loky's manager thread fails with a KeyError if it is shut down before it has dequeued a call.
            while not (self.future.running() or self.future.done()):
                time.sleep(0.001)
            self._executor, self.functions = None, {}
            executor.shutdown(kill_workers=True)
        if leader := self._group_leader:
            # loky kills descendants only, and so misses those whose parent has exited or crashed.
            self._group_leader = None
            with leader, suppress(ProcessLookupError, PermissionError):  # macOS: only zombies are left.
                os.killpg(leader.pid, signal.SIGKILL)

    def _send_call(self, function: Callable[..., Any], argument: Any) -> None:
        key = id(function)
        payload = None if key in self.functions else serialize_function(function)
        with _block_interrupts():
            self.future = self._executor.submit(_run_call, key, payload, argument)
            self.functions[key] = function


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Defer Ctrl-C. A new process inherits the mask, and so prints no traceback during its imports."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_process(parent_pid: int, group_id: int | None) -> None:
    """Detach from the parent's stdin and stdout: what a function prints goes to stderr."""
    start_worker(os.getppid() if sys.platform == "win32" else parent_pid)  # Windows inserts a launcher.
    if group_id:
        with suppress(PermissionError):  # The parent has exited, and its group leader with it.
            os.setpgid(0, group_id)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    del os.environ["PYTHONSAFEPATH"]
    # loky would take 300 MB of cached lines for a leak, and replace the process without its functions.
    process_executor._MEMORY_LEAK_CHECK_DELAY = math.inf


def _run_call(key: int, payload: bytes | None, argument: Any) -> Any:
    """Run in a worker. Exceptions are rebuilt from their text, as the originals may not be picklable."""
    try:
        if payload:
            _received_functions[key] = pickle.loads(payload)
        return _received_functions[key](argument)
    except InputError as error:
        raise InputError(str(error)) from None
    except Exception, SystemExit:
        raise RuntimeError(f"A worker failed.\n{traceback.format_exc()}") from None
    finally:
        sys.stdout.flush()
