"""The diagnosis of each monitor of an orbit archive: its fault, if any, and the sample at which it began."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from dacli.arrays import Bools, Floats, Ints, find_last_index
from dacli.bpm.detection.detector import Detection, Gaps, detect_faults
from dacli.bpm.detection.tuning import FALSE_ALARM_RATE, MIN_CHANNELS
from dacli.bpm.faults import KNOWN_BAD_FINDING, MAX_SCORE, ChannelFindings, Fault, Finding
from dacli.bpm.kick import match_names
from dacli.bpm.orbit.archive import Archive, estimate_resolutions, find_beam_samples
from dacli.bpm.orbit.groups import CollectiveMotion, find_collective_motion
from dacli.bpm.signals import is_valid_reading
from dacli.limits import MIN_KICK_TURNS

_DETAILS = {
    Fault.NOISY: "noise of {:g} {} rms",
    Fault.ORBIT_STEP: "step of {:+g} {}",
    Fault.ORBIT_SPIKES: "spike of {:+g} {}",
    Fault.DRIFT: "moves slowly by {:g} {}",
}


@dataclass(frozen=True, eq=False)
class OrbitDiagnosis(ChannelFindings):
    """Lists and arrays have an entry for each monitor. Magnitudes are in the archive's unit."""

    archive: Archive
    start_samples: Ints
    """The sample at which each fault began, or −1."""
    noise: Floats
    offsets: Floats
    """The median reading."""
    beam_samples: Ints
    residuals: Floats
    """(monitors, samples with beam): the readings minus the healthy monitors' prediction, starting at 0."""
    collective: CollectiveMotion | None
    """None if there are too few working monitors or samples with beam to test for steps and drifts."""


def diagnose_archive(
    archive: Archive, known_bad: Collection[str] = (), ring_order: Ints | None = None
) -> OrbitDiagnosis:
    """Test each monitor against the orbit that the other monitors measure.

    Parameters
    ----------
    archive
        Names, times, and readings of shape (monitors, samples) in any unit.
    known_bad
        Names of monitors to flag regardless of their readings.
    ring_order
        The monitors' indices in their order around the ring. By default, the order of their names.
    """
    readings = np.asarray(archive.readings, float)
    readings = np.where(is_valid_reading(readings), readings, np.nan)
    is_held = np.zeros(readings.shape, bool) if archive.is_held is None else archive.is_held
    has_beam = find_beam_samples(readings, is_held) if archive.has_beam is None else archive.has_beam
    samples = np.flatnonzero(has_beam & np.isfinite(readings).any(axis=0))
    readings, is_held = readings.take(samples, axis=1), is_held.take(samples, axis=1)

    findings = [KNOWN_BAD_FINDING if is_bad else None for is_bad in match_names(archive.names, known_bad)]
    scores, noise, offsets = np.zeros(len(findings)), *np.full((2, len(findings)), np.nan)
    residuals, collective = np.full_like(readings, np.nan), None

    def add_finding(row: int, finding: Finding) -> None:
        """Keep the highest score and the first failed test, since tests are added in order of priority."""
        scores[row] = min(max(scores[row], finding.score), MAX_SCORE)
        findings[row] = findings[row] or (finding if finding.score > 1 else None)

    if len(samples) >= MIN_KICK_TURNS:
        has_readings = np.isfinite(readings).any(axis=1)
        offsets[has_readings] = [np.median(row[np.isfinite(row)]) for row in readings[has_readings]]
        for row, finding in (*_detect_missing(np.isnan(readings)), *_detect_frozen(readings)):
            add_finding(row, finding)
        order = _sort_names(archive.names) if ring_order is None else ring_order
        measured = _mask_held_readings(readings, is_held)
        resolutions = estimate_resolutions(Gaps(np.isnan(measured)).fill_forward(measured.copy()))
        rows = order[resolutions[order] > 0]
        is_working = np.array([findings[row] is None for row in rows], bool)
        if is_working.sum() >= MIN_CHANNELS // 2:
            # Rounding and deadbands are noise too, even where they hide all other noise.
            min_noise = np.minimum(resolutions[rows], np.median(resolutions[rows])) / 2
            detection = detect_faults(measured[rows], min_noise, is_working)
            for index, finding in _convert_evidence(detection, archive.unit):
                add_finding(int(rows[index]), finding)
            noise[rows], residuals[rows] = detection.noise, detection.residuals
            if is_working.sum() >= MIN_CHANNELS:
                collective = find_collective_motion(detection, rows, samples)

    starts = np.array([finding.start_sample if finding else -1 for finding in findings])
    return OrbitDiagnosis(
        findings=findings,
        scores=np.where([finding is KNOWN_BAD_FINDING for finding in findings], MAX_SCORE, scores),
        archive=archive,
        start_samples=np.append(samples, -1)[starts],
        noise=noise,
        offsets=offsets,
        beam_samples=samples,
        residuals=np.where(np.isnan(readings), np.nan, residuals),
        collective=collective,
    )


