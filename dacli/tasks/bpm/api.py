"""`dacli.anomalies` and its result."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import pandas as pd

from dacli.bpm.diagnosis import Diagnosis
from dacli.config.options import document_options
from dacli.runs.launch import launch_task
from dacli.runs.result import RunResult
from dacli.tasks.bpm.config import AnomaliesConfig
from dacli.tasks.signals.config import SignalsConfig

if TYPE_CHECKING:
    from dacli.readers.archivers.sources import SignalSource


class AnomaliesResult(RunResult[Sequence[Diagnosis] | None]):
    """`anomalies` has one row per channel and kick. With several kicks, `failures` has one per channel."""

    @property
    def faulty(self) -> pd.DataFrame:
        """The flagged rows of `anomalies`, by descending score."""
        return self.anomalies[self.anomalies["faulty"]].sort_values("score", ascending=False, kind="stable")

    @property
    def diagnoses(self) -> list[Diagnosis]:
        """One diagnosis, with readings and fit, for each file, bunch and plane of turn-by-turn data."""
        return [diagnosis for diagnosis in self.details or () if isinstance(diagnosis, Diagnosis)]


@overload
def anomalies(data: Any, *, reference: None = None, **options: Any) -> AnomaliesResult: ...
@overload
def anomalies(data: Any, *, reference: SignalSource, **options: Any) -> RunResult[Any]: ...
@document_options(AnomaliesConfig)
def anomalies(data: Any, *, reference: Any = None, **options: Any) -> AnomaliesResult | RunResult[Any]:
    """Find faulty beam position monitors in kicks or in an orbit archive, as `dacli anomalies` does.

    `optics`, `known_bad` and `labels` also accept data frames, `known_bad` a list of names, and `turns` a
    pair (A, B). A twiss table has NAME, S (m), MUX and MUY (2π), and optionally BETX and BETY (m) for gains.

    Parameters
    ----------
    data : A file, directory or glob; a data frame in any supported layout; an array of shape
        (monitors, turns); a dict of such arrays, as in {"x": ..., "y": ..., "names": ...}; a `Kick`; or a
        list of these. The results are in the unit of the readings.
    reference : A good period of any signals, as paths or a data frame. `data` is then judged against it, by
        the task `signals` with its options, and the result has the tables `rows` and `events`.
    """
    if reference is not None or any(options.get(key) is not None for key in SignalsConfig.flags):
        return launch_task(RunResult, "signals", data, options | {"reference": reference})
    return launch_task(AnomaliesResult, "anomalies", data, options)
