"""The task `surrogate`: pair inputs with outputs, fit a map between them, and score it on held-out pairs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import Floats, Ints, select_even_indices
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.formatting import format_count, format_list
from dacli.limits import MAX_GAUSSIAN_PROCESS_PAIRS
from dacli.readers.samples import split_table
from dacli.report.builder import Report
from dacli.runs.task import Direction, RunContext, Scores, Task
from dacli.search.grid import split_folds
from dacli.tasks.samples import dataset, pipeline, plots
from dacli.tasks.samples import report as sections
from dacli.tasks.samples.config import SurrogateConfig
from dacli.tasks.samples.dataset import Dataset, SourceInput
from dacli.tasks.samples.pipeline import ModelInputSchema, RowResults, SurrogateModel
from dacli.unsupervised import tuning
from dacli.unsupervised.neural import LearningCurves
from dacli.unsupervised.novelty import Novelty, RowFeatures
from dacli.unsupervised.reduction import check_reduction, fit_reducer
from dacli.unsupervised.rows import compute_rms_errors, split_indices
from dacli.unsupervised.scaling import Scaling, fit_scaling
from dacli.unsupervised.screening import Screening, screen_rows
from dacli.unsupervised.settings import DEFAULT_COMPRESSION, GaussianProcess, Mlp, Pca, Scale, Uncompressed
from dacli.unsupervised.surrogate import MAX_UNCOMPRESSED_COLUMNS, Surrogate, check_regression, fit_surrogate

_MIN_PAIRS = 6
_MIN_TRAINING_PAIRS = 4
_MAX_INVERTED_PAIRS = 50
_METRICS: dict[str, Direction] = {"rms_error": "lower", "explained_variance": "higher"}
_NO_COMPRESSION = {"compress_inputs": Uncompressed(), "compress_outputs": Uncompressed()}


@dataclass(frozen=True)
class PairSide:
    """The inputs or the outputs of a surrogate."""

    data: Dataset
    paired_indices: Ints
    """The index of each pair in `data.rows`."""
    paired: Floats
    screening: Screening
    """Of the paired rows."""
    unpaired: Floats
    """Without outliers."""

    @property
    def schema(self) -> ModelInputSchema:
        return ModelInputSchema(self.data.layout, self.data.cleaner, self.screening.model)

    def get_training_rows(self, pair_indices: Ints) -> Floats:
        """Return the rows that a reducer may be fitted on: these pairs, and all unpaired rows."""
        return np.concatenate([self.paired[pair_indices], self.unpaired])

    def fit_scaling(self, pair_indices: Ints, mode: Scale) -> Scaling:
        layout = self.data.layout
        return fit_scaling(self.get_training_rows(pair_indices), mode, layout.names, layout.is_image)


@dataclass(frozen=True)
class PairedData:
    inputs: PairSide
    outputs: PairSide
    inliers: Ints
    """The indices of the pairs that are an outlier on neither side."""
    files: Sequence[Path]
    notes: Sequence[str]


@dataclass(frozen=True)
class SurrogateFit:
    surrogate: Surrogate
    learning_curves: LearningCurves | None
    seconds: float


@dataclass(frozen=True)
class SurrogateOutcome:
    pairs: PairedData
    test_indices: Ints
    fit: SurrogateFit
    """On the training pairs only."""
    predictions: dict[str, Floats]
    """The predicted test outputs, by model name."""
    scores: dict[str, dict[str, float]]
    recovered_inputs: Floats
    """The inversions of the first test outputs."""
    inversion_scores: Scores
    model: SurrogateModel
    """Refitted on all pairs."""
    output_results: RowResults


def load_pairs(config: SurrogateConfig, in_memory: InMemory, jobs: int) -> PairedData:
    inputs, outputs = _load_sides(config, in_memory, jobs)
    common_columns = [name for name in inputs.layout.names if name in outputs.layout.names]
    if common_columns and inputs.files and inputs.files == outputs.files:
        raise InputError(
            f"The inputs and outputs come from one table and both include {format_list(common_columns)}. "
            "Separate them with `data.columns` and `outputs.columns`."
        )
    key, indices_by_side = _match_rows(inputs, outputs)
    if (pair_count := len(indices_by_side[0])) < _MIN_PAIRS:
        raise InputError(f"A surrogate needs at least {_MIN_PAIRS} complete pairs; got {pair_count}.")
    sides, datasets = [], list[Dataset]()
    for name, data, indices in zip(("inputs", "outputs"), (inputs, outputs), indices_by_side, strict=True):
        parts = [data]
        if settings := getattr(config, section := f"unpaired_{name}"):
            source = SourceInput(settings, in_memory, section)
            parts.append(dataset.load_matching_dataset(source, data.layout, data.cleaner, data.name))
        are_settings = name == "inputs" and not data.layout.is_profile
        min_spacing = tuning.MIN_INPUT_SPACING if are_settings else tuning.MIN_SPACING
        sides.append(_build_side(parts, indices, min_spacing, jobs))
        datasets += parts
    inliers = np.flatnonzero(sides[0].screening.inlier_mask & sides[1].screening.inlier_mask)
    files = list(dict.fromkeys(file for data in datasets for file in data.files))
    notes = [f"Inputs and outputs were paired {f"by '{key}'" if key else 'row by row'}."]
    notes += [note for data in datasets for note in data.notes]
    return PairedData(sides[0], sides[1], inliers, files, notes)


def _build_side(parts: Sequence[Dataset], indices: Ints, min_spacing: float, jobs: int) -> PairSide:
    """`indices` are the paired rows of the first of `parts`. All other rows are unpaired."""
    data, values = parts[0], np.concatenate([part.values for part in parts])
    is_unpaired = ~np.isin(np.arange(len(values)), indices)
    if is_unpaired.any():
        features = RowFeatures.concatenate([part.features for part in parts])
        is_unpaired &= screen_rows(features, data.layout, min_spacing, jobs).inlier_mask
    screening = screen_rows(data.features[indices], data.layout, min_spacing, jobs)
    return PairSide(data, indices, values[indices], screening, values[is_unpaired])


def _load_sides(config: SurrogateConfig, in_memory: InMemory, jobs: int) -> tuple[Dataset, Dataset]:
    """Load both sides. If both name the same stack, the inputs are its per-shot values."""
    inputs = SourceInput(config.data, in_memory, jobs=jobs)
    outputs = SourceInput(config.outputs, in_memory, "outputs", jobs)
    has_same_paths = config.data.paths and config.data.paths == config.outputs.paths
    is_same_source = inputs.data is outputs.data or has_same_paths
    is_same_array = is_same_source and config.data.array == config.outputs.array
    samples = inputs.open_samples()
    if is_same_array and samples.is_streamed and not config.outputs.columns:
        samples = split_table(samples.labels, (), config.data.labels, samples.files)
    return dataset.load_training_dataset(inputs, samples), dataset.load_training_dataset(outputs)


def _match_rows(inputs: Dataset, outputs: Dataset) -> tuple[str | None, Sequence[Ints]]:
    """Return the index column that pairs the rows, if any, and each pair's index in both datasets."""
    common_labels = inputs.labels.columns.intersection(outputs.labels.columns, sort=False)
    for name in common_labels:
        input_keys = pd.Index(inputs.labels[name].iloc[inputs.input_indices])
        output_keys = pd.Index(outputs.labels[name].iloc[outputs.input_indices])
        are_unique = input_keys.is_unique and output_keys.is_unique
        if are_unique and input_keys.isin(output_keys).sum() >= _MIN_PAIRS:
            indices = output_keys.get_indexer(input_keys)
            return name, (np.flatnonzero(indices >= 0), indices[indices >= 0])
    if len(inputs.labels) != len(outputs.labels):
        raise InputError(
            f"There are {len(inputs.labels):,} inputs but {len(outputs.labels):,} outputs, and no index "
            "column such as `shot`. Move unmatched rows to `unpaired_inputs` or `unpaired_outputs`."
        )
    for name in common_labels:
        _check_alignment(inputs.labels[name], outputs.labels[name])
    return None, np.intersect1d(inputs.input_indices, outputs.input_indices, return_indices=True)[1:]


