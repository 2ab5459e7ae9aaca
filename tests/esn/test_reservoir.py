import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.esn.reservoir import NetworkState, build_reservoirs, compute_spectral_radius, draw_unscaled_weights
from dacli.esn.settings import LongShortSettings, ModularSettings


@given(st.integers(0, 10**6), st.integers(1, 30), st.sampled_from([1e-6, 0.02, 0.05, 0.3, 1.0]))
def test_recurrent_weights_have_radius_one_and_are_bounded(random_state, units, connectivity):
    recurrent = draw_unscaled_weights(random_state, "regular", units, connectivity, 1).recurrent
    assert np.abs(np.linalg.eigvals(recurrent)).max() == pytest.approx(1, abs=1e-5)
    assert np.abs(recurrent).max() <= 2 + 1e-5


def test_connectivity_is_the_fraction_of_nonzero_weights():
    [reservoir] = build_reservoirs(ModularSettings(units=50, connectivity=0.3, spectral_radius=0.7), 1, 0)
    recurrent = reservoir.weights[2:]
    assert np.count_nonzero(recurrent) == 750
    assert np.abs(np.linalg.eigvals(recurrent)).max() == pytest.approx(0.7, abs=1e-5)


@pytest.mark.parametrize(
    ("matrix", "radius"),
    [([[0, 5], [0, 0]], 0), ([[0, -2], [2, 0]], 2), ([[0.5, 1], [0, 0.5]], 0.5), ([[0, 9], [1, 0]], 3)],
    ids=["nilpotent", "rotation", "defective", "cycle"],
)
def test_spectral_radius_of_special_matrices(matrix, radius):
    assert compute_spectral_radius(np.array(matrix, float)) == pytest.approx(radius, rel=2e-5)


def test_reservoirs_are_independent_and_a_weight_of_zero_builds_none():
    [regular, short] = build_reservoirs(LongShortSettings(units=10), 1, 0)
    [only_short] = build_reservoirs(LongShortSettings(units=10, weights={"regular": 0}), 1, 0)
    assert not np.allclose(regular.weights, short.weights)
    np.testing.assert_array_equal(only_short.weights, short.weights)


def test_a_sparse_reservoir_of_mixed_units_follows_the_equation():
    settings = ModularSettings(units=340, connectivity=0.01, mixed_units=True, precision="double")
    [reservoir] = build_reservoirs(settings, 1, 0)
    weights, expected = reservoir.weights, np.zeros(340)
    assert reservoir.sparse_weights is not None
    assert np.abs(np.linalg.eigvals(weights[2:])).max() == pytest.approx(0.35, rel=0.005)
    assert not weights[2:, -51:].any()
    factors = np.append(0.02 ** (1 - np.arange(34) / 34), np.ones(306))
    state = NetworkState(settings, [reservoir], 1)
    for value in (0.3, -1, 0.5):
        expected += factors * (np.tanh([1, value, *expected] @ weights) - 0.25 * expected)
        np.testing.assert_allclose(state.feed_series(np.array([[value]]))[0, 2:], expected, atol=1e-12)
