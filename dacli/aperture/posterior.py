"""The result of every DA model, and all the intervals, statistics and probabilities that derive from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from dacli.aperture.curves import Curve, sample_curves
from dacli.aperture.scan import Borders, get_pass_threshold
from dacli.arrays import Arrays, Bools, Floats, Ints

_KNOTS_PER_DECADE = 5
"""Draws are smooth in the turn, so they are evaluated at this density and interpolated."""

type DrawFunction = Callable[[int], Floats]
"""Maps an index of the turns to joint draws, of shape (draws, configurations)."""


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The joint distribution of the DA over configurations, angles and turns.

    Arrays broadcast to the shape (configurations, turns). Draws are made on demand, for one turn at a time.
    """

    turns: Ints
    estimate: Floats
    """The model's point estimate; NaN where it has none."""
    draw_da: DrawFunction | None = None
    """None if the model has no spread."""
    estimate_borders: Callable[[int], Borders] | None = None
    """Maps an index of `turns` to the rays behind those draws. None if the model has no angles."""
    known: Floats | float = np.nan
    """The DA that tracking has settled, which replaces the estimate; NaN elsewhere."""
    bounds: tuple[Floats | float, Floats | float] = (-np.inf, np.inf)
    """The range that tracking leaves open. Estimates, draws and intervals are clipped to it."""
    mask: Bools | bool = True
    """Where an estimate is reported."""
    failures: Mapping[str, str] = field(default_factory=dict)
    """By seed, the reason why it has no estimate, such as a divergence."""
    notes: Sequence[str] = ()
    parameters: Mapping[str, Floats] = field(default_factory=dict)
    """Fitted parameters to report, by name, each of shape (configurations,)."""

    @classmethod
    def from_errors(
        cls, observed: Sequence[Curve], turns: Ints, da: Floats, draw_errors: DrawFunction
    ) -> Self:
        """Return the continuation `da` of the `observed` curves, which never rise and are never negative."""
        last_da = np.maximum([[curve.da[-1]] for curve in observed], 0)
        known = sample_curves(observed, turns)
        return cls(turns, da, lambda i: da[:, i] + draw_errors(i), known=known, bounds=(0, last_da))

    @cached_property
    def da(self) -> Floats:
        """The estimates; NaN where the DA is known or not reported."""
        return np.where(self.mask & np.isnan(self.known), np.clip(self.estimate, *self.bounds), np.nan)

    @cached_property
    def values(self) -> Floats:
        """The known or estimated DA."""
        return np.where(np.isnan(self.known), self.da, self.known)

    @cached_property
    def final(self) -> FinalValues:
        """The configurations at the last turn."""
        da, is_settled = self.values[:, -1], ~np.isnan(self._get_column(self.known, -1))
        lower, upper = (np.where(is_settled, da, self._get_column(bound, -1)) for bound in self.bounds)
        draws = None
        if self.draw_da:
            draws = np.where(np.isnan(self.da[:, -1]), da, self.draw_bounded(len(self.turns) - 1))
        return FinalValues(da, draws, lower, upper, upper, is_settled, np.zeros_like(is_settled))

    def compute_intervals(self, coverage: float) -> tuple[Floats, Floats]:
        """Return the lower and upper edges around `da`; NaN where it is NaN or the model has no spread."""
        da = self.da
        if self.draw_da is None or np.isnan(da).all():
            return np.nan * da, np.nan * da

        def compute_squared_widths(index: int) -> Floats:
            bounds = (self._get_column(bound, index) for bound in self.bounds)
            estimate = np.clip(self.estimate[:, index], *bounds)
            edges = np.array(compute_interval(self.draw_bounded(index), coverage, estimate))
            is_open = np.isnan(self._get_column(self.known, index))
            return np.where(is_open, np.nan_to_num((edges - estimate) ** 2), 0)

        # As in a random walk, the variance grows about linearly in log N.
        below, above = np.sqrt(interpolate_log_turns(self.turns, ~np.isnan(da), compute_squared_widths))
        edges = np.clip([da - below, da + above], *self.bounds)
        # No edge rises with the turn, and those of the last turn stay as drawn.
        lower, upper = np.fmax.accumulate(edges[..., ::-1], axis=-1)[..., ::-1]
        return np.minimum(lower, da), np.maximum(upper, da)

    def draw_bounded(self, index: int) -> Floats:
        """Return a new array of the draws at `turns[index]`, clipped to `bounds`."""
        assert self.draw_da is not None
        lower, upper = (self._get_column(bound, index) for bound in self.bounds)
        return np.asarray(np.clip(self.draw_da(index), lower, upper))

    def _get_column(self, values: Floats | float, index: int) -> Floats:
        return np.broadcast_to(values, self.estimate.shape)[:, index]


