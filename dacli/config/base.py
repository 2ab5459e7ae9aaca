"""What the configs of all tasks share: paths, data sources and the `search` section."""

import operator
import os
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from dacli import examples
from dacli.formatting import format_suggestion
from dacli.limits import MAX_TRIALS
from dacli.parallel.settings import BATCH_SYSTEMS, ClusterSettings
from dacli.settings import Settings

type PathLike = str | os.PathLike[str]
type InMemory = Mapping[str, Any]
"""The objects that a Python call passes in place of files, by the dotted key of the path they replace."""


@dataclass(frozen=True)
class PathContext:
    """The validation context that relative paths are resolved in."""

    spec_directory: Path
    override_paths: Set[Path] = frozenset()
    """These are relative to the working directory instead."""


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    context = info.context
    is_from_spec = isinstance(context, PathContext) and path not in context.override_paths
    directory = context.spec_directory if context and is_from_spec else Path.cwd()
    return Path(os.path.normpath(directory / os.path.expanduser(path)))  # noqa: PTH111 (Path's raises on '~x')


SpecPath = Annotated[Path, AfterValidator(_resolve_path)]
"""A path in a spec, made absolute."""


class Source(Settings):
    """The location of a task's input."""

    source_keys: ClassVar[tuple[str, ...]] = ("path", "example")
    """Exactly one of these keys is set, unless the data is in memory."""

    path: SpecPath | tuple[SpecPath, ...] | None = None
    """A file, directory or glob, or a list of them, relative to this spec."""
    example: str | None = None
    """A shipped, simulated data set, in place of `path`."""

    @property
    def paths(self) -> tuple[Path, ...]:
        if self.example:
            return (examples.data_path(self.example),)
        return (self.path,) if isinstance(self.path, Path) else self.path or ()

    @property
    def file_name(self) -> str:
        """The name of the only path, or of the directory that holds all paths and the matches of a glob."""
        paths = self.paths or (Path(),)
        ancestors = filter(Path.exists, (paths[0], *paths[0].parents))
        return next((root.name for root in ancestors if all(path.is_relative_to(root) for path in paths)), "")

    def get_input(self, in_memory: InMemory, section: str = "data") -> Any:
        """Return the object that replaces the path of this `section` of the spec, or else `paths`."""
        return in_memory[key] if (key := f"{section}.path") in in_memory else self.paths


class Range(Settings):
    """An interval of one key."""

    model_config = ConfigDict(populate_by_name=True)

    start: float = Field(alias="from")
    """The first value."""
    to: float
    """The last value."""
    log: bool = False
    """Space the values evenly in their logarithm."""

    @model_validator(mode="after")
    def _check_log_range(self) -> Self:
        if self.log and min(self.start, self.to) <= 0:
            raise ValueError(f"`log: true` needs `from` and `to` above 0; got {self.start:g} and {self.to:g}")
        return self


class Span(Range):
    """Evenly spaced values of one key."""

    points: int = Field(ge=2, le=MAX_TRIALS)
    """The number of values."""

    @property
    def values(self) -> list[float]:
        import numpy as np

        return list(map(float, (np.geomspace if self.log else np.linspace)(self.start, self.to, self.points)))


class SearchSettings(Settings):
    grid: dict[str, Span | list[Any]] = Field(default_factory=dict, exclude_if=operator.not_)
    """For `gridsearch`: dotted spec keys, each with a list of values or `{from, to, points, log}`."""
    space: dict[str, Range | list[Any]] = Field(default_factory=dict, exclude_if=operator.not_)
    """For `optimize`: dotted spec keys, each with a range `{from, to, log}` or a list of choices."""
    trials: int = Field(100, ge=1, le=MAX_TRIALS)
    """For `optimize`: the number of trials."""
    pairs: list[tuple[str, str] | tuple[str]] | None = None
    """Only these planes (two keys) or scans (one key), with the other keys at the spec's values."""
    metric: str | None = None
    """The metric that ranks the trials. Default: the task's first metric, `mae` for forecasts."""
    folds: int = Field(4, ge=2)
    """Cross-validation folds over the training seeds or rows."""
    holdout: int | None = Field(None, ge=1)
    """Validate on the last N training seeds or rows, in place of folds."""

    @property
    def axes(self) -> Mapping[str, Range | list[Any]]:
        """The searched keys. During a search, only one of `grid` and `space` has any."""
        return {**self.grid, **self.space}

    @property
    def command(self) -> str:
        return "optimize" if self.space else "gridsearch"

    @field_validator("grid", "space")
    @classmethod
    def _resolve_axis_paths(cls, axes: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        for key, values in axes.items():
            if key.endswith(".path") and isinstance(values, list):
                axes[key] = [str(_resolve_path(Path(str(value)), info)) for value in values]
        return axes

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        if not self.axes:
            raise ValueError("give the keys to search under `space`, for optimize, or `grid`, for gridsearch")
        return self


class TaskConfig(Settings):
    flags: ClassVar[tuple[str, ...]] = ()
    """The dotted keys that the task's command takes as flags, each named after its last part."""
    flag_help: ClassVar[Mapping[str, str]] = {}
    """Help texts by dotted key, where a shared field has another meaning in this task."""

    task: str
    """The task to run."""
    name: str | None = Field(None, exclude_if=operator.not_)
    """The study's name, which heads the report and every plot. Default: the input's file or directory."""
    random_state: int = Field(0, ge=0, lt=2**32)
    """Initialises every random generator of the run. ("Seed" always means a machine configuration.)"""
    search: SearchSettings | None = None
    """The keys that `dacli optimize` or `dacli gridsearch` varies; other commands ignore it."""
    # An address is not stored with a run, since it is stale by the time of a resume.
    scheduler: str | None = Field(None, exclude_if=lambda scheduler: scheduler not in BATCH_SYSTEMS)
    """Where searches and tracking run: slurm, htcondor, the address of a Dask scheduler, or local."""
    cluster: ClusterSettings | None = Field(None, exclude_if=lambda cluster: cluster is None)
    """The batch jobs of `scheduler: slurm` or `htcondor`: `jobs`, and the arguments of dask-jobqueue."""

    @property
    def study_name(self) -> str:
        """`name`, or else that of the first input's file or directory. Empty for data in memory."""
        sources = (section for _, section in self if isinstance(section, Source))
        return self.name or next((source.file_name for source in sources), "")

    @field_validator("scheduler")
    @classmethod
    def _check_scheduler(cls, scheduler: str | None) -> str | None:
        names = (*BATCH_SYSTEMS, "local")
        if scheduler and ":" not in scheduler and scheduler not in names:
            suggestion = format_suggestion(scheduler, names)
            raise ValueError(f"{scheduler!r} is neither a known name nor an address HOST:PORT. {suggestion}")
        return scheduler
