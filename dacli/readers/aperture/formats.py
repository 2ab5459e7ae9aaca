"""The list of input formats, and the loading of files and data frames into records by format."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from dacli.arrays import Arrays
from dacli.errors import InputError, wrap_errors
from dacli.files import find_data_files, open_bytes
from dacli.formatting import format_list, format_suggestion
from dacli.limits import MAX_READ_PARTICLES
from dacli.progress import track_progress
from dacli.readers.aperture import borders, curve_tables, particle_tables, sixdesk, sixtrack, xsuite
from dacli.readers.aperture.configurations import get_label_values, make_multiple_studies_error
from dacli.readers.aperture.curve_tables import FORECASTS, TIDY, WIDE
from dacli.readers.aperture.records import Format, InputTable, ReadOptions, Records, get_name_pattern
from dacli.readers.array_files import is_array_file, open_arrays
from dacli.readers.table import EmptyTableError, normalize_frame, read_table

FORMATS = sixtrack.FORT10, *borders.FORMATS, *particle_tables.FORMATS, *sixdesk.FORMATS, *curve_tables.FORMATS
"""A table has the first format that matches it."""

_HEAD_BYTES = 4096
_DYNAP_COLUMNS = re.compile(rb"(?im)^\*[ \t]+(?:dynapfrac[ \t]+dktrturns|x[ \t]+y[ \t]+tunx)\b")
"""The line of column names in the TFS tables dynap and dynaptune of MAD-X."""
_LATTICE_KEY = re.compile(rb'"(elements|element_names|lines|_var_manager|_var_management_data)"')
"""Identifies the JSON of an Xsuite line or collider, which is too large to parse only to skip it."""


class SourceLoader:
    """Loads `sources` into records by format, and defers each file's error until the format is chosen.

    With a `path_pattern`, only the paths that have a matching part are loaded.
    """

    def __init__(
        self, sources: Sequence[Path | pd.DataFrame], options: ReadOptions, path_pattern: str | None
    ) -> None:
        self.paths = [source for source in sources if isinstance(source, Path)]
        self.records: dict[Format, list[Records]] = defaultdict(list)
        self._options = options
        self._errors: dict[Path, tuple[Format | None, InputError]] = {}
        self._initial_conditions = xsuite.InitialConditions()
        self._final_tables: list[InputTable] = []
        self._plan_paths: set[Path] = set()
        """Tables of particles or jobs to be tracked, which have no results."""
        self._explicit_paths = set(self.paths)
        self._row_count = 0
        frames = [source for source in sources if isinstance(source, pd.DataFrame)]
        for number, frame in enumerate(frames, 1):
            name = f"data frame {number}" if len(frames) > 1 else "the data frame"
            self._explicit_paths.add(Path(name))
            try:
                self._add_table(InputTable(Path(name), normalize_frame(frame, name), options))
            except EmptyTableError as error:
                self._errors[Path(name)] = None, error
        self._load_paths(path_pattern)
        self._join_final_tables()
        # Next to other particle data, three headerless columns are a log unless they are clearly SixDeskDB's.
        if any(self.records.get(f) for f in FORMATS if f.has_particles and f is not sixdesk.SURVIVAL):
            headerless = self.records[sixdesk.SURVIVAL]
            headerless[:] = [table for table in headerless if table.in_degrees or table.path in self.paths]

    def _load_paths(self, path_pattern: str | None) -> None:
        trees = {path: sixtrack.find_jobs(path) if path.is_dir() else [] for path in self.paths}
        other_paths = [p for p, jobs in trees.items() if not jobs or sixtrack.has_other_entries(p, jobs)]
        files = [file for file in find_data_files(other_paths, {".json"}) if file.name != "journal.jsonl"]
        jobs = [job for tree_jobs in trees.values() for job in tree_jobs]
        jobs += [file.parent.resolve().as_posix() for file in files if file.name in sixtrack.FILE_NAMES]
        # The other files in a job's directory are SixTrack's input and logs.
        files = [file for file in files if not (jobs and "simul" in file.parts)]
        if path_pattern:
            pattern = f"*/{path_pattern.strip('/').replace('[', '[[]')}/*"
            jobs = [job for job in jobs if fnmatchcase(f"{job}/", pattern)]
            files = [file for file in files if fnmatchcase(f"{file.absolute().as_posix()}/", pattern)]
            if not jobs and not files:
                raise InputError(f"data.select.path: no file or directory is named {path_pattern}.")
        for table in sixtrack.load_jobs(jobs, self._options):
            self._add_table(table)
        is_size_checked = False
        for file in track_progress(files, "Reading", len(files)):
            for table in self._load_tables(file):
                # The total can exceed the limit only if a file exceeds its share, so most studies skip this.
                if not is_size_checked and len(table.frame) * len(files) > MAX_READ_PARTICLES:
                    _check_row_count(sum(_count_parquet_results(f, self._options) for f in files), "The data")
                    is_size_checked = True
                self._add_table(table)

    def _load_tables(self, file: Path) -> list[InputTable]:
        try:
            frames = _load_frames(file)
        except InputError as error:
            self._errors[file] = None, error
            return []
        if len(frames) == 1:
            return [InputTable(file, frames[0], self._options, (file,))]
        # The groups of one file are treated like the files of one directory.
        return [InputTable(file / f.attrs.get("group", ""), f, self._options, (file,)) for f in frames]

    def _add_table(self, table: InputTable) -> None:
        table_format = None
        try:
            if table_format := _detect_format(table):
                if len(records := table_format.read_records(table)):
                    self.records[table_format].append(records)
                self._row_count += len(records)
            elif table.has_columns("at_turn", "state"):
                self._final_tables.append(table)
            else:
                if columns := particle_tables.find_coordinate_columns(table):
                    self._initial_conditions.add_table(table, columns)
                if columns or table.has_columns("first", "last", "turn_max"):
                    self._plan_paths.add(table.path)
                raise InputError(_describe_unknown_table(table))
        except InputError as error:
            self._errors[table.path] = table_format, error
        _check_row_count(self._row_count, "The data")

    def _join_final_tables(self) -> None:
        """Join Xsuite's final coordinates to initial conditions from the data or from a directory above."""
        initial = self._initial_conditions
        are_explicit = bool(initial.coordinates)
        if not are_explicit:
            parents = {p for t in self._final_tables for file in t.files for p in file.absolute().parents[:3]}
            for file in sorted(f for parent in parents for f in (parent / "particles").glob("*.parquet")):
                for table in self._load_tables(file):
                    if columns := particle_tables.find_coordinate_columns(table):
                        initial.add_table(table, columns)
        joined = []
        for table in self._final_tables:
            try:
                joined.append(initial.join_to(table))
            except InputError as error:
                self._errors[table.path] = particle_tables.XSUITE, error
        for table in initial.add_untracked(joined) if are_explicit else joined:
            self._add_table(table)

    def choose_formats(self, name: object) -> tuple[list[Format], list[str]]:
        """Return the formats to read, only `name` unless that is None, and notes on the other files."""
        groups = self._list_format_groups(name)
        formats = self._choose_group(groups) if len(groups) > 1 else next(iter(groups), [])
        return formats, self._check_skipped_files(formats) + [
            f"Not used: {unused.title}. To read it, --set data.select.format={unused.name}."
            for unused in chain.from_iterable(groups)
            if unused not in formats
        ]

    def _list_format_groups(self, name: object) -> list[list[Format]]:
        """Return the formats that can satisfy the request, particles first. Each group is read together."""
        formats = {candidate.name: candidate for candidate in FORMATS if self.records.get(candidate)}
        if name is not None and formats:
            if not isinstance(name, str) or name not in formats:
                suggestion = format_suggestion(str(name), formats)
                raise InputError(f"data.select.format: no file has the format '{name}'. {suggestion}")
            formats = {name: formats[name]}
        particle_formats = [candidate for candidate in formats.values() if candidate.has_particles]
        groups = [[candidate] for candidate in formats.values() if not candidate.has_particles]
        if particle_formats and not self._options.column:
            groups.insert(0, particle_formats)
        elif particle_formats and not groups:
            raise InputError("Survival data has no DA columns. Remove data.column, and set data.average.")
        return [group for group in groups if group != [FORECASTS]] or groups

    def _choose_group(self, groups: Sequence[list[Format]]) -> list[Format]:
        """Return the first group with most of the seeds and turns: a study may exist in several formats."""
        tables = [[t for table_format in group for t in self.records[table_format]] for group in groups]
        seeds = [get_label_values(group_tables, "seed") for group_tables in tables]
        max_turns = [max(table.max_turn for table in group_tables) for group_tables in tables]
        # A table without seeds may be any log or summary, so it never outranks another.
        candidates = [0, *(i for i in range(1, len(groups)) if seeds[i] != {None} and groups[i] != [WIDE])]
        max_seed_count = max(len(seeds[i]) for i in candidates)
        large = [i for i in candidates if 2 * len(seeds[i]) >= max_seed_count]
        best = next((i for i in large if 2 * max_turns[i] > max(max_turns[j] for j in large)), large[-1])
        if any(seeds[best].isdisjoint(seeds[i]) and None not in seeds[best] for i in candidates):
            raise make_multiple_studies_error([{"format": f.name} for group in groups for f in group])
        # Tidy and wide tables follow the same conventions, so they can complete each other.
        if groups[best] == [TIDY] and [WIDE] in groups and seeds[best] & seeds[groups.index([WIDE])]:
            return [TIDY, WIDE]
        return groups[best]

    def _check_skipped_files(self, formats: Sequence[Format]) -> list[str]:
        """Raise the error of any file that is evidently data, and return notes on the other skipped files.

        `formats` are those chosen for the study. A file without rows is the output of a failed job.
        """
        name_patterns = {get_name_pattern(table.path) for f in formats for table in self.records[f]}
        empty_files, other_names = [], set()
        for path, (detected, error) in self._errors.items():
            if path in self._plan_paths and (formats or self._final_tables):
                continue
            has_data_name = get_name_pattern(path) in name_patterns
            is_required = detected and (detected in formats or detected.has_particles or not formats)
            is_empty = isinstance(error, EmptyTableError) or (path.is_file() and not path.stat().st_size)
            if is_empty and formats and (has_data_name or path in self._explicit_paths):
                empty_files.append(path)
            elif has_data_name or is_required or path in self._explicit_paths:
                raise error
            elif path.suffix != ".json" and not (path.parent / "summary.json").exists():
                other_names.add(path.name)
        if not formats:
            raise self._make_no_data_error()
        notes = [f"Left out, as they are empty: {format_list(empty_files, 3)}."] if empty_files else []
        if other_names:
            notes.append(f"Passed over, as they are not DA data: {format_list(sorted(other_names), 3)}.")
        return notes

    def _make_no_data_error(self) -> InputError:
        def rank_as_data(path: Path) -> tuple[bool, int]:
            return path.suffix in (".pkl", ".pickle"), path.stat().st_size if path.is_file() else 0

        problem = f"Found no DA data in {format_list(self.paths) or 'the data frame'}."
        if not self._errors:
            return InputError(f"{problem} No file has a complete row.")
        _, error = self._errors[max(self._errors, key=rank_as_data)]
        return error if len(self._errors) == 1 else InputError(f"{problem} For example: {error}")


