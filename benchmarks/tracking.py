"""`dacli track` against pyAT's recursive search: python -m benchmarks.tracking"""

from importlib.resources import files

import numpy as np
import pandas as pd

import dacli
from benchmarks.harness import print_table

PYAT_TURNS, PYAT_ANGLE_COUNT = 2048, 11
PYAT_STEP, PYAT_MAX_AMPLITUDE = 0.25, 40
"""In mm."""


def compute_borders(scan: pd.DataFrame, turns: int) -> pd.Series:
    """Return the last amplitude before the first loss of each seed and angle."""
    scan = scan.sort_values("amplitude")
    is_inside = scan.groupby(["seed", "angle"])["turns"].cummin() >= turns
    return scan[is_inside].groupby(["seed", "angle"])["amplitude"].max()


def measure_pyat_cases():
    import at
    from at.acceptance import GridMode

    ring = at.load_lattice(files("machine_data") / "thomx.m").disable_6d(copy=True)

    def track_coordinates(x, y, turns):
        start = np.zeros((6, len(x)), order="F")
        start[0], start[2] = x, y
        losses = ring.track(start, nturns=turns, refpts=None, losses=True)[2]["loss_map"]
        return np.where(losses.islost, losses.turn, turns)

    def run_dacli(budget):
        def track_with_pyat(particles):
            return track_coordinates(
                1e-3 * particles["x_norm"], 1e-3 * particles["y_norm"], particles["turn_max"].max()
            )

        amplitudes = PYAT_STEP, PYAT_MAX_AMPLITUDE, PYAT_STEP
        return dacli.track(
            track_with_pyat,
            until=PYAT_TURNS,
            angles=PYAT_ANGLE_COUNT,
            amplitudes=amplitudes,
            budget=budget,
            quiet=True,
        )

    full = run_dacli(1).survival
    reference, full_cost = compute_borders(full, PYAT_TURNS), full["turns"].sum()

    def make_row(method, cost, da):
        errors = da - reference.to_numpy()
        return (
            method,
            f"{cost / full_cost:.1%}",
            np.abs(errors).mean(),
            errors.mean(),
            da.min() - reference.min(),
        )

    edges = np.radians(reference.index.get_level_values("angle")[[0, -1]])
    for first_step in (8, 2):
        # It halves the step down to first_step / npoints, and so ends on the grid of the full scan.
        npoints, steps = [first_step / PYAT_STEP, PYAT_ANGLE_COUNT], [1e-3 * first_step] * 2
        options = {"nturns": PYAT_TURNS, "bounds": np.array([(0, 1), edges]), "grid_mode": GridMode.RECURSIVE}
        border, survivors, tested = ring.get_acceptance(["x", "y"], npoints, steps, **options)
        lost = np.array([point for point in tested.T if not (point == survivors.T).all(axis=1).any()]).T
        cost = survivors.shape[1] * PYAT_TURNS + track_coordinates(*lost, PYAT_TURNS).sum()
        yield make_row(f"`get_acceptance`, first step {first_step} mm", cost, 1e3 * np.hypot(*border))
        result = run_dacli(cost / full_cost)
        yield make_row(
            "`dacli.track` with that budget", result.metrics["particle_turns"], result.angles["da"].to_numpy()
        )
    result = run_dacli(None)
    yield make_row(
        "`dacli.track` by default", result.metrics["particle_turns"], result.angles["da"].to_numpy()
    )


if __name__ == "__main__":
    header = [
        "Method",
        "Share of the full scan",
        "Error of a ray, mm",
        "Bias, mm",
        "Error of the minimum, mm",
    ]
    print_table("ThomX in pyAT", header, measure_pyat_cases())
