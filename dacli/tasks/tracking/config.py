"""The config of the task `track`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from dacli.aperture.definitions import Amplitudes, Angles
from dacli.aperture.planning.settings import PlanSettings
from dacli.config.base import Source, Span, SpecPath, TaskConfig
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.limits import MAX_TRACKED_TURNS, MAX_TRIALS
from dacli.settings import Settings
from dacli.tasks.aperture.config import PLAN_FLAGS, REPORT_FLAGS, ReportKeys
from dacli.tracking.settings import FamilyErrors, LineSettings, TrimFamily

_RESERVED_COLUMNS = ("seed", "angle", "amplitude", "x_norm", "y_norm", "turns", "turn_max")
_REQUIRED_KEYS = ("until", "angles", "amplitudes")
_LINE_FLAGS = ("engine", "seeds", "slices", "save_lines", "frequency_map", "frequency_window")
_KNOB_DIGITS = 12
_BEAM_KEYS = ("emittance", "geometric_emittance", "energy", "species")
LINE_KEYS = (*_BEAM_KEYS, "dimensions", "slices", "errors", "trims", "match")
"""The keys that only Xsuite lines take, and that a resumed run cannot change."""


def _parse_range(value: Any) -> Any:
    """Return FIRST:LAST:STEP as the keys of a `Span`, and any other value unchanged."""
    if not isinstance(value, str):
        return value
    first, last, step = map(float, value.split(":")) if value.count(":") == 2 else (0, 0, 0)
    if not (step > 0 and 1 <= (interval_count := round((last - first) / step, 6)) <= MAX_TRIALS):
        raise ValueError(f"expected FIRST:LAST:STEP with 2 to {MAX_TRIALS:,} rising values; got '{value}'")
    return {"from": first, "to": first + step * int(interval_count), "points": int(interval_count) + 1}


type ScanAxis = Annotated[Span | Annotated[list[float], Field(min_length=1)], BeforeValidator(_parse_range)]


class Lines(Source):
    """Xsuite lines in JSON or Python, or MAD-X sequences: one file for each seed."""

    line: str | None = None
    """The name of the line to track, if a file contains an environment with several."""


class ErrorTables(Settings):
    tables: SpecPath
    """MAD-X error tables, one for each seed: a glob or a directory."""


def _get_errors_tag(entry: Any) -> str:
    has_tables = "tables" in entry if isinstance(entry, dict) else isinstance(entry, ErrorTables)
    return "[tables]" if has_tables else "[family]"


type ErrorsEntry = Annotated[
    Annotated[FamilyErrors, Tag("[family]")] | Annotated[ErrorTables, Tag("[tables]")],
    Discriminator(_get_errors_tag),
]


class MatchSettings(Settings):
    qx: ScanAxis | float | None = None
    """The horizontal tune, with its integer part. A list or a range, as for `knobs`, is a scan axis."""
    qy: ScanAxis | float | None = None
    """The vertical tune."""
    dqx: ScanAxis | float | None = None
    """The horizontal chromaticity, dQ/dδ."""
    dqy: ScanAxis | float | None = None
    """The vertical chromaticity."""
    vary: list[str | TrimFamily]
    """At least one for each target: a knob of the line, or a family of magnets as `{elements, order}`."""

    @property
    def targets(self) -> dict[str, float | ScanAxis]:
        return {name: value for name, value in self if name != "vary" and value is not None}

    @model_validator(mode="after")
    def _check_knob_count(self) -> Self:
        if (knob_count := len(set(self.vary))) < max(len(self.targets), len(self.vary)):
            raise ValueError(
                f"`vary` needs distinct knobs, at least one for each of {format_list(list(self.targets))}; "
                f"got {knob_count} distinct of {len(self.vary)}"
            )
        return self


class _ScanKeys(TaskConfig):
    """A separate base class, so that these keys come first in a written spec."""

    data: Lines
    """The lattice. Xsuite evaluates a line's expressions, so trust it as you would a script."""
    until: int = Field(ge=10, le=MAX_TRACKED_TURNS)
    """The turn at which to find the DA."""
    angles: Angles
    """FIRST:LAST:STEP in degrees, with both ends; or a number of angles inside the first quadrant."""
    amplitudes: Amplitudes
    """The amplitudes along each direction: FIRST:LAST:STEP in the `unit`, with both ends."""
    knobs: dict[str, ScanAxis | float] = Field(default_factory=dict)
    """Knobs of the lines, each with a value, or with a list, FIRST:LAST:STEP or `{from, to, points}` to scan.
    All combinations run."""


