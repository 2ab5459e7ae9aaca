"""Number formatting for tables, the same in the terminal and on the HTML page."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dacli.arrays import Floats
from dacli.report.builder import Table

_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class FormattedTable:
    title: str
    caption: str
    header: list[str]
    is_numeric: list[bool]
    rows: list[tuple[str, ...]]


def format_table(table: Table, max_rows: int) -> FormattedTable:
    """Return the first `max_rows` rows of `table` as text."""
    head = table.rows.head(max_rows)
    columns = [column for _, column in head.items()]
    truncation = f"The first {len(head)} of {len(table.rows):,} rows." if len(head) < len(table.rows) else ""
    return FormattedTable(
        title=table.title,
        caption=f"{table.caption} {truncation}".strip(),
        header=[str(name) for name in head.columns],
        is_numeric=[column.dtype.kind in "iuf" for column in columns],
        rows=list(zip(*map(_format_column, columns), strict=True)),
    )


def _format_column(column: pd.Series) -> list[str]:
    if column.dtype.kind != "f":
        return [_format_cell(value) for value in column]
    values = column.to_numpy(dtype=float, na_value=np.nan)
    decimals = _choose_decimals(np.abs(values[np.isfinite(values)]))
    return [_format_fixed_point(value, decimals) for value in values]


def _choose_decimals(magnitudes: Floats) -> int:
    """Return the decimals that the column's median needs, so that its decimal points align."""
    if (magnitudes == magnitudes.round()).all():
        return 0
    exponent = math.floor(math.log10(np.median(magnitudes[magnitudes > 0])))
    max_decimals = min(max(_SIGNIFICANT_DIGITS - 1 - exponent, 0), _SIGNIFICANT_DIGITS + 1)
    exact_decimals = (count for count in range(max_decimals) if (magnitudes == magnitudes.round(count)).all())
    return next(exact_decimals, max_decimals)


def _format_fixed_point(value: float, decimals: int) -> str:
    if math.isnan(value):
        return ""
    loses_digits = abs(value) < 10 ** (1 - decimals) and value != round(value, decimals)
    return f"{value:.3g}" if loses_digits or abs(value) >= 1e10 else f"{value:,.{decimals}f}"


def _format_cell(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return f"{value:.{_SIGNIFICANT_DIGITS}g}" if isinstance(value, float | np.floating) else str(value)
