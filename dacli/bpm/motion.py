"""The beam's motion: the singular modes that many monitors share, and the betatron line within them.

The line is taken from the modes and not assumed to be a sinusoid, so a kick may decay, start late or change
its tune with amplitude.
"""

from dataclasses import dataclass, replace

import numpy as np

from dacli.arrays import Bools, Complexes, Floats, Ints
from dacli.bpm import tuning
from dacli.bpm.signals import Signals, compute_spectra, find_peak, find_strongest_lines


@dataclass(frozen=True)
class CommonMotion:
    modes: Floats
    """(modes, turns), orthonormal."""
    weights: Floats
    """(monitors, modes): `weights @ modes` is the common motion in each scaled signal."""
    leverage: Floats
    """The fraction of each monitor's noise that the modes absorb. Negative for an untrusted monitor, to
    which the fit adds the others' noise instead."""
    trusted: Bools
    """The monitors from which the modes were computed."""

    def estimate_residuals(self) -> Floats:
        """Return the rms that the modes leave of each scaled signal."""
        explained = np.vecdot(self.weights, self.weights) / self.modes.shape[1]
        return np.asarray(np.sqrt(np.maximum(1 - explained, tuning.NOISE_FLOOR**2)), float)


@dataclass(frozen=True)
class BetatronLine:
    tune: float
    """In [0, 0.5]: one monitor cannot distinguish Q from 1 − Q."""
    amplitude: Floats
    """In the readings' unit, averaged over the turns with oscillation."""
    median_amplitude: float
    """That of the trusted monitors."""
    node_depth: float
    """The fraction of its amplitude that a monitor measures at the worst phase: under 1 without a phase."""
    phase: Floats
    wave: Complexes
    """The line against time, of height 1: a monitor reads about Re(amplitude · exp(i·phase) · wave)."""
    lifetime: float
    """The number of turns at that amplitude that would hold the same energy."""
    slip: Floats
    """Each monitor's signed rms phase slip against the common motion, in radians."""
    fade: Floats
    """The signed rms fraction by which each monitor's amplitude falls."""
    tune_shift: Floats
    """`slip` as a difference in tune."""
    is_strong: bool = True
    """Whether the median amplitude exceeds the noise, so that single monitors can be tested against it."""

    @property
    def has_phase(self) -> bool:
        """False within an FFT bin of the half integer, where phase and amplitude are degenerate."""
        return self.is_strong and self.node_depth == 1

    def compute_phase_error(self, noise: Floats) -> Floats:
        """Return the standard error of `phase`, `slip` and `fade`, and the relative one of `amplitude`."""
        return np.asarray(noise / self.amplitude * np.sqrt(2 / self.lifetime))


def screen_small_ring(signals: Signals, candidates: Bools) -> Bools:
    """Return the `candidates` without those whose fault could form a mode among so few monitors."""
    noise = signals.white_noise / np.median(signals.white_noise[candidates])
    candidates = drop_suspects(candidates, noise / tuning.NOISY_RATIO)
    relative = fit_motion(signals, candidates).estimate_residuals()
    ratios = [rms / np.median(rms[candidates]) for rms in (relative, relative * signals.scales)]
    return drop_suspects(candidates, np.maximum(*ratios) / tuning.NOISY_RATIO)


def fit_motion(signals: Signals, trusted: Bools) -> CommonMotion:
    leverage, fitted = np.zeros(len(trusted)), trusted & signals.is_sampled
    if fitted.sum() < tuning.MIN_MONITORS:
        series = _build_sinusoid_basis(signals, trusted)
    else:
        shapes, series = _find_common_modes(signals, fitted)
        leverage[fitted] = (shapes**2).sum(axis=1)
    modes = np.linalg.qr(series.T.astype(float)).Q.T.astype(np.float32)
    weights = signals.scaled @ modes.T
    fit_variance = (weights**2 / np.maximum((weights[fitted] ** 2).sum(axis=0), 1e-12)).sum(axis=1)
    leverage = np.where(fitted, leverage, -fit_variance).clip(-tuning.MAX_LEVERAGE, tuning.MAX_LEVERAGE)
    return CommonMotion(modes, weights, leverage, trusted)


