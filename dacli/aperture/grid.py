"""The grid of turns at which curves are sampled, forecast and scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from dacli.aperture.curves import Curve
from dacli.aperture.study import Study
from dacli.arrays import Ints
from dacli.errors import InputError
from dacli.limits import MAX_POINTS, MAX_TOTAL_POINTS

DEFAULT_POINT_COUNT = 1000


@dataclass(frozen=True)
class Grid:
    """The multiples of `step` below `until`, and then `until`. The last interval may be shorter."""

    step: int
    until: int

    def __post_init__(self) -> None:
        if self.until < self.step:
            raise InputError(f"data.step must be at most the last turn, {self.until:,}; got {self.step:,}.")
        if self.point_count > MAX_POINTS:
            raise InputError(
                f"A step of {self.step:,} up to turn {self.until:,} gives {self.point_count:,} points per "
                f"seed; the limit is {MAX_POINTS:,}. Use a larger data.step."
            )

    @property
    def point_count(self) -> int:
        return -(-self.until // self.step)

    @property
    def turns(self) -> Ints:
        return np.minimum(self.step * np.arange(1, self.point_count + 1), self.until)

    def round_up(self) -> Grid:
        """Return the grid with a whole last interval, for a model that needs equal steps."""
        return Grid(self.step, self.step * self.point_count)


def choose_grid(data: Study | Sequence[Curve], step: int | None = None, until: int | None = None) -> Grid:
    """Return a grid. By default it ends at the last tracked turn, and has the data's step or a round one."""
    if isinstance(data, Study) and not data.turns_known and max(step or 1, until or 1) > 1:
        raise InputError("The data does not record how many turns were tracked. Omit --until and --step.")
    until = until or (data.max_turn if isinstance(data, Study) else max(curve.max_turn for curve in data))
    curves = data.curves if isinstance(data, Study) else data
    round_steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    round_step = next(size for size in round_steps if until // size <= DEFAULT_POINT_COUNT)
    grid = Grid(step or _find_data_step(curves, until) or round_step, until)
    if grid.point_count * len(data) > MAX_TOTAL_POINTS:
        raise InputError(
            f"{len(data):,} seeds of {grid.point_count:,} points each exceed the limit of "
            f"{MAX_TOTAL_POINTS:,} points in total. Use a larger data.step."
        )
    return grid


def choose_tracked_grid(study: Study, step: int | None, until: int | None) -> Grid:
    """Return `choose_grid`'s grid, or raise an `InputError` if it extends past the tracked turns."""
    grid = choose_grid(study, step, until)
    if grid.until > study.max_turn:
        raise InputError(
            f"data.until is {grid.until:,}, but no seed is tracked past turn {study.max_turn:,}. "
            "Lower it, or forecast the remaining turns with `dacli predict`."
        )
    return grid


def _find_data_step(curves: Sequence[Curve], until: int) -> int | None:
    """Return the spacing of curves that have a row at every multiple of it, or else None."""
    if not curves:
        return None
    spacings = np.unique(np.concatenate([np.diff(curve.turns) for curve in curves]))
    if not len(spacings) and all(curve.turns[0] == until for curve in curves):
        return until
    if len(spacings) != 1:
        return None
    step = int(spacings[0])
    is_aligned = all(curve.turns[0] % step == 0 for curve in curves)
    return step if is_aligned and 1 <= until // step <= MAX_POINTS else None
