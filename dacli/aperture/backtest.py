"""Backtests: split the seeds, forecast turns that were tracked, and score the model against the baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from dacli.aperture.curves import Curve, sample_curves
from dacli.aperture.forecasters.base import Model, fit_model
from dacli.aperture.forecasters.settings import (
    BASELINES,
    ModelSettings,
    Seeds,
    SplitSettings,
    get_model_label,
)
from dacli.aperture.grid import Grid, choose_grid
from dacli.aperture.posterior import Posterior, concatenate_posteriors
from dacli.aperture.study import format_seeds
from dacli.arrays import Floats, Ints
from dacli.errors import InputError
from dacli.esn.settings import NetworkSettings
from dacli.formatting import format_list
from dacli.progress import track_progress

ERROR_METRICS = ("mae", "mean_abs_error", "mse", "max_error", "final_error", "rrmse_percent")
"""`mae` is the median absolute error over a seed's forecast turns, as in the published work."""
LONG_FRACTION = 0.9
"""A curve is long if it is tracked to this fraction of the longest curve."""
MIN_LONG_COUNT, FALLBACK_LONG_COUNT = 3, 5
"""With fewer than `MIN_LONG_COUNT` long curves, the `FALLBACK_LONG_COUNT` longest are used."""
MAX_FOLD_COUNT = 20
MIN_OBSERVED_POINTS = 10

type Fold = tuple[Sequence[Curve], Mapping[str, Sequence[Curve]]]
"""Training curves, and by role ("train" or "test") the curves to forecast from their first turns."""


@dataclass(frozen=True, eq=False)
class Backtest:
    observe: int
    until: int
    scores: pd.DataFrame
    """The rows of scores.csv, one per model, role and seed."""
    forecasts: Mapping[str, Posterior]
    """The forecasts of the test curves by model label: the model first, then the baselines."""
    model: Model
    """As fitted in the last fold."""
    is_extrapolation: bool = False
    """All curves had the same length, so the training curves were truncated at `observe` too."""

    @property
    def label(self) -> str:
        return get_model_label(self.model.settings)

    @property
    def span(self) -> str:
        return f"from turn {self.observe:,} to {self.until:,}"

    @property
    def seed_errors(self) -> pd.DataFrame:
        """The MAE of each scored test seed (rows, worst first) by model (columns); NaN where it diverged."""
        scores = self.scores.query("role == 'test' and status != 'unscored'")
        errors = scores.pivot(index="seed", columns="model", values="mae").reindex(columns=[*self.forecasts])
        return errors.sort_values(self.label, ascending=False, na_position="first")

    def summarize_scores(self, role: str = "test") -> pd.DataFrame:
        return summarize_scores(self.scores[self.scores["role"] == role])


def backtest_folds(
    settings: ModelSettings,
    folds: Sequence[Fold],
    observe: int,
    grid: Grid,
    coverage: float,
    random_state: int,
) -> Backtest:
    """Fit the model and the baselines in each fold, and score their forecasts from turn `observe`."""
    curves = {role: [curve for _, roles in folds for curve in roles[role]] for role in folds[0][1]}
    truth = {role: sample_curves(curves[role], grid.turns) for role in curves}
    seeds = {role: [curve.seed for curve in curves[role]] for role in curves}
    models, forecasts, scores = [], {}, []
    for label, variant in {get_model_label(variant): variant for variant in (settings, *BASELINES)}.items():
        fold_forecasts: dict[str, list[Posterior]] = {role: [] for role in curves}
        for training, roles in track_progress(folds, f"Backtest of {label}", len(folds)):
            model = fit_model(variant, training, grid, random_state)
            for role, role_curves in roles.items():
                observed = [curve.until(observe) for curve in role_curves]
                fold_forecasts[role].append(model.forecaster.forecast(observed, grid))
        by_role = {role: concatenate_posteriors(parts) for role, parts in fold_forecasts.items()}
        scores += [
            score_seeds(label, role, seeds[role], truth[role], by_role[role], coverage) for role in curves
        ]
        models.append(model)
        forecasts[label] = by_role["test"]
    return Backtest(observe, grid.until, pd.concat(scores, ignore_index=True), forecasts, models[0])


