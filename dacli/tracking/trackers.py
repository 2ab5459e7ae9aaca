"""The interface of a tracking function."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dacli.arrays import Floats, Ints
from dacli.errors import InputError

type Tracker = Callable[[pd.DataFrame], ArrayLike]
"""Maps a table of particles to their survived turns: an array in the table's order, or a Series on its index.

The columns are the scan keys, `seed`, `angle` in degrees, `amplitude`, its components `x_norm` and `y_norm`,
and `turn_max`. All rows of one table have the same scan keys, seed and `turn_max`. Survivors have `turn_max`.
"""


class UntrackableError(InputError):
    """Raised by a tracker for a seed that it cannot track at this working point. The other seeds continue."""


def compute_normalised_coordinates(angle: Floats, amplitude: Floats) -> dict[str, Floats]:
    radians = np.radians(angle)
    return {"x_norm": amplitude * np.cos(radians), "y_norm": amplitude * np.sin(radians)}


def validate_turns(output: ArrayLike, particle_count: int, turn_max: int) -> Ints:
    """Return a tracker's `output` as integer turns, clipped at `turn_max`."""
    if isinstance(output, pd.Series) and len(output) == particle_count:
        if len(missing := pd.RangeIndex(particle_count).difference(output.index.to_flat_index(), sort=False)):
            raise InputError(
                f"The tracking function returned a Series whose index lacks row {missing[0]} of the particle "
                "table. Keep the table's index, or return an array in the table's order."
            )
        output = output.sort_index()
    try:
        turns = np.asarray(output)
        numbers = turns.astype(float)
    except TypeError, ValueError:
        turns = numbers = np.empty(0)
    if turns.shape != (particle_count,):
        description = f"shape {turns.shape}" if turns.ndim and turns.size else type(output).__name__
        raise InputError(
            "The tracking function must return the survived turns of each particle, with shape "
            f"({particle_count},); got {description}."
        )
    is_valid = (numbers >= 0) & (numbers == np.floor(numbers))
    if turns.dtype == bool or not is_valid.all():
        raise InputError(
            "The tracking function must return non-negative integer turns, and `turn_max` for a survivor; "
            f"got {turns[is_valid.argmin()]}."
        )
    return np.asarray(np.minimum(numbers, turn_max), np.int64)
