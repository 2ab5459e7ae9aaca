"""SixDeskDB's output: DA against turns as text or in its database, and the survival files DAsurv*.out."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dacli.aperture.scan import find_distinct_values, insert_missing_values
from dacli.errors import InputError, wrap_errors
from dacli.formatting import format_suggestion
from dacli.readers.aperture.records import Format, InputTable, ReadOptions, Records, are_integers

SQLITE_MAGIC = b"SQLite format 3\0"
_COLUMNS = (
    *("seed", "tunex", "tuney", "turn_max", "dawtrap", "dastrap", "dawsimp", "dassimp", "dawtraperr"),
    *("dastraperr", "dastraperrep", "dastraperrepang", "dastraperrepamp", "dawsimperr", "dassimperr"),
    *("nturn", "tlossmin"),
)
_OLD_COLUMNS = (*_COLUMNS[4:6], *_COLUMNS[10:13], *_COLUMNS[-2:])
_ESTIMATES = "dastrap", "dawtrap", "dassimp", "dawsimp"
_DEFINITIONS = {"dastrap": "mean", "dawtrap": "phase-space", "da": None}
"""The DA definitions that differ from their column's name. `da` is the estimate for unequal emittances."""
_QUERIES = {  # Keyed by the tables that they need, apart from six_beta.
    ("da_vst",): "SELECT * FROM da_vst",
    ("six_input", "six_results"): """
        SELECT id AS job, seed, tunex, tuney, amp1, amp2, angle, turn_max, betx, sturns1, sturns2,
            emitx, emity, (SELECT max(gamma / emitn) FROM six_beta) AS gamma_over_emit
        FROM six_input LEFT JOIN six_results ON id = six_input_id {where} ORDER BY id, row_num""",
}
_LONG_RUN_FILTER = "WHERE simul = 'simul' OR NOT EXISTS (SELECT 1 FROM six_input WHERE simul = 'simul')"
"""Drops SixDesk's short runs, `trans` and `momen`, which have their own grid, unless there are no others."""


def read_database(path: Path) -> list[pd.DataFrame]:
    """Return the curves, the tracking results or both, whichever the database has."""
    error_types = sqlite3.Error, pd.errors.DatabaseError, UnicodeError
    with (
        wrap_errors(f"{path} is a damaged or locked database", "Close it, or copy it again.", error_types),
        closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database,
    ):
        # Tables only: a view with such a name would run a query defined by the file.
        names = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if "six_beta" not in names:
            database.execute("CREATE TEMP TABLE six_beta (gamma, emitn)")
        queries = [query for required, query in _QUERIES.items() if names.issuperset(required)]
        input_columns = {row[1] for row in database.execute("PRAGMA table_info(six_input)")}
        where = _LONG_RUN_FILTER if "simul" in input_columns else ""
        tables = [pd.read_sql_query(query.format(where=where), database) for query in queries]
    tables = [t for t in tables if len(t) and ("betx" not in t or t["betx"].notna().any())]
    if not tables:
        raise InputError(f"{path} has no rows in six_results or da_vst. Load the results into it first.")
    return tables


def _choose_estimate(table: InputTable) -> str:
    options = table.options
    if name := options.column or options.columns.get("da"):
        return name.strip().lower()
    if options.average == "minimum":
        fix = "Pass the survival data, DAsurv*.out, instead."
        raise InputError(f"data.average cannot be minimum: {table.path} has only averages over angles. {fix}")
    if options.average == "phase-space":
        return "dawtrap"
    return "da" if table.has_columns("da") and not table.has_columns("dastrap") else "dastrap"


