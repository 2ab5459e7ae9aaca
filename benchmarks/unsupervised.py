"""Reduction, clustering and surrogates: accuracy against ground truth, and time and memory on a large table.

Name parts to run only those: python -m benchmarks.unsupervised reduction clustering surrogate large
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from benchmarks.harness import DACLI, measure_process, print_table
from dacli.arrays import Floats, Ints
from dacli.simulate.images import simulate_image_pairs
from dacli.simulate.profiles import bunch_profiles
from dacli.unsupervised.clustering import fit_clusters
from dacli.unsupervised.reduction import fit_reducer
from dacli.unsupervised.scaling import fit_scaling
from dacli.unsupervised.settings import (
    DEFAULT_COMPRESSION,
    Autoencoder,
    Dbscan,
    GaussianProcess,
    Kmeans,
    Mlp,
    Pca,
    Ridge,
    Uncompressed,
)
from dacli.unsupervised.surrogate import fit_surrogate

type Row = tuple[object, ...]
SEEDS = range(100, 110)
"""None of these was used in choosing the defaults."""
RADIUS = 0.38
"""Leaves most rows of the large table dense, with few enough neighbours for scikit-learn to store."""

_READ = "import sys, pandas as pd; table = pd.read_csv(sys.argv[1], index_col='frame')\n"
BARE_PCA = _READ + (
    "from sklearn.decomposition import PCA\n"
    "pd.DataFrame(PCA(10).fit_transform(table), index=table.index).to_csv('latent.csv')"
)
BARE_CLUSTERS = _READ + (
    "from sklearn.cluster import DBSCAN, KMeans\n"
    "pd.Series({}.fit_predict(table), index=table.index).to_csv('clusters.csv')"
)


def compute_explained_variance(truth: Floats, estimate: Floats) -> float:
    return float(1 - np.mean((truth - estimate) ** 2) / truth.var(axis=0).mean())


def benchmark_reduction() -> Iterator[Row]:
    digits = datasets.load_digits().data
    left, singular_values, right = np.linalg.svd(digits - digits.mean(axis=0), full_matrices=False)
    truncated = digits.mean(axis=0) + (left[:, :2] * singular_values[:2]) @ right[:2]
    pca = fit_reducer(digits, Pca(components=2)).reducer
    reconstructed = pca.decode(pca.encode(digits))
    linear = compute_explained_variance(digits, reconstructed)
    yield "PCA: largest difference from the truncated SVD", float(np.abs(reconstructed - truncated).max())
    yield "PCA: explained variance", linear
    reducers = [
        fit_reducer(digits, Autoencoder(components=2), random_state=seed).reducer for seed in SEEDS[:3]
    ]
    nonlinear = min(
        compute_explained_variance(digits, reducer.decode(reducer.encode(digits))) for reducer in reducers
    )
    yield "Auto-encoder: explained variance, worst of 3 random states", nonlinear
    yield "Auto-encoder over PCA", nonlinear / linear


def benchmark_clustering() -> Iterator[Row]:
    def make_regimes(seed: int) -> tuple[Floats, Ints]:
        return bunch_profiles(400, 64, 0.02, np.random.default_rng(seed))

    def bind_moons(rows: int, noise: float) -> Callable[[int], tuple[Floats, Ints]]:
        return lambda seed: datasets.make_moons(rows, noise=noise, random_state=seed)

    cases = [("Four regimes, 400 frames", method, make_regimes) for method in (Kmeans(), Dbscan())] + [
        (f"Half-moons, {rows:,} rows, noise {noise}", Dbscan(), bind_moons(rows, noise))
        for rows, noise in ((200, 0.05), (1000, 0.05), (300, 0.1), (1000, 0.1), (10_000, 0.1))
    ]
    for name, method, make_data in cases:
        indices = []
        for values, truth in map(make_data, SEEDS):
            names = ("x", "y") if values.shape[1] == 2 else ()
            labels = fit_clusters(fit_scaling(values, names=names)(values), method).labels
            indices.append(adjusted_rand_score(truth, labels))
        yield (
            name,
            method.method,
            float(np.median(indices)),
            min(indices),
            sum(index > 0.9 for index in indices),
        )


def benchmark_surrogate() -> Iterator[Row]:
    images = simulate_image_pairs(2250, 24, 0.02, np.random.default_rng(SEEDS[0]))
    inputs, outputs = (stack.reshape(len(stack), -1) for stack in images)
    paired, test = slice(50), slice(50, 250)
    training = np.r_[inputs[paired], inputs[250:1250]], np.r_[outputs[paired], outputs[1250:]]
    for model in (GaussianProcess(), Ridge(), Mlp()):
        for compression in (Pca.model_validate(DEFAULT_COMPRESSION), Uncompressed()):
            times = []
            for _ in range(2):  # The first fit of a kind also imports it.
                start = time.perf_counter()
                reducers = (
                    fit_reducer(training[0], compression).reducer,
                    fit_reducer(training[1], compression).reducer,
                )
                fitted, _ = fit_surrogate(inputs[paired], outputs[paired], reducers, model)
                times.append(time.perf_counter() - start)
            error = float(np.sqrt(np.mean((fitted.predict(inputs[test]) - outputs[test]) ** 2)))
            recovered = compute_explained_variance(inputs[test][:40], fitted.invert(outputs[test][:40]))
            yield model.kind, compression.method, error, min(times), recovered


def benchmark_large() -> Iterator[Row]:
    cases = [
        ("reduce --components 10", BARE_PCA),
        ("reduce", None),
        ("cluster --method kmeans --clusters 4", BARE_CLUSTERS.format("KMeans(4)")),
        ("cluster --method kmeans", None),
        (f"cluster --method dbscan --radius {RADIUS}", BARE_CLUSTERS.format(f"DBSCAN({RADIUS})")),
        ("cluster --method dbscan", None),
    ]
    with tempfile.TemporaryDirectory() as directory:
        table = Path(directory, "profiles.csv")
        profiles, _ = bunch_profiles(100_000, 200, 0.02, np.random.default_rng(SEEDS[0]))
        pd.DataFrame(profiles.round(3)).add_prefix("bin").to_csv(table, index_label="frame")
        for arguments, script in cases:
            command = [*DACLI, *arguments.split(), table]
            with_plots = measure_process(command, repeats=1)
            row: Row = (f"`{arguments}`", with_plots.seconds, round(with_plots.megabytes))
            if script is None:
                yield *row, "", "", "", ""
                continue
            repeats = 1 if "DBSCAN(" in script else 2
            without_plots = measure_process([*command, "--no-plots"], repeats)
            bare = measure_process([sys.executable, "-c", script, table], repeats)
            yield (
                *row,
                without_plots.seconds,
                bare.seconds,
                round(bare.megabytes),
                without_plots.seconds / bare.seconds,
            )


PARTS = {
    "reduction": (benchmark_reduction, "Two components of scikit-learn's digits", ["Figure", "Value"]),
    "clustering": (
        benchmark_clustering,
        "Adjusted Rand index with only the method given, over 10 data sets each",
        ["Data", "Method", "Median", "Worst", "Sets above 0.9"],
    ),
    "surrogate": (
        benchmark_surrogate,
        "Beam images: 50 pairs, 1000 unpaired images a side, 200 test pairs",
        ["Model", "Compression", "RMS error", "Fit (s)", "Input variance recovered by inversion"],
    ),
    "large": (
        benchmark_large,
        "100,000 rows × 200 columns, from CSV",
        ["Command", "With report (s)", "Peak (MB)", "No plots (s)", "Script (s)", "Script (MB)", "Ratio"],
    ),
}

if __name__ == "__main__":
    for name, (benchmark, title, header) in PARTS.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            with threadpool_limits(1):  # As the command line does. Commands and scripts are not affected.
                print_table(title, header, benchmark())
