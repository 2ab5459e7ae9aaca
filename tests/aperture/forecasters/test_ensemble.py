from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dacli.aperture.backtest import compute_seed_errors
from dacli.aperture.curves import Curve, compute_survival_curve, sample_curves
from dacli.aperture.estimation import estimate_curves
from dacli.aperture.forecasters.base import Model, fit_model
from dacli.aperture.forecasters.ensemble_groups import TrainingSet
from dacli.aperture.forecasters.settings import BaselineSettings, EnsembleSettings, ScalingLawSettings
from dacli.aperture.grid import Grid
from dacli.aperture.posterior import Posterior
from dacli.aperture.scan import Scan
from dacli.examples import data_path
from dacli.readers.aperture.study import read_study

GRID, OBSERVE = Grid(1000, 100_000), 10_000
ENSEMBLE, MEAN_DROP = EnsembleSettings(kernels=64), BaselineSettings(kind="mean-drop")
TURNS = np.unique(np.geomspace(10, 100_000, 161).round().astype(int))


def simulate_curves(seed_count, random_state=0, exponent=0.05):
    """A power law; each seed has a constant offset, and noise with a correlation time of two e-folds."""
    rng, log_turns = np.random.default_rng(random_state), np.log(TURNS)
    covariance = 0.008**2 + 0.008**2 * np.exp(-np.abs(log_turns[:, None] - log_turns) / 2)
    deviations = rng.multivariate_normal(np.zeros(len(TURNS)), covariance, seed_count, method="cholesky")
    da = np.minimum.accumulate(16 * TURNS**-exponent * np.exp(deviations), axis=1)
    return [Curve(f"{random_state}-{seed}", TURNS, row, 100_000) for seed, row in enumerate(da)]


def run_forecast(training, test, model=ENSEMBLE, observe=OBSERVE, grid=GRID):
    observed = [curve.until(observe) for curve in test]
    return fit_model(model, training, grid).forecaster.forecast(observed, grid)


def simulate_minima(seed_count, random_state=0):
    """Minima over 11 rays. Every particle has a random loss turn that scatters about a power law."""
    rng = np.random.default_rng(random_state)
    angle, amplitude = np.meshgrid(np.linspace(7.5, 82.5, 11), np.arange(5, 16, 0.1), indexing="ij")
    curves = []
    for seed in range(seed_count):
        border = 11 * np.exp(rng.normal(0, 0.01) + rng.normal(0, 0.02, (11, 1)))
        turns = 10**5 * (border / amplitude) ** 20 * rng.exponential(size=angle.shape)
        scan = Scan.from_particles(angle, amplitude, np.minimum(turns, 10**5), turns < 10**5)
        curves.append(compute_survival_curve(scan, f"{random_state}-{seed}", "minimum"))
    return curves


def compute_mae(result, test, grid=GRID):
    return compute_seed_errors(sample_curves(test, grid.turns), result.da)["mae"].mean()


def compute_widths(result):
    lower, upper = result.compute_intervals(0.9)
    return upper - lower


def compute_coverage(result, test, coverage=0.9):
    truth, (lower, upper) = sample_curves(test, GRID.turns), result.compute_intervals(coverage)
    return np.mean(((lower <= truth) & (truth <= upper))[~np.isnan(result.da)])


def scale_curves(curves, factor):
    return [replace(curve, da=factor * curve.da) for curve in curves]


@pytest.mark.parametrize(
    ("seed_count", "bounds_by_coverage"),
    [(5, {0.9: (0.85, 0.97)}), (20, {0.9: (0.86, 0.95), 0.5: (0.45, 0.6)})],
)
def test_it_beats_mean_drop_and_its_intervals_have_the_nominal_coverage(seed_count, bounds_by_coverage):
    ratios, coverages = [], []
    for random_state in range(12):
        curves = simulate_curves(seed_count + 30, random_state)
        training, test = curves[:seed_count], curves[seed_count:]
        result = run_forecast(training, test)
        ratios.append(compute_mae(result, test) / compute_mae(run_forecast(training, test, MEAN_DROP), test))
        coverages.append([compute_coverage(result, test, coverage) for coverage in bounds_by_coverage])
    assert np.mean(ratios) < 0.96
    for coverage, (lower, upper) in zip(np.mean(coverages, axis=0), bounds_by_coverage.values(), strict=True):
        assert lower < coverage < upper


