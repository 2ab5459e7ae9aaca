"""A search as one run: score every trial, then refit the best and test it once."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache, partial

from dacli.config.base import InMemory, TaskConfig
from dacli.config.fields import dump_values
from dacli.config.raw import RawConfig
from dacli.errors import InputError
from dacli.formatting import format_suggestion
from dacli.parallel import Call
from dacli.parallel.pool import open_workers
from dacli.progress import open_progress_bar
from dacli.registry import get_task
from dacli.report.builder import Report
from dacli.runs.journal import JournalHeader
from dacli.runs.summary import InputHashes
from dacli.runs.task import PreparedRun, RunContext, TaskData
from dacli.search.grid import Trial, TrialList, expand_axis, expand_grid
from dacli.search.ranking import TRIALS_FILE, TrialRanking
from dacli.search.report import build_search_report
from dacli.search.trials import (
    TrialResult,
    build_trial_config,
    evaluate_config,
    evaluate_references,
    get_input_key,
    group_trials,
    iter_probe_configs,
    score_group,
)

type _Sample = Callable[[Callable[[int], float]], Iterable[list[Trial]]]
"""Gives the batches of a search, from a function that returns the loss of a trial of an earlier batch."""

_MAX_TABLE_TIME_FRACTION = 0.05
"""The fraction of a search's time that may go into keeping trials.csv current."""


def prepare_search(command: str, config: TaskConfig, in_memory: InMemory, jobs: int) -> PreparedRun:
    """Prepare `gridsearch` or `optimize`. If the latter has only a grid, its values are the choices."""
    if (search := config.search) is None:
        raise InputError(f"The spec has no `search` section. `dacli init {command}` writes an example.")
    if command == "gridsearch":
        if not search.grid:
            raise InputError("The spec has `search.space` and no grid, so run it with `dacli optimize`.")
        config = config.model_copy(update={"search": search.model_copy(update={"space": {}})})
        grid = expand_grid(config)
        return _Search(config, in_memory, jobs, grid).prepare_run(lambda _: [grid.trials], len(grid.trials))
    axes = search.space or {key: expand_axis(config, key) for key in search.grid}
    search = search.model_copy(update={"space": axes, "grid": {}, "pairs": None})
    config = config.model_copy(update={"search": search})
    if prepare := get_task(config.task).prepare_optimization:
        return prepare(config, in_memory, jobs)
    from dacli.search.sampler import build_space, sample_batches

    space = build_space(config)
    count = int(min(search.trials, space.size))
    sample = partial(sample_batches, space, count, config.random_state)
    return _Search(config, in_memory, jobs, TrialList(space.axes, [])).prepare_run(sample, count)


