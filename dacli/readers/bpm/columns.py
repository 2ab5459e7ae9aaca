"""The roles of a BPM table's columns, their parsed cells, and the planes that channel names encode."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import Arrays, Floats, Ints
from dacli.bpm.kick import PLANES
from dacli.errors import InputError
from dacli.formatting import format_list, format_suggestion
from dacli.readers.archivers.history import NAME_LABELS, VALUE_LABELS
from dacli.readers.bpm.content import Channels
from dacli.readers.cells import normalize_label
from dacli.readers.table import find_column
from dacli.readers.timestamps import TIMESTAMP_LABELS
from dacli.readers.units import parse_position_unit, split_unit

type Roles = Mapping[str, Hashable]
"""The column label of each role."""

_ALIASES = {
    "bpm": "bpms bpmname bpmnames bpmid monitors monitorname names " + " ".join(NAME_LABELS),
    "turn": "turn turns turnnumber turnno turnindex atturn nturn",
    "time": " ".join(TIMESTAMP_LABELS),
    "date": "date",
    "plane": "plane axis",
    "bunch": "bunch bunchid",
    "x": "x h hor horiz horizontal xpos posx hpos xposition positionx allx",
    "y": "y v ver vert vertical ypos posy vpos yposition positiony ally",
    "value": "position pos " + " ".join(VALUE_LABELS),
    "other": "s index unnamed:0 remark remarks comment comments note notes",
}
READING_ROLES = ("x", "y", "value")
METADATA_ROLES = ("time", "date", "other")
_ROLE_BY_ALIAS = {alias: role for role, aliases in _ALIASES.items() for alias in aliases.split()}
_PLANE_BY_ALIAS = {alias: role.upper() for role in "xy" for alias in _ALIASES[role].split()}
_PLANE_BY_ALIAS |= {"0": "X", "1": "Y"}

_TOKEN = re.compile(r"[^\W_]+")
SUM_SIGNAL = re.compile(r"(?<![a-z])([xyhv]?sum|intensity|tmit|charge|dcct)(?![a-z])", re.IGNORECASE)
NON_POSITION_SIGNAL = re.compile(
    rf"{SUM_SIGNAL.pattern}|(?<![a-z])(sigma|current|lifetime|status|temp(erature)?|thermocouple|voltage"
    r"|pressure|vac(uum)?|flow|power|humidity)(?![a-z])",
    re.IGNORECASE,
)
_BPM_NAME = re.compile(r"bp[mhv]|monitor|pick.?up", re.IGNORECASE)
_DEVICE_CODE = re.compile(r"(?!.*[a-z]{4}).*\d")
_PLANE_AFTER_DIGIT = re.compile(r"(.*\d)([xyhv])", re.IGNORECASE)
_PLANE_IN_PREFIX = re.compile(r"([A-Za-z]*)([HVXY])[^A-Za-z].*")
_PUNCTUATION = " ._:/-([)]"


def get_role(label: object) -> str | None:
    """Return the role of the column `label`, ignoring any unit in it."""
    return _ROLE_BY_ALIAS.get(normalize_label(split_unit(label)[0]))


def get_plane(alias: object) -> str | None:
    """Return "X" or "Y" for an alias such as "hor" or 1, and None for any other value."""
    return _PLANE_BY_ALIAS.get(str(alias).strip().lower())


def find_roles(table: pd.DataFrame, overrides: Mapping[Any, str], file: str) -> Roles:
    """Return the first column of each role, except where `overrides` names the role's column."""
    roles = {role: label for label in table.columns[::-1] if (role := get_role(label))}
    for role, name in overrides.items():
        if (label := find_column(table, name)) is None:
            suggestion = format_suggestion(name, map(str, table.columns))
            raise InputError(f"{file} has no column '{name}' for data.columns.{role}. {suggestion}")
        roles = {key: column for key, column in roles.items() if column != label} | {role: label}
    return roles


