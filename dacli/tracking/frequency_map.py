"""The frequency map: a separate short pass that measures each particle's tunes in two consecutive windows."""

import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dacli.arrays import Bools, Complexes, Floats, Ints
from dacli.tracking.native.program import COORDINATES
from dacli.tracking.state import MeasuredBatch, TrackingState

_MIN_WINDOW, _MAX_WINDOW, _MAX_SYNCHROTRON_WINDOW = 250, 1000, 20_000
_SYNCHROTRON_PERIODS = 8
"""With so many in a window, synchrotron sidebands leak under 10⁻⁴ of their height into the tune's line."""
_MAX_RECORDED_TURNS = 500_000
"""The particle-turns that a worker holds at once, at a peak of about 250 bytes each."""
_MIN_TUNE_CHANGE = 1e-16
"""The rounding error of a tune, which keeps the logarithm finite."""
_MIN_TUNE_FRACTION = 0.25
"""Of the linear tune's distance from an integer. Slower lines are the orbit and synchrotron motion."""
_DRIVEN_HARMONICS = np.array([-3, -2, -1, 1, 2, 3])
"""The multiples of one plane's tune that multipoles up to octupoles drive in the other plane."""
_HARMONIC_TOLERANCE, _LOBE_WIDTH = 0.1, 3
"""In FFT bins, to either side of a line."""
_MAX_DETUNING_RATIO = 1 / 3
"""A weaker line replaces a harmonic only if its distance from the linear tune is below this fraction of the
harmonic's. On a resonance the harmonic is the tune, and the next line is a sideband beside it."""


@dataclass(frozen=True, eq=False)
class NormalForm:
    """The linear motion around the closed orbit, at the start of a line."""

    orbit: Floats
    w_matrix: Floats
    """Maps normalised coordinates to offsets from `orbit`."""
    tunes: Floats
    chromaticities: Floats
    """0 if the twiss has none. They matter only if the momentum oscillates."""
    synchrotron_tune: float
    """0 in 4D."""

    @classmethod
    def from_twiss(cls, twiss: Any) -> Self:
        orbit = np.array([getattr(twiss.particle_on_co, name)[0] for name in COORDINATES])
        tunes = np.array([twiss.qx, twiss.qy])
        chromaticities = np.array([getattr(twiss, name, 0) for name in ("dqx", "dqy")])
        synchrotron_tune = abs(float(twiss.qs)) if twiss.method == "6d" else 0
        return cls(orbit, twiss.W_matrix[0].copy(), tunes, chromaticities, synchrotron_tune)

    def measure_tunes(self, coordinates: Floats) -> Floats:
        """Return the (particles, 2) tunes of the transverse modes in (turns, particles, 6) `coordinates`."""
        normalised = (coordinates - self.orbit) @ np.linalg.inv(self.w_matrix)[:4].T
        modes = normalised[..., 0::2] - 1j * normalised[..., 1::2]
        # Undo the chromatic phase modulation, whose sidebands can be higher than the tune's own line.
        momentum = coordinates[..., 5:]
        oscillation = momentum - np.average(momentum, axis=0, weights=_make_window(len(momentum)))
        modes *= np.exp(-2j * np.pi * self.chromaticities * oscillation.cumsum(axis=0))
        return self._select_tunes(np.moveaxis(modes, 0, -1))

    def _select_tunes(self, signals: Complexes) -> Floats:
        """Return the strongest lines of (particles, 2, turns), except those that the other plane drives."""
        turn_count = signals.shape[-1]
        frequencies = np.fft.fftfreq(turn_count)
        is_allowed = abs(frequencies) >= _MIN_TUNE_FRACTION * abs(wrap_tunes(self.tunes))[:, None]
        tunes = estimate_frequencies(signals, is_allowed)
        harmonics = np.multiply.outer(_DRIVEN_HARMONICS, tunes[:, ::-1])
        is_driven = abs(wrap_tunes(harmonics - tunes)).min(axis=0) < _HARMONIC_TOLERANCE / turn_count
        planes, driven = is_driven.nonzero()[1], tunes[is_driven]
        is_apart = abs(wrap_tunes(harmonics[:, is_driven, None] - frequencies)) > _LOBE_WIDTH / turn_count
        weaker = estimate_frequencies(signals[is_driven], is_allowed[planes] & is_apart.all(axis=0))
        detuning, driven_detuning = abs(wrap_tunes(np.array([weaker, driven]) - self.tunes[planes]))
        tunes[is_driven] = np.where(detuning < _MAX_DETUNING_RATIO * driven_detuning, weaker, driven)
        return tunes


