"""The interface of a task: the steps from a config to a report."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from dacli.config.base import InMemory, TaskConfig
from dacli.parallel.pool import Cluster
from dacli.report.builder import Report
from dacli.runs.directory import RunDirectory
from dacli.runs.journal import JournalHeader, append_entry, read_entries
from dacli.runs.summary import InputHashes

type Scores = Mapping[str, float]
type Direction = Literal["lower", "higher"]
"""Which values of a metric are better."""


class TaskData(Protocol):
    """The input that a task has loaded. A search pickles it for workers on other machines."""

    @property
    def files(self) -> Sequence[Path]:
        """The files that were read, whose hashes go into the summary."""


@dataclass(frozen=True)
class RunContext:
    """The resources of a run. None of them changes the result."""

    jobs: int = 1
    directory: RunDirectory | None = None
    """None if the run writes nothing."""
    cluster: Cluster | None = None

    def read_journal(self) -> list[Any]:
        """Return the entries that earlier attempts of this run have stored."""
        return read_entries(self.directory) if self.directory else []

    def append_journal(self, entry: Any) -> None:
        """Store the JSON value `entry` durably, if the run has a directory."""
        if self.directory:
            append_entry(self.directory, entry)


@dataclass(frozen=True)
class PreparedRun:
    """A run whose input is loaded and checked, and of which nothing is written yet."""

    config: TaskConfig
    """With every default filled in."""
    input_hashes: InputHashes
    compute_report: Callable[[RunContext], Report]
    journal_header: JournalHeader | None = None
    """For a run that can be resumed."""
    trial_count: int | None = None
    """For a search."""
    check_dry_run: Callable[[], list[str]] = list


@dataclass(frozen=True)
class Scoring[Config: TaskConfig, Data: TaskData]:
    """How a search ranks the configs of a task."""

    metrics: Mapping[str, Direction]
    """The first ranks the trials by default."""
    get_group_key: Callable[[Config], Hashable]
    """Trials with equal keys share work, and reach `score_trials` together."""
    score_trials: Callable[[Sequence[Config], Data], list[Scores]]
    """Validates completed configs, never on test data. A score may include the count `diverged`."""
    cheap_keys: Sequence[str] = ()
    """Dotted keys whose values share nearly all work, and so stay in one group."""
    get_fixed_overrides: Callable[[Config, Data], Mapping[str, Any]] = lambda config, data: {}
    """Values by dotted key that apply to every trial, so that all have the same test data."""
    dry_run_values: Mapping[str, Any] | None = None
    """Top-level keys that a dry run of a search sets, to skip work that checks nothing."""
    format_metric: Callable[[str, Data], str] = lambda metric, data: metric
    """The label of a metric in verdicts and plots."""


@dataclass(frozen=True)
class Task[Config: TaskConfig, Data: TaskData, Outcome]:
    load: Callable[[Config, InMemory, int], Data]
    """Reads the input, from memory or from files, on the given number of cores."""
    run: Callable[[Config, Data, RunContext], Outcome]
    """Does all computation of a completed config."""
    build_report: Callable[[Config, Outcome], Report]
    """Only formats."""
    complete_config: Callable[[Config, Data], Config] = lambda config, data: config
    """Checks the config against the data, and fills in the defaults that depend on it."""
    scoring: Scoring[Config, Data] | None = None
    fixed_on_resume: Sequence[str] = ()
    """The dotted keys that a resumed run cannot change. A task that has any keeps a journal."""
    check_dry_run: Callable[[Config, Data], list[str]] = lambda config, data: []
    """Does the checks that a real run leaves to its workers, and returns lines for the verdict."""
    prepare_optimization: Callable[[Config, InMemory, int], PreparedRun] | None = None
    """Replaces the search by `scoring` in `dacli optimize`. Its journal's spec must keep `search.space`."""


@dataclass(frozen=True)
class NoData:
    files: tuple[Path, ...] = ()


def load_nothing(config: TaskConfig, in_memory: InMemory, jobs: int) -> NoData:
    """Serve as the `load` of a task without input."""
    return NoData()
