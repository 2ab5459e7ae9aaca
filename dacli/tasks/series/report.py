"""The outcomes of `series`, and their report and plots."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dacli.arrays import Floats, select_even_indices
from dacli.report.builder import Report
from dacli.report.learning_curve import plot_learning_curves
from dacli.report.style import BLUE, GREY, INK, ORANGE, create_axes, create_panels
from dacli.series.evaluation import MAX_VALID_ERROR
from dacli.series.time_axis import TimeAxis
from dacli.tasks.series.config import SeriesConfig
from dacli.tasks.series.inputs import Series, TrainedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADINGS = {"nrmse": "NRMSE", "final_nrmse": "at the last point", "valid_points": "valid points"}
_MAX_TABLE_POINTS = 10
_MAX_PLOTTED_COLUMNS = 6
_MAX_MEAN_CROSSINGS = 70
"""With more, the oscillations of a plotted forecast merge into a solid area."""


@dataclass(frozen=True)
class Experiment:
    """The mappings are by model name, with the network first."""

    series: Series
    train_count: int
    trained: TrainedModel
    forecasts: Mapping[str, Floats]
    """The whole test part, generated from its start."""
    median_errors: Mapping[str, Floats]
    """The median absolute error of `forecasts`, per column."""
    valid_point_count: int
    """The valid length of the network's entry in `forecasts`."""
    errors: Mapping[str, Floats]
    """The normalised errors of forecasts from several starts, of shape (starts, horizon)."""
    scores: pd.DataFrame
    """The metrics of `errors`, indexed by model, best first."""
    future: Floats
    """The network's forecast from the last value to the end of the inputs."""


@dataclass(frozen=True)
class Continuation:
    series: Series
    trained: TrainedModel
    axis: TimeAxis
    """Extended to the end of `forecast`."""
    forecast: Floats
    out_of_range_column: int | None
    """The first column that ends far outside the model's training range."""


def build_series_report(config: SeriesConfig, outcome: Experiment | Continuation) -> Report:
    report = Report(metrics={"model": config.model.kind}, notes=list(outcome.series.notes))
    if isinstance(outcome, Experiment):
        _add_scores(report, config.model.kind, outcome)
        _add_generation(report, config.model.kind, outcome)
    else:
        _add_continuation(report, config.model.kind, outcome)
    return report


def _add_scores(report: Report, kind: str, experiment: Experiment) -> None:
    """Add the comparison with the baselines, over the forecasts from several starts."""
    scores, baselines = experiment.scores.to_dict("index"), experiment.scores.drop(kind)
    network, baseline, (start_count, horizon) = (
        scores[kind],
        baselines.index[0],
        experiment.errors[kind].shape,
    )
    nrmse, baseline_nrmse, diverged_count = network["nrmse"], scores[baseline]["nrmse"], network["diverged"]
    finding = "beats" if nrmse < baseline_nrmse and not diverged_count else "does not beat"
    reason = f"NRMSE {nrmse:.3g} against {baseline_nrmse:.3g}"
    if diverged_count:
        reason = f"{diverged_count} of its {start_count} forecasts diverged"
    report.add_verdict(
        f"The {kind} network {finding} the best baseline, {baseline}: {reason}.",
        f"Its forecasts of {horizon:,} points typically stay valid for {network['valid_points']:,.0f}, "
        f"and a baseline's for at most {baselines['valid_points'].max():,.0f}.",
    )
    report.add_metrics(test_nrmse=nrmse, valid_points=network["valid_points"], diverged=diverged_count)
    report.add_metrics(test_scores=scores)
    report.add_table(
        f"Forecasts of {horizon:,} points from {start_count} starts in the test part, best model first",
        experiment.scores.rename(columns=_HEADINGS).reset_index(),
        "NRMSE: the RMS error over the training part's standard deviation. "
        f"A forecast is valid until its error passes {MAX_VALID_ERROR} of that; the median is shown.",
    )
    report.add_file("scores.csv", experiment.scores.reset_index())


