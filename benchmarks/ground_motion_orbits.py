"""Slow closed-orbit archives of storage rings, in micrometres, with injected monitor faults.

An archive covers one plane for hours to days. It models ground motion, thermal cycles, insertion-device gap
changes, steering, power-supply noise, top-up transients and energy drift through linear optics, with optional
orbit feedback. Monitors have unequal noise, gain errors, small thermal and beam-current dependence,
quantisation and missing readings. A fault is an offset error, which the feedback also responds to.
"""

from functools import cache
from importlib.resources import files

import at
import numpy as np
from scipy.signal import lfilter

RINGS = ("dba", "australian_synchrotron", "soleil", "esrf", "hmba")
FAULT_TO_NOISE_RATIO = 10.0
KNOT_COUNT = 48


@cache
def compute_optics(ring: str) -> list[tuple[np.ndarray, ...]]:
    """Return, per plane, the quadrupole offset response, kick response, dispersion and corrector modes."""
    suffix = ".mat" if ring in ("dba", "hmba") else ".m"
    lattice = at.load_lattice(str(files("machine_data") / (ring + suffix))).disable_6d(copy=True)
    lattice = lattice.repeat(lattice.periodicity) if lattice.periodicity > 1 else lattice
    quadrupoles = lattice.get_uint32_index(at.Quadrupole)
    monitors = lattice.get_uint32_index("BPM*" if ring == "soleil" else at.Monitor)
    monitors = quadrupoles[::2] if ring == "dba" else monitors
    strengths = np.array([lattice[index].K * lattice[index].Length for index in quadrupoles])
    twiss = lattice.get_optics(refpts=at.All)[2]
    planes = []
    for plane in (0, 1):
        beta, phase = twiss.beta[:, plane], twiss.mu[:, plane]
        kick_beta, kick_phase = ((item[quadrupoles] + item[quadrupoles + 1]) / 2 for item in (beta, phase))
        response = np.sqrt(np.outer(beta[monitors], kick_beta)) / (2 * np.sin(phase[-1] / 2))
        response *= np.cos(np.abs(phase[monitors, None] - kick_phase) - phase[-1] / 2)
        dispersion = twiss.dispersion[monitors, 2 * plane]
        correctors = np.linspace(0, len(quadrupoles) - 1, int(0.75 * len(monitors))).astype(int)
        modes = np.linalg.svd(np.c_[response[:, correctors], 100 * dispersion], full_matrices=False)[0]
        planes.append((response * strengths, response, dispersion, modes))
    return planes


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_correlated_noise(rng: np.random.Generator, shape: tuple, correlation_length: float) -> np.ndarray:
    """Return stationary unit-variance AR(1) noise; correlation_length is in samples along the last axis."""
    pole, innovations = np.exp(-1 / correlation_length), rng.normal(size=shape)
    innovations[..., 1:] *= np.sqrt(1 - pole**2)
    return lfilter([1], [1, -pole], innovations)


def normalise_rms(values: np.ndarray) -> np.ndarray:
    return values / (np.sqrt(np.mean(values**2)) or 1.0)