def test_joint_draws_cover_the_mean_and_minimum_over_seeds():
    is_covered = []
    for random_state in range(30):
        curves = simulate_curves(60, random_state)
        draws, final = (
            run_forecast(curves[:5], curves[5:]).final.draws,
            np.array([c.da[-1] for c in curves[5:]]),
        )
        quantiles = np.mean(draws.mean(axis=1) < final.mean()), np.mean(draws.min(axis=1) < final.min())
        is_covered.append([0.05 < quantile < 0.95 for quantile in quantiles])
    assert (np.mean(is_covered, axis=0) >= 0.8).all()


def test_training_on_the_lowest_seeds_gives_little_bias():
    biases = []
    for random_state in range(12):
        curves = sorted(simulate_curves(60, random_state), key=lambda curve: curve.get_da(OBSERVE))
        final = np.array([curve.da[-1] for curve in curves[5:]])
        results = (run_forecast(curves[:5], curves[5:], model) for model in (ENSEMBLE, MEAN_DROP))
        biases.append([np.mean(result.da[:, -1] - final) for result in results])
    ensemble, baseline = np.mean(biases, axis=0)
    assert abs(ensemble) < baseline / 2


def test_training_on_the_lowest_seeds_leaves_few_seeds_below_their_interval():
    """The seeds converge only after the observed turn, which the training seeds cannot reveal."""
    curves = sorted(simulate_curves(60), key=lambda curve: curve.get_da(OBSERVE))
    mean, later = np.mean([curve.da for curve in curves], axis=0), np.log10(np.maximum(TURNS / OBSERVE, 1))
    curves = [replace(curve, da=curve.da - 0.4 * later * (curve.da - mean)) for curve in curves]
    result = run_forecast(curves[:5], curves[5:])
    assert np.mean([curve.da[-1] for curve in curves[5:]] < result.compute_intervals(0.9)[0][:, -1]) < 0.1


def test_the_interval_of_the_minimum_covers_seeds_that_approach_a_floor():
    is_covered = []
    for random_state in range(30):
        rng = np.random.default_rng(random_state)
        # Each seed falls toward a floor of 7, in random steps that are a fraction of its height above it.
        steps = rng.gamma(0.25, 0.02, (60, len(TURNS))).cumsum(axis=1)
        da = 7 + rng.lognormal(1.8, 0.2, (60, 1)) * np.exp(-steps)
        curves = [Curve(str(seed), TURNS, row, 100_000) for seed, row in enumerate(da)]
        result = run_forecast(curves[:10], curves[10:])
        minimum = result.final.summarize(0.9).loc["minimum"]
        is_covered.append(minimum["lower"] <= da[10:, -1].min() <= minimum["upper"])
    assert np.mean(is_covered) >= 0.8


def test_a_low_seed_has_a_narrower_relative_interval_than_a_high_one():
    training = [
        scale_curves([curve], 1 + 0.01 * (index - 10))[0] for index, curve in enumerate(simulate_curves(21))
    ]
    result = run_forecast(
        training, [*scale_curves(training[10:11], 0.93), *scale_curves(training[10:11], 1.07)]
    )
    low, high = (compute_widths(result) / result.da)[:, -1]
    assert low < 0.9 * high


def test_an_interval_is_skewed_down_and_agrees_with_the_draws():
    result = run_forecast(simulate_minima(20), simulate_minima(8, 1))
    da, lower, upper = (values[:, -1] for values in (result.da, *result.compute_intervals(0.9)))
    assert (da - lower > upper - da).all()
    quantiles = np.quantile(result.final.draws, [0.05, 0.5, 0.95], axis=0)
    assert quantiles == pytest.approx(np.array([lower, da, upper]), abs=0.07 * np.mean(upper - lower))


