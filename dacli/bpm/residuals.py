"""The signals minus the common motion, and tests on them: noise, spikes, jumps, lines and drift.

Every score is 1 at the threshold. A threshold is the larger of what Gaussian noise could give and what the
other monitors do give, so neither the unit nor the noise distribution has to be known.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dacli.arrays import MAD_TO_SIGMA, Floats, Ints
from dacli.bpm import tuning
from dacli.bpm.faults import Fault, Finding
from dacli.bpm.motion import BetatronLine, CommonMotion
from dacli.bpm.signals import (
    Signals,
    compute_lognormal_threshold,
    compute_row_medians,
    compute_spectra,
    find_peak,
)

_SAMPLED_MONITORS = 32
"""Enough for a quartile."""


class Residuals:
    """The active monitors' signals minus `motion`, and each one's noise, in the readings' unit."""

    def __init__(self, signals: Signals, motion: CommonMotion, buffer: Floats) -> None:
        """`buffer` is overwritten, so that refits allocate no memory."""
        trusted, turn_count = motion.trusted, len(signals.turns)
        self.signals, self.motion, self.trusted = signals, motion, trusted
        values: Floats = np.matmul(motion.weights, motion.modes, out=buffer)
        np.subtract(signals.scaled, values, out=values)
        scales = signals.scales / np.sqrt((1 - motion.leverage) * (1 - (len(motion.modes) + 1) / turn_count))
        self.noise = scales * np.sqrt(np.vecdot(values, values) / turn_count)
        self.values = np.multiply(values, scales[:, None].astype(np.float32), out=values)
        amplitudes = np.maximum(signals.scales, np.median(signals.scales[trusted]))
        self.floor, self.tolerance = tuning.NOISE_FLOOR * amplitudes, tuning.NONLINEAR_FRACTION * amplitudes
        self.floored_noise = np.maximum(self.noise, self.floor)
        self.median_noise = float(np.median(self.floored_noise[trusted]))
        self.robust_noise = np.maximum(_estimate_row_sigmas(_subsample_turns(values)), self.floor)
        """The noise without spikes, from the median absolute deviation."""

    @cached_property
    def turn_scales(self) -> Floats:
        """For each turn, the factor by which most residuals exceed their noise, as during a beam loss."""
        blocks, turn_count = _split_blocks(self.values), self.values.shape[1]
        power = np.einsum("ijk,ijk->ij", blocks, blocks) / tuning.JUMP_BLOCK / self.robust_noise[:, None] ** 2
        if self.trusted.sum() < 2:
            return np.ones(turn_count, np.float32)
        lower_median = -compute_row_medians(-power[self.trusted].T)
        # One monitor's spike also leaks into the others through the modes, but only in one block.
        smoothed = compute_row_medians(sliding_window_view(np.pad(lower_median, 1, "reflect"), 3))
        scales = np.sqrt(np.maximum(smoothed, 1)).astype(np.float32)
        return scales[np.minimum(np.arange(turn_count) // tuning.JUMP_BLOCK, len(scales) - 1)]


class FaultScores(NamedTuple):
    """The result of one test of all active monitors."""

    fault: Fault
    scores: Floats
    format_detail: Callable[[int], str]
    turns: Ints | None = None
    """The column of each monitor's largest spike or jump."""

    def compute_refit_scores(self, motion: CommonMotion) -> Floats:
        """Return the scores by which monitors are dropped from the next fit."""
        if self.fault is Fault.NOISY:
            return np.asarray(self.scores * (1 + tuning.LEVERAGE_PENALTY * motion.leverage.clip(0)))
        if self.turns is None:
            return self.scores
        # Only the largest scores on each turn count, since a trusted monitor's spike leaks through the modes.
        turns, max_scores = self.turns, np.zeros(self.turns.max() + 1)
        np.maximum.at(max_scores, turns[motion.trusted], self.scores[motion.trusted])
        return np.where(self.scores > tuning.SPIKE_LEAK_FRACTION * max_scores[turns], self.scores, 0)


def run_refit_tests(line: BetatronLine | None, residuals: Residuals) -> list[FaultScores]:
    """Return the tests that decide which monitors to trust. Spikes are the first, and jumps the second."""
    transients = _detect_spikes(residuals), _detect_jumps(residuals)
    return [*transients, *_run_line_tests(line, residuals), *_run_noise_tests(line, residuals)]


def _subsample_turns(values: Floats) -> Floats:
    return values[:, :: max(values.shape[1] // tuning.SAMPLE_SIZE, 1)]


def _estimate_row_sigmas(values: Floats) -> Floats:
    deviations = np.abs(values - compute_row_medians(values)[:, None])
    return np.asarray(MAD_TO_SIGMA * compute_row_medians(deviations).astype(float))


def _split_blocks(values: Floats) -> Floats:
    count = values.shape[1] // tuning.JUMP_BLOCK
    return values[:, : count * tuning.JUMP_BLOCK].reshape(len(values), count, tuning.JUMP_BLOCK)


# ---- Noise, spikes, jumps and saturation


def _run_noise_tests(line: BetatronLine | None, residuals: Residuals) -> Iterator[FaultScores]:
    """Score each monitor's noise against the others', allowing for noise that grows with the amplitude."""
    trusted, noise = residuals.trusted, residuals.floored_noise
    excess = noise / residuals.median_noise
    if line and line.is_strong:
        log_amplitudes = np.log(np.maximum(line.amplitude / line.median_amplitude, 1))
        # The weighted median ignores a few noisy monitors at large beta. The appended 0 is a prior.
        weights = np.append(log_amplitudes[trusted], 1)
        exponents = np.append(np.log(excess[trusted]), 0) / np.maximum(weights, 1e-12)
        exponent = np.quantile(exponents, 0.5, weights=weights, method="inverted_cdf")
        excess /= np.exp(np.clip(exponent, 0, 1) * log_amplitudes)
    limit = compute_lognormal_threshold(excess[trusted], tuning.NOISE_SIGMAS)
    widening = np.clip(limit, tuning.NOISY_RATIO, tuning.MAX_NOISY_RATIO) / tuning.NOISY_RATIO
    # Few monitors give a poor estimate of the variation in noise.
    confidence = trusted.sum() / (trusted.sum() + tuning.NOISE_PRIOR_MONITORS)
    scores = excess / (tuning.NOISY_RATIO * widening**confidence)
    scores = np.minimum(scores, noise / residuals.tolerance)

    # Jumps that are too frequent to be detected one by one still make the residual far from Gaussian.
    has_jumps, ratios = scores > 1, residuals.noise / residuals.median_noise
    values = residuals.values[has_jumps] / residuals.noise[has_jumps, None]
    squares = values**2
    skewness, kurtosis = (squares * values).mean(axis=1), (squares**2).mean(axis=1)
    limit = max(tuning.MIN_NON_GAUSSIAN, tuning.FAULT_SIGMAS * np.sqrt(24 / values.shape[1]))
    has_jumps[has_jumps] = np.hypot(2 * skewness, kurtosis - 3) > limit
    noisy = FaultScores(Fault.NOISY, scores, lambda i: f"{ratios[i]:.1f} times the median noise")
    yield FaultScores(Fault.SPIKES, scores * has_jumps, lambda i: f"repeated, {noisy.format_detail(i)}")
    yield noisy


def _detect_spikes(residuals: Residuals) -> FaultScores:
    signals, values, turn_scales = residuals.signals, residuals.values, residuals.turn_scales
    turns = np.array([(np.abs(row) / turn_scales).argmax() for row in values])  # A row fits in the cache.
    sizes = values[np.arange(len(turns)), turns]
    # While a decaying kick is large, so is its residual.
    near = (turns[:, None] + np.arange(-2, 3)).clip(0, values.shape[1] - 1)
    floor = tuning.NOISE_FLOOR * signals.scales * np.abs(np.take_along_axis(signals.scaled, near, 1)).max(1)
    noise = turn_scales[turns] * np.maximum(residuals.robust_noise, residuals.median_noise)
    peaks = np.abs(sizes) / np.maximum(noise, floor)
    limit = max(_compute_gaussian_limit(values.size), _compute_peak_limit(peaks, turns, residuals))
    return _label_transients("spike", peaks / limit, sizes, turns, signals)


def _detect_jumps(residuals: Residuals) -> FaultScores:
    """Detect persistent changes of level, between the means of nearby blocks of turns."""
    size = tuning.JUMP_BLOCK
    means = _split_blocks(residuals.values) @ np.full(size, 1 / size, np.float32)
    if means.shape[1] < 3:
        return FaultScores(Fault.SPIKES, np.zeros(len(means)), lambda _: "")
    steps = (means[:, 2:] - means[:, :-2]) / residuals.turn_scales[size::size][: means.shape[1] - 2]
    blocks = np.abs(steps).argmax(axis=1)
    sizes = steps[np.arange(len(blocks)), blocks]
    # A jump raises the rms of the residual, but not that of its first difference.
    white_noise = _estimate_row_sigmas(np.diff(residuals.values[:, : tuning.SAMPLE_SIZE])) / np.sqrt(2)
    peaks = np.abs(sizes) / np.maximum(white_noise, np.maximum(residuals.floor, residuals.median_noise))
    gaussian_limit = _compute_gaussian_limit(steps.size) * np.sqrt(2 / size)
    limit = max(tuning.MIN_JUMP, gaussian_limit, _compute_peak_limit(peaks, blocks, residuals))
    return _label_transients("jump", peaks / limit, sizes, (blocks + 1) * size + size // 2, residuals.signals)


def _label_transients(kind: str, scores: Floats, sizes: Floats, turns: Ints, signals: Signals) -> FaultScores:
    numbers = signals.turns[turns]
    return FaultScores(
        Fault.SPIKES, scores, lambda i: f"{kind} of {sizes[i]:+.3g} at turn {numbers[i]}", turns
    )


def _compute_gaussian_limit(sample_count: int) -> float:
    """Return the two-sided Bonferroni z threshold, with a margin for an estimated standard deviation."""
    return -tuning.ERROR_MARGIN * NormalDist().inv_cdf(tuning.FALSE_ALARM_RATE / sample_count / 2)


def _compute_peak_limit(peaks: Floats, turns: Ints, residuals: Residuals) -> float:
    """Return the limit on peaks that the healthy monitors imply, which matters for heavy-tailed noise."""
    scales = np.maximum(residuals.median_noise / residuals.robust_noise, 1)
    # Coincident peaks are one monitor's spike, leaking through the modes.
    is_isolated = np.bincount(turns)[turns] <= 2 + 4 * len(turns) // (turns.max() + 1)
    healthy_peaks = (peaks * scales)[residuals.trusted & is_isolated]
    if len(healthy_peaks) <= 2:
        return 0
    limit = compute_lognormal_threshold(healthy_peaks, tuning.PEAK_SIGMAS)
    return min(limit, tuning.MAX_PEAK_RATIO * float(np.median(healthy_peaks)))


def detect_saturation(residuals: Residuals, jumps: FaultScores) -> FaultScores:
    """Score the relative rms by which a cubic response flattens each monitor's peaks."""
    beam = residuals.motion.weights @ _subsample_turns(residuals.motion.modes)
    squares = beam**2
    power = np.maximum(squares.sum(axis=1), 1e-12)
    # A monitor's fitted gain has already absorbed the linear part of the cube.
    cube = beam * (squares - (np.vecdot(squares, squares) / power)[:, None])
    overlap = np.vecdot(cube, _subsample_turns(residuals.values)) / np.linalg.norm(cube, axis=1).clip(1e-12)
    scale = np.sqrt(power) * residuals.signals.scales
    distortion, error = -overlap / scale, residuals.floored_noise / scale
    scores = _score_deviation(distortion, error, tuning.MIN_DISTORTION, residuals)
    # A large residual that the cube leaves mostly unexplained is another fault.
    is_explained = 2 * overlap**2 > beam.shape[1] * residuals.noise**2
    is_explained |= residuals.noise < tuning.NOISY_RATIO * residuals.median_noise
    scores = scores * (is_explained & (distortion > 0) & (jumps.scores <= 1))
    return FaultScores(Fault.CLIPPED, scores, lambda i: f"softly, with {distortion[i]:.0%} distortion")


def _score_deviation(values: Floats, error: Floats, min_deviation: float, residuals: Residuals) -> Floats:
    """Return each distance from the median, over the larger of `min_deviation` and the Gaussian limit."""
    distances = np.abs(values - np.median(values[residuals.trusted]))
    # The fault itself raises a monitor's noise, so the others' scatter is scaled to the median noise.
    scatter = MAD_TO_SIGMA * np.median((distances / error)[residuals.trusted]) * residuals.median_noise
    limit = _compute_gaussian_limit(len(values)) * error * np.maximum(scatter / residuals.floored_noise, 1)
    return np.asarray(distances / np.maximum(limit, min_deviation))


# ---- Betatron line


def _run_line_tests(line: BetatronLine | None, residuals: Residuals) -> Iterator[FaultScores]:
    if not (line and line.is_strong):
        return
    trusted, error = residuals.trusted, line.compute_phase_error(residuals.floored_noise)
    relative = line.amplitude / line.median_amplitude
    noise_limit = np.minimum(tuning.OUTLIER_SIGMAS * error * relative, 1 / tuning.PEER_RATIO)
    weak_limit = 1 / compute_lognormal_threshold(1 / relative[trusted])
    weak_limit = np.clip(weak_limit, tuning.NO_SIGNAL_FRACTION, tuning.WEAK_FRACTION)
    scores = np.maximum(weak_limit, noise_limit) * line.node_depth / relative
    yield FaultScores(Fault.NO_BEAM, scores, lambda i: f"{100 * relative[i]:.2g}% of the median amplitude")
    if not line.has_phase:
        return

    has_signal = relative > tuning.NO_SIGNAL_FRACTION
    scores = _score_deviation(line.slip, error, tuning.MIN_DISTORTION, residuals) * has_signal
    yield FaultScores(Fault.WRONG_TUNE, scores, lambda i: f"{line.tune_shift[i]:+.1e} from the others")

    fade, weak_turns = np.abs(line.fade), np.where(line.fade > 0, "later", "earlier")
    scores = _score_deviation(line.fade, error, tuning.MIN_GAIN_ERROR, residuals) * has_signal
    loss_scores = scores * (fade > tuning.SIGNAL_LOSS_FADE)
    yield FaultScores(Fault.NO_BEAM, loss_scores, lambda i: f"on the {weak_turns[i]} turns")
    trends = np.where(line.fade > 0, "falls", "rises")
    yield FaultScores(Fault.GAIN_DRIFT, scores, lambda i: f"{trends[i]} by {fade[i]:.0%} rms")


# ---- Spurious lines and drift


def detect_interference(residuals: Residuals) -> Iterator[tuple[int, Finding]]:
    """Yield the rows whose residual is better explained by a line or a drift than by a step."""
    yield from _detect_absorbed_drift(residuals)
    values, trusted, turns = residuals.values, residuals.trusted, residuals.signals.turns
    turn_count = len(turns)
    min_noise, z = residuals.median_noise / 2, _compute_gaussian_limit(values.size)
    peaks = np.abs(np.fft.rfft(values, norm="ortho")).max(axis=1)
    # In a short record, even a pure line is only slightly above the rms of the residual.
    limits = min(z / tuning.ERROR_MARGIN, turn_count**0.5 / 2) * np.maximum(residuals.noise, min_noise)
    if not len(candidates := np.flatnonzero(peaks * 2**0.5 > limits)):
        return
    modes = np.vstack([np.full(turn_count, turn_count**-0.5), residuals.motion.modes])
    degrees_of_freedom = max(turn_count - len(modes) - tuning.DRIFT_DEGREE, 0)
    polynomials = _build_drift_basis(turns)
    # The orbit drifts too, and the common motion leaves a little of that in every monitor.
    healthy_drifts = np.sqrt(_fit_basis(values, polynomials, modes)[1][trusted])
    drift_limit = compute_lognormal_threshold(healthy_drifts)
    frequencies, mode_spectra = compute_spectra(modes.astype(np.float32), turns)
    absorbed = (np.abs(mode_spectra) ** 2).sum(axis=0) / turn_count
    unabsorbed = np.maximum(1 - absorbed, tuning.MIN_UNABSORBED_POWER)
    peers = values[trusted][:: max(trusted.sum() // _SAMPLED_MONITORS, 1)]

    for row in candidates.tolist():
        residual = values[row] * np.sqrt(1 - min(residuals.motion.leverage[row], 0))  # A fault's true size.
        power = np.abs(compute_spectra(residual[None], turns)[1][0]) ** 2 / unabsorbed
        frequency = find_peak(frequencies, power, tuning.MIN_LINE_CYCLES / np.ptp(turns))
        waves = np.array([function(2 * np.pi * frequency * turns) for function in (np.cos, np.sin)])
        line, line_power = _fit_basis(residual, waves, modes)
        drift, drift_power = _fit_basis(residual, polynomials, modes)
        explained = max(line_power, drift_power)
        if explained < _compute_step_power(residual):
            continue
        noise = max(np.sqrt(max(np.mean(residual**2) - explained, 0)), min_noise)
        sigmas = np.sqrt(degrees_of_freedom * np.log1p(explained / noise**2))
        significance = sigmas / z
        if line_power > drift_power:
            # A harmonic of the beam that is too weak to form a mode is in the other monitors too.
            peer_heights = np.hypot(*_fit_basis(peers, waves, modes)[0].T)
            peer_height = np.quantile(peer_heights, 0.75)
            limit = max(tuning.INTERFERENCE_SNR * np.sqrt(2) * noise, tuning.PEER_RATIO * peer_height)
            height = np.hypot(*line)
            # Near the lines of the beam, the modes leave a small fraction of a large oscillation.
            if np.interp(frequency, frequencies, unabsorbed) < tuning.NEAR_BEAM_POWER:
                if height > residuals.signals.scales[row]:  # The fit has found the beam's line itself.
                    continue
                limit = max(limit, residuals.tolerance[row])
                if np.median(peer_heights) > residuals.median_noise:  # Its size then varies widely.
                    limit = max(limit, compute_lognormal_threshold(peer_heights))
            score = float(min(height / limit, significance))
            detail = f"amplitude {height:.3g}, {height / noise:.1f} times its noise"
            yield row, Finding(Fault.SPURIOUS_LINE, score, detail, frequency=frequency)
        elif (extent := np.ptp(drift @ polynomials)) > 2 * _measure_largest_jump(residual):
            limit = max(tuning.INTERFERENCE_SNR * max(noise, residuals.median_noise), drift_limit)
            score = float(min(np.sqrt(explained) / limit, significance))
            yield row, Finding(Fault.DRIFT, score, f"over a range of {extent:.3g}")


def _detect_absorbed_drift(residuals: Residuals) -> Iterator[tuple[int, Finding]]:
    """Yield the rows whose drift a mode of the drifting orbit has absorbed, but that far exceed the rest."""
    signals = residuals.signals
    basis = np.linalg.qr(_build_drift_basis(signals.turns).T).Q.astype(np.float32)
    coefficients = signals.scaled @ basis * signals.scales[:, None]
    rms = np.sqrt((coefficients**2).mean(axis=1) * basis.shape[1] / len(basis))
    # Where beta is large, so are both the oscillation and the orbit.
    oscillation = np.sqrt(np.maximum(signals.scales**2 - rms**2, 0))
    scale = np.maximum(oscillation / max(np.median(oscillation), 1e-300), 1)
    limit = tuning.DRIFT_EXCESS * scale * np.quantile((rms / scale)[residuals.trusted], 0.95)
    scores = rms / np.maximum(
        limit, tuning.INTERFERENCE_SNR * np.maximum(residuals.noise, residuals.median_noise)
    )
    for row in np.flatnonzero(scores > 1).tolist():
        extent = np.ptp(basis @ coefficients[row])
        step_power = _compute_step_power(signals.scales[row] * signals.scaled[row])
        if step_power < rms[row] ** 2 and extent > 2 * _measure_largest_jump(residuals.values[row]):
            yield row, Finding(Fault.DRIFT, scores[row], f"over a range of {extent:.3g}")


def _build_drift_basis(turns: Ints) -> Floats:
    basis = np.polynomial.legendre.legvander(np.interp(turns, turns[[0, -1]], (-1, 1)), tuning.DRIFT_DEGREE)
    return (basis - basis.mean(axis=0)).T[1:]


def _fit_basis(residuals: Floats, basis: Floats, modes: Floats) -> tuple[Floats, Floats]:
    """Return the coefficients of `basis` before `modes` absorbed a part, and the power of the remainder."""
    orthogonal = (basis - (basis @ modes.T) @ modes).astype(residuals.dtype)
    ridge = tuning.MIN_UNABSORBED_POWER**2 * orthogonal.shape[1] * np.eye(len(orthogonal))
    overlap = residuals @ orthogonal.T
    coefficients = overlap @ np.linalg.inv(orthogonal @ orthogonal.T + ridge)
    return coefficients, np.vecdot(coefficients, overlap) / orthogonal.shape[1]


def _measure_largest_jump(residual: Floats) -> float:
    size = tuning.JUMP_BLOCK
    return float(np.abs(np.convolve(residual, np.repeat([1, -1], size), "valid")).max() / size)


def _compute_step_power(residual: Floats) -> float:
    """Return the power that the best single step explains."""
    counts = np.arange(1, len(residual))
    return float(np.max(np.cumsum(residual - residual.mean())[:-1] ** 2 / (counts * counts[::-1])))