def _detect_format(table: InputTable) -> Format | None:
    return next((candidate for candidate in FORMATS if candidate.matches(table)), None)


def is_aperture_file(path: Path) -> bool:
    """Return whether `path` can only be DA data. Wide tables and headerless columns may be any series."""
    with suppress(InputError):
        table = InputTable(path, _load_frames(path)[0], ReadOptions())
        if all(table.get_headerless_array(column_count) is None for column_count in (2, 3)):
            return _detect_format(table) not in (None, WIDE)
    return False


def _describe_unknown_table(table: InputTable) -> str:
    names = [label for label in table.frame.columns if isinstance(label, str)]
    column_count = table.frame.shape[1]
    content = f"the columns {format_list(names)}" if names else f"{column_count} columns and no header"
    requested = filter(None, (table.options.column, *table.options.columns.values()))
    if missing := [name for name in requested if not table.find_column(name)]:
        return f"{table.path} has no column {format_list(missing)}: it has {content}."
    if table.path.name in sixtrack.FILE_NAMES:
        return f"{table.path} does not state its seed and angle. Pass it inside SixDesk's tree, track/."
    return (
        f"{table.path} is in no known DA format: it has {content}. Name the columns `seed, turn, da` or "
        "`seed, angle, amplitude, turns`, or map yours with data.columns, as in --set data.columns.da=NAME."
    )


