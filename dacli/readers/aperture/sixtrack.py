"""SixTrack's fort.10 files in SixDesk's tree: <study>/<seed>/simul/<qx>_<qy>/<amp1>_<amp2>/e<n>/<angle>/.

Paths are strings here, because pathlib is slow for the tens of thousands of jobs in a tree.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, batched, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute
from numpy.typing import NDArray

from dacli.aperture.definitions import make_even_angles
from dacli.aperture.scan import ANGLE_TOLERANCE
from dacli.arrays import Floats, Ints
from dacli.errors import InputError, wrap_errors
from dacli.formatting import format_list
from dacli.parallel.threads import map_threads
from dacli.readers.aperture.records import Format, InputTable, ReadOptions, Records

FILE_NAMES = ("fort.10.gz", "fort.10")
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_JOB_PATH = re.compile(rf"(.*)/(\d+)/simul/{_NUMBER}_{_NUMBER}/{_NUMBER}_{_NUMBER}/e[\d.]+/(\d+(?:\.\d*)?)")
"""Excludes concatenated copies, in directories such as `2-26`, and the symlinks `.1`, `.2`, … to angles."""
_JOB_LABELS = ["seed", "tunex", "tuney", "amp1", "amp2", "angle"]
_COLUMN_COUNT = 60
_COLUMN_INDICES = {"turn_max": 0, "betx": 4, "sturns1": 21, "sturns2": 22, "emitx": 45, "emity": 46}
"""The required columns of fort.10, under their names in SixDeskDB's database."""
_TABLE_COLUMNS = "job", "gamma_over_emit", *_COLUMN_INDICES
_ASSIGNMENT = re.compile(r"""(?m)^\s*(?:export\s+)?(emit|gamma|runtype)=["']?([^\s;"']*)""")
_RUNTYPE_BRANCH = re.compile(
    r"""(?ms)^\s*(?:el)?if\s[^\n]*\$\{?runtype[}"\s]*==?[\s"']*(\w+).*?(?=^\s*(?:elif|else|fi)\b)"""
)
_BATCH_SIZE = 64
_MAX_ANGLE_COUNT = 500
_GZIP_MAGIC = b"\x1f\x8b"


def find_jobs(directory: Path) -> list[str]:
    """Return the job directories if `directory` is a tree, a subtree or a parent. List nothing else in it."""
    root = directory.resolve()
    prefix, last_parts = glob.escape(root.as_posix()), root.parts[:-6:-1]
    patterns = [f"{prefix}{'/[!.]*' * depth}/simul/*/*/*/*" for depth in range(4)]
    if "simul" in last_parts:
        patterns.insert(0, prefix + "/*" * (4 - last_parts.index("simul")))
    for pattern in patterns:
        paths = (path.replace(os.sep, "/") for path in glob.iglob(pattern, include_hidden=True))  # noqa: PTH207
        if jobs := [path for path in paths if _JOB_PATH.fullmatch(path)]:
            return jobs
    return []


def has_other_entries(directory: Path, jobs: Sequence[str]) -> bool:
    """Return whether a `directory` above the studies of `jobs` has an entry that leads to none of them."""
    root, studies = directory.resolve(), map(Path, {job.rsplit("/", 6)[0] for job in jobs})
    entries = {study.relative_to(root).parts[:1] for study in studies if study.parent.is_relative_to(root)}
    return bool(entries) and any((child.name,) not in entries for child in root.iterdir())


def load_jobs(jobs: Sequence[str], options: ReadOptions) -> list[InputTable]:
    """Return a table per study, laid out like SixDeskDB's database. A job with no result is a row of NaN."""
    studies = defaultdict(list)
    for match in filter(None, map(_JOB_PATH.fullmatch, sorted(set(jobs)))):
        studies[match[1]].append(match)
    return [_load_study(Path(study), matches, options) for study, matches in studies.items()]


def _load_study(study: Path, jobs: Sequence[re.Match[str]], options: ReadOptions) -> InputTable:
    # Decompression takes most of the time, and releases the global interpreter lock.
    batches = batched((job[0] for job in jobs), _BATCH_SIZE, strict=False)
    results = map_threads(_load_batch, batches, jobs=2)
    batch_files, batch_row_counts, batch_values = zip(*results, strict=True)
    row_counts, values = np.concatenate(batch_row_counts), np.concatenate(batch_values)
    if np.isnan(values).all():
        raise InputError(f"No job of {study} has a readable fort.10 or fort.10.gz yet.")
    labels = np.array([job.groups()[1:] for job in jobs], float).repeat(row_counts, axis=0)
    columns = dict(zip([*_JOB_LABELS, *_COLUMN_INDICES], [*labels.T, *values.T], strict=True))
    columns["job"] = np.arange(len(jobs)).repeat(row_counts)
    frame = pd.DataFrame(columns | {"gamma_over_emit": _read_gamma_over_emit(study)})
    frame.attrs["study"] = study.name
    return InputTable(study, frame, options, tuple(Path(f) for files in batch_files for f in files if f))


