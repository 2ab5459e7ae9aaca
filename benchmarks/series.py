"""Mackey-Glass and Lorenz by their published protocols, and the time of one series against reservoirpy."""

from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import measure_call, print_table
from dacli.config.raw import RawConfig
from dacli.esn import reservoir
from dacli.esn import settings as esn_settings
from dacli.esn.settings import ModularSettings
from dacli.series.evaluation import count_valid_points
from dacli.series.model import SeriesModel, fit_series
from dacli.series.tuning import tune
from dacli.simulate.chaos import LORENZ_LYAPUNOV_TIME, LORENZ_SAMPLE_TIME, lorenz, mackey_glass

CONFIGS = Path(__file__).parent.parent / "configs"
RANDOM_STATES = range(5)  # The settings were chosen on reservoirs and trajectories 100 to 107.
TRIAL_COUNT = 20
SPEED_CASES = ((1000, 100, 1e-6), (3000, 250, 1e-6), (20_000, 250, 1e-6), (20_000, 250, 1e-10))

type Fit = Callable[[np.ndarray, int, int], SeriesModel]


def make_config_fit(name: str, **changes: object) -> Fit:
    settings = (
        RawConfig.from_spec(CONFIGS / f"series-{name}.yaml").validate().model.model_copy(update=changes)
    )
    return lambda training, horizon, random_state: fit_series(settings, training, random_state=random_state)


def make_tuned_fit(units: int) -> Fit:
    """Return the fit of a spec that sets only `units`."""

    def tune_and_fit(training: np.ndarray, horizon: int, random_state: int) -> SeriesModel:
        choice = tune(ModularSettings(units=units), training, horizon, horizon, random_state=random_state)
        return fit_series(choice.settings, training, choice.framing, random_state)

    return tune_and_fit


def compute_trial_errors(model: SeriesModel, test: np.ndarray, warm_up_count: int) -> np.ndarray:
    """Return errors (trials, free steps, columns) on disjoint segments, each driven from rest."""
    trials = np.split(test, TRIAL_COUNT)
    return np.array(
        [
            model.forecast(trial[:warm_up_count], len(trial) - warm_up_count) - trial[warm_up_count:]
            for trial in trials
        ]
    )


def measure_nrmse84(fit: Fit, random_state: int) -> float:
    training, test = np.split(mackey_glass(3000 + TRIAL_COUNT * 1084, random_state), [3000])
    errors = compute_trial_errors(fit(training, 84, random_state), test, warm_up_count=1000)
    return float(np.nan_to_num(np.sqrt(np.mean(errors[:, -1] ** 2)) / test.std(), nan=np.inf))


def measure_lyapunov_times(fit: Fit, random_state: int) -> float:
    training, test = np.split(lorenz(1000 + TRIAL_COUNT * 400, random_state), [1000])
    errors = compute_trial_errors(fit(training, 100, random_state), test, warm_up_count=100)
    relative = np.linalg.norm(errors, axis=2) / np.sqrt(np.mean(np.sum(test**2, axis=1)))
    return float(np.median(count_valid_points(relative))) * LORENZ_SAMPLE_TIME / LORENZ_LYAPUNOV_TIME


def generate_rows(measure: Callable[[Fit, int], float], fits: dict[str, Fit]) -> Iterator[list[object]]:
    for name, fit in fits.items():
        scores = [measure(fit, random_state) for random_state in RANDOM_STATES]
        yield [name, float(np.median(scores)), min(scores), max(scores)]


def measure_speed(point_count: int, units: int, ridge: float) -> list[object]:
    from reservoirpy.nodes import Reservoir, Ridge

    series, horizon = mackey_glass(point_count), point_count // 4
    settings = ModularSettings(units=units, leak=0.5, tanh_leak=None, spectral_radius=0.9, ridge=ridge)

    def run_reservoirpy(connectivity: float) -> None:
        model = Reservoir(units, lr=0.5, sr=0.9, rc_connectivity=connectivity, seed=0) >> Ridge(ridge=ridge)
        model.fit(series[:-1], series[1:])
        value = series[-1]
        for _ in range(horizon):
            value = model(value)

    dacli_seconds = measure_call(lambda: fit_series(settings, series).forecast(series, horizon))
    peer_seconds = [measure_call(lambda: run_reservoirpy(1.0)), measure_call(lambda: run_reservoirpy(0.1))]
    return [
        f"{point_count:,}",
        units,
        ridge,
        dacli_seconds,
        *peer_seconds,
        min(peer_seconds) / dacli_seconds,
        compute_error_ratio(settings, point_count),
    ]


def compute_error_ratio(settings: ModularSettings, point_count: int) -> str:
    """Return the error of 84-step forecasts relative to an unchunked run in double precision with QR."""
    training, test = np.split(mackey_glass(point_count + TRIAL_COUNT * 1084), [point_count])
    errors = compute_trial_errors(fit_series(settings, training), test, warm_up_count=1000)
    with (
        patch.object(reservoir, "MIN_CHUNK_COUNT", point_count),
        patch.object(esn_settings, "SMALL_RIDGE", np.inf),
    ):
        exact = compute_trial_errors(fit_series(settings, training), test, warm_up_count=1000)
    return f"{np.linalg.norm(errors) / np.linalg.norm(exact):.3f}"


def main() -> None:
    header = ["Settings", "Median", "Lowest", "Highest"]
    linear = {"degree": 1, "leak": 0.5, "input_scaling": 0.15, "bias_scaling": 0.4, "ridge": 1e-15}
    fits = {
        "`configs/series-mackey-glass.yaml`": make_config_fit("mackey-glass"),
        "Linear in the states": make_config_fit("mackey-glass", **linear),
        "Default, with `units: 400`": make_tuned_fit(400),
    }
    print_table("Mackey-Glass: NRMSE84 with 400 units", header, generate_rows(measure_nrmse84, fits))
    fits = {
        "`configs/series-lorenz.yaml`": make_config_fit("lorenz"),
        "Default, with `units: 500`": make_tuned_fit(500),
    }
    print_table(
        "Lorenz: valid Lyapunov times with 500 units", header, generate_rows(measure_lyapunov_times, fits)
    )
    print_table(
        "Seconds to build, fit and generate a quarter as many points again, on one core",
        [
            "Points",
            "Units",
            "Ridge",
            "dacli",
            "reservoirpy, dense",
            "10% sparse",
            "Times as fast",
            "Error ratio",
        ],
        (measure_speed(*size) for size in SPEED_CASES),
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
