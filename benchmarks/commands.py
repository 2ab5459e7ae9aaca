"""Every command and Python function as a whole process, on a small input and on one ten times larger.

Keywords select the cases whose names hold one of them: `python -m benchmarks.commands predict dacli.plan`.
`--root OLD --root .` times two checkouts side by side, on the same inputs.
"""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.command_inputs import CommandInputs
from benchmarks.harness import DACLI, Cost, measure_process, print_table
from dacli.examples import get_spec_path

SIZES = (1, 10)
SURROGATE_DATA = " ".join(
    f"--set {side}.path={{0.images}}" for side in ("data", "outputs", "unpaired_inputs", "unpaired_outputs")
)
# {0.name} is an attribute of `CommandInputs`, and {1} the directory of starter specs.
COMMANDS = {
    "simulate da": "simulate da {0.ring_flags}",
    "simulate bpm": "simulate bpm {0.kick_flags}",
    "simulate profiles": "simulate profiles {0.profile_flags}",
    "curves": "curves {0.survival}",
    "curves, fort.10 tree": "curves {0.sixtrack_tree}",
    "train, ensemble": "train --set data.path={0.survival} --set split={{}}",
    "train, modular": "train --set data.path={0.survival} --set split={{}} --set model.kind=modular",
    "predict": "predict {0.half_done}",
    "predict, tune scan": "predict {0.tune_scan}",
    "plan": "plan {0.first_pass} --until 10000",
    "track": "track {0.lines} --until {0.tracked_turns} --angles 5 --amplitudes 4:28:0.2 --emittance 2.5e-6",
    "track, error seeds, matched": (
        "track {0.line} --seeds {0.error_seeds} --until 1000 --angles 5 --amplitudes 4:28:0.2 "
        "--emittance 2.5e-6 "
        "--set 'errors=[{{elements: bend.*, radius: 0.05, normal: {{2: {{std: 1}}, 3: {{std: 2}}}}}}]' "
        "--set 'match={{qx: 2.62, qy: 2.58, vary: [kqf, kqd]}}'"
    ),
    "track, momentum scan": (
        "track {0.line} --until {0.tracked_turns} --unit mm --angles 0:180:45 --amplitudes 1:40:0.5 "
        "--delta -0.002:0.002:0.001"
    ),
    "track, frequency map": (
        "track {0.line} --until 1000 --angles {0.map_angles} --amplitudes 1:28:0.2 "
        "--geometric-emittance 2.3e-8 --frequency-map"
    ),
    "optimize, knobs": "optimize {0.knob_spec}",
    "optimize, network": "optimize {0.network_spec}",
    "gridsearch": (
        "gridsearch --set model.kind=modular --set model.units=100 --set 'search.grid={{"
        "model.spectral_radius: [0.1, 0.35, 0.6], model.ridge: [0.01, 0.1, 1, 10, 100], "
        "model.leak: {{from: 0.1, to: 0.6, points: {0.leaks}}}}}'"
    ),
    "train, series": "train {1}/series.yaml --set data.path={0.series}",
    "train, series with inputs": (
        "train {1}/series.yaml --set data.path={0.driven_series} --set data.inputs=[u]"
    ),
    "anomalies": "anomalies {0.kick}",
    "anomalies --write-clean": "anomalies {0.kick} --write-clean",
    "anomalies, orbit archive": "anomalies {0.archive}",
    "anomalies, archiver export": "anomalies {0.archiver_export}",
    "anomalies --reference": "anomalies {0.signals} --reference {0.reference_signals}",
    "predict, saved detector": "predict {0.signals} --model {0.detector_run}",
    "anomalies, features": "anomalies {0.features} --set data.kind=features",
    "reduce": "reduce {0.profiles}",
    "reduce, PNG frames": "reduce {0.frames}",
    "cluster, kmeans": "cluster {0.profiles}",
    "cluster, dbscan": "cluster {0.profiles} --method dbscan",
    "train, surrogate": "train {1}/surrogate.yaml " + SURROGATE_DATA,
}
CALLS = {
    "dacli.read_study": "dacli.read_study('{0.survival}')",
    "dacli.read_curves": "dacli.read_curves('{0.survival}')",
    "dacli.curves": "dacli.curves('{0.survival}')",
    "dacli.predict": "dacli.predict('{0.half_done}')",
    "dacli.plan": "dacli.plan('{0.first_pass}', until=10_000)",
    "dacli.track, a function": (
        "dacli.track(lambda p: (1e12 / (p.amplitude + p.angle / 90) ** 7).clip(upper=p.turn_max).astype(int),"
        " until=10_000, angles=11, amplitudes=(7, 26, 0.1), seeds=6 * {0.size})"
    ),
    "dacli.anomalies": "dacli.anomalies('{0.kick}')",
    "dacli.reduce": "dacli.reduce('{0.profiles}')",
    "dacli.cluster": "dacli.cluster('{0.profiles}')",
    "dacli.run": "dacli.run(dict(task='forecast', data=dict(path='{0.survival}')))",
    "dacli.train": "dacli.train('{0.network_spec}')",
    "dacli.gridsearch": (
        "dacli.gridsearch('{0.network_spec}', {{'search': {{'grid': "
        "{{'model.ridge': [0.1, 1, 10], 'model.leak': {{'from': 0.1, 'to': 0.6, 'points': {0.leaks}}}}}}}}})"
    ),
    "dacli.optimize": "dacli.optimize('{0.network_spec}')",
    "ESNRegressor": (
        "import pandas; from dacli.esn import ESNRegressor; table = pandas.read_csv('{0.driven_series}'); "
        "ESNRegressor().fit(table[['u']], table['y']).predict(table[['u']])"
    ),
    "diagnose": (
        "from dacli.bpm.diagnosis import diagnose; from dacli.readers.bpm.kicks import read_kicks; "
        "[diagnose(kick) for kick in read_kicks('{0.kick}')]"
    ),
    "fit_reducer": (
        "import pandas; from dacli.unsupervised.reduction import fit_reducer; "
        "from dacli.unsupervised.settings import Pca; "
        "fit_reducer(pandas.read_csv('{0.profiles}', index_col=0).to_numpy(), Pca())"
    ),
}
STARTS = {
    "dacli --help": [*DACLI, "--help"],
    "dacli init": [*DACLI, "init"],
    "import pandas, typer": [sys.executable, "-c", "import pandas, typer"],
}


