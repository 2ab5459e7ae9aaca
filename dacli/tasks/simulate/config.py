"""The configs of the simulations."""

from typing import Literal

from dacli.config.base import TaskConfig
from dacli.simulate.settings import KickSettings, ProfileSettings, TrackingSettings


class SimulateDaConfig(TaskConfig):
    """Track particles through a model ring, to generate dynamic aperture data."""

    flags = ("simulation.seeds", "simulation.turns", "simulation.angles")

    task: Literal["simulate-da"] = "simulate-da"
    """The task to run."""
    simulation: TrackingSettings = TrackingSettings()
    """The ring and the scan."""
    format: Literal["csv", "parquet"] = "csv"
    """The format of the survival table. Parquet is about 30 times smaller."""


class SimulateBpmConfig(TaskConfig):
    """Simulate the turn-by-turn signals of one kick, with known faults."""

    flags = ("simulation.monitors", "simulation.turns")

    task: Literal["simulate-bpm"] = "simulate-bpm"
    """The task to run."""
    simulation: KickSettings = KickSettings()
    """The ring, the kick and the faults."""
    format: Literal["csv", "sdds"] = "csv"
    """The format of the readings: a table with one row per channel, or the LHC's SDDS, which omc3 reads."""


class SimulateProfilesConfig(TaskConfig):
    """Simulate bunch profiles in four known regimes, and paired beam images for a surrogate."""

    flags = ("simulation.frames",)

    task: Literal["simulate-profiles"] = "simulate-profiles"
    """The task to run."""
    simulation: ProfileSettings = ProfileSettings()
    """The counts, resolution and noise of the profiles and images."""
