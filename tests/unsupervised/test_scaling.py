import numpy as np
import pytest
from sklearn import datasets

from dacli.unsupervised.scaling import fit_scaling

rng = np.random.default_rng(0)


def make_moving_peak(bins, width, noise):
    peaks = np.exp(-0.5 * ((np.linspace(-1, 1, bins) - rng.normal(0, 0.1, (300, 1))) / width) ** 2)
    return peaks + noise * rng.normal(size=peaks.shape)


ONE_UNIT = {
    "coarse profile": make_moving_peak(16, 0.2, 0.003),
    "narrow profile without noise": make_moving_peak(200, 0.03, 0),
    "counts": rng.poisson(1000 * np.exp(-0.5 * np.linspace(-5, 5, 50) ** 2), (300, 50)).astype(float),
    "flattened images": datasets.load_digits().data,
}
MIXED_UNITS = {
    "wine": datasets.load_wine().data,
    "breast cancer": datasets.load_breast_cancer().data,
    "one large column": rng.normal(size=(300, 50)) * np.where(np.arange(50) == 7, 20, 1),
    "two units": (rng.normal(size=(300, 1)) + 0.3 * rng.normal(size=(300, 10))) * np.repeat([1, 1000], 5),
}


@pytest.mark.parametrize("name", ONE_UNIT)
def test_unnamed_bins_have_one_scale(name):
    scaling = fit_scaling(ONE_UNIT[name])
    assert scaling.is_profile
    np.testing.assert_array_equal(scaling.divisors, 1)


@pytest.mark.parametrize("name", MIXED_UNITS)
def test_unnamed_columns_in_different_units_get_unit_variance(name):
    values = MIXED_UNITS[name]
    np.testing.assert_allclose(fit_scaling(values)(values).std(axis=0), 1)


def test_a_profile_beside_settings_is_scaled_as_a_whole():
    values = np.column_stack([rng.normal(0, 1e4, 300), np.full(300, 0.1), make_moving_peak(20, 0.3, 0.01)])
    scaling = fit_scaling(values, names=["voltage", "fixed", *(f"bin{i}" for i in range(20))])
    variances = scaling(values).var(axis=0)
    assert scaling.block_sizes == (1, 1, 20)
    assert np.ptp(scaling.divisors[2:]) == 0
    assert (variances[0], variances[1], variances[2:].mean()) == pytest.approx((1, 0, 1))


def test_a_given_mode_overrides_the_choice():
    profile, mixed = ONE_UNIT["coarse profile"], MIXED_UNITS["wine"]
    np.testing.assert_allclose(fit_scaling(profile, "standard").divisors, profile.std(axis=0))
    np.testing.assert_array_equal(fit_scaling(mixed, "none")(mixed), mixed)


@pytest.mark.parametrize("level", [0.1, 3.52e8])
@pytest.mark.parametrize("names", [(), ("a", "b", "c")])
def test_single_precision_rounding_has_no_effect_but_a_fine_variation_has(level, names):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 3))
    values[:, 2] = np.float32(level) + np.spacing(np.float32(level)) * rng.integers(-1, 2, 60)
    assert fit_scaling(values, names=names)(values)[:, 2].std() < 1e-6
    values[:, 2] = level * (1 + 3e-8 * rng.normal(size=60))
    assert not fit_scaling(values, names=names).constant_mask.any()
