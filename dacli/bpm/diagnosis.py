"""The diagnosis of each monitor of a kick, and the repair of the faults that can be undone."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dacli.arrays import Bools, Floats, Ints
from dacli.bpm import tuning
from dacli.bpm.calibration import check_against_optics, check_rolls
from dacli.bpm.faults import MAX_SCORE, POOLABLE_FAULTS, ChannelFindings, Fault, Repair
from dacli.bpm.fitting import PlaneState
from dacli.bpm.groups import Disagreement
from dacli.bpm.kick import PLANES, Kick
from dacli.bpm.optics import Optics
from dacli.bpm.preprocessing import find_beam_turns, find_kick_turns
from dacli.parallel.threads import map_threads

_EXTRAPOLATION_TURNS = 32


@dataclass(frozen=True, eq=False)
class Diagnosis(ChannelFindings):
    """Lists and arrays have an entry for each monitor of the kick: NaN where it cannot be measured."""

    kick: Kick
    tunes: Floats
    amplitudes: Floats
    """In the readings' unit, like `noise` and `offsets`."""
    noise: Floats
    offsets: Floats
    """The mean reading: the closed orbit plus the monitor's offset, which one kick cannot separate."""
    gains: Floats
    """The amplitude over the prediction of the model and the neighbours."""
    rolls: Floats
    """In degrees. The horizontal channel reads x·cos θ + y·sin θ."""
    phase_offsets: Floats
    """The phase minus the prediction of the model and the neighbours, in radians."""
    poolable_scores: dict[Fault, Floats]
    """The scores of the tests that are pooled over kicks."""
    positions: Floats
    """Along the ring, in metres, from the model."""
    beam_turns: Ints
    """The columns of the kick's readings that have beam."""
    beam_loss_turn: int | None
    """The column from which the monitors read noise instead of beam."""
    is_padded: Bools
    """The monitors whose record starts late or ends early, which is not a fault."""
    modes: Floats
    weights: Floats
    """`weights @ modes` is each monitor's offset plus its common motion."""
    tune: float | None
    """None if there is no oscillation."""
    fits_optics: bool | None
    """None if phases were not compared with a model."""
    disagreements: list[Disagreement]
    limitations: list[str]
    """Each test that could not run, with its cause."""
    threshold: float = 1.0

    @cached_property
    def repairs(self) -> dict[int, Repair]:
        """By row, for the faulty channels whose true readings the file still holds."""
        return {row: f.repair for row, f in enumerate(self.findings) if f and f.repair and not f.obstacle}

    def cleaned(self, rows: int | Ints | slice = slice(None)) -> Floats:
        """Return the SVD-cleaned readings of the monitors in `rows`, of shape (rows, turns with beam)."""
        return self.weights[rows] @ self.modes


def diagnose(kick: Kick, optics: Optics | None = None, known_bad: Collection[str] = ()) -> Diagnosis:
    """Test each monitor of one plane against the motion that the monitors have in common.

    Parameters
    ----------
    kick
        Names, and readings of shape (monitors, turns) in any unit.
    optics
        A model, to find gain errors, reversed polarity, turn offsets and swapped cables.
    known_bad
        Names of monitors to flag regardless of their readings.
    """
    return diagnose_planes([kick], optics, {kick.plane: known_bad})[0]


def diagnose_planes(
    kicks: Sequence[Kick],
    optics: Optics | None = None,
    known_bad: Mapping[str, Collection[str]] | None = None,
    jobs: int = 1,
    tunes: tuple[float, float] | None = None,
) -> list[Diagnosis]:
    """Diagnose the planes of one bunch together, which also measures rolls and finds swapped planes.

    Parameters
    ----------
    kicks
        One or both planes of the same bunch and acquisition.
    optics
        As for `diagnose`.
    known_bad
        For each plane, the names of monitors to flag regardless of their readings.
    jobs
        The number of threads on which the planes are fitted.
    tunes
        The approximate horizontal and vertical tunes, if the strongest lines are not the betatron lines.
    """
    if len({kick.turn_count for kick in kicks}) > 1:
        return [diagnose_planes([kick], optics, known_bad, tunes=tunes)[0] for kick in kicks]
    readings = [np.asarray(kick.readings) for kick in kicks]
    readings = [values.astype(np.result_type(values, np.float32), copy=False) for values in readings]
    turns, loss_turn = find_beam_turns(readings)
    kick_turns = find_kick_turns(readings, turns)
    expected_tunes = dict(zip(PLANES, tunes or (), strict=False))

    def prepare_plane(axis: int) -> PlaneState:
        bad_names = (known_bad or {}).get(kicks[axis].plane, ())
        return PlaneState(kicks[axis], readings[axis], turns, kick_turns, bad_names)

    planes = list(map_threads(prepare_plane, range(len(kicks)), jobs))
    list(map_threads(lambda plane: plane.fit(planes, expected_tunes.get(plane.kick.plane)), planes, jobs))
    for plane in [plane for plane in planes if _has_only_coupled_line(plane, planes)]:
        plane.fit(planes, None, is_kicked=False)
    list(map_threads(PlaneState.apply_fit, planes, jobs))
    fits_optics = check_against_optics(planes, optics) if optics else None
    by_name = {plane.kick.plane: plane for plane in planes}
    if len(by_name) == len(PLANES):
        check_rolls(by_name["X"], by_name["Y"], optics)
    return [_build_diagnosis(plane, loss_turn, optics, fits_optics) for plane in planes]


