"""The interface of an input format: a `Format` converts an `InputTable` into labelled `Records`."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dacli.aperture.definitions import Average
from dacli.arrays import Arrays, Bools, Floats, Ints
from dacli.errors import InputError
from dacli.limits import MAX_TURNS
from dacli.readers.cells import is_number, normalize_label, parse_number
from dacli.readers.units import split_aperture_unit

type Column = str | int | None
"""A label, an index in a table without a header, or None for a column that was not found."""

LOWEST_LOSS = "lowest lost amplitude"
"""The DA definition of a finished scan, which has one value per working point."""
UNKNOWN_TURN = 1
"""The turn of a finished scan that does not state one."""
SCAN_KEY = re.compile(r"(tune[xy]|d?q[xy12]0?|qp[xy]|ioct|chroma(ticity)?[xy]?|study|beam)(lhc)?(b[12])?")
"""Normalized labels that are scan keys whenever they vary. Others are only if they separate duplicates."""

_PATH_TUNES = re.compile(r"(\d+\.\d+)_(\d+\.\d+)")
_PATH_SEED = re.compile(r"(?i)(?<![a-z])seed[ _.=-]?(\d+)")
_PATH_SETTING = re.compile(r"(?i)(?<![a-z])(tune[xy]|d?q[xy]|i_?oct|chroma)[_=]?(-?\d+(?:\.\d+)?)")
_BLOCK_ROWS = 1_000_000


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read_study` that apply to a single table."""

    column: str | None = None
    average: Average = "mean"
    columns: Mapping[str, str] = field(default_factory=dict)
    tracked_turns: int | None = None


@dataclass(frozen=True, eq=False)
class Records:
    """The rows of one table, under dacli's column names."""

    path: Path
    values: Arrays
    """For curves `turn`, `da` and optionally `turn_max`. For particles `angle`, `amplitude`, `turns` and
    optionally `turn_max` and `lost`. Empty cells are NaN."""
    labels: Mapping[str, Any] = field(default_factory=dict)
    """`seed` and the candidate scan keys: each a scalar, or a categorical with one value per row."""
    unit: str | None = None
    """The unit of `da` or `amplitude`, if the table states it."""
    in_degrees: bool = False
    """Whether `angle` is known to be in degrees."""
    definition: str | None = None
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def max_turn(self) -> float:
        names = self.values.keys() & ({"turn", "turn_max"} if "da" in self.values else {"turns"})
        return float(max(np.fmax.reduce(self.values[name], initial=0) for name in names))

    def select_rows(self, rows: Bools | Ints) -> Records:
        if rows.dtype == bool and rows.all():
            return self
        labels = {name: v[rows] if isinstance(v, pd.Categorical) else v for name, v in self.labels.items()}
        return replace(self, values=select_rows(self.values, rows), labels=labels)


@dataclass(frozen=True, eq=False)
class InputTable:
    """A table as it was saved, with the user's column names."""

    path: Path
    """For a data frame, a name to show in messages."""
    frame: pd.DataFrame
    options: ReadOptions
    files: tuple[Path, ...] = ()
    is_joined: bool = False
    """Whether the initial conditions were joined from another table by `particle_id`."""

    @cached_property
    def _columns_by_key(self) -> dict[str, str]:
        labels = [label for label in self.frame.columns if isinstance(label, str)]
        without_units = {normalize_label(split_aperture_unit(label)[0]): label for label in reversed(labels)}
        return without_units | {normalize_label(label): label for label in labels}

    def find_column(self, role: str, *aliases: str) -> str | None:
        """Return the column that `data.columns` maps `role` to, or else one named `role` or an alias."""
        mapped_name = self.options.columns.get(role)
        keys = map(normalize_label, [mapped_name] if mapped_name else [role, *aliases])
        return next(filter(None, map(self._columns_by_key.get, keys)), None)

    def has_columns(self, *roles: str) -> bool:
        return all(map(self.find_column, roles))

    def get_unit(self, column: Column) -> str | None:
        """Return the unit in the label of `column`, or else in the row of units."""
        return split_aperture_unit(column, self.frame.attrs.get("units", {}).get(column, ""))[1]

    def get_headerless_array(self, column_count: int) -> Floats | None:
        """Return the table as an array if it has `column_count` numeric columns and no header."""
        if self._columns_by_key or self.frame.shape[1] != column_count:
            return None
        values = self.frame.to_numpy()
        return values.astype(float) if values.dtype.kind in "iuf" else None

    def list_other_columns(self, *excluded: Column) -> list[str]:
        """Return the named columns other than the seed and `excluded`."""
        skipped = {*excluded, self.find_column("seed")}
        return [name for name in self.frame.columns if isinstance(name, str) and name not in skipped]

    def read_labels(self, *excluded: Column) -> dict[str, Any]:
        """Return the seed and all other named columns except `excluded`, as `Records.labels`."""
        seed = self.find_column("seed")
        if seed is None and (mapped_name := self.options.columns.get("seed")) is not None:
            raise InputError(f"data.columns.seed: {self.path} has no column '{mapped_name}'.")
        labels = {name: _compress_label(self.frame[name]) for name in self.list_other_columns(*excluded)}
        return labels | {"seed": _compress_label(self.frame[seed])} if seed else labels

    def read_numbers(self, column: Column, signed: bool = False) -> NDArray[Any]:
        """Return `column` as finite numbers, with NaN for empty cells. A numeric column is not copied."""
        cells = self.frame[column]
        if cells.dtype.kind not in "iuf":
            parsed = pd.to_numeric(cells.astype(str), errors="coerce")
            self.reject_rows(column, (parsed.isna() & cells.notna()).to_numpy(), "is not a number")
            cells = parsed
        values = cells.to_numpy() if cells.dtype in (int, float) else cells.to_numpy(float, na_value=np.nan)
        self.reject_rows(column, (values > MAX_TURNS) | (values < -MAX_TURNS), "is too large")
        if not signed:
            self.reject_rows(column, values < 0, "is negative")
        return np.asarray(values)

    def read_turns(self, column: Column, signed: bool = False) -> NDArray[Any]:
        """Return `column` as turn numbers. Fractions are rounded, as log-spaced turns need."""
        values = self.read_numbers(column, signed)
        if values.dtype.kind != "f":
            return values
        rounded: Floats = np.rint(values)
        if not (values >= 1000).any():
            self.reject_rows(column, np.abs(values - rounded) > 1e-6, "is not a whole number of turns")
        return rounded

    def read_turn_max(self) -> Arrays:
        """Return the entry `turn_max` of `Records.values`, or no entry if the column is absent."""
        return {"turn_max": self.read_turns(column)} if (column := self.find_column("turn_max")) else {}

    def reject_rows(self, column: Column, is_invalid: Bools, reason: str) -> None:
        """Raise an `InputError` that names the first invalid cell of `column`, if there is one."""
        if is_invalid.any():
            row, name = int(is_invalid.argmax()), column + 1 if isinstance(column, int) else column
            cell = f"{self.path}, data row {row + 1}, column {name}"
            raise InputError(f"{cell}: '{self.frame[column].iloc[row]}' {reason}. Fix or delete that row.")


