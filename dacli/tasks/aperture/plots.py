"""The plots of a study's DA against turns, seeds and angles, and of the errors of forecasts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dacli.aperture.backtest import Backtest
from dacli.aperture.beam_loss import BeamLoss
from dacli.aperture.definitions import Quantity, format_band, format_turn
from dacli.aperture.study_da import StudyDA
from dacli.arrays import Floats, Ints
from dacli.report.style import BLUE, GREEN, GREY, INK, ORANGE, RED, SKY, create_axes, create_panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_LABELLED_SEEDS = 70
_MAX_PANEL_COLUMNS = 4
_STATISTIC_STYLES = {"maximum": ("^-", GREEN), "mean": ("o-", BLUE), "minimum": ("v-", ORANGE)}


def format_plot_title(da: StudyDA, subject: str, point: int | None = None, seed: str | None = None) -> str:
    """Return a title such as "`subject` at turn 1,000 (qx = 0.31, seed 2)"."""
    qualifiers = [f"seed {seed}"] if seed is not None and da.study.has_seeds else []
    if point is not None and da.study.keys:
        qualifiers.insert(0, da.study.format_working_point(point))
    suffix = f" ({', '.join(qualifiers)})" if qualifiers else ""
    return f"{subject} {format_turn(da.final_turn)}{suffix}"


def add_bottom_legend(axes: Axes, column_count: int = 3) -> None:
    """Add a legend below `axes`, with one entry for each distinct label."""
    handles = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    position: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 3.8}
    axes.legend(handles.values(), handles, ncols=column_count, **position)


def draw_specification(axes: Axes, above: float | None, unit: str) -> None:
    if above is not None:
        axes.axhline(above, color=RED, linestyle="--", label=f"specification, {above:g} {unit}")


def draw_band(axes: Axes, x: Any, lower: Any, upper: Any, coverage: float, colour: str) -> None:
    """Shade the interval around a curve, if it has one."""
    if np.isfinite(upper).any():
        axes.fill_between(x, lower, upper, color=colour, alpha=0.2, linewidth=0, label=format_band(coverage))


def draw_estimates(
    axes: Axes, rows: pd.DataFrame, coverage: float, style: str, colour: str, label: str
) -> None:
    """Draw the columns `da, lower, upper` against the index, and circle the values that may be bounds."""
    axes.plot(rows["da"], style, color=colour, markersize=5 if len(rows) < 100 else 2, label=label)
    if rows["upper"].notna().any():
        edges = rows["lower"], rows["upper"].mask(np.isinf(rows["upper"]), rows["da"])
        axes.vlines(rows.index, *edges, color=colour, alpha=0.3, linewidth=3, label=format_band(coverage))
    if (is_bound := rows["lower"].notna() & ~np.isfinite(rows["upper"])).any():
        label = "outside the scan: may be higher"
        axes.plot(rows["da"][is_bound], "o", color=INK, fillstyle="none", markersize=10, label=label)


def _draw_seeds(axes: Axes, x: Any, known: Floats, values: Floats, row: int, name: str) -> None:
    """Draw `values` (seeds, points), the `known` ones on top, their mean, and the seed `name` at `row`."""
    marker, has_seeds = "o" if len(x) == 1 else "", len(values) > 1
    colours, width = ((SKY, GREY), 0.7) if has_seeds else ((RED, INK), 2)
    is_estimated = np.isnan(known) & ~np.isnan(values)
    layers = {"estimated": values[is_estimated.any(axis=1)], "tracked": known[~np.isnan(known).all(axis=1)]}
    for (label, rows), colour in zip(layers.items(), colours, strict=True):
        if len(rows):  # One line with NaN between the seeds draws much faster than one line per seed.
            y = np.pad(rows, ((0, 0), (0, 1)), constant_values=np.nan).ravel()
            axes.plot(np.resize([*x, np.nan], len(y)), y, color=colour, lw=width, marker=marker, label=label)
    if has_seeds:
        values_in_range = values[~np.isnan(values).all(axis=1)]  # A seed may end before the first point.
        mean = values_in_range.mean(axis=0)  # Not nanmean, which would jump where a seed ends.
        axes.plot(x, mean, color=INK, lw=2.2, marker=marker, label=f"mean of {len(values_in_range):,} seeds")
        axes.plot(x, values[row], color=RED, linewidth=1.8, marker=marker, label=f"worst, seed {name[:20]}")
    axes.set_xscale("log")


def plot_seed_curves(turns: Ints, values: Floats, seeds: Sequence[str]) -> Figure:
    """Plot the tracked DA `values` (seeds, turns), in σ."""
    figure, axes = create_axes()
    row = int(np.nanargmin(values[:, -1]))
    _draw_seeds(axes, turns, values, values, row, seeds[row])
    axes.set(xlabel="turn", ylabel=Quantity("mean").axis_label, title="DA against turns")
    axes.legend()
    return figure


def plot_curves(das_by_title: dict[str, StudyDA]) -> Figure:
    """Plot every seed against turns, with the interval of the lowest: a panel for each of `das_by_title`."""
    figure, panels = create_panels(1, len(das_by_title), height=5, sharex=True, sharey=True)
    for axes, (title, da) in zip(panels, das_by_title.items(), strict=True):
        turns, row = da.grid.turns, int(np.nan_to_num(da.values[:, -1], nan=np.inf).argmin())
        _draw_seeds(axes, turns, np.asarray(da.posterior.known), da.values, row, da.study.names[row])
        draw_band(axes, turns, da.intervals[0][row], da.intervals[1][row], da.coverage, RED)
        axes.set(xlabel="turn", ylabel=da.quantity.axis_label, title=title)
        axes.label_outer()
        add_bottom_legend(axes, 3 if len(panels) == 1 else 2)
    return figure


def plot_beam_losses(da: StudyDA, losses: BeamLoss, point: int, beam: str) -> Figure:
    """Plot each seed's lost fraction against time, with the interval of the seed with the largest loss."""
    figure, axes = create_axes(height=5)
    seconds = da.grid.turns / losses.beam.revolution
    rows = np.flatnonzero(da.study.point_of_configuration == point)
    lost, worst = losses.lost[rows], int(np.nanargmax(losses.lost[rows, -1]))
    known = np.where(np.isnan(losses.lower[rows]) & np.isnan(da.posterior.da[rows]), lost, np.nan)
    _draw_seeds(axes, seconds, known, lost, worst, da.study.labels["seed"][rows[worst]])
    draw_band(axes, seconds, losses.lower[rows[worst]], losses.upper[rows[worst]], da.coverage, RED)
    axes.set(xlabel="time [s]", ylabel="fraction of the beam lost")
    axes.set_yscale("log" if lost[worst, -1] else "linear")
    axes.set_title(format_plot_title(da, f"Losses of {beam}, ending", point), wrap=True)
    add_bottom_legend(axes)
    return figure


