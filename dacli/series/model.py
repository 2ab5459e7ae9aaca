"""A network fitted to one series, an array of shape (points, columns), and the transforms around it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dacli.aperture.forecasters.scaling_law import fit_plain_law
from dacli.arrays import Arrays, Floats, Ints
from dacli.errors import InputError
from dacli.esn.network import Network, Wiring, fit_network
from dacli.esn.settings import NetworkSettings

_MAX_WARM_UP_POINTS = 1000
"""The maximum number of points that drive the reservoir from rest before a forecast."""
_DIVERGENCE_MARGIN = 3.0
"""In widths of the known range."""
_RECENT_POINT_COUNT = 100
NO_INPUTS = np.empty((0, 0))


@dataclass(frozen=True, eq=False)
class ValueRange:
    edges: Floats
    """The minimum and maximum of each column, of shape (2, columns)."""
    point_count: int

    @classmethod
    def from_values(cls, values: Floats) -> Self:
        return cls(np.array([values.min(axis=0), values.max(axis=0)]), len(values))

    def mask_divergence(self, forecast: Floats, observed: Floats) -> Floats:
        """Return `forecast` (steps, columns), which follows `observed`, with NaN from where it diverges.

        The margin widens with the steps, so that a steady trend never counts as divergence.
        """
        low, high = ValueRange.from_values(np.vstack([self.edges, observed[-_RECENT_POINT_COUNT:]])).edges
        width = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
        margin = _DIVERGENCE_MARGIN * width * (1 + np.arange(len(forecast))[:, None] / self.point_count)
        is_inside = ((low - margin <= forecast) & (forecast <= high + margin)).all(axis=1, keepdims=True)
        return np.where(np.logical_and.accumulate(is_inside), forecast, np.nan)


@dataclass(frozen=True)
class ApertureTrend:
    """The scaling law of a DA curve whose points lie every `step` turns from `first_turn`."""

    first_turn: int
    step: int

    def extrapolate_law(self, observed: Floats, point_count: int) -> Floats:
        """Fit the law to `observed`, and return it at the first `point_count` points of the curve."""
        if observed.min() <= 0 or len(observed) < 3:
            return np.full((point_count, 1), observed[-1])
        turns = np.maximum(self.first_turn + self.step * np.arange(point_count), 2)  # Turn 1 is a pole.
        return fit_plain_law(turns[: len(observed)], observed[:, 0]).compute_da(turns)[:, None]


@dataclass(frozen=True)
class Framing:
    """The transform from a series to the network's input. Saved models store its fields."""

    differences: bool = False
    """Take first differences."""
    trend: ApertureTrend | None = None
    """Subtract this law, as a network cannot learn a decline to values outside its training range."""
    feedback: bool = True
    """Feed the series' own values to the network. If not, only its inputs drive it."""

    def get_wiring(self, input_count: int) -> Wiring:
        return Wiring(input_count, self.feedback or not input_count)

    def transform(self, observed: Floats, inputs: Floats = NO_INPUTS) -> Floats:
        """Return the rows [point, inputs of the next point]. Where `inputs` go on, the points are NaN."""
        deviation = observed - self._compute_trend(observed, len(observed))
        rows = np.diff(deviation, axis=0) if self.differences else deviation
        if not inputs.size:
            return rows
        rows = np.pad(rows, ((0, len(inputs) - len(observed)), (0, 0)), constant_values=np.nan)
        return np.hstack([rows, np.vstack([inputs, inputs[-1]])[-len(rows) :]])  # The last row is never fed.

    def invert_transform(self, observed: Floats, generated: Floats, known_range: ValueRange) -> Floats:
        """Convert the network's output to the points after `observed`, with NaN from where they diverge."""
        start = len(observed)
        trend = self._compute_trend(observed, start + len(generated))
        with np.errstate(all="ignore"):
            if self.differences:
                generated = observed[-1] - trend[start - 1] + np.cumsum(generated, axis=0)
            forecast = known_range.mask_divergence(trend[start:] + generated, observed)
        if self.trend:  # An aperture never grows.
            return np.minimum.accumulate(forecast).clip(0, observed[-1])
        return forecast

    def _compute_trend(self, observed: Floats, point_count: int) -> Floats:
        return self.trend.extrapolate_law(observed, point_count) if self.trend else np.zeros((point_count, 1))


