"""Tuning a network to a series, by forecasting the end of the training part from its start."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dacli.arrays import Floats, Ints
from dacli.esn.settings import ModularSettings, NetworkSettings
from dacli.progress import open_progress_bar
from dacli.series.evaluation import Holdout, select_starts
from dacli.series.model import IDENTITY_FRAMING, NO_INPUTS, Framing

# From maps that need no memory to finely sampled signals that need a long one.
_RESERVOIR_KEYS = ("leak", "spectral_radius", "input_scaling")
_RESERVOIRS = (
    (1.0, 0.1, 0.6),
    (1.0, 0.8, 0.15),
    (0.5, 1.0, 0.2),
    (1.0, 0.95, 0.01),
    (0.5, 1.0, 0.03),
    (0.15, 1.0, 0.3),
)
_RIDGES = tuple(10.0**power for power in range(-14, 5, 2))
_COMMON_VALUES: dict[str, Any] = {"tanh_leak": None, "bias_scaling": 0.7, "scaler": "standard"}
TUNED_KEYS = (*_RESERVOIR_KEYS, *_COMMON_VALUES, "mixed_units", "dropped_states", "ridge")

_VALIDATION_FRACTION = 0.25
_MAX_POINTS = 4000
_MAX_DROPPED_STATES = 200
_MAX_PROXY_UNITS = 150
_START_COUNT = 12
_ONE_STEP_START_COUNT = 100
_DIFFERENCES = Framing(differences=True)

_DICKEY_FULLER_LIMIT = -3.44
"""The 1% critical value of a random walk's statistic."""
_MIN_AUTOCORRELATION = 0.25
"""The smallest correlation between successive differences that is worth learning."""
_MAX_SKILL_RATIO = 0.8
"""A one-step forecast has skill if its squared error is below this fraction of the constant drift's."""


@dataclass(frozen=True)
class Choice:
    settings: NetworkSettings
    framing: Framing


