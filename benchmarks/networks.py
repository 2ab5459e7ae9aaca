"""Accuracy and time of every kind of network and readout: `python -m benchmarks.networks`."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from statistics import geometric_mean, median

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import HENON, LHC, RINGS, Case
from benchmarks.engine import load_example_curves
from benchmarks.harness import measure_call, print_table
from benchmarks.peers import OBSERVED_POINT_COUNT, TRAINING_SEED_COUNT
from dacli.aperture.backtest import compute_seed_errors
from dacli.esn.network import fit_network
from dacli.esn.settings import LongShortSettings, MinimalSettings, ModularSettings, NetworkSettings

KINDS = (MinimalSettings, ModularSettings, LongShortSettings)
READOUTS = ("ridge", "elastic-net", "mlp")
SEED_COUNT = 50
# The median of three reservoirs of an independent build of `modular`, on the LHC cases.
INDEPENDENT_ERRORS = (
    *(0.0234, 0.0217, 0.0447, 0.0417, 0.0348, 0.0340, 0.0368, 0.0346),
    *(0.0527, 0.0363, 0.0929, 0.0842, 0.0809, 0.0625, 0.0862, 0.0651),
)


@cache
def score_case(settings: NetworkSettings, case: Case, random_state: int) -> tuple[float, int]:
    """Return the test MAE, and the number of seeds that diverged."""
    forecast = case.run_forecast(settings, random_state)
    return float(np.nanmean(compute_seed_errors(case.truth, forecast.da)["mae"])), len(forecast.failures)


def format_scores(settings: NetworkSettings, cases: Sequence[Case]) -> str:
    errors, diverged = zip(*(score_case(settings, case, 0) for case in cases), strict=True)
    return f"{geometric_mean(errors):.4f}" + (f" ({sum(diverged)} diverged)" if any(diverged) else "")


def iter_comparison_rows() -> Iterator[Sequence[object]]:
    errors = [median(score_case(ModularSettings(), case, state)[0] for state in range(3)) for case in LHC]
    rows = zip([case.cells for case in LHC], errors, INDEPENDENT_ERRORS, strict=True)
    for cells, error, reference in [
        *rows,
        (("Geometric mean", "", ""), geometric_mean(errors), geometric_mean(INDEPENDENT_ERRORS)),
    ]:
        yield *cells, f"{error:.4f}", f"{reference:.4f}", f"{error / reference:.2f}"


def iter_decomposition_rows() -> Iterator[Sequence[object]]:
    for window in (None, 3, 10, 50):
        settings = ModularSettings(decompose=True, trend_window=window) if window else ModularSettings()
        yield window or "off", *(format_scores(settings, cases) for cases in (LHC, RINGS, HENON))


def iter_precision_rows() -> Iterator[Sequence[object]]:
    for kind in KINDS:
        # long-short is slow in double precision, so it runs the cases of five training seeds.
        cases = LHC[::2] if kind is LongShortSettings else LHC + RINGS + HENON
        ratios = [
            score_case(kind(), case, 0)[0] / score_case(kind(precision="double"), case, 0)[0]
            for case in cases
        ]
        yield kind().kind, len(cases), f"{np.abs(np.subtract(ratios, 1)).max():.0e}"


def measure_seconds(settings: NetworkSettings, point_count: int) -> float:
    """Time the build, a fit on 20 seeds, and forecasts of 30 from a tenth of their points."""
    stride = 1000 // point_count
    curves = load_example_curves()[:SEED_COUNT, stride - 1 :: stride, None]
    training, observed = (
        list(curves[:TRAINING_SEED_COUNT]),
        list(curves[TRAINING_SEED_COUNT:, : OBSERVED_POINT_COUNT // stride]),
    )
    settings = settings.model_copy(update={"loss_window": point_count // 10})
    return measure_call(lambda: fit_network(settings, training).generate(observed, point_count), repeats=2)


def measure_matmul_seconds(settings: NetworkSettings, point_count: int) -> float:
    """Time only the matrix products of the same job: those of each step, and XᵀX."""
    rng, total = np.random.default_rng(0), 0.0
    for name, (units, _) in settings.reservoir_specs.items():
        weights = rng.random((units + 2, units), np.float32)
        for seed_count in (TRAINING_SEED_COUNT, SEED_COUNT - TRAINING_SEED_COUNT):
            states = rng.random(
                (seed_count * (settings.memory if name == "short" else 1), units + 2), np.float32
            )
            total += point_count * measure_call(partial(np.matmul, states, weights), repeats=200)
    rows = rng.random(
        (TRAINING_SEED_COUNT * point_count, 3 + sum(units for units, _ in settings.reservoir_specs.values()))
    )
    return total + measure_call(lambda: rows.T @ rows)


def iter_timing_rows() -> Iterator[Sequence[object]]:
    for kind in KINDS:
        timers = [partial(measure_seconds, kind(readout=readout)) for readout in READOUTS]
        timers.append(partial(measure_matmul_seconds, kind()))
        yield kind().kind, *(f"{timer(100):.3f} / {timer(1000):.3f}" for timer in timers)


def main() -> None:
    print_table(
        "Seconds on one core for 100 / 1000 points",
        ["Kind", *READOUTS, "Matrix products alone"],
        iter_timing_rows(),
    )
    print_table(
        "Test MAE in σ, geometric mean over the LHC cases",
        ["Kind", *READOUTS],
        (
            (kind().kind, *(format_scores(kind(readout=readout), LHC) for readout in READOUTS))
            for kind in KINDS
        ),
    )
    print_table(
        "`modular`, median of three reservoirs",
        ["Data", "Turns", "Training seeds", "dacli", "Independent build", "Ratio"],
        iter_comparison_rows(),
    )
    print_table(
        "Decomposition with `modular`", ["`trend_window`", "LHC", "Rings", "Hénon"], iter_decomposition_rows()
    )
    print_table(
        "Single against double precision",
        ["Kind", "Cases", "Largest relative change of MAE"],
        iter_precision_rows(),
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
