"""Tables of DA against turns: tidy, with a row per seed and turn, or wide, with a column per seed."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dacli.errors import InputError
from dacli.readers.aperture.records import (
    LOWEST_LOSS,
    UNKNOWN_TURN,
    Format,
    InputTable,
    Records,
    are_integers,
)
from dacli.readers.cells import is_number, normalize_label

_TURN_LABELS = "turn", "turns", "nturn", "nturns", "n"
_STATISTIC_LABELS = {"mean", "average", "avg", "median", "min", "minimum", "max", "maximum", "std"}


def _find_da_column(table: InputTable) -> str | None:
    if table.options.column:
        return table.find_column(table.options.column)
    return table.find_column("da", "dynamic aperture", "dastrap")


def _infer_header(table: InputTable) -> InputTable:
    """Name headerless columns that can only be `seed, turn, da` or `turn, da`."""
    for names in (["seed", "turn", "da"], ["turn", "da"]):
        values = table.get_headerless_array(len(names))
        if values is not None and are_integers(values[:, :-1]) and not are_integers(values[:, -1]):
            return replace(table, frame=table.frame.set_axis(names, axis="columns"))
    return table


def _is_tidy(table: InputTable) -> bool:
    table = _infer_header(table)
    return bool(table.find_column(*_TURN_LABELS) and _find_da_column(table))


def _read_tidy(table: InputTable) -> Records:
    table = _infer_header(table)
    turn, turn_max = table.find_column(*_TURN_LABELS), table.find_column("turn_max")
    da = _find_da_column(table)
    values = {"turn": table.read_turns(turn), "da": table.read_numbers(da)} | table.read_turn_max()
    if turn_max:
        table.reject_rows(turn, values["turn"] > values["turn_max"], f"exceeds {turn_max}")
    # A table does not state its DA definition, but the run that wrote it or the user may.
    summary = _read_run_summary(table)
    definition = summary.get("definition")
    requested = None if table.options.average == "mean" else table.options.average
    if definition == LOWEST_LOSS or (definition and np.isnan(values["turn"]).all()):
        values["turn"] = np.nan_to_num(values["turn"], nan=UNKNOWN_TURN)
    if definition and requested and definition != requested:
        problem = f"data.average cannot be {requested}: {table.path} has the DA definition '{definition}'."
        raise InputError(f"{problem} Pass the data that it was computed from.")
    labels = table.read_labels(turn, da, turn_max, "lower", "upper")
    unit = table.get_unit(da) or summary.get("unit")
    return Records(table.path, values, labels, unit, definition=definition or requested)


def _read_run_summary(table: InputTable) -> dict[str, Any]:
    if table.path.name == "curves.csv":
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(table.path.with_name("summary.json").read_bytes()))
    return {}


def _list_seed_columns(table: InputTable) -> list[str]:
    """Return all columns but the turns, and the remarks and statistics that spreadsheet users add."""
    names = table.list_other_columns(table.find_column(*_TURN_LABELS), table.find_column("turn_max"))
    numeric = [
        str(name)
        for name, cells in table.frame[names].items()
        if cells.dtype.kind in "iuf" or any(is_number(str(cell)) for cell in cells)
    ]
    return [name for name in numeric if normalize_label(name) not in _STATISTIC_LABELS] or numeric


def _is_wide(table: InputTable) -> bool:
    turn, options = table.find_column(*_TURN_LABELS), table.options
    if turn is None or table.has_columns("seed") or options.column or {"seed", "da"} & set(options.columns):
        return False
    # Repeated turns indicate a tidy table with other column names.
    return bool(_list_seed_columns(table)) and table.frame[turn].dropna().astype(str).is_unique


def _read_wide(table: InputTable) -> Records:
    for column, cells in table.frame.items():
        if isinstance(column, int) and cells.dtype.kind == "f" and cells.notna().any():
            raise InputError(f"{table.path}: column {column + 1} has no name. Put its seed in the header.")
    seeds = _list_seed_columns(table)
    units = set(map(table.get_unit, seeds)) - {None}
    if len(units) > 1:
        raise InputError(f"The columns of {table.path} state different units. Convert them to one.")
    turn_columns = {"turn": table.read_turns(table.find_column(*_TURN_LABELS))} | table.read_turn_max()
    values = {name: np.tile(column, len(seeds)) for name, column in turn_columns.items()}
    values["da"] = np.concatenate([table.read_numbers(seed) for seed in seeds])
    labels = {"seed": pd.Categorical(seeds).repeat(len(table.frame))}
    return Records(table.path, values, labels, next(iter(units), None))


TIDY = Format("tidy", "a tidy table", _read_tidy, _is_tidy)
WIDE = Format("wide", "a wide table", _read_wide, _is_wide)
FORECASTS = Format("forecasts", "a table of forecasts", _read_tidy, _is_tidy, ("forecast", "lower", "upper"))
FORMATS = FORECASTS, TIDY, WIDE
