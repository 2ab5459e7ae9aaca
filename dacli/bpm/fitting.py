"""The fit of one plane of a kick, repeated without suspect monitors, and the findings that it gives."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from dacli.arrays import Bools, Floats, Ints
from dacli.bpm import tuning
from dacli.bpm.faults import COMPARATIVE_FAULTS, KNOWN_BAD_FINDING, MAX_SCORE, Fault, Finding
from dacli.bpm.groups import Disagreement, find_lower_group, screen_groups
from dacli.bpm.kick import Kick, match_names
from dacli.bpm.motion import (
    BetatronLine,
    add_coupled_modes,
    drop_suspects,
    fit_betatron_line,
    fit_motion,
    screen_small_ring,
)
from dacli.bpm.preprocessing import impute_edge_outliers, impute_padding
from dacli.bpm.repeats import detect_repeats
from dacli.bpm.residuals import Residuals, detect_interference, detect_saturation, run_refit_tests
from dacli.bpm.signals import Signals, compute_lognormal_threshold, find_strongest_lines

_DISTORTING_FAULTS = (Fault.WRONG_TUNE, Fault.NO_BEAM, Fault.GAIN_DRIFT, Fault.CLIPPED)
"""A distorted betatron line leaves lines in the residual, which must not be reported as spurious."""
_WRONG_TUNE_SYMPTOMS = (Fault.WRONG_TUNE, Fault.SPIKES, Fault.NO_BEAM, Fault.NOISY)


class PlaneState:
    """The measurements and findings of one plane, which the tests against optics and the other plane extend.

    Arrays have an entry for each monitor of the kick, NaN where nothing was measured. A `row` indexes them,
    and an `index` counts the active monitors only. Without `candidates`, `residuals` stays None.
    """

    def __init__(
        self, kick: Kick, readings: Floats, turns: Ints, kick_turns: Sequence[int], known_bad: Collection[str]
    ) -> None:
        readings, self.is_padded = impute_padding(readings, turns)
        self.kick, self.signals = kick, Signals(readings, kick.first_turn + turns, kick_turns)
        self.offsets = self.signals.expand_rows(self.signals.offsets)
        self.tunes, self.amplitudes, self.phases, self.phase_errors = np.full((4, len(readings)), np.nan)
        self.noise, self.gains, self.rolls, self.phase_offsets = np.full((4, len(readings)), np.nan)
        self.findings: list[list[Finding]] = [[] for _ in kick.names]
        """The tests that each channel failed."""
        self.scores: dict[Fault, Floats] = {fault: np.zeros(len(readings)) for fault in Fault}
        """Each channel's highest score for each fault, whether or not it failed."""
        is_known_bad = match_names(kick.names, known_bad)
        for row in np.flatnonzero(is_known_bad | ~self.signals.is_active).tolist():
            if is_known_bad[row]:
                self.add_finding(row, KNOWN_BAD_FINDING)
            elif missing_count := self.signals.missing_counts[row]:
                self.add_finding(row, Finding(Fault.NAN, MAX_SCORE, f"on {missing_count} of the turns"))
            else:
                self.add_finding(row, Finding(Fault.FLAT, MAX_SCORE, "every reading is the same"))
        self.candidates = ~is_known_bad[self.signals.is_active]
        self._slow_groups: list[Disagreement] = []
        self.residuals: Residuals | None = None
        self.line: BetatronLine | None = None
        """None if no oscillation is above the noise."""
        motion = fit_motion(self.signals, self.candidates) if self.candidates.any() else None
        if motion and len(motion.modes):
            self.candidates, self._slow_groups = screen_groups(self.signals, motion)
        if motion and self.candidates.sum() < tuning.SMALL_RING_SIZE:
            motion = fit_motion(self.signals, screen_small_ring(self.signals, self.candidates))
        elif motion and (self.candidates != motion.trusted).any():
            motion = fit_motion(self.signals, self.candidates)
        self.initial_motion = motion

    def fit(self, planes: Sequence[PlaneState], expected_tune: float | None, is_kicked: bool = True) -> None:
        """Drop the candidates that fail a test and refit the motion, until the trusted set is stable."""
        if self.initial_motion is None:
            return
        signals = self.signals
        trusted, buffer = self.initial_motion.trusted, np.empty_like(signals.scaled)
        for iteration in range(tuning.MAX_REFITS):
            motion = plane_motion = fit_motion(signals, trusted) if iteration else self.initial_motion
            for other in planes:
                if other is not self and other.initial_motion:
                    motion = add_coupled_modes(signals, motion, other.initial_motion.modes)
            impute_edge_outliers(signals, motion)
            residuals = Residuals(signals, motion, buffer)
            has_line = is_kicked and len(plane_motion.modes)
            line = _fit_visible_line(residuals, expected_tune) if has_line else None
            tests = run_refit_tests(line, residuals)
            scores = [test.compute_refit_scores(motion) for test in tests]
            if plane_motion.trusted.sum() >= 3 * len(plane_motion.modes):  # Otherwise all have high leverage.
                scores.append(2.0 * (plane_motion.leverage >= tuning.MAX_LEVERAGE))
            # Monitors that only the initial screening dropped may return once.
            trusted = drop_suspects(trusted if iteration else self.candidates, np.max(scores, axis=0))
            if (trusted == motion.trusted).all():
                break
        # Soft or noisy clipping repeats no reading. In a small ring the modes absorb too much noise for this.
        if line and line.is_strong and motion.trusted.sum() >= tuning.SMALL_RING_SIZE:
            tests.append(detect_saturation(residuals, jumps=tests[1]))
        self.residuals, self.line, self._tests = residuals, line, tests

    def add_finding(self, row: int, finding: Finding) -> None:
        self.scores[finding.fault][row] = max(self.scores[finding.fault][row], finding.score)
        if finding.score > 1:
            self.findings[row].append(finding)

    def remove_findings(self, row: int, faults: Collection[Fault]) -> None:
        """Remove the findings and scores of `faults`, which are symptoms of another fault."""
        self.findings[row] = [finding for finding in self.findings[row] if finding.fault not in faults]
        for fault in faults:
            self.scores[fault][row] = 0

    def select_finding(self, row: int) -> Finding | None:
        """Return the finding of highest priority. Another fault beside it cancels its repair."""
        findings = sorted(self.findings[row], key=lambda finding: list(Fault).index(finding.fault))
        if len(findings) > 1 and findings[0].repair:
            return replace(findings[0], obstacle=f"it also has the fault '{findings[1].fault}'")
        return findings[0] if findings else None

    def get_faults(self, row: int) -> set[Fault]:
        return {finding.fault for finding in self.findings[row]}

    def find_healthy(self, ignored: Collection[Fault] = ()) -> Bools:
        """Return the mask of the channels that have no fault so far, apart from `ignored` ones."""
        return np.array([all(finding.fault in ignored for finding in findings) for findings in self.findings])

    def apply_fit(self) -> None:
        """Add the measurements and findings of the last fit."""
        if (residuals := self.residuals) is None:
            return
        rows = self.signals.active_rows
        self.noise[rows] = residuals.noise
        spike_levels = self.signals.readings[rows, self._tests[0].turns][self._tests[0].scores > 1]
        for index, finding in detect_repeats(residuals, spike_levels):
            self.add_finding(rows[index], finding)
        for fault, scores, format_detail, _ in self._tests:
            self.scores[fault][rows] = np.fmax(self.scores[fault][rows], scores)
            for index in np.flatnonzero(scores > 1).tolist():
                self.add_finding(rows[index], Finding(fault, scores[index], format_detail(index)))
        for index, finding in detect_interference(residuals):
            if self.get_faults(rows[index]).isdisjoint(_DISTORTING_FAULTS):
                self.add_finding(rows[index], finding)
        if self.line:
            self._measure_line(self.line, residuals)
            # A far weaker majority predicts the other monitors poorly, and may be the faulty group.
            is_weak = find_lower_group(self.line.amplitude, self.candidates, max_size=0)
            if is_weak[residuals.trusted].mean() > 1 / 2:
                strong_rows = rows[~is_weak & (self.line.amplitude > self.signals.scales)]
                for row in strong_rows.tolist() if len(strong_rows) >= tuning.MIN_MONITORS else ():
                    self.remove_findings(row, (*COMPARATIVE_FAULTS, Fault.CLIPPED))

    def find_disagreements(self) -> Iterator[Disagreement]:
        """Yield the large groups that differ from the healthy monitors, of which either may be right."""
        if not (self.residuals and (is_healthy := self.find_healthy()).any()):
            return
        expand = self.signals.expand_rows
        groups = [
            (text, expand(upper) == 1, expand(lower) == 1) for text, upper, lower in self._slow_groups[:1]
        ]
        noise = expand(np.maximum(self.signals.white_noise, self.residuals.tolerance))
        for name, sizes, max_size in (("noise", noise, np.inf), ("amplitude", self.amplitudes, 0)):
            lower = find_lower_group(sizes, is_healthy & (sizes > 0), max_size)
            groups.append((f"a far higher {name}", ~lower, lower))
        for difference, group, others in groups:
            if min((group & is_healthy).sum(), (others & is_healthy).sum()) >= tuning.MIN_MONITORS:
                yield Disagreement(difference, group & is_healthy, others & is_healthy)
        # Without an oscillation, even a few monitors with a line may be the only ones that work.
        min_count = max(tuning.MIN_MONITORS, tuning.MODE_FRACTION * len(is_healthy) if self.line else 0)
        faults = np.array([f.fault if f else "" for f in map(self.select_finding, range(len(is_healthy)))])
        for fault in COMPARATIVE_FAULTS:
            if (faults == fault).sum() >= min_count:
                yield Disagreement(f"the fault '{fault}'", faults == fault, is_healthy)

    def _measure_line(self, line: BetatronLine, residuals: Residuals) -> None:
        rows, errors = self.signals.active_rows, line.compute_phase_error(residuals.noise)
        self.amplitudes[rows], self.phases[rows], self.phase_errors[rows] = line.amplitude, line.phase, errors
        self.tunes[rows] = np.where(errors > tuning.MAX_PHASE_ERROR, np.nan, line.tune + line.tune_shift)
        # A monitor that follows another line of the beam, such as the other plane's, has a small residual.
        ratios = self.signals.scales / line.amplitude
        ratios /= compute_lognormal_threshold(ratios[residuals.trusted])
        for index, row in enumerate(rows.tolist() if line.is_strong else ()):
            faults = self.get_faults(row)
            is_suspect = Fault.SPURIOUS_LINE not in faults and (faults or ratios[index] > 1)
            if is_suspect and (tune := _find_far_tune(line, self.signals, index)):
                self.tunes[row] = tune
                score = max(ratios[index], *(self.scores[fault][row] for fault in _WRONG_TUNE_SYMPTOMS))
                self.remove_findings(row, _WRONG_TUNE_SYMPTOMS)
                detail = f"{tune - line.tune:+.1e} from the others"
                self.add_finding(row, Finding(Fault.WRONG_TUNE, score, detail))


