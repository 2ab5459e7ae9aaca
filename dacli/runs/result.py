"""The object that every function of the Python API returns."""

import html
from functools import cached_property
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from dacli.config.base import PathLike, TaskConfig
from dacli.config.options import validate_run_options
from dacli.errors import InputError
from dacli.formatting import format_suggestion
from dacli.registry import MODEL_RESTORERS
from dacli.report.builder import Report
from dacli.runs.directory import RunDirectory
from dacli.runs.models import copy_model
from dacli.runs.runner import execute_run
from dacli.runs.task import PreparedRun, RunContext
from dacli.serialization import SavedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class RunResult[Details]:
    """The result of a run. Each table of its run directory is also an attribute: `seeds` for seeds.csv."""

    def __init__(
        self, run: PreparedRun, report: Report, summary: dict[str, Any], directory: Path | None
    ) -> None:
        self._run = run
        self.report = report
        """Everything that the terminal and the HTML page show."""
        self.summary = summary
        """The content of summary.json."""
        self.directory = directory
        """The run directory, or None if the run wrote nothing."""

    @property
    def verdict(self) -> str:
        """The answer in a few sentences."""
        return self.report.verdict

    @property
    def notes(self) -> list[str]:
        """The caveats of the answer."""
        return list(self.report.notes)

    @property
    def metrics(self) -> dict[str, Any]:
        """The headline numbers, as in summary.json."""
        return dict(self.report.metrics)

    @property
    def spec(self) -> TaskConfig:
        """The settings of the run, with every default filled in."""
        return self._run.config

    @property
    def details(self) -> Details:
        """The task's own result, from which the tables were built."""
        self._reject_dry_run()
        return cast("Details", self.report.details)

    @cached_property
    def model(self) -> Any:
        """The fitted model, as the run directory's model.npz would restore it, or None if there is none."""
        self._reject_dry_run()
        saved = self.report.model
        return saved and resolve_name(MODEL_RESTORERS[saved.task])(copy_model(saved))

    @property
    def frames(self) -> dict[str, pd.DataFrame]:
        """Every table, by the stem of its file name."""
        files = self.report.files.items()
        return {PurePosixPath(name).stem: table for name, table in files if isinstance(table, pd.DataFrame)}

    @property
    def plots(self) -> list[str]:
        """The names that `plot` takes."""
        return [plot.name for plot in self.report.plots]

    def plot(self, name: str | None = None) -> Figure:
        """Draw the plot `name`, by default the first of `plots`, as a matplotlib figure."""
        from dacli.report.figures import draw_plot

        for plot in self.report.plots:
            if name in (None, plot.name):
                return draw_plot(plot)
        raise InputError(f"This result has no plot {name!r}. {format_suggestion(name or '', self.plots)}")

    def save(self, folder: PathLike, plot_format: str | None = "png") -> Path:
        """Write the run directory that the command would write, and return its path.

        Parameters
        ----------
        folder : A new or empty directory.
        plot_format : "png", "pdf" or "svg"; None for no plots and no HTML report.
        """
        validate_run_options({"plot_format": plot_format})
        self._reject_dry_run()
        seconds = {stage: self.summary["seconds"][stage] for stage in ("read", "compute")}
        directory = RunDirectory.create_at(Path(folder))
        execute_run(self._run, RunContext(directory=directory), plot_format, seconds)
        return directory.path

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name.startswith("_") or name == "report":  # Looked up before `__init__` by copy and pickle.
            raise AttributeError(name)
        if name not in self.frames:
            raise AttributeError(f"This result has no '{name}'. Its tables are: {', '.join(self.frames)}.")
        return self.frames[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.frames]

    def __repr__(self) -> str:
        notes = f" Notes: {len(self.notes)}." if self.notes else ""
        return f"<{type(self).__name__}: {self.verdict}\n{self._format_contents()}{notes}>"

    def _repr_html_(self) -> str:
        notes = (f"Note: {note}" for note in self.notes)
        lines = [*self.verdict.splitlines(), *notes, self._format_contents()]
        return "".join(f"<p>{html.escape(line)}</p>" for line in lines)

    def _reject_dry_run(self) -> None:
        if self.summary["status"] == "dry-run":
            raise InputError("A dry run has no results. Run it again without `dry_run`.")

    def _format_contents(self) -> str:
        parts = {"Tables": ", ".join(self.frames), "Plots": ", ".join(self.plots)}
        return " ".join(f"{title}: {part}." for title, part in parts.items() if part)


def extract_model(result: object) -> SavedModel:
    """Return the model of a result that was passed as `saved_model`."""
    if not isinstance(result, RunResult):
        raise InputError(f"`saved_model` must be a run directory or a result; got a {type(result).__name__}.")
    if result.report.model is None:
        raise InputError(f"`saved_model` is a result of the task '{result.spec.task}' that has no model.")
    return copy_model(result.report.model)
