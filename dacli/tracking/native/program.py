"""A line as one flat array of instructions, and the variables that they act on."""

from dataclasses import dataclass
from enum import IntEnum, auto

from dacli.arrays import Floats

COORDINATES = ("x", "px", "y", "py", "zeta", "pzeta")
"""Xsuite's canonical coordinates, in the order of the columns of every array named `coordinates`."""
FIELDS = ("x", "xp", "y", "yp", "zeta", "pzeta", "rpp", "path")
"""The columns of every array named `states`.

`rpp` is 1 / (1 + δ), and `xp` and `yp` are px·rpp and py·rpp, so that a drift needs no division. `path` is
the excess of the path length over the reference's, since `zeta` was last updated. Only the maps that use
`zeta` need that update.
"""
LANE_COUNT = 8
"""A CPU tracks groups of so many particles. Two AVX2 registers per variable hide a multiply-add's latency."""
BLOCK_SIZE = 16 * LANE_COUNT
"""The particles that the kernel tracks together. They take 8 kB, and stay in the L1 cache."""
HEADER_SIZE = 3
"""An instruction is its opcode, the index of the next one and a drift length, and then its parameters."""


class Opcode(IntEnum):
    """Each names a map. The interpreter relies on the order: apertures, linear kicks, others."""

    RECTANGLE = auto()
    ELLIPSE = auto()
    ROUNDED_CORNERS = auto()
    POLYGON = auto()
    FOCUSING = auto()
    DIPOLE = auto()
    STRAIGHT_MULTIPOLE = auto()
    CURVED_MULTIPOLE = auto()
    EXACT_DRIFT = auto()
    PLANAR_TRANSFORM = auto()
    Y_ROTATION = auto()
    SOLENOID = auto()
    WEDGE = auto()
    DIPOLE_FRINGE = auto()
    MULTIPOLE_FRINGE = auto()
    QUADRUPOLE_FRINGE = auto()
    TIME_OF_FLIGHT = auto()
    RF_KICK = auto()
    LONGITUDINAL_LIMIT = auto()
    BEAM_BEAM_2D = auto()
    BEAM_BEAM_3D = auto()


@dataclass(frozen=True, eq=False)
class Program:
    """One turn of a line, at one working point."""

    instructions: Floats
    """Each applies an expanded drift and then its map. An aperture only looks ahead by the drift."""
    limit: float
    """The global limit of |x| and |y|, in metres."""
    beta0: float
