"""The polar scan of one configuration, and the detection of particles that are missing from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dacli.arrays import Arrays, Bools, Floats, Ints

ANGLE_TOLERANCE = 1e-3
"""Angles closer than this, in degrees, are equal up to rounding."""
AMPLITUDE_TOLERANCE = 1e-5
"""The same for amplitudes, relative to the largest one."""

_GRID_TOLERANCE = 0.2
"""A value within this fraction of a step of a grid point is on the grid."""
_MIN_COARSE_STEPS = 4
"""This many consecutive equal wide steps are a coarser part of the scan, not failed jobs."""
_MAX_GRID_GROWTH = 20
"""A common grid is rejected if it has more than this many times the points of the longest ray."""


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """Particles on rays. An untracked particle has survived 0 turns and is not lost.

    The border r(N) of a ray is the last amplitude before the first particle that survives fewer than N turns.
    """

    angle: Floats
    """In degrees, of shape (rays,)."""
    amplitude: Floats
    """Of shape (rays, steps), increasing along each ray. Shorter rays are padded with NaN."""
    turns: Ints
    """The turns that each particle survived, of shape (rays, steps)."""
    lost: Bools
    """Whether the particle was lost after those turns, as opposed to stopped."""
    cost: float = 0.0
    """The particle-turns of all runs, including those superseded by a longer run."""

    @classmethod
    def from_particles(
        cls, angle: ArrayLike, amplitude: ArrayLike, turns: ArrayLike, lost: ArrayLike
    ) -> Self:
        """Build a scan from one value per run of a particle, in any order.

        If a particle has several runs, its earliest loss counts, or else its longest run.
        """
        angles, ray = find_distinct_values(np.ravel(angle).astype(float, copy=False), ANGLE_TOLERANCE)
        radius = np.ravel(amplitude).astype(float, copy=False)
        order = np.lexsort((radius, ray))
        ray, radius = ray[order], radius[order]
        run_turns, run_lost = np.ravel(turns)[order].astype(np.int64), np.ravel(lost)[order].astype(bool)
        is_new_amplitude = np.diff(radius, prepend=0) > AMPLITUDE_TOLERANCE * radius.max()
        starts = np.flatnonzero(is_new_amplitude | (np.diff(ray, prepend=-1) != 0))
        first_loss = np.minimum.reduceat(np.where(run_lost, run_turns, np.iinfo(np.int64).max), starts)
        particle_lost = np.logical_or.reduceat(run_lost, starts)
        particle_turns = np.where(particle_lost, first_loss, np.maximum.reduceat(run_turns, starts))
        ray_lengths = np.bincount(ray[starts])
        exists = np.arange(ray_lengths.max()) < ray_lengths[:, None]
        return cls(
            angles,
            _broadcast_equal_rows(_scatter_values(radius[starts], exists, np.nan)),
            _scatter_values(particle_turns, exists, 0),
            _scatter_values(particle_lost, exists, False),
            float(run_turns.sum(dtype=float)),
        )

    def __repr__(self) -> str:
        return f"Scan({len(self.angle)} rays, {self.exists.sum():,} particles, up to turn {self.max_turn:,})"

    @property
    def exists(self) -> Bools:
        """The mask of the entries that are particles and not padding."""
        return ~np.isnan(self.amplitude)

    @property
    def max_turn(self) -> int:
        """The longest survival time of any particle."""
        return int(self.turns.max())

    @property
    def amplitude_step(self) -> float:
        """The lower quartile of the spacings on the longest ray, which ignores gaps and a coarse core."""
        steps = np.diff(self.amplitude[self.exists.sum(axis=1).argmax()])
        return float(np.nanquantile(steps, 0.25, method="lower")) if len(steps) else 1.0

    def particles(self) -> Arrays:
        """Return the arguments of `from_particles`, with one value per particle."""
        exists = self.exists
        columns = {"amplitude": self.amplitude, "turns": self.turns, "lost": self.lost}
        angle = self.angle.repeat(exists.sum(axis=1))
        return {"angle": angle} | {name: values[exists] for name, values in columns.items()}

    def merge(self, other: Scan) -> Scan:
        """Return a scan with the runs of both scans."""
        first, second = self.particles(), other.particles()
        merged = Scan.from_particles(**{name: np.append(first[name], second[name]) for name in first})
        return replace(merged, cost=self.cost + other.cost)

    def until(self, turn: int) -> Scan:
        """Return the scan as if tracking had stopped at `turn`."""
        turns = np.minimum(self.turns, turn)
        return replace(self, turns=turns, lost=self.is_lost_before(turn), cost=float(turns.sum(dtype=float)))

    def is_lost_before(self, turn: int) -> Bools:
        return self.lost & (self.turns < turn)

    def find_undecided(self, turn: int) -> Bools:
        """Return the mask of the particles that were stopped before `turn`, or never tracked."""
        return self.exists & ~self.lost & (self.turns < turn)

    def is_inside_lowest_loss(self, turn: int) -> Bools:
        """Return whether each particle lies inside its ray's innermost observed loss before `turn`."""
        has_loss: Bools = np.logical_or.accumulate(self.is_lost_before(turn), axis=1)
        return self.exists & ~has_loss

    def is_tracked_past(self, turn: int) -> Bools:
        """Return whether each particle survived more than `turn` turns, or was lost in the next one."""
        return self.turns + self.lost > turn

    def bounds(self, turn: int) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of r(`turn`), each of shape (rays,), in the unit of `amplitude`.

        The lower bound is proved by the survivors. The upper bound is the border at the innermost observed
        loss, or the edge of the scan on a ray without losses.
        """
        return self.find_borders(self.turns < turn), self.find_borders(self.is_lost_before(turn))

    def is_settled(self, turn: int) -> Bools:
        """Return whether tracking determines the border of each ray at `turn`."""
        return np.asarray(np.equal(*self.bounds(turn)))

    def find_borders(self, outside: Bools) -> Floats:
        """Return each ray's last amplitude before its first `outside` particle, or 0 if there is none."""
        outside = outside | ~self.exists
        inside_count = np.where(outside.any(axis=1), outside.argmax(axis=1), outside.shape[1])
        return np.where(inside_count > 0, self.amplitude[np.arange(len(outside)), inside_count - 1], 0.0)


