"""Signal processing for monitor readings: standardization, robust statistics and spectral lines."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dacli.arrays import MAD_TO_SIGMA, Bools, Complexes, Floats, Ints
from dacli.bpm import tuning

MAX_VALID_READING = 1e15
"""A larger reading marks a missing value, and its square would overflow in single precision."""
_ZERO_PADDING_FACTOR = 4
_BLOCK_TURNS = 1024


class Signals:
    """The `readings` (monitors, turns) on the `turns` with beam, standardized by their mean and rms.

    A monitor is active if it has no invalid reading and is not flat. Only those have rows in `offsets`,
    `scales` and `scaled`, which is (readings − offsets) / scales in single precision, and 0 in the columns
    `masked`.
    """

    def __init__(self, readings: Floats, turns: Ints, masked: Sequence[int] = ()) -> None:
        self.readings, self.turns = readings, turns
        self.missing_counts = len(turns) - np.count_nonzero(is_valid_reading(readings), axis=1)
        with np.errstate(invalid="ignore", over="ignore"):
            self.is_active = (self.missing_counts == 0) & (np.ptp(readings, axis=1) > 1 / MAX_VALID_READING)
        self.active_rows = np.flatnonzero(self.is_active)
        self.offsets: Floats = np.empty(len(self.active_rows))
        self.scales: Floats = np.empty(len(self.active_rows))
        self.scaled: Floats = np.empty((len(self.active_rows), len(turns)), np.float32)
        columns = np.array(masked, int)
        for index, row in enumerate(self.active_rows):  # Only one row is held in double precision.
            values = readings[row].astype(float)
            values[columns] = 0
            self.offsets[index] = values[columns] = values.sum() / (len(turns) - len(columns))
            values -= self.offsets[index]
            self.scales[index] = max(np.sqrt(values @ values / len(turns)), 1 / MAX_VALID_READING)
            self.scaled[index] = values / self.scales[index]
        self.is_sampled = np.random.default_rng(0).permutation(len(self.scaled)) < tuning.SAMPLE_SIZE
        """The active monitors that may define the modes. The limit keeps the cost linear in monitors."""

    @cached_property
    def correlation(self) -> Floats:
        """(sampled monitors, sampled monitors). A refit needs only this, whatever the number of turns."""
        is_noisy = np.median(self.white_noise / self.scales) > tuning.SINGLE_PRECISION_NOISE
        products = np.zeros((self.is_sampled.sum(),) * 2)
        for start in range(0, len(self.turns), _BLOCK_TURNS):
            block = self.scaled[self.is_sampled, start : start + _BLOCK_TURNS]
            block = block if is_noisy else block.astype(float)
            products += block @ block.T
        return products / len(self.turns)

    @cached_property
    def white_noise(self) -> Floats:
        """Each active monitor's noise, from the median of its spectrum, whatever lines that holds."""
        sample = self.scaled[:, : tuning.SAMPLE_SIZE]
        spectra = np.abs(np.fft.rfft(sample * np.hanning(sample.shape[1]), norm="ortho"))
        return (2 * compute_row_medians(spectra) + 1e-12) * self.scales

    def expand_rows(self, active_values: NDArray[Any] | float) -> NDArray[Any]:
        """Return the values of the active monitors with NaN for all others."""
        values = np.full(len(self.is_active), np.nan, np.result_type(active_values, float))
        values[self.is_active] = active_values
        return values


def is_valid_reading(readings: Floats) -> Bools:
    return (readings > -MAX_VALID_READING) & (readings < MAX_VALID_READING)


def compute_trimmed_rms(values: Floats) -> float:
    """Return the rms without outliers. On Gaussian values its error is 0.6 times that of the median's."""
    magnitudes = np.abs(values)
    inliers = magnitudes[magnitudes <= tuning.OUTLIER_SIGMAS * MAD_TO_SIGMA * np.median(magnitudes)]
    return float(np.sqrt(np.mean(inliers**2)))


def compute_row_medians(values: Floats) -> Floats:
    """Return the upper median of each row, at a third of the cost of `np.median`."""
    middle = values.shape[1] // 2
    return np.partition(values, middle, axis=1)[:, middle]


def compute_lognormal_threshold(values: Floats, sigmas: float = tuning.FAULT_SIGMAS) -> float:
    """Return the value `sigmas` robust standard deviations above the median of log-normal `values`."""
    logs = np.log(np.maximum(values, 1e-12))
    centre = np.median(logs)
    return float(np.exp(centre + sigmas * MAD_TO_SIGMA * np.median(np.abs(logs - centre))))


def compute_spectra(series: Floats, turns: Ints) -> tuple[Floats, Complexes]:
    """Return the frequencies and each row's zero-padded spectrum. Turns not in `turns` count as zero."""
    span = int(turns[-1] - turns[0]) + 1
    padded = np.zeros((len(series), _ZERO_PADDING_FACTOR << (span - 1).bit_length()), series.dtype)
    padded[:, turns - turns[0]] = series
    return np.fft.rfftfreq(padded.shape[1]), np.fft.rfft(padded)


def find_peak(frequencies: Floats, power: Floats, min_frequency: float = tuning.MIN_TUNE) -> np.float64:
    """Return the frequency of the highest peak, from a parabola through its log power."""
    first = int(np.searchsorted(frequencies, min_frequency))
    top = first + power[first:-1].argmax()
    left, middle, right = np.log(np.maximum(power[top + np.arange(-1, 2)].astype(float), 1e-300))
    shift = (right - left) / np.maximum(4 * middle - 2 * left - 2 * right, 1e-12)
    return np.float64(frequencies[top] + np.clip(shift, -1, 1) * frequencies[1])


def find_strongest_lines(series: Floats, turns: Ints, lifetime: float) -> tuple[Floats, Bools]:
    """Return the frequency of each row's strongest line, and whether it stands far above white noise."""
    tunes, fractions, width = np.empty(len(series)), np.empty(len(series)), tuning.LINE_WIDTH + 1.5 / lifetime
    for row, values in enumerate(series):
        frequencies, spectra = compute_spectra(values[None], turns)
        power = np.abs(spectra[0]) ** 2
        tunes[row] = find_peak(frequencies, power)
        fractions[row] = power[np.abs(frequencies - tunes[row]) < width].sum() / max(power.sum(), 1e-30)
    return tunes, fractions > min(12 * width, 0.8)  # White noise has a fraction of 4 · width there.
