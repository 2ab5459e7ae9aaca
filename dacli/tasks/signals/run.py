"""The task `signals`: learn a reference or restore a detector, score each row, and report the departures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from dacli.arrays import Floats
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.formatting import format_count, format_list, format_suggestion
from dacli.readers.archivers.sources import find_files, read_signals
from dacli.report.builder import Report
from dacli.report.style import BLUE, INK, RED, create_panels
from dacli.runs.models import load_saved_model
from dacli.runs.task import RunContext, Task
from dacli.serialization import SavedModel
from dacli.signals.detector import SignalDetector
from dacli.signals.tuning import HORIZON_ROWS, MAX_WINDOW, MIN_REFERENCE_ROWS, MIN_ROWS
from dacli.tasks.signals.config import SignalsConfig

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LABEL_NAMES = ("anomaly", "is_anomaly", "anomalous", "label", "changepoint")
_MAX_PANELS, _STEP_TOLERANCE = 5, 0.25


@dataclass(frozen=True)
class SignalInputs:
    table: pd.DataFrame
    """The data by time, with a column for each key of `units`."""
    units: dict[str, str]
    step: float | None
    """The reference's median step in seconds, if it has dates."""
    source: SignalDetector | Floats
    """A saved detector, or the reference to fit one to."""
    files: Sequence[Path]
    notes: list[str]


class Detection(NamedTuple):
    inputs: SignalInputs
    detector: SignalDetector
    scores: Floats
    """Shape (signals, rows). At least 1 during an alarm."""


def load_inputs(config: SignalsConfig, in_memory: InMemory, jobs: int) -> SignalInputs:
    saved, model_files = load_saved_model(config.saved_model, in_memory, _restore_detector)
    reference, files, notes = in_memory.get("reference", config.reference), [*model_files], list[str]()
    has_reference = reference is not None or config.reference_rows is not None
    if bool(saved) == has_reference or (saved and (config.signals or config.exclude)):
        raise InputError("Give `reference` or `reference_rows` to learn signals, or else only `saved_model`.")
    table = _read_table(config.data.get_input(in_memory), files, notes)
    reference = table if reference is None else _read_table(reference, files, notes)
    units, step, source = saved or _select_signals(reference.iloc[: config.reference_rows], config, notes)
    if not units.keys() & set(table):
        raise InputError(f"The data has no learned signal. Name its columns {format_list([*units])}.")
    for name, unit in table.attrs["units"].items():
        if unit and units.get(name) and unit != units[name]:
            raise InputError(f"'{name}' is in {unit}, but was learned in {units[name]}. Convert it.")
    return SignalInputs(table.reindex(columns=[*units]), units, step, source, files, notes)


def _restore_detector(saved: SavedModel) -> tuple[dict[str, str], float | None, SignalDetector | Floats]:
    return dict(saved.metadata["units"]), saved.metadata["step"], restore_model(saved)


def restore_model(saved: SavedModel) -> SignalDetector:
    return SignalDetector.from_arrays(dict(saved.arrays))


def _read_table(source: Any, files: list[Path], notes: list[str]) -> pd.DataFrame:
    """Return the signals by time, and add to `files` and `notes`."""
    if isinstance(source, Path | tuple):
        files += find_files([source] if isinstance(source, Path) else source)
    elif not isinstance(source, pd.DataFrame):
        raise InputError(f"Signals must be paths or a data frame; got a {type(source).__name__}.")
    signals = read_signals(source)
    notes += signals.notes
    table = pd.DataFrame(signals.values.T, signals.times, signals.names).replace([np.inf, -np.inf], np.nan)
    table.attrs["units"] = dict(zip(signals.names, signals.units, strict=True))
    return table


def _select_signals(
    reference: pd.DataFrame, config: SignalsConfig, notes: list[str]
) -> tuple[dict[str, str], float | None, Floats]:
    """Return the units, step and values of the signals to learn, and note those that are omitted unasked."""
    if len(reference) < MIN_REFERENCE_ROWS:
        raise InputError(
            f"The reference has {len(reference)} rows; at least {MIN_REFERENCE_ROWS} are needed to estimate "
            "each signal's normal range. Give a longer period."
        )
    names = _match_names(reference.columns, config.signals or ("*",))
    names = names.drop(_match_names(reference.columns, config.exclude), errors="ignore")
    is_label = names.str.lower().isin(_LABEL_NAMES) & ~names.isin(config.signals)
    is_short = reference[names].count().to_numpy() < MIN_ROWS
    for mask, reason in (is_label, "are labels"), (is_short, f"have under {MIN_ROWS} reference values"):
        if mask.any():
            notes.append(f"Not learned, as they {reason}: {format_list([*names[mask]])}.")
    if (names := names[~is_label & ~is_short]).empty:
        raise InputError(f"No selected signal has {MIN_ROWS} values in the reference. Give a longer period.")
    units = {name: reference.attrs["units"][name] for name in names}
    return units, _compute_median_step(reference.index), np.ascontiguousarray(reference[names].to_numpy().T)


def _match_names(names: pd.Index, patterns: Sequence[str]) -> pd.Index:
    mask = np.zeros(len(names), bool)
    for pattern in patterns:
        if not any(matches := [name == pattern or fnmatchcase(name, pattern) for name in names]):
            raise InputError(f"No signal matches '{pattern}'. {format_suggestion(pattern, names)}")
        mask |= matches
    return names[mask]