def _count_parquet_results(path: Path, options: ReadOptions) -> int:
    """Return the row count in the metadata of `path` if it is a Parquet file of DA results, or else 0."""
    from pyarrow import parquet

    with suppress(OSError, ValueError):
        metadata = parquet.read_metadata(path)
        table = InputTable(path, pd.DataFrame(columns=metadata.schema.names), options)
        if table.has_columns("at_turn", "state") or _detect_format(table):
            return int(metadata.num_rows)
    return 0


def _check_row_count(row_count: int, source: object) -> None:
    if row_count > MAX_READ_PARTICLES:
        fix = "Pass fewer seeds or working points at a time."
        raise InputError(f"{source} exceeds the limit of {MAX_READ_PARTICLES:,} particles or rows. {fix}")


def _load_frames(path: Path) -> list[pd.DataFrame]:
    """Return the tables in a database, a border, npz, HDF5 or JSON file, or any file of `read_table`."""
    with open_bytes(path) as stream:
        head = stream.read(_HEAD_BYTES)
    if head.startswith(sixdesk.SQLITE_MAGIC):
        return sixdesk.read_database(path)
    if (points := borders.load_border_file(path, head)) is not None:
        return [points]
    if _DYNAP_COLUMNS.search(head):
        raise InputError(
            f"{path} is output of MAD-X's DYNAP, whose table dynap has no initial amplitudes, and dynaptune "
            "no survived turns. Save both in one table, with the columns `angle, amplitude, turns`."
        )
    if is_array_file(path):
        with open_arrays(path) as arrays:
            # A particle monitor records a particle_id per turn, and image stacks have three axes.
            if any(a.ndim > (1 if name.endswith("particle_id") else 2) for name, a in arrays.items()):
                raise InputError(f"{path} has arrays with more than one value per particle.")
            _check_row_count(max(max(array.shape, default=0) for array in arrays.values()), path)
            return _group_arrays({name: array.read() for name, array in arrays.items()}, path)
    if head[:16].lstrip().startswith((b"{", b"[{")) or ".json" in path.suffixes:
        return _load_json(path)
    return [read_table(path, max_cells=4 * MAX_READ_PARTICLES)]


