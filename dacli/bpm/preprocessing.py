"""Selection of the data to diagnose: the channels of each plane, the turns with beam, and record padding."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dacli.arrays import Bools, Floats, Ints
from dacli.bpm import tuning
from dacli.bpm.kick import PLANES, Kick
from dacli.bpm.motion import CommonMotion, fit_motion
from dacli.bpm.orbit.archive import Archive
from dacli.bpm.signals import MAX_VALID_READING, Signals, find_strongest_lines, is_valid_reading
from dacli.formatting import format_list
from dacli.limits import MIN_KICK_TURNS

_SAMPLED_CHANNELS = 48
"""Enough for a median. Only the few turns around a beam loss are examined in every channel."""
_BLOCK_TURNS = 2 * tuning.BEAM_WINDOW
_EPSILON = 1 / MAX_VALID_READING


def group_by_bunch(kicks: Sequence[Kick]) -> list[list[Kick]]:
    """Return the planes of each bunch of each file, in the order given."""
    bunches: dict[tuple[str, int], list[Kick]] = {}
    for kick in kicks:
        bunches.setdefault((kick.file, kick.bunch), []).append(kick)
    return list(bunches.values())


def resolve_planes(kicks: Sequence[Kick]) -> tuple[list[Kick], list[str]]:
    """Drop filler channels and split arrays that hold two planes. Return the kicks, and notes on changes."""
    resolved: list[Kick] = []
    notes: list[str] = []
    for bunch in group_by_bunch(kicks):
        planes = drop_filler_channels(bunch, notes)
        resolved += _split_by_tune(planes[0], notes) if len(planes) == 1 else planes
    return resolved, list(dict.fromkeys(notes))


def drop_filler_channels[Plane: (Kick, Archive)](planes: Sequence[Plane], notes: list[str]) -> list[Plane]:
    """Drop the zeros or NaN that single-plane monitors have in their other plane, and append to `notes`."""
    if len(planes) != len(PLANES):
        return list(planes)
    empty_masks = [_find_empty_rows(data.readings) for data in planes]
    working = [set(compress(data.names, ~mask)) for data, mask in zip(planes, empty_masks, strict=True)]
    kept = []
    for data, is_empty, other_names in zip(planes, empty_masks, working[::-1], strict=True):
        if is_empty.all() and other_names:
            notes.append(f"Plane {data.plane} holds no readings, and was left out.")
            continue
        absent = sorted(other_names - set(data.names))
        if 0 < len(absent) < tuning.SINGLE_PLANE_FRACTION * len(other_names):
            notes.append(f"No readings in plane {data.plane}, so not judged there: {format_list(absent, 4)}.")
        is_filler = is_empty & [name in other_names for name in data.names]
        if is_filler.mean() < tuning.SINGLE_PLANE_FRACTION:
            # A few empty channels are fillers only if all monitors with the same name prefix are empty.
            prefixes = [re.split(r"[^A-Za-z]", name)[0] for name in data.names]
            counts, filler_counts = Counter(prefixes), Counter(compress(prefixes, is_filler))
            is_filler &= [counts[prefix] == filler_counts[prefix] > 2 for prefix in prefixes]
        if names := list(compress(data.names, is_filler)):
            listed = format_list(names, 4)
            notes.append(f"{len(names)} monitors have no plane {data.plane}, which is no fault: {listed}.")
        kept.append(_select_rows(data, ~is_filler) if names else data)
    return kept


def _find_empty_rows(readings: Floats) -> Bools:
    is_empty = ~(np.abs(readings[:, 0]) > 0)
    is_empty[is_empty] = ~(np.abs(readings[is_empty]) > 0).any(axis=1)
    return is_empty


def _select_rows[Plane: (Kick, Archive)](data: Plane, mask: Bools) -> Plane:
    return replace(data, names=list(compress(data.names, mask)), readings=data.readings[mask])


def _split_by_tune(kick: Kick, notes: list[str]) -> list[Kick]:
    turns = np.arange(min(kick.turn_count, tuning.SAMPLE_SIZE))
    signals = Signals(np.asarray(kick.readings[:, : len(turns)], float), turns)
    tunes, is_clear = find_strongest_lines(signals.scaled, turns, len(turns))
    tunes = signals.expand_rows(np.where(is_clear & (tunes > tuning.MAX_SLOW_TUNE), tunes, np.nan))
    tolerance = max(2 / kick.turn_count, tuning.LINE_WIDTH)
    centres = np.unique(tunes.round(3))
    matches = np.abs(centres[:, None] - tunes) < tolerance
    first = matches.sum(axis=1).argmax()
    counts = matches.sum(axis=1) * (np.abs(centres - centres[first]) > 2 * tolerance)
    if counts[second := counts.argmax()] < max(
        tuning.SECOND_PLANE_FRACTION * len(tunes), tuning.MIN_MONITORS
    ):
        return [kick]
    leading, trailing = sorted((matches[first], matches[second]), key=lambda mask: mask.argmax())
    other_plane = PLANES[1 - PLANES.index(kick.plane)]
    notes.append(
        f"One array holds two tunes, so it was split into two planes. That of {kick.names[leading.argmax()]} "
        f"is called {kick.plane}; if it is {other_plane}, add --plane {other_plane}."
    )
    moved = replace(_select_rows(kick, trailing), plane=other_plane, stored_plane=kick.plane)
    return [_select_rows(kick, ~trailing), moved]


def find_beam_turns(planes: Sequence[Floats]) -> tuple[Ints, int | None]:
    """Return the turns with beam, and the next turn if the monitors then read noise or hold their value.

    `planes` are the (monitors, turns) readings of one bunch, which has beam in all of them or in none.
    """
    has_value = np.vstack([_has_value(readings) for readings in planes])
    working_count, all_turns = has_value.any(axis=1).sum(), np.arange(has_value.shape[1])
    if working_count < tuning.MIN_MONITORS:
        return all_turns, None
    blank_fraction = 1 - has_value.sum(axis=0, dtype=np.int16) / working_count
    is_interior = _fill_interior(blank_fraction <= blank_fraction.min() + tuning.BLANK_END_FRACTION)
    turns = np.flatnonzero((blank_fraction < tuning.BLANK_FRACTION) & is_interior)
    if len(turns) < MIN_KICK_TURNS:
        return all_turns, None

    is_complete = [np.count_nonzero(row) > len(turns) / 2 for row in has_value]
    channels = list(compress((row for readings in planes for row in readings), is_complete))
    has_enough = len(channels) >= tuning.MIN_MONITORS
    start, stop = _find_beam_span(channels, turns) if has_enough else (0, len(turns))
    if stop - start < MIN_KICK_TURNS:
        return turns, None
    return turns[start:stop], int(turns[stop]) if stop < len(turns) else None


def find_kick_turns(planes: Sequence[Floats], turns: Ints) -> list[int]:
    """Return the indices in `turns` at which an oscillation starts, and those on either side.

    There the monitors upstream of the kicker lag by a turn, and those near it may pick up its pulse.
    """
    kick_turns: set[int] = set()
    for readings in planes:
        scaled = Signals(readings[:: max(len(readings) // _SAMPLED_CHANNELS, 1), turns], turns).scaled
        power = (scaled**2).sum(axis=0)
        means = sliding_window_view(np.pad(power, 4, "edge"), 4).mean(axis=1)
        is_onset = np.minimum(power, means[5:]) > tuning.NO_BEAM_RATIO**2 * means[:-5]
        kick_turns.update(np.flatnonzero(np.convolve(is_onset, np.ones(3), "same")).tolist())
    return sorted(kick_turns)


def impute_padding(readings: Floats, turns: Ints) -> tuple[Floats, Bools]:
    """Return the readings on `turns`, and the mask of the monitors whose record starts late or ends early.

    Their missing readings are imputed from the common motion, so that only the recorded ones are tested.
    """
    readings = readings[:, turns] if len(turns) < readings.shape[1] else readings
    rows = np.flatnonzero(~_has_value(readings[:, [0, -1]]).all(axis=1))
    present = _has_value(readings[rows])
    packed = np.packbits(present, axis=1)
    _, patterns, pattern_counts = np.unique(packed, axis=0, return_inverse=True, return_counts=True)
    max_fraction = np.where(pattern_counts[patterns] > 1, tuning.MAX_SHARED_PADDING, tuning.MAX_PADDING)
    is_padding = (present == _fill_interior(present)).all(axis=1)
    is_padding &= np.count_nonzero(~present, axis=1) <= max_fraction * len(turns)
    is_padded = np.isin(np.arange(len(readings)), rows[is_padding])
    if not (is_padded.any() and (others := Signals(readings[~is_padded], turns)).is_active.any()):
        return readings, np.zeros_like(is_padded)
    motion = fit_motion(others, np.ones(len(others.scaled), bool))
    modes = np.vstack([np.ones(len(turns)), motion.modes])
    readings = readings.copy()
    for row, mask in zip(rows[is_padding], present[is_padding], strict=True):
        if np.ptp(readings[row, mask]):
            readings[row, ~mask] = np.linalg.lstsq(modes.T[mask], readings[row, mask])[0] @ modes[:, ~mask]
        else:
            readings[row] = readings[row, mask][0]
    return readings, is_padded


def impute_edge_outliers(signals: Signals, motion: CommonMotion) -> None:
    """Replace in place each first or last reading that misses its prediction, but is of the beam's size.

    That is no fault upstream of a kick on the first turn, nor a second fault in a record shifted by a turn.
    """
    scaled, modes = signals.scaled, motion.modes
    limit = tuning.OUTLIER_SIGMAS * np.median(motion.estimate_residuals()[motion.trusted])
    for turn in (0, -1):
        leverage = min(modes[:, turn] @ modes[:, turn] + 1 / modes.shape[1], tuning.MAX_LEVERAGE)
        errors = (scaled[:, turn] - motion.weights @ modes[:, turn]) / (1 - leverage)
        for index in np.flatnonzero(np.abs(errors) > limit):
            if abs(scaled[index, turn]) < tuning.ERROR_MARGIN * np.abs(scaled[index, 1:-1]).max():
                scaled[index, turn] -= errors[index]
                scaled[index] -= scaled[index].mean()
                motion.weights[index] = modes @ scaled[index]


def _has_value(readings: Floats) -> Bools:
    return np.asarray(is_valid_reading(readings) & (readings != 0))


def _fill_interior(mask: Bools) -> Bools:
    """Return a mask that is true from the first to the last true entry of each row."""
    accumulate = np.logical_or.accumulate
    return accumulate(mask, axis=-1) & accumulate(mask[..., ::-1], axis=-1)[..., ::-1]


def _find_beam_span(channels: Sequence[Floats], turns: Ints) -> tuple[int, int]:
    """Return the start and stop in `turns`. Without beam, monitors hold their value or divide by noise."""
    size = _BLOCK_TURNS
    sample = _gather_readings(channels[:: max(len(channels) // _SAMPLED_CHANNELS, 1)], turns)
    changing = np.flatnonzero((np.diff(sample) == 0).mean(axis=0) < tuning.BLANK_FRACTION)
    stop = int(changing[-1]) + 2 if len(changing) and len(turns) - changing[-1] > size else len(turns)
    if stop < 3 * size:
        return 0, stop
    starts = np.append(np.arange(0, stop - size, size), stop - size)
    beam_starts = starts[_find_beam_blocks(sliding_window_view(sample, size, axis=1)[:, starts])]
    first, last = int(beam_starts[0]), int(beam_starts[-1]) + size
    # The outermost blocks with beam may still hold a few turns without.
    tail = slice(max(last - 3 * size, first), min(last + size, stop))
    stop = tail.stop - _count_turns_after_loss(_gather_readings(channels, turns[tail]), is_lost=last < stop)
    head = slice(max(first - size, 0), min(first + 3 * size, stop))
    reversed_head = _gather_readings(channels, turns[head])[:, ::-1]
    return head.start + _count_turns_after_loss(reversed_head, is_lost=first > 0), stop


def _gather_readings(channels: Sequence[Floats], turns: Ints) -> Floats:
    values = np.array([channel[turns] for channel in channels], float)
    return np.where(is_valid_reading(values), values, 0)


def _find_beam_blocks(blocks: Floats) -> Bools:
    """Classify (channels, blocks, turns). Beam motion spans few dimensions of a window, and noise all."""
    orbit = blocks.mean(axis=2)
    motion = (blocks - orbit[..., None]).transpose(1, 0, 2)
    rms = motion.std(axis=2)
    scaled = (motion / np.maximum(rms, _EPSILON)[..., None]).astype(np.float32)
    windows = sliding_window_view(scaled, tuning.BEAM_WINDOW, axis=2)[:, :, ::2]
    stacked = windows.reshape(len(windows), -1, tuning.BEAM_WINDOW)
    noise_subspace = np.linalg.eigh(stacked.mT @ stacked).eigenvectors[..., :3]
    projected = (stacked @ noise_subspace).reshape(*rms.shape, -1)
    noise = np.median(rms * np.sqrt((projected**2).mean(axis=2)), axis=1)
    oscillates = np.median(rms, axis=1) > tuning.COHERENT_RATIO * noise
    if not oscillates.any():
        return noise <= tuning.NO_BEAM_RATIO * np.quantile(noise, 0.1)
    is_noise = noise > tuning.NO_BEAM_RATIO * np.median(noise[oscillates])
    # Other electronics give low noise about zero instead, so that the closed orbit vanishes.
    beam_offset = np.median(np.abs(orbit[:, oscillates].mean(axis=1)))
    has_no_orbit = tuning.NO_BEAM_RATIO * np.median(np.abs(orbit), axis=0) < beam_offset
    return np.asarray(oscillates | ~(is_noise | has_no_orbit))


def _count_turns_after_loss(readings: Floats, is_lost: bool) -> int:
    """Count the final turns that an autoregression on the first block fails to predict.

    `is_lost` says that the last block is known to have no beam.
    """
    order, size = 4, _BLOCK_TURNS
    default_count = size if is_lost else 0
    if readings.shape[1] < 2 * size:
        return default_count
    readings = readings - readings[:, :size].mean(axis=1, keepdims=True)
    scaled = readings / np.maximum(readings[:, :size].std(axis=1, keepdims=True), _EPSILON)
    windows = sliding_window_view(np.diff(scaled), order + 1, axis=1)
    training = windows[:, : size - order - 1].reshape(-1, order + 1)
    coefficients = np.linalg.lstsq(training[:, :-1], training[:, -1])[0]
    errors = np.abs(windows[..., -1] - windows[..., :-1] @ coefficients)
    recent_rms = np.sqrt(sliding_window_view(errors[:, :-1] ** 2, tuning.BEAM_WINDOW, axis=1).mean(axis=2))
    expected = np.maximum(recent_rms, np.median(recent_rms, axis=0)) + _EPSILON
    excess = errors[:, tuning.BEAM_WINDOW :] / expected / tuning.FAULT_SIGMAS
    is_loss_turn = (excess > 1).mean(axis=0) > tuning.BLANK_END_FRACTION
    if not is_loss_turn.any():
        return default_count
    turn = int(is_loss_turn.argmax())
    # The beam is lost partway around the ring, so a few monitors may lose it a turn earlier.
    count = excess.shape[1] - turn + int(turn > 0 and excess[:, turn - 1].max() > tuning.FAULT_SIGMAS)
    # The turns before a kick are unpredictable too, but they have beam and a small amplitude.
    is_large = np.median(np.abs(scaled[:, -count:])) > np.median(np.abs(scaled[:, :size])) / 2
    return count if is_lost or is_large else 0
