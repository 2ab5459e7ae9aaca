"""Detected faults and false flags in simulated orbit archives: python -m benchmarks.orbits [FIRST COUNT]

Random states under 1000 guided the design.
"""

import sys
import time

import numpy as np
import pandas as pd

from benchmarks import ground_motion_orbits, light_source_orbits, simulated_orbits
from benchmarks.harness import print_table
from dacli.bpm.orbit.archive import Archive
from dacli.bpm.orbit.diagnosis import diagnose_archive

FAULTS = ("step", "drift", "wander")


def generate_archives(random_state):
    """Yield the group, the readings and the faults of an archive of each ring."""
    for ring, monitor_count in light_source_orbits.LATTICES.items():
        group = "Few moving magnets, " + ("12 BPMs" if monitor_count == 12 else "98 or 122 BPMs")
        yield group, *light_source_orbits.simulate_archive(ring, random_state)
    for ring in ground_motion_orbits.RINGS:
        readings, faults, has_feedback = ground_motion_orbits.simulate_archive(ring, random_state)
        yield "Ground motion" + ", with feedback" * has_feedback, readings, faults


def find_flagged_channels(readings):
    names = [f"BPM{number}" for number in range(len(readings))]
    return diagnose_archive(Archive(names, readings, pd.Index(np.arange(readings.shape[1])))).faulty


def measure_cpu_time(monitor_count):
    archive = simulated_orbits.simulate_archive(2000, monitor_count, 1000).archive
    start = time.process_time()
    diagnose_archive(archive)
    return time.process_time() - start


def main(first_state=1000, state_count=40):
    channels = pd.DataFrame(
        (group, str(fault), is_flagged)
        for random_state in range(first_state, first_state + state_count)
        for group, readings, faults in generate_archives(random_state)
        for fault, is_flagged in zip(faults, find_flagged_channels(readings), strict=True)
    )
    cells = channels.groupby([0, 1])[2].agg(lambda flags: f"{flags.sum()} of {len(flags):,}").unstack()
    columns = [*FAULTS, "healthy"]
    print_table("Flagged channels", ["Archives", *columns], cells[columns].reset_index().to_numpy().tolist())
    rows = [[count, f"{measure_cpu_time(count):.2f}"] for count in (500, 5000)]
    print_table("1,000 samples", ["Monitors", "CPU time [s]"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
