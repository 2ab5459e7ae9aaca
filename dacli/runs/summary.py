"""summary.json: the status, metrics, package versions and input hashes of a run."""

import hashlib
import io
import json
import math
import os
import platform
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dacli.errors import InputError
from dacli.runs.directory import SUMMARY_FILE, RunDirectory
from dacli.runs.migrations import check_format_version

RECORD_KEYS = (
    *("format_version", "status", "error", "task", "folder", "started"),
    *("verdict", "notes", "seconds", "versions", "inputs"),
)
"""The keys that describe the run. All others are its metrics."""

_MAX_FOREGROUND_BYTES, _BLOCK_BYTES = 1 << 27, 1 << 22
_PACKAGES = (
    *("dacli", "numpy", "scipy", "pandas", "sklearn", "pydantic", "pyarrow", "matplotlib"),
    *("joblib", "distributed", "numba", "xtrack", "turn_by_turn", "tfs"),
)


def format_json(value: Any, indent: int | None = 2) -> str:
    """Return strict JSON, in which numpy values are plain ones, and NaN and infinity are null."""
    return json.dumps(_to_plain_value(value), indent=indent)


def read_summary(directory: Path) -> dict[str, Any]:
    path = directory / SUMMARY_FILE
    if not path.is_file():
        raise InputError(f"{directory} is not a run directory: it has no {SUMMARY_FILE}.")
    try:
        summary = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    check_format_version(summary.get("format_version"), directory)
    return summary


def read_status(directory: Path) -> str | None:
    """Return the status of the run in `directory`, or None if it has no summary."""
    return read_summary(directory).get("status") if (directory / SUMMARY_FILE).exists() else None


def mark_unfinished(directory: Path, fields: Mapping[str, str]) -> None:
    """Add `fields` to the summary of a run whose process was killed."""
    RunDirectory(directory).release_space()
    if (summary := read_summary(directory))["status"] != "finished":
        RunDirectory(directory).write_file(SUMMARY_FILE, json.dumps({**summary, **fields}, indent=2) + "\n")


class InputHashes:
    """The SHA-256 of each input file. A large input is hashed in a thread, while the run computes."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._hashes: dict[str, str] = {}
        self._error: OSError | None = None
        pending = deque(dict.fromkeys(map(str, files)))
        self._hash_files(pending, _MAX_FOREGROUND_BYTES)
        self._thread = threading.Thread(target=self._hash_files, args=(pending,), daemon=True)
        if pending:
            self._thread.start()

    def get_finished_hashes(self) -> dict[str, str]:
        return self._hashes.copy()

    def wait_for_hashes(self) -> dict[str, str]:
        if self._thread.is_alive():
            self._thread.join()
        if self._error:
            raise self._error
        return self._hashes

    def _hash_files(self, pending: deque[str], max_bytes: float = math.inf) -> None:
        try:
            while pending:
                with io.FileIO(pending[0]) as stream:
                    size = os.fstat(stream.fileno()).st_size
                    if (max_bytes := max_bytes - size) < 0:
                        return
                    digest = hashlib.sha256()
                    while block := stream.read(min(size, _BLOCK_BYTES)):
                        digest.update(block)
                self._hashes[pending.popleft()] = f"sha256:{digest.hexdigest()}"
        except OSError as error:
            self._error = error


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that this run has imported."""
    versions = {name: str(sys.modules[name].__version__) for name in _PACKAGES if name in sys.modules}
    return {"python": platform.python_version()} | versions


def _to_plain_value(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
