"""The task `predict`: complete a partly tracked study, and report how it was completed."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dacli.aperture.beam_loss import BeamLoss
from dacli.aperture.forecasters.base import Model
from dacli.aperture.forecasters.scaling_law import LawAnalysis, analyse_laws
from dacli.aperture.forecasters.settings import EnsembleSettings, ScalingLawSettings
from dacli.aperture.grid import Grid, choose_grid
from dacli.aperture.prediction import CompletedStudy, complete_study
from dacli.aperture.study import Study, format_seeds
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.esn.settings import NetworkSettings
from dacli.formatting import format_count
from dacli.limits import MAX_TURNS
from dacli.report.builder import MAX_VERDICT_LINES, Report
from dacli.runs.models import load_saved_model
from dacli.runs.task import RunContext, Task
from dacli.tasks.aperture import plots
from dacli.tasks.aperture import report as sections
from dacli.tasks.aperture.config import PredictConfig, ReportKeys
from dacli.tasks.aperture.scaling_law_report import add_law_section

_EXTRAPOLATION_FACTOR = 10
"""If every seed is complete and `until` is omitted, forecast this many times as far."""
_ALL_OUTLIERS = "This data is unlike the training seeds (other machine or unit?): the model does not apply."


@dataclass(frozen=True)
class PredictData:
    study: Study
    saved_model: Model | None
    files: tuple[Path, ...]


@dataclass(frozen=True)
class PredictionOutcome:
    da: CompletedStudy
    losses: BeamLoss | None = None
    laws: LawAnalysis | None = None
    """The fitted scaling laws, if the model is one."""


def load_study_and_model(config: PredictConfig, in_memory: InMemory, jobs: int) -> PredictData:
    study = config.data.load_study(in_memory)
    saved_model, files = load_saved_model(config.saved_model, in_memory, Model.from_saved)
    return PredictData(study, saved_model, (*study.files, *files))


def complete_config(config: PredictConfig, data: PredictData) -> PredictConfig:
    study, saved, grid = data.study, data.saved_model, _choose_prediction_grid(config, data)
    min_tracked = study.tracked_turns.min()
    if not (study.scans or study.keys) and min_tracked >= grid.until:
        raise InputError(
            f"There is nothing to forecast up to turn {grid.until:,}: every seed is tracked to turn "
            f"{min_tracked:,} or further. Give a later --until, or compute the DA with `dacli curves`."
        )
    if study.scans and not study.rays.lost.any() and min_tracked < grid.until:
        raise InputError(
            "No particle was lost in the turns that it was tracked, so nothing can be forecast. "
            f"Scan amplitudes above {study.rays.bounds(1)[1].min():g} {study.unit}."
        )
    if saved:
        saved.check_definition(study.get_quantity(config.data.average).definition)
        if config.model not in (saved.settings, None):
            raise InputError("`model` differs from the settings of `saved_model`. Omit one of the two.")
    model = saved.settings if saved else config.model or (None if study.scans else EnsembleSettings())
    return config.model_copy(update={"data": config.data.replace_grid(grid), "model": model})


def _choose_prediction_grid(config: PredictConfig, data: PredictData) -> Grid:
    study, saved, step, until = data.study, data.saved_model, config.data.step, config.data.until
    if until is None:
        until = max(study.max_turn, saved.grid.until if saved else 0)
        if _is_complete(study, until):
            until = min(_EXTRAPOLATION_FACTOR * until, MAX_TURNS)
    if saved and not step and (until == saved.grid.until or isinstance(saved.settings, NetworkSettings)):
        step = saved.grid.step
    return choose_grid(study, step, until)


def _is_complete(study: Study, turn: int) -> bool:
    """Return whether every DA is known at `turn`, and there are curves to extrapolate from."""
    if study.scans:
        return bool(study.rays.is_settled(turn).all())
    return bool(study.tracked_turns.min() == turn) and any(curve.turns[0] < turn for curve in study.curves)


def run_prediction(config: PredictConfig, data: PredictData, context: RunContext) -> PredictionOutcome:
    model, grid = data.saved_model or config.model, _choose_prediction_grid(config, data)
    da = complete_study(data.study, model, grid, config.band, config.data.average, config.random_state)
    # Only the ensemble falls back on each seed's own curve, with intervals that allow for that.
    if len(da.outlier_seeds) == len(da.study) and not da.posterior.draw_da:
        raise InputError(f"{_ALL_OUTLIERS} Omit --model to train on the long seeds of this study.")
    settings, laws = da.model.settings if da.model and not da.study.keys else None, None
    if isinstance(settings, ScalingLawSettings) and settings.points == "own":
        laws = analyse_laws(settings, da.observed_curves, grid.until, config.band, config.random_state)
    return PredictionOutcome(da, sections.estimate_losses(da, config), laws)


def predict_with_defaults(
    study: Study, until: int, config: ReportKeys, random_state: int
) -> PredictionOutcome:
    """Complete `study` as `dacli predict` does by default, for tasks that produce a study themselves."""
    grid = choose_grid(study, until=until)
    da = complete_study(study, None, grid, config.band, "mean", random_state)
    return PredictionOutcome(da, sections.estimate_losses(da, config))


def build_prediction_report(config: PredictConfig, outcome: PredictionOutcome) -> Report:
    da = outcome.da
    report = Report(model=da.model.to_saved() if da.model else None)
    if failures := da.posterior.failures:
        seeds = format_seeds(list(failures), max_count=4)
        report.add_verdict(f"There is no mean or minimum: the model gives no forecast for {seeds}.")
        reasons = format_seeds([f"{seed} ({reason})" for seed, reason in failures.items()], max_count=4)
        report.add_note(f"No forecast for {reasons}. The default model forecasts every seed.")
    if len(da.outlier_seeds) == len(da.study):
        report.add_verdict(_ALL_OUTLIERS)
    add_prediction_section(report, outcome, config.above, MAX_VERDICT_LINES)
    if outcome.laws:
        add_law_section(report, outcome.laws, da)
    if not failures:
        report.add_verdict(_describe_outliers(da), _describe_method(da))
    if da.model and da.observed_curves and not da.posterior.draw_da:
        report.add_note(f"The {da.model.settings.kind} model gives no bands; the default one does.")
    if backtest := da.backtest:
        method = "Means over the long seeds, each left out in turn and forecast by the others."
        method = "From a backtest on the data cut short." if backtest.is_extrapolation else method
        sections.add_backtest_section(report, backtest, da, "backtest", method)
    elif da.long_seeds:
        report.add_note("There is no backtest: it needs two long seeds, or curves with turns to spare.")
    report.shorten_verdict()
    return report


def add_prediction_section(
    report: Report, outcome: PredictionOutcome, above: float | None, line_count: int = 2
) -> int:
    """Add the study, in up to `line_count` lines of the verdict. Return the working point of the plots."""
    da, forecast, scores = outcome.da, outcome.da.posterior, outcome.da.backtest_scores
    report.details = da
    report.add_metrics(
        model=da.model.settings.kind if da.model and da.observed_curves else "loss model",
        long_seeds=da.long_seeds,
        unlike_seeds=da.outlier_seeds,
        tracking_saved=da.tracking_saved,
        diverged=len(forecast.failures),
        backtest=None if scores is None else scores.to_dict("index"),
    )
    if da.outlier_seeds:
        report.add_metrics(without_unlike_seeds=da.summarize_configurations(da.is_inlier).to_dict("index"))
    lower, upper = da.intervals
    columns = {"da": np.asarray(forecast.known), "forecast": forecast.da, "lower": lower, "upper": upper}
    report.add_file("forecasts.csv", da.to_long_table(columns))
    line_count += len(report.verdict.splitlines())
    point = sections.add_study_section(report, da, above, outcome.losses)
    if not da.study.keys:
        _add_seed_plots(report, da, above)
    report.add_notes(da.notes)
    report.shorten_verdict(line_count)
    return point


def _add_seed_plots(report: Report, da: CompletedStudy, above: float | None) -> None:
    """Add the lowest seeds and the curves of a study with one working point."""
    lowest = sections.select_lowest_seeds(da)
    report.add_metrics(lowest_seeds=lowest[["seed", "final_da", "chance_of_minimum"]].to_dict("records"))
    if da.study.has_seeds:
        caption = "Every seed at the final turn, with their mean and minimum."
        report.add_plot("final_da", caption, plots.plot_final_da, da, above)
    name = "all_seeds" if da.study.has_seeds else "curves"
    report.add_plot(name, "As tracked, and then as estimated.", plots.plot_curves, {"DA against turns": da})


def _describe_outliers(da: CompletedStudy) -> str:
    """Give the DA without the outlier seeds too: each may be an input error, or the seed that matters."""
    if not 0 < len(da.outlier_seeds) < len(da.study):
        return ""
    seeds = format_seeds(da.outlier_seeds, max_count=4)
    mean, minimum = da.summarize_configurations(da.is_inlier)["da"]
    figures = f"mean {mean:#.4g} {da.study.unit}, lowest {minimum:#.4g} {da.study.unit}"
    return f"These figures count {seeds}, unlike the training seeds. The others give: {figures}."


def _describe_method(da: CompletedStudy) -> str:
    if da.model and da.observed_curves:
        name = da.model.settings.kind if da.long_seeds else f"saved {da.model.settings.kind}"
        last_turn, is_open, noun = da.model.grid.until, da.study.tracked_turns < da.grid.until, "curve"
    else:
        name, last_turn, noun = "loss", da.study.max_turn, "ray"
        is_open = ~(da.rays or da.configurations).is_settled
    if not is_open.any():
        return ""
    if last_turn < da.grid.until:
        return f"Past turn {last_turn:,} this is an extrapolation by the {name} model."
    saving = f", for {da.tracking_saved:,.1f} times less tracking" if da.tracking_saved >= 1.1 else ""
    return f"The {name} model completes {is_open.sum():,} of {format_count(len(is_open), noun)}{saving}."


TASK = Task(load_study_and_model, run_prediction, build_prediction_report, complete_config=complete_config)
