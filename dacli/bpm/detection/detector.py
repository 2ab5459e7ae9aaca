"""The loop of the detector: fit on the trusted channels, test all, and trust those that pass."""

from typing import NamedTuple

import numpy as np

from dacli.arrays import Bools, Floats, find_last_index
from dacli.bpm.detection import tuning
from dacli.bpm.detection.drifts import fit_drifts
from dacli.bpm.detection.jumps import JumpTest
from dacli.bpm.detection.prediction import Motion, compute_haar_details, fit_prediction
from dacli.bpm.detection.signatures import Evidence, compute_threshold, estimate_rms, score_noise
from dacli.bpm.faults import Fault
from dacli.bpm.signals import compute_row_medians

_NOISE_PASS_COUNT, _MAX_PASS_COUNT = 2, 4
_MAX_DYNAMIC_RANGE = 1e5
"""Values are clipped at this multiple of the noise, so that their Gram matrix still resolves the noise."""


class Detection(NamedTuple):
    evidence: dict[Fault, Evidence]
    """In order of priority. Sizes are in the unit of the readings."""
    trusted: Bools
    noise: Floats
    residuals: Floats
    values: Floats
    """The readings minus their median, with missing ones predicted."""
    is_drifting: bool
    """Whether many channels drift, each at a rate that the faster motion does not predict."""
    min_drift: float
    """The smallest total drift that the test can detect in a typical channel, in units of its noise."""


class Gaps:
    """The missing entries of a (channels, samples) array."""

    def __init__(self, is_missing: Bools) -> None:
        self.is_missing, self._targets = is_missing, np.nonzero(is_missing)
        self.measured_samples = np.maximum(find_last_index(~is_missing), is_missing.argmin(axis=1)[:, None])

    def fill_forward(self, values: Floats) -> Floats:
        """Set each missing entry to the last measured one, or else to the first, in place."""
        values[self._targets] = values[self._targets[0], self.measured_samples[self._targets]]
        return values

    def compute_differences(self, values: Floats) -> Floats:
        """Return each measured entry's change, scaled to the rms of white noise."""
        return np.where(self.is_missing[:, 1:], np.nan, np.diff(values) / np.sqrt(2))


