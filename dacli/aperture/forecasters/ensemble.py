"""The default forecaster of curves: it follows the training seeds as far as they go, then a scaling law."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from dacli.aperture.curves import Curve, deserialize_curves, sample_curves, serialize_curves
from dacli.aperture.forecasters import ensemble_deviations as deviations
from dacli.aperture.forecasters import ensemble_tuning as tuning
from dacli.aperture.forecasters.base import DRAW_COUNT, Forecaster, create_seed_rng
from dacli.aperture.forecasters.ensemble_deviations import EPSILON, GaussianProcesses
from dacli.aperture.forecasters.ensemble_groups import TrainingGroup, TrainingSet, choose_knots
from dacli.aperture.forecasters.scaling_law import MAX_KAPPA, LogLaw
from dacli.aperture.forecasters.settings import EnsembleSettings
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import Posterior
from dacli.aperture.study import format_seeds
from dacli.arrays import Arrays, Floats, Ints
from dacli.serialization import add_prefix, select_prefix

_MIN_DROP = 1e-6
"""A smaller relative drop is a rounding error."""


@dataclass(frozen=True, eq=False)
class Segment:
    """The three independent errors of a part of one seed's forecast."""

    source: int
    """Segments of one source share errors. It is the training group's horizon, or 0 for the scaling law."""
    turns: Ints
    stds: Floats
    """Shape (3, turns): of the error that is independent between seeds, of that in the mean curve, and of
    that in the dependence on a seed's level, whose sign is opposite for high and low seeds."""
    skewness: Floats
    """Of the seed's drop. It enters through the first term of the Cornish-Fisher expansion."""
    dof: float
    """The degrees of freedom of the errors' Student distribution."""


class _SeedForecast:
    """One seed's curve, which is extended one segment at a time."""

    def __init__(self, observed: Curve, random_state: int) -> None:
        self.observed, self.curve, self.random_state = observed, observed, random_state
        self.segments: list[Segment] = []
        self.law = LogLaw(np.nan, np.nan, np.nan)

    def extend(self, da: Floats, segment: Segment) -> None:
        """Append the median `da` at the turns of `segment`. The curve never rises and is never negative."""
        curve, turns = self.curve, np.append(self.curve.turns, segment.turns)
        da = np.minimum.accumulate(np.clip(da, 0, max(curve.da[-1], 0)))
        self.curve = Curve(curve.seed, turns, np.append(curve.da, da), int(turns[-1]))
        self.segments.append(segment)

    def extrapolate(
        self, turns: Ints, prior: KappaDistribution, kappa_ratio: float = 1, mean_da: float = 0
    ) -> None:
        """Extend the curve to the end of `turns` by a law through its last value.

        The law has the curve's recent κ, shrunk towards `prior`. The median uses `kappa_ratio` times that κ;
        the interval covers the full κ. A positive `mean_da`, that of the other seeds, scales the scatter.
        """
        curve, turns = self.curve, turns[turns > self.curve.max_turn]
        measured, step_variance = _estimate_kappa(curve)
        weight = prior.variance / (prior.variance + measured.variance)
        kappa = prior.mean + weight * (measured.mean - prior.mean)
        start, last_da = _to_log_log(np.array(curve.max_turn)), curve.da[-1]
        b = float(last_da * np.exp(kappa_ratio * kappa * start))
        self.law = LogLaw(b, kappa_ratio * kappa, tuning.TURN_SCALE)
        da, elapsed = self.law.compute_da(turns), _to_log_log(turns) - start
        variance = weight * measured.variance * elapsed**2
        variance += tuning.STEP_VARIANCE_FRACTION * step_variance * elapsed
        full_kappa_da = last_da * np.exp(-kappa * elapsed)
        shared_std = tuning.LAW_ERROR_FRACTION * (last_da - full_kappa_da) + np.abs(da - full_kappa_da)
        scale = _compute_scatter_scale(curve.da[-1:] / mean_da) if mean_da > 0 else 1
        stds = np.array([da * np.sqrt(variance) * scale, shared_std, 0 * da])
        self.extend(da, Segment(0, turns, stds, 0 * da, tuning.LAW_DOF))

    def draw_errors(self, turn: int) -> Floats:
        """Draw the error at `turn`. That of a segment persists past its last turn."""
        errors = np.zeros(DRAW_COUNT)
        for segment, noise in zip(self.segments, self._noise, strict=True):
            if turn >= segment.turns[0]:
                index = min(int(segment.turns.searchsorted(turn)), len(segment.turns) - 1)
                scale, shared, slope = _draw_shared_errors(self.random_state, segment.source, segment.dof)
                skewed_noise = noise - segment.skewness[index] / 6 * noise**2
                seed_std, shared_std, slope_std = segment.stds[:, index]
                errors += scale * (seed_std * skewed_noise + shared_std * shared + slope_std * slope)
        return errors

    @cached_property
    def _noise(self) -> list[Floats]:
        """One normal sample per segment. It serves every turn, so that the draws are joint over turns."""
        seed, ends = self.curve.seed, [int(segment.turns[-1]) for segment in self.segments]
        return [create_seed_rng(self.random_state, seed, end).standard_normal(DRAW_COUNT) for end in ends]


