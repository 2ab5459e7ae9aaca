"""Novelty detection: how far a row lies from the training rows, and whether that makes it unusual.

Each test gives a score that is 1 at its limit, and a row's novelty is its highest score. The limits come from
quantiles of the training rows, so a few outliers among those are detected too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from dacli.arrays import MAD_TO_SIGMA, Arrays, Bools, Floats, Ints
from dacli.serialization import ArraySerializable
from dacli.unsupervised import tuning
from dacli.unsupervised.cleaning import find_persistent_hot_pixels, replace_pixels
from dacli.unsupervised.moments import compute_moments, detect_polarity, downsample_frames, is_saturated
from dacli.unsupervised.neighbours import select_nearest
from dacli.unsupervised.rows import Rows, SampleLayout, map_rows, select_even_rows, subsample_rows

_IMAGE_CELLS, _PROFILE_CELLS = 32, 256
_PEAK_SNR, _SATURATED = 5, 6
"""Columns of `RowFeatures.beam`."""
_MOMENT_REASONS = np.array(["intensity", "displaced", "displaced", "size", "size"], dtype=object)


@dataclass(frozen=True)
class RowFeatures:
    """The inputs of the novelty tests, which are small for any frame size."""

    coarse: Floats
    """(rows, cells): a downsampled profile or image, or else the row itself."""
    beam: Floats | None = None
    """(rows, 7): the result of `compute_moments`, and 1 for a saturated shot. None if there is no beam."""

    def __getitem__(self, rows: Ints | Bools) -> RowFeatures:
        return RowFeatures(self.coarse[rows], None if self.beam is None else self.beam[rows])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        beams = [part.beam for part in parts if part.beam is not None]
        return cls(np.concatenate([part.coarse for part in parts]), np.concatenate(beams) if beams else None)


def detect_beam(layout: SampleLayout, rows: Rows) -> SampleLayout:
    """Return `layout` with the polarity of the beam in `rows`, and the hot pixels that would mask it."""
    if not layout.is_profile or len(layout.shape) > 2:
        return layout
    sample = select_even_rows(rows)
    frames = layout.to_frames(sample.astype(np.promote_types(sample.dtype, np.float32)))
    hot_pixels = find_persistent_hot_pixels(frames) if layout.is_image else np.empty(0, dtype=int)
    polarity = detect_polarity(replace_pixels(frames, hot_pixels))
    return replace(layout, polarity=polarity, hot_pixels=tuple(hot_pixels.tolist()))


def extract_features(
    rows: Floats, layout: SampleLayout, saturated: Bools | None = None, jobs: int = 1
) -> RowFeatures:
    """Return the features of `rows`. Pass `saturated` for cleaned rows, as cleaning removes a flat top."""
    if not layout.is_profile:
        return RowFeatures(rows)
    cells = downsample_frames(layout.to_frames(rows), _IMAGE_CELLS if layout.is_image else _PROFILE_CELLS)

    def measure_beam(block: Floats) -> Floats:
        frames = layout.to_frames(block)
        if layout.hot_pixels:
            frames = replace_pixels(frames.copy(), np.array(layout.hot_pixels))
        flags = is_saturated(frames, layout.polarity) if saturated is None else np.zeros(len(block))
        return np.column_stack([compute_moments(frames, layout.polarity), flags])

    beam = map_rows(measure_beam, rows, "Measuring the beam", jobs=jobs) if layout.polarity else None
    if beam is not None and saturated is not None:
        beam[:, _SATURATED] = saturated
    return RowFeatures(cells.reshape(len(rows), -1), beam)


@dataclass(frozen=True)
class Novelty:
    scores: Floats
    """(rows,). A row with a score above 1 is unusual."""
    reasons: NDArray[np.object_]
    """(rows,): the name of the most specific test that flags the row."""

    @classmethod
    def from_scores(cls, scores: Floats, reason: str) -> Self:
        return cls(scores, np.full(len(scores), reason, dtype=object))

    def __getitem__(self, rows: Bools) -> Novelty:
        return Novelty(self.scores[rows], self.reasons[rows])

    @property
    def unusual(self) -> Bools:
        return self.scores > 1

    def combine(self, other: Novelty) -> Novelty:
        """Return the higher score of two tests. A row that this test flags keeps its reason."""
        reasons = np.where(self.unusual, self.reasons, other.reasons)
        return Novelty(np.fmax(self.scores, other.scores), reasons)


@dataclass(frozen=True)
class BeamLimits(ArraySerializable):
    """The range of the moments of an ordinary shot."""

    STORED_KEYS: ClassVar = {"min_intensity": "least_intensity", "min_peak_snr": "least_peak"}

    ranges: Floats
    """(3, 5): the lower limit, median and upper limit of each moment, with sizes as logarithms."""
    min_intensity: float
    min_peak_snr: float
    """0 if even ordinary shots are faint."""
    checks_saturation: bool

    @classmethod
    def fit(cls, moments: Floats) -> Self | None:
        """Return the limits, or None if fewer than three shots have a peak."""
        has_peak = np.isfinite(moments).all(axis=1) & (moments[:, 0] > 0)
        if has_peak.sum() < 3:
            return None
        intensities = moments[has_peak, 0]
        median = np.median(intensities)
        three_sigma_limit = median - 3 * MAD_TO_SIGMA * np.median(np.abs(intensities - median))
        min_intensity = float(np.clip(three_sigma_limit, *np.multiply(tuning.NO_BEAM_FRACTIONS, median)))
        has_beam = has_peak & (moments[:, 0] > min_intensity)
        ordered = np.sort(_convert_to_log_sizes(moments[has_beam]), axis=0)
        lower_quartile, middle, upper_quartile = np.quantile(ordered, [0.25, 0.5, 0.75], axis=0)
        rare_count = _count_rare_rows(len(ordered))
        low, high = ordered[rare_count], ordered[-1 - rare_count]
        tails = tuning.MOMENT_TAILS * np.maximum(lower_quartile - low, high - upper_quartile)
        margins = np.maximum(tails, upper_quartile - lower_quartile) * _get_sample_size_factor(len(ordered))
        change = tuning.MIN_RELATIVE_CHANGE
        min_margins = np.r_[change * median, tuning.MIN_CENTROID_SHIFT * np.exp(middle[3:]), change, change]
        margins = np.maximum(margins, min_margins)
        is_bright = np.quantile(moments[has_beam, _PEAK_SNR], 0.1) > tuning.BRIGHT_SIGMAS
        checks_saturation = bool(moments[has_beam, _SATURATED].mean() <= tuning.MAX_SATURATED_FRACTION)
        ranges = np.array([low - margins, middle, high + margins])
        return cls(ranges, min_intensity, tuning.PEAK_SIGMAS if is_bright else 0.0, checks_saturation)

    def score_shots(self, moments: Floats) -> Novelty:
        low, middle, high = self.ranges
        offsets = _convert_to_log_sizes(moments) - middle
        scores = np.nan_to_num(np.maximum(offsets / (high - middle), offsets / (low - middle)))
        intensity_scores = (middle[0] - np.abs(moments[:, 0])) / (middle[0] - self.min_intensity)
        peak_scores = 2 * self.min_peak_snr / (self.min_peak_snr + np.maximum(moments[:, _PEAK_SNR], 1e-9))
        no_beam = Novelty.from_scores(np.maximum(intensity_scores, peak_scores), "no beam")
        saturation = Novelty.from_scores(2 * moments[:, _SATURATED] * self.checks_saturation, "saturated")
        deviation = Novelty(scores.max(axis=1), _MOMENT_REASONS[scores.argmax(axis=1)])
        return no_beam.combine(saturation).combine(deviation)


@dataclass(frozen=True)
class ReferenceSet(ArraySerializable):
    """Training rows from which two distances are measured, each relative to that of the nearby rows.

    The distance to the k-th nearest row detects an isolated row or small group. The Mahalanobis distance
    detects a row that is near the others, but deviates in a direction of low variance.
    """

    STORED_KEYS: ClassVar = {"min_spacing": "least_spacing"}

    rows: Floats
    """(rows, cells), in the data's units."""
    divisors: Floats
    min_spacing: float
    is_profile: bool

    @property
    def effective_dimension(self) -> float:
        """The participation ratio of the eigenvalues of the scatter matrix."""
        eigenvalues = self._spectrum[0]
        return float(eigenvalues.sum() ** 2 / np.sum(eigenvalues**2)) if eigenvalues.any() else 1.0

    def compute_ratios(self, rows: Floats, jobs: int = 1) -> Floats:
        """Return the relative distances (rows, 2) of rows that are not in the set."""

        def compare_block(block: Floats) -> Floats:
            points = self._normalise_rows(block)
            spacing, nearby = self._find_neighbours(points, skip_count=0)
            distances = np.column_stack([spacing, np.sqrt(self._compute_leverage(points))])
            return self._normalise_distances(distances, nearby)

        block_size = 16 + 250_000 // max(self.rows.shape)
        return map_rows(compare_block, rows, "Comparing rows", jobs=jobs, block_size=block_size)

    def compute_leave_one_out_ratios(self) -> Floats:
        """Return the relative distances (rows, 2) of the set's rows, each as if it had been left out."""
        return self._normalise_distances(*self._leave_one_out)

    @cached_property
    def _origin_and_scales(self) -> tuple[Floats, Floats]:
        mean = self.rows.mean(axis=0, dtype=float)
        rms_radius = np.sqrt(np.sum(((self.rows - mean) / self.divisors) ** 2) / len(self.rows))
        return mean, self.divisors * (rms_radius or 1.0)

    @cached_property
    def _points(self) -> Floats:
        return self._normalise_rows(self.rows)

    @cached_property
    def _spectrum(self) -> tuple[Floats, Floats]:
        """The increasing eigenvalues of the scatter matrix, and its eigenvectors times their square roots."""
        points = self._points
        is_wide = points.shape[1] > len(points)
        eigenvalues, vectors = np.linalg.eigh(points @ points.T if is_wide else points.T @ points)
        eigenvalues = np.maximum(eigenvalues, 0)
        return eigenvalues, points.T @ vectors if is_wide else vectors * np.sqrt(eigenvalues)

    @cached_property
    def _leave_one_out(self) -> tuple[Floats, Ints]:
        """Each row's two distances and nearby rows. The Sherman–Morrison formula corrects its leverage."""
        spacing, nearby = self._find_neighbours(self._points, skip_count=1)
        factor = len(self.rows) / (len(self.rows) - 1)
        leverage = factor * self._compute_leverage(self._points)
        mahalanobis = np.sqrt(factor * leverage / np.maximum(1 - leverage, 1e-12))
        return np.column_stack([spacing, mahalanobis]), nearby

    def _normalise_rows(self, rows: Floats) -> Floats:
        origin, scales = self._origin_and_scales
        return (rows - origin) / scales

    def _normalise_distances(self, distances: Floats, nearby: Ints) -> Floats:
        """Divide `distances` by the geometric mean of those of the `nearby` rows."""
        typical = self._leave_one_out[0]
        typical = np.maximum(typical, np.maximum(np.median(typical, axis=0), [self.min_spacing, 1e-9]))
        return distances / np.exp(np.log(typical)[nearby].mean(axis=1))

    def _find_neighbours(self, points: Floats, skip_count: int) -> tuple[Floats, Ints]:
        """Return the distance to the k-th nearest row, and the next k rows, which lie beyond a rare group."""
        first = _count_rare_rows(len(self.rows)) + skip_count
        last = min(2 * first - skip_count + 1, len(self.rows))
        # Single precision is twice as fast, and its rounding error is far below `min_spacing`.
        targets, norms = self._points.astype(np.float32), np.vecdot(self._points, self._points)
        distances, nearest = select_nearest(points.clip(-1e15, 1e15), targets, norms.astype(np.float32), last)
        return distances[:, min(first, last - 1)], nearest[:, min(first, last - 1) :]

    def _compute_leverage(self, points: Floats) -> Floats:
        """Return xᵀ·(S + ridge)⁻¹·x for each row x, where S is the scatter matrix."""
        eigenvalues, vectors = self._spectrum
        # The weaker half of a profile's directions is noise, as are any that the row count cannot resolve.
        signal_count = (len(eigenvalues) if self.is_profile else len(self.rows)) // 2
        noise = eigenvalues[-1 - signal_count] if signal_count < len(eigenvalues) else 0
        ridge = max(noise, tuning.RIDGE * eigenvalues[-1]) or 1.0
        scores = points @ vectors / np.sqrt(eigenvalues + ridge)
        return np.asarray(np.maximum(np.vecdot(points, points) - np.vecdot(scores, scores), 0) / ridge)


