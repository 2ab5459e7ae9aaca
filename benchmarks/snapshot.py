"""Record the outputs of every shipped spec and command, and compare two recordings.

    python -m benchmarks.snapshot record BEFORE [--match REGEX]
    python -m benchmarks.snapshot compare BEFORE AFTER

A refactoring must leave no difference. Cases on measured data need DACLI_REFERENCE_DATA.
"""

import argparse
import difflib
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from dacli.config.yaml_io import read_spec

STDOUT_FILE = "stdout.txt"
IGNORED_FILES = {"report.html", "journal.jsonl", ".lock"}
VOLATILE_KEYS = {
    "started",
    "seconds",
    "versions",
    "tracking_seconds",
    "fit_seconds",
    "seconds_saved",
    "error",
}
DURATION = re.compile(r"(took|saved) [\d.,]+ \w+")

# {data} is the shipped data, {reference} the measured data, and {runs} the directory of the recording.
COMMANDS = """
aperture-curves: curves {data}/ring-10k.parquet --above 9 --revolution 11245
aperture-predict: predict {data}/ring-partial.csv.gz --above 9
aperture-extrapolate: predict {data}/ring-10k.parquet --revolution 11245 --band 0.8
aperture-law: predict {data}/ring-10k.parquet --set model.kind=scaling-law
aperture-network: predict {data}/ring-partial.csv.gz --set model.kind=modular
aperture-train: train --set model.kind=minimal
aperture-saved: predict {data}/ring-partial.csv.gz --model {runs}/aperture-train
aperture-first-pass: plan --until 1e5 --seeds 3 --angles 5 --amplitudes 2:20:0.5 --job-width 2
aperture-plan: plan
aperture-proof: plan {data}/ring-10k.parquet --until 1e5 --goal proof --above 8 --budget 0.5
aperture-lhc: train --set data.path={reference}/da/lhc_b1
aperture-hllhc: curves {reference}/da/hllhc
aperture-scan: curves {reference}/da/scans/hllhc_tunes.parquet --above 6
aperture-tune-scan: predict {reference}/da/ring_tune_scan.parquet --above 8
aperture-replay: plan {reference}/da/hllhc_errors.parquet --until 1e5 --replay --goal minimum
tracking-default: track --above 5
tracking-xsuite: track --engine xsuite --until 100 --budget 0.3 --goal minimum
bpm-optics: anomalies {data}/kick.sdds --optics {data}/kick-twiss.tfs --labels {data}/kick-labels.csv
bpm-clean: anomalies {data}/kick.sdds --write-clean --turns 10:200
bpm-features: anomalies {data}/profiles.csv.gz --set data.kind=features
bpm-lhc: anomalies {reference}/bpm/lhc_2024 --optics {reference}/bpm/lhc_b1_injection.twiss.dat --write-clean
bpm-ebs: anomalies {reference}/bpm/ebs/kick.npz --optics {reference}/bpm/ebs/twiss.csv --write-clean
samples-reduce: reduce {data}/profiles.csv.gz
samples-encode: predict {data}/profiles.csv.gz --model {runs}/samples-reduce
samples-decode: predict {runs}/samples-reduce/latent.csv --model {runs}/samples-reduce --inverse
samples-ica: reduce {data}/profiles.csv.gz --method ica --components 3
samples-nmf: reduce {data}/profiles.csv.gz --method nmf --components 3
samples-frames: reduce {data}/images.npz --array outputs --background border --hot-pixels --binning 2
samples-kmeans: cluster {data}/profiles.csv.gz
samples-assign: predict {data}/profiles.csv.gz --model {runs}/samples-kmeans
samples-dbscan: cluster {data}/profiles.csv.gz --method dbscan --components 4
samples-psb: cluster {reference}/profiles/psb_rotation.csv
simulate-da: simulate da --seeds 3 --turns 1e3 --angles 4
simulate-bpm: simulate bpm --monitors 60 --turns 128 --set format=sdds
simulate-profiles: simulate profiles --frames 100
"""
COMMAND_BY_REFERENCE_PATTERN = {
    "awkward/da/*": "curves",
    "failing/da/*": "curves",
    "awkward/da/[jr]*": "predict",
    "bpm/*.sdds": "anomalies",
    "awkward/bpm/*": "anomalies",
    "failing/bpm/*": "anomalies",
    "awkward/samples/*": "reduce",
    "failing/samples/*": "reduce",
}


