"""The Python function for planned tracking, with Xsuite or with any other code."""

from typing import Any

from dacli.config.options import CLUSTER_OPTIONS, document_options
from dacli.runs.launch import launch_task
from dacli.tasks.aperture.api import Prediction
from dacli.tasks.tracking.config import TrackConfig


class TrackResult(Prediction):
    """All that `dacli.predict` returns, with the tables `survival` and `machine`."""


@document_options(TrackConfig, CLUSTER_OPTIONS)
def track(lattice: Any = None, *, quiet: bool = False, **options: Any) -> TrackResult:
    """Plan and track until the DA is accurate to about 1%, or to a given budget, as `dacli track` does.

    Only a run with `out` can be resumed. It keeps its scan, but needs a function or line objects again.

    Parameters
    ----------
    lattice : One line for each seed, as JSON or MAD-X files or `xtrack.Line` objects; or your own function.
        It receives a data frame of particles, and returns the turns that each survived:
        an array in the same order, or a Series with the frame's index.
        The columns are the scan keys, `seed`, `angle` in degrees, `amplitude`, `x_norm` and `y_norm` in the
        `unit`, and `turn_max`. All rows of one frame share their scan keys, seed and `turn_max`.
        With `jobs=1`, the function runs in this process.
    quiet : Show no progress on standard error.
    """
    return launch_task(TrackResult, "track", lattice, {**options, "quiet": quiet})
