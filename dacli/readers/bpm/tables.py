"""BPM data in a table: one column per BPM, one row per BPM, or one row per BPM and turn (a long table)."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import Floats, Ints
from dacli.bpm.kick import PLANES, Kick
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.limits import MAX_READINGS, MIN_KICK_TURNS
from dacli.readers.archivers.history import (
    History,
    has_numbers,
    parse_long_table,
    parse_values,
    parse_wide_table,
)
from dacli.readers.bpm import columns
from dacli.readers.bpm.archives import PlaneHistories, convert_histories
from dacli.readers.bpm.columns import METADATA_ROLES, Roles, get_plane, get_role
from dacli.readers.bpm.content import Channels, Content, InputFile, NotReadingsError, RawArrays, ReadOptions
from dacli.readers.bpm.table_writer import CellUpdates, encode_table_file
from dacli.readers.cells import is_number
from dacli.readers.table import find_column, read_table
from dacli.readers.timestamps import find_row_times, is_orbit_archive, parse_timestamps
from dacli.readers.units import parse_position_unit

FEATURES_HINT = "For a table of features, with one row per sample, add --kind features."


def read_table_file(file: InputFile) -> Content:
    """Read any file as a table. A failure on mostly non-numeric text is a `NotReadingsError`."""
    head = file.text_head
    tokens = re.split(r"[\s,;|]+", head[len(head) // 2 :])[:1000]
    is_prose = bool(head) and (2 * sum(map(is_number, tokens)) < len(tokens) or len(tokens) < MIN_KICK_TURNS)
    try:
        table = read_table(file.path, MAX_READINGS)
        content = parse_table(table, file.name, file.options, file.path)
        if is_prose and max(table.shape) < MIN_KICK_TURNS:
            raise InputError(f"{file.name} has {len(table)} turns; the minimum is {MIN_KICK_TURNS}.")
    except InputError as error:
        raise (NotReadingsError(str(error)) if is_prose else error) from None
    return content


def build_kick_table(kicks: Sequence[Kick]) -> pd.DataFrame:
    """Return a table with one row per channel: `bpm`, `plane`, then one column per turn."""
    planes = [pd.DataFrame(kick.readings, kick.names) for kick in kicks]
    table = pd.concat(planes, keys=[kick.plane for kick in kicks]).swaplevel()
    return table.reset_index(names=["bpm", "plane"])


def parse_table(stored: pd.DataFrame, file: str, options: ReadOptions, path: Path | None = None) -> Content:
    """Detect the layout of `stored`, which was read from `path`. Without a `path` it is encoded as CSV."""
    table = _promote_header_row(stored)
    labels = {
        label: f"{label} [{unit.strip('[]()')}]" for label, unit in stored.attrs.get("units", {}).items()
    }
    if renames := {old: new for old, new in labels.items() if parse_position_unit(new) or get_role(old)}:
        table = table.rename(columns=renames)
    roles = columns.find_roles(table, options.columns, file)
    if any(role in roles and table[roles[role]].hasnans for role in ("turn", "time")):
        table = table.dropna(how="all")
    notes: list[str] = []
    times = None
    if "turn" not in roles:
        label, times = find_row_times(table, roles.get("time"), roles.get("date"), file, notes)
        roles = roles if times is None else {**roles, "time": label}
        roles = {**_infer_leading_roles(table, roles), **roles}
    parser = _LayoutParser(table, roles, file, times is not None, partial(encode_table_file, path, stored))
    if times is not None and (planes := parser.find_histories(times, options, notes)):
        return convert_histories(planes, file, notes)
    content = parser.parse_readings(options)
    if "turn" in roles and (stride := columns.find_turn_stride(table[roles["turn"]], file)) > 1:
        note = f"{file} has one turn in {stride}, so a tune q is aliased: Q = (integer ± q) / {stride}."
        return replace(content, notes=[*content.notes, note])
    return content


@dataclass(frozen=True)
class _LayoutParser:
    """Converts a table whose columns have known roles."""

    table: pd.DataFrame
    roles: Roles
    file: str
    has_times: bool
    encode: Callable[[CellUpdates], bytes]

    def find_histories(self, times: pd.Index, options: ReadOptions, notes: list[str]) -> list[PlaneHistories]:
        """Return the histories of each plane if the rows at `times` are an orbit archive, or else nothing."""
        is_archive = options.kind == "orbit" or (options.kind == "auto" and is_orbit_archive(times))
        if not is_archive or options.monitors == "rows":
            return []
        if "bpm" in self.roles:
            return self._split_long_histories(times, notes)
        planes, labels = [], self._find_bpm_columns()
        for _, plane, rows in self._group_rows():
            histories = parse_wide_table(self.table.iloc[rows], times[rows], labels, self.file, notes)
            pairs = zip(histories, _format_bpm_names(labels), strict=True)
            planes.append((plane, [replace(history, name=name, unit="") for history, name in pairs]))
        readings = np.array([h.values for h in histories]) if histories[0].is_table_column else None
        return planes if options.kind == "orbit" or is_orbit_archive(times[rows], readings) else []

    def _split_long_histories(self, times: pd.Index, notes: list[str]) -> list[PlaneHistories]:
        def parse_column(label: Hashable, rows: Ints | slice) -> list[History]:
            table = self.table.iloc[rows]
            return parse_long_table(table, times[rows], self.roles["bpm"], label, self.file, notes)

        roles = self._list_reading_roles()
        groups = product(self._group_rows(), roles)
        planes = [
            (get_plane(role) or plane, parse_column(self.roles[role], rows))
            for (_, plane, rows), role in groups
        ]
        if len(roles) > 1:  # A BPM with readings only in the other column is a single-plane BPM.
            working = {h.name for _, histories in planes for h in histories if np.isfinite(h.values).any()}
            for _, histories in planes:
                histories[:] = [h for h in histories if h.name not in working or np.isfinite(h.values).any()]
        if planes and (label := find_column(self.table, "sum", "intensity")):
            planes[0][1].extend(replace(h, name=f"{h.name}:sum") for h in parse_column(label, slice(None)))
        return planes

    def parse_readings(self, options: ReadOptions) -> Content:
        """Return the content of a table that does not consist of histories."""
        table, roles = self.table, self.roles
        if "bpm" in roles and "turn" in roles:
            return self._parse_long_layout()
        if "bpm" in roles or options.monitors == "rows":
            return self._parse_row_layout()
        has_axis = "turn" in roles or self.has_times or options.monitors
        if not has_axis and {str(label).isdecimal() for label in table if label not in roles.values()} == {
            True
        }:
            raise InputError(
                f"{self.file} has {len(table)} × {table.shape[1]} numbers and no monitor names. Add names, "
                f"or give the monitor axis: data.monitors=columns or data.monitors=rows. {FEATURES_HINT}"
            )
        is_explicit = has_axis or options.kind != "auto" or "plane" in roles
        return replace(self._parse_column_layout(), is_layout_assumed=not is_explicit)

    def _parse_row_layout(self) -> Content:
        """Read one row per BPM. The columns are turns, or the times of an orbit archive."""
        table, file, notes = self.table, self.file, list[str]()
        texts = table.select_dtypes(exclude="number").astype("string")
        labels = [label for label in self._list_non_key_columns() if get_role(label) not in METADATA_ROLES]
        labels = [label for label in labels if label not in texts or has_numbers(texts[label])]
        if len(labels) < MIN_KICK_TURNS:
            raise InputError(
                f"{file} seems to have one row per monitor, but only {len(labels)} reading columns; the "
                f"minimum is {MIN_KICK_TURNS}. A long table needs the header bpm, turn, x, y. {FEATURES_HINT}"
            )
        name_cells = table[self.roles["bpm"]] if "bpm" in self.roles else pd.Series(range(1, len(table) + 1))
        bpms, names = columns.parse_bpm_names(name_cells, file)
        groups = [([names[bpm] for bpm in bpms[rows]], rows, p, b) for b, p, rows in self._group_rows()]

        def to_channels(arrays: RawArrays) -> list[Channels]:
            return [Channels(names, arrays[0][rows], plane, bunch) for names, rows, plane, bunch in groups]

        times = _parse_header_times(pd.Series(map(str, labels)), file, notes)
        if times is not None and is_orbit_archive(times):
            cells = table[labels].iloc[:, times.argsort(kind="stable")]
            cells = cells.apply(parse_values, args=(None, file, notes))
            return replace(self._build_content(cells, to_channels), times=times.sort_values(), notes=notes)
        # A lexical sort may have put `turn_10` before `turn_2`.
        turns = {label: int(m[1]) for label in labels if (m := re.fullmatch(r"\D*(\d{1,15})", str(label)))}
        labels = sorted(labels, key=turns.__getitem__) if len(turns) == len(labels) else labels
        return self._build_content(table[labels], to_channels)

    def _parse_column_layout(self) -> Content:
        """Read one column per BPM and one row per turn."""
        labels = self._find_bpm_columns()

        def to_channels(arrays: RawArrays) -> list[Channels]:
            groups = []
            for bunch, plane, rows in self._group_rows():
                turns = self._parse_turns(rows) if "turn" in self.roles else rows.argsort()
                if np.bincount(turns).max() > 1:
                    raise InputError(
                        f"{self.file} has a repeated turn. Use one file per kick, or add a `plane` or "
                        "`bunch` column. A long table needs a `bpm` column."
                    )
                readings = np.full((len(labels), turns.max() + 1), np.nan)
                readings[:, turns] = arrays[0][rows].T
                groups.append(Channels(_format_bpm_names(labels), readings, plane, bunch))
            return groups

        return self._build_content(self.table[labels], to_channels)

    def _parse_long_layout(self) -> Content:
        """Read one row per BPM and turn."""
        table, file = self.table, self.file
        if not (roles := self._list_reading_roles()):
            raise InputError(
                f"{file} has no readings among its columns {format_list(list(table.columns))}. "
                "Name the reading columns x and y, or set data.columns."
            )
        bpms, names = columns.parse_bpm_names(table[self.roles["bpm"]], file)
        turns, groups = self._parse_turns(slice(None)), self._group_rows(by_plane=roles == ["value"])
        cell_count = len(names) * (int(turns.max()) + 1) * len({bunch for bunch, *_ in groups})
        if cell_count > min(MAX_READINGS, 20 * len(table)):
            raise InputError(f"{file} has {len(table):,} rows, but BPMs × turns × bunches is {cell_count:,}.")

        def to_channels(arrays: RawArrays) -> list[Channels]:
            # A BPM with readings only in the other plane's column is a single-plane BPM.
            has_plane = np.array([np.bincount(bpms, ~np.isnan(values)) > 0 for values in arrays[0].T])
            has_plane |= ~has_plane.any(axis=0) | ("plane" in self.roles)
            channels = []
            for (bunch, plane, group_rows), (index, role) in product(groups, enumerate(roles)):
                if len(rows := group_rows[has_plane[index][bpms[group_rows]]]):
                    pivoted = _pivot_readings(bpms[rows], turns[rows], arrays[0][rows, index], names, file)
                    unit = parse_position_unit(self.roles[role])
                    channels.append(Channels(*pivoted, get_plane(role) or plane, bunch, unit))
            return channels

        return self._build_content(table[[self.roles[role] for role in roles]], to_channels)

    def _build_content(
        self, cells: pd.DataFrame, to_channels: Callable[[RawArrays], list[Channels]]
    ) -> Content:
        """Return the content whose one array is `cells`, the table's columns of readings."""
        readings = columns.parse_floats(cells, self.file)
        indices = cells.index.to_numpy(), self.table.columns.get_indexer(cells.columns)

        def to_bytes(arrays: RawArrays) -> bytes:
            return self.encode(CellUpdates.from_changes(readings, arrays[0], *indices))

        return Content([readings], to_channels, to_bytes)

    def _list_reading_roles(self) -> list[str]:
        return [role for role in "xy" if role in self.roles] or [*self.roles.keys() & {"value"}]

    def _list_non_key_columns(self) -> list[Hashable]:
        keys = {self.roles[role] for role in ("bpm", "turn", "plane", "bunch") if role in self.roles}
        return [label for label in self.table.columns if label not in keys]

    def _find_bpm_columns(self) -> list[Hashable]:
        def is_metadata(label: Hashable) -> bool:
            if self.has_times and label == self.roles["time"]:
                return True
            if get_role(label) in METADATA_ROLES:  # A numeric column named T or S may still be a BPM.
                column = self.table[label]
                return column.dtype.kind not in "iuf" or len(str(label)) > 1 or column.is_monotonic_increasing
            # Archives have text columns, such as the machine mode, under arbitrary names.
            return self.has_times and not has_numbers(self.table[label])

        labels = [label for label in self._list_non_key_columns() if not is_metadata(label)]
        has_counter = "turn" not in self.roles and len(labels) > 1 and _is_counter(self.table[labels[0]])
        return labels[1:] if has_counter else labels

    def _parse_turns(self, rows: Ints | slice) -> Ints:
        return columns.parse_turn_indices(self.table[self.roles["turn"]].iloc[rows], self.file)

    def _group_rows(self, by_plane: bool = True) -> list[tuple[int, str | None, Ints]]:
        """Return (bunch, plane, row indices) for each bunch and plane."""
        roles = {role: label for role, label in self.roles.items() if by_plane or role != "plane"}
        keys = columns.parse_keys(self.table, roles, self.file)
        bunches = keys.get("bunch", np.zeros(len(self.table), int))
        masks = [(plane, keys["plane"] == plane) for plane in PLANES] if "plane" in keys else [(None, True)]
        pairs = product(sorted(pd.unique(bunches).tolist()), masks)
        groups = [(bunch, plane, np.flatnonzero(mask & (bunches == bunch))) for bunch, (plane, mask) in pairs]
        return [group for group in groups if len(group[-1])]


