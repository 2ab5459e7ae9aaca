"""Training: collect the features of known series in open loop, and fit readouts to them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import cycle
from operator import add

import numpy as np

from dacli.arrays import Bools, Floats, Ints
from dacli.errors import InputError
from dacli.esn.readout import LeastSquares, Moments, Readout
from dacli.esn.reservoir import (
    ClosedLoop,
    NetworkState,
    Reservoir,
    compute_feature_scales,
    create_rng,
    iter_feature_blocks,
    pad_series,
)
from dacli.esn.settings import NetworkSettings
from dacli.progress import open_progress_bar
from dacli.unsupervised.neural import TrainingOptions, fit_perceptron

BLOCK_ROW_COUNT = 2048

VALIDATION_FRACTION = 0.25
MAX_MLP_ROWS = 20_000
MIN_RELATIVE_STD = 1e-4
TRIAL_START_FRACTIONS = np.geomspace(0.02, 0.5, 24)
"""The start of each trial forecast within a validation range. Trials cycle through the series."""
TRIAL_WINDOW_COUNT = 10
"""The length of a trial forecast, in units of `loss_window`."""
MAX_TRIAL_ERROR_RATIO = 1.15
"""Trial forecasts of a few series are noisy, so only an error clearly above the ridge's rejects the MLP."""


def iter_training_blocks(
    state: NetworkState, series: Sequence[Floats], output_count: int, random_state: int
) -> Iterator[tuple[Floats, Ints]]:
    """Drive the zero `state`, which a single series leaves at its end.

    Yield rows of [features, the first `output_count` columns of the next step], and each row's series index.
    """
    settings, (values, lengths) = state.settings, pad_series(series)
    step_count, width, active = len(values) - 1, state.feature_count + output_count, np.arange(len(series))
    targets, noise, rng = values[1:, :, :output_count], settings.noise, create_rng(random_state, "noise")
    sample_noise = (lambda shape: rng.uniform(-noise, noise, shape)) if noise else None
    with open_progress_bar("Driving the reservoir", step_count) as advance:
        if len(series) == 1:
            for block in iter_feature_blocks(state, values[:-1, 0], targets[:, 0], sample_noise):
                if len(rows := block[max(settings.dropped_states - state.step + len(block), 0) :]):
                    yield rows, np.zeros(len(rows), int)
                advance(len(block))
        while state.step < step_count:
            unfinished = np.flatnonzero(lengths[active] - 1 > state.step)
            state, active = state.select_series(unfinished), active[unfinished]
            block_steps = max(BLOCK_ROW_COUNT, 2 * width) // len(active) + 1
            steps = np.arange(state.step, min(state.step + block_steps, step_count))[:, None]
            block = np.empty((len(steps), len(active), width))
            for rows, inputs in zip(block, values[steps, active], strict=True):
                rows[:, :-output_count] = state.feed_inputs(inputs, sample_noise)
            block[..., -output_count:] = targets[steps, active]
            mask = (steps >= settings.dropped_states) & (steps < lengths[active] - 1)
            series_indices = np.broadcast_to(active, mask.shape)[mask]
            yield block.reshape(-1, width) if mask.all() else block[mask], series_indices
            advance(len(steps))


def fit_readouts(
    variants: Sequence[NetworkSettings],
    reservoirs: Sequence[Reservoir],
    series: Sequence[Floats],
    subsets: Sequence[Ints],
    output_count: int,
    random_state: int,
) -> list[list[Readout]]:
    """Return `readouts[variant][subset]` from one pass over `series`. Variants must share `dynamics_key`."""
    for subset in subsets:
        check_series_length(variants[0], [series[index] for index in subset])
    indices = np.unique(np.concatenate(subsets))
    state = NetworkState(variants[0], reservoirs, len(indices))
    blocks = iter_training_blocks(state, [series[index] for index in indices], output_count, random_state)
    subset_masks = np.array([np.isin(indices, subset) for subset in subsets])
    subset_moments = accumulate_moments(blocks, subset_masks, any(v.is_ill_conditioned for v in variants))
    readouts: list[list[Readout]] = [[] for _ in variants]
    for subset, moments in zip(subsets, subset_moments, strict=True):
        subset_series = [series[index] for index in subset]
        problems: dict[bytes, LeastSquares] = {}
        for settings, variant_readouts in zip(variants, readouts, strict=True):
            scales = compute_feature_scales(settings, reservoirs[0].input_count)
            problem = problems.setdefault(scales.tobytes(), LeastSquares(moments, scales))
            variant_readouts.append(solve_readout(settings, problem, reservoirs, subset_series, random_state))
    return readouts


def solve_readout(
    settings: NetworkSettings,
    problem: LeastSquares,
    reservoirs: Sequence[Reservoir],
    series: Sequence[Floats],
    random_state: int,
) -> Readout:
    """Return the readout of `settings`, given the `problem` of the features of `series`."""
    l1_ratio = settings.l1_ratio if settings.readout == "elastic-net" else 0
    linear = Readout(problem.solve_elastic_net(settings.ridge, l1_ratio))
    if settings.readout == "mlp":
        return _MlpTrainer(settings, reservoirs, series, random_state).fit(linear)
    return linear


def check_series_length(settings: NetworkSettings, series: Sequence[Floats]) -> None:
    max_length = max(map(len, series), default=0)
    if max_length < 2:
        raise InputError(
            f"A network needs a training series of at least 2 points; got {max_length}. "
            "Use longer data or a smaller step."
        )
    if max_length < settings.dropped_states + 2:
        raise InputError(
            f"`model.dropped_states` must be at most {max_length - 2:,} for a training series of "
            f"{max_length:,} points; got {settings.dropped_states:,}."
        )


