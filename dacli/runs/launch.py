"""What every function of the Python API calls: from its arguments to a result."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from dacli.config.base import InMemory, SearchSettings, TaskConfig
from dacli.config.fields import find_fields
from dacli.config.options import RunOptions, resolve_keywords, validate_run_options
from dacli.config.raw import Overrides, RawConfig
from dacli.errors import InputError
from dacli.parallel.pool import make_cluster
from dacli.processes import get_core_count
from dacli.progress import Listener, use_listener
from dacli.registry import get_task
from dacli.report.builder import Report
from dacli.runs.directory import RunDirectory, check_directory_unused
from dacli.runs.journal import read_header
from dacli.runs.result import RunResult, extract_model
from dacli.runs.runner import execute_run, measure_stage, prepare_task
from dacli.runs.task import PreparedRun, RunContext

type Prepare = Callable[[TaskConfig, InMemory, int], PreparedRun]


def build_raw_config(task: str, data: Any, options: Mapping[str, Any]) -> RawConfig:
    """Return the config of a call to the function of `task`, whose `data` stands for `data.path`."""
    resume = validate_run_options(options).resume
    raw = read_resumed_config(resume, task) if resume else RawConfig({"task": task})
    keywords = {"data.path": data, **options}
    overrides: Overrides = keywords.pop("overrides", None) or {}
    values = resolve_keywords(raw.config_class, keywords)
    for key in [key for key, value in values.items() if value is False]:
        # A switch that is off would still create its optional section.
        if find_fields(raw.config_class, key)[0].default is False:
            del values[key]
    return raw.apply_overrides(values).apply_overrides(overrides)


def read_resumed_config(directory: str | Path, command: str) -> RawConfig:
    """Return the config in the journal of a run that `command`, a task or a search, has started."""
    spec = read_header(Path(directory)).spec
    search = spec.get("search") and SearchSettings.model_validate(spec["search"])
    if (original := search.command if search else spec.get("task")) != command:
        raise InputError(f"{directory} was made by `dacli {original}`, so resume it with that command.")
    return RawConfig(spec)


def launch_task[Result: RunResult[Any]](
    result_class: type[Result], task: str, data: Any, options: Mapping[str, Any]
) -> Result:
    """Run `task` on `data`. `options` holds the keyword arguments of its function."""
    return launch_run(result_class, build_raw_config(task, data, options), options)


def launch_run[Result: RunResult[Any]](
    result_class: type[Result], raw: RawConfig, options: Mapping[str, Any], prepare: Prepare = prepare_task
) -> Result:
    """Validate `raw` and run it, with the `RunOptions` among `options`."""
    config, run_options = raw.validate(), validate_run_options(options)
    _check_output_directory(run_options)
    if run_options.dry_run and prepare is not prepare_task and (scoring := get_task(config.task).scoring):
        config = config.model_copy(update=scoring.dry_run_values)
    jobs, seconds = run_options.jobs or get_core_count(), dict[str, float]()
    in_memory = dict(raw.in_memory)
    if "saved_model" in in_memory:
        in_memory["saved_model"] = extract_model(in_memory["saved_model"])
    with nullcontext() if run_options.quiet else use_listener(_create_progress_bars()):
        with measure_stage(seconds, "read"):
            run = prepare(config, in_memory, jobs)
        scheduler = config.scheduler if run.journal_header else None  # Only searches and tracking use one.
        cluster = make_cluster(scheduler, run_options.worker_timeout, config.cluster)
        if run_options.resume:
            assert run.journal_header
            run.journal_header.check_resumable_from(read_header(run_options.resume))
        directory = _open_directory(run_options, raw.file.stem if raw.file else config.task)
        context = RunContext(jobs, directory, cluster)
        if run_options.dry_run:
            size = {} if run.trial_count is None else {"trials": run.trial_count}
            report = Report("Dry run: the spec and its data are valid, and nothing was written.", size)
            report.add_verdict(*run.check_dry_run())
            summary = {"status": "dry-run", **size}
            if cluster and not isinstance(cluster.source, str):
                summary["job_script"] = cluster.source.example_script
        else:
            report, summary = execute_run(run, context, run_options.plot_format, seconds)
    # The result keeps the report, and releases the data.
    finished_run = replace(run, compute_report=lambda _: report, journal_header=None, check_dry_run=list)
    return result_class(finished_run, report, summary, directory.path if directory else None)


def _check_output_directory(options: RunOptions) -> None:
    if not isinstance(options.out, Path):
        return
    if options.resume is None:
        check_directory_unused(options.out)
    elif options.resume != options.out:
        raise InputError(f"A resumed run continues in {options.resume}, so `out` cannot be {options.out}.")


def _open_directory(options: RunOptions, name: str) -> RunDirectory | None:
    if options.dry_run:
        return None
    if options.resume:
        return RunDirectory(options.resume)
    if isinstance(options.out, Path):
        return RunDirectory.create_at(options.out)
    return RunDirectory.create_timestamped(name) if options.out else None


def _create_progress_bars() -> Listener:
    from dacli.report.terminal import ProgressBars

    return ProgressBars()
