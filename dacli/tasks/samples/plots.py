"""Figures of samples, latent vectors and clusters."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from dacli.arrays import Bools, Floats, Ints, compute_column_scales
from dacli.report.style import BLUE, GREEN, GREY, INK, PALETTE, RED, create_axes, create_panels
from dacli.unsupervised.clustering import CountChoice, RadiusChoice
from dacli.unsupervised.moments import downsample_frames
from dacli.unsupervised.pca import fit_principal_axes
from dacli.unsupervised.rows import SampleLayout, subsample_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GROUP_COLOURS = (*PALETTE[:7], "#6b6ecf", "#8ca252", "#8c6d31", "#ad494a", "#a55194")
"""Grey is reserved for rows in no group."""
_MAX_POINTS = 8000
_MAX_NAMED_TICKS = 24
_MAX_IMAGE_SIDE = 250
_INTEGER_TICKS: dict[str, Any] = {"integer": True, "nbins": 10, "steps": None, "min_n_ticks": 1}
_LINE_STYLES = (GREY, 3), (BLUE, 1.4), (RED, 1.4)
_VALUE_LABEL, _RELATIVE_LABEL = "Value (data's units)", "Relative to the peak"

type NamedArrays = Mapping[str, Floats]


class RowAxis(NamedTuple):
    """An increasing coordinate for each row, and the axis label."""

    numbers: Ints | Floats
    title: str


def plot_gallery(
    versions: NamedArrays, titles: Sequence[str], layout: SampleLayout, reference: Floats, title: str
) -> Figure:
    """Draw each version of each sample. Tabular samples are standardised by the `reference` rows."""
    if layout.is_image:
        return _plot_images(title, versions, titles, layout)
    has_names = not layout.is_profile and layout.width <= _MAX_NAMED_TICKS
    column_count = min(len(titles), 2 if len(titles) == 4 or (has_names and layout.width > 16) else 3)
    row_count = ceil(len(titles) / column_count)
    figure, axes = create_panels(row_count, column_count, height=2.4 + 2 * row_count, sharey=True)
    versions = {name: standardise_rows(rows, layout, reference) for name, rows in versions.items()}
    styles = _LINE_STYLES[1:] if len(versions) == 1 else _LINE_STYLES
    for index, (panel, panel_title) in enumerate(zip(axes, titles, strict=False)):
        for (name, rows), (colour, width) in zip(versions.items(), styles, strict=False):
            panel.plot(rows[index], ".-" if has_names else "-", color=colour, linewidth=width, label=name)
        panel.set_title(panel_title, fontsize=11)
        panel.locator_params(nbins=4)
        panel.tick_params(labelbottom=index >= len(titles) - column_count)
        if has_names:
            panel.set_xticks(range(layout.width), [name[:14] for name in layout.columns], rotation=90, size=9)
    for panel in axes[len(titles) :]:
        panel.remove()
    if len(versions) > 1:
        figure.legend(handles=list(axes[0].lines), loc="lower right", ncols=3, fontsize=10)
    figure.suptitle(title)
    figure.supxlabel("Bin" if layout.is_profile else "Column")
    figure.supylabel(_VALUE_LABEL if layout.is_profile else "Standard deviations")
    return figure


def plot_components(effects: Floats, layout: SampleLayout, reference: Floats) -> Figure:
    title = "What each component adds to a sample"
    titles = [f"component {number}" for number in range(1, len(effects) + 1)]
    if not layout.is_profile:
        return plot_gallery({"": effects}, titles, layout, reference - reference.mean(axis=0), title)
    shapes = {"": effects / np.abs(effects).max(axis=1, keepdims=True).clip(min=1e-30)}
    if layout.is_image:
        return _plot_images(title, shapes, titles, layout, is_signed=True)
    figure = plot_gallery(shapes, titles, layout, reference, title)
    figure.supylabel(_RELATIVE_LABEL)
    return figure


def plot_cluster_means(
    values: Floats, labels: Ints, layout: SampleLayout, decode: Callable[[Floats], Floats] | None = None
) -> Figure:
    """Draw the mean of the largest clusters. `values` of images may be latent vectors for `decode`."""
    codes, sizes = np.unique(labels, return_counts=True)
    largest, rng = np.sort(np.argsort(-sizes)[: len(GROUP_COLOURS)]), np.random.default_rng(0)
    titles = [f"{'noise' if codes[i] < 0 else f'cluster {codes[i]}'} ({sizes[i]:,})" for i in largest]
    clusters = [values[subsample_rows(np.flatnonzero(labels == code), 1000, rng)] for code in codes[largest]]
    means = np.array([rows.mean(axis=0) for rows in clusters])
    if layout.is_image:
        return _plot_images("Each cluster's mean", {"": decode(means) if decode else means}, titles, layout)
    reference = subsample_rows(values, _MAX_POINTS, rng)
    figure = plot_gallery({"": means}, titles, layout, reference, "Each cluster's mean and central 80%")
    for panel, rows in zip(figure.axes, clusters, strict=True):
        bounds = standardise_rows(np.quantile(rows, [0.1, 0.9], axis=0), layout, reference)
        panel.fill_between(range(layout.width), *bounds, color=BLUE, alpha=0.25, linewidth=0)
    return figure


def plot_waterfall(versions: NamedArrays, row_count: int) -> Figure:
    """Draw profiles, sampled evenly from `row_count` rows, as the rows of one image per version."""
    figure, axes = create_panels(1, len(versions), height=5, sharey=True)
    first = next(iter(versions.values()))
    extent, limits = (-0.5, first.shape[1] - 0.5, 0.5, row_count + 0.5), np.quantile(first, [0.001, 0.999])
    for panel, (name, profiles) in zip(axes, versions.items(), strict=True):
        image = panel.imshow(profiles, aspect="auto", origin="lower", extent=extent, clim=limits)
        panel.set(title=f"The {name} profiles", xlabel="Bin")
        panel.grid(False)
    axes[0].set_ylabel("Row")
    figure.colorbar(image, cax=axes[-1].inset_axes((1.03, 0, 0.04, 1)), label=_VALUE_LABEL)
    return figure


def plot_agreement(truth: Floats, predictions: NamedArrays, divisors: Floats) -> Figure:
    figure, axes = create_panels(1, len(predictions), sharex=True, sharey=True)
    indices = np.random.default_rng(0).choice(truth.size, min(truth.size, _MAX_POINTS), False)
    # Separately scaled columns also have separate offsets, which would exaggerate the correlation.
    is_scaled = (divisors != 1).any()
    offset, unit = (truth.mean(axis=0), "standard deviations") if is_scaled else (0, "data's units")
    for panel, (name, rows), colour in zip(axes, predictions.items(), (BLUE, GREEN), strict=False):
        x, y = (((values - offset) / divisors).ravel()[indices] for values in (truth, rows))
        panel.plot(x, y, ".", color=colour, markersize=3 if len(x) > 500 else 7, alpha=0.6)
        panel.axline((x[0], x[0]), slope=1, color=INK, linewidth=0.8)
        panel.set(title=f"Held-out outputs: {name}", xlabel=f"True ({unit})")
    axes[0].set_ylabel(f"Predicted ({unit})")
    return figure


def plot_explained_variance(ratios: Floats, component_count: int, achieved: Mapping[str, float]) -> Figure:
    figure, axes = create_axes()
    cumulative = 100 * ratios[: max(20, 2 * component_count)].cumsum()
    axes.plot(np.arange(len(cumulative)) + 1, cumulative, ".-", color=GREY, label="PCA")
    for (name, ratio), colour, marker in zip(achieved.items(), (BLUE, RED), "ox", strict=False):
        label = f"this run, {name}: {ratio:.1%}"
        axes.plot(component_count, 100 * ratio, marker, color=colour, markersize=9, label=label)
    axes.set(title="Variance against component count", xlabel="Components", ylabel="Explained variance (%)")
    axes.locator_params("x", **_INTEGER_TICKS)
    axes.legend()
    return figure


def plot_latent_map(points: Floats, names: Sequence[str], row_axis: RowAxis, groups: pd.Series) -> Figure:
    """Scatter two columns of `points`, or without `names` two principal components, by group or row order."""
    figure, axes = create_axes(height=5.5)
    indices = _sample_row_indices(len(points))
    points, numbers, area = points[indices], row_axis.numbers[indices], np.clip(8000 / len(indices), 3, 30)
    if not names:
        names = ("Principal component 1", "Principal component 2")
        points = fit_principal_axes(points[:: 1 + len(points) // 2000], 2).transform(points, 2)
    x, y = points.T[:2] if points.shape[1] > 1 else (numbers, points[:, 0])
    x_name, y_name = names[:2] if points.shape[1] > 1 else (row_axis.title, names[0])
    axes.set(title="The samples in two dimensions", xlabel=x_name, ylabel=y_name)
    if groups.empty:
        figure.colorbar(axes.scatter(x, y, area, numbers, linewidths=0), label=row_axis.title)
        return figure
    codes, levels = groups.iloc[indices].factorize(sort=True)
    for code, (level, colour) in enumerate(zip(levels, GROUP_COLOURS, strict=False)):
        axes.scatter(x[codes == code], y[codes == code], area, colour, linewidths=0, label=str(level)[:24])
    if (mask := (codes < 0) | (codes >= len(GROUP_COLOURS))).any():
        axes.scatter(x[mask], y[mask], area, GREY, linewidths=0, label="other or noise")
    axes.legend(title=str(groups.name)[:24], loc="upper left", bbox_to_anchor=(1, 1), markerscale=2)
    return figure


def plot_columns(title: str, columns: NamedArrays, row_axis: RowAxis, unusual: Bools | None = None) -> Figure:
    """Draw a panel for each of `columns` against `row_axis`, and mark the `unusual` rows."""
    figure, axes = create_panels(len(columns), 1, height=max(4.5, 1 + 1.4 * len(columns)), sharex=True)
    x, indices = row_axis.numbers, _sample_row_indices(len(row_axis.numbers))
    style, size = ".-" if len(x) <= 500 and unusual is None else ".", np.clip(120 / len(x) ** 0.5, 1.5, 9)
    for panel, (name, column) in zip(axes, columns.items(), strict=True):
        panel.plot(x[indices], column[indices], style, color=INK, linewidth=1, markersize=size, mew=0)
        panel.set_ylabel(name)
        if unusual is not None and unusual.any():
            marker = {"color": RED, "markersize": max(4, 0.7 * size), "rasterized": len(x) > _MAX_POINTS}
            panel.plot(x[unusual], column[unusual], "D", label="unusual", clip_on=False, **marker)
            axes[0].legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    axes[0].set_title(title)
    axes[-1].set_xlabel(row_axis.title)
    axes[-1].locator_params("x", integer=x.dtype.kind != "f", steps=[1, 2, 5, 10])
    figure.align_ylabels()
    return figure


def plot_novelty(scores: Floats, errors: Floats, row_axis: RowAxis) -> Figure:
    columns = {"Novelty\n(limit: 1)": scores} | ({"RMS error\n(scaled)": errors} if np.nansum(errors) else {})
    figure = plot_columns("Distance from the training data", columns, row_axis, scores > 1)
    figure.axes[0].axhline(1, color=RED, linewidth=0.8, linestyle="--")
    figure.axes[0].set(yscale="symlog" if np.nanmax(scores) > 10 else "linear", ylim=(0, None))
    return figure


def plot_choice(choice: CountChoice | RadiusChoice) -> Figure:
    """Draw the scores of each cluster count or radius that was tried."""
    curves: dict[str, Any]
    if isinstance(choice, CountChoice):
        axis, chosen = RowAxis(choice.counts, "Cluster count"), float(choice.count)
        curves = {"Mean silhouette": choice.silhouettes, "Separated clusters": choice.separated_counts}
    else:
        axis, chosen = RowAxis(choice.radii, "Radius (scaled units)"), choice.radius
        curves = {"Stable clusters": choice.cluster_counts, "Noise (%)": 100 * choice.noise_fractions}
    figure = plot_columns("The values tried, and the one chosen", curves, axis)
    for panel in figure.axes:
        panel.axvline(chosen, color=RED, linestyle="--", label=f"chosen: {chosen:g}")
    if axis.numbers[-1] > 20 * axis.numbers[0]:
        panel.set_xscale("log")
    panel.set_ylim(-0.1, max(1.1, panel.get_ylim()[1]))
    panel.legend()
    return figure


def plot_clusters_by_row(labels: Ints, row_axis: RowAxis, profiles: Floats | None) -> Figure:
    """Draw the cluster of each row against row order, below an image of the `profiles` if given."""
    x = row_axis.numbers
    if profiles is None:
        figure, axes = create_axes(height=3.5)
    else:
        figure, (top, axes) = create_panels(2, 1, height=5.5, sharex=True, height_ratios=(2, 1))
        extent = (x[0] - 0.5, x[-1] + 0.5, -0.5, profiles.shape[1] - 0.5)
        top.imshow(profiles[:: 1 + len(profiles) // 1500].T, aspect="auto", origin="lower", extent=extent)
        top.set_ylabel("Bin of the profile")
        top.grid(False)
    # Keep one row per cluster in each of 1000 bins, so that subsampling never hides a single outlier.
    indices = np.unique(labels * 1000 + (x - x[0]) * 1000 // (x[-1] - x[0] + 1), return_index=True)[1]
    axes.plot(x[indices], labels[indices], "|", color=BLUE, markersize=8, markeredgewidth=1.5)
    axes.set(xlabel=row_axis.title, ylabel="Cluster", ylim=(labels.min() - 0.6, labels.max() + 0.6))
    axes.locator_params("y", **_INTEGER_TICKS)
    figure.axes[0].set_title("The cluster of each sample, in order")
    return figure


def standardise_rows(rows: Floats, layout: SampleLayout, reference: Floats) -> Floats:
    """Return tabular `rows` as z-scores, so that their columns can share an axis. Profiles are unchanged."""
    if layout.is_profile:
        return rows
    return (rows - reference.mean(axis=0)) / compute_column_scales(reference)


def _plot_images(
    title: str, versions: NamedArrays, titles: Sequence[str], layout: SampleLayout, is_signed: bool = False
) -> Figure:
    """Draw a row of images per version on one colour scale. More than six titles wrap."""
    column_count = min(len(titles), 6)
    row_count = len(versions) * ceil(len(titles) / column_count)
    aspect = float(np.clip(layout.shape[0] / layout.shape[1], 0.5, 2))
    figure, axes = create_axes(10, 1.2 + row_count * (aspect + 0.15) * min(2.4, 8.4 / column_count))
    first = np.delete(next(iter(versions.values())), layout.hot_pixels, axis=1)
    cmap, limits = ("RdBu_r", (-1, 1)) if is_signed else (None, (first.min(), first.max()))
    for version_index, (name, rows) in enumerate(versions.items()):
        for index, row in enumerate(rows):
            left = 1.06 * (index % column_count)
            top = (aspect + 0.06) * version_index + (aspect + 0.25) * (index // column_count)
            pixels = downsample_frames(row.reshape(1, *layout.shape[:2], -1).mean(axis=3), _MAX_IMAGE_SIDE)[0]
            extent = (left, left + 1, top + aspect, top)
            image = axes.imshow(pixels, cmap, extent=extent, interpolation="nearest", clim=limits)
            if version_index == 0:
                axes.text(left + 0.5, top - 0.04, titles[index], ha="center", va="bottom", fontsize=10)
        axes.text(-0.04, top + aspect / 2, name, rotation=90, ha="right", va="center", fontsize=10)
    title = f"{title} ({layout.shape[0]} × {layout.shape[1]} pixels)"
    axes.set(title=title, xlim=(-0.15, 1.06 * column_count), ylim=(top + aspect, -0.35))
    axes.set_axis_off()
    figure.colorbar(image, fraction=0.03, pad=0.01, label=_RELATIVE_LABEL if is_signed else _VALUE_LABEL)
    return figure


def _sample_row_indices(row_count: int) -> Ints:
    """Return sorted indices to draw. They are random, since a stride could alias a periodic signal."""
    return subsample_rows(np.arange(row_count), _MAX_POINTS, np.random.default_rng(0))