def test_the_other_rays_improve_the_minimum_over_angles_and_are_saved_with_the_model():
    ratios = []
    for random_state in range(0, 8, 2):
        training, test = simulate_minima(20, random_state), simulate_minima(60, random_state + 1)
        without_scans = [[replace(curve, scan=None) for curve in curves] for curves in (training, test)]
        result = run_forecast(training, test)
        ratios.append(compute_mae(result, test) / compute_mae(run_forecast(*without_scans), test))
    assert np.mean(ratios) < 0.98
    saved = Model.from_saved(fit_model(ENSEMBLE, training, GRID).to_saved())
    restored = saved.forecaster.forecast([curve.until(OBSERVE) for curve in test], GRID)
    np.testing.assert_array_equal(restored.da, result.da)


def test_it_is_no_worse_than_mean_drop_on_independent_jumps():
    errors = []
    for random_state in range(20):
        rng = np.random.default_rng(random_state)
        da = rng.normal(12, 0.3, (45, 1)) * np.exp(-rng.gamma(0.2, 0.01, (45, len(TURNS))).cumsum(axis=1))
        curves = [Curve(str(seed), TURNS, row, 100_000) for seed, row in enumerate(da)]
        errors.append(
            [compute_mae(run_forecast(curves[:5], curves[5:], m), curves[5:]) for m in (ENSEMBLE, MEAN_DROP)]
        )
    ensemble, baseline = np.mean(errors, axis=0)
    assert ensemble < 1.01 * baseline


def test_it_beats_mean_drop_on_the_shipped_example():
    curves = estimate_curves(read_study(data_path("ring-100k")), "mean")
    training, test = curves[:20], curves[20:]
    results = (run_forecast(training, test, model) for model in (EnsembleSettings(), MEAN_DROP))
    ensemble, baseline = (compute_mae(result, test) for result in results)
    assert ensemble < baseline


def test_a_dissimilar_seed_flattens_as_the_training_seeds_do():
    def flatten_curves(curves):
        return [replace(curve, da=np.maximum(curve.da, curve.get_da(15_000))) for curve in curves]

    training, other = (
        flatten_curves(simulate_curves(8)),
        flatten_curves(scale_curves(simulate_curves(1, 1), 3)),
    )
    result = run_forecast(training, other)
    assert "Unlike" in result.notes[0]
    assert compute_mae(result, other) < compute_mae(run_forecast([], other), other) / 3


def test_the_minimum_over_seeds_is_the_median_of_the_minimum_of_each_draw():
    draws = np.array([[7.0, 9, 1], [9, 8, 1], [10, 10, 1]])
    final = Posterior(np.array([1]), np.array([[9], [9.5], [np.nan]]), lambda index: draws).final
    summary = final.summarize(0.5)
    assert summary.loc["minimum"].tolist() == [8, 7, 10]
    assert summary.loc["mean", "da"] == 9.25
    assert final.summarize(0.9, False).isna().all(axis=None)


def test_dissimilar_seeds_change_no_other_forecast():
    training, test = simulate_curves(5), simulate_curves(10, 1)
    mixed = run_forecast(training, [*scale_curves(simulate_curves(3, 2), 1000), *test])
    np.testing.assert_allclose(mixed.da[3:], run_forecast(training, test[::-1]).da[::-1])


def test_a_training_seed_is_not_counted_again_when_it_is_forecast():
    training, test = simulate_curves(5), simulate_curves(4, 1)
    mixed = run_forecast(training, [*training, *test])
    np.testing.assert_allclose(mixed.da[5:], run_forecast(training, test).da)


