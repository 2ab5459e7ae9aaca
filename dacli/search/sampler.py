"""The space of `dacli optimize`, and the choice of its next trials by Optuna's ask and tell.

This module imports Optuna, so import it only where a search needs it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product
from typing import Any

import numpy as np
import optuna
from optuna.distributions import FloatDistribution, IntDistribution
from threadpoolctl import threadpool_limits

from dacli.arrays import Floats
from dacli.config.base import Range, TaskConfig
from dacli.errors import InputError
from dacli.search import tuning
from dacli.search.grid import Axis, Trial, expand_axis, is_numeric
from dacli.search.proposals import draw_points, iter_proposals

type Params = dict[str, Any]

_RESOLUTION_DIGITS = 4
"""A value is rounded to this many digits of its range's width, so that it is short enough to type."""


@dataclass(frozen=True)
class SearchSpace:
    axes: dict[str, Axis]
    """By dotted key. Choices that are all numbers are in ascending order."""
    distributions: dict[str, FloatDistribution | IntDistribution]
    """For `Study.ask`. A choice is drawn as its index."""

    @property
    def size(self) -> float:
        """The number of distinct trials."""
        return math.prod(d.high - d.low + 1 if d.step else math.inf for d in self.distributions.values())

    def decode_trial(self, params: Mapping[str, Any]) -> Trial:
        """Return the value of each axis for the `params` of an Optuna trial."""
        return tuple(
            _round_value(params[key], axis) if isinstance(axis, Range) else axis[params[key]]
            for key, axis in self.axes.items()
        )

    def to_params(self, point: Iterable[float]) -> Params:
        """Return the `params` at a `point` of the unit cube."""
        params = {}
        for (key, axis), fraction in zip(self.distributions.items(), point, strict=True):
            low, high = axis.low, axis.high
            value = min(high, low * (high / low) ** fraction if axis.log else low + (high - low) * fraction)
            params[key] = round(value) if axis.step else float(value)
        return params

    def to_point(self, params: Params) -> list[float]:
        """Invert `to_params`."""
        return [
            math.log(params[key] / axis.low, axis.high / axis.low)
            if axis.log
            else (params[key] - axis.low) / (axis.high - axis.low or 1)
            for key, axis in self.distributions.items()
        ]

    def snap_point(self, point: Iterable[float]) -> list[float]:
        """Return the nearest point that the space has."""
        return self.to_point(self.to_params(point))


def build_space(config: TaskConfig) -> SearchSpace:
    assert config.search
    space = SearchSpace({}, {})
    for key, axis in config.search.space.items():
        values = expand_axis(config, key)
        if not isinstance(axis, Range):
            axis = sorted(values) if is_numeric(values) else values
            space.distributions[key] = IntDistribution(0, len(values) - 1)
        elif axis.start >= axis.to:
            ends = f"{axis.start:g} and {axis.to:g}"
            raise InputError(f"search.space.{key}: `from` must be below `to`; got {ends}.")
        else:
            distribution_class = FloatDistribution if float in map(type, values) else IntDistribution
            space.distributions[key] = distribution_class(values[0], values[1], axis.log)
        space.axes[key] = axis
    return space


def _round_value(value: float, axis: Range) -> float:
    if isinstance(value, int):
        return value
    width = value * min(1, math.log(axis.to / axis.start)) if axis.log else axis.to - axis.start
    rounded = round(value, _RESOLUTION_DIGITS - 1 - math.floor(math.log10(width)))
    return float(min(max(rounded, axis.start), axis.to))


def sample_batches(
    space: SearchSpace,
    trial_count: int,
    random_state: int,
    get_loss: Callable[[int], float],
    initial_params: Sequence[Params] = (),
) -> Iterator[list[Trial]]:
    """Yield batches of distinct trials, until there are `trial_count` or the space has no other.

    Before each batch, `get_loss` is called with every trial number so far. It may revise a loss.
    """
    rng, seen = np.random.default_rng(random_state), dict[Trial, Params]()
    batch_size = max(tuning.MIN_BATCH_SIZE, trial_count // tuning.BATCH_COUNT)

    def add_new_trials(offers: Iterable[Params], count: int) -> None:
        for params in islice((offer for offer in offers if space.decode_trial(offer) not in seen), count):
            seen[space.decode_trial(params)] = params

    while size := min(batch_size, trial_count - (start := len(seen))):
        history, losses = list(seen.values()), np.array(list(map(get_loss, range(start))), float)
        with threadpool_limits(1):
            if start < tuning.RANDOM_TRIAL_COUNT:
                drawn = map(space.to_params, draw_points(size, len(space.axes), rng))
                add_new_trials(chain(initial_params, drawn), size)
            else:
                proposals = _iter_proposed_params(space, history, losses, start / trial_count, rng)
                add_new_trials(proposals, size - int(size * tuning.TPE_FRACTION))
            asked = chain(_ask_optuna(space, history, losses, 4 * size, rng), _iter_all_params(space))
            add_new_trials(asked, start + size - len(seen))
        if len(seen) == start:
            return
        yield list(seen)[start:]


def _iter_proposed_params(
    space: SearchSpace, history: list[Params], losses: Floats, progress: float, rng: np.random.Generator
) -> Iterator[Params]:
    finite = losses[np.isfinite(losses)]
    if len(history) < tuning.MAX_GAUSSIAN_PROCESS_TRIALS and len(set(finite)) > 1:
        points = np.array(list(map(space.to_point, history)))
        proposals = iter_proposals(points, np.fmin(losses, finite.max()), space.snap_point, progress, rng)
        yield from map(space.to_params, proposals)


def _ask_optuna(
    space: SearchSpace, history: list[Params], losses: Floats, count: int, rng: np.random.Generator
) -> Iterator[Params]:
    """Yield the proposals of TPE. Each batch has a new study, since a study cannot revise a loss."""
    verbosity, distributions = optuna.logging.get_verbosity(), space.distributions
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # Optuna logs a line for each new study.
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=int(rng.integers(2**32))))
    optuna.logging.set_verbosity(verbosity)
    for params, loss in zip(history, losses, strict=True):
        study.add_trial(optuna.create_trial(params=params, distributions={**distributions}, value=loss))
    for _ in range(count):
        yield study.ask({**distributions}).params


def _iter_all_params(space: SearchSpace) -> Iterator[Params]:
    """Yield every trial of a finite space, which alone repeats its proposals so often."""
    choices = [
        range(int(axis.low), int(axis.high) + 1) if axis.step else (axis.low, axis.high)
        for axis in space.distributions.values()
    ]
    return (dict(zip(space.axes, values, strict=True)) for values in product(*choices))
