"""Turn-by-turn readings of a kick in a model ring, with known faults injected into some monitors."""

from dataclasses import dataclass
from itertools import cycle

import numpy as np

from dacli.arrays import Floats
from dacli.bpm.faults import Fault
from dacli.bpm.kick import PLANES, Kick
from dacli.bpm.optics import Optics
from dacli.simulate.settings import KickSettings

CHANNEL_FAULTS = (
    *(Fault.NAN, Fault.FLAT, Fault.DROPOUTS, Fault.FROZEN, Fault.CLIPPED, Fault.WRONG_TUNE, Fault.SPIKES),
    *(Fault.NO_BEAM, Fault.NOISY, Fault.SPURIOUS_LINE, Fault.DRIFT, Fault.POLARITY, Fault.EARLY, Fault.LATE),
)
_INSTALLATION_FAULTS = (Fault.GAIN, Fault.ROLLED, Fault.SWAPPED_PLANES, Fault.SWAPPED)
_MONITOR_SPACING = 50.0  # In metres.
_PHASE_BEATING = 0.04  # The rms difference between the machine and its model, in radians.


@dataclass(frozen=True)
class SimulatedKick:
    kicks: list[Kick]
    """One per plane, in mm."""
    faults: list[list[str]]
    """For each plane and monitor, a `Fault` or an empty string."""
    optics: Optics


@dataclass(frozen=True)
class FaultSeverity:
    noise: float
    """The rms noise of a typical healthy monitor, which scales all added interference."""
    spike: float
    tune_error: float
    live_turns: int
    """The duration of the oscillation."""


