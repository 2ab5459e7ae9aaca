import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import ElasticNet

from dacli.esn.readout import LeastSquares, Moments


def build_problem(x, y, is_factored=False):
    first, second = np.array_split(np.hstack([x, y]), 2)
    return LeastSquares(
        Moments.from_rows(first, is_factored) + Moments.from_rows(second, is_factored), np.ones(x.shape[1])
    )


def draw_rows(row_count=50):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 8))
    return x, x[:, :2] * [2, -1] + rng.normal(0, 0.3, (row_count, 2))


@pytest.mark.parametrize("is_factored", [False, True])
@pytest.mark.parametrize("row_count", [5, 50])
def test_ridge_solves_the_normal_equations(is_factored, row_count):
    x, y = draw_rows(row_count)
    expected = np.linalg.solve(x.T @ x + 3 * np.eye(8), x.T @ y)
    np.testing.assert_allclose(build_problem(x, y, is_factored).solve_ridge(3), expected, atol=1e-12)
    for l1_ratio in (0, 1e-300, 1e-9):
        np.testing.assert_allclose(
            build_problem(x, y, is_factored).solve_elastic_net(3, l1_ratio), expected, atol=1e-7
        )


def test_the_factor_is_accurate_where_the_gram_matrix_is_singular():
    x = np.vander(np.linspace(0, 1, 200), 15)
    assert np.linalg.cond(x) > 1e10
    np.testing.assert_allclose(
        build_problem(x, x @ np.ones((15, 1)), is_factored=True).solve_ridge(0), 1, atol=1e-4
    )


def test_no_ridge_and_repeated_features_give_the_minimum_norm_solution():
    x, y = draw_rows()
    x = np.hstack([x, x])
    np.testing.assert_allclose(
        build_problem(x, y, is_factored=True).solve_ridge(0), np.linalg.pinv(x) @ y, atol=1e-10
    )


@pytest.mark.parametrize("l1_ratio", [0.1, 0.5, 1.0])
def test_elastic_net_equals_scikit_learn(l1_ratio):
    x, y = draw_rows()
    l1, l2 = 10 * l1_ratio / (2 * len(x)), 10 * (1 - l1_ratio) / len(x)
    expected = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), fit_intercept=False, tol=1e-14).fit(x, y).coef_.T
    solution = build_problem(x, y).solve_elastic_net(10, l1_ratio)
    np.testing.assert_allclose(solution, expected, atol=1e-8)
    np.testing.assert_array_equal(solution == 0, expected == 0)


@given(st.floats(-4, 4), st.floats(0.01, 1), st.integers(0, 100))
def test_elastic_net_is_optimal_on_collinear_features(log_ridge, l1_ratio, seed):
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, (300, 1))
    x, y = np.tanh(u * rng.uniform(-3, 3, 40) + rng.uniform(-9, 9, 40)), u + rng.normal(0, 0.01, u.shape)
    ridge = 10**log_ridge
    w = build_problem(x, y).solve_elastic_net(ridge, l1_ratio)
    subgradient = 2 * (x.T @ (y - x @ w) - ridge * (1 - l1_ratio) * w) / (ridge * l1_ratio)
    assert np.abs(subgradient).max() < 1.01
    np.testing.assert_allclose(subgradient[np.abs(w) > 1e-8], np.sign(w[np.abs(w) > 1e-8]), atol=0.01)


def test_a_ridge_below_the_rounding_error_still_solves_repeated_features():
    x, y = draw_rows()
    huge = 1e12 * np.hstack([x, x])
    np.testing.assert_allclose(
        huge @ build_problem(huge, y).solve_ridge(1), x @ np.linalg.pinv(x) @ y, atol=1e-8
    )
