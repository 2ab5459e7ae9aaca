"""The models on samples, and the pipeline that fitting and applying them share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from dacli.arrays import Arrays, Floats, Ints, select_even_indices
from dacli.config.base import InMemory
from dacli.limits import MAX_SAMPLE_VALUES
from dacli.runs.task import Direction, Scores, Scoring, TaskData
from dacli.serialization import SavedModel, add_prefix, select_prefix
from dacli.tasks.samples.config import ClusterConfig, ReduceConfig, SamplesConfig
from dacli.tasks.samples.dataset import Dataset, SourceInput, load_training_dataset
from dacli.unsupervised.cleaning import FrameCleaner
from dacli.unsupervised.clustering import Clusterer, ClusteringFit, fit_clusters
from dacli.unsupervised.neighbours import NOISE
from dacli.unsupervised.novelty import Novelty, NoveltyModel, RowFeatures, extract_features
from dacli.unsupervised.reduction import Reducer, ReductionFit, fit_reducer, reduce_stream
from dacli.unsupervised.rows import RowStream, SampleLayout, compute_deviations, get_block_size, map_batched
from dacli.unsupervised.scaling import Scaling
from dacli.unsupervised.screening import Screening, screen_rows
from dacli.unsupervised.settings import Nmf, Reduction
from dacli.unsupervised.surrogate import Surrogate

MAX_EXAMPLES = 6
STREAM_THRESHOLD = 100_000_000
"""Stacks with more pixels are streamed. In memory a pixel takes 8 bytes, and a fit makes a second copy."""


@dataclass(frozen=True)
class ModelInputSchema:
    """What a model stores about the rows that it accepts."""

    layout: SampleLayout
    cleaner: FrameCleaner | None = None
    novelty_model: NoveltyModel | None = None
    """None in models of format 1, which stored nothing about their training rows."""

    def score_novelty(self, features: RowFeatures, jobs: int) -> Novelty:
        """Return the novelty of each row, which is NaN without a `novelty_model`."""
        if self.novelty_model is None:
            return Novelty.from_scores(np.full(len(features.coarse), np.nan), "")
        return self.novelty_model.score_rows(features, jobs)

    def to_arrays(self) -> Arrays:
        return _collect_arrays(cleaning=self.cleaner, novelty=self.novelty_model)

    @classmethod
    def from_arrays(cls, layout: dict[str, Any], arrays: Arrays) -> Self:
        """Restore a schema, and process one row so that a damaged model fails here."""
        cleaning, novelty = select_prefix("cleaning", arrays), select_prefix("novelty", arrays)
        cleaner = FrameCleaner.from_arrays(cleaning) if cleaning else None
        novelty_model = NoveltyModel.from_arrays(novelty) if novelty else None
        schema = cls(TypeAdapter(SampleLayout).validate_python(layout), cleaner, novelty_model)
        row = np.zeros((1, schema.layout.width))
        if cleaner:
            cleaner(np.zeros((1, prod(cleaner.frame_shape)))).reshape(row.shape)
        schema.score_novelty(extract_features(row, schema.layout), jobs=1)
        return schema


@dataclass(frozen=True)
class EncoderModel:
    """The model of `reduce`, or with a `clusterer` that of `cluster`."""

    schema: ModelInputSchema
    reducer: Reducer
    clusterer: Clusterer | None = None

    def to_saved_model(self, method: str) -> SavedModel:
        task, arrays = "reduce", self.reducer.to_arrays()
        if self.clusterer:
            task, arrays = "cluster", _collect_arrays(reducer=self.reducer, clusterer=self.clusterer)
        metadata = {"method": method, "layout": asdict(self.schema.layout)}
        return SavedModel(task, metadata, arrays | self.schema.to_arrays())

    @classmethod
    def from_saved_model(cls, saved: SavedModel) -> Self:
        """Restore a model, and process one row so that a damaged model fails here."""
        arrays, has_clusters = dict(saved.arrays), saved.task == "cluster"
        schema = ModelInputSchema.from_arrays(saved.metadata["layout"], arrays)
        reducer = Reducer.from_arrays(select_prefix("reducer", arrays) if has_clusters else arrays)
        clusterer = Clusterer.from_arrays(select_prefix("clusterer", arrays)) if has_clusters else None
        latent = reducer.encode(np.zeros((1, schema.layout.width)))
        reducer.decode(latent).reshape(schema.layout.shape)
        if clusterer:
            clusterer.predict(latent)
        return cls(schema, reducer, clusterer)


@dataclass(frozen=True)
class SurrogateModel:
    surrogate: Surrogate
    inputs: ModelInputSchema
    outputs: ModelInputSchema

    def to_saved_model(self, kind: str) -> SavedModel:
        layouts = {"inputs": asdict(self.inputs.layout), "outputs": asdict(self.outputs.layout)}
        arrays = self.surrogate.to_arrays() | _collect_arrays(inputs=self.inputs, outputs=self.outputs)
        return SavedModel("surrogate", {"kind": kind, **layouts}, arrays)

    @classmethod
    def from_saved_model(cls, saved: SavedModel) -> Self:
        """Restore a model, and process one row so that a damaged model fails here."""
        arrays = dict(saved.arrays)
        surrogate = Surrogate.from_arrays(arrays)
        inputs = ModelInputSchema.from_arrays(saved.metadata["inputs"], select_prefix("inputs", arrays))
        outputs = ModelInputSchema.from_arrays(saved.metadata["outputs"], select_prefix("outputs", arrays))
        surrogate.predict(np.zeros((1, inputs.layout.width))).reshape(outputs.layout.shape)
        return cls(surrogate, inputs, outputs)


@dataclass(frozen=True)
class RowResults:
    """The RMS error and the novelty of each usable row of `data`."""

    data: Dataset
    schema: ModelInputSchema
    errors: Floats
    novelty: Novelty

    @property
    def example_indices(self) -> Ints:
        return select_even_indices(0, len(self.errors) - 1, MAX_EXAMPLES)

    @property
    def reference(self) -> Floats:
        """The rows that standardise tabular samples in plots: training rows, if the model has them."""
        model = self.schema.novelty_model
        return model.reference.rows if model else self.data.features.coarse


@dataclass(frozen=True)
class Encoding(RowResults):
    """The rows of `data` as latent vectors and, if the model clusters, as cluster labels."""

    reducer: Reducer
    latent: Floats
    labels: Ints | None = None


@dataclass(frozen=True)
class PipelineFit:
    model: EncoderModel
    inliers: Encoding
    """The rows that the model was fitted on."""
    all_rows: Encoding
    scaling: Scaling
    reduction: ReductionFit
    clustering: ClusteringFit | None
    scores: Scores


@dataclass(frozen=True)
class TrainingData:
    all_rows: Dataset
    inliers: Dataset
    screening: Screening
    files: Sequence[Path]


def load_rows(config: ReduceConfig | ClusterConfig, in_memory: InMemory, jobs: int) -> TrainingData:
    reduction, threshold = _get_reduction(config), float(STREAM_THRESHOLD)
    if isinstance(reduction, Nmf) or config.scale == "standard" or config.search:
        threshold = np.inf  # These need all rows in memory.
    elif not reduction:  # Streaming forces a reduction, so it is used only beyond the memory limit.
        threshold = max(threshold, MAX_SAMPLE_VALUES)
    data = load_training_dataset(SourceInput(config.data, in_memory, jobs=jobs, stream_threshold=threshold))
    screening = screen_rows(data.features, data.layout, jobs=jobs)
    return TrainingData(data, data.select_rows(screening.inlier_mask), screening, data.files)


def fit_pipeline(config: ReduceConfig | ClusterConfig, training: TrainingData, jobs: int) -> PipelineFit:
    """Fit the scaling, the reduction and the clustering to the inliers. Score the reduction, if any."""
    data, screening, seed = training.inliers, training.screening, config.random_state
    scaling = data.fit_scaling(config.scale)
    fit, latent, errors, deviations = _reduce_rows(data, _get_reduction(config), scaling, seed, jobs)
    schema = ModelInputSchema(data.layout, data.cleaner, screening.model)
    inliers = Encoding(data, schema, errors, screening.novelty[screening.inlier_mask], fit.reducer, latent)
    clusters = fit_clusters(latent, config.model, seed, jobs) if isinstance(config, ClusterConfig) else None
    if clusters:
        inliers = _assign_clusters(inliers, clusters.clusterer, clusters.labels, jobs)
    model = EncoderModel(schema, fit.reducer, clusters.clusterer if clusters else None)
    all_rows = _insert_outliers(model, inliers, training, jobs)
    return PipelineFit(model, inliers, all_rows, scaling, fit, clusters, score_errors(errors, deviations))


def apply_pipeline(model: EncoderModel, data: Dataset, jobs: int) -> Encoding:
    latent, errors = model.reducer.encode_blocks(data.rows, jobs)
    novelty = model.schema.score_novelty(data.features, jobs)
    encoding = Encoding(data, model.schema, errors, novelty, model.reducer, latent)
    if model.clusterer is None:
        return encoding
    return _assign_clusters(encoding, model.clusterer, model.clusterer.predict(latent), jobs)


def score_errors(errors: Floats, deviations: Floats) -> dict[str, float]:
    """Score the rows' RMS `errors` against their RMS `deviations` from the mean row."""
    mean_square, variance = float(np.mean(errors**2)), float(np.mean(deviations**2))
    explained_variance = 1 - mean_square / variance if variance else np.nan
    return {"explained_variance": explained_variance, "rms_error": mean_square**0.5}


