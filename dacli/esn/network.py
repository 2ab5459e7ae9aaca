"""An echo state network with its input scaler: fitting, generation, cross-validation and serialization."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dacli.arrays import Arrays, Floats, Ints
from dacli.errors import InputError
from dacli.esn.readout import Readout, combine_readouts
from dacli.esn.reservoir import ClosedLoop, Reservoir, build_reservoirs, draw_unscaled_weights
from dacli.esn.settings import NetworkSettings
from dacli.esn.training import check_series_length, fit_readouts
from dacli.serialization import add_prefix, select_prefix
from dacli.unsupervised import neural

MAX_BATCH_SERIES = 256
"""Closed loops are batched up to about this many series; larger matrix products are no faster."""


@dataclass(frozen=True)
class Wiring:
    """The roles of a series' columns: first the outputs, which the readout predicts, and then the inputs."""

    input_count: int = 0
    has_feedback: bool = True
    """Whether the reservoir reads the outputs as well as the inputs."""

    def count_columns(self, scaler: Scaler) -> tuple[int, int]:
        """Return the number of scaled columns that the reservoir reads, and the number of outputs."""
        if self.input_count and scaler.trend_window:
            raise InputError("`decompose` must be false for a network with inputs.")
        column_count = scaler.output_column_count
        return column_count if self.has_feedback else self.input_count, column_count - self.input_count


AUTONOMOUS = Wiring()


class Scaler:
    """The map gain · value + offset for each column, followed by the optional trend decomposition.

    Scaling comes first: a separately scaled remainder would drive the reservoir as strongly as the trend.
    """

    def __init__(self, settings: NetworkSettings, gain: Floats, offset: Floats) -> None:
        self.gain, self.offset = gain, offset
        self.trend_window = settings.trend_window if settings.decompose else None
        self.output_column_count = len(gain) * (2 if settings.decompose else 1)

    def transform(self, values: Floats) -> Floats:
        scaled = self.gain * values + self.offset
        return decompose_series(scaled, self.trend_window) if self.trend_window else scaled

    def inverse_transform(self, scaled: Floats) -> Floats:
        with np.errstate(all="ignore"):  # A diverged series may be infinite.
            if self.trend_window:
                trend, remainder = np.split(scaled, 2, axis=-1)
                scaled = trend + remainder
            return (scaled - self.offset) / self.gain


def fit_scaler(settings: NetworkSettings, series: Sequence[Floats]) -> Scaler:
    """Fit `settings.scaler` to the values of all series together."""
    values = np.concatenate(series)
    origin: Floats = np.zeros(values.shape[1])
    scale, scaled_origin = np.ones_like(origin), 0.0
    match settings.scaler:
        case "standard":
            origin, scale = values.mean(axis=0), values.std(axis=0)
        case "maxabs":
            scale = np.abs(values).max(axis=0)
        case "minmax":
            low, high = settings.scale_range
            origin, scale, scaled_origin = values.min(axis=0), np.ptp(values, axis=0) / (high - low), low
    is_varying = scale > 1e-12 * np.abs(origin)  # A constant column's std is a rounding error, not zero.
    gain = 1 / np.where(is_varying, scale, 1)
    return Scaler(settings, gain, scaled_origin - gain * origin)


def decompose_series(values: Floats, window: int) -> Floats:
    """Return the trends and then the remainders of `values` (steps, columns), as (steps, 2 · columns).

    The trend is the mean of the last `window` steps. It is causal, so an observed prefix has the same
    decomposition as it has within a complete training series.
    """
    if not len(values):
        return np.hstack([values, values])
    padded = np.pad(values, ((window - 1, 0), (0, 0)), mode="edge")
    trend = sliding_window_view(padded, window, axis=0).mean(axis=-1)
    return np.hstack([trend, values - trend])


