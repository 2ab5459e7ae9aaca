"""Array type aliases, and array utilities that several packages use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating]
type Complexes = NDArray[np.complexfloating]
type Ints = NDArray[np.integer]
type Bools = NDArray[np.bool_]
type Arrays = dict[str, NDArray[Any]]

MAD_TO_SIGMA = 1.4826
"""The ratio of a Gaussian's standard deviation to its median absolute deviation."""


def select_even_indices(first: int, last: int, max_count: int) -> Ints:
    """Return at most `max_count` distinct indices, evenly spaced from `first` to `last` inclusive."""
    return np.unique(np.linspace(first, last, max_count).round().astype(int))


def find_last_index(mask: Bools) -> Ints:
    """Return for each entry the latest index along axis 1, up to its own, where `mask` is true, or -1."""
    return np.maximum.accumulate(np.where(mask, np.arange(mask.shape[1], dtype=np.int32), -1), axis=1)


def compute_column_scales(values: Floats) -> Floats:
    """Return the standard deviation of each column, or 1 for a constant column."""
    return np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)


def compute_rms_scale(values: Floats) -> float:
    """Return the root mean square of `values`, or 1 if that is zero."""
    return float(np.sqrt(np.mean(values**2))) or 1.0


def find_changes(old: Floats, new: Floats) -> Bools:
    """Return the mask of the elements that differ, with NaN equal to NaN."""
    return np.asarray((old != new) & ~(np.isnan(old) & np.isnan(new)))
