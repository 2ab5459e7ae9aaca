"""The intensity, centroid, rms size and saturation of the beam in each shot.

All functions take frames as (shots, height, width). A profile is a frame of height 1.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dacli.arrays import MAD_TO_SIGMA, Bools, Floats, Ints
from dacli.unsupervised import tuning

MOMENT_NAMES = ("intensity", "centroid_x", "centroid_y", "size_x", "size_y")
_WINDOW_ITERATIONS = 3
_MIN_FRAME_WIDTH = 12
"""A narrower frame cannot contain both a beam and its background."""
_BORDER_DIVISOR = 16
"""The border's thickness is the width or height divided by this."""
_FULL_SCALE_COUNTS = (255, 1023, 4095, 16383, 65520, 65535)


def downsample_frames(frames: Floats, max_size: int) -> Floats:
    """Average `frames` down to at most `max_size` cells along each axis."""
    _, height, width = frames.shape
    if height > max_size:
        frames = np.stack([strip.mean(axis=1) for strip in np.array_split(frames, max_size, axis=1)], axis=1)
    if width > max_size:
        edges = _compute_cell_edges(width, max_size)
        frames = np.add.reduceat(frames, edges[:-1], axis=2) / np.diff(edges).astype(frames.dtype)
    return frames


def compute_border_level(frames: Floats) -> Floats:
    """Return (shots,): the level along the border, which is assumed to contain no beam."""
    return _compute_interquartile_mean(np.hstack(list(_iter_borders(frames))))


def detect_polarity(frames: Floats) -> int:
    """Return 1 if the frames show a peak on a flat background, −1 for a dip, and 0 for no beam."""
    if frames.shape[2] < _MIN_FRAME_WIDTH:
        return 0
    _, signal, noise = _extract_coarse_signal(frames)
    heights, depths = signal.max(axis=(1, 2)), -signal.min(axis=(1, 2))
    peak_fraction, dip_fraction = (
        np.mean((extreme > tuning.PEAK_SIGMAS * noise) & (opposite < np.maximum(extreme / 4, 5 * noise)))
        for extreme, opposite in ((heights, depths), (depths, heights))
    )
    if max(peak_fraction, dip_fraction) < tuning.MIN_BEAM_FRACTION:
        return 0
    return 1 if peak_fraction >= dip_fraction else -1


def compute_moments(frames: Floats, polarity: int = 1) -> Floats:
    """Return (shots, 6): the `MOMENT_NAMES` in pixels from 0, and the peak's signal-to-noise ratio.

    Noise far from the beam would dominate a second moment. So, as in ISO 11146, the moments are computed in
    a window of a few rms sizes around the beam, which is found by iteration. The background is a plane with
    the slopes of the border and the mean outside the window. A shot without a peak has only an intensity.
    """
    _, height, width = frames.shape
    plane, signal, noise = _extract_coarse_signal(frames)
    signal *= polarity
    peak = signal.max(axis=(1, 2))
    signal *= signal > np.maximum(3 * noise, 0.05 * peak)[:, None, None]
    has_peak = peak > tuning.PEAK_SIGMAS * noise
    x, y = np.arange(width), np.arange(height)
    y_edges, x_edges = map(_compute_cell_edges, (height, width), signal.shape[1:], strict=True)
    centroid_x, size_x = _compute_mean_and_rms(signal.sum(axis=1), (x_edges[1:] + x_edges[:-1] - 1) / 2)
    centroid_y, size_y = _compute_mean_and_rms(signal.sum(axis=2), (y_edges[1:] + y_edges[:-1] - 1) / 2)
    min_radius_x, min_radius_y = x_edges[1], y_edges[1]
    frames = _subtract_plane(frames, *plane)
    totals = frames.sum(axis=(1, 2))
    for _ in range(_WINDOW_ITERATIONS):
        window_x = _make_window(x, centroid_x, size_x, min_radius_x, has_peak).astype(frames.dtype)
        window_y = _make_window(y, centroid_y, size_y, min_radius_y, has_peak).astype(frames.dtype)
        window_width, window_height = window_x.sum(axis=1), window_y.sum(axis=1)
        profile_x = (frames[:, 0] if height == 1 else np.vecmat(window_y, frames)) * window_x
        # The border's level counts as 2% of the pixels, which matters only if the window fills the frame.
        offset = (totals - profile_x.sum(axis=1)) / (1.02 * height * width - window_width * window_height)
        profile_x -= (offset * window_height)[:, None] * window_x
        centroid_x, size_x = _compute_mean_and_rms(profile_x, x)
        if height > 1:
            profile_y = (np.matvec(frames, window_x) - (offset * window_width)[:, None]) * window_y
            centroid_y, size_y = _compute_mean_and_rms(profile_y, y)
        min_radius_x = min_radius_y = 2
    geometry = np.column_stack([centroid_x, centroid_y, size_x, size_y])
    geometry[~has_peak | np.isnan(geometry).any(axis=1)] = np.nan
    peak_snr = peak / np.maximum(noise, 1e-6 * peak + 1e-30)
    return np.column_stack([polarity * profile_x.sum(axis=1), geometry, peak_snr])


