"""Trials as configs: their validation, their grouping by shared work, and their scoring."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import batched, chain, islice, product
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from dacli.config.base import Source, TaskConfig
from dacli.config.fields import TAG_KEYS, find_inapplicable_keys, split_key
from dacli.config.raw import RawConfig
from dacli.errors import InputError
from dacli.progress import use_listener
from dacli.registry import get_task
from dacli.report.builder import Report
from dacli.runs.task import RunContext, Scoring, TaskData
from dacli.search.grid import TrialList

REFERENCE_LABELS = {"default": "the default model", "start": "the spec's own model"}
"""The models that a search must beat."""
# A group is large enough to share work, and small enough to spread over workers and lose little in a crash.
_MIN_GROUP_SIZE, _MAX_GROUP_SIZE, _TARGET_GROUP_COUNT = 6, 16, 8
_SPLIT_GROUP_COUNT = 2
_MAX_PROBES = 1024


@dataclass(frozen=True, slots=True)
class TrialResult:
    number: int
    scores: Mapping[str, float] = field(default_factory=dict)
    """Only the finite ones."""
    failure: str = ""

    @property
    def diverged_count(self) -> int:
        return int(self.scores.get("diverged", 0))


@dataclass(frozen=True)
class Evaluation:
    config: TaskConfig
    """Completed, and without its `search`."""
    report: Report
    results: Mapping[str, TrialResult]
    """By stage: "validation", and "test" if the report has the search's metric as `test_METRIC`."""

    def get_scores(self, metric: str) -> dict[str, float]:
        """Return the score of each stage."""
        return {stage: result.scores.get(metric, math.nan) for stage, result in self.results.items()}


def build_trial_config(base: RawConfig, settings: dict[str, Any]) -> TaskConfig:
    """Apply `settings`, except those that do not exist in a kind or method that they select."""
    for key, tag in list(settings.items()):
        *parents, name = split_key(key)
        if name in TAG_KEYS:
            for inapplicable_key in find_inapplicable_keys(base.config_class, tuple(parents), str(tag)):
                settings.pop(".".join([*parents, inapplicable_key]), None)
    return base.apply_overrides(settings).validate()


def iter_probe_configs(base: RawConfig, axes: Mapping[str, list[Any]]) -> Iterator[TaskConfig]:
    """Yield a valid config for each value of `axes`. One that has none is a mistake in the spec."""
    for key, values in axes.items():
        for value in values:
            errors = []
            for trial in islice(product(*{**axes, key: [value]}.values()), _MAX_PROBES):
                try:
                    yield build_trial_config(base, dict(zip(axes, trial, strict=True)))
                    break
                except InputError as error:
                    errors.append(error)
            else:
                raise InputError(f"In `search`: {errors[0]}")


def get_input_key(config: TaskConfig) -> str:
    """Return a key that is equal for configs that load the same data."""
    return repr([value for key, value in config if key == "data" or isinstance(value, Source | Path)])


def group_trials(
    base: RawConfig, trial_list: TrialList, numbers: range, scoring: Scoring[Any, Any]
) -> tuple[list[list[int]], list[TrialResult]]:
    """Return `numbers` in groups that share work, and the trials whose values conflict."""
    # A family shares its input and group key. Within it, a sweep differs only in cheap keys.
    families: dict[Hashable, dict[Hashable, list[int]]] = {}
    failures = []
    for number in numbers:
        settings = trial_list.get_settings(number)
        sweep_key = tuple(value for key, value in settings.items() if key not in scoring.cheap_keys)
        try:
            config = build_trial_config(base, settings)
        except InputError as error:
            failures.append(TrialResult(number, failure=str(error)))
            continue
        family = families.setdefault((get_input_key(config), scoring.get_group_key(config)), {})
        family.setdefault(sweep_key, []).append(number)
    size = min(max(len(numbers) // _TARGET_GROUP_COUNT, _MIN_GROUP_SIZE), _MAX_GROUP_SIZE)
    bins = [sweeps for family in families.values() for sweeps in _pack_sweeps(list(family.values()), size)]
    bins.sort(key=lambda sweeps: sum(map(len, sweeps)), reverse=True)
    # Each sweep of the last bins is a group of its own, so that the workers finish together.
    groups = [[*chain(*sweeps)] for sweeps in bins[:-_SPLIT_GROUP_COUNT]]
    return [*groups, *chain(*bins[-_SPLIT_GROUP_COUNT:])], failures


def _pack_sweeps(sweeps: list[list[int]], size: int) -> list[list[list[int]]]:
    """Return bins of about `size` trials. A sweep is split only if it exceeds the largest group."""
    bins: list[list[list[int]]] = []
    for sweep in sweeps:
        for chunk in map(list, batched(sweep, _MAX_GROUP_SIZE, strict=False)):
            if not bins or sum(map(len, bins[-1])) + len(chunk) > size:
                bins.append([])
            bins[-1].append(chunk)
    return bins


def score_group(data: TaskData, configs: Mapping[int, TaskConfig]) -> list[TrialResult]:
    """Score trials of one task, given by number. This runs in a worker, and opens no file."""
    task = get_task(next(iter(configs.values())).task)
    assert task.scoring
    try:
        with threadpool_limits(1), use_listener(None):
            completed_configs = [task.complete_config(config, data) for config in configs.values()]
            scores = task.scoring.score_trials(completed_configs, data)
    except Exception as error:
        if len(configs) > 1:  # Score each alone, so that only the trial at fault fails.
            return [score_group(data, {number: config})[0] for number, config in configs.items()]
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return [TrialResult(number, failure=cause) for number in configs]
    return [
        TrialResult(number, {name: float(value) for name, value in score.items() if math.isfinite(value)})
        for number, score in zip(configs, scores, strict=True)
    ]


def evaluate_config(
    config: TaskConfig, data: TaskData, validation: TrialResult, metric: str, context: RunContext | None
) -> Evaluation:
    """Run `config` as `dacli train` does, unless `context` is None."""
    task = get_task(config.task)
    config = task.complete_config(config.model_copy(update={"search": None}), data)
    report = task.build_report(config, task.run(config, data, context)) if context else Report()
    results = {"validation": validation}
    if (score := report.metrics.get(f"test_{metric}")) is not None:
        results["test"] = TrialResult(0, {metric: score, "diverged": report.metrics.get("diverged", 0)})
    return Evaluation(config, report, results)


def evaluate_references(
    spec: RawConfig, load_data: Callable[[TaskConfig], TaskData], metric: str, context: RunContext | None
) -> tuple[dict[str, Evaluation], list[str]]:
    """Return the references of `spec` by their key in `REFERENCE_LABELS`, and a note on each that fails."""
    default = replace(spec, values={key: value for key, value in spec.values.items() if key != "model"})
    evaluations, notes, configs = {}, [], []
    for name, raw in zip(REFERENCE_LABELS, (default, spec), strict=True):
        try:
            if (config := raw.validate()) not in configs:
                configs.append(config)
                config = get_task(config.task).complete_config(config, data := load_data(config))
                [validation] = score_group(data, {0: config})
                if validation.failure:
                    raise InputError(validation.failure)
                evaluations[name] = evaluate_config(config, data, validation, metric, context)
        except InputError as error:
            notes.append(f"There is no score of {REFERENCE_LABELS[name]} to compare with. {error}")
    return evaluations, notes
