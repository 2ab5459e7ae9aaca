"""The reference cases of dynamic aperture: the data, the observed turns and the training seeds."""

from dataclasses import dataclass
from functools import cache

import pandas as pd

from benchmarks.forecast_rings import BLIND, DEVELOPMENT
from benchmarks.harness import get_reference_directory
from dacli.aperture.curves import Curve, sample_curves
from dacli.aperture.definitions import Average
from dacli.aperture.estimation import estimate_curves
from dacli.aperture.forecasters.base import fit_model
from dacli.aperture.forecasters.settings import ModelSettings
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import Posterior
from dacli.aperture.study import Study
from dacli.arrays import Floats
from dacli.readers.aperture.study import read_study


@dataclass(frozen=True)
class Case:
    source: str
    observe: int
    grid: Grid
    training_count: int
    average: Average = "mean"

    @property
    def cells(self) -> tuple[str, str, int]:
        """The table cells for the data, the turns and the number of training seeds."""
        return self.source.partition(".")[0], f"{self.observe:,} → {self.grid.until:,}", self.training_count

    @property
    def curves(self) -> tuple[Curve, ...]:
        return load_curves(self.source, self.average)

    @property
    def split(self) -> tuple[tuple[Curve, ...], tuple[Curve, ...]]:
        """The training and test curves of the reference split."""
        curves = self.curves
        return (curves[::2], curves[1::2]) if self in HENON else (curves[: self.training_count], curves[30:])

    @property
    def truth(self) -> Floats:
        return sample_curves(self.split[1], self.grid.turns)

    def run_forecast(self, settings: ModelSettings, random_state: int = 0) -> Posterior:
        training, test = self.split
        forecaster = fit_model(settings, training, self.grid, random_state).forecaster
        return forecaster.forecast([curve.until(self.observe) for curve in test], self.grid)


@cache
def load_curves(source: str, average: Average = "mean") -> tuple[Curve, ...]:
    """Return the curves of a reference data file or of a model ring."""
    return tuple(estimate_curves(_load_study(source), average))


@cache
def _load_study(source: str) -> Study:
    if ring := (DEVELOPMENT | BLIND).get(source):
        scans = ring.track_scans()
        return Study(pd.DataFrame({"seed": [str(seed + 1) for seed in range(len(scans))]}), tuple(scans))
    return read_study(get_reference_directory() / "da" / source)


def make_ring_cases(source: str, turns: int = 10**5, average: Average = "mean") -> list[Case]:
    spans = (turns // 50, Grid(turns // 1000, turns // 10)), (turns // 10, Grid(turns // 1000, turns))
    return [Case(source, *span, count, average) for span in spans for count in (5, 20)]


_LHC_SPANS = [
    (2000, Grid(100, 10**4)),
    (10**4, Grid(100, 10**5)),
    (10**5, Grid(1000, 10**6)),
    (10**4, Grid(1000, 10**6)),
]
LHC = [Case(beam, *span, count) for beam in ("lhc_b1", "lhc_b2") for span in _LHC_SPANS for count in (5, 20)]
RINGS = make_ring_cases("ring_11_angles.parquet") + make_ring_cases("ring_59_angles.parquet")
HENON = [Case("henon.csv.gz", observe, Grid(10**4, 10**7), 12) for observe in (10**5, 10**6)]
