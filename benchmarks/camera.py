"""Camera frames: unusual-shot detection, rank estimation, outlier detection, and a stack larger than memory.

Name the parts to run: python -m benchmarks.camera development blind measured count outliers large
The last runs only if named. It writes 4 GB to the temporary directory, and takes several minutes.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.harness import DACLI, get_reference_directory, measure_process, print_table
from dacli import predict, reduce
from dacli.arrays import Floats
from dacli.simulate.images import quadrupole_scan
from dacli.unsupervised.outliers import find_outliers
from dacli.unsupervised.pca import fit_principal_axes
from dacli.unsupervised.reduction import fit_reducer
from dacli.unsupervised.settings import OUTLIER_METHODS, Detector, Pca

type Row = tuple[object, ...]
FAULTS = ["no beam"] * 6 + ["saturated", "displaced"]

INCREMENTAL_PCA = """
import sys, numpy as np
from pathlib import Path
from sklearn.decomposition import IncrementalPCA

path, count, batch = Path(sys.argv[1]), int(sys.argv[2]), 50
def iter_batches():
    for start in range(0, count, batch):
        frames = np.load(path, mmap_mode="r")[start : start + batch]
        yield frames.reshape(batch, -1).astype(np.float32)
pca = IncrementalPCA(10, copy=False)
for frames in iter_batches():
    pca.partial_fit(frames)