def run_backtest(
    settings: ModelSettings, curves: Sequence[Curve], grid: Grid, coverage: float, random_state: int
) -> Backtest | None:
    """Backtest a prediction on its long curves, leaving out one at a time. None if too little is tracked."""
    long_curves, max_turn = select_long_curves(curves), max(curve.max_turn for curve in curves)
    short_lengths = sorted(curve.max_turn for curve in curves if curve not in long_curves)
    folds: list[Fold]
    if short_lengths:
        observe = short_lengths[len(short_lengths) // 2]
        test = [curve for curve in long_curves if curve.turns[0] <= observe and len(long_curves) > 1]
        test = test[:: len(test) // (MAX_FOLD_COUNT + 1) + 1]
        folds = [([c for c in long_curves if c is not curve], {"test": [curve]}) for curve in test]
    else:
        observe = int(max_turn / min(grid.until / max_turn, 10))
        test = [curve for curve in long_curves if curve.turns[0] <= observe]
        folds = [([curve.until(observe) for curve in test], {"test": test})]
    # The step of a far extrapolation would leave the baselines no observed points. A network keeps its step.
    is_coarse = observe < MIN_OBSERVED_POINTS * grid.step and not isinstance(settings, NetworkSettings)
    step = choose_grid(curves, until=max_turn).step if is_coarse else grid.step
    if not test or max_turn // step <= observe // step:
        return None
    backtest = backtest_folds(settings, folds, observe, Grid(step, max_turn), coverage, random_state)
    return replace(backtest, is_extrapolation=not short_lengths)


def select_long_curves(curves: Sequence[Curve]) -> list[Curve]:
    """Return the curves tracked furthest, or all curves if they have the same length."""
    lengths = sorted((curve.max_turn for curve in curves), reverse=True)
    candidates = [length for length in lengths if length > lengths[-1]] or lengths
    long_lengths = [length for length in candidates if length >= LONG_FRACTION * lengths[0]]
    if len(long_lengths) < MIN_LONG_COUNT:
        long_lengths = candidates[:FALLBACK_LONG_COUNT]
    return [curve for curve in curves if curve.max_turn >= long_lengths[-1]]


def compute_seed_errors(truth: Floats, forecast: Floats) -> dict[str, Floats]:
    """Return each metric per row of (seeds, turns), over the turns known in both arrays; NaN if none is."""
    errors = np.abs(forecast - truth)
    is_scored = ~np.isnan(errors)
    counts, rows = is_scored.sum(axis=1), np.arange(len(errors))
    sorted_errors = np.sort(errors, axis=1)  # NaN sorts last.
    last_indices = errors.shape[1] - 1 - is_scored[:, ::-1].argmax(axis=1)
    squared_sums, truth_sums = np.nansum(errors**2, axis=1), np.sum(truth**2, axis=1, where=is_scored)
    return {
        "mae": (sorted_errors[rows, (counts - 1) // 2] + sorted_errors[rows, counts // 2]) / 2,
        "mean_abs_error": _divide_or_nan(np.nansum(errors, axis=1), counts),
        "mse": _divide_or_nan(squared_sums, counts),
        "max_error": sorted_errors[rows, counts - 1],
        "final_error": errors[rows, last_indices],
        "rrmse_percent": 100 * np.sqrt(_divide_or_nan(squared_sums, truth_sums)),
    }


def score_seeds(
    label: str, role: str, seeds: list[str], truth: Floats, forecast: Posterior, coverage: float
) -> pd.DataFrame:
    """Return rows of scores.csv. A seed with no tracked turn to compare with has the status `unscored`."""
    errors = compute_seed_errors(truth, forecast.da)
    status = np.where(np.isnan(errors["mae"]), "unscored", "ok")
    status[[seed in forecast.failures for seed in seeds]] = "diverged"
    lower, upper = forecast.compute_intervals(coverage)
    is_scored, is_covered = ~np.isnan(truth + lower), (lower <= truth) & (truth <= upper)
    sums: dict[str, Floats | Ints] = {
        "band_coverage": is_covered.sum(axis=1),
        "band_width": (upper - lower).sum(axis=1, where=is_scored),
    }
    means = {name: _divide_or_nan(values, is_scored.sum(axis=1)) for name, values in sums.items()}
    return pd.DataFrame({"model": label, "seed": seeds, "role": role, **errors, **means, "status": status})


def summarize_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the means over seeds, one row per model, ranked by diverged seeds and then by `mae`."""
    groups = scores.assign(diverged=scores["status"] == "diverged").groupby("model", sort=False)
    means = groups[[*ERROR_METRICS, "band_coverage", "band_width"]].mean()
    means["diverged"] = groups["diverged"].sum()
    return means.sort_values(["diverged", "mae"], kind="stable")


def _divide_or_nan(totals: Floats | Ints, counts: Floats | Ints) -> Floats:
    return totals / np.where(counts > 0, counts, np.nan)


def resolve_split(
    split: SplitSettings, curves: Sequence[Curve], grid: Grid, random_state: int
) -> SplitSettings:
    """Return `split` with `observe` filled in and its seeds listed by name, in the order of `curves`."""
    observe, seeds = _resolve_observe(split.observe, grid), [curve.seed for curve in curves]
    train, test = set(split.list_seeds("train")), set(split.list_seeds("test"))
    for key, names in ("train", train), ("test", test):
        if unknown := sorted(names - set(seeds)):
            raise InputError(f"`split.{key}` has {format_seeds(unknown)}; the data has {format_list(seeds)}.")
    if overlap := [seed for seed in seeds if seed in train and seed in test]:
        raise InputError(f"`split.train` and `split.test` overlap: both have {format_list(overlap)}.")

    usable = [curve for curve in curves if curve.turns[0] <= observe]
    if late_seeds := sorted((train | test) - {curve.seed for curve in usable}):
        raise InputError(f"Seed {format_list(late_seeds)} has no DA up to `split.observe`, turn {observe:,}.")
    if not usable:
        first_turn = min(curve.turns[0] for curve in curves)
        raise InputError(f"`split.observe` must be at least the first turn, {first_turn:,}; got {observe:,}.")
    if split.shuffle:
        usable = [usable[index] for index in np.random.default_rng(random_state).permutation(len(usable))]

    candidates = [curve.seed for curve in usable if curve.max_turn >= grid.until and curve.seed not in test]
    if short_seeds := sorted(train - set(candidates)):
        raise InputError(
            f"Training seed {format_list(short_seeds)} stopped before turn {grid.until:,}. "
            "Remove it from `split.train`, or lower `data.until`."
        )
    train = train or _choose_training_seeds(split.train, candidates, len(usable), grid)
    test = test or _choose_test_seeds(split.test, [c.seed for c in usable if c.seed not in train], len(train))
    if max(curve.max_turn for curve in usable if curve.seed in test) // grid.step <= observe // grid.step:
        raise InputError(
            f"No test seed is tracked past `split.observe`, turn {observe:,}, so nothing can be scored. "
            "To forecast untracked turns, use `dacli predict`."
        )
    train_seeds, test_seeds = (tuple(seed for seed in seeds if seed in names) for names in (train, test))
    return SplitSettings(train=train_seeds, test=test_seeds, observe=observe, shuffle=split.shuffle)


def _resolve_observe(observe: int | None, grid: Grid) -> int:
    observe = observe or max(grid.point_count // 10, 1) * grid.step
    if observe >= grid.until:
        raise InputError(f"`split.observe` must be below the last turn, {grid.until:,}; got {observe:,}.")
    if observe < grid.step:
        raise InputError(f"`split.observe` must be at least `data.step`, {grid.step:,}; got {observe:,}.")
    return observe


def _choose_training_seeds(requested: Seeds, candidates: list[str], seed_count: int, grid: Grid) -> set[str]:
    count = requested if isinstance(requested, int) else max(min(seed_count // 3, len(candidates)), 1)
    if count > len(candidates):
        raise InputError(
            f"`split.train` requests {count} seeds, but only {len(candidates)} of the data's {seed_count} "
            f"are tracked to turn {grid.until:,} and are not test seeds."
        )
    return set(candidates[:count])


def _choose_test_seeds(requested: Seeds, candidates: list[str], training_count: int) -> set[str]:
    """Return the last `candidates`, so that runs with different training counts have the same test seeds."""
    if not candidates:
        raise InputError(
            f"`split.train` takes all {training_count} seeds, so no test seed remains. "
            "To forecast a single curve, use `dacli predict`."
        )
    count = requested if isinstance(requested, int) else len(candidates)
    if count > len(candidates):
        raise InputError(
            f"`split.test` requests {count} seeds, but only {len(candidates)} remain "
            f"after {training_count} training seeds."
        )
    return set(candidates[-count:])