def parse_keys(table: pd.DataFrame, roles: Roles, file: str) -> Arrays:
    """Return each row's `plane` and `bunch`, for those of the two that are in `roles`."""
    keys: Arrays = {}
    if "plane" in roles:
        codes, cells = pd.factorize(table[roles["plane"]], use_na_sentinel=False)
        if invalid := [cell for cell in cells if not get_plane(cell)]:
            raise InputError(f"{file} has the invalid plane '{invalid[0]}'. Use X or Y, H or V, or 0 or 1.")
        keys["plane"] = np.array([get_plane(cell) for cell in cells])[codes]
    if "bunch" in roles:
        keys["bunch"] = parse_integers(table[roles["bunch"]], "bunch", file)
    return keys


def parse_bpm_names(column: pd.Series, file: str) -> tuple[Ints, list[str]]:
    """Return each row's BPM index, and the BPM names in order of first appearance."""
    codes, cells = pd.factorize(column)
    if (codes < 0).any():
        raise InputError(f"{file}: data row {codes.argmin() + 1} has no monitor name. Fix or delete it.")
    return codes, [str(cell) for cell in cells]


def parse_floats(table: pd.DataFrame, file: str) -> Floats:
    for label in table.select_dtypes(exclude="number"):
        values = pd.to_numeric(table[label].astype("string"), errors="coerce")
        if (is_text := values.isna() & table[label].notna()).any():
            raise InputError(
                f"{file}: column '{label}' has the non-numeric value '{table[label][is_text].iloc[0]}'. "
                "Fix that cell, or see docs/inputs.md for the layouts of turn-by-turn tables."
            )
        table = table.copy(deep=False)
        table[label] = values
    return np.asarray(table.to_numpy(dtype=float, na_value=np.nan))


def parse_integers(column: pd.Series, quantity: str, file: str) -> Ints:
    values = parse_floats(column.to_frame(), file)[:, 0]
    if (invalid := ~(np.abs(values) < 1e15) | (values != np.floor(values))).any():
        raise InputError(f"{file}: each {quantity} must be an integer; got '{values[invalid][0]:g}'.")
    return values.astype(np.int64)


def find_turn_stride(column: pd.Series, file: str) -> int:
    """Return n if `column` has only every n-th turn."""
    turns = parse_integers(column.drop_duplicates(), "turn", file)
    return max(int(np.gcd.reduce(np.diff(turns))), 1)


def parse_turn_indices(column: pd.Series, file: str) -> Ints:
    """Return each row's offset from the first turn in sampling steps, so that missing turns leave gaps."""
    turns = parse_integers(column, "turn", file)
    distinct = np.sort(pd.unique(turns))
    indices: Ints = (turns - distinct[0]) // find_turn_stride(pd.Series(distinct), file)
    if indices.max() > 2 * len(distinct):
        raise InputError(
            f"{file} has only {len(distinct)} of the turns from {distinct[0]} to {distinct[-1]}. "
            "A file must hold one contiguous acquisition."
        )
    return indices


def split_channel_name(name: str) -> tuple[str, str | None]:
    """Return the BPM and plane of a name such as `BPM1:HOR`, by its last token that is a plane.

    The plane may be "Z", which is vertical only if no other channel has plane Y.
    """
    tokens = [token for token in _TOKEN.finditer(name) if _get_token_plane(token[0])]
    if not tokens:
        return name, None
    prefix, suffix = name[: tokens[-1].start()], name[tokens[-1].end() :]
    # A suffix without digits, such as EPICS's `-I`, is the signal type and not part of the BPM name.
    if any(map(str.isdigit, prefix)) and not any(map(str.isdigit, suffix)):
        bpm = re.sub(r"(?i)(?<![a-z])pos(ition)?$", "", prefix.rstrip(_PUNCTUATION))
    else:
        bpm = prefix + suffix.lstrip(_PUNCTUATION)
    return bpm.strip(" ._:/-") or name, _get_token_plane(tokens[-1][0])


