"""The kernel for one CPU core. The first call compiles it, and later processes load it from numba's cache."""

import hashlib
import math
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np

from dacli.arrays import Floats, Ints
from dacli.tracking.native import beam_beam, maps
from dacli.tracking.native.program import BLOCK_SIZE, FIELDS, HEADER_SIZE, LANE_COUNT, Opcode, Program
from dacli.tracking.native.simd import Particle, allocate_vectors, get_group, jit_inline

_GROUP_COUNT = BLOCK_SIZE // LANE_COUNT
_FIELD_COUNT, _X, _Y = len(FIELDS), FIELDS.index("x"), FIELDS.index("y")
_VECTOR_COUNT = _GROUP_COUNT * _FIELD_COUNT
_SOURCE_FILES = "beam_beam.py", "maps.py", "program.py", "simd.py"
"""numba's cache watches only the kernel's own file, and would miss a change to these."""


def track_rays(
    program: Program, coordinates: Floats, turn_max: Ints, rays: Ints
) -> tuple[Ints, Ints, Floats]:
    """Return each particle's completed turns, its `turn_max` lowered to the earliest loss inside it, and
    its final coordinates, which are NaN if it is lost.

    Consecutive particles with equal `rays` are one ray, in order of increasing amplitude.
    """
    states, turns, stop_turns = _to_states(coordinates, program.beta0), np.zeros_like(rays), turn_max.copy()
    load_kernel()(program.instructions, program.limit, states, turns, stop_turns, rays)
    # The kernel may overrun a lowered stop by two turns.
    return np.minimum(turns, stop_turns), stop_turns, _to_coordinates(states)


def track_particles(program: Program, coordinates: Floats, turn_max: int) -> tuple[Ints, Floats]:
    """Return the completed turns and the final coordinates of independent particles."""
    rays = np.arange(len(coordinates))
    turns, _, final = track_rays(program, coordinates, np.full_like(rays, turn_max), rays)
    return turns, final


def record_turns(program: Program, coordinates: Floats, turn_count: int) -> Floats:
    """Return the (turn_count, particles, 6) coordinates at the start of each turn, or NaN after a loss."""
    states, kernel = _to_states(coordinates, program.beta0), load_kernel()
    history = np.full((turn_count, *states.shape), np.nan)
    survivors = np.arange(len(states))
    for turn in range(turn_count):
        history[turn, survivors] = states
        turns = np.zeros_like(survivors)
        kernel(program.instructions, program.limit, states, turns, turns + 1, survivors)
        if not turns.all():
            states, survivors = states[turns > 0], survivors[turns > 0]
    return _to_coordinates(history.reshape(-1, _FIELD_COUNT)).reshape(turn_count, len(coordinates), -1)


def _to_states(coordinates: Floats, beta0: float) -> Floats:
    """Convert (particle_count, 6) coordinates to (particle_count, 8) states."""
    x, px, y, py, zeta, pzeta = coordinates.T
    rpp = 1 / np.sqrt((beta0 * pzeta) ** 2 + 2 * pzeta + 1)
    return np.column_stack([x, px * rpp, y, py * rpp, zeta, pzeta, rpp, np.zeros_like(x)])


def _to_coordinates(states: Floats) -> Floats:
    """Invert `_to_states`, at the end of a turn. A lost particle's row is NaN."""
    x, xp, y, yp, zeta, pzeta, rpp, _ = states.T
    with np.errstate(all="ignore"):  # A lost particle can hold any values.
        coordinates = np.column_stack([x, xp / rpp, y, yp / rpp, zeta, pzeta])
        return np.where(np.isfinite(x + y)[:, None], coordinates, np.nan)