@dataclass(frozen=True)
class NoveltyModel:
    """The part of a saved model that describes its ordinary training rows."""

    reference: ReferenceSet
    limits: Floats
    """(2,): the limits on the two relative distances."""
    beam: BeamLimits | None = None

    def score_rows(self, features: RowFeatures, jobs: int = 1) -> Novelty:
        return self._combine_tests(features, self.reference.compute_ratios(features.coarse, jobs))

    def score_beam(self, features: RowFeatures) -> Novelty:
        """Return the novelty from the moments and saturation alone."""
        if self.beam is None or features.beam is None:
            return Novelty.from_scores(np.zeros(len(features.coarse)), "")
        return self.beam.score_shots(features.beam)

    def _combine_tests(self, features: RowFeatures, ratios: Floats) -> Novelty:
        distance = Novelty.from_scores((ratios / self.limits).max(axis=1), "unlike training rows")
        return self.score_beam(features).combine(distance)

    def to_arrays(self) -> Arrays:
        beam_arrays = self.beam.to_arrays() if self.beam else {}
        return {"limits": self.limits} | beam_arrays | self.reference.to_arrays()

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        beam = BeamLimits.from_arrays(arrays) if "ranges" in arrays else None
        beam = beam and replace(beam, ranges=beam.ranges.reshape(3, len(_MOMENT_REASONS)))
        return cls(ReferenceSet.from_arrays(arrays), arrays["limits"].reshape(2), beam)


