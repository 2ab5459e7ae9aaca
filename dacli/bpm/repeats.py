"""Exactly repeated readings: dropouts, clipping and freezing.

Quantized healthy readings repeat too. So a level is tested by the ratio of two likelihoods: that the monitor
returns to it regardless of the beam, and that beam plus noise fell into its quantization step.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from math import log
from typing import NamedTuple

import numpy as np

from dacli.arrays import Floats, Ints
from dacli.bpm import tuning
from dacli.bpm.faults import MAX_SCORE, Fault, Finding
from dacli.bpm.residuals import Residuals


class _Channel(NamedTuple):
    readings: Floats
    residuals: Floats
    noise: float


def detect_repeats(residuals: Residuals, spike_levels: Floats) -> Iterator[tuple[int, Finding]]:
    """Yield findings by the index of the active monitor. `spike_levels` are the readings at all spikes."""
    signals, noise = residuals.signals, residuals.median_noise
    # A monitor that follows the beam exactly repeats only the readings that the beam does.
    is_tested = np.maximum(residuals.noise, noise / 2) > residuals.floor
    readings = [signals.readings[row] for row in signals.active_rows]
    sigmas = residuals.robust_noise.clip(noise / 2)
    channels = list(map(_Channel, readings, residuals.values, sigmas, strict=True))
    limit, dropout_counts = log(len(is_tested) / tuning.FALSE_ALARM_RATE), Counter(spike_levels)
    for index in np.flatnonzero(is_tested).tolist():
        # A level that is selected from the data has a chance on each turn.
        for finding, level in _score_frequent_levels(channels[index], limit + log(len(signals.turns))):
            dropout_counts[level] += finding.fault is Fault.DROPOUTS and finding.score > 1
            yield index, finding

    # Zero, and any level to which several monitors drop, may be the system's marker of a missing reading.
    for level in {0, *(level for level, count in dropout_counts.items() if count > 1)}:
        at_level = (signals.readings == level)[signals.is_active]
        if not (has_level := at_level.any(axis=1)).any():
            continue
        # The monitors that pass the level but never read it give an upper bound on its step.
        near_count = sum(np.count_nonzero(abs(row - level) < noise) for row in compress(readings, ~has_level))
        max_count = max(has_level.sum() - dropout_counts[level], 0) - log(tuning.FALSE_ALARM_RATE)
        max_step = 2 * noise * max_count / near_count if near_count else np.inf
        marker_limit = limit - log(tuning.MARKER_ODDS * (1 + dropout_counts[level]))
        counts = at_level[has_level].sum(axis=0)
        is_shared = counts[1:-1] > _compute_max_count(np.maximum(counts[:-2], counts[2:]))
        for index in np.flatnonzero(has_level & is_tested).tolist():
            finding = _score_dropouts(channels[index], level, marker_limit, (0, max_step))
            # Monitors that drop out together are faulty even where the beam was near the marker.
            is_certain = at_level[index, 1:-1][is_shared].any()
            yield index, replace(finding, score=MAX_SCORE) if is_certain else finding


def _score_frequent_levels(channel: _Channel, limit: float) -> Iterator[tuple[Finding, float]]:
    """Test the extreme levels for clipping, or else the longest run and the most frequent level."""
    readings, residuals, noise = channel
    ordered, lag = np.sort(readings), tuning.MIN_REPEATS - 1
    if not (ordered[lag:] == ordered[:-lag]).any():
        return
    levels, counts = np.unique(ordered, return_counts=True)
    edges = np.flatnonzero(np.concatenate([[True], readings[1:] != readings[:-1], [True]]))
    run_level, run_length = readings[edges[np.diff(edges).argmax()]], int(np.diff(edges).max())
    for sign in (1, -1):
        rail, (count, *inner_counts) = levels[::sign][0], counts[::sign][:9]
        score = float(count / _compute_max_count(max(inner_counts)))
        # One long run is freezing, and a level beyond the beam's position is a jump.
        is_rail = score > 1 and count >= 2 * run_length
        if is_rail and -sign * residuals[readings == rail].mean() < 2 * noise:
            yield Finding(Fault.CLIPPED, score, f"at {rail:.4g} on {count} turns"), rail
            return
    min_step = tuning.MIN_QUANTIZATION * noise
    if np.count_nonzero(readings == run_level) < tuning.PEER_RATIO * run_length:
        step = tuning.STEP_MARGIN * max(float(np.median(np.diff(levels))), min_step)
        log_ratio = (run_length - 1) * log(max(np.sqrt(2 * np.pi) * noise / step, 1))
        yield Finding(Fault.FROZEN, log_ratio / limit, f"{run_length} equal readings in a row"), run_level
        if log_ratio > limit:
            return
    level = levels[counts.argmax()]
    yield _score_dropouts(channel, level, limit, (min_step, np.inf)), level


def _score_dropouts(
    channel: _Channel, level: float, limit: float, step_range: tuple[float, float]
) -> Finding:
    """Score `level` by the log likelihood ratio of a monitor that drops to it at random, over `limit`."""
    readings, residuals, noise = channel
    errors, levels = np.abs(residuals[readings == level]).astype(float), np.unique(readings)
    # Steps may be uneven, so the nearest other level gives this one. A step adds noise of step / √12.
    margin = tuning.STEP_MARGIN if (count := len(errors)) > tuning.MIN_REPEATS else 1
    step = margin * min(np.abs(levels[levels != level] - level).min(), np.sqrt(12) * noise)
    step = max(min(step, step_range[1]), margin * step_range[0], margin * np.diff(levels).min())
    distances = np.clip((errors - step / 2) / noise, 0, tuning.PEAK_SIGMAS)
    probabilities = min(step / (np.sqrt(2 * np.pi) * noise), 1) * np.exp(-(distances**2) / 2)
    rates = count / len(readings) / 2.0 ** np.arange(4)  # Some of the readings may be genuine.
    log_ratios = np.log1p(rates[:, None] * (1 / probabilities - 1)).sum(axis=1)
    log_ratio = np.max(log_ratios + (len(readings) - count) * np.log1p(-rates))
    # Where the beam was at the level each time, the count may still be too high for so small a step.
    expected_count = np.count_nonzero(np.abs(readings - level) < noise) * step / (2 * noise)
    if count > max(tuning.MIN_REPEATS, tuning.PILE_UP_RATIO * expected_count):
        poisson_ratio = count * log(count / expected_count) - count + expected_count
        log_ratio = max(log_ratio, poisson_ratio - log(tuning.MARKER_ODDS))
    return Finding(Fault.DROPOUTS, log_ratio / limit, f"exactly {level:.4g} on {count} of the turns")


def _compute_max_count(adjacent_count: Ints | int) -> Floats:
    """Return the largest count of equal readings that is plausible beside `adjacent_count`."""
    count = np.maximum(adjacent_count, 1)
    return np.asarray(tuning.PILE_UP_RATIO * (count + np.sqrt(count)))
