"""k-means and DBSCAN, with automatic selection of the cluster count and of the radius."""

import warnings
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np

from dacli.arrays import Arrays, Bools, Floats, Ints
from dacli.errors import InputError
from dacli.progress import open_progress_bar
from dacli.serialization import ArraySerializable
from dacli.unsupervised.neighbours import NOISE, find_nearest_labels, run_dbscan
from dacli.unsupervised.pca import fit_principal_axes
from dacli.unsupervised.rows import subsample_rows, validate_rows
from dacli.unsupervised.settings import DEFAULT_MIN_SAMPLES, Clustering, Dbscan, Kmeans

_KMEANS_SAMPLE_ROWS = 2000
_KMEANS_SEARCH_AXES = 32
_COUNTS_AFTER_BEST = 7
_MAX_CLUSTERS = 40
_MIN_CLUSTER_SIZE = 5
_SILHOUETTE_ROWS = 1500
_SILHOUETTE_TOLERANCE = 0.015
"""If no clusters are separated, the smallest count within this of the best silhouette is chosen."""

_RADIUS_SAMPLE_ROWS = 2500
_STABLE_DENSITY_FACTOR = 2.0
"""A cluster is stable if its median row has this many times the neighbours that a core row needs."""
_MIN_STABLE_FRACTION = 0.6
_MAX_FRAGMENT_FRACTION = 0.05
_LONG_PERSISTENCE = np.log(1.4)


@dataclass(frozen=True)
class Clusterer(ArraySerializable):
    """A fitted clustering. A row belongs to the cluster of its nearest anchor within `radius`."""

    anchors: Floats
    """The centres of k-means, or the core rows of DBSCAN."""
    labels: Ints
    radius: float = np.inf

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return super().from_arrays(arrays | {"labels": arrays["labels"].reshape(len(arrays["anchors"]))})

    def predict(self, points: Floats) -> Ints:
        """Return each row's cluster, or −1 for noise."""
        return find_nearest_labels(validate_rows(points), self.anchors, self.labels, self.radius)

    def compute_centres(self) -> Floats:
        """Return (clusters, columns): the mean of each cluster's anchors."""
        labels = range(self.labels.max(initial=NOISE) + 1)
        centres = [self.anchors[self.labels == label].mean(axis=0) for label in labels]
        return np.reshape(centres, (len(labels), self.anchors.shape[1]))


@dataclass(frozen=True)
class CountChoice:
    """The cluster counts that k-means tried, and their scores."""

    counts: Ints
    silhouettes: Floats
    separated_counts: Ints
    """The number of clusters if the density dips between every two of them, and else 0."""

    @property
    def count(self) -> int:
        """The count of best silhouette, or a larger separated one: the silhouette merges close clusters."""
        best = self.silhouettes.argmax()
        if not self.separated_counts.any():
            best = np.argmax(self.silhouettes >= self.silhouettes[best] - _SILHOUETTE_TOLERANCE)
        return int(self.counts[max(best, self.separated_counts.argmax())])


@dataclass(frozen=True)
class RadiusChoice:
    """The chosen DBSCAN parameters, and the increasing `radii` that were tried."""

    radius: float
    min_samples: int
    radii: Floats
    cluster_counts: Ints
    """The number of stable clusters, or 0 if too many rows are noise or in fragments."""
    noise_fractions: Floats


@dataclass(frozen=True)
class ClusteringFit:
    clusterer: Clusterer
    labels: Ints
    """Each row's cluster, numbered from 0 in order of appearance; −1 is noise."""
    choice: CountChoice | RadiusChoice | None
    """The search for the count or radius, if the settings gave none."""


