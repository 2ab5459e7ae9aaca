"""The training rows that a fit excludes: unusual ones that are neither a heavy tail nor a rare class."""

from dataclasses import dataclass

import numpy as np

from dacli.arrays import Bools, Floats
from dacli.unsupervised import tuning
from dacli.unsupervised.neighbours import find_nearest_neighbours
from dacli.unsupervised.novelty import Novelty, NoveltyModel, RowFeatures, fit_novelty
from dacli.unsupervised.rows import SampleLayout, select_even_rows
from dacli.unsupervised.scaling import find_constant_columns, fit_robust_scaling

MIN_TRAINING_ROWS = 3
_MAX_ROUNDS = 8
_MAX_SETTING_LEVELS = 8
_DOMINANT_FRACTION = 0.95
"""Cells with this fraction of a row's distance from the mean are the cause of that distance."""


@dataclass(frozen=True)
class Screening:
    model: NoveltyModel
    """Fitted on the inliers."""
    novelty: Novelty
    """Of every row."""
    inlier_mask: Bools


def screen_rows(
    features: RowFeatures, layout: SampleLayout, min_spacing: float = tuning.MIN_SPACING, jobs: int = 1
) -> Screening:
    """Fit a novelty model and exclude its outliers, repeatedly: a gross outlier hides smaller ones."""
    count = len(features.coarse)
    inlier_mask, novelty = np.ones(count, dtype=bool), Novelty.from_scores(np.zeros(count), "")
    for number in range(1, _MAX_ROUNDS + 1):
        rows = features.coarse
        divisors = None if layout.is_profile else fit_robust_scaling(rows, layout.names).divisors
        model, new = fit_novelty(features, divisors, min_spacing, jobs)
        novelty.scores[inlier_mask], novelty.reasons[inlier_mask] = new.scores, new.reasons
        is_inlier = ~_find_outliers(rows, model.reference.divisors, new, layout.is_profile)
        if is_inlier.all() or is_inlier.sum() < MIN_TRAINING_ROWS or number == _MAX_ROUNDS:
            break
        if find_constant_columns((features := features[is_inlier]).coarse).all():
            break
        inlier_mask[inlier_mask.copy()] = is_inlier
    return Screening(model, novelty, inlier_mask)


def _find_outliers(rows: Floats, divisors: Floats, novelty: Novelty, is_profile: bool) -> Bools:
    is_unusual, tail_count = novelty.unusual, np.sum(novelty.unusual & (novelty.scores < 2))
    is_outlier = np.asarray(novelty.scores > max(1, tuning.TAIL_FACTOR * np.sqrt(tail_count)))
    if is_outlier.any() and tuning.MIN_CLASS_ROWS <= is_unusual.sum() < len(rows):
        ordinary = select_even_rows(rows[~is_unusual], tuning.REFERENCE_ROWS) / divisors
        is_outlier[is_unusual] &= ~_is_in_rare_class(rows[is_unusual] / divisors, ordinary, is_profile)
    return is_outlier


def _is_in_rare_class(unusual: Floats, ordinary: Floats, is_profile: bool) -> Bools:
    """Return whether each `unusual` row is close to others, for another reason than the same bad cell."""
    points = unusual - ordinary.mean(axis=0)
    neighbours = find_nearest_neighbours(points, tuning.MIN_CLASS_ROWS - 1)[1]
    differences = np.abs(points[neighbours] - points[:, None]).max(axis=1)
    distances = np.linalg.norm(points, axis=1)
    is_one_cell = np.abs(points).max(axis=1) > _DOMINANT_FRACTION * distances
    min_radius = tuning.CLASS_RADIUS * np.linalg.norm(ordinary.std(axis=0))
    radii = np.where(is_one_cell, 0, tuning.CLASS_WIDTH * distances).clip(min_radius)
    is_close = np.linalg.norm(points[neighbours[:, -1]] - points, axis=1) <= radii
    # A marker such as 65535 repeats exactly, in columns that are no discrete settings. No beam fills one bin.
    level_counts = 1 + np.count_nonzero(np.diff(np.sort(ordinary, axis=0), axis=0), axis=0)
    continuous = points * (level_counts > _MAX_SETTING_LEVELS)
    repeated_norms = np.linalg.norm(continuous * (differences == 0), axis=1)
    is_marker = repeated_norms > _DOMINANT_FRACTION * np.linalg.norm(continuous, axis=1)
    return np.asarray(is_close & ~is_marker & ~(is_one_cell & is_profile))
