"""The report sections that the tasks on samples share: latent values, clusters and unusual rows."""

import io
from collections import Counter

import numpy as np
import pandas as pd

from dacli.arrays import Floats, Ints
from dacli.formatting import format_count, format_list
from dacli.report.builder import Report
from dacli.report.learning_curve import plot_learning_curves
from dacli.tasks.samples import plots
from dacli.tasks.samples.dataset import Dataset
from dacli.tasks.samples.pipeline import MAX_EXAMPLES, Encoding, PipelineFit, RowResults
from dacli.tasks.samples.plots import RowAxis, plot_columns, plot_gallery
from dacli.unsupervised.neighbours import NOISE
from dacli.unsupervised.neural import LearningCurves
from dacli.unsupervised.rows import SampleLayout

METHOD_NAMES = {"pca": "PCA", "ica": "ICA", "nmf": "NMF", "autoencoder": "An autoencoder"}
SCALING_PHRASES = {
    "none": "not scaled",
    "standard": "each scaled to unit variance",
    "blocks": "scaled to unit variance, each run of numbered columns as a whole",
}
_MAX_LISTED_UNUSUAL_ROWS = 10
_MAX_LISTED_RUNS = 40


def format_size(row_count: int, layout: SampleLayout) -> str:
    """Return text such as "400 rows of 64 columns"."""
    if layout.is_image:
        return f"{format_count(row_count, 'frame')} of {' × '.join(map(str, layout.shape))} pixels"
    return f"{format_count(row_count, 'row')} of {format_count(layout.width, 'column')}"


def format_percent(fraction: float) -> str:
    return f"{fraction:.2%}" if 0.99 < fraction < 1 else f"{fraction:.1%}"


def format_clusters(encoding: Encoding) -> str:
    """Return text such as "4 clusters, with 3 rows as noise"."""
    sizes = Counter(np.asarray(encoding.labels).tolist())
    noise_count, noun = sizes.pop(NOISE, 0), encoding.data.layout.noun
    text = format_count(len(sizes), "cluster")
    return f"{text}, with {format_count(noise_count, noun)} as noise" if noise_count else text


def create_fit_report(verdict: str, fit: PipelineFit, method: str, **counts: int) -> Report:
    """Return a report with the model, and with the metrics and notes about the training rows."""
    data, scaling, layout = fit.inliers.data, fit.scaling, fit.inliers.data.layout
    report = Report(verdict, notes=list(data.notes), model=fit.model.to_saved_model(method))
    report.details = fit.model.clusterer or fit.model.reducer
    report.add_metrics(method=method, **counts, rows=len(fit.all_rows.errors), columns=layout.width)
    report.add_metrics(scaling=scaling.name)
    if layout.hot_pixels and (data.cleaner is None or data.cleaner.hot_pixels is None):
        positions = format_list([divmod(pixel, layout.shape[1])[::-1] for pixel in layout.hot_pixels])
        location = "" if data.cleaner else f", at (x, y) = {positions}"
        report.add_note(
            f"The frames have {format_count(len(layout.hot_pixels), 'hot pixel')}{location}. "
            "The moments ignore hot pixels, but the fit does not. --hot-pixels removes them."
        )
    add_label_note(report, data, "data")
    constant_indices = np.setdiff1d(np.flatnonzero(scaling.constant_mask), layout.ignored)
    if len(constant_indices) and not layout.is_profile:
        names = np.take(layout.columns, constant_indices).tolist()
        report.add_note(f"Constant, and so without effect: {format_list(names)}.")
    if not layout.is_image or scaling.name != "none":  # Unscaled pixels need no note.
        fix = f"--scale {'standard' if scaling.name == 'none' else 'none'} changes this."
        report.add_note(f"The columns were {SCALING_PHRASES[scaling.name]}. {fix}")
    return report


def add_label_note(report: Report, data: Dataset, section: str) -> None:
    is_table = data.layout.names and not data.layout.is_image
    if names := format_list([name for name in data.labels if is_table or name not in ("file", "array")]):
        fix = f" --set '{section}.columns=[A,B]' chooses the features." if is_table else ""
        report.add_note(f"Kept as labels, and not learnt from: {names}.{fix}")


