"""model.npz: a fitted model as plain arrays and JSON. Nothing in it can run code."""

import json
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NoReturn

import numpy as np

from dacli.config.base import InMemory
from dacli.errors import InputError, wrap_errors
from dacli.limits import MAX_MODEL_BYTES
from dacli.runs.directory import MODEL_FILE
from dacli.runs.migrations import FORMAT_VERSION, check_format_version
from dacli.runs.summary import format_json, read_status
from dacli.serialization import SavedModel

_HEADER = "dacli.json"


def write_model(model: SavedModel, stream: BinaryIO) -> None:
    header = {"format_version": FORMAT_VERSION, "task": model.task, "metadata": model.metadata}
    arrays = {_HEADER: np.array(format_json(header, indent=None)), **model.arrays}
    np.savez(stream, allow_pickle=False, **arrays)


def copy_model(model: SavedModel) -> SavedModel:
    """Return `model` as reading its file would: with plain metadata, and with arrays of its own."""
    arrays = {name: np.array(array) for name, array in model.arrays.items()}
    return replace(model, metadata=json.loads(format_json(model.metadata)), arrays=arrays)


def read_model(path: Path, with_arrays: bool = True) -> SavedModel:
    """Read the model of a run directory, or a model file."""
    file = _find_model_file(path)
    with _wrap_model_errors(file):
        with zipfile.ZipFile(file) as archive:
            byte_count = sum(entry.file_size for entry in archive.infolist())
        if byte_count > MAX_MODEL_BYTES:
            raise InputError(f"{file} unpacks to more than the limit of {MAX_MODEL_BYTES:,} bytes.")
        with np.load(file, allow_pickle=False) as entries:
            header = json.loads(str(entries.get(_HEADER, "{}")), parse_constant=_reject_constant)
            check_format_version(header.get("format_version"), file)
            arrays = {name: entries[name] for name in entries if with_arrays and name != _HEADER}
        for name, array in arrays.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise ValueError(f"'{name}' holds NaN")
        return SavedModel(str(header["task"]), dict(header["metadata"]), arrays)


def load_saved_model[Model](
    path: Path | None, in_memory: InMemory, restore: Callable[[SavedModel], Model]
) -> tuple[Model | None, tuple[Path, ...]]:
    """Return what `restore` builds from the key `saved_model`, if that is given, and the files read."""
    if "saved_model" in in_memory:
        return restore(in_memory["saved_model"]), ()
    if path is None:
        return None, ()
    file = _find_model_file(path)
    with _wrap_model_errors(file):
        return restore(read_model(file)), (file,)


def _find_model_file(path: Path) -> Path:
    if not path.exists():
        fix = "To choose a forecaster, set model.kind."
        raise InputError(f"There is no run directory or model file {path}. {fix}")
    if not path.is_dir():
        return path
    status = read_status(path)
    if not (path / MODEL_FILE).is_file():
        cause = "" if status in (None, "finished") else f": the run's status is '{status}'"
        raise InputError(f"{path} holds no {MODEL_FILE}{cause}.")
    return path / MODEL_FILE


def _wrap_model_errors(file: Path) -> AbstractContextManager[None]:
    fix = "`dacli train` on the run's config.yaml creates it again."
    return wrap_errors(f"{file} is damaged or not a dacli model", fix)


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"its settings hold {constant}")
