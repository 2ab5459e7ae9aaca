"""The full scan as a plain Xsuite script, without dacli."""

import numpy as np
import pandas as pd
import xtrack as xt


def track_full_scan(file, turns, angles, amplitudes, emittance, delta):
    line = xt.load(str(file))
    has_rf = "Cavity" in line.get_table().element_type
    angle, amplitude = (axis.ravel() for axis in np.meshgrid(angles, amplitudes, indexing="ij"))
    particles = line.build_particles(
        x_norm=amplitude * np.cos(np.radians(angle)),
        y_norm=amplitude * np.sin(np.radians(angle)),
        delta=delta,
        nemitt_x=emittance,
        nemitt_y=emittance,
        method="6d" if has_rf else "4d",
    )
    line.track(particles, num_turns=turns)
    particles.sort(interleave_lost_particles=True)
    return pd.DataFrame({"angle": angle, "amplitude": amplitude, "turns": particles.at_turn})


def track_offsets(line, table, delta, turns):
    """Return the turns of a table's particles, whose amplitudes are in mm from the 4D orbit at `delta`."""
    amplitude, angle = table["amplitude"].to_numpy(), np.radians(table["angle"].to_numpy())
    particles = line.build_particles(
        mode="shift",
        particle_on_co=line.twiss(method="4d", delta0=delta).particle_on_co,
        x=1e-3 * amplitude * np.cos(angle),
        y=1e-3 * amplitude * np.sin(angle),
    )
    line.track(particles, num_turns=turns)
    particles.sort(interleave_lost_particles=True)
    return np.array(particles.at_turn)
