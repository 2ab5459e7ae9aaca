"""The report section of a scan: its best working points, and its momentum acceptance."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dacli.aperture.definitions import format_band, format_turn
from dacli.aperture.momentum import AcceptanceEdge, MomentumScan, is_momentum_scan, pool_deltas
from dacli.aperture.posterior import CheckStatus
from dacli.aperture.study import format_label, format_point
from dacli.aperture.study_da import StudyDA
from dacli.arrays import Floats
from dacli.formatting import format_count
from dacli.report.builder import Report
from dacli.report.style import BLUE, GREEN, INK, ORANGE, RED, create_axes
from dacli.tasks.aperture import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_TABLE_ROWS = 8
_MAX_TICKS = 7


def add_scan_section(report: Report, da: StudyDA, above: float | None) -> int:
    """Add the working points of a study with scan keys. Return the best, at the delta nearest to 0."""
    table, other_keys = da.summarize_points(above), [key for key in da.study.keys if key != "delta"]
    report.add_file("scan.csv", table)
    report.add_metrics({} if above is None else {"above": above}, scan_keys=da.study.keys)
    if not is_momentum_scan(da.study):
        point = _add_working_points(report, da, table, above)
    else:
        groups = table.groupby(other_keys or np.zeros(len(table)), sort=False)
        scans, best = [MomentumScan(da, rows) for _, rows in groups], 0
        if other_keys:
            pooled, table = pool_deltas(da, scans, above)
            best = _add_working_points(report, pooled, table, above, " at the worst delta")
            report.add_file("working_points.csv", table)
        _add_acceptance(report, scans[best], other_keys, above)
        point = scans[best].central_point
    if above is not None:
        report.add_verdict(f"The specification of {above:g} {da.study.unit} is {_count_statuses(da, table)}.")
    return point


def _add_working_points(
    report: Report, da: StudyDA, table: pd.DataFrame, above: float | None, qualifier: str = ""
) -> int:
    """Add the comparison of the working points, and return the index of the best one."""
    ranked = table.dropna(subset="minimum").sort_values(["minimum", "mean"], ascending=False, kind="stable")
    best, name = int(ranked.index[0]), _format_minimum_name(da) + qualifier
    minimum, at_turn = _get_estimates(ranked, "minimum").iloc[0], format_turn(da.final_turn)
    rival_count = (ranked["minimum"] >= np.fmin(minimum["da"], minimum["lower"])).sum() - 1
    rivals = f"; {format_count(rival_count, 'other')} may be as good" if rival_count else ""
    points, location = format_count(len(ranked), "working point"), da.study.format_working_point(best)
    report.add_verdict(f"{at_turn.capitalize()} the best of {points} is {location}.")
    report.add_verdict(f"Its {name} is {da.format_estimate(minimum)}{rivals}.")
    rows = ranked.head(MAX_TABLE_ROWS)
    report.add_metrics(working_points=len(table), best_points=rows.to_dict("records"))
    file_name = "working_points.csv" if qualifier else "scan.csv"
    _add_point_table(report, da, rows, f"The best working points{qualifier}", f"{file_name} has every point.")
    mean_name = da.study.get_quantity("mean").name
    for plot_name, column, subject in ("scan", "minimum", name), ("scan_mean", "mean", mean_name):
        if table[column].notna().any():
            caption = f"The {column} over {_format_scope(da)}, for each working point."
            report.add_plot(plot_name, caption, plot_scan, da, table, column, subject, above)
    return best


def _add_acceptance(report: Report, scan: MomentumScan, other_keys: list[str], above: float | None) -> None:
    da, rows, edges = scan.da, scan.rows, scan.acceptance
    report.add_metrics(
        momentum_acceptance={side: edge.delta for side, edge in edges.items()},
        momentum_acceptance_status={side: edge.status for side, edge in edges.items()},
    )
    point = format_point({key: rows[key].iloc[0] for key in other_keys})
    location = f"At {point}" if point else format_turn(da.final_turn).capitalize()
    sides = ", and ".join(_format_edge(side, edge) for side, edge in edges.items())
    report.add_verdict(f"{location} the momentum acceptance is {sides}.")
    if not point:
        minimum = da.format_estimate(_get_estimates(rows, "minimum").loc[scan.central_point])
        delta = rows["delta"][scan.central_point]
        report.add_verdict(f"The {_format_minimum_name(da)} is {minimum} at delta = {delta:g}.")
    criterion = f"reaches {scan.required_da:g} {da.study.unit}" if da.study.scans else "is above 0"
    caption = f"The acceptance is where the minimum {criterion}."
    _add_point_table(report, da, rows, "DA against delta", caption)
    title = plots.format_plot_title(da, f"DA against delta for {point}" if point else "DA against delta")
    report.add_plot("momentum", caption, plot_momentum_scan, scan, title, above)


def _add_point_table(report: Report, da: StudyDA, points: pd.DataFrame, title: str, caption: str) -> None:
    """Add the mean, the minimum and the specification of some rows of `StudyDA.summarize_points`."""
    rows = points[da.study.keys].map(format_label)
    for name in points[["mean", "minimum"]].dropna(axis="columns", how="all"):
        rows[name] = _get_estimates(points, name).apply(da.format_estimate, axis="columns", is_brief=True)
    if "specification" in points:
        chance = points["probability_above"].map("{:.0%} likely".format, na_action="ignore")
        is_estimated = (points["specification"] == CheckStatus.OPEN) & chance.notna()
        rows["specification"] = points["specification"].mask(is_estimated, chance)
    bands = f", with the {format_band(da.coverage)}" if points["minimum_upper"].notna().any() else ""
    caption = f"Over {_format_scope(da)}{bands}. {caption}"
    report.add_table(f"{title} {format_turn(da.final_turn)}", rows, caption)


def _count_statuses(da: StudyDA, table: pd.DataFrame) -> str:
    status, probability = table["specification"], table["probability_above"]
    masks = {
        "proved" if da.rays else "met": status == CheckStatus.PROVED,
        "likely met": (status == CheckStatus.OPEN) & (probability >= 0.5),
        "likely to fail": (status == CheckStatus.OPEN) & (probability < 0.5),
        "failed": status == CheckStatus.FAILED,
        "not known": probability.isna(),
    }
    counts = [f"{name} at {mask.sum():,}" for name, mask in masks.items() if mask.any()]
    return f"{', '.join(counts)} of {format_count(len(table), 'point')}"


def _get_estimates(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table[[name, f"{name}_lower", f"{name}_upper"]].set_axis(["da", "lower", "upper"], axis="columns")


def _format_minimum_name(da: StudyDA) -> str:
    """Name the quantity that the minimum of a working point measures."""
    name = da.study.get_quantity("minimum" if da.has_ray_estimates else da.average).name
    return f"lowest seed's {name}" if da.study.has_seeds else name


def _format_scope(da: StudyDA) -> str:
    """Name the values whose mean and minimum describe a working point."""
    if da.has_ray_estimates:
        return "seeds and angles" if da.study.has_seeds else "angles"
    return f"the {da.quantity.name}{' of the seeds' if da.study.has_seeds else ''}"


def _format_edge(side: str, edge: AcceptanceEdge) -> str:
    text, rejected = (f"{100 * delta:+.4g}%" if delta else "0" for delta in (edge.delta, edge.first_rejected))
    if not np.isnan(edge.first_rejected):
        text = f"{f'empty for {side} delta' if np.isnan(edge.delta) else text} (lost at {rejected})"
    else:
        text = f"{text} or beyond (a bound)" if abs(edge.delta) > 0 else f"unknown for {side} delta"
    return f"probably {text}" if edge.is_estimated else text


def plot_scan(da: StudyDA, table: pd.DataFrame, column: str, subject: str, above: float | None) -> Figure:
    """Plot `column` as a line over one scan key or a heat map over two, maximised over any further keys."""
    unit, title = da.study.unit, plots.format_plot_title(da, subject)
    keys_by_pattern: dict[bytes, list[str]] = {}  # Keys that always change together share an axis.
    for key in da.study.keys:
        keys_by_pattern.setdefault(table[key].factorize()[0].tobytes(), []).append(key)
    groups = list(keys_by_pattern.values())
    axis_keys = [group[0] for group in groups[:2]]
    # The best point goes last. Ties are broken as in the verdict.
    table = table.dropna(subset=column).sort_values([column, "mean"], ascending=False, kind="stable")
    table = table.drop_duplicates(axis_keys)[::-1]
    figure, axes = create_axes(8, 4.8 if len(axis_keys) == 1 else 6.4)
    axes.locator_params(nbins=_MAX_TICKS)
    coordinates = []
    for axis, (key, *covarying) in zip((axes.xaxis, axes.yaxis), groups, strict=False):
        values = table[key]
        if values.dtype.kind not in "iuf":
            values, names = values.astype(str).factorize(sort=True)
            axis.set_ticks(range(len(names)), [name[:20] for name in names])
        elif values.nunique() <= _MAX_TICKS:
            axis.set_ticks(np.unique(values), list(map(format_label, np.unique(values))))
        coordinates.append(np.asarray(values, float))
        axis.set_label_text(f"{key} (with {', '.join(covarying)})" if covarying else key)
    if len(coordinates) == 1:
        x, y = coordinates[0], table[column].to_numpy()
        estimates = _get_estimates(table, column).set_index(x).sort_index()
        style = "o-" if table[axis_keys[0]].dtype.kind in "iuf" else "o"
        plots.draw_estimates(axes, estimates, da.coverage, style, BLUE, column)
        plots.draw_specification(axes, above, unit)
        axes.set_ylabel(f"DA [{unit}]")
    else:
        x, y = coordinates
        _draw_heat_map(axes, x, y, table[column].to_numpy(), unit, above)
    label = f"best, {table[column].iloc[-1]:#.4g} {unit}"
    axes.plot(x[-1], y[-1], "*", color="white", markeredgecolor=INK, markersize=17, label=label)
    if hidden_keys := [group[0] for group in groups[2:]]:
        title += f"\nthe best over {', '.join(hidden_keys)}"
    axes.set_title(title, wrap=True)
    plots.add_bottom_legend(axes)
    return figure


def _draw_heat_map(axes: Axes, x: Floats, y: Floats, da: Floats, unit: str, above: float | None) -> None:
    """Draw `da`, which is in increasing order, on a grid, or as a scatter plot if the points fill no grid."""
    grid_x, column = np.unique(x.round(9), return_inverse=True)
    grid_y, row = np.unique(y.round(9), return_inverse=True)
    if len(grid_x) * len(grid_y) > 10 * len(da):
        axes.scatter(x, y, c=da, cmap="viridis")
        if above is not None:
            label = f"at or above {above:g} {unit}"
            axes.plot(x[da >= above], y[da >= above], "o", color=RED, fillstyle="none", label=label)
    else:
        grid = np.full((len(grid_y), len(grid_x)), np.nan)
        grid[row, column] = da
        axes.pcolormesh(grid_x, grid_y, grid, shading="nearest", cmap="viridis")
        if above is not None and min(grid.shape) > 1 and da[0] < above <= da[-1]:
            axes.contour(grid_x, grid_y, grid, [above], colors=RED, linewidths=1.8)
            axes.plot([], [], color=RED, label=f"specification, {above:g} {unit}")
    axes.figure.colorbar(axes.collections[0], label=f"DA [{unit}]")
    axes.grid(visible=False)


def plot_momentum_scan(scan: MomentumScan, title: str, above: float | None) -> Figure:
    figure, axes = create_axes(8, 5.2)
    da, rows = scan.da, scan.rows.set_index(100 * scan.rows["delta"])
    for name, colour in ("mean", BLUE), ("minimum", ORANGE):
        if rows[name].notna().any():
            label = f"{name} over {_format_scope(da)}"
            plots.draw_estimates(axes, _get_estimates(rows, name), da.coverage, "o-", colour, label)
    if len(untracked := scan.untracked_deltas):
        axes.plot(100 * untracked, 0 * untracked, "x", color=INK, clip_on=False, label="no stable orbit")
    edges = scan.acceptance.values()
    label = "acceptance, at least" if any("bound" in edge.status for edge in edges) else "acceptance"
    axes.axvspan(*np.nan_to_num([100 * edge.delta for edge in edges]), color=GREEN, alpha=0.1, label=label)
    plots.draw_specification(axes, above, da.study.unit)
    axes.set(xlabel="momentum offset delta [%]", ylabel=f"DA [{da.study.unit}]", title=title)
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    plots.add_bottom_legend(axes, 2)
    return figure
