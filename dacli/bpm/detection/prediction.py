"""Leave-one-out prediction: each channel from its nearest trusted channels, by a Bayesian low-rank fit.

Arrays are (channels, samples), in ring order. Between two dipole errors, any orbit is a sum of two betatron
modes and the dispersion, so a few adjacent channels determine the next one. The prior of a weight therefore
falls with distance, and bounds the prediction's error also for motion that the fit has never seen.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dacli.arrays import Bools, Floats, Ints
from dacli.bpm.detection import tuning

_BLOCK_CHANNELS = 32
"""The number of adjacent channels that share one matrix product. It keeps the cost linear."""


class Motion(NamedTuple):
    """What the fit learns from: the wavelet coefficients that are faster than a drift."""

    coefficients: Floats
    weights: Floats
    """1, or less at a jump: channels that share one must not learn to predict each other from it."""
    noise: Floats
    """The rms of each channel's noise, which is white in `coefficients`."""
    ramp: Floats
    """The coefficients of a linear ramp. The fit ignores that component, or it would absorb a drift."""

    def select_first(self, count: int) -> Motion:
        return Motion(self.coefficients[:, :count], self.weights[:, :count], self.noise, self.ramp[:count])


class Prediction(NamedTuple):
    """The regression of each channel on its peers. Arrays are (channels, peers)."""

    trusted: Bools
    peers: Ints
    weights: Floats
    """The least-squares weights, which add the least noise, but ignore weak motion."""
    means: Floats
    """The posterior means of the weights that predict all motion."""
    covariances: Floats
    """Their posterior covariances, (channels, peers, peers)."""

    def compute_residuals(self, values: Floats) -> Floats:
        """Return `values` minus their least-squares prediction."""
        residuals = values.copy()
        for rows in _split_rows(len(values)):
            sources, indices = np.unique(self.peers[rows], return_inverse=True)
            matrix = np.zeros((len(rows), len(sources)))
            np.put_along_axis(matrix, indices, self.weights[rows], axis=1)
            residuals[rows] -= matrix @ values[sources]
        return residuals

    def iterate_adjacent_suspects(self, weights: Floats, residuals: Floats) -> Iterator[tuple[Ints, Floats]]:
        """Yield, for each side, the rows next to an untrusted channel, and its `residuals` without them."""
        for side, shift in enumerate((1, -1)):
            suspects = np.flatnonzero(~self.trusted)
            rows = (suspects + shift) % len(residuals)
            leaks = weights[suspects, side] * self.trusted[rows]
            yield rows, residuals[suspects] + leaks[:, None] * residuals[rows]

    def compute_gains(self, weights: Floats, noise: Floats) -> Floats:
        """Return the noise of each residual with `weights`, over the `noise` of its channel."""
        return np.asarray(np.hypot(1, np.linalg.norm(weights * noise[self.peers], axis=1) / noise))


def compute_haar_details(values: Floats) -> list[Floats]:
    """Return the orthonormal Haar coefficients of each scale that is faster than a drift, finest first."""
    details: list[Floats] = []
    while not details or values.shape[1] >= 2 * tuning.DRIFT_COSINES:
        even, odd = values[:, :-1:2] / np.sqrt(2), values[:, 1::2] / np.sqrt(2)
        details.append(odd - even)
        values = even + odd
    return details


def fit_prediction(motion: Motion, trusted: Bools) -> Prediction:
    """Fit each channel to the modes of its nearest `trusted` channels, in which it takes no part."""
    peers, distances = _find_peers(trusted)
    grams, noise_powers = _compute_grams(motion, peers)
    powers, modes = np.linalg.eigh(grams[:, 1:, 1:])
    edges = (np.sqrt(noise_powers) + np.sqrt(len(distances))) ** 2  # Of the Marchenko-Pastur law of noise.
    projections, powers = np.vecmat(grams[:, 0, 1:], modes) * (powers > edges), np.maximum(powers, edges)
    # The noise of a channel and its peers limits a strong mode, and the error of their levels a weak one.
    precisions = (powers - edges) ** 2 / (2 * powers + noise_powers**2)

    # A channel that moves more than its peers, as at a large β, needs larger weights.
    levels = motion.noise * np.sqrt(grams[:, 0, 0] / noise_powers[:, 0]).clip(1)
    scales = tuning.WEIGHT_SIGMA * (levels / np.median(levels[peers], axis=1)).clip(1)
    units = motion.noise[:, None] / motion.noise[peers]
    prior_precisions = np.eye(len(distances)) * (distances * units / scales[:, None])[:, None] ** 2
    covariances = np.linalg.inv(modes * precisions[:, None] @ modes.mT + prior_precisions)
    return Prediction(
        trusted,
        peers,
        weights=units * np.matvec(modes, projections / powers),
        means=units * np.matvec(covariances @ modes, precisions * projections / (powers - noise_powers)),
        covariances=covariances * units[:, None] * units[..., None],
    )


def _find_peers(trusted: Bools) -> tuple[Ints, Ints]:
    """Return the nearest other trusted channels of each channel, and their distances among the trusted."""
    candidates, counts = np.flatnonzero(trusted), np.cumsum(trusted)[:, None]
    ranks = np.arange(min(tuning.PEER_COUNT, len(candidates) - 1))
    distances = ranks // 2 + 1
    indices = np.where(ranks % 2, counts - trusted[:, None] - distances, counts - 1 + distances)
    return candidates[indices % len(candidates)], distances


def _compute_grams(motion: Motion, peers: Ints) -> tuple[Floats, Floats]:
    """Return the Gram matrix of each channel and its peers in units of their noise, and the noise's power."""
    grams, noise_powers = [], np.empty((len(peers), 1))
    for rows in _split_rows(len(peers)):
        sources, indices = np.unique(np.column_stack([rows, peers[rows]]), return_inverse=True)
        weights = motion.weights[sources].min(axis=0)
        block = motion.coefficients[sources] * weights / motion.noise[sources, None]
        ramp = motion.ramp * weights
        block -= np.outer(block @ ramp, ramp / (ramp @ ramp))
        grams.append((block @ block.T)[indices[:, :, None], indices[:, None]])
        noise_powers[rows] = weights @ weights
    return np.concatenate(grams), noise_powers


def _split_rows(count: int) -> list[Ints]:
    return np.array_split(np.arange(count), -(-count // _BLOCK_CHANNELS))
