"""Seeds, matching and slicing on real lines: their cost, and their difference from plain Xsuite scripts.

python -m benchmarks.preparation [agreement] [geometry] [scaling] [tracking]
"""

import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xtrack as xt

import dacli
from benchmarks.harness import DACLI, get_reference_directory, print_table
from benchmarks.plain_xsuite import track_offsets
from dacli.config.raw import RawConfig
from dacli.examples import data_path
from dacli.tasks.tracking.track import load_lattice
from dacli.tracking.engines import prepare_line
from dacli.tracking.machines import silence_xsuite
from dacli.tracking.magnets import draw_coefficients
from dacli.tracking.settings import FamilyErrors

SCAN = {"until": 100_000, "angles": 5, "amplitudes": (2, 20, 0.1), "emittance": 2.5e-6}
# The polarity of the LHC's arc cells alternates with the cell, the side and the interaction point.
_CELLS = (
    r"\.(\d[02468](r[1357]|l[2468])|\d[13579](l[1357]|r[2468]))\.b1",
    r"\.(\d[13579](r[1357]|l[2468])|\d[02468](l[1357]|r[2468]))\.b1",
)
HLLHC_ERRORS = {
    "elements": r"mb\..*",
    "radius": 0.017,
    "normal": {3: {"mean": 0.1, "std": 1.5}, 5: {"std": 0.4}},
    "skew": {3: {"std": 0.4}},
    "truncate": 3,
}
HLLHC_TARGETS = {"qx": 62.315, "qy": 60.322, "dqx": 3.0, "dqy": 3.0}
HLLHC_VARY = [
    {"elements": name + cells, "order": order} for name, order in (("mqt", 2), ("ms", 3)) for cells in _CELLS
]
HLLHC = {"errors": [HLLHC_ERRORS], "match": HLLHC_TARGETS | {"vary": HLLHC_VARY}}
OPTICS = ("qx", "qy", "dqx", "dqy")


def prepare_seeds(file, **keys):
    """Return each seed's setup, with its CPU time. The first includes loading the line."""
    config = RawConfig({"task": "track", "data": {"path": str(file)}} | SCAN | keys).validate()
    results = []
    for source in load_lattice(config, {}, 1).sources.values():
        start = time.process_time()
        results.append((prepare_line(source, {})[0], time.process_time() - start))
    return results


