"""Errors of forecasts from several starts along a series, and the baselines that a network must beat."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dacli.arrays import Bools, Floats, Ints, compute_column_scales, select_even_indices
from dacli.esn.network import generate_cross_validated
from dacli.esn.settings import NetworkSettings
from dacli.series.model import NO_INPUTS, ApertureTrend, Framing, ValueRange, WarmUp

MAX_VALID_ERROR = 0.4
"""A forecast is valid until its normalised error first exceeds this."""
START_COUNT = 20
_MAX_LAGS = 20
_POINTS_PER_COEFFICIENT = 10


def select_starts(first: int, end: int, horizon: int, max_count: int = START_COUNT) -> Ints:
    """Return evenly spaced starts of forecasts that lie within `first:end`."""
    return select_even_indices(first, end - horizon, max_count)


def compute_normalised_errors(targets: Floats, forecasts: Floats, training: Floats) -> Floats:
    """Return the RMS error over columns, each in units of its standard deviation in `training`."""
    return np.sqrt(np.mean(((forecasts - targets) / compute_column_scales(training)) ** 2, axis=-1))


def count_valid_points(errors: Floats) -> Ints:
    """Return the valid length of each forecast, from errors (..., steps). It never ends on a masked step."""
    is_valid = np.logical_and.accumulate(np.ma.filled(errors, 0) <= MAX_VALID_ERROR, axis=-1)
    is_confirmed = is_valid & ~np.ma.getmaskarray(errors)
    counts: Ints = np.max(is_confirmed * np.arange(1, errors.shape[-1] + 1), axis=-1)
    return counts


def compute_scores(errors: Floats) -> dict[str, float]:
    """Return the metrics of errors (starts, horizon). Diverged forecasts are counted, and enter no NRMSE."""
    complete_errors = errors[~np.isnan(np.asarray(errors)[:, -1])]
    return {
        "nrmse": _compute_rms(complete_errors),
        "final_nrmse": _compute_rms(complete_errors[:, -1]),
        "valid_points": float(np.median(count_valid_points(errors))),
        "diverged": len(errors) - len(complete_errors),
    }


def _compute_rms(errors: Floats) -> float:
    return math.sqrt(np.mean(errors**2)) if np.ma.count(errors) else math.nan


@dataclass(frozen=True, eq=False)
class Holdout:
    """Forecasts of shape (starts, horizon, columns), by models fitted to the first `train_count` values."""

    values: Floats
    train_count: int
    starts: Ints
    horizon: int
    inputs: Floats = field(default_factory=NO_INPUTS.copy)
    is_interpolated: Bools | None = None
    """For each point, whether its errors are masked."""

    def compute_errors(self, forecasts: Floats, reference: Floats) -> Floats:
        """Return the errors (starts, horizon), normalised by the standard deviations of `reference`."""
        indices = self.starts[:, None] + np.arange(self.horizon)
        errors = compute_normalised_errors(self.values[indices], forecasts, reference)
        if self.is_interpolated is None:
            return errors
        return np.ma.array(errors, mask=self.is_interpolated[indices])

    def forecast_variants(
        self, variants: Sequence[NetworkSettings], framing: Framing, random_state: int
    ) -> Iterator[Floats]:
        """Yield the forecasts of each network, sharing common work."""
        training, folds = self.values[: self.train_count], [(np.array([0]), np.arange(len(self.starts)))]
        series = [framing.transform(training, self.inputs[: self.train_count])]
        known_range, wiring = ValueRange.from_values(training), framing.get_wiring(self.inputs.shape[1])
        warm_up = WarmUp(self.values, self.inputs, self.starts, self.horizon, framing)
        observed, length = warm_up.windows, warm_up.length
        generated = generate_cross_validated(variants, series, observed, folds, length, random_state, wiring)
        return (warm_up.extract_forecasts(rows, known_range) for rows in generated)

    def forecast_baselines(self, trend: ApertureTrend | None) -> Iterator[tuple[str, Floats]]:
        """Yield each baseline's name and forecasts."""
        values, starts, horizon = self.values, self.starts, self.horizon
        yield "autoregression", _forecast_autoregression(self)
        yield "last-value", np.repeat(values[starts - 1, None], horizon, axis=1)
        yield "mean", np.tile(values[: self.train_count].mean(axis=0), (len(starts), horizon, 1))
        if trend:
            laws = [trend.extrapolate_law(values[:start], start + horizon)[start:] for start in starts]
            yield "scaling-law", np.array(laws)


def _forecast_autoregression(holdout: Holdout) -> Floats:
    """Forecast each column as a least-squares linear function of its last points and of the last inputs."""
    values, starts, train_count = holdout.values, holdout.starts, holdout.train_count
    training, input_count = values[:train_count], holdout.inputs.shape[1]
    inputs = holdout.inputs[: len(values)].reshape(len(values), input_count)
    lags = int(np.clip(train_count // (_POINTS_PER_COEFFICIENT * (1 + input_count)), 1, _MAX_LAGS))
    mean, scale = training.mean(axis=0), compute_column_scales(training)
    scaled = (values - mean) / scale
    inputs = (inputs - inputs[:train_count].mean(axis=0)) / compute_column_scales(inputs[:train_count])
    # Row i holds a constant, and the inputs up to and including those of point i + lags.
    windows = sliding_window_view(inputs[1:], lags, axis=0).reshape(len(values) - lags, lags * input_count)
    known_terms, fits = np.column_stack([np.ones(len(windows)), windows]), []
    for column in scaled[:train_count].T:
        rows = sliding_window_view(column, lags + 1)
        fits.append(np.linalg.lstsq(np.hstack([rows[:, :-1], known_terms[: len(rows)]]), rows[:, -1])[0])
    slopes, known_weights = np.split(np.transpose(fits), [lags])
    indices = starts[:, None] + np.arange(-lags, holdout.horizon)
    forecasts = np.vstack([scaled[:lags], known_terms @ known_weights])[indices]
    forecasts[:, :lags] = scaled[indices[:, :lags]]
    with np.errstate(all="ignore"):
        for step in range(holdout.horizon):
            forecasts[:, lags + step] += (forecasts[:, step : step + lags] * slopes).sum(axis=1)
        forecasts = mean + scale * forecasts[:, lags:]
    known_range, pairs = ValueRange.from_values(training), zip(forecasts, starts, strict=True)
    return np.array([known_range.mask_divergence(forecast, values[:start]) for forecast, start in pairs])
