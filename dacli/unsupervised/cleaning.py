"""Camera frame cleaning: masked pixels, region of interest, background, hot pixels and binning."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dacli.arrays import MAD_TO_SIGMA, Bools, Floats, Ints
from dacli.errors import InputError
from dacli.serialization import ArraySerializable
from dacli.unsupervised import tuning
from dacli.unsupervised.moments import compute_border_level
from dacli.unsupervised.rows import RowStream, select_even_rows

_SAMPLE_FRAMES = 24
_MAX_INTEGERS = [2.0**bits - 1 for bits in (8, 15, 16, 31, 32, 63, 64)]
_MIN_SATURATED_EDGE = 0.25
"""The pixels around a saturated region exceed this fraction of its value, and those around a gap do not."""
_NEIGHBOUR_OFFSETS = np.array([(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]).T


@dataclass(frozen=True)
class FrameCleaner(ArraySerializable):
    """The transformation from a raw camera frame to a model's input row."""

    frame_shape: tuple[int, int]
    """The height and width of a raw frame."""
    region: tuple[int, int, int, int]
    """Top, bottom, left and right. Bottom and right are exclusive."""
    binning: int = 1
    background: Floats | None = None
    """A number, or a frame of the region's shape, to subtract."""
    subtracts_border: bool = False
    """Whether to subtract each frame's border level."""
    hot_pixels: Ints | None = None
    """Flat indices within the region that are always replaced. None disables hot pixel detection."""

    def __post_init__(self) -> None:
        top, bottom, left, right = self.region
        height, width = self.frame_shape
        if not (0 <= top < bottom <= height and 0 <= left < right <= width):
            raise InputError(
                f"`roi` must be a non-empty region of the {height} × {width} pixel frame; got rows "
                f"{top}:{bottom} and columns {left}:{right}. Give top, bottom, left and right, from 0."
            )
        if not 0 < self.binning <= (max_binning := min(bottom - top, right - left)):
            raise InputError(
                f"`binning` must be between 1 and {max_binning} for a {bottom - top} × {right - left} pixel "
                f"region; got {self.binning}."
            )

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of a cleaned frame. Incomplete bins are dropped."""
        top, bottom, left, right = self.region
        return (bottom - top) // self.binning, (right - left) // self.binning

    def crop(self, frames: NDArray[Any]) -> NDArray[Any]:
        top, bottom, left, right = self.region
        return frames.reshape(-1, *self.frame_shape)[:, top:bottom, left:right]

    def __call__(self, rows: NDArray[Any]) -> Floats:
        """Map (shots, pixels) of any dtype to (shots, cleaned pixels). A bin is the sum of its pixels."""
        frames = self.crop(rows).astype(np.promote_types(rows.dtype, np.float32))
        if self.background is not None:
            frames -= self.background
        if self.subtracts_border:
            frames -= compute_border_level(frames)[:, None, None]
        if self.hot_pixels is not None:
            for frame in frames:
                replace_pixels(frame[None], np.union1d(self.hot_pixels, find_hot_pixels(frame)))
        if (size := self.binning) > 1:
            height, width = self.shape
            strips = frames[:, : height * size].reshape(len(frames), height, size, -1).sum(axis=2)
            first, *others = (strips[:, :, start : width * size : size] for start in range(size))
            frames = sum(others, first)
        return frames.reshape(len(frames), -1)

    def to_camera_pixels(self, moments: Floats) -> Floats:
        """Convert the moments of cleaned frames to raw pixels, with Sheppard's correction for the binning."""
        top, _, left, _ = self.region
        centroids = self.binning * moments[:, 1:3] + (self.binning - 1) / 2 + [left, top]
        variances = (self.binning * moments[:, 3:5]) ** 2 - (self.binning**2 - 1) / 12
        return np.column_stack([moments[:, 0], centroids, np.sqrt(np.maximum(variances, 0))])


def replace_pixels(frames: Floats, pixels: Ints) -> Floats:
    """Overwrite the flat indices `pixels` in each frame with the median of their eight neighbours."""
    y, x = np.unravel_index(pixels, frames.shape[1:])
    frames[:, y, x] = np.median(_get_neighbour_values(frames, pixels), axis=-1)
    return frames