def detect_faults(readings: Floats, min_noise: Floats, is_working: Bools) -> Detection:
    """Test each channel of `readings` (channels in ring order, samples; NaN if missing) against the others.

    `min_noise` is each channel's positive rounding error. Every channel needs a measured reading. Only
    those in `is_working` take part in predictions.
    """
    gaps = Gaps(np.isnan(readings))
    values = gaps.fill_forward(readings.copy())
    noise = np.maximum(estimate_rms(gaps.compute_differences(values)), min_noise)
    bounds = _MAX_DYNAMIC_RANGE * noise[:, None]
    values = (values - compute_row_medians(values)[:, None]).clip(-bounds, bounds)
    min_noise = np.maximum(min_noise, np.abs(values).max(axis=1) / _MAX_DYNAMIC_RANGE)
    motion, colour = _fit_motion(values, gaps, noise, min_noise, is_working)

    trusted, noise = is_working, motion.noise
    for pass_index in range(_MAX_PASS_COUNT):
        # Equal faults predict and mask each other. So the first pass learns only from the finest scale, in
        # which they hardly show, and lists suspects at lower limits.
        margin, max_fraction = (1, 0.5) if pass_index else (tuning.SUSPECT_SCORE, tuning.SUSPECT_FRACTION)
        training_motion = motion if pass_index else motion.select_first(values.shape[1] // 2)
        prediction = fit_prediction(training_motion, trusted)
        residuals = gaps.fill_forward(prediction.compute_residuals(values))
        gains = prediction.compute_gains(prediction.weights, noise)
        differences = gaps.compute_differences(residuals) / gains[:, None]
        levels = gains * np.maximum(estimate_rms(differences), min_noise)
        jump_test = JumpTest(values, gaps.measured_samples, noise, prediction, margin * tuning.MAX_MISFIT)
        steps, spikes = jump_test.score_jumps(residuals, levels)
        drifts, unbiased, min_drift = fit_drifts(values, residuals, noise, colour, prediction)
        evidence = {
            Fault.NOISY: score_noise(differences, min_noise, trusted),
            Fault.ORBIT_STEP: steps,
            Fault.ORBIT_SPIKES: spikes,
            Fault.DRIFT: drifts,
        }
        if is_working.sum() < tuning.MIN_CHANNELS:
            del evidence[Fault.ORBIT_STEP], evidence[Fault.DRIFT]
        scores = np.max([test.scores for test in evidence.values()], axis=0)
        passes = _select_peers(np.maximum(scores, drifts.scores / margin), is_working, max_fraction)
        if pass_index and np.array_equal(passes, trusted):
            break
        trusted = passes

    # A drift jumps across a gap in the record.
    steps.scores[(drifts.scores > 1) & (drifts.sizes > 3 * np.abs(steps.sizes))] = 0
    is_drifting = _is_drift_collective(residuals, noise)
    residuals = unbiased - np.median(unbiased[:, : 2 * tuning.STEP_SAMPLES], axis=1, keepdims=True)
    return Detection(evidence, is_working & (scores <= 1), noise, residuals, values, is_drifting, min_drift)


def _fit_motion(
    values: Floats, gaps: Gaps, noise: Floats, min_noise: Floats, trusted: Bools
) -> tuple[Motion, float]:
    """Separate the noise from the common motion, and predict the missing `values` in place.

    Also return the noise at low frequency over its rms. All three converge together with the fit.
    """
    colours = np.ones(values.shape[1].bit_length())
    for _ in range(_NOISE_PASS_COUNT):
        prediction = fit_prediction(_decompose_motion(values, noise, colours), trusted)
        residuals = prediction.compute_residuals(values)
        gains = prediction.compute_gains(prediction.weights, noise)
        held = gaps.fill_forward(residuals.copy())
        values -= (residuals - held) / gains[:, None]
        noise = np.maximum(estimate_rms(gaps.compute_differences(held)) / gains, min_noise)
        levels = np.array([estimate_rms(details) for details in compute_haar_details(held)])
        colours = np.median(levels / gains / noise, axis=1).clip(1)
    return _decompose_motion(values, noise, colours), colours.max()


def _decompose_motion(values: Floats, noise: Floats, colours: Floats) -> Motion:
    """Return the fast motion of `values`. `colours` is the noise at each scale over its rms."""
    coefficients, weights, ramp = [], [], []
    for level, (details, colour) in enumerate(zip(compute_haar_details(values), colours, strict=False)):
        limits = compute_threshold() * np.maximum(estimate_rms(details), noise)[:, None]
        coefficients.append(details / colour)
        ramp.append(np.full(details.shape[1], 2 ** (1.5 * level) / colour))
        weights.append(limits / np.maximum(np.abs(details), limits))
    return Motion(np.hstack(coefficients), np.hstack(weights), noise, np.hstack(ramp))


def _select_peers(scores: Floats, is_working: Bools, max_fraction: float) -> Bools:
    """Return the working channels, without up to `max_fraction` of them whose scores exceed 1."""
    limit = np.quantile(scores[is_working], 1 - max_fraction)
    return np.asarray(is_working & (scores <= max(1, float(limit))))


def _is_drift_collective(residuals: Floats, noise: Floats) -> bool:
    """Return whether a linear trend dominates the residuals of many channels."""
    ramp = np.linspace(-1, 1, residuals.shape[1]) * np.sqrt(3)
    trends = residuals @ ramp / (ramp @ ramp)
    remainders = np.maximum(np.std(residuals - np.outer(trends, ramp), axis=1), noise)
    return bool(np.mean(np.abs(trends) > 2 * remainders) > tuning.SUSPECT_FRACTION)
