"""`task: simulate-da`: track a model ring, and write the survival table that other commands read."""

import numpy as np
import pandas as pd

from dacli.aperture.curves import Curve, compute_survival_curve, sample_curves
from dacli.aperture.scan import Scan
from dacli.report.builder import Report
from dacli.runs.task import NoData, RunContext, Task, load_nothing
from dacli.simulate.ring import TrackedScan, track_study
from dacli.tasks.aperture.plots import plot_seed_curves
from dacli.tasks.simulate.config import SimulateDaConfig

_ORIGIN = "Simulated by `dacli simulate da`: a model ring, not a real machine."
_PLOT_POINT_COUNT = 300

type SimulatedStudy = tuple[TrackedScan, list[Curve]]


def run_tracking(config: SimulateDaConfig, data: NoData, context: RunContext) -> SimulatedStudy:
    scan = track_study(config.simulation, config.random_state, context.jobs)
    amplitudes = np.broadcast_to(scan.amplitudes, scan.turns.shape[1:])
    curves, max_turn = [], config.simulation.turns
    for seed, turns in enumerate(scan.turns, 1):
        seed_scan = Scan(scan.angles, amplitudes, turns, turns < max_turn)
        curves.append(compute_survival_curve(seed_scan, str(seed), max_turn=max_turn))
    return scan, curves


def build_study_report(config: SimulateDaConfig, study: SimulatedStudy) -> Report:
    scan, curves = study
    settings, file_name = config.simulation, f"survival.{config.format}"
    decades = np.unique(np.minimum(10 ** np.arange(1, 10), settings.turns))
    da = sample_curves(curves, decades)
    quantity = "mean DA over the seeds" if settings.seeds > 1 else "DA"
    first, last = da.mean(axis=0)[[0, -1]]
    report = Report(
        f"The {quantity} goes from {first:.2f} σ at turn 10 to {last:.2f} σ at turn {settings.turns:,}.\n"
        f"{file_name} has the {settings.particle_count:,} particles, tracked through a model ring."
    )
    report.add_metrics(particles=settings.particle_count, final_mean_da=last)
    if (scan.turns[..., 0] < settings.turns).any():
        report.add_note("Some angles lose their innermost particle. Lower --set simulation.amplitudes.first.")
    if scan.turns.min(axis=-1).max() >= max(10, settings.turns // 10):
        report.add_note("Some angles keep their outermost particle. Raise --set simulation.amplitudes.last.")
    summary = pd.DataFrame({"turn": decades, "mean": da.mean(0), "lowest": da.min(0), "highest": da.max(0)})
    if settings.seeds > 1:
        report.add_table(f"DA in σ over {settings.seeds:,} seeds", summary)
    turns = np.unique(np.geomspace(10, settings.turns, _PLOT_POINT_COUNT).round().astype(int))
    values, seeds = sample_curves(curves, turns), [curve.seed for curve in curves]
    report.add_plot("curves", "The DA of each seed.", plot_seed_curves, turns, values, seeds)
    report.add_file(file_name, _build_survival_file(scan, config.format))
    return report


def _build_survival_file(scan: TrackedScan, file_format: str) -> pd.DataFrame | bytes:
    levels = [range(1, len(scan.turns) + 1), scan.angles, scan.amplitudes]
    index = pd.MultiIndex.from_product(levels, names=["seed", "angle", "amplitude"])
    table = pd.DataFrame({"turns": scan.turns.ravel()}, index).reset_index()
    table.attrs["origin"] = _ORIGIN
    if file_format == "csv":
        return table
    return table.to_parquet(index=False, compression="zstd", compression_level=19)


TASK = Task(load_nothing, run_tracking, build_study_report)
