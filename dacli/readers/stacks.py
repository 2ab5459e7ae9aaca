"""Stacks of profiles or frames, in one file or many, with the values stored for each shot."""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate
from math import prod
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dacli.arrays import Arrays, select_even_indices
from dacli.errors import InputError, wrap_errors
from dacli.files import get_natural_sort_key
from dacli.formatting import format_list, format_suggestion
from dacli.limits import MAX_FRAME_PIXELS, MAX_STREAMED_VALUES
from dacli.readers.array_files import Index, StoredArray, open_arrays, wrap_read_errors
from dacli.readers.images import FRAMES, is_image_file, open_frames

IN_MEMORY = Path("the data")
_MIN_SHOTS = 3
"""This many arrays of equal shape are one shot each. Fewer are stacks, as so few shots cannot be fitted."""
_MAX_LABEL_COLUMNS = 16

type Shape = tuple[int, ...]
type _StoredArrays = Mapping[str, StoredArray]


@dataclass(frozen=True)
class Stack:
    """An array with the shots along its first axis, which are read on demand."""

    path: Path
    name: str
    shape: Shape
    read: Callable[[slice], NDArray[Any]]
    shot_values: Arrays = field(default_factory=dict)
    """The columns of one value per shot."""
    scalars: Arrays = field(default_factory=dict)
    """The `shot_values` if the whole array is one shot."""
    notes: tuple[str, ...] = ()

    def to_single_shot(self) -> Stack:
        shape, values = (1, *self.shape), self.scalars
        return replace(self, shape=shape, read=lambda _: self.read(slice(None))[None], shot_values=values)


class _FileCache:
    """Keeps the last file open, since a stack is read in order and some formats are slow to open."""

    def __init__(self) -> None:
        self._lock, self._resources = Lock(), ExitStack()
        self._arrays_by_path: dict[Path, _StoredArrays] = {}

    def list_arrays(self, path: Path) -> _StoredArrays:
        """Return the arrays of `path`, which open it again if another file was read in between."""
        arrays, read = self._open_file(path), partial(self._read_index, path)
        return {name: replace(array, read_index=partial(read, name)) for name, array in arrays.items()}

    def _read_index(self, path: Path, name: str, index: Index) -> Any:
        with self._lock:
            return self._open_file(path)[name].read_index(index)

    def _open_file(self, path: Path) -> _StoredArrays:
        if path not in self._arrays_by_path:
            self._arrays_by_path.clear()
            self._resources.close()
            open_file = open_frames if is_image_file(path) else open_arrays
            self._arrays_by_path[path] = self._resources.enter_context(open_file(path))
        return self._arrays_by_path[path]

    def __del__(self) -> None:
        self._resources.close()


def format_shape(shape: Shape) -> str:
    return " × ".join(map(str, shape or (1,)))


def open_stack(files: Sequence[Path], array: str | None = None, shape: Shape | None = None) -> Stack:
    """Open the shots of image and array files, in file order.

    `array` names the stack in each file, or its shots as a `*` pattern. `shape` is that of a shot, if known.
    """
    cache, stacks = _FileCache(), []
    for path in files:
        arrays = cache.list_arrays(path)
        if frames := arrays.get(FRAMES):
            # Single frames bypass the cache's lock, so that threads decode them in parallel.
            read = partial(_read_frames, path) if frames.shape[0] == 1 else frames.read
            stacks.append(Stack(path, FRAMES, frames.shape, read))
        else:
            stacks += _list_stacks(path, arrays, array, shape)
    return _concatenate_stacks(stacks, shape)


def make_stack(data: Any, array: str | None = None, shape: Shape | None = None) -> Stack:
    """Like `open_stack`, for an array or a mapping from names to arrays."""
    items = data.items() if isinstance(data, Mapping) else [(array or "data", data)]
    with wrap_errors("The samples differ in shape", "Pass an array with one sample per row.", ValueError):
        arrays = {str(name): StoredArray.from_array(IN_MEMORY, np.asarray(values)) for name, values in items}
    return _concatenate_stacks(_list_stacks(IN_MEMORY, arrays, array, shape), shape)


def select_stack_files(files: Sequence[Path]) -> list[Path]:
    """Return the array files that hold shots, and not narrower arrays or links to the same shots."""

    def measure_file(path: Path) -> tuple[int, bool, bool]:
        with open_arrays(path) as arrays:
            return max(
                (_get_rank(array), max(array.shape[1:], default=1) > _MAX_LABEL_COLUMNS, not array.is_link)
                for array in arrays.values()
            )

    # One file stands for its numbered sequence.
    representatives = {mask_numbers(path.name): path for path in files}
    if len(representatives) < 2:
        return list(files)
    sizes = {pattern: measure_file(path) for pattern, path in representatives.items()}
    max_size = max(sizes.values())
    return [path for path in files if sizes[mask_numbers(path.name)] == max_size]


