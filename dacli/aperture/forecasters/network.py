"""Echo state networks as forecasters of DA, with detection and diagnosis of implausible forecasts."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dacli.aperture.curves import Curve, deserialize_curves, sample_curves, serialize_curves
from dacli.aperture.forecasters.base import FoldIndices, Forecaster
from dacli.aperture.forecasters.baselines import MeanDrop
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import Posterior
from dacli.arrays import Arrays, Floats
from dacli.errors import InputError
from dacli.esn.diagnosis import diagnose_network
from dacli.esn.network import Network, fit_network, generate_cross_validated
from dacli.esn.settings import NetworkSettings
from dacli.formatting import format_list
from dacli.serialization import add_prefix, select_prefix

LOSS_WINDOW_COUNT = 10
"""Loss windows per curve. DA falls in rare steps, so a single-step median loss gives a flat forecast."""
MAX_SCATTER_RATIO = 1.6
"""Differing from mean-drop by this multiple of the training seeds' scatter about doubles the error."""
MIN_TRAINING_SEEDS = 10


@dataclass(frozen=True, eq=False)
class NetworkForecaster(Forecaster[NetworkSettings]):
    """A network, valid only at its training step. The training curves serve to check its forecasts."""

    network: Network
    step: int
    training: tuple[Curve, ...]

    @property
    def learning_curves(self) -> dict[str, Floats]:
        return self.network.readout.learning_curves

    @classmethod
    def fit(cls, settings: NetworkSettings, training: Sequence[Curve], grid: Grid, random_state: int) -> Self:
        curves = tuple(sorted(training, key=lambda curve: curve.seed))  # Independent of the input order.
        series = _to_series(_sample_equal_steps(curves, grid))
        return cls(fit_network(_set_loss_window(settings, grid), series, random_state), grid.step, curves)

    @classmethod
    def from_arrays(cls, settings: NetworkSettings, arrays: Arrays) -> Self:
        training = deserialize_curves(select_prefix("training", arrays))
        return cls(Network.from_arrays(settings, arrays), int(arrays["step"]), training)

    def to_arrays(self) -> Arrays:
        training = add_prefix("training", serialize_curves(self.training))
        return self.network.to_arrays() | {"step": np.array(self.step)} | training

    def forecast(self, observed: Sequence[Curve], grid: Grid) -> Posterior:
        if grid.step != self.step:
            raise InputError(
                f"The network was trained at a step of {self.step:,} turns; got {grid.step:,}. "
                f"Omit `data.step`, set it to {self.step}, or train a network at the new step."
            )
        observed_da = _sample_equal_steps(observed, grid)
        generated = self.network.generate(_to_prefixes(observed_da), grid.point_count)
        da_range = _compute_da_range(self.training, self.step)
        forecast = _build_forecast(observed, observed_da, generated, da_range, grid)
        # A seed with observed points can only fail by diverging.
        has_diverged = bool(len(forecast.failures) > np.isnan(observed_da).all(axis=1).sum())
        return replace(forecast, notes=[*self._diagnose_forecast(observed, forecast.da, grid, has_diverged)])

    @classmethod
    def get_batch_key(cls, settings: NetworkSettings) -> Hashable:
        """Return a key that is equal for settings that draw the same reservoirs."""
        return settings.kind, settings.units, settings.connectivity

    @classmethod
    def forecast_folds(
        cls,
        variants: Sequence[NetworkSettings],
        curves: Sequence[Curve],
        folds: FoldIndices,
        observe: int,
        grid: Grid,
        random_state: int,
    ) -> Iterator[Posterior]:
        da = _sample_equal_steps(curves, grid)
        observed_da = np.where(grid.turns <= observe, da, np.nan)
        series, prefixes = _to_series(da), _to_prefixes(observed_da)
        indices = np.concatenate([validation for _, validation in folds])
        variants = [_set_loss_window(settings, grid) for settings in variants]
        validation = [curves[index].until(observe) for index in indices]
        da_range = _compute_da_range(curves, grid.step)
        results = generate_cross_validated(variants, series, prefixes, folds, grid.point_count, random_state)
        for generated in results:
            yield _build_forecast(validation, observed_da[indices], generated, da_range, grid)

    def _diagnose_forecast(
        self, observed: Sequence[Curve], da: Floats, grid: Grid, has_diverged: bool
    ) -> Iterator[str]:
        """Yield notes on an unreliable forecast. They need no true values, so predictions get them too."""
        if self.network.settings.readout == "mlp" and self.network.readout.correction is None:
            yield "The MLP did no better than ridge on held-out seeds, so the ridge readout was kept."
        if has_diverged:
            symptom = "The network diverges"
        elif _is_far_from_mean_drop(MeanDrop(self.training), observed, da, grid):
            symptom = (
                "The network's forecasts differ from the training seeds' mean drop "
                "far more than those seeds do"
            )
        else:
            return
        series = sorted(_to_series(_sample_equal_steps(self.training, grid)), key=len, reverse=True)
        causes = [*diagnose_network(self.network, series), *_diagnose_data(self.training, observed)] or [
            "It feeds its own output back, so a small bias in each step adds up; try a larger data.step, "
            "search `ridge` and `leak`, or use `kind: ensemble`, which feeds nothing back."
        ]
        yield f"{symptom}. Likely {'cause' if len(causes) == 1 else 'causes'}: {' '.join(causes)}"


