"""The predictive distribution of a seed's relative deviation from the mean curve.

It is a Bayesian average of Gaussian processes and of reservoir corrections. The evidence comes from the
training seeds and from the observed turns of all others, so that chance in a few seeds is not extrapolated.
The reservoir maps its last state directly to all later knots: nothing is fed back, so nothing can diverge.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from dacli.aperture.forecasters import ensemble_tuning as tuning
from dacli.arrays import Floats
from dacli.esn.reservoir import Reservoir, ReservoirState, draw_unscaled_weights

EPSILON = 1e-20
"""Keeps ratios of variances finite if the seeds are identical."""
_JITTER = 1e-9


class GaussianProcesses:
    """A fixed sample of kernels, each factorised once for forecasts from any knot."""

    def __init__(
        self, log_turns: Floats, mean_da: Floats, deviations: Floats, histories: Sequence[Floats], count: int
    ) -> None:
        """Score `count` kernels on the training seeds and on the observed turns of the other seeds.

        `deviations` has shape (training seeds, knots), and a mean of zero at each knot. Each of `histories`
        holds another seed's deviations at the knots that it was tracked to.
        """
        self.log_turns, self.deviations, self.histories = log_turns, deviations, histories
        self._factors = np.linalg.cholesky(build_kernels(log_turns, mean_da, count))
        self._inverses = _invert_lower_triangular(self._factors)
        self._log_diagonals = np.log(np.diagonal(self._factors, axis1=1, axis2=2))
        self._squared_sums, self._dofs = _sum_squared_innovations(self._inverses, [*deviations, *histories])

    def compute_slopes(self, last: int) -> Floats:
        """Return the maps (kernels, future, past) from past deviations to those from knot `last` on."""
        return self._factors[:, last:, : last + 1] @ self._inverses[:, : last + 1, : last + 1]

    def compute_posterior(self, observed: Floats) -> tuple[Floats, Floats, Floats]:
        """Weight the kernels by their likelihood, each at its best scale, for `observed` (seeds, past).

        Return the mean slopes, a future deviation's variance given the past ones, and the variance
        (seeds, future) between the kernels' forecasts.
        """
        last = observed.shape[1] - 1
        recency = np.exp(np.minimum(self.log_turns - self.log_turns[last], 0) / tuning.EVIDENCE_DECAY)
        dofs = recency * self._dofs
        scales = self._squared_sums @ recency / (dofs.sum() + EPSILON) + EPSILON
        weights = softmax(-self._log_diagonals @ dofs - dofs.sum() / 2 * np.log(scales))
        variances = np.sum(self._factors[:, last:, last + 1 :] ** 2, axis=2)
        slopes = self.compute_slopes(last)
        mean_slopes = np.tensordot(weights, slopes, 1)
        differences = np.sqrt(weights)[:, None, None] * (slopes - mean_slopes)
        covariances = differences.transpose(1, 2, 0) @ differences.transpose(1, 0, 2)
        kernel_variance = np.abs(np.sum(observed @ covariances * observed, axis=2).T)
        return mean_slopes, weights * scales @ variances, kernel_variance


def _sum_squared_innovations(inverses: Floats, histories: Sequence[Floats]) -> tuple[Floats, Floats]:
    """Return the sums of squares (kernels, knots) over the seeds at each knot, and their degrees of freedom.

    An innovation depends on earlier knots only, so seeds of any length share one likelihood. Centring the
    innovations integrates out the unknown mean curve.
    """
    is_tracked = np.arange(inverses.shape[1]) < np.array([[len(history)] for history in histories])
    padded = np.zeros(is_tracked.shape)
    padded[is_tracked] = np.concatenate(histories)
    covariances = np.array([np.cov(padded[mask].T, ddof=0) for mask in is_tracked.T])
    rows, counts = inverses.swapaxes(0, 1), is_tracked.sum(axis=0)
    variances: Floats = np.abs(np.sum(rows @ covariances * rows, axis=2)).T
    return variances * counts, counts - 1.0


def build_kernels(log_turns: Floats, mean_da: Floats, kernel_count: int) -> Floats:
    """Return covariances (kernels, knots, knots), up to scale, that sample the prior evenly.

    A deviation is the sum of an Ornstein-Uhlenbeck term, a level, a random walk and a trend. The first
    kernel has only the level and the walk, for which the last deviation is the best forecast.
    """
    time = _compute_loss_time(log_turns, mean_da)
    lags, elapsed = np.abs(time[:, None] - time), time - time[0]
    walk = np.minimum(elapsed[:, None], elapsed)
    length = tuning.TREND_LENGTH
    trend = length**2 * (1 + lags / length) * np.exp(-lags / length)
    # Multiples of the roots of primes form a low-discrepancy sequence.
    quantiles = np.modf(np.outer(np.sqrt([2, 3, 5, 7, 11]), np.arange(kernel_count)))[0][..., None, None]

    def sample_range(low: float, high: float, quantile: Floats) -> Floats:
        return low * (high / low) ** quantile

    growth = tuning.LEVEL_GROWTH * np.log((quantiles[0] + 0.005) / (1.005 - quantiles[0]))
    level = np.sqrt(sample_range(*tuning.LEVEL_VARIANCES, quantiles[1])) * np.exp(growth * time)
    covariances: Floats = np.exp(lags * (-1 / sample_range(*tuning.CORRELATION_TIMES, quantiles[2])))
    covariances += level.swapaxes(1, 2) * level
    covariances += sample_range(*tuning.WALK_VARIANCES, quantiles[3]) * walk
    covariances += sample_range(*tuning.TREND_VARIANCES, quantiles[4]) * trend
    covariances[0] = 100 + walk
    return covariances + _JITTER * np.eye(len(time))


def _compute_loss_time(log_turns: Floats, mean_da: Floats) -> Floats:
    """Return the processes' time, which rises with the mean curve's loss, slightly with ln N, and ends at 0.

    Seeds differ most where particles are lost. The last two decades set the unit, so that the result does
    not depend on the first turn of the data.
    """
    loss = -np.log(np.minimum.accumulate(np.maximum(mean_da, mean_da.max() / 10 + EPSILON)))
    loss, log_turns = loss - loss[-1], log_turns - log_turns[-1]
    start = min(int(np.searchsorted(log_turns, -4.7)), len(log_turns) - 2)
    # The lower bound keeps the time of early losses finite on a curve that has become flat.
    loss_rate = max(loss[start] / log_turns[start], loss[0] / log_turns[0] / 4) + EPSILON
    time: Floats = tuning.TIME_PER_LOSS * loss / loss_rate + tuning.TIME_PER_E_FOLD * log_turns
    return time


def _invert_lower_triangular(factors: Floats) -> Floats:
    """Invert all `factors` by forward substitution; `np.linalg.inv` would not exploit their structure."""
    inverses = np.zeros_like(factors)
    for row in range(factors.shape[1]):
        inverses[:, row, :row] = -(factors[:, row, None, :row] @ inverses[:, :row, :row])[:, 0]
        inverses[:, row, row] = 1
        inverses[:, row, : row + 1] /= factors[:, row, row, None]
    return inverses


def draw_reservoir_weights(unit_count: int, random_state: int) -> Floats:
    if not unit_count:
        return np.zeros((2, 0))
    weights = draw_unscaled_weights(random_state, "regular", unit_count, connectivity=1, column_count=1)
    bias, inputs = tuning.BIAS_SCALING * weights.bias, tuning.INPUT_SCALING * weights.inputs
    return np.vstack([bias, inputs, tuning.SPECTRAL_RADIUS * weights.recurrent])


class RidgeReadouts:
    """The final states of the training and observed seeds, factorised once for every target and ridge."""

    def __init__(self, weights: Floats, training: Floats, observed: Floats) -> None:
        inputs, count = np.concatenate([training, observed])[:, -tuning.INPUT_KNOT_COUNT :], len(training)
        state = ReservoirState.create_zero(Reservoir(weights, tuning.LEAK, tuning.LEAK), len(inputs))
        for step, knot_inputs in enumerate((inputs / (inputs[:count].std() + 1e-6)).T):
            states = state.feed_inputs(knot_inputs[:, None], step)[:, 2:]
        states -= states[:count].mean(axis=0)
        self._left, self._singular, right = np.linalg.svd(states[:count], full_matrices=False)
        self._observed = states[count:] @ right.T

    def predict_targets(self, targets: Floats) -> tuple[Floats, Floats]:
        """Return the predictions for the observed seeds, and the training seeds' leave-one-out residuals.

        `targets` (seeds, knots) have zero mean. Both results have shape (ridges, seeds, knots).
        """
        seed_count, left, singular = len(targets), self._left, self._singular
        gains = singular / (singular**2 + tuning.RIDGES[:, None] * (np.sum(singular**2) / seed_count + 1e-12))
        readouts = gains[..., None] * (left.T @ targets)
        leverages = 1 / seed_count + (gains * singular) @ (left**2).T
        residuals = (targets - (left * singular) @ readouts) / (1 - leverages[..., None])
        return self._observed @ readouts, residuals


def _predict_candidates(
    reservoir: Floats, slopes: Floats, training: Floats, observed: Floats
) -> tuple[Floats, Floats]:
    """Return the forecasts and the leave-one-out residuals, each of shape (candidates, seeds, knots).

    A candidate is the processes' forecast or mean-drop, corrected by the reservoir at one ridge. The first
    has an infinite ridge, and so is the processes' own forecast.
    """
    last = observed.shape[1] - 1
    past, future = training[:, : last + 1], training[:, last:]
    readouts = RidgeReadouts(reservoir, past, observed)
    process_corrections, process_residuals = readouts.predict_targets(future - past @ slopes.T)
    baseline_corrections, baseline_residuals = readouts.predict_targets(future - past[:, -1:])
    forecasts = [observed @ slopes.T + process_corrections, observed[:, -1:] + baseline_corrections]
    return np.concatenate(forecasts), np.concatenate([process_residuals, baseline_residuals])


def _compute_log_likelihood(residuals: Floats, log_turns: Floats) -> Floats:
    """Return each candidate's Laplace likelihood at its best scale, for `residuals` at `log_turns`."""
    # Forecasts are scored on a linear grid of turns, where late knots represent more points.
    errors = np.abs(residuals).mean(axis=1) @ softmax(log_turns / 2) + EPSILON
    log_likelihood: Floats = -residuals.shape[1] * np.log(errors)
    return log_likelihood


