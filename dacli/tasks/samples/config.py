"""The configs of the tasks on samples: reduce, cluster, surrogate and apply."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from dacli.config.base import Source, SpecPath, TaskConfig
from dacli.settings import Settings
from dacli.unsupervised import settings as methods

Background = Annotated[float | Literal["border"] | SpecPath, Field(union_mode="left_to_right")]
Region = tuple[NonNegativeInt, PositiveInt, NonNegativeInt, PositiveInt]
_CLEANING_FLAGS = tuple(f"data.clean.{key}" for key in ("background", "hot_pixels", "roi", "binning"))
_SHARED_FLAGS = ("scale", "data.array", *_CLEANING_FLAGS)


class CleaningSettings(Settings):
    """The cleaning steps for camera frames. A saved model applies the same steps to new frames."""

    roi: Region | None = None
    """The region to keep, in pixels: [top, bottom, left, right], or the text TOP:BOTTOM,LEFT:RIGHT."""
    background: Background | None = None
    """What to subtract: a number, `border` for each frame's border level, or a path to dark frames."""
    background_array: str | None = None
    """The name of the dark frames' array. Without `background`, it is read from the data's file."""
    hot_pixels: bool = False
    """Replace each pixel that is far above its neighbours by their median."""
    binning: int = Field(1, ge=1)
    """Sum blocks of N × N pixels."""

    @field_validator("roi", mode="before")
    @classmethod
    def _parse_region(cls, roi: Any) -> Any:
        if not isinstance(roi, str):
            return roi
        if not re.fullmatch(r"\d+[:,]\d+, ?\d+[:,]\d+", roi):
            raise ValueError(f"expected TOP:BOTTOM,LEFT:RIGHT, such as 100:400,250:600; got '{roi}'")
        return re.findall(r"\d+", roi)


class SampleSource(Source):
    """A table with one row per sample, a stack of profiles or frames, or a directory of frames."""

    columns: tuple[str, ...] = ()
    """The features, by name or as patterns such as `bin*`. Default: every column that is not a label."""
    labels: tuple[str, ...] = ()
    """Columns to copy to the outputs and exclude from the fit, besides those detected, such as `frame`."""
    array: str | None = None
    """The name of the stack, in an .npz, HDF5 or MATLAB file that has several."""
    shape: tuple[PositiveInt, ...] | None = Field(None, min_length=1, max_length=2)
    """The shape of one sample, if the file is ambiguous: [height, width] or [bins]."""
    missing: Literal["skip", "fill"] = "skip"
    """Skip a row that has missing values, or fill them from its nearest neighbours."""


class FrameSource(SampleSource):
    """A table with one row per sample, a stack of profiles or frames, or a directory of frames."""

    clean: CleaningSettings | None = None
    """The cleaning steps for camera frames. Default: none, or those of the saved model."""


class SamplesConfig(TaskConfig):
    data: FrameSource
    """The training rows."""
    scale: methods.Scale = "auto"
    """`standard` scales each column to unit variance; `auto` too, but a profile's bins share one scale."""


class ReduceConfig(SamplesConfig):
    """Compress each row of a table, or each profile or image of a stack, to a few components."""

    flags = ("model.method", "model.components", "model.variance", *_SHARED_FLAGS)

    task: Literal["reduce"] = "reduce"
    """The task to run."""
    model: methods.ReductionChoice = methods.Pca()
    """The reduction: `method` is pca, ica, nmf or autoencoder."""


class ClusterConfig(SamplesConfig):
    """Group the rows of a table, or the profiles or images of a stack."""

    flags = ("model.method", "model.clusters", "model.radius", "reduce.components", *_SHARED_FLAGS)
    flag_help: ClassVar = {"reduce.components": "First reduce each sample to this many principal components."}

    task: Literal["cluster"] = "cluster"
    """The task to run."""
    reduce: methods.ReductionChoice | None = None
    """A reduction to apply first, as the `model` of `task: reduce`. Default: none."""
    model: methods.ClusteringChoice = methods.Kmeans()
    """The clustering: `method` is kmeans or dbscan."""


class SurrogateConfig(SamplesConfig):
    """Learn outputs from inputs through a compression of each, and score it on held-out pairs."""

    task: Literal["surrogate"] = "surrogate"
    """The task to run."""
    data: FrameSource
    """The inputs."""
    outputs: FrameSource
    """The outputs, paired with the inputs by an index column that both have, or else row by row."""
    unpaired_inputs: FrameSource | None = None
    """Additional inputs without an output, used only to fit the compression."""
    unpaired_outputs: FrameSource | None = None
    """Additional outputs without an input, used only to fit the compression."""
    compress_inputs: methods.CompressionChoice | None = None
    """As the `model` of `task: reduce`, or `method: none`. Default: none for up to 12 columns, else PCA."""
    compress_outputs: methods.CompressionChoice | None = None
    """As `compress_inputs`, for the outputs."""
    model: methods.RegressionChoice | None = None
    """The regression: `kind` is gaussian-process (the default, up to 5000 pairs), mlp or ridge."""
    test: float = Field(0.2, gt=0, le=0.9)
    """The fraction of the pairs that is held out at random for the score."""
    split_state: int | None = Field(None, ge=0, lt=2**32)
    """The random state that selects the held-out pairs. Default: `random_state`."""


class ApplyConfig(TaskConfig):
    """Apply a saved reducer, clustering or surrogate to new rows."""

    flags = ("inverse",)

    task: Literal["apply"] = "apply"
    """The task to run."""
    data: FrameSource
    """The new rows. Their columns are matched to the model's by name."""
    saved_model: SpecPath | None
    """The run directory, or its model.npz."""
    inverse: bool = False
    """Decode latent vectors with a reducer, or recover inputs from outputs with a surrogate."""
    already_clean: bool = False
    """Skip the model's cleaning steps, for example for frames that a model has generated."""
