import numpy as np
import pytest

from dacli.aperture.planning.fit import HazardTable, ScaleModel
from dacli.aperture.planning.short_run import ShortRun
from tests.aperture.planning.synthetic_losses import UNTIL, make_complete_study


def test_the_mixed_model_equals_a_dense_gaussian_process():
    study = make_complete_study(4, 3).until(1000)
    scales, generator = ScaleModel(study, ShortRun(study, UNTIL)), np.random.default_rng(0)
    mean, variance = scales.compute_cavity()
    scales.update_factors(mean + generator.normal(0, 0.2, 12), variance * generator.uniform(0.2, 0.9, 12))
    scales._solve_posterior()
    design = np.concatenate([scales.common, scales.local], axis=2).reshape(12, -1)
    prior, size = scales.variances[scales.group], scales.common.shape[2]
    same_configuration = study.configuration_of_ray[:, None] == study.configuration_of_ray
    kernel = (design * prior)[:, :size] @ design[:, :size].T
    kernel += same_configuration * ((design * prior)[:, size:] @ design[:, size:].T)
    covariance = np.linalg.solve(np.eye(12) + kernel * scales.factor_precision, kernel)
    assert scales.effect == pytest.approx(covariance @ scales.factor_shift)
    assert scales.effect_variance == pytest.approx(covariance.diagonal())
    deviations = np.sqrt(covariance.diagonal())
    sample_covariance = np.cov(scales.draw_standard_effects(20_000, generator))
    assert sample_covariance == pytest.approx(covariance / np.outer(deviations, deviations), abs=0.04)


def test_the_expected_lifetime_is_that_of_a_power_law():
    table = HazardTable()
    table.outside_rates = np.full(4, 0.5)  # Over two decades: S = (N / start)^(-2 / ln 100).
    power = 2 / np.log(100)
    expected = 0.01 + 0.01**power * (1 - 0.01 ** (1 - power)) / (1 - power)
    assert table.compute_lifetimes(0.01)[0, 0, 0] == pytest.approx(expected, rel=0.005)