@lru_cache(maxsize=32)
def _draw_shared_errors(random_state: int, source: int, dof: float) -> tuple[Floats, Floats, Floats]:
    """Draw the scale that gives a source's errors a Student distribution, and its two shared errors."""
    rng = np.random.default_rng([random_state, source])
    shared, slope = rng.standard_normal((2, DRAW_COUNT))
    return np.sqrt(dof / rng.chisquare(dof, DRAW_COUNT)), shared, slope


def _compute_scatter_scale(ratio: Floats) -> Floats:
    """Return the relative scatter of a seed with `ratio` times the mean DA: a low seed has less to lose."""
    return np.clip(ratio, 0, tuning.MAX_SCATTER_RATIO) ** tuning.SCATTER_EXPONENT


@dataclass(frozen=True, eq=False)
class Ensemble(Forecaster[EnsembleSettings]):
    """It keeps its training curves, since the fit depends on the turn at which an observed curve ends."""

    training: tuple[Curve, ...]
    kernels: int
    reservoir: Floats
    gaps: Mapping[str, Curve]
    """By training seed, its `_compute_gaps` where known. They are all that is kept of its particles."""
    random_state: int

    @classmethod
    def fit(
        cls, settings: EnsembleSettings, training: Sequence[Curve], grid: Grid, random_state: int
    ) -> Self:
        curves = tuple(sorted(training, key=lambda curve: curve.seed))  # Independent of the input order.
        gaps = {}
        for curve in curves:
            knots = choose_knots([curve], curve.max_turn)
            if not np.isnan(values := _compute_gaps(curve, knots)).all():
                gaps[curve.seed] = Curve(curve.seed, knots, values, curve.max_turn)
        reservoir = deviations.draw_reservoir_weights(settings.units, random_state)
        return cls(curves, settings.kernels, reservoir, gaps, random_state)

    @classmethod
    def from_arrays(cls, settings: EnsembleSettings, arrays: Arrays) -> Self:
        reservoir = arrays["reservoir"].reshape(settings.units + 2, settings.units)
        gap_arrays = select_prefix("gaps", arrays)
        gaps = {gap.seed: gap for gap in deserialize_curves(gap_arrays)} if gap_arrays else {}
        return cls(deserialize_curves(arrays), settings.kernels, reservoir, gaps, int(arrays["random_state"]))

    def to_arrays(self) -> Arrays:
        gaps = add_prefix("gaps", serialize_curves(list(self.gaps.values())))
        state = {"reservoir": self.reservoir, "random_state": np.array(self.random_state)}
        return serialize_curves(self.training) | gaps | state

    def forecast(self, observed: Sequence[Curve], grid: Grid) -> Posterior:
        training_set, turns, end = TrainingSet(self.training), grid.turns, grid.until
        seeds = [_SeedForecast(curve, self.random_state) for curve in observed]
        reasons = training_set.find_dissimilar_seeds([curve for curve in observed if curve.max_turn < end])
        similar = [seed for seed in seeds if seed.curve.seed not in reasons]
        for group in training_set.groups:
            start, horizon = min(int(group.knots[0]), end), min(group.horizon, end)
            for seed in _select_shorter(similar, start):
                seed.extrapolate(np.append(turns[turns < start], start), _DEFAULT_PRIOR)
            if short_seeds := _select_shorter(similar, horizon):
                group_turns = np.union1d(turns, [*group.knots, horizon])
                self._extend_with_group(group, short_seeds, group_turns[group_turns <= horizon])

        longest = training_set.groups[-1].curves if training_set.groups else ()
        if unfinished := _select_shorter(similar, end):
            prior, mean_da = _estimate_prior(longest), fmean([curve.da[-1] for curve in longest] or [0])
            for seed in unfinished:
                seed.extrapolate(turns, prior, mean_da=mean_da)
        # A dissimilar seed keeps its own κ, reduced by the same ratio as that of the training seeds.
        get_kappa_ratio = cache(lambda turn: _estimate_kappa_ratio(longest, turn, end))
        for seed in _select_shorter(seeds, end):
            seed.extrapolate(turns, _DEFAULT_PRIOR, get_kappa_ratio(seed.curve.max_turn))

        notes = [*_describe_outliers(training_set.outliers, reasons)]
        notes += _describe_horizons(training_set.groups, observed, end, bool(unfinished))
        return replace(_build_posterior(seeds, turns), notes=notes)

    def _extend_with_group(self, group: TrainingGroup, seeds: Sequence[_SeedForecast], turns: Ints) -> None:
        """Extend `seeds`, which reach the first knot, over `turns` as deviations from the mean of `group`."""
        curves, knots = [seed.curve for seed in seeds], group.knots
        histories = group.sample_deviations(curves)
        mean_da, knot_mean_da = group.compute_mean(turns), group.compute_mean(knots)
        pooled = group.sample_other_seeds([seed.observed for seed in seeds])  # A forecast is no evidence.
        processes = GaussianProcesses(np.log(knots), knot_mean_da, group.deviations, pooled, self.kernels)
        gaps = [self.gaps[curve.seed] for curve in group.curves if curve.seed in self.gaps]
        mean_gaps = TrainingGroup(gaps, group.horizon).compute_mean(knots) if gaps else np.nan * knot_mean_da
        dof = len(group.curves) - 1 + tuning.KERNEL_SEEDS
        for length in {len(history) for history in histories}:
            rows = [row for row, history in enumerate(histories) if len(history) == length]
            observed, last = np.array([histories[row] for row in rows]), length - 1
            final_gaps = [_compute_gaps(curves[row], np.array([curves[row].max_turn]))[0] for row in rows]
            excess_gaps = np.nan_to_num(final_gaps - mean_gaps[last])
            moments = self._compute_moments(processes, observed, excess_gaps, knot_mean_da[last:])
            knot_lags = np.log(knots[last:] / knots[last])
            for row, *row_moments in zip(rows, *moments, strict=True):
                is_future = turns > curves[row].max_turn
                lags, scale = np.log(turns[is_future] / curves[row].max_turn), mean_da[is_future]
                median, *variances, skewness = (np.interp(lags, knot_lags, values) for values in row_moments)
                stds = scale * np.sqrt(variances)
                stds[2] *= np.sign(histories[row][-1]) or 1
                segment = Segment(group.horizon, turns[is_future], stds, skewness, dof)
                seeds[row].extend(scale * (1 + median), segment)

    def _compute_moments(
        self, processes: GaussianProcesses, observed: Floats, excess_gaps: Floats, mean_da: Floats
    ) -> tuple[Floats, ...]:
        """Return the median deviation, a `Segment`'s three variances and the skewness, as (seeds, knots)."""
        mean, variance, model_variance = deviations.predict_deviations(processes, self.reservoir, observed)
        seed_count = len(processes.deviations)
        drop = np.maximum(np.divide(mean_da[0], mean_da, out=np.ones_like(mean_da), where=mean_da > 0) - 1, 0)
        # A drop counts lost particles, so its skewness grows with its relative scatter.
        skewness = tuning.SKEWNESS * np.minimum(np.sqrt(variance) / np.maximum(drop, _MIN_DROP), 1)
        if seed_count < tuning.MIN_SEED_COUNT:
            variance, skewness = variance + (tuning.FALLBACK_SCATTER / seed_count * drop) ** 2, 0 * skewness
        seed_variance = np.outer(_compute_scatter_scale(1 + observed[:, -1]) ** 2, variance)
        # A minimum set by one ray has often just dropped, so `mean` already closes part of its gap.
        # That part is removed by a regression over the seeds.
        change = mean - observed[:, -1:]
        change -= change.mean(axis=0)
        explained = change * (excess_gaps @ change) / (np.sum(change**2, axis=0) + EPSILON)
        new_gaps = excess_gaps[:, None] - explained
        gap_shift = tuning.SOFT_MINIMUM_WEIGHT * new_gaps * np.sqrt(drop / (drop.max() + EPSILON))
        median = mean + gap_shift + np.sqrt(seed_variance) * skewness / 6
        return np.broadcast_arrays(median, seed_variance, variance / seed_count, model_variance, skewness)