latent = np.concatenate([pca.transform(frames) for frames in iter_batches()])
Path(sys.argv[3]).write_text(str(latent.var(axis=0, dtype=float).sum() / pca.var_.sum(dtype=float)))
"""


def simulate_camera_shots(seed: int, shots: int, draw: int) -> Floats:
    """Simulate a scan on a random camera: its size, depth, noise, background, hot pixels and beam.

    The first shots have the `FAULTS`. Another `draw` gives new shots on the same camera.
    """
    camera, rng = np.random.default_rng(seed), np.random.default_rng([seed, draw])
    height, width = camera.integers(32, 100, 2)
    full_scale = camera.choice([255, 4095, 65535])
    steps = camera.choice([7, 15, 30, 1000])
    strength = rng.choice(np.linspace(-1, 1, steps), shots)
    waist, jitter = camera.uniform(0.02, 0.05), camera.uniform(0.002, 0.015)
    sizes = np.hypot(waist, camera.uniform(0.02, 0.07) * (strength - camera.uniform(-0.5, 0.5, (2, 1))))
    sizes *= rng.normal(1, 0.03, sizes.shape)
    steering = camera.uniform(-0.03, 0.03, (2, 1)) * strength
    centres = camera.uniform(0.4, 0.6, (2, 1)) + steering + rng.normal(0, jitter, (2, shots))
    centres[camera.integers(2), 7] += camera.choice([-0.2, 0.2])
    y = (np.linspace(0, 1, height)[:, None] - centres[0, :, None, None]) / sizes[0, :, None, None]
    x = (np.linspace(0, 1, width) - centres[1, :, None, None]) / sizes[1, :, None, None]
    radius = x**2 + y**2 + camera.uniform(-0.8, 0.8) * x * y
    beam = np.exp(-((radius / 2) ** camera.uniform(0.8, 1.5))) + camera.uniform(0, 0.04) * np.exp(
        -radius / 10
    )
    charge_spread = camera.choice([0.02, 0.05, 0.15])
    beam *= (rng.gamma(charge_spread**-2, charge_spread**2, shots) / sizes.prod(axis=0))[:, None, None]
    beam *= camera.uniform(0.3, 0.8) * full_scale / beam.max()
    beam[:6] = 0
    beam[6] *= camera.uniform(1.3, 3) * full_scale / beam[6].max()
    noise = camera.uniform(0.001, 0.006) * full_scale
    background = camera.choice([0, 3, 10]) * noise * (1 + camera.uniform(0, 0.3) * np.linspace(0, 1, width))
    background = background + camera.uniform(0, 1) * noise * camera.normal(size=(height, width))
    frames = beam + background + np.sqrt(noise**2 + beam * full_scale / 5000) * rng.normal(size=beam.shape)
    frames.reshape(shots, -1)[:, camera.integers(height * width, size=camera.choice([0, 2, 6]))] = full_scale
    return frames.round().clip(0, full_scale)


def _count_flags(name: str, results: Iterable[pd.DataFrame]) -> Row:
    masks = [rows["unusual"].to_numpy(bool) for rows in results]
    faulty = np.array([mask[: len(FAULTS)] for mask in masks])
    detected = [f"{faulty[:, part].sum()} of {faulty[:, part].size}" for part in (slice(6), 6, 7)]
    ordinary = [mask[len(FAULTS) :] for mask in masks]
    false_alarms = np.concatenate(ordinary)
    return (
        name,
        *detected,
        f"{false_alarms.sum()} of {len(false_alarms):,}",
        f"{max(map(np.mean, ordinary)):.1%}",
    )


def _evaluate_cameras(seeds: range) -> Iterator[Row]:
    fitted, applied = [], []
    for seed in seeds:
        result = reduce(simulate_camera_shots(seed, (100, 300)[seed % 2], 0), components=5, jobs=1)
        fitted.append(result.rows)
        applied.append(predict(simulate_camera_shots(seed, 200, 1), saved_model=result, jobs=1).rows)
    yield _count_flags("Training shots", fitted)
    yield _count_flags("New shots", applied)


def benchmark_development() -> Iterator[Row]:
    return _evaluate_cameras(range(30))


def benchmark_blind() -> Iterator[Row]:
    return _evaluate_cameras(range(1000, 1040))


def make_faulty_profiles(profiles: Floats, rng: np.random.Generator) -> Floats:
    """Return the `FAULTS`: baseline noise, clipping at 70% of the height, and a shift by 5% of the bins."""
    baseline, (cut, shifted) = profiles[:, :20], profiles[rng.choice(len(profiles), 2)]
    empty = rng.choice(baseline.ravel(), (6, profiles.shape[1]))
    top = baseline.mean() + 0.7 * (cut.max() - baseline.mean())
    return np.r_[empty, [np.minimum(cut, top), np.roll(shifted, len(shifted) // 20)]]


def benchmark_measured() -> Iterator[Row]:
    for name in ("psb_rotation", "psb_phase_noise"):
        profiles = pd.read_csv(
            get_reference_directory() / "profiles" / f"{name}.csv", index_col="frame"
        ).to_numpy()
        faults = [make_faulty_profiles(profiles, np.random.default_rng(seed)) for seed in range(10)]
        yield _count_flags(
            f"`{name}`, training rows", [reduce(np.r_[rows, profiles]).rows for rows in faults]
        )
        model = reduce(profiles[::2])
        new = [predict(np.r_[rows, profiles[1::2]], saved_model=model).rows for rows in faults]
        yield _count_flags(f"`{name}`, new rows", new)


def benchmark_count() -> Iterator[Row]:
    for peak in (100, 400, 2000):
        rng = np.random.default_rng(100)
        frames = quadrupole_scan(rng.uniform(-1, 1, 400), (96, 128), rng, peak).reshape(400, -1).astype(float)
        principal = fit_principal_axes(frames[:300], 299)
        explained = np.sum(principal.transform(frames[300:], 299) ** 2, axis=0).cumsum()
        explained /= np.sum((frames[300:] - principal.mean) ** 2)
        counts = [
            fit_reducer(frames[:300], settings).reducer.component_count
            for settings in (Pca(), Pca(variance=0.95))
        ]
        yield peak, *(cell for count in counts for cell in (count, f"{explained[count - 1]:.1%}"))


def benchmark_outliers() -> Iterator[Row]:
    for columns in (4, 12, 200):
        rng = np.random.default_rng(100)
        table = (
            rng.normal(size=(200_000, columns))
            + 3 * rng.normal(size=(8, columns))[rng.integers(8, size=200_000)]
        )
        table[:20] += rng.choice([-20, 20], (20, columns))
        for method in OUTLIER_METHODS[1:] if columns > 100 else ("knn",):
            start = time.perf_counter()
            flagged = find_outliers(table, Detector(method=method)).flagged
            yield columns, method, time.perf_counter() - start, flagged[:20].sum(), flagged[20:].sum()


def benchmark_large(shots: int = 2000, side: int = 1000) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        path, run, variance_file = (Path(directory, name) for name in ("frames.npy", "run", "variance_file"))
        stack = np.lib.format.open_memmap(path, "w+", np.uint16, (shots, side, side))
        rng = np.random.default_rng(100)
        for shot, strength in enumerate(np.linspace(-1, 1, shots)):
            stack[shot] = quadrupole_scan(np.array([strength]), (side, side), rng)[0]
        cost = measure_process([*DACLI, "reduce", path, "--components", 10, "--out", run], 1)
        explained = json.loads((run / "summary.json").read_text())["explained_variance"]
        yield "dacli, with its report", cost.seconds, round(cost.megabytes), f"{explained:.6f}"
        script = measure_process([sys.executable, "-c", INCREMENTAL_PCA, path, shots, variance_file], 1)
        yield (
            "`IncrementalPCA`",
            script.seconds,
            round(script.megabytes),
            f"{float(variance_file.read_text()):.6f}",
        )


_FLAG_COLUMNS = ["Rows", "No beam", "Saturated", "Displaced", "Ordinary rows marked", "In the worst set"]
_COST_COLUMNS = ["Program", "Seconds", "Peak (MB)", "Explained variance"]
PARTS = {
    "development": (
        benchmark_development,
        "30 simulated cameras, on which the limits were chosen",
        _FLAG_COLUMNS,
    ),
    "blind": (benchmark_blind, "40 further cameras", _FLAG_COLUMNS),
    "measured": (benchmark_measured, "Measured profiles with faults put in, 10 draws each", _FLAG_COLUMNS),
    "count": (
        benchmark_count,
        "300 frames, and 100 held out",
        ["Peak (counts)", "Default", "Held out", "`--variance 0.95`", "Held out"],
    ),
    "outliers": (
        benchmark_outliers,
        "200,000 rows with 20 outliers",
        ["Columns", "Method", "Seconds", "Found", "False alarms"],
    ),
    "large": (
        benchmark_large,
        "2,000 frames of 1000 × 1000 pixels in one .npy file, to 10 components",
        _COST_COLUMNS,
    ),
}

if __name__ == "__main__":
    for name, (benchmark, title, header) in PARTS.items():
        if name in sys.argv[1:] or (not sys.argv[1:] and name != "large"):
            with threadpool_limits(1):  # As the command line does. Commands and scripts are not affected.
                print_table(title, header, benchmark())