def estimate_frequencies(signals: Complexes, is_allowed: Bools) -> Floats:
    """Return the strongest frequency along the last axis, from 0 to 1, among the FFT bins `is_allowed`.

    The interpolation between three bins is exact for one line in this window, so it converges as NAFF does.
    """
    turn_count = signals.shape[-1]
    spectra = abs(np.fft.fft(signals * _make_window(turn_count)))
    peaks = (spectra * is_allowed).argmax(axis=-1)
    bins = (peaks[..., None] + np.arange(-1, 2)) % turn_count
    left, middle, right = np.moveaxis(np.take_along_axis(spectra, bins, axis=-1), -1, 0)
    with np.errstate(invalid="ignore"):  # A signal of zeros has no frequency.
        return np.asarray((peaks + 3 * (right - left) / (left + 2 * middle + right)) / turn_count % 1)


def wrap_tunes(differences: Floats) -> Floats:
    """Return tune differences in the range from −0.5 to 0.5."""
    return differences - np.round(differences)


def _make_window(turn_count: int) -> Floats:
    """Return the periodic Hann window of order 2, whose leakage falls with the fifth power of distance."""
    return np.sin(np.pi * np.arange(turn_count) / turn_count) ** 4


def choose_window(until: int, synchrotron_tune: float) -> int:
    """Return the default turns per window: within `until` if it is long enough, and over several periods."""
    turns = _SYNCHROTRON_PERIODS / synchrotron_tune if synchrotron_tune else 0
    return round(max(_MIN_WINDOW, min(until // 2, _MAX_WINDOW), min(turns, _MAX_SYNCHROTRON_WINDOW)))


def measure_batch(
    particles: Ints, until: int, requested_window: int | None, machine: Any, indices: Ints
) -> MeasuredBatch:
    """Measure the grid's `particles`, which a `Machine` or a `NativeLine` has at `indices`."""
    form: NormalForm = machine.normal_form
    window = requested_window or choose_window(until, form.synchrotron_tune)
    start, size = time.perf_counter(), _MAX_RECORDED_TURNS // (2 * window)
    tunes, particle_turns = [], 0
    for first in range(0, len(indices), size):
        coordinates = machine.record_turns(indices[first : first + size], 2 * window)
        is_alive = np.isfinite(coordinates[..., 0])
        estimates = np.stack([form.measure_tunes(half) for half in np.split(coordinates, 2)], 1)
        estimates[~is_alive[-1]] = np.nan
        tunes += estimates.tolist()
        particle_turns += int(is_alive.sum())
    cost = particle_turns, round(time.perf_counter() - start, 6)
    return MeasuredBatch(particles.tolist(), tunes, requested_window, window, form.tunes.tolist(), *cost)


def compute_tune_columns(state: TrackingState, particles: Ints) -> dict[str, Floats]:
    """Return the tunes in the first window, and log₁₀ of their distance from those in the second."""
    grid, tunes = state.grid, np.full((len(state.turns), 2, 2), np.nan)
    for batch in state.measured_batches:
        tunes[batch.particles] = batch.tunes
    _, ray, step = np.unravel_index(particles, grid.shape)
    # A plane that starts without amplitude moves only as the other drives it, and so has no tune.
    is_on_axis = grid.angles[ray, None] % 180 == [90, 0]
    is_excited = ~is_on_axis & (grid.amplitudes[step, None] != 0)
    first, second = np.where(is_excited, tunes[particles].swapaxes(0, 1), np.nan)
    change = np.hypot(*np.where(is_excited, wrap_tunes(second - first), 0).T)
    diffusion = np.where(is_excited.any(axis=1), np.log10(np.maximum(change, _MIN_TUNE_CHANGE)), np.nan)
    return {"tune_x": first[:, 0], "tune_y": first[:, 1], "tune_diffusion": diffusion}
