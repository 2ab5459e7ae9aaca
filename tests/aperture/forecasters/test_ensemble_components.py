import numpy as np
import pytest
from scipy.linalg import block_diag, null_space
from scipy.special import softmax

from dacli.aperture.curves import Curve
from dacli.aperture.forecasters import ensemble_tuning
from dacli.aperture.forecasters.ensemble_deviations import (
    GaussianProcesses,
    RidgeReadouts,
    build_kernels,
    draw_reservoir_weights,
)
from dacli.aperture.forecasters.ensemble_groups import build_groups, choose_knots

LOG_TURNS = np.linspace(np.log(100), np.log(1e5), 16)
MEAN_DA = 20 / LOG_TURNS**0.4


def draw_deviations(seed_count):
    values = 0.01 * np.random.default_rng(0).normal(size=(seed_count, 16)).cumsum(axis=1)
    return values - values.mean(axis=0)


def test_each_kernel_forecasts_the_conditional_mean_of_its_process():
    processes = GaussianProcesses(LOG_TURNS, MEAN_DA, draw_deviations(6), [], 20)
    covariances = build_kernels(LOG_TURNS, MEAN_DA, 20)
    expected = np.linalg.solve(covariances[:, :10, :10], covariances[:, :10, 9:]).swapaxes(1, 2)
    assert processes.compute_slopes(9) == pytest.approx(expected, abs=1e-7)
    # Every kernel keeps the last observed deviation, so its mean slope is the sum of the kernels' weights.
    assert processes.compute_posterior(np.zeros((1, 10)))[0][0, -1] == pytest.approx(1)


def test_the_first_kernel_keeps_the_last_deviation():
    processes = GaussianProcesses(LOG_TURNS, MEAN_DA, draw_deviations(6), [], 1)
    mean_slopes, _, _ = processes.compute_posterior(np.zeros((1, 10)))
    assert mean_slopes == pytest.approx(np.tile(np.eye(10)[-1], (7, 1)), abs=1e-7)


def test_kernels_are_weighted_by_the_likelihood_of_the_contrasts_of_all_seeds(monkeypatch):
    monkeypatch.setattr(ensemble_tuning, "EVIDENCE_DECAY", np.inf)
    deviations, lengths = draw_deviations(5), [16, 16, 16, 10, 7]
    seeds = [row[:length] for row, length in zip(deviations, lengths, strict=True)]
    processes = GaussianProcesses(LOG_TURNS, MEAN_DA, deviations[:3], seeds[3:], 8)
    # Contrasts are the combinations of all values that do not depend on the mean curve.
    basis = null_space(np.hstack([np.eye(16)[:, :length] for length in lengths]))
    contrasts, log_likelihoods = np.concatenate(seeds) @ basis, []
    for kernel in build_kernels(LOG_TURNS, MEAN_DA, 8):
        covariance = basis.T @ block_diag(*(kernel[:length, :length] for length in lengths)) @ basis
        scale = contrasts @ np.linalg.solve(covariance, contrasts) / len(contrasts)
        log_likelihoods.append(-np.linalg.slogdet(scale * covariance).logabsdet / 2)
    expected = np.tensordot(softmax(log_likelihoods), processes.compute_slopes(9), 1)
    assert processes.compute_posterior(np.zeros((1, 10)))[0] == pytest.approx(expected, abs=1e-6)


def test_leave_one_out_residuals_equal_those_of_refitting(monkeypatch):
    monkeypatch.setattr(ensemble_tuning, "RIDGES", np.array([0.1]))
    past, targets = np.split(draw_deviations(8), [10], axis=1)
    readouts = RidgeReadouts(draw_reservoir_weights(20, 0), past, past)
    states = readouts._observed
    penalty = np.diag([0, *[0.1 * np.sum(states**2) / 8] * states.shape[1]])
    rows = np.column_stack([np.ones(8), states])
    expected = []
    for seed in range(8):
        mask = np.arange(8) != seed
        readout = np.linalg.solve(rows[mask].T @ rows[mask] + penalty, rows[mask].T @ targets[mask])
        expected.append(targets[seed] - rows[seed] @ readout)
    assert readouts.predict_targets(targets)[1][0] == pytest.approx(np.array(expected))


def test_knots_of_sampled_curves_lie_on_their_samples():
    turns = np.arange(1000, 100_001, 1000)
    knots = choose_knots([Curve("1", turns, 1 / turns, 100_000)], 100_000)
    assert knots[:4].tolist() == [1000, 2000, 3000, 4000]
    assert set(knots) < set(turns)
    assert knots[-1] == 100_000


def test_an_earlier_horizon_forms_a_group_only_with_many_more_seeds():
    lengths = [10**6] * 4 + [500_000] + [10**5] * 5
    curves = [Curve(str(seed), np.array([1]), np.ones(1), length) for seed, length in enumerate(lengths)]
    groups = build_groups(curves)
    assert [(group.horizon, len(group.curves)) for group in groups] == [(10**5, 10), (10**6, 4)]
