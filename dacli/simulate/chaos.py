"""The Mackey–Glass, Lorenz and NARMA-10 systems, the standard benchmarks for series forecasters."""

from collections import deque

import numpy as np

from dacli.arrays import Floats
from dacli.errors import InputError

LORENZ_SAMPLE_TIME = 0.1
LORENZ_LYAPUNOV_TIME = 1 / 0.906
_STEPS_PER_POINT = 10
_TRANSIENT_POINTS = 500  # Discarded, so that a series starts on the attractor.


def mackey_glass(points: int, random_state: int = 0) -> Floats:
    """Return (points, 1) of dy/dt = 0.2·y(t−17) / (1 + y(t−17)¹⁰) − 0.1·y: every tenth Euler step of 0.1."""
    step, delay = 0.1, 170
    history = deque(np.random.default_rng(random_state).uniform(0.5, 1.3, delay + 1).tolist(), delay + 1)
    series = np.empty((_TRANSIENT_POINTS + points, 1))
    for point in series:
        for _ in range(_STEPS_PER_POINT):
            delayed, current = history[0], history[-1]
            history.append(current + step * (0.2 * delayed / (1 + delayed**10) - 0.1 * current))
        point[0] = history[-1]
    return series[_TRANSIENT_POINTS:]


def lorenz(points: int, random_state: int = 0) -> Floats:
    """Return (points, 3) of Lorenz-63 with (10, 28, 8/3): every tenth Runge–Kutta step of 0.01.

    `random_state` seeds the initial condition.
    """
    state = tuple(np.random.default_rng(random_state).normal((0, 0, 25), 5).tolist())
    series = np.empty((_TRANSIENT_POINTS + points, 3))
    for point in series:
        for _ in range(_STEPS_PER_POINT):
            state = _advance_lorenz(*state, step=LORENZ_SAMPLE_TIME / _STEPS_PER_POINT)
        point[:] = state
    return series[_TRANSIENT_POINTS:]


def narma10(points: int, random_state: int = 0) -> Floats:
    """Return (points, 2) of u(t), uniform in [0, 0.5], and of the next output.

    That is y(t+1) = 0.3·y(t) + 0.05·y(t)·(y(t) + … + y(t−9)) + 1.5·u(t−9)·u(t) + 0.1.
    """
    inputs = np.random.default_rng(random_state).uniform(0, 0.5, _TRANSIENT_POINTS + points)
    outputs = [0.0] * 9
    for product in (inputs[9:] * inputs[:-9]).tolist():
        outputs.append(outputs[-1] * (0.3 + 0.05 * sum(outputs[-10:])) + 1.5 * product + 0.1)
    if not np.isfinite(outputs[-1]):
        raise InputError(f"NARMA-10 diverges for data.start={random_state}. Change it, or lower data.points.")
    return np.column_stack([inputs, outputs])[_TRANSIENT_POINTS:]


def _advance_lorenz(x: float, y: float, z: float, *, step: float) -> tuple[float, float, float]:
    """Take one classic fourth-order step, on floats because arrays of three are ten times slower."""
    dx = dy = dz = mean_dx = mean_dy = mean_dz = 0.0
    for offset, weight in ((0, 1 / 6), (step / 2, 1 / 3), (step / 2, 1 / 3), (step, 1 / 6)):
        u, v, w = x + offset * dx, y + offset * dy, z + offset * dz
        dx, dy, dz = 10 * (v - u), u * (28 - w) - v, u * v - 8 / 3 * w
        mean_dx, mean_dy, mean_dz = mean_dx + weight * dx, mean_dy + weight * dy, mean_dz + weight * dz
    return x + step * mean_dx, y + step * mean_dy, z + step * mean_dz