def _add_generation(report: Report, kind: str, experiment: Experiment) -> None:
    """Add the forecast of the whole test part and of the rows after it, the plots and the model."""
    series, forecast, future = experiment.series, experiment.forecasts[kind], experiment.future
    axis, valid_count = series.axis.resize(len(series.values) + len(future)), experiment.valid_point_count
    divergence = _report_divergence(report, series.axis, forecast)
    report.add_verdict(
        f"Trained on {experiment.train_count:,} points, it generated the last {len(forecast):,} "
        f"and stayed valid for {valid_count:,}.{divergence}"
    )
    report.add_metrics(rest_valid_points=valid_count, rest_diverged=bool(divergence))
    if series.is_aperture:
        report.add_note("A forecast from one curve is weak. With other seeds, use: dacli predict DATA")
    medians = pd.DataFrame({"column": series.names, **experiment.median_errors})
    title = "The whole test part in one go: the median absolute error, in each column's own unit"
    report.add_table(title, medians, "It is empty where the forecast diverged.", in_terminal=False)
    _add_forecast_file(report, series, axis, np.vstack([forecast, future]))
    plotted = {name: experiment.forecasts[name] for name in (kind, experiment.scores.drop(kind).index[0])}
    _add_forecast_plot(report, "forecast", series, series.axis, plotted)
    if len(future):
        divergence = _report_divergence(report, axis, future)
        report.add_note(f"forecasts.csv follows the inputs for {len(future):,} more points.{divergence}")
        _add_forecast_plot(report, "continuation", series, axis, {kind: future})
    caption = "The error against the points ahead: the median over all starts."
    report.add_plot("error_against_horizon", caption, plot_error_growth, experiment.errors)
    if curves := experiment.trained.model.network.readout.learning_curves:
        report.add_plot("learning_curves", "How the MLP readout learnt.", plot_learning_curves, curves)
    report.model = experiment.trained.to_saved()


def _add_continuation(report: Report, kind: str, continuation: Continuation) -> None:
    series, trained, axis = continuation.series, continuation.trained, continuation.axis
    divergence = _report_divergence(report, axis, forecast := continuation.forecast)
    report.add_verdict(
        f"The saved network continued the series by {len(forecast):,} points, to {axis.format_time(-1)}.",
        divergence.strip(),
        f"In its test, forecasts of {trained.horizon:,} points typically stayed valid for "
        f"{trained.valid_points:,.0f}.",
    )
    report.add_metrics(forecast_points=len(forecast), diverged=int(bool(divergence)))
    if (column := continuation.out_of_range_column) is not None:
        low, high = trained.model.known_range.edges[:, column]
        report.add_note(
            f"'{series.names[column]}' ends at {series.values[-1, column]:.4g}, far outside the {low:.4g} to "
            f"{high:.4g} that the model learnt from. Check its unit; the forecast may be poor."
        )
    _add_forecast_plot(report, "forecast", series, axis, {kind: forecast})
    table = _add_forecast_file(report, series, axis, forecast)
    rows = select_even_indices(len(series.values), len(table) - 1, _MAX_TABLE_POINTS)
    report.add_table("The forecast, at some of its points", table.iloc[rows, ::2])


def _report_divergence(report: Report, axis: TimeAxis, forecast: Floats) -> str:
    """If `forecast`, which ends with `axis`, diverged, add a note and return a sentence to append."""
    if not (is_diverged := np.isnan(forecast[:, 0])).any():
        return ""
    count = int(is_diverged.argmax())
    report.add_note(
        f"The forecast is empty from {axis.format_time(count - len(forecast))}, where it diverged. "
        "To prevent that, train with a larger ridge: dacli train SPEC --set model.ridge=VALUE"
    )
    return f" It diverged after {count:,} points."


