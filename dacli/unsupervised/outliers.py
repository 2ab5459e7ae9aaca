"""Outlier scores for the rows of a feature table, and the threshold on them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dacli.arrays import Bools, Floats
from dacli.errors import InputError
from dacli.limits import MAX_OUTLIER_ROWS
from dacli.processes import get_core_count
from dacli.unsupervised.neighbours import find_nearest_neighbours
from dacli.unsupervised.neural import Perceptron, TrainingOptions, train_networks
from dacli.unsupervised.pca import fit_principal_axes
from dacli.unsupervised.rows import get_block_size, map_rows, split_indices, subsample_rows
from dacli.unsupervised.settings import Detector, OutlierMethod

MIN_OUTLIER_ROWS = 5
_EXPECTED_FALSE_ALARMS = 0.1
"""The expected number of ordinary rows in a table that exceed an estimated threshold."""
_NOISE_DENSITY_RATIO = 15
"""DBSCAN's noise is at least this many times less dense than the median row."""
_MIN_SCORE = 1e-9
_MAX_TRAINING_ROWS = 20_000


@dataclass(frozen=True)
class Outliers:
    scores: Floats
    """(rows,), positive, and higher for a row that lies farther out."""
    threshold: float
    flagged: Bools


@dataclass(frozen=True)
class OutlierScores:
    """Scores before a threshold is applied."""

    scores: Floats
    always_flagged: Bools
    """Rows that are flagged at any threshold, and excluded from its estimate."""
    threshold: float | None = None
    """The default threshold, for scores with an absolute scale."""
    min_threshold: float = 0
    """A floor on an estimated threshold."""

    def apply_threshold(self, settings: Detector) -> Outliers:
        scores = self.scores[~self.always_flagged]
        if not len(scores):
            threshold = 1.0
        elif settings.contamination is not None:
            threshold = _compute_contamination_threshold(scores, settings.contamination)
        else:
            default = self.threshold or max(_estimate_threshold(scores, settings.method), self.min_threshold)
            threshold = settings.threshold or default
        return Outliers(self.scores, threshold, self.always_flagged | (self.scores > threshold))


def find_outliers(features: Floats, settings: Detector | None = None, random_state: int = 0) -> Outliers:
    """Score and flag the rows of a table.

    Parameters
    ----------
    features : (rows, columns), each column in any unit. A row with a missing value is flagged
    settings : the method and threshold. Default: `knn`, with a threshold estimated from the scores
    random_state : the seed of all random draws
    """
    settings = settings or Detector()
    return score_rows(np.asarray(features, float), settings, random_state).apply_threshold(settings)


def score_rows(features: Floats, settings: Detector, random_state: int = 0) -> OutlierScores:
    is_complete = np.asarray(np.isfinite(features).all(axis=1))
    if not MIN_OUTLIER_ROWS <= is_complete.sum() <= MAX_OUTLIER_ROWS:
        raise InputError(
            f"Outlier detection needs {MIN_OUTLIER_ROWS} to {MAX_OUTLIER_ROWS:,} rows with no missing value; "
            f"got {is_complete.sum():,}."
        )
    points = standardise_columns(features if is_complete.all() else features[is_complete])
    scores, min_threshold = np.full(len(features), np.nan), 0.0
    scores[is_complete] = _score_points(points, settings, random_state)
    if settings.method == "dbscan":
        # Neighbours have equal scores, which in a small table leaves too short a tail to measure.
        min_threshold = float(np.median(scores[is_complete]) * _NOISE_DENSITY_RATIO ** (1 / points.shape[1]))
    return OutlierScores(np.maximum(scores, _MIN_SCORE), ~is_complete, min_threshold=min_threshold)


def standardise_columns(features: Floats) -> Floats:
    """Subtract each column's median, and divide by a quantile of its absolute deviations."""

    def measure_columns(block: Floats) -> tuple[Floats, Floats]:
        columns = np.array(block, order="C")
        medians = np.median(columns, axis=1, overwrite_input=True)
        columns -= medians[:, None]
        np.abs(columns, out=columns).sort()  # Quantiles of sorted values are faster.
        scales = np.quantile(columns, [0.683, 0.95, 1], axis=1, overwrite_input=True)
        # If most rows have the same value, the first non-zero quantile gives the scale.
        return medians, np.select([*(scales > 1e-12 * scales[-1])], [*scales], default=1)

    size = max(16, get_block_size(features.T))
    medians, scales = map_rows(measure_columns, features.T, "Scaling", jobs=get_core_count(), block_size=size)
    points: Floats = features - medians
    points /= scales
    return points


def _compute_contamination_threshold(scores: Floats, fraction: float) -> float:
    """Return a threshold that flags `fraction` of the rows, and all ties: equal faults score equally."""
    count = round(fraction * len(scores))
    ranked = np.sort(scores)[::-1]
    lower = ranked[ranked < ranked[count - 1]] if count else ranked
    return float(lower[0] if len(lower) else ranked[-1])


