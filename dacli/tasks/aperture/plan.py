"""The task `plan`: the first pass, the next round, or a replay on a complete study."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dacli.aperture.definitions import Average, expand_angles
from dacli.aperture.forecasters.settings import EnsembleSettings
from dacli.aperture.grid import Grid, choose_grid
from dacli.aperture.planning import rounds
from dacli.aperture.planning.rounds import MAX_ROUNDS, Round
from dacli.aperture.prediction import complete_study
from dacli.aperture.scan import AMPLITUDE_TOLERANCE
from dacli.aperture.study import Study
from dacli.aperture.study_da import StudyDA
from dacli.arrays import Bools
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.formatting import format_count
from dacli.report.builder import Report
from dacli.report.style import BLUE, GREEN, GREY, INK, RED, create_axes, create_panels
from dacli.runs.task import NoData, RunContext, Task
from dacli.tasks.aperture.config import PlanConfig
from dacli.tasks.aperture.plots import add_bottom_legend, format_plot_title
from dacli.tasks.aperture.report import add_study_section, format_probability

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED_RAYS, _MAX_RAY_LABELS = 70, 15

type RoundOutcome = tuple[Round, StudyDA | None]
"""The next round, and the DA from the results before it; None for the first pass."""


@dataclass(frozen=True, eq=False)
class ReplayOutcome:
    results: dict[str, StudyDA]
    """By method: "full scan", "plan" and, with enough seeds, "forecast"."""
    method_scores: pd.DataFrame
    round_scores: pd.DataFrame
    """One row for the first pass, and one for each round."""


def load_results(config: PlanConfig, in_memory: InMemory, jobs: int) -> Study | NoData:
    if config.data is None:
        return NoData()
    study = config.data.load_study(in_memory)
    if not study.scans:
        raise InputError(
            f"A plan requires particles, but {study.name} contains only DA values. "
            "Give the turns that each particle survived, or forecast the curves with `dacli predict`."
        )
    if config.replay and not study.rays.is_settled(config.until).all():
        raise InputError(
            f"`replay` requires a study that is complete to turn {config.until:,}, but some particles of "
            f"{study.name} stop earlier. Lower --until, or omit --replay to plan the remaining tracking."
        )
    return study


def run_plan(config: PlanConfig, study: Study | NoData, context: RunContext) -> RoundOutcome | ReplayOutcome:
    if isinstance(study, NoData) or config.data is None:
        return _plan_initial_grid(config), None
    if config.replay:
        return _run_replay(config, study, config.data.average)
    da = _estimate_final_da(config, study, config.data.average)
    assert da.estimator is not None
    return rounds.plan_round_from_model(da.estimator.model, config), da


def _plan_initial_grid(config: PlanConfig) -> Round:
    assert config.angles
    assert config.amplitudes
    levels = {key: list(dict.fromkeys(values)) for key, values in config.scan.items()}
    seeds = [str(seed + 1) for seed in range(config.seeds or 1)]
    labels = pd.MultiIndex.from_product([*levels.values(), seeds], names=[*levels, "seed"]).to_frame(False)
    angles = expand_angles(config.angles)
    return rounds.plan_first_pass(labels, angles, config.amplitudes.values, config.until, config)


def _estimate_final_da(config: PlanConfig, study: Study, average: Average) -> StudyDA:
    """Estimate the DA at the final turn only, which is much faster than the whole curves."""
    grid = Grid(config.until, config.until)
    return StudyDA.from_study(study, average, grid, config.band, config.random_state, to_end=True)


def _run_replay(config: PlanConfig, study: Study, average: Average) -> ReplayOutcome:
    until, random_state = config.until, config.random_state
    complete = study.until(until)
    steps = rounds.replay_plan(complete, until, config, random_state)
    passes = [_estimate_final_da(config, partial_study, average) for partial_study, _ in steps]
    full = _estimate_final_da(config, complete, average)
    results = {"full scan": full, "plan": passes[-1]}
    if truncated := rounds.truncate_for_forecast(complete, until):
        model, grid = EnsembleSettings(), choose_grid(truncated, until=until)
        results["forecast"] = complete_study(truncated, model, grid, config.band, average, random_state)
    by_method = pd.DataFrame({"method": name, **_score_estimate(da, full)} for name, da in results.items())
    by_round = pd.DataFrame({"round": index, **_score_estimate(da, full)} for index, da in enumerate(passes))
    return ReplayOutcome(results, by_method, by_round)


def _score_estimate(da: StudyDA, full: StudyDA) -> dict[str, float]:
    truth, estimate = full.configurations.da, da.configurations.da
    lower, upper = (da.seeds[edge].fillna(da.seeds["final_da"]) for edge in ("lower", "upper"))
    return {
        "cost": da.study.rays.cost / full.study.rays.cost,
        "mean": float(estimate.mean()),
        "minimum": (da.minimum_over_angles or {}).get("da", np.nan),
        "error": float(np.abs(estimate - truth).mean()),
        "held": float(((lower - 1e-9 <= truth) & (truth <= upper + 1e-9)).mean()),
    }


def build_plan_report(config: PlanConfig, outcome: RoundOutcome | ReplayOutcome) -> Report:
    if isinstance(outcome, ReplayOutcome):
        return _build_replay_report(config, outcome)
    plan, da = outcome
    report = Report(details=plan)
    report.add_metrics(
        done=plan.done,
        round=plan.number,
        particles=len(plan.particles),
        goal=config.goal,
        budget=config.budget,
        spent=plan.spent_fraction,
        planned=plan.planned_fraction,
    )
    report.add_file("plan.csv", plan.particles)
    if plan.jobs is not None:
        report.add_file("jobs.csv", plan.jobs)
    if da is None:
        _add_first_pass(report, config, plan)
        return report
    report.add_notes(_iter_setup_notes(config, plan, da.study))
    if plan.done:
        _add_completion(report, config, plan)
    else:
        _add_round(report, config, plan)
    _add_estimate_section(report, config, da, planned=plan.turn_max > 0)
    return report


def _add_first_pass(report: Report, config: PlanConfig, plan: Round) -> None:
    is_full = plan.turn_max.max() == config.until
    command = "dacli predict RESULTS" if is_full else f"dacli plan RESULTS --until {config.until}"
    report.add_verdict(
        f"{'Full scan' if is_full else 'First pass'}: {_format_instruction(plan)}.",
        f"Add the turns that each particle survived as a column `turns`, and run `{command}`.",
    )


def _add_round(report: Report, config: PlanConfig, plan: Round) -> None:
    limit = f" of at most {MAX_ROUNDS}" if config.budget or config.goal == "proof" else ""
    name = "The rest of the full scan" if config.budget == 1 else f"Round {plan.number}{limit}"
    report.add_verdict(f"{name}: {_format_instruction(plan)}. So far:")
    report.add_note(
        f"{plan.spent_fraction:.1%} of the full scan's tracking is spent, and this round adds about "
        f"{plan.planned_fraction:.1%}. Save its results and `turn_max` beside the others, and run this again."
    )
    if config.goal == "proof" and plan.number == MAX_ROUNDS and config.budget is None:
        report.add_note("A proof needs every particle, so this round is repeated for jobs that fail.")


def _add_completion(report: Report, config: PlanConfig, plan: Round) -> None:
    cause = "The study is done"
    if plan.is_open and config.goal == "proof":
        cause = "The budget has ended before the proof"
    elif plan.is_open and config.budget is None:
        cause = "The DA is within about 1% or one amplitude step"
    elif plan.is_open and plan.spent_fraction > config.budget_fraction:
        cause = "The tracking is already past the budget"
    report.add_verdict(f"{cause}, after {plan.spent_fraction:.1%} of the full scan, so plan.csv is empty.")
    budget = min(2 * max(plan.spent_fraction, config.budget or 0), 1)
    advice = f" To go on tracking, repeat this command with --budget {budget:.2g}." if plan.is_open else ""
    report.add_note(f"`dacli predict` on the same data gives the whole curves.{advice}")


def _format_instruction(plan: Round) -> str:
    particles, turns = format_count(len(plan.particles), "particle"), plan.particles["turn_max"].unique()
    extent = f"to turn {turns[0]:,}" if len(turns) == 1 else "each to its `turn_max`"
    if plan.jobs is None:
        return f"track the {particles} of plan.csv {extent}"
    return f"track the {format_count(len(plan.jobs), 'job')} of jobs.csv ({particles}) {extent}"


def _iter_setup_notes(config: PlanConfig, plan: Round, study: Study) -> Iterator[str]:
    """Yield warnings on the scan range and the budget, while they can be changed before the long runs."""
    rays, above, budget = study.rays, config.above, config.budget_fraction
    if plan.number == 1 and (lossless_count := int((rays.turns.any(axis=1) & ~rays.lost.any(axis=1)).sum())):
        yield (
            f"{lossless_count:,} of {len(rays.angle):,} rays have lost no particle yet. If their border lies "
            "beyond the scan, their DA will only be a lower bound. "
            "Consider a first pass of larger amplitudes too."
        )
    edge = float(np.nanmax(rays.amplitude))
    if config.goal == "proof" and above and not plan.done and above > edge * (1 + AMPLITUDE_TOLERANCE):
        yield (
            f"The scan ends at {edge:g} {study.unit}, so it can refute {above:g} {study.unit} "
            "but never prove it. Add a first pass of larger amplitudes."
        )
    if config.goal == "proof" and plan.number > 1 and not rays.is_settled(config.until).all():
        yield f"A proof samples only up to {above:g} {study.unit}, so estimates above that may be too high."
    if config.job_width and plan.number <= 1 and config.goal != "proof" and budget < 1:
        job_cost = config.until * config.job_width / rays.amplitude_step
        if (job_count := budget * plan.full_cost / job_cost) < len(rays.angle):
            yield (
                f"The budget buys about {job_count:,.0f} jobs for {len(rays.angle):,} rays, so the bands "
                "will stay wide. Give a larger --budget or a smaller --job-width."
            )


def _build_replay_report(config: PlanConfig, outcome: ReplayOutcome) -> Report:
    results, by_method, by_round = outcome.results, outcome.method_scores, outcome.round_scores
    full, scores = results["full scan"], by_method.set_index("method").to_dict("index")
    unit, round_count = full.study.unit, len(by_round) - 1
    report = Report(metrics={"replay": scores, "rounds": round_count})
    cost = f"{scores['plan']['cost']:.1%} of the tracking in {format_count(round_count, 'round')}"
    error = f"{scores['plan']['error']:.3f} {unit}"
    report.add_verdict(f"A plan takes {cost}, for a mean DA error of {error}. It finds:")
    report.add_table(
        f"Against the full scan, in {unit}",
        by_method,
        "`cost` is a fraction of the full scan. `error` is the mean absolute error of the DA, and `held` "
        "the fraction of true values inside their band. `minimum` is the lowest ray.",
    )
    caption = "Round 0 is the first pass."
    report.add_table(f"After each round, in {unit}", by_round, caption, in_terminal=False)
    report.add_file("replay.csv", by_method)
    report.add_file("rounds.csv", by_round)
    caption = "Each seed against the full scan, and the error by round."
    report.add_plot("replay", caption, plot_replay, outcome)
    _add_estimate_section(report, config, results["plan"], planned=np.zeros_like(full.study.rays.lost))
    return report


def _add_estimate_section(report: Report, config: PlanConfig, da: StudyDA, planned: Bools) -> None:
    """Add the particles and the DA so far, and the risk that the observed minimum is too high."""
    caption = "What was tracked to the end and what was skipped, on the first rays."
    report.add_plot("tracked", caption, plot_particle_states, da, planned)
    study, rays = da.study, da.rays
    if not study.rays.lost.any() and study.max_turn < config.until:
        report.add_verdict("No particle has been lost, so the DA cannot be estimated yet.")
        return
    add_study_section(report, da, config.above, losses=None)
    assert rays is not None
    observed = rays.upper_bound.min()
    if not (study.keys or np.isinf(observed) or rays.is_censored[rays.upper_bound.argmin()]):
        assert rays.draws is not None
        risk = float(np.mean(rays.draws.min(axis=1) < observed))
        report.add_metrics(minimum_seen=observed, risk_of_lower_minimum=risk)
        if rays.lower_bound.min() < observed:
            bound = f"The losses seen put the minimum DA at {observed:#.4g} {study.unit} or below"
            report.add_verdict(f"{bound}; the chance that it is below is {format_probability(risk)}.")
    report.shorten_verdict()


def plot_particle_states(da: StudyDA, planned: Bools) -> Figure:
    """Plot a row for each of the first rays. `planned` marks the particles of the next round."""
    assert da.rays is not None
    study, rays, configuration = da.study, da.study.rays, da.study.configuration_of_ray
    row_count = np.sum(configuration <= configuration[:_MAX_PLOTTED_RAYS][-1])
    lost = rays.is_lost_before(da.grid.until)
    first_pass_turns = np.min(rays.turns, where=~lost & (rays.turns > 0), initial=da.grid.until)
    states = {
        "skipped": ("#e0e0e0", rays.exists),
        "lost in the first pass": (GREY, lost),
        "survived": (BLUE, rays.turns >= da.grid.until),
        "lost later": (RED, lost & (rays.turns >= first_pass_turns)),
        "to track next": (GREEN, planned),
    }
    figure, axes = create_axes(9, 6.4)
    for label, (colour, mask) in states.items():
        if len(rows := mask[:row_count].nonzero()[0]):
            x = rays.amplitude[:row_count][mask[:row_count]]
            axes.plot(x, rows, "s", color=colour, markersize=4, mew=0, rasterized=True, label=label)
    axes.plot(da.rays.da[:row_count], range(row_count), "|", color=INK, mew=1.5, label="DA")
    first_rows = np.flatnonzero(np.diff(configuration[:row_count], prepend=-1))
    if len(study) > 1:
        first_rows = first_rows[:: 1 + len(first_rows) // _MAX_RAY_LABELS]
        axes.set_yticks(first_rows, [study.names[index][:40] for index in configuration[first_rows]])
    ylabel = "seed, with one row per angle" if len(study) > 1 else "index of the angle"
    axes.set(xlabel=f"amplitude [{study.unit}]", ylabel=ylabel)
    axes.set_title(format_plot_title(da, "Particles and DA"))
    axes.set_xlim(right=min(axes.get_xlim()[1], 1.3 * float(da.rays.da[:row_count].max())) or None)
    axes.invert_yaxis()
    axes.grid(visible=False)
    add_bottom_legend(axes)
    return figure


def plot_replay(outcome: ReplayOutcome) -> Figure:
    """Plot each method's error against the full scan's DA of each seed, and its mean error against cost."""
    figure, (by_seed, by_cost) = create_panels(1, 2)
    full, forecast_scores = outcome.results["full scan"], outcome.method_scores.query("method == 'forecast'")
    truth, unit = full.configurations.da, full.study.unit
    for method, scores, colour in ("plan", outcome.round_scores, BLUE), ("forecast", forecast_scores, RED):
        if da := outcome.results.get(method):
            by_seed.plot(truth, da.configurations.da - truth, "o", color=colour, markersize=4)
            by_cost.plot(100 * scores["cost"], scores["error"], "o-", color=colour, label=method)
    by_seed.set(xlabel=f"DA by the full scan [{unit}]", ylabel=f"error [{unit}]")
    by_cost.set(xlabel="cost [% of the full scan]", ylabel=f"mean absolute error [{unit}]", xlim=0, ylim=0)
    by_cost.legend()
    figure.suptitle(format_plot_title(full, f"Replay: error of the {full.quantity.name}"))
    return figure


TASK = Task(load_results, run_plan, build_plan_report)
