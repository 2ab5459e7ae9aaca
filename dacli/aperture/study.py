"""A study in memory: the scans or curves of its seeds and working points."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dacli.aperture.curves import Curve
from dacli.aperture.definitions import Average, Quantity
from dacli.aperture.scan import Scan, fill_scan_gaps, stack_scans
from dacli.arrays import Bools, Floats, Ints
from dacli.errors import InputError
from dacli.files import get_natural_sort_key
from dacli.formatting import format_count, format_list

_MIN_ONSET_LOSSES = 10
"""This many losses within a factor of 2 in turns, with none before them, mark the start of the timing."""


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """A set of configurations, each one seed at one working point, with a particle scan or a DA curve."""

    labels: pd.DataFrame
    """One row per configuration: the scan keys, if any, and then `seed` as a string."""
    scans: tuple[Scan, ...] = ()
    curves: tuple[Curve, ...] = ()
    """Only for a study without particles. `estimation.estimate_curves` returns the curves of any study."""
    definition: str | None = None
    """The DA definition of `curves`: `mean`, `phase-space`, `minimum` or a file's term. None if unknown."""
    unit: str = "σ"
    name: str = "study"
    """Used in figure titles."""
    source: str = ""
    """The input format, such as "a survival table in 3 files"."""
    notes: tuple[str, ...] = ()
    """Warnings about missing, truncated or skipped input."""
    files: tuple[Path, ...] = ()
    turns_known: bool = True
    """False if the input does not record how many turns were tracked."""
    untracked: pd.DataFrame | None = None
    """The labels of further configurations that cannot be tracked, such as those with no stable orbit."""

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Study({self.name}: {self.description})"

    @property
    def description(self) -> str:
        """A one-sentence summary of the contents."""
        text = format_count(self.labels["seed"].nunique(), "seed") if self.has_seeds else "one lattice"
        if self.keys:
            text += f" at {format_count(len(self.points), 'working point')} ({', '.join(self.keys)})"
        if self.scans:
            text += f" with {format_count(max(len(scan.angle) for scan in self.scans), 'angle')}"
        if self.turns_known:
            text += f", tracked for up to {self.max_turn:,} turns"
        if self.source:
            text += f", from {self.source}"
        return f"{text}."

    @property
    def keys(self) -> list[str]:
        """The scan keys: the machine settings that the study varies."""
        return list(self.labels.columns.drop("seed"))

    @cached_property
    def has_seeds(self) -> bool:
        """Whether the study has several seeds, as opposed to one lattice."""
        return bool(self.labels["seed"].nunique() > 1)

    @cached_property
    def point_of_configuration(self) -> Ints:
        """The row of each configuration in `points`."""
        return _index_distinct_rows(self.labels[self.keys])

    @cached_property
    def points(self) -> pd.DataFrame:
        """One row per working point, with the values of the scan keys."""
        first_rows = np.unique(self.point_of_configuration, return_index=True)[1]
        return self.labels[self.keys].iloc[first_rows].reset_index(drop=True)

    @property
    def point_ranks(self) -> Floats:
        """The rank of each working point along each scan key, of shape (points, keys)."""
        return np.asarray(self.points.rank(method="dense").fillna(0), float)

    @cached_property
    def names(self) -> list[str]:
        """The name of each configuration: its seed, and its working point if the study has scan keys."""
        if not self.keys:
            return list(self.labels["seed"])
        point_names = [format_point(point) for point in self.points.to_dict("records")]
        pairs = zip(self.labels["seed"], self.point_of_configuration, strict=True)
        return [f"{seed} at {point_names[point]}" for seed, point in pairs]

    @cached_property
    def max_turn(self) -> int:
        """The last tracked turn of any configuration."""
        return max([scan.max_turn for scan in self.scans] or [curve.max_turn for curve in self.curves])

    @cached_property
    def tracked_turns(self) -> Ints:
        """The last tracked turn of each configuration. A DA that has fallen to 0 is known to `max_turn`."""
        scan_turns = [self.max_turn if scan.lost[:, 0].all() else scan.max_turn for scan in self.scans]
        return np.array(scan_turns or [curve.max_turn for curve in self.curves]).clip(min=1)

    @cached_property
    def first_timed_loss(self) -> int:
        """The first recorded loss turn if earlier losses are untimed and stored as turn 0; otherwise 0.

        Untimed losses show as a gap after turn 0 that ends abruptly. Rare losses begin one at a time.
        """
        if not any((scan.turns[scan.lost] == 0).any() for scan in self.scans):
            return 0
        turns = np.concatenate([scan.turns[scan.lost & (scan.turns > 0)] for scan in self.scans])
        first_turn = int(turns.min(initial=self.max_turn))
        return first_turn if np.sum(turns < 2 * first_turn) >= _MIN_ONSET_LOSSES else 0

    @cached_property
    def rays(self) -> Scan:
        """The rays of all configurations, concatenated."""
        return stack_scans(self.scans)

    @cached_property
    def configuration_of_ray(self) -> Ints:
        return np.arange(len(self)).repeat([len(scan.angle) for scan in self.scans])

    @cached_property
    def point_of_ray(self) -> Ints:
        return self.point_of_configuration[self.configuration_of_ray]

    def format_configurations(self, mask: ArrayLike) -> str:
        """Name the configurations that `mask` selects, such as "seeds 3, 7"."""
        if np.all(mask) and self.has_seeds and not self.keys:
            return "every seed"
        return format_configurations(self.labels[np.ravel(mask)], self.has_seeds)

    def format_working_point(self, index: int) -> str:
        return format_point(self.points.iloc[[index]].to_dict("records")[0])

    def get_quantity(self, average: Average = "mean") -> Quantity:
        """Return the DA that `average` yields. A study of curves yields its own `definition`."""
        return Quantity(average if self.scans else self.definition, self.unit)

    def particles(self) -> pd.DataFrame:
        """Return one row per particle: the labels, `angle` (degrees), `amplitude`, `turns` and `lost`."""
        if not self.scans:
            raise InputError(f"{self.name} contains DA curves, and no particles.")
        rows = self.configuration_of_ray.repeat(self.rays.exists.sum(axis=1))
        return self.labels.iloc[rows].reset_index(drop=True).assign(**self.rays.particles())

    def until(self, turn: int) -> Study:
        """Return the study as if tracking had stopped at `turn`."""
        scans = tuple(scan.until(turn) for scan in self.scans)
        return replace(self, scans=scans, curves=tuple(curve.until(turn) for curve in self.curves))

    def select(self, **criteria: Any) -> Study:
        """Return the configurations whose labels match, as in `select(seed=[1, 2], qx=62.31)`.

        Each keyword is `seed` or a scan key, with one value or a list. Numbers match to 7 significant digits.
        """
        mask = np.ones(len(self), bool)
        for key, values in criteria.items():
            column = self._get_label_column(key)
            if pd.api.types.is_numeric_dtype(column):
                requested = [format_label(float(value)) for value in np.ravel(values)]
                column = column.astype(float).map(format_label)
            else:
                requested = [str(value) for value in np.ravel(values)]
            mask &= column.isin(requested).to_numpy()
        if not mask.any():
            raise InputError(f"No configuration of {self.name} has {format_point(criteria)}.")
        return self.take(mask)

    def group(self, *keys: str) -> Iterator[tuple[dict[str, Any], Study]]:
        """Yield each distinct combination of the labels `keys` with its sub-study. Default: the scan keys."""
        columns = {key: self._get_label_column(key) for key in keys or self.keys}
        group_index = _index_distinct_rows(pd.DataFrame(columns, self.labels.index))
        for row in np.unique(group_index, return_index=True)[1]:
            values = {key: column.iloc[row] for key, column in columns.items()}
            yield values, self.take(group_index == group_index[row])

    def take(self, selection: Ints | Bools) -> Study:
        """Return the configurations that an index array or a mask selects."""
        rows = np.arange(len(self))[selection].tolist()
        return replace(
            self,
            labels=self.labels.iloc[rows].reset_index(drop=True),
            scans=tuple(self.scans[row] for row in rows) if self.scans else (),
            curves=tuple(self.curves[row] for row in rows) if self.curves else (),
        )

    def merge(self, *others: Study) -> Study:
        """Return the union with `others`. A longer run of a particle, or a longer curve, replaces a shorter.

        All studies must have the same kind of data, scan keys, unit and DA definition.
        """
        studies = [self, *others]
        _check_mergeable(studies)
        labels = pd.concat([study.labels for study in studies], ignore_index=True)
        groups = list(labels.groupby(_index_distinct_rows(labels)).indices.values())
        scans = [scan for study in studies for scan in study.scans]
        curves = [curve for study in studies for curve in study.curves]
        if scans:
            scans = fill_scan_gaps([reduce(Scan.merge, (scans[row] for row in rows)) for rows in groups])
        if curves:
            curves = [max((curves[row] for row in rows), key=lambda c: c.max_turn) for rows in groups]
        merged = replace(
            self,
            labels=labels.iloc[[rows[0] for rows in groups]].reset_index(drop=True),
            scans=tuple(scans),
            curves=tuple(curves),
            notes=tuple(dict.fromkeys(note for study in studies for note in study.notes)),
            files=tuple(dict.fromkeys(file for study in studies for file in study.files)),
        )
        label_rows = merged.labels.itertuples(index=False)
        sort_keys = [(*point, get_natural_sort_key(seed)) for *point, seed in label_rows]
        return merged.take(np.array(sorted(range(len(merged)), key=sort_keys.__getitem__)))

    def _get_label_column(self, key: str) -> pd.Series:
        if key not in self.labels:
            raise InputError(f"{self.name} has no label '{key}'. Labels: {format_list(list(self.labels))}.")
        return self.labels[key]


