"""Conversion of particle records into scans: which runs count, and which of them are losses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dacli.aperture.definitions import make_even_angles
from dacli.aperture.scan import AMPLITUDE_TOLERANCE, ANGLE_TOLERANCE, Scan, find_distinct_values
from dacli.arrays import Arrays, Bools, Floats, Ints
from dacli.readers.aperture.configurations import Configuration, Overlap, diagnose_conflict
from dacli.readers.aperture.grids import fit_rays, restore_precision
from dacli.readers.aperture.records import select_rows

_MAX_REPEATED_FRACTION = 0.6
"""Adjacent jobs repeat one particle. Two studies repeat more than this fraction of a ray."""
_TWIN_TURNS = 20, 60
"""In this range, twins are mostly lost on the same turn, and the particles of two seeds rarely are."""
# Thresholds of `StopDetector`. They exceed the largest ties between true losses in five tracked studies of
# 1.6 million particles (`benchmarks/reading.py`).
_MIN_STOP_TURN = 10
_MIN_RESOLUTION = 50
"""Ties are evidence only if losses are recorded to 1/50 of their turn, which not all programs do."""
_NEIGHBOURHOOD = 1.25
"""A tie is compared with the losses within this factor of its turn."""
_RAY_TIE_RATIO, _EARLY_RAY_TIE_RATIO, _EARLY_TURNS = 2.5, 6, 1000
"""The factor by which a tie on a ray must outnumber nearby losses. Early on, neighbours move together."""
_CHANCE_TIE_LIMIT = 2000
"""Later losses tie less often: for true losses, (ties − 2) · turn stays below this times (2 + nearby)."""
_STUDY_TIE_RATIO, _ROUND_TURN_TIE_RATIO = 5, 2
"""The factor by which a tie in the whole study must outnumber those on the nearest turns with a loss.
The second applies to multiples of 1,000 turns in a study that tracks some particles again, as a plan does."""
_MIN_CORE_TIES = 8
"""This many ties in the stable core are a stopped job, at any resolution."""


def build_scans(configurations: Sequence[Configuration]) -> tuple[dict[Configuration, Scan], bool]:
    """Return the scan of each configuration with a tracked particle, and whether the grid is polar."""
    tables = {table for configuration in configurations for table, _ in configuration.parts}
    detector = StopDetector(table.values["turns"] for table in tables)
    get_ray_angles, is_polar = fit_rays(max(configurations, key=len))
    scans, repeated_runs, lacks_length = {}, {}, {}
    for configuration in configurations:
        values = configuration.collect_values()
        values = restore_precision(values) if is_polar else values
        turns = np.nan_to_num(values["turns"]).astype(np.int64, copy=False)
        if "turn_max" in values:
            turns = np.fmin(turns, values["turn_max"]).astype(np.int64)
        is_original, is_used = _select_longest_runs(values, turns) or (np.True_, None)
        cost = float(turns.sum(dtype=float, where=is_original))
        if is_used is not None:
            is_used |= _check_repeated_runs(values, configuration, configurations)
            detector.add_replaced_runs(turns[is_original & ~is_used])
            values, turns = select_rows(values, is_original & is_used), turns[is_original & is_used]
        angle = get_ray_angles(values["angle"])
        lost, is_inferred, has_no_length = detector.find_losses(values, angle, turns)
        if turns.any() or lost.any():
            runs = {"angle": angle, "amplitude": values["amplitude"], "turns": turns, "lost": lost}
            scans[configuration] = scan = replace(Scan.from_particles(**runs), cost=cost)
            if is_inferred:
                lacks_length[configuration] = has_no_length
                if len(turns) > scan.exists.sum():  # A loss that proves to be a stop may hide a rerun.
                    repeated_runs[configuration] = runs
    stop_turns = {flag: detector.find_common_stops(flag) for flag in set(lacks_length.values())}
    if len(stop_turns.get(False, ())):
        stop_turns[False] = np.intersect1d(stop_turns[False], _find_outlived_turns(scans.values()))
    for key, has_no_length in lacks_length.items():
        scans[key] = _remove_losses(scans[key], repeated_runs.get(key), stop_turns[has_no_length])
    scans = {c: _add_planned_angles(scan, c.parts[0][0].labels.get("n_angles")) for c, scan in scans.items()}
    return scans, is_polar


def _select_longest_runs(values: Arrays, turns: Ints) -> tuple[Bools, Bools] | None:
    """Return masks of the runs that are no copy and that no longer run replaces, or None if none repeats."""
    angle_step, step = np.diff(values["angle"]), np.diff(values["amplitude"])
    min_step = AMPLITUDE_TOLERANCE * values["amplitude"].max()
    if ((angle_step > ANGLE_TOLERANCE) | ((angle_step == 0) & (step > min_step))).all():
        return None
    lost, turn_max = values.get("lost", np.nan), values.get("turn_max", np.nan)
    length = np.where((lost == 0) | np.isnan(values["turns"]), turns, np.fmax(turn_max, turns))
    order, _, is_first = _sort_runs(values, length, turns)
    if is_first.all():
        return None
    # Beside a `lost` flag, turn_max may only be the last turn of the file, which differs between copies.
    outcome = np.where(np.isnan(lost), length, -1 - np.nan_to_num(lost))[order]
    is_original = np.empty_like(is_first)
    is_original[order] = is_first
    is_original[order[1:]] |= (np.diff(turns[order]) != 0) | (np.diff(outcome) != 0)
    longest = np.empty_like(order)
    longest[order] = order[is_first][np.cumsum(is_first) - 1]
    # Among runs of equal length the first loss counts. A run that survived longer is kept too, in case the
    # longest was stopped.
    mask: Bools = (length == length[longest]) | (turns > turns[longest]) | ((lost == 1) & np.isnan(turn_max))
    return is_original, mask


def _check_repeated_runs(
    values: Arrays, configuration: Configuration, study: Sequence[Configuration]
) -> bool:
    """Reject repeated runs that disagree with no cause. Return whether they are twins, which all count."""
    if _compare_runs(values)[0] is not Overlap.CONFLICT:
        return False
    lengths = np.nan_to_num(values.get("turn_max", 0))
    if len(np.unique(lengths)) == 1 and _are_twins(values):
        configuration.remarks.append("repeated particles were read as twins: the first loss counts")
        return True
    passes = (select_rows(values, lengths == length) for length in np.unique(lengths))
    if not lengths.all() or any(_compare_runs(runs)[0] is Overlap.CONFLICT for runs in passes):
        problem = "has the same particles twice, with different results"
        raise diagnose_conflict(problem, configuration, study, get_particle_overlap)
    configuration.remarks.append("long and short runs differ. Check that both are of one machine")
    return False


def _remove_losses(scan: Scan, runs: Arrays | None, stop_turns: Ints) -> Scan:
    """Return `scan` without losses on `stop_turns`, rebuilt from its `runs` if there are any."""
    if runs is None:
        return replace(scan, lost=scan.lost & ~np.isin(scan.turns, stop_turns))
    lost = runs["lost"] & ~np.isin(runs["turns"], stop_turns)
    return replace(Scan.from_particles(**runs | {"lost": lost}), cost=scan.cost)


def _find_outlived_turns(scans: Iterable[Scan]) -> Ints:
    """Return the last turns of the particles that one further out on their ray equals or outlives.

    A stopped job has such particles. In a symmetric machine, true losses tie across rays without them.
    """
    turns = []
    for scan in scans:
        outer_max = np.maximum.accumulate(scan.turns[:, :0:-1], axis=1)[:, ::-1]
        turns.append(pd.unique(scan.turns[:, :-1][scan.turns[:, :-1] <= outer_max]))
    return np.concatenate(turns)


def _add_planned_angles(scan: Scan, angle_count: object) -> Scan:
    """Add an untracked ray for each of a study-DA configuration's `n_angles` that has no result."""
    if not isinstance(angle_count, int) or not len(scan.angle) < angle_count < 1000:
        return scan
    planned = make_even_angles(angle_count)
    missing = planned[np.abs(planned[:, None] - scan.angle).min(axis=1) > ANGLE_TOLERANCE]
    if len(missing) + len(scan.angle) > angle_count:
        return scan
    angle, amplitude = np.meshgrid(missing, scan.amplitude[0][scan.exists[0]])
    return scan.merge(Scan.from_particles(angle, amplitude, 0 * angle, 0 * angle))


