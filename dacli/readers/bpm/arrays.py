"""BPM data in npy, npz, HDF5 and MATLAB arrays: one array per plane, one per channel, or one for all."""

import io
import json
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pandas as pd

from dacli.arrays import Arrays, Floats
from dacli.bpm.kick import PLANES
from dacli.errors import InputError, wrap_errors
from dacli.files import get_natural_sort_key, open_bytes, read_signature, read_text
from dacli.formatting import format_list, format_suggestion
from dacli.limits import MIN_KICK_TURNS
from dacli.readers.array_files import is_array_file, is_matlab_hdf5_file, open_arrays
from dacli.readers.bpm.columns import READING_ROLES, Roles, get_plane, get_role, split_channel_name
from dacli.readers.bpm.content import Channels, Content, InputFile, NotReadingsError, RawArrays, ReadOptions
from dacli.readers.timestamps import compute_mean_power, is_orbit_archive, parse_timestamps
from dacli.readers.units import parse_position_unit, split_unit

_ESRF_PLANES = {"allx": "X", "allz": "Y"}
"""The ESRF's arrays, of shape (turns, BPMs, kicks). The BPM names are in `bpm_names.json`."""


def read_array_file(file: InputFile) -> Content | None:
    if not is_array_file(file.path):
        return None
    with open_arrays(file.path) as stored:
        arrays = {name: array.read() for name, array in stored.items() if array.ndim}
    names_path = file.path.with_name("bpm_names.json")
    if _ESRF_PLANES.keys() <= arrays.keys() and names_path.is_file():
        with wrap_errors(f"Cannot read {names_path}", "Expected a JSON list of monitor names.", ValueError):
            arrays.setdefault("names", np.array(json.loads(read_text(names_path)), str))
    return parse_arrays(arrays, file.name, file.options, partial(_update_array_file, file.path))


def parse_arrays(arrays: Arrays, file: str, options: ReadOptions, encode: Callable[..., bytes]) -> Content:
    """Find the readings among `arrays`. `encode` returns their file with the given arrays replaced."""
    roles = _find_roles(arrays, options.columns, file)
    ignored = roles.get("time"), roles.get("turn")
    numeric = {key: arrays[key] for key in arrays if arrays[key].dtype.kind in "iuf" and key not in ignored}
    candidates = {key: array for key, array in numeric.items() if array.size >= MIN_KICK_TURNS}
    planes = _find_plane_arrays(candidates, roles, file)
    times, notes = None, list[str]()
    if "time" in roles and "turn" not in roles:
        times = parse_timestamps(pd.Series(arrays[roles["time"]].ravel(), name=roles["time"]), file, notes)
    keys = list(planes) or _find_channel_arrays(candidates, file)
    stored = {key: arrays[key].astype(np.result_type(arrays[key], "f4"), copy=False) for key in keys}
    converters = []
    for key, plane in planes.items():
        names = _find_bpm_names(arrays, roles, plane, stored[key], file)
        if key in _ESRF_PLANES:
            axes = [2, 1, 0][-stored[key].ndim :]
        else:
            axes = _find_axes(stored[key], names, times, options, file, notes)
        if plane is None and len(axes) == 3 and stored[key].shape[axes[0]] == 2:
            notes.append(f"{file}: the axis of length 2 was read as the planes X and Y.")
        converters.append(partial(_split_array, axes, names, plane, parse_position_unit(key)))

    def to_channels(values: RawArrays) -> list[Channels]:
        if not converters:
            return [Channels(keys, np.array(values))]
        groups = [convert(array) for convert, array in zip(converters, values, strict=True)]
        return sorted(chain(*groups), key=lambda group: group.bunch)

    def to_bytes(values: RawArrays) -> bytes:
        return encode(dict(zip(keys, values, strict=True)))

    readings = to_channels(list(stored.values()))[0].readings
    if times is not None and (len(times) != readings.shape[1] or not is_orbit_archive(times, readings)):
        times = None
    if times is not None and not times.is_monotonic_increasing:
        raise InputError(f"{file}: the times in '{roles['time']}' do not increase. Sort the samples by time.")
    return Content(list(stored.values()), to_channels, to_bytes, times=times, notes=[*dict.fromkeys(notes)])


def _find_roles(arrays: Arrays, overrides: Mapping[Any, str], file: str) -> dict[str, str]:
    """Return the first array of each role. Only `overrides` assigns the roles of readings."""
    for role, name in overrides.items():
        if name not in arrays:
            suggestion = format_suggestion(name, arrays)
            raise InputError(f"{file} has no array '{name}' for data.columns.{role}. {suggestion}")
    roles = {role: name for name in reversed(arrays) if (role := get_role(name.split("/")[-1]))}
    return {role: name for role, name in roles.items() if role not in READING_ROLES} | dict(overrides)


