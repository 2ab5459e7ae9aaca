"""The report of the task `track`: which machine was tracked and at what cost, and its frequency map."""

import numpy as np
import pandas as pd

from dacli.arrays import select_even_indices
from dacli.errors import InputError
from dacli.formatting import format_duration
from dacli.parallel.threads import ThreadWorkers
from dacli.report.builder import Report
from dacli.tasks.aperture.plots import find_lowest_configuration
from dacli.tasks.aperture.predict import add_prediction_section
from dacli.tasks.tracking.config import TrackConfig
from dacli.tasks.tracking.plots import plot_diffusion, plot_tune_plane
from dacli.tasks.tracking.track import Lattice, TrackingOutcome
from dacli.tracking.frequency_map import compute_tune_columns
from dacli.tracking.loop import list_failure_notes, list_fallback_notes
from dacli.tracking.state import OPTICS_COLUMNS, TrackingState

_ENGINE_NAMES = {"native": "the native engine", "xsuite": "Xsuite", "mixed": "both engines"}
_OPTICS_FORMATS = {
    "tunes": (("qx", "qy"), 1, ".4f"),
    "chromaticities": (("dqx", "dqy"), 1, "z.1f"),
    "energy [GeV]": (("energy",), 1e-9, ".6g"),
    "beam size [mm]": (("sigma_x", "sigma_y"), 1e3, ".3g"),
}
"""The columns of machine.csv that describe each quantity, with their factor and format."""
_DRY_RUN_CONFIGURATIONS = 3
COST_METRICS = "particle_turns", "share_of_full_scan", "tracking_seconds", "seconds_saved"


def check_lattice(config: TrackConfig, lattice: Lattice) -> list[str]:
    """For a dry run: prepare configurations from across the scan until one succeeds, and describe it."""
    if lattice.tracker is not None:
        return []
    state = (runner := lattice.make_runner(ThreadWorkers())).state
    for index in select_even_indices(0, len(state.grid.labels) - 1, _DRY_RUN_CONFIGURATIONS).tolist():
        runner.prepare_configurations([index])
        if state.setups:
            name, optics = state.grid.format_configurations([index]), _describe_optics(state)
            method = f"{_describe_method(state)}, with radiation {optics.pop('radiation')}"
            return [f"It would track {name}{method}.", f"It has {', '.join(map(' '.join, optics.items()))}."]
    raise InputError(" ".join(list_failure_notes(state)))


def build_tracking_report(config: TrackConfig, outcome: TrackingOutcome) -> Report:
    report, state = Report(), outcome.state
    failed = sorted(state.failures)
    untracked = state.grid.labels.iloc[failed].assign(cause=[state.failures[index] for index in failed])
    report.add_metrics(untracked=untracked.to_dict("records"))
    report.add_notes([*list_failure_notes(state), *list_fallback_notes(state)])

    point = add_prediction_section(report, outcome.prediction, config.above)
    _add_machine_section(report, outcome)
    if config.slices and (tunes := _describe_optics(state).get("tunes")):
        report.add_note(f"Slicing changes the optics: the tunes are {tunes}. Compare --dry-run without it.")
    _add_cost_section(report, state)
    if outcome.refine_command:
        report.add_note(f"For narrower intervals: `{outcome.refine_command}`")
    survival = state.to_survival_table()
    if config.frequency_map:
        _add_frequency_section(report, outcome, point)
        survival = survival.assign(**compute_tune_columns(state, state.particles))
    report.add_file("survival.parquet", survival)
    return report


def _add_machine_section(report: Report, outcome: TrackingOutcome) -> None:
    """Add the machine to a report that has its DA, and the points that failed to its scan.csv."""
    state, labels = outcome.state, outcome.state.grid.labels
    report.add_metrics(dimensions=sorted({setup.dimensions for setup in state.setups.values()}))
    if "scan.csv" in report.files:
        report.add_file("scan.csv", _add_point_status(pd.DataFrame(report.files["scan.csv"]), state))
    if not state.setups:
        return
    optics = _describe_optics(state)
    rows = pd.DataFrame(optics.items(), columns=["quantity", "value"])
    report.add_table("The machine", rows, "machine.csv has each configuration.", in_terminal=False)
    if "delta" in labels and 6 in report.metrics["dimensions"] and optics.get("radiation") == "off":
        report.add_note("Without radiation, the momentum acceptance ignores the height of the RF bucket.")
    renamed = labels.rename(columns={name: f"{name}_set" for name in (*OPTICS_COLUMNS, "status")})
    status = [state.failures.get(index, "ok") for index in labels.index]
    report.add_file("machine.csv", renamed.join(_tabulate_optics(state)).assign(status=status))
    for index, content in sorted(outcome.lines.items()):
        seed, knobs = state.grid.get_configuration(index)
        directory = "".join(f"{name}={knobs[name]!r}/" for name in labels.columns[:-1] if name != "delta")
        report.add_file(f"lines/{directory}seed_{seed}.json.gz", content)


def _tabulate_optics(state: TrackingState) -> pd.DataFrame:
    rows = {index: setup.optics for index, setup in state.setups.items() if setup.optics}
    table = pd.DataFrame(list(rows.values()), list(rows), list(OPTICS_COLUMNS))
    return table.astype(dict.fromkeys(OPTICS_COLUMNS[:-1], float))


