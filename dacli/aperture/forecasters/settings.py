"""The settings of every forecaster, and of the split into training and test seeds.

A settings class names its forecaster in `FORECASTER`, as "module:class" within this package, so that
reading settings imports no numerical library.
"""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dacli.esn.settings import LongShortSettings, MinimalSettings, ModularSettings
from dacli.settings import Settings, set_default_tag

LawForm = Literal["plain", "turn-scale", "asymptote", "lambert"]


class EnsembleSettings(Settings):
    """The default forecaster of curves. It needs no tuning: the training seeds weight its components."""

    FORECASTER: ClassVar[str] = "ensemble:Ensemble"

    kind: Literal["ensemble"] = "ensemble"
    """The kind of model."""
    kernels: int = Field(512, ge=1, le=4096)
    """The number of Gaussian processes to average. With 1, a seed keeps its ratio to the mean curve."""
    units: int = Field(64, ge=0, le=1000)
    """The number of units in the reservoir that corrects the Gaussian processes; 0 omits it."""


class ScalingLawSettings(Settings):
    """A law of DA against turns, fitted to each seed separately. It needs no training seed."""

    FORECASTER: ClassVar[str] = "scaling_law:ScalingLaw"

    kind: Literal["scaling-law"] = "scaling-law"
    """The kind of model."""
    form: LawForm = "plain"
    """plain: b / (ln N)^kappa; turn-scale: Model 2; asymptote: D_inf + b / (ln N)^kappa; lambert: Model 4."""
    first_turn: int | None = Field(None, ge=2)
    """The first turn to fit. Default: 1000, or later past the scan's edge; at most a tenth of the last."""
    last_turn: int | None = Field(None, ge=3)
    """The last turn to fit. Default: each seed's last tracked turn."""
    least_n0: float = Field(1, ge=0, le=1)
    """The lower bound of N_0 in Model 2. With 0, N_0 may lie 30 e-folds below the first turn."""
    points: Literal["own", "grid"] = "own"
    """own: fit the curve's points, evenly in log N; grid: fit multiples of `data.step`, as the baseline."""

    @model_validator(mode="after")
    def _check_turn_order(self) -> Self:
        if self.first_turn and self.last_turn and self.last_turn <= self.first_turn:
            raise ValueError(f"`last_turn` must exceed `first_turn`, {self.first_turn}; got {self.last_turn}")
        return self


class BaselineSettings(Settings):
    """The two baselines without parameters."""

    FORECASTER: ClassVar[str] = "baselines:MeanDrop"

    kind: Literal["mean-drop", "last-value"]
    """The kind of model."""


ModelSettings = Annotated[
    EnsembleSettings
    | MinimalSettings
    | ModularSettings
    | LongShortSettings
    | ScalingLawSettings
    | BaselineSettings,
    Field(discriminator="kind"),
    set_default_tag("kind", "ensemble"),
]

BASELINES: tuple[ModelSettings, ...] = (
    BaselineSettings(kind="mean-drop"),
    ScalingLawSettings(points="grid"),
    BaselineSettings(kind="last-value"),
)


def get_model_label(settings: ModelSettings) -> str:
    """Return the model's name in tables: its kind, and its form for a scaling law other than the baseline."""
    if isinstance(settings, ScalingLawSettings) and settings not in BASELINES:
        return f"{settings.kind} ({settings.form})"
    return settings.kind


def _normalize_seed(seed: float | str) -> float | str:
    """Map 1, 1.0 and "01" to the same seed, as the readers do."""
    match = re.fullmatch(r"([0-9]{1,15})(\.0*)?", str(seed))
    return int(match[1]) if match else seed


Seed = Annotated[int | float | str, AfterValidator(_normalize_seed)]
Seeds = Annotated[int, Field(ge=1)] | Annotated[tuple[Seed, ...], Field(min_length=1)] | None


class SplitSettings(Settings):
    train: Seeds = None
    """The training seeds: a list, or a count from the start. Default: a third of the seeds."""
    test: Seeds = None
    """The test seeds: a list, or a count from the end. Default: all other seeds."""
    observe: int | None = Field(None, ge=1)
    """The number of turns of each test seed given to the model. Default: a tenth of `data.until`."""
    shuffle: bool = False
    """Shuffle the seeds before applying a count in `train` or `test`."""

    def list_seeds(self, role: Literal["train", "test"]) -> list[str]:
        """Return the seeds that `role` lists by name; none if it is a count or omitted."""
        seeds = getattr(self, role)
        return list(map(str, seeds)) if isinstance(seeds, tuple) else []
