"""Measurable causes of a network's bad forecasts."""

from collections.abc import Iterator, Sequence

import numpy as np

from dacli.arrays import Floats
from dacli.esn.network import Network
from dacli.esn.reservoir import NetworkState
from dacli.esn.training import iter_training_blocks

SATURATION_THRESHOLD = 2.5
"""Above this pre-activation, the slope of tanh is under 3%."""
MAX_LOOP_GAIN = 1.5
MIN_RETENTION = 0.8
MIN_RIDGE, MAX_RIDGE = 0.1, 500
MIN_UNIT_COUNT = 30
MAX_SERIES_COUNT = 4


def diagnose_network(network: Network, series: Sequence[Floats]) -> Iterator[str]:
    """Yield the likely causes of bad forecasts, each with its fix, from the first few training `series`."""
    settings, scaled = network.settings, [*map(network.scaler.transform, series[:MAX_SERIES_COUNT])]
    yield from _diagnose_reservoir(network, scaled)
    yield from _diagnose_readout(network, scaled)
    if settings.degree > 1:
        yield "Powers of the states grow fast outside the training range; try `degree: 1`."
    if settings.dropped_states:
        yield f"The readout never learnt the first {settings.dropped_states:,} steps; lower `dropped_states`."
    if settings.decompose:
        yield "The errors of trend and remainder can amplify each other; turn off `decompose`."
    if "regular" not in settings.reservoir_specs:
        yield "The regular reservoir, which follows every step, is left out; set `weights.regular` above 0."


def _diagnose_reservoir(network: Network, scaled: Sequence[Floats]) -> Iterator[str]:
    settings, reservoir = network.settings, network.reservoirs[0]
    median_input = np.median(np.concatenate(scaled), axis=0)
    activation = reservoir.weights[0] + median_input @ reservoir.weights[1 : 1 + len(median_input)]
    saturated_fraction = np.mean(np.abs(activation) > SATURATION_THRESHOLD)
    if saturated_fraction > 0.5:
        is_unscaled = settings.scaler == "none"
        fix = "set `scaler: minmax`" if is_unscaled else "lower `input_scaling` or `bias_scaling`"
        yield f"{saturated_fraction:.0%} of the units are saturated and hardly respond to the input; {fix}."
    gain = settings.spectral_radius * (settings.tanh_leak or settings.leak) / settings.leak
    if gain > MAX_LOOP_GAIN:
        yield (
            f"The loop gain, spectral_radius × tanh_leak / leak, is {gain:.3g}. Well above 1 the reservoir "
            "keeps up activity of its own and stops following the input; lower `spectral_radius`."
        )
    retention = 1 - settings.leak * (1 - gain)
    if retention < MIN_RETENTION:
        yield (
            f"The reservoir keeps at most {retention:.0%} of its state per step, so it sees the present "
            "value but hardly the slope; lower `leak` or raise `spectral_radius`."
        )
    unit_count = sum(units for units, _ in settings.reservoir_specs.values())
    if unit_count < MIN_UNIT_COUNT:
        yield f"The readout has only {unit_count} states to work with; raise `units`."


def _diagnose_readout(network: Network, scaled: Sequence[Floats]) -> Iterator[str]:
    settings, weights = network.settings, network.readout.weights
    error_ratio = _compute_persistence_ratio(network, scaled)
    if error_ratio > 1.02:
        fix = "`noise` or `ridge`" if settings.noise else "`ridge`"
        yield (
            f"Even one step ahead on its training data, the readout's error is {error_ratio - 1:.0%} above "
            f"the last value's. It underfits, and the bias adds up over the steps; lower {fix}."
        )
    elif settings.ridge > MAX_RIDGE:
        yield f"A ridge of {settings.ridge:g} pulls every forecast towards the mean; lower `ridge`."
    elif settings.ridge < MIN_RIDGE:
        yield (
            f"With a ridge of {settings.ridge:g} the readout overfits the training data, "
            "and feeding its output back amplifies the errors; raise `ridge`."
        )
    count = np.count_nonzero(weights.any(axis=1))
    if settings.readout == "elastic-net" and count < len(weights) / 2:
        yield f"The L1 penalty left only {count} of the readout's {len(weights)} terms; lower `l1_ratio`."


def _compute_persistence_ratio(network: Network, scaled: Sequence[Floats]) -> float:
    """Return the readout's one-step RMS error, divided by that of repeating the last value."""
    settings = network.settings.model_copy(update={"noise": 0})
    feature_count, column_count = network.readout.weights.shape
    readout_sse = persistence_sse = 0.0
    state = NetworkState(settings, network.reservoirs, len(scaled))
    for rows, _ in iter_training_blocks(state, scaled, column_count, random_state=0):
        features, targets = np.hsplit(rows, [feature_count])
        readout_sse += np.sum((targets - network.readout(features)) ** 2)
        persistence_sse += np.sum((targets - features[:, 1 : 1 + column_count]) ** 2)
    return float(np.sqrt(readout_sse / persistence_sse)) if persistence_sse else 1.0
