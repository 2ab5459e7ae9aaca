"""Border files, with the last stable point of each ray: elegant's find_aperture, Bmad's dynamic_aperture."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from dacli.aperture.curves import average_over_angles
from dacli.arrays import Floats
from dacli.errors import InputError, wrap_errors
from dacli.files import read_text
from dacli.readers.aperture.records import UNKNOWN_TURN, Format, InputTable, Records
from dacli.readers.sdds_pages import read_sdds_pages

_ELEGANT_HEADER = re.compile(rb"(?s)SDDS\d\s.*&description[^&]*(?:line|particle) aperture search")
_ELEGANT_RESULTS = {"Step", "Area", "SVNVersion"}
"""All other parameters of a page are the quantities that `vary_element` scans."""
_BMAD_SETTING = re.compile(r"(?m)^\s*#\s*da_param%(\w+)\s*=\s*(\S+)")
_BMAD_BLOCK = re.compile(r'(?m)^\s*"d?pz\s*=([^"]*)".*')
_POINT_COLUMNS = "border", "x", "y", "turn", "is_censored"
"""`border` is the index of a page or block, and `x, y` are in metres."""


def load_border_file(path: Path, head: bytes) -> pd.DataFrame | None:
    """Return a row per border point, or None if `head`, the start of `path`, is not that of a border file."""
    if _ELEGANT_HEADER.match(head):
        program, load = "elegant", _load_elegant
    elif b"da_param%n_turn" in head.replace(b"\0", b""):  # UTF-16 pads ASCII with zeros.
        program, load = "Bmad", _load_bmad
    else:
        return None
    problem = f"{path} is a truncated or modified border file of {program}"
    with wrap_errors(problem, f"Pass the file as {program} wrote it.", (ValueError, LookupError)):
        borders = load(path)
        if not borders:
            raise ValueError("it has no border")
    frame = pd.concat(border.assign(border=index) for index, border in enumerate(borders))
    frame.attrs["program"] = program
    return frame.reset_index(drop=True)


def _load_elegant(path: Path) -> list[pd.DataFrame]:
    pages, borders, settings = read_sdds_pages(path), [], []
    for parameters, rows in pages:
        if not {"x", "y"} <= set(rows):
            raise InputError(f"{path} has no columns x and y. Pass an aperture search in the x-y plane.")
        settings.append({name: value for name, value in parameters.items() if name not in _ELEGANT_RESULTS})
        # A page with no stable particle has no rows, and a ray with none keeps the initial value (±1, -1).
        points = rows[["x", "y"]].reindex(range(max(len(rows), 1)), fill_value=0.0)
        points[(points["x"].abs() == 1) & (points["y"] == -1)] = 0.0
        is_censored = rows["sLost"] > 1e300 if "sLost" in rows and len(rows) else False
        labels = settings[-1] | ({"seed": settings.count(settings[-1])} if len(pages) > 1 else {})
        borders.append(points.assign(turn=UNKNOWN_TURN, is_censored=is_censored, **labels))
    return borders


def _load_bmad(path: Path) -> list[pd.DataFrame]:
    header, *blocks = _BMAD_BLOCK.split(read_text(path))
    settings, borders = dict(_BMAD_SETTING.findall(header)), []
    for delta, block in zip(blocks[::2], blocks[1::2], strict=True):
        rows = [cells for cells in map(str.split, block.splitlines()) if cells and cells[0][0] not in '#"']
        if len(rows) != int(settings["n_angle"]):
            raise ValueError(f"pz = {delta.strip()} has {len(rows)} of {settings['n_angle']} angles")
        points = pd.DataFrame([(float(x), float(y)) for x, y, _, *_ in rows], columns=["x", "y"])
        borders.append(points.assign(turn=int(settings["n_turn"]), is_censored=False, delta=float(delta)))
    return borders


def _convert_to_polar(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return the distinct angles in degrees, and their radii in mm. The points are in order of angle."""
    radius = 1000 * np.hypot(x, y)
    if not len(rows := np.flatnonzero(radius)):
        return np.array([45.0]), radius[:1]
    # A point at the origin has no angle, so it continues the spacing of its neighbours.
    known, all_rows = np.degrees(np.unwrap(np.arctan2(y, x)[rows])), np.arange(len(radius))
    slope = (known[-1] - known[0]) / max(rows[-1] - rows[0], 1)
    angle = np.interp(all_rows, rows, known - slope * rows) + slope * all_rows
    angle, first_rows = np.unique(angle.round(6) % 360, return_index=True)  # A closed curve repeats a point.
    return angle, radius[first_rows]


def _read_borders(table: InputTable) -> Records:
    average = table.options.average
    if table.options.column:
        raise InputError("A border file has no DA columns. Remove data.column, and set data.average.")
    x, y = (table.read_numbers(axis, signed=True) for axis in "xy")
    table.reject_rows("x", np.isnan(x + y), "or its y is not a number")
    rays = [_convert_to_polar(x[rows], y[rows]) for rows in table.frame.groupby("border").indices.values()]
    first_rows = InputTable(table.path, table.frame.drop_duplicates("border"), table.options)
    values = {
        "turn": first_rows.read_turns("turn"),
        "da": np.array([average_over_angles(angle, radius, average) for angle, radius in rays]).round(9),
        "minimum": np.array([radius.min() for _, radius in rays]),
    }
    note = "Some rays reach the limit of the search without a loss, so the DA is a lower bound."
    notes = (note,) if table.frame["is_censored"].any() else ()
    labels = first_rows.read_labels(*_POINT_COLUMNS)
    return Records(table.path, values, labels, "mm", definition=average, notes=notes)


def _is_from_program(program: str, table: InputTable) -> bool:
    return bool(table.frame.attrs.get("program") == program)


ELEGANT, BMAD = (
    Format(name.lower(), f"{name}'s border", _read_borders, partial(_is_from_program, name), _POINT_COLUMNS)
    for name in ("elegant", "Bmad")
)
FORMATS = ELEGANT, BMAD
