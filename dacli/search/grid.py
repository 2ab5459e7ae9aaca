"""The `search` section of a config, expanded into trials and validation folds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from dacli.arrays import Ints
from dacli.config.base import Range, SearchSettings, Span, TaskConfig
from dacli.config.fields import dump_values, find_leaf_types, flatten_values
from dacli.errors import InputError
from dacli.formatting import format_suggestion
from dacli.limits import MAX_TRIALS

type Axis = Range | list[Any]
type Trial = tuple[Any, ...]
"""A value for each axis."""

_SPAN_DIGITS = 6


@dataclass(frozen=True)
class TrialList:
    axes: Mapping[str, Axis]
    trials: list[Trial]
    """By trial number."""
    planes: Sequence[tuple[dict[str, list[Any]], list[int]]] = ()
    """For a grid: each set of axes that vary together, and the numbers of their product's trials."""

    def get_settings(self, number: int) -> dict[str, Any]:
        """Return the values of the trial `number` by dotted key."""
        return dict(zip(self.axes, self.trials[number], strict=True))


def expand_grid(config: TaskConfig) -> TrialList:
    """Return the grid of `config`. A trial that lies in several planes appears once."""
    assert config.search
    axes = {key: expand_axis(config, key) for key in config.search.grid}
    planes = [tuple(dict.fromkeys(pair)) for pair in config.search.pairs or ()] or [tuple(axes)]
    if key := next((key for plane in planes for key in plane if key not in axes), None):
        suggestion = format_suggestion(key, axes)
        raise InputError(f"search.pairs names '{key}', which is not in search.grid. {suggestion}")
    trial_count = sum(math.prod(len(axes[key]) for key in plane) for plane in planes)
    if trial_count > MAX_TRIALS:
        raise InputError(
            f"The search has {trial_count:,} trials; the limit is {MAX_TRIALS:,}. "
            "Use fewer values, or search.pairs in place of the full grid."
        )
    # Outside its planes, an axis keeps the value that the config gives it.
    config_values = flatten_values(dump_values(config))
    defaults = {key: _make_hashable(config_values.get(key)) for key in axes}
    numbers: dict[Trial, int] = {}
    numbered_planes = []
    for plane in planes:
        choices = [values if key in plane else [defaults[key]] for key, values in axes.items()]
        plane_numbers = [numbers.setdefault(trial, len(numbers)) for trial in product(*choices)]
        varied_axes = {key: values for key, values in axes.items() if key in plane and len(values) > 1}
        numbered_planes.append((varied_axes, plane_numbers))
    return TrialList(axes, list(numbers), numbered_planes)


def expand_axis(config: TaskConfig, key: str) -> list[Any]:
    """Return the distinct values that the search of `config` gives the dotted `key`; of a range, its ends."""
    assert config.search
    if key in ("task", "scheduler") or key.startswith(("search", "cluster")):
        raise InputError(f"'{key}' cannot be a search axis.")
    values, is_integer = config.search.axes[key], int in find_leaf_types(type(config), key)
    if isinstance(values, Span):
        values = [round(x) if is_integer else float(f"{x:.{_SPAN_DIGITS}g}") for x in values.values]
    elif isinstance(values, Range):
        values = [int(end) if is_integer and end.is_integer() else end for end in (values.start, values.to)]
    if not values:
        raise InputError(f"The search axis '{key}' is an empty list. Give it values, or remove it.")
    return list(dict.fromkeys(map(_make_hashable, values)))


def is_numeric(values: Iterable[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _make_hashable(value: Any) -> Any:
    if isinstance(value, dict):
        raise InputError("A search axis takes plain values. Make an axis of each key inside the section.")
    return tuple(map(_make_hashable, value)) if isinstance(value, list) else value


def split_folds(search: SearchSettings, count: int, plural_noun: str) -> list[tuple[Ints, Ints]]:
    """Return (training, validation) indices over `count` items, which errors call `plural_noun`."""
    indices, shortage = np.arange(count), f"there are only {count} training {plural_noun}"
    if search.holdout is not None:
        if search.holdout >= count:
            raise InputError(f"search.holdout is {search.holdout}, but {shortage}.")
        return [(indices[: -search.holdout], indices[-search.holdout :])]
    if search.folds > count:
        raise InputError(f"search.folds is {search.folds}, but {shortage}.")
    return [(np.delete(indices, fold), fold) for fold in np.array_split(indices, search.folds)]
