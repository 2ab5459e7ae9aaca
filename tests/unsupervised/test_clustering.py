import numpy as np
import pytest
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, silhouette_score

from dacli.simulate.profiles import bunch_profiles
from dacli.unsupervised.clustering import Clusterer, compute_silhouette, fit_clusters
from dacli.unsupervised.settings import Dbscan, Kmeans


def make_blobs(centres, rows=400):
    return datasets.make_blobs(rows, centers=np.array(centres, dtype=float), random_state=0)


DATA_SETS = {
    "four regimes": bunch_profiles(300, 64, 0.02, np.random.default_rng(1)),
    "two close pairs, far apart": make_blobs([[0, 0], [8, 0], [50, 50], [50, 58]]),
    "unequal": make_blobs([[0, 0], [12, 0], [0, 12]], rows=[400, 60, 30]),
    "more rows than the sample": make_blobs([[0, 0], [9, 0], [0, 9]], rows=2600),
    "twelve": make_blobs(10 * np.eye(12), rows=600),
    "more columns than rows": make_blobs(20 * np.eye(3, 200), rows=90),
}


@pytest.mark.parametrize("method", [Kmeans(), Dbscan()], ids=["kmeans", "dbscan"])
@pytest.mark.parametrize("name", DATA_SETS)
def test_default_settings_recover_the_clusters(name, method):
    values, truth = DATA_SETS[name]
    assert adjusted_rand_score(truth, fit_clusters(values, method).labels) > 0.95


@pytest.mark.parametrize(("rows", "noise"), [(150, 0.05), (600, 0.09), (4000, 0.08)])
def test_dbscan_finds_half_moons_and_its_reported_settings_repeat_it(rows, noise):
    values, truth = datasets.make_moons(rows, noise=noise, random_state=rows)
    fit = fit_clusters(values, Dbscan())
    assert adjusted_rand_score(truth, fit.labels) > 0.9
    reported_settings = Dbscan(radius=fit.choice.radius, min_samples=fit.choice.min_samples)
    np.testing.assert_array_equal(fit_clusters(values, reported_settings).labels, fit.labels)


def test_kmeans_and_its_silhouette_match_scikit_learn_on_a_cloud_with_a_large_offset():
    cloud = np.random.default_rng(0).normal(size=(200, 3))
    cloud[0] = 30  # A cluster of one row.
    fit, expected = fit_clusters(1e8 + cloud, Kmeans(clusters=6)), KMeans(6, n_init=10, random_state=0)
    inertia = np.sum((1e8 + cloud - fit.clusterer.anchors[fit.labels]) ** 2)
    assert inertia == pytest.approx(expected.fit(cloud).inertia_, rel=0.02)
    assert compute_silhouette(1e8 + cloud, fit.labels) == pytest.approx(silhouette_score(cloud, fit.labels))


def test_a_single_gaussian_is_not_separated_and_its_outliers_are_noise():
    gaussian = np.random.default_rng(0).normal(size=(300, 5))
    assert not fit_clusters(gaussian).choice.separated_counts.any()
    labels = fit_clusters(np.vstack([gaussian, 12 * np.eye(5)]), Dbscan()).labels
    assert (labels[300:] == -1).all()
    assert np.mean(labels[:300] == 0) > 0.97


@pytest.mark.parametrize("method", [Kmeans(clusters=3), Dbscan(radius=0.5)], ids=["kmeans", "dbscan"])
def test_a_restored_clusterer_predicts_the_training_labels(method):
    values, _ = DATA_SETS["unequal"]
    fit = fit_clusters(values, method)
    np.testing.assert_array_equal(
        Clusterer.from_arrays(fit.clusterer.to_arrays()).predict(values), fit.labels
    )
    first_rows = [np.argmax(fit.labels == number) for number in range(fit.labels.max() + 1)]
    assert first_rows == sorted(first_rows)


@pytest.mark.parametrize("random_state", range(200, 204))
def test_dbscan_separates_close_clusters_next_to_a_small_one(random_state):
    centres = [[0, 0], [7, 0], [0, 9], [14, 14], [-7, -5]]
    points, truth = datasets.make_blobs([200, 100, 60, 40, 30], centers=centres, random_state=random_state)
    assert adjusted_rand_score(truth, fit_clusters(points, Dbscan()).labels) > 0.9


def test_restoring_rejects_labels_that_do_not_match_the_anchors():
    with pytest.raises(ValueError, match="shape"):
        Clusterer.from_arrays(Clusterer(np.eye(3), np.arange(2)).to_arrays())
