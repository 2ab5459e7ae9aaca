"""`dacli optimize` for the task `track`: race the trials, then measure the winner and the start afresh."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from dacli.aperture.definitions import AngleRange, Angles
from dacli.config.base import InMemory, Range
from dacli.config.fields import dump_values
from dacli.errors import InputError
from dacli.limits import MAX_PARTICLES
from dacli.progress import open_progress_bar, use_listener
from dacli.report.builder import Report
from dacli.runs.journal import JournalHeader
from dacli.runs.summary import InputHashes
from dacli.runs.task import PreparedRun, RunContext
from dacli.search.grid import Trial, TrialList, is_numeric
from dacli.search.report import add_best_spec
from dacli.search.sampler import Params, SearchSpace, build_space, sample_batches
from dacli.tasks.tracking.config import MatchSettings, TrackConfig
from dacli.tasks.tracking.optimize_report import Comparison, OptimizationOutcome, build_optimization_report
from dacli.tasks.tracking.report import check_lattice
from dacli.tasks.tracking.track import TrackingOutcome, load_lattice, track_lattice
from dacli.tracking.loading import Knobs
from dacli.tracking.machines import Machine
from dacli.tracking.racing import Candidate, Race, Statistic
from dacli.tracking.runners import LineRunner, Runner
from dacli.tracking.state import Journal, TrackedBatch

type _Batches = list[TrackedBatch]

_RACE_BUDGET, _MIN_FINAL_BUDGET = 0.04, 0.2
"""Fractions of a full scan: for the average trial unless the spec has a `budget`, and for a measurement."""
_MAX_INITIAL_FAILURES = 32
_MAX_RACED_PARTICLES = 10 * MAX_PARTICLES
_TARGETS = [name for name in MatchSettings.model_fields if name != "vary"]


def prepare_optimization(config: TrackConfig, in_memory: InMemory, jobs: int) -> PreparedRun:
    search = _KnobSearch(config, in_memory)
    hashes = InputHashes(search.lattice.files)
    header = JournalHeader(dump_values(config), hashes.wait_for_hashes())
    check = partial(check_lattice, search.race_config, search.lattice)
    return PreparedRun(config, hashes, search.compute_report, header, search.trial_count, check)


class _KnobSearch:
    def __init__(self, config: TrackConfig, in_memory: InMemory) -> None:
        assert config.search
        if config.search.metric not in (None, "da"):
            raise InputError("search.metric does not apply to the task 'track'. Choose its DA with `goal`.")
        self._config, self._in_memory, self.trial_count = config, in_memory, config.search.trials
        self._space = space = build_space(config)
        self._sections = _find_sections(config, space)
        values: dict[str, Any] = {"knobs": config.knobs, "match": config.targets}
        spec_values = {
            name: float(np.ravel(config.knob_values.get(name, values[section][name]))[0])
            for name, section in self._sections.items()
            if name in values[section]
        }
        initial = self._to_knobs(space.decode_trial(space.to_params([0.5] * len(space.axes)))) | spec_values
        # A list makes each searched key a label, which the race sets for every trial.
        self.race_config = self._apply_values({name: [value] for name, value in initial.items()})
        self.lattice = load_lattice(self.race_config, in_memory, 1)
        self._start_changes = initial if self.lattice.tracker else spec_values
        """The searched values that the starting lattice sets. A function has no values of its own."""
        count = self.trial_count * len(self.lattice.grid.labels) * self.lattice.grid.scan_size
        if count > _MAX_RACED_PARTICLES:
            raise InputError(
                f"The scans of all trials have {count:,} particles; the limit is {_MAX_RACED_PARTICLES:,}. "
                "Use fewer trials, seeds, angles or amplitudes."
            )

    def compute_report(self, context: RunContext) -> Report:
        angles, self._open_journal = self._config.angles, _split_journal(context)
        with self.lattice.open_workers(context) as self._workers:
            start = self._read_start_values()
            race = self._run_race(start)
            winner = race.find_winner()
            result = self._compare_with_start(winner.knobs, start, angles, race.list_batches(winner))
            confirmation = self._compare_with_start(winner.knobs, start, _interleave_angles(angles), [])
        best_config = self._apply_values(winner.knobs)
        trials = [tuple(candidate.knobs[name] for name in self._sections) for candidate in race.candidates]
        outcome = OptimizationOutcome(race, TrialList(self._space.axes, trials), start, result, confirmation)
        report = build_optimization_report(best_config, outcome)
        add_best_spec(report, best_config, context.directory)
        return report

    def _read_start_values(self) -> Knobs:
        """Return the searched values of the starting lattice, as its first seed has them."""
        sections = {name: key for name, key in self._sections.items() if name not in self._start_changes}
        if not sections:
            return self._start_changes

        def read_values(machine: Machine) -> dict[str, float]:
            knobs = {name: float(machine.line[name]) for name in sections if name in machine.line.vars}
            values = {"knobs": knobs, "match": machine.optics or {}}
            return {name: values[key][name] for name, key in sections.items() if name in values[key]}

        runner = self._make_runner(self._apply_values(self._start_changes).model_copy(update={"delta": None}))
        assert isinstance(runner, LineRunner)
        values = runner.map_machines([0], read_values).get(0, {}) | self._start_changes
        return {name: values[name] for name in self._sections if name in values}

    def _run_race(self, start: Knobs) -> Race:
        config, space, grid = self._config, self._space, self.lattice.grid
        sources = {seed: replace(source, needs_optics=False) for seed, source in self.lattice.sources.items()}
        runner = replace(self.lattice, sources=sources).make_runner(self._workers)
        runner.prepare_configurations([0])  # Shows at once if the slower engine would run the race.
        seed_order = grid.labels.groupby("seed", sort=False).ngroup().argsort(kind="stable")
        grid = replace(grid, labels=grid.labels.iloc[seed_order])
        statistic: Statistic = "mean" if config.goal == "mean" else "minimum"
        race = Race(grid, runner, config.until, statistic, config.budget or _RACE_BUDGET, self._open_journal)
        trial_count = int(min(self.trial_count, space.size))
        initial_params = [params] if (params := self._to_params(start)) else []
        losses: list[float] = []
        batches = sample_batches(space, trial_count, config.random_state, losses.__getitem__, initial_params)
        # One BLAS thread gives the same trials on any number of cores.
        with open_progress_bar("Trials", trial_count) as advance, use_listener(None), threadpool_limits(1):
            for batch in batches:
                all_knobs: list[Knobs] = list(map(self._to_knobs, batch))
                if initial_params and not race.candidates:
                    all_knobs[0] = start  # A trial's values are rounded.
                points = (np.array(space.to_point(self._to_params(knobs))) for knobs in all_knobs)
                race.add_candidates(list(map(Candidate, all_knobs, points, strict=True)))
                race.promote_contenders(len(race.candidates) / trial_count)
                losses[:] = -race.estimate_da().da
                if len(losses) >= _MAX_INITIAL_FAILURES and all(item.failure for item in race.candidates):
                    break
                advance(len(batch), f"best DA {-min(losses):.4g} {grid.unit}")
            if len(race.candidates) < trial_count:
                race.promote_contenders(1)
        return race

    def _compare_with_start(self, knobs: Knobs, start: Knobs, angles: Angles, known: _Batches) -> Comparison:
        best = self._measure_lattice(knobs, angles, known)
        try:
            return best, best if knobs == start else self._measure_lattice(self._start_changes, angles, [])
        except InputError as error:
            return best, str(error)

    def _measure_lattice(self, knobs: Knobs, angles: Angles, known_batches: _Batches) -> TrackingOutcome:
        config = self._apply_values(knobs)
        update: dict[str, Any] = {"budget": max(config.budget or 0, _MIN_FINAL_BUDGET), "angles": angles}
        if config.goal == "proof":
            update["goal"] = "minimum"
        if not known_batches:  # Only the winner on the spec's angles has a report of its own.
            update |= {"frequency_map": False, "save_lines": False}
        config = config.model_copy(update=update)
        runner = self._make_runner(config)
        for batch in known_batches:
            runner.state.apply_event(batch)
        return track_lattice(config, runner, self._open_journal(repr([knobs, angles])))

    def _make_runner(self, config: TrackConfig) -> Runner:
        """Return a runner of `config`, on the lines that the workers load for the race if they serve."""
        lattice, loaded = load_lattice(config, self._in_memory, 1), self.lattice.sources
        if config.match or not self._config.match:  # The race's lines may have knobs added for matching.
            sources = {seed: replace(item, key=loaded[seed].key) for seed, item in lattice.sources.items()}
            lattice = replace(lattice, sources=sources)
        return lattice.make_runner(self._workers)

    def _apply_values(self, values: Mapping[str, Any]) -> TrackConfig:
        """Return the config without its search, and with `values` by name."""
        spec = self._config.model_dump(exclude_unset=True, by_alias=True)
        for name, value in values.items():
            spec.setdefault(self._sections[name], {})[name] = value
        if spec.get("match") and not any(spec["match"].get(target) is not None for target in _TARGETS):
            spec["match"] = None
        return TrackConfig.model_validate(spec | {"search": None})

    def _to_knobs(self, trial: Trial) -> dict[str, float]:
        return dict(zip(self._sections, map(float, trial), strict=True))

    def _to_params(self, knobs: Knobs) -> Params:
        """Return no parameters if `knobs` lacks a searched value, or has one outside its axis."""
        params: Params = {}
        for name, (key, axis) in zip(self._sections, self._space.axes.items(), strict=True):
            value = knobs.get(name, np.nan)
            if not (axis.start <= value <= axis.to if isinstance(axis, Range) else value in axis):
                return {}
            params[key] = value if isinstance(axis, Range) else axis.index(value)
        return params


def _find_sections(config: TrackConfig, space: SearchSpace) -> dict[str, str]:
    """Return `knobs` or `match`, by the name of each searched key within that section."""
    sections = {}
    for key, axis in space.axes.items():
        section, _, name = key.partition(".")
        if not (name and (section == "knobs" or (section == "match" and name in _TARGETS))):
            raise InputError(
                f"search.space cannot vary '{key}' of the task 'track'. It takes knobs.NAME, and "
                f"{', '.join(f'match.{target}' for target in _TARGETS)}."
            )
        if section == "match" and config.match is None:
            raise InputError(f"search.space has '{key}', so the spec needs `match: {{vary: [KNOBS]}}`.")
        if not (isinstance(axis, Range) or is_numeric(axis)):
            raise InputError(f"The choices of '{key}' in search.space must be numbers; got {axis}.")
        if name in sections:
            raise InputError(f"search.space has both knobs.{name} and match.{name}. Omit one of them.")
        if len(config.knob_values.get(name, ())) > 1:
            raise InputError(f"'{key}' is in search.space, so give it one starting value, or none.")
        sections[name] = section
    return sections


def _split_journal(context: RunContext) -> Callable[[str], Journal]:
    """Return the function that opens a section by its name. A resumed search repeats its steps from them."""
    entries = defaultdict(list)
    for line in context.read_journal():
        entries[line["section"]].append(line["entry"])

    def open_journal(name: str) -> Journal:
        key = hashlib.sha256(name.encode()).hexdigest()[:16]
        stored = entries.pop(key, [])
        return Journal(stored, lambda entry: context.append_journal({"section": key, "entry": entry}))

    return open_journal


def _interleave_angles(angles: Angles) -> AngleRange:
    """Return the angles halfway between `angles`, and those outside them where the scan has room."""
    if isinstance(angles, int):
        step = 90 / (angles + 1)
        return AngleRange.model_construct(first=step / 2, last=90 - step / 2, step=step)
    if angles.count == 1:
        return AngleRange.model_construct(first=angles.first - 1, last=angles.first + 1, step=2)
    first, step = angles.first + angles.step / 2, angles.step
    return AngleRange.model_construct(first=first, last=first + (angles.count - 2) * step, step=step)
