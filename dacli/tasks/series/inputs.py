"""The input of `series`: a table, one seed of a DA study or a built-in system, and perhaps a saved model."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from dacli.aperture.curves import Curve
from dacli.aperture.estimation import estimate_curves
from dacli.aperture.grid import choose_grid
from dacli.aperture.study import Study
from dacli.arrays import Bools, Floats, Ints
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.esn.settings import dump_stored_settings, parse_network_settings
from dacli.files import expand_paths
from dacli.formatting import format_list
from dacli.limits import MAX_POINTS, MAX_SERIES_COLUMNS
from dacli.readers.aperture.formats import is_aperture_file
from dacli.readers.aperture.records import normalize_seed
from dacli.readers.aperture.study import read_study
from dacli.readers.samples import MAX_MAGNITUDE, Samples, read_samples, select_features, split_table
from dacli.readers.table import find_column
from dacli.readers.timestamps import build_time_axis, find_time_column
from dacli.readers.units import SECONDS_PER_UNIT, split_unit
from dacli.runs.models import load_saved_model
from dacli.serialization import SavedModel
from dacli.series.evaluation import Holdout
from dacli.series.model import ApertureTrend, Framing, SeriesModel
from dacli.series.time_axis import TimeAxis
from dacli.simulate.chaos import lorenz, mackey_glass, narma10
from dacli.tasks.series.config import SeriesConfig, SeriesData

_SYSTEMS = {
    "mackey-glass": (mackey_glass, ("y",)),
    "lorenz": (lorenz, ("x", "y", "z")),
    "narma-10": (narma10, ("u", "y")),
}
_NUMBER_WITH_UNIT = r"^\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d_]+)?\s*$"


def _get_column_names(names: tuple[str, ...], column_count: int) -> tuple[str, ...]:
    return names or tuple(f"value {index + 1}" for index in range(column_count))


@dataclass(frozen=True, eq=False)
class Series:
    values: Floats
    """Shape (points, columns), all finite."""
    axis: TimeAxis
    is_interpolated: Bools
    """Whether each point has a value that was not measured."""
    inputs: Floats
    """Shape (points, inputs). They may go on past the last of `values`."""
    input_names: tuple[str, ...] = ()
    source_names: tuple[str, ...] = ()
    """The names of the columns of `values`; empty if the data has none."""
    files: tuple[Path, ...] = ()
    is_aperture: bool = False
    notes: Sequence[str] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return _get_column_names(self.source_names, self.values.shape[1])

    @property
    def trend(self) -> ApertureTrend | None:
        return ApertureTrend(int(self.axis.times[0]), round(self.axis.step)) if self.is_aperture else None

    @property
    def measured_values(self) -> Floats:
        """`values`, with NaN at the interpolated points."""
        return np.where(self.is_interpolated[:, None], np.nan, self.values)

    def rewind_starts(self, starts: Ints) -> Ints:
        """Move each start back to just after a measured point, as an interpolated one reveals the next."""
        allowed = np.flatnonzero(np.append(True, ~self.is_interpolated))
        return allowed[np.searchsorted(allowed, starts, side="right") - 1]

    def build_holdout(self, train_count: int, starts: Ints, horizon: int) -> Holdout:
        starts = np.unique(self.rewind_starts(starts))
        train_count = int(self.rewind_starts(np.array(train_count)))
        return Holdout(self.values, train_count, starts, horizon, self.inputs, self.is_interpolated)


@dataclass(frozen=True)
class TrainedModel:
    """A model with facts about its data and its test. The field names are keys of the saved metadata."""

    model: SeriesModel
    names: tuple[str, ...]
    step: float | None
    """None if the data had no numeric time."""
    is_aperture: bool
    horizon: int
    valid_points: float
    input_names: Sequence[str] = ()

    def to_saved(self) -> SavedModel:
        metadata = {name: value for name, value in vars(self).items() if name != "model"}
        framing = asdict(self.model.framing)
        if not self.input_names:  # Keeps the format of models without inputs unchanged.
            del metadata["input_names"], framing["feedback"]
        metadata |= {"settings": dump_stored_settings(self.model.network.settings), "framing": framing}
        return SavedModel("series", metadata, self.model.to_arrays())

    @classmethod
    def from_saved(cls, saved: SavedModel) -> Self:
        if saved.task != "series":
            raise InputError(f"saved_model must be a model of the task 'series'; got one of '{saved.task}'.")
        metadata = dict(saved.metadata)
        settings = parse_network_settings(metadata.pop("settings"))
        framing = TypeAdapter(Framing).validate_python(metadata.pop("framing"))
        model = SeriesModel.from_arrays(settings, framing, dict(saved.arrays))
        return cls(model, tuple(metadata.pop("names")), **metadata)


def restore_model(saved: SavedModel) -> SeriesModel:
    return TrainedModel.from_saved(saved).model


@dataclass(frozen=True)
class SeriesInputs:
    series: Series
    trained: TrainedModel | None
    files: tuple[Path, ...]


def load_inputs(config: SeriesConfig, in_memory: InMemory, jobs: int) -> SeriesInputs:
    trained, model_files = load_saved_model(config.saved_model, in_memory, TrainedModel.from_saved)
    if trained:
        series = _read_series_for_model(config.data, in_memory, trained)
    else:
        series = _truncate_series(read_series(config.data, in_memory), config.data.until)
    return SeriesInputs(series, trained, (*series.files, *model_files))


def read_series(data: SeriesData, in_memory: InMemory) -> Series:
    if data.system:
        simulate, names = _SYSTEMS[data.system]
        series = _read_table(data, pd.DataFrame(simulate(data.points, data.start), columns=names))
    elif data.seed is not None or _is_aperture_data(data, in_memory):
        series = _read_da_curve(data, data.get_input(in_memory))
    elif data.step:
        raise InputError("data.step applies only to a DA curve; this is a plain table with one row per step.")
    else:
        series = _read_table(data, data.get_input(in_memory))
    point_count, column_count = series.values.shape
    if point_count < 2:
        raise InputError(f"A series needs at least 2 rows without missing values; got {point_count}.")
    if point_count > MAX_POINTS:
        raise InputError(f"The series has {point_count:,} points; subsample or cut it to {MAX_POINTS:,}.")
    if column_count > MAX_SERIES_COLUMNS:
        raise InputError(
            f"The series has {column_count:,} columns; the limit is {MAX_SERIES_COLUMNS}. "
            "Select some with data.columns, or compress them with `dacli reduce`."
        )
    if (magnitude := max(np.abs(series.values).max(), np.abs(series.inputs).max(initial=0))) > MAX_MAGNITUDE:
        raise InputError(f"The series contains {magnitude:.3g}; the limit is {MAX_MAGNITUDE:g}. Rescale it.")
    return series


def _truncate_series(series: Series, until: float | None) -> Series:
    if until is None:
        return series
    axis = series.axis
    point_count = axis.count_points_until(until)
    if not 2 <= point_count <= len(series.values):
        raise InputError(
            f"data.until is {until:,.10g}, but the series runs from {axis.format_time(0)} to "
            f"{axis.format_time(-1)}. To go past its end, train first and then use `dacli predict --model`."
        )
    arrays = {name: getattr(series, name)[:point_count] for name in ("values", "inputs", "is_interpolated")}
    return replace(series, axis=axis.resize(point_count), **arrays)


def _read_series_for_model(data: SeriesData, in_memory: InMemory, trained: TrainedModel) -> Series:
    """Read the series with the columns and the step of `trained`."""
    if trained.is_aperture and trained.step and not data.step:
        data = data.model_copy(update={"step": round(trained.step)})
    if data.inputs and list(data.inputs) != list(trained.input_names):
        raise InputError(f"A saved model keeps its inputs, {list(trained.input_names)}. Omit data.inputs.")
    series = read_series(data.model_copy(update={"until": None, "inputs": trained.input_names}), in_memory)
    step = series.axis.native_step
    if trained.step and step and not math.isclose(step, trained.step, rel_tol=0.02):
        raise InputError(
            f"The model was trained with a step of {trained.step:,.6g}, but '{series.axis.name}' has a step "
            f"of {step:,.6g}. Set data.resample to the model's step, or train a new model."
        )
    files = series.files or (Path(data.system or "The series"),)  # The name in errors.
    samples = Samples(series.values, series.source_names, series.values.shape[1:], pd.DataFrame(), files)
    samples = select_features(samples, trained.names, trained.model.known_range.edges.shape[1:], "the model")
    return replace(series, values=samples.values, source_names=samples.names)


def _is_aperture_data(data: SeriesData, in_memory: InMemory) -> bool:
    if "data.path" not in in_memory:
        return not data.columns and is_aperture_file(expand_paths(data.paths)[0])
    source = data.get_input(in_memory)
    if isinstance(source, pd.DataFrame):
        return not data.columns and all(find_column(source, name) for name in ("turn", "da"))
    return isinstance(source, Study)


def _read_da_curve(data: SeriesData, source: Any) -> Series:
    if data.inputs or data.resample:
        raise InputError("data.inputs and data.resample apply only to a plain table; this is DA data.")
    if len(data.columns) > 1:
        raise InputError(f"data.columns must name one DA estimate; got {format_list(data.columns)}.")
    column = data.columns[0] if data.columns else None
    study = read_study(source, column=column, average=data.average, select=data.select)
    if study.keys:
        raise InputError(f"The data scans {format_list(study.keys)}. Select one point with data.select.")
    curve = _select_curve(estimate_curves(study, data.average), data.seed)
    until = curve.max_turn if data.until is None else int(np.clip(data.until, 1, curve.max_turn))
    grid = choose_grid([curve], data.step, until)
    turns = grid.turns[(grid.turns >= curve.turns[0]) & (grid.turns % grid.step == 0)]
    da, axis = curve.get_da(turns)[:, None], TimeAxis("turn", pd.Index(turns))
    return Series(da, axis, np.zeros(len(da), bool), da[:, :0], (), ("da",), study.files, True, study.notes)


def _select_curve(curves: list[Curve], seed: float | str | None) -> Curve:
    names = [curve.seed for curve in curves]
    if seed is None and len(curves) > 1:
        raise InputError(
            f"The data has {len(curves)} seeds ({format_list(names)}). "
            "Select one with data.seed, or train on several with `task: forecast`."
        )
    if seed is not None and normalize_seed(seed) not in names:
        raise InputError(f"data.seed is {seed}, but the data's seeds are {format_list(names)}.")
    return curves[0 if seed is None else names.index(normalize_seed(seed))]


def _read_table(data: SeriesData, source: Any) -> Series:
    excluded = [*data.labels, *data.inputs, *([data.time] if data.time else [])]
    samples = read_samples(source, data.columns, excluded)
    source_name = samples.files[0].name if samples.files else "The table"
    table, labels = pd.DataFrame(samples.values, columns=list(samples.names) or None), samples.labels
    if table.notna().any(axis=None):
        table = table.dropna(axis="columns", how="all")
    inputs = table[[]]
    if data.inputs:
        input_samples = split_table(labels, data.inputs, (), samples.files)
        inputs, labels = pd.DataFrame(input_samples.values, columns=input_samples.names), input_samples.labels
    axis = TimeAxis.from_point_count(len(table))
    rows: Ints = np.arange(len(table))
    candidates = table if not data.columns and table.shape[1] > 1 else table[[]]
    if data.time is not False and (times := find_time_column(labels, candidates, data.time)) is not None:
        axis, rows = build_time_axis(_parse_time_units(times), source_name, is_uniform=not data.resample)
        table = table.drop(columns=times.name, errors="ignore")
        labels = labels.drop(columns=times.name, errors="ignore")

    names = tuple(table.columns) if samples.names else ()
    table.columns = _get_column_names(names, table.shape[1])
    series = _build_series(data, axis, table.join(inputs).iloc[rows], tuple(inputs.columns), source_name)
    notes = list(series.notes)
    if axis.times.dtype.kind == "O":
        finding = f"'{axis.name}' holds neither numbers nor unambiguous dates, such as 2026-03-01 22:00:00"
        notes.append(f"{finding}. So the rows keep their order, and their steps are assumed to be equal.")
    numeric_labels = [name for name in labels.select_dtypes("number") if name not in data.labels]
    if numeric_labels and not data.columns:
        fix = "Choose the columns with --set 'data.columns=[NAME, ...]'"
        notes.append(f"Not forecast, as they look like labels: {format_list(numeric_labels)}. {fix}")
    return replace(series, source_names=names, files=samples.files, notes=notes)


def _parse_time_units(times: pd.Series) -> pd.Series:
    """Convert cells such as `1.5 s` to numbers, and move their unit to the name. Mixed units give seconds."""
    if times.dtype.kind != "O":
        return times
    cells = times.astype("string").str.extract(_NUMBER_WITH_UNIT)
    numbers, units = cells[0].astype(float), set(cells[1].dropna())
    if len(units) > 1 and units <= SECONDS_PER_UNIT.keys():
        numbers, units = numbers * cells[1].map(SECONDS_PER_UNIT), {"s"}
    if len(units) != 1 or numbers.count() <= len(times) / 2:
        return times
    return numbers.rename(f"{split_unit(times.name)[0]} [{units.pop()}]")


def _build_series(
    data: SeriesData, axis: TimeAxis, table: pd.DataFrame, input_names: tuple[str, ...], source_name: str
) -> Series:
    """Resample `table` on request, and trim its incomplete ends. Its last columns are the inputs."""
    column_count, notes = table.shape[1] - len(input_names), []
    if data.resample:
        axis, table = axis.resample_rows(table, None if data.resample is True else data.resample)
    is_missing = table.iloc[:, :column_count].isna().any(axis=1).to_numpy()
    if data.resample:
        table = table.interpolate(limit_area="inside")
    has_inputs = table.iloc[:, column_count:].notna().all(axis=1).to_numpy()
    complete_indices = np.flatnonzero(has_inputs & ~is_missing)
    if not len(complete_indices):
        raise InputError(f"{source_name} has no row without missing values, but a forecast needs a past.")
    span = slice(complete_indices[0], complete_indices[-1] + 1)
    input_span = slice(span.start, np.flatnonzero(has_inputs)[-1] + 1) if input_names else span
    if dropped_count := len(table) - (input_span.stop - input_span.start):
        notes.append(f"Left out {dropped_count:,} rows with missing values at the ends.")
    values, inputs = table.iloc[span, :column_count], table.iloc[input_span, column_count:]
    for part in (values, inputs):
        if len(missing_cells := np.argwhere(part.isna())):
            row, column = missing_cells[0]
            raise InputError(
                f"{source_name}: '{part.columns[column]}' has no value in data row {part.index[row] + 1}. "
                "A network needs one at every step: set data.resample=true, or exclude the column."
            )
    if data.resample:
        notes.append(f"Resampled: {is_missing[span].sum():,} of {len(values):,} points are interpolated.")
    axis = TimeAxis(axis.name, axis.times[span])
    return Series(values.to_numpy(), axis, is_missing[span], inputs.to_numpy(float), input_names, notes=notes)
