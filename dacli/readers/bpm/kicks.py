"""Kicks and orbit archives from a file of any supported format, or from memory."""

import gzip
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dacli.arrays import Arrays, find_changes
from dacli.bpm.kick import Kick
from dacli.bpm.orbit.archive import Archive
from dacli.bpm.preprocessing import drop_filler_channels, group_by_bunch
from dacli.errors import InputError
from dacli.files import is_gzip_file
from dacli.formatting import format_list
from dacli.limits import MIN_KICK_TURNS
from dacli.readers.bpm import acquisitions
from dacli.readers.bpm.archives import find_beam, read_export, read_export_file
from dacli.readers.bpm.arrays import parse_arrays, read_array_file
from dacli.readers.bpm.columns import are_monitor_names, split_by_plane, split_channel_name
from dacli.readers.bpm.content import Channels, Content, InputFile, NotReadingsError, RawArrays, ReadOptions
from dacli.readers.bpm.table_writer import encode_csv
from dacli.readers.bpm.tables import FEATURES_HINT, parse_table, read_table_file
from dacli.readers.table import load_table

type Source = Path | str | pd.DataFrame | NDArray[Any] | Mapping[str, Any] | Sequence[Kick] | tuple[Path, ...]
"""Several paths are the files of one archiver export."""

FORMAT_READERS: Sequence[Callable[[InputFile], Content | None]] = (
    acquisitions.read_sdds,
    acquisitions.read_doros_or_iota,
    read_array_file,
    read_export_file,
    acquisitions.read_superkekb,
    acquisitions.read_tracking_output,
    acquisitions.read_lhc_text,
    read_table_file,
)
"""Tried in order, binary formats first. A reader returns None for another format; the last never does."""


@dataclass(frozen=True, eq=False)
class Recording:
    """The data of one source: either kicks or the planes of an orbit archive."""

    source: Source
    options: ReadOptions
    name: str
    kicks: list[Kick]
    archives: list[Archive]
    notes: list[str]
    omc3_type: str | None
    """omc3's `--tbt_datatype` for the file, or None if omc3 cannot read it as it is."""


def read_kicks(source: Source, options: ReadOptions | None = None, name: str = "") -> list[Kick]:
    """Return one `Kick` for each bunch and plane of `source`.

    Args:
        source: A path; a data frame in any supported table layout; an array of shape (monitors, turns); or
            named arrays such as `{"x": x, "y": y, "names": names}`. The readings may have any unit.
        options: The turn range, the plane, and layout hints.
        name: The source's name in results and messages. By default, the file name.
    """
    recording = read_recording(source, options, name)
    if recording.archives:
        raise InputError(f"{recording.name} is an orbit archive, not a kick. Read it with read_archives.")
    return recording.kicks


def read_archives(source: Source, options: ReadOptions | None = None, name: str = "") -> list[Archive]:
    """Return one `Archive` for each plane of timestamped readings. See `read_kicks` for the parameters."""
    recording = read_recording(source, options, name)
    if recording.kicks:
        raise InputError(f"{recording.name} is not an orbit archive: it has no timestamps ≥ 1 ms apart.")
    return recording.archives


