"""Turn-by-turn formats of control systems (SDDS, LHC text, DOROS, IOTA, SuperKEKB) and of tracking codes."""

import logging
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dacli.arrays import Floats, find_changes
from dacli.bpm.kick import PLANES, Kick, replace_whitespace
from dacli.errors import InputError, wrap_errors
from dacli.files import is_gzip_file, open_bytes, read_text
from dacli.limits import MAX_READINGS
from dacli.readers.archivers.sources import read_sdds_table
from dacli.readers.bpm.arrays import update_hdf5_file
from dacli.readers.bpm.columns import find_turn_stride, infer_planes_from_prefixes, parse_integers
from dacli.readers.bpm.content import Channels, Content, InputFile, NotReadingsError, RawArrays
from dacli.readers.bpm.table_writer import CellUpdates
from dacli.readers.bpm.tables import parse_table
from dacli.readers.table import is_tfs, parse_tfs

type _ChannelUpdates = Sequence[tuple[str, int, str, Floats]]
"""The plane, row, BPM name and new readings of each changed channel."""

_DOROS_COUNT_KEYS = {"oscillations": "nbOscillationSamplesRead", "positions": "nbOrbitSamplesRead"}
_SDDS_POSITION_KEYS = ("horPositionsConcentratedAndSorted", "verPositionsConcentratedAndSorted")
_LHC_TEXT_START = re.compile(r"\s*(#.*\n\s*)+[01][ \t]+\S*[A-Za-z]\S*[ \t]")
_SUPERKEKB_START = re.compile(r'\(\s*"\w+"\s*->\s*\{')
_SUPERKEKB_ENTRY = re.compile(r'\(\s*"(\w+)"\s*->\s*\{\s*\{([^}]*)\}\s*,\s*\{([^}]*)\}')

# The package logs each error before raising it, which Python prints if there is no handler.
logging.getLogger("turn_by_turn").addHandler(logging.NullHandler())


def read_sdds(file: InputFile) -> Content | None:
    if not file.signature.startswith(b"SDDS"):
        return None
    import sdds

    path = file.path
    with open_bytes(path) as stream:
        header, header_end, _ = stream.read(1 << 20).partition(b"&data")
    is_sps = b"MonNames" in header
    if re.search(rb"(?i)&column[^&]*\bname *= *\W?(time|turn)\b", header):
        return replace(parse_table(read_sdds_table(path), file.name, file.options), to_bytes=None)
    if header_end and not (is_sps or b"nbOfCapTurns" in header):
        raise NotReadingsError(f"{path} is SDDS with no column Time or Turn, and no LHC, PSB or SPS kick.")
    with _open_uncompressed(path, "SDDS") as uncompressed:
        if not is_sps:
            return _convert_lhc_sdds(sdds.read(uncompressed))
        from turn_by_turn import sps

        return _convert_tbt_data(sps.read_tbt(uncompressed), partial(_update_sps_file, path), "sps")


def _convert_lhc_sdds(stored: Any) -> Content:
    """Convert the arrays directly, as the turn-by-turn package's copies take as long as the analysis."""
    names = list(map(str, stored.values["bpmNames"]))
    shape = len(names), stored.values["nbOfCapBunches"], stored.values["nbOfCapTurns"]
    planes = [stored.values[key].reshape(shape) for key in _SDDS_POSITION_KEYS]
    planes = [readings.astype(np.result_type(readings.dtype.newbyteorder("="), "f4")) for readings in planes]
    bunch_ids = stored.values["BunchId" if "BunchId" in stored.values else "horBunchId"]
    bunches = [int(bunch_ids[index]) for index in range(planes[0].shape[1])]
    # LEIR stores the BPMs of both planes in the first array, and zeros in the second.
    is_leir = infer_planes_from_prefixes(names) is not None and not np.nan_to_num(planes[1]).any()
    is_booster = "acqStampMilli" in stored.values and not is_leir

    def to_channels(arrays: RawArrays) -> list[Channels]:
        horizontal = -arrays[0] if is_booster else arrays[0]  # The Booster's x has the opposite sign.
        by_plane = [(None, horizontal)] if is_leir else [("X", horizontal), ("Y", arrays[1])]
        return [
            Channels(names, readings[:, index], plane, bunch)
            for index, bunch in enumerate(bunches)
            for plane, readings in by_plane
        ]

    def to_bytes(arrays: RawArrays) -> bytes:
        return _update_sdds(stored, dict(zip(_SDDS_POSITION_KEYS, arrays, strict=True)))

    return Content(planes, to_channels, to_bytes, None if is_leir else "psb" if is_booster else "lhc")