def _label_seed_axis(axes: Axes, seeds: Sequence[str], order: str) -> None:
    """Label the x positions 0, 1, ... with `seeds`, unless there are too many."""
    if len(seeds) <= _MAX_LABELLED_SEEDS:
        rotation, size = (0, None) if sum(map(len, seeds)) < 50 else (90, 9)
        axes.set_xticks(range(len(seeds)), [name[:20] for name in seeds], rotation=rotation, fontsize=size)
    axes.set(xlabel=f"{'seed' if len(seeds) <= _MAX_LABELLED_SEEDS else 'rank of the seed'}, {order}")
    axes.margins(x=0.01 + 0.3 / len(seeds))
    axes.grid(axis="x", visible=False)


def plot_final_da(da: StudyDA, above: float | None) -> Figure:
    """Plot the seeds in order of their final DA, with their mean and minimum."""
    figure, axes = create_axes(height=5.2)
    seeds = da.seeds.assign(da=da.seeds["final_da"], is_settled=da.configurations.is_settled)
    seeds = seeds.sort_values("da", ignore_index=True)
    for is_settled, rows in seeds.groupby("is_settled"):
        draw_estimates(axes, rows, da.coverage, "o", *(INK, "tracked") if is_settled else (BLUE, "estimated"))
    for (name, row), colour in zip(da.summarize_configurations().iterrows(), (GREEN, ORANGE), strict=True):
        axes.axhline(row["da"], color=colour, label=f"{name}, {da.format_estimate(row, is_brief=True)}")
        if np.isfinite(row["upper"]):
            axes.axhspan(row["lower"], row["upper"], color=colour, alpha=0.18, linewidth=0)
    draw_specification(axes, above, da.study.unit)
    _label_seed_axis(axes, list(seeds["seed"]), "lowest first")
    axes.set(ylabel=da.quantity.axis_label, title=format_plot_title(da, "DA of each seed"))
    add_bottom_legend(axes)
    return figure


