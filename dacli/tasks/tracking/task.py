"""The task `track`."""

import shlex
from dataclasses import replace

from dacli.config.base import InMemory
from dacli.runs.task import PreparedRun, RunContext, Task
from dacli.tasks.tracking.config import LINE_KEYS, TrackConfig
from dacli.tasks.tracking.report import build_tracking_report, check_lattice
from dacli.tasks.tracking.track import Lattice, TrackingOutcome, load_lattice, track_lattice
from dacli.tracking.state import Journal

_SCAN_KEYS = "data.line", "until", "angles", "amplitudes", "unit", "knobs", "delta", "seeds", "engine"


def run_tracking(config: TrackConfig, lattice: Lattice, context: RunContext) -> TrackingOutcome:
    def format_resume_command(budget: str = "") -> str:
        directory = str(context.directory and context.directory.path)
        if config.data.paths:
            return f"dacli track --resume {shlex.quote(directory)}" + (budget and f" --budget {budget}")
        return f"dacli.track(..., resume={directory!r}{budget and f', budget={budget}'})"

    try:
        with lattice.open_workers(context) as workers:
            journal = Journal(context.read_journal(), context.append_journal)
            outcome = track_lattice(config, lattice.make_runner(workers), journal)
    except (KeyboardInterrupt, OSError) as error:
        if context.directory:
            error.add_note(f"Finished batches are saved. Resume with: {format_resume_command()}")
        raise
    is_settled = outcome.prediction.da.study.rays.is_settled(config.until).all()
    if not context.directory or config.goal == "proof" or is_settled:
        return outcome
    budget = min(2 * max(outcome.state.particle_turns / outcome.state.full_cost, config.budget or 0), 1)
    return replace(outcome, refine_command=format_resume_command(f"{budget:.2g}"))


def _prepare_optimization(config: TrackConfig, in_memory: InMemory, jobs: int) -> PreparedRun:
    from dacli.tasks.tracking.optimize import prepare_optimization  # It imports Optuna.

    return prepare_optimization(config, in_memory, jobs)


TASK = Task(
    load_lattice,
    run_tracking,
    build_tracking_report,
    fixed_on_resume=(*_SCAN_KEYS, *LINE_KEYS),
    check_dry_run=check_lattice,
    prepare_optimization=_prepare_optimization,
)
