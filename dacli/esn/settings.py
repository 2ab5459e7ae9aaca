"""Settings of the echo state networks. The defaults of each kind are its published values."""

from collections.abc import Hashable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, model_validator

from dacli.limits import MAX_DEGREE, MAX_FEATURES, MAX_MEMORY, MAX_POINTS, MAX_UNITS
from dacli.settings import Settings, set_default_tag

SMALL_RIDGE = 1e-6
"""Below this ridge, rounding in single precision or in XᵀX affects the scores.

On Mackey-Glass and Lorenz series of up to 20,000 points, rounding changes the error by 0.4% at this ridge
and by 10% at 1e-8.
"""

MLP_KEYS = frozenset({"layers", "loss", "loss_window", "epochs", "patience", "learning_rate"})
READOUT_KEYS = MLP_KEYS | {"readout", "ridge", "l1_ratio", "weights"}

# Keys whose default differs between kinds carry their description in their type. These are plain aliases,
# since pydantic ignores field metadata inside a `type` alias.
Units = Annotated[int, Field(ge=1, le=MAX_UNITS, description="The number of units in the reservoir.")]
Leak = Annotated[float, Field(gt=0, le=1, description="The fraction of a unit's state lost per step.")]
TanhLeak = Annotated[
    Annotated[float, Field(gt=0, le=10)] | None,
    Field(description="The factor on the tanh term; null sets it to `leak`, as in the classic network."),
]
SpectralRadius = Annotated[
    float, Field(ge=0, le=100, description="The largest |eigenvalue| of the recurrent weights.")
]
Connectivity = Annotated[float, Field(gt=0, le=1, description="The fraction of nonzero recurrent weights.")]
TeacherForcing = Annotated[
    bool, Field(description="Feed back the previous output; equivalent to a second set of input weights.")
]
ScalerName = Annotated[
    Literal["none", "standard", "maxabs", "minmax"],
    Field(description="The input scaler, fitted to the training data only."),
]
LayerSize = Annotated[int, Field(ge=1, le=MAX_UNITS)]
Weight = Annotated[float, Field(ge=0, le=1000)]


class NetworkSettings(Settings):
    """The settings common to all kinds of network."""

    kind: str
    """The kind of model."""
    units: Units = 250
    leak: Leak = 0.25
    tanh_leak: TanhLeak = 1.0
    spectral_radius: SpectralRadius = 0.35
    connectivity: Connectivity = 0.8
    teacher_forcing: TeacherForcing = True
    input_scaling: float = Field(1.0, gt=0, le=1000)
    """The factor on the input and feedback weights."""
    bias_scaling: float = Field(1.0, ge=0, le=1000)
    """The factor on the bias weights."""
    mixed_units: bool = False
    """Give a tenth of the units long time constants, and make a seventh static and strongly nonlinear."""
    scaler: ScalerName = "minmax"
    scale_range: tuple[float, float] = (-1.0, 1.0)
    """For `minmax`: the range to which the training values are mapped."""
    dropped_states: int = Field(0, ge=0)
    """The number of initial states of each training series to exclude from the fit."""
    noise: float = Field(0.0, ge=0, le=1000)
    """The half-width of the uniform noise added inside the tanh during training."""
    degree: int = Field(1, ge=1, le=MAX_DEGREE)
    """The highest power of each input and state that the readout uses."""
    square_states: bool = False
    """Square every second state for the readout, which breaks the symmetry of tanh."""
    readout: Literal["ridge", "elastic-net", "mlp"] = "ridge"
    """The model that maps the states to the next value."""
    ridge: float = Field(5.0, ge=0, le=1e15)
    """The strength λ of the penalty on the readout's weights."""
    l1_ratio: float = Field(0.5, ge=0, le=1)
    """For `elastic-net`: the fraction of the penalty on |w|; 0 is ridge and 1 is lasso."""
    layers: tuple[LayerSize, ...] = Field((50, 10), min_length=1, max_length=8)
    """For `mlp`: the sizes of the hidden layers."""
    loss: Literal["median", "absolute", "squared"] = "median"
    """For `mlp`: train on the median absolute, mean absolute or mean squared error."""
    loss_window: int | None = Field(None, ge=1, le=MAX_POINTS)
    """For `mlp`: steps over which to average errors. Default: a tenth of a DA curve; 1 for a series."""
    epochs: int = Field(60, ge=1, le=100_000)
    """For `mlp`: the maximum number of epochs."""
    patience: int = Field(10, ge=1)
    """For `mlp`: stop after this many epochs with no improvement in validation loss."""
    learning_rate: float = Field(3e-4, gt=0, le=1)
    """For `mlp`: the initial learning rate."""
    decompose: bool = False
    """Split each series into trend and remainder, and forecast both."""
    trend_window: int = Field(10, ge=2, le=10_000)
    """For `decompose`: the number of past points in the trend's moving average."""
    precision: Literal["auto", "single", "double"] = "auto"
    """The precision of the states. `auto` is single, twice as fast, unless rounding would affect scores."""

    @property
    def reservoir_specs(self) -> dict[str, tuple[int, float]]:
        """The unit count and the readout weight of each reservoir in use, by name."""
        return {"regular": (self.units, 1.0)}

    @property
    def is_ill_conditioned(self) -> bool:
        """Whether the smallest effective ridge, ridge / weight², is too small to mask rounding."""
        return self.ridge < SMALL_RIDGE * max(weight for _, weight in self.reservoir_specs.values()) ** 2

    @property
    def dtype(self) -> str:
        """The NumPy type of the states."""
        is_double = self.is_ill_conditioned if self.precision == "auto" else self.precision == "double"
        return "float64" if is_double else "float32"

    @property
    def dynamics_key(self) -> Hashable:
        """Equal for settings that have the same states and differ only in the readout."""
        values = tuple(value for name, value in self if name not in READOUT_KEYS)
        return values, tuple(self.reservoir_specs), self.dtype

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        low, high = self.scale_range
        if not -1000 <= low < high <= 1000:
            raise ValueError(f"`scale_range` must be increasing and within ±1000; got [{low:g}, {high:g}]")
        feature_count = self.degree * sum(units for units, _ in self.reservoir_specs.values())
        if feature_count > MAX_FEATURES:
            raise ValueError(f"`degree` × all `units` is {feature_count:,}; the limit is {MAX_FEATURES:,}")
        return self


