"""Lattices as the text of Xsuite's JSON or of MAD-X, which only workers parse, and their field errors."""

import gzip
import io
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import Floats
from dacli.errors import InputError, wrap_errors
from dacli.files import find_data_files, read_text
from dacli.formatting import format_list
from dacli.readers.aperture.records import normalize_seed, parse_path_labels, strip_common_affixes
from dacli.readers.table import find_column, load_table

_MADX_SUFFIXES = (".madx", ".mad", ".seq", ".str")
_MADX_SEQUENCE = re.compile(r"^[^!/\n]*:\s*(sequence|line)\b", re.IGNORECASE | re.MULTILINE)
_STRENGTH_COLUMN = re.compile(r"k(1?\d|20)(s?)l", re.IGNORECASE)
_ALIGNMENT_COLUMNS = ("dx", "dy", "ds", "dphi", "dtheta", "dpsi")


@dataclass(frozen=True, repr=False)
class PackedLine:
    seed: int | str
    packed_text: bytes
    """Gzipped, as 60 uncompressed lines of a collider would exhaust the memory."""
    files: tuple[Path, ...] = ()


def read_lines(source: Any) -> list[PackedLine]:
    """Read a tuple of paths, an `xtrack.Line`, a list of lines, or a mapping from seeds to lines."""
    if isinstance(source, tuple) and all(isinstance(path, Path) for path in source):
        return _read_files(source)
    if not isinstance(source, Mapping):
        source = dict(enumerate(source if isinstance(source, list | tuple) else [source], 1))
    return [_pack_line(seed, line) for seed, line in source.items()]


def _read_files(paths: tuple[Path, ...]) -> list[PackedLine]:
    names = {f: f.name.lower().removesuffix(".gz") for f in find_data_files(paths, [".json", ".madx"])}
    files = [file for file, name in names.items() if file in paths or name.endswith(".json")]
    if not (files := files or [file for file, name in names.items() if name.endswith(_MADX_SUFFIXES)]):
        raise InputError(f"{paths[0]} contains no .json or .madx file. Save each seed with line.to_json().")
    # MAD-X files without a sequence, such as strengths, belong to every seed.
    shared = [file for file in files if _is_madx_fragment(file)]
    if not (lattices := [file for file in files if file not in shared]):
        raise InputError(
            f"{files[0]} is neither an Xsuite line in JSON nor a MAD-X sequence. Xsuite follows no `call`, "
            "so list the sequence's file too."
        )
    return [
        _pack_files(seed, [file for file in files if file == lattice or file in shared])
        for seed, lattice in zip(infer_seeds(lattices), lattices, strict=True)
    ]


def _is_madx_fragment(file: Path) -> bool:
    if file.suffix == ".py" or ".json" in file.suffixes:
        return False
    text = read_text(file)
    return not (text.lstrip().startswith("{") or _MADX_SEQUENCE.search(text))


def infer_seeds(files: list[Path]) -> list[int | str]:
    labels = [parse_path_labels(file).get("seed") for file in files]
    if None in labels or len(set(map(normalize_seed, labels))) < len(files):
        labels = list(strip_common_affixes(files)) if len(files) > 1 else ["1"]
    names = [normalize_seed(name) for name in labels]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} files map to seed {name}. Give each a name such as seed_7.json.")
    are_numbers = all(name.isdecimal() for name in names)
    return [int(name) if are_numbers else name for name in names]


def _pack_files(seed: int | str, files: list[Path]) -> PackedLine:
    texts = [_convert_python_lattice(file) if file.suffix == ".py" else read_text(file) for file in files]
    if len(texts) > 1 and any(text.lstrip().startswith("{") for text in texts):
        raise InputError(f"Only MAD-X files can be joined into one lattice; got {format_list(files)}.")
    return PackedLine(seed, gzip.compress("\n".join(texts).encode(), compresslevel=1), tuple(files))


def _convert_python_lattice(file: Path) -> str:
    """Run the script here, since Xsuite loads Python only from a file."""
    import xtrack

    stream = io.StringIO()
    with wrap_errors(f"Xsuite cannot load {file}", "Check it with xtrack.load."):
        xtrack.load(file).to_json(stream, indent=None)
    return stream.getvalue()


def _pack_line(seed: int | str, line: Any) -> PackedLine:
    import xtrack

    if not isinstance(line, xtrack.Line):
        raise InputError(f"`lattice` must be Xsuite lines, files or a function; got {type(line).__name__}.")
    stream = io.StringIO()
    line.to_json(stream, indent=None)
    return PackedLine(seed, gzip.compress(stream.getvalue().encode(), compresslevel=1))


def read_error_table(path: Path) -> dict[str, Floats]:
    """Return the errors in MAD-X's ESAVE table by lower-case name, as (rows, normal and skew, orders).

    Elements without errors are left out, and so are the orders above an element's last error.
    """
    table = load_table(path)
    columns = {label: match for label in table if (match := _STRENGTH_COLUMN.fullmatch(str(label).strip()))}
    name_column = find_column(table.columns, "name")
    if name_column is None or not columns:
        raise InputError(
            f"{path} needs the columns NAME and K0L, K0SL, K1L, …, as MAD-X's ESAVE writes them; "
            f"got {format_list(list(table))}."
        )
    for name in _ALIGNMENT_COLUMNS:
        if (label := find_column(table.columns, name)) and _parse_numbers(table[label], path).any():
            raise InputError(
                f"{path} has misalignments in {label}, and `errors.tables` applies only field errors. "
                "Save each misaligned and corrected seed as a line instead."
            )
    strengths = np.zeros((len(table), 2, 1 + max(int(match[1]) for match in columns.values())))
    for label, match in columns.items():
        strengths[:, len(match[2]), int(match[1])] = _parse_numbers(table[label], path)
    if (is_unnamed := table[name_column].isna()).any():
        raise InputError(f"{path}: {name_column} is empty in row {is_unnamed.argmax() + 1}. Fill it in.")
    names = table[name_column].astype(str).str.strip().str.lower().str.partition(":")[0]
    errors: dict[str, Floats] = {}
    for name, rows in names.groupby(names, sort=False).indices.items():
        if len(orders := np.flatnonzero(strengths[rows].any(axis=(0, 1)))):
            errors[str(name)] = strengths[rows, :, : orders[-1] + 1]
    return errors


def _parse_numbers(column: pd.Series, path: Path) -> Floats:
    values = np.asarray(pd.to_numeric(column, errors="coerce"), float)
    if (is_invalid := ~np.isfinite(values)).any():
        row = int(is_invalid.argmax())
        raise InputError(f"{path}: {column.name} must be a number in row {row + 1}; got '{column.iat[row]}'.")
    return values
