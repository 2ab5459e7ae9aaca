"""The argument and return types that the readers of all formats have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from numpy.typing import NDArray

from dacli.arrays import Bools, Floats
from dacli.errors import InputError
from dacli.files import read_signature
from dacli.readers.table import read_text_head

type RawArrays = Sequence[NDArray[Any]]
"""A source's readings in their stored layout."""


class NotReadingsError(InputError):
    """The file is not BPM data at all, as opposed to damaged BPM data. A directory scan skips it."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source of BPM data."""

    turns: slice | None = None
    """Zero-based range of the turns, or of an archive's samples, to read."""
    columns: Mapping[Any, str] = field(default_factory=dict)
    """The file's column or array name for any of bpm, turn, time, plane, bunch, x, y and value."""
    monitors: Literal["columns", "rows"] | None = None
    """The BPM axis of a table or array that has no BPM names."""
    doros: Literal["oscillations", "positions"] | None = None
    """The data set to read from a DOROS file."""
    plane: Literal["X", "Y"] | None = None
    """The plane of a file that states none, or the plane to keep of a file that has both."""
    kind: Literal["auto", "kick", "orbit"] = "auto"
    """Whether the data is turn-by-turn or a slow orbit archive. `auto` tells by its times and names."""


@dataclass(frozen=True)
class InputFile:
    """A file to read, with the parts that identify its format."""

    path: Path
    name: str
    """The file's name in results and messages."""
    options: ReadOptions

    @cached_property
    def signature(self) -> bytes:
        return read_signature(self.path)

    @cached_property
    def text_head(self) -> str:
        try:
            return read_text_head(self.path)
        except InputError as error:
            raise NotReadingsError(str(error)) from error


@dataclass(frozen=True, eq=False)
class Channels:
    """The channels of one bunch. A channel is one plane of one BPM."""

    names: Sequence[str]
    readings: Floats
    """Shape (channels, turns or samples)."""
    plane: str | None = None
    """None if the plane must be inferred from `names`."""
    bunch: int = 0
    unit: str = ""
    is_held: Bools | None = None
    """See `Archive.is_held`."""


@dataclass(frozen=True, eq=False)
class Content:
    """A source's raw arrays, with the conversions to channels and back to a file."""

    arrays: RawArrays
    to_channels: Callable[[RawArrays], list[Channels]]
    """May only select, reorder and negate elements, as `rewrite_recording` inverts it by tracing indices."""
    to_bytes: Callable[[RawArrays], bytes] | None = None
    """Returns the file with `arrays` replaced. None if the format cannot be written."""
    omc3_type: str | None = None
    """omc3's `--tbt_datatype` for the format, or None if omc3 cannot read it."""
    times: pd.Index | None = None
    """The sample times of an orbit archive. None for turn-by-turn data."""
    is_layout_assumed: bool = False
    """See `Kick.is_layout_assumed`."""
    notes: Sequence[str] = ()
