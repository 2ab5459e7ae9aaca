"""Reservoirs: their random, untrained weights, and their states in open and closed loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np

from dacli.arrays import Floats, Ints
from dacli.esn.settings import LongShortSettings, NetworkSettings
from dacli.progress import open_progress_bar

RANDOM_STREAMS = ("regular", "short", "long", "noise", "readout")
SQUARING_COUNT = 22
POWER_ITERATION_COUNT = 300
STEPS_PER_PROGRESS_UPDATE = 100
SPARSE_ENTRY_COST, SPARSE_CALL_COST = 12, 60_000
"""The time of a sparse product, per nonzero entry and per call, in entries of a dense one."""
SLOW_FRACTION, MIN_LEAK_FACTOR = 0.1, 0.02
"""For `mixed_units`: the leaks of the first units rise geometrically from this factor to 1."""
STATIC_FRACTION, STATIC_BIAS_SCALING = 0.15, 1.5
"""For `mixed_units`: the last units have no recurrent weights, and an input scaling of 1 / √columns."""
MAX_CHUNK_STEPS = 1000
"""Long enough to wash out the initial state of a reservoir that retains 96% of its state per step."""
MIN_CHUNK_COUNT = 4
"""Fewer chunks are slower than one sequential run."""
MAX_CHUNK_VALUES = 8_000_000
"""The number of features in memory for all chunks together: 64 MB."""
CONVERGENCE_EPSILONS = 50
"""Two runs of a chunk have converged if their relative difference is within this many machine epsilons."""

type Predictor = Callable[[Floats], Floats]
"""Maps features (series, features) to next values (series, columns)."""
type NoiseSampler = Callable[[tuple[int, ...]], Floats]
"""Returns noise of the given shape, which is added inside the tanh."""


def create_rng(random_state: int, stream: str) -> np.random.Generator:
    """Return an independent generator for `stream`, so that changing one setting redraws nothing else."""
    return np.random.default_rng([random_state, RANDOM_STREAMS.index(stream)])


@dataclass(frozen=True, eq=False)
class UnscaledWeights:
    """Random weights before any setting scales them. Column i of each array feeds unit i."""

    bias: Floats
    inputs: Floats
    feedback: Floats
    recurrent: Floats
    """Normalised to a spectral radius of 1."""


@dataclass(frozen=True, eq=False)
class Reservoir:
    """x ← (1 − leak)·x + tanh_leak·tanh([1, u, x] @ weights)."""

    weights: Floats
    """Shape (1 + columns + units, units). Its dtype is that of the states."""
    leak: float | Floats
    """One value, or one per unit, as for `tanh_leak`."""
    tanh_leak: float | Floats
    memory: int | None = None
    """If set, each state starts from zero and sees only the last `memory` inputs."""
    update_period: int = 1

    @property
    def input_count(self) -> int:
        """The number of columns that the reservoir reads: the last ones of each step."""
        return len(self.weights) - len(self.weights.T) - 1

    @cached_property
    def sparse_weights(self) -> Any:
        """The transposed weights, if a sparse product is faster for a single series, or else None."""
        return None if (self.memory or 1) > 1 else _convert_to_sparse(self.weights.T)

    @classmethod
    def from_weights(cls, settings: NetworkSettings, name: str, weights: Floats) -> Self:
        factors = np.ones(weights.shape[1])
        slow_count = int(SLOW_FRACTION * len(factors)) if settings.mixed_units else 0
        factors[:slow_count] = np.geomspace(MIN_LEAK_FACTOR, 1, slow_count, endpoint=False)
        leaks = settings.leak * factors, (settings.tanh_leak or settings.leak) * factors
        if isinstance(settings, LongShortSettings) and name == "short":
            return cls(weights, *leaks, memory=settings.memory)
        if isinstance(settings, LongShortSettings) and name == "long":
            return cls(weights, *leaks, update_period=settings.long_every)
        return cls(weights, *leaks)


def _convert_to_sparse(matrix: Floats) -> Any:
    """Return `matrix` as a SciPy CSR array if that multiplies faster, or else None."""
    if SPARSE_ENTRY_COST * np.count_nonzero(matrix) + SPARSE_CALL_COST > matrix.size:
        return None
    from scipy.sparse import csr_array

    return csr_array(matrix)


def draw_unscaled_weights(
    random_state: int, name: str, unit_count: int, connectivity: float, column_count: int
) -> UnscaledWeights:
    bias_rng, *input_rngs, recurrent_rng = create_rng(random_state, name).spawn(4)
    inputs, feedback = (rng.uniform(-1, 1, (column_count, unit_count)) for rng in input_rngs)
    recurrent = _draw_recurrent_weights(recurrent_rng, unit_count, connectivity)
    return UnscaledWeights(bias_rng.uniform(-1, 1, (1, unit_count)), inputs, feedback, recurrent)


def _draw_recurrent_weights(rng: np.random.Generator, unit_count: int, connectivity: float) -> Floats:
    nonzero_count = max(1, round(connectivity * unit_count**2))
    for attempt in count():
        indices = rng.permutation(unit_count**2)[:nonzero_count]
        if attempt:
            indices[0] = 0  # A self-loop guarantees a cycle at any connectivity.
        weights = np.zeros((unit_count, unit_count))
        weights.flat[indices] = rng.uniform(-0.5, 0.5, nonzero_count)
        radius = compute_spectral_radius(weights)
        # With no cycle, or only weak ones, normalising the radius would make the weights huge.
        if radius >= 0.5 * np.abs(weights).max():
            break
    return weights / radius


def compute_spectral_radius(matrix: Floats) -> float:
    """Return the largest |eigenvalue| to six digits, as the limit of ‖Wⁿ‖^(1/n) by repeated squaring.

    At typical sizes this takes under half the time of a full eigendecomposition. Unlike Arnoldi iteration,
    it cannot converge to the wrong one of the many eigenvalues at the edge of a random matrix's spectrum.
    Squares of a sparse matrix are dense, so there the growth rate of a vector gives it to about 0.3%.
    """
    if (sparse := _convert_to_sparse(matrix)) is not None:
        vector, norms = np.ones(len(matrix)), np.empty(POWER_ITERATION_COUNT)
        for step in range(POWER_ITERATION_COUNT):
            vector = sparse @ vector
            norms[step] = np.linalg.norm(vector)
            vector /= norms[step] or 1
        return float(np.exp(np.log(norms[len(norms) // 3 :]).mean())) if norms.all() else 0.0
    power, radius = matrix.astype(np.float32), 1.0
    for squaring in range(SQUARING_COUNT):
        norm = float(np.linalg.norm(power))
        if norm == 0:
            return 0.0
        radius *= norm ** (0.5**squaring)
        power /= norm
        power = power @ power
    return radius


def build_reservoirs(
    settings: NetworkSettings,
    column_count: int,
    random_state: int,
    draw_weights: Callable[..., UnscaledWeights] = draw_unscaled_weights,
) -> tuple[Reservoir, ...]:
    """Return the reservoirs of `settings`. Pass a cached `draw_weights` to share draws between calls."""
    reservoirs = []
    for name, (unit_count, _) in settings.reservoir_specs.items():
        static_count = int(STATIC_FRACTION * unit_count) if settings.mixed_units else 0
        dynamic_count = unit_count - static_count
        unscaled = draw_weights(random_state, name, dynamic_count, settings.connectivity, column_count)
        # The previous output is the current input, so the feedback weights add to the input weights.
        inputs = unscaled.inputs + unscaled.feedback if settings.teacher_forcing else unscaled.inputs
        bias = settings.bias_scaling * unscaled.bias
        recurrent = settings.spectral_radius * unscaled.recurrent
        weights = np.vstack([bias, settings.input_scaling * inputs, recurrent])
        static = create_rng(random_state, name).uniform(-1, 1, (1 + column_count, static_count))
        static[0] *= STATIC_BIAS_SCALING
        static[1:] /= np.sqrt(column_count)
        weights = np.pad(weights, (0, static_count))
        weights[: len(static), dynamic_count:] = static
        reservoirs.append(Reservoir.from_weights(settings, name, weights.astype(settings.dtype)))
    return tuple(reservoirs)


class ReservoirState:
    """One reservoir's [1, u, x] for a batch of series, of shape (windows, series, 1 + columns + units).

    A short-term reservoir has one window for each of its last inputs, and resets one in every step.
    """

    def __init__(self, reservoir: Reservoir, values: Floats) -> None:
        self.reservoir, self.values = reservoir, values
        first_unit = 1 + reservoir.input_count
        rows = values.reshape(-1, values.shape[-1])
        self._rows = rows[0] if len(rows) == 1 else rows  # NumPy and SciPy have less overhead for vectors.
        self._inputs, self._units = values[..., 1:first_unit], self._rows[..., first_unit:]
        self._windows: list[Floats] = list(values)
        self._units_by_window = values[..., first_unit:]
        self._retention = np.array(1 - reservoir.leak, values.dtype)
        self._tanh_leak = np.array(reservoir.tanh_leak, values.dtype)

    @classmethod
    def create_zero(cls, reservoir: Reservoir, series_count: int) -> Self:
        shape = reservoir.memory or 1, series_count, len(reservoir.weights)
        values = np.zeros(shape, reservoir.weights.dtype)
        values[..., 0] = 1
        return cls(reservoir, values)

    def feed_inputs(
        self, inputs: Floats, step: int, sample_noise: NoiseSampler | None = None, sparse: Any = None
    ) -> Floats:
        """Advance by one step, and return a view of the oldest window. One row may use `sparse` weights."""
        reservoir, rows, units = self.reservoir, self._rows, self._units
        self._inputs[...] = inputs
        if reservoir.memory:
            self._units_by_window[step % reservoir.memory] = 0
        if step % reservoir.update_period == 0:
            activation = rows.dot(reservoir.weights) if sparse is None else sparse @ rows
            if sample_noise:
                activation += sample_noise(activation.shape)
            np.tanh(activation, activation)
            activation *= self._tanh_leak
            units *= self._retention
            units += activation
        return self._windows[(step + 1) % len(self._windows)]


class NetworkState:
    """The states of all reservoirs, for a batch of series that have each been fed `step` inputs."""

    def __init__(self, settings: NetworkSettings, reservoirs: Sequence[Reservoir], series_count: int) -> None:
        self.settings, self.reservoirs, self.step = settings, reservoirs, 0
        self._input_count = reservoirs[0].input_count
        self.feature_count = len(compute_feature_scales(settings, self._input_count))
        self.states = [ReservoirState.create_zero(reservoir, series_count) for reservoir in reservoirs]

    def select_series(self, indices: Ints) -> Self:
        """Return a copy with the series at `indices`, which may repeat."""
        batch = copy(self)
        batch.states = [ReservoirState(old.reservoir, old.values.take(indices, 1)) for old in self.states]
        return batch

    def feed_inputs(self, inputs: Floats, sample_noise: NoiseSampler | None = None) -> Floats:
        """Advance by `inputs` (series, columns), and return the features, valid until the next step."""
        inputs, step = inputs[:, -self._input_count :], self.step
        self.step += 1
        return self._join_features([state.feed_inputs(inputs, step, sample_noise) for state in self.states])

    def feed_series(self, inputs: Floats, sample_noise: NoiseSampler | None = None) -> Floats:
        """Advance a batch of one series by `inputs` (steps, columns), and return each step's features."""
        blocks = [np.empty((len(inputs), len(r.weights)), r.weights.dtype) for r in self.reservoirs]
        for state, block in zip(self.states, blocks, strict=True):
            sparse = state.reservoir.sparse_weights
            for index, row in enumerate(inputs[:, -self._input_count :].astype(block.dtype)):
                block[index] = state.feed_inputs(row, self.step + index, sample_noise, sparse)
        self.step += len(inputs)
        return self._join_features(blocks)

    def _join_features(self, blocks: Sequence[Floats]) -> Floats:
        first_unit, (features, *others) = 1 + self._input_count, blocks
        if others:
            features = np.hstack([features, *(other[:, first_unit:] for other in others)])
        return _expand_powers(self.settings, features, first_unit)


