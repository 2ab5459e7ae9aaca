"""The task `anomalies`: diagnose kicks or orbit archives, or find the outliers of a table of features."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from dacli.bpm.diagnosis import Diagnosis, diagnose, diagnose_planes
from dacli.bpm.orbit.archive import Archive
from dacli.bpm.orbit.diagnosis import OrbitDiagnosis, diagnose_archive
from dacli.bpm.preprocessing import group_by_bunch
from dacli.bpm.verdicts import apply_detector, pool_diagnoses, score_monitors
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.progress import track_progress
from dacli.readers.bpm.tables import FEATURES_HINT
from dacli.readers.timestamps import MIN_OSCILLATION_TUNE
from dacli.report.builder import Report
from dacli.runs.task import RunContext, Scores, Scoring, Task
from dacli.tasks.bpm.archives import ArchiveOutcome, build_archive_report
from dacli.tasks.bpm.config import AnomaliesConfig
from dacli.tasks.bpm.inputs import BpmData, FeatureData, Labels, limit_jobs, load_data, map_with_progress
from dacli.tasks.bpm.omc3 import export_clean_kicks
from dacli.tasks.bpm.report import FeatureOutcome, KickOutcome, build_feature_report, build_kick_report
from dacli.unsupervised.outliers import OutlierScores, score_rows, standardise_columns
from dacli.unsupervised.rows import subsample_rows
from dacli.unsupervised.settings import OUTLIER_METHODS, Detector

_CONTAMINATIONS = (0, 0.002, 0.005, *np.round(np.arange(0.01, 0.1, 0.01), 2), 0.1, 0.12, 0.15, 0.2, 0.25, 0.3)
_REFERENCE_ROW_COUNT = 5000

type Outcome = KickOutcome | ArchiveOutcome | FeatureOutcome
type Scorer = Callable[[Detector], list[OutlierScores]]
"""Returns a detector's scores for each kick, or for a single feature table."""


def check_data_kind(config: AnomaliesConfig, data: BpmData | FeatureData) -> AnomaliesConfig:
    """Reject a table that has no sign of being a kick, though the reader has taken it for one."""
    if isinstance(data, BpmData) and data.kicks and (kick := data.kicks[0]).is_layout_assumed:
        diagnosis = diagnose(kick)
        if (diagnosis.tune or 0) < MIN_OSCILLATION_TUNE and not diagnosis.faulty.all():
            raise InputError(
                f"{kick.file} has no turn column, no time column and no oscillation. If "
                f"{format_list(kick.names, 3)} are monitors, add --kind kick or --kind orbit. "
                f"If they are other signals, add --reference GOOD. {FEATURES_HINT}"
            )
    return config


def find_anomalies(config: AnomaliesConfig, data: BpmData | FeatureData, context: RunContext) -> Outcome:
    if isinstance(data, FeatureData):
        return _analyse_features(config, data)
    if data.archives:
        jobs = limit_jobs(context.jobs, sum(archive.readings.nbytes for archive in data.archives))
        return data, map_with_progress(partial(_diagnose_archive, data), data.archives, jobs, "Diagnosing")
    initial = _diagnose_kicks(config, data, context.jobs)
    diagnoses = [apply_detector(diagnosis, config.model, config.random_state) for diagnosis in initial]
    channels = [(name, kick.plane) for kick in data.kicks for name in kick.names]
    failures = pool_diagnoses(diagnoses) if len(set(channels)) < len(channels) else None
    output_directory = context.directory.path if context.directory else None
    export = export_clean_kicks(config, data, diagnoses, output_directory) if config.write_clean else None
    trade_off = _sweep_detectors(config.model, _build_kick_scorer(config, initial), data.labels)
    return KickOutcome(data, diagnoses, failures, export, trade_off)


def build_report(config: AnomaliesConfig, outcome: Outcome) -> Report:
    report = Report(metrics={"method": config.model.method})
    if isinstance(outcome, FeatureOutcome):
        return build_feature_report(report, outcome)
    if isinstance(outcome, KickOutcome):
        return build_kick_report(report, outcome)
    return build_archive_report(report, *outcome)


def _diagnose_archive(data: BpmData, archive: Archive) -> OrbitDiagnosis:
    order = np.argsort(data.optics.find_indices(archive.names), kind="stable") if data.optics else None
    return diagnose_archive(archive, data.known_bad.get(archive.plane, ()), order)


