from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest

from dacli.arrays import Floats
from dacli.serialization import ArraySerializable


@dataclass(frozen=True)
class Inner(ArraySerializable):
    shape: tuple[int, int]
    count: int = 1


@dataclass(frozen=True)
class Outer(ArraySerializable):
    STORED_KEYS: ClassVar = {"is_enabled": "enabled"}

    is_enabled: bool
    required: Inner
    optional: Inner | None = None
    weights: Floats | None = None


def test_fields_round_trip_under_their_stored_keys():
    model = Outer(True, Inner((2, 3), 4))
    arrays = model.to_arrays()
    assert list(arrays) == ["enabled", "required.shape", "required.count"]
    assert repr(Outer.from_arrays(arrays)) == repr(model)


def test_optional_fields_are_restored_with_their_dtype():
    model = Outer(False, Inner((1, 1)), Inner((5, 6)), np.ones(2, np.float32))
    restored = Outer.from_arrays(model.to_arrays())
    assert restored.optional == Inner((5, 6))
    assert restored.weights.dtype == np.float32


@pytest.mark.parametrize("prefix", ["enabled", "required.count", "required"])
def test_a_missing_field_raises_even_if_it_has_a_default(prefix):
    arrays = Outer(True, Inner((2, 3))).to_arrays()
    with pytest.raises(KeyError):
        Outer.from_arrays({key: array for key, array in arrays.items() if not key.startswith(prefix)})
