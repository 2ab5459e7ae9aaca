from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from dacli.aperture.backtest import compute_seed_errors
from dacli.aperture.curves import Curve, sample_curves
from dacli.aperture.estimation import estimate_curves
from dacli.aperture.forecasters.network import NetworkForecaster
from dacli.aperture.grid import Grid
from dacli.errors import InputError
from dacli.esn.readout import Readout
from dacli.esn.settings import LongShortSettings, MinimalSettings, ModularSettings
from dacli.examples import data_path
from dacli.readers.aperture.study import read_study

GRID = Grid(100, 10_000)
MODULAR = ModularSettings(units=60, ridge=0.5)


def draw_staircase(seed):
    rng = np.random.default_rng(seed)
    turns = np.unique(np.append(1, rng.integers(1, GRID.until, 200)))
    return Curve(str(seed), turns, rng.normal(13, 0.2) - 0.5 * np.log(turns + 100), GRID.until)


CURVES = [draw_staircase(seed) for seed in range(30)]
TRAINING, TEST = CURVES[:20], CURVES[20:]
OBSERVED = [curve.until(2000) for curve in TEST]


def compute_mae(forecast, curves=TEST, grid=GRID):
    return compute_seed_errors(sample_curves(curves, grid.turns), forecast.da)["mae"].mean()


def run_forecast(settings, observed=OBSERVED, training=TRAINING):
    return NetworkForecaster.fit(settings, training, GRID, 0).forecast(observed, GRID)


LAST_VALUE_MAE = np.mean([curve.get_da(2000) - curve.get_da(6000) for curve in TEST])


@pytest.mark.parametrize(
    "settings",
    [
        MinimalSettings(scaler="minmax", ridge=0.1),
        MODULAR,
        ModularSettings(units=60, ridge=0.5, readout="elastic-net"),
        ModularSettings(units=60, ridge=0.5, readout="mlp", epochs=5),
        ModularSettings(units=60, ridge=0.5, decompose=True),
        LongShortSettings(units=60, ridge=0.5),
    ],
)
def test_networks_beat_the_last_value_and_round_trip_through_arrays(settings):
    model = NetworkForecaster.fit(settings, TRAINING, GRID, 0)
    forecast = model.forecast(OBSERVED, GRID)
    assert compute_mae(forecast) < LAST_VALUE_MAE / 3
    assert bool(model.learning_curves) == (settings.readout == "mlp")
    restored = NetworkForecaster.from_arrays(settings, model.to_arrays()).forecast(OBSERVED, GRID)
    np.testing.assert_array_equal(restored.da, forecast.da)
    assert restored.notes == forecast.notes


def test_long_short_is_stable_for_weights_from_a_quarter_to_four():
    variants = [
        LongShortSettings(units=60, weights={"regular": regular, "short": short, "long": long})
        for regular, short, long in product((0.25, 1, 4), repeat=3)
    ]
    holdout = [(np.arange(20), np.arange(20, 30))]
    for forecast in NetworkForecaster.forecast_folds(variants, CURVES, holdout, 2000, GRID, 0):
        assert not forecast.failures
        assert compute_mae(forecast) < LAST_VALUE_MAE / 2


def test_each_curve_is_continued_from_its_last_turn():
    late_start = replace(TEST[2], turns=TEST[2].turns + 450).until(3000)
    observed = [TEST[0].until(1050), TEST[1].until(5000), late_start, TEST[3], TEST[4].until(99)]
    forecast = run_forecast(MODULAR, observed)
    assert np.isfinite(forecast.da).sum(axis=1).tolist() == [90, 50, 70, 0, 0]
    assert list(forecast.failures) == [TEST[4].seed]
    for curve, row in zip(observed[:3], forecast.da, strict=False):
        np.testing.assert_allclose(run_forecast(MODULAR, [curve]).da[0], row, atol=1e-4)


def test_the_order_of_training_seeds_does_not_matter():
    noisy = ModularSettings(units=20, noise=0.01)
    np.testing.assert_array_equal(run_forecast(noisy, training=TRAINING[::-1]).da, run_forecast(noisy).da)


def test_another_step_is_rejected():
    with pytest.raises(InputError, match="100 turns; got 200"):
        NetworkForecaster.fit(MODULAR, TRAINING, GRID, 0).forecast(OBSERVED, Grid(200, 10_000))


