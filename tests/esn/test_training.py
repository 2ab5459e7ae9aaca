import numpy as np
import pytest

from dacli.esn import reservoir
from dacli.esn.network import fit_network
from dacli.esn.reservoir import NetworkState, build_reservoirs
from dacli.esn.settings import LongShortSettings, ModularSettings

SERIES = np.random.default_rng(0).uniform(-1, 1, (1700, 2))
FAST_WASHOUT = {"units": 12, "leak": 0.6, "tanh_leak": None, "precision": "double", "dropped_states": 30}


@pytest.mark.parametrize(
    ("settings", "converges"),
    [
        (ModularSettings(**FAST_WASHOUT, degree=2), True),
        (LongShortSettings(**FAST_WASHOUT, memory=3, long_every=2), True),
        (ModularSettings(**FAST_WASHOUT | {"leak": 0.01}), False),
    ],
)
def test_chunks_equal_a_sequential_run_or_are_not_used(monkeypatch, settings, converges):
    reservoirs = build_reservoirs(settings, 2, 0)
    sequential_state, state = (NetworkState(settings, reservoirs, 1) for _ in range(2))
    expected = np.vstack([sequential_state.feed_inputs(row[None]).copy() for row in SERIES])
    run_chunks, chunked_counts = reservoir._run_chunks, []

    def record_chunks(*arguments):
        chunked_counts.append(run_chunks(*arguments))
        return chunked_counts[-1]

    monkeypatch.setattr(reservoir, "_run_chunks", record_chunks)
    monkeypatch.setattr(reservoir, "MAX_CHUNK_STEPS", 200)
    monkeypatch.setattr(reservoir, "MAX_CHUNK_VALUES", 830 * (state.feature_count + 2))
    rows = np.vstack(list(reservoir.iter_feature_blocks(state, SERIES, SERIES)))
    assert any(chunked_counts) == converges
    np.testing.assert_allclose(rows, np.hstack([expected, SERIES]), rtol=0, atol=1e-12)


# Two units cannot represent the logistic map, so there is something for the MLP to learn.
SMALL_NETWORK = {
    "units": 2,
    "leak": 1,
    "input_scaling": 0.1,
    "ridge": 0.01,
    "layers": (16, 4),
    "epochs": 25,
    "learning_rate": 0.01,
}


def iterate_logistic_map(start, length):
    values = [start]
    for _ in range(length - 1):
        values.append(3.9 * values[-1] * (1 - values[-1]))
    return np.array(values)[:, None]


def compute_one_step_error(network):
    series = iterate_logistic_map(0.123, 60)
    generated = network.generate([series[:step] for step in range(10, 59)], 60)
    return np.mean([abs(row[step] - series[step]) for step, row in enumerate(generated, 10)])


@pytest.mark.parametrize(
    ("loss", "series_count"), [("median", 8), ("absolute", 8), ("squared", 8), ("median", 1)]
)
def test_the_mlp_learns_what_ridge_cannot(loss, series_count):
    series = [
        iterate_logistic_map(start, 800 // series_count) for start in np.linspace(0.2, 0.7, series_count)
    ]
    ridge = fit_network(ModularSettings(**SMALL_NETWORK), series)
    mlp = fit_network(ModularSettings(**SMALL_NETWORK, readout="mlp", loss=loss), series)
    assert compute_one_step_error(mlp) < compute_one_step_error(ridge) / 2
    assert mlp.readout.learning_curves["validation"].min() < mlp.readout.learning_curves["validation"][0] / 2


def test_training_stops_after_patience_epochs_without_improvement():
    noise = list(np.random.default_rng(0).normal(size=(4, 100, 1)))
    network = fit_network(ModularSettings(units=20, readout="mlp", patience=3, learning_rate=0.01), noise)
    losses = network.readout.learning_curves["validation"]
    assert len(losses) == 1 + np.argmin(losses) + 3 < 10


def test_a_correction_that_worsens_the_closed_loop_is_dropped():
    """The median increment of a staircase is 0, so a single-step median loss gives a flat forecast."""
    stairs = list(-np.cumsum(np.random.default_rng(0).random((16, 300, 1)) < 0.3, axis=1, dtype=float))
    settings = ModularSettings(units=10, ridge=0.01, readout="mlp", epochs=8, learning_rate=0.01)
    network = fit_network(settings, stairs)
    losses = network.readout.learning_curves["validation"]
    assert losses.min() < losses[0] / 2
    assert network.readout.correction is None


def test_no_validation_data_keeps_the_ridge_readout():
    network = fit_network(ModularSettings(units=3, readout="mlp"), [np.array([[1.0], [2.0]])])
    assert network.readout.correction is None
