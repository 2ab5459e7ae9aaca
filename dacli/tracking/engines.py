"""Choosing the engine of an Xsuite line in a worker, by comparing one turn of probes with Xsuite's."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dacli.arrays import Floats, Ints, select_even_indices
from dacli.tracking.frequency_map import NormalForm
from dacli.tracking.loading import Knobs, LineSource, UntrackableScanError
from dacli.tracking.machines import CACHE, Machine, load_machine, silence_xsuite
from dacli.tracking.native.elements import UnsupportedLineError
from dacli.tracking.native.flatten import flatten_line
from dacli.tracking.native.program import COORDINATES, Program
from dacli.tracking.state import LineSetup

_PROBE_ANGLE_COUNT, _PROBE_AMPLITUDE_COUNT = 4, 8
_ZETA_OFFSETS, _PZETA_OFFSETS = (1e-3, -1e-2, 0.1, -1.0), (1e-4, -1e-4)
"""For half of the probes. A scan starts at one RF phase and momentum, and visits others later."""
_PERTURBATION = 1e-9
"""Relative to a coordinate's size. A turn of the HL-LHC accumulates a rounding error of about 10⁻¹²."""
_MIN_ZETA_SCALE, _MIN_PZETA_SCALE = 1e-5, 1e-4
"""The first is a fraction of the circumference, with which the rounding error of `zeta` grows."""
_XSUITE_WORK_PER_ELEMENT, _NATIVE_WORK_PER_VALUE = 15.0, 0.125
"""Nanoseconds per particle for an element of a line, and for a value of a program, as in the HL-LHC."""


class NativeLine(NamedTuple):
    """A machine for the native engine, with the methods of `Machine`. It does not import Xsuite."""

    program: Program
    start: Floats
    normal_form: NormalForm

    def track_particles(self, indices: Ints, turn_max: Ints, rays: Ints) -> tuple[Ints, Ints]:
        from dacli.tracking.native.cpu import track_rays

        return track_rays(self.program, self.start[indices], turn_max, rays)[:2]

    def record_turns(self, indices: Ints, turn_count: int) -> Floats:
        from dacli.tracking.native.cpu import record_turns

        return record_turns(self.program, self.start[indices], turn_count)


type PreparedLine = tuple[LineSetup, NativeLine | None]


class _Probe:
    """Xsuite's result for particles from across the scan, after a turn or `element_count` elements.

    The tolerance is the change in that result when each coordinate is perturbed in turn. So it widens
    where the line amplifies errors, and is infinite for a particle that grazes an aperture.
    """

    def __init__(self, machine: Machine, angle_count: int, element_count: int | None = None) -> None:
        rays = read_coordinates(machine.particles).reshape(angle_count, -1, len(COORDINATES))
        angles = select_even_indices(0, angle_count - 1, _PROBE_ANGLE_COUNT)
        steps = select_even_indices(0, rays.shape[1] - 1, _PROBE_AMPLITUDE_COUNT)
        selected = rays[np.ix_(angles, steps)].reshape(-1, len(COORDINATES))
        displaced = selected.copy()
        displaced[:, 4] += np.resize(_ZETA_OFFSETS, len(selected))
        displaced[:, 5] += np.resize(_PZETA_OFFSETS, len(selected))
        line, start = machine.line, np.concatenate([selected, displaced])

        self.start, self.expected = start, track_one_turn(line, start, element_count)
        scale = np.fmax(abs(start), abs(self.expected))
        circumference = line.tracker._tracker_data_base.line_length
        minimum = [0, 0, 0, 0, _MIN_ZETA_SCALE * circumference, _MIN_PZETA_SCALE]
        scale = np.maximum(scale, np.maximum(np.median(scale, axis=0), minimum))
        perturbed = start + _PERTURBATION * scale * np.eye(len(COORDINATES))[:, None]
        final = track_one_turn(line, np.concatenate(perturbed), element_count).reshape(perturbed.shape)
        is_marginal = (np.isnan(final) != np.isnan(self.expected)).any(axis=0)
        self.tolerance = np.where(is_marginal, np.inf, abs(final - self.expected).sum(axis=0))

    def is_matched_by(self, final: Floats) -> bool:
        """Compare coordinates of shape (particles, 6), in which lost particles are NaN."""
        is_close = (abs(final - self.expected) <= self.tolerance) | np.isinf(self.tolerance)
        return bool((is_close | (np.isnan(final) & np.isnan(self.expected))).all())

    def is_matched_by_program(self, program: Program) -> bool:
        from dacli.tracking.native.cpu import track_particles

        return self.is_matched_by(track_particles(program, self.start, 1)[1])


