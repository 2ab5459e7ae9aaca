"""Load Xsuite lines or a function, track them as planned, and complete the study as `predict` does."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import pandas as pd

from dacli.aperture.definitions import count_angles, expand_angles
from dacli.config.base import InMemory
from dacli.errors import InputError, import_extra
from dacli.files import find_data_files
from dacli.formatting import format_duration, format_list
from dacli.parallel import Workers
from dacli.parallel.pool import open_workers
from dacli.progress import show_message
from dacli.readers.lines import infer_seeds, read_error_table, read_lines
from dacli.runs.task import RunContext
from dacli.tasks.aperture.config import check_particle_count
from dacli.tasks.aperture.predict import PredictionOutcome, predict_with_defaults
from dacli.tasks.tracking.config import ErrorTables, TrackConfig
from dacli.tracking.loading import LineSource, export_line
from dacli.tracking.loop import track_rounds
from dacli.tracking.machines import Machine
from dacli.tracking.magnets import FieldErrors
from dacli.tracking.runners import FunctionRunner, LineRunner, Runner, Sources
from dacli.tracking.settings import FamilyErrors, LineSettings
from dacli.tracking.state import Journal, ParticleGrid, TrackingState
from dacli.tracking.trackers import Tracker

type _SeedFiles = dict[int, list[Path]]


@dataclass(frozen=True)
class Lattice:
    """The scan, with either Xsuite lines by seed or a tracking function."""

    grid: ParticleGrid
    batch_size: int | None
    sources: Sources
    files: Sequence[Path]
    tracker: Tracker | None = None

    def open_workers(self, context: RunContext) -> AbstractContextManager[Workers]:
        is_function = self.tracker is not None
        return open_workers(context.jobs, context.cluster, isolated=not is_function, own_groups=is_function)

    def make_runner(self, workers: Workers) -> Runner:
        """Return a runner whose state has nothing planned."""
        if self.tracker is not None:
            return FunctionRunner(TrackingState(self.grid), workers, self.tracker, self.batch_size)
        return LineRunner(TrackingState(self.grid), workers, self.sources, self.batch_size)


@dataclass(frozen=True)
class TrackingOutcome:
    state: TrackingState
    prediction: PredictionOutcome
    lines: dict[int, bytes]
    """With `save_lines`, the gzipped JSON of each machine, by its first configuration."""
    refine_command: str | None = None
    """The command that would narrow the intervals, if there is one."""


def load_lattice(config: TrackConfig, in_memory: InMemory, jobs: int) -> Lattice:
    data, numbered_seeds = config.data.get_input(in_memory), range(1, (config.seeds or 1) + 1)
    if callable(data):
        config.check_function_keys()
        return Lattice(_build_grid(config, numbered_seeds), config.batch, {}, (), data)
    config.check_line_keys()
    for package in "xsuite", "numba":
        if not find_spec(package):  # Only the workers pay for importing them.
            import_extra(package, "track")
    lines, table_files = read_lines(data), _find_table_files(config)
    if config.errors and len(lines) > 1:
        raise InputError(f"`errors` makes the seeds from one line; got {len(lines)} lines. Give one of them.")
    error_seeds = list(table_files) or numbered_seeds
    grid = _build_grid(config, error_seeds if config.errors else [line.seed for line in lines])
    sources = {line.seed: _build_source(config, grid, line.packed_text) for line in lines}
    if config.errors:
        shared, errors = sources[lines[0].seed], _read_errors(config, error_seeds, table_files)
        sources = {seed: replace(shared, errors=errors[seed]) for seed in error_seeds}
    files = dict.fromkeys(chain(*(line.files for line in lines), *table_files.values()))
    return Lattice(grid, config.batch, sources, list(files))


def _read_errors(config: TrackConfig, seeds: Iterable[int], files: _SeedFiles) -> dict[int, FieldErrors]:
    tables = {seed: list(map(read_error_table, files.get(seed, ()))) for seed in seeds}
    orders: dict[str, int] = {}
    for table in chain.from_iterable(tables.values()):
        orders |= {name: max(rows.shape[-1], orders.get(name, 0)) for name, rows in table.items()}
    families = [entry for entry in config.errors or () if isinstance(entry, FamilyErrors)]
    return {seed: FieldErrors(families, orders, tables[seed], (config.random_state, seed)) for seed in tables}


def _build_source(config: TrackConfig, grid: ParticleGrid, text: bytes) -> LineSource:
    keys = LineSettings.model_fields.keys() - config.knob_values.keys()  # A scanned delta is a knob.
    settings = LineSettings(**config.model_dump(include=keys))
    targets = {name: value if isinstance(value, float) else None for name, value in config.targets.items()}
    entries = enumerate(config.match.vary if config.match else (), 1)
    vary = {entry if isinstance(entry, str) else f"dacli_trim_{number}": entry for number, entry in entries}
    trims = (config.trims or {}) | {name: entry for name, entry in vary.items() if not isinstance(entry, str)}
    scan = grid.angles, grid.amplitudes
    return LineSource(text, config.data.line, settings, *scan, trims, targets, list(vary))


def _find_table_files(config: TrackConfig) -> _SeedFiles:
    """Return each seed's error tables: one from each entry of `errors` that has `tables`."""
    files_by_seed: _SeedFiles = {}
    for entry in config.errors or ():
        if isinstance(entry, ErrorTables):
            files = find_data_files([entry.tables], extra_suffixes=[".err"])
            labels = infer_seeds(files)
            seeds = [label if isinstance(label, int) else number for number, label in enumerate(labels, 1)]
            expected_count = config.seeds or len(files_by_seed or seeds)
            seeds = seeds[: config.seeds]
            if len(seeds) != expected_count or seeds != list(files_by_seed or seeds):
                raise InputError(
                    f"`errors.tables` needs one file for each of the {expected_count} seeds; "
                    f"{entry.tables} has the seeds {format_list(labels)}."
                )
            for seed, file in zip(seeds, files, strict=False):
                files_by_seed.setdefault(seed, []).append(file)
    return files_by_seed


