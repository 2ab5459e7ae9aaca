import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from dacli import InputError
from dacli.esn import ESNRegressor
from dacli.simulate.chaos import narma10

INPUTS = np.random.default_rng(0).uniform(-1, 1, (800, 2))
DELAYED = np.roll(INPUTS[:, 0], 3)
INDEPENDENT_ROW_CHECKS = {
    "check_methods_sample_order_invariance": "A prediction depends on the order of the rows before it.",
    "check_methods_subset_invariance": "A prediction depends on the rows before it, which a subset omits.",
}


def test_only_the_checks_of_independent_rows_fail():
    results = check_estimator(ESNRegressor(10), expected_failed_checks=INDEPENDENT_ROW_CHECKS, on_skip=None)
    failed_names = {result["check_name"] for result in results if result["status"] == "xfail"}
    assert failed_names == set(INDEPENDENT_ROW_CHECKS)


def test_the_defaults_learn_narma10():
    inputs, targets = np.hsplit(narma10(3000, 1), 2)
    model = ESNRegressor().fit(inputs[:2000], targets[:2000])
    assert model.score(inputs[2000:], targets[2000:]) > 1 - 0.2**2


def test_static_delayed_and_slow_targets_are_learnt_in_any_unit():
    targets = np.column_stack([np.sin(3 * INPUTS[:, 1]), DELAYED, lfilter([1], [1, -0.97], INPUTS[:, 0])])
    inputs, targets = INPUTS * [1e-9, 1e6] + [1e-6, -1e9], targets * [1e-12, 1, 1e8] + [0, 1e4, 0]
    predictions = ESNRegressor(100).fit(inputs[:600], targets[:600]).predict(inputs[600:])
    assert r2_score(targets[600:], predictions, multioutput="raw_values").min() > 0.97


def test_noise_selects_a_large_ridge():
    assert ESNRegressor(100).fit(INPUTS[:, :1], INPUTS[:, 1]).ridge_ >= 100


@pytest.mark.parametrize(
    "parameters",
    [
        {"ridge": 0},
        {"readout": "elastic-net", "ridge": 1e-4},
        {"readout": "mlp", "options": {"epochs": 2}},
        {"options": {"kind": "long-short", "memory": 5}},
    ],
)
def test_predict_continues_the_training_rows_and_changes_nothing(parameters):
    model = ESNRegressor(20, **parameters).fit(INPUTS[:200, :1], DELAYED[:200])
    predictions = model.predict(INPUTS[200:220, :1])
    np.testing.assert_allclose(predictions, DELAYED[200:220], atol=0.15)
    for repeated in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(repeated.predict(INPUTS[200:210, :1]), predictions[:10], atol=1e-6)


def test_a_pipeline_is_searched_over_time_series_folds():
    pipeline = make_pipeline(StandardScaler(), ESNRegressor(20))
    grid = {"esnregressor__spectral_radius": np.array([0, 0.9]), "esnregressor__units": np.array([20])}
    search = GridSearchCV(pipeline, grid, cv=TimeSeriesSplit(2)).fit(INPUTS[:300, :1], DELAYED[:300])
    assert search.best_params_["esnregressor__spectral_radius"] == 0.9
    assert search.best_score_ > 0.95


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"leak": 2}, "`leak`.*got 2"),
        ({"dropped_states": 800}, "below the 800 rows"),
        ({"options": {"kind": "deep"}}, "`kind`"),
        ({"options": {"decompose": True}}, "`decompose`"),
    ],
)
def test_an_invalid_parameter_is_named(parameters, cause):
    with pytest.raises(InputError, match=cause):
        ESNRegressor(**parameters).fit(INPUTS, DELAYED)


def test_the_settings_import_no_numerics():
    code = "import sys, dacli.esn.settings; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
