"""The tests of steps and spikes. Arrays are (channels, samples), in ring order."""

from dataclasses import dataclass

import numpy as np

from dacli.arrays import MAD_TO_SIGMA, Floats, Ints
from dacli.bpm.detection import tuning
from dacli.bpm.detection.prediction import Prediction
from dacli.bpm.detection.signatures import (
    Evidence,
    compute_mean_shifts,
    compute_tail_limit,
    compute_threshold,
    estimate_rms,
    subtract_running_median,
)

_STEP_KERNEL = np.repeat([-1, 1], tuning.STEP_SAMPLES) / tuning.STEP_SAMPLES
_SPIKE_KERNEL = np.array([-1, -1, 4, -1, -1]) / 4
_GUMBEL_SPREAD = 0.767 * MAD_TO_SIGMA
"""The robust standard deviation of the standard Gumbel distribution."""


@dataclass(frozen=True, eq=False)
class JumpTest:
    """A jump must exceed the noise, and the error of the prediction for the peers' motion at that sample."""

    values: Floats
    measured_samples: Ints
    """For each entry, the sample of the channel's last measured reading."""
    noise: Floats
    prediction: Prediction
    max_misfit: float
    """In standard deviations of the prediction."""

    def score_jumps(self, residuals: Floats, levels: Floats) -> tuple[Evidence, Evidence]:
        """Return the evidence of steps and of spikes. `levels` is the noise of the `residuals`."""
        peaks = subtract_running_median(residuals)
        is_outlier = np.abs(peaks) > compute_threshold() * levels[:, None]
        shifts = compute_mean_shifts(residuals - peaks * is_outlier)
        steps = self._score_signature(shifts, _STEP_KERNEL, tuning.MIN_STEP * levels)
        spikes = self._score_signature(peaks, _SPIKE_KERNEL, tuning.MIN_SPIKE * levels)
        # If the noise has heavy tails, the logarithm of a channel's maximum follows Gumbel's distribution.
        sigmas = np.log(np.log(2) / tuning.FALSE_ALARM_RATE) / _GUMBEL_SPREAD
        limit = max(compute_tail_limit(spikes.scores, self.prediction.trusted, sigmas), 1)
        return steps, spikes._replace(scores=spikes.scores / limit)

    def _score_signature(self, amplitudes: Floats, kernel: Floats, min_sizes: Floats) -> Evidence:
        """Test the `amplitudes` of a signature at each sample against the noise, and then the orbit."""
        limits = np.maximum(compute_threshold(amplitudes.shape[1]) * estimate_rms(amplitudes), min_sizes)
        scores = np.abs(amplitudes) / limits[:, None]
        bump_limits = np.zeros(scores.shape)
        for rows, bumps in self.prediction.iterate_adjacent_suspects(self.prediction.weights, amplitudes):
            bump_limits[rows] = np.maximum(bump_limits[rows], np.abs(bumps) / tuning.BUMP_FRACTION)
        for row in np.flatnonzero((scores > 1).any(axis=1)).tolist():
            samples = np.flatnonzero(scores[row] > 1)
            heights, misfits = self._predict_signature(row, samples, kernel)
            misfits = np.maximum(misfits, bump_limits[row, samples]).clip(self.noise[row])
            scores[row, samples] = np.minimum(scores[row, samples], heights / misfits)
        rows, largest = np.arange(len(scores)), scores.argmax(axis=1)
        # The first event that is significant peaks within one window of its first significant sample.
        ends = (scores > 1).argmax(axis=1, keepdims=True) + tuning.STEP_SAMPLES
        first = np.argmax(scores * (np.arange(scores.shape[1]) < ends), axis=1)
        return Evidence(scores[rows, largest], amplitudes[rows, largest], first)

    def _predict_signature(self, row: int, samples: Ints, kernel: Floats) -> tuple[Floats, Floats]:
        """Return the size of `kernel` at `samples` that the peers do not predict, and its largest error."""
        peers, covariance = self.prediction.peers[row], self.prediction.covariances[row]
        offsets = np.arange(len(kernel)) - len(kernel) // 2
        windows = self.measured_samples[row].take(samples[:, None] + offsets, mode="clip")
        motion = self.values[peers[:, None, None], windows] @ kernel
        heights = np.abs(self.values[row, windows] @ kernel - self.prediction.means[row] @ motion)
        noise_variance = kernel @ kernel * np.diag(covariance) @ self.noise[peers] ** 2
        variances = np.sum(covariance @ motion * motion, axis=0) - noise_variance
        misfits = self.max_misfit * np.sqrt(variances.clip(0))
        return heights, np.minimum(misfits, tuning.MAX_PEER_RATIO * np.abs(motion).max(axis=0))
