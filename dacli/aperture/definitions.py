"""The definitions of the DA, and the polar grid that it is measured on.

Configs import this module for `--help`, so it must not import numpy at module level.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from dacli.settings import Settings

if TYPE_CHECKING:
    from dacli.arrays import Floats

Average = Literal["mean", "phase-space", "minimum"]

_DESCRIPTIONS = {
    "mean": "mean over angles",
    "phase-space": "phase-space average",
    "minimum": "minimum over angles",
    None: "as tabulated",
}


class _Range(Settings):
    """Evenly spaced values, including both ends. Also accepted as FIRST:LAST:STEP."""

    first: float
    last: float
    step: float

    @property
    def count(self) -> int:
        return int(round((self.last - self.first) / self.step, 6)) + 1

    @property
    def values(self) -> Floats:
        import numpy as np

        return np.round(self.first + self.step * np.arange(self.count), 9)

    @model_validator(mode="before")
    @classmethod
    def _parse_range(cls, value: Any) -> Any:
        if isinstance(value, dict | _Range):
            return value
        parts = value.split(":") if isinstance(value, str) else value
        if not isinstance(parts, list | tuple) or len(parts) != 3:
            raise ValueError('expected FIRST:LAST:STEP, such as "2:20:0.5"')
        return dict(zip(("first", "last", "step"), parts, strict=True))


class Amplitudes(_Range):
    """The initial amplitudes along each angle."""

    first: float = Field(gt=0, le=1e6)
    """The smallest amplitude."""
    last: float = Field(gt=0, le=1e6)
    """The largest amplitude."""
    step: float = Field(ge=1e-6)
    """The spacing of the amplitudes."""

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if self.count < 2:
            minimum = self.first + self.step
            raise ValueError(f"`last` must be at least `first` + `step`, {minimum:g}; got {self.last:g}")
        return self


class AngleRange(_Range):
    """Directions in the x-y plane."""

    first: float = Field(ge=-360, le=360)
    """The first angle, in degrees from the positive x axis."""
    last: float = Field(ge=-360, le=360)
    """The last angle."""
    step: float = Field(ge=0.01, le=180)
    """The spacing of the angles."""

    @model_validator(mode="after")
    def _check_span(self) -> Self:
        if not 0 <= self.last - self.first <= 360:
            raise ValueError(f"`last` must be 0 to 360° above `first`, {self.first:g}; got {self.last:g}")
        return self


def _get_angles_tag(value: Any) -> str:
    return "[range]" if isinstance(value, dict | list | tuple | _Range) or ":" in str(value) else "[count]"


type Angles = Annotated[
    Annotated[int, Field(ge=1), Tag("[count]")] | Annotated[AngleRange, Tag("[range]")],
    Discriminator(_get_angles_tag),
]


def count_angles(angles: Angles) -> int:
    return angles if isinstance(angles, int) else angles.count


def expand_angles(angles: Angles) -> Floats:
    return make_even_angles(angles) if isinstance(angles, int) else angles.values


def make_even_angles(count: int) -> Floats:
    """Return `count` evenly spaced angles strictly inside the first quadrant, in degrees."""
    import numpy as np

    return 90 * np.arange(1, count + 1) / (count + 1)


@dataclass(frozen=True)
class Quantity:
    """The definition and unit of a DA value, for verdicts, axis labels and table titles."""

    definition: str | None = None
    unit: str = "σ"

    @property
    def name(self) -> str:
        """For example "DA (mean over angles)"."""
        return f"DA ({_DESCRIPTIONS.get(self.definition, self.definition)})"

    @property
    def axis_label(self) -> str:
        return f"{self.name} [{self.unit}]"

    def format_title(self, turn: int | None) -> str:
        """Return a title such as "DA (mean over angles) at turn 1,000, in σ"."""
        return f"{self.name} {format_turn(turn)}, in {self.unit}"


def format_turn(turn: int | None) -> str:
    return f"at turn {turn:,}" if turn else "at the end of tracking"


def format_band(coverage: float) -> str:
    return f"{100 * coverage:g}% band"


def format_estimate(estimate: Mapping[str, float], coverage: float, unit: str, is_brief: bool = False) -> str:
    """Format the entries `da, lower, upper`. "At least" and "at most" state only what particles show.

    Without `da`, the edges are the particles' bounds. Without `upper`, `da` is a lower bound.
    `is_brief` omits the level of the interval, for a text or table that already states it.
    """
    da, lower, upper = estimate["da"], estimate["lower"], estimate["upper"]
    if math.isnan(da):
        limits = {"at least": lower, "at most": upper}
        parts = [f"{name} {limit:#.4g} {unit}" for name, limit in limits.items() if 0 < limit < math.inf]
        return " and ".join(parts) or "not known"
    if math.isnan(lower):
        return f"{da:#.4g} {unit}"
    if math.isnan(upper):
        return f"at least {da:#.4g} {unit}" if da else f"0 {unit} (below the scanned amplitudes)"
    if f"{lower:.4g}" == f"{upper:.4g}":
        return f"{da:#.4g} {unit} (exact at the {100 * coverage:g}% level)"
    edges = f"from {lower:#.4g}, open above" if math.isinf(upper) else f"{lower:#.4g} to {upper:#.4g}"
    return f"{da:#.4g} {unit} ({edges if is_brief else f'{format_band(coverage)} {edges}'})"