def format_seeds(names: Sequence[str], has_seeds: bool = True, max_count: int = 8) -> str:
    """Return text such as "seed 3" or "seeds 3, 7"; "the lattice" for a study without `has_seeds`."""
    noun = "seeds" if len(names) > 1 else "seed"
    return f"{noun} {format_list(names, max_count)}" if has_seeds else "the lattice"


def format_configurations(labels: pd.DataFrame, has_seeds: bool) -> str:
    """Return text such as "seeds 1, 2", "seed 1 at qx = 2.3" or "the lattice at qx = 2.3"."""
    if labels.shape[1] == 1:
        return format_seeds(list(labels["seed"]), has_seeds)
    point = labels.head(1).to_dict("records")[0]
    seed = format_seeds([point.pop("seed")], has_seeds)
    remainder = f" and {len(labels) - 1:,} more of the scan" if len(labels) > 1 else ""
    return f"{seed} at {format_point(point)}{remainder}"


def format_point(point: Mapping[Any, Any]) -> str:
    """Return text such as "qx = 62.31, qy = 60.32"."""
    return ", ".join(f"{key} = {format_label(value)}" for key, value in point.items())


def format_label(label: object) -> str:
    """Return the text by which a label is displayed and compared. Floats are rounded to 7 digits."""
    return f"{label:.7g}" if isinstance(label, float) else str(label)


def _check_mergeable(studies: Sequence[Study]) -> None:
    names = "the kind of data", "`keys`", "`unit`", "`definition`"
    rows = [("particles" if s.scans else "curves", sorted(s.keys), s.unit, s.definition) for s in studies]
    for name, first, *others in zip(names, *rows, strict=True):
        if different := [value for value in others if value != first]:
            raise InputError(f"Cannot merge studies: {name} differs ({first!r} and {different[0]!r}).")


def _index_distinct_rows(labels: pd.DataFrame) -> Ints:
    """Return each row's index among the distinct rows, in order of first appearance."""
    if not labels.shape[1]:
        return np.zeros(len(labels), int)
    return np.asarray(labels.map(format_label).groupby(list(labels), sort=False, dropna=False).ngroup())
