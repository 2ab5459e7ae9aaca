"""The short run: the turns that most rays have reached, and the features of each ray that it yields."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from dacli.aperture.planning import tuning
from dacli.aperture.scan import Scan
from dacli.aperture.study import Study
from dacli.arrays import Bools, Floats, Ints

_MAX_DONORS = 24
"""The maximum number of rays from which the missing particles of another ray are imputed."""
_MIN_OUTER_SURVIVORS = 8
"""This many survivors outside a gap show that the border is not inside the gap."""
_POINTS_PER_CHUNK = 500


class ShortRun:
    """A study up to the `turn` that most of its particles have reached. The loss model starts there."""

    def __init__(self, study: Study, until: int) -> None:
        self.rays = rays = study.rays
        self.until, self.turn = until, _find_common_turn(rays, until)
        self.log_span = float(np.log(max(until / self.turn, 2)))
        undecided = rays.find_undecided(self.turn)
        self.donors = _choose_donors(study, (undecided & rays.is_inside_lowest_loss(self.turn)).any(axis=1))
        """For each ray with an undecided particle inside its border, similar rays to impute it from."""

        lifetime = np.where(rays.lost, np.minimum(rays.turns, self.turn), self.turn).astype(np.float32)
        self.reference_spread = np.zeros(len(lifetime))
        """The standard deviation of each reference; 0 on a complete ray."""
        for ray, donors in self.donors.items():
            imputed = np.where(undecided[ray], self._impute_lifetimes(ray, donors), lifetime[ray])
            amplitudes = rays.amplitude[[ray]].repeat(len(donors), 0)
            references = _find_inner_losses(amplitudes, imputed < self.turn).mean(axis=1)
            lifetime[ray] = imputed[references.argsort()[len(donors) // 2]]
            self.reference_spread[ray] = references.std()

        edge = float(np.nanmax(rays.amplitude))
        inner_losses = _find_inner_losses(rays.amplitude, lifetime < self.turn)
        self.reference: Floats = np.maximum(inner_losses.mean(axis=1), 1e-3 * edge)
        """The amplitude from which each ray's depths are measured."""
        self.offset = tuning.OFFSET * max(float(np.median(self.reference)), edge / 10)
        """Added to every depth, so that its logarithm exists at the reference and just outside it."""
        self.depth = self._compute_depth_levels()
        self.prior_drop = self._predict_drop(lifetime / self.turn)
        """The typical ray's drop from the reference to its border at `until`, before any long run."""
        self.features = self._compute_features(study, lifetime / self.turn)

    def to_periods(self, turns: Ints | int) -> Floats:
        """Return the time from `turn` to `turns` in periods, which divide `log_span` evenly."""
        fraction: Floats = np.minimum(np.log(np.maximum(turns / self.turn, 1)) / self.log_span, 1)
        return tuning.PERIOD_COUNT * fraction

    def compute_fronts(self, log_scale: Floats) -> Floats:
        """Return the amplitude on each ray whose depth equals the ray's scale."""
        depth: Floats = np.maximum(np.exp(log_scale) / 2 - 1, 0) * self.offset
        return self.reference**2 / (self.reference + depth)

    def impute_losses(self, turn: int) -> Iterator[tuple[int, Bools]]:
        """Yield each incomplete ray with its donors' losses before `turn` and within the short run.

        The losses have the shape (donors, steps), and lie only at turns that the ray was not tracked through.
        """
        rays = self.rays
        for ray, donors in self.donors.items():
            lifetimes = self._impute_lifetimes(ray, donors)
            is_undecided = ~np.isnan(rays.amplitude[ray]) & ~rays.lost[ray] & (lifetimes >= rays.turns[ray])
            yield ray, is_undecided & (lifetimes < min(turn, self.turn))

    def _impute_lifetimes(self, ray: int, donors: Ints) -> Ints:
        """Return the survival times, up to `turn`, that each donor gives a ray's particles: (donors, steps).

        If the donors lack the same particles just inside the ray's innermost loss, the border may be anywhere
        in that gap, so each donor puts it at a different step.
        """
        rays, turn = self.rays, self.turn
        lifetimes = np.where(rays.lost[donors], np.minimum(rays.turns[donors], turn), turn)
        has_survived = rays.turns[ray] >= turn
        inside = ~np.isnan(rays.amplitude[ray]) & ~np.logical_or.accumulate(rays.lost[ray] & ~has_survived)
        outer_survivor_count = np.cumsum((inside & has_survived)[::-1])[::-1]
        gap = inside & ~has_survived & (outer_survivor_count < _MIN_OUTER_SURVIVORS)
        is_past_border = np.cumsum(gap) > gap.sum() * np.linspace(0, 1, len(donors))[:, None]
        is_donor_undecided = ~rays.lost[donors] & (rays.turns[donors] < turn)
        return np.where(gap & is_past_border & is_donor_undecided, rays.turns[ray], lifetimes)

    def _compute_depth_levels(self) -> Ints:
        """Quantize each particle's depth R·(R / r − 1) + offset, which diverges towards the closed orbit."""
        reference, offset = self.reference[:, None], self.offset
        depth = reference * (reference / np.fmax(self.rays.amplitude, 1e-6 * offset) - 1) + offset
        level: Floats = np.log(np.maximum(2 * depth / offset, 1)) / tuning.LOG_STEP
        return np.minimum(np.rint(level), tuning.DEPTH_LEVEL_COUNT - 1).astype(np.int16)

    def _predict_drop(self, lifetime: Floats) -> float:
        """Continue the border's recent drop. A ray at the edge of the scan has yet to show its own."""
        amplitude, reference = self.rays.amplitude, self.reference
        recent_drop = np.mean(_find_inner_losses(amplitude, lifetime < 1 / 3).mean(axis=1) - reference)
        edge_fraction = np.mean(reference >= np.nanmax(amplitude, axis=1))
        predictors = np.median(reference), recent_drop, edge_fraction * np.median(reference)
        return float(np.dot(tuning.DROP_WEIGHTS, predictors) * self.log_span / np.log(10))

    def _compute_features(self, study: Study, lifetime: Floats) -> Floats:
        """Return predictors of each ray's scale: how its border has moved, and how it differs from others.

        `lifetime` is each particle's survival time over `turn`. The result has the shape (rays, features).
        """
        amplitude, reference = self.rays.amplitude, self.reference
        current, *earlier_losses = (
            _find_inner_losses(amplitude, lifetime < fraction) for fraction in (1, 1 / 3, 1 / 10, 1 / 30)
        )
        earlier = [losses.mean(axis=1) for losses in earlier_losses]
        survivor_count = ((lifetime >= 1) & study.rays.exists).sum(axis=1)
        compacted_border = amplitude[np.arange(len(amplitude)), np.maximum(survivor_count - 1, 0)]
        columns = [current[:, 0], compacted_border, *earlier, np.full_like(reference, np.median(reference))]
        local_means = _compute_local_means(study, np.column_stack([reference, earlier[1], current[:, 0]]))
        differences = np.column_stack([*columns, *local_means.T]) - reference[:, None]
        at_edge = (current == np.nanmax(amplitude, axis=1)[:, None]).mean(axis=1)
        features = np.column_stack([np.arcsinh(differences / (2 * self.offset)), at_edge])
        return np.asarray(features - features.mean(axis=0))