class _Search:
    def __init__(self, config: TaskConfig, in_memory: InMemory, jobs: int, trial_list: TrialList) -> None:
        """Check the axes of `config`, and load each distinct input once."""
        assert config.search
        if jobs > 1:
            from dacli.parallel.local import start_helper_processes

            start_helper_processes()
        self.task, self.in_memory, self.jobs = get_task(config.task), in_memory, jobs
        if self.task.scoring is None:
            raise InputError(f"The task '{config.task}' has no score, so there is nothing to search for.")
        self.scoring, metrics = self.task.scoring, self.task.scoring.metrics
        if (metric := config.search.metric or next(iter(metrics))) not in metrics:
            raise InputError(f"search.metric cannot be '{metric}'. {format_suggestion(metric, metrics)}")
        self.trial_list, self.ranking = trial_list, TrialRanking(trial_list, metrics, metric)
        self.data_by_input: dict[str, TaskData] = {}
        self.base_data = self.load_data(config)
        self.label = self.scoring.format_metric(metric, self.base_data)
        axis_values = {key: expand_axis(config, key) for key in trial_list.axes}
        fixed_overrides = self.scoring.get_fixed_overrides(config, self.base_data)
        if key := next((key for key in trial_list.axes if key in fixed_overrides), None):
            raise InputError(f"'{key}' cannot be a search axis: all trials must be scored on the same data.")
        # Only the keys that the user set, so that each value of `kind` brings its own defaults.
        values = dump_values(config, exclude_unset=True) | {"task": config.task}
        self.base = RawConfig(values, in_memory=in_memory).apply_overrides(fixed_overrides)
        for probe in iter_probe_configs(self.base, axis_values):
            self.load_data(probe)

    def prepare_run(self, sample: _Sample, trial_count: int) -> PreparedRun:
        hashes = InputHashes(file for data in self.data_by_input.values() for file in data.files)
        config = self.task.complete_config(self.base.validate(), self.base_data)
        header = JournalHeader(self.base.values, hashes.wait_for_hashes())
        compute_report = partial(self._compute_report, sample, trial_count)
        return PreparedRun(config, hashes, compute_report, header, trial_count)

    def load_data(self, config: TaskConfig) -> TaskData:
        if (key := get_input_key(config)) not in self.data_by_input:
            self.data_by_input[key] = self.task.load(config, self.in_memory, self.jobs)
        return self.data_by_input[key]

    def _compute_report(self, sample: _Sample, trial_count: int, context: RunContext) -> Report:
        results, metric = self._score_trials(sample, trial_count, context), self.ranking.metric
        trials = self.ranking.build_table(results.values())
        if context.directory:
            context.directory.write_file(TRIALS_FILE, trials)
        if trials[metric].isna().all():
            raise InputError(f"No trial gave a score. The first: {trials['cause'].iloc[0]}")
        settings = self.trial_list.get_settings(trials.index[0])
        # A reference has the winner's data and split, and no other override.
        overrides = {**self.base.overrides, **settings}
        overrides = {key: value for key, value in overrides.items() if key.startswith(("data.", "split"))}
        data = self.load_data(config := build_trial_config(self.base, settings))
        best = evaluate_config(config, data, results[trials.index[0]], metric, context)
        spec = replace(self.base, overrides=overrides)
        test_context = context if "test" in best.results else None
        references, notes = evaluate_references(spec, self.load_data, metric, test_context)
        label = self.scoring.format_metric(metric, data)
        report = build_search_report(self.ranking, trials, best, references, label, context.directory)
        report.add_notes(notes)
        return report

    def _score_trials(self, sample: _Sample, trial_count: int, context: RunContext) -> dict[int, TrialResult]:
        """Return the result of every trial. Those that the journal lacks are scored and added to it."""
        ranking, trials = self.ranking, self.trial_list.trials
        entries = {entry["number"]: entry for group in context.read_journal() for entry in group}
        results: dict[int, TrialResult] = {}
        get_scorer = cache(lambda key: partial(score_group, self.data_by_input[key]))

        def build_call(group: list[int]) -> Call[list[TrialResult]]:
            configs = {n: build_trial_config(self.base, self.trial_list.get_settings(n)) for n in group}
            self.load_data(configs[group[0]])
            return get_scorer(get_input_key(configs[group[0]])), configs

        with ExitStack() as stack, open_progress_bar("Trials", trial_count) as advance:
            workers, next_write_time = None, 0.0
            for batch in sample(lambda number: ranking.get_loss(results[number])):
                numbers = range(len(results), len(results) + len(batch))
                trials[numbers.start : numbers.stop] = batch
                groups, failures = group_trials(self.base, self.trial_list, numbers, self.scoring)
                results.update((result.number, result) for result in failures)
                for number in numbers:
                    values = repr(trials[number])  # Another machine or version may have drawn others.
                    if (entry := entries.get(number)) and entry.get("values", values) == values:
                        results[number] = TrialResult(number, entry["scores"], entry["failure"])
                best = min(results.values(), key=ranking.get_sort_key, default=None)
                groups = [group for group in groups if not results.keys() >= set(group)]
                advance(len(batch) - sum(map(len, groups)))
                if not groups:
                    continue
                jobs = min(self.jobs, len(groups) if numbers.stop == trial_count else len(batch))
                workers = workers or stack.enter_context(open_workers(jobs, context.cluster))
                for scored in workers.run(map(build_call, groups)):
                    context.append_journal([asdict(r) | {"values": repr(trials[r.number])} for r in scored])
                    results.update((result.number, result) for result in scored)
                    best = min(best or scored[0], *scored, key=ranking.get_sort_key)
                    score = best.scores.get(ranking.metric)
                    advance(len(scored), "" if score is None else f"best {self.label} {score:.4g}")
                    if context.directory and (now := time.monotonic()) >= next_write_time:
                        context.directory.write_file(TRIALS_FILE, ranking.build_table(results.values()))
                        next_write_time = now + (time.monotonic() - now) / _MAX_TABLE_TIME_FRACTION
        return results
