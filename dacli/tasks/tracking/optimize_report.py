"""The report of an optimisation of knobs. It precedes the report of the best lattice."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from dacli.aperture.definitions import Quantity, format_estimate
from dacli.formatting import format_count
from dacli.report.builder import Report
from dacli.search.grid import TrialList
from dacli.search.ranking import TrialRanking
from dacli.search.report import add_key_plots, add_trials
from dacli.search.trials import TrialResult
from dacli.tasks.tracking.config import TrackConfig
from dacli.tasks.tracking.plots import plot_progress
from dacli.tasks.tracking.report import COST_METRICS, build_tracking_report
from dacli.tasks.tracking.track import TrackingOutcome
from dacli.tracking.loading import Knobs
from dacli.tracking.racing import STAGES, Race

type Estimate = dict[str, float]
"""`da`, `lower` and `upper`."""
type Comparison = tuple[TrackingOutcome, TrackingOutcome | str]
"""The best and the starting lattice on the same angles. The second is the same object if the start has won,
or the reason why it has no DA."""


class OptimizationOutcome(NamedTuple):
    race: Race
    trial_list: TrialList
    start_knobs: Knobs
    result: Comparison
    confirmation: Comparison
    """On angles that took no part in the race."""


def build_optimization_report(best_config: TrackConfig, outcome: OptimizationOutcome) -> Report:
    race, trial_list, start_knobs, result, confirmation = outcome
    report, winner = Report(), race.find_winner()
    estimates = [_estimate_da(item, race.statistic) for item in (*result, *confirmation)]
    states = {item.state for item in (*result, *confirmation) if not isinstance(item, str)}
    reused_turns = int(winner.results[0].sum())  # The winner's measurement starts from those of the race.
    particle_turns = race.particle_turns + sum(state.particle_turns for state in states) - reused_turns
    full_scans = particle_turns / result[0].state.full_cost
    report.add_metrics(
        trials=len(race.candidates),
        best=trial_list.get_settings(race.candidates.index(winner)),
        start={key: start_knobs.get(key.partition(".")[2]) for key in trial_list.axes},
        goal=race.statistic,
        best_da=estimates[0],
        start_da=estimates[1],
        confirmation={"best_da": estimates[2], "start_da": estimates[3]},
        particle_turns=particle_turns,
        full_scans=full_scans,
    )
    _add_gain(report, outcome, estimates, best_config.band)
    settings = pd.DataFrame({name: report.metrics[name] for name in ("start", "best")})
    caption = f"best.yaml has the best. The search cost {full_scans:.2g} full scans of that lattice."
    report.add_table("Settings", settings.reset_index(names="key"), caption)
    caption = "Each trial where its tracking ended, and the best of those that were tracked to the last turn."
    report.add_plot("optimization", caption, plot_progress, race, report.metrics, best_config.band)
    _add_ranked_trials(report, race, trial_list)

    best_report = build_tracking_report(best_config, result[0])
    # The cost of the best lattice's own measurement would be mistaken for that of the search.
    best_metrics = {key: value for key, value in best_report.metrics.items() if key not in COST_METRICS}
    return replace(
        best_report,
        verdict=report.verdict,
        metrics=best_metrics | report.metrics,
        notes=report.notes + best_report.notes,
        tables=report.tables + [replace(table, in_terminal=False) for table in best_report.tables],
        plots=report.plots + best_report.plots,
        files=best_report.files | report.files,
    )


def _add_gain(report: Report, outcome: OptimizationOutcome, estimates: list[Estimate], level: float) -> None:
    """Add the verdict. `estimates` are those of `outcome.result`, and then of `outcome.confirmation`."""
    race, unit, (best_outcome, start_outcome) = outcome.race, outcome.race.grid.unit, outcome.result
    best, start = (format_estimate(item, level, unit) for item in estimates[:2])
    confirmed, confirmed_start = (format_estimate(item, level, unit, is_brief=True) for item in estimates[2:])
    name = f"{Quantity(race.statistic, unit).name} at turn {race.until:,}"
    angles = format_count(len(outcome.confirmation[0].state.grid.angles), "other angle")
    answer, check = f"The best {name} is {best}.", f"On {angles} the best has {confirmed}"
    if start_outcome is best_outcome:
        report.add_verdict("No trial beats the starting lattice.", f"Its {name} is {best}.")
    elif isinstance(start_outcome, str):
        report.add_verdict(answer, f"{check}.", "The starting lattice has no DA.")
        report.add_note(start_outcome)
    elif estimates[0]["da"] <= estimates[1]["da"] or estimates[2]["da"] <= estimates[3]["da"]:
        warning = f"No gain is confirmed, so keep the starting lattice. It has {start}."
        report.add_verdict(warning, answer, f"{check}, the start {confirmed_start}.")
    else:
        report.add_verdict(answer, f"The start has {start}.", f"{check}, the start {confirmed_start}.")


def _estimate_da(outcome: TrackingOutcome | str, statistic: str) -> Estimate:
    row = None
    if not isinstance(outcome, str):
        da = outcome.prediction.da
        row = da.summarize_configurations().loc["mean"] if statistic == "mean" else da.minimum_over_angles
    return {key: np.nan if row is None else float(row.get(key, np.nan)) for key in ("da", "lower", "upper")}


def _add_ranked_trials(report: Report, race: Race, trial_list: TrialList) -> None:
    candidates, quantity = race.candidates, Quantity(race.statistic, race.grid.unit)
    ranking = TrialRanking(trial_list, {"da": "higher"}, "da")
    trials = ranking.build_table(
        TrialResult(number, {} if candidate.failure else {"da": da}, candidate.failure)
        for number, (candidate, da) in enumerate(zip(candidates, race.estimate_da().da, strict=True))
    )
    winner = candidates.index(race.find_winner())  # It ranks above a trial with an equal estimate.
    trials = trials.loc[[winner, *trials.index.drop(winner)]].assign(rank=np.arange(len(trials)) + 1)
    turns = [0 if item.failure else race.get_turns(STAGES[len(item.scores) - 1]) for item in candidates]
    costs = [candidate.particle_turns for candidate in candidates]
    trials = trials.assign(turns=pd.Series(turns), particle_turns=pd.Series(costs))
    add_trials(report, ranking, trials, f"Best trials: estimated {quantity.format_title(race.until)}")
    add_key_plots(report, ranking, trials, f"estimated {quantity.axis_label}")