def _expand_powers(settings: NetworkSettings, features: Floats, first_unit: int) -> Floats:
    if settings.square_states:
        features = features.copy()
        features[:, first_unit + 1 :: 2] **= 2
    if settings.degree == 1:
        return features
    powers = [features[:, 1:]]
    for _ in range(1, settings.degree):
        powers.append(powers[-1] * powers[0])
    return np.hstack([features[:, :1], *powers])


def compute_feature_scales(settings: NetworkSettings, column_count: int) -> Floats:
    """Return the factor that `settings.weights` applies to each feature.

    The factors act on the readout only. Inside the recurrence they would multiply the spectral radius.
    """
    unit_scales = [np.full(unit_count, weight) for unit_count, weight in settings.reservoir_specs.values()]
    linear_scales = np.concatenate([np.ones(1 + column_count), *unit_scales])
    scales: Floats = _expand_powers(settings, linear_scales[None], 1 + column_count)[0]
    return scales


def iter_feature_blocks(
    state: NetworkState, inputs: Floats, targets: Floats, sample_noise: NoiseSampler | None = None
) -> Iterator[Floats]:
    """Advance `state` by `inputs` (steps, columns), and yield consecutive blocks of [features, targets]."""
    feature_count, can_chunk = state.feature_count, sample_noise is None
    width = feature_count + targets.shape[1]
    while len(inputs):
        block = np.empty((min(len(inputs), max(MAX_CHUNK_VALUES // width, 2 * width)), width))
        features, block[:, feature_count:] = block[:, :feature_count], targets[: len(block)]
        chunked_count = _run_chunks(state, inputs, features) if can_chunk else 0
        can_chunk = chunked_count > 0
        features[chunked_count:] = state.feed_series(inputs[chunked_count : len(block)], sample_noise)
        yield block
        inputs, targets = inputs[len(block) :], targets[len(block) :]


def _run_chunks(state: NetworkState, inputs: Floats, features: Floats) -> int:
    """Fill the first rows of `features`, advance `state` past them, and return their count, or 0 on failure.

    One dense matrix product is much faster than many vector products. All chunks but the first start
    from a wrong state, so each runs again from the final state of its predecessor until its two runs
    agree: from there on, the initial state has washed out.
    """
    reservoirs = state.reservoirs
    tolerance = CONVERGENCE_EPSILONS * np.finfo(reservoirs[0].weights.dtype).eps
    # Chunks must start in phase with every reservoir's updates and windows.
    period = math.lcm(*(reservoir.update_period * (reservoir.memory or 1) for reservoir in reservoirs))
    chunk_count = len(features) // max(MAX_CHUNK_STEPS, period)
    if chunk_count < MIN_CHUNK_COUNT or reservoirs[0].sparse_weights is not None:
        return 0
    length = len(features) // chunk_count // period * period
    step_count = chunk_count * length
    inputs, features = (rows[:step_count].reshape(chunk_count, length, -1) for rows in (inputs, features))

    first_run = state.select_series(np.zeros(chunk_count, int))
    for step in range(length):
        features[:, step] = first_run.feed_inputs(inputs[:, step])

    second_run = first_run.select_series(np.arange(chunk_count - 1))
    tolerance *= np.abs(features[:, -1]).max()
    for step in range(length):
        corrected = second_run.feed_inputs(inputs[1:, step])
        if step % 8 == 7 and np.abs(corrected - features[1:, step]).max() <= tolerance:
            state.states = first_run.select_series(np.array([chunk_count - 1])).states
            state.step += step_count
            return step_count
        features[1:, step] = corrected
    return 0


def pad_series(series: Sequence[Floats]) -> tuple[Floats, Ints]:
    """Return the series as one NaN-padded array of shape (steps, series, columns), and their lengths."""
    lengths = np.array([len(values) for values in series])
    padded = np.full((lengths.max(), len(series), series[0].shape[1]), np.nan)
    for index, values in enumerate(series):
        padded[: len(values), index] = values
    return padded, lengths


class ClosedLoop:
    """A batch of series, fed up to the first unknown value, NaN. Any number of readouts can continue it."""

    def __init__(
        self, settings: NetworkSettings, reservoirs: Sequence[Reservoir], observed: Sequence[Floats]
    ) -> None:
        self._observed, _ = pad_series(observed)
        is_known = np.logical_and.accumulate(~np.isnan(self._observed).any(axis=(1, 2)))
        self._state = NetworkState(settings, reservoirs, len(observed))
        with np.errstate(all="ignore"):
            for inputs in self._observed[: is_known.sum() - 1]:
                self._state.feed_inputs(inputs)

    def generate_series(self, predict: Predictor, length: int, indices: Ints | None = None) -> Floats:
        """Continue the series at `indices`, which may repeat, to shape (series, length, columns).

        The outputs of `predict` fill the first columns. A series that diverges does not affect the others.
        """
        indices = np.arange(self._observed.shape[1]) if indices is None else indices
        state, observed = self._state.select_series(indices), self._observed[:length, indices]
        values = np.full((length, *observed.shape[1:]), np.nan)
        values[: len(observed)] = observed
        with np.errstate(all="ignore"), open_progress_bar("Generating", length - 1 - state.step) as advance:
            for step in range(state.step + 1, length):
                outputs = predict(state.feed_inputs(values[step - 1]))
                cells = values[step, :, : outputs.shape[1]]
                np.copyto(cells, outputs, where=np.isnan(cells))
                if step % STEPS_PER_PROGRESS_UPDATE == 0:
                    advance(STEPS_PER_PROGRESS_UPDATE)
        return values.swapaxes(0, 1)
