"""Xsuite's conventions: particle states, study configuration files, and initial conditions saved apart."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from numpy.typing import NDArray

from dacli.arrays import Bools, Floats, Ints
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.limits import MAX_SPEC_BYTES, MAX_SPEC_VALUES
from dacli.readers.aperture.records import InputTable, Records, get_name_pattern, parse_path_labels

PARTICLE_FIELDS = (
    *("x", "y", "px", "py", "s", "zeta", "delta", "ptau", "pzeta", "rpp", "rvv", "ax", "ay", "chi", "weight"),
    *("p0c", "gamma0", "beta0", "q0", "mass0", "charge_ratio", "pdg_id", "t_sim", "time_s"),
    *("spin_x", "spin_y", "spin_z", "anomalous_magnetic_moment", "_rng_s1", "_rng_s2", "_rng_s3", "_rng_s4"),
    *("particle_id", "parent_particle_id", "at_element", "at_turn", "state", "start_tracking_at_element"),
    "reference_turns",
)
"""The keys of `Particles.to_dict`. They are final values, so none is a setting or an initial condition."""
_UNUSED_SLOT = -999_999_999
_UNTRACKED_FIELDS = {"at_turn": 0, "state": 1, "particle_id": _UNUSED_SLOT}
_TREE_DEPTH = 3
"""A study's tree has directories for the study, for each working point and for each job."""
_MIN_LOSS_CORRELATION = 0.5
"""The rank correlation of early loss with amplitude that confirms a pairing. A wrong one gives about 0."""
_CHANCE_CORRELATION = 3
"""For n particles, chance changes that correlation by less than this over √n."""


def read_settings(table: InputTable) -> dict[str, Any]:
    """Return the scalars of the configurations in `table`'s attrs, or else in the config.yaml files above it.

    A key that occurs more than once is prefixed with its parent's, as in qx_lhcb1.
    """
    trees = [tree for name, tree in table.frame.attrs.items() if str(name).startswith("configuration")]
    if not trees and table.files:
        files = [parent / "config.yaml" for parent in reversed(table.path.absolute().parents[:_TREE_DEPTH])]
        trees = [_read_yaml(file, file.stat().st_mtime_ns) for file in files if file.is_file()]
    leaves = {keys[-2:]: v for tree in trees for keys, v in islice(_iterate_leaves(tree), MAX_SPEC_VALUES)}
    counts = Counter(keys[-1] for keys in leaves if keys[-1] != "n_turns")
    settings = {"_".join(keys) if counts[keys[-1]] > 1 else keys[-1]: value for keys, value in leaves.items()}
    seed = settings.pop("par_myseed", None)
    if seed is not None and settings.get("enable_imperfections", True):
        settings["seed"] = seed
    return settings


@lru_cache(maxsize=64)
def _read_yaml(file: Path, _mtime_ns: int) -> object:
    with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        if file.stat().st_size <= MAX_SPEC_BYTES:
            return yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return None