def _update_sps_file(path: Path, updates: _ChannelUpdates) -> bytes:
    import sdds

    with _open_uncompressed(path, "SDDS") as uncompressed:
        stored = sdds.read(uncompressed)
    arrays = {}
    for plane, _, name, readings in updates:
        keys = (name + suffix for suffix in ((".H", ".h", "") if plane == "X" else (".V", ".v", "")))
        arrays[next(key for key in keys if key in stored.values)] = readings
    return _update_sdds(stored, arrays)


def _update_sdds(stored: Any, arrays: Mapping[str, Floats]) -> bytes:
    import sdds

    for key, readings in arrays.items():
        stored.values[key] = readings.reshape(np.shape(stored.values[key]))
        if stored.definitions[key].type != "float":
            stored.definitions[key].type = "double"  # Integer types cannot hold NaN.
    return _capture_file(partial(sdds.write, stored))


def encode_lhc_sdds(horizontal: Kick, vertical: Kick) -> bytes:
    """Return the two planes of one bunch as a file in the LHC's binary SDDS format."""
    from turn_by_turn import TbtData, TransverseData, write_tbt

    planes = TransverseData(*(pd.DataFrame(kick.readings, kick.names) for kick in (horizontal, vertical)))
    tbt_data = TbtData([planes], horizontal.turn_count, meta={"date": datetime.fromtimestamp(0, UTC)})
    return _capture_file(lambda path: write_tbt(path, tbt_data))


def _capture_file(write: Callable[[Path], object]) -> bytes:
    """Return the bytes that `write`, which accepts only a path, writes to a temporary file."""
    with tempfile.TemporaryDirectory() as directory:
        write(path := Path(directory, "kick.sdds"))
        return path.read_bytes()


def read_lhc_text(file: InputFile) -> Content | None:
    """Read one line per channel: plane (0 or 1), name, position, readings.

    The turn-by-turn package reads this format too, but value by value.
    """
    if not _LHC_TEXT_START.match(file.text_head):
        return None
    path, lines = file.path, read_text(file.path).split("\n")
    row_lines = [index for index, line in enumerate(lines) if line.lstrip()[:1] not in ("", "#")]
    planes, names, rows = [], [], list[Floats]()
    for index in row_lines:
        fix = "Expected 0 or 1, a name, a position and the readings."
        with wrap_errors(f"{path}: line {index + 1} is damaged", fix, (KeyError, ValueError)):
            plane_code, name, _, cells = lines[index].split(maxsplit=3)
            planes.append({"0": "X", "1": "Y"}[plane_code])
            names.append(name)
            rows.append(np.loadtxt([cells], ndmin=1, comments=None))
        if len(rows[-1]) != len(rows[0]):
            counts = f"{len(rows[-1])} readings instead of {len(rows[0])}"
            raise InputError(f"{path} seems truncated: line {index + 1} has {counts}. Copy it again.")
    readings = np.array(rows)
    # The turn-by-turn package appends the bunch number to the file name.
    bunch = int(match[1]) if (match := re.search(r"_(\d{1,9})(\.sdds)?$", path.name)) else 0
    rows_by_plane = {plane: np.flatnonzero(np.array(planes) == plane) for plane in PLANES if plane in planes}

    def to_channels(arrays: RawArrays) -> list[Channels]:
        return [
            Channels([names[row] for row in plane_rows], arrays[0][plane_rows], plane, bunch)
            for plane, plane_rows in rows_by_plane.items()
        ]

    def to_bytes(arrays: RawArrays) -> bytes:
        indices = np.arange(len(readings)), 3 + np.arange(readings.shape[1])
        return CellUpdates.from_changes(readings, arrays[0], *indices).apply_to_lines(lines, row_lines)

    return Content([readings], to_channels, to_bytes, "ascii")


