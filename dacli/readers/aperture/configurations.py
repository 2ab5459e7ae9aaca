"""Grouping of records into configurations: which labels are scan keys, and which rows have which seed."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dacli.aperture.study import format_point
from dacli.arrays import Arrays, Bools, Ints
from dacli.errors import InputError
from dacli.files import get_natural_sort_key
from dacli.formatting import format_list
from dacli.readers.aperture.records import (
    SCAN_KEY,
    Records,
    get_name_pattern,
    normalize_seed,
    strip_common_affixes,
)
from dacli.readers.cells import is_number, normalize_label, parse_number

_JOB_OR_RESULT_LABEL = re.compile(
    r"^(job|run|round|pass|final|log|turnmax)|((?<!optics)file|path|folder|index|time|turns?)$|^id$|lumi|pileup"
)
_MIN_BORDER_GAP = 3
"""Two borders differ if this many particles of each scan lie between them."""


class Overlap(IntEnum):
    """Whether most results occur twice in some rows, and whether the duplicates agree."""

    NONE = 0
    COPY = 1
    CONFLICT = 2


type OverlapTest = Callable[[Arrays], Overlap]


@dataclass(frozen=True, eq=False)
class Configuration:
    """The rows of one seed at one working point."""

    labels: dict[str, Any]
    """The scan keys, and then `seed`."""
    parts: list[tuple[Records, slice | Ints]]
    remarks: list[str] = field(default_factory=list)
    """Each becomes one note, with the names of all configurations that have it."""

    def __len__(self) -> int:
        return sum(len(range(len(t))[rows] if isinstance(rows, slice) else rows) for t, rows in self.parts)

    @property
    def seed(self) -> Any:
        return self.labels["seed"]

    @property
    def point(self) -> tuple[Any, ...]:
        return tuple(self.labels.values())[:-1]

    @property
    def name(self) -> str:
        point = format_point({key: value for key, value in self.labels.items() if key != "seed"})
        return f"{self.seed} at {point}" if point else str(self.seed)

    def collect_values(self) -> Arrays:
        """Concatenate the columns of all parts, with NaN where a part lacks a column."""
        parts = [{name: v[rows] for name, v in table.values.items()} for table, rows in self.parts]
        if len(parts) == 1:
            return parts[0]
        blanks = [np.full(len(next(iter(part.values()))), np.nan) for part in parts]
        return {
            name: np.concatenate([part.get(name, blank) for part, blank in zip(parts, blanks, strict=True)])
            for name in set[str]().union(*parts)
        }


def find_configurations(
    tables: Sequence[Records], by: Sequence[str], seeds: Any, get_overlap: OverlapTest, notes: list[str]
) -> list[Configuration]:
    """Return the configurations sorted by their labels, and append to `notes` on the scan keys.

    `by` are the requested scan keys, and `seeds` those to keep, or None for all.
    """
    axes = [_resolve_label(tables, key, "by") for key in by]
    if "seed" in axes:
        raise InputError("data.by takes scan keys, and `seed` is not one. Remove it.")
    known_keys, candidates = _find_key_candidates(tables, axes)
    extra_keys, tables = _resolve_duplicates(tables, known_keys, candidates, get_overlap)
    for key in candidates:
        keys = known_keys + extra_keys
        if "turns" in tables[0].values and key not in keys and _splits_machines(tables, keys, key):
            extra_keys.append(key)
    groups = _group_rows(tables, known_keys + extra_keys)
    keys = _drop_dependent_keys(pd.DataFrame([group.labels for group in groups], dtype=object), axes, notes)
    available = {group.seed for group in groups}
    if extra_keys and not axes and available == {"1"}:
        hint = f"For seeds, --set data.columns.seed={extra_keys[0]}."
        notes.append(f"Read as a scan over {format_list(keys)}. {hint}")
    names = available if seeds is None else set(map(normalize_seed, np.ravel(seeds)))
    if not (groups := [group for group in groups if group.seed in names]):
        raise _make_selection_error("seed", sorted(names), available)
    groups = [replace(group, labels={key: group.labels[key] for key in (*keys, "seed")}) for group in groups]
    return sorted(groups, key=lambda group: list(map(_get_sort_key, group.labels.values())))


def _get_sort_key(value: Any) -> tuple[Any, ...]:
    return (1, get_natural_sort_key(value), value) if isinstance(value, str) else (0, value)


def _make_selection_error(key: str, requested: Sequence[Any], available: Iterable[Any]) -> InputError:
    choices = format_list(sorted(available, key=get_natural_sort_key))
    return InputError(f"data.select: the data has no {key} {format_list(requested)}. Available: {choices}.")


def select_by_label(tables: Sequence[Records], name: str, value: Any) -> list[Records]:
    """Return the rows in which the label `name` equals `value`, or one of them if that is a list."""
    key = _resolve_label(tables, name, "select")
    requested = list(map(_normalize_value, np.ravel(value).tolist()))
    selected = []
    for table in tables:
        codes, values = _factorize_label(table, key)
        mask = np.broadcast_to(np.array([value in requested for value in values])[codes], len(table))
        if mask.any():
            selected.append(table.select_rows(mask))
    if not selected:
        raise _make_selection_error(name, requested, get_label_values(tables, key))
    return selected


def get_label_values(tables: Sequence[Records], key: str) -> set[Any]:
    """Return the distinct values of the label `key`, with None for rows that lack it."""
    labels = (_factorize_label(table, key) for table in tables)
    return {values[code] for codes, values in labels for code in pd.unique(np.ravel(codes))}


def _resolve_label(tables: Sequence[Records], name: str, option: str) -> str:
    """Return the label that matches `name`, the value of `data.<option>`, ignoring case and spacing."""
    labels = {normalize_label(label): label for table in tables for label in table.labels}
    if normalize_label(name) not in labels:
        varying_first = sorted(labels.values(), key=lambda label: len(get_label_values(tables, label)) == 1)
        raise InputError(f"data.{option}: the data has no '{name}'. It has {format_list(varying_first, 20)}.")
    return labels[normalize_label(name)]


@lru_cache(maxsize=4096, typed=True)
def _normalize_value(value: Any) -> Any:
    """Return a label's value for display and comparison, without rounding noise, even that of float32."""
    if pd.isna(value):
        return None
    text = str(int(value) if isinstance(value, bool | np.bool_) else value).strip()
    if not is_number(text, "."):
        return text
    number = parse_number(text, ".")
    if not number.is_integer():
        number = float(f"{number:.7g}") if abs(number) > 1e-14 else 0.0
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _factorize_label(table: Records, key: str) -> tuple[Any, list[Any]]:
    """Return each row's code, or the scalar 0 for a constant label, and the values that the codes index."""
    label = table.labels.get(key)
    normalize = normalize_seed if key == "seed" else _normalize_value
    if not isinstance(label, pd.Categorical):
        return 0, [None if label is None else normalize(label)]
    return label.codes, [*map(normalize, label.categories.tolist()), None]  # An empty cell has the code -1.


