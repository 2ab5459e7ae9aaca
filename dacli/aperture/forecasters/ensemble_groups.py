"""The ensemble's training data: curves sampled at log-spaced knots, grouped by length, without outliers."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress

import numpy as np

from dacli.aperture.curves import Curve
from dacli.aperture.forecasters import ensemble_tuning as tuning
from dacli.arrays import Floats, Ints


def choose_knots(curves: Sequence[Curve], last_turn: int) -> Ints:
    """Return log-spaced turns up to `last_turn`, rounded to the sampling step of `curves`."""
    step = _find_sampling_step(curves, last_turn)
    first_turns = sorted(int(curve.turns[0]) for curve in curves)
    first_turn = max(first_turns[len(first_turns) // 2], min(tuning.FIRST_TURN, last_turn // 10), step)
    decades = np.arange(tuning.DECADE_COUNT * tuning.KNOTS_PER_DECADE + 1) / tuning.KNOTS_PER_DECADE
    knots = step * np.round(np.maximum(last_turn / 10**decades, first_turn) / step).astype(np.int64)
    return np.unique(np.clip(knots, first_turn, last_turn))


def _find_sampling_step(curves: Sequence[Curve], last_turn: int) -> int:
    """Return the step between whose multiples `curves` only repeat an earlier value."""
    return int(np.gcd.reduce([last_turn, *(np.gcd.reduce(curve.turns) for curve in curves)]))


def _sample_clamped(curve: Curve, turns: Ints) -> Floats:
    """Return the DA at `turns`, with the first and last values repeated outside the tracked range."""
    return curve.get_da(np.clip(turns, curve.turns[0], curve.max_turn))


def _compute_deviations(da: Floats, mean_da: Floats) -> Floats:
    """Return da / mean_da - 1, or 0 where `mean_da` is not positive."""
    ratios: Floats = np.divide(da, mean_da, out=np.ones_like(da), where=mean_da > 0)
    return ratios - 1


class TrainingGroup:
    """Curves tracked to at least turn `horizon`, described by their relative deviations from their mean."""

    def __init__(self, curves: Sequence[Curve], horizon: int) -> None:
        self.curves, self.horizon = curves, horizon
        self.knots = choose_knots(curves, horizon)

    def compute_mean(self, turns: Ints) -> Floats:
        total = sum((_sample_clamped(curve, turns) for curve in self.curves), np.zeros(len(turns)))
        return total / len(self.curves)

    @cached_property
    def deviations(self) -> Floats:
        """Shape (seeds, knots)."""
        da = np.array([_sample_clamped(curve, self.knots) for curve in self.curves])
        return _compute_deviations(da, da.mean(axis=0))

    def sample_deviations(self, curves: Sequence[Curve]) -> list[Floats]:
        """Return each curve's deviations at its tracked knots. Its last turn replaces the nearest knot."""
        curves = [curve.until(max(self.horizon, curve.turns[0])) for curve in curves]
        curve_turns = [self._align_knots(curve) for curve in curves]
        means = np.split(self.compute_mean(np.concatenate(curve_turns)), np.cumsum([*map(len, curve_turns)]))
        rows = zip(curves, curve_turns, means[:-1], strict=True)
        return [_compute_deviations(curve.get_da(turns), mean_da) for curve, turns, mean_da in rows]

    def sample_other_seeds(self, curves: Sequence[Curve]) -> list[Floats]:
        """Return the deviations of those `curves` that are not truncated copies of the group's own."""
        own = {curve.seed: curve for curve in self.curves}
        others = [c for c in curves if c.seed not in own or own[c.seed].get_da(c.max_turn) != c.da[-1]]
        return self.sample_deviations(others) if others else []

    def _align_knots(self, curve: Curve) -> Ints:
        nearest = np.abs(np.log(self.knots[:-1] / curve.max_turn)).argmin()
        step = _find_sampling_step([curve], curve.max_turn)
        return np.append(np.maximum(self.knots[:nearest] // step * step, curve.turns[0]), curve.max_turn)


def build_groups(training: Sequence[Curve]) -> list[TrainingGroup]:
    """Return groups by rising horizon: the longest curves, and each earlier horizon with many more curves."""
    groups: list[TrainingGroup] = []
    lengths = np.sort([curve.max_turn for curve in training])
    for horizon in np.unique(lengths)[::-1].tolist():
        curve_count = len(lengths) - np.searchsorted(lengths, horizon)
        if not groups or curve_count >= tuning.GROUP_SIZE_RATIO * len(groups[0].curves):
            curves = [curve for curve in training if curve.max_turn >= horizon]
            groups.insert(0, TrainingGroup(curves, horizon))
    return [group for group in groups if len(group.knots) > 1]


class TrainingSet:
    """The training groups, and the outliers that are excluded from them."""

    def __init__(self, training: Sequence[Curve]) -> None:
        self.outliers = _find_outliers(training)
        self.groups = build_groups([curve for curve in training if curve not in self.outliers])

    def find_dissimilar_seeds(self, curves: Sequence[Curve]) -> dict[str, str]:
        """Return, by seed, how a curve differs from the training set, as for another machine or unit.

        A curve is compared with the largest group that extends past it, or else with the last group. Curves
        that reach a group's horizon may be its training curves, so they form a separate batch.
        """
        if not self.groups:
            return {}
        batches: dict[tuple[TrainingGroup, bool], list[Curve]] = {}
        for curve in curves:
            group = next((group for group in self.groups if curve.max_turn < group.horizon), self.groups[-1])
            batches.setdefault((group, curve.max_turn >= group.horizon), []).append(curve)
        reasons: dict[str, str] = {}
        for (group, _), batch in batches.items():
            reasons.update(_describe_differences(group, batch))
        return {curve.seed: reasons[curve.seed] for curve in curves if curve.seed in reasons}


def _find_outliers(training: Sequence[Curve]) -> list[Curve]:
    """Return the curves beyond `MAX_LOG_RATIO` from the median DA, provided that they are a minority."""
    if len(training) < tuning.MIN_SEED_COUNT:
        return []
    turn = np.array([min(curve.max_turn for curve in training)])
    da = np.concatenate([_sample_clamped(curve, turn) for curve in training])
    median = np.median(da)
    is_outlier = (median > 0) & (np.abs(_to_log_ratio(da / (median or 1) - 1)) > tuning.MAX_LOG_RATIO)
    return list(compress(training, is_outlier)) if 2 * is_outlier.sum() < len(is_outlier) else []


def _describe_differences(group: TrainingGroup, curves: Sequence[Curve]) -> Iterator[tuple[str, str]]:
    """Yield the seed of each curve that differs from `group`, and the reason."""
    seed_count, histories = len(group.curves), group.sample_deviations(curves)
    level_z, shape_z = (a + b / seed_count for a, b in (tuning.LEVEL_Z_SCORE, tuning.SHAPE_Z_SCORE))
    has_spread = seed_count >= tuning.MIN_SEED_COUNT
    floor_factor = 1 if has_spread else tuning.FALLBACK_FLOOR_FACTOR
    is_separated = has_spread and _is_separated(group.deviations, histories)
    for curve, history in zip(curves, histories, strict=True):
        level, shape = _measure_level_and_shape(history)
        group_level, group_shape = _measure_level_and_shape(group.deviations[:, : len(history)])
        max_level = max(level_z * group_level, floor_factor * tuning.LEVEL_FLOOR)
        if level > min(max_level, tuning.MAX_LOG_RATIO + group_level):
            yield curve.seed, f"{1 + history[-1]:.3g} times their DA"
        elif shape > max(shape_z * group_shape, floor_factor * tuning.SHAPE_FLOOR):
            yield curve.seed, "its curve has another shape"
        elif is_separated:
            yield curve.seed, "one of a group that lies apart"


def _is_separated(training: Floats, histories: Sequence[Floats]) -> bool:
    """Return whether a gap separates all `histories` from all training seeds, in level or in recent drop.

    The lowest seeds of one machine also lie to one side of the others, but with no gap.
    """
    if len(histories) < tuning.MIN_SEPARATION_SEEDS:
        return False

    def extract_features(deviations: Floats) -> Floats:
        last_decade = _to_log_ratio(deviations[..., -tuning.KNOTS_PER_DECADE - 1 :])
        return np.array([last_decade[..., -1], last_decade[..., -1] - last_decade[..., 0]])

    features = np.array([extract_features(history) for history in histories])
    training_features = np.array([extract_features(training[:, : len(history)]) for history in histories])
    differences = features[..., None] - training_features
    gaps = np.maximum(differences.min(axis=(0, 2)), -differences.max(axis=(0, 2)))
    spreads = np.maximum(features.std(axis=0, ddof=1), differences.std(axis=2, ddof=1).mean(axis=0))
    return bool(np.any(gaps > np.maximum(tuning.SEPARATION_Z_SCORE * spreads, tuning.SEPARATION_FLOOR)))


def _measure_level_and_shape(deviations: Floats) -> tuple[float, float]:
    """Return the RMS of the last log ratio, and that of the differences from it over the last two decades."""
    log_ratios = _to_log_ratio(deviations[..., -2 * tuning.KNOTS_PER_DECADE :])
    last = log_ratios[..., -1:]
    return np.sqrt(np.mean(last**2)), np.sqrt(np.mean((log_ratios - last) ** 2))


def _to_log_ratio(deviations: Floats) -> Floats:
    return np.log(np.maximum(1 + deviations, 1e-6))
