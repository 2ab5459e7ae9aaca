"""Turn-by-turn data: one plane of one bunch in one acquisition."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from dacli.arrays import Bools, Floats
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.limits import MAX_MONITORS, MIN_KICK_TURNS

PLANES = ("X", "Y")


@dataclass(frozen=True, eq=False)
class Kick:
    names: Sequence[str]
    """A distinct name for each monitor."""
    readings: Floats
    """(monitors, turns), in any unit."""
    plane: str = "X"
    bunch: int = 0
    file: str = ""
    first_turn: int = 0
    """The turn of the acquisition at which `readings` start."""
    is_layout_assumed: bool = False
    """Whether the source is a table with no indication that its rows are turns, and not other samples."""
    unit: str = ""
    """The unit of `readings`, if the file states it."""
    stored_plane: str | None = None
    """The plane under which the file stores these channels, if it differs from `plane`."""

    def __post_init__(self) -> None:
        validate_monitors(self.names, self.readings, self.title)
        if self.turn_count < MIN_KICK_TURNS:
            raise InputError(f"{self.title} has {self.turn_count} turns; the minimum is {MIN_KICK_TURNS}.")

    @property
    def turn_count(self) -> int:
        return int(np.shape(self.readings)[1])

    @property
    def title(self) -> str:
        bunch = f", bunch {self.bunch}" if self.bunch else ""
        return f"{self.file or 'The kick'} (plane {self.plane}{bunch})"


def validate_monitors(names: Sequence[str], readings: Floats, title: str) -> None:
    """Raise an `InputError` unless `names` are distinct and `readings` has one row for each."""
    if np.ndim(readings) != 2 or len(readings) != len(names) or not len(names):
        raise InputError(
            f"{title} has {len(names)} `names` for `readings` of shape {np.shape(readings)}. "
            "`readings` must have the shape (monitors, turns), with one row per name."
        )
    if len(names) > MAX_MONITORS:
        raise InputError(f"{title} has {len(names):,} monitors; the limit is {MAX_MONITORS:,}.")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{title} has repeated monitor names: {format_list(duplicates)}. Make them unique.")


def normalize_name(name: object) -> str:
    """Return the key by which lists and optics models match a monitor's name. MAD-X ignores case."""
    return str(name).strip().upper()


def match_names(names: Sequence[str], selection: Collection[str]) -> Bools:
    """Return the mask of the `names` that are in `selection`, ignoring case."""
    keys = set(map(normalize_name, selection))
    return np.array([normalize_name(name) in keys for name in names])


def replace_whitespace(name: str) -> str:
    """Return a monitor's name as a single token, as omc3's lists and text files require."""
    return re.sub(r"\s+", "_", name)