def list_cases(root: Path, runs: Path) -> dict[str, list[str]]:
    """Return the command-line arguments of each case, by its name."""
    reference = os.environ.get("DACLI_REFERENCE_DATA")
    directories = {"data": root / "dacli/examples/data", "reference": reference, "runs": runs}
    cases = {}
    for name, command in (line.split(": ") for line in COMMANDS.strip().splitlines()):
        if reference or "{reference}" not in command:
            cases[name] = [argument.format(**directories) for argument in shlex.split(command)]
    for method in "svd", "dbscan", "iforest", "knn", "lof", "autoencoder":
        cases[f"bpm-{method}"] = ["anomalies", "--method", method]
    for pattern, command in COMMAND_BY_REFERENCE_PATTERN.items() if reference else ():
        for path in sorted(Path(reference or "").glob(pattern)):
            cases[f"input-{command}-{path.name}"] = [command, str(path)]
    for directory in "dacli/examples/specs", "configs", "configs/studies":
        for spec in sorted((root / directory).glob("*.yaml")):
            search = read_spec(spec)[0].get("search") or {}
            command = "optimize" if "space" in search else "gridsearch" if search else "train"
            cases[f"{spec.parent.name}-{spec.stem}"] = [command, str(spec)]
    return cases


def record_cases(root: Path, runs: Path, pattern: str, with_plots: bool) -> None:
    """Run the cases whose names match `pattern` with the checkout at `root`, and store them in `runs`."""
    runs.mkdir(parents=True, exist_ok=True)
    for name, arguments in list_cases(root, runs).items():
        if not re.search(pattern, name):
            continue
        shutil.rmtree(runs / name, ignore_errors=True)
        command = [sys.executable, "-m", "dacli", *arguments, "--out", name]
        process = subprocess.run(
            command if with_plots else [*command, "--no-plots"],
            cwd=runs,
            env=os.environ | {"PYTHONPATH": str(root), "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        (runs / name).mkdir(exist_ok=True)
        printed_lines = process.stdout.splitlines()[:-1]  # The last names the report or the directory.
        (runs / name / STDOUT_FILE).write_text("\n".join([f"exit {process.returncode}", *printed_lines]))
        print(name, process.returncode, process.stderr[-600:] if process.returncode else "", flush=True)
    (runs / "root.txt").write_text(str(root))


def read_output(file: Path, runs: Path) -> list[str]:
    """Return the content of `file` as lines, without times and the paths of its recording."""
    if file.name == "scores.csv":
        text = pd.read_csv(file, dtype=str).drop(columns=list(VOLATILE_KEYS), errors="ignore").to_csv()
    elif file.suffix == ".parquet":
        text = pd.read_parquet(file).to_csv()
    elif file.suffix == ".npz":
        with np.load(file) as arrays:
            text = "\n".join(f"{name} {_hash_array(arrays[name])}" for name in sorted(arrays))
    elif file.name == "summary.json":
        summary = json.loads(file.read_bytes(), object_hook=_drop_volatile_keys)
        summary["inputs"] = list(summary["inputs"].values())
        text = json.dumps(summary, indent=1, sort_keys=True)
    else:
        text = file.read_text(encoding="latin-1")
    text = text.replace(f"{runs}/", "RUNS/").replace((runs / "root.txt").read_text(), "ROOT")
    return DURATION.sub(r"\1", text).splitlines()


def _drop_volatile_keys(values: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if key not in VOLATILE_KEYS}


def _hash_array(array: np.ndarray) -> str:
    return str(array) if array.dtype.kind == "U" else hashlib.sha256(array.tobytes()).hexdigest()


def _list_outputs(run: Path) -> set[Path]:
    files = {file.relative_to(run) for file in run.rglob("*") if file.is_file()}
    return {file for file in files if file.name not in IGNORED_FILES and file.parts[0] != "plots"}


def compare_recordings(before: Path, after: Path, pattern: str) -> int:
    """Print the differences of the cases in `after`, and return the number of files that differ."""
    names = sorted(run.name for run in after.iterdir() if run.is_dir() and re.search(pattern, run.name))
    file_count = difference_count = 0
    for name in names:
        for file in sorted(_list_outputs(before / name) | _list_outputs(after / name)):
            old, new = (
                read_output(runs / name / file, runs) if (runs / name / file).exists() else ["(no file)"]
                for runs in (before, after)
            )
            file_count += 1
            if old != new:
                difference_count += 1
                changes = [line[:300] for line in difflib.unified_diff(old[:500], new[:500], n=0)][2:10]
                print(f"{name}/{file}", *changes, sep="\n    ")
    print(f"{difference_count} of {file_count} files differ in {len(names)} cases.")
    return difference_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("directories", nargs="+", type=lambda text: Path(text).resolve())
    parser.add_argument(
        "--match", default="", help="Only the cases whose names match this regular expression."
    )
    parser.add_argument(
        "--root", type=Path, default=Path(__file__).parent.parent, help="The checkout to run."
    )
    parser.add_argument("--plots", action="store_true", help="Also draw the plots, which are not compared.")
    options = parser.parse_args()
    if options.action == "record":
        record_cases(options.root.resolve(), options.directories[0], options.match, options.plots)
    else:
        sys.exit(bool(compare_recordings(*options.directories, pattern=options.match)))


if __name__ == "__main__":
    main()
