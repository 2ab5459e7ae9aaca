"""The Python functions for dynamic aperture: files or data frames in, data frames out."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import pandas as pd

from dacli.aperture.study import Study
from dacli.config.base import PathLike
from dacli.config.options import document_options
from dacli.errors import InputError
from dacli.formatting import format_suggestion
from dacli.runs.launch import build_raw_config, launch_task
from dacli.runs.models import read_model
from dacli.runs.result import RunResult, extract_model
from dacli.tasks.aperture.config import CurvesConfig, PlanConfig, PredictConfig

if TYPE_CHECKING:
    from dacli.aperture.planning.rounds import Round  # noqa: F401 (a type argument in quotes)
    from dacli.aperture.prediction import CompletedStudy  # noqa: F401 (a type argument in quotes)
    from dacli.aperture.study_da import StudyDA

type StudyData = PathLike | pd.DataFrame | Study | Sequence[PathLike | pd.DataFrame | Study]
type ModelSource = PathLike | RunResult[Any]

# The task that applies a saved model, by the task that saved it.
_APPLYING_TASKS = {"forecast": "predict", "series": "series", "signals": "signals"}
_APPLYING_TASKS |= dict.fromkeys(("reduce", "cluster", "surrogate"), "apply")
_READ_OPTIONS = ("column", "select", "columns", "by", "average")
_CURVE_OPTIONS = (*_READ_OPTIONS, "until", "step", "band", "random_state")


def read_study(data: StudyData, **options: Any) -> Study:
    """Read particles or DA curves into a `Study`, which can select, group and merge them.

    Parameters
    ----------
    data : A file, directory or glob, a data frame in any layout that a file may have, or a list of these.
    options : Keys of a spec's `data` section: `column`, `select`, `columns` and `by`.
    """
    return _read_config_and_study(data, options, _READ_OPTIONS)[1]


def read_curves(data: StudyData, **options: Any) -> pd.DataFrame:
    """Return the table that `dacli curves` writes: `seed, turn, da`, after the scan keys if there are any.

    Its `attrs` contain the `definition` of the DA, its `unit`, and the `notes` on missing data.

    Parameters
    ----------
    data : As for `read_study`, or a `Study`.
    options : Those of `read_study`; `until` and `step`, in turns; and `average`, over the angles.
    """
    from dacli.tasks.aperture.curves import compute_tracked_da, list_data_notes

    da = compute_tracked_da(*_read_config_and_study(data, options, _CURVE_OPTIONS))
    table = da.curves
    table.attrs = {"definition": da.quantity.definition, "unit": da.study.unit, "notes": list_data_notes(da)}
    return table


def _read_config_and_study(
    data: StudyData, options: Mapping[str, Any], allowed_names: Sequence[str]
) -> tuple[CurvesConfig, Study]:
    if unknown := [name for name in options if name not in allowed_names]:
        raise InputError(f"Unknown option '{unknown[0]}'. {format_suggestion(unknown[0], allowed_names)}")
    raw = build_raw_config("curves", data, options)
    config = raw.validate()
    assert isinstance(config, CurvesConfig)
    return config, config.data.load_study(raw.in_memory)


@document_options(CurvesConfig)
def curves(data: StudyData, **options: Any) -> RunResult[StudyDA]:
    """Return the DA of what was tracked, with its tables and plots, as `dacli curves` does.

    Parameters
    ----------
    data : As for `read_study`, or a `Study`.
    """
    return launch_task(RunResult, "curves", data, options)


class Prediction(RunResult["CompletedStudy"]):
    """A completed study. Its tables are `seeds`, `forecasts`, and perhaps `angles`, `scan` and `losses`."""

    @property
    def over_seeds(self) -> pd.DataFrame:
        """The rows `mean` and `minimum` at the final turn, each with `da, lower, upper`."""
        return self._get_single_point().summarize_configurations()

    @property
    def over_like_seeds(self) -> pd.DataFrame:
        """As `over_seeds`, without the `unlike` seeds."""
        return self._get_single_point().summarize_configurations(self.details.is_inlier)

    @property
    def minimum_over_angles(self) -> dict[str, Any] | None:
        """The lowest ray: `da, lower, upper, seed, angle`. None if the data has no angles."""
        return self.details.minimum_over_angles

    @property
    def unlike(self) -> Sequence[str]:
        """Seeds unlike the training seeds, perhaps of another machine or in other units."""
        return self.details.outlier_seeds

    @property
    def backtest_scores(self) -> pd.DataFrame | None:
        """One row per model, best first. None if there was no backtest."""
        return self.details.backtest_scores

    @property
    def long_seeds(self) -> Sequence[str]:
        """The seeds that the forecaster was trained on."""
        return self.details.long_seeds

    @property
    def tracking_saved(self) -> float:
        """The cost of tracking everything to the final turn, over the actual cost."""
        return self.details.tracking_saved

    @property
    def final_turn(self) -> int | None:
        """None if the data does not record how many turns were tracked."""
        return self.details.final_turn

    def probability_above(self, da: float) -> float | None:
        """Return the probability that every seed ends at or above `da`, in the study's unit.

        Return None if the model gives no intervals.
        """
        return self._get_single_point().configurations.check_specification(da).probability

    def _get_single_point(self) -> StudyDA:
        if self.details.study.keys:
            raise InputError("This study has several working points. The table `scan` has one row for each.")
        return self.details


@overload
def predict(data: StudyData, *, saved_model: None = None, **options: Any) -> Prediction: ...
@overload
def predict(data: Any, *, saved_model: ModelSource, **options: Any) -> Prediction | RunResult[Any]: ...
@document_options(PredictConfig)
def predict(
    data: Any,
    *,
    model: str | Mapping[str, Any] | ModelSource | None = None,
    saved_model: ModelSource | None = None,
    **options: Any,
) -> Prediction | RunResult[Any]:
    """Complete a study whose seeds or particles were tracked only part of the way, as `dacli predict` does.

    Parameters
    ----------
    data : As for `read_study`, or a `Study`.
    model : The kind of forecaster to train on the longest seeds, or a spec's whole `model` section.
        Default: the loss model for particles, and "ensemble" for curves. A result or a `Path` is taken as
        `saved_model`, as by --model.
    saved_model : A run directory, a model file or a result, whose model is applied instead. For a reducer, a
        clustering or a surrogate, `data` holds new samples as for `reduce`, and `inverse=True` decodes
        latent numbers or inverts the surrogate. Output images are in `details`, as (samples, height, width).
    """
    if isinstance(model, RunResult | os.PathLike) and saved_model is None:
        model, saved_model = None, model
    task = "predict" if saved_model is None else _get_applying_task(saved_model)
    options |= {"model.kind" if isinstance(model, str) else "model": model, "saved_model": saved_model}
    return launch_task(Prediction if task == "predict" else RunResult, task, data, options)


def _get_applying_task(source: ModelSource) -> str:
    if isinstance(source, str | os.PathLike):
        task = read_model(Path(source), with_arrays=False).task
    else:
        task = extract_model(source).task
    if task not in _APPLYING_TASKS:
        raise InputError(f"{source} contains a model of the task '{task}', which `predict` cannot apply.")
    return _APPLYING_TASKS[task]


class PlanResult(RunResult["Round | None"]):
    """The next round. Its tables are `plan`, perhaps `jobs`, and the `seeds` and `angles` known so far."""

    @property
    def done(self) -> bool:
        """Whether nothing is left to track."""
        return self.details is None or self.details.done

    def __repr__(self) -> str:
        return super().__repr__().replace("plan.csv", "`.plan`").replace("jobs.csv", "`.jobs`")


@document_options(PlanConfig)
def plan(data: StudyData | None = None, **options: Any) -> PlanResult:
    """Return the particles to track next, as `dacli plan` does. It needs the option `until`.

    Parameters
    ----------
    data : All results so far, as for `read_study`. None plans the first pass.
    """
    return launch_task(PlanResult, "plan", data, options)
