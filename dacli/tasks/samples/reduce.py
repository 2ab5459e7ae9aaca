"""The task `reduce`: compress each row to a few components."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from dacli.arrays import Floats, select_even_indices
from dacli.formatting import format_count
from dacli.report.builder import Report
from dacli.runs.task import RunContext, Scores, Task
from dacli.search.grid import split_folds
from dacli.tasks.samples import pipeline, plots
from dacli.tasks.samples import report as sections
from dacli.tasks.samples.config import ReduceConfig
from dacli.tasks.samples.pipeline import PipelineFit, TrainingData, score_errors
from dacli.tasks.samples.report import format_percent
from dacli.unsupervised.reduction import MAX_STREAMED_COMPONENTS, check_reduction, fit_reducer
from dacli.unsupervised.rows import compute_deviations, split_indices, subsample_rows
from dacli.unsupervised.settings import Ica, Pca, Reduction

_HOLDOUT_FRACTION = 0.2
_MAX_HOLDOUT_FIT_ROWS = 10_000
_POLYNOMIAL_DEGREE = 3
"""A component has an extremum at a beam waist, which a correlation coefficient would miss."""
_MAX_R2_ROWS = 5000
_MAX_CATEGORIES = 20
_MAX_SHOWN_COMPONENTS = 12
_MAX_CSV_COLUMNS = 16_384
"""The column limit of spreadsheets."""


@dataclass(frozen=True)
class ReductionOutcome:
    fit: PipelineFit
    holdout_scores: Scores
    effects: Floats
    """(components, columns): the change of a row per standard deviation of each component."""
    associations: pd.DataFrame
    """(components, labels and moments): the adjusted R² over the rows that are not unusual."""


def check_config(config: ReduceConfig, data: TrainingData) -> ReduceConfig:
    check_reduction(data.inliers.rows, config.model)
    return config


def run_reduction(config: ReduceConfig, training: TrainingData, context: RunContext) -> ReductionOutcome:
    fit, data = pipeline.fit_pipeline(config, training, context.jobs), training.inliers
    latent, is_ordinary = fit.inliers.latent, ~fit.inliers.novelty.unusual
    quantities = data.join_labels(data.moments).iloc[data.input_indices]
    associations = _compute_adjusted_r2(latent[is_ordinary], quantities[is_ordinary])
    scores = {} if data.is_streamed else _score_holdout(config, fit)
    return ReductionOutcome(fit, scores, fit.model.reducer.compute_effects(latent), associations)


def _score_holdout(config: ReduceConfig, fit: PipelineFit) -> Scores:
    """Score a second fit on held-out rows. Return no scores if too few rows remain for that fit."""
    values, count = fit.inliers.data.values, fit.model.reducer.component_count
    rng = np.random.default_rng(config.random_state)
    indices = rng.permutation(len(values))[:_MAX_HOLDOUT_FIT_ROWS]
    parts = split_indices(len(indices), _HOLDOUT_FRACTION, rng)
    training, holdout = (values[indices[part]] for part in parts)
    deviations = compute_deviations(holdout, fit.scaling.divisors, training.mean(axis=0))
    if len(training) <= count or not deviations.any():
        return {}
    # ICA only rotates the principal components, so it has the errors of PCA.
    settings = Pca() if isinstance(config.model, Ica) else config.model
    settings = settings.model_copy(update={"components": count})
    reducer = fit_reducer(training, settings, fit.scaling, config.random_state).reducer
    return score_errors(reducer.encode_blocks(holdout)[1], deviations)


def _compute_adjusted_r2(latent: Floats, quantities: pd.DataFrame) -> pd.DataFrame:
    """Return the adjusted R² of each component (rows, from 1) regressed on each quantity (columns) alone."""
    rows, r2 = subsample_rows(np.arange(len(latent)), _MAX_R2_ROWS, np.random.default_rng(0)), {}
    for name, column in quantities.iloc[rows].items():
        is_valid = (column.notna() & ~column.isin([np.inf, -np.inf])).to_numpy()
        design, targets = _build_design_matrix(column[is_valid]), latent[rows[is_valid]]
        if design is not None and len(design) >= 2 * design.shape[1] + 2:
            residuals = targets - design @ np.linalg.lstsq(design, targets)[0]
            unexplained = np.sum(residuals**2, axis=0) / (len(design) - design.shape[1])
            variances = targets.var(axis=0, ddof=1)
            r2[name] = np.where(variances > 0, 1 - unexplained / np.maximum(variances, 1e-300), 0).clip(0)
    table = pd.DataFrame(r2, index=pd.RangeIndex(1, latent.shape[1] + 1, name="component"))
    return table.rename(columns={"component": "input_component"})


def _build_design_matrix(column: pd.Series) -> Floats | None:
    """Return a polynomial in a number, the categories of a text, or None if `column` allows no fit."""
    codes, levels = column.factorize()
    if len(levels) < 2:
        return None
    if column.dtype.kind not in "biufM":
        return np.eye(len(levels))[codes] if len(levels) <= _MAX_CATEGORIES else None
    values = pd.to_numeric(column).to_numpy(float)
    term_count = min(_POLYNOMIAL_DEGREE + 1, len(levels))
    return np.vander((values - values.mean()) / (np.ptp(values) or 1), term_count)


def _cross_validate(config: ReduceConfig, data: TrainingData) -> Scores:
    assert config.search is not None
    scaling, values, errors = data.inliers.fit_scaling(config.scale), data.inliers.values, []
    for training, validation in split_folds(config.search, len(values), "rows"):
        reducer = fit_reducer(values[training], config.model, scaling, config.random_state).reducer
        errors.append(reducer.encode_blocks(values[validation])[1])
    return score_errors(np.concatenate(errors), compute_deviations(values, scaling.divisors))


def build_reduction_report(config: ReduceConfig, outcome: ReductionOutcome) -> Report:
    fit, method, holdout = outcome.fit, config.model.method, outcome.holdout_scores
    layout, count = fit.model.schema.layout, fit.model.reducer.component_count
    size = sections.format_size(len(fit.all_rows.errors), layout)
    verdict = f"{sections.METHOD_NAMES[method]} reduces {size} to {format_count(count, 'component')}."
    report = sections.create_fit_report(verdict, fit, method, components=count)
    achieved = {f"fitted {layout.noun}s": fit.scores["explained_variance"]}
    if holdout:
        achieved[f"held-out {layout.noun}s"] = holdout["explained_variance"]
    fractions = " and ".join(f"{format_percent(ratio)} in the {name}" for name, ratio in achieved.items())
    report.add_verdict(f"The explained variance is {fractions}.")
    ratios = fit.reduction.variance_ratios
    report.add_metrics(pca_explained_variance=float(ratios[:count].sum()), **fit.scores)
    report.add_metrics({f"held_out_{name}": holdout.get(name) for name in fit.scores})
    _add_notes(report, config.model, fit)
    _add_components(report, outcome)
    caption = f"Held-out {layout.noun}s are a random fifth, scored by a second fit that never saw them."
    report.add_plot("variance", caption, plots.plot_explained_variance, ratios, count, achieved)
    sections.add_latent_section(report, fit.inliers, fit.all_rows)
    if not fit.all_rows.novelty.unusual.any():  # Or else it follows those rows.
        sections.add_moments_plot(report, fit.all_rows)
    sections.add_learning_plot(report, fit.reduction.learning_curves)
    sections.add_diagnostics_section(report, fit.all_rows, len(fit.all_rows.errors) - len(fit.inliers.errors))
    return report


def _add_notes(report: Report, settings: Reduction, fit: PipelineFit) -> None:
    data, count = fit.inliers.data, fit.model.reducer.component_count
    if not isinstance(settings, Pca | Ica):
        ratio = format_percent(report.metrics["pca_explained_variance"])
        report.add_note(f"PCA explains {ratio} with as many components.")
    if data.is_streamed:
        report.add_note("The frames were too many for memory, and were read in parts. None was held out.")
    fix = "--components N keeps another number."
    if settings.components is None and settings.variance is not None:
        if fit.scores["explained_variance"] < settings.variance - 1e-4:
            report.add_note(f"This falls short of --variance {settings.variance:g}. {fix}")
    elif settings.components is None:
        if count == settings.most_components or (data.is_streamed and count == MAX_STREAMED_COMPONENTS):
            report.add_note(f"The count stopped at its cap of {count}. {fix}")
        elif count == np.sum(~fit.scaling.constant_mask) and not data.layout.is_profile:
            report.add_note(f"No column predicts another, so there is nothing to compress. {fix}")
        else:
            report.add_note(f"These components stand above the noise. {fix}")
    if not fit.reduction.converged:
        report.add_note(
            "ICA did not converge, as happens when some components are Gaussian noise. The compression is "
            "sound, but the components may not be independent: try fewer, with --components N."
        )


def _add_components(report: Report, outcome: ReductionOutcome) -> None:
    inliers, effects, r2 = outcome.fit.inliers, outcome.effects, outcome.associations
    layout, noun = inliers.data.layout, inliers.data.layout.noun
    if layout.is_image and layout.width >= _MAX_CSV_COLUMNS:
        report.add_file("components.npy", sections.encode_npy(effects.reshape(-1, *layout.shape)))
    else:
        table = pd.DataFrame(effects, columns=layout.columns)
        table.insert(0, "component", np.arange(len(effects)) + 1, allow_duplicates=True)
        report.add_file("components.csv", table)
    if r2.shape[1]:
        report.add_file("follows.csv", r2.reset_index())
        caption = "The fraction of a component's variance that a label or moment explains (adjusted R²)."
        best = r2[r2.max().nlargest(8).index][:_MAX_SHOWN_COMPONENTS].round(2).reset_index()
        report.add_table("What the components follow", best, caption, in_terminal=False)
    if layout.is_profile and not layout.is_image:
        indices = select_even_indices(0, len(inliers.latent) - 1, 600)
        versions = {"given": inliers.data.values[indices]}
        versions["reconstructed"] = inliers.reducer.decode(inliers.latent[indices])
        caption = "The profiles one above another, and what the components keep of them."
        report.add_plot("waterfall", caption, plots.plot_waterfall, versions, len(inliers.data.labels))
    caption = f"What a rise of one standard deviation in each of the first components adds to a {noun}."
    shown = effects[:_MAX_SHOWN_COMPONENTS]
    report.add_plot("components", caption, plots.plot_components, shown, layout, inliers.reference)


_SCORING = pipeline.make_scoring({"explained_variance": "higher", "rms_error": "lower"}, _cross_validate)
TASK = Task(pipeline.load_rows, run_reduction, build_reduction_report, check_config, _SCORING)
