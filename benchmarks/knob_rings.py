"""Thin-lens rings with four to eight knobs, as tracking functions that need no preparation per trial."""

import math
from dataclasses import dataclass
from functools import cache

import numba
import numpy as np

_ORDER_COUNT = 4
"""From the sextupole to the dodecapole."""
_LOSS_RADIUS = 3.0
_RIPPLE_PERIOD = 217.3


@dataclass(frozen=True)
class KnobRing:
    """The knobs are `qx` and `qy`, sextupole families `s0`, `s1`…, and octupole families `o0`, `o1`…"""

    space: dict[str, tuple[float, float]]
    tunes: tuple[float, float]
    kick_count: int
    sextupoles: float
    """The strength of the fixed chromatic sextupoles."""
    errors: tuple[float, ...]
    """The standard deviation of each order's normal and skew errors."""
    ripple: float
    """The amplitude of the tune modulation."""
    sigma: float
    scan: dict
    """Keys of the task `track`."""
    layout_seed: int

    def __call__(self, particles):
        first = particles.iloc[0]
        knobs = {name: first[name] for name in self.space if name in first}
        x, y = particles["x_norm"].to_numpy(), particles["y_norm"].to_numpy()
        return self.track_particles(knobs, int(first["seed"]), x, y, int(first["turn_max"]))

    def track_particles(self, knobs, seed, x, y, turn_max):
        fractions, root_betas = _build_layout(self.layout_seed, self.kick_count)
        tunes = [knobs.get(name, tune) for name, tune in zip(("qx", "qy"), self.tunes, strict=True)]
        strengths = _draw_errors(self.layout_seed, seed, self.kick_count) * self.errors
        strengths[:, 0] += self.sextupoles * (-1) ** np.arange(self.kick_count)
        for order, prefix in enumerate("so"):
            families = [name for name in self.space if name[0] == prefix]
            for index, name in enumerate(families):
                strengths[index :: len(families), order] += knobs.get(name, 0)
        phases = 2 * np.pi * fractions * tunes
        start = self.sigma * np.array([x, 0 * x, y, 0 * y])
        return _track_particles(start, phases, root_betas, strengths, self.ripple, turn_max)


@cache
def _build_layout(layout_seed, kick_count):
    generator = np.random.default_rng(layout_seed)
    advances = generator.uniform(0.8, 1.2, (kick_count, 2))
    root_betas = np.where(np.add.outer(np.arange(kick_count), [0, 1]) % 2, 0.65, 1.15)
    return advances / advances.sum(axis=0), root_betas


@cache
def _draw_errors(layout_seed, seed, kick_count):
    return np.random.default_rng([layout_seed, seed]).normal(size=(kick_count, _ORDER_COUNT, 2)) @ [1, 0.5j]


@numba.njit(cache=True, fastmath={"contract"})
def _apply_kick_and_rotation(x, px, y, py, root_betas, strengths, cosines, sines):
    (bx, by), (cx, cy), (sx, sy), (k2, k3, k4, k5) = root_betas, cosines, sines, strengths
    for slot in range(len(x)):
        u, v = x[slot], y[slot]
        zx, zy, real, imag = bx * u, by * v, k5.real, k5.imag
        # Horner's rule in real numbers, which LLVM vectorises.
        real, imag = real * zx - imag * zy + k4.real, real * zy + imag * zx + k4.imag
        real, imag = real * zx - imag * zy + k3.real, real * zy + imag * zx + k3.imag
        real, imag = real * zx - imag * zy + k2.real, real * zy + imag * zx + k2.imag
        real, imag = real * zx - imag * zy, real * zy + imag * zx
        pu, pv = px[slot] - bx * (real * zx - imag * zy), py[slot] + by * (real * zy + imag * zx)
        x[slot], px[slot] = cx * u + sx * pu, cx * pu - sx * u
        y[slot], py[slot] = cy * v + sy * pv, cy * pv - sy * v


@numba.njit(cache=True)
def _track_particles(start, phases, root_betas, strengths, ripple, turn_max):
    x, px, y, py = start[0].copy(), start[1].copy(), start[2].copy(), start[3].copy()
    count, turns, indices = len(x), np.full(len(x), turn_max), np.arange(len(x))
    cosines, sines = np.cos(phases), np.sin(phases)
    for turn in range(turn_max):
        shift = 2 * math.pi * ripple * math.sin(2 * math.pi * turn / _RIPPLE_PERIOD)
        for plane in range(2):
            cosines[0, plane] = math.cos(phases[0, plane] + shift)
            sines[0, plane] = math.sin(phases[0, plane] + shift)
        live_x = x[:count]
        for kick in range(len(phases)):
            _apply_kick_and_rotation(
                live_x, px, y, py, root_betas[kick], strengths[kick], cosines[kick], sines[kick]
            )
        for slot in range(count - 1, -1, -1):
            if not abs(x[slot]) + abs(y[slot]) < _LOSS_RADIUS:
                count -= 1
                turns[indices[slot]], indices[slot] = turn, indices[count]
                x[slot], px[slot], y[slot], py[slot] = x[count], px[count], y[count], py[count]
        if not count:
            break
    return turns


RINGS = {
    "sextupoles": KnobRing(
        {f"s{index}": (-0.6, 0.6) for index in range(6)},
        (5.22, 3.31),
        18,
        0.5,
        (0.05, 0.1, 0.1, 0.1),
        1e-3,
        0.025,
        {"until": 5000, "angles": 7, "amplitudes": "1:40:0.5"},
        1,
    ),
    "tunes": KnobRing(
        {"qx": (4.05, 4.45), "qy": (4.05, 4.45), "o0": (-1, 1), "o1": (-1, 1)},
        (4.28, 4.31),
        16,
        0.3,
        (0.15, 0.3, 0.5, 0.5),
        3e-3,
        0.025,
        {"until": 10_000, "angles": 5, "amplitudes": "2:30:1", "seeds": 3},
        2,
    ),
    "worst ray": KnobRing(
        {"qx": (3.26, 3.32), "qy": (3.27, 3.33), "s0": (-0.4, 0.4), "s1": (-0.4, 0.4), "o0": (-1, 1)},
        (3.31, 3.32),
        12,
        0.4,
        (0.1, 0.4, 0.5, 0.5),
        2e-3,
        0.025,
        {"until": 10_000, "angles": 5, "amplitudes": "2:30:0.5", "seeds": 2, "goal": "minimum"},
        3,
    ),
    # No setting was chosen on this one.
    "blind": KnobRing(
        {"qx": (6.1, 6.24), "qy": (2.15, 2.29)}
        | {f"s{index}": (-0.5, 0.5) for index in range(4)}
        | {"o0": (-1.5, 1.5), "o1": (-1.5, 1.5)},
        (6.18, 2.22),
        20,
        0.35,
        (0.08, 0.2, 0.3, 0.3),
        1.5e-3,
        0.025,
        {"until": 4000, "angles": 6, "amplitudes": "1:35:0.5", "seeds": 2},
        4,
    ),
}
