"""The grid of initial conditions: the unit of its angles, its rounded coordinates, and its rays."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dacli.aperture.scan import AMPLITUDE_TOLERANCE, ANGLE_TOLERANCE, find_distinct_values
from dacli.arrays import Arrays, Floats, Ints
from dacli.errors import InputError
from dacli.readers.aperture.configurations import Configuration
from dacli.readers.aperture.records import Records, are_integers

_MAX_DECIMALS = 6
_FLOAT32_EPSILON = 1.2e-7
_NOISE = 1e-11
"""The relative error that arithmetic may leave in a value."""
_MAX_RELATIVE_SPREAD = 0.25
"""The roundings of one grid point span less than this fraction of the distance to the next point."""
_MAX_ROUND_FRACTION = 2 / 3
"""If more of the grid is exact at some decimals, a value with further decimals is an additional point."""
_ANGLE_ROUNDING = 0.1
"""In degrees: the angle by which the rounding of saved coordinates may move a particle off its ray."""
_MAX_RAYS = 4000
"""More distinct angles indicate scattered particles, whose angles coincide by chance."""
_MIN_SECTOR_PARTICLES = 20


def convert_to_degrees(tables: Sequence[Records], notes: list[str]) -> list[Records]:
    """Return `tables` with angles in degrees. An unstated unit is inferred from the values."""
    unitless = {table: pd.unique(table.values["angle"]) for table in tables if not table.in_degrees}
    angles = np.unique(np.concatenate([[], *unitless.values()]))
    are_indices = len(angles) > 1 and are_integers(angles) and angles[0] >= 0
    if are_indices and angles[-1] < min(1.3 * len(angles) + 2, 80):
        raise InputError(
            f"The angles {angles[0]:g} to {angles[-1]:g} of {next(iter(unitless)).path} cover "
            f"{'almost none' if angles[-1] < 20 else 'only part'} of the quadrant. If they are the indices "
            "k of K angles, save 90·k / (K + 1) instead. If they are degrees, name the column `angle [deg]`."
        )
    # One job of a scan in degrees may have only small angles, but not three below π/2.
    all_radians = not are_integers(angles) and np.abs(angles).max() < (6.3 if len(angles) > 2 else 1.6)
    converted = {
        table: replace(table, values=table.values | {"angle": np.degrees(table.values["angle"])})
        for table, table_angles in unitless.items()
        if all_radians or (len(table_angles) > 2 and abs(table_angles).max() < 1.6)
    }
    if converted:
        notes.append("The angles state no unit and are small, so they were read as radians.")
    return [converted.get(table, table) for table in tables]


def restore_precision(values: Arrays) -> Arrays:
    """Return `values` with each rounded angle and amplitude replaced by its more precise original."""
    return values | {name: _replace_rounded(values[name]) for name in ("angle", "amplitude")}


def _replace_rounded(column: Floats) -> Floats:
    distinct = np.unique(column).astype(float)
    gaps = np.diff(distinct)
    if not gaps.size or (gaps.size > 1 and gaps.min() >= _MAX_RELATIVE_SPREAD * gaps.max()):
        return column
    noise = np.abs(distinct) * np.where(distinct == distinct.astype(np.float32), _FLOAT32_EPSILON, _NOISE)
    is_inexact = [np.abs(distinct - distinct.round(count)) > noise for count in range(_MAX_DECIMALS + 1)]
    decimals, precise = np.sum(is_inexact, axis=0), distinct
    for exponent in range(_MAX_DECIMALS, 0, -1):
        originals = _find_originals(distinct, decimals, 0.5001 * 10.0**-exponent)
        precise = np.where(originals != distinct, originals, precise)
    return column if (precise == distinct).all() else precise[np.searchsorted(distinct, column)]


def _find_originals(values: Floats, decimals: Ints, tolerance: float) -> Floats:
    """Cluster the sorted `values` by `tolerance`, and map roundings to their cluster's most precise value."""
    lowest, cluster = find_distinct_values(values, tolerance)
    starts = np.searchsorted(values, lowest)
    highest = np.maximum.reduceat(values, starts)
    gaps = np.pad(lowest[1:] - highest[:-1], 1, constant_values=np.inf)
    is_isolated = highest - lowest < _MAX_RELATIVE_SPREAD * np.minimum(gaps[:-1], gaps[1:])
    original_indices = np.lexsort((-decimals, cluster))[starts]
    originals = values[original_indices][cluster]
    offsets = originals - values
    # Twins are a second grid at a constant offset, whereas rounding errors have both signs.
    if max((offsets > 0).sum(), (offsets < 0).sum()) == len(lowest) > 2:
        return values
    equal_decimals = np.floor(0.01 - np.log10(2 * np.abs(offsets) + 1e-12))
    round_count = np.searchsorted(np.sort(decimals[original_indices]), equal_decimals, "right")
    is_rounded = (np.maximum(decimals, 1) <= equal_decimals) & (equal_decimals <= _MAX_DECIMALS)
    # A cluster with several precise values is scatter, like that of SixTrack's amplitudes.
    is_explained = np.logical_and.reduceat(
        is_rounded | (np.abs(offsets) <= _FLOAT32_EPSILON * np.abs(values)), starts
    )
    is_rounded &= (is_isolated & is_explained)[cluster] & (round_count <= _MAX_ROUND_FRACTION * len(lowest))
    return np.where(is_rounded, originals, values)


