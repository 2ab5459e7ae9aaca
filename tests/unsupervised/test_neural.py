import numpy as np
import pytest

from dacli.unsupervised.neural import Perceptron, TrainingOptions, fit_perceptron, train_networks


def sample_wave(rows, rng):
    inputs = rng.uniform(-1, 1, (rows, 2))
    return inputs, np.sin(3 * inputs[:, :1]) * inputs[:, 1:]


@pytest.mark.parametrize("loss", ["squared", "absolute", "median"])
def test_every_loss_learns_a_nonlinear_function_in_any_units(loss):
    rng = np.random.default_rng(0)
    training, validation, test = (
        (1e4 + 50 * x, 1e-6 * y) for x, y in (sample_wave(400, rng) for _ in range(3))
    )
    network, _ = fit_perceptron(
        training, validation, (24, 12), TrainingOptions(loss, 25, learning_rate=0.02), rng
    )
    assert np.median(np.abs(network(test[0]) - test[1])) < 0.2 * np.median(np.abs(test[1]))


def test_training_stops_early_and_keeps_the_weights_with_the_best_validation_loss():
    rng = np.random.default_rng(1)
    training, validation = ((rng.normal(size=(30, 5)), 3 * rng.normal(size=(30, 1))) for _ in range(2))
    network, curves = fit_perceptron(training, validation, (20,), TrainingOptions(patience=4), rng)
    losses = curves["validation"]
    assert len(losses) == losses.argmin() + 5
    assert losses[0] == pytest.approx(np.mean(validation[1] ** 2))
    assert np.mean((network(validation[0]) - validation[1]) ** 2) == pytest.approx(losses.min())


def test_an_untrained_network_is_its_shortcut():
    rng = np.random.default_rng(2)
    shortcut, inputs = rng.normal(size=(3, 2)), rng.normal(size=(5, 3))
    np.testing.assert_array_equal(Perceptron.initialize([3, 8, 2], rng, shortcut)(inputs), inputs @ shortcut)


def test_training_is_reproducible_and_the_network_round_trips_through_arrays():
    def train_network():
        rng = np.random.default_rng(3)
        initial = Perceptron.initialize([2, 6, 1], rng, shortcut=np.ones((2, 1)))
        return train_networks(
            [initial], sample_wave(300, rng), sample_wave(50, rng), TrainingOptions(epochs=2), rng
        )[0][0]

    inputs = np.eye(2)
    np.testing.assert_array_equal(
        Perceptron.from_arrays(train_network().to_arrays())(inputs), train_network()(inputs)
    )