class TrackConfig(PlanSettings, ReportKeys, LineSettings, _ScanKeys):
    """Plan and track a lattice, until its DA is accurate to about 1%, or to a given budget."""

    flags = (*_REQUIRED_KEYS, "unit", "delta", *_BEAM_KEYS, *_LINE_FLAGS, *PLAN_FLAGS, *REPORT_FLAGS)

    task: Literal["track"] = "track"
    """The task to run."""
    batch: int | None = Field(None, ge=1)
    """Particles per batch. Default: 128 on the native engine, 16 on Xsuite, 1024 in a function."""
    frequency_map: bool = False
    """Also measure each particle's tunes and their diffusion, and draw them."""
    frequency_window: int | None = Field(None, ge=64, le=100_000)
    """The turns in each of the map's two windows. Default: up to 1000, or 8 synchrotron periods if longer."""
    delta: ScanAxis | float | None = None  # type: ignore[assignment]
    """The relative momentum offset. A list such as -0.01,0,0.01, or FIRST:LAST:STEP, is a scan that gives
    the momentum acceptance. Default: that of the closed orbit."""
    seeds: int | None = Field(None, ge=1)
    """The number of seeds to make from one line with `errors`, or for a tracking function. Default: 1."""
    errors: list[ErrorsEntry] | None = Field(None, min_length=1)
    """Multipole errors that are added to the line, by magnet family or from tables."""
    trims: dict[str, TrimFamily] | None = Field(None, exclude_if=lambda trims: not trims)
    """New knobs for `knobs` and `search.space`, by name. Each starts at 0, and trims a family of magnets."""
    match: MatchSettings | None = None
    """The tunes and chromaticities to match for each seed and working point, after the errors."""
    save_lines: bool = False
    """Write each seed at each working point as an Xsuite line, under lines/."""

    @property
    def knob_values(self) -> dict[str, list[float]]:
        """The values of each scan key: the knobs, the scanned targets of `match`, and then `delta`."""
        targets = {name: axis for name, axis in self.targets.items() if not isinstance(axis, float)}
        values = self.knobs | targets | ({} if self.delta is None else {"delta": self.delta})
        return {name: _expand_axis(axis) for name, axis in values.items() if not isinstance(axis, float)}

    @property
    def targets(self) -> dict[str, float | ScanAxis]:
        return self.match.targets if self.match else {}

    @model_validator(mode="before")
    @classmethod
    def _check_required_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and (missing := [key for key in _REQUIRED_KEYS if key not in values]):
            raise ValueError(
                f"missing {format_list(missing)}; for example, --until 1e5 --angles 11 "
                "--amplitudes 2:20:0.1. To run a spec file, use `dacli train SPEC`"
            )
        return values

    @field_validator("delta", mode="before")
    @classmethod
    def _split_deltas(cls, delta: Any) -> Any:
        if isinstance(delta, str) and ":" not in delta:
            delta = delta.strip("[] ").split(",")
        return delta[0] if isinstance(delta, list | tuple) and len(delta) == 1 else delta

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for value in [self.delta] if isinstance(self.delta, float) else _expand_axis(self.delta or []):
            if not -1 < value < 1:
                raise ValueError(f"`delta` must be between -1 and 1, as 0.01 is 1%; got {value:g}")
        if self.goal == "proof" and self.above and self.above > self.amplitudes.last:
            unit, last = self.unit_symbol, self.amplitudes.last
            raise ValueError(f"cannot prove {self.above:g} {unit}: `amplitudes` end at {last:g} {unit}")
        if self.frequency_window and not self.frequency_map:
            raise ValueError(f"`frequency_window` is {self.frequency_window}, but needs `frequency_map`")
        return self

    @model_validator(mode="after")
    def _check_knobs(self) -> Self:
        is_searched = self.search and any(key.startswith("match.") for key in self.search.axes)
        if self.match and not (self.targets or is_searched):
            raise ValueError("`match` needs at least one of qx, qy, dqx and dqy")
        for name in self.knobs:
            if name in _RESERVED_COLUMNS:
                raise ValueError(f"'{name}' is a column of the particle table, so it cannot name a knob")
            if self.match and (name in self.match.vary or isinstance(self.targets.get(name), Span | list)):
                raise ValueError(f"`knobs` cannot scan '{name}', since `match` sets it")
        return self

    def check_function_keys(self) -> None:
        """Raise an `InputError` if a key does not apply to a tracking function."""
        values = {key: getattr(self, key) for key in (*LINE_KEYS, "save_lines")} | {"line": self.data.line}
        if keys := [key for key, value in (values | {"engine": self.engine != "auto"}).items() if value]:
            raise InputError(f"`{keys[0]}` is only for Xsuite lines, and not for a tracking function.")
        if isinstance(self.delta, float):
            raise InputError("A single `delta` is only for Xsuite lines. A function takes a scan of it.")
        if self.frequency_map:
            raise InputError("`frequency_map` needs Xsuite lines: a function has no turn-by-turn data.")

    def check_line_keys(self) -> None:
        """Raise an `InputError` if a key does not apply to Xsuite lines, or is missing for them."""
        if not (self.emittance or self.geometric_emittance or self.unit == "mm"):
            raise InputError(
                "Amplitudes in σ need the normalised `emittance` in m, as in --emittance 2.5e-6, or "
                "--geometric-emittance. With --unit mm they need none."
            )
        if "delta" in self.knobs:
            raise InputError("`knobs` cannot scan 'delta', which is the momentum offset. Use --delta.")
        if self.seeds and not self.errors:
            raise InputError(f"`seeds: {self.seeds}` needs `errors`: without them, each line is one seed.")


def _expand_axis(axis: Span | list[float]) -> list[float]:
    """Return the distinct values. Those of a range lose their rounding errors, which could miss 0."""
    if isinstance(axis, Span):
        noise = 0 if axis.log else 10**-_KNOB_DIGITS * abs(axis.to - axis.start)
        axis = [float(f"{value:.{_KNOB_DIGITS}g}") if abs(value) > noise else 0.0 for value in axis.values]
    return list(dict.fromkeys(axis))
