"""Samples: the rows of tables with their label columns, or the profiles or frames of stacks."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import Floats
from dacli.errors import InputError
from dacli.files import find_data_files
from dacli.formatting import format_count, format_list, format_suggestion
from dacli.limits import MAX_SAMPLE_VALUES
from dacli.readers import stacks
from dacli.readers.array_files import is_array_file, open_arrays
from dacli.readers.images import IMAGE_SUFFIXES, is_image_file
from dacli.readers.stacks import Shape, Stack, format_shape, open_stack
from dacli.readers.table import find_column, normalize_frame, read_table
from dacli.unsupervised.cleaning import fill_masked_pixels
from dacli.unsupervised.rows import Rows, RowStream, get_block_size, map_blocks

MAX_MAGNITUDE = 1e100
"""Keeps sums of squares from overflowing."""
_BLOCK_ROWS = 4096
_MIN_FRAME_FILES = 3
_MAX_SIDECAR_SEQUENCE = 16
"""A longer sequence of numbered files has one file per shot, and not one per setting."""
_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".dat", ".xlsx", ".parquet"}
_PIXEL_NAME = re.compile(r"(?:pixel|pix|px)[\W_]*(\d{1,5})[\W_]+(\d{1,5})\W*", re.IGNORECASE)

type Names = Sequence[str]

# A column is a label if its name ends in one of these words: `id`, `shot_id`, `true label`.
_LABEL_SUFFIXES = {
    *("category", "class", "cluster", "frame", "id", "idx", "label", "labels", "name", "regime"),
    *("timestamp", "truth"),
}
# These are labels alone or with a counter word (`shot number`), but not in `rise time` or `target current`.
_LABEL_NAMES = _LABEL_SUFFIXES | {
    *("", "acquisition", "cycle", "date", "datetime", "digit", "event", "file", "fill", "group", "index"),
    *("row", "run", "sample", "seed", "shot", "time", "turn", "unnamed"),
}
_COUNTER_TOKENS = {"index", "no", "nr", "num", "number"}
# Cells such as `1.5 mm` or `(12)` are malformed measurements, and must not make their column a label.
_MALFORMED_NUMBER = r"\(?[-+]?\d+[.,]\d+[^\d.,]{0,8}|\(\d+\)|\d+-"
_MIN_PROFILE_BINS = 16
_MAX_CLASSES = 20


@dataclass(frozen=True)
class Samples:
    rows: Rows
    """(rows, features), with images flattened. In memory, a missing or infinite value is NaN."""
    names: tuple[str, ...]
    """The feature names; empty if the file has none."""
    shape: Shape
    """The shape of one sample: (features,) or (height, width)."""
    labels: pd.DataFrame
    """The index and label columns, one row per sample."""
    files: tuple[Path, ...]
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return _get_source_name(self.files)

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.rows, RowStream)

    @property
    def values(self) -> Floats:
        """The `rows` of samples that are in memory."""
        assert not isinstance(self.rows, RowStream)
        return self.rows


def read_samples(
    data: Any, columns: Names = (), labels: Names = (), array: str | None = None, shape: Shape | None = None
) -> Samples:
    """Read samples into memory.

    Parameters
    ----------
    data : a sequence of files, directories or globs, read in order; a data frame; an array with one sample
        per index of its first axis; or a mapping from names to arrays
    columns : feature names or `*` patterns. For a stack, they select among its per-shot values
    labels : additional columns to exclude from the features
    array : the name of the stack in a file or mapping
    shape : the shape of one sample, (height, width) or (bins,)
    """
    return load_samples(open_samples(data, columns, labels, array, shape))


def open_samples(
    data: Any,
    columns: Names = (),
    labels: Names = (),
    array: str | None = None,
    shape: Shape | None = None,
    shape_hint: Shape | None = None,
) -> Samples:
    """Like `read_samples`, but return a stack as a stream. Unlike `shape`, `shape_hint` is not enforced."""
    if isinstance(data, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(data)
        table = normalize_frame(frame)
        index_names = [name for name in frame.index.names if name in table and name not in frame]
        samples = split_table(table, columns, labels if columns else [*labels, *index_names], ())
    elif isinstance(data, list | tuple) and data and all(isinstance(item, Path) for item in data):
        samples = _open_files(data, columns, labels, array, shape or shape_hint)
    else:
        samples = _convert_stack(stacks.make_stack(data, array, shape or shape_hint), ())
    if samples.is_streamed and columns and set(samples.labels) - {"file", "array"}:
        return split_table(samples.labels, columns, labels, samples.files)
    if shape is not None:
        if prod(shape) != (width := prod(samples.shape)):
            raise InputError(f"`shape` is {list(shape)}, but a row of {samples.name} has {width} values.")
        samples = replace(samples, shape=tuple(shape))
    if not isinstance(samples.rows, RowStream) or len(samples.shape) != 2:
        return samples
    rows, count = fill_masked_pixels(samples.rows, samples.shape)
    note = f"{samples.name} has {format_count(count, 'masked pixel')}, filled from the nearest valid ones."
    return replace(samples, rows=rows, notes=(*samples.notes, note) if count else samples.notes)


def load_samples(samples: Samples, jobs: int = 1) -> Samples:
    """Return `samples` with their rows in memory."""
    if not samples.is_streamed:
        return samples
    check_memory_limit(samples.rows.shape, samples.name)
    values, block_size = np.empty(samples.rows.shape), get_block_size(samples.rows)
    for index, block in enumerate(map_blocks(mask_infinities, samples.rows, "Reading frames", jobs)):
        values[index * block_size : (index + 1) * block_size] = block
    return replace(samples, rows=values)


def split_table(table: pd.DataFrame, columns: Names, labels: Names, files: tuple[Path, ...]) -> Samples:
    """Split `table` into features and labels. Labels are detected only if `columns` is empty."""
    source_name, has_header = _get_source_name(files), not pd.api.types.is_integer_dtype(table.columns)
    table = table.reset_index(drop=True)
    table.columns = [str(name) if has_header else f"column {name + 1}" for name in table.columns]
    excluded = set(_match_columns(table, labels, source_name))
    if not columns:
        excluded |= set(find_label_columns(table))
    features = [name for name in _match_columns(table, columns or ["*"], source_name) if name not in excluded]
    if not features or table.empty:
        raise InputError(
            f"{source_name} has no numeric features: it has {len(table)} rows, and its columns "
            f"({format_list(list(table.columns))}) are text or labels. Name the features in `data.columns`."
        )
    values, names = _convert_to_floats(table[features], source_name), tuple(features) if has_header else ()
    return Samples(values, names, _infer_sample_shape(features), table.drop(columns=features), files)


def select_features(samples: Samples, names: Names, shape: Shape, reference_name: str) -> Samples:
    """Return `samples` with exactly these features, matched by name if both have names, else by position."""
    if names and samples.names:
        if samples.names == tuple(names):
            return replace(samples, shape=shape)
        table = pd.concat([samples.labels, pd.DataFrame(samples.values, columns=samples.names)], axis=1)
        matches = [name if name in table else find_column(table, name) for name in names]
        if missing := [name for name, match in zip(names, matches, strict=True) if match is None]:
            raise InputError(f"{samples.name} lacks columns of {reference_name}: {format_list(missing)}.")
        values, labels = _convert_to_floats(table[matches], samples.name), table.drop(columns=matches)
        return replace(samples, rows=values, names=tuple(names), shape=shape, labels=labels)
    if len(samples.shape) == 1 and samples.rows.shape in (shape, (prod(shape), 1)):  # One image or profile.
        values = load_samples(samples).values.reshape(1, -1)
        return Samples(values, (), shape, pd.DataFrame(index=range(1)), samples.files)
    are_images = min(len(shape), len(samples.shape)) > 1
    if prod(samples.shape) != prod(shape) or (are_images and samples.shape != shape):
        raise InputError(
            f"A sample of {samples.name} has {format_shape(samples.shape)} values, "
            f"but {reference_name} has {format_shape(shape)}."
        )
    return replace(samples, names=tuple(names), shape=shape)


def check_memory_limit(shape: Shape, source_name: str) -> None:
    if prod(shape) > MAX_SAMPLE_VALUES:
        raise InputError(
            f"{source_name} needs {prod(shape):,} values in memory; the limit is {MAX_SAMPLE_VALUES:,}. "
            "Reduce the frame size with `data.clean.binning` or `data.clean.roi`."
        )


def _get_source_name(files: Sequence[Path]) -> str:
    return (files[0] if files else stacks.IN_MEMORY).name


def _convert_stack(stack: Stack, files: Sequence[Path]) -> Samples:
    count, shape = stack.shape[0], stack.shape[1:]
    rows = RowStream((count, prod(shape)), lambda *span: stack.read(slice(*span)).reshape(-1, prod(shape)))
    return Samples(rows, (), shape, pd.DataFrame(stack.shot_values, range(count)), tuple(files), stack.notes)


def _open_files(
    paths: Sequence[Path], columns: Names, labels: Names, array: str | None, shape: Shape | None
) -> Samples:
    files = find_data_files(paths, extra_suffixes=IMAGE_SUFFIXES)
    image_files = [path for path in files if is_image_file(path)]
    if len(image_files) < min(len(files), _MIN_FRAME_FILES):  # So few images are plots, not data.
        files = find_data_files(paths, extra_suffixes=(".tif", ".tiff")) or files
        image_files = [path for path in image_files if path in files]
    array_files = [] if 2 * len(image_files) > len(files) else [path for path in files if is_array_file(path)]
    stack_files = max(stacks.select_stack_files(array_files), image_files, key=_count_bytes)
    other_files = sorted(set(files) - set(stack_files))
    if len(stack_files) >= min(len(set(other_files) - set(array_files)), _MIN_FRAME_FILES):
        stack = _convert_stack(open_stack(stack_files, array, shape), stack_files)
        if not other_files:
            return stack
        if len(stack.shape) > 1 or len(stack.rows) == len(stack_files) or set(other_files) < set(array_files):
            return _add_sidecar_labels(stack, other_files)
    parts = [
        load_samples(_convert_stack(open_stack([path], array, shape), [path]))
        if path in array_files or path in image_files
        else split_table(_promote_numeric_header(read_table(path)), columns, labels, (path,))
        for path in files
    ]
    return parts[0] if len(parts) == 1 else _concatenate_samples(parts)


def _count_bytes(files: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _add_sidecar_labels(stack: Samples, files: Sequence[Path]) -> Samples:
    """Add the tables and arrays among `files` that have one row per shot to the labels of `stack`."""
    table_files = [path for path in files if set(map(str.lower, path.suffixes)) & _TABLE_SUFFIXES]
    if len(table_files) >= _MIN_FRAME_FILES:
        table_files = []
    counts = Counter(stacks.mask_numbers(path.name) for path in files)
    table_files += [
        p for p in files if counts[stacks.mask_numbers(p.name)] <= _MAX_SIDECAR_SEQUENCE and is_array_file(p)
    ]
    notes = list(stack.notes)
    for path in table_files:
        try:
            table, method = _align_with_shots(_read_sidecar(path, stack.rows.shape), stack.labels)
        except InputError as error:
            notes.append(f"{path.name} gives no labels: {error}")
        else:
            table = table.reset_index(drop=True).drop(columns=stack.labels.columns, errors="ignore")
            labels = pd.concat([stack.labels, table], axis=1)
            stack = replace(stack, labels=labels, files=(*stack.files, path))
            notes.append(f"The rows of {path.name} were matched to the shots {method}.")
    if skipped := [path.name for path in files if path not in table_files]:
        count = format_count(len(skipped), "file")
        notes.append(f"Passed over {count} beside the frames: {format_list(skipped, 3)}.")
    return replace(stack, notes=tuple(notes))


def _read_sidecar(path: Path, stack_shape: Shape) -> pd.DataFrame:
    if not is_array_file(path):
        return read_table(path)
    with open_arrays(path) as arrays:
        if not (columns := stacks.read_shot_values(arrays, stack_shape)):
            raise InputError(f"it has no array with a value for each of the {stack_shape[0]:,} shots.")
    return pd.DataFrame(columns)


def _align_with_shots(table: pd.DataFrame, shots: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Return the rows of `table` in shot order, and a description of how they were matched."""

    def extract_stems(names: pd.Series) -> pd.Index:
        return pd.Index(names.astype(str).str.replace(r"^.*[\\/]|\.[A-Za-z]\w*$", "", regex=True))

    table = table.rename(columns=lambda name: name if isinstance(name, str) else f"column {name + 1}")
    if "file" in shots and (shot_stems := extract_stems(shots["file"])).is_unique:
        for name, column in table.select_dtypes(exclude="number").items():
            if (stems := extract_stems(column)).is_unique and shot_stems.isin(stems).mean() > 0.5:
                rows = table.drop(columns=name).set_axis(stems).reindex(shot_stems)
                return rows, f"by the file names in '{name}'"
        shot_numbers = pd.to_numeric(shot_stems.str.extract(r"(\d+)\D*$", expand=False))
        for name, column in table.select_dtypes(include="integer").items():
            if column.is_unique and shot_numbers.is_unique and shot_numbers.isin(column).all():
                rows = table.set_axis(column).reindex(shot_numbers)
                return rows, f"by the numbers in '{name}' and in the file names"
    if len(table) != len(shots):
        row_count = format_count(len(table), "row")
        raise InputError(f"it has {row_count} for {len(shots):,} shots, and names no files.")
    return table, "in order"