def _get_token_plane(token: str) -> str | None:
    if token.lower() in ("z", "zpos", "posz"):
        return "Z"
    return None if token.isdecimal() else get_plane(token)


def infer_planes_from_prefixes(names: Sequence[str]) -> list[str] | None:
    """Return the planes of single-plane BPMs named like UEH21 and UEV43, or None for other names."""
    matches = [match for name in names if (match := _PLANE_IN_PREFIX.fullmatch(name))]
    if len(matches) < len(names) or len({match[1] for match in matches}) > 1:
        return None
    if {match[2] for match in matches} not in ({"H", "V"}, {"X", "Y"}):
        return None
    return ["X" if match[2] in "HX" else "Y" for match in matches]


def are_monitor_names(names: Sequence[str], needs_codes: bool) -> bool:
    """Return whether most `names` but those of other signals state a BPM or a plane.

    If not, most of all `names` must be candidates: with `needs_codes`, device codes such as PU07.
    """
    candidates = [name for name in names if not NON_POSITION_SIGNAL.search(name)]
    bpm_count = sum(bool(_BPM_NAME.search(name) or split_channel_name(name)[1]) for name in candidates)
    code_count = sum(not needs_codes or bool(_DEVICE_CODE.match(name)) for name in candidates)
    return 2 * bpm_count > len(candidates) or 2 * code_count > len(names)


def split_by_plane(channels: Channels, file: str) -> tuple[list[Channels], list[str]]:
    """Return each plane's channels under their BPM names, and the names of the non-position signals."""
    units = [parse_position_unit(name) for name in channels.names]
    names = {row: split_unit(name)[0] if units[row] else name for row, name in enumerate(channels.names)}
    parsed = {row: (name, channels.plane) for row, name in names.items() if not SUM_SIGNAL.search(name)}
    if channels.plane is None:
        positions = {row: name for row, name in names.items() if not NON_POSITION_SIGNAL.search(name)}
        parsed = _parse_channel_names(positions or names)
    groups = []
    for plane in (*PLANES, None):
        if rows := [row for row, (_, row_plane) in parsed.items() if row_plane == plane]:
            plane_units = sorted({units[row] for row in rows} - {""}) or [channels.unit]
            if len(plane_units) > 1:
                raise InputError(f"{file} mixes {format_list(plane_units)} in one plane. Use one unit.")
            readings = channels.readings if len(rows) == len(names) else channels.readings[rows]
            bpms = [parsed[row][0] for row in rows]
            is_held = None if channels.is_held is None else channels.is_held[rows]
            groups.append(Channels(bpms, readings, plane, channels.bunch, plane_units[0], is_held))
    return groups, [name for row, name in enumerate(channels.names) if row not in parsed]


def _parse_channel_names(names: Mapping[int, str]) -> dict[int, tuple[str, str | None]]:
    """Return the BPM and plane by the naming scheme that most rows match. Other rows are dropped."""
    parsed = {row: parts for row, name in names.items() if (parts := split_channel_name(name))[1]}
    planes = {plane for _, plane in parsed.values()}
    if planes == {"X", "Z"}:
        parsed = {row: (bpm, "X" if plane == "X" else "Y") for row, (bpm, plane) in parsed.items()}
    if 2 * len(parsed) > len(names) and planes != {"Z"}:
        return {row: (bpm, plane) for row, (bpm, plane) in parsed.items() if plane != "Z"}
    matches = {row: match for row, name in names.items() if (match := _PLANE_AFTER_DIGIT.fullmatch(name))}
    parsed = {row: (match[1], get_plane(match[2])) for row, match in matches.items()}
    if 2 * len(parsed) > len(names) and len({plane for _, plane in parsed.values()}) == 2:
        return parsed
    row_planes: Sequence[str | None] = infer_planes_from_prefixes(list(names.values())) or [None] * len(names)
    return {row: (name, plane) for (row, name), plane in zip(names.items(), row_planes, strict=True)}
