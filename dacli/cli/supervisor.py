"""Prompt termination on SIGINT or SIGTERM, whatever the command is doing.

Python runs a signal handler only between bytecodes, and one call into a C library can take minutes. So on
Linux the command runs in a child process. Its parent forwards signals, and kills it after a grace period.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from dacli.processes import get_active_directory

INTERRUPTED_STATUS = 130
_GRACE_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1
_SHOW_CURSOR = "\x1b[?25h"


@contextmanager
def supervise_process() -> Iterator[None]:
    """Turn the first signal into a KeyboardInterrupt, after which nothing prints a traceback."""
    stop_signals = {
        number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN
    }
    received_signals: list[int] = []

    def handle_signal(number: int, frame: object) -> None:
        received_signals.append(number)
        if len(received_signals) == 1:  # Ctrl-C arrives twice: from the terminal and from the parent.
            sys.unraisablehook = lambda _: None
            raise KeyboardInterrupt

    try:
        for number in stop_signals:
            signal.signal(number, handle_signal)
        if sys.platform == "linux":
            _fork_worker(stop_signals)
        yield
    except Exception, KeyboardInterrupt:  # An import that is interrupted may raise anything.
        if not received_signals:
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED_STATUS)
    finally:
        received_signals.append(0)  # Ignore signals from here on: the command has finished.


def _fork_worker(stop_signals: set[signal.Signals]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*stop_signals, signal.SIGCHLD})
    parent_pid = os.getpid()
    if child_pid := os.fork():
        _wait_for_child(child_pid, stop_signals)
    # Have Linux kill the child when its parent ends, even by `kill -9`.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _wait_for_child(child_pid: int, stop_signals: set[signal.Signals]) -> NoReturn:
    awaited_signals, deadline = {*stop_signals, signal.SIGCHLD}, None
    while not (wait_result := os.waitpid(child_pid, os.WNOHANG))[0]:
        if deadline is None:
            if (number := signal.sigwait(awaited_signals)) in stop_signals:
                os.kill(child_pid, number)
                deadline = time.monotonic() + _GRACE_SECONDS
        elif not signal.sigtimedwait({signal.SIGCHLD}, max(deadline - time.monotonic(), 0.01)):
            os.kill(child_pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(wait_result[1])
    if deadline and status:
        _report_exit("Interrupted." if status < 0 else "", status="interrupted")
        status = INTERRUPTED_STATUS
    elif status < 0:
        cause = "Most likely it ran out of memory." if -status == signal.SIGKILL else ""
        error = f"The system killed dacli ({signal.strsignal(-status)}). {cause}".strip()
        _report_exit(f"Error: {error}", status="failed", error=error)
        status = 128 - status
    os._exit(status)


def _report_exit(message: str, **fields: str) -> None:
    """Print `message` and add `fields` to summary.json, for a child that was killed before it could."""
    from dacli.runs.summary import mark_unfinished

    with suppress(OSError, ValueError):
        if directory := get_active_directory():
            mark_unfinished(directory, fields)
        if message:
            start = f"{_SHOW_CURSOR}\n" if sys.stderr.isatty() else ""
            location = f"\nThe unfinished run is in {directory}" if directory else ""
            print(f"{start}{message}{location}", file=sys.stderr, flush=True)
