"""Principal axes of arrays and of streams, and the number of them that lie above the noise level."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dacli.arrays import Floats, select_even_indices
from dacli.unsupervised import tuning
from dacli.unsupervised.rows import RowStream, get_block_size, map_batched, map_blocks, subsample_rows

_MAX_EXACT_MULTIPLICATIONS = 1e11
"""The cost limit for a scatter matrix, about two seconds."""
_MAX_EXACT_AXES = 1500
_TILE_VALUES = 2_000_000

_TILE_COLUMNS = 4096
"""So that a tile of a streamed block stays in the CPU cache."""
_PASS_BLOCK_VALUES = 32_000_000
"""Large, because each block of rows reads all directions from memory."""
_PASS_LIMIT_RANGE = (3, 5)
_MAX_BASIS_VALUES = 200_000_000
_CONVERGENCE_TOLERANCE = 1e-6
"""A fraction of the total variance."""

_FOLD_COUNT = 5
_SUFFICIENT_HOLDOUT_VALUES = 200_000
"""After this many held-out values, further folds change little."""
_MAX_VALIDATION_ROWS = 10_000
_MAX_VALIDATION_COLUMNS = 40_000


@dataclass(frozen=True)
class PrincipalAxes:
    mean: Floats
    axes: Floats
    """(count, columns), orthonormal, in order of decreasing variance."""
    variance_ratios: Floats
    """The fraction of the total variance along each axis, and along further ones if it is known."""

    @property
    def rank(self) -> int:
        """The number of axes whose variance exceeds rounding error."""
        return int(np.sum(self.variance_ratios > 1e-13))

    def transform(self, values: Floats, count: int) -> Floats:
        """Return the scores of `values` along the first `count` axes."""
        blocks = np.array_split(values, min(len(values), 1 + values.size // (8 * _TILE_VALUES)))
        return np.concatenate([(block - self.mean) @ self.axes[:count].T for block in blocks])

    def count_components(self, variance: float) -> int:
        """Return the minimum number of axes that explain the fraction `variance`, at most the rank."""
        count = int(np.searchsorted(np.cumsum(self.variance_ratios), variance - 1e-12)) + 1
        return max(1, min(count, self.rank))


def fit_principal_axes(values: Floats, min_count: int, random_state: int = 0) -> PrincipalAxes:
    """Return at least `min_count` axes of (rows, columns): exact if that is fast, and else randomised."""
    row_count, column_count = values.shape
    max_rank, mean = min(values.shape), values.mean(axis=0)
    is_large = max_rank > _MAX_EXACT_AXES or values.size * max_rank > _MAX_EXACT_MULTIPLICATIONS
    if is_large and 4 * min_count < max_rank:
        from sklearn.decomposition import PCA

        pca = PCA(min_count, svd_solver="randomized", iterated_power=7, copy=False, random_state=random_state)
        with np.errstate(invalid="ignore"):  # Identical rows have variance ratios of 0/0.
            pca.fit(values - mean)
        return PrincipalAxes(mean, pca.components_, np.nan_to_num(pca.explained_variance_ratio_))
    # The scatter matrix of the shorter side is summed over tiles, so that `values` is never copied whole.
    step = max(_TILE_VALUES // max_rank, max_rank)
    tiles = [slice(start, start + step) for start in range(0, max(values.shape), step)]

    def get_centred_tile(tile: slice) -> Floats:
        return values[tile] - mean if row_count >= column_count else (values[:, tile] - mean[tile]).T

    eigenvalues, vectors = np.linalg.eigh(sum(part.T @ part for part in map(get_centred_tile, tiles)))
    eigenvalues, axes = np.maximum(eigenvalues[::-1], 0), vectors.T[::-1]
    ratios = eigenvalues / (eigenvalues.sum() or 1)
    if row_count < column_count:
        axes = np.hstack([axes[:min_count] @ get_centred_tile(tile).T for tile in tiles])
        if ratios[len(axes) - 1] > 1e-8:
            axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        else:  # The weakest axes have lost their orthogonality to rounding.
            axes = np.linalg.qr(axes.T)[0].T
    axes *= _get_peak_signs(axes)[:, None]
    return PrincipalAxes(mean, axes, ratios)


def _get_peak_signs(axes: Floats) -> Floats:
    """Return the sign that makes each axis's largest entry positive, as its own sign is arbitrary."""
    return np.where(axes.max(axis=1) >= -axes.min(axis=1), 1, -1).astype(axes.dtype)