def _iterate_leaves(tree: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(tree, dict) and len(keys) < 20:
        for key, subtree in tree.items():
            if key not in ("children", "generations"):  # tree_maker's settings of the subdirectories.
                yield from _iterate_leaves(subtree, (*keys, str(key)))
    elif keys and isinstance(tree, str | int | float):
        yield keys, tree


def apply_states(table: InputTable, records: Records) -> Records:
    """Add the settings, `turn_max` and `lost` to `records`. A particle is alive while its `state` is > 0."""
    states, settings, turns = _read_states(table), read_settings(table), records.values["turns"]
    is_alive = states > 0
    coordinates = table.frame.filter(["x", "y", "px", "py"]).select_dtypes("number").to_numpy(float)
    has_diverged = is_alive & (turns > 0) & ~np.isfinite(coordinates).all(axis=1)
    planned = settings.get("n_turns")
    turn_max = max(np.fmax.reduce(turns, initial=0), planned if isinstance(planned, int | float) else 0)
    is_untracked = (turns < 0) | (is_alive & (turns == 0))
    values = {"turn_max": np.broadcast_to(float(turn_max), len(turns)), **records.values}
    values["turns"] = np.where(has_diverged, 0, np.where(is_untracked, np.nan, turns))
    values["lost"] = np.where(np.isnan(states), np.nan, (~is_alive | has_diverged) & (turns >= 0))
    note = "Survivors with NaN coordinates were lost at an unknown turn, so earlier DAs are lower bounds."
    notes = (*records.notes, note) if has_diverged.any() else records.notes
    records = replace(records, values=values, labels=settings | dict(records.labels), notes=notes)
    return records.select_rows(states != _UNUSED_SLOT)


def match_initial_rows(table: InputTable, first: Floats, second: Floats, is_polar: bool) -> Ints | None:
    """Return the row of each particle's initial coordinates `first, second`, or None if the rows match.

    Tracking moves the survivors to the front, so `np.savez(..., **particles.to_dict(), x_norm=x, y_norm=y)`
    saves the particles in one order and their initial conditions in another.
    """
    if table.is_joined or not table.has_columns("particle_id"):
        return None
    ids, is_alive = _read_ids(table), _read_states(table) > 0
    size = len(pd.unique(ids))  # Several seeds may be concatenated, each with the same ids.
    if size < 2 or len(ids) % size or (np.diff(ids[:size]) > 0).all():
        return None
    if (np.diff(is_alive.reshape(-1, size).astype(int)) > 0).any():
        return None
    ranks = ids.reshape(-1, size).argsort().argsort()
    rows = (ranks + np.arange(0, len(ids), size)[:, None]).ravel()
    points = second * np.exp(1j * np.radians(first)) if is_polar else first + 1j * second
    # A grid is sorted only in its initial order. That decides a small job, whose correlation is noise.
    orders = points[:size], points[ranks[0].argsort()]
    is_sorted_by_row, is_sorted_by_id = map(_is_sorted, orders)
    if is_sorted_by_id and not is_sorted_by_row:
        return None
    # Xsuite fills the rows of lost particles from the end, and keeps the order of the other survivors.
    unmoved = ranks[0][is_alive[:size] & (ranks[0] < is_alive[:size].sum())]
    if is_sorted_by_row and not is_sorted_by_id and (np.diff(unmoved) > 0).all():
        return rows
    turns = pd.Series(table.read_numbers(table.find_column("turns", "at_turn", "turn"), signed=True)).rank()
    with np.errstate(all="ignore"):
        amplitude = (np.abs(points) / np.abs(points).max()).round(5)  # Equal amplitudes must tie in rank.
        by_row, by_id = (-turns.corr(pd.Series(r).rank()) for r in (amplitude, amplitude[rows]))
    # Survival falls with amplitude. If the amplitudes are sorted, the wrong pairing shows that too.
    steps_by_row, steps_by_id = map(_count_distinct_steps, orders)
    noise = _CHANCE_CORRELATION / np.sqrt(len(ids))
    is_better = by_id > by_row + max(_MIN_LOSS_CORRELATION / 2, noise) or 2 * steps_by_row < steps_by_id
    return rows if by_id > _MIN_LOSS_CORRELATION and is_better else None


def _is_sorted(points: NDArray[Any]) -> bool:
    """Return whether complex `points` ascend by x and y or by amplitude and angle, in either priority."""
    scaled = points / np.abs(points).max()
    pairs = np.round([(scaled.real, scaled.imag), (np.abs(scaled), np.angle(scaled))], 5)
    return any((np.diff(np.lexsort(keys)) > 0).all() for keys in (*pairs, *pairs[:, ::-1]))


def _count_distinct_steps(points: NDArray[Any]) -> int:
    """Count the distinct steps between consecutive complex `points`. A grid in its own order has few."""
    scale = np.abs(points).max()
    cartesian, polar = points / scale, np.abs(points) / scale + 1j * np.angle(points)
    return min(len(pd.unique(np.diff(z).round(3))) for z in (cartesian, polar))


class InitialConditions:
    """Tables of initial conditions, which are joined by `particle_id` to tables of final coordinates."""

    def __init__(self) -> None:
        self.coordinates: dict[InputTable, pd.DataFrame] = {}
        self._tables_below: dict[Path, list[InputTable]] = defaultdict(list)
        self._result_masks: dict[InputTable, Bools] = {}

    def add_table(self, table: InputTable, columns: Sequence[str]) -> None:
        self.coordinates[table] = table.frame[list(columns)]
        path = _normalize_path(table.path)
        for ancestor in (path, *path.parents):
            self._tables_below[ancestor].append(table)

    def join_to(self, final: InputTable) -> InputTable:
        """Return the table of `final` coordinates, with the columns of the nearest initial conditions."""
        id_column = final.find_column("particle_id")
        if id_column is None or not (tables := self._find_nearest(final)):
            raise InputError(
                f"{final.path} has only the final coordinates of its particles. Pass the initial conditions "
                "too: a table of `particle_id` with `amplitude, angle` or `x_norm, y_norm`. "
                "The manual's page on inputs has an example."
            )
        has_seeds = all(table.has_columns("seed") for table in tables)
        by_seed = has_seeds and final.has_columns("seed")
        initial = pd.concat(self.coordinates[t].set_axis(_get_join_keys(t, by_seed)) for t in tables)
        if has_seeds and not by_seed and initial.index.is_unique:
            seeds = pd.concat(table.frame[table.find_column("seed")] for table in tables)
            initial = initial.assign(seed=seeds.to_numpy()) if seeds.nunique() > 1 else initial
        initial = initial[~initial.reset_index().duplicated().to_numpy()]
        paths = format_list([table.path for table in tables], max_count=3)
        if not initial.index.is_unique:
            raise InputError(
                f"A particle_id of {final.path} has several initial conditions in {paths}. "
                "Save them in the same file or directory as the particles."
            )
        keys = _get_join_keys(final, by_seed)
        is_unmatched = ~keys.isin(initial.index) & (_read_ids(final) != _UNUSED_SLOT)
        final.reject_rows(id_column, is_unmatched, f"has no initial conditions in {paths}")
        for table in tables:
            has_result = _get_join_keys(table, by_seed).isin(keys)
            self._result_masks[table] = self._result_masks.get(table, False) | has_result
        frame = pd.concat([final.frame, initial.reindex(keys).set_axis(final.frame.index)], axis=1)
        frame.attrs = final.frame.attrs
        files = final.files + tuple(file for table in tables for file in table.files)
        return replace(final, frame=frame, files=files, is_joined=True)

    def add_untracked(self, joined: list[InputTable]) -> list[InputTable]:
        """Return the `joined` tables, with each initial condition without a result added to the nearest."""
        series = {t: (get_name_pattern(t.path), *frame) for t, frame in self.coordinates.items()}
        joined_series = {series[table] for table in self._result_masks}
        masks = {t: np.zeros(len(t.frame), bool) for t in series if series[t] in joined_series}
        masks |= self._result_masks
        untracked = {t: self.coordinates[t].loc[~mask] for t, mask in masks.items() if not mask.all()}
        if not untracked or not joined:
            return joined
        _check_unfiltered(joined)
        tracked = pd.concat(self.coordinates[t].loc[m].set_axis([0, 1], axis=1) for t, m in masks.items())
        tracked_points, joined = pd.MultiIndex.from_frame(tracked.drop_duplicates()), list(joined)
        for table, rows in untracked.items():
            # Gap filling adds the points that another seed tracked. One seed's points apply to no other.
            points = rows[~pd.MultiIndex.from_frame(rows).isin(tracked_points)]
            if points.empty or table.has_columns("seed") or "seed" in parse_path_labels(table.path):
                continue
            path = _normalize_path(table.path)
            index = int(np.argmax([len(os.path.commonpath([path, _normalize_path(t.path)])) for t in joined]))
            joined[index] = _append_untracked(joined[index], points)
        return joined

    def _find_nearest(self, final: InputTable) -> list[InputTable]:
        """Return the table that the job's settings name, or else those in the nearest directory above it.

        Of these, tables with the same numbers in their paths as `final` are preferred.
        """
        final_path = _normalize_path(final.path)
        file_names = (v for v in read_settings(final).values() if isinstance(v, str) and "." in v)
        paths = (_normalize_path(final_path.parent / name) for name in file_names)
        if named := [t for p in paths for t in self._tables_below.get(p, []) if _normalize_path(t.path) == p]:
            return named
        directory = next((p for p in final_path.parents if p in self._tables_below), final_path)

        def parse_path_numbers(table: InputTable) -> list[int]:
            relative_path = _normalize_path(table.path).relative_to(directory).with_suffix("")
            return list(map(int, re.findall(r"\d+", str(relative_path))))

        ids = _read_ids(final)
        ids = pd.unique(ids[ids >= 0])
        # A table without ids needs a row for each particle.
        tables = self._tables_below.get(directory, [])
        tables = [t for t in tables if t.has_columns("particle_id") or len(t.frame) == len(ids)]
        same_numbers = (table for table in tables if parse_path_numbers(table) == parse_path_numbers(final))
        return [table for table in same_numbers if np.isin(ids, _read_ids(table)).all()] or tables


def _append_untracked(table: InputTable, points: pd.DataFrame) -> InputTable:
    fields = {str(table.find_column(name)): value for name, value in _UNTRACKED_FIELDS.items()}
    rows = table.frame.iloc[[0] * len(points)].reset_index(drop=True)
    rows = rows.assign(**fields, **{str(name): points[name].to_numpy() for name in points})
    frame = pd.concat([table.frame, rows], ignore_index=True)
    frame.attrs = table.frame.attrs
    return replace(table, frame=frame)


def _check_unfiltered(finals: Sequence[InputTable]) -> None:
    """Reject results with only survivors or only losses, and irregular ids: these are not missing jobs."""
    outcomes = {bool(state > 0) for table in finals for state in pd.unique(_read_states(table))}
    for table in finals:
        if len(outcomes) == 1 and len(np.unique(np.diff(np.unique(_read_ids(table))))) > 2:
            kind = "surviving" if True in outcomes else "lost"
            raise InputError(f"{table.path} has only the {kind} particles. Remove the filter on `state`.")


def _get_join_keys(table: InputTable, by_seed: bool) -> pd.Index[Any]:
    ids = pd.Index(_read_ids(table), dtype=float)
    if by_seed:
        return pd.MultiIndex.from_arrays([table.frame[table.find_column("seed")].to_numpy(), ids])
    return ids


def _read_ids(table: InputTable) -> NDArray[Any]:
    """Return `particle_id`, which by default numbers the particles from 0 in their initial order."""
    column = table.find_column("particle_id")
    return table.read_numbers(column, signed=True) if column else np.arange(len(table.frame))


def _read_states(table: InputTable) -> NDArray[Any]:
    return table.read_numbers(table.find_column("state"), signed=True)


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))