def prepare_line(source: LineSource, knobs: Knobs, previous: LineSetup | None = None) -> PreparedLine:
    """Load the line at `knobs`, and flatten it unless Xsuite is to track it.

    A resumed configuration keeps its `previous` engine, whatever a newer version would choose.
    """
    engine = previous.engine if previous else source.settings.engine
    machine = load_machine(source, knobs, previous.matched_knobs if previous else None)
    setup = LineSetup(
        machine.dimensions,
        "xsuite",
        work_per_turn=_XSUITE_WORK_PER_ELEMENT * len(machine.line),
        optics=machine.optics,
        matched_knobs=dict(machine.matched_knobs),
    )
    if engine == "xsuite":
        return setup, None
    try:
        program = _flatten_and_verify(machine, len(source.angles))
    except UnsupportedLineError as error:
        if engine == "native":
            raise UntrackableScanError(
                f"the native engine does not apply, as {error}. Start a new run with --engine auto."
            ) from error
        return replace(setup, fallback_reason=str(error)), None
    setup = replace(setup, engine="native", work_per_turn=_NATIVE_WORK_PER_VALUE * len(program.instructions))
    return setup, NativeLine(program, read_coordinates(machine.particles), machine.normal_form)


def _flatten_and_verify(machine: Machine, angle_count: int) -> Program:
    line, program = machine.line, machine.get_program()
    if _Probe(machine, angle_count).is_matched_by_program(program):
        return program

    def is_different_after(element_count: int) -> bool:
        probe = _Probe(machine, angle_count, element_count)
        return not probe.is_matched_by_program(flatten_line(line, element_count))

    name = line.element_names[bisect_left(range(1, len(line)), True, key=is_different_after)]
    raise UnsupportedLineError(f"probe particles differ from Xsuite's after element '{name}'")


def load_optimized_machine(source: LineSource, knobs: Knobs, matched_knobs: Knobs | None = None) -> Machine:
    """Return the machine after `optimize_for_tracking`, or as it was saved if that would change its physics.

    Optimising deletes the knobs, so each configuration has its own line.
    """
    key = source.key, *source.errors.entropy, *source.targets.items(), *source.angles, *knobs.items()
    if (machine := CACHE.machines.pop(key, None)) is None:
        machine = load_machine(source, knobs, matched_knobs)
        if machine.line.enable_time_dependent_vars:
            return machine
        del CACHE.machines[source.key]
        if not _optimize_and_verify(machine, len(source.angles)):
            machine = load_machine(source, knobs, matched_knobs)
            del CACHE.machines[source.key]
    CACHE.machines[key] = machine
    return machine


def _optimize_and_verify(machine: Machine, angle_count: int) -> bool:
    """Return whether the line, optimised in place, still tracks as it did. A failure only costs speed."""
    with silence_xsuite(), suppress(Exception):
        line, probe, flags = machine.line, _Probe(machine, angle_count), machine.line.tracker.track_flags
        # Xsuite removes a redundant aperture by its name, and so can drop a needed one of the same name.
        line.replace_all_repeated_elements()
        line.build_tracker()
        line.optimize_for_tracking(verbose=False)
        line.tracker.track_flags = flags
        return probe.is_matched_by(track_one_turn(line, probe.start))
    return False


def track_one_turn(line: Any, start: Floats, element_count: int | None = None) -> Floats:
    """Return the coordinates after Xsuite's tracking, with NaN for a lost particle."""
    particles = line.build_particles(**dict(zip(COORDINATES, start.T.copy(), strict=True)))
    line.track(particles, ele_stop=element_count)
    particles.sort(interleave_lost_particles=True)
    final = read_coordinates(particles)
    final[(particles.state <= 0) | ~np.isfinite(final[:, 0] + final[:, 2])] = np.nan
    return final


def read_coordinates(particles: Any) -> Floats:
    return np.column_stack([getattr(particles, name) for name in COORDINATES])
