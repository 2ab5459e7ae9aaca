"""The config of the task `anomalies`."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from dacli.config.base import Source, SpecPath, TaskConfig
from dacli.limits import MIN_KICK_TURNS
from dacli.settings import set_default_tag
from dacli.tasks.samples.config import SampleSource
from dacli.unsupervised.settings import Detector

Role = Literal["bpm", "turn", "plane", "bunch", "x", "y", "value", "time"]
Tune = Annotated[float, Field(gt=0)]


class KickSource(Source):
    turns: str | None = None
    """Turn range to read, as "A:B": zero-based, B excluded. Either bound may be omitted."""
    columns: dict[Role, str] = {}  # noqa: RUF012 (pydantic copies it)
    """The file's column or array name for any of bpm, turn, plane, bunch, x, y, value and time."""
    monitors: Literal["columns", "rows"] | None = None
    """The monitor axis of a table or array that has no monitor names."""
    plane: Literal["X", "Y"] | None = None
    """The plane of a file that states none, or the plane to keep of a file that has both."""
    doros: Literal["oscillations", "positions"] | None = None
    """The data set to read from a DOROS file. Default: oscillations, if the file has any."""
    kind: Literal["auto", "kick", "orbit"] = "auto"
    """Turn-by-turn data (`kick`), a slow archive (`orbit`), either (`auto`), or any table (`features`)."""

    @field_validator("plane", mode="before")
    @classmethod
    def _normalize_plane(cls, plane: Any) -> Any:
        return {"H": "X", "V": "Y"}.get(plane.upper(), plane.upper()) if isinstance(plane, str) else plane

    @field_validator("turns", mode="before")
    @classmethod
    def _normalize_turns(cls, turns: Any) -> str | None:
        if turns is None:
            return None
        text = ":".join(map(str, turns)) if isinstance(turns, list | tuple) else str(turns)
        if not (match := re.fullmatch(r"\s*(\d{0,15})\s*:\s*(\d{0,15})\s*", text)):
            raise ValueError('expected "START:STOP" with STOP excluded, such as "100:2000"')
        start, stop = match.groups()
        if stop and int(stop) - int(start or 0) < MIN_KICK_TURNS:
            raise ValueError(f"the range must span at least {MIN_KICK_TURNS} turns")
        return f"{start}:{stop}"

    @property
    def turn_range(self) -> slice | None:
        if not self.turns:
            return None
        return slice(*(int(bound) if bound else None for bound in self.turns.split(":")))


class FeatureSource(SampleSource):
    kind: Literal["features"] = "features"
    """Turn-by-turn data (`kick`), a slow archive (`orbit`), either (`auto`), or any table (`features`)."""


class AnomaliesConfig(TaskConfig):
    """Find faulty beam position monitors, or the outliers of any table of features."""

    flags = (
        "model.method",
        "model.contamination",
        "model.threshold",
        "data.kind",
        "data.turns",
        "optics",
        "tunes",
        "known_bad",
        "labels",
        "data.plane",
        "write_clean",
    )

    task: Literal["anomalies"] = "anomalies"
    """The task to run."""
    data: Annotated[KickSource | FeatureSource, Field(discriminator="kind"), set_default_tag("kind", "auto")]
    """The input data."""
    model: Detector = Detector()
    """The outlier detector and its threshold."""
    optics: SpecPath | None = None
    """A MAD-X twiss file. Enables the tests for gain, polarity, turn offsets and swapped cables."""
    tunes: tuple[Tune, Tune] | None = None
    """The approximate tunes as QX,QY, for a kick whose strongest line is not the betatron line."""
    known_bad: SpecPath | None = None
    """A file of monitors to always flag: one name per line with an optional plane, or an omc3 list."""
    labels: SpecPath | None = None
    """Ground truth to score the run against: columns bpm and label; optionally file, bunch and plane."""
    write_clean: bool = False
    """Also write each kick to clean/, in its original format, with faulty channels repaired or set to NaN."""

    @field_validator("data", mode="before")
    @classmethod
    def _rename_kicks(cls, data: Any) -> Any:
        """Stored specs have `kind: kicks`, which covers archives too."""
        return data | {"kind": "auto"} if isinstance(data, dict) and data.get("kind") == "kicks" else data

    @field_validator("tunes", mode="before")
    @classmethod
    def _split_tunes(cls, tunes: Any) -> Any:
        return tunes.strip("[] ").split(",") if isinstance(tunes, str) else tunes
