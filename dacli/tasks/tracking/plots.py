"""The plots of a frequency map, and of the progress of an optimisation."""

from itertools import product
from math import ceil, floor, gcd
from typing import TYPE_CHECKING, Any

import numpy as np
from pandas import DataFrame

from dacli.aperture.definitions import Quantity
from dacli.aperture.study_da import StudyDA
from dacli.arrays import Floats
from dacli.report.style import BLUE, GREY, INK, PURPLE, RED, create_axes
from dacli.tasks.aperture.plots import add_bottom_legend, create_plane_axes
from dacli.tracking.frequency_map import wrap_tunes
from dacli.tracking.racing import STAGES, Race

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DIFFUSION_RANGE = -9, -2
"""Fixed, so that the colours of two maps can be compared."""
_MAX_ORDER, _MAX_LINE_COUNT = 12, 16
_OUTLIER_FRACTION = 0.01
"""The tune plane may omit this fraction of the particles at each side, as chaotic ones scatter widely."""

type Resonance = tuple[int, int, int]
"""The m, n and p of the line m·Qx + n·Qy = p."""


def plot_diffusion(table: DataFrame, da: StudyDA, configuration: int, title: str) -> Figure:
    assert da.rays is not None
    figure, axes = create_plane_axes(da.study.scans[configuration].angle, da.study.unit)
    start = table["amplitude"].to_numpy() * np.exp(1j * np.radians(table["angle"].to_numpy()))
    lost = start[table["tune_diffusion"].isna() & (start != 0)]
    axes.plot(lost.real, lost.imag, ".", color="#d0d0d0", markersize=3, label="lost in the windows", zorder=1)
    _draw_particles(axes, start.real, start.imag, table["tune_diffusion"].to_numpy())
    directions = np.exp(1j * np.radians(da.study.scans[configuration].angle))
    border = da.rays.da[da.study.configuration_of_ray == configuration] * directions
    axes.plot(
        border.real,
        border.imag,
        ".-",
        color=INK,
        linewidth=1.3,
        label=f"border at turn {da.final_turn:,}",
        zorder=4,
    )
    add_bottom_legend(axes)
    figure.suptitle(title, wrap=True)
    return figure


def plot_tune_plane(table: DataFrame, working_point: Floats, title: str) -> Figure:
    figure, axes = create_axes(8, 7)
    table = table.dropna(subset=["tune_x", "tune_y"])
    tunes = working_point + wrap_tunes(table[["tune_x", "tune_y"]].to_numpy() - working_point)
    extremes = [*np.quantile(tunes, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], axis=0), working_point]
    margin = max(0.12 * np.ptp(extremes, axis=0).max(), 1e-4)
    lower, upper = np.min(extremes, axis=0) - margin, np.max(extremes, axis=0) + margin
    _draw_particles(axes, tunes[:, 0], tunes[:, 1], table["tune_diffusion"].to_numpy())
    axes.plot(*working_point, "*", color="white", mec=INK, markersize=15, label="working point", zorder=5)
    _draw_resonances(axes, lower, upper)
    axes.set(xlim=(lower[0], upper[0]), ylim=(lower[1], upper[1]), xlabel="Qx", ylabel="Qy")
    axes.ticklabel_format(useOffset=False)
    axes.locator_params(nbins=6)
    axes.grid(visible=False)
    add_bottom_legend(axes, 4)
    figure.suptitle(title, wrap=True)
    return figure


def find_resonances(order: int, lower: Floats, upper: Floats) -> dict[Resonance, Floats]:
    """Return the two ends, in the box from `lower` to `upper`, of each line that has no lower `order`."""
    corners, segments = np.array([lower, (upper[0], lower[1]), upper, (lower[0], upper[1]), lower]), {}
    for m, n in product(range(order + 1), range(-order, order + 1)):
        values = corners @ (m, n)
        if m + abs(n) != order or (m, n) < (0, 0):
            continue
        for p in range(floor(values.min()) + 1, ceil(values.max())):
            if gcd(m, n, p) == 1:
                edges = np.flatnonzero(np.diff(values > p))
                fractions = (p - values[edges]) / np.diff(values)[edges]
                segments[m, n, p] = corners[edges] + fractions[:, None] * np.diff(corners, axis=0)[edges]
    return segments


