import numpy as np
import pytest

from dacli.errors import InputError
from dacli.limits import MAX_GAUSSIAN_PROCESS_PAIRS
from dacli.unsupervised.reduction import Reducer, fit_reducer
from dacli.unsupervised.settings import GaussianProcess, Mlp, Pca, Ridge, Uncompressed
from dacli.unsupervised.surrogate import Surrogate, fit_surrogate
from tests.unsupervised.scores import compute_explained_variance

INPUTS = np.random.default_rng(0).uniform(-1, 1, (240, 2))
PROFILES = np.exp(-(((np.linspace(-1, 1, 30) - 0.4 * INPUTS[:, :1]) / (0.3 + 0.1 * INPUTS[:, 1:])) ** 2))


def fit_and_restore(inputs, outputs, model):
    reducers = fit_reducer(inputs, Uncompressed()).reducer, fit_reducer(outputs, Pca(components=8)).reducer
    return Surrogate.from_arrays(fit_surrogate(inputs, outputs, reducers, model)[0].to_arrays())


def fit_regressor(inputs, outputs, model):
    identities = tuple(Reducer(np.ones(v.shape[1]), np.zeros(v.shape[1])) for v in (inputs, outputs))
    return fit_surrogate(inputs, outputs, identities, model)[0].regressor


def test_ridge_recovers_a_linear_map_and_reports_its_leave_one_out_error():
    rng = np.random.default_rng(1)
    inputs, weights = rng.normal(size=(25, 3)), rng.normal(size=(3, 2))
    outputs = inputs @ weights + 5 + 0.01 * rng.normal(size=(25, 2))
    regressor = fit_regressor(inputs, outputs, Ridge(ridge=1e-9))
    design = np.column_stack([inputs, np.ones(25)])
    leave_one_out = [
        design[row] @ np.linalg.lstsq(np.delete(design, row, 0), np.delete(outputs, row, 0))[0]
        for row in range(25)
    ]
    np.testing.assert_allclose(regressor.weights, weights, atol=0.02)
    np.testing.assert_allclose(
        regressor.errors, np.sqrt(np.mean((leave_one_out - outputs) ** 2, axis=0)), rtol=1e-4
    )


@pytest.mark.parametrize(("model", "min_variance"), [(GaussianProcess(), 0.999), (Mlp(epochs=25), 0.95)])
def test_a_nonlinear_map_is_learnt_and_inverted(model, min_variance):
    surrogate = fit_and_restore(INPUTS[:120], PROFILES[:120], model)
    assert compute_explained_variance(PROFILES[200:], surrogate.predict(INPUTS[200:])) > min_variance
    assert compute_explained_variance(INPUTS[200:], surrogate.invert(PROFILES[200:])) > min_variance


def test_an_input_without_effect_is_inverted_near_its_mean_and_far_inputs_are_flagged():
    inputs = np.column_stack([INPUTS, np.random.default_rng(2).normal(7, 1, 240)])
    surrogate = fit_and_restore(inputs[:80], PROFILES[:80], GaussianProcess())
    recovered = surrogate.invert(PROFILES[200:])
    np.testing.assert_allclose(recovered[:, :2], INPUTS[200:], atol=0.05)
    assert np.mean(np.abs(recovered[:, 2] - 7)) < 0.3 * inputs[:, 2].std()
    assert (surrogate.score_range(np.array([[0, 0, 7.0], [9, 0, 7.0]])) > 1).tolist() == [False, True]


def test_a_gaussian_process_rejects_too_many_pairs():
    rows = np.zeros((MAX_GAUSSIAN_PROCESS_PAIRS + 1, 1))
    with pytest.raises(InputError, match=r"model\.kind"):
        fit_regressor(rows, rows, GaussianProcess())