def read_shot_values(arrays: _StoredArrays, shape: Shape) -> Arrays:
    """Read the `arrays` with one or a few values for each shot of a stack of `shape`, as columns."""
    max_columns = _MAX_LABEL_COLUMNS if prod(shape[1:]) > _MAX_LABEL_COLUMNS else 1
    tables = {
        name: array.read().reshape(shape[0], -1)
        for name, array in arrays.items()
        if array.shape[:1] == shape[:1] and array.ndim <= 2 and 0 < array.size <= max_columns * shape[0]
        if array.dtype.kind in "biufUM"
    }
    base_names = [name.rpartition("/")[2] for name in tables]
    columns = {}
    for (name, values), base_name in zip(tables.items(), base_names, strict=True):
        stem = base_name if base_names.count(base_name) == 1 else name  # The group resolves an ambiguity.
        for number, column in enumerate(values.T, 1):
            columns[stem if values.shape[1] == 1 else f"{stem}_{number}"] = column
    return columns


def mask_numbers(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _get_rank(array: StoredArray) -> int:
    """Return the number of axes longer than 1, up to 3, or −1 for an array that cannot be a stack."""
    return min(3, sum(length > 1 for length in array.shape)) if array.dtype.kind in "biuf" else -1


def _read_frames(path: Path, span: slice) -> NDArray[Any]:
    with open_frames(path) as arrays:
        return arrays[FRAMES].read(span)


def _list_stacks(
    path: Path, arrays: _StoredArrays, pattern: str | None, shot_shape: Shape | None
) -> list[Stack]:
    def read_shots(array: StoredArray, axis: int, span: slice) -> NDArray[Any]:
        return np.moveaxis(array.read(span, axis), axis, 0)

    names, stacks = _select_stack_names(path, arrays, pattern), []
    scalars_by_group: dict[str, dict[str, StoredArray]] = {}
    for name, array in arrays.items():
        if array.size == 1:
            scalars_by_group.setdefault(name.rpartition("/")[0], {})[name] = array
    for name in names:
        array = arrays[name]
        if array.dtype.kind not in "biuf" or not array.size or not array.ndim:
            raise InputError(
                f"{path.name} contains an array of type {array.dtype} and shape {array.shape}. "
                "Expected real numbers, with one sample per index of the first axis."
            )
        metadata = {key: other for key, other in arrays.items() if key != name} if len(names) == 1 else {}
        with wrap_read_errors(path):
            for key, value in array.attrs.items():
                if (attribute := np.asarray(value)).dtype.kind in "biuf":
                    metadata[key] = StoredArray.from_array(path, attribute)
        axis, note = _infer_shot_axis(array, metadata, shot_shape)
        shape = array.shape[axis], *np.delete(array.shape, axis).tolist()
        related = (scalars_by_group.get(name.rpartition("/")[0], {}) | metadata).items()
        scalars = {key.rpartition("/")[2]: other.read().ravel() for key, other in related if other.size == 1}
        read, shot_values = partial(read_shots, array, axis), read_shot_values(metadata, shape)
        stacks.append(Stack(path, name, shape, read, shot_values, scalars, (note,) if note else ()))
    return stacks


def _select_stack_names(path: Path, arrays: _StoredArrays, pattern: str | None) -> list[str]:
    """Return the matches of `pattern`, or the arrays of highest rank: one, or a numbered sequence."""
    if pattern is None:
        max_rank = max(map(_get_rank, arrays.values()), default=0)
        names = [name for name, array in arrays.items() if _get_rank(array) == max_rank]
    elif (pattern := pattern.lstrip("/")) in arrays:
        return [pattern]
    elif not (names := [name for name in arrays if fnmatchcase(f"/{name}", f"*/{pattern}")]):
        raise InputError(f"{path.name} has no array '{pattern}'. {format_suggestion(pattern, arrays)}")
    is_sequence = len(set(map(mask_numbers, names))) == 1 and len(names) >= _MIN_SHOTS
    if len(names) > 1 and not is_sequence and "*" not in (pattern or ""):
        raise InputError(
            f"{path.name} has {len(names)} stacks ({format_list(names)}). Select one with "
            "--set data.array=NAME, or several with a * in that name."
        )
    return sorted(names, key=get_natural_sort_key)


def _infer_shot_axis(array: StoredArray, metadata: _StoredArrays, shape: Shape | None) -> tuple[int, str]:
    """Return the first axis, or the last as is usual in MATLAB, and a note if that is a heuristic choice."""
    last_axis, may_be_last = array.ndim - 1, array.column_major or array.ndim == 3
    if may_be_last and (array.shape[1:] == shape) != (array.shape[:-1] == shape):
        return (0 if array.shape[1:] == shape else last_axis), ""
    if shape == array.shape or not array.column_major:
        return 0, ""
    metadata_shapes = {other.shape for other in metadata.values()}
    matches_first, matches_last = array.shape[:1] in metadata_shapes, array.shape[-1:] in metadata_shapes
    is_last = matches_last and not matches_first
    if array.ndim == 3:
        # A beam covers only part of a frame but is in nearly every shot, so the shot axis varies least.
        indices = select_even_indices(0, array.shape[2] - 1, 32)
        subset = np.concatenate([array.read(slice(index, index + 1), 2) for index in indices], 2)
        variances = np.array([np.nanmean(subset, axis=axes, dtype=float).var() for axes in ((1, 2), (0, 1))])
        if not (matches_first != matches_last and variances.max() < 100 * variances.min()):
            is_last = variances[1] <= variances[0]
    if not is_last and array.ndim < 3:
        return 0, ""
    axis, label = (last_axis, "last") if is_last else (0, "first")
    fix = "--set 'data.shape=[HEIGHT,WIDTH]' or '[BINS]' decides this."
    return axis, f"The shots of {array.path.name} were taken along its {label} axis. {fix}"


def _concatenate_stacks(stacks: list[Stack], shape: Shape | None) -> Stack:
    notes = [note for stack in stacks for note in stack.notes][:1]
    if _are_single_shots(stacks, shape):
        if shape is None and len(stacks[0].shape) == 2:
            notes.append(
                f"Each of the {len(stacks):,} arrays was read as one frame. If its rows are profiles, "
                f"add --set 'data.shape=[{stacks[0].shape[1]}]'."
            )
        stacks = [stack.to_single_shot() if len(stack.shape) <= 2 else stack for stack in stacks]
    first, offsets = stacks[0], [0, *accumulate(stack.shape[0] for stack in stacks)]
    shot_shape = first.shape[1:] or (1,)
    if len(shot_shape) == 3 and 1 in shot_shape and shot_shape != shape:  # A single camera or channel.
        shot_shape = tuple(np.delete(shot_shape, shot_shape.index(1)).tolist())
    for stack in stacks:
        if stack.shape[1:] != first.shape[1:]:
            raise InputError(
                f"A sample of {stack.path.name} has {format_shape(stack.shape[1:])} values, but one of "
                f"{first.path.name} has {format_shape(first.shape[1:])}. "
                "Select files of one shape, for example with the pattern 'shot*'."
            )
    shot_count, width = offsets[-1], prod(shot_shape)
    if width > MAX_FRAME_PIXELS or shot_count * width > MAX_STREAMED_VALUES:
        raise InputError(
            f"{first.path.name} has {shot_count:,} samples of {width:,} values. The limits are "
            f"{MAX_FRAME_PIXELS:,} values per sample and {MAX_STREAMED_VALUES:,} in total."
        )

    def read_shots(span: slice) -> NDArray[Any]:
        blocks = [
            stacks[index].read(slice(max(span.start - offsets[index], 0), span.stop - offsets[index]))
            for index in range(bisect_right(offsets, span.start) - 1, bisect_right(offsets, span.stop - 1))
        ]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    shot_values = _concatenate_shot_values(stacks)
    return Stack(first.path, "", (shot_count, *shot_shape), read_shots, shot_values, notes=tuple(notes))


def _are_single_shots(stacks: Sequence[Stack], shot_shape: Shape | None) -> bool:
    shapes = [stack.shape for stack in stacks if len(stack.shape) <= 2]
    if shot_shape is not None:
        return set(shapes) == {shot_shape}
    # A majority suffices: one mismatched file must raise an error, not turn every pixel row into a sample.
    return len(shapes) >= _MIN_SHOTS and shapes.count(shapes[len(shapes) // 2]) > 0.75 * len(shapes)


def _concatenate_shot_values(stacks: Sequence[Stack]) -> Arrays:
    """Return the columns that all `stacks` have, after the names of their files and arrays if those vary."""
    counts, paths = [stack.shape[0] for stack in stacks], [stack.path for stack in stacks]
    columns: Arrays = {}
    if len(set(paths)) > 1:
        has_one_directory = len({path.parent for path in paths}) == 1
        names = [path.name if has_one_directory else f"{path.parent.name}/{path.name}" for path in paths]
        columns["file"] = np.repeat(names, counts)
    if len(stacks) > len(set(paths)):
        columns["array"] = np.repeat([stack.name for stack in stacks], counts)
    for name in stacks[0].shot_values:
        if all(name in stack.shot_values for stack in stacks):
            columns[name] = np.concatenate([stack.shot_values[name] for stack in stacks])
    return columns
