"""The report section that every study has: its DA, its specification check, and its beam losses."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from dacli.aperture.backtest import Backtest
from dacli.aperture.beam_loss import Beam, BeamLoss, compute_beam_loss, compute_lifetime
from dacli.aperture.definitions import format_band, format_estimate, format_turn
from dacli.aperture.momentum import is_momentum_scan
from dacli.aperture.posterior import CheckStatus
from dacli.aperture.scan import Scan, get_pass_threshold
from dacli.aperture.study_da import StudyDA
from dacli.errors import InputError
from dacli.formatting import format_count, format_duration
from dacli.report.builder import Report
from dacli.tasks.aperture import plots
from dacli.tasks.aperture.config import ReportKeys
from dacli.tasks.aperture.scan_report import MAX_TABLE_ROWS, add_scan_section

_SCORE_HEADINGS = {"mae": "MAE (median)", "final_error": "final error", "band_coverage": "in band"}


def estimate_losses(da: StudyDA, config: ReportKeys) -> BeamLoss | None:
    """Return the beam losses, or None if `config` has no revolution frequency."""
    if config.revolution is None:
        return None
    if not da.study.turns_known:
        raise InputError("The data does not record how many turns were tracked. Omit --revolution.")
    if da.study.unit != "σ" and config.beam_size is None:
        raise InputError(f"The DA is in {da.study.unit}. Give the rms --beam-size in that unit.")
    return compute_beam_loss(da, Beam(config.revolution, config.beam_size or 1.0, config.beam_dimensions))


def add_study_section(report: Report, da: StudyDA, above: float | None, losses: BeamLoss | None) -> int:
    """Add the results at the final turn, most important first. Return the working point of the plots."""
    study, point = da.study, 0
    if study.keys:
        point = add_scan_section(report, da, above)
    else:
        _add_single_point(report, da, above)
    report.add_metrics(definition=da.quantity.definition, unit=study.unit)
    report.add_metrics(final_turn=da.final_turn, band=da.coverage)
    report.add_file("seeds.csv", da.seeds)
    if da.angles is not None:
        report.add_file("angles.csv", da.angles)
    if minimum := da.minimum_over_angles:
        if above is not None:
            check = da.checked_values.check_specification(above)
            minimum = minimum | {"probability_above": check.probability}
        report.add_metrics(minimum_over_angles=minimum)
    if minimum and da.has_ray_estimates:
        report.add_plot("angles", "The DA on each angle.", plots.plot_angles, da, point, above)
        caption = f"The particles{' of the seed with the lowest DA' if study.has_seeds else ''}."
        report.add_plot("survival", caption, plots.plot_survival, da, point, above)
    report.add_notes([*study.notes, *iter_range_notes(da)])
    if losses:
        _add_losses(report, da, losses, point)
    _add_area(report, da, point)
    return point


def select_lowest_seeds(da: StudyDA) -> pd.DataFrame:
    """Return the rows of `da.seeds` that are most likely to be the lowest."""
    ranked = da.seeds.sort_values(["chance_of_minimum", "final_da"], ascending=[False, True])
    return ranked.head(MAX_TABLE_ROWS)


def _add_single_point(report: Report, da: StudyDA, above: float | None) -> None:
    report.add_metrics(da.summarize_configurations().to_dict("index"))
    if above is not None:
        report.add_metrics(above=above, specification=da.check_specification(above).status.value)
        report.add_metrics(probability_above=da.configurations.check_specification(above).probability)
    if not da.posterior.failures:
        report.add_verdict("" if above is None else _describe_specification(da, above), *_describe_da(da))
    at_turn = f"{format_turn(da.final_turn)}, in {da.study.unit}"
    if da.study.has_seeds:
        rows = select_lowest_seeds(da).loc[:, :"chance_of_minimum"].rename(columns={"final_da": "DA"})
        chance, caption = rows.pop("chance_of_minimum"), "seeds.csv has every seed."
        if rows["upper"].notna().any():
            rows["chance"] = chance.map("{:.0%}".format, na_action="ignore")
            caption = f"With the {format_band(da.coverage)}, and the chance of being the lowest. {caption}"
        rows = rows.dropna(axis="columns", how="all").sort_values("DA", kind="stable")
        report.add_table(f"The lowest seeds: {da.quantity.name} {at_turn}", rows, caption)
    if da.angles is not None and da.has_ray_estimates and len(da.angles) > 1:
        rows = da.angles.rename(columns={"da": "DA"}).nsmallest(MAX_TABLE_ROWS, "DA")
        rows = rows.dropna(axis="columns", how="all").drop(columns=[] if da.study.has_seeds else "seed")
        report.add_table(f"The lowest angles: DA {at_turn}", rows, "angles.csv has every angle.")


def _describe_da(da: StudyDA) -> Iterator[str]:
    """Yield a line on the lowest ray, or else the lowest seed, and one on the DA by the chosen definition."""
    name, opening = da.quantity.name, f"{format_turn(da.final_turn).capitalize()} the"
    mean, minimum = (row for _, row in da.summarize_configurations().iterrows())
    count, total = da.seeds["final_da"].count(), len(da.study)
    seeds = f"{count:,} seeds" if count == total else f"{count:,} of {total:,} seeds"
    subject = f"{name} of {seeds}: mean" if da.study.has_seeds else f"The {name} is"
    average = f"{subject} {da.format_estimate(mean)}"
    scope = "" if count == total else f" of {seeds}"
    if ray := da.minimum_over_angles:
        location = _format_location(ray, _format_ray(da, ray["seed"], ray["angle"]))
        if not da.has_ray_estimates:
            location = ", by the particles alone" if np.isnan(ray["da"]) else ""
        yield f"{opening} minimum DA{scope} is {da.format_estimate(ray)}{location}."
        lowest = f", lowest {da.format_estimate(minimum, is_brief=True)}" if da.study.has_seeds else ""
        yield f"{average}{lowest}."
    elif da.study.has_seeds:
        location = _format_location(minimum, f"seed {select_lowest_seeds(da)['seed'].iloc[0]}")
        yield f"{opening} lowest {name}{scope} is {da.format_estimate(minimum)}{location}."
        yield f"{average}."
    else:
        yield f"{opening} {name} is {da.format_estimate(mean)}."


def _format_location(minimum: Mapping[str, Any], location: str) -> str:
    if np.isfinite(minimum["upper"]):
        return f", most likely on {location}"
    return "" if minimum["lower"] > 0 else f", on {location}"  # All rays at the edge of the scan are tied.


def _format_ray(da: StudyDA, seed: str, angle: float) -> str:
    return f"{f'seed {seed}' if da.study.has_seeds else 'the ray'} at {angle:.4g}°"


def _describe_specification(da: StudyDA, above: float) -> str:
    check, subject = da.check_specification(above), f"The specification of {above:g} {da.study.unit}"
    caveat = "" if da.has_minimum_over_angles else " Single angles may be lower."
    if check.status is CheckStatus.FAILED:
        return f"{subject} {_describe_failure(da, above)}."
    if check.status is CheckStatus.OUTSIDE_SCAN:
        return f"{subject} cannot be judged: it lies outside the amplitudes that were scanned."
    if check.status is CheckStatus.PROVED and da.rays:
        return f"{subject} is proved: every particle up to it has survived to turn {da.grid.until:,}."
    if check.probability is None:
        return f"{subject} is not settled by the tracking so far.{caveat}"
    chance = f"with a probability of {format_probability(check.probability)}"
    return f"{subject} is met {'as tracked' if check.is_settled else chance}.{caveat}"


def _describe_failure(da: StudyDA, above: float) -> str:
    """Name the seed, or the ray and the particle, with the lowest upper bound."""
    study, upper_bound = da.study, (da.rays or da.configurations).upper_bound
    row = int(upper_bound.argmin())
    if da.rays is None:
        seed = study.format_configurations(np.arange(len(study)) == row)
        return f"fails: the {da.quantity.name} of {seed} is already {upper_bound[row]:#.4g} {study.unit}"
    step = int(study.rays.is_lost_before(da.grid.until)[row].argmax())
    ray = _format_ray(da, study.names[study.configuration_of_ray[row]], study.rays.angle[row])
    amplitude, turns = study.rays.amplitude[row, step], study.rays.turns[row, step]
    detail = f" after {turns:,} turns" if amplitude <= above else ", the first amplitude past it"
    loss = f"{amplitude:#.4g} {study.unit}{detail}"
    failed_count = np.sum(upper_bound < get_pass_threshold(above))
    return f"fails on {failed_count:,} of {format_count(len(upper_bound), 'ray')}: {ray} is lost at {loss}"


def _add_area(report: Report, da: StudyDA, point: int) -> None:
    if not da.areas:
        return
    study, unit, angles = da.study, f"{da.study.unit}²", da.study.rays.angle[da.study.point_of_ray == point]
    area = da.areas.compute_statistic("mean", da.coverage, study.point_of_configuration == point)
    first, last = angles.min(), angles.max()
    if last - first >= 90:  # The area of part of a quadrant depends mostly on the number of angles.
        subject = f"{_format_opening(da, point)} {'mean area' if study.has_seeds else 'area'}"
        value = format_estimate(area, da.coverage, unit)
        report.add_verdict(f"{subject} inside the border from {first:.4g}° to {last:.4g}° is {value}.")
    report.add_metrics(area={"value": area.pop("da"), **area, "unit": unit, "angles": [first, last]})


def _add_losses(report: Report, da: StudyDA, losses: BeamLoss, point: int) -> None:
    """Add losses.csv with every configuration, and the lifetime and a plot of the working point `point`."""
    study, seconds = da.study, da.grid.turns / losses.beam.revolution
    columns = {"lost": losses.lost, "lower": losses.lower, "upper": losses.upper}
    table = da.to_long_table({"seconds": np.resize(seconds, losses.lost.shape), **columns})
    report.add_file("losses.csv", table.dropna(subset="lost"))
    if da.posterior.failures:
        return
    mask = study.point_of_configuration == point
    mean = losses.compute_final_mean(mask, da.coverage)
    fractions = {"value": mean["lost"], "lower": mean["upper"], "upper": mean["lower"]}
    lifetimes = {name: compute_lifetime(lost, seconds[-1]) for name, lost in fractions.items()}
    report.add_metrics(beam_loss={"seconds": seconds[-1], **mean}, lifetime_seconds=lifetimes)
    lifetime, lower, upper = ("unlimited" if np.isinf(t) else format_duration(t) for t in lifetimes.values())
    if not np.isnan(mean["lower"]):
        lifetime += f" ({format_band(da.coverage)} {lower} to {upper})"
    if da.configurations.is_censored[mask].any() or (not study.scans and da.has_minimum_over_angles):
        lifetime += " or more"
    beam = f"a Gaussian beam of {losses.beam.size:g} {study.unit}"
    subject = f"{_format_opening(da, point)} mean lifetime of {beam} over {format_duration(seconds[-1])}"
    report.add_verdict(f"{subject} is {lifetime}.")
    caption = "The fraction of the beam that is lost."
    report.add_plot("losses", caption, plots.plot_beam_losses, da, losses, point, beam)


def _format_opening(da: StudyDA, point: int) -> str:
    return f"At {da.study.format_working_point(point)}, the" if da.study.keys else "The"


def add_backtest_section(
    report: Report, backtest: Backtest, da: StudyDA, plot_name: str, method: str
) -> None:
    """Add the scores of the model and of the baselines. `method` is the caption of their table."""
    scores = backtest.summarize_scores().dropna(axis="columns", how="all").rename(columns=_SCORE_HEADINGS)
    rows = scores.filter([*_SCORE_HEADINGS.values(), *(["diverged"] if scores["diverged"].any() else [])])
    subject = f"of the {da.quantity.name} {backtest.span}, in {da.study.unit}"
    report.add_table(f"Errors {subject}", rows.reset_index(), method)
    report.add_table(f"All errors {subject}", scores.reset_index(), in_terminal=False)
    if len(da.study) > 1:
        caption = "The median absolute error (MAE) of each seed. The legend gives their mean."
        report.add_plot(plot_name, caption, plots.plot_seed_errors, backtest, da.quantity)
    report.add_file("scores.csv", backtest.scores)


def iter_range_notes(da: StudyDA) -> Iterator[str]:
    """Yield notes on the turns and seeds at which the scan gives only a lower bound."""
    study, first_turn, last_turn = da.study, da.grid.turns[0], da.grid.until
    edge_turns = np.array([_find_last_turn_at_edge(scan) for scan in study.scans])
    # Every scan ends inside the border during the first few turns.
    if (is_late := edge_turns >= max(first_turn, last_turn / 100)).any():
        yield (
            f"For {study.format_configurations(is_late)}, some angle has lost no particle as late as turn "
            f"{edge_turns.max():,}. Till then the DA is only a lower bound. Scan higher amplitudes."
        )
    if first_turn < study.first_timed_loss < study.max_turn:
        yield f"Losses before turn {study.first_timed_loss:,} are not timed; the DA there is a lower bound."
    inner_turns = np.array([s.turns[:, 0].min(where=s.lost[:, 0], initial=last_turn) for s in study.scans])
    # In a scan over delta, such losses are the acceptance that it looks for.
    if (has_inner_loss := inner_turns < last_turn).any() and not is_momentum_scan(study):
        yield (
            f"For {study.format_configurations(has_inner_loss)}, some angle loses its innermost particle, as "
            f"early as turn {inner_turns.min() + 1:,}. It then counts as 0, so the DA is only a lower bound. "
            "Scan lower amplitudes."
        )


def _find_last_turn_at_edge(scan: Scan) -> int:
    """Return the last turn that all particles of some ray have survived."""
    is_tracked = scan.lost | (scan.turns > 0)
    reaches_edge = is_tracked[np.arange(len(scan.angle)), scan.exists.sum(axis=1) - 1]
    return int((scan.turns.min(axis=1, where=is_tracked, initial=scan.max_turn) * reaches_edge).max())


def format_probability(probability: float) -> str:
    """Format a percentage. The draws do not resolve probabilities within 1% of 0 or 1."""
    if probability < 0.01:
        return "under 1%"
    return "over 99%" if probability > 0.99 else f"{probability:.0%}"
