"""Lists of BPMs: ground-truth labels, a user's known bad BPMs, and bad-BPM lists in omc3's format."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from dacli.bpm.diagnosis import Diagnosis
from dacli.bpm.faults import PHASE_FAULTS, Fault, Finding
from dacli.bpm.kick import PLANES, Kick, normalize_name, replace_whitespace
from dacli.errors import InputError
from dacli.files import read_text
from dacli.formatting import format_list
from dacli.readers.bpm.columns import find_roles, get_plane, get_role, parse_keys, split_channel_name
from dacli.readers.cells import unescape_cell
from dacli.readers.table import find_column, is_tfs, load_table, read_text_head

type _TableSource = Path | str | pd.DataFrame

HEALTHY, UNSURE = "healthy", "unsure"
_LABEL_BY_ALIAS = (
    dict.fromkeys((HEALTHY, "good", "ok", "normal", "none", "false", "no", "0", "0.0", ""), HEALTHY)
    | dict.fromkeys((UNSURE, "unknown", "?"), UNSURE)
    | dict.fromkeys(("true", "yes", "1", "1.0"), "faulty")
)
_LABEL_COLUMNS = ("label", "faulty", "fault", "bad", "truth", "outlier", "anomaly", "verdict")
_OMC3_LIST_NAME = re.compile(r"bad_bpms_(?:iforest_)?([xy])(?:\.tfs)?$")
_SEPARATOR = re.compile(r"[\s,;]+")
_MAX_BPM_NAME_LENGTH = 200
_MAX_FILE_NAME_BYTES = 255  # On the common file systems.
_MAX_SUFFIX_BYTES = 35  # A bunch number and a list's suffix.

# omc3's summary script classifies each line of a list by one of these phrases.
_OMC3_PHRASES = {
    Fault.NAN: "Found NaN",
    Fault.FLAT: "Flat BPM",
    Fault.FROZEN: "Flat BPM for a time",
    Fault.CLIPPED: "Flat BPM at its peaks",
    Fault.DROPOUTS: "Exact zero or other fixed value",
    Fault.SPIKES: "Spiky BPM",
    Fault.OUTLIER: "Detected from SVD features",
    Fault.NO_BEAM: "Main resonance has not been found",
    Fault.WRONG_TUNE: "Tune too far from average",
} | dict.fromkeys(PHASE_FAULTS, "Phase too far from average")


def read_labels(source: _TableSource, kicks: Sequence[Kick]) -> list[list[str]]:
    """Return a label for each BPM of each kick. Unlisted BPMs are healthy if only faults are listed."""
    table = _read_label_table(source)
    default = UNSURE if (table["label"] == HEALTHY).any() else HEALTHY
    labels, has_match = [], False
    for kick in kicks:
        rows, names = table, list(map(normalize_name, kick.names))
        for column, value in (("file", Path(kick.file).name), ("bunch", kick.bunch), ("plane", kick.plane)):
            if column in rows:
                rows = rows[rows[column] == value]
        label_by_name = dict(zip(rows["bpm"], rows["label"], strict=True))
        labels.append([label_by_name.get(name, default) for name in names])
        has_match |= not label_by_name.keys().isdisjoint(names)
    if not has_match:
        raise InputError(
            f"No label matches the data: the first monitor is {kicks[0].names[0]} in {kicks[0].title}, "
            f"and the first label is for {', '.join(map(str, table.drop(columns='label').iloc[0]))}."
        )
    return labels


def _read_label_table(source: _TableSource) -> pd.DataFrame:
    """Return `bpm`, `label`, and any of `plane`, `bunch` and `file`. The default label is "faulty"."""
    table, file = load_table(source), _get_label_source_name(source)
    roles = find_roles(table, {}, file)
    if "bpm" not in roles:
        raise InputError(f"{file} needs the columns bpm and label; got {format_list(list(table.columns))}.")
    names, keys = table[roles["bpm"]].map(normalize_name), parse_keys(table, roles, file)
    labels = pd.DataFrame({"bpm": names, "label": _parse_label_column(table) or "faulty", **keys})
    if file_column := find_column(table, "file"):
        labels["file"] = [Path(str(cell)).name for cell in table[file_column]]
    return labels


def read_row_labels(source: _TableSource, row_count: int) -> list[str]:
    """Return one label for each of the `row_count` rows of a feature table."""
    labels = _parse_label_column(load_table(source))
    if len(labels) != row_count:
        file = _get_label_source_name(source)
        raise InputError(f"{file} needs a column `label` for all {row_count} data rows; got {len(labels)}.")
    return labels


def _get_label_source_name(source: _TableSource) -> str:
    return "The label table" if isinstance(source, pd.DataFrame) else str(source)


def _parse_label_column(table: pd.DataFrame) -> list[str]:
    if (column := find_column(table, *_LABEL_COLUMNS)) is None:
        return []
    cells = ("" if pd.isna(cell) else str(cell).strip() for cell in table[column])
    return [_LABEL_BY_ALIAS.get(cell.lower(), cell) for cell in cells]


def read_known_bad(source: _TableSource | Collection[str], bpm_names: Sequence[str]) -> dict[str, set[str]]:
    """Return each plane's names in a plain list, an omc3 list, or a table such as `anomalies.csv`.

    `bpm_names` are the data's BPMs, which resolve entries that contain spaces or a plane.
    """
    bpms = {_to_list_key(name): normalize_name(name) for name in bpm_names}
    known_bad: dict[str, set[str]] = {plane: set() for plane in PLANES}
    for name, plane in _read_entries(source, bpms):
        bpm, name_plane = split_channel_name(name)
        if _to_list_key(name) not in bpms and name_plane in PLANES and _to_list_key(bpm) in bpms:
            name, plane = bpm, name_plane
        for affected_plane in get_plane(plane) or PLANES:
            known_bad[affected_plane].add(bpms.get(_to_list_key(name), normalize_name(name)))
    return known_bad


def _to_list_key(name: str) -> str:
    return replace_whitespace(normalize_name(name))


def _read_entries(source: _TableSource | Collection[str], bpms: Container[str]) -> Iterable[tuple[str, str]]:
    """Return (name, plane) for each entry of `source`. An unrecognised plane stands for both."""
    if isinstance(source, pd.DataFrame):
        return _read_table_entries(source, "")
    if not isinstance(source, Path | str):
        return _parse_line_entries(source, "", bpms)
    path = Path(source)
    plane = match[1] if (match := _OMC3_LIST_NAME.search(path.name)) else ""
    if path.suffix.lower() not in (".xlsx", ".parquet") and not is_tfs(text := read_text(path)):
        lines = [line for line in text.splitlines() if _split_tokens(line)]
        if plane or not lines or not _is_header(_split_tokens(lines[0]), bpms):
            return _parse_line_entries(lines, plane, bpms)
    return _read_table_entries(path, plane)


def _read_table_entries(source: Path | pd.DataFrame, plane: str) -> Iterable[tuple[str, str]]:
    if isinstance(source, Path) and is_tfs(head := read_text_head(source)) and head.split()[-1][0] == "%":
        return []  # omc3 writes only the header if it finds no bad BPM.
    table = _read_label_table(source)
    table = table[~table["label"].isin((HEALTHY, UNSURE))]
    return zip(table["bpm"], table.get("plane", [plane] * len(table)), strict=True)


def _parse_line_entries(lines: Iterable[str], plane: str, bpms: Container[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        # The first name is followed by further names, a plane, or a reason.
        first_name, tokens = _split_first_name(line, bpms)
        line_plane = plane or (tokens[0] if tokens and not tokens[0].isdecimal() else "")
        yield first_name, line_plane
        if tokens and _to_list_key(tokens[0]) in bpms:
            yield from ((name, line_plane) for name in tokens)


def _split_first_name(line: str, bpms: Container[str]) -> tuple[str, list[str]]:
    """Return the longest prefix of `line` that is a BPM (names may have spaces), and the other tokens."""
    line = line.strip()
    separators = _SEPARATOR.finditer(line[:_MAX_BPM_NAME_LENGTH])
    for end in reversed([*(separator.start() for separator in separators), len(line)]):
        prefix = unescape_cell(line[:end]).strip("\"'")
        bpm = split_channel_name(prefix)[0] if end == len(line) else prefix
        if _to_list_key(prefix) in bpms or _to_list_key(bpm) in bpms:
            return prefix, _split_tokens(line[end:])
    first_name, *tokens = _split_tokens(line) or [line]
    return first_name, tokens


def _is_header(tokens: Sequence[str], bpms: Container[str]) -> bool:
    """Return whether `tokens` are column names, as opposed to "NAME Flat BPM" or a name such as "BPM 1"."""
    roles = [get_role(token) for token in tokens]
    is_entry = normalize_name(tokens[0]) in bpms or (len(tokens) > 1 and tokens[1][:1].isdecimal())
    return "bpm" in roles and not is_entry and (roles[0] is not None or "plane" in roles)


def _split_tokens(line: str) -> list[str]:
    return [unescape_cell(token).strip("\"'") for token in _SEPARATOR.split(line.partition("#")[0]) if token]


def format_omc3_lists(diagnoses: Sequence[Diagnosis]) -> dict[str, str]:
    """Return the bad-BPM list of each file, bunch and plane, by the file name that omc3 would give it."""
    stems = build_file_stems([diagnosis.kick for diagnosis in diagnoses])
    lists = {}
    for diagnosis in diagnoses:
        kick = diagnosis.kick
        findings = zip(map(replace_whitespace, kick.names), diagnosis.findings, strict=True)
        lines = (f"{name} {_format_finding(finding)}\n" for name, finding in findings if finding)
        lists[f"{stems[kick.file, kick.bunch]}.bad_bpms_{kick.plane.lower()}"] = "".join(lines)
    return lists


def _format_finding(finding: Finding) -> str:
    if finding.fault is Fault.KNOWN_BAD:
        return "Known bad BPM"
    explanation = f"{finding.reason}, {finding.detail}" if finding.detail else finding.reason
    return f"{_OMC3_PHRASES.get(finding.fault, 'Detected from SVD')} ({explanation})"


def build_file_stems(kicks: Sequence[Kick]) -> dict[tuple[str, int], str]:
    """Return a unique file stem for each (file, bunch), with omc3's bunch suffix for multi-bunch files."""
    keys = dict.fromkeys((kick.file, kick.bunch) for kick in kicks)
    bunch_counts = Counter(file for file, _ in keys)
    names = flatten_file_names(bunch_counts, _MAX_FILE_NAME_BYTES - _MAX_SUFFIX_BYTES)
    return {
        (file, bunch): f"{names[file]}_bunchID{bunch}" if bunch_counts[file] > 1 else names[file]
        for file, bunch in keys
    }


def flatten_file_names(files: Collection[str], max_bytes: int = _MAX_FILE_NAME_BYTES) -> dict[str, str]:
    """Map relative paths to names for one directory. Overlong and case-colliding names get a hash."""
    names = {file: re.sub(r"[/\\]", "_", file) or "data" for file in files}
    counts = Counter(name.casefold() for name in names.values())
    for file, name in names.items():
        if len(encoded := os.fsencode(name)) > max_bytes or counts[name.casefold()] > 1:
            suffix = "".join(Path(name).suffixes[-2:])[-12:]
            stem = encoded[: max_bytes - 60].decode(errors="ignore").removesuffix(suffix)
            names[file] = f"{stem}-{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}{suffix}"
    return names
