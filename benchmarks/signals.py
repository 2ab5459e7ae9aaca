"""Early warning: departures in simulated machine signals, false alarms, SKAB's scores, and CPU time.

    python -m benchmarks.signals [faults] [healthy] [skab] [speed] [example]

`skab` needs DACLI_REFERENCE_DATA. `example` writes the shipped data set `signals` again.
"""

import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import dacli
from dacli.esn import ESNRegressor
from dacli.signals import tuning
from dacli.signals.detector import ResidualTests, SignalDetector

FAULTS = ("spike", "step", "drift", "noise", "frozen", "decoupled")
RELATED = ("bpm0", "forward")
TARGETS = (*RELATED, "white", "correlated", "periodic", "daily", "temperature", "quantised", "held", "gaps")
FAULT_ROWS, FALSE_ALARM_RATE = 300, 0.001
SEEDS = range(1000, 1008)
HEALTHY_SEEDS = range(2000, 2060)
"""None of the latter was used to choose a setting. The mean of rare false alarms needs many seeds."""


def simulate_machine(row_count, seed):
    """Return healthy signals of many kinds. The noise of each analogue one is 1."""
    rng, rows = np.random.default_rng(seed), np.arange(row_count)

    def draw_noise(memory=0.0):
        return lfilter([1], [1, -memory], rng.normal(size=row_count + 500))[500:]

    orbit, load = [3 * draw_noise(0.98), 5 * draw_noise(0.7)], 4 * draw_noise(0.9)
    signals = {f"bpm{index}": rng.normal(size=2) @ orbit + draw_noise() for index in range(6)}
    signals |= {name: load + draw_noise() for name in ("forward", "reflected", "cavity")}
    signals |= {
        "white": draw_noise(),
        "correlated": draw_noise(0.8),
        "periodic": 10 * np.sin(2 * np.pi * rows / rng.uniform(20, 120)) + draw_noise(),
        "temperature": lfilter([0.05], [1, -0.95], draw_noise(1.0)) + draw_noise(),
        "daily": 3 * np.sin(2 * np.pi * rows / 700 + rng.uniform(0, 6)) + draw_noise(),
        "quantised": 2 * np.round(draw_noise() / 2),
        "held": np.repeat(draw_noise(), 10)[:row_count],
        "gaps": np.where(rng.random(row_count) < 0.1, np.nan, draw_noise(0.5)),
        "top_up": -0.5 * (rows % 90) + draw_noise(),
        "losses": rng.poisson(0.5, row_count).astype(float),
        "vacuum": rng.lognormal(0, 0.5, row_count),
        "valve": (np.cumsum(rng.random(row_count) < 0.02) % 2).astype(float),
        "setpoint": np.full(row_count, 3.3),
    }
    return pd.DataFrame(signals)


def inject_fault(signal, fault, start, rng):
    """Return `signal` with a departure from row `start`, of about ten times the noise."""
    signal = signal.to_numpy(copy=True)
    rows = signal[start : start + FAULT_ROWS]
    match fault:
        case "spike":
            rows[0] += 12
        case "step":
            rows += 10
        case "drift":
            rows += np.linspace(0, 10, FAULT_ROWS)
        case "noise":
            rows += rng.normal(0, 4, FAULT_ROWS)
        case "frozen":
            rows[:] = np.nanmean(rows[:2])
        case "decoupled":  # The signal's own earlier values, joined without a jump.
            source = np.nanargmin(np.abs(signal[: start - FAULT_ROWS] - np.nanmean(rows[:2])))
            rows[:] = signal[source : source + FAULT_ROWS]
    return signal


@dataclass
class NetworkTests:
    """Stands in for the detector's tests of linear prediction errors, with those of an echo state network."""

    tests: ResidualTests
    errors: np.ndarray

    def update_scores(self, scores, linear_errors):
        self.tests.update_scores(scores, self.errors)


def fit_linear(reference):
    return SignalDetector.fit(reference, FALSE_ALARM_RATE).score_rows


def fit_network(reference):
    """Return the scoring function of a detector in which a network predicts each row from the last one."""
    detector = SignalDetector.fit(reference, FALSE_ALARM_RATE)

    def build_pairs(values):
        levels = (values - detector.means) / detector.scales
        targets = np.where(detector.is_drifting[:, None], np.diff(levels, prepend=np.nan), levels).T
        return np.nan_to_num(np.roll(targets, 1, axis=0)).clip(-1e3, 1e3), targets

    def fit_rows(rows):
        return ESNRegressor(100).fit(inputs[rows], np.nan_to_num(targets[rows]))

    inputs, targets = build_pairs(reference)
    rows, held_out = np.arange(len(inputs)), np.empty_like(targets)
    for fold in np.array_split(rows, tuning.FOLD_COUNT):
        held_out[fold] = (targets - fit_rows(np.delete(rows, fold)).predict(inputs))[fold]
    held_out[: tuning.MAX_ORDER] = np.nan
    probability = FALSE_ALARM_RATE / (len(reference) * tuning.FALSE_ALARM_ROWS)
    tests, network = ResidualTests.fit(held_out.T, probability), fit_rows(rows)

    def score_rows(values):
        new_inputs, new_targets = build_pairs(values)
        errors = new_targets - network.predict(new_inputs)
        errors[: tuning.MAX_ORDER] = np.nan
        return replace(detector, innovation_tests=NetworkTests(tests, errors.T)).score_rows(values)

    return score_rows