def test_the_reservoir_learns_a_nonlinear_dependence():
    def make_family(depths):
        late = np.log(np.maximum(TURNS / OBSERVE, 1))
        return [Curve(str(d), TURNS, (12 + d) * TURNS**-0.03 - 0.2 * d**2 * late, 100_000) for d in depths]

    training, test = make_family(np.linspace(-1, 1, 15)), make_family(np.linspace(-0.9, 0.9, 8))
    without = run_forecast(training, test, EnsembleSettings(kernels=64, units=0))
    assert compute_mae(run_forecast(training, test), test) < compute_mae(without, test) / 4


def test_a_forecast_is_independent_of_order_and_units():
    training, test = simulate_curves(6), simulate_curves(5, 1)
    full, reordered = run_forecast(training, test), run_forecast(training[::-1], test[::-1])
    np.testing.assert_allclose(reordered.da[::-1], full.da)
    np.testing.assert_allclose(reordered.final.draws[:, ::-1], full.final.draws)
    np.testing.assert_allclose(
        run_forecast(scale_curves(training, 1e-3), scale_curves(test, 1e-3)).compute_intervals(0.9)[0],
        1e-3 * full.compute_intervals(0.9)[0],
    )


def test_a_saved_model_gives_the_same_numbers():
    observed = [curve.until(OBSERVE) for curve in simulate_curves(3, 1)]
    model = fit_model(ENSEMBLE, simulate_curves(5), GRID, 3)
    original, restored = (
        m.forecaster.forecast(observed, GRID) for m in (model, Model.from_saved(model.to_saved()))
    )
    np.testing.assert_array_equal(original.compute_intervals(0.9)[0], restored.compute_intervals(0.9)[0])
    np.testing.assert_array_equal(original.final.draws, restored.final.draws)


def test_identical_seeds_are_forecast_exactly():
    copies = [replace(simulate_curves(1)[0], seed=str(seed)) for seed in range(6)]
    result = run_forecast(copies[:5], copies[5:], observe=12_345)
    assert compute_mae(result, copies[5:]) < 1e-9
    assert np.nanmax(compute_widths(result)) < 1e-6


@pytest.mark.parametrize("seed_count", [0, 1, 2])
def test_with_few_training_seeds_the_intervals_keep_their_coverage_and_a_note_is_added(seed_count):
    test = simulate_curves(30, 1)
    result = run_forecast(simulate_curves(seed_count), test)
    assert compute_coverage(result, test) > 0.85
    assert ("too few" if seed_count else "no curve to learn from") in result.notes[0]


def test_extrapolation_beats_the_plain_law_and_reports_its_parameters():
    test = simulate_curves(30)
    result = run_forecast([curve.until(OBSERVE) for curve in test], test)
    assert compute_mae(result, test) < compute_mae(run_forecast([], test, ScalingLawSettings()), test) / 2
    assert "Past turn 10,000 there is no curve to learn from" in result.notes[0]
    b, kappa, n_s = (result.parameters[name] for name in ("b", "kappa", "n_s"))
    assert result.da[:, -1] == pytest.approx(b / np.log(GRID.until / n_s) ** kappa)


def test_training_seeds_of_unequal_length_are_all_used():
    training, test = simulate_curves(12), simulate_curves(30, 1)
    unequal = [*training[:2], *(curve.until(50_000) for curve in training[2:])]
    combined, longest = run_forecast(unequal, test), run_forecast(training[:2], test)
    np.testing.assert_allclose(combined.da[:, :50], run_forecast(training, test, grid=Grid(1000, 50_000)).da)
    assert np.mean(compute_widths(combined)[:, -1]) < np.mean(compute_widths(longest)[:, -1])
    assert compute_coverage(combined, test) > 0.85


@pytest.mark.parametrize(
    "outliers",
    [
        scale_curves(simulate_curves(5, 1), 1000),
        scale_curves(simulate_curves(5, 1, exponent=0.1), OBSERVE**0.05),
    ],
    ids=["units", "shape"],
)
def test_a_dissimilar_seed_is_named_and_its_interval_covers_the_truth(outliers):
    result = run_forecast(simulate_curves(10), [*outliers, *simulate_curves(1, 2)])
    assert all(f"{curve.seed} (" in result.notes[0] for curve in outliers)
    assert "2-0" not in result.notes[0]
    assert compute_coverage(run_forecast(simulate_curves(10), outliers), outliers) > 0.9