def simulate_kick(settings: KickSettings, random_state: int = 0) -> SimulatedKick:
    ring_rng, noise_rng, fault_rng = np.random.default_rng(random_state).spawn(3)
    count = settings.monitors
    phases = [_draw_phases(count, tune, ring_rng) for tune in (settings.tune_x, settings.tune_y)]
    # The monitors alternate between focusing and defocusing quadrupoles.
    focusing = 0.4 * (-1) ** np.arange(count)
    sizes = [np.exp(sign * focusing + ring_rng.normal(0, 0.15, count)) for sign in (1, -1)]
    healthy = _add_monitor_errors(_simulate_motion(settings, phases, sizes, ring_rng), settings, noise_rng)

    readings, faults = healthy[..., 1:-1].astype(np.float32), [[""] * count for _ in PLANES]
    pairs = fault_rng.permutation(count // 2)[: round(settings.misinstalled * count)]
    for pair, fault in zip(pairs, cycle(_INSTALLATION_FAULTS)):
        for row in _inject_installation_fault(readings, fault, 2 * pair, fault_rng):
            faults[0][row] = faults[1][row] = fault

    live_turns = int(min(settings.turns, settings.decay or settings.turns))
    tune_error = settings.tune_error or 0.66 / live_turns
    severity = FaultSeverity(settings.noise, settings.spike, tune_error, live_turns)
    kinds = cycle([CHANNEL_FAULTS[index] for index in fault_rng.permutation(len(CHANNEL_FAULTS))])
    for plane, labels in enumerate(faults):
        healthy_rows = [row for row in fault_rng.permutation(count) if not labels[row]]
        for row in healthy_rows[: round(settings.faults * count)]:
            labels[row] = fault = next(kinds)
            readings[plane, row] = inject_channel_fault(healthy[plane, row], fault, severity, fault_rng)

    names = [f"BPM.{number}" for number in range(1, count + 1)]
    kicks = [Kick(names, values, plane, unit="mm") for values, plane in zip(readings, PLANES, strict=True)]
    betas = {plane: _MONITOR_SPACING * size**2 for plane, size in zip(PLANES, sizes, strict=True)}
    optics = Optics(names, _MONITOR_SPACING * np.arange(count), dict(zip(PLANES, phases, strict=True)), betas)
    return SimulatedKick(kicks, faults, optics)


def _draw_phases(monitor_count: int, tune: float, rng: np.random.Generator) -> Floats:
    """Return phases in units of 2π, about 45° apart."""
    steps = rng.uniform(0.7, 1.3, monitor_count)
    return np.asarray(np.cumsum(steps) - steps[0]) / steps.sum() * (max(monitor_count // 8, 1) + tune)


def _simulate_motion(
    settings: KickSettings, phases: list[Floats], sizes: list[Floats], rng: np.random.Generator
) -> Floats:
    """Return (planes, monitors, turns + 2). Motion coupled into a plane has that plane's phase advance."""
    tunes, initial_phases = (settings.tune_x, settings.tune_y), rng.random(2)
    turns = np.arange(-1, settings.turns + 1)
    times = turns + (np.arange(settings.monitors) / settings.monitors)[:, None]
    synchrotron_frequency = 2 * np.pi * settings.synchrotron_tune
    modulation = settings.synchrotron * np.sin(synchrotron_frequency * times)
    envelope = np.exp(-((times / settings.decay) ** 2)) if settings.decay else 1
    planes = []
    for plane, model_phases in enumerate(phases):
        phase = model_phases + rng.normal(0, _PHASE_BEATING, settings.monitors) / (2 * np.pi)
        main, coupled = (
            np.cos(2 * np.pi * (phase[:, None] + initial_phases[mode] + tunes[mode] * turns) + modulation)
            for mode in (plane, 1 - plane)
        )
        planes.append(main * envelope + settings.coupling * (coupled * envelope))
    planes[0] += settings.synchrotron * np.cos(synchrotron_frequency * turns)
    return np.asarray(settings.amplitude * np.array(sizes)[..., None] * np.array(planes))


def _add_monitor_errors(motion: Floats, settings: KickSettings, rng: np.random.Generator) -> Floats:
    """Apply each monitor's roll, and each channel's gain, offset and noise."""
    shape = (*motion.shape[:2], 1)
    noise_levels = settings.noise * np.exp(settings.noise_spread * rng.normal(size=shape).clip(-3, 3))
    readings = _apply_roll(motion, rng.normal(0, settings.roll_spread, shape[1:]))
    readings *= rng.normal(1, settings.gain_spread, shape)
    return np.asarray(readings + rng.normal(0, 0.5, shape) + noise_levels * rng.normal(size=motion.shape))


def _apply_roll(positions: Floats, angle: Floats | float) -> Floats:
    """Return x and y as read by a monitor that is rolled by `angle` radians."""
    rotated = (positions[0] + 1j * positions[1]) * np.exp(-1j * angle)
    return np.array([rotated.real, rotated.imag])


def _inject_installation_fault(
    readings: Floats, fault: Fault, row: int, rng: np.random.Generator
) -> list[int]:
    """Modify `readings` (planes, monitors, turns) in place, and return the affected monitors."""
    sign = rng.choice([-1, 1])
    match fault:
        case Fault.GAIN:
            readings[:, row] *= 1.5**sign
        case Fault.ROLLED:
            readings[:, row] = _apply_roll(readings[:, row], sign * np.radians(15))
        case Fault.SWAPPED_PLANES:
            readings[:, row] = readings[::-1, row].copy()
        case _:
            readings[:, [row, row + 1]] = readings[:, [row + 1, row]]
            return [row, row + 1]
    return [row]


def inject_channel_fault(
    healthy: Floats, fault: Fault, severity: FaultSeverity, rng: np.random.Generator
) -> Floats:
    """Return one simulated or measured channel with `fault`, without the first and last turn of `healthy`."""
    readings = healthy[1:-1].astype(float)
    turns, offset = len(readings), readings.mean()
    start = rng.integers(turns // 8, turns * 3 // 4)
    match fault:
        case Fault.NAN:
            readings[rng.choice(turns, rng.integers(1, 6), replace=False)] = np.nan
        case Fault.FLAT:
            readings[:] = rng.choice([0, offset])
        case Fault.DROPOUTS:
            readings[rng.choice(turns, rng.integers(4, max(5, turns // 20)), replace=False)] = 0
        case Fault.FROZEN:
            readings[start : start + rng.integers(turns // 4, turns)] = readings[start]
        case Fault.CLIPPED:
            limit = np.quantile(np.abs(readings - offset)[: severity.live_turns], rng.uniform(0.4, 0.7))
            readings = np.clip(readings, offset - limit, offset + limit)
        case Fault.SPIKES:
            random_turns = rng.choice(turns, turns // 20, replace=False)
            affected_turns = (start, start, random_turns, slice(start, None))[rng.integers(4)]
            readings[affected_turns] += rng.choice([-1, 1]) * severity.spike
        case Fault.NOISY | Fault.SPURIOUS_LINE | Fault.DRIFT:
            readings += severity.noise * _draw_interference(fault, turns, rng)
        case Fault.NO_BEAM:
            readings = rng.normal(offset, severity.noise, turns)
        case _:
            return _inject_phase_fault(healthy, fault, rng.choice([-1, 1]) * severity.tune_error)
    return readings


def _draw_interference(fault: Fault, turn_count: int, rng: np.random.Generator) -> Floats:
    """Return an additive signal, in units of the healthy noise."""
    if fault == Fault.SPURIOUS_LINE:
        amplitude, frequency, phase = rng.uniform(7, 10), rng.uniform(0.08, 0.2), rng.random()
        return amplitude * np.cos(2 * np.pi * (frequency * np.arange(turn_count) + phase))
    if fault == Fault.DRIFT:
        return int(rng.choice([-1, 1])) * np.linspace(0, rng.uniform(20, 30), turn_count)
    return rng.normal(0, rng.uniform(5, 10), turn_count)


def _inject_phase_fault(healthy: Floats, fault: Fault, tune_error: float) -> Floats:
    if fault != Fault.WRONG_TUNE:
        return {Fault.POLARITY: -healthy[1:-1], Fault.EARLY: healthy[2:], Fault.LATE: healthy[:-2]}[fault]
    # Multiplying the analytic signal by a complex exponential shifts every spectral line.
    offset, turns = healthy.mean(), np.arange(1, len(healthy) - 1)
    analytic = np.fft.ifft(2 * np.fft.rfft(healthy - offset, 2 * len(healthy)), 2 * len(healthy))
    return np.asarray(offset + (analytic[turns] * np.exp(2j * np.pi * tune_error * turns)).real)