def find_persistent_hot_pixels(frames: NDArray[Any]) -> Ints:
    """Return the flat indices of the pixels that are hot in many of `frames`."""
    sample = frames[:: 1 + len(frames) // _SAMPLE_FRAMES]
    detections = np.concatenate([find_hot_pixels(frame.astype(float)) for frame in sample])
    pixels, counts = np.unique(detections, return_counts=True)
    return np.asarray(pixels[counts >= max(2, tuning.HOT_FRAME_FRACTION * len(sample))])


def find_hot_pixels(frame: Floats) -> Ints:
    """Return the flat indices of pixels far above their eight neighbours. Two of them may be adjacent."""
    steps = np.diff(frame[:: 1 + len(frame) // 64], axis=1)
    steps = np.abs(steps[np.isfinite(steps)])
    if not steps.size:
        return np.empty(0, dtype=int)
    # In a dark frame most neighbours have the same count, and the median step is zero.
    noise = MAD_TO_SIGMA * np.median(steps) / np.sqrt(2) or np.minimum(steps, 1).mean() ** 0.5
    min_excess = tuning.HOT_SIGMAS * noise
    padded = np.pad(frame, ((0, 0), (1, 1)), mode="reflect")
    candidates = np.flatnonzero(frame - np.minimum(padded[:, :-2], padded[:, 2:]) > min_excess)
    neighbours = np.sort(_get_neighbour_values(frame, candidates), axis=1)
    excess = frame.flat[candidates] - (neighbours[:, 3] + neighbours[:, 4]) / 2
    return candidates[excess > min_excess + tuning.HOT_RANGES * (neighbours[:, 6] - neighbours[:, 1])]


def _get_neighbour_values(frames: Floats, pixels: Ints) -> Floats:
    """Return (..., pixels, 8), mirrored at the frame's edges."""
    indices = np.array(np.unravel_index(pixels, frames.shape[-2:]))[:, :, None] + _NEIGHBOUR_OFFSETS[:, None]
    last = np.array(frames.shape[-2:])[:, None, None] - 1
    y, x = (last - np.abs(last - np.abs(indices))).clip(0)
    return frames[..., y, x]


def fill_masked_pixels(rows: RowStream, shape: tuple[int, ...]) -> tuple[RowStream, int]:
    """Replace the markers in a detector's gaps by the nearest valid pixel. Also return their count."""
    sample = select_even_rows(rows, _SAMPLE_FRAMES).reshape(-1, *shape)
    mask = _find_masked_pixels(sample)
    has_wide_integers = sample.dtype.kind in "iu" and sample.itemsize >= 4
    if mask.all() or not (mask.any() or has_wide_integers):
        return rows, 0
    sources = _find_nearest_valid(mask)

    def read_rows(start: int, stop: int) -> NDArray[Any]:
        block = rows.read(start, stop).take(sources, axis=1)
        if block.dtype.kind in "iu" and block.itemsize >= 4:  # No count is this high, even in one frame.
            marker = np.iinfo(block.dtype).max
            for index in np.flatnonzero((block.max(axis=1) == marker) & (block.min(axis=1) < marker)):
                block[index] = block[index, _find_nearest_valid(block[index].reshape(shape) == marker)]
        return block

    return RowStream(rows.shape, read_rows), int(mask.sum())


def _find_masked_pixels(frames: NDArray[Any]) -> Bools:
    """Return (height, width): the pixels that hold a marker in all `frames`.

    A marker is NaN or, as in an EIGER, the largest integer of a type. A PILATUS writes negative numbers or
    lines of zeros, which are markers only if every other pixel is higher.
    """
    low, high = np.fmin.reduce(frames).astype(float), np.fmax.reduce(frames).astype(float)
    mask, is_constant = np.isnan(low), low == high
    is_negative, is_zero = is_constant & (low < 0), is_constant & (low == 0)
    if (mask | is_negative | (low >= 0)).all() and len(np.unique(low[is_negative])) <= 2:
        mask |= is_negative
    zero_lines = is_zero.all(axis=0) | is_zero.all(axis=1, keepdims=True)
    if (mask | zero_lines | (low > 0)).all():
        mask |= zero_lines
    maximum = high.max(where=~mask, initial=0)
    if np.isclose(maximum, _MAX_INTEGERS, rtol=1e-9).any():  # Single precision rounds 2³² − 1 up.
        mask |= _drop_saturated_regions(low == maximum, high / maximum)
    return np.asarray(mask)


def _drop_saturated_regions(mask: Bools, levels: Floats) -> Bools:
    """Return `mask` without the regions towards which the `levels`, as fractions of the maximum, rise."""
    from scipy import ndimage

    regions, count = ndimage.label(mask)
    dilated = ndimage.grey_dilation(regions, footprint=ndimage.generate_binary_structure(2, 1))
    edge_levels = ndimage.median(levels, np.where(mask, 0, dilated), np.arange(count + 1))
    return np.asarray(mask & (edge_levels < _MIN_SATURATED_EDGE)[regions])


def _find_nearest_valid(mask: Bools) -> Ints:
    """Return for each pixel the flat index of the nearest one outside `mask`."""
    from scipy.ndimage import distance_transform_edt

    indices = distance_transform_edt(mask, return_distances=False, return_indices=True)
    return np.asarray(np.ravel_multi_index(indices, mask.shape)).ravel()
