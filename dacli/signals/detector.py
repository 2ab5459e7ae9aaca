"""Test each signal's level, and its errors of prediction from its past and from the other signals."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dacli.arrays import Bools, Floats, Ints, find_last_index
from dacli.serialization import ArraySerializable
from dacli.signals import statistics, tuning
from dacli.signals.regression import apply_filter, apply_relations, fit_filter, fit_relations
from dacli.signals.statistics import compute_trailing_mean


@dataclass(frozen=True)
class ResidualTests(ArraySerializable):
    """The `tuning.TESTS` of one kind of residual. Each field has the shape (tests, signals, 1)."""

    clip_limits: Floats
    offsets: Floats
    thresholds: Floats

    @classmethod
    def fit(cls, residuals: Floats, probability: float) -> Self:
        """Calibrate on held-out `residuals`, so that each test flags a row with `probability`."""
        shape = len(tuning.TESTS), len(residuals), 1
        limits, offsets, thresholds = np.ones(shape), np.zeros(shape), np.full(shape, np.inf)
        for index, (window, is_noise) in enumerate(tuning.TESTS):
            terms = _compute_increments(residuals) if is_noise else residuals
            terms = terms[is_tested := np.isfinite(terms).sum(axis=1) >= tuning.MAX_WINDOW]
            quantiles = np.quantile(np.abs(np.nan_to_num(terms)), tuning.CLIP_QUANTILE, axis=1, keepdims=True)
            limits[index, is_tested] = limit = tuning.CLIP_FACTOR * quantiles + tuning.RESOLUTION
            terms = np.clip(terms, -limit, limit) if window > 1 else terms
            offsets[index, is_tested] = offset = np.nanmean(terms, axis=1, keepdims=True) if is_noise else 0
            bounds = statistics.calibrate_mean(terms - offset, window, probability, is_skewed=is_noise)
            min_bounds = (1 if is_noise else tuning.MIN_SHIFT) * np.sqrt(np.nanmean(terms**2, axis=1))
            thresholds[index, is_tested, 0] = np.maximum(bounds, min_bounds)
        return cls(limits, offsets, thresholds)

    def update_scores(
        self, scores: Floats, residuals: Floats, weights: Floats | None = None, leverage: Floats | float = 0
    ) -> None:
        """Raise `scores` in place. With `weights`, the residuals are those of `apply_relations`."""
        for index, (window, is_noise) in enumerate(tuning.TESTS):
            # A row in alarm enters no later mean, so that an event ends with its cause.
            flagged = np.where((scores >= 1) & np.isfinite(residuals), residuals, 0)
            remainder = residuals - (flagged if weights is None else weights @ flagged)
            terms, limit = _compute_increments(residuals) if is_noise else remainder, self.clip_limits[index]
            terms = np.clip(terms, -limit, limit) if window > 1 else terms
            means = compute_trailing_mean(terms - self.offsets[index], window)
            ratios = (means if is_noise else np.abs(means)) / self.thresholds[index]
            ratios /= np.sqrt(1 + window * leverage)
            release_rows = find_last_index(ratios < tuning.RELEASE_RATIO)
            expired_rows = np.arange(scores.shape[1]) - tuning.MAX_HOLD_ROWS
            is_alarm = find_last_index(ratios >= 1) > np.maximum(release_rows, expired_rows)
            if weights is not None:
                has_prior_alarm = find_last_index(scores >= 1) >= np.maximum(release_rows, 0)
                is_alarm &= self._find_culprits(
                    residuals if is_noise else remainder, is_alarm, has_prior_alarm
                )
            ratios = np.where(is_alarm, np.maximum(ratios, 1), np.minimum(ratios, 0.99))
            np.maximum(scores, ratios, out=scores)

    def _find_culprits(self, residuals: Floats, is_alarm: Bools, has_prior_alarm: Bools) -> Bools:
        """Return the mask of one signal per row. A fault breaks many relations, but its own the most."""
        magnitudes = compute_trailing_mean(np.abs(residuals), tuning.MAX_WINDOW)
        evidence = magnitudes / self.clip_limits[0] * np.where(has_prior_alarm, tuning.PRIOR_ALARM_WEIGHT, 1)
        evidence *= is_alarm | (magnitudes > self.thresholds.min(axis=0))
        return np.asarray(evidence == evidence.max(axis=0))


def _compute_increments(values: Floats) -> Floats:
    return np.abs(np.diff(values, prepend=np.nan))


@dataclass(frozen=True)
class SignalDetector(ArraySerializable):
    """What was learned from `row_count` rows of a reference. Values and scores are (signals, rows)."""

    row_count: int
    means: Floats
    scales: Floats
    is_drifting: Bools
    filters: Floats
    weights: Floats
    max_repeats: Floats
    level_tests: ResidualTests
    innovation_tests: ResidualTests
    relation_tests: ResidualTests

    @classmethod
    def fit(cls, reference: Floats, false_alarm_rate: float) -> Self:
        """Learn `reference`, in which every signal has at least `tuning.MIN_ROWS` values."""
        probability = false_alarm_rate / (len(reference) * tuning.FALSE_ALARM_ROWS)
        means = np.nanmean(reference, axis=1, keepdims=True)
        min_scales = tuning.RESOLUTION * np.abs(means) + np.finfo(np.float32).tiny
        scales = np.maximum(np.nanstd(reference, axis=1, keepdims=True), min_scales)
        levels, row_count = (reference - means) / scales, reference.shape[1]
        is_drifting, innovations = statistics.find_drifting(levels), np.empty_like(levels)
        for fold in np.array_split(np.arange(row_count), tuning.FOLD_COUNT):
            training = levels.copy()
            training[:, fold] = np.nan
            for index, taps in enumerate(map(fit_filter, training, is_drifting, strict=True)):
                innovations[index, fold] = apply_filter(levels[index], taps)[fold]
        filters = np.array(list(map(fit_filter, levels, is_drifting, strict=True)))
        weights, residuals = fit_relations(levels)
        max_repeats = statistics.calibrate_repeats(reference, probability)
        tests = [ResidualTests.fit(values, probability) for values in (levels, innovations, residuals)]
        # A filter passes a part of any slow excursion, which must raise no alarm if the level tests allow it.
        slowest = tuning.TESTS.index((tuning.MAX_WINDOW, False))
        excursions = np.abs(filters.sum(axis=1, keepdims=True)) * tests[0].thresholds[slowest]
        tests[1].thresholds[slowest] = np.maximum(tests[1].thresholds[slowest], excursions)
        return cls(row_count, means, scales, is_drifting, filters, weights, max_repeats, *tests)

    @property
    def is_related(self) -> Bools:
        """Whether each signal is predicted from the others."""
        return np.isfinite(self.relation_tests.thresholds[0, :, 0])

    def find_pairs(self) -> Ints:
        """Return the indices, of shape (pairs, 2), of signals whose relations are too alike to tell apart."""
        # This product is the squared partial correlation, which is also that of the two residuals.
        return np.argwhere(np.triu(self.weights * self.weights.T, 1) > tuning.MIN_PAIR_CORRELATION**2)

    def score_rows(self, values: Floats) -> Floats:
        """Return each highest statistic over its threshold, at least 1 in an alarm. No later row counts."""
        repeats = statistics.count_repeats(values) / self.max_repeats[:, None]
        scores, levels = np.where(repeats >= 1, repeats, 0), (values - self.means) / self.scales
        self.level_tests.update_scores(scores, levels)
        innovations = np.array(list(map(apply_filter, levels, self.filters, strict=True)))
        self.innovation_tests.update_scores(scores, innovations)
        levels[scores >= 1] = np.nan
        levels[~self.is_related] = 0
        # The error of the weights grows as a predictor leaves the range of the reference.
        leverage = np.nanmax(levels**2, axis=0, initial=0) / self.row_count
        self.relation_tests.update_scores(
            scores, apply_relations(levels, self.weights), self.weights, leverage
        )
        return np.minimum(scores, tuning.MAX_SCORE)
