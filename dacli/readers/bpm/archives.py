"""Orbit archives from the histories of channels, and the presence of beam from their sum signals."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dacli.arrays import Bools
from dacli.readers.archivers.alignment import align_histories
from dacli.readers.archivers.history import History
from dacli.readers.archivers.sources import is_export, read_histories
from dacli.readers.bpm.columns import NON_POSITION_SIGNAL, SUM_SIGNAL
from dacli.readers.bpm.content import Channels, Content, InputFile
from dacli.readers.units import parse_position_unit

type PlaneHistories = tuple[str | None, list[History]]
"""A plane, or None if the names must tell it, and its channels."""

_MIN_BEAM_FRACTION = 0.1
"""Of a sum signal's level with beam. Positions are ratios to the sum, so their noise is then tenfold."""
_MIN_LOSS_RATE = 5
"""The fall per sample while the beam is being lost, in units of the median change."""


def read_export_file(file: InputFile) -> Content | None:
    return read_export([file.path], file.name) if is_export(file.path) else None


def read_export(paths: Sequence[Path], name: str) -> Content:
    notes: list[str] = []
    return convert_histories([(None, read_histories(paths, notes))], name, notes)


def convert_histories(planes: Sequence[PlaneHistories], file: str, notes: list[str]) -> Content:
    histories = [history for _, group in planes for history in group]
    positions = [row for row, history in enumerate(histories) if not NON_POSITION_SIGNAL.search(history.name)]
    signals = align_histories(histories, file, notes, positions)
    groups, rows = [], slice(0)
    for plane, group in planes:
        rows = slice(rows.stop, rows.stop + len(group))
        names = [f"{h.name} [{h.unit}]" if parse_position_unit(f"x [{h.unit}]") else h.name for h in group]
        groups.append(Channels(names, signals.values[rows], plane, is_held=signals.is_held[rows]))
    return Content([], lambda _: groups, times=signals.times, notes=signals.notes)


def find_beam(groups: Sequence[Channels]) -> Bools | None:
    """Return the mask of the samples with beam, or None if no sum signal stands out from its noise."""
    rows = (pair for group in groups for pair in zip(group.names, group.readings, strict=True))
    sums = pd.DataFrame({name: values for name, values in rows if SUM_SIGNAL.search(name)})
    levels = sums.quantile(0.99)
    sums = (sums / levels).loc[:, _MIN_BEAM_FRACTION * levels > sums.diff().abs().median()]
    if sums.empty:
        return None
    intensity = sums.median(axis=1)
    changes = intensity.diff()
    is_falling = changes < -_MIN_LOSS_RATE * changes.abs().median()
    # A loss may take several samples: a fall has beam only if the sample after it has.
    is_lost = (intensity < _MIN_BEAM_FRACTION).astype(float)
    return np.asarray(is_lost.mask(is_falling & (is_lost == 0)).bfill() != 1)