def _backtest_candidates(processes: GaussianProcesses, reservoir: Floats, last: int) -> Floats | float:
    """Return the candidates' log likelihood for the other seeds' tracked decade before knot `last`."""
    truth = np.array([history[: last + 1] for history in processes.histories if len(history) > last])
    if len(truth) < tuning.MIN_SEED_COUNT:
        return 0
    start = max(last - tuning.KNOTS_PER_DECADE, 0)
    observed, training = truth[:, : start + 1], processes.deviations[:, : last + 1]
    slopes = processes.compute_posterior(observed)[0][: last + 1 - start]
    residuals = truth[:, start:] - _predict_candidates(reservoir, slopes, training, observed)[0]
    # The error of the mean curve is one sample, shared by all seeds.
    residuals -= residuals.mean(axis=1, keepdims=True)
    return _compute_log_likelihood(residuals, processes.log_turns[start : last + 1])


def predict_deviations(
    processes: GaussianProcesses, reservoir: Floats, observed: Floats
) -> tuple[Floats, Floats, Floats]:
    """Continue the `observed` deviations (seeds, knots), from their last knot on.

    Return their mean, the variance (knots,) of an average seed about it, and the variance of the mean from
    the lack of training seeds at a seed's level.
    """
    seed_count, last = len(processes.deviations), observed.shape[1] - 1
    past, future = processes.deviations[:, : last + 1], processes.deviations[:, last:]
    slopes, process_variance, model_variance = processes.compute_posterior(observed)
    process_residuals = future - past @ slopes.T
    level, mean, residuals = observed[:, -1:], observed @ slopes.T, process_residuals
    if seed_count > 1:
        forecasts, loo_residuals = _predict_candidates(reservoir, slopes, processes.deviations, observed)
        log_weights = _compute_log_likelihood(loo_residuals, processes.log_turns[last:])
        log_weights += _backtest_candidates(processes, reservoir, last)
        log_weights[0] += np.log(tuning.PROCESS_ODDS * (len(forecasts) - 1))
        weights = softmax(log_weights)
        mean = np.tensordot(weights, forecasts, 1)
        model_variance += np.tensordot(weights, (forecasts - mean) ** 2, 1)
        # A leave-one-out residual includes the error of the mean curve, which the intervals add separately.
        residuals = np.tensordot(weights, loo_residuals, 1) * (seed_count - 1) / seed_count

    # The kernels' variance ignores the reservoir's gain, and a few seeds overstate it: apply its root.
    gain = np.sqrt((np.sum(residuals**2) + EPSILON) / (np.sum(process_residuals**2) + EPSILON))
    # Like the residuals, the variance is taken about the training seeds' own mean.
    prior_variance = min(gain, 1) * process_variance * (seed_count - 1) / seed_count
    squared_sums = np.sum(residuals**2, axis=0) + tuning.KERNEL_SEEDS * prior_variance
    noise_variance = squared_sums / (seed_count + tuning.KERNEL_SEEDS)

    selection_bias, selection_variance = _estimate_selection_effect(past, observed, noise_variance)
    # The spread includes `level`, since the lowest seeds alone would underestimate it.
    spread = past[:, -1] @ past[:, -1] + level**2 * seed_count / (seed_count + 1) + EPSILON
    slope_variance = tuning.SLOPE_VARIANCE * noise_variance * (seed_count * level**2 / spread)
    return mean - selection_bias, noise_variance, model_variance + slope_variance + selection_variance


