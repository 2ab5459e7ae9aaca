"""The task `curves`: the DA of a study as far as it was tracked."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dacli.aperture.beam_loss import BeamLoss
from dacli.aperture.grid import choose_tracked_grid
from dacli.aperture.study import Study
from dacli.aperture.study_da import StudyDA
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.report.builder import MAX_VERDICT_LINES, Report
from dacli.runs.task import RunContext, Task
from dacli.tasks.aperture import report as sections
from dacli.tasks.aperture.config import CurvesConfig
from dacli.tasks.aperture.plots import plot_curves

type CurvesOutcome = tuple[StudyDA, BeamLoss | None]


def load_study(config: CurvesConfig, in_memory: InMemory, jobs: int) -> Study:
    return config.data.load_study(in_memory, tracked_turns=config.data.until)


def complete_config(config: CurvesConfig, study: Study) -> CurvesConfig:
    grid = choose_tracked_grid(study, config.data.step, config.data.until)
    return config.model_copy(update={"data": config.data.replace_grid(grid)})


def compute_tracked_da(config: CurvesConfig, study: Study) -> StudyDA:
    grid = choose_tracked_grid(study, config.data.step, config.data.until)
    return StudyDA.from_study(study, config.data.average, grid, config.band, config.random_state)


def run_curves(config: CurvesConfig, study: Study, context: RunContext) -> CurvesOutcome:
    da = compute_tracked_da(config, study)
    if np.isnan(da.values[:, -1]).all():
        raise InputError(f"No seed has a DA at turn {da.grid.until:,}. Change data.step or data.until.")
    return da, sections.estimate_losses(da, config)


def build_curves_report(config: CurvesConfig, outcome: CurvesOutcome) -> Report:
    da, losses = outcome
    report = Report(details=da)
    report.add_metrics(seeds=da.study.labels["seed"].nunique(), step=da.grid.step, until=da.grid.until)
    report.add_notes(_iter_tracking_notes(da))
    report.add_file("curves.csv", da.curves)
    sections.add_study_section(report, da, config.above, losses)
    if not da.study.keys:
        _add_turns_section(report, da)
    if len(report.verdict.splitlines()) < MAX_VERDICT_LINES:
        report.add_verdict(f"The data: {da.study.description}")
    report.shorten_verdict()
    return report


def list_data_notes(da: StudyDA) -> list[str]:
    """Return the notes of the report, without building it."""
    return [*_iter_tracking_notes(da), *da.study.notes, *sections.iter_range_notes(da)]


def _iter_tracking_notes(da: StudyDA) -> Iterator[str]:
    """Yield notes on the seeds that stop early, have no grid point, or are partly estimated."""
    study = da.study
    if (is_short := study.tracked_turns < da.grid.until).any():
        first, last = study.tracked_turns[is_short].min(), study.tracked_turns[is_short].max()
        turns = f"turn {first:,}" if first == last else f"turns {first:,} to {last:,}"
        seeds = study.format_configurations(is_short)
        yield f"Tracking ends at {turns} for {seeds}. `dacli predict` forecasts the rest."
    if (is_empty := np.isnan(da.values).all(axis=1)).any():
        yield f"No multiple of the step lies in the tracked turns of {study.format_configurations(is_empty)}."
    if (is_estimated := ~np.isnan(da.posterior.da).all(axis=1)).any():
        yield (
            f"For {study.format_configurations(is_estimated)}, some particles were not tracked as far as the "
            "others. Their part of the DA is estimated from the rest, with a band."
        )


def _add_turns_section(report: Report, da: StudyDA) -> None:
    """Add the DA against turns of a study with one working point."""
    study, turns, final_da = da.study, da.grid.turns, da.values[:, -1]
    report.add_metrics(
        final_da_mean=np.nanmean(final_da),
        final_da_minimum=np.nanmin(final_da),
        worst_seed=study.names[np.nanargmin(final_da)],
    )
    if not study.turns_known:
        return
    decades = np.searchsorted(turns, 10 ** np.arange(len(str(turns[-1]))))
    columns = np.unique([*decades[turns[decades] >= study.first_timed_loss], len(turns) - 1])
    values = pd.DataFrame(da.values[:, columns], columns=turns[columns]).dropna(axis="columns", how="all")
    rows = values.agg(["count", "mean", "min", "max"]).set_axis(["seeds", "mean", "minimum", "maximum"]).T
    rows = rows if study.has_seeds else rows["mean"].to_frame("DA")
    report.add_table(f"{da.quantity.name} against turns, in {study.unit}", rows.reset_index(names="turn"))
    report.add_plot("curves", "The DA against turns.", plot_curves, {"DA against turns": da})


TASK = Task(load_study, run_curves, build_curves_report, complete_config=complete_config)