def _select_shorter(seeds: Sequence[_SeedForecast], turn: int) -> list[_SeedForecast]:
    return [seed for seed in seeds if seed.curve.max_turn < turn]


def _build_posterior(seeds: Sequence[_SeedForecast], turns: Ints) -> Posterior:
    def draw_errors(index: int) -> Floats:
        return np.transpose([seed.draw_errors(turns[index]) for seed in seeds])

    da = sample_curves([seed.curve for seed in seeds], turns)
    posterior = Posterior.from_errors([seed.observed for seed in seeds], turns, da, draw_errors)
    law = {name: np.array([getattr(seed.law, name) for seed in seeds]) for name in ("b", "kappa", "n_s")}
    return posterior if np.isnan(law["b"]).all() else replace(posterior, parameters=law)


def _describe_outliers(outliers: Sequence[Curve], dissimilar: dict[str, str]) -> Iterator[str]:
    if names := [curve.seed for curve in outliers]:
        yield f"Not learnt from, with under half or over twice the usual DA: {format_seeds(names)}."
    if names := [f"{seed} ({reason})" for seed, reason in dissimilar.items()]:
        seeds = format_seeds(names, max_count=5)
        yield f"Unlike the training seeds, so extrapolated by the scaling law, with wide bands: {seeds}."


