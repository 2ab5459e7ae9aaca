"""Detection of the delimiter, decimal mark and header of delimited text, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import median_high
from typing import TextIO

from dacli.errors import InputError
from dacli.readers.cells import MISSING_VALUES, is_number, normalize_label, unescape_cell
from dacli.readers.units import is_unit

type Row = list[str]

WHITESPACE = " "
"""The delimiter that stands for any run of spaces and tabs."""

_NOT_ERROR_CODE = r"(?!N/A|[A-Z/0]+!)"
COMMENT_PREFIX = re.compile(rf"[ \t]*(?:#{_NOT_ERROR_CODE}|%|//|```)")
"""The start of a comment line. Spreadsheet error codes, such as #N/A and #REF!, do not match."""
# A row's last number and the comment after it. After a word, as in `shot #`, the sign is part of the name.
TRAILING_COMMENT = re.compile(
    rf'(?<![^\s,;|])([-+]?[\d.]+(?:[eEdD][-+]?\d+)?|nan)(?: +#(?!\d){_NOT_ERROR_CODE}|[ \t]+# )[^"\n]*$'
)
SPACED_CELL = re.compile(r'"[^"]*"|\S+')
"""One cell of a whitespace-separated line."""
_NUMBER_START = re.compile(r"(?<!\w)\d")
_NAME_COLUMNS = frozenset({"seed", "bpm", "monitor", "name", "label"})

# Layout detection reads the head of the file, and samples a part of that, whatever the table's size.
_HEAD_ROWS, _HEAD_CHARACTERS = 60, 1 << 18
_SAMPLE_ROWS, _SAMPLE_COLUMNS, _SAMPLE_CHARACTERS = 5, 40, 1000


@dataclass(frozen=True)
class TextLayout:
    delimiter: str
    decimal_mark: str | None
    header: Row | None
    skipped_lines: int
    """The number of lines above the first data row."""
    column_count: int
    units: Row
    """The row of units below the header, or an empty list."""


def detect_layout(lines: Sequence[str]) -> TextLayout:
    """Infer the delimiter, the decimal mark, the header and the units from a table's first `lines`."""
    content = ["" if COMMENT_PREFIX.match(line) else line for line in lines]
    content = [TRAILING_COMMENT.sub(r"\1", line) if "#" in line else line for line in content]
    delimiter = _detect_delimiter([line for line in content if re.search(r'[^\s,;|"]', line)])
    rows_by_line = {start: row for start, row in _split_rows(content, delimiter) if any(map(str.strip, row))}
    rows = list(rows_by_line.values())
    classifier = _RowClassifier(rows)
    first = classifier.find_first_data_row()
    if first == len(rows):
        raise InputError("it has no rows of data below its first line.")
    skipped_lines, width = list(rows_by_line)[first], max(map(len, rows[first:]))
    header = _find_header(rows[:first], classifier.width, delimiter)
    if header is None and delimiter == WHITESPACE and first:
        header = _find_ragged_header(rows[first - 1], rows[first:], width)
    header = header or _find_commented_header(lines[:skipped_lines], width, delimiter)
    cells = (cell.strip() for row in rows[first:] for cell in row[:_SAMPLE_COLUMNS])
    has_units = first > 1 and rows[first - 2] is header and _is_unit_row(rows[first - 1])
    return TextLayout(
        delimiter,
        detect_decimal_mark(cells, delimiter),
        header=header and [" ".join(unescape_cell(label).splitlines()) for label in header],
        skipped_lines=skipped_lines,
        column_count=max(width, len(header or ())),
        units=[cell.strip().strip("[]()") for cell in rows[first - 1]] if has_units else [],
    )


def split_line(line: str, delimiter: str) -> Row:
    return next(_split_rows([line], delimiter))[1]