def _estimate_threshold(scores: Floats, method: OutlierMethod) -> float:
    """Extrapolate an exponential tail of the inliers' scores to `_EXPECTED_FALSE_ALARMS`."""
    inliers = scores
    for _ in range(3):  # Outliers lengthen the tail, so it is fitted again without them.
        median, cutoff = np.quantile(inliers, [0.5, 0.85])
        # The mean of an exponential distribution, from values whose top 30% are censored.
        excess = np.minimum(inliers, cutoff)[inliers >= median] - median
        decay_length = excess.mean() / 0.7 * (1 + 2 / np.sqrt(len(excess)))
        margin = decay_length * np.log(len(scores) / 2 / _EXPECTED_FALSE_ALARMS)
        threshold = float(median + max(margin, 0.1 * median))
        inliers = scores[scores <= threshold]
    if method == "iforest":  # Its scores saturate at about twice their median.
        return min(threshold, 1.55 * float(median))
    # Density falls faster than distance grows, so the local outlier factor has a longer tail.
    return threshold**1.4 if method == "lof" else threshold


def _score_points(points: Floats, settings: Detector, random_state: int) -> Floats:
    if settings.method == "iforest":
        return _score_isolation_forest(points, settings.trees, random_state)
    if settings.method == "svd":
        return _score_svd(points, np.random.default_rng(random_state))
    if settings.method == "autoencoder":
        return _score_autoencoder(points, np.random.default_rng(random_state))
    count = max(min(settings.neighbours, len(points) // 3), 1)
    distances, indices = find_nearest_neighbours(points, count, get_core_count())
    core_radii = distances[:, -1]
    if settings.method in ("auto", "knn"):
        return core_radii
    reachability: Floats = np.maximum(distances, core_radii[indices])
    if settings.method == "dbscan":  # The smallest radius at which each row is a core or border row.
        return np.minimum(core_radii, reachability.min(axis=1))
    # The local outlier factor. The floor is for duplicate rows, whose reachability distance is zero.
    means = reachability.mean(axis=1)
    means = np.maximum(means, _MIN_SCORE + 0.01 * means.mean().clip(max=1))
    return np.asarray(means[:, None] / means[indices]).mean(axis=1)


def _score_isolation_forest(points: Floats, tree_count: int, random_state: int) -> Floats:
    from sklearn.ensemble import IsolationForest

    forest = IsolationForest(n_estimators=tree_count, random_state=random_state)
    # Each tree uses 256 rows, but fitting it would shuffle all.
    forest.fit(subsample_rows(points, _MAX_TRAINING_ROWS, np.random.default_rng(random_state)))
    block_size = 1 + 1_000_000 // tree_count
    return -np.asarray(map_rows(forest.score_samples, points, "Scoring rows", block_size=block_size))


def _score_svd(points: Floats, rng: np.random.Generator) -> Floats:
    """Return the Mahalanobis distance under the covariance of the innermost 80% of the rows."""
    sample = subsample_rows(points, _MAX_TRAINING_ROWS, rng)
    scores = np.linalg.norm(sample, axis=1)
    for _ in range(3):
        compute_distances = _fit_mahalanobis(sample[scores <= np.quantile(scores, 0.8)], sample)
        scores = compute_distances(sample)
    return map_rows(compute_distances, points, "Scoring rows")


def _fit_mahalanobis(inliers: Floats, sample: Floats) -> Callable[[Floats], Floats]:
    # Few rows understate the small variances, so all but the leading axes get one common variance.
    principal = fit_principal_axes(inliers, max(min(len(inliers) // 5, inliers.shape[1]), 1))
    ratios = principal.variance_ratios
    axis_count = min(len(inliers) // 5, np.count_nonzero(ratios > 1e-12 * ratios[0]))
    stds = np.sqrt(ratios[:axis_count] * inliers.var(axis=0).sum())

    def split_distances(rows: Floats) -> tuple[Floats, Floats]:
        centred = rows - principal.mean
        scores = centred @ principal.axes[:axis_count].T
        residuals = np.sqrt(np.maximum(np.vecdot(centred, centred) - np.vecdot(scores, scores), 0))
        return np.linalg.norm(scores / stds, axis=1), residuals

    weight = np.sqrt(inliers.shape[1] - axis_count) / max(np.median(split_distances(sample)[1]), 1e-3)

    def compute_distances(rows: Floats) -> Floats:
        leading, residuals = split_distances(rows)
        return np.asarray(np.hypot(leading, weight * residuals))

    return compute_distances


def _score_autoencoder(points: Floats, rng: np.random.Generator) -> Floats:
    """Return the reconstruction error. Training excludes the farthest rows, so it cannot learn outliers."""
    squares = np.vecdot(points, points)
    inlier_rows = np.flatnonzero(squares <= np.quantile(squares, 0.95))
    inliers = points[subsample_rows(inlier_rows, _MAX_TRAINING_ROWS, rng)]
    training, validation = (inliers[rows] for rows in split_indices(len(inliers), 0.2, rng))
    width = points.shape[1]
    hidden_size, latent_size = min(4 * width + 4, 64), int(np.clip(width // 2, 1, 8))
    initial = Perceptron.initialize([width, hidden_size, latent_size, hidden_size, width], rng)
    options = TrainingOptions("absolute", epochs=12, learning_rate=0.02)
    (network,) = train_networks([initial], (training, training), (validation, validation), options, rng)[0]
    return np.asarray(map_rows(lambda x: np.linalg.norm(x - network(x), axis=1), points, "Scoring rows"))
