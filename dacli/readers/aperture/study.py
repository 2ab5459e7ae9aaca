"""Reading of paths and data frames into one `Study`."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from dacli.aperture.curves import Curve
from dacli.aperture.definitions import Average
from dacli.aperture.scan import Scan, fill_scan_gaps
from dacli.aperture.study import Study, format_seeds
from dacli.arrays import Arrays, Bools, Floats, Ints
from dacli.errors import InputError
from dacli.formatting import format_count, format_list
from dacli.readers.aperture import grids, scans, sixtrack
from dacli.readers.aperture.configurations import (
    Configuration,
    Overlap,
    diagnose_conflict,
    find_configurations,
    select_by_label,
)
from dacli.readers.aperture.curve_tables import TIDY, WIDE
from dacli.readers.aperture.formats import SourceLoader
from dacli.readers.aperture.records import UNKNOWN_TURN, ReadOptions, Records

type Source = str | os.PathLike[str] | pd.DataFrame | Study

_DA_TOLERANCE = 1e-6
"""The relative difference that rounding may leave between two copies of a DA value."""
_MIN_SAMPLED_ROWS = 5
"""This many evenly spaced rows were sampled, rather than written where the DA changed."""
_MAX_LISTED_JOBS = 3


def read_study(
    source: Source | Sequence[Source],
    *,
    column: str | None = None,
    average: Average = "mean",
    select: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    by: str | Sequence[str] | None = None,
    tracked_turns: int | None = None,
) -> Study:
    """Read the particles of a study or, if it has none, its DA curves. Nothing is averaged.

    Args:
        source: A file, directory, glob, data frame or `Study`, or a list of these that form one study.
        column: The DA column of tabulated curves, such as "dawtrap".
        average: The expected DA definition of tabulated curves. It selects their column, or validates it.
        select: The label values to keep, as in {"qx": 62.31, "seed": [1, 2]}. The keys "path" and "format"
            select files.
        columns: The data's names for dacli's columns, as in {"turn": "N", "da": "aperture"}.
        by: The scan keys, in axis order. By default, the settings that vary.
        tracked_turns: The turns of the survivors in a pyAT loss map that has no column `turn_max`.

    Returns:
        A study with one configuration per seed and working point, and notes on missing data. Angles are in
        degrees, and amplitudes in `Study.unit`.
    """
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not sources or not all(isinstance(item, str | os.PathLike | pd.DataFrame | Study) for item in sources):
        raise InputError("DA data must be a path, a data frame or a Study, or a non-empty list of these.")
    select = dict(select or {})
    axes = by.replace(",", " ").split() if isinstance(by, str) else list(by or ())
    studies = [_narrow_study(item, select, axes) for item in sources if isinstance(item, Study)]
    if raw := [s if isinstance(s, pd.DataFrame) else Path(s) for s in sources if not isinstance(s, Study)]:
        options = ReadOptions(column, average, columns or {}, tracked_turns)
        studies.append(_read_sources(raw, options, select, axes))
    return studies[0].merge(*studies[1:]) if len(studies) > 1 else studies[0]


def _narrow_study(study: Study, select: Mapping[str, Any], by: Sequence[str]) -> Study:
    study = study.select(**select) if select else study
    keys = list(by) or [key for key in study.keys if key not in select or study.labels[key].nunique() > 1]
    if not set(keys) <= set(study.keys) or study.labels.duplicated([*keys, "seed"]).any():
        raise InputError(f"data.by: the scan keys of {study.name} are {format_list(study.keys) or 'none'}.")
    return study if keys == study.keys else replace(study, labels=study.labels[[*keys, "seed"]])


def _read_sources(
    sources: Sequence[Path | pd.DataFrame], options: ReadOptions, select: dict[str, Any], by: list[str]
) -> Study:
    pattern, seeds = select.pop("path", None), select.pop("seed", None)
    loader = SourceLoader(sources, options, f"{pattern:g}" if isinstance(pattern, int | float) else pattern)
    formats, notes = loader.choose_formats(select.pop("format", None))
    tables = [table for table_format in formats for table in loader.records.pop(table_format)]
    for key, value in select.items():
        tables = select_by_label(tables, key, value)
    files = tuple(dict.fromkeys(file for table in tables for file in table.files))
    title = " and ".join(table_format.title for table_format in formats)
    # Every SixDesk tree is named track, so the study inside it provides the name.
    trees = list({table.path for table in tables}) if formats == [sixtrack.FORT10] else []
    study = Study(
        pd.DataFrame(),
        unit=_get_common_attribute(tables, "unit") or "σ",
        definition=_get_common_attribute(tables, "definition"),
        name=_infer_name(trees if len(trees) == 1 else loader.paths) if loader.paths else "study",
        source=title if len(files) < 2 else f"{title} in {format_count(len(files), 'file')}",
        files=files,
    )
    notes += dict.fromkeys(note for table in tables for note in table.notes)
    if formats[0].has_particles:
        return _add_scans(study, tables, by, seeds, notes)
    configurations = find_configurations(tables, by, seeds, _get_curve_overlap, notes)
    may_be_sampled = {TIDY, WIDE}.issuperset(formats)
    curves = {c: curve for c in configurations if (curve := _build_curve(c, configurations, may_be_sampled))}
    if "minimum" in tables[0].values and options.average != "minimum":
        minimum, name = min((c.collect_values()["minimum"].min(), c.name) for c in configurations)
        location = f", for seed {name}" if len(configurations) > 1 else ""
        notes.append(f"The minimum over angles is {minimum:#.4g} mm{location} (--set data.average=minimum).")
    turns_known = any(curve.max_turn != UNKNOWN_TURN for curve in curves.values())
    study = replace(study, curves=tuple(curves.values()), turns_known=turns_known)
    return _add_labels(study, configurations, curves, notes)


def _get_common_attribute(tables: Sequence[Records], name: str) -> str | None:
    """Return the `unit` or the `definition` of all tables that state one, and reject a disagreement."""
    paths: dict[str, Path] = {value: t.path for t in tables if (value := getattr(t, name)) is not None}
    if len(paths) > 1:
        values = format_list([f"{value} in {path}" for value, path in paths.items()])
        raise InputError(f"The files state more than one {name}: {values}. Convert them, or pass only one.")
    return next(iter(paths), None)


def _infer_name(paths: Sequence[Path]) -> str:
    """Return the name of the file or the common directory of `paths`, for plot titles."""
    common = Path(os.path.commonpath([path.absolute() for path in paths]))
    common = next(path for path in (common, *common.parents) if path.exists()).resolve()
    return (common.name if common.is_dir() else Path(common.name.removesuffix(".gz")).stem) or "study"


def _add_scans(study: Study, tables: list[Records], by: list[str], seeds: object, notes: list[str]) -> Study:
    """Return `study` with scans. This clears `tables`, whose rows take more memory than the scans."""
    plans = (table.values for table in tables if "turn_max" in table.values and "lost" not in table.values)
    planned_turns = np.concatenate([[], *(pd.unique(values["turn_max"]) for values in plans)])
    pyarrow.default_memory_pool().release_unused()
    tables[:] = grids.convert_to_degrees(tables, notes)
    configurations = find_configurations(tables, by, seeds, scans.get_particle_overlap, notes)
    results, is_polar = scans.build_scans(configurations)
    if not is_polar:
        notes.append("The grid is not polar, so sectors stand in for the angles. The DA is slightly low.")
    study = _add_labels(replace(study, scans=tuple(results.values())), configurations, results, notes)
    for container in (tables, configurations, results):
        container.clear()
    pyarrow.default_memory_pool().release_unused()
    if is_polar:
        study = replace(study, scans=tuple(fill_scan_gaps(study.scans)))
    notes = [*study.notes, *_describe_unfinished_jobs(study, planned_turns)]
    # Many particles stop together at the end of tracking, whereas a last loss is alone on its turn.
    mask = [np.count_nonzero(s.turns[~s.lost]) <= bool(s.max_turn % 100) < s.lost.sum() for s in study.scans]
    if any(mask):
        notes.append(f"For {study.format_configurations(mask)}, there is no survivor, so the DA ends at 0.")
    return replace(study, notes=tuple(notes))


def _add_labels(
    study: Study, configurations: list[Configuration], non_empty: Collection[Configuration], notes: list[str]
) -> Study:
    """Return `study` with the labels of the `non_empty` configurations, `notes`, and notes on its seeds."""
    if not non_empty:
        raise InputError(f"{study.name} has no DA value and no tracked particle.")
    study = replace(study, labels=pd.DataFrame([configuration.labels for configuration in non_empty]))
    for remark in dict.fromkeys(remark for c in non_empty for remark in c.remarks):
        notes.append(
            f"For {study.format_configurations([remark in c.remarks for c in non_empty])}, {remark}."
        )
    if empty := [configuration.name for configuration in configurations if configuration not in non_empty]:
        notes.append(f"Left out {format_seeds(empty)}, with no DA value and no tracked particle.")
    seeds = {configuration.seed for configuration in configurations}
    numbers = {int(seed) for seed in seeds if seed.isdecimal() and len(seed) < 10}
    if len(numbers) == len(seeds) and len(numbers) < max(numbers) - min(numbers) + 1 <= 1.5 * len(numbers):
        missing = sorted(set(range(min(numbers), max(numbers))) - numbers)
        notes.append(f"Missing among the seeds {min(numbers)} to {max(numbers)}: {format_list(missing)}.")
    count, full_count = len(configurations), len({c.point for c in configurations}) * len(seeds)
    if count < full_count <= 2 * count:
        notes.append(f"Some working points lack a seed: {count:,} of {full_count:,} are there.")
    return replace(study, notes=tuple(notes))


def _describe_unfinished_jobs(study: Study, planned_turns: Floats) -> Iterator[str]:
    """Yield a note on the jobs with no results, and one on those that stopped, but not at `planned_turns`."""
    angles_by_job = defaultdict(list)
    for index, scan in enumerate(study.scans):
        for end, span, angle in _find_unfinished_jobs(scan, planned_turns):
            angles_by_job[end, span, index].append(f"{angle:.4g}°")
    # A turn on which most rays stop is the end of a short pass, as in a plan.
    rays = {(end, index, angle) for (end, _, index), angles in angles_by_job.items() for angle in angles}
    stop_counts = Counter(end for end, *_ in rays)
    max_stop_count = max(sum(len(scan.angle) for scan in study.scans) / 2, 10)
    missing: dict[str, list[int]] = defaultdict(list)
    stopped: dict[str, list[int]] = defaultdict(list)
    for (end, span, index), angles in angles_by_job.items():
        angle_list = (
            "all angles" if 1 < len(angles) == len(study.scans[index].angle) else format_list(angles, 4)
        )
        if not end:
            missing[f"{angle_list}, {span} {study.unit}"].append(index)
        elif stop_counts[end] <= max_stop_count:
            stopped[f"{angle_list}, {span} {study.unit}, turn {end:,}"].append(index)
    for heading, jobs in (("Missing jobs", missing), ("Jobs that stopped early", stopped)):
        masks = {job: np.isin(range(len(study)), jobs[job]) for job in list(jobs)[:_MAX_LISTED_JOBS]}
        items = [f"{study.format_configurations(mask)} at {job}" for job, mask in masks.items()]
        if items := items if len(study) > 1 else list(masks):
            rest = f"; and {len(jobs) - len(items):,} more" if len(jobs) > len(items) else ""
            yield f"{heading}, not counted as losses: {'; '.join(items)}{rest}."


def _find_unfinished_jobs(scan: Scan, planned_turns: Floats) -> Iterator[tuple[int, str, float]]:
    """Yield the last turn, the formatted amplitude range and the angle of each unfinished job."""
    if not (is_unfinished := scan.find_undecided(max(scan.max_turn, 1))).any():
        return
    # Particles outside one that was lost at turn 0 cannot affect the border.
    is_unfinished &= scan.is_inside_lowest_loss(1) & ~np.isin(scan.turns, planned_turns[planned_turns > 0])
    for ray in np.flatnonzero(is_unfinished.any(axis=1)):
        steps, turns = np.flatnonzero(is_unfinished[ray]), scan.turns[ray]
        ends = turns[steps]
        # The particles that a stopped job had already lost lie between its unfinished ones.
        longer_count = np.cumsum(~is_unfinished[ray] & (turns > ends.max()))[steps]
        is_boundary = np.where(ends[1:] > 0, np.diff(longer_count) > 0, np.diff(steps) > 1)
        for job in np.split(steps, np.flatnonzero(is_boundary | (np.diff(ends) != 0)) + 1):
            limits = np.unique(scan.amplitude[ray, job[[0, -1]]])
            yield turns[job[0]], " to ".join(f"{limit:.4g}" for limit in limits), scan.angle[ray]


def _build_curve(
    configuration: Configuration, configurations: Sequence[Configuration], may_be_sampled: bool
) -> Curve | None:
    """Return the curve, or None if it is empty. If rows `may_be_sampled`, their spacing limits turn_max."""
    values = configuration.collect_values()
    turns, da, is_duplicate, is_conflict = _sort_curve_rows(values)
    if is_conflict.any():
        row = is_conflict.argmax()
        problem = f"has two values at turn {turns[row]:,}: {da[row - 1]} and {da[row]}"
        raise diagnose_conflict(problem, configuration, configurations, _get_curve_overlap)
    if not len(turns):
        return None
    turns, da, max_turn = turns[~is_duplicate], da[~is_duplicate], int(turns[-1])
    empty_turns = np.setdiff1d(values["turn"][np.isnan(values["da"])], turns)
    if (empty_turns < max_turn).any():
        configuration.remarks.append("rows with an empty DA cell were skipped")
    # Trailing empty cells mean that this seed stopped there, whatever the study's turn_max.
    if "turn_max" in values and not (empty_turns > max_turn).any():
        stated_turn = int(np.fmax.reduce(values["turn_max"], initial=max_turn))
        if may_be_sampled and _ends_early(turns, stated_turn):
            configuration.remarks.append("turn_max is in doubt, as no row is near it: the last row counts")
        else:
            max_turn = stated_turn
    return Curve(configuration.name, turns, da, max_turn) if max_turn else None


def _get_curve_overlap(values: Arrays) -> Overlap:
    *_, is_duplicate, is_conflict = _sort_curve_rows(values)
    if is_conflict.any():
        return Overlap.CONFLICT
    return Overlap.COPY if is_duplicate[-1:].any() else Overlap.NONE


def _sort_curve_rows(values: Arrays) -> tuple[Ints, Floats, Bools, Bools]:
    """Return the sorted turns and DA of non-empty rows, and masks of repeated turns and of conflicting DA."""
    rows = np.flatnonzero(~np.isnan(values["da"]))
    order = rows[np.argsort(values["turn"][rows], kind="stable")]
    turns, da = values["turn"][order].astype(np.int64), values["da"][order].astype(float)
    is_duplicate = np.diff(turns, prepend=-1) == 0
    return turns, da, is_duplicate, is_duplicate & (np.abs(np.diff(da, prepend=0)) > _DA_TOLERANCE * da)


def _ends_early(turns: Ints, turn_max: int) -> bool:
    """Return whether linearly or logarithmically spaced `turns` end several steps before `turn_max`."""
    last_turns = turns[turns > 0][-2 * _MIN_SAMPLED_ROWS :]
    if len(last_turns) < _MIN_SAMPLED_ROWS:
        return False
    extended = np.append(last_turns, turn_max)
    for steps in (np.diff(extended), np.diff(np.log(extended))):
        if np.ptp(steps[:-1]) <= 0.1 * steps[0]:
            return bool(steps[-1] > 3 * steps[0] and turn_max > 1.5 * last_turns[-1])
    return False