def _set_loss_window(settings: NetworkSettings, grid: Grid) -> NetworkSettings:
    loss_window = settings.loss_window or max(1, grid.point_count // LOSS_WINDOW_COUNT)
    return settings.model_copy(update={"loss_window": loss_window})


def _sample_equal_steps(curves: Sequence[Curve], grid: Grid) -> Floats:
    """Sample `curves` at multiples of the step. The last column is NaN if it lies past `grid.until`."""
    turns = grid.round_up().turns
    return np.where(turns <= grid.until, sample_curves(curves, turns), np.nan)


def _to_series(da: Floats) -> list[Floats]:
    """Return the tracked points of each row of `da` as a series of one column."""
    return [row[~np.isnan(row), None] for row in da]


def _to_prefixes(da: Floats) -> list[Floats]:
    """Return `_to_series(da)`, with a placeholder point for an empty row, whose forecast is discarded."""
    return [series if len(series) else np.zeros((1, 1)) for series in _to_series(da)]


def _compute_da_range(training: Sequence[Curve], step: int) -> float:
    """Return the peak-to-peak DA of all `training` curves, from turn `step` on."""
    return float(np.ptp(np.concatenate([c.da[np.append(c.turns[1:] > step, True)] for c in training])))


def _build_forecast(
    curves: Sequence[Curve], observed_da: Floats, generated: Floats, da_range: float, grid: Grid
) -> Posterior:
    """Align the `generated` series with the grid, and record the implausible ones as failures."""
    da, failures = np.full(observed_da.shape, np.nan), {}
    for curve, observed, series, row in zip(curves, observed_da, generated[..., 0], da, strict=True):
        indices = np.flatnonzero(~np.isnan(observed))
        if not len(indices):
            failures[curve.seed] = f"has no observed point at the network's step of {grid.step:,} turns"
            continue
        future = series[len(indices) : grid.point_count - indices[0]]
        # DA neither grows nor goes below zero; the margins admit ordinary errors, which should be scored.
        last_da = observed[indices[-1]]
        scale = max(da_range, np.ptp(observed[indices]), 0.05 * last_da, 1e-6)
        low, high = max(last_da - 2 * scale, -0.05 * scale), last_da + 0.1 * max(last_da, scale)
        if len(outside := np.flatnonzero(~((low <= future) & (future <= high)))):
            event = f"fell below {max(low, 0):.3g}" if future[outside[0]] < low else f"rose above {high:.3g}"
            turn = (indices[-1] + 2 + outside[0]) * grid.step
            failures[curve.seed] = f"diverged: the forecast {event} at turn {turn:,}"
        else:
            row[indices[-1] + 1 :] = np.maximum(future, 0)
    if overshoot := (grid.round_up().until - grid.until) / grid.step:  # Interpolate within the last step.
        previous_da = np.fmax(da[:, -2], observed_da[:, -2])
        da[:, -1] += overshoot * (previous_da - da[:, -1])
        da[[curve.max_turn >= grid.until for curve in curves], -1] = np.nan
    return Posterior(grid.turns, da, failures=failures)


def _is_far_from_mean_drop(mean_drop: MeanDrop, observed: Sequence[Curve], da: Floats, grid: Grid) -> bool:
    observe = int(np.median([curve.max_turn for curve in observed]))
    comparable = [curve for curve in mean_drop.training if curve.turns[0] <= observe < curve.max_turn]
    if not comparable:
        return False
    expected = mean_drop.forecast([curve.until(observe) for curve in comparable], grid).da
    scatter = _compute_mae(sample_curves(comparable, grid.turns) - expected)
    distance = _compute_mae(da - mean_drop.forecast(observed, grid).da)
    return distance > max(MAX_SCATTER_RATIO * scatter, 1e-6)


def _compute_mae(differences: Floats) -> float:
    """Return the mean over seeds of the median over turns of |differences|."""
    rows = differences[~np.isnan(differences).all(axis=1)]
    return float(np.nanmedian(np.abs(rows), axis=1).mean()) if len(rows) else 0.0


def _diagnose_data(training: Sequence[Curve], observed: Sequence[Curve]) -> Iterator[str]:
    if len(training) < MIN_TRAINING_SEEDS:
        yield f"With {len(training)} training seeds it learns their noise as the rule; train on 20 or more."
    max_turn = max(curve.max_turn for curve in training)
    training_da = sample_curves(training, np.minimum([curve.max_turn for curve in observed], max_turn))
    min_da, max_da = np.fmin.reduce(training_da), np.fmax.reduce(training_da)
    last_da, margin = np.array([curve.da[-1] for curve in observed]), (max_da - min_da) / 2
    if len(outliers := np.flatnonzero((last_da < min_da - margin) | (last_da > max_da + margin))):
        names = format_list([observed[index].seed for index in outliers.tolist()])
        yield f"It pulls seeds towards the training seeds, and these are far from them: {names}."