def _check_alignment(input_keys: pd.Series, output_keys: pd.Series) -> None:
    """Reject pairing by position if it contradicts an index column that a few duplicates made unusable."""
    is_index = input_keys.nunique() > len(input_keys) / 2 and input_keys.isin(output_keys).mean() > 0.5
    are_present = input_keys.notna() & output_keys.notna()
    differs = are_present & (input_keys.astype(object) != output_keys.astype(object))
    if is_index and differs.any():
        row = int(differs.argmax())
        raise InputError(
            f"In data row {row + 1}, '{input_keys.name}' is {input_keys.iloc[row]} in the inputs but "
            f"{output_keys.iloc[row]} in the outputs. To pair by it, correct its duplicate or empty values."
        )


def complete_config(config: SurrogateConfig, pairs: PairedData) -> SurrogateConfig:
    model = config.model or (GaussianProcess() if len(pairs.inliers) <= MAX_GAUSSIAN_PROCESS_PAIRS else Mlp())
    check_regression(len(pairs.inliers), model)
    split_state = config.random_state if config.split_state is None else config.split_state
    config = config.model_copy(update={"model": model, "split_state": split_state})
    training, _ = _split_pairs(config, pairs)
    for key, side in (("compress_inputs", pairs.inputs), ("compress_outputs", pairs.outputs)):
        is_narrow = side.data.layout.width <= MAX_UNCOMPRESSED_COLUMNS
        default = Uncompressed() if is_narrow else Pca.model_validate(DEFAULT_COMPRESSION)
        compression = getattr(config, key) or default
        if not isinstance(compression, Uncompressed):
            try:
                check_reduction(side.get_training_rows(training), compression)
            except InputError as error:
                raise InputError(f"{key}: {error}") from error
        config = config.model_copy(update={key: compression})
    return config