def find_stop_turns(rays: Scan, until: int) -> Ints:
    """Return the earliest turn at which a tracked particle of each ray was stopped, at most `until`."""
    return np.asarray(rays.turns.min(axis=1, where=~rays.lost & (rays.turns > 0), initial=until))


def shift_rays[T: np.generic](study: Study, values: NDArray[T], shift: int, fill: float) -> NDArray[T]:
    """Return `values` moved by `shift` rays within each configuration, with `fill` where there is no ray."""
    configuration = study.configuration_of_ray
    source = np.arange(len(values)) - shift
    shifted = values.take(source, axis=0, mode="clip")
    is_outside = (source < 0) | (source >= len(values))
    shifted[is_outside | (configuration.take(source, mode="clip") != configuration)] = fill
    return shifted


def compute_squared_distances(rows: Floats, others: Floats) -> Floats:
    return np.asarray((rows**2).sum(axis=1)[:, None] + (others**2).sum(axis=1) - 2 * rows @ others.T)


def _find_common_turn(rays: Scan, until: int) -> int:
    """Return the turn that three quarters of the rays have reached, and at most a tenth of `until`."""
    stop_turns = find_stop_turns(rays, until)[rays.turns.any(axis=1)]
    turn = np.quantile(stop_turns, 0.25, method="lower") if len(stop_turns) else until
    # If most rays are complete, the others have had at least a first pass.
    return max(int(min(turn, until / 10) if turn < until else until * tuning.FIRST_PASS), 1)


