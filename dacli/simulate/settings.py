"""Settings of the simulations: ring tracking, a kick seen by monitors, and bunch profiles with images."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from dacli import limits
from dacli.aperture.definitions import Amplitudes
from dacli.settings import Settings

Strength = Annotated[float, Field(ge=-10, le=10)]
StrengthError = Annotated[float, Field(ge=0, le=10)]
Tune = Annotated[float, Field(gt=0, lt=1000)]


class RingSettings(Settings):
    """A ring of identical cells, each a linear rotation followed by a thin multipole."""

    cells: int = Field(5, ge=1, le=1000)
    """The number of cells, each with its own errors."""
    tunes: tuple[Tune, Tune] = (1.28, 1.31)
    """The horizontal and vertical tune."""
    systematic: tuple[Strength, Strength, Strength, Strength] = (0.2, 0.0, 0.0, 0.0)
    """Sextupole to dodecapole strength in every cell, as the kick divided by the amplitude at 10 σ."""
    errors: tuple[StrengthError, StrengthError, StrengthError, StrengthError] = (0.008, 0.006, 0.003, 0.002)
    """The standard deviations of the normal and skew errors on those four, in the same unit."""
    ripple: float = Field(0.002, ge=0, le=0.1)
    """The amplitude of the ripple on both tunes."""
    ripple_period: float = Field(224.9, ge=2)
    """The period of the ripple, in turns. The default corresponds to 50 Hz in the LHC."""


class RingAmplitudes(Amplitudes):
    """Evenly spaced initial amplitudes, in σ."""

    first: float = Field(7.0, gt=0, le=100)
    """The smallest amplitude."""
    last: float = Field(26.0, gt=0, le=100)
    """The largest amplitude."""
    step: float = Field(0.1, ge=1e-6)
    """The spacing of the amplitudes."""


class TrackingSettings(Settings):
    """A dynamic aperture study of the model ring."""

    seeds: int = Field(60, ge=1)
    """The number of machine seeds, each a realisation of the ring's errors."""
    turns: int = Field(10_000, ge=10, le=limits.MAX_TRACKED_TURNS)
    """The number of turns to track."""
    angles: int = Field(29, ge=1)
    """The number of angles, evenly spaced inside the first quadrant of the x-y plane."""
    amplitudes: RingAmplitudes = RingAmplitudes()
    """The amplitudes at each angle."""
    ring: RingSettings = RingSettings()
    """The lattice."""

    @property
    def particle_count(self) -> int:
        return self.seeds * self.angles * self.amplitudes.count

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.particle_count > limits.MAX_PARTICLES:
            raise ValueError(
                f"seeds × angles × amplitudes must be at most {limits.MAX_PARTICLES:,} particles; "
                f"got {self.seeds:,} × {self.angles:,} × {self.amplitudes.count:,}"
            )
        if (kick_count := self.particle_count * self.turns * self.ring.cells) > limits.MAX_KICKS:
            raise ValueError(
                f"particles × turns × cells must be at most {limits.MAX_KICKS:.0e}; got {kick_count:.1e}. "
                "Reduce `seeds`, `angles` or `turns`"
            )
        return self


class KickSettings(Settings):
    monitors: int = Field(120, ge=4, le=limits.MAX_MONITORS)
    """The number of monitors in the ring, each reading both planes."""
    turns: int = Field(1024, ge=32)
    """The number of turns to record."""
    tune_x: float = Field(0.28, gt=0, lt=1)
    """The fractional horizontal tune."""
    tune_y: float = Field(0.31, gt=0, lt=1)
    """The fractional vertical tune."""
    amplitude: float = Field(1.0, ge=0, le=1000)
    """The oscillation amplitude at a typical monitor, in mm."""
    decay: float | None = Field(None, ge=1)
    """The turns in which a free kick decoheres to 1/e. Default: a driven kick, which does not decay."""
    noise: float = Field(0.1, ge=0, le=1000)
    """The rms noise of a typical healthy monitor, in mm."""
    noise_spread: float = Field(0.25, ge=0, le=1)
    """The standard deviation of the logarithm of the healthy monitors' noise, clipped at 3 σ."""
    gain_spread: float = Field(0.02, ge=0, le=0.2)
    """The standard deviation of the healthy monitors' gains."""
    roll_spread: float = Field(0.01, ge=0, le=0.2)
    """The standard deviation of the healthy monitors' rolls, in radians."""
    coupling: float = Field(0.05, ge=0, le=1)
    """The fraction of each plane's oscillation that appears in the other."""
    synchrotron: float = Field(0.1, ge=0, le=10)
    """The chromatic phase modulation in radians, and the dispersive motion as a fraction of `amplitude`."""
    synchrotron_tune: float = Field(0.005, gt=0, lt=0.1)
    """The distance of the synchrotron sidebands from the tunes."""
    faults: float = Field(0.1, ge=0, le=0.5)
    """The fraction of each plane's monitors that are faulty. The fault kinds are assigned in rotation."""
    misinstalled: float = Field(0.0, ge=0, le=0.2)
    """The fraction of monitors with a wrong gain, a roll of 15°, swapped planes or a neighbour's cables."""
    spike: float = Field(5.0, gt=0, le=1000)
    """The height of a spike, in mm."""
    tune_error: float | None = Field(None, gt=0, lt=0.5)
    """The offset of a wrong tune. Default: 0.66 FFT bins of the turns with signal, so 1e-4 for 6600."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if (count := 2 * self.monitors * self.turns) > (max_count := limits.MAX_READINGS // 10):
            raise ValueError(f"2 × monitors × turns must be at most {max_count:,}; got {count:,}")
        return self


class ProfileSettings(Settings):
    frames: int = Field(400, ge=16)
    """The number of consecutive bunch profiles."""
    bins: int = Field(64, ge=16)
    """The number of bins in a profile."""
    pairs: int = Field(100, ge=1)
    """The number of shots imaged both upstream and downstream."""
    unpaired: int = Field(1000, ge=1)
    """The number of further shots imaged only upstream, and of those imaged only downstream."""
    pixels: int = Field(24, ge=4)
    """The height and width of an image."""
    noise: float = Field(0.02, ge=0, le=1)
    """The rms noise of a bin or pixel, relative to the signal's peak."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        count = max(self.frames * self.bins, 2 * (self.pairs + 2 * self.unpaired) * self.pixels**2)
        if count > (max_count := limits.MAX_SIMULATED_SAMPLE_VALUES):
            raise ValueError(f"the profiles or images must have at most {max_count:,} values; got {count:,}")
        return self