def _describe_optics(state: TrackingState) -> dict[str, str]:
    """Return the value of each quantity, or its range over the configurations."""
    optics, description = _tabulate_optics(state), {}
    for name, (columns, factor, number_format) in _OPTICS_FORMATS.items():
        ranges = (factor * optics[list(columns)]).agg(["min", "max"]).dropna(axis="columns")
        texts = [dict.fromkeys(format(value, number_format) for value in ranges[column]) for column in ranges]
        description[name] = " / ".join(map(" to ".join, texts))
    description["radiation"] = " or ".join(sorted(set(optics["radiation"])))
    return {name: value for name, value in description.items() if value}


def _add_point_status(scan: pd.DataFrame, state: TrackingState) -> pd.DataFrame:
    labels = state.grid.labels
    keys, statuses = list(labels.columns[:-1]), []
    for _, point in labels.groupby(keys, sort=False):
        failed = [index for index in point.index if index in state.failures]
        cause = state.failures[failed[0]] if failed else "ok"
        is_partial = 0 < len(failed) < len(point)
        statuses.append(f"without {len(failed)} of {len(point)} seeds: {cause}" if is_partial else cause)
    scan = scan.astype(dict.fromkeys(scan.select_dtypes(int).columns.difference(keys), "Int64"))
    return labels[keys].drop_duplicates().merge(scan, how="left", on=keys).assign(status=statuses)


def _find_engine(state: TrackingState) -> str:
    engines = {setup.engine for setup in state.setups.values()}
    return "mixed" if len(engines) > 1 else next(iter(engines), "function")


def _describe_method(state: TrackingState) -> str:
    """Return text such as " in 6D on Xsuite", which is empty for a tracking function."""
    orbits = " or ".join(sorted({f"{setup.dimensions}D" for setup in state.setups.values()}))
    return orbits and f" in {orbits} on {_ENGINE_NAMES[_find_engine(state)]}"


def _add_cost_section(report: Report, state: TrackingState) -> None:
    """Add the metrics of the cost, and the verdict's last line, in which a failure takes precedence."""
    turns, fraction = state.particle_turns, state.particle_turns / state.full_cost
    saved_seconds = estimate_seconds_per_turn(state) * max(state.full_cost - turns, 0)
    report.add_metrics(engine=_find_engine(state), rounds=state.round_count)
    report.add_metrics(dict(zip(COST_METRICS, (turns, fraction, state.seconds, saved_seconds), strict=True)))
    line = f"Tracking{_describe_method(state)} took {format_duration(state.seconds)} of worker time"
    if state.failures:
        line = f"These figures leave out {state.grid.format_configurations(state.failures)}: see the note"
    elif fraction < 0.99:
        line += f", for about {fraction:.1%} of the full scan"
    report.add_verdict(f"{line}.")


def estimate_seconds_per_turn(state: TrackingState) -> float:
    """Return the mean over the configurations of their engine's time per particle-turn."""
    configurations, turns, seconds = np.transpose(state.batch_costs)
    turns, is_native = np.maximum(turns, 1), np.zeros(len(state.costs), bool)
    is_native[[index for index, setup in state.setups.items() if setup.engine == "native"]] = True
    rates = np.zeros(len(is_native))
    for has_engine in is_native, ~is_native:
        if (is_selected := has_engine[configurations.astype(int)]).any():
            # A low quantile, since a full scan has no small, inefficient batches.
            batch_rates, weights = (seconds / turns)[is_selected], turns[is_selected]
            rates[has_engine] = np.quantile(batch_rates, 0.1, weights=weights, method="inverted_cdf")
    return float(rates[state.configurations].mean())


def _add_frequency_section(report: Report, outcome: TrackingOutcome, point: int) -> None:
    """Add the map's cost, and the plots of the configuration that `plot_survival` shows."""
    grid, da, batches = outcome.state.grid, outcome.prediction.da, outcome.state.measured_batches
    lowest = find_lowest_configuration(da, point)
    configuration = int(outcome.state.configurations[lowest])
    particles = configuration * grid.scan_size + np.arange(grid.scan_size)
    # All batches of a configuration have the same window and working point.
    batch = next(batch for batch in batches if batch.particles[0] in particles)
    cost = {name: sum(getattr(item, name) for item in batches) for name in ("particle_turns", "seconds")}
    report.add_metrics(frequency_map={"window": batch.window, **cost})
    table = grid.build_table(particles, **compute_tune_columns(outcome.state, particles))
    subject = f"{grid.format_configurations([configuration])}, in two windows of {batch.window:,} turns"
    caption = f"The tune diffusion of {subject}. Blue is regular, and red is chaotic."
    report.add_plot("diffusion", caption, plot_diffusion, table, da, lowest, f"Tune diffusion of {subject}")
    if (table["tune_x"] + table["tune_y"]).notna().any():
        caption = f"The tunes of {subject}, with the resonances m·Qx + n·Qy = p, labelled (m, n)."
        title, working_point = f"Frequency map of {subject}", np.array(batch.working_point)
        report.add_plot("frequency_map", caption, plot_tune_plane, table, working_point, title)