@pytest.mark.parametrize(
    ("growth", "reason"), [(1.01, "rose above"), (1e30, "rose above"), (-1, "fell below")]
)
def test_a_diverged_seed_has_a_reason_and_no_numbers(growth, reason):
    model = NetworkForecaster.fit(ModularSettings(units=5, scaler="none"), TRAINING, GRID, 0)
    network = replace(model.network, readout=Readout(growth * np.eye(7)[:, [1]]))
    no_survivor = Curve("lost", np.array([1]), np.array([0.0]), 2000)
    forecast = replace(model, network=network).forecast([OBSERVED[0], no_survivor], GRID)
    assert list(forecast.failures) == [OBSERVED[0].seed]
    assert reason in forecast.failures[OBSERVED[0].seed]
    assert np.isnan(forecast.da[0]).all()
    assert (forecast.da[1, 20:] == 0).all()
    assert "diverges" in forecast.notes[0]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"scaler": "none", "input_scaling": 5}, "saturated"),
        ({"spectral_radius": 3}, "loop gain"),
        ({"ridge": 1e5}, "lower `ridge`"),
        ({"readout": "elastic-net", "l1_ratio": 1, "ridge": 200}, "L1 penalty"),
        ({"units": 2}, "raise `units`"),
    ],
)
def test_notes_name_the_cause_of_a_bad_forecast(overrides, cause):
    [note] = run_forecast(ModularSettings(**{"units": 60} | overrides)).notes
    assert cause in note


def test_an_accurate_forecast_of_noisy_seeds_has_no_note():
    curves = [curve.until(GRID.until) for curve in estimate_curves(read_study(data_path("ring-10k")))]
    assert not run_forecast(
        ModularSettings(), [curve.until(2000) for curve in curves[20:]], curves[:20]
    ).notes


def test_a_seed_that_rises_to_the_training_seeds_counts_as_diverged():
    low = replace(OBSERVED[0], da=OBSERVED[0].da - 3)
    forecast = run_forecast(ModularSettings(units=60, ridge=500), [low, OBSERVED[1]])
    assert list(forecast.failures) == [low.seed]
    assert f"far from them: {low.seed}." in forecast.notes[0]


def test_forecast_folds_equals_a_fit_on_each_fold():
    variants = [
        ModularSettings(units=20, scaler="none", ridge=ridge, input_scaling=0.1) for ridge in (0.1, 1)
    ]
    assert (
        NetworkForecaster.get_batch_key(variants[0])
        == NetworkForecaster.get_batch_key(variants[1])
        != NetworkForecaster.get_batch_key(MODULAR)
    )
    folds = [(np.arange(10), np.arange(20, 23)), (np.arange(5, 20), np.arange(2))]
    for settings, batched in zip(
        variants, NetworkForecaster.forecast_folds(variants, CURVES, folds, 2000, GRID, 0), strict=True
    ):
        expected = [
            run_forecast(
                settings, [CURVES[i].until(2000) for i in validation], [CURVES[i] for i in training]
            ).da
            for training, validation in folds
        ]
        np.testing.assert_allclose(batched.da, np.vstack(expected), atol=1e-3)


def test_single_precision_leaves_the_score_unchanged():
    single, double = (run_forecast(ModularSettings(precision=name)) for name in ("single", "double"))
    assert compute_mae(single) == pytest.approx(compute_mae(double), rel=2e-4)


@pytest.mark.parametrize(("beam", "reference"), [("lhc_b1", 0.0417), ("lhc_b2", 0.0842)])
def test_modular_is_near_its_reference_on_the_lhc(read_reference_curves, beam, reference):
    curves, grid = read_reference_curves(beam), Grid(100, 100_000)
    model = NetworkForecaster.fit(
        ModularSettings(), [curve.until(grid.until) for curve in curves[:20]], grid, 0
    )
    forecast = model.forecast([curve.until(10_000) for curve in curves[30:]], grid)
    assert compute_mae(forecast, curves[30:], grid) == pytest.approx(reference, rel=0.25)


def test_a_shorter_last_interval_is_interpolated_between_equal_steps():
    model = NetworkForecaster.fit(MODULAR, TRAINING, GRID, 0)
    whole, partial = (model.forecast(OBSERVED, Grid(100, until)).da for until in (5100, 5025))
    np.testing.assert_array_equal(partial[:, :-1], whole[:, :-1])
    np.testing.assert_allclose(partial[:, -1], whole[:, -2:] @ [0.75, 0.25])