def _load_json(path: Path) -> list[pd.DataFrame]:
    """Load Xsuite's named lists, or any `orient` of `DataFrame.to_json` that has column names."""

    def is_keyed_by_row(node: object) -> bool:
        return isinstance(node, dict) and all(key.isdecimal() for key in node)

    with open_bytes(path) as stream:
        head = stream.read(1 << 16)
        if _LATTICE_KEY.search(head):
            raise InputError(f"{path} holds a lattice, not particles. Use `dacli track` to track it.")
        content = head + stream.read()
    error_types = ValueError, TypeError, AttributeError, RecursionError
    with wrap_errors(f"{path} is damaged JSON, or holds no table", "Save it again.", error_types):
        tree = json.loads(b"[%s]" % content.replace(b"}\n{", b"},{") if b"}\n{" in head else content)
        if isinstance(tree, dict) and "data" in tree and ("columns" in tree or "schema" in tree):
            return [normalize_frame(pd.DataFrame(tree["data"], columns=tree.get("columns")), str(path))]
        if is_keyed_by_row(tree):
            tree = list(tree.values())
        if isinstance(tree, list) or all(map(is_keyed_by_row, tree.values())):
            return [normalize_frame(pd.DataFrame(tree).reset_index(drop=True), str(path))]
        arrays = {str(name): np.array(v) for name, v in pd.json_normalize(tree, sep="/").iloc[0].items()}
    return _group_arrays(arrays, path)


def _group_arrays(arrays: Arrays, path: Path) -> list[pd.DataFrame]:
    """Return a table per group, of its arrays with the most common shape and of the whole file's scalars."""
    groups: dict[str, Arrays] = defaultdict(dict)
    for name, array in arrays.items():
        group, _, key = name.rpartition("/")
        if block := re.fullmatch(r"(block\d+)_values", key):  # DataFrame.to_hdf stores columns in blocks.
            labels = arrays.get(f"{group}/{block[1]}_items", ())
            groups[group] |= dict(zip(map(str, labels), array.T, strict=False))
        elif array.size > 1 and not re.fullmatch(r"axis\d.*|block\d+_items", key) and "_i_table" not in group:
            groups[group][key] = array
    scalars = {name.rpartition("/")[2]: array.item() for name, array in arrays.items() if array.size == 1}
    frames = []
    for group, columns in groups.items():
        if any(name.startswith("values_block") for name in columns):
            raise InputError(f"{path} has its column names in a pickle. Save it with to_hdf(format='fixed').")
        shape = Counter(array.shape for array in columns.values()).most_common(1)[0][0] if columns else None
        frame = pd.DataFrame({name: array.ravel() for name, array in columns.items() if array.shape == shape})
        frame.attrs = {"configuration": scalars, "group": group}
        frames.append(frame.assign(**{key: scalars[key] for key in ("seed", "turn_max") if key in scalars}))
    if not any(map(len, frames)):
        raise InputError(f"{path} has no named arrays of particles.")
    return [frame for frame in frames if len(frame)]