@dataclass(frozen=True, eq=False)
class Borders:
    """The border of each ray at one turn, in the order of `study.rays` and in the study's unit."""

    estimate: Floats
    """Of shape (rays,). Its mean over a seed's rays estimates that seed's DA."""
    draws: Floats
    """Joint draws, of shape (draws, rays), from which intervals and minima are computed."""


def stack_scans(scans: Sequence[Scan]) -> Scan:
    """Concatenate the rays of all scans into one scan."""
    step_count = max(scan.turns.shape[1] for scan in scans)

    def stack_rows(parts: list[NDArray[Any]], fill: float) -> NDArray[Any]:
        if any(part.shape[1] < step_count for part in parts):
            parts = [np.pad(p, ((0, 0), (0, step_count - p.shape[1])), constant_values=fill) for p in parts]
        return np.concatenate(parts)

    return Scan(
        np.concatenate([scan.angle for scan in scans]),
        _broadcast_equal_rows(stack_rows([scan.amplitude for scan in scans], np.nan)),
        stack_rows([scan.turns for scan in scans], 0),
        stack_rows([scan.lost for scan in scans], False),
        sum(scan.cost for scan in scans),
    )


def get_pass_threshold(required_da: float | Floats) -> Any:
    """Return the lowest border that meets `required_da`. SixTrack may write 10 σ as 9.99998."""
    return required_da * (1 - 2 * AMPLITUDE_TOLERANCE)


def find_distinct_values(values: Floats, tolerance: float) -> tuple[Floats, Ints]:
    """Return the sorted values that differ by more than `tolerance`, and each value's index among them."""
    unique, index = np.unique(values, return_inverse=True)
    is_new = np.diff(unique, prepend=-np.inf) > tolerance
    return unique[is_new], (np.cumsum(is_new) - 1)[index]


def fill_scan_gaps(scans: Sequence[Scan]) -> list[Scan]:
    """Insert an untracked particle wherever the other scans, or an even spacing, show that one is missing."""
    # Group by amplitude step: a seed that was scanned with a wider step than the others has no gaps.
    groups = find_distinct_values(np.log([scan.amplitude_step for scan in scans]), _GRID_TOLERANCE)[1]
    grids = [_find_common_grid(list(compress(scans, groups == group))) for group in range(groups.max() + 1)]
    filled = [
        _fill_each_ray(scan) if (grid := grids[group]) is None else _expand_to_grid(scan, grid)
        for scan, group in zip(scans, groups, strict=True)
    ]
    angles = _find_common_angles(scans)
    return [_add_missing_angles(scan, angles) for scan in filled]


