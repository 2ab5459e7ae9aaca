import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.neighbors import LocalOutlierFactor

from dacli.errors import InputError
from dacli.unsupervised.outliers import find_outliers, standardise_columns
from dacli.unsupervised.settings import OUTLIER_METHODS, Detector


def make_table(columns=4):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, columns))
    values[:4] = rng.choice([-9, 9], (4, columns))
    values[1] = values[0]
    return values


@pytest.mark.parametrize("method", OUTLIER_METHODS)
def test_planted_outliers_are_found_in_any_units(method):
    outliers = find_outliers(make_table() * [1e-6, 1, 1e3, 5] + 50, Detector(method=method))
    assert outliers.flagged[:4].all()
    assert outliers.flagged.sum() <= 6


@pytest.mark.parametrize("method", ["iforest", "autoencoder"])
def test_random_methods_follow_the_random_state(method):
    first, repeated, other = (
        find_outliers(make_table(), Detector(method=method, trees=10), s).scores for s in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("columns", [3, 12])
def test_scores_are_those_of_the_definitions(columns):
    values = make_table(columns)[1:]
    points = standardise_columns(values)

    def compute_scores(method):
        return find_outliers(values, Detector(method=method, neighbours=7)).scores

    assert compute_scores("knn") == pytest.approx(np.sort(cdist(points, points))[:, 7])
    assert compute_scores("lof") == pytest.approx(-LocalOutlierFactor(7).fit(points).negative_outlier_factor_)
    for radius in np.quantile(compute_scores("dbscan"), [0.5, 0.9]) * 1.0001:
        noise = DBSCAN(radius, min_samples=8).fit_predict(points) == -1
        assert np.array_equal(compute_scores("dbscan") > radius, noise)


def test_svd_finds_a_row_that_only_breaks_a_correlation():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 1)) + rng.normal(0, 0.05, (300, 3))
    values[0] = [1, -1, 0]
    assert np.flatnonzero(find_outliers(values, Detector(method="svd")).flagged).tolist() == [0]


def test_contamination_never_splits_equal_rows():
    values = make_table()
    values[:2] *= 3
    assert np.flatnonzero(find_outliers(values, Detector(contamination=1 / 300)).flagged).tolist() == [0, 1]
    assert find_outliers(values, Detector(contamination=0.1)).flagged.sum() == 30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", OUTLIER_METHODS)
def test_equal_rows_are_no_outliers_but_one_with_a_missing_value_is_flagged(method):
    values = np.ones((20, 2))
    values[3, 1] = np.nan
    assert np.flatnonzero(find_outliers(values, Detector(method=method, trees=5)).flagged).tolist() == [3]


def test_too_few_rows_are_rejected():
    with pytest.raises(InputError, match="got 3"):
        find_outliers(np.eye(3))