METHODS = {"linear": fit_linear, "network": fit_network}


def get_values(table):
    return np.ascontiguousarray(table.to_numpy().T)


def measure_faults():
    """Print how often the faulty signal has the most alarms, their delay, and those of other signals."""
    records, start = [], 100
    for seed in SEEDS:
        table, rng = simulate_machine(2500, seed), np.random.default_rng(seed)
        for method, fit in METHODS.items():
            score_rows = fit(get_values(table[:2000]))
            for fault in FAULTS:
                for name in RELATED if fault == "decoupled" else TARGETS:
                    faulty = table.assign(**{name: inject_fault(table[name], fault, 2000 + start, rng)})
                    alarms = score_rows(get_values(faulty[2000:]))[:, start:] >= 1
                    alarms = alarms[:, : 20 if fault == "spike" else FAULT_ROWS]
                    index, counts = table.columns.get_loc(name), alarms.sum(axis=1)
                    is_found = counts[index] > 0 and counts[index] == counts.max()
                    delay = alarms[index].argmax() if is_found else np.nan
                    records.append((method, fault, name, is_found, delay, counts.sum() - counts[index]))
    results = pd.DataFrame(records, columns=["method", "fault", "signal", "found", "delay", "other_rows"])
    columns = {"found": "mean", "delay": "median", "other_rows": "mean"}
    print(results.groupby(["method", "fault"]).agg(columns).round(2))
    print(results.query("method == 'linear' and not found").groupby(["fault", "signal"]).size())


def measure_healthy():
    """Print the fraction of flagged rows in twice as many healthy rows as the reference has."""
    for row_count in 200, 400, 1000, 2000:
        for method, fit in METHODS.items():
            tables = [get_values(simulate_machine(3 * row_count, seed)) for seed in HEALTHY_SEEDS]
            rates = [np.mean(fit(table[:, :row_count])(table[:, row_count:]).max(0) >= 1) for table in tables]
            print(f"{row_count} rows, {method}: mean {np.mean(rates):.2%}, median {np.median(rates):.2%}")


def measure_skab():
    """Print the pooled scores of the rows after the first 400, as the data set's authors compute them."""
    directory = Path(os.environ["DACLI_REFERENCE_DATA"]) / "signals/skab_valve1"
    tables = [pd.read_csv(directory / f"{index}.csv.gz", sep=";") for index in range(16)]
    labels = [table["anomaly"].to_numpy()[400:] > 0 for table in tables]
    linear = [dacli.anomalies(table[400:], reference=table[:400]).rows["anomalous"] for table in tables]
    arrays = [get_values(table.iloc[:, 1:-2]) for table in tables]
    network = [fit_network(values[:, :400])(values[:, 400:]).max(axis=0) >= 1 for values in arrays]
    for method, flags in ("linear", linear), ("network", network):
        for name, files in ("even", slice(0, 16, 2)), ("odd", slice(1, 16, 2)), ("all", slice(16)):
            flagged, truth = np.concatenate(flags[files]), np.concatenate(labels[files])
            f1 = 2 * np.sum(flagged & truth) / (flagged.sum() + truth.sum())
            print(f"{method}, {name} files: F1 {f1:.3f}, false alarms {flagged[~truth].mean():.1%}")


def measure_speed():
    """Print the CPU time of the Python function, with the first fifth of the rows as the reference."""
    for row_count, signal_count in (1000, 8), (1000, 8), (1_250_000, 8), (12_500, 500):
        rng = np.random.default_rng(0)
        sources = lfilter([1], [1, -0.9], rng.normal(size=(2 + signal_count // 50, row_count))).T
        table = pd.DataFrame(sources @ rng.normal(size=(sources.shape[1], signal_count))).add_prefix("s")
        table += rng.normal(size=table.shape)
        start = time.process_time()
        rows = dacli.anomalies(table[row_count // 5 :], reference=table[: row_count // 5]).rows
        seconds = time.process_time() - start
        print(f"{len(rows):,} rows × {signal_count}: {seconds:.2f} s, {rows['anomalous'].mean():.3%} flagged")


def write_example():
    names = ["forward", "reflected", "cavity", "temperature", "vacuum", "valve"]
    table, rng = simulate_machine(1500, 0)[names], np.random.default_rng(0)
    table["reflected"] = inject_fault(table["reflected"], "drift", 1000, rng)
    table.index = pd.date_range("2026-03-01 22:00", periods=len(table), freq="s", name="time")
    path = Path(dacli.__file__).parent / "examples/data/signals.csv.gz"
    table.round(2).to_csv(path, compression={"method": "gzip", "mtime": 0})


if __name__ == "__main__":
    cases = {"faults": measure_faults, "healthy": measure_healthy, "skab": measure_skab}
    cases |= {"speed": measure_speed}
    for case in sys.argv[1:] or cases:
        (cases | {"example": write_example})[case]()
