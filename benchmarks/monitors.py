"""The accuracy of `dacli anomalies` on faulty monitors: python -m benchmarks.monitors"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import get_reference_directory, print_table
from dacli.bpm.diagnosis import Diagnosis, diagnose_planes
from dacli.bpm.faults import Fault
from dacli.bpm.kick import Kick
from dacli.bpm.optics import Optics
from dacli.bpm.preprocessing import group_by_bunch
from dacli.bpm.verdicts import apply_detector, pool_diagnoses
from dacli.readers.bpm.kicks import read_kicks
from dacli.readers.bpm.lists import HEALTHY, UNSURE, read_labels
from dacli.readers.bpm.twiss import read_optics
from dacli.simulate.monitors import CHANNEL_FAULTS, FaultSeverity, inject_channel_fault, simulate_kick
from dacli.simulate.settings import KickSettings
from dacli.tasks.bpm.inputs import Labels
from dacli.unsupervised.settings import OUTLIER_METHODS, Detector

FULL_SIZE: dict[str, Any] = {"monitors": 520, "turns": 6600, "faults": 0.046, "tune_error": 1e-4}
SCENARIOS: dict[str, tuple[dict[str, Any], int]] = {
    "520 × 6600, driven": (FULL_SIZE, 5),
    "120 × 1024, driven": ({}, 10),
    "free kick that decays in 100 of 2000 turns": ({"decay": 100, "turns": 2000}, 10),
    "coupling of 0.6": ({"coupling": 0.6}, 10),
    "strong synchrotron sidebands": ({"synchrotron": 1.2, "synchrotron_tune": 0.02}, 10),
    "noise of 0.5%, decay, coupling, sidebands": ({"noise": 0.005, "decay": 300, "coupling": 0.3}, 10),
    "amplitude only twice the noise": ({"amplitude": 0.2}, 10),
    "40% of monitors faulty": ({"faults": 0.4}, 10),
    "7% of monitors misinstalled": ({"misinstalled": 0.07}, 10),
    "64 turns": ({"turns": 64}, 10),
    "16 monitors": ({"monitors": 16, "faults": 0.13}, 50),
    "8 monitors": ({"monitors": 8, "faults": 0.13}, 50),
}
OTHER_KICKS = ("lhc_2022_ascii", "psb", "sps", "sps_slow_line", "superkekb_no_kick")
FIRST_STATE = 10000


def diagnose_kicks(kicks: Sequence[Kick], optics: Optics | None = None) -> list[Diagnosis]:
    return [diagnosis for planes in group_by_bunch(kicks) for diagnosis in diagnose_planes(planes, optics)]


def count_simulated_errors(scenario: dict[str, Any], kick_count: int) -> list[int]:
    """Count the faults, those missed, those misclassified, and false flags with and without faults."""
    counts: Counter[str] = Counter()
    for state in range(FIRST_STATE, FIRST_STATE + kick_count):
        for condition, settings in (("with faults", scenario), ("fault-free", scenario | {"faults": 0})):
            simulated = simulate_kick(KickSettings(**settings), state)
            diagnoses = diagnose_planes(simulated.kicks, simulated.optics)
            for diagnosis, true_faults in zip(diagnoses, simulated.faults, strict=True):
                for expected, fault in zip(true_faults, diagnosis.faults, strict=True):
                    counts["faults"] += bool(expected)
                    if fault and fault != expected:
                        counts["misclassified" if expected else condition] += 1
                    elif expected and not fault:
                        counts["missed"] += 1
    return [counts[key] for key in ("faults", "missed", "misclassified", "with faults", "fault-free")]


def evaluate_injected_faults(
    kicks: Sequence[Kick], labels: Sequence[Sequence[str]], optics: Optics
) -> Iterator[tuple]:
    """Inject two faults of each kind at a time into channels labelled healthy, and count the detections."""
    rng = np.random.default_rng(FIRST_STATE)
    severity = FaultSeverity(noise=0.1, spike=2.0, tune_error=1e-3, live_turns=248)
    outcomes: list[tuple[str, Fault | None]] = []
    for kick, kick_labels in [*zip(kicks, labels, strict=True)] * 10:
        healthy = rng.permutation(np.flatnonzero(np.array(kick_labels) == HEALTHY))
        faults = dict(zip(healthy[: 2 * len(CHANNEL_FAULTS)], cycle(CHANNEL_FAULTS)))
        readings = kick.readings[:, 1:-1].copy()
        for row, fault in faults.items():
            readings[row] = inject_channel_fault(kick.readings[row], fault, severity, rng)
        detected = diagnose_kicks([replace(kick, readings=readings)], optics)[0].faults
        outcomes += [(faults.get(row, HEALTHY), detected[row]) for row in healthy]
    for kind in (*CHANNEL_FAULTS, "all faults", HEALTHY):
        pairs = [
            pair for pair in outcomes if pair[0] == kind or (kind == "all faults" and pair[0] != HEALTHY)
        ]
        flagged_count = sum(bool(fault) for _, fault in pairs)
        yield kind, len(pairs), flagged_count, sum(expected == fault for expected, fault in pairs)


def list_disagreements(diagnoses: Sequence[Diagnosis], labels: Sequence[Sequence[str]]) -> Iterator[tuple]:
    for diagnosis, kick_labels in zip(diagnoses, labels, strict=True):
        for name, label, reason, detail in zip(
            diagnosis.kick.names, kick_labels, diagnosis.reasons, diagnosis.details, strict=True
        ):
            if label != UNSURE and bool(reason) != (label != HEALTHY):
                yield diagnosis.kick.file[27:35], diagnosis.kick.plane, name, label, reason or HEALTHY, detail


def report_measured_kicks(directory: Path) -> None:
    kicks = [kick for path in sorted((directory / "lhc_2024").iterdir()) for kick in read_kicks(path)]
    labels = read_labels(directory / "lhc_2024_labels.csv", kicks)
    optics = read_optics(directory / "lhc_b1_injection.twiss.dat")
    diagnoses = diagnose_kicks(kicks)
    runs: dict[str, list[Diagnosis]] = {
        method: [apply_detector(d, Detector(method=method)) for d in diagnoses] for method in OUTLIER_METHODS
    }
    runs["auto, with optics"] = diagnose_kicks(kicks, optics)
    for name, transform in {
        "in metres": lambda x: x / 1000,
        "rounded to 0.01 mm": lambda x: x.round(2),
    }.items():
        runs[f"auto, {name}"] = diagnose_kicks(
            [replace(kick, readings=transform(kick.readings)) for kick in kicks]
        )
    flags = {name: np.concatenate([d.faulty for d in run]) for name, run in runs.items()}
    rows = [(name, *Labels(chain(*labels)).count_errors(mask).values()) for name, mask in flags.items()]
    recorded = pd.read_csv(directory / "lhc_2024_labels.csv")
    omc3_errors = Labels(recorded["label"]).count_errors(recorded["omc3_flags"].to_numpy())
    rows.append(("omc3 0.29", *omc3_errors.values()))
    print_table(
        "Three LHC kicks: 104 faulty and 3044 healthy channels", ["method", "missed", "removed"], rows
    )
    header = ["kick", "plane", "monitor", "label", "verdict", "seen"]
    print_table(
        "Where `auto` with optics and the labels differ",
        header,
        list_disagreements(runs["auto, with optics"], labels),
    )
    header = ["injected", "channels", "flagged", "with that reason"]
    print_table("Faults injected into those kicks", header, evaluate_injected_faults(kicks, labels, optics))
    failures = pool_diagnoses(runs["auto, with optics"]).query("verdict != 'healthy' and failed == 0")
    header = ["bpm", "plane", "reasons", "score"]
    print_table("Found only by pooling the three kicks", header, failures[header].itertuples(index=False))
    others = diagnose_kicks([kick for name in OTHER_KICKS for kick in read_kicks(directory / f"{name}.sdds")])
    print_table(
        "Other measured files",
        ["file", "plane", "monitors", "tune", "flags"],
        map(summarize_diagnosis, others),
    )


def summarize_diagnosis(diagnosis: Diagnosis) -> tuple:
    counts = Counter(diagnosis.faults)
    flags = ", ".join(f"{counts[fault]} {fault}" for fault in Fault if counts[fault])
    tune = f"{diagnosis.tune:.4f}" if diagnosis.tune else "no oscillation"
    return diagnosis.kick.file, diagnosis.kick.plane, len(diagnosis.reasons), tune, flags


if __name__ == "__main__":
    print_table(
        "Simulated kicks, with optics",
        ["scene", "kicks", "faults", "missed", "other reason", "false flags", "false flags with no faults"],
        (
            (name, count, *count_simulated_errors(scenario, count))
            for name, (scenario, count) in SCENARIOS.items()
        ),
    )
    report_measured_kicks(get_reference_directory() / "bpm")
