"""NARMA-10, and `ESNRegressor` against reservoirpy: `python -m benchmarks.narma [speed] [accuracy]`."""

import sys
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import dacli
from benchmarks.harness import print_table
from dacli.esn import ESNRegressor
from dacli.esn.regressor import CONNECTIONS_PER_UNIT
from dacli.simulate.chaos import narma10

SPEC = Path(__file__).parent.parent / "configs/series-narma.yaml"
RANDOM_STATES = range(10, 15)  # The defaults were chosen on inputs 0 to 3.
TRAIN_COUNT, TEST_COUNT = 4000, 1000
SPEED_CASES = ((100, 1000), (400, 4000), (1000, 8000))


def compute_nrmse(targets: np.ndarray, predictions: np.ndarray) -> float:
    return float(np.sqrt(np.mean((predictions - targets) ** 2) / np.var(targets)))


def measure_regressor(random_state: int) -> float:
    training, test = np.split(narma10(TRAIN_COUNT + TEST_COUNT, random_state), [TRAIN_COUNT])
    model = ESNRegressor(random_state=random_state).fit(training[:, :1], training[:, 1])
    return compute_nrmse(test[:, 1], model.predict(test[:, :1]))


def measure_spec(command: Callable[..., dacli.RunResult], random_state: int) -> float:
    overrides = {"data.start": random_state, "random_state": random_state}
    test = command(SPEC, overrides, jobs=1, quiet=True).forecasts[TRAIN_COUNT:]
    return compute_nrmse(test["y"].to_numpy(), test["y_forecast"].to_numpy())


def iter_accuracy_rows() -> Iterator[list[object]]:
    for name, measure in {
        "`ESNRegressor()`": measure_regressor,
        "`dacli train`": lambda random_state: measure_spec(dacli.train, random_state),
        "`dacli optimize`": lambda random_state: measure_spec(dacli.optimize, random_state),
    }.items():
        scores = [measure(random_state) for random_state in RANDOM_STATES]
        yield [name, float(np.median(scores)), min(scores), max(scores)]


def measure_milliseconds(function: Callable[[], object]) -> float:
    return 1e3 * min(timeit.repeat(function, timer=time.process_time, number=1, repeat=5))


def iter_speed_rows(units: int, row_count: int) -> Iterator[list[object]]:
    """Yield the times to build and fit, and to predict a quarter as many rows. Only dacli selects a ridge."""
    from reservoirpy.nodes import Reservoir, Ridge

    training, test = np.split(narma10(row_count * 5 // 4, 1), [row_count])
    (inputs, targets), test_inputs = np.hsplit(training, 2), test[:, :1]

    def fit_peer(connectivity: float) -> object:
        reservoir = Reservoir(units, sr=0.95, input_scaling=0.5, rc_connectivity=connectivity, seed=0)
        return (reservoir >> Ridge(1e-6)).fit(inputs, targets, warmup=100)

    def measure_pair(fit: Callable[[], object], method: str) -> np.ndarray:
        predict = getattr(fit(), method)
        return np.array([measure_milliseconds(fit), measure_milliseconds(lambda: predict(test_inputs))])

    times = measure_pair(lambda: ESNRegressor(units).fit(inputs, targets), "predict")
    default_times = measure_pair(lambda: fit_peer(0.1), "run")
    sparse_times = measure_pair(lambda: fit_peer(CONNECTIONS_PER_UNIT / units), "run")
    for step, *values in zip(("fit", "predict"), times, default_times, sparse_times, strict=True):
        ratios = [peer_time / values[0] for peer_time in values[1:]]
        yield [units, row_count, step, *(f"{value:.1f}" for value in (*values, *ratios))]


def main(parts: list[str]) -> None:
    if "speed" in parts:
        peers = ["reservoirpy, 10% connected", "As sparse as dacli"]
        print_table(
            "CPU milliseconds on one core",
            ["Units", "Rows", "Step", "dacli", *peers, "Ratio, 10%", "Ratio, as sparse"],
            (row for case in SPEED_CASES for row in iter_speed_rows(*case)),
        )
    if "accuracy" in parts:
        header = ["Model", "Median", "Lowest", "Highest"]
        print_table("NARMA-10: test NRMSE with 400 units", header, iter_accuracy_rows())


if __name__ == "__main__":
    with threadpool_limits(1):
        main(sys.argv[1:] or ["speed", "accuracy"])