def _has_only_coupled_line(plane: PlaneState, planes: Sequence[PlaneState]) -> bool:
    """Return whether the line of `plane` is only that of another plane, transferred by roll and coupling."""
    line = plane.line
    return line is not None and any(
        abs(line.tune - other.line.tune) * other.line.lifetime < 1
        and line.median_amplitude < tuning.UNKICKED_FRACTION * other.line.median_amplitude
        for other in planes
        if other.line
    )


def _list_limitations(plane: PlaneState, optics: Optics | None, fits_optics: bool | None) -> Iterator[str]:
    line, turns = plane.line, plane.signals.turns
    if plane.candidates.sum() < tuning.MIN_MONITORS:
        yield f"Under {tuning.MIN_MONITORS} monitors work, too few to test them against each other"
    if len(turns) < 3 * tuning.JUMP_BLOCK:
        yield f"Under {3 * tuning.JUMP_BLOCK} turns have beam, too few to test for jumps"
    if np.ptp(turns) >= len(turns):
        yield "Nearly all monitors lack readings in mid-record, so those turns were not tested"
    if not (line and line.is_strong):
        cause = "The oscillation is below the noise" if line else "No oscillation stands above the noise"
        yield f"{cause}, so beam signals and tunes were not tested"
    elif not line.has_phase:
        yield "The tune is at the half integer, so tunes, phases and gains were not tested"
    elif optics and np.isnan(plane.phase_offsets).all():
        cause = "does not fit" if fits_optics is False else "has too few monitors"
        yield f"The optics model {cause}, so gains, polarity, turn offsets and cables were not tested"


def _build_diagnosis(
    plane: PlaneState, loss_turn: int | None, optics: Optics | None, fits_optics: bool | None
) -> Diagnosis:
    modes, weights = np.ones((1, len(plane.signals.turns)), np.float32), plane.offsets[:, None]
    if plane.residuals:
        modes = np.vstack([modes, plane.residuals.motion.modes])
        weights = weights.repeat(len(modes), axis=1)
        weights[plane.signals.is_active, 1:] = plane.residuals.motion.weights * plane.signals.scales[:, None]
    positions = np.full(len(weights), np.nan)
    if optics:
        positions = np.append(optics.positions, np.nan)[optics.find_indices(plane.kick.names)]
    findings = list(map(plane.select_finding, range(len(weights))))
    return Diagnosis(
        findings=findings,
        scores=np.max(list(plane.scores.values()), axis=0).clip(max=MAX_SCORE),
        kick=plane.kick,
        tunes=plane.tunes,
        amplitudes=plane.amplitudes,
        noise=plane.noise,
        offsets=plane.offsets,
        gains=plane.gains,
        rolls=plane.rolls,
        phase_offsets=plane.phase_offsets,
        poolable_scores={fault: plane.scores[fault] for fault in POOLABLE_FAULTS},
        positions=positions,
        beam_turns=plane.signals.turns - plane.kick.first_turn,
        beam_loss_turn=loss_turn,
        is_padded=plane.is_padded,
        modes=modes,
        weights=weights,
        tune=plane.line.tune if plane.line else None,
        fits_optics=fits_optics,
        disagreements=list(plane.find_disagreements()),
        limitations=list(_list_limitations(plane, optics, fits_optics)),
    )


def repair_kicks(kicks: Sequence[Kick], diagnoses: Sequence[Diagnosis]) -> list[Kick]:
    """Return copies with polarity, turn offsets and swaps undone, and NaN in the other faulty channels.

    `kicks` are all bunches and planes of one file. They may have more turns and monitors than `diagnoses`.
    """
    repaired = [replace(k, readings=k.readings.astype(np.result_type(k.readings, np.float32))) for k in kicks]
    locations = {
        (kick.bunch, kick.plane, name): (index, row)
        for index, kick in enumerate(kicks)
        for row, name in enumerate(kick.names)
    }
    for kick in (diagnosis.kick for diagnosis in diagnoses):
        for name in kick.names:
            if kick.stored_plane and (location := locations.get((kick.bunch, kick.stored_plane, name))):
                locations[kick.bunch, kick.plane, name] = location
    for diagnosis in diagnoses:
        kick, tune = diagnosis.kick, diagnosis.tune or 0
        for row in np.flatnonzero(diagnosis.faulty).tolist():
            target, target_row = locations[kick.bunch, kick.plane, kick.names[row]]
            repaired[target].readings[target_row] = np.nan
            if repair := diagnosis.repairs.get(row):
                source, source_row = locations[kick.bunch, repair.plane, repair.monitor]
                readings = repair.sign * kicks[source].readings[source_row]
                repaired[target].readings[target_row] = _shift_turns(readings, repair.delay, tune)
    return repaired


def _shift_turns(readings: Floats, delay: int, tune: float) -> Floats:
    """Move turn t + `delay` to t, and extrapolate the vacated turn: one NaN makes omc3 drop the channel."""
    if delay <= 0:
        return _shift_turns(readings[::-1], -delay, tune)[::-1] if delay else readings
    tail = readings[-_EXTRAPOLATION_TURNS:]
    phases = 2 * np.pi * tune * np.arange(len(tail) + delay)
    basis = np.column_stack([np.ones_like(phases), np.cos(phases), np.sin(phases)])
    valid = np.flatnonzero(np.isfinite(tail))
    return np.append(readings[delay:], basis[len(tail) :] @ np.linalg.lstsq(basis[valid], tail[valid])[0])
