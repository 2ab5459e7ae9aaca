"""Racing working points through stages of tracking, which go only to those that can still be the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from dacli.aperture.curves import average_over_angles
from dacli.arrays import Bools, Floats, Ints
from dacli.errors import InputError
from dacli.tracking.engines import PreparedLine
from dacli.tracking.loading import Knobs
from dacli.tracking.runners import Runner
from dacli.tracking.state import Journal, ParticleGrid, PlannedRound, TrackedBatch, TrackingState

type Statistic = Literal["mean", "minimum"]


class Stage(NamedTuple):
    turn_fraction: float
    """Of the final turn, and also of the seeds."""
    depth: float
    """Every particle within this fraction of its ray's border, below it, must survive."""
    start: float
    """The fraction of the trials after which the stage opens. Early leaders are soon overtaken."""


# Chosen on the rings of benchmarks/knob_rings.py that are not blind.
STAGES = (
    Stage(0.002, 1, 0),
    Stage(0.03, 0.05, 0),
    Stage(0.1, 0.03, 0),
    Stage(0.3, 0.03, 0.15),
    Stage(1, 0.05, 0.4),
    Stage(1, 0.2, 1),
)
_ENTRY_STAGE = 1
"""Every candidate is tracked through this stage."""
_OPTIMISM = 2.0
"""A candidate can still win if its estimate is within this many standard deviations of the leader's DA."""
_FINAL_FRACTION = 0.3
"""Of the budget, kept for the last stage."""
_PRIOR_DEVIATION = 0.04
"""Of the logarithm of the ratio between the DA of two consecutive stages, before any is observed."""
_CORRELATION_LENGTH = 0.2
"""Of that ratio, as an rms fraction of the knobs' ranges."""
_MAX_RATIO_COUNT = 200
_MIN_TURNS, _MIN_SEED_COUNT = 10, 4
_MAX_PROMOTION_COUNT = 2
"""Candidates that are tracked together. More would occupy more workers, and waste more tracking."""
_MAX_PREPARED_COUNT = 16
"""The candidates whose native programs stay in memory."""


@dataclass(eq=False)
class Candidate:
    knobs: Knobs
    position: Floats
    """The knobs as fractions of their ranges."""
    scores: list[float] = field(default_factory=list)
    """For each finished stage, the DA at its turn if no particle below its depth is lost."""
    mean_ratio: float = 1.0
    """The mean border over the score, at the first stage."""
    particle_turns: int = 0
    finish_cost: int = 0
    """The particle-turns of the whole race when it last finished a stage."""
    failure: str = ""
    results: Ints = field(default_factory=lambda: np.zeros((2, 0), np.int64))
    """`TrackingState.turns` and `turn_max` of its configurations so far."""
    prepared: dict[int, PreparedLine] = field(default_factory=dict)


class Estimates(NamedTuple):
    """One value for each candidate, which is 0 if it has failed."""

    da: Floats
    """At the last open stage."""
    optimistic_da: Floats
    stage: Ints
    """The last finished stage."""


