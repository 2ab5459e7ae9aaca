import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.aperture.backtest import compute_seed_errors, score_seeds, summarize_scores
from dacli.aperture.posterior import Posterior


def test_metrics_match_a_worked_example():
    errors = compute_seed_errors(np.array([[9, 2, 2, 2, 2, np.nan]]), np.array([[np.nan, 3, 0, 8, 5, 1]]))
    expected = [2.5, 3, 12.5, 6, 3, 100 * np.sqrt(50 / 16)]
    assert [value[0] for value in errors.values()] == pytest.approx(expected)


@given(st.lists(st.floats(0, 20), min_size=1), st.integers(0, 3))
def test_mae_is_the_median(values, observed_count):
    forecast = np.array([[np.nan] * observed_count + values])
    assert compute_seed_errors(np.zeros_like(forecast), forecast)["mae"][0] == pytest.approx(
        np.median(values)
    )


def test_a_diverged_model_ranks_last_and_its_mean_omits_the_diverged_seed():
    truth = np.ones((2, 1))
    diverged = Posterior(np.array([1]), np.array([[1.1], [np.nan]]), failures={"b": "diverged"})
    scores = [
        score_seeds(name, "test", "ab", truth, forecast, 0.9)
        for name, forecast in (("diverged", diverged), ("constant", Posterior(np.array([1]), 3 * truth)))
    ]
    ranked = summarize_scores(pd.concat(scores))
    assert list(ranked.index) == ["constant", "diverged"]
    assert ranked.loc["diverged", ["mae", "diverged"]].tolist() == pytest.approx([0.1, 1])