def _sort_runs(values: Arrays, *priorities: NDArray[Any]) -> tuple[Ints, Ints, Bools]:
    """Sort runs by ray, amplitude and descending `priorities`.

    Returns the order, and for each sorted run its ray index and whether it is the first of its particle.
    """
    ray = find_distinct_values(values["angle"], ANGLE_TOLERANCE)[1]
    step = find_distinct_values(values["amplitude"], AMPLITUDE_TOLERANCE * values["amplitude"].max())[1]
    particle = ray * (step.max() + 1) + step
    order = np.lexsort((*(-priority for priority in reversed(priorities)), particle))
    return order, ray[order], np.diff(particle[order], prepend=-1) != 0


def get_particle_overlap(values: Arrays) -> Overlap:
    overlap, repeated_fraction = _compare_runs(values)
    return overlap if repeated_fraction > 0.5 else Overlap.NONE


def _compare_runs(values: Arrays) -> tuple[Overlap, float]:
    """Return how the two longest runs of each particle agree, and the fraction of particles with two runs."""
    unsorted_turns = np.nan_to_num(values["turns"], nan=-1)
    order, ray, is_first = _sort_runs(values, unsorted_turns)
    first, turns = np.flatnonzero(is_first), np.append(unsorted_turns[order], -1)
    ray, longest = ray[first], turns[first]
    second = np.where(np.diff(first, append=len(order)) > 1, turns[first + 1], -1)
    if np.mean(np.bincount(ray) == 1) > 0.25:
        ray = np.zeros_like(ray)  # Not a polar grid.
    survives, differs = longest == longest.max(), (second >= 0) & (second != longest)

    def count_particles(mask: Bools) -> Ints:
        return np.bincount(ray[mask], minlength=ray[-1] + 1)

    def count_distinct_turns(mask: Bools, turns: NDArray[Any]) -> Ints:
        return np.bincount(np.unique(ray[mask] + 1j * turns[mask]).real.astype(int), minlength=ray[-1] + 1)

    # Runs of equal length must agree. A shorter run ends on one turn, and agrees on the earlier losses.
    agreeing = count_particles(survives & (second == longest))
    is_copy = agreeing > _MAX_REPEATED_FRACTION * count_particles(survives)
    is_copy &= count_particles(second >= 0) > _MAX_REPEATED_FRACTION * count_particles(longest >= 0)
    max_mismatches = np.maximum(2, _MAX_REPEATED_FRACTION * count_distinct_turns(~survives, longest))
    is_conflict = count_distinct_turns(differs & ~survives, second) > max_mismatches
    repeated_fraction = float(np.mean(second >= 0))
    if is_copy.any():
        # In cumulative files, the latest runs differ from the copies of a shorter pass. The runs of the
        # innermost particles end at the length of each pass.
        is_innermost = (np.diff(ray, prepend=-1) != 0)[np.cumsum(is_first) - 1]
        differs &= ~np.isin(second, np.append(turns[:-1][is_innermost], values.get("turn_max", [])))
    if (is_conflict | (is_copy & (count_particles(differs) > 0))).any():
        return Overlap.CONFLICT, repeated_fraction
    return Overlap.COPY if is_copy.mean() > 0.5 else Overlap.NONE, repeated_fraction