def build_command(name: str, inputs: CommandInputs, flags: Sequence[str]) -> list[str]:
    if name in CALLS:
        return [sys.executable, "-c", f"import dacli; {CALLS[name].format(inputs)}"]
    return [*DACLI, *shlex.split(COMMANDS[name].format(inputs, get_spec_path("series").parent)), *flags]


def measure_checkouts(command: Sequence[str], roots: Sequence[Path], repeats: int) -> list[Cost]:
    return [measure_process(command, repeats, variables={"PYTHONPATH": str(root)}) for root in roots]


def measure_cases(
    names: Sequence[str], inputs: Sequence[CommandInputs], options: argparse.Namespace
) -> Iterator[list[object]]:
    for name in names:
        commands = (build_command(name, case, ["--no-plots"] if options.no_plots else []) for case in inputs)
        costs = [measure_checkouts(command, options.root, options.repeats) for command in commands]
        seconds = (" → ".join(f"{cost.seconds:.3g}" for cost in size_costs) for size_costs in costs)
        megabytes = (" → ".join(f"{cost.megabytes:.0f}" for cost in size_costs) for size_costs in costs)
        yield [f"`{name}`", *seconds, *megabytes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keywords", nargs="*", default=[""])
    parser.add_argument(
        "--root", action="append", type=os.path.abspath, help="A checkout to time. Repeatable."
    )
    parser.add_argument("--repeats", type=int, default=1, help="Report the best of this many runs.")
    parser.add_argument("--no-plots", action="store_true", help="Time the commands without their plots.")
    options = parser.parse_args()
    options.root = options.root or [Path(__file__).parent.parent]
    starts, commands, calls = (
        [name for name in cases if any(keyword in name for keyword in options.keywords)]
        for cases in (STARTS, COMMANDS, CALLS)
    )
    if not (starts or commands or calls):
        sys.exit(f"No case has such a name. They are: {'; '.join([*STARTS, *COMMANDS, *CALLS])}.")
    if any("{0.line" in COMMANDS[name] or "knob" in name for name in commands):
        # The first tracking in a checkout compiles the native engine and the tune analysis.
        measure_checkouts(
            [*DACLI, "track", "--until", "1000", "--frequency-map", "--no-plots"], options.root, 1
        )
    if starts:
        costs = {name: measure_checkouts(STARTS[name], options.root, 5) for name in starts}
        rows = ([f"`{name}`", " → ".join(f"{cost.seconds:.3g}" for cost in costs[name])] for name in starts)
        print_table("Start-up", ["", "s"], rows)
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        inputs = [CommandInputs(Path(path), size) for path, size in zip((small, large), SIZES, strict=True)]
        for title, names in ("Commands", commands), ("Python, with imports", calls):
            if names:
                header = ["", "Small, s", "×10, s", "Small, MB", "×10, MB"]
                print_table(title, header, measure_cases(names, inputs, options))


if __name__ == "__main__":
    main()