def _build_grid(config: TrackConfig, seeds: Sequence[int | str]) -> ParticleGrid:
    seed_count = config.seeds or len(seeds)  # `len` overflows for a huge range.
    scan_size = count_angles(config.angles) * config.amplitudes.count
    check_particle_count(seed_count, config.knob_values, scan_size)
    axes = {**config.knob_values, "seed": seeds}
    labels = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
    fixed_knobs = {name: value for name, value in config.knobs.items() if isinstance(value, float)}
    angles, amplitudes = expand_angles(config.angles), config.amplitudes.values
    return ParticleGrid(labels, angles, amplitudes, config.unit_symbol, fixed_knobs)


def track_lattice(config: TrackConfig, runner: Runner, journal: Journal) -> TrackingOutcome:
    """Continue from the runner's state and `journal`, and complete the study."""
    state, lines = runner.state, {}
    state.restore_journal(journal)
    if state.round_count >= 0:
        stage = f"round {state.round_count}" if state.round_count else "the first pass"
        show_message(
            f"Resuming: kept {state.costs.sum():,.0f} particle-turns, which took "
            f"{format_duration(state.seconds)} of worker time, up to {stage}."
        )
    if isinstance(runner, LineRunner):
        legacy_indices = [index for index, setup in state.setups.items() if setup.is_legacy]
        causes = runner.map_machines(legacy_indices, Machine.find_legacy_error).values()
        if cause := next(filter(None, causes), None):
            raise InputError(f"Cannot resume: an earlier dacli {cause}, so start a new run.")
    track_rounds(runner, config.until, config, config.random_state)
    if isinstance(runner, LineRunner) and config.save_lines:
        indices = [group[0] for group in state.grid.group_by_machine(state.setups)]
        lines = runner.map_machines(indices, lambda machine: export_line(machine.line))
    if isinstance(runner, LineRunner) and config.frequency_map:
        runner.measure_tunes(config.until, config.frequency_window)
    prediction = predict_with_defaults(state.to_study(), config.until, config, config.random_state)
    return TrackingOutcome(state, prediction, lines)