def _estimate_selection_effect(
    training: Floats, observed: Floats, noise_variance: Floats
) -> tuple[Floats, Floats]:
    """Return the bias and the variance from having selected the lowest seeds for training.

    A seed above all training seeds suggests such a selection. They were then low partly by chance, and their
    drop says less about the others. A seed just above them is common after any selection, so it gets no bias.
    """
    level, training_levels = observed[:, -1:], training[:, -1]
    max_error = tuning.SELECTION_SLOPE * np.maximum(level - training_levels.max(), 0)
    error = np.minimum(max_error, tuning.MAX_SELECTION_ERROR * np.sqrt(noise_variance))
    dof = max(len(training) - 1, 1)
    threshold = tuning.SELECTION_Z_SCORE**2 * training_levels @ training_levels / dof + EPSILON
    bias = tuning.SELECTION_BIAS * error * level**4 / (level**4 + threshold**2)
    if len(training) == 1:
        return bias, error**2
    # A seed that drifted far more than the training seeds may do so again.
    indices = np.maximum(training.shape[1] - 1 - np.arange(len(noise_variance)), 0)
    training_drift, drift = ((values[:, indices] - values[:, -1:]) ** 2 for values in (training, observed))
    max_drift = tuning.SELECTION_Z_SCORE**2 * np.maximum.accumulate(training_drift.sum(axis=0)) / dof
    drift_variance = np.maximum.accumulate(np.maximum(drift - max_drift, 0), axis=1)
    return bias, error**2 + np.minimum(drift_variance, max_error**2)
