"""What has been planned and tracked so far. Events change it, and a journal can replay them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from dacli.aperture.scan import Scan
from dacli.aperture.study import Study, format_configurations
from dacli.arrays import Bools, Floats, Ints
from dacli.tracking.native.program import LANE_COUNT

type Optics = dict[str, Any]
"""The machine on its closed orbit at the reference momentum, by `OPTICS_COLUMNS`."""

OPTICS_COLUMNS = "qx", "qy", "dqx", "dqy", "qs", "energy", "sigma_x", "sigma_y", "radiation"
"""Those of machine.csv. The energy is in eV, and the betatron sizes in metres at the start of the line."""
_FREQUENCY_KEY = "frequency_map"
_DEFAULT_WORK_PER_TURN = 10_000.0
"""For a function, whose cost is unknown: the nanoseconds of a ring with several hundred elements."""


@dataclass(frozen=True, eq=False)
class ParticleGrid:
    """The full scan. Its particles are indexed by configuration, then angle, then amplitude."""

    labels: pd.DataFrame
    """One row per configuration: the scan keys, and then `seed`."""
    angles: Floats
    amplitudes: Floats
    unit: str = "σ"
    fixed_knobs: Mapping[str, float] = field(default_factory=dict)
    """Knobs that have one value in all configurations, and so are no scan keys."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.labels), len(self.angles), len(self.amplitudes)

    @property
    def scan_size(self) -> int:
        """The number of particles per configuration."""
        return len(self.angles) * len(self.amplitudes)

    def get_configuration(self, index: int) -> tuple[int | str, dict[str, float]]:
        """Return the seed and the working point."""
        *knobs, (_, seed) = ((str(name), column.iat[index]) for name, column in self.labels.items())
        return seed, {**self.fixed_knobs, **{name: float(value) for name, value in knobs}}

    def build_table(self, particles: Ints, **extra_columns: Any) -> pd.DataFrame:
        """Return one row per particle, with its labels, `angle`, `amplitude` and `extra_columns`."""
        configuration, ray, step = np.unravel_index(particles, self.shape)
        labels = {name: column.array[configuration] for name, column in self.labels.items()}
        positions = {"angle": self.angles[ray], "amplitude": self.amplitudes[step]}
        return pd.DataFrame(labels | positions | extra_columns)

    def format_configurations(self, indices: Iterable[int]) -> str:
        return format_configurations(self.labels.iloc[sorted(indices)], self.labels["seed"].nunique() > 1)

    def group_by_machine(self, indices: Iterable[int]) -> list[list[int]]:
        """Group configurations that differ only in `delta`, sorted by seed and then by working point."""
        labels = self.labels.iloc[sorted(indices)]
        keys = ["seed", *labels.columns.drop(["seed", "delta"], errors="ignore")]
        return [group.index.tolist() for _, group in labels.astype({"seed": str}).groupby(keys)]


@dataclass(frozen=True, eq=False)
class PlannedRound:
    particles: Ints | None
    """None for the first pass, which includes all."""
    turn_max: Ints | int
    full_cost: float = 0.0
    """The expected particle-turns of the full scan."""
    stops_early: bool = False
    """Whether the native engine stops each particle at the earliest loss inside it on its ray."""


@dataclass(frozen=True)
class LineSetup:
    """How an Xsuite line is tracked at one working point."""

    dimensions: int
    """The dimensions of the closed orbit: 4 or 6."""
    engine: Literal["native", "xsuite"]
    fallback_reason: str | None = None
    """Why `engine: auto` chose Xsuite."""
    is_legacy: bool = False
    """Whether a dacli before 0.3 began the configuration. See `Machine.find_legacy_error`."""
    work_per_turn: float = field(default=_DEFAULT_WORK_PER_TURN, compare=False)
    """The rough cost of a particle-turn in nanoseconds, from the line's size and not from a clock."""
    optics: Optics | None = field(default=None, compare=False)
    """None in a race, and in the journal of an earlier dacli."""
    matched_knobs: dict[str, float] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, eq=False)
class TrackedBatch:
    """The survived turns of particles of one configuration."""

    particles: Ints
    turn_max: Ints | int
    """Below the planned turns for a particle that was stopped early."""
    turns: Ints
    seconds: float
    setup: LineSetup | None = None
    """None for a tracking function."""


@dataclass(frozen=True)
class MeasuredBatch:
    """The tunes of particles of one configuration."""

    particles: list[int]
    tunes: list[list[list[float]]]
    """By particle, window and plane."""
    requested_window: int | None
    window: int
    working_point: list[float]
    particle_turns: int
    seconds: float


type Event = PlannedRound | TrackedBatch | MeasuredBatch
"""The field names of these classes are the keys of the journal."""


class Journal(NamedTuple):
    entries: Iterable[dict[str, Any]]
    """Those of earlier attempts."""
    append_entry: Callable[[dict[str, Any]], None]


