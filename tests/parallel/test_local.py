"""Local worker processes: function affinity, crashes, errors and signals."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from dacli.errors import InputError
from dacli.parallel.pool import make_cluster, open_workers
from tests.polling import is_running, wait_until

# `sum` over a range is one C call that never checks for signals.
BLOCKED_SCRIPT = """
import os, pathlib, sys
from dacli.parallel.pool import open_workers

def block(index):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    sum(range(10**14))

try:
    with open_workers(2) as workers:
        list(workers.run([(block, 0), (block, 1)]))
except KeyboardInterrupt:
    sys.exit(130)
"""
UNGUARDED_SCRIPT = """
from dacli.parallel.pool import open_workers

def double(value):
    print("from a worker")
    return 2 * value

with open_workers(2) as workers:
    print(sorted(workers.run([(double, 1), (lambda value: -value, 2)])))
"""


@pytest.fixture(scope="module")
def workers():
    with open_workers(2) as process_workers:
        yield process_workers


def make_counter(name):
    arguments = []

    def count_calls(argument):
        arguments.append(argument)
        return name, os.getpid(), len(arguments)

    return count_calls


@contextmanager
def start_script(script, directory):
    (directory / "scripts").mkdir()
    (directory / "scripts/main.py").write_text(script)
    with subprocess.Popen(
        [sys.executable, "scripts/main.py"],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_worker_keeps_a_function_with_its_state_and_receives_its_later_calls(workers):
    first, second = make_counter("first"), make_counter("second")
    pids = {name: pid for name, pid, _ in workers.run([(first, 0), (second, 0)])}
    assert pids["first"] != pids["second"]
    results = workers.run([(second, 0), (first, 0)])
    assert sorted(results) == [("first", pids["first"], 2), ("second", pids["second"], 2)]


def test_each_of_60_functions_goes_to_one_worker_until_the_last_calls(workers):
    counters = [make_counter(seed) for seed in range(60)]
    results = list(workers.run((counter, index) for index in range(4) for counter in counters))
    assert Counter(seed for seed, _, _ in results) == dict.fromkeys(range(60), 4)
    assert sum(call_count == 1 for _, _, call_count in results) <= 61


def test_a_worker_whose_cache_grows_keeps_its_functions():
    cache = []

    def grow_cache(megabytes):
        cache.append(b"x" * (megabytes << 20))
        time.sleep(megabytes / 300)  # loky checks the memory once a second.
        return len(cache)

    with open_workers(1, isolated=True) as workers:
        assert list(workers.run((grow_cache, megabytes) for megabytes in (0, 330, 0))) == [1, 2, 3]


def test_the_call_of_a_killed_worker_is_retried(workers, tmp_path):
    def compute_square(number):
        if number == 3 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return number**2

    squares = workers.run((compute_square, number) for number in range(300))
    assert sorted(squares) == [number**2 for number in range(300)]
    assert (tmp_path / "killed").exists()


def test_a_worker_killed_while_idle_is_replaced(workers):
    counter = make_counter("name")
    [(_, pid, _)] = workers.run([(counter, 0)])
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    [(_, new_pid, call_count)] = workers.run([(counter, 0)])
    assert (new_pid != pid, call_count) == (True, 1)


def test_a_call_that_terminates_its_worker_has_three_attempts(workers, tmp_path):
    def exit_process(status):
        (tmp_path / str(os.getpid())).touch()
        os._exit(status)

    with pytest.raises(ChildProcessError, match=r"EXIT\(7\)"):
        list(workers.run([(exit_process, 7)]))
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="Needs process groups")
def test_the_subprocesses_of_a_crashed_worker_end(tmp_path):
    def start_subprocess_and_crash(directory):
        process = subprocess.Popen(["sleep", "120"])
        (directory / str(process.pid)).touch()
        os._exit(1)

    with pytest.raises(ChildProcessError), open_workers(2, own_groups=True) as workers:
        list(workers.run([(start_subprocess_and_crash, tmp_path)]))
    pids = [int(file.name) for file in tmp_path.iterdir()]
    assert len(pids) == 3
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.skipif(sys.platform == "win32", reason="Needs process groups")
def test_subprocesses_and_blocked_workers_end_with_a_killed_parent(tmp_path):
    script = BLOCKED_SCRIPT.replace("open_workers(2)", "open_workers(2, own_groups=True)")
    script = script.replace("    pathlib.Path(", '    os.system("sleep 600 &")\n    pathlib.Path(')
    with start_script(script, tmp_path) as process:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        process.kill()
        assert process.communicate(timeout=60) == ("", "")  # Waits for each process that has the pipes.


def test_workers_use_one_blas_thread(monkeypatch):
    def count_blas_threads(size):
        import threadpoolctl

        np.linalg.inv(np.eye(size))
        return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    with open_workers(1, isolated=True) as workers:
        assert list(workers.run([(count_blas_threads, 2)])) == [{1}]
    assert os.environ["OPENBLAS_NUM_THREADS"] == "2"


def test_an_input_error_keeps_its_type_and_message(workers):
    def reject_value(value):
        raise InputError(f"Invalid {value}.")

    with pytest.raises(InputError, match=r"^Invalid 5\.$"):
        list(workers.run([(reject_value, 5)]))


@pytest.mark.parametrize(
    ("function", "error_name"), [(lambda value: 1 / value, "ZeroDivisionError"), (sys.exit, "SystemExit")]
)
def test_another_exception_keeps_its_traceback(workers, function, error_name):
    with pytest.raises(RuntimeError, match=rf"(?s)Traceback.*{error_name}"):
        list(workers.run([(function, 0)]))


def test_an_unpicklable_function_is_an_input_error(workers):
    lock = threading.Lock()
    with pytest.raises(InputError, match="jobs=1"):
        list(workers.run([(lambda _: lock.locked(), 0)]))


def test_invalid_options_are_rejected():
    with pytest.raises(InputError, match="got -1"), open_workers(-1, isolated=True):
        pass
    with pytest.raises(InputError, match="--scheduler"):
        make_cluster(None, 5)


def test_a_script_without_a_main_guard_runs_once_and_keeps_its_stdout(tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('Imported from the working directory')")
    with start_script(UNGUARDED_SCRIPT, tmp_path) as process:
        assert process.communicate(timeout=60) == ("[-2, 2]\n", "from a worker\n")


@pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX signals")
@pytest.mark.parametrize(
    ("send_signal", "status"),
    [(lambda pid: os.killpg(pid, signal.SIGINT), 130), (lambda pid: os.kill(pid, signal.SIGKILL), -9)],
    ids=["ctrl-c", "kill"],
)
@pytest.mark.parametrize("stage", ["starting", "running"])
def test_workers_end_silently_with_their_parent(tmp_path, send_signal, status, stage):
    script = BLOCKED_SCRIPT
    if status < 0:  # The thread that watches the parent needs the interpreter lock, which trackers release.
        script = script.replace("sum(range(10**14))", "__import__('time').sleep(600)")
    with start_script(script, tmp_path) as process:
        if stage == "starting":  # Two resource trackers, and two workers that have not finished importing.
            wait_until(lambda: len(psutil.Process(process.pid).children()) == 4)
            time.sleep(0.05)
        else:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        pids = [child.pid for child in psutil.Process(process.pid).children()]
        send_signal(process.pid)
        assert (*process.communicate(timeout=60), process.returncode) == ("", "", status)
    wait_until(lambda: not any(map(is_running, pids)))