def simulate_archive(ring: str, random_state: int) -> tuple[np.ndarray, list[str], bool]:
    """Return readings (monitors, samples), NaN where missing, their faults, and whether a feedback is on."""
    if ring not in RINGS:
        raise ValueError(f"ring must be one of {RINGS}, got {ring!r}")
    rng = np.random.default_rng([random_state, RINGS.index(ring)])
    offset_response, kick_response, dispersion, modes = compute_optics(ring)[rng.integers(2)]
    (monitor_count, magnet_count), sample_count = kick_response.shape, int(draw_log_uniform(rng, 300, 3001))
    samples, duration = np.arange(sample_count), draw_log_uniform(rng, 4, 72)
    hours, median_noise = samples * duration / sample_count, draw_log_uniform(rng, 0.08, 0.8)
    noise = median_noise * np.exp(rng.uniform(0.35, 0.7) * rng.normal(size=monitor_count).clip(-2, 2.5))
    resolution = median_noise * draw_log_uniform(rng, 0.03, 1.2)
    total_noise = np.hypot(noise, resolution / np.sqrt(12))
    knot_offsets = np.linspace(0, KNOT_COUNT - 1, sample_count) - np.arange(KNOT_COUNT)[:, None]
    interpolation = np.maximum(0, 1 - np.abs(knot_offsets))
    ground = normalise_rms(offset_response @ rng.normal(size=(magnet_count, KNOT_COUNT)).cumsum(axis=1))
    top_up_period = max(draw_log_uniform(rng, 0.05, 1.0), 3.3 * hours[1])
    top_up_hours = (hours + rng.uniform(0, top_up_period)) % top_up_period
    current, daily = 0.5 - top_up_hours / top_up_period, np.sin(2 * np.pi * (hours / 24 + rng.random()))
    cooling = np.sin(2 * np.pi * hours / draw_log_uniform(rng, 0.3, 2))
    ambient = draw_correlated_noise(rng, (sample_count,), 3 / hours[1])
    # Each source is (orbit pattern, waveform, minimum amplitude, maximum amplitude), in micrometres.
    sources = [
        (offset_response @ rng.normal(size=magnet_count), waveform, low, 6 * low)
        for waveform, low in ((daily, 1), (ambient, 0.4), (cooling, 0.1), (current, 0.1))
    ]
    sources.append((dispersion, np.sin(2 * np.pi * (hours / 12.42 + rng.random())) + 0.3 * ambient, 0.5, 6))
    injection = np.exp(-top_up_hours / draw_log_uniform(rng, 0.003, 0.03)) * rng.normal(1, 0.25, sample_count)
    sources.append((kick_response[:, :3] @ rng.normal(size=3), injection, 0.5, 6))
    for index in rng.choice(magnet_count - 1, 1 + rng.poisson(2 + duration / 15)):
        changes = np.bincount(rng.integers(sample_count, size=rng.integers(1, 5)), minlength=sample_count)
        levels = rng.normal(size=changes.sum() + 1)[changes.cumsum()]
        sources.append((kick_response[:, index : index + 2] @ rng.normal(size=2), levels, 0.3, 8))
    for waveform in draw_correlated_noise(rng, (12, sample_count), draw_log_uniform(rng, 0.3, 5)):
        sources.append((kick_response @ rng.normal(size=magnet_count), waveform, 0.02, 0.15))
    patterns = np.column_stack([normalise_rms(p) * draw_log_uniform(rng, a, b) for p, _, a, b in sources])
    patterns = np.c_[patterns, ground * draw_log_uniform(rng, 0.2, 1.2) * np.sqrt(duration)]
    patterns *= rng.normal(1, 0.03, (monitor_count, 1))
    # Electronics drift of healthy monitors stays well below each monitor's noise.
    electronics = np.c_[rng.normal(size=(monitor_count, 3)), rng.normal(size=(monitor_count, KNOT_COUNT))]
    electronics[:, 3:] = 0.6 * normalise_rms(electronics[:, 3:].cumsum(axis=1))
    electronics *= total_noise[:, None] * rng.uniform(0.05, 0.25)
    patterns[:, [0, 1, 3]] += electronics[:, :3]
    patterns[:, -KNOT_COUNT:] += electronics[:, 3:]
    waveforms = [source[1] for source in sources] + list(interpolation)
    faults, fault_count = ["healthy"] * monitor_count, rng.integers(1, 4 if monitor_count < 60 else 7)
    common_start, has_common_start = int(rng.uniform(0.1, 0.8) * sample_count), rng.random() < 0.3
    for index in rng.choice(monitor_count, fault_count, replace=False):
        faults[index] = str(rng.choice(["step", "drift", "wander"]))
        start = common_start if has_common_start else int(rng.uniform(0.1, 0.8) * sample_count)
        waveform, remaining = (samples >= start).astype(float), sample_count - 1 - start
        if faults[index] == "drift":
            waveform = np.interp(samples, [start, start + min(rng.uniform(0.5, 1.5), 1) * remaining], [0, 1])
        elif faults[index] == "wander":
            motion = draw_correlated_noise(rng, (sample_count,), rng.uniform(0.05, 0.3) * sample_count)
            motion = lfilter([1], [1, -np.exp(-100 / sample_count)], (motion - motion[start]) * waveform)
            waveform = motion / np.abs(motion).max()
        amplitude = rng.choice([-1, 1]) * FAULT_TO_NOISE_RATIO * total_noise[index]
        patterns = np.c_[patterns, amplitude * (np.arange(monitor_count) == index)]
        waveforms.append(waveform)
    if has_feedback := rng.random() < 0.5:  # Truncated-SVD feedback, with reduced weights for noisy monitors.
        weights = np.minimum(1, median_noise / noise)[:, None]
        basis = np.linalg.qr(weights * modes[:, : int(rng.uniform(0.15, 0.4) * monitor_count)])[0]
        patterns -= rng.uniform(0.9, 0.995) * (basis @ (basis.T @ (weights * patterns))) / weights
    patterns = np.c_[patterns, rng.normal(0, 60, monitor_count)] / resolution
    readings = patterns @ np.array([*waveforms, np.ones(sample_count)])
    readings += np.float32(noise[:, None] / resolution) * rng.standard_normal(readings.shape, np.float32)
    np.multiply(np.rint(readings, out=readings), resolution, out=readings)
    readings.flat[rng.integers(readings.size, size=int(readings.size * rng.uniform(1e-4, 3e-3)))] = np.nan
    for rows in [*rng.integers(monitor_count, size=rng.poisson(2)), *[slice(None)] * rng.poisson(0.5)]:
        start = rng.integers(sample_count)
        readings[rows, start : start + rng.integers(1, sample_count // 50)] = np.nan
    return readings, faults, has_feedback