def run_surrogate(config: SurrogateConfig, pairs: PairedData, context: RunContext) -> SurrogateOutcome:
    inputs, outputs = pairs.inputs.paired, pairs.outputs.paired
    training, test = _split_pairs(config, pairs)
    import_module("sklearn.gaussian_process")  # Keeps the import out of the first fit's time.
    fit = _fit_pairs(config, pairs, training)
    fits, surrogate = {"surrogate": fit}, fit.surrogate
    if (uncompressed := config.model_copy(update=_NO_COMPRESSION)) != config:
        fits["uncompressed"] = _fit_pairs(uncompressed, pairs, training)
    truth, mean, divisors = outputs[test], outputs[training].mean(axis=0), surrogate.output_reducer.divisors
    predictions, scores = {name: fits[name].surrogate.predict(inputs[test]) for name in fits}, {}
    for name, estimate in predictions.items():
        scores[name] = _score_estimate(truth, estimate, mean, divisors) | {"fit_seconds": fits[name].seconds}
    scores["mean output"] = _score_estimate(truth, mean, mean, divisors)
    inverted = test[:_MAX_INVERTED_PAIRS]
    recovered = surrogate.invert(outputs[inverted])
    input_mean, input_divisors = inputs[training].mean(axis=0), surrogate.input_reducer.divisors
    input_scores = _score_estimate(inputs[inverted], recovered, input_mean, input_divisors)
    errors = compute_rms_errors(outputs, surrogate.predict(inputs), divisors)
    # Training errors are optimistic, so the error limits use them shifted to the median of the test errors.
    unbiased_errors = errors.copy()
    unbiased_errors[training] += np.maximum(np.median(errors[test]) - np.median(errors[training]), 0)
    min_error_limit = tuning.MIN_ERROR_LIMIT * scores["mean output"]["rms_error"]
    novelty = pairs.outputs.screening.novelty.combine(pairs.inputs.screening.novelty)
    is_ordinary = novelty.scores <= np.maximum(1, np.median(novelty.scores))
    final = _fit_pairs(config, pairs, pairs.inliers).surrogate
    final = final.fit_error_limits(inputs[is_ordinary], unbiased_errors[is_ordinary], min_error_limit)
    model = SurrogateModel(final, pairs.inputs.schema, pairs.outputs.schema)
    results = _expand_to_rows(pairs.outputs, errors, novelty)
    return SurrogateOutcome(pairs, test, fit, predictions, scores, recovered, input_scores, model, results)


