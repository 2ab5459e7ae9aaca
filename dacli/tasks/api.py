"""The functions that take a spec of any task, and the one that compares their runs."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from dacli.config.base import PathLike
from dacli.config.fields import split_key
from dacli.config.options import CLUSTER_OPTIONS, document_options, resolve_keywords
from dacli.config.raw import Overrides, RawConfig
from dacli.errors import InputError
from dacli.examples import get_spec_path
from dacli.registry import DEFAULT_TASK
from dacli.runs.compare import compare_runs
from dacli.runs.launch import launch_run, read_resumed_config
from dacli.runs.result import RunResult

type Spec = PathLike | Mapping[str, Any]


@document_options()
def train(spec: Spec | None = None, overrides: Overrides | None = None, **options: Any) -> RunResult[Any]:
    """Run the experiment that a spec describes, as `dacli train` does. Its `search` section is ignored.

    Parameters
    ----------
    spec : A YAML file, or a mapping with the same keys, in which data may replace any path.
        Default: a shipped example on simulated data.
    overrides : Values by dotted key, such as {"model.kind": "modular"}, or the strings of --set.
    """
    if options.get("resume"):
        raise InputError("`resume` applies to `gridsearch`, `optimize` and `track`, not to `train`.")
    raw = RawConfig.from_spec(get_spec_path(DEFAULT_TASK) if spec is None else spec)
    return launch_run(RunResult, _apply_arguments(raw, overrides, options), options)


@document_options(extra_run_options=CLUSTER_OPTIONS)
def gridsearch(
    spec: Spec | None = None, overrides: Overrides | None = None, *, quiet: bool = False, **options: Any
) -> RunResult[Any]:
    """Run a spec over the grid in its `search` section, as `dacli gridsearch` does.

    The result is that of the best trial, with the table `trials` and the metric `best` added.

    Parameters
    ----------
    spec, overrides : As for `train`. A resumed search can change only `scheduler` and `cluster`.
    quiet : Show no progress on standard error.
    """
    return _launch_search("gridsearch", spec, overrides, {**options, "quiet": quiet})


@document_options(extra_run_options=CLUSTER_OPTIONS)
def optimize(
    spec: Spec | None = None, overrides: Overrides | None = None, *, quiet: bool = False, **options: Any
) -> RunResult[Any]:
    """Search the ranges and choices in a spec's `search.space`, as `dacli optimize` does.

    The result is that of the best trial, with the table `trials` and the metric `best` added.

    Parameters
    ----------
    spec, overrides, quiet : As for `gridsearch`.
    """
    return _launch_search("optimize", spec, overrides, {**options, "quiet": quiet})


@document_options(extra_run_options=("scheduler", "cluster", "worker_timeout"))
def run(spec: Spec, overrides: Overrides | None = None, **options: Any) -> RunResult[Any]:
    """Call `optimize` if the spec has `search.space`, `gridsearch` if it has `search.grid`, or else `train`.

    Parameters
    ----------
    spec, overrides : As for `train`. The override {"search": None} runs a spec without its search.
    """
    search = _apply_arguments(RawConfig.from_spec(spec), overrides, options).validate().search
    function = train if search is None else optimize if search.space else gridsearch
    return function(spec, overrides, **{"quiet": True, **options})


def compare(*runs: PathLike | RunResult[Any]) -> dict[str, pd.DataFrame]:
    """Return the tables of `dacli compare` by title: scores, and the settings that differ, for each task.

    Parameters
    ----------
    runs : Run directories, or results of runs with `out`. Default: all under runs/.
    """
    directories = [run.directory if isinstance(run, RunResult) else Path(run) for run in runs]
    if None in directories:
        raise InputError("`compare` needs run directories. Give `out`, or pass `result.save(...)`.")
    return compare_runs(list(filter(None, directories)))


def _launch_search(
    command: str, spec: Spec | None, overrides: Overrides | None, options: Mapping[str, Any]
) -> RunResult[Any]:
    from dacli.search.run import prepare_search

    if options.get("resume"):
        raw = _apply_arguments(read_resumed_config(options["resume"], command), overrides, options)
        changed_sections = {split_key(key)[0] for key in raw.overrides if key not in raw.in_memory}
        if spec is not None or changed_sections - {"scheduler", "cluster"}:
            raise InputError("--resume keeps the run's own spec; give no SPEC, and --set only for `cluster`.")
    else:
        raw = RawConfig.from_spec(get_spec_path(command) if spec is None else spec)
        raw = _apply_arguments(raw, overrides, options)
    return launch_run(RunResult, raw, options, partial(prepare_search, command))


def _apply_arguments(raw: RawConfig, overrides: Overrides | None, options: Mapping[str, Any]) -> RawConfig:
    return raw.apply_overrides(resolve_keywords(raw.config_class, options)).apply_overrides(overrides or {})