def fit_clusters(
    points: Floats, settings: Clustering | None = None, random_state: int = 0, jobs: int = 1
) -> ClusteringFit:
    """Cluster rows by Euclidean distance.

    Parameters
    ----------
    points : (rows, columns), all finite. They are not scaled
    settings : `Kmeans` or `Dbscan`. Default: k-means, with the count chosen from the data
    random_state : the seed of all random draws
    jobs : the number of threads for DBSCAN
    """
    points, settings = validate_rows(points), settings or Kmeans()
    check_clustering(len(points), settings)
    if isinstance(settings, Kmeans):
        return _fit_kmeans(points, settings, random_state)
    return _fit_dbscan(points, settings, random_state, jobs)


def check_clustering(row_count: int, settings: Clustering) -> None:
    """Raise `InputError` if `settings` need more than `row_count` rows."""
    key = "clusters" if isinstance(settings, Kmeans) else "min_samples"
    if (count := getattr(settings, key) or 0) > row_count:
        raise InputError(f"model.{key} must be at most the training row count, {row_count}; got {count}.")


def compute_silhouette(points: Floats, labels: Ints, random_state: int = 0) -> float:
    """Return the mean silhouette of a sample of rows, from −1 to 1. Noise or a single cluster counts as 0."""
    from sklearn.metrics import silhouette_score

    sample = np.random.default_rng(random_state).permutation(len(points))[:_SILHOUETTE_ROWS]
    clustered = sample[labels[sample] != NOISE]
    if not 1 < len(np.unique(labels[clustered])) < len(clustered):
        return 0.0
    centred = points[clustered] - points[0]  # scikit-learn's distances lose digits to a large offset.
    return float(silhouette_score(centred, labels[clustered]) * len(clustered) / len(sample))


def _renumber_by_appearance(labels: Ints) -> Ints:
    is_clustered = labels != NOISE
    _, first_rows, indices = np.unique(labels[is_clustered], return_index=True, return_inverse=True)
    renumbered = np.full(len(labels), NOISE)
    renumbered[is_clustered] = np.argsort(np.argsort(first_rows))[indices]
    return renumbered


def _fit_kmeans(points: Floats, settings: Kmeans, random_state: int) -> ClusteringFit:
    choice = None if settings.clusters else _choose_count(points, random_state)
    count = choice.count if choice else settings.clusters or 1
    # Many starts on a sample find the best local minimum, and one run on all rows refines it.
    sample = subsample_rows(points, max(_KMEANS_SAMPLE_ROWS, 10 * count), np.random.default_rng(random_state))
    kmeans = _run_kmeans(sample, count, random_state, n_init=10 if count <= 50 else 1)
    if len(sample) < len(points):
        # A non-zero `tol` would copy all rows to compute their variance.
        centres = kmeans.cluster_centers_
        kmeans = _run_kmeans(points, count, random_state, init=centres, n_init=1, tol=0, max_iter=60)
    labels = _renumber_by_appearance(kmeans.labels_)
    unique_labels, first_rows = np.unique(labels, return_index=True)
    clusterer = Clusterer(kmeans.cluster_centers_[kmeans.labels_[first_rows]], unique_labels)
    return ClusteringFit(clusterer, labels, choice)


def _run_kmeans(values: Floats, count: int, random_state: int, **options: Any) -> Any:
    """Fit scikit-learn's `KMeans`, without its warning that duplicate rows leave fewer clusters."""
    from sklearn.cluster import KMeans

    with warnings.catch_warnings(action="ignore"):
        return KMeans(count, random_state=random_state, **options).fit(values)