def _read_curves(table: InputTable, layout: Sequence[str] = _COLUMNS) -> Records:
    estimate = _choose_estimate(table)
    if not table.has_columns("nturn"):
        table = replace(table, frame=table.frame.set_axis(layout, axis="columns"), options=ReadOptions())
    if not (column := table.find_column(estimate)):
        suggestion = format_suggestion(estimate, filter(table.find_column, (*_ESTIMATES, "da")))
        raise InputError(f"{table.path} has no DA estimate '{estimate}'. {suggestion}")
    da = table.read_numbers(column)
    if estimate != "dastrap" and not da.any():
        raise InputError(
            f"{estimate} is 0 throughout {table.path}. SixDeskDB does not compute it for unequal emittances "
            "or, with Simpson's rule, for under 7 angles. Set data.column to dastrap."
        )
    # A row is written when the value changes, and applies to the turns after its `nturn`.
    values = {"turn": table.read_turns(table.find_column("nturn")) + 1, "da": da}
    # Without turn_max, the last value is known to apply until the next loss at the border.
    if end_column := table.find_column("turn_max") or table.find_column("tlossmin"):
        values["turn_max"] = table.read_turns(end_column)
    labels = table.read_labels(*map(table.find_column, (*_COLUMNS[3:], "da", "nturnavg", "mtime")))
    return Records(table.path, values, labels, definition=_DEFINITIONS.get(estimate, estimate))


def _has_curves(table: InputTable) -> bool:
    values = table.get_headerless_array(len(_COLUMNS))
    if values is None:
        has_estimate = any(map(table.find_column, _ESTIMATES))
        return table.has_columns("nturn") and (has_estimate or table.has_columns("da", "tlossmin"))
    return are_integers(values[:, [_COLUMNS.index(name) for name in ("seed", "turn_max", "nturn")]])


def _has_old_curves(table: InputTable) -> bool:
    values = table.get_headerless_array(len(_OLD_COLUMNS))
    return values is not None and are_integers(values[:, -2:]) and not are_integers(values[:, :-2])


def _read_old_curves(table: InputTable) -> Records:
    note = "In SixDeskDB's files of 2014, dastrap is low by n / (n + 1) for n angles. DAsurv*.out is exact."
    records = _read_curves(table, _OLD_COLUMNS)
    return replace(records, notes=(note,) if records.definition == "mean" else ())


def _has_survival_name(table: InputTable) -> bool:
    return table.path.name.lower().startswith("dasurv")


def _has_particles(table: InputTable) -> bool:
    values = table.get_headerless_array(3)
    if values is None:
        return False
    angle, amplitude, turns = values.T
    # Three integer columns could also be seed, turn and DA.
    is_unambiguous = not are_integers(amplitude) or _has_survival_name(table)
    return is_unambiguous and are_integers(turns) and bool(((angle >= 0) & (angle <= 90)).all())


def _read_particles(table: InputTable) -> Records:
    angle, amplitude, turns = table.read_numbers(0), table.read_numbers(1), table.read_turns(2)
    is_zero = (amplitude == 0) & (turns == 0)
    if is_zero.all() or not (is_zero.any() or _has_survival_name(table)):
        return Records(table.path, {"angle": angle, "amplitude": amplitude, "turns": turns})
    # A row of zeros is a particle lost before the first write. Its amplitude is a grid point with no row.
    grid = insert_missing_values(find_distinct_values(amplitude[~is_zero], 1e-3)[0])
    grid = np.append(grid, 2 * grid[-1] - grid[-2] if len(grid) > 1 else 2 * grid[-1])
    angles, row_counts = np.unique(angle, return_counts=True)
    rows = [np.column_stack([angle, amplitude, turns])[~is_zero]]
    for ray_angle in np.unique(angle[is_zero]):
        on_ray = (angle == ray_angle) & ~is_zero
        absent = grid[np.abs(grid[:, None] - amplitude[on_ray]).min(axis=1, initial=1) > 2e-3]
        if row_counts[angles == ray_angle] < row_counts.max():  # A missing job's amplitudes are absent too.
            absent = absent[absent > amplitude[on_ray & (turns < turns.max())].min(initial=np.inf)]
        rows.append(np.column_stack([np.full_like(absent, ray_angle), absent, np.zeros_like(absent)]))
    values = dict(zip(("angle", "amplitude", "turns"), np.concatenate(rows).T, strict=True))
    values["turn_max"] = np.full_like(values["turns"], turns.max())
    return Records(table.path, values, in_degrees=True)


CURVES = Format("sixdeskdb", "SixDeskDB's curves", _read_curves, _has_curves)
OLD_CURVES = Format("sixdeskdb-old", "SixDeskDB's old 7-column text", _read_old_curves, _has_old_curves)
SURVIVAL = Format(
    "sixdeskdb-survival", "SixDeskDB's survival data", _read_particles, _has_particles, has_particles=True
)
FORMATS = SURVIVAL, CURVES, OLD_CURVES