def add_samples_file(report: Report, stem: str, data: Dataset, values: Floats, layout: SampleLayout) -> str:
    """Add `values` with one sample per input row, as an image stack or a table. Return the file name."""
    if layout.ignored:
        values = np.where(np.isin(np.arange(layout.width), layout.ignored), np.nan, values)
    if layout.names or not layout.is_image:
        report.add_file(f"{stem}.csv", data.join_labels(pd.DataFrame(values, columns=layout.columns)))
        return f"{stem}.csv"
    stack = np.full((len(data.labels), *layout.shape), np.nan, values.dtype)
    stack[data.input_indices] = values.reshape(-1, *layout.shape)
    report.add_file(f"{stem}.npy", encode_npy(stack))
    return f"{stem}.npy"


def encode_npy(values: Floats) -> bytes:
    np.save(stream := io.BytesIO(), values)
    return stream.getvalue()


def get_row_titles(data: Dataset, indices: Ints) -> list[str]:
    """Name the usable rows at `indices` by a unique label column, or else by their number in the input."""
    indices = data.input_indices[indices]
    for name, column in data.labels.items():
        if column.dtype.kind != "f" and column.is_unique:
            prefix = "" if name in ("file", "array") else f"{name} "
            return [prefix[:16] + str(value)[-24:] for value in column.iloc[indices]]
    return [f"{data.layout.noun} {index + 1}" for index in indices]


def get_row_axis(data: Dataset) -> RowAxis:
    """Return the numbers in the labels, so that shot_12.png is drawn at 12, or else the input row numbers."""
    for name, column in data.labels.items():
        title = str(name)
        if name in ("file", "array"):
            digits = column.astype(str).str.extract(r"(\d+)\D*?(?:\.\w+)?$", expand=False)
            column, title = pd.to_numeric(digits), f"Number in the {name} name"
        if column.dtype.kind in "iu" and not column.hasnans:
            steps = np.diff(numbers := column.to_numpy(np.int64))
            # Profiles are also drawn as one image, whose axis cannot have gaps.
            if (steps == 1).all() or (data.layout.is_image and steps.min() == np.median(steps) == 1):
                return RowAxis(numbers[data.input_indices], title)
    return RowAxis(data.input_indices + 1, f"{data.layout.noun.capitalize()}, counted from 1")


def _find_label_groups(data: Dataset) -> pd.Series:
    """Return the first label column with few distinct values as text, or else an empty series."""
    columns = (column.astype(str) for _, column in data.labels.iloc[data.input_indices].items())
    max_count = min(len(plots.GROUP_COLOURS), len(data.rows) / 2)
    return next((column for column in columns if 1 < column.nunique() <= max_count), pd.Series())


def add_learning_plot(report: Report, curves: LearningCurves | None) -> None:
    caption = "The network's squared error as it learnt. Epoch 0 is the linear solution that it starts from."
    if curves:
        report.add_plot("learning", caption, plot_learning_curves, curves)


def add_example_plot(report: Report, results: RowResults, name: str, estimates: Floats) -> None:
    """Plot the rows at `results.example_indices` beside their `estimates`."""
    data, layout, indices = results.data, results.data.layout, results.example_indices
    versions, titles = {"given": data.rows[indices], name: estimates}, get_row_titles(data, indices)
    title, caption = f"Given {layout.noun}s and their {name}s", f"Evenly spaced {layout.noun}s."
    report.add_plot(f"{name}s", caption, plot_gallery, versions, titles, layout, results.reference, title)


def add_latent_section(report: Report, encoding: Encoding, all_rows: Encoding) -> None:
    """Write `all_rows`, and plot `encoding`, which has no outliers to stretch the axes."""
    data, latent, noun = encoding.data, encoding.latent, encoding.data.layout.noun
    layout, row_axis = SampleLayout.from_component_count(latent.shape[1]), get_row_axis(data)
    add_samples_file(report, "latent", all_rows.data, all_rows.latent, layout)
    examples = encoding.reducer.decode(latent[encoding.example_indices])
    add_example_plot(report, encoding, "reconstruction", examples)
    columns = {f"Component {number}": column for number, column in enumerate(latent.T[:4], 1)}
    caption, groups = f"Each point is a {noun}.", _find_label_groups(data)
    report.add_plot("latent_map", caption, plots.plot_latent_map, latent, list(columns), row_axis, groups)
    caption = "Oscillations, drifts and jumps show here."
    report.add_plot("latent_order", caption, plot_columns, f"Components in {noun} order", columns, row_axis)