def plot_angles(da: StudyDA, point: int, above: float | None) -> Figure:
    """Plot the border against the angle, with its statistics over the seeds of the working point `point`."""
    assert da.rays is not None
    figure, axes = create_axes(8, 5.2)
    mask, angles = (da.study.point_of_ray == point) & ~np.isnan(da.rays.da), da.study.rays.angle.round(2)
    seed_count = len(np.unique(da.study.configuration_of_ray[mask]))
    for name in _STATISTIC_STYLES if seed_count > 1 else ["mean"]:
        rows = {
            a: da.rays.compute_statistic(name, da.coverage, mask & (angles == a))
            for a in np.unique(angles[mask])
        }
        label = f"{name} of {seed_count:,} seeds" if seed_count > 1 else "DA"
        draw_estimates(axes, pd.DataFrame(rows).T, da.coverage, *_STATISTIC_STYLES[name], label)
    draw_specification(axes, above, da.study.unit)
    axes.locator_params(axis="x", steps=[1.5, 3, 4.5], nbins=8)
    minimum = da.format_estimate(da.rays.compute_statistic("minimum", da.coverage, mask))
    title = f"{format_plot_title(da, 'DA against angle', point)}\nminimum: {minimum}"
    axes.set(xlabel="angle in the x-y plane [°]", ylabel=f"DA [{da.study.unit}]", title=title)
    add_bottom_legend(axes)
    return figure


def find_lowest_configuration(da: StudyDA, point: int) -> int:
    """Return the index of the configuration with the lowest ray at the working point `point`."""
    assert da.rays is not None
    mask = (da.study.point_of_ray == point) & ~np.isnan(da.rays.da)
    return int(da.study.configuration_of_ray[np.where(mask, da.rays.da, np.inf).argmin()])


def create_plane_axes(angles: Floats, unit: str) -> tuple[Figure, Axes]:
    """Return axes for the x-y plane with equal scales, in a figure of the shape that `angles` cover."""
    directions = np.append(np.exp(1j * np.radians(angles)), 0)
    is_wide = np.ptp(directions.real) > 1.5 * np.ptp(directions.imag)
    figure, axes = create_axes(*(9, 5.2) if is_wide else (7.4, 6.8))
    axes.update_datalim([(0, 0)])
    axes.set(xlabel=f"x [{unit}]", ylabel=f"y [{unit}]", aspect="equal")
    return figure, axes


def plot_survival(da: StudyDA, point: int, above: float | None) -> Figure:
    """Plot the particles of the seed with the lowest ray at `point`, coloured by their survival time."""
    assert da.rays is not None
    study, turn = da.study, da.grid.until
    lowest = find_lowest_configuration(da, point)
    scan, border = study.scans[lowest], da.rays.da[study.configuration_of_ray == lowest]
    figure, axes = create_plane_axes(scan.angle, study.unit)
    angle = np.radians(scan.angle)
    x, y = scan.amplitude * np.cos(angle)[:, None], scan.amplitude * np.sin(angle)[:, None]
    is_stopped, size = scan.find_undecided(turn), float(np.clip(30_000 / scan.exists.sum(), 3, 22))
    # A vector file stores the many points as one raster image.
    style: dict[str, Any] = {"s": size, "linewidths": 0, "rasterized": True}
    if is_stopped.any():
        axes.scatter(x[is_stopped], y[is_stopped], color="#d0d0d0", label="not tracked to the end", **style)
    is_known = scan.exists & ~is_stopped
    turns = np.clip(scan.turns[is_known], 1, turn)
    style.update(cmap="viridis", norm="log", vmin=min(turns.min(initial=turn), turn / 10), vmax=turn)
    points = axes.scatter(x[is_known], y[is_known], c=turns, **style)
    figure.colorbar(points, label="turns survived", shrink=0.8)
    axes.plot(border * np.cos(angle), border * np.sin(angle), ".-", color=INK, linewidth=1.8, label="DA")
    if above is not None:
        arc = np.linspace(min(angle.min(), 0), max(angle.max(), np.pi / 2), 200)
        axes.plot(above * np.cos(arc), above * np.sin(arc), "--", color=RED, label="specification")
    add_bottom_legend(axes)
    axes.set_title(format_plot_title(da, "Survival and DA", point, study.labels["seed"][lowest]), wrap=True)
    return figure


