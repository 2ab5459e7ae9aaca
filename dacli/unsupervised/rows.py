"""Matrices with one sample per row, in memory or in files: layout, validation, sampling and block maps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from math import prod
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dacli.arrays import Floats, Ints, select_even_indices
from dacli.errors import InputError
from dacli.parallel.threads import map_threads
from dacli.progress import track_progress

MAX_THREADS = 4
"""Each thread holds a block, and more would be limited by memory bandwidth."""
_MEMORY_BLOCK_VALUES = 250_000
"""The size of a block of an array: small enough for the CPU cache."""
_STREAM_BLOCK_VALUES = 4_000_000
"""The size of a block of a stream: large enough to amortise the calls, and small enough for signals."""
_MAX_PENDING_VALUES = 32_000_000
"""The read-ahead of a stream, which is always at least one block per thread."""
_MAX_SELECTED_VALUES = 16_000_000


@dataclass(frozen=True)
class SampleLayout:
    """The meaning of a row's columns. Its fields are stored in a model's metadata."""

    names: tuple[str, ...]
    """The column names, or empty if there are none."""
    shape: tuple[int, ...]
    is_profile: bool = False
    """Whether a row is one profile or image, rather than separate quantities."""
    ignored: tuple[int, ...] = ()
    """The indices of columns that were mostly empty, and count as zero."""
    polarity: int = 0
    """1 if the beam is a peak, −1 if it is a dip, and 0 if the rows show no beam."""
    hot_pixels: tuple[int, ...] = ()
    """The flat indices of hot pixels that remain in the frames, and are excluded from the moments."""

    @classmethod
    def from_component_count(cls, count: int) -> Self:
        return cls(tuple(f"component_{number}" for number in range(1, count + 1)), (count,))

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 1

    @property
    def noun(self) -> str:
        """The term for one sample in reports."""
        return "frame" if self.is_image else "row"

    @property
    def width(self) -> int:
        return prod(self.shape)

    @property
    def columns(self) -> list[str]:
        return list(self.names) or [f"column {number}" for number in range(1, self.width + 1)]

    def to_frames(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Reshape `rows` to (rows, height, width). A profile has height 1."""
        return rows.reshape(len(rows), self.shape[0] if self.is_image else 1, -1)


@dataclass(frozen=True)
class RowStream:
    """A (rows, columns) matrix that stays in its files until it is indexed. Reading is thread-safe."""

    shape: tuple[int, int]
    read: Callable[[int, int], NDArray[Any]]
    """Returns the rows `start:stop` in their stored dtype."""
    stored_column_count: int = 0
    """The number of values that are read for one row, if that exceeds its columns."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Ints) -> NDArray[Any]:
        if isinstance(rows, slice):
            return self.read(*rows.indices(len(self))[:2])
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return np.concatenate([self.read(int(run[0]), int(run[-1]) + 1) for run in runs])


type Rows = Floats | RowStream


def transform_rows(rows: Rows, function: Callable[[NDArray[Any]], NDArray[Any]], width: int) -> RowStream:
    """Return a stream that applies `function`, which returns `width` columns, to each block of `rows`."""
    size = get_block_size(rows)

    def read_rows(start: int, stop: int) -> NDArray[Any]:
        blocks = (rows[row : min(row + size, stop)] for row in range(start, stop, size))
        return np.concatenate([function(block) for block in blocks])

    return RowStream((len(rows), width), read_rows, rows.shape[1])


def select_rows(rows: Rows, indices: Ints) -> Rows:
    """Return the rows at the increasing `indices`. Those of a stream stay in their files."""
    if not isinstance(rows, RowStream):
        return rows[indices]
    shape = len(indices), rows.shape[1]
    return replace(rows, shape=shape, read=lambda start, stop: rows[indices[start:stop]])


def validate_rows(samples: ArrayLike, dtype: DTypeLike = float) -> Floats:
    """Return a table, data frame or stack of images as a finite (rows, columns) array."""
    values = np.asarray(samples, dtype=dtype)
    if values.ndim < 2 or not values.size:
        raise InputError(f"Expected a non-empty array with one row per sample; got shape {values.shape}.")
    if not np.isfinite(values).all():
        raise InputError("The samples contain NaN or infinite values. Drop or fill those rows first.")
    return values.reshape(len(values), -1)


def subsample_rows[Array: NDArray[Any]](values: Array, max_count: int, rng: np.random.Generator) -> Array:
    """Return at most `max_count` rows, drawn at random and kept in order."""
    if len(values) <= max_count:
        return values
    return cast("Array", values[np.sort(rng.choice(len(values), max_count, replace=False))])


def select_even_rows(rows: Rows, max_count: int = 200) -> NDArray[Any]:
    """Return `max_count` evenly spaced rows, or fewer if they are large, down to 8."""
    count = max(8, min(max_count, get_block_size(rows, _MAX_SELECTED_VALUES)))
    return rows[select_even_indices(0, len(rows) - 1, count)]


def split_indices(row_count: int, holdout_fraction: float, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Return shuffled training indices and sorted holdout indices, at least one of each."""
    holdout_count = min(max(1, round(holdout_fraction * row_count)), row_count - 1)
    order = rng.permutation(row_count)
    return order[holdout_count:], np.sort(order[:holdout_count])


