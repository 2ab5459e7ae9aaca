"""The report of a search, with its plots. It precedes the report of the best trial."""

import math
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dacli.arrays import Floats
from dacli.config.base import Range, TaskConfig
from dacli.config.yaml_io import format_spec
from dacli.formatting import format_count, format_list
from dacli.report.builder import MAX_VERDICT_WIDTH, Report
from dacli.report.style import BLUE, GREEN, GREY, ORANGE, RED, create_axes
from dacli.runs.directory import BEST_SPEC_FILE, RunDirectory
from dacli.search.grid import TrialList, is_numeric
from dacli.search.ranking import TRIALS_FILE, Effect, TrialRanking, to_cell
from dacli.search.trials import REFERENCE_LABELS, Evaluation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

_MAX_TICKS = 12
_MAX_LABELLED_CELLS = 64
_MAX_LINES, _COLOURED_TRIAL_COUNT = 100, 5
_LEGEND_LOCATION: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
_MAX_HEAT_MAPS = 15
_TOP_TRIAL_COUNT = 10
_TIE_TOLERANCE = 1e-3
"""Scores within this fraction tie: single-precision states round differently in a group of trials."""


def build_search_report(
    ranking: TrialRanking,
    trials: pd.DataFrame,
    best: Evaluation,
    references: Mapping[str, Evaluation],
    label: str,
    directory: RunDirectory | None,
) -> Report:
    """Return the report of `best` with the search's sections first. `label` names the metric."""
    metric, settings = ranking.metric, ranking.trial_list.get_settings(trials.index[0])
    report = Report(files={**best.report.files}, model=best.report.model, details=best.report.details)
    report.add_metrics(trials=len(trials), best=settings)
    add_warning(report, ranking, best, references, directory)
    values = ", ".join(f"{key}={to_cell(value)}" for key, value in settings.items())
    line = f"The best of {format_count(len(trials), 'trial')} has {values}."
    report.add_verdict(textwrap.shorten(line, MAX_VERDICT_WIDTH, placeholder=f" and more: {BEST_SPEC_FILE}."))
    add_trials(report, ranking, trials, f"Best trials, by validation {label}")
    report.add_metrics({f"validation_{metric}": trials[metric].iloc[0]})
    _add_scores(report, best, references, metric, label)
    label, scores = f"validation {label}", ranking.select_scores(trials)
    if len(scores) and not ranking.trial_list.planes:
        levels = {
            REFERENCE_LABELS[name]: item.get_scores(metric)["validation"] for name, item in references.items()
        }
        caption = f"The {label} in the order of the trials, without those that diverged or failed."
        report.add_plot("search_progress", caption, plot_progress, scores, levels, label)
    add_key_plots(report, ranking, trials, label)
    _add_effects(report, ranking, trials, label)
    if min((ranks := ranking.compute_ranks(trials)).shape) > 1:
        caption = f"Each trial's rank under every metric. The best five by {label} are in colour."
        ranks = ranks.rename(columns={metric: label.removeprefix("validation ")})
        report.add_plot("search_metrics", caption, plot_metric_ranks, ranks)
    report.add_metrics(best.report.metrics)
    report.add_notes([*best.report.notes, " ".join(["The best trial:", *best.report.verdict.split()])])
    report.tables += [replace(table, in_terminal=False) for table in best.report.tables]
    report.plots += best.report.plots
    add_best_spec(report, best.config, directory)
    return report


def add_warning(
    report: Report,
    ranking: TrialRanking,
    best: Evaluation,
    references: Mapping[str, Evaluation],
    directory: RunDirectory | None,
) -> None:
    """If a reference beats `best`, say so in the verdict, and add its spec as a file.

    The test counts too: the best of many noisy validation scores is partly luck.
    """
    for name, reference in references.items():
        stages, model = [], REFERENCE_LABELS[name]
        for stage, result in reference.results.items():
            loss, best_loss = ranking.get_loss(result), ranking.get_loss(best.results[stage])
            if loss < best_loss and not math.isclose(loss, best_loss, rel_tol=_TIE_TOLERANCE):
                stages.append(stage)
        if stages:
            report.add_file(file := f"{name}.yaml", format_spec(reference.config))
            command = "dacli.train(spec, {'model': {}})" if name == "default" else "dacli.train(spec)"
            if directory:
                command = f"dacli train {shlex.quote(str(directory.path / file))}"
            report.add_verdict(f"Keep {model}: the best trial is worse in {' and '.join(stages)}.")
            report.add_note(f"To train {model}: {command}")
            report.add_metrics(worse_than=name)
            return