def _add_forecast_plot(
    report: Report, name: str, series: Series, axis: TimeAxis, forecasts: Mapping[str, Floats]
) -> None:
    """Add the plot of `forecasts`, which end with `axis`."""
    seen = "only the inputs" if series.input_names else "nothing"
    caption = f"The series, and its continuation with {seen} seen past the dashed line."
    if (column_count := len(series.names + series.input_names)) > _MAX_PLOTTED_COLUMNS:
        caption += f" The first {_MAX_PLOTTED_COLUMNS} of {column_count} columns."
    report.add_plot(name, caption, plot_forecasts, series, axis, forecasts)


def _add_forecast_file(report: Report, series: Series, axis: TimeAxis, forecast: Floats) -> pd.DataFrame:
    """Add and return the forecasts.csv of `forecast`, which ends with `axis`."""
    cells = np.full((len(axis.times), len(series.names), 2), np.nan)
    cells[: len(series.values), :, 0] = series.measured_values
    cells[-len(forecast) :, :, 1] = forecast
    names = [label for name in series.names for label in (name, f"{name}_forecast")]
    table = pd.DataFrame(cells.reshape(len(cells), -1), columns=names)
    table.insert(0, axis.name, axis.times, allow_duplicates=True)
    report.add_file("forecasts.csv", table)
    return table


def plot_forecasts(series: Series, axis: TimeAxis, forecasts: Mapping[str, Floats]) -> Figure:
    """Plot one panel per column, with the last observed values and `forecasts`, which end with `axis`."""
    start = len(axis.times) - len(next(iter(forecasts.values())))
    names = [*series.names, *(f"{name} (input)" for name in series.input_names)][:_MAX_PLOTTED_COLUMNS]
    has_dates, columns = axis.times.dtype.kind == "M", [*series.measured_values.T, *series.inputs.T]
    times = (axis.times if has_dates else axis.numbers).to_numpy()
    figure, panels = create_panels(len(names), 1, height=2.8 + 1.4 * len(names), sharex=True)
    history = series.values[:start, : len(names)]
    crossing_count = np.diff(history > history.mean(axis=0), axis=0).sum(axis=0).max()
    length = min(len(times) - start, _MAX_MEAN_CROSSINGS * start // max(crossing_count, 1))
    first, end = max(0, start - max(length // 2, 50)), start + length
    for column, (axes, name) in enumerate(zip(panels, names, strict=True)):
        values = columns[column][first:end]
        axes.plot(times[first:][: len(values)], values, color=GREY, linewidth=3, label="data")
        for rank, (model, forecast) in enumerate(forecasts.items() if column < len(series.names) else ()):
            style = {"color": ORANGE if rank else BLUE, "linewidth": 1.3, "zorder": 3 - rank / 2}
            axes.plot(times[start:end], forecast[:length, column], label=model, **style)
        axes.axvline(times[start - 1], color=INK, linestyle="--", linewidth=0.8)
        axes.set_ylabel(name[:24])
    suffix = f" (the first {length:,} forecast points)" if end < len(times) else ""
    panels[-1].set_xlabel((axis.name if has_dates else axis.unit)[:60] + suffix)
    if not has_dates:
        panels[-1].ticklabel_format(axis="x", scilimits=(-4, 9))
    panels[0].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, borderaxespad=0)
    panels[0].set_title("The series, and its forecast from the dashed line", pad=26)
    return figure


def plot_error_growth(errors: Mapping[str, Floats]) -> Figure:
    """Plot each model's median of errors (starts, horizon). A diverged forecast counts as infinite."""
    figure, axes = create_axes()
    for model, rows in errors.items():
        median = np.ma.median(np.ma.where(np.isnan(rows), np.inf, rows), axis=0)
        marker = "o" if len(median) < 10 else ""
        axes.plot(np.arange(1, len(median) + 1), np.maximum(median, 1e-16), marker=marker, label=model)
    axes.axhline(MAX_VALID_ERROR, color=INK, linestyle=":", linewidth=1, label="limit of validity")
    axes.set(yscale="log", xlabel="points ahead", ylabel="error / standard deviation")
    axes.set_title("Median forecast error against the horizon")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