def get_block_size(rows: Rows, value_count: int | None = None) -> int:
    """Return the number of rows in a block of `value_count` values, or in one of the default size."""
    if isinstance(rows, RowStream):
        return max(1, (value_count or _STREAM_BLOCK_VALUES) // max(rows.shape[1], rows.stored_column_count))
    return max(1, (value_count or _MEMORY_BLOCK_VALUES) // rows.shape[1])


def map_batched[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item], jobs: int, batch_size: int = 1
) -> Iterator[Value]:
    """Map on at most `MAX_THREADS` threads, with `batch_size` items per task. One task starts no thread."""
    batches = batched(items, batch_size, strict=False)
    results = map_threads(lambda batch: list(map(function, batch)), batches, min(jobs, MAX_THREADS))
    return chain.from_iterable(results)


def map_blocks[Value](
    function: Callable[[NDArray[Any]], Value],
    rows: Rows,
    description: str,
    jobs: int = 1,
    block_size: int | None = None,
) -> Iterator[Value]:
    """Yield `function` of each block of `block_size` rows in order, under the progress bar `description`."""
    size = block_size or get_block_size(rows)
    starts = range(0, len(rows), size)

    def process_block(start: int) -> Value:
        return function(rows[start : start + size])

    if isinstance(rows, RowStream):
        window_size = max(min(jobs, MAX_THREADS), get_block_size(rows, _MAX_PENDING_VALUES) // size)
        windows = batched(starts, window_size, strict=False)
        results: Iterator[Value] = chain.from_iterable(map_batched(process_block, w, jobs) for w in windows)
    else:
        results = map_batched(process_block, starts, jobs, batch_size=8)
    return track_progress(results, description, len(starts)) if len(starts) > 1 else results


def map_rows[Value](function: Callable[[Any], Value], rows: Any, description: str, **options: int) -> Value:
    """Concatenate the arrays, or tuples of arrays, that `map_blocks` yields for the same arguments."""
    blocks: list[Any] = list(map_blocks(function, rows, description, **options))
    if isinstance(blocks[0], tuple):
        return cast("Value", tuple(map(np.concatenate, zip(*blocks, strict=True))))
    return cast("Value", np.concatenate(blocks))


def compute_mean_row(rows: Rows, description: str) -> Floats:
    return np.asarray(sum(map_blocks(lambda block: block.sum(0, float), rows, description)) / len(rows))


def compute_rms_errors(values: Floats, estimates: Floats, divisors: Floats) -> Floats:
    """Return (rows,): the RMS difference of `values` and `estimates`, after scaling by `divisors`."""
    errors = (values - estimates) / divisors
    return np.asarray(np.sqrt(np.vecdot(errors, errors).astype(float) / len(divisors)))


def compute_deviations(rows: Rows, divisors: Floats, mean: Floats | None = None, jobs: int = 1) -> Floats:
    """Return the RMS errors of `rows` about `mean`, by default their own."""
    centre = rows[:].mean(axis=0) if mean is None else mean
    return map_rows(lambda block: compute_rms_errors(block, centre, divisors), rows, "Scoring", jobs=jobs)
