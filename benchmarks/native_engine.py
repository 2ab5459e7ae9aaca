"""The native engine against Xsuite, on real lines.

python -m benchmarks.native_engine [speed] [aperture] [memory]
"""

import gzip
import json
import sys
import tempfile
import time
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xtrack as xt

from benchmarks.harness import DACLI, get_reference_directory, measure_process, print_table
from dacli.aperture.definitions import make_even_angles
from dacli.readers.lines import read_lines
from dacli.tracking.engines import load_optimized_machine, prepare_line, track_one_turn
from dacli.tracking.loading import LineSource
from dacli.tracking.machines import load_machine
from dacli.tracking.native.cpu import track_particles
from dacli.tracking.settings import LineSettings

EMITTANCE, DELTA = 2.5e-6, 2.7e-4
SEED_COUNT = 60


@dataclass(frozen=True)
class Case:
    last_amplitude: float
    """In σ, inside the aperture, so that both codes track every particle to the end."""
    emittance: float | tuple[float, float] = EMITTANCE


CASES = {
    "hllhc_errors": Case(10),
    "sps": Case(3),
    "hllhc_beam_beam": Case(6),
    "clic_damping_ring": Case(20, (5e-7, 5e-9)),
    "sls": Case(10, (2.6e-5, 2.6e-7)),
}


def load_packed_line(name: str) -> bytes:
    """Return the line's gzipped JSON. The CLIC ring's radiation is disabled, and the SLS is sliced."""
    directory = get_reference_directory() / "lattices"
    if name == "sls":
        line = xt.load(directory / "sls.madx").ring
        line.particle_ref = xt.Particles(energy0=2.7e9, mass0=xt.ELECTRON_MASS_EV)
        line.slice_thick_elements([xt.Strategy(xt.Teapot(4))])
    elif name == "clic_damping_ring":
        line = xt.load(directory / f"{name}.json.gz")
        line.configure_radiation(model=None)
    else:
        return (directory / f"{name}.json.gz").read_bytes()
    return read_lines(line)[0].packed_text


def make_source(name: str, angles, amplitudes) -> LineSource:
    beam = LineSettings(emittance=CASES[name].emittance, delta=DELTA, engine="native")
    return LineSource(load_packed_line(name), None, beam, angles, amplitudes)


def track_with_xsuite(machine, indices, turn_max):
    return machine.track_particles(indices, np.full(len(indices), turn_max), indices)[0]


def measure_microseconds(track, particle_count: int, turn_count: int) -> float:
    """Return the CPU time per particle-turn. `track` returns the turns that its particles complete."""
    start = time.process_time()
    turns = track(particle_count, turn_count)
    return 1e6 * (time.process_time() - start) / turns.sum()


def measure_speed(name: str) -> tuple[object, ...]:
    source = make_source(name, make_even_angles(4), np.linspace(0.1, 1, 32) * CASES[name].last_amplitude)
    _, native = prepare_line(source, {})
    expected = track_one_turn(load_machine(source, {}).line, native.start)
    difference = np.nanmax(abs(track_particles(native.program, native.start, 1)[1] - expected), axis=0)
    relative = difference / np.nanmax(abs(np.concatenate([expected, native.start])), axis=0)
    optimized = load_optimized_machine(source, {})

    def track_xsuite(particle_count, turn_count):
        return track_with_xsuite(optimized, np.arange(0, 128, 128 // particle_count), turn_count)

    def track_native(particle_count, turn_count):
        return track_particles(native.program, native.start[:: 128 // particle_count], turn_count)[0]

    runs = (
        (track_xsuite, 128, 30),
        (track_xsuite, 16, 240),
        (track_native, 128, 300),
        (track_native, 16, 2400),
    )
    # Interleaved, so that a change in the machine's load affects all alike.
    *xsuite, native_128, native_16 = np.median(
        [[measure_microseconds(*run) for run in runs] for _ in range(7)], axis=0
    )
    errors = f"{relative[:4].max():.0e}", f"{difference[4]:.0e}"
    return name, min(xsuite), native_128, min(xsuite) / native_128, min(xsuite) / native_16, *errors


def compare_speed() -> None:
    header = ["Line", "Xsuite, µs", "Native, µs", "Times as fast", "With 16 particles"]
    header += ["Transverse difference", "ζ difference, m"]
    print_table("CPU time per particle-turn", header, map(measure_speed, CASES))


def compare_aperture() -> None:
    """Compare each ray's DA at 1,000 turns, and Xsuite's change after a 10⁻¹² change in the start."""
    angles, amplitudes = make_even_angles(11), np.linspace(10, 20, 101)
    source = make_source("hllhc_errors", angles, amplitudes)
    _, native = prepare_line(source, {})
    scanned = load_machine(source, {})
    perturbed = copy(scanned)
    perturbed.particles = scanned.particles.copy()
    perturbed.particles.x *= 1 + 1e-12
    perturbed.particles.y *= 1 + 1e-12
    indices = np.arange(len(native.start))

    def compute_borders(turns):
        is_inside = np.minimum.accumulate(turns.reshape(len(angles), -1), axis=1) == 1000
        assert is_inside[:, 0].all()
        return amplitudes[is_inside.sum(axis=1) - 1]

    reference = track_with_xsuite(scanned, indices, 1000)
    candidates = {
        "Xsuite, perturbed": track_with_xsuite(perturbed, indices, 1000),
        "Native": track_particles(native.program, native.start, 1000)[0],
    }
    rows = []
    for name, turns in candidates.items():
        errors = compute_borders(turns) - compute_borders(reference)
        is_survival_different = (turns < 1000) != (reference < 1000)
        rows.append(
            (
                name,
                abs(errors).mean(),
                abs(errors).max(),
                (turns != reference).sum(),
                is_survival_different.sum(),
            )
        )
    losses = f"{(reference < 1000).sum()} of {len(indices)} particles lost"
    title = f"Against Xsuite, with a DA of {compute_borders(reference).mean():.2f} σ and {losses}"
    print_table(title, ["Run", "Mean of a ray, σ", "Worst ray, σ", "Other loss turn", "Other fate"], rows)


def write_seeds(directory: Path) -> None:
    """Write `hllhc_errors` with each field error above the octupole scaled by a random 25%."""
    text = gzip.decompress(load_packed_line("hllhc_errors"))
    for seed in range(1, SEED_COUNT + 1):
        content, generator = json.loads(text), np.random.default_rng(seed)
        for element in content["elements"].values():
            for name in {"knl", "ksl"} & element.keys():
                errors = element[name][4:]
                element[name][4:] = (errors * generator.normal(1, 0.25, len(errors))).tolist()
        (directory / f"seed_{seed}.json").write_text(json.dumps(content))


def measure_memory() -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_seeds(Path(directory))
        flags = "--until=10", "--angles=5", "--amplitudes=2:20:0.5", f"--emittance={EMITTANCE}", "--budget=1"
        command = [*DACLI, "track", directory, *flags]
        costs = (
            (engine, measure_process([*command, f"--engine={engine}"], 1)) for engine in ("native", "xsuite")
        )
        rows = ((engine, cost.seconds, round(cost.megabytes)) for engine, cost in costs)
        print_table(f"{SEED_COUNT} seeds of `hllhc_errors`", ["Engine", "s", "Largest process, MB"], rows)


if __name__ == "__main__":
    xt.settings.print_mode = "suppress"
    benchmarks = {
        "speed": compare_speed,
        "aperture": compare_aperture,
        "memory": measure_memory,
    }
    for benchmark_name in sys.argv[1:] or benchmarks:
        benchmarks[benchmark_name]()
