"""Statistics of past rows, and their thresholds from the reference. Arrays are (signals, rows)."""

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import ndtri, stdtrit

from dacli.arrays import Bools, Floats, Ints, find_last_index
from dacli.signals import tuning


def compute_trailing_mean(values: Floats, window: int) -> Floats:
    """Return the mean of the last `window` rows, in which missing values count as zero."""
    filled = np.where(np.isnan(values), 0, values)
    if window == 1:  # The filter's running sum would lose small values after a huge one.
        return filled
    return np.asarray(uniform_filter1d(filled, window, mode="constant", origin=(window - 1) // 2))


def count_repeats(values: Floats) -> Ints:
    """Return for each row how many consecutive rows up to it hold the same value."""
    return np.arange(1, values.shape[1] + 1) - find_last_index(np.diff(values, prepend=np.nan) != 0)


def calibrate_repeats(values: Floats, probability: float) -> Floats:
    """Return the run length that has `probability`, on a geometric tail through the longest run."""
    # A signal with few distinct values can stay at one for long, and a constant one cannot freeze.
    gap_counts = np.sum(np.diff(np.sort(values)) > 0, axis=1)
    with np.errstate(divide="ignore"):
        factors = np.maximum(-np.log(probability) / np.log1p(gap_counts), 2)
    return np.asarray((count_repeats(values).max(axis=1) + 1) * factors)


def calibrate_mean(values: Floats, window: int, probability: float, is_skewed: bool) -> Floats:
    """Return the magnitude that the trailing mean of `values` exceeds with `probability`."""
    counts = np.isfinite(values).sum(axis=1)
    means, white_variance, slow_variance, sample_counts = _split_variance(values, window)
    # The white part rests on all rows, and the slow part on few samples, so each has its own Student's t.
    dof = np.maximum(sample_counts - tuning.SAMPLE_COUNT_BIAS, tuning.MIN_DOF)
    dof[find_drifting(values)] = tuning.MIN_DOF  # In short windows, noise hides how few the samples are.
    squares = stdtrit(counts, probability / 2) ** 2 * white_variance * (1 + window / counts)
    squares += stdtrit(dof, probability / 2) ** 2 * slow_variance
    # For heavy tails, extrapolate the peak along a Gaussian tail, or an exponential one if `is_skewed`.
    factors = np.maximum(ndtri(probability / 2) / ndtri(np.sqrt(window) / (4 * counts)), 1.1)
    peaks = np.abs(means).max(axis=1) * factors ** (2 if is_skewed else 1)
    bounds = [np.sqrt(squares * values.shape[1] / counts), peaks]
    if window == 1 or is_skewed:
        bounds.append(_bound_rare_jumps(values, means, window, probability))
    if not is_skewed:
        bounds.append(_extrapolate_trend(values))
    return np.asarray(np.max(bounds, axis=0))


def _bound_rare_jumps(values: Floats, means: Floats, window: int, probability: float) -> Floats:
    """Return the Cornish–Fisher quantile of `means`, if the excess kurtosis of `values` comes from jumps."""
    variances, z = np.nanmean(squares := values**2, axis=1), -ndtri(probability / 2)
    jump_squares = np.nanmean(squares**2, axis=1) / (variances + np.finfo(float).tiny) - 3 * variances
    correction = (z**2 - 1) / 6 * np.sqrt(jump_squares.clip(0)) / window
    return np.asarray(z * np.sqrt(np.mean(means**2, axis=1)) + correction)


def _extrapolate_trend(values: Floats) -> Floats:
    """Return the rms of the fitted parabola over `tuning.HORIZON_ROWS`: it may be part of a long cycle."""
    row_count = values.shape[1]
    basis = np.polynomial.legendre.legvander(np.linspace(-1, 1, row_count), 2)[:, 1:] * np.sqrt([3, 5])
    growth = (tuning.HORIZON_ROWS / row_count) ** np.array([1, 2])
    return np.asarray(np.linalg.norm(np.nan_to_num(values) @ basis / row_count * growth, axis=1))


def find_drifting(levels: Floats) -> Bools:
    """Return the mask of the signals that vary too slowly for the reference to show their range."""
    _, white_variance, slow_variance, counts = _split_variance(levels, tuning.MAX_WINDOW)
    return (slow_variance > tuning.MIN_DRIFT_RATIO * white_variance) & (counts < tuning.MAX_DRIFT_SAMPLES)


def _split_variance(values: Floats, window: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the trailing means, their white and slow variances, and their count of independent samples."""
    means = compute_trailing_mean(values, window)
    white_variance = np.mean(np.diff(np.nan_to_num(values)) ** 2, axis=1) / 2 / window + tuning.RESOLUTION**2
    row_count = (samples := means[:, :: means.shape[1] // tuning.MAX_FIT_ROWS + 1]).shape[1]
    padded_length = 2 << (row_count - 1).bit_length()  # A length with a large prime factor is far slower.
    covariance = np.fft.irfft(np.abs(np.fft.rfft(samples, padded_length)) ** 2)[:, :row_count]
    correlation = covariance / (covariance[:, :1] + tuning.RESOLUTION**2)
    is_initial = np.logical_and.accumulate(correlation > 0, axis=1)
    correlation_times = np.maximum(2 * np.sum(correlation, axis=1, where=is_initial) - 1, 1)
    # A few cycles of a periodic signal show its whole range.
    correlation_times[np.any(~is_initial & (correlation > tuning.MIN_PERIODIC_CORRELATION), axis=1)] = 1
    slow_variance = np.maximum(np.mean(means**2, axis=1) - white_variance, 0)
    return means, white_variance, slow_variance, row_count / correlation_times
