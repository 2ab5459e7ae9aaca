"""Plots of the channel table of kicks, of outlier scores and of detection errors.

The plots of one kick use fixed margins and few minor ticks. A tight layout, or all minor ticks, would each
make a whole run more than 10% slower.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dacli.arrays import Bools, Floats
from dacli.bpm.faults import PHASE_FAULTS, Fault, format_fault
from dacli.report.glyph_labels import Label, add_labels, measure_text_width
from dacli.report.style import GREY, PALETTE, RED, create_axes, create_figure, create_panels
from dacli.unsupervised.outliers import Outliers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_POINT_LABEL_LENGTH, _MAX_AXIS_NAME_LENGTH = 22, 28
_LABEL_GAP, _LABEL_HEIGHT = 0.07, 0.13  # In inches.
_LABEL_SIZE = 9  # In points.
# A fault has the same colour and marker in every plot.
_FAULT_STYLES: dict[str, dict[str, Any]] = {
    fault: {"color": PALETTE[index % 7], "marker": "o^sD"[index // 7], "ms": 6.5}
    for index, fault in enumerate(Fault)
}
_HEALTHY_STYLE: dict[str, Any] = {"color": GREY, "marker": ".", "ms": 4, "zorder": 3}
_THRESHOLD_STYLE: dict[str, Any] = {"color": "k", "lw": 0.7, "ls": "--", "label": "threshold"}


def plot_scores(channels: pd.DataFrame) -> Figure:
    channels = channels.assign(score=channels["score"].clip(lower=channels["threshold"] / 100))
    panels = [(rows, "score", f"score, plane {plane}") for plane, rows in channels.groupby("plane")]
    return _plot_ring_panels("Each channel's highest score in any test", panels)


def plot_calibration(channels: pd.DataFrame) -> Figure:
    """Plot phase, gain and roll. Each panel has the healthy channels and those with a matching fault."""
    quantities = {
        "phase": ("phase − model [°]", PHASE_FAULTS),
        "gain": ("gain", (Fault.GAIN,)),
        "roll": ("roll [°]", (Fault.ROLLED,)),
    }
    channels = channels.assign(bpm=channels["bpm"] + " " + channels["plane"])
    panels = [
        (channels[channels[column].notna() & channels["fault"].isin(["", *faults])], column, label)
        for column, (label, faults) in quantities.items()
        if channels[column].notna().any()
    ]
    return _plot_ring_panels("Each channel against the optics model and its neighbours", panels)


def _plot_ring_panels(title: str, panels: Sequence[tuple[pd.DataFrame, str, str]]) -> Figure:
    """Plot each (channels, column, axis label) against the position in the ring."""
    figure = create_figure(10, height := max(1 + 2.3 * len(panels), 4.8))
    margins = {"left": 0.09, "right": 0.79, "bottom": 0.6 / height, "top": 1 - 0.4 / height, "hspace": 0.1}
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, gridspec_kw=margins).ravel()
    for axes, (rows, column, label) in zip(grid, panels, strict=True):
        rows = rows.assign(position=rows["s"] if rows["s"].notna().any() else rows["row"] + 1)
        _plot_by_fault(axes, rows, "position", column)
        axes.set_ylabel(label)
        if column == "score":
            for threshold in rows["threshold"].unique()[:10]:
                axes.axhline(threshold, **_THRESHOLD_STYLE)
            axes.set_yscale("log")
            _remove_minor_ticks(axes)
        add_labels(figure, _arrange_labels(axes, rows, column))
    grid[-1].set_xlabel("s [m]" if panels[0][0]["s"].notna().any() else "monitor")
    return _add_title_and_legend(figure, title)


def _arrange_labels(axes: Axes, channels: pd.DataFrame, column: str) -> Iterator[Label]:
    """Yield a name beside each faulty channel's point, by descending score, unless it would overlap."""
    faulty = channels[channels["faulty"]].sort_values("score", ascending=False).drop_duplicates("bpm")
    axes.autoscale_view()
    dpi = axes.figure.dpi
    points = axes.transData.transform(faulty[["position", column]].to_numpy(float)) / dpi
    boxes = [(x - _LABEL_GAP / 2, y, _LABEL_GAP) for x, y in points]
    for name, (x, y) in zip(faulty["bpm"].str[:_MAX_POINT_LABEL_LENGTH], points, strict=True):
        width = measure_text_width(name, _LABEL_SIZE)
        for left in (x + _LABEL_GAP, x - _LABEL_GAP - width):
            overlaps = any(
                abs(y - box_y) < _LABEL_HEIGHT and -width < left - box_left < box_width
                for box_left, box_y, box_width in boxes
            )
            if not overlaps and axes.bbox.x0 / dpi < left < axes.bbox.x1 / dpi - width:
                boxes.append((left, y, width + _LABEL_GAP))
                yield Label(left, y - _LABEL_HEIGHT / 3, name, size=_LABEL_SIZE)
                break


def plot_features(channels: pd.DataFrame, unit: str) -> Figure:
    channels = channels[channels["amplitude"].notna()]
    shifts, ratios = channels["tune_shift"].abs(), (channels["noise"] / channels["amplitude"]).clip(1e-6)
    channels = channels.assign(ratio=ratios, shift=shifts.clip(lower=shifts.median() / 100 + 1e-12))
    figure = create_figure(10, 4.8)
    margins = {"left": 0.09, "right": 0.79, "bottom": 0.13, "top": 0.91, "wspace": 0.08}
    labels = {"amplitude": f"amplitude [{unit or 'file unit'}]", "shift": "|tune − common tune|"}
    for axes, column in zip(figure.subplots(1, 2, sharey=True, gridspec_kw=margins), labels, strict=True):
        _plot_by_fault(axes, channels, column, "ratio")
        axes.set(xscale="log", yscale="log", xlabel=labels[column])
        _remove_minor_ticks(axes)
    figure.axes[0].set_ylabel("noise / amplitude")
    return _add_title_and_legend(figure, "Each channel's noise against its amplitude and tune")


