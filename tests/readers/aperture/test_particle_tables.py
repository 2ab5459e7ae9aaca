import numpy as np
import pandas as pd
import pytest

from dacli.errors import InputError
from dacli.readers.aperture.study import read_study
from tests.readers.aperture.layouts import assert_same_particles, make_survival

MAX_TURN = 100_000
FULL = make_survival()
IS_LOST = FULL.turns < MAX_TURN
LOSS_MAP = FULL.drop(columns="turns").assign(islost=IS_LOST, turn=FULL.turns * IS_LOST, elem=7 * IS_LOST)


def test_survivors_of_a_pyat_loss_map_reach_turn_max():
    assert_same_particles(read_study(LOSS_MAP.assign(turn_max=MAX_TURN)), read_study(FULL))
    assert_same_particles(read_study(LOSS_MAP, tracked_turns=MAX_TURN), read_study(FULL))
    with pytest.raises(InputError, match="--until"):
        read_study(LOSS_MAP)


def make_cartesian_grid(x, y, semi_axes):
    x, y = map(np.ravel, np.meshgrid(x, y))
    turns = np.where(np.hypot(x / semi_axes[0], y / semi_axes[1]) <= 1, 1000, 7)
    return pd.DataFrame({"x": x, "y": y, "turns": turns})


@pytest.mark.parametrize("y_step", [0.01, 0.1, 1, 3, 10, 100])
@pytest.mark.parametrize("first_x", [0, -30])
def test_cartesian_grid_with_unequal_steps_has_the_minimum_of_its_ellipse(y_step, first_x):
    table = make_cartesian_grid(np.arange(first_x, 31), y_step * np.arange(31), (20, 15 * y_step))
    lower, upper = read_study(table).rays.bounds(1000)
    np.testing.assert_array_equal(lower, upper)
    expected, step = min((20, 1), (15 * y_step, y_step))
    assert lower.min() == pytest.approx(expected, abs=step)


def test_narrow_cartesian_grid_has_the_minimum_of_its_ellipse():
    table = make_cartesian_grid(np.arange(11), np.arange(301), (7, 200))
    assert read_study(table).rays.bounds(1000)[0].min() == pytest.approx(7, abs=1)


@pytest.mark.parametrize("names", [{"turns": "turn"}, {"x": "x [mm]", "y": "y [m]"}])
def test_orbits_and_mixed_units_are_not_initial_positions(names):
    table = make_cartesian_grid(np.arange(9), np.arange(9), (5, 5)).rename(columns=names)
    with pytest.raises(InputError):
        read_study(table)


def test_xdyna_without_polar_columns_is_a_scan_over_delta():
    start = FULL.amplitude.to_numpy() * np.exp(1j * np.radians(FULL.angle.to_numpy()))
    columns = {"x_norm_in": start.real, "y_norm_in": start.imag, "delta_in": FULL.seed / 1000, "zeta_in": 0}
    study = read_study(pd.DataFrame(columns | {"nturns": FULL.turns, "x_out": start.real / 1000}))
    assert study.keys == ["delta_in"]
    np.testing.assert_allclose(study.rays.bounds(MAX_TURN), read_study(FULL).rays.bounds(MAX_TURN))