def _describe_horizons(
    groups: Sequence[TrainingGroup], observed: Sequence[Curve], end: int, is_extrapolated: bool
) -> Iterator[str]:
    horizon = groups[-1].horizon if groups else 0
    if is_extrapolated:
        cause = f"Past turn {horizon:,} there is" if groups else "There is"
        yield f"{cause} no curve to learn from, so a scaling law extrapolates, with wider bands."
    horizons = [group.horizon for group in groups if len(group.curves) >= tuning.MIN_SEED_COUNT]
    reliable_turn = max([*horizons, min((curve.max_turn for curve in observed), default=0)])
    # A short final segment on a few seeds adds a negligible error.
    if min(end, horizon) > 1.25 * reliable_turn:
        yield (
            f"Past turn {reliable_turn:,} the forecast rests on one or two seeds, too few to show how seeds "
            "scatter, so the bands are wide. Five make a sound forecast."
        )


def _compute_gaps(curve: Curve, turns: Ints) -> Floats:
    """Return ln(soft minimum / minimum) over angles at `turns`; NaN unless the DA is that minimum.

    A minimum set by one ray has less to lose than one with many rays close to it. If the rays' later borders
    follow a Weibull law of modulus p, their minimum scales with the soft minimum, mean(r^-p)^(-1/p).
    """
    scan = curve.scan
    if not (scan and len(scan.angle) > 1 and np.isclose(scan.bounds(curve.max_turn)[1].min(), curve.da[-1])):
        return np.nan * turns
    borders = np.array([scan.find_borders(scan.is_lost_before(turn)) for turn in turns])
    ratios = np.divide(borders.min(axis=1, keepdims=True), borders, np.ones_like(borders), where=borders > 0)
    return -np.log(np.mean(ratios**tuning.WEIBULL_MODULUS, axis=1)) / tuning.WEIBULL_MODULUS


