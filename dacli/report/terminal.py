"""Output to the terminal: messages, reports and progress bars. Users' text is printed literally."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import rich.box
import rich.table
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from dacli.progress import Advance
from dacli.report.builder import Report, Table

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LOG_WIDTH = 400
_BAR_DELAY_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 5.0
_MAX_ROWS = 15


def _create_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH  # A path that is wrapped in a log file cannot be searched for.
    return console


def _escape_text(text: str, style: str = "") -> Text:
    """Return `text` in a form that neither rich nor the terminal interprets."""
    return Text(_CONTROL_CODES.sub("\N{REPLACEMENT CHARACTER}", text), style)


def print_line(text: str, style: str = "", stderr: bool = False) -> None:
    _create_console(stderr).print(_escape_text(text, style), soft_wrap=True)


def print_report(report: Report) -> None:
    print_line(report.verdict, "bold")
    console = _create_console()
    for note in report.notes:
        has_command = " --" in note or "dacli " in note  # It cannot be pasted once it is wrapped.
        console.print(Text("Note: ", "yellow") + _escape_text(note), soft_wrap=has_command)
    for table in report.tables:
        if table.in_terminal and len(table.rows):
            print_table(table)


def print_table(table: Table, max_rows: int = _MAX_ROWS) -> None:
    from dacli.report.tables import format_table  # Lazy, as an error message needs no pandas.

    formatted = format_table(table, max_rows)
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, is_numeric in zip(formatted.header, formatted.is_numeric, strict=True):
        grid.add_column(_escape_text(name), justify="right" if is_numeric else "left", overflow="fold")
    for row in formatted.rows:
        grid.add_row(*map(_escape_text, row))
    caption = [_escape_text(formatted.caption, "dim")] if formatted.caption else []
    _create_console().print(_escape_text(f"\n{table.title}", "bold"), grid, *caption)


class ProgressBars:
    """A `dacli.progress.Listener` on standard error. Bars appear after a delay; a log file gets lines."""

    def __init__(self) -> None:
        self._console = _create_console(stderr=True)
        self._time_column = TimeRemainingColumn()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            self._time_column,
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,
            redirect_stdout=False,
        )
        self._last_output_time = 0.0

    @contextmanager
    def open_bar(self, description: str, total: int) -> Iterator[Advance]:
        if not self._progress.tasks:
            self._last_output_time = time.monotonic()
        task_id = self._progress.add_task(_escape_text(description).plain, total=total, status="")
        try:
            yield partial(self._advance_bar, task_id)
        finally:
            self._progress.remove_task(task_id)
            if not self._progress.tasks and self._progress.live.is_started:
                self._progress.stop()

    def _advance_bar(self, task_id: TaskID, steps: int = 1, status: str = "") -> None:
        self._progress.update(task_id, advance=steps, status=_escape_text(status).plain)
        elapsed = time.monotonic() - self._last_output_time
        if self._console.is_terminal:
            if elapsed > _BAR_DELAY_SECONDS:
                self._progress.start()
        elif elapsed > _LOG_INTERVAL_SECONDS:
            self._last_output_time += elapsed
            task = self._progress.tasks[0]
            progress = f"{task.completed:.0f}/{task.total:.0f}, {self._time_column.render(task).plain} left"
            self._console.print(f"{task.description}: {progress}, {task.fields['status']}".removesuffix(", "))

    def show_message(self, message: str) -> None:
        self._console.print(_escape_text(message, "yellow"), soft_wrap=True)
