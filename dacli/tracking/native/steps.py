"""The steps that elements convert to, and their assembly into a program, which merges adjacent ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial, polynomial

from dacli.arrays import Complexes
from dacli.tracking.native.program import HEADER_SIZE, Opcode, Program

ROUNDING_TOLERANCE = 1e-15
"""A shift in metres or an angle in radians below it is what rounding leaves of transforms that cancel."""
_CONVEX_APERTURES = (Opcode.RECTANGLE, Opcode.ELLIPSE)
_MAPS_THAT_USE_ZETA = (Opcode.RF_KICK, Opcode.LONGITUDINAL_LIMIT, Opcode.BEAM_BEAM_3D)


class Operation(NamedTuple):
    """A map with its parameters."""

    opcode: Opcode
    parameters: Sequence[float]


class Drift(NamedTuple):
    length: float
    is_exact: bool


class ReferenceShift(NamedTuple):
    """Adds to the length of the reference path, and to `zeta`."""

    length: float = 0.0
    zeta: float = 0.0


@dataclass(frozen=True, eq=False)
class Kick:
    """A thin magnet in a frame that turns by `angle`. Its field polynomial P in x + i·y starts at order 0.

    Δpx = −Re P + angle·(1 + δ) − k0h·x − k1h·(x² − y²/2), and Δpy = Im P + k1h·x·y.
    """

    coefficients: Complexes
    angle: float = 0.0
    k0h: float = 0.0
    k1h: float = 0.0

    @property
    def is_straight(self) -> bool:
        return not (self.angle or self.k0h or self.k1h)

    def __add__(self, other: Kick) -> Kick:
        coefficients = polynomial.polyadd(self.coefficients, other.coefficients)
        return Kick(coefficients, self.angle + other.angle, self.k0h + other.k0h, self.k1h + other.k1h)

    @cached_property
    def operation(self) -> Operation:
        """The cheapest map that applies this kick."""
        parameters = encode_polynomials(self.coefficients)
        if len(parameters) == 4 and not self.k1h:
            k1, k1s, k0, k0s = parameters
            if not (k1s or k0s or k0 or self.angle):
                return Operation(Opcode.FOCUSING, [-k1 - self.k0h, k1])
            if not (k1s or k0s or k1):
                return Operation(Opcode.DIPOLE, [-self.k0h, -k0, self.angle])
        if self.is_straight:
            return Operation(Opcode.STRAIGHT_MULTIPOLE, parameters)
        return Operation(Opcode.CURVED_MULTIPOLE, [self.angle, self.k0h, self.k1h, *parameters])


@dataclass(frozen=True)
class PlanarTransform:
    """Maps z = x + i·y to rotation·z + offset."""

    rotation: complex = 1
    offset: complex = 0

    def __add__(self, other: PlanarTransform) -> PlanarTransform:
        return PlanarTransform(other.rotation * self.rotation, other.rotation * self.offset + other.offset)

    def pull_back_kick(self, kick: Kick) -> Kick:
        """Return the straight kick that acts before this transform as `kick` acts after it."""
        composed = Polynomial(kick.coefficients)(Polynomial([self.offset, self.rotation]))
        return Kick(self.rotation * composed.coef.astype(complex))

    @property
    def operation(self) -> Operation:
        parameters = [self.rotation.real, self.rotation.imag, self.offset.real, self.offset.imag]
        return Operation(Opcode.PLANAR_TRANSFORM, parameters)


type _Map = Kick | PlanarTransform | Operation
type Step = _Map | Drift | ReferenceShift
type Steps = Iterable[Step]


class ProgramBuilder:
    def __init__(self, limit: float, beta0: float) -> None:
        self._limit, self._beta0 = limit, beta0
        self._maps: list[tuple[float, _Map]] = []
        """The length of an expanded drift, and the map after it."""
        self._pending_drift = 0.0
        self._length = self._zeta_offset = 0.0
        """Both since the last update of `zeta`."""

    def add_step(self, step: Step) -> None:
        match step:
            case Drift():
                self._add_drift(*step)
            case Kick():
                self._add_kick(step)
            case PlanarTransform():
                self._add_planar_transform(step)
            case ReferenceShift():
                self._length += step.length
                self._zeta_offset += step.zeta
            case Operation() if step.opcode <= Opcode.POLYGON:
                self._add_aperture(step)
            case Operation():
                if step.opcode in _MAPS_THAT_USE_ZETA:
                    self._update_zeta()
                self._append_map(step)

    def build_program(self) -> Program:
        self._update_zeta()
        instructions: list[float] = []
        for length, step in self._maps:
            opcode, parameters = step if isinstance(step, Operation) else step.operation
            instructions += opcode, len(instructions) + HEADER_SIZE + len(parameters), length, *parameters
        return Program(np.array(instructions, float), self._limit, self._beta0)

    def _add_drift(self, length: float, is_exact: bool) -> None:
        self._length += length
        if not is_exact:
            self._pending_drift += length
            return
        match self._get_adjacent_map():
            case Operation(Opcode.EXACT_DRIFT, (previous_length, self._limit)):
                self._pop_map()
                length += previous_length
        if length:
            self._append_map(Operation(Opcode.EXACT_DRIFT, (length, self._limit)))

    def _add_kick(self, kick: Kick) -> None:
        previous = self._get_adjacent_map()
        if isinstance(previous, Kick):
            self._pop_map()
            self._add_kick(previous + kick)
        elif isinstance(previous, PlanarTransform) and kick.is_straight:
            # A magnet's shift and roll go into its coefficients, and then cancel with those at its exit.
            self._pop_map()
            self._add_kick(previous.pull_back_kick(kick))
            self._add_planar_transform(previous)
        elif kick.coefficients.any() or not kick.is_straight:
            self._append_map(kick)

    def _add_planar_transform(self, transform: PlanarTransform) -> None:
        if isinstance(previous := self._get_adjacent_map(), PlanarTransform):
            self._pop_map()
            transform = previous + transform
        if max(abs(transform.rotation - 1), abs(transform.offset)) > ROUNDING_TOLERANCE:
            self._append_map(transform)

    def _add_aperture(self, aperture: Operation) -> None:
        if aperture.opcode in _CONVEX_APERTURES and [step for _, step in self._maps[-2:]] == [aperture] * 2:
            (first, _), (middle, _) = self._maps[-2:]
            # A straight path between two points of a convex region stays inside it.
            if first <= middle <= self._pending_drift:
                self._maps.pop()
        self._maps.append((self._pending_drift, aperture))

    def _update_zeta(self) -> None:
        self._append_map(Operation(Opcode.TIME_OF_FLIGHT, (self._beta0, self._length, self._zeta_offset)))
        self._length = self._zeta_offset = 0.0

    def _get_adjacent_map(self) -> _Map | None:
        return self._maps[-1][1] if self._maps and not self._pending_drift else None

    def _append_map(self, step: _Map) -> None:
        self._maps.append((self._pending_drift, step))
        self._pending_drift = 0.0

    def _pop_map(self) -> None:
        self._pending_drift, _ = self._maps.pop()


def encode_polynomials(*polynomials: Complexes) -> list[float]:
    """Lay polynomials out for `maps`, at the lowest common order of at least 1."""
    size = 1 + max(int(coefficients.nonzero()[0].max(initial=1)) for coefficients in polynomials)
    table = np.zeros((len(polynomials), size), complex)
    for row, coefficients in zip(table, polynomials, strict=True):
        row[: len(coefficients)] = coefficients[:size]
    parameters: list[float] = table[:, ::-1].copy().view(float).ravel().tolist()
    return parameters
