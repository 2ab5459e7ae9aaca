"""The task `forecast`: train on some seeds, forecast the others, and score against their tracking."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dacli.aperture.backtest import (
    ERROR_METRICS,
    Backtest,
    backtest_folds,
    compute_seed_errors,
    resolve_split,
)
from dacli.aperture.curves import Curve, sample_curves
from dacli.aperture.estimation import estimate_curves
from dacli.aperture.forecasters.base import FoldIndices, check_failures, get_forecaster_class
from dacli.aperture.grid import Grid, choose_tracked_grid
from dacli.aperture.posterior import Posterior
from dacli.aperture.study import Study, format_seeds
from dacli.aperture.study_da import StudyDA
from dacli.arrays import Floats, select_even_indices
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.formatting import format_count
from dacli.report.builder import Report
from dacli.report.learning_curve import plot_learning_curves
from dacli.runs.task import Direction, RunContext, Scores, Scoring, Task
from dacli.search.grid import expand_axis, split_folds
from dacli.tasks.aperture import plots
from dacli.tasks.aperture.config import ForecastConfig
from dacli.tasks.aperture.report import add_backtest_section

_MAX_LISTED_SEEDS = 8


@dataclass(frozen=True, eq=False)
class ForecastOutcome:
    backtest: Backtest
    all_seeds: StudyDA
    tracked: StudyDA
    """The test seeds, as tracked."""
    forecast: StudyDA
    """The test seeds, as observed and then forecast."""


def load_curves(config: ForecastConfig, in_memory: InMemory, jobs: int) -> Study:
    """Return a study of curves, one per seed, all at one working point."""
    study, average = config.data.load_study(in_memory), config.data.average
    if len(study.points) > 1:
        example = ", ".join(f"{key}: {values.iloc[0]}" for key, values in study.points.items())
        raise InputError(
            f"A forecaster is scored at one working point; the data has {len(study.points):,}. "
            f"Select one with data.select, as in {{{example}}}, or complete the scan with `dacli predict`."
        )
    study = replace(study, labels=study.labels[["seed"]])
    curves = tuple(estimate_curves(study, average))
    return replace(study, scans=(), curves=curves, definition=study.get_quantity(average).definition)


def complete_config(config: ForecastConfig, study: Study) -> ForecastConfig:
    grid = _choose_grid(config, study)
    split = resolve_split(config.split, study.curves, grid, config.random_state)
    return config.model_copy(update={"data": config.data.replace_grid(grid), "split": split})


def _choose_grid(config: ForecastConfig, study: Study) -> Grid:
    return choose_tracked_grid(study, config.data.step, config.data.until)


def run_forecast(config: ForecastConfig, study: Study, context: RunContext) -> ForecastOutcome:
    grid, split, options = _choose_grid(config, study), config.split, (config.band, config.random_state)
    assert split.observe is not None
    training, test = study.select(seed=split.list_seeds("train")), study.select(seed=split.list_seeds("test"))
    folds = [(training.curves, {"train": training.curves, "test": test.curves})]
    backtest = backtest_folds(config.model, folds, split.observe, grid, *options)
    backtest = replace(backtest, model=replace(backtest.model, definition=study.definition))
    posterior = backtest.forecasts[backtest.label]
    check_failures(posterior, config.model.kind, len(test))
    all_seeds, tracked = (StudyDA.from_study(s, config.data.average, grid, *options) for s in (study, test))
    posterior = replace(posterior, known=np.where(grid.turns <= split.observe, tracked.values, np.nan))
    return ForecastOutcome(backtest, all_seeds, tracked, replace(tracked, posterior=posterior))


def get_fixed_overrides(config: ForecastConfig, study: Study) -> dict[str, Any]:
    """Return the split by seed name, so that no search axis moves a seed between validation and test."""
    counts = _list_training_counts(config)
    if counts and not isinstance(config.split.train, tuple):
        split = config.split.model_copy(update={"train": max(*counts, config.split.train or 0)})
        config = config.model_copy(update={"split": split})
    config = complete_config(config, study)
    _build_folds(config, study)  # Raises InputError before any trial runs.
    overrides = {"split.test": config.split.test, "split.shuffle": config.split.shuffle}
    return overrides if counts else overrides | {"split.train": config.split.train}


def get_group_key(config: ForecastConfig) -> Hashable:
    model_key = get_forecaster_class(config.model).get_batch_key(config.model)
    return repr(config.data), config.split, config.random_state, model_key


def score_trials(configs: Sequence[ForecastConfig], study: Study) -> list[Scores]:
    """Cross-validate `configs`, which share a group key, without the test seeds."""
    config, variants = configs[0], [trial.model for trial in configs]
    assert config.split.observe is not None
    grid, (curves, folds) = _choose_grid(config, study), _build_folds(config, study)
    truth = sample_curves([curves[index] for _, validation in folds for index in validation], grid.turns)
    forecasts = get_forecaster_class(config.model).forecast_folds(
        variants, curves, folds, config.split.observe, grid, config.random_state
    )
    return [_score_forecast(truth, forecast) for forecast in forecasts]


def format_metric(metric: str, study: Study) -> str:
    return f"MAE (median, {study.unit})" if metric == "mae" else metric


def _score_forecast(truth: Floats, forecast: Posterior) -> Scores:
    means = pd.DataFrame(compute_seed_errors(truth, forecast.da)).mean()
    return {**means.to_dict(), "diverged": len(forecast.failures)}


def _build_folds(config: ForecastConfig, study: Study) -> tuple[list[Curve], FoldIndices]:
    """Return the curves that a trial may use, and its folds over them."""
    assert config.search is not None
    grid, training_seeds = _choose_grid(config, study), config.split.list_seeds("train")
    curves = [curve for curve in study.curves if curve.seed in training_seeds]
    training_count, counts = len(curves), _list_training_counts(config)
    if counts:  # `split.train` is an axis, so every seed outside the test set is validated.
        test_seeds = config.split.list_seeds("test")
        curves = [
            curve for curve in study.curves if curve.max_turn >= grid.until and curve.seed not in test_seeds
        ]
    folds = split_folds(config.search, len(curves), "seeds")
    if counts:  # If a fold has fewer training seeds than the largest count, all counts shrink in proportion.
        folds = [
            (training[: math.ceil(training_count * min(1, len(training) / max(counts)))], validation)
            for training, validation in folds
        ]
    return [curve.until(grid.until) for curve in curves], folds


def _list_training_counts(config: ForecastConfig) -> list[int]:
    """Return the values of the search axis `split.train`, or nothing if it is not an axis."""
    if config.search is None or "split.train" not in config.search.axes:
        return []
    counts = expand_axis(config, "split.train")
    if not all(isinstance(count, int | float) for count in counts):
        raise InputError("As a search axis, `split.train` takes counts of seeds, such as [5, 10, 20].")
    return [int(count) for count in counts]


def build_forecast_report(config: ForecastConfig, outcome: ForecastOutcome) -> Report:
    backtest, tracked, forecast = outcome.backtest, outcome.tracked, outcome.forecast
    label, scores = backtest.label, backtest.summarize_scores()
    final = forecast.summarize_configurations(~np.isnan(tracked.values[:, -1]))
    final["tracked"] = tracked.summarize_configurations()["da"]
    report = Report(model=backtest.model.to_saved())
    report.add_verdict(*_describe_scores(outcome, scores, final.loc["minimum"]))
    report.add_metrics(
        final.to_dict("index"),
        model=label,
        test_mae=scores.loc[label, "mae"],
        train_mae=backtest.summarize_scores("train").loc[label, "mae"],
        diverged=int(scores.loc[label, "diverged"]),
        band_coverage=scores.loc[label, "band_coverage"],
        definition=tracked.quantity.definition,
        unit=tracked.study.unit,
        test_scores=scores.to_dict("index"),
    )
    report.add_notes([*tracked.study.notes, *forecast.posterior.notes, *_iter_seed_notes(outcome)])
    panels = {"Tracked": tracked, f"Forecast by {label}": forecast}
    report.add_plot("all_seeds", "Every test seed, as tracked and as forecast.", plots.plot_curves, panels)
    training = format_count(len(config.split.list_seeds("train")), "seed")
    method = f"Means over the test seeds, after training on {training}."
    add_backtest_section(report, backtest, outcome.all_seeds, "error_per_seed", method)
    _add_seed_section(report, outcome)
    if losses := backtest.model.forecaster.learning_curves:
        caption = "How the MLP readout learnt; the best epoch's weights are kept."
        report.add_plot("learning_curves", caption, plot_learning_curves, losses)
    lower, upper = forecast.intervals
    columns = {"da": tracked.values, "forecast": forecast.posterior.da, "lower": lower, "upper": upper}
    report.add_file("forecasts.csv", forecast.to_long_table(columns))
    report.add_file("curves.csv", outcome.all_seeds.curves)
    return report


def _describe_scores(outcome: ForecastOutcome, scores: pd.DataFrame, minimum: pd.Series) -> Iterator[str]:
    backtest, da, unit = outcome.backtest, outcome.forecast, outcome.forecast.study.unit
    model, best = scores.loc[backtest.label], scores.drop(backtest.label).iloc[0]
    seeds = f"{format_count(len(da.study), 'test seed')}, {backtest.span}"
    if model["diverged"]:
        yield f"The {backtest.label} model diverges on {model['diverged']:.0f} of {seeds}."
    else:
        yield f"The {backtest.label} model has an MAE (median) of {model['mae']:.4f} {unit} on {seeds}."
    baseline = f"the best baseline, {best.name} ({best['mae']:.4f} {unit})"
    comparison = f"does not beat {baseline}"
    if model["mae"] < best["mae"] and not model["diverged"]:
        comparison = f"beats {baseline}, by {1 - model['mae'] / best['mae']:.1%}"
    coverage = f" Its {da.coverage:.0%} bands hold {model['band_coverage']:.0%} of the true values."
    yield f"It {comparison}.{coverage if pd.notna(model['band_coverage']) else ''}"
    if pd.notna(minimum["da"]):
        truth = f"tracking gives {minimum['tracked']:#.4g} {unit}"
        yield f"It puts their lowest {da.quantity.name} at {da.format_estimate(minimum)}; {truth}."


def _iter_seed_notes(outcome: ForecastOutcome) -> Iterator[str]:
    end, observe = outcome.backtest.until, outcome.backtest.observe
    if seeds := [f"{c.seed} (at {c.max_turn:,})" for c in outcome.tracked.study.curves if c.max_turn < end]:
        yield f"Stopped before turn {end:,}, so scored only as far as tracked: {format_seeds(seeds)}."
    if seeds := [curve.seed for curve in outcome.all_seeds.study.curves if curve.turns[0] > observe]:
        yield f"Left out, with no DA up to turn {observe:,}: {format_seeds(seeds)}."
    if seeds := [f"{seed} ({reason})" for seed, reason in outcome.forecast.posterior.failures.items()]:
        yield f"Diverged, and left out of the model's errors: {format_seeds(seeds, max_count=4)}."


def _add_seed_section(report: Report, outcome: ForecastOutcome) -> None:
    """Add the worst test seeds, and the forecasts and errors against turns."""
    errors, tracked, forecast = outcome.backtest.seed_errors, outcome.tracked, outcome.forecast
    title = f"The worst test seeds: MAE (median) of the {tracked.quantity.name}, in {tracked.study.unit}"
    report.add_table(title, errors.head(_MAX_LISTED_SEEDS).reset_index(), in_terminal=False)
    seeds = errors.index[select_even_indices(0, len(errors) - 1, _MAX_LISTED_SEEDS)]
    rows = [tracked.study.names.index(seed) for seed in seeds]
    caption = f"{len(rows)} of {len(tracked.study)} test seeds, from the worst forecast to the best."
    report.add_plot("forecast_per_seed", caption, plots.plot_seed_forecasts, forecast, tracked.values, rows)
    caption = "How the error grows as the forecast leaves the observed turns behind."
    report.add_plot("error_against_turns", caption, plots.plot_turn_errors, outcome.backtest, tracked)


_METRICS: dict[str, Direction] = dict.fromkeys(ERROR_METRICS, "lower")
_CHEAP_KEYS = ("model.ridge", "model.l1_ratio")
_SCORING = Scoring(
    _METRICS, get_group_key, score_trials, _CHEAP_KEYS, get_fixed_overrides, format_metric=format_metric
)
TASK = Task(load_curves, run_forecast, build_forecast_report, complete_config, _SCORING)
