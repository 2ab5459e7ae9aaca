import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dacli.unsupervised.novelty import NoveltyModel, ReferenceSet, RowFeatures, fit_novelty


def fit_standardised(rows):
    return fit_novelty(RowFeatures(rows), rows.std(axis=0))


@given(st.sampled_from(["normal", "uniform", "exponential"]), st.integers(1, 12), st.integers(0, 99))
def test_few_ordinary_rows_are_flagged_and_far_ones_always(kind, columns, seed):
    rows, new = getattr(np.random.default_rng(seed), kind)(size=(2, 300, columns))
    rows[:5] += 25
    new[0] -= 25
    model, training_novelty = fit_standardised(rows)
    new_novelty = NoveltyModel.from_arrays(model.to_arrays()).score_rows(RowFeatures(new))
    assert training_novelty.unusual[:5].all()
    assert new_novelty.unusual[0]
    # The maximum over all 3600 combinations of kind, columns and seed is 0.037.
    assert max(training_novelty.unusual[5:].mean(), new_novelty.unusual[1:].mean()) < 0.04


def test_a_row_between_two_regimes_or_off_a_correlation_is_flagged_but_a_small_regime_is_not():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 3)) + 40 * (np.arange(400) < 40)[:, None]
    rows[:, 2] = rows[:, 1] + rng.normal(0, 0.05, 400)
    model, training_novelty = fit_standardised(rows)
    assert not training_novelty.unusual[:40].any()
    new = np.array([[40, 40, 40], [20, 20, 20], [0, 0.5, -0.5]])
    assert model.score_rows(RowFeatures(new)).unusual.tolist() == [False, True, True]


def test_the_closed_form_equals_leaving_each_row_out():
    rows = np.random.default_rng(0).normal(size=(30, 3)) * [1, 2, 0.5]
    distances = ReferenceSet(rows, np.ones(3), 0.1, is_profile=False)._leave_one_out[0][:, 1]
    for row, distance in enumerate(distances):
        others = np.delete(rows, row, axis=0)
        offset = rows[row] - others.mean(axis=0)
        assert distance**2 == pytest.approx(offset @ np.linalg.solve(28 * np.cov(others.T), offset), rel=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [np.eye(3), np.repeat(np.eye(2), 20, axis=0)])
def test_very_few_or_repeated_rows_give_finite_scores(rows):
    model, training_novelty = fit_standardised(rows)
    assert not training_novelty.unusual.any()
    assert np.isfinite(training_novelty.scores).all()
    assert model.score_rows(RowFeatures(1000 * rows[:1])).unusual.all()
