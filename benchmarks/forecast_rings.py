"""Model rings of 60 seeds for the benchmarks. The blind ones are held out: never tune on them."""

from dataclasses import dataclass

import numpy as np

from dacli.aperture.scan import Scan
from dacli.simulate.ring import track_study
from dacli.simulate.settings import RingAmplitudes, RingSettings, TrackingSettings

_DEFAULT = RingSettings()


@dataclass(frozen=True)
class Ring:
    random_state: int
    angles: int
    turns: int
    first_amplitude: float
    tunes: tuple[float, float]
    ripple: float
    ripple_period: float = _DEFAULT.ripple_period
    error_scale: float = 1
    cells: int = _DEFAULT.cells
    systematic: tuple[float, float, float, float] = _DEFAULT.systematic

    def track_scans(self) -> list[Scan]:
        ring_fields = {key: value for key, value in vars(self).items() if key in RingSettings.model_fields}
        ring = RingSettings(
            **ring_fields, errors=tuple(self.error_scale * error for error in _DEFAULT.errors)
        )
        amplitudes = RingAmplitudes(first=self.first_amplitude)
        settings = TrackingSettings(angles=self.angles, turns=self.turns, amplitudes=amplitudes, ring=ring)
        tracked = track_study(settings, self.random_state)
        coordinates = np.meshgrid(tracked.angles, tracked.amplitudes, indexing="ij")
        return [Scan.from_particles(*coordinates, turns, turns < self.turns) for turns in tracked.turns]


DEVELOPMENT = {
    "ring A": Ring(101, 19, 50_000, 7, (1.31, 1.32), 0.001),
    "ring B": Ring(102, 19, 50_000, 4, (1.168, 1.201), 0.005, 450),
    "ring C": Ring(103, 7, 50_000, 4, (1.28, 1.31), 0.004, error_scale=2),
    "ring D": Ring(104, 11, 50_000, 5, (1.42, 1.38), 0.002, 900, 0.5),
    "ring E": Ring(300, 11, 30_000, 3, (1.29, 1.305), 0.001, 1000, 2),
    "ring F": Ring(301, 7, 30_000, 3, (1.22, 1.185), 0.002, 150, 1),
    "ring G": Ring(302, 5, 30_000, 3, (1.36, 1.385), 0.001, 450, 2),
    "ring H": Ring(303, 7, 30_000, 3, (1.12, 1.16), 0.001, 150, 1),
    "ring I": Ring(304, 5, 30_000, 3, (1.265, 1.23), 0.001, 1000, 0.5),
    "ring J": Ring(305, 7, 30_000, 3, (1.46, 1.43), 0.005, 150, 0.5),
}
BLIND = {
    "ring W": Ring(201, 11, 50_000, 4, (1.27, 1.295), 0.003, 600),
    "ring X": Ring(202, 5, 50_000, 4, (1.19, 1.14), 0.002, error_scale=1.5),
    "ring Y": Ring(203, 15, 50_000, 4, (1.44, 1.41), 0.006, 130),
    "ring Z": Ring(204, 9, 50_000, 4, (1.09, 1.13), 0.003, cells=4, systematic=(0.1, 0.03, 0, 0)),
    "ring T": Ring(401, 11, 30_000, 4, (1.305, 1.325), 0.002, 700),
    "ring U": Ring(402, 7, 30_000, 4, (1.15, 1.21), 0.004, 300, 1.5),
    "ring V": Ring(403, 13, 30_000, 4, (1.39, 1.44), 0.001, 120, 0.7),
}
