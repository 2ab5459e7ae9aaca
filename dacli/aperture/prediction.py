"""Complete a study to a final turn, with the loss model of its particles or with a curve forecaster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from dacli.aperture.backtest import Backtest, run_backtest, select_long_curves
from dacli.aperture.curves import Curve, sample_curves
from dacli.aperture.definitions import Average
from dacli.aperture.estimation import Estimator, estimate_curves
from dacli.aperture.forecasters.base import Model, check_failures, fit_model
from dacli.aperture.forecasters.ensemble_groups import TrainingSet
from dacli.aperture.forecasters.settings import EnsembleSettings, ModelSettings
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import Posterior
from dacli.aperture.study import Study, format_seeds
from dacli.aperture.study_da import StudyDA
from dacli.arrays import Bools, Floats


@dataclass(frozen=True, eq=False, repr=False)
class CompletedStudy(StudyDA):
    """A `StudyDA` that covers the whole grid, with the model that completed it."""

    model: Model | None = None
    """The curve forecaster that is saved with the run."""
    tracking_saved: float = 1.0
    """The cost of tracking everything to the final turn, over the actual cost."""
    observed_curves: Sequence[Curve] = ()
    """The input of the forecaster. Empty if the estimates come from the loss model."""
    long_seeds: Sequence[str] = ()
    """The seeds that the forecaster was trained on; empty for a saved model."""
    backtest: Backtest | None = None
    outlier_seeds: Sequence[str] = ()
    """Seeds unlike the training seeds, perhaps of another machine or in other units."""
    notes: Sequence[str] = ()

    @property
    def backtest_scores(self) -> pd.DataFrame | None:
        """One row per model, best first."""
        return self.backtest.summarize_scores() if self.backtest else None

    @property
    def is_inlier(self) -> Bools:
        """The mask of the configurations that are not `outlier_seeds`."""
        return ~np.isin(self.study.names, self.outlier_seeds)


def complete_study(
    study: Study,
    model: Model | ModelSettings | None,
    grid: Grid,
    coverage: float,
    average: Average,
    random_state: int,
) -> CompletedStudy:
    """Return the DA of every configuration up to the end of `grid`.

    The default `model` is the loss model for particles, and the ensemble for curves.
    """
    if study.curves and study.tracked_turns.min() >= grid.until:
        return CompletedStudy.from_study(study, average, grid, coverage, random_state)
    if model is None and study.scans:
        completed = CompletedStudy.from_study(study, average, grid, coverage, random_state, to_end=True)
        return _complete_particles(completed)

    model = model or EnsembleSettings()
    all_curves, notes, last_turn = estimate_curves(study, average, random_state), [], grid.until
    if late_seeds := [curve.seed for curve in all_curves if curve.turns[0] > last_turn]:
        notes.append(f"Left out, with no DA up to turn {last_turn:,}: {format_seeds(late_seeds)}.")
        study = study.take(~np.isin(study.names, late_seeds))
    curves = [curve.until(grid.until) for curve in all_curves if curve.seed not in late_seeds]
    training, backtest = [], None
    if not isinstance(model, Model):
        nonzero = [curve for curve in curves if curve.da[-1] > 0] or curves
        training = select_long_curves(nonzero)
        backtest = run_backtest(model, nonzero, grid, coverage, random_state)
        model = _fit_forecaster(model, training, grid, random_state, study.get_quantity(average).definition)

    posterior, estimator = model.forecaster.forecast(curves, grid), None
    check_failures(posterior, model.settings.kind, sum(curve.max_turn < last_turn for curve in curves))
    if study.scans:
        estimator = Estimator(study, average, grid.turns, random_state)
        posterior = _continue_tracked(estimator, posterior)
    else:
        posterior = replace(posterior, known=sample_curves(curves, grid.turns))
    # In a scan, a resonance can set one working point apart, which does not indicate another machine.
    outliers = [] if study.keys else TrainingSet(model.forecaster.training).find_dissimilar_seeds(curves)
    return CompletedStudy(
        *(study, average, grid, coverage, posterior, estimator),
        model=model,
        tracking_saved=len(curves) * last_turn / sum(min(curve.max_turn, last_turn) for curve in curves),
        observed_curves=curves,
        long_seeds=[curve.seed for curve in training],
        backtest=backtest,
        outlier_seeds=list(outliers),
        notes=[*notes, *posterior.notes, *_describe_selection(curves, training)],
    )


def _describe_selection(curves: Sequence[Curve], training: Sequence[Curve]) -> Iterator[str]:
    """Yield a note if a few training curves all lie below the other `curves`, or all above them."""
    turn = np.array([min(curve.max_turn for curve in curves)])
    long_da = sample_curves(training, turn)
    short_da = sample_curves([curve for curve in curves if curve not in training], turn)
    is_minority = 1 < len(long_da) < len(short_da) / 2
    if is_minority and (long_da.max() < short_da.min() or long_da.min() > short_da.max()):
        yield (
            "The long seeds lie at one end of the range of DA. If the seeds scan a parameter, the bands may "
            "be too narrow: track a seed from the middle and one from the other end as far."
        )


def _complete_particles(completed: CompletedStudy) -> CompletedStudy:
    """Add the tracking saved, and an ensemble of the longest curves for later runs to apply."""
    study, grid, estimator, model = completed.study, completed.grid, completed.estimator, None
    assert estimator is not None
    if not study.keys:
        curves = [curve.until(grid.until) for curve in estimator.build_curves(completed.values)]
        training = select_long_curves(curves)
        model = _fit_forecaster(EnsembleSettings(), training, grid, estimator.random_state, estimator.average)
    notes, tracking_saved = [], estimator.full_cost / max(study.rays.cost, 1)
    if study.max_turn < grid.until and not study.rays.is_settled(grid.until).all():
        notes.append(f"No particle was tracked past turn {study.max_turn:,}: later loss rates are assumed.")
    return replace(completed, model=model, tracking_saved=tracking_saved, notes=notes)


def _fit_forecaster(
    settings: ModelSettings, training: Sequence[Curve], grid: Grid, random_state: int, definition: str | None
) -> Model:
    training_grid = Grid(grid.step, max(grid.step, *(curve.max_turn for curve in training)))
    return fit_model(settings, training, training_grid, random_state, definition)


def _continue_tracked(estimator: Estimator, forecast: Posterior) -> Posterior:
    """Return the DA as `curves` gives it within each seed's tracked turns, and `forecast` after them."""
    is_tracked, tracked = estimator.is_tracked, estimator.predict(estimator.is_tracked)
    if is_tracked.all():
        return replace(tracked, notes=forecast.notes, parameters=forecast.parameters)

    def draw_da(index: int) -> Floats:
        draws = forecast.draw_bounded(index)
        if tracked.draw_da is None:
            return draws
        # With missing jobs, a forecast starts from an estimate, and inherits its error.
        for row, end in enumerate((is_tracked.sum(axis=1) - 1).tolist()):
            if not np.isnan(start := tracked.da[row, end]):
                draws[:, row] += np.resize(tracked.draw_da(end)[:, row], len(draws)) - start
        return np.where(is_tracked[:, index], np.resize(tracked.draw_da(index), draws.shape), draws)

    estimate = np.where(is_tracked, tracked.estimate, np.clip(forecast.estimate, *forecast.bounds))
    draws = draw_da if forecast.draw_da else None
    return replace(forecast, estimate=estimate, draw_da=draws, known=estimator.known, bounds=estimator.bounds)