@dataclass(frozen=True, eq=False)
class Network:
    """A fitted echo state network."""

    settings: NetworkSettings
    scaler: Scaler
    reservoirs: tuple[Reservoir, ...]
    readout: Readout

    def generate(self, observed: Sequence[Floats], length: int) -> Floats:
        """Continue each series in closed loop.

        Args:
            observed: Arrays of shape (steps, columns), in the units of the training data. Their lengths may
                differ, but each needs at least one step. Where inputs go on, the outputs are NaN.
            length: The number of steps to return, including the observed ones.

        Returns:
            An array of shape (series, length, columns). A series that diverges may contain inf or NaN.
        """
        scaled = [self.scaler.transform(values) for values in observed]
        loop = ClosedLoop(self.settings, self.reservoirs, scaled)
        return self.scaler.inverse_transform(loop.generate_series(self.readout, length))

    def to_arrays(self) -> Arrays:
        arrays = {"gain": self.scaler.gain, "offset": self.scaler.offset, "readout": self.readout.weights}
        for name, reservoir in zip(self.settings.reservoir_specs, self.reservoirs, strict=True):
            arrays[name] = reservoir.weights
        correction = self.readout.correction
        return arrays if correction is None else arrays | add_prefix("mlp", correction.to_arrays())

    @classmethod
    def from_arrays(cls, settings: NetworkSettings, arrays: Arrays, wiring: Wiring = AUTONOMOUS) -> Self:
        """Invert `to_arrays`. Raise KeyError or ValueError if `arrays` do not match `settings`."""
        scaler = Scaler(settings, arrays["gain"], arrays["offset"])
        (column_count, output_count), specs = wiring.count_columns(scaler), settings.reservoir_specs
        feature_count = 1 + settings.degree * (column_count + sum(units for units, _ in specs.values()))
        shapes = {name: (1 + column_count + units, units) for name, (units, _) in specs.items()}
        shapes |= {"offset": scaler.gain.shape, "readout": (feature_count, output_count)}
        for name, shape in shapes.items():
            if arrays[name].shape != shape or arrays[name].dtype.kind != "f":
                raise ValueError(f"'{name}' must be a float array of shape {shape}")
        reservoirs = tuple(Reservoir.from_weights(settings, name, arrays[name]) for name in specs)
        mlp_arrays = select_prefix("mlp", arrays)
        correction = neural.Perceptron.from_arrays(mlp_arrays) if mlp_arrays else None
        return cls(settings, scaler, reservoirs, Readout(arrays["readout"], correction))


def fit_network(
    settings: NetworkSettings, series: Sequence[Floats], random_state: int = 0, wiring: Wiring = AUTONOMOUS
) -> Network:
    """Fit one network to predict the next step of every series.

    Args:
        settings: A `MinimalSettings`, `ModularSettings` or `LongShortSettings`.
        series: Arrays of shape (steps, columns), in any units. Their lengths may differ.
        random_state: The seed of the reservoir weights, the noise and the MLP.
        wiring: Which columns are inputs, and so are not predicted.
    """
    check_series_length(settings, series)
    scaler = fit_scaler(settings, series)
    scaled = [scaler.transform(values) for values in series]
    read_count, output_count = wiring.count_columns(scaler)
    reservoirs, subsets = build_reservoirs(settings, read_count, random_state), [np.arange(len(series))]
    [[readout]] = fit_readouts([settings], reservoirs, scaled, subsets, output_count, random_state)
    return Network(settings, scaler, reservoirs, readout)


def generate_cross_validated(
    variants: Sequence[NetworkSettings],
    series: Sequence[Floats],
    observed: Sequence[Floats],
    folds: Sequence[tuple[Ints, Ints]],
    length: int,
    random_state: int,
    wiring: Wiring = AUTONOMOUS,
) -> Iterator[Floats]:
    """For each variant and fold, continue `observed[validation]` with a network fitted to `series[training]`.

    Yield one array of shape (validation series of all folds, length, columns) per variant. One scaler,
    fitted to all series, serves every fold, so that the folds share their states.
    """
    draw_weights = cache(draw_unscaled_weights)
    training_sets, validation_sets = zip(*folds, strict=True)
    validation = [observed[index] for index in np.concatenate(validation_sets)]
    batch_size = max(1, MAX_BATCH_SERIES // len(validation))

    def generate_group(group: Sequence[NetworkSettings]) -> Iterator[Floats]:
        scaler = fit_scaler(group[0], series)
        read_count, output_count = wiring.count_columns(scaler)
        reservoirs = build_reservoirs(group[0], read_count, random_state, draw_weights)
        scaled = [scaler.transform(values) for values in series]
        readouts = fit_readouts(group, reservoirs, scaled, training_sets, output_count, random_state)
        loop = ClosedLoop(group[0], reservoirs, [scaler.transform(values) for values in validation])
        for start in range(0, len(readouts), batch_size):
            batch = readouts[start : start + batch_size]
            series_counts = [*map(len, validation_sets)] * len(batch)
            predict = combine_readouts([readout for row in batch for readout in row], series_counts)
            generated = loop.generate_series(predict, length, np.tile(np.arange(len(validation)), len(batch)))
            yield from np.split(scaler.inverse_transform(generated), len(batch))

    keys = [settings.dynamics_key for settings in variants]
    results: dict[int, Floats] = {}
    for index, key in enumerate(keys):
        if index not in results:
            indices = [other for other in range(index, len(keys)) if keys[other] == key]
            results.update(zip(indices, generate_group([variants[other] for other in indices]), strict=True))
        yield results.pop(index)