def run_hllhc_script(file, seed):
    line = xt.load(file)
    names = [name for name in line.element_names if re.fullmatch(r"mb\..*\.\.\d", name)]
    draws = draw_coefficients(FamilyErrors(**HLLHC_ERRORS), len(names) // 2, (0, seed, 0))
    for name, (normal, skew) in zip(names, draws.repeat(2, axis=0), strict=True):
        element = line.get(name)
        scale = np.array([1e-4 * element.knl[0] * math.factorial(n) / 0.017**n for n in range(5)])
        element.knl[:5] += normal * scale
        element.ksl[:5] += skew * scale
    for number, family in enumerate(HLLHC_VARY):
        line[f"k{number}"] = 0
        names = [name for name in line.element_names if re.fullmatch(family["elements"] + r"(\.\.\d)?", name)]
        names = [name for name in names if isinstance(line.get(name), xt.Multipole)]
        line.extend_knl_ksl(family["order"] - 1, names)
        for name in names:
            line.ref[name].knl[family["order"] - 1] += line.ref[f"k{number}"] * (0.5 if ".." in name else 1)
    targets = [
        xt.Target(name, value, tol=1e-3 if "d" in name else 1e-6) for name, value in HLLHC_TARGETS.items()
    ]
    line.match(xt.VaryList(["k0", "k1", "k2", "k3"], step=1e-6), targets)
    return line.twiss(), [line[f"k{number}"] for number in range(4)]


def compare_optics(setup, twiss):
    differences = [abs(setup.optics[name] - twiss[name]) for name in OPTICS]
    return max(differences[:2]), max(differences[2:])


def compare_with_scripts(directory):
    file = directory / "hllhc_errors.json.gz"
    (_, first_seconds), (setup, seconds) = prepare_seeds(file, **HLLHC, seeds=2)
    with silence_xsuite():
        start, (twiss, knobs) = time.process_time(), run_hllhc_script(file, seed=2)
    script_seconds = time.process_time() - start
    knob_error = abs(np.divide(list(setup.matched_knobs.values()), knobs) - 1).max()
    cost = f"{first_seconds:.1f}, then {seconds:.1f}; the script {script_seconds:.1f}"
    yield (
        f"HL-LHC, errors and matching (knobs within {knob_error:.0e})",
        *compare_optics(setup, twiss),
        setup.engine,
        cost,
    )

    file = directory / "sps.json.gz"
    with silence_xsuite(), tempfile.TemporaryDirectory() as scratch:
        line = xt.load(file)
        names = [name for name in line.element_names if re.fullmatch(r"mb[ab]\.\d+", name)]
        table = pd.DataFrame(
            np.random.default_rng(0).normal(0, 1e-5, (len(names), 2)) * [1, 100], None, ["K1SL", "K2L"]
        )
        for name, (k1sl, k2l) in zip(names, table.to_numpy(), strict=True):
            line.get(name).ksl[1] += k1sl
            line.get(name).knl[2] += k2l
        table.assign(NAME=names).to_csv(table_file := Path(scratch) / "seed_1.csv", index=False)
        twiss = line.twiss()
        config = RawConfig(
            {"task": "track", "data": {"path": str(file)}, "errors": [{"tables": str(table_file)}]} | SCAN
        )
        source = load_lattice(config.validate(), {}, 1).sources[1]
    start, setup = time.process_time(), prepare_line(source, {})[0]
    yield "SPS, an error table", *compare_optics(setup, twiss), setup.engine, time.process_time() - start

    file = directory / "sls.madx"
    for slices in None, 8:
        with silence_xsuite():
            line = xt.load(file)["ring"]
            line.set_particle_ref("electron", energy0=2.7e9)
            if slices:
                line.slice_thick_elements(
                    [xt.Strategy(xt.Teapot(slices)), xt.Strategy(None, element_type=xt.Device)]
                )
            twiss = line.twiss(method="4d")
        [(setup, seconds)] = prepare_seeds(
            file, energy=2.7e9, species="electron", slices=slices, amplitudes=(1, 10, 1), emittance=1e-6
        )
        name = f"SLS from MAD-X, slices: {slices} (tunes {twiss.qx:.4f}, {twiss.qy:.4f})"
        yield name, *compare_optics(setup, twiss), setup.engine, seconds


def compare_momentum_scan(file, turns=50):
    """Yield, for each delta of a half-plane scan in mm, how many particles survive as in a plain script."""
    scan = {"until": turns, "unit": "mm", "angles": "0:180:45", "amplitudes": "1:12:1", "dimensions": 4}
    beam = {"energy": 2.7e9, "species": "electron", "delta": [-0.02, 0, 0.02]}
    survival = dacli.track(file, **scan, **beam, engine="xsuite", jobs=1, quiet=True).survival
    with silence_xsuite():
        line = xt.load(file)["ring"]
        line.set_particle_ref("electron", energy0=2.7e9)
        line.build_tracker()
        line.tracker.track_flags.XS_FLAG_KILL_CAVITY_KICK = True
        for delta, table in survival.groupby("delta"):
            expected = track_offsets(line, table, delta, turns)
            yield delta, len(table), int((expected < turns).sum()), int((table["turns"] == expected).sum())


def measure_scaling():
    """Yield the CPU time of whole commands, with their worker."""
    errors = r"errors=[{elements: 'bend\d+', radius: 0.05, normal: {2: {std: 1}, 3: {std: 2}}}]"
    command = [*DACLI, "track", data_path("lattice") / "seed_1.json.gz", "--jobs", "1", "--no-plots"]
    command += ["--until", "1e4", "--angles", "5", "--amplitudes", "4:28:0.2", "--emittance", "2.5e-6"]
    command += ["--set", errors, "--set", "match={qx: 2.28, qy: 2.31, vary: [kqf, kqd]}"]
    for seed_count in 6, 60:
        start = sum(os.times()[2:4])
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(
                [*command, f"--seeds={seed_count}"], cwd=directory, check=True, capture_output=True
            )
        yield seed_count, sum(os.times()[2:4]) - start


def main(*parts):
    parts = parts or ("agreement", "geometry", "scaling", "tracking")
    if "scaling" in parts:
        print_table("Whole runs of the shipped lattice", ["Seeds", "CPU seconds"], measure_scaling())
    directory = get_reference_directory() / "lattices"
    if "agreement" in parts:
        header = ["Line", "Tunes differ by", "Chromaticities differ by", "Engine", "CPU seconds per seed"]
        print_table("Preparation against plain Xsuite scripts", header, compare_with_scripts(directory))
    if "geometry" in parts:
        header = ["Delta", "Particles", "Lost", "With the script's turns"]
        print_table("The SLS in mm", header, compare_momentum_scan(directory / "sls.madx"))
    if "tracking" in parts:
        result = dacli.track(directory / "hllhc_errors.json.gz", **SCAN, **HLLHC, delta=2.7e-4, quiet=True)
        print(
            f"\nTracking one such seed of the HL-LHC to 1e5 turns: {result.metrics['tracking_seconds']:.0f} s"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
