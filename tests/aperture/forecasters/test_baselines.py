from itertools import product

import numpy as np
import pytest

from dacli.aperture.backtest import compute_seed_errors
from dacli.aperture.curves import Curve, sample_curves
from dacli.aperture.forecasters.base import fit_model
from dacli.aperture.forecasters.settings import BASELINES
from dacli.aperture.grid import Grid, choose_grid

# Observed turns, last turn and step; then the published test MAE with 5 and with 20 training seeds.
CASES = [(2_000, 10_000, 100), (10_000, 100_000, 100), (100_000, 1_000_000, 1000), (10_000, 1_000_000, 1000)]
REFERENCE = {
    "lhc_b1": {
        "last-value": [0.2071, 0.2071, 0.3538, 0.3538, 0.3169, 0.3169, 0.7761, 0.7761],
        "scaling-law": [0.3273, 0.3273, 0.0495, 0.0495, 0.0805, 0.0805, 0.2343, 0.2343],
        "mean-drop": [0.0269, 0.0225, 0.0315, 0.0302, 0.0294, 0.0299, 0.0316, 0.0319],
    },
    "lhc_b2": {
        "last-value": [0.5497, 0.5497, 0.7705, 0.7705, 0.6403, 0.6403, 1.6616, 1.6616],
        "scaling-law": [0.1669, 0.1669, 0.2617, 0.2617, 0.1220, 0.1220, 0.4151, 0.4151],
        "mean-drop": [0.0448, 0.0422, 0.0789, 0.0576, 0.0550, 0.0541, 0.0801, 0.0549],
    },
}


def make_curve(seed, *da):
    return Curve(seed, 10 * np.arange(1, len(da) + 1), np.array(da, dtype=float), 10 * len(da))


@pytest.mark.parametrize("machine", REFERENCE)
def test_baselines_match_the_reference_errors(read_reference_curves, machine):
    curves = read_reference_curves(machine)
    for settings in BASELINES:
        maes = []
        for (observe, until, step), training_count in product(CASES, (5, 20)):
            grid = Grid(step, until)
            forecaster = fit_model(settings, curves[:training_count], grid).forecaster
            forecast = forecaster.forecast([curve.until(observe) for curve in curves[30:]], grid)
            maes.append(
                compute_seed_errors(sample_curves(curves[30:], grid.turns), forecast.da)["mae"].mean()
            )
        assert maes == pytest.approx(REFERENCE[machine][settings.kind], abs=5.01e-5)


def test_mean_drop_matches_a_worked_example():
    training = [make_curve("a", 10, 8, 6), make_curve("b", 10, 10, 5), make_curve("dead", 0, 0, 0)]
    forecaster = fit_model(BASELINES[0], training, Grid(10, 30)).forecaster
    forecast = forecaster.forecast([make_curve("c", 20), make_curve("d", 9, 8)], Grid(10, 40))
    np.testing.assert_allclose(forecast.da, [[np.nan, 18, 11, 11], [np.nan, np.nan, 5, 5]])
    assert "past turn 30" in forecast.notes[0]


def test_the_default_step_is_the_data_spacing_or_a_round_number():
    assert choose_grid([make_curve("a", 3, 2, 1)]) == Grid(10, 30)
    assert choose_grid([Curve("a", np.array([1, 7, 50]), np.ones(3), 300_000)]) == Grid(500, 300_000)