def _infer_sample_shape(names: Names) -> Shape:
    """Return (height, width) for row-major names such as `pixel_0_0` to `pixel_7_7`, else (features,)."""
    pixels = [(int(match[1]), int(match[2])) for match in map(_PIXEL_NAME.fullmatch, names) if match]
    rows, columns = (sorted({pixel[axis] for pixel in pixels}) for axis in (0, 1))
    is_grid = len(rows) * len(columns) == len(names) and pixels == list(product(rows, columns))
    return (len(rows), len(columns)) if is_grid else (len(names),)


def _promote_numeric_header(table: pd.DataFrame) -> pd.DataFrame:
    """Make the first row the header if it is evenly spaced, like bin times, and the second row is not."""
    has_header = not pd.api.types.is_integer_dtype(table.columns)
    if has_header or len(table) < 2 or table.shape[1] < _MIN_PROFILE_BINS:
        return table
    head = table.head(2).apply(pd.to_numeric, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    first_bin = 1 if np.isnan(head[0, 0]) else 0  # The cell above an index column is empty.
    steps = np.diff(mask_infinities(head)[:, first_bin:])
    is_evenly_spaced = np.ptp(steps, axis=1) < 0.5 * np.abs(steps.mean(axis=1))
    if is_evenly_spaced.tolist() != [True, False]:
        return table
    return table[1:].set_axis(["index" if np.isnan(value) else f"{value:.15g}" for value in head[0]], axis=1)


def _match_columns(table: pd.DataFrame, patterns: Names, source_name: str) -> list[str]:
    names: list[str] = []
    for pattern in patterns:
        if "*" not in pattern and (match := find_column(table, pattern)):
            names.append(match)
        elif matches := [name for name in table.columns if fnmatchcase(name.lower(), pattern.lower())]:
            names += matches
        else:
            suggestion = format_suggestion(pattern, table.columns)
            raise InputError(f"{source_name} has no column '{pattern}'. {suggestion}")
    return list(dict.fromkeys(names))


def _convert_to_floats(table: pd.DataFrame, source_name: str) -> Floats:
    for name in table.select_dtypes(exclude=["number", "bool"]):
        numbers = pd.to_numeric(table[name].astype("string"), errors="coerce")
        if (is_text := numbers.isna() & table[name].notna()).any():
            row = int(is_text.argmax())
            raise InputError(
                f"{source_name}: column '{name}' has the text '{table[name].iloc[row]}' in data row "
                f"{row + 1}. Correct or empty that cell, or add the column to `data.labels`."
            )
        table = table.assign(**{name: numbers})
    # pandas is column-major and the numerics read rows. Transposing in blocks avoids a second full copy.
    values = np.empty(table.shape)
    for start in range(0, len(table), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        values[block] = table.iloc[block].to_numpy(dtype=float, na_value=np.nan)
    return mask_infinities(values)


def mask_infinities(values: Floats) -> Floats:
    is_infinite = np.isinf(values)
    return np.where(is_infinite, np.nan, values) if is_infinite.any() else values


def _concatenate_samples(parts: Sequence[Samples]) -> Samples:
    first = parts[0]
    parts = [select_features(part, first.names, first.shape, first.name) for part in parts]
    labels = pd.concat([part.labels for part in parts], ignore_index=True)
    if "file" not in labels and "file" not in first.names:
        labels.insert(0, "file", [part.name for part in parts for _ in range(len(part.values))])
    files = tuple(part.files[0] for part in parts)
    return replace(first, rows=np.concatenate([part.values for part in parts]), labels=labels, files=files)


def find_label_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that are text, are named like a label, number the rows, or tag a profile."""
    stems = {name: re.sub(r"[-+.]?\d+(e[-+]?\d+)?", "#", name) for name in table.columns}
    stem_counts = Counter(stems.values())
    has_profile = max(stem_counts.values()) >= _MIN_PROFILE_BINS
    labels = []
    for index, (name, column) in enumerate(table.items()):
        has_unique_stem = stem_counts[stems[name]] == 1
        is_unnamed_first = name == "column 1"
        if (
            _is_text(column)
            or (has_unique_stem and (_has_label_name(name, column) or _is_row_number(column)))
            or (index == 0 and _is_counter(column, allow_any_step=is_unnamed_first))
            or (has_profile and is_unnamed_first and _is_rising(column) and not _is_rising(table.iloc[:, 1]))
            or (has_profile and has_unique_stem and (_is_rising(column) or _is_categorical(column)))
        ):
            labels.append(name)
    return labels


def _is_text(column: pd.Series) -> bool:
    """Return whether at least half the cells are text. Fewer are errors in a feature, reported later."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    cells = column.dropna().astype("string")
    is_number = pd.to_numeric(cells, errors="coerce").notna() | cells.str.fullmatch(_MALFORMED_NUMBER)
    return bool(is_number.sum() <= len(cells) / 2)


def _has_label_name(name: str, column: pd.Series) -> bool:
    without_unit = re.sub(r"\[.*\]|\(.*\)|^Unnamed: \d+$", "", name)
    tokens = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", without_unit).lower())
    if " ".join(token for token in tokens if token not in _COUNTER_TOKENS) in _LABEL_NAMES:
        return True
    if tokens == ["target"]:  # scikit-learn uses this name for both classes and regression targets.
        return _is_categorical(column)
    return tokens[-1] in _LABEL_SUFFIXES or (not {"t", "time"}.isdisjoint(tokens) and _is_rising(column))


def _is_counter(column: pd.Series, allow_any_step: bool) -> bool:
    """Return whether `column` is integers with a median step of 1. Larger steps may be a scanned setting."""
    if not _is_rising(column):
        return False
    values = column.to_numpy(dtype=float)
    return bool((values == np.round(values)).all() and (allow_any_step or np.median(np.diff(values)) == 1))


def _is_row_number(column: pd.Series) -> bool:
    return _is_rising(column) and column.iloc[0] in (0, 1) and bool((np.diff(column.to_numpy()) == 1).all())


def _is_rising(column: pd.Series) -> bool:
    is_testable = len(column) >= 5 and column.dtype.kind in "iuf"
    return bool(is_testable and column.is_monotonic_increasing and column.is_unique)


def _is_categorical(column: pd.Series) -> bool:
    return bool(column.dtype.kind in "biu" and column.nunique() <= min(_MAX_CLASSES, len(column) / 2))
