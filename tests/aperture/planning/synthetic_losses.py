"""Synthetic complete studies, from a lifetime distribution that differs from the loss model's."""

import numpy as np
import pandas as pd

from dacli.aperture.scan import Scan
from dacli.aperture.study import Study

UNTIL = 100_000


def make_complete_study(seed_count=12, angle_count=5, random_state=0, qx_count=0):
    """Log lifetimes fall linearly with the amplitude, with noise. Each ray has its own border near 10 σ."""
    generator = np.random.default_rng(random_state)
    amplitude = np.round(np.arange(2, 16, 0.1), 9)
    angle = 90 * np.arange(1, angle_count + 1) / (angle_count + 1)
    border = (
        10
        + generator.normal(0, 0.5, (seed_count, 1, 1))
        + generator.normal(0, 0.3, (seed_count, angle_count, 1))
    )
    log_turns = (
        5 + 1.5 * (border - amplitude) + generator.normal(0, 0.3, (seed_count, angle_count, len(amplitude)))
    )
    turns = np.clip(10**log_turns, 1, UNTIL).astype(np.int64)
    grid = np.broadcast_to(amplitude, turns.shape[1:])
    labels = pd.DataFrame({"seed": [str(seed + 1) for seed in range(seed_count)]})
    if qx_count:
        labels = pd.DataFrame(
            {
                "qx": np.arange(seed_count) % qx_count / 100,
                "qy": np.arange(seed_count) // qx_count / 100,
                "seed": "1",
            }
        )
    return Study(labels, tuple(Scan(angle, grid, rows, rows < UNTIL, float(rows.sum())) for rows in turns))


def find_true_borders(study, turn=UNTIL):
    """Return the borders from a plain loop, independently of `Scan.bounds`."""
    borders = []
    for amplitudes, turns in zip(study.rays.amplitude, study.rays.turns, strict=True):
        first_lost = next(step for step, survived in enumerate(turns) if survived < turn)
        borders.append(amplitudes[first_lost - 1] if first_lost else 0)
    return np.array(borders)
