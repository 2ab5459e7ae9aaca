"""One lattice at default settings against its full scan: python -m benchmarks.single_lattices [NAME...]

`track` runs a cheap scan in full, so `plan` is also replayed on each: it has only the survival model's rule.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.resources import files

import numpy as np

import dacli
from benchmarks import lattices
from benchmarks.harness import get_reference_directory, print_table
from dacli.aperture.planning.rounds import replay_plan
from dacli.aperture.planning.settings import PlanSettings


def load_reference(name: str, **options) -> dict:
    return {"lattice": get_reference_directory() / "lattices" / name, "emittance": 2.5e-6, **options}


def load_sls() -> dict:
    import xtrack as xt

    line = xt.load(get_reference_directory() / "lattices/sls.madx").ring
    line.particle_ref = xt.Particles(energy0=2.7e9, mass0=xt.ELECTRON_MASS_EV)
    line.slice_thick_elements([xt.Strategy(xt.Teapot(4))])
    return {"lattice": line, "emittance": (2.6e-5, 2.6e-7)}


def build_thin_ring(name: str, seed: int) -> dict:
    lattice = lattices.LATTICES[name]
    return {
        "lattice": lattices.build_line(lattice, seed),
        "emittance": lattices.EMITTANCE,
        "delta": lattice.delta,
    }


def load_pyat_ring(file: str) -> dict:
    """Return a tracking function in which 1 σ is 1 mm."""
    import at

    ring = at.load_lattice(files("machine_data") / file).disable_6d(copy=True)

    def track_with_pyat(particles):
        start, turns = np.zeros((6, len(particles)), order="F"), int(particles["turn_max"].iloc[0])
        start[0], start[2] = 1e-3 * particles["x_norm"], 1e-3 * particles["y_norm"]
        losses = ring.track(start, nturns=turns, refpts=None, losses=True)[2]["loss_map"]
        return np.where(losses.islost, losses.turn, turns)

    return {"lattice": track_with_pyat}


@dataclass(frozen=True)
class Case:
    load_options: Callable[[], dict]
    until: int
    angles: int
    amplitudes: str


_load_clic = partial(load_reference, "clic_damping_ring.json.gz", emittance=(5e-7, 5e-9), delta=0.005)
_load_sps = partial(load_reference, "sps.json.gz")
CASES = {
    "CLIC": Case(_load_clic, 100, 3, "40:280:20"),
    "SLS": Case(load_sls, 1000, 5, "5:150:5"),
    "SPS": Case(_load_sps, 10_000, 5, "1:20:0.25"),
    "ThomX": Case(partial(load_pyat_ring, "thomx.m"), 1000, 3, "1:40:1"),
    "HL-LHC, errors": Case(partial(load_reference, "hllhc_errors.json.gz"), 2000, 5, "6:20:0.25"),
    "RF ring 1": Case(partial(build_thin_ring, "synchrotron", 1), 30, 5, "2:40:1"),
    "RF ring 2": Case(partial(build_thin_ring, "synchrotron", 2), 5000, 7, "4:28:0.2"),
    "RF ring 3": Case(partial(build_thin_ring, "synchrotron", 3), 50_000, 11, "2:24:0.1"),
    "octupole ring 1": Case(partial(build_thin_ring, "octupoles", 1), 50_000, 11, "2:26:0.1"),
    "octupole ring 2": Case(partial(build_thin_ring, "octupoles", 2), 1000, 3, "2:30:0.5"),
    "blind CLIC": Case(_load_clic, 300, 5, "20:260:20"),
    "blind SLS": Case(load_sls, 5000, 7, "4:140:4"),
    "blind SPS": Case(partial(_load_sps, delta=1e-3), 50_000, 3, "2:20:0.5"),
    "blind ThomX": Case(partial(load_pyat_ring, "thomx.m"), 2048, 7, "0.5:40:0.5"),
    "blind ESRF-EBS cell": Case(partial(load_pyat_ring, "hmba.mat"), 3200, 5, "0.5:20:0.5"),
    "blind HL-LHC, beam-beam": Case(
        partial(load_reference, "hllhc_beam_beam.json.gz"), 10_000, 5, "2:20:0.5"
    ),
    "blind RF ring 4": Case(partial(build_thin_ring, "synchrotron", 24), 20_000, 5, "2:24:0.05"),
    "blind RF ring 5": Case(partial(build_thin_ring, "synchrotron", 25), 200, 11, "2:40:0.5"),
    "blind octupole ring 3": Case(partial(build_thin_ring, "octupoles", 23), 50_000, 7, "2:26:0.1"),
    "blind octupole ring 4": Case(partial(build_thin_ring, "octupoles", 24), 10_000, 29, "2:28:0.2"),
}


def score_result(result: dacli.RunResult, truth: dacli.RunResult, cost: float) -> list[str]:
    """Return the cost, the errors of the mean and the minimum, and how many of their intervals hold."""
    errors, held_count = [], 0
    for key in ("mean", "minimum_over_angles"):
        estimate, expected = result.metrics[key], truth.metrics[key]["da"]
        errors.append(f"{estimate['da'] / expected - 1:+.2%}")
        lower = np.fmin(estimate["lower"] or np.nan, estimate["da"])
        upper = np.fmax(estimate["upper"] or np.nan, estimate["da"])
        held_count += lower - 1e-9 <= expected <= upper + 1e-9
    return [f"{cost / truth.metrics['particle_turns']:.0%}", *errors, f"{held_count} of 2"]


def iter_rows(names: list[str]) -> Iterator[list[object]]:
    for name in names:
        case = CASES[name]
        scan = {"until": case.until, "angles": case.angles, "amplitudes": case.amplitudes}
        track = partial(dacli.track, **case.load_options(), **scan, quiet=True)
        truth, tracked = track(budget=1), track()
        *_, (study, _) = replay_plan(dacli.read_study(truth.survival), case.until, PlanSettings())
        yield [
            name,
            f"{case.until:,}",
            truth.metrics["minimum_over_angles"]["da"],
            *score_result(tracked, truth, tracked.metrics["particle_turns"]),
            *score_result(dacli.plan(study, until=case.until), truth, study.rays.cost),
        ]


if __name__ == "__main__":
    scores = ["mean", "minimum", "held"]
    header = ["Lattice", "Turns", "True minimum", "`track`: cost", *scores, "`plan`: cost", *scores]
    print_table("One lattice at default settings", header, iter_rows(sys.argv[1:] or list(CASES)))
