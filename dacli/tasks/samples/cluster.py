"""The task `cluster`: group rows, optionally after a reduction."""

from dataclasses import replace

import numpy as np

from dacli.formatting import format_count
from dacli.report.builder import Report
from dacli.runs.task import Direction, RunContext, Scores, Task
from dacli.search.grid import split_folds
from dacli.tasks.samples import pipeline, plots
from dacli.tasks.samples import report as sections
from dacli.tasks.samples.config import ClusterConfig
from dacli.tasks.samples.pipeline import PipelineFit, TrainingData
from dacli.unsupervised import clustering
from dacli.unsupervised.neighbours import NOISE
from dacli.unsupervised.reduction import check_reduction, fit_reducer
from dacli.unsupervised.settings import DEFAULT_MIN_SAMPLES, Dbscan, Kmeans, Pca, Uncompressed

_METRICS: dict[str, Direction] = {"silhouette": "higher", "noise_share": "lower"}


def complete_config(config: ClusterConfig, training: TrainingData) -> ClusterConfig:
    data = training.inliers
    model, reduction = config.model, config.reduce or (Pca() if data.is_streamed else None)
    if reduction:
        check_reduction(data.rows, reduction)
    clustering.check_clustering(len(data.rows), model)
    if isinstance(model, Dbscan) and model.radius and not model.min_samples:
        model = model.model_copy(update={"min_samples": min(DEFAULT_MIN_SAMPLES, len(data.rows))})
    return config.model_copy(update={"model": model, "reduce": reduction})


def run_clustering(config: ClusterConfig, data: TrainingData, context: RunContext) -> PipelineFit:
    fit = pipeline.fit_pipeline(config, data, context.jobs)
    labels = fit.inliers.labels
    assert labels is not None
    silhouette = clustering.compute_silhouette(fit.inliers.latent, labels, config.random_state)
    return replace(fit, scores={"silhouette": silhouette, "noise_share": float(np.mean(labels == NOISE))})


def _cross_validate(config: ClusterConfig, data: TrainingData) -> Scores:
    """Score on unreduced rows, since fewer components would inflate the silhouette."""
    assert config.search is not None
    scaling, values, scores = data.inliers.fit_scaling(config.scale), data.inliers.values, []
    # Rows in time order form long runs of one cluster, so folds are drawn from shuffled rows.
    row_count, seed = len(values), config.random_state
    order = np.arange(row_count) if config.search.holdout else np.random.default_rng(0).permutation(row_count)
    for fold in split_folds(config.search, row_count, "rows"):
        training, validation = (values[order[indices]] for indices in fold)
        reducer = fit_reducer(training, config.reduce or Uncompressed(), scaling, seed).reducer
        clusterer = clustering.fit_clusters(reducer.encode(training), config.model, seed).clusterer
        labels = clusterer.predict(reducer.encode(validation))
        scores.append((clustering.compute_silhouette(scaling(validation), labels), np.mean(labels == NOISE)))
    return dict(zip(_METRICS, np.mean(scores, axis=0).tolist(), strict=True))


def build_clustering_report(config: ClusterConfig, fit: PipelineFit) -> Report:
    assert fit.clustering is not None
    labels, choice, layout = fit.clustering.labels, fit.clustering.choice, fit.model.schema.layout
    method, size = config.model.method, sections.format_size(len(fit.all_rows.errors), layout)
    method_name = "DBSCAN" if isinstance(config.model, Dbscan) else "K-means"
    verdict = f"{method_name} divides {size} into {sections.format_clusters(fit.all_rows)}."
    report = sections.create_fit_report(verdict, fit, method, clusters=int(labels.max()) + 1)
    report.add_verdict(_explain_clustering(config, fit.clustering, layout.noun))
    report.add_metrics(fit.scores)
    if isinstance(config.model, Dbscan):
        parameters = choice if isinstance(choice, clustering.RadiusChoice) else config.model
        report.add_metrics(radius=parameters.radius, min_samples=parameters.min_samples)
    if config.reduce:
        count, reduction = format_count(fit.model.reducer.component_count, "component"), config.reduce.method
        report.add_note(f"{sections.METHOD_NAMES[reduction]} first reduced the {layout.noun}s to {count}.")
    sections.add_cluster_section(report, fit.inliers, fit.all_rows)
    if choice:
        report.add_plot("choice", "The values that were tried on a sample.", plots.plot_choice, choice)
    sections.add_diagnostics_section(report, fit.all_rows, len(fit.all_rows.errors) - len(labels))
    return report


def _explain_clustering(config: ClusterConfig, fit: clustering.ClusteringFit, noun: str) -> str:
    """Return the reason for the cluster count or the radius, or an empty string."""
    choice = fit.choice
    if isinstance(choice, clustering.CountChoice):
        if choice.separated_counts[choice.counts == choice.count].all():
            return "These are the most clusters that all have a gap between them."
        if choice.separated_counts.any():
            return "This count has the best silhouette, though some clusters touch."
        return "No count leaves clear gaps, so they may be slices of one continuous cloud."
    if choice:
        suffix = "" if choice.cluster_counts.max() > 1 else " No radius gives two stable clusters."
        return f"The radius is {choice.radius:g}, with min_samples {choice.min_samples}.{suffix}"
    if isinstance(config.model, Kmeans) and fit.labels.max() + 1 != config.model.clusters:
        return f"There are too few different {noun}s for more."
    return "The radius is too small: omit --radius to have it chosen." if (fit.labels == NOISE).all() else ""


_SCORING = pipeline.make_scoring(_METRICS, _cross_validate)
TASK = Task(pipeline.load_rows, run_clustering, build_clustering_report, complete_config, _SCORING)