def _diagnose_kicks(config: AnomaliesConfig, data: BpmData, jobs: int) -> list[Diagnosis]:
    bunches = group_by_bunch(data.kicks)
    jobs = limit_jobs(jobs, sum(kick.readings.nbytes for kick in data.kicks))
    plane_jobs = jobs if len(bunches) == 1 else 1  # The threads run over bunches, or over one bunch's planes.
    diagnose_bunch = partial(
        diagnose_planes, optics=data.optics, known_bad=data.known_bad, jobs=plane_jobs, tunes=config.tunes
    )
    with threadpool_limits(1):  # Makes the results independent of `jobs`.
        results = map_with_progress(diagnose_bunch, bunches, jobs, "Diagnosing")
    return [diagnosis for planes in results for diagnosis in planes]


def _analyse_features(config: AnomaliesConfig, data: FeatureData) -> FeatureOutcome:
    scorer = _build_scorer(config, data)
    (scores,) = scorer(config.model)
    outliers, is_complete = scores.apply_threshold(config.model), ~scores.always_flagged
    is_outlier = outliers.flagged & is_complete
    # A subsample estimates the columns' spreads well enough to rank them.
    row_count = _REFERENCE_ROW_COUNT + 10 * int(is_outlier.sum())
    reference_rows = subsample_rows(np.flatnonzero(is_complete), row_count, np.random.default_rng(0))
    rows = np.union1d(reference_rows, np.flatnonzero(is_outlier))
    deviations = np.abs(standardise_columns(data.samples.values[rows]))
    outlier_deviations = deviations[is_outlier[rows]]
    column_order = np.argsort(-(outlier_deviations if is_outlier.any() else deviations).mean(axis=0))
    trade_off = _sweep_detectors(config.model, scorer, data.labels)
    return FeatureOutcome(data, outliers, is_complete, outlier_deviations.argmax(1), column_order, trade_off)


def _build_scorer(config: AnomaliesConfig, data: BpmData | FeatureData) -> Scorer:
    if isinstance(data, FeatureData):
        return lambda detector: [score_rows(data.samples.values, detector, config.random_state)]
    return _build_kick_scorer(config, _diagnose_kicks(config, data, jobs=1))


def _build_kick_scorer(config: AnomaliesConfig, diagnoses: Sequence[Diagnosis]) -> Scorer:
    return lambda detector: [score_monitors(d, detector, config.random_state) for d in diagnoses]


def _count_errors(all_scores: Sequence[OutlierScores], detector: Detector, labels: Labels) -> dict[str, int]:
    return labels.count_errors(np.concatenate([s.apply_threshold(detector).flagged for s in all_scores]))


def _sweep_detectors(detector: Detector, scorer: Scorer, labels: Labels | None) -> pd.DataFrame | None:
    """Return `missed` and `removed` by `method` and `contamination`, which is NaN for a default threshold."""
    if labels is None:
        return None
    points = []
    for method in track_progress(OUTLIER_METHODS, "Scoring every method", len(OUTLIER_METHODS)):
        default = detector.model_copy(update={"method": method, "contamination": None, "threshold": None})
        all_scores = scorer(default)
        for contamination in (None, *_CONTAMINATIONS):
            point = {"method": method, "contamination": contamination}
            points.append(point | _count_errors(all_scores, default.model_copy(update=point), labels))
    return pd.DataFrame(points)


def get_group_key(config: AnomaliesConfig) -> Hashable:
    return config.model.model_copy(update={"contamination": None, "threshold": None}), config.random_state


def score_trials(configs: Sequence[AnomaliesConfig], data: BpmData | FeatureData) -> list[Scores]:
    """Score every trial on all labels. No detector is trained on them, so no folds are needed."""
    if data.labels is None:
        raise InputError("A search of the task 'anomalies' needs `labels` to rank its trials.")
    all_scores = _build_scorer(configs[0], data)(configs[0].model)
    counts = [_count_errors(all_scores, config.model, data.labels) for config in configs]
    return [{"errors": sum(errors.values()), **errors} for errors in counts]


_SCORING = Scoring(
    {"errors": "lower", "missed": "lower", "removed": "lower"},
    get_group_key,
    score_trials,
    cheap_keys=("model.contamination", "model.threshold"),
)
TASK = Task(load_data, find_anomalies, build_report, complete_config=check_data_kind, scoring=_SCORING)
