"""The likelihood-ratio tests of drifts and wanders. Arrays are (channels, samples), in ring order.

They work on the slowest cosines, in which both white noise and a random walk are uncorrelated. The
prediction is fitted to faster motion only, so a drift cannot bias it. A healthy residual is noise, plus the
error of that prediction, plus a random walk like those of the trusted channels.
"""

from typing import NamedTuple

import numpy as np

from dacli.arrays import Floats
from dacli.bpm.detection import tuning
from dacli.bpm.detection.prediction import Prediction
from dacli.bpm.detection.signatures import Evidence, compute_threshold, estimate_rms

_WALKS = 2.0 ** np.arange(-3, 17, 0.25)
"""The rms values that are tried for a random walk, in units of the noise."""
_RAMP_STARTS = np.linspace(0, 0.9, 10)[:, None]
"""The starts that are tried for a ramp, as fractions of the record."""


class DriftFit(NamedTuple):
    evidence: Evidence
    residuals: Floats
    """With only that part of their slow motion which the orbit does not explain."""
    min_drift: float
    """The smallest total drift that the test can detect in a typical channel, in units of its noise."""


def _build_cosines(sample_count: int) -> Floats:
    """Return the slowest cosines, without the constant, as orthonormal rows."""
    frequencies = np.pi / sample_count * np.arange(1, min(tuning.DRIFT_COSINES, sample_count // 4) + 1)
    return np.asarray(
        np.sqrt(2 / sample_count) * np.cos(np.outer(frequencies, np.arange(sample_count) + 0.5))
    )


def fit_drifts(
    values: Floats, residuals: Floats, noise: Floats, colour: float, prediction: Prediction
) -> DriftFit:
    """Test `values` for ramps and wanders. `colour` is the noise at low frequency over its rms."""
    trusted, cosines = prediction.trusted, _build_cosines(values.shape[1])
    orders = np.arange(1.0, len(cosines) + 1)
    # In these coordinates, a random walk of unit rms has independent entries of unit variance.
    scales = orders * np.sqrt(np.sum(orders**-2) / values.shape[1])
    coefficients = values @ cosines.T * scales
    slow_residuals, covariances = _predict_coefficients(coefficients, noise, colour * scales, prediction)
    variances, modes = np.linalg.eigh(covariances)
    variances, amplitudes = variances.clip(0), np.vecmat(slow_residuals, modes)

    walks, min_walks = _fit_walks(amplitudes, variances)
    healthy_walk = max(float(np.quantile(walks[trusted], 0.7)), tuning.HEALTHY_WALK)
    walk_limit = tuning.MIN_LEVEL_RATIO * np.sqrt(healthy_walk**2 + np.median(variances))

    # Each ramp's height is a generalised least-squares fit, and `sigmas` is its significance.
    ramps = (np.linspace(0, 1, values.shape[1]) - _RAMP_STARTS).clip(0) / (1 - _RAMP_STARTS)
    ramps, precisions = ramps @ cosines.T * scales @ modes, 1 / (variances + tuning.HEALTHY_WALK**2)
    errors = np.matvec(ramps**2, precisions) ** -0.5
    sigmas = np.abs(np.matvec(ramps, precisions * amplitudes)) * errors
    ratios = np.median(errors[:, 0]) / tuning.SMALL_RAMP_ERROR, healthy_walk / tuning.HEALTHY_WALK
    model_tail, peer_tail = np.clip(ratios, 1, tuning.MAX_TAIL_RATIO)
    peer_sigmas = sigmas[trusted, 0]
    peer_threshold = estimate_rms(peer_sigmas) * compute_threshold(len(_RAMP_STARTS), len(peer_sigmas))
    threshold = max(model_tail * compute_threshold(), peer_tail * peer_threshold)
    min_heights = np.maximum(threshold * errors, tuning.MIN_STEP)
    scores = np.maximum(min_walks / walk_limit, np.max(sigmas * errors / min_heights, axis=1))

    # The posterior mean of a channel's own slow motion replaces that of its least-squares residual.
    powers = np.maximum(walks, tuning.HEALTHY_WALK * sigmas.max(axis=1))[:, None] ** 2
    unexplained = np.matvec(modes, amplitudes * powers / (powers + variances))
    profiles = noise[:, None] * unexplained / scales @ cosines
    residuals = residuals - residuals @ cosines.T @ cosines + profiles
    starts = np.zeros(len(values), int)
    for row in np.flatnonzero(scores > 1):
        starts[row] = _find_ramp_start(residuals[row], profiles[row])
    evidence = Evidence(scores, np.ptp(profiles, axis=1), starts)
    return DriftFit(evidence, residuals, float(np.median(min_heights[:, 0])))


def _predict_coefficients(
    coefficients: Floats, noise: Floats, noise_gains: Floats, prediction: Prediction
) -> tuple[Floats, Floats]:
    """Return the residuals of `coefficients`, and their covariance if healthy, in units of the `noise`.

    `noise_gains` is the rms of unit noise in each coefficient.
    """
    peers = coefficients[prediction.peers]
    residuals = coefficients - np.vecmat(prediction.means, peers)
    covariances = peers.mT @ prediction.covariances @ peers
    for rows, bumps in prediction.iterate_adjacent_suspects(prediction.means, residuals):
        covariances[rows] += bumps[:, :, None] * bumps[:, None]
    levels = noise * prediction.compute_gains(prediction.means, noise)
    covariances += levels[:, None, None] ** 2 * np.diag(noise_gains**2)
    return residuals / noise[:, None], covariances / noise[:, None, None] ** 2


def _fit_walks(amplitudes: Floats, variances: Floats) -> tuple[Floats, Floats]:
    """Return the likeliest rms of the walk that adds to `variances`, and its lower confidence limit."""
    totals = variances[:, None] + _WALKS[:, None] ** 2
    deviances = np.sum(amplitudes[:, None] ** 2 / totals + np.log(totals), axis=2)
    is_likely = deviances < deviances.min(axis=1, keepdims=True) + compute_threshold() ** 2
    return _WALKS[deviances.argmin(axis=1)], _WALKS[is_likely.argmax(axis=1)]


def _find_ramp_start(residual: Floats, profile: Floats) -> int:
    """Return the start of the ramp that best fits `residual` up to the first large excursion of `profile`."""
    excursions = np.abs(profile[1:] - profile[0])
    stop = np.argmax(excursions >= excursions.max() / 2) + 2
    # The projections on ramps of every length are a double cumulative sum from the end.
    projections = np.cumsum(np.cumsum(residual[stop - 1 :: -1] - residual[:stop].mean()))[:-1]
    heights = np.arange(1.0, stop)
    norms = np.sqrt(np.cumsum(heights**2) - np.cumsum(heights) ** 2 / stop)
    return int(stop - 2 - np.argmax(np.abs(projections) / norms))