def detect_departures(config: SignalsConfig, inputs: SignalInputs, context: RunContext) -> Detection:
    if not isinstance(detector := inputs.source, SignalDetector):
        detector = SignalDetector.fit(detector, config.false_alarm_rate)
    return Detection(inputs, detector, detector.score_rows(np.ascontiguousarray(inputs.table.to_numpy().T)))


def build_report(config: SignalsConfig, detection: Detection) -> Report:
    inputs, detector, scores = detection
    table, names, is_anomalous = inputs.table, inputs.table.columns, scores.max(axis=0) >= 1
    rows = pd.DataFrame({"score": scores.max(axis=0), "anomalous": is_anomalous}, table.index)
    rows["signal"] = names[scores.argmax(axis=0)].where(is_anomalous)
    events = _list_events(scores, names, table.index)
    report = Report(_format_verdict(events, rows), notes=[*inputs.notes], details=detection)
    report.add_metrics(signals=len(names), anomalous_rows=int(is_anomalous.sum()), events=len(events))
    # A signal that stops is no departure, but must not pass for healthy.
    if silent := [*names[table.tail(MIN_ROWS).isna().all() | (table.isna().mean() > 0.5)]]:
        report.add_verdict(f"Not judged at the end or in most rows, being missing: {format_list(silent, 3)}.")
    step, reference_step = _compute_median_step(table.index), inputs.step
    if step and reference_step and not math.isclose(step, reference_step, rel_tol=_STEP_TOLERANCE):
        report.add_verdict(
            f"Unreliable: the data has a step of {step:g} s, and the reference one of {reference_step:g} s. "
            "Export both with the same step."
        )
    if drifting := format_list([*names[detector.is_drifting & ~detector.is_related]]):
        report.add_note(f"These drift in the reference, so only fast or huge changes count: {drifting}.")
    pairs = (names[pair] for pair in detector.find_pairs() if scores[pair].max() >= 1)
    if pair_list := format_list([" with ".join(pair) for pair in pairs]):
        report.add_note(f"These follow only each other, so a departure may be either's: {pair_list}.")
    if detector.row_count < HORIZON_ROWS:
        report.add_note(
            f"The reference has under {HORIZON_ROWS:,} rows, so small, slow changes can be missed."
        )
    report.add_table("Events", events, "A score is the largest deviation over its threshold.")
    report.files = {"rows.csv": rows.reset_index(names=rows.index.name or "time"), "events.csv": events}
    metadata = {"units": inputs.units, "step": reference_step}
    report.model = SavedModel("signals", metadata, detector.to_arrays())
    report.add_plot("departures", "The score, and the signals that depart most.", _plot_departures, detection)
    return report


def _compute_median_step(times: pd.Index) -> float | None:
    """Return the median step in seconds, or None unless `times` are at least two dates."""
    if not isinstance(times, pd.DatetimeIndex) or len(times) < 2:
        return None
    return float((times[1:] - times[:-1]).median().total_seconds())


def _list_events(scores: Floats, names: pd.Index, times: pd.Index) -> pd.DataFrame:
    """Return each signal's runs of alarms, joined over gaps of up to a window, by start."""
    signals, rows = np.nonzero(scores >= 1)
    is_start = (np.diff(signals, prepend=-1) > 0) | (np.diff(rows, prepend=0) > MAX_WINDOW)
    starts, ends = rows[is_start], rows[np.roll(is_start, -1)]
    events = pd.DataFrame({"start": times[starts], "end": times[ends], "signal": names[signals[is_start]]})
    events["score"] = np.maximum.reduceat(scores[signals, rows], np.flatnonzero(is_start))
    return events.assign(rows=ends - starts + 1).sort_values("start", ignore_index=True, kind="stable")


def _format_verdict(events: pd.DataFrame, rows: pd.DataFrame) -> str:
    if events.empty:
        return f"No departure from the reference in {format_count(len(rows), 'row')}."
    largest = events.loc[(events["score"] * events["rows"]).idxmax()]
    axis = "" if rows.index.dtype.kind == "M" else f"{rows.index.name} "
    count = f"{format_count(len(events), 'departure')}, in {rows['anomalous'].sum():,} of {len(rows):,} rows"
    return f"{count}{'. The largest' if len(events) > 1 else ''}: {largest.signal} at {axis}{largest.start}."


def _plot_departures(detection: Detection) -> Figure:
    table, scores = detection.inputs.table, detection.scores
    indices = np.lexsort((-scores.max(axis=1), -np.sum(scores, axis=1, where=scores >= 1)))[:_MAX_PANELS]
    figure, (top, *panels) = create_panels(len(indices) + 1, 1, 11, 2.5 + 1.3 * len(indices), sharex=True)
    top.plot(table.index, scores.max(axis=0), color=INK, linewidth=0.8, label="highest score")
    top.axhline(1, color=RED, linestyle="--", label="threshold")
    top.set_yscale("symlog", linthresh=1)
    for axes, index in zip(panels, indices, strict=True):
        values = table.iloc[:, index]
        axes.plot(values, color=BLUE, linewidth=0.8)
        axes.plot(values[scores[index] >= 1], ".", color=RED, markersize=4, label="anomalous")
        axes.set(title=values.name, ylabel=detection.inputs.units[values.name])
    top.legend(handles=[*top.lines, panels[0].lines[1]], ncols=3, loc="lower right", bbox_to_anchor=(1, 1))
    top.set_title("Departures from the reference", loc="left")
    top.set(ylabel="score", ylim=(0, None))
    panels[-1].set_xlabel(table.index.name or "time")
    return figure


TASK = Task(load_inputs, detect_departures, build_report)