def add_trials(report: Report, ranking: TrialRanking, trials: pd.DataFrame, title: str) -> None:
    """Add `trials` as a file, its first rows as the table `title`, `on_edge`, and the notes on them."""
    rows = trials[["rank", *ranking.trial_list.axes, ranking.metric, "status"]].head(_TOP_TRIAL_COUNT)
    report.add_table(title, rows, f"{TRIALS_FILE} has every trial and metric.")
    report.add_file(TRIALS_FILE, trials)
    report.add_metrics(on_edge=(edge_keys := ranking.find_edge_keys(trials)))
    if edge_keys:
        command = f"dacli {'gridsearch' if ranking.trial_list.planes else 'optimize'} SPEC"
        finding = f"The best value lies at the edge of the search for {format_list(edge_keys)}"
        report.add_note(f"{finding}. Unless that is the key's limit, widen its range and rerun `{command}`.")
    for status, causes in trials["cause"].groupby(trials["status"]):
        if status != "ok":
            count = f"{len(causes):,} of {len(trials):,}"
            report.add_note(f"{count} trials {status}. The first: {causes.iloc[0]}")


def add_key_plots(report: Report, ranking: TrialRanking, trials: pd.DataFrame, label: str) -> None:
    """Add a plot of the score, named `label`, against each key that varies."""
    trial_list, scores = ranking.trial_list, ranking.select_scores(trials)
    for key, axis in trial_list.axes.items():
        if len(scores) and (isinstance(axis, Range) or len(axis) > 1):
            caption = f"The {label} against {key}, without the trials that diverged or failed."
            report.add_plot(f"search_{key}", caption, plot_key_scores, trial_list, key, scores, label)


def add_best_spec(report: Report, config: TaskConfig, directory: RunDirectory | None) -> None:
    """Add `config` as best.yaml, unless the user has edited that file since an earlier attempt."""
    best_spec, file = format_spec(config), directory and directory.path / BEST_SPEC_FILE
    if file and file.exists() and file.read_bytes() != best_spec.encode():
        note = "has been edited, so it was left as it is. The model and scores are the winner's."
        report.notes.insert(0, f"{BEST_SPEC_FILE} {note}")
    else:
        report.add_file(BEST_SPEC_FILE, best_spec)


def _add_scores(
    report: Report, best: Evaluation, references: Mapping[str, Evaluation], metric: str, label: str
) -> None:
    """Add the scores of `best` and of the references to the verdict, the metrics and the tables."""
    rows = []
    for name, item in {"best trial": best, **references}.items():
        scores = {f"{stage}_{metric}": score for stage, score in item.get_scores(metric).items()}
        diverged_count = sum(result.diverged_count for result in item.results.values())
        rows.append({"model": REFERENCE_LABELS.get(name, name), **scores, "diverged": diverged_count})
        if name in references:
            report.add_metrics({name: scores})
    report.add_table(f"The best trial and the untuned models: {label}", pd.DataFrame(rows), in_terminal=False)
    line = " and ".join(f"{score:.4g} in {stage}" for stage, score in best.get_scores(metric).items())
    if default := references.get("default"):
        default_scores = " and ".join(f"{score:.4g}" for score in default.get_scores(metric).values())
        line += f"; the default's is {default_scores}"
    report.add_verdict(f"Its {label} is {line}.")


def _add_effects(report: Report, ranking: TrialRanking, trials: pd.DataFrame, label: str) -> None:
    """Add the table of all effects, and a heat map of each pair of keys that interacts most."""
    effects, sign = ranking.compute_effects(trials), ranking.get_sign(ranking.metric)
    rows = pd.DataFrame([_build_effect_row(effect, sign) for effect in effects])
    caption = (
        f"A value's score is the {label} of its best trial. "
        "The variance is that which a key explains alone, or which a pair adds to its two keys."
    )
    report.add_table("How much each key and pair of keys matters", rows, caption, in_terminal=False)
    for effect in [effect for effect in effects if len(effect.axes) == 2][:_MAX_HEAT_MAPS]:
        caption = f"The best {label} against {' and '.join(effect.axes)}. A gap: diverged or failed."
        name = f"search_{'_and_'.join(effect.axes)}"
        report.add_plot(name, caption, plot_pair_effect, effect, sign, label)


def _build_effect_row(effect: Effect, sign: int) -> dict[str, Any]:
    values, scores = list(product(*effect.axes.values())), effect.best_scores.ravel()
    order = np.argsort(sign * scores, kind="stable")
    row: dict[str, Any] = {"key": " × ".join(effect.axes)}
    for name, index in (("best", order[0]), ("worst", order[-1])):
        row[f"{name} value"] = ", ".join(str(to_cell(value)) for value in values[index])
        row[f"{name} score"] = scores[index]
    return row | {"variance %": round(100 * effect.variance_fraction, 1)}


def plot_progress(scores: pd.Series, levels: Mapping[str, float], score_label: str) -> Figure:
    """Plot `scores`, as for `plot_key_scores`, against the trial number, with a line for each of `levels`."""
    figure, axes = create_axes()
    best_indices = pd.Series(range(len(scores)), scores.index + 1).sort_index().cummin()
    axes.step(best_indices.index, scores.iloc[best_indices], where="post", color=BLUE, label="best so far")
    for (name, level), color in zip(levels.items(), (GREEN, ORANGE), strict=False):
        axes.axhline(level, color=color, linestyle="--", label=name)
    axes.set(xlabel="trial", title="Best score against the number of trials")
    axes.locator_params(axis="x", integer=True)
    _draw_trials(axes, list(scores.index + 1), scores, score_label)
    return figure