def read_recording(source: Source, options: ReadOptions | None = None, name: str = "") -> Recording:
    """Read `source` as kicks or as an orbit archive, whichever it holds."""
    source, options = Path(source) if isinstance(source, str) else source, options or ReadOptions()
    name = name or get_source_name(source)
    content = _read_content(source, name, options)
    notes = list(content.notes)
    all_channels = content.to_channels(content.arrays)
    if options.kind == "auto" and all_channels and all_channels[0].plane is None:
        _reject_other_signals(all_channels[0].names, content.times is not None, name)
    groups = _assign_planes(all_channels, name, options.plane, notes)
    if not groups:
        raise InputError(f"{name} has no monitor readings.")
    turns = options.turns or slice(None)
    first_turn, turn_count = turns.start or 0, max(group.readings.shape[1] for group in groups)
    if first_turn >= turn_count > 0:
        raise InputError(f"`turns` starts at {first_turn}, but {name} has only {turn_count} turns.")
    if options.kind == "orbit" or (options.kind == "auto" and content.times is not None):
        times = pd.RangeIndex(turn_count, name="sample") if content.times is None else content.times
        has_beam = None if (beam_mask := find_beam(all_channels)) is None else beam_mask[turns]
        archives = [
            Archive(g.names, g.readings[:, turns], times[turns], str(g.plane), name, g.unit, has_beam)
            for g in groups
        ]
        archives = _select_plane(drop_filler_channels(archives, notes), options.plane, name)
        archives = [_add_held_mask(archive, groups, turns) for archive in archives]
        return Recording(source, options, name, [], archives, notes, None)
    groups = [replace(group, readings=group.readings[:, turns]) for group in groups]
    if 0 < len(long_groups := _drop_short_groups(groups)) < len(groups):
        bunches = format_list(sorted({group.bunch for group in groups if group not in long_groups}))
        notes.append(f"{name}: left out, as they last under {MIN_KICK_TURNS} turns: bunches {bunches}.")
    kicks = [_build_kick(group, name, content, first_turn) for group in long_groups or groups]
    if options.plane:  # Single-plane BPMs can only be identified while both planes are present.
        kicks = [kick for planes in group_by_bunch(kicks) for kick in drop_filler_channels(planes, [])]
        kicks = _select_plane(kicks, options.plane, name)
    omc3_type = None if _is_compressed(source) else content.omc3_type
    return Recording(source, options, name, kicks, [], notes, omc3_type)


def get_source_name(source: Source) -> str:
    if isinstance(source, Path | str):
        return Path(source).name
    return (source[0].file if _is_kick_sequence(source) else "") or "data"


def rewrite_recording(recording: Recording, transform: Callable[[list[Kick]], Sequence[Kick]]) -> bytes:
    """Return the recording's file in its original format, with `transform` applied to its kicks.

    `transform` gets all turns, whatever `options.turns` is. A data frame or kicks give CSV; arrays give npz.
    """
    name, options = recording.name, replace(recording.options, turns=None)
    content = _read_content(recording.source, name, options)
    if content.to_bytes is None:
        raise InputError(f"{name} is in a format that dacli cannot write. Omit --write-clean.")
    values = np.concatenate([array.ravel() for array in content.arrays])
    boundaries = np.cumsum([array.size for array in content.arrays])[:-1]

    def to_stored_shapes(flat: NDArray[Any]) -> RawArrays:
        pairs = zip(np.split(flat, boundaries), content.arrays, strict=True)
        return [part.reshape(array.shape) for part, array in pairs]

    def to_groups(arrays: RawArrays) -> list[Channels]:
        return _drop_short_groups(_assign_planes(content.to_channels(arrays), name, options.plane, notes=[]))

    # Converting one-based indices like the readings gives each reading's storage index and sign.
    indices = np.where(np.isnan(values), np.nan, np.arange(1, len(values) + 1))
    old_groups, index_groups = to_groups(content.arrays), to_groups(to_stored_shapes(indices))
    new_kicks = transform([_build_kick(group, name, content) for group in old_groups])
    for old, new, index_group in zip(old_groups, new_kicks, index_groups, strict=True):
        changed = find_changes(old.readings, new.readings) & ~np.isnan(index_group.readings)
        signed_indices = index_group.readings[changed]
        values[np.abs(signed_indices).astype(np.int64) - 1] = np.sign(signed_indices) * new.readings[changed]
    encoded = content.to_bytes(to_stored_shapes(values))
    return gzip.compress(encoded, 6, mtime=0) if _is_compressed(recording.source) else encoded


def _read_content(source: Source, name: str, options: ReadOptions) -> Content:
    if isinstance(source, Path | str):
        file = InputFile(Path(source), name, options)
        return next(content for read in FORMAT_READERS if (content := read(file)))
    if isinstance(source, pd.DataFrame):
        return parse_table(load_table(source), name, options)
    if _is_kick_sequence(source):
        return _convert_kicks(source)
    if isinstance(source, tuple) and isinstance(source[0], Path):
        return read_export(source, name)
    named_arrays = source if isinstance(source, Mapping) else {"readings": source}
    arrays = {str(key): np.asarray(array) for key, array in named_arrays.items()}

    def encode_npz(updates: Arrays) -> bytes:
        texts = {key: array.astype(str) for key, array in arrays.items() if array.dtype.kind == "O"}
        np.savez(stream := io.BytesIO(), allow_pickle=False, **(arrays | texts | updates))
        return stream.getvalue()

    return parse_arrays(arrays, name, options, encode_npz)