def _draw_resonances(axes: Axes, lower: Floats, upper: Floats) -> None:
    """Draw whole orders, from the lowest, while the plot stays legible."""
    styles, labels = ["-", "--", "-.", ":"], [(lower + upper) / 2]
    for order in range(1, _MAX_ORDER + 1):
        segments = find_resonances(order, lower, upper)
        if len(labels) - 1 + len(segments) > _MAX_LINE_COUNT:
            break
        style: dict[str, Any] = {
            "color": (INK, PURPLE, GREY)[(order - 1) // 4],
            "linestyle": styles[(order - 1) % 4],
            "linewidth": 0.6 + 1.6 / order,
        }
        for (m, n, _), (first, last) in segments.items():
            axes.plot(*np.transpose([first, last]), label=f"order {order}", **style)
            # Of several positions along the line, take the furthest from the other labels.
            candidates = np.linspace(first, last, 13)[[1, 2, -3, -2]]
            distances = np.linalg.norm((candidates[:, None] - labels) / (upper - lower), axis=-1)
            x, y = candidates[distances.min(axis=1).argmax()]
            labels.append(np.array([x, y]))
            box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5, "alpha": 0.8}
            axes.text(x, y, f"({m}, {n})", fontsize=10, ha="center", va="center", bbox=box, zorder=4)


def _draw_particles(axes: Axes, x: Floats, y: Floats, diffusion: Floats) -> None:
    size = float(np.clip(40_000 / len(x), 4, 26))
    points = axes.scatter(x, y, size, diffusion, cmap="turbo", linewidths=0, rasterized=True, zorder=3)
    points.set_clim(*_DIFFUSION_RANGE)
    axes.figure.colorbar(points, label="tune diffusion, log₁₀ |ΔQ|", shrink=0.8, extend="both")


def plot_progress(race: Race, metrics: dict[str, Any], coverage: float) -> Figure:
    """Plot the DA against the particle-turns that the search had spent."""
    best, start, particle_turns = metrics["best_da"], metrics["start_da"]["da"], metrics["particle_turns"]
    figure, axes = create_axes(9, 5.5)
    estimates, spent = race.estimate_da(), np.array([candidate.finish_cost for candidate in race.candidates])
    is_complete = np.array([race.get_turns(STAGES[stage]) == race.until for stage in estimates.stage])
    is_stopped = ~is_complete & (estimates.da > 0)
    axes.plot(spent[is_stopped], estimates.da[is_stopped], "o", color=GREY, label="stopped early (estimate)")
    order = np.flatnonzero(is_complete)[np.argsort(spent[is_complete])]
    axes.plot(spent[order], estimates.da[order], "o", color=BLUE, label="tracked to the last turn")
    best_so_far = np.maximum.accumulate(estimates.da[order])
    axes.step([*spent[order], particle_turns], [*best_so_far, best_so_far[-1]], where="post", color=BLUE)
    errors = np.nan_to_num([[best["da"] - best["lower"]], [best["upper"] - best["da"]]], posinf=0)
    label = f"best lattice, measured again ({coverage:.0%} interval)"
    axes.errorbar(particle_turns, best["da"], errors, fmt="*", color=RED, ms=14, capsize=4, label=label)
    if np.isfinite(start):
        axes.axhline(start, color=INK, linestyle="--", label="starting lattice")
    axes.set(xlabel="particle-turns spent", ylabel=Quantity(race.statistic, race.grid.unit).axis_label)
    axes.set_title(f"The best DA at turn {race.until:,} against the tracking spent")
    add_bottom_legend(axes, 2)
    return figure