def _split_rows(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, Row]]:
    """Yield the index of each row's first line, and its cells. A quoted cell may span several lines."""
    if delimiter == WHITESPACE:  # Keep `DA [sigma]` in one cell.
        lines = [" ".join(line.split()).replace(" [", "[").replace(" (", "(") for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    for row in reader:
        yield start, row
        start = reader.line_num


def read_head(stream: TextIO) -> list[str]:
    """Return the first lines of `stream`. Comments and blank lines do not count towards the limits."""
    lines: list[str] = []
    row_count = size = 0
    while row_count < _HEAD_ROWS and (row_count < 8 or size < _HEAD_CHARACTERS):
        if not (line := stream.readline()):
            break
        if "\0" in line:
            raise InputError("it is not a text table, a Parquet file or an .xlsx workbook.")
        lines.append(line)
        if line.strip() and not COMMENT_PREFIX.match(line):
            row_count, size = row_count + 1, size + len(line)
    return lines


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Prefer a delimiter that gives the header and the rows equal widths, then one that yields numbers."""
    if not lines:
        raise InputError("it is empty.")
    sample = [line[:_SAMPLE_CHARACTERS] for line in lines[len(lines) // 2 :][:_SAMPLE_ROWS]]
    preamble = list(takewhile(lambda line: not _NUMBER_START.search(line), lines))
    header = preamble[-1][:_SAMPLE_CHARACTERS] if preamble else ""

    def score_delimiter(delimiter: str) -> tuple[bool, float, bool, int]:
        rows = [split_line(line, delimiter) for line in sample]
        cells = [cell.strip() for row in rows for cell in row if cell.strip()]
        is_explicit = delimiter != WHITESPACE
        fits_header = is_explicit and len(split_line(header, delimiter)) == len(rows[0]) > 1
        return fits_header, sum(map(is_number, cells)) / max(len(cells), 1), is_explicit, len(cells)

    if candidates := [delimiter for delimiter in "\t;,|" if any(delimiter in line for line in sample)]:
        return max([*candidates, WHITESPACE], key=score_delimiter)
    # A single column gets a delimiter that it does not contain, so that its header may contain spaces.
    return WHITESPACE if any(len(line.split()) > 1 for line in sample) else ";"


def detect_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal mark of `cells`, "." or ",", or None if they do not determine it."""
    ambiguous_cell, has_points, has_ungrouped_integer = None, False, False
    for cell in cells:
        if "," in cell or "." in cell:
            parses_with_point = is_number(cell, ".")
            if parses_with_point != is_number(cell, ","):
                return "." if parses_with_point else ","
            ambiguous_cell = cell if parses_with_point and "," in cell else ambiguous_cell
            has_points |= parses_with_point and "." in cell
        has_ungrouped_integer |= len(cell) > 3 and cell.isdecimal()
    # Every mark is followed by three digits. An ungrouped integer, such as 1000, rules out thousands commas.
    if ambiguous_cell is None:
        return None
    if delimiter == ";" or (has_ungrouped_integer and not has_points):
        return ","
    if delimiter == "," and has_points:
        return "."
    fix = "Save the numbers with a decimal point and no thousands separator."
    raise InputError(f"the comma in {ambiguous_cell} may be a decimal mark or a thousands separator. {fix}")


def is_name_column(label: object) -> bool:
    """Return whether the column holds identifiers, so that NA or None is a name and not a missing value."""
    return normalize_label(label) in _NAME_COLUMNS


def _get_trimmed_width(row: Row) -> int:
    """Return the number of cells in `row`, without trailing empty ones."""
    return next((width for width in range(len(row), 0, -1) if row[width - 1].strip()), 0)


def _is_text(cell: str) -> bool:
    return cell.strip() not in MISSING_VALUES and not is_number(cell.strip())


def _is_unit_row(row: Row) -> bool:
    cells = row[:_SAMPLE_COLUMNS]
    return 2 * sum(map(is_unit, cells)) > len(cells)


def _diff_integers(cells: Row) -> list[int]:
    """Return the differences between consecutive `cells`, or an empty list unless all are integers."""
    are_integers = all(cell.isdecimal() and len(cell) < 20 for cell in cells)
    return [int(after) - int(before) for before, after in pairwise(cells)] if are_integers else []


class _RowClassifier:
    """Tells data rows from titles, headers and units, by comparison with the second half of `rows`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        sample = rows[len(rows) // 2 :][:_SAMPLE_ROWS]
        self.width = median_high(map(_get_trimmed_width, sample))
        votes: Counter[int] = Counter()
        for row in sample:
            for column, cell in enumerate(map(str.strip, row[:_SAMPLE_COLUMNS])):
                if cell not in MISSING_VALUES:
                    votes[column] += 1 if is_number(cell) else -1
        self.numeric_columns = [column for column, vote in votes.items() if vote >= 0]

    def find_first_data_row(self) -> int:
        full_rows = [index for index, row in enumerate(self.rows) if _get_trimmed_width(row) >= self.width]
        first = next(filter(self._is_data, full_rows), full_rows[0] + 1)
        # The data may start with rows that end in empty cells. Metadata such as `Turns, 1000` is not data.
        while self.numeric_columns and first and self._is_data(first - 1):
            row = self.rows[first - 1]
            if len(row) < self.width and any(map(_is_text, row)):
                break
            first -= 1
        return first

    def _is_data(self, index: int) -> bool:
        row = self.rows[index]
        cells = [row[column].strip() for column in self.numeric_columns if column < len(row)]
        if not any(map(is_number, cells)):
            # All values of a data row may be missing, but a row of dashes is a row of empty units.
            return any(cells) and MISSING_VALUES.issuperset(cells) and bool("".join(row).strip("- "))
        if index > 0 and self._is_text_header(self.rows[index - 1]) and normalize_label(row[0]) != "turn":
            return True
        if 2 * sum(map(_is_text, cells)) >= len(cells) or (0 in self.numeric_columns and _is_text(row[0])):
            return False
        return index + 1 == len(self.rows) or not self._is_numeric_header(row, self.rows[index + 1])

    def _is_text_header(self, row: Row) -> bool:
        return _get_trimmed_width(row) >= self.width and not any(map(is_number, row[:_SAMPLE_COLUMNS]))

    def _is_numeric_header(self, row: Row, next_row: Row) -> bool:
        """Return whether a `row` of numbers is a header, such as `0,1,2`, `,100,200` or `bpm,0.1,0.2`."""
        row, next_row = ([cell.strip() for cell in cells[:_SAMPLE_COLUMNS]] for cells in (row, next_row))
        if is_name_column(row[0]):
            return True
        if not row[0] and next_row[0]:
            return min(_diff_integers(row[1:]), default=0) > 0
        if 0 not in self.numeric_columns:
            row, next_row = row[1:], next_row[1:]
        if set(_diff_integers(row)) != {1} or row[0] not in ("0", "1"):
            return False
        is_distinctive = len(row) > 3 or not any(map(str.isdecimal, next_row))
        return is_distinctive and set(_diff_integers(next_row)) != {1}


def _find_header(rows: Sequence[Row], width: int, delimiter: str) -> Row | None:
    """Return the row above the data that names the columns, as opposed to a title, group names or units."""
    full_rows = [row for row in rows if len(row) == width or (len(row) > width and delimiter != WHITESPACE)]
    if candidates := [row for row in full_rows if 2 * sum(map(bool, row[:width])) >= width]:
        return max(reversed(candidates), key=lambda row: (not _is_unit_row(row), len(set(row) - {""})))
    if delimiter != WHITESPACE and rows and _get_trimmed_width(rows[-1]) > 1 and all(map(_is_text, rows[-1])):
        raise InputError(
            f"its header has {len(rows[-1])} names but its rows have {width} cells. Name every column, "
            "and if the numbers have decimal commas, use semicolons as the delimiter."
        )
    return None


def _find_ragged_header(row: Row, data_rows: Sequence[Row], width: int) -> Row | None:
    """Accept a header that ends in a comment, or omits the row index as R's write.table and pandas do."""
    labels = list(takewhile(lambda cell: cell != "#", row))
    first_column = [cells[0] for cells in data_rows]
    has_row_index = first_column[0] in ("0", "1") and set(_diff_integers(first_column)) == {1}
    if has_row_index and len(labels) == width - 1:
        return ["", *labels]
    return labels if len(labels) == width else None


def _find_commented_header(lines: Sequence[str], width: int, delimiter: str) -> Row | None:
    """Return a header in one of the last two comment lines, as numpy.savetxt writes it."""
    comments = [line.lstrip(" \t#%/") for line in lines if COMMENT_PREFIX.match(line)]
    rows = (split_line(line, mark) for line in reversed(comments[-2:]) for mark in (delimiter, WHITESPACE))
    headers = (row for row in rows if len(row) == width > 1 and _is_text(row[0]) and row[0][-1] != ":")
    return next(headers, None)