def _find_plane_arrays(candidates: Arrays, roles: Mapping[str, str], file: str) -> dict[str, str | None]:
    """Return the plane, if known, of each array that holds the readings of several BPMs."""
    names = [name for name, array in candidates.items() if array.ndim in (2, 3)]
    if explicit := {roles[role]: get_plane(role) for role in READING_ROLES if role in roles}:
        if not explicit.keys() <= set(names):
            raise InputError(f"{file}: {format_list(list(explicit))} must be numeric, with 2 or 3 axes.")
        return explicit
    planes = {name: _ESRF_PLANES.get(name) or _get_array_plane(name) for name in names}
    if "Y" not in planes.values() and "X" in planes.values():
        planes = {name: "Y" if plane == "Z" else plane for name, plane in planes.items()}
    planes = {name: plane for name, plane in planes.items() if plane in PLANES} or dict.fromkeys(names)
    if len(set(planes.values())) < len(planes):
        raise InputError(
            f"{file} has several arrays that could be the readings: {format_list(list(planes))}. "
            "Select them with --set data.columns.x=NAME --set data.columns.y=NAME."
        )
    return dict(sorted(planes.items(), key=lambda item: item[1] or ""))


def _get_array_plane(name: str) -> str | None:
    """Return the plane in an array name such as `x`, `tbt/pos_y` or `xdata`."""
    return split_channel_name(split_unit(name)[0].removesuffix("data").removesuffix("Data"))[1]


def _find_channel_arrays(arrays: Arrays, file: str) -> list[str]:
    """Return the names of the 1-D arrays of the modal length, each of which is one channel."""
    lengths = pd.Series({name: len(array) for name, array in arrays.items() if array.ndim == 1}, dtype=int)
    if len(lengths) < 2:
        raise NotReadingsError(
            f"{file} has no array of shape (monitors, turns). Save one per plane, named x and y, "
            "and optionally one of monitor names."
        )
    return sorted(lengths.index[lengths == lengths.mode().max()], key=get_natural_sort_key)


def _find_bpm_names(arrays: Arrays, roles: Roles, plane: str | None, data: Floats, file: str) -> list[str]:
    """Return the text array named for `plane`, or for the role `bpm`, or else one that fits `data`."""
    text_keys = [key for key, array in arrays.items() if array.dtype.kind in "UO" and array.ndim == 1]
    text_keys = [key for key in text_keys if key != roles.get("time")]
    plane_keys = [key for key in text_keys if plane and _get_array_plane(key) == plane]
    role_keys = [key for key in text_keys if key == roles.get("bpm")]
    shape_keys = [key for key in text_keys if len(arrays[key]) in data.shape]
    if (key := next(iter(plane_keys or role_keys or shape_keys), None)) is None:
        return []
    if key not in shape_keys:
        raise InputError(f"{file} has {len(arrays[key])} names in '{key}', but data of shape {data.shape}.")
    return [str(name).strip() for name in arrays[key]]


def _find_axes(
    array: Floats, names: list[str], times: pd.Index | None, options: ReadOptions, file: str, notes: list[str]
) -> list[int]:
    """Return the axes of the bunches or planes (if 3-D), BPMs and turns. Inferences are added to `notes`."""
    stack_axes, matrix = [], array
    if array.ndim == 3:
        candidates = [axis for axis, length in enumerate(array.shape) if length != len(names)]
        stack_axes = [min(candidates or range(3), key=array.shape.__getitem__)]
        matrix = np.moveaxis(array, stack_axes[0], 0)[0].copy()
    if names:
        has_bpm_rows, has_bpm_columns = (length == len(names) for length in matrix.shape)
    else:
        has_bpm_columns, has_bpm_rows = (times is not None and len(times) == size for size in matrix.shape)
    if has_bpm_rows == has_bpm_columns and options.monitors:
        has_bpm_rows = options.monitors == "rows"
    elif has_bpm_rows == has_bpm_columns:
        has_bpm_rows = _infer_bpm_rows(matrix, file)
        bpm_count, turn_count = matrix.shape if has_bpm_rows else matrix.shape[::-1]
        notes.append(f"{file} was read as {bpm_count} monitors over {turn_count} turns, by its spectrum.")
    matrix_axes = [axis for axis in range(array.ndim) if axis not in stack_axes]
    return stack_axes + (matrix_axes if has_bpm_rows else matrix_axes[::-1])


