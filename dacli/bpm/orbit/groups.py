"""What many monitors of an archive show together, and so is no single monitor's fault."""

from typing import NamedTuple

import numpy as np

from dacli.arrays import Floats, Ints
from dacli.bpm.detection import tuning
from dacli.bpm.detection.detector import Detection
from dacli.bpm.detection.signatures import compute_mean_shifts, compute_threshold, estimate_rms


class Disagreement(NamedTuple):
    """Two large groups of unflagged monitors, of which either may be the faulty one."""

    high_rows: Ints
    low_rows: Ints
    sample: int | None
    """The sample at which only `high_rows` jump, or None if they fluctuate far more throughout."""


class CollectiveMotion(NamedTuple):
    change_samples: Ints
    """The samples at which most monitors jump."""
    bump_rows: Ints
    """Adjacent monitors that move together, while no others do."""
    is_drifting: bool
    """Whether many monitors drift, each at a rate that the faster motion does not predict."""
    min_drift: float
    """The smallest total drift that can be told from the orbit's motion, in units of the noise."""
    disagreement: Disagreement | None


def find_collective_motion(detection: Detection, rows: Ints, samples: Ints) -> CollectiveMotion:
    """Describe the motion of the trusted channels. `rows` and `samples` are their indices in the archive."""
    trusted = detection.trusted
    values, noise = detection.values[trusted], detection.noise[trusted]
    shifts = np.abs(compute_mean_shifts(values))
    limits = np.maximum(compute_threshold(len(samples)) * estimate_rms(shifts), tuning.MIN_STEP * noise)
    # Few monitors take part in a bump, so it stands out from the upper quartile of all.
    is_local = shifts > np.maximum(limits[:, None], compute_threshold() * estimate_rms(shifts.T))
    is_pair = (is_local & np.roll(is_local, 1, axis=0)).any(axis=1)
    shifts = np.maximum(shifts / limits[:, None], 1)
    heights = np.pad(shifts.mean(axis=0), tuning.STEP_SAMPLES)
    windows = np.lib.stride_tricks.sliding_window_view(heights, 2 * tuning.STEP_SAMPLES + 1)
    is_peak = windows.argmax(axis=1) == tuning.STEP_SAMPLES
    changes = np.flatnonzero(is_peak & ((shifts > 1).mean(axis=0) > tuning.SUSPECT_FRACTION))

    levels: dict[int | None, Floats] = {None: np.maximum(estimate_rms(np.diff(values)), noise)}
    # A change of the orbit leaves few monitors within their noise, and has no gap above those.
    levels |= {int(samples[change]): shifts[:, change] for change in changes}
    disagreements = (_split_levels(level, rows[trusted], sample) for sample, level in levels.items())
    return CollectiveMotion(
        change_samples=samples[changes],
        bump_rows=rows[trusted][is_pair | np.roll(is_pair, -1)],
        is_drifting=detection.is_drifting,
        min_drift=detection.min_drift,
        disagreement=next(filter(None, disagreements), None),
    )


def _split_levels(levels: Floats, rows: Ints, sample: int | None) -> Disagreement | None:
    """Split `rows` at the widest gap of their `levels`, if it is wide and both groups are large."""
    ordered, min_count = np.sort(levels), max(tuning.MIN_CHANNELS // 2, len(levels) // 10)
    lower, upper = ordered[min_count - 1 : -min_count], ordered[min_count : len(levels) - min_count + 1]
    is_gap = (upper > tuning.MIN_LEVEL_RATIO * lower) & (sample is None or lower == 1)
    if not is_gap.any():
        return None
    is_high = levels > lower[is_gap][0]
    return Disagreement(rows[is_high], rows[~is_high], sample)
