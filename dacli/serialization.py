"""Fitted models as named arrays and JSON, the form in which they are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import NoneType
from typing import Any, ClassVar, Self, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from dacli.arrays import Arrays


@dataclass(frozen=True)
class SavedModel:
    """The content of a model file."""

    task: str
    """The name of the task that restores the model."""
    metadata: Mapping[str, Any]
    arrays: Mapping[str, NDArray[Any]]


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays` with each key renamed to `prefix.key`."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays under `prefix`, with it removed from their keys. The inverse of `add_prefix`."""
    start = f"{prefix}."
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


@dataclass(frozen=True)
class ArraySerializable:
    """A dataclass that is stored as one array per field, with nested instances under a key prefix.

    Fields are arrays, numbers, tuples of numbers or `ArraySerializable`, each optionally `| None`.
    """

    STORED_KEYS: ClassVar[Mapping[str, str]] = {}
    """The keys in the file format, for fields that have another name."""

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {}
        for field in fields(self):
            key, value = self.STORED_KEYS.get(field.name, field.name), getattr(self, field.name)
            if isinstance(value, ArraySerializable):
                arrays |= add_prefix(key, value.to_arrays())
            elif value is not None:
                arrays[key] = np.asarray(value)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Invert `to_arrays`. Raise `KeyError` if a field that cannot be None is missing."""
        return cls(*(_read_field(arrays, cls.STORED_KEYS.get(f.name, f.name), f.type) for f in fields(cls)))


def _read_field(arrays: Arrays, key: str, annotation: Any) -> Any:
    is_optional = NoneType in get_args(annotation)
    field_type = get_args(annotation)[0] if is_optional else get_origin(annotation) or annotation
    if isinstance(field_type, type) and issubclass(field_type, ArraySerializable):
        nested = select_prefix(key, arrays)
        return field_type.from_arrays(nested) if nested or not is_optional else None
    if is_optional and key not in arrays:
        return None
    if field_type is tuple:
        return tuple(arrays[key].tolist())
    return field_type(arrays[key]) if field_type in (bool, int, float) else arrays[key]
