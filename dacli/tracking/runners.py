"""Splitting planned particles into batches, and running them on the workers with a function or a line."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import batched, chain, groupby
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dacli.arrays import Ints
from dacli.errors import InputError
from dacli.parallel import Call, Workers
from dacli.progress import open_progress_bar, show_message
from dacli.tracking.engines import NativeLine, PreparedLine, load_optimized_machine, prepare_line
from dacli.tracking.frequency_map import measure_batch
from dacli.tracking.loading import LineSource, UntrackableScanError
from dacli.tracking.machines import Machine, load_machine
from dacli.tracking.native.program import BLOCK_SIZE, LANE_COUNT, Program
from dacli.tracking.state import Event, TrackedBatch, TrackingState
from dacli.tracking.trackers import Tracker, UntrackableError, compute_normalised_coordinates, validate_turns

type _Jobs = Mapping[int, Callable[[Any], Any]]
"""By configuration: a function of what a worker keeps, which is a tracking function or a `LineSource`."""
type _BatchJob = Callable[[Machine | NativeLine, Ints], Event]
type Sources = Mapping[int | str, LineSource]
"""By seed."""

_FUNCTION_BATCH_SIZE = 1024
"""A vectorised function has a fixed cost per turn, however few its particles."""
_XSUITE_BATCH_SIZE = 16
"""With this many particles, Xsuite is within 2% of its full speed."""
_BATCH_TURNS = 2_000_000
"""A batch of short runs grows to this many particle-turns: seconds in a small ring, minutes in a collider."""
_MAX_SHRINK_FACTOR = 8
"""The last batches of a round may be this many times smaller, so that the workers finish together."""
_MAX_WORK_FRACTION = 0.8
"""A batch's maximum fraction of the remaining work per worker. Below 1, as losses shorten some batches."""
_LATENCY_GROUPS = 0.5
"""The fixed cost of a native turn, in units of the cost per group of lanes. Measured on the HL-LHC."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def split_into_batches(
    state: TrackingState, particles: Ints, worker_count: int, batch_size: int, size_multiple: int = 1
) -> Iterator[Ints]:
    """Yield batches that shrink with the remaining work (guided self-scheduling), skipping failures.

    A batch is sorted, and has one configuration and one number of planned turns.
    A tracker needs `batch_size` particles to be efficient, and tracks `size_multiple` for the cost of one.
    """
    turn_max, scan_size = state.planned[particles], state.grid.scan_size
    remaining_turns = float(turn_max.sum(dtype=float))
    min_size = max(min(batch_size // _MAX_SHRINK_FACTOR, len(particles) // worker_count), 1)
    groups = pd.Series(particles).groupby([turn_max, particles // scan_size])
    for (turns, configuration), group in sorted(groups, key=lambda item: -item[0][0] * len(item[1])):
        # Neighbours survive equally long, so they go to different batches.
        shuffled = group.to_numpy()[np.argsort(group.to_numpy() * _GOLDEN_RATIO % 1)]
        while len(shuffled) and configuration not in state.failures:
            size = max(batch_size, _BATCH_TURNS // turns)
            if worker_count > 1:
                balanced_size = int(_MAX_WORK_FRACTION * remaining_turns / (worker_count * turns))
                size = min(size, max(balanced_size, min_size))
            batch_count = -(-len(shuffled) // size)  # Equal parts leave no tiny remainder.
            size = -(-len(shuffled) // (batch_count * size_multiple)) * size_multiple
            selected, shuffled = np.sort(shuffled[:size]), shuffled[size:]
            yield selected
            remaining_turns -= len(selected) * turns


def pack_rays(state: TrackingState, particles: Ints, worker_count: int, batch_size: int) -> list[Ints]:
    """Return native batches of whole rays, longest first, with the capacity that ends the round soonest.

    Small batches occupy more workers, but each has a fixed latency and leaves lanes empty.
    """
    if not len(particles):
        return []
    rays = np.split(particles, np.flatnonzero(np.diff(particles // len(state.grid.amplitudes))) + 1)
    configurations = [list(group) for _, group in groupby(rays, lambda ray: ray[0] // state.grid.scan_size)]

    def estimate_cost(batch: Ints) -> float:
        group_turns = np.sort(state.planned[batch])[::-LANE_COUNT]
        return float(group_turns.sum() + _LATENCY_GROUPS * group_turns[0])

    def estimate_duration(batches: list[Ints]) -> float:
        costs = list(map(estimate_cost, batches))
        idle_cost = (worker_count - 1) * max(costs) / 2  # The last batches end at random times.
        return max((sum(costs) + idle_cost) / worker_count, *costs)

    max_size = max(batch_size, _BATCH_TURNS // int(state.planned[particles].max()))
    capacities = [max_size, *range(LANE_COUNT, min(max_size, BLOCK_SIZE), LANE_COUNT)]
    packings = (
        [batch for rays in configurations for batch in _pack_first_fit(rays, size)] for size in capacities
    )
    return sorted(min(packings, key=estimate_duration), key=estimate_cost, reverse=True)


def _pack_first_fit(rays: list[Ints], capacity: int) -> list[Ints]:
    """Add each ray, largest first, to the first batch that has room. A ray above `capacity` is a batch."""
    batches: list[Ints] = []
    for ray in sorted(rays, key=len, reverse=True):
        for index, batch in enumerate(batches):
            if len(batch) + len(ray) <= capacity:
                batches[index] = np.append(batch, ray)
                break
        else:
            batches.append(ray)
    return batches


class Runner(ABC):
    """Tracks the particles of `state`. A caller that replaces `state` also replaces `prepared`."""

    def __init__(self, state: TrackingState, workers: Workers) -> None:
        self.state, self._workers = state, workers
        self.prepared: dict[int, PreparedLine] = {}
        """By configuration, for Xsuite lines."""

    def track_pending(self, description: str = "") -> None:
        """Track `state.pending`, under a progress bar with `description`."""
        self.prepare_configurations(self.state.pending // self.state.grid.scan_size)
        pending = self.state.pending
        self._apply_batches(self._generate_calls(pending), description, len(pending))

    def prepare_configurations(self, indices: ArrayLike) -> None:  # noqa: B027
        """Do the work that all batches of each of these configurations share."""

    @abstractmethod
    def _generate_calls(self, pending: Ints) -> Iterator[Call[Any]]: ...

    def _apply_batches(self, calls: Iterable[Call[Any]], description: str, particle_count: int) -> None:
        with open_progress_bar(f"{description}, in particles", particle_count) as advance:
            for _, batch in self._run_calls(calls):
                self.state.apply_event(batch)
                advance(len(batch.particles))

    def _run_calls(self, calls: Iterable[Call[Any]]) -> Iterator[tuple[int, Any]]:
        """Yield each job's configuration and value. Failures go to `state`, and each cause is shown once."""
        state = self.state
        for index, value in chain.from_iterable(map(dict.items, self._workers.run(calls))):
            if not isinstance(value, UntrackableError):
                yield index, value
            elif index not in state.failures:
                if str(value) not in state.failures.values() and len(state.configurations) > 1:
                    show_message(f"Cannot track {state.grid.format_configurations([index])}: {value}")
                state.failures[index] = str(value)


