"""The report on orbit archives, with the plots of their residuals."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dacli.arrays import Floats, Ints
from dacli.bpm.detection.tuning import MIN_CHANNELS
from dacli.bpm.orbit.diagnosis import OrbitDiagnosis
from dacli.bpm.verdicts import CHANNEL_KEYS, join_channel_tables
from dacli.formatting import format_count, format_list
from dacli.limits import MIN_KICK_TURNS
from dacli.report.builder import Report
from dacli.report.style import BLUE, INK, RED, create_panels
from dacli.tasks.bpm import report as sections
from dacli.tasks.bpm.inputs import BpmData

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MIN_GAP_RATIO = 5
"""The ratio of a gap in an archive to its mean sampling interval."""
_MAX_SMALL_DRIFT = 10
"""The verdict states the smallest detectable drift if it exceeds this multiple of the noise."""
_COLOUR_LIMIT = 15
"""The limit of a residual map's colour scale, in units of the healthy channels' median residual."""
_PANELS_PER_PAGE, _MAX_PANEL_COUNT, _MAX_MAP_COUNT = 6, 48, 8
_MAX_NAME_LENGTH, _MAX_TIME_BIN_COUNT, _MAX_MAP_LABEL_COUNT = 28, 600, 18

type ArchiveOutcome = tuple[BpmData, list[OrbitDiagnosis]]


def build_archive_report(report: Report, data: BpmData, diagnoses: list[OrbitDiagnosis]) -> Report:
    channels, report.details = join_channel_tables(map(_tabulate_channels, diagnoses)), diagnoses
    file_columns = ["file"] if channels["file"].nunique() > 1 else []
    labels = {d: d.archive.title if file_columns else f"plane {d.archive.plane}" for d in diagnoses}
    doubts = [doubt for diagnosis, label in labels.items() for doubt in _format_doubts(diagnosis, label)]
    summary, faulty = sections.count_faults(report, channels, is_conclusive=not doubts)
    min_drift = max((d.collective.min_drift for d in diagnoses if d.collective), default=0)
    if min_drift > _MAX_SMALL_DRIFT:
        doubts.append(f"The orbit's own motion can hide drifts of up to {min_drift:.0f} times the noise.")
    losses = [loss for diagnosis in diagnoses for loss in _format_beam_losses(diagnosis)]
    report.add_verdict(summary, *losses[:1], *doubts)
    report.shorten_verdict()
    report.add_notes(data.notes)
    for diagnosis, label in labels.items():
        scope = f" in {diagnosis.archive.file}" if file_columns else ""
        report.add_notes(_format_notes(diagnosis, label, scope))

    sections.add_faulty_table(report, faulty, [*file_columns, *CHANNEL_KEYS, "reason", "since"])
    overview = pd.DataFrame(map(_summarise_archive, diagnoses))
    report.add_metrics(archives=overview.to_dict("records"))
    caption = "Noise is the healthy monitors' median, in the file's unit."
    rows = overview if file_columns else overview.drop(columns="file")
    report.add_table("Archives", rows, caption)
    report.add_file("anomalies.csv", channels.reindex(columns=[*sections.CSV_COLUMNS, "since"]))
    if mapped := [diagnosis for diagnosis in diagnoses if np.isfinite(diagnosis.residuals).any()]:
        caption = "Flagged monitors are named. Grey has no beam or no reading."
        report.add_plot("residuals", caption, _plot_residual_maps, mapped[:_MAX_MAP_COUNT])
    caption = f"Flagged channels {{first}} to {{last}} of {len(faulty):,}."
    rows = faulty[faulty["since"] != ""].head(_MAX_PANEL_COUNT)
    draw = partial(_plot_evidence, diagnoses)
    sections.add_paged_plots(report, "signals", caption, draw, rows, _PANELS_PER_PAGE)
    return report


def _tabulate_channels(diagnosis: OrbitDiagnosis) -> pd.DataFrame:
    archive = diagnosis.archive
    since = [_format_time(diagnosis, start) if start >= 0 else "" for start in diagnosis.start_samples]
    table = diagnosis.build_table().assign(file=archive.file, bunch=0, plane=archive.plane, bpm=archive.names)
    return table.assign(noise=diagnosis.noise, offset=diagnosis.offsets, since=since)


def _summarise_archive(diagnosis: OrbitDiagnosis) -> dict[str, Any]:
    archive = diagnosis.archive
    return {"file": archive.file, "plane": archive.plane, "monitors": len(archive.names)} | {
        "from": _format_time(diagnosis, 0),
        "to": _format_time(diagnosis, -1),
        "samples": len(diagnosis.beam_samples),
        "faulty": int(diagnosis.faulty.sum()),
        "noise": pd.Series(diagnosis.noise[~diagnosis.faulty]).median(),
    }


def _format_time(diagnosis: OrbitDiagnosis, sample: int) -> str:
    time = diagnosis.archive.times[sample]
    return str(time) if isinstance(time, pd.Timestamp) else f"{time:.10g}"


def _format_monitors(diagnosis: OrbitDiagnosis, rows: Ints) -> str:
    return format_list([diagnosis.archive.names[row] for row in rows], 2)


def _find_outages(diagnosis: OrbitDiagnosis) -> list[list[int]]:
    """Return the start and stop of each run of samples without beam, longest first."""
    lacks_beam = ~np.isin(np.arange(len(diagnosis.archive.times)), diagnosis.beam_samples)
    bounds = np.flatnonzero(np.diff(lacks_beam, prepend=False, append=False)).reshape(-1, 2).tolist()
    return sorted(bounds, key=lambda outage: outage[0] - outage[1])


def _format_beam_losses(diagnosis: OrbitDiagnosis) -> Iterator[str]:
    archive = diagnosis.archive
    axis = "" if isinstance(archive.times, pd.DatetimeIndex) else f"{archive.times.name} "
    event = "lost or not recorded" if archive.has_beam is None else "lost"
    for start, stop in _find_outages(diagnosis):
        if start and stop - start >= MIN_KICK_TURNS:
            time = axis + _format_time(diagnosis, start)
            yield f"The beam was {event} at {time} (sample {start}), for {stop - start:,} samples."


def _format_doubts(diagnosis: OrbitDiagnosis, label: str) -> Iterator[str]:
    """Yield the reason, if any, why the channels that are not flagged cannot be called healthy."""
    if (sample_count := len(diagnosis.beam_samples)) < MIN_KICK_TURNS:
        samples = f"{format_count(sample_count, 'sample')} with beam and new readings"
        yield f"The monitors of {label} were not tested: it has {samples}, and needs {MIN_KICK_TURNS}."
    elif diagnosis.collective is None:
        monitors = format_count(int((~diagnosis.faulty).sum()), "working monitor")
        yield f"Steps and drifts were not tested in {label}: it has {monitors}, and needs {MIN_CHANNELS}."
    elif diagnosis.collective.disagreement:
        high, low, sample = diagnosis.collective.disagreement
        change = "fluctuate far more" if sample is None else f"jump at {_format_time(diagnosis, sample)}"
        yield f"In {label}, {len(high)} monitors {change} and {len(low)} do not. Either group may be wrong."
        yield f"The groups: {_format_monitors(diagnosis, high)}; {_format_monitors(diagnosis, low)}."


def _format_notes(diagnosis: OrbitDiagnosis, label: str, scope: str) -> Iterator[str]:
    """The notes with `scope`, which names the file, are usually identical for its planes."""
    times, format_time = diagnosis.archive.times, partial(_format_time, diagnosis)
    outages = [f"{format_time(start)} to {format_time(stop - 1)}" for start, stop in _find_outages(diagnosis)]
    if outages:
        yield f"Left out{scope}, as there was no beam or no new reading: {format_list(outages, 3)}."
    gaps = np.flatnonzero(times[1:] - times[:-1] > _MIN_GAP_RATIO * (times[-1] - times[0]) / len(times))
    if len(gaps):
        yield f"There are gaps{scope} after {format_list(list(map(format_time, gaps)), 3)}."
    if not (collective := diagnosis.collective):
        return
    if changes := format_list(list(map(format_time, collective.change_samples)), 3):
        yield f"Several monitors saw the orbit change{scope}, which is no fault: {changes}."
    if names := _format_monitors(diagnosis, collective.bump_rows):
        yield f"Adjacent monitors of {label} move together, which is taken for a local bump: {names}."
    if collective.is_drifting:
        yield f"The drift in {label} is collective, so only a far larger one than the others' is flagged."


def _plot_residual_maps(diagnoses: Sequence[OrbitDiagnosis]) -> Figure:
    from matplotlib import colormaps

    figure, grid = create_panels(len(diagnoses), 1, 10, 0.4 + 3.4 * len(diagnoses))
    figure.suptitle("Readings minus their prediction from the healthy monitors")
    colormap = colormaps["RdBu_r"].with_extremes(bad="#c8c8c8")
    for axes, diagnosis in zip(grid, diagnoses, strict=True):
        archive, residuals = diagnosis.archive, diagnosis.residuals
        edges, minima, maxima = _bin_extremes(diagnosis, residuals)
        limit = _COLOUR_LIMIT * float(pd.Series(np.abs(residuals[~diagnosis.faulty]).ravel()).median())
        limit = limit if limit > 0 else 1
        y, peaks = np.arange(len(residuals) + 1) + 0.5, np.where(maxima > -minima, maxima, minima)
        mesh = axes.pcolormesh(edges, y, peaks, cmap=colormap, vmin=-limit, vmax=limit, rasterized=True)
        figure.colorbar(mesh, label=f"residual [{archive.unit or 'file unit'}]", extend="both", pad=0.02)
        rows: list[int] = []  # The worst faulty rows whose names do not overlap.
        for row in np.argsort(-diagnosis.scores)[: diagnosis.faulty.sum()]:
            if all(abs(row - other) >= len(residuals) / _MAX_MAP_LABEL_COUNT for other in rows):
                rows.append(row)
        if rows:
            axes.set_yticks(np.add(rows, 1), [archive.names[row][:_MAX_NAME_LENGTH] for row in rows], size=9)
        axes.set(title=archive.title, ylabel="monitor")
        axes.grid(False)
        _format_time_axis(axes, diagnosis)
    return figure


def _plot_evidence(diagnoses: Sequence[OrbitDiagnosis], channels: pd.DataFrame) -> Figure:
    """Plot the readings and the residual of each row of the channel table `channels`."""
    figure, grid = create_panels(len(channels), 2, 12, height := 1 + 1.8 * len(channels))
    for channel, left, right in zip(channels.itertuples(), grid[::2], grid[1::2], strict=True):
        diagnosis, row = diagnoses[channel.diagnosis], channel.row
        start = _get_local_times(diagnosis)[diagnosis.start_samples[row]]
        for axes, values, quantity in (
            (left, diagnosis.archive.readings[row, diagnosis.beam_samples], "reading"),
            (right, diagnosis.residuals[row], "residual"),
        ):
            edges, minima, maxima = _bin_extremes(diagnosis, np.where(np.isfinite(values), values, np.nan))
            envelope = axes.fill_between(edges[:-1] + np.diff(edges) / 2, minima, maxima, color=RED, zorder=2)
            onset = axes.axvline(start, color=INK, linestyle=":", zorder=1)
            axes.set_ylabel(f"{quantity}\n[{diagnosis.archive.unit or 'file unit'}]")
            _format_time_axis(axes, diagnosis)
        bound = 3 * pd.Series(diagnosis.noise).median()
        span = right.axhspan(-bound, bound, color=BLUE, alpha=0.25)
        left.set_title(f"{channel.bpm[:_MAX_NAME_LENGTH]} {channel.plane}: {channel.reason}", loc="left")
        right.set_title(channel.seen, loc="left")
    figure.suptitle("Flagged channels, and what the healthy monitors do not predict of them")
    labels = ["start of the fault", "± 3 times the median noise", "range of the samples in a time bin"]
    figure.legend([onset, span, envelope], labels, loc="lower center", ncols=3)
    figure.set_layout_engine("tight", rect=(0, 0.3 / height, 1, 1))
    return figure


def _get_local_times(diagnosis: OrbitDiagnosis) -> NDArray[Any]:
    times = diagnosis.archive.times
    return np.asarray(times.tz_localize(None) if isinstance(times, pd.DatetimeIndex) else times)


def _bin_extremes(diagnosis: OrbitDiagnosis, values: Floats) -> tuple[NDArray[Any], Floats, Floats]:
    """Return the edges of equal time bins, and each bin's minimum and maximum along the last axis."""
    times = _get_local_times(diagnosis)
    start, duration = times.min(), times.max() - times.min()
    fractions = (times - start) / duration
    bin_count = int(np.clip(0.5 / (np.median(np.diff(fractions)) or 1e-9), 8, _MAX_TIME_BIN_COUNT))
    bins = np.minimum(fractions[diagnosis.beam_samples] * bin_count, bin_count - 1).astype(int)
    occupied, first_samples = np.unique(bins, return_index=True)
    minima, maxima = np.full((2, *values.shape[:-1], bin_count), np.nan)
    minima[..., occupied] = np.fmin.reduceat(values, first_samples, axis=-1)
    maxima[..., occupied] = np.fmax.reduceat(values, first_samples, axis=-1)
    return start + duration * np.linspace(0, 1, bin_count + 1), minima, maxima


def _format_time_axis(axes: Axes, diagnosis: OrbitDiagnosis) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    times = diagnosis.archive.times
    axes.set(xlim=_get_local_times(diagnosis)[[0, -1]], xlabel=str(times.name))
    if isinstance(times, pd.DatetimeIndex):
        locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
        formatter = ConciseDateFormatter(locator, show_offset=False)  # type: ignore[no-untyped-call]
        axes.xaxis.set(major_locator=locator, major_formatter=formatter)
        axes.set_xlabel(f"time from {times[0]:%Y-%m-%d %H:%M} {times.tz or ''}")
