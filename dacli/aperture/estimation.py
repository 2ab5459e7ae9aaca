"""The DA of each configuration: exact where tracking has settled it, and from the loss model elsewhere."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from dacli.aperture.curves import Curve, average_over_angles, compute_survival_curve, sample_curves
from dacli.aperture.definitions import Average
from dacli.aperture.grid import choose_grid
from dacli.aperture.posterior import Posterior, interpolate_log_turns
from dacli.aperture.scan import Borders
from dacli.aperture.study import Study
from dacli.arrays import Bools, Floats, Ints

if TYPE_CHECKING:
    from dacli.aperture.planning.model import LossModel

type RayReducer = Callable[[Floats, Floats], Floats]
"""Maps the angles and borders of one configuration to one value, along the last axis."""


class Estimator:
    """Estimates the DA at `turns` from a study's particles. The loss model is fitted only if required."""

    def __init__(self, study: Study, average: Average, turns: Ints, random_state: int = 0) -> None:
        self.study, self.average, self.random_state = study, average, random_state
        self.turns, self.last_turn = turns, int(turns[-1])
        self.is_tracked: Bools = turns <= study.tracked_turns[:, None]
        """Whether any particle of a configuration reached a turn, of shape (configurations, turns)."""

    @cached_property
    def model(self) -> LossModel:
        from dacli.aperture.planning.model import LossModel  # A complete study never imports scipy.

        return LossModel(self.study, self.last_turn, self.random_state)

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        """The lower and upper bounds of the DA, each of shape (configurations, turns)."""
        scans, average, turn = self.study.scans, self.average, self.last_turn
        lower = [compute_survival_curve(scan, "", average, turn, scan.exists) for scan in scans]
        upper = [compute_survival_curve(scan, "", average, turn) for scan in scans]
        return sample_curves(lower, self.turns), sample_curves(upper, self.turns)

    @cached_property
    def known(self) -> Floats:
        """The DA where tracking has settled it, and NaN elsewhere."""
        lower, upper = self.bounds
        return np.where(upper - lower < 1e-9, upper, np.nan)

    @property
    def has_gaps(self) -> bool:
        """Whether a DA depends on missing particles, outside the core that is stable in all seeds."""
        study, rays = self.study, self.study.rays
        lowest_loss = rays.amplitude.min(where=rays.is_lost_before(self.last_turn), initial=np.inf)
        max_turn = np.minimum(study.tracked_turns, self.last_turn)[study.configuration_of_ray, None]
        is_inside = np.cumsum(rays.lost & (rays.turns < self.turns[0]), axis=1) == 0
        is_missing = ~rays.lost & (rays.turns < max_turn) & is_inside & (rays.amplitude >= lowest_loss)
        return bool(is_missing.any() and np.isnan(self.known[self.is_tracked]).any())

    @property
    def full_cost(self) -> float:
        """The expected particle-turns of the full scan."""
        if np.isnan(self.known[:, -1]).any():
            return float(self.model.expected_costs.sum() * self.last_turn)
        rays = self.study.rays
        return float(np.where(rays.lost, rays.turns, self.last_turn).sum(where=rays.exists, dtype=float))

    def predict(self, mask: Bools | bool = True) -> Posterior:
        """Return the DA at the (configuration, turn) pairs in `mask`. Settled values need no model."""
        known, is_open = np.where(mask, self.known, np.nan), mask & np.isnan(self.known)
        posterior = Posterior(self.turns, np.nan * known, known=known, bounds=self.bounds, mask=mask)
        if is_open.any():
            evaluate = cache(self._evaluate_da)
            estimate = interpolate_log_turns(self.turns, is_open, lambda index: evaluate(index)[0])
            posterior = replace(posterior, estimate=estimate, draw_da=lambda index: evaluate(index)[1])
        return replace(posterior, estimate_borders=partial(self._estimate_borders, mask=mask))

    def build_curves(self, da: Floats | None = None) -> list[Curve]:
        """Return each configuration's DA as far as it was tracked, with the gaps filled from `da`."""
        study = self.study
        rows = zip(study.scans, study.names, study.tracked_turns.tolist(), strict=True)
        curves = [compute_survival_curve(scan, name, self.average, end) for scan, name, end in rows]
        if self.has_gaps:
            da = self.predict(self.is_tracked).values if da is None else da
            for row in np.flatnonzero((self.is_tracked & np.isnan(self.known)).any(axis=1)).tolist():
                is_tracked = self.is_tracked[row]
                curves[row] = replace(curves[row], turns=self.turns[is_tracked], da=da[row, is_tracked])
        return curves

    def _estimate_borders(self, index: int, mask: Bools | bool = True) -> Borders:
        turn, is_reported = int(self.turns[index]), np.broadcast_to(mask, self.known.shape)[:, index]
        lower, upper = self.study.rays.bounds(turn)
        is_open = (lower < upper) & is_reported[self.study.configuration_of_ray]
        return self.model.estimate_borders(turn) if is_open.any() else Borders(upper, upper[None])

    def _evaluate_da(self, index: int) -> tuple[Floats, Floats]:
        """Return the point estimate and the draws of each configuration's DA."""
        borders = self._estimate_borders(index)
        draws = average_by_configuration(self.study, borders.draws, self.average)
        if self.average == "minimum":  # The lowest estimate is biased high: any ray near it may end lower.
            return np.median(draws, axis=0), draws
        return average_by_configuration(self.study, borders.estimate, self.average), draws


def estimate_curves(study: Study, average: Average = "mean", random_state: int = 0) -> list[Curve]:
    """Return each configuration's DA as far as it was tracked, with missing particles estimated."""
    if not study.scans:
        pairs = zip(study.names, study.curves, strict=True)
        return [replace(curve, seed=name, scan=None) for name, curve in pairs]
    turns = np.unique([1, *choose_grid(study).turns, *study.tracked_turns])
    return Estimator(study, average, turns, random_state).build_curves()


def average_by_configuration(study: Study, borders: Floats, average: Average) -> Floats:
    return reduce_by_configuration(study, borders, partial(average_over_angles, average=average))


def reduce_by_configuration(study: Study, borders: Floats, reduce: RayReducer) -> Floats:
    """Reduce the last axis of `borders` from the study's rays to its configurations."""
    ends = np.cumsum([len(scan.angle) for scan in study.scans])
    parts = zip(study.scans, np.split(borders, ends[:-1], axis=-1), strict=True)
    return np.stack([reduce(scan.angle, part) for scan, part in parts], axis=-1)
