"""Verdicts derived from finished diagnoses: by an outlier detector on their features, or pooled over kicks.

The detectors follow the published pipeline: SVD cleaning, three features per monitor, then outlier scores.
Pooling also finds faults that are too weak to detect in any one kick.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import StrEnum

import numpy as np
import pandas as pd

from dacli.arrays import MAD_TO_SIGMA, Bools, Floats
from dacli.bpm import tuning
from dacli.bpm.diagnosis import Diagnosis
from dacli.bpm.faults import CALIBRATION_FAULTS, MAX_SCORE, PHASE_FAULTS, READOUT_FAULTS, Fault, Finding
from dacli.unsupervised.outliers import MIN_OUTLIER_ROWS, OutlierScores, score_rows
from dacli.unsupervised.settings import Detector

CHANNEL_KEYS = ["bpm", "plane"]
_MIN_LOGNORMAL_SCORES = {Fault.NOISY: tuning.MIN_POOLED_NOISE, Fault.SPIKES: tuning.MIN_POOLED_SPIKE}
"""The tests in which healthy channels score well above 0, each with the minimum mean score of a fault."""


class PooledVerdict(StrEnum):
    INTERMITTENT = "intermittent"
    ALWAYS = "always"
    HEALTHY = "healthy"


def apply_detector(diagnosis: Diagnosis, settings: Detector, random_state: int = 0) -> Diagnosis:
    """Return `diagnosis` with the flags of the method, contamination or threshold in `settings`."""
    outliers = score_monitors(diagnosis, settings, random_state).apply_threshold(settings)
    findings = [
        (finding or Finding(Fault.OUTLIER, outliers.scores[row], "")) if outliers.flagged[row] else None
        for row, finding in enumerate(diagnosis.findings)
    ]
    return replace(diagnosis, findings=findings, scores=outliers.scores, threshold=outliers.threshold)


def score_monitors(diagnosis: Diagnosis, settings: Detector, random_state: int = 0) -> OutlierScores:
    """Score each monitor by `settings.method`. Readout, phase and calibration faults are always flagged."""
    forced_faults = READOUT_FAULTS + PHASE_FAULTS + CALIBRATION_FAULTS
    is_forced = np.array([fault in forced_faults for fault in diagnosis.faults])
    is_scored = ~is_forced
    if settings.method == "auto" or is_scored.sum() < MIN_OUTLIER_ROWS:
        return OutlierScores(diagnosis.scores, is_forced, threshold=1)
    amplitude = 0 if diagnosis.tune is None else np.median(diagnosis.amplitudes[is_scored])
    noise = np.maximum(diagnosis.noise[is_scored], max(tuning.NOISE_FLOOR * amplitude, 1e-300))
    scores = np.full(len(is_scored), MAX_SCORE)
    if settings.method == "svd":
        # The residual of the common modes is a monitor's signal in the modes that it dominates.
        scores[is_scored] = noise / np.median(noise)
        return OutlierScores(scores, is_forced)
    feature_scores = score_rows(_build_features(diagnosis, is_scored, noise), settings, random_state)
    scores[is_scored] = feature_scores.scores
    return replace(feature_scores, scores=scores, always_flagged=is_forced)


def _build_features(diagnosis: Diagnosis, mask: Bools, noise: Floats) -> Floats:
    """Return the tune, amplitude and noise features, or only the noise if there is no oscillation."""
    if diagnosis.tune is None:
        return np.log(noise)[:, None]
    amplitude = diagnosis.amplitudes[mask]
    # The error of a tune grows with its monitor's noise, so it is normalized by that.
    tune_error = np.nan_to_num(diagnosis.tunes[mask] - diagnosis.tune) * amplitude / noise
    min_error = tuning.MIN_TUNE_ERROR / len(diagnosis.beam_turns) ** 1.5
    tune_error /= max(float(np.median(np.abs(tune_error))), min_error)
    tune_feature = np.arcsinh(tune_error / tuning.TUNE_FEATURE_SCALE)
    # The published feature, log(noise / amplitude), mostly mirrors the amplitude, so the noise replaces it.
    return np.column_stack([tune_feature, np.log(amplitude), np.log(noise)])


def tabulate_kicks(diagnoses: Iterable[Diagnosis]) -> pd.DataFrame:
    """Return one row per channel and kick. `kick` numbers the files and bunches from 1."""
    channels = join_channel_tables(map(_tabulate_plane, diagnoses))
    return channels.assign(kick=channels.groupby(["file", "bunch"], sort=False).ngroup() + 1)


def join_channel_tables(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Join the tables of several diagnoses, in which the columns `diagnosis` and `row` locate a channel."""
    return pd.concat(dict(enumerate(tables))).reset_index(names=["diagnosis", "row"])