def add_coupled_modes(signals: Signals, motion: CommonMotion, other_modes: Floats) -> CommonMotion:
    """Extend `motion` by another plane's strongest modes, which roll and coupling add to any monitor."""
    max_count = (len(signals.turns) // 4 - len(motion.modes)) // 2 * 2
    coupled = other_modes[: np.clip(max_count, 0, tuning.OTHER_PLANE_MODES)]
    orthogonal = coupled - (coupled @ motion.modes.T) @ motion.modes
    _, norms, directions = np.linalg.svd(orthogonal, full_matrices=False)
    # A mode that the plane already has would add only the noise by which the two copies differ.
    added = directions[norms > tuning.MIN_ORTHOGONAL_NORM]
    weights = np.hstack([motion.weights, signals.scaled @ added.T])
    return replace(motion, modes=np.vstack([motion.modes, added]), weights=weights)


def drop_suspects(candidates: Bools, scores: Floats) -> Bools:
    """Return the `candidates` without those that score above 1, keeping enough to fit the motion."""
    ranked = np.sort(scores[candidates])
    min_count = min(len(ranked), max(tuning.MIN_MONITORS, int(tuning.MIN_TRUSTED_FRACTION * len(ranked))))
    return candidates & (scores <= max(1, ranked[min_count - 1]))


def _find_common_modes(signals: Signals, trusted: Bools) -> tuple[Floats, Floats]:
    """Return the shapes (monitors, modes) and time series of the modes above the noise that many share."""
    monitor_count, turn_count = int(trusted.sum()), len(signals.turns)
    max_modes = int(np.clip(min(monitor_count * 2 // 3, turn_count // 4), 2, tuning.MAX_MODES))
    pair_count = min(max_modes + 8, monitor_count - 1, turn_count - 2)
    rows = trusted[signals.is_sampled]
    variances, shapes = _compute_leading_eigenpairs(signals.correlation[np.ix_(rows, rows)], pair_count)
    # The Marchenko-Pastur edge: the largest variance that the noise remaining after each mode could give.
    remaining = np.maximum(1 - (variances * shapes**2).cumsum(axis=1), 1e-12)
    ranks = 1 + np.arange(len(variances))
    noise = (remaining**2).sum(axis=0) / remaining.sum(axis=0)
    noise = noise / (1 - ranks / monitor_count) / (1 - ranks / turn_count)
    edge = tuning.ERROR_MARGIN * noise * (1 + np.sqrt(monitor_count / turn_count)) ** 2
    participation = 1 / (shapes**4).sum(axis=0)
    is_shared = participation >= min(tuning.MIN_PARTICIPATION, monitor_count / 4)
    selected = np.flatnonzero((variances > np.maximum(edge, 1e-9)) & is_shared)
    projection = np.zeros((len(selected), len(trusted)), np.float32)
    projection[:, trusted] = shapes[:, selected].T
    series, participation = projection @ signals.scaled, participation[selected]
    is_widespread = participation >= tuning.MODE_FRACTION * monitor_count
    is_widespread &= _is_autocorrelated(series) | (participation >= tuning.UNCORRELATED_PARTICIPATION)
    kept = np.flatnonzero(is_widespread | _is_synchrotron_motion(series))[:max_modes]
    return shapes[:, selected[kept]], series[kept]


def _is_autocorrelated(series: Floats) -> Bools:
    """Return whether each row is correlated at a lag of up to 3 turns, unlike noise and spikes."""
    lagged = [np.abs(np.vecdot(series[:, lag:], series[:, :-lag])) for lag in (1, 2, 3)]
    return np.asarray(np.max(lagged, axis=0) > tuning.MIN_AUTOCORRELATION * np.vecdot(series, series))


def _is_synchrotron_motion(series: Floats) -> Bools:
    """Return whether each row is a slow oscillation, which is the beam's even if few monitors measure it."""
    power = np.abs(np.fft.rfft(series * np.hanning(series.shape[1]))) ** 2
    cycles, has_peak = power.argmax(axis=1), power.max(axis=1) > tuning.SYNCHROTRON_PEAK * power.sum(axis=1)
    is_slow = (cycles > tuning.MIN_LINE_CYCLES) & (cycles < tuning.MAX_SLOW_TUNE * series.shape[1])
    return np.asarray(has_peak & is_slow)


def _compute_leading_eigenpairs(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """Use subspace iteration, which for 500 monitors is ten times as fast as a full decomposition."""
    basis = np.random.default_rng(0).normal(size=(len(matrix), min(count + 4, len(matrix))))
    for _ in range(6):
        basis = np.linalg.qr(matrix @ basis).Q
    values, rotation = np.linalg.eigh(basis.T @ matrix @ basis)
    return values[::-1][:count], (basis @ rotation)[:, ::-1][:, :count]


def _build_sinusoid_basis(signals: Signals, trusted: Bools) -> Floats:
    """Return modulated sinusoids, which replace the common modes if there are too few monitors."""
    tune = np.median(find_strongest_lines(signals.scaled[trusted], signals.turns, len(signals.turns))[0])
    phase = 2 * np.pi * tune * signals.turns
    # The envelopes have their finest resolution at the start, where a free kick decays.
    time = 2 * np.sqrt(np.linspace(0, 1, len(phase))) - 1
    degree = min(len(phase) // tuning.ENVELOPE_TURNS, tuning.MAX_ENVELOPE_DEGREE)
    envelopes = np.polynomial.legendre.legvander(time, degree).T
    return np.vstack([envelopes * np.cos(phase), envelopes * np.sin(phase)])


def fit_betatron_line(
    signals: Signals, motion: CommonMotion, expected_tune: float | None
) -> BetatronLine | None:
    """Return the betatron line in the modes of `motion`, or None if they hold only slow, in-phase motion."""
    variances = (motion.weights[motion.trusted].astype(float) ** 2).sum(axis=0)
    if (tune := _find_common_tune(motion.modes, variances, signals.turns, expected_tune)) is None:
        return None
    overlap = motion.modes @ np.exp(2j * np.pi * tune * signals.turns)
    is_used = variances >= tuning.MIN_MODE_VARIANCE * variances[np.argmax(variances * np.abs(overlap) ** 2)]
    modes, overlap = motion.modes[is_used], overlap[is_used]
    wave = overlap @ modes

    # Each scaled signal is about Re(coefficient · wave).
    quadratures = np.array([overlap.real, -overlap.imag])
    parts = motion.weights[:, is_used].astype(float) @ np.linalg.pinv(quadratures, rtol=1e-3)
    coefficients = parts[:, 0] + 1j * parts[:, 1]
    line_power = np.maximum(((parts @ quadratures) ** 2).sum(axis=1), 1e-12)

    # After a kick has decayed, the modes hold only noise.
    smoothed = np.convolve(np.abs(wave) ** 2, np.ones(8), "same")
    wave = wave * (smoothed > tuning.WEAK_FRACTION**2 * smoothed.max())
    energy = np.abs(wave) ** 2
    height = np.sqrt(energy @ energy / energy.sum())

    # A constant slip in phase or gain adds a wave that grows linearly in time.
    delay = signals.turns - np.average(signals.turns, weights=energy)
    duration = np.sqrt(np.average(delay**2, weights=energy))
    ramp = wave * delay / duration
    ramp = ramp - (modes @ ramp) @ modes
    real, imaginary = (signals.scaled @ np.array([ramp.real, ramp.imag], np.float32).T).T
    trend = (real + 1j * imaginary) * coefficients / line_power
    amplitude, node_depth = np.abs(coefficients) * height, 1.0
    if (0.5 - tune) * (lifetime := float(energy.sum() / height**2)) <= 1:
        # One quadrature hardly shows at the half integer, so only the rms is measured.
        amplitude = np.sqrt(2 * line_power / lifetime)
        sizes = np.append(np.linalg.svdvals((parts @ quadratures)[motion.trusted]), 0)
        node_depth = sizes[1] / sizes[0]
    amplitude = np.maximum(amplitude, 1e-9) * signals.scales
    return BetatronLine(
        tune=tune,
        amplitude=amplitude,
        median_amplitude=float(np.median(amplitude[motion.trusted])),
        node_depth=node_depth,
        phase=np.angle(coefficients),
        wave=wave / height,
        lifetime=lifetime,
        slip=-trend.imag,
        fade=-trend.real,
        tune_shift=-trend.imag / (2 * np.pi * duration),
    )


def _find_common_tune(modes: Floats, variances: Floats, turns: Ints, expected: float | None) -> float | None:
    """Return the frequency of the most likely betatron line, or of the strongest line near `expected`."""
    frequencies, spectra = compute_spectra(modes, turns)
    power, in_phase = variances @ np.abs(spectra) ** 2, np.abs(variances @ spectra**2)
    if expected is not None:
        near = np.abs(frequencies - abs(expected - round(expected))) < tuning.TUNE_TOLERANCE + 1 / len(turns)
        return float(find_peak(frequencies, power * near, 1 / len(turns)))
    estimate = find_peak(frequencies, rank_lines(frequencies, power, in_phase))
    near = np.abs(frequencies - estimate) < 1 / len(turns)
    if (
        estimate < tuning.MAX_SLOW_TUNE
        and in_phase[near].sum() > tuning.IN_PHASE_FRACTION * power[near].sum()
    ):
        return None
    return float(find_peak(frequencies, power * near))


def rank_lines(frequencies: Floats, power: Floats, in_phase: Floats) -> Floats:
    """Discount the `power` that is slow or `in_phase` at all monitors: drift, energy oscillation and hum."""
    slow_discount = np.minimum(frequencies / tuning.MAX_SLOW_TUNE, 1) ** 2
    return np.asarray((power - tuning.IN_PHASE_DISCOUNT * in_phase) * slow_discount)
