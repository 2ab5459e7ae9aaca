"""Faults that many monitors share, which the common modes would otherwise take for beam motion.

The beam passes every monitor. So a line or a transient that too many monitors lack is a fault: of the
monitors that lack it if it is the betatron line, and otherwise of those that have it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dacli.arrays import Bools, Complexes, Floats
from dacli.bpm import tuning
from dacli.bpm.motion import CommonMotion, rank_lines
from dacli.bpm.signals import Signals


class Disagreement(NamedTuple):
    """Two groups of monitors, of which either may be the faulty one. Only `group` has `difference`."""

    difference: str
    group: Bools
    others: Bools


def find_lower_group(
    sizes: Floats, candidates: Bools, max_size: float = tuning.FAULT_SIGMAS, min_gap: float = 2
) -> Bools:
    """Return any `candidates` whose `sizes` are too small to form one pattern with the rest.

    They must also be under `max_size` or negligible, and a factor `min_gap` from the rest: the nonlinear
    lines of a healthy ring fill that gap. Even a standing wave is below ε times its median in under a
    fraction ε of the monitors, so a gap by a factor r above k sizes has a probability under r^−k.
    """
    ranked = np.sort(sizes[candidates]) + 1e-300
    counts = np.arange(1, len(ranked))
    observed, upper_medians = counts / len(ranked), ranked[(counts + len(ranked) - 1) // 2]
    ratios, gaps = ranked[:-1] / upper_medians, ranked[1:] / ranked[:-1]
    expected = np.clip(ratios, 1e-12, observed)
    binomial = counts * np.log(observed / expected) + counts[::-1] * np.log((1 - observed) / (1 - expected))
    log_ratios = np.maximum(binomial, counts * np.log(gaps)) * (gaps >= min_gap)
    is_negligible = ranked[(counts - 1) // 2] < tuning.NO_SIGNAL_FRACTION * upper_medians
    log_ratios *= (ratios < 1 / tuning.PEER_RATIO) & (is_negligible | (ranked[:-1] < max_size))
    is_significant = log_ratios.max(initial=0) > tuning.FAULT_SIGMAS**2 / 2
    return candidates & (sizes <= (ranked[log_ratios.argmax()] if is_significant else -1))


def screen_groups(signals: Signals, motion: CommonMotion) -> tuple[Bools, list[Disagreement]]:
    """Return the trusted monitors of `motion` without its faulty groups, and the ambiguous groups."""
    candidates, noise, disagreements = motion.trusted, motion.estimate_residuals() * signals.scales, []
    weights = motion.weights * (signals.scales / np.maximum(noise, np.median(noise[candidates])))[:, None]
    # A window reveals a weak line beside a strong one, but hides a kick that decays early.
    window = np.hanning(len(signals.turns)) * np.sqrt(8 / 3)
    spectra = np.fft.rfft([motion.modes, motion.modes * window], norm="ortho")
    bins = np.unique(np.abs(spectra).argmax(axis=2))
    frequencies, peaks = np.tile(bins, 2) / len(window), np.hstack([*spectra[..., bins]])
    lines = weights @ peaks  # (monitors, lines), in standard errors.
    heights = np.abs(motion.weights @ peaks) * 2 / np.sqrt(len(window))
    for line in np.argsort(-np.abs(lines[candidates]).sum(axis=0)):
        lower = find_lower_group(np.abs(lines[:, line]), candidates)
        upper = candidates & ~lower
        if not lower.any() or np.median(heights[upper, line]) < tuning.NONLINEAR_FRACTION:
            continue
        power, in_phase = _sum_line_powers(lines[upper, line])
        is_in_phase = in_phase > tuning.IN_PHASE_FRACTION * power
        # The best betatron line of the lower group is the beam's if both groups have it alike.
        rival = np.abs(lines[:, rank_lines(frequencies, *_sum_line_powers(lines[lower])).argmax()])
        ratio = np.median(rival[upper]) / max(np.median(rival[lower]), 1e-300)
        if (
            is_in_phase
            and frequencies[line] < tuning.MAX_SLOW_TUNE
            and upper.sum() > tuning.MIN_PARTICIPATION
        ):
            difference = f"slow motion at {frequencies[line]:.2g} per turn, as dispersion would give"
            disagreements.append(Disagreement(difference, upper, lower))
        elif np.median(rival[lower]) < tuning.FAULT_SIGMAS and upper.sum() >= tuning.MIN_MONITORS:
            candidates = lower if is_in_phase and lower.sum() >= tuning.MIN_MONITORS else upper
        elif min(upper.sum(), lower.sum()) < tuning.MIN_MONITORS or ratio < 1 / tuning.PEER_RATIO:
            candidates = max(lower, upper, key=np.sum)
        else:
            candidates = upper if ratio > tuning.PEER_RATIO else lower
    for sizes in _measure_transients(weights, motion):
        if (lower := find_lower_group(sizes, candidates, min_gap=1)).sum() >= tuning.MIN_MONITORS:
            candidates = lower
    return candidates, disagreements


def _sum_line_powers(amplitudes: Complexes) -> tuple[Floats, Floats]:
    """Return the power over all monitors, and the part of it that has one phase modulo π."""
    return (np.abs(amplitudes) ** 2).sum(axis=0), np.abs((amplitudes**2).sum(axis=0))


def _measure_transients(weights: Floats, motion: CommonMotion) -> Iterator[Floats]:
    """Yield each monitor's error of a linear prediction from past turns, around each mode's largest error."""
    windows = sliding_window_view(motion.modes.astype(float), tuning.BEAM_WINDOW + 1, axis=1)
    products = np.tensordot((motion.weights[motion.trusted] ** 2).sum(axis=0), windows.mT @ windows, 1)
    errors = windows @ np.append(-np.linalg.lstsq(products[:-1, :-1], products[-1, :-1])[0], 1)
    for turn in np.unique(np.abs(errors).argmax(axis=1)):
        near = errors[:, max(turn - 1, 0) : turn + 2]
        yield np.linalg.norm(weights @ near, axis=1) / max(np.linalg.norm(near), 1e-300)
