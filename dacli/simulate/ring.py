"""Particle tracking through a small nonlinear ring. Importing this module needs numba."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dacli.aperture.definitions import make_even_angles
from dacli.arrays import Floats, Ints
from dacli.errors import import_extra
from dacli.parallel.threads import ThreadWorkers
from dacli.simulate.settings import RingSettings, TrackingSettings
from dacli.tracking.runners import FunctionRunner
from dacli.tracking.state import ParticleGrid, PlannedRound, TrackingState

numba = import_extra("numba", "simulate")

type Multipoles = NDArray[np.complexfloating]
"""(cells, 4): the coefficients k₃ to k₆. The imaginary parts are skew."""

LOSS_RADIUS = 1000.0  # In σ.
_REFERENCE_AMPLITUDE = 10.0  # In σ. The settings give multipole strengths at this amplitude.
_BATCH_SIZE = 1024  # The particles that fit in the L1 cache.
_MIN_CHUNK_TURNS, _MAX_CHUNK_TURNS = 16, 2048  # The turns between two removals of lost particles.


@dataclass(frozen=True, eq=False)
class TrackedScan:
    angles: Floats
    """In degrees."""
    amplitudes: Floats
    """In σ."""
    turns: Ints
    """(seeds, angles, amplitudes): the turns survived."""


class ModelRing:
    """A tracking function for `dacli.track`: the lattice `ring`, with errors drawn from `random_state`.

    Its seeds are the integers from 1.
    """

    def __init__(self, ring: RingSettings | None = None, random_state: int = 0) -> None:
        self.ring, self.random_state = ring or RingSettings(), random_state

    def __call__(self, particles: pd.DataFrame) -> Ints:
        seed = np.random.SeedSequence(self.random_state, spawn_key=[int(particles["seed"].iloc[0]) - 1])
        multipoles = draw_multipoles(self.ring, np.random.default_rng(seed))
        start = np.zeros((4, len(particles)))
        start[0], start[2] = particles["x_norm"], particles["y_norm"]
        return count_survived_turns(start, multipoles, self.ring, int(particles["turn_max"].iloc[0]))


def track_study(settings: TrackingSettings, random_state: int = 0, jobs: int = 1) -> TrackedScan:
    """Track the full scan for every seed. A seed's errors do not depend on the number of seeds."""
    labels = pd.DataFrame({"seed": range(1, settings.seeds + 1)})
    grid = ParticleGrid(labels, make_even_angles(settings.angles).round(6), settings.amplitudes.values)
    state = TrackingState(grid)
    state.apply_event(PlannedRound(None, settings.turns))
    runner = FunctionRunner(state, ThreadWorkers(jobs), ModelRing(settings.ring, random_state), _BATCH_SIZE)
    runner.track_pending("Tracking")
    return TrackedScan(grid.angles, grid.amplitudes, state.turns.reshape(grid.shape))


def draw_multipoles(ring: RingSettings, rng: np.random.Generator) -> Multipoles:
    normal, skew = rng.normal(0, ring.errors, (2, ring.cells, 4))
    return np.asarray((ring.systematic + normal + 1j * skew) / _REFERENCE_AMPLITUDE ** np.arange(1, 5))


def compute_cell_phases(ring: RingSettings, turns: Ints) -> Floats:
    """Return (turns, 2): the phase advance of one cell in each plane, in radians."""
    ripple = ring.ripple * np.sin(2 * np.pi * turns / ring.ripple_period)
    return 2 * np.pi * np.add.outer(ripple, ring.tunes) / ring.cells


def count_survived_turns(start: Floats, multipoles: Multipoles, ring: RingSettings, max_turns: int) -> Ints:
    """Return the turns that each particle completes, from its column (x, px, y, py) of `start`."""
    particles, alive = start.copy(), np.arange(start.shape[1])
    survived, turn = np.zeros(len(alive), np.int64), 0
    while turn < max_turns and len(alive):
        # Most losses occur early, so the chunks start short.
        chunk_turns = min(max(turn, _MIN_CHUNK_TURNS), _MAX_CHUNK_TURNS, max_turns - turn)
        phases = compute_cell_phases(ring, np.arange(turn, turn + chunk_turns))
        completed = track_particles(particles, multipoles, phases)
        survived[alive] += completed
        is_alive = completed == chunk_turns
        particles, alive = particles.compress(is_alive, axis=1), alive[is_alive]
        turn += chunk_turns
    return survived


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _multiply_complex(a: complex, b: complex) -> complex:
    """Return `a * b`. With numba's own operator, a loop does not vectorise and is ten times as slow."""
    return complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


# No fastmath: chaos would amplify its machine-dependent rounding into different loss turns.
@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def track_particles(particles: Floats, multipoles: Multipoles, phases: Floats) -> Ints:
    """Track in place, and return the turns that each particle completes. A lost one ends as NaN.

    `particles` has the rows x, px, y, py in σ, and `phases` is from `compute_cell_phases`. Each cell is a
    symplectic map that rotates both planes and then kicks:

        Δpx − i·Δpy = k₃·z² + k₄·z³ + k₅·z⁴ + k₆·z⁵,    z = x + i·y

    The innermost loops run over particles and have no branch, so they compile to vector instructions.
    """
    x, px, y, py = particles[0], particles[1], particles[2], particles[3]
    completed = np.zeros(len(x), np.int64)
    for phase_x, phase_y in phases:
        cos_x, sin_x, cos_y, sin_y = np.cos(phase_x), np.sin(phase_x), np.cos(phase_y), np.sin(phase_y)
        for cell in range(len(multipoles)):
            k3, k4, k5, k6 = multipoles[cell]
            for i in range(len(x)):
                z = complex(cos_x * x[i] + sin_x * px[i], cos_y * y[i] + sin_y * py[i])
                series = k3 + _multiply_complex(z, k4 + _multiply_complex(z, k5 + _multiply_complex(z, k6)))
                kick = _multiply_complex(_multiply_complex(z, z), series)
                px[i] = cos_x * px[i] - sin_x * x[i] + kick.real
                py[i] = cos_y * py[i] - sin_y * y[i] - kick.imag
                x[i], y[i] = z.real, z.imag
        for i in range(len(x)):
            is_inside = x[i] * x[i] + y[i] * y[i] < LOSS_RADIUS * LOSS_RADIUS
            completed[i] += is_inside
            x[i] = x[i] if is_inside else np.nan
    return completed
