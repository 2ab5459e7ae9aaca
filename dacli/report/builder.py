"""The report of a run: everything that it shows or stores, with nothing yet written or drawn."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from dacli.serialization import SavedModel

MAX_VERDICT_LINES, MAX_VERDICT_WIDTH = 3, 110


@dataclass(frozen=True)
class Table:
    """A table for display. The terminal and the HTML page each show its first rows."""

    title: str
    rows: DataFrame
    caption: str = ""
    in_terminal: bool = True


@dataclass(frozen=True)
class Plot:
    """A figure that is drawn only on request."""

    name: str
    """The stem of its file under plots/."""
    caption: str
    draw: Callable[[], Figure]
    heading: str = ""


@dataclass
class Report:
    """A task's `build_report` creates one, and passes it to the functions that add its sections."""

    verdict: str = ""
    """At most `MAX_VERDICT_LINES` lines of `MAX_VERDICT_WIDTH` characters, with the answer first."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The headline numbers, which become top-level keys of summary.json."""
    notes: list[str] = field(default_factory=list)
    """The caveats of the answer, each once, in the order of their first addition."""
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    files: dict[str, DataFrame | str | bytes] = field(default_factory=dict)
    """By path in the run directory. A data frame is written as CSV or Parquet, without its index."""
    model: SavedModel | None = None
    details: Any = None
    """The object that Python callers get as `RunResult.details`. It is never written."""
    heading: str = ""

    def __post_init__(self) -> None:
        self.add_notes(())  # Drops repeats among the initial notes.

    def set_heading(self, heading: str) -> None:
        """Set the heading of the page and of every plot added so far. The runner passes the study's name."""
        self.heading = "".join(character if character.isprintable() else " " for character in heading)
        self.plots = [replace(plot, heading=self.heading) for plot in self.plots]

    def add_verdict(self, *lines: str) -> None:
        """Append each line that is not empty to the verdict."""
        self.verdict = "\n".join(filter(None, (self.verdict, *lines)))

    def shorten_verdict(self, line_count: int = MAX_VERDICT_LINES) -> None:
        """Move the verdict's lines after the first `line_count` to the end of the notes."""
        lines = self.verdict.split("\n")
        self.verdict = "\n".join(lines[:line_count])
        self.add_notes(lines[line_count:])

    def add_metrics(self, metrics: Mapping[str, Any] | None = None, /, **named_metrics: Any) -> None:
        self.metrics.update(metrics or {}, **named_metrics)

    def add_note(self, note: str) -> None:
        self.add_notes([note])

    def add_notes(self, notes: Iterable[str]) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def add_table(self, title: str, rows: DataFrame, caption: str = "", in_terminal: bool = True) -> None:
        """Add a table. The terminal shows only the first that has rows and is `in_terminal`."""
        is_first = not any(table.in_terminal and len(table.rows) for table in self.tables)
        self.tables.append(Table(title, rows, caption, in_terminal and is_first))

    def add_plot[**Parameters](
        self,
        name: str,
        caption: str,
        draw: Callable[Parameters, Figure],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> None:
        """Add the figure that `draw(*args, **kwargs)` returns, without drawing it."""
        self.plots.append(Plot(name, caption, partial(draw, *args, **kwargs)))

    def add_file(self, name: str, content: DataFrame | str | bytes) -> None:
        self.files[name] = content