def make_scoring[Config: SamplesConfig, Data: TaskData](
    metrics: Mapping[str, Direction], cross_validate: Callable[[Config, Data], Scores], **options: Any
) -> Scoring[Config, Data]:
    """Return the scoring of a task whose trials share no work."""
    return Scoring(metrics, repr, lambda configs, data: [cross_validate(c, data) for c in configs], **options)


def _get_reduction(config: ReduceConfig | ClusterConfig) -> Reduction | None:
    return config.reduce if isinstance(config, ClusterConfig) else config.model


def _collect_arrays(**parts: Any) -> Arrays:
    """Return the arrays of each part that is not None, with its keyword as their prefix."""
    prefixed = (add_prefix(prefix, part.to_arrays()) for prefix, part in parts.items() if part)
    return {key: array for arrays in prefixed for key, array in arrays.items()}


def _reduce_rows(
    data: Dataset, reduction: Reduction | None, scaling: Scaling, seed: int, jobs: int
) -> tuple[ReductionFit, Floats, Floats, Floats]:
    """Return what `reduce_stream` does, for any rows. Without a `reduction`, only scale them."""
    if reduction is None:  # Distances do not depend on centring, which would copy the rows.
        reducer, zeros = Reducer(scaling.divisors, np.zeros(data.layout.width)), np.zeros(len(data.rows))
        return ReductionFit(reducer), scaling(data.values), zeros, zeros
    if isinstance(data.rows, RowStream):
        assert data.mean is not None
        return reduce_stream(data.rows, data.mean, reduction, seed, jobs)
    fit = fit_reducer(data.rows, reduction, scaling, seed)
    return fit, *fit.reducer.encode_blocks(data.rows, jobs), compute_deviations(data.rows, scaling.divisors)