def add_cluster_section(report: Report, encoding: Encoding, all_rows: Encoding) -> None:
    """Write `all_rows`, and plot `encoding`, which has no outliers to stretch the axes."""
    data, latent, labels = encoding.data, encoding.latent, np.asarray(encoding.labels)
    layout, noun, row_axis = data.layout, data.layout.noun, get_row_axis(data)
    _add_cluster_tables(report, all_rows)
    profiles = data.values if layout.is_profile and not layout.is_image else None
    caption = "Changes of regime show here."
    report.add_plot("cluster_order", caption, plots.plot_clusters_by_row, labels, row_axis, profiles)
    # The means of streamed frames are decoded from their latent vectors, to avoid another pass.
    values, decode = (latent, encoding.reducer.decode) if data.is_streamed else (data.values, None)
    caption = f"The largest clusters, with their numbers of {noun}s."
    report.add_plot("typical", caption, plots.plot_cluster_means, values, labels, layout, decode)
    points, names = (data.values, layout.columns) if layout.width <= 2 else (latent, [])
    groups = pd.Series(labels, dtype="Int64", name="Cluster").mask(labels == NOISE)
    caption = f"Each {noun} in the plane where the {noun}s differ most."
    report.add_plot("latent_map", caption, plots.plot_latent_map, points, names, row_axis, groups)


def _add_cluster_tables(report: Report, encoding: Encoding) -> None:
    data, labels, is_unusual = encoding.data, np.asarray(encoding.labels), encoding.novelty.unusual
    report.add_file("clusters.csv", data.join_labels(pd.DataFrame({"cluster": labels}, dtype="Int64")))
    noun, run_starts = data.layout.noun, np.flatnonzero(np.diff(labels, prepend=NOISE - 1))
    clusters, sizes = np.unique(labels, return_counts=True)
    table = pd.DataFrame({"cluster": clusters, f"{noun}s": sizes, "fraction": sizes / len(labels)})
    table["runs"] = np.unique(labels[run_starts], return_counts=True)[1]
    if is_unusual.any():
        table["unusual"] = [np.sum(is_unusual[labels == cluster]) for cluster in clusters]
    if not (groups := _find_label_groups(data)).empty:
        fractions = pd.crosstab(labels, groups.fillna("nan").to_numpy(), normalize="index")
        modes = [f"{row.idxmax()} ({row.max():.0%})" for _, row in fractions.iterrows()]
        table[f"commonest {groups.name}"] = modes
    caption = f"A run is a sequence of {noun}s in one cluster."
    if clusters[0] == NOISE:
        caption += " Cluster -1 is noise."
    if data.layout.is_image and not data.moments.empty:
        table = table.join(data.moments.drop(columns="intensity").groupby(labels).median(), on="cluster")
        caption += " Centroids and rms sizes are medians, in pixels."
    report.add_table("Clusters", table, caption)
    if 1 < len(run_starts) <= _MAX_LISTED_RUNS:
        runs = pd.DataFrame({"from": get_row_titles(data, run_starts), "cluster": labels[run_starts]})
        runs[f"{noun}s"] = np.diff(run_starts, append=len(labels))
        report.add_table("Runs", runs, "Where the cluster changes.", in_terminal=False)


