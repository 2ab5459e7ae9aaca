"""Likelihood-ratio tests of residuals against the signatures of faults, at one false-alarm rate.

Arrays are (channels, samples), in ring order. A healthy residual is noise, plus the error of its prediction.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from dacli.arrays import MAD_TO_SIGMA, Bools, Floats, Ints
from dacli.bpm.detection import tuning

_UPPER_QUARTILE = NormalDist().inv_cdf(7 / 8)


class Evidence(NamedTuple):
    """The result of one test, with an entry for each channel."""

    scores: Floats
    """1 at the threshold."""
    sizes: Floats
    samples: Ints
    """The sample at which the signature first appears."""


def compute_threshold(trial_count: float = 1, dof: float | None = None) -> float:
    """Return the two-sided z threshold or, given `dof`, that of Student's t in Peizer and Pratt's form."""
    z = -NormalDist().inv_cdf(tuning.FALSE_ALARM_RATE / trial_count / 2)
    if dof is None:
        return z
    dof = max(dof, tuning.MIN_CHANNELS)
    return float(np.sqrt(dof * np.expm1(z**2 * (dof - 5 / 6) / (dof - 2 / 3 + 0.1 / dof) ** 2)))


def estimate_rms(values: Floats) -> Floats:
    """Estimate the rms along the last axis, without NaN. It uses the upper quartile: a median may be 0."""
    magnitudes = np.sort(np.abs(values, dtype=np.float32))
    indices = 3 * np.count_nonzero(magnitudes >= 0, axis=-1, keepdims=True) // 4
    quartiles: Floats = np.take_along_axis(magnitudes, indices, -1)[..., 0].astype(float)
    return np.nan_to_num(quartiles) / _UPPER_QUARTILE


def compute_tail_limit(levels: Floats, trusted: Bools, sigmas: float) -> float:
    """Return the level `sigmas` robust standard deviations above the median of the logarithms of `levels`."""
    logs = np.log(levels[trusted] + np.finfo(np.float32).eps)
    centre, upper = np.quantile(logs, [0.5, 0.75])  # Rounding errors shorten the lower tail.
    return float(np.exp(centre + sigmas * MAD_TO_SIGMA * (upper - centre)))


def subtract_running_median(values: Floats) -> Floats:
    """Subtract the running median of five samples, found by comparisons, which is far faster than sorting."""
    padded = np.pad(values, ((0, 0), (2, 2)), "reflect")
    a, b, c, d = padded[:, :-4], padded[:, 1:-3], padded[:, 3:-1], padded[:, 4:]
    first = np.maximum(np.minimum(a, b), np.minimum(c, d))
    second = np.minimum(np.maximum(a, b), np.maximum(c, d))
    return np.asarray(values - values.clip(np.minimum(first, second), np.maximum(first, second)))


def compute_mean_shifts(values: Floats) -> Floats:
    """Return the amplitude of a step at each sample: the mean of a window from it minus that before it."""
    window = tuning.STEP_SAMPLES
    sums = np.cumsum(np.pad(values, ((0, 0), (window + 1, window - 1)), "symmetric"), axis=1)
    return np.asarray(sums[:, 2 * window :] - 2 * sums[:, window:-window] + sums[:, : -2 * window]) / window


def score_noise(differences: Floats, min_noise: Floats, trusted: Bools) -> Evidence:
    """Test the noise in blocks of `differences` (NaN if missing) against the peers', and against its own."""
    # Second differences remove ramps, wherever there are three readings in a row.
    second = np.diff(differences, prepend=np.nan) / np.sqrt(3)
    differences = np.where(np.isnan(second), differences, second)
    channel_count, sample_count = differences.shape
    block_count = max(int(np.sqrt(sample_count / tuning.NOISE_SAMPLES) * 2) - 1, 1)
    length = sample_count // block_count
    blocks = differences[:, sample_count - block_count * length :].reshape(channel_count, block_count, length)
    noise = np.maximum(estimate_rms(blocks), min_noise[:, None])
    is_sparse = 2 * (counts := np.isfinite(blocks).sum(axis=2)) < counts.max(axis=1, keepdims=True)
    noise = np.where(is_sparse, np.maximum(estimate_rms(differences), min_noise)[:, None], noise)
    # All channels are noisier at low current.
    ratios = noise / np.median(noise[trusted], axis=0)
    high, low = ratios.max(axis=1), ratios.min(axis=1)
    scores = np.zeros(channel_count)
    for levels in (high, high / low):
        min_limit = tuning.MIN_LEVEL_RATIO * np.median(levels[trusted])
        limit = max(compute_tail_limit(levels, trusted, compute_threshold(dof=int(trusted.sum()))), min_limit)
        scores = np.maximum(scores, levels / limit)
    starts = np.zeros(channel_count, int)
    for row in np.flatnonzero((scores > 1) & (high > tuning.MIN_LEVEL_RATIO * low)):
        # The cumulative log likelihood ratio of the two noise levels is lowest where the higher begins.
        quiet, loud = noise[row].min(), noise[row].max()
        log_ratios = differences[row] ** 2 * (quiet**-2 - loud**-2) / 2 - np.log(loud / quiet)
        sums = np.nancumsum(log_ratios.clip(max=np.log(loud / quiet)))
        starts[row] = sums[: (sums - np.minimum.accumulate(sums)).argmax() + 1].argmin() + 1
    return Evidence(scores, noise.max(axis=1), starts)
