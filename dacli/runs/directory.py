"""The run directory: its creation, its file names, and atomic writes into it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from dacli.errors import InputError
from dacli.processes import set_active_directory

if TYPE_CHECKING:
    import pandas as pd

RUNS_DIRECTORY = Path("runs")
SUMMARY_FILE = "summary.json"
CONFIG_FILE = "config.yaml"
BEST_SPEC_FILE = "best.yaml"
MODEL_FILE = "model.npz"
JOURNAL_FILE = "journal.jsonl"
REPORT_FILE = "report.html"

_MARKER_FILE = ".running"
_LOCK_FILE = ".lock"
_RESERVED_BYTES = 65_536


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def create_at(cls, path: Path) -> RunDirectory:
        """Create `path`, or take it if it is empty."""
        with _wrap_creation_errors(path):
            check_directory_unused(path)
            path.mkdir(parents=True, exist_ok=True)
            (path / _MARKER_FILE).touch(exist_ok=False)  # Resolves a race between two runs for one path.
        return cls(path)

    @classmethod
    def create_timestamped(cls, name: str) -> RunDirectory:
        """Create a directory under runs/, named after the current time and `name`."""
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^\w.-]+', '-', name)[:60]}"
        candidates = (RUNS_DIRECTORY / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
        with _wrap_creation_errors(RUNS_DIRECTORY):
            RUNS_DIRECTORY.mkdir(exist_ok=True)
            while True:
                with suppress(FileExistsError):
                    (path := next(candidates)).mkdir()
                    return cls(path)

    def reserve_space(self) -> None:
        """Reserve disk space for the final summary, so that even a full disk can be reported."""
        set_active_directory(self.path)
        self.write_file(_MARKER_FILE, bytes(_RESERVED_BYTES))

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Keep other runs out of the directory. The system frees the lock even after `kill -9`."""
        from filelock import FileLock, Timeout

        try:
            lock = FileLock(self.path / _LOCK_FILE, blocking=False).acquire()
        except Timeout as error:
            raise InputError(f"{self.path} is locked by another run. Wait for it, or stop it.") from error
        with lock:
            yield

    def release_space(self) -> None:
        (self.path / _MARKER_FILE).unlink(missing_ok=True)

    def write_file(self, name: str, content: pd.DataFrame | str | bytes) -> None:
        with self.open_atomic(name) as stream:
            if isinstance(content, str):
                stream.write(content.encode("utf-8", errors="replace"))
            elif isinstance(content, bytes):
                stream.write(content)
            elif name.endswith(".parquet"):
                content.to_parquet(stream, index=False, compression="zstd")
            else:
                from dacli.runs.csv_writer import write_csv  # Lazy, as the supervisor must exit promptly.

                write_csv(content, stream)

    @contextmanager
    def open_atomic(self, name: str) -> Iterator[BinaryIO]:
        """Open a stream for the file `name`, which appears complete or not at all."""
        target = self.path / name
        temporary_file = target.with_name(".partial")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with temporary_file.open("wb") as stream:
                yield stream
            temporary_file.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), str(target)) from error
        finally:
            temporary_file.unlink(missing_ok=True)


def check_directory_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        problem = "is not empty, and dacli overwrites nothing" if path.is_dir() else "is a file"
        raise InputError(f"--out {path} {problem}. Name a new or empty directory.")


@contextmanager
def _wrap_creation_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Name another with --out."
        raise InputError(f"Cannot create the run directory {path}: {error.strerror}. {fix}") from error