def format_lhc_text(kicks: Sequence[Kick]) -> str:
    """Return the planes of one bunch in the LHC's text format. The planes may have different BPMs."""
    lines = ["#SDDSASCIIFORMAT v1"]
    for kick in kicks:
        for row, name in enumerate(kick.names):
            cells = " ".join(map("{:.9g}".format, kick.readings[row].tolist()))
            lines.append(f"{PLANES.index(kick.plane)} {replace_whitespace(name)} {row} {cells}")
    return "\n".join(lines) + "\n"


def read_superkekb(file: InputFile) -> Content | None:
    if not _SUPERKEKB_START.search(file.text_head):
        return None
    from turn_by_turn import read_tbt

    with _open_uncompressed(file.path, "SuperKEKB") as uncompressed:
        text = uncompressed.read_bytes()
        if text.count(b"{") != text.count(b"}"):  # The package would silently drop the incomplete BPM.
            raise EOFError("unbalanced braces")
        tbt_data = read_tbt(uncompressed, "superkekb")
        return _convert_tbt_data(tbt_data, partial(_update_superkekb_file, file.path), "superkekb")


def _update_superkekb_file(path: Path, updates: _ChannelUpdates) -> bytes:
    texts = {(name, plane): ",".join(map(repr, new.tolist())) for plane, _, name, new in updates}

    def update_entry(entry: re.Match[str]) -> str:
        x, y = texts.get((entry[1], "X"), entry[2]), texts.get((entry[1], "Y"), entry[3])
        return f'("{entry[1]}"->{{{{{x}}},{{{y}}}'

    return _SUPERKEKB_ENTRY.sub(update_entry, read_text(path).replace("\\\n", "")).encode()


def read_doros_or_iota(file: InputFile) -> Content | None:
    if not file.signature.startswith(b"\x89HDF"):
        return None
    import h5py

    path, requested = file.path, file.options.doros
    with _open_uncompressed(path, "HDF5") as uncompressed:
        with h5py.File(uncompressed, "r") as stored:
            sizes: list[int] = []  # A small HDF5 file can declare datasets of any size.
            stored.visititems(lambda _, item: sizes.append(getattr(item, "size", 0) or 0))
            if sum(sizes) > MAX_READINGS:
                raise InputError(f"{path} has {sum(sizes):,} values; the limit is {MAX_READINGS:,}.")
            keys, groups = list(stored), [item for item in stored.values() if isinstance(item, h5py.Group)]
            doros_types = [
                data_type
                for data_type, count_key in _DOROS_COUNT_KEYS.items()
                if any(count_key in group and np.any(group[count_key][()]) for group in groups)
            ]
            has_plane_groups = any("Horizontal" in group for group in groups)
        if requested and doros_types and requested not in doros_types:
            raise InputError(f"data.doros is '{requested}', but {path} has only DOROS {doros_types[0]}.")
        if doros_types:
            return _read_doros(path, uncompressed, requested or doros_types[0])
        if has_plane_groups or any(key.startswith("N:") for key in keys):
            return _read_iota(path, uncompressed, keys, has_plane_groups)
    return None


def _read_doros(path: Path, uncompressed: Path, data_type: str) -> Content:
    from turn_by_turn import doros

    def update_file(updates: _ChannelUpdates) -> bytes:
        keys = doros.DataKeys.get_data_keys(data_type).data
        return update_hdf5_file(path, {f"{name}/{keys[plane]}": new for plane, _, name, new in updates})

    tbt_data = doros.read_tbt(uncompressed, data_type=data_type)
    return _convert_tbt_data(tbt_data, update_file, f"doros_{data_type}")


def _read_iota(path: Path, uncompressed: Path, keys: list[str], is_version_2: bool) -> Content:
    from turn_by_turn import iota

    reader = iota.VersionTwoReader if is_version_2 else iota.VersionOneReader
    suffixes = {plane: f"/{reader.planes[plane]}" if is_version_2 else "" for plane in PLANES}
    bpm_keys = {plane: [key for key in keys if reader.is_bpm_key(key, plane)] for plane in PLANES}

    def update_file(updates: _ChannelUpdates) -> bytes:
        datasets = {bpm_keys[plane][row] + suffixes[plane]: new for plane, row, _, new in updates}
        return update_hdf5_file(path, datasets)

    return _convert_tbt_data(reader(uncompressed).tbt_data, update_file, "iota" if is_version_2 else None)