def _group_rows(tables: Sequence[Records], keys: Sequence[str]) -> list[Configuration]:
    """Group the rows of all `tables` by `keys` and the seed."""
    keys = [*keys, "seed"]
    groups = defaultdict(list)
    for table in tables:
        for values, rows in _split_table(table, keys):
            groups[values].append((table, rows))
    return [Configuration(dict(zip(keys, values, strict=True)), parts) for values, parts in groups.items()]


def _split_table(table: Records, keys: Sequence[str]) -> Iterator[tuple[tuple[Any, ...], slice | Ints]]:
    """Yield each combination of the values of `keys`, and its rows: a slice if they are contiguous."""
    labels = [_factorize_label(table, key) for key in keys]
    columns = [codes for codes, _ in labels if np.ndim(codes)]
    if not columns:
        yield tuple(values[0] for _, values in labels), slice(None)
        return
    is_shuffled = 100 * np.count_nonzero(_find_changes(columns)) > len(table)
    order = np.lexsort(columns).astype(np.int32) if is_shuffled else None
    sorted_columns = columns if order is None else [codes[order] for codes in columns]
    starts = np.append(0, np.flatnonzero(_find_changes(sorted_columns)) + 1)
    for rows in map(slice, starts, [*starts[1:], None], strict=True):
        row = rows.start if order is None else order[rows.start]
        combination = tuple(values[codes[row] if np.ndim(codes) else 0] for codes, values in labels)
        yield combination, rows if order is None else order[rows]


