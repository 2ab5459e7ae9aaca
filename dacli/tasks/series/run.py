"""The task `series`: test a network against baselines, apply a saved model, or score a search's trials."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import Floats, Ints
from dacli.errors import InputError
from dacli.esn.settings import NetworkSettings
from dacli.limits import MAX_POINTS
from dacli.runs.task import RunContext, Scores, Scoring, Task
from dacli.search.grid import split_folds
from dacli.series.evaluation import START_COUNT, Holdout, compute_scores, count_valid_points, select_starts
from dacli.series.model import IDENTITY_FRAMING, Framing, fit_series
from dacli.series.tuning import TUNED_KEYS, tune
from dacli.tasks.series.config import SeriesConfig, SeriesSplit
from dacli.tasks.series.inputs import Series, SeriesInputs, TrainedModel, load_inputs
from dacli.tasks.series.report import Continuation, Experiment, build_series_report

_MIN_TRAINING_POINTS = 10
_MAX_DEFAULT_HORIZON = 100


def _resolve_split(split: SeriesSplit, series: Series) -> tuple[int, int, int]:
    """Return the number of training points, the index of the first test point, and the horizon."""
    point_count = len(series.values)
    test_start = point_count - split.test if split.test else split.train or point_count * 4 // 5
    train_count = split.train or max(test_start, 0)
    if train_count >= point_count:
        raise InputError(f"split.train must be below the data's {point_count:,} points; got {train_count:,}.")
    if train_count > test_start:
        raise InputError(
            f"split.train ({train_count:,}) and split.test ({split.test:,}) exceed the series' "
            f"{point_count:,} points. Lower either."
        )
    train_count, test_start = series.rewind_starts(np.array([train_count, test_start])).tolist()
    if train_count < _MIN_TRAINING_POINTS:
        raise InputError(
            f"A network needs at least {_MIN_TRAINING_POINTS} training points; the split gives "
            f"{train_count} of {point_count:,}."
        )
    test_count = point_count - test_start
    horizon = split.horizon or min((test_count + 1) // 2, _MAX_DEFAULT_HORIZON)
    if horizon > test_count:
        raise InputError(f"split.horizon is {horizon:,}, but the test part has only {test_count:,} points.")
    return train_count, test_start, horizon


def _get_framing(config: SeriesConfig, series: Series) -> Framing:
    trend = series.trend if config.detrend else None
    return Framing(bool(config.differences), trend, config.feedback is not False)


def _set_model(config: SeriesConfig, model: NetworkSettings, framing: Framing, **values: Any) -> SeriesConfig:
    values |= {"model": model, "differences": framing.differences, "feedback": framing.feedback}
    return config.model_copy(update=values)


def complete_config(config: SeriesConfig, inputs: SeriesInputs) -> SeriesConfig:
    """Fill in the split and the tuned keys, or else `data.until` and the settings of the saved model."""
    series = inputs.series
    if inputs.trained:
        return _complete_continuation(config, series, inputs.trained)
    train_count, test_start, horizon = _resolve_split(config.split, series)
    split = SeriesSplit(train=train_count, test=config.split.test, horizon=horizon)
    framings = [framing := _get_framing(config, series)]
    if not config.tune:
        return _set_model(config, config.model, framing, split=split)
    if config.differences is None and not framing.trend:
        framings.append(replace(framing, differences=True))
    if config.feedback is None and series.input_names:
        framings += [replace(other, feedback=False) for other in framings]
    training, test_count = series.values[:train_count], len(series.values) - test_start
    choice = tune(config.model, training, horizon, test_count, framings, config.random_state, series.inputs)
    return _set_model(config, choice.settings, choice.framing, split=split)


def _complete_continuation(config: SeriesConfig, series: Series, trained: TrainedModel) -> SeriesConfig:
    axis, until = series.axis, config.data.until
    saved_settings = trained.model.network.settings
    if config.model not in (saved_settings, SeriesConfig.model_fields["model"].default):
        raise InputError("A saved model keeps its own settings. Omit `model` or `saved_model`.")
    if len(series.values) <= saved_settings.dropped_states:
        raise InputError(
            f"The series has {len(series.values)} points, but the model's reservoir needs more than "
            f"{saved_settings.dropped_states} (model.dropped_states) to warm up. Give more of its past."
        )
    future_count = len(series.inputs) - len(series.values)
    if until is None:
        until = float(axis.numbers[-1] + (future_count or trained.horizon) * axis.step)
    if series.input_names and axis.count_points_until(until) > len(series.inputs):
        raise InputError(
            f"The model needs its inputs at each forecast point, but they go on for {future_count:,} points "
            f"past {axis.format_time(-1)}. Add rows that hold only the inputs, or lower --until."
        )
    if not 1 <= axis.count_points_until(until) - len(series.values) <= MAX_POINTS:
        raise InputError(
            f"--until (data.until) must be 1 to {MAX_POINTS:,} steps of {axis.step:,.6g} past the series' "
            f"end at {axis.format_time(-1)}; got {until:,.10g}."
        )
    data = config.data.model_copy(update={"until": until})
    return _set_model(config, saved_settings, trained.model.framing, data=data)


def run_series(config: SeriesConfig, inputs: SeriesInputs, context: RunContext) -> Experiment | Continuation:
    series, values, kind = inputs.series, inputs.series.values, config.model.kind
    if inputs.trained:
        return _run_continuation(config, series, inputs.trained)
    train_count, test_start, horizon = _resolve_split(config.split, series)
    framing, (history, test_values) = _get_framing(config, series), np.split(values, [test_start])
    model = fit_series(config.model, values[:train_count], framing, config.random_state, series.inputs)

    def iter_forecasts(holdout: Holdout) -> Iterator[tuple[str, Floats]]:
        yield kind, model.forecast_from_starts(values, holdout.starts, holdout.horizon, series.inputs)
        yield from holdout.forecast_baselines(series.trend)

    starts = select_starts(test_start, len(values), horizon)
    scored = series.build_holdout(train_count, starts, horizon)
    errors = {name: scored.compute_errors(forecast, history) for name, forecast in iter_forecasts(scored)}
    rows = [{"model": name, **compute_scores(errors[name])} for name in errors]
    scores = pd.DataFrame(rows).sort_values(["diverged", "nrmse"], kind="stable").set_index("model")
    whole = series.build_holdout(train_count, starts[:1], len(test_values))
    forecasts = {name: forecast for name, [forecast] in iter_forecasts(whole)}
    valid_count = int(count_valid_points(whole.compute_errors(forecasts[kind], history)[0]))
    is_measured = ~series.is_interpolated[test_start:]
    medians = {name: np.median(abs(f - test_values)[is_measured], axis=0) for name, f in forecasts.items()}
    future_count = len(series.inputs) - len(values)
    future = model.forecast(values, future_count, series.inputs) if future_count else values[:0]
    step, median_valid_count = series.axis.native_step, float(scores["valid_points"][kind])
    trained = TrainedModel(
        model, series.source_names, step, series.is_aperture, horizon, median_valid_count, series.input_names
    )
    return Experiment(series, train_count, trained, forecasts, medians, valid_count, errors, scores, future)


def _run_continuation(config: SeriesConfig, series: Series, trained: TrainedModel) -> Continuation:
    assert config.data.until is not None
    model, axis = trained.model, series.axis.resize(series.axis.count_points_until(config.data.until))
    framing = replace(model.framing, trend=model.framing.trend and series.trend)
    point_count = len(axis.times) - len(series.values)
    forecast = replace(model, framing=framing).forecast(series.values, point_count, series.inputs)
    (low, high), last_values = model.known_range.edges, series.values[-1]
    is_out_of_range = np.maximum(low - last_values, last_values - high) > (high - low) / 2
    has_warning = model.framing == IDENTITY_FRAMING and is_out_of_range.any()
    column = int(is_out_of_range.argmax()) if has_warning else None
    return Continuation(series, trained, axis, forecast, column)


def _get_fixed_overrides(config: SeriesConfig, inputs: SeriesInputs) -> dict[str, Any]:
    """Fix the split, and tune the keys that are no axis once, so that trials differ only by the axes."""
    assert config.search is not None
    if inputs.trained:
        raise InputError("A search trains its own models. Omit saved_model.")
    _split_segments(config, inputs.series)  # Rejects invalid folds before the slow tuning.
    tuned = complete_config(config, inputs)
    values = {f"model.{key}": getattr(tuned.model, key) for key in TUNED_KEYS if config.tune}
    values |= {"differences": tuned.differences, "feedback": tuned.feedback, "split.train": tuned.split.train}
    overrides = {key: value for key, value in values.items() if key not in config.search.axes}
    test_count = len(inputs.series.values) - _resolve_split(config.split, inputs.series)[1]
    return overrides | {"tune": False, "split.test": test_count, "split.horizon": tuned.split.horizon}


def _get_group_key(config: SeriesConfig) -> Hashable:
    reservoir = config.random_state, config.model.units, config.model.connectivity
    return config.split.train, config.differences, config.feedback, config.detrend, reservoir


def _score_trials(configs: Sequence[SeriesConfig], inputs: SeriesInputs) -> list[Scores]:
    config, series, variants = configs[0], inputs.series, [trial.model for trial in configs]
    train_count, test_start, horizon = _resolve_split(config.split, series)
    framing, segments = _get_framing(config, series), _split_segments(config, series)
    horizon = min(horizon, *map(len, segments))
    errors: list[list[Floats]] = [[] for _ in configs]
    for segment in segments:
        starts = select_starts(segment[0], segment[-1] + 1, horizon, max(1, START_COUNT // len(segments)))
        holdout = series.build_holdout(min(train_count, segment[0]), starts, horizon)
        forecasts = holdout.forecast_variants(variants, framing, config.random_state)
        for trial_errors, forecast in zip(errors, forecasts, strict=True):
            trial_errors.append(holdout.compute_errors(forecast, series.values[:test_start]))
    return [compute_scores(np.ma.concatenate(trial_errors)) for trial_errors in errors]


def _split_segments(config: SeriesConfig, series: Series) -> list[Ints]:
    """Return the validation indices: the training part's holdout, or folds of its second half."""
    assert config.search is not None
    _, test_start, _ = _resolve_split(config.split, series)
    offset = 0 if config.search.holdout else test_start // 2
    return [offset + indices for _, indices in split_folds(config.search, test_start - offset, "points")]


_SCORING = Scoring(
    {"nrmse": "lower", "final_nrmse": "lower", "valid_points": "higher"},
    _get_group_key,
    _score_trials,
    cheap_keys=("model.ridge", "model.l1_ratio"),
    get_fixed_overrides=_get_fixed_overrides,
    dry_run_values={"tune": False},
)
TASK = Task(load_inputs, run_series, build_series_report, complete_config, _SCORING)
