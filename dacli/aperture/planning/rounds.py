"""The rounds of a plan: the budget of each, the choice of its particles, and replays on a complete study."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dacli.aperture.planning import goals, tuning
from dacli.aperture.planning.model import LossModel
from dacli.aperture.planning.settings import Goal, PlanSettings
from dacli.aperture.planning.short_run import find_stop_turns
from dacli.aperture.scan import Scan, get_pass_threshold
from dacli.aperture.study import Study
from dacli.arrays import Bools, Floats, Ints, select_even_indices

MAX_ROUNDS = len(tuning.MILESTONES)

_JOB_TOLERANCE = 1e-3
"""An amplitude within this fraction of the job width from a job's start is that start, rounded by a file."""
_MAX_UNSPENT_RUNS = 2
"""This many long runs may stay unspent; otherwise a few cheap losses would add a round to a tiny study."""
_MIN_FORECAST_CONFIGURATIONS = 6


@dataclass(frozen=True, eq=False, repr=False)
class Round:
    """The particles to track next. Fractions are of the particle-turns of the full scan."""

    particles: pd.DataFrame
    """The scan keys, then `seed, angle, amplitude, turn_max`. Empty once the study is done."""
    jobs: pd.DataFrame | None
    """With a job width: the scan keys, then `seed, angle, first, last, turn_max`."""
    turn_max: Ints
    """The same plan on the study's rays, of shape (rays, steps). 0 for a particle that is skipped."""
    number: int
    """0 for the first pass, then from 1. With a budget or for a proof, at most `MAX_ROUNDS`."""
    spent_fraction: float
    """The cost of all tracking before this round."""
    planned_fraction: float
    """The expected cost of this round."""
    full_cost: float
    """The expected particle-turns of the full scan; an upper bound before any tracking."""
    is_open: bool = True
    """Whether more tracking could still change the result for the goal."""
    model: LossModel | None = None
    """The loss model of the study before this round."""

    @property
    def done(self) -> bool:
        return bool(self.particles.empty)

    def __repr__(self) -> str:
        particle_count = len(self.particles)
        return f"Round({self.number}: {particle_count:,} particles, after {self.spent_fraction:.1%} spent)"


def plan_first_pass(
    labels: pd.DataFrame, angles: ArrayLike, amplitudes: ArrayLike, until: int, settings: PlanSettings
) -> Round:
    """Plan every particle for a few turns, or to the final turn `until` if the budget is the full scan.

    Each row of `labels`, as in `Study`, has the polar grid of `angles` (degrees) and `amplitudes` (σ).
    """
    rays = labels.iloc[np.arange(len(labels)).repeat(np.size(angles))]
    rays = rays.assign(angle=np.tile(np.asarray(angles, float), len(labels)))
    amplitude = np.broadcast_to(np.sort(np.asarray(amplitudes, float)), (len(rays), np.size(amplitudes)))
    turns = get_first_pass_turns(until, settings)
    turn_max = np.broadcast_to(turns, amplitude.shape)
    particles, jobs = _build_tables(rays, amplitude, turn_max, settings.job_width)
    return Round(particles, jobs, turn_max, 0, 0.0, turns / until, float(amplitude.size) * until)


def get_first_pass_turns(until: int, settings: PlanSettings) -> int:
    if settings.budget == 1:
        return until
    return max(round(until * min(tuning.FIRST_PASS, settings.budget_fraction / 4)), 1)


def plan_next_round(study: Study, until: int, settings: PlanSettings, random_state: int = 0) -> Round:
    """Choose the particles to track next, from the results in `study` alone, tracked to any turns.

    `random_state` seeds the draws of `Round.model`, which decide only when a plan without a budget ends.
    """
    return plan_round_from_model(LossModel(study, until, random_state), settings)