def plot_key_scores(trial_list: TrialList, key: str, scores: pd.Series, score_label: str) -> Figure:
    """Plot `scores`, which are best first and indexed by trial number, against the value of `key`."""
    axis, values = trial_list.axes[key], [trial_list.get_settings(number)[key] for number in scores.index]
    figure, axes = create_axes()
    if isinstance(axis, Range):
        axes.set(xlabel=key, xscale="log" if axis.log else "linear")
    else:  # A key outside its planes of a grid has the spec's value, which the axis may lack.
        choices = list(dict.fromkeys([*axis, *values]))
        choices = sorted(choices) if is_numeric(choices) else choices
        _set_axis_labels(axes.xaxis, key, choices)
        values = list(map(choices.index, values))
        best_scores = scores.groupby(np.array(values)).first()
        axes.plot(best_scores, "o-" if is_numeric(choices) else "o", color=BLUE, label="best for each value")
    axes.set_title(f"Score against {key}")
    _draw_trials(axes, values, scores, score_label)
    return figure


def _draw_trials(axes: Axes, positions: Sequence[float], scores: pd.Series, score_label: str) -> None:
    axes.plot(positions, scores, "o", color=GREY, markersize=5, zorder=1, label="trial")
    axes.plot(positions[0], scores.iloc[0], "*", color=RED, markersize=15, label="best trial")
    axes.set(ylabel=score_label, yscale="log" if _needs_log_scale(scores.to_numpy()) else "linear")
    axes.legend(**_LEGEND_LOCATION)


def plot_pair_effect(effect: Effect, sign: int, score_label: str) -> Figure:
    """Plot the best score for each pair of values as a heat map. `sign` turns a score into a loss."""
    from matplotlib.colors import LogNorm, Normalize

    scores, is_loss = effect.best_scores, sign > 0
    figure, axes = create_axes(height=5)
    norm = LogNorm() if _needs_log_scale(scores) else Normalize()
    colormap = "viridis_r" if is_loss else "viridis"
    figure.colorbar(axes.imshow(scores, colormap, norm, aspect="auto", origin="lower"), label=score_label)
    if scores.size <= _MAX_LABELLED_CELLS:
        for row, column in np.argwhere(np.isfinite(scores)):
            color = "k" if (norm(scores[row, column]) < 0.4) == is_loss else "w"
            text = f"{scores[row, column]:.3g}"
            axes.text(column, row, text, in_layout=False, ha="center", va="center", color=color, size=11)
    if np.isfinite(scores).any():
        row, column = divmod(np.nanargmin(sign * scores), scores.shape[1])
        axes.bar(column, 1, 1, row - 0.5, fill=False, edgecolor=RED, linewidth=3, clip_on=False)
    axes.set_title("Best score for each pair of values; the best of them is framed")
    axes.grid(False)
    for axis, key in zip((axes.yaxis, axes.xaxis), effect.axes, strict=True):
        _set_axis_labels(axis, key, effect.axes[key])
    return figure


def plot_metric_ranks(ranks: pd.DataFrame) -> Figure:
    """Plot `ranks`, which has a row for each trial, best first, and a column for each metric."""
    figure, axes = create_axes()
    rows, names = ranks.to_numpy(), list(ranks.columns)
    for rank, row in enumerate(rows[:_COLOURED_TRIAL_COUNT], 1):
        axes.plot(names, row, "o-", label=f"rank {rank} in trials.csv", zorder=3)
    others = rows[_COLOURED_TRIAL_COUNT :: max(1, len(rows) // _MAX_LINES)]
    for index, row in enumerate(others):
        axes.plot(row, color=GREY, alpha=0.4, label=None if index else "other trials")
    axes.set(title="Rank of each trial under every validation metric", ylabel="rank")
    axes.set_ylim(len(ranks) + 0.5, 0.5 - len(ranks) / 50)
    axes.set_xticks(names, names, rotation=20, ha="right")
    axes.locator_params(axis="y", integer=True)
    axes.legend(**_LEGEND_LOCATION)
    return figure


def _needs_log_scale(scores: Floats) -> bool:
    finite = scores[np.isfinite(scores)]
    return len(finite) > 0 and bool(finite.min() > 0 and finite.max() > 10 * finite.min())


def _set_axis_labels(axis: Axis, key: str, values: Sequence[Any]) -> None:
    positions = range(0, len(values), math.ceil(len(values) / _MAX_TICKS))
    cells = (to_cell(values[position]) for position in positions)
    axis.set_ticks(positions, [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells])
    axis.set_label_text(key)
