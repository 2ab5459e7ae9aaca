"""The baselines `mean-drop` and `last-value`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dacli.aperture.curves import Curve, deserialize_curves, sample_curves, serialize_curves
from dacli.aperture.forecasters.base import Forecaster
from dacli.aperture.forecasters.settings import BaselineSettings
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import Posterior
from dacli.arrays import Arrays, Floats


@dataclass(frozen=True)
class MeanDrop(Forecaster[BaselineSettings]):
    """D(N₀) times the training seeds' mean of D(N) / D(N₀). With no training seed it is `last-value`."""

    training: tuple[Curve, ...]

    @classmethod
    def fit(
        cls, settings: BaselineSettings, training: Sequence[Curve], grid: Grid, random_state: int
    ) -> Self:
        return cls(tuple(training) if settings.kind == "mean-drop" else ())

    @classmethod
    def from_arrays(cls, settings: BaselineSettings, arrays: Arrays) -> Self:
        return cls(deserialize_curves(arrays))

    def to_arrays(self) -> Arrays:
        return serialize_curves(self.training)

    def forecast(self, observed: Sequence[Curve], grid: Grid) -> Posterior:
        training_da, start_turns = sample_curves(self.training, grid.turns), {c.max_turn for c in observed}
        ratios = {turn: self._compute_mean_ratio(training_da, turn, grid) for turn in start_turns}
        da = np.array([curve.da[-1] * ratios[curve.max_turn] for curve in observed])
        max_turn = max((curve.max_turn for curve in self.training), default=grid.until)
        note = f"mean-drop learnt nothing past turn {max_turn:,}, and holds its value from there."
        return Posterior(
            grid.turns, da.reshape(-1, grid.point_count), notes=[note] if max_turn < grid.until else []
        )

    def _compute_mean_ratio(self, training_da: Floats, start_turn: int, grid: Grid) -> Floats:
        start_da = sample_curves(self.training, np.array([start_turn]))
        ratios = training_da / np.where(start_da > 0, start_da, np.nan)
        counts = np.isfinite(ratios).sum(axis=0)
        mean_ratio = np.where(counts > 0, np.nansum(ratios, axis=0) / np.maximum(counts, 1), 1.0)
        is_future = grid.turns > start_turn
        if len(trained_indices := np.flatnonzero(is_future & (counts > 0))):
            mean_ratio[trained_indices[-1] :] = mean_ratio[trained_indices[-1]]
        return np.where(is_future, mean_ratio, np.nan)