def tune(
    settings: NetworkSettings,
    training: Floats,
    horizon: int,
    reach: int,
    framings: Sequence[Framing] = (IDENTITY_FRAMING, _DIFFERENCES),
    random_state: int = 0,
    inputs: Floats = NO_INPUTS,
) -> Choice:
    """Choose the framing, and those of `TUNED_KEYS` that `settings` leaves unset.

    Small proxy networks select the reservoir's dynamics, and the full network then selects the ridge.

    Args:
        settings: The network. Keys that were set explicitly are kept.
        training: The series, of shape (points, columns).
        horizon: The number of points in the forecasts to optimise.
        reach: A ridge is skipped if a forecast of this many points from the end of `training` diverges.
        framings: The candidate transforms of the series.
        random_state: The seed of the reservoirs' weights.
        inputs: Known signals that drive the series, of shape (at least as many points, inputs).
    """
    inputs = inputs[: len(training)]
    recent = training[-_MAX_POINTS:], inputs[-_MAX_POINTS:]
    fixed = {key: getattr(settings, key) for key in settings.model_fields_set}
    common = _COMMON_VALUES | {"dropped_states": min(len(training) // 10, _MAX_DROPPED_STATES)}
    common["mixed_units"] = bool(inputs.size)
    reservoirs = [common | dict(zip(_RESERVOIR_KEYS, values, strict=True)) | fixed for values in _RESERVOIRS]
    ridges = [settings.ridge] if "ridge" in fixed else _RIDGES

    proxy_units = min(settings.units, _MAX_PROXY_UNITS)
    # In one precision, all ridges of a reservoir share its states.
    proxy = ModularSettings(units=proxy_units, teacher_forcing=settings.teacher_forcing, precision="double")
    candidates = dict.fromkeys(
        Choice(_replace_tuned_keys(proxy, reservoir | {"ridge": ridge}), framing)
        for framing in framings
        for reservoir in reservoirs
        for ridge in ridges
    )
    holdout = _build_holdout(*recent, horizon, _START_COUNT)
    best = _rank_choices(list(candidates), holdout, random_state)[0]
    if "ridge" not in fixed and _DIFFERENCES in framings and _is_random_walk(best, *recent, random_state):
        # The largest ridge keeps only the mean difference, so the forecast is the constant drift.
        return Choice(_replace_tuned_keys(settings, reservoirs[0] | {"ridge": max(_RIDGES)}), _DIFFERENCES)

    # The MLP corrects the ridge readout, so both have the same best ridge.
    linear = settings.model_copy(update={"readout": "ridge"}) if settings.readout == "mlp" else settings
    variants = [_replace_tuned_keys(linear, dict(best.settings) | {"ridge": ridge}) for ridge in ridges]
    ranked = _rank_choices([Choice(v, best.framing) for v in variants], holdout, random_state)
    winner = _find_first_stable(ranked, training, inputs, reach, random_state)
    return Choice(_replace_tuned_keys(settings, dict(winner.settings)), best.framing)


def _replace_tuned_keys(settings: NetworkSettings, values: dict[str, Any]) -> NetworkSettings:
    return settings.model_copy(update={key: values[key] for key in TUNED_KEYS})


def _build_holdout(values: Floats, inputs: Floats, horizon: int, max_count: int) -> Holdout:
    validation_count = max(1, round(_VALIDATION_FRACTION * len(values)))
    train_count, horizon = len(values) - validation_count, min(horizon, (validation_count + 1) // 2)
    starts = select_starts(train_count, len(values), horizon, max_count)
    return Holdout(values, train_count, starts, horizon, inputs)


def _rank_choices(choices: Sequence[Choice], holdout: Holdout, random_state: int) -> list[Choice]:
    """Return `choices` by increasing validation loss: the mean logarithm of the cumulative squared error.

    Chaos makes every forecast wrong eventually, so a plain mean would favour a flat line over a forecast
    that is accurate for a long time.
    """
    if len(choices) == 1:
        return list(choices)
    values, losses = holdout.values, {}
    with open_progress_bar("Tuning", len(choices)) as advance:
        for framing in dict.fromkeys(choice.framing for choice in choices):
            group = [choice.settings for choice in choices if choice.framing == framing]
            forecasts = holdout.forecast_variants(group, framing, random_state)
            for settings, forecast in zip(group, forecasts, strict=True):
                squared_sums = np.cumsum(holdout.compute_errors(forecast, values) ** 2, axis=1)
                losses[settings, framing] = np.nan_to_num(np.log(squared_sums + 1e-30).mean(), nan=np.inf)
                advance()
    return sorted(choices, key=lambda choice: losses[choice.settings, choice.framing])


def _find_first_stable(
    ranked: Sequence[Choice], training: Floats, inputs: Floats, horizon: int, random_state: int
) -> Choice:
    if len(ranked) == 1:
        return ranked[0]
    repeated_inputs = np.resize(inputs, (len(training) + horizon, inputs.shape[1]))
    holdout = Holdout(training, len(training), np.array([len(training)]), horizon, repeated_inputs)
    forecasts = holdout.forecast_variants([c.settings for c in ranked], ranked[0].framing, random_state)
    pairs = zip(ranked, forecasts, strict=True)
    return next((choice for choice, forecast in pairs if np.isfinite(forecast).all()), ranked[0])


def _is_random_walk(best: Choice, values: Floats, inputs: Floats, random_state: int) -> bool:
    """Return whether every column is a random walk, on which a validation selects by chance.

    One-step forecasts decide, as they are many and independent, whereas long ones are few and overlap.
    """
    holdout = _build_holdout(values, inputs, 1, _ONE_STEP_START_COUNT)
    [forecasts] = holdout.forecast_variants([best.settings], best.framing, random_state)
    starts, columns = holdout.starts, zip(values.T, forecasts[:, 0].T, strict=True)
    return all(_is_unpredictable(column, starts, forecast) for column, forecast in columns if np.ptp(column))


def _is_unpredictable(levels: Floats, starts: Ints, forecasts: Floats) -> bool:
    """Return whether a column has a unit root and uncorrelated differences, and `forecasts` no skill."""
    differences = np.diff(levels)
    with np.errstate(all="ignore"):
        correlation = np.corrcoef(levels[:-1], differences)[0, 1]
        dickey_fuller = correlation * np.sqrt((len(differences) - 2) / (1 - correlation**2))
        autocorrelation = np.corrcoef(differences[:-1], differences[1:])[0, 1]
    errors, drift_errors = forecasts - levels[starts], differences[starts - 1] - differences.mean()
    has_skill = errors @ errors <= _MAX_SKILL_RATIO * drift_errors @ drift_errors
    has_unit_root = dickey_fuller > _DICKEY_FULLER_LIMIT
    return bool(has_unit_root and abs(autocorrelation) < _MIN_AUTOCORRELATION and not has_skill)
