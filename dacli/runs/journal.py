"""The journal of a long run: a header line, then one line of JSON for each finished unit of work."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from dacli.config.fields import flatten_values
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.runs.directory import JOURNAL_FILE, RunDirectory
from dacli.runs.migrations import migrate_journal_entry, migrate_journal_spec
from dacli.runs.summary import read_summary


@dataclass(frozen=True)
class JournalHeader:
    """The config and the input that the entries of a journal belong to."""

    spec: dict[str, Any]
    inputs: Mapping[str, str]
    """The hash of each file that the run has read."""
    fixed_keys: Sequence[str] = ()
    """Dotted keys or sections that a resumed run must keep."""

    def check_resumable_from(self, previous: JournalHeader) -> None:
        if list(previous.inputs.values()) != list(self.inputs.values()):
            changed_digests = set(previous.inputs.values()) ^ set(self.inputs.values())
            files = (*previous.inputs.items(), *self.inputs.items())
            changed = sorted({name for name, digest in files if digest in changed_digests} or self.inputs)
            raise InputError(
                f"The data has changed since the run began: {format_list(changed, max_count=3)}. "
                "Its finished work no longer applies, so start a new run."
            )
        for key in self.fixed_keys:
            if self._get_values(key) != previous._get_values(key):
                raise InputError(f"A resumed run keeps its own '{key}'. Leave that out, or start a new run.")

    def _get_values(self, key: str) -> list[tuple[str, Any]]:
        """Return the values at or below `key`. None counts as absent, as is a key newer than the journal."""
        items = flatten_values(self.spec).items()
        return [item for item in items if f"{item[0]}.".startswith(f"{key}.") and item[1] is not None]


def start_journal(directory: RunDirectory, header: JournalHeader) -> None:
    """Rewrite the journal with `header`. Keep its entries, except a line that a crash truncated."""
    entries = read_entries(directory)
    with directory.open_atomic(JOURNAL_FILE) as stream:
        _write_lines(stream, [{"spec": header.spec, "inputs": header.inputs}, *entries])


def append_entry(directory: RunDirectory, entry: Any) -> None:
    with (directory.path / JOURNAL_FILE).open("ab") as stream:
        _write_lines(stream, [entry])


def read_entries(directory: RunDirectory) -> list[Any]:
    file, entries = directory.path / JOURNAL_FILE, []
    for line in file.read_bytes().split(b"\n")[1:] if file.exists() else ():
        with suppress(ValueError):  # The work of a truncated line is done again.
            entries.append(migrate_journal_entry(json.loads(line)))
    return entries


def read_header(directory: Path) -> JournalHeader:
    read_summary(directory)
    if not (directory / JOURNAL_FILE).is_file():
        raise InputError(f"{directory} has no {JOURNAL_FILE}, so it holds no search or tracking to resume.")
    try:
        with (directory / JOURNAL_FILE).open("rb") as stream:
            header = JournalHeader(**json.loads(stream.readline()))
        return replace(header, spec=migrate_journal_spec(header.spec))
    except (ValueError, TypeError) as error:
        raise InputError(f"{directory / JOURNAL_FILE} is damaged, so the run cannot be resumed.") from error


def _write_lines(stream: BinaryIO, entries: list[Any]) -> None:
    stream.writelines(json.dumps(entry, separators=(",", ":")).encode() + b"\n" for entry in entries)
    stream.flush()
    os.fsync(stream.fileno())
