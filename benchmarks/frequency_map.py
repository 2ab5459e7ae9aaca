"""The frequency map against a plain Xsuite script with nafflib, on the HL-LHC with errors.

python -m benchmarks.frequency_map
"""

import os

import nafflib
import numpy as np
import xtrack as xt

import dacli
from benchmarks.harness import get_reference_directory, print_table

ANGLES, AMPLITUDES = np.array([22.5, 45, 67.5]), (0.01, 9.01, 3)
EMITTANCE = 2.5e-6


def get_cpu_seconds():
    """Include the workers that have ended."""
    return sum(os.times()[:4])


def run_plain_script(file, amplitude, angle, delta, window):
    """Return the (windows, particles, planes) tunes, and those of the twiss."""
    line = xt.load(file)
    twiss, emittances = line.twiss(), {"nemitt_x": EMITTANCE, "nemitt_y": EMITTANCE}
    start = amplitude * np.exp(1j * np.radians(angle))
    particles = line.build_particles(x_norm=start.real, y_norm=start.imag, delta=delta, **emittances)
    line.optimize_for_tracking(verbose=False)
    line.track(particles, num_turns=2 * window, turn_by_turn_monitor=True)
    monitor, orbit = line.record_last_track, twiss.particle_on_co
    offsets = [
        getattr(monitor, name) - getattr(orbit, name) for name in ("x", "px", "y", "py", "zeta", "pzeta")
    ]
    x, px, y, py, _, _ = np.tensordot(np.linalg.inv(twiss.W_matrix[0]), offsets, 1)
    tunes = np.full((2, len(start), 2), np.nan)
    for index in np.flatnonzero(monitor.state[:, -1] > 0):
        for half, turns in enumerate((slice(window), slice(window, None))):
            tunes[half, index] = [
                nafflib.tune(u[index, turns], pu[index, turns]) % 1 for u, pu in ((x, px), (y, py))
            ]
    return tunes, np.array([twiss.qx, twiss.qy]) % 1


def compare_tunes(file, delta, window):
    scan = {"until": 200, "angles": len(ANGLES), "amplitudes": AMPLITUDES, "emittance": EMITTANCE}
    start = get_cpu_seconds()
    result = dacli.track(
        file, **scan, delta=delta, frequency_map=True, frequency_window=window, jobs=1, quiet=True
    )
    seconds, table, window = (
        get_cpu_seconds() - start,
        result.survival,
        result.metrics["frequency_map"]["window"],
    )
    start = get_cpu_seconds()
    expected, twiss_tunes = run_plain_script(file, *table[["amplitude", "angle"]].to_numpy().T, delta, window)
    script_seconds, tunes = get_cpu_seconds() - start, table[["tune_x", "tune_y"]].to_numpy()
    diffusion = np.log10(np.hypot(*(expected[1] - expected[0]).T))
    errors = abs(tunes - expected[0]).max(axis=1)[diffusion < -5]
    twiss_error = abs(tunes - twiss_tunes)[table["amplitude"] == AMPLITUDES[0]].max()
    differences = (f"{value:.1e}" for value in (np.median(errors), errors.max(), twiss_error))
    return (
        delta,
        window,
        f"{len(errors)} of {len(table)}",
        *differences,
        f"{script_seconds:.0f}",
        f"{seconds:.0f}",
    )


if __name__ == "__main__":
    line_file = get_reference_directory() / "lattices/hllhc_errors.json.gz"
    headings = (
        "delta",
        "window",
        "regular",
        "median from nafflib",
        "max",
        "from twiss at 0.01 σ",
        "script, CPU s",
        "dacli, CPU s",
    )
    print_table(
        "Tunes of regular particles",
        headings,
        (compare_tunes(line_file, *case) for case in ((None, 1000), (2.7e-4, None))),
    )