def _split_pairs(config: SurrogateConfig, pairs: PairedData) -> tuple[Ints, Ints]:
    """Return the indices of the training pairs and of the test pairs."""
    training, test = split_indices(len(pairs.inliers), config.test, np.random.default_rng(config.split_state))
    return pairs.inliers[training], pairs.inliers[test]


def _fit_pairs(config: SurrogateConfig, pairs: PairedData, indices: Ints) -> SurrogateFit:
    """Fit on the pairs at `indices` and the unpaired rows. No other pair affects the result."""
    if len(indices) < _MIN_TRAINING_PAIRS:
        raise InputError(
            f"A fit needs at least {_MIN_TRAINING_PAIRS} pairs, but only {len(indices)} are "
            "not held out. Lower `test`, or hold out fewer in `search`."
        )
    start, seed, inputs, outputs = time.perf_counter(), config.random_state, pairs.inputs, pairs.outputs
    first, second = (
        fit_reducer(side.get_training_rows(indices), method, side.fit_scaling(indices, config.scale), seed)
        for side, method in ((inputs, config.compress_inputs), (outputs, config.compress_outputs))
    )
    reducers = first.reducer, second.reducer
    fit = fit_surrogate(inputs.paired[indices], outputs.paired[indices], reducers, config.model, seed)
    return SurrogateFit(*fit, time.perf_counter() - start)


def _expand_to_rows(side: PairSide, errors: Floats, novelty: Novelty) -> RowResults:
    """Expand per-pair results to all rows of `side`, with NaN for the unpaired ones."""
    row_count, indices = len(side.data.rows), side.paired_indices
    row_errors, scores = np.full((2, row_count), np.nan)
    reasons = np.full(row_count, "", dtype=object)
    row_errors[indices], scores[indices], reasons[indices] = errors, novelty.scores, novelty.reasons
    return RowResults(side.data, side.schema, row_errors, Novelty(scores, reasons))


def _score_estimate(truth: Floats, estimate: Floats, mean: Floats, divisors: Floats) -> dict[str, float]:
    """Score `estimate` after scaling. The variance is taken about the training `mean`."""
    scores = pipeline.score_errors(*(compute_rms_errors(truth, rows, divisors) for rows in (estimate, mean)))
    return {name: scores[name] for name in _METRICS}


def _cross_validate(config: SurrogateConfig, pairs: PairedData) -> Scores:
    assert config.search is not None
    indices, _ = _split_pairs(config, pairs)
    truths, predictions = [], []
    for training, validation in split_folds(config.search, len(indices), "pairs"):
        surrogate = _fit_pairs(config, pairs, indices[training]).surrogate
        predictions.append(surrogate.predict(pairs.inputs.paired[indices[validation]]))
        truths.append(pairs.outputs.paired[indices[validation]])
    # All trials are scored with one scaling, even if the grid varies `scale`.
    divisors = pairs.outputs.fit_scaling(indices, "auto").divisors
    mean = pairs.outputs.paired[indices].mean(axis=0)
    return _score_estimate(np.concatenate(truths), np.concatenate(predictions), mean, divisors)


def _get_test_split(config: SurrogateConfig, pairs: PairedData) -> dict[str, Any]:
    return {"split_state": complete_config(config, pairs).split_state, "test": config.test}