class MinimalSettings(NetworkSettings):
    """The classic leaky network, with no scaling and no feedback."""

    kind: Literal["minimal"] = "minimal"
    """The kind of model."""
    units: Units = 100
    leak: Leak = 0.02
    tanh_leak: TanhLeak = None
    spectral_radius: SpectralRadius = 0.9
    connectivity: Connectivity = 1.0
    teacher_forcing: TeacherForcing = False
    scaler: ScalerName = "none"


class ModularSettings(NetworkSettings):
    """One reservoir with two leaks, a scaler and teacher forcing."""

    kind: Literal["modular"] = "modular"
    """The kind of model."""


class ReservoirWeights(Settings):
    """The factor on each reservoir's states in the readout; 0 omits the reservoir."""

    regular: Weight = 1.0
    """The factor for the regular reservoir."""
    short: Weight = 1.0
    """The factor for the short-term reservoir."""
    long: Weight = 0.0
    """The factor for the long-term reservoir."""

    @model_validator(mode="after")
    def _check_any_positive(self) -> Self:
        if not (self.regular or self.short or self.long):
            raise ValueError("at least one of `regular`, `short` and `long` must be above 0")
        return self


class LongShortSettings(NetworkSettings):
    """A regular, a short-term and a long-term reservoir with one readout."""

    kind: Literal["long-short"] = "long-short"
    """The kind of model."""
    units: Units = 300
    scaler: ScalerName = "none"
    short_units: int | None = Field(None, ge=1, le=MAX_UNITS)
    """The number of units in the short-term reservoir. Default: `units`."""
    long_units: int | None = Field(None, ge=1, le=MAX_UNITS)
    """The number of units in the long-term reservoir. Default: `units`."""
    memory: int = Field(15, ge=1, le=MAX_MEMORY)
    """The number of recent inputs that the short-term reservoir sees."""
    long_every: int = Field(5, ge=1, le=1_000_000)
    """The number of steps between updates of the long-term reservoir."""
    weights: ReservoirWeights = ReservoirWeights()
    """The factor on each reservoir's states in the readout; 0 omits the reservoir."""

    @property
    def reservoir_specs(self) -> dict[str, tuple[int, float]]:
        specs = {
            "regular": (self.units, self.weights.regular),
            "short": (self.short_units or self.units, self.weights.short),
            "long": (self.long_units or self.units, self.weights.long),
        }
        return {name: (units, weight) for name, (units, weight) in specs.items() if weight}


AnyNetworkSettings = Annotated[
    ModularSettings | MinimalSettings | LongShortSettings,
    Field(discriminator="kind"),
    set_default_tag("kind", "modular"),
]


def parse_network_settings(values: dict[str, Any]) -> NetworkSettings:
    """Return the settings of the kind that `values` name, or raise pydantic's `ValidationError`."""
    return TypeAdapter[NetworkSettings](AnyNetworkSettings).validate_python(values)


def dump_stored_settings(settings: Settings) -> dict[str, Any]:
    """Return a model file's settings. `mixed_units` is omitted if false, so that earlier releases open it."""
    exclude = None if getattr(settings, "mixed_units", False) else {"mixed_units"}
    return settings.model_dump(mode="json", exclude=exclude)