def _find_inner_losses(amplitude: Floats, lost: Bools) -> Floats:
    """Return the amplitudes of each ray's innermost losses, padded with the edge of the scan."""
    loss_count = np.cumsum(lost, axis=1, dtype=np.int32)
    last_step = (~np.isnan(amplitude)).sum(axis=1) - 1
    steps = [(loss_count <= rank).sum(axis=1) for rank in range(tuning.REFERENCE_LOSS_COUNT)]
    return np.take_along_axis(amplitude, np.minimum(np.column_stack(steps), last_step[:, None]), axis=1)


def _compute_local_means(study: Study, values: Floats) -> Floats:
    """Average each column over the configuration, the angle, adjacent angles and nearby working points."""
    configuration, ray_count = study.configuration_of_ray, len(values)
    angle = np.unique(study.rays.angle.round(1), return_inverse=True)[1]
    pairs = product(values.T, (configuration, angle))
    means = [(np.bincount(group, column) / np.bincount(group))[group] for column, group in pairs]
    for radius in (1, 3):
        window = np.clip(np.arange(ray_count)[:, None] + np.arange(-radius, radius + 1), 0, ray_count - 1)
        is_same_configuration = configuration[window] == configuration[:, None]
        means.append(values[window].mean(axis=1, where=is_same_configuration[..., None]))
    if study.keys:
        cell = (study.point_of_ray, angle)
        sums = np.zeros((len(study.points), angle.max() + 1, values.shape[1] + 1))
        np.add.at(sums, cell, np.column_stack([values, np.ones(ray_count)]))
        points = study.point_ranks
        chunks = np.array_split(points, 1 + len(points) // _POINTS_PER_CHUNK)
        for width in (1, 2):
            kernels = (np.exp(-compute_squared_distances(chunk, points) / (2 * width**2)) for chunk in chunks)
            smoothed = np.concatenate([np.tensordot(kernel, sums, 1) for kernel in kernels])[cell]
            means.append(smoothed[:, :-1] / smoothed[:, -1:])
    return np.column_stack(means)


def _choose_donors(study: Study, is_incomplete: Bools) -> dict[int, Ints]:
    """Return the complete rays that are nearest to each incomplete ray in angle and working point."""
    pool = np.flatnonzero(~is_incomplete | is_incomplete.all())
    angle_step = 90 / max(len(scan.angle) for scan in study.scans)
    points = study.point_ranks[study.point_of_ray]
    coordinates = np.column_stack([2 * study.rays.angle / angle_step, points])
    donor_count = int(np.clip(len(pool) * angle_step / 90, min(len(pool), 4), _MAX_DONORS))
    donors: dict[int, Ints] = {}
    for ray in np.flatnonzero(is_incomplete).tolist():
        distance = ((coordinates[pool] - coordinates[ray]) ** 2).sum(axis=1)
        donors[ray] = np.resize(pool[np.argsort(distance, kind="stable")[:donor_count]], _MAX_DONORS)
    return donors