def add_diagnostics_section(report: Report, results: RowResults, excluded_count: int | None = None) -> None:
    """Add rows.csv, the unusual rows and the beam moments. This section ends the verdict."""
    data, novelty, noun = results.data, results.novelty, results.data.layout.noun
    is_scored, count = ~np.isnan(novelty.scores), int(novelty.unusual.sum())
    table = pd.DataFrame({"error": results.errors, "novelty": novelty.scores})
    table["unusual"] = pd.Series(novelty.unusual, dtype="boolean").where(is_scored)
    table["reason"] = pd.Series(novelty.reasons).where(novelty.unusual)
    report.add_file("rows.csv", data.join_labels(table))
    report.add_metrics(unusual=count if is_scored.any() else None)
    if excluded_count is not None:
        report.add_metrics(excluded=excluded_count)
    if not data.moments.empty:
        report.add_file("moments.csv", data.join_labels(data.moments))
    if not (moments := data.moments[~novelty.unusual]).empty:
        summary = moments.agg(["median", "min", "max"]).T.reset_index(names="moment")
        summary["unit"] = [_get_moment_unit(name, data.layout) for name in moments]
        caption = f"Over the ordinary {noun}s. Sizes are rms. moments.csv has every {noun}."
        report.add_table("The beam", summary, caption)
    if count:
        reason_counts = Counter(novelty.reasons[novelty.unusual]).most_common()
        reasons = format_list([f"{reason} ({number:,})" for reason, number in reason_counts], max_count=3)
        line = f"{format_count(count, noun)} {'is' if count == 1 else 'are'} unusual: {reasons}."
        report.add_verdict(f"{line} The fit excludes {excluded_count:,}." if excluded_count else line)
        _add_unusual_rows(report, results, table)
    elif is_scored.any():
        report.add_verdict(f"No {noun} is unusual.")


def add_moments_plot(report: Report, results: RowResults) -> None:
    data, caption = results.data, "The intensity is that above the background. Sizes are rms."
    if names := [f"{name}\n({_get_moment_unit(name, data.layout)})" for name in data.moments]:
        columns = dict(zip(names, data.moments.to_numpy().T, strict=True))
        title, unusual = "The beam's moments", results.novelty.unusual
        report.add_plot("moments", caption, plot_columns, title, columns, get_row_axis(data), unusual)


def _get_moment_unit(name: str, layout: SampleLayout) -> str:
    unit = "pixels" if layout.is_image else "bins"
    return f"sum of {unit}" if name == "intensity" else unit


def _add_unusual_rows(report: Report, results: RowResults, table: pd.DataFrame) -> None:
    data, novelty, reference = results.data, results.novelty, results.reference
    layout, noun, title = data.layout, data.layout.noun, f"The most unusual {data.layout.noun}s"
    ranking = np.flatnonzero(novelty.unusual)[np.argsort(-novelty.scores[novelty.unusual], kind="stable")]
    # The top row of each reason comes first, so that a frequent fault hides no other.
    is_repeat = pd.Series(novelty.reasons[ranking]).duplicated().to_numpy()
    indices = np.r_[ranking[~is_repeat], ranking[is_repeat]][:_MAX_LISTED_UNUSUAL_ROWS]
    table = table.iloc[indices].drop(columns="unusual").dropna(axis=1, how="all")
    table.insert(0, noun, get_row_titles(data, indices))
    if not layout.is_profile and layout.width > 1:
        z_scores = plots.standardise_rows(data.values[indices], layout, reference)
        table["farthest in"] = np.take(layout.columns, np.abs(z_scores).argmax(axis=1))
    report.add_table(title, table, f"rows.csv has every {noun}.")

    indices, caption = indices[: MAX_EXAMPLES - 1], f"The top {noun} of each reason comes first."
    if len(ordinary := np.flatnonzero(novelty.scores <= 1)):
        indices = np.r_[ordinary[np.argsort(novelty.scores[ordinary])[len(ordinary) // 2]], indices]
    reasons = np.where(novelty.unusual, novelty.reasons, "ordinary")[indices]
    titles = ["\n".join(lines) for lines in zip(get_row_titles(data, indices), reasons, strict=True)]
    versions = {"": data.rows[indices]}
    report.add_plot("unusual", caption, plot_gallery, versions, titles, layout, reference, title)
    caption, row_axis = f"A {noun} with a novelty above 1 is unusual.", get_row_axis(data)
    report.add_plot("novelty", caption, plots.plot_novelty, novelty.scores, results.errors, row_axis)
    add_moments_plot(report, results)