class FunctionRunner(Runner):
    """Tracks with a user's function."""

    def __init__(self, state: TrackingState, workers: Workers, tracker: Tracker, batch: int | None) -> None:
        super().__init__(state, workers)
        self._function, self._batch_size = partial(_run_jobs, tracker), batch or _FUNCTION_BATCH_SIZE

    def _generate_calls(self, pending: Ints) -> Iterator[Call[Any]]:
        for particles in split_into_batches(self.state, pending, self._workers.count, self._batch_size):
            grid, turn_max = self.state.grid, int(self.state.planned[particles[0]])
            configurations, rays, steps = np.unravel_index(particles, grid.shape)
            coordinates = compute_normalised_coordinates(grid.angles[rays], grid.amplitudes[steps])
            table = grid.build_table(particles, **grid.fixed_knobs, **coordinates, turn_max=turn_max)
            yield self._function, {int(configurations[0]): partial(_track_table, particles, turn_max, table)}


class LineRunner(Runner):
    """Tracks Xsuite lines. Each configuration is prepared once, when it first has pending particles.

    Native programs stay in this process and are sent with each batch, so any worker can track any
    configuration without loading its line.
    """

    def __init__(self, state: TrackingState, workers: Workers, sources: Sources, batch: int | None) -> None:
        super().__init__(state, workers)
        # One function per seed, because workers keep functions and receive the calls of those they have.
        self._functions = {seed: partial(_run_jobs, source) for seed, source in sources.items()}
        self._batch_size, self._engine = batch, next(iter(sources.values())).settings.engine

    def prepare_configurations(self, indices: ArrayLike) -> None:
        grid, setups, calls = self.state.grid, self.state.setups, list[Call[Any]]()
        self.prepared |= {index: (setup, None) for index, setup in setups.items() if setup.engine == "xsuite"}
        if not (unprepared := set(np.unique(indices).tolist()) - self.prepared.keys()):
            return
        # One call per machine, so that its errors and its matching serve all values of delta.
        for group in grid.group_by_machine(unprepared):
            jobs = {}
            for index in group:
                seed, knobs = grid.get_configuration(index)
                jobs[index] = partial(prepare_line, knobs=knobs, previous=setups.get(index))
            calls.append((self._functions[seed], jobs))
        if not self.prepared and self._engine != "xsuite":  # Idle workers would start only afterwards.
            idle_count = min(self._workers.count, grid.scan_size // LANE_COUNT) - len(calls)
            calls += [(_load_kernel, None)] * idle_count
        with open_progress_bar("Loading lines", len(unprepared)) as advance:
            for index, (setup, native) in self._run_calls(calls):
                advance()
                reason = setup.fallback_reason
                if reason and all(other.fallback_reason != reason for other in setups.values()):
                    show_message(format_fallback_note(grid.format_configurations([index]), reason))
                self.prepared[index], setups[index] = (setup, native), setup

    def measure_tunes(self, until: int, window: int | None) -> None:
        """Complete `state.measured_batches` for `window`, and discard those of other windows."""
        state, calls = self.state, []
        state.measured_batches = [item for item in state.measured_batches if item.requested_window == window]
        measured = [particle for batch in state.measured_batches for particle in batch.particles]
        pending = np.setdiff1d(state.particles, measured)
        self.prepare_configurations(pending // state.grid.scan_size)
        for index, group in groupby(pending.tolist(), lambda particle: particle // state.grid.scan_size):
            if index in state.failures:
                raise InputError(f"Cannot measure the frequency map: {state.failures[index]}")
            size = self._batch_size or (BLOCK_SIZE if self.prepared[index][1] else _XSUITE_BATCH_SIZE)
            for batch in map(np.array, batched(group, size, strict=False)):
                calls.append(self._make_batch_call(batch, partial(measure_batch, batch, until, window)))
        self._apply_batches(calls, "Frequency map", len(pending))

    def map_machines(self, indices: Iterable[int], function: Callable[[Machine], Any]) -> dict[int, Any]:
        """Return the value of `function` for each of the configurations `indices` that does not fail."""
        return dict(self._run_calls(self._make_machine_call(index, function) for index in indices))

    def _generate_calls(self, pending: Ints) -> Iterator[Call[Any]]:
        state, worker_count, size = self.state, self._workers.count, self._batch_size
        native_indices = [index for index, (_, native) in self.prepared.items() if native]
        is_native = np.isin(pending // state.grid.scan_size, native_indices)
        for batch in split_into_batches(state, pending[~is_native], worker_count, size or _XSUITE_BATCH_SIZE):
            yield self._make_tracking_call(batch, state.planned[batch], batch)
        pending, size = pending[is_native], size or BLOCK_SIZE
        if state.stops_early:
            # Whole rays stop at the same turns for any number of workers, and after a resume.
            stop_turns = state.compute_stop_turns()
            for batch in pack_rays(state, pending, worker_count, size):
                yield self._make_tracking_call(batch, stop_turns[batch], batch // len(state.grid.amplitudes))
        else:
            for batch in split_into_batches(state, pending, worker_count, size, LANE_COUNT):
                yield self._make_tracking_call(batch, state.planned[batch], batch)

    def _make_tracking_call(self, particles: Ints, turn_max: Ints, rays: Ints) -> Call[Any]:
        setup, _ = self.prepared[particles[0] // self.state.grid.scan_size]

        def track_batch(machine: Machine | NativeLine, indices: Ints) -> TrackedBatch:
            start = time.perf_counter()
            turns, stop_turns = machine.track_particles(indices, turn_max, rays)
            return TrackedBatch(particles, stop_turns, turns, round(time.perf_counter() - start, 6), setup)

        return self._make_batch_call(particles, track_batch)

    def _make_batch_call(self, particles: Ints, job: _BatchJob) -> Call[Any]:
        """Return the call of `job` for `particles` of one configuration, on its engine."""
        configurations, scan_indices = divmod(particles, self.state.grid.scan_size)
        setup, native = self.prepared[index := int(configurations[0])]
        if native:
            return _run_native_job, (index, job, native._replace(start=native.start[scan_indices]))
        load = load_optimized_machine if setup.fallback_reason else load_machine
        return self._make_machine_call(index, lambda machine: job(machine, scan_indices), load)

    def _make_machine_call(
        self, index: int, function: Callable[[Machine], Any], load: Callable[..., Machine] = load_machine
    ) -> Call[Any]:
        seed, knobs = self.state.grid.get_configuration(index)
        setup = self.prepared[index][0] if index in self.prepared else self.state.setups.get(index)
        matched_knobs = setup.matched_knobs if setup else {}
        return self._functions[seed], {index: lambda source: function(load(source, knobs, matched_knobs))}


def format_fallback_note(names: str, reason: str) -> str:
    note = f"Xsuite tracks {names} in place of the faster native engine, as {reason}."
    advice = " `--set slices=4` makes it thin. That changes the optics, so compare with --dry-run."
    return note + advice if reason.endswith("is a thick magnet") else note


def _run_jobs(resource: Tracker | LineSource, jobs: _Jobs) -> dict[int, Any]:
    """Run in a worker. The value of a configuration that fails is its error."""
    values = {}
    for index, job in jobs.items():
        try:
            values[index] = job(resource)
        except UntrackableError as error:
            if not isinstance(error, UntrackableScanError):
                return dict.fromkeys(jobs, UntrackableError(str(error)))
            values[index] = error
    return values


def _track_table(particles: Ints, turn_max: int, table: pd.DataFrame, tracker: Tracker) -> TrackedBatch:
    start = time.perf_counter()
    turns = validate_turns(tracker(table), len(particles), turn_max)
    return TrackedBatch(particles, turn_max, turns, round(time.perf_counter() - start, 6))


@cache
def _load_kernel(_: None) -> dict[int, Any]:
    from dacli.tracking.native.cpu import track_particles

    track_particles(Program(np.empty(0), limit=1.0, beta0=1.0), np.empty((0, 6)), turn_max=1)
    return {}


def _run_native_job(arguments: tuple[int, _BatchJob, NativeLine]) -> dict[int, Event]:
    index, job, native = arguments
    _load_kernel(None)  # That is no tracking time.
    return {index: job(native, np.arange(len(native.start)))}