# The exponent of the scaling law


class KappaDistribution(NamedTuple):
    """A normal distribution of the scaling law's exponent."""

    mean: float
    variance: float


_DEFAULT_PRIOR = KappaDistribution(tuning.KAPPA_MEAN, tuning.KAPPA_STD**2)


def _estimate_prior(curves: Sequence[Curve]) -> KappaDistribution:
    """Return the prior of κ for another seed of the machine that `curves` belong to."""
    if len(curves) < tuning.MIN_SEED_COUNT:
        return _DEFAULT_PRIOR
    estimates = [_estimate_kappa(curve)[0] for curve in curves]
    kappas, noise = [kappa.mean for kappa in estimates], np.mean([kappa.variance for kappa in estimates])
    variance = float(np.var(kappas, ddof=1))
    return KappaDistribution(float(np.mean(kappas)), max(variance - float(noise), 0) + variance / len(curves))


def _estimate_kappa_ratio(curves: Sequence[Curve], turn: int, end: int) -> float:
    """Return the κ of `curves` from `turn` to `end`, divided by their κ before `turn`; at most 1."""
    curves = [curve for curve in curves if curve.turns[0] <= turn < curve.max_turn and curve.da[-1] > 0]
    if len(curves) < tuning.MIN_SEED_COUNT:
        return 1
    turns = np.array([turn, min(end, *(curve.max_turn for curve in curves))])
    kappas = np.diff(-np.log(sample_curves(curves, turns))) / np.diff(_to_log_log(turns))
    later_kappa = max(float(np.mean(kappas)), 0)
    earlier_kappa = fmean(_estimate_kappa(curve.until(turn))[0].mean for curve in curves)
    return later_kappa / earlier_kappa if earlier_kappa > later_kappa else 1


def _estimate_kappa(curve: Curve) -> tuple[KappaDistribution, float]:
    """Return the recent κ of `curve`, and the variance of its steps per unit of ln ln N."""
    knots = choose_knots([curve], curve.max_turn)
    da = curve.get_da(knots)
    if len(knots) < 2 or da.min() <= 0:
        return KappaDistribution(_DEFAULT_PRIOR.mean, 100 * _DEFAULT_PRIOR.variance), tuning.MIN_STEP_VARIANCE
    drops, spans = -np.diff(np.log(da)), np.diff(_to_log_log(knots))
    age = np.log(curve.max_turn / knots[1:])
    slope_weights, noise_weights = np.exp(-age / tuning.SLOPE_DECAY), np.exp(-age / tuning.NOISE_DECAY)
    kappa = slope_weights @ drops / (slope_weights @ spans)
    # Differences of neighbouring slopes measure noise only; residuals from the law would include curvature.
    squares = np.diff(drops / spans) ** 2 / (1 / spans[1:] + 1 / spans[:-1])
    long_term_kappa = max(noise_weights @ drops / (noise_weights @ spans), 0)
    noise = np.average(squares, weights=noise_weights[1:]) if len(squares) else long_term_kappa**2 * spans[0]
    # Steps shrink as the curve flattens, and about half of their noise is transient.
    shrinkage = np.clip(kappa / long_term_kappa, 0.5, 1) if long_term_kappa else 1
    step_variance = tuning.MIN_STEP_VARIANCE + noise * shrinkage**2 / 2
    variance = step_variance * (slope_weights**2 @ spans) / (slope_weights @ spans) ** 2
    return KappaDistribution(float(np.clip(kappa, 0, MAX_KAPPA)), float(variance)), float(step_variance)


def _to_log_log(turns: Ints) -> Floats:
    """Return ln ln(N / N_s), against which ln D has the slope -κ."""
    return np.log(np.log(turns / tuning.TURN_SCALE))