class TrackingState:
    def __init__(self, grid: ParticleGrid) -> None:
        self.grid = grid
        self.planned, self.turn_max, self.turns = np.zeros((3, len(grid.labels) * grid.scan_size), np.int64)
        """Per particle: the planned turns, the turns of its longest run, and the survived turns."""
        self.stopped = np.zeros(len(self.turns), bool)
        """Per particle: whether a loss inside it cut its last run short. It cannot affect the border."""
        self.stops_early = False
        """That of the latest round."""
        self.costs = np.zeros(len(grid.labels))
        """Per configuration: the particle-turns of all runs."""
        self.batch_costs: list[tuple[int, int, float]] = []
        """Per batch: the configuration, the particle-turns and the seconds."""
        self.setups: dict[int, LineSetup] = {}
        """By configuration, for the Xsuite lines that have been prepared."""
        self.round_count = -1
        """The number of rounds planned after the first pass, or -1 before that is planned."""
        self.full_cost = 0.0
        self.failures: dict[int, str] = {}
        """Why a configuration cannot be tracked. The journal omits this, so a resumed run retries it."""
        self.measured_batches: list[MeasuredBatch] = []
        self._journal: Journal | None = None

    def restore_journal(self, journal: Journal) -> None:
        """Apply the events of `journal`, and store all later ones in it."""
        for entry in journal.entries:
            self.apply_event(_deserialize_event(entry))
        self._journal = journal

    def apply_event(self, event: Event) -> None:
        if self._journal:
            self._journal.append_entry(_serialize_event(event))
        if isinstance(event, MeasuredBatch):
            self.measured_batches.append(event)
        elif isinstance(event, TrackedBatch):
            self._apply_batch(event)
        else:
            particles = slice(None) if event.particles is None else event.particles
            self.planned[particles], self.stopped[particles] = event.turn_max, False
            self.stops_early = event.stops_early
            self.round_count, self.full_cost = self.round_count + 1, event.full_cost

    def _apply_batch(self, batch: TrackedBatch) -> None:
        turn_max = np.broadcast_to(batch.turn_max, batch.turns.shape)
        self.stopped[batch.particles] = turn_max < self.planned[batch.particles]
        is_longer = turn_max > self.turn_max[batch.particles]
        updated = batch.particles[is_longer]
        self.turns[updated], self.turn_max[updated] = batch.turns[is_longer], turn_max[is_longer]
        configuration = int(batch.particles[0]) // self.grid.scan_size
        self.costs[configuration] += batch.turns.sum()
        if batch.setup:
            self.setups[configuration] = batch.setup
        self.batch_costs.append((configuration, int(batch.turns.sum()), batch.seconds))

    @property
    def configurations(self) -> Ints:
        """The indices of the configurations that have not failed."""
        return np.setdiff1d(np.arange(len(self.grid.labels)), list(self.failures))

    @property
    def particles(self) -> Ints:
        """The particles of `configurations`, in the order of the study's rays."""
        size = self.grid.scan_size
        return np.add.outer(self.configurations * size, np.arange(size)).ravel()

    @property
    def lost(self) -> Bools:
        return self.turns < self.turn_max

    @property
    def pending(self) -> Ints:
        """The particles that are planned and not yet tracked."""
        particles = self.particles
        return particles[((self.planned > self.turn_max) & ~self.lost & ~self.stopped)[particles]]

    @property
    def particle_turns(self) -> int:
        """Of all runs of `configurations`."""
        return int(self.costs[self.configurations].sum())

    @property
    def seconds(self) -> float:
        """The tracking time of all workers together."""
        return sum(seconds for _, _, seconds in self.batch_costs)

    @property
    def size_multiple(self) -> int:
        """The number of particles of one configuration that cost as much as one, after the first pass."""
        return LANE_COUNT if {setup.engine for setup in self.setups.values()} == {"native"} else 1

    @property
    def work_per_turn(self) -> float:
        """The mean `LineSetup.work_per_turn` after the first pass, or a constant for a function."""
        works = [setup.work_per_turn for setup in self.setups.values()]
        return fmean(works or [_DEFAULT_WORK_PER_TURN])

    def compute_stop_turns(self) -> Ints:
        """Return the planned turns, capped at the earliest known inner loss; 0 if already survived."""
        loss_turns = np.where(self.lost, self.turns, np.iinfo(np.int64).max).reshape(self.grid.shape)
        stop_turns = np.minimum(self.planned, np.minimum.accumulate(loss_turns, axis=2).ravel())
        return np.where(stop_turns > self.turn_max, stop_turns, 0)

    def to_study(self) -> Study:
        grid = self.grid
        turns, lost = self.turns.reshape(grid.shape).copy(), self.lost.reshape(grid.shape)
        amplitude = np.broadcast_to(grid.amplitudes, grid.shape[1:])
        scans = tuple(
            Scan(grid.angles, amplitude, turns[index], lost[index], float(self.costs[index]))
            for index in self.configurations
        )
        labels = grid.labels.astype({"seed": str})
        tracked, untracked = labels.iloc[self.configurations], labels.iloc[sorted(self.failures)]
        return Study(tracked.reset_index(drop=True), scans, unit=grid.unit, untracked=untracked)

    def to_survival_table(self) -> pd.DataFrame:
        particles = self.particles
        turns, turn_max = self.turns[particles], self.turn_max[particles]
        table = self.grid.build_table(particles, turns=turns, turn_max=turn_max)
        table.attrs["units"] = {"angle": "deg", "amplitude": self.grid.unit}
        return table


def _serialize_event(event: Event) -> dict[str, Any]:
    if isinstance(event, MeasuredBatch):
        return {_FREQUENCY_KEY: vars(event)}
    return {name: np.asarray(value).tolist() for name, value in asdict(event).items()}


def _deserialize_event(entry: dict[str, Any]) -> Event:
    if _FREQUENCY_KEY in entry:
        return MeasuredBatch(**entry[_FREQUENCY_KEY])
    arrays = {name: np.array(value, int) for name, value in entry.items() if isinstance(value, list)}
    fields: dict[str, Any] = entry | arrays
    if setup := fields.get("setup"):
        fields["setup"] = LineSetup(**setup)
    return TrackedBatch(**fields) if "turns" in fields else PlannedRound(**fields)
