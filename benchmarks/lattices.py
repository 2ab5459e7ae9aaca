"""Synthetic Xsuite lines: thin-lens FODO rings with random field errors.

`python -m benchmarks.lattices` regenerates the example data `lattice`.
"""

import math
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np

EMITTANCE = 2.5e-6
"""Normalised, in metres."""
_MOMENTUM = 100e9
_CELL_LENGTH = 40.0
_REFERENCE_RADIUS = 0.05


@dataclass(frozen=True)
class Lattice:
    cell_count: int
    tunes: tuple[float, float]
    errors: tuple[float, ...]
    """Standard deviation of a dipole's normal and skew errors from the sextupole up, in units of
    10⁻⁴ at the reference radius."""
    chromaticity: float
    octupoles: float = 0.0
    """Integrated strength in m⁻³, one in each cell."""
    voltage: float = 0.0
    delta: float = 0.0
    """The momentum offset at which the ring is scanned."""


LATTICES = {
    "synchrotron": Lattice(8, (2.28, 2.31), (4, 15, 25, 25, 25), chromaticity=5.0, voltage=2e6, delta=3e-4),
    "octupoles": Lattice(10, (2.62, 2.58), (12, 4, 4), chromaticity=1.0, octupoles=25.0),
}


def build_line(lattice: Lattice, seed: int):
    """Return the line of one seed. Its knobs are `qx`, `qy`, `ksf`, `ksd`, `koct` and `vrf`."""
    import xtrack as xt

    env = xt.Environment()
    strength = 4 * math.sin(math.pi * lattice.tunes[0] / lattice.cell_count) / _CELL_LENGTH
    knobs = {"kqf": strength, "kqd": -strength, "ksf": 0.0, "ksd": 0.0}
    env.vars.update(knobs | {"koct": lattice.octupoles, "vrf": lattice.voltage})
    angle, gap = math.pi / lattice.cell_count, _CELL_LENGTH / 4
    env.new("gap", xt.Drift, length=gap)
    env.new("qf", xt.Multipole, knl=[0, "kqf", "ksf", "koct"])
    env.new("qd", xt.Multipole, knl=[0, "kqd", "ksd"])

    generator = np.random.default_rng(seed)
    orders = np.arange(2, 2 + len(lattice.errors))
    unit = 1e-4 * angle * np.array([math.factorial(order) for order in orders]) / _REFERENCE_RADIUS**orders
    names = []
    for half_cell in range(2 * lattice.cell_count):
        normal, skew = generator.normal(0, lattice.errors, (2, len(orders))) * unit
        bend = f"bend{half_cell}"
        env.new(bend, xt.Multipole, hxl=angle, length=2 * gap, knl=[angle, 0, *normal], ksl=[0, 0, *skew])
        names += ["qd" if half_cell % 2 else "qf", "gap", bend, "gap"]
    if lattice.voltage:
        frequency = (
            20
            * 299_792_458
            / (lattice.cell_count * _CELL_LENGTH)
            / math.hypot(1, xt.PROTON_MASS_EV / _MOMENTUM)
        )
        names.append(env.new("rf", xt.Cavity, voltage="vrf", frequency=frequency, phase=math.pi))

    line = env.new_line(components=names)
    line.particle_ref = xt.Particles(p0c=_MOMENTUM, mass0=xt.PROTON_MASS_EV)
    qx, qy = lattice.tunes
    for varied, targets in (
        (["kqf", "kqd"], xt.TargetSet(qx=qx, qy=qy, tol=1e-6)),
        (["ksf", "ksd"], xt.TargetSet(dqx=lattice.chromaticity, dqy=lattice.chromaticity, tol=1e-2)),
    ):
        with redirect_stdout(None):  # Matching prints every step.
            line.match(method="4d", vary=xt.VaryList(varied, step=1e-6), targets=targets, verbose=False)
    _add_tune_knobs(line, qx, qy)
    return line


def _add_tune_knobs(line, qx: float, qy: float) -> None:
    """Add knobs linear in the quadrupoles, from the tune shift β·Δk / 4π of each."""
    twiss = line.twiss(method="4d")
    families = [twiss.rows[f"{name}.*"] for name in ("qf", "qd")]
    response = np.array([[rows.betx.sum() for rows in families], [-rows.bety.sum() for rows in families]])
    line.vars.update(qx=qx, qy=qy)
    for knob, (qx_response, qy_response) in zip(
        ("kqf", "kqd"), np.linalg.inv(response / (4 * math.pi)), strict=True
    ):
        line[knob] = f"{line[knob]} + {qx_response} * (qx - {qx}) + {qy_response} * (qy - {qy})"


def write_seeds(lattice: Lattice, seeds: range, directory: Path, suffix: str = ".json") -> list[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    files = [directory / f"seed_{number}{suffix}" for number in range(1, len(seeds) + 1)]
    for seed, file in zip(seeds, files, strict=True):
        build_line(lattice, seed).to_json(file, indent=None)
    return files


if __name__ == "__main__":
    example_directory = Path(__file__).parent.parent / "dacli/examples/data/lattice"
    write_seeds(LATTICES["synchrotron"], range(101, 104), example_directory, ".json.gz")