def _fit_visible_line(residuals: Residuals, expected_tune: float | None) -> BetatronLine | None:
    if (line := fit_betatron_line(residuals.signals, residuals.motion, expected_tune)) is None:
        return None
    snr = np.median((line.amplitude / residuals.floored_noise)[residuals.trusted])
    is_visible = snr > tuning.PEAK_SIGMAS * np.sqrt(2 / line.lifetime)
    return replace(line, is_strong=bool(snr > 1)) if is_visible else None


def _find_far_tune(line: BetatronLine, signals: Signals, index: int) -> float | None:
    """Return the tune of a monitor that oscillates too far from the common tune to measure a slip."""
    values, amplitude = signals.scaled[index] * signals.scales[index], line.amplitude[index]
    total = np.linalg.norm(values) * np.sqrt(2 / line.lifetime)
    if total < tuning.WEAK_FRACTION * line.median_amplitude or amplitude > tuning.IN_LINE_FRACTION * total:
        return None
    (tune,), _ = find_strongest_lines(values[None], signals.turns, line.lifetime)
    gap = abs(tune - line.tune) * line.lifetime
    if gap <= tuning.MIN_TUNE_GAP or tune <= min(tuning.MAX_SLOW_TUNE, line.tune / 2):
        return None
    # A sinusoid that is `gap` FFT bins away has at most 1 / (π·gap) of its amplitude in the common line.
    if amplitude * np.pi * gap > 2 * total and amplitude * tuning.PEER_RATIO > line.median_amplitude:
        return None
    # What the common line leaves of the signal must be a line too, and not noise.
    remainder = values - (amplitude * np.exp(1j * line.phase[index]) * line.wave).real
    _, (is_clear,) = find_strongest_lines(remainder[None], signals.turns, line.lifetime)
    return float(tune) if is_clear else None
