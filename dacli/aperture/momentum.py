"""A study that scans the momentum offset `delta`: its momentum acceptance, and its lowest DA over delta."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from dacli.aperture.posterior import CheckStatus
from dacli.aperture.study import Study
from dacli.aperture.study_da import StudyDA

_MIN_TABULATED_DA = 1e-9
"""Without particles, any DA above 0 is accepted."""


@dataclass(frozen=True)
class AcceptanceEdge:
    """One side of the momentum acceptance."""

    delta: float
    """The last accepted delta, going out from 0; NaN if the scan has none on this side."""
    first_rejected: float
    """NaN if the scan does not reach the edge, so that `delta` is a bound."""
    is_estimated: bool

    @property
    def status(self) -> str:
        if np.isnan(self.first_rejected):
            return "estimated bound" if self.is_estimated else "bound"
        return "estimated" if self.is_estimated else "settled"


class MomentumScan:
    """The points of a study that differ only in `delta`, given as `rows` of `StudyDA.summarize_points`."""

    def __init__(self, da: StudyDA, rows: pd.DataFrame) -> None:
        study = da.study
        self.da, self.rows = da, rows.sort_values("delta")
        self.central_point = int(self.rows["delta"].abs().idxmin())
        self.labels = study.labels[np.isin(study.point_of_configuration, rows.index)]
        untracked = study.labels.head(0) if study.untracked is None else study.untracked
        seeds = self.labels.drop(columns="delta").drop_duplicates()
        self.untracked_deltas = np.unique(untracked.merge(seeds)["delta"])
        """The deltas at which a seed cannot be tracked, although it can at others."""
        self.required_da = float(study.rays.amplitude[:, 0].max()) if study.scans else _MIN_TABULATED_DA
        """The DA that an accepted delta has on every ray: the first amplitude of the scan."""
        self.acceptance = {"negative": self._find_edge(-1), "positive": self._find_edge(1)}

    def _find_edge(self, sign: int) -> AcceptanceEdge:
        deltas = np.union1d(self.rows["delta"], self.untracked_deltas)[::sign]
        points = dict(zip(self.rows["delta"], self.rows.index, strict=True))
        accepted, is_estimated = np.nan, False
        for delta in deltas[sign * deltas >= 0].tolist():
            if delta in self.untracked_deltas:
                return AcceptanceEdge(accepted, delta, is_estimated)
            check = self.da.check_specification(self.required_da, points[delta])
            if check.probability is not None and check.probability < 0.5:
                return AcceptanceEdge(accepted, delta, is_estimated or not check.is_settled)
            lacks_seed = (self.labels["delta"] == delta).sum() < self.labels["seed"].nunique()
            if check.probability is None or lacks_seed:
                break
            accepted, is_estimated = delta, is_estimated or not check.is_settled
        return AcceptanceEdge(accepted, np.nan, is_estimated)


def is_momentum_scan(study: Study) -> bool:
    return "delta" in study.keys and study.labels["delta"].dtype.kind in "if"


def pool_deltas(da: StudyDA, scans: list[MomentumScan], above: float | None) -> tuple[StudyDA, pd.DataFrame]:
    """Return `da` without the key `delta`, and the figures over all deltas of its points, one per scan."""
    pooled = replace(da, study=replace(da.study, labels=da.study.labels.drop(columns="delta")))
    table = pooled.summarize_points(above)
    has_no_orbit = np.array([len(scan.untracked_deltas) > 0 for scan in scans])
    table.loc[has_no_orbit, ["minimum", "minimum_lower", "minimum_upper"]] = 0, np.nan, np.nan
    if above:
        table.loc[has_no_orbit, ["probability_above", "specification"]] = 0, CheckStatus.FAILED.value
    for side in "negative", "positive":
        table[f"acceptance_{side}"] = [scan.acceptance[side].delta for scan in scans]
        table[f"acceptance_{side}_status"] = [scan.acceptance[side].status for scan in scans]
    return pooled, table
