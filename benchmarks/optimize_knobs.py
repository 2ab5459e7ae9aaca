"""`dacli optimize` on knobs, beside Optuna's TPE and NSGA-II with a full scan for each trial.

    python -m benchmarks.optimize_knobs [--rings NAME ...] [--trials 100 300] [--peers-only]

Every DA is that of a full scan. The peers' trials take ten minutes, and are cached under build/.
"""

import argparse
from pathlib import Path

import numpy as np
import optuna
import pandas as pd

import dacli
from benchmarks.knob_rings import RINGS
from dacli.aperture.curves import average_over_angles
from dacli.aperture.definitions import Amplitudes, make_even_angles

_SAMPLERS = {"TPE": optuna.samplers.TPESampler, "NSGA-II": optuna.samplers.NSGAIISampler}
_PEER_TRIAL_COUNT, _RANDOM_STATES = 300, range(5)
_CACHE_DIRECTORY = Path("build/optimization")


def run_full_scan(ring, knobs):
    """Return the DA and the particle-turns."""
    angles, until = make_even_angles(ring.scan["angles"]), ring.scan["until"]
    amplitudes = Amplitudes.model_validate(ring.scan["amplitudes"]).values
    x, y = (np.outer(function(np.radians(angles)), amplitudes).ravel() for function in (np.cos, np.sin))
    turns = np.array(
        [ring.track_particles(knobs, seed + 1, x, y, until) for seed in range(ring.scan.get("seeds", 1))]
    )
    survived = (turns == until).reshape(-1, len(angles), len(amplitudes))
    borders = np.append(0, amplitudes)[survived.cumprod(axis=-1).sum(axis=-1)]
    is_minimum = ring.scan.get("goal") == "minimum"
    return borders.min() if is_minimum else average_over_angles(angles, borders, "mean").mean(), turns.sum()


def load_peer_trials(name, sampler, random_state):
    """Return the DA and the particle-turns of each trial."""
    file, ring = _CACHE_DIRECTORY / f"{name}-{sampler}-{random_state}.npy", RINGS[name]
    if not file.exists():
        study = optuna.create_study(sampler=_SAMPLERS[sampler](seed=random_state), direction="maximize")
        rows = []
        for _ in range(_PEER_TRIAL_COUNT):
            trial = study.ask()
            rows.append(
                run_full_scan(ring, {key: trial.suggest_float(key, *ring.space[key]) for key in ring.space})
            )
            study.tell(trial, rows[-1][0])
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, rows)
    return np.load(file)


def run_dacli(ring, trial_count, random_state):
    space = {f"knobs.{key}": {"from": low, "to": high} for key, (low, high) in ring.space.items()}
    start = dict.fromkeys(ring.space, 0.0) | {
        k: q for k, q in zip(("qx", "qy"), ring.tunes, strict=True) if k in ring.space
    }
    spec = {"task": "track", "data": {"path": ring}, **ring.scan, "knobs": start}
    search = {"space": space, "trials": trial_count}
    metrics = dacli.optimize(spec | {"search": search}, random_state=random_state, jobs=1, quiet=True).metrics
    da, _ = run_full_scan(ring, {key.removeprefix("knobs."): value for key, value in metrics["best"].items()})
    lower, upper = (
        np.nan_to_num(metrics["best_da"][edge], nan=metrics["best_da"]["da"]) for edge in ("lower", "upper")
    )
    return {
        "DA": da,
        "million turns": metrics["particle_turns"] / 1e6,
        "in band": lower - 1e-6 <= da <= upper + 1e-6,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rings", nargs="+", default=list(RINGS), choices=list(RINGS))
    parser.add_argument("--trials", nargs="+", type=int, default=[100, _PEER_TRIAL_COUNT])
    parser.add_argument("--peers-only", action="store_true")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for name in arguments.rings:
        rows = []
        for trial_count in arguments.trials:
            for random_state in _RANDOM_STATES:
                for sampler in _SAMPLERS:
                    da, turns = load_peer_trials(name, sampler, random_state)[:trial_count].T
                    rows.append(
                        {
                            "trials": trial_count,
                            "method": sampler,
                            "DA": da.max(),
                            "million turns": turns.sum() / 1e6,
                        }
                    )
                if not arguments.peers_only:
                    rows.append(
                        {"trials": trial_count, "method": "dacli"}
                        | run_dacli(RINGS[name], trial_count, random_state)
                    )
        groups = pd.DataFrame(rows).groupby(["trials", "method"])
        table = groups.mean().assign(**{"DA error": groups["DA"].sem()})
        print(name, table.astype(float).round(2), sep="\n", flush=True)


if __name__ == "__main__":
    main()
