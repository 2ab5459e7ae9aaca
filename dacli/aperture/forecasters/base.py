"""The forecaster interface, and a fitted model that can be saved."""

import pkgutil
import zlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from dacli.aperture.curves import Curve
from dacli.aperture.forecasters.settings import ModelSettings
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import Posterior, concatenate_posteriors
from dacli.arrays import Arrays, Floats, Ints
from dacli.errors import InputError
from dacli.esn.settings import NetworkSettings, dump_stored_settings
from dacli.formatting import format_list
from dacli.serialization import SavedModel

DRAW_COUNT = 2000
"""The joint draws of a forecast. They resolve a probability of about 1%."""

type FoldIndices = Sequence[tuple[Ints, Ints]]
"""For each fold, the indices of the training curves and of the validation curves."""


def check_failures(forecast: Posterior, kind: str, seed_count: int) -> None:
    """Raise `InputError` if over half of the seeds failed, since the rest would give a biased result."""
    if 2 * len(forecast.failures) > seed_count:
        reasons = format_list([f"{seed} ({reason})" for seed, reason in forecast.failures.items()], 2)
        fix = " ".join(forecast.notes) or "Use the default model, or train on more seeds."
        raise InputError(
            f"The {kind} model failed on {len(forecast.failures)} of {seed_count} seeds, "
            f"so there is no result: seed {reasons}. {fix}"
        )


def create_seed_rng(random_state: int, seed: str, stream: int = 0) -> np.random.Generator:
    """Return a generator keyed by the name `seed`, so that its draws do not depend on the other seeds."""
    return np.random.default_rng([random_state, stream, zlib.crc32(seed.encode())])


class Forecaster[SettingsT](ABC):
    """A fitted forecaster."""

    training: tuple[Curve, ...]
    """Every subclass defines it: the curves that new seeds are compared with, or () for none."""

    @classmethod
    @abstractmethod
    def fit(cls, settings: SettingsT, training: Sequence[Curve], grid: Grid, random_state: int) -> Self: ...

    @classmethod
    @abstractmethod
    def from_arrays(cls, settings: SettingsT, arrays: Arrays) -> Self: ...

    @abstractmethod
    def to_arrays(self) -> Arrays: ...

    @abstractmethod
    def forecast(self, observed: Sequence[Curve], grid: Grid) -> Posterior:
        """Continue each curve from its last tracked turn. Its `da` is NaN at the tracked turns."""

    @property
    def learning_curves(self) -> Mapping[str, Floats]:
        """Each loss against the epoch, for a model that is trained in epochs."""
        return {}

    @classmethod
    def get_batch_key(cls, settings: SettingsT) -> Hashable:
        """Return a key that is equal for the settings that `forecast_folds` takes in one call."""
        return cls.__name__

    @classmethod
    def forecast_folds(
        cls,
        variants: Sequence[SettingsT],
        curves: Sequence[Curve],
        folds: FoldIndices,
        observe: int,
        grid: Grid,
        random_state: int,
    ) -> Iterator[Posterior]:
        """For each variant, yield the point forecasts of all folds' validation curves from turn `observe`."""
        for settings in variants:
            forecasts = []
            for training, validation in folds:
                model = cls.fit(settings, [curves[index] for index in training], grid, random_state)
                forecasts.append(model.forecast([curves[i].until(observe) for i in validation], grid))
            yield concatenate_posteriors(forecasts)


def get_forecaster_class(settings: ModelSettings) -> type[Forecaster[Any]]:
    """Import the forecaster of `settings`. The import is lazy, since some forecasters load SciPy."""
    path = "network:NetworkForecaster" if isinstance(settings, NetworkSettings) else settings.FORECASTER
    forecaster_class: type[Forecaster[Any]] = pkgutil.resolve_name(f"dacli.aperture.forecasters.{path}")
    return forecaster_class


@dataclass(frozen=True)
class Model:
    """A fitted forecaster with its settings, its training grid and, if known, its DA definition."""

    settings: ModelSettings
    forecaster: Forecaster[Any]
    grid: Grid
    definition: str | None

    def check_definition(self, definition: str | None) -> None:
        if self.definition and definition and definition != self.definition:
            raise InputError(
                f"The model was trained on the DA definition '{self.definition}', but the data has "
                f"'{definition}'. Select the same one with `data.average` or `data.column`, or retrain."
            )

    def to_saved(self) -> SavedModel:
        settings = dump_stored_settings(self.settings)
        metadata = {"settings": settings, **asdict(self.grid), "definition": self.definition}
        return SavedModel("forecast", metadata, self.forecaster.to_arrays())

    @classmethod
    def from_saved(cls, saved: SavedModel) -> Model:
        if saved.task != "forecast":
            raise InputError(f"Expected a forecaster of dynamic aperture; got a '{saved.task}' model.")
        metadata, stored_settings = saved.metadata, saved.metadata["settings"]
        if stored_settings["kind"] == "scaling-law" and "points" not in stored_settings:
            # Laws saved before `points` existed were fitted on the grid, with a free N₀.
            stored_settings = stored_settings | {"points": "grid", "least_n0": 0}
        settings: ModelSettings = TypeAdapter(ModelSettings).validate_python(stored_settings)
        forecaster = get_forecaster_class(settings).from_arrays(settings, dict(saved.arrays))
        return cls(settings, forecaster, Grid(metadata["step"], metadata["until"]), metadata["definition"])


def fit_model(
    settings: ModelSettings,
    training: Sequence[Curve],
    grid: Grid,
    random_state: int = 0,
    definition: str | None = None,
) -> Model:
    """Fit the forecaster of `settings` to the `training` curves, truncated at `grid.until`."""
    truncated = [curve.until(grid.until) for curve in training]
    forecaster = get_forecaster_class(settings).fit(settings, truncated, grid, random_state)
    return Model(settings, forecaster, grid, definition)
