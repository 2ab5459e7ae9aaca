"""The task `apply`: run a saved reducer, clustering or surrogate on new rows, or invert it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dacli.arrays import Floats
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.formatting import format_count
from dacli.readers.samples import check_memory_limit
from dacli.report.builder import Report
from dacli.runs.models import load_saved_model
from dacli.runs.task import RunContext, Scores, Task
from dacli.serialization import SavedModel
from dacli.tasks.samples import pipeline, plots
from dacli.tasks.samples import report as sections
from dacli.tasks.samples.config import ApplyConfig
from dacli.tasks.samples.dataset import Dataset, SourceInput, load_matching_dataset
from dacli.tasks.samples.pipeline import EncoderModel, Encoding, ModelInputSchema, RowResults, SurrogateModel
from dacli.unsupervised.novelty import Novelty, RowFeatures, extract_features
from dacli.unsupervised.rows import SampleLayout, compute_deviations, compute_rms_errors

_OUT_OF_RANGE = "outside known inputs"
_VERBS = {"decoded": "Decoded", "predictions": "Predicted", "inputs": "Recovered"}


@dataclass(frozen=True)
class ModelAndData:
    model: EncoderModel | SurrogateModel
    data: Dataset
    files: Sequence[Path]


@dataclass(frozen=True)
class GeneratedSamples(RowResults):
    """The samples that a model decoded, predicted or inverted from the rows of `data`."""

    name: str
    """The stem of their file: decoded, predictions or inputs."""
    values: Floats
    layout: SampleLayout
    reconstruction: Floats | None = None
    """For an inversion, the outputs that are predicted from `values`."""


type Outcome = tuple[Encoding | GeneratedSamples, Scores]


def load_model_and_data(config: ApplyConfig, in_memory: InMemory, jobs: int) -> ModelAndData:
    model, model_files = load_saved_model(config.saved_model, in_memory, _restore_model)
    if model is None:
        raise InputError("`saved_model` is required: the run directory or model.npz to apply.")
    source = SourceInput(config.data, in_memory, jobs=jobs)
    if isinstance(model, SurrogateModel):
        schema = model.outputs if config.inverse else model.inputs
    elif not config.inverse:
        schema = model.schema
        # A clustering without a reduction keeps every pixel, so streaming would save no memory.
        if model.reducer.basis is not None:
            source = replace(source, stream_threshold=pipeline.STREAM_THRESHOLD)
    elif model.clusterer:
        raise InputError("A clustering has no inverse. Omit --inverse to assign rows to its clusters.")
    else:
        schema = ModelInputSchema(SampleLayout.from_component_count(model.reducer.component_count))
    cleaner = None if config.already_clean else schema.cleaner
    data = load_matching_dataset(source, schema.layout, cleaner, "the model")
    if (schema if isinstance(model, SurrogateModel) else model.schema).novelty_model is None:
        note = (
            "This model has no record of its training rows, so it cannot tell which rows are unusual, except "
            "a surrogate's inputs outside their range. `dacli train RUN/config.yaml` makes one that can."
        )
        data = replace(data, notes=(*data.notes, note))
    return ModelAndData(model, data, [*data.files, *model_files])


def _restore_model(saved: SavedModel) -> EncoderModel | SurrogateModel:
    if saved.task not in ("reduce", "cluster", "surrogate"):
        raise InputError(f"`apply` needs a model of reduce, cluster or surrogate; got one of '{saved.task}'.")
    return (SurrogateModel if saved.task == "surrogate" else EncoderModel).from_saved_model(saved)


def run_model(config: ApplyConfig, loaded: ModelAndData, context: RunContext) -> Outcome:
    model, data, jobs = loaded.model, loaded.data, context.jobs
    if isinstance(model, SurrogateModel):
        return (_invert_outputs if config.inverse else _predict_outputs)(model, data, jobs)
    if config.inverse:
        return _decode_latent(model, data, jobs), {}
    encoding = pipeline.apply_pipeline(model, data, jobs)
    if model.clusterer:
        return encoding, {}
    deviations = compute_deviations(data.rows, model.reducer.divisors, data.mean, jobs)
    return encoding, pipeline.score_errors(encoding.errors, deviations)


def _decode_latent(model: EncoderModel, data: Dataset, jobs: int) -> GeneratedSamples:
    layout = model.schema.layout
    check_memory_limit((len(data.rows), layout.width), f"Decoding {data.name}")
    values, errors = model.reducer.decode(data.values), np.full(len(data.rows), np.nan)
    # Moments are not tested, since the ripples that truncation leaves would dominate them.
    novelty = model.schema.score_novelty(extract_features(values, replace(layout, polarity=0)), jobs)
    return GeneratedSamples(data, ModelInputSchema(data.layout), errors, novelty, "decoded", values, layout)


def _predict_outputs(model: SurrogateModel, data: Dataset, jobs: int) -> Outcome:
    surrogate, layout = model.surrogate, model.outputs.layout
    check_memory_limit((len(data.rows), layout.width), f"Predicting from {data.name}")
    novelty = Novelty.from_scores(surrogate.score_range(data.values), _OUT_OF_RANGE)
    novelty = novelty.combine(model.inputs.score_novelty(data.features, jobs))
    errors = surrogate.input_reducer.encode_blocks(data.values, jobs)[1]
    outputs = surrogate.predict(data.values)
    return GeneratedSamples(data, model.inputs, errors, novelty, "predictions", outputs, layout), {}


def _invert_outputs(model: SurrogateModel, data: Dataset, jobs: int) -> Outcome:
    surrogate, layout = model.surrogate, model.inputs.layout
    check_memory_limit((len(data.rows), layout.width), f"Inverting {data.name}")
    inputs = surrogate.invert(data.values)
    outputs, divisors = surrogate.predict(inputs), surrogate.output_reducer.divisors
    errors = compute_rms_errors(data.values, outputs, divisors)
    novelty = Novelty.from_scores(surrogate.score_range(inputs), _OUT_OF_RANGE)
    if output_model := model.outputs.novelty_model:
        error_novelty = Novelty.from_scores(surrogate.score_errors(inputs, errors), "output not explained")
        novelty = output_model.score_beam(data.features).combine(novelty.combine(error_novelty))
        if not layout.is_profile:  # Per-column ranges do not show which combinations of inputs occurred.
            joint_scores = model.inputs.score_novelty(RowFeatures(inputs), jobs).scores
            novelty = novelty.combine(Novelty.from_scores(joint_scores, _OUT_OF_RANGE))
        novelty = novelty.combine(output_model.score_rows(data.features, jobs))
    scores = pipeline.score_errors(errors, compute_deviations(data.rows, divisors))
    return GeneratedSamples(data, model.outputs, errors, novelty, "inputs", inputs, layout, outputs), scores


def build_application_report(config: ApplyConfig, outcome: Outcome) -> Report:
    results, scores = outcome
    data, size = results.data, sections.format_size(len(results.errors), results.data.layout)
    report = Report(metrics={"rows": len(data.rows)}, notes=list(data.notes))
    if isinstance(results, GeneratedSamples):
        _add_generated_section(report, results)
    elif results.labels is not None:
        report.add_verdict(f"Assigned {size} to {sections.format_clusters(results)}.")
        sections.add_cluster_section(report, results, results)
    else:
        count = results.reducer.component_count
        report.add_verdict(f"Encoded {size} as {format_count(count, 'component')} each.")
        report.add_metrics(components=count)
        sections.add_latent_section(report, results, results)
    if scores:
        ratio, subject = scores["explained_variance"], "prediction" if config.inverse else "reconstruction"
        suffix = "" if np.isnan(ratio) else f", and explains {sections.format_percent(ratio)} of the variance"
        error = f"an RMS error of {scores['rms_error']:.3g}"
        report.add_verdict(f"Over all {data.layout.noun}s, the {subject} has {error}{suffix}.")
        report.add_metrics(scores)
        if 0 < results.novelty.unusual.sum() < len(results.errors):
            ordinary_error = float(np.mean(results.errors[~results.novelty.unusual] ** 2) ** 0.5)
            report.add_metrics(ordinary_rms_error=ordinary_error)
            report.add_note(
                f"Without the unusual {data.layout.noun}s, the RMS error is {ordinary_error:.3g}."
            )
    sections.add_diagnostics_section(report, results)
    return report


def _add_generated_section(report: Report, samples: GeneratedSamples) -> None:
    data, name, values, layout = samples.data, samples.name, samples.values, samples.layout
    file_name = sections.add_samples_file(report, name, data, values, layout)
    report.add_verdict(f"{_VERBS[name]} {sections.format_size(len(values), layout)}, in {file_name}.")
    report.details = values.reshape(-1, *layout.shape)
    indices, title = samples.example_indices, f"{_VERBS[name]} {layout.noun}s"
    if samples.reconstruction is not None:
        sections.add_example_plot(report, samples, "prediction", samples.reconstruction[indices])
    if layout.width <= pipeline.MAX_EXAMPLES:
        columns = dict(zip(layout.columns, values.T, strict=True))
        report.add_plot(name, "All results.", plots.plot_columns, title, columns, sections.get_row_axis(data))
    else:
        versions, titles = {"": values[indices]}, sections.get_row_titles(data, indices)
        report.add_plot(name, "Some results.", plots.plot_gallery, versions, titles, layout, values, title)


TASK = Task(load_model_and_data, run_model, build_application_report)