def _plot_by_fault(axes: Axes, channels: pd.DataFrame, x: str, y: str) -> None:
    for fault, rows in channels.groupby("fault"):
        style = _FAULT_STYLES.get(fault, _HEALTHY_STYLE)
        axes.plot(rows[x], rows[y], ls="", mew=0, label=format_fault(fault) or "healthy", **style)


def _remove_minor_ticks(axes: Axes) -> None:
    """Keep minor ticks only on an axis that spans about one decade or less."""
    from matplotlib.ticker import NullLocator

    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        if low <= 0 or high > 20 * low:
            axis.set_minor_locator(NullLocator())


def _add_title_and_legend(figure: Figure, title: str) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines.keys(), loc="center right", labelspacing=0.2)
    figure.suptitle(title)
    return figure


def plot_fault_history(channels: pd.DataFrame, kick_count: int, failures: pd.DataFrame) -> Figure:
    """Plot one row for each of the pooled `failures`, coloured by its fault in each kick of `channels`."""
    from matplotlib.colors import to_rgb
    from matplotlib.patches import Patch

    passed, pooled_only, other = "passed", "only in all together", "other faults"
    faults = channels["fault"][channels["faulty"]].value_counts().index
    colours = {passed: "#ececec"} | dict(zip(faults, PALETTE[:-1], strict=False))
    colours |= {pooled_only: "#f6dcc4", other: PALETTE[-1]}
    row_count = len(failures)
    cells = failures[["bpm", "plane"]].assign(image_row=np.arange(row_count)).merge(channels)
    categories = cells["fault"].where(cells["faulty"], passed)
    categories = categories.mask(failures["failed"].to_numpy()[cells["image_row"]] == 0, pooled_only)
    categories = categories.where(categories.isin(list(colours)), other)
    rgb = {category: to_rgb(colour) for category, colour in colours.items()}
    image = np.ones((row_count, kick_count, 3))
    image[cells["image_row"], cells["kick"] - 1] = categories.map(rgb).tolist()

    figure, axes = create_axes(10, max(1.1 + 0.16 * row_count, 3))
    extent = 0.5, kick_count + 0.5, row_count - 0.5, -0.5
    axes.imshow(image, aspect="auto", interpolation="nearest", extent=extent)
    names = [f"{row.bpm[:_MAX_AXIS_NAME_LENGTH]} {row.plane}" for row in failures.itertuples()]
    axes.set_yticks(range(row_count), names, size=9)
    axes.hlines(np.arange(row_count) + 0.5, 0.5, kick_count + 0.5, "white", linewidth=1)
    verdicts = failures["verdict"].to_numpy()
    for boundary in np.flatnonzero(verdicts[1:] != verdicts[:-1]):
        axes.axhline(boundary + 0.5, color="black", linewidth=1)
    axes.set(xlabel="kick", title=f"Failing channels: {', then '.join(failures['verdict'].unique())}")
    axes.locator_params("x", integer=True)
    axes.grid(False)
    shown = set(categories)
    handles = [Patch(color=colours[name], label=format_fault(name)) for name in colours if name in shown]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_outliers(outliers: Outliers, is_complete: Bools, features: Sequence[tuple[str, Floats]]) -> Figure:
    """Plot the scores of the complete rows, and one or two `features`, each with its name."""
    figure, (score_axes, feature_axes) = create_panels(1, 2, 10)
    rows = np.arange(1.0, len(is_complete) + 1)
    (y_label, y), (x_label, x), *_ = *features, ("row", rows)
    for mask, colour, label in ((~outliers.flagged, GREY, "ordinary"), (outliers.flagged, RED, "outlier")):
        mask = mask & is_complete
        score_axes.plot(rows[mask], outliers.scores[mask], ".", color=colour, label=label)
        feature_axes.plot(x[mask], y[mask], ".", color=colour)
    score_axes.axhline(outliers.threshold, **_THRESHOLD_STYLE)
    score_axes.set(xlabel="row", ylabel="score", yscale="log", title="Each row's outlier score")
    score_axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3)
    feature_axes.set(xlabel=x_label, ylabel=y_label, title="The most deviant features")
    return figure


def plot_trade_off(curves: pd.DataFrame) -> Figure:
    """Plot `missed` against `removed` for each `method`. A NaN `contamination` is its default threshold."""
    figure, axes = create_axes(height=4.2)
    for index, (method, points) in enumerate(curves.groupby("method", sort=False)):
        sweep, default = points.dropna(subset="contamination"), points[points["contamination"].isna()]
        # Later curves are thinner, so that coincident curves all stay visible.
        (line,) = axes.plot(sweep["removed"], sweep["missed"], label=method, lw=4 - index / 2)
        marker_size = 13 - 1.5 * index
        axes.plot(default["removed"], default["missed"], "o", c=line.get_color(), ms=marker_size, zorder=3)
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    axes.set(xlabel="healthy ones removed", ylabel="faults missed", xlim=(-0.3, None))
    axes.locator_params("y", integer=True)
    axes.set_title("Errors against the labels as the threshold varies")
    axes.legend(title="dot: default threshold", loc="upper left", bbox_to_anchor=(1, 1))
    return figure