@dataclass(frozen=True)
class Format:
    name: str
    """The value of `data.select.format`."""
    title: str
    """The description in notes and in `Study.source`."""
    read: Callable[[InputTable], Records]
    has_layout: Callable[[InputTable], bool] | None = None
    columns: tuple[str, ...] = ()
    """The columns that a table needs to match. It must also satisfy `has_layout`, if that is set."""
    has_particles: bool = False

    def matches(self, table: InputTable) -> bool:
        return table.has_columns(*self.columns) and (not self.has_layout or self.has_layout(table))

    def read_records(self, table: InputTable) -> Records:
        """Return the complete rows of `table`, with the labels in its path as defaults."""
        records = self.read(table)
        result, *coordinates = ("turns", "angle", "amplitude") if self.has_particles else ("da", "turn")
        for name in (*coordinates, "seed"):  # Footnotes lack these, and have no result either.
            if np.any(is_missing := pd.isna(records.values.get(name, records.labels.get(name, 0)))):
                if count := (is_missing & ~pd.isna(records.values[result])).sum():
                    raise InputError(f"{table.path} has {count} results with no {name}. Fill it in.")
                records = records.select_rows(~np.broadcast_to(is_missing, len(records)))
        return replace(records, labels={**parse_path_labels(table.path), **records.labels}, files=table.files)


def select_rows(values: Arrays, rows: NDArray[Any] | slice) -> Arrays:
    return {name: column[rows] for name, column in values.items()}


def _compress_label(cells: pd.Series[Any]) -> Any:
    """Return a scalar if all `cells` are equal, or else a categorical, which needs little memory."""
    cells = cells.astype(str).where(cells.notna()) if cells.dtype == object else cells
    values = cells.unique()
    if len(values) == 1 and not pd.isna(values[0]):
        return values[0]
    # In blocks, because pandas needs two 64-bit arrays to find the codes.
    dtype = pd.CategoricalDtype(np.asarray(values[~pd.isna(values)]))
    blocks = (cells.iloc[start : start + _BLOCK_ROWS] for start in range(0, len(cells), _BLOCK_ROWS))
    return pd.concat(block.astype(dtype) for block in blocks).array


def are_integers(values: NDArray[Any]) -> bool:
    return bool((values == np.rint(values)).all())


def normalize_seed(value: object) -> str:
    """Return a seed's canonical name, so that 1, 1.0 and "01" are one seed."""
    text = unicodedata.normalize("NFC", str(value).strip())
    number = parse_number(text, ".") if is_number(text, ".") else math.nan
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else text


def parse_path_labels(path: Path) -> dict[str, Any]:
    """Return the labels in `path`: SixDeskDB's `<seed>/<qx>_<qy>/`, or parts like `seed_7` and `qx_62.31`."""
    tail = "/".join(path.parts[-4:])
    labels: dict[str, Any] = {name.lower(): float(value) for name, value in _PATH_SETTING.findall(tail)}
    if seeds := _PATH_SEED.findall(tail):
        labels["seed"] = seeds[-1]
    if tunes := _PATH_TUNES.fullmatch(path.parent.name):
        labels |= {"tunex": float(tunes[1]), "tuney": float(tunes[2])}
        if path.parent.parent.name.isdecimal():
            labels["seed"] = path.parent.parent.name
    return labels


def get_name_pattern(path: Path) -> str:
    """Return the file name with each number replaced by 0, which all files of one series share."""
    return re.sub(r"\d+", "0", path.name)


def strip_common_affixes(paths: Sequence[Path]) -> list[str]:
    """Return `paths` without their common leading and trailing tokens: da_7.csv, da_8.csv give 7, 8."""
    tokenized = [re.findall(r"[^\W\d_]+|\d+|.", path.as_posix()) for path in paths]
    start = _count_common_tokens(tokenized)
    end = _count_common_tokens([tokens[start:][::-1] for tokens in tokenized])
    names = ("".join(tokens[start : len(tokens) - end]).strip("_-. /") for tokens in tokenized)
    return [name or path.stem for name, path in zip(names, paths, strict=True)]


def _count_common_tokens(tokenized: Sequence[Sequence[str]]) -> int:
    columns = list(zip(*tokenized, strict=False))
    return next((index for index, column in enumerate(columns) if len(set(column)) > 1), len(columns))
