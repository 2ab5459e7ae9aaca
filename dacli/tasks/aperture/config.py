"""The configs of the dynamic aperture tasks: curves, predict, plan and forecast."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from dacli.aperture.definitions import Amplitudes, Angles, Average, count_angles
from dacli.aperture.forecasters.settings import EnsembleSettings, ModelSettings, SplitSettings
from dacli.aperture.planning.settings import PlanSettings
from dacli.config.base import InMemory, Source, SpecPath, TaskConfig
from dacli.errors import InputError
from dacli.limits import MAX_PARTICLES, MAX_TURNS
from dacli.settings import Settings

if TYPE_CHECKING:
    from dacli.aperture.grid import Grid
    from dacli.aperture.study import Study

_CurveRole = Literal["seed", "turn", "da", "turn_max"]
_ParticleRole = Literal["angle", "amplitude", "turns", "x_norm", "y_norm", "state", "lost", "particle_id"]

PLAN_FLAGS = ("budget", "goal", "above", "job_width")
REPORT_FLAGS = ("band", "revolution", "beam_size")


class ApertureData(Source):
    """DA against turns, or the survival data to compute it from."""

    column: str | None = None
    """The DA column, if the files have several. Default: `da`, or SixDeskDB's `dastrap`."""
    average: Average = "mean"
    """How survival data is averaged over angles."""
    select: dict[str, int | float | str | list[int | float | str]] = Field(default_factory=dict)
    """The values or lists of values to keep of each label, as in {tunex: 62.31, seed: [1, 2]}."""
    columns: dict[Literal[_CurveRole, _ParticleRole], str] = Field(default_factory=dict)
    """Maps dacli's column names to those of the files, as in {turn: N, da: aperture}."""
    by: list[str] = Field(default_factory=list)
    """The scan keys, separated by commas, as in qx,qy. Default: the settings that vary."""
    step: int | None = Field(None, ge=1, le=MAX_TURNS)
    """Turns between points. Default: the data's spacing if regular, or a round step for up to 1000 points."""
    until: int | None = Field(None, ge=1, le=MAX_TURNS)
    """The last turn. Default: the last tracked turn; ten times that to predict a complete study."""

    @field_validator("by", mode="before")
    @classmethod
    def _split_scan_keys(cls, keys: Any) -> Any:
        return [key.strip() for key in keys.split(",") if key.strip()] if isinstance(keys, str) else keys

    def load_study(self, in_memory: InMemory, tracked_turns: int | None = None) -> Study:
        from dacli.readers.aperture.study import read_study

        options = self.model_dump(include={"column", "average", "select", "columns", "by"})
        return read_study(self.get_input(in_memory), **options, tracked_turns=tracked_turns)

    def replace_grid(self, grid: Grid) -> Self:
        return self.model_copy(update={"step": grid.step, "until": grid.until})


class BandKey(Settings):
    band: float = Field(0.9, gt=0, lt=1)
    """The nominal pointwise coverage of the uncertainty bands, between 0 and 1."""


class ReportKeys(BandKey):
    """The keys that control the intervals, the specification check and the beam losses of a study."""

    above: float | None = Field(None, ge=0)
    """The required DA, in the data's unit. It is checked on the lowest ray, or else on the lowest seed."""
    revolution: float | None = Field(None, gt=0)
    """The revolution frequency in Hz. Enables the beam losses and the lifetime."""
    beam_size: float | None = Field(None, gt=0)
    """The beam's rms size for the losses, in the data's unit. Default: 1 σ."""
    beam_dimensions: Literal[2, 4] = 2
    """2 for a beam that is Gaussian in the two amplitudes, or 4 for all transverse coordinates."""


class CurvesConfig(ReportKeys, TaskConfig):
    """Read DA or survival data, summarise it, and write its curves as a table and as plots."""

    flags = ("data.until", "data.step", "data.by", "above", *REPORT_FLAGS)

    task: Literal["curves"] = "curves"
    """The task to run."""
    data: ApertureData
    """The data to read."""