def _are_twins(values: Arrays) -> bool:
    """Return whether repeated particles diverge only with time, as neighbours in one machine do."""
    order, _, is_first = _sort_runs(values, np.nan_to_num(values["turns"]))
    turns, repeats = values["turns"][order], np.flatnonzero(~is_first)
    longer, shorter = turns[repeats - 1], turns[repeats]
    # Multiples of 5 may come from a coarse record, in which any two runs agree.
    is_early = (_TWIN_TURNS[0] <= shorter) & (shorter < _TWIN_TURNS[1]) & (shorter % 5 != 0)
    return len(np.unique(shorter[is_early])) >= 5 and bool(np.mean((longer == shorter)[is_early]) > 0.5)


class StopDetector:
    """Distinguishes lost particles from those of stopped jobs, where the data does not.

    Losses spread over the turns, whereas a stopped job leaves many particles tied on one turn.
    """

    def __init__(self, turn_columns: Iterable[NDArray[Any]]) -> None:
        ends = np.unique(np.nan_to_num(np.concatenate([pd.unique(turns) for turns in turn_columns])))
        self._end_turns = ends[ends > 0].astype(np.int64)
        self._min_later_gaps = np.minimum.accumulate(np.diff(self._end_turns, append=np.inf)[::-1])[::-1]
        self._turn_step = max(np.gcd.reduce(self._end_turns), 1)
        self._has_reruns = False
        self._tie_counts = np.zeros(len(self._end_turns), np.int64)
        self._known_stops: list[NDArray[Any]] = [self._end_turns[:0]]
        self._ray_stops = [self._end_turns[:0]]

    def find_losses(self, values: Arrays, angle: Floats, turns: Ints) -> tuple[Bools, bool, bool]:
        """Return which runs were lost, whether any loss is inferred, and whether any lacks a `turn_max`."""
        flags, turn_max = values.get("lost", np.nan), values.get("turn_max", np.nan)
        is_undecided = np.isnan(flags) & ~np.isnan(values["turns"]) & ~(turns >= turn_max)
        lacks_length = is_undecided & np.isnan(turn_max)
        length = int(turns.max())
        if not (lacks_length.any() and self._is_tracked_length(length, int(np.sum(turns == length)))):
            length = -1
        self._known_stops += [np.array([length]), pd.unique(turns[~is_undecided & (flags != 1)])]
        lost = is_undecided & ~(lacks_length & (turns == length))
        if (rows := np.flatnonzero(lost & (turns >= _MIN_STOP_TURN))).size:
            lost[rows] = ~self._find_ray_stops(rows, angle, values["amplitude"], turns, lacks_length)
            self._ray_stops.append(pd.unique(turns[rows[~lost[rows]]]))
        return lost | (flags == 1), bool(is_undecided.any()), bool(lacks_length.any())

    def add_replaced_runs(self, turns: Ints) -> None:
        """Record the length of a short first pass, whose survivors longer runs may nearly all replace."""
        ends, counts = np.unique(turns[turns % 100 == 0], return_counts=True)
        self._known_stops.append(ends[counts >= _MIN_CORE_TIES])
        self._has_reruns |= bool((counts >= _MIN_CORE_TIES).any())

    def find_common_stops(self, lacks_length: bool) -> Ints:
        """Return the turns on which jobs stopped anywhere. Call `find_losses` on all configurations first.

        The lengths of other runs count only for a run that `lacks_length`: else it is known to be longer.
        """
        ends, counts = self._end_turns[self._tie_counts > 0], self._tie_counts[self._tie_counts > 0]
        background = np.ones_like(counts)
        for shift in (*range(-10, 0), *range(1, 11)):
            is_near = np.abs(np.roll(ends, shift) - ends) < (_NEIGHBOURHOOD - 1) * ends
            background = np.maximum(background, np.roll(counts, shift) * (is_near & (abs(shift) < len(ends))))
        may_end_pass = (ends % 1000 == 0) & self._has_reruns & lacks_length
        is_peak = counts >= np.where(may_end_pass, _ROUND_TURN_TIE_RATIO, _STUDY_TIE_RATIO) * background
        stops = np.concatenate([ends[is_peak], *(self._known_stops if lacks_length else self._ray_stops)])
        stops = np.unique(stops[stops >= _MIN_STOP_TURN])
        return stops[self._is_resolved(stops)]

    def _is_tracked_length(self, max_turn: int, particle_count: int) -> bool:
        """Return whether a configuration's `max_turn` is its tracked length, rather than its last loss."""
        is_study_maximum = max_turn > 0 and max_turn == self._end_turns[-1]
        if max_turn < _MIN_STOP_TURN:
            return bool(is_study_maximum)
        # In a machine with no stable region, the last particles may be lost together within a few turns.
        is_late = max_turn * _MIN_RESOLUTION > self._end_turns[-1] or max_turn >= _EARLY_TURNS
        return bool(is_study_maximum or max_turn % 100 == 0 or (particle_count > 1 and is_late))

    def _find_ray_stops(
        self, rows: Ints, angle: Floats, amplitude: Floats, turns: Ints, lacks_length: Bools
    ) -> Bools:
        """Return which of the runs `rows` end on the same turn as too many others on their ray."""
        angles, ray = find_distinct_values(angle[rows], ANGLE_TOLERANCE)
        stride = 2 * int(self._end_turns[-1])
        keys, group = np.unique(ray * stride + turns[rows], return_inverse=True)
        # Copies of one run count once.
        step = find_distinct_values(amplitude[rows], AMPLITUDE_TOLERANCE * float(amplitude.max()))[1]
        ties, end = np.bincount(pd.unique(group * len(rows) + step) // len(rows)), keys % stride
        np.add.at(self._tie_counts, np.searchsorted(self._end_turns, end), ties)
        cumulative = np.append(0, np.cumsum(ties))
        window_start = np.searchsorted(keys, keys - (end * (1 - 1 / _NEIGHBOURHOOD)).astype(int))
        window_stop = np.searchsorted(keys, keys + (end * (_NEIGHBOURHOOD - 1)).astype(int), "right")
        nearby = cumulative[window_stop] - cumulative[window_start] - ties
        is_peak = ties > np.where(end < _EARLY_TURNS, _EARLY_RAY_TIE_RATIO, _RAY_TIE_RATIO) * (nearby + 1)
        is_unlikely = (ties - 2) * (end // self._turn_step) > _CHANCE_TIE_LIMIT * (2 + nearby)
        is_stop = ((is_peak & (ties > 3)) | is_unlikely) & self._is_resolved(end)
        for index in np.flatnonzero(is_peak & (ties >= _MIN_CORE_TIES) & ~is_stop):
            tied = rows[group == index]
            on_ray = np.abs(angle - angles[keys[index] // stride]) <= ANGLE_TOLERANCE
            outer_turns = turns[on_ray & (amplitude > amplitude[tied].max())]
            is_innermost = amplitude[tied].min() == amplitude[on_ray].min()
            is_in_core = is_innermost or (outer_turns >= min(turns.max(), 10 * end[index])).any()
            is_stop[index] = is_in_core and lacks_length[tied].all()
        is_stop &= (end < turns.max()) | (end >= _MIN_RESOLUTION)
        return np.asarray(is_stop[group])

    def _is_resolved(self, turns: Ints) -> Bools:
        return turns >= _MIN_RESOLUTION * self._min_later_gaps[np.searchsorted(self._end_turns, turns // 10)]