def _convert_kicks(kicks: Sequence[Kick]) -> Content:
    def to_channels(arrays: RawArrays) -> list[Channels]:
        pairs = zip(kicks, arrays, strict=True)
        return [Channels(kick.names, array, kick.plane, kick.bunch, kick.unit) for kick, array in pairs]

    def to_bytes(arrays: RawArrays) -> bytes:
        groups = to_channels(arrays)
        frames = {(group.bunch, group.plane): pd.DataFrame(group.readings, group.names) for group in groups}
        return encode_csv(pd.concat(frames, names=["bunch", "plane", "bpm"]).reset_index())

    readings = [np.asarray(kick.readings) for kick in kicks]
    readings = [array.astype(np.result_type(array, "f4"), copy=False) for array in readings]
    return Content(readings, to_channels, to_bytes)


def _reject_other_signals(names: Sequence[str], has_times: bool, name: str) -> None:
    if not are_monitor_names(names, needs_codes=has_times):
        raise NotReadingsError(
            f"{name} has signals that are not named like beam position monitors: {format_list(names, 4)}. "
            "To find their departures from a good period, add --reference GOOD. "
            f"If they are positions, add --kind {'orbit' if has_times else 'kick'}. {FEATURES_HINT}"
        )


def _assign_planes(groups: list[Channels], name: str, plane: str | None, notes: list[str]) -> list[Channels]:
    """Return one group per bunch and plane, and append to `notes`.

    If the data states no plane, it is `options.plane`, or else the one in the file name, or else X.
    """
    splits = [split_by_plane(group, name) for group in groups]
    groups = [group for planes, _ in splits for group in planes]
    if ignored := list(dict.fromkeys(signal for _, signals in splits for signal in signals)):
        notes.append(f"{name}: not judged, as they are not positions: {format_list(ignored, 3)}.")
    lacks_plane = not plane and any(group.plane is None for group in groups)
    if lacks_plane and split_channel_name(Path(name).name)[1] == "Y":
        plane = "Y"
        notes.append(f"{name} was read as plane Y, by its name. To change that, add --plane X.")
    return [replace(group, plane=group.plane or plane or "X") for group in groups]


def _select_plane[Plane: (Kick, Archive)](planes: list[Plane], plane: str | None, name: str) -> list[Plane]:
    if not (selected := [item for item in planes if plane in (None, item.plane)]):
        raise InputError(f"--plane is {plane}, but {name} holds only the other plane. Omit --plane.")
    return selected


def _drop_short_groups(groups: list[Channels]) -> list[Channels]:
    return [group for group in groups if group.readings.shape[1] >= MIN_KICK_TURNS]


def _add_held_mask(archive: Archive, groups: list[Channels], samples: slice) -> Archive:
    """Match by name, as `archive` may have lost its filler channels."""
    group = next(g for g in groups if g.plane == archive.plane and set(archive.names) <= set(g.names))
    rows = pd.Index(group.names).get_indexer(archive.names)
    return archive if group.is_held is None else replace(archive, is_held=group.is_held[rows, samples])


def _build_kick(group: Channels, name: str, content: Content, first_turn: int = 0) -> Kick:
    has_contiguous_turns = group.readings.strides[1] == group.readings.itemsize
    readings = group.readings if has_contiguous_turns else group.readings.copy()
    plane, is_assumed = str(group.plane), content.is_layout_assumed
    return Kick(group.names, readings, plane, group.bunch, name, first_turn, is_assumed, group.unit)


def _is_kick_sequence(source: object) -> TypeGuard[Sequence[Kick]]:
    return isinstance(source, list | tuple) and bool(source) and all(isinstance(k, Kick) for k in source)


def _is_compressed(source: Source) -> bool:
    return isinstance(source, Path) and is_gzip_file(source)