def _load_batch(directories: Sequence[str]) -> tuple[Sequence[str], list[int], Floats]:
    """Return each job's result file (or ""), each job's row count, and the rows of all jobs."""
    files, contents = zip(*map(_read_result, directories), strict=True)
    cells = list(map(_split_cells, _decompress_files(contents)))
    try:
        values = _parse_floats(np.concatenate(cells))
    except ValueError:
        for file, job_cells in zip(files, cells, strict=True):
            with wrap_errors(f"{file} is damaged", "Delete it, or run that job again.", ValueError):
                _parse_floats(job_cells)
        raise
    return files, list(map(len, cells)), values


def _read_result(directory: str) -> tuple[str, bytes]:
    for name in FILE_NAMES:
        with suppress(OSError), open(f"{directory}/{name}", "rb", buffering=0) as stream:  # noqa: PTH123
            return stream.name, stream.readall()
    return "", b""


def _decompress_files(contents: Sequence[bytes]) -> list[bytes]:
    """Return the decompressed `contents`, with b"" for a damaged file."""
    # A gzip file ends with its size, so one call serves many files. A call per file makes threads contend.
    offsets = list(accumulate((int.from_bytes(content[-4:], "little") for content in contents), initial=0))
    if all(content.startswith(_GZIP_MAGIC) for content in contents) and offsets[-1] < len(contents) << 20:
        with suppress(OSError):
            buffer = pyarrow.decompress(b"".join(contents), offsets[-1], "gzip", asbytes=True)
            return [buffer[start:end] for start, end in pairwise(offsets)]
    if len(contents) > 1:
        return [_decompress_files([content])[0] for content in contents]
    return [b"" if contents[0].startswith(_GZIP_MAGIC) else contents[0]]


def _split_cells(content: bytes) -> NDArray[np.bytes_]:
    """Return the required cells of one fort.10 as text, or a row of NaN if it is empty or truncated."""
    indices, line_length = list(_COLUMN_INDICES.values()), content.find(b"\n") + 1
    width, remainder = divmod(line_length, _COLUMN_COUNT)
    # SixTrack writes fixed-width fields, which a strided view splits without a search.
    has_equal_lines = width and remainder == 1 and len(content) % line_length == 0
    if has_equal_lines and not content[: line_length - 1 : width].strip():
        shape = len(content) // line_length, _COLUMN_COUNT
        return np.ndarray(shape, f"S{width}", content, strides=(line_length, width))[:, indices]
    cells = content.split()
    if cells and len(cells) % _COLUMN_COUNT == 0:
        return np.array(cells).reshape(-1, _COLUMN_COUNT)[:, indices]
    return np.full((1, len(indices)), b"nan")


def _parse_floats(cells: NDArray[np.bytes_]) -> Floats:
    text = pyarrow.array(cells.ravel()).cast("string", safe=False)
    return np.reshape(pyarrow.compute.ascii_trim_whitespace(text).cast("float64").to_numpy(), cells.shape)


def _read_gamma_over_emit(study: Path) -> float:
    with suppress(OSError, ValueError, ZeroDivisionError):
        emit, gamma = map(float, (study / "general_input").read_bytes().split()[:2])
        return gamma / emit
    with suppress(OSError, ValueError, ZeroDivisionError):
        script = (study / "sixdeskenv").read_text("latin-1")
        runtype = dict(_ASSIGNMENT.findall(script)).get("runtype")
        script = _RUNTYPE_BRANCH.sub(lambda branch: branch[0] if branch[1] == runtype else "", script)
        assignments = _ASSIGNMENT.findall(script)
        # The script is not executed, so a variable that still has several values is unknown.
        (emit,), (gamma,) = (
            {float(v) for name, v in assignments if name == key} for key in ("emit", "gamma")
        )
        return gamma / emit
    return np.nan


