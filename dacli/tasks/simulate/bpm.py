"""`task: simulate-bpm`: simulate the turn-by-turn readings of a kick, with known faults."""

from collections import Counter

import pandas as pd

from dacli.readers.bpm.acquisitions import encode_lhc_sdds
from dacli.readers.bpm.lists import HEALTHY
from dacli.readers.bpm.tables import build_kick_table
from dacli.readers.bpm.twiss import format_twiss
from dacli.report.builder import Report
from dacli.runs.task import NoData, RunContext, Task, load_nothing
from dacli.simulate.monitors import SimulatedKick, simulate_kick
from dacli.tasks.bpm.evidence import plot_signals
from dacli.tasks.simulate.config import SimulateBpmConfig


def run_kick(config: SimulateBpmConfig, data: NoData, context: RunContext) -> SimulatedKick:
    return simulate_kick(config.simulation, config.random_state)


def build_kick_report(config: SimulateBpmConfig, simulation: SimulatedKick) -> Report:
    settings, kicks, file_name = config.simulation, simulation.kicks, f"bpm.{config.format}"
    rows, examples = [], {}
    for kick, faults in zip(kicks, simulation.faults, strict=True):
        for name, readings, fault in zip(kick.names, kick.readings, faults, strict=True):
            label = str(fault) or HEALTHY
            rows.append((kick.plane, name, label))
            examples[label] = f"{label}: {name} {kick.plane}", readings
    labels = pd.DataFrame(rows, columns=["plane", "bpm", "label"])
    fault_count = int((labels["label"] != HEALTHY).sum())
    size = f"{settings.monitors:,} monitors over {settings.turns:,} turns"
    command = f"dacli anomalies {file_name} --optics twiss.tfs --labels labels.csv"
    report = Report(f"Simulated {size}, with {fault_count} faulty channels.")
    report.add_verdict(f"Next, in its directory: {command}")
    report.add_metrics(monitors=settings.monitors, turns=settings.turns, faulty=fault_count)
    counts = pd.DataFrame(Counter(labels["label"]).most_common(), columns=["label", "channels"])
    report.add_table("Channels", counts)
    title = "One simulated channel of each kind"
    report.add_plot("examples", f"{title}, over all turns.", plot_signals, title, list(examples.values()))
    # Rounding to a nanometre, which is below any monitor's noise, keeps the table small.
    content = encode_lhc_sdds(*kicks) if config.format == "sdds" else build_kick_table(kicks).round(6)
    report.add_file(file_name, content)
    report.add_file("labels.csv", labels)
    report.add_file("twiss.tfs", format_twiss(simulation.optics))
    return report


TASK = Task(load_nothing, run_kick, build_kick_report)