def _choose_count(values: Floats, random_state: int) -> CountChoice:
    """Try increasing counts on a sample of `values`, which has at least three rows and two distinct ones."""
    from sklearn.metrics import pairwise_distances, silhouette_score

    sample = subsample_rows(values, _KMEANS_SAMPLE_ROWS, np.random.default_rng(random_state))
    size_limit = max(min(len(sample) // 2, 5), len(sample) // _MIN_CLUSTER_SIZE)
    max_count = max(2, min(_MAX_CLUSTERS, size_limit, len(np.unique(sample, axis=0))))
    principal = fit_principal_axes(sample, _KMEANS_SEARCH_AXES, random_state)
    points = principal.transform(sample, _KMEANS_SEARCH_AXES)
    distances = pairwise_distances(points)
    trials = []
    with open_progress_bar("Choosing the number of clusters", max_count - 1) as advance:
        for count in range(2, max_count + 1):
            labels = _run_kmeans(points, count, random_state, n_init=4).labels_
            silhouette = silhouette_score(distances, labels, metric="precomputed") if labels.any() else 0.0
            trials.append((count, silhouette, _count_separated_clusters(points, labels)))
            choice = CountChoice(*map(np.array, zip(*trials, strict=True)))
            advance()
            if count >= choice.count + _COUNTS_AFTER_BEST:
                break
    return choice


def _count_separated_clusters(points: Floats, labels: Ints) -> int:
    """Return the number of clusters of the minimum size if the density dips between every two, else 0."""
    clusters = [points[labels == label] for label in np.flatnonzero(np.bincount(labels) >= _MIN_CLUSTER_SIZE)]
    is_separated = len(clusters) > 1 and all(_has_density_dip(*pair) for pair in combinations(clusters, 2))
    return len(clusters) if is_separated else 0


def _has_density_dip(first: Floats, second: Floats) -> bool:
    """Return whether the density along the line between two centres is significantly lower than at both."""
    positions = np.r_[_project_on_centre_line(first, second), 1 - _project_on_centre_line(second, first)]
    start, *between, end = (int(np.sum(np.abs(positions - x) < 0.15)) for x in (0, 0.35, 0.5, 0.65, 1))
    peak, dip = min(start, end), min(between)
    return bool(dip < 0.3 * peak and peak - dip > 2.8 * np.sqrt(peak + dip))


def _project_on_centre_line(cluster: Floats, other: Floats) -> Floats:
    """Return each row's position on the line from the centre of `cluster` (0) to that of `other` (1).

    The row is left out of its centre, which in many dimensions it would attract enough to create a false gap.
    """
    centres = (cluster.sum(axis=0) - cluster) / (len(cluster) - 1)
    lines = other.mean(axis=0) - centres
    return np.sum((cluster - centres) * lines, axis=1) / np.sum(lines**2, axis=1)


def _fit_dbscan(points: Floats, settings: Dbscan, random_state: int, jobs: int) -> ClusteringFit:
    choice, radius, min_samples = None, settings.radius, settings.min_samples or DEFAULT_MIN_SAMPLES
    if radius is None:
        choice = _choose_radius(points, settings.min_samples, random_state)
        radius, min_samples = choice.radius, choice.min_samples
    labels, is_core = run_dbscan(points, radius, min_samples, jobs)
    labels = _renumber_by_appearance(labels)
    return ClusteringFit(Clusterer(points[is_core], labels[is_core], radius), labels, choice)


def _choose_radius(values: Floats, min_samples: int | None, random_state: int) -> RadiusChoice:
    """Choose the radius with the most stable clusters, large enough for their tails but not for outliers."""
    from sklearn.metrics import pairwise_distances

    sample = subsample_rows(values, _RADIUS_SAMPLE_ROWS, np.random.default_rng(random_state))
    thinning = len(values) / len(sample)
    # In a sample, a row has fewer neighbours at the same radius.
    k = round(max(2, min_samples / thinning) if min_samples else np.clip(np.sqrt(len(sample)) / 3, 4, 15))
    k, stable_k = min(k, len(sample)), min(round(_STABLE_DENSITY_FACTOR * k), len(sample))
    distances = pairwise_distances(sample - sample.mean(axis=0))
    nearest = np.sort(np.partition(distances, stable_k - 1, axis=1)[:, :stable_k], axis=1)
    core_radii, stable_radii = nearest[:, k - 1], nearest[:, stable_k - 1]
    radii, counts, noise_fractions, persistences = _scan_radii(distances, core_radii, stable_radii, k)

    run = _select_radius_run(radii, counts, persistences)
    low, high = radii[run[[0, -1]]]
    lower_quartile, upper_quartile = np.quantile(core_radii, [0.25, 0.75])
    tukey_fence = upper_quartile + 3 * (upper_quartile - lower_quartile)
    min_radius = low**0.75 * high**0.25 if counts[run[0]] > 1 else low
    # Rounded, so that the reported value reproduces the run.
    radius = float(f"{np.clip(tukey_fence, min_radius, low**0.25 * high**0.75):.4g}")
    return RadiusChoice(radius, min_samples or round(k * thinning), radii, counts, noise_fractions)


def _scan_radii(
    distances: Floats, core_radii: Floats, stable_radii: Floats, k: int
) -> tuple[Floats, Ints, Floats, Floats]:
    """Return radii and, at each, the stable cluster count, the noise fraction and the minimum persistence."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    reachability = np.maximum(distances, core_radii)
    anchors, anchor_radii = reachability.argmin(axis=1), reachability.min(axis=1)
    # DBSCAN at any radius is a cut through the single-linkage tree of mutual reachability distances.
    tree = linkage(squareform(np.maximum(reachability, core_radii[:, None]), checks=False), "single")
    heights = np.maximum(tree[:, 2], 1e-6 * distances.max() or 1.0)
    quantiles = np.quantile(heights, np.linspace(0.3, 1, 70))
    radii = np.union1d(quantiles, np.geomspace(np.median(heights), 1.2 * heights[-1], 130))
    cuts = np.array([fcluster(tree, radius, "distance")[anchors] for radius in radii])
    counts, noise_fractions, persistences = [], [], []
    for radius, labels in zip(radii, cuts, strict=True):
        is_clustered = anchor_radii <= radius
        sizes = np.bincount(labels[is_clustered])
        stable_sizes = np.bincount(labels[is_clustered], stable_radii[is_clustered] <= radius)
        is_stable = (2 * stable_sizes >= sizes) & (sizes >= _STABLE_DENSITY_FACTOR * k)
        coverage = sizes[is_stable].sum() / len(labels)
        fragment_fraction = is_clustered.mean() - coverage
        is_stable &= coverage >= _MIN_STABLE_FRACTION and fragment_fraction <= _MAX_FRAGMENT_FRACTION
        clusters = [is_clustered & (labels == label) for label in np.flatnonzero(is_stable)]
        counts.append(len(clusters))
        noise_fractions.append(1 - is_clustered.mean())
        persistences.append(_compute_min_persistence(clusters, stable_radii, radii, cuts))
    return radii, np.array(counts), np.array(noise_fractions), np.array(persistences)


def _compute_min_persistence(masks: list[Bools], stable_radii: Floats, radii: Floats, cuts: Ints) -> float:
    """Return the minimum log ratio of the radius at which a cluster merges to that at which it is stable."""
    if len(masks) < 2:
        return 0.0
    labels = cuts[:, [mask.argmax() for mask in masks]]
    is_merged = (labels[:, :, None] == labels[:, None, :]).sum(axis=2) > 1
    birth_radii = np.maximum([np.median(stable_radii[mask]) for mask in masks], radii[0])
    return float(np.log(radii[is_merged.argmax(axis=0)] / birth_radii).min())


def _select_radius_run(radii: Floats, counts: Ints, persistences: Floats) -> Ints:
    """Return the indices of the run of radii with the most persistent clusters."""
    runs = np.split(np.arange(len(radii)), np.flatnonzero(np.diff(counts)) + 1)
    widths = np.log([radii[run[-1]] / radii[run[0]] for run in runs])
    # A split that persists much less than another is a statistical fluctuation.
    run_persistences = np.array([persistences[run].max() for run in runs])
    is_persistent = run_persistences >= min(0.5 * run_persistences.max(), _LONG_PERSISTENCE)
    return runs[int(np.lexsort((widths, counts[[run[0] for run in runs]] * is_persistent))[-1])]
