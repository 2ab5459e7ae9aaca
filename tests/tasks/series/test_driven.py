"""Series with inputs, and resampled series."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import dacli
from dacli.series.evaluation import compute_scores

CURRENT = np.random.default_rng(0).uniform(-1, 1, 220)
TABLE = pd.DataFrame(
    {"t": np.arange(220) / 2, "current": CURRENT, "x": lfilter([1, 0.5], [1, -0.5], CURRENT)}
)
OPEN_TABLE = TABLE.assign(x=TABLE["x"][:200])
MODEL = {
    "units": 30,
    "leak": 1,
    "spectral_radius": 0.7,
    "input_scaling": 0.02,
    "ridge": 1e-8,
    "dropped_states": 30,
}
SPEC = {"task": "series", "data": {"inputs": ["current"]}, "model": MODEL, "tune": False}


def train_series(table, **options):
    return dacli.train(SPEC, {"data.path": table}, **options)


@pytest.fixture(scope="module")
def result():
    return train_series(OPEN_TABLE, tune=True)


def test_the_network_and_the_baseline_follow_the_inputs_past_the_last_value(result):
    np.testing.assert_allclose(result.forecasts["x_forecast"][160:], TABLE["x"][160:], atol=0.01)
    assert list(result.forecasts) == ["t", "x", "x_forecast"]
    assert result.scores.set_index("model")["nrmse"]["autoregression"] < 1e-8
    assert [axes.get_ylabel() for axes in result.plot("continuation").axes] == ["x", "current (input)"]


@pytest.mark.parametrize("framing", [{"feedback": False}, {"differences": True}])
def test_a_saved_model_and_the_model_of_a_result_agree(tmp_path, framing):
    trained = train_series(TABLE[:200], out=tmp_path / "run", plot_format=None, **framing)
    forecast = dacli.predict(OPEN_TABLE.iloc[:, ::-1], saved_model=tmp_path / "run").forecasts["x_forecast"]
    np.testing.assert_allclose(forecast[200:], TABLE["x"][200:], atol=0.02)
    expected = trained.model.forecast(TABLE[["x"]][:200], 20, TABLE[["current"]])
    np.testing.assert_array_equal(forecast[200:], expected[:, 0])


def test_only_a_model_with_inputs_stores_their_keys(result):
    for run, has_inputs in (result, True), (train_series(TABLE, inputs=[]), False):
        metadata = run.report.model.metadata
        keys = {*metadata, *metadata["framing"], *metadata["settings"]}
        assert [key in keys for key in ("input_names", "feedback", "mixed_units")] == [has_inputs] * 3


def test_a_forecast_needs_its_inputs(result):
    with pytest.raises(dacli.InputError, match="go on for 0 points"):
        dacli.predict(TABLE, saved_model=result)
    with pytest.raises(dacli.InputError, match="go on for 20 points"):
        dacli.predict(OPEN_TABLE, saved_model=result, until=110)
    with pytest.raises(dacli.InputError, match=r"shape \(220, 1\)"):
        result.model.forecast(TABLE[["x"]][:200], 20)
    with pytest.raises(dacli.InputError, match="'current' has no value in data row 211"):
        train_series(OPEN_TABLE.assign(current=TABLE["current"].drop(210)))


def test_the_dry_run_of_a_search_does_not_tune(monkeypatch):
    spec = SPEC | {"search": {"grid": {"feedback": [False, True]}, "holdout": 30}}
    monkeypatch.setattr("dacli.tasks.series.run.tune", None)
    dacli.gridsearch(spec | {"tune": True}, {"data.path": TABLE}, dry_run=True)


def test_an_interpolated_point_is_not_scored_and_reveals_no_test_value():
    table = TABLE[:200].assign(x=TABLE["x"].drop([*range(157, 163), *range(170, 180)]))
    first, second = (
        train_series(table.assign(x=table["x"] + (table.index >= 163) * shift), resample=True)
        for shift in (0, 1)
    )
    np.testing.assert_array_equal(first.forecasts["x_forecast"], second.forecasts["x_forecast"])
    np.testing.assert_array_equal(first.forecasts["x"], table["x"])
    assert first.spec.split.train == 157
    assert first.metrics["test_nrmse"] < 0.02


def test_a_valid_length_ends_on_a_measured_point():
    errors = np.ma.array([[0.3, 9, 0.3, 0, 0.5]], mask=[[0, 1, 0, 1, 0]])
    scores = compute_scores(errors)
    assert (scores["valid_points"], scores["nrmse"]) == (3, pytest.approx((0.43 / 3) ** 0.5))