def insert_missing_values(values: Floats, has_core: bool = True) -> Floats:
    """Return the increasing `values`, with the points that their even spacing skips inserted.

    With `has_core`, wide leading steps are kept: a scan may cross the stable core at a coarse spacing.
    """
    if len(values) < 3:
        return values
    spacing = np.diff(values)
    steps = spacing / np.sort(spacing)[(len(spacing) - 1) // 2]
    step_counts = np.rint(steps).astype(int)
    if np.mean((np.abs(steps - step_counts) < _GRID_TOLERANCE) & (step_counts > 0)) < 0.9:
        return values
    run = np.cumsum(np.diff(step_counts, prepend=-1) != 0)
    is_coarse = np.bincount(run)[run] >= _MIN_COARSE_STEPS
    in_core = has_core & (np.cumsum(step_counts == 1) == 0) & (step_counts > 2)
    indices = np.cumsum(np.append(0, np.where(is_coarse | in_core, 1, np.maximum(step_counts, 1))))
    if indices[-1] > _MAX_GRID_GROWTH * len(values):
        return values
    return np.asarray(np.interp(np.arange(indices[-1] + 1), indices, values))


def _find_common_grid(scans: Sequence[Scan]) -> Floats | None:
    """Return the amplitudes that all rays should have, or None if they share no grid."""
    max_length = max(scan.turns.shape[1] for scan in scans)
    values = np.unique(np.concatenate([np.unique(scan.amplitude[scan.exists]) for scan in scans]))
    step = min((float(np.nanmin(np.diff(s.amplitude))) for s in scans if s.turns.shape[1] > 1), default=0.0)
    grid, index = find_distinct_values(values, _GRID_TOLERANCE * step / 2)
    if (values - grid[index]).max() > _GRID_TOLERANCE * step or len(grid) > _MAX_GRID_GROWTH * max_length:
        return None
    grid = insert_missing_values(grid)
    is_even = len(grid) < 2 or np.abs(np.diff(grid) - step).max() < 2 * _GRID_TOLERANCE * step
    return grid if is_even or index[-1] < max_length else None


def _expand_to_grid(scan: Scan, grid: Floats) -> Scan:
    exists = scan.exists
    if exists.all() and exists.shape[1] == len(grid):
        return scan
    mask = np.zeros((len(scan.angle), len(grid)), bool)
    mask[exists.nonzero()[0], _find_nearest(grid, scan.amplitude[exists])] = True
    amplitude = np.where(mask, _scatter_values(scan.amplitude[exists], mask, 0), grid)
    turns = _scatter_values(scan.turns[exists], mask, 0)
    lost = _scatter_values(scan.lost[exists], mask, False)
    return replace(scan, amplitude=_broadcast_equal_rows(amplitude), turns=turns, lost=lost)


def _fill_each_ray(scan: Scan) -> Scan:
    rays = [insert_missing_values(row[~np.isnan(row)]) for row in scan.amplitude]
    return _add_untracked(scan, scan.angle, rays) if sum(map(len, rays)) > scan.exists.sum() else scan


def _find_common_angles(scans: Sequence[Scan]) -> Floats:
    """Return the angles that at least half of the scans have, or none if the scans differ too much."""
    angles, index = find_distinct_values(np.concatenate([scan.angle for scan in scans]), ANGLE_TOLERANCE)
    common = angles[2 * np.bincount(index) >= len(scans)]
    if len(common) > 1.5 * max(len(scan.angle) for scan in scans):
        return angles[:0]
    # Three angles may fit an even spacing by chance, as 0, 15, 45 do.
    filled = insert_missing_values(common, has_core=False) if len(common) > 3 else common
    # A scan over several quadrants omits the axes between them on purpose.
    return filled[np.isin(filled, common) | (np.abs((filled + 45) % 90 - 45) > ANGLE_TOLERANCE)]


def _add_missing_angles(scan: Scan, angles: Floats) -> Scan:
    """Add an untracked ray at each of `angles` that `scan` lacks, unless it has angles outside that set."""
    if len(angles) <= len(scan.angle):
        return scan
    index = _find_nearest(angles, scan.angle)
    if np.abs(angles[index] - scan.angle).max() > 2 * ANGLE_TOLERANCE:
        return scan
    missing = np.delete(angles, index)
    nearest_rays = scan.amplitude[_find_nearest(scan.angle, missing)]
    return _add_untracked(scan, missing, [row[~np.isnan(row)] for row in nearest_rays])


def _add_untracked(scan: Scan, angles: Floats, rays: Sequence[Floats]) -> Scan:
    amplitude = np.concatenate(rays)
    zeros = np.zeros(len(amplitude), int)
    return scan.merge(Scan.from_particles(angles.repeat(list(map(len, rays))), amplitude, zeros, zeros))


def _find_nearest(grid: Floats, values: Floats) -> Ints:
    return np.searchsorted((grid[1:] + grid[:-1]) / 2, values)


def _scatter_values(values: NDArray[Any], mask: Bools, fill: float) -> NDArray[Any]:
    """Return an array of the shape of `mask`, with `values` where it is true and `fill` elsewhere."""
    result = np.full(mask.shape, fill, values.dtype)
    result[mask] = values
    return result


def _broadcast_equal_rows(amplitude: Floats) -> Floats:
    """Return an equal array that stores only one row if all rows are equal."""
    are_equal = (amplitude == amplitude[0]).all()
    return np.broadcast_to(amplitude[0].copy(), amplitude.shape) if are_equal else amplitude
