"""A grid of small panels, one per channel, each with the signal that shows the channel's fault.

The panels are drawn as shared collections. One `Axes` per panel doubles the time of a run on an LHC kick.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from dacli.arrays import Floats, Ints
from dacli.bpm.diagnosis import Diagnosis
from dacli.bpm.faults import PHASE_FAULTS, Fault
from dacli.bpm.signals import is_valid_reading
from dacli.report.glyph_labels import Label, add_labels, measure_text_width
from dacli.report.style import BLUE, GREY, RED, create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMN_COUNT, _BIN_COUNT, _MAX_NAME_LENGTH, _FONT_SIZE = 4, 100, 24, 9
_PANEL_WIDTH, _PANEL_HEIGHT, _HEADER_HEIGHT = 3.0, 1.55, 0.65  # In inches, like the next line.
_FRAME_ORIGIN, _FRAME_SIZE = np.array([0.65, 0.25]), np.array([2.25, 0.9])
_HALF_WINDOW = 12
"""The number of neighbouring BPMs, or of frequency bins, on each side of a zoomed view."""
_LEGEND = {
    GREY: "the channel's readings",
    RED: "its residual, spectrum or calibration",
    BLUE: "healthy channels, or ± 3 times their noise",
}

type _Curve = tuple[Floats | Ints, Floats]


class _View(NamedTuple):
    x_label: str
    y_label: str
    curves: Mapping[str, Sequence[_Curve]]
    """By colour. A curve of one point is a dot."""
    is_log: bool = False


def plot_kick_evidence(diagnoses: Sequence[Diagnosis], channels: pd.DataFrame) -> Figure:
    """Plot one panel for each row of the channel table `channels`."""
    has_multiple_kicks = len({(diagnosis.kick.file, diagnosis.kick.bunch) for diagnosis in diagnoses}) > 1
    panels = []
    for channel in channels.itertuples():
        kick = f", kick {channel.kick}" if has_multiple_kicks else ""
        title = f"{channel.bpm[:_MAX_NAME_LENGTH]} {channel.plane}{kick}: {channel.reason or 'weak fault'}"
        panels.append((title, _select_view(diagnoses[channel.diagnosis], channel.row)))
    return _draw_panels("The evidence on each flagged channel", panels, _LEGEND)


def plot_signals(title: str, signals: Sequence[tuple[str, Floats]]) -> Figure:
    """Plot one panel for each (name, readings in mm)."""
    curves = [(name, {RED: [_decimate_signal(np.arange(len(signal)), signal)]}) for name, signal in signals]
    return _draw_panels(title, [(name, _View("turn", "position [mm]", curve)) for name, curve in curves], {})


def _select_view(diagnosis: Diagnosis, row: int) -> _View:
    fault, unit = diagnosis.faults[row], f"[{diagnosis.kick.unit or 'file unit'}]"
    if fault in PHASE_FAULTS:
        return _build_ring_view(diagnosis, row, np.degrees(diagnosis.phase_offsets), "phase − model [°]")
    if fault is Fault.GAIN:
        return _build_ring_view(diagnosis, row, diagnosis.gains, "gain")
    if fault is Fault.ROLLED:
        return _build_ring_view(diagnosis, row, diagnosis.rolls, "roll [°]")
    if fault in (Fault.SPURIOUS_LINE, Fault.WRONG_TUNE, Fault.SWAPPED_PLANES, Fault.NO_BEAM):
        return _build_spectrum_view(diagnosis, row, unit)
    turns, readings = diagnosis.kick.first_turn + diagnosis.beam_turns, _get_readings(diagnosis, row)
    offset, bound = diagnosis.offsets[row], 3 * pd.Series(diagnosis.noise).median()
    curves: dict[str, list[_Curve]] = {
        GREY: [_decimate_signal(turns, readings)],
        RED: [_decimate_signal(turns, readings - diagnosis.cleaned(row) + offset)],
        BLUE: [(turns[[0, -1]], np.full(2, level)) for level in (offset - bound, offset + bound)],
    }
    return _View("turn", f"position {unit}", curves)


def _build_spectrum_view(diagnosis: Diagnosis, row: int, unit: str) -> _View:
    """Compare the channel's spectrum with that of the healthy channel whose noise is nearest the median."""
    noise_offsets = np.abs(diagnosis.noise - np.nanmedian(diagnosis.noise))
    reference_row = int(np.nanargmin(np.where(diagnosis.faulty | diagnosis.is_padded, np.inf, noise_offsets)))
    fault, tune, turn_count = diagnosis.faults[row], diagnosis.tunes[row], len(diagnosis.beam_turns)
    bins = np.arange(1, turn_count // 2 + 1)
    # A tune error below three bins is visible only when zoomed in.
    if fault is Fault.WRONG_TUNE and abs(tune - (diagnosis.tune or 0)) * turn_count < 3:
        bins = bins[np.abs(bins - tune * turn_count) < _HALF_WINDOW]
    starts = np.unique(np.linspace(0, len(bins), 2 * _BIN_COUNT, endpoint=False, dtype=int))
    shows_residual, curves = fault is Fault.SPURIOUS_LINE, {}
    for curve_row, colour in ((reference_row, BLUE), (row, RED)):
        baseline = diagnosis.cleaned(curve_row) if shows_residual else diagnosis.offsets[curve_row]
        spectrum = np.abs(np.fft.rfft(np.nan_to_num(_get_readings(diagnosis, curve_row) - baseline)))
        peaks = np.maximum.reduceat(spectrum[bins], starts) * 2 / turn_count
        curves[colour] = [(bins[starts] / turn_count, np.log10(peaks.clip(1e-5 * peaks.max() + 1e-300)))]
    quantity = "residual spectrum" if shows_residual else "spectrum"
    return _View("frequency [1/turn]", f"{quantity} {unit}", curves, is_log=True)


def _build_ring_view(diagnosis: Diagnosis, row: int, values: Floats, y_label: str) -> _View:
    """Show `values` for the channel and its neighbours along the ring."""
    has_positions = np.isfinite(diagnosis.positions[row])
    x = diagnosis.positions if has_positions else np.arange(1.0, len(values) + 1)
    rows = np.flatnonzero(np.isfinite(values + x))
    rows = rows[np.argsort(np.abs(x[rows] - x[row]), kind="stable")[: 2 * _HALF_WINDOW + 1]]
    dots = {BLUE: [(x[[other]], values[[other]]) for other in rows], RED: [(x[[row]], values[[row]])]}
    return _View("s [m]" if has_positions else "monitor", y_label, dots)


def _get_readings(diagnosis: Diagnosis, row: int) -> Floats:
    readings = diagnosis.kick.readings[row, diagnosis.beam_turns].astype(float)
    return np.where(is_valid_reading(readings), readings, np.nan)


def _decimate_signal(turns: Ints, signal: Floats) -> _Curve:
    """Reduce a long signal to the minimum and maximum of each bin, which preserves spikes and gaps."""
    if len(signal) <= 3 * _BIN_COUNT:
        return turns, signal
    starts = np.linspace(0, len(signal), _BIN_COUNT, endpoint=False, dtype=int)
    ends = np.append(starts[1:], len(signal)) - 1
    extremes = np.column_stack([np.minimum.reduceat(signal, starts), np.maximum.reduceat(signal, starts)])
    return np.column_stack([turns[starts], turns[ends]]).ravel(), extremes.ravel()


def _draw_panels(title: str, panels: Sequence[tuple[str, _View]], legend: Mapping[str, str]) -> Figure:
    """Draw each (title, view) in a grid. All coordinates are in inches."""
    from matplotlib.collections import LineCollection, PolyCollection
    from matplotlib.patches import Patch

    height = _HEADER_HEIGHT + _PANEL_HEIGHT * ceil(len(panels) / _COLUMN_COUNT)
    figure = create_figure(_PANEL_WIDTH * _COLUMN_COUNT, height)
    figure.suptitle(title, y=1 - 0.05 / height)
    handles = [Patch(color=colour, label=label) for colour, label in legend.items()]
    figure.legend(handles=handles, loc="center", bbox_to_anchor=(0.5, 1 - 0.45 / height), ncols=3)
    labels, frames, lines, colours = [], [], [], []
    for index, (name, view) in enumerate(panels):
        grid_row, grid_column = divmod(index, _COLUMN_COUNT)
        corner = _PANEL_WIDTH * grid_column, height - _HEADER_HEIGHT - _PANEL_HEIGHT * (grid_row + 1)
        origin = _FRAME_ORIGIN + corner
        (left, bottom), (right, top) = origin, origin + _FRAME_SIZE
        frames.append([(left, bottom), (right, bottom), (right, top), (left, top)])
        curves = [(colour, np.column_stack(curve)) for colour in view.curves for curve in view.curves[colour]]
        points = np.ma.masked_invalid(np.vstack([curve for _, curve in curves]))
        low, high = points.min(axis=0).filled(0), points.max(axis=0).filled(0)
        low, high = low - (low == high), high + (low == high)
        for colour, curve in curves:
            line = origin + 0.03 + (curve - low) / (high - low) * (_FRAME_SIZE - 0.06)
            lines.append(line if len(line) > 1 else np.vstack([line, line + 1e-3]))
            colours.append(colour)
        y_low, y_high = (10**y if view.is_log else y for y in (low[1], high[1]))
        title_size = min(10, int(2 * (_PANEL_WIDTH - 0.1) / measure_text_width(name, 1)) / 2)
        label = partial(Label, size=_FONT_SIZE)
        labels += [
            label(corner[0] + 0.05, top + 0.2, name, size=title_size),
            label(left, top + 0.04, view.y_label),
            label(left - 0.03, top - 0.1, f"{y_high:.3g}", 1),
            label(left - 0.03, bottom, f"{y_low:.3g}", 1),
            label(left, bottom - 0.14, f"{round(low[0], 3):g}"),
            label((left + right) / 2, bottom - 0.14, view.x_label, 0.5),
            label(right, bottom - 0.14, f"{round(high[0], 3):g}", 1),
        ]
    add_labels(figure, labels)
    inches = figure.dpi_scale_trans
    figure.add_artist(PolyCollection(frames, facecolors="#f4f4f4", transform=inches))
    widths = [4 if np.ptp(line[:, 0]) < 0.01 else 1 for line in lines]  # With round caps, that is a dot.
    figure.add_artist(LineCollection(lines, colors=colours, lw=widths, capstyle="round", transform=inches))
    return figure
