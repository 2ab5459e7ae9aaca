"""A small multilayer perceptron, for the echo state network's readout, the autoencoder and the surrogate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from types import ModuleType
from typing import Any, Literal, Self

import numpy as np
from numpy.random import Generator

from dacli.arrays import Arrays, Floats, compute_rms_scale
from dacli.progress import open_progress_bar
from dacli.serialization import ArraySerializable
from dacli.unsupervised.rows import split_indices

type Loss = Literal["median", "absolute", "squared"]
type Pairs = tuple[Floats, Floats]
"""Inputs and targets, one row per sample."""
type LearningCurves = dict[str, Floats]
"""The `training` and `validation` loss before the first epoch and after each."""

_STEPS_PER_EPOCH = 25
"""An epoch is this many random batches for any number of rows, which bounds the cost."""
_BATCH_ROWS = 128
_MAX_EVALUATION_ROWS = 2048
_VALIDATION_FRACTION = 0.15


@dataclass(frozen=True)
class Perceptron(ArraySerializable):
    """Hidden tanh layers and a linear output layer, plus an optional skip connection."""

    layers: Sequence[tuple[Floats, Floats]]
    """Weights (inputs, outputs) and biases (outputs,)."""
    shortcut: Floats | None = None
    """The weights of the skip connection, which are not trained."""

    @classmethod
    def initialize(cls, sizes: Sequence[int], rng: Generator, shortcut: Floats | None = None) -> Self:
        """Return a network with a zero output layer, so that it equals its skip connection, or zero."""
        layers = [
            (rng.normal(0, fan_in**-0.5, (fan_in, fan_out)), np.zeros(fan_out))
            for fan_in, fan_out in pairwise(sizes[:-1])
        ]
        return cls((*layers, (np.zeros((sizes[-2], sizes[-1])), np.zeros(sizes[-1]))), shortcut)

    def __call__(self, inputs: Floats, xp: ModuleType = np) -> Floats:
        """Return the outputs, one row per sample. `xp` is `numpy` or `autograd.numpy`."""
        values = inputs
        for weights, biases in self.layers[:-1]:
            values = xp.tanh(values @ weights + biases)
        weights, biases = self.layers[-1]
        outputs = values @ weights + biases
        return outputs if self.shortcut is None else outputs + inputs @ self.shortcut

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {} if self.shortcut is None else {"shortcut": self.shortcut}
        for index, (weights, biases) in enumerate(self.layers):
            arrays |= {f"weights{index}": weights, f"biases{index}": biases}
        return arrays | {"depth": np.array(len(self.layers))}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        layers = tuple((arrays[f"weights{i}"], arrays[f"biases{i}"]) for i in range(int(arrays["depth"])))
        return cls(layers, arrays.get("shortcut"))


@dataclass(frozen=True)
class TrainingOptions:
    loss: Loss = "squared"
    epochs: int = 200
    """The maximum number of epochs."""
    patience: int = 15
    """Stop after this many epochs without a lower validation loss."""
    learning_rate: float = 3e-3


def split_validation(inputs: Floats, targets: Floats, rng: Generator) -> tuple[Pairs, Pairs]:
    """Split pairs into a training set, and a validation set for early stopping."""
    training, validation = split_indices(len(inputs), _VALIDATION_FRACTION, rng)
    return (inputs[training], targets[training]), (inputs[validation], targets[validation])


def fit_perceptron(
    training: Pairs, validation: Pairs, hidden_sizes: Sequence[int], options: TrainingOptions, rng: Generator
) -> tuple[Perceptron, LearningCurves]:
    """Learn targets (rows, outputs) from inputs (rows, features), both in any units.

    The network starts as exactly zero, and stays so unless training lowers the validation loss. To improve
    on a linear solution, pass its residuals as the targets and add the two predictions.
    """
    inputs, targets = training
    mean, std = inputs.mean(axis=0), inputs.std(axis=0)
    std = np.where(std > 1e-12 * np.abs(mean), std, np.inf)  # Maps constant inputs to zero.
    target_scale = compute_rms_scale(targets)
    training, validation = (((x - mean) / std, y / target_scale) for x, y in (training, validation))
    initial = Perceptron.initialize([inputs.shape[1], *hidden_sizes, targets.shape[1]], rng)
    (network,), curves = train_networks([initial], training, validation, options, rng)
    layers = list(network.layers)
    weights, biases = layers[0]
    layers[0] = weights / std[:, None], biases - (mean / std) @ weights
    layers[-1] = layers[-1][0] * target_scale, layers[-1][1] * target_scale
    loss_scale = target_scale**2 if options.loss == "squared" else target_scale
    return Perceptron(tuple(layers)), {name: curve * loss_scale for name, curve in curves.items()}


def train_networks(
    networks: list[Perceptron], training: Pairs, validation: Pairs, options: TrainingOptions, rng: Generator
) -> tuple[list[Perceptron], LearningCurves]:
    """Train a chain of networks with Adam, and return them as of the epoch with the lowest validation loss.

    Inputs and targets should be of order one.
    """
    import autograd.numpy as anp
    from autograd import grad

    def compute_loss(parameters: Sequence[Floats], pairs: Pairs, xp: ModuleType) -> Any:
        values, targets = pairs
        for network in _replace_parameters(networks, parameters):
            values = network(values, xp)
        return _reduce_errors(values - targets, options.loss, xp)

    evaluation_sets = [_sample_pairs(pairs, _MAX_EVALUATION_ROWS, rng) for pairs in (training, validation)]
    # A flat list, because autograd spends longer on nested lists than on the arithmetic.
    best = parameters = [array for network in networks for layer in network.layers for array in layer]
    history = [[compute_loss(parameters, pairs, np) for pairs in evaluation_sets]]
    optimiser, learning_rate, best_epoch = _Adam(parameters), options.learning_rate, 0
    with open_progress_bar("Training", options.epochs) as advance:
        for epoch in range(1, options.epochs + 1):
            # The rate decays to zero over the last third of the epochs, which suppresses the batch noise.
            decay = min(1, 3 * (1 - (epoch - 1) / options.epochs))
            for _ in range(_STEPS_PER_EPOCH):
                batch = _sample_pairs(training, _BATCH_ROWS, rng)
                gradient = grad(compute_loss)(parameters, batch, anp)
                parameters = optimiser.update_parameters(gradient, learning_rate * decay)
            history.append([compute_loss(parameters, pairs, np) for pairs in evaluation_sets])
            advance(status=f"loss {history[-1][1]:.3g}")
            if history[-1][1] < history[best_epoch][1]:
                best, best_epoch = parameters, epoch
            elif epoch - best_epoch >= options.patience:
                break
            elif (epoch - best_epoch) % 5 == 0:
                learning_rate /= 2
    curves = dict(zip(("training", "validation"), np.transpose(history), strict=True))
    return _replace_parameters(networks, best), curves


def _replace_parameters(networks: Sequence[Perceptron], parameters: Sequence[Floats]) -> list[Perceptron]:
    arrays = iter(parameters)
    return [replace(net, layers=[(next(arrays), next(arrays)) for _ in net.layers]) for net in networks]


def _sample_pairs(pairs: Pairs, max_count: int, rng: Generator) -> Pairs:
    inputs, targets = pairs
    if len(inputs) <= max_count:
        return pairs
    rows = rng.choice(len(inputs), max_count, replace=False)
    return inputs[rows], targets[rows]


def _reduce_errors(errors: Floats, loss: Loss, xp: ModuleType) -> Any:
    """Return the loss of `errors`. With `autograd.numpy`, the median is a smooth estimate."""
    if loss == "squared":
        return xp.mean(errors * errors)
    if loss == "absolute":
        return xp.mean(xp.abs(errors))
    if xp is np:
        return np.median(np.abs(errors))
    # The median has a gradient in at most two rows. A mean weighted towards the middle ranks estimates it,
    # also ignores the largest errors, and has a gradient in most rows.
    weights = np.hanning(errors.size + 2)[1:-1]
    return xp.dot(xp.sort(xp.abs(xp.ravel(errors))), weights / weights.sum())


class _Adam:
    """The optimiser of Kingma and Ba."""

    def __init__(self, parameters: Sequence[Floats]) -> None:
        self.shapes = [array.shape for array in parameters]
        self.offsets = np.cumsum([array.size for array in parameters])[:-1]
        self.position = np.concatenate([array.ravel() for array in parameters])
        self.first_moment, self.second_moment = np.zeros_like(self.position), np.zeros_like(self.position)
        self.step_count = 0

    def update_parameters(self, gradients: Sequence[Floats], learning_rate: float) -> list[Floats]:
        gradient = np.concatenate([array.ravel() for array in gradients])
        self.step_count += 1
        self.first_moment += 0.1 * (gradient - self.first_moment)
        self.second_moment += 0.001 * (gradient * gradient - self.second_moment)
        rate = learning_rate * (1 - 0.999**self.step_count) ** 0.5 / (1 - 0.9**self.step_count)
        self.position = self.position - rate * self.first_moment / (np.sqrt(self.second_moment) + 1e-10)
        return list(map(np.ndarray.reshape, np.split(self.position, self.offsets), self.shapes, strict=True))