def build_surrogate_report(config: SurrogateConfig, outcome: SurrogateOutcome) -> Report:
    assert config.model is not None
    kind, scores, surrogate, pairs = config.model.kind, outcome.scores, outcome.fit.surrogate, outcome.pairs
    test_count, ratio = len(outcome.test_indices), scores["surrogate"]["explained_variance"]
    report = Report(notes=list(pairs.notes), model=outcome.model.to_saved_model(kind))
    report.details = outcome.model.surrogate
    percent, test_pairs = sections.format_percent(ratio), format_count(test_count, "held-out pair")
    report.add_verdict(f"The surrogate explains {percent} of the outputs' variance on {test_pairs}.")
    if ratio > 0.05:
        percent = sections.format_percent(max(outcome.inversion_scores["explained_variance"], 0))
        inverted = len(outcome.recovered_inputs)
        report.add_verdict(f"Inverting {inverted} of them recovers {percent} of the inputs' variance.")
    else:
        report.add_verdict("That is little better than the mean output: check how the rows are paired.")
    report.add_metrics(kind=kind, training_pairs=len(pairs.inliers) - test_count, test_pairs=test_count)
    report.add_metrics(input_components=surrogate.input_reducer.component_count)
    report.add_metrics(output_components=surrogate.output_reducer.component_count, **scores["surrogate"])
    report.add_metrics(uncompressed=scores.get("uncompressed"), inversion=outcome.inversion_scores)
    feature_names = {*pairs.inputs.data.layout.names, *pairs.outputs.data.layout.names}
    for name, section, side, reducer in (
        ("inputs", "data", pairs.inputs, surrogate.input_reducer),
        ("outputs", "outputs", pairs.outputs, surrogate.output_reducer),
    ):
        if not getattr(config, section).columns and set(side.data.labels) - feature_names:
            sections.add_label_note(report, side.data, section)
        scaling = sections.SCALING_PHRASES[side.fit_scaling(pairs.inliers, config.scale).name]
        count, unpaired = format_count(reducer.component_count, "component"), len(side.unpaired)
        suffix = f", and compressed to {count}, learnt from the pairs and {unpaired:,} unpaired samples"
        report.add_note(f"The {name} were {scaling}{'' if reducer.basis is None else suffix}.")
    table = pd.DataFrame([{"model": name, **model_scores} for name, model_scores in scores.items()])
    caption = f"Errors are after scaling. The saved model is refitted on all {len(pairs.inliers):,} pairs."
    report.add_table(f"Held-out pairs, {kind}", table, caption)
    report.add_file("scores.csv", table)
    _add_plots(report, outcome)
    excluded_count = len(pairs.inputs.paired) - len(pairs.inliers)
    sections.add_diagnostics_section(report, outcome.output_results, excluded_count)
    return report


def _add_plots(report: Report, outcome: SurrogateOutcome) -> None:
    pairs, test, recovered = outcome.pairs, outcome.test_indices, outcome.recovered_inputs
    indices = select_even_indices(0, len(recovered) - 1, pipeline.MAX_EXAMPLES)
    titles, caption = [f"pair {index + 1}" for index in test[indices]], "Some of the held-out pairs."
    for name, title, side, estimates in (
        ("predictions", "Outputs and their predictions", pairs.outputs, outcome.predictions),
        ("inversions", "Inputs recovered from outputs", pairs.inputs, {"recovered": recovered}),
    ):
        versions = {label: rows[indices] for label, rows in {"true": side.paired[test], **estimates}.items()}
        layout, reference = side.data.layout, side.paired[pairs.inliers]
        report.add_plot(name, caption, plots.plot_gallery, versions, titles, layout, reference, title)
    truth, divisors = pairs.outputs.paired[test], outcome.fit.surrogate.output_reducer.divisors
    caption = "Each point is one value of a held-out output."
    report.add_plot("agreement", caption, plots.plot_agreement, truth, outcome.predictions, divisors)
    sections.add_learning_plot(report, outcome.fit.learning_curves)


_SCORING = pipeline.make_scoring(_METRICS, _cross_validate, get_fixed_overrides=_get_test_split)
TASK = Task(load_pairs, run_surrogate, build_surrogate_report, complete_config, _SCORING)
