"""The one path of every run: validate the config, load the data, compute, and write the directory."""

import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any

from dacli.config.base import InMemory, TaskConfig
from dacli.config.fields import dump_values
from dacli.config.yaml_io import format_spec
from dacli.errors import InputError
from dacli.progress import track_progress
from dacli.registry import get_task
from dacli.report.builder import Report
from dacli.runs.directory import (
    CONFIG_FILE,
    JOURNAL_FILE,
    MODEL_FILE,
    REPORT_FILE,
    SUMMARY_FILE,
    RunDirectory,
)
from dacli.runs.journal import JournalHeader, start_journal
from dacli.runs.migrations import FORMAT_VERSION
from dacli.runs.models import write_model
from dacli.runs.summary import InputHashes, format_json, get_package_versions, read_status
from dacli.runs.task import PreparedRun, RunContext


def prepare_task(config: TaskConfig, in_memory: InMemory, jobs: int) -> PreparedRun:
    """Load the data of a task, and complete its config."""
    task = get_task(config.task)
    data = task.load(config, in_memory, jobs)
    config = task.complete_config(config, data)
    hashes = InputHashes(data.files)
    header = None
    if task.fixed_on_resume:
        spec = dump_values(config) | {"search": None}  # Or the run would resume as a search.
        header = JournalHeader(spec, hashes.wait_for_hashes(), task.fixed_on_resume)
    return PreparedRun(
        config,
        hashes,
        lambda context: task.build_report(config, task.run(config, data, context)),
        header,
        check_dry_run=lambda: task.check_dry_run(config, data),
    )


def execute_run(
    run: PreparedRun, context: RunContext, plot_format: str | None, seconds: dict[str, float]
) -> tuple[Report, dict[str, Any]]:
    """Compute the report, and write it if `context` has a directory. Return it with the run's summary.

    The time of each stage is added to `seconds`. With no `plot_format`, there are no plots and no HTML page.
    However the run ends, summary.json gives its status.
    """
    directory = context.directory
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "task": run.config.task,
        "folder": str(directory.path.absolute()) if directory else None,
        "started": datetime.now().astimezone().isoformat(sep=" ", timespec="seconds"),
    }

    def update_summary(**fields: Any) -> dict[str, Any]:
        record.update(fields)
        hashes = run.input_hashes.get_finished_hashes()
        summary = record | {"seconds": seconds, "versions": get_package_versions(), "inputs": hashes}
        if directory:
            directory.write_file(SUMMARY_FILE, format_json(summary) + "\n")
        return summary

    def compute_report() -> Report:
        with measure_stage(seconds, "compute"):
            report = run.compute_report(context)
        report.set_heading(run.config.study_name)
        record.update(verdict=report.verdict, **report.metrics, notes=report.notes)
        return report

    if directory is None:
        return compute_report(), update_summary(status="finished")
    with directory.hold_lock() if run.journal_header else nullcontext(), _keep_finished_run(directory):
        try:
            directory.reserve_space()
            update_summary()
            directory.write_file(CONFIG_FILE, spec := format_spec(run.config))
            if run.journal_header:
                start_journal(directory, run.journal_header)
            report = compute_report()
            with measure_stage(seconds, "write"):
                _write_files(report, directory)
                run.input_hashes.wait_for_hashes()
            if plot_format:
                with measure_stage(seconds, "report"):
                    _write_page(report, directory, spec, record, plot_format, context.jobs)
            directory.release_space()
            return report, update_summary(status="finished")
        except BaseException as error:
            with suppress(OSError):
                directory.release_space()
                if isinstance(error, KeyboardInterrupt):
                    update_summary(status="interrupted")
                else:
                    update_summary(status="failed", error=str(error) or type(error).__name__)
            _suggest_resume(error, run, directory)
            error.add_note(f"The unfinished run is in {directory.path}")
            raise


def _suggest_resume(error: BaseException, run: PreparedRun, directory: RunDirectory) -> None:
    """If `error` has interrupted a search, add the command that resumes it."""
    has_trials = run.trial_count and (directory.path / JOURNAL_FILE).exists()
    if has_trials and run.config.search and isinstance(error, KeyboardInterrupt | OSError):
        command = f"dacli {run.config.search.command} --resume {shlex.quote(str(directory.path))}"
        error.add_note(f"Finished trials are kept. Go on with: {command}")


@contextmanager
def _keep_finished_run(directory: RunDirectory) -> Iterator[None]:
    """Restore the summary and config of a finished run if its resume is rejected: its tables are intact."""
    names = (SUMMARY_FILE, CONFIG_FILE) if read_status(directory.path) == "finished" else ()
    contents = {name: (directory.path / name).read_bytes() for name in names}
    try:
        yield
    except InputError as error:
        for name, content in contents.items():
            directory.write_file(name, content)
            error.__notes__ = [f"The finished run in {directory.path} is unchanged."]
        raise


def _write_files(report: Report, directory: RunDirectory) -> None:
    if report.model:
        with directory.open_atomic(MODEL_FILE) as stream:
            write_model(report.model, stream)
    for name, content in report.files.items():
        directory.write_file(name, content)


def _write_page(
    report: Report, directory: RunDirectory, spec: str, record: Mapping[str, Any], plot_format: str, jobs: int
) -> None:
    from dacli.report.figures import render_plots
    from dacli.report.html import render_page

    rendered = track_progress(render_plots(report.plots, plot_format, jobs), "Drawing", len(report.plots))
    images = {}
    for plot, image_by_format in zip(report.plots, rendered, strict=True):
        directory.write_file(f"plots/{plot.name}.{plot_format}", image_by_format[plot_format])
        images[plot.name] = image_by_format["png"]
    summary = {**record, "versions": get_package_versions()}
    directory.write_file(REPORT_FILE, render_page(report, images, spec, summary))


@contextmanager
def measure_stage(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Add the time of the enclosed block to `seconds[stage]`."""
    start = time.perf_counter()
    yield
    seconds[stage] = round(seconds.get(stage, 0) + time.perf_counter() - start, 3)
