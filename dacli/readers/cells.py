"""Parsing of single cells and header labels: numbers in any common notation, missing values and escapes."""

import re
import unicodedata
from functools import lru_cache

MISSING_VALUES = frozenset(
    {"", "-", "--", "nan", "-nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "None"}
    | {"#N/A", "#DIV/0!", "#NUM!", "#REF!", "#VALUE!"}
)

_THOUSANDS_SEPARATORS = {".": ", '’", ",": ". '’"}  # By decimal mark.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eEdD][+-]?\d+)?|(?i:inf|infinity)"
        rf"|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+(?:[{mark}]\d*)?)",
        re.ASCII,
    )
    for mark, separators in _THOUSANDS_SEPARATORS.items()
}
_FLOAT_TRANSLATIONS = {
    mark: str.maketrans(f"{mark}dD", ".ee", separators) for mark, separators in _THOUSANDS_SEPARATORS.items()
}


@lru_cache(maxsize=1024)
def normalize_label(label: object) -> str:
    """Return a column `label` case-folded, and without whitespace, underscores and hyphens."""
    return re.sub(r"[\s_-]+", "", str(label)).casefold()


def unescape_cell(cell: str) -> str:
    """Strip padding, and the apostrophe that stops a spreadsheet from evaluating `cell` as a formula."""
    cell = cell.strip()
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _normalize_unicode(cell: str) -> str:
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("−", "-")


def is_number(cell: str, decimal_mark: str | None = None) -> bool:
    """Return whether `cell` is a number with `decimal_mark`, or with either mark if that is None."""
    cell = _normalize_unicode(cell)
    if decimal_mark is None:
        return bool(_NUMBER_PATTERNS["."].fullmatch(cell) or _NUMBER_PATTERNS[","].fullmatch(cell))
    return bool(_NUMBER_PATTERNS[decimal_mark].fullmatch(cell))


def parse_number(cell: str, decimal_mark: str) -> float:
    """Return the value of a `cell` that satisfies `is_number`."""
    return float(_normalize_unicode(cell).translate(_FLOAT_TRANSLATIONS[decimal_mark]))