def _split_array(
    axes: list[int], names: list[str], plane: str | None, unit: str, array: Floats
) -> list[Channels]:
    """Return the channels of each bunch, or of each plane if `plane` is None and the stack has length 2."""
    stack = np.array(array.transpose(axes), copy=None, ndmin=3)
    names = names or [str(index + 1) for index in range(stack.shape[1])]
    if plane is None and len(stack) == 2:
        return [Channels(names, stack[index], PLANES[index], 0, unit) for index in range(2)]
    return [Channels(names, readings, plane, bunch, unit) for bunch, readings in enumerate(stack)]


def _infer_bpm_rows(matrix: Floats, file: str) -> bool:
    """Return whether the rows are BPMs: the spectrum has sharp lines along turns, but not along BPMs."""
    if min(matrix.shape) < MIN_KICK_TURNS:
        return bool(matrix.shape[0] < matrix.shape[1])
    spectra = compute_mean_power(matrix), compute_mean_power(matrix.T)
    row_flatness, column_flatness = (np.median(power) / power.mean() for power in spectra)
    if max(row_flatness, column_flatness) < 2 * min(row_flatness, column_flatness):
        raise InputError(
            f"{file} has {matrix.shape[0]} × {matrix.shape[1]} numbers and no monitor names, so the monitor "
            "axis is ambiguous. Set data.monitors=columns or data.monitors=rows."
        )
    return bool(row_flatness < column_flatness)


def _update_array_file(path: Path, arrays: Arrays) -> bytes:
    """Return the file at `path` with `arrays` replaced. Names and shapes are those of `open_arrays`."""
    signature = read_signature(path)
    if signature.startswith(b"\x89HDF"):
        return update_hdf5_file(path, arrays)
    if is_matlab_hdf5_file(path):
        return update_hdf5_file(path, {name: array.T for name, array in arrays.items()})
    if signature.startswith(b"MATLAB"):
        return _update_matlab_5_file(path, arrays)
    if any("/" in name for name in arrays):
        raise InputError(f"{path.name} stores its readings in the fields of a structured array.")
    stream = io.BytesIO()
    if signature.startswith(b"\x93NUMPY"):
        np.save(stream, next(iter(arrays.values())))
        return stream.getvalue()
    with ZipFile(path) as source, ZipFile(stream, "w") as target:
        for entry in source.infolist():
            content = io.BytesIO(source.read(entry))
            if (name := entry.filename.removesuffix(".npy")) in arrays:
                np.save(content := io.BytesIO(), arrays[name])
            target.writestr(entry, content.getvalue())
    return stream.getvalue()


def update_hdf5_file(path: Path, arrays: Arrays) -> bytes:
    """Return the HDF5 file at `path` with each of `arrays` written over the start of its dataset."""
    import h5py

    with open_arrays(path) as stored:
        if linked := [name for name in arrays if name in stored and stored[name].is_link]:
            raise InputError(
                f"{path.name} links '{linked[0]}' to another HDF5 file, so it cannot be rewritten. "
                "Pass the file that holds the readings, or omit --write-clean."
            )
    with open_bytes(path) as source:
        stream = io.BytesIO(source.read())
    with h5py.File(stream, "r+") as file:
        for name, array in arrays.items():
            if (dataset := file[name]).dtype.kind != "f" or dataset.is_virtual:  # Integers cannot hold NaN.
                converted, attributes = dataset[()].astype(float), dict(dataset.attrs)
                if "MATLAB_class" in attributes:
                    attributes["MATLAB_class"] = np.bytes_("double")
                del file[name]
                file[name] = converted
                file[name].attrs.update(attributes)
            values = file[name][()]
            values.flat[: array.size] = array.ravel()
            file[name][...] = values
    return stream.getvalue()


def _update_matlab_5_file(path: Path, arrays: Arrays) -> bytes:
    from scipy.io import loadmat, savemat

    variables = {name: value for name, value in loadmat(path).items() if not name.startswith("__")}
    for name, array in arrays.items():
        parent, (key, *fields) = variables, name.split("/")
        for field in fields:
            if parent[key].size > 1:
                raise InputError(f"{path.name} stores its readings in an array of structures.")
            parent, key = parent[key].flat[0], field
        if parent[key].dtype.kind == "O":
            raise InputError(f"{path.name} stores its readings in a cell array.")
        parent[key] = array.reshape(parent[key].shape)
    savemat(stream := io.BytesIO(), variables, long_field_names=True, do_compression=True)
    return stream.getvalue()