@cache
def load_kernel() -> Any:
    sources = b"".join((Path(__file__).parent / name).read_bytes() for name in _SOURCE_FILES)
    source_hash = int.from_bytes(hashlib.sha256(sources).digest()[:7])

    def run_kernel(
        instructions: Floats, limit: float, states: Floats, turns: Ints, stop_turns: Ints, rays: Ints
    ) -> None:
        """Keep the block's slots compact, and refill them between turns as particles finish."""
        _cache_key = source_hash  # The closure is part of the key in numba's cache.
        block = numba.carray(allocate_vectors(_VECTOR_COUNT), (_GROUP_COUNT, _FIELD_COUNT, LANE_COUNT))
        block.fill(np.nan)
        slot_particles = np.empty(BLOCK_SIZE, np.int64)
        slot_count = next_particle = 0
        while slot_count or next_particle < len(states):
            while slot_count < len(slot_particles) and next_particle < len(states):
                _load_slot(block, slot_count, states[next_particle])
                slot_particles[slot_count] = next_particle
                slot_count, next_particle = slot_count + 1, next_particle + 1
            _track_turn(instructions, limit, block, (slot_count + LANE_COUNT - 1) // LANE_COUNT)
            for slot in range(slot_count - 1, -1, -1):
                particle, group, lane = slot_particles[slot], slot // LANE_COUNT, slot % LANE_COUNT
                if abs(block[group, _X, lane]) + abs(block[group, _Y, lane]) < math.inf:
                    turns[particle] += 1
                    if turns[particle] < stop_turns[particle]:
                        continue
                else:
                    _stop_outer_particles(stop_turns, rays, particle, turns[particle])
                slot_count -= 1
                slot_particles[slot] = slot_particles[slot_count]
                _evict_slot(block, slot, slot_count, states[particle])

    kernel = numba.njit(run_kernel, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # No cache directory is writable, as in a read-only container.
        kernel.enable_caching()
    return kernel


@jit_inline
def _stop_outer_particles(stop_turns: Ints, rays: Ints, particle: int, turn: int) -> None:
    for outer in range(particle + 1, len(rays)):
        if rays[outer] != rays[particle]:
            break
        stop_turns[outer] = min(stop_turns[outer], turn)


@jit_inline
def _load_slot(block: Floats, slot: int, state: Floats) -> None:
    for field in range(_FIELD_COUNT):
        block[slot // LANE_COUNT, field, slot % LANE_COUNT] = state[field]


@jit_inline
def _evict_slot(block: Floats, slot: int, last_slot: int, state: Floats) -> None:
    """Copy `slot` out to `state`, and move `last_slot` into it."""
    for field in range(_FIELD_COUNT):
        index = slot // LANE_COUNT, field, slot % LANE_COUNT
        state[field] = block[index]
        block[index] = block[last_slot // LANE_COUNT, field, last_slot % LANE_COUNT]


@jit_inline
def _track_turn(instructions: Floats, limit: float, block: Any, group_count: int) -> None:
    """Apply `Program.instructions` to the first `group_count` groups of `block`."""
    start = 0
    while start < len(instructions):
        opcode, end, length = int(instructions[start]), int(instructions[start + 1]), instructions[start + 2]
        parameters = instructions[start + HEADER_SIZE : end]
        # Xsuite applies the global limit after drifts only, and so never in a misaligned frame.
        drift_limit = limit if length else math.inf
        if opcode <= Opcode.POLYGON:
            _apply_aperture(block, group_count, opcode, length, parameters)
        elif opcode == Opcode.FOCUSING:
            # The linear kicks share a loop with their drift, as loads and stores take most of their time.
            for group in range(group_count):
                maps.apply_expanded_drift(get_group(block, group), length, drift_limit)
                maps.apply_focusing(get_group(block, group), parameters)
        elif opcode == Opcode.DIPOLE:
            for group in range(group_count):
                maps.apply_expanded_drift(get_group(block, group), length, drift_limit)
                maps.apply_dipole(get_group(block, group), parameters)
        else:
            if length:
                for group in range(group_count):
                    maps.apply_expanded_drift(get_group(block, group), length, limit)
            _apply_nonlinear_map(block, group_count, opcode, parameters)
        start = end


@jit_inline
def _apply_aperture(block: Any, group_count: int, opcode: int, length: float, parameters: Floats) -> None:
    if opcode == Opcode.RECTANGLE:
        for group in range(group_count):
            maps.apply_rectangle(get_group(block, group), length, parameters)
    elif opcode == Opcode.ELLIPSE:
        for group in range(group_count):
            maps.apply_ellipse(get_group(block, group), length, parameters)
    elif opcode == Opcode.ROUNDED_CORNERS:
        for group in range(group_count):
            maps.apply_rounded_corners(get_group(block, group), length, parameters)
    else:
        for group in range(group_count):
            maps.apply_polygon(get_group(block, group), length, parameters)


@jit_inline
def _apply_nonlinear_map(block: Any, group_count: int, opcode: int, parameters: Floats) -> None:
    if opcode == Opcode.STRAIGHT_MULTIPOLE:
        for group in range(group_count):
            maps.apply_straight_multipole(get_group(block, group), parameters)
    elif opcode == Opcode.CURVED_MULTIPOLE:
        for group in range(group_count):
            maps.apply_curved_multipole(get_group(block, group), parameters)
    else:
        for group in range(group_count):
            _apply_other_map(get_group(block, group), opcode, parameters)


@jit_inline
def _apply_other_map(particle: Particle, opcode: int, parameters: Floats) -> None:  # noqa: C901
    """These maps are too rare or too slow to gain from a loop of their own."""
    if opcode == Opcode.EXACT_DRIFT:
        maps.apply_exact_drift(particle, parameters)
    elif opcode == Opcode.PLANAR_TRANSFORM:
        maps.apply_planar_transform(particle, parameters)
    elif opcode == Opcode.Y_ROTATION:
        maps.apply_y_rotation(particle, parameters)
    elif opcode == Opcode.SOLENOID:
        maps.apply_solenoid(particle, parameters)
    elif opcode == Opcode.WEDGE:
        maps.apply_wedge(particle, parameters)
    elif opcode == Opcode.DIPOLE_FRINGE:
        maps.apply_dipole_fringe(particle, parameters)
    elif opcode == Opcode.MULTIPOLE_FRINGE:
        maps.apply_multipole_fringe(particle, parameters)
    elif opcode == Opcode.QUADRUPOLE_FRINGE:
        maps.apply_quadrupole_fringe(particle, parameters)
    elif opcode == Opcode.TIME_OF_FLIGHT:
        maps.apply_time_of_flight(particle, parameters)
    elif opcode == Opcode.RF_KICK:
        maps.apply_rf_kick(particle, parameters)
    elif opcode == Opcode.LONGITUDINAL_LIMIT:
        maps.apply_longitudinal_limit(particle, parameters)
    elif opcode == Opcode.BEAM_BEAM_2D:
        beam_beam.apply_beam_beam_2d(particle, parameters)
    elif opcode == Opcode.BEAM_BEAM_3D:
        beam_beam.apply_beam_beam_3d(particle, parameters)