def plan_round_from_model(model: LossModel, settings: PlanSettings, size_multiple: int = 1) -> Round:
    """Return the round of `plan_next_round`, for a caller that has already fitted the model.

    Without a budget, each configuration's particles are filled up to a multiple of `size_multiple`.
    """
    study, rays, until = model.study, model.rays, model.until
    planner = _Planner(model, settings, size_multiple)
    number, turn_max = planner.choose_particles()
    full_cost = max(float(planner.costs.sum()), 1 / until)
    ray_labels = study.labels.iloc[study.configuration_of_ray].assign(angle=rays.angle)
    return Round(
        *_build_tables(ray_labels, rays.amplitude, turn_max, settings.job_width),
        turn_max=turn_max,
        number=number,
        spent_fraction=planner.spent_cost / full_cost,
        planned_fraction=np.minimum(planner.costs, turn_max / until).sum() / full_cost,
        full_cost=full_cost * until,
        is_open=bool(planner.eligible.any()),
        model=model,
    )


def _assign_jobs(amplitude: Floats, width: float | None) -> Ints:
    """Return the job index of each particle. Without a `width`, each particle is a job."""
    if width is None:
        return np.arange(amplitude.size).reshape(amplitude.shape)
    interval = np.floor((amplitude - np.nanmin(amplitude)) / width + _JOB_TOLERANCE)
    is_start = np.diff(interval, prepend=-1) > 0
    return np.cumsum(is_start).reshape(amplitude.shape) - 1