def plot_seed_forecasts(da: StudyDA, truth: Floats, rows: Sequence[int]) -> Figure:
    """Plot a panel for each seed of `rows`, on shared scales from shortly before its estimates."""
    column_count = min(_MAX_PANEL_COLUMNS, len(rows))
    row_count = -(-len(rows) // column_count)
    figure, panels = create_panels(row_count, column_count, 9, 2 + 2 * row_count, sharex=True, sharey=True)
    columns = slice(np.isnan(da.posterior.da[rows]).all(axis=0).argmin() // 3, None)
    turns, (lower, upper) = da.grid.turns[columns], da.intervals
    for axes, row in zip(panels, rows, strict=False):
        seed = da.study.names[row]
        axes.plot(turns, da.posterior.da[row, columns], color=BLUE, linewidth=2, label="forecast")
        axes.plot(turns, truth[row, columns], color=INK, linewidth=1, label="tracked")
        draw_band(axes, turns, lower[row, columns], upper[row, columns], da.coverage, BLUE)
        suffix = ", diverged" if seed in da.posterior.failures else ""
        axes.set(title=f"seed {seed[:12]}{suffix}", xscale="log", xlabel="turn")
        axes.tick_params(which="minor", labelbottom=turns[-1] < 10 * turns[0])
        axes.label_outer()
    for axes in panels[len(rows) :]:
        axes.set_axis_off()
    panels[0].legend(fontsize=9)
    figure.supylabel(da.quantity.axis_label)
    figure.suptitle("Forecast and tracked DA against turns")
    return figure


def plot_seed_errors(backtest: Backtest, quantity: Quantity) -> Figure:
    """Plot each model's error on each test seed, with its mean over the seeds in the legend."""
    figure, axes = create_axes(height=5)
    errors = backtest.seed_errors
    for model, marker in zip(errors, "o^sx", strict=False):
        size = 6 if model == backtest.label else 4
        label = f"{model}: {errors[model].mean():.4f} {quantity.unit}"
        axes.plot(errors[model].to_numpy(), marker, markersize=size, zorder=size, label=label)
    if len(diverged := np.flatnonzero(errors[backtest.label].isna())):
        y, transform = np.full(len(diverged), 0.97), axes.get_xaxis_transform()
        axes.plot(diverged, y, "X", color=INK, transform=transform, label=f"{backtest.label} diverged")
    _label_seed_axis(axes, list(errors.index), "worst first")
    title = f"Error of the {quantity.name} {backtest.span}"
    scale = "log" if (errors > 0).any(axis=None) else "linear"
    axes.set(ylabel=f"MAE (median) [{quantity.unit}]", yscale=scale, title=title)
    add_bottom_legend(axes, 2)
    return figure


def plot_turn_errors(backtest: Backtest, tracked: StudyDA) -> Figure:
    figure, axes = create_axes(height=4.6)
    turns, max_errors = tracked.grid.turns, []
    style = ".-" if len(turns) < 30 else "-"
    for index, (model, forecast) in enumerate(backtest.forecasts.items()):
        errors = pd.DataFrame(np.abs(forecast.da - tracked.values)).mean()
        axes.plot(turns, errors, style, label=model, linewidth=1.2 if index else 2.4)
        max_errors.append(errors.max())
    # Scale to the model and the best baseline; the worst baseline would flatten the other curves.
    axes.set_ylim(0, 1.3 * np.nanmax([max_errors[0], 2 * np.nanmin(max_errors[1:])]) or None)
    title = f"Error of the {tracked.quantity.name} against turns"
    axes.set(xlabel="turn", ylabel=f"mean |error| over seeds [{tracked.study.unit}]", title=title)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    add_bottom_legend(axes, 4)
    return figure
