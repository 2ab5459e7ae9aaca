"""The batched engine against reference loops written from the equations, and against reservoirpy."""

import numpy as np
import pytest
from reservoirpy import nodes

from dacli.esn import training
from dacli.esn.network import fit_network
from dacli.esn.reservoir import draw_unscaled_weights
from dacli.esn.settings import LongShortSettings, MinimalSettings, ModularSettings

RANDOM_STATE = 3


class ReferenceNetwork:
    """One series and one step at a time, with a separate W_back and every short window recomputed."""

    def __init__(self, settings, training_series):
        self.settings = settings
        self.weights = {
            name: draw_unscaled_weights(RANDOM_STATE, name, units, settings.connectivity, 2)
            for name, (units, _) in settings.reservoir_specs.items()
        }
        features, targets = [], []
        for series in training_series:
            self.reset_states()
            features += [self.compute_features(u) for u in series[:-1]][settings.dropped_states :]
            targets += list(series[1 + settings.dropped_states :])
        x, y = np.transpose(features), np.transpose(targets)
        self.w_out = y @ x.T @ np.linalg.inv(x @ x.T + settings.ridge * np.eye(len(x)))

    def reset_states(self):
        self.inputs = []
        self.states = {name: np.zeros(units) for name, (units, _) in self.settings.reservoir_specs.items()}

    def update_state(self, name, x, u):
        s, w = self.settings, self.weights[name]
        activation = (
            s.bias_scaling * w.bias[0]
            + s.input_scaling * w.inputs.T @ u
            + s.spectral_radius * w.recurrent.T @ x
        )
        if s.teacher_forcing:
            activation = activation + s.input_scaling * w.feedback.T @ u
        return (1 - s.leak) * x + (s.tanh_leak or s.leak) * np.tanh(activation)

    def compute_features(self, u):
        s = self.settings
        self.inputs.append(u)
        for name, x in self.states.items():
            if name == "short":
                x = np.zeros_like(x)
                for past in self.inputs[-s.memory :]:
                    x = self.update_state(name, x, past)
            elif name == "regular" or (len(self.inputs) - 1) % s.long_every == 0:
                x = self.update_state(name, x, u)
            self.states[name] = x
        x = np.concatenate([s.reservoir_specs[name][1] * x for name, x in self.states.items()])
        if s.square_states:
            x[1::2] **= 2
        return np.concatenate([[1], *(np.append(u, x) ** power for power in range(1, s.degree + 1))])

    def generate(self, observed, length):
        self.reset_states()
        values = list(observed)
        for step in range(length - 1):
            output = self.w_out @ self.compute_features(values[step])
            if step + 1 == len(values):
                values.append(output)
        return np.array(values)


COMMON = {"units": 12, "scaler": "none", "precision": "double", "input_scaling": 0.4, "ridge": 0.1}
WEIGHTS = {"regular": 0.5, "short": 2, "long": 3}


@pytest.mark.parametrize(
    "settings",
    [
        MinimalSettings(**COMMON),
        ModularSettings(**COMMON),
        ModularSettings(**COMMON | {"ridge": 1e-4}, tanh_leak=0.6, bias_scaling=0.3, dropped_states=30),
        ModularSettings(**COMMON, degree=3, tanh_leak=0.25),
        LongShortSettings(**COMMON, memory=4),
        LongShortSettings(**COMMON, memory=1, weights={"regular": 0}),
        LongShortSettings(**COMMON, memory=5, long_every=3, short_units=7, long_units=5, weights=WEIGHTS),
        LongShortSettings(**COMMON, memory=3, tanh_leak=0.2, square_states=True, degree=2, weights=WEIGHTS),
    ],
)
def test_batched_engine_equals_the_reference_loop(settings, waves, monkeypatch):
    monkeypatch.setattr(training, "BLOCK_ROW_COUNT", 40)
    observed = [series[:length] for series, length in zip(waves, (1, 9, 20, 14), strict=False)]
    reference = ReferenceNetwork(settings, waves)
    generated = fit_network(settings, waves, RANDOM_STATE).generate(observed, 30)
    np.testing.assert_allclose(generated, [reference.generate(prefix, 30) for prefix in observed], atol=1e-6)


def test_engine_equals_reservoirpy_with_the_same_weights(waves):
    settings = MinimalSettings(units=20, leak=0.4, ridge=0.01, precision="double")
    network = fit_network(settings, waves)
    bias, inputs, recurrent = np.split(network.reservoirs[0].weights, [1, 3])
    reservoir = nodes.Reservoir(W=recurrent.T, Win=inputs.T, bias=bias[0], lr=settings.leak)
    reservoir.initialize(waves[0])

    def compute_features(series):
        reservoir.reset()
        return np.hstack([np.ones((len(series), 1)), series, reservoir.run(series)])

    readout = nodes.Ridge(ridge=settings.ridge, fit_bias=False)
    readout.fit([compute_features(series[:-1]) for series in waves], [series[1:] for series in waves])
    expected = waves[0][:10]
    for _ in range(20):
        expected = np.vstack([expected, readout.step(compute_features(expected)[-1])])
    np.testing.assert_allclose(network.generate([waves[0][:10]], 30)[0], expected, atol=1e-8)