def fit_streamed_axes(
    rows: RowStream, mean: Floats, max_count: int, count_required: Callable[[Floats], int], jobs: int = 1
) -> tuple[PrincipalAxes, Floats, Floats]:
    """Return single-precision axes, the scores (rows, axes), and each row's squared distance from `mean`.

    This is the block Lanczos method (Golub and Underwood, 1977). The first block of directions spans a sample
    of rows, and each pass over the rows multiplies the last block by the scatter matrix to give the next.
    `count_required` maps variance ratios to the number of axes that must converge.
    """
    mean = mean.astype(np.float32)
    sample = select_even_indices(0, len(rows) - 1, max_count)
    directions: Floats = np.empty((len(sample), len(mean)), np.float32)
    for index, row in enumerate(sample):
        np.subtract(rows[row : row + 1][0], mean, out=directions[index])
    directions = _orthonormalise_rows(directions, [])
    max_passes = int(np.clip(_MAX_BASIS_VALUES // max(directions.size, 1), *_PASS_LIMIT_RANGE))
    basis: list[Floats] = []
    scores = np.empty((len(rows), 0))
    for number in range(1, max_passes + 1):
        basis.append(directions)
        new_scores, squares, product = _run_pass(rows, mean, directions, jobs, number)
        scores = np.hstack([scores, new_scores])
        eigenvalues, vectors = np.linalg.eigh(scores.T @ scores)
        eigenvalues, vectors = eigenvalues[::-1][:max_count], vectors[:, ::-1][:, :max_count]
        _project_out_basis(product, basis)
        # Each axis can still gain about its squared residual over its gap to the rest of the spectrum.
        last = vectors[-len(directions) :, : count_required(eigenvalues / squares.sum())]
        residuals = np.maximum(np.sum(last * (_compute_inner_products(product, product) @ last), axis=0), 0)
        gaps = np.maximum(eigenvalues[: len(residuals)] - eigenvalues[-1], np.sqrt(residuals))
        if np.sum(residuals / np.maximum(gaps, 1e-300)) < _CONVERGENCE_TOLERANCE * squares.sum():
            break
        if number == max_passes or not len(directions := _orthonormalise_rows(product, basis)):
            break
    axes_shape = len(eigenvalues), len(mean)
    axes = product if product.shape == axes_shape else np.empty(axes_shape, np.float32)
    weights = vectors.T.astype(np.float32)
    for tile in _make_tiles(len(mean)):
        axes[:, tile] = weights @ np.vstack([block[:, tile] for block in basis])
    signs = _get_peak_signs(axes)
    axes *= signs[:, None]
    principal = PrincipalAxes(mean, axes, np.maximum(eigenvalues, 0) / squares.sum())
    return principal, scores @ vectors * signs, squares


def _run_pass(
    rows: RowStream, mean: Floats, directions: Floats, jobs: int, number: int
) -> tuple[Floats, Floats, Floats]:
    """Return X·Qᵀ, each row's sum of squares, and Q·Xᵀ·X, for the centred rows X and the directions Q."""
    tiles, product, results = _make_tiles(len(mean)), np.zeros_like(directions), []

    def project_block(block: NDArray[Any]) -> tuple[NDArray[Any], Floats, Floats]:
        scores, squares = np.zeros((len(block), len(directions))), np.zeros(len(block))
        for tile in tiles:
            centred = np.subtract(block[:, tile], mean[tile], dtype=np.float32)
            scores += centred @ directions[:, tile].T
            squares += np.vecdot(centred, centred)
        return block, scores, squares

    def accumulate_product(block: NDArray[Any], weights: Floats, tile: slice) -> None:
        product[:, tile] += weights @ np.subtract(block[:, tile], mean[tile], dtype=np.float32)

    description, block_size = f"Reading frames, pass {number}", get_block_size(rows, _PASS_BLOCK_VALUES)
    for block, scores, squares in map_blocks(project_block, rows, description, jobs, block_size):
        # Threads divide the columns and blocks are added in order, so the sum does not depend on `jobs`.
        list(map_batched(partial(accumulate_product, block, scores.T.astype(np.float32)), tiles, jobs, 16))
        results.append((scores, squares))
    all_scores, all_squares = map(np.concatenate, zip(*results, strict=True))
    return all_scores, all_squares, product


def _make_tiles(column_count: int) -> list[slice]:
    return [slice(start, start + _TILE_COLUMNS) for start in range(0, column_count, _TILE_COLUMNS)]


def _compute_inner_products(first: Floats, second: Floats) -> Floats:
    """Return `first @ second.T` in double precision."""
    products = np.zeros((len(first), len(second)))
    for tile in _make_tiles(first.shape[1]):
        products += first[:, tile].astype(float) @ second[:, tile].astype(float).T
    return products


def _project_out_basis(vectors: Floats, basis: list[Floats]) -> None:
    for block in basis:
        overlaps = _compute_inner_products(vectors, block).astype(np.float32)
        for tile in _make_tiles(vectors.shape[1]):
            vectors[:, tile] -= overlaps @ block[:, tile]


def _orthonormalise_rows(vectors: Floats, basis: list[Floats]) -> Floats:
    """Overwrite `vectors` with orthonormal rows of the same span. A second round removes rounding errors."""
    for is_second_round in (False, True):
        if is_second_round:
            _project_out_basis(vectors, basis)
        eigenvalues, rotation = np.linalg.eigh(_compute_inner_products(vectors, vectors))
        mask = eigenvalues > (0.25 if is_second_round else 1e-12 * eigenvalues.max(initial=0))
        weights = (rotation[:, mask] / np.sqrt(eigenvalues[mask])).T.astype(np.float32)
        for tile in _make_tiles(vectors.shape[1]):
            vectors[: len(weights), tile] = weights @ vectors[:, tile]
        vectors = vectors[: len(weights)]
    return vectors


def estimate_rank(values: Floats, variance_ratios: Floats, is_profile: bool, random_state: int = 0) -> int:
    """Return the number of principal components of `values` (rows, columns) above the noise level.

    Cross-validation allows for noise that differs between columns, as shot noise does, but takes correlated
    noise for signal. The singular value threshold does the opposite, and needs most of the spectrum to be
    noise. That holds for few rows, so there the lower of the two counts is used.

    Unless `is_profile`, a column that the others do not predict is an independent setting, and counts as one.
    """
    row_count, column_count = values.shape
    is_tall = 2 * column_count <= row_count
    max_rank = len(variance_ratios) if is_tall else _count_above_threshold(variance_ratios, values.shape)
    cumulative_ratios = np.cumsum(variance_ratios)
    max_rank = min(max_rank, int(np.searchsorted(cumulative_ratios, 1 - tuning.NEGLIGIBLE_VARIANCE)) + 1)
    rng = np.random.default_rng(random_state)
    if column_count > _MAX_VALIDATION_COLUMNS:  # Binning keeps a smooth signal, and the noise independent.
        bin_starts = np.arange(0, column_count, 1 + column_count // _MAX_VALIDATION_COLUMNS)
        values = np.add.reduceat(values, bin_starts, axis=1)
    sample = subsample_rows(values, _MAX_VALIDATION_ROWS, rng)
    errors = _compute_holdout_errors(sample, max_rank, rng)
    if is_profile or not is_tall:
        return _select_rank(errors[1:].sum(axis=1))
    is_shared = errors.min(axis=0) < (1 - tuning.MIN_SHARED_VARIANCE) * errors[0]
    if is_shared.sum() < 2 or errors[:, is_shared].sum(axis=1).argmin() == 0:
        return max_rank
    if independent_count := int(np.ptp(sample[:, ~is_shared], axis=0).astype(bool).sum()):
        errors = _compute_holdout_errors(sample[:, is_shared], max_rank, rng)
    return min(max_rank, independent_count + _select_rank(errors[1:].sum(axis=1)))


def estimate_rank_from_spectrum(variance_ratios: Floats, shape: tuple[int, int]) -> int:
    """Return the rank if no row can be held out. Mallows's Cp then estimates the error on new rows."""
    signal = variance_ratios[: _count_above_threshold(variance_ratios, shape)]
    noise = _estimate_noise_ratio(variance_ratios, shape)
    return _select_rank(np.maximum(1 - np.cumsum(signal - 2 * noise), tuning.NEGLIGIBLE_VARIANCE))


def _select_rank(errors: Floats) -> int:
    return 1 + int(np.argmax(errors <= (1 + tuning.ERROR_TOLERANCE) * errors.min()))


def _count_above_threshold(ratios: Floats, shape: tuple[int, ...]) -> int:
    """Apply the hard threshold of Gavish and Donoho (2014), a multiple of the median singular value."""
    aspect = min(shape) / max(shape)
    factor = 0.56 * aspect**3 - 0.95 * aspect**2 + 1.82 * aspect + 1.43
    return max(1, int(np.sum(ratios > max(factor**2 * _estimate_noise_ratio(ratios, shape), 1e-13))))


def _estimate_noise_ratio(ratios: Floats, shape: tuple[int, ...]) -> float:
    """Return the median variance ratio or, if only the leading ones are known, the mean of the others."""
    max_rank = min(shape[0] - 1, shape[1])
    if len(ratios) >= max_rank:
        return float(np.median(ratios[:max_rank]))
    return float((1 - ratios.sum()) / (max_rank - len(ratios)))


def _compute_holdout_errors(values: Floats, max_rank: int, rng: np.random.Generator) -> Floats:
    """Return (ranks from 0, columns): the squared error of held-out values, predicted from their row.

    Leaving a column out of a least-squares fit divides its residual by 1 − leverage, so no fit is repeated.
    """
    folds = np.array_split(rng.permutation(len(values)), min(_FOLD_COUNT, len(values)))
    max_rank = max(1, min(max_rank, len(values) - len(folds[0]) - 1, values.shape[1]))
    errors = np.zeros((1 + max_rank, values.shape[1]))
    for fold in folds[: 1 + _SUFFICIENT_HOLDOUT_VALUES // (len(folds[0]) * values.shape[1])]:
        principal = fit_principal_axes(np.delete(values, fold, axis=0), max_rank)
        axes, holdout = principal.axes[:max_rank], values[fold] - principal.mean
        scores = holdout @ axes.T
        overlaps = scores.T @ scores
        overlaps = 2 * np.tril(overlaps, -1) + np.diag(np.diag(overlaps))
        changes = axes * (overlaps @ axes - 2 * scores.T @ holdout)
        residuals = np.sum(holdout**2, axis=0) + changes.cumsum(axis=0)
        residuals = np.maximum(residuals, 1e-12 * np.mean(holdout**2))
        errors[0] += np.sum(holdout**2, axis=0)
        errors[1:] += residuals / np.maximum(1 - np.cumsum(axes**2, axis=0), 1e-9) ** 2
    return errors
