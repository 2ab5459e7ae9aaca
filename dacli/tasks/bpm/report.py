"""The reports on kicks and on a table of features, and the sections that orbit archives share."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dacli.arrays import Bools, Ints
from dacli.bpm.diagnosis import Diagnosis
from dacli.bpm.faults import Fault, format_fault
from dacli.bpm.kick import normalize_name
from dacli.bpm.verdicts import CHANNEL_KEYS, PooledVerdict, tabulate_kicks
from dacli.formatting import format_count, format_list
from dacli.readers.bpm.lists import format_omc3_lists
from dacli.readers.bpm.tables import FEATURES_HINT
from dacli.report.builder import Report
from dacli.tasks.bpm import plots
from dacli.tasks.bpm.evidence import plot_kick_evidence
from dacli.tasks.bpm.inputs import BpmData, FeatureData, Labels
from dacli.tasks.bpm.omc3 import CleanExport
from dacli.unsupervised.outliers import Outliers

CSV_COLUMNS = (
    *("file", "bunch", "plane", "bpm", "faulty", "reason", "score"),
    *("tune", "amplitude", "noise", "gain", "roll", "offset"),
)
_MAX_TERMINAL_ROW_COUNT, _MAX_NAME_COUNT, _NAME_COLUMN_WIDTH, _MAX_LIST_WIDTH = 15, 60, 30, 52
_PANELS_PER_PAGE, _MAX_PANEL_COUNT, _HISTORY_ROWS_PER_PAGE = 24, 240, 80


class KickOutcome(NamedTuple):
    data: BpmData
    diagnoses: list[Diagnosis]
    failures: pd.DataFrame | None
    """One row per channel, pooled over kicks. None unless a channel occurs in several kicks."""
    export: CleanExport | None
    trade_off: pd.DataFrame | None


class FeatureOutcome(NamedTuple):
    data: FeatureData
    outliers: Outliers
    is_complete: Bools
    """The rows without missing values."""
    dominant_columns: Ints
    """For each flagged complete row, the column with the largest standardised deviation."""
    column_order: Ints
    """The columns by descending mean deviation of those rows, or of all rows if none is flagged."""
    trade_off: pd.DataFrame | None


def count_faults(report: Report, channels: pd.DataFrame, is_conclusive: bool) -> tuple[str, pd.DataFrame]:
    """Add the counts to `report`. Return a sentence on them, and the flagged channels by descending score."""
    faulty = channels[channels["faulty"]].sort_values("score", ascending=False, kind="stable")
    counts, total = dict(Counter(faulty["fault"]).most_common()), f"{len(channels):,} channels"
    health = "faulty" if counts else "healthy" if is_conclusive else "inconclusive"
    report.add_metrics(channels=len(channels), faulty=len(faulty), reasons=counts, health=health)
    kinds = [f"{format_fault(fault)} ({count})" for fault, count in counts.items()]
    listed_count = sum(width <= _MAX_LIST_WIDTH for width in accumulate(map(len, kinds)))
    other_count = sum(list(counts.values())[listed_count:])
    faults = ", ".join(kinds[:listed_count] + [f"others ({other_count})"] * bool(other_count))
    sentences = {
        "faulty": f"{len(faulty):,} of {total} {'is' if len(faulty) == 1 else 'are'} faulty: {faults}.",
        "healthy": f"All {total} look healthy.",
        "inconclusive": f"The test is inconclusive, though none of the {total} is flagged.",
    }
    return sentences[health], faulty


def add_faulty_table(report: Report, faulty: pd.DataFrame, columns: list[str]) -> None:
    if len(faulty):
        rows = faulty[[*columns, "seen", "score"]].round({"score": 1})
        report.add_table("Faulty channels", rows, "A channel is one plane of a monitor.")


def add_paged_plots(
    report: Report, name: str, caption: str, draw: Callable[..., Any], rows: pd.DataFrame, page_size: int
) -> None:
    """Add the plot `draw(page)` per page of `rows`. `{first}` and `{last}` in `caption` are row numbers."""
    for number, start in enumerate(range(0, len(rows), page_size), 1):
        page = rows.iloc[start : start + page_size]
        page_caption = caption.format(first=start + 1, last=start + len(page))
        report.add_plot(f"{name}-{number}", page_caption, draw, page)


def build_kick_report(report: Report, outcome: KickOutcome) -> Report:
    data, diagnoses, failures, export, trade_off = outcome
    channels, report.details = tabulate_kicks(diagnoses), diagnoses
    doubts = _add_doubts(report, diagnoses, channels)
    summary, faulty = count_faults(report, channels, is_conclusive=not doubts)
    keys = ["kick", *CHANNEL_KEYS] if channels["kick"].max() > 1 else CHANNEL_KEYS
    report.add_file("anomalies.csv", channels[list(CSV_COLUMNS)])
    report.files.update(format_omc3_lists(diagnoses))
    _add_kick_plots(report, outcome, channels)

    answers, details = [summary], list[str]()
    if failures is not None:
        answers, details = _add_pooled_failures(report, outcome, channels, summary)
    elif len(faulty) > _MAX_TERMINAL_ROW_COUNT:
        report.add_table("Monitors to drop", _group_names_by_fault(faulty), "The worst of each kind first.")
    add_faulty_table(report, faulty, [*keys, "reason"])
    _add_kick_overview(report, diagnoses, channels)
    if data.labels:
        rows = channels[[*keys, "reason", "score"]]
        answers.append(_add_evaluation(report, data.labels, channels["faulty"].to_numpy(), rows, trade_off))
    if not doubts and not data.optics:
        doubts.append("Gains, polarity, turn offsets and cables were not tested: add --optics FILE.")
    report.add_verdict(*answers, *_format_beam_losses(diagnoses), *doubts)
    report.shorten_verdict()
    report.add_notes([*details, *data.notes, *_format_kick_notes(data, diagnoses)])
    if export:
        _add_export(report, export, diagnoses)
    return report


def _add_kick_overview(report: Report, diagnoses: Sequence[Diagnosis], channels: pd.DataFrame) -> None:
    """Add a row per diagnosis, which the terminal shows if it has no other table."""
    kicks = channels.groupby("diagnosis")
    overview = kicks[["file", "bunch", "plane"]].first()
    overview = overview.assign(
        monitors=kicks.size(),
        turns=[len(diagnosis.beam_turns) for diagnosis in diagnoses],
        faulty=kicks["faulty"].sum(),
        tune=[diagnosis.tune or np.nan for diagnosis in diagnoses],
    ).join(channels[~channels["faulty"]].groupby("diagnosis")[["amplitude", "noise"]].median())
    report.add_metrics(kicks=overview.to_dict("records"))
    overview.insert(0, "kick", kicks["kick"].first())
    constant = [column for column in ("kick", "file", "bunch") if overview[column].nunique() == 1]
    caption = "Amplitude and noise are the healthy monitors' medians, in the file's unit."
    report.add_table("Kicks", overview.drop(columns=constant), caption)


def _group_names_by_fault(faulty: pd.DataFrame) -> pd.DataFrame:
    """Return the BPM names in a table with one row per fault and one column per plane."""
    wrapper = textwrap.TextWrapper(_NAME_COLUMN_WIDTH, break_on_hyphens=False)
    names = faulty.groupby(["fault", "plane"])["bpm"].agg(list).apply(format_list, max_count=_MAX_NAME_COUNT)
    table = names.map(wrapper.fill).unstack(fill_value="")
    return table.add_prefix("plane ").loc[faulty["fault"].value_counts().index].reset_index()


def _add_doubts(report: Report, diagnoses: Sequence[Diagnosis], channels: pd.DataFrame) -> list[str]:
    """Add disagreeing groups and tests that could not run as metrics, and return them as sentences."""
    kick_numbers = channels.groupby("diagnosis")["kick"].first().tolist()
    disagreements, warnings, members, affected = [], [], [], dict[str, list[str]]()
    for diagnosis, number in zip(diagnoses, kick_numbers, strict=True):
        label = f"plane {diagnosis.kick.plane}" + (f" of kick {number}" if kick_numbers[-1] > 1 else "")
        for difference, *masks in diagnosis.disagreements:
            group, others = groups = [list(compress(diagnosis.kick.names, mask)) for mask in masks]
            disagreements.append({"kick": diagnosis.kick.title, "difference": difference, "groups": groups})
            sizes = f"{len(group):,} monitors have {difference} and {len(others):,} do not"
            warnings.append(f"In {label}, {sizes}. Either group may be wrong.")
            names = ". Without: ".join(format_list(names, 2) for names in groups)
            members.append(f"With {difference} in {label}: {names}.")
        for cause in diagnosis.limitations:
            affected.setdefault(cause, []).append(label)
    limitations = [
        f"{cause}." if len(titles) == len(diagnoses) else f"{cause}: {format_list(titles, 2)}."
        for cause, titles in affected.items()
    ]
    report.add_metrics(disagreements=disagreements, limitations=limitations)
    return [*warnings[:1], *limitations, *members[:_MAX_TERMINAL_ROW_COUNT]]


def _format_beam_losses(diagnoses: Sequence[Diagnosis]) -> Iterator[str]:
    is_single_file = len({d.kick.file for d in diagnoses}) == 1
    if losses := {
        d.kick.file: d.kick.first_turn + d.beam_loss_turn for d in diagnoses if d.beam_loss_turn is not None
    }:
        turns = [str(turn) if is_single_file else f"{turn} of {file}" for file, turn in losses.items()]
        yield f"The beam was lost at turn {format_list(turns, 1)}; later turns were left out."


def _format_kick_notes(data: BpmData, diagnoses: Sequence[Diagnosis]) -> Iterator[str]:
    if ranges := [_format_beam_turns(d) for d in diagnoses if len(d.beam_turns) < d.kick.turn_count]:
        used = format_list(ranges, 2)
        yield f"Turns without beam, or on which many monitors have no reading, were left out. Used: {used}."
    if padded := [name for d in diagnoses for name in compress(d.kick.names, d.is_padded)]:
        note = "These monitors have no readings on their first or last turns, and were judged on the others"
        yield f"{note}: {format_list(list(dict.fromkeys(padded)))}."
    if data.optics and not data.optics.betas:
        yield "The optics model has no BETX and BETY, so gains were not measured."
    if any(d.kick.is_layout_assumed and d.tune is None for d in diagnoses):
        yield f"Each column was taken for a monitor, and each row for a turn. {FEATURES_HINT}"
    names = list(dict.fromkeys(name for kick in data.kicks for name in kick.names))
    if data.optics and (absent := list(compress(names, data.optics.find_indices(names) < 0))):
        yield f"Not in the optics model, so not checked against it: {format_list(absent)}."
    if unmatched := set().union(*data.known_bad.values()) - set(map(normalize_name, names)):
        yield f"Listed as known bad, but not in the data: {format_list(sorted(unmatched))}."


def _format_beam_turns(diagnosis: Diagnosis) -> str:
    first, last = diagnosis.kick.first_turn + diagnosis.beam_turns[[0, -1]]
    skipped_count = last - first + 1 - len(diagnosis.beam_turns)
    exception = f" but for {skipped_count}" if skipped_count else ""
    return f"turns {first} to {last}{exception} of {diagnosis.kick.title}"


def _add_kick_plots(report: Report, outcome: KickOutcome, channels: pd.DataFrame) -> None:
    order = "ring order" if outcome.data.optics else "the file's order; --optics gives ring order"
    report.add_plot("scores", f"Every channel's score, in {order}.", plots.plot_scores, channels)
    if channels["phase"].notna().any():
        caption = "Where many neighbours are off together, the model is wrong, and none of them is flagged."
        report.add_plot("calibration", caption, plots.plot_calibration, channels)
    if channels["amplitude"].notna().any():
        caption = "The feature space. Flat and NaN channels have no features."
        report.add_plot("features", caption, plots.plot_features, channels, outcome.diagnoses[0].kick.unit)
    if outcome.failures is None:  # A pooled report has one panel per failing channel instead.
        faulty = channels[channels["faulty"]]
        rows = faulty.nlargest(_MAX_PANEL_COUNT, "score").sort_values(["fault", "plane", "row"])
        caption = f"Flagged channels {{first}} to {{last}} of {len(faulty):,}."
        draw = partial(plot_kick_evidence, outcome.diagnoses)
        add_paged_plots(report, "signals", caption, draw, rows, _PANELS_PER_PAGE)


def _add_pooled_failures(
    report: Report, outcome: KickOutcome, channels: pd.DataFrame, summary: str
) -> tuple[list[str], list[str]]:
    """Return the lines of the verdict and the notes, given the `summary` of the single kicks."""
    failures, kick_count = outcome.failures, channels["kick"].max()
    assert failures is not None
    counts = {str(verdict): int((failures["verdict"] == verdict).sum()) for verdict in PooledVerdict}
    report.add_metrics(verdicts=counts)
    is_reported, answers, notes = failures["verdict"] != PooledVerdict.HEALTHY, [summary], []
    if is_reported.any():
        total = f"Over {kick_count:,} kicks, {is_reported.sum():,} of {len(failures):,} channels fail"
        answers = [f"{total}: {counts['always']:,} always, and {counts['intermittent']:,} only at times."]
        notes.append(f"Kick by kick: {summary}")
    if len(weak := failures[is_reported & (failures["failed"] == 0)]):
        names = _format_channels(weak, 5)
        notes.append(f"Too weak for any one kick, and dropped only with --known-bad failures.csv: {names}.")
    title = "Failing channels"
    if outcome.data.known_bad:  # A channel that is only known bad has not been tested.
        is_reported &= failures["reasons"] != Fault.KNOWN_BAD
        failures, title = failures.assign(new=is_reported), f"{title} that are not on the list"
        report.add_metrics(new=int(is_reported.sum()))
        answers.append(f"New against the list: {_format_channels(failures[is_reported], 4) or 'none'}.")
    report.add_file("failures.csv", failures)
    if len(reported := failures[is_reported]):
        rows = reported[[*CHANNEL_KEYS, "verdict", "failed", "kicks", "reasons"]]
        report.add_table(title, rows, "Intermittent ones first. failures.csv has every channel.")
    plotted = reported.head(_MAX_PANEL_COUNT)
    channels = plotted[CHANNEL_KEYS].merge(channels, on=CHANNEL_KEYS)
    caption = "Each failing channel in each kick. The table of kicks gives their files."
    draw = partial(plots.plot_fault_history, channels, kick_count)
    add_paged_plots(report, "night", caption, draw, plotted, _HISTORY_ROWS_PER_PAGE)
    worst = channels.loc[channels.groupby(CHANNEL_KEYS, sort=False)["score"].idxmax()]
    caption = f"Failing channels {{first}} to {{last}} of {len(reported):,}, each in its worst kick."
    draw = partial(plot_kick_evidence, outcome.diagnoses)
    add_paged_plots(report, "signals", caption, draw, worst, _PANELS_PER_PAGE)
    return answers, notes


def _format_channels(channels: pd.DataFrame, max_count: int) -> str:
    return format_list(list(channels["bpm"] + " " + channels["plane"]), max_count)


def _add_export(report: Report, export: CleanExport, diagnoses: Sequence[Diagnosis]) -> None:
    repair_count = sum(len(diagnosis.repairs) for diagnosis in diagnoses)
    repairs = f", but for {format_count(repair_count, 'channel')} that could be repaired"
    report.add_note(f"In clean/, any faulty channel is NaN{repairs if repair_count else ''}.")
    unrepaired = [
        f"{name} {diagnosis.kick.plane} ({finding.reason}, but {finding.obstacle})"
        for diagnosis in diagnoses
        for name, finding in zip(diagnosis.kick.names, diagnosis.findings, strict=True)
        if finding and finding.obstacle
    ]
    if unrepaired:
        report.add_note(f"Set to NaN and not repaired: {format_list(unrepaired)}.")
    report.add_metrics(repaired=repair_count, unrepaired=unrepaired, omc3_commands=export.commands)
    report.files.update(export.files)
    report.add_notes(export.notes)


def build_feature_report(report: Report, outcome: FeatureOutcome) -> Report:
    data, outliers, is_complete, dominant_columns, column_order, trade_off = outcome
    samples = data.samples
    names = list(samples.names or [f"column {index + 1}" for index in range(samples.values.shape[1])])
    reasons = np.where(outliers.flagged, "missing values", "").astype(object)
    outlier_reasons = [f"outlier, most of all in {names[column]}" for column in dominant_columns]
    reasons[outliers.flagged & is_complete] = outlier_reasons
    results = pd.DataFrame({"faulty": outliers.flagged, "reason": reasons, "score": outliers.scores})
    reserved = ("row", "label", *results)
    inputs = samples.labels.rename(columns=lambda name: f"input {name}" if name in reserved else name)
    table = pd.concat([pd.DataFrame({"row": np.arange(1, len(results) + 1)}), inputs, results], axis=1)
    rows = table.drop(columns="faulty")
    flagged = rows[outliers.flagged].sort_values("score", ascending=False)
    report.add_verdict(f"{len(flagged):,} of {len(table):,} rows are outliers.")
    report.add_metrics(rows=len(table), faulty=len(flagged), threshold=outliers.threshold)
    report.add_notes(samples.notes)
    if label_columns := list(samples.labels):
        report.add_note(f"Left out of the features: {format_list(label_columns)}.")
    if len(flagged):
        report.add_table("Outliers", flagged)
    features = [(names[column], samples.values[:, column]) for column in column_order[:2]]
    caption = "Each row's score, and the two features in which the outliers stand out most."
    report.add_plot("outliers", caption, plots.plot_outliers, outliers, is_complete, features)
    report.add_file("anomalies.csv", table)
    if data.labels:
        report.add_verdict(_add_evaluation(report, data.labels, outliers.flagged, rows, trade_off))
    return report


def _add_evaluation(
    report: Report, labels: Labels, flagged: Bools, rows: pd.DataFrame, trade_off: pd.DataFrame
) -> str:
    """Return a sentence on the errors. `rows` has the columns to show where a flag and its label differ."""
    faulty_count, healthy_count = int(labels.is_faulty.sum()), int(labels.is_healthy.sum())
    errors = labels.count_errors(flagged)
    report.add_metrics(errors, labelled_faulty=faulty_count, labelled_healthy=healthy_count)
    if (is_wrong := np.where(flagged, labels.is_healthy, labels.is_faulty)).any():
        rows = rows.assign(label=labels.values)[is_wrong]
        report.add_table("Where the labels disagree", rows, in_terminal=False)
    defaults = trade_off[trade_off["contamination"].isna()].drop(columns="contamination")
    caption = "Faults missed, and healthy ones removed."
    report.add_table("Every method at its own threshold", defaults, caption, in_terminal=False)
    caption = "Contamination goes from 0 to 0.3 along each line. The lower left corner is best."
    report.add_plot("trade-off", caption, plots.plot_trade_off, trade_off)
    report.add_file("trade_off.csv", trade_off)
    missed, removed = f"{errors['missed']} of {faulty_count:,}", f"{errors['removed']} of {healthy_count:,}"
    return f"Against the labels: {missed} faults missed, and {removed} healthy ones flagged."