def _assign_clusters(encoding: Encoding, clusterer: Clusterer, labels: Ints, jobs: int) -> Encoding:
    """Set `labels`, and errors from each row's centre: for noise the nearest, or NaN if all are noise."""
    centres, rows, reducer = clusterer.compute_centres(), encoding.data.rows, encoding.reducer
    if not len(centres):
        return replace(encoding, labels=labels, errors=np.full(len(labels), np.nan))
    nearest, block_size = labels.copy(), get_block_size(rows)
    if (is_noise := labels == NOISE).any():
        nearest[is_noise] = Clusterer(centres, np.arange(len(centres))).predict(encoding.latent[is_noise])
    spans = [slice(start, start + block_size) for start in range(0, len(labels), block_size)]
    errors = map_batched(lambda span: reducer.compute_errors(rows[span], centres[nearest[span]]), spans, jobs)
    return replace(encoding, labels=labels, errors=np.concatenate(list(errors)))


def _insert_outliers(model: EncoderModel, inliers: Encoding, training: TrainingData, jobs: int) -> Encoding:
    """Encode the excluded rows of `training`, and insert them into the arrays of `inliers`."""
    mask, arrays = training.screening.inlier_mask, dict[str, Any]()
    if mask.all():
        return inliers
    outliers = apply_pipeline(model, training.all_rows.select_rows(~mask), jobs)
    indices = np.cumsum(mask)[~mask]
    for name in ("errors", "latent", "labels") if model.clusterer else ("errors", "latent"):
        arrays[name] = np.insert(getattr(inliers, name), indices, getattr(outliers, name), axis=0)
    return replace(inliers, data=training.all_rows, novelty=training.screening.novelty, **arrays)