def _promote_header_row(table: pd.DataFrame) -> pd.DataFrame:
    """Make a header of a first row such as `device, plane, 0, 1, 2`, which `read_table` takes for data."""
    if table.columns.dtype.kind == "i" and table.shape[1] > MIN_KICK_TURNS and len(table) > 1:
        turns = pd.to_numeric(table.iloc[0, -MIN_KICK_TURNS:], errors="coerce")
        if _is_counter(turns.astype(float)):
            header = [
                f"Unnamed: {index}" if pd.isna(cell) else cell for index, cell in enumerate(table.iloc[0])
            ]
            header = [f"{cell:.0f}" if isinstance(cell, float) else str(cell) for cell in header]
            if len(set(header)) == len(header):
                return table.iloc[1:].set_axis(header, axis=1)
    return table


def _is_counter(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf" and bool((np.diff(column.to_numpy(float)) == 1).all())


def _infer_leading_roles(table: pd.DataFrame, roles: Roles) -> Roles:
    """Recognise the BPM and plane columns among the first two by their cells, whatever the header."""
    inferred: dict[str, Hashable] = {}
    for label in table.columns[:2]:
        cells = table[label].head(200).dropna()
        is_metadata = get_role(label) in METADATA_ROLES and "unnamed" not in str(label).lower()
        if is_metadata or label == roles.get("time"):
            continue
        if len(cells) and all(map(get_plane, cells)):
            inferred.setdefault("plane", label)
        elif cells.dtype.kind == "O" and pd.to_numeric(cells, errors="coerce").isna().mean() > 0.5:
            inferred.setdefault("bpm", label)
    return {role: label for role, label in inferred.items() if label not in roles.values() or role == "bpm"}


def _format_bpm_names(labels: Sequence[Any]) -> list[str]:
    return [str(label + 1) if isinstance(label, int) else str(label) for label in labels]


def _pivot_readings(
    bpms: Ints, turns: Ints, values: Floats, names: list[str], file: str
) -> tuple[list[str], Floats]:
    """Return the `names` that occur in `bpms`, and their `values` by turn."""
    turn_count = int(turns.max()) + 1
    cells = bpms * turn_count + turns
    counts = np.bincount(cells, minlength=(bpms.max() + 1) * turn_count).reshape(-1, turn_count)
    readings = np.full(counts.shape, np.nan)
    readings.flat[cells] = values
    present = np.flatnonzero(counts.any(axis=1))
    names, counts = [names[bpm] for bpm in present], counts[present]
    if counts.max() > 1:
        raise InputError(
            f"{file} has repeated monitor names or turns: {names[counts.max(axis=1).argmax()]} has two "
            "readings on one turn. Use unique monitor names, or add a `bunch` or `plane` column."
        )
    # If only the last turn lacks rows, the data ends mid-turn, as when a tracked particle is lost.
    if len(counts) > 1 and counts[:, :-1].all() and not counts[-1, -1]:
        return names, readings[present, :-1]
    if counts[:-1].all() and not counts[-1, -1]:
        extent = f"{counts[-1].sum()} of {turn_count} turns"
        raise InputError(f"{file} seems truncated: the last monitor {names[-1]} has {extent}. Copy it again.")
    return names, readings[present]


def _parse_header_times(header: pd.Series, file: str, notes: list[str]) -> pd.Index | None:
    """Parse column labels as times. Numbers count only as serial days or Unix times that are not turns."""
    numbers = pd.to_numeric(header, errors="coerce")
    if numbers.hasnans:
        return parse_timestamps(header, file, notes)
    times = parse_timestamps(numbers, file, notes)
    return times if isinstance(times, pd.DatetimeIndex) and (np.diff(numbers) != 1).any() else None