def concatenate_posteriors(posteriors: Sequence[Posterior]) -> Posterior:
    """Concatenate the estimates, draws and failures of one model's folds along the configurations."""
    if len(posteriors) == 1:
        return posteriors[0]
    first, da = posteriors[0], np.concatenate([posterior.da for posterior in posteriors])
    failures = {seed: reason for posterior in posteriors for seed, reason in posterior.failures.items()}

    def draw_da(index: int) -> Floats:
        return np.hstack([posterior.draw_bounded(index) for posterior in posteriors])

    return Posterior(first.turns, da, draw_da if first.draw_da else None, failures=failures)


def compute_interval(draws: Floats, coverage: float, estimate: Floats | float) -> tuple[Floats, Floats]:
    """Return an interval that contains `estimate` and at least `coverage` of the draws along axis 0."""
    ordered, tail_count = np.sort(draws, axis=0), int((len(draws) - 1) * (1 - coverage) / 2)
    return np.minimum(ordered[tail_count], estimate), np.maximum(ordered[-1 - tail_count], estimate)


def interpolate_log_turns(turns: Ints, is_open: Bools, evaluate: Callable[[int], Floats]) -> Floats:
    """Evaluate an expensive function at a few indices of `turns`, and interpolate it in log N.

    The indices start just before the first column of `is_open` (configurations, turns) with a true entry.
    `evaluate` returns the shape (..., configurations).
    """
    first = turns[max(int(is_open.any(axis=0).argmax()) - 1, 0)]
    targets = np.geomspace(first, turns[-1], 2 + int(_KNOTS_PER_DECADE * np.log10(turns[-1] / first)))
    knots, log_turns = np.unique(np.searchsorted(turns, targets.round())), np.log(turns)
    weights = np.array([np.interp(log_turns, log_turns[knots], unit) for unit in np.eye(len(knots))])
    values: Floats = np.stack([evaluate(knot) for knot in knots.tolist()], axis=-1) @ weights
    return values


class CheckStatus(StrEnum):
    PROVED = "proved"
    FAILED = "fails"
    OPEN = "open"
    """More tracking can settle it."""
    OUTSIDE_SCAN = "outside the scan"
    """Only a scan of other amplitudes can settle it."""


@dataclass(frozen=True)
class SpecificationCheck:
    """Whether a minimum DA meets a specification."""

    status: CheckStatus
    probability: float | None
    """The probability that it does; None if unknown."""

    @property
    def is_settled(self) -> bool:
        return self.status in (CheckStatus.PROVED, CheckStatus.FAILED)