IDENTITY_FRAMING = Framing()


@dataclass(frozen=True, eq=False)
class SeriesModel:
    network: Network
    framing: Framing
    known_range: ValueRange

    def forecast(self, observed: Floats, points: int, inputs: Floats = NO_INPUTS) -> Floats:
        """Return the `points` points after `observed` (points, columns), with NaN from where they diverge.

        If the model has inputs, `inputs` needs a row for each observed and each forecast point.
        """
        observed, inputs = np.asarray(observed, float), np.asarray(inputs, float)
        column_count = self.known_range.edges.shape[1]
        expected = len(observed) + points, len(self.network.scaler.gain) - column_count
        if observed.shape[1:] != (column_count,):
            raise InputError(f"`observed` must have shape (points, {column_count}); got {observed.shape}.")
        if (expected[1] or inputs.size) and inputs[: expected[0]].shape != expected:
            raise InputError(f"`inputs` must have shape {expected}; got {inputs.shape}.")
        forecast: Floats = self.forecast_from_starts(observed, np.array([len(observed)]), points, inputs)[0]
        return forecast

    def forecast_from_starts(
        self, values: Floats, starts: Ints, horizon: int, inputs: Floats = NO_INPUTS
    ) -> Floats:
        """Return forecasts of shape (starts, horizon, columns), each from the `values` before its start."""
        warm_up = WarmUp(values, inputs, starts, horizon, self.framing)
        generated = self.network.generate(warm_up.windows, warm_up.length)
        return warm_up.extract_forecasts(generated, self.known_range)

    def to_arrays(self) -> Arrays:
        known_range = {"edges": self.known_range.edges, "points": np.array(self.known_range.point_count)}
        return self.network.to_arrays() | known_range

    @classmethod
    def from_arrays(cls, settings: NetworkSettings, framing: Framing, arrays: Arrays) -> Self:
        known_range = ValueRange(arrays["edges"].reshape(2, -1), int(arrays["points"]))
        wiring = framing.get_wiring(len(arrays["gain"]) - known_range.edges.shape[1])
        return cls(Network.from_arrays(settings, arrays, wiring), framing, known_range)


def fit_series(
    settings: NetworkSettings,
    values: Floats,
    framing: Framing = IDENTITY_FRAMING,
    random_state: int = 0,
    inputs: Floats = NO_INPUTS,
) -> SeriesModel:
    """Train a network to predict the next point of a series.

    Args:
        settings: The network.
        values: The series, of shape (points, columns), in any unit.
        framing: The transform of the series before the network, as chosen by `tune`.
        random_state: The seed of the reservoir's weights.
        inputs: Known signals that drive the series, of shape (at least as many points, inputs).
    """
    series = framing.transform(values, inputs[: len(values)])
    network = fit_network(settings, [series], random_state, framing.get_wiring(inputs.shape[1]))
    return SeriesModel(network, framing, ValueRange.from_values(values))


class WarmUp:
    """The history before each start, and its transformed end, which drives the reservoir."""

    def __init__(self, values: Floats, inputs: Floats, starts: Ints, horizon: int, framing: Framing) -> None:
        self._framing, self._horizon, self._histories = framing, horizon, [values[:start] for start in starts]
        future_count = horizon if inputs.size else 0
        series = (framing.transform(past, inputs[: len(past) + horizon]) for past in self._histories)
        self.windows = [rows[-_MAX_WARM_UP_POINTS - future_count :].copy() for rows in series]
        self._ends = [len(window) - future_count for window in self.windows]
        self.length = max(self._ends) + horizon

    def extract_forecasts(self, generated: Floats, known_range: ValueRange) -> Floats:
        """Return the forecasts from `generated`, whose rows are the windows continued to `length` points."""
        generated = generated[..., : known_range.edges.shape[1]]
        outputs = [row[end : end + self._horizon] for row, end in zip(generated, self._ends, strict=True)]
        pairs = zip(self._histories, outputs, strict=True)
        return np.array([self._framing.invert_transform(past, output, known_range) for past, output in pairs])
