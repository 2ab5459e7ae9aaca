"""The `modular` network built with other reservoir libraries, each by the fastest use of its public API.

As a script, `peers.py CURVES.npy TRIALS.json` scores a list of trials with reservoirpy. It imports nothing of
dacli, so that its timing includes none of dacli's imports.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

TRAINING_SEED_COUNT, OBSERVED_POINT_COUNT = 20, 100


@dataclass(frozen=True)
class Trial:
    units: int = 250
    leak: float = 0.25
    tanh_leak: float = 1.0
    spectral_radius: float = 0.35
    connectivity: float = 0.8
    ridge: float = 5.0
    random_state: int = 0

    @property
    def classic_parameters(self) -> tuple[float, float]:
        """The radius and ridge that give a network of one leak the same dynamics, with smaller states."""
        ratio = self.tanh_leak / self.leak
        return self.spectral_radius * ratio, self.ridge / ratio**2


def run_reservoirpy(trial: Trial, training: np.ndarray, observed: np.ndarray, step_count: int) -> np.ndarray:
    from reservoirpy.nodes import Reservoir, Ridge

    rng, shape = np.random.default_rng(trial.random_state), (trial.units, trial.units)
    radius, ridge = trial.classic_parameters
    dense = rng.uniform(-0.5, 0.5, shape) * (rng.random(shape) < trial.connectivity)
    reservoir = Reservoir(
        W=dense * radius / np.abs(np.linalg.eigvals(dense)).max(),
        Win=rng.uniform(-1, 1, (trial.units, 2)).sum(axis=1, keepdims=True),
        bias=rng.uniform(-1, 1, trial.units),
        lr=trial.leak,
    )
    reservoir.initialize(training[0])

    def run_from_zero(series: np.ndarray) -> np.ndarray:
        reservoir.reset()
        return reservoir.run(series)

    # Nodes called one by one are faster than a reservoirpy Model. The readout also sees the input.
    features = [np.hstack([series[:-1], run_from_zero(series[:-1])]) for series in training]
    readout = Ridge(ridge=ridge).fit(np.vstack(features), np.vstack(training[:, 1:]))
    forecasts = np.empty((len(observed), step_count, 1))
    for series, forecast in zip(observed, forecasts, strict=True):
        run_from_zero(series[:-1])
        value = series[-1]
        for step in range(step_count):
            value = forecast[step] = readout.step(np.concatenate([value, reservoir.step(value)]))
    return forecasts


def run_rclib(trial: Trial, training: np.ndarray, observed: np.ndarray, step_count: int) -> np.ndarray:
    from rclib import ESN, readouts, reservoirs

    radius, ridge = trial.classic_parameters
    model = ESN()
    model.add_reservoir(
        reservoirs.RandomSparse(
            trial.units, radius, trial.connectivity, trial.leak, include_bias=True, seed=trial.random_state
        )
    )
    model.set_readout(readouts.Ridge(ridge, include_bias=True))
    # rclib fits one series only, so the seeds are concatenated.
    model.fit(np.vstack(training[:, :-1]), np.vstack(training[:, 1:]))
    forecasts = []
    for series in observed:
        model.reset_reservoirs()
        forecasts.append(model.predict_generative(series, step_count))
    return np.array(forecasts)


def compute_mae(library: Callable[..., np.ndarray], trial: Trial, curves: np.ndarray) -> float:
    """Train on the first of `curves` (seeds, points), and score forecasts of the others."""
    training, test = np.split(curves[..., None], [TRAINING_SEED_COUNT])
    centre, scale = (training.max() + training.min()) / 2, np.ptp(training) / 2
    observed, truth = np.split((test - centre) / scale, [OBSERVED_POINT_COUNT], axis=1)
    forecasts = library(trial, (training - centre) / scale, observed, truth.shape[1])
    return float(scale * np.median(np.abs(forecasts - truth), axis=1).mean())


if __name__ == "__main__":
    samples = np.load(sys.argv[1])
    for values in json.loads(Path(sys.argv[2]).read_text(encoding="utf-8")):
        print(compute_mae(run_reservoirpy, Trial(**values), samples))
