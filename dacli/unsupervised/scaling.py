"""Column scaling that equalises different units, and keeps one scale for the bins of a profile."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from dacli.arrays import Bools, Floats
from dacli.unsupervised.settings import Scale

_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?")
_BIN_NAME = re.compile(r"(bin|pixel|pix|px|slice|sample)[\W_]*#", re.IGNORECASE)
_MIN_PROFILE_BINS = 8
_MIN_IMAGE_PIXELS = 32
"""From this many columns, a jump in standard deviation is more likely an image's edge than a new unit."""
_MAX_STD_RATIO = 5.0
_SAMPLE_ROWS = 2000
_GROSS_SPANS = 3.0
"""In spans of the central 90% of a column, beyond its ends. That is 11.5 σ in a normal distribution."""
_FLOAT32_TOLERANCE = 1e-6
"""About ten units in the last place of single precision."""


@dataclass(frozen=True)
class Scaling:
    divisors: Floats
    """(columns,). No offset is subtracted, so non-negative data stays non-negative."""
    block_sizes: tuple[int, ...]
    """The lengths of the runs of adjacent columns that have one divisor."""
    constant_mask: Bools
    is_profile: bool
    """Whether a whole row is one profile or image, regardless of the scaling mode."""

    @property
    def name(self) -> str:
        """The effect on the columns: none, standard or blocks."""
        if (self.divisors[~self.constant_mask] == 1).all():
            return "none"
        return "standard" if max(self.block_sizes) == 1 else "blocks"

    def __call__(self, values: Floats) -> Floats:
        return values if (self.divisors == 1).all() else values / self.divisors


def fit_scaling(
    values: Floats, mode: Scale = "auto", names: Sequence[str] = (), is_image: bool = False
) -> Scaling:
    """Choose the divisors for `values` (rows, columns).

    `standard` gives each column unit variance. `auto` gives each block of columns in one unit a mean
    variance of 1, and leaves a table that is a single block unscaled.
    """
    width = values.shape[1]
    constant = find_constant_columns(values)
    sample = values[:: max(1, len(values) // _SAMPLE_ROWS)]
    block_sizes = (width,) if is_image else _find_block_sizes(np.where(constant, 0, sample), names)
    is_profile = is_image or (len(block_sizes) == 1 and width >= _MIN_PROFILE_BINS)
    if mode == "none" or (mode == "auto" and len(block_sizes) == 1):
        block_sizes, divisors = (width,), np.ones(width)
    else:
        block_sizes = (1,) * width if mode == "standard" else block_sizes
        variances = np.split(np.where(constant, 0, values.var(axis=0)), np.cumsum(block_sizes)[:-1])
        divisors = np.repeat([np.sqrt(block.mean()) or 1.0 for block in variances], block_sizes)
    if not is_profile:  # Otherwise the rounding error of a large constant, such as a frequency, dominates.
        divisors = np.where(constant, np.maximum(divisors, np.abs(values[0])), divisors)
    return Scaling(divisors, block_sizes, constant, is_profile)


def fit_robust_scaling(values: Floats, names: Sequence[str]) -> Scaling:
    """Return the `auto` scaling of `values` with each gross outlier replaced by its column's median."""
    sample = values[:: max(1, len(values) // _SAMPLE_ROWS)]
    low, median, high = np.quantile(sample, [0.05, 0.5, 0.95], axis=0, method="nearest")
    margins = _GROSS_SPANS * np.where(high > low, high - low, np.max(high - low) or np.inf)
    is_gross = (values < low - margins) | (values > high + margins)
    return fit_scaling(np.where(is_gross, median, values) if is_gross.any() else values, "auto", names)


def find_constant_columns(values: Floats) -> Bools:
    """Return a mask of the columns that vary only by rounding error, in double or single precision."""
    maxima = values.max(axis=0)
    spans = (maxima - values.min(axis=0)) / np.maximum(np.abs(maxima), 1e-300)
    constant: Bools = spans <= 1e-14
    for column in np.flatnonzero(~constant & (spans <= _FLOAT32_TOLERANCE) & (np.abs(maxima) < 1e38)):
        levels = np.unique(values[:, column])
        singles = np.unique(levels.astype(np.float32))
        # Rounding gives adjacent single-precision numbers, while a real small variation lies between them.
        steps = np.diff(singles) / np.spacing(np.abs(singles).max())
        has_few_levels = len(levels) <= min(len(singles) + 1, len(values) / 2)
        constant[column] = has_few_levels and (not len(steps) or steps.min() <= 2)
    return constant


def _find_block_sizes(values: Floats, names: Sequence[str]) -> tuple[int, ...]:
    """Group adjacent columns whose names differ only in numbers, if they appear to have one unit."""
    stems = [_NUMBER.sub("#", name) for name in names] or [""] * values.shape[1]
    sizes: list[int] = []
    start = 0
    for stem, group in groupby(stems):
        count = len(list(group))
        has_bin_names = count >= _MIN_PROFILE_BINS and _BIN_NAME.search(stem)
        is_block = count == 1 or has_bin_names or _has_common_unit(values[:, start : start + count])
        sizes += [count] if is_block else [1] * count
        start += count
    return tuple(sizes)


def _has_common_unit(values: Floats) -> bool:
    """Return whether the columns have similar standard deviations, or vary like the bins of a profile."""
    varying = values[:, np.ptp(values, axis=0) > 0]
    centred = varying - varying.mean(axis=0)
    stds = centred.std(axis=0)
    if not stds.size or stds.max() <= _MAX_STD_RATIO * stds.min():
        return True
    if values.shape[1] < _MIN_PROFILE_BINS or len(stds) < 3:
        return False
    # The far tails of any profile are steep, so only steps next to a large column count.
    heights = np.maximum(stds[1:], stds[:-1]) / stds.max()
    steps = np.diff(np.log(np.maximum(stds, 1e-6 * stds.max())))
    if np.median(np.abs(steps[heights > 0.03])) > np.log(3):
        return False
    has_jump = np.abs(steps[heights > 0.3]).max() > np.log(10)
    if np.sum(centred[:, 1:] * centred[:, :-1]) > 0.25 * np.sum(centred**2):  # Adjacent columns correlate.
        return bool(not has_jump or values.shape[1] >= _MIN_IMAGE_PIXELS)
    return bool(not has_jump and np.median(np.abs(np.diff(steps))) < 0.35)  # Counts under a smooth envelope.
