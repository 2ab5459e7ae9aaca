"""The Python functions that compress and group rows, profiles or camera frames."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
from numpy.typing import ArrayLike

from dacli.config.base import PathLike
from dacli.config.options import document_options
from dacli.runs.launch import launch_task
from dacli.runs.result import RunResult
from dacli.tasks.samples.config import ClusterConfig, ReduceConfig

if TYPE_CHECKING:
    from dacli.unsupervised.clustering import Clusterer
    from dacli.unsupervised.reduction import Reducer

type SampleData = PathLike | Sequence[PathLike] | pd.DataFrame | ArrayLike | Mapping[str, ArrayLike]


@document_options(ReduceConfig)
def reduce(data: SampleData, **options: Any) -> RunResult[Reducer]:
    """Compress each row, profile or frame to a few components, as `dacli reduce` does.

    The result has the tables `latent` and `rows`, and for a beam also `moments` and `follows`. Its `details`
    is the reducer, whose `encode` and `decode` take cleaned rows. `background` may be a stack of dark frames.

    Parameters
    ----------
    data : Files, directories or globs; a data frame with one row per sample; an array (samples, columns) or
        (samples, height, width); or a mapping from names to a stack and its per-shot values.
    """
    return launch_task(RunResult, "reduce", data, options)


@document_options(ClusterConfig)
def cluster(data: SampleData, **options: Any) -> RunResult[Clusterer]:
    """Group rows, profiles or frames, as `dacli cluster` does.

    The result has the tables `clusters` and `rows`, and for a beam also `moments`. With `components`, the
    rows are first reduced by PCA; by default they are not reduced.

    Parameters
    ----------
    data : As for `reduce`.
    """
    return launch_task(RunResult, "cluster", data, options)
