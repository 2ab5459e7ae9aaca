"""Setup of the processes that dacli owns: the command and its workers."""

import atexit
import gc
import mmap
import os
import signal
import threading
import time
from pathlib import Path

_active_directory = mmap.mmap(-1, 8192)
"""Memory that a forked child shares with its parent."""


def reduce_gc_frequency() -> None:
    """Collect rarely, and not at exit: scanning the objects of imports takes a fifth of a short run."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def start_worker(parent_pid: int) -> None:
    """Ignore SIGINT in this worker, and exit when the parent does, even if that is killed."""

    def wait_for_parent_exit() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    reduce_gc_frequency()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def get_core_count() -> int:
    """Return the number of cores available to this process, which a batch system can restrict."""
    return os.process_cpu_count() or 1


def set_active_directory(directory: Path) -> None:
    """Tell the supervising process which run directory to mark if this process is killed."""
    _active_directory[:] = os.fsencode(directory).ljust(len(_active_directory), b"\0")


def get_active_directory() -> Path | None:
    name = _active_directory[:].rstrip(b"\0")
    return Path(os.fsdecode(name)) if name else None