def _read_fort10(table: InputTable) -> Records:
    """Read each row as a pair of particles, of which the first loss counts."""
    columns: dict[str, Any] = {name: table.read_numbers(name, signed=True) for name in table.frame}
    jobs = table.frame.groupby("job", sort=False)
    row_counts = jobs["job"].transform("size")
    pair_counts = row_counts.groupby([columns["amp1"], columns["amp2"]]).transform("max").to_numpy()
    step = (columns["amp2"] - columns["amp1"]) / np.maximum(pair_counts - 1, 1)
    row_in_job = jobs.cumcount().to_numpy()
    nominal = columns["amp1"] + row_in_job * step
    actual = np.sqrt(np.abs(columns["emitx"] + columns["emity"]) * columns["gamma_over_emit"])
    # βx = 0 marks a pair that was lost before the first write, although it is flagged as stable.
    is_early = columns["betx"] == 0
    turns = np.where(is_early, 0, np.minimum(columns["sturns1"], columns["sturns2"]))
    values = {
        "angle": columns["angle"],
        "amplitude": np.where(~is_early & (np.abs(actual - nominal) > step / 20), actual, nominal).round(9),
        "turns": turns,
        "turn_max": columns["turn_max"],
        "lost": np.where(np.isnan(turns), np.nan, turns < columns["turn_max"]),
    }
    labels = table.read_labels(*table.frame.columns.drop(["seed", "tunex", "tuney"]))
    labels["study"] = table.frame.attrs.get("study", table.path.stem)
    failed_jobs = [
        f"{job.seed:g}/simul/{job.tunex:g}_{job.tuney:g}/{job.amp1:g}_{job.amp2:g}/*/{job.angle:g}"
        for job in table.frame[np.isnan(turns)].itertuples()
    ]
    notes = (f"Jobs with no readable fort.10: {format_list(failed_jobs, 3)}.",) if failed_jobs else ()
    records = Records(table.path, values, labels, "σ", in_degrees=True, notes=notes)
    angle_counts = _find_reduced_angle_counts(table.frame[row_in_job == 0])
    return _map_jobs_to_rays(records, table.frame["amp1"], angle_counts) if angle_counts else records


def _find_reduced_angle_counts(jobs: pd.DataFrame) -> dict[float, int]:
    """Return K by `amp1` if each range has its own K angles, by `reduce_angs_with_amplitude`."""
    ranges = jobs.groupby(["amp1", "amp2"])["angle"].unique()
    counts = [_find_angle_count(angles) for angles in ranges]
    are_disjoint = all(inner[1] <= outer[0] for inner, outer in pairwise(ranges.index))
    if len(set(counts)) < 2 or not (all(counts) and are_disjoint and counts == sorted(counts)):
        return {}
    # One or two of the outermost angles may also be all that remains after missing jobs.
    if all(count < 3 and (counts[-1] + 1) % (count + 1) == 0 for count in set(counts) - {counts[-1]}):
        return {}
    return dict(zip(ranges.index.get_level_values("amp1"), counts, strict=True))


def _find_angle_count(angles: Floats) -> int:
    """Return the smallest K whose angles include all `angles`, or 0 if there is none."""
    for count in range(len(angles), min(2 * len(angles), _MAX_ANGLE_COUNT) + 1):
        if (np.abs(angles - 90 * _find_nearest_index(angles, count) / (count + 1)) < ANGLE_TOLERANCE).all():
            return count
    return 0


def _find_nearest_index(angles: Floats, count: int | Ints) -> Ints:
    """Return the k of the nearest of the angles 90·k / (`count` + 1)."""
    return np.asarray(np.clip(np.rint(angles * (count + 1) / 90), 1, count), np.int64)


def _map_jobs_to_rays(records: Records, amp1: pd.Series, angle_counts: dict[float, int]) -> Records:
    """Return `records` on the outermost angles, each of which takes the nearest job of each range."""
    rays = make_even_angles(max(angle_counts.values()))
    targets = pd.concat(
        pd.DataFrame({"amp1": first, "k": _find_nearest_index(rays, count), "ray": rays})
        for first, count in angle_counts.items()
    )
    indices = _find_nearest_index(records.values["angle"], amp1.map(angle_counts).to_numpy())
    rows = pd.DataFrame({"amp1": amp1, "k": indices, "row": np.arange(len(amp1))}).merge(targets)
    records = records.select_rows(rows["row"].to_numpy())
    counts = f"{min(angle_counts.values())} to {len(rays)}"
    note = f"The angles grow from {counts} with the amplitude. Further in, each ray uses the nearest one."
    return replace(
        records, values=records.values | {"angle": rows["ray"].to_numpy()}, notes=(*records.notes, note)
    )


FORT10 = Format("sixtrack", "SixTrack's fort.10", _read_fort10, columns=_TABLE_COLUMNS, has_particles=True)