def _mask_held_readings(readings: Floats, is_held: Bools) -> Floats:
    """Return `readings` with NaN for held values, except where a hold is long enough to be evidence."""
    if not is_held.any():
        return readings
    ages = np.arange(readings.shape[1]) - find_last_index(~is_held).clip(0)
    expected_update_counts = ages * np.mean(~is_held, axis=1, keepdims=True)
    return np.where(is_held & (expected_update_counts < -np.log(FALSE_ALARM_RATE)), np.nan, readings)


def _sort_names(names: Collection[str]) -> Ints:
    """Return the indices that sort `names`, with their numbers compared as numbers."""
    return np.argsort([re.sub(r"\d+", lambda number: number[0].zfill(12), name) for name in names])


def _detect_missing(is_missing: Bools) -> Iterator[tuple[int, Finding]]:
    """Flag channels with under half as many readings as the fullest quarter. Archivers drop a few anyway."""
    coverage = 1 - is_missing.mean(axis=1)
    for row in np.flatnonzero(coverage < np.quantile(coverage, 0.75) / 2).tolist():
        start = min(int(np.append(0, np.cumsum(0.5 - is_missing[row])).argmax()), is_missing.shape[1] - 1)
        detail = f"{1 - coverage[row]:.0%} of its readings are missing"
        yield row, Finding(Fault.NAN, MAX_SCORE, detail, start_sample=start)


def _detect_frozen(readings: Floats) -> Iterator[tuple[int, Finding]]:
    """Test each channel's longest run of equal readings against the rate at which it otherwise changes."""
    differences = np.diff(readings)
    has_changed, is_known = np.abs(differences) > 0, np.isfinite(differences)
    rates = has_changed.sum(axis=1) / np.maximum(is_known.sum(axis=1), 1)
    if not rates.any():
        return
    typical_rate, activity = np.median(rates[rates > 0]), has_changed.sum(axis=0)
    threshold = np.log(len(activity) / FALSE_ALARM_RATE)
    for row, known in enumerate(map(np.flatnonzero, is_known)):
        edges = np.flatnonzero(np.r_[True, has_changed[row, known], True])
        longest = np.diff(edges).argmax()
        if not len(run := known[edges[longest] : edges[longest + 1] - 1]):
            continue
        # The prior is the typical rate, since a run may span the record. All change less in a quiet period.
        rate = (len(edges) - 2 + typical_rate) / (len(known) - len(run) + 2)
        rate = max(rate, typical_rate * (len(edges) == 2)) * min(activity[run].mean() / activity.mean(), 1)
        # In the middle of a quantization step or a deadband, a change is as rare as two in a row on average.
        score = -len(run) * np.log1p(-min(rate**2, 1 - FALSE_ALARM_RATE**0.25)) / threshold
        detail = f"{len(run) + 1:,} equal readings in a row"
        yield row, Finding(Fault.FROZEN, float(score), detail, start_sample=int(run[0]))


def _convert_evidence(detection: Detection, unit: str) -> Iterator[tuple[int, Finding]]:
    for fault, (scores, sizes, starts) in detection.evidence.items():
        for row, score in enumerate(scores.tolist()):
            detail = " ".join(_DETAILS[fault].format(float(f"{sizes[row]:.3g}"), unit).split())
            yield row, Finding(fault, score, detail, start_sample=int(starts[row]))
