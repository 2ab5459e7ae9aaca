"""The ranking of trials, and the effect of each key and pair of keys on their score."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import Floats
from dacli.config.base import Range
from dacli.runs.task import Direction
from dacli.search.grid import Axis, TrialList, is_numeric
from dacli.search.trials import TrialResult

TRIALS_FILE = "trials.csv"
_EDGE_FRACTION = 0.05


@dataclass(frozen=True)
class Effect:
    """The scores against one key, or one pair of keys, within a plane of the grid."""

    axes: dict[str, list[Any]]
    """The values of the key, or of both."""
    best_scores: Floats
    """The best over the other keys, with one dimension for each of `axes`. NaN where no trial is `ok`."""
    variance_fraction: float
    """Of the plane's variance: the main effect of a key, or the interaction of a pair."""


@dataclass(frozen=True)
class TrialRanking:
    """Wherever a method takes `trials`, that is the table of `build_table`."""

    trial_list: TrialList
    metrics: Mapping[str, Direction]
    metric: str

    def get_sort_key(self, result: TrialResult) -> tuple[bool, float, float, int]:
        """Return a key that is lowest for the best trial. A trial that diverged ranks below all others."""
        value = result.scores.get(self.metric)
        loss = np.inf if value is None else value * self.get_sign(self.metric)
        return value is None, result.diverged_count, loss, result.number

    def get_loss(self, result: TrialResult) -> float:
        """Return the score as a value to minimise, which is infinite unless the trial is `ok`."""
        return np.inf if result.diverged_count else self.get_sort_key(result)[2]

    def get_sign(self, metric: str) -> int:
        """Return the factor that turns `metric` into a loss."""
        return 1 if self.metrics[metric] == "lower" else -1

    def build_table(self, results: Iterable[TrialResult]) -> pd.DataFrame:
        """Return the rows of trials.csv, best first, indexed by trial number."""
        ordered = sorted(results, key=self.get_sort_key)
        rows = [{"rank": rank} | self._build_row(result) for rank, result in enumerate(ordered, 1)]
        return pd.DataFrame(rows, index=[result.number for result in ordered])

    def _build_row(self, result: TrialResult) -> dict[str, Any]:
        row = {key: to_cell(value) for key, value in self.trial_list.get_settings(result.number).items()}
        row |= {name: result.scores.get(name, np.nan) for name in self.metrics}
        if count := result.diverged_count:
            return row | {"status": "diverged", "cause": f"{count} of its validation forecasts diverged"}
        if result.failure or self.metric not in result.scores:
            return row | {"status": "failed", "cause": result.failure or f"its {self.metric} has no value"}
        return row | {"status": "ok", "cause": ""}

    def select_scores(self, trials: pd.DataFrame) -> pd.Series:
        """Return the scores of the trials that are `ok`, best first, indexed by trial number."""
        return trials[self.metric][trials["status"] == "ok"]

    def compute_ranks(self, trials: pd.DataFrame) -> pd.DataFrame:
        """Return the rank of each `ok` trial under every metric that has values, the deciding one first."""
        scored, metrics = trials[trials["status"] == "ok"], (self.metric, *self.metrics)
        ranks = {name: (self.get_sign(name) * scored[name]).rank(method="min") for name in metrics}
        return pd.DataFrame(ranks).dropna(axis="columns", how="all")

    def find_edge_keys(self, trials: pd.DataFrame) -> list[str]:
        """Return the keys whose best value is the lowest or highest of a numeric axis."""
        best, axes = self.trial_list.get_settings(trials.index[0]), self.trial_list.axes
        return [key for key in best if key != "random_state" and _is_on_edge(best[key], axes[key])]

    def compute_effects(self, trials: pd.DataFrame) -> list[Effect]:
        """Return each key and pair that varies in a plane, largest first. Only a grid has planes."""
        sign, scores = self.get_sign(self.metric), self.select_scores(trials)
        effects: dict[tuple[str, ...], Effect] = {}
        for axes, numbers in self.trial_list.planes:
            cube = scores.reindex(numbers).to_numpy().reshape([len(values) for values in axes.values()])
            losses, dimensions = _compute_losses(cube, sign), range(cube.ndim)
            for selected in (*combinations(dimensions, 1), *combinations(dimensions, 2)):
                selected_axes = dict(list(axes.items())[dimension] for dimension in selected)
                best_scores = sign * np.fmin.reduce(sign * cube, axis=tuple({*dimensions} - {*selected}))
                effect = Effect(selected_axes, best_scores, compute_variance_fraction(losses, selected))
                effects.setdefault(tuple(selected_axes), effect)
        return sorted(effects.values(), key=lambda effect: -np.nan_to_num(effect.variance_fraction))


def to_cell(value: Any) -> Any:
    """Return an axis value as tables and plots show it."""
    if value is None:
        return "null"
    return str(list(value)) if isinstance(value, tuple) else value


def compute_variance_fraction(cube: Floats, axes: Sequence[int]) -> float:
    """Return the fraction of the variance of `cube`, a full grid, in the ANOVA term of exactly `axes`."""
    term = cube.mean(axis=tuple(set(range(cube.ndim)) - set(axes)))
    for axis in range(term.ndim):
        term = term - term.mean(axis=axis, keepdims=True)
    return float(np.mean(term**2) / cube.var()) if np.ptp(cube) > 0 else np.nan


def _compute_losses(cube: Floats, sign: int) -> Floats:
    """Return log errors, or else signed scores. A missing score counts as the worst."""
    losses = np.log(cube) if sign > 0 and not (cube <= 0).any() else sign * cube
    return np.nan_to_num(losses, nan=np.nan_to_num(np.fmax.reduce(losses, axis=None)))


def _is_on_edge(value: Any, axis: Axis) -> bool:
    if isinstance(axis, Range):
        start, position, end = (np.log if axis.log else np.array)([axis.start, value, axis.to])
        return bool(min(position - start, end - position) <= _EDGE_FRACTION * (end - start))
    return is_numeric([value, *axis]) and len(axis) > 1 and not min(axis) < value < max(axis)
