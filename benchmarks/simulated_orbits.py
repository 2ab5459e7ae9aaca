"""One plane of a model ring's orbit archive, with gaps, beam dumps and monitors with known faults.

Lengths are in units of a typical monitor's noise. Each random state draws a different machine.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dacli.arrays import Bools, Floats, Ints
from dacli.bpm.faults import Fault
from dacli.bpm.orbit.archive import Archive

WANDER = "wander"
"""A slow random motion, which the detector reports as a drift."""
FAULT_SIZES: dict[str, tuple[float, float]] = {
    Fault.ORBIT_STEP: (10, 100),
    Fault.DRIFT: (10, 100),
    WANDER: (10, 100),
    Fault.ORBIT_SPIKES: (15, 300),
    Fault.NOISY: (8, 30),
    Fault.FROZEN: (0.1, 0.5),
}
"""The range of each fault in units of the monitor's noise: a height, the peak of a wander, or an rms.
For `FROZEN` it is a fraction of the archive."""


@dataclass(frozen=True, eq=False)
class SimulatedArchive:
    archive: Archive
    faults: dict[int, tuple[str, int]]
    """By monitor index: its fault, and the sample at which that starts."""
    has_beam: Bools


def simulate_archive(
    random_state: int = 0,
    monitors: int | None = None,
    samples: int | None = None,
    faults: float = 0.1,
    fault_sizes: Mapping[str, tuple[float, float]] = FAULT_SIZES,
) -> SimulatedArchive:
    """Simulate an archive with the fraction `faults` of faulty monitors. Omitted sizes are drawn."""
    ring_rng, monitor_rng, fault_rng = np.random.default_rng(random_state).spawn(3)
    monitors = monitors or round(_draw_log_uniform(ring_rng, 7, 500))
    samples = samples or round(_draw_log_uniform(ring_rng, 100, 4000))
    # The archiver has outages while the machine keeps running.
    is_outage = _draw_interval_mask(ring_rng, samples + samples // 4, int(ring_rng.integers(1, 4)), 0.06)
    recorded = np.flatnonzero(~is_outage)[:samples]
    has_beam = ~_draw_interval_mask(ring_rng, samples, int(ring_rng.integers(1, 4)), 0.1)
    refills = recorded[1:][has_beam[1:] & ~has_beam[:-1]]
    orbit = _simulate_orbit(ring_rng, monitors, recorded[-1] + 1, refills)[:, recorded]
    errors = _simulate_noise(monitor_rng, monitors, samples)
    resolution = monitor_rng.choice([0, 0.05, 1, 2])
    noise = np.sqrt(errors.var(axis=1) + resolution**2 / 12)
    errors += monitor_rng.uniform(0, 1.5) * _draw_random_walks(monitor_rng, monitors, samples)
    readings = monitor_rng.normal(0, 500, (monitors, 1)) + orbit + errors

    kinds, truth = fault_rng.permutation(list(fault_sizes)).tolist(), {}
    # In half of the archives, all faults start at the same instant.
    onsets = np.resize(fault_rng.uniform(0.05, 0.9, fault_rng.choice([1, monitors])), monitors)
    for index, row in enumerate(fault_rng.permutation(monitors)[: round(faults * monitors)]):
        fault = kinds[index % len(kinds)]
        size = _draw_log_uniform(fault_rng, *fault_sizes[fault])
        start = _inject_fault(readings[row], fault, size, noise[row], onsets[row], has_beam, fault_rng)
        truth[int(row)] = fault, start
    if resolution:
        readings = (readings / resolution).round() * resolution
    _fill_beamless_samples(readings, has_beam, monitor_rng)
    readings[monitor_rng.random(readings.shape) < monitor_rng.choice([0, 0.001, 0.01])] = np.nan
    for row in monitor_rng.choice(monitors, 2):
        readings[row, _draw_interval_mask(monitor_rng, samples, 1, 0.03)] = np.nan
    times = pd.Timestamp("2026-03-01 22:00") + pd.to_timedelta(10 * recorded, "s")
    names = [f"BPM.{number}" for number in range(1, monitors + 1)]
    return SimulatedArchive(Archive(names, readings, times), truth, has_beam)


def _simulate_noise(rng: np.random.Generator, monitors: int, samples: int) -> Floats:
    """Return log-normally unequal noise. In half of the rings it is coloured, differently in each monitor."""
    noise = rng.normal(size=(monitors, samples))
    correlations = rng.choice([0, rng.uniform(0, 0.8)]) * rng.uniform(0.5, 1, monitors)
    for sample in range(1, samples):
        noise[:, sample] = (
            correlations * noise[:, sample - 1] + np.sqrt(1 - correlations**2) * noise[:, sample]
        )
    # The noise rises as the beam current decays.
    noise *= 1 + rng.uniform(0, 1) * (np.arange(samples) / samples * rng.integers(1, 4) % 1)
    return noise * np.exp(rng.uniform(0.1, 0.7) * rng.normal(size=(monitors, 1)).clip(-2.5, 2.5))


def _simulate_orbit(rng: np.random.Generator, monitors: int, samples: int, refills: Ints) -> Floats:
    """Sum magnet motion, thermal drifts, corrector changes and bumps. A third of the rings has a feedback."""
    tune = max(monitors // rng.integers(4, 9), 1) + rng.uniform(0.15, 0.4)
    phases = 2 * np.pi * tune * (np.arange(monitors) + rng.uniform(-0.3, 0.3, monitors)) / monitors
    sizes = np.exp(rng.normal(0, 0.3, (monitors, 1)))  # √β

    def compute_responses(kick_phases: Floats) -> Floats:
        """Return the closed orbits, of about unit rms, of kicks at `kick_phases`."""
        return np.sqrt(2) * sizes * np.cos(np.abs(phases[:, None] - kick_phases) - np.pi * tune)

    def draw_responses(count: int) -> Floats:
        return compute_responses(rng.uniform(0, 2 * np.pi * tune, count)) / np.sqrt(count)

    source_count, time = round(_draw_log_uniform(rng, 4, 2 * monitors)), np.arange(samples) / samples
    magnets = draw_responses(source_count)
    orbit = _draw_log_uniform(rng, 3, 50) * magnets @ _draw_random_walks(rng, source_count, samples)
    orbit += _draw_log_uniform(rng, 0.1, 5) * magnets @ rng.normal(size=(source_count, samples))
    diurnal = np.sin(2 * np.pi * (rng.uniform(0.2, 3) * time + rng.random()))
    for thermal in (diurnal, time, np.exp(-3 * time)):
        orbit += _draw_log_uniform(rng, 2, 30) * np.outer(draw_responses(20) @ rng.normal(size=20), thermal)
    for start in refills:
        orbit[:, start:] += _draw_log_uniform(rng, 2, 50) * draw_responses(20) @ rng.normal(size=(20, 1))
    if rng.random() < 1 / 3:
        correctors = compute_responses(2 * np.pi * tune * (np.arange(monitors // 2) + 0.25) / (monitors // 2))
        orbit -= 0.9 * correctors @ np.linalg.lstsq(correctors, orbit)[0]
    # Energy changes act through dispersion.
    orbit += rng.uniform(0, 10) * sizes**2 * (_draw_random_walks(rng, 1, samples) + diurnal)
    if rng.random() < 0.5:  # Each top-up injection leaves a decaying transient of its own size.
        period = rng.integers(15, 200)
        shots, delays = np.divmod(np.arange(samples) + rng.integers(period), period)
        decays = np.exp(-delays / rng.uniform(0.3, 3))
        for _ in range(2):
            transients = rng.normal(1, 0.3, shots[-1] + 1)[shots] * decays
            orbit += _draw_log_uniform(rng, 3, 50) * draw_responses(1) * transients
    for _ in range(rng.integers(0, 6)):
        orbit += _draw_log_uniform(rng, 3, 300) * draw_responses(1) * _draw_step(rng, samples)
    for _ in range(rng.integers(0, 3)):  # Closed bumps over two to four monitors.
        width = rng.integers(2, 5)
        rows = (rng.integers(monitors) + np.arange(width)) % monitors
        shape = sizes[rows] * np.sin(np.pi * np.arange(1, width + 1) / (width + 1))[:, None]
        orbit[rows] += _draw_log_uniform(rng, 10, 300) * shape * _draw_step(rng, samples)
    return orbit


def _inject_fault(
    readings: Floats,
    fault: str,
    size: float,
    noise: float,
    onset: float,
    has_beam: Bools,
    rng: np.random.Generator,
) -> int:
    """Modify one monitor's `readings` in place, and return the sample at which the fault starts.

    `onset` is a fraction of the samples with beam. Gradual faults start earlier, often at the first sample.
    """
    beam_samples = np.flatnonzero(has_beam)
    if fault in (Fault.DRIFT, WANDER, Fault.NOISY):
        onset = max(1.5 * onset - 0.7, 0)
    index = int(onset * len(beam_samples))
    start, height = int(beam_samples[index]), size * noise * rng.choice([-1, 1])
    match fault:
        case Fault.ORBIT_STEP:
            readings[start:] += height
        case Fault.DRIFT:
            readings[start:] += np.linspace(0, height, len(readings) - start)
        case "wander":
            knots = np.append(0, rng.normal(size=rng.integers(3, 20)))
            path = np.interp(np.linspace(0, len(knots) - 1, len(readings) - start), range(len(knots)), knots)
            readings[start:] += height * path / np.abs(path).max()
        case Fault.ORBIT_SPIKES:
            readings[[start, *rng.choice(beam_samples[index:], rng.integers(0, 4))]] += height
        case Fault.NOISY:
            readings[start:] += height * rng.normal(size=len(readings) - start)
        case _:
            last = beam_samples[min(index + int(size * len(beam_samples)), len(beam_samples) - 1)]
            readings[start : last + 1] = readings[start]
    return start


def _fill_beamless_samples(readings: Floats, has_beam: Bools, rng: np.random.Generator) -> None:
    """Overwrite the samples without beam with noise, zeros, NaN or the last reading."""
    shape = len(readings), int((~has_beam).sum())
    last = np.maximum.accumulate(np.arange(len(has_beam)) * has_beam)[~has_beam]
    fills = [rng.normal(0, 5000, shape), np.zeros(shape), np.full(shape, np.nan), readings[:, last]]
    readings[:, ~has_beam] = fills[rng.integers(4)]


def _draw_step(rng: np.random.Generator, samples: int) -> Floats:
    """Return a transition from 0 to 1, instantaneous or a short ramp."""
    return ((np.arange(samples) - rng.integers(samples)) / rng.choice([1, 1, 5, 30])).clip(0, 1)


def _draw_interval_mask(rng: np.random.Generator, samples: int, count: int, max_fraction: float) -> Bools:
    """Return a mask of `count` intervals, each at most `max_fraction` of the samples long."""
    starts = rng.integers(1, samples, (count, 1))
    lengths = rng.uniform(0.1, 1, (count, 1)) * max_fraction * samples
    return ((np.arange(samples) >= starts) & (np.arange(samples) < starts + lengths)).sum(axis=0) > 0


def _draw_random_walks(rng: np.random.Generator, count: int, samples: int) -> Floats:
    """Return random walks whose final displacement has unit variance."""
    return np.cumsum(rng.normal(size=(count, samples)), axis=1) / np.sqrt(samples)


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