def _find_changes(columns: Sequence[Ints]) -> Bools:
    return np.asarray(np.logical_or.reduce([codes[1:] != codes[:-1] for codes in columns]))


def _find_key_candidates(tables: Sequence[Records], axes: list[str]) -> tuple[list[str], list[str]]:
    """Return the labels that are scan keys by request or by name, and those that may be, likeliest first."""
    varying = {key: values for key, values in _find_varying_labels(tables).items() if key not in axes}
    named = [key for key in varying if SCAN_KEY.fullmatch(normalize_label(key))]
    named.sort(key=lambda key: (not normalize_label(key).startswith(("q", "tune")), normalize_label(key)))
    complete = [key for key, values in varying.items() if key not in named and None not in values]
    candidates = [key for key in complete if not _JOB_OR_RESULT_LABEL.search(normalize_label(key))]
    # A result has more distinct values, or more digits, than the settings that produced it.
    candidates.sort(key=lambda key: (len(varying[key]), max(len(str(value)) for value in varying[key])))
    return axes if not named or _are_measured_per_seed(tables, named) else axes + named, candidates


def _find_varying_labels(tables: Sequence[Records]) -> dict[str, set[Any]]:
    """Return the values of each label that varies, but not from row to row of one curve or scan."""
    row_count = sum(map(len, tables))
    is_single_turn = all("turn" in table.values and np.ptp(table.values["turn"]) == 0 for table in tables)
    max_count = row_count if is_single_turn else max(row_count // 2, 2)
    varying = {}
    for key in dict.fromkeys(key for table in tables for key in table.labels if key != "seed"):
        columns = [label for table in tables if isinstance(label := table.labels.get(key), pd.Categorical)]
        if is_single_turn or all(len(column.categories) <= max_count for column in columns):
            values = get_label_values(tables, key)
            if 1 < len(values - {None}) <= max_count:
                varying[key] = values
    return varying


def _are_measured_per_seed(tables: Sequence[Records], keys: Sequence[str]) -> bool:
    """Return whether each seed has its own values of `keys`, as with tunes that were measured and not set."""
    groups = _group_rows(tables, keys)
    points, seeds = {group.point for group in groups}, {group.seed for group in groups}
    has_many_digits = any(isinstance(v, float) and v != round(v, 3) for point in points for v in point)
    return has_many_digits and 2 < len(groups) == len(points) == len(seeds)


def _resolve_duplicates(
    tables: Sequence[Records], keys: list[str], candidates: list[str], get_overlap: OverlapTest
) -> tuple[list[str], Sequence[Records]]:
    """Return the fewest `candidates` that separate duplicate results, and `tables` with a seed in each."""

    def get_max_overlap(labelled: Sequence[Records], extra_keys: list[str], tolerance: Overlap) -> Overlap:
        overlap = Overlap.NONE
        for group in _group_rows(labelled, keys + extra_keys):
            if (overlap := max(overlap, get_overlap(group.collect_values()))) > tolerance:
                break
        return overlap

    def find_depth(tolerance: Overlap) -> int:
        overlaps = ((d, get_max_overlap(_assign_seeds(tables, [], d), candidates, tolerance)) for d in depths)
        return next(depth for depth, overlap in overlaps if overlap <= tolerance)

    seedless = [table.path.absolute() for table in tables if "seed" not in table.labels]
    if not candidates and len(seedless) < 2:
        return [], _assign_seeds(tables, keys, 0)
    # Seeds are distinguished by no part of the path, by the top directory, and so on down to the file name.
    root_depth = len(Path(os.path.commonpath(seedless or [Path.cwd()])).parts)
    depths = [0, *range(root_depth + 1, max((len(path.parts) for path in seedless), default=0) + 1)]
    best = get_max_overlap(_assign_seeds(tables, [], depths[-1]), candidates, Overlap.COPY)
    if best is Overlap.CONFLICT:
        return [], _assign_seeds(tables, keys, depths[-1])
    depth = find_depth(best)
    if depth and "turns" in tables[0].values and not _are_numbered_seeds(tables, depth):
        depth = find_depth(Overlap.COPY)  # Copied and cumulative files belong to the seed that they repeat.
        best = get_max_overlap(_assign_seeds(tables, [], depth), candidates, Overlap.COPY)
    labelled, required = _assign_seeds(tables, [], depth), list(candidates)
    for key in reversed(candidates):
        remaining = [other for other in required if other != key]
        separates_seeds = depth and _partitions_seeds(labelled, key)
        if not separates_seeds and get_max_overlap(labelled, remaining, best) <= best:
            required = remaining
    # A file of curves is always a whole seed, and never one job of it.
    return required, _assign_seeds(tables, keys + required, depths[-1] if "da" in tables[0].values else depth)


def _are_numbered_seeds(tables: Sequence[Records], depth: int) -> bool:
    """Return whether the first `depth` parts of the paths differ only in numbers, with equal row counts."""
    row_counts = Counter[Path]()
    for table in tables:
        if "seed" not in table.labels:
            row_counts[Path(*table.path.absolute().parts[:depth])] += len(table)
    return len({(get_name_pattern(path), count) for path, count in row_counts.items()}) == 1


def _splits_machines(tables: Sequence[Records], keys: list[str], key: str) -> bool:
    """Return whether `key` splits the particles of a configuration into scans with different borders."""
    groups = defaultdict(list)
    for group in _group_rows(tables, [key, *keys]):
        groups[*group.point[1:], group.seed].append(group)
    pairs = ((first, other) for first, *others in groups.values() for other in others)
    return any(_have_different_borders(*pair) for pair in pairs)


def _have_different_borders(*pair: Configuration) -> bool:
    """Return whether, on most common rays, one scan is stable where the other has lost all particles."""
    first, second = (configuration.collect_values() for configuration in pair)
    turn = min(np.fmax.reduce(values["turns"], initial=0) for values in (first, second))

    def group_by_ray(values: Arrays) -> dict[float, pd.DataFrame]:
        particles = pd.DataFrame({"r": values["amplitude"], "turns": values["turns"]}).dropna()
        return dict(iter(particles.groupby(pd.Series(values["angle"]).round(2))))

    def is_inside(inner: pd.DataFrame, outer: pd.DataFrame) -> bool:
        gap = inner["r"][inner["turns"] >= turn].max(), outer["r"][outer["turns"] < turn].min()
        counts = (ray["r"].between(*gap, inclusive="neither").sum() for ray in (inner, outer))
        return all(count >= _MIN_BORDER_GAP for count in counts)

    first_rays, second_rays = group_by_ray(first), group_by_ray(second)
    pairs = [(ray, second_rays[angle]) for angle, ray in first_rays.items() if angle in second_rays]
    return 2 * sum(is_inside(a, b) or is_inside(b, a) for a, b in pairs) > len(pairs)


def _partitions_seeds(tables: Sequence[Records], key: str) -> bool:
    """Return whether each seed has one value of `key`, with at least two seeds per value on average."""
    groups = _group_rows(tables, [key])
    return len(groups) == len({group.seed for group in groups}) >= 2 * len({group.point for group in groups})


def _assign_seeds(tables: Sequence[Records], keys: Sequence[str], depth: int) -> list[Records]:
    """Name each missing seed, per working point, from the first `depth` parts of its table's path."""
    prefixes = {t: Path(*t.path.absolute().parts[:depth]) for t in tables if "seed" not in t.labels}
    tables_by_point = defaultdict(list)
    for table in prefixes:
        tables_by_point[tuple(frozenset(get_label_values([table], key)) for key in keys)].append(table)
    labelled: dict[Records, Records] = {}
    for group in tables_by_point.values():
        paths = list(dict.fromkeys(prefixes[table] for table in group))
        default_seed = "1" if len(prefixes) == len(tables) else group[0].path.stem
        names = strip_common_affixes(paths) if len(paths) > 1 else [default_seed]
        seeds = dict(zip(paths, names, strict=True))
        labelled |= {t: replace(t, labels={**t.labels, "seed": seeds[prefixes[t]]}) for t in group}
    return [labelled.get(table, table) for table in tables]


def _get_working_points(labels: pd.DataFrame) -> pd.DataFrame:
    """Return the distinct rows of scan keys. Each key must be all text or all finite numbers."""
    points = labels.drop(columns="seed").drop_duplicates()
    for key, values in points.items():
        if values.hasnans:
            raise InputError(f"The scan key {key} is missing in some rows of the data. Fill it in.")
        non_numbers = [value for value in values if isinstance(value, str) or not np.isfinite(value)]
        if non_numbers and sum(isinstance(value, str) for value in non_numbers) < len(values):
            raise InputError(f"The scan key {key} has '{non_numbers[0]}' among numbers. Use one type for it.")
    return points.infer_objects()


def _drop_dependent_keys(labels: pd.DataFrame, by: Sequence[str], notes: list[str]) -> list[str]:
    """Return the scan keys without those that other keys determine, and name these in `notes`."""
    points = _get_working_points(labels)
    keys, dependents = list(points.columns), list[str]()
    for key in reversed([key for key in keys if key not in by]):
        others = [other for other in keys if other != key]
        ranks = points.rank(method="dense") if points[key].dtype.kind in "if" else points[[]]
        ranked = [other for other in others if other in ranks]
        correlated = [other for other in ranked if abs(ranks[key].corr(ranks[other])) > 1 - 1e-9]
        is_determined = others and not points.duplicated(list(by) or others).any()
        if correlated or (is_determined and (by or ranks.empty)):
            keys = others
            dependents.insert(0, f"{key} with {' and '.join(correlated[:1] or list(by) or others)}")
        elif by:
            raise InputError(
                f"The data also varies {key}, and working points cannot be mixed. Add it to --by, or select "
                f"one value, as in --set 'data.select={_format_selection({key: points[key].iloc[0]})}'."
            )
    if dependents:
        notes.append(f"Not axes, as they vary with another key: {format_list(dependents, 3)}.")
    return keys


def diagnose_conflict(
    problem: str,
    conflicting: Configuration,
    configurations: Sequence[Configuration],
    get_overlap: OverlapTest,
) -> InputError:
    """Return the error for contradictory rows: a list of studies, if directories or names separate them."""
    for names in _list_path_groupings(configurations):
        studies = (
            replace(group, parts=[part for part in group.parts if names[part[0].path] == name])
            for group in configurations
            for name in {names[table.path] for table, _ in group.parts}
        )
        choices = [{"path": name} for name in dict.fromkeys(names.values())]
        if len(choices) > 1 and all(get_overlap(s.collect_values()) < Overlap.CONFLICT for s in studies):
            return make_multiple_studies_error(choices)
    paths = format_list(list(dict.fromkeys(table.path for table, _ in conflicting.parts)), max_count=3)
    return InputError(
        f"Seed {conflicting.name} {problem}, in {paths}. Delete one of the two, or add a column with the "
        "`seed` or the setting that distinguishes them."
    )


def _list_path_groupings(configurations: Sequence[Configuration]) -> Iterator[dict[Path, str]]:
    """Yield maps from path to study name: by top directory, by path with the seed as *, and by path."""
    seeds = {table.path: group.seed for group in configurations for table, _ in group.parts}
    root = os.path.commonpath([path.absolute().parent for path in seeds])
    names = {p: p.absolute().relative_to(root).as_posix() for p in sorted(seeds, key=get_natural_sort_key)}
    if all("/" in name for name in names.values()):
        yield {path: name.partition("/")[0] for path, name in names.items()}
    yield {p: re.sub(rf"^(.*\D|)0*{re.escape(seeds[p])}(?!\d)", r"\1*", name) for p, name in names.items()}
    yield names


def make_multiple_studies_error(choices: Sequence[Mapping[str, str]]) -> InputError:
    selections = sorted(map(_format_selection, choices), key=get_natural_sort_key)
    return InputError(
        f"The data holds {len(selections)} studies, which cannot be mixed: {format_list(selections, 20)}. "
        f"Choose one with data.select, as in --set 'data.select={selections[0]}'."
    )


def _format_selection(choice: Mapping[str, object]) -> str:
    pairs = (f'{key}: "{v}"' if isinstance(v, str) else f"{key}: {v}" for key, v in choice.items())
    return "{" + ", ".join(pairs) + "}"