def test_a_group_of_another_machine_is_named_though_no_single_seed_is_an_outlier():
    training, others = simulate_curves(5), scale_curves(simulate_curves(20, 1), 1.09)
    assert not run_forecast(training, others[:1]).notes
    assert "lies apart" in run_forecast(training, others).notes[0]


def test_the_other_seeds_are_not_separated_from_the_lowest_seeds():
    for random_state in range(20):
        curves = sorted(simulate_curves(25, random_state), key=lambda curve: curve.get_da(OBSERVE))
        assert not TrainingSet(curves[:5]).find_dissimilar_seeds(
            [curve.until(OBSERVE) for curve in curves[5:]]
        )


def test_a_training_seed_with_zero_da_is_named_and_ignored():
    training, test = simulate_curves(5), simulate_curves(3, 1)
    result = run_forecast([*training, Curve("dead", np.array([1, 700]), np.array([14.0, 0]), 100_000)], test)
    np.testing.assert_array_equal(result.da, run_forecast(training, test).da)
    assert "seed dead" in result.notes[0]


@st.composite
def draw_curves(draw, name, max_count):
    curves = []
    for seed in range(draw(st.integers(0, max_count))):
        turns = sorted(
            draw(
                st.sets(
                    st.sampled_from([1, 2, 3, 99, 1000, 1001, 20_000]) | st.integers(1, 10**5),
                    min_size=1,
                    max_size=8,
                )
            )
        )
        values = st.sampled_from([0, 1e-9, 9.99, 10]) | st.floats(6, 14)
        da = sorted(draw(st.lists(values, min_size=len(turns), max_size=len(turns))), reverse=True)
        max_turn = draw(st.sampled_from([turns[-1], 10**5]) | st.integers(turns[-1], 10**5))
        curves.append(Curve(f"{name}{seed}", np.array(turns), np.array(da, float), max_turn))
    return curves


@settings(max_examples=80)
@given(draw_curves("long", 6), draw_curves("short", 3).filter(len))
def test_forecasts_never_rise_and_stay_between_zero_and_the_last_value(training, observed):
    result = run_forecast(training, observed, EnsembleSettings(kernels=16, units=8), observe=GRID.until)
    assert np.isfinite(result.final.draws).all()
    lower, upper = result.compute_intervals(0.9)
    for curve, *rows in zip(observed, lower, result.da, upper, strict=True):
        is_future = GRID.turns > curve.max_turn
        assert np.isnan(np.array(rows)[:, ~is_future]).all()
        lower, da, upper = values = np.array(rows)[:, is_future]
        assert ((lower >= 0) & (lower <= da) & (da <= upper) & (upper <= curve.da[-1])).all()
        assert (np.diff(values) <= 0).all()


@pytest.mark.parametrize("beam", ["lhc_b1", "lhc_b2"])
def test_it_beats_mean_drop_with_five_lhc_training_seeds(read_reference_curves, beam):
    curves, grid = read_reference_curves(beam), Grid(1000, 10**6)
    ensemble, baseline = (
        run_forecast(curves[:5], curves[30:], model, grid=grid) for model in (EnsembleSettings(), MEAN_DROP)
    )
    assert compute_mae(ensemble, curves[30:], grid) < 0.9 * compute_mae(baseline, curves[30:], grid)
    assert not ensemble.notes


@pytest.mark.parametrize("beams", [("lhc_b1", "lhc_b2"), ("lhc_b2", "lhc_b1")])
def test_the_lhc_beams_are_dissimilar(read_reference_curves, beams):
    training, other = map(read_reference_curves, beams)
    assert (
        len(TrainingSet(training[:5]).find_dissimilar_seeds([curve.until(100_000) for curve in other])) == 60
    )
