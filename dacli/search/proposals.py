"""Points of the unit cube that may have a low loss, according to a Gaussian process of the losses so far.

Optuna's own Gaussian process needs PyTorch. Its TPE rarely reaches an optimum on the boundary of a space.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial.distance import cdist

from dacli.arrays import Floats
from dacli.search import tuning


def draw_points(count: int, dimension_count: int, rng: np.random.Generator) -> Floats:
    """Return random points, with half of their coordinates on the boundary, where optima often lie."""
    return np.clip(rng.uniform(-0.5, 1.5, (count, dimension_count)), 0, 1)


def iter_proposals(
    points: Floats,
    losses: Floats,
    snap_point: Callable[[list[float]], list[float]],
    progress: float,
    rng: np.random.Generator,
) -> Iterator[Floats]:
    """Yield points by their lower confidence bound, each as if the earlier ones had been scored.

    `losses` must be finite and not all equal. `snap_point` returns the nearest point that the space has.
    Exploration ends as `progress` goes from 0 to 1.
    """
    excess = losses - losses.min()
    # A logarithm, or a few huge losses would set the scale.
    targets = np.log(losses if losses.min() > 0 else excess + np.median(excess[excess > 0]))
    targets -= targets.mean() - tuning.OPTIMISM * targets.std()
    ranked = points[np.argsort(losses, kind="stable")]
    ridge = _estimate_ridge(ranked)
    scaling, noise, factor = _fit_kernel(points, targets, ridge, rng)
    centers = rng.choice(ranked[: tuning.CENTER_COUNT], tuning.LOCAL_CANDIDATE_COUNT)
    steps = np.geomspace(*tuning.STEP_RANGE, len(centers))[:, None] * rng.normal(size=centers.shape)
    steps[::2] = steps[::2] @ ridge
    drawn = [np.clip(centers + steps, 0, 1), draw_points(tuning.GLOBAL_CANDIDATE_COUNT, points.shape[1], rng)]
    candidates = np.unique([*map(snap_point, np.vstack(drawn).tolist())], axis=0)
    candidates = candidates[cdist(candidates, points).min(axis=1) > 1e-9]

    weights = solve_triangular(factor, targets, lower=True)
    basis = solve_triangular(factor, _compute_kernel(points, candidates, scaling), lower=True)
    means, exploration = weights @ basis, tuning.EXPLORATION * (1 - progress) * np.sqrt(np.mean(weights**2))
    for _ in candidates:
        variances = np.maximum(1 - np.sum(basis**2, axis=0), 0)
        index = np.argmin(means - exploration * np.sqrt(variances))
        yield candidates[index]
        covariances = _compute_kernel(candidates[[index]], candidates, scaling) - basis[:, index] @ basis
        basis = np.vstack([basis, covariances / np.sqrt(variances[index] + noise)])
        means[index] = np.inf


def _estimate_ridge(ranked_points: Floats) -> Floats:
    """Return the matrix that spreads a normal row vector like the best points, with the same mean square."""
    dimension_count = ranked_points.shape[1]
    best_points = ranked_points[: max(len(ranked_points) // 4, 2 * dimension_count)]
    factor = cholesky(np.cov(best_points.T) + tuning.MIN_RIDGE_WIDTH**2 * np.eye(dimension_count))
    return np.asarray(factor / np.sqrt(np.sum(factor**2) / dimension_count))


def _fit_kernel(
    points: Floats, targets: Floats, ridge: Floats, rng: np.random.Generator
) -> tuple[Floats, float, Floats]:
    """Return the scaling, noise and Cholesky factor of the likeliest of some draws from the prior."""
    fits = []
    for index, noise in enumerate(np.geomspace(*tuning.NOISE_RANGE, tuning.KERNEL_COUNT)):
        lengths = rng.lognormal(tuning.LOG_LENGTH_MEAN, tuning.LOG_LENGTH_STD, [points.shape[1]])
        scaling = np.diag(1 / lengths) if index % 3 else np.linalg.inv(ridge) / lengths[0]
        factor = cholesky(_compute_kernel(points, points, scaling) + noise * np.eye(len(points)), lower=True)
        weights = solve_triangular(factor, targets, lower=True)
        cost = np.log(factor.diagonal()).sum() + len(points) / 2 * np.log(weights @ weights)
        fits.append((cost, (scaling, noise, factor)))
    return min(fits, key=lambda fit: fit[0])[1]


def _compute_kernel(first: Floats, second: Floats, scaling: Floats) -> Floats:
    """Return the Matérn 5/2 correlations between two sets of points."""
    distances: Floats = np.sqrt(5) * cdist(first @ scaling, second @ scaling)
    return (1 + distances + distances**2 / 3) * np.exp(-distances)
