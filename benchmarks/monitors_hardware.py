"""Hardware faults in tracked light sources: python -m benchmarks.monitors_hardware"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from importlib.resources import files

import numpy as np

from benchmarks.harness import get_reference_directory, print_table
from dacli.arrays import Floats
from dacli.bpm.diagnosis import diagnose_planes
from dacli.bpm.faults import Fault
from dacli.bpm.kick import PLANES, Kick
from dacli.bpm.optics import Optics
from dacli.readers.bpm.twiss import read_optics

NOISE_LEVELS = (1e-3, 2e-3, 5e-3, 1e-2)
"""In mm."""
BUTTON_RADIUS = 10.0
"""In mm: a reading at 1.7 mm falls 3% short."""
KICK_AMPLITUDES = (1.5, 0.8)
"""In mm, at a monitor of median beta."""
FIRST_STATE = 9000


@dataclass(frozen=True)
class Ring:
    optics: Optics
    beam: Floats
    """(2, monitors, turns), in mm."""


def load_ebs() -> Ring:
    directory = get_reference_directory() / "bpm" / "ebs"
    with np.load(directory / "kick.npz") as kick:
        return Ring(read_optics(directory / "twiss.csv"), np.array([kick["x"], kick["y"]], float))


def track_ring(lattice: str, turns: int = 512, particles: int = 60) -> Ring:
    """Track a bunch in one of pyAT's lattices, whose quadrupoles have errors in strength and roll."""
    import at

    ring = at.load_lattice(str(files("machine_data") / lattice)).disable_6d(copy=True).deepcopy()
    monitors = ring.get_uint32_index(lambda element: element.FamName.upper().startswith("BPM"))
    _, _, model = ring.get_optics(refpts=monitors)
    names = [f"BPM{number}" for number in range(len(monitors))]
    phases, betas = (
        dict(zip(PLANES, values.T, strict=True)) for values in (model.mu / (2 * np.pi), model.beta)
    )

    rng = np.random.default_rng(FIRST_STATE)
    ring = at.Lattice([element.deepcopy() for element in ring], energy=ring.energy, periodicity=1)
    for quadrupole in ring.select(at.Quadrupole):
        quadrupole.PolynomB[1] *= rng.normal(1, 1e-3)
        at.tilt_elem(quadrupole, rng.normal(0, 1e-4))
    start = ring.get_optics()[0].beta
    sizes = np.sqrt(np.array([4e-9, 4e-11])[:, None] * np.column_stack([start, 1 / start])).ravel()
    bunch = rng.normal(0, [*sizes, 1e-3, 0], (particles, 6)).T.copy(order="F")
    bunch[[0, 2]] += (
        np.array(KICK_AMPLITUDES)[:, None] * 1e-3 * np.sqrt(start / np.median(model.beta, axis=0))[:, None]
    )
    coordinates = ring.track(bunch, nturns=turns, refpts=monitors)[0]
    return Ring(Optics(names, model.s_pos, phases, betas), 1e3 * np.nanmean(coordinates[[0, 2]], axis=1))


def simulate_readings(
    ring: Ring, noise: float, fault_count: int, rng: np.random.Generator
) -> tuple[Floats, dict]:
    """Return readings with `fault_count` faults per kind, and by channel the label, fault and partner."""
    _, monitors, turns = ring.beam.shape
    free_rows = list(rng.permutation(monitors))
    truth: dict[tuple[int, int], tuple[str, Fault, str | None]] = {}
    gains, rolls = rng.normal(1, 0.02, (2, monitors)), rng.normal(0, 0.01, monitors)
    pairs, pickup = [], np.zeros(ring.beam.shape)
    for _ in range(fault_count):
        first = next(row for row in free_rows if row + 1 in free_rows)
        free_rows = [row for row in free_rows if row not in (first, first + 1)]
        pairs += [
            ("swapped neighbours", first, first + 1),
            ("swapped, anywhere", free_rows.pop(), free_rows.pop()),
        ]
    for _ in range(fault_count):
        channel = rng.integers(2), free_rows.pop()
        gains[channel] *= rng.choice([0.85, 1.15])
        truth[channel] = "gain off by 15%", Fault.GAIN, None
        rolls[row := free_rows.pop()] += np.radians(rng.choice([-4, 4]))
        truth[0, row] = truth[1, row] = "roll of 4°", Fault.ROLLED, None
        channel = rng.integers(2), free_rows.pop()
        pickup[channel] = (
            5 * noise * np.cos(2 * np.pi * (rng.uniform(0.01, 0.49) * np.arange(turns) + rng.random()))
        )
        truth[channel] = "own line of 5 times the noise", Fault.SPURIOUS_LINE, None

    position = ring.beam + rng.normal(0, 0.1, (2, monitors, 1))
    rotated = (position[0] + 1j * position[1]) * np.exp(-1j * rolls)[:, None]
    rotated /= 1 + np.abs(rotated / BUTTON_RADIUS) ** 2
    readings = (
        gains[..., None] * np.array([rotated.real, rotated.imag])
        + pickup
        + rng.normal(0, noise, pickup.shape)
    )
    for kind, *pair in pairs:
        readings[:, pair] = readings[:, pair[::-1]]
        for row, partner in (pair, pair[::-1]):
            truth[0, row] = truth[1, row] = kind, Fault.SWAPPED, ring.optics.names[partner]
    return readings, truth


def count_detections(ring: Ring, kick_count: int) -> list[tuple]:
    counts: Counter[tuple[str, str]] = Counter()
    for state in range(kick_count):
        for fault_count in (0, max(ring.beam.shape[1] // 100, 1)):
            rng = np.random.default_rng([FIRST_STATE + state, fault_count])
            readings, truth = simulate_readings(
                ring, NOISE_LEVELS[state % len(NOISE_LEVELS)], fault_count, rng
            )
            planes = [
                Kick(ring.optics.names, values, plane) for values, plane in zip(readings, PLANES, strict=True)
            ]
            healthy = "healthy, beside faults" if fault_count else "healthy", None, None
            for axis, diagnosis in enumerate(diagnose_planes(planes, ring.optics)):
                for row, finding in enumerate(diagnosis.findings):
                    kind, expected, partner = truth.get((axis, row), healthy)
                    counts[kind, "all"] += 1
                    if finding:
                        counts[kind, "flagged"] += 1
                        source = finding.repair.monitor if finding.repair else None
                        counts[kind, "named"] += (finding.fault, source) == (expected, partner)
    kinds = sorted({kind for kind, _ in counts})
    return [(kind, *(counts[kind, key] for key in ("all", "flagged", "named"))) for kind in kinds]


if __name__ == "__main__":
    rings = {
        "ESRF-EBS": load_ebs,
        "Australian Synchrotron": partial(track_ring, "australian_synchrotron.m"),
        "SOLEIL, which played no part in the design": partial(track_ring, "soleil.m"),
    }
    for title, load_ring in rings.items():
        print_table(
            title,
            ["channels", "count", "flagged", "with the right reason"],
            count_detections(load_ring(), kick_count=100),
        )