@dataclass(frozen=True, eq=False)
class FinalValues:
    """A posterior's rays or configurations at the final turn, along the last axis of each array."""

    da: Floats
    draws: Floats | None
    lower_bound: Floats
    """Proved by the survivors."""
    upper_bound: Floats
    """Set by the observed losses; infinite where the scan ends below the first loss."""
    scan_border: Floats
    """The highest DA that the scanned amplitudes can still give."""
    is_settled: Bools
    is_censored: Bools
    """Whether the border lies outside the scanned amplitudes, so that the true DA may exceed `da`."""

    def take(self, mask: Bools) -> FinalValues:
        indices = np.flatnonzero(mask)
        arrays = {name: array[..., indices] for name, array in vars(self).items() if array is not None}
        return replace(self, **arrays)

    def to_columns(self, coverage: float) -> Arrays:
        """Return `da, lower, upper` of each entry."""
        return _to_columns(self.da, self.draws, self.is_settled, self.is_censored, coverage)

    def summarize(self, coverage: float, mask: Bools | bool = True) -> pd.DataFrame:
        """Return the rows `mean` and `minimum` of `compute_statistic`."""
        rows = {name: self.compute_statistic(name, coverage, mask) for name in ("mean", "minimum")}
        return pd.DataFrame.from_dict(rows, orient="index")

    def compute_statistic(self, name: str, coverage: float, mask: Bools | bool = True) -> dict[str, float]:
        """Return `da, lower, upper` of the `mean`, `minimum` or `maximum` of the DA values in `mask`.

        An extreme is the median of the draws' extremes. The lowest estimate would be biased high, since one
        of many entries near it is likely to end lower.
        """
        entries = self.take(mask & ~np.isnan(self.da))
        if not len(entries.da):
            return dict.fromkeys(("da", "lower", "upper"), np.nan)
        function: Any = {"mean": np.mean, "minimum": np.min, "maximum": np.max}[name]
        da = function(entries.da)
        is_settled, is_censored = entries.is_settled.all(), entries.is_censored.any()
        if name == "minimum":
            is_settled = entries.is_settled[entries.da <= entries.lower_bound.min() + 1e-9].any()
            is_censored = entries.is_censored[entries.da == da].all()
        draws = None if entries.draws is None or is_settled else function(entries.draws, axis=1)
        if name != "mean" and draws is not None:
            da = function([da, np.median(draws)])
        columns = _to_columns(da, draws, is_settled, is_censored, coverage)
        return {column: float(value) for column, value in columns.items()}

    def compute_minimum_probabilities(self) -> Floats:
        """Return the probability that each entry is the lowest. Ties are split evenly."""
        if self.draws is None and not self.is_settled.all():
            return np.nan * self.da
        draws = np.nan_to_num(self.da[None] if self.draws is None else self.draws, nan=np.inf)
        is_lowest = draws == draws.min(axis=1, keepdims=True)
        return np.asarray(np.mean(is_lowest / is_lowest.sum(axis=1, keepdims=True), axis=0))

    def check_specification(self, above: float) -> SpecificationCheck:
        """Check whether all entries are at or above `above`."""
        threshold = get_pass_threshold(above)
        if (self.upper_bound < threshold).any():
            return SpecificationCheck(CheckStatus.FAILED, 0.0)
        if (self.lower_bound >= threshold).all():
            return SpecificationCheck(CheckStatus.PROVED, 1.0)
        if (self.is_censored & (self.scan_border < threshold)).any():
            return SpecificationCheck(CheckStatus.OUTSIDE_SCAN, None)
        if self.draws is None or np.isnan(self.da).any():
            return SpecificationCheck(CheckStatus.OPEN, None)
        return SpecificationCheck(CheckStatus.OPEN, float(np.mean(self.draws.min(axis=1) >= threshold)))


def _to_columns(
    da: Floats, draws: Floats | None, is_settled: Any, is_censored: Any, coverage: float
) -> Arrays:
    """Return `da` with the edges `lower` and `upper`.

    A settled value has no interval, but a lower edge if it is censored: a bound that survivors prove.
    The interval of a censored estimate has an infinite upper edge.
    """
    lower, upper = (np.nan * da, np.nan * da) if draws is None else compute_interval(draws, coverage, da)
    lower = np.where(is_settled, np.where(is_censored, da, np.nan), lower)
    upper = np.where(is_settled, np.nan, upper + np.where(is_censored, np.inf, 0))
    return {"da": da, "lower": lower, "upper": upper}
