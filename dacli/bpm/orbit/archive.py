"""One plane of an orbit archive, its gaps, and its samples with beam."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dacli.arrays import Bools, Floats
from dacli.bpm.detection.signatures import estimate_rms, subtract_running_median
from dacli.bpm.detection.tuning import MIN_SPIKE
from dacli.bpm.kick import validate_monitors
from dacli.errors import InputError
from dacli.limits import MIN_KICK_TURNS

_NO_BEAM_FRACTION = 0.8
"""A sample has no beam if this fraction of the channels is missing, equal, unchanged or pure noise."""


@dataclass(frozen=True, eq=False)
class Archive:
    names: Sequence[str]
    readings: Floats
    """(monitors, samples), in any unit. NaN where the archive has no reading."""
    times: pd.Index
    """The time of each sample, ascending: timestamps, or numbers under a name such as `time [s]`."""
    plane: str = "X"
    file: str = ""
    unit: str = ""
    """The unit of `readings`, if the file states it."""
    has_beam: Bools | None = None
    """(samples,), from the sum signals. None if the file has none."""
    is_held: Bools | None = None
    """(monitors, samples). True where a reading is the last archived value, and no new measurement."""

    def __post_init__(self) -> None:
        validate_monitors(self.names, self.readings, self.title)
        if len(self.times) != np.shape(self.readings)[1] or len(self.times) < MIN_KICK_TURNS:
            raise InputError(
                f"{self.title} has {len(self.times)} times for {np.shape(self.readings)[1]} samples. "
                f"It needs one time per sample, and at least {MIN_KICK_TURNS} samples."
            )

    @property
    def title(self) -> str:
        return f"{self.file or 'The archive'} (plane {self.plane})"


def find_beam_samples(readings: Floats, is_held: Bools) -> Bools:
    """Return the mask of the samples with beam. In the others, most channels hold filler or large noise."""
    counts = np.isfinite(readings).sum(axis=0)
    changes = np.diff(readings)
    repeat_counts = np.append(0, ((changes == 0) & ~is_held[:, 1:]).sum(axis=0))
    filler_counts = (readings == np.sort(readings, axis=0)[counts // 2, np.arange(len(counts))]).sum(axis=0)
    quorums = np.maximum(_NO_BEAM_FRACTION * counts, 2)
    has_beam: Bools = np.maximum(repeat_counts, filler_counts) < quorums
    has_beam &= counts > (1 - _NO_BEAM_FRACTION) * counts.max()
    if has_beam.sum() < MIN_KICK_TURNS:
        return has_beam
    # Noise changes a reading's value and its slope at every sample, unlike a step or a ramp of the orbit.
    changes = np.pad(np.diff(readings[:, has_beam]), ((0, 0), (1, 1)), "edge")
    changes[:, [0, -1]] *= -1
    scatter = np.minimum(
        np.minimum(np.abs(changes[:, 1:]), np.abs(changes[:, :-1])), np.abs(np.diff(changes))
    )
    noise = max(
        np.quantile(estimate_rms(changes.T), 1 - _NO_BEAM_FRACTION), np.median(estimate_resolutions(readings))
    )
    is_noise = ((scatter > MIN_SPIKE * noise).sum(axis=0) >= quorums[has_beam])[None].astype(float)
    # The running median keeps short transients, such as those of a top-up injection.
    has_beam[has_beam] = is_noise[0] == subtract_running_median(is_noise)[0]
    return has_beam


def estimate_resolutions(readings: Floats) -> Floats:
    """Return each channel's smallest change between consecutive samples, or 0 if it has none."""
    changes = np.abs(np.diff(readings))
    return np.asarray(np.nan_to_num(np.min(changes, axis=1, where=changes > 0, initial=np.inf), posinf=0))