@contextmanager
def _open_uncompressed(path: Path, format_name: str) -> Iterator[Path]:
    """Yield the path of the uncompressed file, and convert any exception of the block to `InputError`."""
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        uncompressed = path
        if is_gzip_file(path):
            uncompressed = Path(directory, "uncompressed")
            with open_bytes(path) as source, uncompressed.open("wb") as target:
                shutil.copyfileobj(source, target)
        problem = f"{path} is truncated or damaged, or is not {format_name} turn-by-turn data"
        with wrap_errors(problem, "Copy it again."):
            try:
                yield uncompressed
            except MemoryError as error:  # A damaged length field requests an arbitrary allocation.
                raise OverflowError("an array does not fit in memory") from error


def _convert_tbt_data(
    tbt_data: Any, encode: Callable[[_ChannelUpdates], bytes], omc3_type: str | None
) -> Content:
    """Convert the turn-by-turn package's `TbtData` of a single-bunch format."""
    (matrices,), (bunch,) = tbt_data.matrices, tbt_data.bunch_ids
    planes = [
        Channels(list(map(str, frame.index)), frame.to_numpy(float), plane, int(bunch))
        for plane in PLANES
        if len(frame := matrices[plane])
    ]

    def to_channels(arrays: RawArrays) -> list[Channels]:
        return [replace(old, readings=new) for old, new in zip(planes, arrays, strict=True)]

    def to_bytes(arrays: RawArrays) -> bytes:
        updates = [
            (str(old.plane), row, old.names[row], new[row])
            for old, new in zip(planes, arrays, strict=True)
            for row in np.flatnonzero(find_changes(old.readings, new).any(axis=1)).tolist()
        ]
        return encode(updates)

    return Content([plane.readings for plane in planes], to_channels, to_bytes, omc3_type)


def read_tracking_output(file: InputFile) -> Content | None:
    """Read MAD-NG's output, which has a `name` column, or PTC's and MAD-X's, which have `#segment` lines.

    The turn-by-turn package reads these too, but value by value, and it pads the turns of a lost particle.
    """
    if not is_tfs(file.text_head):
        return None
    path, lines = file.path, read_text(file.path).split("\n")
    table = parse_tfs(lines, path).rename(columns=str.lower)
    segments = {index: line.split()[-1] for index, line in enumerate(lines) if line.startswith("#segment")}
    required = ["turn", "x", "y", *(["number"] if segments else ["name", "id"])]
    if missing := [column for column in required if list(table.columns).count(column) != 1]:
        raise NotReadingsError(
            f"{path} is a TFS table without the column '{missing[0]}', so it is not tracking output. "
            "Pass an optics model with --optics."
        )
    particles = parse_integers(table["number" if segments else "id"], "particle", file.name)
    if segments:
        names = pd.Series(segments).reindex(table.index, method="ffill")
        if names.hasnans:
            raise InputError(f"{path} is damaged: it has rows before the first #segment line.")
        is_trackone = any("TRACKONE" in line for line in lines[: min(segments)])
        omc3_type = "trackone" if is_trackone else "ptc"
        # As in the turn-by-turn package, whose names and bunch numbers omc3 uses.
        keys = pd.DataFrame({"bpm": names, "bunch": np.abs(particles)})
        keys = keys.assign(bpm=names.str.upper(), bunch=keys["bunch"] - 1) if is_trackone else keys
        keys = keys[~names.str.lower().str.split("$").str[-1].isin(("start", "end"))]
    else:
        keys, omc3_type = pd.DataFrame({"bpm": table["name"], "bunch": particles - 1}), "madng"
    if keys.empty:
        raise InputError(f"{path} has no monitor readings. Add observation points to the tracking.")
    table = table.loc[keys.index]
    long_table = keys.assign(turn=table["turn"], **{f"{plane} [m]": table[plane] for plane in "xy"})
    content = parse_table(long_table, file.name, replace(file.options, columns={}))

    def to_bytes(arrays: RawArrays) -> bytes:
        columns = np.array([list(table.columns).index(plane) for plane in "xy"])
        updates = CellUpdates.from_changes(content.arrays[0], arrays[0], np.arange(len(table)), columns)
        return updates.apply_to_lines(lines, table.index)

    has_all_turns = find_turn_stride(table["turn"], file.name) == 1  # omc3 cannot read skipped turns.
    return replace(content, to_bytes=to_bytes, omc3_type=omc3_type if has_all_turns else None)