class PredictConfig(ReportKeys, TaskConfig):
    """Complete a study whose seeds or particles were tracked only part of the way."""

    flags = ("saved_model", "data.until", "data.step", "data.by", "above", *REPORT_FLAGS)

    task: Literal["predict"] = "predict"
    """The task to run."""
    data: ApertureData
    """The study. `until` defaults to the last tracked turn, or ten times that if the DA is settled there."""
    model: ModelSettings | None = None
    """A forecaster to train on the longest seeds. Default: the loss model, or for curves the ensemble."""
    saved_model: SpecPath | None = None
    """A run directory or model.npz whose model is applied, instead of training a new one."""


def check_particle_count(seed_count: int, scan: dict[str, list[float]], particles_per_seed: int) -> None:
    if (count := seed_count * math.prod(map(len, scan.values())) * particles_per_seed) > MAX_PARTICLES:
        raise InputError(
            f"The scan has {count:,} particles; the limit is {MAX_PARTICLES:,}. "
            "Use fewer seeds, working points, angles or amplitudes."
        )


_PLAN_COLUMNS = {"seed", "angle", "amplitude", "turns", "turn_max", "first", "last"}


class PlanConfig(BandKey, PlanSettings, TaskConfig):
    """Choose the particles to track next, from all results so far."""

    flags = ("until", *PLAN_FLAGS, "seeds", "angles", "amplitudes", "data.by", "band", "replay")

    task: Literal["plan"] = "plan"
    """The task to run."""
    data: ApertureData | None = None
    """The particles tracked so far. Omit it to plan the first pass."""
    until: int = Field(ge=10, le=MAX_TURNS)
    """The turn at which the DA is required."""
    seeds: int | None = Field(None, ge=1)
    """For the first pass: the number of seeds, which are named 1, 2, ... Default: 1."""
    angles: Angles | None = None
    """For the first pass: FIRST:LAST:STEP in degrees, or a number of angles inside the first quadrant."""
    amplitudes: Amplitudes | None = None
    """For the first pass: the amplitudes on each angle, as FIRST:LAST:STEP in σ, including both ends."""
    scan: dict[str, Annotated[list[float], Field(min_length=1)]] = Field(default_factory=dict)
    """For the first pass: the values of each scan key, as in {qx: [62.31, 62.32]}, in all combinations."""
    replay: bool = False
    """Replay the whole plan on a complete study, and compare it with the full scan and with a forecast."""

    @model_validator(mode="before")
    @classmethod
    def _require_until(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and "until" not in keys:
            raise ValueError("`until` is required: the turn at which to find the DA, as in --until 1e5")
        return keys

    @model_validator(mode="after")
    def _check_data_or_grid(self) -> Self:
        if self.data:
            if keys := [key for key in ("seeds", "angles", "amplitudes", "scan") if getattr(self, key)]:
                raise ValueError(f"`{keys[0]}` applies only to the first pass; omit it or `data`")
            if self.data.until or self.data.step:
                raise ValueError("a plan is for one turn: give `until`, and omit data.until and data.step")
            return self
        if self.replay:
            raise ValueError("`replay` requires the `data` of a complete study")
        if not (self.angles and self.amplitudes):
            raise ValueError(
                "give the `data` tracked so far, or `angles` and `amplitudes` for the first pass, "
                "as in --angles 11 --amplitudes 2:20:0.1"
            )
        if reserved := _PLAN_COLUMNS & set(self.scan):
            raise ValueError(f"'{min(reserved)}' is a column of the plan, so it cannot be a key of `scan`")
        check_particle_count(self.seeds or 1, self.scan, count_angles(self.angles) * self.amplitudes.count)
        return self


class ForecastConfig(BandKey, TaskConfig):
    """Train on some seeds, forecast the others from their first turns, and score against their tracking."""

    task: Literal["forecast"] = "forecast"
    """The task to run."""
    data: ApertureData
    """DA against turns, or the survival data to compute it from."""
    split: SplitSettings = SplitSettings()
    """Which seeds train and which test."""
    model: ModelSettings = EnsembleSettings()
    """The forecaster."""