def accumulate_moments(
    blocks: Iterable[tuple[Floats, Ints]], subset_masks: Bools, is_factored: bool
) -> Iterable[Moments]:
    """Return the moments of each row of `subset_masks` (subsets, series).

    Series that belong to the same subsets form a group, so that each row is multiplied out only once.
    """
    group_masks, group_of_series = np.unique(subset_masks, axis=1, return_inverse=True)
    sums: dict[int, Moments] = {}
    for rows, series_indices in blocks:
        groups = group_of_series.ravel()[series_indices]
        for group in np.unique(groups).tolist():
            indices = np.flatnonzero(groups == group)
            span = rows[indices[0] : indices[-1] + 1]
            group_rows = span if len(span) == len(indices) else rows[indices]  # A slice is not copied.
            moments = Moments.from_rows(group_rows, is_factored)
            sums[group] = sums[group] + moments if group in sums else moments
    return (reduce(add, (sums[group] for group in sums if mask[group])) for mask in group_masks)


@dataclass(frozen=True, eq=False)
class _MlpTrainer:
    settings: NetworkSettings
    reservoirs: Sequence[Reservoir]
    series: Sequence[Floats]
    random_state: int

    def fit(self, linear: Readout) -> Readout:
        """Fit an MLP to the residuals of `linear`, and add it unless it worsens the validation forecasts."""
        settings, rng = self.settings, create_rng(self.random_state, "readout")
        features, residuals, series_indices, steps = self._sample_rows(linear, rng)
        # Hold out entire series, or the end of a single one.
        starts, indices = np.array([len(values) for values in self.series]), np.unique(series_indices)
        if len(indices) > 1:
            starts[rng.permutation(indices)[: max(1, round(VALIDATION_FRACTION * len(indices)))]] = 0
        else:
            starts[indices] = np.quantile(steps, 1 - VALIDATION_FRACTION)
        is_training = steps < starts[series_indices]
        if is_training.all() or not is_training.any():
            return linear
        # The MLP standardises its inputs, which would amplify the rounding errors of saturated units.
        features[:, features[is_training].std(axis=0) < MIN_RELATIVE_STD * np.abs(features).max(axis=0)] = 0
        training, validation = ((features[mask], residuals[mask]) for mask in (is_training, ~is_training))
        options = TrainingOptions(settings.loss, settings.epochs, settings.patience, settings.learning_rate)
        with np.errstate(over="ignore"):  # The slope of tanh is 1 / cosh², correctly 0 where cosh overflows.
            correction, curves = fit_perceptron(training, validation, settings.layers, options, rng)
        linear = replace(linear, learning_curves=curves)
        if np.argmin(curves["validation"]) == 0:
            return linear
        corrected = replace(linear, correction=correction)
        linear_error, corrected_error = self._score_closed_loop(starts, [linear, corrected])
        return corrected if corrected_error <= MAX_TRIAL_ERROR_RATIO * linear_error else linear

    def _sample_rows(self, linear: Readout, rng: np.random.Generator) -> tuple[Floats, Floats, Ints, Ints]:
        """Return the features, window-averaged residuals, series indices and steps of a sample of rows."""
        settings, series, samples = self.settings, self.series, []
        fraction = MAX_MLP_ROWS / sum(max(len(values) - 1 - settings.dropped_states, 0) for values in series)
        state = NetworkState(settings, self.reservoirs, len(series))
        for rows, indices in iter_training_blocks(state, series, linear.weights.shape[1], self.random_state):
            features, targets = np.hsplit(rows, [len(linear.weights)])
            mask = rng.random(len(rows)) < fraction
            samples.append((features[mask], targets - linear(features), indices, mask))
        features, residuals, indices, mask = map(np.concatenate, zip(*samples, strict=True))
        steps, ends = np.empty_like(indices), np.cumsum(np.bincount(indices))
        for row_indices in np.split(np.argsort(indices, kind="stable"), ends[:-1]):
            residuals[row_indices] = _compute_forward_mean(residuals[row_indices], settings.loss_window or 1)
            steps[row_indices] = settings.dropped_states + np.arange(len(row_indices))
        return features, residuals[mask], indices[mask], steps[mask]

    def _score_closed_loop(self, validation_starts: Ints, readouts: Sequence[Readout]) -> Floats:
        """Return each readout's mean absolute validation error in closed loop, where biases accumulate."""
        ranges = zip(self.series, validation_starts, strict=True)
        validation = [(values, start) for values, start in ranges if start < len(values)]
        horizon = TRIAL_WINDOW_COUNT * (self.settings.loss_window or 1)
        observed, targets, errors = [], [], []
        for fraction, (values, first) in zip(TRIAL_START_FRACTIONS, cycle(validation)):
            start = max(1, first + int(fraction * (len(values) - first)))
            targets.append(values[: start + horizon])
            observed.append(targets[-1].copy())
            observed[-1][start:, : readouts[0].weights.shape[1]] = np.nan
        loop = ClosedLoop(self.settings, self.reservoirs, observed)
        for readout in readouts:
            generated = loop.generate_series(readout, max(map(len, targets)))
            residuals = [row[: len(target)] - target for row, target in zip(generated, targets, strict=True)]
            errors.append(float(np.abs(np.concatenate(residuals)).clip(max=1e100).mean()))
        return np.nan_to_num(errors, nan=1e100)


def _compute_forward_mean(values: Floats, window: int) -> Floats:
    """Return the mean of the `window` rows from each row on; near the end, that of the last `window` rows."""
    sums = np.cumsum(np.pad(values, ((1, 0), (0, 0))), axis=0)
    ends = np.minimum(np.arange(len(values)) + window, len(values))
    starts = np.maximum(ends - window, 0)
    means: Floats = (sums[ends] - sums[starts]) / (ends - starts)[:, None]
    return means