def fit_rays(configuration: Configuration) -> tuple[Callable[[Floats], Floats], bool]:
    """Return the map from particle angles to ray angles, and whether the grid is polar."""
    values = restore_precision(configuration.collect_values())
    points = pd.unique(values["angle"].round(6) + 1j * values["amplitude"].round(6))
    angle = points.real
    min_angles, ray = find_distinct_values(angle, _ANGLE_ROUNDING)
    # A Cartesian grid also has clusters of close angles, but most of them have few particles.
    spread = (angle - min_angles[ray]).max()
    if np.median(np.bincount(ray)) > 3 and ANGLE_TOLERANCE < spread < 3 * _ANGLE_ROUNDING:
        centres = pd.Series(angle).groupby(ray).median().to_numpy()

        def snap_to_rays(angle: Floats) -> Floats:
            nearest = centres[np.searchsorted((centres[1:] + centres[:-1]) / 2, angle)]
            return np.where(np.abs(angle - nearest) < 3 * _ANGLE_ROUNDING, nearest, angle)

        return snap_to_rays, True
    ray_sizes = np.bincount(find_distinct_values(angle, ANGLE_TOLERANCE)[1])
    if np.median(ray_sizes) >= 2 and np.mean(ray_sizes == 1) < 0.25 and len(ray_sizes) < _MAX_RAYS:
        return lambda angle: angle, True
    if len(angle) < _MIN_SECTOR_PARTICLES:
        problem = f"Seed {configuration.name} is not a polar scan: most of its angles have one particle."
        raise InputError(f"{problem} Track several amplitudes at each angle.")
    return _fit_sectors(angle, points.imag), False


def _fit_sectors(angle: Floats, amplitude: Floats) -> Callable[[Floats], Floats]:
    """Return the map from particle angles to the centres of their sectors."""
    # Sectors are equal in units of the grid's steps. Otherwise some have no particle inside the border.
    step_ratio, line_count = _measure_cartesian_grid(angle, amplitude)
    # With √n / 2 sectors per quadrant, a sector's outer edge spans about three spacings of the n particles.
    quadrant_count = max(round(np.ptp(angle) / 90), 1)
    width = 90 / min(round(np.sqrt(len(angle) / quadrant_count) / 2), line_count)
    last_sector = np.ceil(_stretch_angles(angle, 1 / step_ratio).max() / width - 1e-6) - 1

    def map_to_sectors(angle: Floats) -> Floats:
        sector = np.minimum(np.floor(_stretch_angles(angle, 1 / step_ratio) / width + 1e-9), last_sector)
        return _stretch_angles((sector + 0.5) * width, step_ratio)

    return map_to_sectors


def _measure_cartesian_grid(angle: Floats, amplitude: Floats) -> tuple[float, int]:
    """Return the step in y over that in x, and the lines of the shorter axis. Without a grid, 1 and n."""
    axes = amplitude * np.cos(np.radians(angle)), amplitude * np.sin(np.radians(angle))
    x, y = (find_distinct_values(axis, AMPLITUDE_TOLERANCE * float(amplitude.max()))[0] for axis in axes)
    if len(x) * len(y) > 2 * len(angle) or min(len(x), len(y)) < 2:
        return 1, len(angle)
    ratio = float(np.median(np.diff(y)) / np.median(np.diff(x)))
    return 1 if abs(ratio - 1) < 0.01 else ratio, min(len(x), len(y))


def _stretch_angles(angle: Floats, factor: float) -> Floats:
    """Return the angles in degrees after y is multiplied by `factor`. Each stays in its quadrant."""
    if factor == 1:
        return angle
    axis = 180 * np.rint(angle / 180)
    radians = np.radians(angle - axis)
    return np.asarray(axis + np.degrees(np.arctan2(factor * np.sin(radians), np.cos(radians))))