@dataclass(eq=False)
class Race:
    grid: ParticleGrid
    """The scan of one candidate, sorted by seed. Its labels have a column for each knob."""
    runner: Runner
    until: int
    statistic: Statistic
    budget: float
    """A fraction of all candidates' full scans. Beyond it, only those that are expected to win go on."""
    open_journal: Callable[[str], Journal]
    """Returns the section of the run's journal that has a name."""
    candidates: list[Candidate] = field(default_factory=list)
    particle_turns: int = 0
    last_stage: int = _ENTRY_STAGE
    """The last open stage."""

    def add_candidates(self, candidates: Sequence[Candidate]) -> None:
        self.candidates += candidates
        self._track_to_stage(candidates, _ENTRY_STAGE)

    def promote_contenders(self, progress: float) -> None:
        """Track the most promising candidates further, until none can win or the budget is spent."""
        self.last_stage = sum(stage.start <= progress for stage in STAGES) - 1
        full_cost = self._estimate_full_cost(self.estimate_da().da)
        limit = self.budget * (1 - _FINAL_FRACTION) * full_cost
        if progress == 1:
            limit = max(limit, self.particle_turns) + self.budget * _FINAL_FRACTION * full_cost
        while True:
            da, optimistic_da, stages = self.estimate_da()
            is_running = np.array([not candidate.failure for candidate in self.candidates])
            is_finished = stages == self.last_stage
            # Until there is a leader, and once the budget is spent, only the likeliest winner goes on.
            is_open = self.particle_turns < limit and is_finished.any()
            prospects = optimistic_da if is_open else da
            is_contender = is_running & ~is_finished & (prospects > da[is_finished].max(initial=-1))
            order = np.argsort(-prospects, kind="stable")
            for index in order[_MAX_PREPARED_COUNT:]:
                self.candidates[index].prepared.clear()
            if not len(contenders := order[is_contender[order]]):
                return
            stage = stages[contenders[0]]
            selected = contenders[stages[contenders] == stage][: _MAX_PROMOTION_COUNT if is_open else 1]
            self._track_to_stage([self.candidates[index] for index in selected], stage + 1)

    def find_winner(self) -> Candidate:
        if not (finalists := [item for item in self.candidates if len(item.scores) == len(STAGES)]):
            raise InputError(f"No trial can be tracked. The first: {self.candidates[0].failure}")
        return max(finalists, key=lambda finalist: finalist.scores[-1])

    def list_batches(self, candidate: Candidate) -> list[TrackedBatch]:
        """Return the results of `candidate`, with each configuration numbered by the labels' index."""
        size = self.grid.scan_size
        turns, turn_max = candidate.results.reshape(2, -1, size)
        return [
            TrackedBatch(index * size + np.arange(size), turn_max[row], turns[row], 0)
            for row, index in enumerate(self.grid.labels.index)
        ]

    def estimate_da(self) -> Estimates:
        """Extrapolate each candidate's latest score, by the ratios between the stages of its neighbours."""
        scores = np.zeros((len(self.candidates), len(STAGES)))
        for row, candidate in zip(scores, self.candidates, strict=True):
            row[: len(candidate.scores)] = candidate.scores
        stages = np.array([len(candidate.scores) - 1 for candidate in self.candidates])
        positions = np.array([candidate.position for candidate in self.candidates])
        log_ratio, variance = np.zeros((2, len(scores)))
        for stage in range(_ENTRY_STAGE, self.last_stage):
            known = np.flatnonzero(scores[:, stage] * scores[:, stage + 1])[-_MAX_RATIO_COUNT:]
            ratios = np.log(scores[known, stage + 1] / scores[known, stage])
            stage_ratio, stage_variance = _interpolate_ratios(positions[known], ratios, positions)
            log_ratio += (stages <= stage) * stage_ratio
            variance += (stages <= stage) * stage_variance
        latest, deviation = scores[np.arange(len(scores)), stages], np.sqrt(variance)
        da, optimistic_da = latest * np.exp([log_ratio, log_ratio + _OPTIMISM * deviation])
        # Further tracking only finds losses, but further seeds can raise a mean.
        has_all_seeds = self._configuration_counts == len(self.grid.labels)
        bound = np.where(has_all_seeds[stages] | (self.statistic == "minimum"), latest, np.inf)
        return Estimates(np.minimum(da, bound), np.minimum(optimistic_da, bound), stages)

    def _estimate_full_cost(self, da: Floats) -> float:
        """Return the particle-turns of the survivors in a full scan of every candidate."""
        borders = da * [candidate.mean_ratio for candidate in self.candidates]
        ray_count = len(self.grid.labels) * len(self.grid.angles)
        return float(np.searchsorted(self.grid.amplitudes, borders).sum()) * ray_count * self.until

    def get_turns(self, stage: Stage) -> int:
        return min(max(round(stage.turn_fraction * self.until), _MIN_TURNS), self.until)

    @cached_property
    def _configuration_counts(self) -> Ints:
        """The number of a candidate's configurations that each stage tracks."""
        seed_count = self.grid.labels["seed"].nunique()
        counts = np.array([max(ceil(stage.turn_fraction * seed_count), _MIN_SEED_COUNT) for stage in STAGES])
        return np.asarray(len(self.grid.labels) // seed_count * counts.clip(max=seed_count))

    def _track_to_stage(self, candidates: Sequence[Candidate], last_stage: int) -> None:
        """Track candidates that are all at one stage. Seeds that join go through the earlier stages too."""
        configuration_count = int(self._configuration_counts[last_stage])
        has_new_seeds = candidates[0].results.shape[1] < configuration_count * self.grid.scan_size
        for stage in range(0 if has_new_seeds else last_stage, last_stage + 1):
            if running := [candidate for candidate in candidates if not candidate.failure]:
                self._track_stage(running, stage, configuration_count)

    def _track_stage(self, candidates: Sequence[Candidate], stage: int, configuration_count: int) -> None:
        rows = np.tile(np.arange(configuration_count), len(candidates))
        knobs = pd.DataFrame([item.knobs for item in candidates for _ in range(configuration_count)])
        labels = self.grid.labels.iloc[rows].reset_index(drop=True).assign(**knobs)
        state = TrackingState(replace(self.grid, labels=labels))
        turns, turn_max = (values.reshape(len(candidates), -1) for values in (state.turns, state.turn_max))
        prepared: dict[int, PreparedLine] = {}
        for index, candidate in enumerate(candidates):
            size = candidate.results.shape[1]
            turns[index, :size], turn_max[index, :size] = candidate.results
            prepared |= {index * configuration_count + row: line for row, line in candidate.prepared.items()}
        self.runner.state, self.runner.prepared = state, prepared
        name = repr([stage, configuration_count, [candidate.knobs for candidate in candidates]])
        state.restore_journal(self.open_journal(name))
        scores, means = self._find_borders(STAGES[stage], len(candidates))

        for configuration, line in prepared.items():
            index, row = divmod(configuration, configuration_count)
            candidates[index].prepared[row] = line
        costs = state.costs.reshape(len(candidates), -1).sum(axis=1)
        self.particle_turns += int(costs.sum())
        for index, candidate in enumerate(candidates):
            candidate.finish_cost = self.particle_turns
            candidate.results = np.array([turns[index], turn_max[index]])
            candidate.particle_turns += int(costs[index])
            if not candidate.scores and scores[index]:
                candidate.mean_ratio = means[index] / scores[index]
            if stage == len(candidate.scores):
                candidate.scores.append(scores[index])
        for configuration, cause in sorted(state.failures.items(), reverse=True):
            failed = candidates[configuration // configuration_count]
            failed.failure, failed.scores = cause, [0.0]

    def _find_borders(self, stage: Stage, candidate_count: int) -> tuple[Floats, Floats]:
        """Move each border inward until the particles below it survive. Return scores and mean borders."""
        state, grid, turns = self.runner.state, self.grid, self.get_turns(stage)
        shape = candidate_count, -1, *grid.shape[1:]
        while True:
            if len(state.pending):
                self.runner.track_pending()
            inside_counts = (~state.lost).reshape(shape).cumprod(axis=-1).sum(axis=-1)
            borders = np.append(0, grid.amplitudes)[inside_counts]
            scores = means = average_over_angles(grid.angles, borders, "mean").mean(axis=1).round(9)
            is_lowest = np.ones_like(borders, bool)
            if self.statistic == "minimum":
                scores = borders.min(axis=(1, 2))
                is_lowest = borders == scores[:, None, None]
                borders[:] = scores[:, None, None]
            ratios = grid.amplitudes / np.maximum(borders[..., None], grid.amplitudes[0] / 2)
            is_required: Bools = (ratios <= 1) & (ratios >= 1 - stage.depth)
            is_required[np.array(list(state.failures), int) // borders.shape[1]] = False
            is_required &= state.turn_max.reshape(shape) < turns
            # A loss on the lowest ray would move the minimum, and waste the survivors of all others.
            is_urgent = is_required & is_lowest[..., None]
            is_required = np.where(is_urgent.any(axis=(1, 2, 3), keepdims=True), is_urgent, is_required)
            if not len(particles := np.flatnonzero(is_required)):
                return scores, means
            state.apply_event(PlannedRound(particles, turns, stops_early=True))


def _interpolate_ratios(known_positions: Floats, ratios: Floats, positions: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the variance by kriging. A ratio has a common, a local and an uncorrelated part."""
    if not len(ratios):
        return np.zeros(len(positions)), np.full(len(positions), _PRIOR_DEVIATION**2)

    def correlate(rows: Floats) -> Floats:
        distances = cdist(rows, known_positions) / np.sqrt(rows.shape[1])
        return np.asarray(1 + np.exp(-distances / _CORRELATION_LENGTH))

    correlations = correlate(positions)
    weights = np.linalg.solve(correlate(known_positions) + np.eye(len(ratios)), correlations.T).T
    variance = ratios.var() + _PRIOR_DEVIATION**2 / len(ratios)
    return weights @ ratios, variance * (3 - (weights * correlations).sum(axis=1)) / 2