def is_saturated(frames: NDArray[Any], polarity: int = 1) -> Bools:
    """Return whether each frame has a flat top: adjacent pixels at its maximum, and too many for chance.

    They must outnumber the other pixels in the top fifth of the range, as they do when a Gaussian spot is
    clipped at 80% of its peak. That test is skipped at the full scale of a camera with 8 to 16 bits.
    """
    frames = frames if polarity > 0 else -frames.astype(float)
    maxima = frames.max(axis=(1, 2))
    is_maximum = frames == maxima[:, None, None]
    saturated = np.zeros(len(frames), dtype=bool)
    for shot in np.flatnonzero(np.count_nonzero(is_maximum, axis=(1, 2)) > 3):
        plateau, frame, maximum = is_maximum[shot], frames[shot], float(maxima[shot])
        if np.count_nonzero(plateau[:, 1:] & plateau[:, :-1]) >= 3 and not plateau.all():
            top_count = np.count_nonzero(frame >= maximum - (maximum - float(frame.min())) / 5)
            is_flat = 2 * np.count_nonzero(plateau) > top_count
            is_full_scale = maximum in _FULL_SCALE_COUNTS
            saturated[shot] = is_full_scale or (is_flat and len(np.unique(frame)) > tuning.MIN_GREY_LEVELS)
    return saturated


def _compute_cell_edges(length: int, cell_count: int) -> Ints:
    """Return the boundaries that `numpy.array_split` uses."""
    sizes = length // cell_count + (np.arange(cell_count) < length % cell_count)
    return np.cumulative_sum(sizes, include_initial=True)


def _iter_borders(frames: Floats) -> Iterator[Floats]:
    """Yield the left and right border, and for an image the top and bottom, as (shots, pixels) each."""
    for view in (frames, frames.swapaxes(1, 2)) if frames.shape[1] > 1 else (frames,):
        size = max(1, view.shape[2] // _BORDER_DIVISOR)
        yield view[..., :size].reshape(len(frames), -1)
        yield view[..., -size:].reshape(len(frames), -1)


def _compute_interquartile_mean(values: Floats) -> Floats:
    """Return a robust level for each row. The median of integer counts would be too coarse."""
    quarter = values.shape[1] // 4
    return np.sort(values, axis=1)[:, quarter : values.shape[1] - quarter].mean(axis=1)


def _subtract_plane(frames: Floats, level: Floats, slope_x: Floats, slope_y: Floats) -> Floats:
    """Subtract a plane whose slopes are the rise across the whole frame."""
    y, x = (((np.arange(length) + 0.5) / length - 0.5).astype(frames.dtype) for length in frames.shape[1:])
    signal: Floats = frames - (level[:, None] + slope_x[:, None] * x)[:, None]
    if len(y) > 1:
        signal -= (slope_y[:, None] * y)[:, :, None]
    return signal


def _extract_coarse_signal(frames: Floats) -> tuple[tuple[Floats, Floats, Floats], Floats, Floats]:
    """Return each frame's background plane, the downsampled and smoothed signal above it, and its noise."""
    is_image = frames.shape[1] > 1
    cells = downsample_frames(frames, 32 if is_image else 64)
    # A smooth beam adds little to second differences, and white noise 6 times its variance.
    noise = np.median(np.abs(np.diff(cells, 2, axis=2)), axis=(1, 2)) * MAD_TO_SIGMA / np.sqrt(6)
    sides = [_compute_interquartile_mean(border) for border in _iter_borders(cells)]
    slope_x, slope_y = ((end - start) / (1 - 1 / _BORDER_DIVISOR) for start, end in (sides[:2], sides[-2:]))
    signal = _subtract_plane(cells, np.zeros_like(noise), slope_x, slope_y)
    level = compute_border_level(signal)
    signal -= level[:, None, None]
    for axis in (1, 2) if is_image else (2,):  # Sums over three adjacent cells reveal a wide, faint beam.
        unsmoothed, signal = signal.swapaxes(axis, 2), signal.copy()
        sums = signal.swapaxes(axis, 2)
        sums[..., 1:] += unsmoothed[..., :-1]
        sums[..., :-1] += unsmoothed[..., 1:]
        noise = noise * 3**0.5
    return (level, slope_x, slope_y), signal, noise


def _make_window(positions: Ints, centroid: Floats, size: Floats, min_radius: int, has_peak: Bools) -> Bools:
    """Return a mask (shots, positions), which covers the whole axis for a shot without a peak."""
    radius = np.where(has_peak, np.maximum(tuning.WINDOW_SIGMAS * size, min_radius), np.inf)
    return ~(np.abs(positions - centroid[:, None]) > radius[:, None])


def _compute_mean_and_rms(weights: Floats, positions: NDArray[Any]) -> tuple[Floats, Floats]:
    total, first, second = (weights @ np.vander(positions.astype(float), 3, increasing=True)).T
    with np.errstate(all="ignore"):  # Noise can make a sum zero, or a variance negative.
        mean = np.where(total != 0, first / total, np.nan)
        return mean, np.sqrt(second / total - mean**2)
