import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn import datasets
from sklearn.cluster import DBSCAN
from sklearn.metrics import adjusted_rand_score

from dacli.unsupervised import neighbours
from dacli.unsupervised.neighbours import run_dbscan


@given(
    st.integers(1, 1500), st.sampled_from([1, 2, 20]), st.floats(0.01, 1), st.integers(1, 30), st.booleans()
)
def test_dbscan_agrees_with_scikit_learn(rows, columns, radius_scale, min_samples, on_grid):
    values, _ = datasets.make_blobs(rows, columns, centers=4, random_state=rows)
    values, radius = (values.round(), 1.0) if on_grid else (values, radius_scale * columns**0.6)
    labels, is_core = run_dbscan(values, radius, min_samples, jobs=1 + rows % 3)
    expected = DBSCAN(radius, min_samples=min_samples).fit(values)
    np.testing.assert_array_equal(np.flatnonzero(is_core), expected.core_sample_indices_)
    np.testing.assert_array_equal(labels == -1, expected.labels_ == -1)
    assert adjusted_rand_score(labels[is_core], expected.labels_[is_core]) == 1


def test_dbscan_stores_no_neighbourhoods():
    values = np.random.default_rng(0).normal(size=(10_000, 2))
    tracemalloc.start()
    labels, _ = run_dbscan(values, 100, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(labels)) == 1
    assert peak < 50e6  # The 10⁸ pairs of neighbours would take 800 MB.


def test_a_large_search_never_understates_a_distance_and_is_exact_for_the_farthest(monkeypatch):
    monkeypatch.setattr(
        neighbours, "_MAX_SEARCH_MULTIPLICATIONS", 3000 * 800 * (8 + neighbours._SELECTION_COST)
    )
    points = np.random.default_rng(0).normal(size=(3000, 8)) * np.geomspace(1, 0.1, 8)
    distances, rows = neighbours.find_nearest_neighbours(points, 5, jobs=2)
    exact = np.sort(cdist(points, points))[:, 5]
    assert distances[:, -1] == pytest.approx(np.linalg.norm(points - points[rows[:, -1]], axis=1))
    assert 1 - 1e-9 < np.min(distances[:, -1] / exact) <= np.mean(distances[:, -1] / exact) < 1.05
    farthest = np.argsort(exact)[-30:]
    assert distances[farthest, -1] == pytest.approx(exact[farthest])


def test_distances_are_exact_with_many_duplicate_rows():
    points = np.random.default_rng(0).integers(3, size=(400, 2)).astype(float)
    points[0] = 9
    assert neighbours.find_nearest_neighbours(points, 15)[0] == pytest.approx(
        np.sort(cdist(points, points))[:, 1:16]
    )
