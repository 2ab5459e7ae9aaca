"""The input of a run: kicks or orbit archives from any number of sources, or a table of features."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dacli.arrays import Bools
from dacli.bpm.kick import Kick
from dacli.bpm.optics import Optics
from dacli.bpm.orbit.archive import Archive
from dacli.bpm.preprocessing import resolve_planes
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.parallel.threads import map_threads
from dacli.progress import track_progress
from dacli.readers.archivers.sources import find_files, get_export_name, is_export
from dacli.readers.bpm.content import NotReadingsError, ReadOptions
from dacli.readers.bpm.kicks import Recording, get_source_name, read_recording
from dacli.readers.bpm.lists import HEALTHY, UNSURE, read_known_bad, read_labels, read_row_labels
from dacli.readers.bpm.twiss import read_optics
from dacli.readers.samples import Samples, read_samples
from dacli.tasks.bpm.config import AnomaliesConfig
from dacli.unsupervised.settings import Detector

# The files that dacli and omc3 write into a directory of kicks.
_IGNORED_PATTERNS = (
    *("*.bad_bpms_?", "*.lin?", "*.amps?", "*.freqs?", "*labels*", "*twiss*"),
    *("anomalies.csv", "failures.csv", "trade_off.csv"),
)
_SIDE_INPUTS = "optics", "known_bad", "labels"
_MIN_THREADED_BYTES = 2_000_000
"""On less data, Python code dominates, and threads only wait for each other."""


class Labels:
    """The label of each channel of all kicks, or of each row of a feature table. Some may be unsure."""

    def __init__(self, values: Iterable[str]) -> None:
        self.values = np.array(list(values))
        self.is_faulty, self.is_healthy = ~np.isin(self.values, (HEALTHY, UNSURE)), self.values == HEALTHY

    def count_errors(self, flagged: Bools) -> dict[str, int]:
        """Return the numbers of false negatives and false positives."""
        return {"missed": int(self.is_faulty[~flagged].sum()), "removed": int(self.is_healthy[flagged].sum())}


@dataclass(frozen=True)
class BpmData:
    """Either `kicks` or `archives` is empty."""

    recordings: Sequence[Recording]
    kicks: Sequence[Kick]
    """With their planes resolved, unlike those of `recordings`."""
    archives: Sequence[Archive]
    optics: Optics | None
    known_bad: Mapping[str, set[str]]
    labels: Labels | None
    notes: Sequence[str]
    files: Sequence[Path]


@dataclass(frozen=True)
class FeatureData:
    samples: Samples
    labels: Labels | None
    files: Sequence[Path]


def load_data(config: AnomaliesConfig, in_memory: InMemory, jobs: int) -> BpmData | FeatureData:
    """`optics`, `known_bad` and `labels` are each a path in `config`, an object in memory, or None."""
    optics, known_bad, labels = (in_memory.get(key, getattr(config, key)) for key in _SIDE_INPUTS)
    extra_files = [path for key in _SIDE_INPUTS if (path := getattr(config, key))]
    source, data = config.data, config.data.get_input(in_memory)
    if source.kind == "features":
        if config.write_clean or optics is not None or known_bad is not None:
            raise InputError("`optics`, `known_bad` and `write_clean` do not apply to --kind features.")
        samples = read_samples(data, source.columns, source.labels, source.array, source.shape)
        labels = None if labels is None else Labels(read_row_labels(labels, len(samples.values)))
        return FeatureData(samples, labels, [*samples.files, *extra_files])
    options = ReadOptions(
        source.turn_range, source.columns, source.monitors, source.doros, source.plane, source.kind
    )
    recordings, notes = _read_sources(data, options, extra_files, jobs)
    kicks = [kick for recording in recordings for kick in recording.kicks]
    archives = [archive for recording in recordings for archive in recording.archives]
    if kicks and archives:
        raise InputError(f"{archives[0].file} is an archive and {kicks[0].file} a kick. Run them separately.")
    if archives and (config.write_clean or labels is not None or config.model != Detector()):
        raise InputError(
            f"{archives[0].file} is an orbit archive, by its timestamps. Omit --write-clean, --labels, "
            "--method, --contamination and --threshold, which apply only to kicks."
        )
    names = list(dict.fromkeys(name for plane in kicks or archives for name in plane.names))
    kicks, plane_notes = resolve_planes(kicks)
    if optics is not None and not isinstance(optics, Optics):
        optics = read_optics(optics)
    if optics and (optics.find_indices(names) < 0).all():
        raise InputError(
            f"`optics` ({config.optics or 'in memory'}) has none of the data's monitors: it has "
            f"{format_list(optics.names, 3)}, and the data has {format_list(names, 3)}. "
            "Use the model of this ring and beam."
        )
    known_bad = {} if known_bad is None else read_known_bad(known_bad, names)
    labels = None if labels is None else Labels(chain(*read_labels(labels, kicks)))
    notes += [*_deduplicate_notes(recordings), *plane_notes]
    files = [path for recording in recordings for path in _get_paths(recording)]
    return BpmData(recordings, kicks, archives, optics, known_bad, labels, notes, files + extra_files)


def _read_sources(
    data: Any, options: ReadOptions, excluded: Collection[Path], jobs: int
) -> tuple[list[Recording], list[str]]:
    """Return the recordings, and notes. Directories and globs expand without the files in `excluded`."""
    sources = list(data) if isinstance(data, list | tuple) else [data]
    if not all(isinstance(item, Path | str) for item in sources):
        return _read_objects(sources, options), []
    requested = list(map(Path, sources))
    candidates = find_files(requested)
    ignored = {path for path in candidates if path in excluded or any(map(path.match, _IGNORED_PATTERNS))}
    paths = [path for path in candidates if path in requested or path not in ignored] or candidates
    exports = tuple(filter(is_export, paths))  # Their channels form one archive.
    recordings = [read_recording(exports, options, get_export_name(exports))] if exports else []
    paths = [path for path in paths if path not in exports]
    has_duplicate_names = len({path.name for path in paths}) < len(paths)
    root = os.path.commonpath([path.absolute().parent for path in paths or exports])

    def read_file(path: Path) -> Recording | NotReadingsError:
        name = path.absolute().relative_to(root).as_posix() if has_duplicate_names else path.name
        try:
            return read_recording(path, options, name)
        except NotReadingsError as error:
            return error

    jobs = limit_jobs(jobs, sum(path.stat().st_size for path in paths))
    results = dict(zip(paths, map_with_progress(read_file, paths, jobs, "Reading"), strict=True))
    recordings += [result for result in results.values() if isinstance(result, Recording)]
    errors = {path.name: result for path, result in results.items() if isinstance(result, InputError)}
    if not recordings:
        raise next(iter(errors.values()))
    notes = [f"Passed over, as they hold no readings: {format_list(list(errors))}."] if errors else []
    strays = [item for item in recordings if item.archives and set(_get_paths(item)).isdisjoint(requested)]
    if strays and any(recording.kicks for recording in recordings):
        notes.append(f"Passed over, as they are orbit archives: {format_list([s.name for s in strays])}.")
        recordings = [recording for recording in recordings if recording not in strays]
    return recordings, notes


def _get_paths(recording: Recording) -> list[Path]:
    sources = recording.source if isinstance(recording.source, tuple) else [recording.source]
    return [source for source in sources if isinstance(source, Path)]


def _read_objects(sources: Sequence[Any], options: ReadOptions) -> list[Recording]:
    """Read data in memory. Consecutive kicks form one recording until a plane and bunch repeats."""
    groups: list[Any] = []
    for source in sources:
        current = groups[-1] if groups and isinstance(groups[-1], list) else []
        if not isinstance(source, Kick):
            groups.append(source)
        elif current and all(kick.file == source.file and kick.title != source.title for kick in current):
            current.append(source)
        else:
            groups.append([source])
    names = [get_source_name(group) for group in groups]
    if len(set(names)) < len(names):
        names = [f"{name} {number}" for number, name in enumerate(names, 1)]
    return [read_recording(group, options, name) for group, name in zip(groups, names, strict=True)]


def _deduplicate_notes(recordings: Sequence[Recording]) -> list[str]:
    """Return the recordings' notes, with only the first of those that differ in nothing but the file name."""
    notes = [note for recording in recordings for note in recording.notes]
    first_notes = {note.replace(item.name, ""): note for item in reversed(recordings) for note in item.notes}
    unique_notes = [note for note in notes if note in first_notes.values()]
    if omitted_count := len(notes) - len(first_notes):
        unique_notes.append(f"Other files have {omitted_count} more such notes.")
    return unique_notes


def limit_jobs(jobs: int, byte_count: int) -> int:
    """Return the number of threads to use on `byte_count` bytes of data."""
    return jobs if byte_count >= _MIN_THREADED_BYTES else 1


def map_with_progress[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item], jobs: int, description: str
) -> list[Value]:
    """Map on threads: numpy and pandas release the interpreter lock, and processes would copy the data."""
    return list(track_progress(map_threads(function, items, jobs), description, len(items)))