def fit_novelty(
    features: RowFeatures, divisors: Floats | None, min_spacing: float = tuning.MIN_SPACING, jobs: int = 1
) -> tuple[NoveltyModel, Novelty]:
    """Fit a model to at least three rows, and return it with their leave-one-out novelty.

    `divisors` put separate quantities on one scale. None means that the rows are profiles or images.
    """
    coarse, candidates, beam = features.coarse, np.arange(len(features.coarse)), None
    if features.beam is not None and (beam := BeamLimits.fit(features.beam)):
        is_ordinary = ~beam.score_shots(features.beam).unusual
        candidates = candidates[is_ordinary] if is_ordinary.sum() >= 3 else candidates
    sample = subsample_rows(candidates, tuning.REFERENCE_ROWS, np.random.default_rng(0))
    scales = np.ones(1) if divisors is None else divisors
    reference = ReferenceSet(coarse[sample], scales, min_spacing, is_profile=divisors is None)
    is_subsampled = len(sample) < len(coarse)
    ratios = reference.compute_ratios(coarse, jobs) if is_subsampled else np.empty((len(coarse), 2))
    ratios[sample] = reference.compute_leave_one_out_ratios()
    median, high = np.quantile(ratios[candidates], [0.5, 0.9], axis=0)
    limits = median + tuning.TAIL_WIDTHS * (high - median) * _get_sample_size_factor(len(candidates))
    # Density falls as distance to the power of the dimension, so few dimensions need a larger ratio.
    dimension_factors = np.array([1 + 2 / reference.effective_dimension**2, 1])
    min_limits = tuning.MIN_DISTANCE_RATIO * _get_sample_size_factor(len(sample)) * dimension_factors
    model = NoveltyModel(reference, np.maximum(limits, min_limits), beam)
    novelty = model._combine_tests(features, ratios)
    if 3 <= len(inliers := sample[~novelty.unusual[sample]]) < len(sample):
        model = replace(model, reference=replace(reference, rows=coarse[inliers]))
    return model, novelty


def _count_rare_rows(row_count: int) -> int:
    """Return the maximum size of a group that can be unusual."""
    return min(ceil(tuning.RARE_FRACTION * row_count), (row_count - 1) // 2)


def _get_sample_size_factor(row_count: int) -> float:
    return 1 + tuning.SMALL_SAMPLE_ROWS / row_count


def _convert_to_log_sizes(moments: Floats) -> Floats:
    """Return five moments with log sizes. Half a pixel, the resolution, is added to them in quadrature."""
    return np.column_stack([moments[:, :3], np.log(np.hypot(moments[:, 3:5], 0.5))])