def _build_tables(
    ray_labels: pd.DataFrame, amplitude: Floats, turn_max: Ints, job_width: float | None
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Return the table of the particles with a positive `turn_max`, and that of their jobs."""
    ray, step = np.nonzero(turn_max)
    particles = ray_labels.iloc[ray].reset_index(drop=True)
    particles = particles.assign(amplitude=amplitude[ray, step], turn_max=turn_max[ray, step])
    if job_width is None:
        return particles, None
    by_job = particles.groupby(_assign_jobs(amplitude, job_width)[ray, step])
    jobs = by_job.head(1).rename(columns={"amplitude": "first"}).reset_index(drop=True)
    jobs.insert(jobs.shape[1] - 1, "last", by_job["amplitude"].max().to_numpy())
    return particles, jobs


def _find_next_milestone(tracked: float, ends: Floats) -> tuple[int, float]:
    """Return the number of the next round and its allowance, given the long runs at the end of each round.

    The round is inferred from the long runs that are `tracked`. The planner therefore needs no state, and a
    round counts as complete even if many of its jobs failed.
    """
    completed = int((tracked >= _get_completion_thresholds(ends)[:-1]).sum())
    return completed + 1, ends[completed] - tracked


def _get_completion_thresholds(ends: Floats) -> Floats:
    return ends - (1 - tuning.ROUND_COMPLETION) * np.diff(ends, prepend=0)


def _divide_budget(tracked: float, remaining: float, milestones: Sequence[float]) -> tuple[int, float]:
    """Return the number of the next round and its allowance, which is 0 after the last round."""
    ends, total = np.array(milestones), tracked + remaining
    last_threshold = _get_completion_thresholds(ends)[-1] * (total - _MAX_UNSPENT_RUNS)
    if remaining <= 0 or (tracked and tracked >= last_threshold):
        return len(ends), 0.0
    return _find_next_milestone(tracked, ends * total)


class _Planner:
    """Chooses the particles of one round. Costs are in long runs: particle-turns over the final turn."""

    def __init__(self, model: LossModel, settings: PlanSettings, size_multiple: int) -> None:
        self.model, self.settings, self.until = model, settings, model.until
        self.size_multiple = size_multiple
        self.rays, self.point = model.rays, model.study.point_of_ray
        self.costs, self.candidates = model.expected_costs, model.find_candidates(self.until)
        self.relevant = self._find_relevant()
        self.eligible = self.relevant & self.candidates
        self.job = _assign_jobs(self.rays.amplitude, settings.job_width)
        max_costs = np.where(self.rays.lost, np.minimum(self.rays.turns / self.until, 1), self.rays.exists)
        self.max_job_cost = self._sum_by_job(max_costs)
        first_pass_turns = self._infer_first_pass_turns()
        self.long_runs = self.rays.is_tracked_past(first_pass_turns)
        particle_turns = float(self.rays.turns.sum(dtype=float))
        if self.rays.find_undecided(self.until).any():  # Long runs have overwritten their first-pass runs.
            particle_turns += first_pass_turns * int(self.long_runs.sum())
        self.spent_cost = max(self.rays.cost, particle_turns) / self.until

    def choose_particles(self) -> tuple[int, Ints]:
        """Return the round's number and each particle's `turn_max`."""
        rays, until, settings = self.rays, self.until, self.settings
        if settings.budget == 1:
            return 1, until * self._extend_to_jobs(rays.find_undecided(until))
        # Particles that missed the first pass repeat it, at a negligible cost.
        short_turns = min(self.model.short_run.turn, get_first_pass_turns(until, settings))
        missed = self._extend_to_jobs(self.eligible & (rays.turns < short_turns))
        if settings.budget is None and settings.goal != "proof":
            number, is_long = self._choose_for_accuracy()
        else:
            number, is_long = self._choose_within_budget(missed.sum() * short_turns / until)
        return number, np.where(is_long, until, short_turns * (missed & is_long.any()))

    def _choose_within_budget(self, reserved_cost: float) -> tuple[int, Bools]:
        settings, is_proof = self.settings, self.settings.goal == "proof"
        budget = settings.budget_fraction * self._estimate_min_full_cost()
        remaining = budget - self.spent_cost - reserved_cost
        required = float(self.max_job_cost[self._sum_by_job(self.eligible) > 0].sum())
        long_run_count = float((self.long_runs & self.relevant if is_proof else self.long_runs).sum())
        milestones = tuning.PROOF_MILESTONES if is_proof else tuning.MILESTONES
        number, allowance = _divide_budget(long_run_count, min(remaining, required), milestones)
        if is_proof and not allowance and required <= remaining:
            allowance = required
        if not allowance:
            return number, np.zeros_like(self.eligible)
        # The model cannot identify the lowest ray until every ray has been sampled.
        goal = "mean" if number == 1 and not is_proof else settings.goal
        gain = goals.compute_gains(self.model, self.eligible, goal, allowance)
        return number, self._choose_jobs(gain, allowance, remaining)

    def _choose_for_accuracy(self) -> tuple[int, Bools]:
        model, eligible = self.model, self.eligible
        number, allowance = _find_next_milestone(float(self.long_runs.sum()), goals.list_round_ends(model))
        if model.until < tuning.MIN_MODELLED_TURNS or not eligible.any():
            return number, self._extend_to_jobs(eligible)
        goal: Goal | None = "mean" if number == 1 else self.settings.goal
        required = np.zeros_like(eligible)
        if number > tuning.MIN_ROUNDS:
            goal = goals.find_unmet_goal(model, self.settings.goal)
            required = self._extend_to_jobs(goals.find_required_survivors(model) & eligible)
        if goal is None:
            return number, required
        gain = goals.compute_gains(model, eligible, goal, allowance)
        return number, self._fill_multiples(self._choose_jobs(gain, allowance, np.inf) | required, gain)

    def _choose_jobs(self, gain: Floats, allowance: float, limit: float) -> Bools:
        """Return the particles of the jobs with the best gain per cost, which just exceed `allowance`."""
        open_jobs = np.flatnonzero(self._sum_by_job(self.eligible))
        gain_per_cost = self._sum_by_job(gain)[open_jobs] / self._sum_by_job(self.costs)[open_jobs]
        ranked = open_jobs[np.argsort(-gain_per_cost, kind="stable")]
        total = np.cumsum(self.max_job_cost[ranked])
        is_chosen = np.zeros(len(self.max_job_cost), bool)
        is_chosen[ranked[(total - self.max_job_cost[ranked] < allowance) & (total <= limit)]] = True
        return is_chosen[self.job] & self.rays.exists

    def _fill_multiples(self, is_chosen: Bools, gain: Floats) -> Bools:
        """Round each configuration's count up to a multiple of `size_multiple`, by the gain per cost."""
        if self.size_multiple == 1 or self.settings.job_width:
            return is_chosen
        ray, step = np.nonzero(self.eligible)
        configuration, was_chosen = self.model.study.configuration_of_ray[ray], is_chosen[ray, step]
        order = np.lexsort((-(gain / self.costs)[ray, step], ~was_chosen, configuration))
        rank = np.arange(len(order)) - np.searchsorted(configuration, configuration)
        counts = np.bincount(configuration, was_chosen)
        multiples = np.ceil(counts / self.size_multiple)
        kept = order[rank < self.size_multiple * multiples[configuration]]
        filled = np.zeros_like(is_chosen)
        filled[ray[kept], step[kept]] = True
        return filled

    def _sum_by_job(self, values: Floats | Bools) -> Floats:
        return np.bincount(self.job.ravel(), values.ravel()).astype(float, copy=False)

    def _extend_to_jobs(self, mask: Bools) -> Bools:
        return (self._sum_by_job(mask) > 0)[self.job] & self.rays.exists

    def _infer_first_pass_turns(self) -> int:
        """Return the length of the first pass, which may exceed that of the short run."""
        stop_turns = find_stop_turns(self.rays, self.until)
        stop_turns = stop_turns[stop_turns < self.until]
        turns = int(np.quantile(stop_turns, 0.25, method="lower")) if len(stop_turns) else 0
        return max(turns, self.model.short_run.turn)

    def _estimate_min_full_cost(self) -> float:
        """Return a low estimate of the full scan's cost, so that no budget is overspent.

        No round measures the remaining lifetime of the particles outside the innermost losses, or outside
        the level of a proof, so only half of it counts.
        """
        halved = (np.minimum(self.rays.turns / self.until, 1) + self.costs) / 2
        return float(np.where(self.eligible, self.costs, halved).sum() * (1 - tuning.COST_MARGIN))

    def _find_relevant(self) -> Bools:
        """Return the mask of the particles that can affect the goal."""
        rays, goal, above = self.rays, self.settings.goal, self.settings.above
        if goal != "proof" or above is None:
            return rays.exists & (
                goal == "mean" or (goals.is_below_minimum(self.model) & self.candidates).any()
            )
        # A border is an amplitude of the scan, so the first particle at or past `above` must survive too.
        must_survive: Bools = np.pad(rays.amplitude[:, :-1], ((0, 0), (1, 0))) < get_pass_threshold(above)
        has_failed = np.bincount(self.point, (must_survive & rays.is_lost_before(self.until)).any(axis=1)) > 0
        return must_survive & rays.exists & ~has_failed[self.point, None]


# Replays, which copy from a complete study only the results that a plan requests


def replay_plan(
    complete: Study, until: int, settings: PlanSettings, random_state: int = 0, first_turns: int | None = None
) -> Iterator[tuple[Study, Round]]:
    """Yield the study after the first pass and after each round, with the round that is planned from it.

    The last round is empty. `first_turns` overrides the length of the first pass.
    """
    study = complete.until(first_turns or get_first_pass_turns(until, settings))
    while True:
        next_round = plan_next_round(study, until, settings, random_state)
        yield study, next_round
        before, study = study.rays, replay_round(study, complete, next_round.turn_max)
        if np.array_equal(study.rays.turns, before.turns) and np.array_equal(study.rays.lost, before.lost):
            return


def replay_round(study: Study, complete: Study, turn_max: Ints) -> Study:
    """Return `study` after each particle has been tracked again, from turn 0 to its `turn_max`."""
    scans, start = [], 0
    for scan, truth in zip(study.scans, complete.scans, strict=True):
        limit = turn_max[start : start + len(scan.angle), : scan.turns.shape[1]]
        turns = np.minimum(truth.turns, limit)
        lost = scan.lost | (truth.lost & (truth.turns < limit))
        cost = scan.cost + turns.sum()
        scans.append(replace(scan, turns=np.maximum(scan.turns, turns), lost=lost, cost=cost))
        start += len(scan.angle)
    return replace(study, scans=tuple(scans))


def truncate_for_forecast(complete: Study, until: int) -> Study | None:
    """Keep a twelfth of the configurations up to `until`, and stop the others at a tenth of it.

    Return None if there are too few configurations for a forecast.
    """
    if len(complete) < _MIN_FORECAST_CONFIGURATIONS:
        return None
    long_count = max(round(len(complete) / 12), _MIN_FORECAST_CONFIGURATIONS // 2)
    long_rows = select_even_indices(0, len(complete) - 1, long_count).tolist()
    end_turns = [until if row in long_rows else until // 10 for row in range(len(complete))]
    return replace(complete, scans=tuple(map(Scan.until, complete.scans, end_turns, strict=True)))
