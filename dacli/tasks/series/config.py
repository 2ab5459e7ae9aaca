"""The config of the task `series`."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool

from dacli.aperture.definitions import Average
from dacli.config.base import Source, SpecPath, TaskConfig
from dacli.esn.settings import AnyNetworkSettings, ModularSettings
from dacli.limits import MAX_POINTS, MAX_TURNS
from dacli.settings import Settings


class SeriesData(Source):
    """A table with one row per step, one seed of a DA study, or a built-in system."""

    source_keys = ("path", "example", "system")

    system: Literal["mackey-glass", "lorenz", "narma-10"] | None = None
    """A built-in series, in place of `path`."""
    points: int = Field(3000, ge=1, le=MAX_POINTS)
    """For `system`: the number of points."""
    start: int = Field(0, ge=0, lt=2**32)
    """For `system`: the random seed of the initial state, or of the input."""
    columns: tuple[str, ...] = ()
    """The columns to forecast, by name or as patterns such as `x*`. Default: all numeric ones but time."""
    inputs: tuple[str, ...] = ()
    """Columns, or patterns, that drive the network and are known in the future. They are not forecast."""
    labels: tuple[str, ...] = ()
    """Columns to exclude, in addition to detected labels such as `id` or text."""
    time: str | Literal[False] | None = None
    """The column that orders the rows, or false to keep their order. Default: detected."""
    resample: StrictBool | Annotated[float, Field(gt=0)] = False
    """Resample to this step (seconds for dates; true for the median step), and interpolate the gaps."""
    until: float | None = None
    """The last time or turn, or the last row number if time is not numeric. Default: the data's end."""
    seed: int | float | str | None = None
    """For DA data: the seed whose curve is the series."""
    step: int | None = Field(None, ge=1, le=MAX_TURNS)
    """For DA data: turns between points. Default: as for `task: forecast`."""
    average: Average = "mean"
    """For DA data: how survival data is averaged over angles."""
    select: dict[str, float | str] = Field(default_factory=dict)
    """For DA data: the column values that select one study among several."""


class SeriesSplit(Settings):
    train: int | None = Field(None, ge=1, le=MAX_POINTS)
    """The number of training points, from the start. Default: all before `test`, or else four fifths."""
    test: int | None = Field(None, ge=1, le=MAX_POINTS)
    """The number of test points, at the end. Default: all after `train`."""
    horizon: int | None = Field(None, ge=1, le=MAX_POINTS)
    """Points in each scored forecast. Default: half the test part, and at most 100."""


class SeriesConfig(TaskConfig):
    """Train on the start of one series and generate the rest."""

    task: Literal["series"] = "series"
    """The task to run."""
    data: SeriesData
    """The series."""
    split: SeriesSplit = SeriesSplit()
    """The training and test parts, and the horizon of the scores."""
    model: AnyNetworkSettings = ModularSettings()
    """The network: modular, minimal or long-short."""
    tune: bool = True
    """Fit the unset leaks, radius, scalings, dropped states and ridge to the training part."""
    differences: bool | None = None
    """Learn first differences, which suits a trend. Default: whichever validates better."""
    feedback: bool | None = None
    """With `data.inputs`: also feed the network the series' past. Default: whichever validates better."""
    detrend: bool = True
    """For a DA curve: learn its deviation from the scaling law, and never let the forecast rise."""
    saved_model: SpecPath | None = None
    """Continue the series to `data.until` with this run's model, without training."""
