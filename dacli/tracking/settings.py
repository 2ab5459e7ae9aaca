"""How a line is prepared, the initial conditions of its particles, and the engine that tracks them."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from dacli.settings import Settings

Emittance = Annotated[float, Field(gt=0, lt=1)]
MultipoleOrder = Annotated[int, Field(ge=1, le=21)]
"""1 is the dipole. MAD-X's errors end at 21."""


class MagnetFamily(Settings):
    elements: str
    """A regular expression for the whole name of a magnet, in either case, without a slice's `..1`."""

    @field_validator("elements")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.PatternError as error:
            raise ValueError(f"'{pattern}' is not a regular expression ({error})") from error
        return pattern

    def includes(self, name: str) -> bool:
        return bool(re.fullmatch(self.elements, name, re.IGNORECASE))


class TrimFamily(MagnetFamily):
    """A knob for a line that has none. It adds one integrated strength to each of the magnets."""

    order: MultipoleOrder
    """The normal multipole to vary: 2 for the tunes, 3 for the chromaticities, 4 for octupoles."""


class ErrorDistribution(Settings):
    mean: float = 0.0
    """The systematic error, in 1e-4 of the main field at `radius`."""
    std: float = Field(0.0, ge=0)
    """The standard deviation from magnet to magnet, before truncation."""


class FamilyErrors(MagnetFamily):
    """Multipole errors relative to each magnet's main field."""

    radius: float = Field(gt=0, lt=1)
    """The reference radius, in metres."""
    normal: dict[MultipoleOrder, ErrorDistribution] = Field(default_factory=dict)
    """b_n by n, each as `{mean, std}`. n = 1 is the dipole."""
    skew: dict[MultipoleOrder, ErrorDistribution] = Field(default_factory=dict)
    """a_n by n."""
    truncate: float | None = Field(None, gt=0)
    """Limit the draws to this many standard deviations. Default: no limit."""
    main: MultipoleOrder | None = None
    """The n of the main field. Default: 1 for a curved magnet, and else the strongest at `radius`."""

    @property
    def max_order(self) -> int:
        return max((*self.normal, *self.skew))

    @model_validator(mode="after")
    def _check_orders(self) -> Self:
        if not (self.normal or self.skew):
            raise ValueError("give `normal` or `skew`, as in normal: {3: {mean: -4, std: 1.5}}")
        return self


class LineSettings(Settings):
    energy: float | None = Field(None, gt=0)
    """The reference particle's total energy in eV, with `species`. Default: that of the line."""
    species: str | None = None
    """The reference particle, by Xsuite's name: proton, electron, positron, Pb208, and so on."""
    slices: int | None = Field(None, ge=1, le=1000)
    """Replace each thick magnet by this many thin ones, for the native engine. It changes the optics."""
    unit: Literal["sigma", "mm"] | None = None
    """The unit of the amplitudes: sigma, the default, or mm for offsets from the closed orbit."""
    emittance: Emittance | tuple[Emittance, Emittance] | None = None
    """The normalised emittance in metres, or a horizontal and a vertical one. Lines need one for σ."""
    geometric_emittance: Emittance | tuple[Emittance, Emittance] | None = None
    """The geometric emittance in metres, in place of `emittance`."""
    delta: float | None = None
    """The particles' relative momentum offset, unless the working point has one."""
    dimensions: Literal[4, 6] | None = None
    """4 tracks without RF energy kicks. Default: the line as saved, from its 6D orbit if it has RF."""
    engine: Literal["auto", "native", "xsuite"] = "auto"
    """The engine that tracks a line. `auto` is native where that agrees with Xsuite, and else Xsuite."""

    @property
    def unit_symbol(self) -> str:
        return "mm" if self.unit == "mm" else "σ"

    @model_validator(mode="after")
    def _check_beam(self) -> Self:
        if (self.energy is None) != (self.species is None):
            raise ValueError("give both `energy` and `species`, as in --energy 2.7e9 --species electron")
        if self.emittance and self.geometric_emittance:
            raise ValueError("give `emittance` or `geometric_emittance`, not both")
        return self