def _tabulate_plane(diagnosis: Diagnosis) -> pd.DataFrame:
    kick = diagnosis.kick
    table = diagnosis.build_table().assign(file=kick.file, bunch=kick.bunch, plane=kick.plane, bpm=kick.names)
    return table.assign(
        tune=diagnosis.tunes,
        tune_shift=diagnosis.tunes - (diagnosis.tune or np.nan),
        amplitude=diagnosis.amplitudes,
        noise=diagnosis.noise,
        offset=diagnosis.offsets,
        threshold=diagnosis.threshold,
        gain=diagnosis.gains,
        roll=diagnosis.rolls,
        phase=np.degrees(diagnosis.phase_offsets),
        s=diagnosis.positions,
    )


def pool_diagnoses(diagnoses: Sequence[Diagnosis]) -> pd.DataFrame:
    """Return one row per channel over many kicks, in the order of `PooledVerdict`.

    The columns are `bpm` and `plane`; `failed`, the number of `kicks` that flagged it; `reasons`; `verdict`;
    `score`, pooled over the other kicks and 1 at the threshold; and the median `gain`, `roll` and `offset`.
    """
    table = tabulate_kicks(diagnoses)
    channels = table.groupby(CHANNEL_KEYS, sort=False)
    pooled = channels.agg(failed=("faulty", "sum"), kicks=("faulty", "size"))
    flagged = table[table["faulty"]].groupby(CHANNEL_KEYS, sort=False)
    pooled["reasons"] = flagged["reason"].agg(lambda reasons: ", ".join(dict.fromkeys(reasons)))

    kick_scores = pd.concat(map(_build_signed_scores, diagnoses), ignore_index=True)
    keys = [table[column] for column in CHANNEL_KEYS]
    passed = kick_scores.mask(table["faulty"], axis=0).groupby(keys, sort=False)
    means, counts = passed.mean(), passed.count()
    scores = pd.DataFrame({fault: _score_means(means[fault], counts[fault], fault) for fault in kick_scores})
    # A permanent fault near its threshold passes some kicks by chance.
    has_failed = (kick_scores.abs() > 1).groupby(keys, sort=False).any()
    is_marginal = (has_failed & (means.abs() > tuning.MARGINAL_SCORE)).any(axis=1)

    score = scores.max(axis=1)
    is_permanent = (pooled["failed"] == pooled["kicks"]) | is_marginal | (score > 1)
    pooled_reasons = scores.idxmax(axis=1).astype(str) + " (all kicks together)"
    pooled["reasons"] = pooled["reasons"].fillna(pooled_reasons.where(score > 1, ""))
    verdicts = [PooledVerdict.ALWAYS, PooledVerdict.INTERMITTENT]
    pooled["verdict"] = np.select([is_permanent, pooled["failed"] > 0], verdicts, PooledVerdict.HEALTHY)
    pooled = pooled.assign(score=score).join(channels[["gain", "roll", "offset"]].median())
    order = np.lexsort([-pooled["failed"], pooled["verdict"].map(list(PooledVerdict).index)])
    return pooled.iloc[order].reset_index()


def _build_signed_scores(diagnosis: Diagnosis) -> pd.DataFrame:
    """Return a column per poolable fault. Gains and rolls are signed, so random errors cancel in a mean."""
    signs = {Fault.GAIN: np.sign(diagnosis.gains - 1), Fault.ROLLED: np.sign(diagnosis.rolls)}
    scores = diagnosis.poolable_scores
    return pd.DataFrame({fault: scores[fault] * signs.get(fault, 1) for fault in scores})


def _score_means(means: pd.Series, counts: pd.Series, fault: Fault) -> pd.Series:
    """Score each channel's mean, which must be an outlier within its plane and large enough to matter."""
    values = np.log(means.clip(lower=1e-6)) if fault in _MIN_LOGNORMAL_SCORES else means
    planes = values.groupby("plane")
    deviation = values - planes.transform("median")
    sigma = MAD_TO_SIGMA * deviation.abs().groupby("plane").transform("median")
    # A channel that passed fewer kicks than the others has a less certain mean.
    sigma = sigma.clip(lower=1e-6) * np.sqrt(counts.max() / counts)
    sigma *= 1 + tuning.SMALL_SAMPLE_CORRECTION / planes.transform("size")
    min_score = _MIN_LOGNORMAL_SCORES.get(fault, tuning.MIN_POOLED_SCORE)
    magnitude = means.abs() / (counts**-0.5).clip(lower=min_score)
    significance = deviation * np.sign(means) / sigma / tuning.POOLED_SIGMAS
    return np.minimum(magnitude, significance).clip(lower=0).fillna(0)
